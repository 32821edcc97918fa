"""The plain JAX forms of a convolution, none of which multiplies the zeros of a dilated input."""

import functools
import math
from collections.abc import Container, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from lutjax.ops.common.expressions import Expression
from lutjax.ops.common.geometry import (
    ConvGeometry,
    SpatialAxis,
    gather_rows,
    get_accumulator_dtype,
    interleave_phases,
    split_subkernels,
)
from lutjax.ops.common.loops import choose_block, map_blocks, sum_terms
from lutjax.ops.common.noinline import call_noinline
from lutjax.ops.common.target import CPU, Target
from lutjax.ops.common.xla_convolution import run_xla_conv
from lutjax.ops.conv.form import (
    Form,
    GroupwiseForm,
    count_input_rows,
    count_output_rows,
    estimate_loop_cost,
    estimate_matmul_cost,
    has_narrow_groups,
    repeat_per_filter,
)


class _TapsForm(Form):
    """One fused loop of multiply-adds, for groups too narrow for matrix products."""

    def supports(self, geometry: ConvGeometry) -> bool:
        return has_narrow_groups(geometry)

    def pack_weights(self, kernel: Array, geometry: ConvGeometry) -> Array:
        return kernel.reshape(-1, geometry.channels).astype(get_accumulator_dtype(kernel.dtype))

    def run(self, x: Array, packed_weights: Array, geometry: ConvGeometry) -> Array:
        features, dtype = geometry.features, packed_weights.dtype
        rows = call_noinline(lambda x: repeat_per_filter(x, geometry).astype(dtype), x)
        has_uniform_taps = all(axis.term_count == axis.tap_count for axis in geometry.axes)

        def compute_indices(term: Array) -> tuple[Array, Array]:
            position, tap = geometry.get_input_and_tap_indices(term // features)
            term = jnp.expand_dims(term, range(1, position.ndim))
            position = jnp.where(position < 0, -1, position * features + term % features)
            return position, term if has_uniform_taps else tap * features + term % features

        def compute_term(position: Array, tap: Array) -> Array:
            if not has_uniform_taps:
                # XLA materializes a gather that is broadcast, but fuses one of the full shape.
                tap = jnp.broadcast_to(tap, (geometry.batch, *tap.shape))
            return gather_rows(
                rows, position, lambda x: x * jnp.take(packed_weights, tap, axis=0, mode="clip")
            )

        return sum_terms(geometry.term_count * features, compute_indices, compute_term)

    def get_workspace_size(self, geometry: ConvGeometry) -> float:
        is_input_copied = geometry.features * geometry.filters > 1
        return is_input_copied * count_input_rows(geometry) * geometry.features * geometry.channels

    def estimate_cost(self, geometry: ConvGeometry) -> float:
        term_count = 1.3 * geometry.term_count * geometry.features
        loop_cost = estimate_loop_cost(count_output_rows(geometry), geometry.channels, term_count)
        copy_cost = 0.3 * self.get_workspace_size(geometry)
        return copy_cost + loop_cost


class _ScatterForm(GroupwiseForm):
    """One matrix product of every input with every tap, from which each output sums its terms."""

    def pack_group(self, kernel: Array, geometry: ConvGeometry) -> Array:
        return jnp.moveaxis(kernel, -2, 0).reshape(geometry.features, -1)

    def run_group(self, x: Array, packed_weights: Array, geometry: ConvGeometry) -> Array:
        tap_count = geometry.tap_count
        rows = x.reshape(-1, geometry.features)
        products = run_xla_conv(rows, packed_weights, (), geometry.precision)
        if geometry.is_pointwise:
            return products
        products = products.reshape(geometry.batch, -1, geometry.filters)

        def compute_indices(term: Array) -> list[Array]:
            position, tap = geometry.get_input_and_tap_indices(term)
            return [jnp.where(position < 0, -1, position * tap_count + tap)]

        gather_products = functools.partial(gather_rows, products)
        return sum_terms(geometry.term_count, compute_indices, gather_products)

    def get_workspace_size(self, geometry: ConvGeometry) -> float:
        if geometry.is_pointwise:
            return 0
        return count_input_rows(geometry) * geometry.tap_count * geometry.channels

    def estimate_cost(self, geometry: ConvGeometry) -> float:
        groups, filters = geometry.groups, geometry.filters
        column_count = geometry.tap_count * filters
        matmul_cost = estimate_matmul_cost(
            groups, count_input_rows(geometry), geometry.features, column_count
        )
        sum_cost = estimate_loop_cost(
            count_output_rows(geometry) * groups, filters, 2 * geometry.term_count
        )
        return matmul_cost if geometry.is_pointwise else matmul_cost + sum_cost


class _MergedForm(GroupwiseForm):
    """One XLA convolution, whose filters are the concatenated sub-kernels of all phases."""

    def supports(self, geometry: ConvGeometry) -> bool:
        # Padding sub-kernels with zeros would waste work, and turn infinite inputs into NaN.
        has_full_subkernels = all(
            axis.tap_count == axis.subkernel_size * axis.phase_count and not axis.tap_runs
            for axis in geometry.axes
        )
        is_transposed = geometry.input_dilation > 1
        return has_full_subkernels and geometry.groups == 1 and is_transposed

    def pack_group(self, kernel: Array, geometry: ConvGeometry) -> Array:
        return split_subkernels(kernel, geometry).reshape(
            *[axis.subkernel_size for axis in geometry.axes], geometry.features, -1
        )

    def run_group(self, x: Array, packed_weights: Array, geometry: ConvGeometry) -> Array:
        axes = list(map(_make_subkernel_axis, geometry.axes))
        phases = run_xla_conv(x, packed_weights, axes, geometry.precision)
        return interleave_phases(phases, geometry)

    def get_workspace_size(self, geometry: ConvGeometry) -> float:
        return self._count_windows(geometry) * geometry.phase_count * geometry.filters

    def estimate_cost(self, geometry: ConvGeometry) -> float:
        subkernel_size = geometry.subkernel_size
        column_count = geometry.phase_count * geometry.filters
        matmul_cost = estimate_matmul_cost(
            1, self._count_windows(geometry), subkernel_size * geometry.features, column_count
        )
        slowdown = 5 if len(geometry.axes) > 2 and subkernel_size > 1 else 1.1
        interleave_cost = estimate_loop_cost(count_output_rows(geometry), geometry.filters)
        return slowdown * matmul_cost + interleave_cost

    def _count_windows(self, geometry: ConvGeometry) -> int:
        axes = map(_make_subkernel_axis, geometry.axes)
        return geometry.batch * math.prod(axis.output_size for axis in axes)


class _FlippedForm(Form):
    """A dilated input and a reversed kernel, which XLA gives to cuDNN as a backward-data pass.

    Without the reversal XLA inserts the zeros itself.
    """

    def supports(self, geometry: ConvGeometry) -> bool:
        has_library_window = all(
            axis.stride == axis.dilation == 1 and not axis.tap_runs for axis in geometry.axes
        )
        return has_library_window and geometry.groups == 1 < geometry.input_dilation

    def pack_weights(self, kernel: Array, geometry: ConvGeometry) -> Array:
        # cuDNN's layout, `[features, *taps, filters]`. The barrier keeps both reversals.
        flipped = jnp.flip(kernel, range(len(geometry.axes)))
        return lax.optimization_barrier(jnp.moveaxis(flipped, -2, 0))

    def run(self, x: Array, packed_weights: Array, geometry: ConvGeometry) -> Array:
        rank = len(geometry.axes)
        spatial_axes = range(1, rank + 1)
        kernel = lax.rev(packed_weights, spatial_axes)
        layout = rank + 1, 0, *spatial_axes
        return run_xla_conv(x, kernel, geometry.axes, geometry.precision, 1, layout, x.dtype)

    def get_workspace_size(self, geometry: ConvGeometry) -> float:
        return 0

    def estimate_cost(self, geometry: ConvGeometry) -> float:
        return math.inf  # a CPU would multiply the zeros


def _make_subkernel_axis(axis: SpatialAxis) -> SpatialAxis:
    """Returns the axis of the fully padded, stride-1 convolution with one sub-kernel of `axis`."""
    padding = (axis.subkernel_size - 1) * axis.input_step
    output_size = axis.input_size + padding
    return SpatialAxis(
        axis.input_size, output_size, axis.subkernel_size, 1, axis.input_step, 1, padding
    )


FORMS: Mapping[str, Form] = {
    "taps": _TapsForm(),
    "scatter": _ScatterForm(),
    "merged": _MergedForm(),
    "flipped": _FlippedForm(),
}


def estimate_conv_costs(
    geometry: ConvGeometry, prepacked_forms: Container[str]
) -> dict[str, float]:
    """Returns the estimated time of each form that supports `geometry`.

    The estimates of `prepacked_forms` exclude the time to pack the weights.
    """
    costs, nominal = {}, geometry.nominal
    for name, form in FORMS.items():
        if form.supports(geometry):
            block, block_count = choose_block(nominal, form.get_workspace_size(nominal), CPU)
            copy_cost = (block_count > 1) * 0.25 * math.prod(nominal.output_shape)
            packing_cost = (name not in prepacked_forms) * 0.3 * form.get_packed_size(nominal)
            costs[name] = block_count * form.estimate_cost(block) + copy_cost + packing_cost
    return costs


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def convolve(
    x: Array,
    packed_weights: Array,
    epilogue_operands: Sequence[Array],
    geometry: ConvGeometry,
    form_name: str,
    epilogue: Expression,
    target: Target,
) -> Array:
    """Returns `epilogue(convolution, *epilogue_operands)`, in float32 or wider.

    `packed_weights` must have been packed by the form `FORMS[form_name]`.
    """
    form = FORMS[form_name]

    def run_block(x: Array, block: ConvGeometry) -> Array:
        y = form.run(x, packed_weights, block)
        y = y.astype(get_accumulator_dtype(y.dtype))
        return epilogue(y, *map(jnp.ravel, epilogue_operands))

    x = x.astype(jnp.promote_types(x.dtype, packed_weights.dtype))
    workspace_size = form.get_workspace_size(geometry)
    y = call_noinline(lambda x: map_blocks(run_block, x, geometry, workspace_size, target), x)
    return y.reshape(geometry.output_shape)


@functools.partial(jax.jit, static_argnums=1)
def sum_windows(x: Array, geometry: ConvGeometry) -> Array:
    """Returns the depthwise convolution of `x` with a kernel of ones."""
    dtype = get_accumulator_dtype(x.dtype)

    def compute_sums(x: Array) -> Array:
        rows = x.reshape(geometry.batch, -1, geometry.channels)
        total = sum_terms(
            geometry.term_count,
            lambda term: geometry.get_input_and_tap_indices(term)[:1],
            lambda position: gather_rows(rows, position, lambda x: x.astype(dtype)),
        )
        return total.reshape(geometry.output_shape)

    return call_noinline(compute_sums, x)
