"""Our detectors against the networks, losses and decoding of Ultralytics itself."""

import pytest
import torch
from torchvision.ops import box_convert

from rsrepro.catalog.names import read_user_yaml
from rsrepro.errors import UserError
from rsrepro.models._ultralytics import modules, tasks
from rsrepro.studies.recipe import Recipe
from tests.models.networks import SIZE_HW, TARGETS, build, images, settled

TINY = """
activation: nn.ReLU()
{extra}
backbone:
  - [-1, 1, Conv, [8, 3, 8]]
  - [-1, 1, {layer}, [8, 3, 2]]
head:
  - [[0, 1], 1, {head}]
"""


def stock_model(config, **recipe):
    torch.manual_seed(0)
    model = tasks.DetectionModel(config, nc=3, verbose=False)
    model.args = Recipe(**recipe)
    return model


def copy_weights(source, target):
    target.load_state_dict(dict(zip(target.state_dict(), source.state_dict().values(), strict=True)))


def stock_batch():
    boxes = box_convert(TARGETS.boxes, "xyxy", "cxcywh") / torch.tensor(SIZE_HW[::-1] * 2)
    return {"batch_idx": TARGETS.image_index, "cls": TARGETS.class_ids, "bboxes": boxes}


def tiny_yaml(folder, extra="", layer="Conv", head="Detect, [nc]"):
    (folder / "tiny.yaml").write_text(f"nc: 80{TINY.format(extra=extra, layer=layer, head=head)}", encoding="utf-8")
    return [read_user_yaml("tiny.yaml", folder)]


def test_yolov8n_starts_from_the_stock_tensors_whatever_was_parsed_before():
    stock = stock_model("yolov8n.yaml")
    stock_model("yolo11n.yaml")  # Switches the Detect class to its newer branch.
    ours = build("yolov8n")

    torch.testing.assert_close(list(ours.state_dict().values()), list(stock.state_dict().values()), rtol=0, atol=0)
    expected = stock(images())
    torch.testing.assert_close(ours(images()), [expected["boxes"], expected["scores"]], rtol=0, atol=0)
    torch.testing.assert_close(list(ours.state_dict().values()), list(stock.state_dict().values()), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["yolov8n", "yolov3-tiny", "yolo11n"])
def test_decoding(name):
    ours, stock = settled(build(name)), stock_model(f"{name}.yaml").eval()
    copy_weights(ours, stock)

    boxes_xyxy, scores = ours.decode(ours(images()), SIZE_HW)

    expected = stock(images())[0].mT
    torch.testing.assert_close(boxes_xyxy, box_convert(expected[..., :4], "cxcywh", "xyxy"), rtol=0, atol=1e-3)
    torch.testing.assert_close(scores, expected[..., 4:])


@pytest.mark.parametrize("name", ["yolov10n", "yolo26n"])
def test_end_to_end_selection(name):
    ours, stock = settled(build(name)), stock_model(f"{name}.yaml").eval()
    copy_weights(ours, stock)
    stock.end2end = True

    detections = ours.detect(ours(images()), SIZE_HW)

    assert all(len(rows) > 5 for rows in detections)
    expected = [rows[rows[:, 4] > 0.001] for rows in stock(images())[0]]
    torch.testing.assert_close(detections, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("name", "floor"), [("yolov10n", False), ("yolo26n", True)])
def test_end_to_end_loss_and_its_schedule(name, floor):
    ours, stock = build(name, epochs=5), stock_model(f"{name}.yaml", epochs=5)
    criterion = stock.init_criterion()
    if not floor:
        criterion.one2many.assigner.stride_val = criterion.one2one.assigner.stride_val = 0
    for _ in range(3):
        criterion.update()
    ours.begin_epoch(3)

    terms, expected = ours.loss(ours(images()), TARGETS, SIZE_HW), criterion(stock(images()), stock_batch())[0]
    (terms.sum() + expected.sum()).backward()

    torch.testing.assert_close(terms, expected)
    torch.testing.assert_close(next(ours.parameters()).grad, next(stock.parameters()).grad, rtol=1e-2, atol=1e-2)


def test_a_users_yaml_with_other_bins_gets_the_stock_loss(tmp_path):
    ours = build("tiny.yaml", tiny_yaml(tmp_path, "reg_max: 8"), small_box_floor=True)
    stock = stock_model(str(tmp_path / "tiny.yaml"))
    expected = stock.init_criterion()(stock(images()), stock_batch())[0]
    torch.testing.assert_close(ours.loss(ours(images()), TARGETS, SIZE_HW), expected)


def test_a_stride_of_64_takes_any_multiple_of_32():
    detector = build("yolov8n-p6.yaml").eval()
    outputs = detector(images())
    boxes_xyxy, _ = detector.decode(outputs, SIZE_HW)
    assert boxes_xyxy.shape == (2, 8 * 16 + 4 * 8 + 2 * 4 + 1 * 2, 4)
    assert detector.loss(outputs, TARGETS, SIZE_HW).isfinite().all()


@pytest.mark.parametrize(
    ("change", "cause"), [({"layer": "Konv"}, "no module 'Konv'"), ({"head": "OBB, [nc, 1]"}, "ends in OBB")]
)
def test_a_faulty_yaml_is_the_users_mistake_and_leaves_no_trace(tmp_path, change, cause):
    with pytest.raises(UserError, match=f"tiny.yaml.*{cause}"):
        build("tiny.yaml", tiny_yaml(tmp_path, **change))
    assert isinstance(modules.Conv(1, 1).act, torch.nn.SiLU)
