"""Whole networks, in which every layer and its element-wise steps become kernels."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lutjax
from lutjax.ops.conv import chain
from lutjax.planning.evaluator import RewriteEvaluator
from tests.support.common import assert_close, conv1d, draw_normal, draw_params, mock_speedups
from tests.support.kernels import list_kernel_names, requires_cpu
from tests.support.strides import FORCED_STRIDES

pytestmark = requires_cpu
ARITHMETIC = "convolution|dot|reduce|reduce-window|add|multiply|maximum|select|concatenate|gather"


def find_xla_arithmetic(function, *args):
    text = jax.jit(function).lower(*args).compile().as_text()
    return set(re.findall(rf"= f32\S* ({ARITHMETIC})\(", text))


class MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def convolve(x, channels, size, stride=1, groups=1):
            x = nn.Conv(channels, (size, size), stride, feature_group_count=groups, use_bias=False)(
                x
            )
            return nn.BatchNorm(use_running_average=True)(x)

        x = convolve(nn.relu6(convolve(nn.relu6(convolve(x, 16, 3, 2)), 16, 3, 1, 16)), 8, 1)
        for _ in range(2):
            x += convolve(nn.relu6(convolve(nn.relu6(convolve(x, 24, 1)), 24, 3, 1, 24)), 8, 1)
        x = nn.silu(convolve(nn.silu(convolve(x, 24, 1)), 24, 5, 2, 24))
        gate = nn.Conv(24, (1, 1))(nn.relu(nn.Conv(4, (1, 1))(x.mean((1, 2), keepdims=True))))
        return nn.max_pool(nn.elu(convolve(x * nn.sigmoid(gate), 8, 1)), (3, 3), (2, 2), "SAME")


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        skip = nn.Conv(8, (3,))(x)
        y = nn.Conv(8, (3,), kernel_dilation=2)(nn.leaky_relu(skip)) + nn.Conv(8, (1,))(x)
        y = nn.avg_pool(y, (2,), (2,)).repeat(2, 1)
        return jnp.tanh(nn.Conv(2, (3,))(jnp.concatenate([y, nn.relu(skip)], -1)))


def draw_variables(model, x):
    variables = draw_params(model, x)
    return jax.tree.map_with_path(
        lambda path, w: abs(w) + 1 if path[-1].key == "var" else w / 3, variables
    )


def test_mobile_network_is_only_kernels_and_survives_a_file(monkeypatch, tmp_path):
    monkeypatch.setattr(chain, "MIN_FUSED_BYTES", 0)
    model, x = MobileNet(), draw_normal(2, 18, 20, 3)
    variables = draw_variables(model, x)
    apply, state = lutjax.optimize(model, variables, x, rules=FORCED_STRIDES)
    assert len(apply.report) == 16 and all(entry.applied for entry in apply.report)
    assert len(list_kernel_names(apply, state, x)) <= 9 and not find_xla_arithmetic(apply, state, x)
    assert_close(apply(state, x), expected := model.apply(variables, x))
    assert_close(jax.vmap(apply, (None, 0))(state, x[:, None])[:, 0], expected)
    lutjax.save(tmp_path / "model", apply, state)
    loaded, loaded_state = lutjax.load(tmp_path / "model", model)
    assert_close(loaded(loaded_state, x), expected)
    assert_close(jax.export.export(jax.jit(apply))(state, x).call(state, x), expected)


def test_steps_before_a_layer_concatenation_and_upsampling_are_fused():
    model, x = UNet(), draw_normal(2, 12, 3)
    variables = draw_variables(model, x)
    apply, state = lutjax.optimize(model, variables, x, rules=FORCED_STRIDES)
    assert not find_xla_arithmetic(apply, state, x)
    for inputs in (x, draw_normal(1, 30, 3)):
        assert_close(apply(state, inputs), model.apply(variables, inputs))
    actual, expected = (
        jax.jit(jax.grad(lambda *arguments, f=f: jnp.sum(f(*arguments) ** 2), (0, 1)))(variables, x)
        for f in (lutjax.split_strides(model.apply, force=True), model.apply)
    )
    assert_close(actual, expected)


def test_many_small_layers_share_one_packed_array(tmp_path):
    def run_layers(kernels, x):
        for kernel in kernels:
            x = jnp.tanh(conv1d(x, kernel, "SAME"))
        return x

    kernels, x = list(draw_normal(9, 3, 8, 8) / 5), draw_normal(1, 9, 8)
    apply, state = lutjax.optimize(run_layers, kernels, x, rules=FORCED_STRIDES)
    [packed] = (array for key, array in state.items() if key.startswith("SplitStrides"))
    assert packed.nbytes == sum(entry.bytes for entry in apply.report)
    assert_close(apply(apply.prepare(kernels[::-1]), x), run_layers(kernels[::-1], x))
    lutjax.save(tmp_path / "model", apply, state)
    loaded, loaded_state = lutjax.load(tmp_path / "model", run_layers)
    assert_close(loaded(loaded_state, x), run_layers(kernels, x))


DENSE_LAYERS = {
    "h @ E.T": lambda matrix, h: jax.nn.relu(h @ matrix.T + matrix[:, 0]),
    "h @ W": lambda matrix, h: h[None] @ matrix.reshape(144, -1) + 1,
    "W @ x": lambda matrix, h: matrix @ h.T,
}


@pytest.mark.parametrize("name", DENSE_LAYERS)
def test_dense_layer_with_few_rows(name):
    function, matrix, h = DENSE_LAYERS[name], draw_normal(301, 144), draw_normal(3, 144)
    apply, state = lutjax.optimize(function, matrix, h, rules=FORCED_STRIDES)
    for rewritten, weights in (apply, state), (lutjax.split_strides(function, force=True), matrix):
        assert "dot" not in find_xla_arithmetic(rewritten, weights, h)
        for rows in (h, h[:1], draw_normal(40, 144)):
            assert_close(rewritten(weights, rows), function(jnp.asarray(matrix), rows))
    assert not lutjax.optimize(function, matrix, draw_normal(40, 144))[0].report


def test_ordinary_layer_lowers_to_the_original_without_kernels():
    def run_layer(kernel, x):
        return jax.nn.relu(conv1d(x, kernel, "SAME"))

    kernel, x = draw_normal(3, 256, 128), draw_normal(1, 9, 256)
    apply, state = lutjax.optimize(run_layer, kernel, x, rules=FORCED_STRIDES)
    text = jax.export.export(jax.jit(apply), platforms=["tpu"])(state, x).mlir_module()
    assert text.count("stablehlo.convolution") == 1
    assert not re.search(r"stablehlo\.(transpose|slice|gather|custom_call)", text)


def test_export_keeps_a_depthwise_rewrite_whose_padding_is_symbolic():
    def run_layer(kernel, x):
        return lax.conv_general_dilated(
            x, kernel, (2,), "SAME", None, None, ("NWC", "WIO", "NWC"), 8
        )

    kernel, shape = draw_normal(5, 1, 8), jax.export.symbolic_shape("batch, length, 8")
    apply, state = lutjax.optimize(run_layer, kernel, draw_normal(2, 16, 8), rules=FORCED_STRIDES)
    for function, weights in (apply, state), (lutjax.split_strides(run_layer), kernel):
        exported = jax.export.export(jax.jit(function))(
            weights, jax.ShapeDtypeStruct(shape, np.float32)
        )
        assert "stablehlo.convolution" not in exported.mlir_module()
        for x in (draw_normal(2, 16, 8), draw_normal(3, 7, 8), draw_normal(1, 1, 8)):
            assert_close(exported.call(weights, x), run_layer(kernel, x))


def test_later_approximate_rules_get_their_layers(monkeypatch):
    def run_model(params, x):
        x = conv1d(jax.nn.relu(conv1d(x, params["first"], "SAME")), params["second"], "SAME")
        return jnp.argmax(x[:, 0] @ params["head"], -1)

    mock_speedups(monkeypatch)
    params = {
        "first": draw_normal(3, 8, 16),
        "second": draw_normal(3, 16, 16),
        "head": draw_normal(16, 4096),
    }
    rules = [
        lutjax.SplitStrides(),
        lutjax.SkipZeros(threshold=0, force=True),
        lutjax.PruneHead(threshold=4.0, force=True),
    ]
    apply, _ = lutjax.optimize(run_model, params, draw_normal(2, 40, 8), rules=rules)
    applied = [(entry.rule, entry.layer) for entry in apply.report if entry.applied]
    assert applied == [("SplitStrides", "second"), ("SkipZeros", "first"), ("PruneHead", "head")]


def test_layer_in_a_loop_is_timed_in_a_loop_and_keeps_its_packed_weights(monkeypatch):
    def run_loop(kernel, x):
        return lax.fori_loop(0, 2, lambda _, x: conv1d(x, kernel, "SAME"), x)

    def measure_speedups(original, forms):
        programs.append(original.func.lower(*original.args).as_text())
        return dict.fromkeys(forms, 2.0)

    programs, kernel, x = [], draw_normal(3, 7, 7), draw_normal(1, 11, 7)
    apply, state = lutjax.optimize(run_loop, kernel, x, rules=FORCED_STRIDES)
    assert apply.report[0].bytes > 0
    assert_close(apply(state, x), run_loop(kernel, x))
    monkeypatch.setattr("lutjax.planning.measurement.measure_speedups", measure_speedups)
    assert_close(lutjax.split_strides(run_loop)(kernel, x), run_loop(kernel, x))
    assert len(programs) == 1 and "stablehlo.while" in programs[0]


def test_weak_type_of_a_pooling_is_kept(monkeypatch):
    def run_pooling(_, x):
        return nn.max_pool(jnp.where(x > 0, 1.0, 0.0), (2,), (2,))

    mock_speedups(monkeypatch)
    x = draw_normal(2, 8, 4)
    apply, state = lutjax.optimize(run_pooling, (), x)
    assert jax.typeof(apply(state, x)) == jax.typeof(jax.jit(run_pooling)((), x))


def test_loop_is_timed_once_if_its_layers_also_run_before_it(monkeypatch):
    def run_layers(kernels, x):
        for kernel in kernels:
            x = jnp.tanh(conv1d(x, kernel))
        return x

    def fn(kernels, x):
        return lax.fori_loop(0, 2, lambda _, y: run_layers(kernels, y), run_layers(kernels, x))

    timed_forms = []

    def measure_speedups(_, forms):
        timed_forms.append(forms.keys())
        return dict.fromkeys(forms, 2.0)

    monkeypatch.setattr(RewriteEvaluator, "measure_speedups", measure_speedups)
    mock_speedups(monkeypatch, 2.0)
    kernels, x = list(draw_normal(3, 1, 16, 16) / 4), draw_normal(1, 20, 16)
    apply, state = lutjax.optimize(fn, kernels, x)
    assert len(timed_forms) == 1 and [entry.applied for entry in apply.report] == [True] * 3
    assert_close(apply(state, x), fn(kernels, x))
