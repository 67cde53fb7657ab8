"""Look at a workspace's runs, tidy them, and move them between workspaces."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from rsrepro.api._arguments import AnyPath, as_path, open_workspace
from rsrepro.errors import UserError
from rsrepro.utils import OnProgress, silent
from rsrepro.workspace import Workspace

if TYPE_CHECKING:
    from rsrepro.launch.slurm import QueuedJob
    from rsrepro.reports.package import Package
    from rsrepro.runs.clean import Cleaning
    from rsrepro.runs.listing import ListedRun, Order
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


def export_results(
    output: AnyPath, *, study: AnyPath | None = None, workspace: AnyPath | None = None, on_progress: OnProgress = silent
) -> Merged:
    """Write, or add to, a workspace without weights, images or source code. It gets one `study`, or else all."""
    from rsrepro.reports.usage import find_study
    from rsrepro.runs.merge import export_results

    opened = open_workspace(workspace)
    requests = None if study is None else find_study(opened, str(study))[1]
    return export_results(opened, Path(output).expanduser(), on_progress, requests=requests)


def export_study(
    study: AnyPath,
    output: AnyPath | None = None,
    *,
    with_weights: bool = False,
    with_detections: bool = True,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
) -> Package:
    """Write one study for a reviewer, with the code that its rows use and the commands that score and train it again.

    Args:
        study: Its file or its name.
        output: A new or empty folder. By default it is under exports/.
        with_weights: Add the runs' weights, and any pretrained weights that they start from.
        with_detections: Keep the detections, which `eval` scores again. They are most of the size without weights.
    """
    from rsrepro.reports.package import LargeFiles, export_study

    large = LargeFiles(with_weights, with_detections)
    return export_study(open_workspace(workspace), str(study), as_path(output), large, on_progress)


def runs(
    *,
    study: AnyPath | None = None,
    model: str | None = None,
    dataset: str | None = None,
    seed: int | None = None,
    sort: Order = "date",
    workspace: AnyPath | None = None,
) -> list[ListedRun]:
    """List the runs that have files in the workspace.

    Args:
        study: Only those of this study, by its name or file.
        model: Only those of this model. A * stands for any text, as in "*+spd*".
        dataset: Only those on this split.
        seed: Only those with this seed.
        sort: date, score and size put the newest, the best in mAP50:95 and the largest first. model, study, split and
            seed sort upwards.
    """
    from rsrepro.runs.listing import list_runs

    named = None if study is None else str(study)
    return list_runs(open_workspace(workspace), study=named, model=model, dataset=dataset, seed=seed, sort=sort)


def forget(study: AnyPath, *, workspace: AnyPath | None = None) -> str:
    """Drop a study from `status` and `report`, and return its name. Its runs stay, and so does the count of tries."""
    from rsrepro.reports.usage import find_study
    from rsrepro.runs.tries import carry_tries

    opened = open_workspace(workspace)
    sources, requests = find_study(opened, str(study))
    carry_tries(opened, opened)
    for stem in requests:
        (opened.requests / f"{stem}.json").unlink(missing_ok=True)
    return sources[0].study.name


def clean(
    *,
    runs: bool = False,
    weights: bool = False,
    study: AnyPath | None = None,
    confirm: Callable[[Cleaning], bool] = lambda cleaning: True,
    workspace: AnyPath | None = None,
) -> Cleaning:
    """Free the caches and what killed commands left. Nothing is removed while another command uses the workspace.

    Args:
        runs: Also remove the runs that no study uses.
        weights: Also remove the weights of finished runs. Their scores and detections stay.
        study: Remove only the weights of the runs that this study alone uses.
        confirm: Called with what would go. If it returns False, nothing does.

    Returns:
        What was removed.
    """
    from rsrepro.reports.usage import clean

    if study is not None and not weights:
        raise UserError("--study chooses whose weights go, so it needs --weights. To drop a study, use rsrepro forget.")
    return clean(open_workspace(workspace), runs, weights, None if study is None else str(study), confirm)


def trust(run: str, *, workspace: AnyPath | None = None) -> Path | None:
    """Allow a finished run's code to be executed here. Return where to read it, or None if the run holds none."""
    from rsrepro.runs.find import find_run
    from rsrepro.runs.trust import trust_run

    opened = open_workspace(workspace)
    return trust_run(opened, find_run(opened, run))
