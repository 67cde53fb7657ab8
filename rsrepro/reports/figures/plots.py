"""Draw plots from plain numbers and labels. Nothing here reads a run or knows of an experiment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.projections.polar import PolarAxes
from numpy.typing import NDArray

from rsrepro.reports.figures import style
from rsrepro.reports.statistics import Estimate, MeanStd

COCO_SIZE_LIMITS_PX = (32, 96)
MAX_OVERLAID = 4
"""More outlines than this on one radar cannot be followed."""

LOG_SPAN = 10
"""A first epoch's loss can be so many times the last that a linear axis would flatten the rest."""

COST_LOG_SPAN = 8
"""Where the costliest model costs so many times the cheapest, a linear axis would crowd all others together."""

_OURS = {"color": style.BLUE, "marker": "o", "linestyle": "none", "zorder": 3}
_INTERVALS: dict[str, dict[str, Any]] = {
    "Seeds": {"color": style.SKY, "linewidth": 4.5, "solid_capstyle": "butt"},
    "Seeds + images": {"color": style.BLUE, "linewidth": 1, "marker": "|"},
}
_PUBLISHED = {"color": style.VERMILION, "marker": "D", "markerfacecolor": "none", "linestyle": "none", "zorder": 4}


@dataclass(frozen=True)
class Gain:
    """A gain to plot, in percentage points."""

    ours: float | None
    interval: tuple[float, float] | None  # For the seeds alone.
    new_images_interval: tuple[float, float] | None = None
    published: float | None = None
    remark: str = ""

    @classmethod
    def of(cls, ours: Estimate | None, published: float | None = None, remark: str = "") -> "Gain":
        """Convert from fractions."""
        intervals = (ours and ours.interval, ours and ours.new_images_interval)
        these, new = ((100 * ends[0], 100 * ends[1]) if ends else None for ends in intervals)
        return cls(100 * ours.value if ours else None, these, new, published and 100 * published, remark)


def curves_plot(labels: Sequence[str], panels: Mapping[str, Sequence[NDArray]], columns: int, losses: bool) -> Figure:
    """Plot panels that each have a (seeds, epochs) array per model, with NaN where an epoch was not validated."""
    rows = ceil(len(panels) / columns)
    figure = style.canvas(0.6 + 1.9 * rows)
    grid = figure.subplots(rows, columns, sharex=True, squeeze=False)
    for axes, (name, models) in zip(grid.flat, panels.items(), strict=True):
        lines, means = [], []
        for index, values in enumerate(models):
            known = ~np.isnan(values).any(axis=0)
            epochs, mean = np.flatnonzero(known) + 1, values[:, known].mean(axis=0)
            look = style.line_style(index)
            lines += axes.plot(epochs, mean, marker="o" if len(epochs) < 10 else "", markersize=2.5, **look)
            if len(values) > 1:
                spread = values[:, known].std(axis=0, ddof=1)
                axes.fill_between(epochs, mean - spread, mean + spread, color=look["color"], alpha=0.2, linewidth=0)
            means += mean.tolist()
        if losses and means and 0 < LOG_SPAN * min(means) < max(means):
            axes.set(yscale="log", ylim=(min(means) / 1.2, max(means) * 1.2))
            style.plain_log_ticks(axes.yaxis, max(means) / min(means))
            name += " (log scale)"
        else:
            bottom, top = axes.get_ylim()
            axes.set_ylim((max(bottom, 0), top) if losses else (0, min(top, 100)))
        axes.set_ylabel(name)
        axes.locator_params(axis="x", integer=True, nbins=6, steps=[1, 2, 2.5, 5, 10], min_n_ticks=1)
        axes.grid()
    for axes in grid[-1]:
        axes.set_xlabel("Epoch")
    figure.align_ylabels()
    style.add_legend(figure, lines, labels)
    return figure


def precision_recall_plot(labels: Sequence[str], panels: Mapping[str, Sequence[NDArray]]) -> Figure:
    """Plot panels that each have a curve per model: its precision at evenly spaced recalls from 0 to 1."""
    columns = min(len(panels), 3 if len(panels) <= 9 else 4 if len(panels) <= 16 else 5)
    rows = ceil(len(panels) / columns)
    figure = style.canvas(0.8 + 0.15 * (len(labels) // 3) + rows * min(2.6, 5.8 / columns), 7.0 if columns > 1 else 4.5)
    grid = figure.subplots(rows, columns, squeeze=False)
    for place, (axes, (name, curves)) in enumerate(zip(grid.flat, panels.items(), strict=False)):
        lines = [
            axes.plot(np.linspace(0, 100, len(curve)), 100 * curve, linewidth=1, **style.line_style(index))[0]
            for index, curve in enumerate(curves)
        ]
        axes.set(title=style.shortened(name, 100 // max(columns, 2)), xlim=(0, 102), ylim=(-2, 102))
        axes.set(xticks=[0, 50, 100], yticks=[0, 50, 100])
        axes.set_xlabel("Recall (%)" if place + columns >= len(panels) else "")
        axes.set_ylabel("Precision (%)" if place % columns == 0 else "")
        axes.grid()
    for axes in grid.flat[len(panels) :]:
        axes.set_axis_off()
    style.add_legend(figure, lines, labels)
    return figure


def forest_plot(labels: Sequence[str], panels: Mapping[str, Sequence[Gain]], worthwhile: float) -> Figure:
    """Plot a panel per metric, with a gain for each label. Gains within ± `worthwhile` lie in a shaded band."""
    remarks = [gain.remark for gains in panels.values() for gain in gains]
    is_wordy = max(map(len, labels)) + 2 * max(map(len, remarks)) > 56  # Side by side, the panels would be too narrow.
    rows = len(panels) if is_wordy and len(labels) <= 16 else 1
    ours = "Ours" if any(gain.published is not None for gains in panels.values() for gain in gains) else "Gain"
    figure = style.canvas(0.4 + rows * (0.55 + 0.21 * len(labels)))
    grid = figure.subplots(rows, len(panels) // rows, sharey=True, squeeze=False)
    font_size = style.row_font_size(len(labels), 7.5)
    keys: dict[str, Line2D] = {}
    for axes, (name, gains) in zip(grid.flat, panels.items(), strict=True):
        for row, gain in enumerate(gains):
            if gain.ours is not None:
                (keys[ours],) = axes.plot(gain.ours, row, **_OURS)
            for key, ends in zip(_INTERVALS, (gain.interval, gain.new_images_interval), strict=True):
                if ends is not None:
                    (keys[key],) = axes.plot(ends, [row, row], **_INTERVALS[key])
            if gain.published is not None:
                (keys["Published"],) = axes.plot(gain.published, row, **_PUBLISHED)
            axes.text(1.02, row, gain.remark, transform=axes.get_yaxis_transform(), size=font_size, va="center")
        band = axes.axvspan(-worthwhile, worthwhile, color="#ECECEC", linewidth=0, zorder=0)
        axes.use_sticky_edges = False
        axes.axvline(0, color="black", linewidth=0.7)
        axes.set_yticks(range(len(labels)), [style.shortened(label, 44) for label in labels], size=font_size)
        axes.set(xlabel=name, ylim=(len(labels) - 0.4, -0.6))
        axes.grid()
    style.add_legend(figure, [*keys.values(), band], [*keys, f"Within ±{worthwhile:g}"])
    return figure


def errors_plot(labels: Sequence[str], kinds: Mapping[str, Sequence[Gain]]) -> Figure:
    """Plot a panel per kind of error, with a bar for each label. The panels share one scale."""
    figure = style.canvas(0.9 + 0.24 * len(labels))
    grid = figure.subplots(1, len(kinds), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (kind, gains) in zip(grid, kinds.items(), strict=True):
        for row, gain in enumerate(gains):
            if gain.ours is not None:
                axes.barh(row, gain.ours, height=0.6, color=style.SKY if gain.ours > 0 else style.ORANGE)
            if gain.interval is not None:
                axes.plot(gain.interval, [row, row], color="black", linewidth=0.8, marker="|", markersize=3)
        axes.axvline(0, color="black", linewidth=0.7)
        axes.use_sticky_edges = False
        axes.set(title=kind, ylim=(len(labels) - 0.4, -0.6))
        axes.locator_params(axis="x", nbins=3)
        axes.grid(axis="x")
    font_size = style.row_font_size(len(labels), 7.5)
    grid[0].set_yticks(range(len(labels)), [style.shortened(label, 32) for label in labels], size=font_size)
    figure.supxlabel("mAP50 no longer lost to each kind of error (percentage points)", size=8)
    return figure


def cost_plot(
    labels: Sequence[str], accuracy: Sequence[MeanStd | None], costs: Mapping[str, Sequence[float | None]]
) -> Figure:
    """Plot mAP50 in percent against each kind of cost, with a point for each label."""
    figure = style.canvas(2.6 + 0.17 * ceil(len(labels) / 3))
    grid = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
    for axes, (name, values) in zip(grid, costs.items(), strict=True):
        for index, (x, y) in enumerate(zip(values, accuracy, strict=True)):
            if x and y:
                axes.errorbar(x, y.mean, yerr=y.std, elinewidth=0.7, **style.point_style(index))
        means = [value for value in values if value]
        if COST_LOG_SPAN * min(means) < max(means):
            axes.set(xscale="log", xlim=(min(means) / 1.4, max(means) * 1.4))
            style.plain_log_ticks(axes.xaxis, max(means) / min(means))
            name += ", log scale"
        else:
            margin = max(0.1 * (max(means) - min(means)), 0.03 * max(means))  # A tiny difference must look tiny.
            axes.set_xlim(min(means) - margin, max(means) + margin)
            axes.locator_params(axis="x", nbins=5)
        axes.set_xlabel(name)
        axes.grid()
    grid[0].set_ylabel("mAP50 (%)")
    style.add_legend(figure, [Line2D([], [], **style.point_style(index)) for index in range(len(labels))], labels)
    return figure


def dataset_plot(
    classes: Sequence[str], objects: Mapping[str, Sequence[int]], sizes_px: Sequence[NDArray] | None
) -> Figure:
    """Plot the objects of each class, stacked by subset, and their sizes where those are given."""
    figure = style.canvas(1.2 + 0.2 * len(classes))
    counts, *others = figure.subplots(1, 1 if sizes_px is None else 2, sharey=True, squeeze=False)[0]
    rows, font_size = np.arange(len(classes)), style.row_font_size(len(classes), 7.3)
    totals, bars = np.zeros(len(classes), int), []
    for numbers, colour in zip(objects.values(), (style.BLUE, style.ORANGE, style.GREEN), strict=False):
        bars.append(counts.barh(rows, numbers, left=totals, color=colour))
        totals = totals + numbers
    counts.bar_label(bars[-1], [f"{total:,}" for total in totals], padding=2, fontsize=font_size)
    counts.set(xlabel="Objects", xlim=(0, 1.17 * totals.max()))
    counts.xaxis.set_major_formatter("{x:,.0f}")
    counts.locator_params(axis="x", nbins=5, integer=True)
    if sizes_px is not None:
        _size_boxes(others[0], sizes_px)
    counts.set_yticks(rows, map(style.shortened, classes), fontsize=font_size)
    counts.set_ylim(len(classes) - 0.4, -0.6)
    style.add_legend(figure, [bar[0] for bar in bars], list(objects))
    return figure


def _size_boxes(axes: Axes, sizes_px: Sequence[NDArray]) -> None:
    rows = [row for row, sizes in enumerate(sizes_px) if len(sizes)]
    low, lower, median, upper, high = np.array([np.percentile(sizes_px[row], [5, 25, 50, 75, 95]) for row in rows]).T
    axes.hlines(rows, low, high, color=style.GREY, linewidth=0.8)
    axes.barh(rows, upper - lower, left=lower, height=0.6, color=style.SKY, zorder=2)
    axes.vlines(median, np.subtract(rows, 0.3), np.add(rows, 0.3), color="black", zorder=3)
    small, large = COCO_SIZE_LIMITS_PX
    left, right = min(low.min() / 1.2, small / 3), max(high.max() * 1.2, large * 3)
    axes.set(xscale="log", xlim=(left, right), xlabel="Object size, √area (px)")
    style.plain_log_ticks(axes.xaxis, right / left)
    for limit in COCO_SIZE_LIMITS_PX:
        axes.axvline(limit, color=style.GREY, linestyle=":", linewidth=0.8)
    for name, start, end in [("small", left, small), ("medium", small, large), ("large", large, right)]:
        axes.text((start * end) ** 0.5, 1.005, name, transform=axes.get_xaxis_transform(), ha="center", va="bottom")


def confusion_plot(classes: Sequence[str], labels: Sequence[str], counts: Sequence[NDArray]) -> Figure:
    """Plot a matrix for each model, from counts indexed [predicted][true]. Each column is scaled to 100%."""
    names = [*map(style.shortened, classes), "background"]
    columns = min(len(labels), 2 if len(names) <= 12 else 1)
    rows = ceil(len(labels) / columns)
    figure = style.canvas(1.1 + rows * (0.3 + max(1.8, len(names) * 0.22)), 7.0 if len(labels) > 1 else 5.0)
    font_size = style.row_font_size(len(names), (figure.get_figheight() - 1.1) / rows - 0.3)
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    for axes, label, matrix in zip(grid.flat, labels, counts, strict=False):
        shares = 100 * matrix / np.maximum(matrix.sum(axis=0), 1)
        edges = np.arange(len(names) + 1) - 0.5
        mesh = axes.pcolormesh(edges, edges, np.ma.masked_equal(shares, 0), cmap="Blues", vmin=0, vmax=100)
        for row, column in np.argwhere(shares >= 0.5) if font_size >= 4 else ():
            colour = "white" if shares[row, column] > 55 else "black"
            text = f"{max(1, shares[row, column]):.0f}"
            axes.text(column, row, text, color=colour, size=font_size - 0.5, ha="center", va="center", in_layout=False)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", size=font_size)
        axes.set_yticks(range(len(names)), names, size=font_size)
        axes.set(title=style.wrapped(label, 40), xlabel="True class", ylabel="Predicted class", ylim=edges[[-1, 0]])
        axes.hlines(edges, edges[0], edges[-1], color="#E8E8E8", linewidth=0.4)
        axes.vlines(edges, edges[0], edges[-1], color="#E8E8E8", linewidth=0.4)
        axes.margins(0)
        axes.spines[:].set_visible(True)
        axes.label_outer()
    for axes in grid.flat[len(labels) :]:
        axes.set_axis_off()
    figure.colorbar(mesh, ax=grid, label="Share of the column (%)", aspect=25 * rows, pad=0.02)
    return figure


def radar_plot(classes: Sequence[str], labels: Sequence[str], ap_percent: NDArray) -> Figure:
    """Plot an outline for each model, from (models, classes). Many models get a panel each, against the last."""
    if len(labels) > MAX_OVERLAID:
        return _radar_panels(classes, labels, ap_percent)
    figure = style.canvas(4.6)
    axes = _radar(figure, 1, 1, 0, [style.shortened(name) for name in classes], font_size=7.5)
    lines = [_outline(axes, values, index) for index, values in enumerate(ap_percent)]
    style.add_legend(figure, lines, labels)
    return figure


def _radar_panels(classes: Sequence[str], labels: Sequence[str], ap_percent: NDArray) -> Figure:
    columns = 3 if len(labels) <= 10 else 4 if len(labels) <= 17 else 6
    rows = ceil((len(labels) - 1) / columns)
    key_height_in = 0.15 * ceil(len(classes) / 4) + 0.1
    figure = style.canvas(rows * 7.4 / columns + key_height_in + 0.3)
    panels, key = figure.subfigures(2, height_ratios=[rows * 7.4 / columns, key_height_in], squeeze=False)[:, 0]
    numbers = [str(number + 1) for number in range(len(classes))]
    for index, label in enumerate(labels[:-1]):
        axes = _radar(panels, rows, columns, index, numbers, font_size=6.5 if columns == 3 else 5.5)
        lines = [_outline(axes, ap_percent[index], 0), _outline(axes, ap_percent[-1], 1)]
        axes.set_title(style.wrapped(label), pad=13)
    for column, entries in enumerate(np.array_split(np.arange(len(classes)), 4)):
        text = "\n".join(f"{entry + 1}  {style.shortened(classes[entry])}" for entry in entries)
        key.text(0.03 + column / 4, 0.95, text, va="top", size=7, linespacing=1.4)
    style.add_legend(figure, lines, ["The panel's model", labels[-1]])
    return figure


def _radar(
    parent: FigureBase, rows: int, columns: int, index: int, spokes: Sequence[str], font_size: float
) -> PolarAxes:
    axes = parent.add_subplot(rows, columns, index + 1, projection="polar", theta_offset=np.pi / 2, theta_direction=-1)
    assert isinstance(axes, PolarAxes)
    angles = np.linspace(0, 2 * np.pi, len(spokes), endpoint=False)
    # Plain lines and texts draw several times faster than polar ticks, and can lean away from the circle.
    axes.set(xticks=[], yticks=[], ylim=(0, 100))
    axes.vlines(angles, 0, 100, color="#E0E0E0", linewidth=0.5, zorder=1)
    for radius in (25, 50, 75):
        axes.plot(np.linspace(0, 2 * np.pi, 90), np.full(90, radius), color="#E0E0E0", linewidth=0.5, zorder=1)
    for radius in (25, 50, 75, 100) if columns == 1 else (50,):
        axes.text(angles[1] / 2, radius - 1, str(radius), size=font_size - 1, color=style.GREY, ha="center", va="top")
    for angle, spoke in zip(angles, spokes, strict=True):
        across, up = np.sin(angle), np.cos(angle)
        horizontal = "left" if across > 0.01 else "right" if across < -0.01 else "center"
        vertical = "bottom" if up > 0.99 else "top" if up < -0.99 else "center"
        if columns == 1:
            axes.text(angle, 107 if horizontal == "center" else 104, spoke, size=font_size, ha=horizontal, va=vertical)
        else:
            axes.text(angle, 112, spoke, size=font_size, ha="center", va="center")
    axes.spines["polar"].set_color("#B0B0B0")
    return axes


def _outline(axes: PolarAxes, values: NDArray, index: int) -> Line2D:
    angles = np.linspace(0, 2 * np.pi, len(values) + 1)
    return axes.plot(angles, np.append(values, values[0]), linewidth=1, clip_on=False, **style.line_style(index))[0]
