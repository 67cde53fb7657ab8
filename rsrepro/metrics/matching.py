"""Which detection found which object."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsrepro.metrics.detections import Detections, Labels

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
DETECTIONS_AT_ONCE = 20_000  # Bounds the detection-by-object arrays on dense datasets.


class Overlaps(NamedTuple):
    """Pairs of a detection and an object: most confident detection first, and its closest object first."""

    detection: NDArray[np.int64]
    label: NDArray[np.int64]
    iou: NDArray[np.float64]

    def where(self, keep: NDArray) -> "Overlaps":
        return Overlaps(*(column[keep] for column in self))

    def closest(self) -> "Overlaps":
        """Each detection's first pair only."""
        return self.where(np.diff(self.detection, prepend=-1) != 0)


def areas(boxes_xyxy: NDArray) -> NDArray[np.float64]:
    x1, y1, x2, y2 = boxes_xyxy.T.astype(np.float64)
    return (x2 - x1) * (y2 - y1)


def find_overlaps(detections: Detections, labels: Labels, min_iou: float = 0.5, *, any_class: bool = False) -> Overlaps:
    """Every pair in one image, and of one class, that overlaps by at least `min_iou`."""

    def groups(boxes: Labels) -> NDArray[np.int64]:
        return boxes.image_index if any_class else boxes.image_index << 32 | boxes.class_ids

    by_group = np.argsort(groups(labels), kind="stable")
    first, end = (np.searchsorted(groups(labels)[by_group], groups(detections), side) for side in ("left", "right"))
    with_objects = np.flatnonzero(end > first)
    parts = []
    for chunk in np.array_split(with_objects, len(with_objects) // DETECTIONS_AT_ONCE + 1):
        counts = end[chunk] - first[chunk]
        detection = np.repeat(chunk, counts)
        label = by_group[np.arange(len(detection)) + np.repeat(end[chunk] - counts.cumsum(), counts)]
        found, wanted = detections.boxes_xyxy.take(detection, 0), labels.boxes_xyxy.take(label, 0)
        # Most pairs are side by side, which is cheaper to see than their overlap.
        touching = np.flatnonzero((found[:, 0] < wanted[:, 2]) & (wanted[:, 0] < found[:, 2]))
        iou = _iou(found.take(touching, 0), wanted.take(touching, 0))
        parts.append(Overlaps(detection[touching], label[touching], iou).where(iou >= min_iou))
    pairs = Overlaps(*map(np.concatenate, zip(*parts, strict=True)))
    # Ties go as in COCO's evaluator: to the earlier detection and the later object.
    return pairs.where(
        np.lexsort((-pairs.label, -pairs.iou, pairs.detection, -detections.confidences[pairs.detection]))
    )


def _iou(first_xyxy: NDArray, second_xyxy: NDArray) -> NDArray[np.float64]:
    first, second = (np.ascontiguousarray(boxes.T, np.float64) for boxes in (first_xyxy, second_xyxy))
    width, height = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(min=0)
    return width * height / (areas(first.T) + areas(second.T) - width * height)


def match(pairs: Overlaps, thresholds: NDArray = IOU_THRESHOLDS) -> NDArray[np.bool_]:
    """(pairs, thresholds): which pairs stand when each in turn takes its detection and object, if both are free."""
    # One bit per threshold lets a single pass serve them all.
    bits = 1 << np.arange(len(thresholds))
    close_enough = (pairs.iou[:, None] >= thresholds) @ bits
    detection_taken: dict[int, int] = {}
    label_taken: dict[int, int] = {}
    standing = []
    for detection, label, wanted in zip(
        pairs.detection.tolist(), pairs.label.tolist(), close_enough.tolist(), strict=True
    ):
        used, found = detection_taken.get(detection, 0), label_taken.get(label, 0)
        granted = wanted & ~(used | found)
        detection_taken[detection], label_taken[label] = used | granted, found | granted
        standing.append(granted)
    return np.array(standing, np.int64)[:, None] & bits > 0


def matched_detections(pairs: Overlaps, standing: NDArray[np.bool_], count: int) -> NDArray[np.bool_]:
    """(thresholds, detections): which of `count` detections are in a standing pair."""
    matched = np.zeros((standing.shape[1], count), bool)
    pair, threshold = standing.nonzero()
    matched[threshold, pairs.detection[pair]] = True
    return matched


def match_once(detections: Detections, labels: Labels, min_iou: float = 0.5, *, any_class: bool = False) -> Overlaps:
    """The one-to-one pairs at a single threshold."""
    pairs = find_overlaps(detections, labels, min_iou, any_class=any_class)
    return pairs.where(match(pairs, np.array([min_iou]))[:, 0])
