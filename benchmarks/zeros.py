"""Benchmarks `SkipZeros`: the multiply-adds that it skips, and its time over the exact rules."""

import functools
import time
import wave
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal

import lutjax
from benchmarks.harness import ModelFunction, Row
from benchmarks.layers import FlaxNetwork, Layers, Network, Tensor, draw_variables
from benchmarks.networks import (
    apply_hifigan,
    apply_mobilenet,
    apply_resnet18,
    apply_upsampling_unet,
    draw_photo_crops,
    load_piper,
    load_resnet18,
)
from benchmarks.peers import build_jax_setups
from examples.fashion_stem import load_fashion_mnist
from examples.text_cnn import Dataset, train_classifier

# Installed by the Debian packages dataset-fashion-mnist and asterisk-core-sounds-en-wav.
FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
PROMPT_DIRECTORY = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
EXACT_RULES = (lutjax.Lookup(), lutjax.SplitStrides())
# Each value is (input shape, kernel size, sampling stride).
LAYERS = {
    "1-D k5, 8 x 2,048 x 256": ((8, 2048, 256), 5, 8),
    "2-D k3, 1 x 128 x 128 x 128": ((1, 128, 128, 128), 3, 4),
}


class VGG(nn.Module):
    @nn.compact
    def __call__(self, pixels: jax.Array, train: bool = False) -> jax.Array:
        x = pixels / 255
        for filters in (32, 64):
            for _ in range(2):
                x = nn.relu(nn.Conv(filters, (3, 3))(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))


def generate_fashion_rows() -> Iterator[Row]:
    """Yields a VGG that is trained at a high learning rate, which gives sparse activations."""
    training, test = (load_fashion_mnist(FASHION_DIRECTORY, split) for split in ("train", "t10k"))
    calibration = training.inputs[50_000:].reshape(-1, 100, 28, 28, 1)
    training = Dataset(training.inputs[:50_000], training.labels[:50_000])
    held_out = np.split(test.inputs, 100)
    params = train_classifier(VGG(), training, 2000, 5e-3)
    for force in (False, True):
        rule, data = (
            lutjax.SkipZeros(agreement=0.99, force=force),
            (calibration, held_out, test.labels),
        )
        yield _build_model_row("VGG, 100 images", rule, VGG().apply, params, *data)


def apply_encoder(layers: Layers, x: Tensor) -> Tensor:
    """Applies a residual 1-D encoder of seven layers with biases."""
    x = layers.relu(layers.conv(x, 256, 5))
    for _ in range(3):
        x = layers.relu(x + layers.conv(layers.relu(layers.conv(x, 256, 5)), 256, 5))
    return x


def _pad_sequences(sequences: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cuts `[batches, items, length, features]` so that each batch is two thirds padding.

    One item of a batch fills it, as if the others were padded to its length.
    """
    batch_count, item_count, length, _ = sequences.shape
    fractions = rng.dirichlet([4] * (item_count - 1), batch_count) * (item_count / 3 - 1)
    lengths = length * rng.permuted(np.c_[fractions, np.ones(batch_count)], axis=1)
    return sequences * (np.arange(length) < lengths[..., None])[..., None]


def generate_encoder_rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    batches = _pad_sequences(rng.standard_normal((20, 8, 1024, 80), np.float32), rng)
    yield _build_network_row("1-D encoder, 8 x 1,024, two thirds padding", apply_encoder, batches)


def apply_page_network(layers: Layers, x: Tensor) -> Tensor:
    """Applies three stages with BatchNorm, and scores each 4 x 4 patch, as a text detector does."""
    for filters in (32, 64, 128):
        x = x if filters == 32 else layers.max_pool_2d(x, 2, 2)
        for _ in range(2):
            x = layers.relu(layers.batch_norm(layers.conv(x, filters, 3, has_bias=False)))
    return layers.conv(x, 4, 1)


def apply_denoiser(layers: Layers, x: Tensor) -> Tensor:
    """Applies a DnCNN (Zhang et al., 2017) of eight layers, which returns the noise."""
    y = layers.relu(layers.conv(x, 64, 3))
    for _ in range(6):
        y = layers.relu(layers.batch_norm(layers.conv(y, 64, 3, has_bias=False)))
    return layers.conv(y, x.shape[-1], 3)


def _draw_pages(count: int, rng: np.random.Generator, size: int = 384) -> np.ndarray:
    """Returns white pages, half covered by two blocks of scikit-image's scanned page."""
    import skimage.data

    scan, pages = np.tile(skimage.data.page() / 255, (3, 2)), np.ones((count, size, size, 1), "f")
    margin, total_height = size // 10, size * 5 // 8
    for page in pages:
        top, first_height = margin, rng.integers(total_height // 4, 3 * total_height // 4)
        for height in (first_height, total_height - first_height):
            row, column = rng.integers(np.subtract(scan.shape, size))
            block = scan[row : row + height, column : column + size - 2 * margin]
            page[top : top + height, margin:-margin, 0] = block
            top += int(height + rng.integers(margin // 2, 3 * margin // 2))
    return pages


def _draw_letterboxed_frames(count: int, scale: int = 1) -> np.ndarray:
    """Returns squares of `224 * scale` pixels, with grey bars above and below a 2:1 picture."""
    frames = draw_photo_crops(count).repeat(scale, 1).repeat(scale, 2)
    frames[:, : 56 * scale] = frames[:, -56 * scale :] = 0.25
    return frames


def generate_page_rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    inputs = {
        "a page of 384 x 384": _draw_pages(32, rng)[:, None],
        "2 letterboxed frames of 224 x 224": _draw_letterboxed_frames(64).reshape(
            -1, 2, 224, 224, 3
        ),
        "a letterboxed frame of 448 x 448": _draw_letterboxed_frames(32, 2)[:, None],
        "2 photographs of 224 x 224": draw_photo_crops(64).reshape(-1, 2, 224, 224, 3),
    }
    for name, batches in inputs.items():
        yield _build_network_row(f"detector, {name}", apply_page_network, batches)
    pages = _draw_pages(32, rng, 256)[:, None]
    yield _build_network_row("DnCNN, a page of 256 x 256", apply_denoiser, pages)
    frames = _draw_letterboxed_frames(32)[:, None]
    yield _build_network_row("DnCNN, a letterboxed frame of 224 x 224", apply_denoiser, frames)


def generate_other_model_rows() -> Iterator[Row]:
    """Yields models with transposed, dilated, strided and depthwise layers."""
    rng, (variables, frames, _) = np.random.default_rng(0), load_piper()
    starts = rng.integers(frames.shape[1] - 128, size=(10, 6, 1))
    batches = _pad_sequences(frames[0, starts + np.arange(128)], rng)
    yield _build_network_row(
        "HiFi-GAN, 6 x 128 frames, two thirds padding", apply_hifigan, batches, variables
    )
    pages = _draw_pages(32, rng, 256)[:, None]
    yield _build_network_row("U-Net, a page of 256 x 256", apply_upsampling_unet, pages)
    frames = _draw_letterboxed_frames(208, 2)[:, None]
    name = "a letterboxed frame of 448 x 448"
    yield _build_network_row(f"ResNet-18, {name}", apply_resnet18, frames, load_resnet18())
    yield _build_network_row(f"MobileNetV2, {name}", apply_mobilenet, frames)


class VoiceDetector(nn.Module):
    """Labels each frame of a spectrogram as silent, voiced or unvoiced."""

    @nn.compact
    def __call__(self, frames: jax.Array, train: bool = False) -> jax.Array:
        for _ in range(4):
            frames = nn.relu(nn.Conv(256, 5, bias_init=nn.initializers.normal(0.1))(frames))
        return nn.Dense(3)(frames)


def _load_speech(paths: Sequence[Path], frame_count: int, rng: np.random.Generator) -> Dataset:
    """Returns labelled spectrograms of `frame_count` frames, from the WAV files at `paths`.

    To simulate one side of a conversation, each file is followed by a pause of similar length.
    White noise is added throughout, so no two frames are equal.
    """
    segments = []
    for path in paths:
        with wave.open(str(path)) as file:
            segments.append(np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15)
        segments.append(np.zeros(int(len(segments[-1]) * rng.uniform(0.5, 1.5))))
    clean = np.concatenate(segments)
    noisy = clean + 1e-3 * rng.standard_normal(len(clean))
    clean, noisy = (
        np.abs(scipy.signal.stft(x, nperseg=254, noverlap=174)[2]).T for x in (clean, noisy)
    )
    low_energy, high_energy = (np.square(band).sum(1) for band in np.split(clean, 2, 1))
    labels = np.where(low_energy + high_energy < 1e-5, 0, np.where(low_energy > high_energy, 1, 2))
    features = np.log1p(noisy / 3e-4, dtype=np.float32) / 2
    end = len(labels) - len(labels) % frame_count
    return Dataset(
        features[:end].reshape(-1, frame_count, 128), labels[:end].reshape(-1, frame_count)
    )


def generate_speech_rows() -> Iterator[Row]:
    rng, paths = np.random.default_rng(0), sorted(PROMPT_DIRECTORY.glob("*.wav"))
    params = train_classifier(VoiceDetector(), _load_speech(paths[::3], 64, rng), 300)
    calibration = _load_speech(paths[1::3], 2048, rng).inputs[:, None]
    test = _load_speech(paths[2::3], 2048, rng)
    print(f"{np.mean(test.labels == 0):.0%} of the frames are silent\n")
    # The spectrograms are transposed views; the copy is contiguous.
    held_out, fn = list(test.inputs[:, None].copy()), VoiceDetector().apply
    rule = lutjax.SkipZeros(agreement=0.99)
    yield _build_model_row(
        "voice detector, 1 x 20 s", rule, fn, params, calibration, held_out, test.labels
    )


def generate_resnet_rows() -> Iterator[Row]:
    """Yields a pretrained ResNet-18, on random crops of scikit-image's sample photographs."""
    batches, fn = np.split(draw_photo_crops(2000), 500), FlaxNetwork(apply_resnet18).apply
    for force in (False, True):
        rule, data = lutjax.SkipZeros(agreement=0.99, force=force), (batches[:250], batches[250:])
        yield _build_model_row("ResNet-18, 4 photographs", rule, fn, load_resnet18(), *data)


def _build_network_row(
    name: str, network: Network, batches: np.ndarray, variables: Any = None
) -> Row:
    """Calibrates on half of `batches`, for a 2% error. The default weights are random."""
    variables = variables or draw_variables(network, batches.shape[1:])
    rule, fn = lutjax.SkipZeros(max_error=0.02), FlaxNetwork(network).apply
    calibration, held_out = map(list, np.array_split(batches, 2))
    return _build_model_row(name, rule, fn, variables, calibration, held_out)


def _build_model_row(
    name: str,
    rule: lutjax.SkipZeros,
    fn: ModelFunction,
    params: Any,
    calibration: Iterable[Any],
    held_out: Sequence[np.ndarray],
    labels: np.ndarray | None = None,
) -> Row:
    """Adds `rule` to the exact rules, prints its savings and its accuracy, and builds a row."""
    name, start = f"{name}, forced" if rule.force else name, time.perf_counter()
    apply, state = lutjax.optimize(
        fn, params, held_out[0], rules=[*EXACT_RULES, rule], calibration=calibration
    )
    print(f"{name}: optimized in {time.perf_counter() - start:.0f} s\n{apply.report}\n")
    entries = [entry for entry in apply.report if entry.rule == rule.name]
    total_macs = sum(entry.details.get("macs", 0) for entry in entries)
    for metric in ("macs_skipped", "macs_not_executed"):
        macs = sum(e.details["macs"] * e.details[metric] for e in entries if e.applied)
        print(f"{metric}: {macs / total_macs:.1%}")
    exact, exact_state = lutjax.optimize(fn, params, held_out[0], rules=EXACT_RULES)
    for gain in (1, 0.1, 10):
        before, after = (
            np.concatenate([predict(gain * x if gain != 1 else x) for x in held_out])
            for predict in (functools.partial(exact, exact_state), functools.partial(apply, state))
        )
        error = np.linalg.norm(after - before) / np.linalg.norm(before)
        before, after = before.argmax(-1), after.argmax(-1)
        print(
            f"gain {gain}: error {error:.2g}, agreement {np.mean(before == after):.2%} "
            f"on {before.size:,} rows"
        )
        if labels is not None and gain == 1:
            print(f"accuracy: {np.mean(before == labels):.2%}, then {np.mean(after == labels):.2%}")
    implementations = {
        "exact rules": build_jax_setups(exact, exact_state),
        "JAX": build_jax_setups(jax.jit(fn), params),
        "lutjax": build_jax_setups(apply, state),
    }
    return Row(name, held_out, implementations, approximate_names=("lutjax",), sampling_seconds=0.3)


def generate_layer_rows() -> Iterator[Row]:
    """Yields single layers, on inputs of which an increasing fraction is zero."""
    rng = np.random.default_rng(0)
    for name, (shape, kernel_size, stride) in LAYERS.items():
        conv = nn.Conv(shape[-1], (kernel_size,) * (len(shape) - 2), use_bias=False)
        x = rng.standard_normal(shape, np.float32)
        params, fn = conv.init(jax.random.key(0), x), functools.partial(_apply_conv_relu, conv)
        rule = lutjax.SkipZeros(threshold=0, pattern="grid", stride=stride, force=True)
        for zero_fraction in (0, 0.25, 0.5, 0.75, 1):
            x[:, : int(zero_fraction * shape[1])] = 0
            apply, state = lutjax.optimize(fn, params, x, rules=[rule])
            details = apply.report[0].details
            implementations = {
                "exact rules": build_jax_setups(*lutjax.optimize(fn, params, x)),
                "lutjax": build_jax_setups(apply, state),
            }
            row_name = (
                f"{name}, {zero_fraction:.0%} blank: {details['macs_skipped']:.0%} predicted away, "
                f"{details['macs_not_executed']:.0%} not executed"
            )
            yield Row(row_name, [x.copy()], implementations, approximate_names=("lutjax",))


def _apply_conv_relu(conv: nn.Module, params: Any, x: jax.Array) -> jax.Array:
    return nn.relu(jnp.asarray(conv.apply(params, x)))
