"""Partitions a call that XLA cannot see into, such as a kernel, along its batch axis."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.sharding_impls import GSPMDSharding  # a sharding that needs no mesh
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir

type _Types = Sequence[jax.ShapeDtypeStruct]


def partition_over_batch(
    function: Callable[..., list[Array]],
    arrays: Sequence[Array],
    is_batched: Sequence[bool],
    result_ranks: Sequence[int],
) -> list[Array]:
    """Calls `function` on each device's items, however XLA shards the batch.

    Without this, XLA would gather the batch and repeat the whole call on every device.

    Args:
        function: returns arrays whose first axis is the batch axis.
        arrays: its arguments. All of their other axes are replicated.
        is_batched: for each of `arrays`, whether its first axis is the batch axis.
        result_ranks: the rank of each result.
    """

    def run_flat(*shards: Array) -> tuple[Array, ...]:
        return tuple(function(*shards))

    def partition(mesh: jax.sharding.Mesh, operands: _Types, results: _Types) -> tuple[Any, ...]:
        batch = max([*itertools.compress(operands, is_batched), *results], key=_count_batch_shards)
        result_shardings = tuple(_shard_like_batch(batch, rank) for rank in result_ranks)
        operand_shardings = tuple(
            _shard_like_batch(batch, operand.ndim * flag)
            for operand, flag in zip(operands, is_batched, strict=True)
        )
        return mesh, _remove_mesh(run_flat), result_shardings, operand_shardings

    factors = (f"f{index}" for index in itertools.count())

    def format_factors(rank: int, has_batch_axis: bool) -> str:
        return " ".join("batch" if has_batch_axis and not a else next(factors) for a in range(rank))

    operand_rule = ", ".join(map(format_factors, (array.ndim for array in arrays), is_batched))
    result_rule = ", ".join(format_factors(rank, True) for rank in result_ranks)
    call = custom_partitioning(jax.jit(run_flat))  # it rejects constants outside a nested `jit`
    call.def_partition(
        partition,
        decode_shardings=False,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        sharding_rule=f"{operand_rule} -> {result_rule}",
    )
    return list(call(*arrays))


def select_by_sharding(
    preferred: Callable[..., list[Array]],
    fallback: Callable[..., list[Array]],
    operands: Sequence[Any],
    shardable_axes: Any,
) -> list[Array]:
    """Returns the results of `preferred` if XLA shards only `shardable_axes` of the operands.

    Automatic shardings are known only when XLA partitions the program. The condition becomes a
    constant then, and XLA removes the other computation. It would keep both branches of a `cond`,
    if either has a collective.

    Args:
        preferred: a function of `operands`.
        fallback: gives the results otherwise.
        operands: pytrees of arrays.
        shardable_axes: a pytree prefix of `operands`, whose leaves are sets of axes.
    """
    arrays = jax.tree.leaves(operands)
    allowed_axes = jax.tree.leaves(jax.tree.broadcast(shardable_axes, tuple(operands)))

    def partition(mesh: jax.sharding.Mesh, types: _Types, _: Any) -> tuple[Any, ...]:
        is_allowed = all(
            count == 1 or axis in axes
            for array, axes in zip(types, allowed_axes, strict=True)
            for axis, count in enumerate(_count_shards(array))
        )
        replicated = GSPMDSharding.get_replicated(types[0].sharding._device_assignment)
        return (
            mesh,
            _remove_mesh(lambda *_: jnp.array(is_allowed)),
            replicated,
            tuple(x.sharding for x in types),
        )

    factors = (f"f{index}" for index in itertools.count())
    rule = ", ".join(" ".join(itertools.islice(factors, array.ndim)) for array in arrays)
    probe = custom_partitioning(lambda *_: jnp.array(True))
    probe.def_partition(
        partition,
        decode_shardings=False,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        sharding_rule=f"{rule} -> ",
    )
    is_preferred, pairs = (
        probe(*arrays),
        zip(preferred(*operands), fallback(*operands), strict=True),
    )
    return [jax.lax.select(is_preferred, *pair) for pair in pairs]


def add_placeholder_devices(context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """Returns a context in which `partition_over_batch` can be lowered. Only their count is used.

    JAX passes the real devices on request, but then rejects any program with more than one mesh.
    """
    axes: Any = context.module_context.axis_context
    devices = tuple(jax.devices("cpu")[:1]) * axes.num_devices
    axes = dataclasses.replace(axes, device_assignment=devices, abstract_mesh=None)
    return context.replace(module_context=context.module_context.replace(axis_context=axes))


def _remove_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function of shards, which is traced during compilation under the caller's mesh."""

    def run_without_mesh(*shards: Array) -> Any:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return function(*shards)

    return run_without_mesh


def _count_shards(array: jax.ShapeDtypeStruct) -> Sequence[int]:
    """Returns the number of shards along each axis."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    return (
        sharding.tile_assignment_dimensions()[: array.ndim]
        if sharding.is_tiled()
        else [1] * array.ndim
    )


def _count_batch_shards(array: jax.ShapeDtypeStruct) -> int:
    return int(_count_shards(array)[0])


def _shard_like_batch(batch: jax.ShapeDtypeStruct, rank: int) -> GSPMDSharding:
    """Returns a sharding that splits only the first axis, as `batch` does. Rank 0 replicates."""
    devices, shard_count = batch.sharding._device_assignment, _count_batch_shards(batch)
    if shard_count == 1 or rank == 0:
        return GSPMDSharding.get_replicated(devices)
    # The order of the devices is kept, so those that split a later axis now hold replicas.
    proto = batch.sharding._to_xla_hlo_sharding(batch.ndim).to_proto()
    replica_count = len(devices) // shard_count
    proto.replicate_on_last_tile_dim = replica_count > 1
    replicas = [replica_count] if replica_count > 1 else []
    proto.tile_assignment_dimensions = [shard_count, *[1] * (rank - 1), *replicas]
    return GSPMDSharding(devices, proto)
