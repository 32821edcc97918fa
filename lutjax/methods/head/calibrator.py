"""Measures clustered heads against the dense product, and finds the cheapest accurate one."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax
from jax.typing import ArrayLike

from lutjax.core.progress import track_steps
from lutjax.ops.common.config import use_op_config
from lutjax.ops.common.noinline import call_noinline
from lutjax.ops.head.clustered import CODES_PER_WORD, ClusteredHead, Sketch
from lutjax.ops.head.fitting import set_effort
from lutjax.ops.head.logits import PrunedHeadOp
from lutjax.planning.calibration import AccuracyTarget

_CHUNK_ROWS = 128
_SUBSAMPLE_ROWS = 512
_RECALL_RANK = 5
# Costs are in weights that the dense product reads. These are for a gathered weight, and for
# estimating, comparing and reordering one output.
_GATHER_COST, _COST_PER_OUTPUT = 2, 5
# For `set_effort`. They continue by factors of 4, until every output is a candidate.
_EFFORTS = (1 / 256, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 0.7, 1, 2)
# A setting may cost this many times the cheapest, to reach the preferred KL divergence.
_MAX_COST_RATIO = 2
# With `max_error`, the candidate thresholds select these fractions of the clusters.
_SELECTED_FRACTIONS = (0.002, 0.01, 0.04, 0.15)


class RowMetrics[T](NamedTuple):
    """The comparison of a pruned head with the dense product, with one element for each row."""

    has_same_top: T  # the `top_k` largest outputs, in order
    top5_recall: T
    kl: T
    total_variation: T
    squared_error: T
    squared_norm: T  # of the dense logits
    exact_fraction: T


@dataclasses.dataclass(frozen=True)
class HeadMeasurement:
    """A clustered head with its metrics on a sample of rows."""

    head: ClusteredHead
    row_metrics: RowMetrics[np.ndarray]

    @property
    def relative_cost(self) -> float:
        """The estimated time for one row, relative to the dense product."""
        return _estimate_cost(self.head, self.row_metrics.exact_fraction.mean())

    @property
    def metrics(self) -> dict[str, float]:
        """The aggregates over all rows, under their keys in the report's `details`."""
        rows = self.row_metrics
        metrics = {
            "agreement": rows.has_same_top.mean(),
            "top5_recall": rows.top5_recall.mean(),
            "kl": rows.kl.mean(),
            "total_variation": rows.total_variation.mean(),
            "relative_error": math.sqrt(rows.squared_error.sum() / (rows.squared_norm.sum() or 1)),
            "share_scored": rows.exact_fraction.mean(),
            "work": self.relative_cost,
        }
        return {name: float(value) for name, value in metrics.items()}


def _estimate_cost(head: ClusteredHead, exact_fraction: ArrayLike) -> float:
    """Returns the relative cost of a row that computes `exact_fraction` of the outputs exactly."""
    cost, screen = head.front.size + _COST_PER_OUTPUT * len(head.bias), head.screen
    if isinstance(screen, Sketch):
        word_count = (len(head.front) - 1) // CODES_PER_WORD
        refined_count = int(screen.refined_counts.sum()) * head.members.shape[1]
        cost += screen.centroid_codes.size + refined_count * word_count
    return float(cost / head.weights.size + _GATHER_COST * np.asarray(exact_fraction))


class HeadEvaluator:
    """Compares clustered heads with their dense product, after `op.transform` with `operands`."""

    def __init__(self, op: PrunedHeadOp, operands: Sequence[Array], top_k: int) -> None:
        self._measure_chunk = functools.partial(jax.jit(self._compare_rows), operands)
        self._op, self._top_k = op, top_k

    def measure_head(self, head: ClusteredHead, rows: np.ndarray) -> HeadMeasurement:
        # Pad to full chunks, so that all of them use one compiled program.
        chunk_count = math.ceil(len(rows) / _CHUNK_ROWS)
        padded = np.resize(rows, (chunk_count * _CHUNK_ROWS, rows.shape[1]))
        chunks = track_steps("PruneHead: measuring", np.split(padded, chunk_count))
        results = [jax.device_get(self._measure_chunk(head, chunk)) for chunk in chunks]
        row_metrics = jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(rows)], *results)
        return HeadMeasurement(head, row_metrics)

    @use_op_config()
    def _compare_rows(
        self, operands: Sequence[Array], head: ClusteredHead, rows: Array
    ) -> RowMetrics[Array]:
        products = jnp.inner(rows * head.gain, head.weights, precision="highest")
        results = self._op(head, rows, [operand[None] for operand in operands], [])
        # One row at a time, so that the many passes over its logits stay in the cache.
        return lax.map(lambda row: self._compare_row(operands, head, *row), (products, *results))

    def _compare_row(
        self,
        operands: Sequence[Array],
        head: ClusteredHead,
        product: Array,
        pruned: Array,
        is_exact: Array,
    ) -> RowMetrics[Array]:
        transform = self._op.transform or (lambda logits, *_: logits)
        dense, float_info = product + head.bias, jnp.finfo(self._op.output_dtype)
        actual, expected = (
            lax.reduce_precision(transform(logits, *operands), float_info.nexp, float_info.nmant)
            for logits in (pruned, dense)
        )
        # If top_k is fused with a slice of its result, XLA on CPU sorts the whole row.
        (expected_top, _), (_, actual_indices) = (
            call_noinline(lambda x: lax.top_k(x, max(self._top_k, _RECALL_RANK)), logits)
            for logits in (expected, actual)
        )
        # Compare by value, so that duplicate weight rows are equivalent, with a rounding tolerance.
        tolerance = 1e-6 * jnp.maximum(abs(expected_top[0]), abs(expected_top[self._top_k - 1]))
        actual_top = expected[actual_indices] + tolerance
        log_p, log_q = jax.nn.log_softmax(expected), jax.nn.log_softmax(actual)
        p, q = jnp.exp(log_p), jnp.exp(log_q)
        return RowMetrics(
            has_same_top=(actual_top >= expected_top)[: self._top_k].all(),
            top5_recall=jnp.mean(actual_top[:_RECALL_RANK] >= expected_top[_RECALL_RANK - 1]),
            kl=jnp.where(log_p > -1e4, p * (log_p - log_q), 0).sum(),
            total_variation=abs(p - q).sum() / 2,
            squared_error=jnp.square(pruned - dense).sum(),
            squared_norm=jnp.square(dense).sum(),
            exact_fraction=is_exact.mean(),
        )


@dataclasses.dataclass(frozen=True)
class HeadCalibrator:
    """Searches for the cheapest setting of a head on a subsample of the held-out rows.

    That setting must then meet the target on all the held-out rows.
    """

    evaluator: HeadEvaluator
    target: AccuracyTarget
    max_kl: float
    preferred_kl: float
    held_out_rows: np.ndarray

    @property
    def subsample(self) -> np.ndarray:
        return self.held_out_rows[:: math.ceil(len(self.held_out_rows) / _SUBSAMPLE_ROWS)]

    def find_cheapest_head(
        self, base_head: ClusteredHead
    ) -> tuple[HeadMeasurement, list[HeadMeasurement], Iterator[ClusteredHead]]:
        """Finds the cheapest setting with which the layer meets the target.

        Returns:
            Its measurement, those of the settings around it on the subsample, and stricter heads.
        """
        heads = list(self._generate_candidates(base_head))

        @functools.cache
        def measure_subsample(index: int) -> HeadMeasurement:
            return self.evaluator.measure_head(heads[index], self.subsample)

        def has_better_successor(index: int) -> bool:
            """Returns whether a stricter head is cheaper, or reaches `preferred_kl` at a fair cost.

            A finer screen can be cheaper, because it leaves fewer outputs within the slack.
            """
            current = measure_subsample(index)
            is_coarse = current.metrics["kl"] > self.preferred_kl
            lower_cost = 0.9 * current.relative_cost
            max_cost = _MAX_COST_RATIO * current.relative_cost if is_coarse else lower_cost
            successors = (
                measure_subsample(later).metrics
                for later, head in enumerate(heads[index + 1 :], index + 1)
                if _estimate_cost(head, head.candidate_count / len(head.bias)) < max_cost
            )
            return any(
                other["work"] < (max_cost if other["kl"] <= self.preferred_kl else lower_cost)
                for other in successors
            )

        for index, head in enumerate(heads):
            measurement = measure_subsample(index)
            is_accurate = self._meets_target(measurement.row_metrics, has_margin=False)
            if is_accurate and not has_better_successor(index):
                measurement = self.evaluator.measure_head(head, self.held_out_rows)
                if self._meets_target(measurement.row_metrics, has_margin=True):
                    break
        trade_off = list(map(measure_subsample, range(min(index + 3, len(heads)))))
        return measurement, trade_off, iter(heads[index + 1 :])

    def _generate_candidates(self, head: ClusteredHead) -> Iterator[ClusteredHead]:
        """Yields increasingly strict variants of `head`. The last selects every output."""
        if self.target.max_error is None:
            # No sample covers the masks of later calls, so the slack is not tuned.
            slack = np.float32(1 + max(scipy.special.ndtri(self.target.agreement), 0))
            for effort in itertools.chain(_EFFORTS, (2 * 4**i for i in itertools.count(1))):
                yield (head := set_effort(head._replace(slack=slack), effort))
                if head.candidate_count >= head.members.size:
                    return
        screen = head.screen
        assert isinstance(screen, Sketch)
        for plane_count in range(len(screen.errors)):
            counts = len(head.members) * (jnp.arange(len(screen.codes)) < plane_count)
            head = head._replace(screen=screen._replace(refined_counts=counts.astype(jnp.int32)))
            yield head._replace(threshold=np.finfo(np.float32).max)
        queries = (self.subsample * head.gain) @ head.front[1:].T + head.front_bias[1:]
        errors = np.outer(np.linalg.norm(queries[:_CHUNK_ROWS], axis=1), screen.errors[-1])
        thresholds = np.quantile(errors, 1 - np.array(_SELECTED_FRACTIONS)) * 1.001 + 1e-30
        yield from (head._replace(threshold=np.float32(value)) for value in (*thresholds, 0))

    def _meets_target(self, rows: RowMetrics[np.ndarray], has_margin: bool) -> bool:
        """With `has_margin`, tests the agreement's confidence bound instead of its sample mean."""
        if self.target.max_error is not None:
            return self.target.accepts_errors(rows.squared_error, rows.squared_norm)
        has_agreement = (
            self.target.accepts_misses(~rows.has_same_top)
            if has_margin
            else rows.has_same_top.mean() >= self.target.agreement
        )
        return bool(has_agreement and rows.kl.mean() <= self.max_kl)
