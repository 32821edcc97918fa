"""The `SplitStrides` rule: stride-phase splitting.

A transposed convolution inserts `stride - 1` zeros between its inputs, so each output uses only one
tap in every `stride`. Those taps are a sub-kernel: `y[q * stride + p] = conv(x, W[p::stride])[q]`.
The backward passes of strided layers, and convolutions after nearest-neighbour upsampling, have the
same structure. An ordinary or a depthwise convolution is the case of one phase.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lutjax.graph.fingerprint import compute_fingerprint
from lutjax.graph.nodes import Graph, Node, Value, get_backward_slice, get_weight_paths
from lutjax.methods.strides.chains import find_chains
from lutjax.methods.strides.layer_op import find_nesting_rejection_reason, has_nested_layers
from lutjax.methods.strides.match import ConvMatch
from lutjax.methods.strides.pattern import match_layer
from lutjax.methods.strides.rewrite_group import ConvRewriteGroup, StridesMatch, count_packed_bytes
from lutjax.ops.common.hashing import compute_digest
from lutjax.ops.common.target import get_default_target
from lutjax.ops.conv.base import DIRECT
from lutjax.planning.rules import ExactRule, Match, RejectedMatch, RewriteGroup

# Fewer arrays add little to the dispatch of a call.
_MIN_MERGED_GROUPS = 8

# Each has the node to replace, the layer at or inside it, and the weight paths of its kernel.
type _Layers = Sequence[tuple[Node, ConvMatch, tuple[str, ...]]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitStrides(ExactRule):
    """Computes convolutions and their gradients phase by phase, with kernels on CPU. Exact.

    Attributes:
        where: a regular expression, searched in the path of each layer's kernel.
        force: apply without timing.
    """

    layout_key = "subkernels-2"

    def find_layers(self, graph: Graph) -> Iterator[Match | RejectedMatch]:
        target = get_default_target()
        layers = [
            (node, *pair) for node in graph.walk() for pair in _walk_layers(node, _get_kernel_paths)
        ]
        keys = _compute_keys(layers)
        group_keys = _compute_group_keys(layers, keys)
        outputs, inputs = (
            {x.output for _, x, _ in layers if x.spec},
            {v for _, x, _ in layers if x.spec for v in x.inputs},
        )
        for index, (node, layer, paths) in enumerate(layers):
            name, spec = paths[0] if paths else layer.node.source_line, layer.spec
            is_offered = bool(spec and not layer.has_many_rows and spec.has_forms(target))
            if reason := layer.rejection_reason or (None if is_offered else layer.advice):
                yield RejectedMatch(node=node, name=name, paths=paths, reason=reason)
            if not spec:
                continue
            key, has_packed_weights = keys[index], _has_packed_weights(node, layer, paths)
            outermost_node = node.enclosing_nodes[-1]
            yield StridesMatch(
                node=node,
                name=name,
                paths=paths,
                key=key,
                group_key=group_keys[key],
                byte_count=count_packed_bytes(layer, spec.get_smallest_form(target))
                if has_packed_weights and is_offered
                else 0,
                is_profitable=is_offered and not self.is_timed and spec.is_profitable_on(target),
                details=spec.details,
                timing_cache_key=(spec, has_packed_weights)
                if layer.node is outermost_node
                else None,
                note=layer.advice,
                is_offered=is_offered,
                is_secondary=spec.is_ordinary,
                layer=layer,
                spec=spec,
                has_packed_weights=has_packed_weights,
                has_adjacent_layer=layer.output in inputs or not outputs.isdisjoint(layer.inputs),
            )

    def build_groups(
        self, matches: Sequence[StridesMatch], weights: Mapping[str, Any]
    ) -> list[RewriteGroup]:
        candidates = [match.list_forms(weights) for match in _get_unique_matches(matches)]
        if len(candidates) == 1:
            return [ConvRewriteGroup(matches, form, [form], self.force) for form in candidates[0]]
        return [self._build_shared_group(matches, [forms[0] for forms in candidates])]

    def merge_groups(
        self, groups: Sequence[Any], matches: Sequence[StridesMatch]
    ) -> RewriteGroup | None:
        if len(groups) < _MIN_MERGED_GROUPS:
            return None
        forms = collections.ChainMap(*(group.forms_by_key for group in groups))
        return self._build_shared_group(
            matches, [forms[match.key] for match in _get_unique_matches(matches)]
        )

    def _build_shared_group(
        self, matches: Sequence[StridesMatch], forms: Sequence[str]
    ) -> RewriteGroup:
        return ConvRewriteGroup(
            matches, forms[0] if len(set(forms)) == 1 else "by size", forms, self.force
        )

    def restore_group(
        self, matches: Sequence[StridesMatch], form: str, precomputed: object, **config: Any
    ) -> RewriteGroup:
        unique_matches = _get_unique_matches(matches)
        # A file of format 1 has one form for a group, which may be "by size" or "planes".
        forms = config.get("forms") or [
            form if form in match.spec.estimate_plain_costs() else DIRECT
            for match in unique_matches
        ]
        return ConvRewriteGroup(matches, form, forms, self.force)


def _has_packed_weights(node: Node, layer: ConvMatch, paths: tuple[str, ...]) -> bool:
    return bool(layer.node is node and paths and layer.kernel and layer.kernel.is_input_independent)


def _compute_keys(layers: _Layers) -> dict[int, str]:
    """Returns the match key of each layer that has a spec, by its index."""
    keys, key_counts = dict[int, str](), collections.Counter[str]()
    for index, (node, layer, paths) in enumerate(layers):
        if not layer.spec:
            continue
        key = compute_digest(paths, layer.spec.shape_independent_key)
        if layer.kernel and _has_packed_weights(node, layer, paths):
            keys[index] = compute_digest(key, compute_fingerprint([layer.kernel]))
        else:
            # Nothing is precomputed, so confusing two such layers affects only speed.
            key_counts[key] += 1
            keys[index] = compute_digest(key, key_counts[key])
    return keys


def _compute_group_keys(layers: _Layers, keys: Mapping[int, str]) -> dict[str, str]:
    """Returns a group key for each match key. The layers of a loop or of a chain are one group.

    It includes their other calls, such as a decoder's on its prompt, or the loop would be timed
    once for each layer.
    """
    chains = find_chains([layer for _, layer, _ in layers])
    first_nodes = {layer.node: chain[0].node for chain in chains for layer in chain}
    parents, first_keys = {key: key for key in keys.values()}, dict[Node, str]()

    def find_root(key: str) -> str:
        while parents[key] != key:
            key = parents[key]
        return key

    for index, key in keys.items():
        node = layers[index][0].enclosing_nodes[-1]
        parents[find_root(key)] = find_root(first_keys.setdefault(first_nodes.get(node, node), key))
    return {key: find_root(key) for key in parents}


def _get_unique_matches(matches: Sequence[StridesMatch]) -> list[StridesMatch]:
    """Returns the first match for each key."""
    first_matches: dict[str, StridesMatch] = {}
    return [match for match in matches if first_matches.setdefault(match.key, match) is match]


def _get_kernel_paths(*values: Value) -> tuple[str, ...]:
    """Returns the paths of the weights that determine `values`, including those a loop slices."""
    body_values = get_backward_slice(
        value for value in values if value.parent_node and not value.is_input_independent
    )
    outer_values = [value.outer_value for value in body_values if value.outer_value]
    paths = get_weight_paths(*(value for value in values if value.is_input_independent))
    return paths + (_get_kernel_paths(*outer_values) if outer_values else ())


def _walk_layers(
    node: Node, get_paths: Callable[..., tuple[str, ...]]
) -> Iterator[tuple[ConvMatch, tuple[str, ...]]]:
    """Yields the layers at or inside `node`, each with the weight paths of its kernel.

    Args:
        node: any node.
        get_paths: returns the weight paths of values in the graph that contains `node`.
    """
    if layer := match_layer(node):
        kernels = [layer.kernel] if layer.kernel else () if layer.spec else node.inputs[1:]
        yield layer, get_paths(*kernels)
    elif has_nested_layers(node):
        for body in node.bodies:
            outer_inputs = node.get_outer_inputs(body)

            def get_body_paths(
                *values: Value, outer_inputs: Mapping[Value, Value] = outer_inputs
            ) -> tuple[str, ...]:
                inputs = (value for value in get_backward_slice(values) if value in outer_inputs)
                return get_paths(*(outer_inputs[value] for value in inputs))

            for body_node in body.nodes:
                for layer, paths in _walk_layers(body_node, get_body_paths):
                    if (
                        layer.spec
                        and not layer.has_many_rows
                        and (reason := find_nesting_rejection_reason(node))
                    ):
                        layer = dataclasses.replace(layer, spec=None, rejection_reason=reason)
                    yield layer, paths
