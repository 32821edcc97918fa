"""Finds where in the user's code an operation was created."""

import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lutjax.graph import jaxprs


def get_source_line(equations: Sequence[jaxprs.Equation]) -> str:
    """Returns the scope names and the line of user code that created the last of `equations`.

    The others are the calls that contain it, outermost first: a traceback ends at such a call. For
    a model that consists of library code, the result is the scope names or the library's line.
    """
    sources: list[Any] = [equation.source_info for equation in equations]
    scopes = "/".join(
        scope.name
        for source in sources
        for scope in source.name_stack.stack
        if type(scope).__name__ == "Scope"
    )
    frames = [frame for s in reversed(sources) if s.traceback for frame in s.traceback.frames]

    def find_line(excluded_packages: Iterable[str]) -> str | None:
        excluded = _get_package_paths(excluded_packages)
        frame = next((frame for frame in frames if not frame.file_name.startswith(excluded)), None)
        return frame and f"{Path(frame.file_name).name}:{frame.line_num}"

    if line := find_line(jaxprs.LIBRARIES):
        return f"{scopes} ({line})" if scopes else line
    return scopes or find_line(["jax", "lutjax"]) or "an unknown line"


def _get_package_paths(names: Iterable[str]) -> tuple[str, ...]:
    packages = (sys.modules[name] for name in names if name in sys.modules)
    return contextlib.__file__, *(path + os.sep for p in packages for path in p.__path__)
