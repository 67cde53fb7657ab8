"""Define `rsrepro report`, and print its tables in the terminal."""

import gc
import webbrowser
from typing import TYPE_CHECKING, Annotated, cast

import typer
from rich.text import Text

from rsrepro import api
from rsrepro.cli.common import ProtocolName, WorkspaceOption, console, progress_bar
from rsrepro.reports.render.table import TO_FILL, Cell, Chapter, PrintedTable, one_line
from rsrepro.workspace import DEFAULT_WORKSPACE

if TYPE_CHECKING:
    from rsrepro.metrics.scores import ScoringProtocol
    from rsrepro.reports.write import Report


_STYLES = {"": "", "good": "cyan", "fair": "yellow", "bad": "red", "muted": "dim"}
_GAP = Text("  ")


def report(
    paper: Annotated[
        str | None, typer.Option(metavar="P", help="Show one study alone: ffr, haf or a study file.")
    ] = None,
    protocol: Annotated[
        ProtocolName | None,
        typer.Option(help="paper: best epoch, the papers' AP. strict: last epoch, COCO's AP. [default: the study's]"),
    ] = None,
    figures: Annotated[bool, typer.Option(help="Draw the figures too, which takes most of the time.")] = True,
    open_page: Annotated[bool, typer.Option("--open", help="Open index.html in a browser.")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Write tables, verdicts and figures from the stored runs."""
    gc.set_threshold(200_000)  # Histories are many small objects without cycles, so collecting only costs time.
    chosen = cast("ScoringProtocol | None", protocol and protocol.value)
    with progress_bar() as on_progress:
        written = api.report(paper, protocol=chosen, figures=figures, workspace=workspace, on_progress=on_progress)
    print_report(written)
    if open_page and not webbrowser.open(written.index.as_uri()):
        console.print("No browser was found to open it.")


def print_report(written: "Report") -> None:
    """Print each study's main table and verdicts, for the experiment last asked for. The findings come last."""
    latest = {chapter.study: chapter for chapter in reversed(written.chapters)}
    for _, chapter in sorted(latest.items()):
        _print_chapter(chapter)
        console.print(f"Tables: {written.index.parent / chapter.folder}", end="\n\n")
    for chapter in written.chapters:
        if chapter is not latest[chapter.study]:
            console.print(f"Also reported: {chapter.title}, in {chapter.folder}. {chapter.progress}")
    for theirs, ours in written.diverted.items():
        console.print(f"Left alone, since you wrote or edited it: {theirs}. Ours is {ours.name}.", style="yellow")
    if written.backup:
        console.print(f"The report of an earlier release was replaced. A copy of it is in {written.backup}")
    console.print(f"Everything: {written.index}")


def _print_chapter(chapter: Chapter) -> None:
    console.print(one_line(chapter.title), style="bold underline")
    console.print(f"{chapter.progress}\n" if chapter.progress else "")
    for table in filter(None, [chapter.main_table, chapter.verdicts]):
        _print_table(table)
    for sentence in chapter.summary:
        console.print(one_line(sentence), style="bold")
    for sentence in chapter.limits:
        console.print(one_line(sentence))


def _print_table(table: PrintedTable) -> None:
    head = [Text(one_line(column.full_title), "bold") for column in table.columns]
    sections = [[[_text(table, cell) for cell in row] for row in section.rows] for section in table.sections]
    lines = [head, *(row for rows in sections for row in rows)]
    widths = [max(text.cell_len for text in column) for column in zip(*lines, strict=True)]
    for line in lines:
        for text, column, width in zip(line, table.columns, widths, strict=True):
            text.align(column.align, width)

    console.print(one_line(f"Table {table.number}. {table.caption}"), style="bold")
    for part in _parts(table, widths):
        rule = "─" * (sum(widths[index] + len(_GAP) for index in part) - len(_GAP))
        console.print(rule, _line(head, part), sep="\n")
        for section, rows in zip(table.sections, sections, strict=True):
            console.print(rule)
            if section.heading:
                console.print(one_line(section.heading), style="italic")
            for row in rows:
                console.print(_line(row, part))
        console.print(rule)
    for mark, note in table.notes_below:
        console.print(f"({mark}) {one_line(note)}" if mark else one_line(note), style="dim")
    if table.commands:
        console.print("\n  ".join([TO_FILL, *table.commands]))
    console.print()


def _text(table: PrintedTable, cell: Cell) -> Text:
    mark = f" ({table.mark(cell)})" if cell.footnotes else ""
    return Text.assemble((one_line(cell.text), "bold" if cell.bold else _STYLES[cell.tone]), (mark, "dim"))


def _line(row: list[Text], part: list[int]) -> Text:
    line = _GAP.join(row[index] for index in part)
    line.rstrip()
    return line


def _parts(table: PrintedTable, widths: list[int]) -> list[list[int]]:
    """Divide the columns into parts that fit the terminal. Those that name a row are repeated in each."""
    naming = list(range(table.naming_columns))
    parts = [naming.copy()]
    for index in range(len(naming), len(widths)):
        width = sum(widths[other] + len(_GAP) for other in parts[-1]) + widths[index]
        if console.is_terminal and width > console.width and parts[-1] != naming:
            parts.append(naming.copy())
        parts[-1].append(index)
    return parts
