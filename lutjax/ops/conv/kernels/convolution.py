"""The kernel of one layer. An item stages a block, and computes some of its phases and filters."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import loop, when
from lutjax.codegen.functions import minimum
from lutjax.codegen.kernel import Kernel, Stage
from lutjax.codegen.values import Index, Value, unravel_index
from lutjax.ops.conv.kernels.blocks import compute_strides, look_up
from lutjax.ops.conv.kernels.costs import Processor
from lutjax.ops.conv.kernels.direct import (
    DepthwiseInput,
    FilterProduct,
    Tile,
    Vectors,
    build_filter_product,
    convolve_channels,
    convolve_positions,
)
from lutjax.ops.conv.kernels.layers import PANEL_WIDTH, Layer, round_up
from lutjax.ops.conv.kernels.loading import load_block
from lutjax.ops.conv.kernels.staging import Staged
from lutjax.ops.conv.kernels.storing import Channels, bind_epilogue, store_block
from lutjax.ops.conv.kernels.tiling import Tiling, choose_tiling
from lutjax.ops.conv.kernels.winograd import WinogradProduct

# Longer sums hide the time of a separate loop that stores them, whose code is shorter.
_MAX_UNSTAGED_TERMS = 160
_MAX_SMALL_WEIGHTS = 2**15


def select_filters(
    layer: Layer, tile: Tile, index: Value, group: Index = 0
) -> tuple[Value, Channels]:
    """Returns the first filter of a group's `index`-th tile, and its channels.

    The last tile overlaps the one before it, so that all are whole. It starts at a panel, if the
    weights have them.
    """
    assert layer.weights
    base, has_panels = group * layer.filters, layer.weights.panel_stride != PANEL_WIDTH
    if layer.filters <= tile.width:
        return index * 0, Channels(base, layer.filters)
    padded_count = round_up(layer.filters, PANEL_WIDTH) if has_panels else layer.filters
    first = minimum(index * tile.width, padded_count - tile.width)
    return first, Channels(
        first + base, tile.width, base + layer.filters if padded_count > layer.filters else None
    )


@dataclasses.dataclass(frozen=True)
class ConvKernel(Kernel):
    """Takes the buffers that `layer` refers to, except for that of its output.

    Attributes:
        winograd_offset: where the transformed weights start in the buffer of the layer's weights.
    """

    layer: Layer
    tiling: Tiling
    winograd_offset: int = 0

    @property
    def layers(self) -> tuple[Layer, ...]:
        return (self.layer,)

    def with_template(self, layers: Sequence[Layer], tiling: Tiling, _: object) -> "ConvKernel":
        return ConvKernel(layers[0], tiling, self.winograd_offset)

    def plan_within(self, template: Any, processor: Processor) -> "ConvKernel | None":
        """Returns the fastest kernel for this layer with the tile and capacity of `template`."""
        limit = template.tiling
        options = limit.transforms, limit.vectors, (), limit
        tiling = choose_tiling(self.layer.strip(), processor, *options)
        return dataclasses.replace(self, tiling=tiling) if tiling else None

    def list_stages(self, operands: Sequence[Buffer], results: Buffer) -> list[Stage]:
        return [
            self._make_stage(
                [*operands, results], lambda index: [self.tiling.block.get_origin(index)]
            )
        ]

    def _make_stage(
        self, buffers: Sequence[Buffer], list_origins: Callable[[Value], Iterable[Sequence[Value]]]
    ) -> Stage:
        """`list_origins` yields the origin of the block with an index, possibly in a branch."""
        tiling, block = self.tiling, self.tiling.block
        set_count = -(-self.layer.groups // tiling.group_count)
        grid = [tiling.part_count, block.used_block_count, set_count]
        run_item = {
            Vectors.FILTERS: self._run_filters,
            Vectors.CHANNELS: self._run_channels,
            Vectors.POSITIONS: self._run_positions,
        }[tiling.vectors]

        # A thread's consecutive items share a part of large weights, or else a block.
        has_small_weights = (
            self.layer.tap_count * self.layer.features * self.layer.channels <= _MAX_SMALL_WEIGHTS
        )

        def run_items(items: Iterable[Value]) -> None:
            for item in items:
                if has_small_weights:
                    block_index, group_set, part = unravel_index(item, [*grid[1:], grid[0]])
                else:
                    part, block_index, group_set = unravel_index(item, grid)
                # The last set of groups overlaps the one before it.
                group = minimum(
                    group_set * tiling.group_count, self.layer.groups - tiling.group_count
                )
                for origin in list_origins(block_index):
                    run_item(buffers, origin, group, part)

        return tiling.make_stage(grid, run_items)

    def _stage_groups(
        self,
        buffers: Sequence[Buffer],
        origin: Sequence[Value],
        group: Value,
        is_planar: bool | None,
    ) -> Staged:
        """`is_planar` is None if either layout will do."""
        channels = self._get_input_channels(group)
        return load_block(self.layer, self.tiling.block, origin, buffers, channels, is_planar)

    def _get_input_channels(self, group: Value) -> tuple[Value, int]:
        return group * self.layer.features, self.tiling.group_count * self.layer.features

    def _store_sums(
        self,
        buffers: Sequence[Buffer],
        origin: Sequence[Value],
        phase: Value,
        sums: Staged,
        channels: Channels,
    ) -> None:
        block = self.tiling.block
        region = block.get_output_region(origin, phase)
        strides = compute_strides(block.sizes if self.tiling.transforms else block.used_sizes)
        store_block(self.layer, region, sums, strides, buffers, channels)

    def _is_output(
        self, buffers: Sequence[Buffer], origin: Sequence[Value], phase: Value, row: Value
    ) -> Value:
        block = self.tiling.block
        return block.get_output_region(origin, phase).contains(unravel_index(row, block.sizes))

    def _get_outer_count(self, origin: Sequence[Value]) -> Index:
        """Returns the windows to compute along the block's first axis."""
        _, output_size, size, _ = self.tiling.block.axes[0].used
        return minimum(output_size - origin[0], size) if self.tiling.is_in_place else size

    @property
    def _is_inside_input(self) -> bool:
        """Whether every block is a box within the input."""
        return not any(axis.has_padding for axis in self.tiling.block.axes)

    @property
    def reads_strided_input(self) -> bool:
        """Whether it reads depthwise taps from the input itself, at constant offsets."""
        return (
            self.tiling.vectors == Vectors.CHANNELS
            and self.layer.has_plain_input
            and self.tiling.tile.width <= self.layer.channels
            and self._is_inside_input
        )

    def _run_channels(
        self, buffers: Sequence[Buffer], origin: Sequence[Value], group: Value, part: Value
    ) -> None:
        layer, block, tile = self.layer, self.tiling.block, self.tiling.tile
        if self.reads_strided_input:
            [view] = layer.parts[0].views
            corner = [
                window * axis.phases.step for window, axis in zip(origin, block.axes, strict=True)
            ]
            inputs = DepthwiseInput.from_array(
                block, view.locate(buffers, corner, group), view.strides
            )
        else:
            staged = self._stage_groups(buffers, origin, group, is_planar=False)
            inputs = DepthwiseInput.from_staged(block, staged)
        sums = Staged.allocate(block.row_count, max(tile.width, PANEL_WIDTH), is_planar=False)
        weights = layer.weights.locate(buffers, group) if layer.weights else None
        for phase in loop(*self.tiling.get_part(part, block.phase_count)):
            convolve_channels(layer, block, tile, phase, inputs, weights, sums.locate)
            self._store_sums(buffers, origin, phase, sums, Channels(group, self.tiling.group_count))

    def _run_positions(
        self, buffers: Sequence[Buffer], origin: Sequence[Value], group: Value, part: Value
    ) -> None:
        layer, block = self.layer, self.tiling.block
        staged = self._stage_groups(buffers, origin, group, is_planar=True)
        for phase in loop(*self.tiling.get_part(part, block.phase_count)):
            sums = convolve_positions(layer, block, self.tiling.tile, phase, staged, buffers, group)
            region, channels = (
                block.get_output_region(origin, phase),
                Channels(group * layer.filters, sums.channel_count),
            )
            store_block(layer, region, sums, compute_strides(block.lengths), buffers, channels)

    def _run_filters(
        self, buffers: Sequence[Buffer], origin: Sequence[Value], group: Value, part: Value
    ) -> None:
        layer, tiling, block, tile = self.layer, self.tiling, self.tiling.block, self.tiling.tile
        assert layer.weights
        winograd, used_sizes = None, [self._get_outer_count(origin), *block.used_sizes[1:]]
        if tiling.is_in_place:
            [view] = layer.parts[0].views
            strides = view.strides[0], view.channel_stride

            def locate_row(row: Value) -> Buffer:
                return view.locate(buffers, [origin[0] + row], group * layer.features)
        else:
            staged = self._stage_groups(
                buffers, origin, group, False if tiling.transforms else None
            )
            strides = staged.position_stride, staged.channel_stride
            # Winograd's algorithm numbers the rows of the whole block, and not only those in use.
            get_offset = (
                functools.partial(look_up, block.list_row_positions() * strides[0])
                if tiling.transforms
                else block.tabulate_rows(strides[0])
            )

            def locate_row(row: Value) -> Buffer:
                return staged.buffer.shift(get_offset(row))

        if tiling.transforms:
            weights = buffers[layer.weights.buffer_index].shift(self.winograd_offset)
            winograd = WinogradProduct(layer, block, tile, tiling.transforms, weights, used_sizes)
        product = build_filter_product(layer, tile, block.list_taps(), strides, block.row_count)
        sums = Staged.allocate(block.row_count, max(tile.width, PANEL_WIDTH), is_planar=False)
        tile_count = -(-layer.filters // tile.width)
        is_stored = (
            tiling.is_in_place
            and layer.output.has_adjacent_channels
            and layer.features <= _MAX_UNSTAGED_TERMS
        )
        start, stop = self.tiling.get_part(part, block.phase_count * tile_count)
        for index in loop(start, stop):
            phase, tile_index = divmod(index, tile_count)
            first, channels = select_filters(layer, tile, tile_index, group)
            column = first + group * layer.weights.group_width
            filters = layer.weights.locate(buffers, column)
            if winograd:
                with when((index == start) | (tile_index == 0)):
                    winograd.transform_inputs(staged, phase)
                is_output = functools.partial(self._is_output, buffers, origin, phase)
                rows, count = winograd.compute(phase, column, is_output, sums)
                with when(count > 0):
                    product.compute(
                        phase,
                        count,
                        _index_by(locate_row, rows),
                        filters,
                        _index_by(sums.locate, rows),
                    )
            elif is_stored:
                self._multiply_into_output(product, buffers, origin, locate_row, filters, channels)
            else:
                product.compute(phase, math.prod(used_sizes), locate_row, filters, sums.locate)
            if not is_stored:
                self._store_sums(buffers, origin, phase, sums, channels)

    def _multiply_into_output(
        self,
        product: FilterProduct,
        buffers: Sequence[Buffer],
        origin: Sequence[Value],
        locate_row: Callable[[Value], Buffer],
        filters: Buffer,
        channels: Channels,
    ) -> None:
        """Stores a pointwise layer's sums from the registers, while later products run."""
        layer = self.layer

        def bind_vector(index: int) -> Callable[[Value, Buffer, Value], None]:
            offset = product.tile.offsets[index]
            if offset >= channels.width:
                return lambda *_: None
            apply_epilogue, mask = (
                bind_epilogue(layer, buffers, channels, offset),
                channels.get_mask(offset),
            )
            return lambda row, target, sums: target.store(
                offset, apply_epilogue(sums, [origin[0] + row]), mask
            )

        def locate_output(row: Value) -> Buffer:
            return layer.output.locate(buffers, [origin[0] + row], channels.start)

        row_count = self._get_outer_count(origin)
        product.compute(0, row_count, locate_row, filters, locate_output, bind_vector)


def _index_by(locate: Callable[[Value], Buffer], rows: Buffer) -> Callable[[Value], Buffer]:
    return lambda index: locate(rows[index])
