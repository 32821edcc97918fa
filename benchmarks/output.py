"""Formats benchmark results as a Markdown table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.harness import Result


def format_results(results: Sequence[Result]) -> str:
    """Returns a Markdown table of each implementation's time and lutjax's speedups."""
    names = list(dict.fromkeys(name for result in results for name in result.seconds))
    rows = [
        [
            result.name,
            *(
                _format_number(result.seconds[name] * 1e3) if name in result.seconds else ""
                for name in names
            ),
            f"{_format_number(result.compute_speedup(names[0]))}x",
            f"{_format_number(result.compute_speedup())}x",
        ]
        for result in results
    ]
    headers = ["work", *(f"{name}, ms" for name in names), f"over {names[0]}", "over fastest peer"]
    if any(result.bytes_read for result in results):
        headers.append("GB/s read")
        for row, result in zip(rows, results, strict=True):
            row.append(f"{result.bytes_read / result.seconds['lutjax'] / 1e9:.0f}")
    if any(result.flop_count for result in results):
        headers.append("GFLOP/s")
        for row, result in zip(rows, results, strict=True):
            rate = result.flop_count / result.seconds["lutjax"] / 1e9
            row.append(f"{rate:.0f}" if rate else "")
    return tabulate(rows, headers, "github", disable_numparse=True)


def format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _format_number(value: float) -> str:
    """Formats `value` with three significant digits."""
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def save_plot(results: Sequence[Result], path: Path) -> None:
    """Writes a bar chart of lutjax's speedup over each peer to `path`."""
    figure = Figure(figsize=(8, 1 + 0.42 * len(results)), layout="constrained")
    axes = figure.subplots()
    peers = list(dict.fromkeys(peer for result in results for peer in result.peers))
    height = 0.8 / len(peers)
    for peer_index, peer in enumerate(peers):
        speedups = {
            row_index: result.compute_speedup(peer)
            for row_index, result in enumerate(results)
            if peer in result.peers
        }
        positions = np.array(list(speedups)) - 0.4 + height * (peer_index + 0.5)
        axes.barh(positions, list(speedups.values()), height, label=f"over {peer}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlabel("speed-up of lutjax")
    figure.legend(loc="outside upper center", ncols=len(peers))
    figure.savefig(path, dpi=110)
