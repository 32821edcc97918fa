"""The op of a convolution, with the element-wise steps before and after it."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from lutjax.ops.common.expressions import INPUT, Expression
from lutjax.ops.common.geometry import ConvGeometry, sum_taps, upsample_axis
from lutjax.ops.common.op import BatchAxis
from lutjax.ops.common.target import CUDA, Target
from lutjax.ops.common.xla_convolution import run_xla_conv
from lutjax.ops.conv.base import (
    DIRECT,
    FLIPPED,
    HIGH_COST_NS,
    KERNEL_FORMS,
    WINOGRAD_FORMS,
    ConvSpec,
    scatter_sizes,
)
from lutjax.ops.conv.convolution import FORMS, convolve, estimate_conv_costs
from lutjax.ops.conv.cuda.depthwise import convolve_depthwise
from lutjax.ops.conv.kernels.calls import (
    OUTPUT_INDEX,
    OperandList,
    build_conv_kernel,
    make_view,
    plan_layer,
    transpose_array,
)
from lutjax.ops.conv.kernels.costs import Processor
from lutjax.ops.conv.kernels.layers import (
    PANEL_WIDTH,
    ArrayView,
    InputPart,
    Layer,
    Weights,
    make_identity_axis,
)
from lutjax.ops.conv.kernels.packing import WeightLayout, has_panels
from lutjax.ops.conv.kernels.staging import MAX_TILE_WIDTH
from lutjax.ops.conv.kernels.transforms import AxisTransform, build_transforms

# During a call, XLA transforms weights for Winograd's algorithm, and a kernel transposes the rest.
_WINOGRAD_PACKING_NS, _DIRECT_PACKING_NS, _MIN_KERNEL_PACKED_SIZE = 2.0, 0.3, 2**12
_MIN_WINOGRAD_FEATURES = 8
# Unpacked weights are read as they are if their rows are this short, or are read this few times.
_MAX_UNPACKED_CHANNELS, _MAX_UNPACKED_READS = 128, 64
# The operations that XLA fuses into a plain form's loop. At others it computes the layer twice.
_CHEAP_OPERATIONS = (
    *("add", "sub", "mul", "neg", "abs", "max", "min", "clamp"),
    *("convert_element_type", "select_n", "ge", "gt"),
)


class ConvInput(NamedTuple):
    """Consecutive channels of the input: `expression(*arrays)`, upsampled by `factors`."""

    channels: int
    factors: tuple[int, ...]
    expression: Expression = INPUT


class Packing(NamedTuple):
    """What an op's packed weights hold.

    Attributes:
        form: the form that they are packed for. Those of any kernel also serve `DIRECT`.
        offset: for a kernel, where they start in their array.
        vector_indices: for each epilogue operand, its index among the packed ones, or None.
    """

    form: str
    offset: int = 0
    vector_indices: tuple[int | None, ...] = ()


class ConvOperands(NamedTuple):
    """The operands of a `ForwardConvSpec`. All have the rank of its input.

    Attributes:
        inputs: the arrays of each `ConvInput`. Those after its first may be broadcast.
        kernel: is read only by forms for which `packed` does not serve.
        epilogue_operands: they broadcast to the output. Those in `packed` may be None.
        packed: the result of `pack_weights`, if the op has a `packing`.
    """

    inputs: Sequence[Sequence[Array]]
    kernel: Array
    epilogue_operands: Sequence[Any] = ()
    packed: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardConvSpec(ConvSpec):
    """A convolution, which takes one `ConvOperands`.

    Attributes:
        geometry: that of the convolution of the upsampled input.
        kernel_axes: the spatial, input feature and output feature axes of the kernel.
        output_axes: the batch, spatial and channel axes of the result.
        inputs: the parts of the input, which is their concatenation.
        epilogue: a function of the convolution and of its other operands.
    """

    kernel_axes: tuple[int, ...]
    output_axes: tuple[int, ...]
    inputs: tuple[ConvInput, ...]
    epilogue: Expression = INPUT
    packing: Packing | None = None

    @property
    def factors(self) -> tuple[int, ...]:
        """The upsampling that becomes phases. That of one part among several does not."""
        return self.inputs[0].factors if len(self.inputs) == 1 else (1,) * len(self.geometry.axes)

    @property
    def kind(self) -> str:
        geometry = self.geometry
        if any(math.prod(part.factors) > 1 for part in self.inputs):
            return "upsampled convolution"
        if geometry.input_dilation > 1 or self._has_full_padding:
            return "transposed convolution"
        if geometry.is_pointwise:
            return "pointwise convolution"
        if geometry.groups == 1:
            return "3-D convolution" if len(geometry.axes) == 3 else "convolution"
        return "depthwise convolution" if geometry.features == 1 else "grouped convolution"

    @property
    def _has_full_padding(self) -> bool:
        """Whether it is a transposed convolution of stride 1."""
        return self.geometry.groups == 1 < self.geometry.tap_count and all(
            axis.stride == 1 and axis.padding_low == axis.padding_high == axis.span - 1
            for axis in self.geometry.axes
        )

    @property
    def is_ordinary(self) -> bool:
        return (
            self.geometry.groups == self.split_geometry.input_dilation == 1
            and not self._has_full_padding
        )

    @property
    def elementwise_steps(self) -> tuple[Expression, ...]:
        return self.epilogue, *(part.expression for part in self.inputs)

    @functools.cached_property
    def split_geometry(self) -> ConvGeometry:
        """The geometry of the equivalent convolution of the input before its upsampling."""
        axes = tuple(map(upsample_axis, self.geometry.axes, self.factors))
        return dataclasses.replace(self.geometry, axes=axes)

    @property
    def shape_independent_key(self) -> tuple[object, ...]:
        return *super().shape_independent_key, self.factors, self.kernel_axes

    def estimate_plain_costs(self, prepacked_forms: Collection[str] = ()) -> dict[str, float]:
        return estimate_conv_costs(self.split_geometry, prepacked_forms)

    def list_kernel_forms(self) -> list[str]:
        return [DIRECT, *filter(self.build_transforms, WINOGRAD_FORMS)]

    def build_transforms(self, form: str) -> tuple[AxisTransform, ...] | None:
        is_supported = form in WINOGRAD_FORMS and has_panels(self.geometry)
        return (
            build_transforms(self.split_geometry.axes, WINOGRAD_FORMS[form])
            if is_supported
            else None
        )

    def _estimate_kernel_costs(
        self, processor: Processor, prepacked_forms: Collection[str]
    ) -> dict[str, float]:
        # Winograd's algorithm rounds a few times as much as a direct sum.
        precision = self.geometry.precision or jax.config.jax_default_matmul_precision
        is_highest = "highest" in str(precision).lower() or precision == "float32"
        is_direct = is_highest or self.geometry.features < _MIN_WINOGRAD_FEATURES
        costs = {}
        for form in [DIRECT] if is_direct else self.list_kernel_forms():
            if time := _estimate_kernel_time(self._strip(), form, processor):
                is_free = form in prepacked_forms or (form == DIRECT and self._can_read_unpacked())
                packing_ns = (
                    0 if is_free else _DIRECT_PACKING_NS if form == DIRECT else _WINOGRAD_PACKING_NS
                )
                costs[form] = time + packing_ns * self.count_packed_elements(form)
        return costs

    def _strip(self) -> "ForwardConvSpec":
        return dataclasses.replace(self, form=None, epilogue=INPUT, packing=None)

    def _list_default_forms(self, target: Target) -> list[str]:
        if not self.packing or self.packing.form not in KERNEL_FORMS:
            return self.list_forms(target)
        costs = self.estimate_costs(target, forms := (DIRECT, self.packing.form))
        return sorted(forms, key=lambda form: costs.get(form, math.inf))

    def _get_layout(self, form: str) -> WeightLayout:
        return WeightLayout(self.split_geometry, self.build_transforms(form))

    def count_packed_elements(self, form: str, vector_count: int = 0) -> int:
        """Returns the size of the weights for a kernel, with `vector_count` epilogue operands."""
        return self._get_layout(form).get_vector_offset(vector_count)

    def pack_weights(self, form: str, kernel: Array, vectors: Sequence[Array] = ()) -> Array:
        """Returns the weights for `form`, which are valid for every input size.

        Those for a kernel also hold `vectors`, which are per-channel operands of the epilogue.
        """
        kernel = self._compute_split_kernel(kernel)
        if form in KERNEL_FORMS:
            return self._get_layout(form).pack(kernel, vectors)
        if form == FLIPPED:  # it computes in the dtype of its weights
            kernel = kernel.astype(self._get_xla_dtype(CUDA))
        return FORMS[form].pack_weights(kernel, self.split_geometry)

    def _compute_split_kernel(self, kernel: Array) -> Array:
        """Returns the kernel of `split_geometry`."""
        dilations = [axis.dilation for axis in self.geometry.axes]
        return sum_taps(kernel.transpose(self.kernel_axes), self.factors, dilations)

    def _has_batch_first(self, *operands: Any) -> bool:
        return self.input_axes[0] == self.output_axes[0] == 0

    def get_batch_axes(self, *operands: Any) -> Any:
        if not self._has_batch_first():
            return BatchAxis.ABSENT
        inputs = [
            [BatchAxis.PRESENT, *[BatchAxis.BROADCASTABLE] * len(x[1:])] for x in operands[0].inputs
        ]
        return (ConvOperands(inputs, BatchAxis.ABSENT, BatchAxis.BROADCASTABLE, BatchAxis.ABSENT),)  # type: ignore[arg-type]

    def _list_shardable_axes(self, *operands: Any) -> Any:
        return (ConvOperands({self.input_axes[0]}, set(), {self.output_axes[0]}, set()),)  # type: ignore[arg-type]

    def resize_batch(self, batch_size: int) -> "ForwardConvSpec":
        geometry = dataclasses.replace(self.geometry, batch=batch_size)
        return dataclasses.replace(self, geometry=geometry)

    def _get_output_shape(self, *operands: Any) -> Sequence[int]:
        return scatter_sizes(self.geometry.output_shape, self.output_axes)

    def get_input_shape(self, part: ConvInput) -> list[int]:
        """Returns the shape of one part of the input, before its upsampling."""
        sizes = (
            size // factor
            for size, factor in zip(self.geometry.input_sizes, part.factors, strict=True)
        )
        return scatter_sizes((self.geometry.batch, *sizes, part.channels), self.input_axes)

    def _get_vector_offsets(self, operands: ConvOperands) -> list[int | None]:
        """Returns the offset of each epilogue operand in this layer's packed weights, or None."""
        if not (self.packing and self.packing.vector_indices):
            return [None] * len(operands.epilogue_operands)
        layout = self._get_layout(self.packing.form)
        return [
            None if index is None else layout.get_vector_offset(index)
            for index in self.packing.vector_indices
        ]

    def _can_read_unpacked(self) -> bool:
        geometry = self.geometry
        read_count = (
            geometry.batch * self.split_geometry.output_count / self.split_geometry.input_dilation
        )
        is_depthwise = geometry.features == geometry.filters == 1
        width = geometry.channels if is_depthwise else geometry.filters
        return (
            self.kernel_axes == tuple(sorted(self.kernel_axes))
            and math.prod(self.factors) == 1
            # No vector may reach past the end of the array.
            and (width % PANEL_WIDTH == 0 or width >= MAX_TILE_WIDTH)
            and (
                geometry.channels <= _MAX_UNPACKED_CHANNELS
                or read_count <= _MAX_UNPACKED_READS
                or is_depthwise
            )
        )

    def _pack_during_call(self, form: str, kernel: Array) -> Array:
        """Like `pack_weights`, but by a kernel if that is only a transposition."""
        geometry, axes, filter_axis = self.geometry, self.kernel_axes, self.kernel_axes[-1]
        is_padded = geometry.groups > 1 and geometry.filters % PANEL_WIDTH
        if (
            form != DIRECT
            or is_padded
            or not has_panels(geometry)
            or math.prod(self.factors) > 1
            or kernel.size < _MIN_KERNEL_PACKED_SIZE
        ):
            return self.pack_weights(form, kernel)
        kernel = jnp.pad(
            kernel,
            [
                (0, -size % PANEL_WIDTH * (axis == filter_axis))
                for axis, size in enumerate(kernel.shape)
            ],
        )
        shape = [
            *kernel.shape[:filter_axis],
            kernel.shape[filter_axis] // PANEL_WIDTH,
            PANEL_WIDTH,
            *kernel.shape[filter_axis + 1 :],
        ]
        return transpose_array(
            kernel,
            shape,
            [filter_axis, *(a + (a > filter_axis) for a in axes[:-1]), filter_axis + 1],
        )

    def _make_layer(
        self, views: Sequence[Sequence[ArrayView]], weights: Weights, operands: Sequence[ArrayView]
    ) -> Layer:
        geometry, is_split = self.split_geometry, len(self.inputs) == 1
        parts = tuple(
            InputPart(
                part.expression,
                tuple(part_views),
                part.channels,
                (1, *(1 if is_split else f for f in part.factors)),
            )
            for part, part_views in zip(self.inputs, views, strict=True)
        )
        output = make_view(OUTPUT_INDEX, self._get_output_shape(), self.output_axes)
        axes, sizes = (
            (make_identity_axis(geometry.batch), *geometry.axes),
            (geometry.features, geometry.filters, geometry.groups),
        )
        return Layer(axes, *sizes, parts, weights, output, self.epilogue, tuple(operands))

    def describe_layer(
        self, form: str, operands: ConvOperands, buffers: OperandList
    ) -> tuple[Layer, WeightLayout]:
        """Adds the arrays that a kernel reads to `buffers`. It packs the weights if it must."""
        views = [
            [buffers.add_view(x, self.input_axes) for x in arrays] for arrays in operands.inputs
        ]
        layout, packing = self._get_layout(form), self.packing
        if packing and packing.form in KERNEL_FORMS:
            packed_index, usable_forms = (
                buffers.add(operands.packed, packing.offset),
                {DIRECT, packing.form},
            )
        else:
            packed_index, usable_forms = -1, set()
        if form in usable_forms:
            weights = layout.describe_weights(packed_index)
        elif form == DIRECT and self._can_read_unpacked():
            weights = Weights(
                buffers.add(operands.kernel),
                self.geometry.channels,
                PANEL_WIDTH,
                self.geometry.filters,
            )
        else:
            weights = layout.describe_weights(
                buffers.add(self._pack_during_call(form, operands.kernel))
            )
        strides = (0,) * (len(self.output_axes) - 1)
        epilogue_views = [
            buffers.add_view(array, self.output_axes)
            if offset is None
            else ArrayView(packed_index, strides, 1, offset)
            for array, offset in zip(
                operands.epilogue_operands, self._get_vector_offsets(operands), strict=True
            )
        ]
        return self._make_layer(views, weights, epilogue_views), layout

    def _run_kernel(self, form: str, *operands: Any) -> Array:
        layer, layout = self.describe_layer(form, operands[0], buffers := OperandList())
        kernel = build_conv_kernel(layer, layout.transforms, layout.winograd_offset)
        return buffers.call(kernel, self.get_result_types()[0])

    def _run_cuda_kernel(self, *operands: Any) -> Array:
        (arrays,), start = operands, self.packing.offset if self.packing else 0
        offsets = self._get_vector_offsets(arrays)
        others = [
            array.transpose(self.output_axes) if offset is None else arrays.packed
            for array, offset in zip(arrays.epilogue_operands, offsets, strict=True)
        ]
        y = convolve_depthwise(
            (self._compute_input(arrays), self._compute_split_kernel(arrays.kernel), others),
            self.split_geometry,
            self.epilogue,
            tuple(None if offset is None else start + offset for offset in offsets),
            self.output_dtype,
        )
        return y.transpose(np.argsort(self.output_axes))

    def _compute_input(self, operands: ConvOperands, is_upsampled: bool = False) -> Array:
        """Returns the input with channels last. One part alone is upsampled only on request."""
        parts = []
        for part, arrays in zip(self.inputs, operands.inputs, strict=True):
            x = (arrays[0] if part.expression == INPUT else part.expression(*arrays)).astype(
                self.dtype
            )
            for axis, factor in zip(self.input_axes[1:-1], part.factors, strict=True):
                x = (
                    x.repeat(factor, axis)
                    if factor > 1 and (is_upsampled or len(self.inputs) > 1)
                    else x
                )
            parts.append(x)
        return lax.concatenate(parts, self.input_axes[-1]).transpose(self.input_axes)

    def _read_epilogue_operands(self, operands: ConvOperands) -> list[Array]:
        """Returns them with channels last."""
        shape = *[1] * (len(self.output_axes) - 1), self.geometry.channels
        start = self.packing.offset if self.packing else 0
        return [
            array.transpose(self.output_axes)
            if offset is None
            else operands.packed[start + offset : start + offset + shape[-1]].reshape(shape)
            for array, offset in zip(
                operands.epilogue_operands, self._get_vector_offsets(operands), strict=True
            )
        ]

    def _run_plain(self, form: str, target: Target, *operands: Any) -> Array:
        (arrays,), x = operands, self._compute_input(operands[0])
        is_packed = self.packing and self.packing.form == form
        weights = arrays.packed if is_packed else self.pack_weights(form, arrays.kernel)
        others = self._read_epilogue_operands(arrays)
        is_cheap = all(
            node.name in _CHEAP_OPERATIONS for node in self.epilogue.get_input_operations()
        )
        if is_cheap and all(size == 1 for other in others for size in other.shape[:-1]):
            y = convolve(x, weights, others, self.split_geometry, form, self.epilogue, target)
        else:
            y = self.epilogue(
                convolve(x, weights, (), self.split_geometry, form, INPUT, target), *others
            )
        return y.transpose(np.argsort(self.output_axes))

    def _run_original(self, target: Target, *operands: Any) -> Array:
        x, kernel = (
            self._compute_input(operands[0], is_upsampled=True),
            operands[0].kernel.transpose(self.kernel_axes),
        )
        geometry, dtype = self.geometry, self._get_xla_dtype(target)
        y = run_xla_conv(x, kernel, geometry.axes, geometry.precision, dtype=dtype)
        return self.epilogue(y, *self._read_epilogue_operands(operands[0])).transpose(
            np.argsort(self.output_axes)
        )

    @property
    def _break_even_cost(self) -> float:
        geometry = self.split_geometry.nominal
        groups, stride = geometry.groups, geometry.stride
        is_upsampling = geometry.input_dilation > stride
        if (groups > 1 and geometry.features == 1) or (
            is_upsampling and (groups > 1 or len(geometry.axes) == 3)
        ):
            return 0
        has_large_output = 4 * geometry.input_count <= geometry.output_count
        is_slow_in_xla = geometry.is_pointwise or (groups > 1 and stride == 1)
        return HIGH_COST_NS if is_upsampling or has_large_output or is_slow_in_xla else math.inf


def build_channels_last_spec(
    geometry: ConvGeometry, dtype: DTypeLike, output_dtype: DTypeLike
) -> ForwardConvSpec:
    """Returns the op for `[batch, *spatial, channels]` and `[*taps, features, filters]`."""
    axes = tuple(range(len(geometry.axes) + 2))
    return ForwardConvSpec(
        geometry=geometry,
        input_axes=axes,
        kernel_axes=axes,
        output_axes=axes,
        inputs=(ConvInput(geometry.groups * geometry.features, (1,) * len(geometry.axes)),),
        dtype=np.dtype(dtype),
        output_dtype=np.dtype(output_dtype),
    )


@functools.lru_cache(4096)
def _estimate_kernel_time(spec: ForwardConvSpec, form: str, processor: Processor) -> float | None:
    views = [[make_view(0, spec.get_input_shape(part), spec.input_axes)] for part in spec.inputs]
    layer = spec._make_layer(views, Weights(0, 0, 0, 0), ())
    tiling = plan_layer(layer, processor, spec.build_transforms(form))[1]
    return tiling.time if tiling else None
