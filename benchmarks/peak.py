"""Measures the rate at which all cores multiply and add in registers: their peak."""

import dataclasses
import timeit
from collections.abc import Iterable

import jax
import numpy as np

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.control import Variable, loop
from lutjax.codegen.cpu.availability import get_machine
from lutjax.codegen.cpu.handler import call_kernel
from lutjax.codegen.functions import multiply_add
from lutjax.codegen.kernel import Kernel, Stage
from lutjax.codegen.values import Value

_ROW_COUNT, _SUM_COUNT, _STEP_COUNT = 256, 12, 20_000


@dataclasses.dataclass(frozen=True)
class _PeakKernel(Kernel):
    """Updates enough independent vectors to hide the latency of each multiply-add."""

    def list_stages(self, operands: Buffer, results: Buffer) -> list[Stage]:
        def run_rows(rows: Iterable[Value]) -> None:
            for row in rows:
                factor = operands.at(row, 0).load(0)
                sums = [Variable(operands.at(row, index).load(0)) for index in range(_SUM_COUNT)]
                for _ in loop(0, _STEP_COUNT):
                    for total in sums:
                        total.value = multiply_add(factor, factor, total.value)
                for index, total in enumerate(sums):
                    results.at(row, index).store(0, total.value)

        return [Stage(_ROW_COUNT, _STEP_COUNT, run_rows)]


def measure_peak_flops() -> float:
    x = jax.device_put(np.ones((_ROW_COUNT, _SUM_COUNT, get_machine().lane_count), np.float32))
    run = jax.jit(lambda x: call_kernel(_PeakKernel(), x, jax.ShapeDtypeStruct(x.shape, x.dtype)))
    seconds = np.median(timeit.repeat(lambda: run(x).block_until_ready(), number=1, repeat=50))
    return float(2 * x.size * _STEP_COUNT / seconds)


if __name__ == "__main__":
    print(f"{measure_peak_flops() / 1e9:.0f} GFLOP/s")
