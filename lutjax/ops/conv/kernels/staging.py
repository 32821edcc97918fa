"""A block in scratch memory, and the two ways to move it: by channels, or by positions."""

import math
from typing import Any, NamedTuple

import numpy as np

from lutjax.codegen.buffers import MAX_SHUFFLED_STRIDE, Buffer, Mask, allocate_scratch
from lutjax.codegen.control import loop
from lutjax.codegen.functions import minimum, transpose_vectors
from lutjax.codegen.values import (
    Index,
    Value,
    get_context,
    is_equal,
)
from lutjax.ops.conv.kernels.layers import PANEL_WIDTH, ArrayView, round_up

# Rows that are a multiple of this many elements apart would share a few sets of the L1 cache.
_CONFLICTING_STRIDE = 256
# Shorter rows are not padded to whole cache lines.
_MIN_PADDED_SIZE = 5
# The cycles to move one vector between an array and scratch memory, and to transpose it.
_MOVE_CYCLES, _TRANSPOSE_CYCLES = 3, 6
MAX_TILE_WIDTH = 128
_PREFETCH_DISTANCE = 512  # elements


class Staged(NamedTuple):
    """A float32 matrix of positions and channels, in scratch memory.

    It is *planar* if positions are adjacent, and *interleaved* if channels are. A whole tile can
    be read at any of its elements.
    """

    buffer: Buffer
    position_count: int
    channel_count: int
    is_planar: bool
    stride: int

    @classmethod
    def allocate(cls, position_count: int, channel_count: int, is_planar: bool) -> "Staged":
        outer, inner = (position_count, channel_count)[:: -1 if is_planar else 1]
        stride = inner if inner < _MIN_PADDED_SIZE else round_up(inner, PANEL_WIDTH)
        stride += PANEL_WIDTH * (stride % _CONFLICTING_STRIDE == 0)
        buffer = allocate_scratch(np.float32, outer * stride + MAX_TILE_WIDTH)
        return cls(buffer, position_count, channel_count, is_planar, stride)

    @property
    def position_stride(self) -> int:
        return 1 if self.is_planar else self.stride

    @property
    def channel_stride(self) -> int:
        return self.stride if self.is_planar else 1

    def locate(self, position: Index, channel: Index = 0) -> Buffer:
        return self.buffer.shift(position * self.position_stride + channel * self.channel_stride)

    def select_positions(self, start: Index, count: int) -> "Staged":
        return self._replace(buffer=self.locate(start), position_count=count)

    def transpose(self, position_count: Index, target: "Staged | None" = None) -> "Staged":
        """Returns a copy of the first positions in the other layout, in `target` if it is given."""
        result = target or Staged.allocate(
            self.position_count, self.channel_count, not self.is_planar
        )
        sizes = (self.position_count, self.channel_count)[:: -1 if self.is_planar else 1]
        stops = (position_count, self.channel_count)[:: -1 if self.is_planar else 1]
        lane_count = get_context().lane_count
        for row in loop(0, stops[0], lane_count):
            for column in loop(0, stops[1], lane_count):
                # Rows beyond the end repeat the last one, and are stored in descending order.
                rows = (minimum(row + lane, sizes[0] - 1) for lane in range(lane_count))
                vectors = [self.buffer.load(index * self.stride + column) for index in rows]
                mask = sizes[0] if sizes[0] < _MIN_PADDED_SIZE else None
                for lane, vector in reversed(list(enumerate(transpose_vectors(vectors)))):
                    index = minimum(column + lane, sizes[1] - 1)
                    result.buffer.store(index * result.stride + row, vector, mask)
        return result


class Access(NamedTuple):
    """How a block reads or writes an array. Sizes are numbers, or arrays for many blocks.

    Attributes:
        width: the channels of the block.
        row_length: the block's positions along the last axis.
        step: the distance between them, in positions of the array.
        is_store: whether it writes, for which a scatter is slower than a gather.
    """

    view: ArrayView
    width: int
    row_length: Any
    step: int
    is_store: bool

    def estimate_cycles(self, is_planar: bool, lane_count: int) -> Any:
        """Returns the cycles for one position, with vectors of positions or of channels."""
        stride = self.view.strides[-1] * self.step if is_planar else self.view.channel_stride
        scattered_cycles = lane_count * (3.5 if self.is_store else 2.3)
        vector_cycles = (
            _MOVE_CYCLES + 2 * max(stride - 1, 0)
            if not isinstance(stride, Value) and stride <= MAX_SHUFFLED_STRIDE
            else scattered_cycles
        )
        if is_planar:
            # Each row of a channel starts a new stream, which the hardware does not prefetch.
            return (
                self.width
                * (np.ceil(self.row_length / lane_count) * vector_cycles + 12)
                / self.row_length
            )
        return math.ceil(self.width / lane_count) * vector_cycles + 3 + 60 / self.row_length

    def estimate_total_cycles(
        self, is_planar: bool, staged_layout: bool | None, lane_count: int
    ) -> Any:
        """Adds a transposition, if `staged_layout` is given and is not `is_planar`."""
        is_transposed = staged_layout not in (None, is_planar)
        return (
            self.estimate_cycles(is_planar, lane_count)
            + is_transposed * math.ceil(self.width / lane_count) * _TRANSPOSE_CYCLES
        )

    def is_planar(self, staged_layout: bool | None) -> bool:
        """Returns whether vectors of positions are faster."""
        lane_count = get_context().lane_count
        return bool(
            self.estimate_total_cycles(True, staged_layout, lane_count)
            < self.estimate_total_cycles(False, staged_layout, lane_count)
        )


def load_vector(array: Buffer, offset: Index, mask: Mask, stride: Index) -> Value:
    return array[0] if is_equal(stride, 0) else array.load(offset * stride, mask, stride)


def prefetch_ahead(array: Buffer, view: ArrayView, offset: Index) -> None:
    """Prefetches the same channels of a later position along the last axis."""
    if view.has_adjacent_channels:
        position_count = max(_PREFETCH_DISTANCE // max(view.strides[-1], 1), 4)
        array.prefetch(offset + position_count * view.strides[-1], 64 // array.dtype.itemsize)
