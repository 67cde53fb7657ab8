"""Without a GPU, Triton's interpreter runs the same kernels on the CPU."""

import copy

import pytest
import torch

from rsrepro.models.parts import modules
from rsrepro.models.rivals.sdfm import Sdfm
from rsrepro.training.fused_norms import FusedNorm, fuse_norms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # In the masked part of a tile.


@pytest.mark.parametrize(("channels", "side"), [(16, 23), (24, 5), (128, 9)])
def test_outputs_gradients_and_statistics_equal_the_plain_layers(channels, side, monkeypatch):
    monkeypatch.setattr("rsrepro.training.norm_kernels.PROGRAMS", 2)  # So that each program loops.
    torch.manual_seed(0)
    plain = modules.Conv(4, channels).to(DEVICE)
    torch.nn.init.normal_(plain.bn.weight)
    torch.nn.init.normal_(plain.bn.bias)
    fused = copy.deepcopy(plain)
    fuse_norms(fused)
    assert isinstance(fused.bn, FusedNorm)
    maps = (torch.randn(3, 4, side, side, device=DEVICE) + 30).contiguous(memory_format=torch.channels_last)
    wider_grad = torch.randn(3, side, side, channels + 16, device=DEVICE).permute(0, 3, 1, 2)

    def results(block):
        inputs = [maps.requires_grad_(), block.bn.weight, block.bn.bias]
        out = block(maps)
        return out, torch.autograd.grad(out, inputs, wider_grad[:, 16:]), block.bn.running_mean, block.bn.running_var

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(results(fused), results(plain), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("block", [modules.Conv(4, 16, act=torch.nn.ReLU()), Sdfm(16, 16)])
def test_norms_that_no_silu_follows_are_left_alone(block):
    fuse_norms(block.to(DEVICE))
    assert not any(isinstance(layer, FusedNorm) for layer in block.modules())
