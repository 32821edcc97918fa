"""Builds the table that some layers share, and converts a layer's input to its row indices."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from lutjax.graph.nodes import Node, Value, get_backward_slice
from lutjax.graph.replay import evaluate_values
from lutjax.methods.lookup import defects
from lutjax.methods.lookup.gathers.gather_term import GatherTerm, concatenate_indices
from lutjax.methods.lookup.gathers.lazy_expression import CHANNEL, ID
from lutjax.methods.lookup.layers import LookupLayer
from lutjax.ops.common.expressions import INPUT, Expression
from lutjax.ops.common.xla_convolution import run_xla_conv
from lutjax.ops.lookup import table
from lutjax.ops.lookup.convolution import LookupConvSpec, ScaledIndices
from lutjax.ops.lookup.ids import IdDecoder, trace_id_expression
from lutjax.ops.lookup.ngrams import select_ngram_encoding

# Rows are computed in chunks of this many elements, which bounds the temporary memory.
_CHUNK_SIZE, _MIN_IDS_PER_CHUNK = 2**21, 64

# A table's entries, then a kernel for each layer and dense term.
type TableArrays = Sequence[Array]
# From a channel and a vector of ids to each layer's products, `[ids, taps, filters]`.
type _ProductsFunction = Callable[[Array, Array], list[Array]]


class TableSpec:
    """The static description of one table. `build` computes its arrays.

    The entries have a row for each term, channel and id, and a last row of zeros. The kernels
    of dense terms are separate arrays. An embedding bag reads its embedding, and has no arrays.

    Args:
        layers: layers with the same `table_key`.
        dtype: the dtype of the entries, or None for the layers' dtype.
        use_ngrams: whether to read the ids of a small vocabulary as n-grams.
        shard_count: the number of shards into which a row is split, by filters.
    """

    def __init__(
        self,
        layers: Sequence[LookupLayer],
        dtype: DTypeLike | None = None,
        use_ngrams: bool = False,
        shard_count: int = 1,
    ) -> None:
        self._layers = {layer.key: layer for layer in layers}
        layers, first = list(self._layers.values()), layers[0]
        self._dtype = jnp.dtype(dtype or first.dtype)
        self._has_kernel = first.kernel is not None
        self.reads_embedding = first.embedding is not None and dtype is None and shard_count == 1
        self._lookup_terms = {term.rows_key: term for term in first.lookup_terms}
        self._dense_terms = {term.rows_key: term for term in first.dense_terms}
        term, filter_counts = first.lookup_terms[0], [layer.filter_count for layer in layers]

        self._kernel_shapes = [(*layer.taps, term.channel_count) for layer in layers]
        self.ngram_encoding = None
        if first.can_use_ngrams and use_ngrams and not self.reads_embedding:
            read_sizes = [count * self._dtype.itemsize for count in filter_counts]
            self.ngram_encoding = select_ngram_encoding(
                term.id_count, term.vocabulary_size, self._kernel_shapes, read_sizes
            )
        shapes = self._kernel_shapes
        row_counts = [term.channel_count * term.id_count for term in self._lookup_terms.values()]
        if self.ngram_encoding:
            shapes = list(map(self.ngram_encoding.transform_kernel_shape, shapes))
            row_counts = [shapes[0][-1] * self.ngram_encoding.ngram_count]
        tap_counts = tuple(math.prod(shape[:-1]) for shape in shapes)
        shard_filter_counts = tuple(count // shard_count for count in filter_counts)
        self._layout = table.Layout(tap_counts, shard_filter_counts, shard_count)
        shard_column_counts = map(table.count_kernel_columns, tap_counts, shard_filter_counts)
        self._column_counts = [shard_count * count for count in shard_column_counts]
        first_rows = itertools.accumulate(row_counts, initial=0)
        self._first_rows = dict(zip(self._lookup_terms, first_rows, strict=False))
        self._row_count = sum(row_counts) + 1

    @property
    def sources(self) -> list[Value]:
        """The input-independent values that `build` needs."""
        rows = [term.row for term in (*self._lookup_terms.values(), *self._dense_terms.values())]
        kernels = [layer.kernel for layer in self._layers.values() if layer.kernel]
        return [value for expression in rows + kernels for value in expression.graph_inputs]

    def count_bytes(self, layer: LookupLayer) -> int:
        """Returns the size of the layer's columns and of its kernels for dense terms."""
        if self.reads_embedding:
            return 0
        column_count = self._column_counts[self._get_kernel_index(layer)]
        input_count = sum(term.channel_count for term in self._dense_terms.values())
        kernel_size = input_count * math.prod(layer.taps) * layer.filter_count
        entry_bytes = self._row_count * column_count * self._dtype.itemsize
        return int(entry_bytes + kernel_size * layer.dtype.itemsize)

    def build(self, sources: Mapping[Value, Array]) -> TableArrays:
        """Computes the table's arrays from the arrays of `self.sources`."""
        layers = list(self._layers.values())
        column_count = sum(self._column_counts)
        entries = table.encode_entries(jnp.zeros((self._row_count, column_count), self._dtype))
        for term in self._lookup_terms.values():
            function = _make_products_function(layers, term, sources)
            if self.ngram_encoding:
                all_products = _compute_all_products(function, term)
                products = map(self._combine_into_ngrams, all_products, self._kernel_shapes)
                entries = entries.at[:-1].set(self._encode_rows(list(products)))
            else:
                entries = self._write_rows(entries, term, function)
        kernels = []
        for layer, term in itertools.product(layers, self._dense_terms.values()):
            [kernel] = _compute_all_products(_make_products_function([layer], term, sources), term)
            kernels.append(kernel[:, 0].swapaxes(0, 1).reshape(*layer.taps, -1, kernel.shape[-1]))
        return [entries, *kernels]

    def find_defects(self, arrays: TableArrays) -> dict[str, Array]:
        terms = self._lookup_terms
        blocks = [(self._first_rows[key], t.channel_count, t.id_count) for key, t in terms.items()]
        blocks = [(0, 1, self._row_count - 1)] if self.ngram_encoding else blocks
        is_weighted = any(term.is_weighted for term in terms.values())
        has_float_terms = bool(self._dense_terms) or (is_weighted and len(blocks) > 1)
        return defects.find_defects(arrays[0], blocks, has_float_terms)

    def _write_rows(self, entries: Array, term: GatherTerm, function: _ProductsFunction) -> Array:
        """Writes a term's rows in chunks of ids. The last chunk may overlap the one before it."""
        max_ids = max(_CHUNK_SIZE // max(entries.shape[1], term.row_length), _MIN_IDS_PER_CHUNK)
        chunk_count = -(-term.id_count // max_ids)
        chunk_size = -(-term.id_count // chunk_count)

        def write_chunk(index: Array, entries: Array) -> Array:
            channel, chunk = divmod(jnp.asarray(index, jnp.int32), chunk_count)
            first_id = jnp.minimum(chunk * chunk_size, term.id_count - chunk_size)
            ids = first_id + jnp.arange(chunk_size, dtype=jnp.int32)
            rows = self._encode_rows(function(channel, ids))
            start = self._first_rows[term.rows_key] + channel * term.id_count + first_id
            return lax.dynamic_update_slice_in_dim(entries, rows, start, 0)

        return lax.fori_loop(0, term.channel_count * chunk_count, write_chunk, entries)

    def _encode_rows(self, products: Sequence[Array]) -> Array:
        rows = defects.cast_entries(self._layout.pack_rows(products), self._dtype)
        return table.encode_entries(table.encode_nan(rows) if self._has_kernel else rows)

    def _combine_into_ngrams(self, products: Array, kernel_shape: Sequence[int]) -> Array:
        """Converts `[channels, ids, taps, filters]` to `[rows, n-gram taps, filters]`."""
        assert self.ngram_encoding
        filter_count = products.shape[-1]
        products = jnp.moveaxis(products, 0, 2).reshape(-1, *kernel_shape, filter_count)
        products = self.ngram_encoding.combine_products(products)
        return jnp.moveaxis(products, -2, 0).reshape(self._row_count - 1, -1, filter_count)

    def _get_kernel_index(self, layer: LookupLayer) -> int:
        return list(self._layers).index(layer.key)

    def make_lookup_table(
        self, layer: LookupLayer, arrays: TableArrays, values: Mapping[Value, Array]
    ) -> table.LookupTable:
        if not (self.reads_embedding and layer.embedding):
            return table.LookupTable(arrays[0], self._layout)
        matrix, _, fill_value = layer.embedding
        constant_rows = math.nan if fill_value != fill_value else float(fill_value or 0), 0.0
        layout = dataclasses.replace(self._layout, constant_rows=constant_rows)
        return table.LookupTable(jnp.asarray(values[matrix]), layout)

    def make_conv_spec(self, layer: LookupLayer) -> LookupConvSpec:
        return LookupConvSpec(self._get_kernel_index(layer), layer.axes)

    def read_ids(
        self, layer: LookupLayer, values: Mapping[Value, Array]
    ) -> tuple[ScaledIndices, IdDecoder]:
        """Returns the layer's input as `[batch, *spatial, channels]`, and its decoder."""
        terms = [term.broadcast_to(layer.input.position_shape) for term in layer.lookup_terms]
        results = _compute_indices(terms, values)
        parts = [jax.tree.map(lambda array: lax.collapse(array, -3), part) for part in results]
        decoders = [IdDecoder(INPUT, term.channel_count, term.id_count) for term in terms]
        if len(terms) > 1:
            for index, term in enumerate(terms):
                rows = decoders[index].compute_rows(parts[index].indices, (), -1)
                rows = jnp.where(rows < 0, -1, rows + self._first_rows[term.rows_key])
                parts[index] = parts[index]._replace(indices=rows)
            return concatenate_indices(*parts, axis=-1), IdDecoder()
        [term], [ids], [decoder] = terms, parts, decoders
        if encoding := self.ngram_encoding:
            channel_count = -(-term.channel_count // encoding.shape[-1])
            decoder = IdDecoder(INPUT, channel_count, encoding.ngram_count, encoding)
        if traced := _trace_decoding(term, values, "indices"):
            ids = ids._replace(indices=jnp.reshape(traced[0], ids.indices.shape))
            decoder = dataclasses.replace(decoder, expression=traced[1])
        return ids, decoder

    def has_uniform_scale(self, layer: LookupLayer, values: Mapping[Value, Array]) -> bool:
        """Returns whether one constant scales every read of a scaled layer, as in a mean."""
        term, *others = layer.input.terms
        term = term.broadcast_to(layer.input.position_shape)
        arrays = {value: array for value, array in values.items() if not value.is_concrete_scalar}
        traced = None if others else _trace_decoding(term, arrays, "scales")
        return traced is not None and not traced[1].depends_on_input

    def convolve_dense_terms(
        self, layer: LookupLayer, arrays: TableArrays, values: Mapping[Value, Array]
    ) -> list[Array]:
        """Returns each dense term's contribution to the output.

        A term that is constant along the batch is computed once.
        """
        kernel_keys = list(itertools.product(self._layers, self._dense_terms))
        results = []
        for term in layer.dense_terms:
            term = term.broadcast_to((*(axis.input_size for axis in layer.axes), 1))
            [(_, scales)] = _compute_indices([term], values)
            kernel = arrays[1 + kernel_keys.index((layer.key, term.rows_key))]
            x = scales.sum(axis=(-3, -2)).astype(kernel.dtype)
            results.append(run_xla_conv(x, kernel, layer.axes, layer.precision))
        return results


def _compute_indices(terms: Sequence[GatherTerm], values: Mapping[Value, Array]) -> list[Any]:
    """Returns each term's `ScaledIndices`. `values` may hold only the sources of its ids."""
    inputs = [value for term in terms for value in term.indices.graph_inputs]
    arrays = evaluate_values(inputs, values, run_node=Node.run_on_current_mesh)
    return evaluate_values([term.indices for term in terms], dict(zip(inputs, arrays, strict=True)))


def _trace_decoding(
    term: GatherTerm, values: Mapping[Value, Array], field: str
) -> tuple[Array, Expression] | None:
    """Returns the ids of which a `field` of the term's `ScaledIndices` is an element-wise function.

    That function is returned with them.
    """

    def compute_field(ids: Value, array: Array) -> Array:
        return getattr(_compute_indices([term], {**values, ids: array})[0], field)

    for ids in get_backward_slice([term.indices], values):
        if ids in values and not ids.is_input_independent and ids.aval and ids.dtype.kind in "biu":
            function = functools.partial(compute_field, ids)
            if expression := trace_id_expression(function, values[ids]):
                return values[ids], expression
    return None


def _make_products_function(
    layers: Sequence[LookupLayer], term: GatherTerm, sources: Mapping[Value, Array]
) -> _ProductsFunction:
    """Evaluates what all of the term's rows share, and returns a function for the rest."""
    outputs = [layer.make_products(term) for layer in layers]
    shared = [value for value in get_backward_slice(outputs, sources) if value.is_input_independent]
    known = dict(zip(shared, evaluate_values(shared, sources), strict=True))

    def compute_row(channel: Array, id: Array) -> list[Array]:
        return evaluate_values(outputs, known | {ID: id, CHANNEL: channel})

    return jax.vmap(compute_row, (None, 0))


def _compute_all_products(compute_products: _ProductsFunction, term: GatherTerm) -> list[Array]:
    """Returns `[channels, ids, taps, filters]` for each layer."""
    ids, channels = (jnp.arange(n, dtype=jnp.int32) for n in (term.id_count, term.channel_count))
    return lax.map(lambda channel: compute_products(channel, ids), channels)
