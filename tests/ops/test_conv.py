"""Every form of every convolution op, against a float64 NumPy reference."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from hypothesis import given, settings
from jax import lax
from onnx import helper
from onnx.backend.test.case.node import collect_testcases

from lutjax import ops
from lutjax.ops.common import loops
from lutjax.ops.common.arguments import build_geometry
from lutjax.ops.conv.convolution import FORMS
from lutjax.ops.conv.functions import _convolve
from tests.support.common import assert_close, draw_normal
from tests.support.reference import ReferenceConv
from tests.support.strides import conv_cases, run_split


def winograd_cases(max_subkernel_size, **options):
    return conv_cases(
        input_dilations=(1, 2, 3),
        dilations=(1,),
        get_kernel_sizes=lambda stride: range(stride + 1, max_subkernel_size * stride + 1),
        groups=(1, 1, 2),
        widths=(1, 8, 32),
        **options,
    )


CASES_BY_FORM = {
    "direct": conv_cases(),
    "taps": conv_cases(widths=(1, 1, 2, 3), groups=(1, 8, 32)),
    "scatter": conv_cases(),
    "merged": conv_cases(
        input_dilations=(2, 3, 4),
        groups=(1,),
        dilations=(1, 1, 5),
        get_kernel_sizes=lambda stride: (1, 2 * stride, stride, 3 * stride),
    ),
    "winograd3": winograd_cases(max_subkernel_size=2),
    "winograd4": winograd_cases(max_subkernel_size=3),
    "winograd5": winograd_cases(max_subkernel_size=3, ranks=(1, 2)),
}


def check_conv_transpose(case, form):
    (x, kernel, _), layer = case.draw_arrays(), case.layer
    options = {"dilation": layer.dilation, "groups": case.groups, "form": form}
    actual = ops.conv_transpose(x, kernel, layer.input_dilation, layer.padding, **options)
    assert_close(actual, layer.convolve(x, kernel))


def check_kernel_gradient(case, form):
    (x, kernel, cotangent), layer = case.draw_arrays(), case.layer
    actual = ops.conv_kernel_grad(
        *(x, cotangent, kernel.shape[:-2], layer.strides, layer.padding),
        dilation=layer.dilation,
        input_dilation=layer.input_dilation,
        groups=case.groups,
        form=form,
    )
    assert_close(actual, layer.compute_gradients(x, kernel, cotangent)[1])


def check_examples(strategy, example_count, check, form):
    settings(max_examples=example_count)(given(strategy)(lambda case: check(case, form)))()


@pytest.mark.parametrize("form", CASES_BY_FORM)
def test_transposed_convolution(form):
    check_examples(CASES_BY_FORM[form], 16 if form in FORMS else 5, check_conv_transpose, form)


@pytest.mark.parametrize("form, widths", [("taps", (1, 1, 3)), ("patches", (1, 8, 32))])
def test_kernel_gradient(form, widths):
    cases = conv_cases(strides=(1, 2, 3), input_dilations=(1, 1, 2, 3), widths=widths)
    check_examples(cases, 16, check_kernel_gradient, form)


def has_long_first_axis(case):
    return case.input_shape[1] > 9


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(loops, "MAX_UNBLOCKED_SIZE", 100)
    monkeypatch.setattr(loops, "BLOCK_SIZE", 700)
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("form", ["taps", "scatter", "merged"])
def test_blocked_convolution(small_blocks, form):
    check_examples(CASES_BY_FORM[form].filter(has_long_first_axis), 4, check_conv_transpose, form)


@pytest.mark.parametrize("form", ["taps", "patches"])
def test_blocked_kernel_gradient(small_blocks, form):
    cases = conv_cases(ranks=(1, 2), strides=(1, 2), input_dilations=(1, 2), widths=(1, 3))
    check_examples(cases.filter(has_long_first_axis), 5, check_kernel_gradient, form)


@settings(max_examples=3)
@given(
    conv_cases(ranks=(3,), strides=(1, 2, 3), input_dilations=(1,), groups=(1,), paddings=range(3))
)
def test_planes_form(case):
    (x, kernel, _), layer = case.draw_arrays(), case.layer
    parameters = layer.strides, layer.padding, layer.dilation
    geometry = build_geometry(x.shape, kernel.shape, *parameters, groups=1)
    assert_close(_convolve(x, kernel, geometry, "planes"), layer.convolve(x, kernel))


@settings(max_examples=10)
@given(conv_cases(strides=(1, 2, 3), input_dilations=(1,)))
def test_input_gradient(case):
    (x, kernel, cotangent), layer = case.draw_arrays(), case.layer
    options = {"dilation": layer.dilation, "groups": case.groups}
    actual = ops.conv_input_grad(
        cotangent, kernel, x.shape, layer.strides, layer.padding, **options
    )
    assert_close(actual, layer.compute_gradients(x, kernel, cotangent)[0])


@settings(max_examples=10)
@given(conv_cases(groups=(1, 1, 8)))
def test_upsampled_convolution(case):
    (x, kernel, _), layer = case.draw_arrays(), case.layer
    options = {"dilation": layer.dilation, "groups": case.groups}
    actual = ops.upsample_conv(x, kernel, layer.input_dilation, layer.padding, **options)
    for axis, factor in enumerate(layer.input_dilation, 1):
        x = x.repeat(factor, axis)
    undilated_layer = ReferenceConv(layer.strides, layer.dilation, layer.strides, layer.padding)
    assert_close(actual, undilated_layer.convolve(x, kernel))


@pytest.mark.parametrize("kernel_size, multiplier", [((3, 3), 1), ((9, 11), 1), ((5, 2), 3)])
def test_depthwise_convolution(kernel_size, multiplier):
    x, kernel = draw_normal(2, 13, 12, 8), draw_normal(*kernel_size, 1, 8 * multiplier)
    padding = lax.padtype_to_pads((13, 12), kernel_size, (1, 2), "SAME")
    expected = ReferenceConv((1, 2), (1, 1), (1, 1), padding).convolve(x, kernel)
    assert_close(ops.depthwise_conv(x, kernel, (1, 2)), expected)


@pytest.mark.parametrize(
    "window, stride, padding", [(3, 2, "SAME"), (2, 3, "VALID"), (9, 1, "VALID")]
)
def test_average_pool_gradient(window, stride, padding):
    x, window_shape, strides = draw_normal(2, 9, 10, 32), (window,) * 2, (stride,) * 2
    pads = lax.padtype_to_pads((9, 10), window_shape, strides, padding)
    layer = ReferenceConv(strides, (1, 1), (1, 1), pads)
    cotangent = draw_normal(*nn.avg_pool(x, window_shape, strides, padding).shape)
    expected, _ = layer.compute_gradients(x, np.full((*window_shape, 1, 32), window**-2), cotangent)
    assert_close(ops.avg_pool_grad(cotangent, x.shape, window, stride, padding), expected)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(
    "kernel_size, strides", [((3, 4), (2, 2)), ((1, 2), (3, 5)), ((5, 3), (1, 3))]
)
def test_named_padding_matches_lax(kernel_size, strides, padding):
    x, kernel = draw_normal(1, 4, 5, 3), draw_normal(*kernel_size, 3, 2)
    expected = lax.conv_transpose(x, kernel, strides, padding, rhs_dilation=(1, 2))
    assert_close(ops.conv_transpose(x, kernel, strides, padding, dilation=(1, 2)), expected)


@pytest.mark.parametrize("rank, features", [(1, 2048), (2, 64), (2, 512), (3, 32), (3, 256)])
def test_winograd_is_supported_only_within_its_error_bound(rank, features):
    x, kernel = np.abs(draw_normal(1, *[8] * rank, features)), draw_normal(*[4] * rank, features, 8)
    expected = ReferenceConv(*[(value,) * rank for value in (1, 1, 2, (2, 2))]).convolve(x, kernel)
    errors = []
    for point_count in (3, 4, 5):
        try:
            actual = ops.conv_transpose(x, kernel, 2, form=f"winograd{point_count}")
        except ValueError:
            continue
        errors.append(np.abs(actual - expected).max() / np.abs(expected).max())
    assert max(errors) < 1e-5


@pytest.mark.parametrize("form, width", [("taps", 1), ("scatter", 8)])
def test_infinite_input_affects_only_dependent_outputs(form, width):
    x, kernel = draw_normal(1, 6, 6, width), np.abs(draw_normal(3, 3, width, width))
    x[0, 2, 3, 0] = np.inf
    expected = ReferenceConv((1, 1), (1, 1), (2, 2), ((2, 1),) * 2).convolve(x, kernel)
    assert_close(ops.conv_transpose(x, kernel, 2, form=form), expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_accumulates_in_float32(dtype):
    x, cotangent = jnp.ones((4, 40, 40, 8), dtype), jnp.ones((4, 40, 40, 8), dtype)
    gradient = ops.conv_kernel_grad(x, cotangent, 1, groups=8)
    y = ops.depthwise_conv(x, jnp.ones((20, 20, 1, 8), dtype), padding="VALID")
    assert gradient.dtype == y.dtype == dtype
    assert (gradient == 6400).all() and (y == 400).all()


def test_ops_accept_lists_and_integers_and_are_differentiable():
    x, kernel = [[[1], [2]]], np.arange(3, dtype=np.uint8).reshape(3, 1, 1)
    assert ops.conv_transpose(x, kernel, 2, "VALID").ravel().tolist() == [2, 1, 4, 2, 0]
    assert ops.conv_transpose(np.ones((0, 2, 1)), kernel, 2).shape == (0, 4, 1)
    x, kernel, cotangent = draw_normal(2, 5, 8), draw_normal(4, 8, 8), draw_normal(2, 10, 8)
    actual = jax.vjp(lambda x, k: ops.conv_transpose(x, k, 2), x, kernel)[1](cotangent)
    assert_close(
        actual, ReferenceConv((1,), (1,), (2,), ((2, 2),)).compute_gradients(x, kernel, cotangent)
    )


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x, k: ops.conv_transpose(x[0], k, 2), "same rank"),
        (lambda x, k: ops.conv_transpose(x * 1j, k, 2), "real arrays"),
        (lambda x, k: ops.conv_transpose(x, k, 0), "strides must be"),
        (lambda x, k: ops.conv_transpose(x, k, (2, 2)), "strides must be"),
        (lambda x, k: ops.conv_transpose(x, k, 2, "CIRCULAR"), "padding must be"),
        (lambda x, k: ops.conv_transpose(x, k, 2, form="merged"), "form must be in"),
        (lambda x, k: ops.depthwise_conv(x, k), "kernel shape .* is incompatible"),
        (lambda x, k: ops.conv_input_grad(x, k, x.shape, 2), "cotangent.shape must equal"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(draw_normal(2, 6, 4), draw_normal(3, 4, 4))


def test_onnx_conformance_cases():
    with warnings.catch_warnings(action="ignore"):
        tests = [test for test in collect_testcases("ConvTranspose") if "expanded" not in test.name]
    assert len(tests) >= 9
    for test in tests:
        (node,), (((x, weights), (expected,)),) = test.model.graph.node, test.data_sets
        attributes = {proto.name: helper.get_attribute_value(proto) for proto in node.attribute}
        layer = convert_onnx_layer(attributes, x, weights, expected)
        groups = attributes.get("group", 1)
        # [groups * features, filters, *taps] to [*taps, features, groups * filters], reversed
        kernel = np.moveaxis(
            weights.reshape(groups, -1, *weights.shape[1:]), (1, 0, 2), (-3, -2, -1)
        )
        kernel = np.flip(kernel.reshape(*kernel.shape[:-2], -1), range(x.ndim - 2))
        x, expected = np.moveaxis(x, 1, -1), np.moveaxis(expected, 1, -1)
        # Most of the cases have kernels of ones, which hide a wrong order of taps.
        random_kernel = draw_normal(*kernel.shape)
        arguments = layer.input_dilation, layer.padding
        options = {"dilation": layer.dilation, "groups": groups}
        assert_close(ops.conv_transpose(x, kernel, *arguments, **options), expected)
        actual = ops.conv_transpose(x, random_kernel, *arguments, **options)
        assert_close(actual, layer.convolve(x, random_kernel))
        assert_close(run_split(layer.convolve_with_lax, x, kernel), expected)


def convert_onnx_layer(attributes, x, weights, output):
    """Returns the `ReferenceConv` for an ONNX ConvTranspose node."""
    rank = x.ndim - 2
    strides = np.array(attributes.get("strides", [1] * rank))
    dilations = np.array(attributes.get("dilations", [1] * rank))
    full_padding = (np.array(weights.shape[2:]) - 1) * dilations
    total_crop = (np.array(x.shape[2:]) - 1) * strides + full_padding + 1 - output.shape[2:]
    low_crop = np.array(attributes.get("pads", np.maximum(total_crop, 0) // 2)[:rank])
    padding = np.stack([full_padding - low_crop, full_padding - total_crop + low_crop], 1).tolist()
    return ReferenceConv((1,) * rank, tuple(dilations.tolist()), tuple(strides.tolist()), padding)
