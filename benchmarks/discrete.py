"""Benchmarks `Lookup` on codes, grids, DNA, label maps and pixels, as layers and in models."""

import dataclasses
from collections.abc import Iterator
from typing import cast

import jax
import numpy as np
from numpy.typing import DTypeLike

import lutjax
from benchmarks.harness import Row, Setup
from benchmarks.layers import (
    FlaxNetwork,
    Layers,
    Network,
    Tensor,
    build_torch_module,
    draw_variables,
)
from benchmarks.output import format_shape
from benchmarks.peers import adapt_setups, build_jax_setups, build_peer_setups


@dataclasses.dataclass(frozen=True)
class DiscreteModel:
    """A model whose input is discrete.

    Attributes:
        name: the prefix of the row names.
        stem: the layers that `Lookup` rewrites.
        body: the remaining layers.
        input_shapes: the stem is timed at each shape, and the whole model at the first.
        vocabulary_size: the count of distinct input values.
        input_dtype: the dtype of the input.
    """

    name: str
    stem: Network
    body: Network
    input_shapes: tuple[tuple[int, ...], ...]
    vocabulary_size: int
    input_dtype: DTypeLike = np.int32

    def apply_all_layers(self, layers: Layers, x: Tensor) -> Tensor:
        return self.body(layers, self.stem(layers, x))


def _apply_vocoder(layers: Layers, x: Tensor) -> Tensor:
    for filters, stride in ((256, 8), (128, 5)):
        x = layers.conv_transpose(layers.leaky_relu(x), filters, 2 * stride, stride, stride // 2)
    return layers.conv(layers.leaky_relu(x), 1, 7)


def _apply_image_decoder(layers: Layers, x: Tensor) -> Tensor:
    x = layers.conv_transpose(layers.relu(x), 128, 4, 2, 1)
    return layers.conv_transpose(layers.relu(x), 3, 4, 2, 1)


def _apply_classifier(layers: Layers, x: Tensor) -> Tensor:
    return layers.classify(layers.relu(layers.conv(layers.relu(x), 64, 3, 2)), 10)


def _apply_codebook_stem(layers: Layers, ids: Tensor) -> Tensor:
    embeddings = (layers.embed(ids[..., i], 1024, 128) for i in range(8))
    return layers.conv(cast("Tensor", sum(embeddings)), 512, 7)


def _detect_motifs(layers: Layers, ids: Tensor) -> Tensor:
    return layers.relu(layers.conv(layers.one_hot(ids, 4), 256, 16))


MODELS = [
    DiscreteModel(
        "codec stem",
        lambda layers, ids: layers.conv(layers.embed(ids, 1024, 512), 512, 7),
        _apply_vocoder,
        ((1, 150), (8, 500)),
        1024,
    ),
    DiscreteModel(
        "8 codebooks", _apply_codebook_stem, _apply_vocoder, ((1, 150, 8), (8, 500, 8)), 1024
    ),
    DiscreteModel(
        "image tokens",
        lambda layers, ids: layers.conv(layers.embed(ids, 1024, 256), 512, 3),
        _apply_image_decoder,
        ((1, 16, 16), (8, 32, 32)),
        1024,
    ),
    DiscreteModel(
        "DNA, global pool",
        lambda layers, ids: layers.max_pool(_detect_motifs(layers, ids), 999),
        lambda layers, x: layers.classify(x, 10),
        ((1, 1000), (64, 1000)),
        4,
    ),
    DiscreteModel(
        "DNA, pool of 4",
        lambda layers, ids: layers.max_pool(_detect_motifs(layers, ids), 4),
        _apply_classifier,
        ((1, 1000), (64, 1000)),
        4,
    ),
    DiscreteModel(
        "label map",
        lambda layers, ids: layers.conv(layers.one_hot(ids, 35), 128, 3),
        _apply_classifier,
        ((1, 64, 64), (1, 128, 256), (4, 256, 256)),
        35,
    ),
    DiscreteModel(
        "k7 stride 3",
        lambda layers, ids: layers.conv(layers.embed(ids, 256, 128), 128, 7, 3),
        _apply_classifier,
        ((1, 4000), (32, 1024)),
        256,
    ),
    DiscreteModel(
        "8-bit stem",
        lambda layers, x: layers.conv(layers.normalize_pixels(x), 32, 3, 2),
        _apply_classifier,
        ((1, 224, 224, 3), (32, 64, 64, 3)),
        256,
        input_dtype=np.uint8,
    ),
    DiscreteModel(
        "binary stem",
        lambda layers, x: layers.conv(layers.normalize_pixels(x), 32, 5),
        _apply_classifier,
        ((64, 28, 28, 1),),
        2,
        input_dtype=np.bool_,
    ),
]


def generate_stem_rows() -> Iterator[Row]:
    for model in MODELS:
        for shape in model.input_shapes:
            yield _build_row(model, model.stem, shape)


def generate_model_rows() -> Iterator[Row]:
    for model in MODELS:
        yield _build_row(model, model.apply_all_layers, model.input_shapes[0])


def _build_row(model: DiscreteModel, network: Network, shape: tuple[int, ...]) -> Row:
    """Builds the row for `network`, which is either the stem of `model` or all of it."""
    input_count = max(200_000 // int(np.prod(shape)), 4)
    ids = np.random.default_rng(0).integers(model.vocabulary_size, size=(input_count, *shape))
    inputs = list(ids.astype(model.input_dtype))
    flax_module, example = FlaxNetwork(network), inputs[0]
    variables = draw_variables(network, shape, model.input_dtype)
    apply, state = lutjax.optimize(flax_module, variables, example)
    stem = FlaxNetwork(model.stem)
    rank = jax.eval_shape(stem.init_with_output, jax.random.key(0), example)[0].ndim
    modules = {"channels-last": build_torch_module(network, variables, example, rank)}
    if rank == 3:
        modules["as an image"] = build_torch_module(
            network, variables, example, rank, has_unit_height=True
        )
    implementations = {
        "JAX": build_jax_setups(jax.jit(flax_module.apply), variables),
        **adapt_setups(build_peer_setups(modules, example), _adapt_channels_first_outputs),
        "lutjax": build_jax_setups(jax.jit(apply), state),
    }
    is_applied = any(entry.applied for entry in apply.report if entry.rule == "Lookup")
    suffix = "" if is_applied else ", left alone"
    return Row(f"{model.name}, {format_shape(shape)}{suffix}", inputs, implementations)


def _adapt_channels_first_outputs(setups: list[Setup]) -> list[Setup]:
    """Returns `setups` with their outputs converted to channels-last for the comparison."""

    def adapt_setup(setup: Setup) -> Setup:
        return dataclasses.replace(
            setup, convert_output=lambda y: np.moveaxis(setup.convert_output(y), 1, -1)
        )

    return list(map(adapt_setup, setups))
