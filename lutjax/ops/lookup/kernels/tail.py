"""Emits a `DenseTail` for one row of features."""

import numpy as np

from lutjax.codegen import functions
from lutjax.codegen.buffers import Buffer, allocate_buffer
from lutjax.codegen.control import Variable, loop, loop_over_vectors
from lutjax.codegen.values import Value, get_context, make_value
from lutjax.ops.common.emission import emit_expression, load_broadcast
from lutjax.ops.lookup.tail import DenseTail, TailWeights

# Independent sums, which hide the latency of a multiply-add.
_ACCUMULATOR_COUNT = 8


def estimate_tail_cost(matrix_shapes: list[tuple[int, int]]) -> int:
    """Returns the nanoseconds for one row."""
    return sum(inputs * -(-outputs // 16) for inputs, outputs in matrix_shapes) // 5


def emit_tail(
    tail: DenseTail, features: Buffer, weights: TailWeights[Buffer], result: Buffer
) -> None:
    """Writes the tail of the vector `features`, which it overwrites, to `result`."""

    def store_vector(index: int, target: Buffer, offset: Value, count: int, value: Value) -> None:
        operands = (load_broadcast(vector, offset, count) for vector in weights.vectors[index])
        target.store(offset, emit_expression(tail.epilogues[index], value, *operands), count)

    for [(offset, count)] in loop_over_vectors(features.width, 1):
        store_vector(0, features, offset, count, features.load(offset, count))
    for index, matrix in enumerate(weights.matrices, 1):
        is_last = index == len(weights.matrices)
        outputs = result if is_last else allocate_buffer(np.float32, matrix.width)
        for vectors in loop_over_vectors(matrix.width, _ACCUMULATOR_COUNT):
            for (offset, count), value in zip(
                vectors, _multiply(features, matrix, vectors), strict=True
            ):
                store_vector(index, outputs, offset, count, value)
        features = outputs


def _multiply(x: Buffer, matrix: Buffer, vectors: list[tuple[Value, int]]) -> list[Value]:
    """Returns some `vectors` of the product of `x` and `matrix`."""
    zero, step = (
        make_value(0, np.float32, get_context().lane_count),
        _ACCUMULATOR_COUNT // len(vectors),
    )
    totals = [[Variable(zero) for _ in vectors] for _ in range(step)]

    def add_row(row: Value | int, partial_sums: list[Variable]) -> None:
        for total, (offset, count) in zip(partial_sums, vectors, strict=True):
            weights = matrix.at(row).load(offset, count)
            total.value = functions.multiply_add(x[row], weights, total.value)

    looped_count = x.width // step * step
    for start in loop(0, looped_count, step):
        for shift, partial_sums in enumerate(totals):
            add_row(start + shift, partial_sums)
    for row, partial_sums in zip(range(looped_count, x.width), totals, strict=False):
        add_row(row, partial_sums)
    return [sum((total.value for total in column), zero) for column in zip(*totals, strict=True)]
