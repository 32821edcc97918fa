"""Makes the nearly constant regions of a feature map exactly constant, so that layers skip them.

An item's *background* is its most common vector, such as a pause's noise floor. A cell's *distance*
is the root mean square of its difference from that, and the item's *level* is its largest distance.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.ops.zeros.tiles import expand_tiles, pool_tiles

_SAMPLE_COUNT = 32
_MIN_CELL_SIZE, _MIN_CELL_ELEMENTS = 4, 64


def _get_cell_shape(shape: Sequence[int]) -> list[int]:
    """A cell has enough elements that a signal which crosses the background is not taken for it."""
    rank = len(shape) - 2
    return [max(math.ceil((_MIN_CELL_ELEMENTS / shape[-1]) ** (1 / rank)), _MIN_CELL_SIZE)] * rank


def _estimate_background(x: Array) -> Array:
    """Returns the mean of the densest cluster of samples, as `[batch, 1, ..., channels]`."""
    # Multiples of the golden ratio cover the positions evenly, and have no period.
    fractions = np.arange(_SAMPLE_COUNT) * (math.sqrt(5) - 1) / 2 % 1
    indices = (fractions * (position_count := math.prod(x.shape[1:-1]))).astype(np.int32)
    samples = x.reshape(x.shape[0], position_count, x.shape[-1])[:, indices]
    squares = jnp.square(samples[:, :, None] - samples[:, None]).sum(-1)
    # The eighth root of a distance depends little on how far the other clusters are.
    roots = jnp.sqrt(jnp.sqrt(jnp.sqrt(jnp.sqrt(squares))))
    is_centre = roots.sum(-1).argmin(-1)[:, None] == jnp.arange(_SAMPLE_COUNT)
    centre, radii = (
        jnp.where(is_centre[..., None], y, 0).sum(1, keepdims=True) for y in (samples, roots)
    )
    is_member = (radii <= radii.mean(-1, keepdims=True)).swapaxes(1, 2)
    background = centre + jnp.mean(samples - centre, 1, keepdims=True, where=is_member)
    return jnp.expand_dims(background, range(2, x.ndim - 1))


def measure_distances(x: Array) -> tuple[Array, Array]:
    """Returns each item's background, and the distances as `[batch, *cells, 1]`."""
    x = x.astype(jnp.promote_types(x.dtype, np.float32))
    background = _estimate_background(x)
    squares = jnp.square(x - background).mean(-1, keepdims=True)
    return background, jnp.sqrt(pool_tiles(squares, _get_cell_shape(x.shape), jnp.mean))


def flatten_background(x: Array, tolerances: Array) -> Array:
    """Replaces the cells that are near the background by it. A non-finite cell is never near.

    Args:
        x: `[batch, *spatial, channels]`.
        tolerances: the largest distance to replace, as a fraction of the item's level; the largest
            absolute one; and the lowest level at which any cell is replaced.
    """
    (fraction, max_distance, min_level), (background, distances) = tolerances, measure_distances(x)
    levels = distances.max(
        tuple(range(1, x.ndim)), keepdims=True, where=distances < jnp.inf, initial=0
    )
    is_near = (distances < jnp.minimum(fraction * levels, max_distance)) & (levels >= min_level)
    is_replaced = expand_tiles(is_near, _get_cell_shape(x.shape), x.shape[1:-1])
    return jnp.where(is_replaced, background.astype(x.dtype), x)
