"""Trains a CNN on Fashion-MNIST's 8-bit pixels, then replaces its first layer by a lookup table.

The images are by Xiao, Rasul and Vollgraf (2017). Debian packages them as `dataset-fashion-mnist`.
"""

import argparse
import gzip
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

import lutjax
from examples.text_cnn import Dataset, optimize_and_compare, train_classifier


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, pixels: jax.Array, train: bool = False) -> jax.Array:
        x = nn.relu(nn.Conv(32, (5, 5), 2)((pixels / 255 - 0.29) / 0.35))
        x = nn.relu(nn.Conv(32, (3, 3), 2)(x))
        return nn.Dense(10)(x.reshape(*x.shape[:-3], -1))


def load_fashion_mnist(directory: Path, split: str) -> Dataset:
    """Reads the images and labels of `split`, which is "train" or "t10k"."""

    def read_idx(name: str, header_size: int) -> np.ndarray:
        data = gzip.decompress((directory / name).read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_size)

    images = read_idx(f"{split}-images-idx3-ubyte.gz", 16)
    labels = read_idx(f"{split}-labels-idx1-ubyte.gz", 8)
    return Dataset(images.reshape(-1, 28, 28, 1), labels.astype(np.int32))


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.fashion_stem", description=__doc__)
    parser.add_argument("directory", type=Path, help="contains the four .gz files")
    parser.add_argument("--steps", type=int, default=2000, help="training steps")
    parser.add_argument("--force", action="store_true", help="keep the table even if it is slower")
    options = parser.parse_args()
    training = load_fashion_mnist(options.directory, "train")
    params = train_classifier(Classifier(), training, options.steps)
    held_out = load_fashion_mnist(options.directory, "t10k")
    optimize_and_compare(Classifier(), params, held_out, [lutjax.Lookup(force=options.force)])


if __name__ == "__main__":
    main()
