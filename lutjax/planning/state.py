"""The state: weights and precomputed data in plain containers, packed for fast dispatch.

`jax.jit` spends 0.3 microseconds on each array of each call, and ten times as long if the last call
has emptied the caches. So small weights are concatenated into one flat array per dtype.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lutjax.codegen.cpu.huge_pages import request_huge_pages
from lutjax.core.errors import UsageError
from lutjax.graph.host import device_put_result, is_on_one_device
from lutjax.graph.nodes import get_weight_paths
from lutjax.planning.approximate import FittedRewriteGroup
from lutjax.planning.plan import PlanEntry
from lutjax.sharding.arrays import constrain_to_replicas, replicate_array, replicate_on_mesh

State = dict[str, Any]
type ArrayOrSpec = jax.Array | jax.ShapeDtypeStruct | jax.core.ShapedArray

# Holds a float that no weight affects, so it has a tangent only if the state is differentiated.
_GUARD_KEY = "not_trainable"

# In elements. A weight that calls read may be copied out of the flat array in each call.
_MAX_PACKED_SIZE, _MAX_PACKED_SIZE_IF_UNUSED_ON_CPU, _MAX_PACKED_SIZE_IF_UNUSED = 1024, 2**16, 2**20


def group_weights(weights: Mapping[str, jax.Array], plan: Sequence[PlanEntry]) -> list[list[str]]:
    """Returns, for each weight array of the state, the paths of the weights packed into it."""
    exact_groups = (
        e.rewrite_group for e in plan if not isinstance(e.rewrite_group, FittedRewriteGroup)
    )
    # Calls read these only for gradients, or to fall back to the original.
    max_sizes = {
        path: _MAX_PACKED_SIZE_IF_UNUSED_ON_CPU
        if group.reads_sources
        else _MAX_PACKED_SIZE_IF_UNUSED
        for group in exact_groups
        for path in get_weight_paths(*(value for value in group.sources if len(value.users) == 1))
    }
    groups = defaultdict(list)
    for path, weight in weights.items():
        is_packed = (
            plan
            and weight.size <= max_sizes.get(path, _MAX_PACKED_SIZE)
            and jnp.issubdtype(weight.dtype, jnp.floating)
            and not weight.weak_type
            and weight.is_fully_replicated
        )
        groups[weight.dtype if is_packed else (path,)].append(path)
    return list(groups.values())


def check_state(state: object) -> None:
    """Raises ValueError unless `state` is the state of some optimized function."""
    if type(state) is not dict or _GUARD_KEY not in state:
        raise ValueError(
            f"apply takes the state that optimize returned, but got a {type(state).__name__} "
            "that is not one. For raw params or a module, pass apply.prepare(params)."
        )


@jax.custom_jvp
def _reject_tangent(array: jax.Array) -> jax.Array:
    return array


@functools.partial(_reject_tangent.defjvp, symbolic_zeros=True)
def _reject_tangent_jvp(primals: tuple[jax.Array], tangents: tuple[Any]) -> tuple[jax.Array, Any]:
    if isinstance(tangents[0], jax.custom_derivatives.SymbolicZero):
        return primals[0], tangents[0]
    raise UsageError(
        "The state cannot be differentiated: an update would make its precomputed data "
        "inconsistent with its weights. Differentiate apply(apply.prepare(params), ...) with "
        "respect to params."
    )


class StateLayout:
    """Converts between a state and its contents: weights by path, precomputed data by key.

    Attributes:
        weight_types: the type of each weight, by path.
        groups: the result of `group_weights`.
        packed_types: the type of each group's array.
    """

    def __init__(
        self,
        weight_types: Mapping[str, jax.ShapeDtypeStruct],
        groups: Sequence[Sequence[str]],
        plan: Sequence[PlanEntry],
        precomputed: Mapping[str, Any],
    ) -> None:
        self.weight_types, self.groups = weight_types, groups
        self._fitted_keys = [
            entry.state_key for entry in plan if isinstance(entry.rewrite_group, FittedRewriteGroup)
        ]
        groups_by_key = {entry.state_key: entry.rewrite_group for entry in plan}
        self._kernel_keys = [key for key, group in groups_by_key.items() if group.has_kernels]
        paths = {path for group in groups_by_key.values() for path in group.gathered_paths}
        self._gathered_indices = [index for index, group in enumerate(groups) if group[0] in paths]
        self.packed_types = tuple(
            jax.ShapeDtypeStruct([self._get_end_offsets(group)[-1]], weight_types[group[0]].dtype)
            if len(group) > 1
            else weight_types[group[0]]
            for group in groups
        )
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), precomputed)
        leaves = self._flatten_state(self.build_state(self.packed_types, types))
        self._leaf_types = {path: jax.typeof(leaf) for path, leaf in leaves.items()}

    def check_weights(self, weights: Mapping[str, jax.Array]) -> None:
        """Raises ValueError if `weights` differ from the layout's in paths, shapes or dtypes."""
        if mismatch := find_mismatch(self.weight_types, weights):
            raise ValueError(
                f"These weights do not match the model that was optimized: {mismatch}. Pass "
                "weights like those given to optimize, or call optimize again."
            )

    def check_compatible(self, state: State) -> None:
        """Raises ValueError if `state` has another layout."""
        if mismatch := find_mismatch(self._leaf_types, self._flatten_state(state)):
            raise ValueError(
                f"This state belongs to another optimized function: {mismatch}. Pass the state "
                "that was returned with this apply, or apply.prepare(params)."
            )

    def build_state(self, packed: Sequence[ArrayOrSpec], precomputed: Mapping[str, Any]) -> State:
        tables = [precomputed[key] for key in self._kernel_keys]
        request_huge_pages(jax.tree.leaves((tables, [packed[i] for i in self._gathered_indices])))
        # A checkpoint would not keep an entry that has no arrays.
        precomputed = {key: data for key, data in precomputed.items() if jax.tree.leaves(data)}
        state = {"weights": list(packed), **precomputed, _GUARD_KEY: jax.device_put(np.float32(0))}
        return replicate_on_mesh(state, packed)

    def pack_weights[Array: (jax.Array, np.ndarray)](
        self, weights: Mapping[str, Array]
    ) -> list[Array]:
        """Returns one array for each group. NumPy arrays stay on the host."""
        grouped = [[weights[path] for path in group] for group in self.groups]
        return [_concatenate_flat(arrays) if len(arrays) > 1 else arrays[0] for arrays in grouped]

    def unpack_weights[Array: (jax.Array, np.ndarray)](
        self, packed: Sequence[Array]
    ) -> dict[str, Array]:
        """Inverts `pack_weights`. NumPy arrays stay on the host."""
        weights = {}
        for group, array in zip(self.groups, packed, strict=True):
            if len(group) == 1:
                weights[group[0]] = array
                continue
            parts = array.__array_namespace__().split(
                replicate_array(array), self._get_end_offsets(group)[:-1]
            )
            for path, part in zip(group, parts, strict=True):
                weights[path] = constrain_to_replicas(part.reshape(self.weight_types[path].shape))
        return weights

    def extract_weights(self, state: State) -> list[jax.Array]:
        """Validates `state`, and returns its weights in their original order."""
        self.check_compatible(state)
        for array in jax.tree.leaves(state | {"weights": ()}):
            _reject_tangent(array)
        weights = self.unpack_weights(state["weights"])
        return [_restore_weak_type(weights[path], aval) for path, aval in self.weight_types.items()]

    def _get_end_offsets(self, group: Sequence[str]) -> list[int]:
        return list(itertools.accumulate(self.weight_types[path].size for path in group))

    def _flatten_state(self, state: State) -> dict[str, ArrayOrSpec]:
        """Returns the leaves by path, with a scalar for fitted data, whose shapes can vary."""
        state = state | {key: state[_GUARD_KEY] for key in self._fitted_keys if key in state}
        return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def _concatenate_flat[Array: (jax.Array, np.ndarray)](arrays: Sequence[Array]) -> Array:
    if is_on_one_device(arrays):  # JAX would compile a program for each shape
        return device_put_result(np.concatenate(list(map(np.asarray, arrays)), None), arrays)
    namespace = arrays[0].__array_namespace__()
    return namespace.concatenate([replicate_array(array).ravel() for array in arrays])


def _restore_weak_type(weight: jax.Array, expected: jax.ShapeDtypeStruct) -> jax.Array:
    """Files drop the weak type of a Python float, which would then promote what it multiplies."""
    if not expected.weak_type or jax.typeof(weight).weak_type:
        return weight
    return jnp.full(weight.shape, np.zeros((), weight.dtype).item()).at[...].set(weight)


def find_mismatch(
    expected: Mapping[str, ArrayOrSpec], actual: Mapping[str, ArrayOrSpec]
) -> str | None:
    """Describes the first difference in paths, shapes or dtypes, or returns None."""
    for path, expected_leaf in expected.items():
        if path not in actual:
            return f"{path} is missing (found {list(actual)[:3]}{'...' * (len(actual) > 3)})"
        leaf = actual[path]
        if (leaf.shape, leaf.dtype) != (expected_leaf.shape, expected_leaf.dtype):
            return (
                f"{path} has shape {leaf.shape} and dtype {leaf.dtype}, "
                f"not {expected_leaf.shape} and {expected_leaf.dtype}"
            )
    return next((f"{path} is unexpected" for path in actual if path not in expected), None)
