"""Matches nearest-neighbour upsampling by integer factors, from `jax.image.resize` or `repeat`."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from lutjax.graph import jaxprs
from lutjax.graph.nodes import Node, Value, get_backward_slice
from lutjax.graph.patterns.axes import match_reshaped_axes
from lutjax.graph.patterns.elementwise import is_elementwise_expression
from lutjax.graph.replay import evaluate_values
from lutjax.sharding.arrays import is_traced

# The limits of the backward search in `diagnose_upsampling`.
_MAX_VISITED_VALUES = 24
_TRAVERSED_PRIMITIVES = ("concatenate", "pad", "slice", "rev", "stop_gradient", "name")


@dataclasses.dataclass(frozen=True)
class Upsampling:
    """A value that is `source`, reshaped and cast, with each element repeated `factors` times."""

    source: Value
    factors: tuple[int, ...]


def match_upsampling(value: Value, axes: Sequence[int]) -> Upsampling:
    """Returns the upsampling of `value` along `axes`. If there is none, its source is `value`."""
    upsampling, dtype = Upsampling(value, (1,) * len(axes)), value.dtype
    # Maps each tracked axis of the current value to its index in `axes`.
    axis_indices = {axis: index for index, axis in enumerate(axes)}
    while (node := value.node) and not any(map(jax.export.is_symbolic_dim, value.shape[1:])):
        source, factors = _match_repeat(node) or _match_nearest_gather(node) or (None, {})
        if source is not None and factors.keys() <= axis_indices.keys():
            total_factors = list(upsampling.factors)
            for axis, factor in factors.items():
                total_factors[axis_indices[axis]] *= factor
            upsampling = Upsampling(source, tuple(total_factors))
            shape = tuple(size // factors.get(axis, 1) for axis, size in enumerate(value.shape))
        elif _is_pure_reshape(node) or (
            node.name == "convert_element_type" and value.dtype == dtype
        ):
            source, shape = node.inputs[0], value.shape
        else:
            break
        if shape != source.shape:
            pairs = match_reshaped_axes(source.shape, shape)
            source_axes = {new: old for old, new in reversed(pairs)}
            axis_indices = {source_axes[a]: i for a, i in axis_indices.items() if a in source_axes}
        value = source
    return upsampling


def diagnose_upsampling(value: Value, axes: Sequence[int]) -> str | None:
    """Returns why `match_upsampling` misses an upsampling shortly before `value`, if any."""
    queue, producer = [(value, tuple(axes))], value.node
    for value, axes in itertools.islice(queue, _MAX_VISITED_VALUES):
        if not (node := value.node) or not producer:
            continue
        if math.prod(match_upsampling(value, axes).factors) > 1:
            return (
                f"`{producer.name}` at {producer.source_line} is between the upsampling and the "
                "convolution; upsample last, and pad with zeros"
            )
        if _find_enlarged_axis(node) in axes:
            return "the preceding upsampling is not nearest-neighbour by an integer factor"
        if node.name == "transpose":
            permutation = node.params["permutation"]
            queue.append((node.inputs[0], tuple(permutation[axis] for axis in axes)))
        elif (
            node.name in _TRAVERSED_PRIMITIVES
            or node.is_sharding_annotation
            or is_elementwise_expression(node)
        ):
            rank = len(value.shape)
            queue += [(operand, axes) for operand in node.inputs if len(operand.shape) == rank]
    return None


def _is_pure_reshape(node: Node) -> bool:
    """Whether `node` reshapes with no effect on derivatives or devices, unlike `stop_gradient`."""
    return node.name in ("reshape", "squeeze", "broadcast_in_dim") and node.is_reshape


def _match_repeat(node: Node) -> tuple[Value, dict[int, int]] | None:
    """Matches a reshape that merges each new axis of a broadcast into the axis before it.

    Returns:
        The operand of the broadcast and the factor of each upsampled output axis, or None.
    """
    broadcast = node.inputs[0].node if node.name == "reshape" and node.is_reshape else None
    if not broadcast or broadcast.name != "broadcast_in_dim":
        return None
    source, source_axes = broadcast.inputs[0], list(broadcast.params["broadcast_dimensions"])
    source_sizes = dict(zip(source_axes, source.shape, strict=True))
    # Each size, and whether the broadcast created it. They are consumed from the last axis.
    dimensions = [
        (size, source_sizes.get(axis) != size)
        for axis, size in enumerate(node.inputs[0].shape)
        if size != 1
    ]
    factors = {}
    for axis, output_size in reversed(list(enumerate(node.outputs[0].shape))):
        merged: list[tuple[int, bool]] = []
        while dimensions and math.prod(size for size, _ in merged) != output_size:
            merged.append(dimensions.pop())
        new_flags = [is_new for _, is_new in merged]
        has_new_axes_last = new_flags == sorted(new_flags, reverse=True)
        if math.prod(size for size, _ in merged) != output_size or not has_new_axes_last:
            return None
        if any(new_flags):
            factors[axis] = math.prod(size for size, is_new in merged if is_new)
    return (source, factors) if factors and source_axes == sorted(source_axes) else None


def _match_nearest_gather(node: Node) -> tuple[Value, dict[int, int]] | None:
    """Matches a gather along one axis, at constant indices such as 0, 0, 1, 1, 2, 2.

    Returns:
        The operand of the gather and `{axis: factor}`, or None.
    """
    if (axis := _find_enlarged_axis(node)) is None:
        return None
    (source, indices), output_size = node.inputs, node.outputs[0].shape[axis]
    factor, remainder = divmod(output_size, source.shape[axis])
    leaves = [value for value in get_backward_slice([indices]) if value.node is None]
    if remainder or any(leaf.constant is None or is_traced(leaf.constant) for leaf in leaves):
        return None
    with jaxprs.suspend_tracing():
        index_array = jax.jit(lambda: evaluate_values([indices], {}))()[0]
        is_nearest = np.array_equal(np.ravel(index_array), np.arange(output_size) // factor)
    return (source, {axis: factor}) if is_nearest else None


def _find_enlarged_axis(node: Node) -> int | None:
    """Returns the axis that `node` enlarges by gathering whole slices at fixed indices, if any."""
    if node.name != "gather":
        return None
    (source, indices), dimension_numbers = node.inputs, node.params["dimension_numbers"]
    if (
        len(dimension_numbers.start_index_map) != 1
        or dimension_numbers.operand_batching_dims
        or not indices.is_input_independent
    ):
        return None
    (axis,), index_count = dimension_numbers.start_index_map, indices.shape[0]
    is_enlarged = (
        indices.shape == (index_count, 1)
        and dimension_numbers.collapsed_slice_dims == (axis,)
        and axis not in dimension_numbers.offset_dims
        and node.outputs[0].shape == (*source.shape[:axis], index_count, *source.shape[axis + 1 :])
        and not any(map(jax.export.is_symbolic_dim, (index_count, source.shape[axis])))
        and index_count > source.shape[axis] > 0
    )
    return axis if is_enlarged else None
