"""Measures `optimize`, and the compilation of new shapes, against JAX's own compilation.

Each network runs in a new process. A compilation includes tracing and lowering.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tabulate import tabulate

import lutjax

_IMAGE_SHAPE = 1, 224, 224, 3
# The name of each network in `keras.applications`, or in `benchmarks.networks` with its input.
_KERAS_NETWORKS = "MobileNetV2", "MobileNetV3Small", "EfficientNetB0", "ResNet50", "DenseNet121"
_FLAX_NETWORKS = {
    "mobilenet": _IMAGE_SHAPE,
    "efficientnet": _IMAGE_SHAPE,
    "resnet18": _IMAGE_SHAPE,
    "upsampling_unet": (1, 128, 128, 3),
    "hifigan": (1, 100, 192),
}


def _build_network(name: str) -> tuple[Callable[..., Any], Any, tuple[int, ...]]:
    """Returns the function, its weights, and the example's shape."""
    if name in _FLAX_NETWORKS:
        from benchmarks import layers, networks

        network, shape = getattr(networks, f"apply_{name}"), _FLAX_NETWORKS[name]
        return layers.FlaxNetwork(network).apply, layers.draw_variables(network, shape), shape
    os.environ["KERAS_BACKEND"] = "jax"
    import keras  # type: ignore[import-untyped]

    model = getattr(keras.applications, name)(
        weights=None, input_shape=(None, None, 3), include_top=False, pooling="avg"
    )
    variables = model.trainable_variables, model.non_trainable_variables
    weights = [[variable.value for variable in group] for group in variables]
    return lambda weights, x: model.stateless_call(*weights, x)[0], weights, _IMAGE_SHAPE


def _time_compilation(function: Callable[..., Any], weights: Any, shape: tuple[int, ...]) -> float:
    start = time.perf_counter()
    jax.jit(function).lower(weights, jax.ShapeDtypeStruct(shape, np.float32)).compile()
    return time.perf_counter() - start


def _measure_network(name: str) -> dict[str, str]:
    function, weights, shape = _build_network(name)
    example = np.random.default_rng(0).standard_normal(shape, np.float32)
    # Another function object, so that `optimize` finds nothing in JAX's caches.
    jax_seconds = _time_compilation(lambda *arguments: function(*arguments), weights, shape)
    start = time.perf_counter()
    apply, state = lutjax.optimize(function, weights, example)
    seconds = time.perf_counter() - start
    row = {
        "network": name,
        "layers": str(len(apply.report)),
        "JAX, s": f"{jax_seconds:.2f}",
        "optimize, s": f"{seconds:.1f}",
        "over JAX": f"{seconds / jax_seconds:.1f}x",
    }
    new_shapes = {f"batch {size}": (size, *shape[1:]) for size in (2, 8, 32)}
    for label, factor in ("shorter", 0.75), ("longer", 1.25):
        new_shapes[label] = 1, *(int(size * factor) for size in shape[1:-1]), shape[-1]
    for label, new_shape in new_shapes.items():
        jax_seconds = _time_compilation(function, weights, new_shape)
        row[label] = f"{_time_compilation(apply, state, new_shape) / jax_seconds:.1f}x"
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.compilation", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="selects networks by name")
    names = filter(
        re.compile(parser.parse_args().pattern).search, [*_KERAS_NETWORKS, *_FLAX_NETWORKS]
    )
    spawn_context, rows = multiprocessing.get_context("spawn"), []
    with concurrent.futures.ProcessPoolExecutor(1, spawn_context, max_tasks_per_child=1) as pool:
        for name in names:
            rows.append(pool.submit(_measure_network, name).result())
            print(rows[-1], file=sys.stderr)
    print(tabulate(rows, "keys", "github", disable_numparse=True))
