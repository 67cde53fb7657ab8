"""Runs that end with chosen detections, so that scoring can be tested without training."""

import numpy as np

from rsrepro.catalog.names import resolve_model
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.scores import PROTOCOLS
from rsrepro.runs.analysis import store_scores
from rsrepro.runs.folder import Result, RunFolder
from rsrepro.splits.make import make_split
from rsrepro.splits.split import take_fraction
from rsrepro.studies.recipe import Recipe
from rsrepro.studies.request import RunSpec
from tests.datasets.layouts import make_scenes, write_yolo
from tests.reports.fabricate import ENVIRONMENT

CLASSES = ("ship", "plane", "[b]tank")


def small_split(workspace, name, classes=CLASSES, **options):
    """The same 40 images each time, whatever order `classes` has."""
    source = workspace.root.parent / name
    write_yolo(source, make_scenes(CLASSES, 40), classes)
    return make_split(workspace, name, source, **options).split


def imperfect(samples, seed=0):
    """Each object found once, roughly, and a fifth of them under another class."""
    labels, rng = Labels.of(samples), np.random.default_rng(seed)
    boxes = labels.boxes + rng.uniform(-0.9, 0.9, labels.boxes.shape).astype(np.float32)
    class_ids = (labels.class_ids + (rng.random(len(labels)) < 0.2)) % len(CLASSES)
    return Detections(labels.image_index, class_ids, boxes, rng.random(len(labels), np.float32))


def finished_run(workspace, split, weights=None, **recipe):
    model = resolve_model("yolov8n").model_copy(update={"weights": weights})
    spec = RunSpec(split_id=split.info.id, model=model, recipe=Recipe(**recipe), seed=96)
    folder, split = RunFolder.of(workspace, spec.id), take_fraction(split, spec.recipe.fraction)
    folder.begin(spec)
    detections = {
        protocol: {name: imperfect(samples, seed) for name, samples in split.subsets.items() if name != "train"}
        for seed, protocol in enumerate(PROTOCOLS)
    }
    rest = {"best_epoch": 1, "history": (), "initial_weights_sha256": "", "weights_sha256": "", "train_seconds": 1}
    folder.finish(Result(status="done", **store_scores(folder, split, detections), **rest, environment=ENVIRONMENT))
    return folder, spec
