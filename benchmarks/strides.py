"""Benchmarks stride splitting on single layers and whole models."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch.utils.flop_counter import FlopCounterMode

import lutjax
from benchmarks.harness import Row, Setup
from benchmarks.layers import FlaxNetwork, Network, build_torch_module, draw_variables
from benchmarks.networks import (
    apply_dcgan,
    apply_efficientnet,
    apply_hifigan,
    apply_mobilenet,
    apply_resnet18,
    apply_unet,
    apply_upsampling_unet,
    draw_photo_crops,
    load_piper,
    load_resnet18,
)
from benchmarks.output import format_shape
from benchmarks.peers import (
    TORCH_DEVICE,
    adapt_setups,
    build_jax_setups,
    build_onnx_setups,
    build_peer_setups,
    build_session_setups,
    build_torch_setup,
    to_torch,
)

# Either `lutjax.split_strides` or the identity.
type Transform = Callable[[Callable[..., Any]], Callable[..., Any]]

# Each value is (input shape, filters, kernel size, stride).
TRANSPOSED_LAYERS = {
    "2-D k4 s2, 8 x 16 x 16 x 256 to 128": ((8, 16, 16, 256), 128, 4, 2),
    "2-D k4 s2, 8 x 32 x 32 x 128 to 128": ((8, 32, 32, 128), 128, 4, 2),
    "Piper k16 s8, 200 x 256 to 128": ((1, 200, 256), 128, 16, 8),
    "Piper k16 s8, 1,600 x 128 to 64": ((1, 1600, 128), 64, 16, 8),
    "Piper k8 s4, 12,800 x 64 to 32": ((1, 12800, 64), 32, 8, 4),
}
MODELS = {
    "MobileNetV2, 1 x 224 x 224": (apply_mobilenet, (1, 224, 224, 3)),
    "MobileNetV2, 8 x 128 x 128": (apply_mobilenet, (8, 128, 128, 3)),
    "EfficientNet-B0, 1 x 224 x 224": (apply_efficientnet, (1, 224, 224, 3)),
    "DCGAN generator, batch 1": (apply_dcgan, (1, 1, 1, 100)),
    "DCGAN generator, batch 64": (apply_dcgan, (64, 1, 1, 100)),
    "2-D U-Net, 128 x 128": (apply_upsampling_unet, (1, 128, 128, 3)),
    "3-D U-Net, 32 x 32 x 32": (apply_unet, (1, 32, 32, 32, 1)),
}


def generate_transposed_rows() -> Iterator[Row]:
    """Yields the compute-bound transposed convolutions."""
    for name, (shape, *arguments) in TRANSPOSED_LAYERS.items():
        yield _build_inference_row(name, _build_transposed_layer(*arguments), _draw_inputs(shape))


def generate_layer_rows() -> Iterator[Row]:
    name, inputs = "3-D k4 s2, 12 x 12 x 12 x 64 to 32", _draw_inputs((1, 12, 12, 12, 64))
    yield _build_inference_row(name, _build_transposed_layer(32, 4, 2), inputs)
    yield _build_inference_row(
        "nearest 2x + 3x3, 8 x 16 x 16 x 128",
        lambda layers, x: layers.conv(layers.upsample(x), 128, 3),
        _draw_inputs((8, 16, 16, 128)),
    )
    yield _build_inference_row(
        "depthwise k3 s1, 8 x 56 x 56 x 96",
        lambda layers, x: layers.conv(x, 96, 3, groups=96),
        _draw_inputs((8, 56, 56, 96)),
    )
    yield from _generate_depthwise_gradient_rows()
    yield _build_pool_gradient_row()


def generate_model_rows() -> Iterator[Row]:
    for name, (network, shape) in MODELS.items():
        yield _build_inference_row(name, network, _draw_inputs(shape))
    photos = np.split(draw_photo_crops(2), 2)
    yield _build_inference_row("ResNet-18, 1 x 224 x 224", apply_resnet18, photos, load_resnet18())


def generate_training_rows() -> Iterator[Row]:
    yield _build_training_row("MobileNetV2, 8 x 128 x 128", apply_mobilenet, (8, 128, 128, 3))
    yield _build_training_row("DCGAN generator, batch 16", apply_dcgan, (16, 1, 1, 100))


def generate_speech_rows() -> Iterator[Row]:
    variables, frames, published_model = load_piper()
    name = f"Piper decoder, {frames.shape[1]} frames"
    row = _build_inference_row(name, apply_hifigan, [frames], variables)
    # Adding the published model as a setup includes its audio in the output comparison.
    setups = [
        *row.implementations["ONNX Runtime"],
        *_adapt_channels_first(build_session_setups("published", published_model)),
    ]
    yield dataclasses.replace(row, implementations={**row.implementations, "ONNX Runtime": setups})


def _build_transposed_layer(filters: int, kernel_size: int, stride: int) -> Network:
    crop = (kernel_size - stride) // 2
    return lambda layers, x: layers.conv_transpose(x, filters, kernel_size, stride, crop)


def _draw_inputs(shape: tuple[int, ...]) -> list[np.ndarray]:
    return list(np.random.default_rng(0).standard_normal((2, *shape), np.float32))


def _build_inference_row(
    name: str, network: Network, inputs: Sequence[np.ndarray], variables: Any = None
) -> Row:
    """Builds the row for the forward pass of `network`. By default, `variables` are random."""
    model, example = FlaxNetwork(network), inputs[0]
    variables = variables or draw_variables(network, example.shape)
    apply, state = lutjax.optimize(model, variables, example)
    torch_example, rank = np.moveaxis(example, -1, 1), example.ndim
    build_module = functools.partial(build_torch_module, network, variables, torch_example, rank)
    modules = {"channels-last": build_module(has_unit_height=rank == 3)}
    if rank == 3:
        modules["1-D"] = build_module()
    implementations = {
        "JAX": build_jax_setups(jax.jit(model.apply), variables),
        **adapt_setups(build_peer_setups(modules, torch_example), _adapt_channels_first),
        "lutjax": build_jax_setups(jax.jit(apply), state),
        "lutjax split_strides": build_jax_setups(
            jax.jit(lutjax.split_strides(model.apply)), variables
        ),
    }
    with FlopCounterMode(display=False) as counter:
        modules["channels-last"](to_torch(torch_example))
    return Row(name, inputs, implementations, flop_count=counter.get_total_flops())


def _adapt_channels_first(setups: Sequence[Setup]) -> list[Setup]:
    """Adapts channels-first `setups` to channels-last inputs and outputs.

    Each gives two setups: one receives a transposed view of the input, and one a contiguous copy.
    """

    def adapt_setup(setup: Setup, order: Literal["K", "C"]) -> Setup:
        return Setup(
            setup.description + (", contiguous input" if order == "C" else ""),
            lambda x: setup.convert_input(np.asarray(np.moveaxis(x, -1, 1), order=order)),
            setup.run,
            lambda y: np.moveaxis(setup.convert_output(y), 1, -1),
        )

    return [adapt_setup(setup, order) for setup in setups for order in ("K", "C")]


def _build_gradient_row(
    name: str,
    function: Callable[[Transform, Any, jax.Array], Any],
    fixed_operand: Any,
    inputs: Sequence[np.ndarray],
    peers: Mapping[str, list[Setup]],
) -> Row:
    """Builds a row that applies `split_strides` both outside and inside the differentiation.

    Args:
        name: the row's label.
        function: `function(transform, fixed_operand, x)` computes the gradient. It applies
            `transform` to the function that it differentiates.
        fixed_operand: the argument that is the same in every call.
        inputs: the values of `x`.
        peers: the setups of the other libraries.
    """
    original = functools.partial(function, lambda fn: fn)
    split_outside = lutjax.split_strides(functools.partial(function, lambda fn: fn))
    split_inside = functools.partial(function, lutjax.split_strides)
    implementations = {
        "JAX": build_jax_setups(jax.jit(original), fixed_operand),
        **peers,
        "lutjax": build_jax_setups(jax.jit(split_outside), fixed_operand),
        "lutjax inside grad": build_jax_setups(jax.jit(split_inside), fixed_operand),
    }
    return Row(name, inputs, implementations)


def _compute_vjp(
    function: Callable[[jax.Array], jax.Array], input_shape: tuple[int, ...], cotangent: jax.Array
) -> jax.Array:
    """Returns the vector-Jacobian product of a linear `function`."""
    return jax.vjp(function, jnp.zeros(input_shape))[1](cotangent)[0]


def _build_onnx_gradient_setups(
    weight: torch.Tensor, example: np.ndarray
) -> dict[str, list[Setup]]:
    """Returns the ONNX runtimes' setups for the input gradient of a depthwise k3 s2 convolution.

    They have no backward pass, so they run the equivalent transposed convolution.
    """
    channels = example.shape[-1]
    layer = torch.nn.ConvTranspose2d(channels, channels, 3, 2, 1, 1, channels, bias=False)
    layer.weight.data = weight.contiguous()
    setups = build_onnx_setups({"ConvTranspose": layer}, np.moveaxis(example, -1, 1))
    return adapt_setups(setups, _adapt_channels_first)


def _generate_depthwise_gradient_rows() -> Iterator[Row]:
    inputs, cotangents = _draw_inputs((8, 56, 56, 96)), _draw_inputs((8, 28, 28, 96))
    kernel = _draw_inputs((3, 3, 1, 96))[0]
    layer = nn.Conv(96, (3, 3), 2, 1, feature_group_count=96, use_bias=False)
    torch_input, torch_cotangent = (to_torch(x[0]).movedim(-1, 1) for x in (inputs, cotangents))
    weight = to_torch(kernel).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)

    def apply_layer(x: jax.Array, kernel: jax.Array) -> Any:
        return layer.apply({"params": {"kernel": kernel}}, x)

    def run_backward(cotangent: torch.Tensor, x: torch.Tensor, output_index: int) -> torch.Tensor:
        """Returns PyTorch's input gradient for `output_index` 0, and its kernel gradient for 1."""
        output_mask = [index == output_index for index in range(3)]
        arguments = None, [2, 2], [1, 1], [1, 1], False, [0, 0], 96, output_mask
        return torch.ops.aten.convolution_backward(cotangent, x, weight, *arguments)[output_index]

    def compute_input_grad(transform: Transform, kernel: jax.Array, dy: jax.Array) -> jax.Array:
        return _compute_vjp(lambda x: transform(apply_layer)(x, kernel), inputs[0].shape, dy)

    def compute_kernel_grad(transform: Transform, dy: jax.Array, x: jax.Array) -> jax.Array:
        return _compute_vjp(lambda kernel: transform(apply_layer)(x, kernel), kernel.shape, dy)

    name = "depthwise k3 s2, 8 x 56 x 56 x 96"
    setup = build_torch_setup("", lambda cotangent: run_backward(cotangent, torch_input, 0))
    peers = {
        **_build_onnx_gradient_setups(weight, cotangents[0]),
        "PyTorch": _adapt_channels_first([setup]),
    }
    yield _build_gradient_row(
        f"{name}: input gradient", compute_input_grad, jnp.asarray(kernel), cotangents, peers
    )
    setup = build_torch_setup("", lambda x: run_backward(torch_cotangent, x, 1).permute(2, 0, 3, 1))
    peers = {"PyTorch": _adapt_channels_first([setup])}
    yield _build_gradient_row(
        f"{name}: kernel gradient", compute_kernel_grad, jnp.asarray(cotangents[0]), inputs, peers
    )


def _build_pool_gradient_row() -> Row:
    shape, cotangents = (8, 56, 56, 128), _draw_inputs((8, 28, 28, 128))
    pool = functools.partial(
        nn.avg_pool, window_shape=(3, 3), strides=(2, 2), padding=((1, 1),) * 2
    )
    x = torch.zeros(shape, device=TORCH_DEVICE).movedim(-1, 1)

    def run_backward(cotangent: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.avg_pool2d_backward(
            cotangent, x, [3, 3], [2, 2], [1, 1], False, True, None
        )

    weight = torch.full((128, 1, 3, 3), 1 / 9)
    peers = {
        **_build_onnx_gradient_setups(weight, cotangents[0]),
        "PyTorch": _adapt_channels_first([build_torch_setup("", run_backward)]),
    }
    return _build_gradient_row(
        f"average pool k3 s2, {format_shape(shape)}: gradient",
        lambda transform, _, cotangent: _compute_vjp(transform(pool), shape, cotangent),
        (),
        cotangents,
        peers,
    )


def _build_training_row(name: str, network: Network, shape: tuple[int, ...]) -> Row:
    """Builds the row for one SGD step, with batch statistics.

    The learning rate is 0, so that every call does the same computation.
    """
    variables, inputs = draw_variables(network, shape), _draw_inputs(shape)
    model = FlaxNetwork(network, is_training=True)

    def compute_loss(params: Any, statistics: Any, x: jax.Array) -> tuple[jax.Array, Any]:
        y, statistics = model.apply({"params": params, **statistics}, x, mutable=["batch_stats"])
        return jnp.mean(y**2), statistics

    def run_jax_step(transform: Transform, state: Any, x: jax.Array) -> tuple[jax.Array, Any, Any]:
        params, statistics, learning_rate = state
        compute_gradients = jax.value_and_grad(transform(compute_loss), has_aux=True)
        (loss, statistics), gradients = compute_gradients(params, statistics, x)
        optimizer = optax.sgd(learning_rate)
        updates, _ = optimizer.update(gradients, optimizer.init(params))
        return loss, optax.apply_updates(params, updates), statistics

    module = build_torch_module(network, variables, np.moveaxis(inputs[0], -1, 1), len(shape))
    module.to(TORCH_DEVICE).train().requires_grad_()
    optimizer = torch.optim.SGD(module.parameters(), 0.0)

    @torch.enable_grad()
    def run_torch_step(x: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = module(x.movedim(-1, 1)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    state = variables["params"], {"batch_stats": variables["batch_stats"]}, jnp.zeros(())
    peers = {"PyTorch": [build_torch_setup("channels-last", run_torch_step)]}
    return _build_gradient_row(name, run_jax_step, state, inputs, peers)
