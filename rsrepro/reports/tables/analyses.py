"""Make the subtables for what papers do not report: effects, seeds, classes, errors, protocols, sizes and subsets."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product

from rsrepro.metrics.scores import ERROR_KINDS, PROTOCOLS
from rsrepro.reports import formatting
from rsrepro.reports.experiment import Experiment
from rsrepro.reports.gains import JUDGED_METRICS, effects, gain_by_error_kind, gain_over, lost_by_error_kind
from rsrepro.reports.render.table import Cell, Column, PrintedTable, Section
from rsrepro.reports.statistics import paired_difference
from rsrepro.reports.tables import cells
from rsrepro.studies.study import Table

_SUBSETS = {
    "val": "Validation",
    "test": "Test",
    "val scenes": "Validation source images",
    "test scenes": "Test source images",
}


def effects_subtable(experiment: Experiment, table: Table) -> PrintedTable | None:
    """Tabulate the modules' average effects, once every row has a done run.

    Return None unless some row has several modules, and no two rows have the same.
    """
    labels = experiment.study.modules
    models = {frozenset(row.modules): row.model for row in table.rows}
    if max(map(len, models)) < 2 or len(models) < len(table.rows):
        return None
    sections, notes = [], []
    for dataset, metric in product(experiment.datasets(table), JUDGED_METRICS):
        lines = []
        for term, effect in effects(experiment, table, dataset, metric).items():
            p = cells.p_cell(effect.new_images_p_value or effect.p_value, effect)
            name = Cell(" × ".join(labels[module] for module in term))
            lines.append((name, *cells.gain_cells(effect), cells.new_images_cell(effect), p))
        heading = cells.section_heading(experiment, table, dataset, formatting.METRICS[metric])
        sections.append(Section(tuple(lines), heading))
        rows = experiment.row_runs(table, dataset)
        done, planned = sum(len(row.done) for row in rows), len(rows) * len(experiment.seeds)
        diverged = sum(len(row.seeds("diverged")) for row in rows)
        if done < planned:
            notes.append(
                f"Fitted to {done} of {planned} runs on "
                f"{experiment.dataset_label(dataset)}{f'; {diverged} diverged' if diverged else ''}."
            )
    meaning = "An effect is the difference, in points, between the rows that differ in that module alone."
    if len(models) == 2 ** len(labels):
        meaning = (
            "A module's effect is the score with it minus the score without, in points, averaged over the other "
            "modules. That of two is half of what one adds to the other's effect."
        )
    notes = [meaning, cells.INTERVALS_NOTE, "The p-values are not corrected, and effects get no answer.", *notes]
    columns = [Column("Modules", align="left"), Column("Effect"), *cells.INTERVAL_COLUMNS, Column("p")]
    return cells.subtable(
        experiment, table, "effects", "Average effects of the modules", columns, sections, dict.fromkeys(notes)
    )


def seeds_subtable(experiment: Experiment, table: Table) -> PrintedTable:
    """Tabulate each row's mAP with each seed."""
    seeds = sorted(cells.finished_seeds(experiment.row_runs(table)))
    sections = []
    for dataset, metric in product(experiment.datasets(table), JUDGED_METRICS):
        lines = []
        for row in table.rows:
            runs = experiment.runs(row.model, dataset)
            shown = {seed: Cell(f"{100 * s:.2f}") for seed, s in experiment.scores(row.model, dataset, metric).items()}
            shown |= dict.fromkeys(runs.seeds("diverged"), Cell("diverged", tone="bad"))
            if shown:
                lines.append((cells.label_cell(experiment, row), *(shown.get(seed, cells.EMPTY) for seed in seeds)))
        heading = cells.section_heading(experiment, table, dataset, f"{formatting.METRICS[metric]} (%)")
        sections.append(Section(tuple(lines), heading))
    columns = [cells.MODEL, *(Column(f"Seed {seed}") for seed in seeds)]
    return cells.subtable(experiment, table, "seeds", "Each seed's score", columns, sections, [])


def classes_subtable(experiment: Experiment, table: Table, dataset: str) -> PrintedTable:
    """Tabulate each row's AP50 and gain in each class."""
    split = experiment.splits[dataset]

    def scores(model: str) -> Iterable[Cell]:
        by_class = (experiment.scores(model, dataset, "map50", class_name=name) for name in split.classes)
        return (cells.scores_cell(by_seed, decimals=1) for by_seed in by_class)

    def gains(model: str) -> Iterable[Cell]:
        by_class = (gain_over(experiment, model, table.baseline, dataset, "map50", name) for name in split.classes)
        return (cells.gain_cell(gain, decimals=1) for gain in by_class)

    counts = map(cells.count_cell, split.test_objects or split.val_objects)
    where = "one fold" if split.folds and not split.test_images else formatting.scored_subset(split)
    sections = [
        Section(((Cell(f"Objects ({where})"), Cell(""), *counts),)),
        _section(experiment, table, dataset, "AP50 (%)", scores),
        _section(experiment, table, dataset, f"Gain over {experiment.name(table.baseline)}", gains, baseline=False),
    ]
    caution = "A class with few objects can gain or lose much by the choice of images."
    notes = [cells.MEAN_NOTE, cells.GAIN_NOTE, caution]
    columns = [cells.MODEL, cells.SEEDS, *map(Column, split.classes)]
    return cells.subtable(experiment, table, "classes", "AP50 by class", columns, sections, notes)


def errors_subtable(experiment: Experiment, table: Table, dataset: str) -> PrintedTable | None:
    """Tabulate the mAP50 that each row loses to each kind of error.

    Return None unless every done run has an analysis, so that all the means are over the table's own seeds.
    """
    if any(experiment.lacks_analyses(row.model, dataset) for row in table.rows):
        return None

    def lost(model: str) -> Iterable[Cell]:
        by_kind = lost_by_error_kind(experiment, model, dataset)
        return (cells.scores_cell(by_kind[kind]) for kind in ERROR_KINDS)

    def gains(model: str) -> Iterable[Cell]:
        by_kind = gain_by_error_kind(experiment, model, table.baseline, dataset)
        return (cells.gain_cell(by_kind.get(kind)) for kind in ERROR_KINDS)

    def intervals(model: str) -> Iterable[Cell]:
        by_kind = gain_by_error_kind(experiment, model, table.baseline, dataset)
        return (cells.these_images_cell(by_kind.get(kind)) for kind in ERROR_KINDS)

    sections = [
        _section(experiment, table, dataset, "Points of mAP50 lost", lost),
        _section(experiment, table, dataset, f"Gain over {experiment.name(table.baseline)}", gains, baseline=False),
        _section(experiment, table, dataset, "95% interval for seeds", intervals, baseline=False),
    ]
    notes = [
        cells.MEAN_NOTE,
        "The kinds are TIDE's, and Both is a wrong class with a poor location. The loss to a kind is what mending it "
        "alone would add, and a gain is how much less a row loses to it. The kinds do not add up to the whole gain.",
    ]
    columns = [cells.MODEL, cells.SEEDS, *(Column(kind.capitalize()) for kind in ERROR_KINDS)]
    return cells.subtable(experiment, table, "errors", "Losses and gains by kind of error", columns, sections, notes)


def protocols_subtable(experiment: Experiment, table: Table) -> PrintedTable:
    """Tabulate the scores under both protocols, and where their difference comes from."""

    def line(model: str, dataset: str, metric: str) -> Iterable[Cell]:
        paper, strict = (experiment.scores(model, dataset, metric, protocol=protocol) for protocol in PROTOCOLS)
        yield from map(cells.scores_cell, (paper, strict))
        # The history holds the last epoch's score by the `paper` rule, but only on the validation images.
        is_unknown = experiment.splits[dataset].test_images or experiment.models[model].imported
        results = {} if is_unknown else experiment.runs(model, dataset).results
        last = {seed: getattr(result.history[-1].accuracy, metric) for seed, result in results.items()}
        yield from map(cells.gain_cell, (paired_difference(paper, last), paired_difference(last, strict)))
        for protocol in PROTOCOLS:
            yield from cells.gain_cells(
                gain_over(experiment, model, table.baseline, dataset, metric, protocol=protocol)
            )

    columns = [cells.MODEL, cells.SEEDS, *(Column(protocol, "Protocol") for protocol in PROTOCOLS)]
    columns += [Column(title, "Added by") for title in ("best epoch", "AP rule")]
    columns += [column for protocol in PROTOCOLS for column in cells.gain_columns(f"Under {protocol}")]
    subsets = formatting.scored_subsets(experiment, table)
    notes = [
        " ".join(f"Protocol {protocol}: {meaning}." for protocol, meaning in formatting.PROTOCOL_MEANINGS.items()),
        f"Scores are on the {subsets} subset. On validation, the last epoch scored by the paper "
        "protocol's AP rule divides the protocols' difference into its two causes.",
        cells.SEEDS_ONLY_NOTE,
    ]
    if any(experiment.splits[name].oriented for name in experiment.datasets(table)):
        notes.append(
            "Oriented boxes are matched by ProbIoU under paper, and by exact polygon IoU under strict. "
            "What the AP rule adds includes that difference, which can be most of it."
        )
    sections = _by_metric(experiment, table, line)
    return cells.subtable(experiment, table, "protocols", "Both protocols", columns, sections, notes, protocol=False)


def object_sizes_subtable(experiment: Experiment, table: Table) -> PrintedTable:
    """Tabulate each row's AP and gain for each of the study's sizes of object."""

    def line(model: str, dataset: str) -> Iterable[Cell]:
        for metric in experiment.study.sizes:
            scores = experiment.scores(model, dataset, metric)
            yield cells.scores_cell(scores) if scores else cells.why_no_score(experiment, model, dataset, metric)
            yield from cells.gain_cells(gain_over(experiment, model, table.baseline, dataset, metric))

    sections = [
        _section(experiment, table, name, "", partial(line, dataset=name)) for name in experiment.datasets(table)
    ]
    columns = [cells.MODEL, cells.SEEDS]
    for size in (formatting.size_name(column).capitalize() for column in experiment.study.sizes):
        columns += [Column("AP (%)", size), *cells.gain_columns(size)]
    notes = [cells.SEEDS_ONLY_NOTE, formatting.size_rule(experiment)]
    return cells.subtable(experiment, table, "object-sizes", "AP by object size", columns, sections, notes)


def subsets_subtable(experiment: Experiment, table: Table) -> PrintedTable | None:
    """Tabulate validation beside test, and tiles beside source images. Return None where there is only one."""
    runs = [run for row in experiment.row_runs(table) for run in row.done]
    scored = [name for name in _SUBSETS if any(experiment.protocol in run.scores.get(name, ()) for run in runs)]
    if len(scored) < 2:
        return None

    def line(model: str, dataset: str, metric: str) -> Iterable[Cell]:
        for subset in scored:
            yield cells.scores_cell(experiment.scores(model, dataset, metric, subset=subset))
            yield from cells.gain_cells(gain_over(experiment, model, table.baseline, dataset, metric, subset=subset))

    columns = [cells.MODEL, cells.SEEDS]
    for subset in scored:
        columns += [Column("Score", _SUBSETS[subset]), *cells.gain_columns(_SUBSETS[subset])]
    notes = [cells.SEEDS_ONLY_NOTE]
    if has_tiles := not {"val", "test"}.issuperset(scored):
        notes.append("Source images are scored by merging their tiles' detections. The other tables score tiles.")
    title = "Tiles and source images" if has_tiles else "Validation and test scores"
    return cells.subtable(experiment, table, "subsets", title, columns, _by_metric(experiment, table, line), notes)


def _by_metric(experiment: Experiment, table: Table, line: Callable[..., Iterable[Cell]]) -> Sequence[Section]:
    """Make a section for each dataset and mAP, whose lines `line(model, dataset, metric)` fills."""
    return [
        _section(experiment, table, name, f"{formatting.METRICS[m]} (%)", partial(line, dataset=name, metric=m))
        for name, m in product(experiment.datasets(table), JUDGED_METRICS)
    ]


def _section(
    experiment: Experiment,
    table: Table,
    dataset: str,
    heading: str,
    line: Callable[[str], Iterable[Cell]],
    *,
    baseline: bool = True,
) -> Section:
    """Make a line for each finished row, of its name, its n, and the cells of `line(model)`."""
    rows = (row for row in cells.finished_rows(experiment, table, dataset) if baseline or row.model != table.baseline)
    lines = tuple((*cells.lead_cells(experiment, table, row, dataset), *line(row.model)) for row in rows)
    return Section(lines, cells.section_heading(experiment, table, dataset, heading))
