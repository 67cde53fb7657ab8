"""Swap a network's norm-and-SiLU pairs for one GPU operation, where Triton can build it."""

import logging
from functools import cache

import torch
from torch import Tensor, nn

from rsrepro.models.fuse import is_conv_then_norm
from rsrepro.models.parts import modules


class FusedNorm(nn.BatchNorm2d):
    """Batch norm, then SiLU, for training only."""

    def forward(self, maps: Tensor) -> Tensor:
        from rsrepro.training.norm_kernels import NormSiLU

        return NormSiLU.apply(maps, self.weight, self.bias, self)


@cache
def _kernels_work(device: torch.device) -> bool:
    """Triton is missing on Windows, and needs a C compiler and a recent GPU elsewhere."""
    try:
        FusedNorm(16, device=device)(torch.ones(2, 16, 2, 2, device=device))
    except Exception as error:
        logging.getLogger(__name__).warning("Training is slower without Triton's kernels: %s", error)
        return False
    return True


def fuse_norms(network: nn.Module) -> None:
    """Parameters and buffers keep their names and their identity."""
    if not _kernels_work(next(network.parameters()).device):
        return
    for block in list(network.modules()):
        if isinstance(block, modules.Conv) and is_conv_then_norm(block) and type(block.act) is nn.SiLU:
            block.bn.__class__, block.act = FusedNorm, nn.Identity()
