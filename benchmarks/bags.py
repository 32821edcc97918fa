"""Benchmarks `Lookup` on embedding bags, with uniform ids."""

import functools
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import torch

import lutjax
from benchmarks.harness import Row
from benchmarks.output import format_shape
from benchmarks.peers import build_jax_setups, build_onnx_setups, build_torch_setups, to_torch
from benchmarks.text_model import draw_ids

type Mode = Literal["weighted", "sum", "mean"]

# Each is a mode, the shape of the embedding, and the shape of the ids.
BAGS: list[tuple[Mode, tuple[int, int], tuple[int, int]]] = [
    ("weighted", (65_536, 256), (1024, 128)),
    ("weighted", (1_000_000, 32), (4096, 20)),
    ("weighted", (1000, 64), (256, 50)),
    ("sum", (200_000, 100), (512, 30)),
    ("mean", (30_000, 300), (1, 40)),
]


def generate_bag_rows() -> Iterator[Row]:
    return (_build_row(*bag) for bag in BAGS)


def _pool_bags(mode: Mode, embedding: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    rows = jnp.take(embedding, ids, axis=0)
    if mode == "weighted":
        return (rows * weights[..., None]).sum(1)
    return rows.mean(1) if mode == "mean" else rows.sum(1)


class _TorchBags(torch.nn.Module):
    """Uses `embedding_bag` if `is_fused`. ONNX has no such operator, and gets a gather."""

    def __init__(
        self, mode: Mode, embedding: np.ndarray, weights: np.ndarray, is_fused: bool
    ) -> None:
        super().__init__()
        self.mode, self.is_fused = mode, is_fused
        self.embedding, self.weights = to_torch(embedding), to_torch(weights)
        self.eval()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        weights = self.weights if self.mode == "weighted" else None
        if self.is_fused:
            mode = "mean" if self.mode == "mean" else "sum"
            return torch.nn.functional.embedding_bag(
                ids, self.embedding, mode=mode, per_sample_weights=weights
            )
        rows = torch.nn.functional.embedding(ids, self.embedding)
        rows = rows if weights is None else rows * weights[..., None]
        return rows.mean(1) if self.mode == "mean" else rows.sum(1)


def _build_row(mode: Mode, embedding_shape: tuple[int, int], shape: tuple[int, int]) -> Row:
    rng, id_count = np.random.default_rng(0), shape[0] * shape[1]
    embedding = rng.standard_normal(embedding_shape, np.float32)
    weights = rng.random(shape, np.float32)
    inputs = list(draw_ids(len(embedding), (max(200_000 // id_count, 16), *shape), is_zipf=False))
    function, (params, scales) = (
        functools.partial(_pool_bags, mode),
        jax.device_put((embedding, weights)),
    )
    apply, state = lutjax.optimize(function, params, inputs[0], scales)
    original, optimized = jax.jit(function), jax.jit(apply)
    gather = {"gather": _TorchBags(mode, embedding, weights, is_fused=False)}
    fused = {"embedding_bag": _TorchBags(mode, embedding, weights, is_fused=True)}
    implementations = {
        "JAX": build_jax_setups(lambda params, ids: original(params, ids, scales), params),
        **build_onnx_setups(gather, inputs[0]),
        "PyTorch": build_torch_setups(fused | gather, inputs[0]),
        "lutjax": build_jax_setups(lambda state, ids: optimized(state, ids, scales), state),
    }
    name = f"{mode}, {format_shape(shape)} ids of {format_shape(embedding_shape)}"
    return Row(name, inputs, implementations, bytes_read=id_count * embedding[0].nbytes)
