import os

import numpy as np
import pytest
import torch

from rsrepro.runs.folder import DamagedTensors
from rsrepro.training.checkpoint import load_tensors, save_tensors, tensors_sha256
from tests.training.helpers import TinyTraining, tiny_model

WEIGHT = torch.arange(24.0).view(1, 2, 3, 4)


def test_any_kind_of_tensor_survives(tmp_path):
    nothing_found = torch.from_numpy(np.zeros((0, 6))[:, 5].astype(np.int64))
    tensors = {"weight": WEIGHT, "tied": WEIGHT, "count": torch.tensor(3), "found": nothing_found}
    save_tensors(tmp_path / "file", tensors, '{"step": 1}')
    loaded, note = load_tensors(tmp_path / "file")
    torch.testing.assert_close(loaded, tensors)
    assert note == '{"step": 1}'


def test_loaded_tensors_do_not_change_when_their_file_is_overwritten(tmp_path):
    save_tensors(tmp_path / "file", {"weight": WEIGHT})
    loaded, _ = load_tensors(tmp_path / "file")
    save_tensors(tmp_path / "file", {"weight": WEIGHT + 1}, in_place=True)
    assert torch.equal(loaded["weight"], WEIGHT)


def test_the_hash_follows_values_and_not_layout():
    relaid, changed = WEIGHT.contiguous(memory_format=torch.channels_last), WEIGHT + 1
    assert tensors_sha256({"w": relaid}) == tensors_sha256({"w": WEIGHT}) != tensors_sha256({"w": changed})


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-1] + b"!", lambda data: data.replace(b": 1}", b": 7}")]
)
def test_damage_is_noticed(tmp_path, damage):
    path = tmp_path / "file"
    save_tensors(path, {"weight": WEIGHT}, '{"step": 1}')
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedTensors, match="damaged"):
        load_tensors(path)


@pytest.mark.parametrize("torn", ["checkpoint", "spare_checkpoint"])
def test_overwritten_checkpoints_stay_the_same_two_files_and_either_may_be_torn(scenes, tmp_path, caplog, torn):
    training = TinyTraining(scenes, tmp_path)
    spec = training.spec(tiny_model(tmp_path))
    folder = training.folder(spec)
    folder.path.mkdir(parents=True)
    training.train(spec, batches=2, overwrite_checkpoints=True)
    for path in (folder.checkpoint, folder.spare_checkpoint):  # A link stands for the bin, which keeps a deleted file.
        (tmp_path / path.name).hardlink_to(path)
    training.train(spec, batches=1, overwrite_checkpoints=True)
    assert (tmp_path / folder.checkpoint.name).samefile(folder.checkpoint)
    os.truncate(getattr(folder, torn), 1000)
    assert training.train(spec, overwrite_checkpoints=True) == ["final"]
    assert (training.reports[spec.id][0][0], caplog.text) == (3, "")
    assert [path.stat().st_size for path in tmp_path.glob("checkpoint.*")] == [0, 0]
