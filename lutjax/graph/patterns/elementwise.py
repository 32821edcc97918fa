"""Matches chains of element-wise nodes, and converts them to expressions."""

import dataclasses
from collections.abc import Callable, Iterator

from lutjax.graph.nodes import Node, Value
from lutjax.graph.patterns.axes import is_layout_change
from lutjax.graph.patterns.broadcasts import UnbroadcastValue, strip_broadcasts
from lutjax.ops.common.conversion import convert_equation
from lutjax.ops.common.expressions import INPUT, Argument, Constant, Expression

# A longer chain is compiled too slowly where it is unrolled.
_MAX_CHAIN_LENGTH = 64


@dataclasses.dataclass(frozen=True)
class ElementwiseChain:
    """Consecutive element-wise nodes and layout changes after a start value.

    Attributes:
        output: the result of the last node.
        expression: computes `output`, in the start's layout, from `(start, *operands)`.
        operands: the other operands of the nodes, in the start's layout. Scalar constants are part
            of `expression`.
        layout_changes: the reshapes and transposes from the start's layout to that of `output`.
        is_closed: whether neither the start nor an intermediate value is used outside the chain.
        sink: a node that reads `output`, and that the search does not go past.
    """

    output: Value
    expression: Expression
    operands: tuple[UnbroadcastValue, ...] = ()
    layout_changes: tuple[Node, ...] = ()
    is_closed: bool = True
    sink: Node | None = None


def find_chains(
    start: Value,
    follows_layout_changes: bool = False,
    is_sink: Callable[[Node], bool] = lambda node: False,
) -> Iterator[ElementwiseChain]:
    """Yields the chains that begin at `start`, in order of increasing length.

    Args:
        start: the value that becomes argument 0 of the expressions.
        follows_layout_changes: whether a chain may contain reshapes and transposes.
        is_sink: returns whether a node that is not element-wise may read a value of the chain.
    """
    chains = {start: ElementwiseChain(start, INPUT)}
    operands, pending = list[UnbroadcastValue](), set(start.users)

    def convert_operand(value: Value, layout_changes: tuple[Node, ...]) -> Expression:
        if value in chains:
            return chains[value].expression
        array = strip_broadcasts(value, len(chain.output.shape))
        if array.scalar is not None:
            return Constant(array.scalar, value.dtype)
        operands.append(dataclasses.replace(array, layout_changes=layout_changes))
        return Argument(len(operands))

    while pending and len(chains) <= _MAX_CHAIN_LENGTH and not any(v.is_output for v in chains):
        # In program order, so that an operand derived from `start` ends the search before its use.
        node = min(pending, key=lambda node: node.index)
        pending.remove(node)
        chain, *others = (chains[value] for value in node.inputs if value in chains)
        if is_sink(node):
            sink_operands = tuple(operands)
            yield dataclasses.replace(
                chain, operands=sink_operands, is_closed=not pending, sink=node
            )
            continue
        expression: Expression | None = chain.expression
        changes = chain.layout_changes
        if node.has_effects or len(node.outputs) != 1:
            return
        [output] = node.outputs
        if follows_layout_changes and is_layout_change(node):
            is_identity = node.is_reshape and output.shape == chain.output.shape
            changes += () if is_identity else (node,)
        elif output.shape == chain.output.shape and all(
            c.layout_changes == changes for c in others
        ):
            expression = convert_equation(
                node.equation, [convert_operand(value, changes) for value in node.inputs]
            )
        else:
            return
        if expression is None:
            return
        is_closed = expression.depends_on_input and not pending
        chains[output] = ElementwiseChain(output, expression, tuple(operands), changes, is_closed)
        yield chains[output]
        pending.update(output.users)


def is_elementwise_expression(node: Node) -> bool:
    """Returns whether `node` can be part of an expression."""
    return convert_equation(node.equation, [INPUT] * len(node.inputs)) is not None
