"""Convolution as sums of table entries, over arrays of row indices."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from lutjax.ops.common.geometry import ConvGeometry, SpatialAxis, compute_patch_indices
from lutjax.ops.common.loops import sum_arrays
from lutjax.ops.lookup.table import LookupTable

_MAX_UNROLLED_READS = 64


class ScaledIndices(NamedTuple):
    """Row indices into a table, and optionally a scale factor for each. Both have one shape.

    A layer's input is `[batch, *spatial, channels]`: the vector at a position is the sum of its
    channels' rows.
    """

    indices: Array
    scales: Array | None = None


@dataclasses.dataclass(frozen=True)
class LookupConvSpec:
    """One of a table's kernels, and the spatial axes that it slides over. `axes` may be empty."""

    kernel_index: int
    axes: tuple[SpatialAxis, ...]

    @property
    def geometry(self) -> ConvGeometry:
        return ConvGeometry(self.axes, batch=1, features=1, filters=1)


def convolve_rows(table: LookupTable, rows: ScaledIndices, spec: LookupConvSpec) -> Array:
    """Sums the table entries under each window of a convolution.

    Args:
        table: the products of each row with each tap.
        rows: `[*batch, *spatial, channels]`.
        spec: the kernel and its geometry.

    Returns:
        `[*batch, *outputs, filters]`, with NaN still encoded as the table stores it.
    """
    if table.layout.shards > 1:
        return table.map_shards(lambda shard, _: convolve_rows(shard, rows, spec))
    batch_shape = rows.indices.shape[: -1 - len(spec.axes)]
    example_shape = rows.indices.shape[len(batch_shape) :]
    if any(map(jax.export.is_symbolic_dim, batch_shape)):
        # JAX cannot prove that a product such as `batch * (length - 2)` is a valid size.
        return jax.vmap(lambda example: convolve_rows(table, example, spec))(rows)
    rows = jax.tree.map(lambda a: a.reshape(math.prod(batch_shape), *example_shape), rows)
    geometry, (batch_size, *_, channel_count) = spec.geometry, rows.indices.shape
    filter_count = table.layout.filters[spec.kernel_index]
    output_shape = (*batch_shape, *geometry.output_sizes, filter_count)
    if 0 in (*output_shape, *rows.indices.shape):
        return jnp.zeros(output_shape, table.accumulator_dtype)
    columns: Array | np.ndarray = table.layout.get_tap_columns(spec.kernel_index)
    if spec.axes:
        if geometry.input_dilation == 1:
            positions = compute_patch_indices(geometry)
        else:
            terms = jnp.arange(geometry.term_count, dtype=jnp.int32)
            positions, taps = geometry.get_input_and_tap_indices(terms)
            positions = positions.reshape(len(positions), -1).T
            columns = jnp.take(columns, taps.reshape(len(taps), -1).T, mode="clip")
        flat_shape = batch_size, geometry.input_count, channel_count
        flat_rows = jax.tree.map(lambda a: a.reshape(flat_shape), rows)
        rows = gather_windows(table, flat_rows, positions)
    if isinstance(columns, Array):
        columns = jnp.tile(columns, (batch_size, 1))
    sums = _sum_reads(table, rows, columns, table.layout.get_read_width([spec.kernel_index]))
    return sums[:, :filter_count].reshape(output_shape)


def _sum_reads(
    table: LookupTable, rows: ScaledIndices, columns: Array | np.ndarray, width: int
) -> Array:
    """Returns the sum of each position's reads, as `[positions, width]`.

    `rows` is `[positions, taps * channels]`, and `columns` is `[taps]` or `[positions, taps]`.
    """
    read_count = rows.indices.shape[1]
    rows = ScaledIndices(rows.indices.astype(jnp.uint32), rows.scales)
    if jax.export.is_symbolic_dim(read_count):  # a sum over a symbolic length
        columns = jnp.repeat(columns, read_count // columns.shape[-1], axis=-1)
        read_all = jax.vmap(jax.vmap(functools.partial(table.read_entries, width=width)))
        return read_all(*rows, jnp.broadcast_to(columns, rows.indices.shape)).sum(axis=1)
    columns = columns.repeat(read_count // columns.shape[-1], axis=-1)

    def sum_unrolled(rows: ScaledIndices, columns: Array | np.ndarray) -> Array:
        def sum_position(rows: ScaledIndices, columns: Array | np.ndarray) -> Array:
            return sum_arrays(
                read_slot(table, rows, slot, column, width) for slot, column in enumerate(columns)
            )

        if columns.ndim == 1:
            return jax.vmap(lambda rows: sum_position(rows, columns))(rows)
        return jax.vmap(sum_position)(rows, columns)

    if read_count <= _MAX_UNROLLED_READS:
        return sum_unrolled(rows, columns)
    chunk_count = -(-read_count // (_MAX_UNROLLED_READS // 2))
    chunk_size = -(-read_count // chunk_count)

    def split_into_chunks(array: Array | np.ndarray, fill_value: int) -> Array:
        padding = [(0, 0)] * (array.ndim - 1) + [(0, chunk_count * chunk_size - read_count)]
        padded = jnp.pad(array, padding, constant_values=fill_value)
        return jnp.moveaxis(padded.reshape(*array.shape[:-1], chunk_count, chunk_size), -2, 0)

    def add_chunk(
        carry: tuple[Array, Array], chunk: tuple[ScaledIndices, Array]
    ) -> tuple[tuple[Array, Array], None]:
        """Kahan summation, since a bag may have millions of rows."""
        total, error = carry
        term = sum_unrolled(*chunk) - error
        new_total = total + term
        return (new_total, jnp.where(jnp.isfinite(new_total), new_total - total - term, 0)), None

    row_chunks = jax.tree.map(lambda a: split_into_chunks(a, table.zero_row_index), rows)
    zeros = jnp.zeros_like(
        jax.eval_shape(sum_unrolled, jax.tree.map(lambda a: a[:, :1], rows), columns[..., :1])
    )
    chunks = row_chunks, split_into_chunks(columns, 0)
    (total, _), _ = lax.scan(add_chunk, (zeros, zeros), chunks)
    return total


def read_slot(
    table: LookupTable, rows: ScaledIndices, slot: int, column: ArrayLike, width: int
) -> Array:
    """Returns `width` scaled entries of row `rows.indices[slot]`, from `column` on."""
    scale = None if rows.scales is None else rows.scales[slot]
    return table.read_entries(rows.indices[slot], scale, column, width)


def gather_windows(
    table: LookupTable, rows: ScaledIndices, positions: Array | np.ndarray
) -> ScaledIndices:
    """Gathers the row indices under each window, as `[batch * windows, taps * channels]`.

    Args:
        table: its zero row is used for the positions outside the sequence.
        rows: `[batch, length, channels]`.
        positions: `[windows, taps]`.
    """
    batch_size, length, channel_count = rows.indices.shape
    window_count, tap_count = positions.shape
    positions = jnp.where(positions < 0, length, positions)

    def gather_padded(values: Array, fill_value: int) -> Array:
        # The gather comes last: XLA then stores its result instead of recomputing it per tap.
        padded = jnp.pad(values, ((0, 0), (0, 1), (0, 0)), constant_values=fill_value)
        windows = jnp.take(padded, positions, axis=1, mode="clip")
        return windows.reshape(batch_size * window_count, tap_count * channel_count)

    # Unsigned indices are the cheapest for XLA to clamp.
    indices = gather_padded(rows.indices.astype(jnp.uint32), table.zero_row_index)
    if rows.scales is None:
        return ScaledIndices(indices)
    return ScaledIndices(indices, gather_padded(rows.scales.astype(table.accumulator_dtype), 1))


def restore_nan(sums: Array) -> Array:
    """Replaces non-finite sums by NaN, which the table stores as +inf.

    The `select` also keeps XLA on CPU from moving the additions into a following reduction,
    which would store every gathered tap.
    """
    return lax.select(jnp.abs(sums) < jnp.inf, sums, jnp.full_like(sums, jnp.nan))
