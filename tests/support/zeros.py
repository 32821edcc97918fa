"""A reference implementation of zero prediction, which loops over positions."""

import itertools

import numpy as np


def compute_reference_skip_mask(y, sampling, threshold=0):
    spatial_shape, stride, is_grid = y.shape[1:-1], sampling.stride, sampling.pattern == "grid"
    before, after = np.broadcast_to(sampling.radius or stride - 1, 2)

    def is_sample(position):
        is_in_bounds = all(0 <= i < size for i, size in zip(position, spatial_shape, strict=True))
        return is_in_bounds and (
            all(i % stride == 0 for i in position) if is_grid else sum(position) % 2 == 0
        )

    is_skipped = np.zeros(y.shape, bool)
    for position in itertools.filterfalse(is_sample, np.ndindex(spatial_shape)):
        neighbours = itertools.product(*(range(i - before, i + after + 1) for i in position))
        if sampling.criterion == "single":
            cell_start = tuple(i - i % stride for i in position)
            neighbours = [cell_start if is_grid else (*position[:-1], position[-1] - 1)]
        if references := [y[:, *neighbour] for neighbour in neighbours if is_sample(neighbour)]:
            combine = {"max": np.max, "min": np.min}.get(sampling.criterion, np.mean)
            is_skipped[:, *position] = combine(references, 0) <= threshold
    return is_skipped
