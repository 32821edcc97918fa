"""Recognizes the objects of `flax.linen` and `flax.nnx` without importing either.

A program can hold their modules only if it has imported them. They are slow to import, and
`flax.nnx` fails to import with some of the JAX versions that lutjax supports.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from lutjax.core.keras_models import is_keras_layer


def get_nnx() -> Any:
    """Returns `flax.nnx`, or None if it is not imported."""
    return sys.modules.get("flax.nnx")


def is_nnx(node: object) -> bool:
    return bool(get_nnx()) and isinstance(node, get_nnx().Module)


def is_linen(node: object) -> bool:
    return (linen := sys.modules.get("flax.linen")) is not None and isinstance(node, linen.Module)


def is_nnx_variable(node: object) -> bool:
    return bool(get_nnx()) and isinstance(node, get_nnx().Variable)


def is_nnx_object(node: object) -> bool:
    return bool(get_nnx()) and isinstance(node, get_nnx().Pytree | get_nnx().Variable)


def unwrap_callable(fn: Any) -> tuple[Callable[..., Any], Any]:
    """Returns `fn` as a function of its parameters, and the model that holds them, if any."""
    if isinstance(fn, type) or not callable(fn):
        raise ValueError(
            f"lutjax cannot call {fn if isinstance(fn, type) else type(fn).__name__}. Pass a "
            "function, or an instance of a Linen module, an NNX module or a Keras model, as fn."
        )
    if is_linen(fn):
        return fn.apply, None
    if is_nnx(fn) or is_keras_layer(fn):
        return lambda module, *args, **kwargs: module(*args, **kwargs), fn
    if is_nnx(owner := getattr(fn, "__self__", None)) or is_keras_layer(owner):
        return fn.__func__, owner
    # `nnx.jit` binds a method with `partial`.
    if isinstance(fn, functools.partial) and len(fn.args) == 1 and is_nnx(owner := fn.args[0]):
        name = getattr(fn.func, "__name__", "")
        if not fn.keywords and getattr(type(owner), name, None) is fn.func:
            return fn.func, owner
    return fn, None
