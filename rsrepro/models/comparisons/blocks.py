"""Define the blocks that FFR-YOLO compares its own with: BiFPN_Concat, IPFA, EUCB, LGAG and SDFM."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.models._ultralytics import modules
from rsrepro.models.blocks.common import NECK_WIDTHS, BlockMaker, WeightedConcat, match_width, upsample


class BifpnConcat(nn.Module):
    """BiFPN's weighted concatenation of the backbone's map and the neck's.

    No convolution follows, so the head is as wide as both maps. Only that gives the printed size.
    """

    def __init__(self, backbone_channels: int, neck_channels: int) -> None:
        super().__init__()
        self.concat = WeightedConcat(2)

    def forward(self, backbone: Tensor, neck: Tensor) -> Tensor:
        return self.concat([backbone, neck])


def ipfa(in_channels: int, out_channels: int) -> nn.Module:
    """Make a 3×3 convolution, then a mix of each 2×2 cell's pixels. The norms and activations are our choice.

    The paper stacks a cell's pixels as channels and applies a 1×1 convolution, which is a 2×2 one with stride 2.
    """
    return nn.Sequential(modules.Conv(in_channels, in_channels, 3), modules.Conv(in_channels, out_channels, 2, 2, 0))


def eucb(in_channels: int, out_channels: int) -> nn.Module:
    """Put the layers of the efficient up-convolution block (EUCB) before a strided convolution.

    EUCB upsamples, and FFR-YOLO does not say how it downsamples. This form fits that paper's text and its printed size.
    """
    return nn.Sequential(_eucb_layers(in_channels), modules.Conv(in_channels, out_channels, 3, 2))


class EucbTopDown(nn.Module):
    """The other reading that fits the printed size: EUCB as published, in place of the neck's two upsamplers."""

    def __init__(self, channels: Sequence[int], block: BlockMaker, widths: Sequence[int] = NECK_WIDTHS) -> None:
        super().__init__()
        *_, p3, p4, p5 = channels
        width3, width4, _ = widths
        self.p4 = block(p5 + p4, width4, 4)
        self.p3 = block(width4 + p3, width3, 3)
        self.from_p5, self.from_p4 = _eucb_layers(p5), _eucb_layers(width4)

    def forward(self, backbone: Sequence[Tensor]) -> list[Tensor]:
        *_, p3, p4, p5 = backbone
        p4 = self.p4(torch.cat([self.from_p5(upsample(p5)), p4], 1))
        return [self.p3(torch.cat([self.from_p4(upsample(p4)), p3], 1)), p4, p5]


class Lgag(nn.Module):
    """The large-kernel grouped attention gate. It gates the backbone's map by both maps, and adds it to the neck's."""

    def __init__(self, backbone_channels: int, neck_channels: int) -> None:
        super().__init__()
        hidden = neck_channels // 2
        groups = math.gcd(neck_channels, hidden)
        self.align = match_width(backbone_channels, neck_channels)
        self.from_backbone, self.from_neck = (
            nn.Sequential(_conv(neck_channels, hidden, 3, groups=groups), nn.BatchNorm2d(hidden)) for _ in range(2)
        )
        self.gate = nn.Sequential(nn.ReLU(), _conv(hidden, 1, 1), nn.BatchNorm2d(1), nn.Sigmoid())

    def forward(self, backbone: Tensor, neck: Tensor) -> Tensor:
        backbone = self.align(backbone)
        return neck + backbone * self.gate(self.from_backbone(backbone) + self.from_neck(neck))


def _eucb_layers(channels: int) -> nn.Module:
    """Make EUCB's layers after its upsampling. Its channel shuffle has one channel a group, and changes nothing."""
    depthwise = _conv(channels, channels, 3, groups=channels, bias=False)
    return nn.Sequential(depthwise, nn.BatchNorm2d(channels), nn.ReLU(inplace=True), _conv(channels, channels, 1))


def _conv(in_channels: int, out_channels: int, kernel: int, groups: int = 1, bias: bool = True) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, groups=groups, bias=bias)
    nn.init.normal_(conv.weight, std=0.02)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


class Pointwise(nn.Module):
    """A 1×1 convolution with bias, and a norm that can also train on one pooled image."""

    foldable = True

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1)
        self.bn = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x, bn = self.conv(x), self.bn
        if self.training and x.numel() == x.shape[1]:  # One value has no variance, so use the running statistics.
            return F.batch_norm(x, bn.running_mean, bn.running_var, bn.weight, bn.bias, eps=bn.eps)
        return bn(x)


class Sdfm(nn.Module):
    """The superficial detail fusion module, which blends two maps by a local and a global gate.

    Its authors first run three 3×3 blocks on each input. FFR-YOLO's printed size rules those out.
    """

    def __init__(self, backbone_channels: int, neck_channels: int) -> None:
        super().__init__()
        joined = 2 * neck_channels
        self.align = match_width(backbone_channels, neck_channels)
        self.recalibrate = _squeeze(joined)
        self.mix = Pointwise(joined, neck_channels)
        self.local, self.overall = _squeeze(neck_channels), _squeeze(neck_channels)

    def forward(self, backbone: Tensor, neck: Tensor) -> Tensor:
        joined = torch.cat([self.align(backbone), neck], 1)
        joined = joined * (1 + self.recalibrate(joined.mean((2, 3), keepdim=True)).sigmoid())
        mixed = self.mix(joined).relu()
        share = (self.local(mixed) * self.overall(mixed.mean((2, 3), keepdim=True))).sigmoid()
        backbone, neck = joined.chunk(2, 1)
        return neck + share * (backbone - neck)


def _squeeze(channels: int) -> nn.Module:
    return nn.Sequential(Pointwise(channels, channels // 4), nn.ReLU(), Pointwise(channels // 4, channels))
