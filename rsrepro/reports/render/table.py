"""Hold a report's tables, figures and chapters as plain text and structure. Renderers escape it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile
from pathlib import Path
from string import ascii_lowercase
from typing import TYPE_CHECKING, Literal, NamedTuple

from rsrepro.records import digest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TO_FILL = "To fill what is missing:"
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]+")
# Unicode sets these two characters aside for a program's own use, so no name holds them.
_REFERENCE = re.compile("\ufdd0([^\ufdd0\ufdd1]*)\ufdd1")

Tone = Literal["", "good", "fair", "bad", "muted"]


@dataclass(frozen=True)
class Column:
    title: str
    group: str = ""  # A heading shared with its neighbours.
    align: Literal["left", "center", "right"] = "right"

    @property
    def full_title(self) -> str:
        """Join the title to its group, for formats that have one line of headings."""
        return f"{self.group}: {self.title}" if self.group else self.title


@dataclass(frozen=True)
class Cell:
    """What one cell of a printed table says, and how it looks."""

    text: str
    bold: bool = False
    tone: Tone = ""  # Colour, where the format has it. The text says as much without.
    footnotes: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()  # What a spreadsheet gets, where it could not read the text: "-1.5" for "−1.5".
    pair: Literal["", "mean", "interval"] = ""  # Two numbers are a mean and its deviation, or an interval's ends.
    cite: str = ""  # BibTeX keys. The text ends with them in brackets, which LaTeX replaces with a citation.

    @classmethod
    def of_mean(cls, mean: str, std: str) -> "Cell":
        return cls(f"{mean} ± {std}", numbers=(mean, std), pair="mean")


@dataclass(frozen=True)
class Section:
    """Rows under one group heading, or under none."""

    rows: tuple[tuple[Cell, ...], ...]
    heading: str = ""


@dataclass(frozen=True)
class PrintedTable:
    """A table with its cells filled in, ready for any output format. A study's `Table` only names its rows."""

    name: str  # The stem of its files.
    title: str  # The whole caption: a short phrase without its full stop, or a question.
    columns: tuple[Column, ...]
    sections: tuple[Section, ...]
    number: str = ""  # "2" for the paper's Table 2, "2a" for its subtable. Its chapter numbers one that has none.
    caveats: str = ""  # What makes it differ from a clean table, such as a leak.
    notes: tuple[str, ...] = ()  # What its numbers mean.
    commands: tuple[str, ...] = ()  # What would fill its missing cells. Only the page and the terminal show them.

    @property
    def caption(self) -> str:
        return self.title if self.title.endswith(("?", ".", "。")) else f"{self.title}."

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return [row for section in self.sections for row in section.rows]

    @cached_property
    def marks(self) -> dict[str, str]:
        """Give each footnote its letter, in reading order."""
        texts = dict.fromkeys(text for row in self.rows for cell in row for text in cell.footnotes)
        return {text: ascii_lowercase[index % 26] * (index // 26 + 1) for index, text in enumerate(texts)}

    def mark(self, cell: Cell) -> str:
        """Return the letters of a cell's footnotes."""
        return ",".join(sorted({self.marks[text] for text in cell.footnotes}))

    @property
    def notes_below(self) -> list[list[tuple[str, str]]]:
        """List the notes under the table, three at most. Each is made of texts with a footnote's letter or none."""
        footnotes = [(mark, text) for text, mark in self.marks.items()]
        notes = [[("", text) for text in texts if text] for texts in (self.notes, [self.caveats])]
        return [note for note in (*notes, footnotes) if note]

    @property
    def naming_columns(self) -> int:
        """Count the leading columns that say what a row is, which every part of a divided table repeats."""
        leading = len(list(takewhile(lambda column: column.align != "right", self.columns)))
        return leading if 0 < leading < len(self.columns) else 1

    @property
    def column_groups(self) -> list[tuple[str, int]]:
        """List each heading over the columns, with how many it spans. The list is empty where there is none."""
        groups = [(group, len(list(run))) for group, run in groupby(column.group for column in self.columns)]
        return groups if any(group for group, _ in groups) else []


@dataclass(frozen=True)
class Passage:
    """A titled section of a chapter, made of a paragraph and then a list."""

    title: str
    lead: str
    items: tuple[str, ...] = ()
    place: Literal["results", "setup"] = "results"  # After the study's tables, or before the recipe and the splits.
    commands: tuple[str, ...] = ()  # They would train what the list says is missing. Only the page shows them.


@dataclass(frozen=True)
class PrintedFigure:
    """A plot with its caption, or the reason why it is left out. A study's `Figure` only names its kind and models."""

    caption: str = ""
    plot: "Callable[[], Figure] | None" = None  # A `partial`, whose arguments are all that the drawing depends on.
    name: str = ""  # The stem of its files.
    title: str = ""
    pdf: Path | None = None  # Both files are there once it is drawn.
    png: Path | None = None
    leads: bool = False  # It shows the answer, and stands right below the first box.
    is_requested: bool = False  # The study names its images, so the terminal tells if it is left out.
    omitted: str = ""  # Why there is no plot.
    advice: str = ""  # How to get one that was left out.


class Headline(NamedTuple):
    """The answer on one dataset."""

    text: str
    remarks: str  # What must be read with it.
    short: str  # In a few words.


@dataclass(frozen=True)
class Chapter:
    """All that the report says of one experiment."""

    study: str
    folder: Path  # Relative to the report.
    title: str
    is_numbered: bool = True  # False where tables go by name, and their numbers only order them on the page.
    tables_folder: Path | None = None  # Where its tables go, if not beside its page.
    is_screen: bool = False
    citation: str = ""
    warnings: tuple[str, ...] = ()  # About the study's file.
    headlines: tuple[Headline, ...] = ()  # They are in the summary too.
    next_steps: tuple[tuple[str, str], ...] = ()  # Commands, each after its purpose.
    summary: tuple[str, ...] = ()  # The first box: what was found, with the main finding first.
    limits: tuple[str, ...] = ()  # The rest of the first box: what the findings rest on, and how much was tested.
    progress: str = ""  # How many of its runs have finished.
    overview: PrintedTable | None = None  # Each row's score, gain and answer, for the terminal.
    verdicts: PrintedTable | None = None  # None until some gain has an interval.
    results: tuple[tuple[PrintedTable, ...], ...] = ()  # Each of the study's tables, then its subtables.
    not_run: tuple[str, str] | None = None  # The study's other tables, and a command for them.
    history: str = ""  # Says that earlier versions exist.
    passages: tuple[Passage, ...] = ()
    figures: tuple[PrintedFigure, ...] = ()
    setup: tuple[PrintedTable, ...] = ()
    methods: str = ""  # Empty until a run has finished.

    @property
    def answer(self) -> str:
        return self.summary[0] if self.summary else "No gains yet: no row and its baseline have both finished a run."

    @property
    def omissions(self) -> list[tuple[str, str]]:
        """Say which figures were left out, once for each reason, each with the page's advice on how to get them."""
        titles: dict[tuple[str, str], list[str]] = {}
        for figure in self.figures:
            if figure.omitted:
                titles.setdefault((figure.omitted, figure.advice), []).append(figure.title)
        return [(f"Not drawn: {'; '.join(alike)}. {why}", advice) for (why, advice), alike in titles.items()]

    @property
    def tables(self) -> list[PrintedTable]:
        """List the study's own tables first, since those are what a manuscript takes."""
        subtables = (table for group in self.results for table in group[1:])
        return [*(group[0] for group in self.results), *filter(None, [self.verdicts]), *subtables, *self.setup]

    def table_numbered(self, number: str) -> PrintedTable | None:
        return next((table for table in self.tables if table.number == number), None)

    def label(self, table: PrintedTable) -> str:
        """Name a table uniquely within the report, as in tab:STUDY:ablation-ssdd. It is safe in LaTeX and in a link."""
        parts = (*(self.tables_folder or self.folder).parts, table.name)
        return ":".join(["tab", *(part if part.isascii() else digest(part)[:6] for part in parts)])

    def passages_at(self, place: str) -> list[Passage]:
        return [passage for passage in self.passages if passage.place == place]


def reference(number: str) -> str:
    """Refer to a table of the same chapter, within any text. It reads "Table 2", and is a live reference if it can."""
    return f"\ufdd0{number}\ufdd1"


def with_references(text: str) -> list[tuple[str, str]]:
    """Cut a text into pairs of plain text and the number of the table that follows it, which is empty at the end."""
    pieces = _REFERENCE.split(_CONTROLS.sub(" ", text).strip())
    return list(zip(pieces[::2], [*pieces[1::2], ""], strict=True))


def one_line(text: str) -> str:
    """Spell out references, and drop the control characters that would end a row or be obeyed by a terminal."""
    return _CONTROLS.sub(" ", _REFERENCE.sub(r"Table \1", text)).strip()
