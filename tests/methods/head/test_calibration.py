"""Tests PruneHead's calibration, its report, and its errors."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lutjax
from lutjax.planning.calibration import AccuracyTarget, mark_held_out
from tests.support.common import assert_close, draw_normal
from tests.support.head import (
    OUTPUT_COUNT,
    compute_agreement,
    compute_dense_logits,
    compute_float64_logits,
    draw_hidden_states,
    is_exact,
    make_clustered_head_params,
    optimize_with_pruned_head,
)

PARAMS = make_clustered_head_params()


@functools.cache
def get_calibrated_model():
    return optimize_with_pruned_head(compute_dense_logits, row_count=3000)


def optimize_with_calibration(calibration, params=PARAMS, **rule_options):
    rules = [lutjax.PruneHead(**rule_options)]
    return lutjax.optimize(
        compute_dense_logits, params, draw_hidden_states(1), rules=rules, calibration=calibration
    )


def test_target_and_reported_metrics_hold_on_unseen_data():
    apply, state = get_calibrated_model()
    hidden = draw_hidden_states(12, 256, seed=7)
    actual = np.stack([apply(state, batch) for batch in hidden])
    expected = compute_float64_logits(PARAMS, hidden)
    details = apply.report[0].details
    assert compute_agreement(actual, expected) >= 0.99 and details["agreement"] >= 0.99
    assert details["share_scored"] < 0.1
    assert is_exact(actual, expected).mean() == pytest.approx(details["share_scored"], rel=0.5)
    log_p, log_q = jax.nn.log_softmax(expected), jax.nn.log_softmax(actual)
    assert (np.exp(log_p) * (log_p - log_q)).sum(-1).mean() == pytest.approx(details["kl"], rel=0.3)
    assert details["kl"] <= 0.005 and abs(np.exp(log_p) - np.exp(log_q)).sum(-1).mean() / 2 < 0.03
    actual_top5, expected_top5 = (np.argsort(logits)[..., -5:] for logits in (actual, expected))
    recall = (actual_top5[..., None] == expected_top5[..., None, :]).any(-1).mean()
    assert recall == pytest.approx(details["top5_recall"], abs=0.02)
    assert all(word in str(apply.report) for word in ("agreement", "recall", "KL", "scored"))
    assert "<img" in apply.report._repr_html_()
    assert len(apply.report.plot().axes[0].lines[0].get_xdata()) >= 3


def test_apply_masked_preserves_argmax_of_allowed_outputs():
    apply, state = get_calibrated_model()
    hidden, allowed = draw_hidden_states(256, seed=8), np.arange(OUTPUT_COUNT) % 97 == 0
    expected = compute_float64_logits(PARAMS, hidden)[:, allowed]
    assert compute_agreement(apply(state, hidden)[:, allowed], expected) < 0.99
    assert compute_agreement(apply.masked(state, allowed, hidden)[:, allowed], expected) >= 0.99
    with pytest.raises(ValueError, match="fits no pruned head"):
        apply.masked(state, allowed[:9], hidden)


def test_large_batch_uses_dense_product():
    apply, state = get_calibrated_model()
    hidden = draw_hidden_states(999)
    expected = compute_dense_logits(PARAMS, hidden)
    assert_close(apply(state, hidden), expected)
    assert_close(jax.vmap(apply, (None, 0))(state, hidden), expected)


def test_prepare_rejects_changed_weights_after_calibration():
    apply, state = get_calibrated_model()
    assert_close(apply.prepare(jax.tree.map(np.array, PARAMS)), state, 0)
    with pytest.raises(ValueError, match="calibrated for other weights: bias"):
        apply.prepare(PARAMS | {"bias": PARAMS["bias"].at[3].add(1e-3)})
    with pytest.raises(ValueError, match="cannot be called under jit"):
        jax.jit(apply.prepare)(PARAMS)


def test_prepare_reclusters_new_weights_with_threshold():
    apply, _ = optimize_with_pruned_head(compute_dense_logits, threshold=4.0)
    params = make_clustered_head_params(seed=1)
    state, hidden = apply.prepare(params), 12 * params["weights"][:20]
    assert compute_agreement(apply(state, hidden), compute_float64_logits(params, hidden)) == 1
    allowed = np.ones(OUTPUT_COUNT, bool)
    assert_close(apply.masked(state, allowed, hidden), compute_dense_logits(params, hidden))


def test_differentiation_raises_value_error():
    apply, state = get_calibrated_model()
    with pytest.raises(ValueError, match="no derivatives"):
        jax.grad(lambda hidden: apply(state, hidden).sum())(draw_hidden_states(2))


def test_export_with_symbolic_batch_size():
    apply, state = get_calibrated_model()
    hidden = draw_hidden_states(8)
    expected = apply(state, hidden)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 24"), jnp.float32)
    exported = jax.export.export(jax.jit(apply), platforms=["cpu", "cuda", "tpu"])(state, spec)
    assert_close(exported.call(state, hidden), expected)
    hidden = draw_hidden_states(300)
    assert_close(exported.call(state, hidden), compute_dense_logits(PARAMS, hidden))


def test_regression_head_meets_max_error():
    params, hidden = make_clustered_head_params(noise=0.03), draw_hidden_states(256, seed=9)
    apply, state = optimize_with_pruned_head(compute_dense_logits, params, max_error=0.05)
    actual, expected = apply(state, hidden), compute_float64_logits(params, hidden)
    assert 0.001 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) <= 0.05
    assert apply.report[0].details["share_scored"] < 0.2


def test_unsuitable_weights_are_rejected_with_reason():
    def get_reason(params, **rule_options):
        apply, _ = optimize_with_calibration([(4 * draw_normal(600, 24),)], params, **rule_options)
        assert not apply.report[0].applied
        return apply.report[0].reason

    assert "NaN or infinity" in get_reason(PARAMS | {"bias": PARAMS["bias"].at[0].set(np.nan)})
    assert "above max_dissimilarity=0.5" in get_reason(PARAMS, max_dissimilarity=0.5)
    assert "too many exact outputs" in get_reason(PARAMS, top_k=300)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "at least 490 rows .* got none"),
        (iter([]), "at least 490 rows .* got none"),
        (
            itertools.cycle([(np.tile(draw_hidden_states(100), (200, 1)),)]),
            "at least 490 distinct rows .* got 100",
        ),
        ([(draw_hidden_states(9), np.arange(9))], "without labels"),
        ([(np.ones((9, 5)),)], "fails on calibration data"),
        ([(np.ones((9, 24), np.uint8),)], "uint8 where the example has float32"),
        ("text", "iterable of argument tuples"),
    ],
)
def test_invalid_calibration_data_raises_value_error(calibration, message):
    with pytest.raises(ValueError, match=message):
        optimize_with_calibration(calibration)


@pytest.mark.parametrize(
    "rule_options",
    [
        *({"agreement": 99}, {"agreement": 1}, {"max_error": 0}, {"preset": 0}),
        *({"cluster_size": 0}, {"top_k": 0}, {"top_k": 2.5}, {"top_k": 5, "threshold": 0}),
    ],
)
def test_invalid_options_raise_value_error(rule_options):
    with pytest.raises(ValueError, match=next(iter(rule_options))):
        lutjax.PruneHead(**rule_options)


@pytest.mark.slow
def test_calibration_from_reused_buffer_stops_early_and_is_deterministic():
    def generate_batches():
        buffer = np.empty((4096, 24), np.float32)
        for seed in range(7):
            buffer[:] = draw_hidden_states(4096, seed=seed)
            yield buffer
        raise AssertionError("Calibration must stop reading after 24,576 rows.")

    apply, first_state = optimize_with_calibration(generate_batches(), force=True)
    _, second_state = optimize_with_calibration(generate_batches(), force=True)
    assert apply.report[0].details["rows_measured"] == 8192
    assert_close(first_state, second_state, 0)


def test_confidence_margin_decreases_with_sample_size():
    target = AccuracyTarget(0.99)
    assert target.accepts_misses(np.zeros(390, bool))
    assert not target.accepts_misses(np.zeros(389, bool))
    periodic_misses = np.arange(10_000) % 143 == 0
    assert target.accepts_misses(periodic_misses)
    assert not target.accepts_misses(periodic_misses[:1000])
    assert not target.accepts_misses(np.sort(periodic_misses))
    assert mark_held_out([1] * 490, 245, target, seed=0).sum() == 390
