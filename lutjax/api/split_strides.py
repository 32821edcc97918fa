"""`split_strides`, which rewrites convolutions at compile time and needs no state."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Container, Hashable
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from lutjax.core.fallbacks import find_required_fallbacks
from lutjax.core.flax_modules import get_nnx, is_nnx_object, is_nnx_variable, unwrap_callable
from lutjax.core.jit_options import (
    ArgumentIndices,
    ArgumentNames,
    ArgumentSelector,
    PartitionedArguments,
    partition_arguments,
)
from lutjax.core.keras_models import bind_keras_weights, get_keras_weights, is_keras_layer
from lutjax.core.model import is_array, merge_leaves
from lutjax.core.mutation import take_nnx_snapshots
from lutjax.core.progress import show_progress
from lutjax.core.settings import compute_setting_key
from lutjax.graph.jaxprs import is_compiling
from lutjax.methods.strides.autotuner import ConvAutotuner
from lutjax.methods.strides.layer_op import split_function

_SCALAR_TYPES = (bool, int, float, complex)

# A call's arguments, and the NNX module or the Keras weights that `fn` carries.
type _Inputs = tuple[PartitionedArguments, list[Any]]


def split_strides(
    fn: Any,
    *,
    force: bool = False,
    static_argnums: ArgumentIndices = None,
    static_argnames: ArgumentNames = None,
    donate_argnums: ArgumentIndices = None,
    donate_argnames: ArgumentNames = None,
) -> Any:
    """Compiles `fn` like `jax.jit`, with faster transposed, depthwise and backward convolutions.

    It composes with `jit`, `grad` and `vmap` in any order. Each layer is timed against the
    original when it is compiled, once for each geometry, and rewritten if it is clearly faster.

    Args:
        fn: any function that works under `jax.jit`, a Linen module (meaning its `apply`), an NNX
            module or a Keras model. Its changes to NNX arguments are kept. Each Python number or
            flag is traced, as by `jax.jit`, unless `fn` then fails. Strings and other objects are
            static, and are compared by value.
        force: rewrite every supported layer, without timing.
        static_argnums, static_argnames: the arguments that are never traced, as in `jax.jit`.
        donate_argnums, donate_argnames: the arguments whose buffers the results may reuse, as in
            `jax.jit`. A donated NNX object stays valid, with new arrays.

    Returns:
        A function with the arguments and the results of `fn`. Its attribute `report` has an entry
        for each layer that was compiled so far.
    """
    function, module = unwrap_callable(fn)
    original = function if module is None else fn
    static_argnames, donate_argnames = map(_copy_names, (static_argnames, donate_argnames))
    jax.jit(  # validates the options
        original,
        static_argnums=static_argnums,
        static_argnames=static_argnames,
        donate_argnums=donate_argnums,
        donate_argnames=donate_argnames,
    )
    static = ArgumentSelector(original, static_argnums, static_argnames)
    donated = ArgumentSelector(original, donate_argnums, donate_argnames)
    autotuner, is_keras = ConvAutotuner(force), is_keras_layer(module)

    def call_function(inputs: _Inputs) -> Any:
        (args, kwargs), bound = inputs[0].merge(), inputs[1]
        if is_keras:
            with bind_keras_weights(module, bound):
                return fn(*args, **kwargs)
        return function(*bound, *args, **kwargs)

    def run_on_nnx_state(state: _Inputs) -> Any:
        inputs = get_nnx().from_tree(state, ctxtag=autotuner, is_inner=True)
        snapshots = take_nnx_snapshots(inputs)
        result = call_function(inputs)
        # Writing back to a module that an outer `jit` closed over is an error, changed or not.
        changed = [snapshot.node for snapshot in snapshots if snapshot.find_replaced_leaves()]
        changed += filter(is_nnx_object, jax.tree.leaves(inputs[0].donated, is_leaf=is_nnx_object))
        return get_nnx().to_tree((changed, result), ctxtag=autotuner)

    run_stateless = _compile_function(call_function, autotuner)
    run_stateful = _compile_function(run_on_nnx_state, autotuner)

    def run_function(*args: Any, **kwargs: Any) -> Any:
        bound = get_keras_weights(module) if is_keras else [] if module is None else [module]
        inputs = partition_arguments(args, kwargs, static, donated), bound
        if not (get_nnx() and _needs_nnx_updates(inputs)):
            return run_stateless(inputs)
        # Only the outermost `jit` donates, so unchanged objects need no new arrays.
        if any(inputs[0].donated) and is_compiling():
            inputs = partition_arguments(args, kwargs, static, None), bound
        with get_nnx().update_context(autotuner):
            state = run_stateful(get_nnx().to_tree(inputs, ctxtag=autotuner))
            return get_nnx().from_tree(state, ctxtag=autotuner, is_inner=False)[1]

    def run_with_progress(*args: Any, **kwargs: Any) -> Any:
        if has_run.is_set() or is_compiling():
            return run_function(*args, **kwargs)
        has_run.set()
        with show_progress("lutjax.split_strides"):
            return run_function(*args, **kwargs)

    has_run = threading.Event()
    wrapped: Any = functools.wraps(original, updated=())(run_with_progress)
    wrapped.report = autotuner.report
    return wrapped


def _copy_names(names: ArgumentNames) -> ArgumentNames:
    return names if names is None or isinstance(names, str) else tuple(names)


def _needs_nnx_updates(tree: Any) -> bool:
    """Returns whether `tree` has NNX objects, unless they are hijax, which JAX itself updates."""
    has_objects = any(map(is_nnx_object, jax.tree.leaves(tree, is_leaf=is_nnx_object)))
    return has_objects and not any(map(is_nnx_variable, jax.tree.leaves(tree)))


def _is_traceable(leaf: object) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.Ref) or is_nnx_variable(leaf)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _StaticTree:
    """A tree without its traced leaves. `leaves` are by index, and `key` is their snapshot."""

    treedef: PyTreeDef
    key: Hashable
    leaves: dict[int, Any] = dataclasses.field(compare=False)

    def unflatten(self, traced: list[Any]) -> Any:
        return merge_leaves(self.treedef, self.leaves, traced)


def _partition_leaves(
    leaves: list[Any], treedef: PyTreeDef, traced_indices: Container[int] = ()
) -> tuple[_StaticTree, list[Any]]:
    """Returns the static part of a flattened tree, and the leaves to trace."""
    static = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if not (_is_traceable(leaf) or index in traced_indices)
    }
    key = tuple((i, compute_setting_key(x, "An argument or result")) for i, x in static.items())
    if static:
        leaves = [leaf for index, leaf in enumerate(leaves) if index not in static]
    return _StaticTree(treedef, key, static), leaves


def _partition_inputs(
    leaves: list[Any],
    treedef: PyTreeDef,
    donated_leaf_count: int,
    traced_indices: Container[int] = (),
) -> tuple[_StaticTree, list[Any], list[Any]]:
    """Returns the static part of flattened `_Inputs`, the donated leaves, and the other leaves."""
    static, traced = _partition_leaves(leaves, treedef, traced_indices)
    count = donated_leaf_count - sum(index < donated_leaf_count for index in static.leaves)
    return static, traced[:count], traced[count:]


def _compile_function(
    function: Callable[[_Inputs], Any], autotuner: ConvAutotuner
) -> Callable[[_Inputs], Any]:
    """Like `jax.jit`, with convolutions rewritten and untraceable leaves made static."""

    def run_on_arrays(
        static: _StaticTree, donated: list[Any], traced: list[Any]
    ) -> tuple[_StaticTree, list[Any]]:
        return _partition_leaves(*jax.tree.flatten(function(static.unflatten(donated + traced))))

    jitted = jax.jit(split_function(run_on_arrays, autotuner), donate_argnums=1)
    # For each signature, the indices of the Python numbers that could be traced last time.
    traceable_scalars: dict[Hashable, frozenset[int]] = {}

    def run_compiled(inputs: _Inputs) -> Any:
        leaves, treedef = jax.tree.flatten(inputs)
        donated_leaf_count = len(jax.tree.leaves(inputs[0].donated))
        partition = functools.partial(_partition_inputs, leaves, treedef, donated_leaf_count)
        scalars = {i: type(leaf) for i, leaf in enumerate(leaves) if type(leaf) in _SCALAR_TYPES}
        # Flags stay static if `jax.jit` would reject another leaf, as in an Equinox module.
        if bool in scalars.values() and any(
            i not in scalars and not _is_traceable(leaf) for i, leaf in enumerate(leaves)
        ):
            scalars = {i: leaf_type for i, leaf_type in scalars.items() if leaf_type is not bool}
        # A step count or a learning rate must not recompile at each call, but a size cannot be
        # traced. An outer `jit` has already distinguished the two.
        if not scalars or is_compiling():
            return _StaticTree.unflatten(*jitted(*partition()))

        def try_tracing(static_indices: frozenset[int]) -> frozenset[int]:
            jitted.trace(*partition(scalars.keys() - static_indices))
            return frozenset(scalars.keys() - static_indices)

        signature = _partition_leaves(leaves, treedef, scalars)[0], *scalars.items()
        if (previous := traceable_scalars.get(signature)) is not None:
            try:
                return _StaticTree.unflatten(*jitted(*partition(previous)))
            except Exception:
                # A new static value may take a branch that needs another scalar to be static.
                if find_required_fallbacks(list(scalars), try_tracing) == previous:
                    raise
        indices = traceable_scalars[signature] = find_required_fallbacks(list(scalars), try_tracing)
        return _StaticTree.unflatten(*jitted(*partition(indices)))

    return run_compiled
