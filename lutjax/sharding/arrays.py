"""Inspects and changes the shardings of arrays, and copies sharded arrays to the host."""

import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

SHARDING_PRIMITIVES = frozenset({"pvary", "reshard", "sharding_constraint"})

type _ArrayOrAval = Array | np.ndarray | jax.ShapeDtypeStruct | ShapedArray


def is_traced(array: object) -> bool:
    return isinstance(array, jax.core.Tracer)


def is_on_mesh(x: ArrayLike) -> bool:
    """Returns whether `x` is on several devices, across which XLA may have sharded it."""
    mesh = jax.typeof(x).sharding.mesh
    return math.prod(n for axis, n in mesh.shape.items() if axis not in mesh.manual_axes) > 1


def _get_sharding(array: _ArrayOrAval) -> NamedSharding:
    """Returns the sharding of an array or abstract value. The latter has only explicit axes."""
    sharding = None if is_traced(array) else getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else jax.typeof(array).sharding


def get_axis_sharding(array: _ArrayOrAval, axis: int) -> tuple[tuple[str, ...], int]:
    """Returns the mesh axes over which `axis` of `array` is sharded, and the shard count."""
    sharding = _get_sharding(array)
    entry: Any = (*sharding.spec, *[None] * array.ndim)[axis % array.ndim]
    names = entry if isinstance(entry, tuple) else (entry,) * (entry is not None)
    return names, math.prod(sharding.mesh.shape[name] for name in names)


def find_filter_sharding(
    weights: Mapping[str, _ArrayOrAval], filter_axes: Iterable[tuple[str, int]]
) -> tuple[tuple[str, ...], int]:
    """Returns `get_axis_sharding` of the most sharded of `filter_axes`, each a path and an axis."""
    shardings = (get_axis_sharding(weights[path], axis) for path, axis in filter_axes)
    return max(shardings, key=lambda sharding: sharding[1], default=((), 1))


def reshard_like[T](tree: T, target: ShapedArray | None) -> T:
    """Reshards the arrays of `tree` that an `auto_axes` boundary separates from `target`."""
    if target is None or target.sharding.mesh.empty:
        return tree
    return jax.tree.map(lambda array: _reshard_array(array, target), tree)


def _reshard_array(array: Array, target: ShapedArray) -> Array:
    aval, mesh = jax.typeof(array), target.sharding.mesh
    if aval.sharding.mesh.empty or aval.sharding.mesh.explicit_axes == mesh.explicit_axes:
        return array
    # Types omit the sharding over auto axes, but a batch axis probably matches that of `target`.
    has_batch_axis = aval.shape[:1] == target.shape[:1]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.reshard(array, PartitionSpec(*target.sharding.spec[:has_batch_axis]))


def wrap_with_mesh[T](result_aval: ShapedArray, function: Callable[..., T]) -> Callable[..., T]:
    """Wraps a layer's `function` to run under the mesh of `result_aval`, the type of its result.

    The arguments are resharded to that mesh, since they may be from either side of an `auto_axes`.
    """

    def run(*arguments: Any) -> T:
        mesh = result_aval.sharding.mesh
        if not jax.sharding.get_abstract_mesh().explicit_axes or mesh.empty:
            return function(*arguments)
        with jax.sharding.use_abstract_mesh(mesh):
            return function(*reshard_like(arguments, result_aval))

    return run


def run_with_auto_axes(
    function: Callable[..., Any], *arguments: Any, last_axes: Sequence[str] = ()
) -> Any:
    """Calls `function`, which specifies no shardings, on arrays that may have explicit shardings.

    Args:
        function: the function to call.
        arguments: pytrees of arrays.
        last_axes: the mesh axes over which to shard the last axis of each result, if its size is
            divisible by their device count.
    """
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arguments))
    # Some arguments may be from inside `auto_axes`, where the mesh has fewer explicit axes.
    mesh = max(
        (jax.sharding.get_abstract_mesh(), *meshes),
        key=lambda mesh: (len(mesh.explicit_axes), not mesh.empty),
    )
    if mesh.empty or not (mesh.explicit_axes or last_axes):
        return function(*arguments)

    def make_sharding(result: Array, allowed_axes: Container[str]) -> NamedSharding:
        names = tuple(name for name in last_axes if name in allowed_axes)
        is_divisible = (
            result.ndim and result.shape[-1] % math.prod(map(mesh.shape.get, last_axes)) == 0
        )
        spec = (*[None] * (result.ndim - 1), names) if names and is_divisible else ()
        return NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec(*spec))

    def run_constrained(*arguments: Any) -> Any:
        return jax.tree.map(
            lambda y: lax.with_sharding_constraint(y, make_sharding(y, last_axes)),
            function(*arguments),
        )

    @jax.jit
    def run(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            if not (axes := mesh.explicit_axes):
                return run_constrained(*arguments)
            wrap = functools.partial(jax.sharding.auto_axes, jax.jit(run_constrained), axes=axes)
            shapes = jax.eval_shape(wrap(out_sharding=PartitionSpec()), *arguments)
            shardings = jax.tree.map(lambda y: make_sharding(y, axes), shapes)
            return wrap(out_sharding=shardings)(*arguments)

    return run(*arguments)


def shard_map_over_batch(
    function: Callable[..., Any], axes: Sequence[str], arguments: Sequence[Any], is_batched: Any
) -> Any:
    """Calls `function` on each device's shard of a batch, for loops that XLA would replicate.

    Args:
        function: returns arrays whose first axis is the batch axis.
        axes: the mesh axes over which the batch is sharded.
        arguments: the arguments of `function`.
        is_batched: a pytree prefix of `arguments`, true for those whose first axis is the batch.
    """
    batch_spec = PartitionSpec(tuple(axes))
    specs = jax.tree.map(lambda flag: batch_spec if flag else PartitionSpec(), is_batched)

    def run_shard(*arrays: Any) -> Any:
        # With jax 0.11.2, XLA crashes on a `shard_map` that reads an empty argument.
        arrays = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype) if x.size == 0 else x, arrays)
        return function(*arrays)

    mapped = jax.shard_map(run_shard, in_specs=specs, out_specs=batch_spec, axis_names=set(axes))
    return mapped(*arguments)


def replicate_array(array: Any) -> Any:
    """Replicates `array` if its type is sharded, because JAX rejects most reshapes of those."""
    sharding = jax.typeof(array).sharding
    if not is_traced(array) and any(sharding.spec):
        sharding = array.sharding
    return jax.reshard(array, sharding.update(spec=())) if any(sharding.spec) else array


def constrain_to_replicas(array: Any) -> Any:
    """Keeps XLA from sharding a traced part of a replicated array, as it would an intermediate."""
    if not is_traced(array) or not is_on_mesh(array):
        return array
    mesh = jax.typeof(array).sharding.mesh
    return (
        lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))
        if mesh.are_all_axes_auto
        else array
    )


def device_put_like(array: Array, contents: np.ndarray) -> Array:
    """Transfers `contents` to the devices of `array`, or uncommitted if `array` is uncommitted."""
    return jax.device_put(contents, array.sharding if array.committed else None)


def copy_to_host(array: ArrayLike) -> np.ndarray:
    """Returns all of `array` as a NumPy array, or the key data if it is a PRNG key.

    If other processes hold shards of `array`, they must call this function too.
    """
    if isinstance(array, Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if isinstance(array, Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        array = jax.device_put(array, _get_sharding(array).update(spec=()))
    return np.asarray(array, order="C")


def _find_mesh(arrays: Iterable[_ArrayOrAval]) -> Mesh | None:
    meshes = (_get_sharding(array).mesh for array in arrays)
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)


def shard_rows_like(
    matrix: Array, weights: Mapping[str, _ArrayOrAval], row_axes: Iterable[tuple[str, int]]
) -> Array:
    """Shards the rows of `matrix` like the `row_axes` of `weights`, each a path and an axis."""
    (axes, shard_count), mesh = (
        find_filter_sharding(weights, row_axes),
        _find_mesh(weights.values()),
    )
    if mesh and axes and len(matrix) % shard_count == 0:
        return jax.device_put(matrix, NamedSharding(mesh, PartitionSpec(axes)))
    return matrix


def replicate_on_mesh[T](tree: T, references: Iterable[_ArrayOrAval]) -> T:
    """Replicates the uncommitted arrays of `tree` on the mesh of `references`.

    Otherwise every call of a jitted function would repeat the transfer.
    """
    if (mesh := _find_mesh(references)) is None:
        return tree

    def replicate_leaf(leaf: object) -> object:
        if isinstance(leaf, Array) and not (is_traced(leaf) or leaf.committed):
            return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec()))
        return leaf

    return jax.tree.map(replicate_leaf, tree)


def remove_from_mesh(array: Array) -> Array:
    """Gathers an array that is on a mesh into an uncommitted array in this process."""
    return jnp.asarray(copy_to_host(array)) if is_on_mesh(array) else array
