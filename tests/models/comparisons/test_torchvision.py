"""The wrappers against torchvision's own models, run whole."""

import pytest
import torch
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from rsrepro.models.comparisons.torchvision_models import (
    SSD_ASPECT_RATIOS,
    SSD_SCALES,
    Ssd,
    Ssd300,
    faster_rcnn_r18,
    per_image,
)
from rsrepro.models.detector import Targets
from rsrepro.studies.recipe import Recipe

BOXES = torch.tensor([[4.0, 6, 30, 28], [20, 10, 62, 60]])
TARGETS = Targets(torch.tensor([1, 1]), torch.tensor([0, 2]), BOXES)
OBJECTS = [{"boxes": BOXES[:0], "labels": torch.zeros(0).long()}, {"boxes": BOXES, "labels": torch.tensor([1, 3])}]


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def faster_rcnn():
    detector = faster_rcnn_r18(3, Recipe())
    detector.rpn._post_nms_top_n = {"training": 40, "testing": 20}
    transform = GeneralizedRCNNTransform(64, 96, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return detector, GeneralizedRCNN(detector.backbone, detector.rpn, detector.roi_heads, transform)


def test_faster_rcnn_has_torchvisions_loss(faster_rcnn):
    (detector, stock), images = faster_rcnn, torch.rand(2, 3, 64, 96)

    def reseed(*_):
        torch.manual_seed(0)  # After torchvision's draw of an image size, and before both draw their samples.

    with detector.backbone.register_forward_hook(reseed):
        terms = stock.train()(list(images), OBJECTS)
        loss = detector.loss(detector(images), TARGETS, (64, 96))
    expected = [terms["loss_box_reg"] + terms["loss_rpn_box_reg"], terms["loss_classifier"], terms["loss_objectness"]]
    torch.testing.assert_close(loss, 2 * torch.stack(expected))


def test_faster_rcnn_has_torchvisions_detections_with_classes_from_zero(faster_rcnn):
    (detector, stock), images = faster_rcnn, torch.rand(2, 3, 64, 96)
    expected = [torch.column_stack([d["boxes"], d["scores"], d["labels"] - 1]) for d in stock.eval()(list(images))]
    assert len(expected[0])
    torch.testing.assert_close(detector.detect(detector(images), (64, 96)), expected)


def test_ssd_has_torchvisions_loss_and_boxes():
    detector, images = Ssd(3, 64), torch.rand(2, 3, 64, 64)
    outputs, terms = detector(images), detector.stock(list(images), OBJECTS)
    expected = torch.stack([terms["bbox_regression"], terms["classification"]])
    torch.testing.assert_close(detector.loss(outputs, TARGETS, (64, 64)), 2 * expected)

    boxes_xyxy, scores = detector.decode(outputs, (64, 64))
    best = detector.stock.eval()(list(images))[1]
    index, class_id = divmod(int(scores[1].argmax()), 3)
    assert class_id == best["labels"][0] - 1
    torch.testing.assert_close(boxes_xyxy[1, index].clamp(0, 64), best["boxes"][0])


def stock_boxes(side, cells, steps=None):
    generator = DefaultBoxGenerator(SSD_ASPECT_RATIOS, scales=SSD_SCALES, steps=steps)
    return generator(ImageList(torch.empty(0, side, side), [(side, side)]), [torch.empty(n, n) for n in cells])[0]


def test_ssd_keeps_each_cells_default_boxes_on_another_canvas():
    detector = Ssd(3, 800)
    trained = detector.default_boxes((800, 800))
    torch.testing.assert_close(trained, stock_boxes(800, [100, 50, 25, 13, 11, 9]), rtol=0, atol=1e-3)
    assert set(map(tuple, trained.tolist())) <= set(map(tuple, detector.default_boxes((832, 832)).tolist()))


def test_ssd_has_a_default_box_for_each_prediction_at_every_size():
    detector = Ssd(3, 640).to("meta")
    for side in range(64, 449, 32):
        changes, _ = detector(torch.empty(1, 3, side, 512 - side, device="meta"))
        assert changes.shape[1:] == detector.default_boxes((side, 512 - side)).shape


def test_ssd300_maps_its_default_boxes_onto_the_input():
    detector, seen = Ssd300(3), []
    expected = stock_boxes(300, [38, 19, 10, 5, 3, 1], [8, 16, 32, 64, 100, 300]) * 3.2
    torch.testing.assert_close(detector.default_boxes((480, 960)), expected, rtol=0, atol=1e-3)

    detector.standardise.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0]) or output.to("meta"))
    detector.stock.to("meta")
    image = torch.zeros(1, 3, 480, 960)
    image[..., 320:480, 640:960] = 1
    detector(image)
    rows, columns = (seen[0][0, 0] > 0.9).nonzero().T
    assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == [200, 100, 300, 150]


def test_boxes_without_area_are_dropped():
    flat = Targets(torch.tensor([0, 1, 1]), torch.tensor([1, 0, 2]), torch.cat([torch.tensor([[5.0, 5, 5, 9]]), BOXES]))
    torch.testing.assert_close(per_image(flat, 3), [*OBJECTS, OBJECTS[0]])
