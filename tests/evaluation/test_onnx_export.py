import json

import numpy as np
import onnxruntime
import pytest
import torch

from rsrepro.catalog.names import resolve_model
from rsrepro.errors import UserError
from rsrepro.evaluation.formats import Outputs
from rsrepro.evaluation.onnx_export import write_onnx
from rsrepro.models.build import build_detector
from rsrepro.models.detector import DenseDetector
from rsrepro.studies.recipe import Recipe
from rsrepro.workspace import Workspace
from tests.models.networks import settled


@pytest.fixture
def outputs(tmp_path_factory):
    return Outputs(Workspace(tmp_path_factory.mktemp("workspace")))


@pytest.mark.parametrize(("model", "oriented"), [("ffr-yolo", True), ("haf-yolo", False)])
def test_onnxruntime_gives_pytorchs_boxes_and_scores(tmp_path, outputs, model, oriented):
    torch.manual_seed(0)
    spec = resolve_model(model).model_copy(update={"oriented": oriented})
    detector = settled(build_detector(spec, 3, Recipe(imgsz=64))).train()
    with torch.no_grad():  # Norms fitted to two images amplify PyTorch's own rounding to 0.04 px, and these to 0.01.
        detector(torch.rand(16, 3, 64, 64))
    detector.eval()
    write_onnx(detector, 64, tmp_path / "model.onnx", {"classes": ("a", "b", "船")}, outputs)

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    images = torch.rand(2, 1, 3, 64, 64)
    with torch.no_grad():
        (boxes, scores), (other_boxes, _) = (detector.decode(detector(image), (64, 64)) for image in images)
    got_boxes, got_scores = session.run(["boxes", "scores"], {"images": images[0].numpy()})
    assert (boxes - other_boxes).abs().max() > 1  # An untrained network may ignore its input, and would prove nothing.
    assert got_boxes.shape[2] == 4 + oriented
    np.testing.assert_allclose(got_boxes, boxes, atol=0.05)
    np.testing.assert_allclose(got_scores, scores, rtol=0.01, atol=1e-6)  # Its sigmoid is exact to 1e-7 only.
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["a", "b", "船"]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


class Noisy(DenseDetector):
    def forward(self, images):
        return [images[:, 0, :, :4] + torch.rand_like(images[:, 0, :, :4])]

    def loss_terms(self, outputs, targets, size_hw):
        raise NotImplementedError

    def decode(self, outputs, size_hw):
        return outputs[0] * 64, outputs[0].sigmoid()


def test_a_graph_that_disagrees_is_not_written(tmp_path, outputs):
    with pytest.raises(UserError, match="differs from PyTorch"):
        write_onnx(Noisy(), 64, tmp_path / "model.onnx", {}, outputs)
    assert not list(tmp_path.iterdir())


def test_a_users_file_is_not_replaced(tmp_path, outputs):
    (tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(UserError, match="did not write it"):
        write_onnx(Noisy(), 64, tmp_path / "model.onnx", {}, outputs)
    assert (tmp_path / "model.onnx").read_text() == "mine"
