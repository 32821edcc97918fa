"""Direct convolution of a staged block, with vectors of filters, of channels or of positions."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import loop
from lutjax.codegen.values import Index, Value, get_context
from lutjax.ops.conv.kernels.blocks import (
    Block,
    add_outer,
    compute_strides,
    dot_indices,
    look_up,
    tabulate_offsets,
)
from lutjax.ops.conv.kernels.layers import PANEL_WIDTH, Layer, Weights, round_up
from lutjax.ops.conv.kernels.product import Finisher, Product, Runs
from lutjax.ops.conv.kernels.staging import Staged

# The weights that all rows of a block read before any row goes on.
PASS_BYTES = 2**15
# Smaller weights are left to the hardware's prefetcher.
_MIN_PREFETCHED_BYTES = 2**16


class Vectors(enum.Enum):
    """What the lanes of a vector hold."""

    FILTERS = enum.auto()
    CHANNELS = enum.auto()  # of a depthwise layer
    POSITIONS = enum.auto()  # for few filters in a group, or channels first


class Tile(NamedTuple):
    """The sums that are held in registers: `row_count` rows of `width` elements."""

    row_count: int
    width: int

    @property
    def offsets(self) -> range:
        return range(0, self.width, get_context().lane_count)


@dataclasses.dataclass(frozen=True)
class FilterProduct:
    """Multiplies rows of features with a tile's width of filters.

    Attributes:
        taps: for each phase, the index and the staged position of its taps.
        strides: the distances between staged positions, and between their features.
        row_count: the usual number of rows.
        next_offset: the offset of the weights that are read after these, or None if they are few.
    """

    tile: Tile
    weights: Weights
    features: int
    taps: Sequence[tuple[np.ndarray, np.ndarray]]
    strides: tuple[int, int]
    row_count: int
    next_offset: int | None

    def compute(
        self,
        phase: Index,
        row_count: Index,
        locate_row: Callable[[Value], Buffer],
        filters: Buffer,
        locate_sums: Callable[[Value], Buffer],
        finisher: Finisher | None = None,
    ) -> None:
        """`filters` are the weights from the tile's first filter on."""
        step, tile = self.weights.row_stride, self.tile
        pass_length = self.features if finisher else PASS_BYTES // (4 * tile.width)
        divisors = [n for n in range(1, pass_length + 1) if self.features % n == 0]
        length = (
            divisors[-1] if 4 * divisors[-1] >= min(pass_length, self.features) else self.features
        )
        first_features, pass_size = (
            np.arange(0, self.features, length),
            max(pass_length // length, 1),
        )
        left = [
            add_outer([p * self.strides[0], first_features * self.strides[1]]) for _, p in self.taps
        ]
        right = [add_outer([t * self.features, first_features]) * step for t, _ in self.taps]
        bounds = np.array([0, *itertools.accumulate(map(len, left))])
        left_table, right_table = np.concatenate(left), np.concatenate(right)
        runs = Runs(
            look_up(bounds[:-1], phase),
            look_up(bounds[1:], phase),
            lambda run: (look_up(left_table, run), look_up(right_table, run)),
            pass_size if max(map(len, left)) > pass_size and not finisher else None,
        )
        if self.next_offset is not None:
            ahead = [
                np.concatenate([x, x + self.next_offset])[min(pass_size, len(x)) :][: len(x)]
                for x in right
            ]
            runs = runs._replace(
                get_prefetch_offset=lambda run: look_up(np.concatenate(ahead), run)
            )
        offsets = [self.weights.get_column_offset(offset) for offset in tile.offsets]
        tile_count, panel_count = (
            -(-self.row_count // tile.row_count),
            -(-tile.width // PANEL_WIDTH),
        )
        product = Product(
            tile.row_count,
            offsets,
            length,
            self.strides[1],
            step,
            False,
            -(-panel_count // tile_count),
        )
        product.compute(row_count, locate_row, filters, runs, locate_sums, finisher)


def build_filter_product(
    layer: Layer,
    tile: Tile,
    taps: Sequence[tuple[np.ndarray, np.ndarray]],
    strides: tuple[int, int],
    row_count: int,
) -> FilterProduct:
    """Returns the product with a layer's own weights, whose tiles of filters are read in order."""
    assert layer.weights
    is_large = 4 * layer.tap_count * layer.features * layer.channels >= _MIN_PREFETCHED_BYTES
    next_offset = (
        layer.weights.get_column_offset(round_up(tile.width, PANEL_WIDTH)) if is_large else None
    )
    return FilterProduct(tile, layer.weights, layer.features, taps, strides, row_count, next_offset)


def _build_tap_runs(
    phases: Sequence[tuple[np.ndarray, np.ndarray]],
    phase: Index,
    tap_stride: int,
    position_stride: int,
    has_left_input: bool,
) -> Runs:
    """Returns one run for each tap of `phase`."""
    taps, positions = zip(*phases, strict=True)
    bounds = np.array([0, *itertools.accumulate(map(len, taps))])

    def locate_run(run: Value) -> tuple[Value, Value]:
        weight_offset = look_up(np.concatenate(taps) * tap_stride, run)
        input_offset = look_up(np.concatenate(positions) * position_stride, run)
        return (input_offset, weight_offset) if has_left_input else (weight_offset, input_offset)

    return Runs(look_up(bounds[:-1], phase), look_up(bounds[1:], phase), locate_run)


class DepthwiseInput(NamedTuple):
    """A block of a depthwise layer's input.

    Attributes:
        taps: for each phase, the index and the position of its taps.
        position_stride: the distance between those positions.
        locate_row: returns the elements of a window at position 0.
    """

    taps: Sequence[tuple[np.ndarray, np.ndarray]]
    position_stride: int
    locate_row: Callable[[Value], Buffer]

    @classmethod
    def from_staged(cls, block: Block, staged: Staged) -> "DepthwiseInput":
        get_offset = block.tabulate_rows(staged.stride)
        return cls(block.list_taps(), staged.stride, lambda x: staged.buffer.shift(get_offset(x)))

    @classmethod
    def from_array(cls, block: Block, array: Buffer, strides: Sequence[int]) -> "DepthwiseInput":
        """`array` starts at the block's origin. A block has one item along a run-time stride."""
        strides = [0 if isinstance(stride, Value) else stride for stride in strides]
        steps = [x * axis.phases.step for x, axis in zip(strides, block.axes, strict=True)]
        get_offset = tabulate_offsets(block.sizes, block.sizes, steps)
        return cls(block.list_taps(strides), 1, lambda row: array.shift(get_offset(row)))


def convolve_channels(
    layer: Layer,
    block: Block,
    tile: Tile,
    phase: Index,
    inputs: DepthwiseInput,
    weights: Buffer | None,
    locate_sums: Callable[[Value], Buffer],
    finisher: Finisher | None = None,
) -> None:
    """Computes a tile's width of channels of a depthwise layer or a pooling."""
    tap_stride = layer.weights.row_stride if layer.weights else 0
    runs = _build_tap_runs(
        inputs.taps, phase, tap_stride, inputs.position_stride, has_left_input=True
    )
    product = Product(tile.row_count, tile.offsets, 1, 0, 0, True, is_maximum=layer.is_maximum)
    row_count = math.prod(block.used_sizes)
    product.compute(row_count, inputs.locate_row, weights, runs, locate_sums, finisher)


def convolve_positions(
    layer: Layer,
    block: Block,
    tile: Tile,
    phase: Index,
    staged: Staged,
    buffers: Sequence[Buffer],
    first_group: Value,
) -> Staged:
    """Computes all filters of the staged groups, at every staged position up to the last window.

    That includes the positions between rows of windows, so that vectors need not end with a row.
    """
    group_count, weights = staged.channel_count // layer.features, layer.weights
    position_count = round_up(int(block.list_row_positions()[-1]) + 1, tile.width)
    sums = Staged.allocate(position_count, group_count * layer.filters, is_planar=True)
    step = weights.row_stride if weights else 0
    runs = _build_tap_runs(block.list_taps(), phase, step * layer.features, 1, has_left_input=False)
    product = Product(
        tile.row_count,
        tile.offsets,
        layer.features,
        step,
        staged.stride,
        is_maximum=layer.is_maximum,
    )
    last = dot_indices([size - 1 for size in block.used_sizes], compute_strides(block.lengths))
    for group in loop(0, group_count):
        column = (first_group + group) * (weights.group_width if weights else 0)
        for start in loop(0, last + 1, tile.width):
            product.compute(
                layer.filters,
                lambda row: weights.locate(buffers, column + row) if weights else None,  # noqa: B023
                staged.locate(start, group * layer.features),
                runs,
                lambda row: sums.locate(start, group * layer.filters + row),  # noqa: B023
            )
    return sums
