import hashlib
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.kills import make_workspace
from rsrepro.files import write_atomically
from rsrepro.metrics.scores import PROTOCOLS
from rsrepro.records import arrays_checksum, arrays_sha256, write_checksummed
from rsrepro.runs.folder import list_runs
from rsrepro.runs.integrity import checkpoint_steps
from rsrepro.runs.merge import export_results
from rsrepro.runs.requests import SavedRequest, read_request, request_files
from rsrepro.splits.store import has_labels
from rsrepro.studies.write import new_study
from rsrepro.workspace import Workspace
from tests.cli.invoking import rsrepro
from tests.reports.fabricate import ask, finish


def save_tensors(path, value, note=None, size=100):
    arrays, note = {"weight": np.full(size, value, np.float32)}, json.dumps(note or {})
    save_file(arrays, path, {"note": note, "sha256": arrays_checksum(arrays, note)})
    return arrays_sha256(arrays)


def trained(path, seeds, paper="ffr", format_1=False, origin=0, **scores):
    """Fabricate runs with files of their own. Those of format 1 have no detections, which only real scores match."""
    workspace = make_workspace(path)
    request = ask(workspace, paper, ablation=True, datasets=["toy"], seeds=seeds, settings={"epochs": 2})
    for spec in request.run_specs():
        folder, draws = finish(workspace, request, spec, **scores), random.Random(f"{origin}{spec.id}")
        value = draws.random()
        last_sha256 = [save_tensors(folder.weights(protocol), value) for protocol in PROTOCOLS][-1]
        result = folder.result().model_copy(update={"weights_sha256": last_sha256})
        if format_1:
            folder.write("result", result)
        else:
            np.savez(folder.detections("paper"), confidences=np.full(100, value))
            folder.finish(result)
    return workspace


def stopped(folder, steps, run_id=None):
    folder.record_path("result").unlink(missing_ok=True)
    save_tensors(folder.checkpoint, steps, {"counters": {"steps": steps}, "run_id": run_id or folder.id})


def cut(path):
    path.write_bytes(path.read_bytes()[:-50])


def flip(path):
    content = path.read_bytes()
    path.write_bytes(content[:-150] + bytes([content[-150] ^ 1]) + content[-149:])


def merged(source, target):
    """Merge, and check that the source was only read."""
    before = {path: path.lstat().st_mtime_ns for path in source.root.rglob("*")}
    code, output = rsrepro("merge", source.root, "--workspace", target.root)
    assert code == 0, output
    assert {path: path.lstat().st_mtime_ns for path in source.root.rglob("*")} == before
    return output


def contents(folder, pattern="*"):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def tables(root):
    assert rsrepro("report", "--no-figures", "--workspace", root).code == 0
    return contents(root / "report", "table-*") | contents(root / "report", "runs.csv")


def test_merging_adds_runs_and_keeps_the_local_copy_of_those_that_both_have(tmp_path):
    local, other = trained(tmp_path / "local", seeds=1, map50=0.5), trained(tmp_path / "other", seeds=2)
    (other.root / "format-version").write_text("1\n")
    ours, output = contents(local.runs), merged(other, local)
    assert ("Added 8 runs" in output, "Kept the local copy of 8 runs" in output) == (True, True)
    assert ours.items() <= contents(local.runs).items()
    assert all(folder.weights("paper").exists() and folder.cost() for folder in list_runs(local))
    assert "16 done" in rsrepro("status", "--workspace", local.root).output
    assert "Added 0 runs" in merged(other, local)


@pytest.mark.parametrize("format_1", [False, True])
def test_a_damaged_or_foreign_file_keeps_its_run_out_until_a_whole_copy_comes(tmp_path, format_1):
    whole, local = trained(tmp_path / "whole", 1, format_1=format_1), Workspace(tmp_path / "local")
    other = Workspace(shutil.copytree(whole.root, tmp_path / "other"))
    runs = list_runs(other)
    cut(runs[0].weights("paper"))
    flip(runs[1].weights("strict"))
    shutil.copy(runs[7].weights("paper"), runs[2].weights("paper"))
    runs[3].detections("paper").write_bytes(b"PK")
    runs[4].record_path("result").write_text("{}")
    runs[5].write("spec", runs[7].spec())
    runs[6].weights("paper").unlink()
    runs[6].weights("paper").symlink_to(list_runs(whole)[6].weights("paper"))
    output = merged(other, local)
    assert "Added 1 run." in output and all(str(run.path) in output for run in runs[:7])
    assert [folder.id for folder in list_runs(local) if folder.state() != "pending"] == [runs[7].id]
    assert "Added 7 runs" in merged(whole, local)
    assert contents(whole.runs).items() <= contents(local.runs).items()


@pytest.mark.parametrize("format_1", [False, True])
def test_local_damage_is_mended_from_the_same_run_or_replaced_by_another_copy(tmp_path, format_1):
    other = trained(tmp_path / "other", 1, format_1=format_1)
    local = Workspace(shutil.copytree(other.root, tmp_path / "local"))
    runs = list_runs(local)
    cut(runs[0].weights("paper"))
    shutil.copy(runs[7].weights("strict"), runs[1].weights("strict"))
    flip(runs[2].record_path("spec"))
    flip(runs[3].record_path("result"))
    flip(runs[4].record_path("cost"))
    cut(request_files(local)[0])
    assert "Repaired the damaged local files of 3 runs" in merged(other, local)
    assert contents(other.root).items() <= contents(local.root).items()

    separate = trained(tmp_path / "separate", 1, format_1=format_1, origin=1)
    cut(runs[0].weights("paper"))
    export_results(separate, tmp_path / "records")
    assert "Replaced" not in merged(Workspace(tmp_path / "records"), local)
    assert f"whose scores may differ:\n  {runs[0].id}" in merged(separate, local)
    assert [ours.result() == theirs.result() for ours, theirs in zip(runs, list_runs(separate), strict=True)] == [
        True,
        *[False] * 7,
    ]


def test_the_checkpoint_that_is_whole_and_further_on_is_kept(tmp_path):
    other = trained(tmp_path / "other", seeds=1)
    local = Workspace(shutil.copytree(other.root, tmp_path / "local"))
    ours, theirs = list_runs(local), list_runs(other)
    for index, (own_steps, their_steps) in enumerate([(3, 5), (5, 3), (5, 3), (3, 5), (3, 5), (3, 5)]):
        stopped(ours[index], own_steps)
        stopped(theirs[index], their_steps)
    flip(ours[2].checkpoint)
    cut(theirs[3].checkpoint)
    stopped(theirs[4], 5, run_id=theirs[0].id)
    stopped(ours[6], 3)
    stopped(theirs[7], 3)
    with ours[5].lock():
        assert f"in training here:\n  {ours[5].id}" in merged(other, local)
    assert list(map(checkpoint_steps, ours)) == [5, 5, 3, 3, 3, 3, None, None]
    assert [folder.state() for folder in ours[6:]] == ["done"] * 2


def test_pretrained_weights_are_checked_against_their_names_and_consent_stays_behind(tmp_path):
    other, local = trained(tmp_path / "other", seeds=1), Workspace(tmp_path / "local")
    good, bad = (hashlib.sha256(content).hexdigest() for content in (b"good", b"bad"))
    for path in (other.weights / good, other.weights / bad, other.code / "allowed"):
        write_atomically(path, b"good")
    write_atomically(Workspace.open(local.root, create=True).weights / good, b"go")
    assert f"{bad} is not the file" in merged(other, local)
    assert contents(local.weights) == {Path(good): b"good"}
    assert not local.code.exists()


def test_bad_requests_and_splits_are_left_out_and_nothing_is_written_elsewhere(tmp_path):
    other, local = trained(tmp_path / "other", seeds=1), Workspace(tmp_path / "inner" / "local")
    (path,) = request_files(other)
    saved = read_request(path).model_dump()
    for number, change in enumerate(
        [{"table_numbers": ["99"]}, {"splits": {"toy": saved["request"]["splits"]["toy"] | {"id": "../.."}}}]
    ):
        odd = SavedRequest.model_validate(saved | {"request": saved["request"] | change})
        write_checksummed(path.with_stem(str(number) * 16), odd, str(number) * 16)
    cut(path)
    info = other.splits / "toy" / "info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"name": "../../lists"}))
    output = merged(other, local)
    assert "Added 0 runs" in output and len(output.splitlines()) == 6, output
    assert list(contents(tmp_path / "inner")) == [Path("local", "format-version")]


def test_results_only_holds_small_records_and_gives_the_same_tables(tmp_path):
    full, results = trained(tmp_path / "full", seeds=2), tmp_path / "results"
    assert rsrepro("export", results, "--results-only", "--workspace", full.root).code == 0
    assert {path.suffix for path in contents(results)} == {"", ".json", ".txt"}
    assert tables(results) == tables(full.root)
    assert len(tables(results)) > 2


def test_results_only_names_no_location(tmp_path):
    new_study(tmp_path / "study.yaml")
    full, results = trained(tmp_path / "full", seeds=1, paper=tmp_path / "study.yaml"), tmp_path / "results"
    rsrepro("export", results, "--results-only", "--workspace", full.root)
    assert "5 done" in rsrepro("status", "--workspace", results).output
    assert not [path for path, content in contents(results).items() if tmp_path.name.encode() in content]


def test_results_only_merges_both_ways(tmp_path):
    later = trained(tmp_path / "later", seeds=2)
    first = Workspace(shutil.copytree(later.root, tmp_path / "first"))
    for folder in list_runs(first)[:8]:
        shutil.rmtree(folder.path)
    results, reader = Workspace(tmp_path / "results"), make_workspace(tmp_path / "reader")
    rsrepro("export", results.root, "--results-only", "--workspace", first.root)
    assert "Added 8 runs" in rsrepro("merge", later.root, "--workspace", results.root).output
    assert {path.suffix for path in contents(results.root)} == {"", ".json", ".txt"}
    assert not has_labels(results, list_runs(results)[0].spec().split_id)

    rsrepro("merge", results.root, "--workspace", reader.root)
    assert "16 done" in rsrepro("status", "--workspace", reader.root).output
    rsrepro("merge", later.root, "--workspace", reader.root)
    assert all(folder.weights("strict").exists() for folder in list_runs(reader))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["merge", "."], "Did you mean"),
        (["merge", "full"], "both the source and the target"),
        (["merge", "full/format-version"], "is a file"),
        (["export", "full", "--results-only"], "is a full workspace"),
        (["export", "--results-only"], "no results to export"),
        (["export"], "Say what to export"),
        (["export", "--yolo=toy", "--seed=97"], "--onnx"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, words, message):
    make_workspace(tmp_path / "full")
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    code, output = rsrepro(*words, "--workspace=full")
    assert (code, message in output) == (2, True), output
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("layout", "file"), [("yolo", "data.yaml"), ("coco", "annotations/instances_val.json")])
def test_a_split_is_exported_under_the_workspace_by_default(tmp_path, layout, file):
    workspace = make_workspace(tmp_path)
    assert rsrepro("export", f"--{layout}=toy", "--workspace", workspace.root).code == 0
    assert (workspace.exports / f"toy-{layout}" / file).exists()
