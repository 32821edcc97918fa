"""Runs a user's computation without its effects, for checks, timings and calibration."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lutjax.graph import jaxprs
from lutjax.graph.nodes import Graph, Node, Value
from lutjax.graph.replay import evaluate_values
from lutjax.sharding.collector import COLLECTOR_SCOPE

# On values that the user did not supply, a `while` loop may never terminate.
MAX_ITERATIONS = 256


@dataclasses.dataclass(frozen=True)
class IsolatedEvaluator:
    """Evaluates graphs with callbacks and prints dropped, and with closed-over refs copied.

    The results of a dropped callback are zeros.

    Attributes:
        max_iterations: the iteration limit of each `while` loop, or None.
        override_params: returns the parameters to override in a node that has no body.
    """

    max_iterations: int | None = None
    override_params: Callable[[Node], dict[str, Any]] = lambda node: {}

    def evaluate(
        self, graph: Graph, inputs: Sequence[ArrayLike], outputs: Sequence[Value] | None = None
    ) -> list[Array]:
        """Returns the arrays of `outputs`, which defaults to `graph.outputs`."""
        known: dict[Value, Any] = dict(zip(graph.inputs, inputs, strict=True))
        ref_copies: dict[int, Any] = {}
        for value in (value for node in graph.nodes for value in node.inputs):
            if value.constant is not None and jaxprs.is_ref(value.aval):
                with jaxprs.suspend_tracing():
                    content = value.constant[...]
                known[value] = ref_copies.setdefault(id(value.constant), jax.new_ref(content))
        outputs = graph.outputs if outputs is None else outputs
        return evaluate_values(outputs, known, (), graph.nodes, self._run_node)

    def _run_node(self, node: Node, *inputs: Array) -> Sequence[Array]:
        if node.can_change_bodies:
            limit = self.max_iterations
            return node.run_with_bodies(node.bodies, self.evaluate, *inputs, max_iterations=limit)
        if _is_dropped(node):
            return [jnp.zeros(value.shape, value.dtype) for value in node.outputs]
        params = node.params | self.override_params(node)
        return jaxprs.bind_equation(node.equation.replace(params=params), inputs)


def _is_dropped(node: Node) -> bool:
    return (
        jaxprs.has_external_effects(node.equation)
        and not node.can_change_bodies
        and COLLECTOR_SCOPE not in str(node.equation.source_info.name_stack)
    )


def find_effect_with_results(graph: Graph) -> Node | None:
    """Returns a dropped callback whose results are used, or None. Isolation makes them zeros."""
    dropped = filter(_is_dropped, graph.walk_all())
    used = (node for node in dropped if any(v.users or v.is_output for v in node.outputs))
    return next(used, None)


def isolate_effects(function: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
    """Wraps `function`, which runs some nodes of `graph`, to drop the effects of those nodes."""
    if not any(node.has_effects for node in graph.nodes):
        return function
    evaluator = IsolatedEvaluator(MAX_ITERATIONS if find_effect_with_results(graph) else None)

    def run(*arguments: Any) -> Any:
        jaxpr, tree = jaxprs.trace_function(function, *arguments)
        return tree.unflatten(evaluator.evaluate(Graph(jaxpr), jax.tree.leaves(arguments)))

    return run
