"""The `SkipZeros` rule.

A blank, padded or silent region gives one constant vector in every layer, which is computed once.
After a ReLU many outputs of a convolution are zero, and neighbouring outputs are correlated. A
sample of the positions is computed first, and the others only where nearby samples are high enough.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from lutjax.core.report import Decision
from lutjax.graph.fingerprint import compute_fingerprint
from lutjax.graph.nodes import Graph, Node, Value, get_backward_slice, get_weight_paths
from lutjax.graph.patterns.broadcasts import strip_broadcasts
from lutjax.graph.patterns.convolution import (
    CONVOLUTION,
    FLOAT_DTYPES,
    Convolution,
    match_convolution,
)
from lutjax.graph.patterns.scores import find_scores
from lutjax.methods.strides.rule import SplitStrides
from lutjax.methods.zeros.fitting import fit_layers
from lutjax.methods.zeros.match import ZerosMatch, count_macs
from lutjax.methods.zeros.pattern import ConvReluMatch, is_followed_by_relu, match_conv_relu
from lutjax.methods.zeros.predictor import Predictor, PredictorConfig
from lutjax.methods.zeros.rewrite_group import LayerSettings, ZerosRewriteGroup
from lutjax.ops.common.hashing import compute_digest
from lutjax.ops.common.target import get_default_target
from lutjax.ops.conv.base import DIRECT
from lutjax.ops.conv.forward import ForwardConvSpec
from lutjax.ops.zeros.sampling import Sampling
from lutjax.planning.approximate import ApproximateRule, FitContext, FittedRewriteGroup
from lutjax.planning.rules import Match, RejectedMatch, RewriteGroup, Rule

_SAMPLING_FIELDS = ("pattern", "stride", "radius", "criterion")
_SPARSE_STRIDES_BY_RANK = {1: (8, 16), 2: (4, 8), 3: (2, 4)}
_ACCELERATOR_REASON = "a GPU or TPU computes every output, so skipping saves time only on a CPU"
_SHARED_INPUT_REASON = "the input of its ReLU is used elsewhere, or for normalisation statistics"


@dataclasses.dataclass(frozen=True)
class SkipZeros(ApproximateRule):
    """Skips a convolution's constant regions, and the outputs that samples predict to be zero.

    Unless `threshold` is given, the rule is tuned on the `calibration=` data.

    Attributes:
        agreement: the fraction of rows in the function's result whose argmax, along the last axis,
            must equal the original's.
        max_error: replaces `agreement` for dense results: a bound on the root mean square of the
            error, relative to that of the result.
        threshold: an output is computed if the criterion over its references exceeds this value.
        pattern, stride, radius, criterion: as for `lutjax.ops.Sampling`. Omitted ones are tuned,
            or take the defaults of `Sampling` if `threshold` is given. With any of them, every
            layer predicts zeros from samples.
        where: a regular expression, searched in the path of each layer's kernel.
        force: apply without timing.
        seed: for the choice of held-out data.
    """

    operation, layout_key = CONVOLUTION, "thresholds-1"

    _: dataclasses.KW_ONLY
    threshold: float | None = None
    pattern: str | None = None
    stride: int | None = None
    radius: int | tuple[int, int] | None = dataclasses.field(default=None, hash=False)
    criterion: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.list_predictor_configs(rank=1)  # validates the sampling options
        if self.threshold is not None:
            self.check_option("threshold", lambda x: x < math.inf, "a number below infinity")
        if self.threshold is not None and self.max_error is not None:
            raise ValueError(
                f"SkipZeros got threshold={self.threshold!r} and max_error={self.max_error!r}, but "
                "a given threshold is not tuned. Pass only one."
            )

    @property
    def is_calibrated(self) -> bool:
        return self.threshold is None

    @property
    def finds_regions(self) -> bool:
        """Whether it looks for constant regions before it predicts zeros from samples."""
        return self.is_calibrated and all(getattr(self, name) is None for name in _SAMPLING_FIELDS)

    def preempts(self, earlier_rule: Rule) -> bool:
        return self.finds_regions and isinstance(earlier_rule, SplitStrides)

    def list_predictor_configs(self, rank: int) -> list[PredictorConfig]:
        """Returns the candidate configurations for a layer with `rank` spatial axes."""
        given: dict[str, Any] = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        given = {name: value for name, value in given.items() if value is not None}
        if self.stride not in (None, 2):
            given = {"pattern": "grid"} | given
        if not self.is_calibrated:
            return [PredictorConfig(Sampling(**given))]
        defaults = [("grid", stride, "max", True) for stride in _SPARSE_STRIDES_BY_RANK[rank]]
        if self.force:
            # Dense sampling predicts the most zeros, but never saves time.
            defaults += [("checkerboard", 2, criterion, False) for criterion in ("max", "mean")]
            defaults += [("grid", 2, "mean", False)]
        candidates = []
        for pattern, stride, criterion, keeps_live_tiles in defaults:
            options: dict[str, Any] = {"pattern": pattern, "criterion": criterion} | given
            options.setdefault("stride", stride if options["pattern"] == "grid" else 2)
            candidates.append((Sampling(**options), keeps_live_tiles))
        return [PredictorConfig(*candidate) for candidate in dict.fromkeys(candidates)]

    def find_layers(self, graph: Graph) -> Iterator[Match | RejectedMatch]:
        convolutions = [
            match_convolution(node) for node in graph.walk() if node.name == CONVOLUTION
        ]
        layers = [match_conv_relu(conv) for conv in convolutions]
        # Both branches of a residual block feed one ReLU. The larger one has more work to skip.
        largest_layers: dict[Value, ConvReluMatch] = {}
        for candidate in filter(None, layers):
            largest = largest_layers.setdefault(candidate.output, candidate)
            if candidate.macs_per_output > largest.macs_per_output:
                largest_layers[candidate.output] = candidate
        use_counts, mask_reason = collections.Counter[Hashable](), None
        layer_outputs = [
            *largest_layers,
            *(conv.output for conv in convolutions if self.finds_regions),
        ]
        if self.is_calibrated and (mask := _find_runtime_mask(graph, layer_outputs)):
            mask_reason = (
                f"the {mask.name} at {mask.source_line} masks the scores with an argument, and "
                "calibration cannot cover other masks; return the scores, and mask them outside"
            )
        exact_matches = {
            match.node: match
            for match in SplitStrides().find_matches(graph)
            if isinstance(match.spec, ForwardConvSpec) and match.layer.node is match.node
        }
        reasons = [
            self._get_rejection_reason(*pair, largest_layers)
            for pair in zip(convolutions, layers, strict=True)
        ]
        # Files identify a layer by its weights and their use, and older ones have only predictions.
        predicted_paths = {
            _get_paths(conv)
            for conv, reason in zip(convolutions, reasons, strict=True)
            if not reason
        }
        for conv, layer, reason in zip(convolutions, layers, reasons, strict=True):
            paths, exact = _get_paths(conv), exact_matches.get(conv.node)
            fields: dict[str, Any] = {
                "node": conv.node,
                "name": paths[0] if paths else conv.node.source_line,
                "paths": paths,
            }
            use_counts[kernel_id := (paths, conv.kernel_shape)] += 1
            has_regions = bool(
                self.finds_regions
                and exact
                and paths not in predicted_paths
                and not conv.node.parent_node
                and _has_positions(conv)
            )
            is_offered = not reason or bool(exact and exact.is_offered)
            if (has_regions or not reason) and not mask_reason:
                fingerprint = _fingerprint_layer(layer) if layer else exact and exact.key
                threshold_bytes = (
                    0 if reason else (16 if self.is_calibrated else 8) * conv.kernel_shape[-1]
                )
                yield ZerosMatch(
                    **fields,
                    key=compute_digest(kernel_id, use_counts[kernel_id], fingerprint),
                    group_key="all",
                    byte_count=threshold_bytes + (exact.byte_count if exact else 0),
                    is_profitable=False,
                    is_offered=is_offered,
                    details={"macs": count_macs(conv)},
                    conv=conv,
                    layer=None if reason else layer,
                    exact=exact,
                )
            elif has_regions or not reason:
                yield RejectedMatch(**fields, reason=str(mask_reason))
            if reason and not (has_regions and is_offered) and (layer or is_followed_by_relu(conv)):
                yield RejectedMatch(**fields, reason=reason)

    def _get_rejection_reason(
        self,
        conv: Convolution,
        layer: ConvReluMatch | None,
        largest_layers: Mapping[Value, ConvReluMatch],
    ) -> str | None:
        """Returns why the zeros of `conv` cannot be predicted, or None."""
        if layer is None:
            return _SHARED_INPUT_REASON
        if layer is not largest_layers[layer.output]:
            return "its ReLU is predicted from the larger convolution that it is added to"
        if not 1 <= len(conv.strides) <= 3 or conv.output.dtype not in FLOAT_DTYPES:
            return "only floating-point convolutions in 1-D, 2-D and 3-D are supported"
        if conv.batch_groups > 1 or max(conv.input_dilation) > 1:
            return "transposed convolutions and gradients are not supported; use SplitStrides"
        if not _has_supported_shape(conv):
            return "its shape is empty, or symbolic in an axis other than the batch"
        if not _has_positions(conv):
            return "its output has one spatial position, which is too small to sample"
        if self.is_calibrated and conv.node.parent_node:
            return "calibration is not supported inside a loop, branch or remat; pass threshold="
        return None

    def fit(
        self, matches: Sequence[ZerosMatch], context: FitContext
    ) -> tuple[FittedRewriteGroup | None, Mapping[str, Decision]]:
        if self.is_timed and get_default_target().is_accelerator:
            return None, dict.fromkeys((m.key for m in matches), Decision(_ACCELERATOR_REASON))
        return fit_layers(self, matches, context)

    def restore_group(
        self,
        matches: Sequence[ZerosMatch],
        form: str,
        precomputed: Mapping[str, Mapping[str, np.ndarray]],
        **config: Any,
    ) -> RewriteGroup:
        # An older file has no forms. Its layers were calibrated with direct sums.
        forms = config["kernel_forms"] or [DIRECT if match.exact else None for match in matches]
        columns = zip(matches, config["predictors"], forms, config["tolerances"], strict=True)
        settings = {}
        for index, (match, fields, kernel_form, tolerance) in enumerate(columns):
            thresholds, background = (
                precomputed.get(name, {}).get(str(index)) for name in ("thresholds", "background")
            )
            predictor = fields and Predictor.from_packed_thresholds(
                PredictorConfig(**fields), np.asarray(thresholds)
            )
            settings[match] = LayerSettings(kernel_form, predictor, tolerance, background)
        return ZerosRewriteGroup(self, settings)


def _get_paths(conv: Convolution) -> tuple[str, ...]:
    return get_weight_paths(conv.kernel) if conv.kernel.is_input_independent else ()


def _has_supported_shape(conv: Convolution) -> bool:
    """Returns whether no axis is empty, and only the batch axis is symbolic, for `jax.export`."""
    input_sizes = (conv.input.shape[axis] for axis in conv.input_axes[1:])
    batch_size, *sizes = *(conv.output.shape[axis] for axis in conv.output_axes), *input_sizes
    return not any(map(jax.export.is_symbolic_dim, sizes)) and 0 not in (batch_size, *sizes)


def _has_positions(conv: Convolution) -> bool:
    return _has_supported_shape(conv) and conv.geometry.output_count > 1


def _find_runtime_mask(graph: Graph, layer_outputs: Sequence[Value]) -> Node | None:
    """Returns a node that masks a result's scores with an argument that no layer depends on."""
    affected = graph.get_forward_slice(layer_outputs)
    layer_inputs = set(get_backward_slice(layer_outputs))
    arguments = (v for v in graph.inputs if not v.is_input_independent and v not in layer_inputs)
    masks = (
        graph.get_forward_slice(v for v in arguments if isinstance(v.dtype, np.dtype)) - affected
    )
    contractions = (node for node in graph.nodes if node.name in ("dot_general", CONVOLUTION))
    contraction_outputs = {value for node in contractions for value in node.outputs}
    for scores in filter(None, map(find_scores, graph.outputs)):
        for value in affected.intersection(get_backward_slice([scores], contraction_outputs)):
            if (node := value.node) and node.is_elementwise and value.shape == scores.shape:
                operands = (
                    strip_broadcasts(v, len(scores.shape)) for v in node.inputs if v in masks
                )
                if any(math.prod(operand.shape[-1:]) > 1 for operand in operands):
                    return node
    return None


def _fingerprint_layer(layer: ConvReluMatch) -> tuple[object, ...]:
    """Identifies how the kernel, bias and scale are computed. The thresholds depend on that."""
    vectors = (operand.source for operand in filter(layer.is_per_channel, layer.chain.operands))
    weights = [value for value in (layer.conv.kernel, *vectors) if value.is_input_independent]
    return compute_fingerprint(weights), layer.preactivation
