"""What a user's code reads is part of its runs, and is served again on any machine."""

import os
import shutil

import cv2
import numpy as np
import pytest
import safetensors.torch
import torch

from rsrepro.catalog.names import resolve_model
from rsrepro.catalog.spec import ModelSpec, Observed
from rsrepro.errors import UserError
from rsrepro.models.build import build_detector
from rsrepro.models.reads import recording, replaying
from rsrepro.studies.recipe import Recipe
from rsrepro.workspace import Workspace
from tests.models.networks import read_user_block
from tests.training.helpers import tiny_model

BLOCK = """import io, json, os, cv2, numpy as np, safetensors.torch, torch, torchvision
from pathlib import Path
class Mine(torch.nn.Identity):
    def __init__(self, channels):
        super().__init__()
        {setup}
        self.value = {value}
    def later(self):
        return {later}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project" / "blocks").mkdir(parents=True)
    monkeypatch.chdir(folder.parent)
    return folder


def write_inputs(folder, value, monkeypatch):
    monkeypatch.setenv("KERNEL", str(value))
    for place in (folder, folder.parent, folder.parent.parent):
        (place / "k.txt").write_text(str(value + 10 * (place == folder)))
    np.save("k.npy", value)
    for place in (folder.parent, folder.parent / ".cache"):
        place.mkdir(exist_ok=True)
        torch.save(value, place / "k.pt")
    safetensors.torch.save_file({"k": torch.tensor(value)}, "k.safetensors")
    cv2.imwrite("k.png", np.full((1, 1), value, np.uint8))


def observed(project, value, setup="", later="None"):
    """Return the model as a run stores it, and the block that was built while its reads were recorded."""
    (project / "b.py").write_text(BLOCK.format(value=value, setup=setup, later=later))
    network = tiny_model(project)
    block = read_user_block("mine", "insert_after", project / "b.py", "Mine", layers=(0,))
    model = resolve_model("tiny.yaml+mine", [*network.custom, block])
    with recording(workspace_of(project), model) as reads:
        built = block_of(model)
    model = model.model_copy(update={"observed": Observed(files=reads.files, variables=reads.variables)})
    return ModelSpec.model_validate_json(model.model_dump_json()), built


def workspace_of(project):
    return Workspace(project.parents[1] / "work")


def block_of(model):
    return build_detector(model, 2, Recipe(imgsz=64)).body.layers["0_after"]


def replayed(project, model):
    with replaying(workspace_of(project), model):
        return block_of(model)


@pytest.mark.parametrize(
    "value",
    [
        "os.environ['KERNEL']",
        "os.getenv('KERNEL', 0)",
        "getattr(os, 'environb', {}).get(b'KERNEL') or os.environ['KERNEL']",
        "os.path.expandvars('$KERNEL')",
        "json.load(open('k.txt'))",
        "open(file='../k.txt').read()",
        "(Path(__file__).resolve().parent / 'k.txt').read_text()",
        "Path('k.txt').read_text() if Path('k.txt').exists() else 0",
        "float(np.loadtxt('k.txt'))",
        "int(np.load('k.npy'))",
        "torch.load('k.pt')",
        "torch.load('.cache/k.pt') if os.path.isdir('.cache') and Path('.cache').exists() else 0",
        "int(torchvision.io.read_image('k.png').max())",
        "int(safetensors.torch.load_file('k.safetensors')['k'])",
        "int(cv2.imread('k.png').max())",
    ],
)
def test_a_read_changes_the_identity_and_is_served_elsewhere(project, tmp_path, monkeypatch, value):
    found = []
    for number in (1, 5, 1):
        write_inputs(project, number, monkeypatch)
        found.append(observed(project, value))
    (first, _), (second, built), (third, _) = found
    assert first.identity() == third.identity() != second.identity()
    assert tmp_path.name not in second.model_dump_json()

    monkeypatch.chdir(tmp_path / "work")
    shutil.rmtree(project.parent)
    assert replayed(project, second).value == built.value != replayed(project, first).value


def test_what_was_absent_stays_absent(project, monkeypatch):
    value = "os.path.exists('k.txt'), os.environ.get('KERNEL'), 'KERNEL' in os.environ"
    model, _ = observed(project, value)
    write_inputs(project, 1, monkeypatch)
    assert replayed(project, model).value == (False, None, False)
    assert observed(project, value)[0].identity() != model.identity()


def test_only_the_users_own_reads_are_recorded(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "a secret")
    setup = (
        "import colorsys, inspect, shutil, tempfile, warnings; shutil.get_terminal_size(); tempfile.gettempdir(); "
        "inspect.getsource(Mine); os.path.expanduser('~'); Path(__file__).resolve(); os.makedirs('a/b', exist_ok=True);"
        "os.path.exists('log') or open('log', 'w').close(); open('log').close(); os.environ['OWN'] = 'x'"
    )
    model, _ = observed(project, "os.environ['OWN'], os.environ['TOKEN']", setup)
    assert model.observed.reads == [["reads", [], {"TOKEN": model.observed.variables["TOKEN"]}]]
    assert "secret" not in model.model_dump_json() and "OWN" not in os.environ
    monkeypatch.setenv("OWN", "y")
    assert replayed(project, model).value == ("x", "a secret")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("dict(os.environ)", "whole environment"),
        ("list(Path().glob('*'))", "lists the folder"),
        ("os.path.exists('k'), os.path.exists('../k')", "two files that are called k"),
    ],
)
def test_what_cannot_be_recorded_is_refused(project, value, message):
    with pytest.raises(UserError, match=message):
        observed(project, value)


@pytest.mark.parametrize("later", ["os.getenv('KERNEL')", "open('k.txt')", "io.FileIO('k.txt')"])
def test_a_read_that_the_first_step_did_not_make_is_refused(project, monkeypatch, later):
    write_inputs(project, 1, monkeypatch)
    with pytest.raises(UserError, match="did not read at first"):
        replayed(project, observed(project, 0, later=later)[0]).later()


def test_a_read_that_cannot_be_redirected_or_a_damaged_copy_is_an_error(project, monkeypatch):
    write_inputs(project, 1, monkeypatch)
    model, _ = observed(project, "io.FileIO('k.txt').read()")
    assert replayed(project, model).value == b"1"
    write_inputs(project, 2, monkeypatch)
    with pytest.raises(UserError, match="missing or has changed"):
        replayed(project, model)
    shutil.rmtree(workspace_of(project).reads)
    with pytest.raises(UserError, match="missing or damaged"):
        replayed(project, model)
