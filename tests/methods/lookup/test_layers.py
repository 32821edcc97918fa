"""Layers that `Lookup` rewrites: convolutions of any rank, transposed ones, and Dense layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import lutjax
from tests.support.common import (
    FORCED_LOOKUP,
    VOCABULARY_SIZE,
    assert_close,
    assert_lookup_applied,
    convolve,
    count_products,
    draw_ids,
    draw_normal,
    draw_params,
    run_embedding_conv,
    run_rewritten,
)
from tests.support.reference import ReferenceConv


class Model(nn.Module):
    apply_layers: object

    @nn.compact
    def __call__(self, x):
        return self.apply_layers(x)


def assert_layers_rewritten(apply_layers, *inputs, **options):
    model = Model(apply_layers)
    return assert_lookup_applied(model.apply, draw_params(model, inputs[0]), *inputs, **options)


def embed(tokens, features=8):
    return nn.Embed(VOCABULARY_SIZE, features)(tokens)


# Each value is (id dtype, vocabulary size, channel axes, function from ids to the layer's input).
INPUT_KINDS = {
    "embedding": (np.int32, 23, (), lambda t: jnp.asarray(draw_normal(23, 4))[t]),
    "one-hot": (np.int32, 5, (), lambda t: nn.one_hot(t, 4)),
    "colours": (
        np.uint8,
        256,
        (4,),
        lambda x: (x / 255 - draw_normal(4)) / (2 + draw_normal(4) ** 2),
    ),
    "signed": (np.int8, 256, (2,), lambda x: x.astype(jnp.float32) / 128),
    "booleans": (np.bool_, 2, (2,), lambda x: 2.0 * x - 1),
}


@settings(max_examples=12)
@given(st.data(), st.integers(1, 3), st.sampled_from(list(INPUT_KINDS)), st.booleans())
def test_any_geometry(data, rank, input_kind, is_transposed):
    def draw_per_axis(strategy):
        return data.draw(st.tuples(*[strategy] * rank))

    dtype, vocabulary_size, channels, encode = INPUT_KINDS[input_kind]
    taps, sizes = draw_per_axis(st.integers(1, 7 - rank)), draw_per_axis(st.integers(1, 18 // rank))
    input_dilation = draw_per_axis(st.integers(1, 3)) if is_transposed else (1,) * rank
    padding = draw_per_axis(st.sampled_from([(0, 0), (2, 3), (4, 0), (3, -1), (-1, 4)]))
    layer = ReferenceConv(
        draw_per_axis(st.integers(1, 3)), draw_per_axis(st.integers(1, 2)), input_dilation, padding
    )
    assume(all(layer.get_output_sizes(sizes, taps)))
    groups, filters = data.draw(st.sampled_from([(1, 1), (1, 8), (1, 33), (2, 6)]))
    kernel = draw_normal(*taps, (channels or (4,))[0] // groups, filters)
    spatial = "DHW"[-rank:]
    default_layouts = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    layouts = ["".join(data.draw(st.permutations(layout))) for layout in default_layouts]

    def fn(kernel, x):
        return layer.convolve_with_lax(encode(x), kernel, tuple(layouts))

    example, x = (
        draw_ids(n, *sizes, *channels, vocabulary=vocabulary_size).astype(dtype) for n in (1, 3)
    )
    apply, state = lutjax.optimize(fn, kernel, example, rules=FORCED_LOOKUP)
    assert count_products(apply, state, x) == 0
    assert_close(apply(state, x), layer.convolve(encode(x), kernel))


@settings(max_examples=5)
@given(
    st.lists(st.integers(2, 17), min_size=1, max_size=2),
    st.integers(1, 2),
    st.integers(1, 2),
    st.sampled_from([(1, 40), (30, 100)]),
    st.sampled_from([None, 3]),
)
def test_dna_uses_ngram_table(widths, stride, dilation, shape, window):
    def fn(kernels, bases):
        layer = ReferenceConv((stride,), (dilation,), (1,), ((3, 1),))
        ys = [nn.relu(layer.convolve_with_lax(nn.one_hot(bases, 4), kernel)) for kernel in kernels]
        return [nn.max_pool(y, (window,), (window,)) if window else y.max(1) for y in ys]

    kernels = [draw_normal(taps, 4, 20, seed=n) for n, taps in enumerate([*widths, 8])]
    bases = draw_ids(*shape, vocabulary=5)
    outputs, report = run_rewritten(fn, kernels, draw_ids(2, 50, vocabulary=4), at=(bases,))
    assert report[0].details["form"] == "pooled, grouped"
    for actual, kernel in zip(outputs, kernels, strict=True):
        y = np.maximum(convolve(np.eye(5, 4)[bases], kernel, stride, dilation, (3, 1)), 0)
        size = window or y.shape[1]
        windows = y[:, : y.shape[1] // size * size].reshape(len(y), -1, size, 20).max(2)
        assert_close(actual, windows if window else windows[:, 0])


def test_ngram_table_handles_out_of_range_ids_and_masks():
    def apply_layers(bases):
        return nn.Conv(8, 6)(nn.Embed(4, 8)(bases) * (bases != 1)[..., None])

    [entry] = assert_layers_rewritten(
        apply_layers, draw_ids(2, 20, vocabulary=4), draw_ids(3, 40, vocabulary=6) - 1
    )
    assert entry.details["form"] == "unpooled, grouped"


def test_ngram_table_is_not_used_above_memory_limit():
    params = {"embedding": draw_normal(4, 8), "kernel": draw_normal(8, 8, 16)}
    apply, _ = lutjax.optimize(
        run_embedding_conv, params, draw_ids(2, 9) % 4, rules=FORCED_LOOKUP, memory_limit=5000
    )
    assert apply.report[0].details["form"] == "unpooled"


@pytest.mark.parametrize("channels", [1, 2])
def test_2d_kernels_spanning_embedding_axis(channels):
    def apply_layers(tokens):
        x = jnp.stack([embed(tokens) for _ in range(channels)], -1)
        feature_maps = [nn.relu(nn.Conv(6, (k, 8), padding="VALID")(x)) for k in (3, 4)]
        return [y.max((-3, -2)) for y in feature_maps]

    report = assert_layers_rewritten(apply_layers, draw_ids(2, 9), draw_ids(20), draw_ids(3, 4))
    assert [(entry.details["form"], entry.details["reads"]) for entry in report] == [
        ("pooled", 3),
        ("pooled", 4),
    ]


def test_several_embeddings_are_pooled_in_one_loop():
    def apply_layers(tokens):
        x = jnp.concatenate([embed(tokens), embed(tokens // 2, 2)], -1)
        return [nn.relu(nn.Conv(6, k)(x)).max(-2) for k in (1, 3)]

    report = assert_layers_rewritten(apply_layers, draw_ids(2, 9), draw_ids(40, 50))
    assert [entry.details["form"] for entry in report] == ["pooled"] * 2


@pytest.mark.parametrize("padding", ["SAME", "VALID", "CIRCULAR"])
def test_flax_conv_transpose(padding):
    assert_layers_rewritten(
        lambda t: nn.ConvTranspose(5, (4, 3), (2, 2), padding)(embed(t)),
        draw_ids(2, 3, 4),
        draw_ids(5, 2),
    )


def flatten(x):
    return x.reshape(len(x), -1)


DENSE_WINDOW_CASES = {
    "words": (lambda t: nn.Dense(7)(flatten(nn.gelu(embed(t)))), (4,), 4),
    "channels first": (lambda t: nn.Dense(7)(flatten(embed(t).mT)), (4,), 4),
    "general": (lambda t: nn.DenseGeneral((2, 3), (-2, -1))(embed(t)), (4,), 4),
    "patches": (lambda t: nn.Dense(7)(embed(t).reshape(len(t), -1, 16)), (6,), 2),
    "long": (lambda t: nn.Dense(7)(flatten(embed(t, 2))), (70,), 70),
    "mean over positions": (lambda t: nn.Dense(3, use_bias=False)(embed(t).mean(1)), (70,), 70),
    "pixels": (lambda t: nn.Dense(7)(flatten(t.astype(jnp.uint8) / 255)), (3, 4), 12),
    "booleans": (lambda t: nn.Dense(7)(flatten((t > 9).astype(float))), (9, 9), 81),
}


@pytest.mark.parametrize(
    ("apply_layers", "shape", "read_count"), DENSE_WINDOW_CASES.values(), ids=DENSE_WINDOW_CASES
)
def test_dense_over_window(apply_layers, shape, read_count):
    [entry] = assert_layers_rewritten(
        apply_layers, draw_ids(2, *shape), draw_ids(1, *shape), draw_ids(40, *shape)
    )
    assert entry.details["reads"] == read_count


def test_mean_of_embeddings_at_other_lengths():
    assert_layers_rewritten(
        lambda t: nn.Dense(3)(embed(t).mean(-2)), draw_ids(2, 9), draw_ids(1), draw_ids(3, 100)
    )


def test_stacked_dense_layers_need_one_table_read():
    def apply_layers(tokens):
        x = nn.LayerNorm()(embed(tokens))
        return [nn.Dense(4)(nn.relu(nn.Dense(16)(x))), nn.Dense(3)(x).max(-2)]

    report = assert_layers_rewritten(apply_layers, draw_ids(2, 9), draw_ids(5))
    assert [entry.details["reads"] for entry in report] == [1, 1]
    assert "the table ends where `reduce_max`" in report[1].reason


def test_bfloat16_intermediate_layers():
    def apply_layers(tokens):
        x = nn.Embed(VOCABULARY_SIZE, 8, dtype=jnp.bfloat16)(tokens)
        x = nn.LayerNorm(dtype=jnp.bfloat16)(nn.Dense(8, dtype=jnp.bfloat16)(x))
        return nn.Conv(4, 3)(x)

    assert_layers_rewritten(apply_layers, draw_ids(2, 9), tolerance=3e-2)


def test_mean_image_needs_one_convolution():
    pixels = [draw_ids(n, 6, 6, 3, vocabulary=256).astype(np.uint8) for n in (2, 5)]
    assert_layers_rewritten(
        lambda x: nn.Conv(4, (3, 3))((x - draw_normal(6, 6, 3)) / draw_normal(3)),
        *pixels,
        remaining_products=1,
    )


def test_pixels_of_another_dtype_fall_back_to_original():
    model = Model(lambda x: nn.Conv(4, (3, 3))(x / 255))
    pixels = draw_ids(2, 5, 5, 3, vocabulary=256)
    params = draw_params(model, pixels)
    apply, state = lutjax.optimize(model, params, pixels.astype(np.uint8), rules=FORCED_LOOKUP)
    with pytest.warns(UserWarning, match="no valid table"):
        assert_close(apply(state, pixels * 2), jax.jit(model.apply)(params, pixels * 2))


def test_product_over_several_axes_after_a_broadcast_axis():
    def fn(params, tokens):
        x = jnp.broadcast_to(params[0][tokens][:, :, :, None], (*tokens.shape, 2, 3, 4, 5))
        return jnp.tensordot(x, params[1])

    params = [jnp.asarray(draw_normal(VOCABULARY_SIZE, 2, 4, 5)), jnp.asarray(draw_normal(4, 5, 6))]
    assert_lookup_applied(fn, params, draw_ids(2, 9))
