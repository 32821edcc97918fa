"""Compares the function's outputs with the original's, on held-out data at several gains."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lutjax.core.progress import track_steps
from lutjax.methods.zeros.batches import CalibrationBatch
from lutjax.planning.calibration import (
    AccuracyResult,
    AccuracyTarget,
    CalibrationItem,
)

# Maps a batch to the evaluated outputs, followed by the auxiliary ones.
type BatchFunction = Callable[[CalibrationItem], list[np.ndarray]]

_CHECK_COUNT = 32
# At other gains, a large model runs only the start of the data.
_MAX_SCALED_MACS, _MIN_SCALED_BATCHES = 2.5e11, 16


class _Errors(NamedTuple):
    """One output's errors, by row: whether its id differs, and its squared error and norm."""

    is_miss: np.ndarray
    squared_errors: np.ndarray
    squared_norms: np.ndarray


class AccuracyEvaluator:
    """Holds the held-out batches, and the original's outputs for them.

    Args:
        target: the required accuracy. Ids must always meet its `agreement`.
        evaluated_count: the number of leading outputs that `target` covers. Later floats must have
            a relative error within `max_error`, or else within `1 - agreement`.
    """

    def __init__(
        self,
        run_original: BatchFunction,
        batches: Sequence[CalibrationBatch],
        target: AccuracyTarget,
        evaluated_count: int,
    ) -> None:
        self.run_original, self.target, self._evaluated_count = (
            run_original,
            target,
            evaluated_count,
        )
        self._batches, self.batches = batches, [batch.arguments for batch in batches]
        self.item_count = sum(batch.item_count for batch in batches)
        self._expected_by_gain: dict[float, list[list[np.ndarray]]] = {}

    def has_ids(self, output_index: int, output: np.ndarray) -> bool:
        """Returns whether the output, or its argmax, is held to `agreement`."""
        is_scores = self.target.max_error is None and output_index < self._evaluated_count
        return is_scores or not _is_float(output)

    def meets_target_at(self, run_batch: BatchFunction, gains: Iterable[float]) -> bool:
        return all(self.evaluate(run_batch, gain).meets_target for gain in gains)

    def evaluate(
        self, run_batch: BatchFunction, gain: float = 1, stops_early: bool = True
    ) -> AccuracyResult:
        """Returns the worst accuracy over the outputs, with the float arguments times `gain`.

        If `stops_early`, it returns once the target is missed even if all other batches are exact.
        """
        batches = self._batches
        if gain != 1:
            is_affordable = np.cumsum([batch.macs for batch in batches]) <= _MAX_SCALED_MACS
            batches = batches[: max(is_affordable.sum(), _MIN_SCALED_BATCHES)]

        def run_batches(function: BatchFunction) -> Iterator[list[np.ndarray]]:
            progress = track_steps("SkipZeros: measuring accuracy", batches)
            return (function(scale_floats(batch.arguments, gain)) for batch in progress)

        if gain not in self._expected_by_gain:
            self._expected_by_gain[gain] = list(run_batches(self.run_original))
        expected, interval = self._expected_by_gain[gain], -(-len(batches) // _CHECK_COUNT)
        errors = [list(map(_measure_errors, outputs, outputs)) for outputs in expected]
        judge = functools.partial(
            self._judge, errors, expected[0], sum(x.item_count for x in batches)
        )
        for index, actual in enumerate(run_batches(run_batch)):
            errors[index] = list(map(_measure_errors, actual, expected[index]))
            if stops_early and index % interval == 0 and not judge().meets_target:
                break
        return judge()

    def _judge(
        self, errors: Sequence[Sequence[_Errors]], outputs: Sequence[np.ndarray], item_count: int
    ) -> AccuracyResult:
        """`errors` are by batch and then by output. `outputs` are those of any batch."""
        results, target = [], self.target
        for index, (output, batches) in enumerate(
            zip(outputs, zip(*errors, strict=True), strict=True)
        ):
            is_miss, squares, norms = map(np.concatenate, zip(*batches, strict=True))
            if self.has_ids(index, output):
                meets_target = target.accepts_misses_of_any_count(is_miss, item_count)
                results.append(
                    AccuracyResult({"agreement": 1 - float(is_miss.mean())}, meets_target)
                )
            if _is_float(output):
                error = math.sqrt(squares.sum() / (norms.sum() or 1))
                if index >= self._evaluated_count:
                    meets_target = error <= (target.max_error or 1 - target.agreement)
                else:
                    meets_target = target.max_error is None or target.accepts_errors(
                        squares, norms, item_count
                    )
                results.append(AccuracyResult({"relative_error": error}, meets_target))
        return AccuracyResult.combine(results)


def scale_floats(batch: CalibrationItem, gain: float) -> CalibrationItem:
    if gain == 1:
        return batch
    return jax.tree.map(lambda x: x * gain if jnp.issubdtype(x.dtype, jnp.floating) else x, batch)


def _is_float(output: np.ndarray) -> bool:
    return jnp.issubdtype(output.dtype, jnp.inexact)


def _measure_errors(actual: np.ndarray, expected: np.ndarray) -> _Errors:
    """The sums are over the finite values of `expected`."""
    if not _is_float(expected):
        return _Errors((actual != expected).ravel(), np.zeros(0), np.zeros(0))
    is_miss = (
        np.ravel(actual.argmax(-1) != expected.argmax(-1)) if expected.size else np.zeros(0, bool)
    )
    width = expected.shape[-1] if expected.ndim > 1 else 1
    is_finite = np.isfinite(expected)
    actual, expected = (
        np.where(is_finite, x, 0).astype(np.float64).reshape(-1, width) for x in (actual, expected)
    )
    return _Errors(is_miss, *(np.einsum("ij,ij->i", x, x) for x in (actual - expected, expected)))


def find_last_passing[T](
    candidates: Sequence[T], is_accurate: Callable[[T], bool], is_verified: Callable[[T], bool]
) -> T | None:
    """Returns a late candidate that passes both tests. Later ones are expected to have more error.

    It bisects with `is_accurate`, and then steps back while the slower `is_verified` fails.
    """

    def bisect_candidates(passing: int, failing: int, passes: Callable[[T], bool]) -> int:
        while failing - passing > 1:
            index = (passing + failing) // 2
            passing, failing = (index, failing) if passes(candidates[index]) else (passing, index)
        return passing

    def passes_both(candidate: T) -> bool:
        return is_verified(candidate) and is_accurate(candidate)

    index = bisect_candidates(-1, len(candidates), is_accurate)
    failing, step = index + 1, 1
    while index >= 0 and not passes_both(candidates[index]):
        failing, index, step = index, max(index - step, -1), 4 * step
    index = bisect_candidates(index, failing, passes_both)
    return candidates[index] if index >= 0 else None
