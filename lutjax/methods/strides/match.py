"""A layer that was matched, and the conversion of its graph's arrays to its op's operands."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lutjax.graph.nodes import Node, Value
from lutjax.graph.patterns.elementwise import ElementwiseChain
from lutjax.methods.strides.elementwise import Prologue
from lutjax.ops.common.expressions import INPUT
from lutjax.ops.conv.base import ConvSpec
from lutjax.ops.conv.forward import ConvOperands, ForwardConvSpec

WINDOW_SUM, WINDOW_MAX, SUM, DOT = (
    "reduce_window_sum",
    "reduce_window_max",
    "reduce_sum",
    "dot_general",
)
# From more rows on, XLA's matrix product is fast.
_MAX_DENSE_ROWS = 16


@dataclasses.dataclass(frozen=True, eq=False)
class ConvMatch:
    """A layer, with the adjacent operations that its rewrite includes.

    With neither `spec` nor `rejection_reason`, only its derivatives can become faster.

    Attributes:
        node: the convolution, pooling or product.
        sources: for each input of `node`, the values that it is computed from by the padding,
            upsampling, concatenation and element-wise steps that `spec` includes.
        spec: the operation to compute, if the layer can be rewritten.
        rejection_reason: why a layer that nearly matches cannot be rewritten.
        kernel: for a forward layer, its weights.
        prologues: for a forward layer, each part of its input.
        epilogue: the element-wise operations that are fused after `node`.
        advice: how the function could be written to gain more.
    """

    node: Node
    sources: tuple[tuple[Value, ...], ...]
    spec: ConvSpec | None = None
    rejection_reason: str | None = None
    kernel: Value | None = None
    prologues: tuple[Prologue, ...] = ()
    epilogue: ElementwiseChain | None = None
    advice: str | None = None

    @property
    def inputs(self) -> tuple[Value, ...]:
        operands = self.epilogue.operands if self.epilogue else ()
        return (
            *(value for values in self.sources for value in values),
            *(x.source for x in operands),
        )

    @property
    def output(self) -> Value:
        return self.epilogue.output if self.epilogue else self.node.outputs[0]

    @property
    def is_multilinear(self) -> bool:
        """Whether `output` is linear in each of `inputs`."""
        is_plain = [prologue.expression for prologue in self.prologues] in ([], [INPUT])
        return is_plain and not self.epilogue and self.node.name != WINDOW_MAX

    @property
    def has_many_rows(self) -> bool:
        """Whether it is a Dense layer that gains too little to be rewritten for this shape."""
        batch = self.spec.geometry.batch if self.spec and self.node.name == DOT else 0
        return jax.export.is_symbolic_dim(batch) or batch > _MAX_DENSE_ROWS

    def split_sources(self, arrays: Sequence[Array]) -> list[dict[Value, Array]]:
        """Returns the arrays of each of `sources`, given those of `inputs`."""
        remaining = iter(arrays)
        return [dict(zip(values, remaining, strict=False)) for values in self.sources]

    def read_operands(self, inputs: Sequence[Any], has_inputs: bool = True) -> tuple[Any, ...]:
        """Returns the operands of `spec`, given the arrays of `inputs`.

        Without `has_inputs` they are for a later layer of a chain, whose input is not an operand.
        """
        spec = self.spec
        if not (isinstance(spec, ForwardConvSpec) and self.kernel):
            return tuple(inputs)
        # One value may be both the input and the kernel, of which a tangent replaces only one.
        kernel_index = int(self.sources[1] == (self.kernel,))
        arrays, kernels = self.split_sources(inputs)[:: 1 if kernel_index else -1]
        others = dict(zip(self.inputs, inputs, strict=True))
        parts = [
            [
                jnp.asarray(arrays[prologue.source])
                .astype(spec.dtype)
                .reshape(spec.get_input_shape(part)),
                *(operand.read_array(arrays) for operand in prologue.operands),
            ]
            for part, prologue in zip(
                spec.inputs, self.prologues if has_inputs else (), strict=False
            )
        ]
        operands = [
            operand.read_array(others)
            for operand in (self.epilogue.operands if self.epilogue else ())
        ]
        if self.node.name == DOT:
            [output_type] = spec.get_result_types()
            operands = [
                _flatten_rows(x, self.node.outputs[0].shape, output_type.shape) for x in operands
            ]
        return (ConvOperands(parts, kernels[self.kernel], operands),)


def _flatten_rows(array: Array, shape: Sequence[int], matrix_shape: Sequence[int]) -> Array:
    """Converts an array that broadcasts to `shape` to one that broadcasts to its reshape."""
    if array.size == 1 or array.size == array.shape[-1] == matrix_shape[-1] == shape[-1]:
        return array.reshape(1, -1)
    return jnp.broadcast_to(array, shape).reshape(matrix_shape)
