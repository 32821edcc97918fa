"""Times calls on an accelerator, without the time that Python takes to dispatch them."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

# JAX makes the caller wait once 32 programs are in flight.
MAX_QUEUED_CALLS = 24
# Long enough to dispatch that many calls.
_MIN_DELAY_SECONDS = 0.003
_DELAY_SIZES = 512, 1024, 2048, 4096
_DELAY_PRODUCT_COUNT = 2


def find_accelerator(results: Any) -> Any:
    """Returns a device that holds one of the arrays in `results`, or None if that is a CPU."""
    arrays = (leaf for leaf in jax.tree.leaves(results) if isinstance(leaf, jax.Array))
    devices: Any = (device for array in arrays for device in array.sharding.addressable_devices)
    return next((device for device in devices if device.platform != "cpu"), None)


def time_queued_calls(run_calls: Callable[[], object], device: Any) -> float:
    """Returns the seconds for which the calls that `run_calls` dispatches keep `device` busy.

    They are queued behind a delay, and timed from its end, so they run without gaps. If their
    dispatch takes longer than the delay, as when they wait for the host, that wait is counted.
    """
    with jax.set_mesh(None):
        run_delay, delay_seconds = _build_delay(device)
        start, delay = time.perf_counter(), run_delay()
    results = run_calls()
    if delay.is_ready():
        start = min(start + delay_seconds, time.perf_counter())
    else:
        delay.block_until_ready()
        start = time.perf_counter()
    jax.block_until_ready(results)
    return time.perf_counter() - start


@functools.cache
def _build_delay(device: Any) -> tuple[Callable[[], Any], float]:
    """Returns a function that keeps the device busy, and for how long."""
    seed = jax.device_put(np.float32(0), device)
    for size in _DELAY_SIZES:
        run_delay = functools.partial(_multiply_repeatedly, seed, size)
        run_delay().block_until_ready()
        if (seconds := min(_time_call(run_delay) for _ in range(3))) >= _MIN_DELAY_SECONDS:
            break
    return run_delay, seconds


@functools.partial(jax.jit, static_argnums=1)
def _multiply_repeatedly(seed: jax.Array, size: int) -> jax.Array:
    matrix = jax.lax.optimization_barrier(jax.lax.broadcast(seed, (size, size)))
    for _ in range(_DELAY_PRODUCT_COUNT):
        matrix = jax.lax.dot(matrix, matrix, precision="highest")
    return matrix.sum()


def _time_call(function: Callable[[], jax.Array]) -> float:
    start = time.perf_counter()
    function().block_until_ready()
    return time.perf_counter() - start
