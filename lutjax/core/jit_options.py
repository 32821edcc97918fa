"""The options of `jax.jit` that select donated and static arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from lutjax.core.errors import UsageError
from lutjax.core.settings import compute_value_key

type ArgumentIndices = int | Sequence[int] | None
type ArgumentNames = str | Iterable[str] | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _StaticArgument:
    key: Hashable
    value: Any = dataclasses.field(compare=False)


class PartitionedArguments(NamedTuple):
    """A call's arguments as a pytree. The donated ones come first, by index and by name."""

    donated: tuple[dict[int, Any], dict[str, Any]]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def merge(self) -> tuple[list[Any], dict[str, Any]]:
        """Returns the original `args` and `kwargs`."""

        def unwrap_static(argument: Any) -> Any:
            return argument.value if isinstance(argument, _StaticArgument) else argument

        args = [unwrap_static(self.donated[0].get(i, x)) for i, x in enumerate(self.args)]
        return args, {name: unwrap_static(x) for name, x in self.kwargs.items()} | self.donated[1]


class ArgumentSelector:
    """Selects arguments by index or name. As in `jax.jit`, each defaults to the other."""

    def __init__(
        self, function: Callable[..., Any], indices: ArgumentIndices, names: ArgumentNames
    ) -> None:
        self._indices = {indices} if isinstance(indices, int) else set(indices or ())
        self._names = {names} if isinstance(names, str) else set(names or ())
        if (indices is None) != (names is None):
            for index, parameter in enumerate(_get_parameters(function)):
                is_selected = index in self._indices or parameter.name in self._names
                if is_selected and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                    self._indices.add(index)
                    self._names.add(parameter.name)

    def select(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[int, Any], dict[str, Any]]:
        return (
            {i % len(args): args[i] for i in self._indices if -len(args) <= i < len(args)},
            {name: kwargs[name] for name in self._names if name in kwargs},
        )


def _get_parameters(function: Callable[..., Any]) -> Iterable[inspect.Parameter]:
    try:
        return inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()


def partition_arguments(
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    static: ArgumentSelector,
    donated: ArgumentSelector | None,
) -> PartitionedArguments:
    """Separates the donated arguments, and moves the static ones into the tree's structure."""
    args, kwargs = list(args), dict(kwargs)
    pairs: Iterable[Any] = zip((args, kwargs), static.select(args, kwargs), strict=True)
    for container, selected in pairs:
        for key, value in selected.items():
            if isinstance(value, jax.Array):
                raise UsageError(
                    f"Argument {key!r} is static, so it cannot be a JAX array. Pass a Python "
                    "value, and mark it as static in any outer jax.jit too."
                )
            container[key] = _StaticArgument(compute_value_key(value), value)
    by_index, by_name = donated.select(args, kwargs) if donated else ({}, {})
    for index in by_index:
        args[index] = None
    for name in by_name:
        del kwargs[name]
    return PartitionedArguments((by_index, by_name), args, kwargs)
