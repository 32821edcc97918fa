"""The kernel that pools convolutions over positions, and never stores their outputs."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lutjax.codegen import functions
from lutjax.codegen.buffers import Buffer, allocate_buffer
from lutjax.codegen.control import Variable, loop, loop_over_vectors, when
from lutjax.codegen.kernel import Kernel, Stage
from lutjax.codegen.values import INDEX, Value, get_context, make_value, select
from lutjax.ops.common.emission import emit_expression, load_broadcast, select_row
from lutjax.ops.common.expressions import Expression
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.lookup.kernels import reads
from lutjax.ops.lookup.kernels.convolution import Operands
from lutjax.ops.lookup.kernels.tail import emit_tail
from lutjax.ops.lookup.pooling import Reduction
from lutjax.ops.lookup.table import get_table_dtype
from lutjax.ops.lookup.tail import DenseTail

# A row of accumulators is padded to this many, which is a whole vector on every target.
_ROW_ALIGNMENT = 16


class Branch(NamedTuple):
    """A `PoolingBranch` without its sizes. `padding_high` gives its length from the input's."""

    window: reads.Window
    padding_high: int
    operand_indices: tuple[int, ...]
    is_mean: bool
    epilogue: Expression


class Results[T](NamedTuple):
    """The op's results, and the workspace of global pooling: `[batch, segments, columns]`."""

    outputs: Sequence[T]
    partial_results: T | None


@dataclasses.dataclass(frozen=True)
class PoolKernel(Kernel):
    """Computes the branches of a `LookupPoolOp` that have one pooling window.

    Global pooling splits each sequence into segments, which threads can share, and combines them
    in a second stage. The split depends on shapes alone, so results are reproducible.
    """

    table_format: reads.TableFormat
    branches: tuple[Branch, ...]
    pooling_window: SpatialAxis | None
    reduction: Reduction
    activation: Expression | None
    tail: DenseTail | None
    tail_cost: int

    @property
    def filter_counts(self) -> list[int]:
        return [self.table_format.layout.filters[b.window.kernel_index] for b in self.branches]

    @property
    def columns(self) -> list[int]:
        """The first accumulator of each branch, and then their total count."""
        widths = (count + -count % _ROW_ALIGNMENT for count in self.filter_counts)
        return list(itertools.accumulate(widths, initial=0))

    def list_stages(self, operands: Operands[Buffer], results: Results[Buffer]) -> list[Stage]:
        entries, ids = reads.view_entries(operands.entries), operands.ids
        partials, window = results.partial_results, self.pooling_window
        lengths = [_count_positions(branch, ids) for branch in self.branches]
        length = make_value(1, INDEX)
        for branch_length in lengths:
            length = functions.maximum(length, branch_length)
        batch_size, range_count = (
            make_value(n, INDEX) for n in (partials or results.outputs[0]).shape[:2]
        )
        range_size = window.tap_count if window else functions.divide_up(length, range_count)

        def run_ranges(ranges: Iterable[Value]) -> None:
            pooler = _RangePooler(self, operands, lengths, length)
            for index in ranges:
                item, range_index = divmod(index, range_count)
                start = range_index * (window.stride if window else range_size)
                start -= window.padding_low if window else 0
                stop = functions.minimum(start + range_size, length)
                totals = pooler.pool_range(item, functions.maximum(start, 0), stop)
                if partials:
                    for [(offset, _)] in loop_over_vectors(totals.width, 1):
                        partials.at(item, range_index).store(offset, totals.load(offset))
                else:
                    self._finish_item(totals, item, range_index, lengths, operands, results)

        def combine_segments(items: Iterable[Value]) -> None:
            assert partials
            for item in items:
                totals = partials.at(item, 0)
                for segment in loop(1, range_count):
                    for [(offset, _)] in loop_over_vectors(totals.width, 1):
                        self.accumulate(totals, offset, partials.at(item, segment).load(offset))
                self._finish_item(totals, item, 0, lengths, operands, results)

        position_cost = sum(
            (math.prod(window.get_read_shape(self.table_format.decoder, ids.width)) + 1)
            * self.table_format.estimate_read_cost(entries, window.kernel_index)
            for window, *_ in self.branches
        )
        stages = [Stage(batch_size * range_count, range_size * position_cost, run_ranges)]
        if partials:
            item_cost = range_count * (partials.width // _ROW_ALIGNMENT) + self.tail_cost
            stages.append(Stage(batch_size, item_cost, combine_segments))
        return stages

    def accumulate(self, totals: Buffer, offset: Value, value: Value) -> None:
        total = totals.load(offset)
        if self.reduction != "max":
            total += value
        elif self.table_format.restores_nan:
            total = functions.maximum(total, value)
        else:  # each `select` is one instruction, and the first turns NaN into +inf
            value = select(value < math.inf, value, math.inf)
            total = select(total > value, total, value)
        totals.store(offset, total)

    def _finish_item(
        self,
        totals: Buffer,
        item: Value,
        window_index: Value | int,
        lengths: Sequence[Value],
        operands: Operands[Buffer],
        results: Results[Buffer],
    ) -> None:
        """Applies the epilogues and the tail to the pooled `totals`, and stores the results."""
        targets = [output.at(item, window_index) for output in results.outputs]
        if self.tail:
            features, [result] = allocate_buffer(np.float32, sum(self.filter_counts)), targets
            targets = list(map(features.shift, itertools.accumulate(self.filter_counts, initial=0)))
        for index, branch in enumerate(self.branches):
            rows = [
                select_row(operands.epilogue_operands[i], item, 0) for i in branch.operand_indices
            ]
            for [(offset, count)] in loop_over_vectors(self.filter_counts[index], 1):
                value = totals.load(self.columns[index] + offset)
                if not self.table_format.restores_nan:
                    value = select(value < math.inf, value, math.nan)
                value = value / lengths[index].astype(value.dtype) if branch.is_mean else value
                arguments = (load_broadcast(row, offset, count) for row in rows)
                value = emit_expression(branch.epilogue, value, *arguments)
                targets[index].store(offset, value.astype(targets[index].dtype), count)
        if self.tail:
            emit_tail(self.tail, features, operands.tail_weights, result)


def _count_positions(branch: Branch, ids: Buffer) -> Value:
    [axis] = branch.window.axes
    padded_length = make_value(ids.shape[1], INDEX) + (axis.padding_low + branch.padding_high)
    return (padded_length - axis.span) // axis.stride + 1


class _RangePooler:
    """Pools ranges of positions. Consecutive ranges share a tile of located reads."""

    def __init__(
        self,
        kernel: PoolKernel,
        operands: Operands[Buffer],
        lengths: Sequence[Value],
        length: Value,
    ) -> None:
        self._kernel, self._operands, self._lengths, self._length = (
            kernel,
            operands,
            lengths,
            length,
        )
        table_format, windows = kernel.table_format, [branch.window for branch in kernel.branches]
        entries, ids = reads.view_entries(operands.entries), operands.ids
        read_shapes = (window.get_read_shape(table_format.decoder, ids.width) for window in windows)
        self._tile_size = reads.choose_tile_size(sum(map(math.prod, read_shapes)))
        self._readers = [
            reads.TileReader(table_format, window, entries, ids, operands.scales, self._tile_size)
            for window in windows
        ]
        self._tile_item, self._tile_start = (Variable(make_value(-1, INDEX)) for _ in range(2))
        self._totals = allocate_buffer(get_table_dtype(entries.dtype), kernel.columns[-1])

    def pool_range(self, item: Value, start: Value, stop: Value) -> Buffer:
        """Returns the accumulators of all branches, which the next call overwrites."""
        totals, identity = self._totals, -math.inf if self._kernel.reduction == "max" else 0
        for [(offset, _)] in loop_over_vectors(totals.width, 1):
            totals.store(offset, make_value(identity, totals.dtype, get_context().lane_count))
        for position in loop(start, stop):
            is_outside = (position - self._tile_start.value).view(np.uint64) >= self._tile_size
            with when(is_outside | (item != self._tile_item.value)):
                self._tile_item.value, self._tile_start.value = item, position
                count = functions.minimum(self._length - position, self._tile_size)
                for reader in self._readers:
                    reader.locate(item, [], position, count)
            for index, length in enumerate(self._lengths):
                with when(position < length):
                    self._add_position(index, item, position)
        return totals

    def _add_position(self, branch_index: int, item: Value, position: Value) -> None:
        kernel, arrays = self._kernel, self._operands.epilogue_operands
        indices = kernel.branches[branch_index].operand_indices
        rows = [select_row(arrays[index], item, position) for index in indices]
        sums = self._readers[branch_index].sum_position(position - self._tile_start.value)
        for offset, count, value in sums:
            if kernel.activation:
                arguments = (load_broadcast(row, offset, count) for row in rows)
                value = emit_expression(kernel.activation, value, *arguments)
            offset += kernel.columns[branch_index]
            kernel.accumulate(self._totals, offset, value.astype(self._totals.dtype))
