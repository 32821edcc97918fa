"""Settings: the values that are compiled into a program, and so must be compared by value."""

import array
import collections
import dataclasses
import enum
import functools
import hashlib
import numbers
import sys
import types
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any

import jax
import numpy as np

from lutjax.core.errors import UsageError
from lutjax.core.flax_modules import is_linen

_PRIMITIVE_TYPES = (bool, int, str, bytes, type(None))
_DATA_TYPES = (numbers.Number, str, bytes, np.generic, np.ndarray, jax.Array, list, tuple, dict)
_CONTAINER_TYPES = (dict, list, tuple)
_ARRAY_TYPES = (jax.Array, jax.Ref, memoryview, array.array)
_ARRAY_PROTOCOLS = ("__array__", "__jax_array__", "__dlpack__")
# Their other objects, such as meshes, paths and loggers, keep caches and handles in attributes.
_OPAQUE_PACKAGES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy"}


class _ArrayFoundError(Exception):
    pass


class _Identity:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


def compute_value_key(value: object) -> Hashable:
    """Returns a snapshot that is equal for equal values of equal types, at any depth.

    Functions are compared by identity, as `jax.jit` compares them. Classes and modules are
    compared by identity and by their public data.
    """
    return _compute_key(value, allows_arrays=True, ancestors=[])


def compute_setting_key(value: object, description: str) -> Hashable:
    """Like `compute_value_key`, for a value that would not be traced.

    Args:
        value: the setting.
        description: names it in the error, such as "The keyword config".

    Raises:
        UsageError: if it holds an array, which would be compiled in as a constant.
    """
    try:
        return _compute_key(value, allows_arrays=False, ancestors=[])
    except _ArrayFoundError:
        raise UsageError(
            f"{description} is a {type(value).__name__}, which holds arrays but is not a pytree of "
            "JAX or NumPy arrays, so later changes to them would be ignored. Pass the arrays in "
            "a dict, list or tuple, or register the class with jax.tree_util.register_dataclass."
        ) from None


def copy_containers(value: Any) -> Any:
    """Copies the built-in containers in a value. Other objects may be compared by identity."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    return type(value)(map(copy_containers, value)) if type(value) in (list, tuple, set) else value


def _compute_key(value: Any, allows_arrays: bool, ancestors: list[int]) -> Any:
    value_type = type(value)
    if value_type in _PRIMITIVE_TYPES or value_type is _Identity:
        return value_type, value
    if isinstance(value, types.FunctionType | enum.Enum):
        return _Identity(value)
    if isinstance(value, int | float | complex | str | np.generic):
        return value_type, repr(value)  # NaN equals itself, and -0.0 differs from 0.0
    has_protocol = any(hasattr(value_type, name) for name in _ARRAY_PROTOCOLS)
    if isinstance(value, _ARRAY_TYPES) or has_protocol:
        if not allows_arrays:
            raise _ArrayFoundError
        if not isinstance(value, np.ndarray):
            return _Identity(value)
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if id(value) in ancestors:
        return ancestors.index(id(value))
    if (children := _get_children(value)) is None:
        return (value_type, value) if isinstance(value, Hashable) else _Identity(value)
    ancestors.append(id(value))
    keys = [_compute_key(child, allows_arrays, ancestors) for child in children]
    ancestors.pop()
    is_unordered = isinstance(value, Set | Mapping) and not isinstance(value, dict)
    return value_type, frozenset(keys) if is_unordered else tuple(keys)


def _get_children(value: Any) -> Iterable[object] | None:
    """Returns the values that make up a value, or None if it is opaque."""
    if isinstance(value, jax.tree_util.PyTreeDef):
        return value.node_data(), value.children()
    if isinstance(value, type | types.ModuleType):
        return _Identity(value), *_get_public_data(value)
    if isinstance(value, Mapping | list | tuple | set | frozenset | collections.deque | bytearray):
        items = value.items() if isinstance(value, Mapping) else value
        is_subclass = isinstance(value, dict | list | tuple) and type(value) not in _CONTAINER_TYPES
        return (*items, *_get_attributes(value)) if is_subclass else items
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if is_linen(value):  # its other attributes hold a serial number
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    is_opaque = type(value).__module__.partition(".")[0] in _OPAQUE_PACKAGES
    if is_opaque and isinstance(value, Hashable):
        leaves, tree = jax.tree.flatten(value)
        return None if jax.tree_util.treedef_is_leaf(tree) else (tree, leaves)
    return _get_attributes(value) or ([] if dataclasses.is_dataclass(value) else None)


def _get_public_data(namespace: type | types.ModuleType) -> list[tuple[str, object]]:
    """Returns the public data attributes of a user's class or module, which may be a config."""
    scopes = namespace.__mro__[::-1] if isinstance(namespace, type) else [namespace]
    return [
        (name, member)
        for scope in scopes
        if getattr(scope, "__module__", scope.__name__).partition(".")[0] not in _OPAQUE_PACKAGES
        for name, member in vars(scope).items()
        if not name.startswith("_") and (member is None or isinstance(member, _DATA_TYPES))
    ]


def _get_attributes(value: object) -> list[tuple[str, object]]:
    value_type = type(value)
    slots = (
        name
        for base in value_type.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    )
    attributes = dict(_get_public_data(value_type)) | {
        name: getattr(value, name, None) for name in slots
    }
    attributes |= getattr(value, "__dict__", {})
    return [
        (name, attribute)
        for name, attribute in attributes.items()
        if not isinstance(getattr(value_type, name, None), functools.cached_property)
    ]
