"""Choose between the fast path and the plain one, by trying both on a real batch on the device at hand.

The fast path replays a step as one CUDA graph, with a loss of fixed shapes and with fused kernels.
"""

import copy
import gc
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rsrepro.errors import UserError
from rsrepro.models._ultralytics import modules
from rsrepro.models.blocks.sdde import SDDE
from rsrepro.models.detector import Detector, Targets
from rsrepro.models.fuse import is_conv_then_norm
from rsrepro.training.cuda_graphs import CudaStream, GraphedStep, PlainStep
from rsrepro.training.kernels import kernel_fault
from rsrepro.training.probe import graph_obstacle
from rsrepro.training.state import preserved
from rsrepro.training.validation import Validation

CHECKED_IMAGES = 2  # So few that a check in single precision needs less memory than training in half.
TOLERANCE = 0.02  # Of a gradient's norm. Rounding alone was measured at up to 0.001 on a GPU.
# Half precision alone moves a fresh network's gradients by a tenth or more, so only gross faults show in it.
HALF_TOLERANCE, HALF_NOISE_FACTOR = 0.2, 3
LOSS_SCALES = (512.0, 16.0, 0.5)  # Tried in turn, until half precision does not overflow.


class TrainingPath(NamedTuple):
    """The speed-ups that a detector is trained with. The defaults are the plain path."""

    graphs: bool = False
    kernels: bool = False
    validation_graphs: bool = False
    reason: str | None = None  # A clause that says why it is less than the whole fast path.
    difference: float | None = None  # The largest relative difference from the plain path, in single precision.

    def describe(self) -> str:
        """Name the path for the user, with the reason for any speed-up that is left out."""
        if self.graphs:
            return f"the fast path, without fused kernels: {self.reason}" if self.reason else "the fast path"
        return f"the plain path: {self.reason}" if self.reason else "the plain path"


class _MismatchError(Exception):
    """The fast path computes something else than the plain one."""


def choose_path(detector: Detector, images: Tensor, targets: Targets, amp: bool, stream: CudaStream) -> TrainingPath:
    """Probe a detector, and compare its fast path's loss, gradients and norm statistics with the plain path's.

    Only copies of the detector are run. On a CPU, the same code runs without a real graph.

    Args:
        detector: The detector, in training mode on the stream's device.
        images: A (batch, 3, height, width) training batch on that device. The few most crowded images are used.
        targets: The batch's objects.
        amp: Whether to compare in half precision too.
        stream: The stream to run on. Call this function inside its `queue`.

    Returns:
        The fastest path that agrees with the plain one.
    """
    images, targets = _most_crowded(images, targets)
    try:
        if reason := training_obstacle(detector, images, targets):
            return TrainingPath(reason=reason)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = _step(detector, images, targets, TrainingPath(), None, stream)
        reasons: list[str] = []
        for path in (TrainingPath(graphs=True, kernels=True), TrainingPath(graphs=True)):
            try:
                difference = _compare(detector, images, targets, path, exact, amp, stream)
            except Exception as error:
                reasons.append(_as_reason(error))
                continue
            validates = _validation_agrees(detector, images, targets, amp, stream)
            return TrainingPath(True, path.kernels, validates, next(iter(reasons), None), difference)
        return TrainingPath(reason=reasons[-1])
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


def fuse_for_training(network: nn.Module) -> None:
    """Swap batch norm with SiLU, and SDDE's sampling, for those Triton kernels that work on the network's device."""
    device = next(network.parameters()).device
    for block in list(network.modules()):
        if isinstance(block, modules.Conv) and is_conv_then_norm(block):
            block.act = _fuse_norm(block.bn, block.act, device)
        elif isinstance(block, nn.Sequential) and type(block).forward is nn.Sequential.forward:
            for place in range(1, len(block)):
                block[place] = _fuse_norm(block[place - 1], block[place], device)
        elif isinstance(block, SDDE):
            block.act = _fuse_norm(block.norm, block.act, device)
            if not kernel_fault("deformable convolution", device):
                from rsrepro.training.kernels.deformable import FusedDeformableConv

                block.deformable.__class__ = FusedDeformableConv


def is_out_of_memory(error: Exception) -> bool:
    """Tell whether memory ran out. The text counts too, since cuDNN, cuBLAS and the CPU raise no special type."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def _fuse_norm(norm: nn.Module, activation: nn.Module, device: torch.device) -> nn.Module:
    """Fuse a usual batch norm with a SiLU after it, and return what is left of the activation."""
    if type(norm) is not nn.BatchNorm2d or type(activation) is not nn.SiLU:
        return activation
    is_usual = norm.training and norm.affine and norm.track_running_stats and norm.momentum is not None
    if not is_usual or kernel_fault("batch norm with SiLU", device):
        return activation
    from rsrepro.training.kernels.norm import FusedNorm

    norm.__class__ = FusedNorm
    return nn.Identity()


def _compare(
    detector: Detector,
    images: Tensor,
    targets: Targets,
    path: TrainingPath,
    exact: dict[str, Tensor],
    amp: bool,
    stream: CudaStream,
) -> float:
    """Return the largest difference in single precision, or raise if a difference is more than rounding explains."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        differences = _differences(_step(detector, images, targets, path, None, stream), exact)
    _require(differences, dict.fromkeys(exact, TOLERANCE))
    for scale in LOSS_SCALES if amp else ():
        plain = _differences(_step(detector, images, targets, TrainingPath(), scale, stream), exact)
        fast = _differences(_step(detector, images, targets, path, scale, stream), exact)
        if scale == LOSS_SCALES[-1] or all(value < torch.inf for value in (*plain.values(), *fast.values())):
            _require(fast, {name: HALF_TOLERANCE + HALF_NOISE_FACTOR * noise for name, noise in plain.items()})
            break
    return max(differences.values())


def _differences(ours: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    return {name: float((ours[name] - value).norm() / value.norm().clamp(min=1e-20)) for name, value in exact.items()}


def _require(differences: dict[str, float], limits: dict[str, float]) -> None:
    for name, difference in differences.items():
        if not difference <= limits[name]:
            raise _MismatchError(f"the fast path's {name} differ from the plain path's by {difference:.0%}")


def _step(
    detector: Detector,
    images: Tensor,
    targets: Targets,
    path: TrainingPath,
    loss_scale: float | None,
    stream: CudaStream,
) -> dict[str, Tensor]:
    """Take one step on a copy, in half precision if there is a loss scale, and return all that it computes."""
    with preserved(detector):
        trial = copy.deepcopy(detector)
        take_path(trial, path)
        parameters = [parameter for parameter in trial.parameters() if parameter.requires_grad]
        gradients = [torch.zeros_like(parameter) for parameter in parameters]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        scaler = torch.amp.GradScaler(stream.device.type, loss_scale or 1.0, enabled=loss_scale is not None)
        step = GraphedStep(trial, scaler, stream.with_own_memory()) if path.graphs else PlainStep(trial, scaler)
        terms = torch.stack(list(step(images, targets).values()))
    buffers = zip(trial.buffers(), detector.buffers(), strict=True)
    moves = [(after - before).flatten() for after, before in buffers if after.is_floating_point()]
    return {
        "losses": terms,
        "gradients": torch.cat([gradient.flatten() for gradient in gradients]) / (loss_scale or 1.0),
        "norm statistics": torch.cat([terms[:0], *moves]).nan_to_num(),
    }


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
    """Describe an error in one line. Lack of memory and a user's mistake are no reasons to train more slowly."""
    if isinstance(error, UserError) or is_out_of_memory(error):
        raise error
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, _MismatchError) else f"the fast path fails with {type(error).__name__}: {line}"


def _most_crowded(images: Tensor, targets: Targets) -> tuple[Tensor, Targets]:
    """Return the `CHECKED_IMAGES` images that have the most objects, with those objects."""
    counts = targets.image_index.bincount(minlength=len(images))
    chosen = counts.topk(min(CHECKED_IMAGES, len(images))).indices.sort().values
    image_index, class_ids, boxes = (column[torch.isin(targets.image_index, chosen)] for column in targets)
    images = images[chosen].contiguous(memory_format=torch.channels_last)
    return images, Targets(torch.searchsorted(chosen, image_index), class_ids, boxes)
