"""Element-wise expression trees: the epilogues of ops, as data that a kernel generator can read."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from lutjax.ops.common.hashing import compute_digest

ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Array]] = {
    name: getattr(lax, name)
    for name in (
        *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
        *("exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos"),
        *("pow", "integer_pow", "square", "sqrt", "rsqrt"),
        *("eq", "ne", "lt", "le", "gt", "ge", "is_finite"),
        *("log2", "fma", "fmuladd", "one_minus_square"),
    )
    if hasattr(lax, name)  # the last four are primitives from jax 0.12
} | {
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "not": lax.bitwise_not,
    "convert_element_type": lambda x: x,  # every result is cast
}
_MONOTONIC = ("add", "max", "min", "clamp", "tanh", "logistic", "exp", "convert_element_type")


class Expression:
    """A function of arrays of any shape. Argument 0, the input, is the output of a layer.

    Attributes:
        depends_on_input: whether it depends on argument 0.
        is_monotonic: whether it is known to be non-decreasing in argument 0.
    """

    name = ""
    operands: Sequence["Expression"] = ()
    depends_on_input = False
    is_monotonic = True

    def __call__(self, *arguments: Array) -> Array:
        """Evaluates it. 16-bit floats are widened to float32, as XLA itself may do."""
        results: dict[int, Array] = {}
        for node in self.walk():
            result = node._evaluate(arguments, [results[id(x)] for x in node.operands])
            results[id(node)] = result.astype(widen_dtype(result.dtype))
        return results[id(self)]

    def _evaluate(self, arguments: Sequence[Array], operands: Sequence[Array]) -> Array:
        raise NotImplementedError

    def walk(self, visited: set[int] | None = None) -> Iterator["Expression"]:
        """Yields each subexpression once, after its operands."""
        visited = set() if visited is None else visited
        if id(self) not in visited:
            visited.add(id(self))
            for operand in self.operands:
                yield from operand.walk(visited)
            yield self

    def get_input_operations(self) -> list["Operation"]:
        """Returns the operations between argument 0 and the result."""
        return [x for x in self.walk() if isinstance(x, Operation) and x.depends_on_input]

    def compose(self, arguments: Sequence["Expression"]) -> "Expression":
        """Returns the expression applied to other expressions."""
        return self.substitute({Argument(index): x for index, x in enumerate(arguments)})

    def substitute(self, replacements: Mapping["Expression", "Expression"]) -> "Expression":
        """Returns the expression with some of its subexpressions replaced."""
        results: dict[int, Expression] = {}
        for node in self.walk():
            result = node
            if isinstance(node, Operation):
                operands = tuple(results[id(operand)] for operand in node.operands)
                result = Operation(node.name, operands, node.dtype, *node.exponent)
            results[id(node)] = replacements.get(node, result)
        return results[id(self)]


@dataclasses.dataclass(frozen=True, repr=False)
class Argument(Expression):
    """A leaf that refers to an argument of the call."""

    index: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "depends_on_input", self.index == 0)

    def __repr__(self) -> str:
        return f"Argument(number={self.index!r})"  # hashed into the layer keys of format 1

    def _evaluate(self, arguments: Sequence[Array], operands: Sequence[Array]) -> Array:
        return arguments[self.index]


@dataclasses.dataclass(frozen=True, repr=False)
class Constant(Expression):
    """A leaf that holds a scalar."""

    value: Any
    dtype: DTypeLike

    def __repr__(self) -> str:
        return f"Constant(number={self.value!r}, dtype={self.dtype!r})"  # as in `Argument`

    def _evaluate(self, arguments: Sequence[Array], operands: Sequence[Array]) -> Array:
        return jnp.asarray(self.value, self.dtype)


class Operation(Expression):
    """An element-wise primitive applied to operand expressions. It is compared by structure."""

    def __init__(
        self, name: str, operands: tuple[Expression, ...], dtype: DTypeLike, *exponent: int
    ) -> None:
        self.name, self.operands, self.dtype, self.exponent = name, operands, dtype, exponent
        # Expressions share operands, so these are computed once, at construction.
        self._digest = compute_digest(name, operands, str(dtype), exponent)
        self.depends_on_input = any(operand.depends_on_input for operand in operands)
        preserves_order = name in _MONOTONIC or (name == "sub" and not operands[1].depends_on_input)
        self.is_monotonic = not self.depends_on_input or (
            preserves_order
            and jnp.issubdtype(dtype, jnp.floating)
            and all(operand.is_monotonic for operand in operands)
        )

    def __repr__(self) -> str:
        return self._digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def _evaluate(self, arguments: Sequence[Array], operands: Sequence[Array]) -> Array:
        arrays, bound = jnp.broadcast_arrays(*operands), self.operands[-1]
        if self.name == "max" and isinstance(bound, Constant) and bound.value == 0:
            # One instruction, where `max` takes four; NaN still propagates.
            result = lax.select(arrays[1] > arrays[0], arrays[1], arrays[0])
        else:
            result = ELEMENTWISE_FUNCTIONS[self.name](*arrays, *self.exponent)
        return result.astype(widen_dtype(self.dtype))


INPUT = Argument(0)


def widen_dtype(dtype: DTypeLike) -> DTypeLike:
    """Returns float32 for a 16-bit float dtype, and any other dtype unchanged."""
    return jnp.float32 if dtype in (jnp.float16, jnp.bfloat16) else dtype
