"""The stages that estimate every clustered output of a head."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from lutjax.codegen.buffers import Buffer, allocate_buffer
from lutjax.codegen.control import Variable, loop, loop_over_vectors
from lutjax.codegen.functions import (
    absolute,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    sqrt,
)
from lutjax.codegen.kernel import Stage
from lutjax.codegen.values import Value, get_context, make_lane_mask, make_value
from lutjax.ops.head.clustered import (
    CENTROIDS_PER_BLOCK,
    CODE_OFFSET,
    MAX_QUERY_LEVEL,
    REFINEMENT_SLACK,
    Centres,
)
from lutjax.ops.head.kernels.lists import ScratchList, find_max, make_indices
from lutjax.ops.head.kernels.products import ROWS_PER_PRODUCT, multiply_codes, multiply_rows

# An item's codes stay in the L2 cache while all rows of the batch read them.
CLUSTERS_PER_ITEM = 256
# Adding it rounds a float32 to an integer, which is then in the low bits.
_ROUNDING_OFFSET = 1.5 * 2**23
_STEP, _LEVEL_SUM, _NORM = range(STATISTIC_COUNT := 3)


class Workspace[T](NamedTuple):
    """The arrays that the stages pass on. Each has the batch axis first.

    Attributes:
        projection: the product of the input with the head's `front`.
        query: the int8 levels of a sketch's query.
        statistics: the query's step, the sum of its levels, and its norm.
        estimates: in the order of the head's `members`.
        maxima: the largest estimate in each cluster.
        scores: each cluster's standard error, or for `Centres` its score.
        is_refined: whether each cluster reads the current plane.
        bounds: for each ranking, the largest upper bound in each cluster.
    """

    projection: T
    query: T
    statistics: T
    estimates: T
    maxima: T
    scores: T
    is_refined: T
    bounds: T


def _get_group_count() -> int:
    """Returns the number of groups of codes that share each read of the query."""
    return get_context().register_count // 8


def make_row_stage(row_count: Any, cost: float, run_row: Callable[[Value], None]) -> Stage:
    """Returns a stage with one item of `cost` nanoseconds for each row."""

    def run_rows(rows: Iterable[Value]) -> None:
        for row in rows:
            run_row(row)

    return Stage(row_count, math.ceil(cost), run_rows)


def make_block_stage(
    row_count: Any,
    size: int,
    block_size: int,
    cost: float,
    run_block: Callable[[Value, Value, Value], None],
) -> Stage:
    """Returns a stage that calls `run_block(row, start, stop)` for the blocks of `range(size)`.

    All rows share an item. `cost` is the nanoseconds for one row and one element.
    """

    def run_blocks(blocks: Iterable[Value]) -> None:
        for block in blocks:
            start = block * block_size
            for row in loop(0, row_count):
                run_block(row, start, minimum(start + block_size, size))

    return Stage(math.ceil(size / block_size), row_count * math.ceil(cost * block_size), run_blocks)


class Screening:
    """Emits the stages that fill a workspace, from a `ClusteredHead` of buffers."""

    def __init__(self, head: Any, hidden: Buffer, workspace: Workspace[Buffer]) -> None:
        self._head, self._screen, self._hidden, self._space = head, head.screen, hidden, workspace
        self._cluster_count, self._cluster_size = workspace.maxima.width, head.members.width

    def list_stages(self) -> list[Stage]:
        row_count, cluster_count = self._hidden.shape[0], self._cluster_count
        front_size, feature_count = self._space.projection.width, self._hidden.width
        # This cost assumes a cold cache, which also wakes the other threads early.
        stages = [make_block_stage(row_count, front_size, 8, feature_count / 8, self._project)]
        make_cluster_stage = functools.partial(
            make_block_stage, row_count, cluster_count, CLUSTERS_PER_ITEM
        )
        if isinstance(self._screen, Centres):
            return [*stages, make_cluster_stage(self._cluster_size / 4, self._score_centres)]
        coordinate_count = self._space.query.width
        stages += [
            make_row_stage(row_count, coordinate_count / 2, self._quantize_query),
            make_cluster_stage(coordinate_count / 64 + 4, self._score_centroids),
        ]
        for plane in range(self._screen.refined_counts.width):
            select_clusters = functools.partial(self._select_clusters, plane)
            refine = functools.partial(self._refine_clusters, plane)
            stages += [
                make_row_stage(row_count, cluster_count, select_clusters),
                make_cluster_stage(coordinate_count * self._cluster_size / 1024, refine),
            ]
        return stages

    def _project(self, row: Value, start: Value, stop: Value) -> None:
        head = self._head
        for first in loop(start, stop, ROWS_PER_PRODUCT):
            indices = [minimum(first + step, stop - 1) for step in range(ROWS_PER_PRODUCT)]
            products = multiply_rows([head.front.at(i) for i in indices], self._hidden.at(row))
            for index, product in zip(indices, products, strict=True):
                result = multiply_add(product, head.gain[0], head.front_bias[index])
                self._space.projection.at(row)[index] = result

    def _score_centres(self, row: Value, start: Value, stop: Value) -> None:
        projection = self._space.projection.at(row)
        has_preset = projection.width > self._cluster_count
        for cluster in loop(start, stop):
            logit = projection[self._cluster_count if has_preset else cluster]
            score = projection[cluster] + self._screen.top_biases[cluster]
            self._start_estimates(row, cluster, self._screen.biases, logit, score)

    def _quantize_query(self, row: Value) -> None:
        coordinates, query = self._space.projection.at(row).shift(1), self._space.query.at(row)
        zero = make_value(0, np.float32, get_context().lane_count)
        largest, squares, level_sum = Variable(zero), Variable(zero), Variable(zero)
        for offset in loop(0, query.width, zero.lane_count):
            vector = coordinates.load(offset)
            largest.value = maximum(largest.value, absolute(vector))
            squares.value = multiply_add(vector, vector, squares.value)
        step = reduce_lanes(maximum, largest.value) / MAX_QUERY_LEVEL
        step = maximum(step, np.finfo(np.float32).tiny)
        for offset in loop(0, query.width, zero.lane_count):
            shifted = coordinates.load(offset) / step + _ROUNDING_OFFSET
            query.store(offset, shifted.view(np.int32).astype(np.int8))
            level_sum.value += shifted - _ROUNDING_OFFSET
        statistics = self._space.statistics.at(row)
        statistics[_STEP] = step.get_lane(0)
        statistics[_LEVEL_SUM] = reduce_lanes(operator.add, level_sum.value).get_lane(0)
        statistics[_NORM] = sqrt(reduce_lanes(operator.add, squares.value).get_lane(0))

    def _score_centroids(self, row: Value, start: Value, stop: Value) -> None:
        screen, size = self._screen, _get_group_count()
        scores = allocate_buffer(np.float32, size, CENTROIDS_PER_BLOCK)
        last_block = (self._cluster_count - 1) // CENTROIDS_PER_BLOCK
        for first in loop(start, stop, size * CENTROIDS_PER_BLOCK):
            blocks = [
                minimum(first // CENTROIDS_PER_BLOCK + i, last_block) for i in range(2 * size)
            ]
            for [(offset, count)] in loop_over_vectors(CENTROIDS_PER_BLOCK, 1):
                mean_logit = make_value(self._space.projection.at(row)[0], np.float32, count)
                totals = [Variable(mean_logit) for _ in range(size)]
                for plane in loop(0, screen.centroid_codes.shape[0]):
                    arrays = screen.centroid_codes.at(plane), screen.centroid_scales.at(plane)
                    terms = self._multiply_groups(row, *arrays, blocks, offset, count)
                    for total, term in zip(totals, terms, strict=True):
                        total.value += term
                for index, total in enumerate(totals):
                    scores.at(index).store(offset, total.value)
            for cluster in loop(first, minimum(first + size * CENTROIDS_PER_BLOCK, stop)):
                error = self._compute_error(row, cluster, 0)
                self._start_estimates(row, cluster, screen.means, scores[cluster - first], error)

    def _select_clusters(self, plane: int, row: Value) -> None:
        """Marks the most promising of the clusters that have read the plane before `plane`."""
        space, is_refined = self._space, self._space.is_refined.at(row)

        def load_priorities(offset: Value, count: int) -> tuple[Value, Value]:
            maxima, errors = (x.at(row).load(offset, count) for x in (space.maxima, space.scores))
            is_eligible = is_refined.load(offset, count) if plane else make_lane_mask(count)
            return multiply_add(errors, REFINEMENT_SLACK, maxima), is_eligible

        priorities = ScratchList(np.float32, self._cluster_count)
        for [(offset, count)] in loop_over_vectors(self._cluster_count, 1):
            priorities.append(*load_priorities(offset, count))
        cutoff = priorities.find_cutoff(self._screen.refined_counts[plane])
        for [(offset, count)] in loop_over_vectors(self._cluster_count, 1):
            priority, is_eligible = load_priorities(offset, count)
            is_refined.store(offset, is_eligible & (priority > cutoff), count)

    def _refine_clusters(self, plane: int, row: Value, start: Value, stop: Value) -> None:
        screen, space = self._screen, self._space
        clusters = ScratchList(np.int32, CLUSTERS_PER_ITEM)
        for offset in loop(start, stop, get_context().lane_count):
            is_refined = space.is_refined.at(row).load(offset, make_lane_mask(stop - offset))
            clusters.append(make_indices(offset), is_refined)
        size, arrays = _get_group_count(), (screen.codes.at(plane), screen.scales.at(plane))
        for index in loop(0, clusters.size, size):
            # The last cluster may be computed repeatedly.
            indices = [clusters.get_clamped(index + step) for step in range(2 * size)]
            current = indices[:size]
            targets = [space.estimates.at(row, cluster) for cluster in current]
            maxima = [Variable(make_value(-math.inf, np.float32)) for _ in current]
            for cluster in indices[size:]:
                space.estimates.at(row, cluster).prefetch(0, self._cluster_size)
                screen.scales.at(plane, cluster).prefetch(0, self._cluster_size)
            for [(offset, count)] in loop_over_vectors(self._cluster_size, 1):
                terms = self._multiply_groups(row, *arrays, indices, offset, count)
                sums = [x.load(offset, count) + t for x, t in zip(targets, terms, strict=True)]
                for target, total, largest in zip(targets, sums, maxima, strict=True):
                    target.store(offset, total, count)
                    largest.value = maximum(largest.value, find_max(total, count))
            for cluster, largest in zip(current, maxima, strict=True):
                space.maxima.at(row)[cluster] = largest.value
                space.scores.at(row)[cluster] = self._compute_error(row, cluster, plane + 1)

    def _multiply_groups(
        self,
        row: Value,
        codes: Buffer,
        scales: Buffer,
        indices: list[Value],
        offset: Value,
        count: int,
    ) -> list[Value]:
        """Returns the logits of the first half of `indices`, and prefetches the other groups."""
        groups, size = [codes.at(index) for index in indices], len(indices) // 2
        query, statistics = self._space.query.at(row), self._space.statistics.at(row)
        products = multiply_codes(groups[:size], query, offset, count, prefetched=groups[size:])
        shift = statistics[_LEVEL_SUM] * CODE_OFFSET
        return [
            (product - shift) * statistics[_STEP] * scales.at(index).load(offset, count)
            for product, index in zip(products, indices, strict=False)
        ]

    def _compute_error(self, row: Value, cluster: Value, plane_count: int) -> Value:
        return self._screen.errors.at(plane_count)[cluster] * self._space.statistics.at(row)[_NORM]

    def _start_estimates(
        self, row: Value, cluster: Value, biases: Buffer, logit: Value, score: Value
    ) -> None:
        largest = Variable(make_value(-math.inf, np.float32))
        for [(offset, count)] in loop_over_vectors(self._cluster_size, 1):
            estimates = biases.at(cluster).load(offset, count) + logit
            self._space.estimates.at(row, cluster).store(offset, estimates, count)
            largest.value = maximum(largest.value, find_max(estimates, count))
        self._space.maxima.at(row)[cluster] = largest.value
        self._space.scores.at(row)[cluster] = score
