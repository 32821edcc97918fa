"""Arithmetic on a `GatherSum`.

Where an element depends on one id, any operation can be applied to its row. Where it is a sum over
several ids, only a linear operation can.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.graph.fingerprint import describe_operation
from lutjax.graph.nodes import Node, Value
from lutjax.graph.patterns.broadcasts import is_zero, strip_broadcasts
from lutjax.graph.patterns.convolution import FLOAT_DTYPES, Convolution
from lutjax.methods.lookup.gathers import floats, sources
from lutjax.methods.lookup.gathers.data_movement import OPERAND_WITHOUT_IDS, Operands
from lutjax.methods.lookup.gathers.floats import Constants
from lutjax.methods.lookup.gathers.gather_sum import GatherSum, add_aligned, align_operands
from lutjax.methods.lookup.gathers.gather_term import (
    MIXES_POSITIONS,
    NONLINEAR_IN_SEVERAL_IDS,
    GatherTerm,
    Shape,
    UnsupportedOperationError,
    replace_item,
)
from lutjax.methods.lookup.gathers.lazy_expression import CHANNEL, LazyExpression
from lutjax.ops.common.conversion import has_known_params
from lutjax.ops.lookup.table import get_table_dtype

SUM_PRIMITIVES = ("add", "add_any", "sub")
_MAX_PIXEL_ID_COUNT = 258  # includes the rows that a mask adds
_MAX_COLOUR_COUNT = 16
# For each operation along axes, the name of the parameter that holds them.
_AXIS_PARAMETERS = {
    **{f"reduce_{name}": "axes" for name in ("max", "min", "prod", "and", "or", "sum")},
    **{f"cum{name}": "axis" for name in ("sum", "prod", "max", "min", "logsumexp")},
    **{"argmax": "axes", "argmin": "axes", "sort": "dimension"},
}


def propagate_node(node: Node, operands: Operands) -> GatherSum:
    """Returns the node's output.

    Raises:
        UnsupportedOperationError: if the output is not a `GatherSum`.
    """
    if node.is_elementwise:
        return _propagate_elementwise(node, operands)
    if node.name == "dot_general":
        return _propagate_dot(node, operands)
    if node.name in _AXIS_PARAMETERS and len(operands) == 1 and operands[0]:
        return _propagate_axis_operation(node, operands[0])
    is_pooling = node.name.startswith("reduce_window")
    raise UnsupportedOperationError(MIXES_POSITIONS if is_pooling else "is not supported by Lookup")


def _propagate_elementwise(node: Node, operands: Operands) -> GatherSum:
    is_float = node.outputs[0].dtype in FLOAT_DTYPES
    is_sum = is_float and node.name in SUM_PRIMITIVES
    if is_sum:
        operands = _include_positional_embedding(node, operands)
    try:
        sums, constants = _align_with_constants(node, operands)
        if is_float and _can_scale_rows(node, operands):
            return sums[0].map_terms(lambda term: _scale_term(node, term, constants))
        return _apply_to_disjoint_terms(node, sums, constants)
    except UnsupportedOperationError:
        if is_sum:
            return _propagate_sum(node, operands)
        is_product = node.name in ("mul", "div") and has_known_params(node.equation)
        if is_float and is_product and (result := _try_scale_positions(node, operands)):
            return result
        if node.name == "select_n" and (result := _try_select_positions(node, operands)):
            return result
        raise


def _align_with_constants(node: Node, operands: Operands) -> tuple[list[GatherSum], Constants]:
    """Returns the inputs of an element-wise node as aligned `GatherSum`s and constant rows."""
    shape = node.outputs[0].shape
    arrays = [
        None if operand else strip_broadcasts(value, len(shape))
        for value, operand in zip(node.inputs, operands, strict=True)
    ]
    if not all(array.source.is_input_independent for array in arrays if array):
        raise UnsupportedOperationError(OPERAND_WITHOUT_IDS)
    sums = align_operands(operands, shape)
    # A constant for each colour turns the colours into channels.
    terms = [term for operand in sums for term in operand.terms]
    is_per_colour = all(t.row_length == 1 and t.id_count <= _MAX_PIXEL_ID_COUNT for t in terms)
    is_per_colour &= all(_is_colour_vector(array.shape) for array in arrays if array)
    axes = {axis for array in arrays if array for axis, n in enumerate(array.shape) if n != 1}
    if not is_per_colour and any(operand.varies_along(axis) for operand in sums for axis in axes):
        raise UnsupportedOperationError("has an operand that differs from one position to the next")
    sums = [operand.convert_to_features(axes) for operand in sums]
    feature_shape = sums[0].feature_shape
    return sums, [sources.make_constant_row(a, feature_shape) if a else None for a in arrays]


def _is_colour_vector(shape: Shape) -> bool:
    size = math.prod(shape)
    is_static = not jax.export.is_symbolic_dim(size)
    return is_static and size in (1, *shape) and size <= _MAX_COLOUR_COUNT


def _can_scale_rows(node: Node, operands: Operands) -> bool:
    """Returns whether the node is a cast, or a product with a constant: both are linear."""
    operand, *others = filter(None, operands)
    is_division = node.name == "div" and not operands[1]
    is_linear = is_division or node.name in ("convert_element_type", "neg", "mul")
    if not is_linear or others or node.inputs[0].dtype.kind == "c":
        return False
    if node.name in ("mul", "div") and operand.terms[0].sum_node:
        return False  # a mean's divisor changes with the length, and must stay out of the table
    # Without its weight, a row could leave float16's range.
    may_leave_range = node.outputs[0].dtype == jnp.float16 and node.name != "neg"
    return not (may_leave_range and any(term.is_weighted for term in operand.terms))


def _scale_term(node: Node, term: GatherTerm, constants: Constants) -> GatherTerm:
    """Applies a node that satisfies `_can_scale_rows` to one term."""
    if term.is_raw and term.row_length == 1:
        return floats.apply_node(node, term, constants)
    result = _apply_to_rows(node, [term], constants)
    is_one_hot = node.name == "convert_element_type" and term.one_hot_row is term.row
    return result.replace(one_hot_row=result.row) if is_one_hot else result


def _apply_to_rows(node: Node, terms: Sequence[GatherTerm], constants: Constants) -> GatherTerm:
    """Applies an element-wise node to `terms`, which have the same indices and columns."""

    def run_node(*arrays: Array) -> Array:
        return node.run_on_current_mesh(*jnp.broadcast_arrays(*arrays))[0]

    term_rows = (term.row for term in terms)
    rows = [terms[0].take_at_columns(row) if row else next(term_rows) for row in constants]
    return terms[0].replace(row=LazyExpression(describe_operation(node), run_node, *rows))


def _make_terms_disjoint(operand: GatherSum) -> GatherSum:
    """Rewrites `operand` so that each of its elements is an element of exactly one row."""
    operand = operand.map_terms(GatherTerm.fold_masks_into_rows)
    columns = np.concatenate([term.columns.ravel() for term in operand.terms])
    if len(np.unique(columns)) < len(columns):
        raise UnsupportedOperationError(NONLINEAR_IN_SEVERAL_IDS)
    if len(columns) < operand.feature_count:
        _check_single_id(operand)
        return operand.map_terms(lambda term: term.expand_rows(operand.feature_count))
    return operand


def _check_single_id(operand: GatherSum) -> None:
    if len(operand.terms) > 1 or operand.terms[0].channel_count > 1:
        raise UnsupportedOperationError(NONLINEAR_IN_SEVERAL_IDS)


def _apply_to_disjoint_terms(node: Node, sums: list[GatherSum], constants: Constants) -> GatherSum:
    """Applies any element-wise node, if each output element depends on one id."""
    sums = list(map(_make_terms_disjoint, sums))
    if len({tuple((t.indices_key, t.columns.tobytes()) for t in x.terms) for x in sums}) > 1:
        raise UnsupportedOperationError(NONLINEAR_IN_SEVERAL_IDS)
    term_groups = zip(*(operand.terms for operand in sums), strict=True)
    return sums[0].replace_terms(_apply_to_rows(node, terms, constants) for terms in term_groups)


def _include_positional_embedding(node: Node, operands: Operands) -> Operands:
    """Converts the other operand of a sum to a `GatherSum`, if it is a positional embedding."""
    if all(operands):
        return operands
    index = operands.index(None)
    operand, value = operands[1 - index], node.inputs[index]
    assert operand
    if not value.is_input_independent or operand.feature_count == 1:
        return operands
    embedding = sources.match_positional_embedding(value, operand.feature_shape)
    return replace_item(tuple(operands), index, embedding)


def _propagate_sum(node: Node, operands: Operands) -> GatherSum:
    shape = node.outputs[0].shape
    sums = align_operands(operands, shape)
    index = None if all(operands) else operands.index(None)
    if index is not None:
        if not node.inputs[index].is_input_independent:
            raise UnsupportedOperationError(OPERAND_WITHOUT_IDS)
        constant = sources.make_term_without_ids(node.inputs[index], shape, sums[0].feature_shape)
        sums.insert(index, constant)
    if node.name == "sub":
        sums[1] = sums[1].map_terms(GatherTerm.negate)
    if index is None or sums[index].terms[0].is_dense:
        return add_aligned([floats.add_overlapping(*sums)])
    [bias] = sums[index].terms
    result = _fold_bias_into_rows(floats.add_bias(sums[1 - index], bias), bias)
    return floats.drop_raw_features(result)


def _fold_bias_into_rows(operand: GatherSum, bias: GatherTerm) -> GatherSum:
    """Adds `bias` to the rows of one channel of a term, which saves a read, or else as a term."""
    feature_count = operand.feature_count
    foldable = (term for term in operand.terms if term.can_fold_masks)
    candidates = [t for t in foldable if t.channel_count == 1 or t.row_length == feature_count]
    if not candidates:
        return operand.replace_terms([*operand.terms, bias])
    target, channel_count = candidates[0], candidates[0].channel_count
    expanded = target.fold_masks_into_rows().expand_rows(feature_count)

    def add_bias(row: Array, bias: Array, channel: Array) -> Array:
        return jnp.where(channel % channel_count == 0, row + bias, row)

    row = LazyExpression(("bias", channel_count), add_bias, expanded.row, bias.row, CHANNEL)
    return operand.map_terms(lambda term: expanded.replace(row=row) if term is target else term)


def _match_per_position(value: Value, operand: GatherSum) -> tuple[LazyExpression, Shape] | None:
    """Returns `value` and its unbroadcast shape, if it is constant along `operand`'s features."""
    array = strip_broadcasts(value, len(operand.shape))
    if operand.feature_count == 1 or any(array.shape[axis] != 1 for axis in operand.feature_axes):
        return None
    return sources.make_lazy_array(array), array.shape


def _try_scale_positions(node: Node, operands: Operands) -> GatherSum | None:
    """Applies a product with one scalar for each position, such as a mask."""
    for index in (0, 1) if node.name == "mul" else (0,):
        if not (operand := operands[index]):
            continue
        operand, value = operand.broadcast_to(node.outputs[0].shape), node.inputs[1 - index]
        if match := _match_per_position(value, operand):
            factor, shape = match
            if node.name == "div":
                factor = LazyExpression(
                    "inverse", lambda a: 1 / a.astype(get_table_dtype(a.dtype)), factor
                )
            is_mask = node.name == "mul" and strip_broadcasts(value, 0).source.dtype == jnp.bool_
            return operand.replace_terms(t.scale_by(factor, shape, is_mask) for t in operand.terms)
    return None


def _try_select_positions(node: Node, operands: Operands) -> GatherSum | None:
    """Applies a `where` whose condition has one element for each position."""
    (condition, *cases), shape = node.inputs, node.outputs[0].shape
    sums = align_operands(operands[1:], shape)
    if condition.dtype != jnp.bool_ or not sums:
        return None
    if not (match := _match_per_position(condition, sums[0])):
        return None
    feature_shape, remaining_sums, parts = sums[0].feature_shape, iter(sums), []
    true_mask, mask_shape = match
    masks = LazyExpression("not", jnp.logical_not, true_mask), true_mask
    for value, operand, mask in zip(cases, operands[1:], masks, strict=True):
        if operand:
            parts.append(next(remaining_sums).apply_mask(mask, mask_shape))
        elif not value.is_input_independent:
            return None
        elif not is_zero(value):
            constant = sources.make_term_without_ids(value, shape, feature_shape)
            parts.append(constant.apply_mask(mask, mask_shape))
    return add_aligned(parts)


def _propagate_axis_operation(node: Node, operand: GatherSum) -> GatherSum:
    """Applies a reduction, a cumulative operation or a sort to the rows of each term.

    The operation must be linear, unless each position reads only one row.
    """
    parameter, shape = _AXIS_PARAMETERS[node.name], node.outputs[0].shape
    axes = np.ravel(node.params[parameter]).astype(int).tolist()
    if node.name == "reduce_sum" and node.outputs[0].dtype in FLOAT_DTYPES:
        # A single position is summed too, so that the table is the same at every length.
        feature_axes = [axis for axis in axes if operand.feature_shape[axis] != 1]
        for axis in axes:
            if axis not in feature_axes and (operand.shape[axis] != 1 or not feature_axes):
                operand = operand.sum_over_axis(axis, node)
        if not feature_axes:
            return operand.reshape(shape)
    elif any(map(operand.varies_along, axes)):
        raise UnsupportedOperationError(MIXES_POSITIONS)
    else:
        operand = _make_terms_disjoint(operand.convert_to_features(axes))
        _check_single_id(operand)
    old_shape, is_reduction = operand.feature_shape, parameter == "axes"
    params = {name: value for name, value in node.params.items() if name != parameter}
    label = node.name, params, [(n, a in axes) for a, n in enumerate(old_shape) if n != 1]
    new_shape = tuple(1 if is_reduction and a in axes else n for a, n in enumerate(old_shape))
    if math.prod(new_shape) > 1:
        operand.check_separable()

    def run_node(row: Array) -> Array:
        return node.run_on_current_mesh(row.reshape(old_shape))[0].ravel()

    def make_row(term: GatherTerm) -> LazyExpression:
        return LazyExpression(label, run_node, term.expand_rows(operand.feature_count).row)

    return operand.replace_rows(make_row, new_shape).reshape(shape)


def make_kernel_matrix(
    kernel: Value, permutation: Sequence[int], input_count: int, group_count: int, output: Value
) -> LazyExpression:
    """Returns `kernel`, transposed, as `[inputs, groups, outputs]`, and as precise as `output`."""
    dtype = get_table_dtype(kernel.dtype, output.dtype)

    def reshape_kernel(array: Array) -> Array:
        return jnp.transpose(array, permutation).reshape(input_count, group_count, -1).astype(dtype)

    axes = [axis for axis in permutation if kernel.shape[axis] != 1]
    layout = np.argsort(axes).tolist(), [kernel.shape[axis] for axis in axes]
    label = "kernel", layout, input_count, group_count, str(dtype)
    return LazyExpression(label, reshape_kernel, kernel)


def _multiply_by_kernel(
    operand: GatherSum,
    kernel: LazyExpression,
    group_count: int,
    vector_count: int,
    feature_shape: Shape,
    dtype: np.dtype,
) -> GatherSum:
    """Applies `GatherTerm.multiply_row`. `feature_shape` and `dtype` are those of the result."""

    def make_row(term: GatherTerm) -> LazyExpression:
        product = term.multiply_row(kernel, group_count, operand.feature_count, vector_count)
        return product.astype(dtype)

    if dtype not in FLOAT_DTYPES:
        raise UnsupportedOperationError(
            f"has a result of dtype {dtype}, not a real float of 16 bits or more"
        )
    if group_count * vector_count > 1:
        operand.check_separable()
    return operand.replace_rows(make_row, feature_shape)


def _try_weighted_sum(node: Node, operands: Operands, index: int) -> GatherSum | None:
    """Applies a product with one scalar for each position, as in `einsum("bld,bl->bd")`."""
    operand, weights, [output] = operands[index], node.inputs[1 - index], node.outputs
    contracted, batch = node.params["dimension_numbers"]
    axes, weight_axes = ([*batch[side], *contracted[side]] for side in (index, 1 - index))
    if not operand or operand.feature_count == 1 or set(axes) & set(operand.feature_axes):
        return None
    has_float_types = output.dtype in FLOAT_DTYPES and weights.dtype in FLOAT_DTYPES
    if not has_float_types or math.prod(weights.shape) != math.prod(operand.shape[a] for a in axes):
        return None
    shape = tuple(size if axis in axes else 1 for axis, size in enumerate(operand.shape))
    order = [weight_axes[position] for position in np.argsort(axes)]

    def align_weights(array: Array) -> Array:
        return jnp.moveaxis(array, order, range(len(order))).reshape(shape)

    factor = LazyExpression(("align", order, shape), align_weights, weights)
    operand = operand.map_terms(lambda term: term.scale_by(factor, shape, is_mask=False))
    for axis in contracted[index]:
        operand = operand.sum_over_axis(axis, node)
    other_axes = [axis for axis in range(len(shape)) if axis not in batch[index]]
    return operand.transpose([*batch[index], *other_axes]).reshape(output.shape)


def _propagate_dot(node: Node, operands: Operands) -> GatherSum:
    """Applies a product with weights on either side. Contracted positions become channels."""
    index = 0 if operands[0] and node.inputs[1].is_input_independent else 1
    operand, kernel, [output] = operands[index], node.inputs[1 - index], node.outputs
    if not operand or not kernel.is_input_independent:
        if result := _try_weighted_sum(node, operands, 0) or _try_weighted_sum(node, operands, 1):
            return result
        raise UnsupportedOperationError("multiplies by an array that depends on the inputs")
    (contracted_axes, kernel_contracted_axes), (batch_axes, kernel_batch_axes) = (
        (list(pair[index]), list(pair[1 - index])) for pair in node.params["dimension_numbers"]
    )
    bound_axes = contracted_axes + batch_axes
    kernel_bound_axes = kernel_contracted_axes + kernel_batch_axes
    free_axes = [axis for axis in range(len(operand.shape)) if axis not in bound_axes]
    filter_axes = [axis for axis in range(len(kernel.shape)) if axis not in kernel_bound_axes]
    is_broadcast = strip_broadcasts(kernel, 0).shape != kernel.shape and bool(kernel.shape)
    has_free_features = any(operand.feature_shape[axis] > 1 for axis in free_axes)
    if any(map(operand.varies_along, bound_axes)) and (has_free_features or is_broadcast):
        raise UnsupportedOperationError(MIXES_POSITIONS)
    operand = operand.transpose([*batch_axes, *free_axes, *contracted_axes])
    shape, batch_rank, kept_rank = operand.shape, len(batch_axes), len(batch_axes + free_axes)
    operand = operand.convert_to_features([*range(batch_rank), *range(kept_rank, len(shape))])
    operand = operand.reshape((*shape[:kept_rank], math.prod(shape[kept_rank:])))

    group_count = math.prod(shape[:batch_rank])
    vector_count = math.prod(operand.feature_shape[batch_rank:kept_rank])
    filter_shape = [kernel.shape[axis] for axis in filter_axes]
    matrix = make_kernel_matrix(
        kernel, kernel_bound_axes + filter_axes, operand.shape[-1], group_count, output
    )
    feature_shape = (*operand.feature_shape[:kept_rank], math.prod(filter_shape))
    result = _multiply_by_kernel(
        operand, matrix, group_count, vector_count, feature_shape, output.dtype
    )
    result = result.reshape((*result.shape[:kept_rank], *filter_shape))
    if index == 0:
        return result
    axes = range(len(result.shape))
    return result.transpose([*axes[:batch_rank], *axes[kept_rank:], *axes[batch_rank:kept_rank]])


def propagate_pointwise_convolution(conv: Convolution, operand: GatherSum) -> GatherSum | None:
    """Returns the output of `conv` if it is equivalent to a Dense layer, and otherwise None."""
    operand, output = operand.transpose(conv.input_axes), conv.output
    factors = {*conv.strides, *conv.input_dilation, *conv.kernel_shape[:-2], conv.batch_groups}
    is_padded = any(padding != (0, 0) for padding in conv.padding)
    if factors != {1} or is_padded or math.prod(operand.feature_shape[:-1]) > 1:
        return None
    group_count, input_count = conv.node.params["feature_group_count"], conv.kernel_shape[-2]
    matrix = make_kernel_matrix(conv.kernel, conv.kernel_axes, input_count, group_count, output)
    feature_shape = (*operand.feature_shape[:-1], output.shape[conv.output_axes[-1]])
    operand = operand.convert_to_features([len(operand.shape) - 1])
    result = _multiply_by_kernel(operand, matrix, group_count, 1, feature_shape, output.dtype)
    return result.transpose(np.argsort(conv.output_axes).tolist())
