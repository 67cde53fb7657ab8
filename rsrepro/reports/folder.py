"""Write into the report's folder, replacing or removing only what rsrepro wrote."""

import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from rsrepro.files import WrittenFiles, is_plain_file, write_atomically

LIST_NAME = "written-by-rsrepro.txt"


class ReportFolder:
    """The report's folder, while one report is written into it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.diverted: dict[Path, Path] = {}  # The user's files that were in the way, and ours beside them.
        self.backup = None if (root / LIST_NAME).exists() else _move_format_1_aside(root)
        self._written = WrittenFiles(root / LIST_NAME)
        self._current: set[Path] = set()

    def write(self, files: Mapping[Path, bytes | str]) -> dict[Path, Path]:
        """Write files by their paths within the folder, and return where each went."""
        contents = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
        places = {name: self._place(name, content) for name, content in contents.items()}
        self._written.add({places[name]: content for name, content in contents.items()})
        for name, path in places.items():
            self._current.add(path)
            if path != self.root / name:
                self.diverted[self.root / name] = path
            if not _holds(path, contents[name]):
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
            if path in self._written:
                path.unlink(missing_ok=True)
                with suppress(OSError):  # It is not empty.
                    for parent in path.relative_to(self.root).parents[:-1]:
                        (self.root / parent).rmdir()

    def _place(self, name: Path, content: bytes | None) -> Path:
        """Return the file's own path or, if a file of the user's is there, one beside it: table-3.new.tex."""
        path = wanted = self.root / name
        for attempt in count(1):
            if not os.path.lexists(path) or _holds(path, content) or path in self._written:
                break
            path = wanted.with_suffix(f".new{attempt if attempt > 1 else ''}{wanted.suffix}")
        return path


def _holds(path: Path, content: bytes | None) -> bool:
    return is_plain_file(path) and path.read_bytes() == content


def _move_format_1_aside(root: Path) -> Path | None:
    """Move a report of format 1, if there is one, into a new folder, and return that folder.

    That format kept no list of its files, so any of them may have been edited, and none is removed.
    """
    experiments = [recipe.parent for recipe in root.glob(f"*/*_{'[0-9a-f]' * 8}/recipe.tex")]
    if not experiments:
        return None
    backup = root / f"earlier-report-{secrets.token_hex(4)}"
    # The experiments go last, so that the next report finishes this if it is interrupted.
    for path in (root / "index.html", root / "report.tex", root / "runs.csv", *experiments):
        with suppress(FileNotFoundError):
            os.renames(path, backup / path.relative_to(root))
    return backup
