"""Define RDLGF, recalibrated dual-branch local-global fusion (FFR-YOLO, section 3.3)."""

import torch
from torch import Tensor, nn

from rsrepro.models._ultralytics import modules
from rsrepro.models.blocks.common import channel_gate, channels_first, channels_last, match_width, pool


class RDLGF(nn.Module):
    """A recalibration of both maps (Eqs. 10, 11), then a blend of them by a spatial times a channel gate (12, 13).

    The hidden width of a quarter and the depthwise kernel of 3 are inferred. The paper's two maps are equally wide.
    Where they are not, as in YOLO11, a 1×1 convolution first brings the backbone's map to the neck's width.
    """

    def __init__(self, backbone_channels: int, neck_channels: int) -> None:
        super().__init__()
        width, hidden = neck_channels, max(neck_channels // 4, 1)
        self.align = match_width(backbone_channels, width)
        self.recalibrate = channel_gate(2 * width, hidden, 2 * width)
        self.guide = modules.Conv(2 * width, width)
        self.local = nn.Sequential(modules.Conv(width, hidden), modules.DWConv(hidden, hidden, 3))
        self.spatial_gate = nn.Sequential(nn.Linear(hidden, 1), nn.Sigmoid())
        self.channel_gate = channel_gate(width, hidden, width)
        self.refine = nn.Sequential(modules.DWConv(width, width, 3), modules.Conv(width, width))

    def forward(self, backbone: Tensor, neck: Tensor) -> Tensor:
        both = channels_last(torch.cat([self.align(backbone), neck], 1))
        both = both * (1 + self.recalibrate(pool(both)))
        guide = self.guide(channels_first(both))
        spatial = self.spatial_gate(channels_last(self.local(guide)))
        channel = self.channel_gate(pool(channels_last(guide)))
        backbone, neck = both.chunk(2, 3)
        return self.refine(channels_first(torch.lerp(neck, backbone, (spatial * channel).to(both.dtype))))
