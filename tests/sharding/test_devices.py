"""Tests every rule on meshes, after export, and with reduced-precision matmuls."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lutjax
from lutjax.graph import control_flow, jaxprs
from lutjax.graph.nodes import Graph
from lutjax.graph.replay import replay_graph
from lutjax.ops.common.target import Target
from lutjax.planning import measurement
from tests.support.common import FORCED_LOOKUP, IS_CPU, assert_close, conv1d, draw_ids, draw_normal
from tests.support.devices import CASES, compile_and_run, make_mesh, shard_batch, shard_filters

UNCALIBRATED_CASES = ["lookup", "strides", "head", "zeros"]
AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]


@functools.cache
def run_on_single_device(name):
    """Returns `apply`, the state, the result and the count of convolutions and matmuls."""
    with jax.set_mesh(None):  # the first caller may be under a mesh, and the result is cached
        apply, state = CASES[name].optimize()
        return apply, state, *compile_and_run(apply, state, CASES[name].x)[:2]


def assert_matches_single_device(name, function, state, x):
    """Returns the result of `function` and its collectives, after checking the result."""
    actual, contraction_count, collectives = compile_and_run(function, state, x)
    _, _, expected, expected_count = run_on_single_device(name)
    assert_close(actual, expected)
    if name == "strides" and IS_CPU:  # the original is lowered too, until XLA knows the shardings
        assert " convolution(" not in jax.jit(function).lower(state, x).compile().as_text()
    elif "head" not in name:  # only plain JAX has contractions, and the estimates show the rewrite
        assert contraction_count == expected_count
    return actual, collectives


def get_largest_precomputed(state):
    arrays = jax.tree.leaves({name: entry for name, entry in state.items() if "/" in name})
    return max(arrays, key=lambda array: array.size)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("name", [*UNCALIBRATED_CASES, "calibrated head"])
@pytest.mark.mesh
def test_sharded_batch_needs_no_collectives(name, axis_type):
    (apply, state, *_), mesh = run_on_single_device(name), make_mesh(axis_type)
    state, x = jax.device_put(state, NamedSharding(mesh, P())), shard_batch(mesh, CASES[name].x)
    # XLA cannot partition a loop over the batch, and only explicit types give the batch's sharding.
    if axis_type == AxisType.Auto and name == "zeros":
        apply = jax.shard_map(apply, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P("batch"))
    with jax.set_mesh(mesh):
        actual, collectives = assert_matches_single_device(name, apply, state, x)
    assert not collectives and all(y.sharding.spec[0] == "batch" for y in jax.tree.leaves(actual))


@pytest.mark.parametrize(
    ("name", "axis_type"),
    [("lookup", AxisType.Auto), ("head", AxisType.Auto)],
)
@pytest.mark.mesh
def test_precomputed_data_follows_filter_sharding(name, axis_type, tmp_path):
    case, mesh = CASES[name], make_mesh(axis_type)
    params, x = shard_filters(mesh, case.params), shard_batch(mesh, case.x)
    with jax.set_mesh(mesh):
        apply, state = case.optimize(params, functools.partial(shard_batch, mesh))
        _, collectives = assert_matches_single_device(name, apply, state, x)
        for candidate_state in (state, apply.prepare(params)):
            assert all(len(array.devices()) == 4 for array in jax.tree.leaves(candidate_state))
            assert not get_largest_precomputed(candidate_state).is_fully_replicated
        assert name != "lookup" or not collectives
        lutjax.save(tmp_path / "saved", apply, state)
    if axis_type == AxisType.Auto:
        assert_matches_single_device(name, *lutjax.load(tmp_path / "saved", case.fn), case.x)


@pytest.mark.parametrize("name", ["lookup", "head"])
@pytest.mark.mesh
def test_state_can_be_sharded_after_optimize(name):
    apply, state, *_ = run_on_single_device(name)
    case, mesh = CASES[name], make_mesh(AxisType.Explicit)

    def shard_last_axis(array):
        is_divisible = array.ndim and array.shape[-1] % 2 == 0
        spec = P(*[None] * (array.ndim - 1), "model") if is_divisible else P()
        return jax.device_put(array, NamedSharding(mesh, spec))

    assert name != "lookup" or get_largest_precomputed(state).shape[-1] % 4 == 0
    with jax.set_mesh(mesh):
        prepared = apply.prepare(shard_filters(mesh, case.params))
        sharded_state = jax.tree.map(shard_last_axis, prepared)
        assert_matches_single_device(name, apply, sharded_state, shard_batch(mesh, case.x))


@pytest.mark.mesh
def test_gradients_match_with_explicit_axes():
    case, mesh = CASES["lookup"], make_mesh(AxisType.Explicit)

    def make_gradient_fn(fn):
        return jax.jit(jax.grad(lambda params, x: (fn(params, x)[0] ** 2).sum()))

    expected = make_gradient_fn(case.fn)(case.params, case.x)
    apply, *_ = run_on_single_device("lookup")
    with jax.set_mesh(mesh):
        gradient_fn = make_gradient_fn(lambda params, x: apply(apply.prepare(params), x))
        actual = gradient_fn(shard_filters(mesh, case.params), shard_batch(mesh, case.x))
        assert_close(actual, expected)


@pytest.mark.mesh
def test_layer_inside_auto_axes_is_rewritten():
    case, mesh = CASES["lookup"], make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        fn = jax.sharding.auto_axes(case.fn, out_sharding=P("batch"))
        params, x = shard_filters(mesh, case.params), shard_batch(mesh, case.x)
        apply, state = lutjax.optimize(fn, params, x, rules=FORCED_LOOKUP)
        assert_matches_single_device("lookup", apply, state, x)


@pytest.mark.parametrize("name", ["lookup", "head", "zeros"])
@pytest.mark.mesh
def test_layers_inside_shard_map_are_rejected_with_a_reason(name):
    case, mesh = CASES[name], make_mesh(AxisType.Auto)
    fn = jax.shard_map(case.fn, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P("batch"))
    with pytest.raises(ValueError, match=r"`shard_map`\s+is\s+not\s+entered"):
        lutjax.optimize(fn, case.params, case.x, rules=[case.rule])


_SERVING_SCRIPT = """
import pathlib, sys, jax, numpy as np
for file in pathlib.Path(sys.argv[1]).glob("*.exported"):
    exported = jax.export.deserialize(bytearray(file.read_bytes()))
    args, _ = exported.in_tree.unflatten(np.load(file.with_suffix(".npz")).values())
    np.savez(file.with_suffix(".out.npz"), *jax.tree.leaves(exported.call(*args)))
assert not {"lutjax", "flax", "tests"} & sys.modules.keys()
"""


def test_exports_lower_for_every_platform_and_run_without_lutjax(tmp_path):
    for name in UNCALIBRATED_CASES:
        (apply, state, *_), x = run_on_single_device(name), CASES[name].x
        export = jax.export.export(jax.jit(apply), platforms=["cpu", "cuda", "tpu"])
        for batch in ("8", "batch"):
            shape = *jax.export.symbolic_shape(batch), *x.shape[1:]
            exported = export(state, jax.ShapeDtypeStruct(shape, x.dtype))
            has_convolutions = name == "zeros" or (name == "strides" and not IS_CPU)
            assert ("stablehlo.convolution" in exported.mlir_module()) == has_convolutions
        (tmp_path / f"{name}.exported").write_bytes(exported.serialize())
        np.savez(tmp_path / f"{name}.npz", *jax.tree.leaves((state, x)))
    subprocess.run([sys.executable, "-c", _SERVING_SCRIPT, tmp_path], cwd=tmp_path, check=True)
    for name in UNCALIBRATED_CASES:
        actual = list(np.load(tmp_path / f"{name}.out.npz").values())
        assert_close(actual, jax.tree.leaves(run_on_single_device(name)[2]))


@pytest.fixture
def reduced_precision_matmul(monkeypatch):
    """Emulates a TPU, where an operation without a precision rounds its operands to bfloat16."""
    bind_equation, active_scans = jaxprs.bind_equation, []

    def bind_with_rounding(equation, inputs):
        if equation.params.get("precision", "") is None:
            inputs = [lax.reduce_precision(array, 8, 7) for array in inputs]
        if equation.primitive.name != "scan" or active_scans:
            return bind_equation(equation, inputs)
        body = Graph(equation.params["jaxpr"])

        def run_body(_, arrays):
            return replay_graph(body, dict(zip(body.inputs, arrays, strict=True)), ())

        active_scans.append(equation)
        results = control_flow.run_with_bodies(equation, run_body, inputs)
        active_scans.clear()
        return results

    monkeypatch.setattr(jaxprs, "bind_equation", bind_with_rounding)
    monkeypatch.setattr(measurement, "get_default_target", lambda: Target("tpu"))
    with jax.default_matmul_precision(None):
        yield


def test_verification_passes_with_reduced_precision_matmul(reduced_precision_matmul):
    params = {"embedding": draw_normal(256, 16), "kernel": draw_normal(3, 16, 256)}

    def compute_logits(params, tokens):
        return conv1d(params["embedding"][tokens], params["kernel"])[:, 0]

    def generate_tokens(params, tokens):
        def generate_token(window, _):
            next_tokens = compute_logits(params, window).argmax(-1)
            return jnp.concatenate([window[:, 1:], next_tokens[:, None]], 1), next_tokens

        return lax.scan(generate_token, tokens, length=64)[1]

    def measure_error(fn):
        apply, _ = lutjax.optimize(fn, params, draw_ids(16, 3, vocabulary=256), rules=FORCED_LOOKUP)
        return apply.report[0].error

    assert measure_error(compute_logits) > 1e-4
    # If rounding changed one token, all later tokens would change too.
    assert measure_error(generate_tokens) == 0


@pytest.mark.parametrize(
    ("platform", "precision", "expected"),
    [
        ("cpu", None, 1e-4),
        ("tpu", None, 2**-5),
        ("tpu", "highest", 1e-4),
        ("cuda", None, 2**-8),
        ("cuda", "tensorfloat32", 2**-8),
        ("cuda", "highest", 1e-4),
        ("cuda", "BF16_BF16_F32", 2**-5),
        ("cuda", "TF32_TF32_F32", 2**-8),
        ("cuda", "TF32_TF32_F32_X3", 1e-4),
    ],
)
def test_tolerance_follows_the_precision_in_force(platform, precision, expected, monkeypatch):
    monkeypatch.setattr(measurement, "get_default_target", lambda: Target(platform))
    with jax.default_matmul_precision(precision):
        graph = Graph(jax.make_jaxpr(jnp.dot)(draw_normal(5, 4), draw_normal(4, 4)))
    assert measurement.compute_tolerance([np.float32], graph.walk_all()) == expected
