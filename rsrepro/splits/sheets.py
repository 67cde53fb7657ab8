"""Draw the two sheets by which a user checks a split: images with their boxes, and pairs that overlap."""

import io
import math
from collections.abc import Sequence
from pathlib import PurePosixPath

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rsrepro.datasets.geometry import HORIZONTAL
from rsrepro.datasets.record import Sample
from rsrepro.splits.features import SPAN, ImageFile
from rsrepro.splits.groups import Link
from rsrepro.splits.matching import Match, Transform
from rsrepro.splits.store import SHEET_MARK

_COLUMNS, _CAPTION_PX, _GAP_PX = 4, 18, 12
_IMAGES, _IMAGE_PX = 16, 480
_PAIRS, _PAIR_PX = 60, 240
_OUTLINE_BGR = (0, 255, 255)
_CLASS_BGR = (
    (0, 255, 255), (255, 255, 0), (255, 0, 255), (0, 255, 0), (0, 140, 255),
    (60, 60, 255), (255, 160, 60), (190, 255, 190), (200, 170, 255), (255, 255, 255),
)  # fmt: skip


def draw_boxes(images: Sequence[ImageFile], classes: Sequence[str]) -> bytes:
    """Draw some of the images with their objects as a JPEG, from the very pixels and boxes that training gets."""
    cells = []
    for position in _varied([image.sample for image in images]):
        sample, cell = images[position].sample, _fit_to_cell(images[position], _IMAGE_PX)
        corners = HORIZONTAL.corners(sample.boxes_xyxy) if sample.polygons is None else sample.polygons
        outlines = (corners * cell.shape[1::-1] / (sample.width, sample.height) - 0.5).round().astype(np.int32)
        for outline, class_id in zip(np.ascontiguousarray(outlines), sample.class_ids, strict=True):
            cv2.polylines(cell, [outline], True, _CLASS_BGR[class_id % len(_CLASS_BGR)], 1, cv2.LINE_AA)
        for class_id, first in zip(*np.unique(sample.class_ids, return_index=True), strict=True):
            name = classes[class_id] if classes[class_id].isascii() else f"class {class_id + 1}"
            x, y = outlines[first].min(axis=0).tolist()
            place = min(max(x, 0), max(cell.shape[1] - 8 * len(name), 0)), max(y - 4, 11)
            _write(cell, name, place, _CLASS_BGR[class_id % len(_CLASS_BGR)], shadow=True)
        cells.append([(cell, sample.path[-60:])])
    return _sheet(cells, _IMAGE_PX)


def pairs_to_show(matches: Sequence[Match], links: Sequence[Link], subset_numbers: NDArray[np.int64]) -> list[Match]:
    """Return the matched or linked pairs that lie in different subsets, or all the pairs if none does."""
    pairs = {(match.first, match.second): match for match in matches}
    for link in links:
        earliest, *others = sorted(link, key=subset_numbers.__getitem__)
        for other in others:
            pairs.setdefault((min(earliest, other), max(earliest, other)), Match(earliest, other))
    parted = [pair for pair in pairs.values() if subset_numbers[pair.first] != subset_numbers[pair.second]]
    return parted or list(pairs.values())


def draw_pairs(images: Sequence[ImageFile], pairs: Sequence[Match], subsets: Sequence[str]) -> bytes:
    """Draw evenly spaced pairs side by side as a JPEG, with the outline of each image on the other."""
    count, cells = min(len(pairs), _PAIRS), []
    for place in range(count):
        first, second, transform = pairs[place * len(pairs) // count]
        both = [_fit_to_cell(images[position], _PAIR_PX) for position in (first, second)]
        if transform is not None:
            _outline(both[0], both[1], transform)
            _outline(both[1], both[0], np.linalg.pinv(transform))
        names = (f"{subsets[each]}: {PurePosixPath(images[each].sample.path).name[:24]}" for each in (first, second))
        cells.append(list(zip(both, names, strict=True)))
    return _sheet(cells, _PAIR_PX)


def _varied(samples: Sequence[Sample]) -> list[int]:
    """Choose images of every class, folder, file type and shape, since each may follow a convention of its own."""
    traits = {}
    for position, sample in enumerate(samples):
        if len(sample.class_ids):
            folder, suffix = sample.path.rpartition("/")[0], sample.path.rpartition(".")[2]
            shape = f"shape {np.sign(sample.width - sample.height)}"
            traits[position] = {*sample.class_ids.tolist(), suffix, shape, "" if sample.source_image else f"{folder}/"}
    chosen: list[int] = []
    while traits and len(chosen) < _IMAGES:
        # Once all has been shown, the images' order, which is that of a hash, chooses at random.
        chosen.append(max(traits, key=lambda position: len(traits[position])))
        shown = traits.pop(chosen[-1])
        for each in traits.values() if shown else ():
            each -= shown
    return chosen


def _sheet(cells: Sequence[Sequence[tuple[NDArray, str]]], image_px: int) -> bytes:
    """Lay out cells that each hold one or two images with captions."""
    height, width = image_px + _CAPTION_PX + _GAP_PX, len(cells[0]) * image_px + _GAP_PX
    sheet = np.full((math.ceil(len(cells) / _COLUMNS) * height, min(len(cells), _COLUMNS) * width, 3), 255, np.uint8)
    for place, cell in enumerate(cells):
        for column, (image, caption) in enumerate(cell):
            top, left = place // _COLUMNS * height + _CAPTION_PX, place % _COLUMNS * width + column * image_px
            sheet[top : top + image.shape[0], left : left + image.shape[1]] = image
            _write(sheet, caption, (left, top - 5), (0, 0, 0))
    Image.fromarray(sheet[..., ::-1]).save(jpeg := io.BytesIO(), "JPEG", quality=92, subsampling=0, comment=SHEET_MARK)
    return jpeg.getvalue()


def _write(image: NDArray, text: str, place: tuple[int, int], colour: Sequence[int], shadow: bool = False) -> None:
    text = text.encode("ascii", "replace").decode()  # OpenCV's font is sure to have only ASCII.
    if shadow:
        _write(image, text, (place[0] + 1, place[1] + 1), (0, 0, 0))
    cv2.putText(image, text, place, cv2.FONT_HERSHEY_SIMPLEX, 0.42, colour, 1, cv2.LINE_AA)


def _fit_to_cell(image: ImageFile, side_px: int) -> NDArray:
    small = image.read(4 * side_px**2)
    scale = (side_px - 2) / max(small.shape[:2])
    size = np.ceil(np.array(small.shape[1::-1]) * scale).astype(int)
    return cv2.resize(small, size.tolist(), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)


def _outline(source: NDArray, target: NDArray, transform: Transform) -> None:
    corners = np.array([[[0, 0], [1, 0], [1, 1], [0, 1]]]) * source.shape[1::-1] * SPAN / _PAIR_PX
    moved = cv2.perspectiveTransform(corners, transform) * _PAIR_PX / SPAN
    cv2.polylines(target, [moved.clip(-(10**4), 10**4).astype(np.int32)], True, _OUTLINE_BGR, 1, cv2.LINE_AA)
