"""Pretrained weights, from a checkpoint that the stock trainer wrote."""

import copy

import pytest
import safetensors.torch
import torch

from rsrepro.catalog.yaml_config import _ultralytics
from rsrepro.errors import UserError
from rsrepro.models._ultralytics import tasks
from rsrepro.models.build import build_detector
from rsrepro.models.weights import load_pretrained
from rsrepro.studies.load import read_study
from rsrepro.studies.plan import _keep_weights
from rsrepro.studies.recipe import Recipe
from rsrepro.workspace import Workspace
from tests.models.networks import images
from tests.models.stock_checkpoint import stock_checkpoint  # noqa: F401


@pytest.fixture
def stock(stock_checkpoint):  # noqa: F811
    trained = stock_checkpoint("yolov8s")
    return trained.stripped, copy.deepcopy(trained.ema).half().float()  # The file holds half precision.


@pytest.fixture
def pretrained(tmp_path):
    workspace = Workspace.open(tmp_path / "work", create=True)

    def build(model, weights, classes=3, **keys):
        content = {"datasets": ["d"], "weights": str(weights), "rows": [model], **keys}
        study = read_study("s", content, tmp_path, workspace)
        spec = study.models[study.baseline]
        _keep_weights(workspace, spec.weights)
        detector = build_detector(spec, classes, Recipe(imgsz=64))
        return detector, load_pretrained(workspace, spec, detector)

    return build


def equal_layers(ours, theirs, shift=lambda number: number):
    def is_equal(key, layer):
        expected = theirs.model[shift(int(key.partition("_")[0]))].state_dict()
        return all(
            name in expected and torch.equal(value, expected[name]) for name, value in layer.state_dict().items()
        )

    return {key for key, layer in ours.body.layers.items() if key[0].isdigit() and is_equal(key, layer)}


def test_the_baseline_gives_the_stock_models_outputs(pretrained, stock):
    ours, share = pretrained("yolov8s", stock[0])
    expected = stock[1].train()(images())
    assert share == 1
    torch.testing.assert_close(ours(images()), [expected["boxes"], expected["scores"]])


def test_edits_leave_every_other_layer_its_weights(pretrained, stock):
    ours, share = pretrained("yolov8s+se+fapd", stock[0], classes=5)
    # The C2f after each FAPD has a wider first convolution.
    assert set(ours.body.layers) - equal_layers(ours, stock[1]) == {
        *"2468",
        "1_new",
        "3_new",
        "5_new",
        "7_new",
        "9_after",
    }
    assert torch.equal(ours.body.layers["6"].cv2.conv.weight, stock[1].model[6].cv2.conv.weight)
    assert torch.equal(ours.head.cv2[0][0].conv.weight, stock[1].model[22].cv2[0][0].conv.weight)
    theirs = {tensor.data_ptr(): tensor for tensor in stock[1].state_dict().values()}.values()
    copied = [each for each in ours.parameters() if any(torch.equal(each, other) for other in theirs)]
    # A fresh norm may equal a barely trained one by chance, so the count is only near.
    assert share == pytest.approx(sum(map(torch.numel, copied)) / sum(map(torch.numel, ours.parameters())), abs=0.002)
    assert 0.5 < share < 0.7


def test_a_layer_inserted_in_a_yaml_shifts_no_weights(tmp_path, pretrained, stock):
    text = (_ultralytics() / "cfg/models/v8/yolov8.yaml").read_text(encoding="utf-8")
    text = text.replace("head:\n", "  - [-1, 1, Conv, [1024, 1, 1]]\nhead:\n").replace("[-1, 12]", "[-1, 13]")
    (tmp_path / "yolov8s-mine.yaml").write_text(text.replace("[-1, 9]", "[-1, 10]").replace("15, 18, 21", "16, 19, 22"))
    ours, share = pretrained("yolov8s-mine.yaml", stock[0])
    assert set(ours.body.layers) - equal_layers(ours, stock[1], lambda number: number - (number > 9)) == {"10"}
    assert 0.97 < share < 1


def test_one_of_our_runs_gives_its_edited_layers_too(tmp_path, pretrained):
    trained = build_detector(
        read_study("s", {"datasets": ["d"], "rows": ["fapd+p2"]}, tmp_path).models["yolov8n+fapd+p2"], 3, Recipe()
    )
    folder = tmp_path / "work" / "runs" / "0123456789abcdef"
    folder.mkdir(parents=True)
    safetensors.torch.save_file(trained.state_dict(), folder / "best.safetensors")
    ours, share = pretrained("fapd+p2", "0123")
    assert share == 1
    torch.testing.assert_close(ours.state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.fixture
def saved(tmp_path):
    """Save a stock model's state dict, and return its path with the model."""

    def save(name):
        model = tasks.DetectionModel(f"{name}.yaml", nc=3, verbose=False)
        torch.save(model.state_dict(), tmp_path / "saved.pt")
        return tmp_path / "saved.pt", model

    return save


def test_of_two_layers_that_are_alike_each_gets_its_own_weights(tmp_path, pretrained, saved):
    rows = ", ".join(["[-1, 1, Conv, [16, 3, 2]]", *["[-1, 1, Conv, [16, 3]]"] * 2])
    (tmp_path / "alike.yaml").write_text(f"nc: 3\nbackbone: [{rows}]\nhead: [[[2], 1, Detect, [nc]]]")
    path, theirs = saved(tmp_path / "alike")
    ours, _ = pretrained("alike.yaml+a", path, modules={"a": {"replace": "1", "class": "GhostConv"}})
    assert equal_layers(ours, theirs) == {"0", "2"}


def test_a_head_with_a_p2_level_keeps_the_weights_of_its_other_levels(pretrained, saved):
    path, theirs = saved("yolov8n")
    ours, _ = pretrained("yolov8n+p2", path)
    for level in range(3):
        torch.testing.assert_close(ours.head.cv2[level + 1].state_dict(), theirs.model[22].cv2[level].state_dict())


@pytest.mark.parametrize(("file", "model"), [("yolov8s", "yolov8n"), ("yolo11n", "yolo11s")])
def test_the_weights_of_the_next_scale_are_refused_although_some_shapes_fit(pretrained, saved, file, model):
    with pytest.raises(UserError, match=f"fit no layer of {model}"):
        pretrained(model, saved(file)[0])


def test_weights_are_known_by_their_content(tmp_path):
    identities = []
    for name, content in (("a.pt", "1"), ("b.pt", "1"), ("a.pt", "2")):
        (tmp_path / name).write_text(content)
        study = read_study("s", {"datasets": ["d"], "weights": name}, tmp_path)
        identities.append(study.models["yolov8n"].identity())
        assert str(tmp_path) not in study.model_dump_json()
    assert identities[0] == identities[1] != identities[2]


def test_the_wrong_file_is_refused(tmp_path, pretrained, stock):
    with pytest.raises(UserError, match=r"stripped\.pt fit no layer of yolov8m"):
        pretrained("yolov8m", stock[0])
    with pytest.raises(UserError, match="never downloaded"):
        pretrained("yolov8n", "yolov8n.pt")
    (tmp_path / "cut.pt").write_bytes(stock[0].read_bytes()[:5000])
    with pytest.raises(UserError, match=r"file cut\.pt is damaged"):
        pretrained("yolov8s", "cut.pt")


def test_a_checkpoint_of_which_only_the_first_layers_fit_is_refused(tmp_path, pretrained):
    state = tasks.DetectionModel("yolov8n.yaml", verbose=False).state_dict()
    stem = {name: tensor for name, tensor in state.items() if int(name.split(".")[1]) < 4}
    torch.save(stem | {"model.4.weight": torch.ones(3)}, tmp_path / "other.pt")
    with pytest.raises(UserError, match=r"other\.pt fit only 31,056 of the 3,011,433 parameters of yolov8n"):
        pretrained("yolov8n", "other.pt")
