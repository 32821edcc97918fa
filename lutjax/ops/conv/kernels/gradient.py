"""The kernel of a kernel gradient: a product that sums over positions, block by block."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.codegen.buffers import Buffer, allocate_scratch
from lutjax.codegen.control import Variable, loop
from lutjax.codegen.functions import minimum
from lutjax.codegen.kernel import Kernel, Stage
from lutjax.codegen.values import INDEX, Value, get_context, make_value, unravel_index
from lutjax.ops.common.expressions import INPUT
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.conv.kernels.blocks import (
    AxisBlock,
    Block,
    compute_strides,
    dot_indices,
    list_phases,
    look_up,
    loop_over_grid,
)
from lutjax.ops.conv.kernels.costs import LayerModel, Processor, estimate_product, list_tile_widths
from lutjax.ops.conv.kernels.direct import PASS_BYTES, Tile
from lutjax.ops.conv.kernels.layers import InputPart, Layer
from lutjax.ops.conv.kernels.loading import load_block
from lutjax.ops.conv.kernels.product import Product, Runs
from lutjax.ops.conv.kernels.staging import Staged
from lutjax.ops.conv.kernels.tiling import CYCLES_PER_NANOSECOND, penalize_scratch


@dataclasses.dataclass(frozen=True)
class GradientKernel(Kernel):
    """Computes `[splits, taps * features, tiles, tile.width]`, which `combine` makes the gradient.

    Attributes:
        layer: the forward layer. Its `output` is the cotangent.
        split_count: the number of ranges of blocks, each of which has its own partial sums.
        part_count: the items that share the tiles of one split.
        work: the estimated nanoseconds on one thread.
        time: the estimated nanoseconds on all threads.
    """

    layer: Layer
    block: Block
    tile: Tile
    split_count: int
    part_count: int
    work: float
    time: float

    @property
    def _group_shape(self) -> tuple[int, int]:
        """The number and the width of the sets of channels that no tile crosses."""
        layer = self.layer
        return (1, layer.channels) if layer.is_depthwise else (layer.groups, layer.filters)

    @property
    def _tile_count(self) -> int:
        """In each of those sets. The last overlaps the one before it."""
        return -(-self._group_shape[1] // self.tile.width)

    @property
    def result_type(self) -> jax.ShapeDtypeStruct:
        row_count, tile_count = (
            self.layer.tap_count * self.layer.features,
            self._group_shape[0] * self._tile_count,
        )
        return jax.ShapeDtypeStruct(
            (self.split_count, row_count, tile_count, self.tile.width), np.float32
        )

    def combine(self, result: Array) -> Array:
        """Returns `[taps * features, groups, filters]`."""
        (group_count, filter_count), width = self._group_shape, self.tile.width
        sums = functools.reduce(jnp.add, jnp.unstack(result)).reshape(
            result.shape[1], group_count, -1
        )
        if filter_count < width or filter_count % width == 0:
            return sums[..., :filter_count]
        return jnp.concatenate([sums[..., :-width], sums[..., -(filter_count % width) :]], -1)

    def list_stages(self, operands: Sequence[Buffer], results: Buffer) -> list[Stage]:
        grid = [self._group_shape[0], self.split_count, self.part_count]

        def run_items(items: Iterable[Value]) -> None:
            for item in items:
                group, split, part = unravel_index(item, grid)
                sums = Buffer(results.pointer, results.dtype, self.result_type.shape).at(split)
                tiles = [(part + side) * self._tile_count // self.part_count for side in (0, 1)]
                zeros = make_value(0, np.float32, get_context().lane_count)
                for row in loop(0, self.result_type.shape[1]):
                    for index in loop(tiles[0], tiles[1]):
                        for offset in self.tile.offsets:
                            sums.at(row, group * self._tile_count + index).store(offset, zeros)
                for index in loop(
                    *(
                        (split + side) * self.block.block_count // self.split_count
                        for side in (0, 1)
                    )
                ):
                    self._add_block(operands, self.block.get_origin(index), group, tiles, sums)

        return [Stage(math.prod(grid), int(self.work / math.prod(grid)) + 1, run_items)]

    def _add_block(
        self,
        buffers: Sequence[Buffer],
        origin: Sequence[Value],
        group: Value,
        tiles: Sequence[Value],
        sums: Buffer,
    ) -> None:
        layer, block, filter_count = self.layer, self.block, self._group_shape[1]
        width = min(self.tile.width, filter_count)
        if not layer.is_depthwise:
            inputs = load_block(
                layer, block, origin, buffers, (group * layer.features, layer.features), None
            )
        for index in loop(tiles[0], tiles[1]):
            channels = minimum(index * width, filter_count - width) + group * filter_count, width
            if layer.is_depthwise:
                inputs = load_block(layer, block, origin, buffers, channels, False)
            cotangents = load_block(*self._describe_cotangent(), origin, buffers, channels, False)
            for phase in loop(0, block.phase_count):
                self._add_phase(
                    origin, phase, inputs, cotangents, sums, group * self._tile_count + index
                )

    def _describe_cotangent(self) -> tuple[Layer, Block]:
        """Returns a layer and a block that stage the cotangent, with one segment for each phase."""
        blocks = []
        for block in self.block.axes:
            count = block.phase_count
            axis = SpatialAxis(block.axis.output_size, block.phases.window_count, count, count)
            blocks.append(AxisBlock(axis, block.size, tuple(range(count)), block.size))
        part = InputPart(INPUT, (self.layer.output,), self.layer.channels, (1,) * len(blocks))
        return dataclasses.replace(self.layer, parts=(part,), features=self.layer.filters), Block(
            tuple(blocks)
        )

    def _add_phase(
        self,
        origin: Sequence[Value],
        phase: Value,
        inputs: Staged,
        cotangents: Staged,
        sums: Buffer,
        tile_index: Value,
    ) -> None:
        block, features = self.block, self.layer.features
        # Only the outputs that exist are terms, since 0 times an infinite input would be NaN.
        *outer_counts, last_count = block.get_output_region(origin, phase).counts
        # A run is a row of the block, unless its length varies.
        length, counts = (
            (last_count, outer_counts)
            if isinstance(last_count, int)
            else (1, [*outer_counts, last_count])
        )
        runs, count = allocate_scratch(INDEX, block.row_count, 2), Variable(make_value(0, INDEX))
        for indices in loop_over_grid(counts):
            run, row = runs.at(count.value), dot_indices(indices, compute_strides(block.sizes))
            run[0] = dot_indices(indices, compute_strides(block.lengths)) * inputs.position_stride
            run[1] = (row + phase * block.row_count) * cotangents.stride
            count.value += 1
        phases = block.list_taps()
        taps, positions = map(np.concatenate, zip(*phases, strict=True))
        tap_counts = np.array([len(phase_taps) for phase_taps, _ in phases])
        first_tap = look_up(tap_counts.cumsum() - tap_counts, phase)
        pass_size = max(PASS_BYTES // (4 * max(self.tile.width, 32) * length), 1)
        product = Product(
            self.tile.row_count,
            self.tile.offsets,
            length,
            inputs.position_stride,
            cotangents.stride,
            self.layer.is_depthwise,
        )
        product.compute(
            look_up(tap_counts * features, phase),
            lambda row: inputs.locate(
                look_up(positions, first_tap + row // features), row % features
            ),
            cotangents.buffer,
            Runs(0, count.value, lambda index: (runs.at(index)[0], runs.at(index)[1]), pass_size),
            lambda row: sums.at(
                look_up(taps, first_tap + row // features) * features + row % features, tile_index
            ),
            accumulates=True,
        )


@functools.lru_cache(1024)
def plan_gradient_kernel(layer: Layer, processor: Processor) -> GradientKernel | None:
    """Returns the kernel with the lowest estimate, or None if no block fits in scratch memory."""
    model, best = LayerModel(layer, processor), None
    blocks, is_depthwise = model.blocks, layer.is_depthwise
    group_count, filter_count = (
        (1, layer.channels) if is_depthwise else (layer.groups, layer.filters)
    )
    row_count = max(blocks.taps_per_phase * layer.features, 1)
    last_axis = layer.axes[-1]
    phase_count = len(list_phases(last_axis).taps)
    run_lengths = np.where(
        last_axis.output_size % (blocks.last_size * phase_count), 1, blocks.last_size
    )
    for width in list_tile_widths(processor, filter_count):
        tile_count, staged_width = -(-filter_count // width), min(width, filter_count)
        [cycles], [tile_rows] = estimate_product(processor, row_count, width, 128, is_depthwise)
        # Each block adds to the sums in memory, however few terms it has.
        product_cycles = (blocks.rows + 16) * cycles / 128 * (
            1 + 1 / run_lengths / 3
        ) + 3 * blocks.rows / run_lengths
        tile_cycles = blocks.phase_count * (
            product_cycles + model.estimate_store(staged_width, False)
        )
        load_cycles = model.estimate_load(
            staged_width if is_depthwise else layer.features, False if is_depthwise else None
        )
        scratch_size = (
            blocks.positions * (width if is_depthwise else layer.features)
            + blocks.rows * blocks.phase_count * width
        )
        result_vectors = (
            layer.tap_count
            * layer.features
            * group_count
            * tile_count
            * width
            / processor.lane_count
        )
        for part_count in {
            min(count, tile_count) for count in (1, 2, 4, 8, 4 * processor.thread_count)
        }:
            tiles = math.ceil(tile_count / part_count)
            block_cycles = 100 + tiles * tile_cycles + load_cycles * (tiles if is_depthwise else 1)
            block_cycles = penalize_scratch(block_cycles, 4 * scratch_size)
            for max_split_count in (1, 2, 4, 8, 16):
                split_counts = np.minimum(blocks.count, max_split_count)
                round_count = (
                    np.ceil(group_count * part_count * split_counts / processor.thread_count) + 0.2
                )
                times = round_count * np.ceil(blocks.count / split_counts) * block_cycles
                times = (times + result_vectors * (16 * split_counts - 12)) / CYCLES_PER_NANOSECOND
                if times[index := int(times.argmin())] < (best.time if best else math.inf):
                    work = (
                        group_count
                        * part_count
                        * (blocks.count * block_cycles)[index]
                        / CYCLES_PER_NANOSECOND
                    )
                    sizes = int(split_counts[index]), part_count, float(work), float(times[index])
                    best = GradientKernel(
                        layer, blocks.get_block(index), Tile(int(tile_rows), width), *sizes
                    )
    return best
