"""The depthwise CUDA kernels against float64 NumPy, on seeded random cases."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lutjax import ops
from lutjax.ops.common.conversion import convert_jaxpr
from lutjax.ops.common.expressions import INPUT, Argument
from lutjax.ops.conv.cuda import depthwise, gradient
from lutjax.ops.conv.forward import ConvOperands, Packing
from lutjax.ops.conv.gradient import KernelGradientSpec
from tests.ops.test_conv_kernels import FLOAT32, draw_case, make_spec, to_layout
from tests.support.common import assert_close, draw_normal
from tests.support.kernels import requires_posix
from tests.support.reference import ReferenceConv

pytestmark = requires_posix
WIDTHS = (3, 1, 1), (6, 1, 1), (8, 1, 1), (36, 1, 1)


def draw_depthwise_case(seed, is_supported):
    rng = random.Random(seed)
    while True:
        case = draw_case(rng, (1, 1, 2, 3), WIDTHS, (1, 2, 3, 4, 7, 9))
        if is_supported(case[0]):
            return case


@pytest.mark.parametrize("seed", range(12))
def test_forward_kernel(seed, run_cuda_form, monkeypatch):
    monkeypatch.setattr(depthwise, "_MIN_THREAD_COUNT", seed % 4 == 0 and 2**15)
    layer, x, kernel, input_axes, output_axes = draw_depthwise_case(seed, lambda layer: True)
    residual = draw_normal(*(sums := layer.convolve(x, kernel)).shape, seed=2)
    scale = draw_normal(x.shape[-1], seed=3)
    jaxpr = jax.make_jaxpr(lambda y, z, scale: jax.nn.silu(y * scale + z))(1.0, 1.0, 1.0)
    epilogue = convert_jaxpr(jaxpr, [INPUT, Argument(1), Argument(2)])
    spec = make_spec(layer, x, kernel, input_axes, output_axes, epilogue=epilogue)
    packed = jnp.pad(spec.pack_weights("direct", jnp.asarray(kernel), [scale]), (16, 0))
    spec = dataclasses.replace(spec, packing=Packing("direct", 16, (None, 0)))
    others = [to_layout(residual, output_axes), None]
    operands = ConvOperands([[to_layout(x, input_axes)]], kernel, others, packed)
    y = sums * scale + residual
    [actual] = run_cuda_form(spec, "direct", operands)
    assert_close(actual.transpose(output_axes), y / (1 + np.exp(-y)))


def make_gradient_spec(layer, x, kernel):
    batch, *spatial, channels = range(x.ndim)
    return KernelGradientSpec(
        geometry=make_spec(layer, x, kernel).geometry,
        input_axes=(channels, *spatial, batch),
        kernel_axes=(*spatial, batch, channels),
        output_axes=(channels - 1, *range(channels - 1), channels),
        has_batch_groups=True,
        dtype=FLOAT32,
        output_dtype=FLOAT32,
    )


@pytest.mark.parametrize("seed", range(12, 22))
def test_gradient_kernel(seed, run_cuda_form, monkeypatch):
    monkeypatch.setattr(gradient, "_THREAD_COUNT", 2**17 if seed % 2 else 100)
    layer, x, kernel, *_ = draw_depthwise_case(
        seed, lambda layer: 1 in (max(layer.strides), max(layer.input_dilation))
    )
    cotangent = draw_normal(*layer.convolve(x, kernel).shape, seed=1)
    [actual] = run_cuda_form(make_gradient_spec(layer, x, kernel), "direct", x, cotangent)
    assert_close(actual, layer.compute_gradients(x, kernel, cotangent)[1])


def test_gradient_keeps_an_infinite_input_to_the_taps_that_read_it(run_cuda_form):
    layer = ReferenceConv((1,), (1,), (1,), ((0, 0),))
    x, kernel, cotangent = draw_normal(1, 13, 4), np.zeros((3, 1, 4)), draw_normal(1, 11, 4)
    x[0, -1] = np.inf
    [actual] = run_cuda_form(make_gradient_spec(layer, x, kernel), "direct", x, cotangent)
    np.testing.assert_allclose(actual, layer.compute_gradients(x, kernel, cotangent)[1], 1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_sums_accumulate_in_float32(dtype, emulate_cuda):
    layer = ReferenceConv((1,), (1,), (2,), ((15, 15),))
    x, kernel = (jnp.asarray(1 + draw_normal(*s) / 9, dtype) for s in [(2, 40, 8), (31, 1, 8)])
    actual = ops.conv_transpose(x, kernel, 2, layer.padding, groups=8)
    assert actual.dtype == dtype and emulate_cuda
    np.testing.assert_allclose(np.float64(actual), layer.convolve(x, kernel), jnp.finfo(dtype).eps)


def test_upsampled_layer_with_gaps_between_its_taps(emulate_cuda):
    layer = ReferenceConv((1,), (3,), (1,), ((3, 3),))
    x, kernel = draw_normal(2, 9, 4), draw_normal(3, 1, 4)
    x[0, 4] = np.inf
    actual = ops.upsample_conv(x, kernel, 2, padding=layer.padding, dilation=3, groups=4)
    assert emulate_cuda
    np.testing.assert_allclose(actual, layer.convolve(x.repeat(2, 1), kernel), atol=1e-5)
