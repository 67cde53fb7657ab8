import collections
import copy
import functools
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from rsrepro.errors import UserError
from rsrepro.models._ultralytics import modules, tasks
from rsrepro.models.pt_file import read_pt_file, read_ultralytics_checkpoint
from tests.models.stock_checkpoint import stock_checkpoint  # noqa: F401

FORK = """
from torch import nn

class Attention(nn.Linear):
    pass

open(__file__ + ".imported", "w").close()
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my wéights.pt"


def small_model():
    model = nn.Module()
    model.model = nn.Sequential(modules.Conv(3, 8, 3), nn.Upsample(scale_factor=2), modules.C2f(8, 8))
    return model


def assert_holds(path, model):
    torch.testing.assert_close(read_ultralytics_checkpoint(path), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["last", "stripped"])
def test_the_stock_trainers_checkpoints_give_its_ema(stock_checkpoint, form):  # noqa: F811
    trained = stock_checkpoint()
    assert_holds(getattr(trained, form), copy.deepcopy(trained.ema).half().float())


def test_an_older_release_that_saves_both_models_gives_its_ema(path):
    ema = small_model().to(memory_format=torch.channels_last)
    torch.save({"model": small_model(), "ema": ema, "best_fitness": np.array([0.5]), "epoch": np.int64(3)}, path)
    assert_holds(path, ema)


@pytest.mark.parametrize(
    "saved",
    [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: model.model.state_dict(),
        lambda model: model.state_dict(prefix="model."),
        lambda model: {"state_dict": model.state_dict(prefix="module._orig_mod.")},
        lambda model: {"model": dict(model.state_dict(keep_vars=True)), "ema": None},
        lambda model: {"ema": nn.ModuleDict({"student_model": model, "teacher_model": small_model()})},
        lambda model: {"model": copy.deepcopy(model).double()},
    ],
)
def test_other_ways_of_saving_give_the_same_names(path, saved):
    model = small_model()
    torch.save(saved(model), path)
    assert_holds(path, model)


def test_complex_weights_are_read(path):
    model = small_model()
    model.model[1].spectrum = nn.Parameter(torch.randn(4, 3, dtype=torch.complex64))
    torch.save({"model": model}, path)
    assert_holds(path, model)


def test_a_storage_that_tensors_share_is_read_once(path):
    torch.save(dict(zip("abc", torch.arange(6.0).split(2), strict=True)), path)
    state = read_pt_file(path).state
    assert state["c"].tolist() == [4, 5]
    assert len({each.untyped_storage().data_ptr() for each in state.values()}) == 1


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_forks_classes_are_not_imported(tmp_path, path, monkeypatch, protocol):
    (tmp_path / "their_fork.py").write_text(FORK)
    monkeypatch.syspath_prepend(tmp_path)
    model = small_model()
    layer = model.model[1] = __import__("their_fork").Attention(8, 8)
    layer.register_buffer("grid", torch.ones(2), persistent=False)
    layer.register_buffer("unused", torch.ones(0, dtype=torch.bool))
    layer.register_buffer("tagged", torch.arange(9.0)[3::2])
    layer.weight.no_decay = layer.tagged.note = True
    layer.extras = [collections.defaultdict(list, a=[1]), collections.deque([1]), functools.partial(max, 1), Path("x")]
    layer.extras += [layer.forward, torch.float16, torch.device("cpu"), torch.Size([1]), b"bytes", range(3)]
    torch.save({"model": model}, path, pickle_protocol=protocol)
    del sys.modules["their_fork"]
    (tmp_path / "their_fork.py.imported").unlink()

    assert_holds(path, model)
    assert not (tmp_path / "their_fork.py.imported").exists()


def test_a_call_in_the_file_is_not_made(tmp_path, path):
    marker = tmp_path / "marker"

    class WritesMarker:
        def __reduce__(self):
            return Path.touch, (marker,)

    model = small_model()
    torch.save({"model": model, "note": WritesMarker()}, path)

    assert_holds(path, model)
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()


def truncate(path):
    path.write_bytes(path.read_bytes()[:-200])


def change_a_weight(path):
    weight = read_ultralytics_checkpoint(path)["model.0.conv.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[:-4] + bytes(4)))


def zip_up(path):
    content = path.read_bytes()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("best.pt", content)


def diverge(path):
    torch.save(small_model().state_dict() | {"model.0.bn.bias": torch.full((8,), torch.nan)}, path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "cannot be read: No such file"),
        (truncate, "is damaged or incomplete"),
        (change_a_weight, "is damaged .*Bad CRC"),
        (zip_up, "is not a checkpoint"),
        (lambda path: path.write_bytes(b""), "is not a checkpoint"),
        (lambda path: path.write_text("<html>Not found</html>"), "is not a checkpoint"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 6549796\n"), "git lfs pull"),
        (lambda path: torch.save(nn.Sequential(nn.Linear(2, 2)), path), "holds no Ultralytics model"),
        (lambda path: torch.save([torch.ones(2)], path), "holds no Ultralytics model"),
        (lambda path: torch.save({"model": tasks.DetectionModel("yolov8n.yaml").fuse()}, path), "holds a fused model"),
        (diverge, "NaN or infinite values in model.0.bn.bias"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(path, spoil, message):
    torch.save({"model": small_model()}, path)
    spoil(path)
    with pytest.raises(UserError, match=f"{path.name} .*{message}"):
        read_ultralytics_checkpoint(path)
