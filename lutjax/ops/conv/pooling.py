"""The op of a pooling, or of the gradient of a sum pooling."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.ops.common.expressions import INPUT, Expression
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.common.target import Target
from lutjax.ops.conv.base import DIRECT, HIGH_COST_NS, LOW_COST_NS, ConvSpec, scatter_sizes
from lutjax.ops.conv.convolution import sum_windows
from lutjax.ops.conv.cuda.depthwise import convolve_depthwise
from lutjax.ops.conv.form import count_output_rows, estimate_loop_cost
from lutjax.ops.conv.kernels.calls import (
    OUTPUT_INDEX,
    OperandList,
    build_conv_kernel,
    make_view,
    plan_layer,
)
from lutjax.ops.conv.kernels.costs import Processor
from lutjax.ops.conv.kernels.layers import InputPart, Layer, make_identity_axis


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolSpec(ConvSpec):
    """The sum or the maximum of each window. Padding is the identity of that reduction.

    Attributes:
        input_axes: all that come before the spatial ones are batch axes. The last holds the
            channels, unless every axis is spatial.
        batch_shape: the sizes of those batch axes.
        is_gradient: whether it spreads a cotangent, for which XLA on CPU has no fast loop.
        epilogue: a function of the result alone, such as the division of a mean.
    """

    batch_shape: tuple[int, ...]
    is_maximum: bool = False
    is_gradient: bool = True
    epilogue: Expression = INPUT

    @property
    def kind(self) -> str:
        return (
            "pooling gradient"
            if self.is_gradient
            else "max pooling"
            if self.is_maximum
            else "sum pooling"
        )

    @property
    def is_ordinary(self) -> bool:
        return not self.is_gradient

    @property
    def shape_independent_key(self) -> tuple[object, ...]:
        return *super().shape_independent_key, self.kind

    @property
    def elementwise_steps(self) -> tuple[Expression, ...]:
        return (self.epilogue,)

    @property
    def _channel_shape(self) -> tuple[int, ...]:
        return (self.geometry.channels,) * (len(self.input_axes) > len(self.geometry.axes))

    def estimate_plain_costs(self, prepacked_forms: Collection[str] = ()) -> dict[str, float]:
        geometry = self.geometry.nominal
        cost = estimate_loop_cost(
            count_output_rows(geometry), geometry.channels, geometry.term_count
        )
        return {"taps": cost} if self.is_gradient else {}

    def _estimate_kernel_costs(
        self, processor: Processor, prepacked_forms: Collection[str]
    ) -> dict[str, float]:
        tiling = plan_layer(self._describe_layer(), processor, None)[1]
        return {DIRECT: tiling.time} if tiling else {}

    def _list_shardable_axes(self, *operands: Any) -> Any:
        return set(self.input_axes[: min(len(self.batch_shape), 1)])

    def _get_shape(self, spatial_sizes: Sequence[int]) -> list[int]:
        return scatter_sizes(
            (*self.batch_shape, *spatial_sizes, *self._channel_shape), self.input_axes
        )

    def _get_output_shape(self, *operands: Any) -> Sequence[int]:
        return self._get_shape(self.geometry.output_sizes)

    def _describe_layer(self) -> Layer:
        geometry = self.geometry
        layout = (*self.input_axes, *([] if self._channel_shape else [len(self.input_axes)]))
        x = make_view(0, [*self._get_shape(geometry.input_sizes), 1], layout)
        output = make_view(OUTPUT_INDEX, [*self._get_output_shape(), 1], layout)
        axes = (*map(make_identity_axis, self.batch_shape), *geometry.axes)
        part = InputPart(INPUT, (x,), geometry.channels, (1,) * len(axes))
        return Layer(
            axes,
            1,
            1,
            geometry.channels,
            (part,),
            None,
            output,
            self.epilogue,
            is_maximum=self.is_maximum,
        )

    def _run_kernel(self, form: str, *operands: Any) -> Array:
        return OperandList(operands).call(
            build_conv_kernel(self._describe_layer()), self.get_result_types()[0]
        )

    def has_cuda_kernel(self, target: Target) -> bool:
        return self.is_gradient and super().has_cuda_kernel(target)

    def _run_cuda_kernel(self, *operands: Any) -> Array:
        geometry = self.geometry
        x = operands[0].transpose(self.input_axes).reshape(geometry.input_shape)
        arrays = x, jnp.ones(geometry.kernel_shape, x.dtype), ()
        return self._restore_layout(
            convolve_depthwise(arrays, geometry, self.epilogue, (), self.output_dtype)
        )

    def _run_plain(self, form: str, target: Target, *operands: Any) -> Array:
        y = sum_windows(operands[0].transpose(self.input_axes), self.geometry)
        return self._restore_layout(self.epilogue(y))

    def _restore_layout(self, y: Array) -> Array:
        shape = self._get_output_shape()
        y = y.reshape([shape[axis] for axis in self.input_axes])
        return y.transpose(np.argsort(self.input_axes))

    def _run_original(self, target: Target, *operands: Any) -> Array:
        batch_axes, channel_axes = (
            map(make_identity_axis, shape) for shape in (self.batch_shape, self._channel_shape)
        )
        ordered: list[SpatialAxis] = [*batch_axes, *self.geometry.axes, *channel_axes]
        axes = [ordered[index] for index in np.argsort(self.input_axes)]
        x, padding = operands[0], [(axis.padding_low, axis.padding_high) for axis in axes]
        is_global = all(a == SpatialAxis(a.input_size, 1, a.input_size) for a in self.geometry.axes)
        if is_global and not self.is_maximum:
            spatial_axes = self.input_axes[len(self.batch_shape) :][: len(self.geometry.axes)]
            return self.epilogue(x.sum(spatial_axes, keepdims=True))
        identity = np.array(-math.inf if self.is_maximum else 0, x.dtype)
        if self.is_gradient:  # XLA on CPU computes `base_dilation` wrongly
            config = [
                (*edges, axis.input_dilation - 1) for edges, axis in zip(padding, axes, strict=True)
            ]
            x, padding = lax.pad(x, jnp.asarray(identity), config), [(0, 0)] * len(axes)
        window, strides, dilation = zip(
            *((a.tap_count, a.stride, a.dilation) for a in axes), strict=True
        )
        reduction = lax.max if self.is_maximum else lax.add
        return self.epilogue(
            lax.reduce_window(x, identity, reduction, window, strides, padding, None, dilation)
        )

    @property
    def _break_even_cost(self) -> float:
        return LOW_COST_NS if len(self.geometry.axes) > 1 else HIGH_COST_NS
