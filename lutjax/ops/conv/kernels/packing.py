"""The layout of packed weights, which is the same on every machine and for every input size.

They are one float32 vector: the weights for direct sums, then the filters' scales and the weights
for Winograd's algorithm if it is used, and then the per-channel operands of the epilogue.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.ops.common.geometry import ConvGeometry
from lutjax.ops.conv.kernels.layers import PANEL_WIDTH, Weights, round_up
from lutjax.ops.conv.kernels.transforms import AxisTransform

# Fewer filters in a group are not padded to a whole panel.
_MIN_PANEL_FILTERS = 8


def has_panels(geometry: ConvGeometry) -> bool:
    """Whether weights are `[panels, rows, PANEL_WIDTH]`, and not `[rows, channels]`."""
    return geometry.features > 1 and geometry.filters >= _MIN_PANEL_FILTERS


class WeightLayout(NamedTuple):
    """The offsets in one layer's packed weights."""

    geometry: ConvGeometry
    transforms: Sequence[AxisTransform] | None

    def describe_weights(self, buffer_index: int) -> Weights:
        geometry = self.geometry
        if not has_panels(geometry):
            return Weights(buffer_index, geometry.channels, PANEL_WIDTH, geometry.filters)
        panel_size = geometry.tap_count * geometry.features * PANEL_WIDTH
        return Weights(
            buffer_index,
            PANEL_WIDTH,
            panel_size,
            round_up(geometry.filters, PANEL_WIDTH),
        )

    @property
    def _row_size(self) -> int:
        """The elements for one tap or one point."""
        return self.geometry.features * self.geometry.groups * self.describe_weights(0).group_width

    @property
    def winograd_offset(self) -> int:
        # Without panels, a vector that starts at the last filter must end within the array.
        slack = 0 if has_panels(self.geometry) else PANEL_WIDTH
        return round_up(self.geometry.tap_count * self._row_size + slack, PANEL_WIDTH)

    def get_vector_offset(self, index: int) -> int:
        """Returns the offset of an epilogue operand. Past the last, that is the layer's end."""
        counts = [t.point_count * t.product_count for t in self.transforms or ()]
        row_count = self.geometry.phase_count * math.prod(counts) * self.geometry.features + 1
        winograd_size = bool(counts) * row_count * self._row_size // self.geometry.features
        return (
            self.winograd_offset
            + winograd_size
            + index * round_up(self.geometry.channels, PANEL_WIDTH)
        )

    def pack(self, kernel: Array, vectors: Sequence[Array] = ()) -> Array:
        """`kernel` is `[*taps, features, channels]`, and `vectors` broadcast to `[channels]`."""
        geometry, kernel = self.geometry, kernel.astype(np.float32)
        arrays = [_split_panels(kernel[None], geometry) if has_panels(geometry) else kernel]
        if self.transforms:
            parts = (
                _compute_inverse_scales(kernel)[None],
                _transform_kernel(kernel, geometry, self.transforms),
            )
            arrays.append(
                jnp.concatenate([_split_panels(part, geometry).ravel() for part in parts])
            )
        arrays += [
            jnp.broadcast_to(v.ravel(), geometry.channels).astype(np.float32) for v in vectors
        ]
        ends = [self.winograd_offset] * bool(self.transforms) + list(
            map(self.get_vector_offset, range(len(vectors) + 1))
        )
        sizes = np.diff([0, *ends]).tolist()
        return jnp.concatenate(
            [jnp.pad(x.ravel(), (0, size - x.size)) for x, size in zip(arrays, sizes, strict=True)]
        )


def _compute_inverse_scales(kernel: Array) -> Array:
    """Returns 1 over the scale of each filter's smallest non-zero tap, which ignores outliers."""
    scales = jnp.abs(kernel).max(-2).reshape(-1, kernel.shape[-1])
    return 1 / jnp.where(scales > 0, scales, jnp.inf).min(0)


def _split_panels(kernels: Array, geometry: ConvGeometry) -> Array:
    """Converts `[count, ..., channels]` to `[count, panels, rows, PANEL_WIDTH]`."""
    kernels = kernels.reshape(len(kernels), -1, geometry.groups, geometry.filters)
    kernels = jnp.pad(kernels, [(0, 0)] * 3 + [(0, -geometry.filters % PANEL_WIDTH)])
    return kernels.reshape(*kernels.shape[:2], -1, PANEL_WIDTH).swapaxes(1, 2)


def _transform_kernel(
    kernel: Array, geometry: ConvGeometry, transforms: Sequence[AxisTransform]
) -> Array:
    """Returns `[sub-kernels, points * products, features * channels]`."""
    matrix: Any = np.ones((1, 1, 1, 1))  # [sub-kernels, points, products, taps]
    for axis, transform in zip(geometry.axes, transforms, strict=True):
        selection: Any = np.eye(
            transform.product_count * transform.tap_count * axis.period, axis.tap_count
        )
        selection = selection.reshape(transform.product_count, transform.tap_count, axis.period, -1)
        matrix = np.kron(matrix, np.einsum("pr,qrst->spqt", transform.matrices[1], selection))
    taps, rows = kernel.reshape(geometry.tap_count, -1), matrix.reshape(-1, geometry.tap_count)
    return jnp.dot(rows.astype(np.float32), taps, precision=lax.Precision.HIGHEST).reshape(
        len(matrix), -1, taps.shape[1]
    )
