"""The stages that select outputs by their estimates, and compute them exactly."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import Variable, loop, loop_over_vectors, when
from lutjax.codegen.functions import maximum, minimum, multiply_add, reduce_lanes
from lutjax.codegen.kernel import Stage
from lutjax.codegen.values import Value, get_context, make_lane_mask, make_value, select
from lutjax.ops.common.emission import emit_expression, select_row
from lutjax.ops.head.kernels.lists import (
    ScratchList,
    find_max,
    make_indices,
    replace_nan,
)
from lutjax.ops.head.kernels.products import ROWS_PER_PRODUCT, multiply_rows
from lutjax.ops.head.kernels.screening import (
    CLUSTERS_PER_ITEM,
    Workspace,
    make_block_stage,
    make_row_stage,
)
from lutjax.ops.head.ranking import Ranking

# A row's outputs are dealt among this many items, in runs, since the likely ones are adjacent.
_PART_COUNT, _RUN_LENGTH = 4, 64
_OUTPUTS_PER_ITEM = 4096


class Rescoring:
    """Emits the stages that write `logits`, given a workspace with estimates.

    Args:
        head: a `ClusteredHead` of buffers.
        hidden, operands, exact_masks: the op's operands.
        rankings: the orders in which the largest outputs must be exact.
        workspace: after `Screening`.
        logits: the result.
        rounds: for each output, the round that computes it exactly, or 0 for none.
    """

    def __init__(
        self,
        head: Any,
        hidden: Buffer,
        operands: list[Buffer],
        exact_masks: list[Buffer],
        rankings: tuple[Ranking, ...],
        workspace: Workspace[Buffer],
        logits: Buffer,
        rounds: Buffer,
    ) -> None:
        self._head, self._hidden, self._operands = head, hidden, operands
        self._exact_masks, self._rankings, self._space = exact_masks, rankings, workspace
        self._logits, self._rounds = logits, rounds
        self._cluster_count, self._cluster_size = workspace.maxima.width, head.members.width

    def list_stages(self) -> list[Stage]:
        row_count, output_count = self._hidden.shape[0], self._logits.width
        block_count = math.ceil(output_count / _OUTPUTS_PER_ITEM)
        has_slack, row_cost = self._head.slack is not None, 2 * self._cluster_count

        def select_and_copy(items: Iterable[Value]) -> None:
            for item in items:
                row, part = divmod(item, 1 + block_count)
                with when(part == 0):
                    self._select_required(row)
                    (self._select_candidates if has_slack else self._select_by_threshold)(row)
                with when(part > 0):
                    self._copy_estimates(row, (part - 1) * _OUTPUTS_PER_ITEM)

        stages = [
            Stage(row_count * (1 + block_count), _OUTPUTS_PER_ITEM // 2, select_and_copy),
            self._make_product_stage(1, 8 * self._hidden.width),
        ]
        if not has_slack:
            return stages
        sizes = row_count, self._cluster_count, CLUSTERS_PER_ITEM
        is_plain = all(ranking.expression is None for ranking in self._rankings)
        return [
            make_block_stage(*sizes, 1 if is_plain else self._cluster_size, self._bound_clusters),
            *stages,
            make_row_stage(row_count, row_cost, self._select_within_slack),
            self._make_product_stage(2, 4 * self._hidden.width),
        ]

    def _copy_estimates(self, row: Value, start: Value) -> None:
        logits, estimates = self._logits.at(row), self._space.estimates.at(row)
        stop = minimum(start + _OUTPUTS_PER_ITEM, logits.width)
        for offset in loop(start, stop, get_context().lane_count):
            logits.prefetch(offset + 1024, 16)
            # The gathers are too scattered for the processor to prefetch the next row.
            self._space.estimates.at(row + 1).prefetch(offset, 16, cache_level=2)
            mask = make_lane_mask(stop - offset)
            logits.store(offset, estimates[self._head.places.load(offset, mask)], mask)

    def _select_required(self, row: Value) -> None:
        """Selects the outliers and the masks' outputs, or all if the row is not finite."""
        projection, rounds = self._space.projection.at(row), self._rounds.at(row)
        squares = Variable(make_value(0, np.float32, get_context().lane_count))
        for [(offset, count)] in loop_over_vectors(projection.width, 1):
            vector = projection.load(offset, count)
            squares.value = multiply_add(vector, vector, squares.value)
        is_dense = ~(reduce_lanes(operator.add, squares.value) < math.inf)
        for [(offset, count)] in loop_over_vectors(rounds.width, 1):
            masks = (select_row(mask, row).load(offset, count) for mask in self._exact_masks)
            is_exact = functools.reduce(operator.or_, masks, is_dense)
            rounds.store(offset, is_exact.astype(np.uint8), count)
        for index in loop(0, self._head.outliers.width):
            rounds[self._head.outliers[index]] = make_value(1, np.uint8)

    def _select_by_threshold(self, row: Value) -> None:
        [ranking], members = self._rankings, self._head.members
        for cluster in loop(0, self._cluster_count):
            score, first = self._space.scores.at(row)[cluster], members.at(cluster)[0]
            with when(self._transform(ranking, row, score, first) >= self._head.threshold[0]):
                for index in loop(0, self._cluster_size):
                    self._rounds.at(row)[members.at(cluster)[index]] = make_value(1, np.uint8)

    def _bound_clusters(self, row: Value, start: Value, stop: Value) -> None:
        space = self._space
        for index, ranking in enumerate(self._rankings):
            bounds = space.bounds.at(row, index)
            if ranking.expression is None:
                for offset in loop(start, stop, get_context().lane_count):
                    mask = make_lane_mask(stop - offset)
                    maxima, errors = (
                        x.at(row).load(offset, mask) for x in (space.maxima, space.scores)
                    )
                    bounds.store(offset, maxima + errors * self._head.slack[0], mask)
                continue
            for cluster in loop(start, stop):
                largest = Variable(make_value(-math.inf, np.float32))
                for keys, _, count in self._loop_over_members(ranking, row, cluster):
                    largest.value = maximum(largest.value, find_max(keys, count))
                bounds[cluster] = largest.value

    def _select_candidates(self, row: Value) -> None:
        """Selects the outputs with the largest upper bounds."""
        rank, slot_count = self._head.candidate_count[0], self._cluster_count * self._cluster_size
        for index, ranking in enumerate(self._rankings):
            # At least `rank` outputs reach the bound of the cluster with that rank.
            bounds = ScratchList(np.float32, self._cluster_count)
            for [(offset, count)] in loop_over_vectors(self._cluster_count, 1):
                vector = self._space.bounds.at(row, index).load(offset, count)
                bounds.append(vector, make_lane_mask(count))
            keys, outputs = ScratchList(np.float32, slot_count), ScratchList(np.int32, slot_count)
            for vector, indices, mask in self._find_outputs(
                index, ranking, row, bounds.find_cutoff(rank)
            ):
                keys.append(vector, mask)
                outputs.append(indices, mask)
            cutoff, candidates = keys.find_cutoff(rank), ScratchList(np.int32, slot_count)
            for offset, indices in outputs.loop_over_vectors():
                candidates.append(indices, keys.load(offset) > cutoff)
            self._mark_outputs(row, candidates, 1)

    def _select_within_slack(self, row: Value) -> None:
        """Selects the outputs whose upper bounds reach the largest exact ones."""
        output_count, slot_count = self._logits.width, self._cluster_count * self._cluster_size
        exact_outputs = self._list_outputs(row, 1, 0, _RUN_LENGTH)
        for index, ranking in enumerate(self._rankings):
            values = ScratchList(np.float32, output_count)
            for offset, indices in exact_outputs.loop_over_vectors():
                vector = self._transform(ranking, row, self._logits.at(row)[indices], indices)
                values.append(vector, make_lane_mask(exact_outputs.size - offset))
            cutoff = values.find_cutoff(self._head.top_k[0] - 1)
            cutoff = minimum(*(cutoff * (1 + sign * ranking.resolution) for sign in (-1, 1)))
            outputs = ScratchList(np.int32, slot_count)
            for _, indices, mask in self._find_outputs(index, ranking, row, cutoff):
                outputs.append(indices, mask)
            self._mark_outputs(row, outputs, 2)

    def _find_outputs(
        self, index: int, ranking: Ranking, row: Value, cutoff: Value
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Yields upper bounds, their outputs' indices, and whether each reaches `cutoff`."""
        cutoff = maximum(cutoff, np.finfo(np.float32).min)
        clusters = ScratchList(np.int32, self._cluster_count)
        for [(offset, count)] in loop_over_vectors(self._cluster_count, 1):
            bounds = self._space.bounds.at(row, index).load(offset, count)
            clusters.append(make_indices(offset), (bounds >= cutoff) & make_lane_mask(count))
        for position in loop(0, clusters.size):
            cluster = clusters.get_clamped(position)
            for keys, indices, count in self._loop_over_members(ranking, row, cluster):
                yield keys, indices, (keys >= cutoff) & make_lane_mask(count)

    def _loop_over_members(
        self, ranking: Ranking, row: Value, cluster: Value
    ) -> Iterator[tuple[Value, Value, int]]:
        """Yields vectors of upper bounds, the indices of their outputs, and their lane count."""
        margin = self._space.scores.at(row)[cluster] * self._head.slack[0]
        for [(offset, count)] in loop_over_vectors(self._cluster_size, 1):
            indices = self._head.members.at(cluster).load(offset, count)
            estimates = self._space.estimates.at(row, cluster).load(offset, count)
            transform: Callable[[Value], Value] = functools.partial(
                self._transform, ranking, row, indices=indices
            )
            bounds = ranking.compute_bounds(transform, estimates, margin, select)
            yield replace_nan(bounds), indices, count

    def _transform(self, ranking: Ranking, row: Value, logits: Value, indices: Value) -> Value:
        if ranking.expression is None:
            return logits
        rows = (select_row(operand, row) for operand in self._operands)
        arguments = (array[0] if array.width == 1 else array[indices] for array in rows)
        return emit_expression(ranking.expression, logits, *arguments).astype(np.float32)

    def _mark_outputs(self, row: Value, outputs: ScratchList, round_number: int) -> None:
        rounds = self._rounds.at(row)
        for position in loop(0, outputs.size):
            index = outputs.get_clamped(position)
            rounds[index] = select(rounds[index] == 0, round_number, rounds[index])

    def _list_outputs(
        self, row: Value, round_number: int, start: Value | int, stride: int
    ) -> ScratchList:
        """Returns the outputs of a round, in the runs that begin at `start`, `stride` apart."""
        rounds, lane_count = self._rounds.at(row), get_context().lane_count
        outputs = ScratchList(np.int32, rounds.width)
        for first in loop(start, rounds.width, stride):
            # Most runs select nothing, which a test of whole words finds.
            is_empty = Variable(make_value(False, bool))
            with when(first + _RUN_LENGTH <= rounds.width):
                words = (rounds.shift(first).view(np.int64)[i] for i in range(_RUN_LENGTH // 8))
                bits = functools.reduce(operator.or_, words)
                is_empty.value = (bits & (0x0101010101010101 * round_number)) == 0
            with when(~is_empty.value):
                for offset in loop(first, minimum(first + _RUN_LENGTH, rounds.width), lane_count):
                    vector = rounds.load(offset, make_lane_mask(rounds.width - offset))
                    outputs.append(make_indices(offset), vector == round_number)
        return outputs

    def _make_product_stage(self, round_number: int, item_cost: int) -> Stage:
        head = self._head

        def compute_outputs(items: Iterable[Value]) -> None:
            for item in items:
                row, part = divmod(item, _PART_COUNT)
                stride = _PART_COUNT * _RUN_LENGTH
                outputs = self._list_outputs(row, round_number, part * _RUN_LENGTH, stride)
                for position in loop(0, outputs.size, ROWS_PER_PRODUCT):
                    steps = range(2 * ROWS_PER_PRODUCT)
                    indices = [outputs.get_clamped(position + step) for step in steps]
                    rows = [head.weights.at(index) for index in indices]
                    products = multiply_rows(
                        rows[:ROWS_PER_PRODUCT], self._hidden.at(row), rows[ROWS_PER_PRODUCT:]
                    )
                    for index, product in zip(indices, products, strict=False):
                        logit = multiply_add(product, head.gain[0], head.bias[index])
                        self._logits.at(row)[index] = logit

        return Stage(self._hidden.shape[0] * _PART_COUNT, item_cost, compute_outputs)
