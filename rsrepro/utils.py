"""Hold the constants and small helpers that every package shares. It imports little, so `--help` can use it."""

from collections.abc import Callable, Iterable

SPLIT_RATIO = (7, 3)
SPLIT_SEED = 96
MAX_DETECTIONS = 300  # For each image.
GREY = 114  # The value that pads an image.

OnProgress = Callable[[str, int, int], None]
"""Called with what is being done, how many items are done, and how many there are."""


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 run" and "1,200 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[str]) -> str:
    """Join items as in "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def titled_on(title: str, data: str) -> str:
    """Add the data to a user's title, which may be a whole sentence, or may name them already."""
    phrase = title.rstrip(".?!")
    if phrase.endswith(f" on {data}"):
        return title
    return f"{title} {'on' if phrase == title else 'On'} {data}"


def indented(lines: list[str], most: int) -> str:
    """Write lines as an indented list for a message, and count those beyond the first `most`."""
    rest = [f"... and {len(lines) - most:,} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in lines[:most] + rest)


def silent(task: str, done: int, total: int) -> None:
    """Report nothing."""
