"""Sums and pools table entries. A thread has one vector of filters, so a warp reads a row."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lutjax.codegen import functions
from lutjax.codegen.buffers import Buffer, make_constant_buffer
from lutjax.codegen.control import Variable, loop_unrolled
from lutjax.codegen.cuda.grid import Grid, GridKernel, choose_lane_count, get_static_shape
from lutjax.codegen.values import (
    Value,
    get_context,
    is_index_inside,
    make_value,
    select,
    unravel_index,
)
from lutjax.ops.common.emission import emit_expression, load_broadcast, select_row
from lutjax.ops.common.expressions import Expression
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.lookup.convolution import LookupConvSpec
from lutjax.ops.lookup.kernels.reads import locate_term, view_entries
from lutjax.ops.lookup.pooling import Reduction
from lutjax.ops.lookup.table import Layout, get_table_dtype

# The loads that a thread has in flight, to hide their latency.
_UNROLLED_READS = 16


class Operands[T](NamedTuple):
    """`rows` and `scales` are `[batch, *spatial, channels]`, after the op's decoder."""

    entries: T
    rows: T
    scales: T | None
    epilogue_operands: Sequence[T]


@dataclasses.dataclass(frozen=True)
class TableReader:
    """Reads one of a table's kernels. If `restores_nan`, an infinite sum becomes NaN."""

    layout: Layout
    spec: LookupConvSpec
    restores_nan: bool

    @property
    def filter_count(self) -> int:
        return self.layout.filters[self.spec.kernel_index]

    def choose_lane_count(self, entries: Buffer) -> int:
        columns = self.layout.get_tap_columns(self.spec.kernel_index).tolist()
        return choose_lane_count(entries.dtype, entries.width, self.filter_count, *columns)

    def get_read_shape(self, rows: Buffer) -> list[int]:
        return [*(axis.subkernel_size for axis in self.spec.axes), rows.width]

    def sum_reads(
        self, operands: Operands[Buffer], item: Value, position: Sequence[Value], column: Value
    ) -> Value:
        """Returns the convolution at any `position`, for the vector of filters at `column`."""
        entries, axes = view_entries(operands.entries).shift(column), self.spec.axes
        dtype, shape = get_table_dtype(entries.dtype), self.get_read_shape(operands.rows)
        tap_columns = self.layout.get_tap_columns(self.spec.kernel_index).astype(np.int32)
        columns = make_constant_buffer(tap_columns)
        total = Variable(make_value(-0.0, dtype, get_context().lane_count))
        for read in loop_unrolled(math.prod(shape), _UNROLLED_READS, np.int32):
            *terms, channel = unravel_index(read, shape)
            is_valid, source, tap = make_value(True, bool), [item], make_value(0, np.int32)
            for axis, output, term in zip(axes, position, terms, strict=True):
                index, axis_tap, has_term = locate_term(axis, axis, output, term)
                is_inside = is_index_inside(index, axis.input_size)
                is_valid, tap = is_valid & is_inside & has_term, tap * axis.tap_count + axis_tap
                source.append(select(is_inside, index, 0))
            row = select(is_valid, operands.rows.at(*source)[channel], -1)
            term = self._load_row(entries.shift(columns[tap]), operands.entries, row).astype(dtype)
            if operands.scales:
                scale = select(is_valid, operands.scales.at(*source)[channel], 1).astype(dtype)
                total.value = functions.multiply_add(term, scale, total.value)
            else:
                total.value += term
        value = total.value
        return functions.multiply_add(value, 0, value) if self.restores_nan else value

    def _load_row(self, columns: Buffer, entries: Buffer, row: Value) -> Value:
        """Loads a vector from a row. Any row outside the table is its last, which holds zeros."""
        (row_count, width), constants = get_static_shape(entries), self.layout.constant_rows
        is_stored = is_index_inside(row, row_count)
        value = columns.load(select(is_stored, row, row_count - 1).astype(np.int64) * width)
        if constants:
            value = select(is_stored, value, constants[-1])
        for index, constant in enumerate(constants[:-1], row_count):
            value = select(row == index, constant, value)
        return value


def _apply_expression(
    expression: Expression, value: Value, arrays: Sequence[Buffer], indices: Sequence[Value]
) -> Value:
    """The last of `indices` is the column."""
    rows = (select_row(array, *indices[:-1]) for array in arrays)
    return emit_expression(expression, value, *(load_broadcast(x, indices[-1], None) for x in rows))


@dataclasses.dataclass(frozen=True)
class LookupConvKernel(GridKernel):
    """Stores `epilogue(convolution, *epilogue_operands)`, as `[batch, *outputs, filters]`."""

    reader: TableReader
    epilogue: Expression

    def build_grid(self, operands: Operands[Buffer], results: Buffer) -> Grid:
        lane_count = self.reader.choose_lane_count(operands.entries)
        shape = *get_static_shape(results)[:-1], results.width // lane_count

        def run_thread(thread: Value) -> None:
            item, *position, vector = unravel_index(thread, shape)
            value = self.reader.sum_reads(operands, item, position, column := vector * lane_count)
            indices = item, *position, column
            value = _apply_expression(self.epilogue, value, operands.epilogue_operands, indices)
            results.at(item, *position).store(column, value.astype(results.dtype))

        return Grid.from_threads(math.prod(shape), lane_count, run_thread)


@dataclasses.dataclass(frozen=True)
class LookupPoolKernel(GridKernel):
    """Stores the reduction of a 1-D convolution's activation in each `window` of positions."""

    reader: TableReader
    activation: Expression
    reduction: Reduction
    window: SpatialAxis

    def build_grid(self, operands: Operands[Buffer], results: Buffer) -> Grid:
        lane_count, window = self.reader.choose_lane_count(operands.entries), self.window
        shape = *get_static_shape(results)[:-1], results.width // lane_count
        block_size = max(_UNROLLED_READS // math.prod(self.reader.get_read_shape(operands.rows)), 1)
        is_maximum, length = self.reduction == "max", self.reader.spec.axes[0].output_size
        identity = -math.inf if is_maximum else 0.0
        combine = functions.maximum if is_maximum else Value.__add__

        def run_thread(thread: Value) -> None:
            item, window_index, vector = unravel_index(thread, shape)
            column, start = vector * lane_count, window_index * window.stride - window.padding_low
            total = Variable(make_value(identity, results.dtype, lane_count))
            for offset in loop_unrolled(window.tap_count, block_size, np.int32):
                is_inside = is_index_inside(position := start + offset, length)
                value = self.reader.sum_reads(operands, item, [position], column)
                indices = item, select(is_inside, position, 0), column
                arrays = operands.epilogue_operands
                value = _apply_expression(self.activation, value, arrays, indices)
                value = select(is_inside, value.astype(results.dtype), identity)
                total.value = combine(total.value, value)
            results.at(item, window_index).store(column, total.value)

        return Grid.from_threads(math.prod(shape), lane_count, run_thread)
