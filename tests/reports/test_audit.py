from types import SimpleNamespace

import pytest

from rsrepro.reports.audit import PublishedCell, audit
from rsrepro.studies.load import PAPERS, load_study
from rsrepro.studies.write import new_study
from tests.cli.invoking import rsrepro


def found(study, rule, sizes=None):
    return [finding for finding in audit(study, sizes) if finding.rule == rule]


def edited(tmp_path, paper, old, new):
    text = PAPERS[paper].read_text(encoding="utf-8")
    assert old in text
    (tmp_path / "copy.yaml").write_text(text.replace(old, new), encoding="utf-8")
    return load_study(str(tmp_path / "copy.yaml"))


def test_ffr_has_three_models_with_two_speeds_and_nothing_else():
    pairs = [("fapd", "dior", "25"), ("rdlgf", "dior", "26"), ("rdlgf", "nwpu", "36")]
    assert [finding.cells for finding in audit(load_study("ffr"))] == [
        {PublishedCell(table, f"yolov8n+{module}", dataset, "fps") for table in tables}
        for module, dataset, tables in pairs
    ]


def test_hafs_findings():
    haf = load_study("haf")
    (order,) = found(haf, "order")
    assert order.cells == {PublishedCell("8", "yolov6n", "dior", metric) for metric in ("map50", "map50_95")}

    (repeat,) = found(haf, "repeat")
    assert {cell[:4] for cell in repeat.cells} == {
        ("6", "yolov8n", "nwpu", metric) for metric in ("precision", "recall")
    }

    means = found(haf, "mean")
    assert [cell[:2] for finding in means for cell in finding.cells] == [("5", "haf-yolo")] * 4 + [("6", "yolov8n")]
    for finding, mean in zip(means, ("0.8657", "0.7142", "0.7761", "0.5622", "0.8457"), strict=True):
        assert f"average {mean}." in finding.text

    assert {cell[1:4] for finding in found(haf, "conflict") for cell in finding.cells} == {
        ("yolov8n", "dior", "precision"),
        *(("yolov8n", "nwpu", metric) for metric in ("precision", "map50", "map50_95")),
    }


def test_a_finding_calls_a_model_by_its_one_name_whatever_its_row_is_labelled():
    haf = load_study("haf")
    rows = [row.model_copy(update={"label": "Base"}) if row.model == "yolov8n" else row for row in haf.table(6).rows]
    tables = [table.model_copy(update={"rows": rows}) if table.number == "6" else table for table in haf.tables]
    (repeat,) = found(haf.model_copy(update={"tables": tables}), "repeat")
    assert repeat.text == "YOLOv8n's R in Table 6 equals YOLOv8n's P in Table 6 for all 10 classes."


def test_a_finding_goes_when_its_figure_is_mended(tmp_path):
    assert not found(edited(tmp_path, "haf", "70.2, 78.5", "70.2, 48.5"), "order")


def test_a_column_copied_from_another_dataset_is_found():
    study = load_study("ffr")
    table = study.table(4)
    rows = [
        row.model_copy(update={"published": row.published | {"nwpu": row.published["nwpu"] | {"fps": fps}}})
        for row, fps in zip(table.rows, ("136", "130", "128"), strict=True)
    ]
    (repeat,) = found(study.model_copy(update={"tables": (table.model_copy(update={"rows": rows}),)}), "repeat")
    assert repeat.text == "FPS on NWPU VHR-10 in Table 4 equals FPS on DIOR in Table 4 in all 3 rows."


@pytest.mark.parametrize(
    ("folded", "unfolded", "fits"),
    [(1.975, 2.009, True), (1.86, 1.86, True), (1.80, 1.91, True), (2.0, 2.01, False), (1.84, 1.84, False)],
)
def test_a_count_printed_as_1_9_may_be_cut_off_or_rounded(folded, unfolded, fits):
    sizes = {"yolov9t": SimpleNamespace(params=round(folded * 1e6), params_unfused=round(unfolded * 1e6))}
    tables = {cell.table for finding in found(load_study("ffr"), "size", sizes) for cell in finding.cells}
    assert tables == (set() if fits else {"7", "8"})


def test_the_command_builds_the_models_and_keeps_labels_as_text(tmp_path):
    study = new_study(tmp_path / "study").study
    assert "no published figures" in rsrepro("audit", "--paper", study).output
    with study.open("a", encoding="utf-8") as file:
        file.write('baseline_label: "[bold]v8"\npublished: {nwpu: {yolov8n: {params: 3.0}, gate: {params: 4.0}}}\n')
    code, output = rsrepro("audit", "--paper", study)
    assert code == 0
    assert (
        "does not have: 1\n  - [bold]v8 (YOLOv8n) + Gate has 4.0 M parameters in Table 1. Our build of it has 3.14 M."
        in output
    )
