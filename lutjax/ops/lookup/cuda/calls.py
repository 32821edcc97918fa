"""Computes the lookup ops on a GPU. XLA decodes the ids, and computes what follows a pooling."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from lutjax.codegen.cuda import ptx
from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.ops.common.expressions import INPUT, Expression, widen_dtype
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.lookup import xla
from lutjax.ops.lookup.convolution import LookupConvSpec, ScaledIndices
from lutjax.ops.lookup.cuda.kernels import LookupConvKernel, LookupPoolKernel, Operands, TableReader
from lutjax.ops.lookup.kernels.calls import check_position_range, check_unsharded, flatten_batch
from lutjax.ops.lookup.pooling import PoolingBranch, Reduction, combine_blocks
from lutjax.ops.lookup.table import LookupTable, encode_nan
from lutjax.ops.lookup.tail import TailWeights

if TYPE_CHECKING:
    from lutjax.ops.lookup.descriptions import LookupConvOp, LookupPoolOp

# A global pooling is split into segments until it has this many results, which fill a large card.
_MIN_PARTIAL_RESULTS, _MIN_SEGMENT_SIZE = 2**19, 4
# A longer float32 sum would lose precision.
_MAX_TERM_COUNT = 1024
# A larger bag is summed in segments, as a pooling.
_MAX_SERIAL_BAG_SIZE = 64


def convolve(
    op: "LookupConvOp",
    table: LookupTable,
    ids: ScaledIndices,
    operands: Sequence[Array],
    tail_weights: TailWeights[Array],
) -> list[Array]:
    if 0 in ids.indices.shape:
        raise KernelUnavailableError("an array is empty")
    rows = xla.decode_ids(op.decoder, table, ids, op.spec)
    spec = xla.transform_spec(op.decoder, op.spec)
    *position_shape, _ = op.get_result_types(table, ids, operands, tail_weights)[0].shape
    bag_size = rows.indices.shape[-1]
    if not spec.axes and bag_size > _MAX_SERIAL_BAG_SIZE:
        spec = LookupConvSpec(spec.kernel_index, (SpatialAxis(bag_size, bag_size, 1),))
        rows = jax.tree.map(lambda array: array.reshape(-1, bag_size, 1), rows)
        sums = _pool_branch(table, rows, PoolingBranch(spec), (), "sum", INPUT, op.has_encoded_nan)
        y = op.epilogue(sums.reshape(*position_shape, -1), *operands)
    else:
        reader, shape = _make_reader(table, rows, spec, op.has_encoded_nan), position_shape
        if not spec.axes:
            shape = [math.prod(position_shape)]
            rows = jax.tree.map(lambda array: array.reshape(-1, bag_size), rows)
            operands = [flatten_batch(x, position_shape) for x in operands]
        dtype = jnp.float32 if op.tail else widen_dtype(op.dtype)
        result_type = jax.ShapeDtypeStruct((*shape, reader.filter_count), dtype)
        arrays = Operands(table.entries, *rows, operands)
        y = ptx.launch_kernel(LookupConvKernel(reader, op.epilogue), arrays, result_type)
        y = y.reshape(*position_shape, -1)
    return [(op.tail(y, tail_weights) if op.tail else y).astype(op.dtype)]


def pool(
    op: "LookupPoolOp",
    table: LookupTable,
    ids: ScaledIndices,
    operands: Sequence[Array],
    tail_weights: TailWeights[Array],
) -> list[Array]:
    if 0 in ids.indices.shape:
        raise KernelUnavailableError("an array is empty")
    return xla.pool(op, table, ids, operands, tail_weights, _pool_rows)


def _pool_rows(
    table: LookupTable,
    rows: ScaledIndices,
    branches: Sequence[PoolingBranch],
    operands: Sequence[Array],
    reduction: Reduction,
    activation: Expression | None,
) -> list[Array]:
    """Launches each branch on its own, so that more of the columns that it reads stay in cache."""
    operand_lists = (branch.select_operands(operands) if activation else () for branch in branches)
    return [
        _pool_branch(table, rows, branch, arrays, reduction, activation or INPUT, True)
        for branch, arrays in zip(branches, operand_lists, strict=True)
    ]


def _pool_branch(
    table: LookupTable,
    rows: ScaledIndices,
    branch: PoolingBranch,
    operands: Sequence[Array],
    reduction: Reduction,
    activation: Expression,
    restores_nan: bool,
) -> Array:
    reader, batch_size = _make_reader(table, rows, branch.spec, restores_nan), len(rows.indices)
    if (window := branch.window) is None:
        length = branch.axis.output_size
        segment_count = -(-_MIN_PARTIAL_RESULTS // (batch_size * reader.filter_count))
        size = min(max(-(-length // segment_count), _MIN_SEGMENT_SIZE), _MAX_TERM_COUNT)
        window = SpatialAxis(length, -(-length // size), size, size)
    shape = batch_size, window.output_size, reader.filter_count
    pooled = ptx.launch_kernel(
        LookupPoolKernel(reader, activation, reduction, window),
        Operands(table.entries, *rows, operands),
        jax.ShapeDtypeStruct(shape, table.accumulator_dtype),
    )
    if branch.window:
        return pooled
    segments = encode_nan(pooled) if reduction == "max" else pooled
    return combine_blocks(segments[:, None], reduction)


def _make_reader(
    table: LookupTable, rows: ScaledIndices, spec: LookupConvSpec, restores_nan: bool
) -> TableReader:
    check_unsharded(table)
    check_position_range(spec.axes)
    if spec.geometry.subkernel_size * rows.indices.shape[-1] > _MAX_TERM_COUNT:
        raise KernelUnavailableError(f"an output reads more than {_MAX_TERM_COUNT} rows")
    return TableReader(table.layout, spec, restores_nan)
