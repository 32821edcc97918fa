"""The kernels that store every output: of a convolution, and of a layer without spatial axes."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lutjax.codegen import functions
from lutjax.codegen.buffers import Buffer, allocate_buffer
from lutjax.codegen.control import loop
from lutjax.codegen.kernel import Kernel, Stage
from lutjax.codegen.values import INDEX, Value, make_value, unravel_index
from lutjax.ops.common.emission import emit_expression, load_broadcast, select_row
from lutjax.ops.common.expressions import Expression
from lutjax.ops.lookup.kernels import reads
from lutjax.ops.lookup.kernels.tail import emit_tail
from lutjax.ops.lookup.tail import DenseTail, TailWeights


class Operands[T](NamedTuple):
    """The operands of every lookup kernel."""

    entries: T
    ids: T
    scales: T | None
    epilogue_operands: Sequence[T]
    tail_weights: TailWeights[T]


@dataclasses.dataclass(frozen=True)
class ConvKernel(Kernel):
    """Computes a `LookupConvOp`. Without spatial axes, its ids are `[bags, size, 1]`."""

    table_format: reads.TableFormat
    window: reads.Window
    epilogue: Expression
    tail: DenseTail | None
    tail_cost: int

    def list_stages(self, operands: Operands[Buffer], results: Buffer) -> list[Stage]:
        entries, ids = reads.view_entries(operands.entries), operands.ids
        read_cost = self.table_format.estimate_read_cost(entries, self.window.kernel_index)

        def run_bags(bags: Iterable[Value]) -> None:
            reader = reads.BagReader(self.table_format, entries, ids, operands.scales)
            for bag in bags:
                sums = reader.sum_bag(bag, self.window.kernel_index)
                self._store_output(sums, [bag], operands, results)

        if not self.window.axes:
            bag_count, bag_size = (make_value(size, INDEX) for size in ids.shape[:2])
            return [Stage(bag_count, (bag_size + 1) * read_cost + self.tail_cost, run_bags)]
        read_count = math.prod(self.window.get_read_shape(self.table_format.decoder, ids.width))
        tile_size = reads.choose_tile_size(read_count)
        *outer_sizes, length = (make_value(size, INDEX) for size in results.shape[:-1])
        grid = [*outer_sizes, functions.divide_up(length, tile_size)]

        def run_tiles(tiles: Iterable[Value]) -> None:
            arrays = entries, ids, operands.scales
            reader = reads.TileReader(self.table_format, self.window, *arrays, tile_size)
            for tile in tiles:
                item, *outer_position, tile_index = unravel_index(tile, grid)
                start = tile_index * tile_size
                count = functions.minimum(length - start, tile_size)
                reader.locate(item, outer_position, start, count)
                for index in loop(0, count):
                    position = [item, *outer_position, start + index]
                    self._store_output(reader.sum_position(index), position, operands, results)

        position_cost = (read_count + 1) * read_cost + self.tail_cost
        tile_count = math.prod(outer_sizes, start=grid[-1])
        return [Stage(tile_count, position_cost * length // grid[-1], run_tiles)]

    def _store_output(
        self, sums: reads.Sums, position: list[Value], operands: Operands[Buffer], results: Buffer
    ) -> None:
        rows = [select_row(operand, *position) for operand in operands.epilogue_operands]
        target = result = results.at(*position)
        if self.tail:
            filter_count = self.table_format.layout.filters[self.window.kernel_index]
            target = allocate_buffer(np.float32, filter_count)
        for offset, count, value in sums:
            arguments = (load_broadcast(row, offset, count) for row in rows)
            value = emit_expression(self.epilogue, value, *arguments)
            target.store(offset, value.astype(target.dtype), count)
        if self.tail:
            emit_tail(self.tail, target, operands.tail_weights, result)
