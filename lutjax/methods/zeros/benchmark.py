"""Times layers that skip work, against the kernels of the exact rule."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.graph.nodes import Graph, Value
from lutjax.graph.replay import Replacement, Rewrite
from lutjax.methods.strides.rewrite_group import ConvRewriteGroup, StridesMatch
from lutjax.methods.zeros.instrumentation import InstrumentedModel
from lutjax.methods.zeros.match import ZerosMatch
from lutjax.methods.zeros.rewrite_group import FORM, LayerSettings, ZerosRewriteGroup
from lutjax.planning.calibration import CalibrationItem, ComputeFunction
from lutjax.planning.evaluator import RewriteEvaluator
from lutjax.planning.plan import make_precompute_function

_MAX_BATCH_COUNT = 8

type _Rewrites = Sequence[Rewrite | Replacement]


class LayerBenchmark:
    """Times layers at the example's shape, on calibration data: the example may be all zeros.

    Args:
        upstream: the layers that skip work while the inputs of the timed ones are computed.
    """

    def __init__(
        self,
        model: InstrumentedModel,
        batches: Sequence[CalibrationItem],
        upstream: Mapping[ZerosMatch, LayerSettings],
    ) -> None:
        self._model, self._context, plan = model, model.context, model.build_plan(upstream)

        def compute_inputs(
            graph: Graph, compute: ComputeFunction, data: Any
        ) -> dict[str, list[Array]]:
            # A layer inside a loop is omitted, and is timed on the example.
            matches = [m for m in model.find_matches(graph).values() if not m.node.parent_node]
            values = [value for match in matches for value in match.runtime_inputs]
            arrays = dict(
                zip(values, compute(values, plan.build_replacements(graph, data)), strict=True)
            )
            return {
                match.key: [arrays[value] for value in match.runtime_inputs] for match in matches
            }

        compiled = model.calibration.compile_function(compute_inputs)
        self._layer_inputs = [compiled(batch, plan.data) for batch in batches[:_MAX_BATCH_COUNT]]

    def measure_speedup(
        self, settings: Mapping[ZerosMatch, LayerSettings]
    ) -> tuple[dict[ZerosMatch, LayerSettings], float]:
        """Times these layers together, with each kernel form that the exact rule would try.

        Returns:
            The settings with the fastest form, and the best time of the exact rule over theirs.
        """
        matches, weights = list(settings), self._context.weights
        # These share a kernel or a residual sum with the layers, so they become slower.
        keys = {match.exact.group_key for match in matches if match.exact}
        outputs = {
            match.layer.output for match in matches if match.layer and settings[match].predictor
        }
        related = {
            exact: form
            for exact, form in self._model.exact_forms.items()
            if (exact.group_key in keys or exact.layer.output in outputs)
            and all(exact.layer.node is not match.node for match in matches)
        }
        kernel_forms = matches[0].list_kernel_forms(weights) if len(matches) == 1 else []
        candidates = [
            {m: dataclasses.replace(x, kernel_form=form) for m, x in settings.items()}
            for form in kernel_forms
        ] or [dict(settings)]
        forms, data = dict[str, _Rewrites](), dict[str, Any]()
        related_rewrites, related_data = self._build_exact(related)
        for index, candidate in enumerate(candidates):
            group = ZerosRewriteGroup(self._model.rule, candidate)
            rewrites = related_rewrites, group.build_forms(matches)[FORM]
            forms[f"skipping {index}"] = [
                _select_data(x, i) for i, part in enumerate(rewrites) for x in part
            ]
            data[f"skipping {index}"] = related_data, group.refit(weights)
            if exact_forms := {
                m.exact: x.kernel_form for m, x in candidate.items() if m.exact and x.kernel_form
            }:
                forms[f"exact {index}"], data[f"exact {index}"] = self._build_exact(
                    related | exact_forms
                )
        evaluator = RewriteEvaluator(
            self._context.example, group, [*matches, *related], forms, self._read_inputs(matches)
        )
        speedups = evaluator.measure_speedups(data, "exact 0" if "exact 0" in forms else None)
        best = max(range(len(candidates)), key=lambda index: speedups.get(f"skipping {index}", 0))
        baseline = max(
            [1, *(speedup for name, speedup in speedups.items() if name.startswith("exact"))]
        )
        return candidates[best], speedups.get(f"skipping {best}", 0) / baseline

    def _build_exact(self, forms: Mapping[StridesMatch, str]) -> tuple[_Rewrites, Any]:
        matches = sorted(forms, key=lambda match: match.layer.node.index)
        group = ConvRewriteGroup.from_forms({match: forms[match] for match in matches})
        [rewrites] = group.build_forms(matches).values()
        precompute = make_precompute_function(group, self._context.example.compilation_cache)
        return rewrites, precompute(self._context.weights)

    def _read_inputs(self, matches: Sequence[ZerosMatch]) -> list[dict[Value, Array]]:
        """Returns the layers' inputs for each batch, at the example's shape."""
        batches = [x for x in self._layer_inputs if all(match.key in x for match in matches)]
        resized = {
            value: _resize_batches(arrays, value.shape)
            for match in matches
            for value, *arrays in zip(
                match.runtime_inputs, *(x[match.key] for x in batches), strict=False
            )
            if arrays
        }
        return [
            {value: arrays[i] for value, arrays in resized.items()} for i in range(len(batches))
        ]


def _select_data(rewrite: Rewrite | Replacement, index: int) -> Rewrite | Replacement:
    """Returns the rewrite that finds its precomputed data at `index` of a tuple."""
    if isinstance(rewrite, Replacement):
        return rewrite
    return dataclasses.replace(rewrite, emit=lambda data, values: rewrite.emit(data[index], values))


def _resize_batches(arrays: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
    """Redistributes the items of `arrays` over equally many arrays of `shape`.

    Each axis is cropped or repeated.
    """
    if not shape or any(array.ndim != len(shape) for array in arrays):
        return [jnp.resize(array, shape) for array in arrays]

    def resize_axes(array: Array | np.ndarray, sizes: Sequence[int]) -> np.ndarray:
        return np.asarray(array)[np.ix_(*map(np.mod, map(np.arange, sizes), array.shape))]

    items = np.concatenate([resize_axes(array, (len(array), *shape[1:])) for array in arrays])
    items = resize_axes(items, (len(arrays) * shape[0], *shape[1:]))
    return list(map(jnp.asarray, np.split(items, len(arrays))))
