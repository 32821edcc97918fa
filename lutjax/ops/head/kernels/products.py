"""The two inner loops of a head: codes times a query, and weight rows times an input."""

import functools
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from lutjax.codegen.buffers import Buffer, Mask
from lutjax.codegen.control import Variable, loop, loop_over_vectors
from lutjax.codegen.functions import multiply_add, reduce_lanes
from lutjax.codegen.values import Value, get_context, make_value

ROWS_PER_PRODUCT = 4


def multiply_codes(
    groups: Sequence[Buffer],
    query: Buffer,
    offset: Value,
    count: Mask,
    word_indices: Iterable[Value] | None = None,
    prefetched: Sequence[Buffer] = (),
) -> list[Value]:
    """Returns, for each of `groups`, a vector of the products of its codes with `query`.

    Args:
        groups: each `[word_count, group_size]`.
        query: int8.
        offset: the first of the group's vectors to multiply.
        count: their number, at most one for each lane.
        word_indices: the words to sum. The default is all.
        prefetched: groups that a later call reads.
    """
    context, group_size = get_context(), groups[0].width
    zero = make_value(0, np.int32, context.lane_count)
    # A field is shifted only if its byte would be too large, and has a sum of its own to rescale.
    shifts = [0, 0, 0, 0] if context.max_unsigned_byte == 255 else [0, 0, 4, 4]
    positions = [2 * field - shift for field, shift in enumerate(shifts)]
    masks = [np.uint32(0x03030303 << position).view(np.int32) for position in positions]
    sums = [[Variable(zero) for _ in range(4)] for _ in groups]
    for word in word_indices or loop(0, query.width // 16):
        factors = [query.view(np.int32)[4 * word + field] for field in range(4)]
        for group in prefetched:
            group.prefetch(word * group_size + offset, 16)
        for group, group_sums in zip(groups, sums, strict=True):
            words = group.view(np.int32).load(word * group_size + offset, count)
            for total, shift, mask, factor in zip(group_sums, shifts, masks, factors, strict=True):
                codes = (words >> shift) & mask
                total.value = context.add_byte_products(total.value, codes, zero + factor)

    def combine_fields(group_sums: list[Variable]) -> Value:
        result = zero.astype(np.float32)
        for total, position in zip(group_sums, positions, strict=True):
            result = multiply_add(total.value.astype(np.float32), 2.0**-position, result)
        return result

    return list(map(combine_fields, sums))


def multiply_rows(
    rows: Sequence[Buffer], vector: Buffer, prefetched: Sequence[Buffer] = ()
) -> list[Value]:
    """Returns each row's product with `vector`. A later call reads the `prefetched` rows."""
    zero = make_value(0, np.float32, get_context().lane_count)
    sums = [[Variable(zero) for _ in rows] for _ in range(2)]
    for block in loop_over_vectors(vector.width, len(sums)):
        for (offset, count), totals in zip(block, sums, strict=False):
            factors = vector.load(offset, count)
            for row, total in zip(rows, totals, strict=True):
                total.value = multiply_add(row.load(offset, count), factors, total.value)
        for row in prefetched:
            row.prefetch(block[0][0], len(sums) * zero.lane_count)
    row_sums = (
        functools.reduce(operator.add, (total.value for total in totals))
        for totals in zip(*sums, strict=True)
    )
    return [reduce_lanes(operator.add, total).get_lane(0) for total in row_sums]
