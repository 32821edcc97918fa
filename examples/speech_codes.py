"""Trains a small WaveNet to predict the next mu-law code of speech, then optimizes it.

It reads 16-bit mono WAV files. Debian's `asterisk-core-sounds-en-wav` has 8 kHz prompts that were
recorded by Allison Smith (CC BY-SA 3.0).
"""

import argparse
import wave
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

from examples.text_cnn import Dataset, optimize_and_compare, train_classifier

SEQUENCE_LENGTH, CODE_COUNT, HELD_OUT_COUNT = 256, 256, 256


class WaveNet(nn.Module):
    @nn.compact
    def __call__(self, codes: jax.Array, train: bool = False) -> jax.Array:
        x = nn.Conv(64, 32, padding="CAUSAL")(nn.LayerNorm()(nn.Embed(CODE_COUNT, 64)(codes)))
        for dilation in (2, 8):
            x += nn.glu(nn.Conv(128, 2, kernel_dilation=dilation, padding="CAUSAL")(nn.relu(x)))
        return nn.Dense(CODE_COUNT)(nn.relu(x))


def read_mu_law_codes(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        bit_depth, channel_count = 8 * file.getsampwidth(), file.getnchannels()
        if (bit_depth, channel_count) != (16, 1):
            raise ValueError(
                f"{path} must be 16-bit mono; got {bit_depth} bits and {channel_count} channel(s)."
            )
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
    companded = np.sign(samples) * np.log1p((CODE_COUNT - 1) * np.abs(samples)) / np.log(CODE_COUNT)
    return np.round((companded + 1) / 2 * (CODE_COUNT - 1)).astype(np.int32)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.speech_codes", description=__doc__)
    parser.add_argument("directory", type=Path, help="contains the WAV files")
    parser.add_argument("--steps", type=int, default=400, help="training steps")
    options = parser.parse_args()
    recordings = map(read_mu_law_codes, sorted(options.directory.glob("*.wav")))
    codes = np.concatenate([[], *recordings]).astype(np.int32)
    window_size = SEQUENCE_LENGTH + 1  # the labels are the inputs, shifted by one
    windows = codes[: len(codes) - len(codes) % window_size].reshape(-1, window_size)
    if len(windows) < 2 * HELD_OUT_COUNT:
        parser.error(
            f"the WAV files in {options.directory} must total at least "
            f"{2 * HELD_OUT_COUNT * window_size:,} samples; got {len(codes):,}."
        )
    training, held_out = (
        Dataset(split[:, :-1], split[:, 1:]) for split in np.split(windows, [-HELD_OUT_COUNT])
    )
    optimize_and_compare(WaveNet(), train_classifier(WaveNet(), training, options.steps), held_out)


if __name__ == "__main__":
    main()
