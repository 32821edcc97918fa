"""Converts the user's arguments into traced arrays and static settings.

Arguments are a pair `(args, kwargs)`, and key paths start at that pair.
"""

from collections.abc import Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from lutjax.core.model import is_array
from lutjax.core.settings import copy_containers
from lutjax.sharding.arrays import is_traced


class NotAnArrayError(ValueError):
    """An argument cannot be converted to an array."""


def split_keywords(kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the keyword arguments that hold arrays, and the others, which are settings."""
    arrays = {k: v for k, v in kwargs.items() if any(map(is_array, jax.tree.leaves(v)))}
    return arrays, {k: copy_containers(v) for k, v in kwargs.items() if k not in arrays}


def get_leaf_paths(arguments: Any) -> frozenset[KeyPath]:
    return frozenset(path for path, _ in jax.tree.leaves_with_path(arguments))


def stack_sequences(
    arguments: Any, paths: Container[KeyPath], types: tuple[type, ...] = (list, tuple)
) -> Any:
    """Converts to an array each sequence whose type is in `types` and whose path is in `paths`."""

    def is_stacked(path: KeyPath, node: Any) -> bool:
        return type(node) in types and path in paths

    return jax.tree.map_with_path(
        lambda path, node: convert_to_array(node) if is_stacked(path, node) else node,
        arguments,
        is_leaf=is_stacked,
        is_leaf_takes_path=True,
    )


def convert_to_array(value: Any) -> jax.Array:
    """Like `jnp.asarray`, but raises NotAnArrayError on failure or if an integer would change."""
    if isinstance(value, jax.Ref):
        raise NotAnArrayError(
            "An argument is a jax.Ref, which optimize's checks would write to. Close over the ref, "
            "or pass its array and return the new value."
        )
    try:
        is_sequence = isinstance(value, list | tuple)
        if is_sequence and not any(map(is_traced, leaves := jax.tree.leaves(value))):
            value = np.asarray(value)
            # NumPy converts Python integers to 64 bits, which JAX would silently wrap around.
            dtype = jax.dtypes.canonicalize_dtype(value.dtype)
            if dtype.kind in "iu" and (value.astype(dtype) != value).any():
                raise OverflowError(f"it holds integers beyond the range of {dtype}")
            integers = (leaf for leaf in leaves if type(leaf) is int)
            if dtype.kind == "f" and any(int(dtype.type(n)) != n for n in integers):
                raise OverflowError(f"it mixes floats with integers that {dtype} would round")
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise NotAnArrayError(
            f"An argument of type {type(value).__name__} is not an array of numbers ({error}). "
            "Pad sequences to one length, and pass settings by name: "
            "optimize(..., kwargs={'train': False})."
        ) from None
