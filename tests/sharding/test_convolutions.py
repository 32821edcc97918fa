"""Convolutions on a mesh move no more data than the original, whichever axis is sharded."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

import lutjax
from tests.support.common import assert_close, draw_normal
from tests.support.kernels import requires_cpu
from tests.support.strides import FORCED_STRIDES

pytestmark = [pytest.mark.mesh, requires_cpu]
LAYOUT = "NHWC", "HWIO", "NHWC"
X = draw_normal(4, 32, 8, 16)
PARAMS = {"depthwise": draw_normal(3, 3, 1, 16), "up": draw_normal(4, 4, 16, 16) / 8}
PARAMS["dense"] = draw_normal(3, 3, 16, 16) / 12


def run_layers(params, x):
    x = lax.conv_general_dilated(x, params["depthwise"], (1, 1), "SAME", None, None, LAYOUT, 16)
    x = jax.nn.relu(lax.conv_transpose(x, params["up"], (2, 2), "SAME"))
    x = lax.conv_general_dilated(x, params["dense"], (1, 1), "SAME", None, None, LAYOUT)
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def compute_gradients(params, x):
    return jax.grad(lambda *arguments: jnp.sum(run_layers(*arguments) ** 2), (0, 1))(params, x)


def run_compiled(function, *arguments):
    """Returns the result, the elements that collectives produce, and the compiled program."""
    compiled = jax.jit(function).lower(*arguments).compile()
    types = re.findall(r"= (.*?) (?:all-[\w-]+|collective-permute)\(", text := compiled.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(types))
    return compiled(*arguments), sum(math.prod(map(int, s.split(","))) for s in shapes), text


def check_against_original(original, arguments, rewritten, weights):
    expected, max_count, _ = run_compiled(original, *arguments)
    actual, count, text = run_compiled(rewritten, weights, arguments[1])
    assert_close(actual, expected, 3e-5)
    assert count <= max_count and " conditional(" not in text
    for array, reference in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert array.sharding.is_equivalent_to(reference.sharding, array.ndim)
    return text


@pytest.mark.parametrize("axis", range(4))
def test_input_sharded_along_any_automatic_axis(axis):
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    params = jax.device_put(PARAMS, NamedSharding(mesh, jax.P()))
    arguments = params, jax.device_put(X, NamedSharding(mesh, jax.P(*[None] * axis, "x")))
    apply, state = lutjax.optimize(run_layers, params, X, rules=FORCED_STRIDES)
    text = check_against_original(run_layers, arguments, apply, state)
    assert axis == 3 or ('custom_call_target="lutjax_' in text) == (axis == 0)
    split = lutjax.split_strides(compute_gradients, force=True)
    check_against_original(compute_gradients, arguments, split, params)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["up", "dense"])
def test_kernel_sharded_along_its_filters(name, axis_type):
    def run_layer(kernel, x):
        sharding = jax.P("x", None, None, "y") if axis_type == AxisType.Explicit else None
        window = (1, 1), [(1, 1)] * 2, (1 + (name == "up"),) * 2
        return lax.conv_general_dilated(x, kernel, *window, None, LAYOUT, out_sharding=sharding)

    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)):
        kernel = jax.device_put(PARAMS[name], jax.P(None, None, None, "y"))
        arguments = kernel, jax.device_put(X, jax.P("x"))
        split = lutjax.split_strides(run_layer, force=True)
        check_against_original(run_layer, arguments, split, kernel)
        apply, state = lutjax.optimize(run_layer, *arguments)
        check_against_original(run_layer, arguments, apply, state)
        assert "kernel is sharded" in apply.report[0].reason
