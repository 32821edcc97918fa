"""An op: a hashable description of a computation, whose implementation is chosen at lowering.

Calling an op binds one JAX primitive. That primitive holds the rules for `vmap` and derivatives, so
an implementation needs none.
"""

import abc
import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.ops.common.config import use_op_config
from lutjax.ops.common.partitioning import add_placeholder_devices, partition_over_batch
from lutjax.ops.common.target import PORTABLE, Target, get_default_target, get_lowering_target
from lutjax.ops.common.verification import verify_cuda_kernel
from lutjax.sharding.arrays import shard_map_over_batch


class Implementation(NamedTuple):
    """One way to compute an op.

    Attributes:
        run: maps `(op, *operands)` to the list of results.
        platform: the only platform that it is for, if there is one.
        is_kernel: whether it calls generated code. `run` then raises `KernelUnavailableError` for
            what it cannot compute, and the next implementation runs.
    """

    run: Callable[..., list[Array]]
    platform: str | None = None
    is_kernel: bool = False

    def supports(self, target: Target) -> bool:
        is_for_platform = self.platform in (None, target.platform)
        return is_for_platform and (not self.is_kernel or target.has_kernels)


class BatchAxis(enum.Enum):
    """Whether the first axis of an operand is the batch axis."""

    ABSENT = enum.auto()
    PRESENT = enum.auto()
    BROADCASTABLE = enum.auto()  # present, or of size 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op(abc.ABC):
    """A computation from pytrees of arrays to a list of arrays.

    Attributes:
        form: the name of the implementation to run, or None for the best one on the target.
        implementations: by name, the best first. The last is plain JAX, and supports everything.
        has_dynamic_loop: whether `jax.vmap` of the plain JAX implementation would be slow.
    """

    implementations: ClassVar[Mapping[str, Implementation]] = {}
    has_dynamic_loop: ClassVar[bool] = False

    form: str | None = None

    def __call__(self, *operands: Any) -> list[Array]:
        leaves, tree = jax.tree.flatten(operands)
        return _PRIMITIVE.bind(*leaves, op=self, tree=tree)

    @abc.abstractmethod
    def get_result_types(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct | ShapedArray]:
        """Returns the type of each result, given operands whose leaves are abstract."""

    def get_batch_axes(self, *operands: Any) -> Any:
        """Returns a pytree prefix of `operands`, of `BatchAxis`.

        If one is present, items are independent, and every result has the batch axis first.
        """
        return BatchAxis.ABSENT

    def resize_batch(self, batch_size: int) -> "Op":
        """Returns the op for operands with another batch size."""
        return self

    def list_forms(self, target: Target) -> list[str]:
        """Returns the implementations that support this op on `target`, the best first."""
        return [name for name, entry in self.implementations.items() if entry.supports(target)]

    def list_kernel_forms(self) -> list[str]:
        """Returns the forms that call a kernel."""
        return [name for name, entry in self.implementations.items() if entry.is_kernel]

    def list_forms_for(self, target: Target, *operands: Any) -> list[str]:
        """Returns the implementations to try, in order."""
        return [self.form] if self.form else self.list_forms(target)

    def run_form(self, form: str, target: Target, *operands: Any) -> list[Array]:
        return self.implementations[form].run(self, *operands)

    @use_op_config()
    def run(self, target: Target, *operands: Any) -> list[Array]:
        """Traces the implementation for `target`."""
        *first_forms, last_form = self.list_forms_for(target, *operands)
        is_opaque = not set(first_forms).isdisjoint(self.list_kernel_forms())
        if is_opaque and target.is_partitioned:
            # Also if this process has no kernel, so that all processes partition alike.
            run_local = functools.partial(_run_on_one_device, target)
            ranks = [len(result.shape) for result in self.get_result_types(*operands)]
            return partition_over_batch(*self._flatten_call(run_local, operands), ranks)
        for form in first_forms:
            with contextlib.suppress(KernelUnavailableError):
                return self.run_verified(form, target, *operands)
        return self.run_form(last_form, target, *operands)

    def run_verified(self, form: str, target: Target, *operands: Any) -> list[Array]:
        """Like `run_form`. A CUDA kernel must first agree with `run_reference` on the card."""
        if target.has_cuda_kernels and form in self.list_kernel_forms():
            verify_cuda_kernel(self, form, operands)
        return self.run_form(form, target, *operands)

    def run_reference(self, *operands: Any) -> list[Array]:
        return self.run_portable(*operands)

    def make_valid_operands(self, *operands: Any) -> tuple[Any, ...]:
        """Converts random arrays to operands that meet the op's conditions."""
        return operands

    def run_portable(self, *operands: Any) -> list[Array]:
        """Traces the plain JAX implementation, which JAX can transform."""
        return self.run(PORTABLE, *operands)

    def run_sharded(self, mesh_axes: Sequence[str], *operands: Any) -> list[Array]:
        """Calls the op on each device's items, for a batch that is sharded over `mesh_axes`."""
        if not mesh_axes:
            return self(*operands)
        function, leaves, is_batched = self._flatten_call(Op.__call__, operands)
        return shard_map_over_batch(function, mesh_axes, leaves, tuple(is_batched))

    def _flatten_call(
        self, run: Callable[..., list[Array]], operands: Any
    ) -> tuple[Callable[..., list[Array]], list[Array], list[bool]]:
        """Returns `run(op, *operands)` for a shard's leaves, the leaves, and which have a batch."""
        leaves, tree = jax.tree.flatten(operands)
        is_batched = [
            kind is BatchAxis.PRESENT or (kind is BatchAxis.BROADCASTABLE and leaf.shape[0] != 1)
            for leaf, kind in zip(leaves, _list_batch_axes(self, operands), strict=True)
        ]

        def run_shard(*shards: Array) -> list[Array]:
            batch_size = shards[is_batched.index(True)].shape[0]
            return run(self.resize_batch(batch_size), *jax.tree.unflatten(tree, shards))

        return run_shard, leaves, is_batched

    @property
    def is_multilinear(self) -> bool:
        """Whether the results are linear in each operand. The op then computes its tangents."""
        return False

    def optimize_derived(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the function to run for a batched or transposed `run_portable`."""
        return function

    def run_differentiable(self, *operands: Any) -> list[Array]:
        """Computes the results in a way that JAX can differentiate."""
        return self.run_portable(*operands)


def find_fallback_reason(op: Op, *operands: Any) -> str | None:
    """Returns why `op` would run without its kernel on the default device, or None."""
    target = get_default_target()
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    kernel_forms = op.list_kernel_forms() if target.has_kernels else []
    forms = [*op.list_forms_for(target, *types), *op.list_forms(target)]
    forms += kernel_forms if target.has_cpu_kernels and not op.implementations else []
    if form := next((form for form in forms if form in kernel_forms), None):
        try:
            with use_op_config():
                jax.eval_shape(functools.partial(op.run_verified, form, target), *types)
        except KernelUnavailableError as error:
            return str(error)
    return None


def _run_on_one_device(target: Target, op: Op, *shards: Any) -> list[Array]:
    return op.run(Target(target.platform), *shards)


def _list_batch_axes(op: Op, operands: Any) -> list[BatchAxis]:
    return jax.tree.leaves(jax.tree.broadcast(op.get_batch_axes(*operands), operands))


def _replace_items[T](items: Sequence[T], updates: Mapping[int, T]) -> list[T]:
    return [updates.get(index, item) for index, item in enumerate(items)]


def _run_flat(*leaves: Any, op: Op, tree: PyTreeDef) -> list[Array]:
    return op.run_portable(*tree.unflatten(leaves))


def _evaluate_abstract(*avals: ShapedArray, op: Op, tree: PyTreeDef) -> list[ShapedArray]:
    results = op.get_result_types(*tree.unflatten(avals))
    if all(isinstance(result, ShapedArray) for result in results):
        return list(results)  # type: ignore[arg-type]
    is_symbolic = any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape)
    if is_symbolic or any(any(aval.sharding.spec) for aval in avals):
        # Only a trace shows how explicit shardings propagate, or that symbolic sizes are usable.
        return jax.make_jaxpr(functools.partial(_run_flat, op=op, tree=tree))(*avals).out_avals
    template = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    sharding = template.sharding.update(spec=jax.P())
    manual_axes = template.manual_axis_type.update(varying=varying)
    return [
        ShapedArray(result.shape, result.dtype, sharding=sharding, manual_axis_type=manual_axes)
        for result in results
    ]


def _lower(context: mlir.LoweringRuleContext, *values: Any, op: Op, tree: PyTreeDef) -> Any:
    target = get_lowering_target(context)
    if target.has_cpu_kernels and target.is_partitioned:
        context = add_placeholder_devices(context)
    return mlir.lower_fun(lambda *leaves: op.run(target, *tree.unflatten(leaves)))(context, *values)


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, op: Op, tree: PyTreeDef
) -> tuple[list[Array], list[Array]]:
    active = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def run_updated(function: Callable[..., list[Array]], updates: dict[int, Array]) -> list[Array]:
        return function(*tree.unflatten(_replace_items(primals, updates)))

    if op.is_multilinear:
        terms = [run_updated(op, {index: tangent}) for index, tangent in active.items()]
        sums = [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]
        return run_updated(op, {}), sums
    function = functools.partial(run_updated, op.run_differentiable)
    return jax.jvp(function, ({index: primals[index] for index in active},), (active,))


def _transpose(
    cotangents: Sequence[Array | ad.Zero], *operands: Any, op: Op, tree: PyTreeDef
) -> list[Array | None]:
    linear_avals = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def run_transpose(cotangents: list[Array], residuals: Sequence[Any]) -> dict[int, Array]:
        def run_linear(linear: dict[int, Array]) -> list[Array]:
            return _run_flat(*_replace_items(residuals, linear), op=op, tree=tree)

        return jax.linear_transpose(run_linear, linear_avals)(cotangents)[0]

    residuals = _replace_items(operands, dict.fromkeys(linear_avals))
    arrays = list(map(ad.instantiate_zeros, cotangents))
    gradients = op.optimize_derived(run_transpose)(arrays, residuals)
    return [gradients.get(index) for index in range(len(operands))]


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], *, op: Op, tree: PyTreeDef
) -> tuple[list[Array], list[int]]:
    mapped = {
        i: jnp.moveaxis(leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }
    slices = {i: jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for i, array in mapped.items()}
    item_leaves: list[Any] = _replace_items(leaves, slices)
    kinds = _list_batch_axes(op, tree.unflatten(item_leaves))
    if all(kinds[index] is not BatchAxis.ABSENT for index in mapped):
        batch_size = item_leaves[kinds.index(BatchAxis.PRESENT)].shape[0]
        shape = next(iter(mapped.values())).shape[0], batch_size
        merged = [
            _merge_batch_axes(mapped.get(index), leaf, kind, shape)
            for index, (leaf, kind) in enumerate(zip(leaves, kinds, strict=True))
        ]
        results = op.resize_batch(shape[0] * batch_size)(*tree.unflatten(merged))
        results = [result.reshape(*shape, *result.shape[1:]) for result in results]
    elif op.has_dynamic_loop:
        results = lax.map(lambda items: op(*tree.unflatten(_replace_items(leaves, items))), mapped)
    else:
        function = jax.vmap(functools.partial(_run_flat, op=op, tree=tree), tuple(axes))
        results = op.optimize_derived(function)(*leaves)
    return results, [0] * len(results)


def _merge_batch_axes(
    mapped: Array | None, leaf: Array, kind: BatchAxis, shape: tuple[int, int]
) -> Array:
    """Merges the axis of a `vmap` into the batch axis. `shape` has the sizes of both."""
    if mapped is None:
        if kind is BatchAxis.ABSENT or (kind is BatchAxis.BROADCASTABLE and leaf.shape[0] == 1):
            return leaf
        mapped = leaf[None]
    return lax.collapse(jnp.broadcast_to(mapped, (*shape, *mapped.shape[2:])), 0, 2)


_PRIMITIVE = Primitive("lutjax_op")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_run_flat)
_PRIMITIVE.def_abstract_eval(_evaluate_abstract)
mlir.register_lowering(_PRIMITIVE, _lower)
ad.primitive_jvps[_PRIMITIVE] = _differentiate
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
