"""Settings and containers as JSON. Reading imports nothing, and looks up no function by name."""

import enum
import functools
import json
import numbers
import operator
import re
import sys
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from lutjax.core.errors import describe_error
from lutjax.core.settings import compute_value_key
from lutjax.methods.head.rule import PruneHead
from lutjax.methods.lookup.rule import Lookup
from lutjax.methods.strides.rule import SplitStrides
from lutjax.methods.zeros.rule import SkipZeros
from lutjax.ops import NormBand, Sampling

# The public classes that a file can hold, by their name in it, and their stored arguments.
_APPROXIMATE_ARGUMENTS = "where force agreement max_error seed threshold"
_PUBLIC_CLASSES: dict[str, tuple[type, str]] = {
    "Lookup": (Lookup, "where force table_dtype"),
    "SplitStrides": (SplitStrides, "where force"),
    "PruneHead": (
        PruneHead,
        f"{_APPROXIMATE_ARGUMENTS} top_k max_kl preset max_dissimilarity band cluster_size",
    ),
    "SkipZeros": (SkipZeros, f"{_APPROXIMATE_ARGUMENTS} pattern stride radius criterion"),
    "NormBand": (NormBand, "width least_share step sub_bands"),
    "Sampling": (Sampling, "pattern stride radius criterion"),
}
_BUILT_IN_CLASSES = {"list": list, "tuple": tuple, "dict": dict, "NoneType": type(None)}


class MissingValueError(LookupError):
    """A value that the file cannot restore, so the caller must supply it."""


def encode_value(value: Any) -> Any:
    """Returns JSON data. JSON scalars and lists are unchanged; others become `{kind: content}`."""
    if isinstance(value, enum.Enum):
        return {"enum": [_get_class_name(type(value)), value.name]}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, re.Pattern) and isinstance(value.pattern, str):
        return {"pattern": [value.pattern, int(value.flags)]}
    if isinstance(value, np.generic):
        return encode_value(value.item())
    if isinstance(value, numbers.Real):
        return float(value)
    if type(value) is list:
        return list(map(encode_value, value))
    if type(value) in (tuple, set, frozenset):
        return {type(value).__name__: encode_value(list(value))}
    if type(value) is dict:
        return {"dict": [[encode_value(key), encode_value(item)] for key, item in value.items()]}
    for kind, (public_class, arguments) in _PUBLIC_CLASSES.items():
        if type(value) is public_class:
            return {kind: {name: encode_value(getattr(value, name)) for name in arguments.split()}}
    if isinstance(value, np.ndarray | jax.Array) and isinstance(value.dtype, np.dtype):
        return {"array": [encode_value(value.tolist()), value.dtype.name]}
    if isinstance(value, PyTreeDef):
        return {"tree": encode_tree(value)}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, type(jnp.float32)) or any(value is t for t in np.sctypeDict.values()):
        return {"scalar type": np.dtype(value).name}
    if tree := encode_tree(jax.tree.structure(value)):
        return {"pytree": [tree, encode_value(jax.tree.leaves(value))]}
    return {"unsaved": f"a {type(value).__name__}"}


def encode_setting(value: Any) -> Any:
    """Like `encode_value`. A value that would not come back equal is marked as unsaved."""
    data = encode_value(value)
    try:
        restored = decode_setting(json.loads(json.dumps(data)))
    except MissingValueError as error:
        return {"unsaved": str(error).partition(", which")[0]}
    is_restored = compute_value_key(restored) == compute_value_key(value)
    return data if is_restored else {"unsaved": f"a {type(value).__name__}"}


def decode_setting(data: Any) -> Any:
    """Like `decode_value`, for a user's value. Raises MissingValueError on any failure."""
    try:
        return decode_value(data)
    except (MissingValueError, RecursionError):
        raise
    except Exception as error:
        raise MissingValueError(
            f"a value, which cannot be restored ({describe_error(error)})"
        ) from error


def decode_value(data: Any) -> Any:
    if not isinstance(data, dict):
        return list(map(decode_value, data)) if isinstance(data, list) else data
    ((kind, content),) = data.items()
    match kind:
        case "enum":
            members = _find_imported_class(content[0], enum.Enum)
            if not issubclass(members, enum.Flag):
                return members[content[1]]
            names = content[1].split("|") if content[1] else ()
            return functools.reduce(operator.or_, (members[name] for name in names), members(0))
        case "tree":
            return decode_tree(content)
        case "tuple" | "set" | "frozenset":
            return {"tuple": tuple, "set": set, "frozenset": frozenset}[kind](decode_value(content))
        case "pattern":
            return re.compile(*content)
        case "dict":
            return dict(decode_value(content))
        case "array":
            return np.array(decode_value(content[0]), jnp.dtype(content[1]))
        case "dtype":
            return jnp.dtype(content)
        case "scalar type":
            return getattr(jnp, jnp.dtype(content).name)
        case "pytree":
            return decode_tree(content[0]).unflatten(decode_value(content[1]))
        case "unsaved":
            raise MissingValueError(f"{content}, which a file cannot hold")
    if kind not in _PUBLIC_CLASSES:
        raise ValueError(f"{kind!r} is not a known rule or kind of value")
    public_class, _ = _PUBLIC_CLASSES[kind]
    return public_class(**{name: decode_value(item) for name, item in content.items()})


def encode_tree(tree: PyTreeDef) -> list[Any] | None:
    """Encodes a leaf as null, and a container as `[class, auxiliary data, *children]`."""
    if not (node := tree.node_data()):
        return None
    node_type, aux_data = node
    aux_data = node_type._fields if _is_named_tuple(node_type) else aux_data
    return [_get_class_name(node_type), encode_value(aux_data), *map(encode_tree, tree.children())]


def decode_tree(data: list[Any] | None) -> PyTreeDef:
    if data is None:
        return jax.tree.structure(0)
    name, encoded_aux_data, *encoded_children = data
    node_type: Any = _BUILT_IN_CLASSES.get(name) or _find_imported_class(name, object)
    aux_data = decode_value(encoded_aux_data)
    if _is_named_tuple(node_type):
        if aux_data != node_type._fields:
            raise MissingValueError(
                f"a {name} with the fields {aux_data}, which has other fields here"
            )
        aux_data = None
    registry, children = jax.tree_util.default_registry, list(map(decode_tree, encoded_children))
    if not jax.tree_util.is_tree_node(node_type):
        raise MissingValueError(f"the class {name}, which is not a pytree here")
    return PyTreeDef.from_node_data_and_children(registry, (node_type, aux_data), children)


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _get_class_name(cls: type) -> str:
    is_built_in = cls in _BUILT_IN_CLASSES.values()
    return cls.__name__ if is_built_in else f"{cls.__module__}:{cls.__qualname__}"


def _find_imported_class(name: str, base: type) -> Any:
    """Returns the subclass of `base` that `name`, of the form `module:qualname`, refers to.

    If that module lacks it, returns the only imported class with that qualified name: the script
    that was `__main__` when saving may be an imported module when loading.
    """
    module_name, _, qualified_name = name.partition(":")

    def find_classes(modules: Iterable[object]) -> set[type]:
        members = list(modules)
        for part in qualified_name.split("."):
            members = [getattr(member, "__dict__", {}).get(part) for member in members]
        return {cls for cls in members if isinstance(cls, type) and issubclass(cls, base)}

    classes = find_classes([sys.modules.get(module_name)]) or find_classes(sys.modules.values())
    if len(classes) != 1:
        cause = (
            "has a name that several imported classes have" if classes else "is not imported here"
        )
        raise MissingValueError(f"the class {name}, which {cause}")
    return classes.pop()


def encode_type(array: Any) -> dict[str, Any]:
    """Encodes the abstract value of an array: its shape, dtype, weak type and sharding."""
    aval = jax.typeof(array)
    axes = encode_value(list(aval.sharding.spec)) if any(aval.sharding.spec) else []
    return {"shape": aval.shape, "dtype": aval.dtype.name, "weak": aval.weak_type, "axes": axes}


def decode_type(data: Any) -> jax.ShapeDtypeStruct:
    """Inverts `encode_type`. The sharding is kept if the current mesh has its explicit axes."""
    name = data["dtype"]
    if name.startswith("key<") and name not in _get_key_dtypes():
        raise ValueError(f"random keys of the type {name} are not built into JAX")
    dtype = _get_key_dtypes()[name] if name.startswith("key<") else jnp.dtype(name)
    axes, mesh_axes = decode_value(data["axes"]), jax.sharding.get_abstract_mesh().explicit_axes
    spec = jax.P(*axes) if mesh_axes and {*jax.tree.leaves(axes)} <= {*mesh_axes} else None
    return jax.ShapeDtypeStruct(data["shape"], dtype, sharding=spec, weak_type=data["weak"])


@functools.cache
def _get_key_dtypes() -> dict[str, Any]:
    names = "threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg"
    return {dtype.name: dtype for dtype in map(jax.random.key_dtype, names)}
