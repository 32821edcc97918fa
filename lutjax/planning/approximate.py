"""The interface between the planner and the rules that trade accuracy for speed."""

import abc
import dataclasses
import math
import numbers
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, TypeGuard

import jax

from lutjax.core.report import Decision
from lutjax.graph.nodes import Graph, Value
from lutjax.planning.calibration import AccuracyTarget, CalibrationData
from lutjax.planning.evaluator import ExampleValues
from lutjax.planning.rules import RejectedMatch, RewriteGroup, Rule
from lutjax.sharding.arrays import is_traced


@dataclasses.dataclass(frozen=True)
class FitContext:
    """The inputs of `ApproximateRule.fit`, other than the matches.

    Attributes:
        example: the example's graph and values.
        weights: the model's weights, by path.
        calibration: the user's calibration data.
        calibrated_rule_count: the number of rules among which an accuracy target is divided.
        memory_limit: the bytes available for this group's precomputed data.
        earlier_groups: the rewrite groups already accepted for the same rule, each with the keys
            of its layers.
    """

    example: ExampleValues
    weights: Mapping[str, jax.Array]
    calibration: CalibrationData
    calibrated_rule_count: int
    memory_limit: float
    earlier_groups: Sequence[tuple[Any, Container[str]]]


class FittedRewriteGroup(RewriteGroup):
    """A rewrite group whose precomputed data is fitted on the host, and has no fixed shape."""

    precomputed: Any

    has_unsaved_data: bool = False
    """Whether files omit a part of its data, which `refit` computes from the weights."""

    def refit(self, weights: Mapping[str, jax.Array]) -> Any:
        """Returns the precomputed data for `weights`, which are keyed by path.

        A calibrated rule receives only the weights that it was calibrated for.
        """
        return self.precomputed


@dataclasses.dataclass(frozen=True)
class ApproximateRule(Rule):
    """A rule that changes the function's results by more than rounding.

    Attributes:
        agreement: the minimum fraction of rows whose argmax must equal the original's.
        max_error: replaces `agreement` with an upper bound on the root mean square of the error,
            divided by that of the outputs.
        seed: the seed of all random choices.
    """

    operation: ClassVar[str]  # the primitive of the layers that the rule matches

    agreement: float = 0.99
    _: dataclasses.KW_ONLY
    max_error: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_option(
            "agreement", lambda fraction: 0 < fraction < 1, "a fraction above 0 and below 1"
        )
        if self.max_error is not None:
            self.check_option("max_error", lambda bound: 0 < bound < math.inf, "a number above 0")
        self.check_option(
            "seed",
            lambda seed: seed >= 0 and isinstance(seed, numbers.Integral),
            "a non-negative integer",
        )

    def check_option(self, name: str, is_valid: Callable[[Any], bool], expected: str) -> None:
        """Raises ValueError unless the option `name` is a real number that satisfies `is_valid`.

        `expected` describes the valid values in the error message.
        """
        value = getattr(self, name)
        if not (isinstance(value, numbers.Real) and is_valid(value)):
            raise ValueError(f"{self.name}'s {name} must be {expected}; got {value!r}.")

    @property
    def target(self) -> AccuracyTarget:
        return AccuracyTarget(self.agreement, self.max_error)

    @property
    @abc.abstractmethod
    def is_calibrated(self) -> bool:
        """Whether the rule is tuned on calibration data. If not, the user gave all parameters."""

    @abc.abstractmethod
    def fit(
        self, matches: Sequence[Any], context: FitContext
    ) -> tuple[FittedRewriteGroup | None, Mapping[str, Decision]]:
        """Fits the matches that have one `group_key`.

        Returns:
            The rewrite group of the accepted matches, or None if there are none, and a decision
            for each match key.
        """

    def find_input_advice(
        self, graph: Graph, inputs: Mapping[Value, jax.Array]
    ) -> Iterator[RejectedMatch]:
        reason = "the `shard_map` is not entered; optimize the function inside it"
        for node in graph.walk():
            if node.name == "shard_map" and node.contains_primitive(self.operation):
                yield RejectedMatch(node=node, name=node.source_line, paths=(), reason=reason)

    def refuse_derivatives(self, *arrays: jax.Array) -> NoReturn:
        """Raises ValueError. It is passed as `Rewrite.differentiable`."""
        raise ValueError(
            f"{self.name} is approximate, and has no derivatives. Differentiate the original "
            "function, or optimize with exact rules only."
        )


def is_calibrated(rule: Rule) -> TypeGuard[ApproximateRule]:
    return isinstance(rule, ApproximateRule) and rule.is_calibrated


def check_concrete(weights: Mapping[str, jax.typing.ArrayLike], rule_name: str) -> None:
    """Raises ValueError if any of `weights` is a tracer."""
    if any(map(is_traced, weights.values())):
        raise ValueError(
            f"With {rule_name}, prepare reads the weights on the host, so it cannot be called "
            "under jit, vmap or grad. Call it outside the transformation."
        )
