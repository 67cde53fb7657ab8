from functools import partial

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rsrepro.datasets.geometry import HORIZONTAL
from rsrepro.datasets.record import Region, Sample
from rsrepro.metrics import matching, scoring
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.scores import size_metric
from rsrepro.metrics.scoring import Rule, accuracy, at_best_f1, score, score_source_images, ultralytics_ap
from rsrepro.models._ultralytics import metrics as stock_metrics
from tests.metrics.simulated import CLASSES, simulate, with_exceptions

TWO_OBJECTS = Labels(np.array([0, 0]), np.array([0, 0]), np.float32([[0, 0, 10, 10], [50, 50, 70, 70]]))


def detected(*rows):
    return Detections.from_rows([np.float32(rows).reshape(-1, 6)])


def coco_precision(detections, labels):
    """(thresholds, recalls, classes, areas), with −1 where there is no object."""

    def annotations(boxes, crowd=0):
        for image, class_id, (x1, y1, x2, y2) in zip(
            boxes.image_index, boxes.class_ids, boxes.boxes.tolist(), strict=True
        ):
            size = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": crowd}
            yield {"image_id": int(image), "category_id": int(class_id), **size}

    objects = list(annotations(labels))
    # pycocotools overwrites the `ignore` key, but gives the same treatment to an object outside every range of areas.
    for number in np.flatnonzero(labels.ignored):
        objects[number]["area"] = -1
    objects += annotations(labels.regions["crowd"], crowd=1) if labels.regions else []
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": int(image)} for image in np.unique(detections.image_index)],
        "categories": [{"id": class_id} for class_id in range(CLASSES)],
        "annotations": [each | {"id": number} for number, each in enumerate(objects, 1)],
    }
    truth.createIndex()
    found = [a | {"score": float(c)} for a, c in zip(annotations(detections), detections.confidences, strict=True)]
    evaluator = COCOeval(truth, truth.loadRes(found), "bbox")
    evaluator.params.maxDets = [300]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["precision"][..., 0]


@pytest.mark.parametrize("kinds", [[], ["crowd"], ["crowd", "ignored"]])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_strict_ap_equals_pycocotools(seed, tied, kinds, monkeypatch):
    monkeypatch.setattr(matching, "PAIRS_AT_ONCE", 100)
    detections, plain = simulate(seed, tied=tied)
    labels = with_exceptions(plain, kinds)
    ours, theirs = score(detections, labels, CLASSES, "strict"), coco_precision(detections, labels)
    assert 0.2 < ours.map50_95 < ours.map50 < 1
    assert (ours == score(detections, plain, CLASSES, "strict")) == (not kinds)
    assert ours.map50 == pytest.approx(theirs[0, ..., 0].mean(), abs=1e-9)
    assert [row.map50_95 for row in ours.per_class] == pytest.approx(theirs[..., 0].mean((0, 1)), abs=1e-9)
    by_size = [table[table >= 0].mean() for table in np.moveaxis(theirs, -1, 0)]
    assert [ours.map50_95, ours.ap_small, ours.ap_medium, ours.ap_large] == pytest.approx(by_size, abs=1e-9)
    matched = scoring.compare(detections, labels, scoring.RULES["strict"])
    further = [scoring.further_score(matched, "strict", metric) for metric in ("ap75", size_metric(32, 96))]
    assert further == pytest.approx([theirs[5, ..., 0].mean(), by_size[2]], abs=1e-9)


@pytest.mark.parametrize("oriented", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_todays_rule_equals_ultralytics(seed, oriented):
    from ultralytics.models.yolo import detect, obb

    detections, labels = simulate(seed, oriented=oriented)
    kind = obb.OBBValidator if oriented else detect.DetectionValidator
    validator = kind.__new__(kind)
    validator.iouv, validator.niou = torch.linspace(0.5, 0.95, 10), 10
    hits = []
    for image in np.unique(detections.image_index):
        sides = (boxes.where(boxes.image_index == image) for boxes in (detections, labels))
        batches = ({"cls": torch.tensor(side.class_ids), "bboxes": torch.tensor(side.boxes)} for side in sides)
        hits.append(validator._process_batch(*batches)["tp"])
    _, _, precision, recall, _, ap, *_ = stock_metrics.ap_per_class(
        np.concatenate(hits), detections.confidences, detections.class_ids, labels.class_ids
    )
    today = Rule(partial(ultralytics_ap, credit_unreached=False), at_best_f1, second_choice=True)
    ours = accuracy(detections, labels, today).model_dump()
    assert list(ours.values()) == pytest.approx([precision.mean(), recall.mean(), ap[:, 0].mean(), ap.mean()], abs=1e-9)


def test_paper_heeds_no_flag_or_region():
    detections, labels = simulate(0)
    assert score(detections, with_exceptions(labels), CLASSES, "paper") == score(detections, labels, CLASSES, "paper")


def test_oriented_boxes_overlap_by_probiou_under_paper_and_exactly_under_strict():
    square = Labels(np.array([0]), np.array([0]), np.float32([[50, 50, 20, 20, 0]]))
    turned = Detections.from_rows([np.float32([[50, 50, 20, 20, np.pi / 4, 0.9, 0]])])  # Its IoU is 0.707.
    assert score(turned, square, 1, "paper").map50_95 == pytest.approx(0.995)
    assert score(turned, square, 1, "strict").map50_95 == pytest.approx(0.5)


def sample(boxes, **extras):
    return Sample("a.png", 400, 400, np.float32(boxes), np.zeros(len(boxes), int), "", **extras)


PLAIN, HARD = [0, 0, 100, 100], [20, 0, 120, 100]


@pytest.mark.parametrize(
    "image",
    [
        sample([PLAIN, HARD], difficult=np.array([False, True])),
        sample([PLAIN], regions=(Region("cut", 0, tuple(HARD)),)),
    ],
)
def test_a_difficult_object_excuses_every_detection_that_is_closest_to_it(image):
    labels = Labels.of([image])

    def outcome(*rows):
        scores = score(detected(*rows), labels, 1, "strict")
        return scores.map50, scores.precision, scores.recall

    assert outcome([*PLAIN, 0.5, 0]) == (1, 1, 1)
    assert outcome([*HARD, 0.9, 0], [*HARD, 0.8, 0], [*PLAIN, 0.5, 0]) == (1, 1, 1)
    assert outcome([*HARD, 0.9, 0]) == (0, 0, 0)  # Though it overlaps the plain object by 0.67.
    assert outcome([*PLAIN, 0.9, 0], [*PLAIN, 0.8, 0]) == (1, 0.5, 1)  # A duplicate stays false.
    assert score(detected([*HARD, 0.9, 0], [*PLAIN, 0.5, 0]), labels, 1, "strict").confusion == ((1, 0), (0, 0))


def test_visdrone_drops_the_boxes_that_its_regions_cover_together():
    detections, plain = simulate(0)
    labels = with_exceptions(plain, ["visdrone"])
    regions = labels.regions["visdrone"]

    def uncovered(boxes):
        """The toolkit's way: paint the regions, and count pixels, which it numbers from 1."""
        shares = []
        for image, (x1, y1, x2, y2) in zip(boxes.image_index, boxes.boxes, strict=True):
            painted = np.zeros((500, 500))
            for left, top, right, bottom in regions.boxes[regions.image_index == image].astype(int):
                x, y = max(left, 1), max(top, 1)
                painted[y : y + bottom - top + 1, x : x + right - left + 1] = 1
            x, y, width, height = (max(round(value), 1) for value in (x1, y1, x2 - x1, y2 - y1))
            shares.append(painted[y + 1 : y + height + 1, x + 1 : x + width + 1].mean())
        return boxes.where(np.array(shares) < 0.5)

    kept_detections, kept_labels = uncovered(detections), uncovered(plain)
    assert len(kept_labels) < len(plain)
    assert score(detections, labels, CLASSES, "strict") == score(kept_detections, kept_labels, CLASSES, "strict")


@pytest.mark.parametrize("oriented", [False, True])
def test_source_images_count_an_object_once_and_one_that_no_tile_kept(oriented):
    def image(boxes, **extras):
        corners = HORIZONTAL.corners(np.float32(boxes).reshape(-1, 4))
        return sample(np.reshape(boxes, (-1, 4)), polygons=corners if oriented else None, **extras)

    scene = image([[210, 20, 240, 40], [0, 300, 400, 390]])
    tiles = [
        image([[210, 20, 240, 40]], source_image=scene),
        image([[10, 20, 40, 40]], source_image=scene, offset=(200, 0)),
    ]
    labels = Labels.of(tiles)
    found = Detections(labels.image_index, labels.class_ids, labels.boxes, np.float32([0.9, 0.8]))
    whole = score_source_images(found, tiles, 1, "strict")
    assert score(found, labels, 1, "strict").recall == 1
    assert (whole.precision, whole.recall) == (1, 0.5)
    assert score_source_images(found, [image([PLAIN])] * 2, 1, "strict") is None


@pytest.mark.parametrize("seed", range(20))
def test_paper_ap_equals_the_curve_written_out(seed):
    rng = np.random.default_rng(seed)
    hits, objects = np.append(rng.random(60) < 0.4, seed % 2 == 0), 50
    recall = np.concatenate([[0], hits.cumsum() / objects, [1]])
    precision = np.concatenate([[1], hits.cumsum() / np.arange(1, len(hits) + 1), [0]])
    envelope = [precision[start:].max() for start in range(len(precision))]
    heights = np.interp(np.linspace(0, 1, 101), recall, envelope)
    assert ultralytics_ap(hits, objects) == pytest.approx((heights.sum() - (heights[0] + heights[-1]) / 2) / 100)


def test_one_of_two_objects_found():
    found = detected([0, 0, 10, 10, 0.9, 0])
    paper, strict = (score(found, TWO_OBJECTS, 1, protocol) for protocol in ("paper", "strict"))
    assert paper.map50 == pytest.approx(0.750, abs=5e-4)
    assert strict.map50 == pytest.approx(0.505, abs=5e-4)
    assert (strict.precision, strict.recall, strict.confidence) == (1, 0.5, 0.25)
    assert (strict.ap_medium, strict.ap_large) == (None, None)


def test_only_strict_gives_a_detection_a_second_choice():
    neighbours = Labels(np.array([0, 0]), np.array([0, 0]), np.float32([[0, 0, 100, 100], [10, 0, 110, 100]]))
    twice_the_first = detected([0, 0, 100, 100, 0.9, 0], [1, 0, 101, 100, 0.8, 0])
    assert score(twice_the_first, neighbours, 1, "strict").map50 == 1
    assert score(twice_the_first, neighbours, 1, "paper").map50 < 0.7


@pytest.mark.parametrize("protocol", ["paper", "strict"])
def test_no_detections_score_zero_and_an_absent_class_is_not_scored(protocol):
    scores = score(detected(), TWO_OBJECTS, 2, protocol)
    assert (scores.precision, scores.recall, scores.map50, scores.map50_95) == (0, 0, 0, 0)
    assert scores.per_class[1] is None


def test_confusion_counts_wrong_missed_and_false_boxes():
    found = detected([0, 0, 10, 10, 0.9, 1], [90, 90, 99, 99, 0.5, 0], [50, 50, 70, 70, 0.1, 0])
    assert score(found, TWO_OBJECTS, 2, "paper").confusion == ((0, 0, 1), (1, 0, 0), (1, 0, 0))


def test_detections_survive_saving(tmp_path):
    detections, _ = simulate(0)
    detections.save(tmp_path / "found.npz")
    np.testing.assert_equal(vars(Detections.load(tmp_path / "found.npz")), vars(detections))


def test_format_1_detections_load(tmp_path):
    arrays = {"image_index": [0], "class_ids": [2], "boxes_xyxy": [[1, 2, 3, 4]], "confidences": [0.5]}
    np.savez_compressed(tmp_path / "found.npz", **arrays)
    assert Detections.load(tmp_path / "found.npz").boxes.tolist() == [[1, 2, 3, 4]]
