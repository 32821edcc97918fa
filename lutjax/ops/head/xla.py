"""A clustered head in JAX. The steps that depend on its data are ops, with kernels on a GPU."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from lutjax.ops.common.noinline import call_noinline
from lutjax.ops.head.clustered import (
    MAX_QUERY_LEVEL,
    REFINEMENT_SLACK,
    Centres,
    ClusteredHead,
    Sketch,
)
from lutjax.ops.head.ranking import Ranking
from lutjax.ops.head.steps import CodeProductOp, CutoffOp, RescoringOp, multiply_in_full_precision

if TYPE_CHECKING:
    from lutjax.ops.head.logits import PrunedHeadOp


def run_plain_head(
    op: "PrunedHeadOp",
    head: ClusteredHead,
    hidden: Array,
    operands: Sequence[Array],
    exact_masks: Sequence[Array],
) -> list[Array]:
    hidden = hidden * head.gain
    projections = multiply_in_full_precision(head.front, hidden) + head.front_bias
    estimates, scores = _estimate_logits(head.screen, projections)
    logits = _take_columns(lax.collapse(estimates, 1), head.places)
    scores = _take_columns(scores, head.places // head.members.shape[1])
    is_outlier = (head.places == 0) & (jnp.arange(len(head.places)) != head.members[0, 0])
    is_dense = ~jnp.isfinite(jnp.square(projections).sum(1, keepdims=True))
    is_exact = functools.reduce(jnp.logical_or, exact_masks, is_outlier | is_dense)

    def transform(ranking: Ranking, values: Array) -> Array:
        expression = ranking.expression
        return expression(values, *operands).astype(values.dtype) if expression else values

    def rescore(logits: Array, is_selected: Array) -> Array:
        return RescoringOp()(head.weights, head.bias, hidden, logits, is_selected)[0]

    if head.slack is None:
        assert head.threshold is not None, "A ClusteredHead needs a threshold or a slack."
        is_exact |= transform(op.rankings[0], scores) >= head.threshold
        return [rescore(logits, is_exact), is_exact]
    all_bounds = []
    for ranking in op.rankings:
        arguments = functools.partial(transform, ranking), logits, head.slack * scores, jnp.where
        all_bounds.append(bounds := _store_array(ranking.compute_bounds(*arguments)))
        member_bounds = _take_columns(bounds, head.members.ravel())
        is_exact |= bounds > _find_cutoff(member_bounds, head.candidate_count)
    logits, is_near = rescore(logits, is_exact), jnp.zeros_like(is_exact)
    for ranking, bounds in zip(op.rankings, all_bounds, strict=True):
        values = jnp.where(is_exact, transform(ranking, logits), -jnp.inf)
        cutoff = _find_cutoff(values, head.top_k - 1)
        cutoff = jnp.minimum(*(cutoff * (1 + sign * ranking.resolution) for sign in (-1, 1)))
        is_near |= (bounds >= cutoff) & (bounds > -jnp.inf)
    return [rescore(logits, is_near & ~is_exact), is_exact | is_near]


def _estimate_logits(screen: Centres | Sketch, projections: Array) -> tuple[Array, Array]:
    """Returns the estimates, `[rows, *members.shape]`, and each row's score for each cluster.

    The score of a `Sketch` is the standard error of its estimates.
    """
    if isinstance(screen, Centres):
        centroid_logits, preset_logits = jnp.split(projections, [len(screen.top_biases)], 1)
        logits = preset_logits if preset_logits.shape[1] else centroid_logits
        return screen.biases + logits[..., None], centroid_logits + screen.top_biases
    mean_logits, queries = jnp.split(projections, [1], 1)
    norms, cluster_count = jnp.linalg.norm(queries, axis=1, keepdims=True), len(screen.means)
    steps = abs(queries).max(1, keepdims=True) / MAX_QUERY_LEVEL
    steps = jnp.maximum(steps, np.finfo(np.float32).tiny)
    levels = jnp.round(queries / steps).astype(np.int8)

    def multiply_plane(codes: ArrayLike, scales: ArrayLike, is_selected: Array | None) -> Array:
        [products] = CodeProductOp()(codes, levels, is_selected)
        return products * steps[..., None] * scales

    planes = zip(screen.centroid_codes, screen.centroid_scales, strict=True)
    centroid_logits = functools.reduce(jnp.add, (multiply_plane(*x, None) for x in planes))
    centroid_logits = mean_logits + lax.collapse(centroid_logits, 1)[:, :cluster_count]
    estimates, errors = screen.means + centroid_logits[..., None], screen.errors[0] * norms
    is_refined = jnp.ones_like(errors, bool)
    for plane in range(len(screen.codes)):
        priorities = jnp.where(is_refined, estimates.max(2) + REFINEMENT_SLACK * errors, -jnp.inf)
        priorities = _store_array(priorities)
        is_refined = priorities > _find_cutoff(priorities, screen.refined_counts[plane])
        estimates += multiply_plane(screen.codes[plane], screen.scales[plane], is_refined)
        errors = jnp.where(is_refined, screen.errors[plane + 1] * norms, errors)
    return estimates, errors


def _take_columns(array: Array, indices: Array) -> Array:
    return array.at[:, indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _find_cutoff(values: Array, rank: ArrayLike) -> Array:
    return CutoffOp()(values, jnp.asarray(rank, np.int32).reshape(1))[0]


def _store_array(array: Array) -> Array:
    """Stops XLA from computing `array` again, and rounding it differently, beside its cutoff."""
    return lax.optimization_barrier(call_noinline(jnp.fmax, array, -jnp.inf))
