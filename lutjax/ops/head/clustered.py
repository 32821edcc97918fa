"""The arrays of a clustered output layer, and of the screens that estimate its outputs."""

from typing import NamedTuple

import numpy as np
from jax import Array

# A word holds the codes of 16 coordinates. Bits `8 * byte + 2 * field` are those of coordinate
# `4 * field + byte`, so that one mask gives four bytes for four adjacent coordinates.
CODES_PER_WORD = 16
CODE_SHIFTS = (8 * np.arange(4) + 2 * np.arange(4)[:, None]).ravel().astype(np.uint32)
# A code, from 0 to 3, stands for itself minus this.
CODE_OFFSET = 1.5
MAX_QUERY_LEVEL = 127
CENTROIDS_PER_BLOCK = 16
# Clusters are refined in the order of their largest estimate plus this many standard errors.
REFINEMENT_SLACK = 2

type Scalar = float | np.number | Array


class Centres(NamedTuple):
    """A screen that scores each cluster, and substitutes one vector for its members' weights.

    The head's `front` holds the centroids, followed by the preset vector if there is one.

    Attributes:
        biases: `[cluster_count, cluster_size]`. The bias of each member.
        top_biases: `[cluster_count]`. The largest bias in each cluster.
    """

    biases: Array | np.ndarray
    top_biases: Array | np.ndarray


class Sketch(NamedTuple):
    """A screen that scores each centroid, then adds quantized residuals in promising clusters.

    A vector is a sum of planes, each a scale times two-bit codes, which quantizes what the planes
    before it leave. The head's `front` holds the mean weight vector, followed by the map from the
    input to the query, which is rounded to int8 and multiplied with the codes.

    Attributes:
        centroid_codes: `[centroid_plane_count, block_count, word_count, CENTROIDS_PER_BLOCK]`.
        centroid_scales: `[centroid_plane_count, block_count, CENTROIDS_PER_BLOCK]`.
        means: `[cluster_count, cluster_size]`. The logits of the mean input.
        codes: `[plane_count, cluster_count, word_count, cluster_size]`.
        scales: `[plane_count, cluster_count, cluster_size]`.
        errors: `[1 + plane_count, cluster_count]`. The largest standard error in each cluster after
            each number of planes, for a query of norm 1.
        refined_counts: `[plane_count]`. The number of clusters in which each plane is read.
    """

    centroid_codes: Array | np.ndarray
    centroid_scales: Array | np.ndarray
    means: Array | np.ndarray
    codes: Array | np.ndarray
    scales: Array | np.ndarray
    errors: Array | np.ndarray
    refined_counts: Array | np.ndarray


class ClusteredHead(NamedTuple):
    """A clustered output layer, as a pytree. `cluster_head` and `sketch_head` build one.

    It has either a `threshold` or a `slack`. `head._replace(slack=2.0)` needs no refit.

    Attributes:
        weights: `[outputs, features]`.
        bias: `[outputs]`.
        outliers: the indices of the outputs that are always computed exactly.
        members: `[cluster_count, cluster_size]`. The output indices of each cluster.
        places: the index of each output in the flattened `members`, or 0 for an outlier.
        front: the rows that multiply every input, for the screen.
        front_bias: the bias of each row of `front`.
        screen: the estimator of the clustered outputs.
        threshold: selects the clusters whose score, or for a `Sketch` whose standard error, is at
            least this value.
        slack: after the candidates, selects each output that is within this many standard errors
            of the `top_k` largest exact ones.
        candidate_count: with a `slack`, the number of largest estimates that are selected first.
        top_k: with a `slack`, the number of largest outputs that must be exact.
        gain: a factor of the input.
    """

    weights: Array
    bias: Array
    outliers: Array
    members: Array
    places: Array
    front: Array
    front_bias: Array
    screen: Centres | Sketch
    threshold: Scalar | None = None
    slack: Scalar | None = None
    candidate_count: Scalar = 0
    top_k: Scalar = 1
    gain: Scalar = 1.0
