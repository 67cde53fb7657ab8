"""Write tables as LaTeX floats for one or two columns, and a whole chapter as a document for pdflatex."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from rsrepro.reports.render.panels import FONT_PT, GAP_PT, WORD, Panel, cell_width, panels, text_width
from rsrepro.reports.render.table import Cell, Chapter, PrintedTable, with_references

# The narrowest column and text block of the standard classes, and the text blocks of two-column articles.
_COLUMN_PT, _TEXT_PT, _WIDE_TEXTS_PT = 220, 345, (452, 468, 505)
_MOST_IN_A_COLUMN = 7  # No table with more columns fits, so that is not tried.
_LINE_PT = 9.6
_LINES_PER_FLOAT = 50
"""A float cannot break across pages, so a longer table continues in further floats."""

# Characters that pdflatex does not know, and the commands that give them in mathematics.
_SYMBOLS = {
    "αβγδεζηθικλμ": "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu",
    "νξπρςστυφχψω": "nu xi pi rho varsigma sigma tau upsilon varphi chi psi omega",
    "ΓΔΘΛΞΠΣΥΦΨΩϵϕ": "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega epsilon phi",
    "≤≥≠∼∞∈∇∂∑√∆ℓ": "leq geq neq sim infty in nabla partial Sigma surd Delta ell",
    "⊕⊗⊙⋅∗★☆↔⇒✗": "oplus otimes odot cdot ast bigstar star leftrightarrow Rightarrow times",
}
_RAGGED = {"left": r"\raggedright", "center": r"\centering", "right": r"\raggedleft"}
_LIGATURE = re.compile(r"([-,'])(?=\1)")

_PREAMBLE = r"""% Compile twice with: pdflatex report.tex
\documentclass[a4paper]{article}
\usepackage[margin=15mm,bottom=22mm]{geometry}
\usepackage[T1]{fontenc}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\usepackage{amssymb,booktabs,graphicx,float}
\usepackage[font=small,labelfont=bf,labelsep=period,skip=5pt]{caption}
% Bold digits as wide as the others keep a column in line.
\renewcommand{\bfdefault}{b}
% Floats stay in order, where they stand.
\let\floatingtable\table
\renewcommand{\table}[1][]{\floatingtable[H]}
\renewenvironment{table*}[1][]{\table}{\endtable}
% There is no bibliography here, so a citation shows its key.
\DeclareRobustCommand{\cite}[1]{[\detokenize{#1}]}
\setlength{\parindent}{0pt}
\setlength{\parskip}{4pt}
\setlength{\emergencystretch}{4em}
\setcounter{secnumdepth}{0}
\raggedbottom"""

_GLYPH_MACROS = r"""\makeatletter
% Defines a character, unless LaTeX knows it already.
\newcommand{\offerglyph}[3]{\@ifundefined{u8:\detokenize{#1}}{\DeclareUnicodeCharacter{#2}{#3\allowbreak}}{}}
\makeatother
% A character's code, in a box as wide as the character would be.
\newcommand{\codebox}[2]{\resizebox{1em}{!}{\fboxsep=1pt\fbox{\shortstack{#1\\#2}}}}
% A width and a path, with 1000 units to the em.
\newcommand{\outline}[2]{\resizebox{\dimexpr 1em*#1/1000}{!}{\hbox to \dimexpr 10bp*#1/1000{%
\vrule width 0pt height 7bp\pdfliteral{q 0.01 0 0 0.01 0 0 cm #2 f Q}\hss}}}"""


def _raised(text: str) -> str:
    return rf"\textsuperscript{{\fontsize{{7}}{{7}}\selectfont {text}}}"  # It would otherwise be 6 pt.


_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    # At the start of a row these would be read as an argument of the line break or rule before it.
    | {character: "{" + character + "}" for character in "[*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "−": "$-$",
        "–": "--",
        "′": _raised(r"$\prime$"),
        "≈": r"${\approx}$",
        "✓": r"\checkmark{}",
    }
    | {
        symbol: f"$\\{name}$"
        for symbols, names in _SYMBOLS.items()
        for symbol, name in zip(symbols, names.split(), strict=True)
    }
    | dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))  # TeX has these as Latin letters only.
    | {numeral: normalize("NFKC", numeral) for numeral in "ⅠⅡⅢⅣⅤⅥⅦⅧⅨⅩ"}
    | {digit: _raised(normalize("NFKC", digit)) for digit in "⁰¹²³⁴⁵⁶⁷⁸⁹⁺"}
    | {digit: rf"\raisebox{{-2pt}}{{\fontsize{{7}}{{7}}\selectfont {n}}}" for n, digit in enumerate("₀₁₂₃₄₅₆₇₈₉")}
    | {digit: rf"{{\ooalign{{\hfil {n}\hfil\crcr$\bigcirc$}}}}" for n, digit in enumerate("①②③④⑤⑥⑦⑧⑨", 1)}
)


def escape(text: str, chapter: Chapter | None = None) -> str:
    """Write plain text as LaTeX. References to the chapter's tables become live ones."""
    return "".join(_plain(plain) + _reference(number, chapter) for plain, number in with_references(text))


def latex_table(table: PrintedTable, chapter: Chapter) -> str:
    """Write a table's floats. Where a wider page needs fewer panels, it gets a layout of its own."""
    narrow = panels(table, _TEXT_PT)
    if len(narrow) == 1 and len(table.columns) <= _MOST_IN_A_COLUMN and len(column := panels(table, _COLUMN_PT)) == 1:
        narrow = column
    lines = _Writer.of(table, chapter, narrow).floats()
    wider = (panels(table, width) for width in _WIDE_TEXTS_PT if len(narrow) > 1)
    if wide := next((layout for layout in wider if len(layout) < len(narrow)), None):
        lines = [
            "% This table is laid out twice, and the width of your page chooses. Edit the layout that it uses.",
            rf"\ifdim\textwidth<{math.ceil(max(panel.width for panel in wide) - 1e-6)}pt",
            *lines,
            r"\else",
            *_Writer.of(table, chapter, wide).floats(),
            r"\fi",
        ]
    return "".join(f"{line}\n" for line in lines)


def latex_document(chapter: Chapter, root: Path, fragments: Mapping[str, Path]) -> str:
    """Write a document to compile in the folder `root`. `fragments` gives each table's file, by its label."""
    body = "\n".join(_chapter(chapter, root, fragments))
    lines = [_PREAMBLE]
    included = "".join(path.read_text(encoding="utf-8") for path in fragments.values())
    if characters := sorted(character for character in set(body + included) if not character.isascii()):
        lines += [_GLYPH_MACROS, *_glyph_definitions(characters)]
    return "\n".join([*lines, r"\begin{document}", body, r"\end{document}", ""])


class _Block(NamedTuple):
    """Source lines that stay together in one float."""

    source: list[str]
    height: float  # In lines of print.


@dataclass(frozen=True)
class _Writer:
    """Writes the floats of one table."""

    table: PrintedTable
    chapter: Chapter
    layout: Sequence[Panel]
    width: float  # Of the narrowest column or page that it is meant for.

    @classmethod
    def of(cls, table: PrintedTable, chapter: Chapter, layout: Sequence[Panel]) -> "_Writer":
        widest = max(panel.width for panel in layout)
        fits_column = len(layout) == 1 and widest <= _COLUMN_PT + 1e-6
        return cls(table, chapter, layout, _COLUMN_PT if fits_column else max(_TEXT_PT, widest))

    def floats(self) -> list[str]:
        """Write the panels and then the notes, in as many floats as they need."""
        width, notes = self.width, []
        for note in self.table.notes_below:
            for mark, text in note:
                source = (_raised(mark) + r"\," if mark else "") + self._text(text, _COLUMN_PT)
                notes.append(_Block([source], _lines(text_width(text), width)))
            notes[-1].source[-1] += r"\par"
        beside_rows, *overflow = map(_joined, _pages(notes, _LINES_PER_FLOAT / 2))  # Notes alone make a poor float.
        room = _LINES_PER_FLOAT - beside_rows.height
        *earlier, last = (block for panel in self.layout for block in self._tabulars(panel, room))
        blocks = [*earlier, _joined([last, beside_rows]), *overflow]
        environment = "table" if width == _COLUMN_PT else "table*"
        caption = rf"\caption{{{escape(self.table.caption)}}}\label{{{self.chapter.label(self.table)}}}"
        lines = []
        for page in _pages(blocks, _LINES_PER_FLOAT):
            lines += [
                rf"\begin{{{environment}}}[!htbp]",
                caption,
                rf"\fontsize{{{FONT_PT}}}{{{_LINE_PT}}}\selectfont\raggedright",
                rf"\setlength{{\tabcolsep}}{{{GAP_PT / 2:g}pt}}\smallskip",
                *(line for block in page for line in block.source),
                rf"\end{{{environment}}}",
            ]
            caption = rf"\addtocounter{{table}}{{-1}}\caption[]{{{escape(self.table.title)} (continued).}}"
        return lines

    def _tabulars(self, panel: Panel, room: float) -> Iterator[_Block]:
        """Yield a panel whole if it fits `room` lines, and otherwise in pieces that repeat its headings."""
        head = self._head(panel)
        room -= head.height
        pieces = []
        for section in panel.table.sections:
            top = _Block([r"\midrule"], 0.6)
            if section.heading:
                heading = rf"\textit{{{self._text(section.heading, _COLUMN_PT)}}}"
                # Without a width of its own, a long heading wraps and leaves the columns alone.
                box = rf"\rlap{{\parbox[t]{{\linewidth}}{{\raggedright {heading}\strut}}}}"
                top.source.append(rf"\multicolumn{{{len(panel.widths)}}}{{@{{}}l}}{{{box}}} \\")
                top = _Block(top.source, top.height + _lines(text_width(section.heading), self.width))
            rows = [self._row(panel, row) for row in section.rows]
            pieces += [_joined([top, *page]) for page in _pages(rows, room - top.height)]
        for page in _pages(pieces, room):
            yield _joined([head, *page, _Block([r"\bottomrule", r"\end{tabular*}\par\medskip"], 0)])

    def _head(self, panel: Panel) -> _Block:
        """Begin a tabular, and write its headings."""
        columns, groups = panel.table.columns, panel.table.column_groups
        kinds = ""
        for column, overhang in zip(columns, panel.overhangs, strict=True):
            kinds += column.align[0]
            if overhang:
                kinds += rf"@{{\hspace{{{overhang if column is columns[-1] else overhang + GAP_PT:.1f}pt}}}}"
        source = [rf"\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{kinds}@{{}}}}", r"\toprule"]
        height = 2.0
        if groups:
            texts, rules, first = [], "", 1
            for (group, span), width in zip(groups, panel.group_widths, strict=True):
                last = first + span - 1
                kind = ("@{}c" if first == 1 else "c") + ("@{}" if last == len(columns) else "")
                texts.append(rf"\multicolumn{{{span}}}{{{kind}}}{{{self._heading(group, width, 'center')}}}")
                if group:
                    rules += rf"\cmidrule({'l' if last == len(columns) else 'lr'}){{{first}-{last}}}"
                first += span
            source += [" & ".join(texts) + r" \\", rules]
            height += 0.6 + max(map(_lines, (text_width(group) for group, _ in groups), panel.group_widths))
        titles = (
            self._heading(each.title, width, each.align) for each, width in zip(columns, panel.widths, strict=True)
        )
        height += max(map(_lines, (text_width(column.title) for column in columns), panel.widths))
        return _Block([*source, " & ".join(titles) + r" \\"], height)

    def _heading(self, text: str, width: float, align: str) -> str:
        return self._wrapped(self._text(text, width), text_width(text), width, align, "b")

    def _row(self, panel: Panel, row: Sequence[Cell]) -> _Block:
        texts, height = [], 1
        for cell, column, width in zip(row, panel.table.columns, panel.widths, strict=True):
            text = self._text(cell.text.removesuffix(f" [{cell.cite}]"), width)
            if cell.cite:
                text += rf"~\cite{{{cell.cite}}}"
            if cell.bold:
                text = rf"\textbf{{{text}}}"
            if cell.footnotes:
                mark = _raised(self.table.mark(cell))
                text += mark if column.align == "left" else rf"\rlap{{{mark}}}"  # The digits stay in line.
            natural = cell_width(self.table, cell, with_mark=column.align == "left")
            texts.append(self._wrapped(text, natural, width, column.align, "t"))
            height = max(height, _lines(natural, width))
        return _Block([" & ".join(texts) + r" \\"], height)

    def _wrapped(self, source: str, natural: float, width: float, align: str, position: str) -> str:
        """Put a text in a box of `width`, if its natural width is greater. The box grows with a wider page."""
        if _lines(natural, width) == 1:
            return source
        return rf"\parbox[{position}]{{{width / self.width:.4f}\linewidth}}{{{_RAGGED[align]} {source}\strut}}"

    def _text(self, text: str, width: float) -> str:
        """Escape a text, and let any word that is wider than `width` break."""
        if text_width(text) > width + 1e-6:
            text = WORD.sub(lambda word: ("\u200b" if text_width(word[0]) > width else "").join(word[0]), text)
        return escape(text, self.chapter).replace("\u200b", r"\allowbreak{}")


@cache
def _plain(text: str) -> str:
    # An empty group alone does not keep a ligature apart when TeX hyphenates the paragraph.
    return r"\kern0pt{}".join(piece.translate(_ESCAPES) for piece in _LIGATURE.sub("\\1\n", text).split("\n"))


def _reference(number: str, chapter: Chapter | None) -> str:
    """Refer to a table by its label, or by its title in an article that does not hold it."""
    target = chapter.table_numbered(number) if chapter and number else None
    if chapter is None or target is None:
        return number and f"Table~{_plain(number)}"
    label = chapter.label(target)
    return rf"\ifcsname r@{label}\endcsname Table~\ref{{{label}}}\else``{escape(target.title)}''\fi{{}}"


def _lines(natural: float, width: float) -> int:
    """Estimate the lines that a text takes. A ragged line wastes about half a word."""
    return 1 if natural <= width + 1e-6 else math.ceil(natural / max(width - 15, width / 2))


def _pages(blocks: Sequence[_Block], room: float) -> list[list[_Block]]:
    """Share blocks among pages of `room` lines, in order."""
    pages: list[list[_Block]] = [[]]
    for block in blocks:
        if pages[-1] and sum(each.height for each in pages[-1]) + block.height > room:
            pages.append([])
        pages[-1].append(block)
    return pages


def _joined(blocks: Sequence[_Block]) -> _Block:
    return _Block([line for block in blocks for line in block.source], sum(block.height for block in blocks))


def _chapter(chapter: Chapter, root: Path, fragments: Mapping[str, Path]) -> Iterator[str]:
    def include(table: PrintedTable) -> str:
        path = Path(os.path.relpath(fragments[chapter.label(table)], root)).as_posix()
        return rf"\renewcommand{{\thetable}}{{{escape(table.number)}}}\input{{{path}}}"

    def paragraphs(*texts: str) -> list[str]:
        return [escape(text, chapter) + r"\par" for text in texts if text]

    def passages(place: str) -> Iterator[str]:
        for passage in chapter.passages_at(place):
            yield rf"\subsection{{{escape(passage.title)}}}"
            items = (rf"\item {item}" for item in paragraphs(*passage.items))
            yield from (*paragraphs(passage.lead), r"\begin{itemize}", *items, r"\end{itemize}")

    def figures(*, leading: bool) -> Iterator[str]:
        for figure in chapter.figures:
            if figure.pdf and figure.leads == leading:
                path = figure.pdf.relative_to(root).as_posix()
                yield r"\begin{figure}[H]\centering"
                yield rf"\includegraphics[width=\linewidth,height=0.8\textheight,keepaspectratio]{{{path}}}"
                yield rf"\caption*{{\textbf{{{escape(figure.title, chapter)}.}} {escape(figure.caption, chapter)}}}"
                yield r"\end{figure}"

    yield rf"\section{{\raggedright {escape(chapter.title)}}}"
    yield from paragraphs(chapter.citation, *chapter.summary, *chapter.limits, chapter.progress)
    yield from figures(leading=True)
    yield from (include(table) for group in chapter.results for table in group)
    if chapter.verdicts:
        yield include(chapter.verdicts)
    yield from passages("results")
    yield from figures(leading=False)
    yield from paragraphs(*(text for text, _ in chapter.omissions))
    yield from passages("setup")
    yield from map(include, chapter.setup)
    if chapter.methods:
        yield r"\subsection{Methods}"
        yield from paragraphs(chapter.methods)


def _glyph_definitions(characters: Sequence[str]) -> Iterator[str]:
    """Draw the characters that pdflatex has no font for, such as Chinese, from the outlines of an installed font.

    report.tex then needs no CJK package. A character that no installed font has is shown by its code.
    """
    # Matplotlib is slow to import, and most reports have no such character.
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import TextPath

    from rsrepro.reports.figures.style import fonts_for

    fonts = fonts_for("".join(characters))
    for character in characters:
        code = f"{ord(character):04X}"
        if character in fonts.lacking or not character.isprintable():
            drawing = " " if character.isspace() else rf"\codebox{{{code[:-2]}}}{{{code[-2:]}}}"
        else:
            shape = TextPath((0, 0), character, size=1000, prop=FontProperties(family=list(fonts.families)))
            drawing = _outline(shape.to_polygons() if len(shape) else [])
        yield rf"\offerglyph{{{character}}}{{{code}}}{{{drawing}}}"


def _outline(polygons: Sequence[Any]) -> str:
    """Write polygons, each of (n, 2) points, as a PDF path: it moves to a first point and draws lines to the rest."""
    if not polygons:
        return " "
    steps = (f"{x:.0f} {y:.0f} {'l' if index else 'm'}" for polygon in polygons for index, (x, y) in enumerate(polygon))
    width = max(x for polygon in polygons for x, _ in polygon) + 50
    return rf"\outline{{{width:.0f}}}{{{' '.join(steps)}}}"
