"""Swap a network's slowest layers for GPU kernels."""

from torch import nn

from rsrepro.models.blocks.sdde import SDDE
from rsrepro.models.fuse import is_conv_then_norm
from rsrepro.models.parts import modules
from rsrepro.training.kernels import kernels_work


def fuse_for_training(network: nn.Module) -> None:
    """Parameters and buffers keep their names and their identity."""
    if not kernels_work(next(network.parameters()).device):
        return
    from rsrepro.training.kernels.deformable import FusedDeformableConv
    from rsrepro.training.kernels.norm import FusedNorm

    for block in list(network.modules()):
        if isinstance(block, modules.Conv) and is_conv_then_norm(block) and type(block.act) is nn.SiLU:
            block.bn.__class__, block.act = FusedNorm, nn.Identity()
        elif isinstance(block, SDDE):
            block.norm.__class__, block.act = FusedNorm, nn.Identity()
            block.deformable.__class__ = FusedDeformableConv
