"""Write a table in the plain-text formats: GitHub-flavoured Markdown, and CSV with one number in a cell."""

import csv
import io
import re
from collections.abc import Sequence

from rsrepro.reports.render.table import Cell, Column, PrintedTable, one_line

_RULE = {"left": ":--", "center": ":-:", "right": "--:"}
# A bracket is markup only where a link could follow, so intervals stay readable in the source.
_MARKUP = re.compile(r"[\\`*_<>|&#~$]|\](?=[(\[:])")
_SUFFIXES = {"mean": ("", " SD"), "interval": (" low", " high")}
"""What the two CSV columns of a pair of numbers add to the heading."""


def markdown(text: str) -> str:
    """Write plain text as Markdown."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def markdown_table(table: PrintedTable, *, numbered: bool = True) -> str:
    lines = [[markdown(each.full_title) for each in table.columns], [_RULE[each.align] for each in table.columns]]
    for section in table.sections:
        if section.heading:
            lines.append([f"*{markdown(section.heading)}*"] + [""] * (len(table.columns) - 1))
        lines += [[_markdown_cell(table, cell) for cell in row] for row in section.rows]
    blocks = [
        f"**{f'Table {markdown(table.number)}. ' if numbered else ''}{markdown(table.caption)}**",
        "\n".join(f"| {' | '.join(line)} |" for line in lines),
        *(
            " ".join(f"<sup>{mark}</sup> " * bool(mark) + markdown(text) for mark, text in note)
            for note in table.notes_below
        ),
    ]
    return "\n\n".join(blocks) + "\n"


def _markdown_cell(table: PrintedTable, cell: Cell) -> str:
    text = f"**{markdown(cell.text)}**" if cell.bold else markdown(cell.text)
    return f"{text}<sup>{table.mark(cell)}</sup>" if cell.footnotes else text


def csv_table(table: PrintedTable) -> str:
    """Write a line for each row. Its section's heading and its footnotes get columns of their own."""
    columns: list[list[str]] = []
    for index, column in enumerate(table.columns):
        columns += _csv_columns(column, [row[index] for row in table.rows])
    headings = [section.heading for section in table.sections for _ in section.rows]
    notes = [" ".join(dict.fromkeys(note for cell in row for note in cell.footnotes)) for row in table.rows]
    for title, texts in (("Section", headings), ("Notes", notes)):
        if any(texts):
            columns.append([title, *(inert(one_line(text)) for text in texts)])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(zip(*columns, strict=True))
    return "\ufeff" + text.getvalue()  # Without the mark, Excel does not take the file for UTF-8.


def inert(text: str) -> str:
    """Lead text with an apostrophe where a spreadsheet would otherwise run it as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _csv_columns(column: Column, cells: Sequence[Cell]) -> list[list[str]]:
    """Turn a table's column into CSV columns, each with its title first. Each kind of pair in it takes two."""
    title = inert(one_line(column.full_title))
    if column.align != "right":
        return [[title, *(inert(one_line(cell.text)) for cell in cells)]]
    pairs = {cell.pair for cell in cells}
    suffixes = [suffix for pair, both in _SUFFIXES.items() if pair in pairs for suffix in both] or [""]
    lines = [
        dict(zip(_SUFFIXES.get(cell.pair, suffixes[:1]), cell.numbers or [inert(one_line(cell.text))], strict=True))
        for cell in cells
    ]
    return [[title + suffix, *(line.get(suffix, "") for line in lines)] for suffix in suffixes]
