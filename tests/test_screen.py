"""Screening many candidates, and confirming the leaders on other seeds."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import pytest

from rsrepro import api
from rsrepro.catalog.spec import Observed
from rsrepro.datasets.synthetic import write_scenes
from rsrepro.launch.launcher import Launcher
from rsrepro.runs.requests import save_request, statuses
from rsrepro.runs.stages import next_round
from tests.cli.invoking import rsrepro
from tests.reports.fabricate import add_split, diverge, fabricate, finish, make_workspace

ROOT = Path(__file__).parents[1]
GAINS = {"p2": 3, "se": 2, "cbam": 1, "eca": 0.5, "ca": 0, "ema": -1, "simam": -2, "giou": -3, "diou": -4}


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RSREPRO_WORKSPACE", raising=False)


@pytest.fixture
def workspace():
    workspace = make_workspace("rsrepro-work")
    add_split(workspace, "d", test_images=100, test_objects=(30, 30, 30))
    Path("s.yaml").write_text(f"datasets: [d]\nrecipe: {{epochs: 1}}\nprotocol: paper\nmodules: [{', '.join(GAINS)}]")
    return workspace


def fill(workspace, request):
    """Finish a request's runs with made-up scores. CBAM diverges, and ECA fails."""
    for run in statuses(workspace, save_request(workspace, request).run_specs()):
        module = run.spec.model.name.partition("+")[2]
        if module == "eca":
            run.folder.begin(run.spec)
            run.folder.fail("It broke.")
        elif module == "cbam":
            diverge(workspace, run.spec)
        elif run.state == "pending":
            noise = run.spec.seed % 3 / 10 if module and request.purpose == "confirm" else 0
            finish(workspace, request, run.spec, map50=0.8 + (GAINS.get(module, 0) + noise) / 100)


def screened(workspace):
    request, sizes = api.plan_screen("s.yaml"), []
    while not sizes or sizes[-1] != len(request.run_specs()):
        sizes.append(len(request.run_specs()))
        fill(workspace, request)
        request = next_round(workspace, request)
    return sizes


def read_table(path):
    with Path("rsrepro-work/report", path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_screen_ranks_in_rounds_and_shows_no_answer_and_no_test_score(workspace):
    assert screened(workspace) == [10, 18, 22]
    code, output = rsrepro("report", "--no-figures")
    lines = [(row["Model"], row["Gain"], row["Seeds"], row["Notes"]) for row in read_table("s/screen-d.csv")]
    assert lines[:5] == [
        ("YOLOv8n", "", "5", ""),
        ("P2 head", "3.00", "5", ""),
        ("SE", "2.00", "3", ""),
        ("CA", "0.00", "3", ""),
        ("EMA", "-1.00", "1", ""),
    ]
    assert lines[-2:] == [("CBAM", "", "0", "diverged"), ("ECA", "", "0", "failed")]
    assert (code, "helps" in output) == (0, False)
    assert output.splitlines()[-1].strip() == "rsrepro ablate --study s.yaml --confirm --model yolov8n+p2 --dataset d"
    assert {run["test_map50"] for run in read_table("runs.csv")} == {""}
    assert set(api.results(every_score=True).subset) == {"val"}
    assert min(api.results().seed) > 1096  # The last that --seeds can reach.


def test_a_screen_follows_its_file_and_keeps_its_runs(workspace):
    screened(workspace)
    Path("s.yaml").write_text(Path("s.yaml").read_text().replace("eca", "siou") + "\nlabels: {p2: Finer}")
    request = api.plan_screen("s.yaml")
    assert [run.spec.model.name for run in statuses(workspace, request.run_specs()) if run.state == "pending"] == [
        "yolov8n+siou"
    ]
    output = rsrepro("report", "--no-figures").output
    assert "Finer" in output and "rsrepro screen --study s.yaml" in output


def test_a_confirmation_has_fresh_seeds_and_keeps_them(workspace):
    def seeds(*models, **choices):
        return save_request(workspace, api.plan("s.yaml", models=models, confirm=True, **choices)).seeds

    screened(workspace)
    Path("other.yaml").write_text("datasets: [d]\nrecipe: {epochs: 1}\nmodules: [se]")
    fabricate(workspace, "other.yaml", seeds=[10_003])
    first = seeds("p2", "se")
    assert first == seeds("se", "p2") == seeds("p2") == seeds("p2", seeds=7)[:5] == tuple(range(11_000, 11_005))
    assert seeds("p2+se")[0] == 12_000 and seeds("p2", settings={"epochs": 2})[0] == 13_000
    assert api.plan("other.yaml", confirm=True).seeds == first
    with pytest.raises(api.UserError, match="not --seed"):
        seeds("p2", seeds=[96])
    with pytest.raises(api.UserError, match="other than the baseline"):
        seeds("yolov8n")


def test_a_confirmed_leader_gets_an_answer_that_names_the_tries(workspace):
    screened(workspace)
    fill(workspace, api.plan("s.yaml", models=["p2"], confirm=True))
    output = " ".join(rsrepro("report", "--no-figures").output.split())
    assert re.search(r"P2 head.*helps", output), output
    assert [row["Model"] for row in read_table("s/confirm/comparison-d.csv")] == ["YOLOv8n", "YOLOv8n + P2 head"]
    assert "changes were tried" in Path("rsrepro-work/report/s/confirm/methods.md").read_text(encoding="utf-8")


def test_the_guide():
    """A tiny network and generated scenes stand in, and a module that cannot be built joins the ideas."""
    split, study, *commands = re.findall(r"(?s)```\w+\n(.*?)```", (ROOT / "docs/find-what-works.md").read_text("utf-8"))
    write_scenes(Path("scenes"), 18)
    shutil.copy(ROOT / "rsrepro/studies/demo/tiny.yaml", ".")
    Path("b.py").write_text("def broken(channels): raise ValueError('no luck')")
    modules = "{p2: P2, se: SE, wiou: WIoU, broken: {insert_after: 1, file: b.py, class: broken}}"
    for old, new in (("yolo11n", "tiny.yaml"), ("100, imgsz: 640", "1, imgsz: 64"), ("[p2, se, eca, wiou]", modules)):
        assert old in study
        study = study.replace(old, new)
    Path("ideas.yaml").write_text(study.replace("nwpu", "scenes"))
    outputs = []
    split = split.replace('nwpu --source "NWPU VHR-10 dataset"', "scenes --source scenes")
    for line in "".join([split, *commands]).splitlines():
        words = shlex.split(line)[1:]
        more = {"report": ["--no-figures"], "split": []}.get(words[0], ["--device=cpu", "--jobs=1"])
        code, output = rsrepro(*words, *more)
        assert code == 0, output
        outputs.append(output)
    assert "no luck" in outputs[2]
    seeds = {row["Model"]: row["Seeds"] for row in read_table("ideas/screen-scenes.csv")}
    assert sorted(seeds.values()) == ["0", "1", "1", "1", "3", "5", "5"] and seeds["broken"] == "0"
    assert Path("rsrepro-work/report/ideas/screen/figures/screen-scenes.png").exists()
    confirmed = api.results().query("folder == 'ideas/confirm'")
    assert (len(confirmed), confirmed.split_id.nunique()) == (12, 3)


def suggested(*options):
    lines = rsrepro("report", "--no-figures", *options).output.splitlines()
    return [line.strip() for line in lines if line.strip().startswith("rsrepro ")]


def test_each_confirmation_keeps_its_own_rows_through_a_renaming_and_an_export(workspace):
    add_split(workspace, "e")
    study = "datasets: [d, e]\nmodules: {p2: P2, se: SE, fine: {set: {imgsz: 800}}}"
    Path("s.yaml").write_text(study)
    stopped = save_request(workspace, api.plan("s.yaml", models=["fine"], datasets=["d"], confirm=True))
    for model, dataset in (("se", "d"), ("p2", "e")):
        fill(workspace, api.plan("s.yaml", models=[model], datasets=[dataset], confirm=True))
    fabricate(workspace, "s.yaml", models=["fine+eca"], datasets=["d"], seeds=1)
    save_request(workspace, stopped)
    Path("s.yaml").write_text(study.replace("fine", "large"))
    assert suggested() == ["rsrepro ablate --study s.yaml --confirm --seeds 5 --model yolov8n+large --dataset d"]

    fill(workspace, stopped)
    api.export_study("s.yaml", "exported")
    assert suggested() == suggested("--workspace=exported/rsrepro-work") == []
    assert "large" in Path("exported/tables/s/other-d.md").read_text("utf-8")
    assert [row["Model"] for row in read_table("s/confirm/comparison-e.csv")] == ["YOLOv8n", "YOLOv8n + P2"]
    commands = re.findall(r"--confirm --seeds 5 (.*) --workspace", Path("exported/README.md").read_text("utf-8"))
    assert sorted(commands) == ["--model yolov8n+large", "--model yolov8n+p2", "--model yolov8n+se"]


def test_a_sweep_is_confirmed_only_against_its_own_baseline(workspace):
    Path("s.yaml").write_text("datasets: [d]\nsweep: {fraction: [0.5, 1.0]}")
    expected = ["yolov8n", "yolov8n+fraction-0.5"]
    assert api.plan_screen("s.yaml").models("d") == expected
    assert api.plan("s.yaml", confirm=True).models("d") == expected
    fabricate(workspace, "s.yaml", seeds=1)
    assert re.search(r"(?m)^fraction=0.5 .* 1 seed$", rsrepro("report", "--no-figures").output)
    Path("s.yaml").write_text("datasets: [d]\nmodules: [p2]\nsweep: {lr0: [0.01, 0.02]}")
    with pytest.raises(api.UserError, match=r"gains are over yolov8n\+lr0-0.01\+p2"):
        api.plan("s.yaml", tables=["sweep-lr0-d"], confirm=True)


def test_an_exported_screen_ranks_alike_without_the_candidate_that_failed(workspace):
    screened(workspace)
    api.report(figures=False)
    api.export_study("s.yaml", "exported")
    assert read_table(Path("exported/tables/s/screen-d.csv").absolute()) == read_table("s/screen-d.csv")


def test_a_confirmation_of_code_that_reads_a_variable_continues_until_that_changes(workspace, monkeypatch):
    def observe(task, workspace, spec, split):
        return Observed(variables={"GAIN": gain * 64}), None

    Path("b.py").write_text("def mine(channels): ...")
    Path("s.yaml").write_text("datasets: [d]\nmodules: {mine: {insert_after: 1, file: b.py, class: mine}}")
    launcher, seeds = Launcher(workspace), []
    monkeypatch.setattr(launcher, "_call", observe)
    for gain in "1121":  # noqa: B007 - `observe` reads it.
        request = launcher.identify(api.plan("s.yaml", confirm=True).without_amp())
        seeds.append(save_request(workspace, request).seeds[0])
    assert seeds == [10_000, 10_000, 11_000, 10_000]
