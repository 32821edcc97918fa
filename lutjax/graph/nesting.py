"""Converts replacements inside loops, branches and `remat` to those of the enclosing nodes."""

import dataclasses
from collections.abc import Iterable, Sequence

from jax import Array

from lutjax.graph.nodes import Graph, Node, Value
from lutjax.graph.replay import Replacement, replay_graph


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ScannedValue(Value):
    """An additional input of a `scan` body.

    Attributes:
        stacked_source: computes, before the loop, the array of which this value is a slice.
    """

    stacked_source: Replacement


def rebuild_enclosing_nodes(replacements: Iterable[Replacement]) -> list[Replacement]:
    """Returns equivalent replacements whose outputs all belong to the outermost graph."""

    def get_parent(replacement: Replacement) -> Node | None:
        return replacement.outputs[0].parent_node

    pending = [replacement for replacement in replacements if replacement.outputs]
    while parents := set(filter(None, map(get_parent, pending))):
        innermost = max(parents, key=lambda node: node.index)
        nested = [entry for entry in pending if get_parent(entry) is innermost]
        pending = [entry for entry in pending if get_parent(entry) is not innermost]
        if innermost.outputs:
            # Inserted first, so that another replacement of one of its outputs takes precedence.
            pending.insert(0, _rebuild_node(innermost, nested))
    return pending


def _rebuild_node(node: Node, replacements: Sequence[Replacement]) -> Replacement:
    """Returns a replacement that runs `node` with `replacements` applied in its scopes."""
    operands = list(dict.fromkeys(value for entry in replacements for value in entry.inputs))
    scanned = [
        value for value in operands if isinstance(value, ScannedValue) and value.parent_node is node
    ]
    sources = [value.stacked_source for value in scanned]
    operands += [value for source in sources for value in source.inputs]
    captured = (
        value
        for value in operands
        if not value.parent_node or node not in value.parent_node.enclosing_nodes
    )
    inputs = tuple(dict.fromkeys([*node.inputs, *captured]))

    def run(*arrays: Array) -> Sequence[Array]:
        outer_arrays = dict(zip(inputs, arrays, strict=True))

        def run_scope(scope: Graph, arrays: Sequence[Array]) -> list[Array]:
            local_arrays = dict(zip([*scope.inputs, *scanned], arrays, strict=True))
            return replay_graph(scope, outer_arrays | local_arrays, replacements)

        extra_xs = [source.run(*(outer_arrays[v] for v in source.inputs))[0] for source in sources]
        node_arrays = [outer_arrays[value] for value in node.inputs]
        return node.run_with_bodies(node.scopes, run_scope, *node_arrays, extra_xs=extra_xs)

    return Replacement(inputs, node.outputs, run)
