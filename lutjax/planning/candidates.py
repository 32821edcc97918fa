"""Keeps the precomputed data of alternative groups within the memory limit while they are tried."""

from collections.abc import Callable, Mapping
from typing import Any

from lutjax.planning.measurement import Speedups, get_original_seconds
from lutjax.planning.rules import RewriteGroup

# Candidates up to this total size exist together, so that their timings are interleaved.
_MAX_BATCH_BYTES = 2**24


class CandidateData:
    """Precomputes on demand, after freeing the data of the groups in other batches.

    Args:
        byte_counts: the size of each group's data. The cost model prefers the first group.
        memory_limit: the bytes that are free.
        precompute: returns the data of a group.
    """

    def __init__(
        self,
        byte_counts: Mapping[RewriteGroup, int],
        memory_limit: float,
        precompute: Callable[[RewriteGroup], Any],
    ) -> None:
        self._precompute, self._data = precompute, dict[RewriteGroup, Any]()
        self._batches: list[list[RewriteGroup]] = []
        max_bytes = min(memory_limit, _MAX_BATCH_BYTES)
        for group in byte_counts:
            if (
                self._batches
                and sum(map(byte_counts.__getitem__, [group, *self._batches[-1]])) <= max_bytes
            ):
                self._batches[-1].append(group)
            else:
                self._batches.append([group])

    def get_precomputed(self, group: RewriteGroup) -> Any:
        if group not in self._data:
            [batch] = (batch for batch in self._batches if group in batch)
            self._data = {other: data for other, data in self._data.items() if other in batch}
            self._data[group] = self._precompute(group)
        return self._data[group]

    def measure_speedups(
        self,
        measure: Callable[[Mapping[str, Any]], dict[str, float]],
        group_by_form: Mapping[str, RewriteGroup],
    ) -> dict[str, float]:
        """Calls `measure` with the data of each form, batch by batch, and merges the results.

        A batch that raises is omitted, unless all do.
        """
        speedups, seconds = dict[str, float](), None
        # The preferred group is last, so its data is seldom computed twice.
        for batch in reversed(self._batches):
            forms = {form: group for form, group in group_by_form.items() if group in batch}
            try:
                result = measure({form: self.get_precomputed(x) for form, x in forms.items()})
            except Exception:
                if batch is self._batches[0] and not speedups:
                    raise
            else:
                speedups, seconds = result | speedups, get_original_seconds(result)
        return Speedups(speedups, seconds) if seconds else speedups
