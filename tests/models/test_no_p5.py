import pytest
import torch

from rsrepro.errors import UserError
from tests.models.networks import SIZE_HW, TARGETS, build, images


@pytest.mark.parametrize(
    ("name", "strides"),
    [
        ("yolov8n+no-p5+rdlgf", (8, 16)),
        ("yolo11n+no-p5+p2+se", (4, 8, 16)),
        ("yolo26n-p2+no-p5", (4, 8, 16)),
    ],
)
def test_the_level_goes_with_every_layer_that_only_it_read(name, strides):
    detector = build(name)
    assert detector.strides == strides
    trained = [parameter for parameter in detector.parameters() if parameter.requires_grad]
    torch.autograd.grad(detector.loss(detector(images()), TARGETS, SIZE_HW).sum(), trained)  # It refuses unused ones.
    assert detector.numbered_layers()[9].number == "9"


@pytest.mark.parametrize(
    ("name", "message"),
    [("yolov8n-p6+no-p5", "coarsest level is P5"), ("yolov8n+no-p5+brfm", r"no place in yolov8n\+no-p5")],
)
def test_what_needs_p5_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        build(name)
