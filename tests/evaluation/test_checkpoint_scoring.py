import numpy as np
import pytest
import torch
from torch import nn

from rsrepro.errors import UserError
from rsrepro.evaluation.checkpoint import Checkpoint
from rsrepro.models._ultralytics import tasks
from rsrepro.models.inference import detect_images
from rsrepro.workspace import Workspace
from tests.cli.invoking import rsrepro
from tests.models.networks import images, settled
from tests.runs.finished import CLASSES, small_split
from tests.training.helpers import tiny_yaml


def saved(folder, change=lambda model: None, names=("a", "b"), **yaml):
    torch.manual_seed(0)
    model = settled(tasks.DetectionModel(str(tiny_yaml(folder, **yaml)), nc=len(names), verbose=False))
    model.names = dict(enumerate(names))
    change(model)
    torch.save({"model": None, "ema": model.half(), "train_args": {"imgsz": 90, "batch": -1}}, folder / "best.pt")
    return model.float()


@pytest.mark.parametrize("yaml", [{}, {"settings": "activation: nn.LeakyReLU(0.1)"}, {"head": "OBB, [nc, 1]"}])
def test_a_checkpoint_gives_the_scores_of_its_own_model(tmp_path, yaml):
    model = saved(tmp_path, **yaml)
    checkpoint = Checkpoint(tmp_path / "best.pt")
    detector, classes, recipe = checkpoint.build()[1], checkpoint.classes, checkpoint.recipe
    assert (classes, recipe.imgsz, recipe.batch, detector.oriented) == (("a", "b"), 96, 16, "head" in yaml)
    torch.testing.assert_close(detector.decode(detector(images()), (64, 96))[1], model(images())[0].mT[..., 4:6])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model.model[1], "act", nn.Mish()), r"differs at model.1.act \(Mish\)"),
        (lambda model: setattr(model.model[0].conv, "dilation", (2, 2)), "differs at model.0.conv"),
        (lambda model: model.fuse(verbose=False), "may be fused"),
        (lambda model: model.yaml.update(activation="open('mark', 'w')"), "no plain name"),
        (lambda model: model.yaml["backbone"][0].__setitem__(2, "load_checkpoint"), "stock Ultralytics lacks"),
        (lambda model: model.yaml["head"][0].__setitem__(2, "Segment"), "ends in Segment"),
        (lambda model: model.yaml.pop("head"), "no list of layers"),
    ],
)
def test_another_network_is_refused_and_nothing_is_run(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, change)
    with pytest.raises(UserError, match=message):
        Checkpoint(tmp_path / "best.pt").build()
    assert not (tmp_path / "mark").exists()


def test_eval_takes_a_checkpoint_with_the_splits_classes(tmp_path):
    small_split(workspace := Workspace.open(tmp_path / "work", create=True), "d")
    for names, code, text in [(CLASSES[::-1], 0, "not known whether"), (("a",), 2, "Only the checkpoint has 'a'")]:
        saved(tmp_path, names=names)
        ending = rsrepro("eval", tmp_path / "best.pt", "--dataset=d", "--workspace", workspace.root)
        assert ending.code == code and text in " ".join(ending.output.split())


def test_an_rt_detr_gets_stretched_images_as_in_ultralytics(tmp_path):
    from ultralytics import YOLO

    yaml = tiny_yaml(tmp_path, head="RTDETRDecoder, [nc, 32, 20, 4, 2, 1, 32]")
    model = tasks.RTDETRDetectionModel(str(yaml), nc=2, verbose=False)
    model.model[-1].dec_score_head[0].weight.data.normal_()
    torch.save({"model": model, "train_args": {"imgsz": 64, "task": "detect"}}, tmp_path / "best.pt")
    image = np.random.default_rng(0).integers(256, size=(40, 120, 3), dtype=np.uint8)
    theirs = YOLO(tmp_path / "best.pt").predict(image, conf=0.001, device="cpu")[0].boxes.data[:5].numpy()
    (ours,) = detect_images(Checkpoint(tmp_path / "best.pt").build()[1], [image], 64)
    np.testing.assert_allclose(ours[:5], theirs.clip(0, (120, 40, 120, 40, 1, 1)), atol=0.01)
