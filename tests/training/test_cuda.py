"""The fast path on a GPU against the plain one. These skip without CUDA."""

import gc
import shutil

import numpy as np
import pytest
import torch

from rsrepro.catalog.names import resolve_model
from rsrepro.models.build import build_detector
from rsrepro.models.detector import place
from rsrepro.models.inference import network_input
from rsrepro.studies.request import RunSpec
from rsrepro.training.batches import BatchIndex
from rsrepro.training.cohort import train_cohort
from rsrepro.training.cuda_graphs import CudaStream
from rsrepro.training.fast_path import TrainingPath, choose_path
from rsrepro.training.job import Resources
from rsrepro.training.schedule import Schedule
from rsrepro.training.trainer import Trainer
from rsrepro.training.validation import Validation, detect_samples
from rsrepro.workspace import Workspace
from tests.training.helpers import batches_of, tiny_recipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = torch.device("cuda:0")
MODELS = ["yolov8n", "ffr-yolo", "haf-yolo"]


def accumulate(scenes, recipe, streams, *, fast):
    """Each model's state after some batches of two shapes, with no update between them."""
    trainers = []
    for name, stream in zip(MODELS, streams, strict=True):
        torch.manual_seed(0)
        detector = build_detector(resolve_model(name), len(scenes[1].info.classes), recipe)
        with stream.queue():
            trainers.append(Trainer(detector, Schedule(recipe, len(scenes[1].train)), stream))
            trainers[-1].take_path(TrainingPath(graphs=fast, kernels=fast))
    batches = batches_of(scenes, recipe)
    for number in (0, 3, 1, 2):
        images, targets = batches[BatchIndex(0, number)].on(DEVICE)
        for trainer, stream in zip(trainers, streams, strict=True):
            with stream.queue(images, *targets):
                trainer.step(images, targets)
    torch.cuda.synchronize()
    return [trainer.tensors() for trainer in trainers]


def error(tensors, reference, part):
    ours, theirs = (torch.cat([t[name].flatten() for name in reference if part in name]) for t in (tensors, reference))
    return float((ours - theirs).norm() / theirs.norm())


def test_graphs_streams_and_kernels_give_the_plain_losses_and_gradients(scenes, monkeypatch):
    monkeypatch.setattr("rsrepro.training.cuda_graphs.MIN_PADDED_OBJECTS", 1)
    recipe, shared = tiny_recipe(imgsz=160, nbs=64, warmup_epochs=0), CudaStream(DEVICE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fast = accumulate(scenes, recipe, [shared, CudaStream(DEVICE), shared], fast=True)
        plain = accumulate(scenes, recipe, [shared] * 3, fast=False)
    for name, ours, theirs in zip(MODELS, fast, plain, strict=True):
        errors = {part: error(ours, theirs, part) for part in ("loss_sum", "grad/", "running_var", "running_mean")}
        print(name, errors)
        assert max(errors.values()) < 2e-3, name


@pytest.mark.parametrize("name", [*MODELS, "yolo11n", "yolo11n+se+siou", "yolov8n+wiou", "yolov10n", "yolo26n"])
def test_the_check_at_the_start_of_a_job_passes(scenes, name):
    recipe, stream = tiny_recipe(imgsz=320, amp=True), CudaStream(DEVICE)
    images, targets = batches_of(scenes, recipe)[BatchIndex(0, 0)].on(DEVICE)
    with stream.queue(images, *targets):
        detector = place(build_detector(resolve_model(name), 4, recipe), DEVICE)
        path = choose_path(detector, images, targets, True, stream)
    assert path == TrainingPath(graphs=True, kernels=True, validation_graphs=True, difference=path.difference)


def test_a_step_never_waits_for_the_gpu(scenes):
    recipe, stream = tiny_recipe(amp=True, nbs=4), CudaStream(DEVICE)
    images, targets = batches_of(scenes, recipe)[BatchIndex(0, 0)].on(DEVICE)
    with stream.queue(images, *targets):
        trainer = Trainer(build_detector(resolve_model("yolov8n"), 4, recipe), Schedule(recipe, 14), stream)
        trainer.take_path(TrainingPath(graphs=True, kernels=True))
        trainer.step(images, targets)
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.step(images, targets)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert trainer.counters().average_updates == 2


@pytest.mark.parametrize("name", MODELS)
def test_graphed_validation_gives_the_plain_loss_and_detections_and_follows_the_weights(scenes, name):
    recipe, stream = tiny_recipe(imgsz=160, batch=2, amp=True), CudaStream(DEVICE)
    batches = batches_of(scenes, recipe)
    torch.manual_seed(0)
    detector = place(build_detector(resolve_model(name), 4, recipe), DEVICE).eval()
    plain, graphed = (
        Validation(detector, True, CudaStream(torch.device("cpu"))),
        Validation(detector, True, stream, graphs=True),
    )

    def one_pass(validation, sync_mode="default"):
        for number in (1, 0):
            batch = batches[BatchIndex(0, number, "val")]
            images, targets = batch.on(DEVICE)
            torch.cuda.set_sync_debug_mode(sync_mode)
            try:
                validation.add(images, targets, batch.placements)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return validation.end()

    with stream.queue():
        first_loss, _ = one_pass(graphed)
        # Fresh weights score every box alike, and the order of equals is not defined.
        for norm in (layer for layer in detector.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
            norm.momentum = 1.0
        with torch.no_grad():
            detector.train()(network_input(batches[BatchIndex(0, 0, "val")].pixels, DEVICE))
        detector.eval()
        (loss, found), (plain_loss, plain_found) = one_pass(graphed, "error"), one_pass(plain)
    assert loss == pytest.approx(plain_loss, rel=1e-4)
    assert loss != pytest.approx(first_loss, rel=1e-2)
    ours, theirs = ({*map(tuple, np.column_stack([*vars(one).values()]))} for one in (found, plain_found))
    print(name, len(ours), len(theirs), len(ours & theirs))
    assert len(ours & theirs) > 0.9 * len(ours | theirs) > 100


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_detecting_works_on_a_gpu_that_is_not_the_current_one(scenes):
    recipe, split = tiny_recipe(), scenes[1]
    detector = build_detector(resolve_model("yolov8n"), 4, recipe)
    second, first = (
        detect_samples(detector, split.root, split.val, recipe, None, torch.device("cuda", index)) for index in (1, 0)
    )
    assert len(second) == len(first) > 0


def test_a_finished_cohort_leaves_no_graph_behind(scenes, tmp_path):
    workspace = Workspace.open(shutil.copytree(scenes[0].root, tmp_path / "work"))
    spec = RunSpec(split_id=scenes[1].info.id, model=resolve_model("haf-yolo"), recipe=tiny_recipe(amp=True), seed=96)
    gc.collect()
    gc.disable()
    try:
        outcomes = train_cohort(workspace, [spec], Resources(str(DEVICE)), lambda: False, lambda *_: None)
        assert not [kept for kept in gc.get_objects() if type(kept) is torch.cuda.CUDAGraph]
    finally:
        gc.enable()
    assert outcomes[spec.id].state == "final", outcomes[spec.id].error
