"""Runs CUDA kernels without a GPU, and assembles them if `ptxas` is installed."""

import functools
import os
import re
import subprocess
import sysconfig
from pathlib import Path

import jax
import pytest
from llvmlite import ir

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import when
from lutjax.codegen.cpu.handler import call_kernel
from lutjax.codegen.cuda import availability, ptx
from lutjax.codegen.cuda.emulation import EmulatedKernel
from lutjax.codegen.cuda.grid import StaticSignature
from lutjax.codegen.values import INDEX, Value, call_function, get_builder, get_ir_type
from lutjax.ops.common import op as op_module
from lutjax.ops.common.target import CUDA

PTXAS = next(Path(sysconfig.get_path("platlib")).glob("nvidia/*/bin/ptxas"), None)
ARCHITECTURES = "sm_75", "sm_80", "sm_90"


@functools.cache
def assert_assembles_without_spills(text):
    for architecture in ARCHITECTURES:
        command = [PTXAS, "-v", f"-arch={architecture}", "-o", os.devnull, "-"]
        process = subprocess.run(command, input=text, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        sizes = re.findall(r"(\d+) bytes (?:spill|stack frame)", process.stderr)
        assert set(sizes) == {"0"}, process.stderr


def _prepare_emulation(kernel, operands, result_types):
    signature = StaticSignature.from_arrays(operands, result_types)
    if PTXAS:
        assert_assembles_without_spills(ptx.compile_kernel(kernel, signature).ptx)
    return EmulatedKernel(kernel, signature)


def _trap_misaligned_accesses(patch):
    """A GPU faults on a vector that is not aligned to its size, and a CPU mostly does not."""
    get_pointer = Buffer._get_typed_pointer

    def get_checked_pointer(buffer, offset, ir_type):
        pointer = get_pointer(buffer, offset, ir_type)
        address = Value(get_builder().ptrtoint(pointer, get_ir_type(INDEX)), INDEX)
        if (
            alignment := buffer._get_alignment(getattr(ir_type, "count", 1))
        ) > buffer.dtype.itemsize:
            with when(address % alignment != 0):
                call_function("llvm.trap", ir.VoidType())
        return pointer

    patch.setattr(Buffer, "_get_typed_pointer", get_checked_pointer)


@pytest.fixture
def run_cuda_form():
    """Returns a function that runs an op's CUDA kernels: on a card, or else between guard pages."""
    from tests.support.kernels import HOST, call_between_guards

    def launch_kernel(kernel, operands, result_types):
        emulated = _prepare_emulation(kernel, operands, result_types)
        with pytest.MonkeyPatch.context() as patch:
            _trap_misaligned_accesses(patch)
            results = call_between_guards(HOST, emulated, operands, result_types)
        return jax.tree.map(jax.numpy.array, results)

    def run(op, form, *operands):
        run_form = functools.partial(op.run_form, form, CUDA)
        if availability.find_cuda_device():
            return jax.jit(run_form)(*operands)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ptx, "launch_kernel", launch_kernel)
            return run_form(*jax.tree.map(jax.numpy.asarray, operands))

    return run


@pytest.fixture
def emulate_cuda(monkeypatch):
    """Lowers ops as for CUDA, with emulated kernels. Returns the list of those that are called."""
    kernels, launch_on_card = [], ptx.launch_kernel

    def launch_kernel(kernel, *arguments):
        kernels.append(kernel)
        if jax.default_backend() == "gpu":
            return launch_on_card(kernel, *arguments)
        return call_kernel(_prepare_emulation(kernel, *arguments), *arguments)

    get_target = op_module.get_lowering_target
    monkeypatch.setattr(ptx, "launch_kernel", launch_kernel)
    monkeypatch.setattr(
        op_module, "get_lowering_target", lambda x: get_target(x)._replace(platform="cuda")
    )
    jax.clear_caches()
    yield kernels
    jax.clear_caches()
