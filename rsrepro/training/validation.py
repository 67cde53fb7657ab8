"""Run a network over the validation or test images, and collect its losses and detections."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rsrepro.datasets.record import Pixels, Sample
from rsrepro.metrics.detections import Detections
from rsrepro.models.detector import DenseDetector, Detector, LossTerms, Targets, place
from rsrepro.models.inference import LetterboxParams, restore
from rsrepro.models.yolo import YoloDetector
from rsrepro.models.yolo_loss import scaled
from rsrepro.studies.recipe import Recipe
from rsrepro.training.batches import EvaluationBatches
from rsrepro.training.cuda_graphs import CudaStream, Graphs
from rsrepro.training.images import ImageCache
from rsrepro.training.kernels import kernel_fault
from rsrepro.training.losses import LossSums
from rsrepro.training.state import preserved, state_containers
from rsrepro.utils import OnProgress, silent

NMS_KERNEL_MAX_DET = 2048  # The kernel holds an image's detections in registers.

BatchDetections = Tensor | list[Tensor]
"""Each image's detections as rows of box, confidence and class. Rows of zero confidence are padding."""

_Batch = tuple[LossTerms, BatchDetections, dict[int, LetterboxParams]]


class Validation:
    """A detector's losses and detections, collected batch by batch. The detector is left as it was.

    With `graphs`, a batch is one CUDA graph where NMS allows, and the host then waits only at the end of a pass.
    """

    def __init__(self, detector: Detector, amp: bool, stream: CudaStream, *, graphs: bool = False) -> None:
        self._detector, self._amp = detector, amp
        self._has_own_code = bool(state_containers(detector))
        self._end2end = isinstance(detector, YoloDetector) and detector.end2end
        self._nms_kernel = not self._end2end and _can_use_nms_kernel(detector, stream.device)
        self.has_graphs = graphs and (self._nms_kernel or self._end2end)
        self._graphs = Graphs[tuple[LossTerms, Any]](stream)
        self._passes: dict[str, list[_Batch]] = defaultdict(list)

    @torch.no_grad()
    def add(self, images: Tensor, targets: Targets, placements: dict[int, LetterboxParams], name: str = "val") -> None:
        """Add a batch to the pass of that name. `placements` is keyed by each image's position among the samples."""
        if self.has_graphs:
            loss, found = self.replay(images, targets)
        else:
            with preserved(self._detector) if self._has_own_code else nullcontext():
                loss, found = self.run_batch(images, targets)
        self._passes[name].append((loss, found, placements))

    def end(self, name: str = "val") -> tuple[dict[str, float] | None, Detections]:
        """Return a pass's mean loss terms and its detections. The terms are None if half precision overflowed."""
        losses, found, placements = zip(*self._passes.pop(name), strict=True)
        sums = LossSums()
        for terms in losses:
            sums.add(terms)
        return sums.means(len(losses)) if sums.is_finite() else None, gather_detections(found, placements)

    def replay(self, images: Tensor, targets: Targets) -> tuple[LossTerms, BatchDetections]:
        """Do what `run_batch` does, as a CUDA graph."""
        loss, found = self._graphs.run(self.run_batch, self.run_batch, images, targets)
        return {name: term.clone() for name, term in loss.items()}, found.clone()

    def run_batch(self, images: Tensor, targets: Targets | None) -> tuple[LossTerms, BatchDetections]:
        """Return a batch's loss terms, of which there are none without targets, and its detections."""
        detector, size_hw = self._detector, (images.shape[2], images.shape[3])
        # A cached cast of a weight would be frozen into a graph.
        with torch.autocast(images.device.type, torch.float16, self._amp, cache_enabled=False):
            outputs = detector(images)
            loss = {} if targets is None else scaled(detector.loss_terms(outputs, targets, size_hw), 1 / len(images))
            if self._end2end:
                return loss, cast(YoloDetector, detector).select(outputs, size_hw)
            if not self._nms_kernel:
                return loss, detector.detect(outputs, size_hw)
            from rsrepro.training.kernels.nms import nms_padded

            return loss, nms_padded(*cast(DenseDetector, detector).decode(outputs, size_hw), detector.max_det)


def _can_use_nms_kernel(detector: Detector, device: torch.device) -> bool:
    has_usual_nms = type(detector).detect in (DenseDetector.detect, YoloDetector.detect) and not detector.oriented
    fits = has_usual_nms and detector.max_det <= NMS_KERNEL_MAX_DET
    return fits and device.type == "cuda" and not kernel_fault("NMS", device)


@torch.no_grad()
def detect_samples(
    detector: Detector,
    root: Path,
    samples: Sequence[Sample],
    recipe: Recipe,
    pixels: Pixels | None,
    device: torch.device,
    on_progress: OnProgress = silent,
) -> Detections:
    """Detect objects exactly as a run of this recipe does in its validation and test subsets.

    Args:
        detector: It is moved to the device and put in evaluation mode.
        root: The folder that the samples' paths are relative to.
        samples: The images.
        recipe: Gives the image size, the batch size and the precision.
        pixels: How to read the images' bands, or None for ordinary images.
        device: Where to run.
        on_progress: Called after each batch.

    Returns:
        The detections, in each image's own pixels.
    """
    batches = EvaluationBatches(ImageCache(root, samples, pixels, recipe.imgsz), recipe.batch)
    detector, stream = place(detector, device).eval(), CudaStream(device)
    found, placements = [], []
    with stream.queue():  # Triton launches on the current GPU, wherever the tensors are, and this makes it ours.
        validation = Validation(detector, recipe.amp and device.type == "cuda", stream)
        for number in range(len(batches)):
            batch = batches[number]
            with preserved(detector):
                found.append(validation.run_batch(batch.on(device)[0], None)[1])
            placements.append(batch.placements)
            on_progress("Detecting", sum(map(len, placements)), len(samples))
        return gather_detections(found, placements)


def gather_detections(found: Sequence[BatchDetections], placements: Sequence[dict[int, LetterboxParams]]) -> Detections:
    """Join every batch of a pass, in the samples' order and in their own pixels."""
    by_sample: dict[int, np.ndarray] = {}
    for batch, places in zip(found, placements, strict=True):
        on_host = batch.cpu() if isinstance(batch, Tensor) else batch
        by_sample |= {index: restore(rows, places[index]) for index, rows in zip(places, on_host, strict=True)}
    detections = Detections.from_rows([by_sample[index] for index in range(len(by_sample))])
    return detections.where(np.flatnonzero(detections.confidences))
