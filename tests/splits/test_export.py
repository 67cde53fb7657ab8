from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO

from rsrepro.datasets.images import read_image
from rsrepro.datasets.record import Pixels
from rsrepro.errors import UserError
from rsrepro.splits.export import export_coco, export_yolo
from rsrepro.splits.make import make_split
from tests.datasets.layouts import NWPU_CLASSES, Scene, encoded, make_scenes, put, write_nwpu


@pytest.fixture
def split(tmp_path, workspace):
    negatives = [Scene("", 30 + index, 30, (), 99 + index) for index in range(4)]  # They reuse the names 001 to 004.
    root = write_nwpu(tmp_path / "data", make_scenes(NWPU_CLASSES[1:4], 10) + negatives)
    return make_split(workspace, "nwpu", root).split


def test_stock_ultralytics_loads_the_yolo_export(tmp_path, workspace, split):
    import rsrepro.models._ultralytics  # noqa: F401  It configures Ultralytics, so it comes first.

    # isort: split
    from ultralytics.data import YOLODataset
    from ultralytics.data.utils import check_det_dataset
    from ultralytics.utils import USER_CONFIG_DIR
    from ultralytics.utils.ops import xywhn2xyxy

    for font in ("Arial.ttf", "Arial.Unicode.ttf"):  # The check downloads these unless they are there.
        (USER_CONFIG_DIR / font).touch()
    export_yolo(workspace, split, tmp_path / "out")
    data = check_det_dataset(str((tmp_path / "out").rename(tmp_path / "moved") / "data.yaml"), autodownload=False)
    assert tuple(data["names"].values()) == split.info.classes
    for side, samples in {"train": split.train, "val": split.val}.items():
        loaded = {label["shape"][1]: label for label in YOLODataset(data[side], data=data, augment=False).labels}
        assert len(loaded) == len(samples)
        for sample in samples:
            label = loaded[sample.width]
            assert Path(label["im_file"]).read_bytes() == (split.root / sample.path).read_bytes()
            assert label["cls"].ravel().tolist() == sample.class_ids.tolist()
            assert np.allclose(xywhn2xyxy(label["bboxes"], sample.width, sample.height), sample.boxes_xyxy, atol=1e-3)


def test_pycocotools_loads_the_coco_export(tmp_path, workspace, split):
    annotations = export_coco(workspace, split, tmp_path / "out")
    for side, samples in {"train": split.train, "val": split.val}.items():
        coco = COCO(str(annotations / f"instances_{side}.json"))
        for image, sample in zip(coco.loadImgs(coco.getImgIds()), samples, strict=True):
            copy = tmp_path / "out/images" / side / image["file_name"]
            assert copy.read_bytes() == (split.root / sample.path).read_bytes()
            objects = coco.loadAnns(coco.getAnnIds(imgIds=image["id"], iscrowd=False))
            names = [coco.cats[entry["category_id"]]["name"] for entry in objects]
            assert names == [split.info.classes[index] for index in sample.class_ids]
            boxes = [[x, y, x + width, y + height] for x, y, width, height in (entry["bbox"] for entry in objects)]
            assert boxes == sample.boxes_xyxy.tolist()


@pytest.mark.parametrize("export", [export_yolo, export_coco])
def test_an_export_reads_back_as_the_same_split(tmp_path, workspace, split, export):
    export(workspace, split, tmp_path / "out")
    for official in (False, True):
        assert make_split(workspace, "nwpu", tmp_path / "out", official=official).split.info.id == split.info.id


def test_images_that_other_tools_would_misread_are_exported_as_we_read_them(tmp_path, workspace, split):
    values = np.arange(4000, 4016, dtype=np.uint16)[np.arange(400).reshape(20, 20) % 16]
    twelve_bit = put(split.root / "negative image set/deep.png", encoded(values, "PNG"))
    export_yolo(workspace, make_split(workspace, "nwpu", split.root).split, tmp_path / "out")
    (copy,) = (tmp_path / "out").rglob("deep.png")
    assert copy.read_bytes() != twelve_bit.read_bytes()
    assert (read_image(copy, Pixels()) == 250).all()


def test_an_export_never_writes_over_files_or_into_the_dataset(tmp_path, workspace, split):
    put(tmp_path / "out/mine.txt", "keep")
    with pytest.raises(UserError, match="already holds"):
        export_yolo(workspace, split, tmp_path / "out")
    with pytest.raises(UserError, match="inside the dataset"):
        export_coco(workspace, split, split.root / "coco")
