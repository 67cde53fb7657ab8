import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from rsrepro.errors import UserError
from rsrepro.reports.folder import LIST_NAME, ReportFolder
from rsrepro.runs.requests import request_files
from rsrepro.workspace import Workspace
from tests.cli import invoking
from tests.reports import reading
from tests.reports.fabricate import ask, fabricate, finish, make_workspace

SHORT = {"epochs": 2}


@pytest.fixture
def workspace(tmp_path):
    workspace = make_workspace(tmp_path / "work", "nwpu")
    for paper in ("ffr", "haf"):
        fabricate(workspace, paper, ablation=True, seeds=2, settings=SHORT)
    return workspace


def rsrepro(*arguments, **environment):
    program = "import sys; sys.modules['torch'] = None; from rsrepro.cli.main import main; main()"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | environment)


def test_the_same_runs_give_the_same_tables_anywhere_and_need_no_torch(workspace, tmp_path):
    reading.report(workspace)
    other = make_workspace(tmp_path / "别处", "nwpu")
    for paper, seeds in (("haf", 2), ("ffr", 2), ("ffr", 1)):
        fabricate(other, paper, ablation=True, seeds=seeds, settings=SHORT)
    done = rsrepro("report", "--no-figures", "--workspace", other.root, PYTHONHASHSEED="1")
    assert done.returncode == 0, done.stderr
    ours, theirs = reading.files(workspace), reading.files(other)
    pages = {f"{paper}/epochs=2/index.html" for paper in ("ffr", "haf")}  # Their commands name the workspace.
    assert {name for name in ours | theirs if ours[name] != theirs[name]} == {*pages, LIST_NAME}


def test_ten_candidates_fit_one_screen_with_the_best_one_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workspace = make_workspace(tmp_path / "rsrepro-work", "nwpu")
    modules = ["se", "cbam", "eca", "p2", "wiou", "nwd", "fapd", "brfm", "sdde", "mwa"]
    Path("s.yaml").write_text(f"datasets: [nwpu]\nrecipe: {{epochs: 1}}\ndesign: one-at-a-time\nmodules: {modules}")
    request = ask(workspace, "s.yaml")
    for spec in request.run_specs():
        noise = random.Random(spec.id).gauss(0, 0.002)
        finish(workspace, request, spec, map50=0.6 + 0.18 * (spec.model.name == "yolov8n+p2") + noise)
    lines = invoking.rsrepro("report", "--no-figures").output.splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80
    assert "YOLOv8n + P2 head, the best of 10 rows, scored 17." in lines[1]
    assert sum(line.startswith("+ ") for line in lines) == 10
    table = reading.table(workspace, "ablation-nwpu")
    assert table.rows[0][:2] == ["Model", "P (%)"]
    assert not list(workspace.report.rglob("*effects*"))
    assert "P2 head, the best of 10 rows" in (workspace.report / "index.html").read_text(encoding="utf-8")


def test_nothing_stale_survives_and_a_users_files_do(workspace):
    folder = workspace.report / reading.report(workspace).chapters[1].folder
    theirs = [workspace.report / "notes.md", workspace.report / "ffr" / "draft" / "table-3.tex"]
    theirs += [folder / "report.pdf", folder / "figures" / "figure-7.png"]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("theirs")
    for path in request_files(workspace):
        path.unlink()
    fabricate(workspace, "ffr", models=["yolov8n"], seeds=2, settings=SHORT)
    reading.report(workspace)
    assert all(path.read_text() == "theirs" for path in theirs)
    assert not (workspace.report / "haf").exists()
    assert "table-3-effects" in reading.names(workspace)  # Finished runs count, whichever request made them.
    assert sum(run["paper"] == "" for run in reading.csv_rows(workspace)) == 16


def test_an_edited_file_stays_and_the_document_takes_the_current_table_from_beside_it(workspace):
    reading.report(workspace)
    table = workspace.report / "ffr/epochs=2/table-3.tex"
    ours = table.read_bytes()
    for path in (table, workspace.report / "index.html"):
        path.write_bytes(path.read_bytes() + b"% mine")
    written = reading.report(workspace)
    assert (table.read_bytes(), written.diverted[table].read_bytes()) == (ours + b"% mine", ours)
    assert written.index.name == "index.new.html"
    assert "{table-3.new.tex}" in table.with_name("report.tex").read_text(encoding="utf-8")
    table.unlink()
    assert table not in reading.report(workspace).diverted
    assert list(table.parent.glob("table-3.*tex")) == [table]


def test_reporting_one_study_leaves_the_others_files_alone(workspace):
    reading.report(workspace)
    folder = ReportFolder(workspace.report)
    folder.write({Path(paper, "epochs=2/figures/old.png"): "a figure" for paper in ("ffr", "haf")})
    before = reading.files(workspace)
    reading.report(workspace, "haf", "strict")
    after = reading.files(workspace)
    assert all(after[name] == content for name, content in before.items() if name.startswith("ffr/"))
    assert "haf/epochs=2/figures/old.png" not in after
    assert "Protocol: strict" in reading.table(workspace, "table-4").text
    assert all(f'href="{paper}/epochs%3D2/index.html"'.encode() in after["index.html"] for paper in ("ffr", "haf"))


def test_a_report_without_figures_keeps_them_only_while_they_hold(workspace, monkeypatch):
    def draw(experiment, folder, _):
        folder.write({experiment.folder / "figures/plot.png": "a figure"})
        return []

    monkeypatch.setattr("rsrepro.reports.figures.draw.draw_figures", draw)
    reading.report(workspace, figures=True)
    fabricate(workspace, "haf", ablation=True, seeds=3, settings=SHORT)
    reading.report(workspace)
    assert [path.parts[-4] for path in workspace.report.rglob("plot.png")] == ["ffr"]


def test_runs_csv_starts_with_the_promised_columns(workspace):
    reading.report(workspace)
    runs = reading.csv_rows(workspace)
    assert ",".join(runs[0]).startswith("paper,dataset,model,seed,precision,recall,map50,map50_95,weights_sha256,")
    assert len({run["weights_sha256"] for run in runs}) == len(runs) == 32


def test_the_methods_describe_what_was_run(workspace):
    methods = reading.report(workspace, "haf").chapters[0].methods
    for words in ("8 models with seeds 96–97", "2 epochs at 640 px", "SGD", "Made-up GPU", "overridden: epochs=2"):
        assert words in methods
    assert "mosaic" not in methods  # It is off for the last ten epochs, and there were two.


def test_mistakes_get_a_plain_message_and_write_nothing(workspace, tmp_path):
    with pytest.raises(UserError, match="It holds ffr and haf"):
        reading.report(workspace, "other.yaml")
    with pytest.raises(UserError, match="nothing to report"):
        reading.report(Workspace.open(tmp_path / "absent"))
    assert not workspace.report.exists()
    assert not (tmp_path / "absent").exists()
