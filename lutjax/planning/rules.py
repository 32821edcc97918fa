"""The interface between the planner and a rule."""

import abc
import dataclasses
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import jax
import numpy as np
from jax.typing import DTypeLike

from lutjax.graph.nodes import Graph, Node, Value
from lutjax.graph.replay import Replacement, Rewrite
from lutjax.planning.measurement import MIN_SPEEDUP


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """A layer that a rule recognized.

    Attributes:
        node: its operation in the graph.
        name: its name in the report.
        paths: the paths of its weights, starting with those of the layer itself.
        fallback_for: the nodes of other matches. If all are rewritten, this layer is dropped.
    """

    node: Node
    name: str
    paths: tuple[str, ...]
    fallback_for: frozenset[Node] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RejectedMatch(Layer):
    """A layer that nearly matches, with a reason that the user can act on."""

    reason: str


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Match(Layer):
    """A layer that the rule can rewrite.

    Attributes:
        key: identifies its precomputed data. It is the same at every input shape for which that
            data is valid, and for every use of the same weights.
        group_key: matches with equal group keys form one `RewriteGroup`.
        byte_count: the size of its precomputed data, in the smallest of the alternative groups.
        is_profitable: whether the cost model predicts a speedup. Used if timing is impossible.
        details: added to the report entry's `details`.
        timing_cache_key: equal for layers that do the same work. Only the first is timed.
        gain: the estimated work saved, which sets its priority under the memory limit.
        covered_nodes: earlier nodes that the rewrite also replaces.
        note: appended to the report entry's reason.
        is_offered: whether `optimize` considers it. If not, only a plan that was made for another
            shape or machine applies to it.
        is_secondary: whether every other rule has priority, wherever it is listed. The layer has no
            report entry if one of them rewrites it.
    """

    key: str
    group_key: str
    byte_count: int
    is_profitable: bool
    details: Mapping[str, Any]
    timing_cache_key: Hashable | None = None
    gain: float = 1
    covered_nodes: tuple[Node, ...] = ()
    note: str | None = None
    is_offered: bool = True
    is_secondary: bool = False


class RejectionError(Exception):
    """Raised by `ExactRule.build_groups` with the reason why the weights rule out a rewrite."""


class RewriteGroup(abc.ABC):
    """Matches that share precomputed data, and are verified, timed and applied together.

    A group is built from the example's graph. It then applies to the matches of any graph that
    have the same keys.
    """

    sources: Sequence[Value]
    """The input-independent values that `precompute` takes."""

    dtypes: Sequence[DTypeLike] = ()
    """The dtypes that the layers or the precomputed data round to, besides the output dtypes."""

    signature: Sequence[object] = ()
    """What must be equal, besides the match keys, for another group's data to be valid here."""

    has_kernels: bool = False
    """Whether its ops have kernels. If one cannot run, the report then says why."""

    gathered_paths: Sequence[str] = ()
    """The weights that its kernels read as a table."""

    reads_sources: bool = False
    """Whether calls on some targets read the weights behind `sources`, and not only derivatives."""

    is_mergeable: bool = False
    """Whether it may be passed to `ExactRule.merge_groups`."""

    is_overridable: bool = False
    """Whether another group's rewrite takes precedence where both compute a value."""

    min_speedup: float = MIN_SPEEDUP
    """The measured speedup below which the group is rejected."""

    config: Mapping[str, Any] = MappingProxyType({})
    """The keyword arguments of `Rule.restore_group`. They are part of the file format."""

    def precompute(self, *sources: jax.Array) -> Any:
        """Returns the precomputed data, as a pure function of the arrays of `sources`."""
        return ()

    def find_defects(self, precomputed: Any) -> Mapping[str, jax.Array]:
        """Returns a boolean scalar for each way that weights can make precomputed data inaccurate.

        The keys are the reasons. The flags are traced if `precomputed` is.
        """
        return {}

    def get_mesh_axes(self, weights: Mapping[str, jax.Array]) -> tuple[str, ...]:
        """Returns the mesh axes that shard the last axis of the data computed from `weights`."""
        return ()

    @abc.abstractmethod
    def build_forms(self, matches: Sequence[Any]) -> Mapping[str, Sequence[Rewrite | Replacement]]:
        """Returns the implementations of `matches`, by form. The cost model prefers the first."""

    def count_bytes(self, match: Match) -> int:
        """Returns the size of the precomputed data that belongs to `match`."""
        return match.byte_count

    def draw_inputs(
        self, matches: Sequence[Any], values: Mapping[Value, jax.Array], rng: np.random.Generator
    ) -> dict[Value, jax.Array]:
        """Returns random substitutes for those of the example's `values` that affect the speed."""
        return {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule(abc.ABC):
    """A method of making layers faster.

    Attributes:
        where: a regular expression that restricts the rule to layers with a matching parameter
            path, by `re.search`. It is an error if there are none.
        force: apply without timing. It is an error if the rule then applies to no layer.
    """

    # Saved with the precomputed arrays. Change it when their layout changes.
    layout_key: ClassVar[str]

    where: str | None = None
    force: bool = False

    def __post_init__(self) -> None:
        try:
            re.compile("" if self.where is None else self.where)
        except (re.error, TypeError) as error:
            raise ValueError(
                f"where={self.where!r} is not a regular expression ({error}). "
                "Pass one such as where='Conv_0|Conv_1'."
            ) from None

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def is_timed(self) -> bool:
        """Whether rewrites are timed. Processes could differ in timings, and so in programs."""
        return not self.force and jax.process_count() == 1

    @property
    def acceptance_reason(self) -> str:
        return "measured faster" if self.is_timed else "forced" if self.force else "chosen by size"

    def preempts(self, earlier_rule: "Rule") -> bool:
        """Returns whether it gets its layers before `earlier_rule`, which it is timed against."""
        return False

    def selects_layer(self, layer: Layer) -> bool:
        return self.where is None or any(re.search(self.where, path) for path in layer.paths)

    @abc.abstractmethod
    def find_layers(self, graph: Graph) -> Iterator[Match | RejectedMatch]:
        """Yields the layers that match or nearly match, in program order."""

    def find_matches(self, graph: Graph) -> list[Any]:
        return [layer for layer in self.find_layers(graph) if isinstance(layer, Match)]

    @abc.abstractmethod
    def restore_group(
        self, matches: Sequence[Any], form: str, precomputed: Any, **config: Any
    ) -> RewriteGroup:
        """Rebuilds a saved rewrite group for the same layers in a new trace.

        Args:
            matches: the group's matches in the new trace.
            form: the saved form.
            precomputed: the saved precomputed data.
            **config: the saved `RewriteGroup.config`.
        """

    def find_reusable_matches(self, graph: Graph) -> Iterator[Match]:
        """Yields further matches that can reuse planned data, but do not justify precomputing."""
        return iter(())

    def find_input_advice(
        self, graph: Graph, inputs: Mapping[Value, jax.Array]
    ) -> Iterator[RejectedMatch]:
        """Yields the layers that would match if the example's inputs were passed differently."""
        return iter(())


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExactRule(Rule):
    """A rule that preserves results up to rounding. The planner verifies and times it."""

    @abc.abstractmethod
    def build_groups(
        self, matches: Sequence[Any], weights: Mapping[str, jax.Array]
    ) -> Sequence[RewriteGroup]:
        """Returns the alternative groups for matches that have one `group_key`.

        Each has its precomputed data and its forms. The cost model prefers the first. Of
        `weights`, which are keyed by path, only the shardings may be used.
        """

    def merge_groups(
        self, groups: Sequence[RewriteGroup], matches: Sequence[Any]
    ) -> RewriteGroup | None:
        """Returns one group that does the work of accepted `groups`, with fewer arrays, or None.

        `matches` are those of all the groups, in program order.
        """
        return None
