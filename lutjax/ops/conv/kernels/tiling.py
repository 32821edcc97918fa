"""Chooses a layer's block and tile, and the division of its work among threads."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lutjax.codegen.kernel import Stage
from lutjax.codegen.values import Value
from lutjax.ops.conv.kernels.blocks import Block
from lutjax.ops.conv.kernels.costs import Candidate, Costs, LayerModel, Processor
from lutjax.ops.conv.kernels.direct import Tile, Vectors
from lutjax.ops.conv.kernels.layers import PANEL_WIDTH, Layer, is_identity_axis, round_up
from lutjax.ops.conv.kernels.transforms import AxisTransform

CYCLES_PER_NANOSECOND = 3
# A core's share of the bandwidth of the last cache, and of memory. Weights start in the latter,
# since the other layers of a model have displaced them.
_CACHE_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 14, 7
# The parts of each cache that a thread can count on.
_L2_BYTES, _L3_BYTES = 2**19, 2**22
_MAX_SCRATCH_BYTES = 2**23
# Threads start at different times and run at different speeds, so some wait for part of an item.
_IDLE_ROUNDS = 0.3


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a kernel divides a layer. In a template, `part_count` and `work` are run-time values.

    Attributes:
        group_count: the groups that an item stages.
        part_count: the items that share the phases and filters of one block.
        transforms: those of Winograd's algorithm, if it is used.
        is_in_place: whether a pointwise layer reads its input without staging it.
        work: the estimated nanoseconds on one thread.
        time: the estimated nanoseconds on all threads.
    """

    vectors: Vectors
    block: Block
    tile: Tile
    group_count: int
    part_count: Any
    transforms: tuple[AxisTransform, ...] | None
    is_in_place: bool
    work: Any
    time: float

    @property
    def limits(self) -> tuple[Block, Tile]:
        """Those of another tiling that has this one's template."""
        return self.block, self.tile

    def make_stage(self, grid: Sequence[Any], run: Callable[[Iterable[Value]], None]) -> Stage:
        item_count = math.prod(grid)
        return Stage(item_count, self.work // item_count + 1, run)

    def get_part(self, part: Value, size: int) -> tuple[Value, Value]:
        """Returns the start and the end of one part of `size` steps."""
        return part * size // self.part_count, (part + 1) * size // self.part_count


def penalize_scratch(cycles: Costs, byte_count: Costs) -> Costs:
    """Returns the cycles with this much scratch memory: infinite, if it is too much."""
    slowdown = 1 + 0.02 * np.log2(np.maximum(byte_count / _L2_BYTES, 1)) ** 2
    return np.where(byte_count > _MAX_SCRATCH_BYTES, np.inf, cycles * slowdown)


def select_tiling(
    model: LayerModel, candidates: Iterator[Candidate], allows_parts: Callable[[Candidate], bool]
) -> Tiling | None:
    """Returns the fastest block, tile and part count, or None if no block fits in memory."""
    layer, blocks, processor, best = model.layer, model.blocks, model.processor, None
    for candidate in candidates:
        set_count, step_count = -(-layer.groups // candidate.group_count), candidate.step_count
        counts = {
            min(count, step_count)
            for count in (1, 2, 4, 8, processor.thread_count, 4 * processor.thread_count, 64)
        }
        for part_count in sorted(counts) if allows_parts(candidate) else [1]:
            item_count, steps = blocks.count * set_count * part_count, step_count / part_count
            cycles = 100 + candidate.item_cycles + steps * candidate.step_cycles
            cycles = penalize_scratch(cycles, candidate.scratch_bytes)
            # Weights are read from memory once by each thread that needs them, and again by each
            # item if they do not fit in the L2 cache. That partly overlaps with the arithmetic.
            item_bytes = candidate.weight_bytes / part_count
            first_reads = np.minimum(
                max(set_count * part_count, processor.thread_count) / item_count, 1
            )
            is_evicted = np.clip((item_bytes + candidate.scratch_bytes) / _L2_BYTES - 1, 0, 1)
            rate = _CACHE_BYTES_PER_CYCLE if item_bytes < _L3_BYTES else _MEMORY_BYTES_PER_CYCLE
            read_cycles = item_bytes * (
                first_reads / _MEMORY_BYTES_PER_CYCLE + (1 - first_reads) * is_evicted / rate
            )
            cycles = np.maximum(cycles, read_cycles) + 0.3 * np.minimum(cycles, read_cycles)
            round_count = np.ceil(item_count / processor.thread_count) + _IDLE_ROUNDS
            imbalance = 1 + (math.ceil(steps) / steps - 1) * np.minimum(
                processor.thread_count / item_count, 1
            )
            times = round_count * cycles * imbalance
            index = int(times.argmin())
            time = times[index] / CYCLES_PER_NANOSECOND
            if time < (best.time if best else math.inf):
                tile = Tile(
                    int(np.broadcast_to(candidate.row_counts, times.shape)[index]), candidate.width
                )
                work = int((item_count * cycles)[index] / CYCLES_PER_NANOSECOND)
                sizes = candidate.group_count, part_count
                best = Tiling(
                    candidate.vectors,
                    blocks.get_block(index),
                    tile,
                    *sizes,
                    None,
                    False,
                    work,
                    float(time),
                )
    return best


@functools.lru_cache(4096)
def choose_tiling(
    layer: Layer,
    processor: Processor,
    transforms: tuple[AxisTransform, ...] | None = None,
    vectors: Vectors | None = None,
    inner_sizes: tuple[int, ...] = (),
    template: Tiling | None = None,
) -> Tiling | None:
    """Returns the tiling with the lowest estimate, or None.

    `vectors` restricts the choice, and so does `inner_sizes`, as in `Blocks`. With `template`, the
    result is one that its code can run.
    """
    limits = template.limits if template else None
    model = LayerModel(layer, processor, transforms, inner_sizes, limits)
    is_in_place = len(layer.axes) == 1 and is_identity_axis(layer.axes[0]) and layer.has_plain_input

    def list_candidates() -> Iterator[Candidate]:
        if not layer.is_depthwise and vectors in (None, Vectors.FILTERS):
            yield from model.list_filter_candidates(is_in_place)
        if not transforms and layer.is_depthwise and vectors in (None, Vectors.CHANNELS):
            yield from model.list_channel_candidates()
        if not transforms and vectors in (None, Vectors.POSITIONS):
            yield from model.list_position_candidates()

    def allows_parts(candidate: Candidate) -> bool:
        # Overlapping tiles may check an output differently, so one thread must store both.
        return not transforms or round_up(layer.filters, PANEL_WIDTH) % candidate.width == 0

    candidates = (
        x for x in list_candidates() if not template or x.group_count == template.group_count
    )
    tiling = select_tiling(model, candidates, allows_parts)
    return tiling and dataclasses.replace(tiling, transforms=transforms, is_in_place=is_in_place)
