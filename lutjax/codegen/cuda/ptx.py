"""Compiles a `GridKernel` to PTX, and calls it from JAX."""

import functools
import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from llvmlite import binding, ir

from lutjax.codegen.availability import check_kernels_enabled
from lutjax.codegen.buffers import BYTE_POINTER, Buffer
from lutjax.codegen.cuda.grid import VECTOR_BYTES, Block, Grid, GridKernel, StaticSignature
from lutjax.codegen.kernel import KernelUnavailableError, warn_about_fallback
from lutjax.codegen.values import Value, call_function, get_builder, use_context

# Internal to XLA. It hands the PTX to the driver, which compiles it for the card.
LAUNCH_TARGET = "__gpu$xla.gpu.ptx"
# A T4's. PTX also runs on every later architecture.
_TRIPLE, _ARCHITECTURE = "nvptx64-nvidia-cuda", "sm_75"
_SHARED_ADDRESS_SPACE = 3
# A larger block declares its size, so that the registers of its threads fit in a multiprocessor.
_MAX_UNLIMITED_THREADS = 256
_ENTRY_NAME = "lutjax_entry"
_INT32 = ir.IntType(32)


class CompiledKernel(NamedTuple):
    """PTX, whose entry's `name` has a digest of the code, and its launch dimensions."""

    name: str
    ptx: str
    block_count: int
    thread_count: int


def launch_kernel(kernel: GridKernel, operands: Any, result_types: Any) -> Any:
    """Runs `kernel` on the pytree `operands`, and returns a pytree like `result_types`.

    Every array must have at least one axis. The results are not initialised.

    Raises:
        KernelUnavailableError: if kernels are disabled, or this one cannot be built.
    """
    check_kernels_enabled()
    compiled = compile_kernel(kernel, StaticSignature.from_arrays(operands, result_types))
    results, tree = jax.tree.flatten(result_types)
    arrays = jax.ffi.ffi_call(LAUNCH_TARGET, results)(
        *jax.tree.leaves(operands),
        name=compiled.name,
        kernel_type="ptx",
        kernel_data=compiled.ptx,
        shared_mem_bytes=0,
        grid_x=compiled.block_count,
        block_x=compiled.thread_count,
        **dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1),
    )
    return jax.tree.unflatten(tree, arrays)


@functools.lru_cache(256)
def compile_kernel(kernel: GridKernel, signature: StaticSignature) -> CompiledKernel:
    try:
        module, grid = _build_module(kernel, signature)
        ptx = _compile_module(str(module))
    except KernelUnavailableError:
        raise
    except Exception as error:
        reason = f"{type(kernel).__name__} cannot be compiled for CUDA ({error!r:.200})"
        raise KernelUnavailableError(warn_about_fallback(reason)) from error
    name = f"lutjax_{type(kernel).__name__}_{hashlib.sha256(ptx.encode()).hexdigest()[:16]}"
    return CompiledKernel(name, ptx.replace(_ENTRY_NAME, name), grid.block_count, grid.thread_count)


def _read_register(name: str) -> Value:
    return Value(call_function(f"llvm.nvvm.read.ptx.sreg.{name}.x", _INT32), np.int32)


class _DeviceBlock(Block):
    _has_shared_memory = False

    @property
    def index(self) -> Value:
        return _read_register("ctaid")

    def loop_over_threads(self) -> Iterator[Value]:
        self._synchronize()
        yield _read_register("tid")
        self._synchronize()

    def _synchronize(self) -> None:
        if self._has_shared_memory:
            call_function("llvm.nvvm.barrier0", ir.VoidType())

    def allocate_shared(self, dtype: DTypeLike, *shape: int) -> Buffer:
        self._has_shared_memory, builder, dtype = True, get_builder(), np.dtype(dtype)
        ir_type = ir.ArrayType(ir.IntType(8), math.prod(shape) * dtype.itemsize)
        name = builder.module.get_unique_name("shared_array")
        variable = ir.GlobalVariable(builder.module, ir_type, name, _SHARED_ADDRESS_SPACE)
        variable.initializer, variable.linkage = ir_type(ir.Undefined), "internal"
        variable.align = VECTOR_BYTES
        return Buffer(builder.addrspacecast(variable, BYTE_POINTER), dtype, shape)

    def pin_value(self, value: Value) -> None:
        for lane in range(value.lane_count):
            element = (value.get_lane(lane) if value.lane_count > 1 else value).ir
            signature = ir.FunctionType(ir.VoidType(), [element.type])
            get_builder().asm(signature, "", "f", [element], side_effect=True)

    def add_byte_products(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        signature, arguments = ir.FunctionType(_INT32, [_INT32] * 3), (unsigned, signed, sums)
        instruction = "dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r"
        result = get_builder().asm(signature, *instruction, [x.ir for x in arguments], False)
        return Value(result, np.int32)


def _build_module(kernel: GridKernel, signature: StaticSignature) -> tuple[ir.Module, Grid]:
    module, parameters = ir.Module(), [BYTE_POINTER] * len(signature.types)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), _ENTRY_NAME)
    function.calling_convention = "ptx_kernel"
    for argument in function.args:
        argument.attributes.align = VECTOR_BYTES
    # Operands may be equal, but are only read. LLVM could move such an access across a barrier,
    # so results, which threads may share, are not marked.
    for argument in function.args[: signature.tree.children()[0].num_leaves]:
        argument.add_attribute("noalias")
    grid = signature.build_grid(kernel, function.args)
    annotations = {"kernel": 1}
    if grid.thread_count > _MAX_UNLIMITED_THREADS:
        annotations |= {"maxntidx": grid.thread_count, "minctasm": 1}
    for key, value in annotations.items():
        module.add_named_metadata("nvvm.annotations", [function, key, _INT32(value)])
    builder = ir.IRBuilder(function.append_basic_block())
    block = _DeviceBlock(grid.thread_count)
    with use_context(block.make_context(builder, grid.lane_count)):
        grid.run(block)
    builder.ret_void()
    return module, grid


@functools.cache
def _get_target() -> binding.Target:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(_TRIPLE)


def _compile_module(text: str) -> str:
    machine = _get_target().create_target_machine(_ARCHITECTURE, opt=2)
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = False
    pass_builder = binding.create_pass_builder(machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return str(machine.emit_assembly(module))
