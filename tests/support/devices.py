"""One small model for each rule, which also runs with explicit shardings."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import lutjax
from tests.support.common import VOCABULARY_SIZE, draw_ids, draw_normal
from tests.support.head import draw_hidden_states, make_clustered_head_params


def run_conv(x, kernel, stride=1, input_dilation=1, groups=1):
    filter_axis = jax.typeof(kernel).sharding.spec[-1]
    spec = P(jax.typeof(x).sharding.spec[0], None, filter_axis) if filter_axis else None
    conv_args = (stride,), [(1, 1)], (input_dilation,), None, ("NWC", "WIO", "NWC"), groups
    return lax.conv_general_dilated(x, kernel, *conv_args, out_sharding=spec)


def run_text_model(params, tokens):
    sharding = jax.typeof(tokens).sharding
    spec = P(*sharding.spec, None) if sharding.mesh.explicit_axes else None
    x = jax.nn.softmax(jnp.asarray(params["embedding"]).at[tokens].get(out_sharding=spec))
    pooled = jax.nn.relu(run_conv(x, params["pooled"]) + params["bias"]).sum(1)
    return pooled, run_conv(x, params["unpooled"])


def run_strided_model(params, x):
    hidden = jnp.tanh(run_conv(x, params["down"], 2, groups=8))
    return run_conv(hidden, params["up"], input_dilation=2)


def run_head(params, hidden):
    return hidden @ params["kernel"] + params["bias"]


def run_conv_relu(params, x):
    return jax.nn.relu(run_conv(x, params["kernel"]) - 1).mean(1)


def draw_smooth_inputs(batch_size):
    return 4 * scipy.ndimage.gaussian_filter1d(draw_normal(batch_size, 32, 4), 3, axis=1)


@dataclasses.dataclass(frozen=True)
class Case:
    """A model with its parameters, an example input and the rule that rewrites it."""

    fn: object
    params: dict
    x: np.ndarray
    rule: object
    calibration: np.ndarray | None = None

    def optimize(self, params=None, shard=lambda x: x):
        calibration = None if self.calibration is None else [shard(self.calibration)]
        arguments = self.fn, params or self.params, shard(self.x)
        return lutjax.optimize(*arguments, rules=[self.rule], calibration=calibration)


_TEXT_PARAMS = {
    "embedding": draw_normal(VOCABULARY_SIZE, 7),
    "pooled": draw_normal(3, 7, 6),
    "unpooled": draw_normal(2, 7, 10),
    "bias": draw_normal(6),
}
_STRIDED_PARAMS = {"down": draw_normal(3, 1, 8), "up": draw_normal(4, 8, 8)}
_HEAD_PARAMS = {
    "kernel": np.asarray(make_clustered_head_params()["weights"]).T[:, :640],
    "bias": draw_normal(640) / 9,
}
_ZEROS_PARAMS = {"kernel": draw_normal(3, 4, 16)}
_CALIBRATED_ZEROS_RULE = lutjax.SkipZeros(0.8, pattern="checkerboard", criterion="max", force=True)
CASES = {
    "lookup": Case(run_text_model, _TEXT_PARAMS, draw_ids(8, 6), lutjax.Lookup(force=True)),
    "strides": Case(
        run_strided_model, _STRIDED_PARAMS, draw_normal(8, 6, 8), lutjax.SplitStrides(force=True)
    ),
    "head": Case(
        run_head, _HEAD_PARAMS, draw_hidden_states(8), lutjax.PruneHead(threshold=4.0, force=True)
    ),
    "zeros": Case(
        run_conv_relu,
        _ZEROS_PARAMS,
        draw_smooth_inputs(8),
        lutjax.SkipZeros(threshold=0, force=True),
    ),
    "calibrated head": Case(
        run_head,
        _HEAD_PARAMS,
        draw_hidden_states(8),
        lutjax.PruneHead(0.8, force=True),
        draw_hidden_states(128),
    ),
    "calibrated zeros": Case(
        run_conv_relu,
        _ZEROS_PARAMS,
        draw_smooth_inputs(8),
        _CALIBRATED_ZEROS_RULE,
        draw_smooth_inputs(128),
    ),
}


def make_mesh(axis_type):
    return jax.make_mesh((2, 2), ("batch", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))


def shard_batch(mesh, x):
    return jax.device_put(x, NamedSharding(mesh, P("batch")))


def shard_filters(mesh, params):
    def shard_weight(name, array):
        spec = P() if name == "embedding" else P(*[None] * (array.ndim - 1), "model")
        return jax.device_put(array, NamedSharding(mesh, spec))

    return {name: shard_weight(name, array) for name, array in params.items()}


def compile_and_run(function, *arguments):
    """Returns the result, the count of convolutions and matmuls, and the set of collectives."""
    lowered = jax.jit(function).lower(*arguments)
    compiled = lowered.compile()
    contractions = re.findall(r"stablehlo\.(?:convolution|dot_general)", lowered.as_text())
    collectives = re.findall(r" (all-\w+|collective-permute)\S*\(", compiled.as_text())
    return compiled(*arguments), len(contractions), set(collectives)
