"""The lookup kernels between guard pages, against float64 NumPy, on seeded random cases."""

import dataclasses
import functools
import math
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lutjax.codegen.cpu.handler import Signature, build_handler
from lutjax.ops.common.arguments import build_geometry
from lutjax.ops.common.conversion import convert_jaxpr
from lutjax.ops.common.expressions import Argument
from lutjax.ops.common.geometry import SpatialAxis
from lutjax.ops.common.target import CPU
from lutjax.ops.lookup.convolution import LookupConvSpec, ScaledIndices
from lutjax.ops.lookup.descriptions import LookupConvOp, LookupPoolOp
from lutjax.ops.lookup.ids import IdDecoder, clamp_ids, trace_id_expression
from lutjax.ops.lookup.kernels import calls
from lutjax.ops.lookup.ngrams import NGramEncoding
from lutjax.ops.lookup.pooling import PoolingBranch
from lutjax.ops.lookup.table import Layout, LookupTable, encode_entries, encode_nan
from lutjax.ops.lookup.tail import DenseTail, TailWeights
from tests.support.common import assert_close
from tests.support.kernels import HOST, MACHINES, call_between_guards, call_handler, requires_posix
from tests.support.reference import ReferenceConv

pytestmark = requires_posix
ID_COUNT = 5
SEEDS = range(24)


def trace_expression(function, argument_count, dtype=np.float32):
    jaxpr = jax.make_jaxpr(function)(*[np.zeros((), dtype)] * argument_count)
    return convert_jaxpr(jaxpr, list(map(Argument, range(argument_count))))


@dataclasses.dataclass
class Case:
    """A table and ids, with each kernel's spec and its float64 convolution."""

    table: LookupTable
    ids: ScaledIndices
    decoder: IdDecoder
    specs: list
    outputs: list
    dtype: type


def draw_case(rng, rank, kernel_count, is_transposed=False):
    """Ids include invalid ones, whose row is NaN or zero. Valid rows hold zeros and denormals."""
    choose = lambda *options: options[rng.integers(len(options))]  # noqa: E731
    dtype = choose(np.float32, np.float32, np.float32, np.float64, jnp.float16, jnp.bfloat16)
    channel_count, uses_ngrams = choose(1, 1, 3), not is_transposed and rng.random() < 0.3
    sizes = [choose(1, 2, 5) for _ in range(rank - 1)] + [choose(1, 7, 33, 300)] * bool(rank)
    raw_ids = rng.integers(ID_COUNT - 1, size=(choose(1, 3), *sizes, channel_count))
    id_dtype = choose(np.int8, np.uint8, np.int32, np.uint32, np.int64)
    limits = np.iinfo(id_dtype)
    raw_ids = raw_ids.astype(id_dtype)
    raw_ids.flat[rng.integers(raw_ids.size, size=2)] = limits.max, limits.min
    fill_index = choose(ID_COUNT - 1, -1)
    expression = trace_id_expression(lambda x: clamp_ids(x, ID_COUNT - 1, fill_index), raw_ids)
    indices = raw_ids.astype(np.int32)  # as `lax.gather` does in this mode
    indices = np.where((indices < 0) | (indices >= ID_COUNT - 1), fill_index, indices)
    sum_dtype = np.float64 if dtype == np.float64 else np.float32
    has_scales = not uses_ngrams and rng.random() < 0.3
    scales = rng.normal(size=raw_ids.shape).astype(sum_dtype) if has_scales else None
    stride, dilation, input_dilation = (
        tuple(choose(*options) for _ in sizes)
        for options in [(1, 1, 2, 3), (1, 1, 2), (2, 3, 4) if is_transposed else (1,)]
    )
    encoding = None
    if uses_ngrams:
        shape = [choose(1, 2) for _ in range(min(rank, 2))] + [1] * (rank - 2)
        encoding = NGramEncoding(ID_COUNT, (*shape, choose(1, 1, 2)))
    specs, outputs, blocks = [], [], []
    for index in range(kernel_count):
        taps, filter_count = [choose(1, 2, 3, 5) for _ in sizes], choose(1, 7, 16, 37, 300)
        # Multiples of 1 / 8, whose n-gram sums are exact in 16 bits.
        products = rng.integers(-8, 9, (ID_COUNT, *taps, channel_count, filter_count)) / 8
        products[0], products[1, ..., 0], products[-1] = 0, 1e-40, np.nan
        padding = [
            (choose(-1, 0, 2, 4), (k - 1) * d + 1) for k, d in zip(taps, dilation, strict=True)
        ]
        layer = ReferenceConv(stride, dilation, input_dilation, padding)
        outputs.append(convolve_products(layer, products, indices, scales))
        shapes = (1, *sizes, 1), (*taps, 1, 1)
        arguments = stride, padding, dilation, 1, input_dilation
        specs.append(
            LookupConvSpec(index, build_geometry(*shapes, *arguments).axes if rank else ())
        )
        products = encoding.combine_products(jnp.asarray(products)) if encoding else products
        blocks.append(np.moveaxis(products, -2, 0).reshape(-1, *products.shape[1:-2], filter_count))
    blocks = [block.reshape(len(block), -1, block.shape[-1]) for block in blocks]
    layout = Layout(*zip(*(block.shape[1:] for block in blocks), strict=True))
    rows = jnp.pad(encode_nan(layout.pack_rows(blocks)), ((0, 1), (0, 0))).astype(dtype)
    rows_per_channel = encoding.ngram_count if encoding else ID_COUNT
    decoder = IdDecoder(expression, len(blocks[0]) // rows_per_channel, rows_per_channel, encoding)
    ids = ScaledIndices(jnp.asarray(raw_ids), scales)
    return Case(LookupTable(encode_entries(rows), layout), ids, decoder, specs, outputs, sum_dtype)


def convolve_products(layer, products, indices, scales):
    """Convolves one-hot vectors with `products`, `[ids, *taps, channels, filters]`."""
    one_hot = (indices[..., None] == np.arange(ID_COUNT)).reshape(*indices.shape[:-1], -1)
    weights = one_hot * (1 if scales is None else scales.repeat(ID_COUNT, -1))
    kernel = np.moveaxis(products, 0, -2).reshape(*products.shape[1:-2], -1, products.shape[-1])
    reads_nan = layer.convolve(one_hot, np.isnan(kernel)) > 0
    return np.where(reads_nan, np.nan, layer.convolve(weights, np.nan_to_num(kernel)))


def draw_tail(rng, feature_count):
    """Returns a `DenseTail`, its weights, and its float64 function."""
    sizes = feature_count, int(rng.choice([1, 19, 150])), int(rng.choice([2, 16]))
    first, second = (rng.normal(size=sizes[i : i + 2]).astype("f") / sizes[i] for i in range(2))
    bias = rng.normal(size=sizes[1]).astype("f")
    epilogues = Argument(0), trace_expression(lambda x, b: jnp.tanh(x + b), 2), Argument(0)
    weights = TailWeights([first, second], [[], [bias], []])
    return (
        DenseTail(epilogues, ("highest",) * 2),
        weights,
        lambda x: np.tanh(x @ first + bias) @ second,
    )


@pytest.fixture
def check_op(monkeypatch, seed, run_cuda_form):
    """Compares every implementation with `expected`. Odd seeds use the narrowest processor."""
    machine, kernels = list(MACHINES.values())[-(seed % 2)], []

    def call_kernel(kernel, *arguments):
        kernels.append(kernel)
        return call_between_guards(machine, kernel, *arguments)

    def check(op, operands, expected):
        tolerance = 1e-12 if op.dtype == np.float64 and not op.tail else 1e-5
        assert_close(op.run_form("kernel", CPU, *operands), expected, tolerance)
        assert kernels or not expected[0].size
        if expected[0].size:
            assert_close(run_cuda_form(op, "cuda", *operands), expected, tolerance)
        if seed % 4 == 0:
            assert_close(jax.jit(op.run_portable)(*operands), expected, tolerance)

    monkeypatch.setattr(calls, "call_kernel", call_kernel)
    monkeypatch.setattr(calls, "_MAX_CACHED_BYTES", 2**21 * (seed % 3 > 0))
    with jax.enable_x64():
        yield check


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(seed, check_op):
    rng = np.random.default_rng(seed)
    rank = [0, 1, 1, 2, 2, 3][seed // 4 % 6]
    case = draw_case(rng, rank, kernel_count=2, is_transposed=bool(rank) and seed % 4 == 1)
    y = case.outputs[1]
    bias, addend = (
        rng.normal(size=s).astype(case.dtype) for s in (y.shape[-1:], (1, *y.shape[1:]))
    )
    epilogue = trace_expression(lambda x, b, a: jax.nn.relu(x + a) * b, 3, case.dtype)
    tail, weights, apply_tail = None, TailWeights(), np.asarray
    if seed % 3 == 0 and case.dtype == np.float32:
        tail, weights, apply_tail = draw_tail(rng, y.shape[-1])
    options = {"dtype": case.dtype, "decoder": case.decoder, "tail": tail}
    op = LookupConvOp(spec=case.specs[1], epilogue=epilogue, **options)
    expected = apply_tail(np.maximum(y + addend, 0) * bias)
    check_op(op, (case.table, case.ids, [bias, addend], weights), [expected])


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling(seed, check_op):
    rng = np.random.default_rng([seed, 1])
    case, reduction = draw_case(rng, 1, kernel_count=3), ["max", "sum"][seed // 2 % 2]
    branches, operands, expected = [], [], []
    for spec, y in zip(case.specs, case.outputs, strict=True):
        bias = rng.normal(size=(1, 1, y.shape[2])).astype(case.dtype)
        mask, length = rng.random((*y.shape[:2], 1)) < 0.7, y.shape[1]
        y, window, ranges = np.where(mask, y + bias, -3), None, [slice(None)]
        if seed % 3 == 1 and spec.kernel_index:
            window = SpatialAxis(length, (length + 1) // 2, 3, 2, padding_low=1)
            ranges = [slice(max(start - 1, 0), start + 2) for start in range(0, length, 2)]
        is_mean = reduction == "sum" and not window and spec.kernel_index == 1
        reduce = np.mean if is_mean else getattr(np, reduction)
        expected.append(np.stack([reduce(y[:, positions], 1) for positions in ranges], 1))
        indices = len(operands), len(operands) + 1
        branches.append(PoolingBranch(spec, indices, window, is_mean=is_mean))
        operands += [bias, mask]
    arguments = [np.zeros((), case.dtype)] * 2 + [True]
    jaxpr = jax.make_jaxpr(lambda x, bias, mask: jnp.where(mask, x + bias, -3))(*arguments)
    activation = convert_jaxpr(jaxpr, list(map(Argument, range(3))))
    tail, weights = None, TailWeights()
    if seed % 3 == 0 and case.dtype == np.float32:
        tail, weights, apply_tail = draw_tail(rng, sum(case.table.layout.filters))
        expected = [apply_tail(np.concatenate(expected, -1))]
    options = {"dtype": case.dtype, "decoder": case.decoder, "tail": tail}
    op = LookupPoolOp(
        branches=tuple(branches), reduction=reduction, activation=activation, **options
    )
    check_op(op, (case.table, case.ids, operands, weights), expected)


@pytest.mark.parametrize("seed", range(8))
def test_embedding_bag_reads_its_embedding_in_place(seed, check_op):
    rng = np.random.default_rng([seed, 2])
    width, shape = [1, 37, 300, 64][seed % 4], [(1, 1), (5, 700), (300, 3), (2, 256)][seed // 2]
    embedding = rng.normal(size=(9, width)).astype("f")
    embedding[3, 0], fill_value = np.inf, [0.5, math.nan][seed % 2]
    ids, weights = rng.integers(-1, 10, shape, np.int32), rng.random(shape, np.float32)
    ids[0] = 2
    table = LookupTable(embedding, Layout((1,), (width,), constant_rows=(fill_value, 0.0)))
    rows = np.vstack([embedding, np.full(width, fill_value), np.zeros(width)])
    op = LookupConvOp(spec=LookupConvSpec(0, ()), dtype=np.float32, has_encoded_nan=False)
    expected = (rows[ids] * weights[..., None]).sum(1)
    check_op(op, (table, ScaledIndices(ids, weights), [], TailWeights()), [expected])


@pytest.mark.parametrize("seed", [1])
def test_indices_outside_the_table_read_its_zero_row(seed, check_op):
    table = LookupTable(np.float32([[1] * 8, [0] * 8]), Layout((1,), (8,)))
    ids = np.int32([[[0], [2], [2**31 - 1], [-(2**31)], [0]]])
    for axes in [(), (SpatialAxis(5, 5, 1),)]:
        op = LookupConvOp(spec=LookupConvSpec(0, axes), dtype=np.float32)
        check_op(op, (table, ScaledIndices(ids), [], TailWeights()), [(ids == 0).repeat(8, -1)])


@pytest.mark.parametrize("axes", [(), (SpatialAxis(3, 3, 1),)])
def test_offsets_beyond_32_bits(axes, monkeypatch):
    # Only the pages that are touched take memory.
    row_count, width = 2**32 // 1024 + 3, 1024
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    entries = np.frombuffer(mmap.mmap(-1, row_count * width * 2, flags), np.float16).reshape(
        -1, width
    )
    ids = np.int32([[[0], [2**21 + 1], [row_count - 2]]])
    entries[ids.ravel()] = [[1], [2], [3]]

    def call_in_place(kernel, operands, result_type):
        result = np.empty(result_type.shape, result_type.dtype)
        handler = build_handler(kernel, Signature.from_arrays(operands, result), HOST)
        call_handler(handler.address, jax.tree.leaves(operands), [result])
        return result

    monkeypatch.setattr(calls, "call_kernel", call_in_place)
    run = functools.partial(
        LookupConvOp(spec=LookupConvSpec(0, axes), dtype="f").run_form, "kernel"
    )
    [y] = run(
        CPU, LookupTable(entries, Layout((1,), (width,))), ScaledIndices(ids), [], TailWeights()
    )
    np.testing.assert_array_equal(y[0], np.float32([[1], [2], [3]]).repeat(width, 1))
