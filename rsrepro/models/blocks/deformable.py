"""A modulated deformable 3×3 convolution (DCNv2) on `grid_sample`.

torchvision's is several times slower on a CPU, where a NaN offset also crashes the process.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.models.blocks.maps import channels_first, channels_last

TAPS = 9


class DeformableConv(nn.Conv2d):
    """The input may end in spare channels, which are ignored."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, bias=False)

    def forward(self, x: Tensor, offsets: Tensor, modulation: Tensor) -> Tensor:  # type: ignore[override]
        # A slice would hand its gradient back channels-first, and every layer before it would then convert.
        used, _ = channels_last(x).split([self.in_channels, x.shape[1] - self.in_channels], 3)
        return deformable_conv(channels_first(used), offsets, modulation, self.weight)


def deformable_conv(x: Tensor, offsets: Tensor, modulation: Tensor, weight: Tensor) -> Tensor:
    """As torchvision's `deform_conv2d` with padding 1: offsets are (vertical, horizontal) pixels for each tap in turn.

    Sampling moves nine copies of a map, so it is done on the narrow side of the kernel.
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
    """Swaps the last two dimensions in memory, and back for the gradient, whose layout all nine samples inherit."""

    @staticmethod
    def forward(_: object, x: Tensor) -> Tensor:
        return x.transpose(1, 2).contiguous()

    @staticmethod
    def backward(_: object, gradient: Tensor) -> Tensor:
        return gradient.transpose(1, 2).contiguous()


def _sampling_grid(offsets: Tensor) -> Tensor:
    """(batch, taps, positions, xy), where -1 and 1 are the map's outer edges. Half precision would blur them."""
    height, width = offsets.shape[2:]
    dtype = torch.promote_types(offsets.dtype, torch.float32)
    down, across = offsets.unflatten(1, (3, 3, 2)).to(dtype).unbind(3)

    def normalised(size: int) -> Tensor:
        """Row k holds where tap k of each position falls with no offset."""
        centres = (torch.arange(-1, 2 * size + 2, 2, dtype=dtype, device=offsets.device) - size) / size
        return torch.stack([centres[:-2], centres[1:-1], centres[2:]])

    x = torch.add(normalised(width)[:, None, :], across, alpha=2 / width)
    y = torch.add(normalised(height)[:, None, :, None], down, alpha=2 / height)
    return torch.stack([x, y], 5).reshape(len(offsets), TAPS, -1, 2)


def _sample(x: Tensor, grid: Tensor) -> Tensor:
    """`grid_sample` needs one precision for both. Its threads are positions, so it reads fastest channels-first."""
    planes = x.to(grid.dtype, memory_format=torch.contiguous_format).contiguous()
    return F.grid_sample(planes, grid, align_corners=False).to(x.dtype)
