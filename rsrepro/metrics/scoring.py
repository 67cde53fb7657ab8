"""Compute precision, recall and AP from detections and labels, under the `paper` or the `strict` protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.record import Sample
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.matching import (
    IOU_THRESHOLDS,
    Matching,
    Outcomes,
    Ranking,
    compare_plainly,
    compare_strictly,
    match_once,
    nms,
)
from rsrepro.metrics.scores import SIZE_PRESETS, Accuracy, Scores, ScoringProtocol, size_bounds

RECALL_POINTS = np.linspace(0, 1, 101)
FIXED_CONFIDENCE = 0.25
CONFUSION_IOU = 0.45
MERGE_IOU = 0.3  # Of NMS across tiles, as in ResultMerge.py of DOTA's devkit for both kinds of box.

ApRule = Callable[[NDArray[np.bool_], int], float]
"""Computes AP from the hits among ranked detections, and the number of objects."""

OperatingPoint = tuple[float, NDArray[np.float64]]
"""A confidence, and each class's precision and recall there."""


def coco_ap(hits: NDArray[np.bool_], objects: int) -> float:
    """Average the precision at 101 recalls, with zero for those never reached."""
    ranks = np.flatnonzero(hits) + 1
    found = np.arange(1, len(ranks) + 1)
    precision = np.append(_envelope(found / ranks), 0)
    return float(precision[np.searchsorted(found / objects, RECALL_POINTS)].mean())


def ultralytics_ap(hits: NDArray[np.bool_], objects: int, *, credit_unreached: bool = True) -> float:
    """Integrate the precision envelope by the trapezoid rule, at 101 recalls.

    Version 8.2.0 joins the curve's end to (1, 0) with a straight line, and so credits recall that was never reached.
    Later versions drop straight to zero, which `credit_unreached=False` follows.
    """
    if not hits.any():
        return 0.0
    # Within a stretch of misses recall stands still, so only its ends shape the curve.
    corners = np.flatnonzero(hits | np.append(hits[1:], True))
    found = np.searchsorted(np.flatnonzero(hits), corners, "right")
    recall = np.concatenate([[0], found / objects, [1 if credit_unreached else found[-1] / objects, 1]])
    precision = _envelope(np.concatenate([[1], found / (corners + 1), [0, 0]]))
    heights = np.interp(RECALL_POINTS, recall, precision)
    return float((heights[1:] + heights[:-1]).mean() / 2)


def at_best_f1(rankings: Sequence[Ranking]) -> OperatingPoint:
    """Read precision and recall as Ultralytics does: at the best smoothed mean F1 over 1,000 confidences."""
    grid = np.linspace(0, 1, 1000)
    precision, recall = curves = np.zeros((2, len(rankings), len(grid)))
    for row, ranking in enumerate(rankings):
        confidences, found = ranking.confidences[ranking.scored(0)], ranking.hits[0, ranking.scored(0)].cumsum()
        if len(confidences):
            precision[row] = np.interp(-grid, -confidences, found / np.arange(1, len(found) + 1), left=1)
            recall[row] = np.interp(-grid, -confidences, found / ranking.objects, left=0)
    f1 = (2 * precision * recall / (precision + recall + 1e-16)).sum(0) / max(len(rankings), 1)
    best = np.convolve(np.pad(f1, 50, "edge"), np.ones(101) / 101, "valid").argmax()
    return float(grid[best]), curves[:, :, best].T


def at_fixed_confidence(rankings: Sequence[Ranking]) -> OperatingPoint:
    """Read precision and recall at `FIXED_CONFIDENCE`. A class with no confident detection has a precision of zero."""
    rows = []
    for ranking in rankings:
        confident = ranking.hits[0, ranking.scored(0)][ranking.confidences[ranking.scored(0)] >= FIXED_CONFIDENCE]
        rows.append((confident.sum() / max(len(confident), 1), confident.sum() / ranking.objects))
    return FIXED_CONFIDENCE, np.array(rows)


@dataclass(frozen=True)
class Rule:
    """The choices that make a protocol. docs/protocols.md explains them."""

    ap: ApRule
    operating_point: Callable[[Sequence[Ranking]], OperatingPoint]
    second_choice: bool  # Whether a detection whose closest object is taken may match another.
    strict: bool = False  # Whether IoU is exact and labels' flags and regions count, unlike in Ultralytics.


RULES: dict[ScoringProtocol, Rule] = {
    "paper": Rule(ultralytics_ap, at_best_f1, second_choice=False),
    "strict": Rule(coco_ap, at_fixed_confidence, second_choice=True, strict=True),
}


def compare(detections: Detections, labels: Labels, rule: Rule) -> Matching:
    """Match detections to objects, as the first step of every score, curve and replicate."""
    if rule.strict:
        return compare_strictly(detections, labels)
    return compare_plainly(detections, labels, labels.geometry.ultralytics_iou, second_choice=rule.second_choice)


def accuracy(detections: Detections, labels: Labels, rule: Rule = RULES["paper"]) -> Accuracy:
    """Return precision, recall, mAP50 and mAP50:95 alone, as needed after every epoch."""
    return headline(compare(detections, labels, rule), rule)


def headline(matching: Matching, rule: Rule) -> Accuracy:
    """Return precision, recall, mAP50 and mAP50:95 of what `compare` has matched by the same rule."""
    return _mean(_per_class(matching, rule)[1])


def score(detections: Detections, labels: Labels, num_classes: int, protocol: ScoringProtocol) -> Scores:
    """Score a set of images.

    Args:
        detections: Boxes in each image's original pixels, of the same kind as the labels.
        labels: The same images' objects, as `Labels.of` gives them.
        num_classes: How many classes there are. Those without an object are left out of the means.
        protocol: Which rule to follow; see docs/protocols.md.

    Returns:
        Precision, recall and AP, overall and by class, with AP by object size and the confusion matrix.
    """
    return summarise(compare(detections, labels, RULES[protocol]), num_classes, protocol)


def summarise(matching: Matching, num_classes: int, protocol: ScoringProtocol) -> Scores:
    """Return every score of what `compare` has matched under the same protocol."""
    confidence, per_class = _per_class(matching, RULES[protocol])
    return Scores(
        **_mean(per_class).model_dump(),
        confidence=confidence,
        per_class=tuple(per_class.get(class_id) for class_id in range(num_classes)),
        confusion=_confusion(matching, num_classes).tolist(),
        **{name: _ap_within(matching, *limits) for name, limits in SIZE_PRESETS["coco"].items()},
    )


def further_score(matching: Matching, protocol: ScoringProtocol, metric: str) -> float | None:
    """Return a score that `Scores` lacks: "ap75", or one that `size_metric` names. None means no such object."""
    if metric != "ap75":
        return _ap_within(matching, *size_bounds(metric))
    at = int(np.abs(IOU_THRESHOLDS - 0.75).argmin())
    aps = [RULES[protocol].ap(each.hits[at, each.scored(at)], each.objects) for each in matching.rankings.values()]
    return float(np.mean(aps)) if aps else None


def score_source_images(
    detections: Detections, tiles: Sequence[Sample], num_classes: int, protocol: ScoringProtocol
) -> Scores | None:
    """Score as DOTA's benchmark does: move detections into their source images, run NMS, and use the uncut labels.

    Args:
        detections: Boxes in each tile's own pixels.
        tiles: The samples that the detections' `image_index` counts.
        num_classes: How many classes there are.
        protocol: Which rule to follow.

    Returns:
        The scores, or None unless every sample is a tile that knows its source image.
    """
    sources = [tile.source_image for tile in tiles if tile.source_image]
    if len(sources) < len(tiles):
        return None
    numbers = {source: number for number, source in enumerate(dict.fromkeys(sources))}
    source_index = np.array([numbers[source] for source in sources])[detections.image_index]
    offsets = np.array([tile.offset for tile in tiles])[detections.image_index]
    boxes = detections.geometry.shifted(detections.boxes, offsets)
    merged = nms(Detections(source_index, detections.class_ids, boxes, detections.confidences), MERGE_IOU)
    return score(merged, Labels.of(list(numbers)), num_classes, protocol)


def _envelope(precision: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.maximum.accumulate(precision[::-1])[::-1]


def _aps(ranking: Ranking, ap: ApRule) -> list[float]:
    return [ap(hits[ranking.scored(threshold)], ranking.objects) for threshold, hits in enumerate(ranking.hits)]


def _per_class(matching: Matching, rule: Rule) -> tuple[float, dict[int, Accuracy]]:
    confidence, points = rule.operating_point(list(matching.rankings.values()))
    per_class = {}
    for (class_id, ranking), (precision, recall) in zip(matching.rankings.items(), points, strict=True):
        aps = _aps(ranking, rule.ap)
        per_class[class_id] = Accuracy(precision=precision, recall=recall, map50=aps[0], map50_95=np.mean(aps))
    return confidence, per_class


def _mean(per_class: dict[int, Accuracy]) -> Accuracy:
    """Average over the classes. With no object to find there are none, and nothing was found."""
    return Accuracy(
        **{name: np.mean([getattr(row, name) for row in per_class.values()] or [0]) for name in Accuracy.model_fields}
    )


def _ap_within(matching: Matching, low: float, high: float) -> float | None:
    """Return COCO's AP50:95 for one range of sizes. Other objects, and detections that go with them, are ignored."""
    counted, right_size = (
        (low**2 <= areas) & (areas <= high**2) for areas in (matching.objects.areas, matching.detections.areas)
    )
    hits, excused = matching.outcomes_for(counted)
    ignored = ~(hits | right_size)
    outcomes = Outcomes(hits, ignored if excused is None else ignored | excused)
    rankings = matching.rankings_for(outcomes, matching.objects.class_ids[counted])
    aps = [ap for ranking in rankings.values() for ap in _aps(ranking, coco_ap)]
    return float(np.mean(aps)) if aps else None


def _confusion(matching: Matching, num_classes: int) -> NDArray[np.int64]:
    objects, ignored = matching.objects, matching.outcomes.ignored
    shown = matching.detections.confidences >= FIXED_CONFIDENCE
    confident = matching.detections.where(shown if ignored is None else shown & ~ignored[0])
    pairs = match_once(confident, objects, CONFUSION_IOU, any_class=True, overlap=matching.overlap)
    counts = np.zeros((num_classes + 1, num_classes + 1), np.int64)
    np.add.at(counts, (confident.class_ids[pairs.detection], objects.class_ids[pairs.label]), 1)
    np.add.at(counts[:, -1], np.delete(confident.class_ids, pairs.detection), 1)
    np.add.at(counts[-1], np.delete(objects.class_ids, pairs.label), 1)
    return counts
