"""One network's passes over the validation images."""

from collections.abc import Sequence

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


def validation_on(lane: Lane, detector: Detector, amp: bool) -> "Validation":
    if lane.graphs(detector) and isinstance(detector, DenseDetector) and kernels_work(lane.device):
        return GraphedValidation(detector, amp, lane)
    return Validation(detector, amp)


class Validation:
    """Collects detections and losses batch by batch, in any order of images."""

    def __init__(self, detector: Detector, amp: bool) -> None:
        self._detector, self._amp = detector, amp
        self._seen: list[tuple[Tensor, Found, dict[int, Placement]]] = []

    @torch.no_grad()
    def add(self, images: Tensor, targets: Targets, placements: dict[int, Placement]) -> None:
        """`placements` is keyed by each image's position among the validation samples."""
        self._seen.append((*self._look(images, targets), placements))

    def end(self) -> tuple[Sequence[float] | None, Detections]:
        """The loss is None when the outputs overflowed, as half precision can while the norms' statistics are young."""
        losses, found, placements = zip(*self._seen, strict=True)
        self._seen.clear()
        loss = torch.stack(losses).mean(0)
        return loss.tolist() if loss.isfinite().all() else None, gather_detections(found, placements)

    def _look(self, images: Tensor, targets: Targets) -> tuple[Tensor, Found]:
        with self._precision(images):
            outputs, loss = self._forward(images, targets)
            return loss, self._detector.detect(outputs, (images.shape[2], images.shape[3]))

    def _forward(self, images: Tensor, targets: Targets) -> tuple[list[Tensor], Tensor]:
        outputs = self._detector(images)
        return outputs, self._detector.loss(outputs, targets, (images.shape[2], images.shape[3])) / len(images)

    def _precision(self, images: Tensor) -> torch.autocast:
        # A cached cast of a weight would be frozen into a graph.
        return torch.autocast(images.device.type, torch.float16, self._amp, cache_enabled=False)


class GraphedValidation(Validation):
    """A batch is one graph, NMS included, so the host waits for the GPU only at the end of a pass."""

    _detector: DenseDetector

    def __init__(self, detector: DenseDetector, amp: bool, lane: Lane) -> None:
        super().__init__(detector, amp)
        self._graphs = Graphs[tuple[Tensor, Tensor]](lane)

    def _look(self, images: Tensor, targets: Targets) -> tuple[Tensor, Found]:
        loss, found = self._graphs.run(self._look_on_device, self._look_on_device, images, targets)
        return loss.clone(), found.clone()

    def _look_on_device(self, images: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        from rsrepro.training.kernels.nms import suppress_padded

        with self._precision(images):
            outputs, loss = self._forward(images, targets)
            return loss, suppress_padded(*self._detector.decode(outputs, (images.shape[2], images.shape[3])))


def gather_detections(found: Sequence[Found], placements: Sequence[dict[int, Placement]]) -> Detections:
    """From every batch of a pass, in the samples' order and in their own pixels."""
    by_sample: dict[int, np.ndarray] = {}
    for batch, places in zip(found, placements, strict=True):
        on_host = batch.cpu() if isinstance(batch, Tensor) else batch
        by_sample |= {index: restore(rows, places[index]) for index, rows in zip(places, on_host, strict=True)}
    detections = Detections.from_rows([by_sample[index] for index in range(len(by_sample))])
    return detections.where(np.flatnonzero(detections.confidences))
