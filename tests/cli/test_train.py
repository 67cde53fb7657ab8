import csv
from functools import partial

from rsrepro import api
from tests.cli.invoking import rsrepro
from tests.test_guides import blocks_of


def test_the_demo_trains_each_row_to_its_own_weights_and_reports_them_as_synthetic(tmp_path, monkeypatch):
    monkeypatch.setattr(api._train, "DEMO_IMAGES", 12)
    monkeypatch.setattr(api._train, "DEMO_SEEDS", 1)
    monkeypatch.setattr(api._train, "plan", partial(api.plan, settings={"epochs": 1}))
    (commands,) = blocks_of("verdicts.md")
    code, output = rsrepro(*commands.split()[1:], "--device=cpu", "--workspace", tmp_path)
    assert (code, "3 runs: 3 done" in output) == (0, True), output
    with (tmp_path / "report" / "runs.csv").open(encoding="utf-8") as file:
        assert len({run["weights_sha256"] for run in csv.DictReader(file)}) == 3
    (table,) = tmp_path.glob("report/demo/*/ablation-demo.md")
    assert "Synthetic data" in table.read_text(encoding="utf-8")
    drawn = {path.stem for path in tmp_path.glob("report/demo/*/figures/*.png")}
    assert {"pr-demo", "errors-demo", "gains-ablation-demo", "detections-demo", "heatmaps-demo"} <= drawn
