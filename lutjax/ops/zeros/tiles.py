"""Tiles, and the plain JAX convolution that computes only the live ones.

A tile is a block of output positions. It is live if any of its outputs must be computed.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.ops.common.geometry import ConvGeometry, SpatialAxis
from lutjax.ops.common.xla_convolution import run_xla_conv
from lutjax.ops.zeros.sampling import count_cells

_TILE_SIZE_BY_RANK = {1: 16, 2: 8, 3: 4}
_MAX_POSITIONS_PER_ITERATION = 1024
_MIN_ITERATIONS = 16  # if all tiles are live

type Indices = Sequence[Array]  # one index array for the batch axis, and one for each spatial axis


def subsample_geometry(geometry: ConvGeometry, phase: Sequence[int], period: int) -> ConvGeometry:
    """Returns the convolution at one phase of each cell, including a last cell that is partial."""
    axes = [
        dataclasses.replace(
            axis,
            output_size=-(-axis.output_size // period),
            stride=axis.stride * period,
            padding_low=axis.padding_low - offset * axis.stride,
        )
        for axis, offset in zip(geometry.axes, phase, strict=True)
    ]
    return dataclasses.replace(geometry, axes=tuple(axes))


def compute_tile_shape(spatial_shape: Sequence[int], period: int) -> list[int]:
    """Returns the spatial shape of a tile, in multiples of the sampling `period`.

    Tile sizes are balanced, so that the last tile extends little beyond a small feature map.
    """
    max_cells = max(_TILE_SIZE_BY_RANK[len(spatial_shape)] // period, 1)
    cell_counts = count_cells(spatial_shape, period)
    return [period * math.ceil(count / math.ceil(count / max_cells)) for count in cell_counts]


def pool_tiles(
    values: Array, tile_shape: Sequence[int], reduce: Callable[..., Array] = jnp.max
) -> Array:
    """Reduces `[batch, *spatial, channels]` to `[batch, *tiles, channels]`."""
    batch_size, *spatial_shape, channel_count = values.shape
    axes = list(zip(spatial_shape, tile_shape, strict=True))
    padding = [(0, -size % tile_size) for size, tile_size in axes]
    tiled_shape = (n for size, tile_size in axes for n in (-(-size // tile_size), tile_size))
    values = jnp.pad(values, [(0, 0), *padding, (0, 0)], "edge")
    values = values.reshape(batch_size, *tiled_shape, channel_count)
    return reduce(values, tuple(range(2, 2 * len(tile_shape) + 1, 2)))


def expand_tiles(values: Array, tile_shape: Sequence[int], spatial_shape: Sequence[int]) -> Array:
    """Repeats `[batch, *tiles, ...]` for each position of a tile."""
    for axis, tile_size in enumerate(tile_shape, 1):
        values = values.repeat(tile_size, axis)
    return values[:, *map(slice, spatial_shape)]


def gather_positions(array: Array, indices: Indices) -> Array:
    """Returns the channels of `array` at `indices`. A per-channel vector is returned unchanged."""
    if array.ndim == 1:
        return array
    return array.at[tuple(indices)].get(mode="clip", wrap_negative_indices=False)


def convolve_live_tiles(
    output: Array,
    x: Array,
    kernel: Array,
    geometry: ConvGeometry,
    tile_shape: Sequence[int],
    is_live: Array,
    epilogue: Callable[[Array, Indices], Array],
) -> Array:
    """Returns `output` with each live tile set to `epilogue(convolution, indices)`.

    `is_live` is `[batch, *tiles]`. The loop's trip count depends on the number of live tiles, so
    none is ever dropped.
    """
    tile_count = math.prod(is_live.shape)
    tile_axes = [
        SpatialAxis((size - 1) * a.stride + a.span, size, a.tap_count, a.stride, a.dilation)
        for a, size in zip(geometry.axes, tile_shape, strict=True)
    ]
    is_symbolic = jax.export.is_symbolic_dim(tile_count)
    static_tile_count = math.prod(is_live.shape[1:]) if is_symbolic else tile_count
    max_chunk_size = _MAX_POSITIONS_PER_ITERATION // math.prod(tile_shape)
    chunk_size = max(min(max_chunk_size, static_tile_count // _MIN_ITERATIONS), 1)
    [live_tiles] = jnp.nonzero(is_live.ravel(), size=tile_count + chunk_size, fill_value=tile_count)

    def make_block_indices(
        batch_index: Array, starts: Sequence[Array], block_shape: Sequence[int]
    ) -> Indices:
        spatial_axes = range(1, 1 + len(tile_shape))
        batch_index, *starts = (jnp.expand_dims(i, spatial_axes) for i in (batch_index, *starts))
        offsets = np.indices(tuple(block_shape), np.int32, sparse=True)
        positions = (start + offset for start, offset in zip(starts, offsets, strict=True))
        return [batch_index, *positions]

    def convolve_chunk(iteration: Array, output: Array) -> Array:
        chunk = lax.dynamic_slice_in_dim(live_tiles, iteration * chunk_size, chunk_size)
        batch_index, *tile_indices = jnp.unravel_index(chunk, is_live.shape)
        output_starts = [index * size for index, size in zip(tile_indices, tile_shape, strict=True)]
        axes = zip(output_starts, geometry.axes, strict=True)
        input_starts = [start * axis.stride - axis.padding_low for start, axis in axes]
        patch_shape = [axis.input_size for axis in tile_axes]
        input_indices = make_block_indices(batch_index, input_starts, patch_shape)
        is_in_bounds: Any = True
        for index, size in zip(input_indices[1:], x.shape[1:-1], strict=True):
            is_in_bounds &= (index >= 0) & (index < size)
        patches = jnp.where(is_in_bounds[..., None], gather_positions(x, input_indices), 0)
        # The last chunk is padded with the last tile. An out-of-bounds index drops those writes.
        batch_index = jnp.where(chunk < tile_count, batch_index, output.shape[0])
        indices = make_block_indices(batch_index, output_starts, tile_shape)
        tiles = run_xla_conv(patches, kernel, tile_axes, geometry.precision)
        tiles = epilogue(tiles, indices).astype(output.dtype)
        return output.at[tuple(indices)].set(tiles, mode="drop", wrap_negative_indices=False)

    return lax.fori_loop(0, -(-is_live.sum() // chunk_size), convolve_chunk, output)
