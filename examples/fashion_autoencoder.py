"""Trains a depthwise and transposed autoencoder on Fashion-MNIST, with and without lutjax.

The images are by Xiao, Rasul and Vollgraf (2017). Debian packages them as `dataset-fashion-mnist`.
"""

import argparse
import gzip
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import lutjax

BATCH_SIZE = 64
OPTIMIZER = optax.adam(1e-3)


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(16, (3, 3))(images))
        for filters in (32, 64):
            x = nn.relu(nn.Conv(x.shape[-1], (3, 3), 2, feature_group_count=x.shape[-1])(x))
            x = nn.relu(nn.Conv(filters, (1, 1))(x))
        x = nn.relu(nn.ConvTranspose(32, (4, 4), (2, 2))(x))
        return nn.ConvTranspose(1, (4, 4), (2, 2))(x)


def train_step(params: Any, opt_state: Any, images: jax.Array) -> tuple[Any, Any, jax.Array]:
    def compute_loss(params: Any) -> jax.Array:
        decoded: Any = Autoencoder().apply(params, images)
        return jnp.mean((decoded - images) ** 2)

    loss, gradients = jax.value_and_grad(compute_loss)(params)
    updates, opt_state = OPTIMIZER.update(gradients, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


def run_training(step: Callable[..., Any], batches: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Returns each step's loss, the seconds of the first step, and the seconds of all the rest."""
    params = Autoencoder().init(jax.random.key(0), batches[0])
    opt_state, losses, timestamps = OPTIMIZER.init(params), [], [time.perf_counter()]
    for images in batches:
        params, opt_state, loss = step(params, opt_state, images)
        losses.append(float(loss))
        timestamps.append(time.perf_counter())
    return np.array(losses), timestamps[1] - timestamps[0], timestamps[-1] - timestamps[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains train-images-idx3-ubyte.gz")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    data = gzip.decompress((options.directory / "train-images-idx3-ubyte.gz").read_bytes())
    images = np.frombuffer(data, np.uint8, offset=16).reshape(-1, 28, 28, 1)
    batches = np.random.default_rng(0).choice(images, (options.steps, BATCH_SIZE)) / np.float32(255)

    split_step = lutjax.split_strides(train_step)
    runs = {
        "jax.jit": run_training(jax.jit(train_step), batches),
        "split_strides": run_training(split_step, batches),
    }
    print(split_step.report, "\n")
    for name, (losses, first_seconds, remaining_seconds) in runs.items():
        times = f"first step {first_seconds:.1f} s, others {remaining_seconds:.1f} s"
        curve = " ".join(f"{chunk.mean():.5f}" for chunk in np.array_split(losses, 5))
        print(f"{name:>13}: {times}; loss by fifths {curve}")
    difference = np.abs(runs["split_strides"][0] / runs["jax.jit"][0] - 1).max()
    print(f"largest relative difference between the losses of a step: {difference:.1e}")


if __name__ == "__main__":
    main()
