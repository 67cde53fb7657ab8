"""Training away from the CPU, on a stand-in for a GPU. It has no half precision, CUDA graphs or Triton kernels."""

import numpy as np
import pytest
import torch

from rsrepro.catalog.names import resolve_model
from rsrepro.models.build import build_detector
from rsrepro.models.detector import place
from rsrepro.models.inference import deployed, detect_images
from rsrepro.training import cohort
from rsrepro.training.batches import BatchIndex
from rsrepro.training.cuda_graphs import CudaStream
from rsrepro.training.examples import heatmap
from rsrepro.training.fast_path import TrainingPath, choose_path
from tests.training.helpers import CPU, TinyTraining, batches_of, tiny_model, tiny_recipe
from tests.training.second_device import DEVICE, second_device
from tests.training.test_own_parts import HEADS
from tests.training.test_state import model_of


def assert_trains_as_on_a_cpu(scenes, folder, models):
    """Train on the stand-in with a stop, and on the CPU without one."""
    there, here = TinyTraining(scenes, folder / "there"), TinyTraining(scenes, folder / "here")
    specs = [there.spec(model, epochs=2, batch=8, optimizer="SGD") for model in models]
    here.train(*specs)
    with second_device():
        assert set(there.train(*specs, device=DEVICE.type, batches=4)) == {"stopped"}, "".join(there.errors)
        assert set(there.train(*specs, device=DEVICE.type)) == {"final"}, "".join(there.errors)
    for spec in specs:
        ours, expected = (training.result(spec)["history"][-1] for training in (there, here))
        assert ours["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-3)
        assert ours["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-3)


@pytest.mark.parametrize("head", HEADS)
def test_each_kind_of_head_trains(scenes, oriented_scenes, tmp_path, head):
    its_scenes = oriented_scenes if head.startswith("OBB") else scenes
    assert_trains_as_on_a_cpu(its_scenes, tmp_path, [tiny_model(tmp_path, **HEADS[head])])


def test_users_state_follows_the_network_through_a_checkpoint(scenes, tmp_path):
    kinds = ["NumPy's draw", "a queue", "on the class", "a lazy buffer", "a plain tensor", "a loss with a buffer"]
    assert_trains_as_on_a_cpu(scenes, tmp_path, [model_of(kind, tmp_path) for kind in kinds])


def test_no_step_is_warmed_up_once_a_graph_holds_memory(scenes, tmp_path, monkeypatch):
    """A warm-up needs a step's memory outside the graphs' pool, and an 8 GB card has no room for both."""
    graphs, warm_ups = [], []

    def capture(stream, work):
        graphs.append(stream)
        return work

    def after_warm_up():
        warm_ups.append(len(graphs))

    monkeypatch.setattr(cohort, "choose_path", lambda *_: TrainingPath(graphs=True))
    monkeypatch.setattr(CudaStream, "capture_graph", capture)
    monkeypatch.setattr(torch.cuda, "empty_cache", after_warm_up)
    training = TinyTraining(scenes, tmp_path)
    specs = [training.spec(tiny_model(tmp_path), epochs=1, lr0=rate) for rate in (0.01, 0.02)]
    with second_device():
        assert training.train(*specs, device=DEVICE.type) == ["final", "final"]
    assert len(graphs) == 4  # Each run has full batches and a short one.
    assert warm_ups == [0, 0, 0, 0]


def test_a_failed_capture_stops_the_cohort_and_the_model_can_go_on_without_graphs(scenes, tmp_path, monkeypatch):
    def failing(stream, work):
        raise RuntimeError("operation failed during capture")

    monkeypatch.setattr(CudaStream, "capture_graph", failing)
    training = TinyTraining(scenes, tmp_path)
    specs = [training.spec(tiny_model(tmp_path), epochs=1, lr0=rate) for rate in (0.01, 0.02)]
    with second_device():
        assert training.train(*specs, device=DEVICE.type) == ["capture failed", "stopped"]
        uncapturable = {specs[0].variant_id: training.errors[0]}
        assert training.train(specs[0], device=DEVICE.type, uncapturable=uncapturable) == ["final"]


def test_a_tensor_left_on_the_cpu_fails(scenes, tmp_path):
    training = TinyTraining(scenes, tmp_path)
    spec = training.spec(model_of("a literal", tmp_path))
    with second_device():
        assert training.train(spec, device=DEVICE.type) == ["failed"]
    assert "two devices" in training.errors[0]


@pytest.mark.parametrize("name", ["ffr-yolo", "haf-yolo", "yolo26n+wiou"])
def test_the_fast_paths_loss_and_check_work(scenes, name):
    recipe = tiny_recipe()
    detector, batch = build_detector(resolve_model(name), 4, recipe), batches_of(scenes, recipe)[BatchIndex(0, 0)]
    with second_device():
        path = choose_path(place(detector, DEVICE), *batch.on(DEVICE), False, CudaStream(DEVICE))
    assert path.graphs, path.reason


@pytest.mark.parametrize("head", HEADS)
def test_a_deployed_network_detects_the_same(tmp_path, head):
    model = tiny_model(tmp_path, **HEADS[head]).model_copy(update={"oriented": head.startswith("OBB")})
    torch.manual_seed(0)
    detector, image = (
        build_detector(model, 4, tiny_recipe()),
        np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8),
    )
    for parameter in detector.parameters():  # A new head scores every box alike.
        torch.nn.init.normal_(parameter, std=0.2)
    (expected,), heat = detect_images(deployed(detector, CPU), [image], 128), heatmap(detector.eval(), image, 128)
    with second_device():
        (found,) = detect_images(deployed(detector, DEVICE), [image], 128)
        np.testing.assert_allclose(heatmap(place(detector, DEVICE), image, 128), heat, atol=1e-3)
    assert len(expected)
    np.testing.assert_allclose(found, expected, atol=1e-3)
