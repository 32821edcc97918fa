"""Compilation ahead of time, KV caches, and the options that `split_strides` shares with `jit`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lutjax
from tests.support.common import (
    FORCED_LOOKUP,
    IS_CPU,
    VOCABULARY_SIZE,
    assert_close,
    draw_ids,
    make_embedding_conv_params,
    run_embedding_conv,
)
from tests.support.compilation import count_compilations


def test_lower_compiles_a_shape_before_its_first_call():
    def fn(params, tokens, scale, negate):
        return run_embedding_conv(params, tokens) * (-scale if negate else scale)

    params, tokens, scale = make_embedding_conv_params(), draw_ids(3, 7), np.float32(2)
    options = {"rules": FORCED_LOOKUP, "kwargs": {"scale": scale, "negate": True}}
    apply, state = lutjax.optimize(fn, params, draw_ids(2, 9), **options)
    lowered = apply.lower(state, jax.ShapeDtypeStruct((3, 7), np.int32), scale=scale, negate=True)
    assert "stablehlo.convolution" not in lowered.as_text()
    compiled = lowered.compile()
    assert count_compilations(lambda: apply(state, tokens, scale=scale)) == 0
    # A GPU also compiles the check of the new kernel.
    assert count_compilations(lambda: apply(state, tokens[:1], scale=scale)) == 2 - IS_CPU
    assert_close(compiled(state, tokens, scale=scale), fn(params, tokens, scale, True))

    abstract_state = jax.eval_shape(lambda: state)
    assert apply.lower(abstract_state, tokens.tolist(), scale=scale).out_info.shape == (3, 5, 6)
    with pytest.raises(ValueError, match="takes the state"):
        apply.lower(params, tokens)


def test_abstract_example_is_rejected_with_a_remedy():
    example = jax.ShapeDtypeStruct((2, 9), np.int32)
    with pytest.raises(ValueError, match=r"needs values.*apply\.lower"):
        lutjax.optimize(run_embedding_conv, make_embedding_conv_params(), example)


def assert_decodes_like_original(step, params, cache):
    tokens = draw_ids(3, 2, 1)
    apply, state = lutjax.optimize(step, params, cache, tokens[0], rules=FORCED_LOOKUP)
    expected_cache, original = cache, jax.jit(step)
    for token in tokens:
        actual, cache = apply(state, cache, token)
        expected, expected_cache = original(params, expected_cache, token)
        assert_close((actual, cache), (expected, expected_cache))
    assert [int(leaf) for leaf in jax.tree.leaves(cache) if not leaf.shape] == [len(tokens)]


def test_linen_cache_is_an_argument_and_a_result():
    attention = nn.MultiHeadDotProductAttention(2, decode=True)
    model = nn.Sequential([nn.Embed(VOCABULARY_SIZE, 8), attention])
    variables = jax.jit(model.init)(jax.random.key(0), draw_ids(2, 4))
    with pytest.raises(ValueError, match=r"updates a cache.*mutable=\['cache'\]"):
        lutjax.optimize(model, variables, draw_ids(2, 1))

    def step(params, cache, token):
        return model.apply({"params": params, **cache}, token, mutable=["cache"])

    assert_decodes_like_original(step, variables["params"], {"cache": variables["cache"]})


def test_nnx_cache_is_an_argument_and_a_result():
    attention = nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
    attention.init_cache((2, 4, 8))
    model = nnx.Sequential(nnx.Embed(VOCABULARY_SIZE, 8, rngs=nnx.Rngs(1)), attention)
    with pytest.raises(ValueError, match="Pass the cache as an argument") as error:
        lutjax.optimize(model, draw_ids(2, 1))
    assert "training" not in str(error.value)
    graphdef, cache, weights = nnx.split(model, nnx.Cache, ...)

    def step(weights, cache, token):
        module = nnx.merge(graphdef, cache, weights)
        return module(token), nnx.state(module, nnx.Cache)

    assert_decodes_like_original(step, weights, cache)


def update_weights(weights, x, rate=0.5):
    return {"w": weights["w"] - rate * x, "name": weights["name"]}


@pytest.mark.parametrize("options", [{"donate_argnums": 0}, {"donate_argnames": ["weights"]}])
@pytest.mark.parametrize("is_keyword", [False, True])
def test_donation_deletes_only_the_selected_argument(options, is_keyword):
    step = lutjax.split_strides(update_weights, **options)
    weights, x = {"name": "dense", "w": jnp.ones(4)}, jnp.ones(4)
    result = step(weights=weights, x=x, rate=0.25) if is_keyword else step(weights, x, 0.25)
    assert result["name"] == "dense" and (result["w"] == 0.75).all()
    assert weights["w"].is_deleted() and not x.is_deleted()


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnames": "count"}])
def test_static_argument_is_not_traced_and_is_compared_by_type(options):
    traced_values = []

    def scale(x, count):
        traced_values.append(count)
        return x * count

    split = lutjax.split_strides(scale, **options)
    results = [split(1, 2), split(1, 2), split(1, 2.0), split(1, count=3)]
    assert list(map(repr, traced_values)) == ["2", "2.0", "3"] and results == [2, 2, 2, 3]
    with pytest.raises(ValueError, match="is static"):
        split(1, jnp.ones(()))


@pytest.mark.parametrize(
    "options", [{"static_argnames": "x", "donate_argnums": 1}, {"donate_argnames": "missing"}]
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(ValueError, match=r"static|donate"):
        lutjax.split_strides(update_weights, **options)


def test_donated_nnx_modules_stay_valid():
    def step(changed, unchanged):
        changed.kernel[...] += unchanged.kernel[...]

    changed, unchanged = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(2))
    kernels = changed.kernel.get_value(), unchanged.kernel.get_value()
    expected = kernels[0] + kernels[1], kernels[1] + 0
    lutjax.split_strides(step, donate_argnums=(0, 1))(changed, unchanged)
    assert kernels[0].is_deleted()
    assert_close((changed.kernel[...], unchanged.kernel[...]), expected)


def test_indices_of_a_bound_module_start_at_its_first_argument():
    module, x = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.ones((1, 2))
    expected = module(x)
    assert_close(lutjax.split_strides(module, donate_argnums=0)(x), expected)
    assert x.is_deleted() and not module.kernel.get_value().is_deleted()
