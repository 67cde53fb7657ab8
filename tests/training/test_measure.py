import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from torch import nn

from rsrepro import api
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.errors import UserError
from rsrepro.launch.gpus import Gpu
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.models.speed import time_in_turns
from rsrepro.models.yolo import DetectV8, YoloDetector
from rsrepro.runs.cost import table_speeds
from rsrepro.runs.examples import ExampleFolder, load_heatmaps
from rsrepro.runs.folder import RunFolder
from rsrepro.runs.merge import export_results, merge
from rsrepro.runs.requests import save_request
from rsrepro.splits.make import make_split
from rsrepro.splits.store import load_split
from rsrepro.studies.plan import plan
from rsrepro.studies.recipe import Recipe
from rsrepro.studies.write import new_study
from rsrepro.training.checkpoint import load_trained
from rsrepro.training.cohort import train_cohort
from rsrepro.training.examples import heatmap
from rsrepro.training.job import Resources
from rsrepro.training.measure import measure
from rsrepro.workspace import Workspace


@pytest.fixture(scope="module")
def machine():
    """Other tests run beside these, so a sitting is as busy as this says."""
    machine = SimpleNamespace(was_busy=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "rsrepro.training.measure.time_in_turns",
            lambda networks, images: time_in_turns(networks, images[:1])._replace(**vars(machine)),
        )
        patch.setattr("rsrepro.models.speed.LEAST_SECONDS", {"cpu": 1e-6})
        yield machine


@pytest.fixture(scope="module")
def measured(tmp_path_factory, machine):
    """YOLOv8n with and without a user's own block, trained for a moment, and measured."""
    folder = tmp_path_factory.mktemp("measured")
    write_scenes(folder / "work" / "images", 20)  # Inside the workspace, so that a copy has its own.
    workspace = Workspace.open(folder / "work", create=True)
    make_split(workspace, "scenes", workspace.root / "images")
    study = new_study(folder / "own.yaml").study
    content = yaml.safe_load(study.read_text(encoding="utf-8"))
    content |= {"datasets": ["scenes"], "control": False, "recipe": {"epochs": 1, "imgsz": 64}}
    study.write_text(yaml.safe_dump(content | {"modules": {"gate": content["modules"]["gate"]}}), encoding="utf-8")
    request = plan(workspace, str(study), ablation=True, seeds=1).without_amp()
    save_request(workspace, request)
    for spec in request.run_specs():
        RunFolder.of(workspace, spec.id).begin(spec)
    train_cohort(workspace, request.run_specs(), Resources(), lambda: False, lambda *_: None)
    measure(workspace, request, "cpu")
    return workspace, request


@pytest.fixture
def copy(measured, tmp_path):
    workspace, request = measured
    workspace = Workspace.open(shutil.copytree(workspace.root, tmp_path / "work"))
    return workspace, request, [RunFolder.of(workspace, spec.id) for spec in request.run_specs()]


def jobs_done(workspace, request):
    totals = [0]
    measure(workspace, request, "cpu", lambda task, done, total: totals.append(total))
    return totals[-1]


def remove_images(workspace):
    shutil.rmtree(workspace.root / "images")


def test_each_run_gets_its_own_size_and_a_speed_on_a_named_device(copy):
    baseline, gated = (folder.cost() for folder in copy[2])
    assert 3.0e6 < baseline.params < baseline.params_unfused < gated.params_unfused
    assert baseline.gflops == pytest.approx(8.1, abs=0.05)
    assert min(baseline.fps, gated.fps, baseline.network_ms, gated.network_ms) > 0
    assert baseline.device.startswith(baseline.cpu) and "thread" in baseline.device
    assert baseline.precision == "FP32"
    assert baseline.size_mb == pytest.approx(2 * baseline.params_unfused / 1e6, rel=0.01)
    assert len(baseline.layers) == 23 and sum(layer.params for layer in gated.layers) == gated.params


def test_what_is_stored_is_skipped_without_a_look_at_the_dataset(copy):
    workspace, request, _ = copy
    remove_images(workspace)
    assert jobs_done(workspace, request) == 0


def test_every_figure_is_then_drawn_without_torch_weights_or_images(copy):
    workspace, _, _ = copy
    remove_images(workspace)
    for weights in workspace.runs.glob("*/*.safetensors"):
        weights.unlink()
    script = """
import sys
sys.modules["torch"] = None
from rsrepro import api
for figure in api.report(workspace=sys.argv[1]).chapters[0].figures:
    print(figure.name.partition("-")[0], figure.omitted or "drawn")
"""
    output = subprocess.check_output([sys.executable, "-c", script, workspace.root], text=True)
    kinds = ["gains", "cost", "dataset", "confusion", "losses", "metrics", "detections", "heatmaps", "radar"]
    assert set(output.splitlines()) >= {f"{kind} drawn" for kind in kinds}


def test_runs_without_weights_are_passed_over(copy):
    workspace, request, folders = copy
    remove_images(workspace)
    shutil.rmtree(workspace.root / "scenes")
    for path in [*workspace.runs.glob("*/*.safetensors"), *workspace.runs.glob("*/cost.json")]:
        path.unlink()
    assert jobs_done(workspace, request) == 0
    assert [folder.cost() for folder in folders] == [None, None]


def speeds(folders):
    return table_speeds([[folder.cost()] for folder in folders])


def test_a_row_that_joins_is_timed_with_the_others_also_under_model(copy):
    workspace, request, (first, second) = copy
    earlier = first.cost().timings
    second.record_path("cost").unlink()
    spec = second.spec().model
    measure(workspace, request.replace(only_models={spec.name: spec}, runs=request.runs), "cpu")
    assert first.cost().timings[:-1] == earlier
    assert speeds([first, second]).timings == [first.cost().timings[-1], *second.cost().timings]


def test_a_busy_sitting_gives_no_speeds_and_the_next_command_times_again(copy, machine, monkeypatch, caplog):
    workspace, request, folders = copy
    for folder in folders:
        folder.record_path("cost").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(machine, "was_busy", True)
        measure(workspace, request, "cpu")
    assert "Repeat this command" in caplog.text
    assert speeds(folders).timings == [None, None] and folders[0].cost().fps is None
    assert jobs_done(workspace, request) == 1
    assert all(speeds(folders).timings)


@pytest.mark.parametrize("has_images", [True, False])
def test_an_older_record_is_measured_again_and_keeps_its_speed(copy, has_images):
    workspace, request, folders = copy
    for folder in folders:
        folder.save_cost(folder.cost().model_copy(update={"timings": (), "size_mb": None, "layers": (), "fps": 7.0}))
    if not has_images:
        remove_images(workspace)
    measure(workspace, request, "cpu")
    assert all(folder.cost().layers and folder.cost().all_timings[0].fps == 7 for folder in folders)
    assert [bool(timing.sitting) for timing in speeds(folders).timings] == [has_images] * 2


def test_damaged_weights_are_named_and_spare_the_other_runs(copy):
    workspace, request, (first, second) = copy
    for folder in (first, second):
        folder.record_path("cost").unlink()
    first.weights("strict").write_bytes(b"damaged")
    with pytest.raises(UserError, match=f"{first.id}.last.safetensors is damaged"):
        measure(workspace, request, "cpu")
    assert first.cost() is None and second.cost() is not None


def test_an_edited_image_is_never_stored_as_a_scene(copy):
    workspace, request, _ = copy
    shutil.rmtree(workspace.root / "scenes")
    for path in (workspace.root / "images").rglob("*.*"):
        path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(UserError, match="has moved or changed"):
        measure(workspace, request, "cpu")
    assert not (workspace.root / "scenes").exists()


def test_a_damaged_heat_map_is_not_used_and_is_made_again(copy):
    workspace, request, (first, _) = copy
    scenes = ExampleFolder.of(workspace, first.spec()).load()
    path = first.path / "last-heatmaps.npz"
    path.write_bytes(path.read_bytes()[:200])
    assert load_heatmaps(first, "strict", scenes) is None
    assert jobs_done(workspace, request) == 1
    assert load_heatmaps(first, "strict", scenes)


def test_a_tensor_in_a_users_plain_attribute_follows_the_network_to_its_device(copy, monkeypatch):
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.ones(1)

    def load_with_gate(*arguments):
        detector = load_trained(*arguments)
        detector.gate = Gate()
        return detector

    def note_device(detector, *_):
        devices.append(detector.gate.table.device.type)
        return np.zeros((1, 1))

    workspace, request, (first, _) = copy
    devices = []
    for module in ("evaluation.predict", "training.measure"):
        monkeypatch.setattr(f"rsrepro.{module}.load_trained", load_with_gate)
    monkeypatch.setattr("rsrepro.training.measure.heatmap", note_device)
    (first.path / "last-heatmaps.npz").unlink()
    measure(workspace, request, "meta")  # It stands in for a GPU.
    assert set(devices) == {"meta"}

    monkeypatch.setattr("rsrepro.evaluation.predict.working_gpu", lambda _: Gpu("meta", "", 0))
    monkeypatch.setattr("rsrepro.evaluation.predict.predict_files", lambda predictor, *_: predictor.detector)
    assert api.predict(first.id, workspace.root / "images", workspace=workspace.root).gate.table.is_meta


def test_real_runs_merge_whole_and_damaged_scenes_are_mended(copy, measured):
    workspace, _, folders = copy
    image, heatmaps = next(workspace.root.glob("scenes/*/*.jpg")), folders[0].path / "last-heatmaps.npz"
    shutil.rmtree(folders[1].path)
    for path in (image, heatmaps):
        path.write_bytes(path.read_bytes()[:-200])
    merged = merge(measured[0], workspace)
    assert (merged.damage, len(merged.runs["added"])) == ([], 1)
    for path in (image, heatmaps, folders[1].weights("paper"), folders[1].detections("paper")):
        assert path.read_bytes() == (measured[0].root / path.relative_to(workspace.root)).read_bytes()


def test_a_format_1_runs_foreign_detections_show_in_their_scores(copy, tmp_path):
    workspace, _, (first, second) = copy
    first.write("result", first.result().model_copy(update={"files": {}}))
    assert not merge(workspace, Workspace(tmp_path / "whole")).damage
    labels = Labels.of(load_split(workspace, first.spec().split_id).val)
    perfect = Detections(labels.image_index, labels.class_ids, labels.boxes, np.ones(len(labels.boxes), np.float32))
    perfect.save(first.detections("paper"))
    merged = merge(workspace, Workspace(tmp_path / "other"))
    assert merged.damage == [f"{first.detections('paper')} is damaged, or belongs to another run."]
    assert [spec.id for spec in merged.runs["added"]] == [second.id]

    for path in second.analysis_files():
        path.unlink(missing_ok=True)
    export_results(workspace, tmp_path / "results")
    assert RunFolder.of(Workspace(tmp_path / "results"), second.id).analysis("paper", "val")
    assert not second.analysis("paper", "val")


STRIDES = (8, 16, 32)


class Pyramid(nn.Module):
    def forward(self, images):
        return [nn.functional.avg_pool2d(images, stride) for stride in STRIDES]


def red_detector():
    """Its second class has a probability of sigmoid(1) where a cell is wholly red, and nearly none elsewhere."""
    head = DetectV8([3, 3, 3], STRIDES, 2)
    classifier = nn.Conv2d(3, 2, 1)
    classifier.weight.data = torch.tensor([[0.0, 0, 0], [21, -21, -21]]).view(2, 3, 1, 1)
    classifier.bias.data.fill_(-20)
    head.cv3 = nn.ModuleList([classifier] * 3)
    return YoloDetector(Pyramid(), head, Recipe()).eval()


@pytest.mark.parametrize("turned", [False, True])
def test_the_map_lies_over_what_the_head_responds_to_and_keeps_its_probability(turned):
    image = np.zeros((224, 512, 3), np.uint8)  # Halved, and then padded by 8 px on both sides.
    image[32:80, 400:448, 2] = 255
    heat = heatmap(red_detector(), image.swapaxes(0, 1).copy() if turned else image, imgsz=256)
    heat = heat.T if turned else heat
    assert heat.shape == (112, 256)
    rows, columns = np.nonzero(heat > heat.max() / 2)
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (16, 39, 200, 223)
    assert heat.max() == pytest.approx(torch.tensor(1.0).sigmoid().item(), abs=1e-4)
