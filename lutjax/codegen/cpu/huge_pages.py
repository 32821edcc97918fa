"""Asks Linux for huge pages, for the arrays that kernels gather from and for fresh temporaries.

With 4 kB pages nearly every row that a lookup reads misses the TLB, which costs it a sixth. XLA
allocates all temporaries of a call at once. From 32 MB on they are mapped anew at each call, and
their page faults can take as long as the arithmetic.
"""

import ctypes
import functools
import math
import mmap
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from lutjax.codegen.buffers import Buffer, allocate_buffer, make_constant_buffer
from lutjax.codegen.control import when
from lutjax.codegen.cpu.machine import Machine
from lutjax.codegen.cpu.threads import WORD, call_native, get_library_symbols
from lutjax.codegen.functions import maximum
from lutjax.codegen.values import INDEX, Value, get_builder, make_value
from lutjax.sharding.arrays import is_traced

ADVISE_NAME = "lutjax_advise_huge_pages"
_MIN_BYTES, _MIN_RESULT_BYTES = 2**23, 2**20
# The ioctl, from Linux 6.11, that finds the mapping at an address, and the size of its structure.
_PROCMAP_QUERY, _QUERY_WORDS = 0xC0686611, 13
_MADV_COLLAPSE = 25  # from Linux 6.1. Older kernels reject it, which does no harm.


def request_huge_pages(arrays: Iterable[jax.Array]) -> None:
    """Starts to move `arrays`, whose contents and addresses stay the same, in another thread."""
    concrete_arrays = (x for x in arrays if isinstance(x, jax.Array) and not is_traced(x))
    shards = (s for x in concrete_arrays if x.nbytes >= _MIN_BYTES for s in x.addressable_shards)
    buffers = [shard.data for shard in shards if shard.device.platform == "cpu"]
    if buffers and sys.platform == "linux":
        threading.Thread(target=_collapse_pages, args=[buffers], name="lutjax huge pages").start()


def _collapse_pages(buffers: Iterable[jax.Array]) -> None:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    for buffer in buffers:
        try:
            address = buffer.block_until_ready().unsafe_buffer_pointer()
        except RuntimeError:  # it was deleted, or its computation failed
            continue
        start = address + -address % mmap.PAGESIZE
        madvise(start, (address + buffer.nbytes - start) & -mmap.PAGESIZE, _MADV_COLLAPSE)


def emit_huge_page_request(result: Buffer) -> None:
    """If a large result is still untouched, advises huge pages for the mapping that has it."""
    if sys.platform == "linux":
        size: Any = math.prod(result.shape, start=make_value(result.dtype.itemsize, INDEX))
        call_native(ADVISE_NAME, result.address, size)


@functools.cache
def compile_advice(machine: Machine) -> int:
    """Returns the address of the function `ADVISE_NAME`, which all kernels share."""
    module = ir.Module()
    with machine.define_function(module, "advise", ir.FunctionType(WORD, [WORD] * 2)) as function:
        if sys.platform == "linux":
            _advise_huge_pages(*(Value(argument, INDEX) for argument in function.args))
        get_builder().ret(WORD(0))
    return machine.compile_module(str(module), get_library_symbols(), "advise")


def _advise_huge_pages(address: Value, byte_count: Value) -> None:
    with when(byte_count >= _MIN_RESULT_BYTES):
        start, end = address & -mmap.PAGESIZE, address + byte_count
        is_resident = allocate_buffer(np.uint8, 1)
        is_resident[0] = make_value(1, np.uint8)
        call_native(
            "lutjax_mincore", (end - byte_count // 2) & -mmap.PAGESIZE, 1, is_resident.address
        )
        with when(is_resident[0] & 1 == 0):
            # The query replaces the result's bounds by the mapping's. If it fails, they stay.
            query = allocate_buffer(INDEX, _QUERY_WORDS)
            for index, value in enumerate([8 * _QUERY_WORDS, 0, start, start, end, *[0] * 8]):
                query[index] = make_value(value, INDEX)
            path = make_constant_buffer(np.frombuffer(b"/proc/self/maps\0", np.uint8))
            file = call_native("lutjax_open", path.address, os.O_RDONLY | os.O_CLOEXEC)
            call_native("lutjax_ioctl", file, _PROCMAP_QUERY, query.address)
            call_native("lutjax_close", file)
            call_native(
                "lutjax_madvise", query[3], maximum(query[4], end) - query[3], mmap.MADV_HUGEPAGE
            )
