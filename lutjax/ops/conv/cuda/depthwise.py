"""A depthwise convolution with channels last. With input dilation it is an input gradient."""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import Variable, loop, when
from lutjax.codegen.cuda import ptx
from lutjax.codegen.cuda.grid import Grid, GridKernel, get_static_shape
from lutjax.codegen.functions import multiply_add
from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.codegen.values import Value, get_context, is_index_inside, make_value, unravel_index
from lutjax.ops.common.emission import emit_expression, load_broadcast, select_row
from lutjax.ops.common.expressions import Expression
from lutjax.ops.common.geometry import ConvGeometry, SpatialAxis

type Operands[T] = tuple[T, T, Sequence[T]]  # the input, the kernel and the epilogue's operands
type _Position = tuple[int, ...]

LANE_COUNT = 4
# A kernel with more taps loops over those of its first axis.
_MAX_UNROLLED_TAPS = 49
# The vector products that a thread's code may have, and the outputs that it may hold.
_MAX_UNROLLED_PRODUCTS, _MAX_TILE_SIZE = 2048, 32
# Smaller layers have one output for each thread, since they could not fill a card otherwise.
_MIN_THREAD_COUNT = 2**15


def convolve_depthwise(
    operands: Operands[Array],
    geometry: ConvGeometry,
    epilogue: Expression,
    vector_offsets: tuple[int | None, ...],
    dtype: DTypeLike,
) -> Array:
    """Returns `epilogue(convolution, *epilogue_operands)`, or raises `KernelUnavailableError`.

    An epilogue operand with one of `vector_offsets` is a flat array, which has the vector there.
    """
    lane_count = math.gcd(LANE_COUNT, geometry.channels)
    tile = _choose_tile(geometry, lane_count)
    kernel = DepthwiseKernel(geometry.axes, tile, lane_count, epilogue, vector_offsets)
    unrolled_taps = math.prod(axis.subkernel_size for axis in kernel.unrolled_axes)
    if math.prod(tile) > _MAX_TILE_SIZE or math.prod(tile) * unrolled_taps > _MAX_UNROLLED_PRODUCTS:
        raise KernelUnavailableError("its window or its stride is too large for a GPU thread")
    return ptx.launch_kernel(kernel, operands, jax.ShapeDtypeStruct(geometry.output_shape, dtype))


def _has_tap_loop(axes: Sequence[SpatialAxis]) -> bool:
    is_large = math.prod(axis.tap_count for axis in axes) > _MAX_UNROLLED_TAPS
    return is_large and len(axes) > 1 and axes[0].input_dilation == 1


def _choose_tile(geometry: ConvGeometry, lane_count: int) -> tuple[int, ...]:
    """Returns a thread's outputs. They hold whole stride phases, so their taps are static."""
    axes, vector_count = geometry.axes, math.prod(geometry.output_shape) // lane_count
    tile = [a.input_dilation // math.gcd(a.input_dilation, a.stride) for a in axes]
    limits = [1] * len(axes)
    if len(axes) > 1 and not _has_tap_loop(axes):
        limits[-2:] = 2, 4  # a larger tile would not fit in the registers
    else:
        limits[-1] = 8 if axes[-1].subkernel_size > 3 else 4
    for index, axis in reversed(list(enumerate(axes))):
        while (
            2 * tile[index] <= min(limits[index], axis.output_size)
            and vector_count >= 2 * math.prod(tile) * _MIN_THREAD_COUNT
            and 2 * math.prod(tile) * axes[-1].subkernel_size <= _MAX_UNROLLED_PRODUCTS // 4
        ):
            tile[index] *= 2
    return tuple(tile)


@dataclasses.dataclass(frozen=True)
class WindowReader:
    """Reads `[*spatial, channels]` near `origin`, at offsets that become part of each load."""

    start: Buffer
    origin: Sequence[Value]
    shape: tuple[int, ...]

    @classmethod
    def locate(
        cls, array: Buffer, item: Value, origin: Sequence[Value], column: Value
    ) -> "WindowReader":
        return cls(array.at(item, *origin).shift(column), origin, get_static_shape(array)[1:])

    def contains(self, offsets: Iterable[int]) -> Value:
        position = map(Value.__add__, self.origin, offsets)
        return functools.reduce(Value.__and__, map(is_index_inside, position, self.shape))

    def get_flat_offset(self, offsets: Iterable[int]) -> int:
        return sum(offset * math.prod(self.shape[axis:]) for axis, offset in enumerate(offsets, 1))

    def load(self, offsets: Sequence[int]) -> Value:
        """Returns a float32 vector of channels, or zeros outside the array."""
        return self.start.load(self.get_flat_offset(offsets), self.contains(offsets))


@dataclasses.dataclass(frozen=True)
class DepthwiseKernel(GridKernel):
    """A thread computes a `tile` of outputs for a vector of channels, and loads an input once."""

    axes: tuple[SpatialAxis, ...]
    tile: tuple[int, ...]
    lane_count: int
    epilogue: Expression
    vector_offsets: tuple[int | None, ...]

    @property
    def unrolled_axes(self) -> tuple[SpatialAxis, ...]:
        first, *others = self.axes
        has_loop = _has_tap_loop(self.axes)
        return dataclasses.replace(first, tap_count=1) if has_loop else first, *others

    def _list_terms(self) -> dict[_Position, list[tuple[_Position, _Position]]]:
        """Returns the pairs of an output and a tap that read each input of a tile."""
        axis_terms = [
            [
                (offset // axis.input_dilation, output, tap)
                for output, tap in np.ndindex(size, axis.tap_count)
                if (offset := output * axis.stride + tap * axis.dilation - axis.padding_low)
                % axis.input_dilation
                == 0
                and (not axis.tap_runs or tap % axis.tap_runs[1] < axis.tap_runs[0])
            ]
            for axis, size in zip(self.unrolled_axes, self.tile, strict=True)
        ]
        terms = defaultdict(list)
        for combination in itertools.product(*axis_terms):
            source, output, tap = zip(*combination, strict=True)
            terms[source].append((output, tap))
        return dict(sorted(terms.items()))

    def build_grid(self, operands: Operands[Buffer], results: Buffer) -> Grid:
        (batch_size, *sizes, channel_count), tile = get_static_shape(results), self.tile
        tile_counts = (-(-size // tile_size) for size, tile_size in zip(sizes, tile, strict=True))
        shape = batch_size, *tile_counts, channel_count // self.lane_count

        def run_thread(thread: Value) -> None:
            item, *tile_index, vector = unravel_index(thread, shape)
            column, start = vector * self.lane_count, list(map(Value.__mul__, tile_index, tile))
            output = WindowReader.locate(results, item, start, column)
            values = {}
            for offsets, total in self._sum_tile(operands, item, tile_index, column).items():
                indices = item, *map(Value.__add__, start, offsets)
                values[offsets] = self._apply_epilogue(total.value, operands[2], indices, column)
                get_context().pin_value(values[offsets])
            for offsets, value in values.items():
                with when(output.contains(offsets)):
                    output.start.store(output.get_flat_offset(offsets), value)

        return Grid.from_threads(math.prod(shape), self.lane_count, run_thread)

    def _sum_tile(
        self, operands: Operands[Buffer], item: Value, tile_index: Sequence[Value], column: Value
    ) -> dict[_Position, Variable]:
        (x, kernel, _), zero = operands, make_value(0, np.float32, self.lane_count)
        totals = {offsets: Variable(zero) for offsets in np.ndindex(self.tile)}
        first, *origin = (
            index * (size * axis.stride // axis.input_dilation)
            for index, size, axis in zip(tile_index, self.tile, self.axes, strict=True)
        )
        first_tap, has_loop = make_value(0, np.int32), _has_tap_loop(self.axes)
        for outer_tap in loop(first_tap, self.axes[0].tap_count) if has_loop else [first_tap]:
            row = first + outer_tap * self.axes[0].dilation
            inputs, weights = WindowReader.locate(x, item, [row, *origin], column), {}
            for source, pairs in self._list_terms().items():
                value = inputs.load(source)
                for output, tap in pairs:
                    if tap not in weights:
                        weights[tap] = kernel.at(outer_tap + tap[0], *tap[1:]).load(column)
                    totals[output].value = multiply_add(value, weights[tap], totals[output].value)
        return totals

    def _apply_epilogue(
        self, total: Value, arrays: Sequence[Buffer], indices: Sequence[Value], column: Value
    ) -> Value:
        arguments = [
            load_broadcast(select_row(array, *indices), column, None)
            if offset is None
            else array.shift(offset).load(column)
            for array, offset in zip(arrays, self.vector_offsets, strict=True)
        ]
        return emit_expression(self.epilogue, total, *arguments).astype(np.float32)
