"""One summand of a `GatherSum`: at each position, rows that are gathered from one set of rows."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.graph.nodes import Node, Value
from lutjax.methods.lookup.gathers.lazy_expression import CHANNEL, ID, LazyExpression
from lutjax.ops.common.hashing import compute_digest
from lutjax.ops.common.noinline import make_opaque_constant
from lutjax.ops.lookup.convolution import ScaledIndices
from lutjax.ops.lookup.table import get_table_dtype

Shape = tuple[int, ...]  # under `jax.export`, sizes can be symbolic

MIXES_POSITIONS = "mixes positions"
NONLINEAR_IN_SEVERAL_IDS = "is not linear, and its input depends on more than one id"


class UnsupportedOperationError(Exception):
    """The result of an operation is not a sum of table rows.

    Attributes:
        reason: completes a sentence whose subject is the operation.
        node: the node to report, if it is not the one that is being analysed.
    """

    def __init__(self, reason: str, node: Node | None = None) -> None:
        self.reason, self.node = reason, node


def replace_item[T](items: tuple[T, ...], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])


class Embedding(NamedTuple):
    """A matrix, the expression that reads its row `ID`, and the value of an invalid id's row."""

    matrix: Value
    row: LazyExpression
    fill_value: float | None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GatherTerm:
    """Each position adds `scale * row(index, channel)` to the features `columns[channel]`.

    It does so for every channel and repeat. Each channel has separate rows, as the colours of a
    pixel or the positions of a flattened window do. Repeats share rows, as in a bag of words.

    Attributes:
        indices: `ScaledIndices` of shape `[*shape, repeats, channels]`. Index -1 adds nothing.
        shape: has the array's rank, and 1 on each axis along which `indices` is constant.
        row: a vector, computed from `ID`, `CHANNEL` and input-independent values.
        id_count: the number of distinct ids.
        columns: `[channels, row length]`, indices into the flattened features.
        has_masked_indices: whether an index can be -1.
        scale_kind: "mask" if the scales are 0 or 1, "float" if they are arbitrary, and None if
            there are none.
        fill_ids: the ids of the rows that represent an out-of-range id.
        sum_node: the node that summed over positions, if any did.
        is_dense: whether this is an array without ids, whose elements are the scales.
        is_raw: whether that array depends on the function's inputs, and its row is still 1. Its
            elements are exact, so nothing that could cancel them may be distributed over it.
        one_hot_row: the same object as `row`, for as long as that is 1 at `ID` and 0 elsewhere.
        embedding: the matrix that was gathered from. It holds the rows while its row is `row`.
    """

    indices: LazyExpression
    shape: Shape
    row: LazyExpression
    id_count: int
    columns: np.ndarray
    repeat_count: int = 1
    has_masked_indices: bool = False
    scale_kind: Literal["mask", "float"] | None = None
    fill_ids: tuple[int, ...] = ()
    sum_node: Node | None = None
    is_dense: bool = False
    is_raw: bool = False
    one_hot_row: LazyExpression | None = None
    embedding: Embedding | None = None

    @property
    def channel_count(self) -> int:
        return len(self.columns)

    @property
    def row_length(self) -> int:
        return self.columns.shape[1]

    @property
    def vocabulary_size(self) -> int:
        return min((*self.fill_ids, self.id_count))

    @property
    def columns_key(self) -> str:
        return _hash_indices(self.columns)

    @functools.cached_property
    def rows_key(self) -> str:
        """Equal for terms that can share their part of a table."""
        return compute_digest(self.row.key, self.id_count, self.columns_key, self.is_dense)

    @property
    def indices_key(self) -> Hashable:
        """Equal for terms that have the same indices at every position."""
        return self.indices.key, self.shape, self.repeat_count, self.channel_count, self.id_count

    @property
    def is_weighted(self) -> bool:
        """Whether gathered rows are multiplied by arbitrary floats."""
        return self.scale_kind == "float" and not self.is_dense

    @property
    def can_fold_masks(self) -> bool:
        return self.scale_kind != "float" and not self.sum_node

    def replace(self, **changes: Any) -> "GatherTerm":
        return dataclasses.replace(self, **changes)

    def map_indices(
        self, label: object, function: Callable[..., Array], shape: Shape, *operands: Value
    ) -> "GatherTerm":
        """Applies `function(array, fill_value, *operands)` to the indices and to the scales.

        `fill_value` is the element that adds nothing. `shape` is that of the resulting term.
        """

        def apply_to_both(rows: ScaledIndices, *arrays: Array) -> ScaledIndices:
            scales = None if rows.scales is None else function(rows.scales, 0, *arrays)
            return ScaledIndices(function(rows.indices, -1, *arrays), scales)

        label = label and (label, self.shape, shape)
        indices = LazyExpression(label, apply_to_both, self.indices, *operands)
        return self.replace(indices=indices, shape=shape)

    def reshape(self, shape: Shape) -> "GatherTerm":
        return self.map_indices(None, lambda a, _: a.reshape(shape + a.shape[-2:]), shape)

    def broadcast_to(self, shape: Shape) -> "GatherTerm":
        """Repeats the indices along the axes on which `shape` is larger."""
        shape = jnp.broadcast_shapes(self.shape, shape)
        if shape == self.shape:
            return self
        return self.map_indices(
            "broadcast", lambda a, _: jnp.broadcast_to(a, shape + a.shape[-2:]), shape
        )

    def scale_by(self, factor: LazyExpression, shape: Shape, is_mask: bool) -> "GatherTerm":
        """Multiplies by `factor`, an array of `shape` with one element for each position."""

        def multiply_scales(scales: Array | None, factor: Array) -> Array:
            factor = factor.astype(get_table_dtype(factor.dtype))[..., None, None]
            return factor if scales is None else factor * scales

        term = self.broadcast_to(shape).map_scales(("scale", shape), multiply_scales, factor)
        is_mask &= self.scale_kind != "float"
        return term.replace(scale_kind="mask" if is_mask else "float")

    def map_scales(
        self, label: object, function: Callable[..., Array], *operands: LazyExpression
    ) -> "GatherTerm":
        """Replaces the scales by `function(scales, *operands)`."""

        def update_scales(rows: ScaledIndices, *arguments: Array | ScaledIndices) -> ScaledIndices:
            scales = function(rows.scales, *arguments)
            scales = scales.astype(get_table_dtype(scales.dtype))
            return ScaledIndices(rows.indices, jnp.broadcast_to(scales, rows.indices.shape))

        return self.replace(indices=LazyExpression(label, update_scales, self.indices, *operands))

    def negate(self) -> "GatherTerm":
        if self.is_raw:
            return self.map_scales("neg", lax.neg)
        return self.replace(row=LazyExpression("neg", lax.neg, self.row))

    def fold_masks_into_rows(self) -> "GatherTerm":
        """Replaces masks by additional rows, so that the value at each position is just a row."""
        if not self.can_fold_masks:
            reason = MIXES_POSITIONS if self.sum_node else NONLINEAR_IN_SEVERAL_IDS
            raise UnsupportedOperationError(reason, self.sum_node)
        if not (self.has_masked_indices or self.scale_kind):
            return self
        # An out-of-range id reads the fill row, whose product with 0 may be NaN.
        zero_id, masked_fill_id, fill_ids = self.id_count, self.id_count + 1, self.fill_ids

        def remap_indices(rows: ScaledIndices) -> ScaledIndices:
            indices = rows.indices
            if rows.scales is not None:
                is_fill = jnp.isin(indices, np.array(fill_ids, np.int32))
                masked_ids = jnp.where(is_fill, masked_fill_id, zero_id)
                indices = jnp.where(rows.scales != 0, indices, masked_ids)
            return ScaledIndices(jnp.where(indices < 0, zero_id, indices).astype(jnp.int32))

        def compute_row(row: Array, id: Array) -> Array:
            zero = make_opaque_constant(0, row.dtype)
            return jnp.where(id == zero_id, zero, jnp.where(id == masked_fill_id, row * zero, row))

        return self.replace(
            indices=LazyExpression(("fold_masks", zero_id, fill_ids), remap_indices, self.indices),
            row=LazyExpression(("fold_masks", zero_id), compute_row, self.row, ID),
            id_count=masked_fill_id + bool(fill_ids),
            has_masked_indices=False,
            scale_kind=None,
            fill_ids=fill_ids and (*fill_ids, masked_fill_id),
        )

    def take_at_columns(self, array: LazyExpression) -> LazyExpression:
        """Returns the elements along the first axis of `array` at this term's columns."""
        columns = self.columns
        label = "take_columns", self.columns_key
        if self.channel_count > 1:
            return LazyExpression(label, lambda a, c: a[_get_columns(columns, c)], array, CHANNEL)
        first, last = columns[0, 0], columns[0, -1]
        index = slice(first, last + 1) if last - first + 1 == columns.size else columns[0]
        return LazyExpression(label, lambda a: a[index], array)

    def expand_rows(self, feature_count: int) -> "GatherTerm":
        """Scatters each row into a vector of all the features, with zeros at the other columns."""
        columns = self.columns
        all_columns = np.tile(np.arange(feature_count), (self.channel_count, 1))
        if np.array_equal(columns, all_columns):
            return self

        def scatter_row(row: Array, channel: Array) -> Array:
            if len(columns) > 1:
                zeros = jnp.zeros(feature_count, row.dtype)
                return zeros.at[_get_columns(columns, channel)].set(row)
            sources = np.full(feature_count, row.size)
            sources[columns[0]] = np.arange(row.size)
            return jnp.pad(row, (0, 1))[sources]

        label = "scatter", feature_count, self.columns_key
        row = LazyExpression(label, scatter_row, self.row, CHANNEL)
        return self.replace(row=row, columns=all_columns)

    def select_features(self, sources: np.ndarray, feature_count: int) -> "GatherTerm | None":
        """Makes feature `sources[n]` of the `feature_count` old ones feature `n`; -1 gives zero.

        Returns None if none of the term's columns remains.
        """
        targets = np.full(feature_count, -1)
        targets[sources[sources >= 0]] = np.flatnonzero(sources >= 0)
        columns = targets[self.columns]
        if (columns < 0).all():
            return None
        if self.channel_count > 1 and ((columns < 0) != (columns[0] < 0)).any():
            raise UnsupportedOperationError("selects different features from different positions")
        return self.replace(columns=columns).sort_columns()

    def sort_columns(self) -> "GatherTerm":
        """Sorts the columns in ascending order, and drops those that are -1."""
        order = np.argsort(self.columns[0])[np.count_nonzero(self.columns[0] < 0) :]
        if np.array_equal(order, np.arange(self.row_length)):
            return self
        row = LazyExpression(("take", _hash_indices(order)), lambda row: row[order], self.row)
        return self.replace(row=row, columns=self.columns[:, order])

    def convert_to_features(self, axis: int, new_columns: np.ndarray) -> "GatherTerm":
        """Makes `axis` a feature axis. Feature `f` at position `p` becomes `new_columns[p, f]`."""
        columns, size = new_columns[:, self.columns], len(new_columns)
        if self.shape[axis] == 1:
            row = LazyExpression(("tile", size), lambda row: jnp.tile(row, size), self.row)
            columns = columns.swapaxes(0, 1).reshape(self.channel_count, -1)
            return self.replace(row=row, columns=columns).sort_columns()
        shape, channel_count = replace_item(self.shape, axis, 1), size * self.channel_count
        term = self.map_indices(
            "to_channels",
            lambda a, _: jnp.moveaxis(a, axis, -2).reshape(*shape, a.shape[-2], channel_count),
            shape,
        )
        return term.replace(columns=columns.reshape(channel_count, -1))

    def sum_over_axis(self, axis: int, size: int, node: Node) -> "GatherTerm":
        """Sums over a position axis of `size`, whose elements become repeats."""
        shape, repeat_count = replace_item(self.shape, axis, 1), size * self.repeat_count
        term = self.broadcast_to(replace_item(shape, axis, size)).map_indices(
            "sum",
            lambda a, _: jnp.moveaxis(a, axis, -3).reshape(*shape, repeat_count, a.shape[-1]),
            shape,
        )
        return term.replace(repeat_count=repeat_count, sum_node=node, is_raw=False)

    def multiply_row(
        self, kernel: LazyExpression, group_count: int, feature_count: int, vector_count: int = 1
    ) -> LazyExpression:
        """Returns the product of the row with a kernel `[inputs, groups, outputs]`.

        The features are `[groups, vectors, inputs]`, and the result `[groups, vectors, outputs]`.
        """
        if group_count * vector_count > 1:

            def multiply_groups(row: Array, kernel: Array) -> Array:
                row = row.astype(kernel.dtype).reshape(group_count, vector_count, -1)
                return jnp.einsum("gsi,igo->gso", row, kernel, precision="highest").ravel()

            row, label = self.expand_rows(feature_count).row, ("product", group_count, vector_count)
            return LazyExpression(label, multiply_groups, row, kernel)
        kernel = self.take_at_columns(kernel)
        if self.one_hot_row is self.row:
            return LazyExpression("one-hot product", lambda k, id: _get_item(k, id)[0], kernel, ID)

        def multiply_vector(row: Array, kernel: Array) -> Array:
            return jnp.dot(row.astype(kernel.dtype), kernel[:, 0], precision="highest")

        return LazyExpression("product", multiply_vector, self.row, kernel)


def _hash_indices(indices: np.ndarray) -> str:
    """Returns a digest for use in a label, because `repr` abbreviates large arrays."""
    return compute_digest(indices.shape, indices.astype(np.int32).tobytes())


def _get_columns(columns: np.ndarray, channel: Array) -> Array:
    # A later `convert_to_features` multiplies the channel count, so `channel` can exceed it.
    return _get_item(jnp.asarray(columns, jnp.int32), channel % len(columns))


def _get_item(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def concatenate_indices(*parts: ScaledIndices, axis: int) -> ScaledIndices:
    """Concatenates `parts`. If any has scales, the others get 1, or 0 where an index is -1."""
    scales = [part.scales for part in parts if part.scales is not None]
    if scales:
        dtype = scales[0].dtype
        parts = tuple(
            ScaledIndices(i, (i >= 0).astype(dtype) if s is None else s) for i, s in parts
        )
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis), *parts)
