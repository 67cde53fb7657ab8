"""Tabulate sizes and speeds. The speeds of one table all come from one sitting, in which its rows took turns."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product

from rsrepro.catalog.built_in import FIDELITY_MEANINGS
from rsrepro.reports import formatting
from rsrepro.reports.experiment import Experiment, RowRuns, file_stem
from rsrepro.reports.render.table import Cell, Column, PrintedTable, Section
from rsrepro.reports.tables import cells
from rsrepro.runs.cost import LayerCost, TableSpeeds, table_speeds
from rsrepro.studies.study import COST_COLUMNS, OTHER_COLUMNS, USUAL_COLUMNS, Metric, Row, Table
from rsrepro.utils import listed

SPEEDS = ("fps", "network_ms")
_PUBLISHED_COSTS: tuple[Metric, ...] = ("params", "gflops", "fps")
_DECIMALS = {"params": 2, "gflops": 1, "size_mb": 1, "fps": 1, "network_ms": 2}


def speeds_of(rows: Iterable[RowRuns]) -> TableSpeeds:
    return table_speeds([row.costs for row in rows])


def cost_values(rows: Sequence[RowRuns], metric: str) -> list[float | None]:
    """Return a size or speed for each of one table's rows, with parameters in millions."""
    if metric in SPEEDS:
        return [getattr(timing, metric) if timing else None for timing in speeds_of(rows).timings]
    known = ([size for cost in row.costs if (size := getattr(cost, metric)) is not None] for row in rows)
    return [sizes[0] * (1e-6 if metric == "params" else 1) if sizes else None for sizes in known]


def cost_column(rows: Sequence[RowRuns], metric: str, *, rank: bool = True) -> list[Cell]:
    """Return a size or speed cell for each of one table's rows."""
    decimals = _DECIMALS[metric]
    values = [None if value is None else round(value, decimals) for value in cost_values(rows, metric)]
    is_explained = metric in SPEEDS and bool(speeds_of(rows).problem)  # By the table's caveat.
    column = []
    for row, value in zip(rows, values, strict=True):
        if value is None:
            column.append(replace(cells.EMPTY, footnotes=("Not measured.",) if row.done and not is_explained else ()))
        elif unmerged := row.costs[0].unmerged:
            note = f"Measured with {listed(unmerged)} unmerged, since merging failed or changed the output."
            column.append(Cell(f"{value:.{decimals}f}", footnotes=(note,)))
        else:
            column.append(Cell(f"{value:.{decimals}f}"))
    return cells.with_best(column, values, lowest=metric != "fps") if rank and not is_explained else column


def speed_caveats(experiment: Experiment, table: Table, metrics: Iterable[str]) -> list[str]:
    """Say why a table with these columns lacks speeds, and how to get them."""
    by_dataset = (experiment.row_runs(table, name) for name in experiment.datasets(table))
    problems = dict.fromkeys(filter(None, (speeds_of(rows).problem for rows in by_dataset)))
    if not problems or set(metrics).isdisjoint(SPEEDS):
        return []
    advice = "To time them again, repeat the training command on an idle machine."
    return [f"Speeds are left out, since {listed(problems)}. {advice}"]


def cost_methods(experiment: Experiment) -> list[str]:
    """Say how sizes and speeds were measured."""
    if not any(row.costs for row in experiment.rows.values()):
        return []
    sentences = ["Parameters and GFLOPs are those of the fused network, for the dataset's classes at 640 px."]
    if "size_mb" in experiment.study.columns:
        sentences.append("Size is that of the weights in half precision.")
    tables = (experiment.row_runs(table, name) for table in experiment.tables for name in table.datasets)
    if setups := sorted({setup for rows in tables if (setup := speeds_of(rows).setup)}):
        sizes = {run.spec.recipe.imgsz for run in experiment.all_runs}
        size = f"{min(sizes)} px" if len(sizes) == 1 else "each row's own input size"
        sentences.append(
            f"FPS is measured on {' or '.join(setups)} at {size} and batch 1, from preprocessing to NMS, with a "
            "table's models taking turns. Latency is that of the network alone."
        )
    return sentences


def cost_subtable(experiment: Experiment, table: Table) -> PrintedTable | None:
    """Show size and speed, beside the published ones where there are any. Return None until some were measured."""
    if not any(row.costs for row in experiment.row_runs(table)):
        return None
    places = list(product(table.rows, table.datasets))
    published: dict[str, Metric] = {
        m: m for m in _PUBLISHED_COSTS if any(table.published(*place, m) for place in places)
    }
    titles: dict[str, str] = {metric: table.columns.get(metric, USUAL_COLUMNS[metric]) for metric in _PUBLISHED_COSTS}
    for name, metric in product(experiment.datasets(table), ("size_mb", "network_ms")):
        if any(cost_values(experiment.row_runs(table, name), metric)):
            titles[metric] = OTHER_COLUMNS[metric]
    titles = {metric: titles[metric] for metric in COST_COLUMNS if metric in titles}
    sections = []
    for dataset in experiment.datasets(table):
        rows = cells.finished_rows(experiment, table, dataset)
        runs = [experiment.runs(row.model, dataset) for row in rows]
        columns: list[Sequence[Cell]] = [[cells.label_cell(experiment, row) for row in rows]]
        if experiment.study.is_published:
            columns.append([_fidelity_cell(experiment, row, explain_size=bool(published)) for row in rows])
        for metric in titles:
            if printed := published.get(metric):
                columns.append([cells.published_cell(experiment, table, row, dataset, printed) for row in rows])
            columns.append(cost_column(runs, metric, rank=False))
        sections.append(Section(tuple(zip(*columns, strict=True)), cells.section_heading(experiment, table, dataset)))
    headings = [cells.MODEL, *[Column("Fidelity", align="left")] * experiment.study.is_published]
    for metric, title in titles.items():
        headings += [Column("Published", title), Column("Ours", title)] if metric in published else [Column(title)]
    notes = []
    if "fps" in published:
        notes.append("Published speeds come from the authors' hardware, and cannot be compared with ours directly.")
    title = "Published and measured cost" if published else "Size and speed"
    made = cells.subtable(experiment, table, "cost", title, headings, sections, notes, protocol=False)
    return replace(made, caveats=formatting.joined(made.caveats, *speed_caveats(experiment, table, titles)))


def _fidelity_cell(experiment: Experiment, row: Row, *, explain_size: bool) -> Cell:
    model = experiment.models[row.model]
    meaning = f"{model.fidelity.capitalize()}: {FIDELITY_MEANINGS[model.fidelity]}."
    size_notes = (part.size_note for part in model.parts if part.size_note and explain_size)
    return Cell(model.fidelity, footnotes=(meaning, *size_notes))


def architecture_table(experiment: Experiment, model: str, dataset: str) -> PrintedTable | None:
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
        title=f"Architecture of {experiment.name(model)}",
        columns=(*texts, Column("Parameters"), Column("GFLOPs")),
        sections=(Section(tuple(lines)), Section(((Cell("All"), *[Cell("")] * 3, *size(layers)),))),
        notes=tuple(notes),
    )
