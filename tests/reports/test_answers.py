"""Answers allow for what else was tried, for earlier looks, for folds, and for what makes a comparison unfair."""

import numpy as np
import pytest
from scipy import stats

from rsrepro.reports.answers import tries_note
from rsrepro.reports.comparisons import headline_gains
from rsrepro.reports.fairness import fairness_warnings
from rsrepro.reports.passages import passages
from rsrepro.reports.power import Noise, what_it_can_find
from rsrepro.reports.statistics import Estimate
from rsrepro.runs.requests import request_files, save_request
from rsrepro.runs.tries import carry_tries
from rsrepro.studies.plan import plan
from tests.reports.fabricate import add_folds, add_split, experiment_of, finish, make_workspace
from tests.reports.reading import report, table

NOISE = np.tile([-1, 0, 1, -1, 1], 8) / 100  # Over five seeds, its deviation is one point.
BARELY = 0.016  # With that noise, p is 0.023.
MODULES = ["se", "cbam", "eca", "ca"]


@pytest.fixture
def workspace(tmp_path):
    return make_workspace(tmp_path / "work", "nwpu")


def request_for(workspace, text, name="mine", purpose="test", **options):
    path = workspace.root.parent / f"{name}.yaml"
    path.write_text(f"datasets: [nwpu]\nrecipe: {{epochs: 1}}\n{text}\n")
    return plan(workspace, str(path), **options).replace(purpose=purpose)


def study(workspace, text, gains=None, *, finished=None, fields=None, **options):
    """Finish a study whose rows gain `BARELY`, or their `gains`. Return its comparisons in mAP50, by model."""
    request = save_request(workspace, request_for(workspace, text, **options))
    for model in request.models("nwpu"):
        for seed in request.seeds[:finished]:
            gain = 0 if model == "yolov8n" else (gains or {}).get(model, BARELY) + NOISE[(seed - 96) % 40]
            own = (fields or {}).get(model, {})
            finish(workspace, request, request.run_spec(model, "nwpu", seed), strict=0.8 + gain, sample_noise=0, **own)
    return judged(workspace, request)


def judged(workspace, request):
    gains = headline_gains(experiment_of(workspace, request))
    return {each.model.removeprefix("yolov8n+"): each for each in gains if each.metric == "map50"}


def p_alone(seeds=5, gain=BARELY):
    return stats.ttest_1samp(gain + NOISE[:seeds], 0).pvalue


def test_one_claim_needs_no_correction_and_four_in_one_table_do(workspace):
    alone = study(workspace, "modules: [se]")["se"]
    assert (alone.answer, alone.caveats, alone.p_holm) == ("helps", (), pytest.approx(p_alone(), rel=1e-3))
    rows = study(workspace, f"modules: {MODULES}\ndesign: one-at-a-time", {"yolov8n+ca": 0.05})
    assert [rows[name].answer for name in MODULES] == ["promising"] * 3 + ["helps"]
    assert rows["se"].p_holm == pytest.approx(3 * p_alone(), rel=1e-3)  # Holm's second step.
    assert "the 4 changes" in rows["se"].caveats[0]


def test_other_studies_and_edited_versions_count_and_renaming_does_not(workspace):
    study(workspace, "modules: [se]", name="first")
    assert study(workspace, "modules: {other: {class: se}}")["other"].p_holm == pytest.approx(p_alone(), rel=1e-3)
    study(workspace, "modules: [cbam]")
    last = study(workspace, "modules: [eca]")["eca"]
    assert (last.answer, last.p_holm) == ("promising", pytest.approx(3 * p_alone(), rel=1e-3))


@pytest.mark.parametrize("other", [{"settings": {"epochs": 2}}, {"seeds": [1, 2, 3, 4, 5]}, {"finished": 0}])
def test_another_recipe_other_seeds_and_what_was_never_scored_do_not_count(workspace, other):
    study(workspace, f"modules: {MODULES}\ndesign: one-at-a-time", name="earlier", **other)
    assert study(workspace, "modules: [fapd]")["fapd"].answer == "helps"


def test_the_full_model_is_the_claim_and_no_row_becomes_one_afterwards(workspace):
    rows = study(workspace, "modules: [se, fapd]")
    assert {name: each.answer for name, each in rows.items()} == {
        "se": "promising",
        "fapd": "promising",
        "fapd+se": "helps",
    }
    assert rows["se"].p_holm == pytest.approx(3 * p_alone(), rel=1e-3)
    assert study(workspace, "modules: [se]", name="best")["se"].answer == "promising"


def test_each_value_of_a_sweep_is_a_claim(workspace):
    rows = study(workspace, "modules: [se]\nsweep: {se.reduction: [2, 4]}")
    assert [each.answer for each in rows.values()] == ["promising"] * 3


def test_a_published_gain_gets_its_verdict_without_the_correction(workspace):
    published = "published: {nwpu: {yolov8n: {map50: 80.0}, yolov8n+se: {map50: 81.6}}}"
    row = study(workspace, f"modules: {MODULES}\ndesign: one-at-a-time\n{published}")["se"]
    assert (row.answer, row.verdict) == ("promising", "reproduced")


def test_forgotten_and_exported_tries_still_count(workspace, tmp_path):
    study(workspace, f"modules: {MODULES}\ndesign: one-at-a-time", name="earlier")
    elsewhere = make_workspace(tmp_path / "elsewhere", "nwpu")
    for target in (elsewhere, workspace, workspace):
        carry_tries(workspace, target)
    request_files(workspace)[0].unlink()
    for each in (workspace, elsewhere):
        assert study(each, "modules: [fapd]")["fapd"].p_holm == pytest.approx(5 * p_alone(), rel=1e-3)


def test_seeds_that_are_added_later_cost_a_stricter_level(workspace, tmp_path):
    gains = {"yolov8n+se": 0.009}
    at_once = study(make_workspace(tmp_path / "other", "nwpu"), "modules: [se]", gains, seeds=10)["se"]
    assert [study(workspace, "modules: [se]", gains, seeds=n)["se"].answer for n in (3, 5)] == [None, "undecided"]
    later = study(workspace, "modules: [se]", gains, seeds=10)["se"]
    assert (at_once.answer, later.answer) == ("helps", "promising")
    assert later.p_holm == pytest.approx(8 * p_alone(10, 0.009), rel=1e-3)
    study(workspace, "modules: [se]", gains, seeds=5)
    assert study(workspace, "modules: [se]", gains, seeds=10)["se"].p_holm == later.p_holm


def test_stopping_early_when_it_looks_good_is_a_look_too(workspace):
    assert study(workspace, "modules: [se]", seeds=20, finished=5)["se"].answer == "promising"
    assert study(workspace, "modules: [se]", seeds=20)["se"].p_holm == pytest.approx(p_alone(20), rel=1e-2)


@pytest.mark.parametrize(
    ("purpose", "has_test", "words"),
    [
        ("test", True, "among 4 changes on the images that it is scored on"),
        ("screen", False, "among 4 changes on the images that it is scored on"),
        ("screen", True, "on the validation images, and is scored on the test images"),
    ],
)
def test_a_confirmation_starts_the_count_again_and_says_how_its_row_was_chosen(workspace, purpose, has_test, words):
    if has_test:
        add_split(workspace, "nwpu", ratio=(8, 1, 1), test_images=80, test_objects=(9,) * 10)
    study(workspace, f"modules: {MODULES}\ndesign: one-at-a-time", name="ideas", purpose=purpose)
    first = study(workspace, "modules: [se]", name="one", purpose="confirm", seeds=range(101, 106))["se"]
    assert first.answer == "helps" and words in first.caveats[0]
    second = study(workspace, "modules: [fapd]", name="two", purpose="confirm", seeds=range(106, 111))["fapd"]
    assert second.p_holm == pytest.approx(2 * p_alone(), rel=1e-3)  # Confirming every idea in turn is no way round.
    assert "had not scored it on these images" in second.caveats[-1]


def test_a_screen_gives_no_answer_and_the_report_counts_its_tries(workspace):
    rows = study(
        workspace, f"modules: {MODULES}\ndesign: one-at-a-time", name="ideas", purpose="screen", seeds=range(5)
    )
    assert {each.answer for each in rows.values()} == {None}
    assert "chosen among 4 changes on the images" in study(workspace, "modules: [se]")["se"].caveats[0]
    note = tries_note(experiment_of(workspace, request_for(workspace, "modules: [se]")), "nwpu")
    assert "4 changes were tried" in note and "1 claim " in note


def test_an_answer_that_strict_does_not_share_is_marked(workspace):
    request = save_request(workspace, request_for(workspace, "modules: [se]\nprotocol: paper"))
    for seed, noise in zip(request.seeds, NOISE, strict=False):
        finish(workspace, request, request.run_spec("yolov8n", "nwpu", seed), map50=0.8, strict=0.8)
        finish(workspace, request, request.run_spec("yolov8n+se", "nwpu", seed), map50=0.85 + noise, strict=0.8 + noise)
    row = judged(workspace, request)["se"]
    assert row.answer == "helps" and "Under the strict protocol" in row.caveats[0] and "undecided" in row.caveats[0]


@pytest.mark.parametrize(("has_test", "share"), [(False, (6 - 3) / (3 * 5)), (True, 1)])
def test_folds_divide_the_samples_variance_unless_they_share_the_test_images(workspace, has_test, share):
    add_folds(workspace, "nwpu", **({"test_images": 80, "test_objects": (9,) * 10} if has_test else {}))
    request = save_request(workspace, request_for(workspace, "modules: [se]"))
    for seed, noise in zip(request.seeds, NOISE, strict=False):
        level = 0.7 + seed % 3 / 10  # Folds differ far more than models do.
        finish(workspace, request, request.run_spec("yolov8n", "nwpu", seed), strict=level)
        finish(
            workspace, request, request.run_spec("yolov8n+se", "nwpu", seed), strict=level + noise, sample_noise=0.01
        )
    gain, scale = judged(workspace, request)["se"].gain, 0.8 if has_test else 1
    from_seeds = stats.t.ppf(0.975, 5) ** 2 * np.var(scale * NOISE[:6], ddof=1) / 6
    margin = np.sqrt(from_seeds + stats.t.ppf(0.975, 199) ** 2 * 0.01**2 * 200 / 199 * share)
    assert gain.new_images_interval == pytest.approx(scale * NOISE[:6].mean() + np.array([-margin, margin]), rel=1e-4)


def test_tables_say_that_scores_vary_by_fold_and_a_papers_spread_leaves_that_out(workspace):
    add_folds(workspace, "nwpu")
    text = "modules: [se]\npublished_std: 0.4\npublished: {nwpu: {yolov8n: {map50: 80}}}"
    request = save_request(workspace, request_for(workspace, text))
    for spec in request.run_specs():
        finish(workspace, request, spec, strict=0.7 + spec.seed % 3 / 10 + (spec.seed > 98) / 1000)
    report(workspace)
    for name in ("ablation-nwpu", "ablation-nwpu-gains", "ablation-nwpu-seeds", "ablation-nwpu-classes"):
        assert table(workspace, name).text.count("a run's fold is its seed modulo 3") == 1
    assert table(workspace, "ablation-nwpu-classes").line("Objects (one fold)")
    spread = passages(experiment_of(workspace, request))[0]
    assert "0 of our 4 deviations" in spread.items[0] and f"from {0.1 / 2**0.5:.2f} to" in spread.items[0]


@pytest.mark.parametrize(
    ("title", "heading"),
    [("SE", "SE on nwpu"), ("Does SE help?", "Does SE help? On nwpu"), ("Does SE help on nwpu?",) * 2],
)
def test_a_title_that_is_a_sentence_stays_one(workspace, title, heading):
    study(workspace, f"title: {title}\nmodules: [se]")
    report(workspace)
    assert f"<h1>{heading}</h1>" in (workspace.report / "mine/index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("baseline", "row", "answer", "caveats"),
    [(0.02, 0.99, None, 0), (None, 0.3, None, 0), (0.99, 0.9, "hurts", 0), (0.99, 0.3, "hurts", 1)],
)
def test_no_row_helps_against_one_that_inherited_much_less(workspace, baseline, row, answer, caveats):
    shares = {"yolov8n": {"transferred_share": baseline}, "yolov8n+se": {"transferred_share": row}}
    gain = 0.2 if row > (baseline or 0) else -0.2
    found = study(workspace, "modules: [se]", {"yolov8n+se": gain}, fields=shares)["se"]
    assert (found.answer, len(found.caveats)) == (answer, caveats)
    assert bool(found.why_no_answer) == (answer is None)
    warnings = fairness_warnings(experiment_of(workspace, request_for(workspace, "modules: [se]")))
    assert bool(warnings) == (answer is None or bool(caveats))


@pytest.mark.parametrize(("seeds", "folds", "tests"), [(5, 1, 1), (6, 3, 1), (10, 1, 10)])
def test_the_smallest_gain_that_a_design_finds_is_found_in_about_four_studies_of_five(seeds, folds, tests):
    noise, rng, found = Noise(1.44, 0.25, 50, folds), np.random.default_rng(0), []
    truth = noise.smallest_gain(seeds, tests)
    for _ in range(2000):
        gains = truth + 1.2 * rng.normal(size=seeds) + np.resize(0.5 * rng.normal(size=folds), seeds)
        share = (seeds - folds) / (folds * (seeds - 1))
        gain = Estimate(gains.mean(), stats.sem(gains), seeds - 1, 0.25, 50, folds, share)
        found.append(gain.value > gain.margin(0.05 / tests))
    assert np.mean(found) == pytest.approx(0.8, abs=0.04)


def test_a_dry_run_says_what_a_study_can_find_once_there_are_runs_of_its_recipe(workspace):
    def said(text, **options):
        return " ".join(what_it_can_find(workspace, request_for(workspace, text, "next", **options)))

    assert not said("modules: [se]")
    undecided = study(workspace, "modules: [se]", {"yolov8n+se": 0})["se"]
    points = f"{(stats.t.ppf(0.975, 4) + stats.t.ppf(0.8, 4)) / 5**0.5:.1f} points"
    assert points in undecided.advice and points in said("modules: [se]")
    assert undecided.needs == "more seeds" and "More seeds would help most" in said("modules: [se]")
    assert "as one of 4 changes" in said(f"modules: {MODULES}\ndesign: one-at-a-time")
    added = said("modules: [se]", seeds=10)
    assert "stricter level" in added and "More seeds would help most" in added  # Here the images add no noise.
    assert not said("modules: [se]", settings={"epochs": 2})
