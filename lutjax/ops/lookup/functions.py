"""The public functions that convolve and pool sequences of ids with a `LookupTable`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from lutjax.ops.common.arguments import build_geometry
from lutjax.ops.common.compilation import jit_op
from lutjax.ops.common.conversion import convert_jaxpr
from lutjax.ops.common.expressions import Argument
from lutjax.ops.lookup.convolution import LookupConvSpec, ScaledIndices
from lutjax.ops.lookup.descriptions import LookupConvOp, LookupPoolOp
from lutjax.ops.lookup.ids import IdDecoder, clamp_ids, trace_id_expression
from lutjax.ops.lookup.pooling import PoolingBranch
from lutjax.ops.lookup.table import FILL_ROW_OFFSET, LookupTable
from lutjax.ops.lookup.tail import TailWeights

Padding = str | int | tuple[int, int]


@jit_op("table", "ids")
def lookup_conv(
    table: LookupTable,
    ids: ArrayLike,
    *,
    kernel: int = 0,
    stride: int = 1,
    dilation: int = 1,
    padding: Padding = "VALID",
) -> Array:
    """Computes the 1-D convolution of `jnp.take(embedding, ids, axis=0)`, without multiplying.

    Args:
        table: from `build_table`.
        ids: `[..., length]`, of any integer dtype. As in `jnp.take`, negative ids count from the
            end, and out-of-range ids read the table's `fill_value`.
        kernel: the index of the table's kernel to apply.
        stride: the distance between windows.
        dilation: the distance between taps.
        padding: "VALID", "SAME", "SAME_LOWER", "CAUSAL", `(low, high)`, or one integer for both
            ends. It adds zero vectors.

    Returns:
        `[..., positions, filters]`, in the table's dtype.

    >>> from lutjax.ops import build_table
    >>> table = build_table([[1.0], [10.0]], [[[1.0]], [[2.0]]])
    >>> lookup_conv(table, [0, 1, 1]).tolist()
    [[21.0], [30.0]]
    """
    rows, decoder, batch_shape = _flatten_ids(table, ids)
    spec = _make_conv_spec(table, kernel, rows.indices.shape[1], stride, dilation, padding)
    op = LookupConvOp(spec=spec, dtype=table.accumulator_dtype, decoder=decoder)
    [result] = op(table, rows, [], TailWeights())
    return result.reshape(*batch_shape, *result.shape[1:])


@jit_op("table", "ids", "bias")
def lookup_pool(
    table: LookupTable,
    ids: ArrayLike,
    *,
    pool: Literal["max", "sum", "mean"] = "max",
    bias: ArrayLike | None = None,
    activation: Callable[[Array], Array] | None = None,
    stride: int = 1,
    dilation: int = 1,
    padding: Padding = "VALID",
) -> Array:
    """Pools `lookup_conv` over positions for all the table's kernels, without storing positions.

    The result is `pool(activation(convolution + bias))`. `bias` is ordered like the result, and
    `activation` maps a scalar to a scalar. A bias and a ReLU commute with the maximum, and are
    cheaper to apply to the result. The other arguments are those of `lookup_conv`.

    Returns:
        `[..., filters]`: the kernels' filters, concatenated in the order given to `build_table`.

    >>> from lutjax.ops import build_table
    >>> table = build_table([[1.0], [10.0]], [[[1.0]], [[2.0]]], [[[-1.0]]])
    >>> lookup_pool(table, [0, 1, 1]).tolist()
    [30.0, -1.0]
    """
    if pool not in ("max", "sum", "mean"):
        raise ValueError(f"pool must be 'max', 'sum' or 'mean'; got {pool!r}.")
    rows, decoder, batch_shape = _flatten_ids(table, ids)
    length, kernel_indices = rows.indices.shape[1], range(len(table.layout.taps))
    specs = [_make_conv_spec(table, k, length, stride, dilation, padding) for k in kernel_indices]
    output_counts = [spec.axes[0].output_size for spec in specs]
    if 0 in output_counts:
        raise ValueError(
            f"ids.shape[-1]={length} is less than the span of a kernel, which leaves nothing to "
            "pool. Pass longer sequences, or padding='SAME'."
        )
    branches = (PoolingBranch(spec, (i,), is_mean=pool == "mean") for i, spec in enumerate(specs))
    op = LookupPoolOp(
        branches=tuple(branches),
        reduction="max" if pool == "max" else "sum",
        dtype=table.accumulator_dtype,
        decoder=decoder,
    )
    run_op: Callable[..., list[Array]] = op
    if bias is not None or activation is not None:
        run_op = _add_activation(op, activation or (lambda x: x))
    results = run_op(table, rows, _split_bias(table, 0 if bias is None else bias), TailWeights())
    return jnp.concatenate(results, axis=2).reshape(*batch_shape, sum(table.layout.filters))


def _split_bias(table: LookupTable, bias: ArrayLike) -> list[Array]:
    """Returns each kernel's part of `bias`, as `[1, 1, filters]`."""
    bias, ends = jnp.asarray(bias, table.accumulator_dtype), np.cumsum(table.layout.filters)
    if bias.shape not in ((), (ends[-1],)):
        raise ValueError(
            f"bias must have one value per filter, {ends[-1]}; got bias.shape={bias.shape}."
        )
    return jnp.split(jnp.broadcast_to(bias, (1, 1, ends[-1])), ends[:-1], axis=2)


def _add_activation(
    op: LookupPoolOp, activation: Callable[[Array], Array]
) -> Callable[..., list[Array]]:
    """Returns a function that runs `op` with `activation(convolution + bias)`."""

    def apply_activation(value: Array, bias: Array) -> Array:
        return activation(value + bias).astype(op.dtype)

    # The pooling loop reorders the filters, so the activation is applied to one scalar at a time.
    scalar = jax.ShapeDtypeStruct((), op.dtype)
    jaxpr, result = jax.make_jaxpr(apply_activation, return_shape=True)(scalar, scalar)
    if result.shape:
        raise ValueError(
            f"activation must map a scalar to a scalar; got shape {result.shape}. Pass a vector as "
            "bias=."
        )
    function: Any = jax.vmap(apply_activation)
    run_function = dataclasses.replace(op, activation=function).run_portable
    if not (expression := convert_jaxpr(jaxpr, [Argument(0), Argument(1)])):
        return run_function
    # An expression has lost the activation's custom derivative.
    run_op = jax.custom_jvp(dataclasses.replace(op, activation=expression).__call__)
    run_op.defjvp(lambda primals, tangents: jax.jvp(run_function, primals, tangents))
    return run_op


def _flatten_ids(
    table: LookupTable, ids: ArrayLike
) -> tuple[ScaledIndices, IdDecoder, tuple[int, ...]]:
    """Returns the ids as `[batch, length, 1]`, their decoder, and their batch shape."""
    ids, id_count = jnp.asarray(ids), table.vocabulary_size
    if ids.ndim == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"ids must be integers [..., length]; got {jax.typeof(ids)}.")

    def compute_indices(ids: Array) -> Array:
        ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
        wrapped = jnp.where(ids < 0, ids + id_count, ids)
        return clamp_ids(wrapped, id_count, id_count + FILL_ROW_OFFSET)

    expression, batch_shape = trace_id_expression(compute_indices, ids), ids.shape[:-1]
    assert expression
    flat_ids = ids.reshape(math.prod(batch_shape), ids.shape[-1], 1)
    return ScaledIndices(flat_ids), IdDecoder(expression), batch_shape


def _make_conv_spec(
    table: LookupTable, kernel: int, length: int, stride: int, dilation: int, padding: Padding
) -> LookupConvSpec:
    taps = table.layout.taps
    if not 0 <= kernel < len(taps):
        raise ValueError(f"kernel must be 0 to {len(taps) - 1} for this table; got {kernel}.")
    padding = padding.upper() if isinstance(padding, str) else padding
    if padding == "CAUSAL":
        padding = (taps[kernel] - 1) * dilation, 0
    elif isinstance(padding, str) and padding not in ("VALID", "SAME", "SAME_LOWER"):
        raise ValueError(
            f"padding must be 'VALID', 'SAME', 'SAME_LOWER', 'CAUSAL' or (low, high); got "
            f"{padding!r}. For circular or reflected padding, apply jnp.pad to the ids."
        )
    pads = padding if isinstance(padding, str) else [np.broadcast_to(np.ravel(padding), 2).tolist()]
    geometry = build_geometry((1, length, 1), (taps[kernel], 1, 1), stride, pads, dilation, 1)
    return LookupConvSpec(kernel, geometry.axes)
