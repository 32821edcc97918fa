"""The plain JAX implementations of the lookup ops."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array

from lutjax.ops.common.noinline import call_noinline
from lutjax.ops.lookup.convolution import LookupConvSpec, ScaledIndices, convolve_rows, restore_nan
from lutjax.ops.lookup.ids import IdDecoder
from lutjax.ops.lookup.pooling import PoolingBranch, pool_rows
from lutjax.ops.lookup.table import LookupTable
from lutjax.ops.lookup.tail import TailWeights

if TYPE_CHECKING:
    from lutjax.ops.lookup.descriptions import LookupConvOp, LookupPoolOp


def decode_ids(
    decoder: IdDecoder, table: LookupTable, ids: ScaledIndices, spec: LookupConvSpec
) -> ScaledIndices:
    return ids._replace(indices=decoder.compute_rows(ids.indices, spec.axes, table.zero_row_index))


def transform_spec(decoder: IdDecoder, spec: LookupConvSpec) -> LookupConvSpec:
    """Returns the convolution of the result of `decode_ids`."""
    return LookupConvSpec(spec.kernel_index, decoder.transform_axes(spec.axes))


def transform_branches(op: "LookupPoolOp") -> tuple[PoolingBranch, ...]:
    return tuple(
        dataclasses.replace(b, spec=transform_spec(op.decoder, b.spec)) for b in op.branches
    )


def convolve(
    op: "LookupConvOp",
    table: LookupTable,
    ids: ScaledIndices,
    operands: Sequence[Array],
    tail_weights: TailWeights[Array],
) -> list[Array]:
    rows, spec = decode_ids(op.decoder, table, ids, op.spec), transform_spec(op.decoder, op.spec)

    def compute_output() -> Array:
        sums = convolve_rows(table, rows, spec)
        return op.epilogue(restore_nan(sums) if op.has_encoded_nan else sums, *operands)

    # A single read has no sum that XLA could split, and is best fused with its users.
    is_single_read = rows.indices.shape[-1] * spec.geometry.subkernel_size == 1
    y = compute_output() if is_single_read else call_noinline(compute_output)
    return [(op.tail(y, tail_weights) if op.tail else y).astype(op.dtype)]


def pool(
    op: "LookupPoolOp",
    table: LookupTable,
    ids: ScaledIndices,
    operands: Sequence[Array],
    tail_weights: TailWeights[Array],
    pool_rows: Callable[..., list[Array]] = pool_rows,
) -> list[Array]:
    """Decodes the ids, calls `pool_rows`, and applies the epilogues and the tail."""
    rows, branches = decode_ids(op.decoder, table, ids, op.branches[0].spec), transform_branches(op)

    def finish_branch(branch: PoolingBranch, y: Array) -> Array:
        y = y / branch.axis.output_size if branch.is_mean else y
        return branch.epilogue(y, *branch.select_operands(operands)).astype(op.dtype)

    def compute_pooled() -> list[Array]:
        results = pool_rows(table, rows, branches, operands, op.reduction, op.activation)
        return list(map(finish_branch, branches, results))

    # With a window, the loop can be the last operation, and a transpose would split it.
    has_window = any(branch.window for branch in branches)
    results = call_noinline(compute_pooled) if has_window else compute_pooled()
    return [op.tail(jnp.concatenate(results, -1), tail_weights)] if op.tail else results
