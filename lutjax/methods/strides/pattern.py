"""Matches the convolutions, poolings and Dense layers that stride splitting can compute."""

import dataclasses
import math

import jax
from jax import lax

from lutjax.graph.nodes import Node, get_weight_paths
from lutjax.graph.patterns.convolution import (
    CONVOLUTION,
    FLOAT_DTYPES,
    Convolution,
    match_convolution,
)
from lutjax.methods.strides.elementwise import Prologue, match_layer_epilogue, match_prologue
from lutjax.methods.strides.match import DOT, SUM, WINDOW_MAX, WINDOW_SUM, ConvMatch
from lutjax.methods.strides.pooling import match_pooling
from lutjax.methods.strides.upsampling import diagnose_upsampling, match_upsampling
from lutjax.ops.common.expressions import INPUT
from lutjax.ops.common.geometry import ConvGeometry
from lutjax.ops.conv.base import ConvSpec
from lutjax.ops.conv.dense import DenseSpec
from lutjax.ops.conv.forward import ConvInput, ForwardConvSpec
from lutjax.ops.conv.gradient import KernelGradientSpec, swap_taps_and_outputs
from lutjax.ops.conv.pooling import PoolSpec

_LAYER_PRIMITIVES = (CONVOLUTION, WINDOW_SUM, WINDOW_MAX, DOT)
_MAX_CONCATENATED_INPUTS = 4
# A product with a smaller matrix takes little time.
_MIN_DENSE_WEIGHTS = 2**15


def _keep_original(node: Node, rejection_reason: str | None = None) -> ConvMatch:
    return ConvMatch(node, tuple((value,) for value in node.inputs), None, rejection_reason)


def match_layer(node: Node, is_multilinear: bool = False) -> ConvMatch | None:
    """Returns the match for a layer, or None. If `is_multilinear`, it has no non-linear step."""
    if node.name not in (*_LAYER_PRIMITIVES, SUM) or (is_multilinear and node.name == WINDOW_MAX):
        return None
    layer = None
    if all(0 not in value.shape for value in (*node.inputs, *node.outputs)):
        if node.name == CONVOLUTION:
            layer = _match_conv_layer(node, is_multilinear)
        else:
            layer = _match_dense_layer(node) if node.name == DOT else match_pooling(node)
    is_weak = node.outputs[0].aval.weak_type  # an op's result is not
    if not (layer and layer.spec) or is_weak or any(0 in value.shape for value in layer.inputs):
        return _keep_original(node) if node.name in (CONVOLUTION, WINDOW_SUM) else None
    if reason := _find_rejection_reason(spec := layer.spec):
        if node.name not in (CONVOLUTION, WINDOW_SUM):
            return None
        return _keep_original(node, None if spec.is_ordinary else f"{spec.kind}: {reason}")
    if is_multilinear or not isinstance(spec, ForwardConvSpec | PoolSpec):
        return layer
    epilogue = match_layer_epilogue(
        node, _LAYER_PRIMITIVES, allows_operands=isinstance(spec, ForwardConvSpec)
    )
    if epilogue.expression == INPUT:
        return layer
    spec = dataclasses.replace(
        spec, epilogue=epilogue.expression, output_dtype=epilogue.output.dtype
    )
    return dataclasses.replace(layer, spec=spec, epilogue=epilogue)


def _find_rejection_reason(spec: ConvSpec) -> str | None:
    geometry, output_dtype = spec.geometry, spec.output_dtype
    if spec.dtype not in FLOAT_DTYPES or output_dtype not in FLOAT_DTYPES:
        return f"it maps {spec.dtype} to {output_dtype}; use real float dtypes of 16 bits or more"
    is_symbolic = any(
        map(
            jax.export.is_symbolic_dim,
            (*geometry.kernel_size, geometry.features, geometry.channels),
        )
    )
    if is_symbolic or (
        geometry.is_symbolic and not spec.is_ordinary and not spec.estimate_plain_costs()
    ):
        return "its sizes are symbolic; export it with static shapes"
    if not spec.has_32_bit_indices:
        return "it is too large for 32-bit indices; split the input into tiles"
    return None


def _match_conv_layer(node: Node, is_multilinear: bool) -> ConvMatch | None:
    conv = match_convolution(node, absorbs_interior=True)
    if not conv.strides:
        return None
    if _is_kernel_gradient(conv):
        return ConvMatch(node, ((conv.input,), (conv.kernel,)), _build_kernel_gradient_spec(conv))
    (*_, channel_axis), spatial_axes, geometry = (
        conv.input_axes,
        conv.input_axes[1:-1],
        conv.geometry,
    )
    producer, values = conv.input.node, [conv.input]
    if (
        producer
        and producer.name == "concatenate"
        and producer.params["dimension"] == channel_axis
        and len(producer.inputs) <= _MAX_CONCATENATED_INPUTS
        and conv.input.single_user
        and geometry.groups == 1
        and not is_multilinear
    ):
        values = list(producer.inputs)
    inputs, prologues, advice = [], [], None
    for value in values:
        upsampling = match_upsampling(value, spatial_axes if geometry.input_dilation == 1 else ())
        factors = upsampling.factors or (1,) * len(spatial_axes)
        part, source = ConvInput(value.shape[channel_axis], factors), upsampling.source
        has_prologue = not is_multilinear and source is value
        prologues.append(match_prologue(source) if has_prologue else Prologue(source))
        inputs.append(part._replace(expression=prologues[-1].expression))
    if geometry.input_dilation == 1 and all(math.prod(part.factors) == 1 for part in inputs):
        advice = diagnose_upsampling(conv.input, spatial_axes)
    spec = ForwardConvSpec(
        geometry=geometry,
        input_axes=conv.input_axes,
        kernel_axes=conv.kernel_axes,
        output_axes=conv.output_axes,
        inputs=tuple(inputs),
        dtype=conv.kernel.dtype,
        output_dtype=conv.output.dtype,
    )
    sources = tuple(
        x for p in prologues for x in (p.source, *(operand.source for operand in p.operands))
    )
    return ConvMatch(
        node, (sources, (conv.kernel,)), spec, None, conv.kernel, tuple(prologues), advice=advice
    )


def _match_dense_layer(node: Node) -> ConvMatch | None:
    """Matches the product of a large matrix with the first or the last axis of an array."""
    (contracted_axes, (batch_axes, _)), precision = (
        node.params["dimension_numbers"],
        node.params["precision"],
    )
    sizes = [math.prod(value.shape) for value in node.inputs]
    ranks = [
        (value.is_input_independent, isinstance(size, int) and size)
        for value, size in zip(node.inputs, sizes, strict=True)
    ]
    index = int(ranks[1] >= ranks[0])
    x, kernel, x_axes = (
        node.inputs[1 - index],
        node.inputs[index],
        tuple(contracted_axes[1 - index]),
    )
    if (
        batch_axes
        or len(kernel.shape) != 2
        or x_axes not in ((0,), (len(x.shape) - 1,))
        or ranks[index][1] < _MIN_DENSE_WEIGHTS
        or x.dtype != kernel.dtype
        or isinstance(precision, lax.DotAlgorithmPreset | lax.DotAlgorithm)
        or node.outputs[0].is_input_independent
    ):
        return None
    [feature_axis] = contracted_axes[index]
    features, filters = kernel.shape[feature_axis], kernel.shape[1 - feature_axis]
    if (
        kernel.node
        and kernel.node.name == "transpose"
        and kernel.node.params["permutation"] == (1, 0)
    ):
        kernel, feature_axis = kernel.node.inputs[0], 1 - feature_axis
    row_count = sizes[1 - index] // features
    spec = DenseSpec(
        geometry=ConvGeometry((), row_count, features, filters, precision=precision),
        input_axes=(0, 1) if x_axes == (len(x.shape) - 1,) else (1, 0),
        kernel_axes=(feature_axis, 1 - feature_axis),
        output_axes=(0, 1) if index or row_count == 1 else (1, 0),
        inputs=(ConvInput(features, ()),),
        dtype=x.dtype,
        output_dtype=node.outputs[0].dtype,
    )
    return ConvMatch(
        node, ((x,), (kernel,))[:: 1 if index else -1], spec, None, kernel, (Prologue(x),)
    )


def _is_kernel_gradient(conv: Convolution) -> bool:
    """Whether `conv` looks like a kernel gradient, which has many taps and few outputs.

    The heuristic affects only speed: both interpretations compute the same result.
    """
    if conv.batch_groups > 1:
        return True
    if conv.kernel.is_input_independent and get_weight_paths(conv.kernel):
        return False
    geometry = conv.geometry
    tap_count, output_count = geometry.tap_count, geometry.output_count
    has_features_before_batch = conv.input_axes[-1] < conv.input_axes[0]
    if any(map(jax.export.is_symbolic_dim, (tap_count, output_count))):
        return has_features_before_batch
    if has_features_before_batch:
        return output_count <= max(tap_count, 64)
    return (
        tap_count > max(4 * output_count, 256)
        and math.prod(axis.dilation for axis in geometry.axes) * geometry.input_dilation > 1
    )


def _build_kernel_gradient_spec(conv: Convolution) -> KernelGradientSpec:
    """Recovers the forward convolution from the one that JAX emits for its kernel gradient."""
    emitted = conv.geometry
    axes = tuple(map(swap_taps_and_outputs, emitted.axes))
    groups = emitted.groups * conv.batch_groups
    features, filters = emitted.batch // conv.batch_groups, emitted.channels // groups
    return KernelGradientSpec(
        geometry=ConvGeometry(axes, emitted.features, features, filters, groups, emitted.precision),
        input_axes=conv.input_axes,
        kernel_axes=conv.kernel_axes,
        output_axes=conv.output_axes,
        has_batch_groups=conv.batch_groups > 1,
        dtype=conv.kernel.dtype,
        output_dtype=conv.output.dtype,
    )
