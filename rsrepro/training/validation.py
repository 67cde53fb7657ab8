"""One network's passes over the validation images."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rsrepro.evaluation.inference import Placement, restore
from rsrepro.metrics.detections import Detections
from rsrepro.models.detector import DenseDetector, Detector, Targets
from rsrepro.training.graphs import Graphs
from rsrepro.training.kernels import kernels_work
from rsrepro.training.lanes import Lane

Found = Tensor | list[Tensor]
"""Each image's rows, where those of zero confidence are padding."""


class Validation:
    """Collects detections and losses batch by batch, in any order of images.

    On a GPU, a batch is one graph where the detector allows, and the host then waits only at the end of a pass.
    """

    def __init__(self, detector: Detector, amp: bool, lane: Lane) -> None:
        self._detector, self._amp = detector, amp
        plain_nms = type(detector).detect is DenseDetector.detect
        self._nms_on_gpu = plain_nms and lane.device.type == "cuda" and kernels_work(lane.device)
        self._graphs = Graphs[tuple[Tensor, Any]](lane) if self._nms_on_gpu and detector.graphable else None
        self._seen: list[tuple[Tensor, Found, dict[int, Placement]]] = []

    @torch.no_grad()
    def add(self, images: Tensor, targets: Targets, placements: dict[int, Placement]) -> None:
        """`placements` is keyed by each image's position among the validation samples."""
        if self._graphs is None:
            loss, found = self._look(images, targets)
        else:
            loss, found = (held.clone() for held in self._graphs.run(self._look, self._look, images, targets))
        self._seen.append((loss, found, placements))

    def end(self) -> tuple[Sequence[float] | None, Detections]:
        """The loss is None when the outputs overflowed, as half precision can while the norms' statistics are young."""
        losses, found, placements = zip(*self._seen, strict=True)
        self._seen.clear()
        loss = torch.stack(losses).mean(0)
        return loss.tolist() if loss.isfinite().all() else None, gather_detections(found, placements)

    def _look(self, images: Tensor, targets: Targets) -> tuple[Tensor, Found]:
        size_hw = images.shape[2], images.shape[3]
        # A cached cast of a weight would be frozen into a graph.
        with torch.autocast(images.device.type, torch.float16, self._amp, cache_enabled=False):
            outputs = self._detector(images)
            loss = self._detector.loss(outputs, targets, size_hw) / len(images)
            if not self._nms_on_gpu:
                return loss, self._detector.detect(outputs, size_hw)
            from rsrepro.training.kernels.nms import suppress_padded

            return loss, suppress_padded(*cast(DenseDetector, self._detector).decode(outputs, size_hw))


def gather_detections(found: Sequence[Found], placements: Sequence[dict[int, Placement]]) -> Detections:
    """From every batch of a pass, in the samples' order and in their own pixels."""
    by_sample: dict[int, np.ndarray] = {}
    for batch, places in zip(found, placements, strict=True):
        on_host = batch.cpu() if isinstance(batch, Tensor) else batch
        by_sample |= {index: restore(rows, places[index]) for index, rows in zip(places, on_host, strict=True)}
    detections = Detections.from_rows([by_sample[index] for index in range(len(by_sample))])
    return detections.where(np.flatnonzero(detections.confidences))
