"""Holds how each layer skips work, with its arrays, and builds the layers' rewrites."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.graph.nodes import Value
from lutjax.graph.replay import Rewrite
from lutjax.methods.strides.match import ConvMatch
from lutjax.methods.strides.rewrite_group import ConvRewriteGroup, read_packed_operands
from lutjax.methods.zeros.match import ZerosMatch
from lutjax.methods.zeros.predictor import Predictor
from lutjax.ops.conv.forward import ForwardConvSpec, Packing
from lutjax.ops.zeros.background import flatten_background
from lutjax.ops.zeros.convolution import SkipZerosOp, ZerosOperands
from lutjax.ops.zeros.repeats import SkipRepeatsOp
from lutjax.planning.approximate import ApproximateRule, FittedRewriteGroup
from lutjax.planning.compilation_cache import CompilationCache
from lutjax.planning.plan import make_precompute_function
from lutjax.planning.rules import Match
from lutjax.sharding.arrays import get_axis_sharding

FORM = "live tiles"


@dataclasses.dataclass(frozen=True)
class LayerSettings:
    """How one layer skips work. Without a predictor, it skips only constant regions.

    Attributes:
        kernel_form: the form that its weights are packed for, or None if they are not packed.
        tolerance: that of `SkipRepeatsOp`.
        background: the tolerances of `flatten_background`, if that is applied to its input.
    """

    kernel_form: str | None
    predictor: Predictor | None = None
    tolerance: float = 0.0
    background: np.ndarray | None = None


class ZerosRewriteGroup(FittedRewriteGroup):
    """All layers that skip work. They form one group because their errors accumulate.

    Its precomputed data has "thresholds" and "background" by layer index, and "packed" weights.

    Args:
        rule: the rule that matched the layers.
        settings: for each layer, in program order.
    """

    has_unsaved_data = True

    def __init__(self, rule: ApproximateRule, settings: Mapping[ZerosMatch, LayerSettings]) -> None:
        self._rule, self._settings = rule, {match.key: x for match, x in settings.items()}
        self._exact = ConvRewriteGroup.from_forms(
            {m.exact: x.kernel_form for m, x in settings.items() if m.exact and x.kernel_form}
        )
        self._pack_weights = make_precompute_function(self._exact, CompilationCache())
        layers = list(settings.values())
        self.sources = ()
        self.signature = [
            *(x.predictor.config.signature if x.predictor else x.tolerance for x in layers),
            *self._exact.signature,
        ]
        self.config = {
            "predictors": [x.predictor and dict(vars(x.predictor.config)) for x in layers],
            "kernel_forms": [x.kernel_form for x in layers],
            "tolerances": [x.tolerance for x in layers],
        }

    def refit(self, weights: Mapping[str, Array]) -> dict[str, Any]:
        layers = [(str(index), x) for index, x in enumerate(self._settings.values())]
        data = {
            "thresholds": {i: x.predictor.packed_thresholds for i, x in layers if x.predictor},
            "background": {i: x.background for i, x in layers if x.background is not None},
            "packed": self._pack_weights(weights),
        }
        return {
            name: jax.tree.map(jnp.asarray, x) for name, x in data.items() if jax.tree.leaves(x)
        }

    def count_bytes(self, match: Match) -> int:
        assert isinstance(match, ZerosMatch)
        predictor = self._settings[match.key].predictor
        packed_bytes = self._exact.count_bytes(match.exact) if match.exact else 0
        return packed_bytes + (predictor.packed_thresholds.nbytes if predictor else 0)

    def build_forms(self, matches: Sequence[ZerosMatch]) -> dict[str, list[Rewrite]]:
        layers = {m: m.layer for m in matches if m.layer and self._settings[m.key].predictor}
        rewrites, refuse = [], self._rule.refuse_derivatives
        for run in _find_runs([m.exact.layer for m in matches if m.exact and m not in layers]):
            outputs = tuple(layer.output for layer in run)
            inputs = dict.fromkeys(x for layer in run for x in layer.inputs if x not in outputs)
            run_matches = {m: m.exact.layer for m in matches if m.exact and m.exact.layer in run}
            emit = functools.partial(self._emit_regions, run_matches)
            rewrites.append(Rewrite(tuple(inputs), outputs, emit, refuse))
        # A prediction comes last, to take precedence where both end in one residual sum.
        for match, layer in layers.items():
            emit = functools.partial(self._emit_prediction, match)
            rewrites.append(Rewrite(layer.inputs, (layer.output,), emit, refuse))
        return {FORM: rewrites}

    def _get_array(self, precomputed: Any, name: str, match: ZerosMatch) -> Array:
        return precomputed[name][str(list(self._settings).index(match.key))]

    def _emit_prediction(
        self, match: ZerosMatch, precomputed: Any, values: Mapping[Value, Array]
    ) -> list[Array]:
        layer, predictor = match.layer, self._settings[match.key].predictor
        assert layer and predictor
        config, packing = predictor.config, find_packing(self._exact, match)
        epilogue = layer.preactivation, layer.activation, layer.output.dtype
        op = SkipZerosOp(
            layer.conv.geometry,
            config.sampling,
            *epilogue,
            config.keeps_live_tiles,
            packing=packing,
            is_forced=self._rule.force,
        )
        x, kernel, others = layer.read_inputs(values)
        thresholds = self._get_array(precomputed, "thresholds", match)
        operands = ZerosOperands(x, kernel, thresholds, others, packing and precomputed["packed"])
        mesh_axes, _ = get_axis_sharding(layer.conv.output.aval, layer.conv.output_axes[0])
        # A kernel's call is partitioned by itself, and cannot run in a partial `shard_map`.
        mesh_axes = () if packing else mesh_axes
        return [
            layer.restore_layout(*op.with_groups(config.groups).run_sharded(mesh_axes, operands))
        ]

    def _emit_regions(
        self,
        layers: Mapping[ZerosMatch, ConvMatch],
        precomputed: Any,
        values: Mapping[Value, Array],
    ) -> list[Array]:
        arrays, previous = dict(values), None
        for match, layer in layers.items():
            op, (y, _, sources) = self.skip_regions(match, precomputed, arrays, previous)
            arrays[layer.output], previous = y.reshape(layer.output.shape), (op, sources)
        return [arrays[layer.output] for layer in layers.values()]

    def skip_regions(
        self,
        match: ZerosMatch,
        precomputed: Any,
        values: Mapping[Value, Array],
        previous: tuple[SkipRepeatsOp, Array] | None = None,
    ) -> tuple[SkipRepeatsOp, list[Array]]:
        """Returns the op that skips the layer's constant regions, and its results.

        `previous` is the op that computed the layer's input, with its tiles' sources.
        """
        assert match.exact
        layer, settings = match.exact.layer, self._settings[match.key]
        spec = self._exact.get_planned_spec(match.exact) or match.exact.spec
        assert isinstance(spec, ForwardConvSpec)
        if settings.background is not None:
            tolerances = self._get_array(precomputed, "background", match)
            x = flatten_background(read_layer_input(match, values), tolerances)
            source = layer.prologues[0].source
            values = {
                **values,
                source: x.transpose(np.argsort(spec.input_axes)).reshape(source.shape),
            }
        op = SkipRepeatsOp(layer=spec, tolerance=settings.tolerance)
        operands = read_packed_operands(layer, spec, spec.packing and precomputed["packed"], values)
        if previous and settings.background is None:
            op = dataclasses.replace(op, input_tile_shape=tuple(previous[0].tile_shape))
            operands += previous[1:]
        return op, op(*operands)


def _find_runs(layers: Sequence[ConvMatch]) -> list[list[ConvMatch]]:
    """Divides `layers` into runs, in which each reads the last one's result as it is laid out."""
    runs: list[list[ConvMatch]] = []
    for layer in layers:
        run = runs[-1] if runs else []
        # Any other input could depend on an earlier layer of the run.
        known = {value for earlier in run for value in (*earlier.inputs, earlier.output)}
        is_closed = all(value in known or value.is_input_independent for value in layer.inputs)
        if run and is_closed and _reads_result(layer, run[-1]):
            run.append(layer)
        else:
            runs.append([layer])
    return runs


def _reads_result(layer: ConvMatch, previous: ConvMatch) -> bool:
    spec, previous_spec = layer.spec, previous.spec
    assert isinstance(spec, ForwardConvSpec) and isinstance(previous_spec, ForwardConvSpec)
    return (
        layer.prologues[0].source is previous.output
        and spec.input_axes == previous_spec.output_axes
        and spec.get_input_shape(spec.inputs[0]) == list(previous.node.outputs[0].shape)
        and (len(spec.inputs) == 1 or max(spec.inputs[0].factors) == 1)
    )


def read_layer_input(match: ZerosMatch, values: Mapping[Value, Array]) -> Array:
    """Returns the first part of a layer's input, before its prologue and with channels last."""
    assert match.exact
    spec = match.exact.spec
    assert isinstance(spec, ForwardConvSpec)
    x = jnp.reshape(
        values[match.exact.layer.prologues[0].source], spec.get_input_shape(spec.inputs[0])
    )
    return x.transpose(spec.input_axes)


def find_packing(group: ConvRewriteGroup, match: ZerosMatch) -> Packing | None:
    """Returns the weights of `group` for the convolution alone, or None if it has none."""
    spec = match.exact and group.get_planned_spec(match.exact)
    if isinstance(spec, ForwardConvSpec) and spec.split_geometry == match.conv.geometry:
        return spec.packing and spec.packing._replace(vector_indices=())
    return None
