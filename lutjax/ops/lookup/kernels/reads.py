"""Finds the table entries that an output reads, and sums them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from lutjax.codegen import functions
from lutjax.codegen.buffers import Buffer, allocate_buffer, make_constant_buffer
from lutjax.codegen.control import Variable, loop, loop_over_vectors, when
from lutjax.codegen.values import (
    INDEX,
    Value,
    get_context,
    is_index_inside,
    make_lane_indices,
    make_lane_mask,
    make_value,
    select,
    unravel_index,
)
from lutjax.ops.common.emission import emit_expression
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.lookup.ids import IdDecoder
from lutjax.ops.lookup.table import Layout, get_table_dtype

# The reads of one output, in all branches. Their offsets for a tile must fit on the stack.
MAX_READ_COUNT = 512
_MAX_TILE_SIZE, _MAX_TILE_READS = 128, 4096
_MAX_UNROLLED_LOADS = 96
_BAG_TILE_SIZE = 256
# How far a prefetch runs ahead: in the outputs of a convolution, and in the rows of a bag.
_PREFETCH_POSITIONS = 4
_PREFETCH_BYTES, _MAX_PREFETCH_READS = 8192, 32

# The offset of a vector in a row of results, its active lane count, and its value.
type Sums = Iterator[tuple[Value, int, Value]]


class Read(NamedTuple):
    """A row of entries to add, its factor, and another row to prefetch meanwhile."""

    entries: Buffer
    scale: Value | None
    upcoming: Buffer | None


@dataclasses.dataclass(frozen=True)
class TableFormat:
    """What a kernel knows of a table, and of the ids that index it.

    Attributes:
        is_cached: whether the rows that are commonly read fit in a core's cache.
        restores_nan: whether an infinite sum becomes NaN, which the table stores as +inf.
    """

    layout: Layout
    decoder: IdDecoder
    is_cached: bool
    restores_nan: bool

    def estimate_read_cost(self, entries: Buffer, kernel_index: int) -> int:
        """Returns the nanoseconds for one read of a kernel's filters."""
        byte_count = self.layout.filters[kernel_index] * entries.dtype.itemsize
        return 1 + byte_count // (200 if self.is_cached else 40)


def sum_reads(
    table_format: TableFormat,
    entries: Buffer,
    filter_count: int,
    loop_over_reads: Callable[[Sequence[Variable]], Iterable[Read]],
) -> Sums:
    """Yields the sums of the reads of one output, one vector at a time.

    `loop_over_reads` takes the accumulators of one pass, one for each vector that a read loads.
    """
    context, dtype = get_context(), get_table_dtype(entries.dtype)
    block_size = context.register_count // 2 * 4 // dtype.itemsize
    for vectors in loop_over_vectors(filter_count, block_size):
        # x + -0.0 is x for every x, so LLVM drops the first addition.
        totals = [Variable(make_value(-0.0, dtype, context.lane_count)) for _ in vectors]
        for row, scale, upcoming in loop_over_reads(totals):
            if upcoming:
                upcoming.prefetch(vectors[0][0], sum(count for _, count in vectors))
            for total, (offset, count) in zip(totals, vectors, strict=True):
                term = row.load(offset, count)
                if scale is None:
                    total.value += term
                else:
                    total.value = functions.multiply_add(term, scale.astype(dtype), total.value)
        for total, (offset, count) in zip(totals, vectors, strict=True):
            value = total.value
            # A product with 0 turns the table's +inf into NaN.
            value = functions.multiply_add(value, 0, value) if table_format.restores_nan else value
            yield offset, count, value


def view_entries(entries: Buffer) -> Buffer:
    """Inverts `encode_entries`."""
    return entries.view(jnp.bfloat16) if entries.dtype == np.uint16 else entries


def _get_row(decoder: IdDecoder, index: Value, channel: Value, zero_row: Value) -> Value:
    """Returns the row of a decoded id. No id can give a row outside the table."""
    row = index + (channel % decoder.channel_count * decoder.rows_per_channel).astype(np.int32)
    is_valid = (index >= 0) & is_index_inside(row, zero_row.astype(np.int32))
    return select(is_valid, row, zero_row.astype(np.int32)).astype(INDEX)


class BagReader:
    """Reads the entries of a layer without spatial axes, whose ids are `[bags, size, 1]`.

    It decodes a tile of the flattened ids at a time, which may span several bags or part of one.
    """

    def __init__(
        self, table_format: TableFormat, entries: Buffer, ids: Buffer, scales: Buffer | None
    ) -> None:
        self._format, self._entries, self._ids, self._scales = table_format, entries, ids, scales
        row_bytes = entries.width * entries.dtype.itemsize
        lookahead = min(max(_PREFETCH_BYTES // row_bytes, 4), _MAX_PREFETCH_READS)
        self._lookahead = 0 if table_format.is_cached else lookahead
        self._addresses = allocate_buffer(INDEX, _BAG_TILE_SIZE + 2 * _MAX_PREFETCH_READS)
        self._tile_start = Variable(make_value(-_BAG_TILE_SIZE, INDEX))

    def sum_bag(self, bag: Value, kernel_index: int) -> Sums:
        layout, size = self._format.layout, make_value(self._ids.shape[1], INDEX)
        column = int(layout.get_tap_columns(kernel_index)[0])

        def get_entries(element: Value) -> Buffer:
            address = self._addresses[element - self._tile_start.value]
            return self._entries.with_address(address).shift(column)

        def loop_over_reads(totals: Sequence[Variable]) -> Iterator[Read]:
            # A float32 sum of many rows would lose precision, so tiles are summed in float64.
            is_long, lane_count = size > _BAG_TILE_SIZE, get_context().lane_count
            wide_totals = [allocate_buffer(np.float64, lane_count) for _ in totals]
            with when(is_long):
                for wide_total in wide_totals:
                    wide_total.store(0, make_value(0, np.float64, lane_count))
            for start in loop(bag * size, (bag + 1) * size, _BAG_TILE_SIZE):
                stop = functions.minimum(start + _BAG_TILE_SIZE, (bag + 1) * size)
                tile_start = self._tile_start.value
                with when((start < tile_start) | (stop > tile_start + _BAG_TILE_SIZE)):
                    self._locate(start)
                for element in loop(start, stop):
                    scale = self._scales[element] if self._scales else None
                    upcoming = get_entries(element + self._lookahead) if self._lookahead else None
                    yield Read(get_entries(element), scale, upcoming)
                with when(is_long):
                    for total, wide_total in zip(totals, wide_totals, strict=True):
                        dtype = total.value.dtype
                        wide_total.store(
                            0, wide := wide_total.load(0) + total.value.astype(np.float64)
                        )
                        total.value = select(stop == (bag + 1) * size, wide.astype(dtype), 0)

        return sum_reads(self._format, self._entries, layout.filters[kernel_index], loop_over_reads)

    def _locate(self, start: Value) -> None:
        entries, decoder, (bag_count, size, _) = (
            self._entries,
            self._format.decoder,
            self._ids.shape,
        )
        constants, row_bytes = (
            self._format.layout.constant_rows,
            entries.width * entries.dtype.itemsize,
        )
        stored_count, lanes = make_value(entries.shape[0], INDEX), make_lane_indices()
        self._tile_start.value = start
        remaining = functions.minimum(bag_count * size - start, _BAG_TILE_SIZE + self._lookahead)
        for offset in loop(0, remaining + self._lookahead, get_context().lane_count):
            ids = self._ids.load(start + offset, make_lane_mask(remaining - offset))
            channel = ((start + offset) % decoder.channel_count).astype(np.int32) + lanes
            index = emit_expression(decoder.expression, ids)
            row = _get_row(decoder, index, channel, stored_count + len(constants) - 1)
            address = entries.address + row * row_bytes
            if constants:
                rows = np.array(constants, entries.dtype)[:, None].repeat(entries.width, 1)
                constant = make_constant_buffer(rows).address + (row - stored_count) * row_bytes
                address = select(row < stored_count, address, constant)
            self._addresses.store(offset, address)
        for index in loop(0, self._lookahead):  # no earlier row prefetches these
            entries.with_address(self._addresses[index]).prefetch(0, entries.width)


@dataclasses.dataclass(frozen=True)
class Window:
    """A convolution without its sizes, which a kernel reads from its buffers."""

    kernel_index: int
    axes: tuple[SpatialAxis, ...]

    @classmethod
    def from_axes(cls, kernel_index: int, axes: Sequence[SpatialAxis]) -> "Window":
        return cls(
            kernel_index, tuple(dataclasses.replace(a, input_size=0, output_size=0) for a in axes)
        )

    def get_read_shape(self, decoder: IdDecoder, channel_count: int) -> list[int]:
        """Returns the number of reads along each spatial axis, and along the channels."""
        return [*(axis.subkernel_size for axis in decoder.transform_axes(self.axes)), channel_count]


def choose_tile_size(read_count: int) -> int:
    """Returns the number of consecutive outputs whose reads are located together."""
    return max(min(_MAX_TILE_READS // read_count // 16 * 16, _MAX_TILE_SIZE), 16)


class TileReader:
    """Reads the entries of a convolution, for a tile of outputs along its last spatial axis.

    `locate` computes the offset of every read of the tile, with one lane for each output. Padding,
    strides, masks and the decoding of ids then cost the loops over filters nothing.
    """

    def __init__(
        self,
        table_format: TableFormat,
        window: Window,
        entries: Buffer,
        ids: Buffer,
        scales: Buffer | None,
        tile_size: int,
    ) -> None:
        self._format, self._window = table_format, window
        self._entries, self._ids, self._id_scales = entries, ids, scales
        self._read_shape = window.get_read_shape(table_format.decoder, ids.width)
        self._filter_count = table_format.layout.filters[window.kernel_index]
        self.read_count = math.prod(self._read_shape)
        self._lookahead = 0 if table_format.is_cached else _PREFETCH_POSITIONS
        # Whole vectors are stored, also for the outputs whose entries are only prefetched.
        capacity = tile_size + get_context().lane_count * bool(self._lookahead)
        self._offsets = allocate_buffer(INDEX, self.read_count, capacity)
        self._scales = scales and allocate_buffer(scales.dtype, self.read_count, capacity)

    def locate(
        self, item: Value, outer_position: Sequence[Value], start: Value, count: Value
    ) -> None:
        """Locates the reads of `count` outputs from `start`. `count` is at most the tile's size."""
        layout, decoder = self._format.layout, self._format.decoder
        tap_columns = layout.get_tap_columns(self._window.kernel_index).astype(INDEX)
        columns, axes = make_constant_buffer(tap_columns), decoder.transform_axes(self._window.axes)
        zero_row = make_value(self._entries.shape[0], INDEX) - 1
        for read in loop(0, self.read_count):
            *terms, channel = unravel_index(read, self._read_shape)
            for lane in loop(0, count + self._lookahead, get_context().lane_count):
                position = [*outer_position, start + lane]
                located = list(map(locate_term, self._window.axes, axes, position, terms))
                last = locate_term(self._window.axes[-1], axes[-1], start + lane, terms[-1], True)
                inputs, taps, flags = zip(*located[:-1], last, strict=True)
                is_valid = functools.reduce(Value.__and__, flags)
                index, scale = self._decode_ids(item, inputs, located[-1][0], channel)
                row = _get_row(decoder, select(is_valid, index, -1), channel, zero_row)
                tap = make_value(0, np.int32)
                for axis, axis_tap in zip(axes, taps, strict=True):
                    tap = tap * axis.tap_count + axis_tap
                self._offsets.at(read).store(lane, row * self._entries.width + columns[tap])
                if self._scales and scale is not None:
                    self._scales.at(read).store(lane, select(is_valid, scale, 1))
            for index in loop(0, self._lookahead):  # no earlier output prefetches these
                self._entries.prefetch(self._offsets.at(read)[index], self._filter_count)

    def sum_position(self, index: Value) -> Sums:
        """Yields the sums of output `index` of the tile."""

        def loop_over_reads(totals: Sequence[Variable]) -> Iterator[Read]:
            is_unrolled = self.read_count * len(totals) <= _MAX_UNROLLED_LOADS
            for read in range(self.read_count) if is_unrolled else loop(0, self.read_count):
                offsets = self._offsets.at(read)
                upcoming = self._entries.shift(offsets[index + self._lookahead])
                scale = self._scales.at(read)[index] if self._scales else None
                row = self._entries.shift(offsets[index])
                yield Read(row, scale, upcoming if self._lookahead else None)

        return sum_reads(self._format, self._entries, self._filter_count, loop_over_reads)

    def _decode_ids(
        self, item: Value, inputs: Sequence[Value], first_input: Value, channel: Value
    ) -> tuple[Value, Value | None]:
        """Returns the indices at the input positions, or -1 outside the input, and their scales."""
        decoder, axes = self._format.decoder, self._window.axes

        def load_shifted(array: Buffer, shifts: Sequence[int]) -> tuple[Value, Value]:
            position = [
                x + shift * a.dilation for x, shift, a in zip(inputs, shifts, axes, strict=True)
            ]
            start = first_input + shifts[-1] * axes[-1].dilation
            return _load_positions(array.at(item), position, start, channel, axes[-1])

        def decode_shifted(shifts: Sequence[int]) -> Value:
            ids, is_inside = load_shifted(self._ids, shifts)
            return select(is_inside, emit_expression(decoder.expression, ids), -1)

        if encoding := decoder.ngram_encoding:
            code = make_value(0, np.int32)
            # The first axis varies fastest, as in `NGramEncoding.encode_ids`.
            for shifts in itertools.product(*map(range, encoding.shape[-2::-1])):
                code = code * (encoding.id_count + 1) + decode_shifted(shifts[::-1]) + 1
            return code, None
        origin = [0] * len(axes)
        if not self._id_scales:
            return decode_shifted(origin), None
        scales, is_inside = load_shifted(self._id_scales, origin)
        return decode_shifted(origin), select(is_inside, scales, 1)


def locate_term(
    axis: SpatialAxis, read_axis: SpatialAxis, output: Value, term: Value, is_vector: bool = False
) -> tuple[Value, Value, Value]:
    """Returns the input index and the tap of one term of an output, and whether that term exists.

    Args:
        axis: the axis over the ids.
        read_axis: the axis over n-grams, or else `axis`.
        output: the output's index.
        term: the index of a tap within the output's sub-kernel.
        is_vector: whether to locate a vector of consecutive outputs.
    """
    output, term = output.astype(np.int32), term.astype(np.int32)
    origin, first_offset = divmod(-axis.padding_low, axis.input_dilation)
    offset = (output + make_lane_indices() if is_vector else output) * axis.stride + first_offset
    if axis.input_dilation == 1:
        return origin + offset + term * read_axis.dilation, term, make_value(True, bool)
    phase, has_phase = axis.compute_phases(offset)
    tap = phase + term * axis.period
    index = origin + (offset + tap * axis.dilation) // axis.input_dilation
    return index, functions.minimum(tap, axis.tap_count - 1), has_phase & (tap < axis.tap_count)


def _load_positions(
    array: Buffer, position: Sequence[Value], start: Value, channel: Value, axis: SpatialAxis
) -> tuple[Value, Value]:
    """Loads one channel of `[*spatial, channels]`, and returns whether each lane is inside it.

    The last of `position` is a vector for consecutive outputs along `axis`, whose first is `start`.
    """
    sizes = [make_value(size, INDEX).astype(np.int32) for size in array.shape[:-1]]
    is_inside = functools.reduce(Value.__and__, map(is_index_inside, position, sizes))
    *outer, inner = (
        functions.clamp(0, x, size - 1) for x, size in zip(position, sizes, strict=True)
    )
    line = array.at(*outer).shift(channel)
    is_contiguous = axis.input_dilation == axis.stride == array.width == 1
    if is_contiguous and get_context().has_masked_loads:
        return line.load(start, is_inside), is_inside
    return line[inner.astype(INDEX) * array.width], is_inside
