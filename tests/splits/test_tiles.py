import shutil
from dataclasses import replace

import numpy as np
import pytest

from rsrepro.datasets.images import read_image
from rsrepro.datasets.record import Pixels
from rsrepro.datasets.tiles import source_stem, windows
from rsrepro.errors import UserError
from rsrepro.splits.export import export_yolo
from rsrepro.splits.make import make_split
from rsrepro.splits.merge import copy_split
from rsrepro.splits.split import take_fraction
from rsrepro.splits.store import load_split, verify_content
from rsrepro.workspace import Workspace
from tests.datasets.layouts import Scene, edit, make_scenes, put, write_dota

OBJECTS = (("plane", 10, 5, 40, 25), ("ship", 1000, 5, 1100, 25), ("bridge", 1023, 1, 1060, 9))
SCENES = [Scene(f"P{index}", 1900, 30, OBJECTS, index) for index in range(4)]


@pytest.fixture
def made(tmp_path, workspace):
    return make_split(workspace, "dota", write_dota(tmp_path / "DOTA", SCENES))


@pytest.mark.parametrize("length", [1, 1024, 1025, 1848, 1849, 20_000])
def test_windows_cover_the_scene_and_overlap(length):
    spans = np.array([(left, right) for left, _, right, _ in windows(length, 1)])
    assert (spans[0, 0], spans[-1, 1]) == (0, length)
    assert (spans[:, 1] - spans[:, 0] == min(length, 1024)).all()
    assert (spans[:-1, 1] - spans[1:, 0] >= 200).all()
    assert (np.diff(spans[:, 0]) > 0).all()


def test_tiles_hold_their_scenes_pixels_and_clipped_boxes(made):
    split = made.split
    assert (split.info.train_images, split.info.val_images, split.info.tiling) == (9, 3, (1024, 200))
    assert not {source_stem(tile.path) for tile in split.train} & {source_stem(tile.path) for tile in split.val}
    scene = read_image(made.dataset.root / f"images/{source_stem(split.val[0].path)}.jpg", Pixels())
    expected = {
        0: [[10, 5, 40, 25]],  # Most of the ship and of the bridge lie outside.
        824: [[176, 5, 276, 25], [199, 1, 236, 9]],
        876: [[124, 5, 224, 25], [147, 1, 184, 9]],
    }
    for tile, (left, boxes) in zip(split.val, expected.items(), strict=True):
        assert np.array_equal(read_image(split.root / tile.path, Pixels()), scene[:, left : left + 1024])
        assert tile.boxes_xyxy.tolist() == boxes


def test_tiles_are_written_once_and_mended_when_damaged(workspace, made):
    sound, damaged = (made.split.root / tile.path for tile in (made.split.train[0], made.split.val[0]))
    written = sound.stat().st_mtime_ns
    put(damaged, b"damaged")
    with pytest.raises(UserError, match="edited"):
        verify_content(workspace, made.split)
    assert make_split(workspace, "dota", made.dataset.root).split.info.id == made.split.info.id
    verify_content(workspace, load_split(workspace, made.split.info.id))
    assert sound.stat().st_mtime_ns == written


def test_an_edited_scene_label_is_caught_but_the_scenes_may_be_absent(workspace, made):
    edit(made.dataset.root / "labelTxt/P0.txt", lambda text: text.replace("plane", "harbor"))
    with pytest.raises(UserError, match=r"P0\.txt: edited"):
        verify_content(workspace, made.split)
    shutil.rmtree(made.dataset.root)
    verify_content(workspace, made.split)


def test_a_copy_that_is_already_tiled_is_split_by_scene(tmp_path, workspace):
    tiles = [replace(tile, stem=f"P{i % 5}__1__{i}___0") for i, tile in enumerate(make_scenes(["ship"], 20))]
    split = make_split(workspace, "dota", write_dota(tmp_path / "DOTA", tiles)).split
    train, val = ({(tile.width - 64) % 5 for tile in side} for side in (split.train, split.val))
    assert train and val and not train & val


def test_oriented_tiles_keep_their_scenes_through_a_copy_and_an_export(tmp_path, workspace, made):
    split = make_split(workspace, "dota", made.dataset.root, oriented=True).split
    assert split.info.id != made.split.info.id
    target = Workspace.open(tmp_path / "target", create=True)
    copy_split(workspace, target, split.info.id)
    for tile, loaded in zip(split.val, load_split(target, split.info.id).val, strict=True):
        assert (loaded.offset, loaded.regions) == (tile.offset, tile.regions)
        assert np.array_equal(loaded.polygons, tile.polygons)
        assert np.array_equal(loaded.source_image.polygons, tile.source_image.polygons)
    assert not any(tile.source_image for tile in take_fraction(split, 0.5).samples)
    export_yolo(workspace, split, tmp_path / "out")
    (label,) = (tmp_path / "out/labels/val").glob("*__0___0.txt")
    assert np.allclose(np.loadtxt(label)[1:].reshape(4, 2) * (1024, 30), split.val[0].polygons[0], atol=1e-3)
