"""The steps of a head whose work depends on its data.

On a CPU they loop over what is selected. Such a loop would make an accelerator wait for the host,
so there they run as a kernel, or compute everything and keep what is selected.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.ops.common.noinline import call_noinline
from lutjax.ops.common.op import BatchAxis, Implementation, Op
from lutjax.ops.head.clustered import CODE_OFFSET, CODE_SHIFTS, CODES_PER_WORD
from lutjax.ops.head.cuda import cutoff, products

# The cost of a gathered weight row, relative to a row of the dense product.
_GATHER_COST = 6
_OUTPUTS_PER_ITERATION, _GROUPS_PER_ITERATION = 128, 512
_ABSENT, _PRESENT = BatchAxis.ABSENT, BatchAxis.PRESENT


def multiply_in_full_precision(matrix: Array, hidden: Array) -> Array:
    """Returns `hidden @ matrix.T`, in at least float32 on every device.

    On CPU, jax 0.12.2 runs a one-row product six times slower if it asks for the highest precision.
    """
    return lax.platform_dependent(
        cpu=lambda: jnp.inner(hidden, matrix, precision="default"),
        default=lambda: jnp.inner(hidden, matrix, precision="highest"),
    )


def _update_selected(
    array: Array, is_selected: Array, compute: Callable[[Array], Array], step: int
) -> Array:
    """Sets `array[indices] = compute(indices)` for the selected indices, `step` at a time."""
    step = min(step, len(is_selected))
    counts = jnp.cumsum(is_selected, dtype=jnp.int32)

    def update_chunk(chunk: Array, array: Array) -> Array:
        ranks = jnp.minimum(chunk * step + 1 + jnp.arange(step, dtype=jnp.int32), counts[-1])
        # A binary search, since `jnp.searchsorted` fails under `shard_map` in jax 0.11.1.
        indices = jnp.zeros_like(ranks)
        for bit in reversed(range(len(counts).bit_length())):
            is_before = jnp.take(counts, indices + (1 << bit) - 1, mode="clip") < ranks
            indices = jnp.where(is_before, indices + (1 << bit), indices)
        return array.at[indices].set(compute(indices))

    return lax.fori_loop(jnp.int32(0), -(-counts[-1] // step), update_chunk, array)


def _multiply_row(codes: Array, levels: Array) -> Array:
    def multiply_words(codes: Array, factors: Array) -> Array:
        terms = (
            (((codes >> shift) & 3).astype(np.int32).astype(np.float32) - CODE_OFFSET) * factor
            for factor, shift in zip(factors, CODE_SHIFTS, strict=True)
        )
        return functools.reduce(jnp.add, terms)

    factors = levels.astype(np.float32).reshape(-1, CODES_PER_WORD).T[..., None]
    return call_noinline(multiply_words, codes, factors).sum(-2)


def _multiply_all(op: Op, codes: Array, levels: Array, is_selected: Array | None) -> list[Array]:
    sums = lax.map(functools.partial(_multiply_row, codes), levels)
    return [sums if is_selected is None else jnp.where(is_selected[..., None], sums, 0)]


def _multiply_selected(
    op: Op, codes: Array, levels: Array, is_selected: Array | None
) -> list[Array]:
    def run_row(row: tuple[Array, Array]) -> Array:
        zeros = jnp.zeros_like(row[0], np.float32, shape=codes.shape[::2])
        compute = lambda groups: _multiply_row(codes[groups], row[0])  # noqa: E731
        return _update_selected(zeros, row[1], compute, _GROUPS_PER_ITERATION)

    if is_selected is None:
        return _multiply_all(op, codes, levels, None)
    return [lax.map(run_row, (levels, is_selected))]


@dataclasses.dataclass(frozen=True)
class CodeProductOp(Op):
    """Multiplies a plane with queries. Its operands are `(codes, levels, is_selected)`.

    `codes` is `[groups, words, group_size]`, and `levels` is int8, `[rows, coordinates]`.
    `is_selected` is `[rows, groups]`, or None for all. The result is `[rows, groups, group_size]`,
    exact in float32, and 0 in the other groups.
    """

    implementations: ClassVar = {
        "cuda": Implementation(lambda _, *x: [products.multiply_plane(*x)], "cuda", is_kernel=True),
        "loop": Implementation(_multiply_selected, "cpu"),
        "xla": Implementation(_multiply_all),
    }

    def get_result_types(self, *operands: Any) -> list[jax.ShapeDtypeStruct]:
        shape = operands[1].shape[0], *operands[0].shape[::2]
        return [jax.ShapeDtypeStruct(shape, np.float32)]

    def get_batch_axes(self, *operands: Any) -> tuple[BatchAxis, ...]:
        return _ABSENT, _PRESENT, _PRESENT


def _rescore_all(
    op: Op, weights: Array, bias: Array, hidden: Array, logits: Array, is_selected: Array
) -> list[Array]:
    return [jnp.where(is_selected, multiply_in_full_precision(weights, hidden) + bias, logits)]


def _rescore_selected(op: Op, weights: Array, bias: Array, *rows: Array) -> list[Array]:
    def run_row(hidden: Array, logits: Array, is_selected: Array) -> Array:
        def compute_outputs(indices: Array) -> Array:
            if weights.dtype == jnp.bfloat16:  # XLA on CPU would widen the whole matrix first
                gathered = weights.view(jnp.uint16)[indices].view(jnp.bfloat16)
            else:
                gathered = weights[indices]
            return multiply_in_full_precision(gathered, hidden) + bias[indices]

        return lax.cond(
            is_selected.sum() * _GATHER_COST > len(logits),
            lambda: _rescore_all(op, weights, bias, hidden, logits, is_selected)[0],
            lambda: _update_selected(logits, is_selected, compute_outputs, _OUTPUTS_PER_ITERATION),
        )

    return [lax.map(lambda row: run_row(*row), rows)]


@dataclasses.dataclass(frozen=True)
class RescoringOp(Op):
    """Computes selected logits exactly, from `(weights, bias, hidden, logits, is_selected)`."""

    implementations: ClassVar = {
        "cuda": Implementation(lambda _, *x: [products.rescore(*x)], "cuda", is_kernel=True),
        "loop": Implementation(_rescore_selected, "cpu"),
        "xla": Implementation(_rescore_all),
    }

    def get_result_types(self, *operands: Any) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(operands[3].shape, operands[3].dtype)]

    def get_batch_axes(self, *operands: Any) -> tuple[BatchAxis, ...]:
        return _ABSENT, _ABSENT, _PRESENT, _PRESENT, _PRESENT


def _bisect_cutoff(op: Op, values: Array, rank: Array) -> list[Array]:
    """Finds one bit at a time. A sort is slower."""
    bit_count = 8 * values.dtype.itemsize
    sign_bit = np.dtype(f"uint{bit_count}").type(2 ** (bit_count - 1))

    def decode(bits: Array) -> Array:
        return jnp.where(bits >= sign_bit, bits - sign_bit, ~bits).view(values.dtype)

    def find_bit(index: Array, prefix: Array) -> Array:
        bits = prefix | (sign_bit >> jnp.asarray(index, prefix.dtype))
        return jnp.where(jnp.sum(values >= decode(bits), 1, keepdims=True) > rank, bits, prefix)

    zeros = jnp.zeros_like(values[:, :1], sign_bit.dtype)
    return [jnp.fmax(decode(lax.fori_loop(0, bit_count, find_bit, zeros)), -jnp.inf)]


@dataclasses.dataclass(frozen=True)
class CutoffOp(Op):
    """Finds the value with a rank in each row, where 0 is the largest, or else -inf.

    Its operands are `[rows, count]` and an int32 `[1]`. Its result is `[rows, 1]`. NaN is ignored.
    """

    implementations: ClassVar = {
        "cuda": Implementation(lambda _, *x: [cutoff.find_cutoff(*x)], "cuda", is_kernel=True),
        "xla": Implementation(_bisect_cutoff),
    }

    def get_result_types(self, *operands: Any) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((operands[0].shape[0], 1), operands[0].dtype)]

    def get_batch_axes(self, *operands: Any) -> tuple[BatchAxis, ...]:
        return _PRESENT, _ABSENT

    def make_valid_operands(self, *operands: Any) -> tuple[Array, Array]:
        count = operands[0].shape[1]
        distinct_values = operands[0] * jnp.arange(count, dtype=operands[0].dtype)
        return distinct_values, jnp.full(1, count // 200, np.int32)
