"""What `optimize` did to each layer, and why."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from lutjax.core.summary import format_bytes, format_html, format_text

# Imports of Matplotlib and `core.plots` are deferred: they are slow, and a server never needs them.
if TYPE_CHECKING:
    from matplotlib.figure import Figure

UNTIMED_REASON = "no speedup is certain without timing, which a multi-process job does not do"


@dataclasses.dataclass(frozen=True)
class Entry:
    """One layer that a rule matched or nearly matched.

    Attributes:
        rule: the rule's class name.
        layer: the layer's parameter path, or else its source line.
        applied: whether the layer is rewritten.
        reason: why, or why not.
        speedup: the original's time divided by the rewrite's, at the example's shape, or None if
            not timed. Layers that share precomputed data are timed together.
        bytes: the size of the layer's precomputed data, even if the layer was rejected; 0 if it
            could have none.
        error: the maximum difference from the original, divided by the layer's largest output, or
            None if not compared. For an approximate rule, the ratio of their root mean squares.
        details: metrics that are specific to the rule.
        seconds: the original layer's time at the example's shape, or None if it was not measured.
            Layers that are timed together have equal parts of their time.
    """

    rule: str
    layer: str
    applied: bool
    reason: str
    speedup: float | None = None
    bytes: int = 0
    error: float | None = None
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seconds: float | None = None

    def decline(self, reason: str) -> "Entry":
        """Returns the entry for a rewrite that was accepted, and later dropped for `reason`."""
        details = {**self.details, "form": None}
        return dataclasses.replace(self, applied=False, reason=reason, details=details)


@dataclasses.dataclass(frozen=True)
class Decision:
    """The decision for one layer, with its measurements. `form` is None if it was rejected."""

    reason: str
    form: str | None = None
    speedup: float | None = None
    error: float | None = None
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seconds: float | None = None

    def divide_time(self, layer_count: int) -> "Decision":
        """Returns the decision for each of `layer_count` layers that were timed together."""
        return dataclasses.replace(self, seconds=self.seconds and self.seconds / layer_count)

    def add_details(self, summary: str, details: Mapping[str, Any]) -> "Decision":
        """Returns the decision with an approximate rule's metrics, and `summary` in its reason."""
        reason, error = f"{self.reason}; {summary}", details.get("relative_error")
        return dataclasses.replace(self, reason=reason, error=error, details=details)

    def to_entry(self, rule: str, layer: str, byte_count: int, details: Mapping[str, Any]) -> Entry:
        applied, details = self.form is not None, {**details, **self.details, "form": self.form}
        metrics = self.speedup, byte_count, self.error, details, self.seconds
        return Entry(rule, layer, applied, self.reason, *metrics)


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Sequence[Entry]):
    """A sequence of entries. It prints as a summary of one screen, and as HTML in a notebook.

    Attributes:
        speedup: the whole function's time divided by that of `apply`, at the example's shape, or
            None if it was not timed.
        seconds: the whole function's original time, or None likewise.
    """

    entries: Sequence[Entry]
    speedup: float | None = None
    seconds: float | None = None

    @property
    def bytes(self) -> int:
        """The memory that the rewrites add to the weights."""
        return sum(entry.bytes for entry in self.entries if entry.applied)

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | Sequence[Entry]:
        return self.entries[index]

    def __repr__(self) -> str:
        return format_text(self)

    def _repr_html_(self) -> str:
        table = format_html(self)
        if not self._plottable_entries:
            return table
        from lutjax.core.plots import render_html

        return f"{table}\n{render_html(self.plot())}"

    def plot(self) -> "Figure":
        """Returns a Matplotlib figure of each PruneHead trade-off and each SkipZeros mask."""
        if not (entries := self._plottable_entries):
            raise ValueError(
                "There is nothing to plot: no head was calibrated, and no layer skips zeros."
            )
        from lutjax.core.plots import plot_layers

        return plot_layers([(entry.layer, entry.details) for entry in entries])

    @property
    def _plottable_entries(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.details.keys() & {"trade_off", "mask"}]


def describe_memory_shortage(required_bytes: float, free_bytes: float) -> str:
    """Returns the report reason for a layer that does not fit in `memory_limit`."""
    return (
        f"its precomputed data needs {format_bytes(required_bytes)}, and memory_limit leaves "
        f"{format_bytes(free_bytes)}; raise memory_limit, or free the device's memory"
    )
