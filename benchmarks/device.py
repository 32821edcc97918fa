"""Runs the tests, then the benchmarks that need no download, on JAX's default device."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

SUITES = ["lookup", "strides-transposed", "head-synthetic", "strides-layers", "zeros-layers"]
# Runs in a subprocess, so that this process allocates no device memory.
_PRINT_DEVICE = "import jax; print('jax', jax.__version__, 'on', jax.devices()[0].device_kind)"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.device", description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES)
    parser.add_argument("--workers", default="auto", help="pytest's worker count; a TPU needs 0")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    output_option = "--output", str(options.output.resolve())
    steps = {
        "device": ["-c", _PRINT_DEVICE],
        "tests": ["-m", "pytest", "-q", "-m", "not cuda_compiler", "-n", options.workers],
    }
    steps |= {suite: ["-m", "benchmarks", suite, *output_option] for suite in options.suites}
    # Disables JAX's preallocation, because PyTorch needs GPU memory too.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    failed_steps = [
        name
        for name, step in steps.items()
        if subprocess.call([sys.executable, *step], cwd=Path(__file__).parents[1], env=environment)
    ]
    sys.exit(f"Failed: {', '.join(failed_steps)}" if failed_steps else 0)


if __name__ == "__main__":
    main()
