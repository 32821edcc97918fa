"""Benchmarks layers that XLA on CPU runs far slower than PyTorch does."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch.nn import functional

import lutjax
from benchmarks.harness import ModelFunction, Row, Setup
from benchmarks.peers import TorchFunction, build_jax_setups, build_torch_setup, to_torch
from benchmarks.sweep import Case

_CASES = {
    "image gradient of k16 s16, 4 x 224 x 224 x 3 to 768": Case(
        "large stride", "input gradient", (4, 224, 224, 3), 768, 16, 16, 1, 1, False
    ),
    "depthwise 3x3, channels first, 1 x 512 x 124 x 124": Case(
        "depthwise", "forward", (1, 124, 124, 512), 512, 3, 1, 1, 512, True
    ),
    "one 30 x 30 filter, 4 x 128 x 256": Case(
        "one channel", "forward", (4, 128, 256, 1), 1, 30, 1, 1, 1, True
    ),
}


def _draw_normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def generate_slow_layer_rows() -> Iterator[Row]:
    for name, case in _CASES.items():
        weights, x = case.draw_arguments()
        yield _build_row(name, case.compute, weights, x, case.build_torch_setups(weights))
    yield _build_loop_row()
    yield _build_scan_gradient_row()

    def extract_patches(_: Any, x: jax.Array) -> jax.Array:
        return lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "SAME")

    setups = _build_torch_setups(
        lambda x: functional.unfold(x, 3, padding=1).unflatten(2, (56, 56))
    )
    yield _build_row(
        "3x3 patches, 8 x 32 x 56 x 56", extract_patches, (), _draw_normal(8, 32, 56, 56), setups
    )
    embedding = _draw_normal(50257, 768)
    setups = _build_torch_setups(functools.partial(functional.linear, weight=to_torch(embedding)))
    for row_count in (1, 8):
        name, x = f"h @ E.T, {row_count} x 768 to 50,257", _draw_normal(row_count, 768)
        yield _build_row(name, lambda matrix, h: h @ matrix.T, jnp.asarray(embedding), x, setups)


def _build_torch_setups(function: TorchFunction) -> list[Setup]:
    return [build_torch_setup("eager", function)]


def _build_row(
    name: str, function: ModelFunction, weights: Any, x: np.ndarray, torch_setups: list[Setup]
) -> Row:
    apply, state = lutjax.optimize(function, weights, x)
    implementations = {
        "JAX": build_jax_setups(jax.jit(function), weights),
        "PyTorch": torch_setups,
        "lutjax": build_jax_setups(jax.jit(apply), state),
        "lutjax split_strides": build_jax_setups(jax.jit(lutjax.split_strides(function)), weights),
    }
    return Row(name, [x], implementations)


def _build_loop_row() -> Row:
    def run_loop(kernel: jax.Array, x: jax.Array) -> jax.Array:
        return lax.fori_loop(0, 2, lambda _, x: lax.conv(x, kernel, (1,), "VALID"), x)

    weight = to_torch(kernel := _draw_normal(256, 256, 1) / 16)
    setups = _build_torch_setups(lambda x: functional.conv1d(functional.conv1d(x, weight), weight))
    name = "k1, channels first, 1 x 256 x 1,024, twice in fori_loop"
    return _build_row(name, run_loop, jnp.asarray(kernel), _draw_normal(1, 256, 1024), setups)


def _build_scan_gradient_row() -> Row:
    def compute_loss(kernel: jax.Array, x: jax.Array) -> jax.Array:
        def run_step(x: jax.Array, _: None) -> tuple[jax.Array, None]:
            return jnp.tanh(lax.conv_transpose(x, kernel, (1, 1), "SAME")), None

        return jnp.mean(lax.scan(run_step, x, length=3)[0] ** 2)

    kernel = _draw_normal(3, 3, 32, 32) / 17
    weight = (
        to_torch(kernel)
        .permute(3, 2, 0, 1)
        .contiguous(memory_format=torch.channels_last)
        .requires_grad_()
    )

    @torch.enable_grad()
    def run_torch(x: torch.Tensor) -> torch.Tensor:
        x = x.movedim(-1, 1)
        for _ in range(3):
            x = functional.conv2d(x, weight, padding=1).tanh()
        return torch.autograd.grad(x.square().mean(), weight)[0].permute(2, 3, 1, 0)

    name, x = "gradient of 3x3, 4 x 32 x 32 x 32, three steps of scan", _draw_normal(4, 32, 32, 32)
    return _build_row(
        name, jax.grad(compute_loss), jnp.asarray(kernel), x, _build_torch_setups(run_torch)
    )
