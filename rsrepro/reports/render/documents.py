"""Fill the templates of the documents: pages that need no other file, and every table for Word."""

import html
import io
import zipfile
from base64 import b64encode
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from pathlib import Path

import docx
import jinja2
from docx.enum.style import WD_STYLE_TYPE
from docx.oxml import parse_xml
from docx.shared import Mm, Pt, RGBColor
from markupsafe import Markup, escape
from PIL import Image

from rsrepro.records import digest
from rsrepro.reports.render.panels import FONT_PT, Panel, panels
from rsrepro.reports.render.table import TO_FILL, Chapter, one_line, with_references

_LARGEST_PNG_BYTES = 500_000
"""Larger figures hold photographs, which take a fifth of the room as JPEG."""

_PAGE_MM, _MARGIN_MM = (210, 297), 15
_TEXT_PT = Mm(_PAGE_MM[0] - 2 * _MARGIN_MM).pt
_PANEL_PT, _CELL_MARGINS_PT = 455, 4
"""Panels leave room to spare, since a machine without Times New Roman substitutes a font that is a fifth wider."""
_STYLES = {
    "Heading 1": (13, 18, 6),
    "Caption": (9, 14, 4),
    "Table Text": (FONT_PT, 1, 1),
    "Table Note": (FONT_PT, 2, 0),
}
"""The size of type, and the space before and after a paragraph, in points."""


def html_page(chapter: Chapter, links: Sequence[tuple[str, str]] = ()) -> str:
    """Write a chapter as one page, with its figures inside it. `links` are the texts and addresses of other pages."""
    return _fill("page.html", chapter=chapter, links=links, to_fill=TO_FILL) + "\n"


def html_index(title: str, entries: Sequence[tuple[Chapter, str]]) -> str:
    """Write a list of chapters with their answers. Each comes with its page's address, or with none."""
    return _fill("index.html", title=title, entries=entries) + "\n"


def word_document(chapter: Chapter) -> bytes:
    """Write a chapter's tables into a Word document, as three-line tables that can be edited and pasted."""
    document = docx.Document()
    document.core_properties.author = document.core_properties.comments = ""
    (page,) = document.sections
    page.page_width, page.page_height = map(Mm, _PAGE_MM)
    page.left_margin = page.right_margin = page.top_margin = page.bottom_margin = Mm(_MARGIN_MM)
    for name, (size, before, after) in _STYLES.items():
        if name in document.styles:
            document.styles[name].delete()
        style = document.styles.add_style(name, WD_STYLE_TYPE.PARAGRAPH, builtin=not name.startswith("Table"))
        style.font.name, style.font.size, style.font.color.rgb = "Times New Roman", Pt(size), RGBColor(0, 0, 0)
        spacing = style.paragraph_format
        spacing.space_before, spacing.space_after, spacing.line_spacing = Pt(before), Pt(after), 1
        spacing.keep_with_next = not name.startswith("Table")

    # A template writes the tables: python-docx's own cells take seconds for a paper's worth.
    helpers = {"run": _run, "words": _words, "grid": _grid, "align": _alignments}
    body = _fill("tables.xml", chapter=chapter, panels=partial(panels, width=_PANEL_PT), **helpers)
    document.element.body[:0] = parse_xml(body)

    saved, undated = io.BytesIO(), io.BytesIO()
    document.save(saved)
    # The archive's time stamps would make the same tables differ from one report to the next.
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(undated, "w") as target:
        for name in source.namelist():
            target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    return undated.getvalue()


def _fill(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"plain": one_line, "linked": _linked, "embedded": _embedded, "bookmark": _bookmark}
    return environment


def _linked(text: str, chapter: Chapter) -> Markup:
    """Escape a text, and make links of its references to tables."""
    source = ""
    for plain, number in with_references(text):
        source += html.escape(plain)
        if number:
            target, name = chapter.table_numbered(number), html.escape(f"Table {number}")
            source += f'<a href="#{chapter.label(target)}">{name}</a>' if target else name
    return Markup(source)


def _embedded(png: Path) -> str:
    """Write an image as a data URL."""
    content, kind = png.read_bytes(), "png"
    if len(content) > _LARGEST_PNG_BYTES:
        buffer = io.BytesIO()
        with Image.open(png) as image:
            image.convert("RGB").save(buffer, "JPEG", quality=85, subsampling=0)
        content, kind = buffer.getvalue(), "jpeg"
    return f"data:image/{kind};base64,{b64encode(content).decode()}"


@lru_cache(4096)
def _run(text: str, look: str = "") -> Markup:
    """Write a run of text. `look` is the XML of its formatting."""
    properties = f"<w:rPr>{look}</w:rPr>" if look else ""
    return Markup(f'<w:r>{properties}<w:t xml:space="preserve">{escape(text)}</w:t></w:r>')


def _words(chapter: Chapter, text: str, look: str = "") -> Markup:
    """Write a text as runs. A reference to a table becomes a field, which follows the table's number."""
    parts: list[str] = []
    for plain, number in with_references(text):
        parts.append(_run(plain, look))
        if number:
            name: str = _run(f"Table {number}", look)
            if target := chapter.table_numbered(number):
                field = rf" REF {_bookmark(chapter.label(target))} \h \* MERGEFORMAT "
                name = f'<w:fldSimple w:instr="{field}">{name}</w:fldSimple>'
            parts.append(name)
    return Markup("".join(parts))


def _alignments(panel: Panel) -> list[Markup]:
    """Align each column. Text is indented, so that it keeps clear of the numbers on its left."""
    alignments = []
    for index, column in enumerate(panel.table.columns):
        indent = '<w:ind w:left="100"/>' if column.align == "left" and index > 0 else ""
        alignments.append(Markup(f'{indent}<w:jc w:val="{column.align}"/>'))
    return alignments


def _bookmark(label: str) -> str:
    return f"_Ref{digest(label)}"


def _grid(panel: Panel) -> list[int]:
    """Stretch the columns over the page, in twentieths of a point."""
    widths = [
        width + overhang + _CELL_MARGINS_PT for width, overhang in zip(panel.widths, panel.overhangs, strict=True)
    ]
    return [int(20 * _TEXT_PT * width / sum(widths)) for width in widths]
