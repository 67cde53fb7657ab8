"""Make the form of a detector that is deployed, timed and counted."""

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from rsrepro.models._ultralytics import inherits, modules, torch_utils
from rsrepro.models.detector import is_known
from rsrepro.models.fork.detector import ForkDetector
from rsrepro.models.merging import AnyDetector, merge_own_blocks


@torch.no_grad()
def fused(detector: AnyDetector, *, own_merges: bool = True) -> AnyDetector:
    """Return a copy in evaluation mode, with batch norms folded into their convolutions and branches merged.

    It gives the same detections, but may have no loss: a head's training-only branch is removed. A block whose norm
    follows something other than one convolution may fold it itself, in a method `fold_norm`.

    Args:
        detector: The detector, which is left as it is.
        own_merges: Ask a user's blocks to merge themselves. Formats 1 and 2 did not, and their controls need False.
    """
    detector = copy.deepcopy(detector).eval()
    if isinstance(detector, ForkDetector):
        detector.fuse()
        return detector.eval()
    if own_merges:
        detector = merge_own_blocks(detector)
    _fuse(detector, by_name=not own_merges)
    return detector.eval()


def _fuse(module: Any, by_name: bool) -> None:
    kind = type(module)
    merges = (by_name or is_known(module)) and hasattr(kind, "forward_fuse")
    if merges and inherits(kind, "RepConv") and hasattr(kind, "fuse_convs"):
        module.fuse_convs()
        module.forward = module.forward_fuse
    elif merges and inherits(kind, "RepVGGDW") and hasattr(kind, "fuse"):
        module.fuse()
        module.forward = module.forward_fuse
    elif kind is modules.Conv2 and hasattr(module, "cv2") and not by_name:
        module.fuse_convs()
        module.foldable = True
    elif inherits(kind, "Detect") and hasattr(kind, "fuse") and module.cv2 is not None:
        module.fuse()
    for child in module.children():
        _fuse(child, by_name)

    if is_conv_then_norm(module):
        module.conv, module.bn = torch_utils.fuse_conv_and_bn(module.conv, module.bn), nn.Identity()
    elif isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for index, (conv, norm) in enumerate(pairwise(list(module))):
            if type(conv) is nn.Conv2d and _is_foldable(norm):
                # Folded into a copy, because branches may share one convolution and each have a norm.
                module[index] = torch_utils.fuse_conv_and_bn(copy.deepcopy(conv), norm)
                module[index + 1] = nn.Identity()
    elif fold_norm := getattr(module, "fold_norm", None):
        fold_norm()


def is_conv_then_norm(module: nn.Module) -> bool:
    """Say whether a module runs its `bn` directly after its `conv`.

    A subclass with a `forward` of its own may put something between the two, unless it sets `foldable`.
    """
    plain = type(module).forward is modules.Conv.forward or getattr(module, "foldable", False)
    return (plain or _is_copy_of_conv(module)) and _is_foldable(getattr(module, "bn", None))


def _is_copy_of_conv(module: nn.Module) -> bool:
    """Recognise a fork's own Conv, by a `forward` that is the same code as Ultralytics'."""
    ours, stock = getattr(type(module).forward, "__code__", None), modules.Conv.forward.__code__
    is_same = ours is not None and (ours.co_code, ours.co_names) == (stock.co_code, stock.co_names)
    return is_same and type(module.conv) is nn.Conv2d


def _is_foldable(norm: nn.Module | None) -> bool:
    return type(norm) is nn.BatchNorm2d and norm.track_running_stats
