"""Builds the setups of JAX, PyTorch, ONNX Runtime and OpenVINO. The last two have none on a GPU."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import jax
import numpy as np
import onnxruntime
import openvino
import torch

from benchmarks.harness import ModelFunction, Setup

type TorchFunction = Callable[[torch.Tensor], torch.Tensor]

IS_GPU = jax.default_backend() == "gpu"
TORCH_DEVICE = "cuda" if IS_GPU else "cpu"
# Matches XLA's defaults: cuDNN autotunes its kernels, and float32 products may use TF32.
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high" if IS_GPU else "highest")


def build_jax_setups(fn: ModelFunction, weights: Any) -> list[Setup]:
    """Returns the one setup for `fn(weights, x)`. Of a tuple, the first output is compared."""
    return [Setup("", jax.device_put, lambda x: _get_first(fn(weights, x)).block_until_ready())]


def _get_first(outputs: Any) -> jax.Array:
    return outputs[0] if type(outputs) is tuple else outputs


def to_torch(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).to(TORCH_DEVICE)


def build_torch_setup(description: str, function: TorchFunction) -> Setup:
    def run_and_synchronize(x: torch.Tensor) -> torch.Tensor:
        result = function(x)
        torch.cuda.synchronize()
        return result

    run = run_and_synchronize if IS_GPU else function
    return Setup(description, to_torch, run, lambda y: y.cpu().numpy())


def build_torch_setups(modules: Mapping[str, torch.nn.Module], example: np.ndarray) -> list[Setup]:
    """Returns the setups for each of `modules`, which are equivalent forms of one model.

    One is eager. Another is a CUDA graph on a GPU, and otherwise compiled with constant weights.
    """
    torch.set_grad_enabled(False)
    setups = []
    for name, module in modules.items():
        setups.append(build_torch_setup(f"{name}, eager", module.to(TORCH_DEVICE)))
        if IS_GPU:
            graph = _capture_cuda_graph(module, to_torch(example))
            setups.append(build_torch_setup(f"{name}, CUDA graph", graph))
            continue
        with warnings.catch_warnings(action="ignore"):
            # Each exported graph has separate code, so a call checks no guards of other rows.
            graph = torch.export.export(module, (to_torch(example),)).module()
            compiled = torch.compile(graph, dynamic=False, options={"freezing": True})
            compiled(to_torch(example))
        setups.append(build_torch_setup(f"{name}, compiled", compiled))
        if example.ndim == 5:  # PyTorch would run small 3-D convolutions without oneDNN
            with warnings.catch_warnings(action="ignore"):
                packed = importlib.import_module("torch.utils.mkldnn").to_mkldnn(deepcopy(module))
            setups.append(build_torch_setup(f"{name}, oneDNN weights", packed))
    return setups


def _capture_cuda_graph(module: torch.nn.Module, static_input: torch.Tensor) -> TorchFunction:
    module(static_input)  # cuDNN cannot autotune during a capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        static_output = module(static_input)

    def replay_graph(x: torch.Tensor) -> torch.Tensor:
        static_input.copy_(x)
        graph.replay()
        return static_output

    return replay_graph


def build_peer_setups(
    modules: Mapping[str, torch.nn.Module], example: np.ndarray
) -> dict[str, list[Setup]]:
    """Returns, by library, the setups for `modules`, which are equivalent forms of one model."""
    return build_onnx_setups(modules, example) | {"PyTorch": build_torch_setups(modules, example)}


def build_onnx_setups(
    modules: Mapping[str, torch.nn.Module], example: np.ndarray
) -> dict[str, list[Setup]]:
    """Exports each of `modules` for the shape of `example`, and returns each runtime's setups."""
    setups: dict[str, list[Setup]] = {"ONNX Runtime": [], "OpenVINO": []}
    for name, module in {} if IS_GPU else modules.items():
        with warnings.catch_warnings(action="ignore"):
            arguments = (torch.from_numpy(example),)
            program = torch.onnx.export(module, arguments, input_names=["x"], verbose=False)
        model = program.model_proto.SerializeToString()
        setups["ONNX Runtime"] += build_session_setups(name, model)
        setups["OpenVINO"] += _build_openvino_setups(name, model)
    return setups


def _build_openvino_setups(name: str, model: bytes) -> list[Setup]:
    """Returns float32 setups on one thread and on all cores. They copy no input and no output."""
    core, setups = openvino.Core(), []
    for thread_count in {1, os.cpu_count()}:
        # Without a hint, OpenVINO computes in bfloat16 where the CPU has it.
        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count}
        request = core.compile_model(core.read_model(model), "CPU", config).create_infer_request()
        run = functools.partial(request.infer, share_inputs=True, share_outputs=True)
        description = f"{name}, {thread_count} threads"
        setups.append(Setup(description, np.ascontiguousarray, run, lambda y: y[0].copy()))
    return setups


def build_session_setups(name: str, model: bytes) -> list[Setup]:
    """Returns setups that run a single-input ONNX `model` on one thread and on all cores."""
    setups = []
    for thread_count in () if IS_GPU else {1, os.cpu_count()}:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        session = onnxruntime.InferenceSession(model, options)
        build_feed = functools.partial(dict.fromkeys, [session.get_inputs()[0].name])
        run = functools.partial(_run_session, session)
        setups.append(Setup(f"{name}, {thread_count} threads", build_feed, run))
    return setups


def _run_session(session: onnxruntime.InferenceSession, feed: dict[str, np.ndarray]) -> np.ndarray:
    return session.run(None, feed)[0]


def adapt_setups(
    implementations: Mapping[str, list[Setup]], adapt: Callable[[list[Setup]], list[Setup]]
) -> dict[str, list[Setup]]:
    return {name: adapt(setups) for name, setups in implementations.items()}
