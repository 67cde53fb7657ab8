"""Build a chapter of tables and text for each experiment, and write the report's folder."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from string import ascii_lowercase

from rsrepro.errors import UserError
from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.reports import formatting, methods, summary
from rsrepro.reports.comparisons import headline_gains
from rsrepro.reports.experiment import Experiment
from rsrepro.reports.folder import ReportFolder
from rsrepro.reports.gather import list_experiments
from rsrepro.reports.render import latex
from rsrepro.reports.render.documents import html_page, word_document
from rsrepro.reports.render.table import Chapter, PrintedTable
from rsrepro.reports.render.text import csv_table, markdown, markdown_table
from rsrepro.reports.results import runs_csv
from rsrepro.reports.tables import analyses, published
from rsrepro.reports.tables.results import results_table, tables_not_run
from rsrepro.studies.request import TRAINING_VERSION
from rsrepro.studies.study import Table
from rsrepro.utils import OnProgress, counted, listed, silent
from rsrepro.workspace import Workspace


@dataclass(frozen=True)
class Report:
    """What `rsrepro report` wrote."""

    index: Path  # index.html
    chapters: tuple[Chapter, ...]  # The experiment last asked for comes first.
    diverted: dict[Path, Path]  # The user's files that were in the way, each with the file that was written beside it.
    backup: Path | None  # The archive of an earlier release's report, if this one replaced it.


def write_report(
    workspace: Workspace,
    paper: str | None = None,
    protocol: ScoringProtocol | None = None,
    *,
    figures: bool = True,
    on_progress: OnProgress = silent,
) -> Report:
    """Write the report, and remove what earlier ones wrote and this one does not. The user's files are left alone.

    Args:
        workspace: Holds the runs, and gets the report.
        paper: Narrows the page, the documents and the figures to one study. Every study's tables are still rewritten.
        protocol: Shown for the chosen studies in place of their own.
        figures: False skips the figures, which take most of the time.
        on_progress: Hears of the slow steps, which are resampling scenes and drawing.

    Returns:
        The path of the page, and the chapters that it shows.
    """
    experiments = list_experiments(workspace)
    if not experiments:
        raise UserError(
            f"There is nothing to report in {workspace.root}. Train something with `rsrepro ablate --paper ffr`, "
            "or name another workspace with --workspace."
        )
    studies = _chosen_studies(experiments, paper)
    experiments = [
        replace(
            each,
            protocol=protocol if protocol and each.study.name in studies else each.protocol,
            distinctions=formatting.distinctions(each, experiments),
        )
        for each in experiments
    ]

    folder = ReportFolder(workspace.report)
    files = {Path("runs.csv"): runs_csv(workspace, experiments)}
    chosen: list[tuple[Experiment, Chapter]] = []
    for experiment in experiments:
        chapter = _chapter(experiment, on_progress)
        files |= _chapter_files(chapter)
        if experiment.study.name in studies:
            chosen.append((experiment, chapter))
    places = folder.write(files)  # Before the figures, which are slow.

    chapters = []
    for experiment, chapter in chosen:
        if figures:
            from rsrepro.reports.figures.draw import draw_figures  # Importing Matplotlib outlasts all the tables.

            chapter = replace(chapter, figures=tuple(draw_figures(experiment, folder, on_progress)))
        chapters.append(chapter)
    in_order = sorted(chapters, key=lambda chapter: chapter.study)
    fragments = {
        chapter.label(table): places[chapter.folder / f"{table.name}.tex"]
        for chapter in chapters
        for table in chapter.tables
    }
    places = folder.write(
        {
            Path("index.html"): html_page(in_order),
            Path("report.tex"): latex.latex_document(in_order, folder.root, fragments),
            Path("tables.docx"): word_document(in_order),
        }
    )
    folder.remove_stale()
    return Report(places[Path("index.html")], tuple(chapters), folder.diverted, folder.backup)


def _chapter(experiment: Experiment, on_progress: OnProgress) -> Chapter:
    """Build one experiment's tables and text. Figures are added later."""
    experiment.load_analyses(on_progress)
    findings = published.audit_findings(experiment)
    footnotes = published.footnotes_by_cell(findings)
    gains = headline_gains(experiment)
    shown = [table for table in experiment.tables if experiment.datasets(table)]
    numbers = (f"S{number}" for number in count(1))
    verdicts = [published.verdicts_table(experiment, gains, next(numbers))] if gains else []
    has_results = any(run.result for run in experiment.all_runs)
    setup = [
        methods.setup_table(experiment, each) for each in experiment.tables if has_results and each.kind == "setup"
    ]
    setup.append(methods.recipe_table(experiment, next(numbers)))
    setup += [methods.split_table(experiment, dataset, next(numbers)) for dataset in experiment.splits]
    if has_results:
        setup.append(methods.environment_table(experiment, next(numbers)))

    def titled(tables: Iterable[PrintedTable]) -> tuple[PrintedTable, ...]:
        return tuple(replace(table, title=table.title + formatting.title_suffix(experiment)) for table in tables)

    return Chapter(
        study=experiment.study.name,
        folder=experiment.folder,
        title=_title(experiment),
        citation=experiment.study.citation,
        summary=tuple(summary.findings(experiment, gains)),
        limits=tuple(summary.limits(experiment, gains)),
        progress=_progress(experiment),
        verdicts=next(iter(titled(verdicts)), None),
        results=tuple(titled(_with_subtables(experiment, table, footnotes)) for table in shown),
        passages=summary.passages(experiment, findings),
        setup=titled(setup),
        methods=methods.methods_paragraph(experiment) if has_results else "",
        not_run=tables_not_run(experiment, shown),
    )


def _chosen_studies(experiments: Sequence[Experiment], paper: str | None) -> set[str]:
    """Find the studies that `paper` names, by their name or by their file, which need not exist any longer."""
    names = {experiment.study.name for experiment in experiments}
    if paper is None:
        return names
    chosen = {
        experiment.study.name
        for experiment in experiments
        if paper.lower() == experiment.study.name.lower() or Path(paper).name == Path(experiment.paper).name
    }
    if not chosen:
        raise UserError(f"Nothing of {paper} was run in this workspace. It holds {', '.join(sorted(names))}.")
    return chosen


def _chapter_files(chapter: Chapter) -> dict[Path, str]:
    texts: dict[str, str] = {}
    for table in chapter.tables:
        texts[f"{table.name}.md"] = markdown_table(table)
        texts[f"{table.name}.tex"] = latex.latex_table(table, chapter)
        texts[f"{table.name}.csv"] = csv_table(table)
    if chapter.methods:
        texts["methods.md"] = markdown(chapter.methods) + "\n"
        texts["methods.tex"] = latex.escape(chapter.methods, chapter) + "\n"
    return {chapter.folder / name: text for name, text in texts.items()}


def _with_subtables(experiment: Experiment, table: Table, footnotes: published.Footnotes) -> tuple[PrintedTable, ...]:
    """Return one of the study's tables, followed by its lettered subtables."""
    subtables = (each for each in _subtables(experiment, table, footnotes) if each and each.rows)
    stem = table.number if table.number[-1].isdigit() else f"{table.number}-"
    lettered = (replace(each, number=stem + letter) for each, letter in zip(subtables, ascii_lowercase, strict=False))
    return results_table(experiment, table), *lettered


def _subtables(experiment: Experiment, table: Table, footnotes: published.Footnotes) -> Iterator[PrintedTable | None]:
    """Yield a table's subtables in the order of their letters. One that does not apply is None or has no rows."""
    if not any(row.done for row in experiment.row_runs(table)):
        return
    yield published.gains_subtable(experiment, table, footnotes)
    if table.kind == "per_class":
        return
    yield analyses.effects_subtable(experiment, table)
    yield analyses.seeds_subtable(experiment, table)
    yield analyses.subsets_subtable(experiment, table)
    # These two take a column for each class or kind, so only a dataset's first table has them.
    dataset, *others = experiment.datasets(table)
    if not others and table is next(each for each in experiment.tables if dataset in experiment.datasets(each)):
        yield analyses.classes_subtable(experiment, table, dataset)
        yield analyses.errors_subtable(experiment, table, dataset)
    yield analyses.protocols_subtable(experiment, table)
    yield analyses.object_sizes_subtable(experiment, table)
    yield published.cost_subtable(experiment, table, footnotes)


def _title(experiment: Experiment) -> str:
    """Name the study, its data, and whatever sets this experiment apart from the study's others."""
    data = []
    for dataset, split in experiment.splits.items():
        remarks = {
            "synthetic": split.synthetic,
            "partial": split.partial,
            "oriented boxes": split.oriented,
            f"split {split.name}": split.name != dataset,
            "an earlier split": split.name in experiment.replaced_splits,
        }
        data.append(experiment.dataset_label(dataset) + _in_brackets(remarks))
    remarks = {
        "in full precision": experiment.is_in_full_precision,
        "an earlier version of the study": experiment.is_outdated,
    }
    version = [] if experiment.version == TRAINING_VERSION else [f"training version {experiment.version}"]
    recipe = formatting.title_suffix(experiment, *formatting.assignments(experiment.overrides), *version)
    return f"{experiment.study.title} on {listed(data)}{recipe}{_in_brackets(remarks)}"


def _in_brackets(remarks: dict[str, bool]) -> str:
    """Put those remarks that hold in brackets."""
    holding = [remark for remark, holds in remarks.items() if holds]
    return f" ({', '.join(holding)})" if holding else ""


def _progress(experiment: Experiment) -> str:
    """Count the runs by state, unless all are done: that would read as if the whole study had been tested."""
    runs = experiment.all_runs
    states = Counter(run.state for run in runs)
    if states["done"] == len(runs):
        return ""
    others = [f"{states[state]:,} {state}" for state in ("diverged", "failed", "damaged") if states[state]]
    return "; ".join([f"{states['done']:,} of {counted(len(runs), 'run')} done", *others]) + "."
