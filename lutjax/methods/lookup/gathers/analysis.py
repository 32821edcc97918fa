"""A forward dataflow analysis that finds the values of a graph that are sums of gathered rows."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax import Array

from lutjax.graph.nesting import ScannedValue
from lutjax.graph.nodes import Graph, Node, Value
from lutjax.graph.patterns.broadcasts import strip_broadcasts
from lutjax.graph.patterns.convolution import CONVOLUTION, FLOAT_DTYPES, match_convolution
from lutjax.graph.replay import Replacement, evaluate_values
from lutjax.methods.lookup.gathers import arithmetic
from lutjax.methods.lookup.gathers.data_movement import Operands, propagate_data_movement
from lutjax.methods.lookup.gathers.gather_sum import GatherSum
from lutjax.methods.lookup.gathers.gather_term import GatherTerm, UnsupportedOperationError
from lutjax.methods.lookup.gathers.lazy_expression import LazyExpression
from lutjax.methods.lookup.gathers.sources import IdBound, Source, match_pixels, match_source
from lutjax.methods.lookup.pooling import match_poolings

LAYER_PRIMITIVES = (CONVOLUTION, "dot_general")
# A per-id computation is worth a separate table only if it contains one of these, or sums a bag.
_EXPENSIVE_PRIMITIVES = (
    *(*LAYER_PRIMITIVES, "sort", "cumsum", "pow", "sqrt", "rsqrt", "sin", "cos", "tanh"),
    *("logistic", "exp", "exp2", "expm1", "log", "log1p", "log2", "erf", "erfc"),
)
# Their 8-bit and boolean inputs are treated as ids.
_PIXEL_PRIMITIVES = ("convert_element_type", "dot_general", "eq")


class Diagnostic(NamedTuple):
    """A node that the analysis cannot propagate through, with the reason."""

    node: Node
    reason: str

    def __str__(self) -> str:
        return f"`{self.node.name}` at {self.node.source_line} {self.reason}"


@dataclasses.dataclass(frozen=True)
class AbstractValue:
    """The result of the analysis for one graph value.

    Attributes:
        parents: the values, also with a `GatherSum`, that it is directly computed from.
        expensive_nodes: the expensive nodes that a table of its rows replaces, in program order.
    """

    gather_sum: GatherSum
    parents: tuple[Value, ...] = ()
    expensive_nodes: tuple[Node, ...] = ()


class GatherAnalysis:
    """Propagates `GatherSum`s through a graph and its nested scopes.

    Attributes:
        values: the values that are a `GatherSum`, in program order.
        materialized: those of `values` that are needed as arrays, each with the cause, if any.
        convolutions: the convolutions whose input is a `GatherSum`, each with its graph.
        blocked_layers: the first layers after an unsupported node, and the nodes that contain
            such a layer but are not entered.
        id_bounds: for each array of ids, the upper bound of the valid ids.
    """

    def __init__(self, graph: Graph) -> None:
        self.values: dict[Value, AbstractValue] = {}
        self.materialized: dict[Value, Diagnostic | None] = {}
        self.convolutions: dict[Node, Graph] = {}
        self.blocked_layers: dict[Node, Diagnostic] = {}
        self.id_bounds: dict[Value, IdBound] = {}
        self._diagnostics: dict[Value, Diagnostic] = {}
        # Values that depend on a layer's output. Layers that read them are not reported.
        self._after_layer: set[Value] = set()
        self._visit_graph(graph)
        self._materialize(graph.outputs)

    def find_subgraph_inputs(self, outputs: Sequence[Value]) -> list[Value]:
        """Returns the inputs of the analysed nodes, broadcasts and casts that compute `outputs`."""
        inputs, visited, pending = [], set(), list(outputs)
        while pending:
            if (value := pending.pop()) not in visited:
                visited.add(value)
                is_internal = value in self.values or strip_broadcasts(value, 0).nodes
                if value.node and is_internal and not value.is_input_independent:
                    pending += value.node.inputs
                else:
                    inputs.append(value)
        return inputs

    def block_convolution(self, node: Node, input_value: Value, diagnostic: Diagnostic) -> None:
        """Records that one of `convolutions` is unsupported, and needs its input as an array."""
        self.blocked_layers[node] = diagnostic
        self._materialize([input_value], diagnostic)

    def _visit_graph(self, graph: Graph) -> None:
        for node in graph.nodes:
            if any(0 in value.shape for value in node.outputs) and node.name != CONVOLUTION:
                continue
            if node.can_rebuild or (node.is_call and any(v in self.values for v in node.inputs)):
                self._visit_scopes(node)
            elif source := match_source(node):
                self._add_source(node.outputs[0], source)
            else:
                self._visit_node(node, graph)

    def _add_source(self, value: Value, source: Source) -> None:
        self.values[value] = AbstractValue(source.gather_sum)
        if source.ids:
            self.id_bounds[source.ids] = source.id_bound
        index_inputs = source.gather_sum.terms[0].indices.graph_inputs
        self._materialize(other for other in index_inputs if other is not value)

    def _visit_node(self, node: Node, graph: Graph) -> None:
        for value in node.inputs if node.name in _PIXEL_PRIMITIVES else ():
            is_candidate = value not in self.values and 0 not in value.shape
            if is_candidate and (source := match_pixels(value)):
                self._add_source(value, source)
        operands = [self._get_operand(node, value) for value in node.inputs]
        if not any(operands):
            return self._propagate_diagnostic(node, None)
        pairs = list(zip(node.inputs, operands, strict=True))
        try:
            results = self._propagate_node(node, operands, graph)
        except UnsupportedOperationError as error:
            diagnostic = Diagnostic(error.node or node, error.reason)
            self._materialize(node.inputs, diagnostic)
            # A mask that is combined with other arrays is not worth reporting.
            dynamic = [operand for value, operand in pairs if not value.is_input_independent]
            is_relevant = all(dynamic) or any(x and x.feature_count > 1 for x in dynamic)
            return self._propagate_diagnostic(node, diagnostic if dynamic and is_relevant else None)
        parents = tuple(value for value, operand in pairs if operand)
        nodes = {n for parent in parents for n in self.values[parent].expensive_nodes}
        is_bag = not nodes and any(t.sum_node is node for result in results for t in result.terms)
        nodes.update([node] if node.name in _EXPENSIVE_PRIMITIVES or is_bag else [])
        expensive_nodes = tuple(sorted(nodes, key=lambda n: n.index))
        for value, result in zip(node.outputs, results, strict=False):
            self.values[value] = AbstractValue(result, parents, expensive_nodes)
        if node.name in ("mul", "div", "select_n", "dot_general") and results:
            self._materialize(v for term in results[0].terms for v in term.indices.graph_inputs)

    def _get_operand(self, node: Node, value: Value) -> GatherSum | None:
        """Returns the `GatherSum` that `node` sees for its input `value`, if there is one.

        An input-independent embedding, as of positions, counts only until it meets an
        input-dependent value, and then only if it is added to a `GatherSum` of the same features.
        """
        if value not in self.values:
            return None
        operand = self.values[value].gather_sum
        others = [self.values.get(other) for other in node.inputs if not other.is_input_independent]
        if not value.is_input_independent or not others:
            return operand
        is_aligned = all(x and x.gather_sum.feature_shape == operand.feature_shape for x in others)
        is_sum = node.name in arithmetic.SUM_PRIMITIVES
        return operand if is_sum and is_aligned and operand.feature_count > 1 else None

    def _propagate_node(self, node: Node, operands: Operands, graph: Graph) -> list[GatherSum]:
        """Returns the node's outputs, or an empty list if it is added to `convolutions`."""
        if node.name != CONVOLUTION:
            results = propagate_data_movement(node, operands)
            return results or [arithmetic.propagate_node(node, operands)]
        conv = match_convolution(node)
        if not conv.kernel.is_input_independent:
            raise UnsupportedOperationError(
                "has a kernel that depends on the inputs; only weights can be precomputed"
            )
        if conv.input.is_input_independent or conv.input not in self.values:
            raise UnsupportedOperationError("reads no ids")
        _, *spatial_axes, filter_axis = conv.output_axes
        is_pooled = any(match_poolings(conv.output, axis, filter_axis, ()) for axis in spatial_axes)
        operand = self.values[conv.input].gather_sum
        if not is_pooled and (result := arithmetic.propagate_pointwise_convolution(conv, operand)):
            return [result]
        self.convolutions[node] = graph
        self._after_layer.update(node.outputs)
        return []

    def _materialize(self, values: Iterable[Value], diagnostic: Diagnostic | None = None) -> None:
        for value in values:
            if value in self.values and not value.is_input_independent:
                self.materialized[value] = self.materialized.get(value) or diagnostic

    def _find_diagnostic(self, values: Sequence[Value]) -> Diagnostic | None:
        return next((self._diagnostics[v] for v in values if v in self._diagnostics), None)

    def _propagate_diagnostic(self, node: Node, diagnostic: Diagnostic | None) -> None:
        """Forwards a diagnostic to the next layer, which would otherwise have been a match."""
        if all(value.is_input_independent for value in node.inputs):
            return
        diagnostic = self._find_diagnostic(node.inputs) or diagnostic
        has_inner_convolution = node.bodies and node.contains_primitive(CONVOLUTION)
        is_after_layer = not self._after_layer.isdisjoint(node.inputs)
        if not diagnostic and _may_gather_weights(node):
            reason = "is not entered" if node.bodies else "does not gather whole rows"
            diagnostic = Diagnostic(node, reason)
        if diagnostic and has_inner_convolution:
            reason = "is not entered; optimize the function inside it"
            self.blocked_layers[node] = Diagnostic(node, reason)
        elif diagnostic and is_layer(node) and not is_after_layer:
            self.blocked_layers[node] = diagnostic
        if has_inner_convolution or node.name in LAYER_PRIMITIVES or is_after_layer:
            self._after_layer.update(node.outputs)
        elif diagnostic:
            self._diagnostics.update(dict.fromkeys(node.outputs, diagnostic))

    def _visit_scopes(self, node: Node) -> None:
        """Analyses the bodies of a call, a loop or a branch."""
        for scope in node.scopes:
            for value in scope.inputs:
                if value.parent_node is node and value.outer_value:
                    self._propagate_into_scope(node, value, value.outer_value)
            self._visit_graph(scope)
            is_pure_call = node.is_call and not node.has_effects
            for inner, outer in zip(scope.outputs, node.outputs, strict=False):
                if abstract := self.values.get(inner):
                    if is_pure_call:
                        self.values[outer] = dataclasses.replace(abstract, parents=(inner,))
                    elif abstract.gather_sum.feature_count > 1:
                        reason = "returns the embeddings as an array"
                        self._diagnostics[outer] = Diagnostic(node, reason)
                elif inner in self._diagnostics:
                    self._diagnostics[outer] = self._diagnostics[inner]
                elif inner in self._after_layer:
                    self._after_layer.add(outer)
            if not is_pure_call:
                self._materialize(scope.outputs)
        if not node.can_rebuild and not all(value in self.values for value in node.outputs):
            self._materialize(node.inputs, self._find_diagnostic(node.outputs))

    def _propagate_into_scope(self, node: Node, inner: Value, outer: Value) -> None:
        """Analyses `inner`, a carry or a slice of `outer` in a scope of `node`."""
        abstract = self.values.get(outer)
        if not abstract or outer.is_input_independent:
            if outer in self._diagnostics:
                self._diagnostics[inner] = self._diagnostics[outer]
            self._after_layer.update([inner] if outer in self._after_layer else [])
            return
        operand, is_slice = abstract.gather_sum, len(outer.shape) > len(inner.shape)
        is_position_slice = is_slice and operand.feature_shape[0] == 1
        if is_position_slice and not outer.aval.sharding.mesh.explicit_axes:
            terms = tuple(_scan_indices(term, operand.shape[0], node) for term in operand.terms)
            sliced = GatherSum(inner.shape, operand.feature_shape[1:], terms)
            self.values[inner] = AbstractValue(sliced, (outer,), abstract.expensive_nodes)
        else:
            diagnostic = Diagnostic(node, "takes the embeddings as an array")
            self._materialize([outer], diagnostic)
            self._diagnostics.update({inner: diagnostic} if operand.feature_count > 1 else {})


def _scan_indices(term: GatherTerm, length: int, scan: Node) -> GatherTerm:
    """Returns one iteration's term, for a `scan` over the indices instead of the vectors."""
    stacked = term.broadcast_to((length, *term.shape[1:])).indices

    def compute_stacked(*arrays: Array) -> list[Array]:
        return evaluate_values([stacked], dict(zip(stacked.graph_inputs, arrays, strict=True)))

    source = Replacement(stacked.graph_inputs, (), compute_stacked)
    value = ScannedValue(None, False, parent_node=scan, stacked_source=source)
    indices = LazyExpression(None, lambda rows: rows, value)
    indices.key = f"{stacked.key} in {scan.index}"
    return term.replace(indices=indices, shape=term.shape[1:])


def _may_gather_weights(node: Node) -> bool:
    """Returns whether the node is or contains a gather, and reads a matrix of float weights."""
    matrices = (v for v in node.inputs if v.is_input_independent and len(v.shape) > 1)
    return node.contains_primitive("gather") and any(v.dtype in FLOAT_DTYPES for v in matrices)


def is_layer(node: Node) -> bool:
    """Returns whether the node is a convolution, or a product with weights."""
    has_weights = any(value.is_input_independent for value in node.inputs)
    return node.name == CONVOLUTION or (node.name in LAYER_PRIMITIVES and has_weights)


def is_replaceable(node: Node) -> bool:
    """Returns whether the node's outputs can be replaced, by rebuilding the nodes around it."""
    return all(outer.can_rebuild and outer.outputs for outer in node.enclosing_nodes[1:])
