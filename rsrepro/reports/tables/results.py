"""Fill a study's tables with our numbers, each in the layout of its kind."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from rsrepro.reports import commands, formatting
from rsrepro.reports.comparisons import class_names
from rsrepro.reports.experiment import Experiment, RowRuns
from rsrepro.reports.render.table import Cell, Column, PrintedTable, Section
from rsrepro.reports.statistics import mean_std
from rsrepro.reports.tables import cells
from rsrepro.reports.tables.costs import cost_column, speed_caveats
from rsrepro.runs.folder import FINAL_STATES
from rsrepro.studies.study import COST_COLUMNS, Quoted, Row, Table
from rsrepro.utils import counted, listed

_TRANSFERRED_NOTE = "Transferred: the share of parameters that started from the pretrained weights."
_QUOTED_NOTE = "Quoted from its paper, and not measured by us."

_Content = tuple[list[Column], list[Section], list[str]]
"""The columns, rows and notes that a kind of table has."""


def results_table(experiment: Experiment, table: Table) -> PrintedTable:
    """Fill one of the study's tables with our numbers, in the layout of its kind."""
    columns, sections, notes = _LAYOUTS[table.kind](experiment, table)
    has_gaps = _has_gaps(experiment, table)
    speed_problems = speed_caveats(experiment, table, _titles(experiment, table))
    caveats = [cells.table_caveats(experiment, table), *speed_problems]
    if absent := [dataset for dataset in table.datasets if dataset not in experiment.datasets(table)]:
        caveats.append(f"The rows for {listed(map(experiment.dataset_label, absent))} are missing.")
    if has_gaps and (obstacle := commands.obstacle(experiment, table.datasets)):
        caveats.append(f"What is missing can no longer be filled, since {obstacle}.")
    if table.varies:
        notes.append(f"Each value is tried in {experiment.name(table.varies)}.")
    return PrintedTable(
        name=experiment.table_name(table),
        number=table.number,
        title=table.title,
        caveats=formatting.joined(*caveats),
        columns=tuple(columns),
        sections=tuple(sections),
        notes=(_meaning(experiment, table), *cells.folds_notes(experiment, table), *notes),
        commands=tuple(commands.fill_commands(experiment, table)) if has_gaps or speed_problems else (),
    )


def _meaning(experiment: Experiment, table: Table) -> str:
    """Say what the numbers are. The epochs and the image size help to tell two studies' tables apart."""
    counts, recipe = {len(row.done) for row in experiment.row_runs(table) if row.done}, experiment.recipe
    if baseline := experiment.models[table.baseline].imported:
        recipe = recipe.model_copy(update=baseline.recipe)
    seeds = min(counts) if len(counts) == 1 else "n"
    what = "One seed" if seeds == 1 else f"Mean ± standard deviation over {seeds} seeds"
    training = f"{counted(recipe.epochs, 'epoch')}, {recipe.imgsz} px"
    best = "best of ours" if table.name == "comparison" and experiment.study.quoted else "best"
    return f"{what} ({formatting.scored_subsets(experiment, table)} set; {training}); {best} in bold."


def _titles(experiment: Experiment, table: Table) -> Mapping[str, str]:
    """Return the headings by metric. A class has no size or speed, so a per-class table keeps its own."""
    own = {str(metric): title for metric, title in table.columns.items()}
    return own if table.kind == "per_class" else experiment.study.columns or own


def _ablation(experiment: Experiment, table: Table) -> _Content:
    """Use check marks as papers do. Add the rows' names if the marks would hide another network or a label."""
    if table.name and all(len(row.modules) <= 1 for row in table.rows) and len(table.rows) > 2:
        return _comparison(experiment, table)  # The marks would only form a diagonal.
    modules, baseline = experiment.study.modules, experiment.name(table.baseline)
    ticks_tell_all = len({frozenset(row.modules) for row in table.rows}) == len(table.rows)
    has_names = not ticks_tell_all or len({experiment.models[row.model].network.name for row in table.rows}) > 1
    has_names |= any(row.model in experiment.study.labels for row in table.rows)

    def lead(row: Row) -> list[Cell]:
        label = cells.label_cell(experiment, row)
        ticks = [Cell("✓") if module in row.modules else Cell("×", tone="muted") for module in modules]
        if has_names:
            return [label, *ticks]
        # A name such as "YOLOv8n + FAPD" says no more than the check marks do.
        own_name = () if experiment.name(row.model).startswith(baseline) else (f"This row is {label.text}.",)
        return [Cell("✓", footnotes=(*own_name, *label.footnotes)), *ticks]

    titles = modules.values() if has_names else [baseline, *modules.values()]
    columns = [Column(title, align="center") for title in titles]
    return _line_per_row(experiment, table, [cells.MODEL, *columns] if has_names else columns, lead)


def _comparison(experiment: Experiment, table: Table) -> _Content:
    heading = Column(table.row_heading, align="left")
    return _line_per_row(experiment, table, [heading], lambda row: [cells.label_cell(experiment, row)])


def _line_per_row(
    experiment: Experiment, table: Table, headings: list[Column], lead: Callable[[Row], list[Cell]]
) -> _Content:
    """Give each row a line, which begins with the cells of `lead(row)` under `headings`."""
    titles, all_runs = _titles(experiment, table), experiment.row_runs(table)
    results = (result for runs in all_runs for result in runs.results.values())
    # A study that chooses its columns gets no others, unless some row lacks seeds.
    is_pretrained = not experiment.study.columns and any(result.transferred_share is not None for result in results)
    counts = {count for runs in all_runs for count in (len(runs.done), len(runs.runs))}
    shows_n = not experiment.study.columns or len(counts) > 1 or counts == {0}
    columns = [*headings, *map(Column, titles.values()), *[Column("Transferred (%)")] * is_pretrained]
    columns += [cells.SEEDS] * shows_n
    sections = []
    for dataset in experiment.datasets(table):
        runs = experiment.row_runs(table, dataset)
        scores = [_metric_cells(experiment, table, dataset, metric) for metric in titles]
        if is_pretrained:
            scores.append(list(map(_transferred_cell, runs)))
        if shows_n:
            scores.append(list(map(cells.seeds_cell, runs)))
        if table.name == "comparison" and (quoted := experiment.study.quoted.get(experiment.splits[dataset].dataset)):
            sections.append(Section(tuple(_quoted_line(row, titles, len(columns)) for row in quoted)))
        lines = [(row.group, (*lead(row), *line)) for row, *line in zip(table.rows, *scores, strict=True)]
        sections += [
            Section(tuple(line for _, line in members), cells.section_heading(experiment, table, dataset, group))
            for group, members in groupby(lines, lambda entry: entry[0])
        ]
    return columns, sections, [_TRANSFERRED_NOTE] * is_pretrained


def _quoted_line(row: Quoted, metrics: Iterable[str], width: int) -> tuple[Cell, ...]:
    label = Cell(f"{row.label} [{row.cite}]" if row.cite else row.label, footnotes=(_QUOTED_NOTE,), cite=row.cite)
    line = [label, *(Cell(row.figures[metric]) if metric in row.figures else cells.EMPTY for metric in metrics)]
    return *line, *[cells.EMPTY] * (width - len(line))


def _across_datasets(experiment: Experiment, table: Table) -> _Content:
    """Give each dataset a line, with the models side by side."""
    columns, titles = [Column(table.row_heading, align="left")], _titles(experiment, table)
    for row in table.rows:
        columns += [Column(title, cells.label_cell(experiment, row).text) for title in (*titles.values(), "n")]
    lines = []
    for dataset in table.datasets:
        scores = [_metric_cells(experiment, table, dataset, metric) for metric in titles]
        seeds = map(cells.seeds_cell, experiment.row_runs(table, dataset))
        blocks = zip(*scores, seeds, strict=True)
        lines.append((Cell(experiment.dataset_label(dataset)), *(cell for block in blocks for cell in block)))
    return columns, [Section(tuple(lines))], _heading_notes(experiment, table)


def _per_class(experiment: Experiment, table: Table) -> _Content:
    """Give each class a line, with the models side by side under each metric."""
    labels = [cells.label_cell(experiment, row).text for row in table.rows]
    columns = [Column(table.row_heading, align="left")]
    columns += [Column(label, group=title) for title in table.columns.values() for label in labels]
    sections = []
    for dataset in experiment.datasets(table):
        runs = experiment.row_runs(table, dataset)
        lines = []
        for name in (None, *class_names(experiment, table)):
            label = Cell("All" if name is None else table.classes.get(name, name))
            line = [cell for m in table.columns for cell in _accuracy_cells(experiment, table.rows, dataset, m, name)]
            is_scored = any(experiment.scores(row.model, dataset, "map50", class_name=name) for row in table.rows)
            if not is_scored and any(own.done for own in runs):
                label = replace(label, footnotes=("The scored images hold no object of this class.",))
            lines.append((label, *line))
        sections.append(Section(tuple(lines), cells.section_heading(experiment, table, dataset)))
        sections.append(Section(((Cell("n"), *[cells.seeds_cell(own) for own in runs] * len(table.columns)),)))
    return columns, sections, _heading_notes(experiment, table)


def _heading_notes(experiment: Experiment, table: Table) -> list[str]:
    """Turn the footnotes on models' names into notes, for layouts that name their models in headings."""
    labels = (cells.label_cell(experiment, row) for row in table.rows)
    return [note if label.text in note else f"{label.text}: {note}" for label in labels for note in label.footnotes]


def _metric_cells(experiment: Experiment, table: Table, dataset: str, metric: str) -> list[Cell]:
    if metric in COST_COLUMNS:
        return cost_column(experiment.row_runs(table, dataset), metric)
    return _accuracy_cells(experiment, table.rows, dataset, metric)


def _accuracy_cells(
    experiment: Experiment, rows: Sequence[Row], dataset: str, metric: str, class_name: str | None = None
) -> list[Cell]:
    means = [mean_std(experiment.scores(row.model, dataset, metric, class_name=class_name).values()) for row in rows]
    # The mean of an unstable row is that of its luckier seeds, so it is never the best.
    ranked = [
        round(100 * each.mean, 1) if each and not experiment.runs(row.model, dataset).seeds("diverged") else None
        for row, each in zip(rows, means, strict=True)
    ]
    column = [
        cells.mean_cell(each, decimals=1)
        if each or class_name
        else cells.why_no_score(experiment, row.model, dataset, metric)
        for row, each in zip(rows, means, strict=True)
    ]
    return cells.with_best(column, ranked)


def _transferred_cell(runs: RowRuns) -> Cell:
    shares = [result.transferred_share or 0 for result in runs.results.values()]
    return Cell(f"{100 * shares[0]:.1f}") if shares else cells.EMPTY


def _has_gaps(experiment: Experiment, table: Table) -> bool:
    titles = _titles(experiment, table)

    def is_incomplete(row: RowRuns) -> bool:
        lacks_cost = len(row.costs) < len(row.done) and not titles.keys().isdisjoint(COST_COLUMNS)
        lacks_cost |= "size_mb" in titles and any(cost.size_mb is None for cost in row.costs)
        return not row.runs or lacks_cost or any(run.state not in FINAL_STATES for run in row.runs)

    return len(experiment.datasets(table)) < len(table.datasets) or any(map(is_incomplete, experiment.row_runs(table)))


_LAYOUTS: dict[str, Callable[[Experiment, Table], _Content]] = {
    "ablation": _ablation,
    "comparison": _comparison,
    "across_datasets": _across_datasets,
    "per_class": _per_class,
}
