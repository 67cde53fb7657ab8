"""Build all that the report says of one experiment, except its figures."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from string import ascii_lowercase

from rsrepro.errors import unknown
from rsrepro.reports import commands, formatting, methods, passages, summary
from rsrepro.reports.comparisons import headline_gains
from rsrepro.reports.experiment import Experiment, file_stem
from rsrepro.reports.render.table import Chapter, PrintedTable
from rsrepro.reports.screen import screen_chapter
from rsrepro.reports.statistics import Answer
from rsrepro.reports.tables import analyses, costs, setup, verdicts
from rsrepro.reports.tables.results import results_table
from rsrepro.studies.request import is_baseline
from rsrepro.studies.study import Table
from rsrepro.utils import OnProgress, counted, listed, titled_on


def short_chapter(experiment: Experiment) -> Chapter:
    """Give an experiment's title and findings, which are all that the index shows."""
    if experiment.purpose == "screen":
        return screen_chapter(experiment, _title(experiment))
    return Chapter(
        study=experiment.study.name,
        folder=experiment.folder,
        title=_title(experiment),
        is_numbered=experiment.study.is_numbered,
        headlines=tuple(summary.headlines(experiment)),
        summary=tuple(summary.findings(experiment)),
        progress=_progress(experiment),
        next_steps=tuple(_confirmations(experiment)),
    )


def full_chapter(experiment: Experiment, everything: Sequence[Experiment], on_progress: OnProgress) -> Chapter:
    """Build an experiment's tables and text. `everything` holds all experiments, with the earlier versions."""
    if experiment.purpose == "screen":
        return short_chapter(experiment)
    experiment.load_analyses(on_progress)
    study, suffix = experiment.study, formatting.title_suffix(experiment)
    shown = [table for table in experiment.tables if experiment.datasets(table)]
    supplementary = (f"S{number}" for number in count(1))

    def completed(table: PrintedTable) -> PrintedTable:
        """Give a table the study's caption for it, and a supplementary number if it has no other."""
        title = study.captions.get(table.name, table.title)
        title = title.removesuffix(".") + suffix if suffix else title
        return replace(table, title=title, number=table.number or next(supplementary))

    # A table that the study file does not number gets the next free number.
    free = map(str, count(1 + sum(table.number.isdigit() for table in study.tables)))
    numbers = [table.number if study.is_numbered or table.number.isdigit() else next(free) for table in shown]
    results = [_with_subtables(experiment, *each) for each in zip(shown, numbers, strict=True)]
    answers = verdicts.verdicts_table(experiment)
    chapter = replace(
        short_chapter(experiment),
        citation=study.citation,
        limits=tuple(summary.limits(experiment)),
        history=_earlier_versions(experiment, everything),
        overview=summary.overview(experiment),
        verdicts=completed(answers) if answers else None,
        results=tuple(tuple(map(completed, group)) for group in results),
        passages=passages.passages(experiment),
        setup=tuple(map(completed, (*_architectures(experiment), *setup.setup_tables(experiment)))),
        methods=methods.methods_paragraph(experiment) if experiment.has_results else "",
        not_run=commands.tables_not_run(experiment, shown),
    )
    return replace(chapter, warnings=() if experiment.earlier else tuple(_warnings(experiment, chapter)))


def _with_subtables(experiment: Experiment, table: Table, number: str) -> tuple[PrintedTable, ...]:
    """Return one of the study's tables, followed by its lettered subtables."""
    subtables = (each for each in _subtables(experiment, table) if each and each.rows)
    stem = number if number[-1].isdigit() else f"{number}-"
    lettered = (replace(each, number=stem + letter) for each, letter in zip(subtables, ascii_lowercase, strict=False))
    return replace(results_table(experiment, table), number=number), *lettered


def _subtables(experiment: Experiment, table: Table) -> Iterator[PrintedTable | None]:
    """Yield a table's subtables in the order of their letters. One that does not apply is None or has no rows."""
    if not any(row.done for row in experiment.row_runs(table)):
        return
    yield verdicts.gains_subtable(experiment, table)
    if table.kind == "per_class":
        return
    if any(len(row.finished_seeds) > 1 for row in experiment.row_runs(table)):
        yield analyses.effects_subtable(experiment, table)
        yield analyses.seeds_subtable(experiment, table)
    yield analyses.subsets_subtable(experiment, table)
    if table.supplementary and table.name:
        return
    # These two are wide, and a paper has many tables. So only its first table on each dataset gets them.
    dataset, *others = experiment.datasets(table)
    first = next(each for each in experiment.tables if dataset in experiment.datasets(each))
    if table.name or (not others and table is first):
        yield analyses.classes_subtable(experiment, table, dataset)
        yield analyses.errors_subtable(experiment, table, dataset)
    yield analyses.protocols_subtable(experiment, table)
    yield analyses.object_sizes_subtable(experiment, table)
    yield costs.cost_subtable(experiment, table)


def _architectures(experiment: Experiment) -> Iterator[PrintedTable]:
    """Tabulate the layers of the model that each dataset's answer is about."""
    for dataset in experiment.splits:
        lead = summary.lead_gain(experiment, dataset)
        if table := costs.architecture_table(experiment, lead.model if lead else experiment.study.baseline, dataset):
            yield table


def _confirmations(experiment: Experiment) -> Iterator[tuple[str, str]]:
    """Say how to test the promising rows of each dataset on other seeds."""
    gains = headline_gains(experiment)
    for dataset in experiment.splits:
        own = [each for each in gains if each.dataset == dataset and is_baseline(experiment.study, each.baseline)]
        helping = {each.model for each in own if each.answer is Answer.HELPS}  # In either mAP.
        models = dict.fromkeys(x.model for x in own if x.answer is Answer.PROMISING and x.model not in helping)
        if models and experiment.purpose == "test" and not commands.obstacle(experiment, [dataset]):
            words = ["ablate", "--confirm"]
            command = commands.training_command(experiment, words, [dataset], models, with_seeds=False)
            yield "To test what is promising on other seeds:", command


def _title(experiment: Experiment) -> str:
    """Name the study, its data, and whatever sets this experiment apart from the study's others."""
    title, data = experiment.study.title, []
    for dataset, split in experiment.splits.items():
        remarks = {
            "synthetic": split.synthetic,
            "partial": split.partial,
            "oriented boxes": split.oriented,
            "an earlier split": split.name in experiment.replaced_splits and not experiment.earlier,
        }
        holding = ", ".join(remark for remark, holds in remarks.items() if holds)
        data.append(experiment.dataset_label(dataset) + (f" ({holding})" if holding else ""))
    return (titled_on(title, listed(data)) if data else title) + formatting.title_suffix(experiment)


def _progress(experiment: Experiment) -> str:
    """Count the runs by state. Say nothing if all are done, which could suggest that the whole study was tested."""
    runs = experiment.all_runs
    states = Counter(run.state for run in runs)
    if states["done"] == len(runs):
        return ""
    others = [f"{states[state]:,} {state}" for state in ("diverged", "failed", "damaged") if states[state]]
    return "; ".join([f"{states['done']:,} of {counted(len(runs), 'run')} done", *others]) + "."


def _earlier_versions(experiment: Experiment, everything: Sequence[Experiment]) -> str:
    versions = sum(each.source is experiment.source and each.earlier > 0 for each in everything)
    if experiment.earlier or not versions:
        return ""
    return f"The runs of {counted(versions, 'earlier version')} are kept, and `report --history` shows them."


def _warnings(experiment: Experiment, chapter: Chapter) -> Iterator[str]:
    """Say where the study's file could not be followed."""
    study = experiment.study
    if problem := experiment.source.problem:
        yield f"{study.name} is shown as it was last read, because its file cannot be used. {problem}"
    planned = (f"{table.name}-{table.datasets[0]}" if table.name else f"table-{table.number}" for table in study.tables)
    stems = tuple(map(file_stem, planned))
    names = [table.name for table in chapter.tables]
    if not experiment.variation and experiment.has_results:
        for name in study.captions:
            if name not in (*names, *stems) and not name.startswith("screen-"):
                yield f"A caption of {study.name} is not used. {unknown('table', name, names)}"
