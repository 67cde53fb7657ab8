import json

import pytest
from typer.testing import CliRunner

from rsrepro.cli.main import app
from rsrepro.models import listing
from rsrepro.records import digest
from rsrepro.studies.load import PAPERS, load_study

STUDY = """
datasets: [nwpu]
modules: {sdde: , se: {options: {reduction: 4}}}
design: one-at-a-time
"""


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.yaml").write_text(STUDY, encoding="utf-8")
    return str(tmp_path / "study.yaml")


def test_json_gives_measured_sizes(study):
    rows = json.loads(CliRunner().invoke(app, ["models", "--study", study, "--json"]).stdout)
    assert [row["name"] for row in rows] == ["yolov8n", "yolov8n+sdde", "yolov8n+se"]
    assert rows[2]["params"] - rows[0]["params"] == 2 * 256 * 64
    assert (rows[0]["params"], rows[0]["params_unfused"], round(rows[0]["gflops"], 2)) == (3_009_548, 3_014_748, 8.10)
    assert rows[0]["published_params_m"] is rows[0]["published_gflops"] is None


@pytest.mark.parametrize("option", ["--paper", "--study"])
def test_audit_says_when_a_study_has_nothing_to_check(study, option):
    assert "no published figures" in CliRunner().invoke(app, ["audit", option, study]).stdout


def test_the_table_sets_each_papers_figures_beside_ours_and_says_why_they_differ(monkeypatch):
    monkeypatch.setattr(listing, "size_of", lambda *_: listing.Size(1_000_000, 2_000_000, 5.0))

    text = CliRunner().invoke(app, ["models"]).stdout

    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in text.splitlines() if line[:1].islower()}
    assert lines["yolov8n"] == "1.000 2.000 3.0 5.00 8.1, 8.2 stock"
    assert lines["yolov8n+mwa-all"] == "1.000 2.000 - 5.00 - description"
    assert "approximation" in lines["yolo-drs"]
    note = lines["yolov8n+sdde"].split()[-1]
    assert f" {note}. The published figure probably omits the deformable convolution" in text


BUILT_IN = listing.built_in_models([load_study(paper) for paper in PAPERS])


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_recorded_size_is_what_is_measured(name):
    identity, *size = listing.recorded_sizes()[name]
    assert identity == digest(BUILT_IN[name].identity()), "Run python -m benchmarks.revisions"
    assert size == pytest.approx(listing.measured_size(BUILT_IN[name]), rel=1e-9)


def test_layers_are_listed_for_a_model_that_a_study_defines(study):
    lines = CliRunner().invoke(app, ["models", "--layers", "se", "--study", study]).stdout.splitlines()
    assert lines[1].split() == ["0", "Conv", "image", "16x320x320", "448", "0.088"]
    assert lines[11].split()[:5] == ["9a", "SE", "9", "256x20x20", f"{2 * 256 * 64:,}"]
    assert lines[25].split()[:2] == ["All", f"{3_009_548 + 2 * 256 * 64:,}"]
