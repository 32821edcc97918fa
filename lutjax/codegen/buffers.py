"""Row-major arrays in memory, with scalar and vector loads and stores. Nothing is range-checked."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

from lutjax.codegen.values import (
    INDEX,
    Index,
    Operand,
    Value,
    call_function,
    get_builder,
    get_context,
    get_ir_type,
    get_type_suffix,
    is_equal,
    make_lane_indices,
    make_value,
    make_vector,
    select,
)

BYTE_POINTER = ir.PointerType(ir.IntType(8))
_INT32 = ir.IntType(32)
_CACHE_LINE_BYTES = 64
# Up to this stride, whole vectors and a shuffle are faster than a gather or a scatter.
MAX_SHUFFLED_STRIDE = 4
# A few elements are accessed as a vector of this size, which seldom crosses a cache line.
_NARROW_LANE_COUNT = 4
# The integers that hold the dtypes which have no arithmetic.
_STORAGE_DTYPES = {np.dtype(bool): np.uint8, np.dtype(jnp.bfloat16): np.uint16}
_STORAGE_DTYPES[np.dtype(np.float16)] = np.uint16

# The active lanes: the first few, those where a boolean scalar or vector is true, or None for all.
type Mask = int | Value | None


def convert_to_index(operand: Operand) -> Value:
    return operand.astype(INDEX) if isinstance(operand, Value) else make_value(operand, INDEX)


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """An array at `pointer`. Offsets are 64-bit, and 16-bit floats are loaded as float32."""

    pointer: ir.Value
    dtype: np.dtype
    shape: tuple[Value | int, ...] = ()

    @property
    def width(self) -> int:
        """The size of the last axis, which is static."""
        width = self.shape[-1]
        assert isinstance(width, int)
        return width

    @property
    def address(self) -> Value:
        return Value(get_builder().ptrtoint(self.pointer, get_ir_type(INDEX)), INDEX)

    def with_address(self, address: Value) -> "Buffer":
        return Buffer(get_builder().inttoptr(address.ir, BYTE_POINTER), self.dtype, self.shape)

    def view(self, dtype: DTypeLike) -> "Buffer":
        return Buffer(self.pointer, np.dtype(dtype), self.shape)

    def at(self, *indices: Operand) -> "Buffer":
        """Returns the subarray at the leading `indices`."""
        offset = convert_to_index(0)
        for index, size in zip(indices, self.shape, strict=False):
            offset = offset * size + convert_to_index(index)
        shape = self.shape[len(indices) :]
        return Buffer(self._get_pointer(math.prod(shape, start=offset)), self.dtype, shape)

    def shift(self, offset: Operand) -> "Buffer":
        """Returns the flat array that starts `offset` elements later."""
        return Buffer(self._get_pointer(offset), self.dtype)

    def __getitem__(self, offset: Operand) -> Value:
        """Loads the element at a flat offset, or gathers those at a vector of offsets."""
        if not isinstance(offset, Value) or offset.lane_count == 1:
            return self._decode(self._load_lanes(offset, 1, None))
        builder = get_builder()
        vector = ir.Constant(self._get_storage_type(offset.lane_count), ir.Undefined)
        for lane in range(offset.lane_count):
            element = self._load_lanes(offset.get_lane(lane), 1, None)
            vector = builder.insert_element(vector, element, _INT32(lane))
        return self._decode(vector)

    def __setitem__(self, offset: Operand, value: Value) -> None:
        self.store(offset, value)

    def load(self, offset: Operand, mask: Mask = None, stride: Index = 1) -> Value:
        """Loads a vector whose elements are `stride` apart. Inactive lanes are 0, and not read."""
        if isinstance(stride, Value) or stride > MAX_SHUFFLED_STRIDE:
            return self.shift(offset).gather(make_lane_indices().astype(INDEX) * stride, mask)
        lane_count = get_context().lane_count
        if stride == 1 and _is_narrow(mask):
            narrow = self._decode(self._load_lanes(offset, _NARROW_LANE_COUNT, mask))
            lanes = [min(lane, _NARROW_LANE_COUNT) for lane in range(lane_count)]
            return narrow.take_lanes(lanes, make_value(0, narrow.dtype, _NARROW_LANE_COUNT))
        if stride == 1:
            return self._decode(self._load_lanes(offset, lane_count, mask))
        wide = self._decode(self._load_lanes(offset, lane_count * stride, _spread(mask, stride)))
        return wide.take_lanes(range(0, wide.lane_count, stride))

    def gather(self, offsets: Value, mask: Mask) -> Value:
        """Loads the elements at a vector of offsets. Inactive lanes are 0, and not read."""
        ir_type, pointers = self._get_storage_type(offsets.lane_count), self._get_pointers(offsets)
        name = f"llvm.masked.gather.{get_type_suffix(ir_type)}.{get_type_suffix(pointers.type)}"
        active = _spread(mask, 1).ir
        return self._decode(
            call_function(name, ir_type, pointers, _INT32(1), active, ir_type(None))
        )

    def store(self, offset: Operand, value: Value, mask: Mask = None, stride: Index = 1) -> None:
        """Stores a scalar, or the active lanes of a vector `stride` elements apart."""
        if is_equal(stride, 1) and _is_narrow(mask) and value.lane_count > _NARROW_LANE_COUNT:
            value = value.take_lanes(range(_NARROW_LANE_COUNT))
        value = self._encode(value)
        if isinstance(stride, Value) or stride > MAX_SHUFFLED_STRIDE:
            offsets = make_lane_indices().astype(INDEX) * stride + convert_to_index(offset)
            pointer, operation, mask = self._get_pointers(offsets), "scatter", _spread(mask, 1)
        else:
            if stride > 1:
                value = value.take_lanes(np.arange(value.lane_count).repeat(stride).tolist())
                mask = _spread(mask, stride)
            pointer, operation = self._get_typed_pointer(offset, value.ir.type), "store"
        if (active := _convert_mask(mask, value.lane_count)) is None:
            get_builder().store(value.ir, pointer, align=self._get_alignment(value.lane_count))
            return
        suffix = f"{get_type_suffix(value.ir.type)}.{get_type_suffix(pointer.type)}"
        arguments = value.ir, pointer, _INT32(1), active.ir
        call_function(f"llvm.masked.{operation}.{suffix}", ir.VoidType(), *arguments)

    def store_compressed(self, offset: Operand, value: Value, mask: Value) -> None:
        """Stores the lanes where `mask` is true, next to each other."""
        vector = self._encode(value).ir
        pointer = self._get_typed_pointer(offset, vector.type.element)
        name = f"llvm.masked.compressstore.{get_type_suffix(vector.type)}"
        call_function(name, ir.VoidType(), vector, pointer, mask.ir)

    def increment_atomically(self, offset: Operand) -> Value:
        """Adds 1 to an integer that other threads update too, and returns its previous value."""
        one = make_value(1, self.dtype).ir
        pointer = self._get_typed_pointer(offset, one.type)
        return Value(get_builder().atomic_rmw("add", pointer, one, "monotonic"), self.dtype)

    def prefetch(self, offset: Index, count: int, cache_level: int = 1) -> None:
        """Starts to read `count` elements into a cache. They need not be valid memory."""
        step, hints = _CACHE_LINE_BYTES // self.dtype.itemsize, (0, 4 - cache_level, 1)
        # Rows of any other size are not aligned, and may end in one more line.
        for start in (*range(0, count, step), *([count - 1] if count % step else [])):
            pointer = self._get_pointer(offset + start)
            call_function("llvm.prefetch.p0i8", ir.VoidType(), pointer, *map(_INT32, hints))

    def _get_pointer(self, offset: Operand) -> ir.Value:
        index = convert_to_index(offset) if isinstance(offset, Value) else int(offset)
        return get_builder().gep(self.pointer, [make_value(index * self.dtype.itemsize, INDEX).ir])

    def _get_pointers(self, offsets: Value) -> ir.Value:
        addresses = offsets.astype(INDEX) * self.dtype.itemsize + self.address
        pointer_type = ir.VectorType(ir.PointerType(self._get_storage_type(1)), offsets.lane_count)
        return get_builder().inttoptr(addresses.ir, pointer_type)

    def _get_typed_pointer(self, offset: Operand, ir_type: ir.Type) -> ir.Value:
        return get_builder().bitcast(self._get_pointer(offset), ir.PointerType(ir_type))

    def _get_alignment(self, lane_count: int) -> int:
        itemsize = self.dtype.itemsize
        return max(itemsize, min(itemsize * lane_count, get_context().max_alignment))

    def _get_storage_type(self, lane_count: int) -> ir.Type:
        return get_ir_type(_STORAGE_DTYPES.get(self.dtype, self.dtype), lane_count)

    def _load_lanes(self, offset: Operand, lane_count: int, mask: Mask) -> ir.Value:
        ir_type = self._get_storage_type(lane_count)
        pointer = self._get_typed_pointer(offset, ir_type)
        builder, alignment = get_builder(), self._get_alignment(lane_count)
        if isinstance(mask, Value) and mask.lane_count == 1:
            start = builder.block
            with builder.if_then(mask.ir):
                loaded, end = builder.load(pointer, align=alignment), builder.block
            result = builder.phi(ir_type)
            result.add_incoming(loaded, end)
            result.add_incoming(ir_type(None), start)
            return result
        if (active := _convert_mask(mask, lane_count)) is None:
            return builder.load(pointer, align=alignment)
        name = f"llvm.masked.load.{get_type_suffix(ir_type)}.{get_type_suffix(pointer.type)}"
        return call_function(name, ir_type, pointer, _INT32(1), active.ir, ir_type(None))

    def _decode(self, stored: ir.Value) -> Value:
        value = Value(stored, _STORAGE_DTYPES.get(self.dtype, self.dtype))
        if self.dtype == jnp.bfloat16:
            return (value.astype(np.uint32) << 16).view(np.float32)
        if self.dtype == np.float16:
            return value.view(np.float16).astype(np.float32)
        return value.astype(self.dtype)

    def _encode(self, value: Value) -> Value:
        """Rounds float32 to a buffer's 16-bit floats. Any other value must have its dtype."""
        if self.dtype == jnp.bfloat16:
            bits = value.view(np.uint32)
            rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16  # ties go to the even number
            return select(value != value, 0x7FC0, rounded).astype(np.uint16)
        if self.dtype == np.float16:
            return value.astype(np.float16).view(np.uint16)
        value = make_value(value, self.dtype, value.lane_count)
        return value.astype(_STORAGE_DTYPES.get(self.dtype, self.dtype))


def _is_narrow(mask: Mask) -> bool:
    return isinstance(mask, int) and mask <= _NARROW_LANE_COUNT


def _spread(mask: Mask, stride: int) -> Value:
    """Returns the mask of the `stride` times as many elements that a strided access spans."""
    lane_count = get_context().lane_count
    active = _convert_mask(mask, lane_count)
    active = make_value(True, bool, lane_count) if active is None else active
    lanes = [
        lane_count if index % stride else index // stride for index in range(lane_count * stride)
    ]
    return active.take_lanes(lanes, make_value(False, bool, lane_count))


def _convert_mask(mask: Mask, lane_count: int) -> Value | None:
    if isinstance(mask, int):
        return None if mask >= lane_count else make_vector(np.arange(lane_count) < mask)
    return None if mask is None else make_value(mask, bool, lane_count)


def allocate_buffer(dtype: DTypeLike, *shape: int) -> Buffer:
    """Returns an uninitialised array on the stack, which lasts until the function returns."""
    builder, dtype = get_builder(), np.dtype(dtype)
    with builder.goto_entry_block():
        builder.position_at_start(builder.block)
        pointer = builder.alloca(ir.ArrayType(ir.IntType(8), math.prod(shape) * dtype.itemsize))
        pointer.align = _CACHE_LINE_BYTES
    return Buffer(builder.bitcast(pointer, BYTE_POINTER), dtype, shape)


@dataclasses.dataclass
class Scratch:
    """The heap memory that belongs to one thread during a stage. `byte_count` is in use."""

    base: Buffer
    byte_count: int = 0


_SCRATCH = contextvars.ContextVar[Scratch]("scratch")


@contextlib.contextmanager
def use_scratch(base: Buffer) -> Iterator[Scratch]:
    token = _SCRATCH.set(Scratch(base.view(np.uint8)))
    try:
        yield _SCRATCH.get()
    finally:
        _SCRATCH.reset(token)


def allocate_scratch(dtype: DTypeLike, *shape: int) -> Buffer:
    """Like `allocate_buffer`, for an array that is too large for a thread's stack."""
    scratch, size = _SCRATCH.get(), math.prod(shape) * np.dtype(dtype).itemsize
    pointer = scratch.base.shift(scratch.byte_count).pointer
    scratch.byte_count += size + -size % _CACHE_LINE_BYTES
    return Buffer(pointer, np.dtype(dtype), shape)


def make_constant_buffer(array: np.ndarray) -> Buffer:
    """Returns a read-only copy of `array` that is part of the program."""
    module, data = get_builder().module, bytearray(array.tobytes())
    ir_type = ir.ArrayType(ir.IntType(8), len(data))
    variable = ir.GlobalVariable(module, ir_type, module.get_unique_name("constant"))
    variable.initializer, variable.global_constant = ir_type(data), True
    variable.linkage, variable.align = "private", _CACHE_LINE_BYTES
    return Buffer(get_builder().bitcast(variable, BYTE_POINTER), array.dtype, array.shape)
