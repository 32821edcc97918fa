"""The kernel gradient of a depthwise convolution with channels last."""

import dataclasses
import functools
import math

import jax
import numpy as np
from jax import Array

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import Variable, loop
from lutjax.codegen.cuda import ptx
from lutjax.codegen.cuda.grid import Grid, GridKernel, get_static_shape
from lutjax.codegen.functions import minimum, multiply_add
from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.codegen.values import Value, make_value, select, unravel_index
from lutjax.ops.common.geometry import ConvGeometry, SpatialAxis, transpose_kernel
from lutjax.ops.conv.cuda.depthwise import LANE_COUNT, WindowReader

# More threads would write more partial sums, and fewer would not fill a large card.
_THREAD_COUNT = 2**17
# A longer float32 sum would lose precision.
_MAX_TERM_COUNT = 4096
_MAX_SUM_REGISTERS = 64
_RUN_LENGTHS = 8, 7, 6, 5


def compute_depthwise_gradient(x: Array, cotangent: Array, geometry: ConvGeometry) -> Array:
    """Returns `[*taps, 1, channels]` in float32, or raises `KernelUnavailableError`."""
    if geometry.input_dilation > 1:
        if geometry.stride > 1:
            raise KernelUnavailableError("it has both a stride and an input dilation")
        gradient = compute_depthwise_gradient(cotangent, x, geometry.transpose())
        return transpose_kernel(gradient, geometry.groups)
    axis, lane_count = geometry.axes[-1], math.gcd(LANE_COUNT, geometry.channels)
    while lane_count * axis.tap_count > _MAX_SUM_REGISTERS:
        if not (lane_count := lane_count // 2):
            raise KernelUnavailableError(f"an axis has more than {_MAX_SUM_REGISTERS} taps")
    run_length = min(_RUN_LENGTHS, key=lambda length: -axis.output_size % length > 0)
    run_length = min(run_length, axis.output_size)
    run_count = geometry.batch * geometry.output_count // axis.output_size
    run_count *= -(-axis.output_size // run_length)
    if run_count >= 2**31 - _MAX_TERM_COUNT:
        raise KernelUnavailableError("its positions exceed 32-bit indices")
    threads_per_chunk = geometry.tap_count // axis.tap_count * geometry.channels // lane_count
    chunk_size = -(-run_count * threads_per_chunk // _THREAD_COUNT)
    chunk_size = min(chunk_size, _MAX_TERM_COUNT // run_length)
    shape = -(-run_count // chunk_size), *geometry.kernel_shape
    kernel = DepthwiseGradientKernel(geometry.axes, run_length, chunk_size, lane_count)
    partial_sums = jax.ShapeDtypeStruct(shape, np.float32)
    return ptx.launch_kernel(kernel, (x, cotangent), partial_sums).sum(0)


@dataclasses.dataclass(frozen=True)
class DepthwiseGradientKernel(GridKernel):
    """Stores the gradient of each chunk of `chunk_size` runs of consecutive outputs.

    A thread has the taps along the last axis, for one vector of channels. Consecutive runs are in
    consecutive rows, so the threads of the other taps find their inputs in the cache.
    """

    axes: tuple[SpatialAxis, ...]
    run_length: int
    chunk_size: int
    lane_count: int

    def build_grid(self, operands: tuple[Buffer, Buffer], results: Buffer) -> Grid:
        (*outer_axes, axis), lane_count = self.axes, self.lane_count
        shape = *get_static_shape(results)[:-3], results.width // lane_count
        runs_per_row = -(-axis.output_size // self.run_length)
        batch_size = get_static_shape(operands[0])[0]
        run_shape = batch_size, runs_per_row, *(outer.output_size for outer in outer_axes)

        def run_thread(thread: Value) -> None:
            chunk, *outer_tap, vector = unravel_index(thread, shape)
            zero, column = make_value(0, np.float32, lane_count), vector * lane_count
            totals, start = [Variable(zero) for _ in range(axis.tap_count)], chunk * self.chunk_size
            for run in loop(start, minimum(start + self.chunk_size, math.prod(run_shape))):
                item, run_index, *row = unravel_index(run, run_shape)
                position = [*row, run_index * self.run_length]
                taps = [*outer_tap, make_value(0, np.int32)]
                origin = [
                    index * a.stride + tap * a.dilation - a.padding_low
                    for index, tap, a in zip(position, taps, self.axes, strict=True)
                ]
                inputs = WindowReader.locate(operands[0], item, origin, column)
                cotangents = WindowReader.locate(operands[1], item, position, column)
                self._add_run(totals, inputs, cotangents)
            for tap, total in enumerate(totals):
                results.at(chunk, *outer_tap, tap).store(column, total.value)

        return Grid.from_threads(math.prod(shape), lane_count, run_thread)

    def _add_run(
        self, totals: list[Variable], inputs: WindowReader, cotangents: WindowReader
    ) -> None:
        axis, row = self.axes[-1], (0,) * len(self.axes[:-1])
        load_input = functools.cache(lambda offset: inputs.load((*row, offset)))
        min_length = axis.output_size % self.run_length or self.run_length
        for output in range(self.run_length):
            is_optional = output >= min_length
            mask = cotangents.contains((*row, output)) if is_optional else None
            cotangent = cotangents.start.load(cotangents.get_flat_offset((*row, output)), mask)
            for tap, total in enumerate(totals):
                x = load_input(output * axis.stride + tap * axis.dilation)
                value = multiply_add(x, cotangent, total.value)
                # An infinite input must not meet the zeros past the last output.
                total.value = value if mask is None else select(mask, value, total.value)
