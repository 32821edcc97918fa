"""Selects the layers that skip constant regions, then those that predict zeros, and reports why."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lutjax.core.report import UNTIMED_REASON, Decision
from lutjax.graph.nodes import get_weight_paths
from lutjax.methods.zeros.accuracy import AccuracyEvaluator
from lutjax.methods.zeros.batches import BatchReader, make_match_finder
from lutjax.methods.zeros.benchmark import LayerBenchmark
from lutjax.methods.zeros.instrumentation import InstrumentedModel
from lutjax.methods.zeros.match import ZerosMatch
from lutjax.methods.zeros.prediction import MAX_STATISTICS_BATCHES, PredictorFitter
from lutjax.methods.zeros.regions import (
    BackgroundTuner,
    Settings,
    compute_skipped_fraction,
    make_exact_settings,
)
from lutjax.methods.zeros.rewrite_group import FORM, LayerSettings, ZerosRewriteGroup
from lutjax.ops.common.target import get_default_target
from lutjax.ops.conv.base import DIRECT, KERNEL_FORMS
from lutjax.planning.acceptance import select_form
from lutjax.planning.approximate import FitContext
from lutjax.sharding.arrays import copy_to_host

if TYPE_CHECKING:
    from lutjax.methods.zeros.rule import SkipZeros

# With less to skip, a layer cannot be clearly faster.
_MIN_SKIPPED_FRACTION, _RETIMED_FRACTION = 0.1, 0.3
# Both sides of a timing are kernels, whose ratio varies less than that of a kernel and XLA.
_MIN_SPEEDUP = 1.05
_NOT_FASTER_REASON = "not clearly faster than the exact rule, which requires large constant regions"
_TOO_FEW_REASON = "too few outputs can be skipped within the target"


def fit_layers(
    rule: "SkipZeros", matches: Sequence[ZerosMatch], context: FitContext
) -> tuple[ZerosRewriteGroup | None, dict[str, Decision]]:
    """Returns the group of accepted layers, if there are any, and a decision for each match key."""
    if not (rule.is_timed or rule.force):
        return None, {match.key: Decision(UNTIMED_REASON) for match in matches}
    non_finite = [match for match in matches if not _has_finite_weights(match, context)]
    decisions = {match.key: Decision("its weights contain NaN or infinity") for match in non_finite}
    if not (matches := [match for match in matches if match not in non_finite]):
        return None, decisions
    selector = _LayerSelector(rule, matches, context)
    settings = selector.select_regions() if rule.finds_regions else {}
    # A flattened background uses the whole error budget.
    if all(layer.background is None for layer in settings.values()):
        settings |= selector.select_predictions(
            [m for m in matches if m.layer and m not in settings]
        )
    decisions |= selector.decisions
    if not (settings := {match: settings[match] for match in matches if match in settings}):
        return None, decisions
    group = ZerosRewriteGroup(rule, settings)
    if sum(map(group.count_bytes, settings)) > context.memory_limit:
        smallest = {
            m: dataclasses.replace(x, kernel_form=x.kernel_form and DIRECT)
            for m, x in settings.items()
        }
        group = ZerosRewriteGroup(rule, smallest)
    group.precomputed = group.refit(context.weights)
    return group, decisions


def _has_finite_weights(match: ZerosMatch, context: FitContext) -> bool:
    paths = get_weight_paths(*(value for value in match.inputs if value.is_input_independent))
    return all(np.isfinite(copy_to_host(context.weights[path])).all() for path in paths)


class _LayerSelector:
    """Holds the data and the compiled programs that both kinds of skipping share.

    Attributes:
        decisions: the latest for each match key.
    """

    def __init__(
        self, rule: "SkipZeros", matches: Sequence[ZerosMatch], context: FitContext
    ) -> None:
        self._rule, self._matches = rule, matches
        self._accepted_regions: dict[str, tuple[Decision, Mapping[str, Any]]] = {}
        self.decisions = {match.key: _reject_too_few({}) for match in matches}
        target, find_matches = (
            rule.target.split_among(context.calibrated_rule_count),
            make_match_finder(rule, matches),
        )
        reader = BatchReader(context.calibration, find_matches, target)
        self._training, held_out = reader.split_batches(rule)
        output_indices = reader.evaluated_output_indices, reader.auxiliary_output_indices
        self._model = InstrumentedModel(rule, context, find_matches, *output_indices)
        run_original = self._model.build_plan({}).run_batch
        self._accuracy = AccuracyEvaluator(run_original, held_out, target, len(output_indices[0]))

    def select_regions(self) -> dict[ZerosMatch, LayerSettings]:
        """Returns the settings of the layers that skip constant regions."""
        if not (exact := make_exact_settings(self._matches, self._model)):
            return {}
        tuner = BackgroundTuner(
            self._model, self._accuracy, exact, self._training[:MAX_STATISTICS_BATCHES]
        )
        if (flattened := tuner.tune()) is not exact and (accepted := self._try_regions(flattened)):
            return accepted
        if (accepted := self._try_regions(exact)) is None:
            bitwise = {match: dataclasses.replace(x, tolerance=0.0) for match, x in exact.items()}
            accepted = self._try_regions(bitwise)
        return accepted or {}

    def _try_regions(self, settings: Settings) -> dict[ZerosMatch, LayerSettings] | None:
        """Decides on each layer. Returns the accepted ones, or None if they miss the target."""
        batches, accepted = self._accuracy.batches, dict[ZerosMatch, LayerSettings]()
        details = self._model.build_plan(settings).measure_regions(batches[:MAX_STATISTICS_BATCHES])
        get_benchmark = functools.cache(lambda: LayerBenchmark(self._model, batches, settings))
        # The exact rule may fuse the layers of one of its groups, so they are timed together.
        units = collections.defaultdict[str | None, dict[ZerosMatch, LayerSettings]](dict)
        speedups: dict[ZerosMatch, float | None] = {}
        for match in details:
            units[match.exact.group_key if match.exact else None][match] = settings[match]
        for unit in units.values():
            is_flattening = any(layer.background is not None for layer in unit.values())
            fraction = compute_skipped_fraction({match: details[match] for match in unit})
            if fraction < _MIN_SKIPPED_FRACTION and not is_flattening:
                continue
            speedup = None
            if self._rule.is_timed:
                unit, speedup = get_benchmark().measure_speedup(unit)
                # A loss with so much skipped work is more often another process than the layer.
                if speedup < _MIN_SPEEDUP and fraction >= _RETIMED_FRACTION:
                    unit, speedup = get_benchmark().measure_speedup(unit)
            speedups |= dict.fromkeys(unit, speedup)
            if is_flattening or speedup is None or speedup >= _MIN_SPEEDUP:
                accepted |= unit
        accepted = accepted if _saves_time({m: speedups[m] for m in accepted}) else {}
        accuracy = accepted and self._accuracy.evaluate(self._model.build_plan(accepted).run_batch)
        if accuracy and not accuracy.meets_target:
            return None
        for match, layer_details in details.items():
            if match not in speedups:
                self.decisions[match.key] = _reject_too_few(layer_details)
            elif accuracy and match in accepted:
                decision = Decision(self._rule.acceptance_reason, FORM, speedups[match])
                if (speedups[match] or _MIN_SPEEDUP) < _MIN_SPEEDUP:
                    decision = dataclasses.replace(
                        decision, reason="it lets later layers skip more"
                    )
                self._accepted_regions[match.key] = decision, layer_details
            else:
                self.decisions[match.key] = _add_details(
                    Decision(_NOT_FASTER_REASON, None, speedups[match]), layer_details
                )
        self._report_accuracy(accuracy.metrics if accuracy else {})
        return accepted

    def _report_accuracy(self, metrics: Mapping[str, Any]) -> None:
        """Gives the layers with constant regions the accuracy of all accepted layers together."""
        for key, (decision, details) in self._accepted_regions.items():
            self.decisions[key] = _add_details(decision, {**metrics, **details})

    def select_predictions(self, matches: Sequence[ZerosMatch]) -> dict[ZerosMatch, LayerSettings]:
        """Returns the settings of those of `matches` that predict zeros."""
        if not matches:
            return {}
        rule, batches = self._rule, self._accuracy.batches
        fitter = PredictorFitter(rule, matches, self._model, self._accuracy, self._training)
        if rule.finds_regions and rule.is_timed:
            matches = [
                m for m in matches if fitter.measure_dead_tiles(m.key) >= _MIN_SKIPPED_FRACTION
            ]
        get_benchmark = functools.cache(lambda: LayerBenchmark(self._model, batches, {}))
        # After a rejection, the remaining layers are fitted again to use the whole error budget.
        while matches:
            predictors, accuracy_metrics = fitter.fit_predictors([match.key for match in matches])
            layer_metrics, accepted = (
                fitter.measure_layers(predictors),
                dict[ZerosMatch, LayerSettings](),
            )
            enabled_keys = {key for key, predictor in predictors.items() if predictor.is_enabled}
            for match in matches:
                details = accuracy_metrics | layer_metrics.get(match.key, {})
                if rule.is_calibrated and match.key not in enabled_keys:
                    self.decisions[match.key] = _reject_too_few(details | {"macs_skipped": 0.0})
                    continue
                [form, *_] = *match.list_kernel_forms(self._model.context.weights), None
                unit, speedups = {match: LayerSettings(form, predictors[match.key])}, None
                if rule.is_timed:
                    unit, speedup = get_benchmark().measure_speedup(unit)
                    speedups = {FORM: speedup}
                # The predictors were verified together, when they were fitted.
                verify_form = functools.partial(Decision, rule.acceptance_reason)
                decision = select_form(
                    {FORM: _MIN_SPEEDUP}, verify_form, speedups, _NOT_FASTER_REASON
                )
                self.decisions[match.key] = _add_details(decision, details)
                accepted |= unit if decision.form else {}
            if enabled_keys <= {match.key for match in accepted}:
                if accepted:
                    self._report_accuracy(accuracy_metrics)
                return accepted
            matches = list(accepted)
        return {}


def _saves_time(speedups: Mapping[ZerosMatch, float | None]) -> bool:
    """Returns whether these layers are clearly faster together, weighted by the cost model."""
    times = np.zeros(2)
    for match, speedup in speedups.items():
        if speedup is None or not match.exact or get_default_target().is_accelerator:
            return True
        costs = match.exact.spec.estimate_costs(get_default_target(), KERNEL_FORMS)
        times += min(costs.values()) / np.array([1, speedup or np.finfo(np.float32).tiny])
    return bool(times[0] >= _MIN_SPEEDUP * times[1])


def _reject_too_few(details: Mapping[str, Any]) -> Decision:
    details = {name: value for name, value in details.items() if name != "mask"}
    return Decision(_TOO_FEW_REASON, details={"macs_skipped": 0.0} | details)


def _add_details(decision: Decision, details: Mapping[str, Any]) -> Decision:
    formats = {"agreement": "agreement {:.2%}", "relative_error": "relative error {:.2g}"}
    metrics = [
        text.format(details[name])
        for name, text in formats.items()
        if details.get(name) is not None
    ]
    parts = []
    if "false_zero_rate" in details:
        parts.append(
            f"{details['sampling']}: {details['macs_skipped']:.0%} of outputs predicted zero, "
            f"{1 - details['macs_not_executed']:.2f}x the dense work executed, "
            f"{details['false_zero_rate']:.1%} false zeros"
        )
    elif "sampling" in details:
        parts.append(
            f"{details['sampling']}: {details['macs_skipped']:.0%} of outputs not computed"
        )
    if metrics:
        parts.append(f"{' and '.join(metrics)} of the whole result")
    elif "agreement" in details:
        parts.append(
            "agreement was not measured, which requires calibration data, and scores or ids"
        )
    return decision.add_details("; ".join(parts), details)
