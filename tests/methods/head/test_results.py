"""Tests that PruneHead meets its target on the function's results, or rejects the layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lutjax
from lutjax.planning.rules import Match
from tests.support.head import (
    OUTPUT_COUNT,
    compute_dense_logits,
    draw_hidden_states,
    find_head_layers,
    make_clustered_head_params,
    prepend_head,
)

PARAMS = make_clustered_head_params()
AGREEMENT = 0.95
ALLOWED = np.random.default_rng(0).random(OUTPUT_COUNT) < 0.3


def sample_ids(logits):
    return jax.random.categorical(jax.random.key(0), logits)


def sample_top_p(logits):
    descending = jnp.sort(logits)[:, ::-1]
    rank = jnp.sum(jax.nn.softmax(descending).cumsum(-1) < 0.9, -1, keepdims=True)
    cutoff = jnp.take_along_axis(descending, rank, -1)
    return sample_ids(jnp.where(logits < cutoff, -jnp.inf, logits))


def select_first_allowed(logits, allowed):
    top_ids = lax.top_k(logits, 50)[1]
    return jnp.take_along_axis(top_ids, jnp.asarray(allowed)[top_ids].argmax(-1, keepdims=True), -1)


def get_log_probability(logits, index):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), index[:, None], -1)


# Functions of the logits `z`.
LOWER_RANK_USES = {
    "smallest by argsort": lambda z: jnp.argsort(z)[:, 0],
    "second largest": lambda z: lax.top_k(z, 2)[1][:, 1],
    "fifth largest value": lambda z: lax.top_k(z, 5)[0][:, 4],
    "first allowed of the top 50": lambda z: select_first_allowed(z, ALLOWED),
    "top-p sampling": lambda z: sample_top_p(z / 2),
    "top-k sampling": lambda z: sample_ids(
        jnp.where(z < lax.top_k(z, 50)[0][:, -1:], -jnp.inf, z) / 3
    ),
    "min-p sampling": lambda z: sample_ids(
        jnp.where(z < z.max(-1, keepdims=True) - 5, -jnp.inf, z / 3)
    ),
}
CALIBRATED_USES = LOWER_RANK_USES | {
    "argmax log-probability": lambda z: get_log_probability(z, z.argmax(-1)),
    "one-hot second largest": lambda z: jax.nn.one_hot(lax.top_k(z, 2)[1][:, 1], 2000, dtype=int),
}
FAST_TEST_USES = ("top-p sampling",)


def optimize_use(use, force=True, **rule_options):
    """Returns `(fn, apply, state)` for a dense head followed by `use`."""
    fn, hidden = prepend_head(use), draw_hidden_states(512)
    rules = [lutjax.PruneHead(AGREEMENT, force=force, **rule_options)]
    return fn, *lutjax.optimize(fn, PARAMS, hidden, rules=rules, calibration=[hidden])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in FAST_TEST_USES else pytest.mark.slow)
        for name in CALIBRATED_USES
    ],
)
def test_results_meet_target_on_unseen_data(name):
    fn, apply, state = optimize_use(CALIBRATED_USES[name])
    hidden = draw_hidden_states(512, seed=5)
    tolerances = (5e-4, 1e-2) if "log-probability" in name else (1e-3, 1e-3)
    is_equal = np.isclose(apply(state, hidden), jax.jit(fn)(PARAMS, hidden), *tolerances)
    assert is_equal.reshape(512, -1).all(1).mean() >= AGREEMENT
    assert apply.report[0].details["agreement"] >= AGREEMENT


def test_use_that_needs_dense_product_is_rejected_with_measured_agreement():
    _, apply, _ = optimize_use(lambda z: jnp.argsort(z)[:, 0], force=False)
    [entry] = apply.report
    assert not entry.applied and "function's results depend on more" in entry.reason
    assert entry.details["agreement"] < AGREEMENT


def test_greedy_decoding_stays_sparse_with_split_calibration_batches(monkeypatch):
    monkeypatch.setattr("lutjax.methods.head.samples._MAX_LOGITS_PER_BATCH", 128 * OUTPUT_COUNT)
    _, apply, _ = optimize_use(lambda z: z.argmax(-1))
    assert apply.report[0].details["share_scored"] < 0.1


def test_max_error_bounds_error_of_function_result():
    params = make_clustered_head_params(noise=0.03)
    # Adjacent outputs in this order share a cluster, so estimation error dominates the difference.
    order = np.argsort(params["weights"][:, 0])
    fn = prepend_head(lambda z: jnp.diff(z[:, order]))
    rules = [lutjax.PruneHead(max_error=0.05, force=True)]
    apply, state = lutjax.optimize(
        fn, params, draw_hidden_states(256), rules=rules, calibration=[draw_hidden_states(512)]
    )
    hidden = draw_hidden_states(256, seed=9)
    actual, expected = apply(state, hidden), fn(params, hidden)
    assert np.linalg.norm(actual - expected) <= 0.05 * np.linalg.norm(expected)


WRONG_ORDER_OR_AXIS_USES = {
    "approximate minimum": lambda z: lax.approx_min_k(z, 1),
    "approximate maximum over rows": lambda z: lax.approx_max_k(z, 1, reduction_dimension=0),
    "mean over a batch of the same size": lambda z: z.mean(0),
    "maximum over the transposed batch": lambda z: z.T.argmax(-1),
    "negated log-softmax": lambda z: (-jax.nn.log_softmax(z)).argmax(-1),
    "complement of the softmax": lambda z: lax.top_k(1 - jax.nn.softmax(z), 1),
    "argmax plus one": lambda z: get_log_probability(z, z.argmax(-1) + 1),
}


def is_matched(use, *args, **rule_options):
    hidden = draw_hidden_states(OUTPUT_COUNT)
    [layer] = find_head_layers(prepend_head(use), hidden, *args, **rule_options)
    return isinstance(layer, Match)


@pytest.mark.parametrize("name", WRONG_ORDER_OR_AXIS_USES)
def test_wrong_order_or_axis_is_rejected(name):
    assert not is_matched(WRONG_ORDER_OR_AXIS_USES[name])
    assert not is_matched(WRONG_ORDER_OR_AXIS_USES[name], threshold=4.0)


@pytest.mark.parametrize("name", LOWER_RANK_USES)
def test_lower_ranks_require_calibration(name):
    assert is_matched(LOWER_RANK_USES[name])
    assert not is_matched(LOWER_RANK_USES[name], threshold=4.0)


@pytest.mark.parametrize(
    "use",
    [
        lambda z: jnp.argsort(z)[:, -1],
        lambda z: jnp.argsort(z, descending=True)[:, :5],
        lambda z: (-jax.nn.log_softmax(z)).argmin(-1),
        lambda z: get_log_probability(z, z.argmax(-1)),
    ],
)
def test_argmax_variants_match_without_calibration(use):
    assert is_matched(use, threshold=4.0)


@pytest.mark.parametrize(
    "use",
    [
        lambda z, ids: get_log_probability(z, jnp.where(ids >= 0, ids, z.argmax(-1))),
        lambda z, ids: jnp.argsort(z) == ids[:, None],
        lambda z, ids: jnp.take_along_axis(jnp.argsort(z), ids[:, None], -1),
        lambda z, ids: jnp.where(ids >= 0, jnp.roll(jnp.sort(z), 1), 0),
    ],
)
def test_run_time_masks_and_ids_that_the_head_cannot_read_are_rejected(use):
    assert not is_matched(use, np.zeros(OUTPUT_COUNT, int))


def test_rejection_at_calibration_shape_reports_reason():
    fn, rules = prepend_head(lambda z: z.T.ravel().argmax()), [lutjax.PruneHead()]
    apply, _ = lutjax.optimize(
        fn, PARAMS, draw_hidden_states(1), rules=rules, calibration=[draw_hidden_states(600)]
    )
    assert "at the shapes of the calibration data, the reshape" in apply.report[0].reason


def sample_or_argmax(logits, is_sampled):
    return jnp.where(is_sampled, sample_top_p(logits), logits.argmax(-1))


@pytest.mark.parametrize(
    "use",
    [
        sample_or_argmax,
        lambda z, is_sampled: lax.cond(is_sampled, sample_top_p, lambda z: z.argmax(-1), z),
    ],
)
def test_argument_that_switches_between_uses_is_rejected(use):
    [layer] = find_head_layers(prepend_head(use), draw_hidden_states(4), False)
    assert "could select an estimated logit" in layer.reason


def test_threshold_rejects_factor_of_unknown_sign():
    def run_model(params, hidden):
        log_probabilities = jax.nn.log_softmax(compute_dense_logits(params, hidden))
        return (log_probabilities * params["bias"][0]).argmax(-1)

    [layer] = find_head_layers(run_model, draw_hidden_states(4), threshold=8.0)
    assert "could select an estimated logit" in layer.reason


@pytest.mark.slow
def test_ids_meet_agreement_with_max_error():
    fn, apply, state = optimize_use(lambda z: (z.argmax(-1), z.max(-1)), max_error=0.1)
    hidden = draw_hidden_states(512, seed=5)
    assert np.mean(apply(state, hidden)[0] == fn(PARAMS, hidden)[0]) >= AGREEMENT


@pytest.mark.slow
def test_all_sigmoid_outputs_meet_target():
    fn, apply, state = optimize_use(lambda z: jax.nn.sigmoid(z - 6))
    hidden = draw_hidden_states(512, seed=5)
    actual, expected = apply(state, hidden), fn(PARAMS, hidden)
    assert ((actual > 0.5) == (expected > 0.5)).all(-1).mean() >= AGREEMENT
