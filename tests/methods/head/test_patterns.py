"""Tests which layers and subsequent operations PruneHead matches, and which it rejects."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lutjax
from lutjax.planning.rules import Match
from tests.support.common import assert_close, draw_ids, draw_normal
from tests.support.head import (
    FEATURES,
    OUTPUT_COUNT,
    compute_agreement,
    compute_dense_logits,
    draw_hidden_states,
    find_head_layers,
    is_exact,
    make_clustered_head_params,
    optimize_with_pruned_head,
    prepend_head,
)

PARAMS = make_clustered_head_params()
MASK = np.random.default_rng(0).random(OUTPUT_COUNT) < 0.02
# Functions of the parameters `p` and the hidden states `h`.
HEAD_VARIANTS = {
    "weights on the left": lambda p, h: jax.vmap(jax.vmap(lambda x: p["weights"] @ x))(h),
    "scale and soft cap": lambda p, h: 30 * jnp.tanh(compute_dense_logits(p, h) * 0.7 / 30),
    "per-output scale": lambda p, h: compute_dense_logits(p, h) * (1 + p["bias"]) - 2,
    "last position": lambda p, h: compute_dense_logits(p, h)[:, -1] / 0.8,
    "dynamic position": lambda p, h: compute_dense_logits(p, h)[:, jnp.argmax(h[0, :, 0])],
    "output axis first": lambda p, h: jnp.einsum("of,btf->obt", p["weights"], h).reshape(
        OUTPUT_COUNT, -1
    ),
    "in a scan": lambda p, h: lax.map(lambda x: jax.checkpoint(compute_dense_logits)(p, x), h),
}


@pytest.mark.parametrize("name", HEAD_VARIANTS)
def test_head_variants_are_pruned(name):
    fn, rules = HEAD_VARIANTS[name], [lutjax.PruneHead(threshold=4.0, force=True)]
    apply, state = lutjax.optimize(fn, PARAMS, draw_hidden_states(2, 3), rules=rules)
    assert "agreement was not measured" in apply.report[0].reason
    hidden = draw_hidden_states(3, 4)
    actual, expected = apply(state, hidden), fn(PARAMS, hidden)
    assert jax.typeof(actual) == jax.typeof(expected)
    assert 0 < is_exact(actual, expected).mean() < 0.5
    axis = expected.shape.index(OUTPUT_COUNT)
    assert compute_agreement(np.moveaxis(actual, axis, -1), np.moveaxis(expected, axis, -1)) == 1
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.9


class TiedEmbeddingModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(OUTPUT_COUNT, FEATURES, dtype=jnp.bfloat16)
        x = nn.Dense(FEATURES, dtype=jnp.bfloat16)(nn.Dense(600)(embed(tokens)))
        return embed.attend(x)


def test_tied_linen_head_matches_original_with_all_clusters_selected():
    model, tokens = TiedEmbeddingModel(), draw_ids(2, 3)
    rules = [lutjax.PruneHead(threshold=-np.inf, force=True)]
    params = jax.jit(model.init)(jax.random.key(0), tokens)
    apply, state = lutjax.optimize(model, params, tokens, rules=rules)
    assert [entry.layer for entry in apply.report] == ["params/Embed_0/embedding"]
    assert apply(state, tokens).dtype == jnp.bfloat16
    assert_close(apply(state, tokens), jax.jit(model.apply)(params, tokens), 0.02)


def test_inner_layers_are_skipped_unless_selected_by_where():
    params = {"inner": PARAMS, "last": draw_normal(OUTPUT_COUNT, 10)}

    def run_model(params, hidden):
        return nn.relu(compute_dense_logits(params["inner"], hidden)) @ params["last"]

    [layer] = find_head_layers(run_model, draw_hidden_states(2), params=params)
    assert layer.name == "last" and "10 outputs" in layer.reason
    apply, state = optimize_with_pruned_head(run_model, params, where="inner", agreement=0.9)
    assert [entry.applied for entry in apply.report] == [True, False]
    hidden = draw_hidden_states(50)
    actual, expected = apply(state, hidden), run_model(params, hidden)
    assert 0 < np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def mask_carried_logits(params, hidden, mask):
    def run_step(logits, row):
        return compute_dense_logits(params, row), jnp.argmax(jnp.where(mask, logits, -jnp.inf))

    return lax.scan(run_step, jnp.zeros(OUTPUT_COUNT), hidden)[1]


# Functions of the logits `z` and a mask.
UNSAFE_USES = {
    "mask times logits": lambda z, mask: (nn.log_softmax(z) * mask).argmax(-1),
    "mask between two uses": lambda z, mask: jnp.where(mask, nn.log_softmax(z), z),
    "sum of two orders": lambda z, mask: (nn.log_softmax(z) + mask + z).argmax(-1),
    "mask after a sort": lambda z, mask: jnp.where(mask, jnp.sort(z), -99),
    "mask of the argmax": lambda z, mask: z.at[jnp.arange(2), z.argmax(-1)].set(-99),
    "thresholded sigmoid": lambda z, mask: nn.sigmoid(z) > 0.5,
    "argmax of magnitude": lambda z, mask: abs(z).argmax(-1),
    "min": lambda z, mask: z.min(-1),
    "slice": lambda z, mask: z[:, 100:],
    "mask in cond": lambda z, mask: lax.cond(mask[0], lambda z: z + ~mask, lambda z: z, z),
    "guidance": lambda z, mask: 3 * z[0] - 2 * z[1],
    "batch mean": lambda z, mask: z.mean(0),
    "argmin": lambda z, mask: z.argmin(-1),
    "mask across rows": lambda z, mask: jnp.where(jnp.tile(mask, 2), z.ravel(), -99).argmax(),
}
SAFE_USES = {
    "scatter after softmax": lambda z, mask: nn.softmax(z).at[:, 5].set(0),
    "comparison of two logits": lambda z, mask: z[:, 7] > z[:, 9],
    "softmax": lambda z, mask: nn.softmax(z),
    "logits, argmax and top_k": lambda z, mask: (z, z.argmax(-1), lax.top_k(z, 5)),
    "argsort": lambda z, mask: jnp.argsort(-z)[:, :5],
    "argmax log-probability": lambda z, mask: nn.log_softmax(z)[jnp.arange(2), z.argmax(-1)],
    "top-k filter": lambda z, mask: jnp.where(z < lax.top_k(z, 9)[0][:, -1:], -99, z),
    "top-p filter": lambda z, mask: nn.softmax(jnp.sort(z)[:, ::-1]).cumsum(-1) < 0.9,
    "top-k sampling": lambda z, mask: jax.random.categorical(
        jax.random.key(0), lax.top_k(z, 50)[0] / 0.7
    ),
    "buffer update": lambda z, mask: jnp.zeros((2, 5, OUTPUT_COUNT)).at[:, mask.sum()].set(z),
    "sampling": lambda z, mask: jax.random.categorical(jax.random.key(0), nn.log_softmax(z)),
}
MASKED_MODELS = {name: prepend_head(use) for name, use in (UNSAFE_USES | SAFE_USES).items()} | {
    "mask on scan carry": mask_carried_logits,
    "mask after remat": lambda p, h, mask: jax.checkpoint(compute_dense_logits)(p, h) + mask,
}


@pytest.mark.parametrize("name", MASKED_MODELS)
def test_uses_that_could_select_an_estimate_are_rejected(name):
    [layer] = find_head_layers(MASKED_MODELS[name], draw_hidden_states(2), MASK)
    if name in SAFE_USES:
        assert isinstance(layer, Match)
    else:
        assert "could select an estimated logit" in layer.reason


def compute_constrained_logits(params, hidden, allowed):
    logits = compute_dense_logits(params, hidden)
    logits = jnp.where(logits > 0, logits / 1.2, logits * 1.2)
    logits += np.where(np.arange(OUTPUT_COUNT) % 2, 0, -1e9)
    logits = logits.at[..., np.arange(1, 800, 4)].set(-50).at[..., 3].add(2)
    return jnp.where(allowed, logits, -jnp.inf)


def test_run_time_mask_preserves_argmax_after_unmasked_calibration():
    fn = compute_constrained_logits
    apply, state = optimize_with_pruned_head(fn, PARAMS, np.ones(OUTPUT_COUNT, bool))
    hidden, rng = draw_hidden_states(256, seed=5), np.random.default_rng(0)
    allowed = rng.random((256, OUTPUT_COUNT)) < np.geomspace(0.005, 1, 256)[:, None]
    actual, expected = apply(state, hidden, allowed), fn(PARAMS, hidden, allowed)
    assert compute_agreement(actual, expected) >= 0.99 and not is_exact(actual, expected).all()
    np.testing.assert_array_equal(np.isinf(actual), ~allowed)
    vmapped = jax.vmap(apply, (None, None, 0))(state, hidden[0], allowed[:8])
    assert compute_agreement(vmapped, fn(PARAMS, hidden[0], allowed[:8])) == 1
    [layer] = find_head_layers(fn, hidden, allowed, threshold=1.0)
    assert "threshold= does not support the mask" in layer.reason


def test_padded_vocabulary_with_positive_or_negative_factor():
    def run_model(params, hidden, factor):
        return compute_dense_logits(params, hidden)[:, :1500] * factor

    apply, state = optimize_with_pruned_head(run_model, PARAMS, 1.0)
    hidden = draw_hidden_states(256)
    for factor in (0.5, -1.0):
        actual, expected = apply(state, hidden, factor), run_model(PARAMS, hidden, factor)
        assert compute_agreement(actual, expected) > 0.97 and not is_exact(actual, expected).all()


def test_mask_in_bias_does_not_prune_clusters_with_threshold():
    params = PARAMS | {"bias": np.where(np.arange(OUTPUT_COUNT) % 3, 0, -1e9).astype(np.float32)}
    apply, state = optimize_with_pruned_head(compute_dense_logits, params, threshold=4.0)
    hidden = draw_hidden_states(256)
    assert compute_agreement(apply(state, hidden), compute_dense_logits(params, hidden)) > 0.97


def decode_tokens(params, prompt):
    """Decodes greedily. Each step's input is the weight row of the previous token's id plus 1."""

    def run_step(state):
        index, tokens = state
        hidden = 12 * params["weights"][(tokens[:, index] + 1) % OUTPUT_COUNT]
        next_tokens = compute_dense_logits(params, hidden).argmax(-1)
        return index + 1, tokens.at[:, index + 1].set(next_tokens)

    tokens = jnp.zeros((len(prompt), 6), int).at[:, 0].set(prompt)
    return lax.while_loop(lambda state: state[0] < 5, run_step, (0, tokens))[1]


def test_head_inside_decoding_loop_is_calibrated():
    rules = [lutjax.PruneHead(force=True)]
    calibration = (np.arange(start, start + 300) for start in (0, 300, 600))
    apply, state = lutjax.optimize(decode_tokens, PARAMS, [1], rules=rules, calibration=calibration)
    assert apply.report[0].details["rows_measured"] > 400
    prompt = np.arange(1000, 1040)
    assert "xui32>" in jax.jit(apply).lower(state, prompt).as_text()  # the screen's codes are read
    assert np.mean(apply(state, prompt) == decode_tokens(PARAMS, prompt)) > 0.98
