"""The interface between a kernel and the target that compiles it."""

import abc
import warnings
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

from lutjax.codegen.values import Value


class KernelUnavailableError(Exception):
    """A kernel does not support its arguments, or this machine. The message says why."""


def warn_about_fallback(reason: str) -> str:
    """Warns that a kernel which should work does not, and returns `reason`."""
    warnings.warn(f"lutjax runs plain JAX in place of a kernel, because {reason}.", stacklevel=1)
    return reason


class Stage(NamedTuple):
    """Independent work items. A stage starts when all items of the one before it are done.

    Attributes:
        item_count: the number of items.
        item_cost: the estimated nanoseconds for one item, which decide the number of threads.
        run: emits the code for a loop over some consecutive item indices.
    """

    item_count: Value | int
    item_cost: Value | int
    run: Callable[[Iterable[Value]], None]


class Kernel(abc.ABC):
    """A hashable description of a computation on buffers. Equal kernels are compiled once.

    Attributes:
        has_static_widths: if false, the size of no buffer's last axis is static.
        compiles_quickly: whether to omit most of LLVM's passes, because a model has many such
            kernels.
    """

    has_static_widths: ClassVar[bool] = True
    compiles_quickly: ClassVar[bool] = False

    @abc.abstractmethod
    def list_stages(self, operands: Any, results: Any) -> list[Stage]:
        """Returns the stages, given pytrees of `Buffer`. It is called once for each function.

        Only the size of a buffer's last axis is static, so the code serves every batch and length.
        """
