"""Define FFCA-YOLO as its authors released it (Zhang et al., 2024)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.models._ultralytics import modules, torch_utils
from rsrepro.models.blocks.box_losses import wasserstein_similarity
from rsrepro.models.blocks.common import channels_first, channels_last, sppf, upsample
from rsrepro.models.comparisons.anchors import AnchorDetector, AnchorHead
from rsrepro.studies.recipe import Recipe

HEAD_CHANNELS = (96, 192, 384)
WASSERSTEIN_SCALE_CELLS = 12.8


class Fem(nn.Module):
    """Feature enhancement: a plain path and two dilated ones, added at a tenth to a projection of the input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        unit = channels // 8
        relu = nn.ReLU(inplace=True)
        plain = nn.Sequential(
            modules.Conv(channels, 2 * unit, act=relu), modules.Conv(2 * unit, 2 * unit, 3, act=False)
        )
        dilated = [
            nn.Sequential(
                modules.Conv(channels, unit, act=relu),
                modules.Conv(unit, 3 * unit // 2, strip, act=relu),
                modules.Conv(3 * unit // 2, 2 * unit, strip[::-1], act=relu),
                modules.Conv(2 * unit, 2 * unit, 3, d=5, act=False),
            )
            for strip in ((1, 3), (3, 1))
        ]
        self.paths = nn.ModuleList([plain, *dilated])
        self.mix = modules.Conv(6 * unit, channels, act=False)
        self.bypass = modules.Conv(channels, channels, act=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.bypass(x).add(self.mix(torch.cat([path(x) for path in self.paths], 1)), alpha=0.1).relu()


class Ffm(nn.Module):
    """Feature fusion: a concatenation with a learned share for each channel, then a C3.

    The released code reshapes without transposing, so its shares cycle along memory. We follow the evident intent.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(in_channels, 1, 1))
        self.block = modules.C3(in_channels, out_channels, 2, shortcut=False)

    def forward(self, *maps: Tensor) -> Tensor:
        joined = torch.cat(maps, 1)
        return self.block(joined * (self.weight / (self.weight.sum() + 1e-4)).to(joined.dtype))


class Scam(nn.Module):
    """Spatial context: one vector that sums up the map is added to each position, under a gate."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.value, self.key = modules.Conv(channels, channels), modules.Conv(channels, 1)
        self.context = nn.Linear(channels, channels, bias=False)
        self.gate = modules.Conv(2, 1)

    def forward(self, x: Tensor) -> Tensor:
        values = channels_last(self.value(x)).flatten(1, 2)
        context = F.silu(self.context(self.key(x).flatten(2).softmax(2) @ values))
        channel_shares = torch.stack([x.mean((2, 3)), x.amax((2, 3))], 2).softmax(1)
        gate = self.gate(channels_first((values @ channel_shares).unflatten(1, x.shape[2:]))).sigmoid()
        return x + channels_first(channels_last(gate) * context[:, None])


class FfcaYolo(AnchorDetector):
    """A YOLOv5 with levels at strides 4, 8 and 16, and with FEM, FFM and SCAM in its neck."""

    def __init__(self, num_classes: int, recipe: Recipe) -> None:
        super().__init__(AnchorHead(HEAD_CHANNELS, (4, 8, 16), num_classes), recipe.imgsz)
        self.stage2 = nn.Sequential(modules.Conv(3, 48, 6, 2, 2), modules.Conv(48, 96, 3, 2), modules.C3(96, 96, 4))
        self.stage3 = nn.Sequential(modules.Conv(96, 192, 3, 2), modules.C3(192, 192, 4))
        self.stage4 = nn.Sequential(modules.Conv(192, 384, 3, 2), modules.C3(384, 384, 6), sppf(384, 384))
        self.enhance2, self.enhance3 = Fem(96), Fem(192)
        self.lateral4, self.top_down3, self.lateral3 = modules.Conv(384, 192), Ffm(384, 192), modules.Conv(192, 96)
        self.out2, self.out3, self.out4 = Ffm(192, 96), Ffm(384, 192), Ffm(384, 384)
        self.down2, self.down3 = modules.Conv(96, 96, 3, 2), modules.Conv(192, 192, 3, 2)
        self.attend = nn.ModuleList(map(Scam, HEAD_CHANNELS))
        torch_utils.initialize_weights(self)

    def features(self, images: Tensor) -> list[Tensor]:
        b2 = self.stage2(images)
        b3 = self.stage3(b2)
        enhanced3, lateral4 = self.enhance3(b3), self.lateral4(self.stage4(b3))
        lateral3 = self.lateral3(self.top_down3(upsample(lateral4), enhanced3))
        p2 = self.out2(upsample(lateral3), self.enhance2(b2))
        p3 = self.out3(self.down2(p2), enhanced3, lateral3)
        p4 = self.out4(self.down3(p3), lateral4)
        return [attend(x) for attend, x in zip(self.attend, (p2, p3, p4), strict=True)]

    def box_error(self, ciou: Tensor, predicted_xywh: Tensor, wanted_xywh: Tensor) -> Tensor:
        """Mix half CIoU with half the normalised Wasserstein distance between the boxes as Gaussians."""
        centre_error, size_error = (predicted_xywh - wanted_xywh).chunk(2, 1)
        return 1 - (ciou + wasserstein_similarity(centre_error, size_error, WASSERSTEIN_SCALE_CELLS)) / 2
