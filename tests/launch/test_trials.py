import json

import pytest
import torch

from rsrepro.errors import UserError
from rsrepro.launch import trials
from tests.reports.fabricate import ask, make_workspace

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
        trials.smoke_test(workspace, specs[-1], split)


def test_rows_are_sized_by_their_own_recipes(tmp_path):
    workspace, specs, split = planned(tmp_path, {"fine": {"set": {"imgsz": 256}}}, imgsz=128, batch=8)
    assert len({spec.variant_id for spec in specs}) == 2
    coarse, fine = (trials.profile_model(workspace, spec, split, torch.device("cpu")) for spec in specs[:2])
    assert coarse.weight_bytes == fine.weight_bytes == pytest.approx(4 * 3.02e6, rel=0.01)
    assert fine.step_bytes > 2 * coarse.step_bytes > 0


def test_the_peak_counts_what_is_held_at_once(capfd):
    def work():
        kept = torch.ones(1000)
        for _ in range(3):
            torch.ones(5000)
        return kept

    assert trials._peak_bytes(work, torch.device("cpu")) == pytest.approx(4 * 6000, abs=64)
    assert not capfd.readouterr().err
