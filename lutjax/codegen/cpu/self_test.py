"""Runs one kernel that uses the thread pool, a large stack, masks and every kind of load."""

import dataclasses
from collections.abc import Iterable

import jax
import numpy as np

from lutjax.codegen import functions
from lutjax.codegen.buffers import Buffer, allocate_buffer, make_constant_buffer
from lutjax.codegen.control import loop_over_vectors
from lutjax.codegen.cpu.handler import Signature, build_handler
from lutjax.codegen.cpu.machine import get_host_machine
from lutjax.codegen.kernel import Kernel, Stage
from lutjax.codegen.values import Value, unify

_WIDTH, _STACK_ROWS = 37, 1400


@dataclasses.dataclass(frozen=True)
class _TestKernel(Kernel):
    """Computes `tanh(x) + arange(_WIDTH)`."""

    def list_stages(self, operands: Buffer, results: Buffer) -> list[Stage]:
        def run_rows(rows: Iterable[Value]) -> None:
            stack = allocate_buffer(np.float32, _STACK_ROWS, _WIDTH)
            addends = make_constant_buffer(np.arange(_WIDTH, dtype=np.float32))
            for row in rows:
                x, scratch = operands.at(row), stack.at(row % _STACK_ROWS)
                x.prefetch(_WIDTH, _WIDTH)
                for vectors in loop_over_vectors(_WIDTH, 1):
                    for offset, count in vectors:
                        scratch.store(offset, functions.tanh(x.load(offset, count)), count)
                        total = scratch.load(offset, count) + addends.load(offset, count)
                        results.at(row).store(offset, total, count)

        return [Stage(unify(operands.shape[0])[0], 1000, run_rows)]


def main() -> None:
    x = np.random.default_rng(0).standard_normal((5000, _WIDTH)).astype(np.float16)
    result = jax.ShapeDtypeStruct(x.shape, np.float32)
    handler = build_handler(_TestKernel(), Signature.from_arrays(x, result), get_host_machine())
    expected = np.tanh(x.astype(np.float64)) + np.arange(_WIDTH)
    np.testing.assert_allclose(jax.ffi.ffi_call(handler.name, result)(x), expected, atol=1e-5)


if __name__ == "__main__":
    main()
