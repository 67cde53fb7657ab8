"""Seeded property tests: valid datasets survive every format, and damaged ones raise nothing but UserError."""

import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rsrepro.datasets.annotation import ENCLOSED
from rsrepro.datasets.files import name_key
from rsrepro.datasets.read import read_dataset
from rsrepro.errors import UserError
from tests.datasets import layouts
from tests.datasets.layouts import Scene, as_read, make_scenes, put, stated

SEEDED = settings(derandomize=True, database=None, deadline=None)
FUZZED_EXAMPLES = 120
ANY_NAMES = st.lists(st.text("abXY07&<'\"#:%飞机é", min_size=1, max_size=6), min_size=1, max_size=4, unique_by=name_key)
FORMATS = {
    "voc": (ANY_NAMES, lambda root, scenes, classes: layouts.write_voc(root, scenes), "Annotations/001.xml"),
    "coco": (ANY_NAMES, layouts.write_coco, "annotations/instances_train2017.json"),
    "yolo": (ANY_NAMES, layouts.write_yolo, "labels/train/001.txt"),
    "yaml": (ANY_NAMES, layouts.write_yolo, "data.yaml"),
    "nwpu": (st.just(layouts.NWPU_CLASSES), lambda r, scenes, _: layouts.write_nwpu(r, scenes), "ground truth/001.txt"),
    "dota": (st.just(["plane", "small-vehicle"]), lambda r, s, _: layouts.write_dota(r, s), "labelTxt/001.txt"),
    "visdrone": (
        st.just(["car", "bus"]),
        lambda r, s, _: layouts.write_visdrone(r, s, ["train"]),
        "VisDrone2019-DET-train/annotations/001.txt",
    ),
    "labelme": (ANY_NAMES, lambda root, scenes, _: layouts.write_labelme(root, scenes), "001.json"),
    "cvat": (ANY_NAMES, lambda root, scenes, _: layouts.write_cvat(root, scenes), "annotations.xml"),
    "classes": (ANY_NAMES, layouts.write_class_list, "classes.txt"),
    "hrsc": (st.just(["ship"]), lambda root, scenes, _: layouts.write_hrsc(root, scenes), "Annotations/001.xml"),
}


@st.composite
def datasets(draw, names):
    classes, scenes = draw(names), []
    for index in range(draw(st.integers(2, 5))):
        width, height = draw(st.integers(8, 90)), draw(st.integers(8, 90))
        xs, ys = (st.lists(st.integers(5, 4 * n), min_size=2, max_size=2, unique=True) for n in (width, height))
        rows = st.tuples(st.sampled_from(classes), xs.map(sorted), ys.map(sorted))
        objects = rows.map(lambda row: (row[0], row[1][0] / 4, row[2][0] / 4, row[1][1] / 4, row[2][1] / 4))
        drawn = draw(st.lists(objects, min_size=index < 2, max_size=4, unique=True))
        scenes.append(Scene(f"{index}", width, height, tuple(drawn), index))
    return classes, scenes


@pytest.mark.parametrize("layout", [layout for layout in FORMATS if layout != "yaml"])
@settings(SEEDED, max_examples=20)
@given(data=st.data())
def test_any_valid_dataset_survives_being_written_and_read(layout, data):
    names, write, _ = FORMATS[layout]
    classes, scenes = data.draw(datasets(names))
    with tempfile.TemporaryDirectory() as folder:
        dataset = read_dataset("mine", write(Path(folder), scenes, classes))
    assert as_read(dataset) == stated(scenes)
    assert set(dataset.notes) <= {ENCLOSED}


def read_or_refuse(folder):
    """Whatever is accepted must keep the record's promises."""
    for oriented in (False, True):
        try:
            dataset = read_dataset("mine", folder, oriented=oriented)
        except UserError:
            return
        for sample in dataset.samples:
            x1, y1, x2, y2 = sample.boxes_xyxy.T
            assert ((x1 >= 0) & (x1 < x2) & (x2 <= sample.width) & (y1 >= 0) & (y1 < y2) & (y2 <= sample.height)).all()
            assert set(sample.class_ids) <= set(range(len(dataset.classes)))


def kept_inside(content):
    """A YAML that named the root or a parent folder would have the test read all of it."""
    return re.sub(rb"(?<![a-z])(/|\\\\)|(?<=\s)\\|\.\.", b"x", content)


SPLINTERS = st.binary(max_size=3) | st.sampled_from(
    [
        *(b"nan", b"-inf", b"1e999", b"9" * 5000, b"-", b".", b" ", b"\n", b"\r", b",", b"(", b"\xff", "²".encode()),
        *(b"<object>", b"<object/>", b"</object>", b"<OBJECT/>", b"<!--", b"&#0;", b"&x;", b' xmlns="x"', b"<name/>"),
        *(b"<?xml version='1.0' encoding='x'?>", b"null", b"[]", b"{}", b"[" * 2000, b"\\ud800", b"\\0", b'"'),
        *(b": ", b"&a ", b"*a", b"!!python/object ", b"? ", b"---\n", b'"\\U99999999"'),
    ]
)


@pytest.mark.parametrize("layout", [*FORMATS, "image"])
def test_damaged_files_raise_only_our_error(tmp_path, layout):
    _, write, name = FORMATS.get(layout) or (*FORMATS["voc"][:2], "JPEGImages/001.jpg")
    classes = ["car" if layout == "visdrone" else "ship"]
    write(tmp_path, make_scenes(classes, 2), classes)
    whole = (tmp_path / name).read_bytes()

    @settings(SEEDED, max_examples=FUZZED_EXAMPLES)
    @given(st.lists(st.tuples(st.integers(0, min(len(whole), 700)), st.integers(0, 8), SPLINTERS), max_size=3))
    def check(cuts):
        content = whole
        for start, length, splinter in cuts:
            content = content[:start] + splinter + content[start + length :]
        put(tmp_path / name, kept_inside(content) if layout == "yaml" else content)
        read_or_refuse(tmp_path)

    check()


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1./\\\0\ud800", max_size=4),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(st.sampled_from(["id", "0", "name"]), values),
    max_leaves=4,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("layout", ["coco", "yaml", "labelme"])
def test_values_of_the_wrong_type_raise_only_our_error(tmp_path, layout):
    scenes = make_scenes(["ship"], 2)
    _, write, name = FORMATS[layout]
    write(tmp_path, scenes, ["ship"])

    @settings(SEEDED, max_examples=FUZZED_EXAMPLES)
    @given(st.data(), JSON_VALUES)
    def check(data, value):
        if layout == "coco":
            document = layouts.coco_document(scenes[:1], {"ship": 1})
            document["categories"][0]["supercategory"] = "none"
            document["annotations"][0].update(attributes={"rotation": 5}, segmentation=[[1, 1, 9, 2, 5, 8]], ignore=0)
        elif layout == "labelme":
            shape = {"label": "ship", "points": [[1, 1], [9, 2], [5, 8]], "shape_type": "polygon", "group_id": 1}
            document = json.loads(layouts.labelme_json(scenes[0], [shape]))
        else:
            document = {"train": ["images/train"], "val": "images/val", "nc": 1, "names": ["ship"], "kpt_shape": [1, 2]}
        found = list(places(document))
        container, key = found[data.draw(st.integers(0, len(found) - 1))]
        container[key] = value
        put(tmp_path / name, kept_inside(json.dumps(document).encode()))
        read_or_refuse(tmp_path)

    check()
