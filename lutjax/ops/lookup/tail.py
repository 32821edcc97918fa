"""Small Dense layers after a lookup, which a kernel computes so that the model is one call."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lutjax.ops.common.expressions import Expression


class TailWeights[T](NamedTuple):
    """The operands of a `DenseTail`.

    Attributes:
        matrices: `[inputs, outputs]` for each product.
        vectors: for each epilogue, its operands. Each has one element, or one per feature.
    """

    matrices: Sequence[T] = ()
    vectors: Sequence[Sequence[T]] = ()


@dataclasses.dataclass(frozen=True)
class DenseTail:
    """Float32 products along the last axis, with an epilogue before the first and after each."""

    epilogues: tuple[Expression, ...]
    precisions: tuple[lax.PrecisionLike, ...]

    def __call__(self, x: Array, weights: TailWeights[Array]) -> Array:
        x = self.epilogues[0](x, *weights.vectors[0])
        for index, matrix in enumerate(weights.matrices, 1):
            product = jnp.dot(x, matrix, precision=self.precisions[index - 1])
            x = self.epilogues[index](product, *weights.vectors[index])
        return x
