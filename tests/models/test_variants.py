import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import DeformConv2d

from rsrepro.catalog.names import resolve_model
from rsrepro.models._ultralytics import modules
from rsrepro.models.fuse import fused
from rsrepro.models.listing import size_of
from rsrepro.models.size import _FlopCounter
from tests.models.networks import NO_TARGETS, SIZE_HW, TARGETS, build, images, settled

# Unfused parameters and GFLOPs for 20 classes at 640 px, measured on separate prototypes of the plain equations.
SIZES = {
    "yolov8n": (3_014_748, 8.102),
    "brfm": (3_162_977, 8.574),
    "fapd": (3_802_248, 11.377),
    "rdlgf": (3_433_183, 8.630),
    "brfm+fapd": (3_950_477, 11.849),
    "brfm+rdlgf": (3_581_412, 9.102),
    "fapd+rdlgf": (4_220_683, 11.905),
    "ffr-yolo": (4_368_912, 12.377),
    "dycomf": (3_348_257, 9.080),
    "mwa": (3_720_386, 10.217),
    "sdde": (3_275_949, 9.507),
    "dycomf+mwa": (4_053_895, 11.196),
    "dycomf+sdde": (3_609_458, 10.485),
    "mwa+sdde": (3_981_587, 11.622),
    "haf-yolo": (4_315_096, 12.601),
    "fapd-db4": (3_802_248, 11.746),
}
FULL = ["ffr-yolo", "haf-yolo"]
MIXED = ["fapd-sym4+mwa-all+dycomf+brfm+sdde", "fapd-literal+dycomf+rdlgf"]


@pytest.mark.parametrize("name", SIZES)
def test_size(name):
    size = size_of(resolve_model(name))  # Another test compares the recorded sizes with measured ones.
    assert (size.params_unfused, size.gflops) == (SIZES[name][0], pytest.approx(SIZES[name][1], abs=0.001))


@pytest.mark.parametrize("name", FULL + MIXED)
def test_every_parameter_gets_a_gradient(name):
    detector = settled(build(name)).train()
    sum((output * torch.randn_like(output)).sum() for output in detector(images())).backward()
    unmoved = [key for key, value in detector.named_parameters() if value.grad is None or not value.grad.any()]
    assert unmoved == ["head.dfl.conv.weight"]  # A constant, which stock YOLOv8n counts as a parameter.


@pytest.mark.parametrize("name", [*FULL, "yolov10n", "yolo26n"])
@pytest.mark.parametrize("targets", [TARGETS, NO_TARGETS], ids=["objects", "no objects"])
def test_the_loss_is_finite(name, targets):
    detector = build(name)
    terms = detector.loss(detector(images()), targets, SIZE_HW)
    terms.sum().backward()
    assert terms.isfinite().all()
    assert (terms > 0).tolist() == [targets is TARGETS, True, targets is TARGETS]


@pytest.mark.parametrize("name", [*FULL, "yolov9t", "yolov10n"])
def test_fusing_removes_the_norms_and_keeps_the_boxes(name):
    detector = settled(build(name)).double()
    deployed = fused(fused(detector))
    batch = images().double()

    assert not any(isinstance(module, nn.BatchNorm2d) for module in deployed.modules())
    assert any(isinstance(module, nn.BatchNorm2d) for module in detector.modules())
    torch.testing.assert_close(deployed.decode(deployed(batch), SIZE_HW), detector.decode(detector(batch), SIZE_HW))


def test_fusing_spares_a_shared_convolution_and_an_unusual_order():
    class NormLast(modules.Conv):
        def forward(self, x):
            return self.bn(self.act(self.conv(x)))

    shared = nn.Conv2d(3, 3, 1)
    network = settled(nn.Sequential(shared, nn.BatchNorm2d(3), shared, nn.BatchNorm2d(3), NormLast(3, 3)))
    torch.testing.assert_close(fused(network)(images()), network(images()), rtol=0, atol=1e-3)


def count_flops(module, run):
    return _FlopCounter().count(module, run).total


def test_deformable_convolutions_and_attention_are_counted():
    deformable, attention = DeformConv2d(4, 6, 3, padding=1), nn.MultiheadAttention(8, 2, batch_first=True).eval()
    x, tokens = torch.zeros(1, 4, 5, 5), torch.zeros(1, 10, 8)

    assert count_flops(deformable, lambda: deformable(x, torch.zeros(1, 18, 5, 5))) == 2 * 25 * 6 * 4 * 9
    counted = count_flops(attention, lambda: attention(tokens, tokens, tokens, need_weights=False))
    assert counted == 2 * (4 * 10 * 8 * 8 + 2 * 10 * 10 * 8)


def test_counting_nothing_is_an_error():
    with pytest.raises(RuntimeError, match="No operations"):
        count_flops(nn.Identity(), lambda: None)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.calls.append((function.overloadpacket.__name__, arguments))
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize("name", FULL + MIXED)
def test_maps_stay_channels_last_and_in_half_precision_with_no_host_traffic(name):
    detector = build(name).to(memory_format=torch.channels_last)
    batch = images((64, 128))
    with Operations() as operations:
        with torch.autocast("cpu", torch.bfloat16):
            outputs = detector(batch)
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

    assert not {"_local_scalar_dense", "nonzero", "lift_fresh"} & {name for name, _ in operations.calls}
    maps = [arguments[0] for name, arguments in operations.calls if name.startswith(("convolution", "native_batch"))]
    assert len(maps) > 200
    assert {(x.dtype, x.stride(1) < x.stride(3)) for x in maps} == {(torch.bfloat16, True)}
    joined = [x for name, arguments in operations.calls if name == "cat" for x in arguments[0]]
    assert {x.dtype for x in joined if x.ndim == 4 and len(x) == len(batch)} == {torch.bfloat16}
