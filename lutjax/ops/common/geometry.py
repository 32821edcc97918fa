"""Convolution geometry: the pairs of input element and kernel tap that contribute to each output.

Along one axis, output `o` applies tap `t` at position `o * stride + t * dilation - padding_low` of
the dilated input, which has `input_dilation - 1` zeros between its elements. Only one tap in every
`period` is aligned with an element. Those taps are the output's sub-kernel, and the index of the
first is its phase.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.ops.common.noinline import call_noinline

# An axis with at most this many (output, tap) pairs has its indices computed on the host, because
# XLA would compile ten loops for them.
_MAX_HOST_INDEX_COUNT = 2**11
# Indices for more taps would be a large constant in the program.
_MAX_HOST_TAP_COUNT = 49


@dataclasses.dataclass(frozen=True)
class SpatialAxis:
    """One spatial axis of a convolution.

    Attributes:
        input_size: the input's size, before dilation and padding.
        output_size: the output's size.
        tap_count: the kernel's size.
        stride: the window stride.
        dilation: the kernel (rhs) dilation.
        input_dilation: the input (lhs) dilation.
        padding_low: the padding before the input. It may be negative, or a traced scalar.
        tap_runs: if `(length, period)`, only the first `length` taps of every `period` exist.
    """

    input_size: int
    output_size: int
    tap_count: int
    stride: int = 1
    dilation: int = 1
    input_dilation: int = 1
    padding_low: Any = 0
    tap_runs: tuple[int, int] | None = None

    @property
    def span(self) -> int:
        """The size of the dilated kernel."""
        return (self.tap_count - 1) * self.dilation + 1

    @property
    def padding_high(self) -> int:
        """The padding after the input. Fewer than `stride` unread inputs need no cropping."""
        last_position = (self.output_size - 1) * self.stride + self.span - 1
        padding = last_position - (self.input_size - 1) * self.input_dilation - self.padding_low
        return 0 if isinstance(padding, int) and -self.stride < padding < 0 else padding

    @property
    def period(self) -> int:
        """The distance between consecutive taps of a sub-kernel."""
        return self.input_dilation // math.gcd(self.input_dilation, self.dilation)

    @property
    def phase_count(self) -> int:
        """The number of non-empty sub-kernels."""
        return min(self.period, self.tap_count)

    @property
    def subkernel_size(self) -> int:
        """The number of taps in the longest sub-kernel."""
        return -(-self.tap_count // self.period)

    @property
    def input_step(self) -> int:
        """The distance between the input indices of consecutive taps of a sub-kernel."""
        return self.dilation // math.gcd(self.input_dilation, self.dilation)

    @property
    def term_count(self) -> int:
        """The maximum number of products that are summed in one output."""
        if jax.export.is_symbolic_dim(self.input_size):
            return self.subkernel_size
        return min(self.subkernel_size, -(-self.input_size // self.input_step))

    @property
    def is_on_host(self) -> bool:
        """Whether its indices are computed on the host, as NumPy arrays."""
        is_static = all(
            isinstance(size, int) for size in (self.input_size, self.output_size, self.padding_low)
        )
        return is_static and self.output_size * self.tap_count <= _MAX_HOST_INDEX_COUNT

    def locate_phases(self) -> tuple[Array, Array]:
        """Returns each output's phase, or -1 if it has none, and the input index of that tap."""
        origin, offset = self._get_window_starts()
        phase, has_phase = self.compute_phases(offset)
        start = ((offset + phase * self.dilation) // self.input_dilation).astype(jnp.int32) + origin
        return _mask_indices(has_phase & (phase < self.tap_count), phase.astype(jnp.int32)), start

    def compute_phases(self, offsets: Any) -> tuple[Any, Any]:
        """Returns the phase of windows at `offsets` from an input element, and whether it exists.

        `offsets` are non-negative integers: an array, or the `Value` of a kernel.
        """
        gcd, inverse = self.input_dilation // self.period, pow(-self.input_step, -1, self.period)
        return offsets // gcd % self.period * inverse % self.period, offsets % gcd == 0

    def get_input_and_tap_indices(self, term_indices: Array | np.ndarray) -> tuple[Array, Array]:
        """Returns the input and tap indices of the given terms of each output.

        Both are `[len(term_indices), outputs]`, with -1 where an output has no such term.
        """
        phase, start = self.locate_phases()
        term = term_indices[:, None]
        if self.term_count < self.subkernel_size:
            term = term - (start // self.input_step).clip(max=0)
        position, tap = start + term * self.input_step, phase + term * self.period
        is_valid = (
            (phase >= 0) & (tap < self.tap_count) & (position >= 0) & (position < self.input_size)
        )
        if self.tap_runs:
            is_valid &= tap % self.tap_runs[1] < self.tap_runs[0]
        return _mask_indices(is_valid, position), _mask_indices(is_valid, tap)

    def get_tap_input_indices(self) -> Array:
        """Returns the input index of each tap and output, `[taps, outputs]`, or -1 if none."""
        origin, offset = self._get_window_starts()
        offset = offset + np.arange(self.tap_count, dtype=np.uint32)[:, None] * self.dilation
        position = (offset // self.input_dilation).astype(jnp.int32) + origin
        is_valid = (
            (offset % self.input_dilation == 0) & (position >= 0) & (position < self.input_size)
        )
        return _mask_indices(is_valid, position)

    def transpose(self) -> "SpatialAxis":
        """Returns the axis that maps the outputs back to the inputs, with a reversed kernel."""
        sizes, low = (
            (self.output_size, self.input_size, self.tap_count),
            self.span - 1 - self.padding_low,
        )
        return SpatialAxis(*sizes, self.input_dilation, self.dilation, self.stride, low)

    def _get_window_starts(self) -> tuple[Array, Array]:
        """Returns an input index, and each window's offset from that element in the dilated input.

        The offsets are unsigned, because XLA does not vectorise signed division.
        """
        origin, first_offset = divmod(-self.padding_low, self.input_dilation)
        xp: ModuleType = np if self.is_on_host else jnp
        offsets = xp.arange(self.output_size, dtype=np.uint32) * self.stride
        return xp.asarray(origin, np.int32), offsets + xp.asarray(first_offset, np.uint32)


def _mask_indices(is_valid: Array, indices: Array) -> Array:
    """Returns `indices` with -1 where `is_valid` is false. NumPy arrays stay on the host."""
    return is_valid.__array_namespace__().where(is_valid, indices, -1)


def _make_product_property(
    get_size: Callable[[SpatialAxis], int],
) -> functools.cached_property[int]:
    return functools.cached_property(lambda geometry: math.prod(map(get_size, geometry.axes)))


@dataclasses.dataclass(frozen=True)
class ConvGeometry:
    """A convolution of `[batch, *inputs, groups * features]` to `[batch, *outputs, channels]`.

    Its kernel is `[*taps, features, channels]`, and `channels` is `groups * filters`.
    """

    axes: tuple[SpatialAxis, ...]
    batch: int
    features: int
    filters: int
    groups: int = 1
    precision: Any = None

    @property
    def channels(self) -> int:
        return self.groups * self.filters

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, *self.input_sizes, self.groups * self.features)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.batch, *self.output_sizes, self.channels)

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return (*self.kernel_size, self.features, self.channels)

    @property
    def is_symbolic(self) -> bool:
        """Whether any size is a symbolic dimension of `jax.export`."""
        sizes = (self.batch, *self.input_sizes, *self.output_sizes)
        return any(map(jax.export.is_symbolic_dim, sizes))

    @property
    def is_pointwise(self) -> bool:
        """Whether each output has one tap, which reads the input at the same position."""
        return all(
            isinstance(a.padding_low, int)
            and a == SpatialAxis(a.input_size, a.input_size, 1, dilation=a.dilation)
            for a in self.axes
        )

    @property
    def nominal(self) -> "ConvGeometry":
        """This geometry with typical sizes instead of symbolic ones, for cost estimates."""
        axes = tuple(
            dataclasses.replace(
                axis,
                input_size=32,
                output_size=-(-32 * axis.input_dilation // axis.stride),
                padding_low=axis.span // 2
                if jax.export.is_symbolic_dim(axis.padding_low)
                else axis.padding_low,
            )
            if jax.export.is_symbolic_dim(axis.input_size)
            else axis
            for axis in self.axes
        )
        batch = 8 if jax.export.is_symbolic_dim(self.batch) else self.batch
        return dataclasses.replace(self, axes=axes, batch=batch)

    @property
    def input_sizes(self) -> tuple[int, ...]:
        return tuple(axis.input_size for axis in self.axes)

    @property
    def output_sizes(self) -> tuple[int, ...]:
        return tuple(axis.output_size for axis in self.axes)

    @property
    def kernel_size(self) -> tuple[int, ...]:
        return tuple(axis.tap_count for axis in self.axes)

    # Products over the spatial axes.
    input_count = _make_product_property(lambda axis: axis.input_size)
    output_count = _make_product_property(lambda axis: axis.output_size)
    tap_count = _make_product_property(lambda axis: axis.tap_count)
    term_count = _make_product_property(lambda axis: axis.term_count)
    phase_count = _make_product_property(lambda axis: axis.phase_count)
    subkernel_size = _make_product_property(lambda axis: axis.subkernel_size)
    stride = _make_product_property(lambda axis: axis.stride)
    input_dilation = _make_product_property(lambda axis: axis.input_dilation)

    @property
    def max_index(self) -> int:
        """An upper bound on one batch item's flat indices, which the forms store in 32 bits."""
        flat_bound = self.input_count * max(self.tap_count, self.features)
        axis_bounds = (
            max(a.output_size * a.stride + a.span + abs(a.padding_low), a.period**2)
            for a in self.axes
        )
        return max(flat_bound, self.tap_count * self.features, *axis_bounds)

    def transpose(self) -> "ConvGeometry":
        """Returns the geometry that maps the cotangent to the input's gradient."""
        axes = tuple(axis.transpose() for axis in self.axes)
        return dataclasses.replace(self, axes=axes, features=self.filters, filters=self.features)

    def get_input_and_tap_indices(self, term_indices: Array | np.ndarray) -> tuple[Array, Array]:
        """Returns the flat input and tap indices of the given terms of each output.

        Both are `[len(term_indices), *outputs]`, with -1 where an output has no such term.
        """

        def get_axis_indices(coordinates: Iterable[Array]) -> list[tuple[Array, Array]]:
            return list(map(SpatialAxis.get_input_and_tap_indices, self.axes, coordinates))

        term_counts = [axis.term_count for axis in self.axes]
        if isinstance(term_indices, np.ndarray) and all(axis.is_on_host for axis in self.axes):
            coordinates = np.array(np.unravel_index(term_indices, term_counts), np.int32)
            # The barrier prevents slow constant folding of the operations that follow.
            pairs = lax.optimization_barrier(get_axis_indices(coordinates))
        else:
            # Materialised, because fusion would repeat the divisions for every output.
            pairs = call_noinline(get_axis_indices, jnp.unravel_index(term_indices, term_counts))
        positions, taps = zip(*pairs, strict=True)
        flat_positions = flatten_indices(positions, self.input_sizes)
        return flat_positions, flatten_indices(taps, self.kernel_size)


def compute_patch_indices(geometry: ConvGeometry) -> Array:
    """Returns the flat input index that each tap of each output reads, as `[outputs, taps]`."""
    tap_indices = np.unravel_index(np.arange(geometry.tap_count), geometry.kernel_size)
    axis_indices = [axis.get_tap_input_indices() for axis in geometry.axes]
    if geometry.tap_count > _MAX_HOST_TAP_COUNT:
        axis_indices = list(map(jnp.asarray, axis_indices))
    axis_indices = [indices[taps] for indices, taps in zip(axis_indices, tap_indices, strict=True)]
    return flatten_indices(axis_indices, geometry.input_sizes).reshape(geometry.tap_count, -1).T


def flatten_indices(indices: Sequence[Array], sizes: Sequence[int]) -> Array:
    """Combines per-axis indices into row-major flat indices.

    Args:
        indices: one `[count, outputs]` array for each axis.
        sizes: the size of each indexed axis.

    Returns:
        `[count, *outputs]`, with -1 where the index of any axis is -1.
    """
    flat, *inner_indices = indices
    for index, size in zip(inner_indices, sizes[1:], strict=True):
        outer, inner = flat[..., None], jnp.expand_dims(index, range(1, flat.ndim))
        flat = jnp.where((outer < 0) | (inner < 0), -1, outer * size + inner)
    return flat


def gather_rows(
    rows: Array, index: Array, transform: Callable[[Array], Array] = lambda x: x
) -> Array:
    """Gathers rows and applies `transform` to them.

    Args:
        rows: `[batch, row_count, channels]`.
        index: row indices of any shape, or -1.
        transform: applied to the gathered rows, before they are masked.

    Returns:
        `[batch, *index.shape, channels]`, with 0 where `index` is -1.
    """
    return jnp.where(
        index[..., None] >= 0, transform(jnp.take(rows, index, axis=1, mode="clip")), 0
    )


def transpose_kernel(kernel: Array, groups: int) -> Array:
    """Returns the transposed geometry's kernel: reversed, with features and filters swapped."""
    *taps, features, channels = kernel.shape
    grouped = jnp.flip(kernel, range(len(taps))).reshape(*taps, features, groups, -1)
    return grouped.swapaxes(-1, -3).reshape(*taps, channels // groups, groups * features)


def split_subkernels(kernel: Array, geometry: ConvGeometry) -> Array:
    """Splits a `[*taps, features, channels]` kernel into its sub-kernels.

    Returns:
        `[*subkernel_sizes, features, *phases, channels]`. Short sub-kernels are padded with zeros.
        The phases are in descending order, as they occur along the output.
    """
    rank = len(geometry.axes)
    padding = [
        (0, axis.subkernel_size * axis.phase_count - axis.tap_count) for axis in geometry.axes
    ]
    shape = [size for axis in geometry.axes for size in (axis.subkernel_size, axis.phase_count)]
    kernel = jnp.pad(kernel, [*padding, (0, 0), (0, 0)]).reshape(*shape, *kernel.shape[rank:])
    kernel = jnp.flip(kernel, range(1, 2 * rank, 2))
    return kernel.transpose(*range(0, 2 * rank + 1, 2), *range(1, 2 * rank + 2, 2))


def interleave_phases(phases: Array, geometry: ConvGeometry) -> Array:
    """Interleaves the results of the sub-kernels into the convolution's output.

    Args:
        phases: `[batch, *window_counts, phases * filters]`. Along each axis, the first window is
            the one whose last tap reads the first input element.
        geometry: the geometry of the convolution.
    """
    rank, (batch, *window_counts, _) = len(geometry.axes), phases.shape
    y = phases.reshape(
        batch, *window_counts, *[axis.phase_count for axis in geometry.axes], geometry.filters
    )
    y = y.transpose(0, *(n + offset for n in range(rank) for offset in (1, 1 + rank)), -1)
    for dimension, axis in enumerate(geometry.axes, 1):
        y = lax.collapse(y, dimension, dimension + 2)
        first = axis.subkernel_size * axis.period - 1 - axis.padding_low
        end = first + (axis.output_size - 1) * axis.stride + 1
        is_static = all(isinstance(size, int) for size in (end, y.shape[dimension]))
        is_ordered = axis.dilation == 1 and axis.phase_count == axis.period
        if is_static and is_ordered and 0 <= first < end <= y.shape[dimension]:
            y = lax.slice_in_dim(y, first, end, axis.stride, dimension)  # twice as fast as a gather
            continue
        phase, start = axis.locate_phases()
        index = (
            (start + (axis.subkernel_size - 1) * axis.input_step + 1) * axis.phase_count - 1 - phase
        )
        is_valid = (phase >= 0) & (index >= 0) & (index < y.shape[dimension])
        is_valid = jnp.expand_dims(is_valid, range(1, y.ndim - dimension))
        y = jnp.where(is_valid, jnp.take(y, index, axis=dimension, mode="clip"), 0)
    return y


def upsample_axis(axis: SpatialAxis, factor: int) -> SpatialAxis:
    """Folds nearest-neighbour upsampling by `factor` into the convolution that follows it.

    Returns:
        The axis of a transposed convolution, which reads the input before the upsampling and has
        the same output as `axis`. `sum_taps` computes its kernel.
    """
    if factor == 1:
        return axis
    inputs, taps, low = (
        axis.input_size // factor,
        axis.span + factor - 1,
        axis.padding_low + factor - 1,
    )
    # The zeros between dilated taps would turn an infinite input into NaN.
    tap_runs = (factor, axis.dilation) if axis.dilation > factor and axis.tap_count > 1 else None
    return SpatialAxis(inputs, axis.output_size, taps, axis.stride, 1, factor, low, tap_runs)


def sum_taps(kernel: Array, factors: Sequence[int], dilations: Sequence[int]) -> Array:
    """Returns the kernel for `upsample_axis`, summing the taps that read copies of one input."""
    for axis, (factor, dilation) in enumerate(zip(factors, dilations, strict=True)):
        if factor > 1:
            kernel = kernel.astype(get_accumulator_dtype(kernel.dtype))
            config, copies = [(0, 0, 0)] * kernel.ndim, []
            for shift in range(factor):
                config[axis] = (shift, factor - 1 - shift, dilation - 1)
                copies.append(lax.pad(kernel, jnp.zeros((), kernel.dtype), config))
            kernel = sum(copies[1:], copies[0])
    return kernel


def get_accumulator_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which to sum elements of `dtype`: float32 if `dtype` is narrower."""
    return jnp.dtype(jnp.float32) if dtype.itemsize < 4 else dtype
