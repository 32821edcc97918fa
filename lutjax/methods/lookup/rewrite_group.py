"""The rewrites that compute `Lookup`'s layers from their tables, with or without fused pooling."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from lutjax.graph.nodes import Value, get_weight_paths
from lutjax.graph.patterns.broadcasts import find_broadcast_source
from lutjax.graph.patterns.elementwise import ElementwiseChain
from lutjax.graph.patterns.epilogue import match_epilogue
from lutjax.graph.replay import Rewrite
from lutjax.methods.lookup.gathers.sources import IdBound
from lutjax.methods.lookup.layers import LookupLayer
from lutjax.methods.lookup.pooling import PoolingMatch
from lutjax.methods.lookup.tables import TableArrays, TableSpec
from lutjax.methods.lookup.tail import TailMatch, match_concatenation, match_tail
from lutjax.ops.common.expressions import INPUT, Argument, Expression, Operation, widen_dtype
from lutjax.ops.lookup.convolution import LookupConvSpec
from lutjax.ops.lookup.descriptions import LookupConvOp, LookupPoolOp
from lutjax.ops.lookup.pooling import PoolingBranch
from lutjax.ops.lookup.table import get_table_dtype
from lutjax.ops.lookup.tail import TailWeights
from lutjax.planning.rules import Match, RewriteGroup
from lutjax.sharding.arrays import device_put_like, find_filter_sharding

# XLA runs a narrow layer tile by tile inside the next one, where it costs less than it does alone.
_MIN_NARROW_LAYER_SPEEDUP = 2.0


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LookupMatch(Match):
    """A layer that can be computed from a table.

    Attributes:
        inputs: the values that the rewrite reads, and those that the original nodes read.
        id_bounds: for each array of ids, the upper bound of the valid ids.
        dtypes: the dtypes that the original nodes round to.
        filter_axes: the path and the axis of each weight that has the filters along an axis.
        poolings: every use of the output, if all of them pool it over positions.
        pooled_axis: the index in `layer.axes` of the axis that `poolings` reduce.
    """

    layer: LookupLayer
    inputs: tuple[Value, ...]
    id_bounds: Mapping[Value, IdBound]
    dtypes: frozenset[np.dtype]
    filter_axes: Sequence[tuple[str, int]]
    poolings: Sequence[PoolingMatch] = ()
    pooled_axis: int = 0


type _Members = Sequence[tuple[LookupMatch, PoolingMatch]]


class LookupRewriteGroup(RewriteGroup):
    """The layers over one embedding, or those inside loops, with a table for each `table_key`.

    Args:
        matches: the layers.
        dtype: the dtype of the tables' entries, or None for the layers' dtype.
        grouped: whether to read the ids of a small vocabulary as n-grams.
        shards: the number of shards into which a table row is split, by filters.
    """

    has_kernels = True

    def __init__(
        self,
        matches: Sequence[LookupMatch],
        dtype: DTypeLike | None,
        grouped: bool,
        shards: int = 1,
    ) -> None:
        self._shard_count = shards
        self._filter_axes = [axis for match in matches for axis in match.filter_axes]
        layers = defaultdict(list)
        for match in matches:
            layers[match.layer.table_key].append(match.layer)
        self._tables = {key: TableSpec(layers[key], dtype, grouped, shards) for key in layers}
        tables = self._tables.values()
        self._stored_tables = [table for table in tables if not table.reads_embedding]
        self.sources = list(dict.fromkeys(value for table in tables for value in table.sources))
        embeddings = (
            m.layer.embedding for m in matches if self._tables[m.layer.table_key].reads_embedding
        )
        self.gathered_paths = get_weight_paths(*(x.matrix for x in embeddings if x))
        self.dtypes = [*{d for match in matches for d in match.dtypes}, *filter(None, [dtype])]
        if not any(match.is_profitable or match.node.parent_node for match in matches):
            self.min_speedup = _MIN_NARROW_LAYER_SPEEDUP
        self.config = {"grouped": any(table.ngram_encoding for table in tables), "shards": shards}
        self.form_suffix = ", grouped" * self.config["grouped"]

    def count_bytes(self, match: Match) -> int:
        assert isinstance(match, LookupMatch)
        return self._tables[match.layer.table_key].count_bytes(match.layer)

    def precompute(self, *sources: Array) -> list[TableArrays]:
        # Derivatives are those of the original nodes, which read the weights directly.
        arrays = dict(zip(self.sources, lax.stop_gradient(sources), strict=True))
        return [table.build(arrays) for table in self._stored_tables]

    def find_defects(self, precomputed: Sequence[TableArrays]) -> dict[str, Array]:
        defects: dict[str, Array] = {}
        for table, arrays in zip(self._stored_tables, precomputed, strict=True):
            for reason, flag in table.find_defects(arrays).items():
                defects[reason] = flag | defects[reason] if reason in defects else flag
        return defects

    def get_mesh_axes(self, weights: Mapping[str, Array]) -> tuple[str, ...]:
        axes, shard_count = find_filter_sharding(weights, self._filter_axes)
        return () if self._shard_count % shard_count else axes

    def build_forms(self, matches: Sequence[LookupMatch]) -> dict[str, list[Rewrite]]:
        rewrites = {match: self._make_unpooled_rewrites(match) for match in matches}
        forms = {f"unpooled{self.form_suffix}": list(itertools.chain(*rewrites.values()))}
        groups = defaultdict(list)
        for match in matches:
            for pooling in match.poolings:
                groups[_get_input_key(match), _get_loop_key(pooling)].append((match, pooling))
        if not groups:
            return forms
        unpooled = [r for match in matches if not match.poolings for r in rewrites[match]]
        pooled = [r for members in groups.values() for r in self._make_pooled_rewrites(members)]
        return {f"pooled{self.form_suffix}": pooled + unpooled} | forms

    def draw_inputs(
        self, matches: Sequence[LookupMatch], values: Mapping[Value, Any], rng: np.random.Generator
    ) -> dict[Value, Array]:
        """Draws uniform ids, the worst case for the cache: example inputs are often all zeros."""
        inputs = {}
        for view, view_bound in (item for match in matches for item in match.id_bounds.items()):
            ids = view if view in values else find_broadcast_source(view, values) or view
            is_per_axis = ids is view and np.shape(view_bound) == ids.shape[-1:]
            bound = view_bound if is_per_axis else np.min(view_bound)
            if ids in values and not ids.is_input_independent and ids.dtype.kind in "biu":
                dtype_bound = 2 if ids.dtype == jnp.bool_ else jnp.iinfo(ids.dtype).max
                samples = rng.integers(np.minimum(bound, min(dtype_bound, 2**31)), size=ids.shape)
                inputs[ids] = device_put_like(values[ids], samples.astype(ids.dtype))
        return inputs

    def _get_table(
        self, layer: LookupLayer, precomputed: Sequence[TableArrays]
    ) -> tuple[TableSpec, TableArrays]:
        """Returns the layer's table, and that table's arrays in `precomputed`."""
        table = self._tables[layer.table_key]
        return table, () if table.reads_embedding else precomputed[self._stored_tables.index(table)]

    def _make_unpooled_rewrites(self, match: LookupMatch) -> list[Rewrite]:
        """Returns the layer's rewrite, and then one that includes its tail, if it has one.

        The first still serves if a later rule replaces a layer of the tail.
        """
        layer, epilogue = match.layer, ElementwiseChain(match.layer.output, INPUT)
        if layer.kernel:
            epilogue = match_epilogue(layer.output, layer.output_axes[-1])
        vectors = [operand.value for operand in epilogue.operands]
        total: Expression = INPUT
        for index in range(len(layer.dense_terms)):
            total = Operation("add", (total, Argument(1 + len(vectors) + index)), layer.dtype)
        expression = epilogue.expression.substitute({INPUT: total})

        def make_rewrite(tail: TailMatch | None) -> Rewrite:
            def emit(precomputed: Sequence[TableArrays], values: dict[Value, Array]) -> list[Array]:
                table, arrays = self._get_table(layer, precomputed)
                ids, decoder = table.read_ids(layer, values)
                operands = [jnp.asarray(values[v], v.dtype).ravel() for v in vectors]
                operands += table.convolve_dense_terms(layer, arrays, values)
                scaled: Expression = INPUT
                if (
                    ids.scales is not None
                    and ids.scales.size
                    and table.has_uniform_scale(layer, values)
                ):
                    # XLA would fill an array with it, and so move the call to a worker thread.
                    operands.append(ids.scales.ravel()[:1])
                    ids, scale = ids._replace(scales=None), Argument(len(operands))
                    scaled = Operation("mul", (INPUT, scale), widen_dtype(layer.dtype))
                op = LookupConvOp(
                    spec=table.make_conv_spec(layer),
                    epilogue=expression.substitute({INPUT: scaled}),
                    has_encoded_nan=layer.kernel is not None,
                    dtype=epilogue.output.dtype,
                    decoder=decoder,
                    tail=tail.tail if tail else None,
                )
                weights = tail.read_weights(values) if tail else TailWeights()
                [y] = op(table.make_lookup_table(layer, arrays, values), ids, operands, weights)
                return [y.reshape(tail.output.shape) if tail else layer.restore_layout(y)]

            inputs = *match.inputs, *vectors, *(tail.inputs if tail else ())
            return Rewrite(tuple(dict.fromkeys(inputs)), ((tail or epilogue).output,), emit)

        shape, order = layer.output.shape, list(layer.output_order)
        is_canonical = order == sorted(order) and shape[-1:] == (layer.filter_count,)
        tail = match_tail(epilogue.output) if is_canonical else None
        return [make_rewrite(None), *([make_rewrite(tail)] if tail else [])]

    def _make_pooled_rewrites(self, members: _Members) -> list[Rewrite]:
        """Like `_make_unpooled_rewrites`, for poolings with the same input key and loop key."""
        rewrites = [self._make_pooled_rewrite(members, None)]
        poolings = [pooling for _, pooling in members]
        if joined := match_concatenation(poolings):
            features, order = joined
            if tail := match_tail(features):
                extended = [(members[index][0], pooling) for index, pooling in order]
                rewrites.append(self._make_pooled_rewrite(extended, tail))
        return rewrites

    def _make_pooled_rewrite(self, members: _Members, tail: TailMatch | None) -> Rewrite:
        matches, poolings = zip(*members, strict=True)
        first_match, first_pooling = members[0]
        axis, can_pool_first = first_match.pooled_axis, first_pooling.can_pool_first
        # A mask that the branches share is one operand, so that it is read once.
        readers = {operand: pooling for pooling in poolings for operand in pooling.chain.operands}

        def make_branch(
            table: TableSpec, match: LookupMatch, pooling: PoolingMatch
        ) -> PoolingBranch:
            spec = table.make_conv_spec(match.layer)
            return PoolingBranch(
                LookupConvSpec(spec.kernel_index, (spec.axes[axis],)),
                tuple(map(list(readers).index, pooling.chain.operands)),
                pooling.window,
                pooling.epilogue.compose([pooling.chain.expression if can_pool_first else INPUT]),
                pooling.is_mean,
            )

        def emit(precomputed: Sequence[TableArrays], values: dict[Value, Array]) -> list[Array]:
            table, arrays = self._get_table(layer := first_match.layer, precomputed)
            ids, decoder = table.read_ids(layer, values)
            ids = jax.tree.map(lambda a: a.reshape(a.shape[0], a.shape[1 + axis], a.shape[-1]), ids)
            op = LookupPoolOp(
                branches=tuple(make_branch(table, *member) for member in members),
                reduction=first_pooling.reduction,
                activation=None if can_pool_first else first_pooling.chain.expression,
                dtype=get_table_dtype(*(pooling.output.dtype for pooling in poolings)),
                decoder=decoder.select_axis(axis),
                tail=tail.tail if tail else None,
            )
            operands = [pooling.read_operand(x, values) for x, pooling in readers.items()]
            weights = tail.read_weights(values) if tail else TailWeights()
            results = op(table.make_lookup_table(layer, arrays, values), ids, operands, weights)
            if tail:
                return [results[0].reshape(tail.output.shape)]
            return list(map(PoolingMatch.restore_layout, poolings, results))

        inputs = [value for match in matches for value in match.inputs]
        inputs += [*(operand.source for operand in readers), *(tail.inputs if tail else ())]
        outputs = (tail.output,) if tail else tuple(pooling.output for pooling in poolings)
        return Rewrite(tuple(dict.fromkeys(inputs)), outputs, emit)


def _get_input_key(match: LookupMatch) -> Hashable:
    """Returns a key that is equal for matches that read the same rows in the same scope."""
    layer, parent = match.layer, match.layer.output.parent_node
    terms = tuple((term.rows_key, term.indices_key) for term in layer.lookup_terms)
    dilation = layer.can_use_ngrams and layer.axes[match.pooled_axis].dilation
    scope = next((s for s in parent.scopes if match.node in s.nodes), None) if parent else None
    return layer.table_key, layer.input.shape, terms, match.pooled_axis, dilation, scope


def _get_loop_key(pooling: PoolingMatch) -> Hashable:
    """Returns a key that is equal for poolings that can run in one loop."""
    if pooling.can_pool_first:
        return None
    kinds = [(pooling.varies_by_position(x), x.value.dtype) for x in pooling.chain.operands]
    return pooling.reduction, pooling.chain.expression, *kinds
