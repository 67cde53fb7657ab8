"""Users' losses, assigners and heads, against the stock trainer with the same change patched in."""

import copy

import pytest
import torch
from torch import nn
from torchvision.ops import box_convert

from benchmarks.peer import StockObbTrainer, StockTrainer
from rsrepro.errors import UserError
from rsrepro.models._ultralytics import loss, metrics, modules, tal, tasks
from rsrepro.models.detector import Targets
from rsrepro.models.fuse import fused
from rsrepro.models.yolo import yolo_detector
from rsrepro.splits.export import export_yolo
from rsrepro.training.cuda_graphs import CudaStream
from rsrepro.training.schedule import Schedule
from rsrepro.training.trainer import Trainer
from tests.training.helpers import CPU, TODAY, tiny_recipe, tiny_yaml

YOLO26 = "end2end: true\nreg_max: 1"
HEADS = {
    "Detect": {},
    "v10Detect": {"head": "v10Detect, [nc]"},
    "Detect of YOLO26": {"settings": YOLO26},
    "OBB": {"head": "OBB, [nc, 1]"},
    "OBB26": {"head": "OBB26, [nc, 1]", "settings": YOLO26},
}
RECIPE = tiny_recipe(epochs=2, close_mosaic=0, **TODAY)


class Body(nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.first, self.second = copy.deepcopy(stock.model[:2])

    def forward(self, images):
        return [fine := self.first(images), self.second(fine)]


def box_error(predicted, true):
    return 1 - metrics.bbox_iou(predicted, true, xywh=False, DIoU=True)[:, 0].exp() / 3


def focal_error(logits, targets):
    errors = nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return errors * (0.3 + (logits.sigmoid() - targets).abs())


def assigner_like(stock):
    class Lenient(stock):
        def iou_calculation(self, *boxes):
            return super().iou_calculation(*boxes).sqrt()

    return Lenient


def softened(maps):
    return [level + 0.5 * level.mean((2, 3), keepdim=True) for level in maps]


def head_like(head):
    stock_forward = type(head).forward

    class Softened(type(head)):
        def forward(self, maps):
            return stock_forward(self, softened(maps))

    head = copy.deepcopy(head)
    head.__class__ = Softened
    return head


def train_stock(scenes, folder, head):
    oriented = scenes[1].info.oriented
    options = {"device": "cpu", "seed": 96, "cache": "ram", "save": False, "val": False, "deterministic": False}
    data_yaml, model = export_yolo(*scenes, folder / "data"), str(tiny_yaml(folder, **HEADS[head]))
    trainer = (StockObbTrainer if oriented else StockTrainer)(model, RECIPE, data_yaml, folder / "run", **options)
    trainer.batches, preprocess = [], trainer.preprocess_batch

    def recording(batch):
        torch.set_num_threads(1)
        if not trainer.batches:
            trainer.initial = copy.deepcopy(trainer.model)
        trainer.batches.append(copy.deepcopy(batch := preprocess(batch)))
        return batch

    trainer.preprocess_batch, trainer.validate = recording, lambda: ({}, 0.0)
    trainer.train()
    return trainer


def distance(stock, scenes, head, **parts):
    """How far our weights end from the stock trainer's, as a share of how far those moved."""
    detector = yolo_detector(Body(stock.initial), head, RECIPE, **parts)
    schedule = Schedule(RECIPE, len(scenes[1].train))
    trainer = Trainer(detector, schedule, CudaStream(CPU))
    for batch in stock.batches:
        detector.begin_epoch(trainer.steps // schedule.steps_per_epoch)
        boxes = batch["bboxes"] * torch.tensor([64, 64, 64, 64, 1][: 4 + detector.oriented])
        boxes = boxes if detector.oriented else box_convert(boxes, "cxcywh", "xyxy")
        trainer.step(batch["img"], Targets(batch["batch_idx"].long(), batch["cls"].flatten().long(), boxes))
    start, ours, theirs = (
        torch.cat([p.detach().flatten() for p in network.parameters()])
        for network in (stock.initial, trainer.ema, stock.ema.ema)
    )
    return float((ours - theirs).norm() / (theirs - start).norm())


@pytest.mark.parametrize("name", HEADS)
def test_our_loop_gives_the_weights_of_the_patched_stock_trainer(scenes, oriented_scenes, tmp_path, name):
    oriented = name.startswith("OBB")
    scenes, stock_assigner = (
        (oriented_scenes, "RotatedTaskAlignedAssigner") if oriented else (scenes, "TaskAlignedAssigner")
    )
    parts = {"class_loss": focal_error, "assigner": assigner_like(getattr(tal, stock_assigner))}
    parts |= {} if oriented else {"box_loss": box_error}
    stock_forward = modules.Detect.forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss, stock_assigner, parts["assigner"])
        patch.setattr(loss, "bbox_iou", lambda predicted, true, **_: 1 - box_error(predicted, true)[:, None])
        patch.setattr(nn.BCEWithLogitsLoss, "forward", lambda _, *pair: focal_error(*pair))
        patch.setattr(modules.Detect, "forward", lambda self, maps: stock_forward(self, softened(maps)))
        stock = train_stock(scenes, tmp_path, name)

    head = stock.initial.model[-1]
    assert distance(stock, scenes, head_like(head), **parts) < 1e-3
    assert distance(stock, scenes, copy.deepcopy(head), **parts) > 1e-2
    for left_out in parts:
        assert distance(stock, scenes, head_like(head), **parts | {left_out: None}) > 1e-2, left_out


def test_without_changes_our_loop_gives_the_stock_obb_trainers_weights(oriented_scenes, tmp_path):
    stock = train_stock(oriented_scenes, tmp_path, "OBB")
    assert distance(stock, oriented_scenes, copy.deepcopy(stock.initial.model[-1])) < 1e-4


def fresh(folder, name):
    torch.manual_seed(0)
    return tasks.DetectionModel(str(tiny_yaml(folder, **HEADS[name])), nc=2, verbose=False)


@pytest.mark.parametrize("name", HEADS)
def test_a_users_head_detects_as_the_stock_one_does_also_when_fused(tmp_path, name):
    stock, images = fresh(tmp_path, name), torch.rand(2, 3, 64, 96)
    for parameter in stock.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    body = Body(stock)
    own = yolo_detector(body, head_like(stock.model[-1]), tiny_recipe(max_det=2)).eval()
    plain = yolo_detector(copy.deepcopy(body), stock.model[-1], tiny_recipe(max_det=2)).eval()
    plain.body.register_forward_hook(lambda _, __, maps: softened(maps))
    expected = plain.detect(plain(images), (64, 96))
    assert {rows.shape for rows in expected} == {(2, 6 + own.oriented)}
    for detector in (own, fused(own)):
        torch.testing.assert_close(detector.detect(detector(images), (64, 96)), expected, rtol=1e-3, atol=1e-2)


def test_a_head_from_before_release_8_4_trains_and_its_own_decoding_counts(tmp_path):
    class Old(modules.Detect):
        def forward(self, x):
            x = [torch.cat([self.cv2[i](x[i]), self.cv3[i](x[i])], 1) for i in range(self.nl)]
            boxes, scores = torch.cat([level.flatten(2) for level in x], 2).split([64, self.nc], 1)
            decoded = self._get_decode_boxes({"boxes": boxes, "feats": x})
            return x if self.training else (torch.cat([decoded, scores.sigmoid() / 2], 1), x)

    stock, images = fresh(tmp_path, "Detect"), torch.rand(2, 3, 64, 96)
    head = copy.deepcopy(stock.model[-1])
    head.__class__ = Old
    old, plain = (yolo_detector(Body(stock), each, tiny_recipe()) for each in (head, stock.model[-1]))
    torch.testing.assert_close(old(images), plain(images))
    (boxes, scores), expected = (net.eval().decode(net(images), (64, 96)) for net in (old, plain))
    torch.testing.assert_close((boxes, scores * 2), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "parts", "cause"),
    [
        ("OBB", {"box_loss": box_error}, "horizontal boxes"),
        ("OBB", {"assigner": tal.TaskAlignedAssigner}, "subclass of RotatedTaskAlignedAssigner"),
        ("Detect", {"assigner": tal.RotatedTaskAlignedAssigner}, "not of the rotated one"),
        ("Detect", {"box_loss": lambda *pair: box_error(*pair).mean()}, "one value for each"),
        ("Detect", {"class_loss": lambda *pair: focal_error(*pair).sum()}, "its logits' shape"),
        ("Detect", {"box_loss": lambda *pair: box_error(*pair).detach()}, "box loss has no gradient"),
        ("v10Detect", {"box_loss": torch.no_grad()(box_error)}, "box loss has no gradient"),
        ("Detect", {"class_loss": lambda logits, targets: (targets - 0.5).abs()}, "class loss has no gradient"),
    ],
)
def test_parts_that_make_no_sense_are_refused(tmp_path, name, parts, cause):
    stock, targets = fresh(tmp_path, name), Targets(*torch.zeros(2, 1).long(), torch.tensor([[4.0, 4, 60, 60]]))
    with pytest.raises(UserError, match=cause):
        detector = yolo_detector(Body(stock), stock.model[-1], RECIPE, **parts)
        detector.loss(detector(torch.rand(2, 3, 64, 64)), targets, (64, 64))
