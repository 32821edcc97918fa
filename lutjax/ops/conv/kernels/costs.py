"""The cost model of the kernels, which is evaluated for all candidate blocks of a layer at once.

Costs are in cycles of a core that does two multiply-adds and two vector loads in each.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lutjax.ops.conv.kernels.blocks import (
    AxisBlock,
    Block,
    build_axis_block,
    list_phases,
    resize_block,
)
from lutjax.ops.conv.kernels.direct import PASS_BYTES, Tile, Vectors
from lutjax.ops.conv.kernels.layers import PANEL_WIDTH, Layer, round_up
from lutjax.ops.conv.kernels.staging import MAX_TILE_WIDTH, Access
from lutjax.ops.conv.kernels.transforms import AxisTransform
from lutjax.ops.conv.kernels.winograd import build_winograd_block, count_tiles, get_size_multiple

_MAX_TILE_ROWS = 8  # each takes a general register
_L1_BYTES = 2**15
_MAX_SIZES = 12  # of blocks along one axis, beyond which some are left out

type Costs = Any  # a number, or an array with one element for each block


class Processor(NamedTuple):
    """What the cost model knows of a CPU."""

    lane_count: int
    register_count: int
    thread_count: int


class Blocks:
    """All candidate blocks of a layer. Each attribute is an array with an element for each.

    With `inner_sizes`, only the first axis is divided. The others have one block of that size.
    With `capacity`, blocks are no larger than that one, and have its layout.
    """

    def __init__(
        self,
        layer: Layer,
        transforms: Sequence[AxisTransform] | None = None,
        inner_sizes: Sequence[int] = (),
        capacity: Block | None = None,
    ) -> None:
        self._axes, self._capacity = [], capacity
        long_axis_count = sum(axis.output_size > 1 for axis in layer.axes)
        for index, axis in enumerate(layer.axes):
            window_count = list_phases(axis, not transforms).window_count
            counts = {
                int(n * 2**power)
                for n in (1, 1.25, 1.5, 1.75)
                for power in range(window_count.bit_length() + 1)
            }
            multiple = get_size_multiple(axis, transforms[index]) if transforms else 1
            sizes = sorted({round_up(-(-window_count // count), multiple) for count in counts})
            build_block = (
                functools.partial(build_winograd_block, axis, transforms[index])
                if transforms
                else functools.partial(build_axis_block, axis)
            )
            if capacity:
                largest = build_block(capacity.sizes[index])
                sizes.append(round_up(-(-window_count // largest.block_count), multiple))
                sizes = sorted({size for size in sizes if size <= largest.size})[-_MAX_SIZES:]
                build_block = functools.partial(resize_block, largest)
            elif inner_sizes:
                sizes = [inner_sizes[index - 1]] if index else sizes
            elif len(sizes) > _MAX_SIZES and long_axis_count > 2:
                sizes = sizes[::-2]
            self._axes.append(list(map(build_block, sizes)))
        self.count = self.multiply(
            lambda index, axis: 1 if index and inner_sizes else axis.block_count
        )
        self.rows = self.multiply(lambda _, axis: axis.size)
        self.positions = self.multiply(lambda _, axis: axis.length * len(axis.starts))
        last = len(layer.axes) - 1
        self.last_size = self.multiply(lambda index, axis: axis.size if index == last else 1)
        self.last_length = self.multiply(lambda index, axis: axis.length if index == last else 1)
        first = self.get_block(0)
        self.phase_count = first.phase_count
        self.taps_per_phase = (
            math.prod(sum(map(len, a.phases.taps)) for a in first.axes) / self.phase_count
        )

    def multiply(self, get_factor: Callable[[int, AxisBlock], float]) -> np.ndarray:
        """Returns the product of a factor for each axis."""
        factors = [
            np.array([get_factor(i, x) for x in axis], float) for i, axis in enumerate(self._axes)
        ]
        return functools.reduce(np.multiply.outer, factors).ravel()

    def count_spanned_positions(self) -> np.ndarray:
        """Returns the number of staged positions from the first window to the last."""
        span = np.zeros(())
        for index, axis in enumerate(self._axes):
            lengths = [(self._capacity.axes[index] if self._capacity else x).length for x in axis]
            span = np.multiply.outer(span, lengths) + [x.size - 1 for x in axis]
        return span.ravel() + 1

    def get_block(self, index: int) -> Block:
        indices = np.unravel_index(index, list(map(len, self._axes)))
        return Block(tuple(axis[i] for axis, i in zip(self._axes, indices, strict=True)))


class Candidate(NamedTuple):
    """The estimates for all blocks with one width of tile.

    Attributes:
        row_counts: the best number of rows in a tile.
        step_count: the phases and tiles of filters, among which parts divide a block.
        item_cycles: the cycles for each item, whatever its number of steps.
        step_cycles: the cycles for each step.
        weight_bytes: the weights that all steps read for one set of groups.
    """

    vectors: Vectors
    width: int
    row_counts: Costs
    group_count: int
    step_count: int
    item_cycles: Costs
    step_cycles: Costs
    scratch_bytes: Costs
    weight_bytes: float


def list_tile_widths(processor: Processor, channel_count: int) -> list[int]:
    """Returns the widths that are whole panels, and fit the registers and the channels."""
    if channel_count <= PANEL_WIDTH - processor.lane_count:
        return [round_up(channel_count, processor.lane_count)]
    max_width = processor.lane_count * (processor.register_count // 6)
    return list(
        range(PANEL_WIDTH, min(max_width, round_up(channel_count, PANEL_WIDTH)) + 1, PANEL_WIDTH)
    )


def estimate_product(
    processor: Processor,
    row_count: Costs,
    width: int,
    term_count: float,
    is_elementwise: bool = False,
    tile: Tile | None = None,
) -> tuple[Costs, Costs]:
    """Returns the cycles for sums of `term_count` terms, and the rows of `tile` or of the best."""
    vectors = width // processor.lane_count
    rows = np.arange(
        1, min((processor.register_count - vectors - 1) // vectors, _MAX_TILE_ROWS) + 1
    )[:, None]
    rows = np.array([[tile.row_count]]) if tile else rows
    loads = vectors + rows * (vectors if is_elementwise else 1)
    term_cycles = np.maximum(np.maximum(rows * vectors, loads), 8) / 2 + 0.04 * loads + 0.2
    pass_count = max(term_count * 4 * width / PASS_BYTES, 1)
    cycles = np.ceil(row_count / rows) * (
        term_count * term_cycles + pass_count * (12 + rows * (vectors + 1))
    )
    return cycles.min(0), rows[cycles.argmin(0), 0]


class LayerModel:
    """Estimates the steps of one layer, for all blocks, or for those in a template's `limits`."""

    def __init__(
        self,
        layer: Layer,
        processor: Processor,
        transforms: tuple[AxisTransform, ...] | None = None,
        inner_sizes: Sequence[int] = (),
        limits: tuple[Block, Tile] | None = None,
    ) -> None:
        self.layer, self.processor, self.transforms = layer, processor, transforms
        capacity, self._tile = limits[0] if limits else None, limits[1] if limits else None
        self.blocks = Blocks(layer, transforms, inner_sizes, capacity)
        self._estimate_product = functools.partial(estimate_product, processor, tile=self._tile)

    def list_widths(self, channel_count: int) -> list[int]:
        return [self._tile.width] if self._tile else list_tile_widths(self.processor, channel_count)

    def estimate_load(self, width: int, is_planar: bool | None) -> Costs:
        layer, blocks = self.layer, self.blocks
        access = Access(
            layer.parts[0].views[0],
            width,
            blocks.last_length,
            list_phases(layer.axes[-1]).step,
            False,
        )
        return blocks.positions * self._estimate_access(access, is_planar)

    def estimate_store(self, width: int, is_planar: bool) -> Costs:
        layer, blocks = self.layer, self.blocks
        access = Access(
            layer.output, width, blocks.last_size, len(list_phases(layer.axes[-1]).taps), True
        )
        return 30 + blocks.rows * self._estimate_access(access, is_planar)

    def _estimate_access(self, access: Access, layout: bool | None) -> Costs:
        return np.minimum(
            *(
                access.estimate_total_cycles(x, layout, self.processor.lane_count)
                for x in (True, False)
            )
        )

    def list_filter_candidates(self, is_in_place: bool) -> Iterator[Candidate]:
        layer, blocks = self.layer, self.blocks
        term_count = blocks.taps_per_phase * layer.features
        load_cycles = (
            0
            if is_in_place
            else self.estimate_load(layer.features, False if self.transforms else None)
        )
        for width in self.list_widths(layer.filters):
            tile_count = -(-layer.filters // width)
            step_count = blocks.phase_count * tile_count
            scratch_size = blocks.positions * layer.features + blocks.rows * width
            cycles, row_counts = self._estimate_product(blocks.rows, width, term_count)
            candidate = Candidate(
                Vectors.FILTERS,
                width,
                row_counts,
                1,
                step_count,
                load_cycles,
                cycles + 2 * blocks.taps_per_phase * blocks.rows / row_counts,
                4 * scratch_size,
                4 * term_count * width * step_count,
            )
            if self.transforms:
                # The check of an output needs several filters in each tile.
                if width == PANEL_WIDTH and 0 < layer.filters % width < width // 2:
                    continue
                candidate = self._apply_winograd(candidate, self.transforms, tile_count)
            store_cycles = self.estimate_store(min(width, layer.filters), is_planar=False)
            yield candidate._replace(step_cycles=candidate.step_cycles + store_cycles)

    def _apply_winograd(
        self, direct: Candidate, transforms: Sequence[AxisTransform], tile_count: int
    ) -> Candidate:
        layer, blocks, lane_count, width = (
            self.layer,
            self.blocks,
            self.processor.lane_count,
            direct.width,
        )
        point_count = math.prod(transform.point_count for transform in transforms)
        term_count = math.prod(transform.product_count for transform in transforms) * layer.features
        tiles = blocks.rows / math.prod(transform.tile_size for transform in transforms)
        input_tiles = blocks.multiply(
            lambda i, block: count_tiles(block.axis, transforms[i], block.size)
        )
        cycles, row_counts = self._estimate_product(tiles, width, term_count)
        point_cycles = 1.5 + sum(t.point_count / 6 for t in transforms if t.point_count > 1)
        input_cycles = (
            input_tiles * point_count * math.ceil(layer.features / lane_count) * point_cycles
        )
        output_cycles = (
            tiles * point_count * point_cycles + blocks.rows
        ) * width / lane_count + 3 * blocks.rows
        return direct._replace(
            row_counts=row_counts,
            item_cycles=direct.item_cycles + input_cycles * (1 - 1 / tile_count),
            step_cycles=point_count * (cycles + 10) + output_cycles + input_cycles / tile_count,
            scratch_bytes=direct.scratch_bytes
            + 4 * point_count * (input_tiles * layer.features + tiles * width),
            weight_bytes=4 * point_count * term_count * width * direct.step_count,
        )

    def estimate_channel_product(self, width: int) -> tuple[Costs, Costs]:
        blocks = self.blocks
        cycles, row_counts = self._estimate_product(blocks.rows, width, blocks.taps_per_phase, True)
        return cycles * (1 + 0.3 * (4 * blocks.positions * width > _L1_BYTES)), row_counts

    def list_channel_candidates(self) -> Iterator[Candidate]:
        blocks, channels = self.blocks, self.layer.channels
        for width in self.list_widths(channels):
            group_count, (cycles, row_counts) = (
                min(width, channels),
                self.estimate_channel_product(width),
            )
            yield Candidate(
                Vectors.CHANNELS,
                width,
                row_counts,
                group_count,
                blocks.phase_count,
                self.estimate_load(group_count, is_planar=False),
                cycles + self.estimate_store(group_count, is_planar=False),
                4 * width * (blocks.positions + blocks.rows),
                0,
            )

    def list_position_candidates(self) -> Iterator[Candidate]:
        layer, blocks, lane_count = self.layer, self.blocks, self.processor.lane_count
        term_count, span = blocks.taps_per_phase * layer.features, blocks.count_spanned_positions()
        # Enough groups to fill the vectors and the cache lines of channels-last arrays.
        group_counts = {1, *(-(-size // min(layer.features, layer.filters)) for size in (16, 64))}
        for group_count in sorted({min(count, layer.groups) for count in group_counts}):
            features, filters = group_count * layer.features, group_count * layer.filters
            load_cycles, store_cycles = (
                self.estimate_load(features, True),
                self.estimate_store(filters, True),
            )
            widths = [lane_count * count for count in (1, 2, 3, 4, 6, 8)]
            for width in [self._tile.width] if self._tile else widths:
                if (
                    width > MAX_TILE_WIDTH
                    or 2 * width >= lane_count * self.processor.register_count
                ):
                    continue
                cycles, row_counts = self._estimate_product(layer.filters, width, term_count)
                # Most loads are not aligned, and take twice as long.
                cycles = np.maximum(
                    cycles * 1.1,
                    np.ceil(layer.filters / row_counts) * term_count * width / lane_count,
                )
                yield Candidate(
                    Vectors.POSITIONS,
                    width,
                    row_counts,
                    group_count,
                    blocks.phase_count,
                    load_cycles,
                    group_count * np.ceil(span / width) * cycles + store_cycles,
                    4 * (blocks.positions * features + 2 * (span + width) * filters),
                    4 * term_count * filters * blocks.phase_count,
                )
