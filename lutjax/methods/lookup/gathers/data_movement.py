"""Data movement on a `GatherSum`: it moves indices along positions, and columns along features."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.graph.nodes import Node
from lutjax.graph.patterns.broadcasts import is_zero
from lutjax.methods.lookup.gathers.gather_sum import GatherSum, add_aligned, get_position_shape
from lutjax.methods.lookup.gathers.gather_term import (
    MIXES_POSITIONS,
    GatherTerm,
    Shape,
    UnsupportedOperationError,
    concatenate_indices,
    replace_item,
)
from lutjax.methods.lookup.gathers.lazy_expression import LazyExpression
from lutjax.methods.lookup.gathers.sources import make_single_term, make_term_without_ids
from lutjax.ops.lookup.convolution import ScaledIndices

# A node's inputs, with None for each that is not a `GatherSum`.
type Operands = Sequence[GatherSum | None]

OPERAND_WITHOUT_IDS = "combines the embeddings with an array that does not come from ids"
_INDEXES_FEATURES = "selects features by a dynamic index"


def propagate_data_movement(node: Node, operands: Operands) -> list[GatherSum] | None:
    """Returns the node's outputs, or None if it does more than rearrange elements.

    Raises:
        UnsupportedOperationError: if an output is not a `GatherSum`.
    """
    if node.name in ("concatenate", "stack"):
        return [_propagate_concatenate(node, operands)]
    handler = _propagate_reshape if node.is_reshape else _HANDLERS.get(node.name)
    if handler is None:
        return None
    if operands[0] is None:
        raise UnsupportedOperationError("selects from an array that depends on the inputs")
    return handler(node, operands[0])


def is_data_movement(node: Node) -> bool:
    """Returns whether the node's outputs hold nothing but elements of its first input."""
    return node.is_reshape or node.name in _HANDLERS


def _propagate_reshape(node: Node, operand: GatherSum) -> list[GatherSum]:
    return [operand.reshape(node.outputs[0].shape)]


def _propagate_transpose(node: Node, operand: GatherSum) -> list[GatherSum]:
    permutation = node.params["permutation" if node.name == "transpose" else "dimensions"]
    return _propagate_reshape(node, operand.transpose(permutation))


def _propagate_broadcast(node: Node, operand: GatherSum) -> list[GatherSum]:
    shape, output_axes = node.outputs[0].shape, node.params["broadcast_dimensions"]
    sizes = dict(zip(output_axes, operand.shape, strict=True))
    operand = operand.transpose(np.argsort(output_axes).tolist())
    return [operand.reshape(tuple(sizes.get(a, 1) for a in range(len(shape)))).broadcast_to(shape)]


def _slice_axis(operand: GatherSum, axis: int, start: int, end: int, step: int = 1) -> GatherSum:
    if (start, end, step) == (0, operand.shape[axis], 1):
        return operand
    if operand.feature_shape[axis] != 1:
        return operand.take_features(axis, np.array(range(start, end, step)))
    return operand.rearrange_positions(
        axis,
        (end - start + step - 1) // step,
        ("slice", start, step),
        lambda a, _: lax.slice_in_dim(a, start, end, step, axis),
    )


def _propagate_slice(node: Node, operand: GatherSum) -> list[GatherSum]:
    starts, ends = node.params["start_indices"], node.params["limit_indices"]
    for axis, step in enumerate(node.params["strides"] or (1,) * len(starts)):
        operand = _slice_axis(operand, axis, starts[axis], ends[axis], step)
    return [operand]


def _propagate_split(node: Node, operand: GatherSum) -> list[GatherSum]:
    sizes = node.params.get("sizes", (1,) * len(node.outputs))
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [
        _slice_axis(operand, node.params["axis"], start, end).reshape(output.shape)
        for (start, end), output in zip(bounds, node.outputs, strict=True)
    ]


def _propagate_reverse(node: Node, operand: GatherSum) -> list[GatherSum]:
    def reverse_axis(operand: GatherSum, axis: int) -> GatherSum:
        size = operand.shape[axis]
        if operand.feature_shape[axis] != 1:
            return operand.take_features(axis, np.arange(size)[::-1])
        return operand.rearrange_positions(axis, size, "reverse", lambda a, _: jnp.flip(a, axis))

    return [functools.reduce(reverse_axis, node.params["dimensions"], operand)]


def _pad_features(operand: GatherSum, axis: int, size: int, low: int, step: int = 1) -> GatherSum:
    """Pads a feature axis to `size` with zeros. Feature `n` moves to `low + n * step`."""
    sources, remainders = np.divmod(np.arange(size) - low, step)
    is_valid = (remainders == 0) & (sources >= 0) & (sources < operand.shape[axis])
    return operand.take_features(axis, np.where(is_valid, sources, -1))


def _pad_axis(operand: GatherSum, axis: int, padding: tuple[int, int, int], size: int) -> GatherSum:
    """Pads `axis` to `size` with zeros. `padding` is `(low, high, interior)`, as in `lax.pad`."""

    def pad_positions(array: Array, fill_value: int) -> Array:
        config = replace_item(((0, 0, 0),) * array.ndim, axis, padding)
        return lax.pad(array, jnp.asarray(fill_value, array.dtype), config)

    if operand.feature_shape[axis] != 1:
        return _pad_features(operand, axis, size, padding[0], padding[2] + 1)
    operand = operand.rearrange_positions(axis, size, ("pad", padding), pad_positions)
    return operand.map_terms(lambda term: term.replace(has_masked_indices=True))


def _propagate_pad(node: Node, operand: GatherSum) -> list[GatherSum]:
    if not is_zero(node.inputs[1]):
        raise UnsupportedOperationError("has a padding value that is not the constant 0")
    for axis, padding in enumerate(node.params["padding_config"]):
        if tuple(padding) != (0, 0, 0):
            operand = _pad_axis(operand, axis, padding, node.outputs[0].shape[axis])
    return [operand]


def _propagate_dynamic_slice(node: Node, operand: GatherSum) -> list[GatherSum]:
    def slice_positions(axis: int, size: int, array: Array, _: int, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)

    for axis, size in enumerate(node.params["slice_sizes"]):
        if size == operand.shape[axis]:
            continue
        if operand.feature_shape[axis] != 1:
            raise UnsupportedOperationError(_INDEXES_FEATURES)
        function = functools.partial(slice_positions, axis, size)
        start = node.inputs[1 + axis]
        operand = operand.rearrange_positions(axis, size, "dynamic_slice", function, start)
    return [operand]


def _propagate_gather(node: Node, operand: GatherSum) -> list[GatherSum]:
    """Gathers positions, as `take_along_axis` and nearest-neighbour resizing do."""
    params, (_, indices), [output] = node.params, node.inputs, node.outputs
    dimensions, sizes, mode = params["dimension_numbers"], params["slice_sizes"], params["mode"]
    dropped_axes = (*dimensions.collapsed_slice_dims, *dimensions.operand_batching_dims)
    if any(sizes[axis] != operand.shape[axis] for axis in operand.feature_axes):
        raise UnsupportedOperationError(_INDEXES_FEATURES)
    kept_sizes = (n for axis, n in enumerate(operand.feature_shape) if axis not in dropped_axes)
    feature_sizes = dict(zip(dimensions.offset_dims, kept_sizes, strict=True))
    feature_shape = tuple(feature_sizes.get(axis, 1) for axis in range(len(output.shape)))
    position_shape = get_position_shape(output.shape, feature_shape)
    sizes = get_position_shape(sizes, operand.feature_shape)
    label = "gather", dimensions, sizes, mode
    has_fill = mode == lax.GatherScatterMode.FILL_OR_DROP

    def gather_positions(array: Array, fill_value: int, indices: Array) -> Array:
        def gather_channel(channel: Array) -> Array:
            return lax.gather(channel, indices, dimensions, sizes, mode=mode, fill_value=fill_value)

        return jax.vmap(jax.vmap(gather_channel, -1, -1), -1, -1)(array)

    def gather_term(term: GatherTerm) -> GatherTerm:
        term = term.broadcast_to(operand.position_shape)
        term = term.map_indices(label, gather_positions, position_shape, indices)
        return term.replace(has_masked_indices=term.has_masked_indices or has_fill)

    result = operand.map_terms(gather_term, shape=output.shape, feature_shape=feature_shape)
    if not has_fill:
        return [result]

    def compute_fill_ids(indices: Array) -> Array:
        """Returns 0 where `indices` are out of range, and -1 elsewhere."""
        zeros = jnp.zeros((*operand.position_shape, 1, 1), jnp.int32)
        return -1 - gather_positions(zeros, -1, indices)

    ids = LazyExpression(("fill_ids", label, operand.position_shape), compute_fill_ids, indices)
    row_arguments = result.feature_count, params["fill_value"], output.dtype
    row = LazyExpression(("full", *row_arguments), lambda: jnp.full(*row_arguments))
    fill = make_single_term(output.shape, feature_shape, ids, row, id_count=1)
    return [result.replace_terms([*result.terms, fill.terms[0].replace(has_masked_indices=True)])]


def _propagate_concatenate(node: Node, operands: Operands) -> GatherSum:
    is_stack, shape = node.name == "stack", node.outputs[0].shape
    axis = node.params["axis" if is_stack else "dimension"]
    sizes = [1 if is_stack else value.shape[axis] for value in node.inputs]
    shapes = [replace_item(shape, axis, size) for size in sizes]
    sums = {i: operand.reshape(shapes[i]) for i, operand in enumerate(operands) if operand}
    feature_axes = {a for operand in sums.values() for a in operand.feature_axes}
    # Stacked vectors are channels, unless they are further positions of one embedding.
    rows_keys = {tuple(term.rows_key for term in operand.terms) for operand in sums.values()}
    if set(sizes) == {1} and len(sums) == len(sizes) and len(rows_keys) > 1:
        feature_axes.add(axis)

    parts: list[GatherSum | None] = []
    for index, (value, part_shape) in enumerate(zip(node.inputs, shapes, strict=True)):
        if index in sums:
            parts.append(sums[index].convert_to_features(feature_axes))
        elif is_zero(value) or 0 in value.shape:
            parts.append(None)
        elif value.is_input_independent or axis in feature_axes:
            input_axes = [a for a in range(len(shape)) if not is_stack or a != axis]
            feature_shape = tuple(part_shape[a] if a in feature_axes else 1 for a in input_axes)
            part = make_term_without_ids(value, value.shape, feature_shape)
            parts.append(part.reshape(part_shape))
        else:
            raise UnsupportedOperationError(OPERAND_WITHOUT_IDS)
    if axis not in feature_axes:
        return _concatenate_positions(parts, shapes, axis, shape)
    if any(map(jax.export.is_symbolic_dim, sizes)):
        raise UnsupportedOperationError(MIXES_POSITIONS)
    pairs = zip(parts, itertools.accumulate(sizes, initial=0), strict=False)
    return add_aligned([_pad_features(part, axis, shape[axis], low) for part, low in pairs if part])


def _concatenate_positions(
    parts: Operands, shapes: Sequence[Shape], axis: int, output_shape: Shape
) -> GatherSum:
    """Merges terms that have the same rows, with index -1 where a part has no such term."""
    first_part = next(part for part in parts if part)
    groups: dict[Hashable, dict[int, GatherTerm]] = collections.defaultdict(dict)
    for index, part in enumerate(parts):
        occurrences = collections.Counter[Hashable]()
        for term in part.terms if part else ():
            occurrences[key := (term.rows_key, term.repeat_count)] += 1
            groups[key, occurrences[key]][index] = term

    def concatenate_terms(terms_by_part: dict[int, GatherTerm]) -> GatherTerm:
        terms, position_shape = list(terms_by_part.values()), first_part.position_shape
        indices = []
        for index, shape in enumerate(replace_item(position_shape, axis, s[axis]) for s in shapes):
            if index in terms_by_part:
                indices.append(terms_by_part[index].broadcast_to(shape).indices)
            else:
                indices_shape = (*shape, terms[0].repeat_count, terms[0].channel_count)
                indices.append(_make_masked_indices(indices_shape))
        scale_kinds = {term.scale_kind for term in terms}
        concatenate = functools.partial(concatenate_indices, axis=axis)
        return terms[0].replace(
            indices=LazyExpression(("concat", axis, shapes), concatenate, *indices),
            shape=replace_item(position_shape, axis, output_shape[axis]),
            has_masked_indices=len(terms) < len(parts) or any(t.has_masked_indices for t in terms),
            scale_kind=next((kind for kind in ("float", "mask") if kind in scale_kinds), None),
            is_raw=any(term.is_raw for term in terms),
            sum_node=next((term.sum_node for term in terms if term.sum_node), None),
        )

    terms = tuple(map(concatenate_terms, groups.values()))
    return GatherSum(output_shape, first_part.feature_shape, terms)


def _make_masked_indices(shape: Shape) -> LazyExpression:
    return LazyExpression(("masked", shape), lambda: ScaledIndices(jnp.full(shape, -1, jnp.int32)))


_HANDLERS: dict[str, Callable[[Node, GatherSum], list[GatherSum]]] = {
    "transpose": _propagate_transpose,
    "reshape": _propagate_transpose,
    "broadcast_in_dim": _propagate_broadcast,
    "slice": _propagate_slice,
    "split": _propagate_split,
    "unstack": _propagate_split,
    "rev": _propagate_reverse,
    "pad": _propagate_pad,
    "dynamic_slice": _propagate_dynamic_slice,
    "gather": _propagate_gather,
}
