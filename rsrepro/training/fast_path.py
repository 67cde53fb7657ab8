"""Choose between the fast path and the plain one, by trying both on a real batch on the device at hand.

The fast path replays a step as one CUDA graph, with a loss of fixed shapes and with fused kernels.
"""

import copy
import gc
from typing import NamedTuple

import torch
from torch import Tensor

from rsrepro.errors import UserError
from rsrepro.models.detector import Detector, Targets
from rsrepro.training.agreement import TOLERANCE, Mismatch, check_fusing, check_graph
from rsrepro.training.cuda_graphs import CaptureFailed, CudaStream, is_out_of_memory
from rsrepro.training.fusing import fuse_for_training
from rsrepro.training.kernels import kernel_fault
from rsrepro.training.probe import graph_obstacle
from rsrepro.training.state import preserved
from rsrepro.training.validation import Validation

CHECKED_IMAGES = 2  # So few that a check in single precision needs less memory than training in half.


class TrainingPath(NamedTuple):
    """The speed-ups that a detector is trained with. The defaults are the plain path."""

    graphs: bool = False
    kernels: bool = False
    validation_graphs: bool = False
    reason: str | None = None  # A clause that says why it is less than the whole fast path.
    difference: float | None = None  # Of its gradients from an eager step's, as a share of their norm.

    def describe(self) -> str:
        """Name the path for the user, with the reason for any speed-up that is left out."""
        if not self.graphs:
            return f"the plain path: {self.reason}" if self.reason else "the plain path"
        if not self.reason:
            return "the fast path"
        layers = "fused kernels" if self.kernels else "ordinary layers"
        validation = "with" if self.validation_graphs else "without"
        return f"part of the fast path, as a graph of {layers}, and validates {validation} one: {self.reason}"


def choose_path(detector: Detector, images: Tensor, targets: Targets, amp: bool, stream: CudaStream) -> TrainingPath:
    """Probe a detector, and compare its fast path with the plain one.

    Only copies of the detector are run. On a CPU, the same code runs without a real graph.

    Args:
        detector: The detector, in training mode on the stream's device.
        images: A (batch, 3, height, width) training batch on that device. The few most crowded images are used.
        targets: The batch's objects.
        amp: Whether to compare in half precision too.
        stream: The stream to run on. Call this function inside its `queue`.

    Returns:
        The fastest path that agrees with the plain one.

    Raises:
        CaptureFailed: This process can no longer be trusted with the device.
    """
    images, targets = _most_crowded(images, targets)
    try:
        if reason := training_obstacle(detector, images, targets):
            return TrainingPath(reason=reason)
        kernels, reason = _try_kernels(detector, images)
        for fused in (True, False) if kernels else (False,):
            try:
                difference = check_graph(detector, images, targets, fuse_for_training if fused else None, amp, stream)
            except Exception as error:
                reason = _as_reason(error)
                continue
            validates = _validation_agrees(detector, images, targets, amp, stream)
            if not validates and stream.device.type == "cuda" and (fault := kernel_fault("NMS", stream.device)):
                reason = reason or _kernel_reason("NMS", fault)
            return TrainingPath(True, fused, validates, reason, difference)
        return TrainingPath(reason=reason)
    finally:
        if stream.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()


def training_obstacle(detector: Detector, images: Tensor, targets: Targets) -> str | None:
    """Run one training step on a copy of the detector, and return why it cannot be a graph, or None."""
    images, targets = _most_crowded(images, targets)
    with preserved(detector):
        trial = copy.deepcopy(detector)

        def step() -> None:
            trial.loss(trial(images), targets, (images.shape[2], images.shape[3])).sum().backward()

        try:
            with preserved(trial):
                reason = trial.use_static_loss()
            return reason or graph_obstacle(trial, step)
        except Exception as error:
            return _as_reason(error)


def take_path(detector: Detector, path: TrainingPath) -> None:
    """Prepare a detector for training on a path. Its parameters and buffers keep their names and their identity."""
    if path.graphs:
        detector.use_static_loss()
    if path.kernels:  # Without a graph, the kernels' launches would cost more than they save.
        fuse_for_training(detector)


def _try_kernels(detector: Detector, images: Tensor) -> tuple[bool, str | None]:
    """Tell whether the detector gets any fused kernel, and why one that it has a use for is left out."""
    faults: dict[str, str | None] = {}
    try:
        check_fusing(detector, images, lambda trial: faults.update(fuse_for_training(trial)))
    except Exception as error:
        return False, f"with the fused kernels, {_as_reason(error)}"
    return None in faults.values(), next((_kernel_reason(*item) for item in faults.items() if item[1]), None)


def _kernel_reason(kernel: str, fault: str | None) -> str:
    return f"Triton's kernel for {kernel} cannot be used ({fault})"


@torch.no_grad()
def _validation_agrees(detector: Detector, images: Tensor, targets: Targets, amp: bool, stream: CudaStream) -> bool:
    """Tell whether a validation batch can be a graph too, and then gives the loss that it gives without one."""
    with preserved(detector):
        trial = copy.deepcopy(detector).eval()
        trial.use_static_loss()
        validation = Validation(trial, amp, stream.with_own_memory(), graphs=True)
        try:
            if not validation.has_graphs or graph_obstacle(trial, lambda: validation.run_batch(images, targets)):
                return False
            plain, replayed = validation.run_batch(images, targets)[0], validation.replay(images, targets)[0]
            # Half precision can overflow while the norms' statistics are young, and then does so in both.
            return all(replayed[name].allclose(term, rtol=TOLERANCE, equal_nan=True) for name, term in plain.items())
        except Exception as error:
            _as_reason(error)
            return False


def _as_reason(error: Exception) -> str:
    """Describe an error in one line. Raise it if a slower path in this process would be no remedy."""
    if isinstance(error, UserError | CaptureFailed) or is_out_of_memory(error):
        raise error
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, Mismatch) else f"the fast path fails with {type(error).__name__}: {line}"


def _most_crowded(images: Tensor, targets: Targets) -> tuple[Tensor, Targets]:
    """Return the `CHECKED_IMAGES` images that have the most objects, with those objects."""
    counts = targets.image_index.bincount(minlength=len(images))
    chosen = counts.topk(min(CHECKED_IMAGES, len(images))).indices.sort().values
    image_index, class_ids, boxes = (column[torch.isin(targets.image_index, chosen)] for column in targets)
    images = images[chosen].contiguous(memory_format=torch.channels_last)
    return images, Targets(torch.searchsorted(chosen, image_index), class_ids, boxes)
