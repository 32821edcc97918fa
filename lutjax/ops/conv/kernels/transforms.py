"""The transforms of Winograd's algorithm, which multiplies polynomials at a few points.

A tile of `m` outputs of an `r`-tap filter takes `m + r - 1` multiplications, and not `m * r`. Each
phase of a transposed convolution is such a filter, and so is each residue of a dilated one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from lutjax.codegen.functions import multiply_add
from lutjax.codegen.values import Value
from lutjax.ops.common.geometry import SpatialAxis

# By point count, the magnitudes of the pairs of opposite points. An even count also has 0, and the
# last point is infinity. They minimise the growth of rounding errors among multiples of 1/8.
_PAIRED_POINTS = {
    3: (0.625,),
    4: (1,),
    5: (0.375, 1.25),
    6: (0.625, 1.625),
    7: (0.25, 0.875, 1.75),
    8: (0.5, 1, 2),
}
POINT_COUNTS = tuple(_PAIRED_POINTS)
# The largest ratio of a tile's rounding error to that of a direct sum, for independent values.
_MAX_ERROR_GROWTH = 15
_MAX_TRANSFORMED_AXES = 2


@dataclasses.dataclass(frozen=True)
class AxisTransform:
    """Winograd's algorithm along one axis. With one point, the axis is summed directly.

    Attributes:
        tile_size: the outputs of a tile.
        tap_count: the taps that one product covers.
        product_count: the products that are summed, for consecutive tiles, to cover a sub-kernel.
    """

    tile_size: int
    tap_count: int
    product_count: int

    @property
    def point_count(self) -> int:
        return self.tile_size + self.tap_count - 1

    @property
    def pairs(self) -> range:
        """The index of the positive point of each pair. The negative one follows it."""
        return range(0, 2 * len(_PAIRED_POINTS.get(self.point_count, ())), 2)

    @property
    def monitored_points(self) -> list[int]:
        """One point of each pair, and the others. Together they depend on every input and tap."""
        return [index for index in range(self.point_count) if index - 1 not in self.pairs]

    @functools.cached_property
    def matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The matrices from inputs to points, from taps to points, and from points to outputs."""
        count = self.point_count
        points = [sign * x for x in _PAIRED_POINTS.get(count, ()) for sign in (1, -1)] + [0] * (
            1 - count % 2
        )

        def evaluate_at_points(size: int) -> np.ndarray:
            return np.vstack(
                [np.vander(np.array(points, float), size, increasing=True), np.eye(size)[-1]]
            )

        inputs = np.linalg.inv(evaluate_at_points(count)).T
        # The last coefficient of each row becomes 1, which saves a multiplication.
        scales = np.array([[row[np.abs(row) > 1e-9][-1]] for row in inputs])
        return (
            (inputs / scales).round(12),
            evaluate_at_points(self.tap_count) * scales,
            evaluate_at_points(self.tile_size).T,
        )

    @property
    def point_variances(self) -> np.ndarray:
        """The variance of each point's product over that of an output, for independent values."""
        inputs, taps, _ = self.matrices
        return (inputs**2).sum(1) * (taps**2).sum(1) / self.tap_count

    def transform_inputs(self, inputs: Sequence[Value]) -> list[Value]:
        matrix, results = self.matrices[0], []
        for index in self.pairs:
            # Opposite points share their even and odd terms.
            even, odd = ((matrix[index] + sign * matrix[index + 1]) / 2 for sign in (1, -1))
            scale = float(odd[odd != 0][-1])
            shared, opposed = _combine(even, inputs), _combine(odd / scale, inputs)
            results += [multiply_add(opposed, sign * scale, shared) for sign in (1, -1)]
        return results + [_combine(row, inputs) for row in matrix[len(results) :]]

    def transform_outputs(self, products: Sequence[Value]) -> list[Value]:
        kept = self.monitored_points
        sums, differences = list(products), list(products)
        for index in self.pairs:
            sums[index] = products[index] + products[index + 1]
            differences[index] = products[index] - products[index + 1]
        return [
            _combine(row[kept], [(differences if power % 2 else sums)[index] for index in kept])
            for power, row in enumerate(self.matrices[2])
        ]


def _combine(coefficients: np.ndarray, values: Sequence[Value]) -> Value:
    terms = [(float(c), value) for c, value in zip(coefficients, values, strict=True) if c]
    (coefficient, value), *other_terms = sorted(terms, key=lambda term: term[0] != 1)
    total = value * coefficient
    for coefficient, value in other_terms:
        total = total + value if coefficient == 1 else multiply_add(value, coefficient, total)
    return total


def apply_along_axes(
    functions: Sequence[Callable[[Sequence[Value]], list[Value]]],
    shape: Sequence[int],
    load: Callable[[int], Value],
    store: Callable[[int, Value], None],
) -> None:
    """Applies one function along each of two axes, with few values alive at a time.

    `load` and `store` take row-major flat indices.
    """
    height, width = shape
    columns = [
        functions[0]([load(row * width + column) for row in range(height)])
        for column in range(width)
    ]
    for index, row in enumerate(zip(*columns, strict=True)):
        for column, value in enumerate(results := functions[1](row)):
            store(index * len(results) + column, value)


def build_transforms(
    axes: Sequence[SpatialAxis], point_count: int
) -> tuple[AxisTransform, ...] | None:
    """Returns the transform of each axis, or None if the algorithm does not apply.

    It depends on no input size or padding, so packed weights serve them all.
    """
    if any(a.stride > 1 or a.tap_runs or a.phase_count < a.input_dilation for a in axes):
        return None
    indices = [i for i, axis in enumerate(axes) if axis.subkernel_size > 1][-_MAX_TRANSFORMED_AXES:]
    transforms = [_make_transform(1, 1, axis.subkernel_size) for axis in axes]
    for index in indices:
        if (size := axes[index].subkernel_size) < point_count:
            transforms[index] = _make_transform(point_count - size + 1, size, 1)
        elif point_count % 2:
            tile_size = (point_count + 1) // 2
            transforms[index] = _make_transform(tile_size, tile_size, -(-size // tile_size))
        else:
            return None
    growth = math.prod(
        math.sqrt((t.matrices[2] ** 2 @ t.point_variances).max()) for t in transforms
    )
    return tuple(transforms) if indices and growth <= _MAX_ERROR_GROWTH else None


_make_transform = functools.cache(AxisTransform)
