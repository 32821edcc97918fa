"""Calls that XLA on CPU does not inline, which act as fusion barriers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike, DTypeLike

NOINLINE_NAME = "lutjax_noinline"


def call_noinline[T](function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` so that XLA on CPU fuses nothing into it or out of it.

    Otherwise XLA can split a fused sum for a consumer and materialise its terms: 25 times slower.
    """
    call = functools.partial(function)
    call.__name__ = NOINLINE_NAME  # type: ignore[attr-defined]
    return jax.tree.map(_MARKER.bind, jax.jit(call)(*arguments))


def make_opaque_constant(value: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """Returns `value` as an array that is hidden from XLA's constant folding.

    On CPU, `exp(where(flag, x, nan))` can leave uninitialised memory in rows that should be NaN.
    """
    return call_noinline(lambda: jax.numpy.asarray(value, dtype))


def _lower_marker(context: mlir.LoweringRuleContext, value: Any) -> Any:
    if "cpu" not in (context.platforms or context.module_context.platforms):
        return [value]
    return mlir.lower_fun(lambda x: [set_xla_metadata(x, inlineable="false")])(context, value)


# An identity that marks the call before it, once the platform is known.
_MARKER = Primitive(NOINLINE_NAME)
_MARKER.def_impl(lambda array: array)
_MARKER.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_MARKER, _lower_marker, cacheable=False)
ad.deflinear(_MARKER, lambda cotangent: [cotangent])
batching.defvectorized(_MARKER)
