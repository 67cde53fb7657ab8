"""Plan the runs of a study, and train them here or on Slurm."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rsrepro.api._arguments import AnyPath, as_list, as_paths, open_workspace
from rsrepro.api._data import split
from rsrepro.launch.options import LaunchOptions, Observer, SlurmOptions

if TYPE_CHECKING:
    from rsrepro.launch.doctor import Diagnosis
    from rsrepro.launch.launcher import LaunchSummary, TimeEstimate
    from rsrepro.launch.slurm import MakeObserver, Submission
    from rsrepro.studies.recipe import Value
    from rsrepro.studies.request import Request

DEMO_IMAGES = 640
DEMO_SEEDS = 5


def plan(
    paper: AnyPath,
    *,
    ablation: bool = True,
    tables: Sequence[int | str] = (),
    seeds: int | Sequence[int] | None = None,
    datasets: Sequence[str] = (),
    models: Sequence[str] = (),
    settings: Mapping[str, Value] | None = None,
    confirm: bool = False,
    workspace: AnyPath | None = None,
) -> Request:
    """Decide which runs a study needs, and train nothing.

    Args:
        paper: The study: the path of its file, or ffr or haf.
        ablation: With no `tables`, True asks for what `ablate` trains, and False for what `reproduce` does.
        tables: The numbers or names of the tables to fill.
        seeds: How many, counting up from 96, or the seeds themselves. The default is 5, or two for each fold.
        datasets: The names of splits. By default they are those of the study's datasets.
        models: Train only these, which need not be rows of the study.
        settings: Changes to the recipe, such as {"epochs": 20}.
        confirm: Train the baseline and `models`, or else the study's claims, on seeds that the split has not seen.
        workspace: By default, $RSREPRO_WORKSPACE or ./rsrepro-work.

    Returns:
        What to give `train`. Its `run_specs()` lists the runs. Those of a model with code of your own, or of a
        control, get their final ids in `train`, which runs the model to see what it reads.
    """
    from rsrepro.runs.requests import stored_runs
    from rsrepro.runs.stages import plan_confirmation
    from rsrepro.studies.plan import plan

    opened, tables, models = open_workspace(workspace), as_list(tables), as_list(models)
    choices: dict[str, Any] = {"seeds": seeds, "datasets": as_list(datasets), "settings": settings}
    if confirm:
        return plan_confirmation(opened, str(paper), models, tables, **choices)
    request = plan(opened, str(paper), ablation=ablation, tables=tables, models=models, **choices)
    return stored_runs(opened).bind(request)


def plan_screen(
    study: AnyPath,
    *,
    datasets: Sequence[str] = (),
    settings: Mapping[str, Value] | None = None,
    workspace: AnyPath | None = None,
) -> Request:
    """Decide which runs the next round of a screen needs. `train` then goes through all its rounds.

    The arguments are as for `plan`.
    """
    from rsrepro.runs.requests import stored_runs
    from rsrepro.runs.stages import next_round, plan_screen

    opened = open_workspace(workspace)
    request = plan_screen(opened, str(study), datasets=as_list(datasets), settings=settings)
    return next_round(opened, stored_runs(opened).bind(request), retries=True)


def plan_comparison(
    baseline: AnyPath,
    models: Sequence[AnyPath],
    datasets: Sequence[str],
    *,
    code: Sequence[AnyPath] = (),
    weights: AnyPath | None = None,
    fork: AnyPath | None = None,
    name: str | None = None,
    confirm: bool = False,
    workspace: AnyPath | None = None,
    **choices: Any,
) -> Request:
    """Decide which runs compare models. `choices` are `seeds` and `settings`, as for `plan`.

    Args:
        baseline: A model's name, such as yolo11s, or a model YAML.
        models: The other rows, likewise. Modules alone, such as p2+se, are added to the baseline.
        datasets: The names of splits.
        code: The Python files that hold the YAMLs' own classes.
        weights: A local Ultralytics .pt file, or a run's id, for every row to start from.
        fork: The fork of Ultralytics that builds the model YAMLs.
        name: The study's name, and so its folder in the report. By default it is made of the models' names.
        confirm: Train on seeds that the split has not seen.
        workspace: As for `plan`. The study's file is written there.
    """
    from rsrepro.runs.requests import stored_runs
    from rsrepro.runs.stages import plan_confirmation
    from rsrepro.studies.plan import plan
    from rsrepro.studies.write import write_comparison

    opened, names = open_workspace(workspace), [str(model) for model in (baseline, *as_list(models))]
    files, choices["datasets"] = as_paths(code), as_list(datasets)
    study, path = write_comparison(opened, names, choices["datasets"], files, weights, name=name, fork=fork)
    if confirm:
        return plan_confirmation(opened, str(path), [row.model for row in study.tables[0].rows], (), **choices)
    return stored_runs(opened).bind(plan(opened, str(path), study=study, **choices))


def plan_demo(*, workspace: AnyPath | None = None) -> Request:
    """Draw and split the demo's images, and decide which runs its study needs."""
    from rsrepro.datasets.synthetic import write_scenes

    folder = open_workspace(workspace, create=True).datasets / "demo"
    write_scenes(folder, DEMO_IMAGES, hard=True)
    split("demo", folder, ratio=(1, 1), workspace=workspace)
    return plan(Path(__file__).parents[1] / "studies" / "demo" / "demo.yaml", seeds=DEMO_SEEDS, workspace=workspace)


def train(
    request: Request,
    *,
    options: LaunchOptions | None = None,
    observer: Observer | None = None,
    workspace: AnyPath | None = None,
) -> LaunchSummary:
    """Train the runs that a request lacks, on this machine, and then measure their sizes and speeds.

    Args:
        request: From `plan`, `plan_comparison` or `plan_demo`.
        options: The devices, the numbers of processes, and any time limit.
        observer: Receives the progress, and notes for the user.

    Returns:
        A summary, whose `runs` each have a `spec` and a `state`. A run that fails raises nothing.
    """
    from rsrepro.launch.launcher import Launcher

    with Launcher(open_workspace(workspace), options, observer) as launcher:
        return launcher.run(request)


def estimate(
    request: Request,
    *,
    options: LaunchOptions | None = None,
    observer: Observer | None = None,
    workspace: AnyPath | None = None,
) -> TimeEstimate | None:
    """Time a few steps, to estimate the time and disk that a request needs. Return None if it lacks no run."""
    from rsrepro.launch.launcher import Launcher

    with Launcher(open_workspace(workspace), options, observer) as launcher:
        return launcher.estimate(request)


def submit(
    request: Request,
    slurm: SlurmOptions,
    *,
    options: LaunchOptions | None = None,
    observer: Observer | None = None,
    node_observer: MakeObserver | None = None,
    dry_run: bool = False,
    workspace: AnyPath | None = None,
) -> Submission | None:
    """Submit what a request lacks to Slurm, and return at once. Return None if there is nothing to submit."""
    from rsrepro.launch.slurm import submit

    return submit(
        open_workspace(workspace), request, options or LaunchOptions(), slurm, observer, node_observer, dry_run=dry_run
    )


def ablate(
    paper: AnyPath,
    *,
    options: LaunchOptions | None = None,
    observer: Observer | None = None,
    workspace: AnyPath | None = None,
    **choices: Any,
) -> LaunchSummary:
    """Train a study's ablations. It is `plan`, which takes the `choices`, and then `train`."""
    return train(plan(paper, workspace=workspace, **choices), options=options, observer=observer, workspace=workspace)


def screen(
    study: AnyPath,
    *,
    options: LaunchOptions | None = None,
    observer: Observer | None = None,
    workspace: AnyPath | None = None,
    **choices: Any,
) -> LaunchSummary:
    """Rank a study's modules and sweeps. It is `plan_screen` and then `train`, and `report` writes the ranking."""
    request = plan_screen(study, workspace=workspace, **choices)
    return train(request, options=options, observer=observer, workspace=workspace)


def compare(
    baseline: AnyPath,
    models: Sequence[AnyPath],
    datasets: Sequence[str],
    *,
    options: LaunchOptions | None = None,
    observer: Observer | None = None,
    workspace: AnyPath | None = None,
    **choices: Any,
) -> LaunchSummary:
    """Train models beside a baseline. It is `plan_comparison`, which takes the `choices`, and then `train`."""
    request = plan_comparison(baseline, models, datasets, workspace=workspace, **choices)
    return train(request, options=options, observer=observer, workspace=workspace)


def doctor(*, devices: Sequence[str] = (), workspace: AnyPath | None = None) -> Iterator[Diagnosis]:
    """Check this machine's cards, torch build, kernels and fast path, and yield each finding as it is made."""
    from rsrepro.launch.doctor import examine

    return examine(open_workspace(workspace, migrate=False), as_list(devices))
