"""Tests the pattern matching, calibration, report and errors of SkipZeros."""

import functools
import itertools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
from jax import lax

import lutjax
from lutjax.methods.zeros.sensitivity import SensitivityHistogram
from lutjax.methods.zeros.tuning import tune_predictors
from lutjax.planning.calibration import AccuracyResult
from tests.support.common import assert_close, conv1d, draw_normal, draw_params
from tests.support.head import compute_agreement, make_clustered_head_params
from tests.support.kernels import list_kernel_names
from tests.support.zeros import compute_reference_skip_mask

FIXED_THRESHOLD_RULE = lutjax.SkipZeros(threshold=-0.1, criterion="mean", force=True)
SPARSE_GRID_RULE = lutjax.SkipZeros(threshold=0, stride=4, force=True)
SAMPLING = lutjax.ops.Sampling(criterion="mean")


class ResidualBlock(nn.Module):
    activation: object = nn.relu
    rank: int = 2

    @nn.compact
    def __call__(self, x):
        y = nn.Conv(8, (3,) * self.rank, 2, feature_group_count=self.rank % 2 + 1)(x)
        shortcut = nn.Conv(8, (1,) * self.rank, 2)(x)
        return self.activation(shortcut + nn.BatchNorm(use_running_average=True)(y))


@pytest.mark.parametrize(
    ("activation", "shapes"),
    [
        (nn.relu, [(2, 9, 12, 4), (21, 6, 4)]),
        (nn.relu6, [(2, 37, 4)]),
        (lambda y: jnp.clip(y, 0, 6), [(1, 5, 6, 9, 4)]),
        (lambda y: jnp.where(y > 0, y, 0), [(2, 8, 4)]),
        (lambda y: jnp.where(y < 0, 0, y), [(2, 8, 4)]),
    ],
)
def test_fixed_threshold_matches_reference(activation, shapes):
    rank, example = len(shapes[0]) - 2, draw_normal(*shapes[0])
    model = ResidualBlock(activation, rank)
    params = draw_params(model, example)
    apply, state = lutjax.optimize(model, params, example, rules=[FIXED_THRESHOLD_RULE])
    main, shortcut = apply.report
    assert main.applied and "not measured" in main.reason and "larger conv" in shortcut.reason
    for x in (draw_normal(*shape) for shape in shapes[::-1]):
        y = np.asarray(jax.jit(ResidualBlock(lambda y: y, rank).apply)(params, x))
        batched = y.reshape(-1, *y.shape[-rank - 1 :])
        is_skipped = compute_reference_skip_mask(batched, SAMPLING, -0.1).reshape(y.shape)
        assert_close(apply(state, x), np.where(is_skipped, 0, activation(y)))
    assert main.details["macs_skipped"] == pytest.approx(is_skipped.mean())
    assert main.details["false_zero_rate"] == pytest.approx((y[is_skipped] > 0).mean())
    assert "<img" in apply.report._repr_html_()


def test_channels_first_layout_under_vmap_and_scan():
    conv, x = eqx.nn.Conv1d(4, 4, 3, padding=1, key=jax.random.key(0)), draw_normal(3, 4, 21)

    def fn(conv, x):
        return lax.scan(lambda x, _: (nn.relu(jax.vmap(conv)(x) + x), None), x, length=2)[0]

    apply, state = lutjax.optimize(fn, conv, x, rules=[FIXED_THRESHOLD_RULE])
    expected = x
    for _ in range(2):
        y = np.moveaxis(jax.vmap(conv)(expected) + expected, 1, -1)
        is_skipped = compute_reference_skip_mask(np.asarray(y), SAMPLING, -0.1)
        expected = np.moveaxis(np.where(is_skipped, 0, np.maximum(y, 0)), -1, 1)
    assert_close(apply(state, x), expected)
    assert_close(jax.vmap(apply, (None, 0))(state, x[:, None])[:, 0], expected)
    assert_close(jax.jit(apply.prepare)(conv), state)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda kernel, x: (y := conv1d(x, kernel) + 1, nn.relu(y)), "used elsewhere"),
        (lambda kernel, x: nn.relu(y := conv1d(x, kernel)) - y.mean(), "used elsewhere"),
        (lambda kernel, x: nn.relu(conv1d(x[:, :3], kernel)), "too small"),
        (lambda kernel, x: nn.relu(lax.conv_transpose(x, kernel, (2,), "SAME")), "transposed"),
        (lambda kernel, x: nn.leaky_relu(conv1d(x, kernel)), "No layer matched"),
        (lambda kernel, x: jnp.maximum(conv1d(x, kernel), 0.1), "No layer matched"),
        (lambda kernel, x: jnp.clip(conv1d(x, kernel), -1, 6), "No layer matched"),
    ],
)
def test_unsupported_layers_are_rejected(fn, reason):
    with pytest.raises(ValueError, match=reason.replace(" ", r"\s+")):
        lutjax.optimize(
            fn, draw_normal(3, 4, 4), draw_normal(2, 9, 4), rules=[FIXED_THRESHOLD_RULE]
        )


def draw_smooth_signals(count, seed):
    return 4 * scipy.ndimage.gaussian_filter1d(draw_normal(count, 32, 4, seed=seed), 3, axis=1)


PARAMS = {
    "first": draw_normal(3, 4, 16),
    "second": draw_normal(3, 16, 24) / 7,
    "last": draw_normal(24, 10),
}


def compute_features(params, x):
    x = nn.relu(conv1d(x, params["first"], "SAME") - 1)
    return nn.relu(conv1d(x, params["second"], "SAME"))


def classify(params, x):
    return compute_features(params, x).mean(1) @ params["last"]


def optimize_with_calibration(fn, data, params=PARAMS, other_rules=(), **options):
    rules = [lutjax.SkipZeros(**{"force": True, "pattern": "checkerboard"} | options), *other_rules]
    return lutjax.optimize(fn, params, draw_smooth_signals(2, 0), rules=rules, calibration=data)


@functools.cache
def get_calibrated_classifier():
    return optimize_with_calibration(classify, [(draw_smooth_signals(4000, 1),)])


def test_agreement_meets_target_on_unseen_data():
    apply, state = get_calibrated_classifier()
    x = draw_smooth_signals(4000, 2)
    assert 0.99 <= compute_agreement(apply(state, x), classify(PARAMS, x)) < 1
    assert all(entry.details["macs_skipped"] > 0.15 for entry in apply.report)
    assert apply.report[0].details["agreement"] >= 0.99


def test_calibrated_rule_rejects_changed_weights_and_grad_but_supports_export():
    apply, state = get_calibrated_classifier()
    assert_close(apply.prepare(PARAMS), state, 0)
    with pytest.raises(ValueError, match="calibrated for other weights: last"):
        apply.prepare(PARAMS | {"last": -PARAMS["last"]})
    x = draw_smooth_signals(2, 0)
    with pytest.raises(ValueError, match="no derivatives"):
        jax.grad(lambda x: apply(state, x).sum())(x)
    for platforms in ["cpu"], ["cuda", "tpu"]:
        exported = jax.export.export(jax.jit(apply), platforms=platforms)(state, x)
        assert ("stablehlo.while" in exported.mlir_module()) == ("cpu" in platforms)


def test_layer_without_evaluated_output_is_not_rewritten():
    def fn(params, x):
        trunk = nn.relu(conv1d(x, params["first"], "SAME"))
        return trunk.mean(1), nn.relu(conv1d(trunk, params["second"])).mean((1, 2))

    apply, _ = optimize_with_calibration(fn, [draw_smooth_signals(600, 1)], agreement=0.9)
    assert [entry.applied for entry in apply.report] == [True, False]


def test_apply_rejects_state_of_another_plan():
    other_apply, _ = lutjax.optimize(
        classify, PARAMS, draw_smooth_signals(2, 0), rules=[SPARSE_GRID_RULE]
    )
    with pytest.raises(ValueError, match="another optimized function"):
        other_apply(get_calibrated_classifier()[1], draw_smooth_signals(2, 0))


@pytest.mark.slow
def test_zero_padding_is_skipped_in_whole_tiles_and_not_executed():
    def draw_padded_signals(seed):
        x = np.repeat(draw_smooth_signals(40, seed), 8, axis=1)
        lengths = np.random.default_rng(seed).integers(128, size=(40, 1))
        return x * (np.arange(256) < lengths)[..., None]

    apply, state = optimize_with_calibration(
        compute_features, [draw_padded_signals(1)], pattern="grid", max_error=0.1
    )
    for entry in apply.report:
        assert "whole tiles" in entry.reason and entry.details["macs_not_executed"] > 0.5
    x = draw_padded_signals(2)
    actual, expected = apply(state, x), compute_features(PARAMS, x)
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) <= 0.1
    assert len(list_kernel_names(apply, state, x)) >= 4 * (jax.default_backend() == "cpu")


def test_dense_output_meets_max_error():
    apply, state = optimize_with_calibration(
        compute_features, iter(np.split(draw_smooth_signals(320, 1), 16)), max_error=0.05
    )
    x = draw_smooth_signals(999, 2)
    actual, expected = apply(state, x), compute_features(PARAMS, x)
    assert 0.03 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) <= 0.05


@pytest.mark.slow
def test_skip_zeros_and_prune_head_jointly_meet_target():
    def fn(params, x):
        logits = compute_features(params, x).mean(1) @ params["weights"].T + params["bias"]
        return logits.argmax(-1)

    params, head_rule = PARAMS | make_clustered_head_params(), lutjax.PruneHead(0.95, force=True)
    apply, state = optimize_with_calibration(
        fn, [(draw_smooth_signals(3200, 1),)], params, [head_rule], agreement=0.95
    )
    assert [entry.applied for entry in apply.report] == [True] * 3
    x = draw_smooth_signals(3200, 2)
    actual = np.concatenate([apply(state, part) for part in np.split(x, 50)])
    assert 0.95 <= np.mean(actual == fn(params, x)) < 1


def test_measured_speedup_selects_layers_without_force(monkeypatch):
    speedups = iter([0.9, 2.0, 2.0])
    monkeypatch.setattr(
        lutjax.planning.measurement,
        "measure_speedups",
        lambda _, forms: dict.fromkeys(forms, next(speedups)),
    )
    rules = [lutjax.SkipZeros(threshold=0)]
    apply, _ = lutjax.optimize(compute_features, PARAMS, draw_smooth_signals(2, 0), rules=rules)
    assert [(entry.applied, entry.speedup) for entry in apply.report] == [(False, 0.9), (True, 2)]


def test_thresholds_are_lowered_if_no_error_penalty_meets_target():
    def evaluate_accuracy(predictors):
        return AccuracyResult({}, predictors["a"].thresholds[0] < 6)

    thresholds = np.arange(10.0)[None]
    saved_macs, squared_errors = thresholds[None], 0 * thresholds[None]
    histogram = SensitivityHistogram(
        [None], thresholds, saved_macs, squared_errors, total_macs=10, level_ranges=[None]
    )
    predictors, _ = tune_predictors({"a": histogram}, evaluate_accuracy)
    assert predictors["a"].thresholds == [5]


@pytest.mark.parametrize(
    ("fn", "data", "message"),
    [
        (classify, None, "at least 490 rows .* got none"),
        (classify, itertools.cycle([draw_smooth_signals(100, 1)]), "at least 490 rows .* got 100 "),
        (
            lambda params, x: (scores := classify(params, x), scores.max(-1), scores.argmax()),
            [draw_smooth_signals(99, 1)],
            "got 99 ",
        ),
        (
            compute_features,
            [draw_smooth_signals(40, 1).reshape(2, -1, 4)],
            "10 or more distinct items.* from 2 items",
        ),
        (
            lambda params, x: classify(params, x)[:, 0],
            [(draw_smooth_signals(600, 1),)],
            "max_error",
        ),
    ],
)
def test_invalid_calibration_data_raises_value_error(fn, data, message):
    with pytest.raises(ValueError, match=message):
        optimize_with_calibration(fn, data)


def test_non_finite_weights_are_rejected():
    params = jax.tree.map(lambda weight: weight * np.nan, PARAMS)
    with pytest.raises(ValueError, match=r"NaN\s+or\s+infinity"):
        optimize_with_calibration(classify, [(draw_smooth_signals(600, 1),)], params)


def test_masked_equals_apply_without_pruned_head():
    model, x = ResidualBlock(rank=1), draw_normal(2, 8, 4)
    apply, state = lutjax.optimize(model, draw_params(model, x), x, rules=[FIXED_THRESHOLD_RULE])
    assert_close(apply.masked(state, np.ones(8, bool), x), apply(state, x), 0)
