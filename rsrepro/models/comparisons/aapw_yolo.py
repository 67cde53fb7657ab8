"""Define a stand-in for AAPW-YOLO (Scientific Reports 15, 16214), with AKConv (Zhang et al., 2023).

The neck is that of ASF-YOLO (Kang et al., 2024). Where AKConv goes, the plain sums and the stride-4 branch are our
choices.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.models._ultralytics import modules
from rsrepro.models.blocks.box_losses import WiseIoU
from rsrepro.models.blocks.common import channels_first, channels_last, sppf, upsample
from rsrepro.models.yolo import DetectV8, YoloDetector
from rsrepro.studies.recipe import Recipe

STAGES = ((32, 1), (64, 2), (128, 2), (256, 1))  # YOLOv8n's widths and depths.


class AkConv(nn.Module):
    """A convolution whose kernel is any number of points, each moved by a learned offset."""

    base_points: Tensor  # Rows, then columns, as the offsets are ordered.

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, points: int = 5) -> None:
        super().__init__()
        self.stride = stride
        self.offsets = nn.Conv2d(in_channels, 2 * points, 3, stride, 1)
        nn.init.zeros_(self.offsets.weight)
        self.mix = modules.Conv(points * in_channels, out_channels)
        index, width = torch.arange(points), round(math.sqrt(points))
        self.register_buffer("base_points", torch.cat([index // width, index % width]), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        # Single precision throughout: in half, a position near 400 is a multiple of 0.25.
        down, across = (channels_last(self.offsets(x)).float() + self.base_points).chunk(2, 3)
        height, width = x.shape[2:]
        rows = down + torch.arange(0, height, self.stride, device=x.device)[:, None, None]
        columns = across + torch.arange(0, width, self.stride, device=x.device)[:, None]
        grid = torch.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], 4)
        grid = grid.nan_to_num(0.0)  # On a CPU, the NaN of a diverged run would crash the process in the backward pass.
        samples = F.grid_sample(x.float(), grid.flatten(2, 3), padding_mode="border", align_corners=False)
        # A cell's points lie side by side along the width, so with channels last they are already stacked.
        samples = channels_last(samples.to(x.dtype, memory_format=torch.channels_last))
        return self.mix(channels_first(samples.reshape(*grid.shape[:3], -1)))


class Zoom(nn.Module):
    """Three neighbouring levels, joined at the middle one's size."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.widen = modules.Conv(channels // 2, channels)
        self.block = modules.C2f(3 * channels, channels)

    def forward(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> Tensor:
        fine = self.widen(fine)
        return self.block(torch.cat([F.max_pool2d(fine, 2) + F.avg_pool2d(fine, 2), middle, upsample(coarse)], 1))


class ScaleSequence(nn.Module):
    """The maximum over three neighbouring levels at the finest one's size, after a layer that they share.

    ASF-YOLO's 1×1×1 convolution and norm over a new axis are the 2-D ones over a batch three times as large.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.from_middle, self.from_coarse = modules.Conv(2 * channels, channels), modules.Conv(4 * channels, channels)
        self.shared = nn.Sequential(nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels))

    def forward(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> Tensor:
        levels = [fine, upsample(self.from_middle(middle)), upsample(upsample(self.from_coarse(coarse)))]
        fine, middle, coarse = self.shared(torch.cat(levels)).chunk(3)
        return F.leaky_relu(fine.maximum(middle).maximum(coarse), 0.1)


class AapwBody(nn.Module):
    """The backbone and the neck, which give maps at strides 4, 8, 16 and 32."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = modules.Conv(3, 16, 3, 2)
        self.stages = nn.ModuleList(_stage(width, depth) for width, depth in STAGES)
        self.lateral5 = nn.Sequential(sppf(256, 256), modules.Conv(256, 128))
        self.zoom4, self.lateral4, self.zoom3 = Zoom(128), modules.Conv(128, 64), Zoom(64)
        self.down3, self.out4 = modules.Conv(64, 64, 3, 2), modules.C2f(128, 128)
        self.down4, self.out5 = modules.Conv(128, 128, 3, 2), modules.C2f(256, 128)
        self.sequence3, self.sequence2, self.out2 = ScaleSequence(64), ScaleSequence(32), modules.C2f(96, 32)

    def forward(self, images: Tensor) -> list[Tensor]:
        backbone = [self.stem(images)]
        for stage in self.stages:
            backbone.append(stage(backbone[-1]))
        _, b2, b3, b4, b5 = backbone
        lateral5 = self.lateral5(b5)
        lateral4 = self.lateral4(self.zoom4(b3, b4, lateral5))
        p3 = self.zoom3(b2, b3, lateral4)
        p4 = self.out4(torch.cat([self.down3(p3), lateral4], 1))
        p5 = self.out5(torch.cat([self.down4(p4), lateral5], 1))
        p3 = p3 + self.sequence3(b3, b4, b5)
        return [self.out2(torch.cat([upsample(p3), b2], 1)) + self.sequence2(b2, p3, p4), p3, p4, p5]


def _stage(width: int, depth: int) -> nn.Module:
    """Make a stage of YOLOv8's backbone, with AKConv in the place of every 3×3 convolution."""
    block = modules.C2f(width, width, depth, shortcut=True)
    for bottleneck in block.m:
        bottleneck.cv1, bottleneck.cv2 = (AkConv(width // 2, width // 2) for _ in range(2))
    return nn.Sequential(AkConv(width // 2, width, stride=2), block)


def aapw_yolo(num_classes: int, recipe: Recipe) -> YoloDetector:
    box_loss = WiseIoU(alpha=1.7, delta=2.7)  # The present defaults of its authors' code.
    return YoloDetector(AapwBody(), DetectV8((32, 64, 128, 128), (4, 8, 16, 32), num_classes), recipe, box_loss)
