"""A float64 reference, small models, and assertions that a rewrite was applied."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import lutjax
from tests.support.reference import ReferenceConv

FORCED_LOOKUP = [lutjax.Lookup(force=True)]
VOCABULARY_SIZE = 23
IS_CPU = jax.default_backend() == "cpu"
# On a GPU, XLA may skip a cast to bfloat16 that is followed by one to float32.
CAST_TOLERANCE = 1e-5 if IS_CPU else 1e-2


def convolve(x, kernel, stride=1, dilation=1, padding=(0, 0)):
    """Computes a 1-D convolution in float64.

    `x` is `[..., length, features]`, and `kernel` is `[taps, features // groups, filters]`.
    """
    x = np.asarray(x)
    x_3d = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    y = ReferenceConv((stride,), (dilation,), (1,), (padding,)).convolve(x_3d, kernel)
    return y.reshape(*x.shape[:-2], *y.shape[1:])


def draw_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def draw_ids(*shape, seed=0, vocabulary=VOCABULARY_SIZE):
    return np.random.default_rng([seed, *shape]).integers(vocabulary, size=shape, dtype=np.int32)


def conv1d(x, kernel, padding="VALID", stride=1):
    layouts = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, kernel, (stride,), padding, dimension_numbers=layouts)


def make_embedding_conv_params(features=8, filters=6, taps=3):
    return {
        "embedding": jnp.asarray(draw_normal(VOCABULARY_SIZE, features)),
        "kernel": jnp.asarray(draw_normal(taps, features, filters)),
    }


def run_embedding_conv(params, tokens):
    return conv1d(jnp.take(params["embedding"], tokens, axis=0), params["kernel"])


class TextCNN(nn.Module):
    vocabulary: int = VOCABULARY_SIZE
    features: int = 8
    filters: int = 6
    dtype: object = None

    @nn.compact
    def __call__(self, tokens, train=False):
        x = nn.Embed(self.vocabulary, self.features, dtype=self.dtype)(tokens)
        convs = [nn.Conv(self.filters, (k,), padding="VALID", dtype=self.dtype) for k in (3, 4, 5)]
        x = jnp.concatenate([nn.relu(conv(x)).max(axis=-2) for conv in convs], axis=-1)
        return nn.Dense(2, dtype=self.dtype)(nn.Dropout(0.5, deterministic=not train)(x))


def draw_params(model, *example, seed=0):
    """Returns random parameters. Unlike `init`, gives nonzero biases and some negative scales."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), *example)
    rng = np.random.default_rng(seed)

    def draw_leaf(path, leaf):
        values = rng.normal(size=leaf.shape)
        return jnp.asarray(abs(values) + 0.5 if path[-1].key == "var" else values, leaf.dtype)

    return jax.tree.map_with_path(draw_leaf, shapes)


def count_convolutions(function, *args, **kwargs):
    """Returns the number of convolutions in the lowered StableHLO."""
    return jax.jit(function).lower(*args, **kwargs).as_text().count("stablehlo.convolution")


def count_products(function, *args):
    """Returns the number of convolutions and matrix products in the lowered StableHLO."""
    text = jax.jit(function).lower(*args).as_text()
    return text.count("stablehlo.convolution") + text.count("stablehlo.dot_general")


def assert_close(actual, expected, tolerance=1e-5):
    """Compares pytrees. `tolerance` is relative to each leaf's largest finite magnitude, or 1."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        actual_leaf, expected_leaf = (np.asarray(leaf, np.float64) for leaf in leaves)
        assert actual_leaf.shape == expected_leaf.shape
        scale = np.abs(expected_leaf[np.isfinite(expected_leaf)]).max(initial=1)
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=0, atol=tolerance * scale)


def assert_lookup_applied(fn, params, *inputs, remaining_products=0, tolerance=1e-5):
    """Optimizes `fn` for `inputs[0]` with a forced `Lookup`, and returns the report.

    Asserts for each of `inputs` that the result matches `fn`, and that exactly
    `remaining_products` convolutions and matrix products remain.
    """
    apply, state = lutjax.optimize(fn, params, inputs[0], rules=FORCED_LOOKUP)
    for x in inputs:
        assert count_products(apply, state, x) == remaining_products, apply.report
        actual = apply(state, x)
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(
            jax.typeof, jax.eval_shape(fn, params, x)
        )
        assert_close(actual, jax.jit(fn)(params, x), tolerance)
    return apply.report


def run_rewritten(fn, params, *example, at=None):
    """Optimizes `fn` for `example` with a forced `Lookup`, and returns `(outputs, report)`.

    The outputs are for the arguments `at`, by default `example`. Asserts that no convolution
    remains for them.
    """
    apply, state = lutjax.optimize(fn, params, *example, rules=FORCED_LOOKUP)
    assert all(entry.applied for entry in apply.report), apply.report
    assert count_convolutions(apply, state, *(at or example)) == 0
    return apply(state, *(at or example)), apply.report


def assert_locally_close(actual, expected, scale, tolerance=1e-5):
    """Asserts an element-wise error of at most `tolerance * scale`, and equal finiteness."""
    actual, is_finite = np.asarray(actual, np.float64), np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(actual), is_finite)
    assert is_finite.any()
    errors = abs(actual[is_finite] - expected[is_finite])
    assert (errors <= tolerance * np.broadcast_to(scale, expected.shape)[is_finite]).all()


def mock_speedups(monkeypatch, speedup=9.0):
    """Reports `speedup` for every timed form, so that the default rules apply on any machine."""

    def measure_speedups(original, forms):
        for function in (original, *forms.values()):
            jax.block_until_ready(function())
        return dict.fromkeys(forms, speedup)

    monkeypatch.setattr("lutjax.planning.measurement.measure_speedups", measure_speedups)
