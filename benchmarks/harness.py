"""Checks that implementations agree, then times them in interleaved rounds on rotating inputs."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import lutjax
from lutjax.api.apply import Apply
from lutjax.planning.rules import Rule
from lutjax.planning.state import State

# A function `fn(weights, x)` on pytrees.
type ModelFunction = Callable[[Any, Any], Any]

DEFAULT_ROUND_COUNT = 9
# Thread pools spin-wait after their last task, which would slow the next implementation.
PAUSE_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Setup:
    """One configuration in which a library runs a model.

    Attributes:
        description: distinguishes this setup from the others of its implementation.
        convert_input: converts a NumPy input to the library's native type.
        run: runs the model and blocks until the result is ready. Only this is timed.
        convert_output: converts the result of `run` to the array that is compared.
    """

    description: str
    convert_input: Callable[[np.ndarray], Any]
    run: Callable[[Any], Any]
    convert_output: Callable[[Any], np.ndarray] = np.asarray


@dataclasses.dataclass(frozen=True)
class Row:
    """One workload, which becomes one row of a suite's results.

    Attributes:
        name: the row's label.
        inputs: the model inputs, which successive calls cycle through.
        implementations: the setups of each implementation, of which the fastest is timed. The
            first implementation is the reference for outputs. A peer is an exact implementation
            whose name does not start with "lutjax".
        tolerance: the allowed error, relative to the largest magnitude of the reference output.
        approximate_names: the implementations whose outputs are not compared. Their time depends
            on the input, so a row that has any uses the mean call time, not the median.
        bytes_read: the bytes of table rows that one call of lutjax reads, if they are known.
        flop_count: the operations of one call, with every sum computed directly, if they are known.
        sampling_seconds: the minimum time for which one setup is called in each round.
    """

    name: str
    inputs: Sequence[np.ndarray]
    implementations: Mapping[str, Sequence[Setup]]
    tolerance: float = 1e-4 if jax.default_backend() == "cpu" else 2e-2  # allows for TF32
    approximate_names: Sequence[str] = ()
    bytes_read: int = 0
    flop_count: float = 0
    sampling_seconds: float = 0.1


@dataclasses.dataclass(frozen=True)
class Result:
    """The measurements of one `Row`.

    Attributes:
        name: the row's label.
        seconds: the time per call of each implementation.
        setup_descriptions: the description of each implementation's fastest setup.
        approximate_names: as in `Row`.
        bytes_read: as in `Row`.
        flop_count: as in `Row`.
        fastest_peer_seconds: if set, replaces the minimum of the peers' `seconds`.
    """

    name: str
    seconds: Mapping[str, float]
    setup_descriptions: Mapping[str, str]
    approximate_names: Sequence[str] = ()
    bytes_read: int = 0
    flop_count: float = 0
    fastest_peer_seconds: float | None = None

    @property
    def peers(self) -> list[str]:
        excluded_prefixes = ("lutjax", *self.approximate_names)
        return [name for name in self.seconds if not name.startswith(excluded_prefixes)]

    def compute_speedup(self, peer: str | None = None) -> float:
        """Returns the speedup of lutjax over `peer`, or by default over the fastest peer."""
        fastest = self.fastest_peer_seconds or min(self.seconds[name] for name in self.peers)
        return (self.seconds[peer] if peer else fastest) / self.seconds["lutjax"]


def measure_row(row: Row, round_count: int = DEFAULT_ROUND_COUNT) -> Result:
    """Checks the outputs of `row`, then times each implementation in its fastest setup."""
    _check_outputs(row)
    fastest = {
        name: _select_fastest(setups, row) for name, setups in row.implementations.items() if setups
    }
    seconds = dict(zip(fastest, _time_setups([*fastest.values()], row, round_count), strict=True))
    descriptions = {name: setup.description for name, setup in fastest.items()}
    return Result(
        row.name, seconds, descriptions, row.approximate_names, row.bytes_read, row.flop_count
    )


def compute_geometric_mean(results: Sequence[Result]) -> Result:
    """Returns a summary row with the geometric mean of each implementation's times."""
    seconds = {
        name: statistics.geometric_mean(result.seconds[name] for result in results)
        for name in results[0].seconds
    }
    # The fastest peer is not the same in every row.
    fastest = statistics.geometric_mean(
        min(result.seconds[peer] for peer in result.peers) for result in results
    )
    return Result("geometric mean", seconds, {}, fastest_peer_seconds=fastest)


def calibrate_rule(
    name: str, rule: Rule, fn: Any, params: Any, example: np.ndarray, batches: Iterable[Any]
) -> tuple[Apply, State]:
    """Optimizes `fn` with one approximate rule, and prints the time taken and the report."""
    start = time.perf_counter()
    apply, state = lutjax.optimize(fn, params, example, rules=[rule], calibration=batches)
    print(f"{name}: calibrated in {time.perf_counter() - start:.0f} s\n{apply.report}\n")
    return apply, state


def _check_outputs(row: Row) -> None:
    exact_names = (name for name in row.implementations if name not in row.approximate_names)
    setups = [(name, setup) for name in exact_names for setup in row.implementations[name]]
    for x in row.inputs[:2]:
        expected, *outputs = (
            setup.convert_output(setup.run(setup.convert_input(x))) for _, setup in setups
        )
        atol = row.tolerance * np.abs(expected).max()
        for (name, setup), actual in zip(setups[1:], outputs, strict=True):
            message = f"{row.name}: {name} ({setup.description})"
            np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, err_msg=message)


def _select_fastest(setups: Sequence[Setup], row: Row) -> Setup:
    return setups[int(np.argmin(_time_setups(setups, row, 2))) if len(setups) > 1 else 0]


def _time_setups(setups: Sequence[Setup], row: Row, round_count: int) -> list[float]:
    """Returns, for each setup, the median over rounds of its average seconds per call."""
    streams = [itertools.cycle([setup.convert_input(x) for x in row.inputs]) for setup in setups]
    average = statistics.fmean if row.approximate_names else statistics.median
    rounds = [
        [
            average(_time_calls(setup, stream, row.sampling_seconds))
            for setup, stream in zip(setups, streams, strict=True)
        ]
        for _ in range(round_count)
    ]
    return [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def _time_calls(setup: Setup, stream: Iterator[Any], min_seconds: float) -> list[float]:
    """Returns the seconds of each call in one round, after a pause and a warm-up call."""
    time.sleep(PAUSE_SECONDS)
    setup.run(next(stream))
    durations: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while len(durations) < 2 or time.perf_counter() < deadline:
        argument = next(stream)
        start = time.perf_counter()
        setup.run(argument)
        durations.append(time.perf_counter() - start)
    return durations
