"""Compiles the public ops, so that a call outside `jax.jit` is nearly as fast as one inside."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lutjax.ops.common.config import use_op_config


def jit_op[**P, R](*array_names: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Returns a `jax.jit` decorator for a public op. Any argument may be passed as a list.

    Args:
        array_names: the names of the parameters to trace. All other parameters are static.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)
        static_names = [name for name in signature.parameters if name not in array_names]
        jitted = jax.jit(use_op_config()(function), static_argnames=static_names)

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> R:
            arguments = {
                name: _convert_sequence(value) if name in array_names else _make_hashable(value)
                for name, value in signature.bind(*args, **kwargs).arguments.items()
            }
            return jitted(**arguments)

        return run

    return decorate


def _convert_sequence(value: Any) -> Any:
    """Converts a plain sequence to an array, and returns any other pytree unchanged."""
    return jnp.asarray(value) if type(value) in (list, tuple, range) else value


def _make_hashable(value: object) -> object:
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    return tuple(map(_make_hashable, value)) if isinstance(value, list | tuple) else value
