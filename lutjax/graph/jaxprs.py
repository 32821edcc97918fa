"""The only module that uses JAX's jaxpr interfaces, which change between versions."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core, source_info_util
from jax.sharding import AbstractMesh
from jax.tree_util import PyTreeDef

from lutjax.ops.common.config import (
    disable_runtime_checks,
    get_opaque_primitive_flags,
    use_transparent_primitives,
)
from lutjax.ops.common.noinline import NOINLINE_NAME
from lutjax.ops.common.xla_convolution import crop_negative_padding
from lutjax.sharding.arrays import is_traced

Equation = core.JaxprEqn
Primitive = core.Primitive
jaxpr_as_function = core.jaxpr_as_fun
Jaxpr = core.Jaxpr

# The equation parameters that specify the sharding of a result.
SHARDING_PARAMS = frozenset({"sharding", "out_sharding"})

# Effects that are not observable outside the program. JAX exports none of these classes.
_INTERNAL_EFFECTS = frozenset(
    {"ReadEffect", "WriteEffect", "AccumEffect", "InternalMutableArrayEffect", "NamedAxisEffect"}
)
# Packages whose stack frames are not user code.
LIBRARIES = ("jax", "flax", "equinox", "haiku", "keras", "lutjax")


def trace_function(function: Callable[..., Any], *arguments: Any) -> tuple[Jaxpr, PyTreeDef]:
    """Returns the jaxpr of `function`, and the tree structure of its result."""

    def trace() -> tuple[Jaxpr, PyTreeDef]:
        # JAX caches traces by function object, with the arrays that it closed over at the time.
        trees = []

        def run_flat(*arguments: Any) -> list[Any]:
            leaves, tree = jax.tree.flatten(function(*arguments))
            trees.append(tree)
            return leaves

        return jax.make_jaxpr(run_flat)(*arguments), trees[0]

    if get_opaque_primitive_flags():
        # A function may use a feature that only the opaque primitives have.
        with contextlib.suppress(Exception), use_transparent_primitives():
            return trace()
    return trace()


def get_primitive_name(equation: Equation) -> str:
    """Returns the primitive's name. Hijax operations share one, so their class name is used."""
    operation = equation.params.get("_prim")
    return equation.primitive.name if operation is None else type(operation).__name__.lower()


def get_opaque_bodies(equation: Equation) -> list[Jaxpr]:
    """Returns the jaxprs inside a hijax operation. They can be read, but not replaced."""
    params = getattr(equation.params.get("_prim"), "params", {})
    candidates = (getattr(param, "jaxpr", param) for param in params.values())
    return [candidate for candidate in candidates if isinstance(candidate, core.Jaxpr)]


def has_external_effects(equation: Equation) -> bool:
    """Returns whether `equation` or one of its bodies calls the host, prints or raises."""
    return any(type(effect).__name__ not in _INTERNAL_EFFECTS for effect in equation.effects)


def is_ref(aval: object) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def is_literal(atom: object) -> bool:
    return isinstance(atom, core.Literal)


def get_inlined_body(equation: Equation) -> Jaxpr | None:
    """Returns the jaxpr that can replace an equation, or None.

    That is the expansion of a `tile`, or the body of a `jit` without sharding, layout or metadata.
    """
    params, context = equation.params, equation.ctx
    if equation.primitive.name == "tile":
        return _expand_tile(equation)
    # From jax 0.12.2, `compute_on` is a separate primitive.
    is_annotated = getattr(context, "compute_type", None) or context.xla_metadata
    if equation.primitive.name != "jit" or is_annotated:
        return None
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    is_sharded = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    is_noinline = params["name"] == NOINLINE_NAME
    return None if is_sharded or any(layouts) or is_noinline else params["jaxpr"]


def _expand_tile(equation: Equation) -> Jaxpr | None:
    """Returns a `tile` as a broadcast and a reshape, or None if it is not supported."""
    variables: list[Any] = [*equation.invars, *equation.outvars]
    (aval, output_aval), repeats = (v.aval for v in variables), equation.params["reps"]
    if equation.params.keys() != {"reps"} or aval.sharding.mesh.explicit_axes:
        return None
    shape, operand_axes = list[int](), list[int]()
    for repeat_count, size in zip(repeats, aval.shape, strict=True):
        shape += [repeat_count, size] if repeat_count != 1 and size != 1 else [repeat_count * size]
        operand_axes.append(len(shape) - 1)

    def tile(operand: Array) -> Array:
        with use_equation_context(equation):
            repeated = lax.broadcast_in_dim(operand, shape, operand_axes)
            return lax.reshape(repeated, output_aval.shape)

    return trace_function(tile, aval)[0]


def get_subjaxprs(param: object) -> Iterator[Jaxpr]:
    """Yields the jaxprs in one parameter of an equation."""
    for item in param if isinstance(param, tuple) else (param,):
        if isinstance(item, core.Jaxpr):
            yield item


def bind_equation(equation: Equation, inputs: Sequence[Array]) -> Sequence[Array]:
    """Runs `equation` on `inputs`, with its original name stack and source location."""
    primitive, params = equation.primitive, equation.params
    with use_equation_context(equation):
        if primitive.name == "conv_general_dilated":
            axes = params["dimension_numbers"].lhs_spec[2:]
            x, padding = crop_negative_padding(
                inputs[0], axes, params["padding"], params["lhs_dilation"]
            )
            inputs, params = (x, inputs[1]), params | {"padding": padding}
        result = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return result if primitive.multiple_results else [result]


def bind_on_current_mesh(equation: Equation, inputs: Sequence[Array]) -> Sequence[Array]:
    """Runs an equation that has no body on the current mesh, instead of its original mesh."""
    primitive, mesh = equation.primitive, jax.sharding.get_abstract_mesh()
    params = equation.params | dict.fromkeys(SHARDING_PARAMS & equation.params.keys())
    with use_equation_context(equation), _use_mesh(mesh):
        if get_primitive_name(equation) == "ldexp":  # its parameters fix the operands' shapes
            return [jnp.ldexp(*inputs)]
        result = primitive.bind(*inputs, **params)
    return result if primitive.multiple_results else [result]


@contextlib.contextmanager
def _use_mesh(mesh: AbstractMesh) -> Iterator[None]:
    # JAX rejects a direct switch between meshes of different sizes.
    use_abstract_mesh = jax.sharding.use_abstract_mesh
    with use_abstract_mesh(AbstractMesh((), ())), use_abstract_mesh(mesh):
        yield


@contextlib.contextmanager
def use_equation_context(equation: Equation) -> Iterator[None]:
    """Gives new operations the name stack, source location and context of `equation`."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        yield


@contextlib.contextmanager
def suspend_tracing() -> Iterator[None]:
    """Allows concrete arrays to be created and read while a function is being traced."""
    with jax.core.eval_context(), disable_runtime_checks():
        yield


def is_compiling() -> bool:
    """Returns whether the caller runs under `jit`, which traces even operations on constants."""
    with disable_runtime_checks():
        return is_traced(jnp.zeros(()) + 0)
