"""Build SSD (Liu et al., 2016) and Faster R-CNN (Ren et al., 2015) from torchvision's parts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import vgg
from torchvision.models.detection import FasterRCNN, ssd
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import MultiScaleRoIAlign, box_convert, box_iou

from rsrepro.models.detector import DenseDetector, Detector, LossTerms, SizeHW, Targets
from rsrepro.models.nms import MIN_CONFIDENCE, NMS_IOU
from rsrepro.studies.recipe import Recipe
from rsrepro.utils import GREY

SSD_CHANNELS = [512, 1024, 512, 256, 256, 256]
SSD_ASPECT_RATIOS = [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
SSD_SCALES = [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05]
SSD300_SIDE = 300
SSD300_STRIDES = (8, 16, 32, 64, 100, 300)


class Standardise(nn.Module):
    """A layer that standardises images by ImageNet's mean and deviation."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation


def per_image(targets: Targets, batch: int) -> list[dict[str, Tensor]]:
    """Split the targets by image. Label 0 is the background. Boxes without area cannot be encoded, and are dropped."""
    has_area = (targets.boxes[:, 2:] > targets.boxes[:, :2]).all(1)
    counts = targets.image_index[has_area].bincount(minlength=batch).tolist()
    boxes, labels = targets.boxes[has_area].float(), targets.class_ids[has_area] + 1
    return [{"boxes": b, "labels": c} for b, c in zip(boxes.split(counts), labels.split(counts), strict=True)]


def vgg16_features() -> nn.Sequential:
    """Make the features of `vgg16()`, without first building its classifier of 124 M parameters."""
    layers = vgg.make_layers(vgg.cfgs["D"])
    for layer in layers:
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    return layers


class Ssd(DenseDetector):
    """SSD at the input's own size. The loss has no third term.

    At the training size the default boxes are torchvision's, spread evenly over each map. Validation batches have
    other shapes, and there each cell keeps the box that it was trained with, where torchvision would stretch it.
    """

    sizes_wh: Tensor  # Of each level's default boxes in turn, as shares of the side.

    def __init__(self, num_classes: int, side: int, strides: Sequence[float] | None = None) -> None:
        super().__init__()
        self.side = side
        self.strides = strides or [side / cells for cells in _map_sides(side)]
        backbone = ssd.SSDFeatureExtractorVGG(vgg16_features(), highres=False)
        for block in backbone.extra[-2:]:
            block.insert(2, PadToThree())
        generator = DefaultBoxGenerator(SSD_ASPECT_RATIOS, scales=SSD_SCALES)
        self.boxes_per_cell = generator.num_anchors_per_location()
        head = ssd.SSDHead(SSD_CHANNELS, self.boxes_per_cell, num_classes + 1)
        self.standardise = Standardise()
        self.stock = ssd.SSD(backbone, generator, (side, side), num_classes + 1, head=head)
        self.register_buffer("sizes_wh", torch.cat(generator._wh_pairs).clamp(max=1), persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = self.stock.head(list(self.stock.backbone(self.standardise(images)).values()))
        return [outputs["bbox_regression"], outputs["cls_logits"]]

    def default_boxes(self, size_hw: SizeHW) -> Tensor:
        """Return the default boxes, as xyxy pixels of the input."""
        levels = []
        sizes = (self.sizes_wh.float() * self.side).split(self.boxes_per_cell)
        for height, width, stride, sizes_wh in zip(*map(_map_sides, size_hw), self.strides, sizes, strict=True):
            x = (torch.arange(width, device=sizes_wh.device)[:, None] + 0.5) * stride
            y = (torch.arange(height, device=sizes_wh.device)[:, None, None] + 0.5) * stride
            levels.append(torch.stack(torch.broadcast_tensors(x, y, *sizes_wh.unbind(1)), -1).view(-1, 4))
        return box_convert(torch.cat(levels), "cxcywh", "xyxy")

    def loss_terms(self, outputs: Sequence[Tensor], targets: Targets, size_hw: SizeHW) -> LossTerms:
        batch, defaults = len(outputs[0]), self.default_boxes(size_hw)
        objects = per_image(targets, batch)
        unmatched = torch.full((len(defaults),), -1, device=defaults.device)
        matches = [
            self.stock.proposal_matcher(box_iou(image["boxes"], defaults)) if len(image["boxes"]) else unmatched
            for image in objects
        ]
        predicted = {"bbox_regression": outputs[0].float(), "cls_logits": outputs[1].float()}
        terms = self.stock.compute_loss(objects, predicted, [defaults] * batch, matches)
        return {"box": terms["bbox_regression"] * batch, "class": terms["classification"] * batch}

    def decode(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> tuple[Tensor, Tensor]:
        # The coder takes a row of deltas for each default box, so the images go side by side in that row.
        deltas = outputs[0].float().transpose(0, 1).flatten(1)
        boxes_xyxy = self.stock.box_coder.decode_single(deltas, self.default_boxes(size_hw))
        return boxes_xyxy.unflatten(1, (-1, 4)).transpose(0, 1), outputs[1].float().softmax(-1)[..., 1:]


class Ssd300(Ssd):
    """SSD at 300 px. It scales the input's longer side and pads the other, so that objects keep their shape."""

    def __init__(self, num_classes: int) -> None:
        super().__init__(num_classes, SSD300_SIDE, SSD300_STRIDES)

    def forward(self, images: Tensor) -> list[Tensor]:
        longer = max(images.shape[2:])
        square = F.pad(images, (0, longer - images.shape[3], 0, longer - images.shape[2]), value=GREY / 255)
        return super().forward(F.interpolate(square, (SSD300_SIDE, SSD300_SIDE), mode="bilinear"))

    def default_boxes(self, size_hw: SizeHW) -> Tensor:
        return super().default_boxes((SSD300_SIDE, SSD300_SIDE)) * (max(size_hw) / SSD300_SIDE)


class PadToThree(nn.Module):
    """A layer that pads maps under 3×3, which inputs under 288 px give, for an unpadded convolution after it."""

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (max(3 - side, 0) for side in x.shape[2:])
        return F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))


def _map_sides(side: int) -> list[int]:
    """Return the number of cells along one side of each of SSD's six maps."""
    first = math.ceil(side // 4 / 2)
    second = first // 2
    third = math.ceil(second / 2)
    fourth = math.ceil(third / 2)
    return [first, second, third, fourth, max(fourth - 2, 1), max(fourth - 4, 1)]


def ssd_vgg16(num_classes: int, recipe: Recipe) -> Ssd:
    return Ssd(num_classes, recipe.imgsz)


def ssd300(num_classes: int, recipe: Recipe) -> Ssd:
    return Ssd300(num_classes)


class FasterRcnn(Detector):
    """Faster R-CNN. Its `forward` stops at the proposal head, because the sampled regions depend on the targets.

    The box term covers both stages, and the objectness term is the proposals'.
    """

    def __init__(self, backbone: nn.Module, **settings: Any) -> None:
        super().__init__()
        stock = FasterRCNN(backbone, box_score_thresh=MIN_CONFIDENCE, box_nms_thresh=NMS_IOU, **settings)
        self.standardise = Standardise()
        self.backbone, self.rpn, self.roi_heads = stock.backbone, stock.rpn, stock.roi_heads

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps, then an objectness map for each, then a map of box deltas for each."""
        features = self.backbone(self.standardise(images))
        maps = [features] if isinstance(features, Tensor) else list(features.values())
        objectness, deltas = self.rpn.head(maps)
        return [*maps, *objectness, *deltas]

    def run_network(self, images: Tensor) -> object:
        outputs, size_hw = self(images), (images.shape[2], images.shape[3])
        return self._second_stage(outputs, self._propose(outputs, size_hw)[-1], size_hw)

    def loss_terms(self, outputs: Sequence[Tensor], targets: Targets, size_hw: SizeHW) -> LossTerms:
        batch = len(outputs[0])
        objects = per_image(targets, batch)
        anchors, objectness, deltas, proposals = self._propose(outputs, size_hw)
        labels, boxes = self.rpn.assign_targets_to_anchors(anchors, objects)
        target_deltas = self.rpn.box_coder.encode(boxes, anchors)
        objectness_loss, proposal_loss = self.rpn.compute_loss(objectness, deltas, labels, target_deltas)

        regions, _, labels, target_deltas = self.roi_heads.select_training_samples(proposals, objects)
        class_loss, box_loss = fastrcnn_loss(*self._second_stage(outputs, regions, size_hw), labels, target_deltas)
        terms = {"box": box_loss + proposal_loss, "class": class_loss, "objectness": objectness_loss}
        return {name: term * batch for name, term in terms.items()}

    def detect(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> list[Tensor]:
        *_, regions = self._propose(outputs, size_hw)
        class_logits, deltas = self._second_stage(outputs, regions, size_hw)
        self.roi_heads.detections_per_img = self.max_det
        found = self.roi_heads.postprocess_detections(class_logits, deltas, regions, [size_hw] * len(regions))
        return [torch.column_stack([boxes, scores, labels - 1]) for boxes, scores, labels in zip(*found, strict=True)]

    def _propose(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> tuple[list[Tensor], Tensor, Tensor, list[Tensor]]:
        """Return each image's anchors, all their objectness logits and box deltas, and each image's proposals."""
        levels, sizes = len(outputs) // 3, [size_hw] * len(outputs[0])
        head_maps = [output.float() for output in outputs[levels:]]
        anchors = self.rpn.anchor_generator(ImageList(torch.empty(0, *size_hw), sizes), head_maps[:levels])
        objectness, deltas = concat_box_prediction_layers(head_maps[:levels], head_maps[levels:])
        boxes = self.rpn.box_coder.decode(deltas.detach(), anchors).view(len(sizes), -1, 4)
        anchors_per_level = [level[0].numel() for level in head_maps[:levels]]
        proposals, _ = self.rpn.filter_proposals(boxes, objectness, sizes, anchors_per_level)
        return anchors, objectness, deltas, proposals

    def _second_stage(self, outputs: Sequence[Tensor], regions: list[Tensor], size_hw: SizeHW) -> tuple[Tensor, Tensor]:
        """Return the regions' class logits and box deltas, computed in the precision that `forward` ran in."""
        maps = {str(level): outputs[level] for level in range(len(outputs) // 3)}
        dtype = outputs[-1].dtype
        with torch.autocast(outputs[0].device.type, dtype, enabled=dtype != torch.float32):
            pooled = self.roi_heads.box_roi_pool(maps, regions, [size_hw] * len(regions))
            class_logits, deltas = self.roi_heads.box_predictor(self.roi_heads.box_head(pooled))
        return class_logits.float(), deltas.float()


def faster_rcnn_vgg16(num_classes: int, recipe: Recipe) -> FasterRcnn:
    """Build the original design: one map at stride 16, and VGG16's two wide layers on each region."""
    backbone: Any = vgg16_features()[:-1]
    backbone.out_channels = 512
    return FasterRcnn(
        backbone,
        rpn_anchor_generator=AnchorGenerator(sizes=((128, 256, 512),), aspect_ratios=((0.5, 1.0, 2.0),)),
        rpn_pre_nms_top_n_train=12_000,
        rpn_post_nms_top_n_train=600,
        rpn_pre_nms_top_n_test=3_000,
        rpn_post_nms_top_n_test=300,
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=7, sampling_ratio=2),
        box_head=TwoMLPHead(512 * 7 * 7, 4096),
        box_predictor=FastRCNNPredictor(4096, num_classes + 1),
        box_batch_size_per_image=128,
        box_positive_fraction=0.5,
    )


def faster_rcnn_r18(num_classes: int, recipe: Recipe) -> FasterRcnn:
    """Build a stand-in: ResNet-18 with a feature pyramid and torchvision's defaults, with nothing frozen."""
    backbone = resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d, trainable_layers=5
    )
    return FasterRcnn(backbone, num_classes=num_classes + 1)
