"""Typed scalars and vectors, whose operators emit instructions into the current function."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

INDEX, _INDEX_TYPE = np.dtype(np.int64), ir.IntType(64)

type Operand = Value | int | float | np.generic
type Index = Value | int


@dataclasses.dataclass(frozen=True)
class Context:
    """The function that is being emitted, and what a kernel may know of its target.

    Attributes:
        lane_count: the number of elements in a vector, which is that of float32 in a register.
        register_count: the number of vector registers.
        has_masked_loads: whether a masked load of any dtype is one instruction.
        add_byte_products: maps `(sums, unsigned, signed)`, all int32 vectors, to `sums` plus the
            dot product of each lane's four bytes.
        max_unsigned_byte: the largest unsigned byte that it takes, 127 or 255.
        max_alignment: a vector in memory is aligned to its size, up to this many bytes.
        pin_value: keeps the computation of a float32 value from moving into a later branch, where
            it would hold all its operands in registers.
    """

    builder: ir.IRBuilder
    lane_count: int
    register_count: int
    has_masked_loads: bool
    add_byte_products: Callable[["Value", "Value", "Value"], "Value"]
    max_unsigned_byte: int
    max_alignment: int = 1
    pin_value: Callable[["Value"], None] = lambda value: None


_CONTEXT = contextvars.ContextVar[Context]("context")
get_context = _CONTEXT.get


@contextlib.contextmanager
def use_context(context: Context) -> Iterator[None]:
    token = _CONTEXT.set(context)
    try:
        yield
    finally:
        _CONTEXT.reset(token)


def get_builder() -> ir.IRBuilder:
    return get_context().builder


def get_ir_type(dtype: DTypeLike, lane_count: int = 1) -> ir.Type:
    return _build_ir_type(np.dtype(dtype), lane_count)


@functools.cache
def _build_ir_type(dtype: np.dtype, lane_count: int) -> ir.Type:
    if dtype.kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return element if lane_count == 1 else ir.VectorType(element, lane_count)


def call_function(name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls an intrinsic or an external function, which is declared at its first use."""
    builder = get_builder()
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def get_type_suffix(ir_type: ir.Type) -> str:
    """Returns the name of a type in an overloaded intrinsic's name."""
    if isinstance(ir_type, ir.VectorType):
        return f"v{ir_type.count}{get_type_suffix(ir_type.element)}"
    if isinstance(ir_type, ir.PointerType):
        return f"p0{get_type_suffix(ir_type.pointee)}"
    return str(ir_type.intrinsic_name)


def _make_operator(
    float_name: str | None, integer_name: str | None, is_reflected: bool = False
) -> Any:
    def emit_operator(self: "Value", other: Operand) -> "Value":
        left, right = unify(other, self) if is_reflected else unify(self, other)
        if not (name := float_name if left.dtype.kind == "f" else integer_name):
            raise TypeError(f"The operator {float_name or integer_name} rejects {left.dtype}.")
        return Value(getattr(get_builder(), name)(left.ir, right.ir), left.dtype)

    return emit_operator


def _make_comparison(symbol: str) -> Any:
    def emit_comparison(self: "Value", other: Operand) -> "Value":
        (left, right), builder = unify(self, other), get_builder()
        if left.dtype.kind == "f":
            compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if left.dtype.kind == "i" else builder.icmp_unsigned
        return Value(compare(symbol, left.ir, right.ir), np.dtype(bool))

    return emit_comparison


class Value:
    """A scalar or a vector in a kernel.

    Operands must have one dtype, which a Python number adopts, and a scalar is broadcast to a
    vector. `//`, `%` and `>>` take non-negative integers.
    """

    __array_ufunc__ = None  # NumPy scalars defer to the reflected operators

    def __init__(self, ir_value: ir.Value, dtype: DTypeLike) -> None:
        self.ir, self.dtype = ir_value, np.dtype(dtype)
        self.lane_count: int = ir_value.type.count if type(ir_value.type) is ir.VectorType else 1

    __add__ = __radd__ = _make_operator("fadd", "add")
    __mul__ = __rmul__ = _make_operator("fmul", "mul")
    __sub__, __rsub__ = _make_operator("fsub", "sub"), _make_operator("fsub", "sub", True)
    __truediv__, __rtruediv__ = _make_operator("fdiv", None), _make_operator("fdiv", None, True)
    __floordiv__, __mod__ = _make_operator(None, "udiv"), _make_operator(None, "urem")
    __lshift__, __rshift__ = _make_operator(None, "shl"), _make_operator(None, "lshr")
    __and__ = __rand__ = _make_operator(None, "and_")
    __or__ = __ror__ = _make_operator(None, "or_")
    __lt__, __le__, __gt__, __ge__ = map(_make_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _make_comparison("=="), _make_comparison("!=")
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return self * -1

    def __invert__(self) -> "Value":
        return Value(get_builder().not_(self.ir), self.dtype)

    def __divmod__(self, other: Operand) -> tuple["Value", "Value"]:
        return self // other, self % other

    def __bool__(self) -> bool:
        raise TypeError("A Value is known only at run time. Use `when` or `select`.")

    def astype(self, dtype: DTypeLike) -> "Value":
        """Converts as NumPy does. A float that is converted to an integer must be in its range."""
        old, new = self.dtype, np.dtype(dtype)
        if new == old:
            return self
        if new.kind == "b":
            return self != 0
        if "f" in (old.kind, new.kind) and old.kind != new.kind:
            name = "fptosi" if old.kind == "f" else "sitofp" if old.kind == "i" else "uitofp"
        elif new.kind == "f":
            name = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif new.itemsize < old.itemsize:
            name = "trunc"
        else:
            name = "sext" if old.kind == "i" else "zext"
        return Value(getattr(get_builder(), name)(self.ir, get_ir_type(new, self.lane_count)), new)

    def view(self, dtype: DTypeLike) -> "Value":
        """Reinterprets the bits as another dtype of the same size."""
        return Value(get_builder().bitcast(self.ir, get_ir_type(dtype, self.lane_count)), dtype)

    def get_lane(self, lane: int) -> "Value":
        return Value(get_builder().extract_element(self.ir, ir.IntType(32)(lane)), self.dtype)

    def set_lane(self, lane: int, element: "Value") -> "Value":
        index = ir.IntType(32)(lane)
        return Value(get_builder().insert_element(self.ir, element.ir, index), self.dtype)

    def take_lanes(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Returns the elements at `lanes` of this vector, or of its concatenation with `other`."""
        indices = make_vector(np.array(lanes, np.int32)).ir
        second = self if other is None else other
        return Value(get_builder().shuffle_vector(self.ir, second.ir, indices), self.dtype)


def make_value(operand: Operand, dtype: DTypeLike, lane_count: int = 1) -> Value:
    """Returns a number or a `Value` of `dtype`, broadcast to `lane_count` lanes."""
    if type(operand) is int and dtype is INDEX and lane_count == 1:  # the commonest case, made fast
        return Value(ir.Constant(_INDEX_TYPE, operand), INDEX)
    if not isinstance(operand, Value):
        return make_vector(np.full(lane_count, operand, dtype))
    if operand.dtype != dtype or operand.lane_count not in (1, lane_count):
        actual = f"{operand.lane_count} x {operand.dtype}"
        raise TypeError(f"Expected {lane_count} x {np.dtype(dtype)}; got {actual}.")
    if operand.lane_count == lane_count:
        return operand
    vector = ir.Constant(get_ir_type(dtype, lane_count), ir.Undefined)
    vector = get_builder().insert_element(vector, operand.ir, ir.IntType(32)(0))
    return Value(vector, dtype).take_lanes([0] * lane_count)


def is_equal(index: Index, constant: int) -> bool:
    """Returns whether `index` is known to equal `constant` when the kernel is compiled."""
    return isinstance(index, int | np.integer) and index == constant


def make_vector(elements: np.ndarray) -> Value:
    """Returns a constant vector, or a scalar if there is one element."""
    return _build_vector(elements.tobytes(), elements.dtype)


@functools.lru_cache(4096)
def _build_vector(data: bytes, dtype: np.dtype) -> Value:
    elements = np.frombuffer(data, dtype)
    values = (elements.astype(int) if elements.dtype == bool else elements).tolist()
    ir_type = get_ir_type(elements.dtype, len(values))
    return Value(ir.Constant(ir_type, values if len(values) > 1 else values[0]), elements.dtype)


def make_lane_indices() -> Value:
    """Returns the int32 vector 0, 1, 2 and so on."""
    return make_vector(np.arange(get_context().lane_count, dtype=np.int32))


def make_lane_mask(count: Operand) -> Value:
    """Returns whether each lane's index is below `count`, which fits in 32 bits."""
    return make_lane_indices() < (count.astype(np.int32) if isinstance(count, Value) else count)


def unravel_index(index: Value, shape: Sequence[Index]) -> list[Value]:
    """Returns row-major coordinates. The first is not reduced, so `shape[0]` is not read."""
    coordinates = list[Value]()
    for size in shape[:0:-1]:
        index, remainder = divmod(index, size)
        coordinates.insert(0, remainder)
    return [index, *coordinates]


def is_index_inside(index: Value, size: Index) -> Value:
    """Returns `0 <= index < size`, with one comparison."""
    unsigned = np.dtype(f"u{index.dtype.itemsize}")
    return index.view(unsigned) < (size.view(unsigned) if isinstance(size, Value) else size)


def unify(*operands: Operand) -> list[Value]:
    """Returns the operands with one dtype and lane count. Integers alone are indices."""
    dtype, lane_count = INDEX, 1
    for operand in reversed(operands):
        if isinstance(operand, Value):
            dtype, lane_count = operand.dtype, max(lane_count, operand.lane_count)
    return [make_value(operand, dtype, lane_count) for operand in operands]


def select(condition: Value, on_true: Operand, on_false: Operand) -> Value:
    cases = unify(on_true, on_false)
    lane_count = max(condition.lane_count, cases[0].lane_count)
    first, second = (make_value(case, case.dtype, lane_count) for case in cases)
    return Value(get_builder().select(condition.ir, first.ir, second.ir), first.dtype)
