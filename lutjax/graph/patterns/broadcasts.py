"""Finds the value behind broadcasts and casts, which is smaller and cheaper to read."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from lutjax.graph.nodes import Node, Value
from lutjax.graph.patterns.axes import invert_layout_change


@dataclasses.dataclass(frozen=True)
class UnbroadcastValue:
    """A value, represented without the repetition that its broadcasts introduce.

    Attributes:
        source: the value before the broadcasts and casts.
        nodes: the broadcasts, casts and sharding annotations after `source`, in program order.
        compact_shape: the value's shape, with size 1 along each axis that is broadcast.
        layout_changes: reshapes and transposes to invert, to read it in an earlier layout.
    """

    source: Value
    nodes: tuple[Node, ...]
    compact_shape: tuple[int, ...]
    layout_changes: tuple[Node, ...] = ()

    @property
    def value(self) -> Value:
        """The value after the broadcasts and casts."""
        return self.nodes[-1].outputs[0] if self.nodes else self.source

    @property
    def shape(self) -> tuple[int, ...]:
        """`compact_shape` in the layout before `layout_changes`."""
        shape = self.compact_shape
        for node in reversed(self.layout_changes):
            _, shape = invert_layout_change(node, shape)
        return shape

    def read_array(self, values: Mapping[Value, ArrayLike]) -> Array:
        """Returns the array of `source` in `values`, cast like `value` and reshaped to `shape`."""
        array = jnp.asarray(values[self.source], self.source.dtype)
        for node in self.nodes:
            if node.name == "broadcast_in_dim":
                shape = _expand_shape(array.shape, node)
                array = lax.broadcast_in_dim(array, shape, node.params["broadcast_dimensions"])
            array = array.astype(node.outputs[0].dtype)
        array = array.reshape(self.compact_shape)
        for node in reversed(self.layout_changes):
            expanded_shape, shape = invert_layout_change(node, array.shape)
            if node.name == "transpose":
                array = array.transpose(np.argsort(node.params["permutation"]))
            else:
                array = jnp.broadcast_to(array, expanded_shape).reshape(shape)
        return array

    @property
    def scalar(self) -> Any:
        """The value as a NumPy scalar if `source` is a scalar constant, and otherwise None."""
        if not self.source.is_concrete_scalar:
            return None
        scalar = np.asarray(self.source.constant, self.source.dtype)
        for node in self.nodes:
            scalar = scalar.astype(node.outputs[0].dtype)
        return scalar[()]


def strip_broadcasts(value: Value, rank: int) -> UnbroadcastValue:
    """Returns `value` without its broadcasts and casts. A scalar gets `rank` axes of size 1."""
    nodes: list[Node] = []
    while (node := value.node) and (
        node.is_sharding_annotation or node.name in ("broadcast_in_dim", "convert_element_type")
    ):
        nodes.insert(0, node)
        value = node.inputs[0]
    shape = value.shape
    for node in nodes:
        if node.name == "broadcast_in_dim":
            shape = _expand_shape(shape, node)
    return UnbroadcastValue(value, tuple(nodes), shape or (1,) * rank)


def find_broadcast_source(value: Value, candidates: Container[Value]) -> Value | None:
    """Returns the first of `candidates` in the chain of broadcasts and casts before `value`."""
    sources = (node.inputs[0] for node in strip_broadcasts(value, 0).nodes)
    return next((source for source in sources if source in candidates), None)


def is_zero(value: Value) -> bool:
    """Returns whether `value` is the scalar constant 0, possibly broadcast or cast."""
    return bool(strip_broadcasts(value, 0).scalar == 0)


def _expand_shape(shape: tuple[int, ...], broadcast: Node) -> tuple[int, ...]:
    """Returns `shape` with size 1 inserted at each axis that `broadcast` adds."""
    sizes = dict(zip(broadcast.params["broadcast_dimensions"], shape, strict=True))
    return tuple(sizes.get(axis, 1) for axis in range(len(broadcast.outputs[0].shape)))
