"""Fuse training-mode batch norm and SiLU into one Triton operation, on channels-last maps seen as (rows, channels).

Apart, they read or write each map 13 times over a step, the largest single cost of a small detector on a GPU. Together
they need 8, and keep one map fewer for the backward pass. Sums go through per-program partials rather than atomics,
so they are repeatable.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096
WARPS = 4
PROGRAMS = 512


@triton.jit
def _columns(channels, COLUMNS: tl.constexpr):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    return column, column < channels


@triton.jit
def _tile(first_row, rows, column, real_column, ROWS: tl.constexpr):
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    return row, column[None, :], (row < rows) & real_column[None, :]


@triton.jit
def _row(start, column, real_column):
    return tl.load(start + column[None, :], real_column[None, :], 0).to(tl.float32)


@triton.jit
def _normalise(x, moments, weight, bias, column, real_column, channels):
    """Return the standardised values, their scale, and the activation's input."""
    inverse_std, gain = _row(moments + channels, column, real_column), _row(weight, column, real_column)
    standard = (x.to(tl.float32) - _row(moments, column, real_column)) * inverse_std
    return standard, gain * inverse_std, standard * gain + _row(bias, column, real_column)


@triton.jit
def _through_silu(grad, value):
    gate = tl.sigmoid(value)
    return grad.to(tl.float32) * gate * (1 + value * (1 - gate))


@triton.jit(do_not_specialize=["rows"])
def _partial_sums(
    x, grad, grad_stride, moments, weight, bias, partials, rows, channels,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Sum the values and their squares or, going backward, the gradient and it times the standardised values."""
    column, real_column = _columns(channels, COLUMNS)
    # Measuring from the first row keeps the variance accurate when the mean is large.
    origin = _row(x, column, real_column)
    first, second = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        row, across, real = _tile(first_row, rows, column, real_column, ROWS)
        values = tl.load(x + row * channels + across, real, 0)
        if BACKWARD:
            factor, _, activation_input = _normalise(values, moments, weight, bias, column, real_column, channels)
            term = _through_silu(tl.load(grad + row * grad_stride + across, real, 0), activation_input)
        else:
            term = tl.where(real, values.to(tl.float32) - origin, 0)
            factor = term
        first += term
        second += term * factor
    own = partials + tl.program_id(1) * 2 * channels + column
    tl.store(own, tl.sum(first, 0), real_column)
    tl.store(own + channels, tl.sum(second, 0), real_column)


@triton.jit(do_not_specialize=["parts", "rows"])
def _finish_sums(
    partials, parts, totals, x, running_mean, running_var, momentum, eps, rows, channels,
    BACKWARD: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Add up the partial sums. Going forward, store the mean and inverse deviation and move the running statistics."""
    column, real_column = _columns(channels, COLUMNS)
    part, across, real = _tile(0, parts, column, real_column, PARTS)
    first = tl.sum(tl.load(partials + part * 2 * channels + across, real, 0), 0)
    second = tl.sum(tl.load(partials + (part * 2 + 1) * channels + across, real, 0), 0)
    if not BACKWARD:
        offset = first / rows
        variance = tl.maximum(second / rows - offset * offset, 0, tl.PropagateNan.ALL)
        first, second = tl.load(x + column, real_column).to(tl.float32) + offset, tl.rsqrt(variance + eps)
        old_mean, old_var = tl.load(running_mean + column, real_column), tl.load(running_var + column, real_column)
        tl.store(running_mean + column, old_mean + momentum * (first - old_mean), real_column)
        tl.store(running_var + column, old_var + momentum * (variance * rows / (rows - 1) - old_var), real_column)
    tl.store(totals + column, first, real_column)
    tl.store(totals + channels + column, second, real_column)


@triton.jit(do_not_specialize=["rows"])
def _apply(
    x, grad, grad_stride, moments, weight, bias, totals, out, rows, channels,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Compute the output or, going backward, the input's gradient."""
    column, real_column = _columns(channels, COLUMNS)
    for first_row in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        row, across, real = _tile(first_row, rows, column, real_column, ROWS)
        values = tl.load(x + row * channels + across, real, 0)
        standard, scale, activation_input = _normalise(values, moments, weight, bias, column, real_column, channels)
        if BACKWARD:
            term = _through_silu(tl.load(grad + row * grad_stride + across, real, 0), activation_input)
            mean, slope = _row(totals, column, real_column) / rows, _row(totals + channels, column, real_column) / rows
            result = scale * (term - mean - standard * slope)
        else:
            result = activation_input * tl.sigmoid(activation_input)
        tl.store(out + row * channels + across, result, real)


def _run(
    x: Tensor, grad: Tensor | None, moments: Tensor, weight: Tensor, bias: Tensor, norm: Any
) -> tuple[Tensor, Tensor]:
    """Run one pass, and return its map and its two sums per channel. The forward pass has no `grad`."""
    backward, channels = grad is not None, x.shape[1]
    rows = x.numel() // channels
    columns = min(max(channels & -channels, 16), 64)
    across, tiles = triton.cdiv(channels, columns), triton.cdiv(rows, TILE // columns)
    parts = min(tiles, triton.cdiv(PROGRAMS, across))
    partials, out = moments.new_empty(parts, 2, channels), torch.empty_like(x)
    totals, grad = (moments, x) if grad is None else (torch.empty_like(moments), grad)
    inputs = x, grad, grad.stride(3), moments, weight, bias
    sizes = rows, channels, backward, TILE // columns, columns
    statistics = norm.running_mean, norm.running_var, norm.momentum, norm.eps
    _partial_sums[across, parts](*inputs, partials, *sizes, num_warps=WARPS)
    _finish_sums[(triton.cdiv(channels, 8),)](
        partials, parts, totals, x, *statistics, rows, channels, backward, PROGRAMS, 8
    )
    _apply[across, min(tiles, 2 * parts)](*inputs, totals, out, *sizes, num_warps=WARPS)
    return out, totals


def _as_rows(maps: Tensor, *, dense: bool) -> Tensor:
    """Return the maps in channels-last layout. Unless `dense`, a slice of a concatenation's gradient needs no copy."""
    _, channels, height, width = maps.shape
    step = channels if dense else maps.stride(3)
    if maps.stride() == (height * width * step, 1, width * step, step):
        return maps
    return torch.empty_like(maps, memory_format=torch.channels_last).copy_(maps)


class _NormSiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: torch.nn.BatchNorm2d) -> Tensor:
        x = _as_rows(x, dense=True)
        out, moments = _run(x, None, weight.new_empty(2, len(weight)), weight, bias, norm)
        ctx.save_for_backward(x, moments, weight, bias)
        ctx.norm = norm
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        x, moments, weight, bias = ctx.saved_tensors
        x_grad, (bias_grad, weight_grad) = _run(x, _as_rows(grad, dense=False), moments, weight, bias, ctx.norm)
        return x_grad, weight_grad, bias_grad, None


class FusedNorm(torch.nn.BatchNorm2d):
    """Batch norm followed by SiLU, for training only."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.numel() == maps.shape[1]:  # The running variance would become NaN, and the run would seem to diverge.
            raise ValueError(f"Batch norm needs more than 1 value per channel when training, got {tuple(maps.shape)}")
        return _NormSiLU.apply(maps, self.weight, self.bias, self)

    def plain_forward(self, maps: Tensor) -> Tensor:
        return torch.nn.functional.silu(super().forward(maps))
