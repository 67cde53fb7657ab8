"""Offer every command as a Python function. Each raises `UserError` where its command would print one.

A function imports what it needs when it is called, so that splitting and reporting never load torch.
`UserError`, `LaunchOptions`, `SlurmOptions` and `Observer` are also meant to be taken from here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rsrepro.errors import UserError
from rsrepro.launch.options import LaunchOptions, Observer, SlurmOptions
from rsrepro.utils import SPLIT_RATIO, SPLIT_SEED, OnProgress, silent
from rsrepro.workspace import Workspace, default_workspace

if TYPE_CHECKING:
    import pandas as pd

    from rsrepro.evaluation.evaluate import Evaluation
    from rsrepro.evaluation.onnx_export import OnnxExport
    from rsrepro.evaluation.predict import Predictions
    from rsrepro.launch.launcher import LaunchSummary, TimeEstimate
    from rsrepro.launch.resources import Diagnosis
    from rsrepro.launch.slurm import MakeObserver, QueuedJob, Submission
    from rsrepro.metrics.scores import ScoredSubset, ScoringProtocol
    from rsrepro.models.listing import Listed
    from rsrepro.reports.audit import Finding
    from rsrepro.reports.write import Report
    from rsrepro.runs.merge import Merged
    from rsrepro.runs.requests import RunStatus
    from rsrepro.splits.make import MadeSplit
    from rsrepro.studies.recipe import Value
    from rsrepro.studies.request import Request
    from rsrepro.studies.write import Starter

AnyPath = Path | str

DEMO_IMAGES = 640
DEMO_SEEDS = 5


def split(
    dataset: str,
    source: AnyPath | None = None,
    *,
    ratio: Sequence[int] = SPLIT_RATIO,
    seed: int = SPLIT_SEED,
    official: bool = False,
    lists: AnyPath | None = None,
    per_image: bool = False,
    oriented: bool = False,
    bands: Sequence[int] | None = None,
    name: str | None = None,
    download: bool = False,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
) -> MadeSplit:
    """Check a dataset and split it, with every class in the same ratio and no ground in two subsets.

    Args:
        dataset: The name of a known dataset, such as nwpu, or a name for your own.
        source: Its folder, archive or label file. By default it is looked for under $RSREPRO_DATA or ./datasets.
        ratio: Training to validation, such as (7, 3), or with a test subset, such as (8, 1, 1).
        seed: Chooses among the balanced splits.
        official: Keep the dataset's own lists.
        lists: A folder whose train.txt, val.txt and any test.txt to keep.
        per_image: Divide the images one by one, as the papers do, although some show the same ground.
        oriented: Keep rotated boxes.
        bands: The three bands of TIFFs to use, counting from 1.
        name: What other functions will call the split. By default it is the dataset's name.
        download: Fetch the dataset first.

    Returns:
        The split, with its balance and with notes on what was left out or mended.
    """
    from rsrepro.splits.make import make_split

    return make_split(
        _open(workspace, create=True),
        dataset,
        None if source is None else Path(source),
        ratio=ratio,
        seed=seed,
        official=official,
        lists=None if lists is None else Path(lists),
        per_image=per_image,
        oriented=oriented,
        bands=bands,
        name=name,
        download=download,
        on_progress=on_progress,
    )


def new_study(path: AnyPath) -> Starter:
    """Write a starter study file, and a block for it beside it. Nothing is overwritten."""
    from rsrepro.studies.write import new_study

    return new_study(path)


def plan(
    paper: AnyPath,
    *,
    ablation: bool = True,
    tables: Sequence[int | str] = (),
    seeds: int | Sequence[int] = 5,
    datasets: Sequence[str] = (),
    models: Sequence[str] = (),
    settings: Mapping[str, Value] | None = None,
    workspace: AnyPath | None = None,
) -> Request:
    """Decide which runs a study needs, and train nothing.

    Args:
        paper: ffr, haf, or the path of a study file.
        ablation: With no `tables`, True asks for what `ablate` trains, and False for what `reproduce` does.
        tables: The numbers of the tables to fill.
        seeds: How many, counting up from 96, or the seeds themselves.
        datasets: The names of splits. By default they are those of the study's datasets.
        models: Train only these.
        settings: Changes to the recipe, such as {"epochs": 20}.
        workspace: By default, $RSREPRO_WORKSPACE or ./rsrepro-work.

    Returns:
        What to give `train`. Its `run_specs()` lists the runs.
    """
    from rsrepro.studies.plan import plan

    return plan(
        _open(workspace),
        str(paper),
        ablation=ablation,
        tables=tables,
        seeds=seeds,
        datasets=datasets,
        models=models,
        settings=settings,
    )


def plan_comparison(
    baseline: AnyPath,
    models: Sequence[AnyPath],
    datasets: Sequence[str],
    *,
    code: Sequence[AnyPath] = (),
    weights: AnyPath | None = None,
    workspace: AnyPath | None = None,
    **choices: Any,
) -> Request:
    """Decide which runs compare models with a baseline. `choices` are `seeds` and `settings`, as for `plan`.

    Args:
        baseline: A model's name, such as yolo11s, or a model YAML.
        models: The other rows, likewise. Modules alone, such as p2+se, are added to the baseline.
        datasets: The names of splits.
        code: The Python files that hold the YAMLs' own classes.
        weights: A local Ultralytics .pt file, or a run's id, for every row to start from.
        workspace: As for `plan`. The study's file is written there.
    """
    from rsrepro.studies.write import write_comparison

    names, datasets = [str(name) for name in (baseline, *_as_list(models))], _as_list(datasets)
    study = write_comparison(_open(workspace), names, datasets, [Path(file) for file in _as_list(code)], weights)
    return plan(study, datasets=datasets, workspace=workspace, **choices)


def plan_demo(*, workspace: AnyPath | None = None) -> Request:
    """Draw and split the demo's scenes, and decide which runs its study needs."""
    from rsrepro.datasets.synthetic import write_scenes

    scenes = _open(workspace, create=True).datasets / "demo"
    write_scenes(scenes, DEMO_IMAGES, hard=True)
    split("demo", scenes, ratio=(1, 1), workspace=workspace)
    return plan(Path(__file__).parent / "studies" / "demo" / "demo.yaml", seeds=DEMO_SEEDS, workspace=workspace)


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

    with Launcher(_open(workspace), options, observer) as launcher:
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

    with Launcher(_open(workspace), options, observer) as launcher:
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
        _open(workspace), request, options or LaunchOptions(), slurm, observer, node_observer, dry_run=dry_run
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


def status(*, workspace: AnyPath | None = None) -> list[tuple[Request, list[RunStatus]]]:
    """Return each request that was made in the workspace, with the state of each of its runs."""
    from rsrepro.runs.requests import list_requests, standing_requests, statuses

    opened = _open(workspace)
    return [(request, statuses(opened, specs)) for request, specs in standing_requests(list_requests(opened))]


def queued_jobs(*, workspace: AnyPath | None = None) -> list[QueuedJob]:
    """Ask Slurm which of the workspace's jobs are waiting or running."""
    from rsrepro.launch.slurm import queued_jobs

    return queued_jobs(_open(workspace))


def models(paper: AnyPath | None = None, *, on_progress: OnProgress = silent) -> list[Listed]:
    """List a study's models, or else all built-in ones, with their measured and published sizes."""
    from rsrepro.models.listing import list_models

    return list_models(None if paper is None else str(paper), on_progress)


def merge(other: AnyPath, *, workspace: AnyPath | None = None, on_progress: OnProgress = silent) -> Merged:
    """Bring in the runs of another workspace, which is only read. Return what became of each."""
    from rsrepro.runs.merge import merge

    return merge(Workspace.open(other, migrate=False), _open(workspace), on_progress)


def export_results(output: AnyPath, *, workspace: AnyPath | None = None, on_progress: OnProgress = silent) -> Merged:
    """Write, or add to, a workspace without weights or images, which is small enough to publish."""
    from rsrepro.runs.merge import export_results

    return export_results(_open(workspace), Path(output).expanduser(), on_progress)


def export_split(
    name: str,
    layout: Literal["yolo", "coco"],
    output: AnyPath | None = None,
    *,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
) -> Path:
    """Write a split with its images for other tools, by default under exports/. Return the path to give them."""
    from rsrepro.splits.export import export_split

    return export_split(_open(workspace), name, layout, _path(output), on_progress)


def trust(run: str, *, workspace: AnyPath | None = None) -> Path | None:
    """Allow a finished run's code to be executed here. Return where to read it, or None if the run holds none."""
    from rsrepro.runs.find import find_run
    from rsrepro.runs.trust import trust_run

    opened = _open(workspace)
    return trust_run(opened, find_run(opened, run))


def report(
    paper: AnyPath | None = None,
    *,
    protocol: ScoringProtocol | None = None,
    figures: bool = True,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
) -> Report:
    """Write the tables, the figures and the page from the finished runs. `paper` narrows the page to one study."""
    from rsrepro.reports.write import write_report

    return write_report(
        _open(workspace), None if paper is None else str(paper), protocol, figures=figures, on_progress=on_progress
    )


def results(*, every_score: bool = False, workspace: AnyPath | None = None) -> pd.DataFrame:
    """Return the finished runs as a tidy frame. Scores are unrounded fractions.

    Args:
        every_score: Give a line for each protocol, subset and class. Without it a run has one line in each
            experiment (`folder`) that holds it, with the scores that the tables show.
    """
    from rsrepro.reports.results import results

    return results(_open(workspace), every_score=every_score)


def doctor(*, devices: Sequence[str] = (), workspace: AnyPath | None = None) -> Iterator[Diagnosis]:
    """Check this machine's cards, torch build, kernels and fast path, and yield each finding as it is made."""
    from rsrepro.launch.resources import examine

    return examine(_open(workspace, migrate=False), devices)


def audit(paper: AnyPath, *, on_progress: OnProgress = silent) -> list[Finding]:
    """Check a study's published figures against each other, and its sizes against our models' for 20 classes."""
    from rsrepro.models.listing import size_of
    from rsrepro.reports import audit as rules
    from rsrepro.studies.load import load_study

    study = load_study(str(paper))
    models = rules.models_with_published_size(study)
    sizes = {}
    for model in models:
        sizes[model] = size_of(study.models[model])
        on_progress("Measuring models", len(sizes), len(models))
    return rules.audit(study, sizes)


def predict(
    run: str,
    sources: AnyPath | Sequence[AnyPath],
    output: AnyPath | None = None,
    *,
    dataset: str | None = None,
    seed: int | None = None,
    protocol: ScoringProtocol = "paper",
    confidence: float = 0.25,
    tile_px: int | None = None,
    device: str | None = None,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
) -> Predictions:
    """Detect objects with a finished run, and write annotated images and a COCO file.

    Args:
        run: Its model's name, or its id.
        sources: Image files, or folders of them.
        output: The folder to write to. By default it is a new one under the workspace's predictions/.
        dataset: The split that the run was trained on, if the model has runs on several.
        seed: The run's seed. The default is the lowest.
        protocol: paper takes the best epoch's weights, and strict the last epoch's.
        confidence: The least confidence to keep.
        tile_px: Larger scenes are cut into tiles of this size, and 0 turns that off. By default it is the usual size of
            the training images, so that objects appear at the scale that was learned.
        device: cpu or cuda:N. The default is a GPU, if there is one.

    Returns:
        The paths that were written, and the files that could not be read.
    """
    from rsrepro.evaluation.predict import Predictor, find_images, predict_files
    from rsrepro.runs.find import describe_run, find_run

    opened = _open(workspace)
    spec = find_run(opened, run, dataset=dataset, seed=seed)
    images = find_images([Path(source) for source in _as_list(sources)])
    predictor = Predictor.of_run(opened, spec, protocol, device, confidence, tile_px)
    numbered = (opened.predictions / f"{spec.id}-{number}" for number in count(1))
    folder = _path(output) or next(path for path in numbered if not path.exists())
    return predict_files(predictor, images, folder, describe_run(opened, spec), on_progress)


def evaluate(
    target: AnyPath,
    dataset: str,
    *,
    subset: ScoredSubset = "val",
    protocol: ScoringProtocol = "strict",
    seed: int | None = None,
    device: str | None = None,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
) -> Evaluation:
    """Score a finished run, or a file of detections, on a split. Nothing is written.

    Args:
        target: A run, named as `predict` takes it, or the path of a file in COCO's results format.
        dataset: The split to score on. It must have the run's classes, in any order.
        subset: val or test.
        protocol: strict takes COCO's AP and a run's last epoch. paper takes Ultralytics 8.2's AP and its best epoch.
        seed: The run's seed. The default is the lowest.
        device: As for `predict`.

    Returns:
        The scores, with notes on whatever makes them too high or too low.
    """
    from rsrepro.evaluation.evaluate import evaluate_file, evaluate_run
    from rsrepro.runs.find import find_run
    from rsrepro.splits.info import find_split

    opened = _open(workspace)
    info = find_split(opened, dataset)
    if isinstance(target, Path) or target.lower().endswith(".json"):
        if seed is not None:
            raise UserError("--seed chooses a run, and does not apply to a file of detections.")
        return evaluate_file(opened, Path(target).expanduser(), info, subset, protocol)
    spec = find_run(opened, target, seed=seed, preferred_split_id=info.id)
    return evaluate_run(opened, spec, info, subset, protocol, device, on_progress)


def export_onnx(
    run: str,
    output: AnyPath | None = None,
    *,
    dataset: str | None = None,
    seed: int | None = None,
    protocol: ScoringProtocol = "paper",
    workspace: AnyPath | None = None,
) -> OnnxExport:
    """Write a finished run's network at its own image size, once onnxruntime agrees with PyTorch on it.

    `output` is a file or an existing folder, and by default the workspace's exports/. The rest is as for `predict`.
    """
    from rsrepro.evaluation.onnx_export import export_run
    from rsrepro.runs.find import find_run

    opened = _open(workspace)
    return export_run(opened, find_run(opened, run, dataset=dataset, seed=seed), protocol, _path(output))


def _path(given: AnyPath | None) -> Path | None:
    return None if given is None else Path(given).expanduser()


def _as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, AnyPath) else list(given)


def _open(workspace: AnyPath | None, **how: bool) -> Workspace:
    return Workspace.open(workspace or default_workspace(), **how)
