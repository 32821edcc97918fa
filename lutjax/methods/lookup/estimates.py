"""The cost model of `Lookup`: what a table saves and costs, in multiply-adds, from shapes alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from lutjax.graph.nodes import Node
from lutjax.graph.patterns.convolution import CONVOLUTION, match_convolution
from lutjax.methods.lookup.gathers.analysis import LAYER_PRIMITIVES
from lutjax.methods.lookup.layers import LookupLayer

# The cost of reading one table entry: the typical value, and an upper bound.
_TYPICAL_READ_COST, _MAX_READ_COST = 8, 32
# The cost per element of any other expensive operation, such as `exp`.
_FUNCTION_COST = 32


class CostEstimate(NamedTuple):
    """The number of entries that a rewrite reads, and the multiply-adds that it removes."""

    read_count: int
    saved_cost: float

    @property
    def is_profitable(self) -> bool:
        return self.saved_cost >= _MAX_READ_COST * self.read_count

    @property
    def gain(self) -> float:
        """The net saving. It is never 0: a layer that XLA runs badly can still measure faster."""
        return max(self.saved_cost - _TYPICAL_READ_COST * self.read_count, self.saved_cost / 100, 1)


def estimate_cost(layer: LookupLayer, replaced_nodes: Sequence[Node]) -> CostEstimate:
    """Estimates the effect of replacing nodes by the layer's table. Dense terms still multiply."""
    product_shape = [axis.output_size * axis.subkernel_size for axis in layer.axes]
    cost_per_channel = _count_elements(product_shape) * layer.filter_count
    batch_rank = len(layer.input.shape) - len(layer.axes) - 1
    dense_cost = sum(
        _count_elements([*term.shape[:batch_rank], term.channel_count, cost_per_channel])
        for term in layer.dense_terms
    )
    read_count = _count_elements([*layer.output.shape, layer.reads_per_output])
    return CostEstimate(read_count, sum(map(_estimate_node_cost, replaced_nodes)) - dense_cost)


def _count_elements(shape: Sequence[int]) -> int:
    """Returns the product of `shape`, in which a symbolic size counts as 1."""
    return math.prod(1 if jax.export.is_symbolic_dim(size) else size for size in shape)


def _estimate_node_cost(node: Node) -> float:
    cost_per_output: float = _FUNCTION_COST
    if node.name == CONVOLUTION:
        conv = match_convolution(node)
        cost_per_output = _count_elements(conv.kernel_shape[:-1]) / math.prod(conv.input_dilation)
    elif node.name == "reduce_sum":
        return _count_elements(node.inputs[0].shape) * cost_per_output
    elif node.name in LAYER_PRIMITIVES:
        contracted_axes = node.params["dimension_numbers"][0][0]
        cost_per_output = _count_elements([node.inputs[0].shape[a] for a in contracted_axes])
    return _count_elements(node.outputs[0].shape) * cost_per_output
