"""Decides which of the inputs of `optimize` are weights, arrays and settings, by tracing."""

import contextlib
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import flax.errors
import jax
import numpy as np
from jax.tree_util import KeyPath

from lutjax.core.arguments import NotAnArrayError, convert_to_array, stack_sequences
from lutjax.core.errors import UsageError
from lutjax.core.fallbacks import find_required_fallbacks
from lutjax.core.model import Model, is_array, split_abstract_params, split_params
from lutjax.graph.fingerprint import compute_fingerprint
from lutjax.graph.nodes import Graph


class Binding(NamedTuple):
    """A model with its weights by path, its example `(args, kwargs)`, and their trace."""

    model: Model
    weights: dict[str, jax.Array]
    arguments: Any
    graph: Graph


def bind_model(
    function: Callable[..., Any], params: Any, arguments: Any, settings: Mapping[str, Any]
) -> Binding:
    """Traces a function as `jax.jit` would, with two exceptions where that is impossible.

    A sequence of numbers becomes an array, and a Python number in `params` becomes a setting.

    Raises:
        ValueError: if the function cannot be traced.
    """
    _, leaves = split_abstract_params(params)
    # Scalars with the same name, such as every Dropout's `p`, are decided together to save traces.
    scalar_names = {p: p.rpartition("/")[2] for p, leaf in leaves.items() if not is_array(leaf)}
    sequences = _find_number_sequences(arguments)

    def try_binding(fallbacks: frozenset[Any], traced: Callable[..., Any] = function) -> Binding:
        traced_paths = {path for path, name in scalar_names.items() if name not in fallbacks}
        structure, weights = split_params(params, traced_paths)
        arrays = jax.tree.map(convert_to_array, stack_sequences(arguments, fallbacks))
        graph, _ = Model(traced, structure, settings).trace(list(weights.values()), *arrays)
        return Binding(Model(function, structure, settings), weights, arrays, graph)

    list_paths = frozenset(path for path, sequence in sequences.items() if type(sequence) is list)

    def call_with_proxies(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        arrays = args, {name: value for name, value in kwargs.items() if name not in settings}
        args, kwargs = jax.tree.map_with_path(
            lambda path, array: _ListProxy(array) if path in list_paths else array, arrays
        )
        return function(params, *args, **kwargs, **settings)

    if list_paths:
        with contextlib.suppress(Exception):  # the search below raises any error that remains
            # The traces differ if the function treats a list differently from an array.
            bindings = try_binding(list_paths, call_with_proxies), try_binding(list_paths)
            if len({compute_fingerprint(b.graph.outputs, b.graph.inputs) for b in bindings}) == 1:
                return bindings[1]
    try:
        return find_required_fallbacks(
            [*sequences, *dict.fromkeys(scalar_names.values())], try_binding
        )
    except (UsageError, NotAnArrayError):
        raise
    except Exception as error:
        raise ValueError(
            f"optimize could not trace the function. {_get_remedy(error)}\n"
            f"{type(error).__name__}: {error}"
        ) from error


def _get_remedy(error: Exception) -> str:
    if isinstance(error, flax.errors.ModifyScopeVariableError) and '"cache"' in str(error):
        return (
            "The model updates a cache. Pass it as an argument, and return it: let fn(params, "
            "cache, x) return model.apply({'params': params, **cache}, x, mutable=['cache'])."
        )
    if isinstance(error, flax.errors.InvalidRngError | flax.errors.ModifyScopeVariableError):
        return (
            "The model seems to be in training mode: it draws random numbers or updates its "
            "statistics. Disable it, for example with kwargs={'train': False}."
        )
    if isinstance(error, jax.errors.JAXTypeError):
        return (
            "It must work under jax.jit. Positional arguments are traced as arrays, so pass flags "
            "by name: kwargs={'train': False}."
        )
    return (
        "Check that fn(params, *example, **kwargs) runs under jax.jit. A list of arrays is passed "
        "on as a list; np.stack makes it a batch."
    )


def _find_number_sequences(arguments: Any) -> dict[KeyPath, Any]:
    """Returns the outermost lists and plain tuples that hold nothing but numbers, by path."""

    def is_sequence(path: KeyPath, node: Any) -> bool:
        return len(path) >= 2 and _is_number_sequence(node)

    nodes = jax.tree.leaves_with_path(arguments, is_sequence, is_leaf_takes_path=True)
    return {path: node for path, node in nodes if type(node) in (list, tuple)}


def _is_number_sequence(node: Any) -> bool:
    if type(node) not in (list, tuple) or not node:
        return False
    return all(isinstance(x, numbers.Number | np.bool_) or _is_number_sequence(x) for x in node)


class _ListProxy:
    """A list substitute that supports only `len` and conversion to an array.

    If a function traces with it, the function uses the list as an array. Detecting that with the
    list itself would trace one operation for each element.
    """

    def __init__(self, array: jax.Array) -> None:
        self._array = array

    def __jax_array__(self) -> jax.Array:
        return self._array

    def __len__(self) -> int:
        return len(self._array)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def _raise_type_error(self, *_: Any) -> NoReturn:
        raise TypeError("The argument is used as a list.")

    __bool__ = __eq__ = __add__ = __radd__ = __mul__ = __rmul__ = _raise_type_error
    __hash__ = None  # type: ignore[assignment]


jax.tree_util.register_pytree_node(  # type: ignore[type-var]
    _ListProxy, _ListProxy._raise_type_error, _ListProxy._raise_type_error
)
