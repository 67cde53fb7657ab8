import pytest

from rsrepro import api
from rsrepro.errors import UserError
from rsrepro.studies.plan import plan
from rsrepro.studies.recipe import parse_settings
from rsrepro.studies.request import Request
from tests.reports.fabricate import add_split, make_workspace


@pytest.fixture
def workspace(tmp_path):
    return make_workspace(tmp_path / "work", "nwpu")


def ask(workspace, *assignments, **options):
    return plan(workspace, "ffr", settings=parse_settings(assignments), **options)


def ids(request):
    return [spec.id for spec in request.run_specs()]


def numbers(request):
    return [table.number for table in request.tables]


def test_an_ablation_is_eight_rows_by_five_seeds_on_the_splits_present(workspace):
    request = ask(workspace, ablation=True)
    assert len(set(ids(request))) == 40
    assert request.seeds == (96, 97, 98, 99, 100)
    assert (numbers(request), request.missing_datasets, request.overrides) == (["3"], ("dior",), {})


def test_in_python_one_value_stands_for_a_list_of_one(workspace):
    def asked(**choices):
        return api.plan("haf", seeds=1, workspace=workspace.root, **choices)

    assert asked(datasets="nwpu", models="yolov8n+se") == asked(datasets=["nwpu"], models=["yolov8n+se"])
    assert asked(tables=4) == asked(tables="4") == asked(tables=[4])
    with pytest.raises(UserError, match="no table 46"):  # And not tables 4 and 6.
        asked(tables="46")


def test_a_run_that_tables_share_is_listed_once(workspace):
    # The ablation's 8, 2 wavelets, 3 downsamplers, 3 fusions, 12 other detectors, the control and the other reading.
    assert len(ids(ask(workspace, seeds=1))) == 30
    assert len(ids(ask(workspace, seeds=1, tables=[3, "5"]))) == 11


def test_a_stored_request_names_the_same_runs_and_no_folder(workspace):
    request = ask(workspace, "epochs=2", models=["fapd+sdde", "ffr-yolo"])
    stored = request.model_dump_json()
    assert ids(Request.model_validate_json(stored)) == ids(request)
    assert str(workspace.root) not in stored and "studies" not in stored


@pytest.mark.parametrize(
    "spellings",
    [
        ("epochs=20", "epochs=20.0", "epochs=2e1", " epochs = 020 "),
        ("lr0=0.01", "lr0=1e-2", "lr0=.010"),
        ("mixup=0", "mixup=0.0", "mixup=-0.0"),
        ("cos_lr=true", "cos_lr=True", "cos_lr=1"),
    ],
)
def test_equal_recipes_hash_equally(workspace, spellings):
    first, *others = (ids(ask(workspace, spelling, tables=[4], seeds=1)) for spelling in spellings)
    assert all(other == first for other in others)
    assert first != ids(ask(workspace, tables=[4], seeds=1))


def test_the_papers_own_value_and_full_precision_are_no_overrides(workspace):
    request = ask(workspace, "epochs=150", "lr0=1e-3", "amp=true", "batch=4").without_amp()
    assert request.overrides == {"batch": 4}
    assert not request.recipe.amp
    # Some cards need this setting, and a cluster's cards cannot be seen when submitting.
    by_hand = ask(workspace, "amp=false")
    assert (by_hand.overrides, by_hand.recipe.amp) == ({}, False)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epoch=3", "Did you mean epochs"),
        ("cache=True", "cached by default"),
        ("patience=50", "no early stop"),
        ("epochs", "KEY=VALUE"),
        ("epochs=", "epochs.*integer"),
        ("epochs=2.5", "epochs.*fractional"),
        ("imgsz=100", "imgsz.*multiple of 32"),
        ("lr0=nan", "lr0.*finite"),
        ("optimizer=auto", "'Adam' or 'AdamW'"),
    ],
)
def test_a_bad_setting_is_named(workspace, assignment, message):
    with pytest.raises(UserError, match=message):
        ask(workspace, assignment)


def test_models_restrict_the_runs_and_strangers_get_a_table(workspace):
    request = ask(workspace, ablation=True, seeds=1, models=["yolov8n+rdlgf+fapd+brfm", "ffr-yolo", "sdde+fapd"])
    assert [spec.model.name for spec in request.run_specs()] == ["ffr-yolo", "yolov8n+fapd+sdde"]
    assert numbers(request) == ["3", "other-nwpu"]
    assert [row.model for row in request.tables[1].rows] == ["yolov8n", "yolov8n+fapd+sdde"]


def test_a_users_dataset_gets_the_rows_and_no_published_figures(workspace):
    add_split(workspace, "mine")
    (table,) = ask(workspace, ablation=True, datasets=["mine"]).tables
    assert (table.number, table.title, len(table.rows)) == ("2-mine", "Ablation on mine", 8)
    assert not any(row.published for row in table.rows)
    assert numbers(ask(workspace, tables=[5], datasets=["mine", "nwpu"])) == ["5", "5-mine"]


def test_the_split_named_after_a_dataset_is_preferred_and_two_never_share_a_table(workspace):
    add_split(workspace, "nwpu", name="nwpu-97", seed=97)
    assert ask(workspace).splits["nwpu"].name == "nwpu"
    assert ask(workspace, datasets=["nwpu-97"]).splits["nwpu"].name == "nwpu-97"
    with pytest.raises(UserError, match="both splits of nwpu"):
        ask(workspace, datasets=["nwpu", "nwpu-97"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tables": [10]}, "no table 10"),
        ({"tables": [2]}, "rsrepro split dior"),
        ({"tables": [2], "datasets": ["nwpu"]}, "tables on nwpu are 3, 4"),
        ({"datasets": ["nwpuu"]}, "no split named"),
        ({"seeds": 0}, "from 1 to 1,000"),
        ({"models": ["fapd+adown"]}, "downsample slot"),
    ],
)
def test_what_cannot_be_run_is_explained(workspace, options, message):
    with pytest.raises(UserError, match=message):
        ask(workspace, **options)


def test_two_files_of_one_name_are_not_taken_for_one_model(workspace, tmp_path):
    for folder, width in (("a", 16), ("b", 32)):
        (tmp_path / folder).mkdir()
        config = f"backbone: [[-1, 1, Conv, [{width}, 3, 2]]]\nhead: [[[0], 1, Detect, [nc]]]\n"
        (tmp_path / folder / "net.yaml").write_text(config)
    first, second = (str(tmp_path / folder / "net.yaml") for folder in "ab")
    assert len(ask(workspace, seeds=1, models=[first, first]).run_specs()) == 1
    with pytest.raises(UserError, match="would both be called"):
        ask(workspace, models=[first, second])
