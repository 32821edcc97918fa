"""Kernel gradients: for each tap, the sum of the inputs that it reads times the cotangent."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from lutjax.ops.common.geometry import (
    ConvGeometry,
    compute_patch_indices,
    gather_rows,
    get_accumulator_dtype,
    transpose_kernel,
)
from lutjax.ops.common.loops import sum_arrays, sum_blocks
from lutjax.ops.common.noinline import call_noinline
from lutjax.ops.common.target import Target
from lutjax.ops.conv.form import (
    count_output_rows,
    estimate_loop_cost,
    estimate_matmul_cost,
    has_narrow_groups,
    repeat_per_filter,
    split_groups,
)

# The count of consecutive outputs that the "taps" form sums in its fused loop, at most.
_MAX_CHUNK_SIZE = 28


def estimate_gradient_costs(geometry: ConvGeometry) -> dict[str, float]:
    """Returns the estimated time of each kernel gradient form that supports `geometry`."""
    return _estimate_costs(geometry.transpose() if _is_cheaper_transposed(geometry) else geometry)


def _is_cheaper_transposed(geometry: ConvGeometry) -> bool:
    """Whether to swap the input and the cotangent, so that the sum runs over the undilated one."""
    transposed_cost = min(_estimate_costs(geometry.transpose()).values())
    return transposed_cost < 0.8 * min(_estimate_costs(geometry).values())


def _estimate_costs(geometry: ConvGeometry) -> dict[str, float]:
    row_count, tap_count = count_output_rows(geometry), geometry.tap_count
    features, filters, groups = geometry.features, geometry.filters, geometry.groups
    min_width, max_width = sorted((tap_count * features, filters))
    costs = {
        "patches": estimate_loop_cost(row_count * tap_count * groups, features)
        + estimate_matmul_cost(groups, min_width, row_count, max_width)
        + 0.3 * row_count * groups * min_width
    }
    if has_narrow_groups(geometry):
        copy_cost = (features * filters > 1) * 0.3 * geometry.batch * geometry.input_count
        chunk_count = row_count * tap_count * features / _MAX_CHUNK_SIZE
        loop_cost = estimate_loop_cost(chunk_count, geometry.channels, 1.7 * _MAX_CHUNK_SIZE)
        costs["taps"] = copy_cost * features * geometry.channels + loop_cost
    return costs


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def compute_kernel_gradient(
    x: Array, cotangent: Array, geometry: ConvGeometry, form: str, target: Target
) -> Array:
    """Returns the kernel gradient, `[*taps, features, channels]`, in float32 or wider."""
    if _is_cheaper_transposed(geometry):
        gradient = compute_kernel_gradient(cotangent, x, geometry.transpose(), form, target)
        return transpose_kernel(gradient, geometry.groups)
    run_form = {"taps": _run_taps_form, "patches": _run_patches_form}[form]
    patches_size = count_output_rows(geometry) * geometry.tap_count * geometry.features
    if form == "patches":
        workspace_size = 0 if geometry.is_pointwise else patches_size * geometry.groups
    else:
        copy_size = (geometry.features * geometry.filters > 1) * x.size * geometry.filters
        workspace_size = copy_size + patches_size * geometry.channels // _MAX_CHUNK_SIZE
    gradient = call_noinline(
        lambda x, dy: sum_blocks(run_form, x, geometry, dy, workspace_size, target), x, cotangent
    )
    return gradient.reshape(geometry.kernel_shape)


def _run_taps_form(x: Array, geometry: ConvGeometry, cotangent: Array) -> Array:
    """Sums short chunks of outputs in one fused loop, then sums the chunks in one reduction."""
    dtype, features = get_accumulator_dtype(x.dtype), geometry.features
    output_count = geometry.output_count
    rows = call_noinline(lambda x: repeat_per_filter(x, geometry).astype(dtype), x)
    # A chunk size that divides the output count avoids a padded copy of the cotangent.
    sizes = range(_MAX_CHUNK_SIZE // 2, _MAX_CHUNK_SIZE + 1)
    chunk_size = min(max(sizes, key=lambda size: (output_count % size == 0, size)), output_count)
    padding = -output_count % chunk_size
    cotangent = cotangent.reshape(geometry.batch, output_count, geometry.channels)
    cotangent = jnp.pad(cotangent, ((0, 0), (0, padding), (0, 0)))

    def compute_indices() -> Array:
        index = call_noinline(lambda: compute_patch_indices(geometry))[..., None]
        index = jnp.where(index < 0, -1, index * features + jnp.arange(features, dtype=jnp.int32))
        index = jnp.pad(index.reshape(output_count, -1), ((0, padding), (0, 0)), constant_values=-1)
        return index.reshape(-1, chunk_size, index.shape[1])

    def sum_chunks(rows: Array, cotangent: Array, indices: Array) -> Array:
        chunks = cotangent.reshape(geometry.batch, -1, chunk_size, 1, geometry.channels)
        pairs = zip(jnp.unstack(indices, axis=1), jnp.unstack(chunks, axis=2), strict=True)
        total = sum_arrays(gather_rows(rows, index, factor.__mul__) for index, factor in pairs)
        return lax.collapse(total, 0, 2)

    return call_noinline(sum_chunks, rows, cotangent, call_noinline(compute_indices)).sum(0)


def _run_patches_form(x: Array, geometry: ConvGeometry, cotangent: Array) -> Array:
    """Gathers the input patch of each output, for one matrix product with the cotangent."""
    dtype = get_accumulator_dtype(x.dtype)

    def contract_rows(left: Array, right: Array) -> Array:
        return jnp.dot(left.T, right, precision=geometry.precision, preferred_element_type=dtype)

    def run_group(x: Array, cotangent: Array) -> Array:
        rows = x.reshape(geometry.batch, -1, geometry.features)
        if not geometry.is_pointwise:
            rows = gather_rows(rows, call_noinline(lambda: compute_patch_indices(geometry)))
        patches = rows.reshape(-1, math.prod(geometry.kernel_shape[:-1]))
        cotangent = cotangent.reshape(-1, geometry.filters)
        # XLA copies the left operand to transpose it, so the narrower one goes on the left.
        if patches.shape[1] <= cotangent.shape[1]:
            return call_noinline(contract_rows, patches, cotangent)
        return call_noinline(contract_rows, cotangent, patches).T

    if geometry.groups == 1:
        return run_group(x, cotangent)
    return jax.vmap(run_group, -2, -2)(split_groups(x, geometry), split_groups(cotangent, geometry))
