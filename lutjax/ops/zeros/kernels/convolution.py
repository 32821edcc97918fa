"""The kernel that computes a list of live tiles, and copies the tiles that repeat them.

A block is some consecutive entries of that list, so it is full and the threads have equal work,
wherever the live tiles are. The products are those of `ConvKernel`, with Winograd's algorithm too.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import Variable, branch, loop, when
from lutjax.codegen.functions import divide_up, minimum
from lutjax.codegen.kernel import Stage
from lutjax.codegen.values import INDEX, Index, Value, make_value, unravel_index
from lutjax.ops.conv.kernels.blocks import Block, compute_strides
from lutjax.ops.conv.kernels.calls import get_processor
from lutjax.ops.conv.kernels.convolution import ConvKernel
from lutjax.ops.conv.kernels.direct import Vectors
from lutjax.ops.conv.kernels.layers import Layer, make_identity_axis
from lutjax.ops.conv.kernels.loading import is_loaded_planar, load_block
from lutjax.ops.conv.kernels.staging import Staged
from lutjax.ops.conv.kernels.storing import Channels, store_block
from lutjax.ops.conv.kernels.tiling import choose_tiling
from lutjax.ops.conv.kernels.transforms import AxisTransform
from lutjax.ops.zeros.kernels.repeats import OMITTED, InputSources, TileGrid

# One item searches a range of tiles, and computes at least one tile for each kind of border in it.
_MIN_SEARCHED_TILES, _MIN_SEARCHED_ROWS, _MAX_SEARCH_ITEMS = 64, 6, 64
_ELEMENTS_PER_NANOSECOND = 8
_LIVE_TILES_INDEX = -2  # among the buffers, before the output


@dataclasses.dataclass(frozen=True)
class _ListBlock(Block):
    """A block whose first axis runs over tiles, which are staged one after the other."""

    @property
    def tile(self) -> Block:
        return Block(self.axes[1:])

    @property
    def block_count(self) -> int:
        return self.axes[0].block_count

    @property
    def position_strides(self) -> list[int]:
        strides, rank = self.tile.position_strides, len(self.tile.axes)
        return [0, *strides[:rank], self.tile.position_count, *strides[rank:]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LiveTileKernel(ConvKernel):
    """Its results are the output, each tile's source, and the live tiles followed by their count.

    A live tile is its own source. A block's origin is its first entry in the list, and its length.

    Attributes:
        required_index: the buffer that tells which tiles are required, or None if all are. The
            outputs of the others are undefined.
        thread_count: the number of blocks is a multiple of it.
    """

    grid: TileGrid
    required_index: int | None
    thread_count: int

    def list_stages(self, operands: Sequence[Buffer], results: Any) -> list[Stage]:
        (output, sources, live_tiles), grid = results, self.grid
        buffers, tile_count = [*operands, live_tiles, output], grid.tile.block_count
        row_size = grid.shape[-1] if len(grid.shape) > 2 else 1
        min_size = max(_MIN_SEARCHED_TILES, _MIN_SEARCHED_ROWS * row_size)
        item_count = min(2 ** max(tile_count // min_size, 1).bit_length() // 2, _MAX_SEARCH_ITEMS)

        def loop_over_tiles(items: Iterable[Value]) -> Iterator[tuple[Value, Value]]:
            for item in items:
                first, end = ((item + side) * tile_count // item_count for side in (0, 1))
                yield from ((index, first) for index in loop(first, end))

        def find_sources(items: Iterable[Value]) -> None:
            for index, first in loop_over_tiles(items):
                sources[index] = make_value(OMITTED, np.int32)
                is_required = (
                    make_value(True, bool)
                    if self.required_index is None
                    else buffers[self.required_index][index]
                )
                with when(is_required):
                    sources[index] = grid.find_source(buffers, sources, index, first).astype(
                        np.int32
                    )

        def list_live_tiles(items: Iterable[Value]) -> None:
            for _ in items:
                count = Variable(make_value(0, INDEX))
                for index in loop(0, tile_count):
                    live_tiles[count.value] = index.astype(np.int32)
                    count.value += (sources[index].astype(INDEX) == index).astype(INDEX)
                live_tiles[tile_count] = count.value.astype(np.int32)

        def copy_repeats(items: Iterable[Value]) -> None:
            for index, _ in loop_over_tiles(items):
                source = sources[index].astype(INDEX)
                with when((source != index) & (source != OMITTED)):
                    grid.copy_tile(buffers, index, source)

        search_cost, copy_cost = (
            tile_count * count // (item_count * _ELEMENTS_PER_NANOSECOND) + 1
            for count in grid.count_elements()
        )
        return [
            Stage(item_count, search_cost, find_sources),
            Stage(1, tile_count, list_live_tiles),
            self._make_stage(
                buffers, lambda index: self._list_origins(live_tiles[tile_count], index)
            ),
            Stage(item_count, copy_cost, copy_repeats),
        ]

    def _list_origins(self, live_count: Value, index: Value) -> Iterator[list[Value]]:
        """Divides the list evenly, and spreads its parts over the blocks of a full list."""
        block, live_count = self.tiling.block, live_count.astype(INDEX)
        multiple = self.thread_count // math.gcd(self.thread_count, self.tiling.part_count)
        count = minimum(
            divide_up(live_count, block.sizes[0] * multiple) * multiple, block.block_count
        )
        parts = ((index + side) * count // block.block_count for side in (0, 1))
        start, stop = (part * live_count // (count + (count == 0).astype(INDEX)) for part in parts)
        with when(start < stop):
            yield [start, stop - start]

    def _get_tile_origin(self, live_tiles: Buffer, entry: Value) -> list[Value]:
        return self.grid.tile.get_origin(live_tiles[entry].astype(INDEX))

    def _stage_groups(
        self,
        buffers: Sequence[Buffer],
        origin: Sequence[Value],
        group: Value,
        is_planar: bool | None,
    ) -> Staged:
        tile, channels = self.grid.tile, self._get_input_channels(group)
        if is_planar is None:
            is_planar = is_loaded_planar(self.layer, tile, channels[1], None)
        staged = Staged.allocate(self.tiling.block.position_count, channels[1], is_planar)
        interior = Block(tuple(dataclasses.replace(axis, is_interior=True) for axis in tile.axes))
        for index in loop(0, origin[1]):
            tile_origin = self._get_tile_origin(buffers[_LIVE_TILES_INDEX], origin[0] + index)
            target = staged.select_positions(index * tile.position_count, tile.position_count)
            pairs = zip(tile.axes, tile_origin, strict=True)
            conditions = [axis.is_within_input(start) for axis, start in pairs if axis.has_padding]
            for is_interior in branch(functools.reduce(operator.and_, conditions or [True])):
                block = interior if is_interior else tile
                load_block(self.layer, block, tile_origin, buffers, channels, is_planar, target)
        return staged

    def _store_sums(
        self,
        buffers: Sequence[Buffer],
        origin: Sequence[Value],
        phase: Value,
        sums: Staged,
        channels: Channels,
    ) -> None:
        tile = self.grid.tile
        for index in loop(0, origin[1]):
            tile_origin = self._get_tile_origin(buffers[_LIVE_TILES_INDEX], origin[0] + index)
            region, rows = (
                tile.get_output_region(tile_origin, phase),
                sums.select_positions(index * tile.row_count, tile.row_count),
            )
            store_block(self.layer, region, rows, compute_strides(tile.sizes), buffers, channels)

    def _is_output(
        self, buffers: Sequence[Buffer], origin: Sequence[Value], phase: Value, row: Value
    ) -> Value:
        index, *window = unravel_index(row, self.tiling.block.sizes)
        tile_origin = self._get_tile_origin(buffers[_LIVE_TILES_INDEX], origin[0] + index)
        return self.grid.tile.get_output_region(tile_origin, phase).contains(window)

    def _get_outer_count(self, origin: Sequence[Value]) -> Index:
        return origin[1]

    @property
    def _is_inside_input(self) -> bool:
        return False


def build_live_tile_kernel(
    layer: Layer,
    tile_sizes: tuple[int, ...],
    transforms: Sequence[AxisTransform] | None,
    winograd_offset: int,
    tolerance: float,
    required_index: int | None,
    input_sources: InputSources | None,
) -> LiveTileKernel | None:
    """Returns the kernel, or None if a tile does not fit in scratch memory.

    Args:
        tile_sizes: the windows of a tile along each of the layer's axes.
        transforms: for its spatial axes, if it uses Winograd's algorithm.
    """
    processor, bare = get_processor(), layer.strip()
    vectors = Vectors.CHANNELS if layer.is_depthwise else Vectors.FILTERS
    axis_transforms = (*[AxisTransform(1, 1, 1)] * 2, *transforms) if transforms else None

    def choose_list_tiling(tile_count: int) -> Any:
        listed = dataclasses.replace(bare, axes=(make_identity_axis(tile_count), *layer.axes))
        return choose_tiling(listed, processor, axis_transforms, vectors, tile_sizes)

    if not (single := choose_list_tiling(1)):
        return None
    grid = TileGrid(layer, Block(single.block.axes[1:]), tolerance, input_sources)
    tile_count = grid.tile.block_count
    # The blocks are chosen for the case that half of the tiles are live.
    tiling = choose_list_tiling(-(-tile_count // 2))
    list_axis = dataclasses.replace(tiling.block.axes[0], axis=make_identity_axis(tile_count))
    return LiveTileKernel(
        layer,
        dataclasses.replace(tiling, block=_ListBlock((list_axis, *grid.tile.axes))),
        winograd_offset if transforms else 0,
        grid=grid,
        required_index=required_index,
        thread_count=processor.thread_count,
    )
