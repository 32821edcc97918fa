"""Whole models for the stride benchmarks, in the form that `benchmarks.layers` runs."""

import functools
import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file

from benchmarks.layers import Layers, Tensor

_PIPER_REPOSITORY = "rhasspy/piper-voices"
_PIPER_MODEL_PATH = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PHONEMES = "ðə fˈæstɪst wˈɜːk ɪz ðə wˈɜːk ðæt ɪz nˈɛvɚ dˈʌn."  # noqa: RUF001


def _apply_conv_bn(layers: Layers, x: Tensor, *conv_arguments: int, groups: int = 1) -> Tensor:
    return layers.batch_norm(layers.conv(x, *conv_arguments, groups=groups, has_bias=False))


def apply_mobilenet(layers: Layers, x: Tensor) -> Tensor:
    """Applies MobileNetV2 (Sandler et al., 2018)."""
    apply_conv_bn = functools.partial(_apply_conv_bn, layers)
    x, channels = layers.relu6(apply_conv_bn(x, 32, 3, 2)), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for filters, block_count, first_stride in stages:
        for stride in (first_stride, *[1] * (block_count - 1)):
            expanded_channels = channels if filters == 16 else 6 * channels
            y = x if filters == 16 else layers.relu6(apply_conv_bn(x, expanded_channels, 1))
            y = apply_conv_bn(y, expanded_channels, 3, stride, groups=expanded_channels)
            y = apply_conv_bn(layers.relu6(y), filters, 1)
            x, channels = x + y if filters == channels else y, filters
    return layers.classify(layers.relu6(apply_conv_bn(x, 1280, 1)), 1000)


def apply_efficientnet(layers: Layers, x: Tensor) -> Tensor:
    """Applies EfficientNet-B0 (Tan and Le, 2019)."""
    x, channels = layers.silu(_apply_conv_bn(layers, x, 32, 3, 2)), 32
    stages = [
        (16, 1, 3, 1),
        (24, 2, 3, 2),
        (40, 2, 5, 2),
        (80, 3, 3, 2),
        (112, 3, 5, 1),
        (192, 4, 5, 2),
        (320, 1, 3, 1),
    ]
    for filters, block_count, kernel_size, first_stride in stages:
        for stride in (first_stride, *[1] * (block_count - 1)):
            expanded_channels = channels if filters == 16 else 6 * channels
            y = x if filters == 16 else layers.silu(_apply_conv_bn(layers, x, expanded_channels, 1))
            y = layers.silu(
                _apply_conv_bn(
                    layers, y, expanded_channels, kernel_size, stride, groups=expanded_channels
                )
            )
            squeezed = layers.silu(layers.conv(layers.average_positions(y), channels // 4, 1))
            y = _apply_conv_bn(
                layers, y * layers.sigmoid(layers.conv(squeezed, expanded_channels, 1)), filters, 1
            )
            x, channels = x + y if filters == channels else y, filters
    return layers.classify(layers.silu(_apply_conv_bn(layers, x, 1280, 1)), 1000)


def apply_resnet18(layers: Layers, x: Tensor) -> Tensor:
    """Applies ResNet-18 (He et al., 2015)."""
    x = layers.max_pool_2d(layers.relu(_apply_conv_bn(layers, x, 64, 7, 2)), 3, 2)
    for filters in (64, 128, 256, 512):
        for stride in (1 if filters == 64 else 2, 1):
            y = layers.relu(_apply_conv_bn(layers, x, filters, 3, stride))
            y = _apply_conv_bn(layers, y, filters, 3)
            x = layers.relu(
                y + (_apply_conv_bn(layers, x, filters, 1, stride) if stride > 1 else x)
            )
    return layers.classify(x, 1000)


def load_resnet18() -> Any:
    """Downloads timm's ImageNet weights, and returns them as variables for `apply_resnet18`."""
    tensors = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    blocks = [f"layer{stage}.{index}." for stage in range(1, 5) for index in range(2)]
    pairs = [("conv1", "bn1"), ("conv2", "bn2"), ("downsample.0", "downsample.1")]
    names = [pairs[0], *((block + conv, block + norm) for block in blocks for conv, norm in pairs)]
    params: dict[str, Any] = {
        "Dense_0": {"kernel": tensors["fc.weight"].T, "bias": tensors["fc.bias"]}
    }
    statistics = {}
    for index, (conv, norm) in enumerate(pair for pair in names if f"{pair[0]}.weight" in tensors):
        params[f"Conv_{index}"] = {"kernel": tensors[f"{conv}.weight"].transpose(2, 3, 1, 0)}
        params[f"BatchNorm_{index}"] = {
            "scale": tensors[f"{norm}.weight"],
            "bias": tensors[f"{norm}.bias"],
        }
        statistics[f"BatchNorm_{index}"] = {
            name: tensors[f"{norm}.running_{name}"] for name in ("mean", "var")
        }
    return {"params": params, "batch_stats": statistics}


def draw_photo_crops(count: int) -> np.ndarray:
    """Returns normalized 224 x 224 crops of scikit-image's sample photographs."""
    import skimage.data

    names = "astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry"
    photos, rng = [getattr(skimage.data, name)() for name in names], np.random.default_rng(0)

    def draw_crop() -> np.ndarray:
        photo = photos[rng.integers(len(photos))]
        top, left = rng.integers(np.subtract(photo.shape[:2], 224))
        pixels = photo[top : top + 224, left : left + 224] / 255
        return ((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype(np.float32)

    return np.stack([draw_crop() for _ in range(count)])


def apply_dcgan(layers: Layers, x: Tensor) -> Tensor:
    """Applies the DCGAN generator (Radford et al., 2015), from 1 x 1 x 100 to 64 x 64 x 3."""
    x = layers.relu(layers.batch_norm(layers.conv_transpose(x, 512, 4, 1, 0)))
    for filters in (256, 128, 64):
        x = layers.relu(layers.batch_norm(layers.conv_transpose(x, filters, 4, 2, 1)))
    return layers.tanh(layers.conv_transpose(x, 3, 4, 2, 1))


def apply_unet(layers: Layers, x: Tensor) -> Tensor:
    """Applies a three-level U-Net, which resamples by strided and transposed convolutions."""
    skip_connections = []
    for filters in (16, 32):
        skip_connections.append(x := layers.relu(layers.conv(x, filters, 3)))
        x = layers.relu(layers.conv(x, 2 * filters, 3, 2))
    x = layers.relu(layers.conv(x, 64, 3))
    for filters in (32, 16):
        x = layers.concatenate(layers.conv_transpose(x, filters, 2, 2, 0), skip_connections.pop())
        x = layers.relu(layers.conv(x, filters, 3))
    return layers.conv(x, 2, 1)


def apply_upsampling_unet(layers: Layers, x: Tensor) -> Tensor:
    """Applies a four-level 2-D U-Net, which upsamples by repetition."""
    skip_connections = []
    for filters in (32, 64, 128):
        x = layers.relu(layers.conv(layers.relu(layers.conv(x, filters, 3)), filters, 3))
        skip_connections.append(x)
        x = layers.max_pool_2d(x, 2, 2)
    x = layers.relu(layers.conv(layers.relu(layers.conv(x, 256, 3)), 256, 3))
    for filters in (128, 64, 32):
        x = layers.concatenate(
            layers.relu(layers.conv(layers.upsample(x), filters, 3)), skip_connections.pop()
        )
        x = layers.relu(layers.conv(layers.relu(layers.conv(x, filters, 3)), filters, 3))
    return layers.conv(x, 2, 1)


def apply_hifigan(layers: Layers, x: Tensor) -> Tensor:
    """Applies the decoder of Piper's medium voices, from 192 features to 256 samples per frame."""
    x = layers.conv(x, 256, 7)
    for filters, stride in ((128, 8), (64, 8), (32, 4)):
        x = layers.conv_transpose(
            layers.leaky_relu(x, 0.1), filters, 2 * stride, stride, stride // 2
        )
        branches = []
        for size, dilations in ((3, (1, 2)), (5, (2, 6)), (7, (3, 12))):
            y = x
            for dilation in dilations:
                y = y + layers.conv(layers.leaky_relu(y, 0.1), filters, size, dilation=dilation)
            branches.append(y)
        x = (branches[0] + branches[1] + branches[2]) / 3
    return layers.tanh(layers.conv(layers.leaky_relu(x, 0.01), 1, 7, has_bias=False))


def load_piper() -> tuple[Any, np.ndarray, bytes]:
    """Downloads a Piper voice.

    Returns:
        The trained variables for `apply_hifigan`, its input frames for one sentence, and the
        published decoder as a serialized ONNX model.
    """
    model_path = hf_hub_download(_PIPER_REPOSITORY, _PIPER_MODEL_PATH)
    model = onnx.shape_inference.infer_shapes(onnx.load(model_path))
    weights = {array.name: onnx.numpy_helper.to_array(array) for array in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.name.startswith("/dec/")]
    params = {}
    for op_type in ("Conv", "ConvTranspose"):
        for index, node in enumerate(node for node in nodes if node.op_type == op_type):
            kernel, *bias = (weights[name] for name in node.input[1:])
            kernel = kernel.T if op_type == "Conv" else kernel.transpose(2, 0, 1)[::-1]
            arrays = map(jnp.asarray, (kernel, *bias))
            params[f"{op_type}_{index}"] = dict(zip(("kernel", "bias"), arrays, strict=False))

    config_path = Path(hf_hub_download(_PIPER_REPOSITORY, f"{_PIPER_MODEL_PATH}.json"))
    phoneme_ids = json.loads(config_path.read_text("utf-8"))["phoneme_id_map"]
    ids = np.array([[phoneme_ids[symbol][0] for symbol in "_".join(f"^{_PHONEMES}$")]])
    # The two noise scales are 0, which makes the speech deterministic.
    feed = {
        "input": ids,
        "input_lengths": np.array(ids.shape[1:]),
        "scales": np.array([0, 1, 0], np.float32),
    }
    extractor, latent_name = onnx.utils.Extractor(model), nodes[0].input[0]
    encoder = extractor.extract_model(list(feed), [latent_name]).SerializeToString()
    frames = onnxruntime.InferenceSession(encoder).run(None, feed)[0].transpose(0, 2, 1)
    decoder = extractor.extract_model([latent_name], [nodes[-1].output[0]])
    return {"params": params}, np.ascontiguousarray(frames), decoder.SerializeToString()
