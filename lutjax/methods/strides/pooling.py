"""Matches poolings and the gradients of sum poolings."""

import itertools
import math

import jax

from lutjax.graph.nodes import Node
from lutjax.graph.patterns.convolution import (
    CONVOLUTION,
    absorb_zero_padding,
)
from lutjax.graph.patterns.elementwise import is_elementwise_expression
from lutjax.methods.strides.match import SUM, WINDOW_MAX, WINDOW_SUM, ConvMatch
from lutjax.ops.common.geometry import ConvGeometry, SpatialAxis
from lutjax.ops.conv.pooling import PoolSpec

_MAX_POOLING_DISTANCE = 24


def _is_global_pooling(node: Node) -> bool:
    """Whether it sums the spatial axes of a convolution's result, after element-wise steps."""
    values = list(node.inputs)
    for value in itertools.islice(values, _MAX_POOLING_DISTANCE):
        if (producer := value.node) and producer.name == CONVOLUTION:
            spatial_axes = producer.params["dimension_numbers"].out_spec[2:]
            is_static = not any(map(jax.export.is_symbolic_dim, value.shape))
            return is_static and set(node.params["axes"]) == set(spatial_axes)
        if producer and is_elementwise_expression(producer):
            values += [x for x in producer.inputs if x.shape == value.shape and x not in values]
    return False


def match_pooling(node: Node) -> ConvMatch | None:
    """Matches a pooling, or a gradient that pads the cotangent with zeros and sums at stride 1."""
    params, [operand] = node.params, node.inputs
    rank, output_shape = len(operand.shape), node.outputs[0].shape
    if node.name == SUM:
        if not _is_global_pooling(node):
            return None
        window = [size if axis in params["axes"] else 1 for axis, size in enumerate(operand.shape)]
        output_shape = tuple(
            1 if axis in params["axes"] else size for axis, size in enumerate(operand.shape)
        )
        strides = dilation = input_dilation = (1,) * rank
        padding = ((0, 0),) * rank
    else:
        window, strides, dilation = (
            params[f"window_{name}"] for name in ("dimensions", "strides", "dilation")
        )
        padding, input_dilation = params["padding"], params["base_dilation"]
    if node.name == WINDOW_SUM and set(strides) == {1}:
        operand, padding, input_dilation = absorb_zero_padding(
            operand, range(rank), padding, input_dilation
        )
    spatial_axes = [
        axis
        for axis in range(rank)
        if (window[axis], strides[axis], input_dilation[axis], *padding[axis]) != (1, 1, 1, 0, 0)
    ]
    is_gradient = operand is not node.inputs[0]
    if not spatial_axes or (not is_gradient and set(input_dilation) != {1}):
        return None
    window_params = strides, dilation, input_dilation, [low for low, _ in padding]
    axes = list(map(SpatialAxis, operand.shape, output_shape, window, *window_params))
    other_axes = [axis for axis in range(rank) if axis not in spatial_axes]
    batch_axes, channel_axes = other_axes[:-1], other_axes[-1:]
    batch_shape = tuple(operand.shape[axis] for axis in batch_axes)
    channels = math.prod(operand.shape[axis] for axis in channel_axes)
    spec = PoolSpec(
        geometry=ConvGeometry(
            tuple(axes[axis] for axis in spatial_axes), math.prod(batch_shape), 1, 1, channels
        ),
        input_axes=(*batch_axes, *spatial_axes, *channel_axes),
        batch_shape=batch_shape,
        is_maximum=node.name == WINDOW_MAX,
        is_gradient=is_gradient,
        dtype=operand.dtype,
        output_dtype=node.outputs[0].dtype,
    )
    return ConvMatch(node, ((operand,),), spec)
