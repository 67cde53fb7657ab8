import csv
import io
import json
import re
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import docx
import pytest

from rsrepro.reports.render.documents import html_page, word_document
from rsrepro.reports.render.latex import latex_table
from rsrepro.reports.render.panels import panels
from rsrepro.reports.render.table import Cell, Chapter, Column, PrintedTable, Section, reference
from rsrepro.reports.render.text import csv_table, markdown_table
from rsrepro.reports.tables.cells import EMPTY, count_cell, interval_cell, points_cell
from tests.reports import reading
from tests.reports.fabricate import add_split, ask, diverge, fabricate, finish, make_workspace

AWKWARD = [
    r"a_b 5% & #1 | <i>x</i> \end{y}",
    "储油罐 Жé ж",
    "=1+1",
    "[x](y) **z** `c` $d$ ~~e~~ &amp; ^",
    '*a--b "c"',
    "[red]x[/red] :smile:",
]
STUDY = "我的-study"
DEVICE = "=GPU_1 & <b>显卡</b>"

needs_latex = pytest.mark.skipif(not all(map(shutil.which, ["pdflatex", "pdftotext"])), reason="needs TeX and Poppler")


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    workspace = make_workspace(folder / "work 100% #1")
    add_split(workspace, "my 数据_1", classes=tuple(AWKWARD))
    study = folder / "我的 study.yaml"
    content = {
        "title": AWKWARD[0],
        "datasets": {"my 数据_1": AWKWARD[1]},
        "recipe": {"epochs": 2},
        "modules": {"fapd": AWKWARD[0], "sdde": AWKWARD[3]},
        "compare": {"yolo11n": AWKWARD[4], "yolov5n": AWKWARD[5]},
    }
    study.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    request = ask(workspace, study, seeds=2)
    for spec in request.run_specs()[:-1]:
        finish(workspace, request, spec, device=DEVICE)
    with chdir(folder):
        reading.report(workspace, figures=True)
    return workspace


@pytest.fixture(scope="module")
def papers(tmp_path_factory):
    workspace = make_workspace(tmp_path_factory.mktemp("papers"), "dior", "nwpu", "dota")
    for paper in ("ffr", "haf"):
        request = fabricate(workspace, paper, seeds=2, settings={"epochs": 1})
        diverge(workspace, request.run_specs()[1])
    reading.report(workspace)
    return workspace


def compile_tex(path, passes=1):
    """Compile a document, which must fit its pages, and return its text."""
    for _ in range(passes):
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", path.name]
        log = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, errors="replace").stdout
    assert "Output written on" in log, log[-2000:]
    assert not re.findall(r"^.*(?:Overfull|too large|undefined|multiply).*$", log, re.MULTILINE)
    return subprocess.run(["pdftotext", path.with_suffix(".pdf"), "-"], capture_output=True).stdout.decode()


def compile_article(folder, options, fragments, passes=1):
    """Return the text, and the smallest type in TeX's points, read from the PDF's own drawing commands."""
    preamble = rf"\pdfcompresslevel=0\documentclass[{options}]{{article}}\usepackage{{booktabs,amssymb}}"
    body = r"\clearpage ".join(fragments)
    (folder / "article.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}", encoding="utf-8")
    text = compile_tex(folder / "article.tex", passes)
    pdf = (folder / "article.pdf").read_bytes()
    assert set(re.findall(rb"^([\d. ]+) [-\d.]+ [-\d.]+ cm$", pdf, re.MULTILINE)) <= {b"1 0 0 1"}  # Nothing is scaled.
    return text, round(min(map(float, re.findall(rb"/F\d+ ([\d.]+) Tf", pdf))) * 72.27 / 72, 2)


def chapter_of(*tables):
    return Chapter(study="s", folder=Path("s"), title="Title", results=(tables,))


def plain_table(columns, rows, name="t", **fields):
    cells = tuple(tuple(Cell(each) if isinstance(each, str) else each for each in row) for row in rows)
    section = Section(cells, fields.pop("heading", ""))
    return PrintedTable(name, f"About {name}", tuple(columns), (section,), name.upper(), **fields)


def test_names_stay_text_in_markdown(awkward):
    assert reading.table(awkward, "split-*").column("")[-len(AWKWARD) :] == AWKWARD
    table = reading.table(awkward, "ablation-my-数据_1-??????")
    assert table.rows[0][1:3] == [AWKWARD[0], AWKWARD[3]]
    assert DEVICE in reading.table(awkward, "methods").text


def test_names_stay_text_in_a_page_that_needs_no_other_file(awkward):
    page = reading.Page((awkward.report / STUDY / "index.html").read_text(encoding="utf-8"))
    assert set(AWKWARD) <= {row[0] for row in page.rows}
    addresses = [attributes[key] for _, attributes in page.tags for key in ("src", "href") if key in attributes]
    anchors = {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
    assert all(address.startswith("data:") or address in {*anchors, "../index.html"} for address in addresses)
    assert any(address.startswith("data:image/png") for address in addresses)
    assert not {"i", "script"} & {tag for tag, _ in page.tags}


def test_no_file_names_a_location(awkward):
    assert "'我的 study.yaml'" in reading.Page((awkward.report / STUDY / "index.html").read_text(encoding="utf-8")).text
    assert not [name for name, data in reading.files(awkward).items() if awkward.root.parent.name.encode() in data]


def test_a_spreadsheet_finds_no_formula(awkward):
    run = reading.csv_rows(awkward)[0]
    assert (run["fps_device"], run["dataset"]) == (f"'{DEVICE}", "my 数据_1")
    (path,) = awkward.report.glob("*/split-*.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        names = [line[0] for line in csv.reader(file)]
    assert names[-len(AWKWARD) :] == ["'=1+1" if name == "=1+1" else name for name in AWKWARD]


def test_a_csv_has_one_number_in_a_cell_and_leaves_names_that_look_like_numbers():
    columns = [Column("Class", align="left"), Column("AP"), Column("Interval", "Gain"), Column("Objects")]
    rows = [
        ["1,000", Cell.of_mean("89.3", "0.5"), interval_cell((-0.001, 0.012)), count_cell(1000)],
        ["-1", "80.0", EMPTY, points_cell(-0.02, decimals=0)],
    ]
    assert list(csv.reader(csv_table(plain_table(columns, rows, heading="@home"))[1:].splitlines())) == [
        ["Class", "AP", "AP SD", "Gain: Interval low", "Gain: Interval high", "Objects", "Section"],
        ["1,000", "89.3", "0.5", "-0.10", "1.20", "1000", "'@home"],
        ["'-1", "80.0", "", "", "", "-2", "'@home"],
    ]


def test_a_csv_keeps_means_and_intervals_apart_where_one_column_holds_both():
    rows = [[Cell.of_mean("3.1", "0.2")], [points_cell(0.005)], [interval_cell((-0.001, 0.011))]]
    assert list(csv.reader(csv_table(plain_table([Column("Missed")], rows))[1:].splitlines())) == [
        ["Missed", "Missed SD", "Missed low", "Missed high"],
        ["3.1", "0.2", "", ""],
        ["0.50", "", "", ""],
        ["", "", "-0.10", "1.10"],
    ]


def test_word_gets_three_line_tables_with_every_cell_and_name(awkward):
    document = docx.Document(awkward.report / STUDY / "tables.docx")
    captions = [paragraph for paragraph in document.paragraphs if paragraph.style.name == "Caption"]
    assert len(captions) == len(list(awkward.report.glob("*/*.csv")))
    texts = {cell.text for table in document.tables for row in table.rows for cell in row.cells}
    assert set(AWKWARD) <= texts
    figures = reading.table(awkward, "ablation-my-数据_1-??????").column("mAP50 (%)")
    assert {figure.replace(" ", "") for figure in figures} <= texts
    for table in (each._tbl for each in document.tables):
        assert [rule.tag.split("}")[1] for rule in table.xpath("w:tblPr/w:tblBorders/*")] == ["top", "bottom"]
        assert table.xpath("w:tr[w:trPr/w:tblHeader][last()]//w:tcBorders/w:bottom")
        assert not table.xpath("w:tr[not(w:trPr/w:tblHeader)]//w:tcBorders")


def test_commands_reach_the_page_alone(awkward):
    table = plain_table([Column("A")], [["1"]], commands=("rsrepro ablate",))
    chapter = chapter_of(table)
    word = docx.Document(io.BytesIO(word_document(chapter))).element.xml
    for words in table.commands:
        assert words in html_page(chapter)
        assert words not in latex_table(table, chapter) + markdown_table(table) + csv_table(table) + word
    pasted = [path for path in awkward.report.glob("*/*") if path.is_file() and path.suffix not in (".html", ".docx")]
    assert not [path for path in pasted if re.search(r"rsrepro (ablate|reproduce|compare)", path.read_text("utf-8"))]


@needs_latex
def test_names_stay_text_in_the_compiled_document(awkward):
    (fragment,) = awkward.report.glob("*/split-*.tex")
    assert AWKWARD[1] in fragment.read_text(encoding="utf-8")
    text = compile_tex(awkward.report / STUDY / "report.tex")
    for name in (AWKWARD[0], *AWKWARD[2:]):
        assert "".join(name.split()) in "".join(text.split())


@needs_latex
def test_the_document_holds_every_table_of_both_papers(papers):
    for paper in ("ffr", "haf"):
        document = papers.report / paper / "epochs=1" / "report.tex"
        compile_tex(document)
        fragments = {path.name for path in document.parent.glob("*.tex")} - {"methods.tex", "report.tex"}
        assert set(re.findall(r"\\input\{(.*)\}", document.read_text(encoding="utf-8"))) == fragments


@needs_latex
@pytest.mark.parametrize("options", ["onecolumn", "twocolumn,a4paper"])
def test_every_table_fits_an_article_at_seven_points_or_more(papers, tmp_path, options):
    fragments = [path.with_suffix(".tex").read_text(encoding="utf-8") for path in papers.report.glob("*/*/*.csv")]
    assert all(r"\label{tab:" in fragment for fragment in fragments)
    columns = [Column(f"AVeryLongModuleName{index}", align="center") for index in range(7)]
    columns += [Column("95% interval", f"A model with a long name {index // 3}") for index in range(12)]
    wide = plain_table(columns, [["✓"] * 7 + ["[−10.00, +20.00]"] * 12] * 60, notes=("A long note. " * 30,) * 15)
    wordy = plain_table([Column("A", align="left")] * 5, [["W" * 60, *["many words " * 20] * 4]] * 9, name="u")
    fragments += [latex_table(table, chapter_of(wide, wordy)) for table in (wide, wordy)]
    assert compile_article(tmp_path, options, fragments)[1] >= 7


@needs_latex
def test_greek_letters_and_signs_in_names_need_no_package(tmp_path):
    greek = "".join(chr(code) for code in (*range(0x391, 0x3AA), *range(0x3B1, 0x3CA)) if code != 0x3A2)
    names = [greek[:24], greek[24:], "ϵϕ≠∼∞∈∇∂∑√∆ℓ⊕⊗⊙⋅∗★☆↔⇒✗′", "CO₂ C⁴ ① Net-Ⅱ"]
    table = plain_table([Column("Model", align="left"), Column("A")], [[name, "1"] for name in names])
    text, smallest = compile_article(tmp_path, "twocolumn", [latex_table(table, chapter_of(table))])
    assert "Net-II" in text
    assert "θ" in text
    assert smallest >= 7


@needs_latex
def test_a_reference_takes_the_articles_number_or_else_the_tables_title(tmp_path):
    first, absent = (plain_table([Column("A")], [["1"]], name) for name in ("first", "absent"))
    second = plain_table([Column("A")], [["1"]], notes=(f"See {reference('FIRST')} and {reference('ABSENT')}.",))
    chapter = chapter_of(first, second, absent)
    text, _ = compile_article(tmp_path, "twocolumn", [latex_table(each, chapter) for each in (second, first)], passes=2)
    assert "See Table 2 and “About absent”." in text
    assert "See Table FIRST and Table ABSENT." in markdown_table(second)
    assert f'<a href="#{chapter.label(first)}">Table FIRST</a>' in html_page(chapter)
    word = docx.Document(io.BytesIO(word_document(chapter))).element
    assert word.xpath("//w:bookmarkStart/@w:name")[0] == word.xpath("//w:fldSimple/@w:instr")[0].split()[1]


def test_panels_hold_every_column_once_and_repeat_the_names():
    columns = [Column("Model", align="left"), *(Column(f"c{index}", f"g{index // 3}") for index in range(12))]
    parts = panels(
        plain_table(columns, [["name", *(Cell.of_mean(f"{index}0.00", "1.00") for index in range(12))]]), 345
    )
    assert [len(panel.table.columns) for panel in parts] == [7, 7]
    assert [column for panel in parts for column in panel.table.columns[1:]] == columns[1:]
    assert [cell.text for cell in parts[1].table.rows[0][:2]] == ["name", "60.00±1.00"]


def test_a_long_table_continues_under_its_heading_with_no_row_lost():
    rows = [[f"row{index}"] for index in range(100)]
    table = plain_table([Column("Name")], rows, heading="Heading", notes=("Note",))
    latex = latex_table(table, chapter_of(table))
    assert re.findall(r"row\d+", latex) == [row[0] for row in rows]
    assert latex.count("Heading") == latex.count(r"\begin{table}") == 3
    assert latex.count("Note") == latex.count(r"\label") == 1
