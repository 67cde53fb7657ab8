"""A detector's plausible output: near misses, duplicates, wrong classes and background."""

from dataclasses import replace

import numpy as np

from rsrepro.datasets.geometry import HORIZONTAL
from rsrepro.metrics.detections import Boxes, Detections, Labels

CLASSES = 4


def random_boxes(rng, count):
    corners = rng.uniform(0, 200, (count, 2))
    return np.hstack([corners, corners + rng.uniform(8, 140, (count, 1)) * rng.uniform(0.7, 1.3, (count, 2))])


def simulate(seed, images=30, tied=False, oriented=False):
    rng = np.random.default_rng(seed)
    truths, rows = [], []
    for image in range(images):
        boxes = random_boxes(rng, rng.integers(0, 9))
        boxes = np.vstack([boxes, boxes[:2] + 3]).round()  # Neighbours, so that a second choice exists.
        classes = rng.integers(0, CLASSES, len(boxes))
        truths += [(image, class_id, *box) for class_id, box in zip(classes, boxes, strict=True)]
        seen = rng.integers(0, max(len(boxes), 1), 2 * len(boxes))
        found = np.vstack([boxes[seen] + rng.uniform(-3, 3, (len(seen), 4)), random_boxes(rng, 10)])
        confidences = np.append(rng.beta(3, 2, len(seen)), rng.beta(1, 4, 10))
        found_classes = np.append(classes[seen], rng.integers(0, CLASSES, 10))
        image_rows = np.column_stack([found, confidences.round(1) if tied else confidences, found_classes])
        rows.append(image_rows[np.argsort(-confidences)].astype(np.float32))
    table = np.array(truths)
    labels = Labels(table[:, 0].astype(np.int64), table[:, 1].astype(np.int64), table[:, 2:].astype(np.float32))
    return tuple(turned(boxes) if oriented else boxes for boxes in (Detections.from_rows(rows), labels))


def turned(boxes):
    """Oriented boxes, whose angle changes slowly with the place, so that near misses stay near."""
    x1, y1, x2, y2 = boxes.boxes.T
    return replace(boxes, boxes=np.column_stack([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, (y2 - y1) / 2, (x1 + y1) / 70]))


def with_exceptions(labels, kinds=("difficult", "ignored", "crowd", "cut", "visdrone")):
    """The labels with these flags on some objects, and with two regions of these kinds in every third image."""
    rng = np.random.default_rng(0)
    flags = {kind: rng.random(len(labels)) < 0.2 for kind in kinds if kind in ("difficult", "ignored")}
    images = np.arange(0, labels.image_index.max(), 3).repeat(2)
    regions = {
        kind: Boxes(
            images,
            np.full(len(images), -1) if kind == "visdrone" else rng.integers(0, CLASSES, len(images)),
            labels.geometry.from_corners(HORIZONTAL.corners(random_boxes(rng, len(images)).round())),
        )
        for kind in kinds
        if kind not in flags
    }
    return replace(labels, **flags, regions=regions)


def rotated(seed, count, spread=60):
    rng = np.random.default_rng(seed)
    return np.column_stack(
        [rng.uniform(0, spread, (count, 2)), rng.lognormal(3, 1, (count, 2)), rng.uniform(-4, 4, count)]
    )
