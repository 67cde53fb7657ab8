from itertools import permutations

import pytest

from rsrepro.reports.gather import list_experiments
from rsrepro.runs.requests import save_request
from rsrepro.studies.request import Request
from rsrepro.studies.write import new_study, write_comparison
from tests.reports import reading
from tests.reports.fabricate import add_split, ask, fabricate, finish, make_workspace

PAIR = ["yolov8n", "ffr-yolo"]


@pytest.fixture
def workspace(tmp_path):
    return make_workspace(tmp_path / "work", "nwpu")


def test_requests_that_share_a_setting_add_up(workspace):
    fabricate(workspace, "ffr", models=PAIR, seeds=3)
    fabricate(workspace, "ffr", ablation=True, seeds=1)
    add_split(workspace, "dior")
    fabricate(workspace, "ffr", datasets=["dior"], models=PAIR, seeds=2)
    (experiment,) = list_experiments(workspace)
    counts = {key: len(row.runs) for key, row in experiment.rows.items()}
    assert counts["ffr-yolo", "nwpu"] == 3
    assert counts["yolov8n+fapd", "nwpu"] == 1
    assert counts["ffr-yolo", "dior"] == 2
    assert len(experiment.all_runs) == 16


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_an_experiment_holds_every_request_that_fits_it_in_any_order(workspace, order):
    add_split(workspace, "dior")
    add_split(workspace, "nwpu", name="other", seed=1)
    commands = [(["dior", "other"], 1), (["dior", "nwpu"], 1), (["dior"], 3)]
    for datasets, seeds in (commands[index] for index in order):
        fabricate(workspace, "ffr", datasets=datasets, models=PAIR, seeds=seeds, settings={"epochs": 1})
    assert [len(each.runs("ffr-yolo", "dior").done) for each in list_experiments(workspace)] == [3, 3]


@pytest.mark.parametrize("change", ["recipe", "precision", "split", "split of the same name", "version"])
def test_what_differs_in_meaning_is_never_averaged(workspace, change):
    options = {"models": ["yolov8n"], "seeds": 2}
    first = ask(workspace, "ffr", **options)
    if change.startswith("split"):
        options["datasets"] = [add_split(workspace, "nwpu", seed=1, name="other" if change == "split" else "nwpu").name]
    second = ask(
        workspace, "ffr", **options, settings={"lr0": 0.1} if change == "recipe" else {}, cuda=change != "precision"
    )
    if change == "version":
        save_request(workspace, second := Request(**first.model_dump() | {"version": 0}))
    for request, map50 in ((first, 0.5), (second, 0.7)):
        for spec in request.run_specs():
            finish(workspace, request, spec, map50=map50)
    chapters = reading.report(workspace).chapters
    means = [reading.table(workspace, "table-3", each.folder.as_posix()).column("mAP50 (%)")[0] for each in chapters]
    assert means == ["70.0 ± 0.0", "50.0 ± 0.0"]
    assert chapters[0].title != chapters[1].title


def test_no_command_is_offered_that_would_train_on_another_split(workspace):
    ask(workspace, "ffr", ablation=True)
    add_split(workspace, "nwpu", seed=1)
    table = reading.report(workspace).chapters[0].main_table
    assert "now belongs to another split" in table.notes[-1]
    assert not table.commands


def test_the_same_comparison_on_another_dataset_does_not_outdate_the_first(workspace):
    add_split(workspace, "dior")
    for datasets, outdated in ((["nwpu"], [False]), (["dior"], [False] * 2), (["nwpu", "dior"], [False, True, True])):
        ask(workspace, write_comparison(workspace, ["yolov8n", "se"], datasets), seeds=1)
        assert [each.is_outdated for each in list_experiments(workspace)] == outdated


def test_an_edited_block_is_reported_apart_and_a_reworded_study_is_not(workspace, tmp_path):
    study, block = new_study(tmp_path / "mine")
    fabricate(workspace, study, ablation=True, seeds=1)
    study.write_text(study.read_text() + "title: New words\n")
    fabricate(workspace, study, ablation=True, seeds=2)
    assert [each.study.title for each in list_experiments(workspace)] == ["New words"]
    block.write_text(block.read_text().replace("SiLU", "ReLU"))
    ask(workspace, study, ablation=True, seeds=2)
    new, old = list_experiments(workspace)
    assert (new.is_outdated, old.is_outdated) == (False, True)
    assert new.folder != old.folder
    assert [len(each.runs("yolov8n+gate", "nwpu").done) for each in (new, old)] == [0, 2]
    assert len(new.runs("yolov8n+fapd", "nwpu").done) == 2


@pytest.mark.parametrize(
    ("paper", "options", "numbers"),
    [
        ("ffr", {"models": PAIR}, "1 3"),
        ("ffr", {"models": [*PAIR, "yolov8n+adown"]}, "1 3 5"),
        ("ffr", {"models": PAIR, "tables": [7]}, "1 7"),
        ("ffr", {"models": ["yolov8n+adown", "ffr-yolo-conv"], "ablation": True}, "1 5 control-nwpu"),
        ("haf", {"ablation": True}, "1 2 4 6"),
    ],
)
def test_only_tables_that_were_asked_for_or_come_free_are_shown(workspace, paper, options, numbers):
    fabricate(workspace, paper, seeds=1, **options)
    assert [table.number for table in list_experiments(workspace)[0].tables] == numbers.split()


def test_models_outside_the_rows_gather_in_one_table(workspace):
    for model in ("yolov8n+sdde", "yolov8n+fapd+sdde"):
        fabricate(workspace, "ffr", models=[model], seeds=1)
    reading.report(workspace)
    table = reading.table(workspace, "table-other-nwpu")
    assert table.column("Model") == ["YOLOv8n", "YOLOv8n + FAPD + SDDE-Module", "YOLOv8n + SDDE-Module"]
    assert table.column("n") == ["missing", "1", "1"]


def looks(workspace):
    """Return each experiment's title and its main table's note, having checked that no two are alike."""
    chapters = reading.report(workspace).chapters
    titles, notes = [each.title for each in chapters], [each.main_table.conditions for each in chapters]
    assert len({each.main_table.title for each in chapters}) == len(chapters)
    assert len(set(titles)) == len(set(notes)) == len({each.folder for each in chapters}) == len(chapters) > 1
    return list(zip(titles, notes, strict=True))


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["recipe: {epochs: 1, fraction: 0.3}", "recipe: {epochs: 2}"], ["fraction=0.3", "epochs=2"]),
        ([f"recipe: {{hsv_h: {value}}}" for value in (0.1, 0.2, 0.3)], ["hsv_h=0.1", "hsv_h=0.2", "hsv_h=0.3"]),
        (["weights: a.pt", "weights: b.pt", ""], ["a.pt", "b.pt", "random weights"]),
        (["baseline: yolo11n", "baseline: yolo11s", ""], ["YOLO11n", "YOLO11s", "YOLOv8n"]),
        (["compare: [yolov5n]", "compare: [yolov6n]", "compare: [ssd]"], ["YOLOv5n", "YOLOv6n", "SSD"]),
    ],
)
def test_an_edited_study_shows_what_was_edited(workspace, tmp_path, texts, words):
    for name in ("a.pt", "b.pt"):
        (tmp_path / name).write_text(name)
    for text in texts:
        (tmp_path / "s.yaml").write_text(f"datasets: [nwpu]\nmodules: [fapd]\n{text}\n")
        ask(workspace, tmp_path / "s.yaml", seeds=1)
    for (title, note), word in zip(reversed(looks(workspace)), words, strict=True):
        assert word in title and word in note


def test_three_versions_of_a_block_or_of_a_split_look_different(workspace, tmp_path):
    study, block = new_study(tmp_path / "mine")
    source = block.read_text()
    for activation in ("SiLU", "ReLU", "GELU"):
        block.write_text(source.replace("SiLU", activation))
        ask(workspace, study, seeds=1)
    assert all(" of gate" in title for title, _ in looks(workspace))
    splits = [add_split(workspace, "nwpu", val_images=count) and ask(workspace, "ffr", seeds=1) for count in (7, 8, 9)]
    for (title, _), request in zip(looks(workspace), reversed(splits), strict=False):
        assert request.splits["nwpu"].id[:6] in title


def test_a_fraction_shows_even_in_a_studys_only_experiment(workspace, tmp_path):
    (tmp_path / "s.yaml").write_text("datasets: [nwpu]\nmodules: [fapd]\nrecipe: {fraction: 0.25}\n")
    ask(workspace, tmp_path / "s.yaml", seeds=1)
    (chapter,) = reading.report(workspace).chapters
    assert all("fraction=0.25" in title for title in (chapter.title, *(table.title for table in chapter.tables)))


def test_runs_under_another_cap_on_detections_are_kept_apart(workspace, tmp_path):
    add_split(workspace, "nwpu", most_objects=500)
    (tmp_path / "s.yaml").write_text("datasets: [nwpu]\nmodules: [fapd]\n")
    for settings in ({}, {"max_det": 300}):
        ask(workspace, tmp_path / "s.yaml", seeds=1, settings=settings)
    assert ["The cap on detections binds" in note for _, note in looks(workspace)] == [True, False]


def test_a_control_or_a_sweep_can_be_added_to_an_experiment(workspace, tmp_path):
    for text in ("", "control: true\nsweep: {lr0: [0.01, 0.001]}"):
        (tmp_path / "s.yaml").write_text(f"datasets: [nwpu]\nmodules: [fapd]\nrecipe: {{epochs: 1}}\n{text}\n")
        fabricate(workspace, tmp_path / "s.yaml", seeds=2)
    (experiment,) = list_experiments(workspace)
    assert len(experiment.all_runs) == 8  # The sweep's first row is the full model's run.
    assert not experiment.equal_weights
    reading.report(workspace)
    assert reading.table(workspace, "table-3").column("n") == ["2", "2"]
