"""The kernel of a depthwise layer with the layers that expand and project its channels.

The wide activations between them exist only in scratch memory, one block at a time.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lutjax.codegen.buffers import Buffer, allocate_scratch
from lutjax.codegen.control import Variable, branch, loop
from lutjax.codegen.functions import minimum
from lutjax.codegen.kernel import Kernel, Stage
from lutjax.codegen.values import INDEX, Value, get_context, make_value, unravel_index
from lutjax.ops.conv.kernels.blocks import (
    Block,
    Extent,
    build_axis_block,
    compute_strides,
    look_up,
)
from lutjax.ops.conv.kernels.convolution import select_filters
from lutjax.ops.conv.kernels.costs import (
    Candidate,
    Costs,
    LayerModel,
    Processor,
    estimate_product,
    list_tile_widths,
)
from lutjax.ops.conv.kernels.direct import (
    DepthwiseInput,
    FilterProduct,
    Tile,
    Vectors,
    build_filter_product,
    convolve_channels,
)
from lutjax.ops.conv.kernels.layers import PANEL_WIDTH, Layer, is_identity_axis
from lutjax.ops.conv.kernels.loading import load_block, loop_over_positions
from lutjax.ops.conv.kernels.product import Finisher
from lutjax.ops.conv.kernels.staging import Staged
from lutjax.ops.conv.kernels.storing import Channels, bind_epilogue, store_block
from lutjax.ops.conv.kernels.tiling import Tiling, select_tiling

_ONE_TAP = [(np.zeros(1, int), np.zeros(1, int))]
# Returns the expansion's input for a staged position of the depthwise layer, and its coordinates.
type _InputLocator = Callable[[Value, Sequence[Value]], Buffer]


@dataclasses.dataclass(frozen=True)
class FusedKernel(Kernel):
    """Takes the buffers that its layers refer to, except for that of the last one's output.

    The projection is pointwise. So is the expansion, unless it is a network's stem: a convolution
    of few features, before a depthwise layer of stride 1. Only the last layer may have epilogue
    operands that vary by position.

    Attributes:
        tiling: that of `depthwise`, which has one phase. `expansion` has tiles of the same width.
        input_sizes: in a template, those of the first layer's axes.
    """

    expansion: Layer | None
    depthwise: Layer
    projection: Layer | None
    tiling: Tiling
    expansion_tile: Tile
    projection_tile: Tile
    input_sizes: tuple[Any, ...] = ()

    reads_strided_input = False

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(filter(None, (self.expansion, self.depthwise, self.projection)))

    def with_template(
        self, layers: Sequence[Layer], tiling: Tiling, input_sizes: tuple[Any, ...]
    ) -> "FusedKernel":
        expansion = layers[0] if self.expansion else None
        projection, tiles = (
            layers[-1] if self.projection else None,
            (self.expansion_tile, self.projection_tile),
        )
        return FusedKernel(
            expansion, layers[bool(expansion)], projection, tiling, *tiles, input_sizes
        )

    def plan_within(self, template: Any, processor: Processor) -> "FusedKernel | None":
        """Returns the fastest kernel for these layers with the tiles and capacity of `template`."""
        return plan_fused_kernel(
            self.expansion, self.depthwise, self.projection, processor, template
        )

    def list_stages(self, operands: Sequence[Buffer], results: Buffer) -> list[Stage]:
        grid = [self.tiling.part_count, self.tiling.block.used_block_count]

        def run_items(items: Iterable[Value]) -> None:
            for item in items:
                part, block_index = unravel_index(item, grid)
                self._run_block(
                    [*operands, results], self.tiling.block.get_origin(block_index), part
                )

        return [self.tiling.make_stage(grid, run_items)]

    def _run_block(self, buffers: Sequence[Buffer], origin: Sequence[Value], part: Value) -> None:
        layer, block, tile = self.depthwise, self.tiling.block, self.tiling.tile
        assert layer.weights
        region, strides = (
            block.get_output_region(origin, make_value(0, INDEX)),
            compute_strides(block.used_sizes),
        )
        sums = Staged.allocate(
            block.row_count, layer.channels if self.projection else tile.width, False
        )
        staged = Staged.allocate(block.position_count, tile.width, is_planar=False)
        inputs = DepthwiseInput.from_staged(block, staged)
        if self.expansion:
            product, locate_input = self._prepare_expansion(self.expansion, buffers, origin)
            rows, row_count = self._list_input_rows(locate_input, origin, staged)
        for index in loop(*self.tiling.get_part(part, -(-layer.channels // tile.width))):
            if self.expansion:
                first, channels = select_filters(self.expansion, tile, index)
                assert self.expansion.weights
                product.compute(
                    0,
                    row_count,
                    lambda row: sums.buffer.with_address(rows.at(row)[0]),
                    self.expansion.weights.locate(buffers, first),
                    lambda row: sums.buffer.with_address(rows.at(row)[1]),
                    _make_finisher(self.expansion, buffers, channels),
                )
            else:
                first = minimum(index * tile.width, layer.channels - tile.width)
                channels = Channels(first, tile.width)
                load_block(layer, block, origin, buffers, (first, tile.width), False, staged)
            weights = layer.weights.locate(buffers, first)
            if self.projection:
                locate_sums = functools.partial(sums.locate, channel=first)
                finisher = _make_finisher(layer, buffers, channels)
                convolve_channels(layer, block, tile, 0, inputs, weights, locate_sums, finisher)
            else:
                convolve_channels(layer, block, tile, 0, inputs, weights, sums.locate)
                store_block(layer, region, sums, strides, buffers, channels)
        if projection := self.projection:
            assert projection.weights
            tile, activations = self.projection_tile, sums
            sums = Staged.allocate(block.row_count, max(tile.width, PANEL_WIDTH), is_planar=False)
            product = build_filter_product(
                projection, tile, _ONE_TAP, (activations.stride, 1), block.row_count
            )
            for index in loop(0, -(-projection.filters // tile.width)):
                first, channels = select_filters(projection, tile, index)
                filters = projection.weights.locate(buffers, first)
                product.compute(
                    0, math.prod(block.used_sizes), activations.locate, filters, sums.locate
                )
                store_block(projection, region, sums, strides, buffers, channels)

    def _prepare_expansion(
        self, layer: Layer, buffers: Sequence[Buffer], origin: Sequence[Value]
    ) -> tuple[FilterProduct, _InputLocator]:
        """Stages the input of a stem. That of a pointwise layer is read in place."""
        block, tile = self.tiling.block, self.expansion_tile
        if _is_pointwise(layer):
            [view] = layer.parts[0].views
            product = build_filter_product(layer, tile, _ONE_TAP, (0, 1), block.position_count)
            return product, lambda _, coordinates: view.locate(buffers, coordinates, 0)
        axes = map(build_axis_block, layer.axes, block.lengths)
        extents = (
            Extent(x, 0, y, 0) for x, y in zip(self.input_sizes, block.used_lengths, strict=True)
        )
        stem = Block(
            tuple(
                dataclasses.replace(axis, has_any_origin=True, extent=extent)
                for axis, extent in zip(axes, extents, strict=True)
            )
        )
        stem_origin = [
            window + axis.starts[0] for window, axis in zip(origin, block.axes, strict=True)
        ]
        inputs = load_block(layer, stem, stem_origin, buffers, (0, layer.features), None)
        strides = inputs.position_stride, inputs.channel_stride
        product = build_filter_product(layer, tile, stem.list_taps(), strides, stem.row_count)
        return product, lambda position, _: inputs.locate(
            look_up(stem.list_row_positions(), position)
        )

    def _list_input_rows(
        self, locate_input: _InputLocator, origin: Sequence[Value], staged: Staged
    ) -> tuple[Buffer, Value]:
        """Writes the padding of `staged`, which all tiles of channels share.

        Returns:
            The addresses of each other position in the input and in `staged`, and their number.
        """
        block = self.tiling.block
        rows, count = (
            allocate_scratch(INDEX, block.position_count, 2),
            Variable(make_value(0, INDEX)),
        )
        for position, coordinates in loop_over_positions(block, origin):
            target = staged.locate(position)
            for is_inside in branch(block.is_inside_input(coordinates)):
                if is_inside:
                    row = rows.at(count.value)
                    row[0], row[1] = locate_input(position, coordinates).address, target.address
                    count.value += 1
                else:
                    for offset in self.tiling.tile.offsets:
                        target.store(offset, make_value(0, np.float32, get_context().lane_count))
        return rows, count.value


def _is_pointwise(layer: Layer) -> bool:
    return layer.has_plain_input and all(map(is_identity_axis, layer.axes))


def _make_finisher(layer: Layer, buffers: Sequence[Buffer], channels: Channels) -> Finisher:
    def bind_vector(index: int) -> Callable[[Value, Buffer, Value], None]:
        offset = index * get_context().lane_count
        apply_epilogue = bind_epilogue(layer, buffers, channels, offset)
        return lambda _, target, sums: target.store(offset, apply_epilogue(sums))

    return bind_vector


@functools.lru_cache(1024)
def plan_fused_kernel(
    expansion: Layer | None,
    depthwise: Layer,
    projection: Layer | None,
    processor: Processor,
    template: FusedKernel | None = None,
) -> FusedKernel | None:
    """Returns the kernel with the lowest estimate, or None if no block fits in scratch memory."""
    limits = template.tiling.limits if template else None
    model, channels = LayerModel(depthwise, processor, limits=limits), depthwise.channels
    blocks = model.blocks
    input_rows = blocks.multiply(lambda _, x: min(x.length * len(x.starts), x.axis.input_size))
    features, filters = (
        expansion.features * expansion.tap_count if expansion else 0,
        projection.filters if projection else 0,
    )

    # The positions that a stem computes must be one range of its outputs.
    is_stem = expansion and not _is_pointwise(expansion)
    penalty = np.where(blocks.multiply(lambda _, x: len(x.starts)) > 1, np.inf, 0) if is_stem else 0

    def estimate_expansion(row_count: Costs, width: int) -> tuple[Costs, Costs]:
        tile = template.expansion_tile if template else None
        return estimate_product(processor, row_count, width, features + 4, tile=tile)

    def estimate_projection(row_count: Costs, width: int) -> tuple[Costs, Costs]:
        tile = template.projection_tile if template else None
        cycles, tile_rows = estimate_product(processor, row_count, width, channels, tile=tile)
        return -(-filters // width) * (cycles + row_count * width / 4), tile_rows

    projection_widths = (
        [template.projection_tile.width]
        if template
        else list_tile_widths(processor, max(filters, 1))
    )

    def list_candidates() -> Iterator[Candidate]:
        projection_cycles = np.min(
            [estimate_projection(blocks.rows, w)[0] for w in projection_widths], 0
        )
        # Each position is listed, and each short row of the input waits for memory.
        row_cycles = 240 if is_stem else 60
        item_cycles = (
            projection_cycles + blocks.positions * (5 + row_cycles / blocks.last_length) + penalty
        )
        for width in model.list_widths(channels):
            if width > channels and not expansion:
                continue
            cycles, row_counts = model.estimate_channel_product(width)
            cycles += (
                estimate_expansion(input_rows, width)[0]
                if expansion
                else model.estimate_load(width, False)
            )
            cycles += blocks.rows * width / 10 if projection else model.estimate_store(width, False)
            scratch_size = blocks.positions * (width + features) + blocks.rows * (
                channels if projection else width
            )
            yield Candidate(
                Vectors.CHANNELS, width, row_counts, channels, -(-channels // width),
                item_cycles, cycles,
                4 * scratch_size, 4 * channels * (features + filters),
            )  # fmt: skip

    if not (tiling := select_tiling(model, list_candidates(), lambda _: not projection)):
        return None
    block, width = tiling.block, tiling.tile.width
    row_count = math.prod(min(x.length * len(x.starts), x.axis.input_size) for x in block.axes)
    expansion_tile = Tile(int(estimate_expansion(row_count, width)[1][0]), width)
    width = min(
        projection_widths, key=lambda width: estimate_projection(block.row_count, width)[0][0]
    )
    projection_tile = Tile(int(estimate_projection(block.row_count, width)[1][0]), width)
    return FusedKernel(expansion, depthwise, projection, tiling, expansion_tile, projection_tile)
