from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from statsmodels.formula.api import ols
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import DescrStatsW

from rsrepro.reports.statistics import (
    Estimate,
    average_effects,
    does_it_agree,
    does_it_help,
    holm,
    mean_std,
    paired_difference,
)
from tests.reports import simulation

SEEDS = range(96, 101)


def factorial(modules):
    return [frozenset(row) for size in range(len(modules) + 1) for row in combinations(modules, size)]


def simulate(rng, rows, effect=0.0):
    """Scores with a shared offset per seed, unit noise, and `effect` added wherever A is on."""
    offsets = dict(zip(SEEDS, rng.normal(0, 3, len(SEEDS)), strict=True))
    return {row: {seed: offsets[seed] + effect * ("A" in row) + rng.normal() for seed in SEEDS} for row in rows}


def test_summary_uses_the_sample_deviation():
    summary = mean_std([1.0, 2.0, 6.0])
    assert (summary.mean, summary.n) == (3.0, 3)
    assert summary.std == pytest.approx(7**0.5)
    assert mean_std([0.4]).std is None
    assert mean_std([]) is None


def test_paired_difference_equals_statsmodels_on_the_shared_seeds():
    scores = {96: 0.83, 97: 0.86, 99: 0.81, 100: 0.88, 101: 0.2}
    baseline = {100: 0.84, 99: 0.80, 98: 0.1, 97: 0.81, 96: 0.82}
    reference = DescrStatsW([scores[seed] - baseline[seed] for seed in (96, 97, 99, 100)])
    gain = paired_difference(scores, baseline)
    assert gain.degrees_of_freedom == 3
    assert gain.value == pytest.approx(reference.mean)
    assert gain.interval == pytest.approx(reference.tconfint_mean())
    assert gain.p_value == pytest.approx(reference.ttest_mean()[1])


@pytest.mark.parametrize(
    ("scores", "baseline"),
    [
        ({96: 0.5}, {96: 0.4, 97: 0.3}),
        ({96: 0.0, 97: 0.0}, {96: 0.0, 97: 0.0}),
        ({96: 0.3, 97: 0.8}, {96: 0.2, 97: 0.7}),  # Equal differences, up to rounding.
    ],
)
def test_no_spread_gives_no_interval(scores, baseline):
    gain = paired_difference(scores, baseline)
    assert gain.value == pytest.approx(scores[96] - baseline[96])
    assert gain.interval is None
    assert gain.p_value is None


def test_rows_that_share_no_seed_have_no_difference():
    assert paired_difference({96: 0.5}, {97: 0.4}) is None


def test_holm_equals_statsmodels_and_skips_tests_that_were_not_made():
    p_values = [0.04, 0.001, 0.03, 0.6, 0.03, 0.9]
    corrected = holm([None, *p_values])
    assert corrected[0] is None
    assert corrected[1:] == pytest.approx(multipletests(p_values, method="holm")[1])


@pytest.mark.parametrize("lost_runs", [0, 3])
@pytest.mark.parametrize("modules", ["A", "AB", "ABC", "ABCDE"])
def test_effects_equal_the_factorial_fit_of_statsmodels(modules, lost_runs):
    scores = simulate(np.random.default_rng(1), factorial(modules), effect=1.0)
    rows = list(scores)
    for index in range(lost_runs):
        del scores[rows[index % len(rows)]][96 + index]
    runs = pd.DataFrame(
        {"score": score, "seed": seed, **{module.lower(): 1 if module in row else -1 for module in modules}}
        for row, by_seed in scores.items()
        for seed, score in by_seed.items()
    )
    fit = ols(f"score ~ C(seed) + {'*'.join(modules.lower())}", runs).fit()
    effects = average_effects(modules, scores)
    assert len(effects) == 2 ** len(modules) - 1
    for term, effect in effects.items():
        name = ":".join(term).lower()
        assert effect.value == pytest.approx(2 * fit.params[name])
        assert effect.interval == pytest.approx(tuple(2 * fit.conf_int().loc[name]))
        assert effect.p_value == pytest.approx(fit.pvalues[name])


@pytest.mark.parametrize(
    ("rows", "before_c"), [(["", "A", "B", "C"], ""), (["", "A", "AB", "ABC"], "AB"), (["", "A", "B", "C", "ABC"], "")]
)
def test_partial_designs_give_each_modules_step_and_no_interaction(rows, before_c):
    scores = simulate(np.random.default_rng(2), [frozenset(row) for row in rows])
    effects = average_effects("ABC", scores)
    assert list(effects) == [("A",), ("B",), ("C",)]
    step = paired_difference(scores[frozenset(before_c + "C")], scores[frozenset(before_c)])
    assert effects["C",].interval == pytest.approx(step.interval)  # The other rows' spread has no part in it.


def test_effects_of_one_seed_have_no_interval():
    effects = average_effects("A", {frozenset(): {96: 0.2}, frozenset("A"): {96: 0.5}})
    assert effects["A",].value == pytest.approx(0.3)
    assert effects["A",].interval is None


@pytest.mark.parametrize("with_a", [{}, {98: 0.5, 99: 0.6}])
def test_effects_that_cannot_be_told_from_seeds_are_withheld(with_a):
    assert average_effects("A", {frozenset(): {96: 0.2, 97: 0.3}, frozenset("A"): with_a}) == {}


@pytest.mark.parametrize(("effect", "paired_rate", "factorial_rate"), [(0.0, 0.05, 0.05), (1.0, 0.23, 0.86)])
def test_simulated_false_positives_and_power(effect, paired_rate, factorial_rate):
    rng = np.random.default_rng(96)
    trials = [simulate(rng, factorial("ABC"), effect) for _ in range(2000)]
    paired = [paired_difference(scores[frozenset("A")], scores[frozenset()]).p_value for scores in trials]
    fitted = [average_effects("ABC", scores)["A",].p_value for scores in trials]
    for p_values, rate in [(paired, paired_rate), (fitted, factorial_rate)]:
        three_errors = 3 * (rate * (1 - rate) / len(trials)) ** 0.5
        assert np.mean(np.array(p_values) < 0.05) == pytest.approx(rate, abs=three_errors)


def test_the_samples_variance_counts_what_seeds_share_and_not_what_they_do_not():
    rng = np.random.default_rng(3)
    shared, own = rng.normal(0, 2, 20_000), rng.normal(0, 5, (5, 20_000))
    gain = Estimate(1.0, 1.0, 4)
    assert gain.with_replicates(shared + own, 10_000).sample_variance == pytest.approx(4, abs=0.3)
    assert gain.with_replicates(own, 10_000).sample_variance == pytest.approx(0, abs=0.3)
    assert gain.with_replicates(shared + own, 1).new_images_interval is None


def test_with_no_noise_but_the_scenes_the_interval_is_their_t_interval():
    scenes = np.random.default_rng(4).normal(size=12)
    draws = np.random.default_rng(5).choice(scenes, (40_000, len(scenes))).mean(1)
    gain = Estimate(scenes.mean(), 1e-9, 4).with_replicates(np.stack([draws] * 5), len(scenes))
    reference = DescrStatsW(scenes)
    assert gain.new_images_interval == pytest.approx(reference.tconfint_mean(), abs=0.01)
    assert gain.new_images_p_value == pytest.approx(reference.ttest_mean()[1], abs=0.005)


@pytest.mark.parametrize("sample_variance", [0.0, 0.01, 0.1, 10.0])
def test_more_noise_never_shortens_an_interval_and_p_agrees_with_it(sample_variance):
    gain = Estimate(0.0, 1.0, 4, sample_variance, 200)
    ends = [gain.interval, gain.new_images_interval]
    ends += [gain.prediction_interval(runs, same_images=same) for runs, same in ((5, True), (5, False), (1, False))]
    assert [high for _, high in ends] == sorted(high for _, high in ends)
    assert replace(gain, value=ends[1][1]).new_images_p_value == pytest.approx(0.05, abs=1e-4)


@pytest.mark.parametrize(
    ("interval", "answer"),
    [
        ((0.1, 0.9), "helps"),
        ((-0.9, -0.1), "hurts"),
        ((-0.4, 0.4), "no worthwhile effect"),
        ((0.1, 0.4), "no worthwhile effect"),
        ((-0.1, 0.6), "undecided"),
    ],
)
def test_does_it_help(interval, answer):
    assert does_it_help(interval, 0.5) == answer


@pytest.mark.parametrize(
    ("ours", "margin", "verdict", "of_a_reconstruction"),
    [
        (2.5, 1.0, "reproduced", "reproduced"),
        (1.5, 2.0, "inconclusive", "inconclusive"),
        (6.0, 1.0, "larger than published", "larger than published"),
        (1.0, 0.5, "smaller than published", "smaller in our reconstruction"),
        (0.0, 1.0, "smaller than published", "smaller in our reconstruction"),
        (-0.2, 0.6, "not reproduced", "smaller in our reconstruction"),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_does_it_agree_and_a_loss_is_its_mirror_image(ours, margin, verdict, of_a_reconstruction, sign):
    interval, prediction = ((sign * ours - width, sign * ours + width) for width in (margin, 1.5 * margin))
    for reconstruction, expected in ((False, verdict), (True, of_a_reconstruction)):
        assert does_it_agree(sign * 3.0, interval, prediction, 0.5, reconstruction=reconstruction) == expected


def test_simulated_from_detections_the_second_interval_covers_where_the_first_does_not():
    """So few trials can show only gross faults. benchmarks/verdicts.py has the full figures."""
    world = simulation.World()  # Of NWPU's size, with a rare class.
    trials = [simulation.trial(world, number, replicates=30) for number in range(50)]
    rates = simulation.rates(trials, simulation.true_gain(world, samples=3))
    three_errors = 3 * (0.95 * 0.05 / len(trials)) ** 0.5
    assert rates["covered on new images"] >= 0.95 - three_errors
    assert rates["disagrees with 5 on other images"] <= 0.05 + three_errors
    assert rates["covered on these images"] < 0.95 - three_errors
