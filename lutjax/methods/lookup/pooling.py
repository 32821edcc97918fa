"""Matches a sequence whose only uses are element-wise operations and pooling over positions."""

import dataclasses
import math
from collections.abc import Container, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from lutjax.graph.nodes import Node, Value
from lutjax.graph.patterns.axes import apply_data_movement, track_axis
from lutjax.graph.patterns.broadcasts import UnbroadcastValue
from lutjax.graph.patterns.elementwise import ElementwiseChain, find_chains
from lutjax.ops.common.expressions import INPUT, Expression
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.lookup.pooling import Reduction

# A position is computed once for each pooling window that contains it.
_MAX_WINDOW_OVERLAP = 3
_REDUCTIONS: dict[str, Reduction] = {
    "reduce_max": "max",
    "reduce_sum": "sum",
    "reduce_window_max": "max",
    "reduce_window_sum": "sum",
}


@dataclasses.dataclass(frozen=True)
class PoolingMatch:
    """`output` is the result of `chain`, pooled in `window`, or over all positions if it is None.

    Attributes:
        shape: the shape of the sequence.
        inner_axes: its position axis and its filter axis.
        is_mean, epilogue: applied to the pooled result, where a tail follows it.
    """

    output: Value
    reduction: Reduction
    chain: ElementwiseChain
    shape: tuple[int, ...]
    inner_axes: tuple[int, int]
    window: SpatialAxis | None
    is_mean: bool = False
    epilogue: Expression = INPUT

    @property
    def batch_shape(self) -> list[int]:
        return [size for axis, size in enumerate(self.shape) if axis not in self.inner_axes]

    @property
    def length(self) -> int:
        return self.shape[self.inner_axes[0]]

    @property
    def has_filters_last(self) -> bool:
        """Whether a globally pooled `output` is `[batch, filters]`, with the batch in any shape."""
        filter_axis = self.inner_axes[1]
        is_last = all(axis in self.inner_axes for axis in range(filter_axis, len(self.shape)))
        is_reshaped = all(node.is_reshape for node in self.chain.layout_changes)
        return is_last and is_reshaped and self.output.shape[-1:] == (self.shape[filter_axis],)

    @property
    def can_pool_first(self) -> bool:
        """Whether the chain commutes with the pooling, and so can be applied after it."""
        is_uniform = not any(map(self.varies_by_position, self.chain.operands))
        return self.reduction == "max" and is_uniform and self.chain.expression.is_monotonic

    def varies_by_position(self, operand: UnbroadcastValue) -> bool:
        return operand.shape[self.inner_axes[0]] != 1

    def read_operand(self, operand: UnbroadcastValue, values: Mapping[Value, Array]) -> Array:
        """Returns an operand of the chain as `[batch or 1, positions or 1, filters or 1]`."""
        array = jnp.moveaxis(operand.read_array(values), self.inner_axes, (-2, -1))
        if math.prod(array.shape[:-2]) != 1:
            array = jnp.broadcast_to(array, (*self.batch_shape, *array.shape[-2:]))
        return array.reshape(math.prod(array.shape[:-2]), *array.shape[-2:])

    def restore_layout(self, pooled: Array) -> Array:
        """Converts `[batch, windows, filters]` to the shape and dtype of `output`."""
        pooled = pooled.reshape(*self.batch_shape, *pooled.shape[1:])
        pooled = jnp.moveaxis(pooled, (-2, -1), self.inner_axes)
        pooled = apply_data_movement(self.chain.layout_changes, pooled, self.inner_axes[0])
        return pooled.reshape(self.output.shape).astype(self.output.dtype)


def match_poolings(
    sequence: Value, position_axis: int, filter_axis: int, unavailable: Container[Value]
) -> list[PoolingMatch]:
    """Returns the poolings of `sequence`, or an empty list if any use needs the unpooled array.

    `unavailable` holds the values that cannot be operands, because they may not be computed yet.
    """
    chains = list(find_chains(sequence, True, lambda node: node.name in _REDUCTIONS))
    if not (chains and chains[-1].sink and chains[-1].is_closed):
        return []
    inner_axes = position_axis, filter_axis
    for operand in chains[-1].operands:
        if operand.value in unavailable or all(operand.shape[axis] != 1 for axis in inner_axes):
            return []
    matches = []
    for chain in chains:
        if node := chain.sink:
            axis = track_axis(chain.layout_changes, position_axis)
            if axis is None or not _is_fusible_pooling(node, axis):
                return []
            reduction, window = _REDUCTIONS[node.name], _get_window(node, axis)
            [output] = node.outputs
            matches.append(
                PoolingMatch(output, reduction, chain, sequence.shape, inner_axes, window)
            )
    return matches


def _is_fusible_pooling(node: Node, position_axis: int) -> bool:
    """Returns whether the node pools over the positions alone, in a way that is worth fusing."""
    if not jnp.issubdtype(node.outputs[0].dtype, jnp.floating):
        return False
    params, input_shape = node.params, node.inputs[0].shape
    other_axes = [axis for axis in range(len(input_shape)) if axis != position_axis]
    if "axes" in params:
        is_only_axis = all(input_shape[axis] == 1 for axis in other_axes if axis in params["axes"])
        return position_axis in params["axes"] and is_only_axis
    sizes, padding, shape = params["window_dimensions"], params["padding"], node.outputs[0].shape
    window = _get_window(node, position_axis)
    return (
        all((sizes[a], shape[a], *padding[a]) == (1, input_shape[a], 0, 0) for a in other_axes)
        and all(params["window_strides"][a] == 1 or shape[a] == 1 for a in other_axes)
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
        and (window is None or _is_worth_fusing(window, padding[position_axis]))
    )


def _get_window(node: Node, axis: int) -> SpatialAxis | None:
    """Returns the pooling window of the node, or None if it pools over all of `axis`."""
    if "axes" in node.params:
        return None
    size, stride, (low, high) = (
        node.params[name][axis] for name in ("window_dimensions", "window_strides", "padding")
    )
    length, window_count = node.inputs[0].shape[axis], node.outputs[0].shape[axis]
    is_global = (size, low, high) == (length, 0, 0)
    return None if is_global else SpatialAxis(length, window_count, size, stride, padding_low=low)


def _is_worth_fusing(window: SpatialAxis, padding: tuple[int, int]) -> bool:
    sizes = window.output_size, window.tap_count
    if any(map(jax.export.is_symbolic_dim, sizes)) or not window.output_size:
        return False
    is_never_empty = all(0 <= size < window.tap_count for size in padding)
    return is_never_empty and 1 < window.tap_count <= _MAX_WINDOW_OVERLAP * window.stride
