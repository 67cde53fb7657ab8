"""Find what a workspace no longer needs, and remove it so that a kill at any moment leaves the workspace intact."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rsrepro.metrics.scores import PROTOCOLS
from rsrepro.runs.folder import FINAL_STATES, RunFolder, list_runs
from rsrepro.runs.requests import request_files
from rsrepro.runs.tries import carry_tries
from rsrepro.workspace import Workspace

_LEFTOVER = re.compile(r"\..+\.[0-9a-f]{8}\.partial|\.(unpacking|exporting|removing)-\w+")


@dataclass(frozen=True)
class Cleaning:
    """What `clean` removes. Each field gives the bytes of each file or folder."""

    cache: dict[Path, int] = field(default_factory=dict)
    leftovers: dict[Path, int] = field(default_factory=dict)  # Of commands that were killed.
    runs: dict[Path, int] = field(default_factory=dict)
    inputs: dict[Path, int] = field(default_factory=dict)  # Pretrained weights, forks and files that only those used.
    weights: dict[Path, int] = field(default_factory=dict)
    is_busy: bool = False  # Another command is using the workspace, so nothing is removed.

    @property
    def paths(self) -> dict[Path, int]:
        return self.cache | self.leftovers | self.weights | self.runs | self.inputs


def plan_cleaning(workspace: Workspace, used: Collection[str] | None, loses_weights: Callable[[str], bool]) -> Cleaning:
    """List what can go.

    Args:
        workspace: Nothing in it is changed.
        used: The ids of the runs to keep, or None to keep all.
        loses_weights: Tells by its id whether a finished run's weights are to go.
    """
    folders = list_runs(workspace)
    unused = [folder for folder in folders if used is not None and folder.id not in used]
    kept = [folder for folder in folders if used is None or folder.id in used]
    final = [folder for folder in kept if folder.state() in FINAL_STATES]
    # A run is measured with its weights, so one that has not been measured keeps them.
    stripped = [folder for folder in final if loses_weights(folder.id) and folder.cost()]
    # These two are small, and cannot be made again: which files `predict` may replace, and studies as last read.
    cache = [path for path in workspace.cache.glob("*") if path.name not in ("written", "studies")]
    checkpoints = [path for folder in final for path in folder.unfinished_files()]
    gone = {workspace.cache, *(folder.path for folder in unused)}
    return Cleaning(
        cache=_sizes(cache),
        leftovers=_sizes([*_leftovers(workspace, gone), *checkpoints]),
        runs=_sizes([folder.path for folder in unused]),
        inputs={} if used is None else _sizes(_unused_inputs(workspace, kept)),
        weights=_sizes([folder.weights(protocol) for folder in stripped for protocol in PROTOCOLS]),
    )


def remove(workspace: Workspace, cleaning: Cleaning) -> None:
    """Remove what was planned. The caller has the workspace to itself."""
    if cleaning.runs:
        carry_tries(workspace, workspace)
    for path in cleaning.paths:
        if path in cleaning.runs:  # Rename it first, so that a kill cannot leave part of a run behind.
            path = path.rename(path.with_name(f".removing-{path.name}"))
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _leftovers(workspace: Workspace, skipped: Collection[Path]) -> Iterator[Path]:
    yield from (path for path in workspace.root.iterdir() if _LEFTOVER.fullmatch(path.name))
    for top in set(workspace.folders).difference(skipped):
        for place, folders, files in os.walk(top):
            found = set(filter(_LEFTOVER.fullmatch, folders + files))
            folders[:] = [name for name in folders if name not in found and Path(place, name) not in skipped]
            yield from (Path(place, name) for name in found)


def _unused_inputs(workspace: Workspace, kept: list[RunFolder]) -> list[Path]:
    """List the stored contents whose hash no request and no run mentions."""
    records = [*request_files(workspace), *(folder.record_path("spec") for folder in kept)]
    named = {name for path in records if path.exists() for name in re.findall(rb"[0-9a-f]{64}", path.read_bytes())}
    stored = (path for store in (workspace.weights, workspace.reads) for path in store.glob("[0-9a-f]" * 64))
    return [path for path in stored if path.name.encode() not in named]


def _sizes(paths: list[Path]) -> dict[Path, int]:
    def size(path: Path) -> int:
        inside = path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]
        return sum(each.lstat().st_size for each in inside if not each.is_dir())

    return {path: size(path) for path in sorted(paths) if os.path.lexists(path)}
