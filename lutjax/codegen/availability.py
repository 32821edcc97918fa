"""What decides, on every target, whether kernels run: a switch, and a test in a subprocess."""

import hashlib
import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import platformdirs

from lutjax._version import __version__
from lutjax.codegen.kernel import KernelUnavailableError

DISABLE_VARIABLE = "LUTJAX_DISABLE_KERNELS"
_SELF_TEST_TIMEOUT_SECONDS = 300


def are_kernels_enabled() -> bool:
    return os.environ.get(DISABLE_VARIABLE, "0") in ("", "0")


def check_kernels_enabled() -> None:
    if not are_kernels_enabled():
        raise KernelUnavailableError(f"{DISABLE_VARIABLE} is set")


def run_self_test(
    command: Sequence[str], device_key: object, variables: Mapping[str, str], stores_failure: bool
) -> str:
    """Returns why `command` fails, or "". It runs in a subprocess, since it may crash.

    Args:
        command: exits with 0 if the test passes.
        device_key: identifies the device in the user's cache directory, which keeps a pass.
        variables: added to the environment.
        stores_failure: whether that directory keeps a failure too.
    """
    versions = list(map(importlib.metadata.version, ("jaxlib", "llvmlite")))
    key = repr((__version__, versions, sys.executable, device_key))
    path = platformdirs.user_cache_path("lutjax") / hashlib.sha256(key.encode()).hexdigest()[:16]
    try:
        if path.is_file():
            return path.read_text("utf-8")
        package_parent = str(Path(__file__).parents[2])
        python_path = os.pathsep.join([package_parent, *filter(None, sys.path)])
        process = subprocess.run(
            command,
            env={**os.environ, **variables, "PYTHONPATH": python_path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SELF_TEST_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return repr(error)
    failure = ""
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2][:200]
        failure = f"exit status {process.returncode}, {last_line!r}"
        if not stores_failure:
            return failure
        failure += f"; delete {path} to run it again"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed, because an empty file means a pass.
        (temporary_path := path.with_suffix(f".{os.getpid()}")).write_text(failure, "utf-8")
        temporary_path.replace(path)
    except OSError:
        pass  # the next process runs it again
    return failure
