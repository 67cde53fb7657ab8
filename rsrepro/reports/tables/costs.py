"""Tabulate sizes and speeds. The speeds of one table all come from one sitting, in which its rows took turns."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rsrepro.reports.experiment import Experiment, RowRuns, file_stem
from rsrepro.reports.render.table import Cell, Column, PrintedTable, Section
from rsrepro.reports.tables import cells
from rsrepro.runs.cost import LayerCost, TableSpeeds, table_speeds
from rsrepro.studies.study import Table
from rsrepro.utils import listed

SPEEDS = ("fps", "network_ms")
TO_TIME_AGAIN = "To time them again, repeat the training command on an idle machine."
_FORMATS = {"params": (2, 1e-6), "gflops": (1, 1), "size_mb": (1, 1), "fps": (1, 1), "network_ms": (2, 1)}
"""Decimals and scale."""


def speeds_of(rows: Iterable[RowRuns]) -> TableSpeeds:
    return table_speeds([row.costs for row in rows])


def cost_values(rows: Sequence[RowRuns], metric: str) -> list[float | None]:
    """Return a size or speed for each of one table's rows, with parameters in millions."""
    records = speeds_of(rows).timings if metric in SPEEDS else [None] * len(rows)
    values = []
    for row, timing in zip(rows, records, strict=True):
        known = (getattr(each, metric) for each in ([timing] if metric in SPEEDS else row.costs) if each)
        value = next((value for value in known if value is not None), None)
        values.append(None if value is None else value * _FORMATS[metric][1])
    return values


def cost_column(rows: Sequence[RowRuns], metric: str, *, rank: bool = True) -> list[Cell]:
    """Return a size or speed cell for each of one table's rows."""
    decimals, _ = _FORMATS[metric]
    values = [None if value is None else round(value, decimals) for value in cost_values(rows, metric)]
    is_explained = metric in SPEEDS and bool(speeds_of(rows).problem)  # By the table's caveat.
    column = []
    for row, value in zip(rows, values, strict=True):
        if value is None:
            column.append(replace(cells.EMPTY, footnotes=("Not measured.",) if row.done and not is_explained else ()))
            continue
        unmerged = row.costs[0].unmerged
        notes = (
            (f"Measured with {listed(unmerged)} unmerged, since merging failed or changed the output.",)
            if unmerged
            else ()
        )
        column.append(Cell(f"{value:.{decimals}f}", footnotes=notes))
    return cells.with_best(column, values, lowest=metric != "fps") if rank and not is_explained else column


def speed_caveats(experiment: Experiment, table: Table, metrics: Iterable[str]) -> list[str]:
    """Say why a table with these columns lacks speeds, and how to get them."""
    by_dataset = ([experiment.runs(row.model, name) for row in table.rows] for name in experiment.datasets(table))
    problems = dict.fromkeys(filter(None, (speeds_of(rows).problem for rows in by_dataset)))
    if not problems or set(metrics).isdisjoint(SPEEDS):
        return []
    return [f"Speeds are left out, since {listed(problems)}. {TO_TIME_AGAIN}"]


def cost_methods(experiment: Experiment) -> list[str]:
    """Say how sizes and speeds were measured."""
    if not any(row.costs for row in experiment.rows.values()):
        return []
    sentences = ["Parameters and GFLOPs are those of the fused network, for the dataset's classes at 640 px."]
    if "size_mb" in experiment.study.columns:
        sentences.append("Size is that of the weights in half precision.")
    tables = (
        [experiment.runs(row.model, name) for row in each.rows] for each in experiment.tables for name in each.datasets
    )
    if setups := sorted({setup for rows in tables if (setup := speeds_of(rows).setup)}):
        sizes = {run.spec.recipe.imgsz for run in experiment.all_runs}
        size = f"{min(sizes)} px" if len(sizes) == 1 else "each row's own input size"
        sentences.append(
            f"FPS is measured on {' or '.join(setups)} at {size} and batch 1, from preprocessing to NMS, with a "
            "table's models taking turns. Latency is that of the network alone."
        )
    return sentences


def architecture_table(experiment: Experiment, model: str, dataset: str, number: str) -> PrintedTable | None:
    """Tabulate a model's layers. Return None unless they were measured, which needs a network with a YAML."""
    layers = next((cost.layers for cost in experiment.runs(model, dataset).costs if cost.layers), None)
    if not layers:
        return None

    def size(some: Sequence[LayerCost]) -> tuple[Cell, Cell]:
        return cells.count_cell(sum(each.params for each in some)), Cell(f"{sum(each.gflops for each in some):.2f}")

    lines = []
    for layer in layers:
        shapes = ", ".join("×".join(map(str, shape)) for shape in layer.shapes) or "–"
        lines.append((*map(Cell, (layer.number, layer.name, ", ".join(layer.inputs), shapes)), *size([layer])))
    notes = ["Outputs are channels × height × width at 640 px, in the fused network."]
    if not all(layer.number.isdigit() for layer in layers):
        notes.append("A layer with a letter was added by a module.")
    texts = (Column(title, align="left") for title in ("Layer", "Module", "Inputs", "Output"))
    return PrintedTable(
        name=file_stem(f"architecture-{experiment.splits[dataset].name}"),
        number=number,
        title=f"Architecture of {experiment.name(model)}",
        caveats="",
        columns=(*texts, Column("Parameters"), Column("GFLOPs")),
        sections=(Section(tuple(lines)), Section(((Cell("All"), *[Cell("")] * 3, *size(layers)),))),
        notes=tuple(notes),
    )
