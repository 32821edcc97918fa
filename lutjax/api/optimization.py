"""`optimize`, which plans the rewrites of a function and returns it with its state."""

import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from lutjax.api.apply import Apply
from lutjax.api.selection import Candidate, select_faster
from lutjax.core.arguments import split_keywords
from lutjax.core.binding import bind_model
from lutjax.core.checksums import compute_checksums
from lutjax.core.flax_modules import unwrap_callable
from lutjax.core.heap import freeze_heap
from lutjax.core.model import AbstractTree
from lutjax.core.progress import set_stage, show_progress
from lutjax.core.report import Report
from lutjax.graph.jaxprs import is_compiling
from lutjax.graph.nodes import Graph
from lutjax.methods.lookup.rule import Lookup
from lutjax.methods.strides.rule import SplitStrides
from lutjax.ops.common.config import disable_runtime_checks
from lutjax.planning.approximate import FittedRewriteGroup, is_calibrated
from lutjax.planning.budget import find_device_memory_limit
from lutjax.planning.calibration import CalibrationData
from lutjax.planning.plan import PlanEntry
from lutjax.planning.planner import Planner
from lutjax.planning.rules import Rule
from lutjax.planning.state import State, StateLayout, group_weights
from lutjax.sharding.arrays import is_traced
from lutjax.sharding.processes import (
    broadcast_example,
    check_equal_across_processes,
    propagate_failure,
)

_OMITTED: Any = object()
_MAX_TIMING_INPUTS = 8


@show_progress("lutjax.optimize")
@freeze_heap()
@disable_runtime_checks()
@propagate_failure()
def optimize(
    fn: Any,
    params: Any = _OMITTED,
    *example: Any,
    rules: Iterable[Rule] | None = None,
    calibration: Iterable[Sequence[Any]] | None = None,
    memory_limit: float = 2 * 2**30,
    kwargs: Mapping[str, Any] | None = None,
) -> tuple[Apply, State]:
    """Makes a trained model, or any JAX function, faster.

    Each rewrite is compared with the original on the example, timed against it, and kept only if
    it agrees and is clearly faster. The whole function is then timed too: `apply.report.speedup`.
    If it is no faster, `apply` runs the original.

    Args:
        fn: a function `fn(params, *args, **kwargs)`, a Linen module (meaning its `apply`), an NNX
            module or a Keras model. The last two carry their weights: `optimize(model, *example)`.
        params: any pytree.
        *example: arguments of a typical size.
        rules: the rules to try, in order. The default is `[Lookup(), SplitStrides()]`.
        calibration: argument tuples for rules that learn from data. Exact rules do not read it.
        memory_limit: the maximum total size of the precomputed data, in bytes.
        kwargs: keywords for `fn`. Those that hold arrays are examples, to be passed again at each
            call; the others are bound here.

    Returns:
        `apply` and `state`. `apply(state, *args, **kwargs)` returns what `fn` returns, at every
        input shape that `fn` accepts.
    """
    function, module = unwrap_callable(fn)
    if module is not None:
        params, example = module, example if params is _OMITTED else (params, *example)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((example, kwargs))):
        raise ValueError(
            "optimize runs the function, so the example needs values, and a ShapeDtypeStruct has "
            "none. Pass typical data. To compile for a shape, pass it to apply.lower afterwards."
        )
    keyword_arrays, settings = split_keywords(kwargs or {})
    if params is _OMITTED or not (example or keyword_arrays):
        raise ValueError(
            "optimize needs the weights and an example: optimize(fn, params, *example). For a "
            "model that is a pytree of its weights, as in Equinox, fn is lambda m, x: m(x)."
        )
    rules = _validate_rules(rules)
    if not isinstance(memory_limit, numbers.Real) or not memory_limit >= 0:
        raise ValueError(
            f"memory_limit must be a number of bytes, 0 or more; got {memory_limit!r}."
        )

    if is_compiling() or any(map(is_traced, jax.tree.leaves((params, example, keyword_arrays)))):
        raise ValueError(
            "optimize runs and times the function, so it cannot be called under jit, vmap or grad. "
            "Call it once outside, and use apply.prepare(params) inside."
        )
    model, weights, arguments, graph = bind_model(
        function, params, (example, keyword_arrays), settings
    )
    arguments = broadcast_example(arguments)
    inputs = jax.tree.leaves((list(weights.values()), arguments))

    data = CalibrationData(calibration, model, list(weights.values()), arguments)
    memory_limit = min(memory_limit, find_device_memory_limit(inputs))
    planner = Planner(
        graph, inputs, memory_limit, data, _count_calibrated_rules(rules, graph, data)
    )
    planner.add_rules(rules)
    plan, precomputed = planner.plan, planner.precomputed
    remedy = "Give each process the same weights and rules."
    check_equal_across_processes(list(map(_describe_entry, plan)), "their plans", remedy)
    input_types = jax.eval_shape(lambda leaves: leaves, inputs)
    abstract_example = AbstractTree(input_types[len(weights) :], jax.tree.structure(arguments))
    weight_types = dict(zip(weights, input_types, strict=False))
    has_calibration = any(is_calibrated(entry.rule) for entry in plan)
    checksums = compute_checksums(weights) if has_calibration else {}
    report = Report(tuple(planner.report_entries))

    def build_candidate(plan: Sequence[PlanEntry], precomputed: Mapping[str, Any]) -> Candidate:
        layout = StateLayout(weight_types, group_weights(weights, plan), plan, precomputed)
        apply = Apply(model, graph, abstract_example, plan, layout, report, checksums)
        return Candidate(apply, layout.build_state(layout.pack_weights(weights), precomputed))

    candidate = build_candidate(plan, precomputed)
    if any(entry.speedup is not None for entry in report):
        set_stage("timing the whole function")
        timing_inputs = (has_calibration and _find_timing_inputs(data)) or [arguments]
        candidate = select_faster(candidate, lambda: build_candidate((), {}), timing_inputs)
    return candidate.apply, candidate.state


def _find_timing_inputs(data: CalibrationData) -> list[Any]:
    """Returns items of the example's shapes. An approximate rule's speed depends on the data."""
    graph = data.get_graph(data.example)
    return [x for x in itertools.islice(data, _MAX_TIMING_INPUTS) if data.get_graph(x) is graph]


def _describe_entry(entry: PlanEntry) -> tuple[object, ...]:
    """Returns all that `entry` contributes to the program. Fitted data controls its loops."""
    group = entry.rewrite_group
    fitted = group.precomputed if isinstance(group, FittedRewriteGroup) else None
    return entry.rule, entry.state_key, entry.form, dict(group.config), fitted


def _validate_rules(rules: Iterable[Rule] | Rule | None) -> list[Rule]:
    if rules is None:
        return [Lookup(), SplitStrides()]
    rule_list = list(rules) if isinstance(rules, Iterable) else [rules]
    for rule in rule_list:
        if not isinstance(rule, Rule):
            raise ValueError(f"rules must be instances, as in [lutjax.Lookup()]; got {rule!r}.")
    return rule_list


def _count_calibrated_rules(rules: Sequence[Rule], graph: Graph, data: CalibrationData) -> int:
    """Returns the number of calibrated rules that select a layer. Raises if they have no data."""
    calibrated = list(filter(is_calibrated, rules))
    if calibrated and not any(True for _ in data):
        raise calibrated[0].target.make_shortage_error(calibrated[0].name, "rows", "none")
    return sum(any(map(rule.selects_layer, rule.find_matches(graph))) for rule in calibrated)
