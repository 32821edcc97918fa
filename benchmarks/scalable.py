"""Synthetic workloads of any size: one for each rule, and one for all four rules."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import lutjax
from benchmarks.text_model import TextCNN, draw_ids, draw_weights
from lutjax.api.apply import Apply
from lutjax.planning.rules import Rule
from lutjax.planning.state import State


@dataclasses.dataclass(frozen=True)
class Workload:
    """The arguments of `lutjax.optimize`, and `inputs` to time. `inputs[0]` is the example."""

    fn: Callable[[Any, Any], Any]
    params: Any
    inputs: Sequence[np.ndarray]
    rules: Sequence[Rule] | None = None
    calibration: np.ndarray | None = None

    def optimize(self) -> tuple[Apply, State]:
        return lutjax.optimize(
            self.fn, self.params, self.inputs[0], rules=self.rules, calibration=self.calibration
        )


def _build_text_workload(vocabulary_size: int, batch_size: int, length: int) -> Workload:
    model = TextCNN(vocabulary_size, features=200, widths=(2, 3, 5), filters=128)
    input_count = max(100_000 // (batch_size * length), 8)
    inputs = list(draw_ids(vocabulary_size, (input_count, batch_size, length)))
    return Workload(model.apply, draw_weights(model, inputs[0]), inputs)


class _DepthwiseStack(nn.Module):
    layer_count: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.layer_count // 2):
            y = nn.relu(nn.Conv(x.shape[-1], (3, 3), feature_group_count=x.shape[-1])(x))
            x += nn.Conv(x.shape[-1], (1, 1))(y)
        return nn.ConvTranspose(8, (4, 4), (2, 2))(x)


def _build_depthwise_workload(layer_count: int, image_size: int) -> Workload:
    model, shape = _DepthwiseStack(layer_count), (8, 1, image_size, image_size, 48)
    inputs = list(np.random.default_rng(0).standard_normal(shape, np.float32))
    return Workload(model.apply, draw_weights(model, inputs[0]), inputs)


def draw_clustered_head(
    output_count: int, features: int, row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draws an output layer whose weight vectors form clusters, and hidden states for it.

    Returns:
        Weights, `[output_count, features]`, and hidden states, `[row_count, features]`. Each hidden
        state is a noisy multiple of one weight vector, whose index follows Zipf's law.
    """
    rng, cluster_count = np.random.default_rng(0), output_count // 125
    centroids = rng.standard_normal((cluster_count, features), np.float32)
    weights = centroids[rng.integers(cluster_count, size=output_count)]
    weights = (weights + rng.standard_normal(weights.shape, np.float32)) / (2 * features) ** 0.5
    labels = (output_count ** rng.random(row_count)).astype(int)
    return weights, 16 * weights[labels] + rng.standard_normal((row_count, features), np.float32)


def compute_logits(weights: jax.Array, hidden: jax.Array | np.ndarray) -> ArrayLike:
    return hidden @ weights.T


def _build_head_workload(output_count: int, batch_size: int) -> Workload:
    weights, hidden = draw_clustered_head(output_count, 512, 5120)
    calibration = hidden[:4096].reshape(4, 1024, -1)
    inputs = list(hidden[4096:].reshape(-1, batch_size, 512))
    return Workload(compute_logits, jnp.asarray(weights), inputs, [lutjax.PruneHead()], calibration)


class _ConvReluStack(nn.Module):
    layer_count: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.layer_count):
            x = nn.relu(nn.Conv(192, 5, use_bias=False)(x))
        return x


def _build_sparse_workload(length: int, layer_count: int) -> Workload:
    """Builds a workload in which the last three quarters of each input are zero."""
    inputs = np.random.default_rng(0).standard_normal((8, 2, length, 192), np.float32)
    inputs[:, :, length // 4 :] = 0
    model, rules = _ConvReluStack(layer_count), [lutjax.SkipZeros(threshold=0, stride=8)]
    return Workload(model.apply, draw_weights(model, inputs[0]), list(inputs), rules)


class _CodeClassifier(nn.Module):
    """Classifies a zero-padded sequence of codes. It has a layer for each of the four rules."""

    @nn.compact
    def __call__(self, codes: jax.Array) -> jax.Array:
        conv = functools.partial(nn.Conv, use_bias=False)
        x = nn.tanh(conv(128, 7)(nn.Embed(1024, 512)(codes) * (codes > 0)[..., None]))
        x = nn.ConvTranspose(256, (8,), (4,), use_bias=False)(x)
        x = nn.relu(conv(256, 5)(conv(256, 7, feature_group_count=256)(x)))
        return nn.Dense(50_000, name="head")(nn.LayerNorm()(nn.Dense(512)(x.max(-2))))


def _build_combined_workload(length: int) -> Workload:
    rng = np.random.default_rng(0)
    codes = rng.integers(1, 1024, (1300, 1, length), np.int32)
    codes *= np.arange(length) < rng.integers(8, length // 2, (1300, 1, 1))
    params = draw_weights(_CodeClassifier(), codes[0])
    params["params"]["head"]["kernel"] = jnp.asarray(draw_clustered_head(50_000, 512, 1)[0].T)
    rules = [lutjax.Lookup(), lutjax.SplitStrides(), lutjax.SkipZeros(0.98), lutjax.PruneHead(0.98)]
    calibration = codes[100:].reshape(-1, 8, length)
    return Workload(_CodeClassifier().apply, params, list(codes[:100]), rules, calibration)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "text, 20,000 words, 1 x 20": functools.partial(_build_text_workload, 20_000, 1, 20),
    "text, 20,000 words, 16 x 100": functools.partial(_build_text_workload, 20_000, 16, 100),
    "text, 200,000 words, 16 x 100": functools.partial(_build_text_workload, 200_000, 16, 100),
    "text, 20,000 words, 16 x 1,000": functools.partial(_build_text_workload, 20_000, 16, 1000),
    "20 layers, 32 x 32": functools.partial(_build_depthwise_workload, 20, 32),
    "200 layers, 32 x 32": functools.partial(_build_depthwise_workload, 200, 32),
    "20 layers, 100 x 100": functools.partial(_build_depthwise_workload, 20, 100),
    "head of 25,000": functools.partial(_build_head_workload, 25_000, 1),
    "head of 250,000": functools.partial(_build_head_workload, 250_000, 1),
    "blanks, 3 layers, 2 x 2,000": functools.partial(_build_sparse_workload, 2000, 3),
    "blanks, 3 layers, 2 x 20,000": functools.partial(_build_sparse_workload, 20_000, 3),
    "blanks, 30 layers, 2 x 2,000": functools.partial(_build_sparse_workload, 2000, 30),
    "all four, 1 x 512": functools.partial(_build_combined_workload, 512),
}
