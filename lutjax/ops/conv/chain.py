"""The op of a depthwise layer and the layers around it, which one kernel can compute."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from lutjax.ops.common.op import Op
from lutjax.ops.common.target import Target
from lutjax.ops.conv.base import DIRECT
from lutjax.ops.conv.forward import ConvOperands, ForwardConvSpec
from lutjax.ops.conv.kernels.calls import OperandList, get_processor
from lutjax.ops.conv.kernels.fusion import plan_fused_kernel

# Smaller activations stay in the L2 cache between separate kernels, which repeat no halo.
MIN_FUSED_BYTES = 2**18


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvChain(Op):
    """Takes a `ConvOperands` for each layer. Only those of the first have inputs.

    Attributes:
        layers: an optional expansion, a depthwise layer and an optional projection, channels last.
    """

    layers: tuple[ForwardConvSpec, ...]

    def get_result_types(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        return self.layers[-1].get_result_types()

    def get_batch_axes(self, *operands: Any) -> Any:
        return tuple(
            layer.get_batch_axes(x)[0] for layer, x in zip(self.layers, operands, strict=True)
        )

    def resize_batch(self, batch_size: int) -> "ConvChain":
        return dataclasses.replace(
            self, layers=tuple(layer.resize_batch(batch_size) for layer in self.layers)
        )

    def list_kernel_forms(self) -> list[str]:
        return ["fused"]

    def list_forms_for(self, target: Target, *operands: Any) -> list[str]:
        # Each layer sees for itself how a partitioned program shards it.
        geometry = self.layers[self._depthwise_index].geometry
        is_large = (
            target.has_cpu_kernels
            and 4 * geometry.batch * geometry.input_count * geometry.channels >= MIN_FUSED_BYTES
        )
        return ["fused", "separate"] if is_large and not target.is_partitioned else ["separate"]

    def run_form(self, form: str, target: Target, *operands: Any) -> list[Array]:
        if form == "fused":
            return self._run_fused(*operands)
        inputs = operands[0].inputs
        for layer, arrays in zip(self.layers, operands, strict=True):
            inputs = [layer.run(target, arrays._replace(inputs=inputs))]
        return inputs[0]

    @property
    def _depthwise_index(self) -> int:
        return int(self.layers[0].geometry.groups == 1)

    def _run_fused(self, *operands: ConvOperands) -> list[Array]:
        buffers = OperandList()
        layers: list[Any] = [
            spec.describe_layer(DIRECT, arrays._replace(inputs=arrays.inputs or [[]]), buffers)[0]
            for spec, arrays in zip(self.layers, operands, strict=True)
        ]
        expansion, depthwise, projection = [*[None] * (1 - self._depthwise_index), *layers, None][
            :3
        ]
        kernel = plan_fused_kernel(expansion, depthwise, projection, get_processor())
        return [buffers.call(kernel, self.get_result_types()[0])]
