"""Arithmetic on the float features that are concatenated with embeddings.

Up to their first product, it is applied to the floats themselves, as in the original. Folded
into a table, `timestamp - 1.7e9` would become the difference of two large, rounded products.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.graph.fingerprint import describe_operation
from lutjax.graph.nodes import Node
from lutjax.methods.lookup.gathers.gather_sum import GatherSum
from lutjax.methods.lookup.gathers.gather_term import GatherTerm, UnsupportedOperationError
from lutjax.methods.lookup.gathers.lazy_expression import LazyExpression, make_unit_row

# An element-wise node's inputs: each constant as a row, and None for each `GatherSum`.
type Constants = Sequence[LazyExpression | None]

_MAY_CANCEL = "adds to float features that could cancel; add before the concatenation instead"


def apply_node(node: Node, term: GatherTerm, constants: Constants) -> GatherTerm:
    """Applies an element-wise node to a raw term, whose operand is None in `constants`."""
    columns, operand_index = term.columns[:, 0], constants.index(None)

    def run_node(scales: Array, *rows: Array) -> Array:
        operands = [row[columns] for row in rows]
        operands.insert(operand_index, scales.astype(node.inputs[operand_index].dtype))
        return node.run_on_current_mesh(*jnp.broadcast_arrays(*operands))[0]

    label = describe_operation(node), operand_index, term.columns_key
    result = term.map_scales(label, run_node, *filter(None, constants))
    return result.replace(row=make_unit_row(node.outputs[0].dtype))


def add_bias(gather_sum: GatherSum, bias: GatherTerm) -> GatherSum:
    """Adds a constant row to the raw terms, whose features must overlap no other term's."""

    def add_to_scales(term: GatherTerm) -> GatherTerm:
        others = (other for other in gather_sum.terms if other is not term)
        if term.row_length > 1 or any(_has_common_columns(term, other) for other in others):
            raise UnsupportedOperationError(_MAY_CANCEL)
        columns = term.columns[:, 0]
        label = "bias", term.columns_key
        return term.map_scales(label, lambda x, row: x.astype(row.dtype) + row[columns], bias.row)

    return gather_sum.map_terms(lambda term: add_to_scales(term) if term.is_raw else term)


def drop_raw_features(gather_sum: GatherSum) -> GatherSum:
    """Removes the raw terms' features from the other terms, after both were given a bias."""
    raw_columns = [term.columns.ravel() for term in gather_sum.terms if term.is_raw]
    if not raw_columns:
        return gather_sum
    features = np.arange(gather_sum.feature_count)
    sources = np.where(np.isin(features, np.concatenate(raw_columns)), -1, features)
    terms = (t if t.is_raw else t.select_features(sources, len(features)) for t in gather_sum.terms)
    return gather_sum.replace_terms(terms)


def add_overlapping(first: GatherSum, second: GatherSum) -> GatherSum:
    """Returns `first + second`, in which raw terms of the same features are merged."""
    first_terms, second_terms = list(first.terms), list(second.terms)
    for index, left in enumerate(first.terms):
        for right in second.terms:
            if not (left.is_raw or right.is_raw) or not _has_common_columns(left, right):
                continue
            is_aligned = left.is_raw and right.is_raw and left.columns_key == right.columns_key
            if not is_aligned or right not in second_terms:
                raise UnsupportedOperationError(_MAY_CANCEL)
            first_terms[index] = _add_raw_terms(first_terms[index], right)
            second_terms.remove(right)
    return first.replace_terms(first_terms + second_terms)


def _add_raw_terms(first: GatherTerm, second: GatherTerm) -> GatherTerm:
    first = first.broadcast_to(second.shape)
    addend = second.broadcast_to(first.shape).indices
    return first.map_scales("add", lambda scales, other: jnp.add(scales, other.scales), addend)


def _has_common_columns(first: GatherTerm, second: GatherTerm) -> bool:
    return bool(np.isin(first.columns, second.columns).any())
