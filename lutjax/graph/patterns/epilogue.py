"""Matches the bias, normalisation and activation that can be fused into a layer's last loop."""

import jax.numpy as jnp

from lutjax.graph.nodes import Value
from lutjax.graph.patterns.elementwise import ElementwiseChain, find_chains
from lutjax.ops.common.expressions import INPUT, Argument, Constant, Expression, Operation

# XLA splits a fused loop at an expensive operation, and then computes the layer twice.
_FUSIBLE = ("add", "sub", "mul", "neg", "abs", "max", "min", "clamp", "convert_element_type")
_SMOOTH = ("tanh", "logistic", "erf", "erfc", "square", "integer_pow", "div")


def match_epilogue(layer: Value, channel_axis: int) -> ElementwiseChain:
    """Returns the longest fusible chain after `layer` whose intermediates have no other users.

    Its operands are distinct. The `value` of each has one element, or one element per channel.
    """
    epilogue = ElementwiseChain(layer, INPUT)
    for chain in find_chains(layer):
        shapes, dtype = (operand.value.shape for operand in chain.operands), chain.output.dtype
        if any(n != 1 for shape in shapes for axis, n in enumerate(shape) if axis != channel_axis):
            break
        # A narrowing cast must round, and the fused loop would not.
        if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < layer.dtype.itemsize:
            break
        if chain.is_closed and is_continuous(chain.expression):
            epilogue = chain
    operands = list(dict.fromkeys(epilogue.operands))
    arguments = [INPUT, *(Argument(1 + operands.index(x)) for x in epilogue.operands)]
    expression = epilogue.expression.compose(arguments)
    return ElementwiseChain(epilogue.output, expression, tuple(operands))


def is_continuous(expression: Expression, allows_smooth: bool = False) -> bool:
    """Returns whether `expression` is continuous in argument 0, and cheap unless `allows_smooth`.

    A discontinuity would amplify a rounding error into a mismatch with the original function.
    """
    names, results = _FUSIBLE + _SMOOTH * allows_smooth, dict[Expression, bool]()
    for operation in expression.get_input_operations():
        is_listed = operation.name in names and jnp.issubdtype(operation.dtype, jnp.floating)
        has_pole = operation.name == "div" and operation.operands[1].depends_on_input
        operands = operation.operands if is_listed else _match_leaky_relu(operation)
        if allows_smooth and not operands:
            operands = _match_elu(operation)
        has_pole |= min(operation.exponent, default=0) < 0
        is_valid = bool(operands) and not has_pole
        results[operation] = is_valid and all(results.get(operand, True) for operand in operands)
    return results.get(expression, True)


def _match_leaky_relu(operation: Operation) -> list[Expression]:
    """Returns `x` and the factors if `operation` is `where(x > 0, x, slope * x)`, or else `[]`."""
    match operation:
        case Operation(
            name="select_n",
            operands=[
                Operation(name="ge" | "gt", operands=[x, Constant(value=0)]),
                Operation(name="mul", operands=factors),
                on_true,
            ],
        ) if on_true is x and any(factor is x for factor in factors):
            return [x, *factors]
    return []


def _match_elu(operation: Operation) -> list[Expression]:
    """Returns `[x]` if `operation` is `where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))`."""
    match operation:
        case Operation(
            name="select_n",
            operands=[
                Operation(name="gt", operands=[x, Constant(value=0)]) as condition,
                Operation(
                    name="mul", operands=[Constant(), Operation(name="expm1", operands=[inner])]
                ),
                on_true,
            ],
        ) if on_true == x and inner.name == "select_n" and inner.operands[:2] == (condition, x):
            return [x]
    return []
