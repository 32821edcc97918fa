"""The values at which a per-id computation can be replaced by a table of its results."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from lutjax.graph.nodes import Node, Value
from lutjax.graph.patterns.convolution import FLOAT_DTYPES, match_convolution
from lutjax.methods.lookup.gathers.analysis import (
    LAYER_PRIMITIVES,
    Diagnostic,
    GatherAnalysis,
    is_replaceable,
)
from lutjax.methods.lookup.gathers.data_movement import is_data_movement


class TableBoundary(NamedTuple):
    """A value that a table can replace.

    Attributes:
        diagnostic: why the table cannot extend further, if that is known.
        fallback_for: later nodes. If all of them are replaced, this table is not needed.
    """

    value: Value
    diagnostic: Diagnostic | None = None
    fallback_for: frozenset[Node] = frozenset()


def find_table_boundaries(analysis: GatherAnalysis) -> Iterator[TableBoundary]:
    """Yields the materialized values, and the inputs of layers, whose tables may be rejected."""
    materialized: dict[Value, Diagnostic | None] = {}
    for output, diagnostic in analysis.materialized.items():
        for value in find_table_outputs(analysis, output):
            materialized[value] = materialized.get(value) or diagnostic
    users: dict[Value, list[Value | Node]] = collections.defaultdict(list)
    layer_inputs = []
    for node in analysis.convolutions.keys() - analysis.blocked_layers.keys():
        value = match_convolution(node).input
        users[value].append(node)
        layer_inputs.append(value)
    for value, abstract in analysis.values.items():
        for parent in abstract.parents:
            users[parent].append(value)
        if value.node and value.node.name in LAYER_PRIMITIVES:
            layer_inputs += abstract.parents
    fallbacks = {output for value in layer_inputs for output in find_table_outputs(analysis, value)}

    # A value that is derived from a table's output by cheap operations needs no separate table.
    derived = set[Value]()
    for value, abstract in analysis.values.items():
        parents = (p for p in abstract.parents if p in derived or p in materialized)
        if any(analysis.values[p].expensive_nodes == abstract.expensive_nodes for p in parents):
            derived.add(value)
    required = materialized.keys() - derived
    boundaries = [value for value in analysis.values if value in required or value in fallbacks]

    # For each value, the first nodes after it that have a table.
    next_tables: dict[Value, frozenset[Node]] = {}

    def get_first_tables(user: Value | Node) -> frozenset[Node]:
        if isinstance(user, Node):
            return frozenset([user])
        return frozenset([user.node]) if user.node and user in boundaries else next_tables[user]

    for value in reversed(analysis.values):
        next_tables[value] = frozenset().union(*map(get_first_tables, users[value]))
    for value in boundaries:
        fallback_for = frozenset() if value in required else next_tables[value]
        yield TableBoundary(value, materialized.get(value), fallback_for)


def find_table_outputs(analysis: GatherAnalysis, value: Value) -> Iterator[Value]:
    """Yields the nearest float values before any data movement that a table for `value` holds."""
    pending = {value: None}
    while pending:
        value = pending.popitem()[0]
        abstract, node = analysis.values[value], value.node
        gather_sum, expensive_nodes = abstract.gather_sum, abstract.expensive_nodes
        if not expensive_nodes or value.is_input_independent:
            continue
        is_skipped = (
            node is None or node.can_rebuild or is_data_movement(node) or not is_replaceable(node)
        )
        has_layer = any(n.name in LAYER_PRIMITIVES for n in expensive_nodes)
        if is_skipped or value.dtype not in FLOAT_DTYPES or gather_sum.has_partial_scales:
            pending |= dict.fromkeys(abstract.parents)
        elif gather_sum.feature_count > 1 or has_layer:
            yield value
