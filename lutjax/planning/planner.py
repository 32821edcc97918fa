"""Decides which layers to rewrite: selection, overlaps, memory, timing and verification."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np

from lutjax.core.errors import describe_error
from lutjax.core.progress import set_stage
from lutjax.core.report import (
    UNTIMED_REASON,
    Decision,
    Entry,
    Report,
    describe_memory_shortage,
)
from lutjax.graph.isolation import find_effect_with_results
from lutjax.graph.nodes import Graph, Node, get_backward_slice
from lutjax.planning.acceptance import (
    MISMATCH_REASON,
    reject_failure,
    run_verification,
    select_form,
)
from lutjax.planning.approximate import ApproximateRule, FitContext
from lutjax.planning.budget import select_within_memory_limit
from lutjax.planning.calibration import CalibrationData
from lutjax.planning.candidates import CandidateData
from lutjax.planning.defects import find_defect
from lutjax.planning.evaluator import ExampleValues, RewriteEvaluator
from lutjax.planning.measurement import FLOAT32_TOLERANCE, MIN_SPEEDUP
from lutjax.planning.plan import PlanEntry, build_replacements, make_precompute_function
from lutjax.planning.rules import (
    ExactRule,
    Layer,
    Match,
    RejectedMatch,
    RejectionError,
    RewriteGroup,
    Rule,
)

_ADJACENT_KERNEL_REASON = "measured about as fast, and saves a switch between XLA and a kernel"
# With more groups, each is timed more briefly. The whole function is timed too.
_MAX_FULLY_TIMED_GROUPS, _MIN_TIMING_EFFORT = 4, 0.15


class Planner:
    """Plans one graph, rule by rule. Earlier rules have priority for layers and memory.

    Attributes:
        plan: the accepted rewrites.
        precomputed: their precomputed data, by `PlanEntry.state_key`.
        report_entries: an entry for each layer that a rule recognized.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[jax.Array],
        memory_limit: float,
        calibration: CalibrationData,
        calibrated_rule_count: int,
    ) -> None:
        self._calibration, self._calibrated_rule_count = calibration, calibrated_rule_count
        self._graph, self._example = graph, ExampleValues(graph, inputs)
        self._free_bytes = memory_limit
        self._inputs = dict(zip(graph.inputs, inputs, strict=True))
        self._weights = {v.path: array for v, array in self._inputs.items() if v.path is not None}
        # The matched nodes of accepted rewrites, and all nodes that those rewrites include.
        self._rewritten_nodes, self._replaced_nodes = set[Node](), set[Node]()
        self._timing_cache: dict[Hashable, dict[str, float]] = {}
        self._lossless_plan: list[PlanEntry] = []
        self.plan: list[PlanEntry] = []
        self.precomputed: dict[str, Any] = {}
        self.report_entries: list[Entry] = []

    def add_rules(self, rules: Sequence[Rule]) -> None:
        """Decides on each layer that `rules` recognize, and extends the plan and the report.

        Raises:
            ValueError: if a rule's `where` selects no layer, or a forced rule applies to none.
        """
        set_stage("finding layers")
        layers_by_rule = list(map(self._find_layers, rules))
        for rule, layers in zip(rules, layers_by_rule, strict=True):
            _check_selection(rule, layers)
        results = []
        for index, (rule, layers) in enumerate(zip(rules, layers_by_rule, strict=True)):
            deferred = _find_deferred_matches(
                rule, layers, zip(rules[index + 1 :], layers_by_rule[index + 1 :], strict=True)
            )
            results.append(
                (deferred, *self._decide_layers(rule, [x for x in layers if x not in deferred]))
            )
        for rule, layers, (deferred, decisions, reported) in zip(
            rules, layers_by_rule, results, strict=True
        ):
            remaining = [x for x in deferred if x.node not in self._rewritten_nodes]
            late_decisions, late_reported = self._decide_layers(
                rule, [x for x in remaining if x.key not in decisions]
            )
            self._report_layers(
                rule,
                [x for x in layers if x in reported or x in late_reported],
                decisions | late_decisions,
                is_required=rule.force and len(remaining) == len(deferred),
            )
        for rule, layers in zip(rules, layers_by_rule, strict=True):
            if isinstance(rule, ExactRule):
                self._merge_entries(rule, [layer for layer in layers if isinstance(layer, Match)])

    def _merge_entries(self, rule: ExactRule, matches: Sequence[Any]) -> None:
        entries = [
            entry for entry in self.plan if entry.rule is rule and entry.rewrite_group.is_mergeable
        ]
        matches = [
            match for match in matches if any(match.key in entry.layer_names for entry in entries)
        ]
        if group := rule.merge_groups([entry.rewrite_group for entry in entries], matches):
            for entry in entries:
                self.plan.remove(entry)
                del self.precomputed[entry.state_key]
            [form] = group.build_forms(matches)
            self.plan.append(entry := PlanEntry.from_matches(rule, group, matches, form, [form]))
            self.precomputed[entry.state_key] = make_precompute_function(
                group, self._example.compilation_cache
            )(self._weights)

    def _report_layers(
        self,
        rule: Rule,
        layers: Sequence[Layer],
        decisions: Mapping[Hashable, Decision],
        is_required: bool,
    ) -> None:
        # A layer that is called several times is precomputed once, and has one report entry.
        unique = {_get_decision_key(layer): layer for layer in layers}
        entries = [self._make_entry(rule, layer, decisions[key]) for key, layer in unique.items()]
        if is_required and not any(entry.applied for entry in entries):
            raise ValueError(
                f"{rule.name}(force=True) applies to no layer.\n{Report(tuple(entries))}"
            )
        self.report_entries += entries

    def _find_layers(self, rule: Rule) -> list[Layer]:
        try:
            return [
                *rule.find_input_advice(self._graph, self._inputs),
                *(
                    x
                    for x in rule.find_layers(self._graph)
                    if not isinstance(x, Match) or x.is_offered
                ),
            ]
        except Exception as error:
            reason = (
                "it runs as the original: the analysis of its trace fails "
                f"({describe_error(error)})"
            )
            node, paths = self._graph.nodes[0], tuple(self._weights)
            return [RejectedMatch(node=node, name="the whole function", paths=paths, reason=reason)]

    def _decide_layers(
        self, rule: Rule, pending: Sequence[Any]
    ) -> tuple[dict[Hashable, Decision], set[Layer]]:
        """Decides on layers in rounds, so that a fallback follows the matches in `fallback_for`.

        A fallback is dropped if all of those matches are rewritten.

        Returns:
            The decisions by key, and the layers that were not dropped.
        """
        decisions: dict[Hashable, Decision] = {}
        earlier_nodes, replaced_nodes = set(self._rewritten_nodes), set[Node]()
        reported_layers = set[Layer]()
        while pending:
            nodes = {layer.node for layer in pending}
            ready = [layer for layer in pending if nodes.isdisjoint(layer.fallback_for)]
            pending = [layer for layer in pending if nodes & layer.fallback_for]
            candidates = []
            for layer in ready:
                primary_nodes = layer.fallback_for
                if _is_secondary(layer) and layer.node in self._replaced_nodes | earlier_nodes:
                    continue
                if primary_nodes and primary_nodes <= replaced_nodes | earlier_nodes:
                    replaced_nodes.add(layer.node)
                    continue
                reported_layers.add(layer)
                if reason := _find_rejection_reason(rule, layer, earlier_nodes):
                    decisions[_get_decision_key(layer)] = Decision(reason)
                elif layer.key not in decisions:
                    candidates.append(layer)
            decisions |= self._decide_matches(rule, candidates)
            replaced_nodes.update(
                layer.node for layer in reported_layers if decisions[_get_decision_key(layer)].form
            )
        return decisions, reported_layers

    def _decide_matches(self, rule: Rule, matches: Sequence[Match]) -> dict[Hashable, Decision]:
        """Tries the best selection that fits in memory, then repeats with what is still free."""
        decisions: dict[Hashable, Decision] = {}
        layer_count = len({match.key for match in matches})
        while matches and (keys := select_within_memory_limit(matches, self._free_bytes)):
            matches_by_group = defaultdict(list)
            for match in matches:
                if match.key in keys:
                    matches_by_group[match.group_key].append(match)
            effort = np.clip(_MAX_FULLY_TIMED_GROUPS / len(matches_by_group), _MIN_TIMING_EFFORT, 1)
            for group_matches in matches_by_group.values():
                set_stage(f"{rule.name}, layer", len(decisions), layer_count)
                keys -= {match.key for match in group_matches}
                reserved_bytes = sum(
                    {m.key: m.byte_count for m in matches if m.key in keys}.values()
                )
                memory_limit = self._free_bytes - reserved_bytes
                if isinstance(rule, ExactRule):
                    try:
                        decision = self._evaluate_group(rule, group_matches, memory_limit, effort)
                    except RejectionError as error:
                        decision = Decision(str(error))
                    except Exception as error:
                        decision = reject_failure(error)
                    group_keys = dict.fromkeys(match.key for match in group_matches)
                    decisions |= dict.fromkeys(group_keys, decision.divide_time(len(group_keys)))
                elif isinstance(rule, ApproximateRule):
                    decisions.update(self._fit_group(rule, group_matches, memory_limit).items())
            matches = [match for match in matches if match.key not in decisions]
        for match in matches:
            decisions[match.key] = Decision(
                describe_memory_shortage(match.byte_count, self._free_bytes)
            )
        return decisions

    def _fit_group(
        self, rule: ApproximateRule, matches: Sequence[Match], memory_limit: float
    ) -> Mapping[str, Decision]:
        """Fits an approximate rule to one group's matches, and plans those that it accepts."""
        self._calibration.set_replacements(
            functools.partial(build_replacements, tuple(self._lossless_plan)),
            {entry.state_key: self.precomputed[entry.state_key] for entry in self._lossless_plan},
        )
        earlier = [(e.rewrite_group, e.layer_names.keys()) for e in self.plan if e.rule is rule]
        rule_count = max(self._calibrated_rule_count, 1)
        context = FitContext(
            self._example, self._weights, self._calibration, rule_count, memory_limit, earlier
        )
        if rule.is_calibrated and (node := find_effect_with_results(self._graph)):
            reason = (
                f"the function uses the result of the {node.name} at {node.source_line}, and "
                "calibration runs no effects; pass that value as an argument"
            )
            return dict.fromkeys((match.key for match in matches), Decision(reason))
        group, decisions = rule.fit(matches, context)
        if group:
            accepted = [match for match in matches if decisions[match.key].form]
            form = str(decisions[accepted[0].key].form)
            self._add_to_plan(rule, group, accepted, form, [form], group.precomputed)
        return decisions

    def _evaluate_group(
        self, rule: ExactRule, matches: Sequence[Match], memory_limit: float, effort: float
    ) -> Decision:
        """Times and verifies an exact rule on one group's matches, and plans it if it passes."""
        if not (rule.is_timed or rule.force or all(match.is_profitable for match in matches)):
            return Decision(UNTIMED_REASON)
        sizes = {g: _count_bytes(g, matches) for g in rule.build_groups(matches, self._weights)}
        if not (groups := [group for group, size in sizes.items() if size <= memory_limit]):
            return Decision(describe_memory_shortage(min(sizes.values()), memory_limit))
        forms_by_group = {group: group.build_forms(matches) for group in groups}
        group_by_form = {form: group for group in groups for form in forms_by_group[group]}
        forms = {form: forms_by_group[group][form] for form, group in group_by_form.items()}

        def precompute(group: RewriteGroup) -> Any:
            return make_precompute_function(group, self._example.compilation_cache)(self._weights)

        data = CandidateData({group: sizes[group] for group in groups}, memory_limit, precompute)

        @functools.cache
        def get_evaluator() -> RewriteEvaluator:
            return RewriteEvaluator(self._example, groups[0], matches, forms, timing_effort=effort)

        @functools.cache
        def verify_form(form: str) -> Decision:
            precomputed = data.get_precomputed(group_by_form[form])
            if defect := find_defect(group_by_form[form], precomputed):
                return Decision(defect)
            error = get_evaluator().measure_error(form, precomputed)
            if error <= get_evaluator().tolerance:
                return Decision(rule.acceptance_reason, form, error=error)
            return Decision(MISMATCH_REASON, error=error)

        key = tuple(match.timing_cache_key or match for match in matches), tuple(forms)
        if rule.is_timed and key not in self._timing_cache:
            self._timing_cache[key] = data.measure_speedups(
                get_evaluator().measure_speedups, group_by_form
            )
        min_speedups = {form: group.min_speedup for form, group in group_by_form.items()}
        speedups = self._timing_cache[key] if rule.is_timed else None
        decision = select_form(min_speedups, verify_form, speedups)
        if decision.form and (decision.speedup or MIN_SPEEDUP) < MIN_SPEEDUP:
            decision = dataclasses.replace(decision, reason=_ADJACENT_KERNEL_REASON)
        if decision.form:
            # The group's other forms serve other shapes, so they are verified too.
            group = group_by_form[decision.form]
            checks = [run_verification(verify_form, form) for form in forms_by_group[group]]
            verified = [check.form for check in checks if check.form]
            self._add_to_plan(
                rule, group, matches, decision.form, verified, data.get_precomputed(group)
            )
            if (decision.error or 0) <= FLOAT32_TOLERANCE:
                self._lossless_plan.append(self.plan[-1])
        # Without its kernel a layer is slower, which may also be why it is rejected.
        is_too_slow = speedups and all(s < min_speedups[form] for form, s in speedups.items())
        if groups[0].has_kernels and (decision.form or is_too_slow):
            form = decision.form or next(iter(forms))
            precomputed = data.get_precomputed(group_by_form[form])
            if cause := get_evaluator().find_kernel_fallback(form, precomputed):
                reason = f"{decision.reason}; it has no kernel, because {cause}"
                return dataclasses.replace(decision, reason=reason)
        return decision

    def _add_to_plan(
        self,
        rule: Rule,
        group: RewriteGroup,
        matches: Sequence[Match],
        form: str,
        verified_forms: Sequence[str],
        precomputed: Any,
    ) -> None:
        entry = PlanEntry.from_matches(rule, group, matches, form, verified_forms)
        self.plan.append(entry)
        self.precomputed[entry.state_key] = precomputed
        self._rewritten_nodes.update(node for m in matches for node in (m.node, *m.covered_nodes))
        for rewrite in () if group.is_overridable else group.build_forms(matches)[form]:
            values = set(get_backward_slice(rewrite.outputs, set(rewrite.inputs))) - set(
                rewrite.inputs
            )
            self._replaced_nodes.update(value.node for value in values if value.node)
        self._free_bytes -= _count_bytes(group, matches)

    def _make_entry(self, rule: Rule, layer: Layer, decision: Decision) -> Entry:
        if not isinstance(layer, Match):
            return Entry(rule.name, layer.name, False, decision.reason)
        groups = (
            e.rewrite_group for e in self.plan if decision.form and layer.key in e.layer_names
        )
        byte_count = next((group.count_bytes(layer) for group in groups), layer.byte_count)
        if layer.note:
            decision = dataclasses.replace(decision, reason=f"{decision.reason}; {layer.note}")
        return decision.to_entry(rule.name, layer.name, byte_count, layer.details)


def _check_selection(rule: Rule, layers: Sequence[Layer]) -> None:
    if rule.where is not None and not any(map(rule.selects_layer, layers)):
        paths = sorted({path for layer in layers for path in layer.paths})
        raise ValueError(
            f"{rule.name}(where={rule.where!r}) matches no layer. The pattern is searched for "
            f"in the parameter paths of the layers that the rule recognizes: {paths or 'none'}."
        )


def _find_deferred_matches(
    rule: Rule, layers: Sequence[Layer], later_rules: Iterable[tuple[Rule, Sequence[Layer]]]
) -> list[Match]:
    """Returns the matches that wait for a later rule's decision. A group waits as a whole."""
    matches, group_keys = [layer for layer in layers if isinstance(layer, Match)], set[str]()
    for later_rule, later_layers in later_rules:
        claims = (x for x in later_layers if isinstance(x, Match) and not x.is_secondary)
        nodes = {node for match in claims for node in (match.node, *match.covered_nodes)}
        is_preempted = later_rule.preempts(rule)
        group_keys |= {
            x.group_key for x in matches if x.node in nodes and (x.is_secondary or is_preempted)
        }
    return [match for match in matches if match.group_key in group_keys]


def _is_secondary(layer: Layer) -> TypeGuard[Match]:
    return isinstance(layer, Match) and layer.is_secondary


def _find_rejection_reason(rule: Rule, layer: Layer, rewritten_nodes: set[Node]) -> str | None:
    if not rule.selects_layer(layer):
        return f"not selected by where={rule.where!r}"
    if layer.node in rewritten_nodes:
        return "already rewritten by an earlier rule"
    return layer.reason if isinstance(layer, RejectedMatch) else None


def _get_decision_key(layer: Layer) -> Hashable:
    return layer.key if isinstance(layer, Match) else layer


def _count_bytes(group: RewriteGroup, matches: Sequence[Match]) -> int:
    return sum({match.key: group.count_bytes(match) for match in matches}.values())
