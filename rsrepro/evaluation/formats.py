"""Read and write detections in COCO's and DOTA's formats, without ever replacing a user's file."""

import gc
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, TypeAdapter, ValidationError

from rsrepro.datasets.geometry import ORIENTED
from rsrepro.errors import UserError
from rsrepro.files import file_sha256, write_atomically
from rsrepro.metrics.detections import Detections
from rsrepro.metrics.scores import ScoredSubset
from rsrepro.splits.split import Split
from rsrepro.workspace import Workspace

_Corners = Annotated[list[float], Field(min_length=8, max_length=8)]


class _CocoResult(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    image_id: int
    category_id: int
    score: Annotated[float, Field(ge=0, le=1)]
    file_name: str | None = None


class _HorizontalResult(_CocoResult):
    bbox: tuple[float, float, NonNegativeFloat, NonNegativeFloat]


class _OrientedResult(_CocoResult):
    poly: _Corners | None = None  # As Ultralytics writes it.
    segmentation: tuple[_Corners] | None = None


@dataclass(frozen=True)
class Outputs:
    """A writer that replaces only its own files, which it knows by checksum. An edited file counts as the user's."""

    workspace: Workspace

    def check(self, paths: Iterable[Path]) -> None:
        """Refuse, before any work is done, if one of these places holds something that is not ours."""
        if taken := [path for path in paths if os.path.lexists(path) and not self._is_ours(path)]:
            others = f" ({len(taken) - 1:,} more are in the way too)" if len(taken) > 1 else ""
            raise UserError(
                f"{taken[0]} exists, and rsrepro did not write it or it has changed since{others}. "
                "Move it away, or name another place for the output."
            )

    def write(self, path: Path, content: bytes) -> None:
        self.check([path])
        write_atomically(path, content)
        with suppress(OSError):  # A workspace that can only be read still predicts.
            write_atomically(self._record(path), hashlib.sha256(content).hexdigest())

    def _is_ours(self, path: Path) -> bool:
        record = self._record(path)
        is_plain = path.is_file() and not path.is_symlink()
        return is_plain and record.is_file() and record.read_bytes() == file_sha256(path).encode()

    def _record(self, path: Path) -> Path:
        return self.workspace.cache / "written" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Pause the collector, which would otherwise take half the time of reading a million detections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_garbage_collection_paused()
def read_coco_results(path: Path, split: Split, subset: ScoredSubset) -> Detections:
    """Read detections in COCO's results format, whose ids are those that `rsrepro export --coco` gives."""
    samples, ids, classes = split.subsets[subset], split.coco_ids(subset), len(split.info.classes)
    entries = _entries(path, _OrientedResult if split.info.oriented else _HorizontalResult)
    source = f"the ids that `rsrepro export --coco {split.info.name}` gives"
    for number, entry in enumerate(entries, 1):
        problem = None
        if entry.image_id not in ids:
            other: ScoredSubset = "val" if subset == "test" else "test"
            advice = (
                f"For that id, use --subset {other}" if entry.image_id in split.coco_ids(other) else f"Use {source}"
            )
            problem = f"image_id {entry.image_id} is not in {subset}, whose ids are {ids[0]} to {ids[-1]}. {advice}."
        elif not 1 <= entry.category_id <= classes:
            problem = f"category_id {entry.category_id} is not from 1 to {classes}. Use {source}."
        # Ultralytics takes an id from the file's name, and that number may well be another image's id here.
        elif entry.file_name and not _is_named(entry.file_name, own := samples[entry.image_id - ids[0]].path):
            problem = f"image_id {entry.image_id} is {own} in this split, and not {entry.file_name}. Use {source}."
        elif split.info.oriented and not (entry.poly or entry.segmentation):
            problem = "the split is oriented, so give the four corners as `poly`: [x1, y1, x2, y2, x3, y3, x4, y4]."
        if problem:
            raise UserError(f"{path}, detection {number:,}: {problem}")

    # COCO breaks a tie of confidence by the image's id, and then by the order in the file.
    entries.sort(key=lambda entry: entry.image_id)
    if split.info.oriented:
        polygons = [np.reshape(entry.poly or entry.segmentation, (4, 2)) for entry in entries]
        boxes = np.reshape([ORIENTED.enclosing(polygon) for polygon in polygons], (-1, 5))
    else:
        boxes = np.reshape([entry.bbox for entry in entries], (-1, 4))
        boxes[:, 2:] += boxes[:, :2]
    return Detections(
        np.array([entry.image_id - ids[0] for entry in entries], np.int64),
        np.array([entry.category_id - 1 for entry in entries], np.int64),
        boxes,
        np.array([entry.score for entry in entries]),
    )


def coco_annotations(detections: Detections, sizes_wh: Sequence[tuple[int, int]]) -> list[dict[str, Any]]:
    """Return COCO annotations with a score. An oriented box is the `segmentation`, and `bbox` then encloses it."""
    limits = np.tile(np.array(sizes_wh)[detections.image_index], 2)
    corner, far_corner = np.split(detections.boxes_xyxy.astype(float).clip(0, limits), 2, 1)
    columns: dict[str, NDArray] = {
        "id": np.arange(len(detections)) + 1,
        "image_id": detections.image_index + 1,
        "category_id": detections.class_ids + 1,
        "bbox": np.hstack([corner, far_corner - corner]).round(2),
        "area": detections.areas.round(2),
        "iscrowd": np.zeros(len(detections), int),
        "score": detections.confidences.astype(float).round(5),
    }
    if detections.geometry is ORIENTED:
        columns["segmentation"] = ORIENTED.corners(detections.boxes).reshape(-1, 1, 8).round(2)
    return [dict(zip(columns, row, strict=True)) for row in zip(*(c.tolist() for c in columns.values()), strict=True)]


def task1_names(classes: Sequence[str]) -> list[str]:
    """Name each class's file for DOTA's Task 1. A class whose name cannot be a file's goes by its category id."""
    names = [name.replace(" ", "-") for name in classes]
    uses = Counter(name.lower() for name in names)
    usable = [uses[name.lower()] == 1 and re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII) for name in names]
    return [f"Task1_{name if usable[index] else f'class+{index + 1}'}.txt" for index, name in enumerate(names)]


def task1_files(detections: Detections, images: Sequence[str], num_classes: int) -> list[bytes]:
    """Return each class's lines of image, confidence and four corners, as DOTA's evaluation server takes them."""
    stems = [PurePosixPath(image).stem for image in images]
    names = [re.sub(r"\s", "_", name) for name in (stems if len(set(stems)) == len(stems) else images)]
    files = []
    for class_id in range(num_classes):
        own = detections.where(detections.class_ids == class_id)
        rows = zip(own.image_index, own.confidences, own.geometry.corners(own.boxes).reshape(-1, 8), strict=True)
        lines = (f"{names[image]} {score:.6f} {' '.join(f'{v:.2f}' for v in xy)}\n" for image, score, xy in rows)
        files.append("".join(lines).encode(errors="surrogateescape"))  # File names need not be UTF-8.
    return files


def _entries(path: Path, kind: type[_CocoResult]) -> list[Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"There is no file {path}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, list):
        raise UserError(
            f"{path} is not in COCO's results format, which is a list: "
            '[{"image_id": 1, "category_id": 1, "bbox": [x, y, width, height], "score": 0.9}, ...]. '
            "To score one of this workspace's runs, name the run instead of what `rsrepro predict` wrote."
        )
    try:
        return TypeAdapter(list[kind]).validate_python(content)  # type: ignore[valid-type]
    except ValidationError as error:
        problem = error.errors()[0]
        number, *field = problem["loc"]
        found = "" if problem["type"] == "missing" else f", and it is {json.dumps(problem['input'])[:80]}"
        what = f"{field[0]}: {problem['msg']}" if field else "it should be an object"
        raise UserError(f"{path}, detection {int(number) + 1:,}: {what}{found}.") from error


def _is_named(file_name: str, path: str) -> bool:
    """Say whether a file name means this image, allowing for what an export adds to a name that images share."""
    own = re.escape(PurePosixPath(path).stem.replace(" ", "_"))
    return bool(re.fullmatch(rf"(.*[_/\\])?{own}(_\d+)*(\.\w+)?", file_name.replace(" ", "_")))
