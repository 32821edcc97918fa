"""The public stride splitting ops. Inputs are `[batch, *spatial, channels]`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lutjax.ops.common.arguments import Padding, PerAxisInt, broadcast_to_axes, build_geometry
from lutjax.ops.common.compilation import jit_op
from lutjax.ops.common.geometry import ConvGeometry, transpose_kernel
from lutjax.ops.conv.base import DIRECT, KERNEL_FORMS, ConvSpec
from lutjax.ops.conv.forward import (
    ConvInput,
    ConvOperands,
    ForwardConvSpec,
    build_channels_last_spec,
)
from lutjax.ops.conv.gradient import KernelGradientSpec
from lutjax.ops.conv.pooling import PoolSpec


@jit_op("x", "kernel")
def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    strides: PerAxisInt,
    padding: Padding = "SAME",
    *,
    dilation: PerAxisInt = 1,
    groups: int = 1,
    form: str | None = None,
) -> Array:
    """Computes `lax.conv_transpose` without multiplying the zeros between the inputs.

    Args:
        x: `[batch, *spatial, features]`.
        kernel: `[*taps, features // groups, filters]`. As in Flax, it is not reversed.
        strides: the upsampling factor of each spatial axis.
        padding: "SAME", "VALID", or `(low, high)` zeros around the dilated input, for each axis.
        dilation: the distance between taps.
        groups: the number of feature groups.
        form: the name of the algorithm. By default the cost model selects one.

    >>> conv_transpose(jnp.ones((1, 3, 1)), jnp.arange(4.0).reshape(4, 1, 1), 2).ravel().tolist()
    [2.0, 4.0, 2.0, 4.0, 2.0, 1.0]
    """
    x, kernel = _promote_operands(x, kernel)
    strides, dilation = broadcast_to_axes(x.shape, strides=strides, dilation=dilation)
    padding = padding.upper() if isinstance(padding, str) else padding
    if padding == "SAME_LOWER":
        raise ValueError(
            "As in lax.conv_transpose, padding cannot be 'SAME_LOWER'; pass (low, high)."
        )
    if padding in ("SAME", "VALID"):
        padding = [
            _compute_transposed_padding((size - 1) * tap_distance + 1, stride, padding)
            for size, tap_distance, stride in zip(kernel.shape[:-2], dilation, strides, strict=True)
        ]
    geometry = build_geometry(x.shape, kernel.shape, 1, padding, dilation, groups, strides)
    return _convolve(x, kernel, geometry, form)


@jit_op("x", "kernel")
def depthwise_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    strides: PerAxisInt = 1,
    padding: Padding = "SAME",
    *,
    dilation: PerAxisInt = 1,
    form: str | None = None,
) -> Array:
    """Computes a convolution with one group for each channel. `kernel` is `[*taps, 1, filters]`.

    `strides`, `padding` and `dilation` are as in `lax.conv_general_dilated`.
    """
    x, kernel = _promote_operands(x, kernel)
    geometry = build_geometry(x.shape, kernel.shape, strides, padding, dilation, x.shape[-1])
    return _convolve(x, kernel, geometry, form)


@jit_op("x", "kernel")
def upsample_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    factors: PerAxisInt,
    padding: Padding = "SAME",
    *,
    dilation: PerAxisInt = 1,
    groups: int = 1,
    form: str | None = None,
) -> Array:
    """Repeats each element `factors` times along the spatial axes, then convolves at stride 1."""
    x, kernel = _promote_operands(x, kernel)
    (factors,) = broadcast_to_axes(x.shape, factors=factors)
    spatial_sizes = (size * factor for size, factor in zip(x.shape[1:-1], factors, strict=True))
    upsampled_shape = (x.shape[0], *spatial_sizes, x.shape[-1])
    geometry = build_geometry(upsampled_shape, kernel.shape, 1, padding, dilation, groups)
    return _convolve(x, kernel, geometry, form, factors)


@jit_op("cotangent", "kernel")
def conv_input_grad(
    cotangent: ArrayLike,
    kernel: ArrayLike,
    input_shape: Sequence[int],
    strides: PerAxisInt = 1,
    padding: Padding = "SAME",
    *,
    dilation: PerAxisInt = 1,
    groups: int = 1,
    form: str | None = None,
) -> Array:
    """Computes the gradient of a convolution with respect to its input.

    `input_shape`, `strides`, `padding`, `dilation` and `groups` describe the forward convolution.
    """
    cotangent, kernel = _promote_operands(cotangent, kernel)
    geometry = build_geometry(input_shape, kernel.shape, strides, padding, dilation, groups)
    _check_cotangent(cotangent, geometry)
    return _convolve(cotangent, transpose_kernel(kernel, groups), geometry.transpose(), form)


@jit_op("x", "cotangent")
def conv_kernel_grad(
    x: ArrayLike,
    cotangent: ArrayLike,
    kernel_size: PerAxisInt,
    strides: PerAxisInt = 1,
    padding: Padding = "SAME",
    *,
    dilation: PerAxisInt = 1,
    input_dilation: PerAxisInt = 1,
    groups: int = 1,
    form: str | None = None,
) -> Array:
    """Computes the gradient of a convolution with respect to its kernel.

    The parameters from `kernel_size` to `groups` describe the forward convolution. For a transposed
    one, pass its strides as `input_dilation`, and its padding as integers.

    Returns:
        `[*kernel_size, features // groups, filters]`.
    """
    x, cotangent = _promote_operands(x, cotangent)
    (kernel_size,) = broadcast_to_axes(x.shape, kernel_size=kernel_size)
    kernel_shape = (*kernel_size, x.shape[-1] // max(groups, 1), cotangent.shape[-1])
    geometry = build_geometry(
        x.shape, kernel_shape, strides, padding, dilation, groups, input_dilation
    )
    _check_cotangent(cotangent, geometry)
    batch_axis, *spatial_axes, channel_axis = range(x.ndim)
    spec = KernelGradientSpec(
        geometry=geometry,
        input_axes=(channel_axis, *spatial_axes, batch_axis),
        kernel_axes=(*spatial_axes, batch_axis, channel_axis),
        output_axes=(channel_axis - 1, *range(channel_axis - 1), channel_axis),
        has_batch_groups=True,
        dtype=x.dtype,
        output_dtype=x.dtype,
        form=form,
    )
    return _run_spec(spec, x, cotangent)


@jit_op("cotangent")
def avg_pool_grad(
    cotangent: ArrayLike,
    input_shape: Sequence[int],
    window: PerAxisInt,
    strides: PerAxisInt = 1,
    padding: Padding = "VALID",
) -> Array:
    """Computes the input gradient of Flax's `avg_pool`, whose averages count the padding.

    >>> avg_pool_grad(jnp.ones((1, 2, 1)), (1, 5, 1), 2, 2).ravel().tolist()
    [0.5, 0.5, 0.5, 0.5, 0.0]
    """
    (cotangent,) = _promote_operands(cotangent)
    (window,), channels = broadcast_to_axes(cotangent.shape, window=window), cotangent.shape[-1]
    geometry = build_geometry(input_shape, (*window, 1, channels), strides, padding, 1, channels)
    _check_cotangent(cotangent, geometry)
    axes = tuple(range(cotangent.ndim))
    spec = PoolSpec(
        batch_shape=(geometry.batch,),
        geometry=geometry.transpose(),
        input_axes=axes,
        dtype=cotangent.dtype,
        output_dtype=cotangent.dtype,
    )
    return _run_spec(spec, cotangent / geometry.tap_count)


def _promote_operands(*operands: ArrayLike) -> list[Array]:
    """Returns the operands in their common float dtype, after checking their ranks."""
    arrays = [jnp.asarray(operand) for operand in operands]
    dtype = jnp.result_type(*arrays, 0.0)
    if len({array.ndim for array in arrays}) > 1 or arrays[0].ndim < 3 or dtype.kind == "c":
        array_types = ", ".join(str(jax.typeof(array)) for array in arrays)
        raise ValueError(
            "Expected real arrays [batch, *spatial, channels], and kernels [*taps, features, "
            f"filters] of the same rank; got {array_types}."
        )
    return [array.astype(dtype) for array in arrays]


def _compute_transposed_padding(span: int, stride: int, mode: Padding) -> tuple[int, int]:
    """Returns the `(low, high)` padding of the dilated input, for a kernel of extent `span`.

    "SAME" makes the output `stride` times as long as the input; "VALID" makes room for every tap.
    """
    if mode == "VALID":
        return span - 1, max(span, stride) - 1
    total = span + stride - 2
    low = min(span - 1, -(-total // 2))
    return low, total - low


def _check_cotangent(cotangent: Array, geometry: ConvGeometry) -> None:
    if cotangent.shape != geometry.output_shape:
        raise ValueError(
            f"cotangent.shape must equal the forward output shape, {geometry.output_shape} for "
            f"these parameters; got {cotangent.shape}."
        )


def _convolve(
    x: Array, kernel: Array, geometry: ConvGeometry, form: str | None, factors: Sequence[int] = ()
) -> Array:
    spec = dataclasses.replace(
        build_channels_last_spec(geometry, x.dtype, x.dtype),
        inputs=(ConvInput(x.shape[-1], tuple(factors) or (1,) * len(geometry.axes)),),
        form=DIRECT if form == "planes" else form,  # the name of the direct form in 3-D
    )
    return _run_spec(spec, ConvOperands([[x]], kernel))


def _run_spec(spec: ConvSpec, *operands: Any) -> Array:
    [output] = spec.get_result_types(*operands)
    if 0 in output.shape or any(0 in operand.shape for operand in jax.tree.leaves(operands)):
        return jnp.zeros(output.shape, output.dtype)
    if not spec.has_32_bit_indices:
        raise ValueError(
            f"This {spec.kind}, with output shape {output.shape}, is too large for 32-bit "
            "indices. Split the input into tiles."
        )
    kernel_forms = KERNEL_FORMS if isinstance(spec, ForwardConvSpec) else [DIRECT]
    if spec.form not in (None, *(forms := [*kernel_forms, *spec.estimate_plain_costs()])):
        raise ValueError(f"For this {spec.kind}, form must be in {forms}; got {spec.form!r}.")
    return spec(*operands)[0]
