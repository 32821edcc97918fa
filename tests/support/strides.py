"""A Hypothesis strategy for convolution geometries, and checks that stride splitting applied."""

import dataclasses
import re

import jax
from hypothesis import assume
from hypothesis import strategies as st

import lutjax
from tests.support.common import IS_CPU, draw_normal
from tests.support.reference import ReferenceConv

FORCED_STRIDES = [lutjax.SplitStrides(force=True)]
INPUT_SIZES_BY_RANK = {1: (1, 2, 9, 300), 2: (1, 4, 7, 13), 3: (1, 3, 6)}


@dataclasses.dataclass(frozen=True)
class ConvCase:
    layer: ReferenceConv
    input_shape: tuple
    kernel_shape: tuple

    @property
    def groups(self):
        return self.input_shape[-1] // self.kernel_shape[-2]

    def draw_arrays(self):
        """Returns a random input, kernel and cotangent."""
        output_sizes = self.layer.get_output_sizes(self.input_shape[1:-1], self.kernel_shape[:-2])
        cotangent = draw_normal(self.input_shape[0], *output_sizes, self.kernel_shape[-1], seed=2)
        return draw_normal(*self.input_shape), draw_normal(*self.kernel_shape, seed=1), cotangent


@st.composite
def conv_cases(
    draw,
    ranks=(1, 2, 3),
    strides=(1,),
    input_dilations=(1, 2, 3, 4),
    dilations=(1, 1, 2, 3),
    get_kernel_sizes=lambda input_dilation: range(1, 7),
    groups=(1, 2, 8),
    widths=(1, 3, 8, 32),
    paddings=range(-2, 8),
):
    """Draws a `ConvCase` from the given options. `widths` are features and filters per group."""

    def draw_option(options):
        return draw(st.sampled_from(options))

    def draw_per_axis(options):
        return tuple(draw_option(options) for _ in range(rank))

    rank = draw_option(ranks)
    padding = tuple(zip(draw_per_axis(paddings), draw_per_axis(paddings), strict=True))
    layer = ReferenceConv(*map(draw_per_axis, (strides, dilations, input_dilations)), padding)
    input_sizes = draw_per_axis(INPUT_SIZES_BY_RANK[rank])
    kernel_size = [
        draw_option(get_kernel_sizes(input_dilation)) for input_dilation in layer.input_dilation
    ]
    assume(all(layer.get_output_sizes(input_sizes, kernel_size)))
    cropped_sizes = (
        (size - 1) * input_dilation + 1 + min(low, 0) + min(high, 0)
        for size, input_dilation, (low, high) in zip(
            input_sizes, layer.input_dilation, padding, strict=True
        )
    )
    assume(all(size > 0 for size in cropped_sizes))
    group_count, features, filters = map(draw_option, (groups, widths, widths))
    input_shape = (draw(st.integers(1, 3)), *input_sizes, group_count * features)
    return ConvCase(layer, input_shape, (*kernel_size, features, group_count * filters))


def count_slow_operations(function, *args):
    """Counts the input-dilated or grouped convolutions, and the window sums, that reach XLA."""
    text = jax.jit(function).lower(*args).as_text()
    # cuDNN multiplies no zeros for the `flipped` form, whose kernel has its features first.
    text = text if IS_CPU else re.sub(r"stablehlo.convolution.*x\[i, [\d, ]+o\]->.*", "", text)
    input_dilation = r"lhs_dilate = \[[\d, ]*(?:[2-9]|\d\d)"
    return len(re.findall(rf"{input_dilation}|_group_count = (?!1 )|stablehlo.reduce_window", text))


def run_split(function, *args):
    """Runs `function` under a forced `split_strides`, which must leave no slow operation."""
    split = lutjax.split_strides(function, force=True)
    assert count_slow_operations(split, *args) == 0
    assert split.report and all(entry.applied for entry in split.report), split.report
    return split(*args)
