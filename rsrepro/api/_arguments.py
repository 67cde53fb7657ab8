"""Turn the arguments that Python callers give into what the library takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rsrepro.workspace import Workspace, default_workspace

AnyPath = Path | str


def as_path(given: AnyPath | None) -> Path | None:
    return None if given is None else Path(given).expanduser()


def as_list(given: Any) -> list[Any]:
    """Let one value stand for a list of one. A text must never be read as a list of its letters."""
    if given is None:
        return []
    return [given] if isinstance(given, AnyPath | int) else list(given)


def as_paths(given: AnyPath | Sequence[AnyPath]) -> list[Path]:
    return [Path(each).expanduser() for each in as_list(given)]


def open_workspace(workspace: AnyPath | None, **how: bool) -> Workspace:
    return Workspace.open(workspace or default_workspace(), **how)
