"""Finds the density at which computing only live positions, by channel block, beats a dense layer.

The masks are given, and nothing writes the zeros, so a real layer would break even at a lower one.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import lutjax
from benchmarks.harness import Row
from benchmarks.peers import build_jax_setups
from lutjax.ops.common.arguments import build_geometry
from lutjax.ops.conv.base import DIRECT
from lutjax.ops.conv.forward import ConvOperands, Packing, build_channels_last_spec
from lutjax.ops.conv.kernels.calls import OperandList
from lutjax.ops.zeros.repeats import SkipRepeatsOp

_SHAPE = 1, 56, 56, 128


class _LivePositionOp(SkipRepeatsOp):
    """Its tiles have one position."""

    @functools.cached_property
    def _window_counts(self) -> list[int]:
        return [1, 1]


def _convolve(kernel: jax.Array, x: jax.Array) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )


def _run_blocks(
    op: SkipRepeatsOp, blocks: Sequence[Sequence[jax.Array]], x: jax.Array
) -> jax.Array:
    """Returns one element of each block, since each call computes its whole result anyway."""
    results = [
        op.run_kernel(ConvOperands([[x]], packed, (), packed), OperandList(), is_live)[0]
        for packed, is_live in blocks
    ]
    return jnp.stack([y[0, 0, 0, 0] for y in results])


def generate_density_rows() -> Iterator[Row]:
    rng, channel_count = np.random.default_rng(0), _SHAPE[-1]
    x = rng.standard_normal(_SHAPE, np.float32)
    kernel = rng.standard_normal((3, 3, channel_count, channel_count), np.float32)
    exact = build_jax_setups(*lutjax.optimize(_convolve, kernel, x))
    for width in (16, 64, 128):
        kernels = jnp.split(kernel, channel_count // width, -1)
        layer = build_channels_last_spec(
            build_geometry(_SHAPE, kernels[0].shape, 1, "SAME", 1, 1), x.dtype, x.dtype
        )
        op = _LivePositionOp(layer=dataclasses.replace(layer, form=DIRECT, packing=Packing(DIRECT)))
        run_blocks = jax.jit(functools.partial(_run_blocks, op))
        for density in (0.05, 0.1, 0.2, 0.3, 0.4):
            blocks = [
                (layer.pack_weights(DIRECT, k), rng.random(_SHAPE[:-1]) < density) for k in kernels
            ]
            implementations = {
                "exact rules": exact,
                "lutjax": build_jax_setups(run_blocks, jax.device_put(blocks)),
            }
            yield Row(
                f"blocks of {width} filters, {density:.0%} live",
                [x],
                implementations,
                approximate_names=("lutjax",),
            )
