"""Stages a block of a layer's input, from arrays of any layout, after its element-wise steps."""

from collections.abc import Iterator, Sequence

import numpy as np

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import branch, loop, loop_over_vectors, when
from lutjax.codegen.functions import minimum
from lutjax.codegen.values import (
    INDEX,
    Index,
    Value,
    get_context,
    make_lane_indices,
    make_value,
    select,
)
from lutjax.ops.common.emission import emit_expression
from lutjax.ops.conv.kernels.blocks import AxisBlock, Block, dot_indices, loop_over_grid
from lutjax.ops.conv.kernels.layers import InputPart, Layer
from lutjax.ops.conv.kernels.staging import Access, Staged, load_vector, prefetch_ahead


def _evaluate_part(part: InputPart, arguments: Sequence[Value]) -> Value:
    value = emit_expression(part.expression, *arguments)
    return make_value(value, np.float32, get_context().lane_count)


def _downsample(coordinates: Sequence[Value], part: InputPart) -> list[Value]:
    return [c // f if f > 1 else c for c, f in zip(coordinates, part.factors, strict=False)]


def is_loaded_planar(layer: Layer, block: Block, width: int, layout: bool | None) -> bool:
    """Returns whether `load_block` reads vectors of positions."""
    view, last = layer.parts[0].views[0], block.axes[-1]
    return Access(view, width, last.length, last.phases.step, False).is_planar(layout)


def load_block(
    layer: Layer,
    block: Block,
    origin: Sequence[Value],
    buffers: Sequence[Buffer],
    channels: tuple[Index, int],
    layout: bool | None,
    result: Staged | None = None,
) -> Staged:
    """Stages the inputs of the block at `origin`.

    Args:
        channels: the first channel to stage, and their number.
        layout: whether the result must be planar or interleaved. None if either will do.
        result: where to stage them, in that layout. The default is new scratch memory.
    """
    (start, width) = channels
    is_planar = is_loaded_planar(layer, block, width, layout)
    is_transposed = layout not in (None, is_planar)
    staged = (
        result
        if result and not is_transposed
        else Staged.allocate(block.position_count, width, is_planar)
    )
    load_part, offset = _load_planar if is_planar else _load_interleaved, 0
    for part in layer.parts:
        sized_part = part._replace(channels=min(part.channels, width))
        target = staged._replace(buffer=staged.locate(0, offset))
        load_part(sized_part, block, origin, buffers, start, target, layer.padding_value)
        offset += part.channels
    return staged.transpose(block.used_position_count, result) if is_transposed else staged


def loop_over_positions(
    block: Block, origin: Sequence[Value]
) -> Iterator[tuple[Value, list[Value]]]:
    """Yields each staged position of a block, with its coordinates in the input."""
    pairs = zip(block.used_lengths, block.segment_counts, strict=True)
    for indices in loop_over_grid([size for pair in pairs for size in pair]):  # in input order
        elements, segments = indices[::2], indices[1::2]
        position = dot_indices(segments + elements, block.position_strides)
        yield position, block.get_input_coordinates(origin, segments, elements)


def _load_interleaved(
    part: InputPart,
    block: Block,
    origin: Sequence[Value],
    buffers: Sequence[Buffer],
    start: Index,
    staged: Staged,
    padding_value: float,
) -> None:
    padding = make_value(padding_value, np.float32, get_context().lane_count)
    for position, coordinates in loop_over_positions(block, origin):
        target = staged.locate(position)
        for is_inside in branch(block.is_inside_input(coordinates)):
            arrays = [v.locate(buffers, _downsample(coordinates, part), start) for v in part.views]
            for vectors in loop_over_vectors(part.channels, 4):
                for offset, count in vectors:
                    pairs = zip(arrays, part.views, strict=True)
                    arguments = (load_vector(x, offset, count, v.channel_stride) for x, v in pairs)
                    value = _evaluate_part(part, list(arguments)) if is_inside else padding
                    target.store(offset, value, count)
                    if is_inside:
                        prefetch_ahead(arrays[0], part.views[0], offset)


def _loop_over_row(block: AxisBlock) -> Iterator[tuple[Value, int]]:
    """Yields the offset and the lane count of each vector that holds used elements."""
    lane_count, length = get_context().lane_count, make_value(block.used_length, INDEX)
    remainder = block.length % lane_count
    if end := block.length - remainder:
        yield from ((x, lane_count) for x in loop(0, minimum(length, end), lane_count))
    if remainder:
        with when(length > end):
            yield make_value(end, INDEX), remainder


def _load_planar(
    part: InputPart,
    block: Block,
    origin: Sequence[Value],
    buffers: Sequence[Buffer],
    start: Index,
    staged: Staged,
    padding_value: float,
) -> None:
    rank, step, factor = len(block.axes), block.axes[-1].phases.step, part.factors[-1]
    padding = make_value(padding_value, np.float32, get_context().lane_count)
    lane_offsets = make_lane_indices() * step
    for channel, *indices in loop_over_grid(
        [part.channels, *block.segment_counts, *block.used_lengths[:-1]]
    ):
        target = staged.locate(dot_indices(indices, block.position_strides), channel)
        elements = [*indices[rank:], make_value(0, INDEX)]
        *outer, first = block.get_input_coordinates(origin, indices[:rank], elements)
        row: list[Index] = [*_downsample(outer, part), 0]
        for is_row_inside in branch(block.is_inside_input(outer)):
            for offset, count in _loop_over_row(block.axes[-1]):
                if not is_row_inside:
                    target.store(offset, padding, count)
                    continue
                coordinate = first + offset * step
                coordinates = lane_offsets + coordinate.astype(np.int32)
                is_inside = block.is_inside_input([coordinates], rank - 1)
                mask = count if is_inside is True else (make_lane_indices() < count) & is_inside
                arguments = []
                for view in part.views:
                    array, stride = view.locate(buffers, row, start + channel), view.strides[-1]
                    arguments.append(
                        array.gather((coordinates // factor).astype(INDEX) * stride, mask)
                        if factor > 1
                        else load_vector(array.shift(coordinate * stride), 0, mask, stride * step)
                    )
                value = _evaluate_part(part, arguments)
                value = select(mask, value, padding) if isinstance(mask, Value) else value
                target.store(offset, value, count)
