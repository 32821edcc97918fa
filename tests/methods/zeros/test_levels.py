"""Tests that a SkipZeros calibration is valid at any input level, for its layers and outputs."""

import jax
import numpy as np
import pytest

import lutjax
from lutjax.core.model import Model, split_params
from tests.methods.zeros.test_rule import (
    PARAMS,
    classify,
    draw_smooth_signals,
    get_calibrated_classifier,
    optimize_with_calibration,
)
from tests.support.common import assert_close, conv1d, draw_normal
from tests.support.head import compute_agreement


def classify_without_bias(params, x):
    x = jax.nn.relu(conv1d(x, params["first"], "SAME"))
    return jax.nn.relu(conv1d(x, params["second"], "SAME")).mean(1) @ params["last"]


def test_network_without_biases_skips_same_outputs_at_any_gain():
    apply, state = optimize_with_calibration(
        classify_without_bias, [draw_smooth_signals(1000, 1)], agreement=0.95
    )
    assert all(entry.details["macs_skipped"] > 0.15 for entry in apply.report)
    x = draw_smooth_signals(1000, 2)
    gains = np.exp2(np.random.default_rng(0).integers(-10, 10, (1000, 1))).astype("f")
    actual = apply(state, x)
    assert 0.95 <= compute_agreement(actual, classify_without_bias(PARAMS, x)) < 1
    assert_close(apply(state, x * gains[..., None]) / gains, actual)


@pytest.mark.parametrize("gain", [0.01, 0.1, 0.3, 0.5, 3, 10])
def test_network_with_biases_meets_agreement_at_other_gains(gain):
    apply, state = get_calibrated_classifier()
    x = gain * draw_smooth_signals(4000, 2)
    assert compute_agreement(apply(state, x), classify(PARAMS, x)) >= 0.99


def test_scalar_output_per_item_meets_relative_error_bound():
    def fn(params, x):
        hidden = jax.nn.relu(conv1d(x, params["first"], "SAME"))
        return hidden.max(1), hidden[:, 5, 0]

    apply, state = optimize_with_calibration(fn, [draw_smooth_signals(600, 1)], agreement=0.9)
    x = draw_smooth_signals(2000, 2)
    actual, expected = apply(state, x)[1], fn(PARAMS, x)[1]
    assert np.linalg.norm(actual - expected) <= 0.12 * np.linalg.norm(expected)


def test_match_key_depends_on_kernel_and_epilogue_computation():
    def get_match_key(transform_kernel, transform_output=lambda y, length: y, length=9):
        def fn(kernel, x):
            y = conv1d(x, transform_kernel(kernel, length))
            return jax.nn.relu(transform_output(y, length))

        structure, weights = split_params(draw_normal(3, 4, 8))
        graph, _ = Model(fn, structure, {}).trace(
            [*weights.values()], [draw_normal(2, length, 4)], {}
        )
        return lutjax.SkipZeros().find_matches(graph)[0].key

    identity, divide = (lambda x, length: x), (lambda x, length: x / length)
    assert get_match_key(identity) == get_match_key(identity, length=20)
    keys = [get_match_key(identity), get_match_key(lambda kernel, _: -kernel)]
    pairs = [(divide, identity), (identity, divide)]
    keys += [get_match_key(*pair, length) for pair in pairs for length in (9, 20)]
    assert len(set(keys)) == len(keys)


def label_frames(params, x, bias=0):
    return jax.nn.relu(conv1d(x, params["first"], "SAME")) @ draw_normal(16, 6) + bias


def test_network_with_output_bias_meets_agreement_at_other_gains():
    def fn(params, x):
        return label_frames(params, x, 3 * draw_normal(6))

    apply, state = optimize_with_calibration(fn, [draw_smooth_signals(400, 1) / 10])
    for gain in (0.1, 0.2, 1, 10):
        x = gain * draw_smooth_signals(1000, 2)
        assert compute_agreement(apply(state, x), fn(PARAMS, x)) >= 0.99


def test_level_estimate_ignores_outliers():
    apply, state = optimize_with_calibration(
        label_frames, [draw_smooth_signals(400, 1)], agreement=0.97
    )
    x = np.tile(draw_smooth_signals(200, 2), (1, 4, 1))
    x[:, 10] = 1e6
    assert compute_agreement(apply(state, x)[:, 20:], label_frames(PARAMS, x)[:, 20:]) >= 0.96


def test_ids_meet_agreement_with_max_error():
    def fn(params, x):
        return (scores := label_frames(params, x)), scores.argmax(-1)

    apply, state = optimize_with_calibration(fn, [draw_smooth_signals(400, 1)], max_error=0.3)
    x = draw_smooth_signals(1000, 2)
    assert np.mean(apply(state, x)[1] == fn(PARAMS, x)[1]) >= 0.988


def test_runtime_mask_on_scores_is_rejected():
    def fn(params, x, allowed):
        return jax.numpy.where(allowed, label_frames(params, x), -np.inf).argmax(-1)

    example = draw_smooth_signals(2, 0), np.ones(6, bool)
    rules = [lutjax.SkipZeros()]
    apply, _ = lutjax.optimize(fn, PARAMS, *example, rules=rules, calibration=[example])
    assert not apply.report[0].applied and "masks the scores" in apply.report[0].reason
