"""The ops of `Lookup`. Their operands are `(table, ids, operands, tail_weights)`.

`ids` is a `ScaledIndices` of shape `[*batch, *spatial, channels]`, before the op's `decoder`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.ops.common.expressions import INPUT, Expression
from lutjax.ops.common.op import BatchAxis, Implementation, Op
from lutjax.ops.common.target import Target
from lutjax.ops.common.verification import draw_array
from lutjax.ops.lookup import xla
from lutjax.ops.lookup.convolution import LookupConvSpec
from lutjax.ops.lookup.cuda import calls as cuda_calls
from lutjax.ops.lookup.ids import IdDecoder
from lutjax.ops.lookup.kernels import calls
from lutjax.ops.lookup.pooling import PoolingBranch, Reduction
from lutjax.ops.lookup.table import LookupTable, encode_entries
from lutjax.ops.lookup.tail import DenseTail, TailWeights


@dataclasses.dataclass(frozen=True, kw_only=True)
class LookupOp(Op):
    """What the ops that read a table have in common.

    Attributes:
        dtype: the dtype of the results.
        decoder: converts the ids to rows.
        tail: applied to the result, along its filters.
    """

    dtype: jax.typing.DTypeLike
    decoder: IdDecoder = dataclasses.field(default_factory=IdDecoder)
    tail: DenseTail | None = None

    def get_batch_axes(self, *operands: Any) -> tuple[object, ...]:
        kinds = [BatchAxis.BROADCASTABLE if x.ndim > 1 else BatchAxis.ABSENT for x in operands[2]]
        return BatchAxis.ABSENT, BatchAxis.PRESENT, kinds, BatchAxis.ABSENT

    def list_forms_for(self, target: Target, *operands: Any) -> list[str]:
        forms = super().list_forms_for(target, *operands)
        # Only XLA partitions a table by its filters.
        return forms[-1:] if operands[0].layout.shards > 1 else forms

    def make_valid_operands(self, *operands: Any) -> tuple[Any, ...]:
        table, ids, *others = operands
        entries, encoding = table.entries, self.decoder.ngram_encoding
        if entries.dtype == np.uint16:
            entries = encode_entries(draw_array(entries.shape, jnp.bfloat16, 0))
        entries = entries if table.layout.constant_rows else entries.at[-1].set(0)
        count = encoding.id_count if encoding else self.decoder.rows_per_channel or len(entries)
        indices = draw_array(ids.indices.shape, np.uint32, 0) % count
        ids = ids._replace(indices=indices.astype(ids.indices.dtype))
        return LookupTable(entries, table.layout), ids, *others

    def _make_result_type(
        self, shape: Sequence[int], tail_weights: TailWeights[Array]
    ) -> jax.ShapeDtypeStruct:
        width = tail_weights.matrices[-1].shape[-1] if self.tail else shape[-1]
        return jax.ShapeDtypeStruct((*shape[:-1], width), self.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LookupConvOp(LookupOp):
    """Computes `epilogue(convolution, *operands)`, as `[*batch, *outputs, filters]`.

    Each of `operands` is a vector, or has the result's rank, and broadcasts to the result. Without
    spatial axes, this is an embedding bag or a Dense layer.

    Attributes:
        has_encoded_nan: whether the table stores NaN as +inf.
    """

    implementations: ClassVar = {
        "kernel": Implementation(calls.convolve, "cpu", is_kernel=True),
        "cuda": Implementation(cuda_calls.convolve, "cuda", is_kernel=True),
        "xla": Implementation(xla.convolve),
    }

    spec: LookupConvSpec
    epilogue: Expression = INPUT
    has_encoded_nan: bool = True

    def get_result_types(self, *operands: Any) -> list[jax.ShapeDtypeStruct]:
        table, ids, _, tail_weights = operands
        batch_shape = ids.indices.shape[: -1 - len(self.spec.axes)]
        filter_count = table.layout.get_filter_count(self.spec.kernel_index)
        shape = *batch_shape, *self.spec.geometry.output_sizes, filter_count
        return [self._make_result_type(shape, tail_weights)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LookupPoolOp(LookupOp):
    """Pools `activation(convolution, *operands)` over positions, for several 1-D convolutions.

    Each of `operands` is `[batch or 1, positions or 1, filters or 1]`, and does not vary along both
    positions and filters. Each branch has a result `[batch, pooling windows, filters]`. A `tail`
    takes their concatenation, and its result is the only one.
    """

    implementations: ClassVar = {
        "kernel": Implementation(calls.pool, "cpu", is_kernel=True),
        "cuda": Implementation(cuda_calls.pool, "cuda", is_kernel=True),
        "xla": Implementation(xla.pool),
    }

    branches: tuple[PoolingBranch, ...]
    reduction: Reduction
    activation: Expression | None = None

    def get_result_types(self, *operands: Any) -> list[jax.ShapeDtypeStruct]:
        table: LookupTable = operands[0]
        batch_size, get_filter_count = operands[1].indices.shape[0], table.layout.get_filter_count
        shapes = [
            (batch_size, branch.window_count, get_filter_count(branch.spec.kernel_index))
            for branch in (self.branches[:1] if self.tail else self.branches)
        ]
        return [self._make_result_type(shape, operands[3]) for shape in shapes]
