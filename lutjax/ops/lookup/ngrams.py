"""Encodes adjacent ids of a small vocabulary as one index, so that one read serves several taps.

An n-gram's index has one digit for each of its ids. Digit 0 means no id, as in padding.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from lutjax.ops.common.geometry import SpatialAxis

# With 20 ids, pairs measured no faster than single ids.
MAX_NGRAM_ID_COUNT = 8
# Limits on the size of the rows that valid ids read, and of all rows.
_CACHE_BYTES, _MAX_TABLE_BYTES = 2**19, 2**23


@dataclasses.dataclass(frozen=True)
class NGramEncoding:
    """A block of adjacent ids, encoded as one index.

    Attributes:
        id_count: the number of distinct ids.
        shape: the size of the block along each spatial axis, and then along the channels.
    """

    id_count: int
    shape: tuple[int, ...]

    @property
    def ids_per_ngram(self) -> int:
        return math.prod(self.shape)

    @property
    def ngram_count(self) -> int:
        """The number of distinct indices."""
        return int((self.id_count + 1) ** self.ids_per_ngram)

    def transform_kernel_shape(self, kernel_shape: Sequence[int]) -> tuple[int, ...]:
        """Converts a kernel's `(*taps, channels)` from ids to n-grams, rounding up."""
        return tuple(-(-size // n) for size, n in zip(kernel_shape, self.shape, strict=True))

    def transform_axes(self, axes: Sequence[SpatialAxis]) -> tuple[SpatialAxis, ...]:
        """Converts a convolution's axes from ids to n-grams.

        An n-gram starts at every position, including those where only its last ids are in bounds.
        """
        return tuple(
            dataclasses.replace(
                axis,
                input_size=axis.input_size + (size - 1) * axis.dilation,
                tap_count=-(-axis.tap_count // size),
                dilation=axis.dilation * size,
                padding_low=axis.padding_low - (size - 1) * axis.dilation,
            )
            for axis, size in zip(axes, self.shape, strict=False)
        )

    def combine_products(self, products: Array) -> Array:
        """Sums the products of single ids, `[ids, *taps, channels, filters]`, for each n-gram."""
        products = jnp.pad(products, [(1, 0)] + [(0, 0)] * (products.ndim - 1))
        for axis, size in enumerate(self.shape, 1):
            padding = [(0, -n % size if a == axis else 0) for a, n in enumerate(products.shape)]
            padded = jnp.pad(products, padding)
            parts = [lax.slice_in_dim(padded, start, None, size, axis) for start in range(size)]
            products = functools.reduce(lambda a, b: lax.collapse(a[:, None] + b, 0, 2), parts)
        return products

    def encode_ids(self, ids: Array, axes: Sequence[SpatialAxis]) -> Array:
        """Returns the n-gram indices of `[batch, *spatial, channels]`, in which -1 means no id."""
        codes, base = ids + 1, self.id_count + 1
        for axis, size in enumerate(self.shape, ids.ndim - len(self.shape)):
            length = codes.shape[axis]
            if axis < ids.ndim - 1:
                dilation, stride = axes[axis - 1].dilation, 1
                padding = ((size - 1) * dilation,) * 2
                extent = length + padding[0]
            else:
                dilation, stride, padding = 1, size, (0, -length % size)
                extent = length + padding[1] - size + 1
            padded = jnp.pad(codes, [padding if a == axis else (0, 0) for a in range(ids.ndim)])
            starts = range(0, size * dilation, dilation)
            digits = [lax.slice_in_dim(padded, s, s + extent, stride, axis) for s in starts]
            codes = functools.reduce(lambda high, low: high * base + low, digits)
            base **= size
        return codes


def select_ngram_encoding(
    id_count: int,
    vocabulary_size: int,
    kernel_shapes: Sequence[Sequence[int]],
    read_sizes: Sequence[int],
) -> NGramEncoding | None:
    """Returns the encoding that reads the fewest bytes, of those whose rows fit in the cache.

    Args:
        id_count: the number of distinct ids, including those for fill and masked rows.
        vocabulary_size: the number of valid ids, which are the ones that commonly occur.
        kernel_shapes: `(*taps, channels)` for each kernel.
        read_sizes: the bytes in one read, for each kernel.

    Returns:
        None unless that encoding saves at least a third of the bytes that single ids read.
    """

    def count_read_bytes(encoding: NGramEncoding) -> int:
        pairs = zip(map(encoding.transform_kernel_shape, kernel_shapes), read_sizes, strict=True)
        return sum(math.prod(shape) * size for shape, size in pairs)

    if vocabulary_size < 2:
        return None
    max_ids = int(math.log(_CACHE_BYTES, vocabulary_size))
    ranges = (range(1, min(max(sizes), max_ids) + 1) for sizes in zip(*kernel_shapes, strict=True))
    unigram, *encodings = (
        NGramEncoding(id_count, s) for s in itertools.product(*ranges) if math.prod(s) <= max_ids
    )
    candidates = [
        encoding
        for encoding in encodings
        if vocabulary_size**encoding.ids_per_ngram * count_read_bytes(encoding) <= _CACHE_BYTES
        and encoding.ngram_count * count_read_bytes(encoding) <= _MAX_TABLE_BYTES
        and 3 * count_read_bytes(encoding) <= 2 * count_read_bytes(unigram)
    ]
    return min(candidates, key=lambda e: (count_read_bytes(e), e.ids_per_ngram), default=None)
