"""Loops, branches and mutable variables. A body runs once in Python, to emit its code."""

import contextlib
from collections.abc import Iterator

from jax.typing import DTypeLike

from lutjax.codegen.values import INDEX, Operand, Value, get_builder, get_context, make_value, unify


class Variable:
    """A mutable `Value`, which is kept in a register. Other values cannot leave a loop's body."""

    def __init__(self, initial: Value) -> None:
        builder, self._initial = get_builder(), initial
        with builder.goto_entry_block():
            builder.position_at_start(builder.block)
            self._slot = builder.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(get_builder().load(self._slot), self._initial.dtype)

    @value.setter
    def value(self, value: Operand) -> None:
        value = make_value(value, self._initial.dtype, self._initial.lane_count)
        get_builder().store(value.ir, self._slot)


def loop(start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
    """Emits `for index in range(start, stop, step)`. The body cannot `break` or `continue`."""
    builder, counter = get_builder(), Variable(unify(start, stop)[0])
    header, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    index = counter.value
    builder.cbranch((index < stop).ir, body, end)
    builder.position_at_end(body)
    yield index
    counter.value = index + step
    builder.branch(header)
    builder.position_at_end(end)


def loop_unrolled(count: int, block_size: int, dtype: DTypeLike = INDEX) -> Iterator[Value]:
    """Like `loop(0, count)`, with `block_size` indices in an iteration and the remainder after."""
    looped_count = count // block_size * block_size if count >= 2 * block_size else 0
    for start in loop(make_value(0, dtype), looped_count, block_size) if looped_count else ():
        yield from (start + offset for offset in range(block_size))
    yield from (make_value(index, dtype) for index in range(looped_count, count))


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emits `if condition`, for a scalar."""
    with get_builder().if_then(condition.ir):
        yield


def branch(condition: Value | bool) -> Iterator[bool]:
    """Emits `if condition` and its `else`. Yields whether the body is for the true case."""
    if isinstance(condition, bool):
        yield condition
        return
    with get_builder().if_else(condition.ir) as (on_true, on_false):
        with on_true:
            yield True
        with on_false:
            yield False


def loop_over_vectors(size: int, block_size: int) -> Iterator[list[tuple[Value, int]]]:
    """Covers `size` elements by blocks of at most `block_size` vectors, which are unrolled.

    Yields:
        The offset and the active lane count of each vector of a block.
    """
    lane_count = get_context().lane_count
    step = block_size * lane_count
    looped_size = size // step * step if size > step else 0
    for start in loop(0, looped_size, step) if looped_size else ():
        yield [(start + offset, lane_count) for offset in range(0, step, lane_count)]
    if offsets := range(looped_size, size, lane_count):
        yield [(make_value(offset, INDEX), min(size - offset, lane_count)) for offset in offsets]
