"""A traced function as a flat dataflow graph of nodes and values, with use-def links."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array

from lutjax.graph import control_flow, jaxprs, locations
from lutjax.ops.common.conversion import is_reshape
from lutjax.sharding.arrays import SHARDING_PRIMITIVES, is_traced

# Layers repeat these on a shared input. Common subexpression elimination (CSE) reveals the sharing.
_CSE_PRIMITIVES = frozenset(
    {"broadcast_in_dim", "convert_element_type", "pvary", "reshape", "squeeze", "transpose"}
)
# Each embedding repeats these on its ids. CSE applies to them if all operands are integral.
_INTEGER_CSE_PRIMITIVES = frozenset(
    {"add", "and", "concatenate", "eq", "lt", "max", "min", "ne", "rem", "select_n", "slice", "sub"}
)
_ELEMENTWISE_PRIMITIVES = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz convert_element_type cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1
    floor fma fmuladd ge gt igamma igammac integer_pow is_finite ldexp le le_to lgamma log log1p
    log2 logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma
    polynomial population_count pow reduce_precision regularized_incomplete_beta rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub
    tan tanh xor zeta""".split()  # noqa: SIM905
)
_NODE_INDICES = itertools.count()


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array in the graph.

    Attributes:
        aval: its abstract value, usually a `ShapedArray`.
        is_input_independent: whether it depends only on weights and constants.
        node: the node that produces it, or None for an input or a constant.
        path: its path in the parameters, if it is a weight.
        constant: its contents, if it is a literal or a closed-over array or ref.
        users: the nodes of its graph that read it.
        is_output: whether its graph returns it.
        parent_node: the node whose scope contains it, or None in the outermost graph.
        outer_value: the matching operand of `parent_node`, if it is a loop's carry or slice.
    """

    aval: Any
    is_input_independent: bool
    node: "Node | None" = None
    path: str | None = None
    constant: Any = None
    users: list["Node"] = dataclasses.field(default_factory=list)
    is_output: bool = False
    parent_node: "Node | None" = None
    outer_value: "Value | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        """A NumPy dtype, or an extended one such as that of a PRNG key."""
        return self.aval.dtype

    @property
    def single_user(self) -> "Node | None":
        """The node that is its only use, if that has one output."""
        is_single = len(self.users) == 1 and not self.is_output
        return self.users[0] if is_single and len(self.users[0].outputs) == 1 else None

    @property
    def is_concrete_scalar(self) -> bool:
        """Whether it is a constant of rank 0 that is not a tracer."""
        return not (self.constant is None or self.shape or is_traced(self.constant))


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One operation. Its `index` is greater than that of every node that it depends on.

    `callers` are the equations of the calls and loops that contain it, outermost first.
    """

    equation: jaxprs.Equation
    index: int
    inputs: tuple[Value, ...]
    parent_node: "Node | None"
    callers: tuple[jaxprs.Equation, ...]
    outputs: tuple[Value, ...] = ()

    @functools.cached_property
    def name(self) -> str:
        return jaxprs.get_primitive_name(self.equation)

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def has_effects(self) -> bool:
        return bool(self.equation.effects)

    @property
    def is_sharding_annotation(self) -> bool:
        """Whether the node changes only the sharding of a value, and not its elements."""
        return self.name in SHARDING_PRIMITIVES

    @property
    def is_elementwise(self) -> bool:
        if self.name == "bitcast_convert_type":
            return self.inputs[0].shape == self.outputs[0].shape
        return self.name in _ELEMENTWISE_PRIMITIVES

    @property
    def is_reshape(self) -> bool:
        """Whether the node preserves the elements and their order, changing at most the shape."""
        return is_reshape(self.equation)

    @property
    def is_call(self) -> bool:
        return control_flow.is_call(self.equation)

    @property
    def can_rebuild(self) -> bool:
        """Whether values in its scopes can be replaced."""
        return control_flow.can_rebuild(self.equation)

    @property
    def can_change_bodies(self) -> bool:
        """Whether `run_with_bodies` supports it."""
        return control_flow.can_change_bodies(self.equation)

    @property
    def enclosing_nodes(self) -> list["Node"]:
        """This node and the nodes that contain it, innermost first."""
        return [self, *(self.parent_node.enclosing_nodes if self.parent_node else ())]

    @property
    def source_line(self) -> str:
        return locations.get_source_line((*self.callers, self.equation))

    @functools.cached_property
    def bodies(self) -> list["Graph"]:
        """The nested jaxprs as independent graphs: loop bodies, branches, primal functions."""
        bodies = (body for param in self.params.values() for body in jaxprs.get_subjaxprs(param))
        callers = (*self.callers, self.equation)
        return [
            Graph(x, callers=callers) for x in (*bodies, *jaxprs.get_opaque_bodies(self.equation))
        ]

    @functools.cached_property
    def scopes(self) -> list["Graph"]:
        """The bodies of a call, loop or branch, as closures over the enclosing graph's values."""
        scopes, callers = [], (*self.callers, self.equation)
        for jaxpr, operand_indices, invariant_count in control_flow.get_bodies(self.equation):
            inputs = [self.inputs[index] for index in operand_indices]
            for index, variable in enumerate(jaxpr.invars[invariant_count:], invariant_count):
                inputs[index] = Value(
                    variable.aval, False, parent_node=self, outer_value=inputs[index]
                )
            scopes.append(Graph(jaxpr, inputs=inputs, parent_node=self, callers=callers))
        return scopes

    def contains_primitive(self, name: str) -> bool:
        """Returns whether this node, or a node nested in it at any depth, is named `name`."""
        nested = (inner for body in self.bodies for inner in body.nodes)
        return self.name == name or any(inner.contains_primitive(name) for inner in nested)

    def get_outer_inputs(self, body: "Graph") -> dict[Value, Value]:
        """Maps the inputs of `body` to the node's operands, aligned at the last one."""
        return dict(zip(reversed(body.inputs), reversed(self.inputs), strict=False))

    def run(self, *inputs: Any) -> Sequence[Array]:
        return jaxprs.bind_equation(self.equation, inputs)

    def run_with_bodies(
        self,
        graphs: Sequence["Graph"],
        run_graph: Callable[["Graph", Sequence[Array]], Sequence[Array]],
        *inputs: Array,
        **options: Any,
    ) -> Sequence[Array]:
        """Runs the node with `run_graph(graph, arrays)` for each of its `bodies` or `scopes`.

        `options` are those of `control_flow.run_with_bodies`.
        """

        def run_body(jaxpr: jaxprs.Jaxpr, arrays: Sequence[Array]) -> Sequence[Array]:
            return run_graph(next(graph for graph in graphs if graph.jaxpr is jaxpr), arrays)

        return control_flow.run_with_bodies(self.equation, run_body, inputs, **options)

    def run_on_current_mesh(self, *inputs: Any) -> Sequence[Array]:
        """Runs on arrays whose shardings differ from the traced ones, such as a table's rows."""
        return jaxprs.bind_on_current_mesh(self.equation, inputs)


class Graph:
    """A jaxpr with its `jit` calls inlined and its dead code eliminated.

    Args:
        jaxpr: the jaxpr to convert.
        paths: the paths of the weights, which are the leading inputs.
        inputs: for a scope, its input values. Those that belong to an enclosing graph are not
            modified: their `users` and `is_output` ignore the scope.
        parent_node: for a scope, the node that contains it.
        callers: for a body or a scope, the `Node.callers` of its nodes.
    """

    def __init__(
        self,
        jaxpr: jaxprs.Jaxpr,
        paths: Sequence[str] = (),
        inputs: Sequence[Value] = (),
        parent_node: Node | None = None,
        callers: tuple[jaxprs.Equation, ...] = (),
    ) -> None:
        self.jaxpr, self.parent_node = jaxpr, parent_node
        self.inputs = list(inputs) or [Value(v.aval, False) for v in jaxpr.invars]
        for value, path in zip(self.inputs, paths, strict=False):
            value.is_input_independent, value.path = True, path
        self.nodes: list[Node] = []
        self._nodes_by_cse_key: dict[Hashable, Node] = {}
        self.outputs = self._add_jaxpr(jaxpr, self.inputs, callers)

        live = set(self.outputs)
        for node in reversed(self.nodes):
            if node.has_effects or live.intersection(node.outputs):
                live.update(node.inputs)
        self.nodes = [n for n in self.nodes if n.has_effects or live.intersection(n.outputs)]
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                if value.parent_node is parent_node:
                    value.users.append(node)
        for value in self.outputs:
            value.is_output |= value.parent_node is parent_node

    def _add_jaxpr(
        self, jaxpr: jaxprs.Jaxpr, inputs: Sequence[Value], callers: tuple[jaxprs.Equation, ...]
    ) -> list[Value]:
        def make_constant(aval: Any, constant: Any) -> Value:
            # JAX shares a closed-over NumPy array's memory, and the user may write to it later.
            constant = constant.copy("K") if isinstance(constant, np.ndarray) else constant
            return Value(
                aval, not jaxprs.is_ref(aval), constant=constant, parent_node=self.parent_node
            )

        constants = zip(jaxpr.constvars, jaxpr.consts, strict=True)
        values = {
            variable: make_constant(variable.aval, constant) for variable, constant in constants
        }
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read_atom(atom: Any) -> Value:
            if jaxprs.is_literal(atom):
                return make_constant(atom.aval, atom.val)
            return values[atom]

        for equation in jaxpr.eqns:
            operands = tuple(map(read_atom, equation.invars))
            body = jaxprs.get_inlined_body(equation)
            body_callers = (*callers, equation) if equation.primitive.name == "jit" else callers
            results = (
                self._add_node(equation, operands, callers).outputs
                if body is None
                else self._add_jaxpr(body, operands, body_callers)
            )
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read_atom, jaxpr.outvars))

    def _add_node(
        self,
        equation: jaxprs.Equation,
        inputs: tuple[Value, ...],
        callers: tuple[jaxprs.Equation, ...],
    ) -> Node:
        node = Node(equation, next(_NODE_INDICES), inputs, self.parent_node, callers)
        if node.name in _CSE_PRIMITIVES or (
            node.name in _INTEGER_CSE_PRIMITIVES and all(map(_is_integral, inputs))
        ):
            key = (node.name, tuple(map(_get_cse_key, inputs)), *node.params.items())
            if (existing := self._nodes_by_cse_key.setdefault(key, node)) is not node:
                return existing
        is_stateful = node.has_effects or any(jaxprs.is_ref(v.aval) for v in equation.outvars)
        is_input_independent = not is_stateful and all(v.is_input_independent for v in inputs)
        node.outputs = tuple(
            Value(v.aval, is_input_independent, node, parent_node=self.parent_node)
            for v in equation.outvars
        )
        self.nodes.append(node)
        return node

    def walk(self) -> Iterator[Node]:
        """Yields the nodes, with each rebuildable node expanded into the nodes of its scopes."""
        for node in self.nodes:
            if node.can_rebuild:
                for scope in node.scopes:
                    yield from scope.walk()
            else:
                yield node

    def walk_all(self) -> Iterator[Node]:
        """Yields every node, each followed by the nodes of its bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk_all()

    def get_forward_slice(
        self, values: Iterable[Value], predicate: Callable[[Node], bool] = lambda node: True
    ) -> set[Value]:
        """Returns `values` and all values computed from them by nodes that satisfy `predicate`."""
        reached = set(values)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs) and predicate(node):
                reached.update(node.outputs)
        return reached


def _is_integral(value: Value) -> bool:
    return isinstance(value.dtype, np.dtype) and value.dtype.kind in "biu"


def _get_cse_key(value: Value) -> Hashable:
    """Returns a key that compares integral literals by value, and other operands by identity."""
    if value.is_concrete_scalar and _is_integral(value):
        return value.aval, int(value.constant)
    return value


def get_backward_slice(values: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """Returns `values` and their transitive operands, in topological order.

    The traversal includes the values in `known` that it reaches, but not their operands.
    """
    visited: dict[Value, None] = {}
    stack = list(values)[::-1]
    while stack:
        value = stack.pop()
        if value not in visited:
            visited[value] = None
            stack.extend(reversed(value.node.inputs) if value.node and value not in known else ())
    return sorted(visited, key=lambda value: value.node.index if value.node else -1)


def resolve_alias(value: Value) -> Value:
    """Traces `value` back through the calls and loops that return it unchanged."""
    node = value.node
    if node is None:
        return value
    index, sources = node.outputs.index(value), set()
    for body in node.bodies:
        if len(body.outputs) == len(node.outputs):
            sources.add(node.get_outer_inputs(body).get(resolve_alias(body.outputs[index])))
    source = sources.pop() if len(sources) == 1 else None
    return resolve_alias(source) if source and source.shape == value.shape else value


def get_weight_paths(*values: Value) -> tuple[str, ...]:
    """Returns the paths of the weights that `values` are computed from."""
    return tuple(value.path for value in get_backward_slice(values) if value.path is not None)
