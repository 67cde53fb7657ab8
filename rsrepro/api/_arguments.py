"""Turn the arguments that Python callers give into what the library takes."""

from pathlib import Path
from typing import Any

from rsrepro.workspace import Workspace, default_workspace

AnyPath = Path | str


def as_path(given: AnyPath | None) -> Path | None:
    return None if given is None else Path(given).expanduser()


def as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, AnyPath) else list(given)


def open_workspace(workspace: AnyPath | None, **how: bool) -> Workspace:
    return Workspace.open(workspace or default_workspace(), **how)
