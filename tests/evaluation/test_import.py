import json
import shutil

import pytest
import torch
import yaml

from rsrepro import api
from rsrepro.errors import UserError
from rsrepro.evaluation.trainer_folder import TrainerFolder
from rsrepro.models._ultralytics import tasks
from rsrepro.models.speed import Sitting, Speed
from rsrepro.reports.gains import gain_over
from rsrepro.reports.gather import list_experiments
from rsrepro.runs.folder import list_runs
from rsrepro.splits.export import export_yolo
from rsrepro.splits.make import make_split
from rsrepro.workspace import Workspace
from tests.cli.invoking import rsrepro
from tests.models.networks import settled
from tests.runs.finished import CLASSES, small_split
from tests.training.helpers import tiny_yaml

COLUMNS = "epoch, train/box_loss, train/extra_loss, metrics/precision(B), metrics/recall(B), metrics/mAP50(B), "
COLUMNS += "metrics/mAP50-95(B), val/box_loss, val/extra_loss"


def write_run(folder, data, *, head="Detect, [nc]", release="8.3.100", epoch=-1, map50=0.0, names=CLASSES, **arguments):
    """A folder as Ultralytics' trainer leaves it, after an early stop."""
    (folder / "weights").mkdir(parents=True)
    given = {"task": "detect", "model": "tiny.yaml", "data": str(data), "epochs": 3, "imgsz": 64, "seed": 0}
    given |= {"optimizer": "auto", "name": folder.name} | arguments
    (folder / "args.yaml").write_text(yaml.safe_dump(given))
    (folder / "results.csv").write_text(
        f"{COLUMNS}\n1, 2, 1, 0, 0, 0, 0.002, 3, 1\n2, 1, 1, 0, 0, {map50}, 0, nan, 1\n"
    )
    model = tasks.DetectionModel(str(tiny_yaml(folder, head=head)), nc=len(names), verbose=False)
    model.names = dict(enumerate(names))
    for name in ("best", "last"):
        content = {"model": settled(model.float()).half(), "version": release, "epoch": epoch, "train_args": given}
        torch.save(content, folder / "weights" / f"{name}.pt")
    return folder


@pytest.fixture(scope="module", autouse=True)
def instant_timing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "rsrepro.training.measure.time_in_turns", lambda nets, _: Sitting([Speed(9, 1)] * len(nets), False)
        )
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    workspace = Workspace.open(folder / "work", create=True)
    return export_yolo(workspace, small_split(workspace, "d"), folder / "ships")


@pytest.fixture(scope="module")
def imported(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    runs = folder / "runs" / "detect"
    for seed in (0, 1):
        write_run(runs / f"base-{seed}", data, seed=seed)
        write_run(runs / f"v10-{seed}", data, seed=seed, head="v10Detect, [nc]")
    write_run(runs / "longer", data, epochs=5)
    write_run(runs / "stopped", data, epoch=0)
    write_run(runs / "masks", data, task="segment")
    write_run(runs / "misread", data, map50=0.9)
    write_run(runs / "moved", "/nowhere/data.yaml")
    (write_run(runs / "damaged", data) / "weights" / "best.pt").write_bytes(b"PK")
    ending = rsrepro("import", *sorted(runs.iterdir()), "--name=mine", "--workspace", folder / "work")
    assert ending.code == 0, ending.output
    return folder, " ".join(ending.output.split())


@pytest.fixture
def workspace(imported, tmp_path):
    return Workspace.open(shutil.copytree(imported[0] / "work", tmp_path / "work"))


@pytest.mark.parametrize(
    "line",
    [
        "tiny (the baseline): base-0 (seed 0), base-1 (seed 1)",
        "tiny (epochs=5): longer (seed 0) Not compared, since the recipes differ in epochs (5 against 3)",
        "Skipped stopped. It is unfinished",
        "Skipped masks. Its task is segment",
        "and of 90.0 in results.csv",
        "Skipped moved. Its data cannot be read, so name a split with --dataset",
        "Skipped damaged. The weights file weights/best.pt is damaged",
    ],
)
def test_runs_form_rows_or_are_skipped_with_a_reason(imported, line):
    assert line in imported[1]


def test_the_report_marks_the_rows_and_pairs_only_equal_recipes(workspace):
    (experiment,) = list_experiments(workspace)
    (dataset,), (baseline, longer, v10) = experiment.splits, experiment.models
    assert gain_over(experiment, v10, baseline, dataset, "map50").seeds == 2
    assert gain_over(experiment, longer, baseline, dataset, "map50") is None
    assert [len(row.runs) for row in experiment.rows.values()] == [2, 1, 2]
    result = experiment.runs(baseline, dataset).results[0]
    assert (result.best_epoch, result.loss_curves("val")) == (1, {"box": [3, None, None], "extra": [1, None, None]})
    assert rsrepro("report", "--no-figures", "--workspace", workspace.root).code == 0
    table = (workspace.report / "mine" / "comparison-ships-lists.md").read_text(encoding="utf-8")
    assert "Trained elsewhere, by Ultralytics 8.3.100: all rows" in table
    assert "leaves out the order of the images" in table and "| 9.0 |" in table.replace("*", "")


def test_a_row_of_ours_in_the_study_is_trained_and_never_paired_with_an_import(workspace, tmp_path):
    file = workspace.studies / "mine.yaml"
    content = yaml.safe_load(file.read_text(encoding="utf-8"))
    content["rows"].append({"model": str(tiny_yaml(tmp_path))})
    file.write_text(yaml.safe_dump(content), encoding="utf-8")
    request = api.plan(file, seeds=[0, 7], workspace=workspace.root)
    done = {folder.id for folder in list_runs(workspace)}
    assert [(spec.model.name, spec.seed) for spec in request.run_specs() if spec.id not in done] == [
        ("tiny.yaml", 0),
        ("tiny.yaml", 7),
    ]
    assert rsrepro("report", "--no-figures", "--workspace", workspace.root).code == 0
    table = (workspace.report / "mine" / "comparison-ships-lists.md").read_text(encoding="utf-8")
    assert "never paired with one that rsrepro trained" in table

    first, second, _ = content["imported"].values()
    first += second
    file.write_text(yaml.safe_dump(content), encoding="utf-8")
    with pytest.raises(UserError, match="cannot be averaged with the others: it differs in epochs"):
        api.plan(file, workspace=workspace.root)


def test_an_imported_run_scores_as_its_checkpoint_does(imported, workspace):
    options = ["--dataset=ships-lists", "--json", "--workspace", workspace.root]
    targets = "v10-1", imported[0] / "runs/detect/v10-1/weights/last.pt"
    stored, again = (json.JSONDecoder().raw_decode(rsrepro("eval", each, *options).output)[0] for each in targets)
    assert stored["map50"] == pytest.approx(again["map50"], abs=1e-4)


def test_a_later_import_adds_to_the_study_unless_that_was_edited(data, tmp_path):
    def rows(*names):
        (study,) = api.import_runs([tmp_path / name for name in names], workspace=tmp_path / "work").studies
        return study.path, [[member.origin.folder for member in row.members] for row in study.rows]

    for name, seed in [("ciou_s0", 0), ("ciou_s1", 1), ("wiou_s0", 0), ("wiou_s1", 1)]:
        write_run(tmp_path / name, data, seed=seed)
    assert rows("ciou_s0")[1] == [["ciou_s0"]]
    path, grouped = rows("ciou_s0", "ciou_s1", "wiou_s0", "wiou_s1")
    assert grouped == [["ciou_s0", "ciou_s1"], ["wiou_s0", "wiou_s1"]]
    path.write_text(edited := path.read_text(encoding="utf-8") + "# Mine.\n", encoding="utf-8")
    with pytest.raises(UserError, match="has been edited"):
        rows("ciou_s0")
    assert path.read_text(encoding="utf-8") == edited


def test_on_another_split_the_trained_images_are_counted(data, tmp_path):
    workspace = Workspace.open(tmp_path / "work", create=True)
    split = make_split(workspace, "again", data, seed=5).split
    trained = {path.read_bytes() for path in (data.parent / "images" / "train").iterdir()}
    seen = sum((split.root / sample.path).read_bytes() in trained for sample in split.val)
    folders = [write_run(tmp_path / "known", data), write_run(tmp_path / "lost", "gone.yaml", names=CLASSES[::-1])]
    (study,) = api.import_runs(folders, dataset="again", workspace=workspace.root).studies
    known, lost = (row.members[0].origin for row in study.rows)
    assert (known.seen_images, lost.seen_images, lost.classes) == (seen, None, CLASSES[::-1]) and seen


def test_a_resumed_run_does_not_know_how_it_started(data, tmp_path):
    first = TrainerFolder(write_run(tmp_path / "a", data, model="C:\\weights\\yolo11n.pt", lr0=1.0))
    resumed = TrainerFolder(write_run(tmp_path / "b", data, model="b/weights/last.pt", resume="last.pt", lr0=True))
    assert (first.start_file, resumed.start_file) == ("yolo11n.pt", "")
    assert first.settings() == resumed.settings() | {"start": "pretrained weights"}
