"""Studies of other baselines, edits, forks and pretrained weights, from the command line to the tables."""

import csv
import shutil
import textwrap
from pathlib import Path

import pytest

from rsrepro import api
from rsrepro.catalog.yaml_config import _ultralytics
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.errors import UserError
from rsrepro.runs.folder import list_runs
from rsrepro.workspace import Workspace
from tests.cli.invoking import rsrepro
from tests.models.stock_checkpoint import stock_checkpoint  # noqa: F401
from tests.reports.fabricate import add_split

BLOCKS = """
import torch
from torch import nn
from ultralytics.nn.modules import v10Detect

from parts.gates import gate


class Attention(nn.Module):
    def __init__(self, channels, reduction=8):
        super().__init__()
        self.gate = gate(channels, reduction)

    def forward(self, x):
        return x * self.gate(x)


class Shuffle(nn.Sequential):
    def __init__(self, in_channels, out_channels):
        super().__init__(nn.Conv2d(in_channels, 4 * out_channels, 1), nn.PixelShuffle(2))


class Head(v10Detect):
    def __init__(self, nc, ch):
        super().__init__(nc, ch)
        self.gains = nn.Parameter(torch.full((len(ch),), 0.5))

    def forward(self, x):
        return super().forward([level * gain for level, gain in zip(x, self.gains)])
"""
GATES = """
from torch import nn

def gate(channels, reduction):
    layers = nn.Conv2d(channels, channels // reduction, 1), nn.Conv2d(channels // reduction, channels, 1)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), *layers, nn.Sigmoid())
"""
QUICK = ["--seeds=1", "--jobs=1", "--device=cpu", "--set=epochs=1", "--set=imgsz=64", "--set=nbs=4", "--set=batch=4"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RSREPRO_WORKSPACE", raising=False)
    write_scenes(Path("scenes"), 12)
    api.split("scenes", "scenes")
    Path("parts").mkdir()
    Path("parts/gates.py").write_text(GATES, encoding="utf-8")
    Path("blocks.py").write_text(BLOCKS, encoding="utf-8")
    stock = (_ultralytics() / "cfg/models/11/yolo11.yaml").read_text(encoding="utf-8")
    Path("with-a.yaml").write_text(stock.replace("2, C2PSA, [1024]", "1, Attention, [4]"), encoding="utf-8")


def write(text):
    Path("study.yaml").write_text(f"datasets: [scenes]\n{textwrap.dedent(text)}", encoding="utf-8")
    return "study.yaml"


def train(*words):
    """Return each model's line of runs.csv, once each has ended with weights of its own."""
    code, output = rsrepro(*words, *QUICK)
    assert code == 0, output
    api.report(figures=False)
    with Path("rsrepro-work/report/runs.csv").open(encoding="utf-8-sig") as file:
        runs = {run["model"]: run for run in csv.DictReader(file)}
    assert {run["status"] for run in runs.values()} == {"done"}
    assert len({run["weights_sha256"] for run in runs.values()}) == len(runs)
    return runs


def test_p2_and_fapd_on_yolo26n():
    runs = train("compare", "yolo26n", "p2+fapd", "--dataset=scenes")
    assert list(runs) == ["yolo26n", "yolo26n+fapd+p2"]


def test_a_custom_head_on_yolov10n_beside_a_recipe_of_its_own():
    study = write("""
        baseline: yolov10n
        design: one-at-a-time
        modules:
          head: {slot: head, file: blocks.py, class: Head}
          adam: {set: {optimizer: Adam}}
    """)
    runs = train("ablate", "--study", study)
    assert int(runs["yolov10n+head"]["params"]) == int(runs["yolov10n"]["params"]) + 3
    assert len({folder.spec().cohort_id for folder in list_runs(Workspace.open("rsrepro-work"))}) == 1


def test_pretrained_yolov8s_with_a_module_but_no_control(stock_checkpoint):  # noqa: F811
    shutil.copy(stock_checkpoint("yolov8s").stripped, "yolov8s.pt")
    study = "baseline: yolov8s\nweights: yolov8s.pt\nmodules: [brfm]\n"
    with pytest.raises(UserError, match="`control` cannot be used with `weights`"):
        api.ablate(write(study + "control: true"), seeds=1)
    train("ablate", "--study", write(study))
    results = {folder.spec().model.name: folder.result() for folder in list_runs(Workspace.open("rsrepro-work"))}
    assert 1 >= results["yolov8s"].transferred_share > 0.99 > results["yolov8s+brfm"].transferred_share


def specs(text, **choices):
    request = api.plan(write(text), seeds=1, **choices)
    return request, {row.model: request.run_spec(row.model, "scenes", 96) for t in request.tables for row in t.rows}


def test_a_recipe_module_is_the_run_that_a_setting_gives():
    _, runs = specs("modules: {fine: {set: {imgsz: 128}}, slow: {set: {lr0: 0.001}}}", settings={"imgsz": 64})
    assert runs["yolov8n+fine"].id == specs("", settings={"imgsz": 128})[1]["yolov8n"].id
    assert runs["yolov8n"].cohort_id == runs["yolov8n+slow"].cohort_id != runs["yolov8n+fine"].cohort_id
    assert len({run.id for run in runs.values()}) == 4


def test_the_control_trains_at_the_full_models_image_size():
    request, runs = specs("modules: {p2: Small, fine: {set: {imgsz: 1280, lr0: 0.1}}}\ncontrol: true")
    assert (runs["yolov8n+control"].recipe.imgsz, runs["yolov8n+control"].recipe.lr0) == (1280, 0.01)
    _, control, full = request.tables[1].rows
    assert "1280 px" in control.label and full.label == request.tables[0].rows[-1].label == "YOLOv8n + Small + fine"


def test_a_row_cannot_turn_on_half_precision_where_there_is_none():
    request, runs = specs("recipe: {amp: false}\nmodules: {half: {set: {amp: true}}}")
    assert runs["yolov8n+half"].recipe.amp
    assert not request.without_amp().run_spec("yolov8n+half", "scenes", 96).recipe.amp


def test_a_sweep_trains_each_value_as_written_and_reuses_only_the_studys_own():
    request, runs = specs("""
        modules:
          a: {insert_after: 9, file: blocks.py, class: Attention}
          nwd: {options: {constant: 12.8}}
        sweep: {a.reduction: [4, 8, 16], nwd.constant: [12.8, 30], lr0: [0.001, 1e-2]}
    """)
    _, reduction, constant, rate = request.tables
    options = [[part.options for part in runs[row.model].model.custom[:1]] for row in reduction.rows]
    assert options == [[], [{"reduction": 4}], [{"reduction": 8}], [{"reduction": 16}]]
    assert constant.rows[1].model == "yolov8n+a+nwd"
    assert [runs[row.model].recipe.lr0 for row in rate.rows] == [0.001, 0.01]
    assert runs[rate.baseline].id == runs["yolov8n+a+nwd"].id
    assert len(request.run_specs()) == 4 + 3 + 1 + 1


def test_a_sweep_may_vary_a_modules_place():
    request, runs = specs("""
        modules:
          a: {insert_after: 9, file: blocks.py, class: Attention, options: {reduction: 4}}
          se: SE
        design: one-at-a-time
        sweep: {a.insert_after: [4, 9, [4, 6], C2f], se.insert_after: [4, 6]}
    """)
    ours, built_in = ([runs[row.model].model.modules[0] for row in table.rows[1:]] for table in request.tables[1:])
    assert [(each.layers, each.options) for each in ours] == [
        (layers, {"reduction": 4}) for layers in [(4,), (9,), (4, 6), ("C2f",)]
    ]
    assert ours[1].name == "a"
    assert [(each.edit, each.layers) for each in built_in] == [("insert_after", (4,)), ("insert_after", (6,))]


@pytest.mark.parametrize("words", [["--seed", 7, 0], ["--seed=7", "--seed", 0], ["--seed", "0,7,7"]])
def test_seeds_can_be_named(monkeypatch, words):
    asked = []
    monkeypatch.setattr("rsrepro.cli.display.train_here", lambda _, request, options: asked.append(request.seeds))
    assert rsrepro("compare", *words, "yolo11n", "p2", "--dataset=scenes").code == 0
    assert asked == [(0, 7)]


def test_compare_finds_a_file_with_modules_in_a_folder_with_a_plus_in_its_name():
    Path("a+b").mkdir()
    shutil.move("with-a.yaml", "a+b")
    request = api.plan_comparison("yolo11n", ["a+b/with-a.yaml+p2"], ["scenes"], code=["blocks.py"])
    assert request.models("scenes") == ["yolo11n", "with-a.yaml+p2"]


def test_both_papers_have_a_control_that_only_reproduce_trains():
    add_split(Workspace.open("rsrepro-work"), "nwpu")
    for paper in ("ffr", "haf"):
        trained = [api.plan(paper, ablation=ablation, datasets=["nwpu"]).models("nwpu") for ablation in (True, False)]
        assert ["yolov8n+control" in models for models in trained] == [False, True]


def test_the_cap_on_detections_follows_the_most_crowded_image_in_a_users_study():
    add_split(Workspace.open("rsrepro-work"), "crowds", most_objects=520)
    requests = [
        api.plan(paper, datasets=["crowds"], settings=settings)
        for paper, settings in ((write(""), {}), (write(""), {"max_det": 100}), ("ffr", {}))
    ]
    assert [request.run_specs()[0].recipe.max_det for request in requests] == [800, 100, 300]


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("baseline_label: Base", "Base (YOLOv8n)"),
        ("baseline_label: YOLOv8", "YOLOv8"),
        ("baseline: yolov11s", "YOLO11s"),
    ],
)
def test_a_label_says_which_model_ran(text, label):
    assert specs(text)[0].tables[0].rows[0].label == label


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("baseline_label: YOLO11s", "names YOLO11s, but the model that would run is YOLOv8n"),
        ("compare: {yolo11n: YOLO11s (ours)}", "names YOLO11s, but the model that would run is YOLO11n"),
        ("modules: {a: {slot: block, replace: 2, file: blocks.py, class: Shuffle}}", "one place"),
        ("modules: {a: {file: blocks.py, class: Shuffle}}", "Missing: slot, replace or insert_after"),
        ("modules: {a: {set: {lr0: 0.1}}, b: {set: {lr0: 0.2}}}", "both set lr0"),
        ("modules: {a: {set: {cache: true}}}", "modules.a: cache is a key of Ultralytics'"),
        ("modules: [se]\nsweep: {eca.kernel: [3, 5]}", "sweep.eca.kernel: Unknown module"),
        ("sweep: {lr0: [0.01, 1e-2]}", "listed twice"),
        ("rows: [yolo11n, with-a.yaml]", "with-a.yaml, layer 10: .*no module 'Attention'.*--code"),
        ("rows: [yolo11n, yolov11n]", "same model"),
        ("modules: {se: {sites: top_down}}", "`sites` do not apply to se"),
        ("modules: {p2: {options: {width: 8}}}", "p2 has no options"),
        ("code: gone.py", "no Python file"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(UserError, match=message):
        specs(text)
