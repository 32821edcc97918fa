"""Tests the zero-skipping ops against a dense convolution with a reference skip mask."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lutjax import ops
from lutjax.ops.common.arguments import build_geometry
from lutjax.ops.common.target import CPU
from lutjax.ops.zeros.convolution import SkipZerosOp, ZerosOperands
from tests.support.common import assert_close, draw_normal
from tests.support.reference import ReferenceConv
from tests.support.zeros import compute_reference_skip_mask

SAMPLINGS = [
    ops.Sampling(),
    ops.Sampling(criterion="single"),
    ops.Sampling(criterion="mean", radius=2),
    ops.Sampling("grid", 2, criterion="min"),
    ops.Sampling("grid", 3, criterion="single"),
    ops.Sampling("grid", 3, (3, 1), "mean"),
    ops.Sampling("grid", 4, 1),
]


def test_predict_zeros_on_known_row():
    values = np.array([-1, 9, -3, 9, 2, 9, -4, 9.0])[None, :, None]

    def find_skipped(threshold=0, **options):
        is_skipped = ops.predict_zeros(values, ops.Sampling(**options), threshold)
        return np.flatnonzero(is_skipped).tolist()

    assert find_skipped() == [1, 7]
    assert find_skipped(criterion="mean") == find_skipped(criterion="min") == [1, 3, 5, 7]
    assert find_skipped(-0.75, criterion="mean") == [1, 5, 7]
    assert find_skipped(criterion="single") == [1, 3, 7]
    assert find_skipped(radius=(0, 1)) == [1, 5]


@pytest.mark.parametrize("sampling_index", range(len(SAMPLINGS)))
@settings(max_examples=2)
@given(seed=st.integers(1, 1000))
def test_skip_zeros_conv_matches_reference(sampling_index, seed):
    rng, sampling = np.random.default_rng([sampling_index, seed]), SAMPLINGS[sampling_index]
    rank = int(rng.integers(1, 4 if sampling.stride == 2 and not sampling.radius else 3))

    def draw_sizes(low, high):
        return tuple(rng.integers(low, high, rank).tolist())

    strides, dilation = draw_sizes(1, 3), draw_sizes(1, 3)
    padding = tuple(zip(draw_sizes(-1, 3), draw_sizes(0, 3), strict=True))
    x = draw_normal(2, *draw_sizes(6, [90, 30, 12][rank - 1]), 3)
    kernel = draw_normal(*draw_sizes(1, 4), 3, 8)
    x[0, : x.shape[1] * 2 // 3] = 0
    y = ReferenceConv(strides, dilation, (1,) * rank, padding).convolve(x, kernel)
    operands = {
        "scale": draw_normal(8),
        "bias": -abs(draw_normal(8)) - 1,
        "residual": draw_normal(*y.shape) / 4,
    }
    y = y * operands["scale"] + operands["bias"] + operands["residual"]
    threshold = draw_normal(8, seed=1) / 4
    is_skipped = compute_reference_skip_mask(y, sampling, threshold)
    groups = rng.permutation(8).reshape(2, 4) if sampling_index % 3 == 0 else None
    options = {"sampling": sampling, "threshold": threshold, "channel_groups": groups, "cap": 6}
    layer = functools.partial(
        ops.skip_zeros_conv,
        strides=strides,
        padding=padding,
        dilation=dilation,
        **operands,
        **options,
    )
    assert_close(jax.jit(layer)(x, kernel), np.where(is_skipped, 0, np.clip(y, 0, 6)))
    np.testing.assert_array_equal(
        jax.jit(ops.predict_zeros, static_argnums=1)(y, sampling, threshold), is_skipped
    )


@pytest.mark.parametrize("spatial_shape", [(1, 1), (1, 3), (0, 4)])
def test_feature_maps_smaller_than_one_cell(spatial_shape):
    x, kernel = draw_normal(2, *spatial_shape, 3), draw_normal(1, 1, 3, 4)
    sampling = ops.Sampling("grid", 4)
    y = x @ kernel[0, 0]
    expected = np.where(compute_reference_skip_mask(y, sampling), 0, np.maximum(y, 0))
    assert_close(
        jax.jit(functools.partial(ops.skip_zeros_conv, sampling=sampling))(x, kernel), expected
    )


def test_exactly_the_live_tiles_are_computed():
    computed_sizes, x, kernel = [], abs(draw_normal(1, 1024, 4)), np.ones((1, 4, 4), np.float32)

    def record_size(y):
        jax.debug.callback(lambda: computed_sizes.append(y.size))
        return y

    geometry = build_geometry(x.shape, kernel.shape, 1, "VALID", 1, groups=1)
    op = SkipZerosOp(geometry, ops.Sampling("grid", 8), record_size, jax.nn.relu, "f")
    run_op = jax.jit(lambda x: op.run_form("loop", CPU, ZerosOperands(x, kernel, np.float32(0)))[0])
    for live_count in (0, 256, 1024):
        computed_sizes.clear()
        signed_input = np.where(np.arange(1024)[:, None] < live_count, x, -x)
        assert_close(run_op(signed_input), np.maximum(signed_input @ kernel[0], 0))
        jax.effects_barrier()
        assert sum(computed_sizes) == 4 * (1024 // 8 + live_count)


def test_nan_sample_prevents_skipping():
    values = np.array([np.nan, 1, -1, 1, -1])[None, :, None]
    assert np.flatnonzero(ops.predict_zeros(values)).tolist() == [3]


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.Sampling("stripes"),
        lambda: ops.Sampling(stride=3),
        lambda: ops.Sampling("grid", 1),
        lambda: ops.Sampling(radius=0),
        lambda: ops.Sampling(radius=(1, 2, 3)),
        lambda: ops.Sampling(criterion="median"),
        lambda: ops.predict_zeros(np.ones((4, 4))),
        lambda: ops.skip_zeros_conv(draw_normal(1, 9, 3), draw_normal(3, 4, 4)),
        lambda: ops.skip_zeros_conv(
            draw_normal(1, 9, 3), draw_normal(3, 3, 4), channel_groups=[[0, 1]]
        ),
    ],
)
def test_invalid_arguments_raise_value_error(call):
    with pytest.raises(ValueError, match="must be"):
        call()


@pytest.mark.parametrize("axes", [(0, None, None), (None, None, 0), (0, 0, 0)])
def test_vmap_over_inputs_residuals_or_kernels(axes):
    def run_layer(x, kernel, residual):
        return ops.skip_zeros_conv(x, kernel, residual=residual)

    stacks = draw_normal(3, 2, 20, 4), draw_normal(3, 3, 4, 5), draw_normal(3, 2, 20, 5)

    def get_arguments(index):
        return [stack[index if axis == 0 else 0] for stack, axis in zip(stacks, axes, strict=True)]

    expected = np.stack([run_layer(*get_arguments(index)) for index in range(3)])
    assert_close(jax.vmap(run_layer, axes)(*get_arguments(slice(None))), expected)
