"""The lookup table: its entries, the layout of its rows, and how it is built."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

# Two rows follow the vocabulary: one for out-of-range ids, and one of zeros for padding.
FILL_ROW_OFFSET, EXTRA_ROW_COUNT = 0, 2
_VECTOR_WIDTH = 8
# A row can always be split evenly among this many devices.
_COLUMN_ALIGNMENT = 4


@dataclasses.dataclass(frozen=True)
class Layout:
    """The columns that each kernel's products occupy in a table row.

    A row has one segment per tap. A segment holds that tap's filters for every kernel that has
    the tap, widest kernel first, so one long read serves all kernels. The short segments come
    first: a read that overruns one stays in the same row, on data that is needed anyway.

    Attributes:
        taps: the tap count of each kernel.
        filters: the filter count of each kernel, in one shard.
        shards: the number of blocks with this layout in a row. Each holds an equal part of every
            kernel's filters, so that a device reads only its block. Columns are relative to one.
        constant_rows: the value of each further row that is not stored. An embedding that is read
            in place lacks the fill row and the zero row, and has no padding.
    """

    taps: tuple[int, ...]
    filters: tuple[int, ...]
    shards: int = 1
    constant_rows: tuple[float, ...] = ()

    @property
    def kernel_order(self) -> list[int]:
        """The kernel indices, in the order of their filters within a segment."""
        return sorted(range(len(self.taps)), key=lambda kernel: -self.taps[kernel])

    def get_filter_count(self, kernel_index: int) -> int:
        """Returns the filter count of a kernel, in all shards."""
        return self.filters[kernel_index] * self.shards

    def get_read_width(self, kernel_indices: Sequence[int]) -> int:
        """Returns the column count of a read that covers these kernels."""
        filter_count = sum(self.filters[kernel] for kernel in kernel_indices)
        return filter_count + (0 if self.constant_rows else _count_padding_columns(filter_count))

    def repeat_per_column(
        self, kernel_indices: Sequence[int], values: Sequence[int] | np.ndarray
    ) -> np.ndarray:
        """Expands one value per kernel to one per column of a read that covers these kernels."""
        column_counts = [self.filters[kernel] for kernel in kernel_indices]
        column_counts[-1] += _count_padding_columns(sum(column_counts))
        return np.repeat(np.asarray(values, np.int32), column_counts)

    def get_tap_columns(self, kernel_index: int) -> np.ndarray:
        """Returns the column of a kernel's first filter at each of its taps."""
        order = self.kernel_order
        later_tap_counts = np.array(self.taps) - np.arange(self.taps[kernel_index])[:, None] - 1
        offset = sum(self.filters[kernel] for kernel in order[: order.index(kernel_index)])
        return (np.maximum(later_tap_counts, 0) @ self.filters + offset).astype(np.uint32)

    def pack_rows(self, products: Sequence[Array]) -> Array:
        """Packs each kernel's `[..., taps, filters]` into rows `[..., columns]`."""
        products = [_split_filters(product, self.shards, -3) for product in products]
        order, tap_bounds = self.kernel_order, sorted({0, *self.taps}, reverse=True)
        segments = []
        for end, start in itertools.pairwise(tap_bounds):
            parts = [products[k][..., start:end, :] for k in order if self.taps[k] >= end]
            segments.append(lax.collapse(jnp.flip(jnp.concatenate(parts, -1), -2), -2))
        column_count = sum(map(count_kernel_columns, self.taps, self.filters))
        padding = column_count - np.dot(self.taps, self.filters)
        zeros = jnp.zeros((*products[0].shape[:-2], padding), products[0].dtype)
        return lax.collapse(jnp.concatenate([*segments, zeros], -1), -2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LookupTable:
    """The products of an embedding with one or several kernels. A pytree with one array.

    `entries` has a row per id, then the fill row and the zero row. NaN is stored as +inf, which
    survives the one-instruction maximum that pooling uses, and is read back as NaN.
    """

    entries: Array
    layout: Layout = dataclasses.field(metadata={"static": True})

    @property
    def vocabulary_size(self) -> int:
        return self.entries.shape[0] - EXTRA_ROW_COUNT

    @property
    def zero_row_index(self) -> int:
        return self.entries.shape[0] + len(self.layout.constant_rows) - 1

    @property
    def accumulator_dtype(self) -> jnp.dtype:
        return get_table_dtype(self.entries.dtype)

    def read_entries(self, row: Array, scale: Array | None, column: ArrayLike, width: int) -> Array:
        """Returns `width` entries of `row` from `column` on, times `scale` unless it is None."""
        entries = decode_entries(lax.dynamic_slice(self.entries, (row, column), (1, width))[0])
        for index, value in enumerate(self.layout.constant_rows, len(self.entries)):
            entries = jnp.where(row == index, value, entries)
        return entries if scale is None else entries * scale

    def map_shards[T](self, function: Callable[["LookupTable", Any], T], operands: Any = ()) -> T:
        """Calls `function(shard, operands)` on each shard, and concatenates the results' filters.

        `operands` and the result are pytrees of arrays whose last axis holds the filters.
        """
        shard_count = self.layout.shards
        if shard_count == 1:
            return function(self, operands)
        layout = dataclasses.replace(self.layout, shards=1)
        leaves, tree = jax.tree.flatten(operands)
        arrays = {index: array for index, array in enumerate(leaves) if array.shape[-1] > 1}

        def run_shard(entries: Array, shard_arrays: dict[int, Array]) -> T:
            shard_leaves = (shard_arrays.get(index, leaf) for index, leaf in enumerate(leaves))
            return function(LookupTable(entries, layout), jax.tree.unflatten(tree, shard_leaves))

        shards = jax.tree.map(lambda a: _split_filters(a, shard_count), (self.entries, arrays))
        return jax.tree.map(lambda y: lax.collapse(y, -2), jax.vmap(run_shard, -2, -2)(*shards))


def _split_filters(array: Array, shard_count: int, axis: int = -2) -> Array:
    """Splits the last axis into shards, which a new `axis` indexes."""
    shape = (*array.shape[:-1], shard_count, array.shape[-1] // shard_count)
    return jnp.moveaxis(array.reshape(shape), -2, axis)


def _count_padding_columns(filter_count: int) -> int:
    # Reads are rounded up to full vectors, because XLA would run a remainder as scalar code.
    return -filter_count % _VECTOR_WIDTH


def get_table_dtype(*dtypes: DTypeLike) -> jnp.dtype:
    """Promotes `dtypes` to at least float32, because 16-bit products must be summed in float32."""
    return jnp.result_type(jnp.float32, *dtypes)


def count_kernel_columns(tap_count: int, filter_count: int) -> int:
    """Returns the number of columns that one kernel adds to a shard of a row, with padding."""
    column_count = tap_count * filter_count + _count_padding_columns(filter_count)
    return column_count + -column_count % _COLUMN_ALIGNMENT


def encode_entries(entries: Array) -> Array:
    """Bitcasts bfloat16 to uint16; otherwise XLA on CPU widens the whole table at each call."""
    is_bfloat16 = entries.dtype == jnp.bfloat16
    return lax.bitcast_convert_type(entries, jnp.uint16) if is_bfloat16 else entries


def decode_entries(entries: Array) -> Array:
    """Inverts `encode_entries`, and widens the entries to the accumulator dtype."""
    if entries.dtype == jnp.uint16:
        return lax.bitcast_convert_type(entries.astype(jnp.uint32) << 16, jnp.float32)
    return entries.astype(get_table_dtype(entries.dtype))


def encode_nan(products: Array) -> Array:
    """Replaces NaN by +inf, as a `LookupTable` stores it."""
    return jnp.where(jnp.isnan(products), jnp.inf, products)


def build_table(
    embedding: ArrayLike, *kernels: ArrayLike, fill_value: ArrayLike = math.nan
) -> LookupTable:
    """Multiplies every row of an embedding with every tap of one or several 1-D kernels.

    Args:
        embedding: `[vocabulary, features]`.
        *kernels: each `[taps, features // groups, filters]`, as Flax stores them. The number of
            groups follows from the shape.
        fill_value: the scalar that fills the embedding of an out-of-range id, as in `jnp.take`.

    >>> build_table(jnp.ones((50, 8)), jnp.ones((3, 8, 16)), jnp.ones((2, 8, 16))).entries.shape
    (52, 80)
    """
    embedding = jnp.asarray(embedding)
    kernel_arrays = [jnp.asarray(kernel) for kernel in kernels]
    if embedding.ndim != 2 or not kernels:
        raise ValueError(
            "build_table needs an embedding [vocabulary, features] and at least one kernel; "
            f"got embedding.shape={embedding.shape} and {len(kernels)} kernels."
        )
    with jax.debug_infs(False):  # the fill row holds +inf
        return _compute_table(embedding, kernel_arrays, fill_value)


@jax.jit
def _compute_table(
    embedding: Array, kernels: Sequence[Array], fill_value: ArrayLike
) -> LookupTable:
    feature_count = embedding.shape[1]
    dtype = get_table_dtype(embedding.dtype, *(kernel.dtype for kernel in kernels))
    # A NaN stays out of the product, where it would reach every kernel's gradient.
    is_fill_nan = jnp.isnan(fill_value)
    fill_row = jnp.full((1, feature_count), jnp.where(is_fill_nan, 0, fill_value), dtype)
    rows = jnp.concatenate([embedding.astype(dtype), fill_row])
    products = [_multiply_by_group(rows, kernel.astype(dtype)) for kernel in kernels]
    layout = Layout(tuple(k.shape[0] for k in kernels), tuple(k.shape[2] for k in kernels))
    is_fill_row = jnp.arange(len(rows))[:, None] == len(embedding) + FILL_ROW_OFFSET
    entries = jnp.where(is_fill_row & is_fill_nan, jnp.inf, encode_nan(layout.pack_rows(products)))
    return LookupTable(jnp.pad(entries, ((0, 1), (0, 0))), layout)


def _multiply_by_group(rows: Array, kernel: Array) -> Array:
    """Returns `[rows, taps, filters]`. A non-finite feature reaches only its group's filters."""
    feature_count = rows.shape[1]
    group_count = feature_count // kernel.shape[1] if kernel.ndim == 3 and kernel.size else 0
    if not group_count or feature_count % kernel.shape[1] or kernel.shape[2] % group_count:
        raise ValueError(
            f"A kernel of shape {kernel.shape} does not fit an embedding of {feature_count} "
            "features: pass [taps, features // groups, filters], with filters a multiple of groups."
        )
    rows = rows.reshape(len(rows), group_count, -1)
    kernel = kernel.reshape(*kernel.shape[:2], group_count, -1)
    return lax.collapse(jnp.einsum("rgi,tigo->rtgo", rows, kernel, precision="highest"), -2)
