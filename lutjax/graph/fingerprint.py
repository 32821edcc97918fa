"""Digests of computations that are stable across traces.

Precomputed data is valid for a trace only if the trace would compute it in the same way from the
same weights. Equation indices and variables change with the input's shape. A fingerprint changes
only when the computation does, as it does for `kernel / length`.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence

from lutjax.graph import jaxprs
from lutjax.graph.nodes import Node, Value, get_backward_slice
from lutjax.ops.common.hashing import compute_digest
from lutjax.sharding.arrays import copy_to_host, is_traced


def describe_operation(node: Node) -> object:
    """Returns an object whose `repr` identifies the operation of `node`, without its sharding."""
    bodies = [compute_fingerprint(body.outputs, body.inputs) for body in node.bodies]
    if node.name.startswith(("custom_jvp", "custom_vjp")):
        return bodies  # the other parameters are Python functions, which each trace creates anew
    params = {
        name: param
        for name, param in node.params.items()
        if name not in jaxprs.SHARDING_PARAMS
        and param is not None
        and not any(True for _ in jaxprs.get_subjaxprs(param))
    }
    return node.name, sorted(params.items()), bodies


def _describe_constant(value: Value) -> str:
    constant = value.constant
    if is_traced(constant) or jaxprs.is_ref(value.aval):
        return f"unknown {id(constant)}"
    with jaxprs.suspend_tracing():
        checksum = hashlib.sha256(copy_to_host(constant).tobytes()).hexdigest()
    return compute_digest(str(value.dtype), checksum)


def compute_fingerprint(
    values: Sequence[Value],
    inputs: Sequence[Value] = (),
    describe_node: Callable[[Node], object] = describe_operation,
    describe_constant: Callable[[Value], str] = _describe_constant,
) -> str:
    """Returns a digest of how the elements of `values` are computed.

    The digest omits the shapes of `values`, which depend on the rank of the function's input.

    Args:
        values: the values to identify, computed from weights, constants and `inputs`.
        inputs: the graph's inputs. A weight is identified by its path, any other by its index.
        describe_node: returns an object whose `repr` identifies a node's operation.
        describe_constant: returns a string that identifies a constant.
    """
    labels = {value: value.path or f"input {index}" for index, value in enumerate(inputs)}

    @functools.cache
    def digest_node(node: Node) -> str:
        operation, shapes = describe_node(node), _describe_shapes(node)
        return compute_digest(operation, shapes, [labels[operand] for operand in node.inputs])

    for value in get_backward_slice(values):
        if node := value.node:
            index = node.outputs.index(value)
            labels[value] = (
                labels[node.inputs[index]] if node.is_reshape else f"{digest_node(node)} {index}"
            )
        elif value not in labels:
            labels[value] = value.path if value.path is not None else describe_constant(value)
    return compute_digest(*(labels[value] for value in values))


def _describe_shapes(node: Node) -> Sequence[Sequence[int]]:
    """Returns the input and output shapes. Element-wise nodes omit the output's axes of size 1."""
    shapes = [value.shape for value in (*node.inputs, *node.outputs)]
    if not node.is_elementwise:
        return shapes
    return [
        [size for size, output_size in zip(shape, shapes[-1], strict=False) if output_size != 1]
        for shape in shapes
    ]
