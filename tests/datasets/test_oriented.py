"""Rotated boxes: each format's convention, cleaning and tiles."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import shapely

from rsrepro.datasets import annotation
from rsrepro.datasets.geometry import box_corners
from rsrepro.datasets.read import read_dataset
from rsrepro.datasets.record import Pixels, Region
from rsrepro.datasets.tiles import write_tiles
from rsrepro.utils import silent
from tests.datasets import layouts
from tests.datasets.layouts import Scene, as_read, element, make_scenes, put, refusal, stated, voc_xml

# A 30 x 10 box about (30, 20), turned clockwise on screen so that its long side points along (4, 3).
SCENE = Scene("a", 64, 40, (("ship", 15, 15, 45, 25),))
RADIANS = math.atan2(3, 4)
DEGREES = math.degrees(RADIANS)
CORNERS = [15, 15, 21, 7, 45, 25, 39, 33]
POINTS = np.reshape(CORNERS, (4, 2))


def voc(geometry):
    return {"a.xml": voc_xml(SCENE, geometry=lambda *_: geometry)}


def coco(**fields):
    document = layouts.coco_document([SCENE], {"ship": 1})
    document["annotations"][0].update(fields)
    return {"all.json": json.dumps(document)}


MBOX = f"<mbox_cx>30</mbox_cx><mbox_cy>20</mbox_cy><mbox_w>30</mbox_w><mbox_h>10</mbox_h><mbox_ang>{RADIANS}</mbox_ang>"
FILES = {
    "dota": {"a.txt": " ".join(map(str, POINTS[::-1].ravel())) + " ship 0"},
    "dior": voc(layouts.dior_robndbox(*CORNERS)),
    "ssdd": voc(element("rotated_bndbox", **{f"{'xy'[i % 2]}{i // 2 + 1}": value for i, value in enumerate(CORNERS)})),
    "rolabelimg": voc(element("robndbox", cx=30, cy=20, w=10, h=30, angle=RADIANS + math.pi / 2)),
    "hrsc": {
        "a.xml": layouts.hrsc_xml(replace(SCENE, objects=(("ship", 15, 7, 45, 33),))).replace(
            "<mbox_cx>1</mbox_cx>", MBOX
        )
    },
    "yolo": {"a.txt": "0 " + " ".join(f"{value:.6f}" for value in (POINTS / (64, 40)).ravel()), "classes.txt": "ship"},
    "cvat-voc": voc(
        element("bndbox", xmin=15, ymin=15, xmax=45, ymax=25)
        + element("attributes", attribute=f"<name>rotation</name><value>{DEGREES}</value>")
    ),
    "cvat-coco": coco(attributes={"rotation": DEGREES}),
    "cvat": {},
    "coco": coco(bbox=[15, 7, 30, 26], segmentation=[[*CORNERS, 27, 23]]),
    "labelme": {
        "a.json": layouts.labelme_json(SCENE, [{"label": "ship", "shape_type": "rotation", "points": POINTS.tolist()}])
    },
}


def write(root, files, scene=SCENE):
    put(root / "a.jpg", scene.jpeg())
    for name, text in files.items():
        put(root / name, text)
    return root


def write_polygons(root, rows, scene=SCENE):
    return write(root, {"a.txt": "".join(f"{' '.join(map(str, row))} ship 0\n" for row in rows)}, scene)


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rectangle_or_the_box_around_it(tmp_path, name):
    layouts.write_cvat(tmp_path, [SCENE], DEGREES) if name == "cvat" else write(tmp_path, FILES[name])
    (oriented,), (horizontal,) = (read_dataset("mine", tmp_path, oriented=flag).samples for flag in (True, False))
    assert oriented.polygons.tolist() == [POINTS.tolist()]
    assert oriented.boxes_xyxy.tolist() == horizontal.boxes_xyxy.tolist() == [[15, 7, 45, 33]]
    assert horizontal.polygons is None


def test_dior_has_both_kinds_of_box(tmp_path):
    scenes = make_scenes(["ship"], 4)
    loose = [replace(s, objects=[(name, a, b, c + 1, d + 1) for name, a, b, c, d in s.objects]) for s in scenes]
    layouts.write_dior(tmp_path, scenes)
    assert as_read(read_dataset("dior", tmp_path)) == stated(scenes)
    assert as_read(read_dataset("dior", tmp_path, oriented=True)) == stated(loose)
    shutil.rmtree(tmp_path / "Annotations/Horizontal Bounding Boxes")
    assert as_read(read_dataset("dior", tmp_path)) == stated(loose)


def test_rolabelimg_mixes_both_kinds_among_its_folders(tmp_path):
    write(tmp_path / "train", FILES["rolabelimg"])
    layouts.write_voc(tmp_path / "val", [replace(SCENE, stem="b", seed=1), Scene("c", 8, 8, ())], "", "")
    dataset = read_dataset("mine", tmp_path, oriented=True)
    assert [sample.polygons.shape for sample in dataset.samples] == [(1, 4, 2), (1, 4, 2), (0, 4, 2)]
    assert dataset.notes[annotation.NO_ANGLE] == ["val/b.xml, line 3"]


def test_labels_without_angles_and_angles_in_degrees_are_refused(tmp_path):
    assert "hold no rotated boxes" in refusal(layouts.write_voc(tmp_path / "a", [SCENE]), oriented=True)
    degrees = voc(element("robndbox", cx=30, cy=20, w=30, h=10, angle=DEGREES))
    assert "takes radians" in refusal(write(tmp_path / "b", degrees))


def test_rotated_boxes_are_cleaned(tmp_path):
    crossing, overhanging = (POINTS * (1, -1) + (0, 40)).ravel(), (POINTS + (30, 0)).ravel()  # noqa: RUF005
    line, past_the_corner = [1, 1, 2, 2, 3, 3, 9, 9], [-6, 4, 4, -6, 2, -8, -8, 2]
    write_polygons(tmp_path, [CORNERS, np.roll(CORNERS, 2), crossing, overhanging, line, past_the_corner])
    dataset = read_dataset("mine", tmp_path, oriented=True)
    (sample,) = dataset.samples
    assert sample.boxes_xyxy.tolist() == [[15, 7, 45, 33], [15, 7, 45, 33], [45, 7, 64, 33]]
    assert sample.polygons[2].ravel().tolist() == overhanging.tolist()
    lines = {what: [int(place[-1]) for place in places] for what, places in dataset.notes.items()}
    assert lines == {annotation.DUPLICATE: [2], annotation.OVERHANGING: [4], annotation.NO_AREA: [5, 6]}


def first_two_tiles(root, rows, oriented, **more):
    write_polygons(root, rows, Scene("a", 1848, 60, ()))
    scene = replace(read_dataset("mine", root, oriented=oriented).samples[0], **more)
    (tiles,) = write_tiles([scene], root, root / "tiles", silent, Pixels())
    assert [(tile.source_image, tile.offset) for tile in tiles] == [(scene, (0, 0)), (scene, (824, 0))]
    return tiles


def test_a_tile_keeps_an_object_if_it_holds_seventy_percent(tmp_path):
    rows = [box_corners((954, 0, 1054, 10)), box_corners((955, 20, 1055, 30))]
    region = Region("visdrone", None, (1000, 40, 1100, 50))
    left, right = first_two_tiles(tmp_path, rows, False, difficult=np.array([False, True]), regions=(region,))
    assert (left.boxes_xyxy.tolist(), left.difficult) == ([[954, 0, 1024, 10]], None)
    assert left.regions == (Region("cut", 0, (955, 20, 1024, 30)), region._replace(box_xyxy=(1000, 40, 1024, 50)))
    assert (right.boxes_xyxy.tolist(), right.difficult.tolist()) == (
        [[130, 0, 230, 10], [131, 20, 231, 30]],
        [False, True],
    )
    assert right.regions == (region._replace(box_xyxy=(176, 40, 276, 50)),)


def test_a_tile_measures_a_rotated_box_by_its_own_area(tmp_path):
    def diamond(x, y=30):
        return [x - 20, y, x, y - 20, x + 20, y, x, y + 20]

    # The first tile holds 72% of the first diamond and 62% of the box around it. Half of the last is off the scene.
    left, right = first_two_tiles(tmp_path, [diamond(1019), diamond(1024), diamond(100, 0)], True)
    assert left.polygons.reshape(-1, 8).tolist() == [diamond(100, 0), diamond(1019)]
    assert left.boxes_xyxy.tolist() == [[80, 0, 120, 20], [999, 10, 1024, 50]]
    assert [(region.kind, region.box_xyxy, len(region.polygon)) for region in left.regions] == [
        ("cut", (1004, 10, 1024, 50), 8)
    ]
    assert right.polygons.reshape(-1, 8).tolist() == [diamond(195), diamond(200)]


def test_the_real_ssdd(real_data):
    dataset = read_dataset("ssdd", real_data / "SSDD", oriented=True)
    assert (len(dataset.samples), sum(len(sample.polygons) for sample in dataset.samples)) == (1160, 2587)
    assert list(dataset.parts.values()).count("test") == 232


def test_hrscs_real_angle_points_at_the_stated_bow(real_data):
    (sample,) = read_dataset("hrsc", real_data / "HRSC2016-sample", oriented=True).samples
    assert shapely.Polygon(sample.polygons[0]).distance(shapely.Point(344, 55)) < 10
