"""Tracks axes through the nodes of a graph, by identity and never by size alone."""

import math
from collections.abc import Iterable, Mapping, Sequence

from jax import Array, lax

from lutjax.graph.nodes import Node, Value

# Each axis of their output is the same axis of an operand, if it keeps its size and order.
_ALIGNED_PRIMITIVES = ("slice", "dynamic_slice", "dynamic_update_slice", "split", "concatenate")

type Shape = tuple[int, ...]


def match_reshaped_axes(old_shape: Shape, new_shape: Shape) -> list[tuple[int, int]]:
    """Returns the `(old axis, new axis)` pairs that are the same axis in a reshape.

    An axis of size 1 can be in several pairs, and an axis that is split or merged is in none.
    """
    return [
        (old_axis, new_axis)
        for old_axis, old_size in enumerate(old_shape)
        for new_axis, new_size in enumerate(new_shape)
        if old_size == new_size
        and math.prod(new_shape[:new_axis]) == math.prod(old_shape[:old_axis])
    ]


def match_axes(node: Node, operand_index: int = 0, output_index: int = 0) -> list[tuple[int, int]]:
    """Returns the `(operand axis, output axis)` pairs of the axes that `node` keeps whole."""
    old_shape, new_shape = node.inputs[operand_index].shape, node.outputs[output_index].shape
    if node.is_reshape:
        return match_reshaped_axes(old_shape, new_shape)
    old_axes, new_axes = _list_kept_axes(node, operand_index, len(old_shape), len(new_shape))
    pairs = zip(old_axes, new_axes, strict=False)
    return [(old, new) for old, new in pairs if old_shape[old] == new_shape[new]]


def _list_kept_axes(
    node: Node, operand_index: int, old_rank: int, new_rank: int
) -> tuple[Sequence[int], Sequence[int]]:
    """Returns the operand's axes that reach the output, and the output's axis for each."""
    params, old_axes, new_axes = node.params, range(old_rank), range(new_rank)
    numbers = params.get("dimension_numbers", ())
    match node.name, operand_index:
        case "transpose", 0:
            return params["permutation"], new_axes
        case "broadcast_in_dim", 0:
            return old_axes, params["broadcast_dimensions"]
        case "stack", _:
            return old_axes, _omit_axes(new_rank, [params["axis"]])
        case "unstack", 0:
            return _omit_axes(old_rank, [params["axis"]]), new_axes
        case "rev", 0:
            return (_omit_axes(old_rank, params["dimensions"]),) * 2
        case "gather", 0:
            dropped_axes = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            return _omit_axes(old_rank, dropped_axes), numbers.offset_dims
        case "gather", 1:
            return old_axes, _omit_axes(new_rank, numbers.offset_dims)
        case "scatter", 2:
            dropped_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
            return numbers.update_window_dims, _omit_axes(new_rank, dropped_axes)
        case "conv_general_dilated", 1:
            return numbers.rhs_spec[:1], numbers.out_spec[1:2]
        case "dot_general", _:
            contracted_axes, batch_axes = (pair[operand_index] for pair in numbers)
            free_axes = _omit_axes(old_rank, [*contracted_axes, *batch_axes])
            start = new_rank - len(free_axes) if operand_index else len(batch_axes)
            return free_axes, new_axes[start:]
    is_aligned = node.is_elementwise or node.name in _ALIGNED_PRIMITIVES
    return (old_axes, new_axes) if is_aligned else ((), ())


def _omit_axes(rank: int, omitted_axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in omitted_axes]


def track_axis(nodes: Iterable[Node], axis: int | None) -> int | None:
    """Returns the axis that `axis` becomes after consecutive nodes, or None if it is not kept."""
    for node in nodes:
        axis = None if axis is None else dict(match_axes(node)).get(axis)
    return axis


def find_weight_axes(value: Value, axes: Iterable[int]) -> list[tuple[str, int]]:
    """Returns the path and the axis of each weight that some `axes` of `value` come from."""
    visited = [(value, axis) for axis in axes]
    for value, axis in visited:
        if node := value.node:
            index = node.outputs.index(value)
            sources = [(scope.outputs[index], axis) for scope in node.scopes if node.is_call]
            for operand_index, operand in enumerate(() if node.bodies else node.inputs):
                pairs = match_axes(node, operand_index, index)
                sources += [(operand, old) for old, new in pairs if new == axis]
            visited += [source for source in sources if source not in visited]
    return [(value.path, axis) for value, axis in visited if value.path is not None]


def is_layout_change(node: Node) -> bool:
    return node.is_reshape or node.name == "transpose"


def apply_data_movement(
    nodes: Iterable[Node],
    array: Array,
    axis: int | None = None,
    values: Mapping[Value, Array] | None = None,
) -> Array:
    """Applies consecutive layout changes and slices to another array than their operand.

    Args:
        nodes: they keep `axis` whole.
        array: has the shape of the first node's operand, except along `axis`.
        axis: the axis that may have another size, or None.
        values: holds the start indices of dynamic slices.
    """
    for node in nodes:
        shape, params = list(node.outputs[0].shape), node.params
        limits = list(params.get("limit_indices", shape))
        if axis is not None:
            size, axis = array.shape[axis], dict(match_axes(node))[axis]
            shape[axis] = limits[axis] = size
        if node.name == "transpose":
            array = array.transpose(params["permutation"])
        elif node.name == "slice":
            array = lax.slice(array, params["start_indices"], limits, params["strides"])
        elif node.name == "dynamic_slice":
            starts = [(values or {})[start] for start in node.inputs[1:]]
            array = lax.dynamic_slice(array, starts, shape, allow_negative_indices=False)
        else:
            array = array.reshape(shape)
    return array


def invert_layout_change(node: Node, shape: Shape) -> tuple[Shape, Shape]:
    """Converts an array that broadcasts to the node's output to one that does to its operand.

    Returns:
        The shape that the array must be broadcast to first, and its shape afterwards.
    """
    new_axes = dict(match_axes(node))
    # Axes that are split or merged can stay broadcast only if all of them are.
    is_constant = all(size == 1 for axis, size in enumerate(shape) if axis not in new_axes.values())
    expanded_shape = tuple(
        shape[axis] if is_constant or axis in new_axes.values() else size
        for axis, size in enumerate(node.outputs[0].shape)
    )
    return expanded_shape, tuple(
        shape[new_axes[axis]] if axis in new_axes else 1 if is_constant else size
        for axis, size in enumerate(node.inputs[0].shape)
    )
