"""Fit a table to the width of a page at a fixed size of type: first by wrapping its text, then by cutting it in panels.

Lengths are in points, for 8 pt Computer Modern. That is wider than the fonts that journals use, so those fit too.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

from rsrepro.reports.render.table import Cell, PrintedTable, one_line

FONT_PT = 8
GAP_PT = 6
"""The least room between two columns."""

_NARROWEST_TEXT_PT = (95, 70, 45, 20)
"""How narrow a column of text may get. The last two break words, and serve only where a panel would overflow."""
_BOLD = 1.16  # How much wider bold type is.
_CHARACTERS_PT = {
    character: width
    for characters, width in [
        ("ijl.,:;'![]|’", 2.4),
        (" -", 2.85),
        ("frst()I", 3.35),
        ("cez", 3.8),
        ("0123456789ago/–", 4.25),
        ("bdhknpquvxySJ", 4.75),
        ("wBEFLPTZ", 6.15),
        ("ACDGHKNOQRUVXY±−×+=<>≈", 6.65),
        ("m%&#✓", 7.1),
        ("MW—…", 8.75),
    ]
    for character in characters
}
WORD = re.compile(r"[^ -]+-?")


@dataclass(frozen=True)
class Panel:
    """Those of a table's columns that stand side by side on the page."""

    table: PrintedTable  # With only this panel's columns. Footnote letters are still those of the whole table.
    widths: tuple[float, ...]  # Of each column's text. Whatever is wider must wrap.
    overhangs: tuple[float, ...]  # Room for footnote letters to the right of a column of numbers.
    group_widths: tuple[float, ...]  # Of each of `table.column_groups`.

    @property
    def width(self) -> float:
        return sum(self.widths) + sum(self.overhangs) + GAP_PT * (len(self.widths) - 1)


@cache
def text_width(text: str) -> float:
    return sum(
        _CHARACTERS_PT.get(character) or (8.5 if unicodedata.east_asian_width(character) in "WF" else 6.5)
        for character in one_line(text)
    )


def cell_width(table: PrintedTable, cell: Cell, *, with_mark: bool) -> float:
    width = text_width(cell.text) * (_BOLD if cell.bold else 1)
    return width + text_width(table.mark(cell)) if with_mark and cell.footnotes else width


def panels(table: PrintedTable, width: float) -> list[Panel]:
    """Divide the columns among as few panels as fit the width. Each panel repeats those that name a row."""
    sections = (replace(each, rows=tuple(tuple(map(_unspaced, row)) for row in each.rows)) for each in table.sections)
    table = replace(table, sections=tuple(sections))
    rows, bodies, overhangs = table.rows, [], []  # A column's body is the width of its widest cell.
    for index, column in enumerate(table.columns):
        cells, is_text = [row[index] for row in rows], column.align == "left"
        bodies.append(max((cell_width(table, cell, with_mark=is_text) for cell in cells), default=0))
        marks = (text_width(table.mark(cell)) for cell in cells if cell.footnotes and not is_text)
        overhangs.append(max(marks, default=0))

    def layout(narrowest: float) -> list[Panel]:
        least = _least_widths(table, bodies, narrowest)
        parts = _parts(table, [own + overhang + GAP_PT for own, overhang in zip(least, overhangs, strict=True)], width)
        return [_panel(table, part, least, bodies, overhangs, width) for part in parts]

    # Text wraps more narrowly only if that saves a panel, and words break only if nothing else fits.
    tries = [layout(_NARROWEST_TEXT_PT[0])]
    if len(tries[0]) == 1 and _fit(tries[0], width):
        return tries[0]
    tries.append(layout(_NARROWEST_TEXT_PT[1]))
    for narrowest in _NARROWEST_TEXT_PT[2:]:
        if not _fit(tries[-1], width):
            tries.append(layout(narrowest))
    return min((each for each in tries if _fit(each, width)), key=len, default=tries[-1])


def _unspaced(cell: Cell) -> Cell:
    """Close up a mean and its deviation, which saves a column's worth of room in a wide table."""
    return replace(cell, text="±".join(cell.numbers)) if cell.pair == "mean" else cell


def _fit(parts: Sequence[Panel], width: float) -> bool:
    return all(panel.width <= width + 1e-6 for panel in parts)


def _least_widths(table: PrintedTable, bodies: Sequence[float], narrowest: float) -> list[float]:
    """Return what each column needs if headings wrap between words, and text wraps at `narrowest`."""

    def longest_word(text: str) -> float:
        return min(narrowest, max(map(text_width, WORD.findall(text)), default=0))

    spans = [span for _, span in table.column_groups for _ in range(span)] or [1] * len(bodies)
    return [
        max(
            min(body, narrowest if column.align == "left" else _NARROWEST_TEXT_PT[0]),
            longest_word(column.title),
            longest_word(column.group) / span,
        )
        for column, body, span in zip(table.columns, bodies, spans, strict=True)
    ]


def _parts(table: PrintedTable, needs: Sequence[float], width: float) -> list[list[int]]:
    """Choose each panel's columns. Cuts fall between groups of columns where they can, and leave even panels."""
    naming, others = list(range(table.naming_columns)), range(table.naming_columns, len(needs))
    room = width + GAP_PT - sum(needs[index] for index in naming)
    units: list[list[int]] = []
    for group, run in groupby(others, lambda index: table.columns[index].group):
        members = list(run)
        stays_whole = group and sum(needs[index] for index in members) <= room
        units += [members] if stays_whole else [[index] for index in members]

    def packed(limit: float) -> list[list[int]]:
        parts: list[list[int]] = [[]]
        for unit in units:
            if parts[-1] and sum(needs[index] for index in (*parts[-1], *unit)) > limit:
                parts.append([])
            parts[-1] += unit
        return parts

    fewest = packed(room)
    evener = (packed(room * tenths / 10) for tenths in range(5, 10) if len(fewest) > 1)
    return [naming + part for part in next((parts for parts in evener if len(parts) == len(fewest)), fewest)]


def _panel(
    table: PrintedTable,
    part: Sequence[int],
    least: Sequence[float],
    bodies: Sequence[float],
    overhangs: Sequence[float],
    width: float,
) -> Panel:
    """Give the spare room to the cells that would wrap, and what is then left to the headings."""
    widths = [least[index] for index in part]
    room = width - sum(overhangs[index] for index in part) - GAP_PT * (len(part) - 1)
    for wishes in ([bodies[index] for index in part], [text_width(table.columns[index].title) for index in part]):
        lacks = [max(0, wish - own) for wish, own in zip(wishes, widths, strict=True)]
        share = min(1, max(0, room - sum(widths)) / (sum(lacks) or 1))
        widths = [own + share * lack for own, lack in zip(widths, lacks, strict=True)]
    sections = tuple(
        replace(section, rows=tuple(tuple(row[index] for index in part) for row in section.rows))
        for section in table.sections
    )
    own = replace(table, columns=tuple(table.columns[index] for index in part), sections=sections)
    group_widths, start = [], 0
    for _, span in own.column_groups:
        group_widths.append(sum(each + GAP_PT for each in widths[start : start + span]) - GAP_PT)
        start += span
    return Panel(own, tuple(widths), tuple(overhangs[index] for index in part), tuple(group_widths))
