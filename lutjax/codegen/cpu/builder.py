"""An `IRBuilder` that writes common instructions as text at once.

llvmlite's own keeps several objects for each instruction, and formats them later. That takes as
long as LLVM's compilation, and triggers full garbage collections.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

_BOOLEAN = ir.IntType(1)
_PREDICATES = {">": "gt", "<": "lt", "==": "eq", "!=": "ne", ">=": "ge", "<=": "le"}
_FOLDED_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "udiv": 1}
# The right operands for which the result is 0.
_ANNIHILATORS = {"mul": 0, "urem": 1}


class _Register(ir.Value):  # type: ignore[misc]
    """The result of an instruction."""

    def __init__(self, ir_type: ir.Type, reference: str) -> None:
        self.type, self._reference = ir_type, reference

    def get_reference(self) -> str:
        return self._reference


def _get_index(value: ir.Value) -> int | None:
    """Returns the value of a 64-bit constant, or None."""
    is_index = type(value) is ir.Constant and getattr(value.type, "width", 0) == 64
    return value.constant if is_index and type(value.constant) is int else None


def _format_operand(value: ir.Value) -> str:
    if (index := _get_index(value)) is not None:
        return f"i64 {index}"
    return f"{value.type} {value.get_reference()}"


def _make_methods(method: Callable[..., ir.Value], names: str) -> list[Any]:
    """Returns `method` with each of `names` as its first argument."""

    def bind_name(name: str) -> Callable[..., ir.Value]:
        return lambda builder, *operands: method(builder, name, *operands)

    return list(map(bind_name, names.split()))


class TextBuilder(ir.IRBuilder):  # type: ignore[misc]
    """Also folds index arithmetic, and reuses an equal pure instruction of the same block."""

    def __init__(self, block: ir.Block) -> None:
        super().__init__(block)
        self._register_count, self._results = 0, dict[tuple[ir.Block, str], _Register]()

    def _emit(self, ir_type: ir.Type, text: str) -> _Register:
        self._register_count += 1
        self._insert(f"%r{self._register_count} = {text}")
        return _Register(ir_type, f"%r{self._register_count}")

    def _emit_pure(self, ir_type: ir.Type, text: str) -> _Register:
        if (key := (self.block, text)) not in self._results:
            self._results[key] = self._emit(ir_type, text)
        return self._results[key]

    def _emit_binary(self, opcode: str, left: ir.Value, right: ir.Value) -> ir.Value:
        first, second = _get_index(left), _get_index(right)
        if first is not None and second is not None and opcode in _FOLDED_OPERATIONS:
            result = _FOLDED_OPERATIONS[opcode](first, second)
            return ir.Constant(left.type, (result + 2**63) % 2**64 - 2**63)
        if first is not None and opcode in ("add", "mul"):
            left, right, second = right, left, first
        if second is None:
            operand = right.get_reference()
        elif second == _RIGHT_IDENTITIES.get(opcode):
            return left
        elif second == _ANNIHILATORS.get(opcode):
            return ir.Constant(left.type, 0)
        else:
            operand = second
        return self._emit_pure(left.type, f"{opcode} {_format_operand(left)}, {operand}")

    def _emit_cast(self, opcode: str, value: ir.Value, ir_type: ir.Type) -> ir.Value:
        if str(value.type) == str(ir_type):
            return value
        return self._emit_pure(ir_type, f"{opcode} {_format_operand(value)} to {ir_type}")

    def _emit_comparison(self, kind: str, symbol: str, left: Any, right: Any) -> ir.Value:
        """`kind` has the first letters of the opcode and of the predicate."""
        is_equality = kind[0] == "i" and symbol in ("==", "!=")
        opcode = f"{kind[0]}cmp {'' if is_equality else kind[1]}{_PREDICATES[symbol]}"
        is_vector = isinstance(left.type, ir.VectorType)
        ir_type = ir.VectorType(_BOOLEAN, left.type.count) if is_vector else _BOOLEAN
        return self._emit_pure(
            ir_type, f"{opcode} {_format_operand(left)}, {right.get_reference()}"
        )

    def _emit_general(self, ir_type: ir.Type, opcode: str, *operands: ir.Value) -> ir.Value:
        return self._emit_pure(ir_type, f"{opcode} {', '.join(map(_format_operand, operands))}")

    add, sub, mul, udiv, urem, shl, lshr = _make_methods(
        _emit_binary, "add sub mul udiv urem shl lshr"
    )
    fadd, fsub, fmul, fdiv, and_, or_ = _make_methods(_emit_binary, "fadd fsub fmul fdiv and or")
    bitcast, zext, inttoptr, ptrtoint = _make_methods(_emit_cast, "bitcast zext inttoptr ptrtoint")
    icmp_signed, icmp_unsigned, fcmp_ordered, fcmp_unordered = _make_methods(
        _emit_comparison, "is iu fo fu"
    )

    def select(self, condition: ir.Value, on_true: ir.Value, on_false: ir.Value) -> ir.Value:
        return self._emit_general(on_true.type, "select", condition, on_true, on_false)

    def insert_element(self, vector: ir.Value, element: ir.Value, index: ir.Value) -> ir.Value:
        return self._emit_general(vector.type, "insertelement", vector, element, index)

    def shuffle_vector(self, first: ir.Value, second: ir.Value, indices: ir.Value) -> ir.Value:
        ir_type = first.type
        if indices.type.count != ir_type.count:
            ir_type = ir.VectorType(ir_type.element, indices.type.count)
        return self._emit_general(ir_type, "shufflevector", first, second, indices)

    def gep(self, pointer: ir.Value, indices: Sequence[ir.Value]) -> ir.Value:
        [index] = indices
        if _get_index(index) == 0:
            return pointer
        opcode = f"getelementptr {pointer.type.pointee},"
        return self._emit_general(pointer.type, opcode, pointer, index)

    def load(self, pointer: ir.Value, align: int | None = None) -> ir.Value:
        ir_type, suffix = pointer.type.pointee, f", align {align}" if align else ""
        return self._emit(ir_type, f"load {ir_type}, {_format_operand(pointer)}{suffix}")

    def store(self, value: ir.Value, pointer: ir.Value, align: int | None = None) -> None:
        suffix = f", align {align}" if align else ""
        self._insert(f"store {_format_operand(value)}, {_format_operand(pointer)}{suffix}")

    def call(self, function: ir.Value, arguments: Sequence[ir.Value]) -> ir.Value:
        ir_type, operands = function.type.pointee.return_type, map(_format_operand, arguments)
        text = f"call {ir_type} {function.get_reference()}({', '.join(operands)})"
        if not isinstance(ir_type, ir.VoidType):
            return self._emit(ir_type, text)
        self._insert(text)
        return _Register(ir_type, "")
