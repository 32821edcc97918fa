"""Lets one compiled kernel serve many input shapes.

A *template* is a kernel whose sizes, and those strides that follow the input's shape, are read from
an operand. Its block is a capacity: a call may use a smaller one. Code is generated from the
template alone, so two kernels with equal templates can share it.
"""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lutjax.codegen.buffers import MAX_SHUFFLED_STRIDE, Buffer
from lutjax.codegen.values import INDEX, Value
from lutjax.ops.common.expressions import Expression
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.conv.kernels.blocks import AxisBlock, Block, Extent, list_phases, resize_block
from lutjax.ops.conv.kernels.convolution import ConvKernel
from lutjax.ops.conv.kernels.costs import Processor
from lutjax.ops.conv.kernels.fusion import FusedKernel
from lutjax.ops.conv.kernels.layers import ArrayView, Layer, is_identity_axis

type SharedKernel = ConvKernel | FusedKernel

# A template is reused if its estimate is within this ratio and this difference of the best one's.
_MAX_TIME_RATIO, _MAX_ADDED_NANOSECONDS = 1.1, 4000
_TEMPLATE_AXIS_SIZE, MAX_SIZE = 2**40, 2**32 - 1
# The templates that have been used, by their layers.
_TEMPLATES = collections.defaultdict[Hashable, list[SharedKernel]](list)


@dataclasses.dataclass(frozen=True)
class _Size:
    """Stands for an element of the operand of sizes."""

    index: int


class Instance(NamedTuple):
    """A template, and the sizes that it reads in one call."""

    template: SharedKernel
    sizes: list[int]


@functools.lru_cache(1024)
def instantiate_kernel(kernel: SharedKernel, processor: Processor) -> Instance:
    """Returns an instance that computes what `kernel` does, from an earlier template if it can."""
    key = tuple(map(_TemplateBuilder(is_static=False).convert_layer, kernel.layers))
    templates = _TEMPLATES[type(kernel), key, kernel.tiling.transforms, processor]
    best = _TemplateBuilder(kernel.reads_strided_input).convert_kernel(kernel, kernel.tiling.block)
    if best.template in templates:
        return best
    min_time, reused = _MAX_TIME_RATIO * kernel.tiling.time + _MAX_ADDED_NANOSECONDS, None
    for template in tuple(templates):
        if (candidate := kernel.plan_within(template, processor)) and (
            candidate.tiling.time < min_time
        ):
            builder = _TemplateBuilder(template.reads_strided_input)
            instance = builder.convert_kernel(candidate, template.tiling.block)
            if instance.template == template:
                min_time, reused = candidate.tiling.time, instance
    if not reused:
        templates.append(best.template)
    return reused or best


def bind_sizes(template: Any, sizes: Buffer) -> Any:
    """Returns `template`, or a part of it, with each size loaded from `sizes`."""
    if isinstance(template, _Size):
        return sizes[template.index].astype(INDEX)
    if isinstance(template, tuple):
        items = [bind_sizes(item, sizes) for item in template]
        return getattr(template, "_make", tuple)(items)
    if isinstance(template, Expression | SpatialAxis) or not dataclasses.is_dataclass(template):
        return template
    fields = (field.name for field in dataclasses.fields(template))
    values = {name: bind_sizes(getattr(template, name), sizes) for name in fields}
    return dataclasses.replace(template, **values)  # type: ignore[type-var]


class _TemplateBuilder:
    """Moves the sizes of a kernel to a list.

    Args:
        is_static: whether only the number of items in the batch may vary.
    """

    def __init__(self, is_static: bool) -> None:
        self._is_static, self._sizes = is_static, list[int]()

    def _add_size(self, size: Value | int) -> Any:
        self._sizes.append(int(size))  # type: ignore[arg-type]
        return _Size(len(self._sizes) - 1)

    def convert_kernel(self, kernel: SharedKernel, capacity: Block) -> Instance:
        tiling = kernel.tiling
        axes = tuple(map(self._convert_block, tiling.block.axes, capacity.sizes))
        tiling = dataclasses.replace(
            tiling,
            block=Block(axes),
            part_count=self._add_size(tiling.part_count),
            work=self._add_size(min(tiling.work, MAX_SIZE)),
            time=0,
        )
        layers = [self.convert_layer(x, bool(axes[0].extent)) for x in kernel.layers]
        input_sizes = tuple(self._add_size(axis.input_size) for axis in kernel.layers[0].axes)
        return Instance(kernel.with_template(layers, tiling, input_sizes), self._sizes)

    def _convert_block(self, block: AxisBlock, capacity: int) -> AxisBlock:
        is_batch = capacity == 1 and is_identity_axis(block.axis)
        if self._is_static and not is_batch:
            return block
        sizes = block.axis.input_size, block.axis.output_size, block.size, block.block_count
        return dataclasses.replace(
            resize_block(block, capacity),
            axis=_generalize_axis(block.axis),
            has_any_origin=not is_batch,
            extent=Extent(*map(self._add_size, sizes)),
        )

    def convert_layer(self, layer: Layer, has_extent: bool = True) -> Layer:
        """`has_extent` is whether the size of its first axis is read at run time."""
        last_axis = layer.axes[-1]

        def convert_view(view: ArrayView, channels: int | None = None) -> ArrayView:
            """`channels` is given for an array that is never broadcast."""
            *outer_strides, stride = view.strides
            if channels and last_axis.input_size == last_axis.output_size == 1:
                stride = channels  # any is valid, and larger inputs mostly have this one
            channel_stride: Any = view.channel_stride
            count = int(has_extent) if self._is_static else len(outer_strides)
            strides = *map(self._add_size, outer_strides[:count]), *outer_strides[count:]
            if channel_stride > MAX_SHUFFLED_STRIDE:
                channel_stride = self._add_size(channel_stride)
            return view._replace(strides=(*strides, stride), channel_stride=channel_stride)

        def convert_inputs(views: Sequence[ArrayView], channels: int) -> tuple[ArrayView, ...]:
            return tuple(map(convert_view, views, [channels, *[None] * len(views)]))

        return dataclasses.replace(
            layer,
            axes=tuple(map(_generalize_axis, layer.axes)),
            parts=tuple(x._replace(views=convert_inputs(x.views, x.channels)) for x in layer.parts),
            output=convert_view(layer.output, layer.channels),
            operands=tuple(x if x.is_per_channel else convert_view(x) for x in layer.operands),
        )


def _generalize_axis(axis: SpatialAxis) -> SpatialAxis:
    """Returns the axis without its sizes, unless it is so short that it lacks taps or phases."""
    general = dataclasses.replace(
        axis, input_size=_TEMPLATE_AXIS_SIZE, output_size=_TEMPLATE_AXIS_SIZE
    )
    taps, general_taps = (list_phases(x).taps for x in (axis, general))
    is_equal = len(taps) == len(general_taps) and all(map(np.array_equal, taps, general_taps))
    # An axis that crops must not appear as an identity.
    return general if is_equal and is_identity_axis(general) == is_identity_axis(axis) else axis
