import shutil
from dataclasses import replace

import pytest

from rsrepro.datasets.formats import yolo
from rsrepro.datasets.formats.pairing import UNLABELLED
from rsrepro.datasets.read import read_dataset
from tests.datasets import layouts
from tests.datasets.layouts import as_read, make_scenes, put, refusal, stated

CLASSES = ["ship", "harbor", "bridge"]
SCENES = make_scenes(CLASSES, 6)
OTHERS = make_scenes(CLASSES, 4, seed=1)


@pytest.mark.parametrize(
    "config",
    [
        {"path": "/home/someone/datasets/mine"},
        {"path": "../datasets/mine", "test": "images/test"},
        {"train": "../images/train", "val": "C:\\data\\images\\val", "test": None},
        {"train": ["images/train"], "val": "val.txt", "test": "images/val", "names": CLASSES, "nc": 3},
    ],
)
def test_yolo_paths_as_people_write_them(tmp_path, config):
    layouts.write_yolo(tmp_path, SCENES, CLASSES, **config)
    put(tmp_path / "val.txt", "./images/val/002.jpg\n/content/mine/images/val/004.jpg\nimages/val/006.jpg\n")
    dataset = read_dataset("mine", tmp_path)
    assert as_read(dataset) == stated(SCENES)
    assert sorted(dataset.parts.values()) == ["train"] * 3 + ["val"] * 3


def test_a_yaml_may_point_elsewhere_and_its_download_is_never_run(tmp_path):
    layouts.write_yolo(tmp_path / "data", SCENES, CLASSES)
    ran = tmp_path / "ran"
    text = (
        f"path: ../data\ntrain: images/train\nval: images/val\nnames: [no, 007, c]\ndownload: open({str(ran)!r}, 'w')"
    )
    file = put(tmp_path / "configs/mine.yaml", text)
    assert read_dataset("mine", file).classes == ("no", "007", "c")
    shutil.rmtree(tmp_path / "data")
    assert "\"train\" names 'images/train', which does not exist" in refusal(file)
    assert not ran.exists()


def test_yolo_polygons_give_their_enclosing_box(tmp_path):
    layouts.write_yolo(tmp_path, SCENES, CLASSES)
    put(tmp_path / "labels/train/001.txt", "0 0.25 0.5 0.5 0.25 0.75 0.5 0.5 1\n")
    assert as_read(read_dataset("mine", tmp_path))[0] == (64, 40, [("ship", 16, 10, 48, 40)])


def test_a_path_that_exists_beats_a_like_named_folder_beside_the_yaml(tmp_path):
    here, there = (
        layouts.write_yolo(tmp_path / name, scenes, CLASSES) for name, scenes in (("a", SCENES), ("b", OTHERS))
    )
    put(here / "list.txt", f"{there}/images/train/001.jpg")
    for paths, expected in {
        f"path: {there}\ntrain: images/train": OTHERS[::2],
        f"train: [{here}/images/val, {there}/images/val]": SCENES[1::2] + OTHERS[1::2],
        "train: list.txt": OTHERS[:1],
    }.items():
        assert as_read(read_dataset("mine", put(here / "data.yaml", f"{paths}\nnames: {CLASSES}"))) == stated(expected)
    shutil.rmtree(there / "images/val")
    put(here / "data.yaml", f"path: {there}\ntrain: images/train\nval: images/val\nnames: {CLASSES}")
    assert "'images/val', which does not exist" in refusal(here)


@pytest.mark.parametrize("has_yaml", [True, False])
def test_an_image_without_labels_is_background_unless_its_whole_subset_has_none(tmp_path, has_yaml):
    layouts.write_yolo(tmp_path, SCENES, CLASSES, test="images/test")
    (tmp_path / "labels/val/002.txt").unlink()
    (tmp_path / "images/val/004.jpg").rename(tmp_path / "images/val/Four.JPG")
    (tmp_path / "labels/val/004.txt").rename(tmp_path / "labels/val/four.TXT")
    put(tmp_path / "images/test/9.jpg", OTHERS[0].jpeg())
    if not has_yaml:
        (tmp_path / "data.yaml").unlink()
        put(tmp_path / "classes.txt", "\n".join(CLASSES))
    dataset = read_dataset("mine", tmp_path)
    assert as_read(dataset) == stated([SCENES[0], replace(SCENES[1], objects=()), *SCENES[2:]])
    assert dataset.notes == {yolo.BACKGROUND: ["images/val/002.jpg"], UNLABELLED: ["images/test/9.jpg"]}
    assert dataset.parts["images/val/002.jpg"] == "val"


def test_a_labelled_test_subset_is_kept_apart(tmp_path):
    layouts.write_yolo(tmp_path, SCENES, CLASSES, test="images/test")
    layouts.write_class_list(tmp_path, OTHERS[:1], CLASSES, labels="labels/test", images="images/test")
    assert read_dataset("mine", tmp_path).parts["images/test/001.jpg"] == "test"


def test_images_that_the_yaml_omits_are_not_called_unlabelled(tmp_path):
    layouts.write_yolo(tmp_path, SCENES, CLASSES, val="val.txt")
    put(tmp_path / "val.txt", "images/val/002.jpg\nimages/val/004.jpg\nimages/val/gone.jpg")
    notes = read_dataset("mine", tmp_path).notes
    assert notes == {yolo.NOT_IN_YAML: ["images/val/006.jpg"], yolo.MISSING: ["val.txt, line 3"]}


def test_a_subset_whose_labels_are_misplaced_is_not_called_unlabelled(tmp_path):
    layouts.write_yolo(tmp_path, SCENES, CLASSES)
    (tmp_path / "labels/val").rename(tmp_path / "labels/valid")
    assert list(read_dataset("mine", tmp_path).notes) == [yolo.MISPLACED]


@pytest.mark.parametrize(("shape", "keypoints"), [([2, 2], "0.1 0.1 0.2 0.2"), ([1, 3], "0.1 0.1 2")])
def test_pose_rows_give_their_box(tmp_path, shape, keypoints):
    layouts.write_yolo(tmp_path, SCENES, CLASSES, kpt_shape=shape)
    for file in tmp_path.rglob("*.txt"):
        layouts.edit(file, lambda text: text.replace("\n", f" {keypoints}\n"))
    assert as_read(read_dataset("mine", tmp_path)) == stated(SCENES)
    put(tmp_path / "labels/train/001.txt", "0 0.5 0.5 0.1 0.1 0.2 0.2")
    assert '001.txt, line 1: "kpt_shape" asks for' in refusal(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "Train: Train.txt\nValidation: Validation.txt\npath: .\nnames: {0: ship, 1: harbor, 2: bridge}",
        "Train: Train.txt\ndefault: default.txt\nnames: [ship, harbor, bridge]",
        "path:\ntrain: images/train\nvalid: images/val\nnc: 3.0\nnames: data/obj.names",
        "names: [ship, harbor, bridge]",
    ],
)
def test_yamls_as_labelling_tools_write_them(tmp_path, text):
    layouts.write_yolo(tmp_path, SCENES, CLASSES)
    for name, part in {"Train": "train", "Validation": "val", "default": "val"}.items():
        rows = (f"data/images/{part}/{scene.stem}.jpg\n" for scene in layouts.halves(SCENES)[part])
        put(tmp_path / f"{name}.txt", "".join(rows))
    put(tmp_path / "obj.names", "\n".join(CLASSES))
    put(tmp_path / "data.yaml", text)
    dataset = read_dataset("mine", tmp_path)
    assert as_read(dataset) == stated(SCENES)
    assert sorted(dataset.parts.values()) == ["train"] * 3 + ["val"] * 3


def test_roboflow_names_subsets_that_it_did_not_write(tmp_path):
    layouts.write_class_list(tmp_path / "train", SCENES, CLASSES)
    put(tmp_path / "data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 3")
    dataset = read_dataset("mine", tmp_path)
    assert (len(dataset.samples), dataset.classes) == (6, ("class_0", "class_1", "class_2"))
    assert len(dataset.notes[yolo.MISSING]) == 2


def test_each_folder_takes_its_own_class_list(tmp_path):
    layouts.write_class_list(tmp_path / "day 1", SCENES, CLASSES, labels="", images="")
    layouts.write_class_list(tmp_path / "day 2", OTHERS, CLASSES[::-1], labels="", images="")
    assert as_read(read_dataset("mine", tmp_path)) == stated(SCENES + OTHERS)


def test_darknet_lists_give_the_parts(tmp_path):
    layouts.write_class_list(tmp_path, SCENES, CLASSES, "obj.names", "obj", "obj")
    put(tmp_path / "train.txt", "data/obj/001.jpg\ndata/obj/002.jpg")
    put(tmp_path / "valid.txt", "data/obj/003.jpg")
    dataset = read_dataset("mine", tmp_path)
    assert (as_read(dataset), dataset.classes) == (stated(SCENES), tuple(CLASSES))
    assert list(dataset.parts.values()) == ["train", "train", "val"]


def test_class_names_are_never_guessed(tmp_path):
    layouts.write_class_list(tmp_path, SCENES, CLASSES)
    put(tmp_path / "old.names", "a\nb\nc")
    assert "names other classes than" in refusal(tmp_path)
    assert read_dataset("mine", tmp_path / "old.names").classes == ("a", "b", "c")
    for name in ("old.names", "classes.txt"):
        (tmp_path / name).unlink()
    assert "Add a classes.txt" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["classes.txt", "data.yaml", "val.txt"])
def test_names_that_are_not_utf8_are_refused_with_the_remedy(tmp_path, name):
    layouts.write_yolo(tmp_path, SCENES, CLASSES, val="val.txt")
    put(tmp_path / name, "names: [飞机]".encode("gbk"))
    assert "save it as UTF-8" in refusal(tmp_path / name if name == "classes.txt" else tmp_path)
