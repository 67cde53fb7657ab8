"""The report follows the study file: its paths stay, its content changes, and nothing is trained."""

import re
import shlex
from pathlib import Path

import pytest

from rsrepro import api
from rsrepro.errors import UserError
from rsrepro.runs.requests import save_request
from rsrepro.studies.load import load_study
from rsrepro.studies.write import new_study
from tests.cli.invoking import rsrepro
from tests.reports import reading
from tests.reports.fabricate import add_split, fabricate, finish, make_workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RSREPRO_WORKSPACE", raising=False)
    return make_workspace(tmp_path / "rsrepro-work", "ssdd", "nwpu")


def write(text="", path="s.yaml", datasets="[ssdd]", modules="[se, p2]", epochs=1):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"datasets: {datasets}\nmodules: {modules}\nrecipe: {{epochs: {epochs}}}\n{text}\n")
    return path


def names_in_latex(workspace, pattern):
    paths = (path for path in workspace.report.glob(pattern) if path.stem != "report")
    return {path: re.findall(r"\\caption\{.*", path.read_text(encoding="utf-8"))[:1] for path in paths}


def test_paths_labels_and_captions_survive_a_round_of_review(workspace):
    fabricate(workspace, write("compare: [yolov5n]"), seeds=2)
    reading.report(workspace)
    before = names_in_latex(workspace, "s/*.tex")
    assert before[workspace.report / "s/ablation-ssdd.tex"] == [
        r"\caption{Ablation on ssdd.}\label{tab:s:ablation-ssdd}"
    ]
    text = "compare: [yolov5n, rtdetr-l]\nsweep: {lr0: [0.1, 0.2]}"
    fabricate(workspace, write(text, datasets="[nwpu, ssdd]", epochs=2), seeds=2)
    add_split(workspace, "ssdd", name="ssdd-official", seed=1)
    fabricate(workspace, "s.yaml", datasets=["ssdd-official"], seeds=1)
    assert len(reading.report(workspace).chapters) == 1
    assert before.items() < names_in_latex(workspace, "s/*.tex").items()
    table = reading.table(workspace, "comparison-ssdd")
    assert "RT-DETR-l" in table.column("Model") and "2 epochs" in table.text
    assert reading.table(workspace, "comparison-ssdd-official").column("n") == ["1"] * 4
    assert not [path for path in (workspace.report / "s").iterdir() if path.is_dir()]


def test_an_edit_changes_the_tables_with_no_training_command(workspace):
    fabricate(workspace, write(datasets="[ssdd, nwpu]"), seeds=2)
    reading.report(workspace)
    write(
        """compare: {se: Theirs, yolov5n: Old}
labels: {p2+se: SS-YOLO (ours)}
captions: {ablation-ssdd: Ablation of SS-YOLO.}
columns: {map50_95: AP, params: ""}
quoted: {ssdd: {CRTransSar: {map50_95: 99.0, params: 1, cite: xia2022}}}"""
    )
    chapter = reading.report(workspace).chapters[0]
    assert not list(workspace.report.rglob("*nwpu*"))
    ablation, comparison = (reading.table(workspace, f"{name}-ssdd") for name in ("ablation", "comparison"))
    assert ablation.text.startswith("Ablation of SS-YOLO.\n")
    assert ablation.rows[0] == ["Model", "SE", "P2 head", "AP", "Param (M)"]
    assert ablation.column("Model") == ["YOLOv8n", "Theirs", "YOLOv8n + P2 head", "SS-YOLO (ours)"]
    assert comparison.column("Model") == ["CRTransSar [xia2022]", "YOLOv8n", "Theirs", "Old", "SS-YOLO (ours)"]
    assert comparison.column("n") == ["–", "2", "2", "missing", "2"]
    assert comparison.rows[1][1:3] == ["99.0", "1"] and not {"99.0", "1"} & set(comparison.bold)
    assert r"CRTransSar~\cite{xia2022}" in (workspace.report / "s/comparison-ssdd.tex").read_text()
    assert "CRTransSar" not in reading.table(workspace, "comparison-ssdd-gains").text
    assert "SS-YOLO (ours) scored" in chapter.summary[0] and "of mAP50:95" in chapter.summary[0]
    assert all(len(table.notes_below) <= 3 for table in chapter.tables)


def test_an_edited_block_empties_its_rows_and_its_runs_become_history(workspace):
    study, block = new_study("mine")
    fabricate(workspace, study, seeds=1)
    block.write_text(block.read_text().replace("SiLU", "ReLU") + "\nraise SystemExit('The report ran this.')\n")
    (chapter,) = reading.report(workspace).chapters
    assert reading.table(workspace, "ablation-nwpu").column("n") == ["1", "missing", "1", "missing"]
    assert "1 earlier version" in chapter.history
    _, earlier = reading.report(workspace, history=True).chapters
    assert earlier.tables[0].title == "Ablation on nwpu (earlier version 1: an earlier Gate)"
    assert reading.table(workspace, "ablation-nwpu", "mine/history/1").column("n") == ["1"] * 4
    assert {run["folder"] for run in reading.csv_rows(workspace)} == {"mine", "mine/history/1"}
    reading.report(workspace)
    assert not (workspace.report / "mine/history").exists()


def test_an_edited_recipe_leaves_no_old_number_and_takes_over_a_trial_with_it(workspace):
    fabricate(workspace, write(), seeds=1)
    fabricate(workspace, "s.yaml", seeds=2, settings={"epochs": 2})
    write(epochs=3)
    reading.report(workspace)
    assert set(reading.table(workspace, "ablation-ssdd", "s").column("n")) == {"missing"}
    assert set(reading.table(workspace, "ablation-ssdd", "s/epochs=2").column("n")) == {"2"}
    write(epochs=2)
    reading.report(workspace)
    assert set(reading.table(workspace, "ablation-ssdd").column("n")) == {"2"}


def test_the_stored_form_stands_where_the_file_is_gone_or_broken(workspace):
    fabricate(workspace, write(), seeds=1)
    write("labels: {se: Mine}")
    reading.report(workspace)
    before = reading.files(workspace)
    write("columns: [map5]")
    assert "Did you mean map50?" in rsrepro("report", "--no-figures").output
    assert rsrepro("report", "--no-figures", "--study", "s.yaml").code == 2
    Path("s.yaml").unlink()
    assert not reading.report(workspace, "s.yaml").chapters[0].warnings
    assert reading.files(workspace)["s/ablation-ssdd.tex"] == before["s/ablation-ssdd.tex"]
    reading.report(workspace, write("labels: {se: Moved}", "elsewhere/s.yaml"))
    assert "Moved" in reading.table(workspace, "ablation-ssdd").text


def test_a_second_file_of_one_name_never_takes_the_firsts_paths(workspace):
    for path, modules in (("a/s.yaml", "[se]"), ("b/s.yaml", "[p2]"), ("a/s.yaml", "[se]")):
        fabricate(workspace, write(path=path, modules=modules), seeds=1)
    reading.report(workspace)
    assert [reading.table(workspace, "ablation-ssdd", name).rows[0][1] for name in ("s", "b-s")] == ["SE", "P2 head"]


def test_comparisons_keep_apart_and_their_suggested_commands_ask_for_their_runs(workspace, tmp_path, monkeypatch):
    for folder in ("a", "b"):
        Path(folder).mkdir()
        Path(folder, "best.pt").write_text(folder)
    choices = [{}, {"weights": "a/best.pt"}, {"weights": "b/best.pt"}, {"datasets": ["nwpu"]}]
    asked = set()
    for choice in choices:
        options = {"datasets": ["ssdd"], "seeds": 2, "settings": {"epochs": 1}} | choice
        request = save_request(workspace, api.plan_comparison("yolov8n", ["se"], **options))
        finish(workspace, request, request.run_specs()[0])
        asked |= {spec.id for spec in request.run_specs()}
    monkeypatch.chdir(tmp_path / "a")
    chapters = reading.report(workspace).chapters
    assert len({each.title for each in chapters}) == 3 and not [
        each for each in chapters if re.search("[0-9a-f]{6}", each.title)
    ]
    assert [group[0].name for group in chapters[0].results] == ["comparison-ssdd", "comparison-nwpu"]
    suggested = set()
    monkeypatch.setattr("rsrepro.cli.display.train_here", lambda _, request, __: suggested.update(request.run_specs()))
    for command in (command for each in chapters for group in each.results for command in group[0].commands):
        assert rsrepro(*shlex.split(command)[1:]).code == 0
    assert {spec.id for spec in suggested} == asked


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("labels: {cbam: X}", "labels.cbam: No row has this model"),
        ("labels: {se: X, p2: X}", "Another model has the label"),
        ("labels: {se: YOLO11n (ours)}", "names YOLO11n"),
        ("columns: [ap_tiny]", "Unknown column 'ap_tiny'"),
        ("sizes: {tiny: [16, 8]}", "Expected ai-tod"),
        ("quoted: {dior: {A: {map50: 90}}}", "Unknown dataset 'dior'"),
        ("quoted: {ssdd: {A: {map50: 0.97}}}", "read in percent"),
        ("quoted: {ssdd: {A: {map50: 97, cite: 'a}b'}}}", "BibTeX keys"),
        ("figures: [{kind: radar, images: [a.jpg]}]", "Only a figure of detections"),
    ],
)
def test_mistakes_in_what_to_report_are_named(workspace, text, words):
    with pytest.raises(UserError, match=words):
        load_study(write(text))


def test_a_caption_for_no_table_is_pointed_out(workspace):
    fabricate(workspace, write("captions: {ablation-sdd: X}"), seeds=1)
    assert "Did you mean ablation-ssdd?" in reading.report(workspace).chapters[0].warnings[0]
