"""Finds the depthwise layers whose neighbours one kernel can compute with them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lutjax.methods.strides.match import ConvMatch
from lutjax.ops.common.expressions import INPUT
from lutjax.ops.conv.forward import ForwardConvSpec

_MIN_CHANNELS, _MAX_STEM_TERMS = 16, 64


def find_chains(layers: Sequence[ConvMatch]) -> Iterator[list[ConvMatch]]:
    """Yields the layers of each `ConvChain`. A layer between two joins the earlier one."""
    specs = {
        layer: spec
        for layer in layers
        if isinstance(spec := layer.spec, ForwardConvSpec) and _is_plain(spec)
    }
    readers = {
        layer.prologues[0].source: layer
        for layer, spec in specs.items()
        if spec.inputs[0].expression == INPUT
    }
    successors = {
        layer: readers[layer.output]
        for layer in specs
        if layer.output in readers and _is_private(layer, readers[layer.output])
    }
    predecessors = {successor: layer for layer, successor in successors.items()}
    free = {
        layer
        for layer, spec in specs.items()
        if spec.geometry.is_pointwise and spec.geometry.groups == 1
    }
    stems = {layer for layer, spec in specs.items() if _is_stem(spec)}
    for layer, spec in specs.items():
        if (
            spec.geometry.channels
            == spec.geometry.groups * spec.geometry.features
            == spec.geometry.groups
            >= _MIN_CHANNELS
        ):
            expansion, projection = predecessors.get(layer), successors.get(layer)
            chain = [layer, *([projection] if projection in free else [])]
            is_in_place = expansion in free and specs[expansion].inputs[0].expression == INPUT
            if expansion and (is_in_place or (expansion in stems and spec.geometry.stride == 1)):
                chain.insert(0, expansion)
            free -= set(chain)
            if len(chain) > 1:
                yield chain


def _is_stem(spec: ForwardConvSpec) -> bool:
    """Whether it has so few terms that storing its result costs more than repeating a halo."""
    geometry = spec.geometry
    return (
        geometry.groups == 1 < geometry.tap_count
        and geometry.tap_count * geometry.features <= _MAX_STEM_TERMS
    )


def _is_plain(spec: ForwardConvSpec) -> bool:
    """Whether it has one input and one phase, and is in float32 with channels last."""
    return (
        spec.dtype == spec.output_dtype == np.float32
        and spec.input_axes == spec.output_axes == tuple(range(len(spec.input_axes)))
        and len(spec.inputs) == spec.split_geometry.input_dilation == 1
        and not spec.geometry.is_symbolic
        and all(axis.input_size > 1 for axis in spec.geometry.axes)
        and min(len(spec.geometry.axes), spec.inputs[0].channels - 1) > 0
    )


def _is_private(layer: ConvMatch, reader: ConvMatch) -> bool:
    """Whether only `reader` uses the result of `layer`, and its epilogue is the same everywhere."""
    operands = layer.epilogue.operands if layer.epilogue else ()
    return (
        layer.output.shape == layer.node.outputs[0].shape
        and all(math.prod(operand.shape[:-1]) == 1 for operand in operands)
        and all(value.single_user for value in (layer.output, reader.node.inputs[0]))
        and layer.node.parent_node is reader.node.parent_node
    )
