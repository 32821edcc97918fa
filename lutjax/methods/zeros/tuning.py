"""Selects the predictors that skip the most work within the target."""

import collections
import functools
from collections.abc import Callable, Mapping

import numpy as np

from lutjax.methods.zeros.accuracy import find_last_passing
from lutjax.methods.zeros.predictor import Predictor
from lutjax.methods.zeros.sensitivity import SensitivityHistogram
from lutjax.planning.calibration import AccuracyResult

_PENALTY_COUNT, _MIN_SAVED_FRACTION = 2**8 - 1, 0.01
_MAX_CONFIG_COUNT = 24
_BACKOFF_STEPS = (1, 2, 4, 8, 16)


def _select_predictor(
    histogram: SensitivityHistogram, error_penalty: float, backoff_steps: int
) -> Predictor:
    """Returns the predictor that maximises `saved_macs - error_penalty * squared_errors`.

    Each channel's threshold is selected independently, then lowered by `backoff_steps` candidates.
    """
    objective = histogram.saved_macs - error_penalty * histogram.squared_errors
    best = int(np.maximum(objective.max(-1), 0).sum(-1).argmax())
    threshold_indices = objective[best].argmax(-1) - backoff_steps
    selection = np.arange(len(threshold_indices)), threshold_indices.clip(0)
    is_enabled = (objective[best].max(-1) > 0) & (threshold_indices >= 0)
    saved_macs = histogram.saved_macs[best][selection][is_enabled].sum()
    is_enabled &= saved_macs >= _MIN_SAVED_FRACTION * histogram.total_macs
    thresholds = np.where(is_enabled, histogram.thresholds[selection], -np.inf).astype(np.float32)
    return Predictor(histogram.configs[best], thresholds, histogram.level_ranges[best])


def _list_penalties(histograms: Mapping[str, SensitivityHistogram]) -> list[float]:
    """Returns descending error penalties, around the ratios of saved work to error."""
    saved_macs, errors = np.hstack(
        [(h.saved_macs.ravel(), h.squared_errors.ravel()) for h in histograms.values()]
    )
    is_tradeoff = (saved_macs > 0) & (errors > 0)
    ratios = saved_macs[is_tradeoff] / errors[is_tradeoff]
    min_ratio, max_ratio = np.quantile(ratios, [0.01, 0.99]) if len(ratios) else (1, 1)
    return np.geomspace(max_ratio * 100, min_ratio / 100, _PENALTY_COUNT).tolist()


def limit_configs(
    histograms: Mapping[str, SensitivityHistogram],
) -> dict[str, SensitivityHistogram]:
    """Keeps each layer's configurations that win at the most penalties, since each is compiled."""
    limited, penalties = {}, _list_penalties(histograms) if histograms else []
    for key, histogram in histograms.items():
        winners = (_select_predictor(histogram, penalty, 0) for penalty in penalties)
        win_counts = collections.Counter(x.config for x in winners if x.is_enabled)
        configs = [
            config
            for config, _ in win_counts.most_common(max(_MAX_CONFIG_COUNT // len(histograms), 1))
        ]
        if indices := list(map(histogram.configs.index, configs)):
            limited[key] = histogram._replace(
                configs=configs,
                saved_macs=histogram.saved_macs[indices],
                squared_errors=histogram.squared_errors[indices],
                level_ranges=histogram.level_ranges[indices],
            )
    return limited


def tune_predictors(
    histograms: Mapping[str, SensitivityHistogram],
    evaluate: Callable[[Mapping[str, Predictor]], AccuracyResult],
    is_verified: Callable[[Mapping[str, Predictor]], bool] = lambda _: True,
) -> tuple[dict[str, Predictor], AccuracyResult] | None:
    """Bisects for the lowest error penalty at which `evaluate` reports that the target is met.

    The result also passes `is_verified`, which is too slow for each step.

    Returns:
        The predictors by match key and their accuracy, or None if no candidate meets the target.
    """

    def select_predictors(penalty: float, backoff_steps: int = 0) -> dict[str, Predictor]:
        return {key: _select_predictor(h, penalty, backoff_steps) for key, h in histograms.items()}

    penalties = _list_penalties(histograms)
    get_accuracy = functools.cache(lambda *choice: evaluate(select_predictors(*choice)))
    best = find_last_passing(
        penalties,
        lambda penalty: get_accuracy(penalty).meets_target,
        lambda penalty: is_verified(select_predictors(penalty)),
    )
    if best is not None:
        return select_predictors(best), get_accuracy(best)
    # No penalty prevents errors that are too rare to appear in the histograms.
    for backoff_steps in _BACKOFF_STEPS:
        predictors = select_predictors(penalties[0], backoff_steps)
        if (accuracy := evaluate(predictors)).meets_target and is_verified(predictors):
            return predictors, accuracy
    return None
