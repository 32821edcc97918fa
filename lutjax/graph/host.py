"""Evaluates small graphs with NumPy. XLA compiles for hundreds of times as long as they run."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from lutjax.graph import jaxprs
from lutjax.graph.nodes import Graph, Node
from lutjax.graph.replay import evaluate_values
from lutjax.sharding.arrays import device_put_like, is_on_mesh, is_traced

# Larger arrays repay XLA's compilation, and NumPy's temporaries would take too much memory.
_MAX_SIZE, _MAX_PRODUCT_COUNT = 2**24, 2**25
_DTYPES = np.dtype(np.float32), np.dtype(bool)
_MATRIX_PRODUCT_AXES = ((1,), (0,)), ((), ())


def _broadcast(node: Node, x: np.ndarray) -> np.ndarray:
    shape = node.outputs[0].shape
    new_axes = set(range(len(shape))).difference(node.params["broadcast_dimensions"])
    return np.broadcast_to(np.expand_dims(x, tuple(new_axes)), shape)


def _pad(node: Node, x: np.ndarray, value: np.ndarray) -> np.ndarray:
    edges = [(low, high) for low, high, _ in node.params["padding_config"]]
    return np.pad(x, edges, constant_values=value) if np.any(edges) else x


_UFUNCS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "gt": np.greater,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: (1 / np.sqrt(x, dtype=np.float64)).astype(np.float32),
}
# Each takes the node and its operands.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda node, *arrays: np.concatenate(arrays, node.params["dimension"]),
    "convert_element_type": lambda node, x: x.astype(node.outputs[0].dtype),
    # NumPy's own loop: the threads of BLAS would keep spinning while layers are timed.
    "dot_general": lambda _, x, y: np.einsum("ij,jk->ik", x, y),
    "pad": _pad,
    "reduce_max": lambda node, x: x.max(node.params["axes"], initial=-np.inf),
    "reduce_min": lambda node, x: x.min(node.params["axes"], initial=np.inf),
    "rev": lambda node, x: np.flip(x, node.params["dimensions"]),
    "select_n": lambda _, condition, on_false, on_true: np.where(condition, on_true, on_false),
    "transpose": lambda node, x: x.transpose(node.params["permutation"]),
}


def _is_supported(node: Node) -> bool:
    if not (node.is_reshape or node.name in _UFUNCS or node.name in _OPERATIONS):
        return False
    values = *node.inputs, *node.outputs
    arrays = (value for value in values if not value.is_concrete_scalar)
    if not all(x.dtype in _DTYPES and math.prod(x.shape) <= _MAX_SIZE for x in arrays):
        return False
    if node.name == "dot_general":
        is_matrix_product = node.params["dimension_numbers"] == _MATRIX_PRODUCT_AXES
        is_small = math.prod(values[0].shape) * math.prod(values[1].shape[1:]) <= _MAX_PRODUCT_COUNT
        return is_matrix_product and is_small and all(len(x.shape) == 2 for x in values)
    padding = node.params.get("padding_config", ())
    return all(low >= 0 <= high and not interior for low, high, interior in padding)


def is_on_one_device(arrays: Sequence[Any]) -> bool:
    """Returns whether `arrays` have values here, all on the same device and on no mesh."""
    return (
        all(isinstance(x, jax.Array) and not (is_traced(x) or is_on_mesh(x)) for x in arrays)
        and len({device for x in arrays for device in x.devices()}) == 1
        and jax.sharding.get_abstract_mesh().empty
        and not jaxprs.is_compiling()
    )


def device_put_result(result: np.ndarray, operands: Sequence[Any]) -> Any:
    """Transfers `result` to where JAX would have computed it from `operands`."""
    return device_put_like(max(operands, key=lambda array: array.committed), result)


def can_run_on_host(graph: Graph, inputs: Sequence[Any]) -> bool:
    has_results = all(value.node and not value.aval.weak_type for value in graph.outputs)
    return has_results and all(map(_is_supported, graph.nodes)) and is_on_one_device(inputs)


def run_on_host(graph: Graph, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the outputs of `graph`, up to rounding, on the device of `inputs`."""

    def run_node(node: Node, *operands: Any) -> list[Any]:
        arrays = [np.asarray(x, v.dtype) for x, v in zip(operands, node.inputs, strict=True)]
        if node.is_reshape:
            return [arrays[0].reshape(node.outputs[0].shape)]
        if node.name in _UFUNCS:
            return [_UFUNCS[node.name](*arrays)]
        return [_OPERATIONS[node.name](node, *arrays)]

    with np.errstate(all="ignore"):
        known = dict(zip(graph.inputs, inputs, strict=True))
        outputs = evaluate_values(graph.outputs, known, run_node=run_node)
    return [device_put_result(np.asarray(output), inputs) for output in outputs]
