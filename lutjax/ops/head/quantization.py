"""Quantizes vectors to the planes of a `Sketch`, on the host."""

import numpy as np

from lutjax.ops.head.clustered import CENTROIDS_PER_BLOCK, CODE_OFFSET, CODE_SHIFTS, CODES_PER_WORD


def draw_rotation(dimension_count: int, seed: int) -> np.ndarray:
    """Returns orthonormal rows that map vectors to a whole number of words of coordinates.

    After it a vector's coordinates are about normal, and so is the error of any product with it.
    """
    size = dimension_count + -dimension_count % CODES_PER_WORD
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((size, dimension_count)))[0].T


def quantize_plane(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantizes `[group_count, group_size, coordinates]`, and leaves the error in `vectors`.

    Returns:
        The codes, `[group_count, word_count, group_size]`, and each vector's scale.
    """
    squared_norms = compute_squared_norms(vectors)
    # For a normal variable and four levels, the best step is its standard deviation.
    steps = np.sqrt(squared_norms / vectors.shape[-1])[..., None]
    codes = (vectors > -steps).view(np.uint8) + (vectors > 0) + (vectors > steps)
    levels = np.subtract(codes, CODE_OFFSET, dtype=vectors.dtype)
    # The error is orthogonal to the vector, so a query along it, as a winner's is, has no bias.
    products = np.einsum("...f,...f->...", vectors, levels)
    scales = squared_norms / np.maximum(products, np.finfo(vectors.dtype).tiny)
    vectors -= levels * scales[..., None]
    return pack_codes(codes), scales


def quantize_centroids(centroids: np.ndarray, plane_count: int) -> tuple[np.ndarray, ...]:
    """Returns `Sketch.centroid_codes` and `centroid_scales`, and the vectors that they encode."""
    padded = np.pad(centroids, [(0, -len(centroids) % CENTROIDS_PER_BLOCK), (0, 0)])
    blocks = padded.reshape(-1, CENTROIDS_PER_BLOCK, centroids.shape[1])
    codes, scales = zip(*[quantize_plane(blocks) for _ in range(plane_count)], strict=True)
    return np.stack(codes), np.stack(scales), centroids - padded[: len(centroids)]


def pack_codes(codes: np.ndarray) -> np.ndarray:
    """Packs `[group_count, group_size, coordinates]` into `[group_count, words, group_size]`."""
    fields = codes.reshape(*codes.shape[:2], -1, CODES_PER_WORD)
    words = np.einsum("gmwc,c->gwm", fields, np.uint32(1) << CODE_SHIFTS)
    return np.ascontiguousarray(words, np.uint32)


def compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...f,...f->...", vectors, vectors)
