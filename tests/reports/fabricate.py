"""Workspaces of made-up but plausible results, so that reports can be tested without training."""

import random

import numpy as np

from rsrepro.files import write_atomically
from rsrepro.metrics.scores import ERROR_KINDS, Accuracy, Scores
from rsrepro.records import digest
from rsrepro.reports.gather import list_experiments
from rsrepro.runs.folder import Analysis, Cost, Environment, Epoch, Result, RunFolder
from rsrepro.runs.requests import save_request
from rsrepro.splits.info import INFO_FILE, Overlap, SplitInfo, content_folder
from rsrepro.splits.split import join_folds
from rsrepro.studies.load import load_study
from rsrepro.studies.plan import plan
from rsrepro.workspace import Workspace

GPU = "Made-up GPU"
ENVIRONMENT = Environment(
    device=GPU,
    cpu="Made-up CPU",
    system="Linux",
    threads=1,
    workers=8,
    versions={"python": "3.11.7", "rsrepro": "0.1.0", "torch": "2.13.0", "ultralytics": "8.4.190", "cuda": "13.0"},
)


def make_workspace(path, *datasets):
    workspace = Workspace.open(path, create=True)
    for dataset in datasets:
        add_split(workspace, dataset)
    return workspace


def add_split(workspace, dataset, **fields):
    """A split's description alone, as in a results-only workspace. DIOR and NWPU get their real classes."""
    known = {table.datasets[0]: tuple(table.classes) for table in load_study("haf").tables if table.classes}
    classes = fields.get("classes") or known.get(dataset, ("ship", "plane", "tank"))
    ratio = fields.get("ratio", (7, 3))
    images = [800 * share // sum(ratio) for share in ratio]
    content = {
        "name": dataset,
        "dataset": dataset,
        "kind": "balanced",
        "ratio": (7, 3),
        "seed": 96,
        "partial": False,
        "synthetic": False,
        "classes": classes,
        "grouped": True,
        "overlap": Overlap(),
        "train_images": images[0],
        "val_images": images[1],
        "train_objects": tuple(70 * (1 + index * 3 % 7) for index in range(len(classes))),
        "val_objects": tuple(30 * (1 + index * 3 % 7) for index in range(len(classes))),
    } | fields
    info = SplitInfo(id=digest(repr(content)), **content)
    for folder in (workspace.splits / info.name, content_folder(workspace, info.id)):
        write_atomically(folder / INFO_FILE, info.model_dump_json())
    return info


def add_folds(workspace, dataset, **fields):
    info = join_folds([add_split(workspace, dataset, fold=fold, fold_count=3, **fields) for fold in range(3)])
    for folder in (workspace.splits / info.name, content_folder(workspace, info.id)):
        write_atomically(folder / INFO_FILE, info.model_dump_json())


def experiment_of(workspace, request):
    """The experiment that shows a request."""
    return next(each for each in list_experiments(workspace) if each.study.name == request.study.name)


def ask(workspace, paper, *, cuda=True, **options):
    """Save a request, with `plan`'s options, and finish none of its runs."""
    request = plan(workspace, str(paper), **options)
    if not cuda:
        request = request.without_amp()
    return save_request(workspace, request)


def fabricate(workspace, paper, *, cost=True, **options):
    """Save a request and finish all of its runs."""
    request = ask(workspace, paper, **options)
    for spec in request.run_specs():
        finish(workspace, request, spec, cost=cost)
    return request


def finish(workspace, request, spec, *, map50=None, strict=None, cost=True, device=GPU, sample_noise=0.003, **fields):
    """`map50` and `strict` fix the run's mAP50 under each protocol. Without them, each module adds a little.

    `sample_noise` is the deviation of a model's replicate scores, which all its seeds share; None stores none.
    `fields` are the result's. Test scores are four fifths of the validation scores.
    """
    split = request.split_of(spec)
    noise = random.Random(spec.id)
    modules = 3 if spec.model.name.endswith("-yolo") else spec.model.name.count("+")
    if map50 is None:
        map50 = 0.84 + 0.012 * modules + random.Random(spec.seed).gauss(0, 0.004) + noise.gauss(0, 0.006)
    history = []
    for epoch in range(1, spec.recipe.epochs + 1):
        progress = 1 - 2 ** (-8 * epoch / spec.recipe.epochs)
        losses = tuple(floor + 3 * (1 - progress) + noise.random() / 20 for floor in (1.1, 0.6, 1.0))
        accuracy = _accuracy(map50 * progress * noise.uniform(0.99, 1), noise)
        history.append(Epoch(train_loss=losses, val_loss=tuple(loss + 0.2 for loss in losses), accuracy=accuracy))
    scores = {
        "paper": _scores(map50, split, noise),
        "strict": _scores(strict or history[-1].accuracy.map50 * 0.985, split, noise),
    }
    if split.test_images:
        fields["test_scores"] = {protocol: _scores(0.8 * each.map50, split, noise) for protocol, each in scores.items()}
    folder = _store(workspace, spec, "done", scores, history, **fields)
    if sample_noise is not None:
        for protocol, each in fields.get("test_scores", scores).items():
            subset = "test" if split.test_images else "val"
            folder.save_analysis(protocol, subset, _analysis(spec, each, sample_noise))
    if cost:
        params = 3_010_000 + 430_000 * modules
        fps = 160 - 9 * modules + noise.gauss(0, 2)
        folder.save_cost(
            Cost(params=params, params_unfused=params + 5000, gflops=8.1 + 1.5 * modules, fps=fps, device=device)
        )
    return folder


def diverge(workspace, spec):
    return _store(workspace, spec, "diverged", {}, [])


def _store(workspace, spec, status, scores, history, **fields):
    folder = RunFolder.of(workspace, spec.id)
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.begin(spec)
    usual = {
        "best_epoch": len(history) or None,
        "initial_weights_sha256": digest([spec.id, "initial"]) * 4,
        "weights_sha256": digest([spec.id, "final"]) * 4 if scores else None,
        "train_seconds": 600.0,
        "environment": ENVIRONMENT,
    }
    folder.finish(Result(status=status, scores=scores, history=history, **usual | fields))
    return folder


def _analysis(spec, scores, sample_noise):
    """Only models other than YOLOv8n move with the draws, so that a gain over it has exactly `sample_noise`."""
    draws = np.random.default_rng(int(digest(spec.model.name), 16)).normal(size=500)
    shifts = (draws - draws.mean()) / draws.std(ddof=1) * sample_noise * (spec.model.name != "yolov8n")
    return Analysis(
        draws="made up",
        scenes=200,
        class_scenes=[30 if each else 0 for each in scores.per_class],
        map50=(scores.map50 + shifts).round(7).tolist(),
        map50_95=(scores.map50_95 + shifts).round(7).tolist(),
        lost_map50={kind: (1 - scores.map50) * share / 30 for share, kind in enumerate(ERROR_KINDS, 1)},
        precision=[
            each and np.linspace(1, 2 * each.map50 - 1, 101).clip(0).round(4).tolist() for each in scores.per_class
        ],
    )


def _accuracy(map50, noise):
    shares = {"precision": 1.03, "recall": 0.93, "map50_95": 0.63}
    others = {name: min(1, map50 * share * noise.uniform(0.99, 1.01)) for name, share in shares.items()}
    return Accuracy(map50=map50, **others)


def _scores(map50, split, noise):
    overall = _accuracy(map50, noise)
    per_class = [
        _accuracy(min(1, map50 * (1.12 - index * 7 % 10 / 36) * noise.uniform(0.98, 1.02)), noise) if objects else None
        for index, objects in enumerate(split.val_objects)
    ]
    size = len(per_class) + 1
    confusion = [[0] * size for _ in range(size)]
    for index, (accuracy, objects) in enumerate(zip(per_class, split.val_objects, strict=True)):
        if accuracy:
            confusion[index][index] = found = round(objects * accuracy.recall)
            confusion[-1][index] = objects - found
            confusion[index][-1] = round(found * (1 - accuracy.precision))
    by_size = {"ap_small": 0.4, "ap_medium": 0.9, "ap_large": 1.1}
    return Scores(
        **overall.model_dump(),
        confidence=0.25,
        per_class=per_class,
        confusion=confusion,
        **{name: overall.map50_95 * share * noise.uniform(0.98, 1.02) for name, share in by_size.items()},
    )
