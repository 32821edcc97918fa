"""Winograd's algorithm on a staged block, with direct sums for each tile that it would spoil.

The rounding error of a tile is proportional to its largest products, also at outputs that do not
read the input or the weight that made them large. So each output is compared with those products,
and the tile is computed again if one is far smaller, or is not finite. Filters are first brought to
one scale, so that large ones cannot hide a small one's error.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lutjax.codegen.buffers import Buffer, allocate_scratch
from lutjax.codegen.control import Variable, loop, when
from lutjax.codegen.functions import absolute, count_true_lanes, maximum, multiply_add, reduce_lanes
from lutjax.codegen.values import INDEX, Value, get_context, make_value
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.conv.kernels.blocks import (
    AxisBlock,
    Block,
    add_outer,
    compute_strides,
    list_phases,
    look_up,
    tabulate_offsets,
)
from lutjax.ops.conv.kernels.direct import FilterProduct, Tile
from lutjax.ops.conv.kernels.layers import PANEL_WIDTH, Layer, Weights
from lutjax.ops.conv.kernels.staging import Staged
from lutjax.ops.conv.kernels.transforms import AxisTransform, apply_along_axes

# How many times smaller than a tile's largest filter the upper quartile of an output's may be.
_MAX_SCALE_RATIO = 64


def get_size_multiple(axis: SpatialAxis, transform: AxisTransform) -> int:
    """Returns the windows that whole tiles cover. The tiles of a dilated filter interleave."""
    return transform.tile_size * axis.input_step if transform.tile_size > 1 else 1


def count_tiles(axis: SpatialAxis, transform: AxisTransform, size: Any) -> Any:
    """Returns the number of input tiles for `size` windows."""
    return size // transform.tile_size + (transform.product_count - 1) * axis.input_step


def build_winograd_block(axis: SpatialAxis, transform: AxisTransform, size: int) -> AxisBlock:
    starts = [int(offsets[0]) for offsets in list_phases(axis, omits_padding=False).offsets]
    span = (transform.tap_count * transform.product_count - 1) * axis.input_step
    return AxisBlock(axis, size, (min(starts),), size + span + max(starts) - min(starts), False)


class WinogradProduct:
    """Emits the steps for one block: `transform_inputs` for a phase, then `compute` for filters.

    Args:
        weights: the inverse scale of each column, and then
            `[sub-kernels, panels, points, products, features, PANEL_WIDTH]`.
        used_sizes: the windows to compute along each axis of the block.
    """

    def __init__(
        self,
        layer: Layer,
        block: Block,
        tile: Tile,
        transforms: Sequence[AxisTransform],
        weights: Buffer,
        used_sizes: Sequence[Any],
    ) -> None:
        self._axes = [axis.axis for axis in block.axes]
        self._layer, self._block, self._tile, self._transforms = layer, block, tile, transforms
        assert layer.weights
        self._scales, self._weights = (
            weights,
            weights.shift(layer.groups * layer.weights.group_width),
        )
        indices = [index for index, transform in enumerate(transforms) if transform.point_count > 1]
        self._pair = [AxisTransform(1, 1, 1), *(transforms[index] for index in indices)][-2:]
        self._point_count = math.prod(transform.point_count for transform in transforms)
        self._tile_counts = [
            size // t.tile_size for size, t in zip(block.sizes, transforms, strict=True)
        ]
        self._input_counts = list(map(count_tiles, self._axes, transforms, block.sizes))
        self._used_tile_counts = [
            size // t.tile_size for size, t in zip(used_sizes, transforms, strict=True)
        ]
        self._used_input_counts = list(map(count_tiles, self._axes, transforms, used_sizes))
        tabulate_tiles = functools.partial(
            tabulate_offsets, self._tile_counts, self._used_tile_counts
        )
        input_strides = compute_strides(self._input_counts)
        # These map the index of a used tile to one among all tiles, or among all input tiles.
        self._get_tile_index = tabulate_tiles(compute_strides(self._tile_counts))
        self._get_first_input_index = tabulate_tiles(input_strides)
        self._get_input_index = tabulate_offsets(
            self._input_counts, self._used_input_counts, input_strides
        )
        self._inputs = self._allocate_points(math.prod(self._input_counts), layer.features)
        self._products = self._allocate_points(math.prod(self._tile_counts), tile.width)

    def _allocate_points(self, tile_count: int, width: int) -> tuple[Staged, int]:
        """Returns a matrix of tiles and channels for each point, and the rows between them."""
        row_count = tile_count | 1  # an odd distance spreads the points over the cache's sets
        return Staged.allocate(self._point_count * row_count, width, is_planar=False), row_count

    def _list_offsets(
        self, get_offsets: Callable[[AxisTransform, int, int], np.ndarray], sizes: Sequence[int]
    ) -> np.ndarray:
        """Flattens each axis's `get_offsets(transform, step, axis_index)` within `sizes`."""
        axes = enumerate(zip(self._transforms, self._axes, compute_strides(sizes), strict=True))
        return add_outer(
            [get_offsets(t, axis.input_step, i) * stride for i, (t, axis, stride) in axes]
        )

    def _list_tile_origins(self, counts: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
        def get_offsets(transform: AxisTransform, step: int, axis_index: int) -> np.ndarray:
            quotients, remainders = np.divmod(np.arange(counts[axis_index]), step)
            return quotients * transform.tile_size * step + remainders

        return self._list_offsets(get_offsets, sizes)

    def transform_inputs(self, staged: Staged, phase: Value) -> None:
        (inputs, row_count), block = self._inputs, self._block
        origins = self._list_tile_origins(self._input_counts, block.lengths)
        elements = self._list_offsets(
            lambda t, step, _: np.arange(t.point_count) * step, block.lengths
        )
        start = look_up([positions[0] for _, positions in block.list_taps()], phase)
        for used_index in loop(0, math.prod(self._used_input_counts)):
            index = self._get_input_index(used_index)
            for feature in loop(0, self._layer.features, get_context().lane_count):
                source = staged.locate(look_up(origins, index) + start, feature)
                target = inputs.locate(index, feature)
                apply_along_axes(
                    [transform.transform_inputs for transform in self._pair],
                    [transform.point_count for transform in self._pair],
                    lambda element: source.load(elements[element] * staged.stride),  # noqa: B023
                    lambda point, value: target.store(point * row_count * inputs.stride, value),  # noqa: B023
                )

    def compute(
        self, phase: Value, column: Value, is_output: Callable[[Value], Value], sums: Staged
    ) -> tuple[Buffer, Value]:
        """Computes the sums of a tile's width of filters, from `column` on.

        `is_output` tells whether a row of `sums` is stored.

        Returns:
            The rows of `sums` that must be computed directly, and their number.
        """
        self._multiply(phase, column)
        rows, count = allocate_scratch(INDEX, self._block.row_count), Variable(make_value(0, INDEX))
        origins = self._list_tile_origins(self._tile_counts, self._block.sizes)
        outputs = self._list_offsets(
            lambda t, step, _: np.arange(t.tile_size) * step, self._block.sizes
        )
        scales = self._scales.shift(column)
        for index in loop(0, math.prod(self._used_tile_counts)):
            origin = look_up(origins, self._get_tile_index(index))
            threshold = self._transform_outputs(
                index, scales, sums.locate(origin), outputs * sums.stride
            )
            is_spoiled = Variable(make_value(False, bool))
            for output in loop(0, len(outputs)):
                row, margin = origin + look_up(outputs, output), -threshold
                for offset in self._tile.offsets:
                    magnitude = absolute(sums.locate(row).load(offset))
                    margin = multiply_add(magnitude, scales.load(offset), margin)
                with when(count_true_lanes(margin >= 0) < margin.lane_count // 4):
                    is_spoiled.value |= is_output(row)
            with when(is_spoiled.value):
                for output in loop(0, len(outputs)):
                    rows[count.value + output] = origin + look_up(outputs, output)
                count.value += len(outputs)
        return rows, count.value

    def _multiply(self, phase: Value, column: Value) -> None:
        layer, (inputs, input_stride), (products, product_stride) = (
            self._layer,
            self._inputs,
            self._products,
        )
        assert layer.weights
        taps = self._list_offsets(
            lambda t, step, _: np.arange(t.product_count) * step, self._input_counts
        )
        point_size = len(taps) * layer.features * PANEL_WIDTH
        weights = Weights(0, PANEL_WIDTH, self._point_count * point_size, 0)
        # A sub-kernel is named by its first tap along each axis.
        strides = compute_strides([axis.period for axis in self._axes])
        first_taps = [np.array([taps[0] for taps in axis.phases.taps]) for axis in self._block.axes]
        subkernels = add_outer(
            [taps * stride for taps, stride in zip(first_taps, strides, strict=True)]
        )
        column += look_up(subkernels * layer.groups * layer.weights.group_width, phase)
        filters = self._weights.shift(weights.get_column_offset(column))
        product = FilterProduct(
            self._tile,
            weights,
            layer.features,
            [(np.arange(len(taps)), taps)],
            (inputs.stride, 1),
            math.prod(self._tile_counts),
            point_size,
        )
        for point in loop(0, self._point_count):
            product.compute(
                0,
                math.prod(self._used_tile_counts),
                lambda row: inputs.locate(point * input_stride + self._get_first_input_index(row)),  # noqa: B023
                filters.shift(point * point_size),
                lambda row: products.locate(point * product_stride + row),  # noqa: B023
            )

    def _transform_outputs(
        self, tile_index: Value, scales: Buffer, sums: Buffer, offsets: np.ndarray
    ) -> Value:
        """Stores a tile's outputs. Returns the sum of magnitudes that a lane of each must reach."""
        (products, row_count), lane_count = self._products, get_context().lane_count
        first, second = self._pair
        monitored = add_outer(
            [
                np.array(first.monitored_points) * second.point_count,
                np.array(second.monitored_points),
            ]
        )
        largest = Variable(make_value(0, np.float32, lane_count))
        for channel in loop(0, self._tile.width, lane_count):
            source = products.locate(tile_index, channel)
            total = Variable(make_value(0, np.float32, lane_count))

            def load_product(point: int, source: Buffer = source, total: Variable = total) -> Value:
                value = source.load(point * row_count * products.stride)
                if point in monitored:
                    total.value += absolute(value)
                return value

            apply_along_axes(
                [first.transform_outputs, second.transform_outputs],
                [first.point_count, second.point_count],
                load_product,
                lambda output, value: sums.shift(channel).store(offsets[output], value),  # noqa: B023
            )
            largest.value = maximum(largest.value, total.value * scales.load(channel))
        # For independent values, `total` is this many times an output's magnitude.
        gain = math.prod(np.sqrt(t.point_variances[t.monitored_points]).sum() for t in self._pair)
        return reduce_lanes(maximum, largest.value) * (
            len(self._tile.offsets) / (_MAX_SCALE_RATIO * gain)
        )
