"""Embedding bags, and the Dense layers that a lookup's call includes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lutjax
from tests.support.common import (
    FORCED_LOOKUP,
    IS_CPU,
    VOCABULARY_SIZE,
    assert_close,
    conv1d,
    count_products,
    draw_ids,
    draw_normal,
    make_embedding_conv_params,
    run_embedding_conv,
)
from tests.support.kernels import list_kernel_names

EMBEDDING = jnp.asarray(draw_normal(VOCABULARY_SIZE, 12))
BAGS = {
    "sum": lambda table, ids, weights: jnp.take(table, ids, axis=0).sum(1),
    "mean": lambda table, ids, weights: table[ids].mean(1),
    "weighted": lambda table, ids, weights: (jnp.take(table, ids, 0) * weights[..., None]).sum(1),
    "einsum": lambda table, ids, weights: jnp.einsum("bld,bl->bd", table[ids], weights),
    "transposed": lambda table, ids, weights: jnp.einsum("lb,bld->db", weights.T, table[ids]),
    "matmul": lambda table, ids, weights: weights[:, None] @ table[ids],
    "masked": lambda table, ids, weights: jnp.where(ids[..., None] > 3, table[ids], 0).sum(1),
    "filled": lambda table, ids, weights: jnp.take(table, ids, 0, fill_value=2).sum(1),
}


@pytest.mark.parametrize("name", BAGS)
def test_bag_needs_no_table_and_keeps_the_semantics_of_invalid_ids(name, tmp_path):
    function, example = BAGS[name], (draw_ids(3, 7), draw_normal(3, 7))
    apply, state = lutjax.optimize(function, EMBEDDING, *example, rules=FORCED_LOOKUP)
    assert [(entry.applied, entry.bytes) for entry in apply.report] == [(True, 0)]
    lutjax.save(tmp_path / "bag", apply, state)
    ids, weights = draw_ids(4, 20), draw_normal(4, 20)
    ids[:3, 5] = -1, VOCABULARY_SIZE, -VOCABULARY_SIZE - 1
    for optimized, arrays in [(apply, state), lutjax.load(tmp_path / "bag", function)]:
        assert len(list_kernel_names(optimized, arrays, ids, weights)) == IS_CPU
        assert_close(optimized(arrays, ids, weights), function(EMBEDDING, ids, weights))
    assert apply(state, ids[:0], weights[:0]).size == 0


@pytest.mark.skipif(not IS_CPU, reason="only CPUs have kernels")
def test_mean_is_one_call_of_a_kernel_that_every_bag_size_reuses():
    function, examples = BAGS["mean"], [(draw_ids(3, size), None) for size in (7, 9)]
    apply, state = lutjax.optimize(function, EMBEDDING, *examples[0], rules=FORCED_LOOKUP)
    assert len({tuple(list_kernel_names(apply, state, *example)) for example in examples}) == 1
    assert "fusion(" not in jax.jit(apply).lower(state, *examples[1]).compile().as_text()


def test_bag_has_the_original_gradients():
    function, ids, weights = BAGS["weighted"], draw_ids(3, 7), draw_normal(3, 7)
    apply, _ = lutjax.optimize(function, EMBEDDING, ids, weights, rules=FORCED_LOOKUP)
    actual = jax.grad(lambda e, w: (apply(apply.prepare(e), ids, w) ** 2).sum(), (0, 1))
    expected = jax.grad(lambda e, w: (function(e, ids, w) ** 2).sum(), (0, 1))
    assert_close(actual(EMBEDDING, weights), expected(EMBEDDING, weights))


PARAMS = make_embedding_conv_params() | {
    "other": jnp.asarray(draw_normal(2, 8, 6)),
    "dense": jnp.asarray(draw_normal(6, 6)),
    "wide": jnp.asarray(draw_normal(12, 3)),
    "bias": jnp.asarray(draw_normal(6)),
}


def run_two_branches(params, ids):
    branches = [run_embedding_conv(params, ids)]
    branches.insert(0, conv1d(jnp.take(params["embedding"], ids, axis=0), params["other"]))
    return jnp.concatenate([nn.relu(y).mean(1) * 2 for y in branches], -1) @ params["wide"]


TAILS = {
    "two layers": lambda p, t: nn.gelu(run_embedding_conv(p, t).max(1) @ p["dense"]) @ p["dense"],
    "reordered means": run_two_branches,
    "each position": lambda p, t: nn.relu(run_embedding_conv(p, t)) @ p["dense"] + p["bias"],
    "1 x 1": lambda p, t: conv1d(nn.silu(run_embedding_conv(p, t)), p["dense"][None]),
    "bag": lambda p, t: jnp.tanh(p["embedding"][t].sum(1)) @ p["other"][0],
}


@pytest.mark.parametrize("name", TAILS)
def test_tail_is_part_of_the_kernel_at_small_batch(name):
    apply, state = lutjax.optimize(TAILS[name], PARAMS, draw_ids(2, 9), rules=FORCED_LOOKUP)
    names = set()
    for ids in (draw_ids(2, 9), draw_ids(1, 30)):
        assert count_products(apply, state, ids) == 0 or not IS_CPU
        assert_close(apply(state, ids), TAILS[name](PARAMS, ids))
        names.update(list_kernel_names(apply, state, ids))
    assert len(names) == IS_CPU
    assert_close(apply(state, ids := draw_ids(60_000, 4)), TAILS[name](PARAMS, ids))
    assert count_products(apply, state, ids)


def test_value_inside_a_tail_can_also_be_returned():
    def function(params, ids):
        hidden = run_embedding_conv(params, ids).max(1) @ params["dense"]
        return hidden, np.float32(2) * hidden @ params["dense"]

    apply, state = lutjax.optimize(function, PARAMS, draw_ids(2, 9), rules=FORCED_LOOKUP)
    assert_close(apply(state, draw_ids(3, 8)), function(PARAMS, draw_ids(3, 8)))


@pytest.mark.parametrize("is_exported", [False, True])
def test_long_bag_keeps_its_precision(is_exported):
    function, ids = BAGS["mean"], np.zeros((1, 1_000_001), np.int32)
    apply, state = lutjax.optimize(function, EMBEDDING, draw_ids(3, 7), None, rules=FORCED_LOOKUP)
    if is_exported:
        apply = jax.export.export(jax.jit(apply))(state, ids, None).call
    assert_close(apply(state, ids, None), EMBEDDING[:1], 1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float8_e5m2])
def test_cast_in_a_tail_rounds(dtype):
    def function(params, ids):
        logits = run_embedding_conv(params, ids).max(1) @ params["dense"]
        return logits.astype(dtype).astype(jnp.float32)

    apply, state = lutjax.optimize(function, PARAMS, draw_ids(2, 9), rules=FORCED_LOOKUP)
    result = apply(state, draw_ids(3, 8))
    assert not IS_CPU or (result == result.astype(dtype).astype(jnp.float32)).all()


def test_float32_tail_after_a_float64_layer_has_the_original_dtype():
    def function(params, ids):
        return run_embedding_conv(params, ids).max(1).astype(jnp.float32) @ PARAMS["dense"]

    with jax.enable_x64(True):
        params, ids = jax.tree.map(lambda x: x.astype(jnp.float64), PARAMS), draw_ids(2, 9)
        apply, state = lutjax.optimize(function, params, ids, rules=FORCED_LOOKUP)
        assert apply(state, ids).dtype == jnp.float32
        assert_close(apply(state, ids), function(params, ids))


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_ids_beyond_32_bits_read_the_original_rows(mode):
    def function(table, ids):
        return jnp.take(table, ids, axis=0, mode=mode).sum(1)

    with jax.enable_x64(True):
        ids = np.int64([[1], [2**32 + 1], [2**31 + 1], [1 - 2**32], [2**62]]).repeat(3, 1)
        apply, state = lutjax.optimize(function, EMBEDDING, ids % 9, rules=FORCED_LOOKUP)
        assert_close(apply(state, ids), jax.jit(function)(EMBEDDING, ids))


def test_layer_of_a_tail_is_not_reported_as_unchanged():
    apply, _ = lutjax.optimize(TAILS["bag"], PARAMS, draw_ids(2, 9), rules=FORCED_LOOKUP)
    assert [entry.applied for entry in apply.report] == [True]
