"""Measures the speedup and the numerical error of functions relative to an original."""

import collections
import contextlib
import contextvars
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from lutjax.graph.nodes import Node
from lutjax.ops.common.target import get_default_target
from lutjax.planning.device_timing import MAX_QUEUED_CALLS, find_accelerator, time_queued_calls
from lutjax.sharding.arrays import copy_to_host

# The smallest measured speedup that exceeds the noise of short timings.
MIN_SPEEDUP = 1.15
# The relative error that reordering a float32 sum may cause.
FLOAT32_TOLERANCE = 1e-4
# The `precision` parameter of a matmul or convolution that uses all bits of its operands.
FULL_PRECISION = (jax.lax.Precision.HIGHEST,) * 2

_MIN_ROUNDS, _MAX_ROUNDS = 3, 7
_SECONDS_PER_ROUND = 0.01  # for each candidate
_SECONDS_PER_SAMPLE = 0.0005
_TIMEOUT_SECONDS = 3.0
# A candidate that is this many times slower than the fastest is no longer timed.
_MAX_SLOWDOWN, _MAX_SLOWDOWN_IN_FIRST_ROUND = 2.5, 20
_EFFORT = contextvars.ContextVar("effort", default=1.0)


class Speedups(dict[str, float]):
    """The speedup of each form, with the original's median time in `original_seconds`."""

    def __init__(self, speedups: Mapping[str, float], original_seconds: float) -> None:
        super().__init__(speedups)
        self.original_seconds = original_seconds


def get_original_seconds(speedups: Mapping[str, float] | None) -> float | None:
    """Returns the original's time, or None if `speedups` were not measured against it."""
    return speedups.original_seconds if isinstance(speedups, Speedups) else None


@contextlib.contextmanager
def scale_timings(effort: float) -> Iterator[None]:
    """Multiplies the number and the duration of `measure_speedups`'s rounds by `effort`."""
    token = _EFFORT.set(effort)
    try:
        yield
    finally:
        _EFFORT.reset(token)


def measure_speedups(
    original: Callable[[], object], forms: Mapping[str, Callable[[], object]]
) -> Speedups:
    """Returns, for each form, the original's median time divided by the form's.

    The functions are timed in interleaved rounds. A form that raises is omitted, unless all do.
    """
    accelerator = find_accelerator(jax.block_until_ready(original()))
    errors = {}
    for name, function in forms.items():
        try:
            jax.block_until_ready(function())
        except Exception as error:
            errors[name] = error
    forms = {name: function for name, function in forms.items() if name not in errors}
    if errors and not forms:
        raise next(iter(errors.values()))
    times = {function: list[float]() for function in (original, *forms.values())}
    call_counts, effort = dict.fromkeys(times, 1), _EFFORT.get()
    active_candidates, deadline = list(times), time.perf_counter() + _TIMEOUT_SECONDS
    for round_count in range(1, max(_MIN_ROUNDS, round(effort * _MAX_ROUNDS)) + 1):
        for function in active_candidates:
            end = time.perf_counter() + effort * _SECONDS_PER_ROUND
            while time.perf_counter() < end:
                seconds = _time_calls(function, call_counts[function], accelerator)
                times[function].append(seconds)
                call_counts[function] = math.ceil(_SECONDS_PER_SAMPLE / seconds)
        slowdown = _MAX_SLOWDOWN if round_count > 1 else _MAX_SLOWDOWN_IN_FIRST_ROUND
        cutoff = slowdown * min(statistics.median(times[f]) for f in active_candidates)
        active_candidates = [f for f in active_candidates if min(times[f]) < cutoff]
        is_decided = len(active_candidates) == 1 or time.perf_counter() > deadline
        if round_count >= _MIN_ROUNDS and is_decided:
            break
    baseline = statistics.median(times[original])
    speedups = {name: baseline / statistics.median(times[form]) for name, form in forms.items()}
    return Speedups(speedups, baseline)


def _time_calls(function: Callable[[], object], call_count: int, accelerator: Any) -> float:
    """Returns the seconds per call. Queued calls wait for no thread, like a layer in a model."""
    call_count = min(call_count, MAX_QUEUED_CALLS) if accelerator else call_count

    def run_calls() -> object:
        # Earlier results are freed at once, so that their memory is reused. Calls finish in order.
        return collections.deque((function() for _ in range(call_count)), maxlen=1).pop()

    if accelerator:
        return time_queued_calls(run_calls, accelerator) / call_count
    start = time.perf_counter()
    jax.block_until_ready(run_calls())
    return (time.perf_counter() - start) / call_count


def _get_product_dtype(node: Node) -> DTypeLike | None:
    """Returns a dtype with the bits that `node` multiplies in, if it may round its operands."""
    precision = node.params.get("precision", FULL_PRECISION)
    if (platform := get_default_target().platform) == "cpu" or precision == FULL_PRECISION:
        return None
    is_algorithm = isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset)
    name = getattr(precision, "name", "") if is_algorithm else "DEFAULT"
    if name.startswith(("F32", "F64")) or name.endswith(("_X3", "_X6", "_X9")):
        return None
    # A GPU's default is TF32, which has the mantissa of float16.
    is_tf32 = name.startswith("TF32") or (name == "DEFAULT" and platform != "tpu")
    return jnp.float16 if is_tf32 or name.startswith("F16") else jnp.bfloat16


def has_reduced_precision_node(nodes: Iterable[Node]) -> bool:
    """Returns whether one of `nodes` may multiply in fewer bits than its operands have."""
    return any(_get_product_dtype(node) is not None for node in nodes)


def compute_tolerance(dtypes: Iterable[DTypeLike], nodes: Iterable[Node] = ()) -> float:
    """Returns the largest relative error that rounding to `dtypes`, and in `nodes`, explains."""
    rounded = (dtype for dtype in (*dtypes, *map(_get_product_dtype, nodes)) if dtype is not None)
    floats = [dtype for dtype in rounded if jnp.issubdtype(dtype, jnp.floating)]
    return max([FLOAT32_TOLERANCE, *(4 * float(jnp.finfo(dtype).eps) for dtype in floats)])


def compute_relative_error(
    actual: Sequence[jax.Array], expected: Sequence[jax.Array], layer_outputs: Sequence[jax.Array]
) -> float:
    """Returns the maximum absolute difference, divided by the maximum output magnitude.

    For the ids, counters and keys that a loop returns, the error is the fraction of elements that
    differ. It is computed on the host, to avoid compilation.

    Args:
        actual: the outputs of the rewrite.
        expected: the corresponding outputs of the original.
        layer_outputs: the original layers' outputs before any cancellation, which are included in
            the maximum magnitude.
    """
    scale, are_layers_finite, max_difference, mismatch_fraction = 0.0, True, 0.0, 0.0
    for array in filter(_is_inexact, layer_outputs):
        magnitude, is_finite = _compute_max_magnitude(_convert_to_numpy(array))
        scale, are_layers_finite = max(scale, magnitude), are_layers_finite and is_finite
    for pair in zip(actual, expected, strict=True):
        actual_array, expected_array = map(_convert_to_numpy, pair)
        if not _is_inexact(actual_array):
            mismatch_count = np.count_nonzero(actual_array != expected_array)
            mismatch_fraction = max(mismatch_fraction, mismatch_count / max(actual_array.size, 1))
            continue
        with np.errstate(invalid="ignore", over="ignore"):
            magnitude, is_finite = _compute_max_magnitude(errors := actual_array - expected_array)
        # XLA's maximum drops NaN from large arrays, so NaN can only be compared if none is pooled.
        if are_layers_finite and not is_finite:
            mask = ~np.isfinite(errors)
            if not np.array_equal(actual_array[mask], expected_array[mask], equal_nan=True):
                magnitude = math.inf
        scale = max(scale, _compute_max_magnitude(expected_array)[0])
        max_difference = max(max_difference, magnitude)
    relative_error = max_difference and (max_difference / scale if scale else math.inf)
    return max(mismatch_fraction, relative_error)


def _is_inexact(array: jax.Array | np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _convert_to_numpy(array: jax.Array) -> np.ndarray:
    """Returns a host array of rank 1 or more, with narrow floats widened to float32."""
    data = np.atleast_1d(copy_to_host(array))
    return data.astype(np.float32) if _is_inexact(data) and data.itemsize < 4 else data


def _compute_max_magnitude(array: np.ndarray) -> tuple[float, bool]:
    """Returns the largest finite magnitude, and whether all elements are finite."""
    finite_mask = np.isfinite(array)
    finite = array if (is_finite := bool(finite_mask.all())) else array[finite_mask]
    finite = np.abs(finite) if np.iscomplexobj(finite) else finite
    return float(max(finite.max(initial=0), -finite.min(initial=0))), is_finite
