"""Define `rsrepro report`, and print its answer on one screen."""

import gc
import textwrap
import webbrowser
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer
from rich.cells import cell_len
from rich.text import Text

from rsrepro import api
from rsrepro.cli.common import ProtocolName, WorkspaceOption, console, progress_bar
from rsrepro.files import shown_path
from rsrepro.reports.render.table import TO_FILL, Cell, Chapter, PrintedTable, one_line
from rsrepro.utils import counted
from rsrepro.workspace import DEFAULT_WORKSPACE

if TYPE_CHECKING:
    from rsrepro.metrics.scores import ScoringProtocol
    from rsrepro.reports.write import Report


_STYLES = {"": "", "good": "cyan", "fair": "yellow", "bad": "red", "muted": "dim"}
_GAP = "  "
_WIDEST = 100  # Longer lines of prose are hard to read.
_SCREEN_LINES = 23  # The prompt takes the last.
_FEWEST_ROWS = 11  # A baseline and ten candidates are always shown.
_NARROWEST_NAME = 16
_MOST_OTHERS = 4


def report(
    study: Annotated[
        str | None,
        typer.Option("--study", "--paper", metavar="STUDY", help="Write this study alone: its file, or its name."),
    ] = None,
    protocol: Annotated[
        ProtocolName | None,
        typer.Option(help="paper: best epoch, the papers' AP. strict: last epoch, COCO's AP. [default: the study's]"),
    ] = None,
    figures: Annotated[bool, typer.Option(help="Draw the figures too, which takes most of the time.")] = True,
    history: Annotated[bool, typer.Option("--history", help="Write each study's earlier versions too.")] = False,
    open_page: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Write each study's answer, tables and figures, as its file is now."""
    gc.set_threshold(200_000)  # Histories are many small objects without cycles, so collecting only costs time.
    chosen = cast("ScoringProtocol | None", protocol and protocol.value)
    with progress_bar() as on_progress:
        written = api.report(
            study, protocol=chosen, figures=figures, history=history, workspace=workspace, on_progress=on_progress
        )
    print_report(written)
    if open_page and not webbrowser.open(_page(written).as_uri()):
        console.print("No browser was found to open it.")


def print_report(written: "Report") -> None:
    """Print the answer and the rows of the experiment last asked for, and a line for each of the others."""
    chapter, *others = written.chapters
    answer = [] if chapter.headlines else _prose(chapter.answer, "bold")
    for headline in chapter.headlines:
        answer += _prose(headline.text, "bold") + _prose(headline.remarks)
    where = f"Tables and figures: {shown_path(_page(written))}"
    ending = [*_other_lines(others), *_warning_lines(written), *_prose(where)]
    if chapter.is_screen:  # It has a line for every candidate, and ends with its command.
        tables = [line for table in chapter.tables for line in (*_prose(table.title, "bold"), *_all_lines(table))]
        lines = [*tables, *answer, *ending, *_step_lines(chapter)]
    else:
        lines, table = [*_prose(chapter.title, "bold underline"), *answer], chapter.overview
        below = [*_prose(f"{table.caveats if table else ''} {chapter.progress}", "dim"), *_step_lines(chapter), *ending]
        if table:
            lines += _table_lines(table, _width(), _SCREEN_LINES - len(lines) - len(below))
            notes = _prose(" ".join(table.notes), "dim")
            lines += notes if len(lines) + len(notes) + len(below) <= _SCREEN_LINES else []
        lines += below
    for line in lines:
        console.print(line)


def _width() -> int:
    return min(console.width, _WIDEST)


def _wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """Break a text between words only, so that a path can be copied."""
    return textwrap.wrap(
        one_line(text), width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _prose(text: str, style: str = "", indent: str = "") -> list[Text]:
    return [Text(line, style) for line in _wrapped(text, _width(), indent)]


def _step_lines(chapter: Chapter) -> Iterator[Text]:
    """Yield what to type next. A command is never broken, so that it can be copied."""
    steps: list[tuple[str, tuple[str, ...]]] = [(why, (command,)) for why, command in chapter.next_steps]
    if gaps := [group[0].commands for group in chapter.results if group[0].commands]:
        steps.append((TO_FILL, gaps[0]))
    elif chapter.not_run and not chapter.is_numbered:
        steps.append((chapter.not_run[0], chapter.not_run[1:]))
    if gaps or not chapter.headlines:
        yield from _prose(chapter.history)
    for why, commands in steps:
        yield from (*_prose(why), *(Text(f"  {command}") for command in commands))


def _other_lines(chapters: Sequence[Chapter]) -> Iterator[Text]:
    for chapter in chapters[:_MOST_OTHERS]:
        answers = "; ".join(headline.short for headline in chapter.headlines) or "no gains yet"
        yield from _prose(f"Also {chapter.folder.as_posix()}: {answers}.", indent="  ")
    if len(chapters) > _MOST_OTHERS:
        yield from _prose(f"And {len(chapters) - _MOST_OTHERS} more.")


def _warning_lines(written: "Report") -> list[Text]:
    warnings = [warning for chapter in written.chapters for warning in chapter.warnings]
    figures = (figure for chapter in written.chapters for figure in chapter.figures)
    warnings += [f"Not drawn: {each.title}. {each.omitted}" for each in figures if each.is_requested and each.omitted]
    for theirs, ours in written.diverted.items():
        warnings.append(f"Left alone, since you wrote or edited it: {shown_path(theirs)}. Ours is {ours.name}.")
    if written.backup:
        warnings.append(f"The report of an earlier release was moved to {shown_path(written.backup)}")
    return [line for warning in dict.fromkeys(warnings) for line in _prose(warning, "yellow")]


def _page(written: "Report") -> Path:
    """Return the page to look at first: the index, unless there is only one other."""
    return written.index if len(written.pages) > 1 else next(iter(written.pages.values()))


def _all_lines(table: PrintedTable) -> Iterator[Text]:
    rows = [[column.title for column in table.columns], *([one_line(cell.text) for cell in row] for row in table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        texts = list(map(Text, row))
        for text, column, width in zip(texts, table.columns, widths, strict=True):
            text.align(column.align, width)
        yield Text(Text(_GAP).join(texts).plain.rstrip())


def _table_lines(table: PrintedTable, width: int, room: int) -> list[Text]:
    """Fit the overview to the screen. Columns after the name go first, and then the rows that gain least."""
    titles = [Cell(column.title, bold=True) for column in table.columns]
    widths = [max(cell_len(one_line(cell.text)) for cell in column) for column in zip(titles, *table.rows, strict=True)]
    gain = next(index for index, column in enumerate(table.columns) if column.title == "Gain")

    def name_width(columns: list[int]) -> int:
        return min(widths[0], width - sum(widths[index] + len(_GAP) for index in columns))

    columns = list(range(1, len(titles)))
    while columns[0] < gain - 1 and name_width(columns) < widths[0]:
        del columns[0]
    first = max(name_width(columns), min(widths[0], _NARROWEST_NAME))

    def lines(row: Sequence[Cell]) -> list[Text]:
        *start, end = _wrapped(row[0].text, first) or [""]
        if cell_len(end) > first:  # A long word gets a line of its own.
            start, end = [*start, end], ""
        texts = [Text(end, "bold" if row[0].bold else "")]
        texts[0].align("left", first)
        for index in columns:
            texts.append(Text(row[index].text, "bold" if row[index].bold else _STYLES[row[index].tone]))
            texts[-1].align(table.columns[index].align, widths[index])
        line = Text(_GAP).join(texts)
        line.rstrip()
        return [*map(Text, start), line]

    rule = Text("─" * (first + sum(widths[index] + len(_GAP) for index in columns)), "dim")
    room -= 1 + sum(bool(section.heading) for section in table.sections)
    rules = [rule] if len(table.rows) + 2 <= room else []
    most = max(room if len(table.rows) <= room else room - len(table.sections), _FEWEST_ROWS) // len(table.sections)
    found = [*rules, *lines(titles)]
    for section in table.sections:
        baseline, *rows = section.rows
        best = sorted(rows, key=lambda row: -float(row[gain].numbers[0] or "-inf"))[: max(most - 1, 1)]
        found += [Text(one_line(section.heading), "italic")] if section.heading else []
        found += [line for row in (baseline, *(row for row in rows if row in best)) for line in lines(row)]
        if len(best) < len(rows):
            found.append(Text(f"and {counted(len(rows) - len(best), 'more row')}, on the page", "dim"))
    return [*found, *rules]
