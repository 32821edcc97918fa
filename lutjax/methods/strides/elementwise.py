"""Matches the element-wise steps before and after a layer, which its kernel includes."""

from collections.abc import Container
from typing import NamedTuple

import jax.numpy as jnp

from lutjax.graph.nodes import Node, Value
from lutjax.graph.patterns.broadcasts import UnbroadcastValue, strip_broadcasts
from lutjax.graph.patterns.elementwise import ElementwiseChain, find_chains
from lutjax.graph.patterns.epilogue import is_continuous
from lutjax.ops.common.conversion import convert_equation
from lutjax.ops.common.emission import can_emit
from lutjax.ops.common.expressions import INPUT, Argument, Constant, Expression, widen_dtype

_MAX_PROLOGUE_NODES = 24


class Prologue(NamedTuple):
    """A value, as `expression(source, *operands)`. `source` has the value's shape."""

    source: Value
    expression: Expression = INPUT
    operands: tuple[UnbroadcastValue, ...] = ()


def _has_fusible_dtype(node: Node, layer: Value) -> bool:
    """A narrowing cast must round, which a fused expression would not. Nor has it float64."""
    [output], is_cast = node.outputs, node.name == "convert_element_type"
    if not jnp.issubdtype(output.dtype, jnp.floating):
        return True
    return output.dtype == widen_dtype(layer.dtype) or (output.dtype == layer.dtype and not is_cast)


def match_layer_epilogue(
    layer: Node, layer_names: Container[str], allows_operands: bool
) -> ElementwiseChain:
    """Returns the longest fusible chain after `layer` whose intermediates have no other users.

    Where the results of two layers meet, as in a residual sum, the later one has the chain.
    `layer_names` are the primitives of all layers.
    """
    [start] = layer.outputs
    epilogue = ElementwiseChain(start, INPUT)

    def follows_layer(value: Value) -> bool:
        """Whether `value` depends on a later layer, or on a loop that may hold one."""
        nodes = [value.node]
        for node in nodes:
            if node and node.index >= layer.index and not node.outputs[0].is_input_independent:
                if node.name in layer_names or (node.bodies and not node.is_call):
                    return True
                nodes += [x.node for x in node.inputs if x.node not in nodes]
        return False

    for chain in find_chains(start, follows_layout_changes=True):
        node = chain.output.node
        assert node
        if (
            node.name in ("transpose", "name", "stop_gradient")
            or node.is_sharding_annotation
            or not _has_fusible_dtype(node, start)
            or (chain.operands and not allows_operands)
            or any(follows_layer(operand.source) for operand in chain.operands)
        ):
            break
        is_new = chain.is_closed and chain.expression != epilogue.expression
        if (
            is_new
            and is_continuous(chain.expression, allows_smooth=True)
            and can_emit(chain.expression)
        ):
            epilogue = chain
    return epilogue


def match_prologue(value: Value) -> Prologue:
    """Returns the element-wise steps that compute `value` for one user.

    They must start at values that exist anyway. Otherwise they belong to an earlier layer.
    """
    region, pending = list[Node](), [value]
    # From the last node back, so that every user of a value is decided before the value.
    while pending and len(region) < _MAX_PROLOGUE_NODES:
        pending.sort(key=lambda value: value.node.index if value.node else -1)
        current = pending.pop()
        node, is_private = (
            current.node,
            len(value.users) == 1 if current is value else set(current.users) <= set(region),
        )
        if (
            node
            and node not in region
            and is_private
            and not (current.is_output or current.is_input_independent or node.has_effects)
            and current.shape == value.shape
            and current.parent_node is value.parent_node
            and convert_equation(node.equation, [INPUT] * len(node.inputs))
        ):
            region.append(node)
            pending += node.inputs
    expressions: dict[Value, Expression] = {}
    inputs = [x for node in reversed(region) for x in node.inputs if x.node not in region]
    leaves = {x: strip_broadcasts(x, len(value.shape)) for x in inputs}
    sources = [
        x
        for x, leaf in leaves.items()
        if not x.is_input_independent and leaf.source.shape == value.shape
    ]
    if not sources or any(
        x.node and not x.is_output and set(x.users) <= set(region) for x in sources
    ):
        return Prologue(value)
    operands = []
    for leaf_value, leaf in leaves.items():
        if leaf_value is sources[0]:
            expressions[leaf_value] = INPUT
        elif leaf.scalar is not None:
            expressions[leaf_value] = Constant(leaf.scalar, leaf_value.dtype)
        else:
            operands.append(leaf)
            expressions[leaf_value] = Argument(len(operands))
    for node in reversed(region):
        if not (
            expression := convert_equation(node.equation, [expressions[x] for x in node.inputs])
        ):
            return Prologue(value)
        expressions[node.outputs[0]] = expression
    is_uniform = all(x.dtype in (value.dtype, bool) for x in expressions if x.shape)
    if (
        is_uniform
        and is_continuous(expressions[value], allows_smooth=True)
        and can_emit(expressions[value])
    ):
        return Prologue(sources[0], expressions[value], tuple(operands))
    return Prologue(value)
