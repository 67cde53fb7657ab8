"""Ultralytics' own trainer and dataset are the oracles, with the rules of 8.2.0 switched off."""

import copy
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

from benchmarks.peer import StockObbTrainer, StockTrainer
from rsrepro.catalog.names import resolve_model
from rsrepro.datasets.geometry import ORIENTED
from rsrepro.models._ultralytics import ops, tasks
from rsrepro.models.build import build_detector
from rsrepro.models.detector import Targets
from rsrepro.splits.export import export_yolo
from rsrepro.training.augmentation import Augmenter
from rsrepro.training.batches import BatchIndex
from rsrepro.training.cuda_graphs import CudaStream
from rsrepro.training.images import ImageCache
from rsrepro.training.schedule import Schedule
from rsrepro.training.trainer import Trainer
from tests.training.helpers import TODAY, batches_of, tiny_recipe

OPTIMIZERS = {"Adam": {"lr0": 0.001}, "AdamW": {"lr0": 0.001}, "SGD": {"cos_lr": True}}


class RecordingTrainer(StockTrainer):
    """Trains stock YOLOv8n with our memory layout and convolution routines, which decide the rounding."""

    def get_model(self, *args, **options):
        model = tasks.DetectionModel("yolov8n.yaml", nc=self.data["nc"]).to(memory_format=torch.channels_last)
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d) and layer.kernel_size == (1, 1):
                layer.dilation = (2, 2)
        self.initial, self.batches = copy.deepcopy(model), []
        return model

    def preprocess_batch(self, batch):
        torch.set_num_threads(1)
        batch = super().preprocess_batch(batch)
        batch["img"] = batch["img"].contiguous(memory_format=torch.channels_last)
        self.batches.append(copy.deepcopy(batch))
        return batch


class WithStockLoss(torch.nn.Module):
    """Leaves the loop as the only thing of ours."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images)

    def loss_terms(self, outputs, batch, size_hw):
        return dict(zip("abc", self.model.loss(batch, outputs)[0], strict=True))


@pytest.fixture(scope="module", params=OPTIMIZERS)
def stock(request, scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    recipe = tiny_recipe(optimizer=request.param, close_mosaic=0, **TODAY | OPTIMIZERS[request.param])
    data_yaml = export_yolo(*scenes, folder / "data")
    options = {"device": "cpu", "seed": 96, "cache": "ram", "save": False, "deterministic": False}
    trainer = RecordingTrainer("yolov8n.yaml", recipe, data_yaml, folder / "run", **options)
    trainer.train()
    trainer.initial.args, trainer.recipe = trainer.args, recipe
    return trainer


def learn(detector, stock, scenes, targets_of, steps=None):
    schedule = Schedule(stock.recipe, len(scenes[1].train))
    trainer = Trainer(detector, schedule, CudaStream(torch.device("cpu")))
    for batch in stock.batches[:steps]:
        trainer.step(batch["img"], targets_of(batch))
        if trainer.steps % schedule.steps_per_epoch == 0:
            trainer.end_epoch()
    return trainer


def weights(network):
    return list(network.state_dict().values())


def targets_of(batch):
    boxes_xyxy = box_convert(batch["bboxes"] * batch["img"].shape[-1], "cxcywh", "xyxy")
    return Targets(batch["batch_idx"].long(), batch["cls"].flatten().long(), boxes_xyxy)


def test_fed_the_same_batches_the_loop_gives_the_stock_weights_bit_for_bit(stock, scenes):
    trainer = learn(WithStockLoss(copy.deepcopy(stock.initial)), stock, scenes, lambda batch: batch)
    assert trainer.steps == 12
    assert not torch.equal(weights(stock.model)[0], weights(stock.initial)[0])
    torch.testing.assert_close(weights(trainer.detector), weights(stock.model), rtol=0, atol=0)
    torch.testing.assert_close(weights(trainer.ema), weights(stock.ema.ema), rtol=0, atol=0)


def test_our_network_and_loss_take_the_stock_steps_within_rounding(stock, scenes):
    """Only a few steps are compared, as training amplifies any rounding."""
    torch.manual_seed(96)
    ours = build_detector(resolve_model("yolov8n"), stock.data["nc"], stock.recipe)
    learn(ours, stock, scenes, targets_of, steps=3)
    theirs = learn(WithStockLoss(copy.deepcopy(stock.initial)), stock, scenes, lambda batch: batch, steps=3).detector
    start, ours, theirs = (torch.cat([p.flatten() for p in m.parameters()]) for m in (stock.initial, ours, theirs))
    assert (ours - theirs).norm() < 0.01 * (theirs - start).norm()


@pytest.mark.parametrize(
    ("settings", "levels"),
    [
        ({"mixup": 0, "mosaic": 0.8, "flipud": 0.5}, 0),
        ({"mixup": 0, "degrees": 40, "shear": 10, "translate": 0.5, "scale": 0.9}, 0),
        ({"mixup": 1, "hsv_h": 0, "hsv_s": 0, "hsv_v": 0}, 1),
    ],
    ids=["usual", "strong", "mixup"],
)
@pytest.mark.parametrize("oriented", [False, True])
def test_augmented_images_and_boxes_are_ultralytics(scenes, oriented_scenes, tmp_path, oriented, settings, levels):
    (workspace, split), recipe = oriented_scenes if oriented else scenes, tiny_recipe(**settings)
    kind, model = (StockObbTrainer, "yolov8n-obb.yaml") if oriented else (StockTrainer, "yolov8n.yaml")
    data_yaml = export_yolo(workspace, split, tmp_path / "data")
    stock = kind(model, recipe, data_yaml, tmp_path / "run", device="cpu", cache="ram", deterministic=False)
    stock.setup_model()
    dataset = stock.build_dataset(stock.data["train"], batch=recipe.batch)
    placed, mixup, _cutmix, _albumentations, *colour_and_flips, _format = dataset.transforms.transforms
    # Stages that these recipes leave off still draw a number each.
    placed.transforms = [stage for stage in placed.transforms if type(stage).__name__ != "CopyPaste"]
    by_stem = {Path(sample.path).stem: sample for sample in split.train}
    samples = [by_stem[Path(name).stem] for name in dataset.im_files]
    ours = Augmenter(ImageCache(split.root, samples, split.info.pixels, 64, workspace.cache), recipe, mix=True)
    for epoch, index in itertools.product(range(5), range(len(samples))):
        image, class_ids, boxes = ours(96, epoch, index)
        random.seed(f"96 {epoch} {index}")
        np.random.seed([96, epoch, index])
        labels = dataset.get_image_and_label(index)
        for stage in (placed, mixup, *colour_and_flips):
            labels = stage(labels)
        labels["instances"].convert_bbox("xyxy")
        assert np.abs(image.astype(int) - labels["img"]).max() <= levels
        np.testing.assert_array_equal(class_ids, labels["cls"].ravel())
        if not oriented:
            np.testing.assert_allclose(boxes, labels["instances"].bboxes, atol=0.01)
        elif len(boxes):
            assert ORIENTED.iou(boxes, ops.xyxyxyxy2xywhr(labels["instances"].segments)).min() > 0.99


def test_validation_input_is_ultralytics(stock, scenes):
    theirs = next(iter(stock.test_loader))["img"].permute(0, 2, 3, 1)
    ours = batches_of(scenes, stock.recipe)[BatchIndex(0, 0, "val")].pixels
    assert ours.shape == theirs.shape
    assert sorted(image.numpy().tobytes() for image in ours) == sorted(image.numpy().tobytes() for image in theirs)
