"""Write into the report's folder, replacing or removing only what rsrepro wrote.

A list holds the path and the hash of every file that was written. A file that is not on it, or was edited since, is the
user's. Lines are only added, each before its file is written, so our files stay ours after a kill, and while a second
report runs.
"""

import hashlib
import io
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from rsrepro.files import write_atomically

LIST_NAME = "written-by-rsrepro.txt"

_EXPERIMENT = "*/*_" + "[0-9a-f]" * 8
_FORMAT_1 = {
    "index.html": rb"(?s)\s*<!DOCTYPE html>.*<title>rsrepro report</title>.*</html>\n+",
    "report.tex": rb"(?s)% Compile with: pdflatex report.tex\n.*\\let\\floatingtable.*\\end\{document\}\n",
    "runs.csv": rb"(?s)paper,dataset,model,seed,[^\n]*,initial_weights_sha256\n.*",
    f"{_EXPERIMENT}/*.md": rb"(?s)\*\*Table .*",
    f"{_EXPERIMENT}/*.tex": rb"(?s)\\begin\{table\}\[!htbp\]\n.*\\end\{table\}\n",
    f"{_EXPERIMENT}/methods.*": rb"[^\n]+\n",
    f"{_EXPERIMENT}/figures/*.png": rb"(?s).*Comment\0[0-9a-f]{64}.*",
    f"{_EXPERIMENT}/figures/*.pdf": rb"(?s).*Matplotlib pdf backend.*",
}
"""Format 1 kept no list. These are its files' names and contents."""
_PAIRED_SUFFIX = {".md": ".tex", ".tex": ".md", ".png": ".pdf", ".pdf": ".png"}


class ReportFolder:
    """The report's folder, while one report is written into it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.diverted: dict[Path, Path] = {}  # The user's files that were in the way, and ours beside them.
        self.backup: Path | None = None  # Of a format-1 report, if this one replaced it.
        self._list = root / LIST_NAME
        self._current: set[Path] = set()
        if not self._list.exists():
            self._adopt_format_1()
        self._listed = set(self._list.read_bytes().splitlines())

    def write(self, files: Mapping[Path, bytes | str]) -> dict[Path, Path]:
        """Write files by their paths within the folder, and return where each went."""
        contents = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
        places = {name: self._place(name, content) for name, content in contents.items()}
        if lines := {self._line(places[name], content) for name, content in contents.items()} - self._listed:
            with self._list.open("ab") as file:
                file.write(b"".join(b"\n" + line for line in sorted(lines)))  # A kill may have cut the last line.
                file.flush()
                os.fsync(file.fileno())
            self._listed |= lines
        for name, path in places.items():
            if not path.exists() or path.read_bytes() != contents[name]:
                write_atomically(path, contents[name])
        return places

    def read(self, name: Path) -> bytes:
        """Return what was last written under a name, or nothing."""
        path = self._place(name, None)
        return path.read_bytes() if path.exists() else b""

    def keep(self, folder: Path) -> None:
        """Spare a folder's files, although this report did not write them."""
        self._current.update((self.root / folder).glob("*"))

    def remove_stale(self, folders: Iterable[str] = ("",)) -> None:
        """Remove what earlier reports wrote and this one did not, at the top and under `folders`."""
        found = {*self.root.glob("*"), *(path for folder in folders for path in (self.root / folder).rglob("*"))}
        for path in found - self._current:
            if self._is_ours(path):
                path.unlink(missing_ok=True)
                with suppress(OSError):  # It is not empty.
                    for parent in path.relative_to(self.root).parents[:-1]:
                        (self.root / parent).rmdir()

    def _place(self, name: Path, content: bytes | None) -> Path:
        """Return the file's own path or, if a file of the user's is there, one beside it: table-3.new.tex."""
        path = wanted = self.root / name
        for attempt in count(1):
            if not os.path.lexists(path) or self._is_ours(path) or (_is_plain(path) and path.read_bytes() == content):
                break
            path = wanted.with_suffix(f".new{attempt if attempt > 1 else ''}{wanted.suffix}")
        if content is not None:
            self._current.add(path)
            if path != wanted:
                self.diverted[wanted] = path
        return path

    def _is_ours(self, path: Path) -> bool:
        if not _is_plain(path):
            return False
        with path.open("rb") as file:
            line = self._entry(path, hashlib.file_digest(file, "sha256").hexdigest())
        if line not in self._listed:  # A report that runs beside this one may have written it.
            self._listed = set(self._list.read_bytes().splitlines())
        return line in self._listed

    def _line(self, path: Path, content: bytes) -> bytes:
        return self._entry(path, hashlib.sha256(content).hexdigest())

    def _entry(self, path: Path, sha256: str) -> bytes:
        return os.fsencode(f"{sha256}  {path.relative_to(self.root).as_posix()}")

    def _adopt_format_1(self) -> None:
        """Begin the list with the files that look like a format-1 report's. They are archived first, in case."""
        found = {
            path: content
            for pattern, form in _FORMAT_1.items()
            for path in sorted(self.root.glob(pattern))
            if _is_plain(path) and re.fullmatch(form, content := path.read_bytes())
        }
        # Tables and figures came in pairs, and the page and the document came last: a later file was edited.
        last = [path.stat().st_mtime for path in (self.root / "index.html", self.root / "report.tex") if path in found]
        ours = {
            path: content
            for path, content in found.items()
            if (path.parent == self.root or path.with_suffix(_PAIRED_SUFFIX.get(path.suffix, "")).exists())
            and path.stat().st_mtime <= min(last, default=float("inf")) + 2
        }
        lines = b"\n".join(self._line(path, content) for path, content in ours.items())
        if ours:
            archive = io.BytesIO()
            with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
                for path, content in ours.items():
                    zipped.writestr(path.relative_to(self.root).as_posix(), content)
            self.backup = self.root / f"earlier-report-{hashlib.sha256(lines).hexdigest()[:8]}.zip"
            write_atomically(self.backup, archive.getvalue())
        write_atomically(self._list, lines)


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()
