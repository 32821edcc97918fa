"""Splits calibration data into distinct batches that fit in memory, and can be held out singly."""

import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lutjax.graph.nodes import Graph, Value
from lutjax.methods.zeros.match import ZerosMatch
from lutjax.planning.approximate import ApproximateRule
from lutjax.planning.calibration import (
    MAX_REPEAT_RATIO,
    AccuracyTarget,
    CalibrationData,
    CalibrationItem,
    mark_held_out,
)
from lutjax.sharding.arrays import get_axis_sharding

_MAX_ELEMENTS_PER_BATCH, _MIN_BATCH_COUNT = 2**24, 16
_TARGET_MACS, _TARGET_ITEM_COUNT, _TARGET_OUTPUT_SIZE = 1e12, 8192, 2**25
_HELD_OUT_FRACTION, _MIN_ITEM_COUNT = 0.8, 10

type MatchFinder = Callable[[Graph], Mapping[str, ZerosMatch]]


def make_match_finder(rule: ApproximateRule, matches: Sequence[ZerosMatch]) -> MatchFinder:
    """Returns a function that finds the same layers in another trace, by match key."""
    keys = {match.key for match in matches}
    return functools.cache(
        lambda graph: {m.key: m for m in rule.find_matches(graph) if m.key in keys}
    )


class CalibrationBatch(NamedTuple):
    """The arguments of one call of the function, with their sizes."""

    arguments: CalibrationItem
    row_count: int  # argmax rows or elements in the smallest evaluated output
    item_count: int  # along the batch axis, such as images or recordings
    macs: int


class BatchReader:
    """Reads calibration data as batches without duplicate items.

    Attributes:
        evaluated_output_indices: the outputs of the function that the accuracy target covers.
        auxiliary_output_indices: the outputs that are checked in addition: floats without an
            argmax to preserve and, with `max_error`, ids.
    """

    def __init__(
        self, data: CalibrationData, find_layers: MatchFinder, target: AccuracyTarget
    ) -> None:
        self._data, self._find_layers, self._target = data, find_layers, target
        self._item_digests: set[bytes] = set()
        # The function may require a batch size that is divisible by its shard count.
        arrays = (array for array in jax.tree.leaves(data.example) if array.ndim)
        self._shard_count = math.lcm(*(get_axis_sharding(array, 0)[1] for array in arrays))
        first = next(iter(data), data.example)
        outputs = list(enumerate(data.get_graph(first).outputs))
        item_count = self._count_items(first)
        self.evaluated_output_indices = [
            index for index, output in outputs if self._is_evaluated(output, item_count)
        ]
        self.auxiliary_output_indices = [
            index
            for index, output in outputs
            if index not in self.evaluated_output_indices
            and isinstance(output.dtype, np.dtype)
            and (jnp.issubdtype(output.dtype, jnp.floating) or output.shape)
        ]

    def split_batches(
        self, rule: ApproximateRule
    ) -> tuple[list[CalibrationItem], list[CalibrationBatch]]:
        """Returns the arguments of the training batches, and the held-out batches."""
        if rule.is_calibrated and not self.evaluated_output_indices:
            raise ValueError(
                "SkipZeros cannot evaluate any output of the function. agreement requires ids, or "
                "scores along the last axis. For other floats, pass max_error= instead."
            )
        batches, target = self._read_batches(), self._target
        is_held_out = np.ones(len(batches), bool)
        if rule.is_calibrated:
            row_counts = [batch.row_count for batch in batches]
            row_count, item_count = sum(row_counts), sum(batch.item_count for batch in batches)
            is_held_out = mark_held_out(
                row_counts, _HELD_OUT_FRACTION * row_count, target, rule.seed
            )
            if row_count < target.min_rows or item_count < _MIN_ITEM_COUNT or is_held_out.all():
                unit = f"rows of results, from {_MIN_ITEM_COUNT} or more distinct items,"
                actual = f"{row_count:,} from {item_count:,} items in {len(batches):,} batches"
                raise target.make_shortage_error(rule.name, unit, actual)
        training = [batch.arguments for batch in itertools.compress(batches, ~is_held_out)]
        held_out = list(itertools.compress(batches, is_held_out))
        return training, held_out or [CalibrationBatch(self._data.example, 0, 0, 0)]

    def _read_batches(self) -> list[CalibrationBatch]:
        """Reads until there are enough rows to evaluate, and also enough items, MACs or outputs."""
        batches = list[CalibrationBatch]()
        row_count = item_count = macs = output_size = duplicate_count = 0
        for arguments in itertools.chain.from_iterable(map(self._split_batch, self._data)):
            if (distinct := self._drop_duplicates(arguments)) is None:
                duplicate_count += 1
            else:
                batches.append(batch := self._make_batch(distinct))
                row_count += batch.row_count
                item_count += batch.item_count
                macs += batch.macs
                output_size += sum(
                    math.prod(x.shape) for x in self._get_evaluated_outputs(distinct)
                )
            has_minimum = (
                row_count >= 2 * self._target.min_rows and len(batches) >= _MIN_BATCH_COUNT
            )
            has_target_size = (
                item_count >= _TARGET_ITEM_COUNT
                or macs >= _TARGET_MACS
                or output_size >= _TARGET_OUTPUT_SIZE
            )
            is_repeating = duplicate_count > MAX_REPEAT_RATIO * max(len(batches), _MIN_BATCH_COUNT)
            if (has_minimum and has_target_size) or is_repeating:
                break
        part_count = math.ceil(_MIN_BATCH_COUNT / max(len(batches), 1))
        parts = (part for b in batches for part in self._split_batch(b.arguments, part_count))
        return list(map(self._make_batch, parts))

    def _is_evaluated(self, output: Value, item_count: int) -> bool:
        """One float per item has no argmax, and one scalar for a whole batch has no rows."""
        if not isinstance(output.dtype, np.dtype) or (item_count > 1 and not output.shape):
            return False
        if not jnp.issubdtype(output.dtype, jnp.inexact):
            return self._target.max_error is None
        has_scores = math.prod(output.shape[-1:]) > 1 and output.shape != (item_count,)
        return has_scores or self._target.max_error is not None

    def _make_batch(self, arguments: CalibrationItem) -> CalibrationBatch:
        def count_rows(output: Value) -> int:
            is_argmax = jnp.issubdtype(output.dtype, jnp.inexact) and not self._target.max_error
            return math.prod(output.shape[:-1] if is_argmax else output.shape)

        macs = sum(layer.macs for layer in self._get_layers(arguments))
        row_count = min(map(count_rows, self._get_evaluated_outputs(arguments)), default=0)
        return CalibrationBatch(arguments, row_count, self._count_items(arguments), macs)

    def _get_layers(self, arguments: CalibrationItem) -> Sequence[ZerosMatch]:
        return list(self._find_layers(self._data.get_graph(arguments)).values())

    def _get_evaluated_outputs(self, arguments: CalibrationItem) -> list[Value]:
        outputs = self._data.get_graph(arguments).outputs
        return [outputs[index] for index in self.evaluated_output_indices]

    def _count_items(self, arguments: CalibrationItem) -> int:
        return min((layer.shape[0] for layer in self._get_layers(arguments)), default=1)

    def _get_splittable_size(self, arguments: CalibrationItem) -> int:
        """Returns the size of axis 0 if all arguments, layers and outputs share it, or else 1."""
        arrays = [*jax.tree.leaves(arguments), *self._get_evaluated_outputs(arguments)]
        size, *other_sizes = {(array.shape or (1,))[0] for array in arrays}
        return 1 if other_sizes or not size or self._count_items(arguments) % size else size

    def _split_batch(
        self, arguments: CalibrationItem, part_count: int = 1
    ) -> Iterator[CalibrationItem]:
        """Yields about `part_count` shuffled parts, or more if their activations are too large."""
        size = self._get_splittable_size(arguments)
        element_count = sum(math.prod(layer.shape) for layer in self._get_layers(arguments))
        max_part_size = size * _MAX_ELEMENTS_PER_BATCH // max(element_count, 1)
        part_size = max(min(max_part_size, -(-size // part_count)), 1)
        part_size = -(-size // -(-size // part_size))  # equal parts are compiled once
        part_size += -part_size % math.gcd(size, self._shard_count)
        order = np.random.default_rng(0).permutation(size)  # the data may be sorted by label
        for start in range(0, size, part_size):
            indices = order[start : start + part_size]
            yield arguments if part_size == size else _take_items(arguments, indices)

    def _drop_duplicates(self, arguments: CalibrationItem) -> CalibrationItem | None:
        """Returns the items that were not read before, or None if there are none.

        A duplicate could be both fitted and held out, and would count as an independent sample.
        """
        size, indices = self._get_splittable_size(arguments), []
        leaves = jax.tree.leaves(arguments)
        arrays = [np.asarray(leaf) for leaf in leaves if isinstance(leaf.dtype, np.dtype)]
        for index in range(size):
            content = b"".join(array.reshape(size, -1)[index].tobytes() for array in arrays)
            if (digest := hashlib.sha256(content).digest()) not in self._item_digests:
                self._item_digests.add(digest)
                indices.append(index)
        indices = indices[len(indices) % math.gcd(size, self._shard_count) :]
        if len(indices) == size:
            return arguments
        return _take_items(arguments, np.array(indices)) if indices else None


def _take_items(arguments: CalibrationItem, indices: np.ndarray) -> CalibrationItem:
    return jax.tree.map(operator.itemgetter(indices), arguments)
