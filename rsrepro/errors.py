"""Define the error that users are meant to see, and put other errors into plain words."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_WRONG_PLACE = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST}


class UserError(Exception):
    """A problem that the user can fix. The command line prints the message, with no traceback, and exits with 2."""


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def explain(error: BaseException) -> str | None:
    """Give one plain message for an error that the user can fix, or None for a fault of ours."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, UnicodeEncodeError):
        text = error.object[max(error.start - 60, 0) : error.end + 60]
        return (
            f"The text {text!r} cannot be encoded as {error.encoding}. If it is a file's name, rename the file. "
            "If this system's locale is not UTF-8, set the environment variable PYTHONUTF8=1."
        )
    if not isinstance(error, OSError):
        return None
    if is_full_disk(error):
        return (
            f"There is no room left on the disk ({error.strerror}). Finished runs and checkpoints are intact: "
            "free some space and run the command again."
        )
    if error.errno in _WRONG_PLACE and error.filename:
        return f"{error.strerror}: {error.filename}"
    return None


@contextmanager
def within(place: str) -> Iterator[None]:
    """Begin the message of a UserError with the file or key that holds it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """Say that a name is unknown, and suggest a close one or list them all."""
    known = list(known)
    close = get_close_matches(name.lower(), known, n=1, cutoff=0.7)
    advice = f"Did you mean {close[0]}?" if close else f"Known: {', '.join(known) or 'none'}."
    return f"Unknown {what} {name!r}. {advice}"


def summarise_error(error: str) -> str:
    """Return the message, with any traceback cut down to the line that names the last exception."""
    message, *tracebacks = error.split("Traceback (most recent call last):")
    lines = tracebacks[-1].splitlines() if tracebacks else []
    return message + next((line for line in lines if line and not line.startswith(" ")), "")
