"""Describes the host's processor, and compiles LLVM modules for it."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from llvmlite import binding, ir

from lutjax.codegen.cpu.builder import TextBuilder
from lutjax.codegen.cpu.byte_products import add_byte_products, has_vnni
from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.codegen.values import Context, use_context

# Compiled code is never freed: an executable that calls it may outlive every reference to it.
_ENGINES: list[binding.ExecutionEngine] = []
_COMPILATION_LOCK = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Machine:
    """A processor, in LLVM's terms. `features` holds those that it has."""

    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        return {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= self.features

    @property
    def lane_count(self) -> int:
        return 16 if self.has_avx512 else 8 if self.is_x86 else 4

    @property
    def register_count(self) -> int:
        return 16 if self.lane_count == 8 else 32

    def check_supported(self) -> None:
        is_arm = self.triple.startswith(("aarch64", "arm64"))
        if not (is_arm or (self.is_x86 and {"avx2", "fma", "f16c"} <= self.features)):
            raise KernelUnavailableError(f"kernels need AVX2 or NEON, which {self.cpu} lacks")

    @contextlib.contextmanager
    def define_function(
        self, module: ir.Module, name: str, signature: ir.FunctionType
    ) -> Iterator[ir.Function]:
        """Makes a new function the current one. The caller must emit its return."""
        function = ir.Function(module, signature, name)
        function.attributes.add("nounwind")
        builder = TextBuilder(function.append_basic_block())
        properties = self.lane_count, self.register_count, self.has_avx512
        add_products = functools.partial(add_byte_products, self.features)
        max_byte = 255 if has_vnni(self.features, self.lane_count) else 127
        with use_context(Context(builder, *properties, add_products, max_byte)):
            yield function

    def compile_module(
        self, text: str, symbols: Mapping[str, int], entry_name: str, is_quick: bool = False
    ) -> int:
        """Returns the address of the function `entry_name`.

        Args:
            text: the module, in LLVM's assembly language.
            symbols: the address of each external function.
            entry_name: a function in the module.
            is_quick: whether to run only the passes that code with few branches needs.
        """
        with _COMPILATION_LOCK:
            for name, address in symbols.items():
                binding.add_symbol(name, address)
            # LLVM would otherwise assume every feature of `cpu`, though a hypervisor may hide some.
            host_features = _get_host_features()
            signs = {name: "+" if name in self.features else "-" for name in host_features}
            target_machine = binding.Target.from_triple(self.triple).create_target_machine(
                self.cpu, ",".join(sign + name for name, sign in signs.items()), opt=2, jit=True
            )
            module = binding.parse_assembly(text, binding.create_context())
            module.triple, module.data_layout = self.triple, str(target_machine.target_data)
            module.verify()
            # Kernels are vectorised and unrolled already, and higher levels only add time.
            options = binding.create_pipeline_tuning_options(speed_level=1)
            options.loop_unrolling = options.loop_vectorization = False
            pass_builder = binding.create_pass_builder(target_machine, options)
            _create_passes(pass_builder, is_quick).run(module, pass_builder)
            _ENGINES.append(engine := binding.create_mcjit_compiler(module, target_machine))
            engine.finalize_object()
            return int(engine.get_function_address(entry_name))


def _create_passes(builder: binding.PassBuilder, is_quick: bool) -> Any:
    passes = binding.create_new_module_pass_manager()
    # llvmlite 0.44 cannot add SROA by itself.
    if not (is_quick and hasattr(passes, "add_sroa_pass")):
        return builder.getModulePassManager()
    # The code generator then hoists loop invariants and eliminates common subexpressions.
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    return passes


@functools.cache
def _get_host_features() -> Mapping[str, bool]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        return dict(binding.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on some Arm systems, which all have NEON
        return {}


@functools.cache
def get_host_machine() -> Machine:
    features = frozenset(name for name, is_present in _get_host_features().items() if is_present)
    return Machine(binding.get_process_triple(), binding.get_host_cpu_name(), features)
