import json
import re
import shutil
from dataclasses import replace

import pytest

from rsrepro.datasets import annotation
from rsrepro.datasets.annotation import DIFFICULT, NO_SHAPE
from rsrepro.datasets.files import MAX_LABEL_BYTES
from rsrepro.datasets.formats import pairing, text_labels
from rsrepro.datasets.formats.json_labels import CROWD
from rsrepro.datasets.formats.pairing import NO_IMAGE, NO_LABELS, UNLABELLED, UNLISTED, UNREAD_IMAGE
from rsrepro.datasets.read import read_dataset
from rsrepro.datasets.record import Region
from tests.datasets import layouts
from tests.datasets.layouts import Scene, as_read, edit, make_scenes, put, refusal, stated, voc_xml, write_voc

CLASSES = ["ship", "harbor", "bridge"]  # NWPU, DIOR and DOTA all have these.
SCENES = make_scenes(CLASSES, 6)
WRITERS = {
    "voc": write_voc,
    "nwpu": layouts.write_nwpu,
    "dota": layouts.write_dota,
    "coco": lambda root, scenes: layouts.write_coco(root, scenes, CLASSES),
    "yolo": lambda root, scenes: layouts.write_yolo(root, scenes, CLASSES),
    "classes": lambda root, scenes: layouts.write_class_list(root, scenes, CLASSES),
    "labelme": layouts.write_labelme,
    "cvat": layouts.write_cvat,
}


@pytest.mark.parametrize("layout", WRITERS)
@pytest.mark.parametrize(
    "resave",
    [
        pytest.param(lambda text: "\ufeff" + text, id="bom"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="crlf"),
        pytest.param(lambda text: text.replace("\n", "\r"), id="cr"),
        pytest.param(lambda text: "\n" + text.replace("\n", " \n\n"), id="blank-lines"),
        pytest.param(str.rstrip, id="no-final-newline"),
    ],
)
def test_labels_as_editors_save_them(tmp_path, layout, resave):
    WRITERS[layout](tmp_path, SCENES)
    for file in tmp_path.rglob("*.*"):
        if file.suffix != ".jpg":
            edit(file, resave)
    assert as_read(read_dataset("mine", tmp_path)) == stated(SCENES)


@pytest.mark.parametrize("layout", WRITERS)
def test_files_saved_as_utf16_are_read(tmp_path, layout):
    """Windows PowerShell's `>` writes this. One file after another is converted, until all are."""
    WRITERS[layout](tmp_path, SCENES)
    for file in sorted(tmp_path.rglob("*.*")):
        if file.suffix != ".jpg":
            put(file, file.read_text().encode("utf-16"))
            assert as_read(read_dataset("mine", tmp_path)) == stated(SCENES)


def test_a_label_file_that_ends_in_zeros_is_refused(tmp_path):
    layouts.write_dota(tmp_path, SCENES)
    put(tmp_path / "labelTxt/001.txt", "gsd:0.1" + "\0" * 100)
    assert "001.txt: is damaged" in refusal(tmp_path)


def test_dota_rows_are_recognised_with_a_class_name_in_any_script(tmp_path):
    put(tmp_path / "a.jpg", SCENES[0].jpeg())
    put(tmp_path / "a.txt", row := "1 1 9 1 9 9 1 9 飞机 0\n")
    assert read_dataset("mine", tmp_path).classes == ("飞机",)
    put(tmp_path / "a.txt", row.encode("gbk"))
    assert "save it as UTF-8" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["ship", "飞机"])
def test_a_folder_of_backgrounds_may_have_its_own_class_list(tmp_path, name):
    for folder, scene, row in (("a", SCENES[0], "0 0.5 0.5 0.2 0.2"), ("b", SCENES[1], "")):
        put(tmp_path / folder / f"{scene.stem}.jpg", scene.jpeg())
        put(tmp_path / folder / f"{scene.stem}.txt", row)
        put(tmp_path / folder / "classes.txt", name)
    assert [len(sample.class_ids) for sample in read_dataset("mine", tmp_path).samples] == [1, 0]


def test_labelmes_image_path_may_be_in_a_local_encoding(tmp_path):
    layouts.write_labelme(tmp_path, SCENES)
    document = json.loads((tmp_path / "001.json").read_bytes()) | {"imagePath": "数据/001.jpg"}
    put(tmp_path / "001.json", json.dumps(document, ensure_ascii=False).encode("gbk"))
    assert as_read(read_dataset("mine", tmp_path)) == stated(SCENES)


@pytest.mark.parametrize("layout", ["voc", "nwpu", "dota"])
def test_padded_floats(tmp_path, layout):
    WRITERS[layout](tmp_path, SCENES)
    for file in [*tmp_path.rglob("0*.txt"), *tmp_path.rglob("*.xml")]:
        edit(file, lambda text: re.sub(r"(?<![\d.])(\d+)(?![\d.])", r" \1.00 ", text))
    assert as_read(read_dataset("mine", tmp_path)) == stated(SCENES)


def test_class_names_in_any_spelling_are_one_class(tmp_path):
    names = ["Storage Tank", "storage-tank", "storage_tank", " STORAGETANK ", "storage-tank"]
    write_voc(tmp_path, make_scenes(names, 5))
    assert read_dataset("mine", tmp_path).classes == ("storage-tank",)
    dior = read_dataset("dior", tmp_path)
    assert {dior.classes[index] for sample in dior.samples for index in sample.class_ids} == {"storagetank"}


def test_faulty_boxes_are_mended_or_dropped_and_listed_by_line(tmp_path):
    faulty = [(1, 2, 11, 12), (30, 30, 20, 20), (50, -5, 70, 10), (5, 5, 5, 9), (1, 2, 11, 12), (90, 1, 99, 9)]
    write_voc(tmp_path, [Scene("a", 64, 40, tuple(("ship", *row) for row in faulty))])
    dataset = read_dataset("mine", tmp_path)
    assert dataset.samples[0].boxes_xyxy.tolist() == [[1, 2, 11, 12], [20, 20, 30, 30], [50, 0, 64, 10]]
    lines = {what: [place.removeprefix("Annotations/a.xml, ") for place in at] for what, at in dataset.notes.items()}
    assert lines == {
        annotation.SWAPPED: ["line 4"],
        annotation.CLIPPED: ["line 5"],
        annotation.NO_AREA: ["line 6", "line 8"],
        annotation.DUPLICATE: ["line 7"],
    }


def test_all_problems_are_listed_together_with_file_line_and_cause(tmp_path):
    write_voc(tmp_path, SCENES)
    edit(tmp_path / "Annotations/001.xml", lambda text: "<!-- an\n<object> -->" + text.replace("ship", "submarine"))
    edit(tmp_path / "Annotations/002.xml", lambda text: text[:-20])
    edit(tmp_path / "Annotations/003.xml", lambda text: re.sub("<ymax>.*?<", "<ymax>NaN<", text, count=1))
    put(tmp_path / "JPEGImages/004.jpg", SCENES[3].jpeg()[:-200])
    put(tmp_path / "Annotations/005.xml", voc_xml(SCENES[4], geometry=lambda *_: ""))
    message = refusal(tmp_path, "dior")
    assert "Annotations/001.xml, line 4: unknown class 'submarine'" in message
    assert "Annotations/002.xml, line 4: is not well-formed XML" in message
    assert "Annotations/003.xml, line 3: ymax is 'NaN'" in message
    assert "JPEGImages/004.jpg: is truncated" in message
    assert "Annotations/005.xml, line 3: an object needs one <bndbox>" in message


@pytest.mark.parametrize(
    ("layout", "file", "row", "cause"),
    [
        ("nwpu", "ground truth/001.txt", "(1,2),(3,4),11", "unknown class 11"),
        ("nwpu", "ground truth/001.txt", "(1,2),(3,", "expected (x1,y1)"),
        ("dota", "labelTxt/001.txt", "1 2 3 4 5 6 ship 0", "expected eight coordinates"),
        ("yolo", "labels/train/001.txt", "3 0.5 0.5 0.1 0.1", "unknown class 3"),
        ("yolo", "labels/train/001.txt", "#N/A 0.5 0.5 0.1 0.1", "the class is '#N/A'"),
        ("yolo", "labels/train/001.txt", "0 0.5 0.5 0.1 0.1 0.5 0.5 2 0 0 0", "has keypoints"),
        ("yolo", "labels/train/001.txt", "-1 0.5 0.5 0.1 0.1", "unknown class -1"),
        ("yolo", "labels/train/001.txt", "0 20 20 10 10", "YOLO coordinates are fractions"),
        ("yolo", "labels/train/001.txt", "0 0.5 0.5 0.1 0.1 0.9", "expected class, x, y"),
    ],
)
def test_a_bad_row_is_named(tmp_path, layout, file, row, cause):
    WRITERS[layout](tmp_path, SCENES)
    put(tmp_path / file, f"\n{row}\n")
    assert f"{file}, line 2: {cause}" in refusal(tmp_path)


@pytest.mark.parametrize(("layout", "label"), [("voc", "001.xml"), ("nwpu", "001.txt")])
def test_an_image_without_its_label_file_is_left_out_and_listed(tmp_path, layout, label):
    WRITERS[layout](tmp_path, SCENES)
    next(tmp_path.rglob(label)).unlink()
    next(tmp_path.rglob("002.jpg")).unlink()
    dataset = read_dataset("mine", tmp_path)
    assert as_read(dataset) == stated(SCENES[2:])
    assert [place[-7:] for place in dataset.notes[NO_LABELS]] == ["001.jpg"]
    assert [place[-7:-4] for place in dataset.notes[NO_IMAGE]] == ["002"]


def test_nwpu_negatives_never_take_a_positives_labels(tmp_path):
    negatives = [Scene("", 50, 50, (), seed) for seed in (98, 99)]
    layouts.write_nwpu(tmp_path, SCENES + negatives)
    (tmp_path / "positive image set/001.jpg").unlink()
    assert as_read(read_dataset("nwpu", tmp_path)) == stated(SCENES[1:] + negatives)


def test_a_stated_size_may_be_a_little_off_but_not_far(tmp_path):
    write_voc(tmp_path, SCENES)
    put(tmp_path / "Annotations/001.xml", voc_xml(replace(SCENES[0], height=42)))
    put(tmp_path / "Annotations/002.xml", voc_xml(replace(SCENES[1], width=0, height=0)))
    dataset = read_dataset("mine", tmp_path)
    assert as_read(dataset) == stated(SCENES)
    assert len(dataset.notes[annotation.OTHER_SIZE]) == 1
    put(tmp_path / "Annotations/001.xml", voc_xml(replace(SCENES[0], width=128, height=80)))
    assert "001.xml: states 128 x 80 px, and 001.jpg is 64 x 40" in refusal(tmp_path)


def test_folders_that_reuse_names_keep_their_own_labels(tmp_path):
    others = make_scenes(CLASSES, 6, seed=1)
    write_voc(tmp_path, SCENES, "labels/train", "images/train")
    write_voc(tmp_path, others, "labels/val", "images/val")
    put(tmp_path / "SegmentationClass/001.png", layouts.encoded(SCENES[0].pixels(), "PNG"))
    assert as_read(read_dataset("mine", tmp_path)) == stated(SCENES + others)


def test_ambiguous_pairs_are_refused(tmp_path):
    write_voc(tmp_path, SCENES)
    put(tmp_path / "JPEGImages/001.png", layouts.encoded(SCENES[0].pixels(), "PNG"))
    put(tmp_path / "Annotations_old/002.xml", voc_xml(replace(SCENES[1], objects=())))
    message = refusal(tmp_path)
    assert "fits two different images, JPEGImages/001.jpg and JPEGImages/001.png" in message
    assert "has different labels in Annotations/002.xml and Annotations_old/002.xml" in message


def test_two_sets_of_labels_need_a_choice(tmp_path):
    write_voc(tmp_path, SCENES)
    layouts.write_yolo(tmp_path, SCENES[:4], CLASSES)
    assert "several sets of labels" in refusal(tmp_path)
    assert as_read(read_dataset("mine", tmp_path / "data.yaml")) == stated(SCENES[:4])
    assert as_read(read_dataset("dior", tmp_path)) == stated(SCENES)


def test_dota_takes_release_1_5_and_counts_its_difficult_objects(tmp_path):
    for part, members in layouts.halves(SCENES).items():
        layouts.write_dota(tmp_path / part, [replace(scene, objects=()) for scene in members], "labelTxt-v1.0/labelTxt")
        layouts.write_dota(tmp_path / part, members, f"labelTxt-v1.5/DOTA-v1.5_{part}")
        layouts.write_dota(tmp_path / part, members, f"labelTxt-v1.5/DOTA-v1.5_{part}_hbb")
    edit(tmp_path / "train/labelTxt-v1.5/DOTA-v1.5_train/001.txt", lambda text: text.replace("ship 0", "ship 1"))
    put(tmp_path / "test/images/P9.jpg", SCENES[0].jpeg())
    dataset = read_dataset("dota", tmp_path)
    assert as_read(dataset) == stated(SCENES)
    assert all(sample.difficult is None for sample in dataset.samples)
    assert dataset.notes[annotation.COUNTED] == ["train/labelTxt-v1.5/DOTA-v1.5_train/001.txt, line 3"]
    assert dataset.notes[NO_LABELS] == ["test/images/P9.jpg"]


@pytest.mark.parametrize(
    ("name", "folder", "flag", "is_ignored"),
    [
        ("dota", "labelTxt", 1, False),
        ("dota", "labelTxt", 2, True),  # A piece of an object, in somebody's tiles.
        ("dota", "labelTxt-v1.0", 1, True),
        ("mine", "labelTxt", 1, True),
        ("mine", "labelTxt-v1.5", 1, False),
    ],
)
def test_difficult_objects_follow_their_releases_devkit(tmp_path, name, folder, flag, is_ignored):
    layouts.write_dota(tmp_path, SCENES[:1], folder)
    edit(tmp_path / folder / "001.txt", lambda text: text.replace("ship 0", f"ship {flag}"))
    dataset = read_dataset(name, tmp_path)
    assert (dataset.samples[0].difficult is not None) == (DIFFICULT in dataset.notes) == is_ignored


def test_hrsc_counts_repeated_images_once_and_skips_unannotated_ones(tmp_path):
    ships, blank = make_scenes(["ship"], 6), Scene("blank", 30, 30, ())
    layouts.write_hrsc(tmp_path / "FullDataSet", [*ships, blank])
    edit(tmp_path / "FullDataSet/Annotations/blank.xml", lambda text: text.replace("Annotated>1", "Annotated>0"))
    layouts.write_hrsc(tmp_path / "Train", ships[:4])
    layouts.write_hrsc(tmp_path / "Test", ships[4:])
    dataset = read_dataset("hrsc", tmp_path)
    assert as_read(dataset) == stated(ships)
    assert sorted(dataset.parts.values()) == ["test"] * 2 + ["train"] * 4
    assert dataset.notes[pairing.NOT_ANNOTATED] == ["FullDataSet/AllImages/blank.bmp"]


def test_rsod_reads_its_xml_or_else_its_text(tmp_path):
    scenes = make_scenes(["aircraft", "oiltank", "overpass", "playground"], 8)
    layouts.write_rsod(tmp_path, scenes)
    assert as_read(read_dataset("rsod", tmp_path)) == stated(scenes)
    for folder in list(tmp_path.glob("*/Annotation/xml")):
        shutil.rmtree(folder)
    assert as_read(read_dataset("rsod", tmp_path)) == stated(scenes)


def write_one_coco(root, change):
    document = layouts.coco_document(SCENES, {"ship": 1, "harbor": 2, "bridge": 10})
    change(document)
    for scene in SCENES:
        put(root / f"images/{scene.stem}.jpg", scene.jpeg())
    return put(root / "annotations/all.json", json.dumps(document))


def test_coco_crowds_headings_and_foreign_paths(tmp_path):
    def change(document):
        document["annotations"].append({"image_id": 50, "category_id": 1, "bbox": [0, 0, 30, 30], "iscrowd": 1})
        document["categories"] = [{**entry, "supercategory": "things"} for entry in document["categories"]]
        document["categories"].append({"id": 0, "name": "things", "supercategory": "none"})
        document["images"][0].update(id="50", file_name="D:\\data\\001.jpg")

    file = write_one_coco(tmp_path, change)
    put(tmp_path / "images/test.jpg", SCENES[0].jpeg())
    put(tmp_path / "annotations/test.json", json.dumps({"images": [{"id": 1, "file_name": "test.jpg"}]}))
    for source in (tmp_path, file):
        dataset = read_dataset("mine", source)
        assert dataset.classes == tuple(CLASSES)
        assert as_read(dataset) == stated(SCENES)
        assert len(dataset.notes[CROWD]) == 1
        assert [sample.regions for sample in dataset.samples] == [(Region("crowd", 0, (0, 0, 30, 30)),), *[()] * 5]
        assert dataset.notes[UNLABELLED if source == tmp_path else UNLISTED] == ["images/test.jpg"]


def test_a_crowd_of_an_unknown_class_is_refused(tmp_path):
    """It would otherwise excuse the detections of every class."""

    def change(document):
        document["categories"].append({"id": 11, "name": "person"})
        document["annotations"].append({"image_id": 50, "category_id": 11, "bbox": [0, 0, 30, 30], "iscrowd": 1})

    write_one_coco(tmp_path, change)
    assert "all.json, a region of 001.jpg: unknown class 'person'" in refusal(tmp_path, "dior")


def test_flags_follow_their_objects_when_rows_are_sorted(tmp_path):
    write_one_coco(tmp_path, lambda document: document["annotations"][3].update(bbox=[50, 1, 5, 5], ignore=1))
    samples = read_dataset("mine", tmp_path).samples
    assert [sample.ignored is None for sample in samples] == [True, True, False, True, True, True]
    assert samples[2].boxes_xyxy[samples[2].ignored].tolist() == [[50, 1, 55, 6]]


def test_the_stated_size_tells_which_of_two_like_named_images_is_meant(tmp_path):
    write_one_coco(tmp_path, lambda document: None)
    put(tmp_path / "more images/001.jpg", Scene("", 20, 20, ()).jpeg())
    assert as_read(read_dataset("mine", tmp_path)) == stated(SCENES)


def test_accents_match_however_the_file_system_composes_them(tmp_path):
    write_one_coco(tmp_path, lambda document: document["images"][0].update(file_name="caf\u00e9.jpg"))
    (tmp_path / "images/001.jpg").rename(tmp_path / "images/cafe\u0301.jpg")
    assert as_read(read_dataset("mine", tmp_path)) == stated(SCENES)


def test_visdrone_has_regions_and_three_parts(tmp_path):
    scenes = make_scenes(["car", "motor"], 6)
    layouts.write_visdrone(tmp_path, scenes)
    more = "50,30,90,5,0,0,0,0,\n1,1,5,5,0,11,0,0\n2,2,5,5,0,4,0,0\n"
    edit(tmp_path / "VisDrone2019-DET-train/annotations/001.txt", lambda text: text + more)
    dataset = read_dataset("visdrone", tmp_path)
    assert as_read(dataset) == stated(scenes)
    assert [sample.regions for sample in dataset.samples if sample.regions] == [
        (Region("crowd", 3, (2, 2, 7, 7)), Region("visdrone", None, (50, 30, 64, 35)))
    ]
    assert len(dataset.notes[text_labels.OTHERS]) == 1
    assert sorted(dataset.parts.values()) == ["test", "test", "train", "train", "val", "val"]
    put(tmp_path / "VisDrone2019-DET-val/annotations/002.txt", "1,1,5,5,0.87,4,-1,-1")
    assert "a file of detections" in refusal(tmp_path)


def test_labelme_shapes(tmp_path):
    shapes = [
        {"label": "tank", "shape_type": "Circle ", "points": [[10, 10], [13, 14]]},
        {"label": "ship", "shape_type": "polygon", "group_id": 1, "points": [[20, 20], [25, 20], [22, 24]]},
        {"label": "ship", "shape_type": "polygon", "group_id": 1, "points": [[30, 20], [35, 20], [32, 28]]},
        {"label": "ship", "points": [[40, 1], [45, 1], [42, 9]]},
        {"label": "bow", "shape_type": "point", "points": [[1, 1]]},
    ]
    layouts.write_labelme(tmp_path, SCENES[:1])
    put(tmp_path / "001.json", layouts.labelme_json(SCENES[0], shapes))
    dataset = read_dataset("mine", tmp_path)
    assert as_read(dataset) == [(64, 40, [("ship", 20, 20, 35, 28), ("ship", 40, 1, 45, 9), ("tank", 5, 5, 15, 15)])]
    assert dataset.notes[NO_SHAPE] == ["001.json, shape 5"]
    assert "holds the labels of one image" in refusal(tmp_path / "001.json")


def test_a_labelling_tools_files_yield_to_their_converted_copy(tmp_path):
    layouts.write_labelme(tmp_path / "raw", SCENES)
    layouts.write_yolo(tmp_path / "yolo", SCENES[:4], CLASSES)
    assert as_read(read_dataset("mine", tmp_path)) == stated(SCENES[:4])


@pytest.mark.parametrize("inside", ["", "converted/v2"])
@pytest.mark.parametrize("copy", ["voc", "coco", "yolo", "classes"])
@pytest.mark.parametrize(("name", "write"), [("nwpu", layouts.write_nwpu), ("dior", layouts.write_dior)])
def test_a_known_dataset_is_read_past_a_converted_copy(tmp_path, name, write, copy, inside):
    scenes = SCENES + [Scene("", 50, 50, (), 9)] * (name == "nwpu")
    alone = read_dataset(name, write(tmp_path, scenes))
    WRITERS[copy](tmp_path / inside, [replace(scene, seed=7, objects=scene.objects[:1]) for scene in SCENES])
    dataset = read_dataset(name, tmp_path)
    assert as_read(dataset) == stated(scenes)
    assert [sample.path for sample in dataset.samples] == [sample.path for sample in alone.samples]
    assert NO_LABELS not in dataset.notes


def test_a_deeper_copy_in_the_same_format_is_passed_over(tmp_path):
    write_voc(tmp_path, SCENES)
    write_voc(tmp_path / "VOCdevkit/VOC2007", [replace(scene, objects=()) for scene in SCENES[:3]])
    assert as_read(read_dataset("dior", tmp_path)) == stated(SCENES)


def test_nwpus_coco_file_means_the_positives_and_gains_the_negatives(tmp_path):
    negative = replace(SCENES[0], objects=(), seed=9)  # Of the same name and size as a positive.
    layouts.write_nwpu(tmp_path, [*SCENES, negative])
    document = layouts.coco_document(SCENES, {"ship": 1, "harbor": 2, "bridge": 3})
    dataset = read_dataset("nwpu", put(tmp_path / "annotations.json", json.dumps(document)))
    assert as_read(dataset) == stated([*SCENES, negative])
    assert all(("positive" in sample.path) == bool(len(sample.class_ids)) for sample in dataset.samples)


def test_each_file_left_out_has_its_true_reason(tmp_path):
    write_voc(tmp_path, SCENES)
    put(tmp_path / "masks/001.png", b"")
    (tmp_path / "JPEGImages/002.jpg").rename(tmp_path / "JPEGImages/002.jp2")
    (tmp_path / "Annotations/003.xml").rename(tmp_path / "Annotations/003.txt")
    put(tmp_path / "Annotations/settings.xml", "<settings/>")
    assert read_dataset("mine", tmp_path).notes == {
        pairing.SAME_NAME: ["masks/001.png"],
        UNREAD_IMAGE: ["Annotations/002.xml"],
        pairing.OTHER_LABELS: ["JPEGImages/003.jpg"],
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda document: document["annotations"][1].update(category_id=0), "annotation 2: no category has the id '0'"),
        (lambda document: document["annotations"][0].update(image_id=7), "annotation 1: no image has the id '7'"),
        (lambda document: document["annotations"][0].update(bbox=[1, 2, 3, 4, 5]), '"bbox" must be'),
        (lambda document: document["images"][1].update(id=50), "two of its \"images\" have the id '50'"),
    ],
)
def test_inconsistent_coco_is_refused(tmp_path, change, cause):
    write_one_coco(tmp_path, change)
    assert cause in refusal(tmp_path)


def test_a_truncated_coco_file_is_not_passed_over(tmp_path):
    WRITERS["coco"](tmp_path, SCENES)
    edit(tmp_path / "annotations/instances_val2017.json", lambda text: text[:200])
    assert re.search(r"instances_val2017.json, line \d+: is not valid JSON", refusal(tmp_path))
    put(tmp_path / "annotations/instances_val2017.json", "")
    assert "instances_val2017.json, line 1: is not valid JSON" in refusal(tmp_path)


def test_an_emptied_nwpu_label_file_is_not_taken_for_background(tmp_path):
    layouts.write_nwpu(tmp_path, SCENES)
    put(tmp_path / "ground truth/001.txt", "")
    assert "001.txt: is empty" in refusal(tmp_path)


def test_xml_entities_are_refused(tmp_path):
    write_voc(tmp_path / "data", SCENES)
    outside = put(tmp_path / "outside.txt", "private")
    declaration = f'<!DOCTYPE annotation [<!ENTITY e SYSTEM "{outside.as_uri()}">]>'
    edit(tmp_path / "data/Annotations/001.xml", lambda text: declaration + text.replace("ship", "&e;"))
    message = refusal(tmp_path / "data")
    assert "001.xml: declares XML entities" in message
    assert "private" not in message


def test_other_encodings_matter_only_in_class_names(tmp_path):
    write_voc(tmp_path, SCENES)
    file, text = tmp_path / "Annotations/001.xml", voc_xml(SCENES[0])
    put(file, text.replace("<size>", "<folder>数据</folder><size>").encode("gbk"))
    assert as_read(read_dataset("mine", tmp_path)) == stated(SCENES)
    put(file, text.replace("ship", "飞机").encode("gbk"))
    assert "not UTF-8" in refusal(tmp_path)
    put(file, ('<?xml version="1.0" encoding="GBK"?>' + text.replace("ship", "飞机")).encode("gbk"))
    assert "飞机" in read_dataset("mine", tmp_path).classes


@pytest.mark.parametrize("layout", ["voc", "coco", "labelme", "cvat"])
def test_a_dataset_is_recognised_if_all_its_files_are_utf16(tmp_path, layout):
    WRITERS[layout](tmp_path, SCENES)
    for file in [*tmp_path.rglob("*.xml"), *tmp_path.rglob("*.json")]:
        put(file, re.sub(r"<\?xml.*?>", "", file.read_text()).encode("utf-16"))
    assert as_read(read_dataset("mine", tmp_path)) == stated(SCENES)


def test_an_oversized_label_file_is_refused_unread(tmp_path):
    write_voc(tmp_path, SCENES)
    with (tmp_path / "Annotations/001.xml").open("r+b") as file:
        file.truncate(MAX_LABEL_BYTES + 1)
    assert "001.xml: holds 67,108,865 bytes, and the limit" in refusal(tmp_path)


def test_fractions_in_a_pixel_format_are_refused(tmp_path):
    write_voc(tmp_path, [Scene("a", 64, 40, (("ship", 0.1, 0.2, 0.6, 0.9),))])
    assert "takes pixels, not fractions" in refusal(tmp_path)


def test_the_real_samples(real_data):
    def totals(name, folder):
        dataset = read_dataset(name, real_data / folder)
        return len(dataset.samples), sum(len(sample.class_ids) for sample in dataset.samples)

    def lines(pattern, sign):
        return sum(len(re.findall(sign, file.read_text())) for file in real_data.glob(pattern))

    assert totals("dota", "DOTA-sample") == (5, lines("DOTA-sample/labelTxt/*", r"[a-z] \d"))
    assert totals("rsod", "RSOD-voc-sample") == (26, lines("RSOD-voc-sample/Annotations/*", "<object>"))
    assert as_read(read_dataset("hrsc", real_data / "HRSC2016-sample")) == [(1146, 818, [("ship", 318, 39, 766, 759)])]
