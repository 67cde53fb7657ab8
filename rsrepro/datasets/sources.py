"""Find a dataset's folder from what the user typed, unpacking or downloading it if need be."""

import lzma
import os
import shlex
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import IO

from rsrepro.datasets.files import IMAGE_SUFFIXES, is_system_file, name_key, require_encodable, walk
from rsrepro.datasets.formats.choose import is_label_file
from rsrepro.datasets.formats.yolo import YAML_SUFFIXES
from rsrepro.datasets.known import KNOWN
from rsrepro.errors import UserError
from rsrepro.files import file_sha256
from rsrepro.records import digest
from rsrepro.utils import OnProgress

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_ARCHIVE_FILES = 2_000_000
MAX_ARCHIVE_BYTES = 500 * 2**30
MAX_ARCHIVE_RATIO = 200  # Unpacked size to packed size, once the unpacked size passes the next limit.
ALWAYS_UNPACKED_BYTES = 2**30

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


def locate(dataset: str, source: Path | None, unpack_under: Path, on_progress: OnProgress) -> Path:
    """Find a dataset, and unpack it if it is in archives.

    Args:
        dataset: The dataset's name.
        source: A folder, an archive or a label file. None looks under $RSREPRO_DATA, or else ./datasets.
        unpack_under: The folder that receives unpacked archives.
        on_progress: Called as unpacking advances.

    Returns:
        A folder or a label file for `read_dataset`.
    """
    source = _find_in_data_folder(dataset) if source is None else source.expanduser()
    if not source.exists():
        raise UserError(f"The source {source} does not exist.{_where_to_get(dataset)}")
    if source.is_dir():
        source = _step_into(dataset, source)
    if not source.is_dir():
        if is_label_file(source):
            return source
        return _step_into(dataset, unpack([source], unpack_under, on_progress))
    if not _holds(source, (*IMAGE_SUFFIXES, *YAML_SUFFIXES)):  # A download that is still in its several archives.
        archives = [folder / name for folder, names in walk(source) for name in names if _is_archive(name)]
        if archives:
            return unpack(archives, unpack_under, on_progress)
    return source


def unpack(archives: Sequence[Path], under: Path, on_progress: OnProgress) -> Path:
    """Unpack into a folder named for the archives' content, which appears only when it is complete."""
    archive = archives[0]
    try:
        target = under / f"unpacked-{digest([file_sha256(path) for path in archives])}"
        if target.is_dir():
            return target
        under.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=under, prefix=".unpacking-") as scratch:
            content = Path(scratch) / "content"
            content.mkdir()
            for archive in archives:
                # Several may hold the same names, as DOTA's train and val do.
                inside = archive.relative_to(os.path.commonpath(archives))
                _unpack_one(archive, content / inside, on_progress)
            if not target.is_dir():  # Another command may have been quicker.
                content.rename(target)
    except UnicodeDecodeError as error:
        raise UserError(
            f"{archive} holds names that are not UTF-8, such as {bytes(error.object).decode(errors='backslashreplace')}"
            ". Unpack it on the system that made it, or name its encoding yourself, and give the folder. "
            f"For GBK: python -m zipfile --metadata-encoding gbk -e {shlex.quote(str(archive))} FOLDER"
        ) from error
    except _ARCHIVE_ERRORS as error:
        raise UserError(f"Cannot unpack {archive}: {error}") from error
    return target


def download(dataset: str, folder: Path, on_progress: OnProgress) -> Path:
    """Download a dataset's archive and return its path. An intact copy in `folder` is not fetched again."""
    import pooch

    known = KNOWN.get(dataset)
    if not known or not (mirror := known.mirror):
        available = ", ".join(name for name, other in KNOWN.items() if other.mirror)
        advice = f"Get {known.title} from {known.home} and give" if known else "Give"
        raise UserError(f"--download works for {available} only. {advice} its folder with --source.")
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(
        progressbar=_DownloadProgress(f"Downloading {dataset} (kB)", on_progress), timeout=60
    )
    try:
        return Path(pooch.retrieve(mirror.url, mirror.checksum, f"{dataset}.zip", folder, downloader=downloader))
    except OSError as error:
        cause = str(error)
    except ValueError:
        cause = f"what arrived does not have the checksum {mirror.checksum}, and was deleted"
    raise UserError(
        f"Could not download {mirror.url}: {cause}\nTry again, or get it from {known.home} and give it with --source."
    )


def _find_in_data_folder(dataset: str) -> Path:
    folder = Path(os.environ.get("RSREPRO_DATA") or "datasets").expanduser().absolute()
    found = _named_after(dataset, folder) if folder.is_dir() else []
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise UserError(f"{folder} holds several candidates for {dataset}: {names}. Choose one with --source.")
    if not found:
        raise UserError(
            f"Found no {dataset} under {folder}. Give its folder with --source, or set RSREPRO_DATA."
            + (_where_to_get(dataset) or f" The known datasets are {', '.join(KNOWN)}.")
        )
    return found[0]


def _step_into(dataset: str, folder: Path) -> Path:
    """Step into the dataset when given a folder that also holds others."""
    if dataset in KNOWN and dataset not in name_key(folder.absolute().name):
        found = _named_after(dataset, folder)
        # Labels alone also come under such names, as DOTA-v1.5_train does.
        if len(found) == 1 and found[0].is_dir() and _holds(found[0], IMAGE_SUFFIXES):
            beside = [path for path in folder.iterdir() if name_key(path.name) in ("annotations", "labels", "labeltxt")]
            return folder if beside else found[0]
    return folder


def _named_after(dataset: str, folder: Path) -> list[Path]:
    """Prefer folders to archives, and the exact name to a longer one such as "NWPU VHR-10 dataset"."""
    children = sorted(path for path in folder.iterdir() if not is_system_file(path.name))
    folders = [path for path in children if path.is_dir()]
    archives = [path for path in children if _is_archive(path.name)]
    for paths in (folders, archives):
        keys = {path: name_key(path.name if paths is folders else path.name.partition(".")[0]) for path in paths}
        exact = [path for path in paths if keys[path] == name_key(dataset)]
        longer = [path for path in paths if dataset in KNOWN and keys[path].startswith(dataset)]
        if exact or longer:
            return exact or longer
    return []


def _holds(top: Path, suffixes: tuple[str, ...]) -> bool:
    return any(name.lower().endswith(suffixes) for _, names in walk(top) for name in names)


def _is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def _where_to_get(dataset: str) -> str:
    if not (known := KNOWN.get(dataset)):
        return ""
    download = f", or run: rsrepro split {dataset} --download" if known.mirror else ""
    return f"\n{known.title} is available from {known.home}{download}"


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


@dataclass
class _DownloadProgress:
    """The part of tqdm's interface that pooch uses."""

    task: str
    on_progress: OnProgress
    total: int = 0
    done: int = 0

    def update(self, size: int) -> None:
        self.done += size
        self.on_progress(self.task, self.done // 1000, max(self.total, self.done) // 1000)

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        pass
