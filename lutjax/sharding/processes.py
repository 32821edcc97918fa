"""Ensures that all processes of a job build the same plan.

Processes with different programs would hang or compute wrong results. Each public function here is
a collective operation that all processes must call. In a single-process job they do nothing.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from lutjax.sharding.arrays import device_put_like


class ProcessMismatchError(ValueError):
    """Raised when the processes of a job disagree about a value that must be equal."""


def _is_single_process() -> bool:
    return jax.device_count() == jax.local_device_count()


def _is_fully_local(leaf: object) -> bool:
    """Returns whether `leaf` is a numeric array whose elements are all in this process."""
    if not (isinstance(leaf, jax.Array | np.ndarray) and isinstance(leaf.dtype, np.dtype)):
        return False
    return isinstance(leaf, np.ndarray) or leaf.is_fully_addressable or leaf.is_fully_replicated


def _allgather_bytes(data: bytes) -> np.ndarray:
    """Returns the `data` of each process, as `[process_count, len(data)]`."""
    # `process_allgather` uses a separate mesh.
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(np.frombuffer(data, np.uint8))


def find_min_across_processes(value: float) -> float:
    if _is_single_process():
        return value
    return float(_allgather_bytes(np.float64(value).tobytes()).view(np.float64).min())


def check_equal_across_processes(tree: Any, description: str, remedy: str) -> None:
    """Checks that `tree` is equal in all processes.

    Args:
        tree: a pytree. Arrays are compared by shape and dtype, and by contents if they are fully
            local. Other leaves are compared by `repr`.
        description: names `tree` in the error message.
        remedy: the last sentence of the error message.

    Raises:
        ProcessMismatchError: if `tree` differs, or another process has failed.
    """
    if _is_single_process():
        return
    checksum = hashlib.sha256(description.encode())
    for leaf in jax.tree.leaves(tree):
        checksum.update(repr((leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else leaf).encode())
        checksum.update(np.asarray(leaf).tobytes() if _is_fully_local(leaf) else b"")
    checksums = _allgather_bytes(checksum.digest())
    if mismatched := np.flatnonzero((checksums != checksums[0]).any(axis=1)).tolist():
        raise ProcessMismatchError(
            f"Processes 0 and {mismatched[0]} differ in {description}, or one of them has failed. "
            f"All processes must build the same program. {remedy}"
        )


def broadcast_example(example: Any) -> Any:
    """Returns the `example` of process 0, because each process may have passed a different one."""
    if _is_single_process():
        return example
    leaf_types = [
        repr((leaf.shape, leaf.dtype, _is_fully_local(leaf))) for leaf in jax.tree.leaves(example)
    ]
    check_equal_across_processes(
        leaf_types, "the example's shapes", "Pass the same shapes and dtypes in every process."
    )

    def broadcast_leaf(leaf: Any) -> Any:
        if not (_is_fully_local(leaf) and leaf.size):
            return leaf
        gathered = _allgather_bytes(np.asarray(leaf).tobytes())
        contents = gathered[0].view(leaf.dtype).reshape(leaf.shape)
        return leaf if (gathered == gathered[0]).all() else device_put_like(leaf, contents)

    return jax.tree.map(broadcast_leaf, example)


@contextlib.contextmanager
def propagate_failure() -> Iterator[None]:
    """On an exception, makes the next check fail in the other processes, instead of hanging."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, ProcessMismatchError):
            with contextlib.suppress(ProcessMismatchError):
                check_equal_across_processes((), "failure", "")
        raise
