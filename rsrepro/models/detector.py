"""Define what the training engine needs from any kind of detector."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsrepro.catalog.user_code import is_framework
from rsrepro.models.nms import nms
from rsrepro.utils import MAX_DETECTIONS

SizeHW = tuple[int, int]

LossTerms = dict[str, Tensor]
"""Scalars, by names such as "box" and "class". Training minimises their sum. A batch need not have every term."""


class Targets(NamedTuple):
    """A batch's objects, ordered by image. There may be none."""

    image_index: Tensor
    class_ids: Tensor
    boxes: Tensor  # In the input's pixels: x1, y1, x2, y2, or if oriented cx, cy, w, h and the angle in radians.

    def padded(self, count: int) -> "Targets":
        """Add objects far outside the first image, where no anchor can be assigned to them."""
        missing = count - len(self.class_ids)
        return Targets(
            F.pad(self.image_index, (0, missing)),
            F.pad(self.class_ids, (0, missing)),
            F.pad(self.boxes, (0, 0, 0, missing), value=-64),
        )


class NumberedLayer(NamedTuple):
    """A layer of a model YAML, or one that a module has added."""

    number: str  # The YAML's own. The layers that were added after layer 9 are 9a, 9b and so on.
    inputs: tuple[str, ...]  # The numbers of the layers that it reads, or "image".
    module: nn.Module
    is_replaced: bool = False  # A module has taken the place of the YAML's layer.


class Detector(nn.Module, ABC):
    """A network with its loss and decoder. In built-in ones, training changes only parameters and buffers, in place."""

    max_det: int = MAX_DETECTIONS  # For each image.
    oriented: bool = False
    imgsz: int = 640  # The run's. A user's layer need not work at any other.
    unmerged: tuple[str, ...] = ()  # Once fused: the classes whose own merging failed or changed their output.
    frozen_norms: tuple[nn.Module, ...] = ()  # They keep their statistics in training.

    @abstractmethod
    def forward(self, images: Tensor) -> list[Tensor]:
        """Return raw outputs for (batch, 3, height, width) RGB images in [0, 1], whose sides are multiples of 32."""

    @abstractmethod
    def loss_terms(self, outputs: Sequence[Tensor], targets: Targets, size_hw: SizeHW) -> LossTerms:
        """Return any number of named terms, scaled by the batch size. Also called in evaluation mode."""

    def loss(self, outputs: Sequence[Tensor], targets: Targets, size_hw: SizeHW) -> Tensor:
        """Return the terms as one vector, without their names."""
        return torch.stack(list(self.loss_terms(outputs, targets, size_hw).values()))

    @abstractmethod
    def detect(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> list[Tensor]:
        """Return each image's rows of box (as in `Targets`), confidence and class, most confident first."""

    def run_network(self, images: Tensor) -> object:
        """Run every layer that detecting needs, without the last NMS. This is what is counted and timed."""
        return self(images)

    def numbered_layers(self) -> list[NumberedLayer]:
        """List the layers, with the head last. A network that is not made from a model YAML has none."""
        return []

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self.frozen_norms:
            norm.eval()
        return self

    def fit_to_boxes(self, sizes_wh: Tensor) -> None:
        """See the training boxes, in input pixels, before the first step. Anchor-based heads refit here."""

    def begin_epoch(self, epoch: int) -> None:
        """Prepare for an epoch, counted from 0. It is also called on resuming within one."""

    def use_static_loss(self) -> str | None:
        """Switch to a loss whose shapes are fixed and that ignores `Targets.padded`, or return why there is none."""
        return "its loss has shapes that depend on the objects"


def is_known(module: nn.Module) -> bool:
    """Tell whether a layer's class is the framework's. Any other may keep state outside its state dict."""
    return is_framework(type(module).__module__)


def lay_out_kernels(module: nn.Module, layout: torch.memory_format) -> None:
    """Give 4-D parameters a memory layout, except in layers that set `needs_contiguous`."""
    if not getattr(module, "needs_contiguous", False):
        for kernel in module.parameters(recurse=False):  # Module.to would also try 5-D parameters, and fail.
            if not nn.parameter.is_lazy(kernel) and kernel.ndim == 4:
                kernel.data = kernel.data.to(memory_format=layout)
        for child in module.children():
            lay_out_kernels(child, layout)


def place(detector: Detector, device: torch.device) -> Detector:
    """Move a detector to a device, with its kernels channels-last like the input, so that no call converts them."""
    lay_out_kernels(detector.to(device), torch.channels_last)
    for module in detector.modules():  # A user's code may keep tensors in plain attributes, which `to` leaves behind.
        if not is_known(module):
            vars(module).update({name: x.to(device) for name, x in vars(module).items() if type(x) is Tensor})
    return detector


class DenseDetector(Detector):
    """A detector that scores every class for each of a fixed set of boxes."""

    @abstractmethod
    def decode(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> tuple[Tensor, Tensor]:
        """Return single-precision boxes (batch, n, 4 or 5) as in `Targets`, and probabilities (batch, n, classes)."""

    def detect(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> list[Tensor]:
        return nms(*self.decode(outputs, size_hw), self.max_det)
