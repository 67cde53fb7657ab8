"""Make the cells, headings and notes that several kinds of table share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rsrepro.catalog.built_in import FIDELITY_MEANINGS
from rsrepro.reports import formatting
from rsrepro.reports.audit import PublishedCell, audit_findings
from rsrepro.reports.experiment import Experiment, RowRuns
from rsrepro.reports.fairness import fairness_warnings
from rsrepro.reports.imported import row_note
from rsrepro.reports.render.table import Cell, Column, PrintedTable, Section
from rsrepro.reports.statistics import Estimate, Interval, MeanStd, mean_std
from rsrepro.runs.folder import RunState
from rsrepro.studies.study import Metric, Row, Table
from rsrepro.utils import listed

EMPTY = Cell("–", tone="muted", numbers=("",))
MODEL, SEEDS = Column("Model", align="left"), Column("n")
INTERVAL_COLUMNS = Column("Seeds", "95% interval"), Column("Seeds + images", "95% interval")
MEAN_NOTE = "Mean ± standard deviation over n seeds."
GAIN_NOTE = "Gains are in points, paired by seed."
SEEDS_ONLY_NOTE = f"{MEAN_NOTE} {GAIN_NOTE} Their intervals cover the seeds, and not the choice of images."
INTERVALS_NOTE = "Seeds + images also covers the choice of scored images."

_UNFINISHED: dict[RunState, str] = {
    "failed": "failed",
    "damaged": "stored but damaged",
    "diverged": "diverged (final, and left out of the mean)",
}


def subtable(
    experiment: Experiment,
    table: Table,
    suffix: str,
    title: str,
    columns: Sequence[Column],
    sections: Sequence[Section],
    notes: Iterable[str],
    *,
    protocol: bool = True,
) -> PrintedTable:
    """Make a table that stands beside one of the study's. It gets its number later, and is dropped if it is empty.

    `protocol` is off where the numbers rest on both protocols, or on neither.
    """
    return PrintedTable(
        name=f"{experiment.table_name(table)}-{suffix}",
        title=f"{title} on {listed(map(experiment.dataset_label, experiment.datasets(table)))}",
        caveats=table_caveats(experiment, table, protocol=protocol),
        columns=tuple(columns),
        sections=tuple(section for section in sections if section.rows),
        notes=(*notes, *folds_notes(experiment, table)),
    )


def folds_notes(experiment: Experiment, table: Table) -> list[str]:
    """Say where seeds differ by their fold too, which widens the deviation of a score but hardly that of a gain."""
    return [
        f"On {experiment.dataset_label(name)}, a run's fold is its seed modulo {count}, so scores also vary by fold."
        for name in experiment.datasets(table)
        if (count := experiment.splits[name].fold_count) > 1
    ]


def label_cell(experiment: Experiment, row: Row) -> Cell:
    """Name a row's model, with footnotes on whatever the name does not say."""
    name, model = experiment.name(row.model), experiment.models[row.model]
    notes = [row_note(experiment, row.model)]
    notes += [formatting.own_recipe(experiment, row.model), *formatting.fork_lines(experiment, row.model)[1:]]
    if not experiment.study.is_numbered and row.label != row.model:
        name = row.label
    elif row.label.lower() not in map(str.lower, (name, row.model)) and not row.label.startswith(model.label):
        notes.append(f"{name} is the row {row.label}.")
    if model.fidelity == "approximation":
        name += " (approx.)"
        notes.append(f"An approximation: {FIDELITY_MEANINGS['approximation']}.")
    return Cell(name, footnotes=tuple(filter(None, notes)))


def seeds_cell(runs: RowRuns) -> Cell:
    """Return the n of a row, and say what became of the seeds that are not in it."""
    if not runs.runs:
        return Cell("missing", tone="muted")
    if len(runs.done) == len(runs.runs):
        return Cell(str(len(runs.done)))
    groups = [(runs.seeds("pending") + runs.seeds("running"), "not finished")]
    groups += [(runs.seeds(state), words) for state, words in _UNFINISHED.items()]
    note = "; ".join(f"{formatting.named_seeds(seeds)} {words}" for seeds, words in groups if seeds)
    cell = Cell("diverged", tone="bad") if runs.seeds("diverged") else Cell("missing", tone="muted")
    text = f"{len(runs.done)} of {len(runs.runs)}" if runs.done else cell.text
    return replace(cell, text=text, footnotes=(f"{note.capitalize()}.",))


def lead_cells(experiment: Experiment, table: Table, row: Row, dataset: str) -> list[Cell]:
    """Return a row's name and n, with a footnote where its gain rests on fewer seeds than its mean."""
    runs = experiment.runs(row.model, dataset)
    cell = seeds_cell(runs)
    shared = experiment.shared_seeds((row.model, table.baseline), dataset)
    if len(shared) < len(runs.done):
        note = "The baseline has finished none of these seeds, so there is no gain."
        if shared:
            seeds = formatting.named_seeds(shared)
            note = f"The gain is over {seeds} alone: the baseline has finished no other of these."
        cell = replace(cell, footnotes=(*cell.footnotes, note))
    return [label_cell(experiment, row), cell]


def published_cell(
    experiment: Experiment, table: Table, row: Row, dataset: str, metric: Metric, class_name: str | None = None
) -> Cell:
    """Show a published number as it was printed, with the audit's findings on it as footnotes."""
    if (published := table.published(row, dataset, metric, class_name)) is None:
        return EMPTY
    place = PublishedCell(table.number, row.model, dataset, metric, class_name)
    findings = (finding for finding in audit_findings(experiment) if place in finding.cells)
    return Cell(published.text, footnotes=tuple(f"In the paper: {finding.text}" for finding in findings))


def count_cell(count: int) -> Cell:
    return Cell(f"{count:,}", numbers=(str(count),))


def scores_cell(by_seed: dict[int, float], decimals: int = 2) -> Cell:
    return mean_cell(mean_std(by_seed.values()), decimals)


def mean_cell(value: MeanStd | None, decimals: int, scale: float = 100) -> Cell:
    """Write a mean, with its deviation if it has one. The default scale makes percentages of fractions."""
    if value is None:
        return EMPTY
    mean = f"{value.mean * scale:.{decimals}f}"
    return Cell(mean, numbers=(mean,)) if value.std is None else Cell.of_mean(mean, f"{value.std * scale:.{decimals}f}")


def points_cell(difference: float | None, decimals: int = 2) -> Cell:
    """Write a difference of fractions in points, with its sign."""
    if difference is None:
        return EMPTY
    return Cell(formatting.points(difference, decimals), numbers=(formatting.points(difference, decimals, plain=True),))


def interval_cell(interval: Interval | None) -> Cell:
    if interval is None:
        return EMPTY
    ends = tuple(formatting.points(end, plain=True) for end in interval)
    return Cell(formatting.interval(interval), numbers=ends, pair="interval")


def gain_columns(group: str = "") -> list[Column]:
    return [Column(title, group) for title in ("Gain", "95% interval")]


def gain_cells(gain: Estimate | None) -> list[Cell]:
    """Return the cells under `gain_columns`."""
    return [gain_cell(gain), these_images_cell(gain)]


def gain_cell(gain: Estimate | None, decimals: int = 2) -> Cell:
    return points_cell(gain.value if gain else None, decimals)


def these_images_cell(gain: Estimate | None) -> Cell:
    """Return a gain's interval on these images, or why it has none."""
    if gain and gain.interval is None:
        return Cell("no spread" if gain.degrees_of_freedom else "one seed")
    return interval_cell(gain.interval if gain else None)


def new_images_cell(gain: Estimate | None) -> Cell:
    return interval_cell(gain.new_images_interval if gain else None)


def p_cell(p: float | None, gain: Estimate | None) -> Cell:
    if p is None:
        return EMPTY
    notes = ("This p is for the seeds alone.",) if gain and gain.new_images_interval is None else ()
    return Cell("< 0.001" if p < 0.001 else f"{p:.3f}", footnotes=notes)


def with_best(cells: Sequence[Cell], values: Sequence[float | None], *, lowest: bool = False) -> list[Cell]:
    """Put the best in bold. `values` are rounded as the cells are, so that cells which read alike are treated alike."""
    distinct = {value for value in values if value is not None}
    if len(distinct) < 2:
        return list(cells)
    best = min(distinct) if lowest else max(distinct)
    return [replace(cell, bold=value == best) for cell, value in zip(cells, values, strict=True)]


def finished_rows(experiment: Experiment, table: Table, dataset: str) -> list[Row]:
    return [row for row in table.rows if experiment.runs(row.model, dataset).done]


def section_heading(experiment: Experiment, table: Table, dataset: str, *more: str) -> str:
    """Name the dataset only where the table has several."""
    return ", ".join(filter(None, [experiment.dataset_label(dataset) if len(table.datasets) > 1 else "", *more]))


def table_caveats(experiment: Experiment, table: Table, *, protocol: bool = True) -> str:
    warnings = fairness_warnings(experiment, (row.model for row in table.rows))
    return formatting.joined(formatting.caveats(experiment, experiment.datasets(table), protocol=protocol), *warnings)


def finished_seeds(rows: Iterable[RowRuns]) -> set[int]:
    return {seed for row in rows for seed in row.finished_seeds}


def why_no_score(experiment: Experiment, model: str, dataset: str, metric: str) -> Cell:
    """Return the cell of a score that a row lacks, with the reason if the row has finished runs."""
    if not experiment.runs(model, dataset).done:
        return EMPTY
    reason = f"The scored images hold no {formatting.size_name(metric)} object."
    if experiment.further_scores(model, dataset, metric) is None:
        reason = "It cannot be computed, since this workspace lacks the detections or the labels."
    return replace(EMPTY, footnotes=(reason,))
