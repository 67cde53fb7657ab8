"""Decide which candidates of a screen get more seeds, and rank them.

The rule keeps no state. Each round looks at its own seeds alone, so a screen that resumes makes the same choices.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Scores = Mapping[int, float | None]
"""A model's validation score by seed. None is a run that failed or diverged, and a run that is to come is absent."""

ROUNDS = ((1, 1), (3, 3), (5, 9))
"""For each round, its number of seeds and N, where the best one in N of the candidates take part."""

SCREEN_SEEDS = ROUNDS[-1][0]


class Standing(NamedTuple):
    """A candidate's place in a screen."""

    model: str
    gain: float | None  # Over the baseline, on the seeds that both have. None where they share none.
    seeds: int  # How many of its runs have a score.
    is_out: bool  # One of its runs failed or diverged.


def seeds_earned(scores: Mapping[str, Scores], seeds: Sequence[int]) -> dict[str, tuple[int, ...]]:
    """Return the seeds that each candidate should have, up to the first round that is not finished.

    Train those that are missing, with the baseline on the same seeds, and ask again until none is missing.

    Args:
        scores: Every candidate's scores so far, in the study's order, which breaks ties. The baseline is left out.
        seeds: The screen's `SCREEN_SEEDS` seeds, in the order in which they are used.
    """
    earned: dict[str, tuple[int, ...]] = {}
    leaders = list(scores)
    for count, one_in in ROUNDS:
        leaders, used = leaders[: math.ceil(len(scores) / one_in)], tuple(seeds[:count])
        earned |= dict.fromkeys(leaders, used)
        if any(seed not in scores[model] for model in leaders for seed in used):
            break
        # All have the same seeds, so subtracting the baseline's score would not change their order.
        finished = {model: _scored(scores[model], used) for model in leaders}
        totals = {model: math.fsum(own.values()) for model, own in finished.items() if len(own) == count}
        leaders = sorted(totals, key=totals.__getitem__, reverse=True)
    return earned


def rank(scores: Mapping[str, Scores], baseline: Scores, seeds: Sequence[int]) -> list[Standing]:
    """Sort the candidates, best first: by the round that they reached, then by gain. Those that are out come last.

    A gain from fewer seeds is noisier, so it never ranks above one from more. The arguments are as for `seeds_earned`.
    """
    standings, reference = [], _scored(baseline, seeds)
    for model, used in seeds_earned(scores, seeds).items():
        own = _scored(scores[model], used)
        gains = [score - reference[seed] for seed, score in own.items() if seed in reference]
        is_out = any(seed in scores[model] and seed not in own for seed in used)
        standings.append(Standing(model, math.fsum(gains) / len(gains) if gains else None, len(own), is_out))
    return sorted(standings, key=lambda each: (each.is_out, -each.seeds, math.inf if each.gain is None else -each.gain))


def _scored(scores: Scores, seeds: Sequence[int]) -> dict[int, float]:
    return {seed: score for seed in seeds if (score := scores.get(seed)) is not None}
