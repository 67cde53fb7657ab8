"""List a dataset's files, compare their names, read them, and log what is wrong with them."""

import hashlib
import json
import os
import re
import sys
import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from rsrepro.errors import UserError
from rsrepro.utils import OnProgress, counted, indented

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
MAX_LABEL_BYTES = 64 * 2**20  # The labels of one image, or a list of images.
MAX_COCO_BYTES = 2 * 2**30  # The labels of many images.
NOT_UTF8 = "is not UTF-8 text; open it in an editor and save it as UTF-8"

_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # A spreadsheet's #DIV/0! is a bad value.
_PROBLEMS_SHOWN = 200
_MAX_THREADS = 8  # More would only wait for the disk.

Item = TypeVar("Item")
Output = TypeVar("Output")


class Tree:
    """The files under a folder, listed once."""

    def __init__(self, top: Path) -> None:
        self.top = top
        self._folders = dict(walk(top))

    def by_folder(self, suffixes: Collection[str]) -> dict[Path, list[str]]:
        """Return the names that end in one of the suffixes, for each folder that has any."""
        endings = tuple(suffixes)
        found = {
            folder: [name for name in names if name.lower().endswith(endings)]
            for folder, names in self._folders.items()
        }
        return {folder: names for folder, names in found.items() if names}

    def files(self, suffixes: Collection[str]) -> list[Path]:
        """Return the paths that end in one of the suffixes."""
        return [folder / name for folder, names in self.by_folder(suffixes).items() for name in names]


class BadLabel(Exception):
    """A label file, or an object in it, that cannot be understood. `ReadLog.catching` records it as a problem."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class ReadLog:
    """The problems and notes of one reading, and the hash of each label file that it read."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self.problems: list[str] = []
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.sha256: dict[Path, str] = {}
        self.named_parts: set[str | None] = set()  # Those that a list or a label file is for, even if it is empty.

    def name(self, file: Path, place: str = "") -> str:
        """Write a file and a place in it, such as a line, as messages show them."""
        shown = file.relative_to(self.source) if file.is_relative_to(self.source) else file
        return shown.as_posix() + (f", {place}" if place else "")

    def problem(self, file: Path, cause: str, place: str = "") -> None:
        """Record a fault that stops the split."""
        self.problems.append(f"{self.name(file, place)}: {cause}")

    def note(self, what: str, file: Path, place: str = "") -> None:
        """Record something that was mended or left out. Notes with the same `what` are counted together."""
        self.notes[what].append(self.name(file, place))

    @contextmanager
    def catching(self, file: Path, place: str = "") -> Iterator[None]:
        """Record a `BadLabel` as a problem and go on after the block, so that one run reports every problem."""
        try:
            yield
        except BadLabel as error:
            self.problem(file, str(error), f"line {error.line}" if error.line else place)

    def read_bytes(self, file: Path, max_bytes: int = MAX_LABEL_BYTES) -> bytes:
        """Return the bytes of a label file and keep their hash, or raise a `BadLabel`."""
        try:
            if (size := file.stat().st_size) > max_bytes:
                raise BadLabel(f"holds {size:,} bytes, and the limit for such a file is {max_bytes:,}")
            content = file.read_bytes()
        except OSError as error:
            raise BadLabel(f"cannot be read ({error.strerror})") from error
        self.sha256[file] = hashlib.sha256(content).hexdigest()
        return content

    def read_list(self, file: Path) -> str:
        """Return the text of a list of images or classes. If it cannot be read, record that and return no text."""
        with self.catching(file):
            return label_text(self.read_bytes(file), errors="strict")
        return ""

    def raise_problems(self) -> None:
        """Raise one UserError that lists the problems, if there are any."""
        if not self.problems:
            return
        problems = list(dict.fromkeys(self.problems))
        count = counted(len(problems), "problem")
        raise UserError(f"Found {count} in {self.source}:{indented(problems, _PROBLEMS_SHOWN)}")


def decoded(content: bytes, errors: str = "replace") -> str:
    """Decode a text file as `json.loads` would: from UTF-8 or UTF-16, with or without a byte order mark.

    Labelling tools write folder names in local encodings. We never use those, and class names are checked later, so
    other bytes pass by default.
    """
    return content.decode(json.detect_encoding(content), errors)


def label_text(content: bytes, errors: str = "replace") -> str:
    """Decode a label file, or raise a `BadLabel` if it is not text. A crash can leave a file that ends in zeros."""
    try:
        text = decoded(content, errors)
    except UnicodeDecodeError as error:
        raise BadLabel(NOT_UTF8, line=error.object.count(b"\n", 0, error.start) + 1) from error
    if "\0" in text:
        raise BadLabel(f"is damaged, or {NOT_UTF8}")
    return text


def rows_of(text: str) -> list[tuple[int, str]]:
    """Return the lines that are neither blank nor comments, with their numbers."""
    rows = ((line, row.strip().strip("\ufeff\x1a")) for line, row in enumerate(text.splitlines(), 1))
    return [(line, row) for line, row in rows if row and not _COMMENT.match(row)]


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with its files' names, in order. Links are followed, but never in a circle."""
    pending: deque[tuple[Path, tuple[Path, ...]]] = deque([(top, (top.resolve(),))])
    while pending:
        folder, real_ancestors = pending.popleft()
        try:
            with os.scandir(folder) as scan:
                entries = sorted(
                    (entry for entry in scan if not is_system_file(entry.name)), key=lambda entry: entry.name
                )
        except OSError as error:
            raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
        names = []
        for entry in entries:
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # noqa: PTH112
                names.append(entry.name)
                continue
            child = folder / entry.name
            real = child.resolve()
            is_workspace = (child / "format-version").exists()  # It holds copies: tiles, unpacked archives, figures.
            if not is_workspace and not any(ancestor.is_relative_to(real) for ancestor in real_ancestors):
                pending.append((child, (*real_ancestors, real)))
        yield folder, names


def is_system_file(name: str) -> bool:
    """Tell whether a file or folder is hidden, or was made by an operating system."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


@lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """Return a key that is equal for "Storage Tank", "storage-tank" and "storagetank"."""
    return re.sub(r"[\s_\-\u200b\ufeff]", "", unicodedata.normalize("NFKC", name).casefold())


def stem_of(name: str) -> str:
    """Return a file name without its suffix, in one Unicode form."""
    return unicodedata.normalize("NFC", name.rpartition(".")[0] or name)  # macOS stores accents as separate marks.


def words(text: str) -> list[str]:
    """Split text into runs of letters and runs of digits, in lower case."""
    return re.findall(r"[^\W\d_]+|\d+", text.casefold())


def require_encodable(paths: Iterable[Path | str]) -> None:
    """Refuse paths that cannot both be opened in this locale and be written to a UTF-8 file."""
    refused = [name for name in map(str, paths) if not _is_encodable(name)]
    if not refused:
        return
    first = refused[0].encode(errors="surrogateescape").decode(errors="backslashreplace")
    subject = f"The name {first}" + (f", like {len(refused) - 1:,} more," if len(refused) > 1 else "")
    if (encoding := sys.getfilesystemencoding()) != "utf-8":
        raise UserError(
            f"{subject} cannot be written in this locale's encoding, {encoding}. "
            "Set the environment variable PYTHONUTF8=1 and run the command again."
        )
    raise UserError(
        f"{subject} is not UTF-8, as happens when an archive from Windows is unpacked on another system. "
        "Rename such files and folders, or convert them from the encoding that they have. "
        "For GBK: convmv -r -f gbk -t utf-8 --notest FOLDER"
    )


def _is_encodable(name: str) -> bool:
    try:
        name.encode()
        os.fsencode(name)
    except UnicodeEncodeError:
        return False
    return True


def map_in_threads(
    function: Callable[[Item], Output], items: Sequence[Item], task: str, on_progress: OnProgress
) -> list[Output]:
    """Apply a function to every item and return the results in order. Progress is reported under the name `task`."""
    size = min(max(len(items) // 200, 1), 32)
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    results: list[Output] = []
    on_progress(task, 0, len(items))
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
    try:
        for batch in pool.map(lambda batch: [function(item) for item in batch], batches):
            results += batch
            on_progress(task, len(results), len(items))
    finally:
        pool.shutdown(cancel_futures=True)  # Or Ctrl-C would wait for the whole pass.
    return results
