import pytest

from rsrepro.reports.gather import list_experiments
from rsrepro.runs.requests import save_request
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


@pytest.mark.parametrize(
    ("change", "folder"),
    [
        ("recipe", "ffr/lr0=0.1"),
        ("precision", "ffr/amp=false"),
        ("split", "ffr/split=other"),
        ("version", "ffr/training-version=0"),
    ],
)
def test_what_differs_in_meaning_is_never_averaged(workspace, change, folder):
    options = {"models": ["yolov8n"], "seeds": 2}
    first = ask(workspace, "ffr", **options)
    if change == "split":
        options["datasets"] = [add_split(workspace, "nwpu", seed=1, name="other").name]
    second = ask(
        workspace, "ffr", **options, settings={"lr0": 0.1} if change == "recipe" else {}, cuda=change != "precision"
    )
    if change == "version":
        second = save_request(workspace, first.replace(version=0))
    for request, map50 in ((first, 0.5), (second, 0.7)):
        for spec in request.run_specs():
            finish(workspace, request, spec, map50=map50)
    chapters = reading.report(workspace).chapters
    means = [reading.table(workspace, "table-3", each).column("mAP50 (%)")[0] for each in (folder, "ffr")]
    assert means == ["70.0 ± 0.0", "50.0 ± 0.0"]
    assert chapters[0].tables[0].title == f"{chapters[1].tables[0].title} ({folder[4:]})"


def test_no_command_is_offered_that_would_train_on_another_split(workspace):
    ask(workspace, "ffr", ablation=True)
    add_split(workspace, "nwpu", seed=1)
    table = reading.report(workspace).chapters[0].tables[0]
    assert "now belongs to another split" in table.caveats
    assert not table.commands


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


def test_runs_under_another_cap_on_detections_are_kept_apart(workspace, tmp_path):
    add_split(workspace, "nwpu", most_objects=500)
    (tmp_path / "s.yaml").write_text("datasets: [nwpu]\nmodules: [fapd]\nrecipe: {epochs: 1}")
    for settings in ({}, {"max_det": 300}):
        fabricate(workspace, tmp_path / "s.yaml", seeds=1, settings=settings)
    chapters = reading.report(workspace).chapters
    assert [(each.folder.name, "detections binds" in each.tables[0].caveats, each.progress) for each in chapters] == [
        ("max_det=300", True, ""),
        ("s", False, ""),
    ]


def test_a_swept_value_may_equal_the_modules_own_but_not_another(workspace, tmp_path):
    (tmp_path / "s.yaml").write_text(
        "datasets: [nwpu]\nmodules: [se]\nrecipe: {epochs: 1}\nsweep: {se.reduction: [16, 8]}"
    )
    request = fabricate(workspace, tmp_path / "s.yaml", seeds=1)
    _, full, first, second = request.run_specs()
    for spec in (full, first):
        finish(workspace, request, spec, weights_sha256="a" * 64)
    assert not list_experiments(workspace)[0].equal_weights
    finish(workspace, request, second, weights_sha256="a" * 64)
    assert len(list_experiments(workspace)[0].equal_weights) == 1


def test_a_control_or_a_sweep_can_be_added_to_an_experiment(workspace, tmp_path):
    for text in ("", "control: true\nsweep: {lr0: [0.01, 0.001]}"):
        (tmp_path / "s.yaml").write_text(f"datasets: [nwpu]\nmodules: [fapd]\nrecipe: {{epochs: 1}}\n{text}\n")
        fabricate(workspace, tmp_path / "s.yaml", seeds=2)
    (experiment,) = list_experiments(workspace)
    assert len(experiment.all_runs) == 8  # The sweep's first row is the full model's run.
    assert not experiment.equal_weights
    reading.report(workspace)
    assert reading.table(workspace, "sweep-lr0-nwpu").column("n") == ["2", "2"]
