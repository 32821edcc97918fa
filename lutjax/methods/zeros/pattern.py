"""Matches a convolution followed by a ReLU, through a bias, a normalisation and a residual."""

import dataclasses
import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.graph.nodes import Value
from lutjax.graph.patterns.axes import apply_data_movement, is_layout_change
from lutjax.graph.patterns.broadcasts import UnbroadcastValue, strip_broadcasts
from lutjax.graph.patterns.convolution import Convolution
from lutjax.graph.patterns.elementwise import ElementwiseChain, find_chains
from lutjax.ops.common.conversion import convert_equation
from lutjax.ops.common.expressions import INPUT, Constant, Expression, Operation

_PREACTIVATION_PRIMITIVES = ("add", "sub", "mul", "div", "neg", "min", "convert_element_type")
_MAX_VISITED_VALUES = 24


@dataclasses.dataclass(frozen=True)
class ConvReluMatch:
    """A convolution with the element-wise operations up to and including its ReLU.

    The methods use the canonical layout `[batch, *spatial, channels]`.

    Attributes:
        chain: the operations after the convolution.
        preactivation: the subexpression of `chain` that is the ReLU's input.
        activation: the rest of `chain`, as a function of that input.
    """

    conv: Convolution
    chain: ElementwiseChain
    preactivation: Expression
    activation: Expression

    @property
    def output(self) -> Value:
        return self.chain.output

    @property
    def shape(self) -> tuple[int, ...]:
        """The output's shape in the canonical layout."""
        return tuple(self.conv.output.shape[axis] for axis in self.conv.output_axes)

    @property
    def macs_per_output(self) -> int:
        return math.prod(self.conv.kernel_shape[:-1])

    @property
    def macs(self) -> int:
        return math.prod(self.shape) * self.macs_per_output

    @property
    def inputs(self) -> tuple[Value, ...]:
        sources = (operand.source for operand in self.chain.operands)
        return tuple(dict.fromkeys([self.conv.input, self.conv.kernel, *sources]))

    def is_per_channel(self, operand: UnbroadcastValue) -> bool:
        return all(operand.shape[axis] == 1 for axis in self.conv.output_axes[:-1])

    def read_inputs(self, values: Mapping[Value, Array]) -> tuple[Array, Array, list[Array]]:
        """Returns the input, the kernel and the epilogue operands, in the canonical layout.

        Each operand is a full feature map or a per-channel vector.
        """

        def read_operand(operand: UnbroadcastValue) -> Array:
            array = operand.read_array(values).transpose(self.conv.output_axes)
            if self.is_per_channel(operand):
                return jnp.broadcast_to(array.ravel(), self.shape[-1:])
            return jnp.broadcast_to(array, self.shape)

        x = jnp.transpose(values[self.conv.input], self.conv.input_axes)
        kernel = jnp.transpose(values[self.conv.kernel], self.conv.kernel_axes)
        return x, kernel, list(map(read_operand, self.chain.operands))

    def restore_layout(self, y: Array) -> Array:
        """Converts `y` from the canonical layout to the layout and dtype of `output`."""
        y = y.astype(self.output.dtype).transpose(np.argsort(self.conv.output_axes))
        return apply_data_movement(self.chain.layout_changes, y)


def match_conv_relu(conv: Convolution) -> ConvReluMatch | None:
    """Returns a match if a ReLU follows `conv`, and no value between them has other users."""
    match = None
    for chain in find_chains(conv.output, follows_layout_changes=True):
        is_new = chain.is_closed and not (match and match.chain.expression == chain.expression)
        x = _find_relu_input(chain.expression) if is_new else None
        if x and x.depends_on_input and all(map(_is_affine, x.get_input_operations())):
            match = ConvReluMatch(conv, chain, x, chain.expression.substitute({x: INPUT}))
    return match


def is_followed_by_relu(conv: Convolution) -> bool:
    """Returns whether a ReLU follows `conv`, even if the values between them have other users."""
    visited = [conv.output]
    for value in visited:
        for node in value.users:
            expression = convert_equation(node.equation, list(map(_make_leaf, node.inputs)))
            if expression and _find_relu_input(expression) == INPUT:
                return True
            is_traversable = is_layout_change(node) or node.name in _PREACTIVATION_PRIMITIVES
            if is_traversable and len(visited) < _MAX_VISITED_VALUES:
                visited += node.outputs
    return False


def _make_leaf(value: Value) -> Expression:
    scalar = strip_broadcasts(value, 0).scalar
    return INPUT if scalar is None else Constant(scalar, value.dtype)


def _is_affine(operation: Operation) -> bool:
    """Returns whether it may precede the ReLU. An upper bound may, as in `max(min(x, 6), 0)`."""
    is_float = jnp.issubdtype(operation.dtype, jnp.floating)
    return is_float and operation.name in _PREACTIVATION_PRIMITIVES


def _find_relu_input(expression: Expression) -> Expression | None:
    """Returns `x` if `expression` is a ReLU of `x`, with or without an upper bound."""
    match expression.name, expression.operands:
        case "min", [x, Constant(value=bound)] | [Constant(value=bound), x] if bound > 0:
            return _find_relu_input(x)
        case "max", [x, Constant(value=0)] | [Constant(value=0), x]:
            return x
        case "clamp", [Constant(value=0), x, Constant(value=bound)] if bound > 0:
            return x
        case "select_n", [Operation(operands=[x, Constant(value=0)]) as condition, *cases]:
            zero, selected = cases[::-1] if condition.name in ("lt", "le") else cases
            is_zero = isinstance(zero, Constant) and zero.value == 0
            is_comparison = condition.name in ("lt", "le", "gt", "ge")
            return x if is_comparison and is_zero and selected == x else None
    return None
