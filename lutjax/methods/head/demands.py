"""What the steps after a head need exactly: its largest outputs under masks, and given outputs.

These steps stay in the program. The head reads their operands, to choose the outputs to compute.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lutjax.graph.nodes import Node, Value
from lutjax.graph.patterns.broadcasts import UnbroadcastValue, strip_broadcasts
from lutjax.methods.head.pattern import Head
from lutjax.ops.head.logits import flatten_operand

type Values = Mapping[Value, Array]
# "scale" is a factor of a whole row, and "weight" is a factor of each probability.
type StepKind = Literal["scale", "offset", "weight", "select", "update", "read"]


class Step(NamedTuple):
    """A later node with one operand that is derived from the logits.

    Attributes:
        kind: what the node does.
        node: the node.
        logit_index: the index of that operand.
        movements: the data movement from the head's output to that operand.
    """

    kind: StepKind
    node: Node
    logit_index: int
    movements: tuple[Node, ...]

    @property
    def operands(self) -> list[UnbroadcastValue]:
        """The node's inputs that the head reads."""
        node = self.node
        if not node.is_elementwise:
            inputs = node.inputs[1:2] if self.kind == "update" else node.inputs[1:]
            return [strip_broadcasts(value, len(value.shape)) for value in inputs]
        index = 0 if self.kind == "select" else 1 - self.logit_index
        return [strip_broadcasts(node.inputs[index], len(node.outputs[0].shape))]

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for steps that repeat one mask, as those of a masked softmax do."""
        if self.kind != "select":
            return (self.node,)
        [mask] = self.operands
        return mask.source, mask.shape, self.logit_index, self.movements

    def read_array(self, head: Head, values: Values) -> Array:
        """Returns the step's operand as floats, `[rows or 1, outputs or 1]`.

        For "select" it is 1 where the logit is kept, and for "update" and "read" it is positive
        where the node writes or reads one.
        """
        node, operands = self.node, self.operands
        shape, arrays = (
            node.inputs[self.logit_index].shape,
            [x.read_array(values) for x in operands],
        )
        if node.is_elementwise:
            array = arrays[0] == self.logit_index - 1 if self.kind == "select" else arrays[0]
            array = abs(array) if self.kind == "read" else array
        else:
            indices = [
                jnp.broadcast_to(a, x.value.shape) for a, x in zip(arrays, operands, strict=True)
            ]
            if self.kind == "read":
                array = _transpose_node(node, jnp.ones(node.outputs[0].shape), indices)
            else:
                zeros, ones = jnp.zeros(shape), jnp.ones(node.inputs[2].shape)
                numbers, mode = node.params["dimension_numbers"], node.params["mode"]
                array = lax.scatter_add(zeros, indices[0], ones, numbers, mode=mode)
        for movement in reversed(self.movements):
            starts = [values[start] for start in movement.inputs[1:]]
            array = jnp.broadcast_to(array, movement.outputs[0].shape)
            array = _transpose_node(movement, array, starts)
        array = jnp.moveaxis(array.astype(jnp.float32), head.axis, -1)
        return flatten_operand(array, (*head.batch_shape, head.output_count))


def _transpose_node(node: Node, array: Array, indices: list[Array]) -> Array:
    """Moves `array` from the layout of a node's output back to that of its first operand."""

    def run_node(operand: Array) -> Array:
        return node.run_on_current_mesh(operand, *indices)[0]

    result, pullback = jax.vjp(run_node, jnp.zeros(node.inputs[0].shape, jnp.float32))
    return pullback(array.astype(result.dtype))[0]


@dataclasses.dataclass(frozen=True)
class Demands:
    """The outputs of one call of a head that must be exact, besides its largest.

    Attributes:
        top_k: the number of largest outputs that are used.
        orders: each holds the steps after which the largest outputs are used too.
        reads: the steps that read given outputs.
    """

    top_k: int = 1
    orders: tuple[tuple[Step, ...], ...] = ()
    reads: tuple[Step, ...] = ()

    @property
    def sources(self) -> list[Value]:
        """The values that `read_offsets` and `read_exact_masks` need."""
        steps = [*self.reads, *(step for order in self.orders for step in order)]
        starts = (x for step in steps for node in step.movements for x in node.inputs[1:])
        return [*starts, *(operand.source for step in steps for operand in step.operands)]

    def read_offsets(self, head: Head, values: Values) -> list[Array]:
        """Returns, for each order, what to add to the head's output to sort it in that order."""
        read_step = functools.cache(lambda step: step.read_array(head, values))
        all_offsets = []
        for order in self.orders:
            offsets, scale = jnp.float32(0), jnp.float32(1)
            for step in order:
                array, name = read_step(step), step.node.name
                match step.kind:
                    case "scale":
                        scale = scale / abs(array) if name == "div" else scale * abs(array)
                    case "offset":
                        offsets += (-array if name == "sub" else array) / scale
                    case "weight":
                        offsets += jnp.log(array) / scale
                    case _:
                        is_kept = array > 0 if step.kind == "select" else array == 0
                        offsets = jnp.where(is_kept, offsets, -jnp.inf)
            all_offsets.append(offsets)
        return all_offsets

    def read_exact_masks(self, head: Head, values: Values) -> list[Array]:
        return [step.read_array(head, values) > 0 for step in self.reads]


NO_DEMANDS = Demands()
