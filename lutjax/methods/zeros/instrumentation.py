"""Runs the whole function on calibration data, with its matched layers masked or instrumented."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.graph.nesting import rebuild_enclosing_nodes
from lutjax.graph.nodes import Graph, Value
from lutjax.graph.replay import Replacement, wrap_with_shardings
from lutjax.methods.strides.rewrite_group import ConvRewriteGroup, StridesMatch, list_kernel_forms
from lutjax.methods.strides.rule import SplitStrides
from lutjax.methods.zeros.batches import MatchFinder
from lutjax.methods.zeros.match import ZerosMatch
from lutjax.methods.zeros.pattern import ConvReluMatch
from lutjax.methods.zeros.planned_model import PlannedModel
from lutjax.methods.zeros.predictor import Predictor, PredictorConfig
from lutjax.methods.zeros.rewrite_group import FORM, LayerSettings, ZerosRewriteGroup, find_packing
from lutjax.ops.common.config import use_op_config
from lutjax.ops.common.xla_convolution import run_xla_conv
from lutjax.ops.conv.forward import ConvOperands, build_channels_last_spec
from lutjax.ops.zeros.tiles import compute_tile_shape, pool_tiles
from lutjax.planning.approximate import ApproximateRule, FitContext
from lutjax.planning.calibration import (
    CalibrationData,
    CalibrationItem,
    ComputeFunction,
)
from lutjax.planning.plan import PlanEntry, make_precompute_function
from lutjax.sharding.arrays import copy_to_host, run_with_auto_axes
from lutjax.sharding.collector import HostCallbackCollector


@dataclasses.dataclass(frozen=True)
class LayerStatistics:
    """The measurements of a predictor in one call of a layer."""

    output_count: int
    skipped_count: np.ndarray
    false_zero_count: np.ndarray
    is_live: np.ndarray  # for each tile
    mean_squares: np.ndarray  # of each channel of the ReLU's input
    skipped_fractions: np.ndarray  # of the channels at each position of the first item


@dataclasses.dataclass(frozen=True)
class InstrumentedModel:
    """Runs the function with the exact rule's kernels, and simulates predictors with masks.

    The output indices are those of `BatchReader`.
    """

    rule: ApproximateRule
    context: FitContext
    find_matches: MatchFinder
    evaluated_output_indices: Sequence[int]
    auxiliary_output_indices: Sequence[int]

    @property
    def calibration(self) -> CalibrationData:
        return self.context.calibration

    def find_layers(self, graph: Graph) -> dict[str, ConvReluMatch]:
        return {key: match.layer for key, match in self.find_matches(graph).items() if match.layer}

    def get_evaluated_outputs(self, graph: Graph) -> list[Value]:
        return [graph.outputs[index] for index in self.evaluated_output_indices]

    def get_compared_outputs(self, graph: Graph) -> list[Value]:
        indices = *self.evaluated_output_indices, *self.auxiliary_output_indices
        return [graph.outputs[index] for index in indices]

    @functools.cached_property
    def exact_forms(self) -> dict[StridesMatch, str]:
        """The form of each convolution and pooling of the example that has a kernel."""
        matches = SplitStrides().find_matches(self.context.example.graph)
        return {
            match: forms[0]
            for match in matches
            if match.spec.geometry.axes
            and match.layer.node is match.node
            and (forms := list_kernel_forms(match, self.context.weights))
        }

    @functools.cached_property
    def _exact_plan(self) -> PlannedModel:
        group, matches = ConvRewriteGroup.from_forms(self.exact_forms), list(self.exact_forms)
        [form], context = group.build_forms(matches), self.context
        entry = PlanEntry.from_matches(SplitStrides(), group, matches, form, None)
        packed = make_precompute_function(group, context.example.compilation_cache)(context.weights)
        return PlannedModel(self.calibration, self.get_compared_outputs, [entry], [packed])

    def build_plan(self, settings: Mapping[ZerosMatch, LayerSettings]) -> PlannedModel:
        """Returns the function in which these layers skip work."""
        if not settings:
            return self._exact_plan
        group, exact = ZerosRewriteGroup(self.rule, settings), self._exact_plan
        entry = PlanEntry.from_matches(self.rule, group, list(settings), FORM, None)
        data = [*exact.data, group.refit(self.context.weights)]
        return PlannedModel(
            self.calibration, self.get_compared_outputs, [*exact.entries, entry], data, settings
        )

    def compile_masked_model(
        self, configs: Mapping[str, Sequence[PredictorConfig]]
    ) -> Callable[[Mapping[str, Predictor], CalibrationItem], list[np.ndarray]]:
        """Returns a function from `(predictors, batch)` to the compared outputs.

        One compiled program serves all `configs`.
        """

        def run_graph(
            graph: Graph,
            compute: ComputeFunction,
            selections: Mapping[str, tuple[Array, Array]],
            data: Any,
        ) -> list[Array]:
            def mask_outputs(key: str, layer: ConvReluMatch, y: Array) -> Array:
                config_index, thresholds = selections[key]

                def apply_config(config: PredictorConfig, y: Array) -> Array:
                    return jnp.where(
                        config.compute_skip_mask(y, thresholds), 0, layer.activation(y)
                    )

                branches = [functools.partial(apply_config, config) for config in configs[key]]
                return jax.lax.switch(config_index, [*branches, layer.activation], y)

            replacements = self.build_replacements(graph, selections, mask_outputs, data)
            return compute(self.get_compared_outputs(graph), replacements)

        compiled = self.calibration.compile_function(run_graph)

        def run_batch(
            predictors: Mapping[str, Predictor], batch: CalibrationItem
        ) -> list[np.ndarray]:
            selections = {
                key: (
                    configs[key].index(predictor.config)
                    if predictor.is_enabled
                    else len(configs[key]),
                    predictor.packed_thresholds,
                )
                for key, predictor in predictors.items()
            }
            return list(map(copy_to_host, compiled(batch, selections, self._exact_plan.data)))

        return run_batch

    def collect_statistics(
        self,
        batches: Sequence[CalibrationItem],
        predictors: Mapping[str, Predictor],
        is_masked: bool = True,
    ) -> dict[str, list[LayerStatistics]]:
        """Returns the statistics of each call of each layer, by match key.

        It uses host callbacks, which also work inside loops. If `is_masked` is false, the layers'
        outputs are unchanged.
        """
        statistics, collector = defaultdict(list), HostCallbackCollector()

        def record_statistics(key: str, layer: ConvReluMatch, y: Array) -> Array:
            config, rows = predictors[key].config, y.reshape(-1, y.shape[-1])
            is_skipped = config.compute_skip_mask(y, jnp.asarray(predictors[key].packed_thresholds))
            tile_shape = compute_tile_shape(y.shape[1:-1], config.sampling.stride)
            is_computed = ~is_skipped.all(-1, keepdims=True) & ~config.compute_sample_mask(y)
            is_live = pool_tiles(is_computed, tile_shape).ravel()
            counts = (mask.sum(dtype=jnp.float32) for mask in (is_skipped, is_skipped & (y > 0)))
            arrays = *counts, is_live, jnp.square(rows).mean(0), is_skipped[0].mean(-1)
            collector.send((key, y.size), *arrays)
            return jnp.where(is_skipped & is_masked, 0, layer.activation(y))

        def run_graph(graph: Graph, compute: ComputeFunction, data: Any) -> list[Array]:
            replacements = self.build_replacements(graph, predictors, record_statistics, data)
            return compute(graph.outputs, replacements)

        compiled = self.calibration.compile_function(run_graph)
        for batch in batches:
            for (key, output_count), *arrays in collector.take(
                compiled(batch, self._exact_plan.data)
            ):
                statistics[key].append(LayerStatistics(output_count, *arrays))
        return dict(statistics)

    def build_replacements(
        self,
        graph: Graph,
        keys: Collection[str],
        activation: Callable[[str, ConvReluMatch, Array], Array],
        data: Any = None,
    ) -> list[Replacement]:
        """Returns replacements that run the layers with these `keys` as dense convolutions.

        `activation(key, layer, y)` receives the ReLU's input `y`, and replaces the ReLU. With
        the `data` of the plan without skipping, all layers run as kernels.
        """

        plan = self._exact_plan
        group = plan.entries[0].rewrite_group
        assert isinstance(group, ConvRewriteGroup)

        @use_op_config()
        def run_layer(match: ZerosMatch, layer: ConvReluMatch, *arrays: Array) -> list[Array]:
            geometry, packing = layer.conv.geometry, data and find_packing(group, match)

            def compute_preactivation(packed: Array | None, *arrays: Array) -> Array:
                x, kernel, operands = layer.read_inputs(
                    dict(zip(layer.inputs, arrays, strict=True))
                )
                if packing:
                    spec = build_channels_last_spec(geometry, x.dtype, np.float32)
                    [y] = dataclasses.replace(spec, packing=packing)(
                        ConvOperands([[x]], kernel, (), packed)
                    )
                else:
                    y = run_xla_conv(x, kernel, geometry.axes, geometry.precision)
                return layer.preactivation(y, *operands)

            to_output = wrap_with_shardings(lambda y: [layer.restore_layout(y)], [layer.output])
            y = run_with_auto_axes(compute_preactivation, packing and data[0], *arrays)
            return to_output(activation(match.key, layer, y))

        # The nodes around a nested layer are rebuilt once, so such a graph has no other kernels.
        matches = [match for key, match in self.find_matches(graph).items() if key in keys]
        has_kernels = data and not any(match.node.parent_node for match in matches)
        return [
            *(plan.build_replacements(graph, data) if has_kernels else ()),
            *rebuild_enclosing_nodes(
                Replacement(
                    layer.inputs, (layer.output,), functools.partial(run_layer, match, layer)
                )
                for match in matches
                if (layer := match.layer)
            ),
        ]
