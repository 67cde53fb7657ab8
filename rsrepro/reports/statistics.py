"""Estimate gains and effects with their intervals, and say whether a gain helps and agrees with the published one.

Everything here is arithmetic on scores by seed. docs/statistics.md gives the formulas and how they were checked.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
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
LEVEL = 0.05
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
    folds: int = 1  # How many different sets of images were scored. The variance and the scenes are those of one.
    sample_share: float = 1.0  # How much of that variance to add. On folds, the spread over seeds holds a part already.

    @classmethod
    def of(cls, value: float, standard_error: float | None, degrees_of_freedom: int) -> "Estimate":
        """Make an estimate, in which a standard error as small as rounding noise counts as none."""
        spread = standard_error is not None and standard_error > _ROUNDING_NOISE
        return cls(value, standard_error if spread else None, degrees_of_freedom)

    def with_replicates(
        self, gains: Iterable[NDArray[np.floating]], scenes: int, folds: Sequence[Hashable] = ()
    ) -> "Estimate":
        """Add the variance that comes from the scored sample.

        Args:
            gains: For each seed, its gain on each bootstrap draw of scenes. The seeds of a fold have the same draws.
            scenes: How many scenes the variance rests on; see `splits.scenes.effective_scenes`.
            folds: Each seed's fold, where the seeds were not all scored on the same images.
        """
        by_fold = defaultdict(list)
        for index, own in enumerate(gains):
            by_fold[folds[index] if folds else None].append(own)
        counts = [len(own) for own in by_fold.values()]
        if sum(counts) < 2 or scenes < 2:
            return self
        shared = [_shared_variance(np.array(own)) for own in by_fold.values() if len(own) > 1]
        variance = max(float(np.mean(shared or 0)) * scenes / (scenes - 1), 0.0)
        share = sample_share(counts)
        return replace(self, sample_variance=variance, scenes=scenes, folds=len(counts), sample_share=share)

    @property
    def seeds(self) -> int:
        """Return how many seeds a paired difference rests on."""
        return self.degrees_of_freedom + 1

    @property
    def interval(self) -> Interval | None:
        """Return the 95% interval on these images, which covers the seeds alone."""
        if self.standard_error is None:
            return None
        return self._around(float(_t(self.degrees_of_freedom, LEVEL)) * self.standard_error)

    @property
    def new_images_interval(self) -> Interval | None:
        """Return the 95% interval that covers the seeds and the scored sample."""
        return self._combined(1, self.sample_share)

    @property
    def widest_interval(self) -> Interval | None:
        """Return the interval on new images or, if that is unknown, the one on these."""
        return self.new_images_interval or self.interval

    def prediction_interval(self, runs: int, *, same_images: bool) -> Interval | None:
        """Return where another study's mean over `runs` runs should lie, given the noise of both studies."""
        return self._combined(1 + self.seeds / runs, self.sample_share + (0 if same_images else 1))

    @property
    def p_value(self) -> float | None:
        """Test against zero, two-sided, on these images."""
        if self.standard_error is None:
            return None
        return float(2 * stdtr(self.degrees_of_freedom, -abs(self.value) / self.standard_error))

    @property
    def new_images_p_value(self) -> float | None:
        """Return the level at which the interval on new images just reaches zero."""
        return self.p_value_at_look(1.0)

    def p_value_at_look(self, share: float) -> float | None:
        """Test on new images, with the seeds' t taken at `share` of the level; see `look_share`."""
        if self.new_images_interval is None:
            return None
        return float(np.exp(np.interp(abs(self.value), self.margin(_LEVELS, share), np.log(_LEVELS))))

    def margin(self, level: Any = LEVEL, share: float = 1.0) -> Any:
        """Return half the width of the interval on new images, at one two-sided level or at an array of them."""
        return self._margin(1, self.sample_share, level, share)

    def _combined(self, seed_share: float, sample_share: float) -> Interval | None:
        if self.standard_error is None or self.sample_variance is None:
            return None
        return self._around(float(self._margin(seed_share, sample_share, LEVEL, 1.0)))

    def _margin(self, seed_share: float, sample_share: float, level: Any, look: float) -> Any:
        """Return half an interval's width, from the seeds' and the sample's variance, each times its share.

        Each variance is weighed by its own t. With Welch's single t, more noise could shorten an interval.
        """
        assert self.standard_error is not None and self.sample_variance is not None
        from_seeds = _t(self.degrees_of_freedom, level, look) ** 2 * self.standard_error**2 * seed_share
        return np.sqrt(from_seeds + _t(self.scenes - 1, level) ** 2 * self.sample_variance * sample_share)

    def _around(self, margin: float) -> Interval:
        return self.value - margin, self.value + margin


def sample_share(seeds_by_fold: Sequence[int]) -> float:
    """Return the share of one fold's sample variance that a mean's standard error over seeds leaves out.

    It is 1 on a single set of images, and (n − K) / (K (n − 1)) for n seeds that are spread evenly over K folds.
    """
    seeds = sum(seeds_by_fold)
    return (sum(count**2 for count in seeds_by_fold) / seeds - 1) / (seeds - 1)


def look_share(earlier_looks: int, *, is_complete: bool = True) -> float:
    """Return the share of the level that the seeds' t gets, after an answer could be read on other sets of seeds.

    Each look gives lucky seeds another chance. The images stay the same, so their part needs no correction. The shares
    fall so fast that all later looks together add little. While the seeds that were asked for are incomplete, the user
    can look after every run, so such a look gets a much smaller share.
    """
    return (1 / (8 * earlier_looks**2) if earlier_looks else 1.0) / (1 if is_complete else 50)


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


def holm(p_values: Sequence[float | None], tests: int = 0) -> list[float | None]:
    """Apply Holm's step-down correction. A test that could not be made stays None.

    `tests` is the family's size, if it has more members than these. They count as not significant.
    """
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    floor = 0.0
    for rank, (p, index) in enumerate(ranked):
        floor = corrected[index] = max(floor, min(1.0, p * (max(tests, len(ranked)) - rank)))
    return corrected


def average_effects(modules: Sequence[str], scores: Mapping[Modules, BySeed]) -> dict[tuple[str, ...], Estimate]:
    """Estimate every effect and interaction that the rows can show.

    The model is one mean per row plus one offset per seed. On a full factorial that is `score ~ C(seed) + A*B*C`, and
    an effect is twice the coefficient of its ±1-coded term. An effect that rests on only some of the rows is estimated
    from those alone, seed by seed, since the others' spread may be quite another.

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
        if weights is None:
            continue
        if not weights.all() or len(rows) == 2:
            used = [(weight, scores[row]) for weight, row in zip(weights, rows, strict=True) if weight]
            shared = set.intersection(*(set(by_seed) for _, by_seed in used))
            sums = {seed: math.fsum(weight * by_seed[seed] for weight, by_seed in used) for seed in shared}
            if effect := paired_difference(sums, dict.fromkeys(shared, 0.0)):
                effects[term] = effect
        else:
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


def does_it_help(interval: Interval, worthwhile: float, corrected_p: float = 0.0) -> Answer:
    """Judge the interval on new images. A gain that is surely too small to matter does not count as help."""
    low, high = interval
    if -worthwhile < low and high < worthwhile:
        return Answer.NO_WORTHWHILE_EFFECT
    if low > 0:
        return Answer.HELPS if corrected_p <= LEVEL else Answer.PROMISING
    return Answer.HURTS if high < 0 else Answer.UNDECIDED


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


def _shared_variance(gains: NDArray[np.floating]) -> float:
    """Return the mean covariance between two seeds' gains, which are (seeds, draws).

    Two seeds covary only through what the scenes do to every seed. A seed's own variance also holds the seed × scene
    part, which the spread over seeds has counted already.
    """
    covariance = np.cov(gains)
    return (covariance.sum() - covariance.trace()) / (len(gains) * (len(gains) - 1))


def _t(degrees_of_freedom: int, level: Any, share: float = 1.0) -> Any:
    """Return Student's two-sided critical value at `share` of a level."""
    if level is _LEVELS:
        return _t_by_level(degrees_of_freedom, share)
    return -stdtrit(degrees_of_freedom, level * share / 2)


@cache
def _t_by_level(degrees_of_freedom: int, share: float) -> NDArray[np.float64]:
    return -stdtrit(degrees_of_freedom, _LEVELS * share / 2)


def _subsets(modules: Sequence[str]) -> Iterator[tuple[str, ...]]:
    for size in range(len(modules) + 1):
        yield from combinations(modules, size)
