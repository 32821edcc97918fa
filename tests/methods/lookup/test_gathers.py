"""Supported and unsupported operations between the ids and the layer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lutjax
from tests.support.common import (
    FORCED_LOOKUP,
    VOCABULARY_SIZE,
    assert_close,
    assert_lookup_applied,
    conv1d,
    count_convolutions,
    count_products,
    draw_ids,
    draw_normal,
    draw_params,
    make_embedding_conv_params,
)

MAX_LENGTH = 12


class Model(nn.Module):
    encoder: object

    @nn.compact
    def __call__(self, tokens):
        return nn.Conv(5, 3)(self.encoder(self, tokens))

    def get_weight(self, name, *shape):
        return self.param(name, nn.initializers.normal(), shape)


def embed(tokens, features=8):
    return nn.Embed(VOCABULARY_SIZE, features)(tokens)


def make_mask(tokens):
    return (tokens % 3 > 0)[..., None]


def apply_swiglu(x):
    gate, value = jnp.split(nn.Dense(12)(nn.RMSNorm()(x)), 2, -1)
    return x + nn.Dense(8)(nn.silu(gate) * value)


def apply_per_head_layers(x):
    heads = x.reshape(*x.shape[:-1], 2, 4)
    return nn.Dense(3)(nn.softmax(heads)).swapaxes(-1, -2).reshape(*x.shape[:-1], 6)


def make_codes(tokens):
    return jnp.stack([tokens, (tokens + 5) % VOCABULARY_SIZE, tokens // 2], -1)


def gather_codebooks(model, tokens):
    return model.get_weight("codebooks", 3, VOCABULARY_SIZE, 4)[jnp.arange(3), make_codes(tokens)]


FOLDABLE_ENCODERS = {
    "scaled": lambda m, t: embed(t) * 8**0.5 / m.get_weight("scale", 8) - 1,
    "dense, gelu, layer norm": lambda m, t: nn.LayerNorm()(nn.gelu(nn.Dense(6)(embed(t)))),
    "swiglu": lambda m, t: apply_swiglu(embed(t)),
    "batch norm, dropout": lambda m, t: nn.Dropout(0.5, deterministic=True)(
        nn.BatchNorm(use_running_average=True)(embed(t))
    ),
    "pointwise convolution": lambda m, t: nn.elu(nn.Conv(6, 1, feature_group_count=2)(embed(t))),
    "heads": lambda m, t: apply_per_head_layers(nn.Dense(8)(embed(t))),
    "features rearranged": lambda m, t: jnp.pad(
        jnp.roll(embed(t), 3, -1)[..., :0:-2], [(0, 0)] * t.ndim + [(1, 2)]
    ),
    "sort, cumsum": lambda m, t: jnp.sort(embed(t)).cumsum(-1),
    "quantised": lambda m, t: m.get_weight("scale", 8) * jnp.round(3 * embed(t)).astype(jnp.int8),
    "one-hot product": lambda m, t: (
        nn.one_hot(t, VOCABULARY_SIZE) @ m.get_weight("rows", VOCABULARY_SIZE, 8)
    ),
    "one-hot of floats": lambda m, t: nn.one_hot((t * 0.7).astype(int), VOCABULARY_SIZE),
    "smoothed one-hot": lambda m, t: nn.one_hot(t, VOCABULARY_SIZE) * 0.9 + 0.01,
    "mask, then norm": lambda m, t: nn.LayerNorm()(embed(t) * make_mask(t)),
    "where, then dense": lambda m, t: nn.relu(nn.Dense(4)(jnp.where(make_mask(t), embed(t), 0))),
    "weights, then dense": lambda m, t: nn.Dense(4)(embed(t) / (1.0 + t % 3)[..., None]),
    "mask token": lambda m, t: jnp.where(make_mask(t), embed(t), m.get_weight("mask", 8)),
    "positions sliced": lambda m, t: (
        embed(t) + m.get_weight("positions", MAX_LENGTH, 8)[: t.shape[-1]]
    ),
    "positions embedded": lambda m, t: nn.Dense(4)(
        2 * embed(t) - nn.Embed(MAX_LENGTH, 8)(jnp.arange(t.shape[-1]))
    ),
    "summed": lambda m, t: sum(nn.Dense(8)(embed(make_codes(t)[..., n], 2)) for n in range(3)),
    "stacked and summed": lambda m, t: jnp.stack([embed(t), embed(t // 2)]).sum(0),
    "concatenated, relu": lambda m, t: nn.relu(jnp.concatenate([embed(t), embed(t // 2, 3)], -1)),
    "same ids concatenated, norm": lambda m, t: nn.LayerNorm()(
        jnp.concatenate([embed(t), embed(t)], -1)
    ),
    "codebooks averaged": lambda m, t: gather_codebooks(m, t).mean(-2),
    "codebooks flattened": lambda m, t: jnp.tanh(gather_codebooks(m, t).reshape(*t.shape, 12)),
    "codebooks projected": lambda m, t: jnp.einsum(
        "...qd,qde->...qe", embed(make_codes(t)), m.get_weight("projections", 3, 8, 4)
    ).sum(-2),
    "repeated": lambda m, t: embed(t).repeat(2, -2),
    "reordered": lambda m, t: jnp.take_along_axis(embed(t), t.argsort(-1)[..., None], -2),
    "remat": lambda m, t: jax.checkpoint(lambda w: nn.relu(w[t]))(
        m.get_weight("rows", VOCABULARY_SIZE, 8)
    ),
}


def draw_inputs():
    out_of_range_ids = draw_ids(3, MAX_LENGTH)
    out_of_range_ids[[0, 1, 2], [2, 3, 7]] = -1, VOCABULARY_SIZE + 1, VOCABULARY_SIZE + 2
    return draw_ids(2, 9), out_of_range_ids, draw_ids(1)


@pytest.mark.parametrize("encoder", FOLDABLE_ENCODERS.values(), ids=FOLDABLE_ENCODERS)
def test_encoder_is_folded_into_convolution(encoder):
    model = Model(encoder)
    [entry] = assert_lookup_applied(model.apply, draw_params(model, draw_ids(2, 9)), *draw_inputs())
    assert entry.layer == "params/Conv_0/kernel"


def test_out_of_range_id_stays_nan_through_exp():
    """XLA on CPU returns uninitialized memory for this row, so the original is not a reference."""
    model = Model(lambda m, t: apply_per_head_layers(embed(t)))
    tokens = np.array([[1, 2, 3, VOCABULARY_SIZE]])
    params = draw_params(model, tokens)
    apply, _ = lutjax.optimize(model, params, tokens % 4, rules=FORCED_LOOKUP)
    prepare = jax.jit(apply.prepare, compiler_options={"xla_backend_optimization_level": 3})
    for _ in range(20):
        assert np.isnan(apply(prepare(params), tokens)[0, :, 0]).tolist() == [0, 0, 1, 1]


def test_two_embeddings_of_same_ids_share_one_table():
    model = Model(lambda m, t: jnp.concatenate([embed(t), embed(t), embed(t // 2)], -1))
    [entry] = assert_lookup_applied(model.apply, draw_params(model, draw_ids(2, 9)), draw_ids(2, 9))
    assert (entry.details["vocabulary"], entry.details["reads"]) == (2 * VOCABULARY_SIZE, 2 * 3)


def compute_sinusoids(tokens):
    return jnp.sin(jnp.arange(tokens.shape[-1])[:, None] / jnp.arange(1, 9))


@pytest.mark.parametrize(
    "encoder",
    [
        lambda m, t: embed(t) + compute_sinusoids(t),
        lambda m, t: jnp.concatenate([jnp.cos(t[..., None] * jnp.ones(2)), embed(t)], -1),
    ],
    ids=["sinusoids", "float features"],
)
def test_terms_without_ids_remain_products(encoder):
    model = Model(encoder)
    params = draw_params(model, draw_ids(2, 9))
    [entry] = assert_lookup_applied(
        model.apply, params, draw_ids(2, 9), draw_ids(3, 30), remaining_products=1
    )
    assert entry.details["reads"] == 3


def draw_dropout_mask(x):
    return jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)


UNSUPPORTED_TRANSFORMS = {
    "group norm": (lambda m, x: nn.GroupNorm(2)(x), "GroupNorm_0"),
    "instance norm": (lambda m, x: nn.InstanceNorm()(x), "mixes positions"),
    "norm over positions": (lambda m, x: nn.LayerNorm(reduction_axes=1)(x), "mixes positions"),
    "centred over the batch": (lambda m, x: x - x.mean(0), "`reduce_sum`"),
    "softmax over positions": (lambda m, x: nn.softmax(x, 1), "`reduce_max`"),
    "cumsum over positions": (lambda m, x: x.cumsum(1), "`cumsum`"),
    "dropout": (lambda m, x: jnp.where(draw_dropout_mask(x), x, 0), "`select_n`"),
    "rotated": (lambda m, x: x * compute_sinusoids(x[..., 0]), "from one position to the next"),
    "positions, then tanh": (
        lambda m, x: jnp.tanh(x + m.get_weight("p", 9, 8)),
        "more than one id",
    ),
    "neighbours multiplied": (lambda m, x: x * jnp.roll(x, 1, 1), "more than one id"),
    "weighted, then tanh": (lambda m, x: jnp.tanh(x * jnp.arange(9.0)[:, None]), "`tanh`"),
    "padded with ones": (
        lambda m, x: jnp.pad(x, [(0, 0), (1, 1), (0, 0)], constant_values=1),
        "`pad`",
    ),
    "features as positions": (lambda m, x: x.mT, "slides along the features"),
    "reshape across positions": (lambda m, x: x.reshape(2, 6, 12), "`reshape`"),
    "fourier": (lambda m, x: jnp.fft.fft(x).real, "`fft`"),
    "in a loop": (lambda m, x: lax.map(lambda row: row.cumsum(0), x), "`cumsum`"),
}


@pytest.mark.parametrize(
    ("transform", "reason"), UNSUPPORTED_TRANSFORMS.values(), ids=UNSUPPORTED_TRANSFORMS
)
def test_table_ends_at_unsupported_operation_and_report_names_it(transform, reason):
    model = Model(lambda m, t: transform(m, nn.Dense(8)(embed(t))))
    params = draw_params(model, draw_ids(2, 9))
    apply, state = lutjax.optimize(model, params, draw_ids(2, 9), rules=FORCED_LOOKUP)
    dense_entry, conv_entry = apply.report
    assert dense_entry.applied and dense_entry.layer == "params/Dense_0/kernel"
    assert not conv_entry.applied and reason in conv_entry.reason
    assert count_products(apply, state, draw_ids(2, 9)) == 1
    assert_close(apply(state, draw_ids(2, 9, seed=1)), model.apply(params, draw_ids(2, 9, seed=1)))


def test_table_supports_lengths_one_and_zero():
    def fn(params, tokens):
        return jnp.tanh(params[0][tokens[:, 1:]] @ params[1]).max(1, initial=0) * params[1][0]

    params = [jnp.asarray(draw_normal(VOCABULARY_SIZE, 4)), jnp.asarray(draw_normal(4, 5))]
    apply, state = lutjax.optimize(fn, params, draw_ids(2, 9), rules=FORCED_LOOKUP)
    assert count_products(apply, state, draw_ids(3, 2)) == 0
    for tokens in (draw_ids(3, 2), draw_ids(3, 1)):
        assert_close(apply(state, tokens), fn(params, tokens))


def test_float32_kernel_does_not_round_float64_embeddings():
    with jax.enable_x64():
        params = [
            jnp.asarray(draw_normal(VOCABULARY_SIZE, 4), float) / 3,
            jnp.asarray(draw_normal(4, 5)),
        ]
        assert_lookup_applied(lambda p, t: p[0][t] @ p[1], params, draw_ids(2, 9), tolerance=1e-13)


def test_embedding_without_layer_is_not_matched():
    apply, _ = lutjax.optimize(
        lambda w, t: nn.relu(2 * w[t]).max(1), draw_normal(9, 4), draw_ids(2, 9)
    )
    assert len(apply.report) == 0


def test_input_dependent_kernel_is_rejected():
    def fn(params, tokens):
        return lax.conv(params[0][tokens].mT, params[1] * tokens.sum(), (1,), "SAME")

    apply, _ = lutjax.optimize(
        fn, [draw_normal(VOCABULARY_SIZE, 4), draw_normal(5, 4, 3)], draw_ids(2, 9)
    )
    assert "depends on the inputs" in apply.report[0].reason


def test_elementwise_table_preserves_infinities():
    def fn(weights, tokens):
        return jnp.log(nn.relu(weights[tokens])) * jnp.array([1, -1, 1, -1])

    assert_lookup_applied(fn, draw_normal(VOCABULARY_SIZE, 4), draw_ids(2, 9))


@pytest.mark.parametrize("class_count", [4, 300])
@pytest.mark.parametrize("dtype", ["int32", "int8", "uint8", "uint32"])
def test_one_hot_of_out_of_range_ids(class_count, dtype):
    model = Model(lambda m, t: nn.one_hot(t, class_count))
    tokens = np.array([[0, 3, 4, 5, -1, 2, 127, 261, -128, 1]]).astype(dtype)
    assert_lookup_applied(model.apply, draw_params(model, tokens), tokens)


def test_large_one_hot_is_not_materialized():
    def fn(weights, tokens):
        return nn.one_hot(tokens, len(weights)) @ weights

    weights = jnp.asarray(draw_normal(300_000, 2))
    apply, _ = lutjax.optimize(fn, weights, draw_ids(2, 3), rules=FORCED_LOOKUP)
    assert count_products(apply.prepare, weights) == 0


def test_report_suggests_remedy_for_float_one_hot_input():
    model = Model(lambda m, x: x)
    x = nn.one_hot(draw_ids(2, 9), VOCABULARY_SIZE)
    params = draw_params(model, x)
    apply, state = lutjax.optimize(model, params, x, rules=[lutjax.Lookup()])
    [entry] = apply.report
    assert not entry.applied and "move jax.nn.one_hot inside the function" in entry.reason
    assert count_convolutions(apply, state, x) == 1
    assert len(lutjax.optimize(model, params, x / 2, rules=[lutjax.Lookup()])[0].report) == 0


@pytest.mark.parametrize("name", ["swiglu", "mask, then norm", "positions sliced", "remat"])
def test_gradients_match_original(name):
    model, tokens = Model(FOLDABLE_ENCODERS[name]), draw_ids(2, 9)
    params = draw_params(model, tokens)
    apply, _ = lutjax.optimize(model, params, tokens, rules=FORCED_LOOKUP)
    actual = jax.jit(jax.grad(lambda p: (apply(apply.prepare(p), tokens) ** 2).sum()))(params)
    assert_close(actual, jax.jit(jax.grad(lambda p: (model.apply(p, tokens) ** 2).sum()))(params))


@pytest.mark.parametrize("name", ["swiglu", "positions embedded", "codebooks averaged"])
def test_export_with_symbolic_shape(name):
    model, tokens = Model(FOLDABLE_ENCODERS[name]), draw_ids(3, 7)
    params = draw_params(model, tokens)
    apply, state = lutjax.optimize(model, params, draw_ids(2, 9), rules=FORCED_LOOKUP)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), jnp.int32)
    exported = jax.export.export(jax.jit(apply), platforms=["cpu", "cuda", "tpu"])(state, spec)
    assert "stablehlo.convolution" not in exported.mlir_module()
    assert_close(exported.call(state, tokens), model.apply(params, tokens))


def test_export_with_sliced_symbolic_length():
    def fn(params, tokens):
        x = params["embedding"][tokens[:, 1:]]
        return conv1d(x, params["kernel"]), x @ params["kernel"][0]

    params, tokens = make_embedding_conv_params(), draw_ids(3, 12)
    apply, state = lutjax.optimize(fn, params, draw_ids(2, 9), rules=FORCED_LOOKUP)
    sizes = jax.export.symbolic_shape("batch, length", constraints=["length >= 8"])
    exported = jax.export.export(jax.jit(apply))(state, jax.ShapeDtypeStruct(sizes, jnp.int32))
    assert_close(exported.call(state, tokens), fn(params, tokens))
