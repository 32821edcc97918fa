"""Treats a Keras 3 model as a function of its variables, without importing Keras."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from lutjax.core.errors import UsageError


def is_keras_layer(node: object) -> bool:
    """Returns whether `node` is a Keras layer, which includes models."""
    return (keras := sys.modules.get("keras")) is not None and isinstance(node, keras.layers.Layer)


def get_keras_variables(model: Any) -> dict[str, Any]:
    """Returns the variables of `model` by their Keras path, in an order that its code determines.

    Raises:
        UsageError: if Keras uses another backend, or the model is not built.
    """
    if (backend := sys.modules["keras"].backend.backend()) != "jax":
        raise UsageError(
            f"Keras uses the backend {backend!r}, and lutjax needs Keras 3 on JAX. Set the "
            "environment variable KERAS_BACKEND=jax before keras is imported."
        )
    if not model.built:
        raise UsageError(f"The Keras model {model.name!r} is not built. Call it on an input first.")
    variables: dict[str, Any] = {}
    for index, variable in enumerate({id(v): v for v in model.variables}.values()):
        variables[variable.path + f"#{index}" * (variable.path in variables)] = variable
    return variables


def get_keras_weights(model: Any) -> list[jax.Array]:
    return [variable.value for variable in get_keras_variables(model).values()]


@contextlib.contextmanager
def bind_keras_weights(model: Any, weights: Sequence[jax.Array]) -> Iterator[None]:
    """Makes `model` read `weights` in place of its variables.

    Raises:
        UsageError: if a variable is assigned meanwhile.
    """
    variables = get_keras_variables(model)
    mapping = list(zip(variables.values(), weights, strict=True))
    with sys.modules["keras"].StatelessScope(mapping) as scope:
        initial = {path: scope.get_current_value(v) for path, v in variables.items()}
        yield
    if paths := [p for p, v in variables.items() if scope.get_current_value(v) is not initial[p]]:
        raise UsageError(
            f"The Keras model assigns to {paths[0]}, and lutjax cannot keep that change. It "
            "must be in inference mode (training=False), and have no stateful recurrent layer and "
            "no layer that draws from a SeedGenerator."
        )
