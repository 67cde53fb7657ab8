"""Who may train a run. A claim is a lock of the operating system, so it lapses with its process, however that ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

GLANCE_SECONDS = 0.25
"""Asking whether a run is claimed takes its lock for a moment. Whoever means to train it waits that out."""


@contextmanager
def claiming(path: Path, patience_seconds: float = 0.0) -> Iterator[bool]:
    """Hold the claim for the length of the block. Gives False if another process has it."""
    from filelock import FileLock, Timeout  # `status` seldom needs it, and it takes a tenth of that command's time.

    lock = FileLock(path)
    try:
        lock.acquire(timeout=patience_seconds)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


def is_claimed(path: Path, patience_seconds: float = 0.0) -> bool:
    if not path.exists():
        return False
    try:
        with claiming(path, patience_seconds) as was_free:
            return not was_free
    except OSError:  # A workspace that we may only read, where no lock can be tried.
        return False
