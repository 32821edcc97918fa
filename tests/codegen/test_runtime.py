"""Kernels as `optimize` uses them: threads, devices, caches, and the fallback to plain JAX."""

import concurrent.futures
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import lutjax
from lutjax.codegen.cpu import availability, handler
from lutjax.codegen.cpu.machine import Machine
from tests.support.common import (
    FORCED_LOOKUP,
    TextCNN,
    assert_close,
    draw_ids,
    draw_normal,
    draw_params,
)
from tests.support.kernels import HOST, list_kernel_names, requires_cpu

pytestmark = requires_cpu
MODEL = TextCNN(filters=100)
PARAMS = draw_params(MODEL, draw_ids(2, 9))


def optimize_model():
    return lutjax.optimize(MODEL, PARAMS, draw_ids(2, 9), rules=FORCED_LOOKUP)


get_optimized = functools.cache(optimize_model)


def clear_caches():
    for cache in handler._build_handler, handler._compile_handler, availability._run_self_test:
        cache.cache_clear()
    jax.clear_caches()


@pytest.fixture
def empty_caches():
    clear_caches()
    yield
    clear_caches()


def test_small_model_is_one_call_that_every_shape_reuses():
    apply, state = get_optimized()
    shapes = [(2, 9), (1, 32), (7, 300), (1, 3000)]
    assert len({tuple(list_kernel_names(apply, state, draw_ids(*s))) for s in shapes}) == 1
    for shape in shapes:
        assert_close(apply(state, draw_ids(*shape)), MODEL.apply(PARAMS, draw_ids(*shape)))
    text = jax.jit(apply).lower(state, draw_ids(1, 32)).as_text()
    assert text.count("custom_call") == 1
    assert not any(f"stablehlo.{name}" in text for name in ("add", "select", "dot_general"))


def test_concurrent_calls_from_eight_threads_and_nested_jit():
    apply, state = get_optimized()
    batches = [draw_ids(64, 200, seed=seed) for seed in range(8)]
    nested = jax.jit(lambda state, ids: jax.jit(apply)(state, ids) + 0)
    expected = [np.asarray(apply(state, ids)) for ids in batches]
    assert_close(expected[0], MODEL.apply(PARAMS, batches[0]))

    def count_mismatches(index):
        function, device = (apply, nested)[index % 2], jax.devices()[index % jax.device_count()]
        arguments = jax.device_put((state, batches[index]), device)
        return sum((function(*arguments) != expected[index]).any() for _ in range(30))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count_mismatches, range(8))) == [0] * 8


def test_transformations_keep_the_kernel_except_derivatives_and_export():
    (apply, state), ids = get_optimized(), draw_ids(3, 2, 9)
    expected = jnp.stack([MODEL.apply(PARAMS, batch) for batch in ids])
    for function in (
        jax.vmap(apply, (None, 0)),
        lambda s, x: jax.lax.map(lambda b: apply(s, b), x),
    ):
        assert len(list_kernel_names(function, state, ids)) == 1
        assert_close(function(state, ids), expected)
    exported = jax.export.export(jax.jit(apply))(state, ids[0])
    assert_close(exported.call(state, ids[0]), expected[0])
    actual = jax.grad(lambda params: apply(apply.prepare(params), ids[0]).sum())(PARAMS)
    assert_close(actual, jax.grad(lambda params: MODEL.apply(params, ids[0]).sum())(PARAMS))


@pytest.mark.mesh
@pytest.mark.parametrize("mode", ["automatic", "shard_map", "partial shard_map"])
def test_batch_sharded_call_keeps_the_kernel_and_gathers_nothing(mode):
    (apply, state), ids = get_optimized(), draw_ids(8, 40)
    mesh, function = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2), apply
    if mode.endswith("shard_map"):
        specs = {"in_specs": (jax.P(), jax.P("x")), "out_specs": jax.P("x")}
        names = {"x"} if mode.startswith("partial") else {"x", "y"}
        function = jax.shard_map(apply, mesh=mesh, axis_names=names, **specs)
    state = jax.device_put(state, NamedSharding(mesh, jax.P()))
    batch = jax.device_put(ids, NamedSharding(mesh, jax.P("x")))
    compiled = jax.jit(function).lower(state, batch).compile()
    assert "all-" not in compiled.as_text() and "collective" not in compiled.as_text()
    assert ('custom_call_target="lutjax_' in compiled.as_text()) != mode.startswith("partial")
    assert_close(result := compiled(state, batch), MODEL.apply(PARAMS, ids))
    assert result.sharding.spec[0] == "x"


@pytest.mark.mesh
@pytest.mark.parametrize("spec", [("y",), (("y", "x"),), ("y", "x"), (None, "x")])
def test_kernel_runs_in_a_program_with_two_meshes(spec):
    (apply, state), ids = get_optimized(), draw_ids(8, 40)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)
    other_mesh = jax.make_mesh((4,), ("z",), (AxisType.Auto,))
    batch = jax.device_put(ids, NamedSharding(mesh, jax.P(*spec)))
    function = jax.jit(apply, out_shardings=NamedSharding(other_mesh, jax.P("z")))
    assert 'custom_call_target="lutjax_' in function.lower(state, batch).compile().as_text()
    assert_close(function(state, batch), MODEL.apply(PARAMS, ids))


@pytest.mark.mesh
def test_kernel_runs_on_explicit_axes_and_a_sharded_embedding_is_declined():
    def sum_bags(embedding, ids):
        return embedding.at[ids].get(out_sharding=jax.P("x")).sum(1)

    embedding, ids = draw_normal(24, 12), draw_ids(8, 5)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Explicit,))):
        batch, replicated = jax.device_put(ids, jax.P("x")), jax.device_put(embedding, jax.P())
        apply, state = lutjax.optimize(sum_bags, replicated, batch, rules=FORCED_LOOKUP)
        text = jax.jit(apply).lower(state, batch).compile().as_text()
        assert 'custom_call_target="lutjax_' in text and "all-" not in text
        assert_close(apply(state, batch), embedding[ids].sum(1))
        sharded = jax.device_put(embedding, jax.P("x"))
        assert (
            "embedding is sharded" in lutjax.optimize(sum_bags, sharded, batch)[0].report[0].reason
        )


@pytest.mark.mesh
def test_batch_sharded_call_without_kernels_gathers_nothing(monkeypatch, empty_caches):
    monkeypatch.setenv("LUTJAX_DISABLE_KERNELS", "1")
    (apply, state), ids = optimize_model(), draw_ids(8, 40)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    batch = jax.device_put(ids, NamedSharding(mesh, jax.P("x")))
    assert "all-" not in jax.jit(apply).lower(state, batch).compile().as_text()
    assert_close(apply(state, batch), MODEL.apply(PARAMS, ids))


def test_environment_variable_disables_kernels(monkeypatch, empty_caches):
    monkeypatch.setenv("LUTJAX_DISABLE_KERNELS", "1")
    apply, state = optimize_model()
    assert "because LUTJAX_DISABLE_KERNELS is set" in apply.report[0].reason
    assert not list_kernel_names(apply, state, draw_ids(2, 9))
    assert_close(apply(state, draw_ids(2, 9)), MODEL.apply(PARAMS, draw_ids(2, 9)))


@pytest.mark.parametrize("target", [(Machine, "compile_module"), (jax.ffi, "register_ffi_target")])
def test_failure_to_build_or_register_is_reported(monkeypatch, empty_caches, target):
    monkeypatch.setattr(*target, lambda *_, **__: 1 / 0)
    apply, state = optimize_model()
    assert "cannot be built (ZeroDivisionError" in apply.report[0].reason
    assert_close(apply(state, draw_ids(2, 9)), MODEL.apply(PARAMS, draw_ids(2, 9)))


def test_processor_without_avx2_is_reported(monkeypatch, empty_caches):
    machine = Machine("x86_64-unknown-linux-gnu", "nehalem", frozenset({"sse4.2"}))
    monkeypatch.setattr(availability, "get_host_machine", lambda: machine)
    assert "need AVX2 or NEON" in optimize_model()[0].report[0].reason


@pytest.mark.parametrize("crashes", [False, True])
def test_self_test_runs_once_on_other_platforms(monkeypatch, empty_caches, tmp_path, crashes):
    monkeypatch.setattr(availability, "_is_tested_in_ci", lambda machine: False)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    if crashes:
        command = sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"
        monkeypatch.setattr(availability, "_SELF_TEST_COMMAND", command)
    failure = availability._run_self_test(HOST)
    assert ("exit status" in failure) == crashes == bool(failure)
    availability._run_self_test.cache_clear()
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("the result is cached"))
    assert ("self-test of kernels fails" in optimize_model()[0].report[0].reason) == crashes


FRESH_PROCESS_SCRIPT = """
import sys, time, jax, numpy as np
from lutjax import ops
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
table = ops.build_table(np.ones((9, 4), "f"), np.ones((3, 4, 64), "f"))
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
result = np.asarray(ops.lookup_pool(table, np.zeros((64, 900), "i")))
time.sleep(0.3)
start = time.process_time()
time.sleep(0.5)
print(result.mean(), any(e.endswith("cache_hits") for e in events), time.process_time() - start)
"""


def test_persistent_cache_serves_a_fresh_process_which_then_idles(tmp_path):
    command = [sys.executable, "-c", FRESH_PROCESS_SCRIPT, str(tmp_path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    for is_cached in ("False", "True"):
        output = subprocess.check_output(command, env=environment, text=True).split()
        assert output[:2] == ["12.0", is_cached]
        assert float(output[2]) < 0.1  # a spinning thread would use 0.5 s
