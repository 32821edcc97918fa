"""Estimates the work saved and the error caused by each candidate threshold of each channel."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.core.progress import track_steps
from lutjax.graph.nodes import Graph
from lutjax.graph.patterns.scores import find_scores
from lutjax.graph.replay import wrap_with_shardings
from lutjax.methods.zeros.instrumentation import InstrumentedModel
from lutjax.methods.zeros.pattern import ConvReluMatch
from lutjax.methods.zeros.predictor import PredictorConfig
from lutjax.ops.common.config import use_op_config
from lutjax.ops.zeros.convolution import measure_levels
from lutjax.ops.zeros.sampling import Sampling, compute_predictor_scores
from lutjax.planning.calibration import CalibrationItem, ComputeFunction
from lutjax.sharding.arrays import copy_to_host

# The candidate thresholds, as multiples of an item's level. They are densest near zero.
_THRESHOLDS = np.sinh(np.arange(-24, 25) / 6) / 8
# A layer that is not scale-invariant skips outputs up to this factor beyond the measured levels.
_LEVEL_MARGIN = 1.5
# More outputs of the layers than these change the histograms little.
_MAX_OUTPUT_COUNT = 2**27


class SensitivityHistogram(NamedTuple):
    """One layer's cumulative savings and errors, for each configuration, filter and threshold.

    The error of a false zero is the square of its first-order effect on the function's outputs.
    """

    configs: Sequence[PredictorConfig]
    thresholds: np.ndarray  # [filters, thresholds]
    saved_macs: np.ndarray  # [configs, filters, thresholds]
    squared_errors: np.ndarray  # [configs, filters, thresholds]
    total_macs: int  # over all batches
    level_ranges: np.ndarray  # [configs, 2, filters]


def collect_sensitivity(
    model: InstrumentedModel,
    batches: Sequence[CalibrationItem],
    configs: Mapping[str, Sequence[PredictorConfig]],
    scale_invariant_keys: Container[str],
    uses_margin: bool,
    seed: int,
) -> dict[str, SensitivityHistogram]:
    """Returns a histogram for each layer in `configs`, by match key.

    Args:
        model: the function to run.
        batches: the data to measure on, of which large layers use only the start.
        configs: each layer's candidate configurations.
        scale_invariant_keys: the layers that may skip outputs at any level. The others skip only
            at the levels that `batches` cover.
        uses_margin: whether to measure the error of the margin between each row's top two scores,
            instead of the error of all scores.
        seed: for the random signs of the cotangents.
    """

    def compute_errors(
        graph: Graph, compute: ComputeFunction, rng_key: Array
    ) -> dict[str, tuple[Array, Array]]:
        """Returns each ReLU's input, and the squared error of a zero in place of each output."""
        layers = {key: layer for key, layer in model.find_layers(graph).items() if key in configs}
        ys, gradients = _compute_gradients(model, graph, compute, layers, uses_margin, rng_key)
        with use_op_config():
            return {
                key: (ys[key], jnp.square(layer.activation(ys[key]) * gradients[key]))
                for key, layer in layers.items()
            }

    compiled, macs = model.calibration.compile_function(compute_errors), Counter[str]()
    totals, levels = dict[str, np.ndarray](), defaultdict[str, list[np.ndarray]](list)
    output_count = 0
    progress = track_steps("SkipZeros: measuring sensitivity", batches)
    for index, batch in enumerate(progress):
        layers = model.find_layers(model.calibration.get_graph(batch))
        for key, arrays in compiled(batch, jax.random.key(seed + index)).items():
            # Outside the model's program, so that layers of one shape share the compilation.
            host_arrays = list(map(copy_to_host, arrays))
            with use_op_config():
                histograms = [
                    _compute_histogram(
                        *host_arrays,
                        layers[key].macs / arrays[0].shape[-1],
                        x.sampling,
                        x.keeps_live_tiles,
                    )
                    for x in configs[key]
                ]
            sums, item_levels = zip(*jax.tree.map(copy_to_host, histograms), strict=True)
            totals[key] = totals.get(key, 0) + np.nan_to_num(np.stack(sums, 1, dtype=np.float64))
            levels[key].append(np.stack(item_levels))
        macs.update({key: layer.macs for key, layer in layers.items()})
        output_count += sum(math.prod(layer.shape) for layer in layers.values())
        if output_count >= _MAX_OUTPUT_COUNT:
            break
    return {
        key: SensitivityHistogram(
            configs[key],
            np.broadcast_to(_THRESHOLDS, saved_macs.shape[1:]),
            saved_macs,
            squared_errors,
            macs[key],
            _compute_level_ranges(np.concatenate(levels[key], 1), key in scale_invariant_keys),
        )
        for key, (saved_macs, squared_errors) in totals.items()
    }


def _compute_level_ranges(levels: np.ndarray, is_scale_invariant: bool) -> np.ndarray:
    """Reduces `[configs, items, filters]` to lower and upper bounds, `[configs, 2, filters]`."""
    is_measured = np.isfinite(levels) & (levels > 0)
    min_levels = levels.min(1, where=is_measured, initial=np.inf) / _LEVEL_MARGIN
    max_levels = levels.max(1, where=is_measured, initial=0) * _LEVEL_MARGIN
    ranges = np.stack([min_levels, max_levels], 1)
    return np.broadcast_to([[0], [np.inf]], ranges.shape) if is_scale_invariant else ranges


def _compute_gradients(
    model: InstrumentedModel,
    graph: Graph,
    compute: ComputeFunction,
    layers: Mapping[str, ConvReluMatch],
    uses_margin: bool,
    rng_key: Array,
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Returns each ReLU's input, and the gradient of the scores with respect to its output.

    Without differentiable scores, the gradient is taken as 1 over the input's standard deviation.
    """
    is_differentiable = not any(node.contains_primitive("while") for node in graph.nodes)
    candidates = map(find_scores, model.get_evaluated_outputs(graph))
    scores = [value for value in candidates if value and is_differentiable]

    def run_perturbed(perturbations: Mapping[str, Array]) -> tuple[list[Array], dict[str, Array]]:
        preactivations = {}

        def perturb_output(key: str, layer: ConvReluMatch, y: Array) -> Array:
            preactivations[key] = y.astype(jnp.float32)
            return layer.activation(y) + perturbations[key]

        outputs = [*scores, *(layer.output for layer in layers.values())]
        arrays = compute(outputs, model.build_replacements(graph, layers, perturb_output))
        return arrays[: len(scores)], preactivations

    zeros = {key: jnp.zeros(layer.shape, jnp.float32) for key, layer in layers.items()}
    if not scores:
        preactivations = run_perturbed(zeros)[1]
        return preactivations, {key: 1 / (y.std() + 1e-20) for key, y in preactivations.items()}
    score_arrays, pullback, preactivations = jax.vjp(run_perturbed, zeros, has_aux=True)
    draw_cotangents = wrap_with_shardings(
        lambda ys, rng_key: [_draw_cotangent(y, uses_margin, rng_key) for y in ys], scores
    )
    return preactivations, pullback(draw_cotangents(score_arrays, rng_key))[0]


@use_op_config()
def _draw_cotangent(scores: Array, uses_margin: bool, rng_key: Array) -> Array:
    """Returns a cotangent for `scores`. Its signs are random, so that rows do not cancel."""
    if not uses_margin or math.prod(scores.shape[-1:]) < 2:
        return jax.random.rademacher(rng_key, scores.shape, scores.dtype)
    top_two = jax.nn.one_hot(jax.lax.top_k(scores, 2)[1], scores.shape[-1], dtype=scores.dtype)
    signs = jax.random.rademacher(rng_key, (*scores.shape[:-1], 1), scores.dtype)
    return (top_two[..., 0, :] - top_two[..., 1, :]) * signs


@jax.jit(static_argnames=("sampling", "keeps_live_tiles"))
def _compute_histogram(
    y: Array,
    output_errors: Array,
    macs_per_filter: float,
    sampling: Sampling,
    keeps_live_tiles: bool,
) -> tuple[Array, Array]:
    """Computes the histogram of one batch, given the ReLU's input `y`.

    Returns:
        The saved MACs and the squared errors, `[2, filters, thresholds]`, and the mean level
        of the filters, `[items, filters]`.
    """
    config = PredictorConfig(sampling, keeps_live_tiles)
    filter_count, bin_count = y.shape[-1], len(_THRESHOLDS) + 1
    levels = measure_levels(config.get_cell_samples(y))
    scores = compute_predictor_scores(y, config.sampling)
    # At a level of 0, every relative threshold gives an absolute threshold of 0.
    scores = jnp.where(levels > 0, scores / levels, jnp.where(scores > 0, jnp.inf, -jnp.inf))
    # Inverts the formula of `_THRESHOLDS`, to find the lowest one that skips each output.
    bins = jnp.ceil(6 * jnp.arcsinh(8 * config.pool_scores(scores))) + len(_THRESHOLDS) // 2
    bins = jnp.clip(bins, 0, bin_count - 1).astype(int)
    bins = (bins + bin_count * jnp.arange(filter_count)).ravel()

    weights = jnp.stack([jnp.ones_like(output_errors), output_errors], -1).reshape(-1, 2)
    sums = jax.ops.segment_sum(weights, bins, filter_count * bin_count)
    skipped_counts, squared_errors = sums.T.reshape(2, filter_count, -1).cumsum(-1)[..., :-1]
    saved_fractions = skipped_counts * (filter_count / y.size)
    if config.keeps_live_tiles:
        # Work that is not executed counts a second time.
        sampled_fraction = config.compute_sample_mask(y).mean()
        saved_fractions += saved_fractions / (1 - sampled_fraction) - sampled_fraction
        squared_errors = jnp.broadcast_to(squared_errors.mean(0), squared_errors.shape)
    mean_levels = levels.reshape(-1, filter_count).mean(-1, keepdims=True).repeat(filter_count, -1)
    return jnp.stack([saved_fractions * macs_per_filter, squared_errors]), mean_levels
