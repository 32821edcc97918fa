"""Runs one network definition in Flax and in PyTorch, with the same weights.

A network is a function `network(layers, x)`. It builds its layers through `layers`, which is either
a `FlaxLayers` or a `TorchNetwork`. The two classes have the same layer methods.
"""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.nn import functional

type Tensor = jax.Array | torch.Tensor
type Layers = FlaxLayers | TorchNetwork
type Network = Callable[[Layers, Tensor], Tensor]
# One layer's variables, under their Flax names ("kernel", "bias" and so on).
type TorchWeights = Mapping[str, torch.Tensor]


class FlaxNetwork(nn.Module):
    """Runs `network` in Flax, on `[batch, *spatial, channels]`."""

    network: Network
    is_training: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return self.network(FlaxLayers(self.is_training), x)


class FlaxLayers:
    """Creates Flax layers as submodules of the running `FlaxNetwork`."""

    relu = staticmethod(nn.relu)
    relu6 = staticmethod(nn.relu6)
    leaky_relu = staticmethod(nn.leaky_relu)
    tanh = staticmethod(nn.tanh)
    sigmoid = staticmethod(nn.sigmoid)
    silu = staticmethod(nn.silu)

    def __init__(self, is_training: bool) -> None:
        self._is_training = is_training

    def conv(
        self,
        x: jax.Array,
        filters: int,
        kernel_size: int,
        stride: int = 1,
        *,
        dilation: int = 1,
        groups: int = 1,
        has_bias: bool = True,
    ) -> jax.Array:
        padding = (kernel_size - 1) // 2 * dilation
        return nn.Conv(
            filters,
            (kernel_size,) * (x.ndim - 2),
            stride,
            [(padding, padding)] * (x.ndim - 2),
            kernel_dilation=dilation,
            feature_group_count=groups,
            use_bias=has_bias,
        )(x)

    def conv_transpose(
        self, x: jax.Array, filters: int, kernel_size: int, stride: int, crop: int
    ) -> jax.Array:
        """Applies a transposed convolution, and removes `crop` positions from each border."""
        rank, padding = x.ndim - 2, kernel_size - 1 - crop
        return nn.ConvTranspose(filters, (kernel_size,) * rank, (stride,) * rank, padding)(x)

    def batch_norm(self, x: jax.Array) -> jax.Array:
        return nn.BatchNorm(use_running_average=not self._is_training)(x)

    def upsample(self, x: jax.Array) -> jax.Array:
        shape = (x.shape[0], *(2 * size for size in x.shape[1:-1]), x.shape[-1])
        return jax.image.resize(x, shape, "nearest")

    def concatenate(self, *arrays: jax.Array) -> jax.Array:
        return jnp.concatenate(arrays, -1)

    def average_positions(self, x: jax.Array) -> jax.Array:
        return x.mean(tuple(range(1, x.ndim - 1)), keepdims=True)

    def max_pool_2d(self, x: jax.Array, size: int, stride: int) -> jax.Array:
        return nn.max_pool(x, (size, size), (stride, stride), [((size - 1) // 2,) * 2] * 2)

    def classify(self, x: jax.Array, class_count: int) -> jax.Array:
        """Applies global average pooling and a dense layer."""
        return nn.Dense(class_count)(x.mean(tuple(range(1, x.ndim - 1))))

    def embed(self, ids: jax.Array, vocabulary_size: int, features: int) -> jax.Array:
        return nn.Embed(vocabulary_size, features)(ids)

    def one_hot(self, ids: jax.Array, class_count: int) -> jax.Array:
        return nn.one_hot(ids, class_count)

    def normalize_pixels(self, x: jax.Array) -> jax.Array:
        return x / 127.5 - 1

    def max_pool(self, x: jax.Array, size: int) -> jax.Array:
        return x.max(1, keepdims=True) if size == x.shape[1] else nn.max_pool(x, (size,), (size,))


def draw_variables(network: Network, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Any:
    """Draws Flax variables that keep activations near unit scale, for inputs of `shape`."""
    example = jax.ShapeDtypeStruct(shape, dtype)
    shapes = jax.eval_shape(FlaxNetwork(network).init, jax.random.key(0), example)
    rng = np.random.default_rng(0)

    def draw_leaf(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        values = rng.standard_normal(leaf.shape, np.float32)
        if path[-1].key == "kernel":
            return jnp.asarray(values * np.sqrt(2 / np.prod(leaf.shape[:-1])), jnp.float32)
        if path[-1].key == "embedding":
            return jnp.asarray(values)
        return jnp.asarray((path[-1].key in ("scale", "var")) + values / 10)

    return jax.tree.map_with_path(draw_leaf, shapes)


class TorchNetwork(torch.nn.Module):
    """Runs `network` in PyTorch, on `[batch, channels, *spatial]`.

    The layers are created during the first call.

    Args:
        network: the network definition.
        variables: the Flax variables to copy.
        has_unit_height: runs a 1-D network on an image of height 1, which has faster CPU kernels.
    """

    relu = staticmethod(torch.relu)
    relu6 = staticmethod(functional.relu6)
    leaky_relu = staticmethod(functional.leaky_relu)
    tanh = staticmethod(torch.tanh)
    sigmoid = staticmethod(torch.sigmoid)
    silu = staticmethod(functional.silu)

    def __init__(self, network: Network, variables: Any, has_unit_height: bool = False) -> None:
        super().__init__()
        self._network, self._has_unit_height = network, has_unit_height
        self._variables = copy_to_torch(variables)
        self.created_layers = torch.nn.ModuleDict()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._layer_counts = collections.Counter[str]()
        y = self._network(self, self._maybe_add_height_axis(x) if x.is_floating_point() else x)
        return y[:, :, 0] if self._has_unit_height and y.ndim == 4 else y

    def conv(
        self,
        x: torch.Tensor,
        filters: int,
        kernel_size: int,
        stride: int = 1,
        *,
        dilation: int = 1,
        groups: int = 1,
        has_bias: bool = True,
    ) -> torch.Tensor:
        def create_layer(weights: TorchWeights) -> torch.nn.Module:
            layer = getattr(torch.nn, f"Conv{x.ndim - 2}d")(
                x.shape[1],
                filters,
                self._expand_spatial(kernel_size, 1),
                self._expand_spatial(stride, 1),
                self._expand_spatial((kernel_size - 1) // 2 * dilation, 0),
                self._expand_spatial(dilation, 1),
                groups,
                has_bias,
            )
            return load_weights(layer, weights, weights["kernel"].movedim((-1, -2), (0, 1)))

        return self._get_next_layer("Conv", create_layer)(x)

    def conv_transpose(
        self, x: torch.Tensor, filters: int, kernel_size: int, stride: int, crop: int
    ) -> torch.Tensor:
        def create_layer(weights: TorchWeights) -> torch.nn.Module:
            layer = getattr(torch.nn, f"ConvTranspose{x.ndim - 2}d")(
                x.shape[1],
                filters,
                self._expand_spatial(kernel_size, 1),
                self._expand_spatial(stride, 1),
                self._expand_spatial(crop, 0),
            )
            kernel = weights["kernel"].flip(tuple(range(weights["kernel"].ndim - 2)))
            return load_weights(layer, weights, kernel.movedim((-2, -1), (0, 1)))

        return self._get_next_layer("ConvTranspose", create_layer)(x)

    def batch_norm(self, x: torch.Tensor) -> torch.Tensor:
        def create_layer(weights: TorchWeights) -> torch.nn.Module:
            layer = getattr(torch.nn, f"BatchNorm{x.ndim - 2}d")(x.shape[1]).train(self.training)
            layer.running_mean, layer.running_var = weights["mean"], weights["var"]
            return load_weights(layer, weights, weights["scale"])

        return self._get_next_layer("BatchNorm", create_layer)(x)

    def upsample(self, x: torch.Tensor) -> torch.Tensor:
        return functional.interpolate(x, scale_factor=2.0)

    def concatenate(self, *tensors: torch.Tensor) -> torch.Tensor:
        return torch.cat(tensors, 1)

    def average_positions(self, x: torch.Tensor) -> torch.Tensor:
        return functional.adaptive_avg_pool2d(x, 1)

    def max_pool_2d(self, x: torch.Tensor, size: int, stride: int) -> torch.Tensor:
        return functional.max_pool2d(x, size, stride, (size - 1) // 2)

    def classify(self, x: torch.Tensor, class_count: int) -> torch.Tensor:
        def create_layer(weights: TorchWeights) -> torch.nn.Module:
            layer = torch.nn.Linear(x.shape[1], class_count)
            return load_weights(layer, weights, weights["kernel"].T)

        return self._get_next_layer("Dense", create_layer)(x.flatten(2).mean(2))

    def embed(self, ids: torch.Tensor, vocabulary_size: int, features: int) -> torch.Tensor:
        layer = self._get_next_layer(
            "Embed", lambda weights: torch.nn.Embedding.from_pretrained(weights["embedding"])
        )
        return self._maybe_add_height_axis(layer(ids).movedim(ids.ndim, 1))

    def one_hot(self, ids: torch.Tensor, class_count: int) -> torch.Tensor:
        encoded = functional.embedding(ids, torch.eye(class_count))
        return self._maybe_add_height_axis(encoded.movedim(ids.ndim, 1))

    def normalize_pixels(self, x: torch.Tensor) -> torch.Tensor:
        return x.movedim(x.ndim - 1, 1).float() / 127.5 - 1

    def max_pool(self, x: torch.Tensor, size: int) -> torch.Tensor:
        if size == x.shape[-1]:
            return x.amax(-1, keepdim=True)
        return getattr(functional, f"max_pool{x.ndim - 2}d")(x, self._expand_spatial(size, 1))

    def _maybe_add_height_axis(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, :, None] if self._has_unit_height else x

    def _expand_spatial(self, value: int, height_value: int) -> int | tuple[int, int]:
        """Returns a per-axis layer argument, with `height_value` for an added height axis."""
        return (height_value, value) if self._has_unit_height else value

    def _get_next_layer(
        self, class_name: str, create_layer: Callable[[TorchWeights], torch.nn.Module]
    ) -> torch.nn.Module:
        """Returns the next layer of the Flax class `class_name`, creating it on first use."""
        name = f"{class_name}_{self._layer_counts[class_name]}"  # Flax's automatic name
        self._layer_counts[class_name] += 1
        if name not in self.created_layers:
            weights = (collection.get(name, {}) for collection in self._variables.values())
            self.created_layers[name] = create_layer(collections.ChainMap(*weights))
        return self.created_layers[name]


def build_torch_module(
    network: Network, variables: Any, example: np.ndarray, rank: int, has_unit_height: bool = False
) -> TorchNetwork:
    """Builds a `TorchNetwork` for inference on activations with `rank` axes.

    It uses the channels-last memory format if PyTorch has one for that rank.
    """
    module = TorchNetwork(network, variables, has_unit_height).eval()
    module(torch.from_numpy(example))
    if rank + has_unit_height > 3:
        module.to(memory_format=torch.channels_last_3d if rank == 5 else torch.channels_last)
    return module.requires_grad_(False)


def copy_to_torch(tree: Any) -> Any:
    return jax.tree.map(lambda array: torch.from_numpy(np.array(array)), tree)


def load_weights(
    layer: torch.nn.Module, weights: TorchWeights, converted_weight: torch.Tensor
) -> torch.nn.Module:
    """Returns `layer` with the bias from `weights`, and `converted_weight` as its weight."""
    layer.weight.data = converted_weight.reshape(layer.weight.shape).contiguous()
    if "bias" in weights:
        layer.bias.data = weights["bias"]
    return layer
