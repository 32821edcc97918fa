"""Matches a product with a weight matrix, and the later operations that affect its argmax."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array, lax

from lutjax.graph.nodes import Node, Value, get_weight_paths
from lutjax.graph.patterns.axes import apply_data_movement, is_layout_change, track_axis
from lutjax.graph.patterns.broadcasts import UnbroadcastValue, strip_broadcasts
from lutjax.graph.patterns.convolution import FLOAT_DTYPES
from lutjax.graph.patterns.elementwise import ElementwiseChain, find_chains
from lutjax.ops.common.expressions import INPUT, Argument, Expression, Operation

# These preserve order if factors and divisors are positive, as temperatures and penalties are.
_MONOTONIC_PRIMITIVES = frozenset(
    """add sub mul div max min clamp tanh logistic exp select_n convert_element_type
    lt le gt ge and or not""".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class LogitTransform:
    """An element-wise operation on the logits, or a scatter into them.

    Attributes:
        expression: a function of the logits (argument 0) and of the result of `read_operands`.
        operands: the additional operands. For a scatter, its indices and updates.
        axis: the output axis of the logits and of the operands.
        output_count: if a later slice trims the output axis, the size that remains.
        scatter: the scatter node, if the transform is one.
    """

    expression: Expression
    operands: tuple[UnbroadcastValue, ...]
    axis: int
    output_count: int | None = None
    scatter: Node | None = None

    def read_operands(self, values: Mapping[Value, Array]) -> list[Array]:
        """Returns the additional arguments of `expression`, with the output axis last.

        For a scatter, they are a mask of the updated elements and a dense array of the updates.
        """
        arrays = [operand.read_array(values) for operand in self.operands]
        if node := self.scatter:
            indices, updates = (
                jnp.broadcast_to(array, value.shape)
                for array, value in zip(arrays, node.inputs[1:], strict=True)
            )
            zeros = jnp.zeros(node.outputs[0].shape, updates.dtype)
            [update_counts] = node.run_on_current_mesh(zeros, indices, jnp.ones_like(updates))
            [dense_updates] = node.run_on_current_mesh(zeros, indices, updates)
            arrays = [update_counts > 0, dense_updates]
        return [jnp.moveaxis(array, self.axis, -1)[..., : self.output_count] for array in arrays]

    @property
    def is_per_output(self) -> bool:
        """Whether it can differ between outputs, as a mask does."""
        return bool(self.scatter) or any(operand.shape[self.axis] != 1 for operand in self.operands)

    @property
    def is_per_output_scale(self) -> bool:
        """Whether it multiplies or divides each output by a separate factor."""
        return self.expression.name in ("mul", "div") and self.is_per_output

    @property
    def is_static(self) -> bool:
        """Whether it is the same for every row of every call."""
        return not self.scatter and all(
            operand.source.is_input_independent
            and math.prod(operand.shape) == operand.shape[self.axis]
            for operand in self.operands
        )


def compose_transforms(transforms: Sequence[LogitTransform]) -> Expression:
    """Returns `transforms` as one function of the logits and of `read_transform_operands`."""
    expression: Expression = INPUT
    operand_indices = itertools.count(1)
    for transform in transforms:
        arguments = [expression, *(Argument(next(operand_indices)) for _ in transform.operands)]
        expression = transform.expression.compose(arguments)
    return expression


def read_transform_operands(
    transforms: Sequence[LogitTransform], values: Mapping[Value, Array]
) -> list[Array]:
    """Returns the operands of all `transforms`. Those of a static transform are vectors."""
    return [
        operand.ravel() if transform.is_static else operand
        for transform in transforms
        for operand in transform.read_operands(values)
    ]


def get_operand_sources(transforms: Sequence[LogitTransform]) -> tuple[Value, ...]:
    return tuple(operand.source for transform in transforms for operand in transform.operands)


@dataclasses.dataclass(frozen=True)
class Head:
    """A matched output layer: a product, then its linear, static and dynamic transforms.

    The product is `read_rows(...) @ read_weight_matrix(...).T`.

    Attributes:
        node: the `dot_general`.
        hidden: its input-dependent operand.
        weights: its input-independent operand.
        feature_axes: the contracted axes of `hidden` and of `weights`.
        output: the result of the last matched operation.
        axis: the axis of `output` that indexes the layer's outputs.
        movements: the slices, reshapes and transposes after the product, which are applied to its
            input instead.
        linear_transforms: those that can be folded into the weights, the bias and an input scale.
        static_transforms: the following monotonic ones that are equal for every row of every call.
        dynamic_transforms: the remaining monotonic ones.
    """

    node: Node
    hidden: Value
    weights: Value
    feature_axes: tuple[int, int]
    output: Value
    axis: int
    movements: tuple[Node, ...] = ()
    linear_transforms: tuple[LogitTransform, ...] = ()
    static_transforms: tuple[LogitTransform, ...] = ()
    dynamic_transforms: tuple[LogitTransform, ...] = ()

    @property
    def output_count(self) -> int:
        return self.output.shape[self.axis]

    @property
    def slice_starts(self) -> list[Value]:
        """The start indices of the dynamic slices among `movements`."""
        return [start for node in self.movements for start in node.inputs[1:]]

    @property
    def feature_count(self) -> int:
        return self.weights.shape[self.feature_axes[1]]

    @property
    def monotonic_transforms(self) -> tuple[LogitTransform, ...]:
        """The transforms that follow the linear ones."""
        return self.static_transforms + self.dynamic_transforms

    @property
    def has_sigmoid(self) -> bool:
        """Whether each output is an independent probability, so that the argmax is not enough."""
        return any(entry.expression.name == "logistic" for entry in self.monotonic_transforms)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.output.shape[: self.axis] + self.output.shape[self.axis + 1 :]

    @property
    def row_major_weights(self) -> Value | None:
        """The model's weight, if it is stored as `[outputs, features]`, as a tied embedding is."""
        value, is_row_major = self.weights, self.feature_axes[1] == 1
        while (node := value.node) and node.name == "transpose":
            value = node.inputs[0]
            is_row_major ^= node.params["permutation"][0] == 1
        return (
            value if value.path and is_row_major and value.shape[0] == self.output_count else None
        )

    def read_rows(self, values: Mapping[Value, Array]) -> Array:
        """Returns the input as `[rows, features]`, with one row for each position of `output`."""
        product_axis = 0 if self.node.inputs[0] is self.weights else len(self.hidden.shape) - 1
        hidden = jnp.moveaxis(values[self.hidden], self.feature_axes[0], product_axis)
        hidden = apply_data_movement(self.movements, hidden, product_axis, values)
        return jnp.moveaxis(hidden, self.axis, -1).reshape(-1, self.feature_count)

    def compute_dense_product(self, rows: Array, values: Mapping[Value, Array]) -> Array:
        """Computes the product as the original node does, in the original weight layout."""
        dimensions, params = (((1,), self.feature_axes[1:]), ((), ())), self.node.params
        options = params["precision"], params["preferred_element_type"]
        return lax.dot_general(rows, values[self.weights], dimensions, *options)[
            :, : self.output_count
        ]

    def read_weight_matrix(self, values: Mapping[Value, Array]) -> Array:
        """Returns the weights as `[outputs, features]`."""
        return jnp.moveaxis(values[self.weights], self.feature_axes[1], 1)[: self.output_count]


def match_heads(node: Node) -> list[Head]:
    """Returns the heads that start at `node`: the product alone, then each longer match in turn."""
    if node.name != "dot_general" or sum(value.is_input_independent for value in node.inputs) != 1:
        return []
    contracted_axes, batch_axes = node.params["dimension_numbers"]
    weights_index, output = int(node.inputs[1].is_input_independent), node.outputs[0]
    weights, hidden = node.inputs[weights_index], node.inputs[1 - weights_index]
    if any(batch_axes) or len(contracted_axes[0]) != 1 or len(weights.shape) != 2:
        return []
    if not all(value.dtype in FLOAT_DTYPES for value in (weights, hidden, output)):
        return []
    feature_axes = contracted_axes[1 - weights_index][0], contracted_axes[weights_index][0]
    output_axis = weights_index * (len(output.shape) - 1)
    heads = [Head(node, hidden, weights, feature_axes, output, output_axis)]
    while extended := (
        _match_data_movement(head := heads[-1])
        or _match_elementwise(head)
        or _match_scatter(head)
        or _match_output_slice(head)
    ):
        heads.append(extended)
    return heads


def _match_elementwise(head: Head) -> Head | None:
    """Extends `head` by a linear or monotonic element-wise operation."""
    chain = next((chain for chain in find_chains(head.output) if chain.is_closed), None)
    if chain is None or chain.output.dtype not in FLOAT_DTYPES:
        return None
    transform = LogitTransform(chain.expression, chain.operands, head.axis)
    head = dataclasses.replace(head, output=chain.output)
    if not head.monotonic_transforms and transform.is_static and _is_linear(chain, transform):
        return dataclasses.replace(head, linear_transforms=(*head.linear_transforms, transform))
    if not all(map(_is_monotonic, chain.expression.get_input_operations())):
        return None
    if transform.is_static and not head.dynamic_transforms:
        return dataclasses.replace(head, static_transforms=(*head.static_transforms, transform))
    return dataclasses.replace(head, dynamic_transforms=(*head.dynamic_transforms, transform))


def _match_scatter(head: Head) -> Head | None:
    """Extends `head` by `logits.at[..., ids].set(x)` or `.add(x)`."""
    node, dtype = head.output.single_user, head.output.dtype
    if not node or node.name not in ("scatter", "scatter-add") or head.output in node.inputs[1:]:
        return None
    if node.name == "scatter" and node.params["update_jaxpr"] is not None:  # `.apply(function)`
        return None
    logits, is_updated, updates = map(Argument, range(3))
    updated = updates if node.name == "scatter" else Operation("add", (logits, updates), dtype)
    expression = Operation("select_n", (is_updated, logits, updated), dtype)
    operands = tuple(strip_broadcasts(value, len(value.shape)) for value in node.inputs[1:])
    transform = LogitTransform(expression, operands, head.axis, scatter=node)
    return dataclasses.replace(
        head, output=node.outputs[0], dynamic_transforms=(*head.dynamic_transforms, transform)
    )


def _match_output_slice(head: Head) -> Head | None:
    """Extends `head` by `logits[..., :n]`, which trims a padded vocabulary."""
    node, axis = head.output.single_user, head.axis
    if head.dynamic_transforms or not node or node.name != "slice":
        return None
    [output], limits = node.outputs, tuple(node.params["limit_indices"])
    is_prefix = not any(node.params["start_indices"]) and limits == output.shape
    if not is_prefix or (*limits[:axis], *limits[axis + 1 :]) != head.batch_shape:
        return None
    linear, static = (
        tuple(dataclasses.replace(transform, output_count=limits[axis]) for transform in transforms)
        for transforms in (head.linear_transforms, head.static_transforms)
    )
    return dataclasses.replace(
        head, output=output, linear_transforms=linear, static_transforms=static
    )


def _is_linear(chain: ElementwiseChain, transform: LogitTransform) -> bool:
    """Returns whether a static transform is to be folded into the weights, bias or input scale."""
    # A per-output vector that is a program constant, not a weight, is probably a mask.
    if transform.is_per_output and not get_weight_paths(*(x.source for x in chain.operands)):
        return False
    match chain.expression:
        case Operation(name="neg"):
            # Sorting the negated logits is the idiom for a descending sort.
            return not any(user.name in ("sort", "argmin") for user in chain.output.users)
        case Operation(name=name, operands=operands):
            is_logits = [operand == Argument(0) for operand in operands]
            linear_names = ("add", "sub", "mul", "convert_element_type", *["div"] * is_logits[0])
            is_single_operation = not any(isinstance(operand, Operation) for operand in operands)
            return is_single_operation and sum(is_logits) == 1 and name in linear_names
    return False


def _is_monotonic(operation: Operation) -> bool:
    """Returns whether it is non-decreasing in the logits, given positive run-time factors."""
    name, operands = operation.name, operation.operands
    has_logits = [operand.depends_on_input for operand in operands]
    if (name == "mul" and all(has_logits)) or (name in ("sub", "div") and has_logits[1]):
        return False
    if name in ("mul", "div") and any(getattr(operand, "value", 1) < 0 for operand in operands):
        return False
    return name in _MONOTONIC_PRIMITIVES


def _match_data_movement(head: Head) -> Head | None:
    """Extends `head` by a transpose, reshape or slice that preserves the whole output axis."""
    if head.dynamic_transforms or not (node := head.output.single_user):
        return None
    is_supported = is_layout_change(node) or node.name in ("slice", "dynamic_slice")
    if not is_supported or (axis := track_axis([node], head.axis)) is None:
        return None
    movements = *head.movements, node
    return dataclasses.replace(head, output=node.outputs[0], axis=axis, movements=movements)
