"""Emits an `Expression` inside a kernel."""

import math
import operator
from collections.abc import Callable, Container, Sequence

import numpy as np

from lutjax.codegen import functions
from lutjax.codegen.buffers import Buffer, Mask
from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.codegen.values import Operand, Value, make_value, select
from lutjax.ops.common.expressions import (
    INPUT,
    Argument,
    Constant,
    Expression,
    Operation,
    widen_dtype,
)

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg eq ne lt le gt ge".split()},  # noqa: SIM905
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert},
    **{"max": functions.maximum, "min": functions.minimum, "clamp": functions.clamp},
    "abs": functions.absolute,
    "sign": functions.sign,
    "square": lambda x: x * x,
    "integer_pow": functions.integer_power,
    "select_n": lambda condition, on_false, on_true: select(condition, on_true, on_false),
    "convert_element_type": lambda x: x,  # every result is cast
}
_FLOAT_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{
        name: getattr(functions, name)
        for name in ("exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc", "sqrt")
    },
    "div": operator.truediv,
    "rsqrt": lambda x: 1 / functions.sqrt(x),
    "exp2": lambda x: functions.exp(x * math.log(2)),
    "log2": lambda x: functions.log(x) / math.log(2),
    "is_finite": lambda x: functions.absolute(x) < math.inf,
    "fmuladd": functions.multiply_add,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
}


def emit_expression(expression: Expression, *arguments: Value) -> Value:
    """Computes what `expression(*arguments)` does.

    Raises:
        KernelUnavailableError: if it has an operation that kernels lack.
    """
    results: dict[int, Value] = {}
    for node in expression.walk():
        if isinstance(node, Argument):
            result = arguments[node.index]
        elif isinstance(node, Constant):
            result = make_value(np.asarray(node.value, node.dtype).item(), _get_dtype(node))
        else:
            assert isinstance(node, Operation)
            result = _emit_operation(node, [results[id(operand)] for operand in node.operands])
        results[id(node)] = result
    result = results[id(expression)]
    return make_value(result, result.dtype, arguments[0].lane_count)


def fold_affine_steps(expression: Expression, invariant_indices: Container[int]) -> Expression:
    """Makes one multiply-add of the steps that scale and shift argument 0, such as a BatchNorm.

    Its factor and its addend use only constants and the arguments at `invariant_indices`, so that
    a loop computes them once.
    """

    def is_invariant(node: Expression) -> bool:
        return all(x.index in invariant_indices for x in node.walk() if isinstance(x, Argument))

    def apply(name: str, *operands: Expression) -> Expression:
        return Operation(name, operands, np.dtype(np.float32))

    # -0 is the identity of addition.
    addend: Expression = Constant(-0.0, np.float32)
    factor: Expression = Constant(1, np.float32)
    last: Expression = INPUT
    step_count = 0
    operations = expression.get_input_operations()
    for operation in operations:
        others = [operand for operand in operation.operands if operand != last]
        if (
            operation.name not in ("add", "sub", "mul")
            or len(others) != 1
            or not is_invariant(others[0])
            or (operation.name == "sub" and operation.operands[0] != last)
            or sum(last in x.operands for x in operations) > 1
        ):
            break
        if operation.name == "mul":
            factor = apply("mul", factor, others[0])
        # A product with an addend of 0 would be NaN for an infinite factor.
        if operation.name != "mul" or isinstance(addend, Operation):
            addend = apply(operation.name, addend, others[0])
        last, step_count = operation, step_count + 1
    return (
        expression.substitute({last: apply("fmuladd", INPUT, factor, addend)})
        if step_count > 1
        else expression
    )


def can_emit(expression: Expression) -> bool:
    """Returns whether kernels have all its operations, and it has only floats and booleans."""
    nodes = [node for node in expression.walk() if isinstance(node, Constant | Operation)]
    dtypes = {np.dtype(widen_dtype(node.dtype)) for node in nodes}
    names = {node.name for node in nodes if isinstance(node, Operation)}
    return all(dtype.kind in "bf" for dtype in dtypes) and names <= {*_FUNCTIONS, *_FLOAT_FUNCTIONS}


def _get_dtype(node: Constant | Operation) -> np.dtype:
    if (dtype := np.dtype(widen_dtype(node.dtype))).kind not in "biuf":
        raise KernelUnavailableError(f"kernels do not compute in {dtype}")
    return dtype


def _emit_operation(operation: Operation, operands: Sequence[Value]) -> Value:
    name, dtype, first = operation.name, _get_dtype(operation), operands[0]
    is_float = first.dtype.kind == "f"
    function = _FUNCTIONS.get(name) or (_FLOAT_FUNCTIONS.get(name) if is_float else None)
    # XLA saturates a cast to an integer, and LLVM's would be undefined.
    is_saturating = is_float and dtype.kind in "iu"
    if not function or is_saturating or (name == "select_n" and first.dtype != bool):
        raise KernelUnavailableError(f"kernels have no `{name}` from {first.dtype} to {dtype}")
    return function(*operands, *operation.exponent).astype(dtype)


def select_row(operand: Buffer, *indices: Operand) -> Buffer:
    """Returns the last axis of an array that broadcasts against the leading `indices`.

    The array has either those leading axes, or none.
    """
    pairs = zip(indices, operand.shape[:-1], strict=False)
    return operand.at(*(functions.minimum(index, size - 1) for index, size in pairs))


def load_broadcast(row: Buffer, offset: Operand, mask: Mask) -> Value:
    """Loads a vector from a row, or the row's only element."""
    return row[0] if row.width == 1 else row.load(offset, mask)
