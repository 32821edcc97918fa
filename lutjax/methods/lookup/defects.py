"""Detects the ways in which a lookup table can lose accuracy, by scanning its entries."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from lutjax.ops.common.config import use_op_config
from lutjax.ops.lookup.table import decode_entries
from lutjax.planning.measurement import FLOAT32_TOLERANCE
from lutjax.sharding.arrays import run_with_auto_axes

_FLOAT16 = jnp.finfo(jnp.float16)
_OUT_OF_RANGE = "its entries are too large or too small for float16; use table_dtype=jnp.bfloat16"
_MAY_CANCEL = (
    "its rows have a large common offset that later terms may cancel, and a table would round it "
    "before that; subtract the offset from the weights"
)
_SAMPLED_ROW_COUNT, _MIN_SUBNORMAL_COUNT = 256, 4
# Rounding each term to 16 bits stays within the check's tolerance up to this ratio.
_MIN_CANCELLATION_LIMIT = 8


def cast_entries(entries: Array, dtype: jnp.dtype) -> Array:
    """Casts to the table's dtype. In float16, overflow saturates and underflow stays non-zero."""
    if dtype == jnp.float16:
        magnitudes = jnp.clip(abs(entries), float(_FLOAT16.smallest_subnormal), float(_FLOAT16.max))
        entries = jnp.where(jnp.isfinite(entries), jnp.sign(entries) * magnitudes, entries)
    return entries.astype(dtype)


def find_defects(
    entries: Array, term_blocks: Sequence[tuple[int, int, int]], has_float_terms: bool
) -> dict[str, Array]:
    """Returns a flag for each defect that this kind of table can have, keyed by description.

    Args:
        entries: the table, from `cast_entries`.
        term_blocks: the first row, the channel count and the id count of each summed term.
        has_float_terms: whether float inputs are added to the rows, or scale some of them.
    """
    defects = {}
    if entries.dtype == jnp.float16:
        defects[_OUT_OF_RANGE] = run_with_auto_axes(_is_out_of_range, entries)
    # A bias or another tap can also cancel an offset, which matters only at 16 bits.
    may_cancel_later = has_float_terms or entries.dtype.itemsize == 2
    if len(term_blocks) > 1 or may_cancel_later:
        has_cancellation = functools.partial(
            _has_cancellation, blocks=tuple(term_blocks), may_cancel_later=may_cancel_later
        )
        defects[_MAY_CANCEL] = run_with_auto_axes(has_cancellation, entries)
    return defects


@jax.jit
@use_op_config()
def _is_out_of_range(entries: Array) -> Array:
    """Detects saturation, and rows or columns with many subnormal entries, which lose precision."""
    magnitudes = jnp.where(jnp.isfinite(entries), abs(entries), 0)
    is_subnormal = (magnitudes > 0) & (magnitudes < float(_FLOAT16.smallest_normal) / 4)
    flags = [jnp.any(magnitudes == float(_FLOAT16.max))]
    for axis in (0, 1):
        counts, nonzero_counts = is_subnormal.sum(axis), (magnitudes > 0).sum(axis)
        limits = jnp.minimum(nonzero_counts, jnp.maximum(nonzero_counts // 4, _MIN_SUBNORMAL_COUNT))
        flags.append(jnp.any((counts > 0) & (counts >= limits)))
    return jnp.stack(flags).any()


@functools.partial(jax.jit, static_argnames=("blocks", "may_cancel_later"))
@use_op_config()
def _has_cancellation(
    entries: Array, blocks: tuple[tuple[int, int, int], ...], may_cancel_later: bool
) -> Array:
    """Compares the terms' offsets with the magnitude of their sum. Quantiles ignore outliers."""
    offsets, sum_squares = [], jnp.zeros(())
    for first_row, channel_count, id_count in blocks:
        rows = entries[first_row : first_row + channel_count * id_count]
        rows = rows.reshape(channel_count, id_count, -1)[:, :: -(-id_count // _SAMPLED_ROW_COUNT)]
        rows = jnp.where(jnp.isfinite(rows := decode_entries(rows)), rows, jnp.nan)
        medians = jnp.nanmedian(rows, 1, keepdims=True)
        sum_squares += jnp.nansum(jnp.square(jnp.nanquantile(abs(rows - medians), 0.75, 1)))
        offsets.append(jnp.nansum(medians, 0))
    if not may_cancel_later:
        sum_squares += jnp.square(sum(offsets)).sum()
    epsilon = jnp.finfo(jnp.bfloat16 if entries.dtype == jnp.uint16 else entries.dtype).eps
    limit = max(FLOAT32_TOLERANCE / (4 * float(epsilon)), _MIN_CANCELLATION_LIMIT)
    return sum(jnp.square(offset).sum() for offset in offsets) > limit**2 * sum_squares
