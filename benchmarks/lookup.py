"""Benchmarks `Lookup` on whole text CNNs.

Each model is optimized once, on a 32 x 64 example, and then timed at every shape.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import torch

import lutjax
from benchmarks.harness import Row
from benchmarks.layers import TorchWeights, copy_to_torch, load_weights
from benchmarks.output import format_shape
from benchmarks.peers import build_jax_setups, build_peer_setups
from benchmarks.text_model import TextCNN, draw_ids, draw_weights
from lutjax.api.apply import Apply
from lutjax.planning.state import State

INPUT_SHAPES = [(1, 32), (32, 64), (256, 64), (64, 512)]
VARIANTS = {
    "1,000 words": TextCNN(vocabulary_size=1_000),
    "200,000 words": TextCNN(vocabulary_size=200_000),
    "32 filters": TextCNN(filters=32),
    "512 filters": TextCNN(filters=512),
    "64 dimensions": TextCNN(features=64),
    "widths 2/7/9": TextCNN(widths=(2, 7, 9)),
    "length mask": TextCNN(head="masked max"),
    "mean pooling": TextCNN(head="mean"),
    "deep, no pooling": TextCNN(head="deep"),
}


def generate_text_cnn_rows() -> Iterator[Row]:
    for shape in INPUT_SHAPES:
        yield _build_row("", TextCNN(), shape)


def generate_variant_rows() -> Iterator[Row]:
    for shape in [(8, 50), (1, 2000), (2560, 20)]:
        yield _build_row("", TextCNN(), shape)
    for shape in INPUT_SHAPES:
        yield _build_row("uniform ids, ", TextCNN(), shape, is_zipf=False)
    for name, model in VARIANTS.items():
        for shape in [(1, 32), (128, 100)]:
            yield _build_row(f"{name}, ", model, shape)


@functools.lru_cache(maxsize=1)
def _optimize_model(model: TextCNN) -> tuple[Any, Apply, State]:
    """Returns random weights for `model`, followed by the results of `lutjax.optimize`."""
    params = draw_weights(model, example := draw_ids(model.vocabulary_size, (32, 64)))
    return params, *lutjax.optimize(model, params, example)


def _build_row(prefix: str, model: TextCNN, shape: tuple[int, int], is_zipf: bool = True) -> Row:
    params, apply, state = _optimize_model(model)
    # With this many inputs, the CPU cache cannot keep an input's table rows until its next use.
    input_count = max(200_000 // (shape[0] * shape[1]), 16)
    inputs = list(draw_ids(model.vocabulary_size, (input_count, *shape), is_zipf))
    modules = {
        "1-D": _TorchTextCNN(model, params["params"], has_unit_height=False),
        "channels-last 2-D": _TorchTextCNN(model, params["params"], has_unit_height=True),
    }
    implementations = {
        "Flax": build_jax_setups(jax.jit(model.apply), params),
        **build_peer_setups(modules, inputs[0]),
        "lutjax": build_jax_setups(jax.jit(apply), state),
        "lutjax without jit": build_jax_setups(apply, state),
    }
    trimmed_count = int(model.padding == "VALID")
    tap_count = sum(width * (shape[1] - trimmed_count * (width - 1)) for width in model.widths)
    bytes_read = shape[0] * tap_count * model.filters * 4
    return Row(prefix + format_shape(shape), inputs, implementations, bytes_read=bytes_read)


class _TorchTextCNN(torch.nn.Module):
    """`TextCNN` in PyTorch, with the same weights.

    With `has_unit_height`, it runs on an image of height 1, which has faster CPU kernels.
    """

    def __init__(self, model: TextCNN, params: Any, has_unit_height: bool) -> None:
        super().__init__()
        self.model, self.has_unit_height = model, has_unit_height
        params = copy_to_torch(params)
        self.embed = torch.nn.Embedding.from_pretrained(params.pop("Embed_0")["embedding"])
        dense = params.pop("Dense_0")
        self.dense = load_weights(torch.nn.Linear(*dense["kernel"].shape), dense, dense["kernel"].T)
        self.convs = torch.nn.ModuleList(map(self._create_conv, params.values()))
        self.eval().requires_grad_(False)
        if has_unit_height:
            self.to(memory_format=torch.channels_last)

    def _create_conv(self, weights: TorchWeights) -> torch.nn.Module:
        width, features, filters = weights["kernel"].shape
        conv_class = torch.nn.Conv2d if self.has_unit_height else torch.nn.Conv1d
        kernel_size = (1, width) if self.has_unit_height else width
        conv = conv_class(features, filters, kernel_size, padding=self.model.padding.lower())
        return load_weights(conv, weights, weights["kernel"].permute(2, 1, 0))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x, mask = self.embed(tokens).transpose(1, 2), (tokens != 0)[:, None]
        if self.has_unit_height:
            x, mask = x[:, :, None], mask[:, :, None]
        branch_count, head = len(self.model.widths), self.model.head
        feature_maps = [conv(x).relu_() for conv in self.convs[:branch_count]]
        if head == "deep":
            x = torch.cat(feature_maps, 1)
            for conv in self.convs[branch_count:]:
                x = conv(x).relu_()
            return self.dense(x.flatten(2).transpose(1, 2))
        if head == "masked max":
            feature_maps = [y * mask for y in feature_maps]
        axes = (2, 3) if self.has_unit_height else (2,)
        pooled = [y.mean(axes) if head == "mean" else y.amax(axes) for y in feature_maps]
        return self.dense(torch.cat(pooled, 1))
