"""Each kernel against its plain form. Without a GPU, Triton's interpreter runs the same kernels on the CPU."""

import copy
import math

import pytest
import torch
from torchvision.ops import box_convert, deform_conv2d

from rsrepro.models._ultralytics import modules
from rsrepro.models.blocks.sdde import SDDE
from rsrepro.models.comparisons.blocks import Sdfm
from rsrepro.models.nms import nms
from rsrepro.training.fusing import fuse_for_training

pytest.importorskip("triton")

from rsrepro.training.kernels.deformable import FusedDeformableConv
from rsrepro.training.kernels.nms import nms_padded
from rsrepro.training.kernels.norm import FusedNorm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# From the interpreter's NumPy, in the masked part of a tile.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


@pytest.fixture(autouse=True)
def exact():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def fused_copy(block):
    fused = copy.deepcopy(block)
    fuse_for_training(fused)
    return fused


@pytest.mark.parametrize(("channels", "side"), [(16, 23), (24, 5), (128, 9)])
def test_a_fused_norm_gives_the_plain_outputs_gradients_and_statistics(channels, side, monkeypatch):
    monkeypatch.setattr("rsrepro.training.kernels.norm.PROGRAMS", 2)  # So that each program loops.
    plain = modules.Conv(4, channels).to(DEVICE)
    torch.nn.init.normal_(plain.bn.weight)
    torch.nn.init.normal_(plain.bn.bias)
    fused = fused_copy(plain)
    assert isinstance(fused.bn, FusedNorm)
    maps = (torch.randn(3, 4, side, side, device=DEVICE) + 30).contiguous(memory_format=torch.channels_last)
    wider_grad = torch.randn(3, side, side, channels + 16, device=DEVICE).permute(0, 3, 1, 2)

    def results(block):
        inputs = [maps.requires_grad_(), block.bn.weight, block.bn.bias]
        out = block(maps)
        return out, torch.autograd.grad(out, inputs, wider_grad[:, 16:]), block.bn.running_mean, block.bn.running_var

    torch.testing.assert_close(results(fused), results(plain), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("block", [modules.Conv(4, 16, act=torch.nn.ReLU()), Sdfm(16, 16)])
def test_norms_that_no_silu_follows_are_left_alone(block):
    assert not any(isinstance(layer, FusedNorm) for layer in fused_copy(block.to(DEVICE)).modules())


@pytest.mark.parametrize(("channels", "size_hw"), [(8, (5, 7)), (64, (4, 3)), (128, (1, 2))])
def test_fused_sdde_gives_the_plain_outputs_and_gradients(channels, size_hw):
    plain = SDDE(channels, channels).to(DEVICE)
    torch.nn.init.normal_(plain.offset_out.weight)  # Taps move by a pixel or two, often off the map.
    fused = fused_copy(plain)
    assert isinstance(fused.deformable, FusedDeformableConv)
    neck = torch.randn(2, channels, *size_hw, device=DEVICE, requires_grad=True)
    grad = torch.randn(2, 64, *size_hw, device=DEVICE)

    def results(block):
        out = block(neck, neck)
        return out, torch.autograd.grad(out, [neck, *block.parameters()], grad)

    torch.testing.assert_close(results(fused), results(plain), rtol=1e-3, atol=1e-3)


def test_a_fused_norm_refuses_one_value_per_channel_as_the_plain_one_does():
    for kind in (torch.nn.BatchNorm2d, FusedNorm):
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            kind(16)(torch.ones(1, 16, 1, 1))


def test_on_whole_pixels_the_offsets_get_torchvisions_gradient():
    """Training starts here, on a kink, where `grid_sample` takes either side's slope as its coordinates round."""
    layer, x = FusedDeformableConv(8, 4).to(DEVICE), torch.randn(2, 8, 5, 7, device=DEVICE)
    offsets, modulation = x.new_zeros(2, 18, 5, 7, requires_grad=True), torch.rand(2, 9, 5, 7, device=DEVICE)
    outputs = layer(x, offsets, modulation), deform_conv2d(x, offsets, layer.weight, padding=1, mask=modulation)
    ours, theirs = (torch.autograd.grad(out.square().sum(), offsets) for out in outputs)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("offset", [math.nan, math.inf, -1e30])
def test_wild_offsets_touch_nothing(offset):
    x = torch.randn(1, 8, 3, 3, device=DEVICE, requires_grad=True)
    out = FusedDeformableConv(8, 4).to(DEVICE)(x, x.new_full((1, 18, 3, 3), offset), x.new_ones(1, 9, 3, 3))
    out.sum().backward()
    assert out.isnan().all() if math.isnan(offset) else not out.nan_to_num().any()
    assert not x.grad.any()


@pytest.mark.parametrize(
    ("spread_px", "share_confident", "most_candidates"),
    [(600, 1.0, 30_000), (12, 1.0, 30_000), (45, 1.0, 100), (600, 0.02, 30_000)],
    ids=["300 survive", "nearly all suppressed", "too many candidates", "sparse"],
)
def test_padded_nms_keeps_the_plain_detections(spread_px, share_confident, most_candidates, monkeypatch):
    for module in ("rsrepro.models.nms", "rsrepro.training.kernels.nms"):
        monkeypatch.setattr(f"{module}.MAX_CANDIDATES", most_candidates)
    shape = (3, 120, 3)
    boxes_xywh = torch.cat([50 + torch.rand(3, 120, 2) * spread_px, 40 + torch.rand(3, 120, 2) * 10], 2)
    boxes_xyxy = box_convert(boxes_xywh, "cxcywh", "xyxy")
    scores = (torch.randperm(math.prod(shape)).view(shape) + 1) / math.prod(shape)
    scores *= torch.rand(shape) < share_confident
    scores[0, 0], scores[1] = math.nan, 0
    expected = [torch.cat([rows, torch.zeros(300 - len(rows), 6)]) for rows in nms(boxes_xyxy, scores)]
    found = nms_padded(boxes_xyxy.to(DEVICE), scores.to(DEVICE)).cpu()
    assert found[2].any()
    torch.testing.assert_close(found, torch.stack(expected), rtol=0, atol=0)
