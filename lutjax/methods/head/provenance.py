"""Tests of where the other operands of the steps after a head come from."""

import math

from lutjax.graph.nodes import Node, Value, get_backward_slice
from lutjax.graph.patterns.broadcasts import strip_broadcasts
from lutjax.methods.head.pattern import Head
from lutjax.methods.head.uses import DefUseGraph, has_product


def is_available_to(head: Head, value: Value) -> bool:
    """Returns whether `value` can be computed before the head, wherever the program has it."""
    if value.constant is None and value.parent_node not in (None, *head.node.enclosing_nodes):
        return False
    nodes = (source.node for source in get_backward_slice([value]) if source.node)
    # A later product could be another head, which in turn reads a value derived from this one.
    return not any(
        node.index >= head.node.index and (node.has_effects or has_product(node)) for node in nodes
    )


def is_one_hot(value: Value) -> bool:
    node = strip_broadcasts(value, 0).source.node
    return bool(node and node.name == "eq")


def find_switch(uses: DefUseGraph, logits: Value) -> Node | None:
    """Returns a `select_n` or `cond` in which an argument selects between uses of the logits."""
    derived = uses.find_derived(logits)

    def depends_on_arguments(value: Value) -> bool:
        return any(
            depends_on_arguments(source.outer_value)
            if source.outer_value
            else not source.is_input_independent
            for source in get_backward_slice([value], find_random_bits(value))
            if not source.node
        )

    cond_nodes = dict.fromkeys(
        parent for node in uses.nodes for parent in node.enclosing_nodes if parent.name == "cond"
    )
    for node in (*uses.nodes, *cond_nodes):
        predicate, *cases = node.inputs or (logits,)
        is_select = node.name == "select_n" and len(derived.intersection(cases)) > 1
        is_cond = node.name == "cond" and not derived.isdisjoint(cases)
        if (is_select or is_cond) and predicate not in derived and depends_on_arguments(predicate):
            return node
    return None


def find_random_bits(value: Value) -> set[Value]:
    """Returns the outputs of the `random_bits` nodes that `value` depends on."""
    sources = get_backward_slice([value])
    return {source for source in sources if source.node and source.node.name == "random_bits"}


def is_gumbel_noise(value: Value) -> bool:
    """Returns whether `value` is computed from random bits and scalars, with two logarithms."""
    random_bits = find_random_bits(value)
    sources = get_backward_slice([value], random_bits)
    has_scalar_leaves = all(source.node or math.prod(source.shape) == 1 for source in sources)
    log_count = [source.node.name for source in sources if source.node].count("log")
    return bool(random_bits) and has_scalar_leaves and log_count == 2
