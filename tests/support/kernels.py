"""Runs kernels outside XLA, on buffers between inaccessible pages, and for narrower processors."""

import ctypes
import dataclasses
import mmap
import re
import sys

import jax
import numpy as np
import pytest

from lutjax.codegen.cpu import abi
from lutjax.codegen.cpu.handler import Signature, build_handler
from lutjax.codegen.cpu.machine import get_host_machine

HOST = get_host_machine()
MACHINES = {"host": HOST}
if HOST.has_avx512:
    features = frozenset({"64bit", "avx", "avx2", "bmi", "bmi2", "cmov", "f16c", "fma", "popcnt"})
    features |= {name for name in HOST.features if name.startswith(("cx", "sse", "ssse"))} - {
        "sse4a"
    }
    MACHINES["avx2"] = dataclasses.replace(HOST, cpu="haswell", features=features)

requires_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="kernels are for the CPU")
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


def list_kernel_names(function, *args):
    return re.findall(r"@(lutjax_[0-9a-f]{24})", jax.jit(function).lower(*args).as_text())


def allocate_guarded(shape, dtype, is_at_end):
    """Returns an array that starts, or ends, at a page that faults on any access."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner_size = size + -size % page
    memory = np.frombuffer(mmap.mmap(-1, inner_size + 2 * page), np.uint8)
    for offset in (0, page + inner_size):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (inner_size - size) * is_at_end
    return memory[start : start + size].view(dtype).reshape(shape)


def call_handler(address, operands, results):
    """Calls a handler on NumPy arrays, with a thread pool that has no threads."""
    references = []

    def get_address(structure):
        references.append(structure)
        return ctypes.addressof(structure)

    def describe_arrays(arrays):
        sizes = [get_address((ctypes.c_int64 * x.ndim)(*x.shape)) for x in arrays]
        pairs = zip(arrays, sizes, strict=True)
        buffers = [get_address(abi.XlaBuffer(data=x.ctypes.data, dims=dims)) for x, dims in pairs]
        return get_address((ctypes.c_int64 * len(buffers))(*buffers))

    function_type = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    do_nothing = function_type(lambda arguments: 0)
    api = abi.Api(get_thread_count=ctypes.cast(do_nothing, ctypes.c_void_p).value)
    frame = abi.CallFrame(
        api=get_address(api), operands=describe_arrays(operands), results=describe_arrays(results)
    )
    assert function_type(address)(get_address(frame)) == 0


def call_between_guards(machine, kernel, operands, result_types):
    """Like `call_kernel`, for concrete arrays. It runs with each buffer against either guard."""
    handler = build_handler(kernel, Signature.from_arrays(operands, result_types), machine)
    types, tree = jax.tree.flatten(result_types)
    for is_at_end in (False, True):
        inputs = []
        for array in jax.tree.leaves(operands):
            inputs.append(allocate_guarded(array.shape, array.dtype, is_at_end))
            inputs[-1][...] = array
        results = [allocate_guarded(result.shape, result.dtype, is_at_end) for result in types]
        for result in results:
            result[...] = np.array(12345).astype(
                result.dtype
            )  # shows an element that is not written
        call_handler(handler.address, inputs, results)
    return tree.unflatten(results)
