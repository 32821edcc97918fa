"""A safetensors file of named arrays and a description, with a version and checksums."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from lutjax.core.checksums import compute_checksums, view_as_bytes
from lutjax.storage.atomic import check_regular_file, replace_atomically

VERSION = 2
MAX_DESCRIPTION_BYTES, MAX_DEPTH = 32 * 2**20, 256
_TOO_DEEP_MESSAGE = f"is nested more than {MAX_DEPTH} levels deep, which is the format's limit"

# Other dtypes are stored as bytes, because safetensors cannot return them to NumPy.
_NATIVE_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64", "complex64"}
_NATIVE_DTYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def write_file(path: Path, description: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes the file atomically.

    Raises:
        ValueError: if the description exceeds a limit, or `path` is a pipe or a device.
    """
    checksums = compute_checksums(arrays)
    index = {name: [a.dtype.name, a.shape, checksums[name]] for name, a in arrays.items()}
    if _is_too_deep(description):
        raise make_depth_error(path)
    text = json.dumps({**description, "arrays": index})
    if len(text) > MAX_DESCRIPTION_BYTES:
        raise ValueError(f"Cannot write {path}: {_describe_size_limit(text)}.")
    metadata = {"format": "lutjax", "format_version": str(VERSION), "description": text}
    metadata["description_sha256"] = hashlib.sha256(text.encode()).hexdigest()
    tensors = {
        k: a if a.dtype.name in _NATIVE_DTYPES else view_as_bytes(a) for k, a in arrays.items()
    }
    with replace_atomically(path) as temporary_path:
        try:
            safetensors.numpy.save_file(tensors, temporary_path, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}") from error


def read_file(path: Path) -> tuple[int, Any, dict[str, np.ndarray], dict[str, str]]:
    """Returns the version, description, arrays and verified checksums of a file of any version."""
    check_regular_file(path)
    with path.open("rb") as raw:
        start = raw.read(2**16)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            version, description = _parse_metadata(path, file.metadata() or {})
            try:
                index = description.pop("arrays")
                expected = {name: checksum for name, (_, _, checksum) in index.items()}
                arrays = {
                    name: view_as_bytes(file.get_tensor(name)).view(jnp.dtype(dtype)).reshape(shape)
                    for name, (dtype, shape, _) in index.items()
                }
            except (AttributeError, KeyError, TypeError, ValueError):
                raise make_corruption_error(
                    path, "its description lacks a valid index of arrays"
                ) from None
    except safetensors.SafetensorError as error:
        # The header follows its length, and may be what is damaged.
        if start[8:9] == b"{" or b"lutjax" in start:
            raise make_corruption_error(path, f"safetensors says: {error}") from None
        raise _make_file_type_error(
            path, "it has another format, or is truncated before its header"
        ) from None
    checksums = compute_checksums(arrays)
    if corrupted := [name for name in arrays if checksums[name] != expected[name]]:
        raise make_corruption_error(path, f"the checksum of {corrupted[0]} does not match")
    return version, description, arrays, checksums


def _parse_metadata(path: Path, metadata: Mapping[str, str]) -> tuple[int, Any]:
    if metadata.get("format") != "lutjax":
        raise _make_file_type_error(path, "it is a safetensors file without lutjax's metadata")
    version, text = metadata.get("format_version", ""), metadata.get("description", "")
    if version.isdecimal() and float(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, from a newer lutjax. This one reads up to "
            f"version {VERSION}: upgrade it."
        )
    if version == str(VERSION) and len(text) > MAX_DESCRIPTION_BYTES:
        raise ValueError(f"Cannot read {path}: {_describe_size_limit(text)}.")
    is_intact = hashlib.sha256(text.encode()).hexdigest() == metadata.get("description_sha256")
    if version not in map(str, range(1, VERSION + 1)) or not is_intact:
        cause = "its version, or the checksum of its description, does not match"
        raise make_corruption_error(path, cause)
    try:
        description = json.loads(text)
        if _is_too_deep(description):
            raise RecursionError
    except RecursionError:
        raise make_corruption_error(path, f"its description {_TOO_DEEP_MESSAGE}") from None
    except ValueError as error:
        raise make_corruption_error(path, f"its description is not JSON: {error}") from None
    return int(version), description


def _is_too_deep(description: Any) -> bool:
    level = [description]
    for _ in range(MAX_DEPTH):
        containers = (x for x in level if isinstance(x, dict | list | tuple))
        children = (x.values() if isinstance(x, dict) else x for x in containers)
        if not (level := list(itertools.chain.from_iterable(children))):
            return False
    return True


def _describe_size_limit(text: str) -> str:
    return (
        f"its description has {len(text):,} bytes, and the format's limit is "
        f"{MAX_DESCRIPTION_BYTES:,}. Keep large data in arrays, not in settings"
    )


def make_depth_error(path: Path) -> ValueError:
    return ValueError(f"Cannot write {path}: a container or a setting {_TOO_DEEP_MESSAGE}.")


def make_corruption_error(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is truncated or corrupted ({cause}). Copy or save it again.")


def _make_file_type_error(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is not a lutjax file: {cause}. load reads what lutjax.save wrote.")
