"""The one procedure by which every rule accepts or rejects the forms of a rewrite."""

import dataclasses
from collections.abc import Callable, Mapping

from lutjax.core.errors import describe_error
from lutjax.core.report import Decision
from lutjax.planning.measurement import MIN_SPEEDUP, get_original_seconds

MISMATCH_REASON = (
    "it disagrees with the original; look for infinities in or after the layer, or sums that cancel"
)


def select_form(
    min_speedups: Mapping[str, float],
    verify_form: Callable[[str], Decision],
    speedups: Mapping[str, float] | None,
    not_faster_reason: str | None = None,
) -> Decision:
    """Accepts the fastest form that passes verification, if it is fast enough.

    Args:
        min_speedups: the speedup that each form needs. The cost model prefers the first form.
        verify_form: returns a decision that has the form if it passes. An exception is a failure.
        speedups: the measured speedup of each form that runs, or None if nothing is timed.
        not_faster_reason: the reason to give if no form has the speedup that it needs. The default
            compares the two.

    Returns:
        The first decision that accepts a form, or else that of the best form.
    """
    forms, seconds = list(min_speedups), get_original_seconds(speedups)
    if speedups is not None:
        # The preferred form stays first unless another is clearly faster.
        scores = {form: s * MIN_SPEEDUP ** (form == forms[0]) for form, s in speedups.items()}
        forms = [form for form in speedups if speedups[form] >= min_speedups[form]]
        forms.sort(key=scores.__getitem__, reverse=True)
        if not forms:
            fastest = max(speedups, key=speedups.__getitem__)
            reason = not_faster_reason or describe_shortfall(
                speedups[fastest], min_speedups[fastest]
            )
            return Decision(reason, None, speedups[fastest], seconds=seconds)
    decisions = []
    for form in forms:
        decision = run_verification(verify_form, form)
        speedup = speedups[form] if speedups else None
        decisions.append(dataclasses.replace(decision, speedup=speedup, seconds=seconds))
        if decision.form:
            return decisions[-1]
    return decisions[0]


def describe_shortfall(speedup: float, min_speedup: float) -> str:
    """Returns the report reason for a rewrite whose `speedup` is below `min_speedup`."""
    if speedup < 1:
        return "slower than the original at the example's shape"
    return f"not clearly faster at the example's shape: it needs {min_speedup:g}x"


def run_verification(verify_form: Callable[[str], Decision], form: str) -> Decision:
    """Returns `verify_form(form)`, or a rejection if the form does not trace, compile or run."""
    try:
        return verify_form(form)
    except Exception as error:
        return reject_failure(error)


def reject_failure(error: Exception) -> Decision:
    return Decision(f"its rewrite fails ({describe_error(error)})")
