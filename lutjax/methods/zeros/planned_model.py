"""Runs the whole function on calibration data, with the kernels of a tentative plan."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.graph.nodes import Graph, Value
from lutjax.graph.replay import Replacement
from lutjax.methods.zeros.match import ZerosMatch
from lutjax.methods.zeros.rewrite_group import LayerSettings, ZerosRewriteGroup
from lutjax.ops.common.config import use_op_config
from lutjax.ops.zeros.tiles import expand_tiles
from lutjax.planning.calibration import CalibrationData, CalibrationItem, ComputeFunction
from lutjax.planning.plan import PlanEntry, build_replacements
from lutjax.sharding.arrays import copy_to_host, run_with_auto_axes


class PlannedModel:
    """The function with the exact rule's entry, and optionally one that skips work.

    Args:
        get_outputs: returns the values that `run_batch` computes.
        data: the precomputed data of each entry.
        settings: those of the second entry.
    """

    def __init__(
        self,
        calibration: CalibrationData,
        get_outputs: Callable[[Graph], Sequence[Value]],
        entries: Sequence[PlanEntry],
        data: Sequence[Any],
        settings: Mapping[ZerosMatch, LayerSettings] | None = None,
    ) -> None:
        self.entries, self.data, self._settings = entries, data, settings or {}
        self._compute_outputs = calibration.compile_function(
            lambda graph, compute, data: compute(
                get_outputs(graph), self.build_replacements(graph, data)
            )
        )
        self._compute_skip_masks = calibration.compile_function(self._trace_skip_masks)

    def with_background(self, tolerances: Sequence[float]) -> Self:
        """Returns the same compiled function, with other tolerances for `flatten_background`."""
        (exact, data), result = self.data, copy.copy(self)
        background = jax.tree.map(lambda _: np.array(tolerances, np.float32), data["background"])
        result.data = [exact, data | {"background": background}]
        return result

    def build_replacements(self, graph: Graph, data: Sequence[Any]) -> list[Replacement]:
        data_by_key = {entry.state_key: x for entry, x in zip(self.entries, data, strict=True)}
        # The precomputed data may be invalid for this graph's shapes.
        with warnings.catch_warnings(action="ignore"):
            return build_replacements(self.entries, graph, data_by_key)

    def run_batch(self, batch: CalibrationItem) -> list[np.ndarray]:
        return list(map(copy_to_host, self._compute_outputs(batch, self.data)))

    def measure_regions(
        self, batches: Sequence[CalibrationItem]
    ) -> dict[ZerosMatch, dict[str, Any]]:
        """Returns what each layer skips, as entries of the report's `details`."""
        results = [
            jax.tree.map(copy_to_host, self._compute_skip_masks(batch, self.data))
            for batch in batches
        ]
        details = {}
        for match, settings in self._settings.items():
            if masks := [result[match.key] for result in results if match.key in result]:
                fraction = float(
                    sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks)
                )
                details[match] = {
                    "sampling": f"{'nearly ' * (settings.background is not None)}constant regions",
                    "macs_skipped": fraction,
                    "macs_not_executed": fraction,
                    "channel_groups": 1,
                    "mask": masks[0][0].astype(np.float32),
                }
        return details

    def _trace_skip_masks(
        self, graph: Graph, compute: ComputeFunction, data: Sequence[Any]
    ) -> dict[str, Array]:
        """Returns, by match key, the positions that the layer's kernel does not compute."""
        entry = self.entries[-1]
        group = entry.rewrite_group
        matches = [
            m for m in entry.rule.find_matches(graph) if m.key in entry.layer_names and m.exact
        ]
        inputs = [value for match in matches for value in match.exact.layer.inputs]

        @use_op_config()
        def compute_masks(precomputed: Any, arrays: Sequence[Array]) -> dict[str, Array]:
            assert isinstance(group, ZerosRewriteGroup)
            values, masks = dict(zip(inputs, arrays, strict=True)), {}
            for match in matches:
                op, (_, is_computed, _) = group.skip_regions(match, precomputed, values)
                masks[match.key] = expand_tiles(~is_computed, op.tile_shape, match.shape[1:-1])
            return masks

        arrays = compute(inputs, self.build_replacements(graph, data))
        return run_with_auto_axes(compute_masks, data[-1], list(map(jnp.asarray, arrays)))
