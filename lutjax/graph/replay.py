"""Evaluates a graph with some of its nodes replaced."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from lutjax.graph.nodes import Graph, Node, Value, get_backward_slice
from lutjax.ops.common.config import use_op_config
from lutjax.sharding.arrays import reshard_like, wrap_with_mesh


@dataclasses.dataclass(frozen=True, eq=False)
class Replacement:
    """A function that replaces the nodes producing `outputs`.

    Attributes:
        run: takes one array for each of `inputs`, and returns one for each of `outputs`.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    run: Callable[..., Sequence[Any]]

    def with_precomputed(self, precomputed: Any) -> "Replacement":
        """Returns `self`, so that a replacement can be used where a `Rewrite` is expected."""
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class Rewrite:
    """An alternative computation of `outputs` that uses precomputed data.

    Attributes:
        inputs: every value that `emit` or the derivative reads, except for constants.
        outputs: the values to replace.
        emit: takes the precomputed data and a mapping from `inputs` to their arrays, and returns
            the arrays of `outputs`.
        differentiable: a function of the arrays of `inputs` that defines the derivatives. By
            default the original nodes define them.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    emit: Callable[[Any, dict[Value, Array]], Sequence[Array]]
    differentiable: Callable[..., Sequence[Array]] | None = None

    @property
    def _has_custom_vjp(self) -> bool:
        inputs = set(self.inputs)
        nodes = (
            value.node for value in get_backward_slice(self.outputs, inputs) if value not in inputs
        )
        return any(node and node.contains_primitive("custom_vjp_call") for node in nodes)

    def with_precomputed(self, precomputed: Any) -> Replacement:
        """Returns a differentiable replacement that calls `emit` with the pytree `precomputed`."""

        def bind_inputs(arrays: Sequence[Array]) -> dict[Value, Array]:
            return dict(zip(self.inputs, arrays, strict=True))

        def run_original(precomputed: Any, arrays: Sequence[Array]) -> list[Array]:
            arrays = [
                reshard_like(array, value.aval)
                for value, array in zip(self.inputs, arrays, strict=True)
            ]
            if self.differentiable:
                return list(self.differentiable(*arrays))
            return evaluate_values(self.outputs, bind_inputs(arrays))

        @use_op_config()
        def emit(precomputed: Any, arrays: Sequence[Array]) -> list[Array]:
            return list(self.emit(precomputed, bind_inputs(arrays)))

        rewritten: jax.custom_vjp[list[Array]] | jax.custom_jvp[list[Array]]
        if self._has_custom_vjp:
            # The JVP of a `custom_vjp` node can be transposed, but not batched.
            rewritten = jax.custom_vjp(wrap_with_shardings(emit, self.outputs))
            rewritten.defvjp(
                lambda *primals: jax.vjp(run_original, *primals),
                lambda pullback, cotangents: pullback(cotangents),
            )
        else:
            rewritten = jax.custom_jvp(wrap_with_shardings(emit, self.outputs))
            rewritten.defjvp(lambda primals, tangents: jax.jvp(run_original, primals, tangents))
        run = wrap_with_mesh(self.outputs[0].aval, rewritten)
        return Replacement(self.inputs, self.outputs, lambda *arrays: run(precomputed, arrays))


def wrap_with_shardings(
    function: Callable[..., list[Array]], outputs: Sequence[Value]
) -> Callable[..., list[Array]]:
    """Wraps `function` so that its results have the shardings of `outputs`.

    The ops specify no shardings. On a mesh with explicit axes `function` therefore runs under
    `auto_axes`, where XLA chooses the intermediate shardings.
    """
    shardings = [value.aval.sharding for value in outputs]
    if axes := shardings[0].mesh.explicit_axes:
        function = jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)
    return wrap_with_mesh(outputs[0].aval, function)


def get_source_weights[T](values: Sequence[Value], weights: Mapping[str, T]) -> dict[Value, T]:
    """Returns the weights that the input-independent `values` are computed from.

    Args:
        values: values of a graph.
        weights: the array of each weight, by path.
    """
    return {
        value: weights[value.path] for value in get_backward_slice(values) if value.path is not None
    }


def replay_graph(
    graph: Graph, known: Mapping[Value, ArrayLike], replacements: Iterable[Replacement]
) -> list[Array]:
    """Returns the arrays of the graph's outputs, and runs all of its effects in program order."""
    effects = [node for node in graph.nodes if node.has_effects]
    return evaluate_values(graph.outputs, known, replacements, effects)


def evaluate_values(
    outputs: Sequence[Value],
    known: Mapping[Value, ArrayLike],
    replacements: Iterable[Replacement] = (),
    effects: Sequence[Node] = (),
    run_node: Callable[..., Sequence[Array]] = lambda node, *arrays: node.run(*arrays),
) -> list[Array]:
    """Returns the arrays of `outputs`, running only the operations that they need.

    Args:
        outputs: the values to compute.
        known: the arrays of the values that are already computed.
        replacements: run instead of the nodes that produce their outputs.
        effects: nodes to run first, in this order, even if `outputs` do not depend on them.
        run_node: computes the outputs of a node or a replacement from the arrays of its inputs.
    """
    arrays: dict[Value, Any] = dict(known)
    replaced = {value: replacement for replacement in replacements for value in replacement.outputs}

    def get_missing_producers(values: Sequence[Value]) -> list[Node | Replacement]:
        producers = (replaced.get(value, value.node) for value in values if value not in arrays)
        return [producer for producer in producers if producer is not None]

    def read_value(value: Value) -> Array:
        return arrays[value] if value in arrays or value.constant is None else value.constant

    # An explicit stack, because deep models exceed Python's recursion limit.
    effectful = (replaced.get(node.outputs[0], node) if node.outputs else node for node in effects)
    stack = [*effectful, *get_missing_producers(outputs)][::-1]
    completed: set[Node | Replacement] = set()
    while stack:
        operation = stack[-1]
        if operation in completed:
            stack.pop()
        elif producers := get_missing_producers(operation.inputs):
            stack.extend(reversed(producers))
        else:
            results = run_node(operation, *map(read_value, operation.inputs))
            for value, result in zip(operation.outputs, results, strict=True):
                arrays.setdefault(value, result)
            completed.add(operation)
    return list(map(read_value, outputs))
