"""What the engine needs from any kind of detector."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsrepro.models.nms import suppress

SizeHW = tuple[int, int]


class Targets(NamedTuple):
    """A batch's objects, ordered by image. There may be none."""

    image_index: Tensor
    class_ids: Tensor
    boxes_xyxy: Tensor  # Pixels of the network's input.

    def padded(self, count: int) -> "Targets":
        """With objects added far outside the first image, where no anchor can be assigned to them."""
        missing = count - len(self.class_ids)
        return Targets(
            F.pad(self.image_index, (0, missing)),
            F.pad(self.class_ids, (0, missing)),
            F.pad(self.boxes_xyxy, (0, 0, 0, missing), value=-64),
        )


class Detector(nn.Module, ABC):
    """Everything that training changes is a parameter or a buffer updated in place, so that resuming is exact."""

    graphable: bool = True
    """Whether `forward`, `loss` and `decode` can be a CUDA graph: no shape depends on a tensor's values, nothing is
    drawn at random, read by the host or copied from it, and `Targets.padded` changes nothing."""

    @abstractmethod
    def forward(self, images: Tensor) -> list[Tensor]:
        """RGB in [0, 1], with sides that are multiples of 32, to raw outputs of the same form in both modes."""

    @abstractmethod
    def loss(self, outputs: Sequence[Tensor], targets: Targets, size_hw: SizeHW) -> Tensor:
        """Box, class and a third term, scaled by the batch size. Also called in evaluation mode."""

    @abstractmethod
    def detect(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> list[Tensor]:
        """Per image, rows of x1, y1, x2, y2, confidence and class, most confident first."""

    def fit_to_boxes(self, sizes_wh: Tensor) -> None:
        """See the training boxes, in input pixels, before the first step. Anchor-based heads refit here."""

    def begin_epoch(self, epoch: int) -> None:
        """Called before the first step of each epoch (from 0), and on resuming within one."""


def place(detector: Detector, device: torch.device) -> Detector:
    """On the device, with kernels in the channels-last layout of the input, so that no call has to convert them."""
    # Module.to would also try 5-D parameters, and fail.
    for kernel in (parameter for parameter in detector.to(device).parameters() if parameter.ndim == 4):
        kernel.data = kernel.data.to(memory_format=torch.channels_last)
    return detector


class DenseDetector(Detector):
    """A detector that scores every class for each of a fixed set of boxes."""

    @abstractmethod
    def decode(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> tuple[Tensor, Tensor]:
        """Single-precision boxes (batch, n, 4) as xyxy input pixels, and class probabilities (batch, n, classes)."""

    def detect(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> list[Tensor]:
        return suppress(*self.decode(outputs, size_hw))
