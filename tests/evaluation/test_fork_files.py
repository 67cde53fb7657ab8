"""A fork's checkpoints, on their way in and out. The fork itself writes and reads them, in a process of its own."""

import json
import os
import subprocess
import sys

import pytest
import torch

from rsrepro.catalog.spec import ModelSpec
from rsrepro.errors import UserError
from rsrepro.evaluation.checkpoint import Checkpoint
from rsrepro.evaluation.onnx_export import blotches
from rsrepro.evaluation.pt_export import pt_file
from tests.models.fork.forks import make_fork, write_model

SCRIPT = """
import sys, torch
from ultralytics import YOLO
image = torch.load("image.pt")
if sys.argv[1] == "write":
    model = YOLO("yolov8s-mine.yaml").model
    for module in model.modules():
        module.momentum = 1.0
    model.train()(image)
    torch.save({"model": model}, "best.pt")
else:
    model = YOLO("exported.pt").model
print(model.eval()(image)[0][0, :, ::9].tolist())
"""


def test_a_forks_checkpoint_is_read_and_written_as_the_fork_runs_it(tmp_path):
    package, image = make_fork(tmp_path), blotches(64, 0)
    write_model(tmp_path / "yolov8-mine.yaml", nc=2)
    torch.save(image, tmp_path / "image.pt")

    def fork_gives(task):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}  # It has our settings, which keep it offline.
        printed = subprocess.check_output([sys.executable, "-c", SCRIPT, task], cwd=tmp_path, env=environment)
        return torch.tensor(json.loads(printed.splitlines()[-1]))

    expected, checkpoint = fork_gives("write"), Checkpoint(tmp_path / "best.pt")
    with pytest.raises(UserError, match=r"has the layer Mixer.*--fork"):
        checkpoint.build()
    part, detector = checkpoint.build(package)
    torch.testing.assert_close(detector.decode(detector(image), (64, 64))[1][0, ::9].T, expected[4:])

    content, _ = pt_file(detector, ModelSpec(name=part.name, custom=(part,)), ("a", "b"), "0123", image)
    (tmp_path / "exported.pt").write_bytes(content)
    assert b"rsrepro" not in content
    torch.testing.assert_close(fork_gives("read"), expected)
