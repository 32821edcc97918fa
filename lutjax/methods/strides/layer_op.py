"""An op that wraps one layer, and selects its form during lowering.

Its derivatives and its batched form are JAX's for the original layer, with the resulting layers
wrapped again. So `grad` and `vmap` can come before or after the rewrite, and only layers that reach
the compiler are timed.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from lutjax.graph import jaxprs
from lutjax.graph.nodes import Graph, Node
from lutjax.graph.replay import Replacement, evaluate_values, replay_graph, wrap_with_shardings
from lutjax.methods.strides.match import ConvMatch
from lutjax.methods.strides.pattern import match_layer
from lutjax.ops.common.op import Op
from lutjax.ops.common.target import Target
from lutjax.ops.conv.base import ConvSpec

type LayerMatcher = Callable[[Node], ConvMatch | None]


@dataclasses.dataclass(frozen=True, repr=False)
class ConvLayerOp(Op):
    """One layer, extracted from the graph in which it was matched.

    Attributes:
        layer: its match. Without a spec it runs as the original.
        graph: the original operations, from the operands to the result.
        chooser: selects the form of the spec.
        is_in_loop: whether it is in the body of a loop, where XLA may compile it differently.
    """

    layer: ConvMatch
    graph: Graph
    chooser: "FormChooser"
    is_in_loop: bool

    def __repr__(self) -> str:
        return repr(self.layer.spec or self.graph.nodes[-1].equation)

    def get_result_types(self, *operands: Array) -> list[ShapedArray]:
        return [self.graph.outputs[0].aval]

    def run(self, target: Target, *operands: Array) -> list[Array]:
        if (spec := self.layer.spec) and (form := self.chooser.choose_form(self, spec, target)):
            run_spec = functools.partial(self.run_form, form, target)
            return wrap_with_shardings(run_spec, self.graph.outputs)(*operands)
        return self.run_portable(*operands)

    def run_form(self, form: str, target: Target, *operands: Array) -> list[Array]:
        layer = self.layer
        assert layer.spec
        spec_operands = layer.read_operands(operands)
        [y] = dataclasses.replace(layer.spec, form=form).run(target, *spec_operands)
        return [y.reshape(layer.output.shape)]

    def run_portable(self, *operands: Array) -> list[Array]:
        """Runs the original operations."""
        return replay_graph(self.graph, dict(zip(self.graph.inputs, operands, strict=True)), ())

    @property
    def is_multilinear(self) -> bool:
        return self.layer.is_multilinear

    def optimize_derived(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return split_function(function, self.chooser, is_in_loop=self.is_in_loop)

    def run_differentiable(self, *operands: Array) -> list[Array]:
        # JAX differentiates the element-wise steps.
        matcher = functools.partial(match_layer, is_multilinear=True)
        return split_function(self.run_portable, self.chooser, matcher, self.is_in_loop)(*operands)


class FormChooser(Protocol):
    """Decides how a `ConvLayerOp` is lowered."""

    def choose_form(self, layer: ConvLayerOp, spec: ConvSpec, target: Target) -> str | None:
        """Returns the form of the layer's `spec`, or None to keep the original."""

    def record_rejection(self, layer_name: str, reason: str) -> None:
        """Records a layer that nearly matches, but cannot be rewritten."""


def split_function(
    function: Callable[..., Any],
    chooser: FormChooser,
    matcher: LayerMatcher = match_layer,
    is_in_loop: bool = False,
) -> Callable[..., Any]:
    """Returns `function` with its layers wrapped in `ConvLayerOp`. It takes pytrees of arrays."""

    def run_function(*arguments: Any) -> Any:
        jaxpr, output_tree = jaxprs.trace_function(function, *arguments)
        outputs = _replay_with_ops(
            Graph(jaxpr), jax.tree.leaves(arguments), chooser, matcher, is_in_loop
        )
        return output_tree.unflatten(outputs)

    return run_function


def bind_layer(
    layer: ConvMatch, chooser: FormChooser, is_in_loop: bool, *operands: Array
) -> list[Array]:
    """Calls the op for `layer`, with an array for each of `layer.inputs`."""

    def run_layer(*arrays: Array) -> list[Array]:
        # Operands are evaluated separately: one value may be both, and each must stay linear.
        pairs = zip(layer.node.inputs, layer.split_sources(arrays), strict=True)
        inputs = (evaluate_values([value], known)[0] for value, known in pairs)
        known = dict(zip(layer.inputs, arrays, strict=True))
        known[layer.node.outputs[0]] = layer.node.run(*inputs)[0]
        return evaluate_values([layer.output], known)

    with jaxprs.use_equation_context(layer.node.equation):
        jaxpr, _ = jaxprs.trace_function(run_layer, *(value.aval for value in layer.inputs))
        return ConvLayerOp(layer, Graph(jaxpr), chooser, is_in_loop)(*operands)


def has_nested_layers(node: Node) -> bool:
    """Whether a body of `node` contains a layer."""
    layers = (
        match_layer(inner, is_multilinear=True) for body in node.bodies for inner in body.walk_all()
    )
    return any(layer and not layer.has_many_rows for layer in layers)


def find_nesting_rejection_reason(node: Node) -> str | None:
    """Returns why the layers inside `node` cannot be rewritten, or None if they can."""
    if node.can_change_bodies:
        return None
    return f"it is inside `{node.name}`, which is not entered; wrap the function inside it"


def build_replacements(
    nodes: Iterable[Node], chooser: FormChooser, matcher: LayerMatcher, is_in_loop: bool = False
) -> Iterator[Replacement]:
    """Yields replacements that wrap the layers at or inside `nodes` in `ConvLayerOp`."""
    for node in nodes:
        if (layer := matcher(node)) and not layer.has_many_rows:
            if layer.rejection_reason:
                chooser.record_rejection(node.source_line, layer.rejection_reason)
            if jnp.issubdtype(node.inputs[0].dtype, jnp.floating):
                bind = functools.partial(bind_layer, layer, chooser, is_in_loop)
                yield Replacement(layer.inputs, (layer.output,), bind)
        elif has_nested_layers(node):
            if reason := find_nesting_rejection_reason(node):
                chooser.record_rejection(node.source_line, reason)
            else:
                is_body_in_loop = is_in_loop or node.name in ("scan", "while")
                run_body = functools.partial(
                    _replay_with_ops, chooser=chooser, matcher=matcher, is_in_loop=is_body_in_loop
                )
                bind_node = functools.partial(node.run_with_bodies, node.bodies, run_body)
                yield Replacement(node.inputs, node.outputs, bind_node)


def _replay_with_ops(
    graph: Graph,
    inputs: Sequence[Array],
    chooser: FormChooser,
    matcher: LayerMatcher,
    is_in_loop: bool,
) -> list[Array]:
    replacements = build_replacements(graph.nodes, chooser, matcher, is_in_loop)
    return replay_graph(graph, dict(zip(graph.inputs, inputs, strict=True)), replacements)
