"""What the engine relies on, for every comparison model."""

import pytest
import torch

from rsrepro.catalog.built_in import COMPARISON_MODELS
from rsrepro.catalog.names import resolve_model
from rsrepro.models.build import build_detector
from rsrepro.models.detector import DenseDetector, Targets
from rsrepro.models.fuse import fused
from rsrepro.models.size import count_params
from rsrepro.studies.recipe import Recipe

# With 20 classes, as built. They were counted on separate prototypes of each design.
PARAMETERS = {
    "adown": 2_731_868,
    "eucb": 3_039_388,
    "eucb-neck": 3_101_276,
    "ipfa": 2_993_468,
    "sdfm": 3_452_892,
    "lgag": 3_024_389,
    "bifpn-concat": 4_383_330,
    "faster-rcnn-vgg16": 137_073_622,
    "faster-rcnn-r18": 28_380_856,
    "ssd": 26_285_486,
    "ssd300": 26_285_486,
    "yolov3-tiny": 12_142_408,
    "yolov5n": 2_512_364,
    "yolov6n": 4_240_124,
    "yolov9t": 2_009_308,
    "yolov10n": 2_714_840,
    "yolov10s": 8_081_832,
    "yolo11n": 2_593_740,
    "yolo11s": 9_435_532,
    "yolo12n": 2_571_948,
    "yolo12s": 9_260_876,
    "yolo26n": 2_511_600,
    "yolov7-tiny": 6_066_402,
    "hyper-yolo": 3_956_572,
    "ffca-yolo": 7_171_659,
    "aapw-yolo": 2_190_416,
    "yolo-tla": 2_868_192,
    "ms-yolov7": 6_566_024,
    "yolo-drs": 2_608_316,
}
OBJECTS = Targets(torch.tensor([0, 0]), torch.tensor([0, 19]), torch.tensor([[4.0, 6, 30, 28], [20, 10, 62, 60]]))
NOTHING = Targets(*(tensor[:0] for tensor in OBJECTS))


@pytest.fixture(scope="module", params=[entry.name for entry in COMPARISON_MODELS])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def detector(name):
    torch.manual_seed(0)
    detector = build_detector(resolve_model(name), 20, Recipe(imgsz=64))
    if name == "faster-rcnn-r18":
        detector.rpn._post_nms_top_n = {"training": 16, "testing": 16}  # A thousand regions take seconds.
    return detector.to(memory_format=torch.channels_last)


def images(batch, height, width):
    return torch.rand(batch, height, width, 3).permute(0, 3, 1, 2)


def test_parameter_count(name, detector):
    assert count_params(detector) == PARAMETERS[name]


def test_one_image_trains_every_parameter_and_one_without_objects_is_harmless(detector):
    outputs = detector.train()(images(1, 64, 64))
    with_objects, without = (detector.loss(outputs, targets, (64, 64)) for targets in (OBJECTS, NOTHING))
    assert with_objects.shape == without.shape
    assert with_objects[0] > 0 == without[0]

    trained = [parameter for parameter in detector.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad((with_objects + without).sum(), trained)
    assert all(gradient.sum().isfinite() for gradient in gradients)


@torch.no_grad()
def test_validating_a_rectangle_changes_nothing(detector):
    before = {key: buffer.clone() for key, buffer in detector.eval().named_buffers()}
    outputs = detector(images(1, 64, 96))
    loss, (rows,) = detector.loss(outputs, OBJECTS, (64, 96)), detector.detect(outputs, (64, 96))

    assert loss.isfinite().all()
    assert rows.shape[1] == 6 and len(rows) <= 300 and rows.isfinite().all()
    assert set(rows[:, 5].tolist()) <= set(range(20)) and (rows[:, 4].diff() <= 0).all()
    torch.testing.assert_close(dict(detector.named_buffers()), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["ms-yolov7", "faster-rcnn-r18"])
@torch.no_grad()
def test_detectors_with_their_own_suppression_heed_max_det(kind):
    torch.manual_seed(0)
    detector = build_detector(resolve_model(kind), 2, Recipe(imgsz=64)).eval()
    detector.max_det = 3
    assert len(detector.detect(detector(images(1, 32, 32)), (32, 32))[0]) == 3


@torch.no_grad()
def test_overflowed_outputs_give_a_nan_loss_and_no_error(detector):
    outputs = [output * torch.nan for output in detector.eval()(images(1, 64, 64))]
    assert detector.loss(outputs, OBJECTS, (64, 64)).isnan().any()
    assert not detector.detect(outputs, (64, 64))[0][:, 4].gt(0).any()


@torch.no_grad()
def test_folding_norms_keeps_the_predictions(detector):
    if not any(isinstance(module, torch.nn.BatchNorm2d) for module in detector.modules()):
        pytest.skip("it has no norms")

    def predictions(network):
        outputs = network(batch)
        return network.decode(outputs, (96, 64)) if isinstance(network, DenseDetector) else outputs

    batch = images(1, 96, 64)
    torch.testing.assert_close(predictions(fused(detector)), predictions(detector.eval()), rtol=1e-4, atol=1e-4)


def test_only_approximations_and_models_far_from_their_printed_size_get_no_verdict():
    models = {entry.name: resolve_model(entry.name) for entry in COMPARISON_MODELS}
    approximations = {"aapw-yolo", "yolo-tla", "ms-yolov7", "yolo-drs", "faster-rcnn-r18"}
    assert {name for name, model in models.items() if model.fidelity == "approximation"} == approximations
    assert {name for name, model in models.items() if model.no_verdict} == approximations | {"lgag", "ffca-yolo"}
