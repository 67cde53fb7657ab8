"""Define SDDE-Module (HAF-YOLO, section 3.3), with its modulated deformable 3×3 convolution (DCNv2).

torchvision's is several times slower on a CPU, where a NaN offset also crashes the process.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.models._ultralytics import torch_utils
from rsrepro.models.blocks.common import NECK_WIDTHS, channels_first, channels_last

TAPS = 9  # The points of a 3×3 kernel.
COORDINATES = 4  # x, y, radius and angle.
ALIGNMENT = 8  # Tensor cores take channel counts that are multiples of this.


class DeformableConv(nn.Conv2d):
    """A modulated deformable 3×3 convolution. The input may end in spare channels, which are ignored."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, bias=False)

    def forward(self, x: Tensor, offsets: Tensor, modulation: Tensor) -> Tensor:  # type: ignore[override]
        # A slice would hand its gradient back channels-first, and every layer before it would then convert.
        used, _ = channels_last(x).split([self.in_channels, x.shape[1] - self.in_channels], 3)
        return deformable_conv(channels_first(used), offsets, modulation, self.weight)


def deformable_conv(x: Tensor, offsets: Tensor, modulation: Tensor, weight: Tensor) -> Tensor:
    """Compute torchvision's `deform_conv2d` with padding 1.

    Sampling moves nine copies of a map, so a kernel that narrows the map much is applied before the sampling.

    Args:
        x: (batch, in channels, height, width).
        offsets: (batch, 18, height, width), as (y, x) pixels for each tap in turn.
        modulation: (batch, 9, height, width), a factor for each tap.
        weight: (out channels, in channels, 3, 3).
    """
    batch, in_channels, height, width = x.shape
    out_channels = len(weight)
    grid = _sampling_grid(offsets)
    modulation = modulation.flatten(2).contiguous()
    weight = weight.to(x.dtype)
    if in_channels < 2 * out_channels:
        samples = _sample(x, grid) * modulation[:, None]
        result = torch.bmm(weight.flatten(1).expand(batch, -1, -1), samples.flatten(1, 2))
    else:
        projected = torch.bmm(weight.permute(2, 3, 0, 1).flatten(0, 2).expand(batch, -1, -1), x.flatten(2))
        samples = _sample(projected.reshape(-1, out_channels, height, width), grid.flatten(0, 1)[:, None])
        samples = samples.view(batch, TAPS, out_channels, -1) * modulation[:, :, None]
        result = samples.sum(1, dtype=samples.dtype)
    return channels_first(_Transpose.apply(result).unflatten(1, (height, width)))


class _Transpose(torch.autograd.Function):
    """A transposition in memory. The gradient is transposed in memory too, since all nine samples take its layout."""

    @staticmethod
    def forward(_: object, x: Tensor) -> Tensor:
        return x.transpose(1, 2).contiguous()

    @staticmethod
    def backward(_: object, gradient: Tensor) -> Tensor:
        return gradient.transpose(1, 2).contiguous()


def _sampling_grid(offsets: Tensor) -> Tensor:
    """Return (batch, taps, positions, xy), where -1 and 1 are the map's edges. Half precision would blur them."""
    height, width = offsets.shape[2:]
    dtype = torch.promote_types(offsets.dtype, torch.float32)
    down, across = offsets.unflatten(1, (3, 3, 2)).to(dtype).unbind(3)

    def normalised(size: int) -> Tensor:
        """Return (3, size): where each of a row's three taps falls, at each position, with no offset."""
        centres = (torch.arange(-1, 2 * size + 2, 2, dtype=dtype, device=offsets.device) - size) / size
        return torch.stack([centres[:-2], centres[1:-1], centres[2:]])

    x = torch.add(normalised(width)[:, None, :], across, alpha=2 / width)
    y = torch.add(normalised(height)[:, None, :, None], down, alpha=2 / height)
    return torch.stack([x, y], 5).reshape(len(offsets), TAPS, -1, 2)


def _sample(x: Tensor, grid: Tensor) -> Tensor:
    """Call `grid_sample`, which needs the map in the grid's precision, and reads it fastest channels-first."""
    planes = x.to(grid.dtype, memory_format=torch.contiguous_format).contiguous()
    return F.grid_sample(planes, grid, align_corners=False).to(x.dtype)


class SDDE(nn.Module):
    """Coordinate channels (Eq. 7), then the sum (11) of a 1×3 (8), a 3×1 (9) and a deformable convolution (10).

    It reads only the neck's map. At every level the output is as wide as the neck's P3. That and the offset network's
    width are fitted to the size. Eq. 10 shows no kernel weights; they are DCNv2's, as is the offsets' start at zero.
    """

    def __init__(self, backbone_channels: int, neck_channels: int, widths: Sequence[int] = NECK_WIDTHS) -> None:
        super().__init__()
        channels, width = neck_channels + COORDINATES, widths[0]
        self.horizontal = nn.Conv2d(channels, width, (1, 3), bias=False)
        self.vertical = nn.Conv2d(channels, width, (3, 1), bias=False)
        self.offset_hidden = nn.Conv2d(channels, 3 * TAPS, 3)
        self.offset_out = nn.Linear(3 * TAPS, 3 * TAPS)
        self.deformable = DeformableConv(channels, width)
        self.norm: nn.Module = nn.BatchNorm2d(width)
        self.act: nn.Module = nn.SiLU()
        nn.init.zeros_(self.offset_out.weight)
        nn.init.zeros_(self.offset_out.bias)

    def forward(self, backbone: Tensor, neck: Tensor) -> Tensor:
        spare = -self.deformable.in_channels % ALIGNMENT
        grid = F.pad(coordinates(neck), (0, spare)).expand(len(neck), -1, -1, -1)
        enhanced = channels_first(torch.cat([channels_last(neck), grid], 3))
        strips, hidden = self._regular_convolutions(enhanced, spare)
        offsets, modulation = channels_first(self.offset_out(F.silu(hidden))).split([2 * TAPS, TAPS], 1)
        return self.act(self.norm(self.deformable(enhanced, offsets, modulation.sigmoid()) + channels_first(strips)))

    def plain_macs(self, backbone: Tensor, neck: Tensor) -> int:
        layers = (self.horizontal, self.vertical, self.offset_hidden, self.offset_out, self.deformable)
        return neck[:, 0].numel() * sum(layer.weight.numel() for layer in layers)

    def fold_norm(self) -> None:
        """Fold the norm: it scales all three branches, and its shift becomes the bias of one."""
        if isinstance(self.norm, nn.Identity):
            return
        for branch in (self.horizontal, self.vertical, self.deformable):
            torch_utils.fuse_conv_and_bn(branch, self.norm)
        self.vertical.bias = self.deformable.bias = None
        self.norm = nn.Identity()

    def _regular_convolutions(self, enhanced: Tensor, spare: int) -> tuple[Tensor, Tensor]:
        """Run both strips, as one cross, and the offset network's first layer in a single 3×3, channels last."""
        cross = F.pad(self.horizontal.weight, (0, 0, 1, 1)) + F.pad(self.vertical.weight, (1, 1))
        unused = -(len(cross) + 3 * TAPS) % ALIGNMENT
        kernel = F.pad(torch.cat([cross, self.offset_hidden.weight]), (0, 0, 0, 0, 0, spare, 0, unused))
        both = channels_last(F.conv2d(enhanced, kernel, padding=1))
        strips, hidden, _ = both.split([len(cross), 3 * TAPS, unused], 3)
        if self.horizontal.bias is not None:  # After fusing.
            strips = strips + self.horizontal.bias.to(both.dtype)
        return strips, hidden + self.offset_hidden.bias.to(both.dtype)  # type: ignore[union-attr]


def coordinates(like: Tensor) -> Tensor:
    """Return (height, width, 4): x and y from -1 to 1, the radius, and the one-argument arctangent of y / x.

    Whole-number numerators put an exact 0 at the centre of an odd side, where a rounding error would flip the angle.
    A side of one cell is 0, and so is the angle at the origin.
    """
    dtype = torch.promote_types(like.dtype, torch.float32)
    axes = (torch.arange(1 - n, n, 2, dtype=dtype, device=like.device) / max(n - 1, 1) for n in like.shape[2:])
    y, x = torch.meshgrid(*axes, indexing="ij")
    radius = (x * x + y * y).sqrt()
    angle = torch.where(radius > 0, (y / x).atan(), radius)
    return torch.stack([x, y, radius, angle], 2).to(like.dtype)
