import pytest
import torch

from rsrepro.models.build import build_detector
from rsrepro.models.size import measure_layers, measure_size
from tests.models.networks import build
from tests.training.helpers import tiny_model, tiny_recipe


@torch.no_grad()
def test_a_two_stage_detectors_flops_do_not_depend_on_its_weights():
    detector = build("faster-rcnn-r18")
    fresh = measure_size(detector, imgsz=64).gflops
    detector.rpn.head.bbox_pred.bias.view(-1, 4)[:, 2:] = 4  # Every proposal covers the image, so NMS would keep few.
    assert measure_size(detector, imgsz=64).gflops == pytest.approx(fresh)


KERNEL_BLOCK = """
class Mine(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.kernel, self.vector = nn.Parameter(torch.ones(c, c * 9)), nn.Parameter(torch.ones(c))
        self.reshape, self.rnn = {layer}, nn.LSTM(c, c)

    def forward(self, x):
        return {forward}
"""
CELLS = 80 * 80
CONVOLVED = "torch.conv2d(x, self.reshape(self.kernel).view(16, 16, 3, 3), padding=1)"


@pytest.mark.parametrize(
    ("layer", "forward", "macs"),
    [
        ("nn.Unflatten(1, (c, 3, 3))", CONVOLVED, 16 * 16 * 9 * CELLS),
        ("nn.Flatten(0)", f"{CONVOLVED} * float(x.sum() < torch.inf)", 16 * 16 * 9 * CELLS),
        ("None", "x * (x.permute(0, 2, 3, 1).contiguous() @ self.vector)[:, None]", 16 * CELLS),
        ("None", "x + self.rnn(x.mean(3).permute(2, 0, 1))[0].sum().item()", 8 * 16 * 16 * 80),
    ],
)
def test_every_product_is_counted_however_its_kernel_is_made(tmp_path, layer, forward, macs):
    plain, mine = (
        measure_size(build_detector(tiny_model(tmp_path, source), 2, tiny_recipe())).gflops
        for source in (None, KERNEL_BLOCK.format(layer=layer, forward=forward))
    )
    assert mine - plain == pytest.approx(2 * macs / 1e9)


def test_layers_keep_the_baselines_numbers_and_add_up_to_the_whole():
    detector = build("yolov8n+se+adown")
    layers, size = {layer.number: layer for layer in measure_layers(detector)}, measure_size(detector)
    assert sum(layer.params for layer in layers.values()) == size.params
    assert sum(layer.gflops for layer in layers.values()) == pytest.approx(size.gflops)
    stem = {"number": "0", "name": "Conv", "inputs": ("image",), "shapes": ((16, 320, 320),), "params": 16 * 28}
    assert layers["0"].model_dump() == stem | {"gflops": 2 * 16 * 27 * 320 * 320 / 1e9}
    assert [layers[number].name for number in ("3", "9a", "22")] == ["ADown", "SE", "Detect"]
    assert [layers[number].inputs for number in ("10", "20", "22")] == [("9a",), ("19", "9a"), ("15", "18", "21")]
