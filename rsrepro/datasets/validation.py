"""Collect problems and notes while a dataset is read, and define the limits on the size of input."""

import hashlib
from collections import defaultdict
from pathlib import Path

from rsrepro.errors import UserError
from rsrepro.utils import counted

MAX_PIXELS = 2**30  # 32,768 px a side; OpenCV decodes no more.
MAX_IMAGE_BYTES = 2**31 - 1  # OpenCV takes no longer buffer.
MAX_TIFF_BYTES = 8 * 2**30  # All its bands, decoded.
MAX_LABEL_BYTES = 64 * 2**20  # The labels of one image, or a list of images.
MAX_COCO_BYTES = 2 * 2**30
MAX_YAML_BYTES = 2**20
MAX_CLASSES = 2_000
MAX_ARCHIVE_FILES = 2_000_000
MAX_ARCHIVE_BYTES = 500 * 2**30
MAX_ARCHIVE_RATIO = 200  # Unpacked size to packed size, once the unpacked size passes the next limit.
ALWAYS_UNPACKED_BYTES = 2**30

_PROBLEMS_SHOWN = 200
NOT_UTF8 = "is not UTF-8 text; open it in an editor and save it as UTF-8"


class ValidationLog:
    """The problems and notes of one reading, and the hash of each label file that it read."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self.problems: list[str] = []
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.sha256: dict[Path, str] = {}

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

    def read(self, file: Path, max_bytes: int = MAX_LABEL_BYTES) -> bytes | None:
        """Return the bytes of a label file and keep their hash, or record a problem and return None."""
        try:
            if (size := file.stat().st_size) > max_bytes:
                self.problem(file, f"holds {size:,} bytes, and the limit for such a file is {max_bytes:,}")
                return None
            content = file.read_bytes()
        except OSError as error:
            self.problem(file, f"cannot be read ({error.strerror})")
            return None
        self.sha256[file] = hashlib.sha256(content).hexdigest()
        return content

    def read_text(self, file: Path, max_bytes: int = MAX_LABEL_BYTES, *, strict: bool = False) -> str | None:
        """Return a file's text, as `read` does its bytes.

        Labelling tools write folder names in local encodings. We never use those, and class names are checked later,
        so stray bytes are a problem only if `strict`, which is for lists of names.
        """
        if (content := self.read(file, max_bytes)) is None:
            return None
        text = content.decode("utf-8-sig", errors="replace")
        if "\0" in text:
            self.problem(file, f"is damaged, or {NOT_UTF8}")
        elif strict and "\ufffd" in text:
            line = text.count("\n", 0, text.index("\ufffd")) + 1
            self.problem(file, NOT_UTF8, f"line {line}")
        else:
            return text
        return None

    def raise_problems(self) -> None:
        """Raise one UserError that lists the problems, if there are any."""
        if not self.problems:
            return
        problems = list(dict.fromkeys(self.problems))
        count = counted(len(problems), "problem")
        raise UserError(f"Found {count} in {self.source}:{indented(problems, _PROBLEMS_SHOWN)}")


def indented(lines: list[str], most: int) -> str:
    """Write lines as an indented list for a message, and count those beyond the first `most`."""
    rest = [f"... and {len(lines) - most:,} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in lines[:most] + rest)
