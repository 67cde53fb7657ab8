"""Measure by simulation how often the answers are wrong, and how often a true gain is found.

`measured` prints the noise of the real study in examples/. `tries`, `looks`, `power` and `screen` draw normal scores
with that noise, in points. `scenes` and `worlds` simulate detections, and resample them as a run does.
All pass through the product's own intervals, corrections and rule of screening.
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
from rsrepro.reports.gains import JUDGED_METRICS, gain_over
from rsrepro.reports.gather import list_experiments
from rsrepro.reports.power import Noise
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

EXAMPLE = Path(__file__).parents[1] / "examples" / "nwpu-p2" / "rsrepro-work"
METRICS_CORRELATION = 0.7  # Of the noise in mAP50 and in mAP50:95. It is assumed.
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
    ("nwpu-folds", "", World(effect=(0,), model_by_scene=0.46, seed=0.14, protocol="strict"), 6),  # As in the example.
]


def example_noise(metric):
    """Return the variances of the real study's gain, in squared points."""
    (experiment,) = list_experiments(Workspace.open(EXAMPLE))
    noise = Noise.of([gain_over(experiment, "yolo11n+p2", "yolo11n", "nwpu", metric)])
    return replace(noise, of_seed=1e4 * noise.of_seed, of_sample=1e4 * noise.of_sample)


def draw_gains(rng, rows, seeds, noise):
    """Draw the noise of gains over one shared baseline, as (2 metrics, rows, seeds)."""
    of_images = rng.normal(0, (noise.of_sample / 2) ** 0.5, (2, 1 + rows, noise.folds))
    of_seeds = rng.normal(0, (noise.of_seed / 2) ** 0.5, (2, 1 + rows, seeds))
    first, other = of_seeds + of_images[..., np.arange(seeds) % noise.folds]
    scores = np.array([first, METRICS_CORRELATION * first + (1 - METRICS_CORRELATION**2) ** 0.5 * other])
    return scores[:, 1:] - scores[:, :1]


def estimate(gains, variance, noise):
    gain = paired_difference(dict(enumerate(gains.tolist())), dict.fromkeys(range(len(gains)), 0))
    share = sample_share(np.bincount(np.arange(len(gains)) % noise.folds).tolist())
    return replace(gain, sample_variance=variance, scenes=noise.scenes, folds=noise.folds, sample_share=share)


def estimated_variance(rng, noise):
    return noise.of_sample * chdtri(noise.scenes - 1, rng.random()) / (noise.scenes - 1)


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


def measured(rng, options):
    for metric in JUDGED_METRICS:
        folded = example_noise(metric)
        run, sample = (folded.of_seed / 2) ** 0.5, folded.of_sample**0.5
        print(f"{metric}: a run deviates by {run:.2f}, and a fold's images add {sample:.2f}; k = {folded.scenes}")
        plain = without_folds(folded, options)
        for title, noise, seeds in (("no folds", plain, 5), ("no folds", plain, 6), ("three folds", folded, 6)):
            print(f"  {title}, {seeds} seeds: a gain of {noise.smallest_gain(seeds):.2f} is found four times in five")


def tries(rng, options):
    print("Some one of 30 useless modules helps")
    after = [family([(model, 5) for model in range(count + 1)]) for count in range(30)]
    outcomes = {}
    for _ in range(20 * options.trials):
        found = {}
        for drawn in draw_gains(rng, 30, 5, options.plain):
            gains = [estimate(own, estimated_variance(rng, options.plain), options.plain) for own in drawn]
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
    for noise in (options.plain, replace(options.plain, of_sample=0)):
        outcomes = {title: np.zeros((10 * options.trials, 2), bool) for title in shares}
        for trial, metric, drawn in (
            (trial, *each) for trial in range(10 * options.trials) for each in enumerate(draw_gains(rng, 1, 20, noise))
        ):
            variance = estimated_variance(rng, noise)
            for index, gain in enumerate(estimate(drawn[0, :n], variance, noise) for n in counts):
                if gain.value > 0 and helps(gain):
                    for title, own in shares.items():
                        outcomes[title][trial, metric] |= helps(gain, gain.p_value_at_look(own[index]))
        for title, flags in outcomes.items():
            show(f"the images add {noise.of_sample**0.5:.2f}, {title}", flags)


def power(rng, options):
    print("A true +2 on NWPU helps, as a study's one claim")
    objects = objects_by_scene(*real_folds(options, "nwpu"), "val")
    plainly = replace(options.plain, scenes=effective_scenes(len(objects), (objects > 0).sum(0)))
    designs = {
        "five seeds, scenes counted plainly": (5, plainly),
        "five seeds": (5, options.plain),
        "six seeds": (6, options.plain),
        "three folds and six seeds": (6, options.folded),
    }
    for title, (seeds, noise) in designs.items():
        rng, found = np.random.default_rng(0), []  # The same draws for each, so that their difference is exact.
        for _ in range(40 * options.trials):
            gains = 2 + draw_gains(rng, 1, seeds, noise)[0, 0]
            found.append(helps(estimate(gains, estimated_variance(rng, noise), noise)))
        print(f"  {title} (k = {noise.scenes}): {np.mean(found):.1%}")


def screen(rng, options):
    print("The true gain of the one chosen from 27 candidates, whose gains have a deviation of 0.7")
    seeds, outcomes = range(SCREEN_SEEDS), []
    for _ in range(10 * options.trials):
        truths = 0.7 * rng.normal(size=27)
        gains = truths[:, None] + draw_gains(rng, 27, SCREEN_SEEDS, options.plain)[0]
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


def without_folds(noise, options):
    """Carry a fold's noise over to the default split of NWPU, which scores fewer images."""
    (plain,), (fold, *_) = (real_folds(options, name) for name in ("nwpu", "nwpu-folds"))
    objects = objects_by_scene(plain, "val")
    scenes = effective_scenes(len(objects), class_scenes(objects))
    return replace(noise, of_sample=noise.of_sample * len(fold.val) / len(plain.val), scenes=scenes, folds=1)


def main() -> None:
    parts = {part.__name__: part for part in (tries, looks, power, screen, scenes, worlds, measured)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="Holds the splits ssdd and nwpu, and ssdd-folds and nwpu-folds.")
    parser.add_argument("--part", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--trials", type=int, default=500, help="The cheaper parts run up to 40 times as many.")
    parser.add_argument("--run", type=float, help="A run's deviation over seeds, in place of the measured one.")
    options = parser.parse_args()
    options.folded = example_noise("map50")
    if options.run:
        options.folded = replace(options.folded, of_seed=2 * options.run**2)
    options.plain = without_folds(options.folded, options)
    for name in options.part:
        start = time.process_time()
        parts[name](np.random.default_rng(list(parts).index(name)), options)
        print(f"({time.process_time() - start:.0f} CPU seconds)\n", flush=True)


if __name__ == "__main__":
    main()
