"""Computes the lookup ops by kernels: checks their limits, and arranges operands and results."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from lutjax.codegen.cpu.handler import call_kernel
from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.ops.common.expressions import widen_dtype
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.lookup import xla
from lutjax.ops.lookup.convolution import LookupConvSpec, ScaledIndices
from lutjax.ops.lookup.ids import IdDecoder
from lutjax.ops.lookup.kernels import pooling, reads
from lutjax.ops.lookup.kernels.convolution import ConvKernel, Operands
from lutjax.ops.lookup.kernels.tail import estimate_tail_cost
from lutjax.ops.lookup.pooling import PoolingBranch
from lutjax.ops.lookup.table import LookupTable
from lutjax.ops.lookup.tail import TailWeights

if TYPE_CHECKING:
    from lutjax.ops.lookup.descriptions import LookupConvOp, LookupOp, LookupPoolOp

_MAX_CACHED_BYTES = 2**21
# A larger tail is a matrix product for XLA, which is then worth a hand-over between threads.
_MAX_TAIL_NANOSECONDS = 50_000
# The accumulators of a pooling, and the features of a tail, are on the stack.
_MAX_POOLED_FILTERS = 2**13
# Global pooling splits sequences into segments, to have about this many items for the threads.
_MIN_ITEM_COUNT, _MIN_SEGMENT_SIZE = 32, 128
# A longer float32 sum would lose precision.
_MAX_SEGMENT_SIZE = 1024


def convolve(
    op: "LookupConvOp",
    table: LookupTable,
    ids: ScaledIndices,
    operands: Sequence[Array],
    tail_weights: TailWeights[Array],
) -> list[Array]:
    [result_type] = op.get_result_types(table, ids, operands, tail_weights)
    shape, spec = result_type.shape, op.spec
    if 0 in (*shape, *ids.indices.shape):
        return xla.convolve(op, table, ids, operands, tail_weights)
    if op.tail and _is_tail_too_large(math.prod(shape[:-1]), tail_weights):
        [y] = convolve(dataclasses.replace(op, tail=None), table, ids, operands, TailWeights())
        return [op.tail(y, tail_weights)]
    if _must_decode_first(op.decoder, spec):
        ids, spec = (
            xla.decode_ids(op.decoder, table, ids, spec),
            xla.transform_spec(op.decoder, spec),
        )
        op = dataclasses.replace(op, decoder=IdDecoder())
    _check_reads(op, [spec], ids)
    kernel_shape, operands = shape, list(map(_drop_unit_axes, operands))
    if not spec.axes:
        kernel_shape = math.prod(shape[:-1]), shape[-1]
        ids = jax.tree.map(lambda array: array.reshape(kernel_shape[0], -1, 1), ids)
        operands = [flatten_batch(x, shape[:-1]) for x in operands]
    kernel = ConvKernel(
        _get_table_format(op, table, op.has_encoded_nan),
        reads.Window.from_axes(spec.kernel_index, spec.axes),
        op.epilogue,
        op.tail,
        _estimate_tail_cost(tail_weights),
    )
    arrays = Operands(table.entries, *ids, operands, tail_weights)
    result = call_kernel(kernel, arrays, jax.ShapeDtypeStruct(kernel_shape, widen_dtype(op.dtype)))
    return [result.reshape(shape).astype(op.dtype)]


def pool(
    op: "LookupPoolOp",
    table: LookupTable,
    ids: ScaledIndices,
    operands: Sequence[Array],
    tail_weights: TailWeights[Array],
) -> list[Array]:
    if 0 in ids.indices.shape:
        return xla.pool(op, table, ids, operands, tail_weights)
    if op.tail and _is_tail_too_large(len(ids.indices), tail_weights):
        results = pool(dataclasses.replace(op, tail=None), table, ids, operands, TailWeights())
        return [op.tail(jnp.concatenate(results, -1), tail_weights)]
    if _must_decode_first(op.decoder, op.branches[0].spec):
        ids = xla.decode_ids(op.decoder, table, ids, op.branches[0].spec)
        op = dataclasses.replace(op, decoder=IdDecoder(), branches=xla.transform_branches(op))
    indices_by_window = defaultdict(list)
    for index, branch in enumerate(op.branches):
        indices_by_window[branch.window].append(index)
    arrays = Operands(table.entries, *ids, list(map(_drop_unit_axes, operands)), tail_weights)
    results_by_index: dict[int, Array] = {}
    for indices in indices_by_window.values():
        part = dataclasses.replace(op, branches=tuple(op.branches[index] for index in indices))
        result_types = part.get_result_types(table, ids, operands, tail_weights)
        _check_reads(op, [branch.spec for branch in part.branches], ids)
        results = _pool_in_one_window(part, table, arrays, result_types)
        results_by_index.update(zip(indices, results, strict=False))
    return [result for _, result in sorted(results_by_index.items())]


def _pool_in_one_window(
    op: "LookupPoolOp",
    table: LookupTable,
    arrays: Operands[Array],
    result_types: Sequence[jax.ShapeDtypeStruct],
) -> list[Array]:
    window = op.branches[0].window
    # A maximum keeps the table's +inf, which then becomes NaN once, and not at each position.
    defers_nan = op.reduction == "max" and not op.activation and arrays.scales is None
    kernel = pooling.PoolKernel(
        _get_table_format(op, table, restores_nan=not defers_nan),
        tuple(map(_make_branch, op.branches)),
        window and dataclasses.replace(window, input_size=0, output_size=0),
        op.reduction,
        op.activation,
        op.tail,
        _estimate_tail_cost(arrays.tail_weights),
    )
    if kernel.columns[-1] > _MAX_POOLED_FILTERS:
        raise KernelUnavailableError(f"a kernel pools at most {_MAX_POOLED_FILTERS:,} filters")
    workspace = None
    if not window:
        batch_size, length = len(arrays.ids), max(branch.axis.output_size for branch in op.branches)
        segment_count = min(-(-_MIN_ITEM_COUNT // batch_size), length // _MIN_SEGMENT_SIZE)
        segment_count = max(segment_count, -(-length // _MAX_SEGMENT_SIZE))
        shape = batch_size, segment_count, kernel.columns[-1]
        workspace = jax.ShapeDtypeStruct(shape, table.accumulator_dtype)
    return list(call_kernel(kernel, arrays, pooling.Results(result_types, workspace)).outputs)


def _make_branch(branch: PoolingBranch) -> pooling.Branch:
    window = reads.Window.from_axes(branch.spec.kernel_index, branch.spec.axes)
    padding_high = branch.axis.padding_high
    return pooling.Branch(
        window, padding_high, branch.operand_indices, branch.is_mean, branch.epilogue
    )


def _must_decode_first(decoder: IdDecoder, spec: LookupConvSpec) -> bool:
    """Kernels form n-grams only along spatial axes."""
    encoding = decoder.ngram_encoding
    return encoding is not None and (encoding.shape[-1] > 1 or not spec.axes)


def _check_reads(op: "LookupOp", specs: Sequence[LookupConvSpec], ids: ScaledIndices) -> None:
    """Raises KernelUnavailableError if the reads of a tile cannot be located."""
    if not specs[0].axes:
        return
    windows = (reads.Window(spec.kernel_index, spec.axes) for spec in specs)
    shapes = (window.get_read_shape(op.decoder, ids.indices.shape[-1]) for window in windows)
    if sum(map(math.prod, shapes)) > reads.MAX_READ_COUNT:
        raise KernelUnavailableError(f"an output reads more than {reads.MAX_READ_COUNT} rows")
    check_position_range([axis for spec in specs for axis in spec.axes])


def check_position_range(axes: Sequence[SpatialAxis]) -> None:
    """Positions are int32, and a tile or a segment may extend past the last one."""
    for axis in axes:
        extent = 2 * axis.span + abs(axis.padding_low) + (axis.output_size + 1024) * axis.stride
        if max(extent, axis.input_size, axis.period**2) >= 2**31:
            raise KernelUnavailableError("a spatial axis is too long for 32-bit positions")


def check_unsharded(table: LookupTable) -> None:
    if table.layout.shards > 1:
        raise KernelUnavailableError("its table is sharded by filters")


def _get_table_format(op: "LookupOp", table: LookupTable, restores_nan: bool) -> reads.TableFormat:
    check_unsharded(table)
    # The valid ids of an n-gram table read few of its rows.
    is_cached = table.entries.nbytes <= _MAX_CACHED_BYTES or bool(op.decoder.ngram_encoding)
    return reads.TableFormat(table.layout, op.decoder, is_cached, restores_nan)


def _estimate_tail_cost(weights: TailWeights[Array]) -> int:
    return estimate_tail_cost([(matrix.shape[0], matrix.shape[1]) for matrix in weights.matrices])


def _is_tail_too_large(row_count: int, weights: TailWeights[Array]) -> bool:
    is_wide = any(max(matrix.shape) > _MAX_POOLED_FILTERS for matrix in weights.matrices)
    return is_wide or row_count * _estimate_tail_cost(weights) > _MAX_TAIL_NANOSECONDS


def _drop_unit_axes(operand: Array) -> Array:
    """Returns a vector if the operand is the same at every position."""
    return operand.ravel() if operand.size == operand.shape[-1] else operand


def flatten_batch(operand: Array, batch_shape: Sequence[int]) -> Array:
    """Returns an operand that broadcasts to `[*batch_shape, width]` as a vector or a matrix."""
    if operand.size == (width := operand.shape[-1]):
        return operand.ravel()
    return jnp.broadcast_to(operand, (*batch_shape, width)).reshape(-1, width)
