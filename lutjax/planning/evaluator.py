"""Verifies and times the rewrites of one group against the original, on the user's device."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lutjax.graph import jaxprs
from lutjax.graph.isolation import isolate_effects
from lutjax.graph.nesting import rebuild_enclosing_nodes
from lutjax.graph.nodes import Graph, Node, Value, get_backward_slice
from lutjax.graph.patterns.broadcasts import find_broadcast_source
from lutjax.graph.patterns.elementwise import is_elementwise_expression
from lutjax.graph.replay import Replacement, Rewrite, evaluate_values
from lutjax.ops.common.op import Op, find_fallback_reason
from lutjax.planning import measurement
from lutjax.planning.compilation_cache import CompilationCache, Program
from lutjax.planning.rules import Match, RewriteGroup
from lutjax.sharding.arrays import device_put_like

_RANDOM_INPUT_COUNT = 8
# The layers whose outputs are kept, in case that a later layer reads them.
_RECENT_LAYER_COUNT = 3
# In a brief timing, outputs up to this size are returned too, so that verification can use them.
_MAX_ADDED_OUTPUT_SIZE = 2**12


class ExampleValues:
    """Evaluates the values of a graph on the example, starting from the nearest cached ones."""

    def __init__(self, graph: Graph, inputs: Sequence[jax.Array]) -> None:
        self.graph, self.compilation_cache = graph, CompilationCache()
        self._arrays = dict(zip(graph.inputs, inputs, strict=True))
        self.fallback_reasons: dict[Graph, str | None] = {}
        self._recent = collections.deque[dict[Value, jax.Array]](maxlen=_RECENT_LAYER_COUNT)

    def add_layer_outputs(self, arrays: dict[Value, jax.Array]) -> None:
        self._recent.append(arrays)

    def compute_values(self, values: Sequence[Value]) -> dict[Value, jax.Array]:
        known = collections.ChainMap(self._arrays, *self._recent)
        self._arrays.update({value: known[value] for value in values if value in known})
        if missing := [value for value in values if value not in known]:
            inputs = [value for value in get_backward_slice(missing, known) if value in known]

            def compute_missing(arrays: Sequence[jax.Array]) -> list[jax.Array]:
                return evaluate_values(missing, dict(zip(inputs, arrays, strict=True)))

            compiled = self.compilation_cache.jit(isolate_effects(compute_missing, self.graph))
            outputs = compiled([known[value] for value in inputs])
            self._arrays.update(zip(missing, outputs, strict=True))
        return {value: self._arrays[value] for value in values}


class RewriteEvaluator:
    """Runs the subgraph around some matches, with its inputs computed from the example.

    Attributes:
        tolerance: the largest result of `measure_error` that rounding explains.
    """

    def __init__(
        self,
        example: ExampleValues,
        rewrite_group: RewriteGroup,
        matches: Sequence[Match],
        forms: Mapping[str, Sequence[Rewrite | Replacement]],
        real_inputs: Sequence[Mapping[Value, jax.Array]] = (),
        timing_effort: float = 1,
    ) -> None:
        """`real_inputs` are alternative arrays of some values, which replace random ones."""
        self._graph = graph = example.graph
        self._forms, self._example, self._timing_effort = forms, example, timing_effort
        self._programs: dict[Hashable, Program] = {}
        self._nodes = {node for match in matches for node in (match.node, *match.covered_nodes)}
        outermost_nodes = dict.fromkeys(match.node.enclosing_nodes[-1] for match in matches)
        self._layer_outputs = [value for node in outermost_nodes for value in node.outputs]
        replacements = [r for form in forms.values() for r in _bind_rewrites(form, None)]
        self._fused_outputs, fused_operands = _find_fusion_boundary(graph, self._layer_outputs)
        eliminated = set.intersection(*(_find_eliminated_values(form) for form in forms.values()))
        self._fused_outputs = [value for value in self._fused_outputs if value not in eliminated]

        # The subgraph starts at the rewrites' operands, so that earlier layers are not timed.
        operands = [value for replacement in replacements for value in replacement.inputs]
        nested_operands = [value for value in operands if value.parent_node]
        operands = [value for value in operands if not value.parent_node]
        after_layers = graph.get_forward_slice(self._layer_outputs)
        boundary = [v for v in operands if not v.is_input_independent and v not in after_layers]
        dependent = graph.get_forward_slice(boundary)
        boundary += [v for v in fused_operands if not v.is_input_independent and v not in dependent]

        outputs = [value for replacement in replacements for value in replacement.outputs]
        if timing_effort < 1:
            small = (v for v in outputs if math.prod(v.shape) <= _MAX_ADDED_OUTPUT_SIZE)
            self._fused_outputs = list(dict.fromkeys([*self._fused_outputs, *small]))
        rounded = [*self._layer_outputs, *dependent.intersection(get_backward_slice(outputs))]
        producers = {value.node for value in rounded if value.node} | self._nodes
        nested_nodes = (n for node in producers for body in node.bodies for n in body.walk_all())
        self._rounding_nodes = [*producers, *nested_nodes]
        dtypes = [*rewrite_group.dtypes, *(value.dtype for value in rounded)]
        self.tolerance = measurement.compute_tolerance(dtypes, self._rounding_nodes)

        # A broadcast of another input must vary with it, and a ref cannot leave its jaxpr.
        arrays = {value for value in boundary if value.node and not jaxprs.is_ref(value.aval)}
        sources = {*graph.inputs, *(v for v in arrays if not find_broadcast_source(v, boundary))}
        required = [*self._fused_outputs, *outputs, *operands, *nested_operands]
        self._inputs = [v for v in get_backward_slice(required, sources) if v in sources]
        self._unconstrained_floats = _find_unconstrained_floats(self._inputs, matches)

        values, rng = example.compute_values(self._inputs), np.random.default_rng(0)
        self._example_arrays = list(values.values())
        substitutes = real_inputs or [
            rewrite_group.draw_inputs(matches, values, rng) for _ in range(_RANDOM_INPUT_COUNT)
        ]
        self._random_arrays = [
            [x.get(v, array) for v, array in values.items()] for x in substitutes
        ]

    def measure_error(self, form: str, precomputed: Any) -> float:
        """Returns the maximum difference from the original, relative to the outputs' magnitude."""
        # The programs that are timed may suffice. They lack the layers' outputs before the
        # epilogue, which could only lower the error.
        if set(self._list_outputs(form)) <= set(self._fused_outputs):
            original = self._get_program(None, self._fused_outputs)
            error = self._compare_programs(form, precomputed, original, self._fused_outputs)
            if error <= self.tolerance:
                return error
        error = self._compare_with_original(form, precomputed, ())
        if error <= self.tolerance or not measurement.has_reduced_precision_node(
            self._rounding_nodes
        ):
            return error
        # A lookup table is more accurate than a reduced-precision matmul. In a loop, the difference
        # can change an id and all later results, so compare again with the original at full
        # precision.
        full_precision = [
            Replacement(node.inputs, node.outputs, functools.partial(_run_at_full_precision, node))
            for node in self._nodes
            if "precision" in node.params
        ]
        return min(error, self._compare_with_original(form, precomputed, full_precision))

    def find_kernel_fallback(self, form: str, precomputed: Any) -> str | None:
        """Returns why an op of `form` runs without its kernel, or None."""
        graph = self._get_program(form, self._list_program_outputs(form), precomputed).graph
        if graph not in (reasons := self._example.fallback_reasons):
            reasons[graph] = _find_kernel_fallback(graph)
        return reasons[graph]

    def _list_outputs(self, form: str) -> list[Value]:
        return [value for r in _bind_rewrites(self._forms[form], None) for value in r.outputs]

    def _list_program_outputs(self, form: str) -> list[Value]:
        """Returns values that include the outputs of `form`: those that are timed, if they do."""
        outputs = self._list_outputs(form)
        return self._fused_outputs if set(outputs) <= set(self._fused_outputs) else outputs

    def _compare_with_original(
        self, form: str, precomputed: Any, original_replacements: Sequence[Replacement]
    ) -> float:
        values = [*self._list_outputs(form), *self._layer_outputs]
        original = self._build_program(values, original_replacements, ())
        return self._compare_programs(form, precomputed, original, values)

    def _compare_programs(
        self, form: str, precomputed: Any, original: Program, original_values: Sequence[Value]
    ) -> float:
        """Returns the larger of the relative errors on the example and on random inputs."""
        outputs, values = self._list_outputs(form), self._list_program_outputs(form)
        rewritten = self._get_program(form, values, precomputed)

        def compare_results(inputs: Sequence[jax.Array]) -> float:
            results = rewritten.run(*jax.tree.leaves(precomputed), *inputs)
            actual = dict(zip(values, results, strict=True))
            expected = dict(zip(original_values, original.run(*inputs), strict=True))
            if inputs is self._example_arrays and original_values is self._fused_outputs:
                self._example.add_layer_outputs(expected)
            return measurement.compute_relative_error(
                [actual[value] for value in outputs],
                [expected[value] for value in outputs],
                [expected[value] for value in self._layer_outputs if value in expected],
            )

        example, randomized = self._example_arrays, self._randomize_floats(self._random_arrays[0])
        is_different = any(a is not b for a, b in zip(example, randomized, strict=True))
        return max(map(compare_results, [example, randomized] if is_different else [example]))

    def _randomize_floats(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Draws the float inputs anew. Examples are often zeros, on which linear layers agree."""
        rng = np.random.default_rng(0)
        return [
            device_put_like(array, rng.standard_normal(value.shape, np.float32).astype(value.dtype))
            if value in self._unconstrained_floats
            else array
            for value, array in zip(self._inputs, arrays, strict=True)
        ]

    def measure_speedups(
        self, precomputed_by_form: Mapping[str, Any], baseline: str | None = None
    ) -> dict[str, float]:
        """Returns, for each other form, the time of the form `baseline` divided by the form's time.

        The default baseline is the original, which is timed with the users that XLA fuses with it.
        """
        outputs = self._fused_outputs
        if baseline:
            values = dict.fromkeys(
                v for x in self._forms.values() for r in _bind_rewrites(x, None) for v in r.outputs
            )
            consumed = set(get_backward_slice(x for v in values if v.node for x in v.node.inputs))
            outputs = [value for value in values if value not in consumed]

        def make_benchmark(form: str | None, precomputed: Any) -> Callable[[], object]:
            # Traced in the first call, so that a failure omits only this form.
            get_program = functools.cache(lambda: self._get_program(form, outputs, precomputed))
            leaves, inputs = jax.tree.leaves(precomputed), itertools.cycle(self._random_arrays)
            return lambda: get_program().run(*leaves, *next(inputs))

        benchmarks = {form: make_benchmark(form, x) for form, x in precomputed_by_form.items()}
        original = benchmarks.pop(baseline) if baseline else make_benchmark(None, ())
        if not baseline:
            # XLA compiles the original while this thread generates the forms' kernels.
            with self._get_program(None, outputs).compile_in_background(self._example_arrays):
                for benchmark in benchmarks.values():
                    with contextlib.suppress(Exception):  # the timing raises it again
                        benchmark()
        with measurement.scale_timings(self._timing_effort):
            return measurement.measure_speedups(original, benchmarks)

    def _get_program(
        self, form: str | None, outputs: Sequence[Value], precomputed: Any = ()
    ) -> Program:
        """Returns the subgraph with the rewrites of `form`, or the original for None."""
        if (key := (form, *outputs)) not in self._programs:
            rewrites = self._forms[form] if form else ()
            self._programs[key] = self._build_program(outputs, rewrites, precomputed)
        return self._programs[key]

    def _build_program(
        self, outputs: Sequence[Value], rewrites: Sequence[Rewrite | Replacement], precomputed: Any
    ) -> Program:
        def run_subgraph(precomputed: Any, arrays: Sequence[jax.Array]) -> list[jax.Array]:
            inputs = dict(zip(self._inputs, arrays, strict=True))
            return evaluate_values(outputs, inputs, _bind_rewrites(rewrites, precomputed))

        function = isolate_effects(run_subgraph, self._graph)
        jaxpr, _ = jaxprs.trace_function(function, precomputed, self._example_arrays)
        return self._example.compilation_cache.get_program(jaxpr)


def _find_kernel_fallback(graph: Graph) -> str | None:
    for node in graph.walk_all():
        if isinstance(op := node.params.get("op"), Op):
            operands = node.params["tree"].unflatten(value.aval for value in node.inputs)
            if reason := find_fallback_reason(op, *operands):
                return reason
    return None


def _find_unconstrained_floats(inputs: Sequence[Value], matches: Sequence[Match]) -> set[Value]:
    """Returns the inputs of a subgraph that can take any float values."""
    varying = [value for value in inputs if not value.is_input_independent]
    floats = {v for v in varying if jnp.issubdtype(v.dtype, jnp.floating) and not v.aval.weak_type}
    loops = {
        match.node.enclosing_nodes[-1]
        for match in matches
        if match.node.parent_node or match.node.bodies
    }
    if any(
        loop.contains_primitive("while") or loop.contains_primitive("pure_callback")
        for loop in loops
    ):
        return set()  # on other values, the loop may not terminate, or the callback may raise
    # A rewritten loop may read the ids instead of the vectors that were computed from them.
    for value in varying if loops else ():
        if sources := set(get_backward_slice([value])).intersection(varying) - {value}:
            floats -= {value, *sources}
    return floats


def _run_at_full_precision(node: Node, *arrays: jax.Array) -> Sequence[jax.Array]:
    params = node.params | {"precision": measurement.FULL_PRECISION}
    return jaxprs.bind_equation(node.equation.replace(params=params), arrays)


def _bind_rewrites(
    rewrites: Sequence[Rewrite | Replacement], precomputed: Any
) -> list[Replacement]:
    return rebuild_enclosing_nodes(rewrite.with_precomputed(precomputed) for rewrite in rewrites)


def _find_eliminated_values(rewrites: Sequence[Rewrite | Replacement]) -> set[Value]:
    """Returns the intermediate values of the original that nothing needs after the rewrites."""
    eliminated = set()
    for rewrite in rewrites:
        values = set(get_backward_slice(rewrite.outputs, set(rewrite.inputs))) - set(rewrite.inputs)
        nodes = {value.node for value in values}
        eliminated |= {
            v
            for v in values - set(rewrite.outputs)
            if nodes.issuperset(v.users) and not v.is_output
        }
    return eliminated


def _find_fusion_boundary(graph: Graph, values: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """Extends `values` over the users that XLA would fuse with them.

    Returns:
        The outputs of the fused region, and its operands other than `values`.
    """
    region, dependent = dict.fromkeys(values), graph.get_forward_slice(values)
    fused_nodes, operands = set(), []
    for node in graph.nodes:
        external = [value for value in node.inputs if value not in region]
        is_user = len(external) < len(node.inputs)
        if is_user and dependent.isdisjoint(external) and _is_fusible(node):
            fused_nodes.add(node)
            region.update(dict.fromkeys(node.outputs))
            operands += external
    return [v for v in region if v.is_output or not fused_nodes.issuperset(v.users)], operands


def _is_fusible(node: Node) -> bool:
    is_data_movement = node.name in ("transpose", "concatenate", "slice") or node.is_reshape
    return is_data_movement or node.name.startswith("reduce_") or is_elementwise_expression(node)
