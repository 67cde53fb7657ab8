import hashlib
import json
import os
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
import tifffile
import torch
from PIL import Image
from pycocotools.coco import COCO

from rsrepro.datasets.geometry import ORIENTED
from rsrepro.datasets.record import Pixels
from rsrepro.errors import UserError
from rsrepro.evaluation.formats import Outputs
from rsrepro.evaluation.predict import Predictor, find_images, predict_files
from rsrepro.evaluation.tiling import join_tiles, tile_windows
from rsrepro.models.detector import Detector
from rsrepro.workspace import Workspace


class RedFinder(Detector):
    """Reports each red patch as class 1, and a doubtful box beside it."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, images):
        return [images]

    def loss_terms(self, outputs, targets, size_hw):
        raise NotImplementedError

    def detect(self, outputs, size_hw):
        found = []
        for image in outputs[0]:
            patches = cv2.connectedComponentsWithStats((image[0] > 0.5).byte().numpy())[2][1:].tolist()
            rows = [(x, y, x + width, y + height, 0.9, 1) for x, y, width, height, _ in patches]
            found.append(torch.tensor([*rows, (20, 20, 40, 40, 0.1, 0)]))
        return found


class RotatedRedFinder(RedFinder):
    oriented = True

    def detect(self, outputs, size_hw):
        found = []
        for image in outputs[0]:
            outlines, _ = cv2.findContours((image[0] > 0.5).byte().numpy(), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
            rows = [(*ORIENTED.enclosing(outline[:, 0] + 0.5), 0.9, 1) for outline in outlines]
            found.append(torch.tensor([*rows, (30, 30, 9, 9, 0, 0.1, 0)]))
        return found


@pytest.fixture
def predictor(tmp_path_factory):
    outputs = Outputs(Workspace(tmp_path_factory.mktemp("workspace")))
    return Predictor(RedFinder(), ("big ship", "红色"), 64, 0.25, 128, 128, Pixels(), outputs)


def save(path, size, boxes_xywh):
    image = Image.new("RGB", size)
    for x, y, width, height in boxes_xywh:
        image.paste("red", (x, y, x + width, y + height))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def test_boxes_land_in_each_images_own_pixels(tmp_path, predictor):
    scenes = {
        "a/1.png": ((128, 64), [(20, 10, 40, 30)]),
        "大 b/1.bmp": ((500, 300), [(10, 10, 12, 12), (100, 80, 60, 60), (200, 200, 280, 40)]),
        "大 b/1.png": ((64, 64), []),
    }
    for name, scene in scenes.items():
        save(tmp_path / "in" / name, *scene)
    made = predict_files(predictor, find_images([tmp_path / "in"]), tmp_path / "out", "a run")

    coco = COCO(made.coco)
    assert (made.objects, made.tiled_images, coco.cats[2]["name"]) == (4, 1, "红色")
    assert [image["file_name"] for image in coco.imgs.values()] == list(scenes)
    for image, picture in zip(coco.imgs.values(), made.pictures, strict=True):
        size, boxes = scenes[image["file_name"]]
        objects = coco.imgToAnns[image["id"]]
        np.testing.assert_allclose(sorted(each["bbox"] for each in objects), boxes, atol=2)
        assert all(each["category_id"] == 2 for each in objects)
        with Image.open(picture) as drawn:
            assert drawn.size == size == (image["width"], image["height"])
            assert (np.array(drawn)[..., 2].max() > 150) == bool(boxes)  # Only what was drawn has blue in it.


def test_a_truncated_file_is_named_and_spares_the_others(tmp_path, predictor):
    for name in ("cut.jpg", "whole.jpg"):
        save(tmp_path / name, (96, 96), [(20, 20, 30, 30)])
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-60])
    made = predict_files(predictor, find_images([tmp_path]), tmp_path, "a run")
    assert [picture.name for picture in made.pictures] == ["whole.jpg.boxes.jpg"]
    assert "cut.jpg: is truncated" in made.unreadable[0]
    assert list(find_images([tmp_path])) == ["cut.jpg", "whole.jpg"]


def test_a_source_without_images_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no images"):
        find_images([tmp_path])
    with pytest.raises(UserError, match="no file or folder"):
        find_images([tmp_path / "gone.png"])


def test_rotated_boxes_reach_the_coco_file_and_dotas_files(tmp_path, predictor):
    ship = np.array([[250, 60, 70, 24, 0.6]])
    scene = cv2.fillPoly(np.zeros((128, 330, 3), np.uint8), ORIENTED.corners(ship).round().astype(int), (0, 0, 255))
    cv2.imwrite(str(tmp_path / "P0007.png"), scene)
    predictor = replace(predictor, detector=RotatedRedFinder(), imgsz=128)
    made = predict_files(predictor, find_images([tmp_path]), tmp_path / "out", "a run")

    assert [path.name for path in made.dota] == ["Task1_big-ship.txt", "Task1_class+2.txt"]
    (found,) = json.loads(made.coco.read_bytes())["annotations"]
    name, confidence, *corners = made.dota[1].read_text().split()
    assert (name, float(confidence), list(map(float, corners))) == ("P0007", 0.9, found["segmentation"][0])
    assert ORIENTED.iou(ORIENTED.from_corners(np.reshape(found["segmentation"], (1, 4, 2))), ship) > 0.9
    assert made.dota[0].read_text().startswith("P0007 0.100000 ")  # Below --conf, and needed for AP.


def test_images_are_read_with_the_splits_bands_and_scale(tmp_path, predictor):
    bands = np.zeros((64, 64, 5), np.uint16)
    bands[10:30, 10:30, 3], bands[40:60, 40:60, 3] = 900, 300
    tifffile.imwrite(tmp_path / "scene.tif", bands, photometric="minisblack", planarconfig="contig")
    predictor = replace(predictor, pixels=Pixels(bands=(4, 2, 1), white=1000))
    made = predict_files(predictor, find_images([tmp_path]), tmp_path / "out", "a run")
    assert [each["bbox"] for each in json.loads(made.coco.read_bytes())["annotations"]] == [[10, 10, 20, 20]]


@pytest.mark.parametrize("name", ["predictions.json", "b.png.boxes.jpg"])
def test_only_our_own_unchanged_files_are_replaced(tmp_path, predictor, name):
    for image in ("a.png", "b.png"):
        save(tmp_path / "in" / image, (64, 64), [])
    images, output = find_images([tmp_path / "in"]), tmp_path / "out"
    for run in ("one run", "another"):
        made = predict_files(predictor, images, output, run)
    assert "another" in made.coco.read_text()

    (output / name).write_text("mine")
    (output / "a.png.boxes.jpg").unlink()
    with pytest.raises(UserError, match=f"{name} exists, and rsrepro did not write it"):
        predict_files(predictor, images, output, "a third")
    assert (output / name).read_text() == "mine"
    assert not (output / "a.png.boxes.jpg").exists()


def test_an_output_of_an_earlier_release_is_still_ours(tmp_path):
    workspace, path = Workspace(tmp_path / "work"), tmp_path.resolve() / "model.onnx"
    path.write_bytes(b"old")
    record = workspace.cache / "written" / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
    record.parent.mkdir(parents=True)
    record.write_text(hashlib.sha256(b"old").hexdigest())
    for content in (b"new", b"newer"):
        Outputs(workspace).write(path, content)
    assert path.read_bytes() == b"newer"


@pytest.mark.skipif(os.name == "nt", reason="Names on Windows are always Unicode.")
def test_a_name_that_is_not_utf_8_is_kept_byte_for_byte(tmp_path, predictor):
    name = os.fsdecode("飞机".encode("gbk"))
    save(tmp_path / f"{name}.png", (64, 64), [])
    made = predict_files(replace(predictor, detector=RotatedRedFinder()), find_images([tmp_path]), tmp_path / name, "a")
    assert json.loads(made.coco.read_bytes())["images"][0]["file_name"] == f"{name}.png"
    assert made.dota[0].read_bytes().startswith("飞机 ".encode("gbk"))
    assert made.pictures[0].exists()


def seen_through(windows, objects):
    """What a perfect detector reports in each tile: whatever part of each object lies in it."""
    found = []
    for window in windows:
        rows = np.array(objects, float).reshape(-1, 6)
        rows[:, :4] = rows[:, :4].clip(np.tile(window[:2], 2), np.tile(window[2:], 2)) - np.tile(window[:2], 2)
        found.append(rows[(rows[:, 2:4] > rows[:, :2]).all(1)])
    return found


@pytest.mark.parametrize("size", [(100, 100), (101, 40), (30, 999), (1000, 777)])
def test_tiles_cover_the_image_and_overlap(size):
    windows = tile_windows(*size, 100)
    for axis, side in enumerate(size):
        starts = np.unique(windows[:, axis])
        assert (starts[0], windows[:, axis + 2].max()) == (0, side)
        assert (np.diff(starts) <= 80).all()
        assert (windows[:, axis + 2] - windows[:, axis] == min(side, 100)).all()


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("cell_px", [15, 60, 290])
def test_each_object_comes_out_once_and_whole_whatever_its_size(seed, cell_px):
    rng = np.random.default_rng(seed)
    cells = np.array([(x, y) for x in range(0, 600 - cell_px, cell_px) for y in range(0, 300 - cell_px, cell_px)])
    near, far = rng.uniform(0, 0.3, cells.shape), rng.uniform(0.6, 0.99, cells.shape)
    confidences = np.linspace(0.9, 0.3, len(cells))
    objects = np.column_stack([cells + near * cell_px, cells + far * cell_px, confidences, np.zeros(len(cells))])
    windows = tile_windows(600, 300, 100)
    np.testing.assert_allclose(join_tiles(windows, seen_through(windows, objects)), objects)


def test_two_classes_in_one_place_stay_two():
    objects = [(82, 10, 98, 30, 0.9, 0), (82, 10, 98, 30, 0.8, 1)]
    windows = tile_windows(180, 100, 100)
    np.testing.assert_allclose(join_tiles(windows, seen_through(windows, objects)), objects)


def test_an_empty_image():
    windows = tile_windows(300, 300, 100)
    assert join_tiles(windows, seen_through(windows, [])).shape == (0, 6)


@pytest.mark.parametrize("length_px", [18, 50])
def test_ships_moored_side_by_side_come_out_once_each(length_px):
    centres = [(30 + 9 * number, y) for number in range(27) for y in (30, 88, 140)]
    ships = np.array([(x, y, length_px, 5, 1.1) for x, y in centres])
    windows, found = tile_windows(300, 170, 100), []
    for window in windows:
        pieces = shapely.intersection(shapely.polygons(ORIENTED.corners(ships)), shapely.box(*window))
        visible = [shapely.get_coordinates(piece) - window[:2] for piece in pieces if piece.area > 20]
        found.append(np.array([(*ORIENTED.enclosing(points), 0.9, 0) for points in visible]))
    joined = join_tiles(windows, found)
    assert len(joined) == len(ships)
    assert all(ORIENTED.iou(joined[:, :5], np.tile(ship, (len(ships), 1))).max() > 0.95 for ship in ships)
