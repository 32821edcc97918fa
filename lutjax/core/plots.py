"""Plots of the measurements of the approximate rules."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def plot_layers(layers: Sequence[tuple[str, Mapping[str, Any]]]) -> Figure:
    """Returns a figure with one subplot for each pair of a layer's name and its report details."""
    column_count = min(len(layers), 3)
    row_count = math.ceil(len(layers) / column_count)
    figure = Figure(figsize=(1 + 4 * column_count, 3.2 * row_count), layout="constrained")
    for index, (title, details) in enumerate(layers, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.set_title(title, parse_math=False, fontsize="medium")
        (_plot_mask if "mask" in details else _plot_trade_off)(axes, details)
    return figure


def _plot_mask(axes: Axes, details: Mapping[str, Any]) -> None:
    """Plots the percentage of channels skipped at each position; in 3-D, of the middle slice."""
    mask = 100 * details["mask"]
    pixels = mask[len(mask) // 2] if mask.ndim == 3 else mask.reshape(-1, mask.shape[-1])
    image = axes.imshow(pixels, vmin=0, vmax=100, aspect="auto" if mask.ndim == 1 else None)
    axes.set(xlabel=details["sampling"], yticks=[])
    axes.figure.colorbar(image, label="channels skipped, %")


def _plot_trade_off(axes: Axes, details: Mapping[str, Any]) -> None:
    metric = details["judged_by"]
    points = [(100 * point["work"], 100 * point[metric]) for point in details["trade_off"]]
    axes.plot(*zip(*points, strict=True), "o-", label="settings tried, on a sample")
    selected = 100 * details["work"], 100 * details[metric]
    axes.plot(*selected, "*", markersize=14, label="chosen, on all held-out rows")
    axes.axhline(100 * details["target"], color="grey", linestyle=":", label="target")
    axes.set(
        xlabel="estimated work, % of the dense product", ylabel=f"{metric.replace('_', ' ')}, %"
    )
    axes.locator_params(nbins=5)
    axes.legend()


def render_html(figure: Figure) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=90)
    data = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="What each layer trades for speed" src="data:image/png;base64,{data}">'
