"""The patterns that stride splitting matches, and those that it rejects."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import lutjax
from tests.support.common import CAST_TOLERANCE, IS_CPU, assert_close, draw_normal, draw_params
from tests.support.reference import ReferenceConv
from tests.support.strides import FORCED_STRIDES, conv_cases, count_slow_operations, run_split

SAME_CONV = ReferenceConv((1, 1), (1, 1), (1, 1), ((1, 1), (1, 1)))
TRANSPOSED_CONV = ReferenceConv((1, 1), (1, 1), (2, 2), ((2, 1), (2, 1)))


def layouts(rank):
    """Returns a strategy for `dimension_numbers`, in which None means channels last."""
    spatial = "DHW"[-rank:]
    activation_layouts = st.permutations(f"N{spatial}C").map("".join)
    kernel_layouts = st.permutations(f"{spatial}IO").map("".join)
    return st.none() | st.tuples(activation_layouts, kernel_layouts, activation_layouts)


@settings(max_examples=14)
@given(conv_cases(strides=(1, 1, 2, 3), input_dilations=(1, 2, 2, 3), widths=(1, 8)), st.data())
def test_layer_and_gradients_match_in_any_layout(case, data):
    (x, kernel, cotangent), layer = case.draw_arrays(), case.layer
    layout = data.draw(layouts(x.ndim - 2))

    def run_forward_and_backward(x, kernel, cotangent):
        y, vjp_function = jax.vjp(
            lambda x, kernel: layer.convolve_with_lax(x, kernel, layout), x, kernel
        )
        return y, vjp_function(cotangent)

    split = lutjax.split_strides(run_forward_and_backward, force=True)
    assert count_slow_operations(split, x, kernel, cotangent) == 0
    expected = layer.convolve(x, kernel), layer.compute_gradients(x, kernel, cotangent)
    assert_close(split(x, kernel, cotangent), expected)


@pytest.mark.parametrize(
    "module, shape",
    [
        (nn.ConvTranspose(6, (3, 4), (2, 3), "CIRCULAR"), (2, 5, 4, 8)),
        (nn.ConvTranspose(6, (4,), (2,), "CIRCULAR", transpose_kernel=True), (2, 7, 8)),
        (nn.ConvTranspose(6, (3, 2, 4), (2, 3, 1), "VALID", transpose_kernel=True), (3, 4, 2, 8)),
        (nn.ConvTranspose(6, (4, 4), (2, 2)), (3, 1, 1, 8)),
        (nn.ConvTranspose(6, (4, 4), padding="VALID"), (3, 1, 1, 8)),
        (nn.WeightNorm(nn.ConvTranspose(6, (8,), (4,))), (2, 3, 7, 8)),
        (nn.Conv(16, (5,), padding="CAUSAL", feature_group_count=8), (2, 9, 8)),
        (nn.Conv(8, (3, 3), 2, "REFLECT", feature_group_count=8), (2, 9, 6, 8)),
    ],
)
def test_flax_layers_match_at_example_and_other_shapes(module, shape):
    params = draw_params(module, draw_normal(*shape))
    apply, state = lutjax.optimize(module, params, draw_normal(*shape), rules=FORCED_STRIDES)
    for x in (draw_normal(*shape), draw_normal(*(size + 3 for size in shape[:-1]), 8)):
        assert count_slow_operations(apply, state, x) == 0
        assert_close(apply(state, x), module.apply(params, x))
    assert apply.report[0].applied and apply.report[0].layer.endswith("kernel")


@pytest.mark.parametrize(
    "pad_config, edge_padding, conv_padding",
    [((1, 2, 1), (0, 0), (0, 0)), ((-1, 0, 2), (0, 1), (0, 1)), ((0, 0, 1), (2, 0), (-1, 3))],
)
def test_zero_padding_is_absorbed(pad_config, edge_padding, conv_padding):
    def run_layer(x, kernel):
        x = lax.pad(x, 0.0, [(0, 0, 0), pad_config, (0, 0, 0)])
        x = jnp.pad(x, [(0, 0), edge_padding, (0, 0)])
        return ReferenceConv((1,), (1,), (1,), (conv_padding,)).convolve_with_lax(x, kernel)

    x, kernel = draw_normal(2, 7, 8), draw_normal(3, 8, 4)
    total_padding = tuple(map(sum, zip(pad_config[:2], edge_padding, conv_padding, strict=True)))
    expected = ReferenceConv((1,), (1,), (pad_config[2] + 1,), (total_padding,)).convolve(x, kernel)
    assert_close(run_split(run_layer, x, kernel), expected)


def resize_images(x, height, width, method="nearest"):
    return jax.image.resize(x, (len(x), height, width, x.shape[-1]), method)


def upsample_by_broadcast(x):
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height, 1, width, 1, channels)
    x = jnp.broadcast_to(x, (batch, height, 2, width, 2, channels))
    return x.reshape(batch, 2 * height, -1, channels)


@pytest.mark.parametrize(
    "upsample",
    [
        lambda x: resize_images(x, 8, 15),
        lambda x: x.repeat(2, 1).repeat(2, 2).repeat(2, 1),
        lambda x: jnp.pad(x.repeat(3, 2), [(0, 0), (1, 0), (2, 1), (0, 0)]),
        lambda x: resize_images(x.astype(jnp.bfloat16), 8, 10).astype(jnp.float32),
        lambda x: jax.vmap(lambda image: jax.image.resize(image, (8, 10, 8), "nearest"))(x),
        lambda x: x[0].repeat(2, 0)[None],
        upsample_by_broadcast,
    ],
)
def test_nearest_upsampling_is_matched(upsample):
    x, kernel = draw_normal(2, 4, 5, 8), draw_normal(3, 3, 8, 6)
    actual = run_split(
        lambda x, kernel: SAME_CONV.convolve_with_lax(upsample(x), kernel), x, kernel
    )
    has_cast = "bf16" in str(jax.make_jaxpr(upsample)(x))
    expected = SAME_CONV.convolve(upsample(jnp.asarray(x)), kernel)
    assert_close(actual, expected, CAST_TOLERANCE if has_cast else 1e-5)


@pytest.mark.parametrize(
    "preprocess",
    [
        lambda x: resize_images(x, 6, 7),
        lambda x: resize_images(x, 8, 10, "linear"),
        lambda x: jnp.tile(x, (1, 2, 2, 1)),
        lambda x: x[:, np.array([0, 0, 1, 1, 3, 3, 2, 2])],
        lambda x: x[..., :4].repeat(2, 3),
        lambda x: x.repeat(2, 0),
        lambda x: lax.pad(x, 1.0, [(0, 0, 0), (0, 0, 1), (0, 0, 1), (0, 0, 0)]),
        lambda x: lax.pad(x, 0.0, [(0, 0, 0), (-1, 0, 1), (0, 0, 1), (0, 0, 0)]),
    ],
)
def test_near_miss_patterns_are_ordinary_convolutions(preprocess):
    x, kernel = draw_normal(2, 4, 5, 8), draw_normal(3, 3, 8, 6)
    split = lutjax.split_strides(
        lambda x, k: SAME_CONV.convolve_with_lax(preprocess(x), k), force=True
    )
    assert_close(split(x, kernel), SAME_CONV.convolve(preprocess(jnp.asarray(x)), kernel))
    assert {entry.details["kind"] for entry in split.report if entry.applied} <= {"convolution"}


@pytest.mark.parametrize(
    "shape, window, strides, padding",
    [
        ((2, 9, 8, 32), (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        ((2, 8, 40, 40), (1, 1, 2, 3), (1, 1, 3, 1), "VALID"),
        ((2, 3, 7, 8), (1, 1, 7, 1), (1, 1, 1, 1), "VALID"),
        ((30,), (4,), (2,), "SAME"),
    ],
)
def test_average_pooling_gradient(shape, window, strides, padding):
    def sum_pool(x):
        return lax.reduce_window(x, 0.0, lax.add, window, strides, padding)

    def compute_loss(x):
        return jnp.sum(sum_pool(x) * weights)

    x = draw_normal(*shape)
    weights = draw_normal(*sum_pool(x).shape)
    assert_close(run_split(jax.grad(compute_loss), x), jax.grad(compute_loss)(x))


zero_with_identity_jvp = jax.custom_jvp(jnp.zeros_like)
zero_with_identity_jvp.defjvps(lambda tangent, *_: tangent)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda y, vector: nn.relu6((y - vector) * vector + 1),
        lambda y, vector: nn.leaky_relu(y + vector, 0.1),
        lambda y, vector: nn.swish(y + vector),
        lambda y, vector: (y + vector, nn.relu(y + vector)),
        lambda y, vector: y - y.mean((0, 1, 2)),
        lambda y, vector: (y + vector > 0) * vector[:, None],
        lambda y, vector: (y * vector).astype(jnp.bfloat16),
        lambda y, vector: zero_with_identity_jvp(y),
    ],
)
@pytest.mark.parametrize("features", [1, 6])
def test_epilogue_preserves_values_and_types(epilogue, features):
    def run_layer(x, kernel, vector):
        return epilogue(TRANSPOSED_CONV.convolve_with_lax(x, kernel), vector)

    arrays = draw_normal(2, 3, 3, 6), draw_normal(3, 3, features, 6), draw_normal(6)
    actual, expected = run_split(run_layer, *arrays), run_layer(*arrays)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_close(actual, expected, 1e-2 if jax.tree.leaves(actual)[0].itemsize == 2 else 1e-5)


def test_gradient_with_same_array_as_input_and_kernel():
    def run_layer(x):
        return jnp.sum(TRANSPOSED_CONV.convolve_with_lax(x, x) ** 2)

    x = draw_normal(3, 3, 4, 4)
    assert_close(jax.grad(lutjax.split_strides(run_layer, force=True))(x), jax.grad(run_layer)(x))


@pytest.mark.parametrize("dtype", [np.int32, np.complex64])
def test_unsupported_dtypes_are_rejected_with_a_reason(dtype):
    if dtype == np.int32 and not IS_CPU:
        pytest.skip("cuDNN has no int32 convolution")
    x = (9 * draw_normal(1, 4, 4, 2)).astype(dtype)
    kernel = (9 * draw_normal(3, 3, 2, 2)).astype(dtype)
    split = lutjax.split_strides(TRANSPOSED_CONV.convolve_with_lax, force=True)
    np.testing.assert_allclose(
        split(x, kernel), TRANSPOSED_CONV.convolve_with_lax(x, kernel), rtol=1e-5
    )
    apply, _ = lutjax.optimize(
        lambda kernel, x: TRANSPOSED_CONV.convolve_with_lax(x, kernel), kernel, x
    )
    for (entry,) in (split.report, apply.report):
        assert not entry.applied and np.dtype(dtype).name in entry.reason


@pytest.mark.parametrize(
    "upsample, reason",
    [
        (
            lambda x: jnp.concatenate([resize_images(x, 8, 8)[:, :4]] * 2, 1),
            "`concatenate` at test_",
        ),
        (lambda x: nn.relu(resize_images(x, 8, 8)), "is between the upsampling"),
        (lambda x: x.swapaxes(1, 3).repeat(2, 3).swapaxes(1, 3), "`transpose`"),
        (lambda x: lax.stop_gradient(resize_images(x, 8, 8)), "`stop_gradient`"),
        (lambda x: resize_images(x, 6, 6), "integer factor"),
    ],
)
def test_unsupported_upsampling_is_reported_and_keeps_its_derivative(upsample, reason):
    def run_layer(x):
        return SAME_CONV.convolve_with_lax(upsample(x), draw_normal(3, 3, 8, 2))

    split, x = lutjax.split_strides(run_layer, force=True), jnp.asarray(draw_normal(1, 4, 4, 8))
    assert_close(jax.jvp(split, (x,), (x,)), jax.jvp(run_layer, (x,), (x,)))
    (entry,) = split.report
    assert entry.applied == IS_CPU and reason in entry.reason


def test_narrowing_cast_still_rounds():
    def run_layer(x, kernel):
        return TRANSPOSED_CONV.convolve_with_lax(x, kernel).astype(jnp.float16).astype(jnp.float32)

    y = np.asarray(run_split(run_layer, draw_normal(2, 3, 3, 6), draw_normal(3, 3, 6, 6)))
    assert y.any() and (y == y.astype(np.float16)).all()


def test_program_size_does_not_grow_with_phase_count():
    def get_program_size(stride, groups):
        layer = ReferenceConv((1, 1), (1, 1), (stride,) * 2, ((stride,) * 2,) * 2)
        x = draw_normal(1, 4, 4, 8)
        kernel = draw_normal(2 * stride + 1, 2 * stride + 1, 8 // groups, 8)
        gradient = jax.value_and_grad(
            lambda *arrays: layer.convolve_with_lax(*arrays).var(), (0, 1)
        )
        text = jax.jit(lutjax.split_strides(gradient, force=True)).lower(x, kernel).as_text()
        return text.count("\n")  # a GPU's kernel is one line

    for groups in (1, 8):
        assert get_program_size(32, groups) < 2 * get_program_size(4, groups)
