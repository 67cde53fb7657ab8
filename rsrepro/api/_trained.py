"""Predict, score again and export with a finished run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rsrepro.api._arguments import AnyPath, as_path, as_paths, open_workspace
from rsrepro.errors import UserError
from rsrepro.utils import OnProgress, silent

if TYPE_CHECKING:
    from rsrepro.evaluation.evaluate import Evaluation
    from rsrepro.evaluation.export import Export, ExportFormat
    from rsrepro.evaluation.importing import Import
    from rsrepro.evaluation.predict import Predictions
    from rsrepro.metrics.scores import ScoredSubset, ScoringProtocol
    from rsrepro.studies.request import RunSpec
    from rsrepro.workspace import Workspace


def import_runs(
    folders: AnyPath | Sequence[AnyPath],
    *,
    dataset: str | None = None,
    fork: AnyPath | None = None,
    name: str | None = None,
    device: str | None = None,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
) -> Import:
    """Score and measure the runs that Ultralytics' own trainer has made, and write a study of them. Nothing is trained.

    Args:
        folders: The runs' folders, such as runs/detect/train, or folders that hold them.
        dataset: The split to score on. By default each run is scored on the lists of its own data.yaml.
        fork: The fork of Ultralytics that trained them. Its code is run, but nothing that a checkpoint names is.
        name: The study's name. By default it is named after the split. Runs that it has already stay in it.
        device: As for `predict`.

    Returns:
        The study files with their rows, and the folders that were skipped, each with its reason.
    """
    from rsrepro.evaluation.importing import import_runs

    opened = open_workspace(workspace, create=True)
    return import_runs(opened, as_paths(folders), dataset, as_path(fork), name, device, on_progress)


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
        tile_px: Larger images are cut into tiles of this size, and 0 turns that off. By default it is the usual size of
            the training images, so that objects appear at the scale that was learned.
        device: cpu or cuda:N. The default is a GPU, if there is one.

    Returns:
        The paths that were written, and the files that could not be read.
    """
    from rsrepro.evaluation.predict import Predictor, find_images, predict_files
    from rsrepro.runs.find import describe_run

    opened = open_workspace(workspace)
    spec = _find_run(opened, run, dataset=dataset, seed=seed)
    images = find_images(as_paths(sources))
    predictor = Predictor.of_run(opened, spec, protocol, device, confidence, tile_px)
    numbered = (opened.predictions / f"{spec.id}-{number}" for number in count(1))
    folder = as_path(output) or next(path for path in numbered if not path.exists())
    return predict_files(predictor, images, folder, describe_run(opened, spec), on_progress)


def evaluate(
    target: AnyPath,
    dataset: str,
    *,
    subset: ScoredSubset = "val",
    protocol: ScoringProtocol = "strict",
    seed: int | None = None,
    device: str | None = None,
    fork: AnyPath | None = None,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
) -> Evaluation:
    """Score a finished run, a checkpoint of Ultralytics' or a file of detections on a split. Nothing is written.

    Args:
        target: A run, named as `predict` takes it, a .pt file, or a file in COCO's results format.
        dataset: The split to score on. It must have the run's classes, in any order. A fold is NAME/fold-N.
        subset: val or test.
        protocol: strict takes COCO's AP and a run's last epoch. paper takes Ultralytics 8.2's AP and its best epoch.
        seed: The run's seed. The default is the lowest.
        device: As for `predict`.
        fork: The fork of Ultralytics that a .pt file comes from.

    Returns:
        The scores, with notes on whatever makes them too high or too low.
    """
    from rsrepro.evaluation.evaluate import evaluate_checkpoint, evaluate_file, evaluate_run
    from rsrepro.splits.info import find_fold

    opened = open_workspace(workspace)
    info = find_fold(opened, dataset)
    if fork is not None and not str(target).lower().endswith(".pt"):
        raise UserError("--fork applies only to a .pt file. A run holds its own copy of its fork.")
    if isinstance(target, Path) or target.lower().endswith((".json", ".pt")):
        if seed is not None:
            raise UserError("--seed chooses a run, and does not apply to a file.")
        if (path := Path(target).expanduser()).suffix.lower() == ".pt":
            return evaluate_checkpoint(opened, path, info, subset, protocol, device, as_path(fork), on_progress)
        return evaluate_file(opened, path, info, subset, protocol)
    if info.folds:  # A run of this split is scored on its own fold. Any other run needs to be told one.
        spec = _find_run(opened, target, dataset=dataset, seed=seed)
        info = info.for_seed(spec.seed)
    else:
        spec = _find_run(opened, target, seed=seed, preferred_split_id=info.id)
    return evaluate_run(opened, spec, info, subset, protocol, device, on_progress)


def export_onnx(
    run: str,
    output: AnyPath | None = None,
    *,
    dataset: str | None = None,
    seed: int | None = None,
    protocol: ScoringProtocol = "paper",
    workspace: AnyPath | None = None,
) -> Export:
    """Write a finished run as ONNX in Ultralytics' layout, at its own image size, if that agrees with `predict`.

    `output` is a file or an existing folder, and by default the workspace's exports/. The rest is as for `predict`.
    """
    return _export("onnx", run, output, protocol, workspace, dataset=dataset, seed=seed)


def export_pt(
    run: str,
    output: AnyPath | None = None,
    *,
    dataset: str | None = None,
    seed: int | None = None,
    protocol: ScoringProtocol = "paper",
    workspace: AnyPath | None = None,
) -> Export:
    """Write a finished run of stock layers as a checkpoint for Ultralytics. The arguments are `export_onnx`'s."""
    return _export("pt", run, output, protocol, workspace, dataset=dataset, seed=seed)


def _export(
    kind: ExportFormat, run: str, output: AnyPath | None, protocol: ScoringProtocol, root: AnyPath | None, **which: Any
) -> Export:
    from rsrepro.evaluation.export import export_run

    opened = open_workspace(root)
    return export_run(opened, _find_run(opened, run, **which), protocol, kind, as_path(output))


def _find_run(workspace: Workspace, run: str, **choices: Any) -> RunSpec:
    """Find a run. If its name fits no run, or several versions of a model, take the run that the report shows."""
    from rsrepro.runs.find import find_run

    try:
        return find_run(workspace, run, **choices)
    except UserError:
        from rsrepro.reports.gather import list_experiments

        with suppress(UserError):
            shown = [each.spec for experiment in list_experiments(workspace) for each in experiment.all_runs]
            return find_run(workspace, find_run(workspace, run, among=shown, **choices).id)
        raise
