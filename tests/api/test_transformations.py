"""The optimized function composes with JAX transformations."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import lutjax
from tests.support.common import (
    FORCED_LOOKUP,
    VOCABULARY_SIZE,
    assert_close,
    count_convolutions,
    draw_ids,
    draw_normal,
    draw_params,
)


class Model(nn.Module):
    """Has one layer for each kind of rewrite: pooled, pooled with a mask, and unpooled."""

    @nn.compact
    def __call__(self, tokens, weight):
        embedding = self.param("embedding", nn.initializers.normal(), (VOCABULARY_SIZE, 8))
        x = embedding[tokens]
        pooled = nn.relu(nn.Conv(5, 3)(x)).max(-2)
        masked = (nn.relu(nn.Conv(4, 2)(x)) * weight[..., None]).sum(-2)
        unpooled = nn.Conv(3, 4, padding="CAUSAL")(x * weight[..., None])[..., -1, :]
        return jnp.concatenate([pooled, masked, unpooled], -1)


def draw_inputs(*shape):
    return jnp.asarray(draw_ids(*shape)), jnp.asarray(draw_normal(*shape))


@pytest.fixture(scope="module")
def params():
    return draw_params(Model(), *draw_inputs(2, 9))


@pytest.fixture(scope="module")
def optimized(params):
    apply, state = lutjax.optimize(Model(), params, *draw_inputs(2, 9), rules=FORCED_LOOKUP)
    assert [entry.applied for entry in apply.report] == [True] * 3
    return apply, state


def assert_matches_model(function, state, params, arguments):
    assert count_convolutions(function, state, *arguments) == 0
    expected = Model().apply(params, *map(np.asarray, arguments))
    assert_close(jax.jit(function)(state, *arguments), expected)


@pytest.mark.parametrize("shape", [(9,), (1, 1), (1, 40), (2, 3, 5), (200, 64)])
def test_shapes_other_than_example(optimized, params, shape):
    assert_matches_model(*optimized, params, draw_inputs(*shape))


def test_vmap_and_scan(optimized, params):
    apply, state = optimized
    assert_matches_model(jax.vmap(apply, (None, 0, 0)), state, params, draw_inputs(5, 30))
    assert_matches_model(
        lambda s, *xs: lax.map(lambda x: apply(s, *x), xs), state, params, draw_inputs(3, 2, 9)
    )


def test_without_jit(optimized, params):
    apply, state = optimized
    with jax.disable_jit():
        assert_close(apply(state, *draw_inputs(1, 4)), Model().apply(params, *draw_inputs(1, 4)))


def test_prepare_under_jit_and_vmap(optimized):
    apply, _ = optimized
    ensemble = [draw_params(Model(), *draw_inputs(2, 9), seed=seed) for seed in (1, 2)]
    assert_matches_model(apply, jax.jit(apply.prepare)(ensemble[0]), ensemble[0], draw_inputs(2, 9))
    states = jax.vmap(apply.prepare)(jax.tree.map(lambda *w: jnp.stack(w), *ensemble))
    actual = jax.vmap(apply, (0, None, None))(states, *draw_inputs(2, 9))
    assert_close(
        list(actual),
        [Model().apply(member_params, *draw_inputs(2, 9)) for member_params in ensemble],
    )


@pytest.mark.parametrize("has_ties", [False, True])
def test_gradients_match_original(optimized, params, has_ties):
    apply, state = optimized
    tokens, weight = draw_inputs(3, 12)
    tokens = tokens * 0 if has_ties else tokens  # every maximum is a tie

    def compute_original_loss(params, weight):
        return (Model().apply(params, tokens, weight) ** 2).sum()

    def compute_rewritten_loss(params, weight):
        return (apply(apply.prepare(params), tokens, weight) ** 2).sum()

    expected = jax.jit(jax.grad(compute_original_loss, (0, 1)))(params, weight)
    assert_close(jax.jit(jax.grad(compute_rewritten_loss, (0, 1)))(params, weight), expected)
    assert_close(jax.grad(lambda w: (apply(state, tokens, w) ** 2).sum())(weight), expected[1])
    actual = jax.jit(jax.hessian(compute_rewritten_loss, 1))(params, weight)
    assert_close(actual, jax.jit(jax.hessian(compute_original_loss, 1))(params, weight))


def test_differentiating_state_is_rejected(optimized):
    apply, state = optimized
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda state: apply(state, *draw_inputs(2, 9)).sum())(state)


@pytest.mark.mesh
def test_shard_map(optimized, params):
    apply, state = optimized
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": (P(), P("batch"), P("batch")), "out_specs": P("batch")}
    assert_matches_model(
        jax.shard_map(apply, mesh=mesh, **specs), state, params, draw_inputs(8, 30)
    )


@pytest.mark.parametrize("shape", ["3, 20", "batch, 20", "batch, length"])
def test_export_for_every_platform(optimized, params, shape):
    apply, state = optimized
    sizes = jax.export.symbolic_shape(shape)
    specs = jax.ShapeDtypeStruct(sizes, jnp.int32), jax.ShapeDtypeStruct(sizes, jnp.float32)
    exported = jax.export.export(jax.jit(apply), platforms=["cpu", "cuda", "tpu"])(state, *specs)
    assert "stablehlo.convolution" not in exported.mlir_module()
    assert_close(
        exported.call(state, *draw_inputs(3, 20)), Model().apply(params, *draw_inputs(3, 20))
    )
