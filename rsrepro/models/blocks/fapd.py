"""Define FAPD, frequency-guided anti-alias progressive downsampling (FFR-YOLO, section 3.2)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.models._ultralytics import modules
from rsrepro.models.blocks.common import cells, channel_gate, channels_first, channels_last, pad_to_even, pool
from rsrepro.models.blocks.wavelets import Haar, LongWavelet, Wavelet


class FAPD(nn.Module):
    """A 3×3 convolution (Eq. 6), wavelet bands (7), a gate from LL on the other three (8, 9) and a 1×1 mix.

    The output is `widen` times the replaced convolution's width. The text implies 1, which falls short of the published
    size. Two readings reach it: a width of 4, or a width of 1 with `final_conv`, a 3×3 convolution that the text does
    not mention. The gate's ratio of 4, and the norm and SiLU after the mix, are inferred.
    """

    def __init__(
        self, in_channels: int, out_channels: int, wavelet: Wavelet = "haar", widen: int = 4, final_conv: bool = False
    ) -> None:
        super().__init__()
        width = out_channels * widen
        self.pre = modules.Conv(in_channels, in_channels, 3)
        self.mix = GatedBandMix(in_channels, width, wavelet)
        self.final = modules.Conv(width, width, 3) if final_conv else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.final(self.mix(pad_to_even(self.pre(x))))


class GatedBandMix(modules.Conv):
    """A wavelet transform, a gate on its three detail bands, and a 1×1 convolution with norm and SiLU.

    The paper also interleaves the bands. That only permutes the columns of a dense kernel, so it is left out.
    """

    foldable = True

    def __init__(self, in_channels: int, out_channels: int, wavelet: Wavelet) -> None:
        super().__init__(4 * in_channels, out_channels)
        self.transform = Haar(in_channels) if wavelet == "haar" else LongWavelet(in_channels, wavelet)
        self.gate = channel_gate(in_channels, max(in_channels // 4, 1), 3 * in_channels)

    def forward(self, x: Tensor) -> Tensor:
        # Gate whichever is smaller: each image's kernel, or its bands.
        if isinstance(self.transform, Haar) and x.shape[2] * x.shape[3] > 4 * self.conv.out_channels:
            mixed = self._gate_kernel(x, self.transform.pattern)
        else:
            mixed = self._gate_bands(x)
        return self.act(self.bn(mixed))

    def plain_macs(self, x: Tensor) -> int:
        gate = sum(layer.weight.numel() for layer in self.gate.modules() if isinstance(layer, nn.Linear))
        return x.numel() * (self.transform.taps**2 + self.conv.out_channels) + len(x) * gate

    def _gains(self, pooled_ll: Tensor) -> Tensor:
        """Return the gains (batch, channels, bands), with 1 for LL."""
        return F.pad(self.gate(pooled_ll).unflatten(1, (3, -1)).transpose(1, 2), (1, 0), value=1.0)

    def _gate_bands(self, x: Tensor) -> Tensor:
        bands = channels_last(self.transform(x))
        gains = self._gains(pool(bands)[:, 0, 0, ::4])
        return self.conv(channels_first(bands * gains.flatten(1)[:, None, None]))

    def _gate_kernel(self, x: Tensor, haar: Tensor) -> Tensor:
        """Apply the transform, the gate and the mix as one 2×2 kernel of stride 2 for each image, forming no band."""
        batch, channels, height, width = x.shape
        pixels = cells(x).reshape(batch, -1, 4 * channels)
        gains = self._gains(2 * pool(pixels)[:, 0].unflatten(1, (4, channels)).mean(1))
        weight = self.conv.weight.reshape(-1, channels, 4)
        kernels = torch.einsum("ncbp,ocb->npco", gains[..., None] * haar, weight).flatten(1, 2)
        mixed = torch.bmm(pixels, kernels)
        if self.conv.bias is not None:  # After fusing.
            mixed = mixed + self.conv.bias.to(mixed.dtype)
        return channels_first(mixed.unflatten(1, (height // 2, width // 2)))
