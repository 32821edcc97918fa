"""Selects the matches with the largest estimated gain under a memory limit."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from lutjax.planning.rules import Match
from lutjax.sharding.processes import find_min_across_processes

_BUCKET_COUNT = 1000
# The rest is left for building a table, and for the model's activations.
_MAX_FREE_FRACTION = 0.5


def find_device_memory_limit(arrays: Sequence[jax.Array]) -> float:
    """Returns the bytes that precomputed data may take on the devices of `arrays`."""
    devices: set[Any] = {
        device for array in arrays for device in array.sharding.addressable_devices
    }
    statistics = (device.memory_stats() or {} for device in devices)  # a CPU has none
    free_bytes = (x["bytes_limit"] - x["bytes_in_use"] for x in statistics if "bytes_limit" in x)
    return find_min_across_processes(_MAX_FREE_FRACTION * min(free_bytes, default=math.inf))


def select_within_memory_limit(matches: Sequence[Match], memory_limit: float) -> set[str]:
    """Returns the match keys with the largest total gain that fit in `memory_limit` bytes.

    This solves the knapsack problem approximately: among the selections whose sizes fall in one
    bucket, only the best is extended.
    """
    sizes = {match.key: match.byte_count for match in matches}
    if sum(sizes.values()) <= memory_limit:
        return set(sizes)
    # For each bucket: the gain, the size and the keys of its best selection.
    best: dict[int, tuple[float, int, tuple[str, ...]]] = {0: (0, 0, ())}
    for key, size in sizes.items():
        key_gain = sum(match.gain for match in matches if match.key == key)
        for gain, used_bytes, keys in list(best.values()):
            total_gain, total_bytes = gain + key_gain, used_bytes + size
            bucket = int(total_bytes * _BUCKET_COUNT / max(memory_limit, 1))
            if total_bytes <= memory_limit and total_gain > best.get(bucket, (0,))[0]:
                best[bucket] = total_gain, total_bytes, (*keys, key)
    return set(max(best.values(), key=lambda selection: selection[0])[2])
