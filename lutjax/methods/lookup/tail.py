"""Matches the small Dense layers that follow a lookup, to compute them in the same call."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lutjax.graph.nodes import Node, Value
from lutjax.graph.patterns.broadcasts import UnbroadcastValue
from lutjax.graph.patterns.convolution import CONVOLUTION, match_convolution
from lutjax.graph.patterns.elementwise import ElementwiseChain, find_chains
from lutjax.graph.patterns.epilogue import is_continuous
from lutjax.methods.lookup.pooling import PoolingMatch
from lutjax.ops.common.expressions import INPUT, Argument, Constant, Operation
from lutjax.ops.lookup.tail import DenseTail, TailWeights

_MAX_WEIGHT_COUNT = 2**18


@dataclasses.dataclass(frozen=True)
class TailMatch:
    """`output` is `tail` applied to the last axis of a value, and then reshaped."""

    output: Value
    tail: DenseTail
    nodes: Sequence[Node]
    vectors: Sequence[Sequence[UnbroadcastValue]]

    @property
    def matrices(self) -> list[Value]:
        return [node.inputs[1] for node in self.nodes]

    @property
    def inputs(self) -> list[Value]:
        return [*self.matrices, *(vector.source for group in self.vectors for vector in group)]

    def read_weights(self, values: Mapping[Value, Array]) -> TailWeights[Array]:
        matrices = [jnp.reshape(values[matrix], matrix.shape[-2:]) for matrix in self.matrices]
        vectors = [[x.read_array(values).ravel() for x in group] for group in self.vectors]
        return TailWeights(matrices, vectors)


def match_tail(features: Value) -> TailMatch | None:
    """Returns the Dense layers and 1 x 1 convolutions that are the only use of `features`."""
    chains, products = [match_feature_chain(features)], list[Node]()
    while (node := chains[-1].output.single_user) and _is_dense_layer(node, chains[-1].output):
        if sum(math.prod(n.inputs[1].shape) for n in (*products, node)) > _MAX_WEIGHT_COUNT:
            break
        products.append(node)
        chains.append(match_feature_chain(node.outputs[0]))
    if not products or features.dtype != jnp.float32:
        return None
    precisions = tuple(node.params["precision"] for node in products)
    tail = DenseTail(tuple(chain.expression for chain in chains), precisions)
    return TailMatch(chains[-1].output, tail, products, [chain.operands for chain in chains])


def match_concatenation(
    poolings: Sequence[PoolingMatch],
) -> tuple[Value, list[tuple[int, PoolingMatch]]] | None:
    """Matches global poolings that are concatenated along their filters, or a single one.

    Returns:
        The concatenation, and in its order the index of each pooling, with the pooling extended
        over the operations before the concatenation.
    """
    parts = {}
    for index, pooling in enumerate(poolings):
        if pooling.window or not pooling.has_filters_last:
            return None
        chain = match_feature_chain(pooling.output, allows_vectors=False)
        # The divisor of a mean changes with the length, and must stay out of the kernel's code.
        mean = Operation(
            "div",
            (INPUT, Constant(np.float32(pooling.length), chain.output.dtype)),
            chain.output.dtype,
        )
        epilogue = chain.expression.substitute({mean: Argument(1)})
        if is_mean := pooling.reduction == "sum" and not epilogue.depends_on_input:
            epilogue = epilogue.substitute({Argument(1): INPUT})
        epilogue = epilogue if is_mean else chain.expression
        parts[chain.output] = (
            index,
            dataclasses.replace(pooling, is_mean=is_mean, epilogue=epilogue),
        )
    if len(parts) == 1:
        return next(iter(parts)), list(parts.values())
    node, *other_users = {value.single_user for value in parts}
    if other_users or not node or node.name != "concatenate" or len(node.inputs) != len(parts):
        return None
    is_along_filters = node.params["dimension"] == len(node.outputs[0].shape) - 1
    return (node.outputs[0], [parts[value] for value in node.inputs]) if is_along_filters else None


def match_feature_chain(start: Value, allows_vectors: bool = True) -> ElementwiseChain:
    """Returns the longest continuous float32 chain that keeps the last axis of `start` last.

    Its operands are weights with one element for each feature.
    """
    longest = ElementwiseChain(start, INPUT)
    for chain in find_chains(start, follows_layout_changes=True):
        # A cast to or from another precision must round, and a fused one would not.
        if start.dtype != jnp.float32 or chain.output.dtype not in (jnp.float32, jnp.bool_):
            break
        is_reshaped = all(node.is_reshape for node in chain.layout_changes)
        if not is_reshaped or chain.output.shape[-1:] != start.shape[-1:]:
            break
        if not all(allows_vectors and _is_weight_vector(operand) for operand in chain.operands):
            break
        is_float32 = chain.output.dtype == jnp.float32
        if chain.is_closed and is_float32 and is_continuous(chain.expression, allows_smooth=True):
            longest = chain
    return longest


def _is_weight_vector(operand: UnbroadcastValue) -> bool:
    is_vector = all(size == 1 for size in operand.shape[:-1])
    return is_vector and operand.source.is_input_independent and operand.value.dtype == jnp.float32


def _is_dense_layer(node: Node, x: Value) -> bool:
    """Returns whether `node` multiplies the last axis of `x` by weights `[inputs, outputs]`."""
    if node.name not in ("dot_general", CONVOLUTION) or not node.inputs[1].is_input_independent:
        return False
    if any(
        value.dtype != jnp.float32 or 0 in value.shape for value in (*node.inputs, *node.outputs)
    ):
        return False
    if isinstance(node.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return False
    axes = tuple(range(len(x.shape)))
    if node.name == "dot_general":
        is_matrix = len(node.inputs[1].shape) == 2
        return is_matrix and node.params["dimension_numbers"] == ((axes[-1:], (0,)), ((), ()))
    conv = match_convolution(node)
    is_channels_last = conv.input_axes == conv.kernel_axes == conv.output_axes == axes
    return (
        is_channels_last
        and conv.geometry.is_pointwise
        and conv.geometry.groups * conv.batch_groups == 1
    )
