"""Converts the ids that a function receives to the rows of a table."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.ops.common.conversion import convert_jaxpr
from lutjax.ops.common.expressions import INPUT, Expression
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.lookup.ngrams import NGramEncoding


@dataclasses.dataclass(frozen=True)
class IdDecoder:
    """The row that each element of `[*batch, *spatial, channels]` reads.

    It is part of an op, so that a kernel can take the ids as they are: a program in which XLA
    computes little runs on the caller's thread.

    Attributes:
        expression: maps an id to an int32 index. A negative index reads the table's zero row.
        channel_count: the number of channels that have rows of their own. Further ones repeat them.
        rows_per_channel: the number of those rows.
        ngram_encoding: combines adjacent indices into one.
    """

    expression: Expression = INPUT
    channel_count: int = 1
    rows_per_channel: int = 0
    ngram_encoding: NGramEncoding | None = None

    def select_axis(self, axis: int) -> "IdDecoder":
        """Returns the decoder for ids whose other spatial axes, of size 1, are dropped."""
        if not (encoding := self.ngram_encoding):
            return self
        shape = encoding.shape[axis], encoding.shape[-1]
        if math.prod(shape) != encoding.ids_per_ngram:
            raise ValueError(f"N-grams of shape {encoding.shape} span more than axis {axis}.")
        return dataclasses.replace(self, ngram_encoding=NGramEncoding(encoding.id_count, shape))

    def transform_axes(self, axes: Sequence[SpatialAxis]) -> tuple[SpatialAxis, ...]:
        """Converts a convolution's axes from the ids to the result of `compute_rows`."""
        return self.ngram_encoding.transform_axes(axes) if self.ngram_encoding else tuple(axes)

    def compute_rows(self, ids: Array, axes: Sequence[SpatialAxis], zero_row_index: int) -> Array:
        indices = self.expression(ids)
        if self.ngram_encoding:
            indices = self.ngram_encoding.encode_ids(indices, axes)
        rows = indices
        if self.channel_count > 1:
            channels = np.arange(indices.shape[-1], dtype=np.int32) % self.channel_count
            rows = indices + channels * self.rows_per_channel
        return jnp.where(indices < 0, zero_row_index, rows)


def trace_id_expression(compute_indices: Callable[[Array], Array], ids: Array) -> Expression | None:
    """Returns a function of `ids` as an expression, if it only reshapes them and maps each one."""
    jaxpr = jax.make_jaxpr(compute_indices)(jax.typeof(ids))
    has_same_size = jaxpr.out_avals[0].size == ids.size
    return convert_jaxpr(jaxpr, [INPUT], ignores_reshapes=True) if has_same_size else None


def clamp_ids(ids: Array, id_count: int, fill_index: int | None) -> Array:
    """Returns the int32 index that `lax.gather` reads: clamped, or else `fill_index`."""
    if fill_index is not None and ids.dtype == np.int64:
        ids = ids.astype(np.int32)  # in this mode, `lax.gather` drops the high bits
    max_id = min(id_count - 1, jnp.iinfo(ids.dtype).max)
    clamped = lax.clamp(ids.dtype.type(0), ids, ids.dtype.type(max_id))
    indices = clamped.astype(jnp.int32)
    return indices if fill_index is None else jnp.where(clamped == ids, indices, fill_index)
