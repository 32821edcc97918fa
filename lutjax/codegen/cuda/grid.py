"""The interface between a GPU kernel and what runs it: a CUDA device, or the emulator."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike
from llvmlite import ir

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import when
from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.codegen.values import Context, Value

# The widest load of a thread. XLA aligns every buffer to at least this.
VECTOR_BYTES = 16
WARP_SIZE = 32
_DEFAULT_THREAD_COUNT, _MAX_REGISTER_COUNT = 128, 255


class Block(abc.ABC):
    """Threads that share memory.

    Code outside `loop_over_threads` is the same for all of them, and stores nothing. Only memory
    carries a thread's values from one such loop to the next.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count

    @property
    @abc.abstractmethod
    def index(self) -> Value:
        """The block's int32 index in the grid."""

    @abc.abstractmethod
    def loop_over_threads(self) -> Iterator[Value]:
        """Yields each thread's int32 index. They run in any order, between two barriers."""

    @abc.abstractmethod
    def allocate_shared(self, dtype: DTypeLike, *shape: int) -> Buffer:
        """Returns an uninitialised array. It must be called before the first loop over threads."""

    @abc.abstractmethod
    def add_byte_products(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        """Implements `Context.add_byte_products`, for int32 scalars."""

    @abc.abstractmethod
    def pin_value(self, value: Value) -> None:
        """Implements `Context.pin_value`."""

    def make_context(self, builder: ir.IRBuilder, lane_count: int) -> Context:
        def add_lane_products(*vectors: Value) -> Value:
            if lane_count == 1:
                return self.add_byte_products(*vectors)
            result = vectors[0]
            for lane in range(lane_count):
                total = self.add_byte_products(*(vector.get_lane(lane) for vector in vectors))
                result = result.set_lane(lane, total)
            return result

        register_count = _MAX_REGISTER_COUNT // lane_count
        properties = lane_count, register_count, False, add_lane_products, 255, VECTOR_BYTES
        return Context(builder, *properties, self.pin_value)


class Grid(NamedTuple):
    """Independent blocks.

    Attributes:
        thread_count: the threads of a block.
        lane_count: the elements in a thread's vector, whose offset must be a multiple of that.
        run: emits the code of a block.
    """

    block_count: int
    thread_count: int
    lane_count: int
    run: Callable[[Block], None]

    @classmethod
    def from_threads(cls, count: int, lane_count: int, run: Callable[[Value], None]) -> "Grid":
        """Returns the grid that calls `run` with each int32 index below `count`."""
        if count > 2**31 - _DEFAULT_THREAD_COUNT:
            raise KernelUnavailableError(f"{count:,} threads exceed 32-bit indices")

        def run_block(block: Block) -> None:
            for thread in block.loop_over_threads():
                with when((index := block.index * block.thread_count + thread) < count):
                    run(index)

        block_count = -(-count // _DEFAULT_THREAD_COUNT)
        return cls(block_count, _DEFAULT_THREAD_COUNT, lane_count, run_block)


class GridKernel(abc.ABC):
    """A hashable description of a computation on a GPU. It is compiled for each shape."""

    @abc.abstractmethod
    def build_grid(self, operands: Any, results: Any) -> Grid:
        """Returns the grid, given pytrees of `Buffer` with static shapes. It emits no code."""


@dataclasses.dataclass(frozen=True)
class StaticSignature:
    """The shapes and dtypes of the leaves of `(operands, results)`, and that pair's structure."""

    types: tuple[tuple[tuple[int, ...], np.dtype], ...]
    tree: PyTreeDef

    @classmethod
    def from_arrays(cls, operands: Any, results: Any) -> "StaticSignature":
        leaves, tree = jax.tree.flatten((operands, results))
        if any(0 in leaf.shape for leaf in leaves):
            raise KernelUnavailableError("an array is empty")
        return cls(tuple((tuple(x.shape), np.dtype(x.dtype)) for x in leaves), tree)

    def build_grid(self, kernel: GridKernel, pointers: Any) -> Grid:
        pairs = zip(pointers, self.types, strict=True)
        buffers = (Buffer(pointer, dtype, shape) for pointer, (shape, dtype) in pairs)
        return kernel.build_grid(*self.tree.unflatten(buffers))


def choose_lane_count(dtype: DTypeLike, *offsets: int) -> int:
    """Returns the longest vector of `dtype` that one load reads at multiples of `offsets`."""
    return math.gcd(VECTOR_BYTES // np.dtype(dtype).itemsize, *offsets)


def get_static_shape(buffer: Buffer) -> tuple[int, ...]:
    """Returns the shape of one of a `GridKernel`'s buffers."""
    return tuple(map(int, buffer.shape))  # type: ignore[arg-type]
