import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rsrepro import api
from rsrepro.cli.main import _SECTIONS, app
from rsrepro.runs.folder import RunFolder, list_runs
from rsrepro.runs.tries import list_tries
from tests.cli.invoking import rsrepro
from tests.datasets.layouts import put
from tests.reports.fabricate import fabricate, make_workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Two studies that share their baseline, and what commands leave behind."""
    monkeypatch.chdir(tmp_path)
    workspace = make_workspace(Path("rsrepro-work"), "toy")
    for name, module in (("first", "se"), ("second", "cbam")):
        fabricate(workspace, str(put(Path(f"{name}.yaml"), f"datasets: [toy]\nmodules: [{module}]\n")), seeds=2)
    for folder in list_runs(workspace):
        put(folder.weights("strict"), b"0" * 1000)
    put(workspace.cache / "a.pixels", "decoded")
    put(workspace.cache / "written/record", "kept")
    put(list_runs(workspace)[0].path / ".last.safetensors.0123abcd.partial", "cut short")
    put(workspace.datasets / ".unpacking-x1/image.jpg", "cut short")
    return workspace


def files(workspace):
    return {path.relative_to(workspace.root).as_posix() for path in workspace.root.rglob("*") if path.is_file()}


def test_runs_are_listed_with_their_stored_scores_filtered_and_sorted(workspace):
    listed = json.loads(rsrepro("runs", "--json", "--sort", "score").output)
    scores = [RunFolder.of(workspace, run["id"]).result().scores["strict"].map50_95 for run in listed]
    assert [run["map50_95"] for run in listed] == scores == sorted(scores, reverse=True)
    assert len(listed) == 6
    (run,) = api.runs(study="second.yaml", model="yolov8n", dataset="toy", seed=97)
    assert (run.studies, run.split, run.state) == (("first", "second"), "toy", "done")
    assert run.bytes == sum(path.stat().st_size for path in (workspace.runs / run.id).iterdir())
    assert [run.model for run in api.runs(model="*+SE")] == ["yolov8n+se"] * 2
    put(workspace.runs / run.id / "result.json", "{")
    assert "damaged" in rsrepro("runs", "--model", "yolov8n").output
    assert rsrepro("runs", "--study", "third").code == rsrepro("runs", "--dataset", "other").code == 2


def test_a_forgotten_study_leaves_status_and_report_and_its_tries_still_count(workspace):
    tries = list_tries(workspace)
    api.report(figures=False)
    assert rsrepro("forget", "first.yaml").code == 0
    assert [request.study.name for request, _ in api.status()] == ["second"]
    api.report(figures=False)
    assert not (workspace.report / "first").exists()
    assert [run.studies for run in api.runs(model="*+se")] == [(), ()]
    assert "It holds second" in rsrepro("forget", "first").output

    before = files(workspace)
    code, output = rsrepro("clean", "--runs")
    assert (code, output.count("yolov8n+se"), files(workspace)) == (2, 2, before)
    assert rsrepro("clean", "--runs", "--yes").code == 0
    assert {run.model for run in api.runs()} == {"yolov8n", "yolov8n+cbam"}
    assert list_tries(workspace) == tries


def test_clean_frees_only_caches_and_leftovers_unless_asked(workspace):
    put(list_runs(workspace)[0].spare_checkpoint, "of a run that was killed just as it finished")
    before = files(workspace)
    assert rsrepro("clean", "--weights", "--runs", "--dry-run").code == 0
    assert files(workspace) == before
    api.clean()
    assert {Path(name).name for name in before - files(workspace)} == {
        "a.pixels",
        "checkpoint.spare",
        ".last.safetensors.0123abcd.partial",
        "image.jpg",
    }


def test_weights_stay_where_another_study_uses_them_or_starts_from_them(workspace):
    start, other = api.runs(model="*+se")
    put(workspace.runs / start.id / "best.safetensors", "weights")
    fabricate(
        workspace, str(put(Path("third.yaml"), f"datasets: [toy]\nmodules: [se]\nweights: '{start.id}'\n")), seeds=1
    )
    assert list(api.clean(weights=True, study="first").weights) == [workspace.runs / other.id / "last.safetensors"]
    api.forget("first")
    assert [path.name for path in api.clean(runs=True).runs] == [other.id]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no shared locks")
def test_nothing_is_removed_beside_a_worker(workspace):
    before, program = files(workspace), "import pickle, sys; pickle.load(sys.stdin.buffer); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        pickle.dump(workspace, worker.stdin)
        worker.stdin.flush()
        worker.stdout.readline()
        assert api.clean(weights=True).is_busy
        assert files(workspace) == before
        worker.communicate(b"\n")
    assert api.clean().cache


def test_a_kill_leaves_no_run_half_removed(workspace, monkeypatch):
    def killed(path):
        if path.parent == workspace.runs:
            (path / "spec.json").unlink()
            raise KeyboardInterrupt

    api.forget("first")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", killed)
        api.clean(runs=True)
    assert [bool(folder.spec()) for folder in list_runs(workspace)] == [True] * 5
    api.clean()
    assert len(list(workspace.runs.iterdir())) == 5


def test_help_lists_every_command():
    assert {command.name for command in app.registered_commands} <= set(" ".join(_SECTIONS.values()).split())
