"""Compiles a kernel to a handler of XLA's foreign function interface, and calls it from JAX."""

import ctypes
import functools
import hashlib
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from llvmlite import ir

from lutjax.codegen.buffers import Buffer, use_scratch
from lutjax.codegen.control import loop, when
from lutjax.codegen.cpu import abi, threads
from lutjax.codegen.cpu.abi import CallFrame, get_field, get_memory, read_field
from lutjax.codegen.cpu.availability import get_machine
from lutjax.codegen.cpu.huge_pages import ADVISE_NAME, compile_advice, emit_huge_page_request
from lutjax.codegen.cpu.machine import Machine
from lutjax.codegen.cpu.threads import WORD, call_native
from lutjax.codegen.kernel import Kernel, KernelUnavailableError
from lutjax.codegen.values import INDEX, Value, get_builder, make_value


class BufferType(NamedTuple):
    """What is static of a buffer. `width` is the size of its last axis, or None."""

    dtype: np.dtype
    rank: int
    width: int | None


class Signature(NamedTuple):
    """The types of the leaves of `(operands, results)`, and the structure of that pair."""

    types: tuple[BufferType, ...]
    tree: PyTreeDef

    @classmethod
    def from_arrays(cls, operands: Any, results: Any) -> "Signature":
        leaves, tree = jax.tree.flatten((operands, results))
        return cls(tuple(BufferType(x.dtype, len(x.shape), x.shape[-1]) for x in leaves), tree)


class Handler(NamedTuple):
    """A compiled kernel. Its `name` is a digest of its code, which JAX's caches can rely on."""

    name: str
    address: int


def call_kernel(kernel: Kernel, operands: Any, result_types: Any) -> Any:
    """Runs `kernel` on the pytree `operands`, and returns a pytree like `result_types`.

    Every array must have at least one axis, and no symbolic size.

    Raises:
        KernelUnavailableError: if the kernel cannot be built for this machine, or registered.
    """
    handler = build_handler(kernel, Signature.from_arrays(operands, result_types), get_machine())
    results, tree = jax.tree.flatten(result_types)
    return jax.tree.unflatten(
        tree, jax.ffi.ffi_call(handler.name, results)(*jax.tree.leaves(operands))
    )


def build_handler(kernel: Kernel, signature: Signature, machine: Machine) -> Handler:
    """Returns the handler of `kernel`, which is registered with XLA."""
    if not kernel.has_static_widths:
        signature = signature._replace(types=tuple(x._replace(width=None) for x in signature.types))
    return _build_handler(kernel, signature, machine)


@functools.cache
def _build_handler(kernel: Kernel, signature: Signature, machine: Machine) -> Handler:
    try:
        text = str(_build_module(kernel, signature, machine))
        return _compile_handler(text, machine, kernel.compiles_quickly)
    except KernelUnavailableError:
        raise
    except Exception as error:
        raise KernelUnavailableError(f"the kernel cannot be built ({error!r:.200})") from error


@functools.cache
def _compile_handler(text: str, machine: Machine, is_quick: bool) -> Handler:
    symbols = {
        threads.RUN_STAGE_NAME: threads.compile_runtime(machine),
        ADVISE_NAME: compile_advice(machine),
    }
    address = machine.compile_module(text, symbols, "handler", is_quick)
    content = repr((text, machine.triple, machine.cpu, sorted(machine.features)))
    name = f"lutjax_{hashlib.sha256(content.encode()).hexdigest()[:24]}"
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address))
    jax.ffi.register_ffi_target(name, capsule, platform="cpu")
    return Handler(name, address)


def _build_module(kernel: Kernel, signature: Signature, machine: Machine) -> ir.Module:
    module = ir.Module()

    def define_stage(index: int) -> tuple[ir.Function, int]:
        """Returns the stage's function, and the size of its scratch memory."""
        with machine.define_function(module, f"stage{index}", threads.STAGE_TYPE) as function:
            frame, start, stop, address = (Value(argument, INDEX) for argument in function.args)
            with use_scratch(get_memory(address)) as scratch:
                kernel.list_stages(*_read_buffers(frame, signature))[index].run(loop(start, stop))
            get_builder().ret_void()
        function.linkage = "internal"
        return function, scratch.byte_count

    with machine.define_function(module, "handler", ir.FunctionType(WORD, [WORD])) as handler:
        frame = Value(handler.args[0], INDEX)
        _answer_metadata_query(frame)
        operands, results = _read_buffers(frame, signature)
        for result in jax.tree.leaves(results):
            emit_huge_page_request(result)
        for index, (item_count, item_cost, _) in enumerate(kernel.list_stages(operands, results)):
            stage, scratch_size = define_stage(index)
            sizes = item_count, item_count * item_cost, scratch_size
            error = call_native(threads.RUN_STAGE_NAME, frame, threads.get_address(stage), *sizes)
            with when(error != 0):
                get_builder().ret(error.ir)
        get_builder().ret(WORD(0))
    return module


def _read_buffers(frame: Value, signature: Signature) -> Any:
    """Returns `(operands, results)`, with a `Buffer` for each array."""
    operand_count, buffers = signature.tree.children()[0].num_leaves, []
    for index, (dtype, rank, width) in enumerate(signature.types):
        is_operand = index < operand_count
        addresses = read_field(frame, CallFrame.operands if is_operand else CallFrame.results)
        address = get_memory(addresses)[index if is_operand else index - operand_count]
        sizes = get_memory(read_field(address, abi.XlaBuffer.dims))
        data = get_memory(read_field(address, abi.XlaBuffer.data))
        shape = *(sizes[i] for i in range(rank - 1)), sizes[rank - 1] if width is None else width
        buffers.append(Buffer(data.pointer, dtype, shape))
    return signature.tree.unflatten(buffers)


def _answer_metadata_query(frame: Value) -> None:
    """XLA calls a handler without buffers when it is registered, to learn its version."""
    extension = read_field(frame, CallFrame.extension)
    with (
        when(extension != 0),
        when(read_field(extension, abi.Extension.type) == abi.METADATA_EXTENSION_TYPE),
    ):
        metadata = read_field(extension, abi.Extension.metadata)
        fields = abi.Metadata.major, abi.Metadata.minor, abi.Metadata.traits
        for field, value in zip(fields, (*abi.API_VERSION, 0), strict=True):
            get_field(metadata, field)[0] = make_value(value, np.int32)
        get_builder().ret(WORD(0))
