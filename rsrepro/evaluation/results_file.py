"""Read a file of detections in COCO's results format, with our ids or as Ultralytics' `save_json` writes it."""

import gc
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, TypeAdapter, ValidationError

from rsrepro.datasets.geometry import ORIENTED
from rsrepro.errors import UserError
from rsrepro.metrics.detections import Detections, Labels
from rsrepro.metrics.matching import find_pairs
from rsrepro.metrics.scores import ScoredSubset
from rsrepro.splits.export import distinct_stems
from rsrepro.splits.split import Split

_Corners = Annotated[list[float], Field(min_length=8, max_length=8)]


class _CocoResult(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    image_id: int | str
    category_id: int
    score: Annotated[float, Field(ge=0, le=1)]
    file_name: str | None = None


class _HorizontalResult(_CocoResult):
    bbox: tuple[float, float, NonNegativeFloat, NonNegativeFloat]


class _OrientedResult(_CocoResult):
    poly: _Corners | None = None  # As Ultralytics writes it.
    segmentation: tuple[_Corners] | None = None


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
def read_coco_results(path: Path, split: Split, subset: ScoredSubset) -> tuple[Detections, list[str]]:
    """Read detections, and return them with notes on how the file was understood.

    Images have the ids that `rsrepro export --coco` gives, or their files' names as in Ultralytics.
    """
    entries = _entries(path, _OrientedResult if split.info.oriented else _HorizontalResult)
    images = _Images(split, subset)
    by_name, classes, notes = images.are_named(entries), len(split.info.classes), []
    first_class = _first_class(path, entries, classes) if by_name else 1
    if by_name:
        notes.append(
            f"Images are matched by name. Category ids are taken to count from {first_class}, in the split's order."
        )
    positions = []
    for number, entry in enumerate(entries, 1):
        try:
            positions.append(images.position(entry.image_id, entry.file_name, by_name))
            if not 0 <= entry.category_id - first_class < classes:
                last = first_class + classes - 1
                raise UserError(f"category_id {entry.category_id} is not from {first_class} to {last}. {images.advice}")
            if split.info.oriented and not (entry.poly or entry.segmentation):
                raise UserError(
                    "the split is oriented, so give the four corners as `poly`: [x1, y1, x2, y2, x3, y3, x4, y4]."
                )
        except UserError as problem:
            raise UserError(f"{path}, detection {number:,}: {problem}") from None

    if split.info.oriented:
        polygons = [np.reshape(entry.poly or entry.segmentation, (4, 2)) for entry in entries]
        numbers, boxes = np.array(polygons), np.reshape([ORIENTED.enclosing(each) for each in polygons], (-1, 5))
    else:
        numbers = np.reshape([entry.bbox for entry in entries], (-1, 4))
        boxes = np.hstack([numbers[:, :2], numbers[:, :2] + numbers[:, 2:]])
    class_ids = np.array([entry.category_id - first_class for entry in entries], np.int64)
    found = Detections(np.array(positions, np.int64), class_ids, boxes, np.array([entry.score for entry in entries]))
    if form := len(found) and _other_form(found, numbers, split, subset):
        wanted = "four corners" if split.info.oriented else "left, top, width and height"
        raise UserError(f"The boxes in {path} seem to be {form}. Give {wanted} in the image's own pixels.")
    # COCO breaks a tie of confidence by the image's id, and then by the order in the file.
    return found.where(found.image_index.argsort(kind="stable")), notes


class _Images:
    """The images of a subset, by the ids and the names that a file of detections may give them."""

    def __init__(self, split: Split, subset: ScoredSubset) -> None:
        self._split, self._subset, self._ids = split, subset, split.coco_ids(subset)
        self.advice = f"Use the ids that `rsrepro export --coco {split.info.name}` gives."
        exported = distinct_stems(split.samples)
        self._by_name: dict[int | str, set[int]] = defaultdict(set)
        self._known: dict[tuple[int | str, str | None], int] = {}
        for position, sample in enumerate(split.subsets[subset]):
            for stem in (PurePosixPath(sample.path).stem, exported[sample]):
                for name in (stem, _as_id(stem)):
                    self._by_name[name].add(position)

    def are_named(self, entries: Sequence[Any]) -> bool:
        """Tell whether each image_id is its file's name without the ending, as Ultralytics writes it."""
        given = {(entry.image_id, entry.file_name) for entry in entries}
        if any(isinstance(image_id, str) for image_id, _ in given):
            return True
        if all(file_name for _, file_name in given):
            return bool(given) and all(image_id == _as_id(_stem(file_name)) for image_id, file_name in given)
        ids = {image_id for image_id, _ in given}
        if not ids <= self._by_name.keys():
            return False
        if not all(image_id in self._ids for image_id in ids):
            return True
        if other := next((each for each in ids if self._by_name[each] != {each - self._ids[0]}), None):
            raise UserError(
                f"image_id {other} may be the id that `rsrepro export --coco` gives, or the name of another image's "
                "file, as Ultralytics writes it. Give each detection its image's `file_name`."
            )
        return any(entry.category_id == 0 for entry in entries)

    def position(self, image_id: int | str, file_name: str | None, by_name: bool) -> int:
        if (image_id, file_name) not in self._known:
            find = self._named if by_name else self._numbered
            self._known[image_id, file_name] = find(image_id, file_name)
        return self._known[image_id, file_name]

    def _named(self, image_id: int | str, file_name: str | None) -> int:
        name = _stem(file_name) if file_name else image_id
        if len(positions := self._by_name.get(name, ())) == 1:
            return min(positions)
        export = f"`rsrepro export --yolo {self._split.info.name}`"
        if positions:
            raise UserError(f"several images are called {name}. Predict on those of {export}, which differ in name.")
        raise UserError(
            f"no {self._subset} image of the split is called {name}. Check --subset, or predict on those of {export}."
        )

    def _numbered(self, image_id: Any, file_name: str | None) -> int:
        ids, subset = self._ids, self._subset
        if image_id not in ids:
            other: ScoredSubset = "val" if subset == "test" else "test"
            advice = f"For that id, use --subset {other}." if image_id in self._split.coco_ids(other) else self.advice
            raise UserError(f"image_id {image_id} is not in {subset}, whose ids are {ids[0]} to {ids[-1]}. {advice}")
        position = image_id - ids[0]
        if file_name and position not in self._by_name.get(_stem(file_name), ()):
            own = self._split.subsets[subset][position].path
            raise UserError(f"image_id {image_id} is {own} in this split, and not {file_name}. {self.advice}")
        return position


def _stem(file_name: str) -> str:
    return PureWindowsPath(file_name).stem  # It takes both kinds of slash.


def _as_id(stem: str) -> int | str:
    return int(stem) if stem.isdecimal() else stem


def _first_class(path: Path, entries: Sequence[Any], classes: int) -> int:
    """Find the first category id of a file of Ultralytics'. Older releases count from 0, and write no `file_name`."""
    used = {entry.category_id for entry in entries}
    if 0 in used or classes in used or entries[0].file_name:
        return int(0 not in used)
    raise UserError(
        f"The category ids in {path} may count from 0 or from 1, as Ultralytics' releases differ. "
        "Make them count from 1, and give each detection its image's `file_name`."
    )


def _other_form(found: Detections, numbers: NDArray, split: Split, subset: ScoredSubset) -> str:
    """Name the form that the boxes' numbers are in, if that is plainly not the one that they were read in."""
    if numbers.max() <= 2:
        return "fractions of the image's size"
    if split.info.oriented:
        return ""
    labels, corners = Labels.of(split.subsets[subset]), "x1, y1, x2, y2"
    best = np.argsort(-found.confidences)[: 2 * len(labels)]

    def hits(boxes_xyxy: NDArray) -> int:
        """Count the objects that one of the most confident boxes fits."""
        boxes_xyxy = np.hstack([boxes_xyxy[:, :2], np.maximum(boxes_xyxy[:, :2], boxes_xyxy[:, 2:])])
        return len(set(find_pairs(replace(found.where(best), boxes=boxes_xyxy), labels, any_class=True).label))

    start, rest = np.split(numbers[best], 2, 1)
    as_read = hits(found.boxes[best])
    others = {corners: numbers[best], "centre, width and height": np.hstack([start - rest / 2, start + rest / 2])}
    for form, boxes_xyxy in others.items():
        if hits(boxes_xyxy) > 2 * as_read + max(2, len(labels) / 10):
            return form
    # A poor detector fits nothing in any form. But widths are not all greater than the distances from the left edge.
    sizes_wh = np.array([(sample.width, sample.height) for sample in split.subsets[subset]])[found.image_index]
    sticks_out = (found.boxes[:, 2:] > 1.1 * sizes_wh).any(1)
    return corners if (numbers[:, 2:] >= numbers[:, :2]).all() and len(found) >= 10 and sticks_out.mean() > 0.25 else ""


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
