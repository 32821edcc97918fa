"""Collects the input rows of a head while the function runs, including inside loops."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from lutjax.core.progress import set_stage
from lutjax.graph.nesting import rebuild_enclosing_nodes
from lutjax.graph.nodes import Graph
from lutjax.graph.replay import Replacement
from lutjax.methods.head.pattern import Head
from lutjax.ops.common.config import use_op_config
from lutjax.planning.calibration import (
    MAX_REPEAT_RATIO,
    CalibrationData,
    CalibrationItem,
    ComputeFunction,
)
from lutjax.sharding.arrays import copy_to_host, run_with_auto_axes
from lutjax.sharding.collector import HostCallbackCollector

type HeadFinder = Callable[[Graph], Sequence[Head]]

# Bounds the memory of one run of the whole function, which computes every logit.
_MAX_LOGITS_PER_BATCH = 2**24


class RowSource(NamedTuple):
    """An item of calibration data, and the rows that were collected from it.

    Attributes:
        row_count: the number of rows that the item produced, including duplicates.
        row_slice: the range of its new, distinct rows among all the collected rows.
    """

    item: CalibrationItem
    row_count: int
    row_slice: slice


def collect_rows(
    find_heads: HeadFinder,
    calibration: CalibrationData,
    items: Iterable[CalibrationItem],
    max_rows: int,
    progress_title: str,
) -> tuple[list[np.ndarray], list[RowSource]]:
    """Returns up to `max_rows` distinct, finite input rows in order, and their sources.

    Rows are deduplicated because padding would repeat one row many times.
    """
    collector = HostCallbackCollector()

    def trace_heads(graph: Graph, compute: ComputeFunction) -> list[dict[str, Any]]:
        return [_trace_rows(head, compute, collector) for head in find_heads(graph)]

    run_item = calibration.compile_function(trace_heads)
    distinct_rows: dict[bytes, np.dtype] = {}  # the buffer and dtype of each row
    sources: list[RowSource] = []
    row_budget = MAX_REPEAT_RATIO * max_rows
    for item in items:
        set_stage(progress_title, len(distinct_rows), max_rows)
        results = run_item(item)
        arrays = [rows for _, rows in collector.take(results)]
        arrays[:0] = (copy_to_host(result["rows"]) for result in results if "rows" in result)
        start, row_count = len(distinct_rows), sum(map(len, arrays))
        for array in arrays:
            rows = np.asarray(array, np.result_type(np.float32, array.dtype))
            for row in rows[np.isfinite(rows).all(1)]:
                if len(distinct_rows) < max_rows:
                    distinct_rows[row.tobytes()] = row.dtype
        sources.append(RowSource(item, row_count, slice(start, len(distinct_rows))))
        row_budget -= max(row_count, 8)
        if len(distinct_rows) == max_rows or row_budget <= 0:
            break
    return [np.frombuffer(buffer, dtype) for buffer, dtype in distinct_rows.items()], sources


def split_large_batches(
    find_heads: HeadFinder, calibration: CalibrationData
) -> Iterator[CalibrationItem]:
    """Yields the calibration items, split where possible so that their logits fit in memory."""

    def count_logits(item: CalibrationItem) -> int:
        return sum(math.prod(head.output.shape) for head in find_heads(calibration.get_graph(item)))

    def slice_batch(item: CalibrationItem, batch_size: int, rows: slice) -> CalibrationItem:
        get_rows = operator.itemgetter(rows)
        return jax.tree.map(lambda x: get_rows(x) if x.shape[:1] == (batch_size,) else x, item)

    for item in calibration:
        logit_count = count_logits(item)
        batch_size = next((array.shape[0] for array in jax.tree.leaves(item) if array.ndim), 1)
        max_chunk_size = max(batch_size * _MAX_LOGITS_PER_BATCH // max(logit_count, 1), 1)
        # A power of two is likely to divide the batch size, which saves a compilation.
        chunk_size = 2 ** int(math.log2(max_chunk_size))
        try:
            is_separable = chunk_size < batch_size and (
                count_logits(slice_batch(item, batch_size, slice(chunk_size))) * batch_size
                == logit_count * chunk_size
            )
        except ValueError:  # the first axis is not a batch axis
            is_separable = False
        if is_separable:
            for start in range(0, batch_size, chunk_size):
                yield slice_batch(item, batch_size, slice(start, start + chunk_size))
        else:
            yield item


def _trace_rows(
    head: Head, compute: ComputeFunction, collector: HostCallbackCollector
) -> dict[str, Any]:
    """Returns the input rows of a top-level head, under the key "rows".

    A nested head sends its rows to `collector` instead. The outputs of its outermost enclosing node
    are then returned under "results", so that the node runs.
    """
    inputs = head.hidden, *head.slice_starts

    @use_op_config()
    def read_rows(*arrays: Array) -> Array:
        return head.read_rows(dict(zip(inputs, arrays, strict=True)))

    if not head.node.parent_node:
        return {"rows": run_with_auto_axes(read_rows, *compute(inputs, ()))}
    inputs = (*inputs, head.weights)

    def send_rows_and_run(*arrays: Array) -> Sequence[Array]:
        collector.send(None, run_with_auto_axes(read_rows, *arrays))
        values = dict(zip(inputs, arrays, strict=True))
        return head.node.run(*(values[value] for value in head.node.inputs))

    replacement = Replacement(inputs, head.node.outputs, send_rows_and_run)
    outputs = head.node.enclosing_nodes[-1].outputs
    return {"results": compute(outputs, rebuild_enclosing_nodes([replacement]))}
