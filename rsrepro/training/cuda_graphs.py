"""Run a step's forward pass, loss and backward pass eagerly, or replay them as one CUDA graph on a stream."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rsrepro.errors import UserError
from rsrepro.models.detector import Detector, LossTerms, Targets

MIN_PADDED_OBJECTS = 128

Output = TypeVar("Output")
Work = Callable[[Tensor, Targets], Output]


class CaptureFailed(Exception):
    """A graph could not be captured. That can leave torch's allocator capturing for good, so the process must end."""


def is_out_of_memory(error: Exception) -> bool:
    """Tell whether memory ran out. The text counts too, since cuDNN, cuBLAS and the CPU raise no special type."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


class CudaStream:
    """A CUDA stream with a memory pool for its graphs. Users know it as a lane.

    Runs on different streams overlap, and runs on one stream take turns in the same memory. On a CPU, work simply runs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._cuda_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._graphs: list[torch.cuda.CUDAGraph] = []  # The pool lives only as long as a graph that uses it.
        self._input_buffer = torch.empty(0)

    def seed(self, value: int) -> None:
        """Seed Python's, NumPy's and torch's generators, so that no run's draws depend on another's."""
        random.seed(value)
        np.random.seed(value % 2**32)
        torch.default_generator.manual_seed(value)  # `torch.manual_seed` takes a millisecond over other devices.
        if self._cuda_stream is not None:
            torch.cuda.manual_seed(value)

    def with_own_memory(self) -> "CudaStream":
        """Return the same stream with a new memory pool, which is freed when the returned object is dropped.

        Use it only before the stream has graphs of its own. Freeing a graph frees the cuBLAS workspace that they share.
        """
        twin = copy.copy(self)
        twin._pool = None if self._cuda_stream is None else torch.cuda.graph_pool_handle()
        twin._graphs, twin._input_buffer = [], torch.empty(0)
        return twin

    @contextmanager
    def queue(self, *inputs: Tensor) -> Iterator[None]:
        """Run the block's GPU work on this stream, after the work that made `inputs`."""
        if self._cuda_stream is None:
            yield
            return
        self._cuda_stream.wait_stream(torch.cuda.current_stream(self.device))
        for tensor in inputs:
            tensor.record_stream(self._cuda_stream)
        with torch.cuda.stream(self._cuda_stream):
            yield

    def input_buffer(self, like: Tensor) -> Tensor:
        """Return a buffer for a graph's input. The stream's graphs share it, so fill it just before each replay."""
        if self._input_buffer.numel() < like.numel():
            self._input_buffer = like.new_empty(like.numel())
        return self._input_buffer.as_strided(like.shape, like.stride())

    def capture_graph(self, work: Callable[[], Output]) -> Callable[[], Output]:
        """Capture `work` without running it, and return a function that replays it."""
        if self._cuda_stream is None:
            return work
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        # Thread-local, because the loader's thread pins memory meanwhile.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()

        def replay() -> Output:
            graph.replay()
            return result

        return replay


class Graphs(Generic[Output]):
    """The CUDA graphs of one function: one for each shape of images and each padded number of objects."""

    def __init__(self, stream: CudaStream) -> None:
        self._stream = stream
        self._images: dict[torch.Size, Tensor] = {}
        self._graphs: dict[tuple[torch.Size, int], tuple[Targets, Callable[[], Output]]] = {}

    def run(self, work: Work[Output], warmup: Work[object], images: Tensor, targets: Targets) -> Output:
        """Replay `work` on a batch, and capture it first if the batch's shapes are new.

        Neither function is kept, since a cycle of references would keep the GPU's memory too.

        Args:
            work: Takes images and targets. The objects are padded to a power of two, so that few graphs are needed.
            warmup: Does the same work but changes nothing. It lets the libraries set themselves up for a new shape,
                which they may not do during a capture.
            images: (batch, 3, height, width), on the stream's device.
            targets: The batch's objects.

        Returns:
            The output of `work`, which is valid only until the stream's next replay.
        """
        self.warm_up(warmup, images, targets)
        padded = _padded(targets)
        key = images.shape, len(padded.class_ids)
        if key not in self._graphs:
            try:
                captured = self._stream.capture_graph(partial(work, self._images[images.shape], padded))
            except Exception as error:
                if isinstance(error, UserError) or is_out_of_memory(error):
                    raise
                line = str(error).strip().partition("\n")[0]
                raise CaptureFailed(f"its graph could not be captured ({type(error).__name__}: {line})") from error
            self._graphs[key] = padded, captured
        held_targets, replay = self._graphs[key]
        for held, new in zip((self._images[images.shape], *held_targets), (images, *padded), strict=True):
            held.copy_(new)
        return replay()

    def warm_up(self, warmup: Work[object], images: Tensor, targets: Targets) -> None:
        """Run `warmup` on a batch, unless one with images of this shape was seen."""
        if images.shape not in self._images:
            warmup(images, _padded(targets))
            torch.cuda.empty_cache()  # A graph cannot use the memory that the warm-up left in the cache.
            self._images[images.shape] = self._stream.input_buffer(images)


def _padded(targets: Targets) -> Targets:
    return targets.padded(max(1 << (len(targets.class_ids) - 1).bit_length(), MIN_PADDED_OBJECTS))


class PointwiseByOneDnn(TorchFunctionMode):
    """A mode that sends 1×1 convolutions on a CPU to oneDNN, which saves about an eighth of a step.

    With one thread and fewer than 16 images, torch picks a routine that is half as fast, unless the kernel is dilated.
    A dilation changes nothing in a 1×1 kernel.
    """

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) == 7 and args[1].shape[2:] == (1, 1):  # As nn.Conv2d calls it.
            images, weight, bias, stride, padding, _dilation, groups = args
            return func(images, weight, bias, stride, padding, 2, groups)
        return func(*args, **(kwargs or {}))


class PlainStep:
    """An eager step. A call adds the scaled loss's gradient to each `grad`, and returns the loss terms."""

    def __init__(self, detector: Detector, scaler: torch.amp.GradScaler) -> None:
        self._detector, self._scaler = detector, scaler
        self._parameters = [parameter for parameter in detector.parameters() if parameter.requires_grad]

    def __call__(self, images: Tensor, targets: Targets) -> LossTerms:
        return self._accumulate(images, targets)

    def warm_up(self, images: Tensor, targets: Targets) -> None:
        """Prepare for batches of this shape, and change nothing. An eager step needs no preparation."""

    def _accumulate(self, images: Tensor, targets: Targets) -> LossTerms:
        terms, gradients = self._differentiate(images, targets)
        # Adding all in one launch needs each to be laid out like its parameter.
        gradients = [
            g.contiguous(memory_format=torch.channels_last) if g.ndim == 4 else g.contiguous() for g in gradients
        ]
        torch._foreach_add_([parameter.grad for parameter in self._parameters], gradients)  # type: ignore[misc, arg-type]
        return terms

    def _differentiate(self, images: Tensor, targets: Targets) -> tuple[LossTerms, Sequence[Tensor]]:
        # A cached cast of a weight would be frozen into a graph.
        with torch.autocast(images.device.type, torch.float16, self._scaler.is_enabled(), cache_enabled=False):
            with PointwiseByOneDnn() if images.is_cpu else nullcontext():
                outputs = self._detector(images)
            terms = self._detector.loss_terms(outputs, targets, (images.shape[2], images.shape[3]))
        total = self._scaler.scale(torch.stack(list(terms.values())).sum())
        gradients = torch.autograd.grad(total, self._parameters, materialize_grads=True)
        return {name: term.detach() for name, term in terms.items()}, gradients


class GraphedStep(PlainStep):
    """The same step, replayed as a CUDA graph."""

    def __init__(self, detector: Detector, scaler: torch.amp.GradScaler, stream: CudaStream) -> None:
        super().__init__(detector, scaler)
        self._graphs = Graphs[LossTerms](stream)

    def __call__(self, images: Tensor, targets: Targets) -> LossTerms:
        return self._graphs.run(self._accumulate, self._discarded_step, images, targets)

    def warm_up(self, images: Tensor, targets: Targets) -> None:
        self._graphs.warm_up(self._discarded_step, images, targets)

    def _discarded_step(self, images: Tensor, targets: Targets) -> None:
        buffers = list(self._detector.buffers())
        before = [buffer.clone() for buffer in buffers]
        self._differentiate(images, targets)
        for buffer, value in zip(buffers, before, strict=True):
            buffer.copy_(value)
