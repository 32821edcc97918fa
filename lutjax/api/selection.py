"""Times the whole optimized function against the original, and keeps the faster."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from lutjax.api.apply import Apply
from lutjax.core.errors import describe_error
from lutjax.core.report import Report
from lutjax.core.summary import format_speedup
from lutjax.graph.isolation import isolate_effects
from lutjax.ops.common.target import get_default_target
from lutjax.planning import measurement
from lutjax.planning.state import State

# A smaller gain is within the noise of the timing.
_MIN_WHOLE_SPEEDUP = 1.02
# Slow functions get fewer rounds: the sum of all rounds' times stays near this limit.
_MAX_ROUNDS, _MAX_TOTAL_SECONDS = 5, 0.1


class Candidate(NamedTuple):
    apply: Apply
    state: State


def select_faster(
    optimized: Candidate, build_original: Callable[[], Candidate], inputs: Sequence[Any]
) -> Candidate:
    """Returns the candidate to use, with the timing in its report.

    Each candidate is compiled once, and keeps its executable for the user's first call.

    Args:
        optimized: the function with its plan. It is always returned if a rule in it is forced.
        build_original: returns the function without a plan.
        inputs: pairs `(args, kwargs)` of the example's shapes.
    """
    plan, report = optimized.apply.plan, optimized.apply.report
    original = build_original() if plan else optimized
    run_original, run_optimized = (_make_benchmark(x, inputs) for x in (original, optimized))
    is_forced = any(entry.rule.force for entry in plan)
    try:
        times = measure_seconds([run_original, run_optimized] if plan else [run_original])
        if plan and times[0] < _MIN_WHOLE_SPEEDUP * times[1]:
            # Another process may have caused the loss.
            times = measure_seconds([run_original, run_optimized])
    except Exception as error:
        # A function that itself fails on the example, as a callback may, stays untimed.
        if is_forced or not plan or not _is_runnable(run_original):
            return optimized
        reason = f"the whole function fails with the rewrites ({describe_error(error)})"
        original.apply.report = _decline_all(report, reason)
        return original
    speedup, seconds = times[0] / times[-1], times[0]
    selected = optimized
    if plan and not is_forced and speedup < _MIN_WHOLE_SPEEDUP:
        reason = f"the whole function is no faster with the rewrites ({format_speedup(speedup)})"
        selected, report, speedup = original, _decline_all(report, reason), 1.0
    selected.apply.report = dataclasses.replace(report, speedup=speedup, seconds=seconds)
    return selected


def measure_seconds(functions: Sequence[Callable[[], object]]) -> list[float]:
    """Returns the median time of each function, over interleaved rounds.

    Each is timed alone: a comparison would stop early on the slower one, whose time is reported.
    """
    rounds = list[list[float]]()
    while len(rounds) < _MAX_ROUNDS and sum(map(sum, rounds)) < _MAX_TOTAL_SECONDS:
        rounds.append([measurement.measure_speedups(f, {}).original_seconds for f in functions])
    return list(map(statistics.median, zip(*rounds, strict=True)))


def _make_benchmark(candidate: Candidate, inputs: Sequence[Any]) -> Callable[[], object]:
    apply, state = candidate

    def call_apply(state: State, arguments: Any) -> Any:
        return apply(state, *arguments[0], **arguments[1])

    isolated = isolate_effects(call_apply, apply.graph)
    function = call_apply if isolated is call_apply else jax.jit(isolated)
    arguments = itertools.cycle(inputs)
    if get_default_target().is_accelerator:
        return lambda: function(state, next(arguments))  # queued, so that only the device is timed
    # Each call is awaited, as a server's is. Queued calls would hide the time to wake threads.
    return lambda: jax.block_until_ready(function(state, next(arguments)))


def _is_runnable(function: Callable[[], object]) -> bool:
    try:
        jax.block_until_ready(function())
    except Exception:
        return False
    return True


def _decline_all(report: Report, reason: str) -> Report:
    return Report(tuple(entry.decline(reason) if entry.applied else entry for entry in report))
