"""Hash and lock files, write them so that a reader never sees half of one, and remember which ones rsrepro wrote."""

import errno
import hashlib
import os
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rsrepro.errors import UserError

_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}

RENAME_PAUSES_SECONDS = (0.01, 0.03, 0.1, 0.3, 1.0, 2.0) if sys.platform == "win32" else ()
"""Windows refuses to replace a file while anyone has it open, as `status` or a virus scanner does for a moment."""


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write text as UTF-8, with escapes for the bytes of a file name that were in another encoding."""
    with replacing(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def shown_path(path: Path) -> str:
    """Write a full path as seen from the current folder, unless that is longer."""
    is_near = path.drive == Path.cwd().drive
    return min(os.path.relpath(path), str(path), key=len) if is_near else str(path)


class WrittenFiles:
    """A list of the files that rsrepro wrote, with their hashes. Any other file, or an edited one, is the user's.

    Lines are only added. Add a file before writing it, so that it stays ours after a kill, and for a second command
    that runs at the same time.
    """

    def __init__(self, list_file: Path) -> None:
        self._file = list_file
        self._lines: set[bytes] = set()
        self._bytes_read = 0

    def __contains__(self, path: Path) -> bool:
        return is_plain_file(path) and self._line(path, file_sha256(path)) in self._read()

    def add(self, contents: Mapping[Path, bytes]) -> None:
        lines = {self._line(path, hashlib.sha256(content).hexdigest()) for path, content in contents.items()}
        if new := sorted(lines - self._read()):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab") as file:
                file.write(b"".join(b"\n" + line for line in new))  # A kill may have cut the last line short.
                file.flush()
                os.fsync(file.fileno())

    def _read(self) -> set[bytes]:
        """Return the lines, with any that were added since the last call."""
        with suppress(FileNotFoundError), self._file.open("rb") as file:
            file.seek(self._bytes_read)
            added = file.read()
            self._lines.update(added.splitlines())
            self._bytes_read += added.rfind(b"\n") + 1  # The last line may still be growing.
        return self._lines

    def _line(self, path: Path, sha256: str) -> bytes:
        """Keep a path under the list's own folder relative, so that the folder can be moved."""
        folder = self._file.parent
        name = path.relative_to(folder) if path.is_relative_to(folder) else path.resolve()
        return b" ".join(os.fsencode(f"{sha256}  {name.as_posix()}").splitlines())


@contextmanager
def try_lock(path: Path, timeout_seconds: float = 0.0) -> Iterator[bool]:
    """Hold a file lock for the length of the block. Yield False if another process has it."""
    from filelock import FileLock, Timeout  # `status` seldom needs it, and it takes a tenth of that command's time.

    # The fallback is a marker file, which would outlive a killed process and keep its runs from being trained.
    lock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=timeout_seconds)
    except Timeout:
        yield False
        return
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise UserError(
            f"The file system of {path.parent} has no file locks ({error.strerror}), which keep two commands from "
            "training one run. Choose a --workspace on another disk, or ask for this one to be mounted with locks "
            "(on Lustre, the option flock)."
        ) from error
    try:
        yield True
    finally:
        lock.release()


def is_locked(path: Path, timeout_seconds: float = 0.0) -> bool:
    """Tell whether another process still holds the lock after `timeout_seconds`."""
    if not path.exists():
        return False
    try:
        with try_lock(path, timeout_seconds) as was_free:
            return not was_free
    except (OSError, UserError):  # No lock can be tried: we may only read the workspace, or it has no locks.
        return False


def require_locks(folder: Path) -> None:
    """Raise UserError now, before any work is done, if the folder's file system has no locks."""
    folder.mkdir(parents=True, exist_ok=True)
    with try_lock(folder / "trial.lock"):
        pass


def _rename(partial: Path, path: Path) -> None:
    for pause in RENAME_PAUSES_SECONDS:
        try:
            partial.replace(path)
            return
        except PermissionError:
            time.sleep(pause)
    partial.replace(path)
