"""Evaluates a pruned head by the results of the whole function, on held-out calibration data."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.core.progress import track_steps
from lutjax.graph.nesting import rebuild_enclosing_nodes
from lutjax.graph.nodes import Graph, Node, Value
from lutjax.graph.replay import Replacement
from lutjax.methods.head.logits import LogitAnalysis
from lutjax.methods.head.rewrite_group import HeadMatch, HeadRewriteGroup
from lutjax.methods.head.samples import RowSource
from lutjax.methods.head.uses import DefUseGraph
from lutjax.ops.common.config import use_op_config
from lutjax.planning import measurement
from lutjax.planning.approximate import FitContext
from lutjax.planning.calibration import (
    AccuracyResult,
    AccuracyTarget,
    ComputeFunction,
)
from lutjax.sharding.arrays import copy_to_host, run_with_auto_axes

if TYPE_CHECKING:
    from lutjax.methods.head.rule import PruneHead

# Relative and absolute, for a probability or its logarithm, whose denominator includes estimates.
_NORMALIZED_TOLERANCES = 5e-4, 1e-2


def find_affected_results(graph: Graph, matches: Sequence[HeadMatch]) -> list[Value]:
    """Returns the outputs of `graph` that may depend on the heads, including through refs."""
    nodes = [match.node.enclosing_nodes[-1] for match in matches]
    nodes += (node for node in graph.nodes if node.has_effects)
    affected = graph.get_forward_slice(value for node in nodes for value in node.outputs)
    return [result for result in graph.outputs if result in affected]


def select_held_out(
    sources: Sequence[RowSource], is_held_out: np.ndarray, target: AccuracyTarget
) -> list[tuple[RowSource, float]]:
    """Returns the sources to evaluate on, each with the held-out fraction of its distinct rows.

    Sources that also contributed rows to the fit are used only if the others have too few rows.
    """
    masks = [is_held_out[source.row_slice] for source in sources]
    indices = [index for index, mask in enumerate(masks) if mask.any()]
    missing_row_count = max(is_held_out.sum() // 2, target.min_held_out_rows)
    selected_indices = []
    for index in sorted(indices, key=lambda index: -masks[index].mean()):
        if missing_row_count > 0 or masks[index].all():
            selected_indices.append(index)
            missing_row_count -= masks[index].sum()
    return [(sources[index], float(masks[index].mean())) for index in sorted(selected_indices)]


class ResultEvaluator:
    """Runs the function with and without a pruned head, and compares the results.

    Args:
        rule: the rule that is being fitted.
        key: the key of the head's matches.
        context: holds the calibration data, and the rule's earlier heads, which are also pruned.
        target: the target for the results. Without `max_error`, logits must keep their argmax, and
            other floats their value.
        sources: from `select_held_out`.
    """

    def __init__(
        self,
        rule: "PruneHead",
        key: str,
        context: FitContext,
        target: AccuracyTarget,
        sources: Sequence[tuple[RowSource, float]],
    ) -> None:
        self._rule, self._key, self._context = rule, key, context
        self._target, self._sources = target, sources
        self._compare_item: Callable[..., list[Array]] | None = None

    def evaluate_group(
        self, group: HeadRewriteGroup, has_early_exit: bool = True
    ) -> AccuracyResult:
        """Returns the accuracy of the least accurate result.

        Args:
            group: the fitted head. The first call's program is reused, so the groups of later calls
                may differ only in `precomputed`.
            has_early_exit: whether to stop once a result has more misses than the target allows.
        """
        if self._compare_item is None:
            compare_results = functools.partial(self._compare_results, group)
            self._compare_item = self._context.calibration.compile_function(compare_results)
        earlier_precomputed = [earlier.precomputed for earlier, _ in self._context.earlier_groups]
        row_count = sum(source.row_count * fraction for source, fraction in self._sources)
        max_misses = (1 - self._target.agreement) * row_count if has_early_exit else math.inf
        misses: dict[int, list[np.ndarray]] = defaultdict(list)  # by result index
        squares: dict[int, list[np.ndarray]] = defaultdict(list)
        sources = track_steps("PruneHead: evaluating the results", self._sources)
        for source, fraction in sources:
            comparisons = self._compare_item(source.item, group.precomputed, earlier_precomputed)
            for index, array in enumerate(map(copy_to_host, comparisons)):
                if array.dtype == bool:
                    misses[index].append(_select_trials(array, source, fraction))
                else:
                    squares[index].append(array.reshape(2, -1) * [[1], [fraction]])
            if any(sum(map(np.sum, flags)) > max_misses for flags in misses.values()):
                break
        accuracies = [self._evaluate_misses(np.concatenate(flags)) for flags in misses.values()]
        accuracies += (self._evaluate_error(*np.hstack(sums)) for sums in squares.values())
        return AccuracyResult.combine(accuracies)

    def _evaluate_misses(self, is_miss: np.ndarray) -> AccuracyResult:
        agreement = 1 - float(is_miss.mean()) if len(is_miss) else 1.0
        return AccuracyResult(
            {"agreement": agreement}, self._target.accepts_misses_of_any_count(is_miss)
        )

    def _evaluate_error(
        self, squared_errors: np.ndarray, squared_norms: np.ndarray
    ) -> AccuracyResult:
        assert self._target.max_error is not None
        error = math.sqrt(squared_errors.sum() / (squared_norms.sum() or 1))
        has_margin = len(squared_errors) >= self._target.min_held_out_rows and math.isfinite(error)
        is_accepted = (
            self._target.accepts_errors(squared_errors, squared_norms)
            if has_margin
            else error <= self._target.max_error
        )
        return AccuracyResult({"relative_error": error}, is_accepted)

    def _compare_results(
        self,
        group: HeadRewriteGroup,
        graph: Graph,
        compute: ComputeFunction,
        precomputed: dict[str, Array],
        earlier_precomputed: Sequence[dict[str, Array]],
    ) -> list[Array]:
        """Returns, for each affected result, its miss flags or the result of `_sum_squares`."""
        all_matches = self._rule.find_matches(graph)
        matches = [match for match in all_matches if match.key == self._key]
        group = dataclasses.replace(group, precomputed=precomputed)
        groups = [(group, {self._key}), *self._context.earlier_groups]
        all_precomputed = [precomputed, *earlier_precomputed]
        # A calibration batch may be larger than a served one, and must not use the dense product.
        replacements = rebuild_enclosing_nodes(
            dataclasses.replace(fitted_group, max_pruned_rows=math.inf, max_plain_rows=math.inf)
            .build_rewrite(match.head, match.demands)
            .with_precomputed(arrays)
            for (fitted_group, keys), arrays in zip(groups, all_precomputed, strict=True)
            for match in all_matches
            if match.key in keys
        )
        results = find_affected_results(graph, matches)
        score_axes, normalized_results = _classify_results(graph, matches, results)
        head_nodes = [match.node for match in matches]

        @use_op_config()
        def compare_arrays(actual: Sequence[Array], expected: Sequence[Array]) -> list[Array]:
            return [
                _sum_squares(pruned, dense)
                if jnp.issubdtype(result.dtype, jnp.inexact) and self._target.max_error is not None
                else _find_misses(
                    pruned, dense, score_axes.get(result), result in normalized_results, head_nodes
                )
                for result, pruned, dense in zip(results, actual, expected, strict=True)
            ]

        def compute_results(replacements: Sequence[Replacement]) -> list[Array]:
            return list(map(jnp.asarray, compute(results, replacements)))

        return run_with_auto_axes(
            compare_arrays, compute_results(replacements), compute_results(())
        )


def _classify_results(
    graph: Graph, matches: Sequence[HeadMatch], results: Sequence[Value]
) -> tuple[dict[Value, int], set[Value]]:
    """Returns the class axis of each value that is compared by its argmax.

    The second result holds the values that depend on the sum in a softmax.
    """
    if matches and matches[0].has_error_target:  # an inner layer: a later layer computes the scores
        has_classes = (result for result in results if result.shape[1:] and result.shape[-1] > 1)
        return {result: len(result.shape) - 1 for result in has_classes}, set()
    uses = DefUseGraph(graph)
    heads = (match.head for match in matches if not match.head.has_sigmoid)
    analyses = [LogitAnalysis(uses, head, is_calibrated=True) for head in heads]
    score_axes = {
        value: state.axis
        for analysis in analyses
        for value, state in analysis.states.items()
        if state.slope > 0 and not state.is_sorted and not state.is_filtered
    }
    sums = (value for analysis in analyses for value in analysis.softmax_sums)
    return score_axes, set().union(*map(uses.find_derived, sums))


def _find_misses(
    actual: Array,
    expected: Array,
    score_axis: int | None,
    is_normalized: bool,
    head_nodes: Sequence[Node],
) -> Array:
    """Flags the elements that differ, or with a `score_axis`, the rows whose argmax differs."""
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        return actual != expected
    if score_axis is not None:
        # Compare by value, so that duplicate outputs are equivalent, with a rounding tolerance.
        maxima = expected.max(score_axis)
        indices = actual.argmax(score_axis, keepdims=True)
        selected = jnp.take_along_axis(expected, indices, score_axis)
        return selected.squeeze(score_axis) < maxima - 1e-6 * abs(maxima)
    dtypes = [expected.dtype, *(node.outputs[0].dtype for node in head_nodes)]
    tolerance = measurement.compute_tolerance(dtypes, head_nodes)
    scale = jnp.minimum(jnp.where(jnp.isfinite(expected), abs(expected), 0).max(initial=0), 1)
    tolerances = np.maximum(tolerance, _NORMALIZED_TOLERANCES if is_normalized else (0, 0))
    return ~jnp.isclose(actual, expected, tolerances[0], tolerances[1] * scale, equal_nan=True)


def _sum_squares(actual: Array, expected: Array) -> Array:
    """Stacks the squared errors and the squares of `expected`, where `expected` is finite.

    If the arrays have two or more axes, the squares are summed over the last.
    """
    dtype = jnp.promote_types(expected.dtype, jnp.float32)
    pair = jnp.stack([actual.astype(dtype) - expected.astype(dtype), expected.astype(dtype)])
    squares = jnp.where(jnp.isfinite(expected), jnp.square(abs(pair)), 0)
    return squares.sum(-1) if expected.ndim > 1 else squares


def _select_trials(is_miss: np.ndarray, source: RowSource, held_out_fraction: float) -> np.ndarray:
    """Reduces an item's miss flags to at most one for each held-out row, keeping every miss.

    Elements that depend on no row, such as a prompt or the zeros of a one-hot encoding, would
    dilute the miss rate. So would the rows that the head was fitted to.
    """
    while is_miss.ndim > 1 and math.prod(is_miss.shape[:-1]) >= source.row_count:
        is_miss = is_miss.any(-1)
    is_miss = is_miss.ravel()
    distinct_row_count = source.row_slice.stop - source.row_slice.start
    trial_count = round(min(len(is_miss), distinct_row_count) * held_out_fraction)
    hit_indices = np.flatnonzero(~is_miss)
    drop_count = min(len(is_miss) - trial_count, len(hit_indices))
    evenly_spaced = np.arange(drop_count) * len(hit_indices) // max(drop_count, 1)
    return np.delete(is_miss, hit_indices[evenly_spaced])
