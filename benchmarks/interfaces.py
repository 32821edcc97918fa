"""Benchmarks each calling interface of lutjax against jitted JAX, called in the same way."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import lutjax
from benchmarks.harness import ModelFunction, Row
from benchmarks.peers import build_jax_setups
from benchmarks.scalable import WORKLOADS, Workload, compute_logits, draw_clustered_head
from benchmarks.text_model import draw_ids
from lutjax import ops
from lutjax.api.apply import Apply
from lutjax.planning.state import State

MAPPED_AXIS_SIZE = 4
_LUTJAX_NAMES = "lutjax", "lutjax without jit"
_TRANSFORMATIONS: dict[str, Callable[[ModelFunction], ModelFunction]] = {
    "call": lambda fn: fn,
    "vmap": lambda fn: jax.vmap(fn, in_axes=(None, 0)),
    "scan": lambda fn: lambda weights, xs: lax.map(functools.partial(fn, weights), xs),
}


def generate_transformation_rows() -> Iterator[Row]:
    for name, build_workload in WORKLOADS.items():
        workload = build_workload()
        yield from generate_workload_rows(name, workload, *workload.optimize())


def generate_workload_rows(
    name: str, workload: Workload, apply: Apply, state: State
) -> Iterator[Row]:
    """Yields a row for each of `_TRANSFORMATIONS`, and one for the gradient of an exact plan."""
    approximate = _LUTJAX_NAMES if workload.rules else ()
    has_only_strides = {entry.rule for entry in apply.report} == {"SplitStrides"}
    stack_count = len(workload.inputs) // MAPPED_AXIS_SIZE
    stacked_shape = stack_count, MAPPED_AXIS_SIZE, *workload.inputs[0].shape
    stacked = list(np.resize(workload.inputs, stacked_shape))
    for mode, transform in _TRANSFORMATIONS.items():
        implementations = {
            "JAX": build_jax_setups(jax.jit(transform(workload.fn)), workload.params),
            "lutjax": build_jax_setups(jax.jit(transform(apply)), state),
        }
        if mode == "call":
            implementations["lutjax without jit"] = build_jax_setups(apply, state)
        if mode == "call" and has_only_strides:
            split = lutjax.split_strides(workload.fn)
            implementations["lutjax split_strides"] = build_jax_setups(split, workload.params)
        inputs = workload.inputs if mode == "call" else stacked
        yield Row(f"{name}: {mode}", inputs, implementations, approximate_names=approximate)
    if not workload.rules:
        functions = {
            "JAX": workload.fn,
            "lutjax": lambda params, x: apply(apply.prepare(params), x),
        }
        gradients = {
            label: build_jax_setups(_build_gradient(function), workload.params)
            for label, function in functions.items()
        }
        yield Row(f"{name}: grad", workload.inputs, gradients, tolerance=1e-2)


def _build_gradient(function: ModelFunction) -> ModelFunction:
    """Returns a function for the tuple of gradients with respect to all weights."""
    gradient = jax.grad(lambda params, x: function(params, x).mean())
    return jax.jit(lambda params, x: tuple(jax.tree.leaves(gradient(params, x))))


class _OpCase(NamedTuple):
    """A function of `lutjax.ops` and its JAX equivalent, each with its first argument."""

    op: ModelFunction
    op_weights: Any
    reference: ModelFunction
    reference_weights: Any
    inputs: np.ndarray


def generate_op_rows() -> Iterator[Row]:
    for batch_size in (1, 32):
        for name, case in _build_op_cases(batch_size).items():
            implementations = {
                "JAX": build_jax_setups(jax.jit(case.reference), case.reference_weights),
                "lutjax": build_jax_setups(jax.jit(case.op), case.op_weights),
                "lutjax without jit": build_jax_setups(case.op, case.op_weights),
            }
            approximate = _LUTJAX_NAMES if name.startswith(("head", "skip")) else ()
            row_name = f"{name}, batch {batch_size}"
            yield Row(row_name, list(case.inputs), implementations, approximate_names=approximate)


def _convolve(x: jax.Array, kernel: jax.Array, groups: int = 1) -> jax.Array:
    axes = "HW"[: x.ndim - 2]
    layouts = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    return lax.conv_general_dilated(
        x, kernel, [1] * len(axes), "SAME", dimension_numbers=layouts, feature_group_count=groups
    )


def _build_op_cases(batch_size: int) -> dict[str, _OpCase]:
    rng = np.random.default_rng(0)

    def draw_normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    embedding, conv_kernel = jax.device_put((draw_normal(10_000, 192), draw_normal(5, 192, 192)))
    table, ids = ops.build_table(embedding, conv_kernel), draw_ids(10_000, (64, batch_size, 50))
    transposed_kernel = jax.device_put(draw_normal(4, 4, 48, 24))
    depthwise_kernel = jax.device_put(draw_normal(5, 5, 1, 48))
    images, frames = draw_normal(2, batch_size, 20, 20, 48), draw_normal(2, batch_size, 1000, 192)
    frames[:, :, 250:] = 0
    weights, hidden = draw_clustered_head(40_000, 512, 3072)
    head, sampling = ops.sketch_head(weights, hidden[:2048], slack=1), ops.Sampling("grid", 8)

    def embed_and_convolve(params: tuple[jax.Array, jax.Array], ids: jax.Array) -> jax.Array:
        return _convolve(jnp.take(params[0], ids, axis=0), params[1])

    return {
        "lookup_conv": _OpCase(
            functools.partial(ops.lookup_conv, padding="SAME"),
            table,
            embed_and_convolve,
            (embedding, conv_kernel),
            ids,
        ),
        "lookup_pool": _OpCase(
            functools.partial(ops.lookup_pool, padding="SAME"),
            table,
            lambda params, ids: embed_and_convolve(params, ids).max(1),
            (embedding, conv_kernel),
            ids,
        ),
        "conv_transpose": _OpCase(
            lambda kernel, x: ops.conv_transpose(x, kernel, 2),
            transposed_kernel,
            lambda kernel, x: lax.conv_transpose(x, kernel, (2, 2), "SAME"),
            transposed_kernel,
            images,
        ),
        "depthwise_conv": _OpCase(
            lambda kernel, x: ops.depthwise_conv(x, kernel),
            depthwise_kernel,
            lambda kernel, x: _convolve(x, kernel, groups=48),
            depthwise_kernel,
            images,
        ),
        "head_logits": _OpCase(
            ops.head_logits,
            head,
            compute_logits,
            head.weights,
            hidden[2048:].reshape(-1, batch_size, 512),
        ),
        "skip_zeros_conv": _OpCase(
            lambda kernel, x: ops.skip_zeros_conv(x, kernel, sampling=sampling),
            conv_kernel,
            lambda kernel, x: jax.nn.relu(_convolve(x, kernel)),
            conv_kernel,
            frames,
        ),
    }
