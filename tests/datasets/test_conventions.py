"""Datasets and tools that give familiar tags or rows another meaning."""

import math

import cv2
import numpy as np
import pytest

from rsrepro.datasets.formats.cvat import _mask_points
from rsrepro.datasets.read import read_dataset
from rsrepro.errors import UserError
from rsrepro.splits.given import listed_subsets, official_subsets
from tests.datasets import layouts
from tests.datasets.layouts import Scene, as_read, element, make_scenes, put, refusal, stated

SCENES = make_scenes(["ship"], 6)
DIAMOND = element("polygon", x1=20, y1=10, x2=30, y2=20, x3=20, y3=30, x4=10, y4=20)


def write_xml(root, body, label="a.xml", image="a.jpg", seed=0):
    put(root / image, Scene("", 64, 64, (), seed).jpeg())
    put(root / label, body)
    return root


def voc(*shapes, name="ship", header=""):
    return f"<annotation>{header}{''.join(f'<object><name>{name}</name>{s}</object>' for s in shapes)}</annotation>"


def corners(root, name="mine"):
    (sample,) = read_dataset(name, root, oriented=True).samples
    return sorted(map(tuple, sample.polygons[0].round(1).tolist()))


def test_rsdd_lays_the_long_side_along_the_angle(tmp_path):
    shape = element("robndbox", cx=32, cy=32, h=50, w=10, angle=math.atan2(3, 4))
    write_xml(tmp_path, voc(shape, header="<polarization>HH</polarization>"))
    assert corners(tmp_path) == [(9, 21), (15, 13), (49, 51), (55, 43)]
    assert "RSDD-SAR" in refusal(write_xml(tmp_path, voc(shape)))
    write_xml(tmp_path, voc(element("robndbox", cx=32, cy=32, w=10, h=50, angle=0)))
    assert as_read(read_dataset("mine", tmp_path))[0][2] == [("ship", 27, 7, 37, 57)]


def test_shiprsimagenet_has_both_kinds_of_box(tmp_path):
    write_xml(tmp_path, voc(element("bndbox", xmin=12, ymin=12, xmax=28, ymax=28) + DIAMOND))
    assert corners(tmp_path) == [(10, 20), (20, 10), (20, 30), (30, 20)]
    assert as_read(read_dataset("mine", tmp_path))[0][2] == [("ship", 12, 12, 28, 28)]


def test_dronevehicle_gives_one_kind_of_image_with_its_own_labels(tmp_path):
    for seed, (part, kind) in enumerate((part, kind) for part in ("train", "val") for kind in ("", "r")):
        labels = voc(DIAMOND, element("point", x=1, y=1), name="truvk" if kind else "feright_car")
        write_xml(tmp_path / part, labels, f"{part}label{kind}/00001.xml", f"{part}img{kind}/00001.jpg", seed)
    for name, kind, vehicle in (("dronevehicle", "", "freight car"), ("dronevehicle-ir", "r", "truck")):
        dataset = read_dataset(name, tmp_path)
        assert dataset.parts == {f"{part}/{part}img{kind}/00001.jpg": part for part in ("train", "val")}
        assert as_read(dataset) == [(64, 64, [(vehicle, 10, 10, 30, 30)])] * 2
    assert "fits two different images" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ('mask rle="0, 200" left="20" top="30" width="20" height="10"', (20, 30, 40, 40)),
        ('ellipse cx="30" cy="30" rx="20" ry="5" rotation="90"', (25, 10, 35, 50)),
    ],
)
def test_cvat_masks_and_ellipses(tmp_path, shape, box):
    write_xml(tmp_path, f'<annotations><image name="a.jpg"><{shape} label="car"/></image></annotations>')
    assert as_read(read_dataset("mine", tmp_path))[0][2] == [("car", *box)]
    assert corners(tmp_path) == [(x, y) for x in box[::2] for y in box[1::2]]


def test_the_points_of_a_mask_have_the_hull_of_its_pixels():
    def hull(points):
        return sorted(cv2.convexHull(points.astype(np.int32)).reshape(-1, 2).tolist())

    for seed in range(200):
        mask = np.random.default_rng(seed).random((6, 3)) < 0.3 + seed / 400
        runs = np.diff([0, *np.flatnonzero(np.diff(mask.ravel(), prepend=False)), mask.size])
        pixels = (np.argwhere(mask)[:, None, ::-1] + [(0, 0), (0, 1), (1, 0), (1, 1)]).reshape(-1, 2)
        assert not mask.any() or hull(_mask_points(", ".join(map(str, runs)), 3, 6)) == hull(pixels)


def write_rows(root, rows, **config):
    layouts.write_yolo(root, SCENES, ["ship"], **config)
    for index, file in enumerate(sorted(root.glob("labels/*/*.txt"))):
        put(file, "".join(f"0 {' '.join(map(str, row))}\n" for row in rows[index::6]))
    return root


@pytest.mark.parametrize(("size", "count"), [(0.1, 1), (0.1, 2), (0.1, 4), (0.6, 12)])
@pytest.mark.parametrize("visibility", [(), (1,), (0.9,)])
def test_poses_without_kpt_shape_are_refused(tmp_path, size, count, visibility):
    random, rows = np.random.default_rng(0), []
    for centre in random.uniform(size / 2, 1 - size / 2, (18, 2)):
        points = centre + random.uniform(-size / 2, size / 2, (count + count % 2 * len(visibility), 2))
        rows.append([*centre, size, size, *(value for point in points for value in (*point, *visibility))])
    assert "kpt_shape" in refusal(write_rows(tmp_path, rows))
    assert read_dataset("mine", write_rows(tmp_path, rows, kpt_shape=[0, 0])).samples


@pytest.mark.parametrize("centres", [(0.05, 0.95), (0.2, 0.6)])
def test_rotated_boxes_are_not_taken_for_poses(tmp_path, centres):
    random = np.random.default_rng(0)
    boxes = [(tuple(random.uniform(*centres, 2)), (0.08, 0.03), random.uniform(0, 360)) for _ in range(18)]
    dataset = read_dataset("mine", write_rows(tmp_path, [cv2.boxPoints(box).ravel() for box in boxes]))
    assert sum(len(sample.class_ids) for sample in dataset.samples) == 18


@pytest.mark.parametrize("layout", ["voc", "yolo", "lists"])
def test_an_empty_val_list_does_not_make_the_test_images_serve_for_validation(tmp_path, layout):
    folder = tmp_path / "ImageSets/Main" if layout == "voc" else tmp_path
    layouts.write_class_list(tmp_path, SCENES, ["ship"]) if layout != "voc" else layouts.write_voc(tmp_path, SCENES)
    for part, scenes in {"train": SCENES[:3], "val": [], "test": SCENES[3:]}.items():
        put(folder / f"{part}.txt", "".join(f"images/{scene.stem}.jpg\n" for scene in scenes) + "\n")
    if layout == "yolo":
        put(tmp_path / "data.yaml", "train: train.txt\nval: val.txt\ntest: test.txt\nnames: [ship]")
    dataset = read_dataset("mine", tmp_path)
    assert as_read(dataset) == stated(SCENES)
    with pytest.raises(UserError, match="remove it if the test images"):
        listed_subsets(dataset.samples, dataset, folder, False) if layout == "lists" else official_subsets(
            dataset.samples, dataset
        )
