import numpy as np
import pytest
from scipy import stats

from rsrepro.splits.info import Overlap
from tests.reports import reading
from tests.reports.fabricate import add_split, ask, diverge, fabricate, finish, make_workspace

BASELINE = [0.80, 0.83, 0.86, 0.82, 0.84, 0.83, 0.83]
NOISE = np.array([-1, 0, 1, -1, 1]) / 1000  # Its deviation is a tenth of a point.
HELP, AGREE = "Does it help?", "Does it agree?"


@pytest.fixture
def workspace(tmp_path):
    return make_workspace(tmp_path / "work", "nwpu")


def train(workspace, gains, model="ffr-yolo", paper="ffr", sample_noise=0.001, **options):
    """A gain of None is a diverged run. Return the chapter."""
    request = ask(workspace, paper, models=["yolov8n", model], seeds=len(gains), **options)
    (dataset,) = request.splits
    for seed, baseline, gain in zip(request.seeds, BASELINE, gains, strict=False):
        finish(workspace, request, request.run_spec("yolov8n", dataset, seed), map50=baseline, sample_noise=0)
        spec = request.run_spec(model, dataset, seed)
        if gain is None:
            diverge(workspace, spec)
        else:
            finish(workspace, request, spec, map50=baseline + gain, sample_noise=sample_noise)
    return reading.report(workspace, protocol="paper").chapters[0]


def verdicts(workspace):
    return reading.table(workspace, "verdicts")


def own_study(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(f"datasets: [nwpu]\nrecipe: {{epochs: 1}}\n{text}\n")
    return tmp_path / "mine.yaml"


def test_both_intervals_and_the_prediction_hold_their_noise(workspace):
    chapter = train(workspace, 0.05 + 10 * NOISE, sample_noise=0.01)
    seeds, sample = stats.t.ppf(0.975, 4) ** 2 / 5, stats.t.ppf(0.975, 199) ** 2 * 200 / 199
    ends = [f"[{5 - variance**0.5:+.2f}, {5 + variance**0.5:+.2f}]" for variance in (seeds, seeds + sample)]
    margin = (2 * seeds + 2 * sample) ** 0.5  # The paper has five runs too, on other images.
    assert verdicts(workspace).line("FFR-YOLO") == {
        "Model": "FFR-YOLO",
        "n": "5",
        "Gain": "+5.00",
        "95% interval: Seeds": ends[0],
        "95% interval: Seeds + images": ends[1],
        HELP: "helps",
        "Published": "+5.3",
        "Prediction": f"[{5 - margin:+.2f}, {5 + margin:+.2f}]",
        AGREE: "reproduced",
    }
    line = reading.table(workspace, "table-3-gains").line("FFR-YOLO")
    assert [line[f"Score: {title}"] for title in ("Published", "Ours", "Difference")] == [
        "93.6",
        "88.00 ± 3.16",
        "−5.60",
    ]
    assert all(
        words in chapter.summary[0] for words in ("5.00 points of mAP50 above YOLOv8n", "It helps", "reproduced")
    )


@pytest.mark.parametrize(
    ("gains", "sample_noise", "answer", "verdict"),
    [
        (0.012 + NOISE, 0.001, "helps", "smaller in our reconstruction"),
        (0.09 + NOISE, 0.001, "helps", "larger than published"),
        (-0.02 + NOISE, 0.001, "hurts", "smaller in our reconstruction"),
        (NOISE, 0.001, "no worthwhile effect", "smaller in our reconstruction"),
        (0.03 + NOISE, 0.02, "undecided (needs folds)", "inconclusive"),
        (0.03 + 30 * NOISE, 0.001, "undecided (needs more seeds)", "inconclusive"),
    ],
)
def test_answers_and_verdicts_follow_the_intervals(workspace, gains, sample_noise, answer, verdict):
    train(workspace, gains, sample_noise=sample_noise)
    line = verdicts(workspace).line("FFR-YOLO")
    assert (line[HELP], line[AGREE]) == (answer, verdict)


def test_only_a_model_that_we_did_not_rebuild_can_fail_to_reproduce(workspace):
    train(workspace, NOISE, model="yolov5n")
    assert verdicts(workspace).line("YOLOv5n")[AGREE] == "not reproduced"


@pytest.mark.parametrize(
    ("gains", "sample_noise", "reason"),
    [
        (0.05 + NOISE[:4], 0.001, "fewer than five seeds"),
        (0.05 + NOISE, None, "neither replicate scores nor the detections"),
        ([0.05] * 5, 0.001, "every seed gives the same difference"),
    ],
)
def test_too_little_evidence_gives_numbers_and_no_verdict(workspace, gains, sample_noise, reason):
    chapter = train(workspace, gains, sample_noise=sample_noise)
    line = verdicts(workspace).line("FFR-YOLO")
    assert (line["Gain"], line[HELP], line[AGREE]) == (f"{100 * np.mean(gains):+.2f}", "no verdict", "no verdict")
    assert reason in verdicts(workspace).text
    assert reason in chapter.summary[0]


@pytest.mark.parametrize(
    ("gains", "count"),
    [([0.05, None, 0.051, None, None], "3 of 5"), ([*0.05 + NOISE, None], "1 of 6"), ([None] * 5, "5 of 5")],
)
def test_a_row_with_a_diverged_seed_is_unstable(workspace, gains, count):
    chapter = train(workspace, gains)
    line = verdicts(workspace).line("FFR-YOLO")
    assert line[HELP] == line[AGREE] == f"unstable ({count} seeds diverged)"
    assert f"is unstable: {count} seeds diverged" in chapter.summary[0]
    table = reading.table(workspace, "table-3")
    assert table.column("mAP50 (%)")[-1] not in table.bold
    assert "diverged" in reading.table(workspace, "table-3-seeds").line("FFR-YOLO").values()


def test_an_unstable_baseline_gives_no_verdict(workspace):
    train(workspace, [*0.05 + NOISE, 0.11])
    diverge(workspace, ask(workspace, "ffr", models=["yolov8n"]).run_spec("yolov8n", "nwpu", 101))
    reading.report(workspace)
    table = verdicts(workspace)
    assert [table.line("FFR-YOLO")[title] for title in ("Gain", HELP)] == ["+5.00", "no verdict"]
    assert "The gain is over seeds 96–100 alone" in table.text
    assert "YOLOv8n is unstable (1 of 6 seeds diverged)" in table.text


@pytest.mark.parametrize(
    ("equal", "unjudged", "words"),
    [
        ([("yolov8n", 96), ("yolov8n+fapd", 96)], [True, False], "YOLOv8n and YOLOv8n + FAPD ended with equal weights"),
        ([("yolov8n+brfm", 96), ("yolov8n+brfm", 98)], [False, True], "equal weights in seeds 96, 98"),
        ([("yolov8n", 96), ("yolov8n", 97)], [True, True], "the seed changed nothing"),
    ],
)
def test_runs_with_equal_weights_are_flagged_and_get_no_verdict(workspace, tmp_path, equal, unjudged, words):
    request = fabricate(workspace, own_study(tmp_path, "modules: [fapd, brfm]\ndesign: one-at-a-time"))
    for model, seed in equal:
        finish(workspace, request, request.run_spec(model, "nwpu", seed), weights_sha256="0" * 64)
    chapter = reading.report(workspace).chapters[0]
    assert [answer == "no verdict" for answer in verdicts(workspace).column(HELP)[1:3]] == unjudged
    for text in (chapter.summary[-1], verdicts(workspace).text, reading.table(workspace, "ablation-nwpu").text):
        assert words in text


@pytest.mark.parametrize(
    ("split", "options", "reason"),
    [
        ({}, {"settings": {"epochs": 2}}, "the recipe was overridden (epochs)"),
        ({}, {"settings": {"fraction": 0.5}}, "the recipe was overridden (fraction)"),
        ({}, {"paper": "haf", "model": "haf-yolo", "settings": {"imgsz": 320}}, "the recipe was overridden (imgsz)"),
        ({"partial": True}, {}, "is partial"),
        ({"synthetic": True}, {}, "the data are synthetic"),
        ({"kind": "official"}, {}, "not the study's class-balanced 7:3 split"),
        ({"ratio": (8, 2)}, {}, "not the study's class-balanced 7:3 split"),
        ({"ratio": (7, 3, 1)}, {}, "not the study's class-balanced 7:3 split"),
        ({"oriented": True}, {}, "ours are oriented"),
        ({}, {"model": "ffca-yolo"}, "size"),
        ({}, {"paper": "haf", "model": "yolo-tla"}, "is an approximation"),
    ],
)
def test_an_unfair_test_says_whether_it_helps_but_not_whether_it_agrees(workspace, split, options, reason):
    add_split(workspace, "nwpu", **split)
    train(workspace, 0.05 + NOISE, **options)
    table = verdicts(workspace)
    assert (table.column(HELP)[1], table.column(AGREE)[1]) == ("helps", "no verdict")
    assert reason in table.text.partition("No verdict: ")[2]


def test_full_precision_and_another_split_seed_still_get_verdicts(workspace):
    add_split(workspace, "nwpu", seed=1, ratio=(70, 30))
    train(workspace, 0.053 + NOISE, cuda=False)
    assert verdicts(workspace).line("FFR-YOLO")[AGREE] == "reproduced"
    assert "full precision" in reading.table(workspace, "methods").text


@pytest.mark.parametrize(
    ("split", "settings", "named"),
    [
        ({}, {"imgsz": 800, "close_mosaic": "140"}, "imgsz=800 and close_mosaic=140"),
        ({"kind": "official"}, {}, "split nwpu"),
        ({"ratio": (4, 1)}, {}, "split nwpu"),
    ],
)
def test_alternatives_to_assumed_choices_get_verdicts(workspace, split, settings, named):
    add_split(workspace, "nwpu", **split)
    train(workspace, 0.048 + NOISE, "haf-yolo", "haf", settings=settings)
    assert verdicts(workspace).line("HAF-YOLO")[AGREE] == "reproduced"
    assert f"an alternative to what the study assumes: {named}." in verdicts(workspace).text


def test_a_published_loss_is_judged_as_a_loss_and_a_zero_not_at_all(workspace, tmp_path):
    published = "published: {nwpu: {yolov8n: {map50: 80.1}, yolov8n+fapd: {map50: 80.10}, yolov5n: {map50: 75.1}}}"
    study = own_study(tmp_path, f"modules: [fapd]\ncompare: [yolov5n]\n{published}")
    for model in ("yolov8n+fapd", "yolov5n"):
        train(workspace, -0.05 + NOISE, model, study)
    table = verdicts(workspace)
    assert [table.line("YOLOv5n")[title] for title in (HELP, "Published", AGREE)] == ["hurts", "−5.0", "reproduced"]
    assert table.line("YOLOv8n + FAPD")[AGREE] == "no verdict"
    assert "the published gain is zero" in table.text


def test_a_study_sets_what_is_worthwhile(workspace, tmp_path):
    train(workspace, 0.006 + NOISE, "yolov8n+fapd", own_study(tmp_path, "modules: [fapd]\nworthwhile: 1"))
    assert "within ±1 point." in verdicts(workspace).text
    assert verdicts(workspace).line("YOLOv8n + FAPD")[HELP] == "no worthwhile effect"
    assert AGREE not in verdicts(workspace).rows[0]


def test_verdicts_rest_on_the_test_subset(workspace):
    add_split(workspace, "nwpu", ratio=(8, 1, 1), test_images=80, test_objects=(9,) * 10)
    train(workspace, 0.05 + NOISE)
    line = verdicts(workspace).line("FFR-YOLO")
    assert (line["Gain"], line[HELP]) == ("+4.00", "helps")
    assert "(test set;" in reading.table(workspace, "table-3").text
    both = reading.table(workspace, "table-3-subsets").line("FFR-YOLO")
    assert (both["Validation: Gain"], both["Test: Gain"]) == ("+5.00", "+4.00")
    run = reading.csv_rows(workspace)[0]
    assert (float(run["map50"]), float(run["test_map50"])) == pytest.approx((0.8, 0.64))


def test_readings_and_the_control_are_judged_side_by_side(workspace):
    chapter = train(workspace, 0.012 + NOISE)
    assert "Other readings of the paper that were not trained: FFR-YOLO-conv." in chapter.limits
    train(workspace, 0.053 + NOISE, "ffr-yolo-conv")
    chapter = train(workspace, 0.012 - NOISE, "yolov8n+control")
    assert not any("not trained" in sentence for sentence in chapter.limits)
    assert reading.table(workspace, "table-control-nwpu").column("n") == ["5"] * 4
    line = verdicts(workspace).line("FFR-YOLO-conv")
    assert (line["Gain"], line["Published"], line[AGREE]) == ("+5.30", "+5.3", "reproduced")
    assert "FFR-YOLO-conv scored 5.30" in chapter.summary[2]
    assert "0.00 points of mAP50 above YOLOv8n widened" in chapter.summary[3].replace("below", "above")


def test_the_first_box_says_what_the_findings_rest_on(workspace):
    add_split(workspace, "nwpu", grouped=False, overlap=Overlap(val_images=41))
    chapter = train(workspace, 0.012 + NOISE)
    box = " ".join(chapter.limits)
    for words in ("made without the authors' code", "We tested 2 of the 111 published", "41 of 240 validation images"):
        assert words in box
    assert not chapter.progress
    passages = {passage.title: " ".join(passage.items) for passage in chapter.passages}
    assert "is 151 in Table 2 but 136 in Table 5" in passages["Audit of the published figures"]
    assert "the published count is 3,651" in passages["Differences in the data"]
    assert "8 of our 8 deviations" in passages["The spread between seeds"]
