"""A convolution or a Dense layer over gathered rows, in canonical layout."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.graph.nodes import Value
from lutjax.graph.patterns.convolution import FLOAT_DTYPES, Convolution
from lutjax.methods.lookup.gathers.arithmetic import make_kernel_matrix
from lutjax.methods.lookup.gathers.gather_sum import GatherSum
from lutjax.methods.lookup.gathers.gather_term import (
    Embedding,
    GatherTerm,
    UnsupportedOperationError,
)
from lutjax.methods.lookup.gathers.lazy_expression import LazyExpression
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.common.hashing import compute_digest
from lutjax.ops.lookup.ngrams import MAX_NGRAM_ID_COUNT
from lutjax.ops.lookup.table import get_table_dtype


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LookupLayer:
    """A graph value that is a convolution of `input`, or `input` itself if there is no `kernel`.

    Attributes:
        input: `[batch, *spatial, features]`. Without `axes`, the batch can have several axes.
        output_order: the axes of `output`, in the order of the canonical layout.
        output_axes: the axis of `output` for each of `axes`, and then for the filters.
        kernel: `[features // groups, groups, taps * filters // groups]`.
    """

    input: GatherSum
    filter_count: int
    output: Value
    output_order: tuple[int, ...]
    axes: tuple[SpatialAxis, ...] = ()
    output_axes: tuple[int, ...] = ()
    kernel: LazyExpression | None = None
    group_count: int = 1
    precision: lax.PrecisionLike = None

    def __post_init__(self) -> None:
        if not self.lookup_terms:
            raise UnsupportedOperationError("reads no ids")

    @property
    def lookup_terms(self) -> list[GatherTerm]:
        return [term for term in self.input.terms if not term.is_dense]

    @property
    def dense_terms(self) -> list[GatherTerm]:
        return [term for term in self.input.terms if term.is_dense]

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(axis.tap_count for axis in self.axes)

    @property
    def rows_per_position(self) -> int:
        """The number of rows whose sum is the input vector at one position."""
        return sum(term.repeat_count * term.channel_count for term in self.lookup_terms)

    @property
    def reads_per_output(self) -> int:
        """The number of table entries whose sum is one output element."""
        return self.rows_per_position * math.prod(axis.subkernel_size for axis in self.axes)

    @property
    def dtype(self) -> np.dtype:
        return get_table_dtype(self.output.dtype)

    @property
    def can_use_ngrams(self) -> bool:
        term, *others = self.lookup_terms
        if others or term.scale_kind or term.sum_node or term.id_count > MAX_NGRAM_ID_COUNT:
            return False
        return all(axis.input_dilation == 1 for axis in self.axes)

    @property
    def embedding(self) -> Embedding | None:
        """The embedding whose rows the layer only sums, as a bag does. It serves as the table."""
        term, *others = self.input.terms
        embedding = term.embedding
        if self.kernel or others or not embedding or embedding.row is not term.row:
            return None
        is_whole = np.array_equal(term.columns, [range(self.filter_count)])
        return embedding if is_whole and embedding.matrix.dtype == self.dtype else None

    @property
    def table_key(self) -> str:
        """Equal for layers that can share a table."""
        rows_keys = sorted({term.rows_key for term in self.input.terms})
        layout = len(self.axes), self.can_use_ngrams, str(self.dtype), self.kernel is None
        return compute_digest(rows_keys, layout)

    @property
    def key(self) -> str:
        """Equal for layers that read the same columns of a table."""
        kernel_key = self.kernel and self.kernel.key
        return compute_digest(self.table_key, kernel_key, self.taps, self.filter_count)

    def restore_layout(self, result: Array) -> Array:
        """Converts a result in canonical layout to the layout of `output`."""
        result = result.reshape([self.output.shape[axis] for axis in self.output_order])
        return jnp.moveaxis(result, range(result.ndim), self.output_order)

    def make_products(self, term: GatherTerm) -> LazyExpression:
        """Returns the contribution of one of the term's rows to the output, `[taps, filters]`."""
        if self.kernel is None:
            products = term.expand_rows(self.filter_count).row
        else:
            products = term.multiply_row(self.kernel, self.group_count, self.input.feature_count)
        grouped_shape = self.group_count, math.prod(self.taps), -1

        def reshape_products(products: Array) -> Array:
            products = products.reshape(grouped_shape).swapaxes(0, 1)
            return products.reshape(-1, self.filter_count).astype(self.dtype)

        return LazyExpression("products", reshape_products, products)


def _fold_masks_for_ngrams(operand: GatherSum) -> GatherSum:
    """In a small vocabulary, represents masked positions by an additional id."""
    term, *others = operand.terms
    is_masked = term.scale_kind == "mask" and term.can_fold_masks and not others
    is_small = term.id_count < MAX_NGRAM_ID_COUNT
    return operand.map_terms(GatherTerm.fold_masks_into_rows) if is_masked and is_small else operand


def _is_provably_nonnegative(size: int) -> bool:
    try:
        return bool(size >= 0)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def make_identity_layer(value: Value, gather_sum: GatherSum) -> LookupLayer:
    """Returns the layer without a kernel that computes `value`, which equals `gather_sum`."""
    position_axes = [axis for axis, size in enumerate(gather_sum.feature_shape) if size == 1]
    permutation = (*position_axes, *gather_sum.feature_axes)
    transposed = gather_sum.transpose(permutation)
    batch_shape = tuple(value.shape[axis] for axis in position_axes) or (1,)
    return LookupLayer(
        input=_fold_masks_for_ngrams(transposed.reshape((*batch_shape, gather_sum.feature_count))),
        filter_count=gather_sum.feature_count,
        output=value,
        output_order=permutation,
    )


def make_convolution_layer(conv: Convolution, operand: GatherSum) -> LookupLayer:
    """Returns the layer for `conv`, whose input is `operand`.

    The kernel must cover the whole of any spatial axis that holds features, as in Kim's text CNN.

    Raises:
        UnsupportedOperationError: if a table cannot compute the convolution.
    """
    if conv.kernel.dtype not in FLOAT_DTYPES or conv.output.dtype not in FLOAT_DTYPES:
        raise UnsupportedOperationError(
            f"is {conv.kernel.dtype}; cast it to a real float dtype of 16 bits or more"
        )
    batch_axis, *spatial_axes, channel_axis = conv.input_axes
    # Indices into the spatial axes: those that hold features, and those that hold positions.
    covered = [i for i, axis in enumerate(spatial_axes) if operand.feature_shape[axis] != 1]
    sliding = [i for i in range(len(spatial_axes)) if i not in covered]
    is_covered = all(
        (axis.tap_count, axis.output_size, axis.dilation, axis.input_dilation, axis.padding_low)
        == (axis.input_size, 1, 1, 1, 0)
        for axis in (conv.axes[i] for i in covered)
    )
    if conv.batch_groups > 1 or operand.feature_shape[batch_axis] != 1 or not is_covered:
        raise UnsupportedOperationError(
            "slides along the features of an embedding; Lookup needs a kernel that covers them"
        )
    axes = tuple(conv.axes[i] for i in sliding)
    shapes = [axis.input_size for axis in axes], [axis.output_size for axis in axes]
    if not all(_is_provably_nonnegative(math.prod(shape)) for shape in shapes):
        raise UnsupportedOperationError(
            "has symbolic sizes that JAX cannot multiply; export it with static sizes"
        )
    position_axes = [batch_axis, *(spatial_axes[i] for i in sliding)]
    permutation = [*position_axes, channel_axis, *(spatial_axes[i] for i in covered)]
    operand = operand.convert_to_features([channel_axis]).transpose(permutation)
    operand = operand.reshape((*operand.shape[: len(position_axes)], operand.feature_count))

    *tap_axes, input_axis, filter_axis = conv.kernel_axes
    group_count, filter_count = conv.node.params["feature_group_count"], conv.kernel_shape[-1]
    if group_count > 1:
        operand.check_separable()
    contracted_axes = [input_axis, *(tap_axes[i] for i in covered)]
    permutation = [*contracted_axes, filter_axis, *(tap_axes[i] for i in sliding)]
    input_count = operand.feature_count // group_count
    matrix = make_kernel_matrix(conv.kernel, permutation, input_count, group_count, conv.output)

    def move_taps_first(matrix: Array) -> Array:
        by_filter = matrix.reshape(*matrix.shape[:2], filter_count // group_count, -1)
        return by_filter.swapaxes(2, 3).reshape(matrix.shape)

    return LookupLayer(
        input=_fold_masks_for_ngrams(operand),
        filter_count=filter_count,
        output=conv.output,
        output_order=conv.output_axes,
        axes=axes,
        output_axes=(*(conv.output_axes[1 + i] for i in sliding), conv.output_axes[-1]),
        kernel=LazyExpression(("taps first", filter_count), move_taps_first, matrix),
        group_count=group_count,
        precision=conv.precision,
    )
