"""Divides a layer into blocks, and lays out the inputs of one block in scratch memory.

Along one axis, output `window * phase_count + phase` applies each tap of its phase to input
`window * step + offset`. A block is a range of windows. Its inputs are staged in segments of equal
length, in which consecutive windows read consecutive elements. Strides, padding and the gaps of a
large dilation therefore end when a block is staged, and the loops that multiply have no conditions.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lutjax.codegen.buffers import allocate_scratch, make_constant_buffer
from lutjax.codegen.control import Variable, loop
from lutjax.codegen.functions import divide_up, minimum
from lutjax.codegen.values import (
    INDEX,
    Index,
    Value,
    is_equal,
    is_index_inside,
    make_value,
    unravel_index,
)
from lutjax.ops.common.geometry import SpatialAxis


class AxisPhases(NamedTuple):
    """The phases of an axis. `taps` and `offsets` have an array for each."""

    step: int
    window_count: int
    taps: Sequence[np.ndarray]
    offsets: Sequence[np.ndarray]


@functools.lru_cache(1024)
def list_phases(axis: SpatialAxis, omits_padding: bool = True) -> AxisPhases:
    """If `omits_padding`, leaves out the taps that read only padding."""
    gcd = math.gcd(axis.stride, axis.input_dilation)
    phase_count = min(axis.input_dilation // gcd, axis.output_size)
    if omits_padding and axis.input_size == 1 and axis.output_size <= axis.span:
        phase_count = axis.output_size  # each output then has one tap
    step, window_count = axis.stride // gcd, -(-axis.output_size // phase_count)
    taps = np.arange(axis.tap_count)
    if axis.tap_runs:
        taps = taps[taps % axis.tap_runs[1] < axis.tap_runs[0]]
    positions = np.arange(phase_count)[:, None] * axis.stride + taps * axis.dilation
    offsets, remainders = np.divmod(positions - axis.padding_low, axis.input_dilation)
    is_used = remainders == 0
    if omits_padding:
        is_used &= (offsets < axis.input_size) & (offsets + (window_count - 1) * step >= 0)
    used_offsets = [row[mask] for row, mask in zip(offsets, is_used, strict=True)]
    return AxisPhases(step, window_count, [taps[mask] for mask in is_used], used_offsets)


class Extent(NamedTuple):
    """The sizes of an axis in one call: `size` windows are in each of `block_count` blocks."""

    input_size: Index
    output_size: Index
    size: Index
    block_count: Index


@dataclasses.dataclass(frozen=True)
class AxisBlock:
    """A block along one axis.

    Attributes:
        size: its number of windows.
        starts: the input offset of each segment's first element.
        length: the number of elements in a segment, which are `phases.step` inputs apart.
        omits_padding: as in `list_phases`.
        has_any_origin: whether it may start at any window, even one that does not exist.
        is_interior: whether it is known to read no padding.
        extent: in a template, its sizes at run time. `size` and `length` are then upper bounds,
            which determine the layout of scratch memory.
    """

    axis: SpatialAxis
    size: int
    starts: tuple[int, ...]
    length: int
    omits_padding: bool = True
    has_any_origin: bool = False
    is_interior: bool = False
    extent: Extent | None = None

    @property
    def used(self) -> Extent:
        if self.extent:
            return self.extent._replace(size=1) if self.size == 1 else self.extent
        return Extent(self.axis.input_size, self.axis.output_size, self.size, self.block_count)

    @property
    def used_length(self) -> Index:
        return self.used.size + (self.length - self.size)

    @property
    def phases(self) -> AxisPhases:
        return list_phases(self.axis, self.omits_padding)

    @property
    def phase_count(self) -> int:
        return len(self.phases.taps)

    @property
    def block_count(self) -> int:
        return -(-self.phases.window_count // self.size)

    @property
    def has_padding(self) -> bool:
        """Whether any block stages a position that is outside the input."""
        last_window = (self.block_count - 1) * self.size
        is_inside = self.is_within_input(0) and self.is_within_input(last_window)
        return not self.is_interior and (self.has_any_origin or not is_inside)

    def is_within_input(self, window: Index) -> Any:
        """Returns whether the block that starts at `window` stages only input elements."""
        first, last = (self.phases.step * (window + index) for index in (0, self.length - 1))
        return (first + min(self.starts) >= 0) & (last + max(self.starts) < self.axis.input_size)

    def locate_offsets(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the segment that holds each of `offsets` for the first window, and the index."""
        indices, remainders = np.divmod(offsets[:, None] - self.starts, self.phases.step)
        is_inside = (remainders == 0) & (indices >= 0) & (indices + self.size <= self.length)
        segments = is_inside.argmax(1)
        return segments, indices[np.arange(len(offsets)), segments]


@functools.lru_cache(4096)
def build_axis_block(axis: SpatialAxis, size: int) -> AxisBlock:
    """Returns the block of `size` windows. Taps share a segment if their inputs overlap."""
    phases = list_phases(axis)
    offsets = sorted(
        set(np.concatenate(phases.offsets).tolist()), key=lambda x: (x % phases.step, x)
    )
    starts, length = offsets[:1] or [0], size
    for previous, offset in itertools.pairwise(offsets):
        if (offset - previous) % phases.step or offset - previous > size * phases.step:
            starts.append(offset)
        length = max(length, size + (offset - starts[-1]) // phases.step)
    return AxisBlock(axis, size, tuple(starts), length)


def resize_block(block: AxisBlock, size: int) -> AxisBlock:
    """Returns a block of `size` windows with the same segments."""
    return dataclasses.replace(block, size=size, length=block.length + size - block.size)


def compute_strides(sizes: Sequence[Any]) -> list[Any]:
    """Returns the strides of a row-major array."""
    return [math.prod(sizes[index + 1 :]) for index in range(len(sizes))]


def add_outer(terms: Sequence[np.ndarray]) -> np.ndarray:
    """Returns each sum of one element from every array, in row-major order."""
    return functools.reduce(np.add.outer, terms).ravel()


def look_up(table: Any, index: Index) -> Value:
    """Reads a constant table of integers, or computes an entry if they are evenly spaced."""
    table = np.asarray(table, np.int64)
    if len(steps := set(np.diff(table).tolist()) or {0}) == 1:
        return make_value(index, INDEX) * steps.pop() + int(table[:1].sum())
    return make_constant_buffer(table)[index]


def tabulate_offsets(
    sizes: Sequence[int], used_sizes: Sequence[Index], strides: Sequence[int]
) -> Callable[[Value], Value]:
    """Returns a function from a flat index in a grid of `used_sizes` to that element's offset."""
    inner_sizes = [used for used, size in zip(used_sizes, sizes, strict=True) if size > 1][1:]
    if not any(isinstance(size, Value) for size in inner_sizes):
        terms = [np.arange(size) * stride for size, stride in zip(sizes, strides, strict=True)]
        return functools.partial(look_up, add_outer(terms))
    table, count = allocate_scratch(INDEX, math.prod(sizes)), Variable(make_value(0, INDEX))
    for indices in loop_over_grid(used_sizes):
        table[count.value] = dot_indices(indices, strides)
        count.value += 1
    return table.__getitem__


def loop_over_grid(sizes: Sequence[Index]) -> Iterator[list[Value]]:
    """Emits nested loops, and yields their indices."""
    if not sizes:
        yield []
    elif is_equal(sizes[0], 1):
        yield from ([make_value(0, INDEX), *inner] for inner in loop_over_grid(sizes[1:]))
    else:
        yield from ([i, *inner] for i in loop(0, sizes[0]) for inner in loop_over_grid(sizes[1:]))


def dot_indices(indices: Sequence[Index], strides: Sequence[Index]) -> Value:
    terms = (index * stride for index, stride in zip(indices, strides, strict=False))
    return make_value(sum(terms), INDEX)


class OutputRegion(NamedTuple):
    """The outputs of one block and phase. Each axis has `counts` of them, `steps` apart."""

    starts: Sequence[Value]
    steps: Sequence[int]
    counts: Sequence[Value | int]
    max_row_length: int

    def contains(self, indices: Sequence[Value]) -> Value:
        """Returns false for a window of the block that is past the end of the layer's output."""
        pairs = zip(indices, self.counts, strict=True)
        return functools.reduce(operator.and_, (index < count for index, count in pairs))


@dataclasses.dataclass(frozen=True)
class Block:
    """A block along all axes. A staged position is `[*segments, *elements]`, in row-major order."""

    axes: tuple[AxisBlock, ...]

    @property
    def sizes(self) -> list[int]:
        return [axis.size for axis in self.axes]

    @property
    def lengths(self) -> list[int]:
        return [axis.length for axis in self.axes]

    @property
    def used_sizes(self) -> list[Any]:
        return [axis.used.size for axis in self.axes]

    @property
    def used_lengths(self) -> list[Any]:
        return [axis.used_length for axis in self.axes]

    @property
    def used_block_count(self) -> Any:
        counts: list[Any] = [axis.used.block_count for axis in self.axes]
        return math.prod(counts) if any(axis.extent for axis in self.axes) else self.block_count

    @property
    def used_position_count(self) -> Value:
        """The staged positions up to the last one that is used."""
        last = [size - 1 for size in (*self.segment_counts, *self.used_lengths)]
        return dot_indices(last, self.position_strides) + 1

    @property
    def segment_counts(self) -> list[int]:
        return [len(axis.starts) for axis in self.axes]

    @property
    def row_count(self) -> int:
        return math.prod(self.sizes)

    @property
    def position_count(self) -> int:
        return math.prod(self.segment_counts) * math.prod(self.lengths)

    @property
    def block_count(self) -> int:
        return math.prod(axis.block_count for axis in self.axes)

    @property
    def phase_count(self) -> int:
        return math.prod(axis.phase_count for axis in self.axes)

    @property
    def position_strides(self) -> list[int]:
        """The strides of the segments of each axis, and then of the elements."""
        return compute_strides(self.segment_counts + self.lengths)

    def tabulate_rows(self, scale: int) -> Callable[[Value], Value]:
        """Returns a function from a used window's index to `scale` times its staged position."""
        strides = [stride * scale for stride in self.position_strides[len(self.axes) :]]
        return tabulate_offsets(self.sizes, self.used_sizes, strides)

    def list_row_positions(self) -> np.ndarray:
        """Returns the staged position of each window, to which a tap's position is added."""
        strides = self.position_strides[len(self.axes) :]
        return add_outer(
            [np.arange(size) * stride for size, stride in zip(self.sizes, strides, strict=True)]
        )

    def list_taps(
        self, input_strides: Sequence[int] | None = None
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns, for each phase, the flat index and the position of its taps.

        With `input_strides`, positions are instead the offsets in an input that is not staged.
        """
        strides, rank, by_axis = self.position_strides, len(self.axes), []
        tap_strides = compute_strides([block.axis.tap_count for block in self.axes])
        for index, block in enumerate(self.axes):
            if input_strides is None:
                locations = map(block.locate_offsets, block.phases.offsets)
                positions = [s * strides[index] + i * strides[rank + index] for s, i in locations]
            else:
                positions = [offsets * input_strides[index] for offsets in block.phases.offsets]
            taps = [taps * tap_strides[index] for taps in block.phases.taps]
            by_axis.append(list(zip(taps, positions, strict=True)))
        phases = (zip(*phase, strict=True) for phase in itertools.product(*by_axis))
        return [(add_outer(taps), add_outer(positions)) for taps, positions in phases]

    def get_origin(self, block_index: Value) -> list[Value]:
        """Returns the first window of a block, along each axis."""
        indices = unravel_index(block_index, [axis.used.block_count for axis in self.axes])
        return [index * size for index, size in zip(indices, self.used_sizes, strict=True)]

    def get_output_region(self, origin: Sequence[Value], phase: Value) -> OutputRegion:
        steps = [axis.phase_count for axis in self.axes]
        starts, counts = [], list[Value | int]()
        for block, window, offset in zip(
            self.axes, origin, unravel_index(phase, steps), strict=True
        ):
            (_, output_size, size, _), step = block.used, block.phase_count
            starts.append(window * step + offset)
            period = step * block.size
            is_whole = period == 1 or (isinstance(output_size, int) and output_size % period == 0)
            counts.append(
                size if is_whole else minimum(divide_up(output_size - starts[-1], step), size)
            )
        return OutputRegion(starts, steps, counts, self.sizes[-1])

    def get_input_coordinates(
        self, origin: Sequence[Value], segments: Sequence[Value], elements: Sequence[Value]
    ) -> list[Value]:
        return [
            (window + element) * block.phases.step + look_up(block.starts, segment)
            for block, window, segment, element in zip(
                self.axes, origin, segments, elements, strict=True
            )
        ]

    def is_inside_input(self, coordinates: Sequence[Value], first_axis: int = 0) -> Value | bool:
        """Returns whether coordinates along consecutive axes are those of an input element."""
        is_inside: Value | bool = True
        for block, coordinate in zip(self.axes[first_axis:], coordinates, strict=False):
            if block.has_padding:
                size = make_value(block.used.input_size, INDEX).astype(coordinate.dtype)
                condition = is_index_inside(coordinate, size)
                is_inside = condition if is_inside is True else is_inside & condition
        return is_inside
