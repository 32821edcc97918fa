"""The rewrites that `optimize` selected, and their application to a trace of any shape."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax

from lutjax.graph.nesting import rebuild_enclosing_nodes
from lutjax.graph.nodes import Graph, get_backward_slice
from lutjax.graph.replay import Replacement, evaluate_values
from lutjax.ops.common.config import use_op_config
from lutjax.ops.common.hashing import compute_digest
from lutjax.planning.approximate import FittedRewriteGroup
from lutjax.planning.compilation_cache import CompilationCache
from lutjax.planning.rules import Match, RewriteGroup, Rule
from lutjax.sharding.arrays import run_with_auto_axes


@dataclasses.dataclass(frozen=True)
class PlanEntry:
    """One applied rewrite group.

    Attributes:
        layer_names: the name of each layer, by match key.
        form: the form that was selected at `input_shapes`.
        verified_forms: those among which the cost model picks at other shapes. None allows all,
            for a file that does not list them.
        input_shapes: the operand shapes of each match in the example's trace.
    """

    rule: Rule
    rewrite_group: RewriteGroup
    layer_names: Mapping[str, str]
    form: str
    verified_forms: Sequence[str] | None
    input_shapes: list[list[tuple[int, ...]]]

    @classmethod
    def from_matches(
        cls,
        rule: Rule,
        group: RewriteGroup,
        matches: Sequence[Match],
        form: str,
        verified_forms: Sequence[str] | None,
    ) -> Self:
        layer_names = {match.key: match.name for match in matches}
        return cls(rule, group, layer_names, form, verified_forms, _get_input_shapes(matches))

    @functools.cached_property
    def state_key(self) -> str:
        """The key of the precomputed data in the state.

        It hashes how the data is computed, so that another function's data is never accepted.
        """
        digest = compute_digest(*self.layer_names, *self.rewrite_group.signature)
        return f"{self.rule.name}/{digest[:12]}"


def _get_input_shapes(matches: Sequence[Match]) -> list[list[tuple[int, ...]]]:
    return [[value.shape for value in match.node.inputs] for match in matches]


def make_precompute_function(
    group: RewriteGroup, compilation_cache: CompilationCache
) -> Callable[[Mapping[str, jax.Array]], Any]:
    """Returns a function that maps the weights, by path, to the group's precomputed data."""
    if isinstance(group, FittedRewriteGroup):
        return group.refit
    weight_values = [value for value in get_backward_slice(group.sources) if value.path is not None]

    def precompute(mesh_axes: tuple[str, ...], arrays: Sequence[jax.Array]) -> Any:
        sources = evaluate_values(group.sources, dict(zip(weight_values, arrays, strict=True)))
        with use_op_config():
            return run_with_auto_axes(group.precompute, *sources, last_axes=mesh_axes)

    get_compiled = functools.cache(
        lambda mesh_axes: compilation_cache.jit(
            functools.partial(precompute, mesh_axes), prefers_host=True
        )
    )

    def precompute_from_weights(weights: Mapping[str, jax.Array]) -> Any:
        arrays = [weights[str(value.path)] for value in weight_values]
        return get_compiled(group.get_mesh_axes(weights))(arrays)

    return precompute_from_weights


def _has_empty_arrays(graph: Graph) -> bool:
    return any(0 in value.shape for node in graph.walk() for value in (*node.inputs, *node.outputs))


def build_replacements(
    plan: Sequence[PlanEntry], graph: Graph, precomputed: Mapping[str, Any]
) -> list[Replacement]:
    """Returns the replacements that apply `plan` to `graph`, given its data by state key.

    A layer whose precomputed data is invalid for `graph` is left unchanged.
    """
    get_matches = functools.cache(lambda rule: rule.find_matches(graph))
    get_reusable_matches = functools.cache(lambda rule: list(rule.find_reusable_matches(graph)))
    replacements: list[Replacement] = []
    for entry in sorted(plan, key=lambda entry: not entry.rewrite_group.is_overridable):
        rule, group, layer_names = entry.rule, entry.rewrite_group, entry.layer_names
        matches = [match for match in get_matches(rule) if match.key in layer_names]
        if missing_keys := layer_names.keys() - {match.key for match in matches}:
            matches += [match for match in get_reusable_matches(rule) if match.key in missing_keys]
        keys = {match.key for match in matches}
        unmatched = [name for key, name in layer_names.items() if key not in keys]
        is_recomputed = group.sources or (
            isinstance(group, FittedRewriteGroup)
            and any(m.name in unmatched and m.key not in layer_names for m in get_matches(rule))
        )
        if unmatched and is_recomputed and not _has_empty_arrays(graph):
            warnings.warn(
                f"lutjax: {rule.name} has no valid table for {', '.join(unmatched)} at these "
                "input shapes, because the function computes the layer differently than for the "
                "example. The result is correct, but not faster. Optimize for these shapes too.",
                stacklevel=2,
            )
        forms = group.build_forms(matches) if matches else {}
        if names := [name for name in forms if name in (entry.verified_forms or forms)]:
            is_timed = _get_input_shapes(matches) == entry.input_shapes and entry.form in forms
            rewrites = forms[entry.form if is_timed else names[0]]
            data = precomputed.get(entry.state_key, ())
            replacements += [rewrite.with_precomputed(data) for rewrite in rewrites]
    return rebuild_enclosing_nodes(replacements)
