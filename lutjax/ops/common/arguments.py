"""Validates the convolution parameters of the public ops, and converts them to a geometry."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from lutjax.ops.common.geometry import ConvGeometry, SpatialAxis

PerAxisInt = int | Sequence[int]
Padding = str | int | Sequence[tuple[int, int]]


def broadcast_to_axes(shape: Sequence[int], **parameters: PerAxisInt) -> list[tuple[int, ...]]:
    """Returns each parameter as one positive integer for each spatial axis of `shape`."""
    rank, per_axis_values = len(shape) - 2, []
    for name, value in parameters.items():
        array = np.asarray(value)
        if array.shape not in ((), (rank,)) or array.dtype.kind not in "iu" or array.min() < 1:
            raise ValueError(
                f"{name} must be an integer of at least 1, or one for each of {rank} spatial "
                f"axes; got {value!r}."
            )
        per_axis_values.append(tuple(np.broadcast_to(array, rank).tolist()))
    return per_axis_values


def build_geometry(
    input_shape: Sequence[int],
    kernel_shape: Sequence[int],
    strides: PerAxisInt,
    padding: Padding,
    dilation: PerAxisInt,
    groups: int,
    input_dilation: PerAxisInt = 1,
) -> ConvGeometry:
    """Validates the parameters of a convolution, and resolves its padding and output sizes."""
    batch, *input_sizes, features = input_shape
    *kernel_size, group_features, channels = kernel_shape
    if (
        groups < 1
        or features != groups * group_features
        or channels % groups
        or len(kernel_size) != len(input_sizes)
    ):
        raise ValueError(
            f"The kernel shape {tuple(kernel_shape)} is incompatible with the input shape "
            f"{tuple(input_shape)} and groups={groups}. It must be "
            "[*taps, features // groups, filters], with filters divisible by groups."
        )
    strides, dilation, input_dilation = broadcast_to_axes(
        input_shape, strides=strides, dilation=dilation, input_dilation=input_dilation
    )
    axes = list(
        map(SpatialAxis, input_sizes, input_sizes, kernel_size, strides, dilation, input_dilation)
    )
    dilated_sizes = [(axis.input_size - 1) * axis.input_dilation + 1 for axis in axes]
    if isinstance(padding, str) and padding.upper() in ("SAME", "SAME_LOWER", "VALID"):
        pads = lax.padtype_to_pads(dilated_sizes, [axis.span for axis in axes], strides, padding)
    elif np.shape(padding) in ((), (len(axes), 2)) and np.asarray(padding).dtype.kind in "iu":
        pads = np.broadcast_to(padding, (len(axes), 2)).tolist()
    else:
        raise ValueError(
            "padding must be 'SAME', 'SAME_LOWER', 'VALID', an integer, or (low, high) for each "
            f"of {len(axes)} spatial axes; got {padding!r}."
        )
    for index, (axis, (low, high)) in enumerate(zip(axes, pads, strict=True)):
        output_size: Any = (dilated_sizes[index] + low + high - axis.span) // axis.stride + 1
        if not jax.export.is_symbolic_dim(output_size):
            output_size, low = max(int(output_size), 0), int(low)
        axes[index] = dataclasses.replace(axis, output_size=output_size, padding_low=low)
    return ConvGeometry(tuple(axes), batch, group_features, channels // groups, groups)
