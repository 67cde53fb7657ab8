"""Pretrained weights that were trained on the scored images are found out, however they got here."""

import pickle
import shutil
import zipfile

import pytest

from rsrepro.catalog.spec import Weights
from rsrepro.files import file_sha256
from rsrepro.runs.fairness import check_fairness
from rsrepro.runs.pretraining import seen_images
from rsrepro.runs.supplement import Supplements
from rsrepro.studies.plan import plan
from rsrepro.workspace import Workspace
from tests.runs.finished import CLASSES, finished_run, small_split


@pytest.fixture
def workspace(tmp_path):
    return Workspace.open(tmp_path / "work", create=True)


def weights_at(path):
    return Weights(sha256=file_sha256(path), file_name=path.name, path=path)


def trained_weights(workspace, split, start=None):
    folder, spec = finished_run(workspace, split, weights=start)
    folder.weights("paper").write_text(spec.id)
    folder.finish(folder.result())
    return weights_at(folder.weights("paper"))


def checkpoint(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("best/data.pkl", pickle.dumps(content, 2))
    return weights_at(path)


def in_both(first, second):
    return len({sample.sha256 for sample in first} & {sample.sha256 for sample in second})


def warnings(workspace, weights, dataset):
    study = workspace.root.parent / "study.yaml"
    study.write_text(f"datasets: [{dataset}]\nmodules: [se]\nweights: {weights.path}\n")
    request = plan(workspace, str(study), seeds=1)
    return " ".join(check_fairness(workspace, request, request.run_specs()))


def test_a_run_is_found_by_its_weights_content_and_so_is_the_run_that_it_started_from(workspace, tmp_path):
    first, second = small_split(workspace, "a"), small_split(workspace, "b", seed=1)
    earliest = trained_weights(workspace, first)
    copy = weights_at(shutil.copy(earliest.path, tmp_path / "copy.safetensors"))
    seen = in_both(first.train, second.val)
    assert seen > 3 and seen_images(workspace, copy, second, "val") == seen
    assert f"trained on {seen} of the 12 validation images" in warnings(workspace, copy, "b")
    assert not warnings(workspace, copy, "a")
    exported = checkpoint(tmp_path / "exported.pt", {"run": earliest.path.parent.name})
    assert seen_images(workspace, exported, second, "val") == seen
    assert seen_images(workspace, trained_weights(workspace, second, copy), second, "val") == seen


def test_a_run_of_another_workspace_is_remembered_when_that_is_gone(workspace, tmp_path):
    other = Workspace.open(tmp_path / "other", create=True)
    first, second = small_split(other, "a"), small_split(workspace, "b", seed=1)
    weights = trained_weights(other, first)
    assert "no row will get an answer" in warnings(workspace, weights, "b")
    shutil.rmtree(other.root)
    folder, _ = finished_run(workspace, second, weights=weights)
    supplement = Supplements(workspace).of(folder, folder.spec(), "strict", "val")
    assert supplement.seen_images == in_both(first.train, second.val)


@pytest.mark.parametrize(
    ("data", "names", "words"),
    [
        ("{folder}/b/data.yaml", CLASSES, "trained on"),
        ("b/data.yaml", CLASSES, "trained on"),
        ("b/data.yaml", ("person",), ""),
        ("/gone/data.yaml", CLASSES, "their training images were not found"),
    ],
)
def test_an_ultralytics_checkpoint_is_traced_through_its_data_yaml(workspace, tmp_path, data, names, words):
    small_split(workspace, "b", seed=1)
    path = tmp_path / "runs" / "detect" / "train" / "weights" / "best.pt"
    path.parent.mkdir(parents=True)
    content = {"names": dict(enumerate(names)), "train_args": {"model": "m.yaml", "data": data.format(folder=tmp_path)}}
    said = warnings(workspace, checkpoint(path, content), "b")
    assert words in said and bool(said) == bool(words)
