import torch

from rsrepro.catalog.names import resolve_model
from rsrepro.catalog.spec import UserBlock
from rsrepro.catalog.user_code import read_code
from rsrepro.models.build import build_detector
from rsrepro.models.detector import Targets
from rsrepro.studies.recipe import Recipe

SIZE_HW = (64, 96)
TARGETS = Targets(
    torch.tensor([0, 0, 1, 1]),
    torch.tensor([0, 2, 1, 1]),
    torch.tensor([[4.0, 6, 60, 58], [70, 20, 77, 27], [10, 2, 92, 62], [30, 30, 55, 52]]),
)
NO_TARGETS = Targets(*(column[:0] for column in TARGETS))


def read_user_block(name, slot, path, attribute, *, label="", folder=None, **place):
    """A user's block, as a study file would record it. `place` holds other fields of `PlacedModule`."""
    code = read_code(path, attribute, folder)
    return UserBlock(name=name.lower(), label=label or name, slot=slot, **dict(code), **place)


def build(name, custom=(), classes=3, seed=0, **recipe):
    torch.manual_seed(seed)
    return build_detector(resolve_model(name, custom), classes, Recipe(**{"imgsz": 64} | recipe))


def images(size_hw=SIZE_HW):
    pixels = torch.rand(2, 3, *size_hw, generator=torch.Generator().manual_seed(1))
    return pixels.contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def settled(detector):
    """In evaluation mode with norms that fit its maps. Fresh ones shrink the signal until only the biases show."""
    for name, parameter in detector.named_parameters():
        if parameter.requires_grad and (parameter.ndim == 1 or "offset_out" in name):
            parameter += 0.1 * torch.randn_like(parameter)
    for module in detector.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    detector.train()(images())
    return detector.eval()
