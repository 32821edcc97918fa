"""One layer's zero predictor, and its simulation on a dense feature map."""

import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.ops.zeros.convolution import predict_cells
from lutjax.ops.zeros.sampling import Sampling, expand_classes, slice_phase
from lutjax.ops.zeros.tiles import compute_tile_shape, expand_tiles, pool_tiles


@dataclasses.dataclass(frozen=True, eq=False)
class PredictorConfig:
    """A zero predictor without its thresholds. Saved files depend on the field names.

    The methods take the ReLU's input `y` as `[batch, *spatial, channels]`.

    Attributes:
        sampling: the pattern and the criterion.
        keeps_live_tiles: whether to keep all outputs of a live tile. This skips fewer outputs in
            the same time, and the accuracy that it gains allows sparser sampling.
        groups: the indices of the filters that are computed together,
            `[group_count, group_size]`, or None for one group. Only a calibration from an older
            file has several, and the methods ignore them.
    """

    sampling: Sampling
    keeps_live_tiles: bool = False
    groups: np.ndarray | None = None

    def __str__(self) -> str:
        return f"{self.sampling}{', whole tiles' * self.keeps_live_tiles}"

    @property
    def signature(self) -> tuple[object, ...]:
        """The fields as built-in types, so that it is the same after `load`.

        `groups` affects the results only with `keeps_live_tiles`, and is omitted otherwise.
        """
        return (
            str(self.sampling),
            np.asarray(self.sampling.radius).tolist(),
            self.keeps_live_tiles and np.asarray(self.groups).tolist(),
            self.keeps_live_tiles,
        )

    def compute_sample_mask(self, y: Array) -> np.ndarray:
        """Returns a mask of the sampled positions, `[*spatial, 1]`."""
        return self.sampling.is_sampled(np.indices(y.shape[1:-1]))[..., None]

    def get_cell_samples(self, y: Array) -> Array:
        """Returns the sample at the start of each cell."""
        return y[:, *[slice(None, None, self.sampling.stride)] * (y.ndim - 2)]

    def compute_skip_mask(self, y: Array, thresholds: Array) -> Array:
        """Returns a mask of the skipped outputs, given packed `thresholds`."""
        sampling, spatial_shape, period = self.sampling, y.shape[1:-1], self.sampling.stride
        phases = sampling.list_sampled_phases(len(spatial_shape))
        samples = {phase: slice_phase(y, phase, period) for phase in phases}
        masks, phase_classes, _ = predict_cells(
            samples, spatial_shape, sampling, thresholds, self.keeps_live_tiles
        )
        is_skipped = expand_classes(masks, phase_classes, spatial_shape)
        return jnp.broadcast_to(is_skipped & ~self.compute_sample_mask(y), y.shape)

    def pool_scores(self, scores: Array) -> Array:
        """With `keeps_live_tiles`, replaces each score by the maximum of its tile."""
        if not self.keeps_live_tiles:
            return scores
        spatial_shape, is_sample = scores.shape[1:-1], self.compute_sample_mask(scores)
        tile_shape = compute_tile_shape(spatial_shape, self.sampling.stride)
        maxima = pool_tiles(jnp.where(is_sample, -jnp.inf, scores), tile_shape)
        maxima = maxima.max(-1, keepdims=True)
        pooled = jnp.where(is_sample, jnp.inf, expand_tiles(maxima, tile_shape, spatial_shape))
        return jnp.broadcast_to(pooled, scores.shape)


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A zero predictor with its thresholds, which are given or calibrated.

    Attributes:
        config: the sampling and the channel groups.
        thresholds: `[filters]`. They are absolute if `level_range` is None, and otherwise
            multiples of each item's level.
        level_range: `[2, filters]`, the minimum and maximum level at which outputs are skipped.
    """

    config: PredictorConfig
    thresholds: np.ndarray
    level_range: np.ndarray | None = None

    @classmethod
    def from_packed_thresholds(cls, config: PredictorConfig, packed: np.ndarray) -> Self:
        return cls(config, packed) if packed.ndim == 1 else cls(config, packed[0], packed[1:])

    @property
    def is_enabled(self) -> bool:
        """Whether it can skip any output."""
        return bool(np.any(self.thresholds > -np.inf))

    @property
    def packed_thresholds(self) -> np.ndarray:
        """The thresholds and the level range, in the format of `resolve_thresholds`."""
        if self.level_range is None:
            return self.thresholds
        return np.vstack([self.thresholds, self.level_range], dtype=np.float32)
