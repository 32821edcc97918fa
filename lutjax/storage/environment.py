"""The library versions, flags and devices under which a model is traced."""

import contextlib
import platform
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from lutjax.graph import jaxprs
from lutjax.graph.nodes import Graph

_TRACING_FLAGS = (
    "enable_x64",
    "default_matmul_precision",
    "default_prng_impl",
    "softmax_custom_jvp",
)


def get_environment(graph: Graph) -> dict[str, Any]:
    """Returns all that can make the same code trace differently."""
    modules = (sys.modules[name] for name in (*jaxprs.LIBRARIES, "numpy") if name in sys.modules)
    meshes = (node.params["mesh"] for node in graph.walk_all() if node.name == "shard_map")
    return {
        **{module.__name__: getattr(module, "__version__", None) for module in modules},
        **{flag: getattr(jax.config, f"jax_{flag}", None) for flag in _TRACING_FLAGS},
        "python": platform.python_version(),
        "backend": jax.default_backend(),
        "meshes": [
            str(dict(mesh.shape))
            for mesh in dict.fromkeys([jax.sharding.get_abstract_mesh(), *meshes])
        ],
    }


def is_same_environment(saved: Mapping[str, Any], actual: Mapping[str, Any]) -> bool:
    """A library that only one of the two processes has imported cannot have traced the model."""
    return all(actual.get(name, value) == value for name, value in saved.items())


@contextlib.contextmanager
def use_environment(environment: Mapping[str, Any]) -> Iterator[None]:
    """Applies those of an environment's settings that can change within a process."""
    with (
        jax.enable_x64(environment["enable_x64"]),
        jax.default_matmul_precision(environment["default_matmul_precision"]),
    ):
        yield
