"""Loops that bound the program size and the temporary memory of a split convolution."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.ops.common.geometry import ConvGeometry
from lutjax.ops.common.noinline import call_noinline
from lutjax.ops.common.target import Target
from lutjax.sharding.arrays import is_on_mesh

MAX_UNROLLED_TERMS = 49
# In elements. On CPU, temporaries above 32 MB are mapped anew at each call, and each page faults.
MAX_UNBLOCKED_SIZE, BLOCK_SIZE = 6 * 2**20, 3 * 2**20
_ACCELERATOR_BLOCK_SIZE = 2**28  # on an accelerator, blocks only bound the memory


def sum_arrays(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


def sum_terms(
    term_count: int,
    compute_indices: Callable[[Array], Sequence[Array]],
    compute_term: Callable[..., Array],
) -> Array:
    """Sums `term_count` terms, and unrolls at most `MAX_UNROLLED_TERMS` of them per iteration.

    Args:
        term_count: the number of terms.
        compute_indices: maps a vector of term indices to index arrays that have one row per term.
        compute_term: maps one flattened row of each index array to a term. The term must be 0
            where those indices are -1.
    """
    chunk_count = -(-term_count // MAX_UNROLLED_TERMS)
    chunk_size = -(-term_count // chunk_count)

    def compute_chunk_indices(start: Any) -> Sequence[Array]:
        term_indices = start + np.arange(chunk_size, dtype=np.int32)
        arrays = compute_indices(term_indices)
        if chunk_count == 1:
            return arrays
        is_valid = jnp.expand_dims(term_indices < term_count, range(1, arrays[0].ndim))
        return [jnp.where(is_valid, array, -1) for array in arrays]

    def sum_chunk(start: Array | int) -> Array:
        arrays = call_noinline(lambda: compute_chunk_indices(start))
        # Flattened outside the call: XLA does not vectorise a loop that merges its inner axes.
        return sum_arrays(map(compute_term, *(array.reshape(chunk_size, -1) for array in arrays)))

    if chunk_count == 1:
        return sum_chunk(0)
    zeros = jnp.zeros_like(jax.eval_shape(sum_chunk, 0))
    return lax.fori_loop(
        0, chunk_count, lambda i, total: total + call_noinline(sum_chunk, i * chunk_size), zeros
    )


def map_blocks(
    function: Callable[[Array, ConvGeometry], Array],
    x: Array,
    geometry: ConvGeometry,
    workspace_size: float,
    target: Target,
) -> Array:
    """Returns `function(x, geometry)`, computed in blocks if its temporaries are too large.

    `workspace_size` is the element count of those temporaries without blocking.
    """
    blocks = _BlockPartition(geometry, x, workspace_size, target)
    if blocks.count == 1:
        return function(x, geometry)

    def run_block(index: Array) -> Array:
        return function(*blocks.slice_input(index))

    def write_block(index: Array, output: Array) -> Array:
        result = call_noinline(run_block, index).reshape(blocks.output_shape)
        return lax.dynamic_update_slice(output, result, blocks.get_start_indices(index))

    dtype = jax.eval_shape(run_block, 0).dtype
    return lax.fori_loop(0, blocks.count, write_block, lax.empty(geometry.output_shape, dtype))


def sum_blocks(
    function: Callable[[Array, ConvGeometry, Array], Array],
    x: Array,
    geometry: ConvGeometry,
    cotangent: Array,
    workspace_size: float,
    target: Target,
) -> Array:
    """Returns `function(x, geometry, cotangent)`, as a sum over blocks of `cotangent`.

    `workspace_size` is as in `map_blocks`.
    """
    blocks = _BlockPartition(geometry, x, workspace_size, target)
    if blocks.count == 1:
        return function(x, geometry, cotangent)

    def run_block(index: Array) -> Array:
        return function(*blocks.slice_input(index), blocks.slice_cotangent(index, cotangent))

    zeros = jnp.zeros_like(jax.eval_shape(run_block, 0))
    return lax.fori_loop(0, blocks.count, lambda i, total: total + run_block(i), zeros)


def choose_block(
    geometry: ConvGeometry, workspace_size: float, target: Target
) -> tuple[ConvGeometry, int]:
    """Returns the geometry of a block whose temporaries fit the size limit, and the block count.

    `workspace_size` is as in `map_blocks`.
    """
    if target.platform == "cpu":
        max_unblocked_size, block_size = MAX_UNBLOCKED_SIZE, BLOCK_SIZE
    else:
        max_unblocked_size = block_size = _ACCELERATOR_BLOCK_SIZE
    if workspace_size <= max_unblocked_size:
        return geometry, 1
    (axis, *other_axes), batch = geometry.axes, geometry.batch
    block_batch = -(-batch // -(-batch // max(int(block_size / workspace_size * batch), 1)))
    blocks_per_item = math.ceil(workspace_size / batch / block_size)
    overlap = -(-axis.span // axis.input_dilation)
    row_count = max(-(-axis.input_size // blocks_per_item) + overlap, 3 * overlap)
    if row_count < axis.input_size:
        output_count = (row_count * axis.input_dilation - axis.span) // axis.stride + 1
        axis = dataclasses.replace(
            axis, input_size=row_count, output_size=min(output_count, axis.output_size)
        )
    block_count = -(-batch // block_batch) * -(-geometry.axes[0].output_size // axis.output_size)
    return dataclasses.replace(geometry, axes=(axis, *other_axes), batch=block_batch), block_count


class _BlockPartition:
    """Divides the batch axis and the first spatial axis into blocks of equal shape.

    The last block along each axis is shifted back to stay in bounds, and overlaps the previous one.
    """

    def __init__(
        self, geometry: ConvGeometry, x: Array, workspace_size: float, target: Target
    ) -> None:
        self._geometry, self._x = geometry, x
        # A loop over a sharded axis would gather it.
        can_split = _is_unsharded(x, target) and not geometry.is_symbolic
        block, self.count = choose_block(geometry, workspace_size if can_split else 0, target)
        self._block_axis, self._block_batch = block.axes[0], block.batch
        self.output_shape = block.output_shape

    def get_start_indices(self, index: Array) -> list[Array]:
        """Returns the start indices of block `index` in the output."""
        item, row = self._get_unclamped_start(index)
        item = jnp.minimum(item, self._geometry.batch - self._block_batch)
        row = jnp.minimum(row, self._geometry.axes[0].output_size - self._block_axis.output_size)
        return [item, row, *[jnp.zeros_like(item)] * len(self._geometry.axes)]

    def slice_input(self, index: Array) -> tuple[Array, ConvGeometry]:
        """Returns the input of block `index`, and the geometry that maps it to the block."""
        item, row, *other_starts = self.get_start_indices(index)
        full_axis, *other_axes = self._geometry.axes
        axis, input_row = self._block_axis, row
        if axis != full_axis:
            position = row * full_axis.stride - full_axis.padding_low
            dilation = full_axis.input_dilation
            input_row = jnp.clip(
                -(-position // dilation), 0, full_axis.input_size - axis.input_size
            )
            axis = dataclasses.replace(axis, padding_low=input_row * dilation - position)
        shape = (self._block_batch, axis.input_size, *self._x.shape[2:])
        geometry = dataclasses.replace(
            self._geometry, axes=(axis, *other_axes), batch=self._block_batch
        )
        starts = item, input_row, *other_starts
        block = call_noinline(lambda *starts: lax.dynamic_slice(self._x, starts, shape), *starts)
        return block, geometry

    def slice_cotangent(self, index: Array, cotangent: Array) -> Array:
        """Returns block `index` of `cotangent`, with zeros where it overlaps an earlier block."""
        starts, shape = self.get_start_indices(index), self.output_shape
        block = lax.dynamic_slice(cotangent, starts, shape)
        for axis, unclamped_start in enumerate(self._get_unclamped_start(index)):
            positions = starts[axis] + lax.broadcasted_iota(jnp.int32, shape, axis)
            block = jnp.where(positions >= unclamped_start, block, 0)
        return block

    def _get_unclamped_start(self, index: Array) -> tuple[Array, Array]:
        blocks_per_item = -(-self._geometry.axes[0].output_size // self._block_axis.output_size)
        batch_block, row_block = divmod(jnp.asarray(index, jnp.int32), blocks_per_item)
        return batch_block * self._block_batch, row_block * self._block_axis.output_size


def _is_unsharded(x: Array, target: Target) -> bool:
    if not jax.typeof(x).sharding.mesh.empty:
        return not is_on_mesh(x)
    # `jit` can still shard `x`. On an accelerator, bounded memory is worth that risk.
    return target.platform != "cpu" or jax.local_device_count() == 1
