"""Packing and folding in, on fabricated runs."""

import shutil
import zipfile

import pytest

from benchmarks import contribute
from rsrepro.errors import UserError
from rsrepro.runs.folder import list_runs
from rsrepro.runs.merge import export_results, merge
from rsrepro.splits.info import find_split
from rsrepro.studies.plan import plan
from rsrepro.workspace import Workspace
from tests.reports.fabricate import add_split, ask, fabricate, finish, make_workspace

FIRST = {"tables": ["3"], "models": contribute.ITEMS[0].models, "settings": {"epochs": 1}}


def test_every_item_can_be_planned_and_trains_what_it_names(tmp_path):
    workspace, seen, new = make_workspace(tmp_path, "nwpu"), set(), []
    for item in contribute.ITEMS:
        request = plan(workspace, item.paper, tables=item.tables, models=item.models, datasets=["nwpu"], seeds=1)
        specs = {spec.id: spec.model.name for spec in request.run_specs()}
        new.append(sorted(name for run_id, name in specs.items() if run_id not in seen))
        seen |= specs.keys()
    assert [len(names) for names in new] == [2, 2, 3, 6, 6]
    assert "yolo11n" in new[2] and any("control" in name for name in new[2])


def test_archives_hold_only_new_runs_and_the_leaking_split_goes_once_the_first_item_is_complete(tmp_path, monkeypatch):
    old, results = make_workspace(tmp_path / "old"), Workspace(tmp_path / "results")
    add_split(old, "nwpu", grouped=False)
    fabricate(old, "ffr", seeds=1, **FIRST)
    export_results(old, results.root)
    work, archive = make_workspace(tmp_path / "work"), tmp_path / "new.zip"
    grouped = add_split(work, "nwpu", grouped=True)
    merge(results, work)
    request = ask(work, "ffr", **FIRST)

    def contributed(specs):
        for spec in specs:
            folder = finish(work, request, spec)
            folder.weights("paper").write_text("weights")
            folder.detections("paper").write_text("detections")
            folder.finish(folder.result())
        contribute.pack(work, results, archive)
        with zipfile.ZipFile(archive) as packed:
            names = packed.namelist()
        assert sum(name.endswith("result.json") for name in names) == len(specs)
        contribute.add(archive, results)
        return [run.spec().split_id == grouped.id for run in list_runs(results)]

    assert sorted(contributed(request.run_specs()[:4])) == [False] * 2 + [True] * 4
    assert contributed(request.run_specs()[4:]) == [True] * 10
    assert find_split(results, "nwpu").id == grouped.id
    assert (len(list(results.runs.glob("*/*.npz"))), list(results.runs.glob("*/*.safetensors"))) == (10, [])
    assert len(list(results.report.glob("ffr/**/table-3.md"))) == 1

    shutil.rmtree(results.requests)
    contribute.pack(work, results, archive)
    monkeypatch.setattr(contribute, "PUBLISHED", results.root)
    with pytest.raises(UserError, match="reduced study"):
        contribute.add(archive, results)
