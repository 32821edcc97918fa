"""Applies a layer's epilogue to a block of sums, and stores it in an array of any layout."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from lutjax.codegen.buffers import Buffer, Mask
from lutjax.codegen.control import loop
from lutjax.codegen.functions import minimum
from lutjax.codegen.values import (
    INDEX,
    Index,
    Value,
    get_context,
    is_equal,
    make_lane_mask,
    make_value,
)
from lutjax.ops.common.emission import emit_expression, fold_affine_steps
from lutjax.ops.conv.kernels.blocks import OutputRegion, dot_indices, loop_over_grid
from lutjax.ops.conv.kernels.layers import PANEL_WIDTH, ArrayView, Layer
from lutjax.ops.conv.kernels.staging import Access, Staged, load_vector, prefetch_ahead


def _get_mask(remaining_count: Value | int) -> Mask:
    """Returns the mask of the first `remaining_count` lanes."""
    if isinstance(remaining_count, int):
        return remaining_count
    return make_lane_mask(minimum(remaining_count, PANEL_WIDTH))


@dataclasses.dataclass(frozen=True)
class Channels:
    """Consecutive channels. Those from `end` on, which are in the last panel, do not exist."""

    start: Index
    width: int
    end: Index | None = None

    def get_mask(self, offset: int) -> Mask:
        if self.end is None or offset < self.width - PANEL_WIDTH:
            return self.width - offset
        return _get_mask(self.end - self.start - offset)

    def list_offsets(self) -> range:
        return range(0, self.width, get_context().lane_count)


def bind_epilogue(
    layer: Layer, buffers: Sequence[Buffer], channels: Channels, offset: int
) -> Callable[..., Value]:
    """Loads the per-channel operands of the vector at `offset` in `channels`.

    Returns:
        A function of that vector's sums and of their coordinates, which applies the epilogue.
    """
    mask = channels.get_mask(offset)

    def load_operand(view: ArrayView, coordinates: Sequence[Index]) -> Value:
        array = view.locate(buffers, coordinates, channels.start)
        return load_vector(array, offset, mask, view.channel_stride)

    zeros = [0] * len(layer.axes)
    views = dict(enumerate(layer.operands, 1))
    vectors = {i: load_operand(view, zeros) for i, view in views.items() if view.is_per_channel}
    epilogue = fold_affine_steps(layer.epilogue, vectors)

    def apply_epilogue(sums: Value, coordinates: Sequence[Index] = ()) -> Value:
        operands = (
            vectors[i] if i in vectors else load_operand(v, coordinates) for i, v in views.items()
        )
        return emit_expression(epilogue, sums, *operands)

    return apply_epilogue


def store_block(
    layer: Layer,
    region: OutputRegion,
    sums: Staged,
    strides: Sequence[Index],
    buffers: Sequence[Buffer],
    channels: Channels,
) -> None:
    """Applies the epilogue, and stores the result. `strides` are those of the sums' positions."""
    access = Access(
        layer.output, channels.width, region.max_row_length, region.steps[-1], is_store=True
    )
    if access.is_planar(sums.is_planar) != sums.is_planar:
        sums = sums.transpose(dot_indices([n - 1 for n in region.counts], strides) + 1)
    get_coordinates = functools.partial(_get_output_coordinates, region)
    if sums.is_planar:
        _store_planar(layer, region, sums, strides, buffers, channels)
        return
    chunk_size, stride = 4 * get_context().lane_count, layer.output.channel_stride
    stride = 1 if is_equal(stride, 0) else stride
    # Whole chunks of many channels are a loop.
    looped_width = (
        (channels.width - 1) // (2 * chunk_size) * 2 * chunk_size if channels.end is None else 0
    )
    for base, chunk in _split_channels(channels, looped_width, chunk_size):
        epilogues = {
            offset: bind_epilogue(layer, buffers, chunk, offset) for offset in chunk.list_offsets()
        }
        masks = {offset: chunk.get_mask(offset) for offset in epilogues}
        for indices in loop_over_grid(region.counts):
            source, coordinates = (
                sums.locate(dot_indices(indices, strides), base),
                get_coordinates(indices),
            )
            target = layer.output.locate(buffers, coordinates, chunk.start)
            for offset, apply_epilogue in epilogues.items():
                value = apply_epilogue(source.load(offset), coordinates)
                target.store(offset * stride, value, masks[offset], stride)
                prefetch_ahead(target, layer.output, offset)


def _split_channels(
    channels: Channels, looped_width: int, step: int
) -> Iterator[tuple[Index, Channels]]:
    for offset in loop(0, looped_width, step) if looped_width else ():
        yield offset, Channels(offset + channels.start, step)
    yield (
        looped_width,
        Channels(channels.start + looped_width, channels.width - looped_width, channels.end),
    )


def _get_output_coordinates(region: OutputRegion, indices: Sequence[Value]) -> list[Value]:
    return [
        start + i * step
        for start, step, i in zip(region.starts, region.steps, indices, strict=True)
    ]


def _store_planar(
    layer: Layer,
    region: OutputRegion,
    sums: Staged,
    strides: Sequence[Index],
    buffers: Sequence[Buffer],
    channels: Channels,
) -> None:
    width, step, length = channels.width, region.steps[-1], region.counts[-1]
    channel_count = width if channels.end is None else minimum(channels.end - channels.start, width)
    for channel, *outer in loop_over_grid([channel_count, *region.counts[:-1]]):
        source = sums.locate(dot_indices(outer, strides), channel)
        coordinates = _get_output_coordinates(region, [*outer, make_value(0, INDEX)])
        views = *layer.operands, layer.output
        *arrays, target = (v.locate(buffers, coordinates, channel + channels.start) for v in views)
        for offset in loop(0, length, get_context().lane_count):
            mask, pairs = _get_mask(length - offset), zip(arrays, layer.operands, strict=True)
            operands = [load_vector(x, offset, mask, view.strides[-1] * step) for x, view in pairs]
            value = emit_expression(layer.epilogue, source.load(offset), *operands)
            stride = max(layer.output.strides[-1] * step, 1)
            target.store(offset * stride, value, mask, stride)
