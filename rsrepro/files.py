"""Hash and lock files, and write them so that a reader sees the old one or the new one, and never half of either."""

import errno
import hashlib
import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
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
