"""Converts element-wise jaxprs to expressions."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from jax.extend import core

from lutjax.ops.common.expressions import ELEMENTWISE_FUNCTIONS, Constant, Expression, Operation
from lutjax.sharding.arrays import SHARDING_PRIMITIVES, is_traced

_ORDER_PRESERVING = SHARDING_PRIMITIVES | {"squeeze", "copy", "stop_gradient", "name"}
# Any other parameter, such as `out_dtype` or `accuracy`, must be unset.
_KNOWN_PARAMS = frozenset({"y", "new_dtype", "weak_type", "sharding"})


def has_known_params(equation: core.JaxprEqn) -> bool:
    """Returns whether an element-wise equation sets only parameters that `Operation` represents."""
    return all(name in _KNOWN_PARAMS or param is None for name, param in equation.params.items())


def convert_equation(equation: core.JaxprEqn, operands: Sequence[Expression]) -> Expression | None:
    """Returns the expression of `equation` applied to `operands`, or None if not element-wise.

    Inlines functions with custom derivatives, which include most activations.
    """
    name, params = equation.primitive.name, equation.params
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return convert_jaxpr(params["call_jaxpr"], operands)
    if name not in ELEMENTWISE_FUNCTIONS or not has_known_params(equation):
        return None
    aval: Any = equation.outvars[0].aval
    if name == "convert_element_type" and isinstance(constant := operands[0], Constant):
        return Constant(np.asarray(constant.value).astype(aval.dtype)[()], aval.dtype)
    exponent = (params["y"],) if name == "integer_pow" else ()
    return Operation(name, tuple(operands), aval.dtype, *exponent)


def convert_jaxpr(
    jaxpr: core.Jaxpr, arguments: Sequence[Expression], ignores_reshapes: bool = False
) -> Expression | None:
    """Returns the expression of a jaxpr's only output, or None if it is not element-wise.

    `ignores_reshapes` is valid for a function of one array whose result has the same size.
    """
    expressions: dict[Any, Expression | None] = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        expressions[variable] = _convert_constant(constant, variable.aval)

    def read_atom(atom: Any) -> Expression | None:
        if isinstance(atom, core.Literal):
            return _convert_constant(atom.val, atom.aval)
        return expressions.get(atom)

    for equation in jaxpr.eqns:
        operands = list(filter(None, map(read_atom, equation.invars)))
        if len(operands) < len(equation.invars) or len(equation.outvars) != 1:
            continue
        if equation.primitive.name == "jit":
            result = convert_jaxpr(equation.params["jaxpr"], operands, ignores_reshapes)
        elif _is_identity(equation) or (ignores_reshapes and _preserves_order(equation)):
            result = operands[0]
        else:
            result = convert_equation(equation, operands)
        expressions[equation.outvars[0]] = result
    return read_atom(jaxpr.outvars[0]) if len(jaxpr.outvars) == 1 and not jaxpr.effects else None


def _convert_constant(value: Any, aval: Any) -> Constant | None:
    if aval.shape or is_traced(value) or not isinstance(aval.dtype, np.dtype):
        return None
    return Constant(np.asarray(value, aval.dtype)[()], aval.dtype)


def is_reshape(equation: core.JaxprEqn) -> bool:
    """Returns whether it preserves the elements and their order, changing at most the shape."""
    name, params = equation.primitive.name, equation.params
    if name == "broadcast_in_dim":
        operand, output = (cast(Any, v.aval) for v in (equation.invars[0], equation.outvars[0]))
        dimensions = list(params["broadcast_dimensions"])
        return operand.size == output.size and dimensions == sorted(dimensions)
    return params["dimensions"] is None if name == "reshape" else name in _ORDER_PRESERVING


def _preserves_order(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name != "transpose":
        return is_reshape(equation)
    shape = cast(Any, equation.invars[0].aval).shape
    moved_axes = [axis for axis in equation.params["permutation"] if shape[axis] != 1]
    return moved_axes == sorted(moved_axes)


def _is_identity(equation: core.JaxprEqn) -> bool:
    """Returns whether it is a sharding annotation, or a broadcast that moves no axis."""
    if equation.primitive.name != "broadcast_in_dim":
        return equation.primitive.name in SHARDING_PRIMITIVES
    output: Any = equation.outvars[0].aval
    return tuple(equation.params["broadcast_dimensions"]) in ((), tuple(range(output.ndim)))
