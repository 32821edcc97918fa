"""The benchmarks' text CNN in Flax, and random weights and token ids for it."""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


class TextCNN(nn.Module):
    """An embedding, parallel convolutions of `widths`, and a classification head.

    `head="masked max"` excludes positions with id 0 from the pooling. `head="deep"` replaces the
    pooling by two more convolutions, and classifies every position.
    """

    vocabulary_size: int = 30_000
    features: int = 300
    widths: tuple[int, ...] = (3, 4, 5)
    filters: int = 100
    head: Literal["max", "masked max", "mean", "deep"] = "max"

    @property
    def padding(self) -> str:
        return "SAME" if self.head in ("masked max", "deep") else "VALID"

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary_size, self.features)(tokens)
        convs = [nn.Conv(self.filters, width, padding=self.padding) for width in self.widths]
        feature_maps = [nn.relu(conv(x)) for conv in convs]
        if self.head == "masked max":
            feature_maps = [jnp.where(tokens[..., None] != 0, y, 0) for y in feature_maps]
        if self.head == "deep":
            x = jnp.concatenate(feature_maps, axis=-1)
            for _ in range(2):
                x = nn.relu(nn.Conv(128, 3)(x))
        else:
            pooled = [y.mean(1) if self.head == "mean" else y.max(1) for y in feature_maps]
            x = jnp.concatenate(pooled, axis=-1)
        return nn.Dense(2)(x)


def draw_weights(model: nn.Module, example: np.ndarray) -> Any:
    """Draws normally distributed variables for `model`."""
    # `model.init` would leave large temporaries allocated, which distort memory measurements.
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), example)
    weights = jax.tree.map(
        lambda leaf: jnp.array(rng.standard_normal(leaf.shape, leaf.dtype) / 20), shapes
    )
    return jax.block_until_ready(weights)


def draw_ids(vocabulary_size: int, shape: tuple[int, ...], is_zipf: bool = True) -> np.ndarray:
    """Draws token ids, by Zipf's law or uniformly.

    With `is_zipf`, the id of rank r has a probability proportional to 1/r, and the ranks are a
    random permutation of the ids.
    """
    rng, ranks = np.random.default_rng(0), np.arange(1, vocabulary_size + 1)
    frequencies = 1 / rng.permutation(ranks) if is_zipf else np.ones(vocabulary_size)
    return rng.choice(vocabulary_size, shape, p=frequencies / frequencies.sum()).astype(np.int32)
