"""Tests that SkipZeros skips constant and nearly constant regions of layers with biases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lutjax
from lutjax.methods.zeros.benchmark import LayerBenchmark
from tests.support.common import assert_close, conv1d, draw_normal, mock_speedups
from tests.support.head import compute_agreement
from tests.support.kernels import list_kernel_names, requires_cpu
from tests.support.reference import ReferenceConv
from tests.support.storage import save_and_load

pytestmark = requires_cpu
PARAMS = {
    "first": draw_normal(3, 16, 64) / 7,
    "second": draw_normal(3, 64, 64) / 14,
    "bias": draw_normal(2, 64),
    "last": draw_normal(64, 4),
}


def encode(params, x, convolve=lambda x, kernel: conv1d(x, kernel, "SAME"), xp=jnp):
    x = xp.maximum(convolve(x, params["first"]) + params["bias"][0], 0)
    return xp.tanh(x + convolve(x, params["second"]) * params["bias"][1]) @ params["last"]


def encode_in_float64(x):
    return encode(PARAMS, x, ReferenceConv((1,), (1,), (1,), ((1, 1),)).convolve, np)


def draw_clips(count, seed, noise=0.0, length=512):
    """Returns signals of which about the last two thirds are a constant with `noise`."""
    lengths = np.random.default_rng(seed).integers(length // 6, length // 2, (count, 1, 1))
    gains = np.where(np.arange(length)[:, None] < lengths, 1, noise).astype(np.float32)
    return 0.5 + gains * draw_normal(count, length, 16, seed=seed)


def optimize_encoder(rules, noise):
    calibration = np.split(draw_clips(32, 1, noise), 16)
    example = np.zeros_like(calibration[0])
    return lutjax.optimize(encode, PARAMS, example, rules=rules, calibration=calibration)


def test_padding_is_skipped_exactly_and_survives_prepare_save_and_export(tmp_path, monkeypatch):
    mock_speedups(monkeypatch)
    rules = [lutjax.SplitStrides(), lutjax.SkipZeros(max_error=0.02)]
    apply, state = optimize_encoder(rules, noise=0)
    assert [(entry.rule, entry.applied) for entry in apply.report] == [("SkipZeros", True)] * 2
    assert all(entry.details["macs_not_executed"] > 0.5 for entry in apply.report)
    x = draw_clips(2, 2)
    assert len(list_kernel_names(apply, state, x)) == 2
    for gain in (0.1, 1, 10):
        assert_close(apply(state, gain * x), encode_in_float64(gain * x), 1e-4)
    assert_close(apply.prepare(PARAMS), state, 0)
    loaded, _ = save_and_load(tmp_path / "model.safetensors", encode, (apply, state), x)
    assert_close(loaded(state, x), apply(state, x), 0)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 512, 16"), np.float32)
    exported = jax.export.export(jax.jit(apply), platforms=["cpu", "tpu"])(state, shape)
    assert_close(exported.call(state, x), encode_in_float64(x))


def test_noisy_pauses_meet_the_target_at_any_level(tmp_path):
    apply, state = optimize_encoder([lutjax.SkipZeros(max_error=0.02, force=True)], noise=0.005)
    assert "nearly constant" in apply.report[0].reason
    assert all(entry.details["macs_not_executed"] > 0.4 for entry in apply.report)
    for gain in (0.01, 0.1, 1, 10, 100):
        clips = gain * draw_clips(8, 2, noise=0.005)
        actual = np.concatenate([apply(state, x) for x in np.split(clips, 4)])
        expected = encode_in_float64(clips)
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert 1e-4 * (gain == 1) < error <= 0.02
        assert compute_agreement(actual, expected) >= 0.99
    save_and_load(tmp_path / "model.safetensors", encode, (apply, state), draw_clips(2, 3, 0.005))


def test_declined_layers_get_the_exact_rule_and_stay_fused(monkeypatch):
    def run_block(params, x):
        layouts = "NWC", "WIO", "NWC"
        x = jax.nn.relu(conv1d(x, params["expand"]) + 1)
        return jax.lax.conv_general_dilated(
            x, params["taps"], (1,), "SAME", None, None, layouts, 64
        )

    def measure_speedup(self, settings):
        timed_layers.append([match.name for match in settings])
        return settings, 0.9

    mock_speedups(monkeypatch)
    monkeypatch.setattr(LayerBenchmark, "measure_speedup", measure_speedup)
    params, timed_layers = {"expand": draw_normal(1, 16, 64), "taps": draw_normal(3, 1, 64)}, []
    batches, rules = np.split(draw_clips(32, 1), 16), [lutjax.SplitStrides(), lutjax.SkipZeros()]
    apply, state = lutjax.optimize(run_block, params, batches[0], rules=rules, calibration=batches)
    assert timed_layers[0] == ["expand", "taps"]
    applied = [(entry.rule, entry.applied) for entry in apply.report]
    assert applied == [("SplitStrides", True)] * 2 + [("SkipZeros", False)] * 2
    assert len(list_kernel_names(apply, state, batches[0])) == 1


@pytest.mark.parametrize("speedup", [0.9, 2])
def test_baseline_of_a_timing_is_the_exact_kernel(speedup, monkeypatch):
    def measure_speedups(original, forms):
        kernel_counts.append([len(list_kernel_names(f)) for f in (original, *forms.values())])
        return dict.fromkeys(forms, speedup)

    monkeypatch.setattr("lutjax.planning.measurement.measure_speedups", measure_speedups)
    kernel_counts, rule = [], lutjax.SkipZeros(threshold=0, stride=8, where="first")
    apply, _ = lutjax.optimize(encode, PARAMS, draw_clips(1, 0, length=32), rules=[rule])
    assert kernel_counts == [[1, 2]] and apply.report[0].applied == (speedup > 1)
