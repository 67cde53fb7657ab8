"""Give a network's layers the Triton kernels that can run them."""

from torch import nn

from rsrepro.models._ultralytics import modules
from rsrepro.models.blocks.sdde import SDDE
from rsrepro.models.fuse import is_conv_then_norm
from rsrepro.training.kernels import kernel_fault


def fuse_for_training(network: nn.Module) -> dict[str, str | None]:
    """Swap batch norm with SiLU, and SDDE's sampling, for those Triton kernels that work on the network's device.

    Returns:
        For each kernel that the network has a use for, why it is not used, or None.
    """
    device, faults = next(network.parameters()).device, {}

    def works(kernel: str) -> bool:
        faults[kernel] = kernel_fault(kernel, device)
        return not faults[kernel]

    def fuse_norm(norm: nn.Module, activation: nn.Module) -> nn.Module:
        """Fuse a usual batch norm with a SiLU after it, and return what is left of the activation."""
        if type(norm) is not nn.BatchNorm2d or type(activation) is not nn.SiLU:
            return activation
        is_usual = norm.training and norm.affine and norm.track_running_stats and norm.momentum is not None
        if not is_usual or not works("batch norm with SiLU"):
            return activation
        from rsrepro.training.kernels.norm import FusedNorm

        norm.__class__ = FusedNorm
        return nn.Identity()

    for block in list(network.modules()):
        if isinstance(block, modules.Conv) and is_conv_then_norm(block):
            block.act = fuse_norm(block.bn, block.act)
        elif isinstance(block, nn.Sequential) and type(block).forward is nn.Sequential.forward:
            for place in range(1, len(block)):
                block[place] = fuse_norm(block[place - 1], block[place])
        elif isinstance(block, SDDE):
            block.act = fuse_norm(block.norm, block.act)
            if works("deformable convolution"):
                from rsrepro.training.kernels.deformable import FusedDeformableConv

                block.deformable.__class__ = FusedDeformableConv
    return faults
