"""Tests the head's kernel against float64 NumPy and the plain JAX implementation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lutjax import ops
from lutjax.codegen.control import loop_over_vectors
from lutjax.codegen.kernel import Kernel, Stage
from lutjax.ops.head.clustered import CODE_OFFSET, CODE_SHIFTS
from lutjax.ops.head.fitting import set_effort
from lutjax.ops.head.kernels import calls
from lutjax.ops.head.kernels.products import multiply_codes
from lutjax.ops.head.logits import PrunedHeadOp
from lutjax.ops.head.quantization import pack_codes
from tests.support.common import draw_normal
from tests.support.head import make_clustered_head_params
from tests.support.kernels import HOST, MACHINES, call_between_guards, requires_cpu, requires_posix

pytestmark = requires_cpu
TOP_K = 5


def make_head(output_count, feature_count, cluster_size, dtype):
    """Returns a head with outliers, in which each plane is read by only some clusters."""
    params = make_clustered_head_params(output_count, feature_count)
    weights = params["weights"].at[::400].multiply(3).astype(dtype)
    hidden = 4 * draw_normal(200, feature_count)
    head = ops.sketch_head(weights, hidden, params["bias"], cluster_size=cluster_size)
    assert len(head.outliers)
    return set_effort(head, 0.5)._replace(top_k=TOP_K, gain=0.5)


def decode_planes(codes, scales):
    """Returns the vectors of `[planes, groups, words, size]`, as `[planes, groups, size, -1]`."""
    fields = (np.asarray(codes).swapaxes(2, 3)[..., None] >> CODE_SHIFTS) & 3
    return (fields.reshape(*scales.shape, -1) - CODE_OFFSET) * np.asarray(scales)[..., None]


@requires_posix
@pytest.mark.parametrize(
    ("machine", "sizes", "dtype"),
    [
        ("host", (1531, 24, 16), jnp.float32),
        ("host", (700, 70, 5), jnp.bfloat16),
        ("avx2", (2203, 33, 40), jnp.float32),
    ],
)
def test_kernel_stays_in_bounds_and_matches_plain_jax(machine, sizes, dtype, monkeypatch):
    def call_kernel(kernel, operands, types):
        arrays = jax.tree.map(np.asarray, operands)
        return call_between_guards(MACHINES.get(machine, MACHINES["host"]), kernel, arrays, types)

    head, rng = make_head(*sizes, dtype), np.random.default_rng(0)
    hidden = 8 * draw_normal(3, sizes[1])
    offsets = np.where(rng.random((3, sizes[0])) < 0.05, 0, -np.inf).astype(np.float32)
    required = rng.random((1, sizes[0])) < 0.01
    arguments = head, jnp.asarray(hidden), [offsets], [required]
    plain_logits, plain_flags = jax.jit(PrunedHeadOp(form="xla", offset_count=1))(*arguments)
    monkeypatch.setattr(calls, "call_kernel", call_kernel)
    logits, is_exact = PrunedHeadOp(offset_count=1).run_form("kernel", None, *arguments)

    np.testing.assert_array_equal(is_exact, plain_flags)
    np.testing.assert_allclose(logits, plain_logits, atol=1e-3)
    expected = 0.5 * hidden @ np.asarray(head.weights, np.float64).T + np.asarray(head.bias)
    np.testing.assert_allclose(logits[is_exact], expected[is_exact], atol=1e-4)
    assert is_exact.mean() < 0.2 and is_exact[:, required[0]].all()
    assert is_exact[:, head.outliers].all()
    for ranked in (expected, expected + offsets):
        assert np.take_along_axis(is_exact, np.argsort(ranked)[:, -TOP_K:], 1).all()


def test_estimates_match_the_decoded_planes_and_their_standard_errors():
    head = set_effort(make_head(1531, 64, 16, jnp.float32), 4)._replace(gain=1.0)
    screen, hidden = head.screen, 4 * draw_normal(32, 64)
    logits, is_exact = jax.jit(PrunedHeadOp(form="kernel"))(head, hidden, [], [])
    projections = hidden.astype(np.float64) @ np.asarray(head.front).T + np.asarray(head.front_bias)
    centroids = decode_planes(screen.centroid_codes, screen.centroid_scales).sum(0).reshape(-1, 64)
    vectors = decode_planes(screen.codes, screen.scales).sum(0)
    vectors += centroids[: len(vectors), None]
    estimates = projections[:, 1:] @ vectors.reshape(-1, 64).T + projections[:, :1]
    estimates = (estimates + np.ravel(screen.means))[:, head.places]
    norms = np.linalg.norm(projections[:, 1:], axis=1, keepdims=True)
    errors = np.asarray(screen.errors)[-1, head.places // 16] * norms
    is_estimated = ~np.asarray(is_exact)
    # Only the rounding of the query separates the first two.
    assert np.std(((logits - estimates) / errors)[is_estimated]) < 0.3
    deviations = ((logits - hidden @ head.weights.T - head.bias) / errors)[is_estimated]
    assert 0.4 < np.std(deviations) < 1 and abs(deviations).max() < 5


@pytest.mark.parametrize("form", ["kernel", "xla"])
@pytest.mark.parametrize("has_threshold", [False, True])
def test_row_that_is_not_finite_gives_the_dense_result(form, has_threshold):
    head = make_head(1531, 24, 16, jnp.float32)._replace(gain=1.0)
    if has_threshold:
        head = ops.cluster_head(head.weights, head.bias, threshold=4.0, preset=0)
    hidden = draw_normal(5, 24).copy()
    hidden[:4, 3] = np.nan, np.inf, -np.inf, 1e30
    logits, is_exact = jax.jit(PrunedHeadOp(form=form))(head, hidden, [], [])
    with np.errstate(invalid="ignore"):
        expected = hidden[:4].astype(np.float64) @ np.asarray(head.weights).T + np.asarray(
            head.bias
        )
    np.testing.assert_allclose(logits[:4], expected, rtol=1e-5)
    assert is_exact[4].mean() < 0.2 and np.isfinite(logits[4]).all()


@dataclasses.dataclass(frozen=True)
class CodeProductKernel(Kernel):
    def list_stages(self, operands, results):
        def run_items(items):
            for item in items:
                for [(offset, count)] in loop_over_vectors(results.width, 1):
                    [products] = multiply_codes([operands[0].at(item)], operands[1], offset, count)
                    results.at(item).store(offset, products, count)

        return [Stage(results.shape[0], 1, run_items)]


@requires_posix
@pytest.mark.parametrize("removed", [(), ("avx512vnni", "dotprod"), ("avx512f",)])
def test_code_products_are_exact_with_each_instruction_set(removed):
    machine = dataclasses.replace(HOST, features=HOST.features - set(removed))
    rng = np.random.default_rng(0)
    codes, query = rng.integers(4, size=(2, 19, 64), dtype=np.uint8), rng.integers(-127, 128, 64)
    codes[0], query[:16] = 3, 127  # the largest products must not saturate
    operands = pack_codes(codes), query.astype(np.int8)
    result_type = jax.ShapeDtypeStruct((2, 19), np.float32)
    actual = call_between_guards(machine, CodeProductKernel(), operands, result_type)
    np.testing.assert_array_equal(actual, codes @ query)
