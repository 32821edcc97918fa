"""Operations that are not rewritten keep their behaviour."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import lutjax
from tests.support.common import (
    FORCED_LOOKUP,
    assert_close,
    draw_ids,
    make_embedding_conv_params,
    run_embedding_conv,
    run_rewritten,
)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


def accumulate_in_ref(y):
    total = jax.new_ref(jnp.zeros_like(y))
    total[...] += y
    before = total[...]
    total[...] *= 3
    return before - total[...]


PROGRAMS = {
    "scan": lambda y: lax.scan(lambda c, x: (jnp.tanh(c + x), c), y[0], y),
    "while": lambda y: lax.while_loop(lambda x: abs(x).sum() > 1, lambda x: x / 2, y),
    "cond": lambda y: lax.cond(y.sum() > 0, jnp.sin, jnp.cos, y),
    "switch": lambda y: lax.switch(y.argmax() % 3, [jnp.sin, jnp.cos, jnp.abs], y),
    "remat": lambda y: jax.checkpoint(jnp.sin)(y),
    "custom_vjp": clip_gradient,
    "inner grad": lambda y: jax.grad(lambda x: (clip_gradient(x) ** 2).sum())(y),
    "random": lambda y: y + jax.random.normal(jax.random.split(jax.random.key(3))[1], y.shape),
    "callback": lambda y: jax.pure_callback(np.square, jax.ShapeDtypeStruct(y.shape, y.dtype), y),
    "solve": lambda y: jnp.linalg.solve(y[0].T @ y[0] + 99 * jnp.eye(6), y[0, 0]),
    "sort": lambda y: lax.top_k(jnp.sort(y, 1), 2),
    "ref": accumulate_in_ref,
    "tree": lambda y: {"same": (y, y), "none": None, "constant": [2.0, np.arange(3)]},
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_operations_after_a_rewrite_are_preserved(program):
    def fn(params, tokens):
        return program(run_embedding_conv(params, tokens))

    params = make_embedding_conv_params()
    actual, _ = run_rewritten(fn, params, draw_ids(2, 9), at=(draw_ids(3, 7),))
    expected = jax.jit(fn)(params, draw_ids(3, 7))
    assert_close(actual, expected)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)


def test_results_are_identical_without_matches():
    def fn(params, x, key):
        y = x * params["scale"] + jax.random.uniform(key, x.shape)
        return [program(y) for program in PROGRAMS.values()], jax.random.key_data(key)

    params, x, key = {"scale": 2.0}, jnp.ones((2, 7, 6)), jax.random.key(1)
    apply, state = lutjax.optimize(fn, params, x, key)
    assert len(apply.report) == 0 and "runs unchanged" in str(apply.report)
    assert_close(apply(state, x, key), jax.jit(fn)(params, x, key), tolerance=0)


def test_prng_keys_can_be_arguments_and_results():
    def fn(params, tokens, key):
        mask_key, next_key = jax.random.split(key)
        return run_embedding_conv(params, tokens) * jax.random.bernoulli(mask_key), next_key

    params, key = make_embedding_conv_params(), jax.random.key(5)
    (actual, actual_key), _ = run_rewritten(fn, params, draw_ids(2, 9), key)
    expected, expected_key = fn(params, draw_ids(2, 9), key)
    assert_close(actual, expected)
    assert actual_key == expected_key


def test_effects_run_once_per_call_in_program_order(capsys):
    log = []

    def fn(params, tokens):
        io_callback(lambda: log.append("first"), None, ordered=True)
        y = run_embedding_conv(params, tokens)
        io_callback(lambda y: log.append(y.shape), None, y, ordered=True)
        jax.debug.print("rows: {}", len(y))
        jax.jit(lambda: io_callback(lambda: log.append("last"), None, ordered=True))()
        return y.max(1)

    run_rewritten(fn, make_embedding_conv_params(), draw_ids(2, 9))
    jax.effects_barrier()
    assert log == ["first", (2, 7, 6), "last"]
    assert capsys.readouterr().out == "rows: 2\n"


def test_custom_derivatives_are_preserved():
    def fn(params, tokens, x):
        return (
            run_embedding_conv(params, tokens).sum() * (clip_gradient(x) + jax.nn.relu(x))
        ).sum()

    params, x = make_embedding_conv_params(), jnp.zeros(3)
    apply, state = lutjax.optimize(fn, params, draw_ids(2, 9), x, rules=FORCED_LOOKUP)
    actual = jax.grad(apply, 2)(state, draw_ids(2, 9), x)
    assert_close(abs(actual), np.full(3, 0.1))


def test_model_depth_can_exceed_the_recursion_limit():
    def fn(params, tokens):
        y = run_embedding_conv(params, tokens)
        for _ in range(sys.getrecursionlimit()):
            y = lax.sin(y)
        return y.max(1), y.sum(1)

    params = make_embedding_conv_params()
    apply, state = lutjax.optimize(fn, params, draw_ids(1, 3), rules=FORCED_LOOKUP)
    assert_close(apply(state, draw_ids(1, 3)), fn(params, draw_ids(1, 3)), 1e-4)
