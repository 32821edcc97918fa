"""Linen, NNX and plain functions, with typical argument types."""

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lutjax
from tests.support.common import (
    FORCED_LOOKUP,
    TextCNN,
    assert_close,
    draw_ids,
    draw_params,
    make_embedding_conv_params,
    run_embedding_conv,
    run_rewritten,
)


@pytest.fixture(scope="module")
def optimized_linen():
    params = draw_params(TextCNN(), draw_ids(2, 9))
    options = {"rules": FORCED_LOOKUP, "kwargs": {"train": False}}
    return params, *lutjax.optimize(TextCNN(), params, draw_ids(2, 9), **options)


def test_optimize_rejects_linen_training_mode():
    class BatchNormModel(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(use_running_average=False)(x)

    params = draw_params(TextCNN(), draw_ids(2, 9))
    with pytest.raises(ValueError, match=r"training mode.*'train': False"):
        lutjax.optimize(TextCNN(), params, draw_ids(2, 9), kwargs={"train": True})
    with pytest.raises(ValueError, match="flags by name"):
        lutjax.optimize(TextCNN(), params, draw_ids(2, 9), False)
    with pytest.raises(ValueError, match="training mode"):
        lutjax.optimize(
            BatchNormModel(), draw_params(BatchNormModel(), jnp.ones((2, 3))), jnp.ones((2, 3))
        )


def test_lists_numpy_arrays_and_integer_dtypes_give_equal_results(optimized_linen):
    params, apply, state = optimized_linen
    tokens = draw_ids(2, 9)
    expected = apply(state, jnp.asarray(tokens))
    for variant in (tokens.tolist(), list(tokens), tokens.astype("int64"), tokens.astype("uint8")):
        assert_close(apply(state, variant), expected, tolerance=0)
        assert_close(jax.jit(apply)(state, variant), expected, tolerance=0)
    list_apply, state = lutjax.optimize(
        TextCNN(), jax.tree.map(np.asarray, params), tokens.tolist(), rules=FORCED_LOOKUP
    )
    assert_close(list_apply(state, tokens), expected, tolerance=0)
    with pytest.raises(ValueError, match="Pad sequences to one length"):
        apply(state, [[1, 2, 3, 4, 5], [1, 2]])


def test_numpy_weights_are_copied():
    params = jax.tree.map(np.array, make_embedding_conv_params())
    apply, state = lutjax.optimize(run_embedding_conv, params, draw_ids(2, 9), rules=[])
    params["embedding"][:] = 0
    assert_close(
        apply(state, draw_ids(2, 9)),
        run_embedding_conv(make_embedding_conv_params(), draw_ids(2, 9)),
    )


def test_packing_preserves_small_weights_of_any_dtype():
    extras = [jnp.ones(3, dtype) * 3 for dtype in ("bfloat16", "bfloat16", "float32", "int8")]
    params = make_embedding_conv_params(), [*extras, 2.0, jnp.zeros((0, 2)), jnp.float32(4)]
    (_, actual), _ = run_rewritten(
        lambda p, t: (run_embedding_conv(p[0], t), p[1]), params, draw_ids(2, 9)
    )
    assert_close(actual, params[1], tolerance=0)
    assert list(map(jax.typeof, actual)) == list(map(jax.typeof, params[1]))


def test_array_and_static_keyword_arguments():
    def fn(params, batch, *, mask=None, mode):
        y = run_embedding_conv(params, batch["ids"])
        return getattr(y if mask is None else y * mask, mode)(1)

    params = make_embedding_conv_params()
    batch = {"ids": draw_ids(2, 9)}
    mask = np.ones((2, 7, 1), np.float32)
    kwargs = {"mask": mask, "mode": "sum"}
    apply, state = lutjax.optimize(fn, params, batch, rules=FORCED_LOOKUP, kwargs=kwargs)
    expected = fn(params, batch, mode="sum")
    assert_close(jax.jit(apply)(state, batch, mask=2 * mask), 2 * expected)
    assert_close(apply(state, {"ids": batch["ids"].tolist()}, mode="sum"), expected)
    with pytest.raises(ValueError, match="mode='sum' was bound by optimize"):
        apply(state, batch, mode="max")


def test_params_with_static_leaves():
    def fn(params, tokens):
        weights, activation, repeat_count, scale = params
        return activation(run_embedding_conv(weights, tokens)).repeat(repeat_count, 1) * scale

    params = make_embedding_conv_params(), jnp.tanh, 2, 0.5
    apply, _ = lutjax.optimize(fn, params, draw_ids(2, 9), rules=FORCED_LOOKUP)
    rescaled_params = *params[:3], 0.25
    assert_close(
        apply(apply.prepare(rescaled_params), draw_ids(2, 9)), fn(rescaled_params, draw_ids(2, 9))
    )
    with pytest.raises(ValueError, match="other settings"):
        apply.prepare((params[0], jnp.sin, 2, 0.5))


def test_prepare_rejects_static_value_that_affects_only_other_shapes():
    params = make_embedding_conv_params() | {"max_length": 512}
    apply, _ = lutjax.optimize(
        lambda p, t: run_embedding_conv(p, t[:, : p["max_length"]]), params, draw_ids(2, 9)
    )
    with pytest.raises(ValueError, match="other settings"):
        apply.prepare(params | {"max_length": 16})


def test_prepare_accepts_frozen_dict(optimized_linen):
    params, apply, state = optimized_linen
    assert_close(apply.prepare(flax.core.freeze(params)), state, tolerance=0)


def test_apply_rejects_params_as_state(optimized_linen):
    params, apply, _ = optimized_linen
    for call in (apply, jax.jit(apply)):
        with pytest.raises(ValueError, match=r"state that optimize returned.*apply\.prepare"):
            call(params, draw_ids(2, 9))


def test_apply_rejects_state_of_another_function():
    params = make_embedding_conv_params()
    apply, _ = lutjax.optimize(run_embedding_conv, params, draw_ids(2, 9), rules=FORCED_LOOKUP)
    _, other_state = lutjax.optimize(
        lambda p, t: run_embedding_conv({**p, "kernel": -p["kernel"]}, t),
        params,
        draw_ids(2, 9),
        rules=FORCED_LOOKUP,
    )
    with pytest.raises(ValueError, match="another optimized function"):
        apply(other_state, draw_ids(2, 9))


def test_prepare_error_names_mismatched_weight(optimized_linen):
    params, apply, _ = optimized_linen
    with pytest.raises(
        ValueError, match=r"Embed_0/embedding has shape \(40, 8\).*\(23, 8\).*again"
    ):
        apply.prepare(draw_params(TextCNN(vocabulary=40), draw_ids(2, 9)))
    with pytest.raises(ValueError, match="params/Conv_0/bias is missing"):
        apply.prepare(params["params"])
    with pytest.raises(ValueError, match="extra is unexpected"):
        apply.prepare(params | {"extra": jnp.ones(1)})
    with pytest.raises(ValueError, match="bfloat16"):
        apply.prepare(jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), params))


@pytest.mark.parametrize("fn", [None, {"kernel": 1.0}, "model", TextCNN])
def test_optimize_rejects_non_callable(fn):
    with pytest.raises(ValueError, match=r"cannot call.*Pass a function"):
        lutjax.optimize(fn, make_embedding_conv_params(), draw_ids(2, 9))


def test_optimize_rejects_wrong_argument_count():
    with pytest.raises(ValueError, match="needs the weights"):
        lutjax.optimize(run_embedding_conv)
    with pytest.raises(ValueError, match="needs the weights and an example"):
        lutjax.optimize(
            lambda tokens: run_embedding_conv(make_embedding_conv_params(), tokens), draw_ids(2, 9)
        )
    with pytest.raises(ValueError, match=r"(?s)could not trace.*positional arguments"):
        lutjax.optimize(
            run_embedding_conv, make_embedding_conv_params(), draw_ids(2, 9), draw_ids(2, 9)
        )


def test_optimize_rejects_call_under_jit():
    with pytest.raises(ValueError, match="Call it once outside"):
        jax.jit(
            lambda: lutjax.optimize(
                run_embedding_conv, make_embedding_conv_params(), draw_ids(2, 9)
            )[1]
        )()
