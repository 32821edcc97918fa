"""Whisper-tiny with its published weights, to get the inputs of its output layer on real speech."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.io.wavfile
import scipy.signal
from huggingface_hub import hf_hub_download
from jax import Array, lax
from safetensors.flax import load_file

from examples.language_models import compute_attention

NAME = "openai/whisper-tiny"
_LAYER_COUNT, _HEAD_COUNT, _SAMPLE_RATE, _WINDOW_SAMPLES = 4, 6, 16_000, 480_000
# Start of transcript, English, transcribe, and no timestamps.
_PROMPT, _END_TOKEN = (50258, 50259, 50359, 50363), 50257
_MAX_TOKEN_COUNT = 96

type Weights = Mapping[str, Array]


def transcribe_recordings(directory: Path) -> tuple[Array, np.ndarray]:
    """Transcribes the WAV files under `directory`, joined into windows of 30 s.

    Returns:
        The output layer's weights, and its input for each token up to the end of each transcript.
    """
    arrays = load_file(hf_hub_download(NAME, "model.safetensors"))
    weights = {name.removeprefix("model."): array for name, array in arrays.items()}
    config = json.loads(Path(hf_hub_download(NAME, "preprocessor_config.json")).read_text())
    recordings = map(scipy.io.wavfile.read, sorted(directory.rglob("*.wav")))
    samples = np.concatenate(
        [scipy.signal.resample_poly(x / 2**15, _SAMPLE_RATE, rate) for rate, x in recordings]
    )
    windows = samples[: len(samples) - len(samples) % _WINDOW_SAMPLES].reshape(-1, _WINDOW_SAMPLES)
    transcribe, rows = jax.jit(_transcribe_window), []
    for window in np.random.default_rng(0).permutation(windows):
        padded = np.pad(window, 200, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[:-1:160]
        power = abs(np.fft.rfft(frames * scipy.signal.get_window("hann", 400))) ** 2
        mel = np.log10(np.maximum(power @ np.transpose(config["mel_filters"]), 1e-10))
        hidden, tokens = transcribe(weights, (np.maximum(mel, mel.max() - 8) + 4) / 4)
        start = len(_PROMPT) - 1
        is_speaking = np.cumsum(np.asarray(tokens)[start:] == _END_TOKEN) == 0
        rows.append(np.asarray(hidden)[start:][is_speaking])
    return weights["decoder.embed_tokens.weight"], np.concatenate(rows)


def _apply_dense(weights: Weights, name: str, x: Array) -> Array:
    return jnp.inner(x, weights[f"{name}.weight"]) + weights.get(f"{name}.bias", 0)


def _apply_norm(weights: Weights, name: str, x: Array) -> Array:
    return jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _project_heads(weights: Weights, name: str, kinds: str, x: Array) -> list[Array]:
    shape = *x.shape[:2], _HEAD_COUNT, -1
    return [_apply_dense(weights, f"{name}.{kind}_proj", x).reshape(shape) for kind in kinds]


def _attend(weights: Weights, name: str, x: Array, memory: list[Array] | None = None) -> Array:
    """Adds unmasked attention to `x`, over the keys and values in `memory`, or else over itself."""
    normalized = _apply_norm(weights, f"{name}_layer_norm", x)
    [queries] = _project_heads(weights, name, "q", normalized)
    keys, values = memory or _project_heads(weights, name, "kv", normalized)
    attended = jax.nn.dot_product_attention(queries, keys, values).reshape(x.shape)
    return x + _apply_dense(weights, f"{name}.out_proj", attended)


def _apply_mlp(weights: Weights, layer: str, x: Array) -> Array:
    normalized = _apply_norm(weights, f"{layer}.final_layer_norm", x)
    expanded = jax.nn.gelu(_apply_dense(weights, f"{layer}.fc1", normalized), approximate=False)
    return x + _apply_dense(weights, f"{layer}.fc2", expanded)


def _transcribe_window(weights: Weights, mel: Array) -> tuple[Array, Array]:
    """Returns the final hidden state at each position, and the token that follows it."""
    x = mel[None]
    for stride in (1, 2):
        kernel, bias = (weights[f"encoder.conv{stride}.{name}"] for name in ("weight", "bias"))
        layouts = "NWC", "OIW", "NWC"
        x = lax.conv_general_dilated(x, kernel, [stride], [(1, 1)], dimension_numbers=layouts)
        x = jax.nn.gelu(x + bias, approximate=False)
    x += weights["encoder.embed_positions.weight"]
    for layer in (f"encoder.layers.{index}" for index in range(_LAYER_COUNT)):
        x = _apply_mlp(weights, layer, _attend(weights, f"{layer}.self_attn", x))
    encoded = _apply_norm(weights, "encoder.layer_norm", x)
    layers = [f"decoder.layers.{index}" for index in range(_LAYER_COUNT)]
    project = functools.partial(_project_heads, weights)
    memories = [project(f"{layer}.encoder_attn", "kv", encoded) for layer in layers]
    embedding = weights["decoder.embed_tokens.weight"]

    def decode_token(carry: Any, position: Array) -> tuple[Any, tuple[Array, Array]]:
        token, caches = carry
        token = jnp.where(position < len(_PROMPT), jnp.array(_PROMPT)[position], token)
        x = (embedding[token] + weights["decoder.embed_positions.weight"][position])[None, None]
        for index, (layer, memory) in enumerate(zip(layers, memories, strict=True)):
            name = f"{layer}.self_attn"
            queries, keys, values = project(
                name, "qkv", _apply_norm(weights, f"{name}_layer_norm", x)
            )
            attended, caches[index] = compute_attention(
                queries, keys, values, caches[index], position
            )
            x += _apply_dense(weights, f"{name}.out_proj", attended)
            x = _apply_mlp(weights, layer, _attend(weights, f"{layer}.encoder_attn", x, memory))
        hidden = _apply_norm(weights, "decoder.layer_norm", x)[0, 0]
        token = jnp.inner(hidden, embedding).argmax()
        return (token, caches), (hidden, token)

    zeros = jnp.zeros((1, _MAX_TOKEN_COUNT, _HEAD_COUNT, x.shape[-1] // _HEAD_COUNT))
    carry = jnp.int32(0), [(zeros, zeros)] * _LAYER_COUNT
    return lax.scan(decode_token, carry, jnp.arange(_MAX_TOKEN_COUNT))[1]
