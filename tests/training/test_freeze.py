import pytest
import torch

from rsrepro.errors import UserError
from rsrepro.models.build import build_detector
from rsrepro.studies.recipe import Recipe, changed
from rsrepro.training.checkpoint import load_trained
from tests.models.networks import build
from tests.training.helpers import TinyTraining, tiny_model

ADDED = "def Mine(c):\n    return nn.Sequential(nn.Conv2d(c, c, 1), nn.BatchNorm2d(c))"


def test_frozen_weights_and_statistics_stay_and_all_others_move(scenes, tmp_path):
    training = TinyTraining(scenes, tmp_path)
    spec = training.spec(tiny_model(tmp_path, ADDED), freeze="[0, 1, 2.cv2]", nbs=4)
    training.train(spec, batches=3)
    assert training.train(spec) == ["final"]
    torch.manual_seed(spec.seed)
    initial = build_detector(spec.model, len(scenes[1].info.classes), spec.recipe).state_dict()
    trained = load_trained(training.workspace, spec, "strict").state_dict()
    kernels_and_means = [name for name, each in trained.items() if each.ndim == 4 or name.endswith("running_mean")]
    frozen = ("body.layers.0.", "body.layers.1.", "head.cv2.", "head.dfl.")
    for name in kernels_and_means:
        assert torch.equal(trained[name], initial[name]) == name.startswith(frozen), name


@pytest.mark.parametrize(
    ("spellings", "value"),
    [(["0", "None", "off", "[]"], 0), (["3", "[0,1,2]", "2, 1, 0", [0, 1, 2]], 3), (["[10, '2']", [2, 10]], "[2,10]")],
)
def test_spellings_of_the_same_layers_are_one_recipe(spellings, value):
    assert {changed(Recipe(), {"freeze": each}).freeze for each in spellings} == {value}
    assert ("freeze" in changed(Recipe(), {"freeze": value}).identity()) == bool(value)


@pytest.mark.parametrize("value", ["-1", "true", "backbone", "1.5", "[0-9]"])
def test_other_values_are_refused(value):
    with pytest.raises(UserError, match="such as 10"):
        changed(Recipe(), {"freeze": value})


@pytest.mark.parametrize(
    ("model", "freeze", "message"),
    [
        ("yolov8n", 23, "nothing of yolov8n to train"),
        ("yolov8n", "[30]", "the last of yolov8n is 22"),
        ("yolov8n", "[22.cv9]", "22.cv9"),
        ("yolov8n+adown", 5, r"write freeze=\[0,2,4\]"),
        ("yolov7-tiny", 5, "not made from a model YAML"),
    ],
)
def test_layers_that_cannot_be_frozen_are_refused(model, freeze, message):
    with pytest.raises(UserError, match=message):
        build(model, freeze=freeze)
