"""Evaluation with NumPy, against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from lutjax.graph import jaxprs
from lutjax.graph.host import can_run_on_host, run_on_host
from lutjax.graph.nodes import Graph
from tests.support.common import draw_normal


def use_every_operation(x, y):
    scale = lax.rsqrt(jnp.abs(y) + 1e-3) / jnp.sqrt(y * y + 1) - (-y)
    bounds = jnp.where(x > 0, x, jnp.inf).min(0), x.max(1)
    moved = jnp.pad(jnp.flip(x, 0).T, ((0, 2), (1, 0)), constant_values=3)
    product = jnp.dot(x, jnp.broadcast_to(scale[:, None], (5, 2)), precision="highest")
    return [jnp.concatenate([*bounds, moved.ravel()]), product]


def test_results_equal_those_of_xla():
    inputs = [jnp.asarray(draw_normal(3, 5)), jnp.asarray(draw_normal(5))]
    graph = Graph(jaxprs.trace_function(use_every_operation, *inputs)[0])
    assert can_run_on_host(graph, inputs)
    pairs = zip(run_on_host(graph, inputs), jax.jit(use_every_operation)(*inputs), strict=True)
    for actual, expected in pairs:
        assert jax.typeof(actual) == jax.typeof(expected) and not actual.committed
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        jnp.tanh,
        lambda x: x.astype(jnp.bfloat16),
        lambda x: lax.pad(x, 0.0, [(0, 0, 1), (0, 0, 0)]),
        lambda x: lax.pad(x, 0.0, [(-1, 0, 0), (0, 0, 0)]),
        lambda x: jnp.inner(x, x),
    ],
)
def test_other_operations_are_left_to_xla(function):
    x = jnp.asarray(draw_normal(3, 5))
    assert not can_run_on_host(Graph(jaxprs.trace_function(function, x)[0]), [x])
