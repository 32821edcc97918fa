"""Shows what a long call is doing, on a terminal or in a notebook, and stops it after Ctrl-C."""

import contextlib
import contextvars
import dataclasses
import signal
import sys
import threading
import time
from collections.abc import Collection, Iterator

from tqdm import tqdm

_DELAY_SECONDS, _REFRESH_SECONDS = 1.0, 0.5
_NOTEBOOK_PACKAGES = "ipykernel", "google.colab"
_STAGE_FORMAT = "{desc} [{elapsed}]"
_COUNT_FORMAT = "{desc} {n}/{total} |{bar:20}| [{elapsed}]"


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread would outlive the call


@dataclasses.dataclass
class _Progress:
    """The state of one call. `stage` has its description, its steps done and its step count."""

    stage: tuple[str, int, int] = "tracing", 0, 0
    is_interrupted: bool = False


_PROGRESS = contextvars.ContextVar[_Progress | None]("progress", default=None)


def set_stage(description: str, done_count: int = 0, total_count: int = 0) -> None:
    """Reports progress to the enclosing `show_progress`, if there is one.

    Raises:
        KeyboardInterrupt: if an earlier one was caught or ignored.
    """
    if progress := _PROGRESS.get():
        progress.stage = description, done_count, total_count
    _check_interrupt()


def track_steps[T](description: str, steps: Collection[T]) -> Iterator[T]:
    """Yields `steps`, and reports each as progress."""
    for index, step in enumerate(steps):
        set_stage(description, index, len(steps))
        yield step


def _check_interrupt() -> None:
    if (progress := _PROGRESS.get()) and progress.is_interrupted:
        raise KeyboardInterrupt


@contextlib.contextmanager
def show_progress(title: str) -> Iterator[None]:
    """Shows the stage and the elapsed time on one line of stderr, which is erased at the end."""
    token, is_done = _PROGRESS.set(progress := _Progress()), threading.Event()
    # In a thread, because one compilation can block the caller for many seconds.
    arguments = title, progress, is_done
    thread = threading.Thread(target=_draw, args=arguments, name="lutjax progress", daemon=True)
    try:
        with _record_interrupts(progress):
            if _is_interactive():
                thread.start()
            yield
    finally:
        is_done.set()
        _PROGRESS.reset(token)
        if thread.is_alive():
            thread.join()


def _is_interactive() -> bool:
    if type(sys.stderr).__module__.startswith(_NOTEBOOK_PACKAGES):
        return True
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is None, or closed
        return False


def _draw(title: str, progress: _Progress, is_done: threading.Event) -> None:
    start = time.time()
    if is_done.wait(_DELAY_SECONDS):
        return
    with _ProgressBar(desc=title, bar_format=_STAGE_FORMAT, leave=False, dynamic_ncols=True) as bar:
        bar.start_t = start  # type: ignore[attr-defined]
        while not is_done.is_set():
            description, bar.n, bar.total = progress.stage
            bar.bar_format = _COUNT_FORMAT if bar.total else _STAGE_FORMAT
            bar.set_description_str(f"{title}: {description}")
            is_done.wait(_REFRESH_SECONDS)


@contextlib.contextmanager
def _record_interrupts(progress: _Progress) -> Iterator[None]:
    """Makes sure that Ctrl-C ends the block with `KeyboardInterrupt`.

    Python ignores one that is raised in a finalizer or in JAX's garbage collection callback. XLA
    converts one in a host callback to its own error, which the planner takes for a failing rewrite.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def handle_interrupt(*_: object) -> None:
        progress.is_interrupted = True
        raise KeyboardInterrupt

    try:
        signal.signal(signal.SIGINT, handle_interrupt)
        yield
    except Exception:
        _check_interrupt()
        raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    _check_interrupt()
