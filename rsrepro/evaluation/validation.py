"""One network's pass over the validation images."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsrepro.evaluation.inference import Placement, restore
from rsrepro.metrics.detections import Detections
from rsrepro.models.detector import Detector, Targets


class Validation:
    """Collects detections and losses batch by batch, in any order of images."""

    def __init__(self, detector: Detector, amp: bool) -> None:
        self._detector, self._amp = detector, amp
        self._found: dict[int, NDArray[np.float32]] = {}
        self._losses: list[Tensor] = []

    @torch.no_grad()
    def add(self, images: Tensor, targets: Targets, placements: dict[int, Placement]) -> None:
        """`placements` is keyed by each image's position among the validation samples."""
        size_hw = images.shape[2], images.shape[3]
        with torch.autocast(images.device.type, torch.float16, enabled=self._amp):
            outputs = self._detector(images)
            self._losses.append(self._detector.loss(outputs, targets, size_hw) / len(images))
            found = self._detector.detect(outputs, size_hw)
        for (index, placement), rows in zip(placements.items(), found, strict=True):
            self._found[index] = restore(rows, placement)

    def loss(self) -> Sequence[float] | None:
        """None when the outputs overflowed, as half precision can while the norms' statistics are young."""
        mean = torch.stack(self._losses).mean(0)
        return mean.tolist() if mean.isfinite().all() else None

    def detections(self) -> Detections:
        return Detections.from_rows([self._found[index] for index in range(len(self._found))])
