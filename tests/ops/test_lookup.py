"""`build_table`, `lookup_conv` and `lookup_pool` against a float64 reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from lutjax import ops
from tests.support.common import VOCABULARY_SIZE, assert_close, convolve, draw_ids, draw_normal


@st.composite
def draw_weights(draw):
    groups = draw(st.sampled_from([1, 1, 2]))
    features = draw(st.sampled_from([1, 8, 32]))
    sizes = st.tuples(st.integers(1, 9), st.sampled_from([1, 5, 8, 32]))
    shapes = draw(st.lists(sizes, min_size=1, max_size=3))
    kernels = [
        draw_normal(taps, features, filters * groups, seed=index)
        for index, (taps, filters) in enumerate(shapes)
    ]
    return draw_normal(VOCABULARY_SIZE, features * groups), kernels


def resolve_padding(padding, length, kernel, stride, dilation):
    kernel_span = (len(kernel) - 1) * dilation + 1
    if padding == "CAUSAL":
        return kernel_span - 1, 0
    if isinstance(padding, str):
        return lax.padtype_to_pads([length], [kernel_span], [stride], padding)[0]
    return padding


PADDINGS = st.sampled_from(["VALID", "SAME", "SAME_LOWER", "CAUSAL", (3, 1), (-1, 2)])


@settings(max_examples=15)
@given(
    draw_weights(),
    st.sampled_from([(2,), (1, 5), (2, 3, 11), (9, 70)]),
    st.integers(1, 3),
    st.integers(1, 3),
    PADDINGS,
)
def test_lookup_conv_matches_numpy(weights, shape, stride, dilation, padding):
    embedding, kernels = weights
    tokens, kernel_index = draw_ids(*shape), len(kernels) - 1
    geometry = {"stride": stride, "dilation": dilation, "padding": padding}
    actual = jax.jit(
        lambda: ops.lookup_conv(
            ops.build_table(embedding, *kernels), tokens, kernel=kernel_index, **geometry
        )
    )()
    explicit_padding = resolve_padding(padding, shape[-1], kernels[kernel_index], stride, dilation)
    assert_close(
        actual,
        convolve(embedding[tokens], kernels[kernel_index], stride, dilation, explicit_padding),
    )


@settings(max_examples=15)
@given(
    draw_weights(),
    st.sampled_from([(18,), (1, 29), (2, 3, 41), (70, 90)]),
    st.integers(1, 3),
    st.integers(1, 2),
    PADDINGS,
    st.sampled_from(["max", "sum", "mean"]),
    st.sampled_from([(None, np.asarray), (jnp.cos, np.cos)]),
)
def test_lookup_pool_matches_numpy(weights, shape, stride, dilation, padding, pool, activations):
    embedding, kernels = weights
    embedding = embedding / 10
    tokens, table = draw_ids(*shape), jax.jit(ops.build_table)(embedding, *kernels)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "pool": pool}
    pool_fn = jax.jit(lambda *a: ops.lookup_pool(*a, activation=activations[0], **options))
    expected = []
    for kernel in kernels:
        explicit_padding = resolve_padding(padding, shape[-1], kernel, stride, dilation)
        result = activations[1](
            convolve(embedding[tokens], kernel, stride, dilation, explicit_padding)
        )
        expected.append(getattr(result, pool)(axis=-2))
    assert_close(pool_fn(table, tokens), np.concatenate(expected, -1))


@pytest.mark.parametrize("fill_value", [np.nan, 0.5])
def test_out_of_range_ids_match_take(fill_value):
    embedding, kernel = draw_normal(300, 4), draw_normal(2, 4, 3)
    table = ops.build_table(embedding, kernel, fill_value=fill_value)
    tokens = np.array([[1, 2, -1, 299], [300, 5, 6, 7], [4, 3, 2, -301]])
    expected = convolve(jnp.take(embedding, tokens, axis=0, fill_value=fill_value), kernel)
    assert_close(ops.lookup_conv(table, tokens), expected)
    assert_close(ops.lookup_pool(table, tokens), expected.max(1))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int64"])
def test_small_integer_ids_do_not_overflow(dtype):
    embedding, kernel = draw_normal(300, 4), draw_normal(3, 4, 3)
    tokens = np.array([127, 0, 100, 126], dtype)
    actual = ops.lookup_conv(ops.build_table(embedding, kernel), tokens)
    assert_close(actual, convolve(embedding[tokens], kernel))


def test_bias_order_matches_output_order():
    embedding = draw_normal(VOCABULARY_SIZE, 4)
    kernels = [draw_normal(2, 4, 5), draw_normal(3, 4, 6)]
    bias = draw_normal(11)
    options = {"pool": "mean", "padding": 1, "bias": bias, "activation": jnp.tanh}
    actual = ops.lookup_pool(ops.build_table(embedding, *kernels), draw_ids(2, 9), **options)
    feature_maps = [
        convolve(embedding[draw_ids(2, 9)], kernel, padding=(1, 1)) for kernel in kernels
    ]
    pooled = [
        np.tanh(y + b).mean(1) for y, b in zip(feature_maps, np.split(bias, [5]), strict=True)
    ]
    assert_close(actual, np.concatenate(pooled, 1))


def test_half_precision_is_summed_in_float32():
    embedding = jnp.ones((2, 1), jnp.bfloat16)
    table = ops.build_table(embedding, jnp.ones((1, 1, 1), jnp.bfloat16))
    assert ops.lookup_pool(table, np.zeros(1001, int), pool="sum").tolist() == [1001]


def test_weight_gradients_match_convolution():
    tokens = draw_ids(2, 20)

    def compute_lookup_loss(embedding, kernel):
        return ops.lookup_pool(ops.build_table(embedding, kernel), tokens).sum()

    def compute_conv_loss(embedding, kernel):
        return lax.conv(embedding[tokens].mT, kernel.T, (1,), "VALID").max(2).sum()

    weights = jnp.asarray(draw_normal(VOCABULARY_SIZE, 4)), jnp.asarray(draw_normal(3, 4, 5))
    actual = jax.jit(jax.grad(compute_lookup_loss, (0, 1)))(*weights)
    assert_close(actual, jax.grad(compute_conv_loss, (0, 1))(*weights))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: ops.build_table(draw_normal(5, 4)), "at least one kernel"),
        (lambda t: ops.build_table(draw_normal(5, 4), draw_normal(3, 3, 2)), "does not fit"),
        (lambda t: ops.lookup_conv(t, [0.0, 1.0]), "must be integers"),
        (lambda t: ops.lookup_conv(t, [0, 1], kernel=1), "kernel must be"),
        (lambda t: ops.lookup_conv(t, [0, 1], stride=0), "at least 1"),
        (lambda t: ops.lookup_conv(t, [0, 1], padding="CIRCULAR"), "jnp.pad"),
        (lambda t: ops.lookup_pool(t, [0, 1, 2], bias=np.ones(3)), "one value per filter"),
        (lambda t: ops.lookup_pool(t, [0, 1, 2], activation=lambda x: x + np.ones(2)), "bias="),
        (lambda t: ops.lookup_pool(t, [0, 1]), "nothing to pool"),
        (lambda t: ops.lookup_pool(t, [0, 1, 2], pool="min"), "pool must be"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call(ops.build_table(draw_normal(5, 4), draw_normal(3, 4, 2)))
