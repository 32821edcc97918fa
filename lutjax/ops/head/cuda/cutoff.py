"""Finds the value with a given rank in each row, by radix selection in one block."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import loop, when
from lutjax.codegen.cuda import ptx
from lutjax.codegen.cuda.grid import Block, Grid, GridKernel, get_static_shape
from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.codegen.values import Value, make_value, select
from lutjax.ops.head.kernels.lists import decode_ordered, replace_nan

# Maps a thread to its part of some values.
type _Values = Callable[[Value], Iterable[Value]]

_THREAD_COUNT, _LANE_COUNT, _UNROLLED_LOADS = 1024, 4, 4
# A longer row is divided into groups, whose maxima rule out most of it.
_MAX_UNGROUPED_COUNT, _GROUP_SIZE = 2**14, 64
# A histogram has a bin for each value of a byte, in rows that are summed first.
_PASS_COUNT, _ROW_SIZE = 4, 16
_BIN_COUNT = _ROW_SIZE**2


class _Lists[T](NamedTuple):
    """A workspace for each row's candidates. It has room for all, so none is ever dropped."""

    groups: T
    values: T


def find_cutoff(values: Array, rank: Array) -> Array:
    """Computes a `CutoffOp`, or raises `KernelUnavailableError`."""
    if values.dtype != np.float32:
        raise KernelUnavailableError(f"a head's kernels do not compute in {values.dtype}")
    (row_count, count), maxima, lists = values.shape, None, None
    values = _pad_rows(values, _GROUP_SIZE if count > _MAX_UNGROUPED_COUNT else _LANE_COUNT)
    if count > _MAX_UNGROUPED_COUNT:
        groups = jnp.fmax(values, -jnp.inf).reshape(row_count, -1, _GROUP_SIZE)
        maxima = _pad_rows(groups.max(2), _LANE_COUNT)
        types = (maxima.shape, np.int32), (values.shape, np.float32)
        lists = _Lists(*(jax.ShapeDtypeStruct(*x) for x in types))
    result_types = jax.ShapeDtypeStruct((row_count, 1), np.float32), lists
    return ptx.launch_kernel(CutoffKernel(), (values, maxima, rank), result_types)[0]


def _pad_rows(values: Array, multiple: int) -> Array:
    return jnp.pad(values, [(0, 0), (0, -values.shape[1] % multiple)], constant_values=-jnp.inf)


@dataclasses.dataclass(frozen=True)
class CutoffKernel(GridKernel):
    """The cutoff among the maxima of groups is a lower bound, which few values reach."""

    def build_grid(
        self,
        operands: tuple[Buffer, Buffer | None, Buffer],
        results: tuple[Buffer, _Lists[Buffer] | None],
    ) -> Grid:
        (values, maxima, ranks), (cutoffs, lists) = operands, results

        def run_block(block: Block) -> None:
            row, sizes = block.index, block.allocate_shared(np.int32, 2)
            selector = _RadixSelector(block, ranks[0])
            cutoff = selector.select(_read_row((maxima or values).at(row)))
            if maxima and lists:
                row_lists = _Lists(*(buffer.at(row) for buffer in lists))
                _list_candidates(block, values.at(row), maxima.at(row), cutoff, row_lists, sizes)
                cutoff = selector.select(
                    lambda thread: (
                        row_lists.values[i] for i in loop(thread, sizes[1], _THREAD_COUNT)
                    )
                )
            for thread in block.loop_over_threads():
                with when(thread == 0):
                    cutoffs[row] = cutoff

        return Grid(get_static_shape(values)[0], _THREAD_COUNT, _LANE_COUNT, run_block)


def _read_row(row: Buffer) -> _Values:
    step = _THREAD_COUNT * _LANE_COUNT
    load_count = min(-(-row.width // step), _UNROLLED_LOADS)

    def loop_over_values(thread: Value) -> Iterator[Value]:
        for start in loop(thread * _LANE_COUNT, row.width, step * load_count):
            offsets = [start + index * step for index in range(load_count)]
            pairs = ((offset, offset < row.width) for offset in offsets)
            vectors = [select(mask, row.load(offset, mask), -math.inf) for offset, mask in pairs]
            yield from (vector.get_lane(lane) for vector in vectors for lane in range(_LANE_COUNT))

    return loop_over_values


def _list_candidates(
    block: Block, values: Buffer, maxima: Buffer, bound: Value, lists: _Lists[Buffer], sizes: Buffer
) -> None:
    """Lists the groups, and then the values, that reach `bound`. `sizes` gets their counts."""
    vector_count = _GROUP_SIZE // _LANE_COUNT
    for thread in block.loop_over_threads():
        with when(thread < 2):
            sizes[thread] = make_value(0, np.int32)
    for thread in block.loop_over_threads():
        for start in loop(thread * _LANE_COUNT, maxima.width, _THREAD_COUNT * _LANE_COUNT):
            vector = maxima.load(start)
            for lane in range(_LANE_COUNT):
                with when(_is_candidate(vector.get_lane(lane), bound)):
                    lists.groups[sizes.increment_atomically(0)] = start + lane
    for thread in block.loop_over_threads():
        for index in loop(thread, sizes[0] * vector_count, _THREAD_COUNT):
            start = lists.groups[index // vector_count] * _GROUP_SIZE
            vector = values.load(start + index % vector_count * _LANE_COUNT)
            for value in map(vector.get_lane, range(_LANE_COUNT)):
                with when(_is_candidate(value, bound)):
                    lists.values[sizes.increment_atomically(1)] = value


def _is_candidate(value: Value, bound: Value) -> Value:
    return (value >= bound) & (value > -math.inf)


class _RadixSelector:
    """Finds a byte of the result in each pass, from a histogram of the values that match so far."""

    def __init__(self, block: Block, rank: Value) -> None:
        self._block, self._rank = block, rank
        self._histograms = block.allocate_shared(np.int32, _PASS_COUNT, _BIN_COUNT)
        self._row_sums = block.allocate_shared(np.int32, _ROW_SIZE)
        # Before each pass: the bytes that are known, and the rank among the values that have them.
        self._prefixes = block.allocate_shared(np.uint32, _PASS_COUNT + 1)
        self._ranks = block.allocate_shared(np.int32, _PASS_COUNT + 1)

    def select(self, loop_over_values: _Values) -> Value:
        block = self._block
        for thread in block.loop_over_threads():
            self._histograms[thread] = make_value(0, np.int32)
            with when(thread <= _PASS_COUNT):
                # With too few values no pass finds a byte, and the prefix 0 stands for NaN.
                self._prefixes[thread] = make_value(0, np.uint32)
                self._ranks[thread] = select(thread == 0, self._rank, 2**31 - 1)
        for index in loop(make_value(0, np.uint32), _PASS_COUNT):
            histogram, prefix = self._histograms.at(index), self._prefixes[index]
            for thread in block.loop_over_threads():
                for value in loop_over_values(thread):
                    key = _encode_ordered(value) >> (24 - 8 * index)
                    with when((key >> 8 == prefix) & (value > -math.inf)):
                        histogram.increment_atomically(key & 255)
            self._find_byte(histogram, prefix, index)
        return replace_nan(decode_ordered(self._prefixes[_PASS_COUNT]))

    def _find_byte(self, histogram: Buffer, prefix: Value, index: Value) -> None:
        for thread in self._block.loop_over_threads():
            with when(thread < _ROW_SIZE):
                self._row_sums[thread] = _sum_after(histogram.shift(thread * _ROW_SIZE), -1)
        for thread in self._block.loop_over_threads():
            with when(thread < _BIN_COUNT):
                row, column = divmod(thread, _ROW_SIZE)
                rank = self._ranks[index] - _sum_after(self._row_sums, row)
                rank -= _sum_after(histogram.shift(row * _ROW_SIZE), column)
                with when((rank >= 0) & (rank < histogram[thread])):
                    self._prefixes[index + 1] = prefix * _BIN_COUNT + thread.view(np.uint32)
                    self._ranks[index + 1] = rank


def _sum_after(counts: Buffer, index: Value | int) -> Value:
    """Returns the sum of the elements after `index`, among the first `_ROW_SIZE`."""
    start = make_value(index, np.int32)
    terms = (select(start < offset, counts[offset], 0) for offset in range(_ROW_SIZE))
    return functools.reduce(operator.add, terms)


def _encode_ordered(value: Value) -> Value:
    """Returns an unsigned integer that is ordered as the float is."""
    bits = value.view(np.uint32)
    return select(bits >= 2**31, ~bits, bits + 2**31)
