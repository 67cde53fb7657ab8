import pytest
import torch

from rsrepro.models.size import measure_size
from tests.models.networks import build


@torch.no_grad()
def test_a_two_stage_detectors_flops_do_not_depend_on_its_weights():
    detector = build("faster-rcnn-r18")
    fresh = measure_size(detector, imgsz=64).gflops
    detector.rpn.head.bbox_pred.bias.view(-1, 4)[:, 2:] = 4  # Every proposal covers the image, so NMS would keep few.
    assert measure_size(detector, imgsz=64).gflops == pytest.approx(fresh)
