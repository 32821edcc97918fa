"""The head's CUDA kernels against float64 NumPy, and the whole head against the CPU's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lutjax.ops.head.clustered import CODE_OFFSET
from lutjax.ops.head.logits import PrunedHeadOp
from lutjax.ops.head.quantization import pack_codes
from lutjax.ops.head.steps import CodeProductOp, CutoffOp, RescoringOp
from tests.ops.test_head_kernels import TOP_K, make_head
from tests.support.common import assert_close, draw_normal
from tests.support.kernels import requires_posix

pytestmark = requires_posix


@pytest.mark.parametrize("shape", [(37, 16, 1040), (70, 5, 32), (9, 6, 128), (2, 256, 272)])
def test_code_products_are_exact(shape, run_cuda_form):
    rng = np.random.default_rng(0)
    codes = rng.integers(4, size=shape, dtype=np.uint8)
    levels = rng.integers(-127, 128, (3, shape[2]), np.int8)
    codes[0], levels[0] = 3, 127
    is_selected = None if shape[0] == 70 else rng.random((3, shape[0])) < 0.6
    expected = np.einsum("gmc,rc->rgm", codes - CODE_OFFSET, levels)
    expected *= 1 if is_selected is None else is_selected[..., None]
    [actual] = run_cuda_form(CodeProductOp(), "cuda", pack_codes(codes), levels, is_selected)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((700, 1030), jnp.float32), ((257, 33), jnp.float16), ((5, 4360), jnp.bfloat16)],
)
def test_rescoring_computes_none_some_or_all_outputs(shape, dtype, run_cuda_form):
    weights, bias = jnp.asarray(draw_normal(*shape), dtype), draw_normal(shape[0])
    hidden, logits = draw_normal(3, shape[1], seed=1), draw_normal(3, shape[0], seed=2)
    is_selected = draw_normal(3, shape[0]) > np.c_[[np.inf, 1, -np.inf]]
    [actual] = run_cuda_form(RescoringOp(), "cuda", weights, bias, hidden, logits, is_selected)
    assert_close(actual, np.where(is_selected, hidden @ np.float64(weights).T + bias, logits))


@pytest.mark.parametrize("count", [3, 4099, 20001])
def test_cutoff_with_ties_and_values_that_are_not_finite(count, run_cuda_form):
    values = draw_normal(7, count) * np.float32([[1], [1], [1], [0], [1e37], [1], [1]])
    values[1], values[2, ::2], values[2, 1] = np.sort(values[1]).round(1), np.nan, np.inf
    values[5], values[6, 2:] = np.finfo(np.float32).min, -np.inf
    ordered = -np.sort(
        -np.fmax(np.pad(values, [(0, 0), (0, 1000)], constant_values=np.nan), -np.inf)
    )
    for rank in 0, 2, 130, 999, count - 1, count:
        [actual] = run_cuda_form(CutoffOp(), "cuda", values, np.int32([rank]))
        np.testing.assert_array_equal(actual[:, 0], ordered[:, rank])


def test_head_makes_the_choices_of_plain_jax(emulate_cuda):
    head, rng = make_head(1531, 24, 16, jnp.float32), np.random.default_rng(0)
    hidden = 8 * draw_normal(3, 24)
    hidden[2, 0] = np.inf
    offsets = np.where(rng.random((3, 1531)) < 0.05, 0, -np.inf).astype(np.float32)
    arguments, op = (head, hidden, [offsets], []), PrunedHeadOp(offset_count=1)
    logits, is_exact = map(np.asarray, jax.jit(op)(*arguments))
    assert len(set(map(type, emulate_cuda))) == 3
    exported = jax.export.export(jax.jit(op))(*jax.tree.map(jnp.asarray, arguments))
    plain_logits, plain_flags = exported.call(*arguments)
    np.testing.assert_array_equal(is_exact, plain_flags)
    np.testing.assert_allclose(logits, plain_logits, atol=1e-3)
    expected = 0.5 * hidden @ np.float64(head.weights).T + np.asarray(head.bias)
    np.testing.assert_allclose(logits[is_exact], expected[is_exact], atol=1e-4)
    assert is_exact[:2].mean() < 0.2 and is_exact[2].all()
    largest = np.argsort(expected[:2] + offsets[:2])[:, -TOP_K:]
    assert np.take_along_axis(is_exact[:2], largest, 1).all()
