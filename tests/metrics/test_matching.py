import numpy as np
import pytest

from rsrepro.datasets.geometry import HORIZONTAL, ORIENTED
from rsrepro.metrics.detections import Boxes, Detections
from rsrepro.metrics.matching import find_pairs, nms
from tests.metrics.simulated import rotated


@pytest.mark.parametrize("any_class", [False, True])
@pytest.mark.parametrize("measure", ["horizontal", "iou", "ultralytics_iou"])
def test_the_search_finds_the_pairs_that_trying_all_finds(measure, any_class):
    overlap = HORIZONTAL.iou if measure == "horizontal" else getattr(ORIENTED, measure)
    sets = []
    for seed in (0, 1):
        boxes, (images, classes) = rotated(seed, 400, 150), np.random.default_rng(seed).integers(0, 2, (2, 400))
        sets.append(Boxes(images, classes, ORIENTED.bounds(boxes) if measure == "horizontal" else boxes))
    first, second = sets
    rows, columns = np.indices((400, 400)).reshape(2, -1)
    close = overlap(first.boxes[rows], second.boxes[columns]) >= 0.28
    close &= first.image_index[rows] == second.image_index[columns]
    close &= any_class | (first.class_ids[rows] == second.class_ids[columns])
    pairs = find_pairs(first, second, 0.28, any_class=any_class, overlap=overlap)
    assert close.sum() > 100
    assert sorted(zip(pairs.detection, pairs.label, strict=True)) == list(zip(rows[close], columns[close], strict=True))


def test_nms_equals_the_plain_loop():
    boxes, confidences = rotated(0, 300), np.random.default_rng(0).random(300)
    kept = []
    for index in np.argsort(-confidences):
        rivals = [other for other in kept if other % 2 == index % 2]
        if not (ORIENTED.iou(boxes[[index] * len(rivals)], boxes[rivals]) > 0.3).any():
            kept.append(index)
    ours = nms(Detections(np.zeros(300, int), np.arange(300) % 2, boxes, confidences), 0.3)
    assert len(kept) < 250
    assert ours.confidences.tolist() == confidences[kept].tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("overflow", [np.inf, np.nan, 1e30])
def test_a_box_that_overflowed_does_not_disturb_nms_elsewhere(overflow):
    twins, wild = [[9, 9, 5, 5, 0, 0.9, 0], [9, 9, 5, 6, 0, 0.8, 0]], [[9, 9, overflow, 5, 0, 0.7, 0]]
    kept = nms(Detections.from_rows([np.float32(rows) for rows in (twins, wild, twins)]), 0.3)
    assert kept.image_index.tolist() == [0, 2, 1]
