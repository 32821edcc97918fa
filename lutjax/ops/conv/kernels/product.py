"""The one micro-kernel: a tile of a matrix product, accumulated in registers."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import Variable, loop, when
from lutjax.codegen.functions import maximum, minimum, multiply_add
from lutjax.codegen.values import INDEX, Index, Value, get_context, make_value

# Smaller tiles are unrolled along the sum, up to this many products.
_UNROLLED_PRODUCT_COUNT = 24

# Maps the index of a vector to a function of a row, its target and its sums, which stores them.
type Finisher = Callable[[int], Callable[[Value, Buffer, Value], None]]


class Runs(NamedTuple):
    """The terms of a sum, as runs in which both operands advance by constant steps.

    Attributes:
        start: the index of the first run.
        stop: the end of the runs.
        locate: returns the offsets of a run's first term in the left and the right operand.
        pass_size: the runs that every row sums before any goes on, so that their part of the
            right operand stays in the L1 cache. None for all of them.
        get_prefetch_offset: returns the offset, in the right operand, of the run at the same index
            of the next pass. None if that operand is in a cache already.
    """

    start: Index
    stop: Index
    locate: Callable[[Value], tuple[Index, Index]]
    pass_size: int | None = None
    get_prefetch_offset: Callable[[Value], Index] | None = None


@dataclasses.dataclass(frozen=True)
class Product:
    """Sums products of a left operand's rows with a right operand's vectors.

    Attributes:
        row_count: the rows of a tile.
        vector_offsets: the offset of each of a tile's vectors in the right operand.
        run_length: the terms in a run.
        left_step: the distance between consecutive terms in the left operand.
        right_step: likewise.
        is_elementwise: whether a row has adjacent vectors, and not one scalar to broadcast.
        prefetch_count: the vectors that each tile prefetches for each term.
        is_maximum: whether to take the maximum of the terms. A pooling has only one operand.
    """

    row_count: int
    vector_offsets: Sequence[int]
    run_length: int
    left_step: int
    right_step: int
    is_elementwise: bool = False
    prefetch_count: int = 1
    is_maximum: bool = False

    def compute(
        self,
        row_count: Index,
        locate_row: Callable[[Value], Buffer | None],
        right: Buffer | None,
        runs: Runs,
        locate_sums: Callable[[Value], Buffer],
        finisher: Finisher | None = None,
        accumulates: Value | bool = False,
    ) -> None:
        """Computes the sums of `row_count` rows, and stores their vectors one after the other.

        Args:
            finisher: replaces the store. It needs runs of one pass.
            accumulates: whether to add to the sums that are stored already.
        """
        lane_count = get_context().lane_count
        for start, stop in _loop_over_passes(runs):
            for first_row in loop(0, row_count, self.row_count):
                # The last row is repeated to fill a tile.
                is_whole = isinstance(row_count, int) and row_count % self.row_count == 0
                rows = [first_row + index for index in range(self.row_count)]
                rows = rows if is_whole else [minimum(row, row_count - 1) for row in rows]
                prefetched = self._list_prefetched_vectors(first_row, right, runs)
                sums = self._sum_runs(
                    list(map(locate_row, rows)), right, prefetched, runs, loop(start, stop)
                )
                targets = list(map(locate_sums, rows))
                if runs.pass_size or accumulates is not False:
                    with when((make_value(start, INDEX) != runs.start) | accumulates):
                        for target, variables in zip(targets, sums, strict=True):
                            for index, total in enumerate(variables):
                                total.value += target.load(index * lane_count)
                for index, column in enumerate(zip(*sums, strict=True)):
                    finish = finisher(index) if finisher else None
                    for row, target, total in zip(rows, targets, column, strict=True):
                        if finish:
                            finish(row, target, total.value)
                        else:
                            target.store(index * lane_count, total.value)

    def _list_prefetched_vectors(
        self, first_row: Value, right: Buffer | None, runs: Runs
    ) -> list[Buffer]:
        """Returns this tile's part of the cache lines that the next pass reads for one term."""
        if not (right and runs.get_prefetch_offset):
            return []
        offsets = self.vector_offsets[:: 16 // get_context().lane_count]
        stride, first = (
            offsets[-1] // max(len(offsets) - 1, 1),
            first_row // self.row_count * self.prefetch_count,
        )
        return [
            right.shift((first + index) % len(offsets) * stride)
            for index in range(self.prefetch_count)
        ]

    def _sum_runs(
        self,
        rows: Sequence[Buffer | None],
        right: Buffer | None,
        prefetched: Sequence[Buffer],
        runs: Runs,
        indices: Iterable[Value],
    ) -> list[list[Variable]]:
        initial = make_value(
            -math.inf if self.is_maximum else 0, np.float32, get_context().lane_count
        )
        sums = [[Variable(initial) for _ in self.vector_offsets] for _ in rows]
        for run in indices:
            left_start, right_start = runs.locate(run)
            prefetch_start = runs.get_prefetch_offset(run) if runs.get_prefetch_offset else 0
            for terms in self._loop_over_terms():
                values = [[total.value for total in row] for row in sums]
                for term in terms:
                    for vector in prefetched:
                        vector.prefetch(term * self.right_step + prefetch_start, 16, cache_level=2)
                    columns = right and right.shift(term * self.right_step + right_start)
                    left_offset = term * self.left_step + left_start
                    self._add_term(
                        values, [row and row.shift(left_offset) for row in rows], columns
                    )
                for variables, row_values in zip(sums, values, strict=True):
                    for total, value in zip(variables, row_values, strict=True):
                        total.value = value
        return sums

    def _loop_over_terms(self) -> Iterator[Sequence[Index]]:
        tile_size = self.row_count * len(self.vector_offsets)
        if self.run_length * tile_size <= 4 * _UNROLLED_PRODUCT_COUNT:
            yield range(self.run_length)
            return
        counts = range(1, max(_UNROLLED_PRODUCT_COUNT // tile_size, 1) + 1)
        unroll_count = max(count for count in counts if self.run_length % count == 0)
        for term in loop(0, self.run_length, unroll_count):
            yield [term + offset for offset in range(unroll_count)]

    def _add_term(
        self, sums: list[list[Value]], rows: Sequence[Buffer | None], right: Buffer | None
    ) -> None:
        lane_count = get_context().lane_count
        columns = [right.load(offset) for offset in self.vector_offsets] if right else []
        for row, totals in zip(rows, sums, strict=True):
            is_scalar = row and not self.is_elementwise
            scalars = [make_value(row[0], np.float32, lane_count)] if row and is_scalar else []
            for index, total in enumerate(totals):
                factors = [row.load(index * lane_count)] if row and not is_scalar else scalars
                if len(factors := factors + columns[index : index + 1]) == 2:
                    totals[index] = multiply_add(*factors, total)
                else:
                    totals[index] = (
                        maximum(factors[0], total) if self.is_maximum else factors[0] + total
                    )


def _loop_over_passes(runs: Runs) -> Iterator[tuple[Index, Index]]:
    if not runs.pass_size:
        yield runs.start, runs.stop
        return
    # A phase without taps has one pass, which stores zeros.
    for start in loop(runs.start, maximum(runs.stop, runs.start + 1), runs.pass_size):
        yield start, minimum(start + runs.pass_size, runs.stop)
