"""Times lutjax on a CUDA device, beside jitted JAX and PyTorch: `python -m benchmarks.gpu`.

A device time excludes Python's dispatch: JAX's calls are queued behind a delay, and PyTorch's are
replayed as one CUDA graph. Both use TF32 for float32 products, and cuDNN's autotuning.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

# PyTorch needs memory too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as functional
from jax import lax
from tabulate import tabulate

import lutjax
from benchmarks.scalable import draw_clustered_head
from benchmarks.text_model import TextCNN, draw_ids, draw_weights
from lutjax.planning.device_timing import MAX_QUEUED_CALLS, time_queued_calls

type Function = Callable[[Any], Any]

_ROUND_COUNT, _CALL_COUNT = 9, 16
_TOLERANCE = 0.02


@dataclasses.dataclass(frozen=True)
class Workload:
    """One row. Each function takes one of `inputs`, in its library's type.

    Attributes:
        torch_functions: equivalent forms. Their arrays have channels last too.
        byte_count: what lutjax must read and write, counting each table row that it reads, and
            all of a head's screen.
        is_approximate: whether only the largest output of lutjax is compared.
    """

    name: str
    inputs: Sequence[Any]
    jax_functions: Sequence[Function]
    torch_functions: Mapping[str, Function]
    lutjax_function: Function
    byte_count: int
    is_approximate: bool = False


def _to_torch(array: Any) -> torch.Tensor:
    dtype = torch.bfloat16 if array.dtype == jnp.bfloat16 else None
    return torch.from_numpy(np.array(array, np.float32 if dtype else None)).to("cuda", dtype)


def _draw_normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape)), shape)


def _optimize_model(model: nn.Module, example: Any) -> tuple[Any, list[Function], Function]:
    """Returns the weights, the jitted model in a list, and the optimized model."""
    params = draw_weights(model, example)
    apply, state = lutjax.optimize(model, params, example)
    print(apply.report, flush=True)
    original = functools.partial(jax.jit(model.apply), params)
    return params["params"], [original], functools.partial(apply, state)


def _bind_torch_conv(
    kernel: jax.Array, bias: jax.Array | None, memory_format: torch.memory_format, **options: Any
) -> Function:
    """Returns a convolution of `[batch, channels, height, width]`. A 1-D kernel has height 1."""
    weights = _to_torch(kernel.reshape(-1, *kernel.shape[-3:])).permute(3, 2, 0, 1)
    weights = weights.contiguous(memory_format=memory_format)
    torch_bias = None if bias is None else _to_torch(bias)
    return lambda x: functional.conv2d(x, weights, torch_bias, **options)


def _bind_torch_stem(params: Any, padding: str) -> Callable[[torch.Tensor], list[torch.Tensor]]:
    """Returns the embedding and its parallel convolutions, whose results have channels first."""
    embedding = _to_torch(params["layers_0" if "layers_0" in params else "Embed_0"]["embedding"])
    convs = [
        _bind_torch_conv(layer["kernel"], layer["bias"], torch.channels_last, padding=padding)
        for layer in params.values()
        if "kernel" in layer and layer["kernel"].ndim == 3
    ]

    def run_stem(ids: torch.Tensor) -> list[torch.Tensor]:
        x = functional.embedding(ids, embedding)[:, None].permute(0, 3, 1, 2)
        return [conv(x) for conv in convs]

    return run_stem


def generate_lookup_workloads() -> Iterator[Workload]:
    model, inputs = TextCNN(), list(draw_ids(30_000, (4, 1024, 256)))
    params, originals, optimized = _optimize_model(model, inputs[0])
    run_stem, dense = _bind_torch_stem(params, "valid"), jax.tree.map(_to_torch, params["Dense_0"])

    def classify(ids: torch.Tensor) -> torch.Tensor:
        features = torch.cat([y.amax((2, 3)) for y in run_stem(ids)], 1).relu()
        return torch.addmm(dense["bias"], features, dense["kernel"])

    byte_count = 1024 * 400 * sum(width * (257 - width) for width in model.widths)
    yield Workload(
        "text CNN, 1,024 x 256", inputs, originals, {"": classify}, optimized, byte_count
    )

    codec = nn.Sequential([nn.Embed(1024, 512), nn.Conv(512, 7)])
    inputs = list(draw_ids(1024, (4, 32, 1500), is_zipf=False))
    params, originals, optimized = _optimize_model(codec, inputs[0])
    run_codec = _bind_torch_stem(params, "same")
    functions = {"": lambda ids: run_codec(ids)[0][:, :, 0].transpose(1, 2)}
    byte_count = 32 * 1500 * (7 + 1) * 2048
    yield Workload("codec stem, 32 x 1,500", inputs, originals, functions, optimized, byte_count)


def _build_depthwise_workload(
    name: str, shape: tuple[int, ...], taps: tuple[int, int], stride: int
) -> Workload:
    """Computes the output and both gradients. A 1-D layer has height 1 in PyTorch."""
    channels, padding = shape[-1], [size // 2 for size in taps]
    kernel, rank = _draw_normal(*taps, 1, channels), len(shape) - 2
    layouts = ("NWC", "WIO", "NWC") if rank == 1 else ("NHWC", "HWIO", "NHWC")

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        window = (stride,) * rank, [(size, size) for size in padding[-rank:]]
        return lax.conv_general_dilated(x, kernel, *window, None, None, layouts, channels)

    def run_step(kernel: jax.Array, arrays: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        y, pull_back = jax.vjp(convolve, arrays[0], kernel)
        return y, *pull_back(arrays[1])

    def bind_torch_step(memory_format: torch.memory_format) -> Function:
        weights = _to_torch(kernel).permute(3, 2, 0, 1).contiguous(memory_format=memory_format)
        weights.requires_grad_()

        @functools.cache  # only the first call, which is not timed, converts the layout
        def convert_layout(array: torch.Tensor) -> torch.Tensor:
            image = array.reshape(shape[0], -1, *array.shape[-2:]).permute(0, 3, 1, 2)
            return image.contiguous(memory_format=memory_format).requires_grad_()

        def run_torch_step(arrays: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
            x, cotangent = map(convert_layout, arrays)
            y = functional.conv2d(x, weights, None, stride, padding, groups=channels)
            dx, dk = torch.autograd.grad(y, (x, weights), cotangent)
            return [y.permute(0, 2, 3, 1), dx.permute(0, 2, 3, 1), dk.permute(2, 3, 1, 0)]

        return run_torch_step

    x, jax_kernel = _draw_normal(*shape), kernel[0] if rank == 1 else kernel
    cotangent = _draw_normal(*jax.eval_shape(convolve, x, jax_kernel).shape)[::-1]
    formats = {"channels last": torch.channels_last, "channels first": torch.contiguous_format}
    return Workload(
        f"depthwise training, {name}",
        [(x, cotangent)],
        [functools.partial(jax.jit(run_step), jax_kernel)],
        {label: bind_torch_step(memory_format) for label, memory_format in formats.items()},
        functools.partial(lutjax.split_strides(run_step), jax_kernel),
        3 * (x.nbytes + cotangent.nbytes),
    )


def generate_depthwise_workloads() -> Iterator[Workload]:
    yield _build_depthwise_workload("k3 s2, 64 x 112 x 112 x 96", (64, 112, 112, 96), (3, 3), 2)
    yield _build_depthwise_workload("k7, 64 x 56 x 56 x 96", (64, 56, 56, 96), (7, 7), 1)
    yield _build_depthwise_workload("k31, 32 x 1,500 x 512", (32, 1500, 512), (1, 31), 1)


def generate_transposed_workloads() -> Iterator[Workload]:
    x = _draw_normal(32, 32, 32, 256)
    params, originals, optimized = _optimize_model(nn.ConvTranspose(128, (4, 4), (2, 2)), x)
    weights = _to_torch(params["kernel"][::-1, ::-1]).permute(2, 3, 0, 1)
    weights, bias = weights.contiguous(memory_format=torch.channels_last), _to_torch(params["bias"])

    def run_transposed(x: torch.Tensor) -> torch.Tensor:
        y = functional.conv_transpose2d(x.permute(0, 3, 1, 2), weights, bias, 2, 1)
        return y.permute(0, 2, 3, 1)

    name = "ConvTranspose k4 s2, 32 x 32 x 32 x 256 to 128"
    yield Workload(name, [x], originals, {"": run_transposed}, optimized, 3 * x.nbytes)

    x = _draw_normal(4, 64, 64, 512)
    upsample = functools.partial(jax.image.resize, shape=(4, 128, 128, 512), method="nearest")
    params, originals, optimized = _optimize_model(
        nn.Sequential([upsample, nn.Conv(512, (3, 3))]), x
    )
    layer = params["layers_1"]
    conv = _bind_torch_conv(layer["kernel"], layer["bias"], torch.channels_last, padding=1)

    def run_upsampled(x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = conv(functional.interpolate(x.permute(0, 3, 1, 2), scale_factor=2))
        return y.permute(0, 2, 3, 1)

    name = "nearest upsampling and 3x3, 4 x 64 x 64 x 512"
    yield Workload(name, [x], originals, {"": run_upsampled}, optimized, 5 * x.nbytes)


def generate_head_workloads() -> Iterator[Workload]:
    weights, hidden = (jnp.asarray(x, jnp.bfloat16) for x in draw_clustered_head(2**18, 1024, 4112))

    def compute_logits(weights: jax.Array, hidden: jax.Array) -> jax.Array:
        return jnp.inner(hidden, weights)

    options: dict[str, Any] = {"rules": [lutjax.PruneHead()], "calibration": [hidden[16:]]}
    apply, state = lutjax.optimize(compute_logits, weights, hidden[:1], **options)
    print(apply.report, flush=True)
    torch_weights = _to_torch(weights)
    yield Workload(
        "head of 262,144 x 1,024, bfloat16, batch 1",
        list(hidden[:16, None]),
        [
            functools.partial(jax.jit(compute_logits), weights),
            functools.partial(jax.jit(lambda matrix, hidden: hidden @ matrix), weights.T),
        ],
        {"": lambda hidden: functional.linear(hidden, torch_weights)},
        functools.partial(apply, state),
        sum(entry.bytes for entry in apply.report),
        is_approximate=True,
    )


SUITES = {
    "lookup": generate_lookup_workloads,
    "depthwise": generate_depthwise_workloads,
    "transposed": generate_transposed_workloads,
    "head": generate_head_workloads,
}


def _run_calls(function: Function, inputs: Sequence[Any], count: int) -> Any:
    for x in itertools.islice(itertools.cycle(inputs), count):
        result = function(x)
    return result


def _bind_jax_timer(function: Function, inputs: Sequence[Any]) -> Callable[[], float]:
    assert _CALL_COUNT <= MAX_QUEUED_CALLS
    run_calls = functools.partial(_run_calls, function, inputs, _CALL_COUNT)
    jax.block_until_ready(run_calls())
    return lambda: time_queued_calls(run_calls, jax.devices()[0]) / _CALL_COUNT


def _bind_torch_timer(function: Function, inputs: Sequence[Any]) -> Callable[[], float]:
    # cuDNN cannot autotune during a capture, and autograd must not have run on the default stream.
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        _run_calls(function, inputs, _CALL_COUNT)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        _run_calls(function, inputs, _CALL_COUNT)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def time_graph() -> float:
        graph.replay()  # keeps the device busy while the next replay is dispatched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / _CALL_COUNT

    return time_graph


def _check_results(workload: Workload, actual: Any, expected: Any, is_approximate: bool) -> None:
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        x, y = (a.detach().float().cpu().numpy() if torch.is_tensor(a) else a for a in pair)
        x, y = np.asarray(x, np.float32).reshape(y.shape), np.asarray(y, np.float32)
        error = abs(x.flat[y.argmax()] - y.max()) if is_approximate else abs(x - y).max()
        assert error <= _TOLERANCE * abs(y).max(), (workload.name, error)


def measure_workload(workload: Workload) -> list[object]:
    """Checks that the functions agree, times them in interleaved rounds, and returns a row."""
    inputs, optimized = jax.device_put(workload.inputs), workload.lutjax_function
    torch_inputs = jax.tree.map(_to_torch, workload.inputs)
    torch.cuda.synchronize()
    timers = {
        "JAX": [_bind_jax_timer(function, inputs) for function in workload.jax_functions],
        "PyTorch": [_bind_torch_timer(f, torch_inputs) for f in workload.torch_functions.values()],
        "lutjax": [_bind_jax_timer(optimized, inputs)],
    }
    expected = workload.jax_functions[0](inputs[0])
    _check_results(workload, optimized(inputs[0]), expected, workload.is_approximate)
    for function in workload.torch_functions.values():
        _check_results(workload, function(torch_inputs[0]), expected, is_approximate=False)
    samples: dict[Callable[[], float], list[float]] = {t: [] for x in timers.values() for t in x}
    for _, timer in itertools.product(range(_ROUND_COUNT), samples):
        samples[timer].append(timer())
    seconds = [min(statistics.median(samples[timer]) for timer in x) for x in timers.values()]
    start = time.perf_counter()
    jax.block_until_ready(_run_calls(optimized, inputs, 200))
    call_seconds = (time.perf_counter() - start) / 200
    return [
        workload.name,
        *(f"{value * 1e6:,.0f}" for value in (*seconds, call_seconds)),
        f"{min(seconds[:2]) / seconds[2]:.2f}x",
        f"{workload.byte_count / seconds[2] / 1e9:,.0f}",
    ]


def _measure_bandwidth() -> float:
    """Returns the bytes that an element-wise pass over 256 MiB reads and writes in a second."""
    x = _draw_normal(2**26)
    timer = _bind_jax_timer(jax.jit(jnp.negative), [x])
    return 2 * math.prod(x.shape) * 4 / statistics.median(timer() for _ in range(_ROUND_COUNT))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES)
    suites = parser.parse_args().suites or SUITES
    if jax.default_backend() != "gpu" or not torch.cuda.is_available():
        parser.error("JAX and PyTorch must both find a CUDA device")
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    rows = []
    for workload in (workload for suite in suites for workload in SUITES[suite]()):
        rows.append(measure_workload(workload))
        print(*rows[-1], sep=" | ", flush=True)
    device, bandwidth = jax.devices()[0].device_kind, _measure_bandwidth() / 1e9
    print(f"\n{device}, jax {jax.__version__}, torch {torch.__version__}: {bandwidth:,.0f} GB/s\n")
    times = (f"{name}, µs" for name in ("JAX", "PyTorch", "lutjax", "lutjax with dispatch"))
    headers = ["work", *times, "over the faster", "GB/s"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
