"""The JAX configuration that lutjax's code runs under, regardless of the user's settings."""

import contextlib
from collections.abc import Iterator

import jax
from jax._src import config  # these flags have no public thread-local form

# Each flag replaces a primitive that has a jaxpr by an opaque one with the same semantics.
_OPAQUE_PRIMITIVE_FLAGS = ("scan3", "remat3", "custom_jvp3", "custom_vjp3")
_PRECISION_LEVELS = (None, "default", "high", "highest", "bfloat16", "tensorfloat32", "float32")


def get_opaque_primitive_flags() -> list[config.State[bool]]:
    """Returns the enabled flags that hide the bodies of loops, `remat` and custom derivatives."""
    flags = (getattr(config, name, None) for name in _OPAQUE_PRIMITIVE_FLAGS)
    return [flag for flag in flags if flag is not None and flag.value]


@contextlib.contextmanager
def use_transparent_primitives() -> Iterator[None]:
    """Traces loops, `remat` and custom derivatives to the primitives that expose their bodies."""
    with contextlib.ExitStack() as stack:
        for flag in get_opaque_primitive_flags():
            stack.enter_context(flag(False))
        yield


@contextlib.contextmanager
def use_op_config() -> Iterator[None]:
    """Restores the defaults that the ops are written for.

    JAX ignores a dot algorithm preset in a convolution, so the matrix products that replace one
    must ignore it too.
    """
    precision = config.default_matmul_precision.value
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(precision if precision in _PRECISION_LEVELS else None),
        use_transparent_primitives(),
    ):
        yield


@contextlib.contextmanager
def disable_runtime_checks() -> Iterator[None]:
    """Allows host transfers and non-finite values, which verification and precomputation need."""
    with jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
        yield
