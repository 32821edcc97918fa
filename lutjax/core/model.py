"""Represents a Flax module, a Keras model or a plain function as a function of named weights."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flax.core
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, PyTreeDef

from lutjax.core.errors import UsageError
from lutjax.core.flax_modules import get_nnx, is_nnx, is_nnx_variable
from lutjax.core.keras_models import bind_keras_weights, get_keras_variables, is_keras_layer
from lutjax.core.mutation import format_path, take_nnx_snapshots
from lutjax.core.settings import compute_setting_key, compute_value_key
from lutjax.graph import jaxprs
from lutjax.graph.nodes import Graph, Value, get_backward_slice, resolve_alias

_TRACEABLE_TYPES = (int, float, complex, jax.ShapeDtypeStruct)
_STATE_REMEDY = (
    "For a module in training mode, call module.eval() first. Pass a random key instead of "
    "nnx.Rngs. Pass other state as an argument, and return its new value."
)
_CACHE_REMEDY = (
    "Pass the cache as an argument, and return it: take it from graphdef, cache, weights = "
    "nnx.split(module, nnx.Cache, ...), and let fn(weights, cache, x) call "
    "nnx.merge(graphdef, cache, weights) and return nnx.state(module, nnx.Cache) with its result."
)


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def merge_leaves(tree: PyTreeDef, static: Mapping[int, object], traced: Sequence[object]) -> Any:
    """Unflattens `tree` from its `static` leaves, by ascending index, and the remaining leaves."""
    leaves = list(traced)
    for index, leaf in static.items():
        leaves.insert(index, leaf)
    return tree.unflatten(leaves)


@dataclasses.dataclass(frozen=True)
class ParamsStructure:
    """The static part of a parameter tree: everything except its weights.

    Attributes:
        paths: the path of each weight, in leaf order.
        static_leaves: the leaves that are not weights, such as functions and flags, by leaf index.
        graphdef: the graph of an NNX module, or None for any other tree.
        keras_model: the Keras model whose variables the weights replace, or None.
    """

    paths: tuple[str, ...]
    tree: PyTreeDef
    static_leaves: Mapping[int, object]
    graphdef: Any
    keras_model: Any = None

    def compute_keys(self) -> tuple[Hashable, Hashable]:
        """Returns snapshots of the tree's containers and settings, and of the NNX graph."""
        settings = _describe_containers(self.tree), sorted(self.static_leaves.items())
        return compute_value_key(settings), compute_value_key(self.graphdef)

    @contextlib.contextmanager
    def bind_params(self, weights: Sequence[jax.Array]) -> Iterator[Any]:
        """Yields the parameter tree, the NNX module or the Keras model that holds `weights`."""
        if self.keras_model is not None:
            with bind_keras_weights(self.keras_model, weights):
                yield self.keras_model
        else:
            params = merge_leaves(self.tree, self.static_leaves, weights)
            yield params if self.graphdef is None else get_nnx().merge(self.graphdef, params)


def _describe_containers(tree: PyTreeDef) -> tuple[object, ...]:
    """Returns a treedef's nodes as nested tuples, in which a FrozenDict equals a dict."""
    node_type, data = tree.node_data() or (None, ())
    node = (dict, list(data)) if node_type is flax.core.FrozenDict else (node_type, data)
    return *node, *map(_describe_containers, tree.children())


class AbstractTree(NamedTuple):
    """A flattened pytree of types. It stays flat because its classes may accept only arrays."""

    types: Sequence[Any]
    tree: PyTreeDef

    def get_leaf_paths(self) -> list[KeyPath]:
        paths = list[KeyPath]()

        def record_paths(leaves: Sequence[jax.Array]) -> None:
            paths.extend(path for path, _ in jax.tree.leaves_with_path(self.tree.unflatten(leaves)))

        jax.eval_shape(record_paths, self.types)
        return paths


def split_params(
    params: Any, traced_paths: Collection[str] | None = None
) -> tuple[ParamsStructure, dict[str, jax.Array]]:
    """Returns the structure of a parameter tree or a model, and its weights by path.

    Args:
        params: the tree, the NNX module or the Keras model.
        traced_paths: the paths of the Python numbers to treat as weights. The default is all
            floats, and those integers and flags that are in NNX variables or in a tree that
            `jax.jit` accepts. For a Keras model, the paths to give its variables, in order.
    """
    structure, weights = split_abstract_params(params, traced_paths)
    for path, weight in weights.items():
        if isinstance(weight, jax.ShapeDtypeStruct):
            raise UsageError(f"The weight {path} is abstract: it has a shape, but no values.")
        # NumPy weights are copied: a later in-place change would not update precomputed data.
        # Keras deletes its arrays by donation, in `predict` and `fit`.
        is_shared = isinstance(weight, jax.Array) and structure.keras_model is None
        weights[path] = weight if is_shared else _copy_array(weight)
    return structure, weights


def _copy_array(array: Any) -> jax.Array:
    # Unlike `jnp.array`, `device_put` compiles nothing.
    return (
        jax.device_put(array, may_alias=False) if isinstance(array, jax.Array) else jnp.array(array)
    )


def split_abstract_params(
    params: Any, traced_paths: Collection[str] | None = None
) -> tuple[ParamsStructure, dict[str, Any]]:
    """Like `split_params`, but returns the weights unconverted. They may be abstract."""
    if is_keras_layer(params):
        return _split_keras_model(params, traced_paths or ())
    if get_nnx() and any(map(_is_mutable_leaf, jax.tree.leaves(params))):
        params = get_nnx().with_vars(params, hijax=False, ref=False, allow_duplicates=True)
    graphdef = None
    if is_nnx(params):
        graphdef, params = get_nnx().split(params)
    leaves, tree = jax.tree.flatten_with_path(params)
    nodes = jax.tree.leaves_with_path(params, is_leaf=is_nnx_variable) if get_nnx() else ()
    variable_keys = {keys for keys, node in nodes if is_nnx_variable(node)}
    weights, static_leaves, paths = {}, {}, set[str]()
    is_jittable = all(is_array(x) or isinstance(x, _TRACEABLE_TYPES) for _, x in leaves)
    for index, (keys, leaf) in enumerate(leaves):
        path = format_path(keys) or "params"
        is_weight = is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
        is_number = type(leaf) in (bool, int, complex)
        is_number &= is_jittable or keys[:-1] in variable_keys
        if is_weight or is_number or isinstance(leaf, float):
            while path in paths:
                path += f"#{index}"
            paths.add(path)
            is_weight = is_weight or traced_paths is None or path in traced_paths
        if is_weight:
            weights[path] = leaf
        else:
            compute_setting_key(leaf, f"The parameter {path}" if keys else "params")
            static_leaves[index] = leaf
    return ParamsStructure(tuple(weights), tree, static_leaves, graphdef), weights


def _split_keras_model(
    model: Any, paths: Collection[str]
) -> tuple[ParamsStructure, dict[str, Any]]:
    variables = get_keras_variables(model)
    # Keras numbers the layers of each new instance differently, so only their order is comparable.
    paths = paths if len(paths) == len(variables) else variables.keys()
    weights = {path: v.value for path, v in zip(paths, variables.values(), strict=True)}
    return ParamsStructure(tuple(paths), jax.tree.structure(None), {}, None, model), weights


def _is_mutable_leaf(leaf: object) -> bool:
    """Returns whether `leaf` is a ref or a hijax variable. Other variables are not leaves."""
    return is_nnx_variable(leaf) or isinstance(leaf, jax.Ref)


class Model:
    """A function with all of its settings bound, which leaves only arrays to pass.

    It keeps a snapshot of the settings, so that every trace sees the same values.
    """

    def __init__(
        self, function: Callable[..., Any], structure: ParamsStructure, settings: Mapping[str, Any]
    ) -> None:
        self.function, self.structure, self.settings = function, structure, settings
        self._structure_keys = structure.compute_keys()
        self._setting_keys = {
            name: compute_setting_key(value, f"The keyword {name}")
            for name, value in settings.items()
        }

    def has_structure(self, other: ParamsStructure) -> bool:
        """Returns whether `other` has the same containers and settings. A state holds neither."""
        tree_key, graphdef_key = other.compute_keys()
        has_same_graphdef = other.graphdef is None or graphdef_key == self._structure_keys[1]
        return has_same_graphdef and tree_key == self._structure_keys[0]

    def has_setting(self, name: str, value: object) -> bool:
        return compute_value_key(value) == self._setting_keys[name]

    def check_settings(self) -> None:
        """Raises UsageError if a setting was changed in place."""
        changed = (n for n, value in self.settings.items() if not self.has_setting(n, value))
        description = next((f"The keyword {name}" for name in changed), None)
        if description or not self.has_structure(self.structure):
            raise UsageError(
                f"{description or 'A setting in params'} has changed since optimize bound it, so "
                "programs for different shapes would disagree. Restore its value, or call optimize "
                "again. The function itself must not change its settings."
            )

    def trace(
        self, weights: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Graph, PyTreeDef]:
        """Returns the graph, whose inputs are the arguments' leaves, and the result's treedef.

        Raises:
            UsageError: if the function changes an NNX object or a setting.
        """
        return self.trace_abstract(weights, AbstractTree(*jax.tree.flatten((args, kwargs))))

    def trace_abstract(
        self, weights: Sequence[Any], arguments: AbstractTree
    ) -> tuple[Graph, PyTreeDef]:
        """Like `trace`, for the flattened pair `(args, kwargs)`."""

        def run_flat(weights: Sequence[jax.Array], leaves: Sequence[jax.Array]) -> Any:
            return self._call_function(weights, *arguments.tree.unflatten(leaves))

        self.check_settings()
        jaxpr, tree = jaxprs.trace_function(run_flat, weights, arguments.types)
        self.check_settings()
        graph = Graph(jaxpr, self.structure.paths)
        result_tree, replaced_tree = tree.children()
        replaced = replaced_tree.unflatten(graph.outputs[result_tree.num_leaves :])
        graph.outputs = graph.outputs[: result_tree.num_leaves]
        # NNX transformations replace variables by copies, which is not a mutation.
        changes = {path: pair for path, pair in replaced.items() if not _is_copy(*pair)}
        if paths := [p for p, pair in changes.items() if not _is_unused_rng_count(graph, pair)]:
            remedy = _CACHE_REMEDY if all("cache" in path for path in paths) else _STATE_REMEDY
            raise UsageError(
                f"The function changes the NNX state {', '.join(paths[:3])}"
                f"{', ...' * (len(paths) > 3)}, and apply could not return that change. {remedy}"
            )
        return graph, result_tree

    def _call_function(
        self, weights: Sequence[jax.Array], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Returns the result, and the old and new value of each NNX leaf that was assigned."""
        with self.structure.bind_params(weights) as params:
            snapshots = take_nnx_snapshots(params) + take_nnx_snapshots({"args": args})
            snapshots += take_nnx_snapshots(kwargs)
            result = self.function(params, *args, **kwargs, **self.settings)
        # In NNX's functional style, bare variables go in and their new values are returned.
        variables = filter(is_nnx_variable, jax.tree.leaves(result, is_leaf=is_nnx_variable))
        returned_ids = set(map(id, jax.tree.leaves(list(variables))))
        replaced = {
            path: (old, new) if is_array(new) and (is_array(old) or np.isscalar(old)) else ()
            for snapshot in snapshots
            for path, (old, new) in snapshot.find_replaced_leaves().items()
            if (is_array(new) or not _is_same_setting(old, new))
            and not (is_nnx_variable(snapshot.node) and id(new) in returned_ids)
        }
        return result, replaced


def _is_same_setting(old: object, new: object) -> bool:
    return old is not None and compute_value_key(old) == compute_value_key(new)


def _is_unused_rng_count(graph: Graph, change: Sequence[Value]) -> bool:
    """Returns whether `change` is to the count of an RNG stream whose drawn key is unused.

    A recurrent layer draws a key for its initial carry of zeros.
    """
    path = (change[0].path or "") if change else ""
    key_paths = (v.path for v in graph.inputs if not isinstance(v.dtype, np.dtype))
    is_stream = path.endswith("count") and f"{path.removesuffix('count')}key" in key_paths
    effects = (value for node in graph.nodes if node.has_effects for value in node.inputs)
    return is_stream and change[0] not in get_backward_slice([*graph.outputs, *effects])


def _is_copy(*values: Value) -> bool:
    """Returns whether the pair `old, new` is equal. `values` is empty for a non-array change."""
    if not values:
        return False
    old, new = map(resolve_alias, values)
    if old.constant is None or new.constant is None:
        return old is new
    return np.array_equal(old.constant, new.constant)
