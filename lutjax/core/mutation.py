"""Detects the changes that a function makes to the NNX objects among its arguments."""

from collections.abc import Hashable
from typing import Any

import jax

from lutjax.core.flax_modules import get_nnx, is_nnx_object


def format_path(keys: tuple[Hashable, ...]) -> str:
    """Returns a key path as `a/b/c`, without the `value` key of a Flax variable."""
    return jax.tree_util.keystr(keys, simple=True, separator="/").removesuffix("/value")


class NnxSnapshot:
    """The attributes and variables of one NNX object at one time."""

    def __init__(self, node: Any, name: str) -> None:
        self.node, self._name = node, name
        self._graphdef, self._leaves = self._flatten()

    def _flatten(self) -> tuple[Hashable, dict[str, Any]]:
        graphdef, state = get_nnx().split(self.node)
        leaves, tree = jax.tree.flatten_with_path(state)
        prefix = (jax.tree_util.DictKey(self._name),) if self._name else ()
        return (graphdef, tree), {format_path((*prefix, *keys)): leaf for keys, leaf in leaves}

    def find_replaced_leaves(self) -> dict[str, tuple[Any, Any]]:
        """Returns the old and the new value of each leaf assigned after the snapshot, by path.

        Added variables and changed attributes have None for both.
        """
        graphdef, leaves = self._flatten()
        replaced = {
            path: (self._leaves[path], new) if path in self._leaves else (None, None)
            for path, new in leaves.items()
            if new is not self._leaves.get(path)
        }
        if graphdef != self._graphdef and leaves.keys() <= self._leaves.keys():
            replaced[f"the attributes of {self._name or 'the module'}"] = None, None
        return replaced


def take_nnx_snapshots(tree: Any) -> list[NnxSnapshot]:
    """Returns a snapshot of each outermost NNX object in a pytree."""
    if not get_nnx():
        return []
    return [
        NnxSnapshot(node, format_path(keys))
        for keys, node in jax.tree.leaves_with_path(tree, is_leaf=is_nnx_object)
        if is_nnx_object(node)
    ]
