"""The op of a convolution's kernel gradient."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.ops.common.expressions import INPUT
from lutjax.ops.common.geometry import ConvGeometry, SpatialAxis, transpose_kernel
from lutjax.ops.common.target import Target
from lutjax.ops.common.xla_convolution import run_xla_conv
from lutjax.ops.conv.base import DIRECT, LOW_COST_NS, ConvSpec, scatter_sizes
from lutjax.ops.conv.cuda.gradient import compute_depthwise_gradient
from lutjax.ops.conv.gradient_forms import compute_kernel_gradient, estimate_gradient_costs
from lutjax.ops.conv.kernels.calls import OperandList, get_processor, make_view
from lutjax.ops.conv.kernels.costs import Processor
from lutjax.ops.conv.kernels.gradient import GradientKernel, plan_gradient_kernel
from lutjax.ops.conv.kernels.layers import PANEL_WIDTH, InputPart, Layer, make_identity_axis


def swap_taps_and_outputs(axis: SpatialAxis) -> SpatialAxis:
    """Converts between an axis of a convolution and that of its kernel gradient."""
    return dataclasses.replace(
        axis,
        output_size=axis.tap_count,
        tap_count=axis.output_size,
        stride=axis.dilation,
        dilation=axis.stride,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelGradientSpec(ConvSpec):
    """A kernel gradient as JAX emits it: a convolution with the batch and feature axes swapped.

    The operands are the forward input and the cotangent. `geometry` describes the forward
    convolution, while the axes are those of the emitted one.

    Attributes:
        has_batch_groups: whether the emitted convolution groups its batch, not its features.
    """

    kernel_axes: tuple[int, ...]
    output_axes: tuple[int, ...]
    has_batch_groups: bool

    kind = "kernel gradient"

    @property
    def has_32_bit_indices(self) -> bool:
        return super().has_32_bit_indices and self.geometry.nominal.transpose().max_index < 2**31

    @property
    def _has_feature_groups(self) -> bool:
        return self.geometry.groups > 1 and not self.has_batch_groups

    def estimate_plain_costs(self, prepacked_forms: Collection[str] = ()) -> dict[str, float]:
        return {} if self.geometry.is_symbolic else estimate_gradient_costs(self.geometry)

    def _estimate_kernel_costs(
        self, processor: Processor, prepacked_forms: Collection[str]
    ) -> dict[str, float]:
        # With few filters and few features, most lanes of the kernel's vectors are idle.
        kernel = self._plan_kernel(processor)[0]
        geometry = self._wide_geometry
        is_narrow = (
            max(
                geometry.features,
                geometry.filters,
                geometry.channels * (geometry.features == geometry.filters == 1),
            )
            < 8
        )
        return (
            {DIRECT: kernel.time} | (self.estimate_plain_costs() if is_narrow else {})
            if kernel
            else {}
        )

    @property
    def _wide_geometry(self) -> ConvGeometry:
        """The geometry with narrow groups joined to fill vectors, at the cost of unused sums."""
        geometry = self.geometry
        if geometry.features == geometry.filters == 1:
            return geometry
        max_count = max(PANEL_WIDTH // geometry.filters, 1)
        count = max(count for count in range(1, max_count + 1) if geometry.groups % count == 0)
        sizes = {"features": geometry.features * count, "filters": geometry.filters * count}
        return ConvGeometry(geometry.axes, geometry.batch, **sizes, groups=geometry.groups // count)

    def _plan_kernel(self, processor: Processor) -> tuple[GradientKernel | None, bool]:
        """Returns the faster kernel, and whether it swaps the input and the cotangent."""
        geometry, (features, *spatial, batch) = self._wide_geometry, self.input_axes
        *taps, cotangent_batch, filters = self.kernel_axes
        layouts = [
            (geometry.input_shape, (batch, *spatial, features)),
            (geometry.output_shape, (cotangent_batch, *taps, filters)),
        ]
        if self._has_feature_groups:
            layouts[0] = geometry.input_shape, tuple(range(len(self.input_axes)))
        views = [
            make_view(index, scatter_sizes(*layout), layout[1])
            for index, layout in enumerate(layouts)
        ]

        def plan_orientation(geometry: ConvGeometry, order: int) -> GradientKernel | None:
            (x, cotangent), axes = (
                views[::order],
                (make_identity_axis(geometry.batch), *geometry.axes),
            )
            part = InputPart(INPUT, (x,), geometry.groups * geometry.features, (1,) * len(axes))
            layer = Layer(
                axes, geometry.features, geometry.filters, geometry.groups, (part,), None, cotangent
            )
            return plan_gradient_kernel(layer.merge_axes(), processor)

        kernel, swapped = plan_orientation(geometry, 1), plan_orientation(geometry.transpose(), -1)
        if swapped and (not kernel or swapped.time < 0.8 * kernel.time):
            return swapped, True
        return kernel, False

    def _list_shardable_axes(self, *operands: Any) -> Any:
        return (
            set() if self._has_feature_groups else ({self.input_axes[-1]}, {self.kernel_axes[-2]})
        )

    def _get_output_shape(self, *operands: Any) -> Sequence[int]:
        *kernel_size, features, channels = self.geometry.kernel_shape
        return scatter_sizes((features, *kernel_size, channels), self.output_axes)

    def _read_input(self, x: Array) -> Array:
        """Returns the forward input with channels last."""
        x, geometry = x.transpose(self.input_axes).swapaxes(0, -1), self.geometry
        if self._has_feature_groups:
            x = jnp.moveaxis(x.reshape(geometry.groups, geometry.batch, *x.shape[1:]), 0, -2)
            x = x.reshape(*x.shape[:-2], -1)
        return x

    def _restore_layout(self, gradient: Array) -> Array:
        return jnp.moveaxis(gradient, -2, 0).transpose(np.argsort(self.output_axes))

    def _run_kernel(self, form: str, *operands: Any) -> Array:
        (x, cotangent), (kernel, is_swapped) = operands, self._plan_kernel(get_processor())
        if kernel is None:
            raise KernelUnavailableError("no block of the layer fits in a kernel's scratch memory")
        buffers = OperandList([self._read_input(x) if self._has_feature_groups else x, cotangent])
        wide = self._wide_geometry
        geometry, count = (
            wide.transpose() if is_swapped else wide,
            self.geometry.groups // wide.groups,
        )
        gradient = kernel.combine(buffers.call(kernel, kernel.result_type)).reshape(
            geometry.kernel_shape
        )
        gradient = transpose_kernel(gradient, geometry.groups) if is_swapped else gradient
        if count > 1:
            gradient = gradient.reshape(
                -1, count, self.geometry.features, wide.groups, count, self.geometry.filters
            )
            gradient = jnp.stack([gradient[:, index, :, :, index] for index in range(count)], -2)
        return self._restore_layout(gradient.reshape(self.geometry.kernel_shape))

    def _read_operands(self, x: Array, cotangent: Array) -> tuple[Array, Array]:
        """Returns both with the batch first and the channels last."""
        return self._read_input(x), jnp.moveaxis(cotangent.transpose(self.kernel_axes), -2, 0)

    def _run_cuda_kernel(self, *operands: Any) -> Array:
        arrays = self._read_operands(*operands)
        return self._restore_layout(compute_depthwise_gradient(*arrays, self.geometry))

    def _run_plain(self, form: str, target: Target, *operands: Any) -> Array:
        arrays = self._read_operands(*operands)
        return self._restore_layout(compute_kernel_gradient(*arrays, self.geometry, form, target))

    def _run_original(self, target: Target, *operands: Any) -> Array:
        x, cotangent = (
            operands[0].transpose(self.input_axes),
            operands[1].transpose(self.kernel_axes),
        )
        axes, groups = list(map(swap_taps_and_outputs, self.geometry.axes)), self.geometry.groups
        batch_groups, dtype = groups if self.has_batch_groups else 1, self._get_xla_dtype(target)
        y = run_xla_conv(x, cotangent, axes, self.geometry.precision, batch_groups, dtype=dtype)
        return y.transpose(np.argsort(self.output_axes))

    @property
    def _break_even_cost(self) -> float:
        geometry = self.geometry
        if geometry.groups > 1 and geometry.features == 1:
            return 0
        is_slow_in_xla = (
            geometry.groups > 1 or geometry.input_dilation > 1 or len(geometry.axes) == 3
        )
        return LOW_COST_NS if is_slow_in_xla or geometry.is_pointwise else math.inf
