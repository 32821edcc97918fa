"""XLA's own convolution for a `ConvGeometry`, with a workaround for a bug on CPU."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from lutjax.ops.common.geometry import SpatialAxis, get_accumulator_dtype


def crop_negative_padding(
    x: Array, axes: Sequence[int], padding: Sequence[tuple[int, int]], input_dilation: Sequence[int]
) -> tuple[Array, tuple[tuple[int, int], ...]]:
    """Replaces a convolution's negative low padding by a slice of its input `x`.

    XLA on CPU reads the wrong elements if the low padding is negative and the high is positive.
    `padding` and `input_dilation` have one entry for each of `axes`.

    Returns:
        The sliced input, and the padding that remains to be applied.
    """
    remaining_padding = []
    for axis, (low, high), dilation in zip(axes, padding, input_dilation, strict=True):
        size = x.shape[axis]
        is_static = not any(map(jax.export.is_symbolic_dim, (low, high, size)))
        if is_static and dilation == 1 and -size < low < 0 < high:
            x, low = lax.slice_in_dim(x, -low, size, axis=axis), 0
        remaining_padding.append((low, high))
    return x, tuple(remaining_padding)


def run_xla_conv(
    x: Array,
    kernel: Array,
    axes: Sequence[SpatialAxis],
    precision: lax.PrecisionLike,
    batch_groups: int = 1,
    kernel_layout: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Returns XLA's channels-last convolution, or its matrix product if `axes` is empty.

    Args:
        kernel_layout: the kernel's filter, feature and spatial axes, if it is not
            `[*taps, features, filters]`.
        dtype: that of the result. The default is float32 or wider.
    """
    dtype = dtype or get_accumulator_dtype(x.dtype)
    if not axes:
        return jnp.dot(x, kernel, precision=precision, preferred_element_type=dtype)
    rank, input_dilation = len(axes), [axis.input_dilation for axis in axes]
    layout = (0, rank + 1, *range(1, rank + 1))
    kernel_layout = tuple(kernel_layout or (rank + 1, rank, *range(rank)))
    signed_padding = [(axis.padding_low, axis.padding_high) for axis in axes]
    x, padding = crop_negative_padding(x, layout[2:], signed_padding, input_dilation)
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=[axis.stride for axis in axes],
        padding=padding,
        lhs_dilation=input_dilation,
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=lax.ConvDimensionNumbers(layout, kernel_layout, layout),
        feature_group_count=x.shape[-1] // kernel.shape[kernel_layout[1]] if kernel.size else 1,
        batch_group_count=batch_groups,
        precision=precision,
        preferred_element_type=dtype,
    )
