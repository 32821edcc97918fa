"""Where a `GatherSum` starts: embeddings, `one_hot`, 8-bit and boolean arrays, other summands."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.graph.nodes import Node, Value, get_backward_slice
from lutjax.graph.patterns.broadcasts import UnbroadcastValue, strip_broadcasts
from lutjax.methods.lookup.gathers.gather_sum import GatherSum, get_position_shape
from lutjax.methods.lookup.gathers.gather_term import Embedding, GatherTerm, Shape, replace_item
from lutjax.methods.lookup.gathers.lazy_expression import ID, LazyExpression, make_unit_row
from lutjax.ops.common.noinline import make_opaque_constant
from lutjax.ops.lookup.convolution import ScaledIndices
from lutjax.ops.lookup.ids import clamp_ids
from lutjax.ops.lookup.table import get_table_dtype

# The exclusive upper bound of valid ids. It broadcasts along the last axis of their array.
type IdBound = int | list[int]


class Source(NamedTuple):
    """A `GatherSum` that starts at a node, and the array of ids that it reads, if there is one."""

    gather_sum: GatherSum
    ids: Value | None = None
    id_bound: IdBound = 0


def match_source(node: Node) -> Source | None:
    """Matches a gather or a dynamic slice of input-independent rows, or a one-hot encoding."""
    if node.name == "eq":
        return _match_one_hot(*node.inputs) or _match_one_hot(*node.inputs[::-1])
    if node.name not in ("gather", "dynamic_slice") or not _can_hold_rows(node.inputs[0]):
        return None
    return _match_gather(node) if node.name == "gather" else _match_dynamic_slice(node)


def _can_hold_rows(matrix: Value) -> bool:
    is_numeric = jnp.issubdtype(matrix.dtype, jnp.number) or matrix.dtype == jnp.bool_
    is_static = not any(map(jax.export.is_symbolic_dim, matrix.shape))
    return matrix.is_input_independent and is_numeric and is_static


def make_single_term(
    shape: Shape, feature_shape: Shape, ids: LazyExpression, row: LazyExpression, **fields: Any
) -> GatherSum:
    """Returns a sum of one term with these `fields`. `ids` has an element for each position."""
    position_shape = get_position_shape(shape, feature_shape)
    indices = LazyExpression(
        None, lambda ids: ScaledIndices(ids.astype(jnp.int32).reshape(*position_shape, 1, 1)), ids
    )
    columns = np.arange(math.prod(feature_shape))[None]
    term = GatherTerm(indices=indices, shape=position_shape, row=row, columns=columns, **fields)
    return GatherSum(shape, feature_shape, (term,))


def _split_into_rows(matrix: Value, slice_sizes: Shape) -> tuple[Shape, LazyExpression]:
    """Returns the shape of `matrix` with 1 on the axes that are not sliced, and its row `ID`."""
    is_sliced = [bool(size != slice_sizes[axis]) for axis, size in enumerate(matrix.shape)]
    id_shape = tuple(size if is_sliced[axis] else 1 for axis, size in enumerate(matrix.shape))
    permutation = sorted(range(len(slice_sizes)), key=lambda axis: not is_sliced[axis])
    rows = LazyExpression(
        ("rows", [(size, is_sliced[axis]) for axis, size in enumerate(matrix.shape) if size != 1]),
        lambda matrix: jnp.transpose(matrix, permutation).reshape(math.prod(id_shape), -1),
        matrix,
    )
    row = LazyExpression("row", lambda rows, id: jnp.take(rows, id, 0, mode="clip"), rows, ID)
    return id_shape, row


def _enumerate_ids(shape: Shape) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)


def _match_gather(node: Node) -> Source | None:
    """Runs the same gather on row indices, so that invalid ids are handled as in the original."""
    (matrix, ids), params, shape = node.inputs, node.params, node.outputs[0].shape
    slice_sizes, dimensions = params["slice_sizes"], params["dimension_numbers"]
    if any(n not in (1, size) for n, size in zip(slice_sizes, matrix.shape, strict=True)):
        return None
    id_shape, row = _split_into_rows(matrix, slice_sizes)
    row_count, mode, fill_value = math.prod(id_shape), params["mode"], params["fill_value"]
    fill_ids = (row_count,) if mode == lax.GatherScatterMode.FILL_OR_DROP else ()

    is_indexed_by_first_axis = id_shape[0] == row_count and not dimensions.operand_batching_dims

    def fill_if_invalid(row: Array, id: Array) -> Array:
        return jnp.where(id < row_count, row, make_opaque_constant(fill_value, row.dtype))

    def gather_ids(ids: Array) -> Array:
        if dimensions.start_index_map == (0,) and is_indexed_by_first_axis:
            return clamp_ids(ids, row_count, row_count if fill_ids else None)
        all_ids, sizes = _enumerate_ids(id_shape), (1,) * len(slice_sizes)
        return lax.gather(all_ids, ids, dimensions, sizes, mode=mode, fill_value=row_count)

    if fill_ids:
        row = LazyExpression(("fill", repr(fill_value)), fill_if_invalid, row, ID)
    row_ids = LazyExpression(("gather", id_shape, dimensions, mode), gather_ids, ids)
    feature_shape = tuple(n if a in dimensions.offset_dims else 1 for a, n in enumerate(shape))
    gather_sum = make_single_term(
        shape,
        feature_shape,
        row_ids,
        row,
        id_count=row_count + len(fill_ids),
        fill_ids=fill_ids,
        embedding=Embedding(matrix, row, fill_value) if id_shape == (matrix.shape[0], 1) else None,
    )
    return Source(gather_sum, ids, [id_shape[axis] for axis in dimensions.start_index_map])


def _match_dynamic_slice(node: Node) -> Source:
    """Matches the row of a scalar id, or consecutive rows."""
    (matrix, *starts), shape = node.inputs, tuple(node.params["slice_sizes"])
    id_shape, row = _split_into_rows(matrix, shape)
    feature_shape = tuple(size if n == 1 else 1 for size, n in zip(shape, id_shape, strict=True))
    sizes = get_position_shape(shape, feature_shape)

    def slice_ids(*starts: Array) -> Array:
        all_ids = _enumerate_ids(id_shape)
        return lax.dynamic_slice(all_ids, starts, sizes, allow_negative_indices=False)

    ids = LazyExpression(("dynamic_slice", id_shape, sizes), slice_ids, *starts)
    return Source(make_single_term(shape, feature_shape, ids, row, id_count=math.prod(id_shape)))


def _match_one_hot(ids: Value, classes: Value) -> Source | None:
    """Matches `ids == arange(count)`. An out-of-range id has no row."""
    is_integer = jnp.issubdtype(ids.dtype, jnp.integer)
    if ids.is_input_independent or not classes.is_input_independent or not is_integer:
        return None
    class_array, id_array = (strip_broadcasts(v, len(classes.shape)) for v in (classes, ids))
    iota, class_count = class_array.source.node, math.prod(class_array.shape)
    if not iota or iota.name != "iota" or jax.export.is_symbolic_dim(class_count):
        return None
    if class_count <= 1 or class_array.source.shape[iota.params["dimension"]] != class_count:
        return None
    axis, dtypes = class_array.shape.index(class_count), _get_dtypes(class_array)
    can_overflow = any(d.kind not in "iu" or jnp.iinfo(d).max < class_count - 1 for d in dtypes)
    if can_overflow or id_array.shape[axis] != 1:
        return None

    def mask_invalid_ids(ids: Array) -> Array:
        return jnp.where((ids >= 0) & (ids <= class_count - 1), ids.astype(jnp.int32), -1)

    row = LazyExpression(("one-hot", class_count), lambda id: jnp.arange(class_count) == id, ID)
    gather_sum = make_single_term(
        replace_item(id_array.shape, axis, class_count),
        class_array.shape,
        LazyExpression(("valid_ids", class_count), mask_invalid_ids, make_lazy_array(id_array)),
        row,
        id_count=class_count,
        has_masked_indices=True,
        one_hot_row=row,
    )
    shape = jnp.broadcast_shapes(ids.shape, classes.shape)
    return Source(gather_sum.broadcast_to(shape), id_array.source, class_count)


def match_pixels(value: Value) -> Source | None:
    """Matches an 8-bit or boolean array, whose elements have few enough values to be ids."""
    shape, dtype = value.shape, value.dtype
    if value.is_input_independent or dtype not in (jnp.bool_, jnp.uint8, jnp.int8):
        return None
    id_count = 2 if dtype == jnp.bool_ else 256
    ids = LazyExpression("pixels", lambda pixels: pixels.astype(jnp.uint8), value)
    row = LazyExpression(
        ("pixel", str(dtype)), lambda id: id.astype(jnp.uint8).astype(dtype)[None], ID
    )
    gather_sum = make_single_term(shape, (1,) * len(shape), ids, row, id_count=id_count)
    return Source(gather_sum, value, id_count)


def _get_dtypes(array: UnbroadcastValue) -> list[np.dtype]:
    """Returns the dtype of the source, and the dtype after each broadcast or cast."""
    return [array.source.dtype, *(node.outputs[0].dtype for node in array.nodes)]


def make_lazy_array(array: UnbroadcastValue) -> LazyExpression:
    """Returns the expression that applies the casts of `array`, but not its broadcasts."""
    casts = [str(new) for old, new in itertools.pairwise(_get_dtypes(array)) if new != old]
    return LazyExpression(
        ("cast", casts), lambda a: array.read_array({array.source: a}), array.source
    )


def make_constant_row(array: UnbroadcastValue, feature_shape: Shape) -> LazyExpression:
    """Returns `array`, which is the same at every position, as one element for each feature."""
    label = "features", [(n, f) for n, f in zip(array.shape, feature_shape, strict=True) if f != 1]
    return LazyExpression(
        label, lambda a: jnp.broadcast_to(a, feature_shape).ravel(), make_lazy_array(array)
    )


def make_term_without_ids(value: Value, shape: Shape, feature_shape: Shape) -> GatherSum:
    """Represents any array: as one row if it is a constant row, and otherwise as a dense term.

    A constant row is input-independent, and the same at every position.
    """
    rank, feature_count = len(shape), math.prod(feature_shape)
    array = strip_broadcasts(value, rank)
    is_uniform = all(n in (1, f) for n, f in zip(array.shape, feature_shape, strict=True))
    if array.source.is_input_independent and is_uniform:
        ids = LazyExpression("zero", lambda: jnp.zeros(()))
        row = make_constant_row(array, feature_shape)
        gather_sum = make_single_term(feature_shape, feature_shape, ids, row, id_count=1)
        return gather_sum.broadcast_to(shape)
    feature_axes = [axis for axis, size in enumerate(feature_shape) if size != 1]
    position_shape = get_position_shape(array.shape, feature_shape)

    def convert_to_scales(array: Array) -> ScaledIndices:
        array = jnp.broadcast_to(array, jnp.broadcast_shapes(position_shape, feature_shape))
        array = jnp.moveaxis(array, feature_axes, range(rank - len(feature_axes), rank))
        dtype = get_table_dtype(array.dtype)
        scales = array.reshape(*position_shape, 1, feature_count).astype(dtype)
        return ScaledIndices(jnp.zeros(scales.shape, jnp.int32), scales)

    label = "dense", array.shape, feature_shape
    term = GatherTerm(
        indices=LazyExpression(label, convert_to_scales, make_lazy_array(array)),
        shape=position_shape,
        row=make_unit_row(value.dtype),
        id_count=1,
        columns=np.arange(feature_count)[:, None],
        scale_kind="float",
        is_dense=True,
        is_raw=not value.is_input_independent,
    )
    return GatherSum(shape, feature_shape, (term,))


def match_positional_embedding(value: Value, feature_shape: Shape) -> GatherSum | None:
    """Matches a weight with a row for each position, or a slice of one.

    The table holds the rows of the whole weight, so it serves every sequence length.
    """
    rank, feature_count = len(feature_shape), math.prod(feature_shape)
    array = strip_broadcasts(value, rank)
    sliced = array.source
    while sliced.node and sliced.node.is_reshape and sliced.node.name != "squeeze":
        sliced = sliced.node.inputs[0]
    slice_node = sliced.node if sliced.node and sliced.node.name == "slice" else None
    weight, shape = slice_node.inputs[0] if slice_node else sliced, sliced.shape
    first_feature_axis = next((axis for axis, size in enumerate(feature_shape) if size != 1), rank)
    # The weight's axes before `id_rank` index its rows.
    id_ranks = [axis for axis in range(len(shape)) if math.prod(shape[axis:]) == feature_count]
    id_rank = max(id_ranks, default=None)
    if (
        strip_broadcasts(weight, 0).source.path is None
        or id_rank is None
        or array.shape[first_feature_axis:] != feature_shape[first_feature_axis:]
        or weight.shape[id_rank:] != shape[id_rank:]
        or math.prod(weight.shape) == feature_count
    ):
        return None
    id_shape, row = _split_into_rows(weight, (1,) * id_rank + weight.shape[id_rank:])
    names = "start_indices", "limit_indices", "strides"
    slice_params = slice_node and [slice_node.params[name] for name in names]

    def slice_ids() -> Array:
        ids = _enumerate_ids(id_shape[:id_rank])
        return lax.slice(ids, *(p and p[:id_rank] for p in slice_params)) if slice_params else ids

    dtypes = _get_dtypes(array)[1:]
    for dtype in (new for new in dtypes if new != weight.dtype or len(set(dtypes)) > 1):
        row = row.astype(dtype)
    ids = LazyExpression(("slice", id_shape, slice_params), slice_ids)
    return make_single_term(array.shape, feature_shape, ids, row, id_count=math.prod(id_shape))


def find_id_source(ids: Value) -> Value:
    """Returns the integers behind reshapes, casts and `jnp.take`'s wrapping of negative ids."""
    node = ids.node
    if not node or ids.is_input_independent or not jnp.issubdtype(ids.dtype, jnp.integer):
        return ids
    source = node.inputs[0]
    if node.name == "select_n" and len(node.inputs) == 3:
        _, source, wrapped = node.inputs
        operands = get_backward_slice(node.inputs, [source])
        is_leaf_constant = (v.node or v is source or v.is_concrete_scalar for v in operands)
        is_step = bool(wrapped.node and wrapped.node.name == "add") and all(is_leaf_constant)
    else:
        is_step = node.name in ("reshape", "squeeze", "broadcast_in_dim") and node.is_reshape
        is_step |= node.name == "convert_element_type" and jnp.issubdtype(source.dtype, jnp.integer)
    return find_id_source(source) if is_step else ids
