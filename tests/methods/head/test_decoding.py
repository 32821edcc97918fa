"""Tests decoding steps as users write them, with masks and ids that calibration has not seen."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import lutjax
from tests.support.head import (
    OUTPUT_COUNT,
    compute_dense_logits,
    draw_hidden_states,
    make_clustered_head_params,
    prepend_head,
)

PARAMS = make_clustered_head_params()
AGREEMENT, ROW_COUNT, ID_COUNT = 0.95, 256, 24


def sample_ids(logits):
    return jax.random.categorical(jax.random.key(0), logits)


def get_row_indices(array):
    return jnp.arange(len(array))[:, None]


def make_mask(ids):
    return jnp.zeros((len(ids), OUTPUT_COUNT), bool).at[get_row_indices(ids), ids].set(True)


def penalize_repeats(logits, ids):
    seen = jnp.take_along_axis(logits, ids, 1)
    return logits.at[get_row_indices(ids), ids].set(jnp.where(seen < 0, seen * 2, seen / 2))


def filter_top_k_by_scatter(logits):
    values, ids = lax.top_k(logits, 20)
    flat_ids = (ids + OUTPUT_COUNT * get_row_indices(ids)).ravel()
    return jnp.full(logits.size, -jnp.inf).at[flat_ids].set(values.ravel()).reshape(logits.shape)


def filter_top_p_by_key_sort(logits):
    values, ids = lax.top_k(logits, OUTPUT_COUNT)
    is_kept = jnp.roll(jax.nn.softmax(values).cumsum(-1) < 0.9, 1).at[:, 0].set(True)
    return lax.sort_key_val(ids, jnp.where(is_kept, values, -jnp.inf))[1]


def filter_top_p_by_scatter(logits):
    order = jnp.argsort(-logits)
    masses = jax.nn.softmax(jnp.take_along_axis(logits, order, 1))
    is_removed = masses.cumsum(-1) - masses > 0.9
    mask = jnp.zeros_like(is_removed).at[get_row_indices(order), order].set(is_removed)
    return jnp.where(mask, -jnp.inf, logits)


def filter_min_p(logits):
    probabilities = jax.nn.softmax(logits)
    return jnp.where(probabilities < 0.05 * probabilities.max(-1, keepdims=True), -jnp.inf, logits)


def extend_beams(logits, ids):
    log_probabilities = jax.nn.log_softmax(logits).at[get_row_indices(ids), ids].set(-jnp.inf)
    totals = log_probabilities - (ids[:, :1] % 7) / 5
    scores, indices = lax.top_k(totals.reshape(-1, 4 * OUTPUT_COUNT), 4)
    histories = ids.reshape(len(scores), 4, -1)
    reordered = jnp.take_along_axis(histories, indices[..., None] // OUTPUT_COUNT, 1)
    return scores, indices % OUTPUT_COUNT, reordered[..., 0]


def sample_with_log_probability(logits, ids):
    tokens = sample_ids(filter_min_p(logits))
    return tokens, jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], 1)[:, 0]


# Functions of the logits `z` and of ids, `[rows, ID_COUNT]`.
STEPS = {
    "penalty, temperature, top-k": lambda z, ids: sample_ids(
        filter_top_k_by_scatter(penalize_repeats(z, ids) / 2)
    ),
    "beam search": extend_beams,
    "forced id": lambda z, ids: jnp.take_along_axis(jax.nn.log_softmax(z)[1:], ids[1:, -1:], 1),
    "mask after log_softmax": lambda z, ids: jnp.where(
        make_mask(ids), jax.nn.log_softmax(z), -1e9
    ).argmax(-1),
    "penalty by apply": lambda z, ids: (
        z.at[get_row_indices(ids), ids].apply(lambda x: x / 1.3).argmax(-1)
    ),
    "cross-entropy": lambda z, ids: optax.softmax_cross_entropy_with_integer_labels(z, ids[:, -1]),
    "one-hot loss": lambda z, ids: (
        jax.nn.one_hot(ids[:, -1], OUTPUT_COUNT) * jax.nn.log_softmax(z)
    ).sum(-1),
    "top-p by key sort": lambda z, ids: sample_ids(filter_top_p_by_key_sort(z / 2)),
    "top-p by scatter": lambda z, ids: sample_ids(filter_top_p_by_scatter(z / 2)),
    "min-p with its log-probability": sample_with_log_probability,
    "mask on probabilities": lambda z, ids: sample_ids(jnp.log(jax.nn.softmax(z) * make_mask(ids))),
    "masked softmax": lambda z, ids: jax.nn.softmax(z, where=make_mask(ids)).argmax(-1),
    "bias after a scale": lambda z, ids: (jax.nn.log_softmax(z) / 4 + 3 * make_mask(ids)).argmax(1),
    "masked and unmasked": lambda z, ids: (z.argmax(1), jnp.where(make_mask(ids), z, -9).argmax(1)),
    "first unused of the top 50": lambda z, ids: jnp.take_along_axis(
        top := lax.top_k(z, 50)[1],
        jnp.take_along_axis(~make_mask(ids), top, 1).argmax(1)[:, None],
        1,
    ),
    "multiple choice": lambda z, ids: z[:, ids[0]].argmax(-1),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (i >= 3)) for i, name in enumerate(STEPS)],
)
def test_step_is_pruned_and_agrees_for_new_ids(name):
    fn, hidden = prepend_head(STEPS[name]), draw_hidden_states(ROW_COUNT)
    # These ids are always allowed, and never penalize a likely output.
    unseen = np.zeros((ROW_COUNT, ID_COUNT), np.int32)
    calibration = [(hidden, unseen), (draw_hidden_states(ROW_COUNT, seed=2), unseen)]
    rules = [lutjax.PruneHead(AGREEMENT, force=True)]
    apply, state = lutjax.optimize(fn, PARAMS, hidden, unseen, rules=rules, calibration=calibration)
    assert apply.report[0].applied and apply.report[0].details["share_scored"] < 0.25

    hidden = draw_hidden_states(ROW_COUNT, seed=5)
    ids = np.random.default_rng(0).integers(OUTPUT_COUNT, size=unseen.shape, dtype=np.int32)
    if "penalty" in name or "unused" in name or "beam" in name:
        ids = np.argsort(-prepend_head(lambda z: z)(PARAMS, hidden))[:, :ID_COUNT].astype(np.int32)
    results = apply(state, hidden, ids), jax.jit(fn)(PARAMS, hidden, ids)
    for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
        tolerance = 0.02 if jnp.issubdtype(expected.dtype, jnp.floating) else 0
        assert np.mean(abs(actual - expected) <= tolerance) >= AGREEMENT


@pytest.mark.parametrize("is_inside", [False, True])
def test_top_k_outputs_are_exact_and_in_order(is_inside):
    fn = prepend_head(lambda z: lax.top_k(z, 40)[0] if is_inside else z)
    rules = [lutjax.PruneHead(AGREEMENT, top_k=1 if is_inside else 40, max_kl=9, force=True)]
    hidden = draw_hidden_states(ROW_COUNT)
    apply, state = lutjax.optimize(fn, PARAMS, hidden, rules=rules, calibration=[hidden])
    assert apply.report[0].details["top_k"] == 40 and apply.report[0].details["share_scored"] < 0.2
    hidden = draw_hidden_states(ROW_COUNT, seed=5)
    actual, expected = (np.sort(z)[:, -40:] for z in (apply(state, hidden), fn(PARAMS, hidden)))
    assert np.isclose(actual, expected, atol=1e-4).all(1).mean() >= AGREEMENT


@pytest.mark.slow
def test_bfloat16_logits_at_given_ids_are_exact_up_to_their_rounding():
    def read_logits(params, hidden, ids):
        logits = compute_dense_logits(params, hidden.astype(jnp.bfloat16)).astype(jnp.float32)
        return jnp.take_along_axis(logits, ids, 1)

    params = jax.tree.map(lambda array: array.astype(jnp.bfloat16), PARAMS)
    ids = np.random.default_rng(0).integers(OUTPUT_COUNT, size=(ROW_COUNT, 1))
    example, rules = (draw_hidden_states(ROW_COUNT), ids), [lutjax.PruneHead(0.9, force=True)]
    apply, state = lutjax.optimize(
        read_logits, params, *example, rules=rules, calibration=[example]
    )
    arguments = draw_hidden_states(ROW_COUNT, seed=5), ids[::-1]
    np.testing.assert_allclose(
        apply(state, *arguments), read_logits(params, *arguments), 0.02, 0.02
    )
