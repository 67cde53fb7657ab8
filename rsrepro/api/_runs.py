"""Look at a workspace's runs, and move them between workspaces."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from rsrepro.api._arguments import AnyPath, open_workspace
from rsrepro.utils import OnProgress, silent
from rsrepro.workspace import Workspace

if TYPE_CHECKING:
    from rsrepro.launch.slurm import QueuedJob
    from rsrepro.runs.merge import Merged
    from rsrepro.runs.requests import RunStatus
    from rsrepro.studies.request import Request


def status(*, workspace: AnyPath | None = None) -> list[tuple[Request, list[RunStatus]]]:
    """Return each request that was made in the workspace, with the state of each of its runs."""
    from rsrepro.runs.requests import list_requests, standing_requests, statuses

    opened = open_workspace(workspace)
    return [(request, statuses(opened, specs)) for request, specs in standing_requests(list_requests(opened))]


def queued_jobs(*, workspace: AnyPath | None = None) -> list[QueuedJob]:
    """Ask Slurm which of the workspace's jobs are waiting or running."""
    from rsrepro.launch.slurm import queued_jobs

    return queued_jobs(open_workspace(workspace))


def merge(other: AnyPath, *, workspace: AnyPath | None = None, on_progress: OnProgress = silent) -> Merged:
    """Bring in the runs of another workspace, which is only read. Return what became of each."""
    from rsrepro.runs.merge import merge

    return merge(Workspace.open(other, migrate=False), open_workspace(workspace), on_progress)


def export_results(output: AnyPath, *, workspace: AnyPath | None = None, on_progress: OnProgress = silent) -> Merged:
    """Write, or add to, a workspace without weights or images, which is small enough to publish."""
    from rsrepro.runs.merge import export_results

    return export_results(open_workspace(workspace), Path(output).expanduser(), on_progress)


def trust(run: str, *, workspace: AnyPath | None = None) -> Path | None:
    """Allow a finished run's code to be executed here. Return where to read it, or None if the run holds none."""
    from rsrepro.runs.find import find_run
    from rsrepro.runs.trust import trust_run

    opened = open_workspace(workspace)
    return trust_run(opened, find_run(opened, run))
