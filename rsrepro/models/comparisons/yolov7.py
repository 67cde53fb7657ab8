"""Define YOLOv7-tiny (Wang, Bochkovskiy and Liao, 2023), and a stand-in for MS-YOLOv7 (Drones 7(3) 188).

MS-YOLOv7's pooling module, SPPFS, is not built: nothing that we could read gives its structure.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.swin_transformer import SwinTransformerBlock
from torchvision.ops import Permute

from rsrepro.models._ultralytics import modules, torch_utils
from rsrepro.models.blocks.attention import CBAM
from rsrepro.models.blocks.common import upsample
from rsrepro.models.comparisons.anchors import AnchorDetector, AnchorHead, Matches, simota
from rsrepro.models.detector import SizeHW, Targets
from rsrepro.models.nms import MAX_CANDIDATES, MIN_CONFIDENCE
from rsrepro.studies.recipe import Recipe
from rsrepro.utils import MAX_DETECTIONS

SOFT_NMS_SIGMA = 0.5
ANCHORS_WH = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
BACKBONE_CHANNELS = (64, 128, 256, 512)


def soft_nms(boxes_xyxy: Tensor, scores: Tensor, max_det: int = MAX_DETECTIONS) -> list[Tensor]:
    """Run Gaussian Soft-NMS, in which each kept box multiplies the scores of its class by exp(−IoU² / σ).

    The arguments and the result are those of `nms`. Each round keeps one box of every image.
    """
    num_classes = scores.shape[2]
    scores = scores.flatten(1).nan_to_num(0.0)
    count = int((scores > MIN_CONFIDENCE).sum(1).max().clamp(1, MAX_CANDIDATES))
    scores, index = scores.topk(count)
    image = torch.arange(len(scores), device=scores.device)
    class_ids = index % num_classes
    # Coordinates first: (4, images, candidates).
    boxes = boxes_xyxy[image[:, None], index // num_classes].permute(2, 0, 1).contiguous()
    areas = (boxes[2:] - boxes[:2]).prod(0)

    rounds = []
    for _ in range(max_det):
        score, best = scores.max(1)
        box, class_id = boxes[:, image, best, None], class_ids[image, best]
        rounds.append(torch.cat([*box, score[:, None], class_id[:, None]], 1))
        if not (score > MIN_CONFIDENCE).any():
            break
        shared = (torch.minimum(boxes[2:], box[2:]) - torch.maximum(boxes[:2], box[:2])).clamp(min=0).prod(0)
        ious = shared / (areas + areas[image, best, None] - shared).clamp(min=1e-9)
        decay = (ious.square() / -SOFT_NMS_SIGMA).exp().where(class_ids == class_id[:, None], 1.0)
        scores = (scores * decay).scatter(1, best[:, None], 0.0)
    return [rows[rows[:, 4] > MIN_CONFIDENCE] for rows in torch.stack(rounds, 1)]


class Elan(nn.Module):
    """Two projections, a chain of two 3×3 convolutions on one of them, and a mix of all four."""

    def __init__(self, in_channels: int, hidden: int, out_channels: int, act: nn.Module) -> None:
        super().__init__()
        self.bypass, self.enter = (modules.Conv(in_channels, hidden, act=act) for _ in range(2))
        self.first, self.second = (modules.Conv(hidden, hidden, 3, act=act) for _ in range(2))
        self.mix = modules.Conv(4 * hidden, out_channels, act=act)

    def forward(self, x: Tensor) -> Tensor:
        entered = self.enter(x)
        first = self.first(entered)
        return self.mix(torch.cat([self.second(first), first, entered, self.bypass(x)], 1))


class Pyramid(nn.Module):
    """Max-pooling with windows 5, 9 and 13, beside a bypass. It halves the channels."""

    def __init__(self, channels: int, act: nn.Module) -> None:
        super().__init__()
        half = channels // 2
        self.bypass, self.enter = (modules.Conv(channels, half, act=act) for _ in range(2))
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.gather = modules.Conv(4 * half, half, act=act)
        self.mix = modules.Conv(channels, half, act=act)

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.enter(x)]
        for _ in range(3):  # Each pass widens the window by 4, at a third of the cost of the wide windows.
            pooled.insert(0, self.pool(pooled[0]))
        return self.mix(torch.cat([self.gather(torch.cat(pooled, 1)), self.bypass(x)], 1))


class TopDown(nn.Module):
    """One step down the neck, which joins a backbone map with the upsampled coarser level."""

    def __init__(self, channels: int, act: nn.Module) -> None:
        super().__init__()
        self.lateral = modules.Conv(2 * channels, channels, act=act)
        self.from_above = modules.Conv(2 * channels, channels, act=act)
        self.block = Elan(2 * channels, channels // 2, channels, act)

    def forward(self, backbone: Tensor, above: Tensor) -> Tensor:
        return self.block(torch.cat([self.lateral(backbone), upsample(self.from_above(above))], 1))


class BottomUp(nn.Module):
    """One step up the neck, which joins a top-down map with the downsampled finer level."""

    def __init__(self, channels: int, act: nn.Module) -> None:
        super().__init__()
        self.from_below = modules.Conv(channels // 2, channels, 3, 2, act=act)
        self.block = Elan(2 * channels, channels // 2, channels, act)

    def forward(self, below: Tensor, top_down: Tensor) -> Tensor:
        return self.block(torch.cat([self.from_below(below), top_down], 1))


class Yolov7(AnchorDetector):
    """The tiny network, with the coarsest three or all four of its levels."""

    def __init__(self, head: AnchorHead, imgsz: int, act: nn.Module) -> None:
        super().__init__(head, imgsz)
        stem = [modules.Conv(3, 32, 3, 2, act=act), modules.Conv(32, 64, 3, 2, act=act), Elan(64, 32, 64, act)]
        stages = [nn.Sequential(nn.MaxPool2d(2), Elan(c // 2, c // 2, c, act)) for c in BACKBONE_CHANNELS[1:]]
        stages[-1].append(Pyramid(BACKBONE_CHANNELS[-1], act))
        self.stages = nn.ModuleList([nn.Sequential(*stem), *stages])
        neck_channels = [c // 2 for c in BACKBONE_CHANNELS[-len(head.strides) :]]
        self.top_down = nn.ModuleList(TopDown(c, act) for c in reversed(neck_channels[:-1]))
        self.bottom_up = nn.ModuleList(BottomUp(c, act) for c in neck_channels[1:])
        self.widen = nn.ModuleList(modules.Conv(c, 2 * c, 3, act=act) for c in neck_channels)

    def features(self, images: Tensor) -> list[Tensor]:
        backbone = [images]
        for stage in self.stages:
            backbone.append(stage(backbone[-1]))
        top_down = [backbone.pop()]
        for step in self.top_down:
            top_down.append(step(backbone.pop(), top_down[-1]))
        maps = [top_down.pop()]
        for step in self.bottom_up:
            maps.append(step(maps[-1], top_down.pop()))
        return [widen(x) for widen, x in zip(self.widen, maps, strict=True)]

    def positives(self, pool: Matches, logits: Tensor, priors: Tensor, targets: Targets) -> Matches:
        return simota(pool, logits, priors, targets)


def yolov7_tiny(num_classes: int, recipe: Recipe) -> Yolov7:
    head = AnchorHead(BACKBONE_CHANNELS[1:], (8, 16, 32), num_classes, ANCHORS_WH, implicit=True)
    detector = Yolov7(head, recipe.imgsz, nn.LeakyReLU(0.1, inplace=True))
    torch_utils.initialize_weights(detector)
    return detector


def swin_pair(channels: int) -> nn.Sequential:
    """Make two Swin Transformer blocks, of which the second has shifted windows."""
    blocks = [SwinTransformerBlock(channels, 4, [7, 7], [shift, shift]) for shift in (0, 3)]
    return nn.Sequential(Permute([0, 2, 3, 1]), *blocks, Permute([0, 3, 1, 2]))


class MsYolov7(Yolov7):
    """YOLOv7-tiny with a stride-4 level, Swin blocks at stride 16, CBAM before each output, and Soft-NMS."""

    def __init__(self, num_classes: int, recipe: Recipe) -> None:
        head = AnchorHead(BACKBONE_CHANNELS, (4, 8, 16, 32), num_classes, implicit=True)
        super().__init__(head, recipe.imgsz, nn.Mish())
        at_stride_16: Any = self.top_down[0]
        at_stride_16.block = nn.Sequential(at_stride_16.block, swin_pair(128))
        self.widen = nn.ModuleList(
            nn.Sequential(CBAM(channels // 2), widen)
            for channels, widen in zip(BACKBONE_CHANNELS, self.widen, strict=True)
        )
        torch_utils.initialize_weights(self)

    def detect(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> list[Tensor]:
        return soft_nms(*self.decode(outputs, size_hw), self.max_det)
