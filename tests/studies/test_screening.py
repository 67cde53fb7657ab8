from collections import Counter

import pytest

from rsrepro.studies.screening import Standing, rank, seeds_earned

SEEDS = (7, 8, 9, 10, 11)


def screen(candidates, train):
    """Return every candidate's scores, once nothing is missing."""
    scores = {model: {} for model in candidates}
    while missing := [(m, s) for m, seeds in seeds_earned(scores, SEEDS).items() for s in seeds if s not in scores[m]]:
        for model, seed in missing:
            scores[model][seed] = train(model, seed)
    return scores


@pytest.mark.parametrize(
    ("count", "seeds"), [(27, {1: 18, 3: 6, 5: 3}), (10, {1: 6, 3: 2, 5: 2}), (1, {5: 1}), (0, {})]
)
def test_the_best_third_gets_three_seeds_and_the_best_ninth_five(count, seeds):
    scores = screen(range(count), lambda model, _: model / 100)
    assert Counter(map(len, scores.values())) == seeds
    assert [each.model for each in rank(scores, dict.fromkeys(SEEDS, 0), SEEDS)] == list(reversed(range(count)))


def test_a_lucky_first_seed_is_found_out_and_a_failure_stops_nothing():
    runs = {"lucky": [9, 0, 0], "steady": [5, 5, 5, 5, 5], "late": [8, 8, None], "broken": [None], "close": [4]}
    runs |= {name: [1] for name in "abcd"}
    scores = screen(runs, lambda model, seed: runs[model][SEEDS.index(seed)])
    standings = rank(scores, {7: 1, 8: 1, 9: 1, 10: None, 11: 1}, SEEDS)
    assert standings[:3] == [("steady", 4, 5, False), ("lucky", 2, 3, False), ("close", 3, 1, False)]
    assert standings[-2:] == [Standing("late", 7, 2, True), Standing("broken", None, 0, True)]


def test_runs_of_an_earlier_screen_change_no_choice():
    scores = {"a": {7: 2}, "b": {7: 1, 8: 9, 9: 9, 10: 9, 11: 9}, "c": {7: 0}}
    assert seeds_earned(scores, SEEDS) == {"a": SEEDS[:3], "b": SEEDS[:1], "c": SEEDS[:1]}
    assert seeds_earned(scores | {"d": {}}, SEEDS) == dict.fromkeys("abcd", SEEDS[:1])
