"""An array as a sum of `GatherTerm`s, and the operations that preserve that form."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.graph.nodes import Node, Value
from lutjax.methods.lookup.gathers.gather_term import (
    MIXES_POSITIONS,
    GatherTerm,
    Shape,
    UnsupportedOperationError,
    replace_item,
)
from lutjax.methods.lookup.gathers.lazy_expression import LazyExpression

_MAX_FEATURE_COUNT = 2**20

type _TermFunction = Callable[[GatherTerm], GatherTerm]


@dataclasses.dataclass(frozen=True, eq=False)
class GatherSum:
    """An array that is the sum of `terms`. Each axis holds either positions or features.

    Attributes:
        feature_shape: `shape`, with 1 on the position axes. An axis along which no term varies
            can still become a feature axis.
    """

    shape: Shape
    feature_shape: Shape
    terms: tuple[GatherTerm, ...]

    def __post_init__(self) -> None:
        if not self.terms:
            raise UnsupportedOperationError("has no output that depends on an id")

    @property
    def feature_count(self) -> int:
        return math.prod(self.feature_shape)

    @property
    def position_shape(self) -> Shape:
        return get_position_shape(self.shape, self.feature_shape)

    @property
    def feature_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.feature_shape) if size != 1]

    @property
    def has_partial_scales(self) -> bool:
        """Whether some float inputs scale only a part of the features."""
        scaled_terms = (term for term in self.terms if term.is_raw or term.is_weighted)
        return any(term.row_length < self.feature_count for term in scaled_terms)

    def check_separable(self) -> None:
        """Checks that an operation whose outputs each read only some features can be applied.

        A table holds zeros for the other features, and a non-finite scale would make those NaN.
        """
        if self.has_partial_scales:
            raise UnsupportedOperationError(
                "keeps float features apart from the embeddings; apply it to each separately"
            )

    def varies_along(self, axis: int) -> bool:
        """Returns whether the indices can differ along `axis`."""
        return any(term.shape[axis] != 1 for term in self.terms)

    def replace_terms(self, terms: Iterable[GatherTerm | None], **shapes: Shape) -> "GatherSum":
        """Sums those of `terms` that are not None. `shapes` can replace the two shapes."""
        return dataclasses.replace(self, terms=tuple(filter(None, terms)), **shapes)

    def map_terms(self, function: _TermFunction, **shapes: Shape) -> "GatherSum":
        """Applies `function` to each term. `shapes` can replace `shape` and `feature_shape`."""
        return self.replace_terms(map(function, self.terms), **shapes)

    def convert_to_features(self, axes: Iterable[int]) -> "GatherSum":
        """Makes `axes` feature axes. The positions along them become channels."""
        result = self
        for axis in sorted(axes, reverse=True):
            size = self.shape[axis]
            if result.feature_shape[axis] == size:
                continue
            if jax.export.is_symbolic_dim(size) or size * result.feature_count > _MAX_FEATURE_COUNT:
                raise UnsupportedOperationError(MIXES_POSITIONS)
            feature_shape = replace_item(result.feature_shape, axis, size)
            columns = np.moveaxis(_enumerate_features(feature_shape), axis, 0).reshape(size, -1)
            terms = (term.convert_to_features(axis, columns) for term in result.terms)
            result = result.replace_terms(terms, feature_shape=feature_shape)
        return result

    def broadcast_to(self, shape: Shape) -> "GatherSum":
        """Broadcasts to a shape of the same rank, or from a scalar."""
        ranked = self if self.shape else self.reshape((1,) * len(shape))
        return dataclasses.replace(ranked, shape=shape)

    def transpose(self, permutation: Sequence[int]) -> "GatherSum":
        def permute_shape(shape: Shape) -> Shape:
            return tuple(shape[axis] for axis in permutation)

        def transpose_term(term: GatherTerm) -> GatherTerm:
            varying_axes = [axis for axis in permutation if term.shape[axis] != 1]
            label = None if varying_axes == sorted(varying_axes) else ("transpose", varying_axes)
            axes = (*permutation, len(permutation), len(permutation) + 1)
            return term.map_indices(
                label, lambda a, _: a.transpose(axes), permute_shape(term.shape)
            )

        sources = _enumerate_features(self.feature_shape).transpose(permutation)
        return self.map_terms(transpose_term)._select_features(sources, permute_shape(self.shape))

    def _select_features(self, sources: np.ndarray, shape: Shape) -> "GatherSum":
        """Keeps the features whose flat indices are `sources`. Index -1 gives a zero."""
        terms = (term.select_features(sources.ravel(), self.feature_count) for term in self.terms)
        return self.replace_terms(terms, shape=shape, feature_shape=sources.shape)

    def take_features(self, axis: int, indices: np.ndarray) -> "GatherSum":
        """Keeps the features at `indices` along `axis`. Index -1 gives zeros."""
        features = _enumerate_features(self.feature_shape)
        sources = np.insert(features, features.shape[axis], -1, axis).take(indices, axis)
        return self._select_features(sources, replace_item(self.shape, axis, len(indices)))

    def rearrange_positions(
        self, axis: int, size: int, label: object, function: Callable[..., Array], *operands: Value
    ) -> "GatherSum":
        """Maps the indices along `axis` to `size` others, as `GatherTerm.map_indices` does."""

        def rearrange_term(term: GatherTerm) -> GatherTerm:
            term = term.broadcast_to(replace_item(term.shape, axis, self.shape[axis]))
            shape = replace_item(term.shape, axis, size)
            return term.map_indices((label, axis), function, shape, *operands)

        return self.map_terms(rearrange_term, shape=replace_item(self.shape, axis, size))

    def reshape(self, shape: Shape) -> "GatherSum":
        if _squeeze_shape(shape) == _squeeze_shape(self.shape):
            return self._move_unit_axes(shape)
        # An axis along which nothing varies is of the same kind as the axis before it.
        result, is_after_features = self, False
        for axis, size in enumerate(self.shape):
            if self.feature_shape[axis] != 1 or self.varies_along(axis):
                is_after_features = self.feature_shape[axis] != 1
            elif is_after_features and size != 1:
                result = result.convert_to_features([axis])

        # First reshape to factors of the new axes that hold only positions or only features.
        factors = _factorize_axes(result, shape)
        feature_factors = [index for index, factor in enumerate(factors) if factor.is_feature]
        result = result._regroup_axes(tuple(factor.size for factor in factors), feature_factors)

        # A new axis that has any factor of features becomes a feature axis entirely.
        feature_axes = {factor.axis for factor in factors if factor.is_feature}
        result = result.convert_to_features(
            index for index, factor in enumerate(factors) if factor.axis in feature_axes
        )
        return result._regroup_axes(shape, feature_axes)

    def _move_unit_axes(self, new_shape: Shape) -> "GatherSum":
        """Reshapes to `new_shape`, which differs from `shape` only in axes of size 1."""

        def realign_shape(shape: Shape) -> Shape:
            sizes = (size for axis, size in enumerate(shape) if self.shape[axis] != 1)
            return tuple(1 if size == 1 else next(sizes) for size in new_shape)

        terms = tuple(term.reshape(realign_shape(term.shape)) for term in self.terms)
        return GatherSum(new_shape, realign_shape(self.feature_shape), terms)

    def _regroup_axes(self, shape: Shape, feature_axes: Container[int]) -> "GatherSum":
        """Reshapes to `shape`, where no element moves between positions and features."""
        feature_shape = tuple(n if axis in feature_axes else 1 for axis, n in enumerate(shape))
        position_shape = get_position_shape(shape, feature_shape)
        terms = (t.broadcast_to(self.position_shape).reshape(position_shape) for t in self.terms)
        return GatherSum(shape, feature_shape, tuple(terms))

    def apply_mask(self, mask: LazyExpression, mask_shape: Shape) -> "GatherSum":
        """Sets the positions at which `mask` is false to zero."""

        def mask_array(array: Array, fill_value: int, mask: Array) -> Array:
            return jnp.where(mask[..., None, None], array, fill_value)

        def mask_term(term: GatherTerm) -> GatherTerm:
            term = term.broadcast_to(mask_shape)
            term = term.map_indices(("mask", mask_shape), mask_array, term.shape, mask)
            return term.replace(has_masked_indices=True)

        return self.map_terms(mask_term)

    def sum_over_axis(self, axis: int, node: Node) -> "GatherSum":
        """Sums over a position axis, which is kept with size 1."""
        size, shape = self.shape[axis], replace_item(self.shape, axis, 1)
        return self.map_terms(lambda term: term.sum_over_axis(axis, size, node), shape=shape)

    def replace_rows(
        self, make_row: Callable[[GatherTerm], LazyExpression], feature_shape: Shape
    ) -> "GatherSum":
        """Gives each term the row `make_row(term)`, which holds all of `feature_shape`."""

        def replace_row(term: GatherTerm) -> GatherTerm:
            columns = np.tile(np.arange(math.prod(feature_shape)), (term.channel_count, 1))
            return term.replace(row=make_row(term), columns=columns, is_raw=False)

        sizes = zip(self.position_shape, feature_shape, strict=True)
        shape = tuple(f if f != 1 else n for n, f in sizes)
        return self.map_terms(replace_row, shape=shape, feature_shape=feature_shape)


def get_position_shape(shape: Shape, feature_shape: Shape) -> Shape:
    """Returns `shape` with 1 on the feature axes."""
    return tuple(n if f == 1 else 1 for n, f in zip(shape, feature_shape, strict=True))


def align_operands(operands: Sequence[GatherSum | None], shape: Shape) -> list[GatherSum]:
    """Broadcasts the `operands` that are not None to `shape`, with features wherever any has."""
    sums = [operand.broadcast_to(shape) for operand in operands if operand]
    feature_axes = {axis for operand in sums for axis in operand.feature_axes}
    return [operand.convert_to_features(feature_axes) for operand in sums]


def add_aligned(operands: Sequence[GatherSum]) -> GatherSum:
    """Adds operands that have the same shapes. Terms with the same indices are merged."""
    first, terms = operands[0], dict[Hashable, GatherTerm]()
    for term in (term for operand in operands for term in operand.terms):
        if term.sum_node and term.shape != first.position_shape:
            # Each position would recompute the whole sum.
            raise UnsupportedOperationError(MIXES_POSITIONS, term.sum_node)
        key = term.indices_key, term.channel_count > 1 and term.columns.tobytes()
        terms[key] = _merge_terms(terms[key], term, first.feature_count) if key in terms else term
    return first.replace_terms(terms.values())


def _merge_terms(first: GatherTerm, second: GatherTerm, feature_count: int) -> GatherTerm:
    """Adds the rows of two terms that have the same indices."""
    if np.array_equal(first.columns, second.columns):
        row = LazyExpression("add", jnp.add, first.row, second.row)
        return first.replace(row=row, is_raw=False)
    is_used = np.isin(np.arange(feature_count), [*first.columns[0], *second.columns[0]])
    first, second = first.expand_rows(feature_count), second.expand_rows(feature_count)
    merged = _merge_terms(first, second, feature_count)
    return merged.replace(columns=np.where(is_used, merged.columns, -1)).sort_columns()


def _enumerate_features(feature_shape: Shape) -> np.ndarray:
    return np.arange(math.prod(feature_shape)).reshape(feature_shape)


def _squeeze_shape(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


class _AxisFactor(NamedTuple):
    axis: int
    size: int
    is_feature: bool


def _factorize_axes(operand: GatherSum, new_shape: Shape) -> list[_AxisFactor]:
    """Splits the axes of `new_shape` wherever features meet positions in `operand`."""
    old_axes = [axis for axis, size in enumerate(operand.shape) if size != 1]
    groups = itertools.groupby(old_axes, lambda axis: operand.feature_shape[axis] != 1)
    # Adjacent old axes of one kind: (size, is_feature).
    runs = [(math.prod(operand.shape[a] for a in axes), is_feature) for is_feature, axes in groups]
    factors = []
    for axis, remaining in reversed(list(enumerate(new_shape))):
        while remaining != 1:
            run_size, is_feature = runs.pop()
            size = remaining if run_size % remaining == 0 else run_size
            if remaining % size != 0:
                raise UnsupportedOperationError("splits the features of one id across positions")
            factors.append(_AxisFactor(axis, size, is_feature))
            remaining //= size
            if size != run_size:
                runs.append((run_size // size, is_feature))
    return factors[::-1]
