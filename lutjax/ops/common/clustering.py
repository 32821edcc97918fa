"""Partitions a layer's weight vectors into norm bands, and each band into clusters, on the host."""

import dataclasses
import math
import numbers

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

_TWO_MEANS_ITERATIONS, _K_MEANS_ITERATIONS = 5, 10
_GROUP_SIZE, _MAX_GROUP_COUNT = 256, 1024
# A group of more clusters than this is split at the 2-means boundary, even if slots stay empty.
_MAX_ALIGNED_CLUSTER_COUNT = 16
# A smaller group is split at a multiple of the cluster size, unless that multiplies the squared
# distance from the reassigned rows to their nearest neighbours by more than this.
_MAX_DISTANCE_RATIO = 1.5


@dataclasses.dataclass(frozen=True)
class NormBand:
    """The range of norms within which weight vectors are clustered.

    The outputs of vectors outside the band are always computed exactly.

    Attributes:
        width: the band's extent on each side of the mean norm, as a fraction of the mean norm.
        least_share: the band is widened until it contains at least this fraction of the vectors.
        step: the increment of `width` at each widening.
        sub_bands: the number of equally wide sub-bands, which are clustered separately. By default,
            the smallest number for which no sub-band is wider than the initial band.
    """

    width: float = 0.5
    least_share: float = 0.995
    step: float = 0.1
    sub_bands: int | None = None

    def __post_init__(self) -> None:
        widths, count = (self.width, self.step), self.sub_bands
        if not (
            all(isinstance(width, numbers.Real) and 0 < float(width) < math.inf for width in widths)
            and isinstance(self.least_share, numbers.Real)
            and 0 < self.least_share <= 1
            and (count is None or (isinstance(count, numbers.Integral) and count > 0))
        ):
            raise ValueError(
                "width and step must be positive and finite, least_share must be in (0, 1], and "
                f"sub_bands must be a positive integer or None; got {self}."
            )

    def assign(self, weights: ArrayLike) -> np.ndarray:
        """Returns the sub-band index of each row of `weights`, or -1 for a row outside the band.

        Args:
            weights: `[outputs, features]`.
        """
        norms = np.linalg.norm(np.asarray(weights, np.float32), axis=1).astype(np.float64)
        deviations = norms / norms.mean() - 1 if norms.any() else norms
        min_width = np.quantile(np.abs(deviations), self.least_share, method="inverted_cdf")
        step_count = max(math.ceil((min_width - self.width) / self.step), 0)
        width = max(self.width + step_count * self.step, min_width)
        count = self.sub_bands or math.ceil(width / self.width)
        indices = np.minimum((deviations + width) / (2 * width) * count, count - 1).astype(int)
        return np.where(np.abs(deviations) <= width, indices, -1)


def dissimilarity(weights: ArrayLike) -> float:
    """Returns the mean distance of the rows of `weights` from their mean, over their mean norm."""
    rows = np.asarray(weights, np.float32)
    distance = np.linalg.norm(rows - rows.mean(0), axis=1).mean()
    return float(distance / np.linalg.norm(rows, axis=1).mean()) if distance else 0.0


def split_bands(points: np.ndarray, band_indices: np.ndarray, seed: int) -> np.ndarray:
    """Splits each band into groups by k-means, and returns each point's group or -1.

    Bisection alone scatters the members of a natural cluster when there are thousands of those.
    """
    rng, labels = np.random.default_rng(seed), band_indices.copy()
    for band in np.unique(band_indices[band_indices >= 0]):
        indices = np.flatnonzero(band_indices == band)
        count = min(math.ceil(len(indices) / _GROUP_SIZE), _MAX_GROUP_COUNT)
        labels[indices] = band * _MAX_GROUP_COUNT + _run_k_means(points[indices], count, rng)
    return labels


def _run_k_means(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Groups by direction, since by distance a centroid near 0 would take most points."""
    points -= points.mean(0)
    sums, chunks = rng.choice(points, count, False), np.array_split(points, len(points) // 1024 + 1)
    for _ in range(_K_MEANS_ITERATIONS):
        directions = sums / (
            np.linalg.norm(sums, axis=1, keepdims=True) + np.finfo(sums.dtype).tiny
        )
        labels = np.concatenate([np.argmax(chunk @ directions.T, 1) for chunk in chunks])
        entries = np.ones(len(points), points.dtype), (labels, np.arange(len(points)))
        sums = scipy.sparse.csr_array(entries, (count, len(points))) @ points
    return labels


def build_clusters(
    points: np.ndarray, band_indices: np.ndarray, cluster_size: int, seed: int
) -> np.ndarray:
    """Clusters the points of each band by recursive 2-means bisection.

    Its time is roughly linear in the point count, where that of k-means is quadratic.

    Args:
        points: `[point_count, features]`.
        band_indices: the band of each point, or -1 to exclude the point.
        cluster_size: the maximum number of points in a cluster.
        seed: seeds the initial direction of each bisection.

    Returns:
        The point indices, `[cluster_count, cluster_size]`. A smaller cluster repeats its indices.
    """
    rng, clusters = np.random.default_rng(seed), []
    bands = np.unique(band_indices[band_indices >= 0])
    pending = [np.flatnonzero(band_indices == band) for band in bands]
    while pending:
        indices = pending.pop()
        if len(indices) <= cluster_size:
            clusters.append(np.resize(indices, cluster_size))
        else:
            order, split_index = _bisect_points(points[indices], cluster_size, rng)
            pending += np.split(indices[order], [split_index])
    return np.array(clusters, np.int32)


def _bisect_points(
    points: np.ndarray, cluster_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Returns a permutation of `points` and the index to split it at. Centres `points` in place."""
    count = len(points)
    points -= points.mean(0)
    projections = points @ (rng.standard_normal(count, points.dtype) @ points)
    is_upper = projections > 0
    for _ in range(_TWO_MEANS_ITERATIONS):
        if not 0 < is_upper.sum() < count:
            break
        # The points are centred, so one half's sum gives the direction between the two means.
        projections = points @ (is_upper.astype(points.dtype) @ points)
        is_upper = 2 * projections > projections[is_upper].mean() + projections[~is_upper].mean()
    order, boundary = np.argsort(projections, kind="stable"), int(count - is_upper.sum())
    if not 0 < boundary < count:
        return order, cluster_size * max(count // cluster_size // 2, 1)
    if count > _MAX_ALIGNED_CLUSTER_COUNT * cluster_size:
        # Splitting off a few points at a time would take as many passes as there are clusters.
        min_count = cluster_size // 2 + count // 256
        return order, int(np.clip(boundary, min_count, count - min_count))
    cluster_count = int(np.clip(round(boundary / cluster_size), 1, (count - 1) // cluster_size))
    aligned = cluster_size * cluster_count
    lower, reassigned, upper = np.split(points[order], sorted([boundary, aligned]))
    old_half, new_half = (lower, upper) if aligned < boundary else (upper, lower)
    max_distance = _MAX_DISTANCE_RATIO * _sum_nearest_distances(reassigned, old_half)
    is_too_far = _sum_nearest_distances(reassigned, new_half) > max_distance
    return order, boundary if is_too_far else aligned


def _sum_nearest_distances(points: np.ndarray, candidates: np.ndarray) -> float:
    """Returns the sum of the squared distances from each point to its nearest candidate."""
    distances = np.square(candidates).sum(1) - 2 * points @ candidates.T
    return float(distances.min(1).sum() + np.square(points).sum())
