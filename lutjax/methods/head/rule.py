"""The head pruning rule.

An output layer has one weight vector for each output, and for any one input few outputs matter.
Similar vectors are clustered. A low-cost screen estimates all outputs, and only those that may be
among the largest are computed exactly.
"""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from lutjax.core.report import Decision
from lutjax.graph.fingerprint import compute_fingerprint
from lutjax.graph.nodes import Graph, get_weight_paths
from lutjax.methods.head.demands import NO_DEMANDS
from lutjax.methods.head.fitting import fit_head
from lutjax.methods.head.logits import LogitAnalysis
from lutjax.methods.head.pattern import Head, get_operand_sources, match_heads
from lutjax.methods.head.rewrite_group import (
    HeadMatch,
    HeadRewriteGroup,
    estimate_min_bytes,
    get_innermost_match,
)
from lutjax.methods.head.uses import DefUseGraph
from lutjax.ops.common.clustering import NormBand
from lutjax.ops.common.hashing import compute_digest
from lutjax.ops.head.fitting import DEFAULT_CLUSTER_SIZE, check_cluster_size
from lutjax.planning.approximate import ApproximateRule, FitContext, FittedRewriteGroup
from lutjax.planning.rules import Match, RejectedMatch, RewriteGroup

_MIN_OUTPUTS = 512
_MIN_OUTPUTS_IF_NAMED = 32


@dataclasses.dataclass(frozen=True)
class PruneHead(ApproximateRule):
    """Computes the promising outputs of a large layer exactly, and estimates the others.

    It is calibrated on `calibration=`, unless it is given a `threshold`.

    Attributes:
        agreement: the fraction of rows in which the function's results must equal the original's.
            Logits count as equal if their `top_k` largest are the same, in order.
        top_k: the number of largest outputs that `agreement` covers. A top-k inside the function
            raises it.
        max_error: for a regression head, instead of `agreement`: an upper bound on the root mean
            square of the error, divided by that of the outputs.
        max_kl: an upper bound on the mean KL divergence from the original's softmax. The default is
            the larger of 0.025 and `2.5 * (1 - agreement)`, and a quarter of that if it costs
            at most twice as much.
        threshold: computes the clusters whose centroid's score, after the bias, scale and soft cap,
            is at least this value.
        preset: with a `threshold`, the weight vector that replaces the members' weights in the
            other clusters, or a scalar for all its elements. The default is the cluster's centroid.
        max_dissimilarity: skips a layer whose `lutjax.ops.dissimilarity` exceeds this value.
        band: selects the weight vectors to cluster. The others are always computed exactly.
        cluster_size: the maximum number of outputs in a cluster.
        where: a regular expression, searched in the paths of a layer's weights. It can also select
            inner layers, whose relative error is then bounded by `max_error` or `1 - agreement`.
        force: applies the rule without timing it.
        seed: the random seed of the clustering and of the selection of held-out rows.
    """

    operation, layout_key = "dot_general", "clusters-2"

    _: dataclasses.KW_ONLY
    top_k: int = 1
    max_kl: float | None = None
    threshold: float | None = None
    preset: ArrayLike | None = dataclasses.field(default=None, compare=False)
    max_dissimilarity: float = math.inf
    band: NormBand = dataclasses.field(default_factory=NormBand)
    cluster_size: int = DEFAULT_CLUSTER_SIZE

    def __post_init__(self) -> None:
        super().__post_init__()
        check_cluster_size(self.cluster_size)
        self.check_option("max_dissimilarity", lambda value: value >= 0, "a non-negative number")
        self.check_option(
            "top_k", lambda k: k >= 1 and isinstance(k, numbers.Integral), "a positive integer"
        )
        if self.top_k > 1 and not (self.threshold is None and self.max_error is None):
            raise ValueError(
                f"PruneHead's top_k={self.top_k!r} extends the agreement, which threshold= and "
                "max_error= replace. Pass only one of them."
            )
        if self.max_kl is not None:
            self.check_option("max_kl", lambda value: value > 0, "a positive number")
        if not isinstance(self.band, NormBand):
            raise ValueError(f"band must be a lutjax.ops.NormBand; got {self.band!r}.")
        if self.threshold is not None:
            self.check_option("threshold", lambda value: not np.isnan(value), "a number, not NaN")
        if self.threshold is not None and self.max_error is not None:
            raise ValueError(
                f"PruneHead got threshold={self.threshold!r} and max_error={self.max_error!r}, but "
                "a given threshold is not calibrated. Pass only one."
            )
        if self.threshold is None and self.preset is not None:
            raise ValueError("PruneHead's preset requires a threshold. Pass threshold= too.")

    @property
    def is_calibrated(self) -> bool:
        return self.threshold is None

    def find_layers(self, graph: Graph) -> Iterator[Match | RejectedMatch]:
        uses = DefUseGraph(graph)
        for node in graph.walk():
            if not (heads := match_heads(node)):
                continue
            linear_head = [head for head in heads if not head.monotonic_transforms][-1]
            linear_sources = get_operand_sources(linear_head.linear_transforms)
            paths = get_weight_paths(linear_head.weights, *linear_sources)
            name = paths[0] if paths else node.source_line
            layer_fields: dict[str, Any] = {"node": node, "name": name, "paths": paths}
            is_named = self.where is not None and self.selects_layer(
                RejectedMatch(**layer_fields, reason="")
            )
            is_inner = node.outputs[0] in uses.hidden_activations
            if is_inner and not is_named:
                continue
            has_error_target = is_inner or self.max_error is not None
            heads = [linear_head] if has_error_target else heads
            head = heads[-1]
            analysis = None if has_error_target else LogitAnalysis(uses, head, self.is_calibrated)
            if reason := self._find_rejection_reason(head, is_named, analysis):
                yield RejectedMatch(**layer_fields, reason=reason)
                continue
            static_head = [prefix for prefix in heads if not prefix.dynamic_transforms][-1]
            key = self._compute_key(head, has_error_target)
            yield HeadMatch(
                **layer_fields,
                key=key,
                group_key=key,
                byte_count=estimate_min_bytes(head),
                is_profitable=True,
                details={"outputs": head.output_count},
                head=head if self.is_calibrated else static_head,
                static_head=static_head,
                has_error_target=has_error_target,
                demands=analysis.demands if analysis and self.is_calibrated else NO_DEMANDS,
            )

    def _compute_key(self, head: Head, has_error_target: bool) -> str:
        """Returns the `Match.key`. Saved files depend on its value."""
        transforms = head.linear_transforms + head.static_transforms
        fingerprint = compute_fingerprint([head.weights, *get_operand_sources(transforms)])
        return compute_digest(
            (fingerprint, head.feature_axes[1], head.output_count),
            [transform.expression for transform in transforms],
            has_error_target,
            self.is_calibrated,
        )

    def _find_rejection_reason(
        self, head: Head, is_named: bool, analysis: LogitAnalysis | None
    ) -> str | None:
        min_outputs = _MIN_OUTPUTS_IF_NAMED if is_named else _MIN_OUTPUTS
        if head.output_count < min_outputs:
            return f"it has {head.output_count} outputs, and pruning needs at least {min_outputs}"
        is_per_output = any(transform.is_per_output for transform in head.monotonic_transforms)
        if not self.is_calibrated and is_per_output:
            return (
                "threshold= does not support the mask or noise on its outputs; pass calibration= "
                "instead"
            )
        if analysis and (node := analysis.unsafe_user):
            return (
                f"the {node.name} at {node.source_line} masks, selects or combines its outputs "
                "in a way that could select an estimated logit; mask with jnp.where, .at or a sum, "
                "in the same loop body as the layer and before any sort"
            )
        return None

    def fit(
        self, matches: Sequence[HeadMatch], context: FitContext
    ) -> tuple[FittedRewriteGroup | None, Mapping[str, Decision]]:
        group, decision = fit_head(self, matches, context)
        return group, {matches[0].key: decision}

    def restore_group(
        self, matches: Sequence[HeadMatch], form: str, precomputed: dict[str, Array], **config: Any
    ) -> RewriteGroup:
        head = get_innermost_match(matches).static_head
        return HeadRewriteGroup(self, head, precomputed, **config)
