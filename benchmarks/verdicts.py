"""Measure by simulation how often the answers are wrong, and how often a true gain is found.

`tries`, `looks`, `power` and `screen` draw normal scores, in points. `scenes` and `worlds` simulate detections, and
resample them as a run does. All pass through the product's own intervals, corrections and rule of screening.
"""

import argparse
import time
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy.special import chdtri

from rsrepro.reports.corrections import Family
from rsrepro.reports.statistics import Answer, does_it_help, paired_difference, sample_share
from rsrepro.runs.tries import Try
from rsrepro.splits.info import find_fold
from rsrepro.splits.scenes import class_scenes, effective_scenes, objects_by_scene
from rsrepro.splits.split import count_objects
from rsrepro.splits.store import load_split
from rsrepro.studies.screening import SCREEN_SEEDS, rank, seeds_earned
from rsrepro.workspace import Workspace
from tests.reports import simulation
from tests.reports.simulation import World

RUN = 0.85  # The deviation of a run's score over seeds, as in our runs on NWPU.
SAMPLE = 0.5  # The deviation that the choice of NWPU's validation images adds to a gain. It is assumed.
SCENES = 52
METRICS_CORRELATION = 0.7  # Of the noise in mAP50 and in mAP50:95.
WORTHWHILE = 0.5
DRAWS = 50  # A report has 500.

WORLDS = {
    "like NWPU": World(),
    "the gain in the rare class, quiet seeds, strict": World(
        effect=(0,) * 9 + (1.5,), seed=0.03, seed_by_object=0.3, protocol="strict"
    ),
    "noisy seeds, a model that suits all scenes alike": World(model_by_scene=0.1, seed=0.25),
    "120 images and three classes, one of them rare": World(
        images=120, shares=(0.4, 0.3, 0.06), objects=(4, 2, 2), effect=(0, 0.3, 0.5), seed=0.03
    ),
}
# A change that does nothing on average, on the real scenes of these splits, with this many seeds.
ON_SSDD = World(effect=(0,), model_by_scene=0.17, seed=0.055, seed_by_object=0.38, protocol="strict")
REAL = [
    ("ssdd", "", ON_SSDD, 5),
    ("ssdd", ", where scenes matter twice as much", replace(ON_SSDD, model_by_scene=0.34), 5),
    ("ssdd-folds/fold-0", ", likewise", replace(ON_SSDD, model_by_scene=0.34), 5),
    ("nwpu-folds", "", World(effect=(0,), model_by_scene=0.3, seed=0.09, protocol="strict"), 6),
]


def draw_gains(rng, rows, seeds, sample=SAMPLE, folds=1):
    """Draw the noise of gains over one shared baseline, as (2 metrics, rows, seeds)."""
    of_images = sample / 2**0.5 * rng.normal(size=(2, 1 + rows, folds))[..., np.arange(seeds) % folds]
    first, other = RUN * rng.normal(size=(2, 1 + rows, seeds)) + of_images
    scores = np.array([first, METRICS_CORRELATION * first + (1 - METRICS_CORRELATION**2) ** 0.5 * other])
    return scores[:, 1:] - scores[:, :1]


def estimate(gains, variance, scenes=SCENES, folds=1):
    gain = paired_difference(dict(enumerate(gains.tolist())), dict.fromkeys(range(len(gains)), 0))
    share = sample_share(np.bincount(np.arange(len(gains)) % folds).tolist())
    return replace(gain, sample_variance=variance, scenes=scenes, folds=folds, sample_share=share)


def estimated_variance(rng, sample=SAMPLE, scenes=SCENES):
    return sample**2 * chdtri(scenes - 1, rng.random()) / (scenes - 1)


def family(asked):
    """Make the family of a workspace in which each (model, number of seeds) was asked for in turn."""
    same = {
        "asked_at": datetime.now(UTC),
        "purpose": "test",
        "dataset": "",
        "split_id": "",
        "recipe": "",
        "baseline": "",
    }
    tries = [Try(**same, model=str(model), seeds=range(n), is_claim=True, is_scored=True) for model, n in asked]
    return Family(tries, SimpleNamespace(id=""), "", frozenset(range(max(n for _, n in asked))), {})


def helps(gain, corrected_p=0.0):
    return does_it_help(gain.new_images_interval, WORTHWHILE, corrected_p) is Answer.HELPS


def show(title, outcomes):
    """Print how often something happened, from (trials, 2 metrics) flags."""
    print(f"  {title}: {np.mean(outcomes, 0)[0]:.1%} in mAP50, {np.any(outcomes, 1).mean():.1%} in either metric")


def tries(rng, options):
    print("Some one of 30 useless modules helps")
    after = [family([(model, 5) for model in range(count + 1)]) for count in range(30)]
    outcomes = {}
    for _ in range(20 * options.trials):
        found = {}
        for noise in draw_gains(rng, 30, 5):
            gains = [estimate(own, estimated_variance(rng)) for own in noise]
            alone = {(str(row), ""): gain for row, gain in enumerate(gains) if helps(gain)}
            p_values = {change: gain.new_images_p_value for change, gain in alone.items()}
            corrected = {
                "with no correction": dict.fromkeys(alone, 0),
                "in one table": after[-1].corrected(p_values),
                "in 30 studies": {row: after[-1].corrected({row: p})[row] for row, p in p_values.items()},
                "in 30 studies, each read before the next is begun": {
                    row: after[int(row[0])].corrected({row: p})[row] for row, p in p_values.items()
                },
            }
            for title, own in corrected.items():
                found.setdefault(title, []).append(any(helps(alone[row], p) for row, p in own.items()))
        for title, flags in found.items():
            outcomes.setdefault(title, []).append(flags)
    for title, flags in outcomes.items():
        show(title, flags)


def looks(rng, options):
    print("A useless module helps at some look, with one after each seed from 5 to 20")
    counts, plans = (
        range(5, 21),
        {"one seed is added at a time": range(5, 21), "5, 10 and 20 are asked for": (5, 10, 20)},
    )
    shares = {"with no charge": [1.0] * len(counts)}
    for title, asked in (plans | {"20 are asked for": (20,)}).items():
        shares[title] = [family([(0, n) for n in asked]).look_share(("0", ""), range(n)) for n in counts]
    for sample in (SAMPLE, 0):
        outcomes = {title: np.zeros((10 * options.trials, 2), bool) for title in shares}
        for trial, metric, noise in (
            (trial, *each) for trial in range(10 * options.trials) for each in enumerate(draw_gains(rng, 1, 20, sample))
        ):
            variance = estimated_variance(rng, sample)
            for index, gain in enumerate(estimate(noise[0, :n], variance) for n in counts):
                if gain.value > 0 and helps(gain):
                    for title, own in shares.items():
                        outcomes[title][trial, metric] |= helps(gain, gain.p_value_at_look(own[index]))
        for title, flags in outcomes.items():
            show(f"the images add {sample}, {title}", flags)


def power(rng, options):
    print("A true +2 on NWPU helps, as a study's one claim")
    plain, folded = (real_folds(options, name) for name in ("nwpu", "nwpu-folds"))
    (objects,) = (objects_by_scene(fold, "val") for fold in plain)
    designs = {
        "five seeds, scenes counted plainly": (5, 1, effective_scenes(len(objects), (objects > 0).sum(0)), SAMPLE),
        "five seeds": (5, 1, scenes_of(plain), SAMPLE),
        "three folds and six seeds": (
            6,
            3,
            scenes_of(folded),
            SAMPLE * (len(plain[0].val) / len(folded[0].val)) ** 0.5,
        ),
    }
    for title, (seeds, folds, count, sample) in designs.items():
        rng, found = np.random.default_rng(0), []  # The same draws for each, so that their difference is exact.
        for _ in range(40 * options.trials):
            gains = 2 + draw_gains(rng, 1, seeds, sample, folds)[0, 0]
            found.append(helps(estimate(gains, estimated_variance(rng, sample, count), count, folds)))
        print(f"  {title} (k = {count}): {np.mean(found):.1%}")


def screen(rng, options):
    print("The true gain of the one chosen from 27 candidates, whose gains have a deviation of 0.7")
    seeds, outcomes = range(SCREEN_SEEDS), []
    for _ in range(10 * options.trials):
        truths = 0.7 * rng.normal(size=27)
        gains = truths[:, None] + draw_gains(rng, 27, SCREEN_SEEDS)[0]
        scores = {row: {} for row in range(27)}
        while missing := [(r, s) for r, own in seeds_earned(scores, seeds).items() for s in own if s not in scores[r]]:
            for row, seed in missing:
                scores[row][seed] = gains[row, seed]
        chosen = (
            rank(scores, dict.fromkeys(seeds, 0), seeds)[0].model,
            gains.mean(1).argmax(),
            gains[:, :2].mean(1).argmax(),
        )
        outcomes.append([sum(map(len, scores.values())), *truths[list(chosen)]])
    runs, screened, five, two = np.mean(outcomes, 0)
    print(f"  screen, {runs:.0f} runs: {screened:.2f}; five seeds each, 135 runs: {five:.2f}; two, 54 runs: {two:.2f}")


def scenes(rng, options):
    print("The interval on new images covers, on real scenes and objects")
    for name, remark, world, seeds in REAL:
        layouts = [
            (fold.scene_numbers("val"), count_objects(fold.val, len(fold.info.classes)))
            for fold in real_folds(options, name)
        ]
        gains, plainly = [], []
        for _ in range(2 * options.trials):
            folds = [simulation.furnish(world, *layout, rng) for layout in layouts]
            gains.append(gain := simulation.our_gain(world, folds, rng, DRAWS, seeds))
            count = min(effective_scenes(len(own), (own > 0).sum(0)) for own in map(simulation.objects_by_scene, folds))
            variance = gain.sample_variance * (1 - 1 / gain.scenes) / (1 - 1 / count)
            plainly.append(replace(gain, scenes=count, sample_variance=variance))
        now, before = (np.mean([simulation.holds(g.new_images_interval, 0) for g in own]) for own in (gains, plainly))
        print(
            f"  {name}{remark}: {now:.1%} with k = {gain.scenes}; {before:.1%} with scenes counted plainly, k = {count}"
        )
        print(f"    {noise_of(gains)}", flush=True)


def worlds(rng, options):
    for name, world in WORLDS.items():
        truth = simulation.true_gain(world)
        trials = [simulation.trial(world, number, DRAWS) for number in range(options.trials)]
        print(f"{name}: true gain {100 * truth:+.2f}; {noise_of([gain for gain, _ in trials])}")
        for outcome, rate in simulation.rates(trials, truth).items():
            print(f"  {outcome}: {rate:.1%}", flush=True)


def noise_of(gains):
    run = np.mean([gain.standard_error**2 * gain.seeds / 2 for gain in gains]) ** 0.5
    sample = np.mean([gain.sample_variance for gain in gains]) ** 0.5
    return f"a run deviates by {100 * run:.2f}, and the sample adds {100 * sample:.2f}"


def real_folds(options, name):
    workspace = Workspace.open(options.workspace)
    return [load_split(workspace, fold.id) for fold in find_fold(workspace, name).each_fold]


def scenes_of(folds):
    return min(effective_scenes(len(own), class_scenes(own)) for own in (objects_by_scene(f, "val") for f in folds))


def main() -> None:
    parts = {part.__name__: part for part in (tries, looks, power, screen, scenes, worlds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="Holds the splits ssdd and nwpu, and ssdd-folds and nwpu-folds.")
    parser.add_argument("--part", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--trials", type=int, default=500, help="The cheaper parts run up to 40 times as many.")
    options = parser.parse_args()
    for name in options.part:
        start = time.process_time()
        parts[name](np.random.default_rng(list(parts).index(name)), options)
        print(f"({time.process_time() - start:.0f} CPU seconds)\n", flush=True)


if __name__ == "__main__":
    main()
