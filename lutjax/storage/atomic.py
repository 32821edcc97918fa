"""Replaces a file atomically, and removes what an earlier, killed writer left behind."""

import contextlib
import hashlib
import math
import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

_PREFIX = ".lutjax-unfinished-"
# A lock may not reach the other hosts of a network file system, so their directories expire by age.
_MAX_AGE_SECONDS = 24 * 3600


def check_regular_file(path: Path) -> None:
    """Raises if something other than a regular file is at `path`."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Pass the path of a file.")
    if path.exists() and not path.is_file():
        raise ValueError(
            f"{path} is a pipe, a socket or a device. Pass the path of a regular file."
        )


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, whose file replaces `path` if the block succeeds."""
    check_regular_file(path)
    if not (path := path.resolve()).parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its directory does not exist.")
    prefix = f"{_PREFIX}{hashlib.sha256(platform.node().encode()).hexdigest()[:8]}-"
    with (
        _lock_and_clean(path.parent, prefix),
        tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as directory,
    ):
        new_path, default_mode_path = Path(directory, "new"), Path(directory, "mode")
        yield new_path
        with new_path.open("r+b") as file:
            os.fsync(file.fileno())
        default_mode_path.touch()  # safetensors would let only the owner read the file
        shutil.copymode(path if path.is_file() else default_mode_path, new_path)
        new_path.replace(path)


@contextlib.contextmanager
def _lock_and_clean(directory: Path, host_prefix: str) -> Iterator[None]:
    """Holds a shared lock on `directory`. First removes stale files, if no other writer has it."""
    with contextlib.ExitStack() as stack:
        _remove_directories(directory.glob(f"{_PREFIX}{'[0-9a-f]' * 8}-*/"), _MAX_AGE_SECONDS)
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # some file systems have no locks
                stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove_directories(directory.glob(f"{host_prefix}*/"), -math.inf)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield


def _remove_directories(directories: Iterable[Path], min_age_seconds: float) -> None:
    for directory in directories:
        with contextlib.suppress(OSError):  # its writer may have just finished
            if time.time() - directory.stat().st_mtime > min_age_seconds:
                shutil.rmtree(directory)
