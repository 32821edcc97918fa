"""Keeps Python's full garbage collections short while many traces are made."""

import contextlib
import gc
from collections.abc import Iterator

# Python 3.12 starts with a few hundred frozen objects.
_MAX_FROZEN_AT_START = 1000


@contextlib.contextmanager
def freeze_heap() -> Iterator[None]:
    """Hides the existing objects from the collector during the block.

    After Keras or PyTorch is imported, each full collection takes about half a second.
    """
    if gc.get_freeze_count() > _MAX_FROZEN_AT_START:  # unfreezing would undo the application's own
        yield
        return
    try:
        gc.freeze()
        yield
    finally:
        gc.unfreeze()
