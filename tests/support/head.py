"""Output layers with synthetic clusters, and inputs that are each aligned with one output."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import lutjax
from lutjax.core.model import Model, split_params

OUTPUT_COUNT, FEATURES = 1531, 24


@functools.cache
def make_clustered_head_params(
    output_count=OUTPUT_COUNT, feature_count=FEATURES, seed=0, noise=0.25
):
    """Returns a bias, and unit-norm weight rows in clusters of about 24."""
    rng = np.random.default_rng(seed)
    centroids = rng.normal(size=(output_count // 24, feature_count))
    weights = centroids[rng.integers(len(centroids), size=output_count)]
    weights += noise * rng.normal(size=weights.shape)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    bias = 0.1 * rng.normal(size=output_count)
    return {"weights": jnp.asarray(weights, jnp.float32), "bias": jnp.asarray(bias, jnp.float32)}


def draw_hidden_states(*shape, seed=1, signal_scale=12):
    """Returns `[*shape, FEATURES]`: random weight rows times `signal_scale`, plus unit noise."""
    rng = np.random.default_rng([seed, *shape])
    weights = np.asarray(make_clustered_head_params()["weights"])
    rows = signal_scale * weights[rng.integers(OUTPUT_COUNT, size=shape)]
    return (rows + rng.normal(size=rows.shape)).astype(np.float32)


def compute_dense_logits(params, hidden):
    return hidden @ params["weights"].T + params["bias"]


def prepend_head(use):
    """Returns a function of `(params, hidden, *args)` that computes `use(logits, *args)`."""
    return lambda params, hidden, *args: use(compute_dense_logits(params, hidden), *args)


def compute_float64_logits(params, hidden):
    float64_params = jax.tree.map(lambda array: np.asarray(array, np.float64), params)
    return compute_dense_logits(float64_params, np.asarray(hidden))


def compute_agreement(actual, expected):
    """Returns the fraction of rows with the same argmax."""
    return np.mean(np.argmax(actual, -1) == np.argmax(expected, -1))


def is_exact(actual, expected):
    """Returns, for each element, whether it is equal up to float32 rounding."""
    return np.isclose(actual, expected, rtol=0, atol=2e-5)


def optimize_with_pruned_head(fn, params=None, *args, row_count=1024, **rule_options):
    """Forces PruneHead on `fn(params, hidden, *args)`, with `row_count` calibration rows."""
    params = params or make_clustered_head_params()
    rule = lutjax.PruneHead(force=True, **rule_options)
    calibration = [(draw_hidden_states(row_count), *args)] if rule.is_calibrated else None
    return lutjax.optimize(
        fn, params, draw_hidden_states(256), *args, rules=[rule], calibration=calibration
    )


def find_head_layers(fn, *example, params=None, **rule_options):
    """Returns PruneHead's matches and rejected matches in `fn`, without fitting them."""
    structure, weights = split_params(params or make_clustered_head_params())
    graph, _ = Model(fn, structure, {}).trace(list(weights.values()), example, {})
    return list(lutjax.PruneHead(**rule_options).find_layers(graph))
