from pathlib import Path

import pytest

from rsrepro.api._trained import _find_run
from rsrepro.errors import UserError
from rsrepro.runs.find import find_run
from tests.reports.fabricate import ask, diverge, fabricate, finish, make_workspace

FULL_MODEL = {"ablation": True, "seeds": 3, "models": ["ffr-yolo"]}


def test_a_name_means_the_lowest_finished_seed_and_not_the_best(tmp_path):
    workspace = make_workspace(tmp_path, "nwpu")
    request = ask(workspace, "ffr", **FULL_MODEL)
    first, second, third = request.run_specs()
    with pytest.raises(UserError, match="no finished run"):
        find_run(workspace, "ffr-yolo")
    diverge(workspace, first)
    finish(workspace, request, second, map50=0.5)
    finish(workspace, request, third, map50=0.9)
    assert find_run(workspace, "RDLGF+fapd+brfm").id == second.id
    assert find_run(workspace, "ffr-yolo", seed=98).id == find_run(workspace, third.id[:6]).id == third.id
    with pytest.raises(UserError, match="These models have one: ffr-yolo"):
        find_run(workspace, "haf-yolo")
    with pytest.raises(UserError, match=second.id):
        find_run(workspace, "ffr-yolo", seed=96)


def test_a_choice_of_split_or_recipe_is_left_to_the_user(tmp_path):
    workspace = make_workspace(tmp_path, "nwpu", "dior")
    fabricate(workspace, "ffr", **FULL_MODEL)
    with pytest.raises(UserError, match="several runs"):
        find_run(workspace, "ffr-yolo")
    assert find_run(workspace, "ffr-yolo", dataset="dior").seed == 96
    fabricate(workspace, "ffr", **FULL_MODEL, settings={"epochs": 2})
    with pytest.raises(UserError, match=r"on dior, seed 96\) epochs=2\b"):
        find_run(workspace, "ffr-yolo", dataset="dior")


def test_a_run_goes_by_the_name_that_the_report_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workspace = make_workspace("work", "d")
    study = "datasets: [d]\nmodules: {{{}: {{class: se, options: {{reduction: {}}}}}}}"
    runs = {}
    for reduction in (4, 8):
        Path("s.yaml").write_text(study.format("mine", reduction))
        runs[reduction] = fabricate(workspace, "s.yaml", seeds=1).run_specs()[-1].id
    assert _find_run(workspace, "yolov8n+mine").id == runs[8]
    Path("s.yaml").write_text(study.format("gate", 4))
    assert _find_run(workspace, "yolov8n+gate").id == runs[4]
