"""`optimize` accepts any function that `jax.jit` does, and leaves unsupported parts unchanged."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lutjax
from lutjax import ops
from lutjax.methods.lookup.rewrite_group import LookupRewriteGroup
from tests.support.common import (
    FORCED_LOOKUP,
    IS_CPU,
    VOCABULARY_SIZE,
    assert_close,
    assert_lookup_applied,
    conv1d,
    count_convolutions,
    draw_ids,
    draw_normal,
    make_embedding_conv_params,
    mock_speedups,
    run_embedding_conv,
)
from tests.support.head import (
    compute_agreement,
    compute_dense_logits,
    draw_hidden_states,
    make_clustered_head_params,
)
from tests.support.reference import ReferenceConv
from tests.support.strides import FORCED_STRIDES, count_slow_operations

TOKENS = draw_ids(2, 9)
PARAMS = make_embedding_conv_params() | {"up": jnp.asarray(draw_normal(4, 6, 6))}


def run_two_layers(params, tokens):
    return lax.conv_transpose(
        jax.nn.relu(run_embedding_conv(params, tokens)), params["up"], (2,), "SAME"
    )


def test_while_loop_with_batched_predicate(monkeypatch):
    def decode(params, tokens, step_count):
        def step(carry):
            count, window = carry
            token = run_embedding_conv(params, window[None]).argmax() % VOCABULARY_SIZE
            return count + 1, jnp.roll(window, -1).at[-1].set(token)

        return lax.while_loop(lambda carry: carry[0] < step_count, step, (0, tokens))

    mock_speedups(monkeypatch)
    fn, step_counts = jax.vmap(decode, (None, 0, 0)), np.array([1, 4])
    apply, state = lutjax.optimize(fn, PARAMS, TOKENS, step_counts)
    assert count_convolutions(apply, state, TOKENS, step_counts) == 0
    assert_close(apply(state, TOKENS, step_counts), fn(PARAMS, TOKENS, step_counts), 0)


@jax.custom_vjp
def rectify_with_unit_gradient(x):
    return jnp.maximum(x, 0)


rectify_with_unit_gradient.defvjp(lambda x: (jnp.maximum(x, 0), None), lambda _, g: (g,))


def test_grad_of_vmap_through_fused_custom_vjp():
    def fn(params, tokens, gain):
        x = rectify_with_unit_gradient(run_embedding_conv(params, tokens) * gain)
        return rectify_with_unit_gradient(lax.conv_transpose(x, params["up"], (2,), "SAME"))

    apply, state = lutjax.optimize(
        fn, PARAMS, TOKENS, draw_normal(6), rules=[*FORCED_LOOKUP, *FORCED_STRIDES]
    )

    def compute_gradient(function, weights):
        mapped = jax.vmap(function, (None, 0, 0))
        return jax.grad(lambda gains: mapped(weights, draw_ids(3, 2, 9), gains).sum())(
            draw_normal(3, 6)
        )

    expected = compute_gradient(fn, PARAMS)
    assert_close(compute_gradient(apply, state), expected)
    assert_close(compute_gradient(lutjax.split_strides(fn, force=True), PARAMS), expected)


def test_closed_over_key_inside_cond():
    key = jax.random.key(0)

    def fn(params, hidden):
        noise = lax.cond(hidden[0, 0] > 0, lambda: jax.random.normal(key), lambda: 0.0)
        return compute_dense_logits(params, hidden + noise / 9)

    rules = [lutjax.PruneHead(threshold=4.0, force=True)]
    params, hidden = make_clustered_head_params(), draw_hidden_states(8)
    apply, state = lutjax.optimize(fn, params, hidden, rules=rules)
    assert compute_agreement(apply(state, hidden), fn(params, hidden)) == 1


@pytest.mark.parametrize("factor_shape", [(8,), (2, 9, 1)])
def test_mul_with_out_dtype(factor_shape, monkeypatch):
    def fn(params, tokens, factor):
        x = params["embedding"].astype(jnp.bfloat16)[tokens]
        factor = factor if factor.ndim > 1 else params["factor"]
        factor = jnp.broadcast_to(factor.astype(x.dtype), x.shape)
        return conv1d(lax.mul(x, factor, out_dtype=jnp.float32), params["kernel"])

    mock_speedups(monkeypatch)
    params, factor = PARAMS | {"factor": draw_normal(8)}, draw_normal(*factor_shape)
    apply, state = lutjax.optimize(fn, params, TOKENS, factor, rules=[lutjax.Lookup()])
    [entry] = apply.report
    assert entry.applied if factor.ndim == 1 else "`mul`" in entry.reason
    assert_close(apply(state, TOKENS, factor), fn(params, TOKENS, factor), 0.02)


@pytest.mark.parametrize("is_created_inside", [True, False])
def test_ref_in_loop_with_rewritten_layers(is_created_inside, monkeypatch):
    def fn(params, tokens):
        outer_ref = jax.new_ref(jnp.ones((2, 14, 6)))

        def step(_, row):
            total = jax.new_ref(jnp.ones((2, 14, 6))) if is_created_inside else outer_ref
            total[...] += run_two_layers(params, row)
            return None, total[...]

        return lax.scan(step, None, tokens)[1], outer_ref[...]

    mock_speedups(monkeypatch)
    apply, state = lutjax.optimize(fn, PARAMS, draw_ids(3, 2, 9))
    assert [entry.applied for entry in apply.report] == [True, True], apply.report
    assert_close(apply(state, draw_ids(3, 2, 9)), jax.jit(fn)(PARAMS, draw_ids(3, 2, 9)))


@contextlib.contextmanager
def enable_flags(*names):
    for name in names:
        jax.config.update(name, True)
    try:
        yield
    finally:
        for name in names:
            jax.config.update(name, False)


@pytest.mark.parametrize(
    "enter_context",
    [
        lambda: jax.transfer_guard("disallow"),
        lambda: enable_flags("jax_debug_infs", "jax_debug_nans"),
    ],
)
def test_strict_runtime_checks(enter_context, monkeypatch, tmp_path):
    mock_speedups(monkeypatch)
    tokens, expected = jnp.asarray(TOKENS), run_two_layers(PARAMS, TOKENS)
    with enter_context():
        apply, state = lutjax.optimize(run_two_layers, PARAMS, tokens)
        lutjax.save(tmp_path / "model", apply, apply.prepare(PARAMS))
        loaded_apply, loaded_state = lutjax.load(tmp_path / "model", run_two_layers)
        results = [apply(state, tokens), loaded_apply(loaded_state, tokens)]
    assert [entry.applied for entry in apply.report] == [True, True], apply.report
    assert_close(results, [expected] * 2)


def test_experimental_scan_remat_and_custom_derivative_implementations():
    def fn(params, tokens):
        return lax.map(jax.checkpoint(lambda row: run_two_layers(params, row)), tokens)

    tokens, expected = draw_ids(3, 2, 9), fn(PARAMS, draw_ids(3, 2, 9))
    with enable_flags("jax_scan3", "jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"):
        apply, state = lutjax.optimize(fn, PARAMS, tokens, rules=[*FORCED_LOOKUP, *FORCED_STRIDES])
        transformed = lutjax.split_strides(fn, force=True)
        assert count_slow_operations(apply, state, tokens) == 0
        assert count_slow_operations(transformed, PARAMS, tokens) == 0
        results = [apply(state, tokens), transformed(PARAMS, tokens)]
    assert_close(results, [expected] * 2)


EMBEDDING_TRANSFORMS = {
    "tile features": lambda x: jnp.tile(x[..., :4], 2),
    "tile positions": lambda x: jnp.tile(x, (1, 2, 1)),
    "log2": lambda x: jnp.log2(1 + x * x),
    "ldexp": lambda x: jnp.ldexp(x, 3),
    "copysign": lambda x: jnp.copysign(x + 1, x),
    "digamma": lambda x: jax.scipy.special.digamma(1 + x * x),
} | ({"fma": lambda x: lax.fma(x, x, x)} if hasattr(lax, "fma") else {})


@pytest.mark.parametrize("name", EMBEDDING_TRANSFORMS)
def test_newer_primitives_on_embeddings(name):
    def fn(params, tokens):
        return conv1d(EMBEDDING_TRANSFORMS[name](params["embedding"][tokens]), params["kernel"])

    assert_lookup_applied(fn, PARAMS, TOKENS)


def test_upsampling_by_tile():
    def fn(kernel, x):
        return conv1d(jnp.tile(x[:, :, None], (1, 1, 2, 1)).reshape(len(x), -1, 6), kernel)

    apply, state = lutjax.optimize(fn, PARAMS["up"], draw_normal(2, 5, 6), rules=FORCED_STRIDES)
    assert apply.report[0].details["kind"] == "upsampled convolution"
    assert_close(apply(state, draw_normal(1, 7, 6)), fn(PARAMS["up"], draw_normal(1, 7, 6)))


@pytest.mark.parametrize(
    ("shape", "kernel_shape", "stride"),
    [((1, 14, 14, 768), (16, 16, 768, 3), 16), ((1, 8, 1026), (1024, 1026, 1), 256)],
)
def test_large_strides_are_split(shape, kernel_shape, stride):
    def fn(kernel, x):
        return lax.conv_transpose(x, kernel, (stride,) * rank, "VALID")

    rank, x, kernel = len(shape) - 2, draw_normal(*shape), draw_normal(*kernel_shape)
    transformed = lutjax.split_strides(fn, force=True)
    assert count_slow_operations(transformed, kernel, x) == 0
    # ReferenceConv: each input position adds its product with the reversed kernel to one window.
    expected = np.zeros(jax.eval_shape(fn, kernel, x).shape)
    reversed_kernel = np.flip(kernel, tuple(range(rank)))
    for position in np.ndindex(shape[1:-1]):
        window = (slice(n * stride, n * stride + kernel_shape[0]) for n in position)
        expected[0, *window] += x[0, *position] @ reversed_kernel
    assert_close(transformed(kernel, x), expected)


def test_indices_beyond_32_bits_are_rejected():
    x, kernel = (jax.ShapeDtypeStruct(s, np.float32) for s in [(1, 2**28, 1), (16, 1, 1)])
    with pytest.raises(ValueError, match="32-bit indices"):
        jax.eval_shape(lambda *arrays: ops.conv_transpose(*arrays, 16), x, kernel)


@pytest.mark.parametrize("padding", ["SAME_LOWER", "same", "valid"])
def test_ops_accept_lax_padding_names(padding):
    x, kernel, embedding = draw_normal(2, 9, 8), draw_normal(4, 1, 8), PARAMS["embedding"]
    explicit_padding = lax.padtype_to_pads([9], [4], [1], padding)
    layer = ReferenceConv((1,), (1,), (1,), explicit_padding)
    assert_close(ops.depthwise_conv(x, kernel, 1, padding), layer.convolve(x, kernel))
    actual = ops.lookup_conv(ops.build_table(embedding, kernel), TOKENS, padding=padding)
    assert_close(actual, layer.convolve(embedding[TOKENS], kernel))


def raise_key_error(*_, **__):
    raise KeyError("unknown parameter")


@pytest.mark.parametrize(
    "target",
    [
        "lutjax.methods.lookup.rule.GatherAnalysis",
        "lutjax.methods.lookup.rewrite_group.LookupConvOp",
    ],
)
def test_rule_exception_falls_back_to_original_and_is_reported(target, monkeypatch):
    mock_speedups(monkeypatch)
    monkeypatch.setattr(target, raise_key_error)
    apply, state = lutjax.optimize(run_two_layers, PARAMS, TOKENS)
    assert [entry.applied for entry in apply.report] == [False, *[True] * (1 + IS_CPU)]
    assert "KeyError: 'unknown parameter'" in apply.report[0].reason
    assert_close(apply(state, TOKENS), run_two_layers(PARAMS, TOKENS))


def test_rewrite_exception_at_new_shape_runs_original_once(monkeypatch):
    calls = []

    def fn(params, tokens):
        jax.debug.callback(lambda: calls.append(1))
        return run_embedding_conv(params, tokens)

    apply, state = lutjax.optimize(fn, PARAMS, TOKENS, rules=FORCED_LOOKUP)
    monkeypatch.setattr(LookupRewriteGroup, "_get_table", raise_key_error)
    with pytest.warns(match="runs as the original for these arguments"):
        assert_close(apply(state, draw_ids(3, 5)), run_embedding_conv(PARAMS, draw_ids(3, 5)))
    jax.effects_barrier()
    assert calls == [1]
