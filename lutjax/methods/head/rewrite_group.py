"""The rewrite that replaces an output layer with a fitted, clustered head."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.graph.nodes import Value, get_weight_paths
from lutjax.graph.patterns.axes import find_weight_axes
from lutjax.graph.replay import Rewrite, evaluate_values, get_source_weights
from lutjax.methods.head.demands import NO_DEMANDS, Demands
from lutjax.methods.head.pattern import (
    Head,
    compose_transforms,
    get_operand_sources,
    read_transform_operands,
)
from lutjax.ops.common.config import use_op_config
from lutjax.ops.head.clustered import Centres, ClusteredHead, Sketch
from lutjax.ops.head.fitting import cluster_head
from lutjax.ops.head.logits import PrunedHeadOp, convert_mask_to_offsets, flatten_operand
from lutjax.planning.approximate import FittedRewriteGroup, check_concrete
from lutjax.planning.rules import Match
from lutjax.sharding.arrays import (
    get_axis_sharding,
    remove_from_mesh,
    run_with_auto_axes,
    shard_rows_like,
)

if TYPE_CHECKING:
    from lutjax.methods.head.rule import PruneHead

FORM = "clusters"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class HeadMatch(Match):
    """An output layer that `PruneHead` can rewrite.

    Attributes:
        head: the operations that the rewrite replaces.
        static_head: `head` without its dynamic transforms. Fitting and timing use this one.
        has_error_target: whether the layer's target is a relative error instead of an agreement.
        demands: the outputs that later steps need exactly.
    """

    head: Head
    static_head: Head
    has_error_target: bool
    demands: Demands


def get_shared_weights(head: Head) -> Value | None:
    """Returns the model's weight if its rows can be gathered in place, without a copy."""
    is_scaled = any(transform.is_per_output_scale for transform in head.linear_transforms)
    return None if is_scaled else head.row_major_weights


def get_static_sources(head: Head) -> list[Value]:
    """Returns the input-independent values that the product and the static transforms read."""
    return [
        head.weights,
        get_shared_weights(head) or head.weights,
        *get_operand_sources(head.linear_transforms + head.static_transforms),
    ]


def estimate_min_bytes(head: Head) -> int:
    """Returns a lower bound on the size of the head's precomputed arrays."""
    row_bytes = head.feature_count * head.weights.dtype.itemsize
    copied_row_bytes = 0 if get_shared_weights(head) else row_bytes
    return head.output_count * (copied_row_bytes + 12)


def get_innermost_match(matches: Sequence[HeadMatch]) -> HeadMatch:
    """Returns the most deeply nested match.

    A decoder calls its head for the prompt and in its loop. The loop dominates the run time.
    """
    return max(matches, key=lambda match: len(match.node.enclosing_nodes))


def compute_static_parameters(
    head: Head, weights: Mapping[str, Any]
) -> tuple[Array, Array, Array, list[Array]]:
    """Returns `(weight_matrix, bias, input_scale, static_operands)`, given the weights by path.

    After the linear transforms, the logits are `input_scale * rows @ weight_matrix.T + bias`.
    `static_operands` are the vectors that the static transforms read.
    """
    sources = get_static_sources(head)

    @use_op_config()
    def compute_parameters(*arrays: Array) -> tuple[Array, Array, Array, list[Array]]:
        values = dict(zip(sources, arrays, strict=True))
        linear_parameters = _fold_linear_transforms(head, values)
        return *linear_parameters, read_transform_operands(head.static_transforms, values)

    arrays = evaluate_values(sources, get_source_weights(sources, weights))
    return jax.tree.map(remove_from_mesh, run_with_auto_axes(compute_parameters, *arrays))


def _fold_linear_transforms(
    head: Head, values: Mapping[Value, Array]
) -> tuple[Array, Array, Array]:
    """Returns `(weight_matrix, bias, input_scale)`."""
    transforms = head.linear_transforms
    matrix, operands = head.read_weight_matrix(values), read_transform_operands(transforms, values)
    zeros = jnp.zeros(head.output_count, jnp.promote_types(matrix.dtype, jnp.float32))
    bias, scales = jax.jvp(
        lambda logits: compose_transforms(transforms)(logits, *operands), [zeros], [zeros + 1]
    )
    if any(transform.is_per_output_scale for transform in transforms):
        return matrix * scales[:, None], bias, jnp.ones_like(scales[0])
    shared_weights = get_shared_weights(head)
    return values[shared_weights] if shared_weights else matrix, bias, scales[0]


def build_threshold_head(
    rule: "PruneHead", weight_matrix: Array, bias: Array, input_scale: Array
) -> ClusteredHead:
    """Clusters a layer for a rule that has a `threshold`."""
    names = "threshold", "preset", "band", "cluster_size", "seed"
    options = {name: getattr(rule, name) for name in names}
    return cluster_head(weight_matrix, bias, **options)._replace(gain=input_scale)


def make_pruned_op(head: Head, **options: Any) -> PrunedHeadOp:
    transform = compose_transforms(head.monotonic_transforms) if head.monotonic_transforms else None
    return PrunedHeadOp(
        transform, head.output.dtype, precision=head.node.params["precision"], **options
    )


def pack_precomputed(
    clustered: ClusteredHead, head: Head, weights: Mapping[str, Any]
) -> dict[str, Array]:
    """Returns the arrays of a clustered head as a flat dict, sharded to match `weights`.

    A state may hold only plain containers, and no empty arrays, which Orbax rejects.
    """
    fields = clustered._asdict() | clustered.screen._asdict() | {"screen": None}
    if get_shared_weights(head):
        del fields["weights"]
    precomputed = {
        name: jnp.asarray(field)
        for name, field in fields.items()
        if field is not None and np.size(field)
    }
    return _shard_weight_copy(precomputed, head, weights)


def _shard_weight_copy(
    precomputed: dict[str, Array], head: Head, weights: Mapping[str, Any]
) -> dict[str, Array]:
    """Shards the copy of the layer's weights, if there is one, like the original."""
    if "weights" not in precomputed:
        return precomputed
    output_axes = find_weight_axes(head.weights, [1 - head.feature_axes[1]])
    return precomputed | {"weights": shard_rows_like(precomputed["weights"], weights, output_axes)}


def _unpack_precomputed(precomputed: Mapping[str, Array], default_weights: Array) -> ClusteredHead:
    """Inverts `pack_precomputed`, with defaults for the arrays that it omits."""

    def build_tuple(tuple_type: Any, **defaults: object) -> Any:
        fields = {name: precomputed[name] for name in tuple_type._fields if name in precomputed}
        return tuple_type(**defaults | fields)

    screen = build_tuple(Centres if "top_biases" in precomputed else Sketch)
    no_outliers = jnp.zeros(0, jnp.int32)
    return build_tuple(ClusteredHead, weights=default_weights, outliers=no_outliers, screen=screen)


@dataclasses.dataclass(eq=False)
class HeadRewriteGroup(FittedRewriteGroup):
    """One fitted output layer, for all the nodes that call it.

    Attributes:
        precomputed: from `pack_precomputed`. `apply.masked` adds the caller's mask as "allowed".
        max_pruned_rows: a call with more rows than this uses the dense product.
        max_plain_rows: the same where it has no kernel.
        is_sharded: whether the weights are, so that XLA would gather them for a kernel.
    """

    rule: "PruneHead"
    head: Head
    precomputed: dict[str, Array]
    max_pruned_rows: float
    max_plain_rows: float
    is_sharded: bool

    has_kernels = True

    def __post_init__(self) -> None:
        self.sources = get_static_sources(self.head)
        names = "max_pruned_rows", "max_plain_rows", "is_sharded"
        self.config = {name: getattr(self, name) for name in names}
        if shared_weights := get_shared_weights(self.head):
            self.gathered_paths = get_weight_paths(shared_weights)

    def refit(self, weights: Mapping[str, Any]) -> dict[str, Array]:
        if self.rule.is_calibrated:
            return _shard_weight_copy(self.precomputed, self.head, weights)
        check_concrete(weights, self.rule.name)
        weight_matrix, bias, input_scale, _ = compute_static_parameters(self.head, weights)
        clustered = build_threshold_head(self.rule, weight_matrix, bias, input_scale)
        return pack_precomputed(clustered, self.head, weights)

    def count_bytes(self, match: Match) -> int:
        return sum(array.nbytes for array in jax.tree.leaves(self.precomputed))

    def build_forms(self, matches: Sequence[HeadMatch]) -> dict[str, list[Rewrite]]:
        return {FORM: [self.build_rewrite(match.head, match.demands) for match in matches]}

    def build_rewrite(self, head: Head, demands: Demands = NO_DEMANDS) -> Rewrite:
        """Returns the rewrite of one call of the layer, which may be in any trace."""
        transforms, shared_weights = head.monotonic_transforms, get_shared_weights(head)
        shape = (*head.batch_shape, head.output_count)
        mesh_axes, shard_count = get_axis_sharding(head.output.aval, 0) if head.axis else ((), 1)

        def emit(precomputed: Mapping[str, Array], values: dict[Value, Array]) -> list[Array]:
            rows, operands = head.read_rows(values), read_transform_operands(transforms, values)
            offsets = demands.read_offsets(head, values)
            if has_mask := "allowed" in precomputed:
                offsets.append(convert_mask_to_offsets(precomputed["allowed"], shape))
            op = make_pruned_op(
                head,
                offset_count=len(offsets),
                max_pruned_rows=self.max_pruned_rows,
                max_plain_rows=self.max_plain_rows,
                is_forced=self.rule.force or self.max_plain_rows == math.inf,
                form="xla" if self.is_sharded else None,
            )
            has_unsupported_mask = has_mask and "slack" not in precomputed
            if has_unsupported_mask or op.is_dense(rows.shape[0] // shard_count):
                linear_operands = read_transform_operands(head.linear_transforms, values)
                product = head.compute_dense_product(rows, values)
                logits = compose_transforms(head.linear_transforms)(product, *linear_operands)
            else:
                matrix = (
                    values[shared_weights] if shared_weights else head.read_weight_matrix(values)
                )
                clustered = _unpack_precomputed(precomputed, matrix)
                if demands.top_k > 1:
                    top_k = jnp.maximum(clustered.top_k, demands.top_k)
                    clustered = clustered._replace(top_k=top_k)
                flat_operands = [*offsets, *(flatten_operand(array, shape) for array in operands)]
                masks = demands.read_exact_masks(head, values)
                logits, _ = op.run_sharded(mesh_axes, clustered, rows, flat_operands, masks)
            result = compose_transforms(transforms)(logits.reshape(shape), *operands)
            return [jnp.moveaxis(result.astype(head.output.dtype), -1, head.axis)]

        inputs = (
            head.hidden,
            *head.slice_starts,
            *get_static_sources(head),
            *get_operand_sources(head.dynamic_transforms),
            *demands.sources,
        )
        return Rewrite(
            tuple(dict.fromkeys(inputs)), (head.output,), emit, self.rule.refuse_derivatives
        )
