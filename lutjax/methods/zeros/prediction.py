"""Fits the zero predictors of layers with a ReLU, and measures what they skip."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from lutjax.graph.nodes import get_backward_slice
from lutjax.methods.zeros.accuracy import AccuracyEvaluator, scale_floats
from lutjax.methods.zeros.instrumentation import InstrumentedModel, LayerStatistics
from lutjax.methods.zeros.match import ZerosMatch
from lutjax.methods.zeros.predictor import Predictor, PredictorConfig
from lutjax.methods.zeros.sensitivity import SensitivityHistogram, collect_sensitivity
from lutjax.methods.zeros.tuning import limit_configs, tune_predictors
from lutjax.ops.zeros.tiles import compute_tile_shape
from lutjax.planning.calibration import AccuracyResult, CalibrationItem

if TYPE_CHECKING:
    from lutjax.methods.zeros.rule import SkipZeros

MAX_STATISTICS_BATCHES = 8
_TEST_GAIN = 0.125  # a power of 2, so that scaling adds no rounding error
_EXTREME_GAINS = (2.0**-8, 2.0**8)
_NEARBY_GAINS = (0.5, 2.0)


class PredictorFitter:
    """Holds the compiled programs and histograms that successive fits share."""

    def __init__(
        self,
        rule: "SkipZeros",
        matches: Sequence[ZerosMatch],
        model: InstrumentedModel,
        accuracy: AccuracyEvaluator,
        training_batches: Sequence[CalibrationItem],
    ) -> None:
        self._rule, self._model, self._accuracy = rule, model, accuracy
        self._training_batches = training_batches
        self._layers = {match.key: match.layer for match in matches if match.layer}
        self._configs = {
            key: rule.list_predictor_configs(len(layer.shape) - 2)
            for key, layer in self._layers.items()
        }
        self._histograms: dict[str, SensitivityHistogram] | None = None
        self._run_masked = model.compile_masked_model(self._configs)

    def _has_scale_invariant_outputs(self) -> bool:
        """A bias after the last matched layer also makes the error depend on the input level."""
        accuracy = self._accuracy
        batches = (scale_floats(accuracy.batches[0], gain) for gain in (1, *_EXTREME_GAINS))
        unscaled, *scaled = map(accuracy.run_original, batches)
        for gain, outputs in zip(_EXTREME_GAINS, scaled, strict=True):
            for index, (actual, expected) in enumerate(zip(outputs, unscaled, strict=True)):
                is_float = jnp.issubdtype(expected.dtype, jnp.inexact)
                if is_float and accuracy.has_ids(index, expected):
                    actual, expected = actual.argmax(-1), expected.argmax(-1)
                elif is_float:
                    actual = actual / gain
                if not np.allclose(actual, expected, rtol=1e-3, atol=0):
                    return False
        return True

    @functools.cached_property
    def _profiles(self) -> dict[str, list[LayerStatistics]]:
        """Each layer's statistics at a threshold of 0. The last are of the first batch, scaled."""
        predictors = {key: self._make_uniform_predictor(key) for key in self._layers}
        batches = self._training_batches[:MAX_STATISTICS_BATCHES]
        scaled = scale_floats(batches[0], _TEST_GAIN)
        return self._model.collect_statistics([*batches, scaled], predictors, is_masked=False)

    def measure_dead_tiles(self, key: str) -> float:
        """Returns the fraction of tiles in which a threshold of 0 predicts only zeros."""
        calls = self._profiles.get(key, [])[:-1]
        return 1 - np.concatenate([call.is_live for call in calls]).mean() if calls else 0

    @functools.cached_property
    def _scale_invariant_keys(self) -> set[str]:
        """The layers that scale with the function's input, if its outputs do."""
        keys = set[str]()
        for key, calls in self._profiles.items() if self._has_scale_invariant_outputs() else ():
            actual, expected = calls[-1].mean_squares, calls[0].mean_squares * _TEST_GAIN**2
            if expected.any() and np.allclose(actual, expected, rtol=1e-3, atol=0):
                keys.add(key)
        return keys

    def _make_uniform_predictor(self, key: str) -> Predictor:
        thresholds = np.full(self._layers[key].shape[-1], self._rule.threshold or 0, np.float32)
        return Predictor(self._configs[key][0], thresholds)

    def _collect_histograms(self, keys: Sequence[str]) -> dict[str, SensitivityHistogram]:
        # A layer that no evaluated output depends on would show no error at any threshold.
        outputs = self._model.get_evaluated_outputs(self._model.context.example.graph)
        dependencies = set(get_backward_slice(outputs))
        return collect_sensitivity(
            self._model,
            self._training_batches,
            {key: self._configs[key] for key in keys if self._layers[key].output in dependencies},
            self._scale_invariant_keys,
            uses_margin=self._accuracy.target.max_error is None,
            seed=self._rule.seed,
        )

    def fit_predictors(self, keys: Sequence[str]) -> tuple[dict[str, Predictor], dict[str, Any]]:
        """Returns predictors for the layers with these `keys`, and their joint accuracy metrics.

        A later call takes only some of the first call's keys.
        """
        accuracy = self._accuracy
        if not self._rule.is_calibrated:
            predictors = {key: self._make_uniform_predictor(key) for key in keys}
            if accuracy.item_count and self._model.evaluated_output_indices:
                run_batch = functools.partial(self._run_masked, predictors)
                return predictors, accuracy.evaluate(run_batch, stops_early=False).metrics
            return predictors, {"agreement": None}
        if self._histograms is None:
            self._histograms = limit_configs(self._collect_histograms(keys))
            configs = {key: histogram.configs for key, histogram in self._histograms.items()}
            self._run_masked = self._model.compile_masked_model(configs)
        # Beyond these gains, a layer that is not scale-invariant skips nothing.
        gains = () if self._scale_invariant_keys.issuperset(self._layers) else _NEARBY_GAINS

        def evaluate(predictors: Mapping[str, Predictor]) -> AccuracyResult:
            return accuracy.evaluate(functools.partial(self._run_masked, predictors))

        def is_verified(predictors: Mapping[str, Predictor]) -> bool:
            return accuracy.meets_target_at(functools.partial(self._run_masked, predictors), gains)

        histograms = {key: histogram for key, histogram in self._histograms.items() if key in keys}
        best = tune_predictors(histograms, evaluate, is_verified) if histograms else None
        return (best[0], best[1].metrics) if best else ({}, {})

    def measure_layers(self, predictors: Mapping[str, Predictor]) -> dict[str, dict[str, Any]]:
        """Returns each layer's metrics on held-out data, by match key."""
        batches = self._accuracy.batches[:MAX_STATISTICS_BATCHES]
        used = {k: x for k, x in predictors.items() if x.is_enabled or not self._rule.is_calibrated}
        statistics = self._model.collect_statistics(batches, used) if used else {}
        return {
            key: _compute_metrics(predictors[key].config, statistics[key]) for key in statistics
        }


def _compute_metrics(config: PredictorConfig, calls: Sequence[LayerStatistics]) -> dict[str, Any]:
    """Aggregates the statistics of a layer's calls into entries of the report's `details`."""
    counts = [(call.output_count, call.skipped_count, call.false_zero_count) for call in calls]
    output_count, skipped_count, false_zero_count = np.array(counts).sum(0)
    spatial_shape = calls[0].skipped_fractions.shape
    tile_size = math.prod(compute_tile_shape(spatial_shape, config.sampling.stride))
    live_count = sum(call.is_live.sum() for call in calls) * tile_size * len(calls[0].mean_squares)
    sampled_fraction = config.sampling.is_sampled(np.indices(spatial_shape)).mean()
    return {
        "sampling": str(config),
        "macs_skipped": float(skipped_count / output_count),
        "macs_not_executed": float(1 - sampled_fraction - live_count / output_count),
        "false_zero_rate": float(false_zero_count / (skipped_count or 1)),
        "channel_groups": 1,
        "mask": calls[0].skipped_fractions,
    }
