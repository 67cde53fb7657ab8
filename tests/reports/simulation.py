"""Simulate whole studies from detections up, on images drawn from a population whose true gain is known.

An object's chance of being found depends on its class, its scene and itself, alike for every run; on the model, which
suits some scenes better than others; and on the seed, both over all images and object by object. Scores are mAP50,
since the other nine IoU thresholds would take most of the time.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from rsrepro.metrics.bootstrap import REPLICATES, resample
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.scoring import RULES, compare
from rsrepro.reports.statistics import paired_difference
from rsrepro.splits.scenes import class_scenes, effective_scenes

SEEDS = 5


@dataclass(frozen=True)
class World:
    """By default like NWPU's validation set: 240 images, a fifth of them empty, and some 1,100 objects."""

    images: int = 240
    # The share of scenes with each class. Three are in about 20 images, and the rare last one is in about 6.
    shares: tuple[float, ...] = (0.11, 0.07, 0.04, 0.17, 0.11, 0.085, 0.085, 0.085, 0.035, 0.025)
    objects: tuple[float, ...] = (8, 5, 18, 3, 6, 2, 1.2, 1.8, 8, 2)  # The mean in an image that has the class.
    effect: tuple[float, ...] = (0, 0, 0, 0, 0.1, 0.5, 0.1, 0.5, 0.1, 0.5)  # Of the change, by class, in logits.
    model_by_scene: float = 0.5  # The deviations, in logits, of what a model does to a scene in every seed,
    seed: float = 0.1  # of what a seed does to a whole run, and to each class of it,
    seed_by_object: float = 0.7  # and of what it does to each object.
    protocol: str = "paper"


class Images(NamedTuple):
    scenes: np.ndarray  # Of each image.
    labels: Labels
    candidates: Labels  # The objects, and then things that look like one.
    ease: np.ndarray  # (2 models, candidates), in logits.


def draw_images(world, rng):
    scenes = np.cumsum(rng.random(world.images) < 0.85)  # Some neighbours show the same ground.
    scenes -= scenes[0]
    count, classes = scenes[-1] + 1, len(world.shares)
    scene_class = rng.choice(classes + 1, count, p=[*world.shares, 1 - sum(world.shares)])
    objects = np.where(scene_class < classes, rng.geometric(1 / np.array([*world.objects, 1])[scene_class]), 0)[scenes]
    return furnish(world, scenes, np.eye(classes + 1, classes, dtype=int)[scene_class[scenes]] * objects[:, None], rng)


def furnish(world, scenes, objects, rng):
    """Make images that have these scenes and these counts of objects, as (images, classes). They may be real ones."""
    count, classes = scenes.max() + 1, objects.shape[1]
    true, true_class = np.divmod(np.repeat(np.arange(objects.size), objects.ravel()), classes)
    false = np.repeat(np.arange(len(scenes)), 3)
    image = np.concatenate([true, false])
    is_true = np.arange(len(image)) < len(true)
    class_ids = np.concatenate([true_class, rng.integers(classes, size=len(false))])
    place = np.arange(len(image)) % 500 + 500 * ~is_true  # Side by side, so that no two overlap.
    boxes = (np.array([0, 0, 40, 40]) + 100 * np.stack([place % 32, place // 32] * 2, 1)).astype(np.float32)
    ease = np.where(is_true, 1.2, -2.5) + rng.normal(size=count)[scenes[image]] + rng.normal(size=len(image))
    ease = ease + world.model_by_scene * rng.normal(size=(2, count))[:, scenes[image]]
    ease[1] += np.resize(world.effect, classes)[class_ids] * is_true
    labels = Labels(true, class_ids[is_true], boxes[is_true])
    return Images(scenes, labels, Labels(image, class_ids, boxes), ease)


def run(world, images, model, rng):
    """Match the detections of one run of model 0 or 1."""
    candidates, is_true = images.candidates, np.arange(images.ease.shape[1]) < len(images.labels.class_ids)
    skill = world.seed * (rng.normal() + rng.normal(size=candidates.class_ids.max() + 1))
    logits = images.ease[model] + skill[candidates.class_ids] * is_true
    logits = logits + world.seed_by_object * rng.normal(size=len(logits))
    boxes = candidates.boxes + rng.normal(size=(len(logits), 4)) * (1.5 + 3 * expit(-logits))[:, None]
    found = Detections(
        candidates.image_index, candidates.class_ids, boxes.astype(np.float32), expit(logits).astype(np.float32)
    )
    matching = compare(found.where(logits > -2), images.labels, RULES[world.protocol])
    matching.rankings.update({each: own._replace(hits=own.hits[:1]) for each, own in matching.rankings.items()})
    return matching


def score(world, matching):
    return np.mean([RULES[world.protocol].ap(each.hits[0], each.objects) for each in matching.rankings.values()])


def true_gain(world, samples=12, images=20_000):
    """Score both models on far more images. They share the seed's noise, which leaves their mean difference alone."""
    large, gains = World(**vars(world) | {"images": images}), []
    for sample in range(samples):
        drawn = draw_images(large, np.random.default_rng([1, sample]))
        pair = [score(large, run(large, drawn, model, np.random.default_rng([2, sample]))) for model in (0, 1)]
        gains.append(pair[1] - pair[0])
    return np.mean(gains, 0)


def published_gain(world, images, runs, rng):
    """Return the gain that another study of the same two models would print."""
    pairs = [[score(world, run(world, images, model, rng)) for model in (0, 1)] for _ in range(runs)]
    return np.diff(np.mean(pairs, 0))[0]


def our_gain(world, folds, rng, replicates=REPLICATES, seeds=SEEDS):
    """Estimate the gain as a report does. `folds` holds each fold's images, or the one set of a plain split."""
    scores, draws = ({}, {}), []
    for seed in range(seeds):
        images = folds[seed % len(folds)]
        runs = [run(world, images, model, rng) for model in (0, 1)]
        scores[0][seed], scores[1][seed] = (score(world, each) for each in runs)
        baseline, changed = (resample(each, images.scenes, world.protocol, replicates).map50 for each in runs)
        draws.append(changed - baseline)
    scenes = min(effective_scenes(len(each), class_scenes(each)) for each in map(objects_by_scene, folds))
    return paired_difference(scores[1], scores[0]).with_replicates(
        draws, scenes, [s % len(folds) for s in range(seeds)]
    )


def objects_by_scene(images):
    objects = np.zeros((images.scenes.max() + 1, images.candidates.class_ids.max() + 1), int)
    np.add.at(objects, (images.scenes[images.labels.image_index], images.labels.class_ids), 1)
    return objects


def holds(interval, value):
    return interval[0] <= value <= interval[1]


def trial(world, number, replicates=REPLICATES):
    """Return our gain, and by (runs, same images) those that other studies of the same code print."""
    rng = np.random.default_rng([3, number])
    ours, theirs = draw_images(world, rng), draw_images(world, rng)
    others = {
        (runs, same): published_gain(world, ours if same else theirs, runs, rng)
        for runs, same in ((5, False), (1, False), (1, True))
    }
    return our_gain(world, [ours], rng, replicates), others


def rates(trials, truth):
    """Return how often the intervals hold the true gain, and how often identical code is said to disagree."""
    outcomes = defaultdict(list)
    for gain, others in trials:
        outcomes["covered on these images"].append(holds(gain.interval, truth))
        outcomes["covered on new images"].append(holds(gain.new_images_interval, truth))
        for (runs, same), printed in others.items():
            words = f"disagrees with {runs} on {'the same' if same else 'other'} images"
            outcomes[words].append(not holds(gain.prediction_interval(runs, same_images=same), printed))
    return {key: np.mean(values) for key, values in outcomes.items()}
