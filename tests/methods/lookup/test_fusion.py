"""Epilogues of a convolution: fused with pooling where possible, and correct in either case."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lutjax
from tests.support.common import (
    FORCED_LOOKUP,
    VOCABULARY_SIZE,
    TextCNN,
    assert_close,
    draw_ids,
    draw_params,
    make_embedding_conv_params,
    run_embedding_conv,
    run_rewritten,
)

FUSED_EPILOGUES = {
    "relu, max": lambda y, mask: nn.relu(y).max(1),
    "relu6, max with keepdims": lambda y, mask: nn.relu6(y).max(1, keepdims=True),
    "negated": lambda y, mask: (1 - y).max(1),
    "batch norm": lambda y, mask: nn.relu(nn.BatchNorm(use_running_average=True)(y)).max(1),
    "gelu": lambda y, mask: nn.gelu(y).max(1),
    "exact gelu, mean": lambda y, mask: nn.gelu(y, approximate=False).mean(1),
    "softplus, elu": lambda y, mask: nn.elu(nn.softplus(y) - 1).max(1),
    "prelu, silu": lambda y, mask: nn.silu(nn.PReLU()(y)).sum(1),
    "masked max": lambda y, mask: jnp.where(mask, nn.relu(y), -jnp.inf).max(1),
    "infinite sum": lambda y, mask: jnp.where(mask, y, -jnp.inf).sum(1),
    "max where": lambda y, mask: y.max(1, where=mask, initial=-3),
    "additive mask": lambda y, mask: (nn.tanh(y) - 9 * ~mask).max(1),
    "mask product": lambda y, mask: (nn.leaky_relu(y) * mask).sum(1) / (1 + mask.sum(1)),
    "mean where": lambda y, mask: nn.relu(y).mean(1, where=mask),
    "per example": lambda y, mask: nn.relu(y * (mask.sum(1, keepdims=True) - 4)).max(1),
    "position weights": lambda y, mask: (y * jnp.arange(y.shape[1])[:, None]).mean(1),
    "max_pool": lambda y, mask: nn.max_pool(nn.relu(y), (y.shape[1],)),
    "avg_pool": lambda y, mask: nn.avg_pool(nn.relu(y), (y.shape[1],), (y.shape[1],)),
    "local max": lambda y, mask: nn.max_pool(nn.relu(y), (3,), (2,), "SAME"),
    "wide local max": lambda y, mask: nn.max_pool(nn.gelu(y) * mask, (14,), (14,), "SAME"),
    "local mean": lambda y, mask: nn.avg_pool(nn.relu(y), (14,), (5,), ((3, 8),)),
    "transposed": lambda y, mask: nn.relu(y.transpose(2, 0, 1)).max(-1),
    "max and mean": lambda y, mask: (y.max(1), nn.relu(y).mean(1)),
}

UNFUSED_EPILOGUES = {
    "also returned": lambda y, mask: (y, y.max(1)),
    "over filters": lambda y, mask: y.max(2),
    "over batch and positions": lambda y, mask: y.max((0, 1)),
    "sliding pooling": lambda y, mask: nn.max_pool(y, (5,), (1,)),
    "layer norm": lambda y, mask: nn.LayerNorm()(y).max(1),
    "softmax over positions": lambda y, mask: (y * nn.softmax(y, axis=1)).sum(1),
    "centred": lambda y, mask: (y - y.mean(1, keepdims=True)).max(1),
    "mixed positions": lambda y, mask: nn.relu(y + y[:, ::-1]).max(1),
}


def verify_and_get_forms(epilogue, padding, shape):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens, lengths):
            x = nn.Embed(VOCABULARY_SIZE, 8)(tokens)
            ys = [
                nn.Conv(filters, taps, padding=padding)(x)
                for taps, filters in [(3, 20), (4, 7), (5, 32)]
            ]
            return [epilogue(y, (jnp.arange(y.shape[1]) < lengths[:, None])[..., None]) for y in ys]

    example = draw_ids(2, 9), np.array([9, 4])
    inputs = draw_ids(*shape), draw_ids(shape[0], vocabulary=shape[1])
    params = draw_params(Model(), *example)
    actual, report = run_rewritten(Model(), params, *example, at=inputs)
    with jax.enable_x64():
        expected = jax.jit(Model().apply)(jax.tree.map(lambda w: w.astype(float), params), *inputs)
    assert_close(actual, expected)
    return {entry.details["form"] for entry in report}


@pytest.mark.parametrize("epilogue", FUSED_EPILOGUES.values(), ids=FUSED_EPILOGUES)
def test_epilogue_is_fused(epilogue):
    assert verify_and_get_forms(epilogue, "SAME", (40, 50)) == {"pooled"}


@pytest.mark.parametrize("name", ["relu, max", "masked max", "mean where", "local mean"])
def test_epilogue_is_fused_on_small_input(name):
    assert verify_and_get_forms(FUSED_EPILOGUES[name], "VALID", (3, 31)) == {"pooled"}


@pytest.mark.parametrize("epilogue", UNFUSED_EPILOGUES.values(), ids=UNFUSED_EPILOGUES)
def test_epilogue_is_not_fused(epilogue):
    assert verify_and_get_forms(epilogue, "SAME", (3, 31)) == {"unpooled"}


def test_mask_shared_by_all_kernel_widths():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x, mask = nn.Embed(VOCABULARY_SIZE, 8)(tokens), (tokens > 5)[..., None]
            return [jnp.where(mask, nn.Conv(6, k)(x), 0).max(-2) for k in (3, 4, 5, 5)]

    params, tokens = draw_params(Model(), draw_ids(2, 9)), draw_ids(2, 3, 30)
    actual, _ = run_rewritten(Model(), params, draw_ids(2, 9), at=(tokens,))
    assert_close(actual, Model().apply(params, tokens))


def test_gate_computed_by_another_convolution():
    def fn(params, tokens):
        gate = jax.nn.sigmoid(run_embedding_conv(params, tokens).max(1, keepdims=True))
        return (run_embedding_conv({**params, "kernel": params["other"]}, tokens) * gate).max(1)

    params = make_embedding_conv_params() | {"other": make_embedding_conv_params(taps=2)["kernel"]}
    actual, _ = run_rewritten(fn, params, draw_ids(2, 9))
    assert_close(actual, fn(params, draw_ids(2, 9)))


@pytest.mark.parametrize("name", ["relu, max", "batch norm", "masked max", "mean where"])
def test_pooled_form_does_not_materialize_feature_map(name):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            y = nn.Conv(128, 3)(nn.Embed(VOCABULARY_SIZE, 8)(tokens))
            return FUSED_EPILOGUES[name](y, (tokens > 0)[..., None])

    params = draw_params(Model(), draw_ids(2, 9))
    apply, state = lutjax.optimize(Model(), params, draw_ids(2, 9), rules=FORCED_LOOKUP)
    memory = jax.jit(apply).lower(state, draw_ids(64, 512)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 64 * 512 * 128 * 4 / 6


def test_program_size_is_independent_of_vocabulary_size():
    def lower_model(vocabulary):
        model = TextCNN(vocabulary)
        params = draw_params(model, draw_ids(2, 9))
        apply, state = lutjax.optimize(model, params, draw_ids(2, 9), rules=FORCED_LOOKUP)
        return jax.jit(apply).lower(state, draw_ids(32, 64)).as_text()

    small_text, large_text = lower_model(1_000), lower_model(90_000)
    assert len(large_text.splitlines()) == len(small_text.splitlines())
    assert len(large_text) < 1.02 * len(small_text)
