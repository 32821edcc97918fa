"""What a convolution kernel computes: its layers, and the positions of their arrays in memory."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.values import INDEX, Index, Value, is_equal, make_value
from lutjax.ops.common.expressions import INPUT, Expression
from lutjax.ops.common.geometry import SpatialAxis

# The filters that are adjacent in packed weights: a cache line, and a multiple of every vector.
PANEL_WIDTH = 16


class ArrayView(NamedTuple):
    """An array in one of a kernel's buffers, indexed by position and channel.

    Attributes:
        buffer_index: the index of that buffer.
        strides: in elements, for each of the layer's axes. A broadcast axis has 0. In a template,
            all but the last may be a `Value`.
        channel_stride: likewise.
        offset: the index of the first element.
    """

    buffer_index: int
    strides: tuple[Any, ...]
    channel_stride: Any
    offset: int = 0

    @property
    def is_per_channel(self) -> bool:
        """Whether it is the same at every position."""
        return all(is_equal(stride, 0) for stride in self.strides)

    @property
    def has_adjacent_channels(self) -> bool:
        return is_equal(self.channel_stride, 1)

    def locate(
        self, buffers: Sequence[Buffer], coordinates: Sequence[Index], channel: Index
    ) -> Buffer:
        pairs = zip((*coordinates, channel), (*self.strides, self.channel_stride), strict=False)
        terms = (index * stride for index, stride in pairs if not is_equal(stride, 0))
        return buffers[self.buffer_index].shift(sum(terms, self.offset))


class InputPart(NamedTuple):
    """Consecutive channels of a layer's input: `expression(*views)`, upsampled by `factors`."""

    expression: Expression
    views: tuple[ArrayView, ...]
    channels: int
    factors: tuple[int, ...]


class Weights(NamedTuple):
    """A matrix with a row for each tap and feature, and a column for each channel.

    Attributes:
        buffer_index: the index of its buffer.
        row_stride: the distance between rows.
        panel_stride: the distance between columns that are `PANEL_WIDTH` apart.
        group_width: the columns for each group, including padding.
    """

    buffer_index: int
    row_stride: int
    panel_stride: int
    group_width: int

    def get_column_offset[T: (Value, int)](self, column: T) -> T:
        if self.panel_stride == PANEL_WIDTH:
            return column
        return column // PANEL_WIDTH * self.panel_stride + column % PANEL_WIDTH

    def locate(self, buffers: Sequence[Buffer], column: Index) -> Buffer:
        return buffers[self.buffer_index].shift(self.get_column_offset(make_value(column, INDEX)))


@dataclasses.dataclass(frozen=True)
class Layer:
    """A convolution or a pooling, between element-wise expressions.

    Attributes:
        axes: the batch axis and the spatial axes.
        parts: the input, which is their concatenation. Only a layer with one group has several.
        weights: None for a pooling, which has one group for each channel.
        is_maximum: whether a pooling takes the maximum, and not the sum.
        epilogue: a function of the sums and of `operands`.
        output: where the result is stored, in the buffer after all operands.
    """

    axes: tuple[SpatialAxis, ...]
    features: int
    filters: int
    groups: int
    parts: tuple[InputPart, ...]
    weights: Weights | None
    output: ArrayView
    epilogue: Expression = INPUT
    operands: tuple[ArrayView, ...] = ()
    is_maximum: bool = False

    @property
    def channels(self) -> int:
        return self.groups * self.filters

    @property
    def tap_count(self) -> int:
        return math.prod(axis.tap_count for axis in self.axes)

    @property
    def is_depthwise(self) -> bool:
        return self.features == self.filters == 1

    @property
    def has_plain_input(self) -> bool:
        """Whether the input is one array with adjacent channels, which can be read unstaged."""
        part, *other_parts = self.parts
        is_plain = not other_parts and part.expression == INPUT and math.prod(part.factors) == 1
        return is_plain and part.views[0].has_adjacent_channels

    @property
    def padding_value(self) -> float:
        return -math.inf if self.is_maximum else 0.0

    def merge_axes(self) -> "Layer":
        """Merges adjacent axes without taps wherever all arrays allow, to make longer loops."""
        for index in range(len(self.axes) - 1):
            outer, inner = self.axes[index : index + 2]
            if self._is_trivial(index) and outer.input_size == 1 and (index or self._merges_batch):
                return self._remove_axis(index).merge_axes()
            if self._is_trivial(index + 1) and inner.input_size == 1:
                return self._remove_axis(index + 1).merge_axes()
            if (self._is_trivial(index) and self._is_trivial(index + 1)) and all(
                view.strides[index] == view.strides[index + 1] * inner.input_size
                for view in self._list_views()
            ):
                merged = make_identity_axis(outer.input_size * inner.input_size)
                axes = *self.axes[: index + 1], merged, *self.axes[index + 2 :]
                return dataclasses.replace(self, axes=axes)._remove_axis(index).merge_axes()
        return self

    @property
    def _merges_batch(self) -> bool:
        """Whether a larger batch would be merged too, so that both can have one template."""
        views = self.output, *(view for part in self.parts for view in part.views)
        is_pointwise = self._is_trivial(1) and all(len(part.views) == 1 for part in self.parts)
        return is_pointwise and all(view.channel_stride <= 1 for view in views)

    def _is_trivial(self, index: int) -> bool:
        return is_identity_axis(self.axes[index]) and all(p.factors[index] == 1 for p in self.parts)

    def _list_views(self) -> Iterator[ArrayView]:
        yield from (self.output, *self.operands, *(v for part in self.parts for v in part.views))

    def _remove_axis(self, index: int) -> "Layer":
        def remove_item[T](items: tuple[T, ...]) -> tuple[T, ...]:
            return items[:index] + items[index + 1 :]

        layer = self.map_views(lambda view: view._replace(strides=remove_item(view.strides)))
        parts = tuple(part._replace(factors=remove_item(part.factors)) for part in layer.parts)
        return dataclasses.replace(layer, axes=remove_item(self.axes), parts=parts)

    def strip(self) -> "Layer":
        """Removes what the cost model ignores, so that similar layers share their tiling."""
        weights = self.weights and Weights(0, 0, 0, 0)
        bare = dataclasses.replace(self, weights=weights, epilogue=INPUT, operands=())
        return bare.map_views(lambda view: view._replace(buffer_index=0))

    def map_views(self, function: Callable[[ArrayView], ArrayView]) -> "Layer":
        parts = tuple(part._replace(views=tuple(map(function, part.views))) for part in self.parts)
        operands, output = tuple(map(function, self.operands)), function(self.output)
        return dataclasses.replace(self, parts=parts, operands=operands, output=output)


def make_identity_axis(size: int) -> SpatialAxis:
    return SpatialAxis(size, size, 1)


def is_identity_axis(axis: SpatialAxis) -> bool:
    return dataclasses.replace(axis, dilation=1) == make_identity_axis(axis.input_size)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
