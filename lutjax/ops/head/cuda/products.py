"""A head's products with what is selected: of codes with queries, and of weights with inputs."""

import dataclasses
import functools
import operator
from collections.abc import Iterable

import jax
import numpy as np
from jax import Array

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import Variable, loop, loop_unrolled, when
from lutjax.codegen.cuda import ptx
from lutjax.codegen.cuda.grid import (
    WARP_SIZE,
    Block,
    Grid,
    GridKernel,
    choose_lane_count,
    get_static_shape,
)
from lutjax.codegen.functions import multiply_add, reduce_lanes
from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.codegen.values import Value, make_value, select, unravel_index
from lutjax.ops.head.clustered import CODE_OFFSET
from lutjax.ops.head.kernels.products import multiply_codes

_WARP_COUNT, _UNROLLED_LOADS = 8, 8
_THREAD_COUNT = _WARP_COUNT * WARP_SIZE
# A warp reads this many words of each of this many vectors of members at once: 512 adjacent bytes.
_PART_COUNT, _VECTORS_PER_WARP = 8, 4
# A block's outputs are spread in runs of this length, since frequent tokens have adjacent ids.
_RUN_LENGTH = 8


def multiply_plane(codes: Array, levels: Array, is_selected: Array | None) -> Array:
    """Computes a `CodeProductOp`, or raises `KernelUnavailableError`."""
    result_type = jax.ShapeDtypeStruct((len(levels), *codes.shape[::2]), np.float32)
    offsets = CODE_OFFSET * levels.sum(1, dtype=np.float32)
    return ptx.launch_kernel(
        CodeProductKernel(), (codes, levels, offsets, is_selected), result_type
    )


def rescore(weights: Array, bias: Array, hidden: Array, logits: Array, is_selected: Array) -> Array:
    """Computes a `RescoringOp`, or raises `KernelUnavailableError`."""
    if logits.dtype != np.float32 or weights.dtype.itemsize < 2:
        raise KernelUnavailableError(f"a head's kernels do not multiply {weights.dtype}")
    operands = weights, bias, hidden, logits, is_selected
    return ptx.launch_kernel(RescoringKernel(), operands, jax.typeof(logits))


def _add_values(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)


@dataclasses.dataclass(frozen=True)
class CodeProductKernel(GridKernel):
    """Several threads share the words of a vector of members, and add their parts at the end."""

    def build_grid(self, operands: tuple[Buffer, ...], results: Buffer) -> Grid:
        codes, levels, offsets, is_selected = operands
        row_count, group_count, group_size = get_static_shape(results)
        lane_count, word_count = choose_lane_count(np.int32, group_size), levels.width // 16
        vectors_per_block = _WARP_COUNT * _VECTORS_PER_WARP
        vector_count = group_count * group_size // lane_count
        block_count = -(-vector_count // vectors_per_block)

        def run_block(block: Block) -> None:
            # Rows vary fastest, so that they find a block's codes in the cache.
            block_index, row = divmod(block.index, row_count)
            parts = block.allocate_shared(np.float32, _PART_COUNT, vectors_per_block, lane_count)

            def locate_vector(index: Value) -> tuple[Value, Value, Value]:
                """Returns the group, the first member, and whether the group is selected."""
                vector = block_index * vectors_per_block + index
                group, member_vector = divmod(vector, group_size // lane_count)
                is_active = group < group_count
                if is_selected:
                    is_active &= is_selected.at(row)[select(is_active, group, 0)]
                return group, member_vector * lane_count, is_active

            for thread in block.loop_over_threads():
                warp, part, index = unravel_index(thread, (0, _PART_COUNT, _VECTORS_PER_WARP))
                group, member, is_active = locate_vector(index := warp * _VECTORS_PER_WARP + index)
                with when(is_active):
                    words = _loop_over_part(part, word_count, _PART_COUNT)
                    [sums] = multiply_codes([codes.at(group)], levels.at(row), member, None, words)
                    parts.at(part, index).store(0, sums)
            for thread in block.loop_over_threads():
                group, member, is_active = locate_vector(thread)
                with when((thread < vectors_per_block) & (group < group_count)):
                    sums = _add_values(parts.at(x, thread).load(0) for x in range(_PART_COUNT))
                    results.at(row, group).store(member, select(is_active, sums - offsets[row], 0))

        return Grid(block_count * row_count, _THREAD_COUNT, lane_count, run_block)


def _loop_over_part(part: Value, count: int, part_count: int) -> Iterable[Value]:
    """Yields `range(part, count, part_count)`, unrolled so that the loads overlap."""
    for step in loop_unrolled(count // part_count, _UNROLLED_LOADS, np.int32):
        yield part + step * part_count
    if remainder := count % part_count:
        with when(part < remainder):
            yield part + (count - remainder)


@dataclasses.dataclass(frozen=True)
class RescoringKernel(GridKernel):
    """A block lists which of its outputs are selected, and a warp computes each of those."""

    def build_grid(self, operands: tuple[Buffer, ...], results: Buffer) -> Grid:
        weights, bias, hidden, logits, is_selected = operands
        row_count, output_count = get_static_shape(results)
        lane_count = choose_lane_count(weights.dtype, weights.width)
        block_count = -(-output_count // _THREAD_COUNT)

        def multiply_part(output: Value, row: Value, part: Value) -> Value:
            arrays = weights.at(output), hidden.at(row)
            total = Variable(make_value(0, np.float32, lane_count))
            for vector in _loop_over_part(part, weights.width // lane_count, WARP_SIZE):
                factors = (array.load(vector * lane_count) for array in arrays)
                total.value = multiply_add(*factors, total.value)
            sums = reduce_lanes(operator.add, total.value)
            return sums.get_lane(0) if lane_count > 1 else sums

        def run_block(block: Block) -> None:
            block_index, row = divmod(block.index, row_count)
            outputs = block.allocate_shared(np.int32, _THREAD_COUNT)
            size = block.allocate_shared(np.int32, 1)
            parts = block.allocate_shared(np.float32, _WARP_COUNT, WARP_SIZE)
            for thread in block.loop_over_threads():
                with when(thread == 0):
                    size[0] = make_value(0, np.int32)
            for thread in block.loop_over_threads():
                run, offset = divmod(thread, _RUN_LENGTH)
                output = (run * block_count + block_index) * _RUN_LENGTH + offset
                with when(output < output_count):
                    results.at(row)[output] = logits.at(row)[output]
                    with when(is_selected.at(row)[output]):
                        outputs[size.increment_atomically(0)] = output
            for start in loop(0, count := size[0], _WARP_COUNT):
                for thread in block.loop_over_threads():
                    warp, part = divmod(thread, WARP_SIZE)
                    with when(start + warp < count):
                        parts[thread] = multiply_part(outputs[start + warp], row, part)
                for thread in block.loop_over_threads():
                    with when((thread < _WARP_COUNT) & (start + thread < count)):
                        total = _add_values(parts.at(thread)[x] for x in range(WARP_SIZE))
                        output = outputs[start + thread]
                        results.at(row)[output] = total + bias[output]

        return Grid(block_count * row_count, _THREAD_COUNT, lane_count, run_block)
