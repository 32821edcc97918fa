"""The exception for invalid usage, and the formatting of caught exceptions."""

import textwrap


class UsageError(TypeError, ValueError):
    """An invalid call. `jax.jit` raises TypeError for its equivalents."""


def describe_error(error: BaseException) -> str:
    """Returns an exception's type and the start of its message, on one line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 200, placeholder=" ...")
