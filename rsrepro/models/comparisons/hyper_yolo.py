"""Define Hyper-YOLO at the n scale (Feng et al., 2024)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.models._ultralytics import modules
from rsrepro.models.blocks.common import avg_pool, channels_first, channels_last, sppf, upsample
from rsrepro.models.yolo import DetectV8, YoloDetector
from rsrepro.studies.recipe import Recipe

NEIGHBOUR_DISTANCE = 6.0
STAGES = ((32, 1, 3), (64, 2, 5), (128, 2, 5), (256, 1, 3))  # Width, depth and kernel.


class MaNet(nn.Module):
    """A C2f with two more pieces: a projection and a depthwise-separable branch."""

    def __init__(
        self, in_channels: int, out_channels: int, depth: int = 1, kernel: int = 3, shortcut: bool = False
    ) -> None:
        super().__init__()
        half, wide = out_channels // 2, 2 * out_channels
        self.enter = modules.Conv(in_channels, out_channels)
        self.project = modules.Conv(out_channels, half)
        self.separable = nn.Sequential(
            modules.Conv(out_channels, wide), modules.DWConv(wide, wide, kernel), modules.Conv(wide, half)
        )
        self.chain = nn.ModuleList(modules.Bottleneck(half, half, shortcut, e=1.0) for _ in range(depth))
        self.mix = modules.Conv((4 + depth) * half, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        pieces = [self.project(x), self.separable(x), *x.chunk(2, 1)]
        for bottleneck in self.chain:
            pieces.append(bottleneck(pieces[-1]))
        return self.mix(torch.cat(pieces, 1))


class Hypergraph(nn.Module):
    """A hypergraph convolution, which adds to each position a mean over its neighbours' neighbours in feature space."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(channels, channels)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        points = channels_last(x).flatten(1, 2)
        messages = self.linear(points)
        # Half precision would blur the threshold, and overflow in the sums.
        with torch.autocast("cuda", enabled=False):
            neighbours = _neighbours(points.detach().float())
            counts = neighbours.sum(2, keepdim=True).clamp(min=1)
            gained = neighbours @ (neighbours @ messages.float() / counts) / counts
        return F.silu(self.norm(x + channels_first(gained.to(x.dtype).unflatten(1, x.shape[2:]))))


def _neighbours(points: Tensor) -> Tensor:
    """Mark the pairs of points that are close, as (batch, n, n). That is 25 MB at 800 px, so the work is in place."""
    squares = points.square().sum(2, keepdim=True)
    return torch.baddbmm(squares, points, points.mT, alpha=-2).add_(squares.mT).lt_(NEIGHBOUR_DISTANCE**2)


class HyperBody(nn.Module):
    """The backbone, and a neck that collects five levels at stride 16 and scatters the result to three."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList([modules.Conv(3, 16, 3, 2)])
        for width, depth, kernel in STAGES:
            self.stages.append(
                nn.Sequential(modules.Conv(width // 2, width, 3, 2), MaNet(width, width, depth, kernel, shortcut=True))
            )
        self.pyramid = sppf(256, 256)
        self.collect = nn.Sequential(modules.Conv(496, 128), Hypergraph(128), MaNet(128, 128, shortcut=True))
        self.scatter3, self.scatter4, self.scatter5 = MaNet(192, 64), MaNet(256, 128), modules.Conv(384, 256)
        self.down3, self.out4 = modules.Conv(64, 64, 3, 2), MaNet(192, 128)
        self.down4, self.out5 = modules.Conv(128, 128, 3, 2), modules.C2f(384, 256)

    def forward(self, images: Tensor) -> list[Tensor]:
        backbone = [images]
        for stage in self.stages:
            backbone.append(stage(backbone[-1]))
        _, b1, b2, b3, b4, b5 = backbone
        b5 = self.pyramid(b5)
        collected = self.collect(torch.cat([avg_pool(b1, 8), avg_pool(b2, 4), avg_pool(b3, 2), b4, upsample(b5)], 1))
        p3 = self.scatter3(torch.cat([upsample(collected), b3], 1))
        p4 = self.scatter4(torch.cat([collected, b4], 1))
        p5 = self.scatter5(torch.cat([avg_pool(collected, 2), b5], 1))
        p4 = self.out4(torch.cat([self.down3(p3), p4], 1))
        return [p3, p4, self.out5(torch.cat([self.down4(p4), p5], 1))]


def hyper_yolo(num_classes: int, recipe: Recipe) -> YoloDetector:
    return YoloDetector(HyperBody(), DetectV8((64, 128, 256), (8, 16, 32), num_classes), recipe)
