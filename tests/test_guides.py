"""Follows the manual's guides block by block, on a miniature NWPU and with a smaller recipe."""

import csv
import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rsrepro import api
from rsrepro.launch.options import LaunchOptions
from rsrepro.runs.requests import statuses
from rsrepro.workspace import Workspace
from tests.cli.invoking import rsrepro
from tests.models.fork.forks import add_a_block, edit, edit_loss, make_fork, write_model

DOCS = Path(__file__).parents[1] / "docs"


def blocks_of(page):
    return re.findall(r"(?s)```\w+\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"))


SET_UP, BLOCKS, STUDY, TRAIN, SCRIPT = blocks_of("own-studies.md")
COMPARE, ROWS, TRAIN_ROWS, _ = blocks_of("fork.md")
SETTINGS = {"epochs": 1, "imgsz": 64}
QUICK = ["--seeds=1", "--jobs=1", "--device=cpu", *(f"--set={key}={value}" for key, value in SETTINGS.items())]
SMALLER = {"ablate": QUICK, "compare": QUICK, "report": ["--no-figures"]}


def type_in(line):
    program, command, *words = shlex.split(line)
    assert program == "rsrepro"
    smaller = SMALLER.get(command, []) + ["--model=yolov8n", "--model=ffr-yolo"] * (
        "ffr" in words and command == "ablate"
    )
    return rsrepro(command, *words, *([] if "--slurm" in words else smaller))


def follow(lines):
    outputs = []
    for line in lines.splitlines():
        code, output = type_in(line)
        assert code == 0, output
        outputs.append(output)
    return "".join(outputs)


def write_nwpu(root):
    rng = np.random.default_rng(0)
    for name in ("positive image set", "ground truth"):
        (root / name).mkdir(parents=True)
    for number in range(1, 11):
        Image.fromarray(rng.integers(0, 255, (80, 96, 3), np.uint8)).save(root / f"positive image set/{number:03}.jpg")
        (root / f"ground truth/{number:03}.txt").write_text("(5,5),(40,40),1\n(50,30),(90,70),2\n")


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    write_nwpu(tmp_path / "NWPU VHR-10 dataset")
    monkeypatch.chdir(tmp_path)
    for name in ("RSREPRO_WORKSPACE", "TRITON_INTERPRET"):  # With the interpreter, doctor would try every kernel.
        monkeypatch.delenv(name, raising=False)


def distinct_runs(study):
    with Path("rsrepro-work/report/runs.csv").open(encoding="utf-8-sig") as file:
        weights = {run["model"]: run["weights_sha256"] for run in csv.DictReader(file) if run["paper"] == study}
    assert len(set(weights.values())) == len(weights)
    return list(weights)


def first_table(study):
    (path,) = Path("rsrepro-work/report", study).rglob("ablation-nwpu.md")
    return path.read_text(encoding="utf-8")


def test_reproducing_a_paper():
    follow("".join(blocks_of("papers/reproduce.md")))
    assert distinct_runs("ffr") == ["yolov8n", "ffr-yolo"]
    assert list(Path("rsrepro-work/report/ffr").rglob("tables.docx"))


def test_training_elsewhere_and_bringing_the_runs_home():
    follow("".join(blocks_of("run-elsewhere.md")))
    assert list(api.results()["model"]) == ["yolo11n", "yolo11n+p2"]


def test_an_attention_block_an_upsampler_and_a_box_loss_on_yolo11n():
    follow(SET_UP)
    Path("my-study.yaml").write_text(STUDY, encoding="utf-8")
    for old, new, message in (
        ("4 * out_channels", "3", r"'shuffle' failed at layer 11: .*pixel_shuffle"),
        (".abs()", ".absolut()", r"(?s)corners.*absolut.*blocks.py, line 28"),
    ):
        Path("blocks.py").write_text(BLOCKS.replace(old, new), encoding="utf-8")
        code, output = type_in("rsrepro ablate --study my-study.yaml")
        assert (code, bool(re.search(message, output))) == (2, True), output
        assert not list(Path("rsrepro-work").glob("r[ue][nq]*/*"))

    Path("blocks.py").write_text(BLOCKS, encoding="utf-8")
    follow(TRAIN)
    assert len(distinct_runs("my-study")) == 8
    assert re.search(r"YOLO11n\W+attention\W+shuffle\W+corners", first_table("my-study"))
    check_predicting_and_exporting("yolo11n+shuffle+attention", Path("pictures").absolute())

    Path("blocks.py").write_text(BLOCKS.replace("out_channels, 1)", "out_channels, 1, bias=False)"), encoding="utf-8")
    request = api.plan("my-study.yaml", seeds=1, settings=SETTINGS).without_amp()
    states = [run.state for run in statuses(Workspace.open("rsrepro-work"), request.run_specs())]
    assert states == ["pending" if "shuffle" in name else "done" for name in request.models("nwpu")]


def test_a_fork_that_grows_changes_and_goes():
    package = make_fork(Path("my-fork"))
    edit_loss(package)
    write_model(Path("my-fork/a.yaml"))
    Path("fork-study.yaml").write_text(ROWS, encoding="utf-8")
    output = follow(COMPARE)
    assert "a.yaml: The fork my-fork gives the network" in output and "a.yaml: Its loss differs" in output
    follow(TRAIN_ROWS)
    assert distinct_runs("fork-study") == ["yolov8n", "a.yaml+stock-loss", "a.yaml"]
    assert re.search(r"A\W+Loss", table := first_table("fork-study"))
    assert len(runs := set(Path("rsrepro-work/runs").iterdir())) == 3

    def pending():
        return [run.spec.model.name for run in statuses(workspace, plan().run_specs()) if run.state != "done"]

    workspace, plan = (
        Workspace.open("rsrepro-work"),
        partial(api.plan, "fork-study.yaml", seeds=1, settings=SETTINGS | {"amp": False}),
    )
    add_a_block(package)
    assert not pending()
    follow(TRAIN_ROWS)
    assert set(Path("rsrepro-work/runs").iterdir()) == runs and first_table("fork-study") == table
    edit(package / "utils/loss.py", "GIoU=True", "DIoU=True")
    assert pending() == ["a.yaml"]

    shutil.rmtree("my-fork")
    check_consent(Path("NWPU VHR-10 dataset/positive image set/001.jpg"))


def check_consent(image):
    assert rsrepro("merge", "rsrepro-work", "--workspace=other").code == 0
    assert rsrepro("predict", "yolov8n", image, "--workspace=other").code == 0
    api.split("nwpu", image.parents[1], ratio=(1, 1), name="half", workspace="other")
    run = "a.yaml"
    commands = ["predict", run, image], ["eval", run, "--dataset=half"], ["export", "a.onnx", "--onnx", run]
    for command in commands:
        code, output = rsrepro(*command, "--workspace=other")
        assert (code, "rsrepro trust" in output) == (2, True), output
    shown = Path(re.search(r"Read the code in (.*)", output)[1])
    assert "class TwoKernels" in (shown / "fork/ultralytics/nn/extra.py").read_text(encoding="utf-8")
    assert rsrepro("trust", run, "--workspace=other").code == 0
    for command in commands:
        code, output = rsrepro(*command, "--workspace=other")
        assert code == 0, output
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("platform.node", lambda: "another machine")
        assert rsrepro("predict", run, image, "--workspace", shutil.copytree("other", "copy")).code == 2


def test_the_python_steps_run_the_starter_as_it_is(monkeypatch, capsys):
    ablate, options = api.ablate, LaunchOptions(devices=("cpu",), jobs=1)
    monkeypatch.setattr(api, "ablate", lambda study, seeds: ablate(study, seeds=1, settings=SETTINGS, options=options))
    monkeypatch.setattr(api, "report", partial(api.report, figures=False))
    exec(SCRIPT, {})
    states, index = capsys.readouterr().out.splitlines()
    assert states.count("'done'") == 5
    assert "second-study" in Path(index).read_text(encoding="utf-8")


def check_predicting_and_exporting(run, folder):
    folder.mkdir()
    Image.new("RGB", (200, 90), "grey").save(folder / "wide.png")
    (folder / "text.png").write_text("no image")
    code, output = rsrepro("predict", run, folder, "--conf", 0.001, "--output", folder / "out")
    assert code == 2
    assert "Images: 1 (1 tiled)" in output and "text.png" in output
    coco = json.loads((folder / "out" / "predictions.json").read_bytes())
    assert 96 < max(each["bbox"][0] + each["bbox"][2] for each in coco["annotations"]) <= 200
    first, second = (api.predict(run, folder / "wide.png", tile_px=0) for _ in range(2))
    assert first.coco != second.coco and not first.tiled_images

    code, output = rsrepro("export", folder / "own.onnx", "--onnx", run)
    assert code == 0, output
    assert (folder / "own.onnx").stat().st_size > 5 * 10**6
