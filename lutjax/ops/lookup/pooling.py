"""Lookup convolution fused with pooling.

A sequence is split into blocks of consecutive positions. One XLA loop pools a whole block in
registers, for all the kernels at once, so only one vector per block is written to memory. The loop
is memory-bound, and each additional instruction in it delays the next read, so it is limited to
loads, additions and a one-instruction maximum wherever possible.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.ops.common.expressions import INPUT, Expression
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.common.loops import sum_arrays
from lutjax.ops.lookup.convolution import (
    LookupConvSpec,
    ScaledIndices,
    gather_windows,
    read_slot,
    restore_nan,
)
from lutjax.ops.lookup.table import LookupTable
from lutjax.sharding.arrays import is_on_mesh

Reduction = Literal["max", "sum"]
# The row indices of a block, its first position, and its part of each operand.
type _Block = tuple[ScaledIndices, Array, list[Any]]

# Longer blocks store less, but their addresses no longer fit in registers.
_READS_PER_BLOCK = 64
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 4, 12
# Up to this many table entries, waking a second CPU thread costs more than it saves.
_MAX_SERIAL_ENTRIES = 500_000
# XLA on CPU fuses a smaller reduction into the loop that feeds it, and stops vectorising.
_MIN_UNFUSED_REDUCTION_SIZE = 4096
# Narrow kernels are read at the width of the widest in their pass; this bounds the waste.
_MAX_READS_PER_ENTRY = 2


@dataclasses.dataclass(frozen=True)
class PoolingBranch:
    """A 1-D convolution to pool.

    Attributes:
        spec: the convolution.
        operand_indices: the op's operands that are the other arguments of the activation.
        window: the pooling window over the positions, or None for global pooling.
        epilogue: a function of the pooled result and those operands.
        is_mean: whether a global sum is divided by the number of positions, before `epilogue`.
    """

    spec: LookupConvSpec
    operand_indices: tuple[int, ...] = ()
    window: SpatialAxis | None = None
    epilogue: Expression = INPUT
    is_mean: bool = False

    @property
    def axis(self) -> SpatialAxis:
        return self.spec.axes[0]

    @property
    def window_count(self) -> int:
        return self.window.output_size if self.window else 1

    def select_operands[T](self, operands: Sequence[T]) -> list[T]:
        return [operands[index] for index in self.operand_indices]


def pool_rows(
    table: LookupTable,
    rows: ScaledIndices,
    branches: Sequence[PoolingBranch],
    operands: Sequence[Array],
    reduction: Reduction,
    activation: Expression | None,
) -> list[Array]:
    """Computes the results of a `LookupPoolOp`, before the branches' epilogues."""
    if table.layout.shards > 1:
        return table.map_shards(
            lambda shard, arrays: pool_rows(shard, rows, branches, arrays, reduction, activation),
            operands,
        )
    results: dict[int, Array] = {}
    for indices in _group_into_passes(table, branches):
        group = [branches[index] for index in indices]
        arrays = [branch.select_operands(operands) for branch in group if activation]
        pooled = _pool_in_one_pass(table, rows, group, arrays, reduction, activation)
        ends = np.cumsum([table.layout.filters[branch.spec.kernel_index] for branch in group])
        results.update(zip(indices, jnp.split(pooled, ends, axis=2)[:-1], strict=True))
    return [results[index] for index in range(len(branches))]


def _group_into_passes(
    table: LookupTable, branches: Sequence[PoolingBranch]
) -> Iterator[list[int]]:
    """Yields the indices of the branches that share each pass over the sequence, widest first."""
    layout, kernel_indices = table.layout, [branch.spec.kernel_index for branch in branches]
    ranks = [layout.kernel_order.index(kernel) for kernel in kernel_indices]

    def can_join(group: list[int], index: int) -> bool:
        first_axis, axis = branches[group[0]].axis, branches[index].axis
        kernels = [kernel_indices[member] for member in (*group, index)]
        read_count = first_axis.tap_count * sum(layout.filters[k] for k in kernels)
        entry_count = sum(layout.taps[k] * layout.filters[k] for k in kernels)
        return (
            ranks[index] == ranks[group[-1]] + 1
            and not (branches[group[0]].window or branches[index].window)
            and (axis.stride, axis.dilation) == (first_axis.stride, first_axis.dilation)
            and (axis.padding_low - first_axis.padding_low) % first_axis.stride == 0
            and read_count <= _MAX_READS_PER_ENTRY * entry_count
        )

    group: list[int] = []
    for index in sorted(range(len(branches)), key=ranks.__getitem__):
        if group and not can_join(group, index):
            yield group
            group = []
        group.append(index)
    yield group


def _pool_in_one_pass(
    table: LookupTable,
    rows: ScaledIndices,
    branches: Sequence[PoolingBranch],
    branch_operands: Sequence[Sequence[Array]],
    reduction: Reduction,
    activation: Expression | None,
) -> Array:
    """Returns `[batch, pooling windows, columns]`: the branches' filters, and then padding."""
    layout, (batch_size, _, channel_count) = table.layout, rows.indices.shape
    axes, window = [branch.axis for branch in branches], branches[0].window
    kernel_indices = [branch.spec.kernel_index for branch in branches]
    filter_counts = [layout.filters[kernel] for kernel in kernel_indices]
    column_branches = layout.repeat_per_column(kernel_indices, range(len(branches)))
    tap_count, stride, width = axes[0].tap_count, axes[0].stride, len(column_branches)

    # Positions are those of the branch with the most padding; the others cover a subrange.
    padding = max(axis.padding_low for axis in axes)
    starts = np.array([(padding - axis.padding_low) // stride for axis in axes])
    ends = starts + [axis.output_size for axis in axes]
    block_size, block_grid = _plan_blocks(
        int(ends.max()), window, tap_count * channel_count, reduction
    )
    block_starts = block_grid.ravel()
    positions = block_starts[:, None] + np.arange(block_size)
    needs_mask = ((positions < starts.max()) | (positions >= ends.min())).any(axis=0)

    tap_offsets = np.arange(block_size)[:, None] * stride + np.arange(tap_count) * axes[0].dilation
    input_offsets, slots = np.unique(tap_offsets, return_inverse=True)
    slots = slots[..., None] * channel_count + np.arange(channel_count)
    operands = [
        _merge_operand(arrays, filter_counts, column_branches, starts, batch_size, positions)
        for arrays in zip(*branch_operands, strict=True)
    ]
    start, end = (layout.repeat_per_column(kernel_indices, bounds) for bounds in (starts, ends))

    needs_nan_decoding = activation is not None or rows.scales is not None

    def pool_block(block: _Block) -> Array:
        block_rows, block_start, operand_parts = block
        values = []
        for offset in range(block_size):
            value = _sum_taps(table, kernel_indices, block_rows, slots[offset])
            if needs_nan_decoding:
                value += value * 0  # turns the table's +inf into NaN, in one instruction
                if activation is not None:
                    pairs = zip(operands, operand_parts, strict=True)
                    value = activation(value, *(op.get_value(part, offset) for op, part in pairs))
                if reduction == "max":
                    value = jnp.where(value < jnp.inf, value, jnp.inf)
            if needs_mask[offset]:
                is_valid = (block_start + offset >= start) & (block_start + offset < end)
                value = jnp.where(is_valid, value, -jnp.inf if reduction == "max" else 0)
            values.append(value)
        if reduction == "max":
            return _reduce_pairwise(_select_maximum, values)
        total = _reduce_pairwise(lax.add, values)
        # Both cases end in a `select`, for the reason that `restore_nan` gives.
        if needs_nan_decoding:
            return jnp.where(total == total, total, jnp.nan)
        return restore_nan(total)

    input_positions = (block_starts[:, None] * stride - padding + input_offsets).astype(np.int32)
    blocks = (
        gather_windows(table, rows, input_positions),
        jnp.broadcast_to(block_starts, (batch_size, len(block_starts))).ravel(),
        [operand.per_block for operand in operands],
    )
    pooled_blocks = _map_blocks(pool_block, blocks, width, slots.size)
    pooled_blocks = pooled_blocks.reshape(batch_size, *block_grid.shape, width)
    return combine_blocks(pooled_blocks, reduction)


def combine_blocks(pooled_blocks: Array, reduction: Reduction) -> Array:
    """Reduces `[batch, windows, blocks, filters]`. XLA's maximum can drop NaN, so it is +inf."""
    if reduction == "sum":
        return pooled_blocks.sum(axis=2)
    maximum = pooled_blocks.max(axis=2)
    return jnp.where(maximum < jnp.inf, maximum, jnp.nan)


def _sum_taps(
    table: LookupTable, kernel_indices: Sequence[int], rows: ScaledIndices, slots: np.ndarray
) -> Array:
    """Computes one output position of kernels that are adjacent in the table.

    Tap `k` reads the elements `slots[k]` of `rows`. The result holds the kernels' filters, then
    arbitrary values up to a multiple of the vector width.
    """
    layout = table.layout
    tap_counts = layout.repeat_per_column(kernel_indices, [layout.taps[k] for k in kernel_indices])
    total, *tap_sums = (
        sum_arrays(read_slot(table, rows, s, column, len(tap_counts)) for s in tap_slots.tolist())
        for tap_slots, column in zip(slots, layout.get_tap_columns(kernel_indices[0]), strict=True)
    )
    for tap, tap_sum in enumerate(tap_sums, 1):
        updated = total + tap_sum
        total = updated if tap < tap_counts.min() else lax.select(tap < tap_counts, updated, total)
    return total


def _plan_blocks(
    position_count: int, window: SpatialAxis | None, reads_per_position: int, reduction: Reduction
) -> tuple[int, np.ndarray]:
    """Returns the block size, and each block's first position, as `[pooling windows, blocks]`."""
    max_size = min(max(_READS_PER_BLOCK // reads_per_position, _MIN_BLOCK_SIZE), _MAX_BLOCK_SIZE)
    window_size = window.tap_count if window else position_count
    # With a single block, XLA would copy the loop into each user of the result.
    block_count = max(math.ceil(window_size / max_size), 1 if window else min(window_size, 2))
    # A block must not extend into the next window.
    while window and reduction == "sum" and window_size % block_count:
        block_count += 1
    block_size = math.ceil(window_size / block_count)
    # A maximum may include a position twice, so its last block is shifted back into the window.
    max_offset = window_size - block_size if reduction == "max" else window_size
    offsets = np.minimum(np.arange(block_count) * block_size, max_offset)
    starts = np.arange(window.output_size) * window.stride - window.padding_low if window else [0]
    return block_size, np.add.outer(starts, offsets).astype(np.int32)


def _map_blocks(
    pool_block: Callable[[_Block], Array], blocks: _Block, width: int, reads_per_block: int
) -> Array:
    """Maps `pool_block` over the blocks: as a serial loop if they are few and on a CPU."""
    indices = blocks[0].indices
    block_count = indices.shape[0]
    # A loop over a sharded batch would gather it.
    if (
        is_on_mesh(indices)
        or jax.export.is_symbolic_dim(block_count)
        or (
            block_count * width * reads_per_block > _MAX_SERIAL_ENTRIES
            and block_count * width >= _MIN_UNFUSED_REDUCTION_SIZE
        )
    ):
        return jax.vmap(pool_block)(blocks)
    return lax.platform_dependent(
        blocks, cpu=lambda blocks: lax.map(pool_block, blocks), default=jax.vmap(pool_block)
    )


@dataclasses.dataclass(frozen=True)
class _MergedOperand:
    """One argument of the activation, for the filters of all the branches of a pass.

    Attributes:
        per_block: a pytree of arrays whose first axis indexes the blocks.
        get_value: returns the argument, given one block's part of `per_block` and an offset.
    """

    per_block: Array | list[Array] | None
    get_value: Callable[[Any, int], Array]


def _merge_operand(
    arrays: Sequence[Array],
    filter_counts: Sequence[int],
    column_branches: np.ndarray,
    starts: np.ndarray,
    batch_size: int,
    positions: np.ndarray,
) -> _MergedOperand:
    """Merges the branches' arrays for one argument of the activation.

    Args:
        arrays: the operand of each branch.
        filter_counts: the filter count of each branch.
        column_branches: the branch index of each column of the pass.
        starts: the first position of each branch.
        batch_size: the number of sequences.
        positions: `[blocks, block size]`.
    """
    block_count, width = len(positions), len(column_branches)

    def broadcast_to_blocks(values: Array) -> Array:
        shape = batch_size, block_count, values.shape[2]
        return jnp.broadcast_to(values, shape).reshape(batch_size * block_count, shape[2])

    if all(array.shape[1] == 1 for array in arrays):
        merged = _concatenate_filters(arrays, filter_counts, width)
        if merged.shape[0] == 1:
            return _MergedOperand(None, lambda _, offset: merged[0, 0])
        return _MergedOperand(broadcast_to_blocks(merged), lambda part, offset: part)

    is_shared = all(array is arrays[0] for array in arrays) and len(set(starts)) == 1
    # Broadcasting a boolean over vector lanes takes several instructions; a comparison takes one.
    lanes, is_boolean = np.arange(width, dtype=np.int32), arrays[0].dtype == jnp.bool_
    if is_boolean:
        arrays = [array * np.int32(width) for array in arrays]
    per_block = [
        broadcast_to_blocks(jnp.take(array[:, :, 0], positions - int(start), axis=1, mode="clip"))
        for array, start in zip(arrays[:1] if is_shared else arrays, starts, strict=False)
    ]

    def get_value(parts: list[Array], offset: int) -> Array:
        value = parts[0][offset]
        for branch_index, part in enumerate(parts[1:], 1):
            value = jnp.where(column_branches == branch_index, part[offset], value)
        return value > lanes if is_boolean else value

    return _MergedOperand(per_block, get_value)


def _concatenate_filters(
    arrays: Sequence[Array], filter_counts: Sequence[int], width: int
) -> Array:
    batch_size = next((array.shape[0] for array in arrays if array.shape[0] != 1), 1)
    pairs = zip(arrays, filter_counts, strict=True)
    parts = [jnp.broadcast_to(array, (batch_size, 1, count)) for array, count in pairs]
    # XLA would put a concatenation's branches inside the pooling loop; a gather it leaves outside.
    return jnp.take(jnp.concatenate(parts, axis=2), np.arange(width), axis=2, mode="clip")


def _select_maximum(a: Array, b: Array) -> Array:
    # One instruction, where `jnp.maximum` takes four to propagate NaN.
    return lax.select(a > b, a, b)


def _reduce_pairwise(combine: Callable[[Array, Array], Array], values: Sequence[Array]) -> Array:
    """Reduces as a balanced tree, so that the operations do not form one dependency chain."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    left, right = values[:half], values[half:]
    return combine(_reduce_pairwise(combine, left), _reduce_pairwise(combine, right))
