"""Write a split as a YOLO dataset or as COCO JSON, for other tools."""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np
import yaml

from rsrepro.datasets.files import map_in_threads
from rsrepro.datasets.images import encode_png, inspect_image, read_image
from rsrepro.datasets.record import Sample
from rsrepro.errors import UserError
from rsrepro.splits.info import Subset, check_name, find_fold, fold_folder
from rsrepro.splits.split import Split
from rsrepro.splits.store import load_location, load_split, verify_content
from rsrepro.utils import OnProgress, silent
from rsrepro.workspace import Workspace


def export_split(
    workspace: Workspace, name: str, layout: Literal["yolo", "coco"], folder: Path | None, on_progress: OnProgress
) -> Path:
    """Write the split of this name, with a folder for each fold. Return the path to give to other tools."""
    if layout not in ("yolo", "coco"):
        raise UserError(f"A split is exported as 'yolo' or 'coco', not {layout!r}.")
    info = find_fold(workspace, name)
    check_name(info.name)
    write = export_yolo if layout == "yolo" else export_coco
    folder = folder or workspace.exports / "-".join(filter(None, (info.name, fold_folder(info), layout)))
    if not info.folds:
        return write(workspace, load_split(workspace, info.id), folder, on_progress)
    folds = [load_split(workspace, fold.id) for fold in info.folds]
    with _new_folder(workspace, folds[0], folder, on_progress) as scratch:
        for number, fold in enumerate(folds):
            write(workspace, fold, scratch / fold_folder(info.folds[number]), on_progress)
    return folder


def export_yolo(workspace: Workspace, split: Split, folder: Path, on_progress: OnProgress = silent) -> Path:
    """Write images/, labels/ and data.yaml, and return the YAML's path. It has no `path`, so the folder can move."""
    with _new_folder(workspace, split, folder, on_progress) as scratch:
        for subset, images in _copy_images(split, scratch, on_progress).items():
            (scratch / "labels" / subset).mkdir(parents=True)
            for name, sample in images.items():
                label = scratch / "labels" / subset / f"{PurePosixPath(name).stem}.txt"
                label.write_text("".join(_yolo_rows(sample)), encoding="utf-8")
        config = {name: f"images/{name}" for name in split.subsets} | {"names": dict(enumerate(split.info.classes))}
        text = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
        (scratch / "data.yaml").write_text(text, encoding="utf-8")
    return folder / "data.yaml"


def export_coco(workspace: Workspace, split: Split, folder: Path, on_progress: OnProgress = silent) -> Path:
    """Write images/ and annotations/, and return the path of the latter. Category ids count from 1."""
    with _new_folder(workspace, split, folder, on_progress) as scratch:
        (scratch / "annotations").mkdir()
        for subset, images in _copy_images(split, scratch, on_progress).items():
            document = _subset_as_coco(split, subset, images)
            (scratch / "annotations" / f"instances_{subset}.json").write_text(json.dumps(document), encoding="utf-8")
    return folder / "annotations"


def coco_document(
    description: str,
    classes: Sequence[str],
    sizes_wh: Mapping[str, tuple[int, int]],
    annotations: list[dict[str, object]],
    first_image_id: int = 1,
) -> dict[str, object]:
    """Return the content of a COCO file. `sizes_wh` gives each image's size by its name, in the order of their ids."""
    return {
        "info": {"description": description},
        "licenses": [],
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(classes, 1)],
        "images": [
            {"id": image_id, "file_name": name, "width": width, "height": height}
            for image_id, (name, (width, height)) in enumerate(sizes_wh.items(), first_image_id)
        ],
        "annotations": annotations,
    }


@contextmanager
def _new_folder(workspace: Workspace, split: Split, folder: Path, on_progress: OnProgress) -> Iterator[Path]:
    """Yield a scratch folder whose files move into the empty `folder` once all are written."""
    folder, source = folder.resolve(), load_location(workspace, split.info.id).source.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already holds something. Export to a new or empty folder.")
    if folder.is_relative_to(source) and not folder.is_relative_to(workspace.root):
        raise UserError(f"{folder} is inside the dataset, which rsrepro never writes to. Export to another folder.")
    verify_content(workspace, split, on_progress)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".exporting-") as scratch:
        yield Path(scratch)
        for child in Path(scratch).iterdir():
            child.rename(folder / child.name)


def _copy_images(split: Split, folder: Path, on_progress: OnProgress) -> dict[Subset, dict[str, Sample]]:
    """Copy the images and return the samples by subset and new name. Ultralytics rewrites JPEGs, so no links."""
    stems = distinct_stems(split.samples)

    def copy(job: tuple[Subset, Sample]) -> str:
        subset, sample = job
        source = split.root / sample.path
        # Where other tools would read a file differently from us, they get our pixels.
        convert = not inspect_image(source, split.info.pixels.bands if split.info.pixels else None).plain
        target = folder / "images" / subset / (stems[sample] + (".png" if convert else source.suffix.lower()))
        target.parent.mkdir(parents=True, exist_ok=True)
        if convert:
            target.write_bytes(encode_png(read_image(source, split.info.pixels)))
        else:
            shutil.copyfile(source, target)
        return target.name

    jobs = [(subset, sample) for subset, samples in split.subsets.items() for sample in samples]
    copied: dict[Subset, dict[str, Sample]] = {subset: {} for subset in split.subsets}
    for (subset, sample), name in zip(jobs, map_in_threads(copy, jobs, "Copying images", on_progress), strict=True):
        copied[subset][name] = sample
    return copied


def distinct_stems(samples: tuple[Sample, ...]) -> dict[Sample, str]:
    """Keep the images' names, unless several share one, as NWPU's positives and negatives do."""
    uses = Counter(PurePosixPath(sample.path).stem.casefold() for sample in samples)
    stems, taken = {}, set(uses)
    for sample in samples:
        path = PurePosixPath(sample.path)
        stem = path.stem
        if uses[stem.casefold()] > 1:
            stem = f"{path.parent.name}_{stem}".replace(" ", "_").lstrip("._")
            while stem.casefold() in taken:
                stem += f"_{len(taken)}"
            taken.add(stem.casefold())
        stems[sample] = stem
    return stems


def _yolo_rows(sample: Sample) -> Iterator[str]:
    size = np.array([sample.width, sample.height], float)
    if sample.polygons is None:
        corners = sample.boxes_xyxy.reshape(-1, 2, 2) / size
        rows = np.hstack([corners.mean(axis=1), corners[:, 1] - corners[:, 0]])
    else:
        corners = sample.polygons / size
        # Ultralytics skips a whole image if a polygon is centred outside it or is larger than it.
        low, high = corners.min(axis=1), corners.max(axis=1)
        refused = ((high - low > 1) | (low + high < 0) | (low + high > 2)).any(axis=1)
        corners[refused] = corners[refused].clip(0, 1)
        rows = corners.reshape(-1, 8)
    for class_id, row in zip(sample.class_ids, rows, strict=True):
        yield f"{class_id} {' '.join(f'{value:.8f}' for value in row)}\n"


def _subset_as_coco(split: Split, subset: Subset, images: dict[str, Sample]) -> dict[str, object]:
    ids = split.coco_ids(subset)
    objects: list[dict[str, object]] = []
    for image_id, sample in zip(ids, images.values(), strict=True):
        for entry in _coco_objects(sample):
            objects.append({"id": len(objects) + 1, "image_id": image_id, **entry})
    description = f"{split.info.name}, {subset} subset of the rsrepro split {split.info.id}"
    sizes_wh = {name: (sample.width, sample.height) for name, sample in images.items()}
    return coco_document(description, split.info.classes, sizes_wh, objects, first_image_id=ids.start)


def _coco_objects(sample: Sample) -> Iterator[dict[str, object]]:
    def entry(class_id: int, box_xyxy: Sequence[float], crowd: bool) -> dict[str, object]:
        x1, y1, x2, y2 = box_xyxy
        box = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
        return {"category_id": class_id + 1, "bbox": box, "area": box[2] * box[3], "iscrowd": int(crowd)}

    flags = {"difficult": sample.difficult, "ignore": sample.ignored}
    for index, (class_id, box) in enumerate(zip(sample.class_ids.tolist(), sample.boxes_xyxy.tolist(), strict=True)):
        found = entry(class_id, box, crowd=False)
        found |= {key: 1 for key, is_set in flags.items() if is_set is not None and is_set[index]}
        if sample.polygons is not None:
            found["segmentation"] = [sample.polygons[index].astype(float).round(2).ravel().tolist()]
        yield found
    for region in sample.regions:
        if region.kind == "crowd" and region.class_id is not None:
            yield entry(region.class_id, region.box_xyxy, crowd=True)
