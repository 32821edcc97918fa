"""Splits calls, loops and branches into their bodies, and runs them with other bodies."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lutjax.graph import jaxprs
from lutjax.ops.common.config import use_transparent_primitives

_CALL_PRIMITIVES = ("remat2", "custom_jvp_call", "custom_vjp_call")
_REBUILDABLE_PRIMITIVES = ("scan", "while", "cond", "remat2")
# They run their bodies as ordinary jaxprs, and depend only on the bodies' types.
_ENTERED_PRIMITIVES = (
    *_CALL_PRIMITIVES,
    *_REBUILDABLE_PRIMITIVES,
    "jit",
    "closed_call",
    "shard_map",
)

type _BodyFunction = Callable[..., Sequence[Array]]
# The iteration index, which is None in a loop without `max_iterations`, and the carries.
type _LoopState = tuple[Array | None, list[Array]]


class Body(NamedTuple):
    """One body of a call or control-flow equation.

    Attributes:
        jaxpr: the body.
        operand_indices: for each input of `jaxpr`, the index of the equation's matching operand.
        invariant_count: the number of leading inputs that equal their operand in every iteration.
    """

    jaxpr: jaxprs.Jaxpr
    operand_indices: Sequence[int]
    invariant_count: int


def is_call(equation: jaxprs.Equation) -> bool:
    """Returns whether `equation` runs its single body exactly once and returns its outputs."""
    return equation.primitive.name in _CALL_PRIMITIVES


def can_rebuild(equation: jaxprs.Equation) -> bool:
    """Returns whether its new bodies may close over other arrays, such as precomputed data."""
    params = equation.params
    # JAX's public API can set neither of these parameters.
    has_private_params = params.get("differentiated") or params.get("branches_platforms")
    return equation.primitive.name in _REBUILDABLE_PRIMITIVES and not has_private_params


def can_change_bodies(equation: jaxprs.Equation) -> bool:
    """Returns whether `run_with_bodies` supports `equation`."""
    return equation.primitive.name in _ENTERED_PRIMITIVES


def get_bodies(equation: jaxprs.Equation) -> list[Body]:
    """Returns the bodies of a call or a rebuildable equation, and `[]` for any other equation."""
    name, params, indices = equation.primitive.name, equation.params, range(len(equation.invars))
    if is_call(equation):
        [jaxpr] = (body for param in params.values() for body in jaxprs.get_subjaxprs(param))
        return [Body(jaxpr, indices, len(indices))]
    if not can_rebuild(equation):
        return []
    if name == "cond":
        return [Body(branch, indices[1:], len(indices) - 1) for branch in params["branches"]]
    if name == "scan":
        return [Body(params["jaxpr"], indices, len(params["ft_in"].unpack()[0]))]
    cond_nconsts, body_nconsts = params["cond_nconsts"], params["body_nconsts"]
    carry_indices = indices[cond_nconsts + body_nconsts :]
    return [
        Body(params["cond_jaxpr"], [*indices[:cond_nconsts], *carry_indices], cond_nconsts),
        Body(params["body_jaxpr"], indices[cond_nconsts:], body_nconsts),
    ]


def _run_while_loop(
    condition: _BodyFunction,
    body: _BodyFunction,
    initial_carries: Sequence[Array],
    max_iterations: int | None,
) -> list[Array]:
    """Runs a loop with the semantics of the `while` primitive, and returns the final carries.

    Under `vmap` the predicate has the carries' leading axes. The loop then runs while any element
    is true, and the carries of the other elements keep their values.

    Args:
        condition: maps the carries to a list that contains the predicate.
        body: maps the carries to the list of updated carries.
        initial_carries: the carries before the first iteration.
        max_iterations: the iteration limit, or None for no limit.
    """
    initial_carries = list(initial_carries)
    predicate_shape = jax.eval_shape(lambda carries: condition(*carries)[0], initial_carries).shape

    def should_continue(state: _LoopState) -> Array:
        iteration, carries = state
        [predicate] = condition(*carries)
        predicate = predicate.any() if predicate_shape else predicate
        if iteration is None or max_iterations is None:
            return predicate
        return predicate & (iteration < max_iterations)

    def run_iteration(state: _LoopState) -> _LoopState:
        iteration, carries = state
        updated = list(body(*carries))
        if predicate_shape:
            [predicate], axes = condition(*carries), range(len(predicate_shape))
            updated = [
                lax.select(lax.broadcast_in_dim(predicate, old.shape, axes), new, old)
                for new, old in zip(updated, carries, strict=True)
            ]
        return None if iteration is None else iteration + 1, updated

    first_iteration = None if max_iterations is None else jnp.int32(0)
    return lax.while_loop(should_continue, run_iteration, (first_iteration, initial_carries))[1]


@use_transparent_primitives()
def run_with_bodies(
    equation: jaxprs.Equation,
    run_body: Callable[[jaxprs.Jaxpr, Sequence[Array]], Sequence[Array]],
    operands: Sequence[Array],
    extra_xs: Sequence[Array] = (),
    max_iterations: int | None = None,
) -> Sequence[Array]:
    """Runs `equation` with each of its bodies replaced by a function of the same types.

    Args:
        equation: an equation that `can_change_bodies` accepts.
        run_body: takes one of the equation's jaxprs and its inputs, and returns its outputs.
        operands: the arrays of the equation's operands.
        extra_xs: additional arrays for a `scan` to iterate over. Its body takes their slices last.
        max_iterations: the iteration limit of a `while`, or None for no limit.
    """

    def close_over_invariants(body: Body) -> _BodyFunction:
        invariants = [operands[index] for index in body.operand_indices[: body.invariant_count]]
        return lambda *arrays: run_body(body.jaxpr, [*invariants, *arrays])

    def retrace_param(param: object) -> object:
        if type(param) is tuple:
            return tuple(map(retrace_param, param))
        if not isinstance(param, jaxprs.Jaxpr):
            return param
        # The inner `jit` holds the constants, because some primitives allow none in their bodies.
        function = jax.jit(lambda arrays: run_body(param, arrays))
        return jaxprs.trace_function(function, param.in_avals)[0]

    name, params = equation.primitive.name, equation.params
    if name != "shard_map" and not can_rebuild(equation):
        with equation.ctx.manager:
            params = {key: retrace_param(param) for key, param in params.items()}
        return jaxprs.bind_equation(equation.replace(params=params), operands)
    bodies = list(map(close_over_invariants, get_bodies(equation)))
    with jaxprs.use_equation_context(equation):
        if name == "shard_map":
            options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
            shard_map = jax.shard_map(axis_names=params["newly_manual_axes"], **options)
            return shard_map(lambda *arrays: tuple(run_body(params["jaxpr"], arrays)))(*operands)
        if name == "cond":
            return lax.switch(operands[0], bodies)
        if name == "while":
            initial_carries = operands[params["cond_nconsts"] + params["body_nconsts"] :]
            return _run_while_loop(bodies[0], bodies[1], initial_carries, max_iterations)
        if name == "remat2":
            prevent_cse = params["prevent_cse"] is not False
            return jax.checkpoint(bodies[0], prevent_cse=prevent_cse, policy=params["policy"])()
        constant_count, carry_count, _ = map(len, params["ft_in"].unpack())

        def run_step(carries: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
            results = list(bodies[0](*carries, *slices))
            return results[:carry_count], results[carry_count:]

        initial_carries = list(operands[constant_count : constant_count + carry_count])
        xs = [*operands[constant_count + carry_count :], *extra_xs]
        options = {option: params[option] for option in ("length", "reverse", "unroll")}
        if xs:
            del options["length"]
        final_carries, ys = lax.scan(run_step, initial_carries, xs, **options)
        return [*final_carries, *ys]
