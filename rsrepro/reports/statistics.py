"""Estimate gains and effects with their intervals, and say whether a gain helps and agrees with the published one.

Everything here is arithmetic on scores by seed. docs/statistics.md gives the formulas and how they were checked.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit  # Far quicker to import than scipy.stats.

BySeed = Mapping[int, float]
Interval = tuple[float, float]
Modules = frozenset[str]

FEWEST_SEEDS = 5
MOST_SEEDS = 1000
_ROUNDING_NOISE = 1e-12
_LEVELS = np.geomspace(1, 1e-7, 800)  # Dense enough to read a p-value to four digits.


class Answer(StrEnum):
    """The answers to "does it help?"."""

    HELPS = "helps"
    PROMISING = "promising"  # It would help, had it been the only thing tried and the only look taken.
    HURTS = "hurts"
    NO_WORTHWHILE_EFFECT = "no worthwhile effect"
    UNDECIDED = "undecided"


class Verdict(StrEnum):
    """The answers to "does it agree with the published gain?"."""

    REPRODUCED = "reproduced"
    INCONCLUSIVE = "inconclusive"
    LARGER = "larger than published"
    SMALLER = "smaller than published"
    NOT_REPRODUCED = "not reproduced"
    SMALLER_IN_RECONSTRUCTION = "smaller in our reconstruction"


@dataclass(frozen=True)
class MeanStd:
    mean: float
    std: float | None  # The sample standard deviation, which one value does not have.
    n: int


@dataclass(frozen=True)
class Estimate:
    """A gain, with its noise from the seeds and, once that is known, from the sample of scenes."""

    value: float
    standard_error: float | None  # Over seeds. None with one seed, or with no spread: a t test is undefined then.
    degrees_of_freedom: int
    sample_variance: float | None = None  # What the choice of scenes adds, and no number of seeds removes.
    scenes: int = 0

    @classmethod
    def of(cls, value: float, standard_error: float | None, degrees_of_freedom: int) -> "Estimate":
        """Make an estimate, in which a standard error as small as rounding noise counts as none."""
        spread = standard_error is not None and standard_error > _ROUNDING_NOISE
        return cls(value, standard_error if spread else None, degrees_of_freedom)

    def with_replicates(self, gains: NDArray[np.floating], scenes: int) -> "Estimate":
        """Add the variance that comes from the scored sample.

        Args:
            gains: (seeds, replicates), each seed's gain on the same bootstrap draws of scenes.
            scenes: How many scenes the variance rests on; see `effective_scenes`.
        """
        seeds = len(gains)
        if seeds < 2 or scenes < 2:
            return self
        # Two seeds covary only through what the scenes do to every seed. A seed's own variance also holds the
        # seed × scene part, which the spread over seeds has counted already.
        covariance = np.cov(gains)
        shared = (covariance.sum() - covariance.trace()) / (seeds * (seeds - 1))
        return replace(self, sample_variance=max(float(shared * scenes / (scenes - 1)), 0.0), scenes=scenes)

    @property
    def seeds(self) -> int:
        """Return how many seeds a paired difference rests on."""
        return self.degrees_of_freedom + 1

    @property
    def interval(self) -> Interval | None:
        """Return the 95% interval on these images, which covers the seeds alone."""
        if self.standard_error is None:
            return None
        return self._around(_t_critical(self.degrees_of_freedom) * self.standard_error)

    @property
    def new_images_interval(self) -> Interval | None:
        """Return the 95% interval that covers the seeds and the scored sample."""
        return self._combined(1, 1)

    def prediction_interval(self, runs: int, *, same_images: bool) -> Interval | None:
        """Return where another study's mean over `runs` runs should lie, given the noise of both studies."""
        return self._combined(1 + self.seeds / runs, 1 if same_images else 2)

    @property
    def p_value(self) -> float | None:
        """Test against zero, two-sided, on these images."""
        if self.standard_error is None:
            return None
        return float(2 * stdtr(self.degrees_of_freedom, -abs(self.value) / self.standard_error))

    @property
    def new_images_p_value(self) -> float | None:
        """Return the level at which the interval on new images just reaches zero."""
        if self.new_images_interval is None:
            return None
        return float(np.exp(np.interp(abs(self.value), self._margin(1, 1, _t_by_level), np.log(_LEVELS))))

    def _combined(self, seed_share: float, sample_share: float) -> Interval | None:
        if self.standard_error is None or self.sample_variance is None:
            return None
        return self._around(float(self._margin(seed_share, sample_share, _t_critical)))

    def _margin(self, seed_share: float, sample_share: float, t: Callable[[int], Any]) -> Any:
        """Return half an interval's width, from the seeds' and the sample's variance, each times its share.

        Each variance is weighed by its own t, which `t` gives for a number of degrees of freedom. With Welch's single
        t, more noise could shorten an interval.
        """
        assert self.standard_error is not None and self.sample_variance is not None
        from_seeds = t(self.degrees_of_freedom) ** 2 * self.standard_error**2 * seed_share
        return np.sqrt(from_seeds + t(self.scenes - 1) ** 2 * self.sample_variance * sample_share)

    def _around(self, margin: float) -> Interval:
        return self.value - margin, self.value + margin


def effective_scenes(scenes: int, class_scenes: Iterable[int]) -> int:
    """Count the scenes that a mean over classes rests on, given how many hold each class.

    A class in k scenes adds a variance in proportion to 1/k, which is known with k − 1 degrees of freedom. Rare classes
    thus give most of the variance, and give it poorly. Satterthwaite's rule sums them up.
    """
    counts = np.array([count for count in class_scenes if count > 1], float)
    if not len(counts):
        return scenes
    return min(scenes, 1 + round((1 / counts).sum() ** 2 / (counts**-2 / (counts - 1)).sum()))


def mean_std(values: Iterable[float]) -> MeanStd | None:
    """Return the mean and deviation, or None without values. Exact sums make them independent of the order."""
    values = list(values)
    n = len(values)
    if n == 0:
        return None
    mean = math.fsum(values) / n
    std = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (n - 1)) if n > 1 else None
    return MeanStd(mean, std, n)


def paired_difference(scores: BySeed, baseline: BySeed) -> Estimate | None:
    """Subtract `baseline` from `scores` over the seeds that both have. Return None where they share none."""
    gain = mean_std(scores[seed] - baseline[seed] for seed in scores.keys() & baseline.keys())
    if gain is None:
        return None
    return Estimate.of(gain.mean, None if gain.std is None else gain.std / math.sqrt(gain.n), gain.n - 1)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Apply Holm's step-down correction. A test that could not be made stays None and is no part of the family."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    floor = 0.0
    for rank, (p, index) in enumerate(ranked):
        floor = corrected[index] = max(floor, min(1.0, p * (len(ranked) - rank)))
    return corrected


def average_effects(modules: Sequence[str], scores: Mapping[Modules, BySeed]) -> dict[tuple[str, ...], Estimate]:
    """Estimate every effect and interaction that the rows can show.

    The model is one mean per row plus one offset per seed. On a full factorial that is `score ~ C(seed) + A*B*C`, and
    an effect is twice the coefficient of its ±1-coded term. Written as contrasts of the rows' means, it also serves
    designs that hold only some combinations.

    Args:
        modules: Every module's name, in the order for the result.
        scores: Each row's scores by seed, under the set of modules that the row has.

    Returns:
        The estimate for each module and each group of modules, lowest order first. It is empty where a row has no run,
        or where two groups of rows share no seed, so that rows and seeds cannot be told apart.
    """
    rows = list(scores)
    seeds = sorted({seed for by_seed in scores.values() for seed in by_seed})
    runs = [(row, seed) for row in rows for seed in sorted(scores[row])]
    if not runs:
        return {}
    design = np.array(
        [[row == other for other in rows] + [seed == other for other in seeds[1:]] for row, seed in runs], dtype=float
    )
    observed = np.array([scores[row][seed] for row, seed in runs])
    fitted, _, rank, _ = np.linalg.lstsq(design, observed, rcond=None)
    if rank < design.shape[1]:
        return {}
    freedom = len(runs) - int(rank)
    residuals = observed - design @ fitted
    covariance = np.linalg.inv(design.T @ design)[: len(rows), : len(rows)]

    effects = {}
    for term in _subsets(modules):
        weights = contrast(frozenset(term), rows) if term else None
        if weights is not None:
            variance = residuals @ residuals / freedom * (weights @ covariance @ weights) if freedom else None
            standard_error = None if variance is None else float(np.sqrt(variance))
            effects[term] = Estimate.of(float(weights @ fitted[: len(rows)]), standard_error, freedom)
    return effects


def contrast(term: Modules, rows: Sequence[Modules]) -> NDArray[np.float64] | None:
    """Return the weights over the rows' means that give a term's effect, or None if the rows cannot show it."""
    position = {row: index for index, row in enumerate(rows)}
    corners = [frozenset(corner) for corner in _subsets(sorted(term))]
    settings = [row for row in rows if not row & term and all(row | corner in position for corner in corners)]
    if not settings:
        return None
    weights = np.zeros(len(rows))
    for setting in settings:
        for corner in corners:
            weights[position[setting | corner]] = (-1) ** len(term - corner)
    return weights / (len(settings) * len(corners) / 2)


def does_it_help(interval: Interval, worthwhile: float) -> Answer:
    """Judge the interval on new images. A gain that is surely too small to matter does not count as help."""
    low, high = interval
    if -worthwhile < low and high < worthwhile:
        return Answer.NO_WORTHWHILE_EFFECT
    return Answer.HELPS if low > 0 else Answer.HURTS if high < 0 else Answer.UNDECIDED


def does_it_agree(
    published_gain: float, interval: Interval, prediction: Interval, worthwhile: float, *, reconstruction: bool
) -> Verdict:
    """Judge a published gain other than zero. A published loss is judged as its mirror image.

    Args:
        interval: Our gain's interval on new images.
        prediction: Where the published gain should lie, given the noise of both studies.
        reconstruction: Whether a shortfall may be the fault of our own build of the model.
    """
    if published_gain < 0:
        published_gain = -published_gain
        interval, prediction = (-interval[1], -interval[0]), (-prediction[1], -prediction[0])
    if published_gain < prediction[0]:
        return Verdict.LARGER
    if published_gain <= prediction[1]:
        return Verdict.REPRODUCED if does_it_help(interval, worthwhile) is Answer.HELPS else Verdict.INCONCLUSIVE
    if reconstruction:
        return Verdict.SMALLER_IN_RECONSTRUCTION
    return Verdict.NOT_REPRODUCED if interval[1] < worthwhile else Verdict.SMALLER


def seeds_to_decide(gain: Estimate, worthwhile: float) -> int | None:
    """Find the fewest seeds that would decide an undecided gain, if its mean and spread stayed as they are.

    Return None where `MOST_SEEDS` would not, since the noise then comes from the images.
    """
    assert gain.standard_error is not None
    std = gain.standard_error * math.sqrt(gain.seeds)

    def decides(count: int) -> bool:
        later = replace(gain, standard_error=std / math.sqrt(count), degrees_of_freedom=count - 1).new_images_interval
        assert later is not None
        return does_it_help(later, worthwhile) is not Answer.UNDECIDED

    more = range(gain.seeds + 1, MOST_SEEDS + 1)
    index = bisect_left(more, True, key=decides)
    return more[index] if index < len(more) else None


@cache
def _t_critical(degrees_of_freedom: int) -> float:
    return float(stdtrit(degrees_of_freedom, 0.975))


@cache
def _t_by_level(degrees_of_freedom: int) -> NDArray[np.float64]:
    return stdtrit(degrees_of_freedom, 1 - _LEVELS / 2)


def _subsets(modules: Sequence[str]) -> Iterator[tuple[str, ...]]:
    for size in range(len(modules) + 1):
        yield from combinations(modules, size)
