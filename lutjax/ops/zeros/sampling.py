"""Sampling patterns, and the scores with which samples predict a convolution's other outputs.

Each spatial axis is divided into cells of one sampling period. A phase is a position within a
cell. The references of a position are the samples that its score is computed from.
"""

import dataclasses
import functools
import itertools
import numbers
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

type Position = tuple[int, ...]
type Phase = tuple[int, ...]

# Each criterion's binary operation, and its identity element.
_REDUCTIONS: dict[str, tuple[Callable[[Array, Array], Array], float]] = {
    "max": (jnp.maximum, -np.inf),
    "min": (jnp.minimum, np.inf),
    "mean": (jnp.add, 0),
    "single": (jnp.add, 0),
}


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Specifies which outputs are sampled, and how they predict zeros at the other positions.

    A position with no reference inside the feature map is always computed.

    Attributes:
        pattern: "checkerboard" samples the positions whose coordinates have an even sum, and
            "grid" those whose coordinates are all multiples of `stride`.
        stride: the distance between the samples of a grid.
        radius: a position's references are the samples within this distance along every axis: an
            integer, or `(before, after)`. The default, `stride - 1`, includes the samples on both
            sides.
        criterion: the reduction over the references: "max", "mean" or "min". "single" uses one
            reference instead: the previous position along a checkerboard's last axis, or the
            sample at the start of a grid's cell.
    """

    pattern: str = "checkerboard"
    stride: int = 2
    radius: int | tuple[int, int] | None = None
    criterion: str = "max"

    def __post_init__(self) -> None:
        if isinstance(self.radius, list):
            object.__setattr__(self, "radius", tuple(self.radius))
        is_valid_stride = isinstance(self.stride, numbers.Integral) and self.stride >= 2
        for name, is_valid, expected in [
            ("pattern", self.pattern in ("checkerboard", "grid"), '"checkerboard" or "grid"'),
            ("criterion", self.criterion in tuple(_REDUCTIONS), f"one of {list(_REDUCTIONS)}"),
            ("stride", is_valid_stride, "an integer of at least 2"),
            ("stride", self.pattern == "grid" or self.stride == 2, '2, unless pattern="grid"'),
        ]:
            if not is_valid:
                raise ValueError(f"{name} must be {expected}; got {getattr(self, name)!r}.")
        radii = self._radii
        if (
            len(radii) != 2
            or not all(
                isinstance(radius, numbers.Integral) and int(radius) >= 0 for radius in radii
            )
            or not any(radii)
        ):
            raise ValueError(
                "radius must be a positive integer, or non-negative integers (before, after) that "
                f"are not both 0; got {self.radius!r}."
            )

    @property
    def _radii(self) -> tuple[Any, ...]:
        """The radius as `(before, after)`."""
        radius = self.stride - 1 if self.radius is None else self.radius
        return radius if isinstance(radius, tuple) else (radius, radius)

    def __str__(self) -> str:
        pattern = f"grid of {self.stride}" if self.pattern == "grid" else self.pattern
        return f"{pattern}, {self.criterion}"

    def list_phases(self, rank: int) -> list[Phase]:
        return list(itertools.product(range(self.stride), repeat=rank))

    def list_sampled_phases(self, rank: int) -> list[Phase]:
        return [phase for phase in self.list_phases(rank) if self.is_sampled(phase)]

    def is_sampled(self, position: Sequence[Any] | np.ndarray) -> Any:
        """Returns whether `position` is sampled: a bool, or a mask for arrays of coordinates."""
        if self.pattern == "grid":
            return sum(index % self.stride for index in position) == 0
        return sum(position) % 2 == 0

    def get_references(self, phase: Phase) -> tuple[Position, ...]:
        """Returns the positions of the references of `phase`, relative to the start of its cell."""
        if self.is_sampled(phase):
            return ()
        if self.criterion == "single":
            return ((0,) * len(phase) if self.pattern == "grid" else (*phase[:-1], phase[-1] - 1),)
        before, after = self._radii
        window = itertools.product(*(range(index - before, index + after + 1) for index in phase))
        return tuple(filter(self.is_sampled, window))


def count_cells(spatial_shape: Sequence[int], period: int) -> list[int]:
    """Returns the number of cells along each axis, including a partial last cell."""
    return [-(-size // period) for size in spatial_shape]


def compute_cell_scores(
    samples: Mapping[Phase, Array], spatial_shape: Sequence[int], sampling: Sampling
) -> tuple[list[Array], np.ndarray]:
    """Computes the predictor scores once for each class of phases with the same references.

    Args:
        samples: `[batch, *cells, channels]` for each sampled phase.
        spatial_shape: the spatial shape of the full feature map.
        sampling: the pattern and the criterion.

    Returns:
        The scores of each class, `[batch, *cells, channels]`, and the class index of each phase.
        Class 0 holds the sampled phases. A score is `inf` where the output must be computed, and
        `-inf` outside the feature map.
    """
    combine, identity = _REDUCTIONS[sampling.criterion]
    template, period = next(iter(samples.values())), sampling.stride
    cell_counts = template.shape[1:-1]

    def is_in_bounds(position: Position) -> Array:
        cell_indices = jnp.indices((*cell_counts, 1), sparse=True)
        axis_masks = (
            (period * cell + offset >= 0) & (period * cell + offset < size)
            for cell, offset, size in zip(cell_indices, position, spatial_shape, strict=False)
        )
        return functools.reduce(operator.and_, axis_masks)

    def read_reference(position: Position) -> Array:
        shifts, phase = zip(*(divmod(offset, period) for offset in position), strict=True)
        padding = [(0, 0), *((max(-shift, 0), max(shift, 0)) for shift in shifts), (0, 0)]
        axes = zip(shifts, cell_counts, strict=True)
        slices = (slice(max(shift, 0), max(shift, 0) + count) for shift, count in axes)
        mask = is_in_bounds(position)
        return jnp.where(mask, jnp.pad(samples[phase], padding)[:, *slices], identity)

    def compute_class_scores(references: Sequence[Position], phases: Sequence[Phase]) -> Array:
        count = sum(is_in_bounds(position).astype(template.dtype) for position in references)
        initial = jnp.full_like(template, identity)
        scores = functools.reduce(combine, map(read_reference, references), initial)
        scores = scores / jnp.maximum(count, 1) if sampling.criterion == "mean" else scores
        has_outputs = functools.reduce(operator.or_, map(is_in_bounds, phases))
        return jnp.where(has_outputs, jnp.where(count > 0, scores, jnp.inf), -jnp.inf)

    phases_by_references = defaultdict(list)
    phase_classes = np.zeros((period,) * len(spatial_shape), np.int32)
    for phase in sampling.list_phases(len(spatial_shape)):
        if phase not in samples:
            phases_by_references[references := sampling.get_references(phase)].append(phase)
            phase_classes[phase] = 1 + list(phases_by_references).index(references)
    predicted_scores = itertools.starmap(compute_class_scores, phases_by_references.items())
    return [jnp.full_like(template, jnp.inf), *predicted_scores], phase_classes


def slice_phase(array: Array, phase: Phase, period: int) -> Array:
    """Returns one phase of a feature map as `[batch, *cells, channels]`, padded with zeros."""
    sliced = array[:, *(slice(start, None, period) for start in phase)]
    axes = zip(count_cells(array.shape[1:-1], period), sliced.shape[1:-1], strict=True)
    return jnp.pad(sliced, [(0, 0), *((0, count - size) for count, size in axes), (0, 0)])


def compute_predictor_scores(values: Array, sampling: Sampling) -> Array:
    """Returns the score at each position of `[batch, *spatial, channels]`; `inf` at the samples."""
    spatial_shape, period = values.shape[1:-1], sampling.stride
    phases = sampling.list_sampled_phases(len(spatial_shape))
    samples = {phase: slice_phase(values, phase, period) for phase in phases}
    return expand_classes(*compute_cell_scores(samples, spatial_shape, sampling), spatial_shape)


def expand_classes(
    arrays: Sequence[Array], phase_classes: np.ndarray, spatial_shape: Sequence[int]
) -> Array:
    """Returns a feature map, given `[batch, *cells, channels]` for each class of phases."""
    positions, period = np.indices(spatial_shape, sparse=True), len(phase_classes)
    class_indices = phase_classes[tuple(index % period for index in positions)]
    return jnp.stack(arrays, -2)[:, *(index // period for index in positions), class_indices]
