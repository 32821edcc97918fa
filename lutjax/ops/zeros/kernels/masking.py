"""The last stage of a layer that predicts zeros, which writes those zeros and the samples."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import branch, loop, loop_over_vectors, when
from lutjax.codegen.functions import minimum
from lutjax.codegen.kernel import Kernel, Stage
from lutjax.codegen.values import Value, get_context, make_value, select, unravel_index
from lutjax.ops.conv.kernels.blocks import compute_strides, dot_indices, look_up
from lutjax.ops.conv.kernels.layers import ArrayView

_POSITIONS_PER_ITEM, _ELEMENTS_PER_NANOSECOND = 64, 8


@dataclasses.dataclass(frozen=True)
class MaskingKernel(Kernel):
    """Runs `kernel`, and then overwrites parts of its output, which has channels last.

    Attributes:
        shape: that of the output.
        period: the size of a cell, along each spatial axis.
        phase_indices: for each phase, its index in `samples`, or else `~index` in `masks`.
        samples: `[phases, batch, *cells, channels]`.
        masks: `[classes, batch, *cells, channels]`, true for a zero. Channels may be broadcast.
    """

    kernel: Kernel
    shape: tuple[int, ...]
    period: int
    phase_indices: tuple[int, ...]
    samples: ArrayView
    masks: ArrayView

    def list_stages(self, operands: Sequence[Buffer], results: Any) -> list[Stage]:
        position_count, channel_count = math.prod(self.shape[:-1]), self.shape[-1]

        def run_items(items: Iterable[Value]) -> None:
            for item in items:
                start = item * _POSITIONS_PER_ITEM
                for index in loop(start, minimum(start + _POSITIONS_PER_ITEM, position_count)):
                    self._write_position(operands, index, results[0].shift(index * channel_count))

        cost = _POSITIONS_PER_ITEM * (channel_count // _ELEMENTS_PER_NANOSECOND + 2)
        stage = Stage(-(-position_count // _POSITIONS_PER_ITEM), cost, run_items)
        return [*self.kernel.list_stages(operands, results), stage]

    def _write_position(self, buffers: Sequence[Buffer], index: Value, output: Buffer) -> None:
        item, *position = unravel_index(index, self.shape[:-1])
        cell, phase = zip(*(divmod(x, self.period) for x in position), strict=True)
        flat_phase = dot_indices(phase, compute_strides([self.period] * len(phase)))
        phase_index = look_up(self.phase_indices, flat_phase)
        zeros = make_value(0, np.float32, get_context().lane_count)

        def loop_over_channels() -> Iterable[tuple[Value, int]]:
            return (pair for pairs in loop_over_vectors(self.shape[-1], 4) for pair in pairs)

        for is_sample in branch(phase_index >= 0):
            if is_sample:
                sample = self.samples.locate(buffers, [phase_index, item, *cell], 0)
                for offset, count in loop_over_channels():
                    output.store(offset, sample.load(offset, count), count)
                continue
            mask = self.masks.locate(buffers, [~phase_index, item, *cell], 0)
            if self.masks.channel_stride:
                for offset, count in loop_over_channels():
                    value = select(mask.load(offset, count), zeros, output.load(offset, count))
                    output.store(offset, value, count)
            else:
                with when(mask[0]):
                    for offset, count in loop_over_channels():
                        output.store(offset, zeros, count)
