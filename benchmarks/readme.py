"""Measures the rows of the README's table, and writes each into README.md."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import bags, decoding, discrete, lookup, strides, zeros
from benchmarks.harness import Result, Row, measure_row
from benchmarks.networks import apply_mobilenet, apply_resnet18, draw_photo_crops, load_resnet18
from benchmarks.text_model import TextCNN
from examples.language_models import DISTILGPT2

README_PATH = Path(__file__).parents[1] / "README.md"
PEERS = ("ONNX Runtime", "OpenVINO", "PyTorch")


def _build_model_row(name: str) -> Row:
    network, shape = strides.MODELS[name]
    return strides._build_inference_row(name, network, strides._draw_inputs(shape))


def _build_codec_row() -> Row:
    model = discrete.MODELS[0]
    return discrete._build_row(model, model.apply_all_layers, model.input_shapes[0])


def _build_resnet_row() -> Row:
    photos = np.split(draw_photo_crops(2), 2)
    return strides._build_inference_row("ResNet-18", apply_resnet18, photos, load_resnet18())


# By the first cell of the README's row.
ROW_BUILDERS: dict[str, Callable[[], Row]] = {
    "Text CNN, 1 x 32 words": lambda: lookup._build_row("", TextCNN(), (1, 32)),
    "Text CNN, 256 x 64 words": lambda: lookup._build_row("", TextCNN(), (256, 64)),
    "Embedding bags, 1,024 x 128 ids": lambda: next(bags.generate_bag_rows()),
    "Codec decoder, 150 codes": _build_codec_row,
    "DCGAN generator, batch 64": lambda: _build_model_row("DCGAN generator, batch 64"),
    "U-Net, 128 x 128": lambda: _build_model_row("2-D U-Net, 128 x 128"),
    "Piper's vocoder, 233 frames": lambda: next(strides.generate_speech_rows()),
    "ResNet-18, 224 x 224": _build_resnet_row,
    "MobileNetV2, 224 x 224": lambda: _build_model_row("MobileNetV2, 1 x 224 x 224"),
    "MobileNetV2, a training step of 8 x 128 x 128": lambda: strides._build_training_row(
        "training", apply_mobilenet, (8, 128, 128, 3)
    ),
    "distilgpt2, 64 greedy tokens, with `PruneHead`": lambda: next(
        decoding.generate_decoding_rows(DISTILGPT2)
    ),
    "1-D encoder, two thirds padding, with `SkipZeros`": lambda: next(
        zeros.generate_encoder_rows()
    ),
}


def format_row(label: str, result: Result) -> str:
    """Returns a line of the table."""
    peer = min(result.seconds.keys() & PEERS, key=result.seconds.__getitem__, default=None)
    over_jax = result.compute_speedup("Flax" if "Flax" in result.seconds else "JAX")
    over_peer = f"{_format_number(result.compute_speedup(peer))}x ({peer})" if peer else ""
    milliseconds = _format_number(1e3 * result.seconds["lutjax"])
    return f"| {label} | {milliseconds} | {_format_number(over_jax)}x | {over_peer} |"


def _format_number(value: float) -> str:
    return f"{value:.0f}" if value >= 9.95 else f"{value:#.2g}"


def replace_row(text: str, label: str, row: str) -> str:
    """Returns `text` with `row` in place of the table's line for `label`."""
    text, count = re.subn(rf"(?m)^\| {re.escape(label)} \|.*$", lambda _: row, text)
    if count != 1:
        raise ValueError(f"README.md must have one row for {label!r}; it has {count}.")
    return text


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.readme", description=__doc__)
    parser.add_argument("text", nargs="?", default="", help="measure only rows that contain this")
    text = parser.parse_args().text
    if not (labels := [label for label in ROW_BUILDERS if text in label]):
        parser.error(f"no row contains {text!r}; the rows are {list(ROW_BUILDERS)}")
    for label in labels:
        print(row := format_row(label, measure_row(ROW_BUILDERS[label]())), flush=True)
        README_PATH.write_text(replace_row(README_PATH.read_text("utf-8"), label, row), "utf-8")


if __name__ == "__main__":
    main()
