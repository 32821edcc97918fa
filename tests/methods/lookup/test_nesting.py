"""Lookup inside loops, branches and `remat`, and on the models of other libraries."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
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
    make_embedding_conv_params,
    run_embedding_conv,
)


def decode(params, tokens):
    """Decodes greedily over a window of three tokens. The carried key is only updated."""

    def step(carry):
        buffer, position, key = carry
        window = lax.dynamic_slice_in_dim(buffer, position - 3, 3, 1)
        next_tokens = run_embedding_conv(params, window)[:, 0].argmax(-1)
        buffer = buffer.at[:, position].set(next_tokens)
        return buffer, position + 1, jax.random.fold_in(key, position)

    initial_carry = tokens, 3, jax.random.key(0)
    return lax.while_loop(lambda carry: carry[1] < tokens.shape[1], step, initial_carry)[0]


def embed_outside(params, tokens, run_nested):
    x = jnp.tanh(params["embedding"][tokens])
    return run_nested(lambda x: conv1d(x, params["kernel"]), x)


def scan_tokens(params, tokens):
    def step(total, token):
        total = jnp.tanh(total / 2 + params["embedding"][token] @ params["kernel"][0])
        return total, total

    return lax.scan(step, jnp.zeros(6), tokens[0], reverse=True, unroll=2)


NESTED_FUNCTIONS = {
    "remat": lambda p, t: jax.checkpoint(run_embedding_conv)(p, t),
    "pooled in remat": lambda p, t: jax.checkpoint(
        lambda: nn.relu(run_embedding_conv(p, t)).max(1)
    )(),
    "map": lambda p, t: lax.map(lambda row: run_embedding_conv(p, row[None]), t),
    "cond": lambda p, t: lax.cond(
        t[0, 0] > 9, run_embedding_conv, lambda p, t: -run_embedding_conv(p, t // 2), p, t
    ),
    "while": decode,
    "scalar ids": scan_tokens,
    "embedded outside remat": lambda p, t: embed_outside(p, t, lambda f, x: jax.checkpoint(f)(x)),
    "embedded outside cond": lambda p, t: embed_outside(
        p, t, lambda f, x: lax.cond(t.sum() > 0, f, lambda x: 2 * f(x), x)
    ),
    "embedded outside two loops": lambda p, t: embed_outside(
        p, jnp.stack([t, t // 2]), lambda f, x: lax.map(lambda y: lax.map(f, y[:, None]), x)
    ),
    "embedded in remat, then a loop": lambda p, t: lax.map(
        lambda x: x @ p["kernel"][0], jax.checkpoint(lambda t: p["embedding"][t])(t)
    ),
    "cond in remat in a loop": lambda p, t: lax.fori_loop(
        0,
        3,
        jax.checkpoint(
            lambda n, y: lax.cond(n > 0, lambda: y + run_embedding_conv(p, t // (n + 1)), lambda: y)
        ),
        jnp.ones((len(t), t.shape[1] - 2, 6)),
    ),
}


@pytest.mark.parametrize("fn", NESTED_FUNCTIONS.values(), ids=NESTED_FUNCTIONS)
def test_nested_layer_is_rewritten(fn):
    [entry] = assert_lookup_applied(
        fn, make_embedding_conv_params(), draw_ids(2, 9), draw_ids(3, 6)
    )
    assert entry.layer == "kernel"


@pytest.mark.parametrize("name", ["remat", "scalar ids", "embedded outside two loops"])
def test_gradients_through_nested_layers(name):
    def compute_loss(y):
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(y))

    fn, params, tokens = NESTED_FUNCTIONS[name], make_embedding_conv_params(), draw_ids(2, 9)
    apply, _ = lutjax.optimize(fn, params, tokens, rules=FORCED_LOOKUP)
    actual = jax.jit(jax.grad(lambda p: compute_loss(apply(apply.prepare(p), tokens))))(params)
    assert_close(actual, jax.jit(jax.grad(lambda p: compute_loss(fn(p, tokens))))(params))


def test_unused_loop_inputs_are_eliminated():
    def fn(params, tokens):
        x = params["embedding"][tokens] @ params["kernel"][0]
        return lax.map(lambda row: row @ params["kernel"][1].T, x)

    apply, state = lutjax.optimize(
        fn, make_embedding_conv_params(), draw_ids(2, 9), rules=FORCED_LOOKUP
    )
    assert " dot(" not in jax.jit(apply).lower(state, draw_ids(5, 9)).compile().as_text()


def test_effects_in_loop_are_preserved(capsys):
    def fn(params, tokens):
        def step(row):
            jax.debug.print("{}", row[0], ordered=True)
            return run_embedding_conv(params, row[None])

        return lax.map(step, tokens)

    apply, state = lutjax.optimize(
        fn, make_embedding_conv_params(), draw_ids(2, 9), rules=FORCED_LOOKUP
    )
    jax.effects_barrier()
    capsys.readouterr()
    apply(state, draw_ids(3, 9))
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == list(map(str, draw_ids(3, 9)[:, 0]))


def test_loop_without_results_is_not_rewritten():
    def fn(params, tokens):
        lax.map(
            lambda row: jax.debug.callback(
                callback_values.append, run_embedding_conv(params, row[None])
            ),
            tokens,
        )

    callback_values = []
    apply, state = lutjax.optimize(fn, make_embedding_conv_params(), draw_ids(2, 9))
    jax.block_until_ready(apply(state, draw_ids(3, 9)))
    jax.effects_barrier()
    assert len(callback_values) == 3 and "without results" in apply.report[0].reason


def test_export_of_loop_with_symbolic_length():
    fn, params, tokens = NESTED_FUNCTIONS["map"], make_embedding_conv_params(), draw_ids(3, 7)
    apply, state = lutjax.optimize(fn, params, draw_ids(2, 9), rules=FORCED_LOOKUP)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), jnp.int32)
    exported = jax.export.export(jax.jit(apply), platforms=["cpu", "cuda", "tpu"])(state, spec)
    assert_close(exported.call(state, tokens), fn(params, tokens))


def test_lookup_and_split_strides_in_one_loop():
    def fn(params, tokens):
        def step(row):
            return lax.conv_transpose(
                run_embedding_conv(params, row[None]), params["up"], (2,), "SAME"
            )

        return lax.map(step, tokens)

    params = make_embedding_conv_params() | {"up": jnp.asarray(draw_normal(4, 6, 5))}
    rules = [*FORCED_LOOKUP, lutjax.SplitStrides(force=True)]
    apply, state = lutjax.optimize(fn, params, draw_ids(2, 9), rules=rules)
    assert [(entry.layer, entry.applied) for entry in apply.report] == [
        ("kernel", True),
        ("up", True),
    ]
    text = jax.jit(apply).lower(state, draw_ids(3, 7)).as_text()
    assert "lhs_dilate = [2]" not in text and count_convolutions(apply, state, draw_ids(3, 7)) <= 1
    assert_close(apply(state, draw_ids(3, 7)), fn(params, draw_ids(3, 7)))


def test_scanned_weights_are_not_rewritten():
    def fn(params, tokens):
        return lax.map(
            lambda kernel: run_embedding_conv(params | {"kernel": kernel}, tokens), params["kernel"]
        )

    params = make_embedding_conv_params() | {"kernel": jnp.asarray(draw_normal(2, 3, 8, 6))}
    [entry] = lutjax.optimize(fn, params, draw_ids(2, 9), rules=[lutjax.Lookup()])[0].report
    assert not entry.applied and "only weights can be precomputed" in entry.reason


def test_layer_inside_custom_jvp_is_not_rewritten():
    wrapped = jax.custom_jvp(run_embedding_conv)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(run_embedding_conv, primals, tangents))
    params = make_embedding_conv_params()
    apply, _ = lutjax.optimize(wrapped, params, draw_ids(2, 9), rules=[lutjax.Lookup()])
    [entry] = apply.report
    assert not entry.applied and "not entered" in entry.reason


@pytest.mark.parametrize(
    ("cell", "remaining_products"), [(nn.LSTMCell, 4), (nn.OptimizedLSTMCell, 1), (nn.GRUCell, 3)]
)
def test_linen_recurrent_layers(cell, remaining_products):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x, lengths = nn.Embed(VOCABULARY_SIZE, 8)(tokens), 1 + tokens[:, 0] % tokens.shape[1]
            return nn.Bidirectional(nn.RNN(cell(5)), nn.RNN(cell(5)))(x, seq_lengths=lengths)

    params = Model().init(jax.random.key(0), draw_ids(2, 9))
    assert_lookup_applied(
        Model().apply,
        params,
        draw_ids(2, 9),
        draw_ids(1, 20),
        remaining_products=2 * remaining_products,
    )


class EquinoxModel(eqx.Module):
    layers: list

    def __init__(self):
        keys = iter(jax.random.split(jax.random.key(0), 4))
        self.layers = [
            eqx.nn.Embedding(VOCABULARY_SIZE, 8, key=next(keys)),
            eqx.nn.Linear(8, 6, key=next(keys)),
            eqx.nn.LayerNorm(6),
            eqx.nn.Conv1d(6, 5, 3, padding=1, key=next(keys)),
            eqx.nn.LSTMCell(6, 4, key=next(keys)),
        ]

    def __call__(self, tokens):
        embedding, linear, norm, conv, cell = self.layers
        x = jax.vmap(lambda token: norm(linear(embedding(token))))(tokens)
        final_state, _ = lax.scan(lambda state, x: (cell(x, state), None), (jnp.zeros(4),) * 2, x)
        return jax.nn.relu(conv(x.T)).max(-1), final_state


def test_equinox_model():
    def fn(model, tokens):
        return jax.vmap(model)(tokens) if tokens.ndim > 1 else model(tokens)

    model = EquinoxModel()
    apply, state = lutjax.optimize(fn, model, draw_ids(2, 9), rules=FORCED_LOOKUP)
    assert [entry.layer for entry in apply.report] == ["layers/4/weight_ih", "layers/3/weight"]
    for tokens in (draw_ids(3, 12) - 1, draw_ids(7)):
        assert count_convolutions(apply, state, tokens) == 0
        assert_close(apply(state, tokens), fn(model, jnp.asarray(tokens)))


@pytest.mark.parametrize("style", ["ARRAY_INDEX", "ONE_HOT"])
@pytest.mark.parametrize("core", [hk.LSTM, hk.GRU])
def test_haiku_model(style, core):
    @hk.without_apply_rng
    @hk.transform
    def model(tokens):
        x, cell = hk.Embed(VOCABULARY_SIZE, 8, lookup_style=style)(tokens), core(5)
        rnn_outputs, _ = hk.dynamic_unroll(cell, x, cell.initial_state(len(x)), time_major=False)
        return hk.Conv1D(4, 3)(hk.LayerNorm(-1, True, True)(x)), rnn_outputs

    params = model.init(jax.random.key(0), draw_ids(2, 9))
    apply, state = lutjax.optimize(model.apply, params, draw_ids(2, 9), rules=FORCED_LOOKUP)
    assert [entry.applied for entry in apply.report] == [True, True]
    tokens = np.append(draw_ids(2, 6), [[-1], [VOCABULARY_SIZE]], 1)
    assert count_products(apply, state, tokens) < count_products(model.apply, params, tokens)
    assert_close(apply(state, tokens), model.apply(params, tokens))
