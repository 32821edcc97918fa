"""Embedding, then convolution: every geometry, layout, dtype and kind of id."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import lutjax
from tests.support.common import (
    CAST_TOLERANCE,
    FORCED_LOOKUP,
    VOCABULARY_SIZE,
    TextCNN,
    assert_close,
    conv1d,
    convolve,
    count_convolutions,
    draw_ids,
    draw_normal,
    draw_params,
    make_embedding_conv_params,
    run_embedding_conv,
    run_rewritten,
)

CHANNELS = st.sampled_from([1, 8, 32])


@settings(max_examples=12)
@given(
    taps=st.integers(1, 7),
    stride=st.integers(1, 4),
    dilation=st.integers(1, 3),
    groups=st.sampled_from([1, 1, 2, 4]),
    features=CHANNELS,
    filters=CHANNELS,
    padding=st.sampled_from([(0, 0), (2, 5), (4, 0), (-1, -2), (3, -1)]),
    layouts=st.tuples(st.permutations("NWC"), st.permutations("WIO"), st.permutations("NWC")),
    shape=st.sampled_from([(1, 24), (3, 25), (9, 80)]),
    is_pooled=st.booleans(),
)
def test_any_geometry_and_layout(
    taps, stride, dilation, groups, features, filters, padding, layouts, shape, is_pooled
):
    input_layout, kernel_layout, output_layout = dimension_numbers = tuple(map("".join, layouts))
    embedding = draw_normal(VOCABULARY_SIZE, features * groups)
    kernel = draw_normal(taps, features, filters * groups)

    def fn(params, tokens):
        x = jnp.einsum(f"NWC->{input_layout}", params["embedding"][tokens])
        y = lax.conv_general_dilated(
            x, params["kernel"], (stride,), [padding], None, (dilation,), dimension_numbers, groups
        )
        return y.max(output_layout.index("W")) if is_pooled else y

    params = {"embedding": embedding, "kernel": np.einsum(f"WIO->{kernel_layout}", kernel)}
    tokens = draw_ids(*shape)
    actual, report = run_rewritten(fn, params, draw_ids(2, 23), at=(tokens,))
    expected = convolve(embedding[tokens], kernel, stride, dilation, padding)
    expected = np.einsum(f"NWC->{output_layout}", expected)
    assert_close(actual, expected.max(output_layout.index("W")) if is_pooled else expected)
    assert report[0].details["form"] == ("pooled" if is_pooled else "unpooled")


def pad_like_flax(x, mode, taps, stride, dilation):
    kernel_span = (taps - 1) * dilation + 1
    pad_mode = {"CIRCULAR": "wrap", "REFLECT": "reflect"}.get(mode, "constant")
    if mode in ("CIRCULAR", "REFLECT"):
        padding = (kernel_span - 1) // 2, kernel_span // 2
    elif mode == "CAUSAL":
        padding = kernel_span - 1, 0
    elif mode == 2:
        padding = 2, 2
    else:
        padding = lax.padtype_to_pads([x.shape[-2]], [kernel_span], [stride], mode)[0]
    return np.pad(x, [(0, 0)] * (x.ndim - 2) + [padding, (0, 0)], pad_mode)


@pytest.mark.parametrize(
    "mode", ["SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT", "CAUSAL", 2]
)
@settings(max_examples=3)
@given(
    widths=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    shape=st.sampled_from([(13,), (1, 14), (2, 3, 12), (40, 61)]),
    pool=st.sampled_from([None, "max", "mean"]),
)
def test_flax_padding_at_other_shapes(mode, widths, stride, dilation, shape, pool):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(VOCABULARY_SIZE, 8)(tokens)
            ys = [nn.Conv(30 + k, k, stride, mode, kernel_dilation=dilation)(x) for k in widths]
            return [getattr(y, pool)(-2) if pool else y for y in ys]

    params, tokens = draw_params(Model(), draw_ids(2, 11)), draw_ids(*shape)
    actual, _ = run_rewritten(Model(), params, draw_ids(2, 11), at=(tokens,))
    x = np.asarray(params["params"]["Embed_0"]["embedding"])[tokens]
    for index, taps in enumerate(widths):
        layer = jax.tree.map(np.asarray, params["params"][f"Conv_{index}"])
        padded = pad_like_flax(x, mode, taps, stride, dilation)
        y = convolve(padded, layer["kernel"], stride, dilation) + layer["bias"]
        assert_close(actual[index], getattr(y, pool)(-2) if pool else y)


def test_kernel_mask_and_weight_norm_are_folded():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(VOCABULARY_SIZE, 8)(tokens)
            masked_conv = nn.Conv(4, 3, mask=jnp.asarray(draw_normal(3, 8, 4) > 0, jnp.float32))
            return masked_conv(x), nn.WeightNorm(nn.Conv(5, 4))(x)

    params, tokens = draw_params(Model(), draw_ids(2, 9)), draw_ids(3, 12)
    actual, _ = run_rewritten(Model(), params, draw_ids(2, 9), at=(tokens,))
    assert_close(actual, Model().apply(params, tokens))


MASKS = {
    "bool product": lambda x, mask: x * mask,
    "float product": lambda x, mask: (mask - 0.25) * x,
    "where": lambda x, mask: jnp.where(mask, x, 0),
    "where not": lambda x, mask: jnp.where(mask, 0.0, x),
    "scaled, then where": lambda x, mask: jnp.where(mask, x * 8**0.5, 0),
    "product, then wrap": lambda x, mask: jnp.pad(x * mask, [(0, 0), (2, 1), (0, 0)], "wrap"),
    "product, then interior padding": lambda x, mask: lax.pad(
        x * mask, 0.0, [(0, 0, 0), (1, 0, 1), (0, 0, 0)]
    ),
    "zeros concatenated": lambda x, mask: jnp.concatenate(
        [jnp.zeros_like(x[:, :2]), x * mask], axis=1
    ),
    "reversed": lambda x, mask: jnp.concatenate([x[:, :0:-2], x * mask], axis=1),
}


@pytest.mark.parametrize("apply_mask", MASKS.values(), ids=MASKS)
def test_masks_before_convolution(apply_mask):
    def fn(params, tokens, mask):
        x = apply_mask(jnp.take(params["embedding"], tokens, axis=0), mask[..., None])
        return conv1d(x, params["kernel"], "SAME"), conv1d(x, params["kernel"]).max(1)

    params, tokens, mask = make_embedding_conv_params(), draw_ids(3, 9), draw_ids(3, 9, seed=1) > 8
    tokens[1, 4], mask[1, 4] = VOCABULARY_SIZE, False
    actual, _ = run_rewritten(fn, params, tokens, mask)
    assert_close(actual, fn(params, tokens, mask))


GATHERS = {
    "fill": lambda weights, ids: jnp.take(weights, ids, axis=0),
    "fill with a constant": lambda weights, ids: jnp.take(weights, ids, axis=0, fill_value=2),
    "clip": lambda weights, ids: jnp.take(weights, ids, axis=0, mode="clip"),
    "wrap": lambda weights, ids: jnp.take(weights, ids, axis=0, mode="wrap"),
    "index": lambda weights, ids: weights[ids],
    "vmap of scalar index": lambda weights, ids: jax.vmap(jax.vmap(lambda i: weights[i]))(ids),
    "concatenated": lambda weights, ids: jnp.concatenate([weights[ids], weights[ids[:, :2]]], 1),
    "columns": lambda weights, ids: jnp.take(weights.T, ids, axis=1).transpose(1, 2, 0),
}


@pytest.mark.parametrize("gather", GATHERS.values(), ids=GATHERS)
def test_out_of_range_ids_match_original(gather):
    def fn(params, tokens):
        x = gather(params["embedding"], tokens)
        ys = [conv1d(x, params["kernel"], "SAME") for _ in range(3)]
        return ys[0], jax.nn.relu(ys[1]).max(1), jnp.tanh(-ys[2]).mean(1)

    params = make_embedding_conv_params()
    apply, state = lutjax.optimize(fn, params, draw_ids(2, 9), rules=FORCED_LOOKUP)
    boundary_ids = [
        -VOCABULARY_SIZE - 1,
        -VOCABULARY_SIZE,
        -1,
        VOCABULARY_SIZE - 1,
        VOCABULARY_SIZE,
        VOCABULARY_SIZE + 1,
        2**31 - 1,
    ]
    tokens = draw_ids(len(boundary_ids), 9)
    tokens[np.arange(len(boundary_ids)), np.arange(len(boundary_ids))] = boundary_ids
    for dtype in ("int32", "int8", "uint8", "uint32"):
        assert count_convolutions(apply, state, tokens.astype(dtype)) == 0
        assert_close(apply(state, tokens.astype(dtype)), fn(params, tokens.astype(dtype)))


@pytest.mark.parametrize("shape", [(2, 30), (150, 40)])
def test_nan_propagates_through_pooling_from_every_position(shape):
    model = TextCNN(filters=32)
    params, tokens = draw_params(model, draw_ids(2, 9)), draw_ids(*shape)
    nan_rows = np.arange(0, shape[0], 2)
    tokens[nan_rows, np.arange(len(nan_rows)) % shape[1]] = VOCABULARY_SIZE
    actual, _ = run_rewritten(model, params, draw_ids(2, 9), at=(tokens,))
    assert np.isnan(actual[::2]).all() and np.isfinite(actual[1::2]).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2e-2), (jnp.float16, 3e-3)])
@pytest.mark.parametrize("has_half_precision_params", [False, True])
def test_half_precision(dtype, tolerance, has_half_precision_params):
    model, tokens = TextCNN(features=32, dtype=dtype), draw_ids(4, 40)
    params = draw_params(model, tokens)
    half_precision_params = jax.tree.map(lambda weight: weight.astype(dtype), params)
    actual, _ = run_rewritten(
        model, half_precision_params if has_half_precision_params else params, tokens
    )
    layers = jax.tree.map(
        lambda weight: np.asarray(weight, np.float64), half_precision_params["params"]
    )
    x = layers["Embed_0"]["embedding"][tokens]
    convs = [layers[f"Conv_{index}"] for index in range(3)]
    pooled = [np.maximum(convolve(x, c["kernel"]) + c["bias"], 0).max(1) for c in convs]
    expected = np.concatenate(pooled, 1) @ layers["Dense_0"]["kernel"] + layers["Dense_0"]["bias"]
    assert actual.dtype == dtype
    assert_close(actual, expected, tolerance)


def test_casts_round_embedding_and_preserve_result_dtype():
    def fn(params, tokens):
        x = params["embedding"][tokens].astype(jnp.bfloat16).mT
        kernel = params["kernel"].astype(jnp.bfloat16).T
        return lax.conv(x, kernel, (1,), "VALID", preferred_element_type=jnp.float32).mT

    params, tokens = make_embedding_conv_params(), draw_ids(2, 9)
    actual, _ = run_rewritten(fn, params, tokens)
    embedding, kernel = (np.asarray(w.astype(jnp.bfloat16), np.float64) for w in params.values())
    assert actual.dtype == jnp.float32
    assert_close(actual, convolve(embedding[tokens], kernel), CAST_TOLERANCE)


def test_float64():
    with jax.enable_x64():
        params = jax.tree.map(
            lambda weight: weight.astype(jnp.float64), make_embedding_conv_params()
        )
        tokens = draw_ids(2, 9).astype(np.int64)
        actual, _ = run_rewritten(
            lambda p, t: (run_embedding_conv(p, t), run_embedding_conv(p, t).max(1)), params, tokens
        )
    expected = convolve(np.asarray(params["embedding"])[tokens], params["kernel"])
    assert_close(actual, (expected, expected.max(1)), 1e-13)


@pytest.mark.parametrize("shape", [(0, 9), (2, 2), (2, 3), (1, 1)])
def test_empty_and_tiny_inputs(shape):
    def fn(params, tokens):
        return run_embedding_conv(params, tokens), run_embedding_conv(params, tokens).sum(1)

    params = make_embedding_conv_params()
    apply, state = lutjax.optimize(fn, params, draw_ids(2, 9), rules=FORCED_LOOKUP)
    assert_close(apply(state, draw_ids(*shape)), fn(params, draw_ids(*shape)))


def test_two_inputs_share_one_table():
    def fn(params, query, document):
        return (
            run_embedding_conv(params, query).max(1) @ run_embedding_conv(params, document).max(1).T
        )

    params, texts = make_embedding_conv_params(), (draw_ids(2, 5), draw_ids(3, 17))
    actual, report = run_rewritten(fn, params, *texts)
    assert len(report) == 1
    assert_close(actual, fn(params, *texts))


def test_two_embeddings_in_sequence():
    def fn(params, tokens):
        return run_embedding_conv(
            params["second"], run_embedding_conv(params["first"], tokens).argmax(-1)
        ).max(1)

    params = {"first": make_embedding_conv_params(), "second": make_embedding_conv_params(4, 3)}
    actual, report = run_rewritten(fn, params, draw_ids(2, 12))
    assert [entry.layer for entry in report] == ["first/kernel", "second/kernel"]
    assert_close(actual, fn(params, draw_ids(2, 12)))


def test_table_is_not_used_if_its_expression_depends_on_shape():
    def fn(params, tokens):
        x = params["embedding"][tokens]
        return conv1d(x, params["kernel"] / tokens.shape[1]), conv1d(x, params["kernel"])

    params = make_embedding_conv_params()
    apply, state = lutjax.optimize(fn, params, draw_ids(2, 9), rules=FORCED_LOOKUP)
    assert count_convolutions(apply, state, draw_ids(5, 9)) == 0
    with pytest.warns(UserWarning, match="no valid table for kernel"):
        assert count_convolutions(apply, state, draw_ids(2, 12)) == 1
    assert_close(apply(state, draw_ids(2, 12)), fn(params, draw_ids(2, 12)))


def test_changed_closed_over_weights_invalidate_table():
    weights = make_embedding_conv_params()

    def fn(_, tokens):
        return run_embedding_conv(weights, tokens)

    apply, state = lutjax.optimize(fn, None, draw_ids(2, 9), rules=FORCED_LOOKUP)
    assert count_convolutions(apply, state, draw_ids(3, 9)) == 0
    weights["kernel"] = -weights["kernel"]
    with pytest.warns(UserWarning, match="no valid table"):
        assert_close(apply(state, draw_ids(4, 9)), run_embedding_conv(weights, draw_ids(4, 9)))
