"""A step's forward pass, loss and backward pass: run plainly, or replayed as one CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from rsrepro.models.detector import Detector, Targets
from rsrepro.training.lanes import Lane

FEWEST_OBJECT_SLOTS = 128


class PlainPasses:
    """Each call adds the scaled loss's gradient to the parameters' `grad`, and returns the loss terms."""

    def __init__(self, detector: Detector, scaler: torch.amp.GradScaler) -> None:
        self._detector, self._scaler = detector, scaler
        self._parameters = [parameter for parameter in detector.parameters() if parameter.requires_grad]

    def __call__(self, images: Tensor, targets: Targets) -> Tensor:
        return self._accumulate(images, targets)

    def _accumulate(self, images: Tensor, targets: Targets) -> Tensor:
        terms, gradients = self._differentiate(images, targets)
        # Adding all in one launch needs each to be laid out like its parameter.
        gradients = [
            g.contiguous(memory_format=torch.channels_last) if g.ndim == 4 else g.contiguous() for g in gradients
        ]
        torch._foreach_add_([parameter.grad for parameter in self._parameters], gradients)  # type: ignore[misc, arg-type]
        return terms

    def _differentiate(self, images: Tensor, targets: Targets) -> tuple[Tensor, Sequence[Tensor]]:
        # A cached cast of a weight would be frozen into a graph.
        with torch.autocast(images.device.type, torch.float16, self._scaler.is_enabled(), cache_enabled=False):
            terms = self._detector.loss(self._detector(images), targets, (images.shape[2], images.shape[3]))
        gradients = torch.autograd.grad(self._scaler.scale(terms.sum()), self._parameters, materialize_grads=True)
        return terms.detach(), gradients


class GraphedPasses(PlainPasses):
    """One launch in place of thousands. Objects are padded to a power of two, so a few graphs serve all batches."""

    def __init__(self, detector: Detector, scaler: torch.amp.GradScaler, lane: Lane) -> None:
        super().__init__(detector, scaler)
        self._lane = lane
        self._images: dict[torch.Size, Tensor] = {}
        self._graphs: dict[tuple[torch.Size, int], tuple[Targets, Callable[[], Tensor]]] = {}

    def __call__(self, images: Tensor, targets: Targets) -> Tensor:
        if images.shape not in self._images:
            self._rehearse(images, targets)
            self._images[images.shape] = torch.empty_like(images)
        slots = max(1 << (len(targets.class_ids) - 1).bit_length(), FEWEST_OBJECT_SLOTS)
        padded, key = targets.padded(slots), (images.shape, slots)
        if key not in self._graphs:
            self._graphs[key] = padded, self._lane.record(partial(self._accumulate, self._images[images.shape], padded))
        held_targets, replay = self._graphs[key]
        for held, new in zip((self._images[images.shape], *held_targets), (images, *padded), strict=True):
            held.copy_(new)
        return replay()

    def _rehearse(self, images: Tensor, targets: Targets) -> None:
        """Let the libraries set themselves up, which they may not do in a capture, and leave the network as it was."""
        buffers = list(self._detector.buffers())
        before = [buffer.clone() for buffer in buffers]
        self._differentiate(images, targets.padded(len(targets.class_ids) + 1))
        for buffer, value in zip(buffers, before, strict=True):
            buffer.copy_(value)
        torch.cuda.empty_cache()  # A graph cannot use the memory that this pass left in the cache.
