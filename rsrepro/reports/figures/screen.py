"""Plot each candidate of a screen by its gain and its cost."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from rsrepro.reports import formatting
from rsrepro.reports.experiment import Experiment
from rsrepro.reports.figures import style
from rsrepro.reports.render.table import PrintedFigure
from rsrepro.reports.screen import NO_ANSWER, ranking
from rsrepro.runs.stages import SCREEN_METRIC
from rsrepro.utils import counted


class Point(NamedTuple):
    name: str
    gain: float  # In points.
    seeds: int
    costs: tuple[float, float]  # GFLOPs, and millions of parameters.


def screen_figures(experiment: Experiment) -> Iterator[PrintedFigure]:
    """Yield a figure for each dataset."""
    for table in experiment.tables:
        lines = ranking(experiment, table) if experiment.datasets(table) else []
        points = [
            Point(line.name, 100 * (line.gain or 0), line.seeds, (line.cost.gflops, line.cost.params / 1e6))
            for line in lines
            if line.cost and (line.gain is not None or line is lines[0])
        ]
        if len(points) > 1 and lines[0].cost:
            yield PrintedFigure(
                caption=f"The cross is the baseline. Candidates with more than one seed are numbered. {NO_ANSWER}",
                plot=partial(screen_plot, points[0], points[1:]),
                name=experiment.table_name(table),
                title=f"Gain against cost on {experiment.dataset_label(table.datasets[0])}",
                leads=True,
            )


def screen_plot(baseline: Point, candidates: Sequence[Point]) -> Figure:
    """Plot the gains against GFLOPs and against parameters. The candidates are in the order of their ranks."""
    named = [point for point in candidates if point.seeds > 1][:12] or candidates[:12]
    figure = style.canvas(3.4)
    panels = figure.subplots(1, 2, sharey=True)
    for index, (axes, title) in enumerate(zip(panels, ("GFLOPs", "Parameters (M)"), strict=True)):
        axes.axhline(0, color="black", linewidth=0.7)
        handles = axes.plot(baseline.costs[index], 0, "x", color="black", markersize=7, zorder=3)
        counts = sorted({point.seeds for point in candidates}, reverse=True)
        for order, seeds in enumerate(counts):
            places = [(point.costs[index], point.gain) for point in candidates if point.seeds == seeds]
            look = style.point_style(order) | {"markersize": 3 + min(seeds, 5) * 0.7, "alpha": 0.85}
            handles += axes.plot(*zip(*places, strict=True), **look)
        for rank, point in enumerate(named, 1):
            offset = {"xytext": (5 if rank % 2 else -5, 0), "textcoords": "offset points"}
            side = "left" if rank % 2 else "right"
            axes.annotate(str(rank), (point.costs[index], point.gain), size=7, ha=side, va="center", **offset)
        axes.set_xlabel(title)
        axes.margins(0.08)
        axes.grid()
    panels[0].set_ylabel(f"Gain in {formatting.METRICS[SCREEN_METRIC]} (points)")
    key = "\n".join(f"{rank}  {style.shortened(point.name, 32)}" for rank, point in enumerate(named, 1))
    panels[1].text(1.04, 1, key, transform=panels[1].transAxes, va="top", size=7, linespacing=1.6)
    style.add_legend(figure, handles, [baseline.name, *(counted(seeds, "seed") for seeds in counts)])
    return figure
