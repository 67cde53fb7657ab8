"""Count a detector's parameters and FLOPs, and find the widths at which a baseline has a given number of FLOPs."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.detection.rpn import RegionProposalNetwork

from rsrepro.errors import UserError
from rsrepro.models.detector import DenseDetector, Detector
from rsrepro.models.fuse import fused
from rsrepro.models.listing import Size

_TOLERANCE = 0.03  # A control's FLOPs may be this far from the target.
_CLOSE_ENOUGH = 0.01  # The search for its widths stops here.
_STEP = 8  # Ultralytics rounds every width to a multiple of this.
_MOST_STEPS = 16  # To the next width that can be built. Attention blocks take only some, such as multiples of 64.


def measure_size(detector: Detector, imgsz: int = 640) -> Size:
    """Count the parameters, and the GFLOPs of the fused detector on one (3, imgsz, imgsz) image."""
    deployed = fused(detector)
    params = count_params(deployed)
    for module in deployed.modules():
        if isinstance(module, RegionProposalNetwork):  # Keep the full number of regions, whatever the weights propose.
            module.nms_thresh, module.min_size = 1.0, 0.0

    def flops(network: Detector, device: str) -> int:
        def run() -> None:
            outputs = network(torch.zeros(1, 3, imgsz, imgsz, device=device))
            if not isinstance(network, DenseDetector):  # A two-stage detector's second stage runs here.
                network.detect(outputs, (imgsz, imgsz))

        return count_flops(network.to(device).float(), run)

    try:
        counted = flops(copy.deepcopy(deployed), "meta")  # Nothing is computed there.
    except Exception:  # It reads a tensor's values, or holds one that did not move with it.
        counted = flops(deployed, "cpu")
    return Size(params, count_params(detector), counted / 1e9)


def count_params(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def count_flops(module: nn.Module, run: Callable[[], object]) -> int:
    """Count twice the multiply-adds of every convolution and matrix product that `run` computes in `module`.

    A block that runs a rearranged form of its equations states their cost in a method `plain_macs(*inputs)`, so that
    the figure describes the architecture whichever form is faster.
    """
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.torchvision.deform_conv2d: _deformable_flops})
    corrections = []

    def enter(block: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        corrections.append(counter.get_total_flops() + 2 * block.plain_macs(*arguments))  # type: ignore[operator]

    def leave(*_: object) -> None:
        corrections.append(-counter.get_total_flops())

    rearranged = [block for block in module.modules() if hasattr(block, "plain_macs")]
    hooks = [block.register_forward_pre_hook(enter) for block in rearranged]
    hooks += [block.register_forward_hook(leave) for block in rearranged]
    fast_attention = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # The counter cannot see into fused attention kernels.
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), counter:
            run()
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_attention)
        for hook in hooks:
            hook.remove()
    if not counter.get_total_flops():
        raise RuntimeError(f"No operations were counted in {type(module).__name__}.")
    return counter.get_total_flops() + sum(corrections)


def _deformable_flops(_: Sequence[int], weight: Sequence[int], *__: object, out_shape: Sequence[int]) -> int:
    return 2 * torch.Size(out_shape).numel() * torch.Size(weight[1:]).numel()


def match_widths(
    widths: Mapping[int, int], gflops_of: Callable[[Mapping[int, int]], float], target: float
) -> dict[int, int]:
    """Widen all stages as evenly as their layers allow. A target below the baseline's FLOPs narrows them.

    Args:
        widths: The baseline's channels, by the width that its YAML states.
        gflops_of: Measures the baseline with other channels. It raises UserError if they cannot be built.
        target: The GFLOPs to reach.

    Returns:
        Channels, keyed as `widths` is. They differ from the baseline's, so that the control is a network of its own.
    """
    measured: dict[tuple[int, ...], float] = {}

    def ratio(trial: Mapping[int, int]) -> float:
        """Return the FLOPs as a share of the target, or NaN for widths that cannot be built."""
        if (key := tuple(trial.values())) not in measured:
            try:
                measured[key] = gflops_of(trial) / target
            except UserError:
                measured[key] = math.nan
        return measured[key]

    sign = 1 if ratio(widths) <= 1 else -1  # Widen, or narrow.
    step = sign * _STEP

    def is_allowed(trial: Mapping[int, int]) -> bool:
        """Say whether widths can be built, and do not pass the target by too much."""
        return (ratio(trial) - 1) * sign <= _TOLERANCE

    # FLOPs grow with the square of the width, or more slowly, so this start lies between the baseline and the target.
    factor = ratio(widths) ** -0.5
    best = {stated: width + int(width * (factor - 1) / _STEP) * _STEP for stated, width in widths.items()}
    if not is_allowed(best):
        best = dict(widths)
    # Then the stage that has changed least takes a step, until the target is reached or no stage can go further.
    movable = set(widths)
    while movable and ((1 - ratio(best)) * sign > _CLOSE_ENOUGH or best == widths):
        stage = min(movable, key=lambda stated: (sign * (best[stated] + step) / widths[stated], stated))
        next_widths = (best[stage] + step * count for count in range(1, _MOST_STEPS + 1))
        trials = (best | {stage: width} for width in next_widths if width > 0)
        trial = next((each for each in trials if not math.isnan(ratio(each))), None)
        if trial and ratio(trial) != ratio(best) and is_allowed(trial):
            best = trial
        else:
            movable.remove(stage)
    if not abs(ratio(best) - 1) <= _TOLERANCE:
        raise UserError(
            f"No width of the baseline comes within {_TOLERANCE:.0%} of the full model's {target:.1f} GFLOPs. "
            "Set `control: false`."
        )
    return best
