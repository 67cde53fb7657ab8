"""Check that a detector computes on the fast path what it does on the plain one.

Gradients are compared only between steps with the very same forward pass. With other rounding, a max-pool or the
assigner can choose another of two near-equal winners, and correct gradients then differ by several percent.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rsrepro.models.detector import Detector, Targets
from rsrepro.training import kernels
from rsrepro.training.cuda_graphs import CudaStream, GraphedStep, PlainStep
from rsrepro.training.state import preserved

TOLERANCE = 0.02  # Of each tensor's norm.
NOISE_FACTOR = 20  # A tensor may also differ by this many times what rounding alone moves it.
HALF_LOSS_TOLERANCE = 0.2  # The two losses round at other places, and so may match a few other anchors.
LOSS_SCALES = (512.0, 16.0, 0.5)  # Tried in turn, until half precision does not overflow.

Prepare = Callable[[Detector], object] | None
"""A change to a copy of the detector, such as fusing its layers."""


class Mismatch(Exception):
    """The fast path computes something else than the plain one."""


class _Step(NamedTuple):
    losses: dict[str, Tensor]
    tensors: dict[str, Tensor]  # Each parameter's gradient and each buffer's move, by a name for messages.


@torch.no_grad()
def check_fusing(detector: Detector, images: Tensor, fuse: Prepare) -> None:
    """Compare each fused layer with its plain form on a real input, and then the fused network with the plain one.

    Each layer hands on its plain result, so that no rounding builds up. The networks then differ only where fusing was
    wrong, as for a norm that is also called without its activation.
    """

    def compare(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        plain = layer.plain_forward(*inputs)
        _require(f"output of a {type(layer).__name__}", output - plain, plain, TOLERANCE, 1e-6)
        return plain

    outputs = []
    for prepare in (None, fuse):
        with _trial(detector, prepare) as trial:
            for layer in trial.modules():
                if type(layer).__module__.startswith(kernels.__name__):
                    layer.register_forward_hook(compare)
            outputs.append([each for each in tree_leaves(trial(images)) if isinstance(each, Tensor)])
    for plain, fused in zip(*outputs, strict=True):
        if plain.is_floating_point():  # A head's bias makes its logits large, and would hide their errors.
            _require("outputs", fused - plain, plain - plain.mean(), TOLERANCE, 1e-4 * float(plain.norm()))


def check_graph(
    detector: Detector, images: Tensor, targets: Targets, fuse: Prepare, amp: bool, stream: CudaStream
) -> float:
    """Compare a graph's step with an eager one that has the same kernels, parameter by parameter.

    Args:
        detector: The detector, in training mode on the stream's device. Only copies are run.
        images: A few training images on that device.
        targets: Their objects.
        fuse: Gives a copy the kernels that it will be trained with.
        amp: Whether to compare in half precision too.
        stream: The stream to run on.

    Returns:
        The relative difference of all the gradients together, in single precision.

    Raises:
        Mismatch: A difference is more than rounding explains.
    """

    def step(*, static: bool, graph: bool = False, scale: float = 1.0, half: bool = False) -> _Step:
        with _trial(detector, fuse) as trial:
            if static:
                trial.use_static_loss()
            return _two_steps(trial, images, targets, _Scaler(stream.device, scale, half), stream if graph else None)

    # Another loss scale leaves the forward pass as it is and rounds the backward pass anew, which measures its noise.
    replayed, eager = step(static=True, graph=True), step(static=False)
    _require_equal(replayed, eager, step(static=False, scale=1.3))
    for scale in LOSS_SCALES if amp else ():
        again = step(static=True, scale=1.3 * scale, half=True)
        if scale == LOSS_SCALES[-1] or torch.stack([each.norm() for each in again.tensors.values()]).isfinite().all():
            in_half = step(static=True, graph=True, scale=scale, half=True)
            _require_equal(in_half, step(static=True, scale=scale, half=True), again)
            ours, plain = (sum(each.losses.values()) for each in (in_half, step(static=False, scale=scale, half=True)))
            _require("loss in half precision", ours - plain, plain, HALF_LOSS_TOLERANCE)
            break
    ours, plain = (
        torch.cat([tensor.flatten() for name, tensor in each.tensors.items() if name.startswith("gradient")])
        for each in (replayed, eager)
    )
    return float((ours - plain).norm() / plain.norm().clamp(min=1e-20))


class _Scaler(torch.amp.GradScaler):
    """A loss scaler with a fixed scale, which it also applies in single precision."""

    def __init__(self, device: torch.device, factor: float, half: bool) -> None:
        super().__init__(device.type, 1.0, enabled=half)
        self.factor = factor

    def scale(self, outputs: Any) -> Any:
        return super().scale(outputs * self.factor)


@contextmanager
def _trial(detector: Detector, prepare: Prepare) -> Iterator[Detector]:
    """Give a copy whose zero parameters have small values, since no gradient would reach the layers before them."""
    with preserved(detector), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        trial, generator = copy.deepcopy(detector), torch.Generator().manual_seed(0)
        for parameter in trial.parameters():
            if parameter.requires_grad and not parameter.any():
                parameter.detach().copy_(0.02 * torch.rand(parameter.shape, generator=generator))
        if prepare:
            prepare(trial)
        yield trial


def _two_steps(trial: Detector, images: Tensor, targets: Targets, scaler: _Scaler, stream: CudaStream | None) -> _Step:
    """Add up the gradients of two batches of one shape, so that a graph is replayed on a batch that it has not seen."""
    parameters = {name: parameter for name, parameter in trial.named_parameters() if parameter.requires_grad}
    gradients = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    for name, parameter in parameters.items():
        parameter.grad = gradients[name]
    before = {name: buffer.clone() for name, buffer in trial.named_buffers() if buffer.is_floating_point()}
    step = GraphedStep(trial, scaler, stream.with_own_memory()) if stream else PlainStep(trial, scaler)
    step(1 - images, Targets(targets.image_index, targets.class_ids.flip(0), targets.boxes * 0.9))
    losses = {name: term.clone() for name, term in step(images, targets).items()}
    tensors = {f"gradient of {name}": gradient / scaler.factor for name, gradient in gradients.items()}
    moves = {f"change of {name}": (trial.get_buffer(name) - start).nan_to_num() for name, start in before.items()}
    return _Step(losses, tensors | moves)


def _require_equal(ours: _Step, eager: _Step, again: _Step) -> None:
    for name, term in eager.losses.items():
        _require(f"{name} loss", ours.losses[name] - term, term, TOLERANCE, 1e-6)
    noises = {name: (again.tensors[name] - tensor).norm() for name, tensor in eager.tensors.items()}
    # A gradient that is truly zero, as a bias has before a norm, is all noise. One small tensor says little about that.
    usual = float(torch.stack([noise for name, noise in noises.items() if name.startswith("gradient")]).median())
    for name, tensor in eager.tensors.items():
        _require(name, ours.tensors[name] - tensor, tensor, TOLERANCE, NOISE_FACTOR * max(float(noises[name]), usual))


def _require(what: str, difference: Any, plain: Any, tolerance: float, noise: float = 0.0) -> None:
    error, size = float(difference.norm()), float(plain.norm())
    if not error <= tolerance * size + noise:
        raise Mismatch(f"the fast path differs from the plain one by {error / max(size, 1e-20):.0%} in the {what}")
