"""Launches one kernel that uses vectors, shared memory, a barrier and a repeated operand."""

import dataclasses

import jax
import numpy as np

from lutjax.codegen.buffers import Buffer
from lutjax.codegen.cuda import ptx
from lutjax.codegen.cuda.grid import Block, Grid, GridKernel, get_static_shape


@dataclasses.dataclass(frozen=True)
class _TestKernel(GridKernel):
    """Computes `x[:, ::-1] + y`, for `[blocks, threads, lanes]`."""

    def build_grid(self, operands: tuple[Buffer, Buffer], results: Buffer) -> Grid:
        (x, y), (block_count, thread_count, lane_count) = operands, get_static_shape(results)

        def run_block(block: Block) -> None:
            shared = block.allocate_shared(np.float32, thread_count, lane_count)
            for thread in block.loop_over_threads():
                shared.at(thread_count - 1 - thread).store(0, x.at(block.index, thread).load(0))
            for thread in block.loop_over_threads():
                total = shared.at(thread).load(0) + y.at(block.index, thread).load(0)
                results.at(block.index, thread).store(0, total)

        return Grid(block_count, thread_count, lane_count, run_block)


def main() -> None:
    x = np.random.default_rng(0).standard_normal((300, 256, 4), np.float32)
    result_type = jax.ShapeDtypeStruct(x.shape, x.dtype)
    actual = jax.jit(lambda x: ptx.launch_kernel(_TestKernel(), (x, x), result_type))(x)
    if not np.array_equal(actual, x[:, ::-1] + x):
        raise SystemExit("the kernel's result is wrong")


if __name__ == "__main__":
    main()
