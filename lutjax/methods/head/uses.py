"""Indexes the users of a graph's values, across calls, branches and loop carries."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable

import jax.numpy as jnp

from lutjax.graph.nodes import Graph, Node, Value
from lutjax.graph.patterns.convolution import CONVOLUTION

_PRODUCT_PRIMITIVES = ("dot_general", CONVOLUTION)


class DefUseGraph:
    """The users and aliases of each value in a graph and its nested scopes.

    Attributes:
        nodes: the nodes without scopes, at any depth, in program order.
        users: for each value, the elements of `nodes` that read it.
        aliases: for each value, the values that represent it inside or outside a scope.
    """

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self.users: dict[Value, list[Node]] = defaultdict(list)
        self.aliases: dict[Value, list[Value]] = defaultdict(list)
        self._add_graph(graph)

    def _add_graph(self, graph: Graph) -> None:
        for node in graph.nodes:
            if not node.scopes:
                self.nodes.append(node)
                for value in node.inputs:
                    self.users[value].append(node)
            for scope in node.scopes:
                self._add_graph(scope)
                parameters = [value for value in scope.inputs if value.parent_node is node]
                carries = [
                    (parameter, output)
                    for parameter, output in zip(parameters, node.outputs, strict=False)
                    if parameter.shape == output.shape
                ]
                edges = [
                    *((value.outer_value, value) for value in parameters if value.outer_value),
                    *carries,
                    *(carry[::-1] for carry in carries),
                ]
                for value, alias in [*edges, *zip(scope.outputs, node.outputs, strict=False)]:
                    self.aliases[value].append(alias)

    @functools.cached_property
    def hidden_activations(self) -> set[Value]:
        """The float values that reach a later product. Paths through integer ids do not count."""
        predecessors = defaultdict(list)
        for value in filter(_is_float, {*self.users, *self.aliases}):
            outputs = (output for node in self.users[value] for output in node.outputs)
            for successor in (*outputs, *self.aliases[value]):
                predecessors[successor].append(value)
        operands = [value for value, users in self.users.items() if any(map(has_product, users))]
        return find_reachable(filter(_is_float, operands), predecessors.__getitem__)

    def find_derived(self, start: Value) -> set[Value]:
        """Returns the values that are computed from `start`, up to the next product."""

        def get_successors(value: Value) -> list[Value]:
            users = (node for node in self.users[value] if not has_product(node))
            return [*self.aliases[value], *(output for node in users for output in node.outputs)]

        return find_reachable([start], get_successors)


def find_reachable(
    starts: Iterable[Value], get_neighbours: Callable[[Value], Iterable[Value]]
) -> set[Value]:
    visited = set(starts)
    stack = list(visited)
    while stack:
        unvisited = set(get_neighbours(stack.pop())) - visited
        visited |= unvisited
        stack += unvisited
    return visited


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def has_product(node: Node) -> bool:
    return any(map(node.contains_primitive, _PRODUCT_PRIMITIVES))
