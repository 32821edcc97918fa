"""The `Lookup` rule.

A convolution over embedded ids is `y[p] = sum over k of E[id[p + k]] @ W[k]`. Each product depends
on only one id and one tap, so all can be precomputed: `T[id, k] = E[id] @ W[k]`, and
`y[p] = sum over k of T[id[p + k], k]`. `E` can be any computation on one id and the weights, and a
Dense layer is the case of one tap.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from lutjax.graph.nodes import Graph, Node, Value, get_backward_slice, get_weight_paths
from lutjax.graph.patterns.axes import find_weight_axes
from lutjax.graph.patterns.convolution import CONVOLUTION, match_convolution
from lutjax.methods.lookup.estimates import estimate_cost
from lutjax.methods.lookup.gathers.analysis import (
    LAYER_PRIMITIVES,
    Diagnostic,
    GatherAnalysis,
    is_layer,
    is_replaceable,
)
from lutjax.methods.lookup.gathers.boundaries import (
    TableBoundary,
    find_table_boundaries,
    find_table_outputs,
)
from lutjax.methods.lookup.gathers.data_movement import OPERAND_WITHOUT_IDS, is_data_movement
from lutjax.methods.lookup.gathers.gather_term import UnsupportedOperationError
from lutjax.methods.lookup.gathers.sources import find_id_source
from lutjax.methods.lookup.layers import LookupLayer, make_convolution_layer, make_identity_layer
from lutjax.methods.lookup.pooling import match_poolings
from lutjax.methods.lookup.rewrite_group import LookupMatch, LookupRewriteGroup
from lutjax.methods.lookup.tables import TableArrays, TableSpec
from lutjax.methods.lookup.tail import match_tail
from lutjax.ops.common.hashing import compute_digest
from lutjax.planning.rules import ExactRule, Match, RejectedMatch, RejectionError, RewriteGroup
from lutjax.sharding.arrays import find_filter_sharding

_MAX_POOLED_READS = 64
_MAX_CACHED_TABLE_BYTES = 2**25


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lookup(ExactRule):
    """Replaces the first layers over ids, classes or 8-bit pixels by sums of table rows. Exact.

    Attributes:
        where: a regular expression, searched in the paths of the weights behind each table.
        force: apply without timing.
        table_dtype: `jnp.bfloat16` or `jnp.float16` halves the tables. The result is then only
            as exact as that dtype; the report gives the error.
    """

    layout_key = "table-rows-2"

    table_dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.table_dtype not in (None, jnp.bfloat16, jnp.float16, "bfloat16", "float16"):
            raise ValueError(
                f"table_dtype must be jnp.bfloat16, jnp.float16 or None; got {self.table_dtype!r}."
            )

    def find_layers(self, graph: Graph) -> Iterator[Match | RejectedMatch]:
        analysis, find_unavailable = GatherAnalysis(graph), functools.cache(_find_unavailable)
        matches: list[Match | RejectedMatch] = []
        for node, scope in analysis.convolutions.items():
            conv = match_convolution(node)
            operand = analysis.values[conv.input]
            try:
                if not is_replaceable(node):
                    raise UnsupportedOperationError(
                        "is not entered: it is in a custom derivative or a loop without results"
                    )
                layer = make_convolution_layer(conv, operand.gather_sum)
            except UnsupportedOperationError as error:
                analysis.block_convolution(node, conv.input, Diagnostic(node, error.reason))
            else:
                match = self._make_match(analysis, node, layer, (*operand.expensive_nodes, node))
                matches.append(_attach_poolings(match, find_unavailable(scope)))
        boundaries = find_table_boundaries(analysis)
        matches += filter(None, (self._match_boundary(analysis, b) for b in boundaries))
        # A layer that another match computes as its tail has no entry of its own.
        tails = {m.node: match_tail(m.layer.output) for m in matches if isinstance(m, LookupMatch)}
        for node, diagnostic in analysis.blocked_layers.items():
            owners = frozenset(n for n, tail in tails.items() if tail and node in tail.nodes)
            rejected = _reject_layer(node, _format_reason(node, diagnostic))
            matches.append(dataclasses.replace(rejected, fallback_for=owners))
        matches = matches if self.force else list(map(_reject_if_unprofitable, matches))
        return iter(sorted(matches, key=lambda m: [n.index for n in m.node.enclosing_nodes[::-1]]))

    def find_reusable_matches(self, graph: Graph) -> Iterator[Match]:
        """Yields a match for every value that a table could replace.

        At length 1 no operation mixes positions, so the analysis continues past the boundary of
        a planned table.
        """
        analysis = GatherAnalysis(graph)
        outputs = (output for v in analysis.values for output in find_table_outputs(analysis, v))
        boundaries = map(TableBoundary, dict.fromkeys(outputs))
        return filter(None, (self._match_boundary(analysis, boundary) for boundary in boundaries))

    def find_input_advice(
        self, graph: Graph, inputs: Mapping[Value, Any]
    ) -> Iterator[RejectedMatch]:
        for value, array in inputs.items():
            if value.is_input_independent or not jnp.issubdtype(value.dtype, jnp.floating):
                continue
            reached = graph.get_forward_slice([value], _is_data_movement_or_cast)
            layers = [n for n in graph.nodes if is_layer(n) and not reached.isdisjoint(n.inputs)]
            if layers and ((array == 0) | (array == 1)).all() and array.any() and not array.all():
                reason = (
                    "its input has a float dtype, but the example holds only 0 and 1. If it is "
                    "one-hot, pass the ids and move jax.nn.one_hot inside the function; if it is "
                    "binary pixels, pass them as bool"
                )
                yield from (_reject_layer(node, reason) for node in layers)

    def build_groups(
        self, matches: Sequence[LookupMatch], weights: Mapping[str, Any]
    ) -> list[RewriteGroup]:
        filter_counts = {match.layer.filter_count for match in matches}
        filter_axes = [axis for match in matches for axis in match.filter_axes]
        shard_count = math.gcd(find_filter_sharding(weights, filter_axes)[1], *filter_counts)
        groups = [
            LookupRewriteGroup(matches, self.table_dtype, use_ngrams, shard_count)
            for use_ngrams in (True, False)
        ]
        if not all(weights[path].is_fully_replicated for path in groups[0].gathered_paths):
            raise RejectionError("its embedding is sharded, and each call would gather it")
        # The two are the same if no n-gram encoding applies.
        return list({group.form_suffix: group for group in groups}.values())

    def restore_group(
        self,
        matches: Sequence[LookupMatch],
        form: str,
        precomputed: Sequence[TableArrays],
        **config: Any,
    ) -> RewriteGroup:
        return LookupRewriteGroup(matches, self.table_dtype, **config)

    def _match_boundary(
        self, analysis: GatherAnalysis, boundary: TableBoundary
    ) -> LookupMatch | None:
        value, diagnostic, fallback_for = boundary
        abstract = analysis.values[value]
        try:
            layer = make_identity_layer(value, abstract.gather_sum)
        except UnsupportedOperationError:
            return None
        assert value.node
        match = self._make_match(analysis, value.node, layer, abstract.expensive_nodes)
        # A recurrent layer always adds its state to the input projection, which needs no note.
        is_expected = diagnostic and value.parent_node and diagnostic.reason == OPERAND_WITHOUT_IDS
        end_note = f"the table ends where {diagnostic}" if diagnostic and not is_expected else None
        note = "; ".join(filter(None, (match.note, end_note)))
        return dataclasses.replace(match, fallback_for=fallback_for, note=note or None)

    def _make_match(
        self,
        analysis: GatherAnalysis,
        node: Node,
        layer: LookupLayer,
        covered_nodes: tuple[Node, ...],
    ) -> LookupMatch:
        index_inputs = [value for term in layer.input.terms for value in term.indices.graph_inputs]
        # The rewrite starts at the ids as they are passed, so that a kernel can decode them.
        subgraph_inputs = *analysis.find_subgraph_inputs(node.inputs), *index_inputs
        inputs = tuple(dict.fromkeys(map(find_id_source, subgraph_inputs)))
        bounds = {v: analysis.id_bounds[v] for v in index_inputs if v in analysis.id_bounds}
        id_bounds = {find_id_source(value): bound for value, bound in bounds.items()}
        table = TableSpec([layer], self.table_dtype)
        paths_by_layer = [_get_layer_paths(n) for n in covered_nodes if n.name in LAYER_PRIMITIVES]
        *earlier_paths, layer_paths = paths_by_layer or [()]
        earlier_names = dict.fromkeys(paths[0] for paths in earlier_paths if paths)
        paths = tuple(dict.fromkeys([*layer_paths, *get_weight_paths(*table.sources)]))
        estimate = estimate_cost(layer, covered_nodes)
        values = [v for v in get_backward_slice([layer.output], {*inputs}) if v.node or v in inputs]
        output_axes = (
            layer.output_axes[-1:] or analysis.values[layer.output].gather_sum.feature_axes
        )
        nesting = [outer.name for outer in node.enclosing_nodes[1:]]
        return LookupMatch(
            node=node,
            name=(*layer_paths, *paths[-1:], covered_nodes[-1].source_line)[0],
            paths=paths,
            key=compute_digest(layer.key, nesting),
            # A loop is timed as a whole, which could hide the gain of a single layer.
            group_key=f"nested {estimate.is_profitable}" if nesting else layer.table_key,
            byte_count=table.count_bytes(layer),
            is_profitable=estimate.is_profitable,
            gain=estimate.gain,
            covered_nodes=covered_nodes,
            note=f"the table includes {', '.join(earlier_names)}" if earlier_names else None,
            details={
                "vocabulary": sum(term.vocabulary_size for term in layer.lookup_terms),
                "taps": math.prod(layer.taps),
                "filters": layer.filter_count,
                "reads": layer.reads_per_output,
                "pooling": (),
            },
            layer=layer,
            filter_axes=find_weight_axes(layer.output, output_axes),
            inputs=inputs,
            id_bounds={} if nesting else id_bounds,
            dtypes=frozenset(value.dtype for value in values if not value.is_input_independent),
        )


def _reject_if_unprofitable(match: Match | RejectedMatch) -> Match | RejectedMatch:
    """Avoids building a large table only to time it, as for a Dense layer over 8-bit pixels."""
    if not isinstance(match, LookupMatch) or match.byte_count <= _MAX_CACHED_TABLE_BYTES:
        return match
    estimate = estimate_cost(match.layer, match.covered_nodes)
    if estimate.saved_cost > estimate.read_count or 0 in match.layer.output.shape:
        return match
    reason = "each read would replace only one multiply-add, from a table too large for the cache"
    return RejectedMatch(node=match.node, name=match.name, paths=match.paths, reason=reason)


def _find_unavailable(graph: Graph) -> set[Value]:
    """Returns the values that a pooled rewrite cannot read.

    It replaces several convolutions at once, so its inputs must not depend on one, or on an effect.
    """
    nodes = (n for n in graph.nodes if n.contains_primitive(CONVOLUTION) or n.has_effects)
    return graph.get_forward_slice(value for node in nodes for value in node.outputs)


def _attach_poolings(match: LookupMatch, unavailable: set[Value]) -> LookupMatch:
    """Adds the poolings that can be fused. Their loop runs along one axis, of static length."""
    layer, read_count = match.layer, match.layer.reads_per_output
    sizes = [
        size for axis in layer.axes for size in (axis.input_size, axis.output_size, read_count)
    ]
    if layer.dense_terms or any(map(jax.export.is_symbolic_dim, sizes)) or 0 in layer.output.shape:
        return match
    if (layer.rows_per_position > 1 and read_count > _MAX_POOLED_READS) or 0 in sizes:
        return match
    for index, axis in enumerate(layer.axes):
        other_axes = (*layer.axes[:index], *layer.axes[index + 1 :])
        if axis.input_dilation == 1 and all(
            (a.input_size, a.output_size, a.tap_count, a.padding_low) == (1, 1, 1, 0)
            for a in other_axes
        ):
            position_axis, filter_axis = layer.output_axes[index], layer.output_axes[-1]
            if poolings := match_poolings(layer.output, position_axis, filter_axis, unavailable):
                details = {**match.details, "pooling": tuple(p.reduction for p in poolings)}
                return dataclasses.replace(
                    match, poolings=poolings, pooled_axis=index, details=details
                )
    return match


def _format_reason(node: Node, diagnostic: Diagnostic) -> str:
    if diagnostic.node is node:
        return f"the `{node.name}` {diagnostic.reason}"
    return f"{diagnostic}; Lookup reaches a layer only through operations on each id separately"


def _get_layer_paths(node: Node) -> tuple[str, ...]:
    return get_weight_paths(*(value for value in node.inputs[::-1] if value.is_input_independent))


def _reject_layer(node: Node, reason: str) -> RejectedMatch:
    paths = _get_layer_paths(node)
    name = paths[0] if paths else node.source_line
    return RejectedMatch(node=node, name=name, paths=paths, reason=reason)


def _is_data_movement_or_cast(node: Node) -> bool:
    return is_data_movement(node) or node.name == "convert_element_type"
