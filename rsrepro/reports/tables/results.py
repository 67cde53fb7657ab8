"""Fill a study's tables in the paper's own layout, and say which commands would fill what they lack."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from rsrepro.reports import comparisons, formatting
from rsrepro.reports.comparisons import class_names
from rsrepro.reports.experiment import Experiment, RowRuns, file_stem
from rsrepro.reports.render.table import Cell, Column, PrintedTable, Section
from rsrepro.reports.statistics import mean_std
from rsrepro.reports.tables import cells
from rsrepro.reports.tables.cells import COST_METRICS, cost_column, cost_notes, usual_setup
from rsrepro.runs.folder import FINAL_STATES
from rsrepro.studies.plan import FIRST_SEED
from rsrepro.studies.request import TRAINING_VERSION
from rsrepro.studies.study import Metric, Row, Study, Table
from rsrepro.utils import listed

_TRANSFERRED_NOTE = (
    "Transferred is the share of a row's parameters that started from the pretrained weights. The rest started at "
    "random, so a row with a smaller share had a worse start."
)

_Content = tuple[list[Column], list[Section], list[str]]
"""The columns, rows and notes that a kind of table has."""


def results_table(experiment: Experiment, table: Table) -> PrintedTable:
    """Fill one of the study's tables with our numbers, in the layout of its kind."""
    columns, sections, notes = _LAYOUTS[table.kind](experiment, table)
    return PrintedTable(
        name=file_stem(f"table-{table.number}"),
        number=table.number,
        title=table.title,
        conditions=f"Mean ± sample standard deviation over n seeds; best in bold. "
        f"{cells.table_conditions(experiment, table)}",
        columns=tuple(columns),
        sections=tuple(sections),
        notes=(
            *notes,
            *cost_notes(experiment, table, table.columns),
            *comparisons.equal_weights_warnings(experiment, (row.model for row in table.rows)),
            *_missing_notes(experiment, table),
        ),
        commands=tuple(_fill_commands(experiment, table)),
    )


def tables_not_run(experiment: Experiment, shown: Sequence[Table]) -> str:
    """Return one sentence for all the study's tables that have no runs, in place of empty ones."""
    numbers = [table.number for table in experiment.study.tables if table.kind != "setup" and table not in shown]
    if not numbers:
        return ""
    command = training_command(experiment, ["reproduce", "--table", numbers[0]])
    return (
        f"Missing: the study's Table{'s' if len(numbers) > 1 else ''} {listed(numbers)}. "
        f"Once its datasets are split, a table is filled by a command such as: {command}"
    )


def training_command(
    experiment: Experiment, command: Sequence[str], datasets: Iterable[str] = (), models: Iterable[str] = ()
) -> str:
    """Write the command that adds runs to this experiment. `command` is its name, then any options of its own."""
    # Tables get published, and must not depend on where a study's file lay.
    paper = Path(experiment.paper).name if Path(experiment.paper).is_absolute() else experiment.paper
    words = ["rsrepro", command[0], "--paper", paper, *command[1:]]
    options = [("--model", model) for model in models]
    options += [("--dataset", experiment.splits[name].name if name in experiment.splits else name) for name in datasets]
    seeds = experiment.seeds
    is_usual = seeds == tuple(range(FIRST_SEED, FIRST_SEED + len(seeds)))
    options += [("--seeds", str(len(seeds)))] if is_usual else [("--seed", str(seed)) for seed in seeds]
    options += [("--set", assignment) for assignment in formatting.assignments(experiment.overrides)]
    # Some cards train in full precision too, and there the same command does so again.
    if experiment.is_in_full_precision and not any("cuda" in each.versions for each in experiment.environments):
        options.append(("--device", "cpu"))
    return shlex.join([*words, *(word for option in options for word in option)])


def _ablation(experiment: Experiment, table: Table) -> _Content:
    """Use check marks as papers do, and name the rows too where the marks could hide a whole other network."""
    modules, baseline = experiment.study.modules, experiment.name(table.baseline)
    ticks_tell_all = len({frozenset(row.modules) for row in table.rows}) == len(table.rows)
    has_names = not ticks_tell_all or len({experiment.models[row.model].network.name for row in table.rows}) > 1

    def lead(row: Row) -> list[Cell]:
        label = cells.label_cell(experiment, row)
        ticks = [Cell("✓") if module in row.modules else Cell("×", tone="muted") for module in modules]
        if has_names:
            return [label, Cell("✓"), *ticks] if ticks_tell_all else [label, *ticks]
        # A name such as "YOLOv8n + FAPD" says no more than the check marks do.
        own_name = () if experiment.name(row.model).startswith(baseline) else (f"This row is {label.text}.",)
        return [Cell("✓", footnotes=(*own_name, *label.footnotes)), *ticks]

    titles = [baseline, *modules.values()] if ticks_tell_all else modules.values()
    columns = [Column(title, align="center") for title in titles]
    return _line_per_row(experiment, table, [cells.MODEL, *columns] if has_names else columns, lead)


def _comparison(experiment: Experiment, table: Table) -> _Content:
    heading = Column(table.row_heading, align="left")
    return _line_per_row(experiment, table, [heading], lambda row: [cells.label_cell(experiment, row)])


def _line_per_row(
    experiment: Experiment, table: Table, headings: list[Column], lead: Callable[[Row], list[Cell]]
) -> _Content:
    """Give each row a line, which begins with the cells of `lead(row)` under `headings`."""
    results = (result for runs in experiment.row_runs(table) for result in runs.results.values())
    is_pretrained = any(result.transferred_share is not None for result in results)
    sections = []
    for dataset in experiment.datasets(table):
        runs = [experiment.runs(row.model, dataset) for row in table.rows]
        scores = [_metric_cells(experiment, table, dataset, metric) for metric in table.columns]
        if is_pretrained:
            scores.append(list(map(_transferred_cell, runs)))
        lines = [
            (row.group, (*lead(row), *line, cells.seeds_cell(own)))
            for row, own, *line in zip(table.rows, runs, *scores, strict=True)
        ]
        sections += [
            Section(tuple(line for _, line in members), cells.section_heading(experiment, table, dataset, group))
            for group, members in groupby(lines, lambda entry: entry[0])
        ]
    columns = [*headings, *map(Column, table.columns.values())]
    if is_pretrained:
        return [*columns, Column("Transferred (%)"), cells.SEEDS], sections, [_TRANSFERRED_NOTE]
    return [*columns, cells.SEEDS], sections, []


def _across_datasets(experiment: Experiment, table: Table) -> _Content:
    """Give each dataset a line, with the models side by side."""
    columns = [Column(table.row_heading, align="left")]
    for row in table.rows:
        columns += [Column(title, cells.label_cell(experiment, row).text) for title in (*table.columns.values(), "n")]
    lines = []
    for dataset in table.datasets:
        scores = [_metric_cells(experiment, table, dataset, metric) for metric in table.columns]
        seeds = [cells.seeds_cell(experiment.runs(row.model, dataset)) for row in table.rows]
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
        runs = [experiment.runs(row.model, dataset) for row in table.rows]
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


def _metric_cells(experiment: Experiment, table: Table, dataset: str, metric: Metric) -> list[Cell]:
    if metric in COST_METRICS:
        runs = [experiment.runs(row.model, dataset) for row in table.rows]
        return cost_column(runs, metric, usual_setup(experiment.row_runs(table)))
    return _accuracy_cells(experiment, table.rows, dataset, metric)


def _accuracy_cells(
    experiment: Experiment, rows: Sequence[Row], dataset: str, metric: Metric, class_name: str | None = None
) -> list[Cell]:
    means = [mean_std(experiment.scores(row.model, dataset, metric, class_name=class_name).values()) for row in rows]
    # The mean of an unstable row is that of its luckier seeds, so it is never the best.
    ranked = [
        round(100 * each.mean, 1) if each and not experiment.runs(row.model, dataset).seeds("diverged") else None
        for row, each in zip(rows, means, strict=True)
    ]
    return cells.with_best([cells.mean_cell(each, decimals=1) for each in means], ranked)


def _transferred_cell(runs: RowRuns) -> Cell:
    shares = [result.transferred_share or 0 for result in runs.results.values()]
    return Cell(f"{100 * shares[0]:.1f}") if shares else cells.EMPTY


def _missing_notes(experiment: Experiment, table: Table) -> list[str]:
    notes = []
    if absent := _absent_datasets(experiment, table):
        notes.append(f"The rows for {listed(map(experiment.dataset_label, absent))} are missing.")
    if _has_gaps(experiment, table) and (obstacle := _obstacle(experiment, table)):
        notes.append(f"What is missing can no longer be filled, since {obstacle}.")
    return notes


def _fill_commands(experiment: Experiment, table: Table) -> list[str]:
    """Return the commands that would fill the gaps in a table."""
    if not _has_gaps(experiment, table) or _obstacle(experiment, table):
        return []
    unsplit = [dataset for dataset in table.datasets if dataset not in experiment.splits]
    source = _source_table(experiment.study, table)
    command = ["ablate"] if source is None or table.kind == "ablation" else ["reproduce", "--table", source.number]
    models = [] if source else [row.model for row in table.rows]
    return [
        *(shlex.join(["rsrepro", "split", dataset]) for dataset in unsplit),
        training_command(experiment, command, table.datasets, models),
    ]


def _source_table(study: Study, table: Table) -> Table | None:
    """Find the study's table that this one is, or that it copies to another dataset."""
    rows = [row.model for row in table.rows]
    alike = [own for own in study.tables if own.kind == table.kind and [row.model for row in own.rows] == rows]
    return table if table in alike else next(iter(alike), None)


def _absent_datasets(experiment: Experiment, table: Table) -> list[str]:
    shown = experiment.datasets(table)
    return [dataset for dataset in table.datasets if dataset not in shown]


def _has_gaps(experiment: Experiment, table: Table) -> bool:
    def is_incomplete(row: RowRuns) -> bool:
        lacks_cost = len(row.costs) < len(row.done) and not table.columns.keys().isdisjoint(COST_METRICS)
        return not row.runs or lacks_cost or any(run.state not in FINAL_STATES for run in row.runs)

    return bool(_absent_datasets(experiment, table)) or any(map(is_incomplete, experiment.row_runs(table)))


def _obstacle(experiment: Experiment, table: Table) -> str:
    """Say why the same command would now train runs that belong elsewhere."""
    if experiment.version != TRAINING_VERSION:
        return "training has changed in meaning"
    if experiment.is_outdated:
        return "the study has changed"
    names = [split.name for dataset, split in experiment.splits.items() if dataset in table.datasets]
    replaced = [name for name in names if name in experiment.replaced_splits]
    return f"the name {replaced[0]} now belongs to another split" if replaced else ""


_LAYOUTS: dict[str, Callable[[Experiment, Table], _Content]] = {
    "ablation": _ablation,
    "comparison": _comparison,
    "across_datasets": _across_datasets,
    "per_class": _per_class,
}
