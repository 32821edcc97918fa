"""An exact rule's error at an output is bounded by the inputs that this output reads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lutjax
from lutjax import ops
from lutjax.ops.conv.forward import ForwardConvSpec
from tests.support.common import (
    FORCED_LOOKUP,
    IS_CPU,
    VOCABULARY_SIZE,
    assert_close,
    assert_locally_close,
    conv1d,
    convolve,
    count_convolutions,
    draw_ids,
    draw_normal,
    make_embedding_conv_params,
    mock_speedups,
    run_embedding_conv,
)
from tests.support.reference import ReferenceConv
from tests.support.strides import FORCED_STRIDES, count_slow_operations

TOKENS = draw_ids(2, 9)
TRANSPOSED_REFERENCE = ReferenceConv((1, 1), (1, 1), (2, 2), ((2, 2),) * 2)


def run_conv_transpose(kernel, x):
    return lax.conv_transpose(x, kernel, (2, 2), "SAME")


@pytest.fixture
def wide_layer():
    """Returns a layer with a shape for which Winograd's method has the lowest estimated cost."""
    kernel, x = draw_normal(4, 4, 64, 64) / 16, draw_normal(8, 8, 8, 64)
    # The highest precision, which the other tests have, excludes that method.
    with jax.default_matmul_precision("default" if IS_CPU else "highest"):
        apply, state = lutjax.optimize(run_conv_transpose, kernel, x, rules=FORCED_STRIDES)
        assert apply.report[0].details["form"].startswith("winograd") == IS_CPU
        yield kernel, x, apply, state


@pytest.mark.parametrize("outlier", [1e9, np.inf, np.nan])
def test_input_outlier_affects_only_dependent_outputs(wide_layer, outlier):
    kernel, x, apply, state = wide_layer
    x = x.copy()
    x[1, 3, 4, 5] = outlier
    expected = TRANSPOSED_REFERENCE.convolve(x, kernel)
    scale = TRANSPOSED_REFERENCE.convolve(abs(x), abs(kernel))
    assert_locally_close(apply(state, x), expected, scale)
    assert_locally_close(
        lutjax.split_strides(run_conv_transpose, force=True)(kernel, x), expected, scale
    )
    assert_locally_close(ops.conv_transpose(x, kernel, 2), expected, scale)


def test_error_bound_holds_for_kernel_passed_to_prepare(wide_layer):
    kernel, x, apply, _ = wide_layer
    kernel = kernel.copy()
    kernel[0, 0, 5, 7] = 1e9
    expected = TRANSPOSED_REFERENCE.convolve(x, kernel)
    scale = TRANSPOSED_REFERENCE.convolve(abs(x), abs(kernel))
    assert_locally_close(apply(apply.prepare(kernel), x), expected, scale)


@pytest.mark.parametrize("width", [1, 16])
def test_dilation_gaps_of_upsampled_kernel_do_not_propagate_infinity(width):
    x, kernel = draw_normal(1, 12, width), draw_normal(3, width, width)
    x[0, 5, 0] = np.inf
    expected = convolve(x.repeat(2, 1), kernel, dilation=5, padding=(5, 5))
    assert_locally_close(ops.upsample_conv(x, kernel, 2, dilation=5), expected, 10)


def test_non_finite_feature_affects_only_its_feature_group():
    embedding, kernel = draw_normal(VOCABULARY_SIZE, 8), draw_normal(3, 4, 6)
    embedding[TOKENS[0, 4], 1] = np.nan
    actual = ops.lookup_conv(ops.build_table(embedding, kernel), TOKENS)
    assert_locally_close(actual, convolve(embedding[TOKENS], kernel), 10)


OFFSETS = np.array([0] * 8 + [1.7e9, -3e8], np.float32)
FEATURE_TRANSFORMS = {
    "standardized": lambda x: (x - OFFSETS) / 3600,
    "scaled first": lambda x: OFFSETS * 2 - x * 2,
    "two offsets": lambda x: (x - OFFSETS) * np.arange(10, dtype="f") + 1,
    "differences": lambda x: x[:, 1:] - x[:, :-1],
}


def concatenate_features(array_module, embedding, tokens, features):
    return array_module.concatenate([embedding[tokens], features], -1)


@pytest.mark.parametrize("name", FEATURE_TRANSFORMS)
def test_float_feature_offsets_are_subtracted_before_product(name):
    def fn(params, tokens, features):
        x = concatenate_features(jnp, params["embedding"], tokens, features)
        return conv1d(FEATURE_TRANSFORMS[name](x), params["kernel"])

    params = {"embedding": draw_normal(VOCABULARY_SIZE, 8), "kernel": draw_normal(3, 10, 6)}
    features = OFFSETS[8:] + 1000 * draw_normal(2, 9, 2)
    apply, state = lutjax.optimize(fn, params, TOKENS, 0 * features, rules=FORCED_LOOKUP)
    x = FEATURE_TRANSFORMS[name](concatenate_features(np, params["embedding"], TOKENS, features))
    assert_close(apply(state, TOKENS, features), convolve(x, params["kernel"]), 2e-6)


@pytest.mark.parametrize(
    ("transform", "groups", "reason"),
    [
        (lambda x: x - np.outer(np.arange(9), OFFSETS).astype("f"), 1, "could cancel"),
        (lambda x: x, 2, "keeps float features apart"),
    ],
)
def test_lookup_rejects_numerically_unsafe_float_features(transform, groups, reason):
    def fn(params, tokens, features):
        x = transform(concatenate_features(jnp, params["embedding"], tokens, features))
        layout = ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(
            x, params["kernel"], (1,), "SAME", None, None, layout, groups
        )

    params = {
        "embedding": draw_normal(VOCABULARY_SIZE, 8),
        "kernel": draw_normal(3, 10 // groups, 6),
    }
    apply, _ = lutjax.optimize(fn, params, TOKENS, draw_normal(2, 9, 2), rules=[lutjax.Lookup()])
    [entry] = apply.report
    assert not entry.applied and reason in entry.reason


def test_verification_randomizes_float_inputs(monkeypatch):
    pack_weights = ForwardConvSpec.pack_weights
    monkeypatch.setattr(
        ForwardConvSpec, "pack_weights", lambda *arguments: 0 * pack_weights(*arguments)
    )
    with pytest.raises(ValueError, match="disagrees"):
        lutjax.optimize(
            run_conv_transpose,
            draw_normal(4, 4, 8, 8),
            np.zeros((1, 3, 3, 8), "f"),
            rules=FORCED_STRIDES,
        )


def sum_embeddings(params, tokens):
    return conv1d(params["first"][tokens] + params["second"][tokens[::-1]], params["kernel"])


def make_summed_params(offset):
    first = draw_normal(VOCABULARY_SIZE, 8) + offset
    second = draw_normal(VOCABULARY_SIZE, 8, seed=1) - offset
    return {"first": first, "second": second, "kernel": draw_normal(3, 8, 6)}


def scale_weights(name, index, factor):
    params = make_embedding_conv_params()
    return params | {name: params[name].at[index].multiply(factor)}


FLOAT16_RULES = [lutjax.Lookup(table_dtype=jnp.float16, force=True)]
INVALID_WEIGHT_CASES = {
    "overflow": (
        run_embedding_conv,
        FLOAT16_RULES,
        make_embedding_conv_params,
        lambda: scale_weights("embedding", -1, 1e5),
        "float16",
    ),
    "row underflow": (
        run_embedding_conv,
        FLOAT16_RULES,
        make_embedding_conv_params,
        lambda: scale_weights("embedding", -1, 1e-9),
        "float16",
    ),
    "filter underflow": (
        run_embedding_conv,
        FLOAT16_RULES,
        make_embedding_conv_params,
        lambda: scale_weights("kernel", (..., 0), 1e-7),
        "float16",
    ),
    "cancellation": (
        sum_embeddings,
        FORCED_LOOKUP,
        lambda: make_summed_params(0),
        lambda: make_summed_params(1e5),
        "cancel",
    ),
}


@pytest.mark.parametrize("name", INVALID_WEIGHT_CASES)
def test_optimize_and_prepare_reject_weights_unrepresentable_in_table(name):
    fn, rules, make_valid_params, make_invalid_params, reason = INVALID_WEIGHT_CASES[name]
    with pytest.raises(ValueError, match=reason):
        lutjax.optimize(fn, make_invalid_params(), TOKENS, rules=rules)
    apply, state = lutjax.optimize(fn, make_valid_params(), TOKENS, rules=rules)
    with pytest.raises(ValueError, match=f"With these weights.*{reason}"):
        apply.prepare(make_invalid_params())
    if name in ("overflow", "cancellation"):
        predict = jax.jit(lambda params: apply(apply.prepare(params), TOKENS))
        with pytest.raises((ValueError, RuntimeError), match="With these weights"):
            predict(make_invalid_params()).block_until_ready()
        assert_close(predict(make_valid_params()), apply(state, TOKENS), 1e-3)
        assert jax.vmap(apply.prepare)(jax.tree.map(lambda w: w[None], make_valid_params()))


def test_verification_randomizes_derived_ids_consistently():
    def fn(params, tokens):
        rows = jnp.take(params["embedding"], tokens, 0, mode="clip")
        return conv1d(rows + jax.nn.one_hot(tokens, 30) @ params["other"], params["kernel"])

    params = make_embedding_conv_params() | {"other": draw_normal(30, 8)}
    tokens = draw_ids(2, 9, vocabulary=33)
    apply, state = lutjax.optimize(fn, params, tokens, rules=FORCED_LOOKUP)
    assert count_convolutions(apply, state, tokens) == 0
    assert_close(apply(state, tokens), fn(params, tokens))


@pytest.mark.parametrize("preset", ["TF32_TF32_F32", "F16_F16_F16"])
def test_dot_algorithm_presets_are_ignored_as_in_convolutions(preset):
    def fn(params, tokens):
        return lax.conv_transpose(run_embedding_conv(params, tokens), params["up"], (2,), "SAME")

    params = make_embedding_conv_params() | {"up": draw_normal(3, 6, 32)}
    with jax.default_matmul_precision(preset):
        expected = jax.jit(fn)(params, TOKENS)
        apply, state = lutjax.optimize(fn, params, TOKENS, rules=[*FORCED_LOOKUP, *FORCED_STRIDES])
        assert count_slow_operations(apply, state, TOKENS) == 0
        hidden = run_embedding_conv(params, TOKENS)
        results = [
            apply(state, TOKENS),
            lutjax.split_strides(fn, force=True)(params, TOKENS),
            ops.conv_transpose(hidden, params["up"], 2, form="scatter"),
        ]
    assert_close(results, [expected] * 3, 1e-5 if jax.default_backend() == "cpu" else 3e-3)


def shift_after_dense(params, tokens, floats):
    features = jnp.concatenate([params["embedding"][tokens][..., :7], floats[..., None]], -1)
    return conv1d(features @ params["identity"] - params["offset"], params["kernel"])


def shift_weighted_rows(params, tokens, floats):
    weighted = (1 + 1e-6 * params["embedding"])[tokens] * floats[..., None]
    return conv1d(weighted - 1e7, params["kernel"])


@pytest.mark.parametrize("fn", [shift_after_dense, shift_weighted_rows])
def test_offset_is_not_distributed_over_cancelling_floats(fn, monkeypatch):
    mock_speedups(monkeypatch)
    identity = np.eye(8, dtype="f")
    params = make_embedding_conv_params() | {"identity": identity, "offset": 1e7 * identity[-1]}
    apply, state = lutjax.optimize(fn, params, draw_ids(2, 9), np.zeros((2, 9), "f"))
    floats = 1e7 + 3 * draw_normal(2, 9)
    assert_close(
        apply(state, draw_ids(2, 9), floats), jax.jit(fn)(params, draw_ids(2, 9), floats), 1e-4
    )


def test_cancellation_is_detected_despite_outlier_row():
    def fn(params, first, second):
        return conv1d(params["first"][first] + params["second"][second], params["kernel"])

    params = {
        "first": draw_normal(23, 8),
        "second": draw_normal(23, 8, seed=1),
        "kernel": draw_normal(3, 8, 6),
    }
    apply, _ = lutjax.optimize(
        fn, params, draw_ids(2, 9), draw_ids(2, 9, seed=1), rules=FORCED_LOOKUP
    )
    params |= {"first": params["first"] + 1e5, "second": params["second"] - 1e5}
    params["second"][0] = 1e7
    with pytest.raises(ValueError, match="common offset"):
        apply.prepare(params)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bit_table_rejects_offset_that_bias_could_cancel(dtype):
    params, rules = make_embedding_conv_params(), [lutjax.Lookup(table_dtype=dtype, force=True)]
    apply, _ = lutjax.optimize(run_embedding_conv, params, draw_ids(2, 9), rules=rules)
    with pytest.raises(ValueError, match="common offset"):
        apply.prepare(params | {"embedding": params["embedding"] + 100})


def test_factor_after_token_weight_does_not_overflow_float16_row():
    def fn(params, tokens, weights):
        return conv1d(params["embedding"][tokens] * weights[..., None] * 16, params["kernel"])

    params = jax.tree.map(np.float16, make_embedding_conv_params())
    params["embedding"][0] = 8000
    arguments = draw_ids(2, 9) // 2, np.full((2, 9), 0.01, np.float16)
    apply, state = lutjax.optimize(fn, params, *arguments, rules=FORCED_LOOKUP)
    assert_close(apply(state, *arguments), jax.jit(fn)(params, *arguments), 4e-3)
