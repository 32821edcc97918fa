"""A function's side effects do not run during verification, timing, calibration or `save`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import lutjax
from tests.support.common import (
    assert_close,
    conv1d,
    count_convolutions,
    draw_ids,
    draw_normal,
    mock_speedups,
    run_embedding_conv,
)
from tests.support.common import make_embedding_conv_params as make_params
from tests.support.head import compute_dense_logits, draw_hidden_states, make_clustered_head_params

TOKENS = draw_ids(5, 2, 9)


def make_logger(kind):
    """Returns a function with a side effect, and a function that returns its call count."""
    calls, counter = [], jax.new_ref(jnp.zeros((), int))

    def log(x):
        if kind == "ref":
            counter[...] += 1
        elif kind == "debug":
            jax.debug.callback(calls.append, x)
        else:
            io_callback(calls.append, None, x, ordered=True)

    def count_calls():
        jax.effects_barrier()
        return len(calls) + int(counter[...])

    return log, count_calls


@pytest.mark.parametrize("kind", ["io", "debug", "ref"])
def test_effects_in_loop_run_only_in_apply(kind, monkeypatch, tmp_path):
    log, count_calls = make_logger(kind)

    def fn(params, tokens):
        def step(total, row):
            outputs = run_embedding_conv(params, row)
            jax.jit(log)(outputs)
            return total + outputs.sum(), outputs

        total, outputs = lax.scan(step, 0.0, tokens)
        return total, lax.conv_transpose(outputs[0], params["up"], (2,), "SAME")

    mock_speedups(monkeypatch)
    params = make_params() | {"up": draw_normal(4, 6, 6)}
    apply, state = lutjax.optimize(fn, params, TOKENS)
    assert [entry.applied for entry in apply.report] == [True, True], apply.report
    lutjax.save(tmp_path / "model", apply, state)
    apply, state = lutjax.load(tmp_path / "model", fn)
    assert count_calls() == 0
    actual = jax.block_until_ready(apply(state, TOKENS))
    assert count_calls() == len(TOKENS)
    assert_close(actual, jax.jit(fn)(params, TOKENS))


def test_while_loop_terminated_by_callback(monkeypatch):
    stop_flags = []

    def should_stop(_):
        stop_flags.append(len(stop_flags) == 2)
        return np.bool_(stop_flags[-1])

    def fn(params, tokens):
        def step(carry):
            outputs = run_embedding_conv(params, tokens + carry[1].argmax() % 2)
            return io_callback(should_stop, jax.ShapeDtypeStruct((), bool), outputs), outputs

        return lax.while_loop(lambda carry: ~carry[0], step, (False, jnp.zeros((2, 7, 6))))[1]

    mock_speedups(monkeypatch)
    apply, state = lutjax.optimize(fn, make_params(), TOKENS[0] // 2)
    assert not stop_flags and count_convolutions(apply, state, TOKENS[0]) == 0
    apply(state, TOKENS[0] // 2).block_until_ready()
    assert stop_flags == [False, False, True]


def test_calibration_runs_no_effects():
    log, count_calls = make_logger("io")

    def decode(params, hidden):
        def step(row):
            log(token := compute_dense_logits(params, row).argmax(-1))
            return token

        return lax.map(step, hidden)

    rules = [lutjax.PruneHead(0.9, force=True)]
    apply, _ = lutjax.optimize(
        decode,
        make_clustered_head_params(),
        draw_hidden_states(2, 1),
        rules=rules,
        calibration=[draw_hidden_states(4, 64)],
    )
    assert apply.report[0].details["agreement"] >= 0.9 and count_calls() == 0


def test_calibrated_rule_rejects_function_that_reads_io_callback():
    def fn(kernel, x):
        gain = io_callback(
            lambda: pytest.fail("the io_callback was executed"),
            jax.ShapeDtypeStruct((), np.float32),
        )
        return jax.nn.relu(conv1d(x * gain, kernel)).mean(1)

    x, rules = draw_normal(600, 9, 4), [lutjax.SkipZeros()]
    apply, _ = lutjax.optimize(fn, draw_normal(3, 4, 8), x[:2], rules=rules, calibration=[x])
    assert not apply.report[0].applied and "calibration runs no effects" in apply.report[0].reason
