"""SHA-256 checksums of arrays."""

import concurrent.futures
import hashlib
from collections.abc import Mapping

import jax
import numpy as np

from lutjax.sharding.arrays import copy_to_host


def compute_checksums(arrays: Mapping[str, jax.Array | np.ndarray]) -> dict[str, str]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        checksums = pool.map(_compute_checksum, map(copy_to_host, arrays.values()))
        return dict(zip(arrays, checksums, strict=True))


def _compute_checksum(array: np.ndarray) -> str:
    return hashlib.sha256(view_as_bytes(array)).hexdigest()


def view_as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
