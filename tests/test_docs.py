"""Runs the documentation's code blocks and the examples."""

import gzip
import importlib.util
import os
import re
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


def run_python(*arguments):
    # Clear the tests' XLA_FLAGS, so that the code runs with a user's defaults.
    command, environment = [sys.executable, *arguments], os.environ | {"XLA_FLAGS": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in ["api", "models", "lookup", "strides", "head", "zeros", "devices", "files"]
        ),
    ],
)
def test_code_blocks_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    if not importlib.util.find_spec("keras"):  # h5py has no build for this Python
        blocks = [block for block in blocks if "keras" not in block]
    run_python("-c", "\n".join(blocks))


@pytest.mark.slow
def test_text_example_matches_original_on_held_out_sentences():
    output = run_python("examples/text_cnn.py", "--steps", "20")
    assert re.search(r"Lookup, applied: .*(\n.* params/Conv_\d/kernel){3}", output)
    assert "same prediction on 853 of 853" in output


@pytest.mark.slow
def test_training_example_loss_matches_original(tmp_path):
    pixels = np.random.default_rng(0).bytes(16 + 100 * 28 * 28)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels))
    output = run_python("examples/fashion_autoencoder.py", str(tmp_path), "--steps", "5")
    assert "depthwise convolution of 64 x 28 x 28 x 16" in output
    assert float(output.split()[-1]) < 1e-4


@pytest.mark.slow
def test_speech_example_matches_original(tmp_path):
    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(np.arange(140_000) / 7)).astype("<i2").tobytes())
    output = run_python("-m", "examples.speech_codes", str(tmp_path), "--steps", "2")
    assert re.search(r"Lookup, .*:(.*\n)+.* params/Conv_0/kernel", output)
    assert int(re.search(r"same prediction on (\d+) of 65536", output)[1]) > 65500


@pytest.mark.slow
def test_pixel_example_matches_original(tmp_path):
    pixels = gzip.compress(np.random.default_rng(0).bytes(16 + 256 * 28 * 28))
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(pixels)
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8 + 256)))
    output = run_python("-m", "examples.fashion_stem", str(tmp_path), "--steps", "2", "--force")
    assert "same prediction on 256 of 256" in output
