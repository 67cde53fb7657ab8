"""What a fork's row is built from, what its id covers, and what its code may not do."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch

from rsrepro.catalog.names import resolve_model
from rsrepro.catalog.spec import ModelSpec
from rsrepro.errors import UserError
from rsrepro.models.build import build_detector
from rsrepro.models.fork.observe import observe_fork
from rsrepro.models.inference import canvas_size
from rsrepro.models.reads import recording, replaying
from rsrepro.models.weights import load_pretrained
from rsrepro.studies.load import read_study
from rsrepro.studies.plan import _keep_weights
from rsrepro.studies.recipe import Recipe
from rsrepro.training.cuda_graphs import CudaStream
from rsrepro.training.schedule import Schedule
from rsrepro.training.trainer import Trainer
from rsrepro.workspace import Workspace
from tests.models.fork.forks import LEVELS, MINE, add_a_block, append, edit, edit_loss, make_fork, write_model
from tests.models.networks import TARGETS, images

RECIPE = Recipe(imgsz=64, small_box_floor=True)


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    package = make_fork(tmp_path / "fork")
    write_model(package.parent / "mine.yaml")
    write_model(package.parent / "plain.yaml", LEVELS)
    return package


def built(name="fork/mine.yaml", recipe=RECIPE):
    return build_detector(resolve_model(name), 3, recipe)


def observed(name="fork/mine.yaml", recipe=RECIPE):
    return observe_fork(resolve_model(name), recipe)


def test_an_edit_changes_the_ids_of_the_rows_that_use_it_and_of_no_other(package):
    rows = {"mine": "fork/mine.yaml", "stock loss": "fork/mine.yaml+stock-loss", "plain": "fork/plain.yaml"}
    extra, tasks, holders = package / "nn/extra.py", package / "nn/tasks.py", {"mine", "stock loss"}
    edits = [
        (lambda: add_a_block(package), set()),
        (lambda: edit(extra, "GAIN = 0.5", "GAIN = 0.4"), holders),  # Only a branch that has not run yet reads it.
        (lambda: edit(tasks, "args[1], n], 1", "args[1], n + 1], 1"), holders),
        (lambda: edit_loss(package), {"mine", "plain"}),
        (lambda: edit(package / "nn/modules/conv.py", "default_act = nn.SiLU()", "default_act = nn.ReLU()"), {*rows}),
    ]
    before = {row: observed(name).digest for row, name in rows.items()}
    for change, affected in edits:
        change()
        after = {row: observed(name).digest for row, name in rows.items()}
        assert {row for row in rows if after[row] != before[row]} == affected
        before = after


def test_an_id_covers_the_settings_that_the_loss_reads_and_no_names(package):
    append(package / "cfg/default.yaml", "mine: 1.0")
    edit(package / "utils/loss.py", "*= self.hyp.cls", "*= self.hyp.cls * self.hyp.mine")
    first = observed().digest
    package = package.parent.rename("moved") / "ultralytics"
    Path("moved/mine.yaml").rename("moved/renamed.yaml")
    assert observed("moved/renamed.yaml").digest == first
    edit(package / "cfg/default.yaml", "mine: 1.0", "mine: 2.0")
    assert observed("moved/renamed.yaml").digest != first


def test_edits_that_a_forks_baseline_hides_are_told(package):
    (origin,) = observed("fork/plain.yaml").lines
    assert "network (DetectionModel at scale n), loss (v8DetectionLoss)" in origin
    assert "small_box_floor=true" in observed("fork/plain.yaml", Recipe(imgsz=64)).lines[1]
    edit_loss(package)
    edit(package / "nn/modules/conv.py", "default_act = nn.SiLU()", "default_act = nn.Mish()")
    _, loss, outputs = observed("fork/plain.yaml").lines
    assert "loss differs" in loss and "outputs differ" in outputs
    edit(package / "nn/extra.py", "+= self.b.weight.data", "*= 9")
    assert "`fuse` changes its outputs" in observed().lines[-1]


def test_an_edit_to_the_loss_of_tiny_objects_alone_is_told(package):
    is_large = "(target_bboxes[fg_mask][:, 2:] - target_bboxes[fg_mask][:, :2]).amax(1, True) > 1"
    edit(package / "utils/loss.py", "xywh=False, CIoU=True)", f"xywh=False, CIoU=True) * ({is_large})")
    assert "loss differs" in observed("fork/plain.yaml").lines[-1]


def test_a_loss_module_is_refused_where_the_head_decodes_in_its_own_way(package):
    edit(package / "nn/modules/head.py", 'self.dfl(x["boxes"]),', '2 * self.dfl(x["boxes"]),')
    assert "head and its loss differ" in observed().lines[1]
    with pytest.raises(UserError, match="only its own loss fits it"):
        observed("fork/mine.yaml+wiou")


def test_the_faster_layout_is_used_only_where_it_works(package):
    write_model(package.parent / "viewed.yaml", [*LEVELS, [-1, 1, "Shuffle", []]])
    assert observed("fork/plain.yaml").channels_last and not observed("fork/viewed.yaml").channels_last


def test_a_block_that_fits_one_size_validates_on_images_of_that_size(package):
    edit(package / "nn/extra.py", "x.view(len(x), 2, -1).flip(1).view(x.shape)", "x + torch.zeros(16, 16)")
    write_model(package.parent / "fixed.yaml", [*LEVELS, [-1, 1, "Shuffle", []]])
    detector, size_hw = built("fork/fixed.yaml", Recipe(imgsz=256)).eval(), canvas_size([(60, 256)], 256, 16)
    images = torch.rand(1, 3, *size_hw)
    outputs = detector(images)
    assert size_hw == (96, 288) and torch.equal(outputs[0][:, :, 80:176], images[..., 16:272])
    boxes, square = detector.decode(outputs, size_hw)[0], detector.decode(outputs, (256, 256))[0]
    torch.testing.assert_close(boxes, square + torch.tensor([16, -80, 16, -80]))


def test_a_run_resumes_exactly_with_the_running_means_of_a_forks_loss(package):
    edit(
        package / "utils/loss.py",
        "        loss[1] *= self.hyp.cls",
        "        loss[1] *= self.hyp.cls * self.mean(loss[1])",
    )
    edit(
        package / "utils/loss.py", "        self.hyp = h\n", "        self.hyp, self.mean = h, nn.Sequential(Mean())\n"
    )
    append(
        package / "utils/loss.py",
        """
STEPS = 0

class Mean(nn.Module):
    total = 0.0

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))

    def forward(self, x):
        global STEPS
        STEPS += 1
        Mean.total += 0.1
        return self.mean.mul_(0.9) * (STEPS + Mean.total)
""",
    )

    def trained(steps, start=None):
        torch.manual_seed(0)
        trainer = Trainer(built(), Schedule(Recipe(nbs=16), 64), CudaStream(torch.device("cpu")))
        if start:
            trainer.restore(start.tensors(), start.counters())
        for _ in range(steps):
            trainer.step(images(), TARGETS)
        return trainer

    whole, first = trained(4), trained(2)
    add_a_block(package)
    resumed = trained(2, first)
    torch.testing.assert_close(resumed.ema.state_dict(), whole.ema.state_dict(), rtol=0, atol=0)
    assert resumed.ema.model.model[5].calls == whole.ema.model.model[5].calls == 4


def test_a_forks_row_starts_from_a_checkpoint_and_reads_its_backbones_weights(package, tmp_path):
    torch.save(torch.full((24, 64, 3, 3), 0.5), package / "nn/kernel.pth")
    load = "self.a.weight.data = torch.load(__file__.replace('extra.py', 'kernel.pth'))"
    edit(package / "nn/extra.py", "self.calls = 0", f"self.calls = 0\n        {load}")
    torch.save(source := built().model.state_dict(), "start.pt")
    workspace = Workspace.open("work", create=True)
    spec = read_study("s", {"datasets": ["d"], "weights": "start.pt", "rows": ["fork/mine.yaml"]}, tmp_path).models[
        "mine.yaml"
    ]
    _keep_weights(workspace, spec.weights)
    with recording(workspace, spec) as reads:
        build_detector(spec, 3, RECIPE)
    assert list(reads.files) == ["kernel.pth"] and not reads.variables
    stored = ModelSpec.model_validate(spec.model_dump() | {"observed": {"files": reads.files}})
    shutil.rmtree(package.parent)
    with replaying(workspace, stored):
        detector = build_detector(stored, 3, RECIPE)
    assert detector.model.model[5].a.weight.unique().tolist() == [0.5]
    assert load_pretrained(workspace, stored, detector) == 1
    torch.testing.assert_close(detector.model.state_dict(), source)


def test_the_forks_trainer_chooses_the_class_of_the_model(package):
    append(package / "nn/tasks.py", "class OwnModel(DetectionModel):\n    pass")
    edit(package / "models/yolo/detect/train.py", "DetectionModel(cfg", "OwnModel(cfg")
    assert type(built().model).__name__ == "OwnModel"


def test_loading_a_fork_changes_nothing_outside_it(package, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        append(
            package / "nn/extra.py",
            f"""
import contextlib, os, pathlib, socket, subprocess, sys
with contextlib.suppress(OSError):
    socket.create_connection({server.getsockname()})
with contextlib.suppress(OSError):
    subprocess.run([sys.executable, "-c", "open('started', 'w')"])
with contextlib.suppress(OSError):
    open("written", "w")
(pathlib.Path.home() / "settings-of-a-fork").write_text("")
torch.save = torch.load = print
torch.manual_seed(3)
torch.backends.cudnn.benchmark = True
os.environ["SET_BY_A_FORK"] = "1"
Conv.default_act = nn.ReLU()
""",
        )
        files, functions = set(tmp_path.rglob("*")), (torch.save, torch.load)
        torch.manual_seed(7)
        assert type(built().model.model[0].act) is torch.nn.ReLU
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert set(tmp_path.rglob("*")) == files and not (Path.home() / "settings-of-a-fork").exists()
    assert (torch.save, torch.load) == functions and torch.initial_seed() == 7
    assert not torch.backends.cudnn.benchmark and "SET_BY_A_FORK" not in os.environ
    assert type(built("yolov8n").body.layers["0"].act) is torch.nn.SiLU


def test_a_forks_modules_are_found_wherever_its_author_has_them(package):
    (package.parent / "beside.py").write_text("from ultralytics.nn.modules import Conv as A")
    (package / "nn/in_nn.py").write_text("from beside import A as B")
    append(package / "nn/extra.py", "from in_nn import B\nimport importlib\nassert B is Conv")
    append(package / "nn/extra.py", "assert importlib.import_module('ultralytics.nn.modules').Conv is Conv")
    built()
    assert not {"beside", "in_nn"} & set(sys.modules)


def test_a_block_can_register_itself_with_a_library_in_every_copy(package, monkeypatch):
    class Registry:
        def __init__(self):
            self.classes = {}

        def register(self, kind):
            assert kind.__name__ not in self.classes
            return self.classes.setdefault(kind.__name__, kind)

    monkeypatch.setattr(json, "BLOCKS", Registry(), raising=False)
    edit(package / "nn/extra.py", "class Mixer", "from json import BLOCKS\n@BLOCKS.register\nclass Mixer")
    first, second = (type(built().model.model[4]) for _ in range(2))
    assert first is not second is json.BLOCKS.classes["Mixer"]


def test_a_compiled_package_is_needed_only_by_the_rows_that_use_it(package):
    append(package / "nn/extra.py", "from DCNv4.modules import DCNv4\nclass Deformed(DCNv4):\n    pass")
    write_model(package.parent / "deformed.yaml", [*LEVELS, [-1, 1, "Deformed", []]])
    built()
    with pytest.raises(UserError, match=r"DCNv4 is missing\. Run: pip install DCNv4"):
        built("fork/deformed.yaml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch\n", "import torch, lost_a\nfrom lost_b.c import d\n", "Run: pip install lost_a lost_b$"),
        ("GAIN = 0.5", "GAIN = = 0.5", r"cannot be imported: SyntaxError: .* \(ultralytics/nn/extra.py, line 7\)"),
        ("class Mixer", "class Other", r"fork itself cannot build mine.yaml: KeyError.* \(ultralytics/nn/tasks.py"),
        ("self.b(x) if", "self.c(x) if", r"no attribute 'c' \(ultralytics/nn/extra.py, line 29\)"),
        ("GAIN = 0.5", "nn.functional.silu = nn.functional.relu", "changes torch.nn.functional.silu"),
    ],
)
def test_an_error_names_its_cause(package, old, new, message):
    edit(package / "nn/extra.py", old, new)
    with pytest.raises(UserError, match=message):
        built()


def test_which_files_a_fork_builds(package, tmp_path):
    write_model(tmp_path / "yolov8-outside.yaml", MINE)
    write_model(package / "cfg/models/inner.yaml")
    shipped = "fork/ultralytics/cfg/models/v8/yolov8n.yaml"
    rows = ["yolov8n", "yolo11n.yaml", shipped, "yolov8s-outside.yaml", "inner.yaml+wiou"]
    study = read_study("s", {"datasets": ["d"], "fork": "fork", "rows": rows}, tmp_path)
    forks = {name: bool(model.fork) for name, model in study.models.items()}
    assert list(forks)[2] == "fork-yolov8n.yaml" and list(forks.values()) == [False, False, True, True, True]
    assert build_detector(study.models["yolov8s-outside.yaml"], 3, RECIPE).model.yaml["scale"] == "s"
    assert resolve_model("yolov8-outside.yaml", code=[package / "nn/extra.py"]).fork
    for name, message in [
        ("fork/mine.yaml+se", "se changes layers"),
        ("yolov8n+stock-loss", "has the stock loss already"),
        ("fork/mines.yaml", "does not read the s in its name as a scale"),
    ]:
        with pytest.raises(UserError, match=message):
            built(name)
