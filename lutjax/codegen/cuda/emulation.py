"""Runs a GPU kernel on the CPU, so that its arithmetic and its bounds are tested everywhere.

Only what a `Block` emits differs: a loop runs the threads, which also serves as the barrier.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from lutjax.codegen.buffers import Buffer, allocate_buffer
from lutjax.codegen.control import loop
from lutjax.codegen.cuda.grid import Block, GridKernel, StaticSignature
from lutjax.codegen.kernel import Kernel, Stage
from lutjax.codegen.values import Value, get_builder, use_context


@dataclasses.dataclass(frozen=True)
class EmulatedKernel(Kernel):
    """A CPU kernel that has an item for each block of `kernel`."""

    kernel: GridKernel
    signature: StaticSignature

    def list_stages(self, operands: Any, results: Any) -> list[Stage]:
        pointers = [buffer.pointer for buffer in jax.tree.leaves((operands, results))]
        grid = self.signature.build_grid(self.kernel, pointers)

        def run_blocks(indices: Iterable[Value]) -> None:
            for index in indices:
                block = _EmulatedBlock(index.astype(np.int32), grid.thread_count)
                with use_context(block.make_context(get_builder(), grid.lane_count)):
                    grid.run(block)

        return [Stage(grid.block_count, grid.thread_count, run_blocks)]


class _EmulatedBlock(Block):
    def __init__(self, index: Value, thread_count: int) -> None:
        super().__init__(thread_count)
        self._index = index

    @property
    def index(self) -> Value:
        return self._index

    def loop_over_threads(self) -> Iterator[Value]:
        # Out of order, so that a thread which reads what another writes gets a wrong result.
        for step in loop(0, self.thread_count):
            yield (step.astype(np.int32) * 37 + 11) % self.thread_count

    def allocate_shared(self, dtype: DTypeLike, *shape: int) -> Buffer:
        return allocate_buffer(dtype, *shape)

    def pin_value(self, value: Value) -> None:
        """Changes no result."""

    def add_byte_products(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        for shift in range(0, 32, 8):
            factor = (signed >> shift).astype(np.int8).astype(np.int32)
            sums += ((unsigned >> shift) & 255) * factor
        return sums
