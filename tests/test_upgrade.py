"""A workspace that a released version wrote opens whole. That version's code comes from the git history."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from rsrepro import api
from rsrepro.launch.options import LaunchOptions
from rsrepro.runs.folder import RunFolder, list_runs
from rsrepro.training.cohort import train_cohort
from rsrepro.training.job import Resources
from rsrepro.workspace import FORMAT_VERSION, Workspace
from tests.cli.invoking import rsrepro

FORMAT_1, FORMAT_2 = "ed80e1e", "0457cfc"
ROOT = Path(__file__).parents[1]
FULL = "yolov8n+brfm+fapd+mine+sdde"
BLOCK = """
import math
import numpy as np
from torch import nn
from ultralytics.nn.modules import Conv

class Mine(nn.Sequential):
    def __init__(self, in_channels, out_channels):
        super().__init__(Conv(in_channels, out_channels, int(np.ceil(math.e))))
"""
STUDY = """
datasets: [scenes]
recipe: {epochs: 2, imgsz: 64, batch: 4, nbs: 4, min_warmup_steps: 2}
modules:
  mine: {slot: block, file: block.py, class: Mine, sites: [backbone, bottom_up]}
  fapd: FAPD
  brfm: BRFM
  sdde: SDDE
"""
NETWORK = """
reg_max: 4
backbone:
  - [-1, 1, Conv, [16, 3, 4]]
  - [-1, 1, Conv, [24, 5, 4]]
  - [-1, 1, Conv, [32, 3, 2]]
head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [-1, 1, Conv, [24, 1]]
  - [[4, 2], 1, Detect, [nc]]
"""
# Format 1 had no control and no pretrained weights, and its model files took no modules.
STUDY_1 = STUDY + "compare: [net.yaml]\n"
STUDY_2 = """
datasets: [scenes]
baseline: net.yaml
recipe: {epochs: 2, imgsz: 64, batch: 4, nbs: 4, min_warmup_steps: 2}
modules:
  mine: {replace: 4, file: block.py, class: Mine}
"""
# Each finishes seed 96, and stops seed 97 of one model in its second epoch. A copy of the workspace then finishes that.
SESSION = """
import shutil
from pathlib import Path
from rsrepro import api
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.launch.options import LaunchOptions
from rsrepro.runs.folder import RunFolder
from rsrepro.runs.requests import save_request
from rsrepro.studies.plan import plan
from rsrepro.training.cohort import train_cohort
from rsrepro.training.job import Resources
from rsrepro.workspace import FORMAT_VERSION, Workspace

options = LaunchOptions(devices=["cpu"], jobs=1)
write_scenes(Path("scenes"), 20)
api.split("scenes", "scenes")
workspace = Workspace.open("rsrepro-work")
{training}
save_request(workspace, request)
spec, steps = request.run_specs()[-1], []
RunFolder.of(workspace, spec.id).begin(spec)
train_cohort(workspace, [spec], Resources(), lambda: 6 in steps, lambda _, step, *rest: steps.append(step))
for run in workspace.runs.glob("*/result.json"):
    api.predict(run.parent.name, min(Path("scenes").rglob("*.*g")), f"old/{{run.parent.name}}", confidence=0.001)
api.report(figures=False)
shutil.copytree("rsrepro-work", "finished")
train_cohort(Workspace.open("finished"), [spec], Resources(), lambda: False, lambda *_: None)
"""
TRAINING_1 = f"""
assert FORMAT_VERSION == 1
api.ablate("study.yaml", seeds=1, models=["yolov8n", "{FULL}", "net.yaml"], options=options)
request = plan(workspace, "study.yaml", cuda=False, ablation=True, seeds=2, models=["{FULL}"])
"""
TRAINING_2 = """
assert FORMAT_VERSION == 2
first = api.ablate("study.yaml", seeds=1, options=options).runs[0]
shutil.copy(first.folder.weights("paper"), "first.safetensors")
api.ablate("tuned.yaml", seeds=1, options=options)
request = plan(workspace, "study.yaml", ablation=True, seeds=2, models=["control"]).without_amp()
"""


def write_project(commit, session, folder, **files):
    """Run a session with a released commit's code, and return the project's folder, in a new place."""
    archive = subprocess.run(["git", "archive", commit, "rsrepro"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("the git history is absent")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as released:
        released.extractall(folder / "released", filter="data")
    (project := folder / "project").mkdir()
    for name, text in files.items():
        (project / name.replace("_", ".")).write_text(text, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(folder / "released")}
    subprocess.run([sys.executable, "-c", session], cwd=project, env=environment, check=True)
    return shutil.copytree(project, folder / "moved")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scores(report):
    with (report / "runs.csv").open(encoding="utf-8-sig") as file:
        kept = ("model", "seed", "map50", "map50_95", "precision", "recall", "weights_sha256", "recipe_id")
        return {run["run_id"]: [run[key] for key in kept] for run in csv.DictReader(file)}


def boxes(folder):
    found = json.loads((folder / "predictions.json").read_bytes())["annotations"]
    return np.array([[each["score"], *each["bbox"]] for each in found])


def check_commands(project, finished, commands):
    runs = project / "rsrepro-work" / "runs"
    before, old_scores = contents(runs), scores(project / "rsrepro-work" / "report")
    assert len(old_scores) == finished
    assert "1 done, 0 running, 1 pending" in rsrepro("status").output
    api.report(figures=False)
    assert scores(project / "rsrepro-work" / "report") == old_scores

    for run in old_scores:
        api.predict(run, min(Path("scenes").rglob("*.*g")), f"new/{run}", confidence=0.001)
        np.testing.assert_allclose(boxes(project / "new" / run), boxes(project / "old" / run), atol=0.011)
    assert sum(len(boxes(project / "old" / run)) for run in old_scores) > 3

    for command, count in commands:
        code, output = rsrepro("ablate", *command.split(), "--seeds=1", "--device=cpu")
        assert (code, f"{count} runs on cpu: {count} done" in output) == (0, True), output
    api.report(figures=False)
    assert scores(project / "rsrepro-work" / "report") == old_scores
    after = contents(runs)
    assert {path.parent for path in after} == {path.parent for path in before}
    assert all(after[path] == content for path, content in before.items() if path.name != "cost.json")  # Timed again.


def check_resuming(project, model):
    workspace = Workspace.open("rsrepro-work")
    (stopped,) = (folder for folder in list_runs(workspace) if folder.checkpoint.exists())
    steps = []
    train_cohort(workspace, [stopped.spec()], Resources(), lambda: True, lambda _, step, *rest: steps.append(step))
    assert steps == [6]

    options = LaunchOptions(devices=["cpu"], jobs=1)
    summary = api.ablate("study.yaml", seeds=2, models=[model], options=options)
    assert [run.state for run in summary.runs] == ["done", "done"]
    assert summary.runs[1].folder == stopped
    expected, result = RunFolder(project / "finished" / "runs" / stopped.id).result(), stopped.result()
    assert result.history[0] == expected.history[0]
    assert result.history[1].train_loss == pytest.approx(expected.history[1].train_loss, rel=1e-4)
    assert result.history[1].val_loss == pytest.approx(expected.history[1].val_loss, rel=1e-4)


def check_merging(project, count):
    before = contents(project / "finished")
    assert f"Added {count} runs" in rsrepro("merge", "finished", "--workspace=merged").output
    assert contents(project / "finished") == before
    assert {run.state for _, runs in api.status(workspace="merged") for run in runs} == {"done"}


def check_opening(project):
    """Only the format's number changes, so a kill can lose nothing."""
    before = contents(project / "rsrepro-work")
    Workspace.open("rsrepro-work")
    assert contents(project / "rsrepro-work") == before | {Path("format-version"): b"%d\n" % FORMAT_VERSION}


def test_a_workspace_of_format_1(tmp_path, monkeypatch):
    monkeypatch.delenv("RSREPRO_WORKSPACE", raising=False)
    files = {"block_py": BLOCK, "study_yaml": STUDY_1, "net_yaml": NETWORK.replace("reg_max: 4", "")}
    project = write_project(FORMAT_1, SESSION.format(training=TRAINING_1), tmp_path, **files)
    monkeypatch.chdir(project)
    check_opening(project)
    for model in (FULL, "net.yaml"):  # That format did not record whose code it was.
        with pytest.raises(api.UserError, match="rsrepro trust"):
            api.predict(model, "scenes")
        api.trust(model)
    check_commands(project, 3, [(f"--paper=study.yaml --model=yolov8n --model={FULL} --model=net.yaml", 3)])
    check_resuming(project, FULL)
    check_merging(project, 4)


def test_a_workspace_of_format_2(tmp_path, monkeypatch):
    monkeypatch.delenv("RSREPRO_WORKSPACE", raising=False)
    studies = {"study_yaml": f"{STUDY_2}control: true", "tuned_yaml": f"{STUDY_2}weights: first.safetensors"}
    session = SESSION.format(training=TRAINING_2)
    project = write_project(FORMAT_2, session, tmp_path, block_py=BLOCK, net_yaml=NETWORK, **studies)
    monkeypatch.chdir(project)
    check_opening(project)
    check_commands(project, 5, [("--paper=study.yaml", 3), ("--paper=tuned.yaml", 2)])
    check_resuming(project, "control")
    check_merging(project, 6)
