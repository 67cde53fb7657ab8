"""Break the lost mAP50 down by kind of error, as TIDE defines them (Bolya et al., ECCV 2020)."""

import numpy as np
from numpy.typing import NDArray

from rsrepro.metrics.matching import Matching, Pairs, find_pairs
from rsrepro.metrics.scores import ERROR_KINDS, ErrorKind
from rsrepro.metrics.scoring import ApRule

FOREGROUND_IOU = 0.5
BACKGROUND_IOU = 0.1


def lost_map50(matching: Matching, ap: ApRule) -> dict[ErrorKind, float]:
    """Return the mAP50 that fixing each kind of error alone would gain. The gains need not add up to 1 − mAP50.

    Args:
        matching: One run's detections, as `scoring.compare` has matched them.
        ap: The same protocol's AP.
    """
    detections, objects = matching.detections, matching.objects
    if not len(objects):
        return dict.fromkeys(ERROR_KINDS, 0.0)
    hits, ignored = matching.outcomes.hits[0], matching.outcomes.ignored
    by_confidence = np.argsort(-detections.confidences, kind="stable")
    by_confidence = by_confidence if ignored is None else by_confidence[~ignored[0, by_confidence]]
    false = by_confidence[~hits[by_confidence]]
    unfound = np.ones(len(objects), bool)
    unfound[matching.found.label] = False
    errors, target = _classify(matching, unfound)

    # Of the detections that could become an unfound object's, only the most confident does. The others are dropped.
    candidates = false[np.append(unfound, False)[target[false]]]
    recovered, first = np.unique(target[candidates], return_index=True)
    fixable = np.zeros(len(detections), bool)
    fixable[candidates[first]] = True
    unfound[recovered] = False

    def map50(wrong: NDArray[np.bool_], wanted: NDArray[np.bool_]) -> float:
        """Score with the `wrong` detections fixed or dropped, and only the `wanted` objects to find."""
        fixed = wrong & fixable
        class_ids = np.where(fixed, objects.class_ids[target], detections.class_ids)
        kept = by_confidence[(hits | fixed | ~wrong)[by_confidence]]
        true, class_ids = (hits | fixed)[kept], class_ids[kept].astype(np.int32)
        # A class that is left without objects has no AP. TIDE's code gives it zero if it has a false detection, which
        # lets one box of any confidence hide that the whole class was missed.
        left = zip(*np.unique(objects.class_ids[wanted], return_counts=True), strict=True)
        return float(np.mean([ap(true[class_ids == class_id], count) for class_id, count in left] or [1]))

    none, every = np.zeros(len(detections), bool), np.ones(len(objects), bool)
    fixed = {kind: map50(wrong, every) for kind, wrong in errors.items()} | {"missed": map50(none, ~unfound)}
    actual = map50(none, every)
    return {kind: max(fixed[kind] - actual, 0) for kind in ERROR_KINDS}


def _classify(
    matching: Matching, unfound: NDArray[np.bool_]
) -> tuple[dict[ErrorKind, NDArray[np.bool_]], NDArray[np.int64]]:
    """Say which kind each detection would be if it is false, and which object it was meant for, or −1."""
    detections, objects = matching.detections, matching.objects
    pairs = find_pairs(detections, objects, BACKGROUND_IOU, any_class=True, overlap=matching.overlap)
    same_class = detections.class_ids[pairs.detection] == objects.class_ids[pairs.label]
    own_iou, own = _closest(pairs.where(same_class), len(detections))
    other_iou, other = _closest(pairs.where(~same_class), len(detections))
    taken_iou, _ = _closest(pairs.where(same_class & ~unfound[pairs.label]), len(detections))
    tests: dict[ErrorKind, NDArray[np.bool_]] = {  # The first that holds decides.
        "location": (own_iou >= BACKGROUND_IOU) & (own_iou <= FOREGROUND_IOU),
        "class": other_iou >= FOREGROUND_IOU,
        "duplicate": taken_iou >= FOREGROUND_IOU,
        "background": np.maximum(own_iou, other_iou) <= BACKGROUND_IOU,
        "both": np.ones(len(detections), bool),
    }
    first = np.argmax(list(tests.values()), 0)
    errors = {kind: first == number for number, kind in enumerate(tests)}
    return errors, np.select([errors["location"], errors["class"]], [own, other], -1)


def _closest(pairs: Pairs, count: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return the greatest overlap of each of `count` detections, and the first object that has it."""
    iou, label = np.zeros(count), np.full(count, np.iinfo(np.int64).max)
    np.maximum.at(iou, pairs.detection, pairs.iou)
    best = pairs.where(pairs.iou == iou[pairs.detection])
    np.minimum.at(label, best.detection, best.label)
    return iou, label
