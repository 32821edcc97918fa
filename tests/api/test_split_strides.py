"""`split_strides` and `SplitStrides` under JAX transformations, and their timing decisions."""

import functools
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lutjax
from lutjax.methods.strides import autotuner
from lutjax.ops.conv.forward import ForwardConvSpec
from lutjax.planning import measurement
from tests.support.common import IS_CPU, assert_close, conv1d, draw_ids, draw_normal, draw_params
from tests.support.strides import FORCED_STRIDES, count_slow_operations, run_split

force_split_strides = functools.partial(lutjax.split_strides, force=True)
X = draw_normal(4, 6, 8)
PARAMS = {"down": draw_normal(3, 1, 8), "bias": draw_normal(8), "up": draw_normal(4, 8, 8) / 4}


def run_block(params, x):
    layout = ("NWC", "WIO", "NWC")
    x = lax.conv_general_dilated(x, params["down"], (2,), "SAME", None, None, layout, 8)
    x = nn.leaky_relu(x + params["bias"])
    return jnp.tanh(lax.conv_transpose(x, params["up"], (2,), "SAME"))


def wrap_with_squared_loss(function):
    return lambda *arguments: jnp.sum(function(*arguments) ** 2)


def stack_with_halved(tree):
    return jax.tree.map(lambda array: np.stack([array, array / 2]), tree)


TRANSFORMS = {
    "grad": lambda f: jax.grad(wrap_with_squared_loss(f), (0, 1)),
    "jvp": lambda f: lambda *primals: jax.jvp(f, primals, primals),
    "second derivative": lambda f: jax.grad(
        lambda p, x: jnp.sum(jax.grad(wrap_with_squared_loss(f))(p, x)["up"] ** 2), (0, 1)
    ),
    "vmap over kernels": lambda f: (
        lambda p, x: jax.vmap(f, (0, None))(jax.tree.map(lambda w: jnp.stack([w, w / 2]), p), x)
    ),
    "gradients per example": lambda f: (
        lambda p, x: jax.vmap(jax.grad(wrap_with_squared_loss(f)), (None, 0))(p, x[:, None])
    ),
    "remat": lambda f: jax.grad(wrap_with_squared_loss(jax.checkpoint(f))),
    "scan": lambda f: jax.grad(
        wrap_with_squared_loss(lambda p, x: lax.scan(lambda x, _: (f(p, x), None), x, length=2)[0])
    ),
    "while": lambda f: (
        lambda p, x: lax.while_loop(
            lambda carry: carry[0] < 2, lambda carry: (carry[0] + 1, f(p, carry[1])), (0, x)
        )
    ),
    "cond": lambda f: lambda p, x: lax.cond(x[0, 0, 0] < 9, f, lambda p, x: x, p, x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_compose_in_either_order(name):
    transform = TRANSFORMS[name]
    expected = jax.jit(transform(run_block))(PARAMS, X)
    assert_close(run_split(transform(run_block), PARAMS, X), expected, 2e-5)
    transformed = jax.jit(transform(force_split_strides(run_block)))
    assert count_slow_operations(transformed, PARAMS, X) == 0
    assert_close(transformed(PARAMS, X), expected, 2e-5)


def test_ordinary_layer_has_a_kernel_and_its_gradients_have_forms_everywhere():
    def compute_loss(kernel, x):
        return jnp.sum(nn.avg_pool(conv1d(x, kernel, "SAME", 2), (2,), (2,)) ** 2)

    split = force_split_strides(compute_loss)
    assert_close(split(PARAMS["up"], X), compute_loss(PARAMS["up"], X))
    forward_kinds = {"convolution", "sum pooling"} if IS_CPU else set()
    assert {entry.details["kind"] for entry in split.report} == forward_kinds
    assert_close(
        jax.grad(split, (0, 1))(PARAMS["up"], X), jax.grad(compute_loss, (0, 1))(PARAMS["up"], X)
    )
    kinds = {entry.details["kind"] for entry in split.report}
    assert kinds - forward_kinds == {
        "pooling gradient",
        "kernel gradient",
        "transposed convolution",
    }


def test_closures_custom_derivatives_and_effects_are_preserved(capsys):
    @jax.custom_vjp
    def run_with_negated_gradient(x):
        return run_block(PARAMS, x)

    run_with_negated_gradient.defvjp(
        lambda x: (run_with_negated_gradient(x), None), lambda _, cotangent: (-cotangent,)
    )

    def run_printing_step(x, _):
        jax.debug.callback(lambda _: print("step"), x, ordered=True)
        return run_with_negated_gradient(x), None

    def run_scan(scale, x):
        return force_split_strides(lambda x: lax.scan(run_printing_step, x * scale, length=2)[0])(
            x
        ).sum()

    value, gradient = jax.jit(jax.value_and_grad(run_scan, 1))(2.0, X)
    assert_close(value, run_block(PARAMS, run_block(PARAMS, 2 * X)).sum())
    jax.effects_barrier()
    assert (gradient == 2).all() and capsys.readouterr().out == "step\n" * 2
    assert_close(run_split(run_with_negated_gradient, X), run_block(PARAMS, X))


def test_non_array_arguments():
    traced_rates = []

    def run_scaled(x, rate, *, mode="plain", train=False):
        traced_rates.append(rate)
        return {"y": run_block(PARAMS, x) * (rate if train else 1), "mode": mode}

    split = force_split_strides(run_scaled)
    for rate in (0.5, 0.25):
        result = split(X, rate, mode="other", train=True)
        assert result["mode"] == "other"
        assert_close(result["y"], run_block(PARAMS, X) * rate)
    with pytest.raises(TypeError):
        split(X[0], 0.5)
    traced_rates.clear()
    for rate in (0.1, 0.2):
        jax.grad(lambda x, rate=rate: split(x, rate, mode="other", train=True)["y"].sum())(X)
    assert not traced_rates
    run_prefix = force_split_strides(lambda x, count: run_block(PARAMS, x[:count]))
    for function in (run_prefix, jax.jit(run_prefix, static_argnums=1)):
        assert [len(function(X, count)) for count in (1, 0)] == [1, 0]


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(8, (3,), 2, feature_group_count=8)(x))
        return nn.ConvTranspose(8, (4,), (2,))(x)


def test_linen_training_step():
    def train_step(state, x):
        loss_function = wrap_with_squared_loss(lambda params: state.apply_fn(params, x) - x)
        return state.apply_gradients(grads=jax.grad(loss_function)(state.params))

    initial_state = TrainState.create(
        apply_fn=Net().apply, params=draw_params(Net(), X), tx=optax.sgd(1e-3, 0.9)
    )
    split_step, original_step = jax.jit(force_split_strides(train_step)), jax.jit(train_step)
    assert count_slow_operations(split_step, initial_state, X) == 0
    expected = original_step(original_step(initial_state, X), X)
    assert_close(split_step(split_step(initial_state, X), X), expected)


@pytest.mark.mesh
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batch_needs_no_all_gather(axis_type):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,), devices=jax.devices("cpu"))
    apply, state = lutjax.optimize(run_block, PARAMS, X, rules=FORCED_STRIDES)
    expected = run_block(PARAMS, X), jax.grad(wrap_with_squared_loss(run_block), 1)(PARAMS, X)
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, P("data")))
        for function, weights in [(force_split_strides(run_block), PARAMS), (apply, state)]:
            value_and_grad = jax.jit(
                lambda w, x, f=function: (f(w, x), jax.grad(wrap_with_squared_loss(f), 1)(w, x))
            )
            assert_close(value_and_grad(weights, x), expected)
            assert "all-gather" not in value_and_grad.lower(weights, x).compile().as_text()


@pytest.mark.mesh
def test_shard_map_composes_in_either_order():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu"))
    shard_over_batch = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data")
    )
    expected = jax.grad(wrap_with_squared_loss(run_block))(PARAMS, X)
    assert_close(
        run_split(jax.grad(wrap_with_squared_loss(shard_over_batch(run_block))), PARAMS, X),
        expected,
    )
    assert_close(
        jax.jit(jax.grad(wrap_with_squared_loss(shard_over_batch(force_split_strides(run_block)))))(
            PARAMS, X
        ),
        expected,
    )


@pytest.mark.parametrize("shape", ["b, 6, 8", "b, 2 * n, 8"])
def test_export_with_symbolic_shapes(shape, monkeypatch):
    monkeypatch.setattr(
        measurement, "measure_speedups", lambda *_: pytest.fail("export must not time layers")
    )
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    apply, state = lutjax.optimize(run_block, PARAMS, X, rules=FORCED_STRIDES)
    for function, weights in [
        (apply, state),
        (force_split_strides(run_block), PARAMS),
        (lutjax.split_strides(run_block), PARAMS),
    ]:
        export = jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "tpu"])
        assert_close(export(weights, spec).call(weights, X[:3]), run_block(PARAMS, X[:3]))


@pytest.fixture
def fake_timer(monkeypatch):
    """Replaces `measure_speedups` by a stub that reports `speedup` and counts its calls."""
    timer = types.SimpleNamespace(call_count=0, speedup=2.0)

    def measure_speedups(original, forms):
        timer.call_count += 1
        return dict.fromkeys(forms, timer.speedup)

    monkeypatch.setattr(measurement, "measure_speedups", measure_speedups)
    monkeypatch.setattr(autotuner, "_DECISION_CACHE", {})
    return timer


@pytest.mark.parametrize("speedup, is_applied", [(2.0, True), (1.05, False)])
def test_autotuner_follows_timings_and_caches_them_per_geometry(fake_timer, speedup, is_applied):
    fake_timer.speedup = speedup
    for _ in range(2):
        split = lutjax.split_strides(lambda p, x: run_block(p, run_block(p, x)))
        assert count_slow_operations(split, PARAMS, X) == (0 if is_applied else 4)
        decisions = [(entry.applied, entry.speedup) for entry in split.report]
        assert decisions == [(is_applied, speedup)] * 2
    assert fake_timer.call_count == 2
    assert split.report[0].layer.startswith("test_split_strides.py:")


def test_measured_speedup_determines_decision():
    split = lutjax.split_strides(Net())
    params = draw_params(Net(), X)
    assert_close(jax.jit(split)(params, X), Net().apply(params, X))
    layer_names = [entry.layer.split()[0] for entry in split.report]
    assert layer_names == ["Net/Conv_0", "Net/ConvTranspose_0"]
    for entry in split.report:
        assert entry.applied == (entry.speedup >= 1.15)
        assert entry.error < 1e-5 if entry.applied else entry.error is None


def test_multi_process_job_uses_cost_model(fake_timer, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    split = lutjax.split_strides(run_block)
    split(PARAMS, X)
    for report in (split.report, lutjax.optimize(run_block, PARAMS, X)[0].report):
        assert [entry.applied for entry in report] == [IS_CPU, False] and not fake_timer.call_count


def test_rule_packs_weights_and_supports_prepare():
    apply, state = lutjax.optimize(run_block, PARAMS, X, rules=FORCED_STRIDES)
    packed_weights = [array for name, array in state.items() if name.startswith("SplitStrides")]
    assert [array.nbytes for array in packed_weights] == [entry.bytes for entry in apply.report]
    assert not np.any(apply({**state, list(state)[2]: 0 * packed_weights[1]}, X))

    def prepare_and_apply(params, x):
        return apply(apply.prepare(params), x)

    assert_close(
        jax.vmap(prepare_and_apply, (0, None))(stack_with_halved(PARAMS), X),
        jax.vmap(run_block, (0, None))(stack_with_halved(PARAMS), X),
    )
    gradient = jax.grad(wrap_with_squared_loss(prepare_and_apply), (0, 1))
    assert count_slow_operations(gradient, PARAMS, X) == 0
    assert_close(
        jax.jit(gradient)(PARAMS, X), jax.grad(wrap_with_squared_loss(run_block), (0, 1))(PARAMS, X)
    )


def test_rule_times_equal_layers_once_and_respects_memory_limit(fake_timer):
    params = [
        jax.tree.map(lambda array, divisor=divisor: array / divisor, PARAMS)
        for divisor in (1, 2, 3)
    ]

    def run_blocks(params, x):
        return functools.reduce(lambda x, block_params: run_block(block_params, x), params, x)

    sizes = [
        entry.bytes
        for entry in lutjax.optimize(run_blocks, params, X, rules=FORCED_STRIDES)[0].report
    ]
    apply, state = lutjax.optimize(run_blocks, params, X, memory_limit=sum(sizes) - 1)
    assert [entry.applied for entry in apply.report].count(True) == 5
    assert fake_timer.call_count == 2
    assert_close(apply(state, X), run_blocks(params, X))


def test_rule_rewrites_loop_bodies_and_respects_where():
    def scan_blocks(params, x):
        return lax.scan(
            lambda x, block_params: (jax.checkpoint(run_block)(block_params, x), None), x, params
        )[0]

    params, rules = stack_with_halved(PARAMS), [lutjax.SplitStrides(where="up", force=True)]
    apply, state = lutjax.optimize(scan_blocks, params, X, rules=rules)
    decisions = [(entry.layer, entry.applied) for entry in apply.report]
    assert decisions == [("down", False), ("up", True)]
    assert count_slow_operations(apply, state, X[:1]) == 1
    assert_close(apply(state, X[:1]), scan_blocks(params, X[:1]))


def test_rule_rewrites_gradients_and_input_dependent_kernels():
    def compute_modulated_gradient(params, x):
        return jax.grad(wrap_with_squared_loss(run_block), (0, 1))(
            {**params, "up": params["up"] * x[0, 0]}, x
        )

    apply, state = lutjax.optimize(compute_modulated_gradient, PARAMS, X, rules=FORCED_STRIDES)
    for x in (X, draw_normal(2, 10, 8)):
        assert count_slow_operations(apply, state, x) == 0
        assert_close(apply(state, x), compute_modulated_gradient(PARAMS, x))


def test_both_default_rules_apply_in_one_model(fake_timer):
    def run_model(params, tokens):
        return run_block(params, conv1d(jnp.take(params["embedding"], tokens, 0), params["first"]))

    params = {**PARAMS, "embedding": draw_normal(23, 5), "first": draw_normal(2, 5, 8)}
    apply, state = lutjax.optimize(run_model, params, draw_ids(2, 9))
    applied_rules = [entry.rule for entry in apply.report if entry.applied]
    assert applied_rules == ["Lookup", *["SplitStrides"] * 2]
    assert_close(apply(state, draw_ids(3, 12)), run_model(params, draw_ids(3, 12)))


def test_strict_promotion_and_transfer_guard():
    def run_in_bfloat16(params, x):
        params = jax.tree.map(lambda array: array.astype(jnp.bfloat16), params)
        return run_block({**params, "bias": params["bias"][None, None]}, x.astype(jnp.bfloat16))

    gradient, arguments = (
        jax.grad(wrap_with_squared_loss(run_in_bfloat16)),
        jax.device_put((PARAMS, X)),
    )
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        apply, state = lutjax.optimize(run_in_bfloat16, *arguments, rules=FORCED_STRIDES)
        forced_results = apply(state, X), force_split_strides(gradient)(*arguments)
        with jax.transfer_guard("disallow"):
            timed_result = lutjax.split_strides(run_in_bfloat16)(*arguments)
    expected = run_in_bfloat16(PARAMS, X)
    assert_close((*forced_results, timed_result), (expected, gradient(PARAMS, X), expected), 0.05)


def test_forced_layer_takes_the_next_form_if_the_first_disagrees(monkeypatch):
    x, kernel = draw_normal(2, 6, 6, 16), draw_normal(4, 4, 16, 16)
    function = functools.partial(lax.conv_transpose, strides=(2, 2), padding="SAME")
    run_form = ForwardConvSpec.run_form
    monkeypatch.setattr(autotuner, "_DECISION_CACHE", {})
    monkeypatch.setattr(ForwardConvSpec, "list_forms", lambda *_: ["merged", "scatter"])
    monkeypatch.setattr(
        ForwardConvSpec, "run_form", lambda *a: [y + (a[1] == "merged") for y in run_form(*a)]
    )
    split = lutjax.split_strides(function, force=True)
    assert_close(split(x, kernel), function(x, kernel))
    assert split.report[0].details["form"] == "scatter"
