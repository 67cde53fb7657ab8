"""Tabulate gains with their answers, and with verdicts on any published ones."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, product

from rsrepro.reports import comparisons, formatting
from rsrepro.reports.comparisons import Comparison, compare_rows, headline_gains
from rsrepro.reports.experiment import Experiment
from rsrepro.reports.fairness import fairness_warnings
from rsrepro.reports.gains import JUDGED_METRICS
from rsrepro.reports.render.table import Cell, Column, PrintedTable, Section, Tone, reference
from rsrepro.reports.statistics import Answer, Verdict
from rsrepro.reports.tables import cells
from rsrepro.studies.study import ACCURACY_METRICS, Table
from rsrepro.utils import counted, listed

_ANSWER_COLUMN = Column("Does it help?", align="left")
_VERDICT_COLUMN = Column("Does it agree?", align="left")

TONES: dict[Answer | Verdict, Tone] = {
    Answer.HELPS: "good",
    Answer.PROMISING: "fair",
    Answer.HURTS: "bad",
    Answer.NO_WORTHWHILE_EFFECT: "fair",
    Verdict.REPRODUCED: "good",
    Verdict.LARGER: "good",
    Verdict.SMALLER: "fair",
    Verdict.SMALLER_IN_RECONSTRUCTION: "fair",
    Verdict.NOT_REPRODUCED: "bad",
}
_MEANINGS = {
    Verdict.REPRODUCED: "the published gain lies in it, and the row helps",
    Verdict.INCONCLUSIVE: "the published gain lies in it, but we cannot show that the row helps",
    Verdict.LARGER: "the published gain lies below it",
    Verdict.SMALLER: "the published gain lies above it",
    Verdict.NOT_REPRODUCED: "the published gain lies above it, and ours is surely less than worthwhile",
    Verdict.SMALLER_IN_RECONSTRUCTION: "the published gain lies above it, but our build may be at fault",
}


def verdicts_table(experiment: Experiment) -> PrintedTable | None:
    """Tabulate every gain in mAP with its intervals, its answer and its verdict, once some gain has two seeds."""
    gains = headline_gains(experiment)
    if not any(each.instability or (each.gain and each.gain.seeds > 1) for each in gains):
        return None
    has_claims = any(each.is_claim for each in gains)
    sections = []
    for (source, dataset, metric), members in groupby(gains, lambda each: (each.table, each.dataset, each.metric)):
        lines = []
        for each in members:
            line = [*cells.lead_cells(experiment, source, each.row, dataset), *cells.gain_cells(each.gain)]
            line += [cells.new_images_cell(each.gain), _answer_cell(each)]
            if has_claims:
                line += [_published_gain_cell(each), cells.interval_cell(each.prediction), _verdict_cell(each)]
            lines.append(tuple(line))
        where = source.title if source.name else f"{reference(source.number)} on {experiment.dataset_label(dataset)}"
        heading = f"{where}: {formatting.METRICS[metric]} against {experiment.name(source.baseline)}"
        sections.append(Section(tuple(lines), heading))
    columns = [cells.MODEL, cells.SEEDS, Column("Gain"), *cells.INTERVAL_COLUMNS, _ANSWER_COLUMN]
    if has_claims:
        columns += [Column("Published"), Column("Prediction"), _VERDICT_COLUMN]
    caveats = formatting.caveats(experiment, list(dict.fromkeys(each.dataset for each in gains)))
    return PrintedTable(
        name="verdicts",
        title="Gains, intervals and answers",
        caveats=formatting.joined(caveats, *fairness_warnings(experiment)),
        columns=tuple(columns),
        sections=tuple(sections),
        notes=(f"{cells.GAIN_NOTE} {cells.INTERVALS_NOTE}", *_verdict_notes(experiment, gains)),
    )


def gains_subtable(experiment: Experiment, table: Table) -> PrintedTable:
    """Show each row's gain in each metric. Without published figures, the columns that need them are left out."""
    wanted = (*JUDGED_METRICS, *(experiment.study.columns or table.columns))
    metrics = sorted(
        (m for m in ACCURACY_METRICS if m in table.columns and m in wanted), key=lambda m: m not in JUDGED_METRICS
    )
    has_published = any(row.published for row in table.rows)
    sections = []
    shown: list[Comparison] = []
    for dataset, metric in product(experiment.datasets(table), metrics):
        gains = compare_rows(experiment, table, dataset, metric)
        if table.kind == "per_class":
            gains += compare_rows(experiment, table, dataset, metric, by_class=True)
            gains = [each for each in gains if not each.is_baseline]
        shown += gains
        lines = tuple(_gain_line(experiment, each, has_published) for each in gains)
        sections.append(Section(lines, cells.section_heading(experiment, table, dataset, table.columns[metric])))

    columns = [Column(table.row_heading if table.kind == "per_class" else "Model", align="left"), cells.SEEDS]
    tests = [*cells.INTERVAL_COLUMNS, Column("p (Holm)")]
    if has_published:
        columns += [Column(title, "Score") for title in ("Published", "Ours", "Difference")]
        columns += [Column("Published", "Gain"), Column("Ours", "Gain"), *tests, _VERDICT_COLUMN]
    else:
        columns += [Column("Score"), Column("Gain"), *tests, _ANSWER_COLUMN]
    notes = [f"{cells.MEAN_NOTE} {cells.GAIN_NOTE} {cells.INTERVALS_NOTE}"]
    if has_published:
        scale = ", as a fraction" if table.printed_as == "fraction" else ""
        notes += [f"The difference is ours minus the published figure, which stands as printed{scale}."]
    notes += _verdict_notes(experiment, shown)
    title = "Published and measured gains" if has_published else "Gains"
    if table.kind == "per_class" and len(table.rows) == 2:
        title += f" of {experiment.name(table.rows[-1].model)}"
    title += f" over {experiment.name(table.baseline)}"
    return cells.subtable(experiment, table, "gains", title, columns, sections, notes)


def _answer_cell(each: Comparison) -> Cell:
    """Answer "does it help?", or say why not. It is empty for the baseline, and for metrics that are not judged."""
    if each.answer is None:
        return _withheld(each, each.why_no_answer)
    if each.answer is Answer.UNDECIDED:
        return Cell(f"undecided (needs {each.needs})", footnotes=each.caveats)
    return Cell(str(each.answer), tone=TONES[each.answer], footnotes=each.caveats)


def _verdict_cell(each: Comparison) -> Cell:
    """Answer "does it agree?", or say why not. It is empty where no gain in mAP was published."""
    if not each.is_claim or each.published_gain is None:
        return cells.EMPTY
    if each.verdict is None:
        return _withheld(each, each.why_no_verdict)
    notes = ("The paper reports a loss here, and the verdict is on that loss.",) if each.published_gain < 0 else ()
    return Cell(str(each.verdict), tone=TONES.get(each.verdict, ""), footnotes=notes)


def _verdict_notes(experiment: Experiment, gains: Sequence[Comparison]) -> list[str]:
    """Explain the answers and verdicts that these gains have, and no others."""
    study, notes = experiment.study, []
    if answers := {each.answer for each in gains} - {None}:
        note = "Answers rest on it, and allow for the changes tried."
        if Answer.NO_WORTHWHILE_EFFECT in answers:
            unit = "point" if study.worthwhile == 1 else "points"
            note += f" No worthwhile effect: it lies within ±{study.worthwhile:g} {unit}."
        notes.append(note)
    if not any(each.prediction for each in gains):
        return notes
    verdicts = {each.verdict for each in gains}
    meanings = (f" {verdict.capitalize()}: {meaning}." for verdict, meaning in _MEANINGS.items() if verdict in verdicts)
    notes.append(
        "The 95% prediction interval holds the noise of both studies, taking the published figure for a mean over "
        f"{counted(study.published_runs, 'run')}.{''.join(meanings)}"
    )
    if taken := comparisons.alternatives_taken(experiment, dict.fromkeys(each.dataset for each in gains)):
        notes.append(f"The verdicts hold for an alternative to what the study assumes: {listed(taken)}.")
    if experiment.protocol != study.protocol:
        notes.append(f"The published figures follow the {study.protocol} protocol, and ours here do not.")
    return notes


def _withheld(each: Comparison, reason: str) -> Cell:
    if each.instability:
        return Cell(f"unstable ({each.instability})", tone="bad")
    return Cell("no verdict", tone="muted", footnotes=(f"No verdict: {reason}.",)) if reason else cells.EMPTY


def _gain_line(experiment: Experiment, each: Comparison, has_published: bool) -> tuple[Cell, ...]:
    table = each.table
    label, seeds = cells.lead_cells(experiment, table, each.row, each.dataset)
    if table.kind == "per_class":
        class_label = "All" if each.class_name is None else table.classes.get(each.class_name, each.class_name)
        label = replace(label, text=f"{class_label}: {label.text}" if len(table.rows) > 2 else class_label)
    ours = cells.mean_cell(each.ours, decimals=2)
    tests = (*cells.gain_cells(each.gain), cells.new_images_cell(each.gain), cells.p_cell(each.p_holm, each.gain))
    if not has_published:
        return label, seeds, ours, *tests, _answer_cell(each)
    where = (each.dataset, each.metric, each.class_name)
    published_gain = _published_gain_cell(each)
    if table.kind == "per_class" and each.published_gain is not None:
        # The baseline has no line here, so the audit's findings on its number go to the published gain.
        of_baseline = cells.published_cell(experiment, table, table.baseline_row, *where).footnotes
        published_gain = replace(published_gain, footnotes=of_baseline)
    published = cells.published_cell(experiment, table, each.row, *where)
    difference = cells.points_cell(each.ours.mean - each.published.value if each.ours and each.published else None)
    return label, seeds, published, ours, difference, published_gain, *tests, _verdict_cell(each)


def _published_gain_cell(each: Comparison) -> Cell:
    gain = each.published_gain
    return cells.EMPTY if gain is None else cells.points_cell(gain, formatting.published_decimals(gain))
