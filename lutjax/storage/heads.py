"""The stored names of a head's arrays, and their migration from format 1."""

from collections.abc import Mapping

import numpy as np

from lutjax.ops.head.fitting import find_places
from lutjax.ops.head.quantization import draw_rotation, pack_codes, quantize_centroids

# By field of `ClusteredHead`, `Centres` or `Sketch`.
HEAD_ARRAY_NAMES = {
    "weights": "weights",
    "bias": "bias",
    "gain": "input_scale",
    "outliers": "exact_outputs",
    "members": "cluster_outputs",
    "places": "output_positions",
    "front": "projection",
    "front_bias": "projection_bias",
    "threshold": "threshold",
    "slack": "slack",
    "candidate_count": "candidate_count",
    "top_k": "top_k",
    "biases": "member_bias",
    "top_biases": "cluster_max_bias",
    "centroid_codes": "centroid_codes",
    "centroid_scales": "centroid_scales",
    "means": "member_mean",
    "codes": "member_codes",
    "scales": "member_scales",
    "errors": "cluster_errors",
    "refined_counts": "refined_counts",
}
# They leave about 0.2% of a centroid's norm as its error.
_CENTROID_PLANE_COUNT = 6
_MIN_CANDIDATE_COUNT = 128


def migrate_head(stored: Mapping[str, np.ndarray], mask_slack: float) -> dict[str, np.ndarray]:
    """Returns the arrays of a head of format 1, by field.

    Format 1 has the members' axis first, the outliers' weights at the start of `front`, and a
    second slack that was added under masks.
    """
    kept_names = "weights bias gain outliers members threshold top_biases".split()  # noqa: SIM905
    arrays = {name: stored[name] for name in kept_names if name in stored}
    arrays["places"] = find_places(stored["members"], len(stored["bias"]))
    front = np.column_stack([stored["front"], stored["front_bias"]])
    front = front[len(stored.get("outliers", ())) :]
    if "biases" in stored:
        arrays["biases"] = stored["biases"].T
    else:
        front, sketch = _migrate_sketch(stored, front)
        arrays |= sketch
    if "slack" in stored:
        arrays["slack"] = np.asarray(stored["slack"] + mask_slack, np.float32)
        arrays["candidate_count"] = np.asarray(_MIN_CANDIDATE_COUNT, np.int32)
    arrays |= {"front": front[:, :-1], "front_bias": front[:, -1]}
    return {name: np.array(array, order="C") for name, array in arrays.items()}


def _migrate_sketch(
    stored: Mapping[str, np.ndarray], front: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the new `front`, whose last column is the bias, and the arrays of a `Sketch`.

    The rows of the old one are the mean weights, the coordinates of float centroids, and either the
    query of one sign bit for each coordinate, or random probes of the error.
    """
    centres, (cluster_count, cluster_size) = stored["centres"], stored["members"].shape
    mean, coordinates, query = np.split(front.astype(np.float64), [1, 1 + len(centres)])

    def express_in_query(rows: np.ndarray) -> np.ndarray:
        norms = np.linalg.norm(query[:, :-1], axis=0)  # the features may differ widely in scale
        return rows[:, :-1] / norms @ np.linalg.pinv(query[:, :-1] / norms, 1e-7)

    errors = stored["spreads"]
    if has_signs := "signs" in stored:
        words = stored["signs"].transpose(2, 0, 1).astype("<u4", order="C")
        # The codes 1 and 2 stand for -0.5 and 0.5.
        codes = 1 + np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little")
    else:
        probes, query = query, draw_rotation(len(coordinates), 0).T @ coordinates
        errors = errors * np.linalg.norm(express_in_query(probes)) / np.sqrt(len(coordinates))
        codes = np.zeros((cluster_count, cluster_size, len(query)), np.uint8)
    centroids = (centres.T @ express_in_query(coordinates)).astype(front.dtype)
    centroid_codes, centroid_scales, _ = quantize_centroids(centroids, _CENTROID_PLANE_COUNT)
    return np.vstack([mean, query]).astype(front.dtype), {
        "centroid_codes": centroid_codes,
        "centroid_scales": centroid_scales,
        "means": stored["means"].T,
        "codes": pack_codes(codes)[None],
        "scales": 2 * stored["lengths"].T[None],
        "errors": np.stack([errors, errors]).astype(front.dtype),
        "refined_counts": np.array([cluster_count * has_signs], np.int32),
    }
