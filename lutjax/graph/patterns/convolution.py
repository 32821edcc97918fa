"""Converts convolution nodes of any layout to a canonical form."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from lutjax.graph.nodes import Node, Value
from lutjax.graph.patterns.broadcasts import is_zero
from lutjax.ops.common.geometry import ConvGeometry, SpatialAxis

CONVOLUTION = "conv_general_dilated"
FLOAT_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
Padding = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A `conv_general_dilated` node in canonical form.

    `input_axes` and `output_axes` list the axes in the order `(batch, *spatial, features)`, and
    `kernel_axes` in the order `(*spatial, input features, output features)`.
    """

    node: Node
    input: Value
    kernel: Value
    input_axes: tuple[int, ...]
    kernel_axes: tuple[int, ...]
    output_axes: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    input_dilation: tuple[int, ...]
    padding: Padding
    batch_groups: int

    @property
    def output(self) -> Value:
        return self.node.outputs[0]

    @property
    def precision(self) -> lax.PrecisionLike:
        """The node's precision, or None if it is a dot algorithm.

        JAX ignores a dot algorithm in a convolution, so a matmul that replaces one must too.
        """
        precision = self.node.params["precision"]
        return (
            None if isinstance(precision, lax.DotAlgorithmPreset | lax.DotAlgorithm) else precision
        )

    @property
    def axes(self) -> tuple[SpatialAxis, ...]:
        input_sizes = (self.input.shape[axis] for axis in self.input_axes[1:-1])
        output_sizes = (self.output.shape[axis] for axis in self.output_axes[1:-1])
        window = self.strides, self.dilation, self.input_dilation, (low for low, _ in self.padding)
        return tuple(map(SpatialAxis, input_sizes, output_sizes, self.kernel_shape, *window))

    @property
    def geometry(self) -> ConvGeometry:
        batch, *_, features = (self.input.shape[axis] for axis in self.input_axes)
        *_, group_features, channels = self.kernel_shape
        groups = features // group_features if group_features else 1
        sizes = batch, group_features, channels // groups, groups
        return ConvGeometry(self.axes, *sizes, self.precision)

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return tuple(self.kernel.shape[axis] for axis in self.kernel_axes)


def match_convolution(node: Node, absorbs_interior: bool = False) -> Convolution:
    """Returns the canonical form of a convolution node, including zero `pad`s of its input.

    Args:
        node: a `conv_general_dilated` node.
        absorbs_interior: whether to absorb interior padding too, as input dilation.
    """
    params = node.params
    (batch, features, *spatial), kernel_spec, output_spec = params["dimension_numbers"]
    operand, padding, input_dilation = absorb_zero_padding(
        node.inputs[0], spatial, params["padding"], params["lhs_dilation"], absorbs_interior
    )
    return Convolution(
        node=node,
        input=operand,
        kernel=node.inputs[1],
        input_axes=(batch, *spatial, features),
        kernel_axes=(*kernel_spec[2:], kernel_spec[1], kernel_spec[0]),
        output_axes=(output_spec[0], *output_spec[2:], output_spec[1]),
        strides=tuple(params["window_strides"]),
        dilation=tuple(params["rhs_dilation"]),
        input_dilation=input_dilation,
        padding=padding,
        batch_groups=params["batch_group_count"],
    )


def absorb_zero_padding(
    value: Value,
    axes: Sequence[int],
    padding: Padding,
    input_dilation: Sequence[int],
    absorbs_interior: bool = True,
) -> tuple[Value, Padding, tuple[int, ...]]:
    """Folds the zero `pad` nodes that produce `value` into a window's padding and input dilation.

    Args:
        value: the operand of a convolution or window reduction.
        axes: the spatial axes of `value`.
        padding: the window's `(low, high)` padding along each of `axes`.
        input_dilation: the window's input dilation along each of `axes`.
        absorbs_interior: whether to absorb a `pad` that has interior padding.

    Returns:
        The operand before the absorbed nodes, and the updated padding and input dilation.
    """
    while axes and (pad := value.node) and pad.name == "pad" and is_zero(pad.inputs[1]):
        config = pad.params["padding_config"]
        if not all(isinstance(n, int | np.integer) for row in (*config, *padding) for n in row):
            break
        spatial_config, outer_edges = np.array([config[axis] for axis in axes]), np.array(padding)
        edges, interior = spatial_config[:, :2], spatial_config[:, 2]
        if (
            np.count_nonzero(config) > np.count_nonzero(spatial_config)  # pads other axes too
            or np.any((edges < 0) & (outer_edges > 0))  # the window pads an edge that was cropped
            or np.any(spatial_config.any(1) & (np.array(input_dilation) > 1))
            or (interior.any() and not absorbs_interior)
        ):
            break
        value, padding = pad.inputs[0], tuple(map(tuple, (edges + outer_edges).tolist()))
        input_dilation = (interior + input_dilation).tolist()
    return value, tuple(padding), tuple(input_dilation)
