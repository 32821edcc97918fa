"""Finds the tiles of a layer's output that repeat an earlier tile, and copies them from it.

A tile repeats another if all that it reads is equal: its inputs with their halo, their zero
padding, and the epilogue's operands. That holds inside a constant region, and along its borders.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lutjax.codegen.buffers import Buffer, Mask
from lutjax.codegen.control import Variable, loop, when
from lutjax.codegen.functions import (
    absolute,
    count_true_lanes,
    divide_up,
    maximum,
    minimum,
    reduce_lanes,
)
from lutjax.codegen.values import (
    INDEX,
    Index,
    Value,
    get_context,
    make_lane_mask,
    make_value,
    select,
    unravel_index,
)
from lutjax.ops.conv.kernels.blocks import (
    AxisBlock,
    Block,
    compute_strides,
    dot_indices,
    loop_over_grid,
)
from lutjax.ops.conv.kernels.layers import PANEL_WIDTH, ArrayView, Layer

# The source of a tile that is neither computed nor copied.
OMITTED = -1
# One position may have a larger share of its row's difference than of its magnitude.
_CENTRE_MARGIN = 16
_PREFETCH_DISTANCE = 512  # elements
_UNROLL_COUNT = 4


class _Range(NamedTuple):
    """Along one axis, tile `i` covers `length` positions from `i * step + offset`, within `size`.

    The array holds one element for every `factor` positions.
    """

    step: int
    offset: int
    length: int
    size: int
    factor: int = 1

    def clip(self, index: Value) -> tuple[Value, Index]:
        """Returns the first element of a tile that exists, and the number of them."""
        start = index * self.step + self.offset
        first, end = (minimum(maximum(x, 0), self.size) for x in (start, start + self.length))
        first = first // self.factor
        return first, divide_up(end, self.factor) - first

    @property
    def interior(self) -> range:
        """The tiles that are not clipped, if they all start at the same offset in an element."""
        if self.step % self.factor:
            return range(0)
        return range(
            -(self.offset // self.step), (self.size - self.offset - self.length) // self.step + 1
        )


def _get_input_range(block: AxisBlock, factor: int) -> _Range:
    offsets, step = np.concatenate(block.phases.offsets).tolist() or [0], block.phases.step
    length = (block.size - 1) * step + max(offsets) - min(offsets) + 1
    return _Range(block.size * step, min(offsets), length, block.axis.input_size, factor)


def _get_output_range(block: AxisBlock) -> _Range:
    length = block.size * block.phase_count
    return _Range(length, 0, length, block.axis.output_size)


def _prefetch_ahead(row: Buffer, offset: Value) -> None:
    """The next tiles continue a row. The hardware does not follow so many short streams."""
    row.prefetch(offset + _PREFETCH_DISTANCE, 64 // row.dtype.itemsize)


class _Window(NamedTuple):
    """The part of one array that belongs to a tile."""

    view: ArrayView
    channel_count: int
    ranges: Sequence[_Range]

    def loop_over_rows(
        self, buffers: Sequence[Buffer], tile: Sequence[Value], source: Sequence[Value]
    ) -> Iterator[tuple[Buffer, Buffer, Index]]:
        """Yields each row along the last axis of two equally clipped tiles, and its length."""
        view = self.view
        starts, counts = zip(*map(_Range.clip, self.ranges, tile), strict=True)
        source_starts = [start for start, _ in map(_Range.clip, self.ranges, source)]
        arrays = view.locate(buffers, starts, 0), view.locate(buffers, source_starts, 0)
        *outer, length = (
            n if stride else 1 for n, stride in zip(counts, view.strides, strict=True)
        )
        for indices in loop_over_grid(outer):
            offset = dot_indices(indices, view.strides)
            yield arrays[0].shift(offset), arrays[1].shift(offset), length

    def loop_over_vectors(self, length: Index) -> Iterator[tuple[list[Value], Mask, int]]:
        """Yields the offsets of a few vectors of a row at a time, with their mask and stride."""
        position_stride, channel_stride = self.view.strides[-1], self.view.channel_stride
        channel_count, lane_count = (
            self.channel_count if channel_stride else 1,
            get_context().lane_count,
        )
        run_count: Index
        if position_stride == channel_count and channel_stride <= 1:
            run_count, run_stride, size, stride = 1, 0, length * channel_count, 1
        elif position_stride == 1:
            run_count, run_stride, size, stride = channel_count, channel_stride, length, 1
        else:
            run_count, run_stride = length, position_stride
            size, stride = channel_count, max(channel_stride, 1)
        is_whole = channel_stride == 1 and channel_count % PANEL_WIDTH == 0
        step = _UNROLL_COUNT * lane_count
        unrolled_size, whole_size = (make_value(size, INDEX) // n * n for n in (step, lane_count))
        for [run] in loop_over_grid([run_count]):
            start = run * run_stride
            for index in loop(0, unrolled_size, step):
                yield (
                    [start + (index + n) * stride for n in range(0, step, lane_count)],
                    None,
                    stride,
                )
            for index in loop(unrolled_size, whole_size, lane_count):
                yield [start + index * stride], None, stride
            if not is_whole:
                mask = make_lane_mask(size - whole_size)
                yield [start + whole_size * stride], mask, stride

    def compare_tiles(
        self,
        buffers: Sequence[Buffer],
        tile: Sequence[Value],
        source: Sequence[Value],
        tolerance: float,
        condition: Value,
    ) -> Value:
        """Returns whether `condition` holds, and all rows are equal."""
        is_equal = Variable(condition)
        with when(condition):
            for row, source_row, length in self.loop_over_rows(buffers, tile, source):
                with when(is_equal.value):
                    is_equal.value = self._compare_rows(row, source_row, length, tolerance)
        return is_equal.value

    def _compare_rows(self, row: Buffer, source: Buffer, length: Index, tolerance: float) -> Value:
        zeros = make_value(0, np.float32, get_context().lane_count)
        difference, allowed = Variable(zeros), Variable(zeros)
        for offsets, mask, stride in self.loop_over_vectors(length):
            differences, magnitudes = [], []
            for offset in offsets:
                actual, expected = (array.load(offset, mask, stride) for array in (row, source))
                _prefetch_ahead(row, offset)
                is_float = actual.dtype == np.float32
                differences.append(
                    absolute(actual - expected)
                    if is_float
                    else (actual != expected).astype(np.float32)
                )
                magnitudes.append(absolute(expected) * tolerance if is_float else zeros)
            difference.value += functools.reduce(operator.add, differences)
            allowed.value += functools.reduce(operator.add, magnitudes)
        excess = reduce_lanes(operator.add, difference.value - allowed.value)
        return count_true_lanes(excess <= 0) > 0


class InputSources(NamedTuple):
    """The tiles of the layer that computed the input: their sources, and their sizes."""

    view: ArrayView
    tile_shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class TileGrid:
    """The tiles of a layer's output, which are numbered in row-major order.

    Attributes:
        tile: the block of one tile.
        tolerance: two rows are equal if their summed absolute difference is at most this fraction
            of the source's summed magnitude. A row that is not finite equals none.
        input_sources: if given, inputs that are copies of one tile are equal without being read.
    """

    layer: Layer
    tile: Block
    tolerance: float
    input_sources: InputSources | None = None

    @property
    def shape(self) -> list[int]:
        return [axis.block_count for axis in self.tile.axes]

    @property
    def _output(self) -> _Window:
        ranges = list(map(_get_output_range, self.tile.axes))
        return _Window(self.layer.output, self.layer.channels, ranges)

    def _list_read_windows(self) -> list[_Window]:
        inputs = [
            _Window(view, part.channels, list(map(_get_input_range, self.tile.axes, part.factors)))
            for part in self.layer.parts
            for view in part.views
        ]
        return inputs + [self._output._replace(view=view) for view in self.layer.operands]

    def find_source(
        self, buffers: Sequence[Buffer], sources: Buffer, index: Value, first: Value
    ) -> Value:
        """Returns the computed tile that tile `index` repeats, or else `index`.

        The candidates are the `sources` of the previous tile along each axis, from tile `first` on.
        Since those are computed, differences within the tolerance do not add up.
        """
        result, tile = Variable(index), unravel_index(index, self.shape)
        strides = [s for s, n in zip(compute_strides(self.shape), self.shape, strict=True) if n > 1]
        rejected, stride = (Variable(make_value(x, INDEX)) for x in (OMITTED, 0))
        for attempt in loop(0, len(strides)):
            for position, value in enumerate(reversed(strides)):
                stride.value = select(attempt == position, value, stride.value)
            with when((result.value == index) & (index - stride.value >= first)):
                source = sources[index - stride.value].astype(INDEX)
                with when((source != OMITTED) & (source != rejected.value)):
                    is_equal = self._compare_tiles(buffers, tile, unravel_index(source, self.shape))
                    result.value, rejected.value = select(is_equal, source, index), source
        return result.value

    def _compare_tiles(
        self, buffers: Sequence[Buffer], tile: Sequence[Value], source: Sequence[Value]
    ) -> Value:
        windows, is_equal = self._list_read_windows(), Variable(make_value(True, bool))
        for axis, pair in enumerate(zip(tile, source, strict=True)):
            interiors = [window.ranges[axis].interior for window in (*windows, self._output)]
            start, stop = max(x.start for x in interiors), min(x.stop for x in interiors)
            is_interior = (minimum(*pair) >= start) & (maximum(*pair) < stop)
            is_equal.value &= is_interior | (pair[0] == pair[1])
        tiles, (first, *others) = (buffers, tile, source), windows
        is_copied = Variable(make_value(False, bool))
        if sources := self._input_source_window:
            # Sources are numbered within one call, and another may have had other items.
            is_copied.value = sources.compare_tiles(
                *tiles, 0, is_equal.value & (tile[0] == source[0])
            )
        with when(~is_copied.value):
            # One position tells most tiles apart, so that the rest of them is not read.
            centres = [x._replace(offset=x.offset + x.length // 2, length=1) for x in first.ranges]
            is_near = first._replace(ranges=centres).compare_tiles(
                *tiles, _CENTRE_MARGIN * self.tolerance, is_equal.value
            )
            is_equal.value = first.compare_tiles(*tiles, self.tolerance, is_near)
        for window in (window for window in others if any(window.view.strides)):
            is_equal.value = window.compare_tiles(*tiles, self.tolerance, is_equal.value)
        return is_equal.value

    @property
    def _input_source_window(self) -> _Window | None:
        """None also if the input's tiles are not aligned alike in all of this layer's."""
        if not self.input_sources:
            return None
        ranges = list(map(_get_input_range, self.tile.axes, self.input_sources.tile_shape))
        is_aligned = all(x.step % x.factor == 0 for x in ranges)
        return _Window(self.input_sources.view, 1, ranges) if is_aligned else None

    def copy_tile(self, buffers: Sequence[Buffer], index: Value, source: Value) -> None:
        window, get_tile = self._output, functools.partial(unravel_index, shape=self.shape)
        for row, source_row, length in window.loop_over_rows(
            buffers, get_tile(index), get_tile(source)
        ):
            for offsets, mask, stride in window.loop_over_vectors(length):
                for offset in offsets:
                    _prefetch_ahead(row, offset)
                    row.store(offset, source_row.load(offset, mask, stride), mask, stride)

    def count_elements(self) -> tuple[int, int]:
        """Returns the elements that a tile reads, and those that it writes."""
        *reads, writes = (
            window.channel_count
            * math.prod(x.length for x in window.ranges)
            * any(window.view.strides)
            for window in (*self._list_read_windows(), self._output)
        )
        return sum(reads), writes
