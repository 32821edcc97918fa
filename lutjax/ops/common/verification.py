"""Compares a CUDA kernel with plain JAX on the attached card, before its first use there."""

import concurrent.futures
import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from lutjax.codegen.availability import are_kernels_enabled, check_kernels_enabled
from lutjax.codegen.cuda import availability
from lutjax.codegen.kernel import KernelUnavailableError, warn_about_fallback
from lutjax.ops.common.config import disable_runtime_checks, use_op_config
from lutjax.ops.common.target import CUDA, Target

if TYPE_CHECKING:
    from lutjax.ops.common.op import Op

# For results of 32 bits or more, it allows for the TF32 products of the reference.
_TOLERANCE, _16_BIT_TOLERANCE = 4e-3, 3e-2


def can_launch_cuda_kernels(target: Target) -> bool:
    """Returns whether `target` has them, they are enabled, and no attached card fails the probe."""
    if not (target.has_cuda_kernels and are_kernels_enabled()):
        return False
    device = availability.find_cuda_device()
    return device is None or not availability.find_launch_failure(device)


def verify_cuda_kernel(op: "Op", form: str, operands: Any) -> None:
    """Raises `KernelUnavailableError` unless `form` works on the attached card, if there is one."""
    check_kernels_enabled()
    if (device := availability.find_cuda_device()) is None:
        return
    leaves, tree = jax.tree.flatten(operands)
    types = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    # Another thread has neither the caller's trace nor its mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        arguments = op, form, tree, types, device, jax.config.jax_enable_x64
        if failure := executor.submit(_find_failure, *arguments).result():
            raise KernelUnavailableError(failure)


@functools.cache
def _find_failure(
    op: "Op",
    form: str,
    tree: PyTreeDef,
    types: tuple[jax.ShapeDtypeStruct, ...],
    device: Any,
    is_x64: bool,
) -> str:
    @jax.jit
    def count_mismatches() -> Array:
        arrays = (draw_array(x.shape, x.dtype, seed) for seed, x in enumerate(types))
        operands = lax.optimization_barrier(op.make_valid_operands(*tree.unflatten(arrays)))
        results = op.run_form(form, CUDA, *operands), op.run_reference(*operands)
        return sum(map(_count_mismatches, *lax.optimization_barrier(results)), jnp.int32(0))

    with jax.enable_x64(is_x64), jax.default_device(device), disable_runtime_checks():
        try:
            with use_op_config():
                traced = count_mismatches.trace()
                if failure := availability.find_launch_failure(device):
                    return failure
                if not (count := int(traced.lower().compile()())):
                    return ""
            symptom = f"differs from plain JAX in {count:,} elements"
        except KernelUnavailableError as error:
            return str(error)
        except Exception as error:
            symptom = f"fails ({error!r:.200})"
    shape = op.get_result_types(*tree.unflatten(types))[0].shape
    return warn_about_fallback(
        f"on the {device.device_kind}, the kernel of a {type(op).__name__} with a result of shape "
        f"{tuple(shape)} {symptom}"
    )


def draw_array(shape: tuple[int, ...], dtype: DTypeLike, seed: int) -> Array:
    """Returns a hash of each index, which compiles faster than `jax.random`.

    Floats are odd multiples of 1/16, so that sums of their products are exact in any order.
    """
    bits = lax.iota(np.uint32, math.prod(shape)).reshape(shape) + np.uint32(7919 * seed + 1)
    for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = bits * np.uint32(factor)
        bits ^= bits >> 15
    if jnp.issubdtype(dtype, jnp.floating):
        return (((bits >> 28).astype(np.float32) - 7.5) / 8).astype(dtype)
    return bits >> 31 > 0 if np.dtype(dtype) == bool else bits.astype(dtype)


def _count_mismatches(actual: Array, expected: Array) -> Array:
    tolerance = _TOLERANCE if expected.dtype.itemsize > 2 else _16_BIT_TOLERANCE
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    scale = jnp.minimum(jnp.where(jnp.isfinite(expected), abs(expected), 0).mean(), 1)
    is_close = jnp.isclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
    return jnp.sum(~is_close, dtype=np.int32)
