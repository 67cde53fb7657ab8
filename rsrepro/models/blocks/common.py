"""Define the layers and operations on feature maps that several blocks share."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.errors import UserError
from rsrepro.models._ultralytics import modules

NECK_WIDTHS = (64, 128, 256)
"""YOLOv8n's neck widths at P3, P4 and P5. A module that names the keyword `widths` is given its baseline's."""

EPSILON = 1e-4


def channels_last(x: Tensor) -> Tensor:
    """Return a view (batch, height, width, channels), in which results of broadcasting get the right layout."""
    return x.permute(0, 2, 3, 1)


def channels_first(x: Tensor) -> Tensor:
    """Undo `channels_last`, as a view."""
    return x.permute(0, 3, 1, 2)


def upsample(x: Tensor) -> Tensor:
    """Upsample by 2, nearest. Autocast would do this copy, and the concatenation after it, in single precision."""
    with torch.autocast("cuda", enabled=False):
        return F.interpolate(x, scale_factor=2.0)


class _Mean(torch.autograd.Function):
    """A mean whose gradient stays a broadcast. The stock one is written out at the map's full size."""

    @staticmethod
    def forward(context: Any, x: Tensor, dimensions: tuple[int, ...]) -> Tensor:
        context.shape, context.count = x.shape, math.prod([x.shape[dimension] for dimension in dimensions])
        return x.mean(dimensions, keepdim=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (gradient / context.count).expand(context.shape), None


def pool(x: Tensor) -> Tensor:
    """Average over every dimension between the batch and the channels, which come last. The dimensions are kept."""
    return _Mean.apply(x, tuple(range(1, x.ndim - 1)))


def avg_pool(x: Tensor, factor: int) -> Tensor:
    """Average windows whose side divides both of the map's."""
    if x.is_cpu:
        return F.avg_pool2d(x, factor)
    # On a GPU the backward pass of avg_pool2d is slow, as this mean is on a CPU.
    windows = channels_last(x).unflatten(2, (-1, factor)).unflatten(1, (-1, factor))
    return channels_first(_Mean.apply(windows, (2, 4)).squeeze((2, 4)))


def pad_to_even(x: Tensor) -> Tensor:
    """Make both sides even, with zeros below and to the right."""
    height, width = x.shape[2:]
    return F.pad(x, (0, width % 2, 0, height % 2)) if height % 2 or width % 2 else x


def cells(x: Tensor) -> Tensor:
    """Return a view (batch, height / 2, width / 2, row in cell, column in cell, channels) of a map with even sides."""
    return channels_last(x).unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3)


class BlockMaker(Protocol):
    """Make the baseline's block, or the module that replaces it, for level P`level` of a neck."""

    def __call__(self, inputs: int, outputs: int, level: int, depth: int = 1, shortcut: bool = False) -> nn.Module: ...


def channel_gate(in_channels: int, hidden_channels: int, out_channels: int) -> nn.Module:
    """Turn pooled channels into factors in (0, 1). On a pooled map, the papers' 1×1 convolutions are linear layers."""
    return nn.Sequential(
        nn.Linear(in_channels, hidden_channels), nn.SiLU(), nn.Linear(hidden_channels, out_channels), nn.Sigmoid()
    )


def match_width(in_channels: int, out_channels: int) -> nn.Module:
    """Bring a map to another width with a 1×1 convolution, or leave it alone if it has that width."""
    return nn.Identity() if in_channels == out_channels else modules.Conv(in_channels, out_channels)


def sppf(in_channels: int, out_channels: int) -> nn.Module:
    """Make SPPF as it was before YOLO26, which dropped the first activation."""
    pyramid = modules.SPPF(in_channels, out_channels)
    pyramid.cv1.act = modules.Conv.default_act
    return pyramid


def check_positive(**options: object) -> None:
    """Refuse a module's option that is not a number above zero."""
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise UserError(f"{name} must be a number above 0, and is {value!r}")


def check_share(**options: object) -> None:
    """Refuse a module's option that is not a number from zero to one."""
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
            raise UserError(f"{name} must be a number from 0 to 1, and is {value!r}")


def group_count(channels: int, groups: int | None, usual: int) -> int:
    """Check the groups that were asked for. If none were, take the largest factor of `usual` that fits the channels."""
    if groups is None:
        return math.gcd(channels, usual)
    if type(groups) is not int or groups < 1 or channels % groups:
        raise UserError(f"groups must be a whole number that divides the {channels} channels, and is {groups!r}")
    return groups


class WeightedConcat(nn.Module):
    """A concatenation that scales each input by a learned, non-negative share. The clamp and epsilon are inferred."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(inputs))

    def shares(self) -> Tensor:
        weight = self.weight.relu()
        return weight / (weight.sum() + EPSILON)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        # A factor with no dimensions leaves a half-precision map in half precision.
        return torch.cat([x * share for x, share in zip(maps, self.shares().unbind(), strict=True)], 1)


class WeightedMix(modules.Conv):
    """A weighted concatenation of inputs of these widths, then a 1×1 convolution, norm and SiLU.

    The shares scale the kernel's columns instead of the maps. So `forward` takes the plain concatenation.
    """

    foldable = True

    def __init__(self, widths: Sequence[int], out_channels: int) -> None:
        super().__init__(sum(widths), out_channels)
        self.concat = WeightedConcat(len(widths))
        membership = torch.eye(len(widths)).repeat_interleave(torch.tensor(widths), 0)
        self.register_buffer("membership", membership, persistent=False)

    def forward(self, joined: Tensor) -> Tensor:
        column_shares = (self.membership * self.concat.shares()).sum(1)
        kernel = self.conv.weight * column_shares[:, None, None]
        return self.act(self.bn(self.conv._conv_forward(joined, kernel, self.conv.bias)))
