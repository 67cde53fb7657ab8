"""Say how small a gain a design would probably find, and whether seeds, folds or images would lower that most."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from rsrepro.reports.corrections import Family
from rsrepro.reports.experiment import reported_subset
from rsrepro.reports.gains import Resampled, add_sample_noise
from rsrepro.reports.statistics import FEWEST_SEEDS, LEVEL, Estimate, paired_difference, sample_share
from rsrepro.runs.folder import list_runs
from rsrepro.runs.supplement import Supplements
from rsrepro.runs.tries import change_id, list_tries, recipe_id, tries_of
from rsrepro.splits.info import SplitInfo
from rsrepro.studies.request import Request
from rsrepro.utils import counted, listed
from rsrepro.workspace import Workspace

POWER = 0.8
_FOLDS = 3


class Outlook(NamedTuple):
    """What a design can find."""

    points: str  # The smallest true gain that it would probably say helps.
    best: str  # "more seeds", "folds" or "more images".
    advice: str  # A sentence that weighs those against each other.


@dataclass(frozen=True)
class Noise:
    """The two variances of a gain. Those of the sample are for one fold."""

    of_seed: float  # Of one seed's gain.
    of_sample: float
    scenes: int
    folds: int = 1

    @classmethod
    def of(cls, gains: Sequence[Estimate]) -> "Noise":
        """Pool gains that have an interval on new images."""
        of_sample = np.array([gain.sample_variance for gain in gains], float)
        spread = np.array([(gain.standard_error or 0) ** 2 * gain.seeds for gain in gains])
        between_folds = of_sample * [1 - gain.sample_share for gain in gains]
        weights = [gain.degrees_of_freedom for gain in gains]
        of_seed = max(float(np.average(spread - between_folds, weights=weights)), 0.0)
        return cls(of_seed, float(np.average(of_sample, weights=weights)), min(g.scenes for g in gains), gains[0].folds)

    def smallest_gain(self, seeds: int, tests: int = 1, look: float = 1.0) -> float:
        """Return the true gain that `seeds` seeds find with the chance `POWER`, as one of `tests` claims."""
        folds = min(self.folds, seeds)
        share = sample_share(np.bincount(np.arange(seeds) % folds).tolist())
        error = math.sqrt((self.of_seed + self.of_sample * (1 - share)) / seeds)
        margin = Estimate(0, error, seeds - 1, self.of_sample, self.scenes, folds, share).margin(LEVEL / tests, look)
        # To pass in most studies, and not in half of them, a gain must clear the margin by a part of its own noise.
        t_seeds, t_scenes = stdtrit([seeds - 1, self.scenes - 1], POWER)
        return float(margin + math.sqrt(t_seeds**2 * error**2 + t_scenes**2 * self.of_sample * share))


def outlook(
    noise: Noise, split: SplitInfo, seeds: int, tests: int, look: float = 1.0, next_look: float = 1.0
) -> Outlook:
    """Weigh the ways to find smaller gains. `look` and `next_look` are the `look_share`s now and with more seeds."""
    more_images = replace(noise, of_sample=noise.of_sample / 2, scenes=2 * noise.scenes)
    options = {
        "more seeds": (f"{2 * seeds} seeds", noise.smallest_gain(2 * seeds, tests, next_look)),
        "more images": ("twice the scored images", more_images.smallest_gain(seeds, tests, look)),
    }
    if not split.folds and not split.test_images:  # Folds would all score the same test images.
        scale = _FOLDS * split.val_images / (split.train_images + split.val_images)
        folded = replace(noise, of_sample=noise.of_sample * scale, folds=_FOLDS)
        runs = _FOLDS * max(math.ceil(seeds / _FOLDS), 2)
        options["folds"] = (f"{_FOLDS} folds and {runs} seeds", folded.smallest_gain(runs, tests, look))
    order = sorted(options, key=lambda name: options[name][1])
    figures = listed(f"{_points(options[name][1])} with {options[name][0]}" for name in order)
    advice = f"{order[0].capitalize()} would help most: it would be {figures}."
    return Outlook(_points(noise.smallest_gain(seeds, tests, look)), order[0], advice)


def what_it_can_find(workspace: Workspace, request: Request) -> list[str]:
    """Say for each dataset what gain in mAP50 a request would probably find, where earlier runs can tell."""
    sentences, tries = [], list_tries(workspace)
    planned = list(tries_of(workspace, request))
    for dataset, split in request.splits.items():
        own = [each for each in planned if each.split_id == split.id]
        if not own or request.purpose == "screen" or not (found := _earlier_noise(workspace, request, dataset)):
            continue
        noise, runs, knows_sample = found
        own = [each.model_copy(update={"is_scored": True}) for each in own]
        family = Family([*tries, *own], split, recipe_id(request.recipe), frozenset(request.seeds), {}, request.purpose)
        first = next((each for each in own if each.is_claim), own[0])
        change, seeds = (first.model, first.baseline), max(len(request.seeds), FEWEST_SEEDS)
        tests, look = family.tests(change), family.look_share(change, request.seeds)
        look = look if seeds == len(request.seeds) else 1.0
        found_now = outlook(noise, split, seeds, tests, look, look)
        start = "An answer needs five seeds. " if len(request.seeds) < seeds else ""
        among = f", as one of {tests} changes tried" if tests > 1 else ""
        if look < 1:
            among += ", at the stricter level for seeds that are added later"
        sentences.append(
            f"{start}On {split.name}, {seeds} seeds would probably find a gain of {found_now.points} points of "
            f"mAP50{among}, judging by {counted(runs, 'finished run')}. "
            + (found_now.advice if knows_sample else "That leaves out the images' noise, which needs a second model.")
        )
    return sentences


def _earlier_noise(workspace: Workspace, request: Request, dataset: str) -> tuple[Noise, int, bool] | None:
    """Estimate the noise from runs of this split and recipe. Also count them, and say if the images' is known."""
    split = request.splits[dataset]
    scores: dict[str, dict[int, float]] = defaultdict(dict)
    runs: dict[tuple[str, int], Resampled] = {}
    for model, score, run in _earlier_runs(workspace, request, dataset):
        scores[model][run.spec.seed], runs[model, run.spec.seed] = score, run
    if not scores:
        return None
    reference, gains = max(scores, key=lambda model: len(scores[model])), []
    for model in scores:
        gain = paired_difference(scores[model], scores[reference])
        if gain and gain.standard_error:
            pairs = [[runs[model, seed], runs[reference, seed]] for seed in scores[model] if seed in scores[reference]]
            gains.append(add_sample_noise(gain, (1, -1), pairs, "map50", reported_subset(split)))
    # With one seed on each fold, nothing tells the sample's noise from the seeds'.
    if gains := [gain for gain in gains if gain.new_images_interval and gain.seeds > gain.folds]:
        folds = 1 if split.test_images else split.fold_count
        return replace(Noise.of(gains), folds=folds), sum(gain.seeds for gain in gains) + len(scores[reference]), True
    by_fold = defaultdict(list)
    for seed, score in scores[reference].items():
        by_fold[split.for_seed(seed).id].append(score)
    if not (variances := [np.var(own, ddof=1) for own in by_fold.values() if len(own) > 1]) or not any(variances):
        return None
    return Noise(2 * float(np.mean(variances)), 0.0, 2), len(scores[reference]), False


def _earlier_runs(workspace: Workspace, request: Request, dataset: str) -> Iterator[tuple[str, float, Resampled]]:
    """Yield the model, the mAP50 and the replicates of each done run with this split and the baseline's recipe."""
    split, supplements = request.splits[dataset], Supplements(workspace)
    protocol, subset = request.study.protocol, reported_subset(split)
    wanted = {(fold.id, recipe_id(request.recipe_for(request.study.baseline, dataset))) for fold in split.each_fold}
    for folder in list_runs(workspace):
        if (spec := folder.spec()) and (spec.split_id, recipe_id(spec.recipe)) in wanted:
            result, analysis = folder.result(), folder.analysis(protocol, subset)
            if result and analysis and (scores := result.scores_on(subset).get(protocol)):
                run = Resampled(spec, analysis, supplements.of(folder, spec, protocol, subset))
                yield change_id(spec, spec.recipe), scores.map50, run


def _points(gain: float) -> str:
    return f"{100 * gain:.1f}" if gain >= 0.01 else f"{100 * gain:.2f}"
