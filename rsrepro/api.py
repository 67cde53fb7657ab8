"""The commands as Python functions. Each raises `UserError` where its command would print one.

A function imports what it needs when it is called, so that splitting and reporting never load torch.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from rsrepro.conventions import SPLIT_RATIO, SPLIT_SEED
from rsrepro.errors import UserError
from rsrepro.progress import OnProgress, silent
from rsrepro.studies.starter import new_study
from rsrepro.workspace import Workspace

if TYPE_CHECKING:
    from rsrepro.evaluation.predict import Predictions
    from rsrepro.launch.launcher import Summary
    from rsrepro.launch.observer import Observer
    from rsrepro.launch.options import LaunchOptions
    from rsrepro.metrics.scores import Protocol
    from rsrepro.reports.audit import Finding
    from rsrepro.reports.write import Report
    from rsrepro.splits.make import MadeSplit
    from rsrepro.studies.run_spec import RunSpec
    from rsrepro.studies.settings import Value

__all__ = ["UserError", "ablate", "audit", "export_onnx", "new_study", "predict", "report", "split"]

AnyPath = Path | str


def split(
    dataset: str,
    source: AnyPath | None = None,
    *,
    ratio: tuple[int, int] = SPLIT_RATIO,
    seed: int = SPLIT_SEED,
    official: bool = False,
    name: str | None = None,
    workspace: AnyPath | None = None,
) -> MadeSplit:
    from rsrepro.splits.make import make_split

    folder = None if source is None else Path(source)
    return make_split(
        _open(workspace, create=True), dataset, folder, ratio=ratio, seed=seed, official=official, name=name
    )


def ablate(
    paper: AnyPath,
    *,
    tables: Sequence[int | str] = (),
    seeds: int = 5,
    datasets: Sequence[str] = (),
    models: Sequence[str] = (),
    settings: Mapping[str, Value] | None = None,
    options: LaunchOptions | None = None,
    observer: Observer | None = None,
    workspace: AnyPath | None = None,
) -> Summary:
    """Train a study's ablations, or the given tables. A run that fails raises nothing: look at the summary's states."""
    from rsrepro.launch.launcher import Launcher
    from rsrepro.studies.plan import plan

    opened = _open(workspace)
    with Launcher(opened, options, observer) as launcher:
        request = plan(
            opened,
            str(paper),
            cuda=launcher.cuda,
            ablation=True,
            tables=tables,
            seeds=seeds,
            datasets=datasets,
            models=models,
            settings=settings,
        )
        return launcher.run(request)


def report(
    paper: AnyPath | None = None,
    *,
    protocol: Protocol | None = None,
    figures: bool = True,
    workspace: AnyPath | None = None,
) -> Report:
    from rsrepro.reports.write import write_report

    return write_report(_open(workspace), None if paper is None else str(paper), protocol, figures=figures)


def audit(paper: AnyPath, *, on_progress: OnProgress = silent) -> list[Finding]:
    """Check a study's published figures. Each model that has a published size is built, with 20 classes."""
    from rsrepro.reports import audit as rules
    from rsrepro.studies.load import load_study

    study = load_study(str(paper))
    models = rules.models_with_published_size(study)
    sizes = {}
    for model in models:
        from rsrepro.models.build import build_detector
        from rsrepro.models.fuse import fused
        from rsrepro.models.size import count_params

        detector = build_detector(study.models[model], 20, study.recipe)
        sizes[model] = SimpleNamespace(params=count_params(fused(detector)), params_unfused=count_params(detector))
        on_progress("Building models", len(sizes), len(models))
    return rules.audit(study, sizes)


def predict(
    run: str,
    sources: AnyPath | Sequence[AnyPath],
    output: AnyPath | None = None,
    *,
    dataset: str | None = None,
    seed: int | None = None,
    protocol: Protocol = "paper",
    confidence: float = 0.25,
    tile_px: int | None = None,
    device: str | None = None,
    workspace: AnyPath | None = None,
    on_progress: OnProgress = silent,
) -> Predictions:
    """Detect objects in image files and folders with a finished run, named as `find_run` takes it.

    By default a scene that is larger than any training image is cut into tiles of their usual size, so that objects
    appear at the scale that was learned. `tile_px` sets that size, and 0 turns tiling off.
    """
    import torch

    from rsrepro.evaluation.predict import Predictor, find_images, predict_files
    from rsrepro.launch.slots import choose_devices, parse_devices
    from rsrepro.runs.find import describe_run, find_run
    from rsrepro.training.trained import load_trained

    opened = _open(workspace)
    spec = find_run(opened, run, dataset=dataset, seed=seed)
    images = find_images([Path(source) for source in ([sources] if isinstance(sources, AnyPath) else sources)])
    chosen_device = choose_devices(parse_devices([device] if device else []), torch.cuda.device_count())[0]
    detector = load_trained(opened, spec, protocol).to(chosen_device)
    predictor = Predictor.of_run(opened, spec, detector, confidence, tile_px)
    numbered = (opened.root / "predictions" / f"{spec.id}-{number}" for number in count(1))
    folder = next(path for path in numbered if not path.exists()) if output is None else Path(output).expanduser()
    return predict_files(predictor, images, folder, describe_run(opened, spec), on_progress)


@dataclass(frozen=True)
class OnnxExport:
    path: Path
    run: RunSpec
    box_error_px: float  # The largest differences between onnxruntime and PyTorch.
    score_error: float


def export_onnx(
    run: str,
    output: AnyPath,
    *,
    dataset: str | None = None,
    seed: int | None = None,
    protocol: Protocol = "paper",
    workspace: AnyPath | None = None,
) -> OnnxExport:
    """Write a finished run's network at its own image size, once onnxruntime agrees with PyTorch on it."""
    from rsrepro.evaluation.onnx_export import write_onnx
    from rsrepro.runs.find import describe_run, find_run
    from rsrepro.splits.index import split_info
    from rsrepro.training.trained import load_trained

    opened, path = _open(workspace), Path(output).expanduser()
    spec = find_run(opened, run, dataset=dataset, seed=seed)
    metadata = {"run": describe_run(opened, spec), "classes": split_info(opened, spec.split_id).classes}
    return OnnxExport(path, spec, *write_onnx(load_trained(opened, spec, protocol), spec.recipe.imgsz, path, metadata))


def _open(workspace: AnyPath | None, *, create: bool = False) -> Workspace:
    return Workspace.open(workspace or os.environ.get("RSREPRO_WORKSPACE") or "rsrepro-work", create=create)
