"""A model's outputs on seeded synthetic inputs, which identify it where its trace cannot."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lutjax.graph.isolation import MAX_ITERATIONS, IsolatedEvaluator, find_effect_with_results
from lutjax.graph.nodes import Graph, Node, Value
from lutjax.graph.patterns.scores import find_scores
from lutjax.sharding.arrays import copy_to_host

# For each probe: the bits of its integers, whether its numbers are signed, and its floats' scale.
_PROBES = ((2, False, 1.0), (8, True, 1.0), (16, True, 8.0))
_BUCKET_COUNT = 512
_MAX_INPUT_ELEMENTS = 2**28
_TOLERANCE = 2e-4
# Near ties can fall differently, so this fraction of an integer result's buckets may differ.
_MAX_CHANGED_FRACTION = 0.01
_MASK_VALUE = -1e8  # values at or below this would dominate a sum
_OUT_OF_RANGE_FILL = 0.375


def compute_sketches(
    graph: Graph, weights: Sequence[jax.Array], saved: Sequence[np.ndarray] = ()
) -> list[np.ndarray]:
    """Runs a graph on the probes, without its effects.

    Args:
        graph: the model's trace.
        weights: the graph's first inputs.
        saved: the sketches that these will be compared with, whose scales are used.

    Returns:
        For each result, and then for the scores behind each: `[probes, 3, buckets]`. The rows hold
        sums of its compressed finite elements, sums of flags for its other elements, and the scale.
    """
    if node := find_effect_with_results(graph):
        raise ValueError(f"its outputs depend on the {node.name} at {node.source_line}")
    arguments = [value for value in graph.inputs if value.path is None]
    if sum(math.prod(value.shape) for value in arguments) > _MAX_INPUT_ELEMENTS:
        raise ValueError(f"the example has more than {_MAX_INPUT_ELEMENTS:,} elements")
    # An argmax alone would hide most changes.
    scores = (find_scores(result) for result in graph.outputs if not _is_float(result))
    outputs = [*graph.outputs, *filter(None, scores)]
    failed_nodes = list[Node]()
    evaluator = IsolatedEvaluator(MAX_ITERATIONS, functools.partial(_override_params, failed_nodes))

    @jax.jit
    def run_graph(weights: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        inputs = list(map(_shard_like, [*weights, *arrays], graph.inputs))
        return evaluator.evaluate(graph, inputs, outputs)

    sketches = []
    for seed, probe in enumerate(_PROBES):
        # Unlike Generator, RandomState gives the same numbers in every NumPy.
        rng = np.random.RandomState(seed)
        failed_nodes.clear()
        results = run_graph(weights, [_draw_input(value, rng, *probe) for value in arguments])
        scales = {index: sketch[seed, 2, 0] for index, sketch in enumerate(saved)}
        sketches.append(
            [_compute_sketch(copy_to_host(r), scales.get(i)) for i, r in enumerate(results)]
        )
    return list(map(np.stack, zip(*sketches, strict=True)))


def are_same_results(
    graph: Graph, saved: Sequence[np.ndarray], actual: Sequence[np.ndarray]
) -> bool:
    """Returns whether the sketches `saved` and `actual` differ by no more than rounding."""
    dtypes = {getattr(v.aval, "dtype", None) for node in graph.walk_all() for v in node.outputs}
    epsilons = (
        jnp.finfo(dtype).eps for dtype in (jnp.bfloat16, jnp.float16) if np.dtype(dtype) in dtypes
    )
    tolerance = max([_TOLERANCE, *(4 * float(epsilon) for epsilon in epsilons)])
    result_count = len(graph.outputs)
    has_same_scores = [x.shape for x in saved] == [x.shape for x in actual]
    for index in range(len(actual) if has_same_scores else result_count):
        is_float = index >= result_count or _is_float(graph.outputs[index])
        if not _are_close(saved[index], actual[index], tolerance if is_float else None):
            return False
    return True


def _are_close(expected: np.ndarray, actual: np.ndarray, tolerance: float | None) -> bool:
    if expected.shape != actual.shape:
        return False
    # XLA's maximum drops NaN in some versions, so NaN need only agree in one probe.
    is_comparable = np.isclose(expected[:, 1], actual[:, 1], rtol=0, atol=1e-9)
    scales = abs(expected[:, 0]).max(1, keepdims=True, initial=0)
    differs = is_comparable & (abs(actual[:, 0] - expected[:, 0]) > (tolerance or 1e-12) * scales)
    max_changed = 0 if tolerance else _MAX_CHANGED_FRACTION * differs.size
    return bool(is_comparable.all(1).any() and differs.sum() <= max_changed)


def _override_params(failed_nodes: list[Node], node: Node) -> dict[str, Any]:
    """Makes the results independent of the device, and keeps NaN out of them."""
    is_preset = isinstance(node.params.get("precision"), lax.DotAlgorithmPreset)
    if "precision" in node.params and not is_preset:
        return {"precision": (lax.Precision.HIGHEST,) * 2}
    if node.name == "pure_callback":
        return {"callback": functools.partial(_call_or_zeros, node, failed_nodes)}
    fill = node.params.get("fill_value") if node.name == "gather" else None
    return {"fill_value": _OUT_OF_RANGE_FILL} if fill is not None and fill != fill else {}


def _call_or_zeros(node: Node, failed_nodes: list[Node], *arrays: np.ndarray) -> Any:
    """Runs a callback, or returns zeros if it rejects the synthetic inputs, which JAX would log.

    No callback runs after a failure, since the next one of `eqx.error_if` would wait for the user.
    """
    if not failed_nodes:
        try:
            return node.params["callback"](*arrays)
        except Exception:
            failed_nodes.append(node)
    return [np.zeros(value.shape, value.dtype) for value in node.outputs]


def _draw_input(
    value: Value, rng: np.random.RandomState, bits: int, is_signed: bool, scale: float
) -> jax.Array | np.ndarray:
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(value.shape, value.dtype))
        seeds = rng.randint(2**32, size=data.shape, dtype=np.uint32)
        return jax.random.wrap_key_data(seeds, dtype=value.dtype)
    uniform = np.asarray(rng.random_sample(value.shape))
    if value.dtype == jnp.bool_:
        return uniform < 0.75
    if jnp.issubdtype(value.dtype, jnp.integer):
        # Log-uniform, so that some ids are inside any vocabulary and some are outside it.
        integers = np.exp2(uniform * bits).astype(np.int64) - 1
        is_negative = is_signed & (rng.random_sample(value.shape) < bits / 128)
        return np.where(is_negative, -integers, integers).astype(value.dtype)
    floats = 4 * uniform - 2 if is_signed else uniform
    return np.asarray(scale * floats, np.float32).astype(value.dtype)


def _shard_like(array: jax.Array, value: Value) -> jax.Array:
    sharding = value.aval.sharding
    return jax.reshard(array, sharding) if any(sharding.spec) else array


def _compute_sketch(result: np.ndarray, scale: float | None) -> np.ndarray:
    """Sums `result` into buckets with random signs, so that a change to any element shows."""
    flat = result.ravel()
    flat = np.concatenate([flat.real, flat.imag]) if np.iscomplexobj(flat) else flat
    is_float = jnp.issubdtype(flat.dtype, jnp.floating)
    flat = flat.astype(np.float32 if is_float and flat.itemsize <= 4 else np.float64)
    bucket_count = max(min(len(flat), _BUCKET_COUNT), 1)
    rows = np.pad(flat, (0, -len(flat) % bucket_count)).reshape(-1, bucket_count)
    is_finite = np.isfinite(rows) & ((rows > _MASK_VALUE) | (not is_float))
    rows = np.where(is_finite, rows, 0)
    if scale is None:
        magnitudes = np.unique(abs(rows[:: -(-len(rows) // 8) or 1]))
        scale = float(np.median(magnitudes[magnitudes > 0])) if magnitudes.any() else 1.0
    # Compressed, so that a few large elements, such as masked logits, do not hide the others.
    rows = np.arcsinh(rows / rows.dtype.type(scale)) if is_float else rows
    signs = np.random.RandomState(0).choice([-1.0, 1.0], len(rows)).astype(rows.dtype)
    sums = signs @ rows, signs @ ~is_finite, np.full(bucket_count, scale)
    return np.stack(sums, dtype=np.float64)


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)
