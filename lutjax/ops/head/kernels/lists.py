"""Lists that a kernel appends vectors to, and the search for a rank in one."""

import math
import operator
from collections.abc import Iterator

import numpy as np
from jax.typing import DTypeLike

from lutjax.codegen.buffers import allocate_scratch
from lutjax.codegen.control import Variable, loop, when
from lutjax.codegen.functions import count_true_lanes, minimum, reduce_lanes
from lutjax.codegen.values import (
    INDEX,
    Operand,
    Value,
    get_context,
    make_lane_indices,
    make_lane_mask,
    make_value,
    select,
)


class ScratchList:
    """Up to `capacity` elements in the thread's scratch memory."""

    def __init__(self, dtype: DTypeLike, capacity: int) -> None:
        self._buffer = allocate_scratch(dtype, capacity + get_context().lane_count)
        self._size = Variable(make_value(0, INDEX))

    @property
    def size(self) -> Value:
        return self._size.value

    def append(self, vector: Value, mask: Value) -> None:
        """Appends the lanes where `mask` is true."""
        count = count_true_lanes(mask)
        with when(count > 0):
            self._buffer.store_compressed(self.size, vector, mask)
            self._size.value = self.size + count

    def get_clamped(self, index: Operand) -> Value:
        """Returns an element, or the last one if `index` is beyond it."""
        return self._buffer[minimum(index, self.size - 1)]

    def loop_over_vectors(self) -> Iterator[tuple[Value, Value]]:
        """Yields each vector's offset and its elements. Those beyond the list are 0."""
        lane_count = get_context().lane_count
        self._buffer.store(self.size, make_value(0, self._buffer.dtype, lane_count))
        for offset in loop(0, self.size, lane_count):
            yield offset, self._buffer.load(offset)

    def load(self, offset: Value) -> Value:
        return self._buffer.load(offset)

    def find_cutoff(self, rank: Value) -> Value:
        """Returns the float with the int32 `rank`, where 0 is the largest, or else -inf."""
        lane_count = get_context().lane_count
        self._buffer.store(self.size, make_value(-math.inf, np.float32, lane_count))
        # Finds one bit at a time of an integer that has the order of the floats.
        prefix = Variable(make_value(0, np.uint32))
        for step in loop(0, 32):
            bits = prefix.value | (make_value(2**31, np.uint32) >> step.astype(np.uint32))
            candidate, count = decode_ordered(bits), Variable(make_value(0, np.int32, lane_count))
            for offset in loop(0, self.size, lane_count):
                is_above = self._buffer.load(offset) >= candidate
                count.value = select(is_above, count.value + 1, count.value)
            total = reduce_lanes(operator.add, count.value).get_lane(0)
            prefix.value = select(total > rank, bits, prefix.value)
        return replace_nan(decode_ordered(prefix.value))


def decode_ordered(bits: Value) -> Value:
    return select(bits >= 2**31, bits - 2**31, ~bits).view(np.float32)


def replace_nan(x: Value) -> Value:
    """Returns `x` with -inf for NaN."""
    return select(x > -math.inf, x, -math.inf)


def make_indices(start: Value) -> Value:
    """Returns the int32 vector that counts up from `start`."""
    return make_lane_indices() + start.astype(np.int32)


def find_max(vector: Value, count: int) -> Value:
    """Returns the largest of the first `count` lanes."""
    masked = select(make_lane_mask(count), vector, -math.inf)
    return reduce_lanes(lambda a, b: select(a > b, a, b), masked).get_lane(0)
