"""Fits a matched head: checks its weights, calibrates it, times it and reports the decision."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.core.report import Decision, describe_memory_shortage
from lutjax.graph.nodes import Graph
from lutjax.graph.replay import Rewrite, evaluate_values, get_source_weights
from lutjax.methods.head.calibrator import HeadCalibrator, HeadEvaluator, HeadMeasurement
from lutjax.methods.head.pattern import Head
from lutjax.methods.head.results import ResultEvaluator, find_affected_results, select_held_out
from lutjax.methods.head.rewrite_group import (
    FORM,
    HeadMatch,
    HeadRewriteGroup,
    build_threshold_head,
    compute_static_parameters,
    get_innermost_match,
    make_pruned_op,
    pack_precomputed,
)
from lutjax.methods.head.samples import RowSource, collect_rows, split_large_batches
from lutjax.ops.common.clustering import dissimilarity
from lutjax.ops.head.clustered import ClusteredHead
from lutjax.ops.head.fitting import build_sketched_head
from lutjax.planning import measurement
from lutjax.planning.acceptance import select_form
from lutjax.planning.approximate import FitContext
from lutjax.planning.calibration import (
    AccuracyResult,
    AccuracyTarget,
    CalibrationItem,
    mark_held_out,
)
from lutjax.planning.rules import RejectedMatch

if TYPE_CHECKING:
    from lutjax.methods.head.rule import PruneHead

_FITTING_ROWS = 16384
_EVALUATION_ROWS = 8192
_MAX_RELATIVE_COST = 0.6
# In the dense product, this many more rows take as long as the first, which reads the weights.
_DENSE_ROWS_PER_WEIGHT_READ = 14
# In a batch, each output's passes through memory cost as much as this many more weights.
_OUTPUT_OVERHEAD = 35
# The time of a row in a batch over its `relative_cost`, with the kernel and in plain JAX.
_COST_FACTORS = 0.4, 12
# The default `max_kl` and the preferred KL divergence, as multiples of the allowed miss rate.
_KL_FACTORS = 2.5, 0.625
_MIN_PRUNED_ROWS_IF_FORCED = 64
_RESULTS_MISS_TARGET_REASON = (
    "the function's results depend on more than the largest output, and miss the target at every "
    "setting that reduces the cost; for float results, pass max_error="
)


def fit_head(
    rule: "PruneHead", matches: Sequence[HeadMatch], context: FitContext
) -> tuple[HeadRewriteGroup | None, Decision]:
    """Returns the rewrite group of one layer's matches, or None if rejected, and the decision."""
    match = get_innermost_match(matches)
    head = match.static_head
    weights, bias, input_scale, static_operands = compute_static_parameters(head, context.weights)
    parameters = weights, bias, input_scale
    if not all(np.isfinite(np.asarray(array, np.float32)).all() for array in parameters):
        return None, Decision("its weights, bias or scale contain NaN or infinity")
    details: dict[str, Any] = {"dissimilarity": dissimilarity(weights)}
    if details["dissimilarity"] > rule.max_dissimilarity:
        reason = (
            f"its weight vectors have a dissimilarity of {details['dissimilarity']:.3g}, above "
            f"max_dissimilarity={rule.max_dissimilarity:g}"
        )
        return None, Decision(reason, details=details)

    result_target = target = rule.target.split_among(context.calibrated_rule_count)
    if match.has_error_target and target.max_error is None:
        target = dataclasses.replace(target, max_error=1 - target.agreement)
    has_result_check = context.calibration.is_given and not _is_only_result(matches, context)
    samples = _collect_samples(rule, match, context, target, has_result_check)
    if isinstance(samples, RejectedMatch):
        return None, Decision(f"at the shapes of the calibration data, {samples.reason}")
    rows, sources = samples
    top_k = min(max(rule.top_k, *(other.demands.top_k for other in matches)), head.output_count)
    head_evaluator = HeadEvaluator(make_pruned_op(head), static_operands, top_k)

    def make_group(
        clustered: ClusteredHead, row_limits: Sequence[float] = (math.inf,) * 2
    ) -> HeadRewriteGroup:
        precomputed = pack_precomputed(clustered, head, context.weights)
        arrays = get_source_weights([head.weights], context.weights).values()
        is_sharded = not all(array.is_fully_replicated for array in arrays)
        return HeadRewriteGroup(rule, head, precomputed, row_limits[0], row_limits[1], is_sharded)

    def make_result_evaluator(is_held_out: np.ndarray) -> ResultEvaluator:
        held_out_sources = select_held_out(sources, is_held_out, target)
        return ResultEvaluator(rule, match.key, context, result_target, held_out_sources)

    accuracy = AccuracyResult({}, True)
    if rule.is_calibrated:
        held_out_count = min(len(rows) / 2, _get_max_held_out_rows(target))
        is_held_out = mark_held_out([1] * len(rows), held_out_count, target, rule.seed)
        default_kls = [factor * max(1 - rule.agreement, 0.01) for factor in _KL_FACTORS]
        has_own_bound = rule.max_kl or target.max_error
        max_kl, preferred_kl = (rule.max_kl or math.inf, math.inf) if has_own_bound else default_kls
        calibrator = HeadCalibrator(head_evaluator, target, max_kl, preferred_kl, rows[is_held_out])
        fitting_rows = rows[~is_held_out] * np.asarray(input_scale)
        options = rule.band, rule.cluster_size, rule.seed
        clustered = build_sketched_head(weights, fitting_rows, bias, *options)
        clustered = clustered._replace(gain=input_scale, top_k=np.int32(top_k))
        selected, trade_off, stricter_heads = calibrator.find_cheapest_head(clustered)
        details["top_k"] = top_k
        if has_result_check:
            evaluator = make_result_evaluator(is_held_out)
            is_in_loop = any(node.name in ("scan", "while") for node in match.node.enclosing_nodes)
            selected, accuracy = _calibrate_on_results(
                lambda clustered: evaluator.evaluate_group(make_group(clustered)),
                calibrator,
                selected,
                stricter_heads,
                max_cost=math.inf if rule.force else _MAX_RELATIVE_COST,
                # A miss in a loop changes all later iterations, so few rows are independent trials.
                has_extra_step=is_in_loop,
            )
    else:
        clustered = build_threshold_head(rule, weights, bias, input_scale)
        selected = head_evaluator.measure_head(clustered, rows[:_EVALUATION_ROWS])
        trade_off = []
        if has_result_check:
            evaluator = make_result_evaluator(np.ones(len(rows), bool))
            metrics = evaluator.evaluate_group(make_group(clustered), has_early_exit=False).metrics
            accuracy = AccuracyResult(metrics, True)
    details |= _build_details(selected, trade_off, target, context.calibration.is_given)
    if "agreement" in accuracy.metrics:
        details["agreement"] = accuracy.metrics["agreement"]

    row_limits = [
        _compute_max_pruned_rows(selected.relative_cost, factor, head, rule.force)
        for factor in _COST_FACTORS
    ]
    group, speedups = make_group(selected.head, row_limits), None
    verification = Decision(rule.acceptance_reason, FORM)
    if not accuracy.meets_target:
        verification = Decision(_RESULTS_MISS_TARGET_REASON)
    elif selected.relative_cost > _MAX_RELATIVE_COST and not rule.force:
        verification = Decision(
            "it is too small, or needs too many exact outputs, to reduce the cost at this "
            + ("target" if rule.is_calibrated else "threshold")
        )
    elif (byte_count := group.count_bytes(match)) > context.memory_limit:
        verification = Decision(describe_memory_shortage(byte_count, context.memory_limit))
    elif rule.is_timed:
        speedups = _measure_speedups(group, context.weights, rows)
    decision = select_form({FORM: group.min_speedup}, lambda _: verification, speedups)
    if len(matches) > 1 or match.node.parent_node:  # one of several calls was timed
        decision = dataclasses.replace(decision, seconds=None)
    decision = decision.add_details(_format_summary(details, match.has_error_target), details)
    return group if decision.form else None, decision


def _is_only_result(matches: Sequence[HeadMatch], context: FitContext) -> bool:
    """Returns whether evaluating the layer is equivalent to evaluating the function's results."""
    results = find_affected_results(context.example.graph, matches)
    outputs = [match.static_head.output for match in matches if not match.static_head.has_sigmoid]
    return not context.earlier_groups and results == outputs


def _collect_samples(
    rule: "PruneHead",
    match: HeadMatch,
    context: FitContext,
    target: AccuracyTarget,
    has_result_check: bool,
) -> tuple[np.ndarray, list[RowSource]] | RejectedMatch:
    """Collects the head's input rows from the calibration data, or else from the example.

    Returns:
        The rows and their sources, or a `RejectedMatch` if there are too few rows because the layer
        is rejected at the shapes of the calibration data.

    Raises:
        ValueError: if the data has too few distinct rows for `target`.
    """
    data = context.calibration
    get_layers = functools.cache(lambda graph: list(rule.find_layers(graph)))

    def find_heads(graph: Graph) -> list[Head]:
        matches = (layer for layer in get_layers(graph) if isinstance(layer, HeadMatch))
        return [other.static_head for other in matches if other.key == match.key]

    max_rows = _FITTING_ROWS * rule.is_calibrated + _get_max_held_out_rows(target)
    items: Iterable[CalibrationItem] = [data.example]
    if data.is_given:
        items = split_large_batches(find_heads, data) if has_result_check else data
    progress_title = f"PruneHead: reading {match.name}"
    rows, sources = collect_rows(find_heads, data, items, max_rows, progress_title)
    if (rule.is_calibrated and len(rows) < target.min_rows) or (data.is_given and not rows):
        for source in sources:
            for layer in get_layers(data.get_graph(source.item)):
                if isinstance(layer, RejectedMatch) and layer.name == match.name:
                    return layer
        unit = "distinct rows (one for each position or item that the head scores)"
        raise target.make_shortage_error(f"PruneHead, for {match.name},", unit, f"{len(rows):,}")
    return np.array(rows or np.zeros((1, match.head.feature_count), np.float32)), sources


def _get_max_held_out_rows(target: AccuracyTarget) -> int:
    return max(_EVALUATION_ROWS, 4 * target.min_held_out_rows)


def _calibrate_on_results(
    evaluate_results: Callable[[ClusteredHead], AccuracyResult],
    calibrator: HeadCalibrator,
    initial: HeadMeasurement,
    stricter_heads: Iterator[ClusteredHead],
    max_cost: float,
    has_extra_step: bool,
) -> tuple[HeadMeasurement, AccuracyResult]:
    """Tries `initial`, then `stricter_heads`, until the function's results meet the target.

    With `has_extra_step`, it then takes the next head, as a margin. It stops before a head whose
    relative cost exceeds `max_cost`.

    Returns:
        The measurement of the last head, or `initial` if that head misses the target, and the
        accuracy of the results with the last head that was tried.
    """
    measure_head = calibrator.evaluator.measure_head
    head, accuracy = initial.head, evaluate_results(initial.head)
    for candidate in stricter_heads:
        if accuracy.meets_target and not has_extra_step:
            break
        has_cost_limit = max_cost < math.inf
        if (
            has_cost_limit
            and measure_head(candidate, calibrator.subsample).relative_cost > max_cost
        ):
            break
        head = candidate
        if accuracy.meets_target:
            break
        accuracy = evaluate_results(head)
    is_changed = accuracy.meets_target and head is not initial.head
    return measure_head(head, calibrator.held_out_rows) if is_changed else initial, accuracy


def _compute_max_pruned_rows(
    relative_cost: float, factor: float, head: Head, is_forced: bool
) -> float:
    """Returns the row count above which the dense product is estimated to be faster.

    It is at least the row count of the example.
    """
    overhead = _OUTPUT_OVERHEAD / head.feature_count
    excess_cost = factor * (relative_cost + overhead) - 1 / _DENSE_ROWS_PER_WEIGHT_READ
    break_even_rows = 1 / excess_cost if excess_cost > 0 else math.inf
    return max(break_even_rows, math.prod(head.batch_shape), _MIN_PRUNED_ROWS_IF_FORCED * is_forced)


def _measure_speedups(
    group: HeadRewriteGroup, weights: Mapping[str, Any], rows: np.ndarray
) -> dict[str, float]:
    """Times the layer alone, on real rows, since they determine how many clusters are selected."""
    head, source_weights = group.head, get_source_weights(group.sources, weights)
    shape, axis = head.hidden.shape, head.feature_axes[0]
    batches = np.resize(rows, (32, *shape[:axis], *shape[axis + 1 :], shape[axis]))
    inputs = itertools.cycle(
        [jnp.asarray(np.moveaxis(batch, -1, axis), head.hidden.dtype) for batch in batches]
    )

    def make_benchmark(*rewrites: Rewrite) -> Callable[[], list[Array]]:
        @jax.jit
        def run_layer(
            precomputed: Mapping[str, Array], arrays: Sequence[Array], hidden: Array
        ) -> list[Array]:
            values = dict(zip(source_weights, arrays, strict=True)) | {head.hidden: hidden}
            values |= {start: jnp.zeros((), start.dtype) for start in head.slice_starts}
            replacements = [rewrite.with_precomputed(precomputed) for rewrite in rewrites]
            return evaluate_values([head.output], values, replacements)

        return lambda: run_layer(group.precomputed, list(source_weights.values()), next(inputs))

    run_dense, run_pruned = make_benchmark(), make_benchmark(group.build_rewrite(head))
    return measurement.measure_speedups(run_dense, {FORM: run_pruned})


def _build_details(
    selected: HeadMeasurement,
    trade_off: Sequence[HeadMeasurement],
    target: AccuracyTarget,
    has_calibration_data: bool,
) -> dict[str, Any]:
    """Returns the measured entries of the report's `details`."""
    details: dict[str, Any] = dict(selected.metrics)
    if not has_calibration_data:
        details = {name: details[name] for name in ("share_scored", "work")} | {"agreement": None}
    if trade_off:
        details["trade_off"] = [point.metrics for point in trade_off]
        details["judged_by"] = "relative_error" if target.max_error else "agreement"
        details["target"] = target.max_error or target.agreement
    return details | {
        "clusters": len(selected.head.members),
        "always_exact": len(selected.head.outliers),
        "rows_measured": len(selected.row_metrics.has_same_top),
    }


def _format_summary(details: Mapping[str, Any], has_error_target: bool) -> str:
    scored = f"{details['share_scored']:.1%} of rows scored"
    if details["agreement"] is None:
        return f"agreement was not measured, for lack of calibration data; {scored} on the example"
    if has_error_target:
        return f"relative error {details['relative_error']:.2g} at this layer, {scored}"
    return (
        f"agreement {details['agreement']:.2%}, top-5 recall {details['top5_recall']:.1%}, "
        f"KL {details['kl']:.2g}, total variation {details['total_variation']:.2g}, {scored}"
    )
