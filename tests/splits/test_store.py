import os
import shutil
from dataclasses import replace

import pytest

from rsrepro.errors import UserError
from rsrepro.splits.info import content_folder, find_split, list_splits, split_info
from rsrepro.splits.make import make_split
from rsrepro.splits.merge import copy_split
from rsrepro.splits.store import load_split, save_samples, verify_content
from rsrepro.workspace import Workspace
from tests.datasets.layouts import make_scenes, put, write_voc


@pytest.fixture
def split(tmp_path, workspace):
    return make_split(workspace, "mine", write_voc(tmp_path / "data", make_scenes(["ship", "dam"], 10))).split


def content(split):
    samples = split.train + split.val
    return split.info, [
        (s.path, s.width, s.height, s.sha256, s.boxes_xyxy.tolist(), list(s.class_ids)) for s in samples
    ]


def test_a_split_loads_as_it_was_made_without_its_images(workspace, split):
    shutil.rmtree(split.root)
    assert content(load_split(workspace, split.info.id)) == content(split)
    assert list_splits(workspace) == [find_split(workspace, "mine")] == [split.info]
    with pytest.raises(UserError, match="It has: mine"):
        find_split(workspace, "other")


def test_splitting_again_keeps_the_earlier_split(workspace, split):
    again = make_split(workspace, "mine", split.root, ratio=(1, 1))
    assert again.replaced == split.info
    assert list_splits(workspace) == [again.split.info]
    assert content(load_split(workspace, split.info.id)) == content(split)


def test_a_second_name_does_not_rename_the_first(workspace, split):
    make_split(workspace, "mine", split.root, name="copy")
    assert find_split(workspace, "copy").id == split.info.id
    assert split_info(workspace, split.info.id).name == "mine"


@pytest.mark.parametrize(
    ("name", "old", "new"), [("JPEGImages/003.jpg", b"JFIF", b"JFIX"), ("Annotations/001.xml", b"ship", b"SHOP")]
)
def test_an_edit_that_keeps_size_and_time_is_caught(workspace, split, name, old, new):
    verify_content(workspace, split)
    file = split.root / name
    before = file.stat()
    put(file, file.read_bytes().replace(old, new, 1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match=f"{file.name}: edited"):
        verify_content(workspace, split)
    assert make_split(workspace, "mine", split.root).split.info.id != split.info.id
    with pytest.raises(UserError, match="edited"):
        verify_content(workspace, load_split(workspace, split.info.id))


def test_a_moved_dataset_keeps_its_id(tmp_path, workspace, split):
    moved = split.root.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"no longer at .*rsrepro split mine --source PATH"):
        verify_content(workspace, load_split(workspace, split.info.id))
    assert make_split(workspace, "mine", moved).replaced is None
    loaded = load_split(workspace, split.info.id)
    assert loaded.root == moved
    verify_content(workspace, loaded)


def test_a_moved_workspace_takes_its_unpacked_dataset_along(tmp_path, workspace, split):
    make_split(workspace, "mine", tmp_path / shutil.make_archive(tmp_path / "a", "zip", split.root))
    moved = Workspace.open(workspace.root.rename(tmp_path / "moved"))
    loaded = load_split(moved, split.info.id)
    assert loaded.root.is_relative_to(moved.root)
    verify_content(moved, loaded)


@pytest.mark.parametrize("name", ["samples.npz", "location.json", "info.json"])
def test_a_damaged_record_is_reported_and_restored_by_splitting_again(workspace, split, name):
    file = content_folder(workspace, split.info.id) / name
    put(file, file.read_bytes()[:-30])
    with pytest.raises(UserError, match="damaged"):
        load_split(workspace, split.info.id)
    make_split(workspace, "mine", split.root)
    assert content(load_split(workspace, split.info.id)) == content(split)


def test_a_results_only_copy_holds_no_labels_or_locations(tmp_path, workspace, split):
    target = Workspace.open(tmp_path / "published", create=True)
    copy_split(workspace, target, split.info.id, results_only=True)
    assert list_splits(target) == [split_info(target, split.info.id)] == [split.info]
    files = [path for path in target.splits.rglob("*") if path.is_file()]
    assert {file.name for file in files} == {"info.json", "train.txt", "val.txt", "scenes.txt"}
    assert not any(tmp_path.name in file.read_text() for file in files)
    with pytest.raises(UserError, match="not its labels"):
        load_split(target, split.info.id)


def test_a_copy_leaves_the_targets_own_name_alone(tmp_path, workspace, split):
    target = Workspace.open(tmp_path / "target", create=True)
    own = make_split(target, "mine", split.root, ratio=(1, 1)).split
    copy_split(workspace, target, split.info.id)
    assert list_splits(target) == [own.info]
    verify_content(target, load_split(target, split.info.id))


@pytest.mark.parametrize("fault", ["name", "link", "path", "labels", "location"])
def test_an_unsound_split_is_not_copied(tmp_path, workspace, split, fault):
    folder, first = content_folder(workspace, split.info.id), split.train[0]
    if fault == "name":
        put(workspace.splits / "mine/info.json", split.info.model_copy(update={"name": "../../x"}).model_dump_json())
    elif fault == "link":
        (workspace.splits / "mine/val.txt").unlink()
        (workspace.splits / "mine/val.txt").symlink_to(put(tmp_path / "private.txt", "private"))
    elif fault == "location":
        put(folder / "location.json", '{"root": "../..", "source": ".", "source_sha256": {}}')
    else:
        change = {"path": "../x.jpg"} if fault == "path" else {"boxes_xyxy": first.boxes_xyxy + 1}
        save_samples(folder / "samples.npz", replace(split, train=(replace(first, **change), *split.train[1:])))
    target = Workspace.open(tmp_path / "target", create=True)
    with pytest.raises(UserError, match=r"damaged|not a plain file"):
        copy_split(workspace, target, split.info.id)
    assert not target.splits.exists()


def test_a_file_of_the_users_is_never_replaced(workspace, split):
    mine = put(workspace.splits / "mine/test.txt", "my list")
    make_split(workspace, "mine", split.root, seed=1)
    with pytest.raises(UserError, match="not written by rsrepro"):
        make_split(workspace, "mine", split.root, ratio=(2, 1, 1))
    assert mine.read_text() == "my list"
