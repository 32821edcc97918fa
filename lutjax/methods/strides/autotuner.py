"""Selects a layer's form while a function is lowered, and records the decisions."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.core.progress import set_stage
from lutjax.core.report import Decision, Entry, Report
from lutjax.graph import jaxprs
from lutjax.graph.fingerprint import compute_fingerprint
from lutjax.methods.strides.layer_op import ConvLayerOp
from lutjax.ops.common.target import Target, get_default_target
from lutjax.ops.conv.base import ConvSpec
from lutjax.planning import measurement
from lutjax.planning.acceptance import MISMATCH_REASON, reject_failure, select_form

_RULE_NAME = "SplitStrides"
# Decisions for the life of the process, by all that they depend on.
_DECISION_CACHE: dict[Hashable, Decision] = {}


class ConvAutotuner:
    """A `FormChooser` that verifies and times the candidate forms against the original layer.

    Args:
        force: whether to rewrite every layer that has a spec, without timing.
        is_timed: whether to time the other layers. If not, the cost model decides.
        planned: the specs that are rewritten as if `force` were set.

    Attributes:
        report: the decisions so far. It grows as functions are compiled.
    """

    def __init__(
        self, force: bool, is_timed: bool = True, planned: frozenset[ConvSpec] = frozenset()
    ) -> None:
        self._is_forced, self._is_timed, self._planned = force, is_timed, planned
        self._entries = list[Entry]()
        self.report = Report(self._entries)

    def choose_form(self, layer: ConvLayerOp, spec: ConvSpec, target: Target) -> str | None:
        name, advice = layer.layer.node.source_line, layer.layer.advice
        if not (forms := spec.list_forms(target)):
            if advice:
                self.record_rejection(name, advice)
            return None
        decision = self._make_decision(layer, spec, target, forms)
        shape = " x ".join(map(str, spec.geometry.input_shape))
        entry = decision.to_entry(_RULE_NAME, name, 0, spec.details)
        reason = f"{spec.kind} of {shape}: {entry.reason}" + f"; {advice}" * bool(advice)
        self._add_entry(dataclasses.replace(entry, reason=reason))
        return decision.form

    def record_rejection(self, layer_name: str, reason: str) -> None:
        self._add_entry(Entry(_RULE_NAME, layer_name, False, reason))

    def _add_entry(self, entry: Entry) -> None:
        if entry not in self._entries:
            self._entries.append(entry)

    def _make_decision(
        self, layer: ConvLayerOp, spec: ConvSpec, target: Target, forms: list[str]
    ) -> Decision:
        context, graph = _describe_unavailable_device(layer, spec, target), layer.graph
        is_forced = self._is_forced or spec in self._planned
        is_timed = self._is_timed and not (is_forced or context)
        if not (is_timed or is_forced or spec.is_profitable_on(target)):
            return Decision(
                f"the cost model does not predict a speedup, and layers are not timed {context}"
            )
        reason = "measured faster" if is_timed else f"chosen by size, {context}"
        reason = "forced" if is_forced else reason
        if context:
            return Decision(reason, forms[0])
        # A timing holds for one shape. Verification is repeated only for another form or epilogue.
        key: Hashable = (
            repr(spec.shape_independent_key),
            spec.dtype,
            spec.elementwise_steps,
            forms[0],
        )
        if is_timed:
            operand_types = tuple((value.shape, value.dtype) for value in graph.inputs)
            key = (
                spec,
                operand_types,
                layer.is_in_loop,
                compute_fingerprint(graph.outputs, graph.inputs),
            )
        if (key := (key, target, reason)) not in _DECISION_CACHE:
            if is_timed:
                set_stage(f"timing a {spec.kind}")
            with jaxprs.suspend_tracing():
                _DECISION_CACHE[key] = _evaluate_forms(layer, forms, is_timed, reason)
        return _DECISION_CACHE[key]


def _describe_unavailable_device(layer: ConvLayerOp, spec: ConvSpec, target: Target) -> str | None:
    """Returns a phrase for the context in which the layer cannot be run alone, or None."""
    if jax.process_count() > 1:
        return "in a multi-process job"
    if spec.geometry.is_symbolic or target.platform != get_default_target().platform:
        return "for export"
    if any(not value.aval.sharding.mesh.empty for value in layer.graph.inputs):
        return "on a mesh"
    return None


def _evaluate_forms(layer: ConvLayerOp, forms: list[str], is_timed: bool, reason: str) -> Decision:
    """Runs `forms` and the original on random operands. `reason` is that of an acceptance."""
    rng, target = np.random.default_rng(0), get_default_target()
    operands = [
        jnp.asarray((rng.random(value.shape, np.float32) - 0.5).astype(value.dtype))
        for value in layer.graph.inputs
    ]

    def bind_operands(function: Callable[..., list[Array]]) -> Callable[[], list[Array]]:
        if not layer.is_in_loop:
            return functools.partial(jax.jit(function), *operands)

        # XLA must know neither that there is one iteration, nor that the operands are invariant.
        def run_loop(count: Array, *arrays: Array) -> list[Array]:
            def run_step(_: Array, carry: Any) -> Any:
                inputs, _ = lax.optimization_barrier(carry)
                return inputs, function(*inputs)

            outputs = [lax.empty(value.shape, value.dtype) for value in layer.graph.outputs]
            return lax.fori_loop(0, count, run_step, (arrays, outputs))[1]

        return functools.partial(jax.jit(run_loop), jnp.asarray(np.int32(1)), *operands)

    run_original = bind_operands(layer.run_portable)
    candidates = {
        form: bind_operands(functools.partial(layer.run_form, form, target)) for form in forms
    }

    def verify_form(form: str) -> Decision:
        expected = run_original()
        error = measurement.compute_relative_error(candidates[form](), expected, expected)
        dtypes = (array.dtype for array in (*operands, *expected))
        if error <= measurement.compute_tolerance(dtypes, layer.graph.walk_all()):
            return Decision(reason, form, error=error)
        return Decision(MISMATCH_REASON, error=error)

    try:
        speedups = measurement.measure_speedups(run_original, candidates) if is_timed else None
    except Exception as error:
        return reject_failure(error)
    min_speedups = dict.fromkeys(forms, measurement.MIN_SPEEDUP)
    return select_form(min_speedups, verify_form, speedups)
