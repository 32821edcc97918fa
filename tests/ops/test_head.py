"""Tests the clustered output layer's pure functions against the method's definition."""

import functools

import jax
import numpy as np
import pytest

from lutjax import ops
from tests.support.head import (
    FEATURES,
    OUTPUT_COUNT,
    compute_agreement,
    compute_float64_logits,
    draw_hidden_states,
    is_exact,
    make_clustered_head_params,
)

PARAMS = make_clustered_head_params()
WEIGHTS, BIAS = np.asarray(PARAMS["weights"]), np.asarray(PARAMS["bias"])
compute_logits = jax.jit(ops.head_logits)


@functools.cache
def get_sketched_head():
    return ops.sketch_head(WEIGHTS, draw_hidden_states(600), BIAS, slack=2.5)


@pytest.mark.parametrize("preset", [None, 0.0, np.linspace(-1, 1, FEATURES)])
def test_threshold_head_matches_reference(preset):
    weights = WEIGHTS * np.where(np.arange(OUTPUT_COUNT) % 400, 1, 5)[:, None].astype(np.float32)
    head = ops.cluster_head(weights, BIAS, threshold=0.0, preset=preset)
    assert list(head.outliers) == [0, 400, 800, 1200]
    hidden = draw_hidden_states(9).astype(np.float64)
    # These select no cluster, a few, many, and all.
    for threshold in (np.inf, 8.0, 0.5, -np.inf):
        expected = hidden @ weights.T + BIAS
        for members in map(np.unique, np.asarray(head.members)):
            centroid = weights[members].mean(0)
            is_pruned = hidden @ centroid + BIAS[members].max() < threshold
            estimates = hidden @ (centroid if preset is None else preset * np.ones(FEATURES))
            expected[np.ix_(is_pruned, members)] = estimates[is_pruned, None] + BIAS[members]
        actual = compute_logits(head._replace(threshold=threshold), hidden)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_norm_band_widens_and_splits_into_sub_bands():
    weights = np.array([0.45, 0.75, 0.95, 1, 1, 1.05, 1.25, 1.55])[:, None]

    def assign_bands(**options):
        return list(ops.NormBand(**options).assign(weights))

    assert assign_bands(width=0.1, least_share=0.5) == [-1, -1, 0, 0, 0, 0, -1, -1]
    assert assign_bands(width=0.1, least_share=0.75, step=0.09) == [-1, 0, 1, 1, 1, 1, 2, -1]
    assert assign_bands(width=0.3, least_share=0.5, sub_bands=1) == [-1, 0, 0, 0, 0, 0, 0, -1]


def test_sub_bands_are_clustered_separately():
    weights = WEIGHTS * np.linspace(0.3, 1.7, OUTPUT_COUNT, dtype=np.float32)[:, None]
    band = ops.NormBand(width=0.2, least_share=0.9)
    band_indices = band.assign(weights)
    members = np.asarray(ops.cluster_head(weights, threshold=0, band=band).members)
    assert band_indices.max() >= 2
    assert (band_indices[members] == band_indices[members[:, :1]]).all()
    assert set(members.ravel()) == set(np.flatnonzero(band_indices >= 0))


def test_clustering_recovers_synthetic_clusters():
    members = np.asarray(ops.cluster_head(WEIGHTS, threshold=0).members)
    residuals = WEIGHTS[members] - WEIGHTS[members].mean(1, keepdims=True)
    assert np.square(residuals).sum(-1).mean() < 0.1  # 0.06 within the true clusters, 1 overall
    assert members.size < 1.6 * OUTPUT_COUNT


def test_dissimilarity():
    assert ops.dissimilarity([[3, 4], [3, -4]]) == pytest.approx(0.8)
    assert ops.dissimilarity(np.zeros((3, 2))) == 0


def test_largest_output_is_exact_and_a_larger_slack_selects_more_outputs():
    exact_fractions = []
    hidden = np.vstack([draw_hidden_states(150, seed=2, signal_scale=scale) for scale in (12, 0)])
    for slack in (2.5, 20.0):
        actual = np.asarray(compute_logits(get_sketched_head()._replace(slack=slack), hidden))
        expected = compute_float64_logits(PARAMS, hidden)
        exact_mask = is_exact(actual, expected)
        assert exact_mask[np.arange(300), actual.argmax(1)].all()
        assert compute_agreement(actual, expected) >= 0.99
        exact_fractions.append(exact_mask.mean())
    assert exact_fractions[0] < 0.1 and exact_fractions[0] < exact_fractions[1]


def test_rows_of_a_batch_are_independent():
    head, hidden = get_sketched_head(), draw_hidden_states(2, 3)
    hidden[0, 0] = np.nan
    batched = np.asarray(compute_logits(head, hidden))
    assert np.isnan(batched[0, 0]).all()
    np.testing.assert_allclose(batched[1, 2], compute_logits(head, hidden[1, 2]), atol=1e-4)
    vmapped = jax.jit(jax.vmap(ops.head_logits, (None, 0)))(head, hidden)
    np.testing.assert_allclose(vmapped, batched, atol=1e-4)
    assert compute_logits(head, hidden[:0]).shape == (0, 3, OUTPUT_COUNT)


def test_mask_preserves_argmax_of_allowed_outputs():
    hidden, rng = draw_hidden_states(300, seed=3), np.random.default_rng(0)
    mask = rng.random((300, OUTPUT_COUNT)) < np.geomspace(0.001, 0.5, 300)[:, None]
    actual = np.asarray(compute_logits(get_sketched_head(), hidden, mask))
    assert np.isfinite(actual).all()
    expected = np.where(mask, compute_float64_logits(PARAMS, hidden), -np.inf)
    assert compute_agreement(np.where(mask, actual, -np.inf), expected) >= 0.99


@pytest.mark.parametrize("zero_count", [500, OUTPUT_COUNT])
def test_duplicate_and_zero_weight_rows(zero_count):
    weights, hidden = WEIGHTS.copy(), draw_hidden_states(9)
    weights[-700:], weights[:zero_count] = weights[-1], 0
    expected = hidden @ weights.T + BIAS
    for head in (
        ops.sketch_head(weights, draw_hidden_states(200), BIAS),
        ops.cluster_head(weights, BIAS, threshold=1.0),
    ):
        actual = np.asarray(compute_logits(head, hidden))
        if head.slack is None:
            assert is_exact(actual[:, :zero_count], expected[:, :zero_count]).mean() > 0.9
        else:
            # A zero row's logit is its bias. The others have a standard deviation of about 2.5.
            assert np.median(abs(actual - expected)[:, :zero_count]) < 0.05
        assert np.isfinite(actual).all()
        np.testing.assert_allclose(actual.max(1), expected.max(1), atol=1e-4)


def compute_masked_logits(mask):
    return ops.head_logits(get_sketched_head(), draw_hidden_states(2), mask)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.cluster_head(WEIGHTS * np.inf, threshold=0), "finite"),
        (lambda: ops.cluster_head(WEIGHTS.T, BIAS, threshold=0), r"\[outputs, features\]"),
        (lambda: ops.cluster_head(WEIGHTS, threshold=0, preset=[1, 2]), "preset"),
        (lambda: ops.cluster_head(WEIGHTS, threshold=np.nan), "threshold"),
        (lambda: ops.sketch_head(WEIGHTS, np.ones((0, FEATURES))), "hidden"),
        (lambda: ops.sketch_head(WEIGHTS, draw_hidden_states(9), slack=-1), "slack"),
        (lambda: ops.NormBand(step=0), "positive"),
        (lambda: ops.head_logits(get_sketched_head(), np.ones(3)), "hidden"),
        (lambda: compute_masked_logits(np.ones(5, bool)), "mask must broadcast"),
        (lambda: compute_masked_logits(np.zeros(OUTPUT_COUNT)), "boolean"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
