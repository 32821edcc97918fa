"""Searches seeded random layers for shapes at which lutjax is slower than PyTorch or jitted JAX."""

import argparse
import dataclasses
import functools
import math
import random
import statistics
import sys
from typing import Any

import jax
import numpy as np
import torch
from jax import lax
from torch.nn import functional

import lutjax
from benchmarks.harness import Result, Row, Setup, measure_row
from benchmarks.output import format_results
from benchmarks.peers import build_jax_setups, build_torch_setup, to_torch

# A case with a lower speedup over either peer is measured again.
SPEEDUP_THRESHOLD = 0.95
LAYER_TYPES = (
    "dense",
    "dense",
    "pointwise",
    "transposed",
    "depthwise",
    "grouped",
    "upsampled",
    "one channel",
    "long filter",
    "large stride",
)
# They limit JAX to about a second for each call.
MAX_MULTIPLY_ADDS, MAX_ELEMENTS = {1: 1e9, 2: 1e9, 3: 2e8}, 4e6
# Below this, a call is mostly the dispatch of each library.
MIN_WORK = 2e6


@dataclasses.dataclass(frozen=True)
class Case:
    """One layer to time.

    `computation` is "forward", "input gradient" or "kernel gradient". `shape` is that of the
    layer's input, in channels-last order even if `is_channels_first`.
    """

    layer_type: str
    computation: str
    shape: tuple[int, ...]
    filters: int
    kernel_size: int
    stride: int
    dilation: int
    groups: int
    is_channels_first: bool

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape)) + " channels-first" * self.is_channels_first
        window = f"k{self.kernel_size} s{self.stride} d{self.dilation} g{self.groups}"
        return f"{self.layer_type} {self.computation}, {window}, {shape} to {self.filters}"

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def padding(self) -> int:
        return (self.kernel_size - 1) // 2 * self.dilation

    def apply_layer(self, kernel: jax.Array, x: jax.Array) -> jax.Array:
        spatial_axes, stride, padding, input_dilation = (
            "DHW"[-self.rank :],
            self.stride,
            self.padding,
            1,
        )
        layout = f"NC{spatial_axes}" if self.is_channels_first else f"N{spatial_axes}C"
        if self.layer_type == "transposed":
            stride, padding, input_dilation = 1, self.kernel_size - 1 - padding, stride
        if self.layer_type == "upsampled":
            x, stride = (
                functools.reduce(
                    lambda x, name: x.repeat(self.stride, layout.index(name)), spatial_axes, x
                ),
                1,
            )
        strides, input_dilations, dilations = (
            [n] * self.rank for n in (stride, input_dilation, self.dilation)
        )
        layouts, pads = (layout, f"{spatial_axes}IO", layout), [(padding, padding)] * self.rank
        return lax.conv_general_dilated(
            x, kernel, strides, pads, input_dilations, dilations, layouts, self.groups
        )

    def compute(self, weights: Any, x: jax.Array) -> jax.Array:
        """`weights` are a kernel and a bias, or for a gradient a kernel and an input."""
        if self.computation == "forward":
            return jax.nn.relu(self.apply_layer(weights[0], x) + weights[1])
        return jax.vjp(self.apply_layer, *weights)[1](x)[self.computation == "input gradient"]

    def draw_arguments(self) -> tuple[tuple[jax.Array, jax.Array], np.ndarray]:
        draw: Any = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        x, kernel = (
            draw(self.shape),
            draw((*[self.kernel_size] * self.rank, self.shape[-1] // self.groups, self.filters)),
        )
        x = np.moveaxis(x, -1, 1).copy() if self.is_channels_first else x
        if self.computation == "forward":
            bias = draw(self.filters).reshape(-1, *[1] * self.rank * self.is_channels_first)
            return jax.device_put((kernel, bias)), x
        return jax.device_put((kernel, x)), draw(jax.eval_shape(self.apply_layer, kernel, x).shape)

    def build_torch_setups(self, weights: tuple[jax.Array, jax.Array]) -> list[Setup]:
        """Returns eager setups, with each of PyTorch's memory formats."""
        return [
            self._build_torch_setup(np.array(weights[0]), np.array(weights[1]), is_contiguous)
            for is_contiguous in (True, False)
        ]

    def _build_torch_setup(
        self, kernel: np.ndarray, other: np.ndarray, is_contiguous: bool
    ) -> Setup:
        is_transposed, rank = self.layer_type == "transposed", self.rank
        channel_axis, taps = 1 if self.is_channels_first else -1, tuple(range(2, 2 + rank))
        kernel_axes = (-2, -1) if is_transposed else (-1, -2)

        def convert_layout(x: torch.Tensor) -> torch.Tensor:
            return x.contiguous() if is_contiguous else x.movedim(1, -1).contiguous().movedim(-1, 1)

        def convert_input(x: np.ndarray) -> torch.Tensor:
            return convert_layout(to_torch(x).movedim(channel_axis, 1))

        weight = to_torch(kernel).movedim(kernel_axes, (0, 1))
        weight = convert_layout(weight.flip(taps) if is_transposed else weight)
        stride = 1 if self.layer_type == "upsampled" else self.stride
        window = (
            *([size] * rank for size in (stride, self.padding, self.dilation)),
            is_transposed,
            [0] * rank,
            self.groups,
        )
        is_forward, index = (
            self.computation == "forward",
            int(self.computation == "kernel gradient"),
        )
        operand = to_torch(other.ravel()) if is_forward else convert_input(other)

        def run(x: torch.Tensor) -> torch.Tensor:
            if not is_forward:
                return torch.ops.aten.convolution_backward(
                    x, operand, weight, None, *window, [not index, bool(index), False]
                )[index]
            x = (
                functional.interpolate(x, scale_factor=self.stride)
                if self.layer_type == "upsampled"
                else x
            )
            return torch.convolution(x, weight, operand, *window).relu_()

        def convert_output(y: torch.Tensor) -> np.ndarray:
            y = (
                (y.flip(taps) if is_transposed else y).movedim((0, 1), kernel_axes)
                if index
                else y.movedim(1, channel_axis)
            )
            return y.cpu().numpy()

        setup = build_torch_setup("contiguous" if is_contiguous else "channels-last", run)
        return dataclasses.replace(
            setup, convert_input=convert_input, convert_output=convert_output
        )


def draw_case(rng: random.Random) -> Case:
    """Draws a layer type, then draws sizes until they are valid and within the limits."""

    def draw_log_uniform(low: int, high: int) -> int:
        return round(low * (high / low) ** rng.random())

    def draw_channel_count() -> int:
        return rng.choice((draw_log_uniform(1, 200), 2 ** rng.randint(2, 9)))

    layer_type = rng.choice(LAYER_TYPES)
    computation = rng.choice(
        ["forward"] * 2 + ["input gradient", "kernel gradient"] * (layer_type != "upsampled")
    )
    while True:
        rank, features, filters = (
            rng.choice((1, 2, 2, 3)),
            draw_channel_count(),
            draw_channel_count(),
        )
        kernel_size, stride, groups = rng.choice((3, 3, 3, 5, 7)), rng.choice((1, 1, 2)), 1
        match layer_type:
            case "pointwise":
                kernel_size = 1
            case "transposed" | "upsampled":
                stride = rng.choice((2, 2, 3, 4, 8))
                kernel_size = (
                    rng.choice((3, stride, 2 * stride)) if layer_type == "transposed" else 3
                )
            case "depthwise":
                groups, filters = features, features * rng.choice((1, 1, 1, 2))
            case "grouped":
                groups, kernel_size = rng.choice((2, 3, 8, 32)), rng.choice((1, 3, 3))
                features, filters = (groups * -(-count // groups) for count in (features, filters))
            case "one channel":
                features, filters = rng.choice(((1, 1), (1, filters), (features, 1)))
            case "long filter":
                kernel_size = draw_log_uniform(9, {1: 1024, 2: 31, 3: 11}[rank])
                groups, filters = rng.choice(((1, filters), (features, features)))
            case "large stride":
                stride = draw_log_uniform(4, {1: 256, 2: 16, 3: 8}[rank])
                kernel_size = stride * rng.choice((1, 2))
        dilation = rng.choice((1, 1, 1, 2, 5)) if stride == 1 and kernel_size > 1 else 1
        sizes = [draw_log_uniform(4, {1: 30000, 2: 256, 3: 48}[rank]) for _ in range(rank)]
        shape = (draw_log_uniform(1, 32), *sizes, features)
        is_enlarging = layer_type in ("transposed", "upsampled")
        output_count = math.prod(shape[:-1]) * float(stride) ** (rank if is_enlarging else -rank)
        element_count = max(math.prod(shape), output_count * max(filters, features * is_enlarging))
        multiply_adds = output_count * kernel_size**rank * features * filters / groups
        slowdown = 20 if groups > 1 else 1  # of XLA
        if (
            element_count < MAX_ELEMENTS
            and multiply_adds + 20 * element_count > MIN_WORK
            and multiply_adds * slowdown < MAX_MULTIPLY_ADDS[rank]
            and (is_enlarging or min(sizes) >= kernel_size)
        ):
            window = kernel_size, stride, dilation, groups
            return Case(layer_type, computation, shape, filters, *window, rng.random() < 0.25)


def measure_case(case: Case, round_count: int) -> Result:
    """Times a forward layer through `optimize`, and a gradient through `split_strides`."""
    weights, x = case.draw_arguments()
    optimized: Any = lutjax.split_strides(case.compute)
    optimized, state = (
        lutjax.optimize(case.compute, weights, x)
        if case.computation == "forward"
        else (optimized, weights)
    )
    setups = {
        "JAX": build_jax_setups(jax.jit(case.compute), weights),
        "PyTorch": case.build_torch_setups(weights),
        "lutjax": build_jax_setups(jax.jit(optimized), state),
    }
    result = measure_row(Row(str(case), [x], setups, sampling_seconds=0.02), round_count)
    forms = [entry.details["form"] or "left alone" for entry in optimized.report]
    return dataclasses.replace(result, name=", ".join([result.name, *forms]))


def measure_with_retries(case: Case) -> Result:
    """Measures `case`. Below `SPEEDUP_THRESHOLD`, returns a longer run in place of the first."""
    result = measure_case(case, round_count=3)
    return (
        result
        if result.compute_speedup() >= SPEEDUP_THRESHOLD
        else measure_case(case, round_count=9)
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument(
        "--seed", type=int, default=0, help="that of the first case; each has the next"
    )
    options = parser.parse_args()
    results = []
    for seed in range(options.seed, options.seed + options.cases):
        results.append(result := measure_with_retries(draw_case(random.Random(seed))))
        speedups = (f"{result.compute_speedup(peer):.2f}x {peer}" for peer in result.peers)
        print(
            seed,
            result.name,
            f"{result.seconds['lutjax'] * 1e3:.3g} ms",
            *speedups,
            sep="; ",
            file=sys.stderr,
        )
    print(format_results(sorted(results, key=Result.compute_speedup)[:10]), end="\n\n")
    for peer in results[0].peers:
        ratios = [result.compute_speedup(peer) for result in results]
        count = sum(ratio < 0.9 for ratio in ratios)
        median = statistics.median(ratios)
        print(f"over {peer}: least {min(ratios):.2f}x, median {median:.1f}x, {count} under 0.9x")


if __name__ == "__main__":
    main()
