"""Calibration data, and the statistical tests of an accuracy target on a sample of it."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from lutjax.core.arguments import convert_to_array, get_leaf_paths, stack_sequences
from lutjax.core.model import Model, is_array
from lutjax.graph.isolation import isolate_effects
from lutjax.graph.nodes import Graph, Value
from lutjax.graph.replay import Replacement, evaluate_values
from lutjax.sharding.arrays import remove_from_mesh
from lutjax.sharding.processes import check_equal_across_processes

# The confidence level at which a target must hold for the distribution of the sample.
CONFIDENCE = 0.98
# Reading stops when duplicates outnumber new data by this ratio: the iterable may be cyclic.
MAX_REPEAT_RATIO = 8
_MIN_FIT_ROWS = 100
# Adjacent rows are correlated, so a sample is divided into this many contiguous blocks.
_BLOCK_COUNT = 32
_DATA_MISMATCH_REMEDY = "Give each process the same items in the same order, or global arrays."

# The `(args, kwargs)` of one call.
CalibrationItem = tuple[tuple[Any, ...], dict[str, Any]]
# Evaluates values of an item's graph, with some of its nodes replaced.
ComputeFunction = Callable[[Sequence[Value], Sequence[Replacement]], list[Any]]


@dataclasses.dataclass(frozen=True)
class AccuracyTarget:
    """The accuracy that an approximate rule must keep.

    Attributes:
        agreement: the minimum fraction of rows whose argmax is unchanged.
        max_error: an upper bound on the relative error. If set, it replaces `agreement`.
        rule_count: the number of rules among which the user's target was divided to give this one.
    """

    agreement: float
    max_error: float | None = None
    rule_count: int = 1

    def split_among(self, rule_count: int) -> "AccuracyTarget":
        """Returns the target for each of `rule_count` rules, so that together they meet this."""
        max_error = self.max_error and self.max_error / rule_count
        return AccuracyTarget(1 - (1 - self.agreement) / rule_count, max_error, rule_count)

    @property
    def min_held_out_rows(self) -> int:
        """The row count below which even a perfect score does not establish the target."""
        if self.max_error is not None:
            return _MIN_FIT_ROWS
        return math.ceil(math.log(1 - CONFIDENCE) / math.log(self.agreement))

    @property
    def min_rows(self) -> int:
        """The minimum row count for fitting and evaluation together."""
        return self.min_held_out_rows + _MIN_FIT_ROWS

    def accepts_misses(self, is_miss: np.ndarray, item_count: int = _BLOCK_COUNT) -> bool:
        """Returns whether the Clopper-Pearson lower bound on the agreement meets the target.

        Misses that occur in runs reduce the effective sample size.

        Args:
            is_miss: for each row, in the order of the data, whether its result changed.
            item_count: the number of independent items that the rows come from.
        """
        miss_rate, sample_size = is_miss.mean(), float(len(is_miss))
        if 0 < miss_rate < 1:
            standard_error = _compute_margin(is_miss, item_count) / scipy.special.ndtri(CONFIDENCE)
            sample_size /= max(standard_error**2 * sample_size / (miss_rate * (1 - miss_rate)), 1)
        lower_bound = scipy.special.betaincinv(
            sample_size * (1 - miss_rate), sample_size * miss_rate + 1, 1 - CONFIDENCE
        )
        return bool(lower_bound >= self.agreement)

    def accepts_misses_of_any_count(
        self, is_miss: np.ndarray, item_count: int = _BLOCK_COUNT
    ) -> bool:
        """Like `accepts_misses`, but a small result, such as a step count, needs no margin."""
        if len(is_miss) < AccuracyTarget(self.agreement).min_held_out_rows:
            return bool(is_miss.sum() <= (1 - self.agreement) * len(is_miss))
        return self.accepts_misses(is_miss, item_count)

    def accepts_errors(
        self,
        squared_errors: np.ndarray,
        squared_outputs: np.ndarray,
        item_count: int = _BLOCK_COUNT,
    ) -> bool:
        """Returns whether the upper confidence bound on the relative error meets `max_error`."""
        assert self.max_error is not None
        excess = squared_errors.astype(np.float64) - self.max_error**2 * squared_outputs
        return bool(excess.mean() + _compute_margin(excess, item_count) <= 0)

    def make_shortage_error(self, rule_name: str, unit: str, actual: str) -> ValueError:
        """Returns the error for too little calibration data. `actual` is the amount received."""
        target = f"agreement={self.agreement:g}"
        target = f"max_error={self.max_error:g}" if self.max_error else target
        target += f" (the target divided among {self.rule_count} rules)" * (self.rule_count > 1)
        return ValueError(
            f"{rule_name} needs calibration data of at least {self.min_rows:,} {unit} to verify "
            f"{target}, and got {actual}. Pass optimize(..., calibration=[(batch,), ...]) with "
            "argument tuples shaped like the example; ten times as much gives a faster result."
        )


@dataclasses.dataclass(frozen=True)
class AccuracyResult:
    """The measured agreement or relative error of a function, and whether it meets a target."""

    metrics: dict[str, float]
    meets_target: bool

    @staticmethod
    def combine(results: Sequence["AccuracyResult"]) -> "AccuracyResult":
        """Returns a result with the worst value of each metric."""
        metrics = {}
        for name, select_worst in [("agreement", min), ("relative_error", max)]:
            if values := [result.metrics[name] for result in results if name in result.metrics]:
                metrics[name] = select_worst(values)
        return AccuracyResult(metrics, all(result.meets_target for result in results))


class CalibrationData:
    """Reads the user's calibration items lazily, and caches them for later iterations."""

    def __init__(
        self, data: Any, model: Model, weights: Sequence[jax.Array], example: CalibrationItem
    ) -> None:
        if data is not None and (not isinstance(data, Iterable) or isinstance(data, str | Mapping)):
            raise ValueError(
                "calibration must be an iterable of argument tuples, such as [(batch,), ...]; "
                f"got a {type(data).__name__}."
            )
        self._data, self._model, self._weights, self.example = data, model, weights, example
        self._graphs: dict[str, Graph] = {}
        self._cached_items: list[CalibrationItem] = []
        self._iterator: Iterator[Any] | None = None
        self.set_replacements(lambda graph, precomputed: (), ())

    @property
    def is_given(self) -> bool:
        return self._data is not None

    def __iter__(self) -> Iterator[CalibrationItem]:
        if self._iterator is None:
            data: Any = self._data if self.is_given else ()
            if isinstance(data, Sequence) or is_array(data):
                # Shuffled, because rules read only a prefix and the data may be sorted.
                self._iterator = (
                    data[i] for i in np.random.default_rng(0).permutation(len(data)).tolist()
                )
            else:
                self._iterator = iter(data)
        for index in itertools.count():
            if index == len(self._cached_items):
                self._cached_items += map(self._convert_item, itertools.islice(self._iterator, 1))
                check_equal_across_processes(
                    self._cached_items[index:], "their calibration data", _DATA_MISMATCH_REMEDY
                )
            if index == len(self._cached_items):
                return
            yield self._cached_items[index]

    def _convert_item(self, raw_item: Any) -> CalibrationItem:
        """Validates one of the user's items, and copies it into the example's structure."""
        example_args, kwargs = self.example
        is_array_list = isinstance(raw_item, list) and any(map(is_array, raw_item))
        args = tuple(raw_item) if isinstance(raw_item, tuple) or is_array_list else (raw_item,)
        if len(args) == len(example_args) + 1 and isinstance(args[-1], Mapping):
            args, kwargs = args[:-1], {**kwargs, **args[-1]}
        item = stack_sequences((args, kwargs), get_leaf_paths(self.example))
        item = jax.tree.map(convert_to_array, item)
        if len(args) != len(example_args) or kwargs.keys() != self.example[1].keys():
            raise ValueError(
                f"Each item of calibration must be a tuple like the example's {len(example_args)} "
                f"arguments, without labels; got {len(args)}: {jax.tree.map(np.shape, args)}. "
                "Put keyword arrays in a dict at the end of the tuple."
            )
        examples = dict(jax.tree.leaves_with_path(self.example))
        copies = jax.tree.map_with_path(lambda path, x: _copy_like(x, examples.get(path, x)), item)
        return jax.block_until_ready(copies)

    def set_replacements(
        self, build_replacements: Callable[[Graph, Any], Sequence[Replacement]], precomputed: Any
    ) -> None:
        """Sets the replacements that speed up the functions which are compiled from now on.

        `build_replacements(graph, precomputed)` returns them. They must not change the results.
        """
        self._build_replacements, self._precomputed = build_replacements, precomputed

    def get_graph(self, item: CalibrationItem) -> Graph:
        """Returns the model's trace for `item`, cached by its structure and types."""
        key = repr((jax.tree.structure(item), *map(jax.typeof, jax.tree.leaves(item))))
        if key not in self._graphs:
            self._graphs[key] = self._trace_item(item)
        return self._graphs[key]

    def compile_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles `function(graph, compute, *args)` into a function of `(item, *args)`.

        `graph` is the item's trace, and `compute` its `ComputeFunction`. The model's external
        effects do not run.
        """
        build_replacements = self._build_replacements

        def run_item(
            weights: Sequence[jax.Array], precomputed: Any, item: CalibrationItem, *args: Any
        ) -> Any:
            graph, arrays = self.get_graph(item), jax.tree.leaves((weights, item))
            inputs = dict(zip(graph.inputs, arrays, strict=True))
            # The precomputed data may be invalid for this item's shapes.
            with warnings.catch_warnings(action="ignore"):
                lossless = build_replacements(graph, precomputed)
            # A read of a ref depends on the writes before it.
            effects = [node for node in graph.nodes if node.has_effects]

            def compute_values(
                outputs: Sequence[Value], replacements: Sequence[Replacement]
            ) -> list[jax.Array]:
                return evaluate_values(outputs, inputs, [*lossless, *replacements], effects)

            return function(graph, compute_values, *args)

        @jax.jit
        def run_isolated(
            weights: Sequence[jax.Array], precomputed: Any, item: CalibrationItem, *args: Any
        ) -> Any:
            isolated = isolate_effects(run_item, self.get_graph(item))
            return isolated(weights, precomputed, item, *args)

        return functools.partial(run_isolated, self._weights, self._precomputed)

    def _trace_item(self, item: CalibrationItem) -> Graph:
        try:
            return self._model.trace(self._weights, *item)[0]
        except Exception as error:
            raise ValueError(
                f"The function fails on calibration data of shapes {jax.tree.map(np.shape, item)}. "
                f"Pass argument tuples shaped like the example.\n{type(error).__name__}: {error}"
            ) from error


def _copy_like(array: jax.Array, example: Any) -> jax.Array:
    """Copies `array`, with the dtype of `example` if both are floating-point.

    Data loaders reuse their buffers, and a JAX array may alias one.
    """
    is_float, expects_float = (jnp.issubdtype(x.dtype, jnp.inexact) for x in (array, example))
    if is_float != expects_float:
        raise ValueError(
            f"Calibration data has {array.dtype} where the example has {example.dtype}. Preprocess "
            "it like the example, with the same scaling."
        )
    # An unsharded array can be sliced into batches of any size.
    array = remove_from_mesh(array) if isinstance(array.dtype, np.dtype) else array
    # An explicit dtype would make a Python float strongly typed.
    is_cast = is_float and array.dtype != example.dtype
    return jnp.array(array, example.dtype if is_cast else None, copy=True)


def _compute_margin(values: np.ndarray, item_count: int) -> float:
    """Returns the one-sided confidence margin of the mean of `values`.

    It is estimated from the means of contiguous blocks, since adjacent rows are rarely independent.
    """
    count = max(min(len(values), item_count, _BLOCK_COUNT), 2)
    block_means = [block.mean() for block in np.array_split(values, count)]
    return float(
        scipy.special.stdtrit(count - 1, CONFIDENCE) * np.std(block_means) / math.sqrt(count - 1)
    )


def mark_held_out(
    row_counts: Sequence[int], requested_rows: float, target: AccuracyTarget, seed: int
) -> np.ndarray:
    """Returns a boolean mask of the items to evaluate on. Adjacent items stay in the same split.

    Args:
        row_counts: the row count of each item.
        requested_rows: the number of rows to hold out, unless `target` requires more.
        target: provides `min_held_out_rows`.
        seed: the seed of the order in which blocks of items are selected.
    """
    indices = np.arange(len(row_counts))
    blocks = np.array_split(indices, _BLOCK_COUNT)
    order = np.concatenate(
        [blocks[i] for i in np.random.default_rng(seed).permutation(_BLOCK_COUNT)]
    )
    totals = np.cumsum(np.take(row_counts, order))
    count = max(np.sum(totals <= requested_rows), np.sum(totals < target.min_held_out_rows) + 1)
    return np.isin(indices, order[:count])
