"""Fuse a deformable convolution's bilinear sampling and modulation into one Triton operation on channels-last maps.

With `grid_sample`, the nine copies of the map are also widened, transposed and multiplied, each in a pass of its own.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from rsrepro.models.blocks.common import channels_first, channels_last
from rsrepro.models.blocks.sdde import DeformableConv

SAMPLES_AT_ONCE = 32
CHANNELS_AT_ONCE = 32


@triton.jit
def _locate(offsets, modulation, count, height, width, SAMPLES: tl.constexpr):
    """Find each sample, which is one tap of one position: its image's first pixel, its (y, x) and its gain."""
    sample = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)
    real = sample < count
    position, tap = (sample // 9).to(tl.int32), (sample % 9).to(tl.int32)
    within = position % (height * width)
    y = within // width + tap // 3 - 1 + tl.load(offsets + 2 * sample, real, 0).to(tl.float32)
    x = within % width + tap % 3 - 1 + tl.load(offsets + 2 * sample + 1, real, 0).to(tl.float32)
    return sample, real, position - within, y, x, tl.load(modulation + sample, real, 0).to(tl.float32)


@triton.jit
def _corner(origin, y, x, height, width, CORNER: tl.constexpr):
    """Return one of the four pixels around (y, x), whether the map has it, and its share along each axis."""
    row, column = tl.floor(y) + CORNER // 2, tl.floor(x) + CORNER % 2
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    pixel = origin + tl.where(inside, row, 0).to(tl.int32) * width + tl.where(inside, column, 0).to(tl.int32)
    return pixel.to(tl.int64), inside, 1 - tl.abs(y - row), 1 - tl.abs(x - column)


@triton.jit(do_not_specialize=["count", "height", "width"])
def _gather(
    maps,
    offsets,
    modulation,
    out,
    count,
    height,
    width,
    channels: tl.constexpr,
    SAMPLES: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    sample, real, origin, y, x, gain = _locate(offsets, modulation, count, height, width, SAMPLES)
    for first in range(0, channels, CHANNELS):
        channel = (first + tl.arange(0, CHANNELS))[None, :]
        wanted = real[:, None] & (channel < channels)
        total = tl.zeros((SAMPLES, CHANNELS), tl.float32)
        for corner in tl.static_range(4):
            pixel, inside, down, across = _corner(origin, y, x, height, width, corner)
            values = tl.load(maps + pixel[:, None] * channels + channel, wanted & inside[:, None], 0)
            total += values.to(tl.float32) * (gain * down * across)[:, None]
        tl.store(out + sample[:, None] * channels + channel, total, wanted)


@triton.jit(do_not_specialize=["count", "height", "width"])
def _scatter(
    maps, offsets, modulation, grad, maps_grad, offsets_grad, modulation_grad, count, height, width,
    channels: tl.constexpr,
    SAMPLES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    sample, real, origin, y, x, gain = _locate(offsets, modulation, count, height, width, SAMPLES)
    by_gain, by_y, by_x = tl.zeros_like(y), tl.zeros_like(y), tl.zeros_like(y)
    for corner in tl.static_range(4):
        pixel, inside, down, across = _corner(origin, y, x, height, width, corner)
        products = tl.zeros((SAMPLES, CHANNELS), tl.float32)
        for first in range(0, channels, CHANNELS):
            channel = (first + tl.arange(0, CHANNELS))[None, :]
            wanted, place = (real & inside)[:, None] & (channel < channels), pixel[:, None] * channels + channel
            slope = tl.load(grad + sample[:, None] * channels + channel, wanted, 0).to(tl.float32)
            products += slope * tl.load(maps + place, wanted, 0).to(tl.float32)
            tl.atomic_add(maps_grad + place, slope * (gain * down * across)[:, None], wanted, sem="relaxed")
        by_share = tl.sum(products, 1)
        by_gain += by_share * down * across
        by_y += by_share * across * (corner // 2 * 2 - 1)
        by_x += by_share * down * (corner % 2 * 2 - 1)
    tl.store(modulation_grad + sample, by_gain, real)
    tl.store(offsets_grad + 2 * sample, by_y * gain, real)
    tl.store(offsets_grad + 2 * sample + 1, by_x * gain, real)


def _run(kernel: Any, maps: Tensor, offsets: Tensor, modulation: Tensor, *others: Tensor) -> None:
    sizes = modulation.numel(), *maps.shape[1:], SAMPLES_AT_ONCE, CHANNELS_AT_ONCE
    kernel[(triton.cdiv(modulation.numel(), SAMPLES_AT_ONCE),)](maps, offsets, modulation, *others, *sizes)


class _Samples(torch.autograd.Function):
    """Sampling from contiguous (batch, height, width, ...) maps into (batch, height, width, taps, channels)."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, offsets: Tensor, modulation: Tensor) -> Tensor:
        ctx.save_for_backward(maps, offsets, modulation)
        out = maps.new_empty(*modulation.shape, maps.shape[3])
        _run(_gather, maps, offsets, modulation, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        maps, offsets, modulation = ctx.saved_tensors
        grads = torch.zeros_like(maps, dtype=torch.float32), torch.empty_like(offsets), torch.empty_like(modulation)
        _run(_scatter, maps, offsets, modulation, grad.contiguous(), *grads)
        return grads


class FusedDeformableConv(DeformableConv):
    def forward(self, x: Tensor, offsets: Tensor, modulation: Tensor) -> Tensor:  # type: ignore[override]
        samples = _Samples.apply(*(channels_last(maps).contiguous() for maps in (x, offsets, modulation)))
        weight = F.pad(channels_last(self.weight), (0, x.shape[1] - self.in_channels))
        return channels_first(F.linear(samples.flatten(3), weight.flatten(1)))

    plain_forward = DeformableConv.forward
