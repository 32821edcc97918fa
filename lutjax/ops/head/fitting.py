"""Builds clustered heads from weights, and from samples of their input. Runs on the host."""

import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lutjax.ops.common.clustering import NormBand, build_clusters, split_bands
from lutjax.ops.head.clustered import MAX_QUERY_LEVEL, Centres, ClusteredHead, Sketch
from lutjax.ops.head.quantization import (
    compute_squared_norms,
    draw_rotation,
    quantize_centroids,
    quantize_plane,
)

DEFAULT_CLUSTER_SIZE = 16
_CENTROID_PLANE_COUNT = 1
_MAX_CLUSTERING_DIMENSIONS = 256
_OUTPUTS_PER_CHUNK = 2048
# The relative error variance of an int8 query, whose largest coordinate is about 3.5 deviations.
_QUERY_ERROR_VARIANCE = (3.5 / MAX_QUERY_LEVEL) ** 2 / 12


def cluster_head(
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    threshold: float,
    preset: ArrayLike | None = None,
    band: NormBand | None = None,
    cluster_size: int = DEFAULT_CLUSTER_SIZE,
    seed: int = 0,
) -> ClusteredHead:
    """Clusters an output layer by its weights alone.

    Args:
        weights: `[outputs, features]`. For a Flax `Dense`, pass `kernel.T`.
        bias: `[outputs]`.
        threshold: a cluster is computed exactly if its centroid's score, plus the largest bias of
            its members, is at least this value.
        preset: the weight vector that replaces the members' weights in the other clusters, or a
            scalar for all its elements. The default is the cluster's centroid.
        band: selects the weight vectors to cluster. The others are always computed exactly.
        cluster_size: the maximum number of outputs in a cluster.
        seed: the random seed of the clustering.
    """
    if not isinstance(threshold, numbers.Real) or math.isnan(threshold):
        raise ValueError(f"threshold must be a real number other than NaN; got {threshold!r}.")
    layer = _OutputLayer(weights, bias, band, cluster_size)
    members = build_clusters(layer.host_weights, layer.band_indices, cluster_size, seed)
    screen_rows = _compute_centroids(layer.host_weights, members)
    if preset is not None:
        vector, feature_count = np.asarray(preset, np.float64), screen_rows.shape[1]
        if vector.shape not in ((), (feature_count,)) or not np.isfinite(vector).all():
            raise ValueError(
                f"preset must be a finite scalar, or a finite vector of {feature_count} elements, "
                f"one for each input feature; got shape {vector.shape}."
            )
        screen_rows = np.vstack([screen_rows, np.broadcast_to(vector, feature_count)])
    screen = Centres(layer.bias[members], layer.bias[members].max(1))
    head = layer.build_head(members, screen_rows, np.zeros(len(screen_rows)), screen)
    return head._replace(threshold=threshold)


def sketch_head(
    weights: ArrayLike,
    hidden: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    slack: float = 3.0,
    band: NormBand | None = None,
    cluster_size: int = DEFAULT_CLUSTER_SIZE,
    seed: int = 0,
) -> ClusteredHead:
    """Clusters an output layer by its response to typical inputs, and sketches each member.

    Args:
        weights, bias, band, cluster_size, seed: as for `cluster_head`.
        hidden: typical inputs, `[..., features]`. A few thousand rows are enough.
        slack: besides the largest estimates, an output is computed exactly if its estimate is
            within this many standard errors of the largest exact output.
    """
    if not isinstance(slack, numbers.Real) or not slack >= 0:
        raise ValueError(f"slack must be a non-negative number of standard errors; got {slack!r}.")
    head = build_sketched_head(weights, hidden, bias, band, cluster_size, seed)
    return set_effort(head, 1)._replace(slack=slack)


def set_effort(head: ClusteredHead, effort: float) -> ClusteredHead:
    """Returns a sketched head that refines and rescores in proportion to `effort`.

    At 1, every cluster reads the first plane, and a quarter of them the second.
    """
    assert isinstance(head.screen, Sketch)
    fractions = np.minimum(effort / 4 ** np.arange(len(head.screen.codes)), 1)
    refined_counts = jnp.asarray(np.ceil(fractions * len(head.members)), jnp.int32)
    min_count = max(np.clip(len(head.bias) // 128, 8, 128), 2 * int(head.top_k))
    candidate_count = min_count * max(2 * effort, 1)
    return head._replace(
        screen=head.screen._replace(refined_counts=refined_counts),
        candidate_count=np.int32(min(candidate_count, head.members.size)),
    )


def check_cluster_size(cluster_size: object) -> None:
    if not isinstance(cluster_size, numbers.Integral) or not 1 <= int(cluster_size) <= 256:
        raise ValueError(f"cluster_size must be an integer from 1 to 256; got {cluster_size!r}.")


class _OutputLayer:
    """The validated parameters of an output layer.

    Attributes:
        dtype: the dtype of `host_weights` and `bias`.
        weights: the device array that the head gathers rows from.
        band_indices: the norm sub-band of each output, or -1 for an outlier.
    """

    def __init__(
        self, weights: ArrayLike, bias: ArrayLike | None, band: NormBand | None, cluster_size: int
    ) -> None:
        check_cluster_size(cluster_size)
        weights = jnp.asarray(weights)
        self.dtype = np.float64 if weights.dtype == np.float64 else np.float32
        self.host_weights: np.ndarray = np.asarray(weights, self.dtype)
        is_float = jnp.issubdtype(weights.dtype, jnp.floating)
        self.weights = weights if is_float else weights.astype(self.dtype)
        bias = np.zeros(weights.shape[:1]) if bias is None else bias
        self.bias: np.ndarray = np.asarray(bias, self.dtype)
        if weights.ndim != 2 or not weights.size or self.bias.shape != weights.shape[:1]:
            raise ValueError(
                "weights must have shape [outputs, features], and bias shape [outputs]; "
                f"got {weights.shape} and {self.bias.shape}."
            )
        if not (np.isfinite(self.host_weights).all() and np.isfinite(self.bias).all()):
            raise ValueError("weights and bias must be finite; got NaN or infinity.")
        self.band_indices = (band or NormBand()).assign(self.host_weights)

    def build_head(
        self,
        members: np.ndarray,
        screen_rows: np.ndarray,
        screen_bias: np.ndarray,
        screen: Centres | Sketch,
    ) -> ClusteredHead:
        outliers = np.flatnonzero(self.band_indices < 0).astype(np.int32)
        fields = self.bias, outliers, members, find_places(members, len(self.bias))
        front = (np.asarray(array, self.dtype) for array in (screen_rows, screen_bias))
        return ClusteredHead(self.weights, *jax.tree.map(jnp.asarray, (*fields, *front, screen)))


def find_places(members: np.ndarray, output_count: int) -> np.ndarray:
    """Returns `ClusteredHead.places`."""
    places, (outputs, first_indices) = np.zeros(output_count, np.int32), np.unique(members, True)
    places[outputs] = first_indices
    return places


def _compute_centroids(vectors: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Averages `vectors` over each cluster's distinct members."""
    repeat_counts = (members[:, :, None] == members[:, None]).sum(-1)
    fractions = (1 / repeat_counts / (1 / repeat_counts).sum(1, keepdims=True)).astype(
        vectors.dtype
    )
    return np.concatenate(
        [
            np.einsum("cmf,cm->cf", vectors[members[chunk]], fractions[chunk])
            for chunk in _split_clusters(members)
        ]
    )


def _split_clusters(members: np.ndarray) -> list[slice]:
    """Returns ranges of clusters whose weights fit in the cache."""
    step = _OUTPUTS_PER_CHUNK // members.shape[1]
    return [slice(start, start + step) for start in range(0, len(members), step)]


def build_sketched_head(
    weights: ArrayLike,
    hidden: ArrayLike,
    bias: ArrayLike | None,
    band: NormBand | None,
    cluster_size: int,
    seed: int,
) -> ClusteredHead:
    """Like `sketch_head`. The caller sets the effort, and a `slack` or a `threshold`."""
    layer = _OutputLayer(weights, bias, band, cluster_size)
    rows, feature_count = np.asarray(hidden, np.float64), layer.host_weights.shape[1]
    if rows.shape[-1:] != (feature_count,) or not rows.size or not np.isfinite(rows).all():
        raise ValueError(
            f"hidden must be finite and non-empty, with shape [..., {feature_count}]; "
            f"got shape {rows.shape}."
        )
    rows = rows.reshape(-1, feature_count)
    mean_input, mean_weights = rows.mean(0), layer.host_weights.mean(0)
    centred = layer.host_weights - mean_weights
    weight_basis, input_basis = _find_bases(centred, rows - mean_input)
    points = centred @ weight_basis[:, :_MAX_CLUSTERING_DIMENSIONS].astype(layer.dtype)
    groups = split_bands(points, layer.band_indices, seed)
    members = build_clusters(points, groups, cluster_size, seed)
    centroids = _compute_centroids(centred, members)

    # The quantization error is lowest if each coordinate's scale is split evenly between the
    # residuals and the input.
    sample = slice(None, None, math.ceil(members.size / (8 * _OUTPUTS_PER_CHUNK)))
    residuals = (centred[members[sample]] - centroids[sample, None]).reshape(-1, feature_count)
    deviations = np.sqrt(np.square(residuals @ weight_basis).mean(0))
    scales = np.sqrt(deviations + 1e-3 * deviations.max()) if deviations.any() else 1
    rotation = draw_rotation(feature_count, seed)
    weight_map = (weight_basis / scales @ rotation).astype(layer.dtype)
    mean_logits = layer.host_weights @ mean_input.astype(layer.dtype) + layer.bias
    # Two planes would be more than a fifth of the size of 16-bit weights.
    plane_count = 2 if layer.weights.dtype.itemsize > 2 else 1
    screen = _build_sketch(centred, centroids, members, weight_map, mean_logits, plane_count)
    front = np.column_stack([mean_weights, input_basis * scales @ rotation]).T
    return layer.build_head(members, front, -front @ mean_input, screen)


def _find_bases(weights: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns maps of the centred `weights` and `rows` that keep their products.

    The rows become white, and the axes are in descending order of the outputs' variance.
    """
    row_count, feature_count = rows.shape
    variances, axes = np.linalg.eigh(rows.T @ rows / row_count)
    variances = np.maximum(variances, 0)
    # Directions that are absent from the sample need a variance floor, which is higher for a
    # smaller sample. The few largest variances can be thousands of times the others and are
    # not representative, so the floor excludes them.
    bulk_variances = variances[: feature_count - feature_count // 32]
    typical_variance = max(bulk_variances.mean(), 1e-4 * variances.mean()) or 1
    deviations = np.sqrt(variances + typical_variance * (0.1 + feature_count / row_count))
    basis = axes * deviations
    rotation = np.linalg.eigh(basis.T @ (weights.T @ weights) @ basis)[1][:, ::-1]
    return basis @ rotation, axes / deviations @ rotation


def _build_sketch(
    weights: np.ndarray,
    centroids: np.ndarray,
    members: np.ndarray,
    weight_map: np.ndarray,
    mean_logits: np.ndarray,
    plane_count: int,
) -> Sketch:
    """Quantizes `centroids @ weight_map`, and the residuals of `weights @ weight_map` from them."""
    centroid_codes, centroid_scales, centroids = quantize_centroids(
        centroids @ weight_map, _CENTROID_PLANE_COUNT
    )
    chunks = []
    for chunk in _split_clusters(members):
        vectors = (weights[members[chunk].ravel()] @ weight_map).reshape(*members[chunk].shape, -1)
        query_errors = _QUERY_ERROR_VARIANCE * compute_squared_norms(vectors)
        vectors -= centroids[chunk, None]
        squared_errors, planes = [compute_squared_norms(vectors)], []
        for _ in range(plane_count):
            planes.append(quantize_plane(vectors))
            squared_errors.append(compute_squared_norms(vectors))
        errors = np.sqrt((np.stack(squared_errors) + query_errors).max(-1) / vectors.shape[-1])
        chunks.append((*map(np.stack, zip(*planes, strict=True)), errors))
    codes, scales, errors = (np.concatenate(arrays, 1) for arrays in zip(*chunks, strict=True))
    # The copies of a repeated member must tie exactly, however the product above was rounded.
    scales = scales.reshape(plane_count, -1)[:, find_places(members, len(weights))[members]]
    means, refined_counts = mean_logits[members], np.zeros(plane_count, np.int32)
    return Sketch(centroid_codes, centroid_scales, means, codes, scales, errors, refined_counts)
