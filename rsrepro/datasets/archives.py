"""Unpack a dataset's archives into the workspace, within limits, and join them with the files beside them."""

import lzma
import os
import shlex
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO

from rsrepro.datasets.files import IMAGE_SUFFIXES, Tree, is_system_file, require_encodable
from rsrepro.errors import UserError
from rsrepro.files import file_sha256
from rsrepro.records import digest
from rsrepro.utils import OnProgress

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_ARCHIVE_FILES = 2_000_000
MAX_ARCHIVE_BYTES = 500 * 2**30
MAX_ARCHIVE_RATIO = 200  # Unpacked size to packed size, once the unpacked size passes the next limit.
ALWAYS_UNPACKED_BYTES = 2**30

_LABEL_SUFFIXES = (".txt", ".xml", ".json", ".yaml", ".yml", ".names", ".labels")
# zipfile raises RuntimeError for a password and for a method that it lacks.
_ARCHIVE_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
)


def unpack(archives: Sequence[Path], under: Path, on_progress: OnProgress) -> Path:
    """Unpack into a folder named for the archives' content, which appears only when it is complete."""
    archive = archives[0]
    try:
        target = under / f"unpacked-{digest([file_sha256(path) for path in archives])}"
        if not target.is_dir():
            with _appearing_whole(target) as content:
                for archive in archives:
                    # Several may hold the same names, as DOTA's train and val do.
                    _unpack_one(archive, content / archive.relative_to(os.path.commonpath(archives)), on_progress)
    except UnicodeDecodeError as error:
        raise UserError(
            f"{archive} holds names that are not UTF-8, such as {bytes(error.object).decode(errors='backslashreplace')}"
            ". Unpack it on the system that made it, or name its encoding yourself, and give the folder. "
            f"For GBK: python -m zipfile --metadata-encoding gbk -e {shlex.quote(str(archive))} FOLDER"
        ) from error
    except _ARCHIVE_ERRORS as error:
        raise UserError(f"Cannot unpack {archive}: {error}") from error
    return target


def unpack_in_place(tree: Tree, under: Path, on_progress: OnProgress) -> Path:
    """Make a linked copy of a folder of archives and loose files, with each archive unpacked where it lies."""
    files = {file.relative_to(tree.top): file for file in tree.files((*_LABEL_SUFFIXES, *IMAGE_SUFFIXES))}
    for folder, names in tree.by_folder(ARCHIVE_SUFFIXES).items():
        for name in names:
            unpacked, stem = unpack([folder / name], under, on_progress), name.rpartition(".")[0].removesuffix(".tar")
            # An archive of the folder images/ gives that folder, and one of loose images gives a folder of its name.
            tops = [path.name for path in unpacked.iterdir()]
            is_folder = tops == [stem] or (tops == ["images"] and len(names) == 1 and not (folder / stem).is_dir())
            place = (folder if is_folder else folder / stem).relative_to(tree.top)
            for file in Tree(unpacked).files([""]):
                files.setdefault(place / file.relative_to(unpacked), file)  # A loose file wins.
    states = [(str(name), str(file), file.stat().st_size, file.stat().st_mtime_ns) for name, file in files.items()]
    target = under / f"joined-{digest(states)}"
    if not target.is_dir():
        with _appearing_whole(target) as content:
            for path, file in files.items():
                (content / path).parent.mkdir(parents=True, exist_ok=True)
                try:
                    (content / path).hardlink_to(file.resolve())
                except OSError:  # Another disk, or one without links.
                    shutil.copyfile(file, content / path)
    return target


@contextmanager
def _appearing_whole(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".unpacking-") as scratch:
        (content := Path(scratch) / "content").mkdir()
        yield content
        if not target.is_dir():  # Another command may have been quicker.
            content.rename(target)


def _unpack_one(archive: Path, folder: Path, on_progress: OnProgress) -> None:
    packed_bytes = archive.stat().st_size
    allowed_bytes = max(packed_bytes * MAX_ARCHIVE_RATIO, ALWAYS_UNPACKED_BYTES)
    allowed_bytes = min(allowed_bytes, MAX_ARCHIVE_BYTES)
    task, unpacked_bytes = f"Unpacking {archive.name} (kB)", 0
    with archive.open("rb") as file:
        for count, (name, size, content) in enumerate(_members(archive, file), 1):
            unpacked_bytes += size
            if unpacked_bytes > allowed_bytes or count > MAX_ARCHIVE_FILES:
                raise UserError(
                    f"{archive} unpacks to more than its limit of {allowed_bytes:,} bytes or "
                    f"{MAX_ARCHIVE_FILES:,} files. If it is sound, unpack it yourself and give the folder."
                )
            path = PureWindowsPath(name)  # Understands both kinds of slash, and drives.
            if path.anchor or any(not part.strip(". ") or PureWindowsPath(part).drive for part in path.parts):
                raise UserError(f"{archive} holds {name!r}, which points outside the archive.")
            if content and path.parts and not any(map(is_system_file, path.parts)):
                target = folder.joinpath(*path.parts)
                require_encodable([path.as_posix()])
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as output:
                    shutil.copyfileobj(content, output)
            if count % 20 == 0:
                on_progress(task, file.tell() // 1000, packed_bytes // 1000)
    on_progress(task, packed_bytes // 1000, packed_bytes // 1000)


def _members(archive: Path, file: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Yield name, size and content. Links are never created: one to another member gives that member's content."""
    if tarfile.is_tarfile(archive):
        with tarfile.open(fileobj=file) as tar:
            for member in tar:
                try:
                    content = tar.extractfile(member)
                except KeyError:
                    raise UserError(f"{archive} holds the link {member.name!r}, which points outside it.") from None
                size = member.size
                if content and not member.isfile():
                    size = content.seek(0, 2)
                    content.seek(0)
                yield member.name, size, content
    elif zipfile.is_zipfile(archive):
        # macOS writes UTF-8 names without the flag that says so, and the default would garble them.
        with zipfile.ZipFile(file, metadata_encoding="utf-8") as zipped:
            for entry in zipped.infolist():
                with zipped.open(entry) as content:  # It gives no more than the stated size.
                    yield entry.filename, entry.file_size, None if entry.filename.endswith(("/", "\\")) else content
    else:
        raise UserError(
            f"{archive} is not a folder, a complete zip or tar archive, a YOLO YAML or classes.txt, or a COCO JSON. "
            "Unpack other kinds of archive first."
        )
