"""Provide Triton kernels for layers whose plain forms are in `models/`. Check `kernel_fault` before importing one."""

import copy
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from rsrepro.models.blocks.sdde import DeformableConv

TOLERANCES = {torch.float32: 0.005, torch.float16: 0.02}  # Of each tensor's norm, against double precision.


@cache
def kernel_fault(name: str, device: torch.device) -> str | None:
    """Compare one of the `KERNELS` with its plain form, and return why it cannot be used on the device, or None.

    Triton is missing on Windows, and needs a C compiler and a recent GPU elsewhere.
    """
    try:
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            KERNELS[name](device)
    except Exception as error:
        if "out of memory" in str(error):  # That says nothing about the kernel, and must not be remembered.
            raise
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def _try_norm(device: torch.device) -> None:
    from rsrepro.training.kernels.norm import FusedNorm

    # Each width takes another tile. On a GPU, the last map is so large that every program loops.
    for channels, side in ((24, 5), (32, 7), (64, 144 if device.type == "cuda" else 3)):
        fused, plain = FusedNorm(channels), nn.BatchNorm2d(channels)
        for parameter in plain.parameters():
            nn.init.normal_(parameter)
        fused.load_state_dict(plain.state_dict())
        _compare(fused, nn.Sequential(plain, nn.SiLU()), [3 + torch.randn(2, channels, side, side)], device)


def _try_deformable(device: torch.device) -> None:
    # The compiler can end the whole process when it meets an instruction that the card lacks.
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        raise RuntimeError("its atomic additions need compute capability 7.0")
    from rsrepro.training.kernels.deformable import FusedDeformableConv

    fused, plain = FusedDeformableConv(36, 8), DeformableConv(36, 8)
    fused.load_state_dict(plain.state_dict())
    # Offsets keep away from whole pixels, where the slope has two values.
    offsets = torch.randint(-2, 2, (2, 18, 3, 4)) + 0.2 + 0.6 * torch.rand(2, 18, 3, 4)
    _compare(fused, plain, [torch.randn(2, 40, 3, 4), offsets, torch.rand(2, 9, 3, 4)], device)


def _try_nms(device: torch.device) -> None:
    from rsrepro.models.nms import nms
    from rsrepro.training.kernels.nms import nms_padded

    left = torch.arange(16.0)
    boxes_xyxy, scores = torch.stack([left, left * 0, left + 20, left * 0 + 20], 1)[None], left[None, :, None] / 16
    (expected,) = nms(boxes_xyxy, scores)
    found = nms_padded(boxes_xyxy.to(device), scores.to(device))[0].cpu()
    if not torch.equal(found[found[:, 4] > 0], expected):
        raise RuntimeError("it keeps other boxes than the plain NMS")


def _compare(fused: nn.Module, plain: nn.Module, inputs: Sequence[Tensor], device: torch.device) -> None:
    """Raise unless a fused layer computes, in both precisions, what the plain one does in double on the CPU."""
    inputs = [each.half().contiguous(memory_format=torch.channels_last) for each in inputs]  # So all get equal values.
    exact = _results(plain.double(), [each.double() for each in inputs])
    for dtype, tolerance in TOLERANCES.items():
        found = _results(copy.deepcopy(fused).to(device), [each.to(device, dtype) for each in inputs])
        for name, expected in exact.items():
            if not (error := float((found[name] - expected).norm() / expected.norm())) <= tolerance:
                raise RuntimeError(f"in {dtype}, its {name} differs from the plain layer's by {error:.1%}")


def _results(layer: nn.Module, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return a layer's output, every gradient and the move of every statistic, in double precision on the CPU."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    before = {name: buffer.clone() for name, buffer in layer.named_buffers() if buffer.is_floating_point()}
    with torch.autocast(inputs[0].device.type, torch.float16, inputs[0].dtype == torch.float16):
        output = layer(*inputs)
    # A slice, as the gradient of a concatenation's part is.
    batch, channels, height, width = output.shape
    wider = torch.randn(batch, height, width, channels + 8, generator=torch.Generator().manual_seed(0))
    slope = wider.half().to(output).permute(0, 3, 1, 2)[:, 8:]
    wanted = {f"input {number}": each for number, each in enumerate(inputs, 1)} | dict(layer.named_parameters())
    gradients = zip(wanted, torch.autograd.grad(output, list(wanted.values()), slope), strict=True)
    results = {"output": output} | {f"gradient of {name.rpartition('.')[2]}": each for name, each in gradients}
    results |= {name.rpartition(".")[2]: layer.get_buffer(name) - start for name, start in before.items()}
    return {name: tensor.detach().cpu().double() for name, tensor in results.items()}


KERNELS: dict[str, Callable[[torch.device], None]] = {
    "batch norm with SiLU": _try_norm,
    "deformable convolution": _try_deformable,
    "NMS": _try_nms,
}
