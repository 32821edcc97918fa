"""The interface of the plain JAX convolution algorithms ("forms"), and their cost model.

Costs are estimated nanoseconds on two x86 cores. They only select the forms to time, or the form
to run where timing is unavailable.
"""

import abc
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from lutjax.ops.common.geometry import ConvGeometry


class Form(abc.ABC):
    """A convolution algorithm in two stages: packing the weights, and applying them."""

    def supports(self, geometry: ConvGeometry) -> bool:
        return True

    @abc.abstractmethod
    def pack_weights(self, kernel: Array, geometry: ConvGeometry) -> Array:
        """Returns the packed weights, which are valid for every input size and padding."""

    @abc.abstractmethod
    def run(self, x: Array, packed_weights: Array, geometry: ConvGeometry) -> Array:
        """Returns the convolution, with channels last and the other axes in any shape."""

    @abc.abstractmethod
    def get_workspace_size(self, geometry: ConvGeometry) -> float:
        """Returns the element count of the temporaries of `run`."""

    @abc.abstractmethod
    def estimate_cost(self, geometry: ConvGeometry) -> float:
        """Returns the estimated time of `run`."""

    def get_packed_size(self, geometry: ConvGeometry) -> int:
        """Returns the element count of the packed weights."""
        return math.prod(geometry.kernel_shape)


class GroupwiseForm(Form):
    """A form that is implemented for one feature group, and mapped over the groups."""

    @abc.abstractmethod
    def pack_group(self, kernel: Array, geometry: ConvGeometry) -> Array: ...

    @abc.abstractmethod
    def run_group(self, x: Array, packed_weights: Array, geometry: ConvGeometry) -> Array: ...

    def pack_weights(self, kernel: Array, geometry: ConvGeometry) -> Array:
        pack_groups = jax.vmap(lambda group_kernel: self.pack_group(group_kernel, geometry), -2)
        return pack_groups(split_groups(kernel, geometry))

    def run(self, x: Array, packed_weights: Array, geometry: ConvGeometry) -> Array:
        if geometry.groups == 1:
            return self.run_group(x, packed_weights[0], geometry)
        run_groups = jax.vmap(lambda x, weights: self.run_group(x, weights, geometry), (-2, 0), -2)
        return lax.collapse(run_groups(split_groups(x, geometry), packed_weights), -2)


def split_groups(array: Array, geometry: ConvGeometry) -> Array:
    """Splits the last axis into `[groups, -1]`."""
    return array.reshape(*array.shape[:-1], geometry.groups, -1)


def repeat_per_filter(x: Array, geometry: ConvGeometry) -> Array:
    """Returns `x` as `[batch, inputs * features, channels]`, repeating each group per filter."""
    x = split_groups(x.reshape(geometry.batch, -1, x.shape[-1]), geometry).swapaxes(-1, -2)
    return jnp.repeat(x, geometry.filters, -1).reshape(geometry.batch, -1, geometry.channels)


def has_narrow_groups(geometry: ConvGeometry) -> bool:
    """Whether the groups are narrow enough for a fused loop to compete with matrix products."""
    return geometry.features * geometry.filters <= 64 or geometry.features <= 4


def count_input_rows(geometry: ConvGeometry) -> int:
    """Returns the count of spatial input positions in the whole batch."""
    return geometry.batch * geometry.input_count


def count_output_rows(geometry: ConvGeometry) -> int:
    """Returns the count of spatial output positions in the whole batch."""
    return geometry.batch * geometry.output_count


def estimate_matmul_cost(
    matmul_count: int, row_count: float, inner_size: float, column_count: int
) -> float:
    """Returns the estimated time of `matmul_count` matrix products of one shape.

    Each product packs its right operand, and computes 16 columns at a time.
    """
    padded_columns = -(-column_count // 16) * 16
    return 3000 + matmul_count * (150 + (row_count + 48) * (inner_size + 8) * padded_columns / 225)


def estimate_loop_cost(row_count: float, width: int, term_count: float = 1) -> float:
    """Returns the estimated time of a fused loop that writes `row_count` rows.

    Each of them is computed from `term_count` rows of `width` elements.
    """
    vector_count = width // 8 + width % 8
    return 1000 + row_count * (term_count * (0.25 + 0.17 * vector_count) + 0.3 * vector_count)
