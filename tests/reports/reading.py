"""A written report, read back as a browser would show it."""

import csv
from html.parser import HTMLParser

from markdown_it import MarkdownIt

from rsrepro.reports.write import write_report


class Page(HTMLParser):
    """The rows of every table, with footnote marks dropped, and the whole text."""

    def __init__(self, html):
        super().__init__()
        self.rows, self.bold, self.text, self.tags, self._open = [], [], "", [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        self._open.append(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        while self._open.pop() != tag:
            pass

    def handle_data(self, data):
        self.text += data
        if {"td", "th"} & set(self._open) and "sup" not in self._open:
            self.rows[-1][-1] += data
            if "strong" in self._open:
                self.bold.append(data)

    def column(self, title):
        return [row[self.rows[0].index(title)] for row in self.rows[1:]]

    def line(self, label):
        """The first row with this label, by column."""
        return dict(zip(self.rows[0], next(row for row in self.rows if row[0] == label), strict=True))


def report(workspace, *args, **options):
    return write_report(workspace, *args, **({"figures": False} | options))


def table(workspace, name, folder="**"):
    (path,) = workspace.report.glob(f"{folder}/{name}.md")
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(path.read_text(encoding="utf-8")))


def names(workspace):
    return {path.stem for path in workspace.report.rglob("table-*.md")}


def files(workspace):
    paths = (path for path in workspace.report.rglob("*") if path.is_file())
    return {path.relative_to(workspace.report).as_posix(): path.read_bytes() for path in paths}


def csv_rows(workspace):
    with (workspace.report / "runs.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
