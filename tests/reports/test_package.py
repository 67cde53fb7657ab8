"""A study for a reviewer, and results without code."""

import csv
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from rsrepro import api
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.runs.folder import list_runs
from rsrepro.runs.requests import save_request
from rsrepro.runs.stages import plan_screen
from rsrepro.runs.tries import list_tries
from rsrepro.workspace import Workspace
from tests.cli.invoking import rsrepro
from tests.datasets.layouts import put
from tests.reports.fabricate import fabricate, finish, make_workspace
from tests.training.helpers import tiny_yaml

BLOCKS = '''"""SECRET docstring"""
import os
from pathlib import Path
from torch import nn
from helper import kernel
class Gate(nn.Conv2d):  # SECRET comment
    def __init__(self, c):
        size = kernel(Path(__file__).with_name("size.txt").read_text(), os.environ.get("TOKEN"))
        super().__init__(c, c, size, padding="same")
class SECRETNextPaper(nn.Module):
    pass
'''
STUDY = """# SECRET comment
title: "1"
notes: [other.yaml]
datasets: [toy]
baseline: {folder}/tiny.yaml
recipe: {{epochs: 1, imgsz: 64, batch: 8}}
design: one-at-a-time
modules:
  gate: {{insert_after: 0, file: {folder}/blocks.py, class: Gate}}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A study whose code lies outside its folder, and is named by its full path."""
    library = tmp_path / "SECRET-user/library"
    put(library / "blocks.py", BLOCKS)
    put(library / "helper.py", "def kernel(text, token):  # SECRET\n    return int(text)\n")
    put(library / "size.txt", "3")
    put(library / "tiny.yaml", Path(tiny_yaml(library)).read_text() + "\n# SECRET")
    put(tmp_path / "SECRET-user/paper/mine.yaml", STUDY.format(folder=library))
    put(tmp_path / "SECRET-user/paper/other.yaml", "a: SECRET")
    monkeypatch.chdir(tmp_path / "SECRET-user/paper")
    monkeypatch.setenv("TOKEN", "SECRET")
    return library


def secrets(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if re.search(rb"(?i)secret", path.read_bytes() + bytes(path.relative_to(folder)))]


def tables(folder, pattern="ablation-*.csv"):
    found = {path.relative_to(folder): path.read_text() for path in Path(folder).rglob(pattern)}
    assert found
    return found


def without_speed(path):
    """Read a table without its FPS, which differs each time that it is measured."""
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [{title: cell for title, cell in row.items() if title != "FPS"} for row in csv.DictReader(file)]


def test_a_reviewer_who_follows_the_readme_gets_equal_tables(tmp_path, project):
    write_scenes(tmp_path / "data", 12)
    groups = put(tmp_path / "groups.csv", "00000,SECRET patient\n00001,SECRET patient\n")
    api.split("toy", tmp_path / "data", groups=groups)
    assert rsrepro("ablate", "--study", "mine.yaml", "--seeds", 1, "--jobs", 1).code == 0
    api.report(figures=False)
    code, output = rsrepro("export", tmp_path / "out", "--study", "mine.yaml", "--with-weights")
    assert (code, "code/blocks.py: Gate\n" in output, "Warning" in output) == (0, True, False), output
    assert not secrets(tmp_path / "out")
    ours = tables("rsrepro-work/report")
    assert tables(tmp_path / "out/tables") == ours

    shutil.copytree(tmp_path / "out", tmp_path / "reviewer")
    scores = {run.id: run.map50_95 for run in api.runs()}
    with chdir(tmp_path / "reviewer"):
        shutil.rmtree(project)
        for line in re.findall(r"(?m)^    rsrepro (.*)", Path("README.md").read_text()):
            code, output = rsrepro(*shlex.split(line.replace("PATH", str(tmp_path / "data"))))
            assert code == 0, (line, output)
        assert tables("rsrepro-work/report") == ours
        assert without_speed("again/report/mine/ablation-toy.csv") == without_speed("tables/mine/ablation-toy.csv")
        assert {run.id: run.map50_95 for run in api.runs(workspace="again")} == scores
        trained = [
            {run.result().weights_sha256 for run in list_runs(Workspace(Path(w)))} for w in ("again", "rsrepro-work")
        ]
        assert trained[0] == trained[1]
        api.trust("tiny.yaml")
        api.predict("tiny.yaml", tmp_path / "data/JPEGImages/00000.jpg")


def test_a_study_without_detections_rebuilds_the_same_tables(tmp_path):
    write_scenes(tmp_path / "data", 12)
    text = f"datasets: [toy]\nbaseline: {tiny_yaml(tmp_path)}\nrecipe: {{epochs: 1, imgsz: 64, batch: 8}}\n"
    put(tmp_path / "mine.yaml", text + "modules: [giou]\ncolumns: [map50, ap75, ap_tiny]\nsizes: ai-tod\n")
    with chdir(tmp_path):
        api.split("toy", "data")
        assert rsrepro("ablate", "--study", "mine.yaml", "--seeds", 1, "--jobs", 1).code == 0
        assert rsrepro("export", "small", "--study", "mine.yaml", "--no-detections").code == 0
        api.report(figures=False)
    assert any(tmp_path.glob("rsrepro-work/runs/*/*.npz"))
    assert not any(tmp_path.glob("small/**/*.npz"))
    assert "eval" not in (tmp_path / "small/README.md").read_text()
    api.report(figures=False, workspace=tmp_path / "small/rsrepro-work")
    assert tables(tmp_path / "small/rsrepro-work/report") == tables(tmp_path / "rsrepro-work/report")


def test_other_studies_and_earlier_versions_stay_behind_and_still_count(tmp_path, project):
    workspace, study = make_workspace(Path("rsrepro-work"), "toy", "SECRET-data"), Path("mine.yaml").read_text()
    put(Path("SECRET.yaml"), "datasets: [toy, SECRET-data]\nmodules: [se]\n")
    fabricate(workspace, "SECRET.yaml", seeds=2)
    put(Path("mine.yaml"), study + "  secret: {insert_after: 1, class: se}\n")
    fabricate(workspace, "mine.yaml", seeds=2)
    put(Path("mine.yaml"), study)
    api.report(figures=False)
    package = api.export_study("mine.yaml", tmp_path / "out")
    assert (package.runs, secrets(package.folder)) == (4, [])
    assert tables(package.folder / "tables/mine") == tables("rsrepro-work/report/mine")
    on_toy = [each for each in list_tries(workspace) if each.dataset == "toy"]
    assert list_tries(Workspace(package.folder / "rsrepro-work")) == on_toy
    with pytest.raises(api.UserError, match="already holds"):
        api.export_study("mine.yaml", tmp_path / "out")

    api.export_results(tmp_path / "one", study="SECRET")
    assert {run.studies for run in api.runs(workspace=tmp_path / "one")} == {("SECRET",)}
    assert "every study: SECRET and mine" in rsrepro("export", tmp_path / "all", "--results-only").output


def test_a_screen_and_a_confirmation_go_with_their_study_and_are_asked_for_again(tmp_path, project):
    workspace = make_workspace(Path("rsrepro-work"), "toy")
    put(Path("mine.yaml"), Path("mine.yaml").read_text() + "  se:\n")
    confirmation = api.plan("mine.yaml", models=["gate"], seeds=2, confirm=True)
    for request in (plan_screen(workspace, "mine.yaml"), confirmation):
        for spec in (request := save_request(workspace, request)).run_specs():
            finish(workspace, request, spec)
    api.report(figures=False)
    package = api.export_study("mine.yaml", tmp_path / "out")
    for pattern in ("screen-*.csv", "comparison-*.csv"):
        assert tables(package.folder / "tables", pattern) == tables(workspace.report, pattern)
    readme = (package.folder / "README.md").read_text()
    assert "rsrepro screen --study mine.yaml" in readme
    models = re.findall(r"--model (\S+)", readme)
    with chdir(package.folder):
        assert (
            api.plan("mine.yaml", models=models, seeds=2, confirm=True, workspace="again").seeds == confirmation.seeds
        )
    api.forget("mine")
    assert not api.status()


def test_results_hold_no_source_and_give_the_same_tables(tmp_path, project):
    workspace = make_workspace(Path("rsrepro-work"), "toy")
    fabricate(workspace, "mine.yaml", seeds=2)
    api.export_results(results := tmp_path / "results")
    assert not secrets(results)
    assert not any(
        b"Conv2d" in path.read_bytes() or b'"Detect",[' in path.read_bytes() for path in results.rglob("*.json")
    )
    for place in (workspace.root, results):
        api.report(figures=False, workspace=place)
    assert tables(results / "report") == tables(workspace.report)

    # Code comes back with a full workspace, and leaves an export that an earlier release wrote.
    api.merge(results, workspace=tmp_path / "reader")
    api.merge(workspace.root, workspace=tmp_path / "reader")
    shutil.copytree(workspace.runs, results / "runs", dirs_exist_ok=True)
    assert len(secrets(tmp_path / "reader/runs")) == len(secrets(results)) == 2
    api.export_results(results)
    assert not secrets(results)


@pytest.mark.parametrize("with_weights", [False, True])
def test_a_fork_and_pretrained_weights_are_exported(tmp_path, project, with_weights):
    put(project / "my-fork/ultralytics/nn/tasks.py", "class Own: pass\n")
    for name in ("my-fork/ultralytics/cfg/models/v8/inside.yaml", "my-fork/beside.yaml", "my-fork/SECRET.yaml"):
        put(project / name, (project / "tiny.yaml").read_text() + f"\nname: {len(name)}")
    put(project / "start.pt", "weights")
    rows = f"[yolov8n, inside.yaml, {project}/my-fork/beside.yaml+stock-loss]"
    put(
        Path("mine.yaml"),
        f"datasets: [toy]\nfork: ../library/my-fork\nweights: ../library/start.pt\ndesign: comparison\nrows: {rows}",
    )
    fabricate(make_workspace(Path("rsrepro-work"), "toy"), "mine.yaml", seeds=1)
    package = api.export_study("mine", tmp_path / "out", with_weights=with_weights)
    assert (package.runs, secrets(package.folder), package.warnings) == (3, [], ())
    assert "the whole fork" in package.code["my-fork/"]
    assert (package.folder / "weights/start.pt").exists() == with_weights
    api.report(figures=False, workspace=package.folder / "rsrepro-work")
    assert tables(package.folder / "tables", "comp*.csv") == tables(package.folder / "rsrepro-work/report", "comp*.csv")
