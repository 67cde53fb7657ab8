import json
from unittest.mock import MagicMock, Mock

import pytest

from rsrepro.catalog.names import resolve_model
from rsrepro.errors import UserError
from rsrepro.launch import trials
from rsrepro.launch.launcher import Launcher
from rsrepro.launch.options import LaunchOptions
from rsrepro.launch.pool import WorkerPool
from rsrepro.launch.workload import ModelProfile
from rsrepro.studies.recipe import Recipe
from rsrepro.studies.request import RunSpec
from rsrepro.training.job import Resources
from rsrepro.workspace import Workspace
from tests.reports.fabricate import ask, make_workspace
from tests.runs.finished import small_split

CODE = """from ultralytics.nn.modules import Detect
from ultralytics.utils.tal import TaskAlignedAssigner

def box(predicted, true):
    return predicted[:, 4]

def classes(logits, targets):
    return logits @ targets

class Assigner(TaskAlignedAssigner):
    def forward(self, *inputs):
        return self.missing

class Head(Detect):
    def forward(self, maps):
        return super().forward(maps) if not self.training else 1 / 0
"""


def planned(folder, modules, **recipe):
    workspace = make_workspace(folder / "work", "toy")
    (folder / "mine.py").write_text(CODE)
    study = {"datasets": ["toy"], "recipe": {"imgsz": 64} | recipe, "modules": modules}
    (folder / "study.yaml").write_text(json.dumps(study))
    request = ask(workspace, folder / "study.yaml", cuda=False, ablation=True, seeds=2)
    return workspace, request.run_specs(), request.splits["toy"]


@pytest.mark.parametrize(
    ("slot", "name", "line"),
    [
        ("box_loss", "box", 5),
        ("class_loss", "classes", 8),
        ("assigner", "Assigner", 12),
        ("head", "Head", 16),
    ],
)
def test_a_fault_in_a_users_loss_assigner_or_head_is_found_with_its_line(tmp_path, slot, name, line):
    workspace, specs, split = planned(tmp_path, {"mine": {"slot": slot, "file": "mine.py", "class": name}})
    with pytest.raises(UserError, match=f"mine.py, line {line}"):
        trials.try_model(workspace, specs[-1], split)


def test_rows_are_sized_by_their_own_recipes(tmp_path):
    workspace, specs, split = planned(tmp_path, {"fine": {"set": {"imgsz": 384}}}, imgsz=128, batch=8)
    assert len({spec.variant_id for spec in specs}) == 2
    coarse, fine = (trials.try_model(workspace, spec, split) for spec in specs[:2])
    assert coarse.weight_bytes == fine.weight_bytes == pytest.approx(4 * 3.02e6, rel=0.01)
    assert fine.step_bytes > 2 * coarse.step_bytes > 0


def test_a_model_that_was_tried_is_not_run_again_to_size_its_job(tmp_path, monkeypatch):
    def call(task, *arguments):
        return task(Mock(), *arguments)

    def try_model(workspace, spec, split):
        tried.append(spec.model.name)
        return ModelProfile(1, 1, 1)

    workspace, tried = make_workspace(tmp_path, "nwpu"), []
    request = ask(workspace, "ffr", cuda=False, seeds=2, models=["yolov8n", "yolov8n+se"])
    launcher = Launcher(workspace, LaunchOptions(devices=["cpu"]))
    monkeypatch.setattr(launcher, "_call", call)
    monkeypatch.setattr(trials, "try_model", try_model)
    monkeypatch.setattr("rsrepro.launch.launcher.verify_content", Mock())
    monkeypatch.setattr("rsrepro.launch.launcher.load_split", Mock())
    monkeypatch.setattr(WorkerPool, "prepare", Mock())
    workload = launcher.workload(request, launcher.check(request, request.run_specs()))
    assert tried == ["yolov8n+se", "yolov8n"]
    assert len(workload.needs.models) == 2


def test_a_loader_is_timed_on_the_images_that_training_reads(tmp_path, monkeypatch):
    workspace = Workspace.open(tmp_path / "work", create=True)
    split, batches = small_split(workspace, "d"), MagicMock()
    spec = RunSpec(split_id=split.info.id, model=resolve_model("yolov8n"), recipe=Recipe(train_fraction=0.5), seed=0)
    monkeypatch.setattr(trials, "Batches", batches)
    trials.profile_loader(workspace, spec, Resources())
    assert len(batches.call_args.args[0].train) == pytest.approx(len(split.train) / 2, abs=2)
