"""Finds the arguments that a function cannot take as `jax.jit` would pass them."""

import itertools
from collections.abc import Callable, Hashable, Sequence

from lutjax.core.errors import UsageError

_MAX_ENUMERATED_CANDIDATES = 5


def find_required_fallbacks[Key: Hashable, Result](
    candidates: Sequence[Key], trace: Callable[[frozenset[Key]], Result]
) -> Result:
    """Traces a function with as few arguments as possible in their fallback form.

    The fallback of a Python number is a static value, and that of a list of numbers is an array.

    Args:
        candidates: identify the arguments that have a fallback.
        trace: traces the function with the fallback for a subset of `candidates`.

    Returns:
        The result of `trace` for a minimal subset.

    Raises:
        Exception: the error with every fallback in use, if no subset works.
    """
    results: dict[frozenset[Key], Result] = {}
    errors: dict[frozenset[Key], Exception] = {}

    def is_traceable(subset: frozenset[Key]) -> bool:
        if subset not in results and subset not in errors:
            try:
                results[subset] = trace(subset)
            except UsageError:
                raise
            except Exception as error:
                errors[subset] = error
        return subset in results

    required = list(candidates)
    if len(required) > _MAX_ENUMERATED_CANDIDATES and not is_traceable(frozenset()):
        pending = [required] if is_traceable(frozenset(required)) else []
        for group in pending:
            if is_traceable(frozenset(required).difference(group)):
                required = [key for key in required if key not in group]
            elif len(group) > 1:
                pending += group[: len(group) // 2], group[len(group) // 2 :]
    # Bisection cannot see that two lists which are joined with `+` must both stay lists.
    sizes = range(len(required)) if len(required) <= _MAX_ENUMERATED_CANDIDATES else [0]
    subsets = (subset for size in sizes for subset in itertools.combinations(required, size))
    for subset in map(frozenset[Key], (*subsets, required)):
        if is_traceable(subset):
            return results[subset]
    raise errors[frozenset(candidates)]
