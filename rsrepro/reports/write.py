"""Write the report's folder: a page, tables, figures and documents for each experiment, and an index of them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rsrepro.errors import UserError
from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.records import digest
from rsrepro.reports.chapter import full_chapter, short_chapter
from rsrepro.reports.experiment import Experiment
from rsrepro.reports.folder import ReportFolder
from rsrepro.reports.gather import list_experiments
from rsrepro.reports.render import latex
from rsrepro.reports.render.documents import html_index, html_page, word_document
from rsrepro.reports.render.table import Chapter
from rsrepro.reports.render.text import csv_table, markdown, markdown_table
from rsrepro.reports.results import runs_csv
from rsrepro.reports.sources import sources_called
from rsrepro.utils import OnProgress, silent
from rsrepro.workspace import Workspace

PAGE = "index.html"


@dataclass(frozen=True)
class Report:
    """What `rsrepro report` wrote."""

    index: Path  # The page that lists the studies.
    chapters: tuple[Chapter, ...]  # The experiment last asked for comes first.
    pages: dict[Path, Path]  # Each chapter's, by its folder.
    diverted: dict[Path, Path]  # The user's files that were in the way, each with the file that was written beside it.
    backup: Path | None  # Where the report of version 0.1 was moved to, if this one replaced it.


def write_report(
    workspace: Workspace,
    study: str | None = None,
    protocol: ScoringProtocol | None = None,
    *,
    figures: bool = True,
    history: bool = False,
    on_progress: OnProgress = silent,
) -> Report:
    """Write the report, and remove what earlier ones wrote and this one does not. The user's files are left alone.

    Args:
        workspace: Holds the runs, and gets the report.
        study: The file or name of the one study to write. The others' files stay as they are.
        protocol: Shown for the chosen studies in place of their own.
        figures: False skips the figures, which take most of the time.
        history: Write the earlier versions of each study too.
        on_progress: Hears of the slow steps, which are resampling scenes and drawing.

    Returns:
        The path of the index, and the chapters that were written.
    """
    everything = list_experiments(workspace, history=True, named=study)
    if not everything:
        raise UserError(
            f"There is nothing to report in {workspace.root}. Train something with `rsrepro compare` or "
            "`rsrepro ablate`, or name another workspace with --workspace."
        )
    names = _chosen_studies(workspace, everything, study)
    everything = [
        replace(each, protocol=protocol) if protocol and each.study.name in names else each for each in everything
    ]
    listed = [each for each in everything if not each.earlier or (history and each.study.name in names)]
    chosen = [each for each in listed if each.study.name in names]

    for source in {id(each.source): each.source for each in chosen}.values():
        source.remember(workspace)
    folder = ReportFolder(workspace.report)
    folder.write({Path("runs.csv"): runs_csv(workspace, everything)})
    chapters = {each: full_chapter(each, everything, on_progress) for each in chosen}
    fragments = {each: _write_tables(folder, chapter) for each, chapter in chapters.items()}  # Figures are slow.
    pages = {}
    for experiment in chosen:
        chapter = chapters[experiment] = _with_figures(folder, experiment, chapters[experiment], figures, on_progress)
        documents: dict[str, bytes | str] = {
            PAGE: html_page(chapter, list(_links(experiment, chosen))),
            "report.tex": latex.latex_document(chapter, folder.root / chapter.folder, fragments[experiment]),
            "tables.docx": word_document(chapter),
        }
        places = folder.write({chapter.folder / name: content for name, content in documents.items()})
        pages[chapter.folder] = places[chapter.folder / PAGE]

    in_order = [chapters.get(each) or short_chapter(each) for each in sorted(listed, key=lambda each: each.folder)]

    def write_index(place: Path, title: str) -> Path:
        inside = [chapter for chapter in in_order if chapter.folder.is_relative_to(place)]
        found = (pages.get(chapter.folder, folder.root / chapter.folder / PAGE) for chapter in inside)
        addresses = (page.relative_to(folder.root / place).as_posix() if page.exists() else "" for page in found)
        return folder.write({place / PAGE: html_index(title, list(zip(inside, addresses, strict=True)))})[place / PAGE]

    for experiment in chosen:
        if (place := Path(experiment.study.name)) not in pages:  # It was only ever screened, or run with changes.
            write_index(place, experiment.source.study.title)
    index = write_index(Path(), "rsrepro report")
    folder.remove_stale([""] if study is None else names)
    return Report(index, tuple(chapters.values()), pages, folder.diverted, folder.backup)


def _chosen_studies(workspace: Workspace, experiments: Sequence[Experiment], study: str | None) -> set[str]:
    """Find the studies that `study` names, by their name or by their file, which need not exist any longer."""
    sources = {each.study.name: each.source for each in reversed(experiments)}
    if study is None:
        return set(sources)
    chosen = sources_called(sources.values(), study, workspace)
    for source in chosen:
        if source.problem and Path(study).expanduser().is_file():
            raise UserError(source.problem)
    return {source.study.name for source in chosen}


def _write_tables(folder: ReportFolder, chapter: Chapter) -> dict[str, Path]:
    """Write a chapter's tables and methods, and return where each table's LaTeX went, by its label."""
    texts: dict[str, str] = {}
    for table in chapter.tables:
        texts[f"{table.name}.md"] = markdown_table(table, numbered=chapter.is_numbered)
        texts[f"{table.name}.tex"] = latex.latex_table(table, chapter)
        texts[f"{table.name}.csv"] = csv_table(table)
    if chapter.methods:
        texts["methods.md"] = markdown(chapter.methods) + "\n"
        texts["methods.tex"] = latex.escape(chapter.methods, chapter) + "\n"
    place = chapter.tables_folder or chapter.folder
    places = folder.write({place / name: text for name, text in texts.items()})
    return {chapter.label(table): places[place / f"{table.name}.tex"] for table in chapter.tables}


def _with_figures(
    folder: ReportFolder, experiment: Experiment, chapter: Chapter, draws: bool, on_progress: OnProgress
) -> Chapter:
    """Draw a chapter's figures. If they are not wanted, keep earlier ones only if nothing in them has changed."""
    mark = chapter.folder / "figures" / "drawn-for.txt"
    runs = [(run.spec.id, run.state) for run in experiment.all_runs]
    content = [[csv_table(table) for table in chapter.tables], chapter.methods, chapter.summary, experiment.protocol]
    stamp = digest([content, runs, experiment.study.model_dump(mode="json", exclude={"captions"})])
    if not draws:
        if folder.read(mark) == stamp.encode():
            folder.keep(mark.parent)
        return chapter
    from rsrepro.reports.figures.draw import draw_figures  # Importing Matplotlib outlasts all the tables.

    folder.write({mark: "Being drawn."})
    chapter = replace(chapter, figures=tuple(draw_figures(experiment, folder, on_progress)))
    folder.write({mark: stamp})
    return chapter


def _links(experiment: Experiment, experiments: Sequence[Experiment]) -> Iterator[tuple[str, str]]:
    """Yield the text and address of the index, and of the study's other pages."""
    others = (each for each in experiments if each is not experiment and each.study.name == experiment.study.name)
    targets = [("All studies", Path())]
    for other in sorted(others, key=lambda each: each.folder):
        words = f"Earlier version {other.earlier}" if other.earlier else ", ".join(other.variation)
        targets.append((words or "As the study file has it", other.folder))
    for text, place in targets:
        yield text, Path(os.path.relpath(place / PAGE, experiment.folder)).as_posix()
