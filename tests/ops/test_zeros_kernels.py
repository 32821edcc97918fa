"""The kernel over live tiles against float64 NumPy, between guard pages, for the host and AVX2."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lutjax.ops.common.conversion import convert_jaxpr
from lutjax.ops.common.expressions import INPUT, Argument
from lutjax.ops.common.target import CPU
from lutjax.ops.conv.forward import ConvInput, ConvOperands
from lutjax.ops.zeros.background import flatten_background
from lutjax.ops.zeros.repeats import ROUNDING_TOLERANCE, SkipRepeatsOp
from tests.ops.test_conv_kernels import (
    SAME_CONV,
    draw_case,
    make_spec,
    to_layout,
    use_guards,  # noqa: F401
)
from tests.support.common import assert_close, draw_normal
from tests.support.kernels import requires_cpu, requires_posix

pytestmark = [requires_cpu, requires_posix]
RESIDUAL_RELU = convert_jaxpr(
    jax.make_jaxpr(lambda y, z: jax.nn.relu(y + z))(1.0, 1.0), [INPUT, Argument(1)]
)


def fill_constant_region(x, rng):
    """Sets a box of positions to one vector."""
    box = (slice(rng.choice((0, 0, n // 4)), rng.choice((n, n, n - n // 4))) for n in x.shape[:-1])
    x[*box] = draw_normal(x.shape[-1], seed=3)
    return x


def check_random_layer(seed):
    """Returns the fraction of tiles that were computed."""
    rng = random.Random(seed)
    is_winograd = seed % 3 == 0
    options = ([1], ((1, 8, 16), (2, 20, 24)), (2, 3, 3, 5)) if is_winograd else ()
    layer, x, kernel, input_axes, output_axes = draw_case(rng, *options)
    sums = layer.convolve(fill_constant_region(x, rng), kernel)
    residual = fill_constant_region(draw_normal(*sums.shape, seed=2), rng)
    spec = make_spec(layer, x, kernel, input_axes, output_axes, epilogue=RESIDUAL_RELU)
    form = rng.choice(spec.list_kernel_forms()[1:] or ["direct"]) if is_winograd else "direct"
    op = SkipRepeatsOp(layer=dataclasses.replace(spec, form=form), tolerance=ROUNDING_TOLERANCE)
    operands = [[to_layout(x, input_axes)]], jnp.asarray(kernel), [to_layout(residual, output_axes)]
    y, is_computed, _ = op.run_form("live tiles", CPU, ConvOperands(*operands))
    assert_close(y.transpose(output_axes), np.maximum(sums + residual, 0))
    return is_computed.mean()


def test_random_layers_with_constant_regions(use_guards):  # noqa: F811
    fractions = []
    for seed in range(8):
        use_guards(seed)
        fractions.append(check_random_layer(seed))
    assert sum(fraction < 1 for fraction in fractions) >= 3


@pytest.mark.parametrize("form", ["direct", "winograd6"])
def test_each_difference_in_a_constant_region_is_computed(form):
    x, kernel = np.ones((1, 30, 62, 16), np.float32), draw_normal(3, 3, 16, 64)
    spec = make_spec(SAME_CONV, x, kernel, epilogue=RESIDUAL_RELU, form=form)
    op = SkipRepeatsOp(layer=spec, tolerance=ROUNDING_TOLERANCE)
    run_op = jax.jit(lambda x, residual: op(ConvOperands([[x]], kernel, [residual])))
    residual = np.zeros((1, 30, 62, 64), np.float32)
    assert run_op(x, residual)[1].sum() == 9  # the interior, four borders and four corners
    x[0, 4, 20, 3], x[0, 11, 43, 15], x[0, 20:, 30:], x[0, 16, 8] = 1.01, np.nan, np.inf, 1e6
    residual[0, 9, 9, 63] = 5
    with np.errstate(invalid="ignore"):
        expected = np.maximum(SAME_CONV.convolve(x, kernel) + residual, 0)
    y, is_computed, _ = run_op(x, residual)
    np.testing.assert_allclose(y, expected, rtol=1e-3, atol=1e-4 * 12)
    assert is_computed.mean() < 0.6


def test_sources_of_the_previous_layer_replace_the_comparison_of_its_copies():
    x, kernel = np.ones((2, 30, 46, 32), np.float32), draw_normal(3, 3, 32, 32) / 16
    x[0, 13, 22], x[1, :9] = 3, draw_normal(9, 46, 32)
    op = SkipRepeatsOp(layer=make_spec(SAME_CONV, x, kernel))
    next_op = dataclasses.replace(op, input_tile_shape=tuple(op.tile_shape))
    run_next = jax.jit(lambda y, sources: next_op(ConvOperands([[y]], kernel), sources))
    y, _, sources = jax.jit(op)(ConvOperands([[x]], kernel))
    actual, is_computed, _ = run_next(y, sources)
    assert_close(actual, SAME_CONV.convolve(SAME_CONV.convolve(x, kernel), kernel))
    # Noise, which no comparison would accept, shows that copies are not read.
    assert is_computed.mean() < run_next(draw_normal(*y.shape), sources)[1].mean() < 1


def test_concatenated_and_upsampled_input():
    coarse, fine = np.ones((1, 11, 11, 8), np.float32), np.ones((1, 33, 33, 3), np.float32)
    coarse[0, 5, 5], fine[0, 30, 2], kernel = 2, 3, draw_normal(3, 3, 11, 16)
    x = np.concatenate([coarse.repeat(3, 1).repeat(3, 2), fine], -1)
    parts = ConvInput(8, (3, 3)), ConvInput(3, (1, 1))
    op = SkipRepeatsOp(layer=dataclasses.replace(make_spec(SAME_CONV, x, kernel), inputs=parts))
    y, *_ = op.run_form("live tiles", CPU, ConvOperands([[coarse], [fine]], kernel))
    assert_close(y, SAME_CONV.convolve(x, kernel))


def test_background_replaces_only_finite_cells_near_it():
    x = 3 + draw_normal(2, 200, 16) / 100
    x[:, :80] += draw_normal(2, 80, 16, seed=1)
    x[1, 150, 0], flatten = np.nan, jax.jit(flatten_background)
    y = np.asarray(flatten(x, np.float32([0.1, 1, 0])))
    np.testing.assert_array_equal(y[:, :80], x[:, :80])
    assert (y[0, 80:] == y[0, -1]).all() and abs(y[0, -1] - 3).max() < 0.01
    assert np.isnan(y[1, 150, 0]) and np.isnan(y).sum() == 1
    for tolerances in ([0.001, 1, 0], [0.1, 0.001, 0], [0.1, 1, 10]):
        np.testing.assert_array_equal(flatten(x, np.float32(tolerances)), x)
