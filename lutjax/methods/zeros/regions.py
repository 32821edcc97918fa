"""Finds the layers with constant regions, and tunes the tolerance for nearly constant ones."""

import bisect
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from lutjax.graph.nodes import Graph
from lutjax.methods.zeros.accuracy import AccuracyEvaluator, find_last_passing
from lutjax.methods.zeros.instrumentation import InstrumentedModel
from lutjax.methods.zeros.match import ZerosMatch
from lutjax.methods.zeros.planned_model import PlannedModel
from lutjax.methods.zeros.rewrite_group import LayerSettings, read_layer_input
from lutjax.ops.common.config import use_op_config
from lutjax.ops.zeros.background import measure_distances
from lutjax.ops.zeros.repeats import ROUNDING_TOLERANCE
from lutjax.planning.calibration import CalibrationItem, ComputeFunction
from lutjax.sharding.arrays import copy_to_host, run_with_auto_axes

type Settings = Mapping[ZerosMatch, LayerSettings]

# The layers whose input may be flattened, from the first on. Later ones leave little to skip.
_MAX_FLATTENED_DEPTH = 3
# Flattening must skip this much more of all multiply-adds. The second ends the search.
_MIN_GAIN, _SUFFICIENT_GAIN = 0.1, 0.3
_FLATTENED_FRACTIONS = np.arange(1, 40) / 40
_MAX_RELATIVE_DISTANCE = 0.5
_LOW_GAINS, _OTHER_GAINS = (0.1, 0.25), (0.5, 2.0, 10.0)
_LOW_LEVEL_QUANTILE, _LEVEL_MARGIN = 0.05, 1.5


def make_exact_settings(matches: Sequence[ZerosMatch], model: InstrumentedModel) -> Settings:
    """Returns the settings that skip only equal inputs, for the layers that have a kernel."""
    computed = model.context.example.graph.get_forward_slice(m.conv.output for m in matches)
    return {
        match: LayerSettings(
            forms[0], tolerance=ROUNDING_TOLERANCE * (match.conv.input in computed)
        )
        for match in matches
        if (forms := match.list_kernel_forms(model.context.weights))
    }


def compute_skipped_fraction(details: Mapping[ZerosMatch, Mapping[str, Any]]) -> float:
    """Returns the fraction of these layers' multiply-adds that is not executed."""
    skipped_macs = sum(match.macs * x["macs_not_executed"] for match, x in details.items())
    return skipped_macs / (sum(match.macs for match in details) or 1)


@dataclasses.dataclass(frozen=True)
class BackgroundTuner:
    """Chooses a layer whose input is flattened, and the largest tolerance that meets the target.

    Attributes:
        settings: those without flattening.
        batches: the data on which distances and skipped work are measured.
    """

    model: InstrumentedModel
    accuracy: AccuracyEvaluator
    settings: Settings
    batches: Sequence[CalibrationItem]

    def tune(self) -> Settings:
        """Returns `settings` itself, if no flattening is both accurate and useful."""
        best = self.settings
        baseline = best_fraction = self._measure_fraction(self.model.build_plan(best))
        for match in list(self.settings)[:_MAX_FLATTENED_DEPTH]:
            if best_fraction >= min(baseline + _SUFFICIENT_GAIN, 1 - _MIN_GAIN):
                break
            if result := self._tune_layer(match, best_fraction + _MIN_GAIN):
                best, best_fraction = result
        return best

    def _measure_fraction(self, plan: PlannedModel) -> float:
        return compute_skipped_fraction(plan.measure_regions(self.batches))

    def _tune_layer(self, match: ZerosMatch, min_fraction: float) -> tuple[Settings, float] | None:
        """Returns the settings that flatten this layer's input, and the fraction that they skip."""
        if not (candidates := self._list_tolerances(match)):
            return None

        def build_settings(tolerances: Sequence[float]) -> Settings:
            background = np.array(tolerances, np.float32)
            return {
                **self.settings,
                match: dataclasses.replace(self.settings[match], background=background),
            }

        # One compiled program serves all tolerances.
        get_plan = self.model.build_plan(build_settings(candidates[0])).with_background

        @functools.cache
        def measure_fraction(tolerances: tuple[float, ...]) -> float:
            return self._measure_fraction(get_plan(tolerances))

        @functools.cache
        def is_accurate(tolerances: tuple[float, ...], gains: Sequence[float] = (1,)) -> bool:
            return self.accuracy.meets_target_at(get_plan(tolerances).run_batch, gains)

        if measure_fraction(candidates[-1]) < min_fraction:
            return None
        useful = candidates[bisect.bisect_left(candidates, min_fraction, key=measure_fraction) :]
        is_verified = functools.partial(is_accurate, gains=(*_OTHER_GAINS, *_LOW_GAINS))
        if not (best := find_last_passing(useful, is_accurate, is_verified)):
            return None
        for_low_levels = *best[:2], best[2] * min(_LOW_GAINS)
        if is_accurate(for_low_levels, (*_LOW_GAINS, _OTHER_GAINS[0], 1)):
            best = for_low_levels
        return build_settings(best), measure_fraction(best)

    def _list_tolerances(self, match: ZerosMatch) -> list[tuple[float, ...]]:
        """Returns tolerances for `flatten_background` that replace more and more of the cells."""
        model, plan = self.model, self.model.build_plan({})

        def compute_distances(graph: Graph, compute: ComputeFunction, data: Any) -> list[Array]:
            if not (layer := model.find_matches(graph).get(match.key)):
                return []
            arrays = compute(layer.runtime_inputs, plan.build_replacements(graph, data))

            @use_op_config()
            def measure_input(*arrays: Array) -> Array:
                values = dict(zip(layer.runtime_inputs, arrays, strict=True))
                return measure_distances(read_layer_input(layer, values))[1]

            return [run_with_auto_axes(measure_input, *arrays)]

        compiled = model.calibration.compile_function(compute_distances)
        arrays = (copy_to_host(x) for batch in self.batches for x in compiled(batch, plan.data))
        items = [item[np.isfinite(item)] for array in arrays for item in array]
        if not (items := [item for item in items if item.any()]):
            return []
        min_level = np.quantile([item.max() for item in items], _LOW_LEVEL_QUANTILE) / _LEVEL_MARGIN
        fractions, distances = (
            np.quantile(np.concatenate(parts), _FLATTENED_FRACTIONS).tolist()
            for parts in ([item / item.max() for item in items], items)
        )
        candidates = (
            (min(fraction, _MAX_RELATIVE_DISTANCE), distance, float(min_level))
            for fraction, distance in zip(fractions, distances, strict=True)
            if fraction > 0
        )
        return list(dict.fromkeys(candidates))
