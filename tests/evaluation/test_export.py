import json

import numpy as np
import onnx
import pytest
import torch

from rsrepro.catalog.names import resolve_model
from rsrepro.errors import UserError
from rsrepro.evaluation.layout import InStockLayout, check_export
from rsrepro.evaluation.onnx_export import blotches, onnx_file
from rsrepro.evaluation.pt_export import pt_file
from rsrepro.models.build import build_detector
from rsrepro.models.detector import DenseDetector
from rsrepro.models.inference import detect_images
from rsrepro.studies.recipe import Recipe
from tests.models.networks import settled
from tests.training.helpers import tiny_model

CLASSES = ("a", "it's", "船")
IMGSZ = 128


def trained(model, oriented=False):
    """A detector whose outputs depend on its input, and which finds objects."""
    torch.manual_seed(0)
    spec = (resolve_model(model) if isinstance(model, str) else model).model_copy(update={"oriented": oriented})
    detector = settled(build_detector(spec, len(CLASSES), Recipe(imgsz=IMGSZ))).train()
    with torch.no_grad():
        for name, parameter in detector.named_parameters():
            if parameter.shape == (len(CLASSES),) and name.endswith("bias"):
                parameter.fill_(-2)
        detector(torch.cat([blotches(IMGSZ, seed) for seed in range(8)]))
    return spec, detector.eval()


def assert_yolo_predicts_as_we_do(path, detector):
    from ultralytics import YOLO

    image = (255 * blotches(IMGSZ, 9)[0].permute(1, 2, 0)).byte().numpy().copy()
    (result,), (ours,) = YOLO(path).predict(image, conf=0.01, device="cpu"), detect_images(detector, [image], IMGSZ)
    theirs = (result.obb if detector.oriented else result.boxes).data.numpy()
    assert result.names == dict(enumerate(CLASSES))
    assert len(theirs) >= 3
    np.testing.assert_allclose(theirs[0], ours[0], atol=0.05, rtol=1e-3)
    for row in theirs[:3]:  # Ultralytics keeps one class for each box, so it may lack some of ours.
        assert np.isclose(ours, row, atol=0.05, rtol=1e-3).all(1).any()


@pytest.mark.parametrize(
    ("model", "oriented"), [("ffr-yolo", True), ("haf-yolo", False), ("end to end", False), ("end to end", True)]
)
def test_ultralytics_predicts_with_our_onnx_file_as_we_do(tmp_path, model, oriented):
    model = tiny_model(tmp_path, settings="end2end: true\nreg_max: 1") if model == "end to end" else model
    _, detector = trained(model, oriented)
    content, _ = onnx_file(detector, CLASSES, "0123", blotches(IMGSZ, 1))
    (tmp_path / "model.onnx").write_bytes(content)
    assert_yolo_predicts_as_we_do(tmp_path / "model.onnx", detector)
    metadata = {each.key: each.value for each in onnx.load_from_string(content).metadata_props}
    assert json.loads(metadata["classes"]) == list(CLASSES)
    assert b"site-packages" not in content


@pytest.mark.parametrize(
    ("model", "oriented"),
    [("yolo11n+p2+no-p5+wiou", False), ("yolov8n+adown", True), ("yolo26n", True), ("yolov8n-rtdetr", False)],
)
def test_ultralytics_predicts_with_our_pt_file_as_we_do(tmp_path, model, oriented):
    spec, detector = trained(model, oriented)
    content, _ = pt_file(detector, spec, CLASSES, "0123", blotches(IMGSZ, 1))
    (tmp_path / "model.pt").write_bytes(content)
    assert b"rsrepro" not in content
    if "rtdetr" not in model:  # Its predictor does not clip boxes.
        assert_yolo_predicts_as_we_do(tmp_path / "model.pt", detector)


@pytest.mark.parametrize("model", ["yolov8n+se", "yolov7-tiny"])
def test_other_layers_are_pointed_to_onnx(model):
    spec = resolve_model(model)
    with pytest.raises(UserError, match="--onnx"):
        pt_file(build_detector(spec, 3, Recipe()), spec, CLASSES, "0123", blotches(64, 1))


@pytest.mark.parametrize("settings", ["", "end2end: true"])
@pytest.mark.parametrize("column", [0, 4, 5])
def test_an_export_with_one_wrong_column_is_refused(tmp_path, settings, column):
    _, detector = trained(tiny_model(tmp_path, settings=settings))

    def exported(image):
        output = InStockLayout(detector)(image).numpy()
        (output if settings else output.swapaxes(1, 2))[..., column] += 1
        return output

    with pytest.raises(UserError, match="differs from the trained model"):
        check_export(exported, detector, blotches(IMGSZ, 1), "it")


class Noisy(DenseDetector):
    def forward(self, images):
        return [images[:, 0, :, :4] + torch.rand_like(images[:, 0, :, :4])]

    def loss_terms(self, outputs, targets, size_hw):
        raise NotImplementedError

    def decode(self, outputs, size_hw):
        return outputs[0] * 64, outputs[0].sigmoid()


def test_a_graph_that_disagrees_is_refused():
    with pytest.raises(UserError, match="the ONNX graph differs"):
        onnx_file(Noisy(), CLASSES, "0123", blotches(64, 1))
