import shlex
import statistics

import pytest

from rsrepro import api
from rsrepro.runs.cost import LayerCost, Timing
from rsrepro.runs.folder import RunFolder, Supplement, supplement_name
from rsrepro.studies.load import load_study
from tests.reports import reading
from tests.reports.fabricate import GPU, add_split, ask, diverge, fabricate, finish, make_workspace

SHORT = {"epochs": 2}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_workspace(tmp_path / "rsrepro-work", "nwpu")


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    workspace = make_workspace(tmp_path_factory.mktemp("all"), "dior", "nwpu", "dota", "hrsc", "rsod")
    for paper in ("ffr", "haf"):
        fabricate(workspace, paper, seeds=2, settings=SHORT)
    reading.report(workspace)
    return workspace


@pytest.mark.parametrize("paper", ["ffr", "haf"])
def test_every_table_of_a_paper_is_full(everything, paper):
    for number in (table.number for table in load_study(paper).tables):
        table = reading.table(everything, f"table-{number}", f"{paper}/**")
        rows = [row for row in table.rows if any(row[1:])]  # The rest are group headings.
        assert len(rows) > 3
        assert not {"", "–", "missing"} & {cell for row in rows for cell in row}
        assert "epochs=2" in table.text


def test_an_ablation_has_the_papers_layout_and_our_figures(everything):
    table = reading.table(everything, "table-3", "ffr/**")
    heading = "YOLOv8n|BRFM|FAPD|RDLGF|P (%)|R (%)|mAP50 (%)|mAP50:95 (%)|Param (M)|FLOPs|FPS|n"
    assert table.rows[0] == heading.split("|")
    ticks = ["".join(row[:4]) for row in table.rows[1:]]
    assert ticks == ["✓×××", "✓✓××", "✓×✓×", "✓××✓", "✓✓✓×", "✓✓×✓", "✓×✓✓", "✓✓✓✓"]
    key = ("ffr", "nwpu", "yolov8n+fapd")
    runs = [run for run in reading.csv_rows(everything) if (run["paper"], run["dataset"], run["model"]) == key]
    for title, metric in {"P (%)": "precision", "R (%)": "recall", "mAP50:95 (%)": "map50_95"}.items():
        values = [100 * float(run[metric]) for run in runs]
        assert table.column(title)[2] == f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"
    assert max(table.column("mAP50 (%)")) in table.bold
    assert min(table.column("mAP50 (%)")) not in table.bold
    assert all(words in table.text for words in ("Protocol: paper", "over 2 seeds"))


def test_comparisons_keep_group_headings_and_mark_approximations(everything):
    labels = reading.table(everything, "table-7", "haf/**").column("Model")
    assert labels[:4] == ["Traditional Methods", "Faster R-CNN (ResNet-18) (approx.)", "SSD300", "YOLO Series"]
    assert sum("(approx.)" in label for label in labels) == 5


def test_published_figures_stand_as_printed_with_the_audits_footnote(everything):
    gains = reading.table(everything, "table-8-gains", "haf/**")
    assert [row[2] for row in gains.rows if row[0] == "YOLOv6n"][:2] == ["70.2", "78.5"]
    assert "cannot exceed the value at 0.5" in gains.text
    assert "for all 10 classes" in reading.table(everything, "table-6-gains", "haf/**").text
    cost = reading.table(everything, "table-3-cost", "ffr/**").line("YOLOv8n")
    assert (cost["Param (M): Published"], cost["Param (M): Ours"]) == ("3.0", "3.01")


def test_set_up_tables_show_what_was_used(everything):
    assert ["Epochs", "2", "150"] in reading.table(everything, "table-1", "ffr/**").rows
    assert ["GPU", GPU, "NVIDIA GeForce RTX 3090"] in reading.table(everything, "table-1", "haf/**").rows
    recipe = reading.table(everything, "recipe", "haf/**")
    origins = [recipe.line(key)["Origin"] for key in ("epochs", "batch", "imgsz", "nbs")]
    assert origins == ["overridden (stated: 150)", "stated", "assumed", "inherited"]


def test_the_two_causes_add_up_to_the_protocols_difference(everything):
    line = reading.table(everything, "table-3-protocols", "ffr/**").line("FFR-YOLO")
    value = {title: float(text.split()[0].replace("−", "-")) for title, text in line.items() if text[-1].isdigit()}
    causes = value["Added by: best epoch"] + value["Added by: AP rule"]
    assert causes == pytest.approx(value["Protocol: paper"] - value["Protocol: strict"], abs=0.021)
    assert value["Added by: AP rule"] == pytest.approx(value["Protocol: strict"] * 0.015 / 0.985, abs=0.011)


def test_classes_are_matched_by_name_and_one_without_objects_has_no_figure(tmp_path):
    workspace = make_workspace(tmp_path)
    classes = tuple(reversed(load_study("haf").table(6).classes))
    add_split(workspace, "nwpu", classes=classes, val_objects=(0, *[30] * 9))
    request = fabricate(workspace, "haf", tables=[6], seeds=1)
    reading.report(workspace)
    table = reading.table(workspace, "table-6")
    scores = RunFolder.of(workspace, request.run_spec("haf-yolo", "nwpu", 96).id).result().scores["paper"]
    assert table.line("Airplane")["R (%): HAF-YOLO"] == f"{100 * scores.per_class[-1].recall:.1f}"
    assert table.line("Vehicle")["R (%): HAF-YOLO"] == "–"


def test_every_seed_outside_a_mean_is_accounted_for(workspace):
    request = ask(workspace, "ffr", ablation=True, seeds=5, settings=SHORT)
    done, diverged, damaged, failed, _ = (request.run_spec("yolov8n", "nwpu", seed) for seed in request.seeds)
    finish(workspace, request, done, map50=0.5)
    diverge(workspace, diverged)
    finish(workspace, request, damaged).record_path("result").write_text("{")
    RunFolder.of(workspace, failed.id).fail("Out of luck")
    commands = reading.report(workspace).chapters[0].tables[0].commands
    table = reading.table(workspace, "table-3")
    assert table.column("n") == ["1 of 5"] + ["missing"] * 7
    assert table.column("mAP50 (%)") == ["50.0"] + ["–"] * 7
    for fate in ("Seed 100 not finished", "seed 99 failed", "seed 98 stored but damaged", "seed 97 diverged"):
        assert fate in table.text
    assert commands == ("rsrepro ablate --paper ffr --dataset nwpu --seeds 5 --set epochs=2",)
    assert [(run["status"], run["map50"]) for run in reading.csv_rows(workspace)] == [("done", "0.5"), ("diverged", "")]
    assert not any(b" nan" in content.lower() for content in reading.files(workspace).values())


def test_a_request_with_no_finished_run_still_reports(workspace):
    ask(workspace, "haf", cuda=False)
    results = reading.report(workspace).chapters[0].results
    assert reading.names(workspace) == {"table-4", "table-6", "table-7", "table-control-nwpu"}
    assert results[2][0].commands[0].endswith("--table 7 --dataset nwpu --seeds 5 --set amp=false")


def test_the_command_for_a_dataset_of_ones_own_is_quoted(workspace):
    add_split(workspace, "my 数据")
    ask(workspace, "ffr", tables=[7], datasets=["my 数据"], seeds=2)
    (command,) = reading.report(workspace).chapters[0].tables[0].commands
    assert shlex.split(command)[1:] == [
        "reproduce",
        "--paper",
        "ffr",
        "--table",
        "7",
        "--dataset",
        "my 数据",
        "--seeds",
        "2",
    ]


def time(workspace, request, sitting, speeds, **fields):
    for model, fps in speeds.items():
        folder = RunFolder.of(workspace, request.run_spec(model, "nwpu", 96).id)
        timing = Timing(sitting=sitting, setup="Chip", fps=fps, network_ms=500 / fps, **fields)
        folder.save_cost(folder.cost().model_copy(update={"timings": (*folder.cost().timings, timing)}))


def test_a_tables_speeds_come_from_one_quiet_sitting(workspace, tmp_path):
    request = own_study(workspace, tmp_path, "modules: [p2]\ncolumns: [map50, fps, network_ms]")
    for spec in request.run_specs():
        folder = RunFolder.of(workspace, spec.id)
        folder.save_cost(folder.cost().model_copy(update={"fps": None}))
    time(workspace, request, "1", {"yolov8n": 449, "yolov8n+p2": 500}, was_busy=True)
    table = reading.report(workspace).chapters[0].tables[0]
    assert reading.table(workspace, "ablation-nwpu").column("FPS") == ["–", "–"]
    assert "too busy" in table.caveats and table.commands
    time(workspace, request, "2", {"yolov8n": 50, "yolov8n+p2": 40})
    time(workspace, request, "3", {"yolov8n": 36})
    chapter = reading.report(workspace).chapters[0]
    table = reading.table(workspace, "ablation-nwpu")
    assert (table.column("FPS"), table.column("Latency (ms)")) == (["50.0", "40.0"], ["10.00", "12.50"])
    assert not chapter.tables[0].caveats and "FPS is measured on Chip" in chapter.methods


def test_further_columns_and_the_architecture_come_from_what_runs_store(workspace, tmp_path):
    request = own_study(
        workspace, tmp_path, "modules: [se]\nsizes: AI-TOD\ncolumns: [ap75, ap_small, ap_tiny, size_mb]"
    )
    layer = LayerCost(number="9a", name="SE", inputs=("9",), shapes=((256, 20, 20),), params=8192, gflops=0.25)
    for spec in request.run_specs():
        folder = RunFolder.of(workspace, spec.id)
        folder.save_cost(folder.cost().model_copy(update={"size_mb": 6.24, "layers": (layer,)}))
        if spec.seed == 96 or spec.model.modules:
            scores = {"ap75": spec.seed / 200, "ap_16-32": 0.123, "ap_8-16": None}
            folder.write(supplement_name("strict", "val"), Supplement(scores=scores))
    reading.report(workspace)
    table = reading.table(workspace, "ablation-nwpu")
    assert table.rows[0][2:] == ["AP75 (%)", "APs (%)", "APt (%)", "Size (MB)"]
    assert [row[2:] for row in table.rows[1:]] == [["–", "–", "–", "6.2"], ["48.2 ± 0.4", "12.3 ± 0.0", "–", "6.2"]]
    assert "lacks the detections" in table.text and "hold no tiny object" in table.text
    assert (
        reading.table(workspace, "ablation-nwpu-object-sizes").line("YOLOv8n + SE")["Small: AP (%)"] == "12.30 ± 0.00"
    )
    assert reading.table(workspace, "architecture-nwpu").rows[1] == ["9a", "SE", "9", "256×20×20", "8,192", "0.25"]


def test_unmeasured_costs_are_not_filled_from_the_paper(workspace):
    fabricate(workspace, "ffr", models=["yolov8n", "ffr-yolo"], seeds=1, cost=False)
    reading.report(workspace)
    assert set(reading.table(workspace, "table-3").column("Param (M)")) == {"–"}
    assert not {"table-3-cost", "table-3-effects"} & reading.names(workspace)


@pytest.mark.parametrize(
    ("count", "design", "rows", "effects"),
    [(5, "factorial", 32, 31), (3, "cumulative", 4, 3)],
)
def test_own_studies_get_tables_and_effects(workspace, tmp_path, count, design, rows, effects):
    modules = ", ".join(f"{name}: M{name}" for name in ["fapd", "brfm", "sdde", "mwa", "dycomf"][:count])
    study = tmp_path / "mine.yaml"
    study.write_text(f"datasets: [nwpu]\nrecipe: {{epochs: 1}}\nmodules: {{{modules}}}\ndesign: {design}\n")
    request = ask(workspace, study, ablation=True, seeds=2)
    for row in request.tables[0].rows:
        for seed in request.seeds:
            spec = request.run_spec(row.model, "nwpu", seed)
            finish(workspace, request, spec, map50=0.5 + 0.04 * ("fapd" in row.modules) + seed / 1000)
    reading.report(workspace)
    assert len(reading.table(workspace, "ablation-nwpu").rows) == 1 + rows
    assert reading.table(workspace, "ablation-nwpu-gains").rows[0][-1] == "Does it help?"
    reading.report(workspace, protocol="paper")
    shown = reading.table(workspace, "ablation-nwpu-effects").column("Effect")
    assert shown[: effects + 2] == ["", "+4.00", *["0.00"] * (effects - 1), ""]  # Between the two metrics' headings.


def own_study(workspace, tmp_path, text, **options):
    (tmp_path / "mine.yaml").write_text(f"datasets: [nwpu]\nrecipe: {{epochs: 1}}\n{text}\n")
    return fabricate(workspace, tmp_path / "mine.yaml", **{"seeds": 2} | options)


def test_another_baseline_is_named_throughout_and_no_label_hides_a_model(workspace, tmp_path):
    modules = "modules: {fapd: FAPD, fine: {set: {imgsz: 960}}}"
    own_study(workspace, tmp_path, f"baseline: yolo11s\n{modules}\ncompare: {{yolov5n: Theirs}}")
    chapter = reading.report(workspace).chapters[0]
    assert b"YOLOv8" not in reading.files(workspace)["mine/index.html"]
    assert "Theirs is YOLOv5n." in chapter.methods
    for text in (chapter.methods, reading.table(workspace, "ablation-nwpu").text):
        assert "YOLO11s + fine trains with imgsz=960." in text


@pytest.mark.parametrize(("last", "effects"), [("[A, B]", ["A", "B"]), ("[A, C, B]", ["A"])])
def test_yaml_rows_get_names_check_marks_and_the_effects_that_they_allow(workspace, tmp_path, last, effects):
    rows = f"[{{model: yolov8n.yaml}}, {{model: yolo11n.yaml, has: [A]}}, {{model: yolo12n.yaml, has: {last}}}]"
    own_study(workspace, tmp_path, f"rows: {rows}")
    reading.report(workspace)
    table = reading.table(workspace, "ablation-nwpu")
    assert table.column("Model") == ["yolov8n.yaml", "yolo11n.yaml", "yolo12n.yaml"]
    assert table.column("A") == ["×", "✓", "✓"]
    assert reading.table(workspace, "ablation-nwpu-effects").column("Modules")[1 : len(effects) + 2] == [
        *effects,
        "mAP50:95",
    ]


def test_each_rows_share_of_pretrained_weights_is_shown(workspace, tmp_path):
    (tmp_path / "start.pt").write_text("Never read here.")
    request = own_study(workspace, tmp_path, "modules: [fapd]\nweights: start.pt")
    for spec in request.run_specs():
        finish(workspace, request, spec, transferred_share=0.99 if spec.model.name == "yolov8n" else 0.625)
    methods = reading.report(workspace).chapters[0].methods
    assert reading.table(workspace, "ablation-nwpu").column("Transferred (%)") == ["99.0", "62.5"]
    assert "started from the weights of start.pt" in methods and "62.5% to 99.0%" in methods


def test_a_study_gets_each_seed_each_class_and_each_kind_of_error(workspace, tmp_path):
    request = own_study(workspace, tmp_path, "modules: [fapd]\nprotocol: paper")
    for spec in request.run_specs():
        finish(workspace, request, spec, map50=0.5 + 0.15 * (spec.model.name != "yolov8n") + (spec.seed - 96) / 100)
    reading.report(workspace)
    assert reading.table(workspace, "ablation-nwpu-seeds").rows[3] == ["YOLOv8n + FAPD", "65.00", "66.00"]
    gains = [row for row in reading.table(workspace, "ablation-nwpu-errors").rows if row[0] == "YOLOv8n + FAPD"][1]
    assert gains[2:] == ["+0.50", "+1.00", "+1.50", "+2.00", "+2.50", "+3.00"]
    ships = [
        RunFolder.of(workspace, request.run_spec("yolov8n", "nwpu", seed).id)
        .result()
        .scores["paper"]
        .per_class[1]
        .map50
        for seed in request.seeds
    ]
    table = reading.table(workspace, "ablation-nwpu-classes")
    assert table.line("YOLOv8n")["ship"].startswith(f"{100 * statistics.mean(ships):.1f} ±")
    assert table.line("Objects (validation)")["ship"] == "120"


def test_oriented_tiles_are_named_and_source_images_are_shown(workspace, tmp_path):
    add_split(workspace, "nwpu", oriented=True, tiling=(1024, 200), pooled=True)
    request = own_study(workspace, tmp_path, "modules: [fapd]", seeds=1)
    for spec in request.run_specs():
        tiles = RunFolder.of(workspace, spec.id).result().scores["strict"]
        whole = {"val": {"strict": tiles.model_copy(update={"map50": 0.4321})}}
        finish(workspace, request, spec, whole_scene_scores=whole)
    chapter = reading.report(workspace).chapters[0]
    assert (
        reading.table(workspace, "ablation-nwpu-subsets").line("YOLOv8n")["Validation source images: Score"] == "43.21"
    )
    assert chapter.tables[0].caveats == "Boxes are oriented."
    assert "pooling the dataset's own lists" in chapter.methods
    assert "Its boxes are oriented, and their overlap is exact polygon IoU." in chapter.methods


def test_results_are_the_frame_behind_the_tables(workspace, tmp_path):
    assert api.results(workspace=workspace.root).empty
    add_split(workspace, "nwpu", ratio=(8, 1, 1), test_images=80, test_objects=(9,) * 10)
    request = own_study(workspace, tmp_path, "modules: [fapd]", seeds=3)
    diverge(workspace, request.run_spec("yolov8n+fapd", "nwpu", 98))
    reading.report(workspace)
    runs = api.results(workspace=workspace.root)
    assert (len(runs), set(runs["subset"]), set(runs["protocol"])) == (6, {"test"}, {"strict"})
    summary = 100 * runs.groupby("model")["map50"].agg(["mean", "std"])
    assert reading.table(workspace, "ablation-nwpu").column("mAP50 (%)") == [
        f"{m:.1f} ± {s:.1f}" for m, s in summary.values
    ]
    assert [run["status"] for run in reading.csv_rows(workspace)] == ["done"] * 5 + ["diverged"]
    every = api.results(every_score=True, workspace=workspace.root)
    assert len(every) == 5 * 2 * 2 * 11 + 1
    assert not every.duplicated(["run_id", "protocol", "subset", "class_name"]).any()


def test_tables_of_oriented_boxes_say_how_overlap_was_measured(tmp_path):
    workspace = make_workspace(tmp_path)
    add_split(workspace, "nwpu", oriented=True)
    fabricate(workspace, "ffr", tables=[3], models=["yolov8n"], seeds=1, settings={"epochs": 1})
    for protocol, overlap in [("paper", "ProbIoU"), ("strict", "exact polygon IoU")]:
        reading.report(workspace, protocol=protocol)
        assert f"their overlap is {overlap}" in reading.table(workspace, "methods").text
    assert "the AP rule adds includes that difference" in reading.table(workspace, "table-3-protocols").text


def test_tables_name_the_bands_and_the_scale(tmp_path):
    workspace = make_workspace(tmp_path / "work")
    add_split(workspace, "nwpu", pixels={"bands": (5, 3, 2), "white": 2048})
    fabricate(workspace, "ffr", seeds=1, models=["yolov8n"])
    reading.report(workspace)
    (methods,) = workspace.root.glob("report/ffr/methods.md")
    assert "bands 5, 3 and 2 as red, green and blue; scaled to 8 bits with 2048 as white" in methods.read_text("utf-8")
