"""The check at the start of a GPU's job, with faults planted in the fast path. On a CPU a graph's work simply runs."""

import sys
from functools import cache

import pytest
import torch
from torch import nn

from rsrepro.catalog.names import resolve_model
from rsrepro.models import yolo, yolo_loss
from rsrepro.models.blocks.sdde import DeformableConv
from rsrepro.models.build import build_detector
from rsrepro.models.detector import Targets, place
from rsrepro.training import cuda_graphs, fusing, kernels
from rsrepro.training.batches import BatchIndex
from rsrepro.training.checkpoint import tensors_sha256
from rsrepro.training.cuda_graphs import CaptureFailed, CudaStream, PlainStep
from rsrepro.training.fast_path import TrainingPath, choose_path, training_obstacle
from rsrepro.training.schedule import Schedule
from rsrepro.training.trainer import Trainer
from tests.training.helpers import CPU, batches_of, tiny_model, tiny_recipe

pytest.importorskip("triton")

from rsrepro.training.kernels import deformable
from rsrepro.training.kernels import norm as norm_kernel

YOLO26 = "end2end: true\nreg_max: 1"
PLAIN_LAYERS = """
def Mine(channels):
    return nn.Sequential(nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels), nn.SiLU())
"""
L1 = "def Mine(predicted, true): return (predicted - true).abs().mean(1) / (true[:, 2] - true[:, 0])"
FOCAL = """
def Mine(logits, targets):
    gain = (logits.sigmoid() - targets).square()
    return gain * nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
"""


def norm_silu(norm, maps):
    return nn.functional.silu(nn.BatchNorm2d.forward(norm, maps))


@pytest.fixture(autouse=True)
def quick_kernel(monkeypatch):
    """Triton's interpreter is slow, and test_kernels.py checks the real kernel."""
    monkeypatch.setattr(norm_kernel.FusedNorm, "forward", norm_silu)
    monkeypatch.setattr(deformable.FusedDeformableConv, "forward", DeformableConv.forward)
    monkeypatch.setattr(fusing, "kernel_fault", cache(kernels.kernel_fault.__wrapped__))


@pytest.fixture
def batch(scenes):
    return batches_of(scenes, tiny_recipe())[BatchIndex(0, 0)].on(CPU)


def built(model):
    torch.manual_seed(0)
    return place(build_detector(model, 4, tiny_recipe()), CPU)


@pytest.mark.parametrize(
    "parts",
    [
        {"source": PLAIN_LAYERS},
        {"source": L1, "slot": "box_loss", "settings": YOLO26},
        {"source": FOCAL, "slot": "class_loss", "head": "v10Detect, [nc]"},
    ],
    ids=["plain layers", "a box loss on YOLO26's head", "a class loss on YOLOv10's"],
)
def test_users_parts_take_the_fast_path_and_it_trains_as_the_plain_one(scenes, tmp_path, batch, parts):
    model, stream = tiny_model(tmp_path, **parts), CudaStream(CPU)
    fast, plain = (Trainer(built(model), Schedule(tiny_recipe(), 14), stream) for _ in range(2))
    start = tensors_sha256(fast.detector.state_dict())
    path = choose_path(fast.detector, *batch, False, stream)
    assert (path.graphs, path.kernels, path.reason, path.describe()) == (True, True, None, "the fast path")
    assert path.validation_graphs == fast.detector.end2end  # The NMS kernel is for GPUs.
    assert tensors_sha256(fast.detector.state_dict()) == start

    fast.take_path(path)
    assert not any(type(layer) is nn.BatchNorm2d for layer in fast.detector.body.modules())
    for epoch in range(3):
        for trainer in (fast, plain):
            trainer.detector.begin_epoch(epoch)
            trainer.step(*batches_of(scenes, tiny_recipe())[BatchIndex(epoch, 0)].on(CPU))
    torch.testing.assert_close(fast.ema.state_dict(), plain.ema.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["yolo26n", "yolov10n", "yolo11n+wiou", "haf-yolo"])
def test_the_probe_finds_nothing_in_built_in_models(batch, name):
    assert training_obstacle(built(resolve_model(name)), *batch) is None


def wrong_output(norm, maps):
    return norm_silu(norm, maps) * 1.5


def wrong_gradient(norm, maps):
    return norm_silu(norm, maps * 0.8 + maps.detach() * 0.2)


def wrong_statistics(norm, maps):
    norm.momentum = 0.11
    return norm_silu(norm, maps)


def no_kernel(norm, maps):
    raise RuntimeError("no kernel image is available\nfor execution on the device")


def wrong_in_half_precision(norm, maps):
    return norm_silu(norm, maps) * (torch.nan if maps.dtype == torch.float16 else 1)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (wrong_output, "its output differs from the plain layer's by 50"),
        (wrong_gradient, "its gradient of input 1 differs"),
        (wrong_statistics, "its running_mean differs"),
        (no_kernel, "(no kernel image is available)"),
        (wrong_in_half_precision, "in torch.float16, its output differs"),
    ],
)
def test_a_faulty_kernel_is_left_out(tmp_path, batch, monkeypatch, kernel, reason):
    monkeypatch.setattr(norm_kernel.FusedNorm, "forward", kernel)
    path = choose_path(built(tiny_model(tmp_path)), *batch, False, CudaStream(CPU))
    assert (path.graphs, path.kernels) == (True, False)
    assert reason in path.describe()
    assert "\n" not in path.describe()


def test_a_kernel_with_no_gradient_for_sddes_offsets_is_left_out(monkeypatch):
    def blind(layer, x, offsets, modulation):
        return DeformableConv.forward(layer, x, offsets.detach() + 0 * offsets, modulation)

    monkeypatch.setattr(deformable.FusedDeformableConv, "forward", blind)
    assert "gradient of input 2 differs" in fusing.kernel_fault("deformable convolution", CPU)


def test_a_norm_that_is_also_called_without_its_activation_is_not_fused(tmp_path, batch):
    source = """
    class Mine(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.layers = nn.Sequential(nn.BatchNorm2d(channels), nn.SiLU())

        def forward(self, x):
            return self.layers(x) + self.layers[0](x)
    """
    path = choose_path(built(tiny_model(tmp_path, source)), *batch, False, CudaStream(CPU))
    assert (path.graphs, path.kernels, "in the outputs" in path.reason) == (True, False, True)


def test_a_kernel_that_is_wrong_only_on_the_models_own_shapes_is_left_out(tmp_path, batch, monkeypatch):
    monkeypatch.setattr(norm_kernel.FusedNorm, "forward", lambda n, x: norm_silu(n, x) * (1 + 0.1 * (x.shape[1] == 16)))
    path = choose_path(built(tiny_model(tmp_path)), *batch, False, CudaStream(CPU))
    assert (path.graphs, path.kernels, "10% in the output of a FusedNorm" in path.reason) == (True, False, True)


def test_without_triton_the_path_says_what_is_left(tmp_path, batch, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, norm_kernel.__name__)
    path = choose_path(built(tiny_model(tmp_path)), *batch, False, CudaStream(CPU))
    assert path.describe().startswith("part of the fast path, as a graph of ordinary layers, and validates without")


def test_half_precision_and_gradients_that_are_truly_zero_are_no_fault(tmp_path, batch):
    model = tiny_model(tmp_path, PLAIN_LAYERS, settings=YOLO26)  # Its convolution has a bias before a norm.
    assert choose_path(built(model), *batch, True, CudaStream(CPU)).describe() == "the fast path"


@pytest.mark.parametrize(
    ("model", "part", "factor"),
    [
        ("ffr-yolo", "pre_head_16.channel_gate.0.bias", 0.0),
        ("haf-yolo", "offset_hidden.bias", 0.0),
        ("yolo26n", "cv3.0.0.0.bn.weight", 0.9),
    ],
)
def test_a_graph_that_is_wrong_in_one_small_layer_is_found(batch, monkeypatch, model, part, factor):
    def differentiate(step, images, targets):
        terms, gradients = PlainStep._differentiate(step, images, targets)
        names = [name for name, parameter in step._detector.named_parameters() if parameter.requires_grad]
        return terms, [each * (factor if part in name else 1) for name, each in zip(names, gradients, strict=True)]

    monkeypatch.setattr(cuda_graphs.GraphedStep, "_differentiate", differentiate)
    path = choose_path(built(resolve_model(model)), *batch, False, CudaStream(CPU))
    assert (path.graphs, part in path.reason) == (False, True), path


def test_a_failed_capture_is_not_survived_in_this_process(tmp_path, batch, monkeypatch):
    def failing(stream, work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(CudaStream, "capture_graph", failing)
    with pytest.raises(CaptureFailed, match="operation not permitted"):
        choose_path(built(tiny_model(tmp_path)), *batch, False, CudaStream(CPU))


@pytest.mark.parametrize("fault", ["loss", "padding", "replay", "frozen"])
def test_a_fault_in_the_static_loss_or_the_graph_gives_the_plain_path(tmp_path, batch, monkeypatch, fault):
    def padded_with_real_boxes(targets, count):
        boxes = torch.tensor([[8.0, 8, 56, 56]]).expand(count, 4)
        return Targets(
            *(torch.cat([a, b])[:count] for a, b in zip(targets, [boxes[:, 0].long() * 0] * 2 + [boxes], strict=True))
        )

    def replaying_nothing(stream, work):
        return lambda: dict(zip("abc", torch.ones(3), strict=True))

    def keeping_its_first_images(stream, work):
        function, images, targets = work.func, *work.args
        first = cache(images.clone)
        return lambda: function(first(), targets)

    monkeypatch.setattr(
        *{
            "loss": (yolo, "yolo_loss", lambda *arguments: yolo_loss.scaled(yolo_loss.yolo_loss(*arguments), 1.1)),
            "padding": (Targets, "padded", padded_with_real_boxes),
            "replay": (CudaStream, "capture_graph", replaying_nothing),
            "frozen": (CudaStream, "capture_graph", keeping_its_first_images),
        }[fault]
    )
    path = choose_path(built(tiny_model(tmp_path, settings=YOLO26)), *batch, False, CudaStream(CPU))
    assert path == TrainingPath(reason=path.reason)
    assert path.describe().startswith("the plain path: the fast path")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")], ids=repr)
def test_lack_of_memory_is_not_a_reason_to_train_slowly(tmp_path, batch, monkeypatch, error):
    def full(stream, work):
        raise error

    monkeypatch.setattr(CudaStream, "capture_graph", full)
    with pytest.raises(type(error)):
        choose_path(built(tiny_model(tmp_path)), *batch, False, CudaStream(CPU))


def test_a_kernel_is_tried_backward_too_and_an_old_card_gets_no_atomics(monkeypatch):
    def broken(*_):
        raise RuntimeError("ptxas failed")

    monkeypatch.undo()
    monkeypatch.setattr("rsrepro.training.kernels.deformable._Samples.backward", broken)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 0))
    fault = kernels.kernel_fault.__wrapped__
    assert "compute capability 7.0" in fault("deformable convolution", torch.device("cuda:0"))
    if not torch.cuda.is_available():
        assert fault("deformable convolution", CPU) == "ptxas failed"
        assert fault("NMS", CPU) is None
