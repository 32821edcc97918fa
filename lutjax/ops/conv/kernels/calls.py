"""Describes arrays to the convolution kernels, and calls those kernels."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.cpu.availability import get_machine
from lutjax.codegen.cpu.handler import call_kernel
from lutjax.codegen.kernel import Kernel, KernelUnavailableError, Stage
from lutjax.ops.common.expressions import INPUT
from lutjax.ops.conv.kernels.blocks import compute_strides
from lutjax.ops.conv.kernels.convolution import ConvKernel
from lutjax.ops.conv.kernels.costs import Processor
from lutjax.ops.conv.kernels.fusion import FusedKernel
from lutjax.ops.conv.kernels.layers import ArrayView, InputPart, Layer, make_identity_axis
from lutjax.ops.conv.kernels.sharing import MAX_SIZE, bind_sizes, instantiate_kernel
from lutjax.ops.conv.kernels.tiling import Tiling, choose_tiling
from lutjax.ops.conv.kernels.transforms import AxisTransform

KERNEL_DTYPES = np.float32, jnp.bfloat16, np.float16
OUTPUT_INDEX = -1
# The processes of a job must choose equal forms, whatever their CPUs.
_JOB_PROCESSOR = Processor(16, 32, 8)


def get_processor() -> Processor:
    """Returns the processor that runs kernels. Raises `KernelUnavailableError` if none does."""
    machine = get_machine()
    return Processor(machine.lane_count, machine.register_count, os.cpu_count() or 1)


def get_planning_processor() -> Processor:
    return _JOB_PROCESSOR if jax.process_count() > 1 else get_processor()


def make_view(buffer_index: int, shape: Sequence[int], axes: Sequence[int]) -> ArrayView:
    """Describes a row-major array. `axes` are its axes in the layer's order, with channels last."""
    strides = [
        stride * (size > 1) for stride, size in zip(compute_strides(shape), shape, strict=True)
    ]
    *position_strides, channel_stride = (strides[axis] for axis in axes)
    return ArrayView(buffer_index, tuple(position_strides), channel_stride)


@dataclasses.dataclass(frozen=True)
class _OffsetKernel(Kernel):
    """Reads each operand's offset, and a template's sizes, from its last operand."""

    has_static_widths, compiles_quickly = False, True

    kernel: Kernel
    is_template: bool

    def list_stages(self, operands: tuple[Sequence[Buffer], Buffer], results: Any) -> list[Stage]:
        buffers, offsets = operands
        kernel = (
            bind_sizes(self.kernel, offsets.shift(len(buffers)))
            if self.is_template
            else self.kernel
        )
        return kernel.list_stages([x.shift(offsets[i]) for i, x in enumerate(buffers)], results)


class OperandList:
    """The operands of one kernel call."""

    def __init__(self, arrays: Sequence[Array] = ()) -> None:
        self._arrays, self._offsets = list[Array](), list[int]()
        for array in arrays:
            self.add(array)

    def add(self, array: Array, offset: int = 0) -> int:
        """Returns the index of a buffer that starts `offset` elements into `array`."""
        if array.dtype not in KERNEL_DTYPES and array.dtype.kind not in "biu":
            raise KernelUnavailableError(f"kernels do not convolve {array.dtype}")
        self._arrays.append(array)
        self._offsets.append(offset)
        return len(self._arrays) - 1

    def add_view(self, array: Array, axes: Sequence[int]) -> ArrayView:
        return make_view(self.add(array), array.shape, axes)

    def call(self, kernel: Kernel | None, result_types: Any) -> Any:
        """Returns a pytree like `result_types`, whose first leaf is the layer's output."""
        if kernel is None:
            raise KernelUnavailableError("no block of the layer fits in a kernel's scratch memory")
        if (dtype := jax.tree.leaves(result_types)[0].dtype) not in KERNEL_DTYPES:
            raise KernelUnavailableError(f"kernels do not convolve {dtype}")
        sizes: Sequence[int] = ()
        if type(kernel) in (ConvKernel, FusedKernel):  # a subclass has its own blocks
            kernel, sizes = instantiate_kernel(kernel, get_processor())
        if max([*self._offsets, *sizes]) > MAX_SIZE:
            raise KernelUnavailableError("a size, stride or offset does not fit in 32 bits")
        operands = self._arrays, np.array([*self._offsets, *sizes], np.uint32)
        return call_kernel(_OffsetKernel(kernel, bool(sizes)), operands, result_types)


def plan_layer(
    layer: Layer, processor: Processor, transforms: Sequence[AxisTransform] | None
) -> tuple[Layer, Tiling | None]:
    """Returns `layer` with merged axes, and its tiling. `transforms` are for its spatial axes."""
    merged, axis_transforms = layer.merge_axes(), None
    if transforms:
        # The axes that are merged have one tap.
        remaining = (
            t for t, axis in zip(transforms, layer.axes[1:], strict=True) if axis.tap_count > 1
        )
        axis_transforms = tuple(
            next(remaining) if axis.tap_count > 1 else AxisTransform(1, 1, 1)
            for axis in merged.axes
        )
    return merged, choose_tiling(merged.strip(), processor, axis_transforms)


def build_conv_kernel(
    layer: Layer, transforms: Sequence[AxisTransform] | None = None, winograd_offset: int = 0
) -> ConvKernel | None:
    merged, tiling = plan_layer(layer, get_processor(), transforms)
    return ConvKernel(merged, tiling, winograd_offset if transforms else 0) if tiling else None


def transpose_array(array: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    """Returns `array.reshape(shape).transpose(axes)` in float32, several times faster than XLA."""
    buffers, sizes = OperandList([array]), [shape[axis] for axis in axes]
    source, output = make_view(0, shape, axes), make_view(OUTPUT_INDEX, sizes, range(len(sizes)))
    part = InputPart(INPUT, (source,), sizes[-1], (1,) * len(sizes[:-1]))
    layer = Layer(
        tuple(map(make_identity_axis, sizes[:-1])), 1, 1, sizes[-1], (part,), None, output
    )
    return buffers.call(build_conv_kernel(layer), jax.ShapeDtypeStruct(sizes, np.float32))
