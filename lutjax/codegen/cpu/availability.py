"""Decides whether CPU kernels run in this process."""

import functools
import sys

from lutjax.codegen.availability import check_kernels_enabled, run_self_test
from lutjax.codegen.cpu.machine import Machine, get_host_machine
from lutjax.codegen.kernel import KernelUnavailableError

_SELF_TEST_COMMAND = (sys.executable, "-P", "-m", "lutjax.codegen.cpu.self_test")


def get_machine() -> Machine:
    """Returns the machine to compile for.

    Raises:
        KernelUnavailableError: if kernels are disabled, or do not work on it.
    """
    check_kernels_enabled()
    machine = get_host_machine()
    machine.check_supported()
    if not _is_tested_in_ci(machine) and (failure := _run_self_test(machine)):
        raise KernelUnavailableError(f"the self-test of kernels fails on this machine ({failure})")
    return machine


def _is_tested_in_ci(machine: Machine) -> bool:
    return sys.platform == "linux" and machine.is_x86


@functools.cache
def _run_self_test(machine: Machine) -> str:
    key = machine.cpu, sorted(machine.features)
    return run_self_test(_SELF_TEST_COMMAND, key, {"JAX_PLATFORMS": "cpu"}, stores_failure=True)
