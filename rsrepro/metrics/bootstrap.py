"""Score a run again on scenes drawn with replacement, to show how much its score depends on the images.

Matching stays within an image, so it is done once. A draw then only says how many times each detection counts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsrepro.metrics.matching import Matching, Ranking
from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.metrics.scoring import RECALL_POINTS
from rsrepro.records import digest

REPLICATES = 500
DRAW_SEED = 0
CELLS_AT_ONCE = 200_000  # Draws × true detections, so that the arrays stay in the processor's cache.

_RECALL_WEIGHTS = {"paper": np.array([0.5, *[1] * 99, 0.5]) / 100, "strict": np.ones(101) / 101}  # Trapezoid and mean.


class Replicates(NamedTuple):
    """A score for each draw. A class that a draw lacks is left out of its mean, as it would be on such images."""

    map50: NDArray[np.float64]
    map50_95: NDArray[np.float64]


def draw_scenes(scenes: int, count: int = REPLICATES) -> NDArray[np.float32]:
    """Count how often each scene is in each draw, as (count, scenes). The same arguments give the same draws."""
    # RandomState's streams, unlike Generator's, are promised to stay the same across NumPy releases.
    random = np.random.RandomState(DRAW_SEED)
    draws = (random.randint(scenes, size=scenes, dtype=np.int32) for _ in range(count))
    return np.array([np.bincount(draw, minlength=scenes).astype(np.float32) for draw in draws])


def draws_id(scene_numbers: NDArray[np.int64]) -> str:
    """Hash the draws. Two runs' replicates may be paired only if they have the same hash."""
    return digest([REPLICATES, DRAW_SEED, scene_numbers.tolist()])


def resample(
    matching: Matching, scene_numbers: NDArray[np.int64], protocol: ScoringProtocol, count: int = REPLICATES
) -> Replicates:
    """Score `count` bootstrap samples of scenes.

    Args:
        matching: One run's detections, as `scoring.compare` has matched them under the same protocol.
        scene_numbers: (images,), each image's scene, from 0 with no gaps. A scene's images are drawn together.
        protocol: Which AP to compute.
        count: How many samples to draw.

    Returns:
        mAP50 and mAP50:95 of each sample. One that holds no object at all has no score and is left out.
    """
    draws = draw_scenes(scene_numbers.max() + 1, count)
    sums, classes = np.zeros((2, count)), np.zeros(count)
    for _, objects, curves in _curves(matching, scene_numbers, draws, protocol):
        aps = np.array([curve @ _RECALL_WEIGHTS[protocol] for curve in curves]) * (objects > 0)
        sums += aps[0], aps.mean(0)
        classes += objects > 0
    return Replicates(*sums[:, classes > 0] / classes[classes > 0])


def precision_curves(matching: Matching, num_classes: int, protocol: ScoringProtocol) -> NDArray[np.float64]:
    """Return the curves that AP50 is the area under, as (classes, 101) precisions. A class without objects has NaN."""
    images = max(boxes.image_index.max(initial=0) for boxes in (matching.detections, matching.objects)) + 1
    precision = np.full((num_classes, len(RECALL_POINTS)), np.nan)
    for class_id, _, curves in _curves(matching, np.zeros(images, np.int64), np.ones((1, 1), np.float32), protocol):
        precision[class_id] = next(curves)[0]
    return precision


def _curves(
    matching: Matching, scene_numbers: NDArray[np.int64], draws: NDArray[np.float32], protocol: ScoringProtocol
) -> Iterator[tuple[int, NDArray[np.int64], Iterator[NDArray[np.float64]]]]:
    """Yield each class, its objects in each draw, and for each IoU threshold its (draws, 101) precisions."""
    by_scene = np.ascontiguousarray(draws.T)
    for class_id, ranking in matching.rankings.items():
        own = scene_numbers[matching.objects.image_index[matching.objects.class_ids == class_id]]
        objects = (draws @ np.bincount(own, minlength=len(by_scene)).astype(np.float32)).astype(np.int64)
        scenes = scene_numbers[matching.detections.image_index[ranking.detection]]
        yield class_id, objects, _class_curves(ranking, scenes, by_scene, objects.clip(min=1)[:, None], protocol)


def _class_curves(
    ranking: Ranking,
    scenes: NDArray[np.int64],
    by_scene: NDArray[np.float32],
    objects: NDArray,
    protocol: ScoringProtocol,
) -> Iterator[NDArray[np.float64]]:
    """Yield one class's (draws, 101) precisions for each IoU threshold.

    `scenes` gives each ranked detection's scene, and `by_scene` how often each scene is drawn, as (scenes, draws).
    """
    from scipy.sparse import csr_array  # A report that finds its replicates stored need not wait for this import.

    true = np.flatnonzero(ranking.hits.any(0))  # A curve turns only at detections that are true at some threshold.

    def ranks_among(chosen: NDArray[np.int64]) -> NDArray[np.float32]:
        """Count in each draw the chosen detections up to each true one, and then all of them."""
        ends = np.concatenate([[0], np.searchsorted(chosen, true, "right"), [len(chosen)]])
        between = csr_array((np.ones(len(chosen), np.float32), scenes[chosen], ends), (len(true) + 1, len(by_scene)))
        return (between @ by_scene).T.cumsum(1, out=np.empty((by_scene.shape[1], len(true) + 1), np.float32))

    all_ranks = ranks_among(np.arange(len(scenes)))
    plain_ranks = all_ranks.clip(min=1)  # Nothing is found at a rank of 0, so this only spares a division by zero.
    copies = np.ascontiguousarray(by_scene[scenes[true]].astype(np.uint8).T)
    # Unlike COCO's curve, that of `ultralytics_ap` takes the later value at a step, and ends in a line to (1, 0).
    trapezoid = protocol == "paper"
    needed = _objects_needed(objects, beyond=trapezoid)
    for threshold, hits in enumerate(ranking.hits):
        ranks = plain_ranks
        if ranking.ignored is not None and ranking.ignored[threshold].any():
            ranks = (all_ranks - ranks_among(np.flatnonzero(ranking.ignored[threshold]))).clip(min=1)
        here = np.flatnonzero(hits[true])
        step = max(CELLS_AT_ONCE // (len(here) + 1), 1)
        batches = (slice(start, start + step) for start in range(0, len(ranks), step))
        parts = [_envelope(copies[b].take(here, 1), ranks[b].take(here, 1), needed[b]) for b in batches]
        precision, found = map(np.concatenate, zip(*parts, strict=True))
        slope = found / ranks[:, -1:] / (1 - found / objects).clip(min=1e-9)
        yield np.where(needed > found, slope * (1 - RECALL_POINTS) if trapezoid else 0, precision)


def _objects_needed(objects: NDArray[np.int64], *, beyond: bool) -> NDArray[np.int64]:
    """Say how many objects must be found to reach each recall point, or to pass it, with the plain AP's rounding."""
    short = np.less_equal if beyond else np.less
    fewest = np.floor(RECALL_POINTS * objects).astype(np.int64) - 1
    return fewest + sum(short((fewest + more) / objects, RECALL_POINTS) for more in range(3))


def _envelope(copies: NDArray[np.uint8], ranks: NDArray[np.float32], needed: NDArray) -> tuple[NDArray, NDArray]:
    """Return each draw's best precision once the `needed` objects are found, and how many it finds in all.

    `copies` and `ranks` have a row for each draw and a column for each true detection.
    """
    draws, width = copies.shape
    if not width:
        return np.zeros(needed.shape), np.zeros((draws, 1), np.int32)
    # One running count through all the draws is sorted, so that one search serves them all.
    running = copies.cumsum(dtype=np.int32)
    before = running[::width, None] - copies[:, :1]
    found = running.reshape(draws, width) - before
    precision = np.divide(found, ranks, dtype=np.float32)
    last = np.arange(width - 1, copies.size, width)[:, None]
    reached = np.searchsorted(running, (before + needed).astype(np.int32)).clip(last - width + 1, last)
    # Reducing the stretches between recall points is far quicker than a running maximum. A last stretch is added
    # so that none runs into the next draw.
    starts = np.hstack([reached, last + 1]).ravel()[:-1]
    stretches = np.append(np.maximum.reduceat(precision.ravel(), starts), 0).reshape(draws, -1)[:, :-1]
    return np.maximum.accumulate(stretches[:, ::-1], 1)[:, ::-1], found[:, -1:]
