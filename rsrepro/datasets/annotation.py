"""Hold one image's labels as a file states them, and clean them into a `Sample`."""

import math
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.files import BadLabel, ReadLog
from rsrepro.datasets.geometry import box_corners, clip_polygon, enclosing_box, polygon_area, smallest_rectangles
from rsrepro.datasets.images import ImageInfo
from rsrepro.datasets.record import STEPS_PER_PIXEL, Region, RegionKind, Sample
from rsrepro.yaml_reader import Unquoted

DIFFICULT = "objects marked difficult, which are trained on and which strict scoring ignores"
COUNTED = "objects marked difficult, which count like any other, as in DOTA-v1.5's devkit"
NO_SHAPE = "points, lines and other shapes that outline no object, dropped"
SWAPPED = "boxes with swapped corners, put right"
CLIPPED = "boxes past the border, clipped"
OVERHANGING = "rotated boxes past the border, kept whole"
NO_ANGLE = "horizontal boxes among rotated ones, given the angle 0"
ENCLOSED = "files with rotated boxes or polygons, read as the boxes around them (--oriented keeps the angles)"
NO_AREA = "boxes with no area in the image, dropped"
DUPLICATE = "duplicate boxes, dropped"
OTHER_SIZE = "stated sizes a little off, real size used"
TURNED = "images turned upright by their EXIF tag, with their boxes on the upright picture"

_SET_FLAGS = {"1", "1.0", "2", "2.0", "true", "yes"}  # DOTA's devkit writes 2 for a cut object.
_SIZE_TOLERANCE = 0.05  # Beyond this the image was probably resized after it was labelled.
_SIZE_TOLERANCE_PX = 4

# One cleaned object: its coordinates, and notes on what was changed. The coordinates are x1, y1, x2, y2 and then any
# corners, in steps of 1 / STEPS_PER_PIXEL px. They are None if the object has no area.
Cleaned = tuple[tuple[int, ...] | None, list[str]]


@dataclass(slots=True)
class Annotation:
    """One image's objects as a label file states them. A parser adds each inside `with annotation.at(line):`."""

    file: Path | None  # None for an image that its format declares to be background.
    image: Path
    log: ReadLog
    oriented: bool  # Outlines are wanted, and not only the boxes around them.
    stated_size: tuple[float, float] | None = None
    normalised: bool = False  # Coordinates are fractions of the image's size.
    annotated: bool = True  # It is False if the file says that nobody labelled its image.
    part: str | None = None  # "train", "val" or "test", where the labels say so.
    counts_difficult: bool = False  # Its dataset's scorer takes no notice of that flag.
    entry: int = 0  # Which of its file's images this is.
    unit: str = "line"  # What a position in the file counts.
    position: int = 0  # Where the parser is now.
    names: list[str] = field(default_factory=list)
    # Packed, because a large dataset has millions: for each object, x1, y1, x2, y2 and its position.
    corners: array = field(default_factory=lambda: array("d"))
    positions: array = field(default_factory=lambda: array("q"))
    has_outlines: bool = False
    outlines: dict[int, array] = field(default_factory=dict)  # x1, y1, x2, y2, x3, y3 ... by object index.
    difficult: set[int] = field(default_factory=set)
    ignored: set[int] = field(default_factory=set)
    regions: list[tuple[RegionKind, str | None, Sequence[float]]] = field(default_factory=list)  # With class and box.

    def at(self, position: int) -> AbstractContextManager[None]:
        """Move to a position in the file. Inside the `with` block, a `BadLabel` is recorded as a problem there."""
        self.position = position
        return self.log.catching(self.file or self.image, self.place())

    def add(self, name: str, box_xyxy: Sequence[float], angle: float = 0) -> None:
        """Add a box. `angle` rotates it about its centre, in radians and clockwise on screen."""
        if angle:
            self.add_outline(name, box_corners(box_xyxy, angle))
        else:
            self.names.append(sys.intern(name))
            self.corners.extend(box_xyxy)
            self.positions.append(self.position)

    def add_outline(self, name: str, points_xy: Sequence[float]) -> None:
        """Add a polygon. Its points are kept only if rotated boxes are wanted."""
        if len(points_xy) < 6 or len(points_xy) % 2:
            raise BadLabel("a polygon needs an x and a y for each of three or more points")
        self.has_outlines = True
        if self.oriented:
            self.outlines[len(self.names)] = array("d", points_xy)
        self.add(name, enclosing_box(points_xy))

    def mark_difficult(self, flag: object) -> None:
        """Mark the last object, if the flag is set."""
        if self.counts_difficult and is_set(flag) and not str(flag).startswith("2"):
            self.note(COUNTED)
        elif is_set(flag):
            self.difficult.add(len(self.names) - 1)
            self.note(DIFFICULT)

    def place(self, index: int | None = None) -> str:
        """Say where an object is in its file, as in "line 3", or by default where the parser is."""
        return f"{self.unit} {self.position if index is None else self.positions[index]}"

    def note(self, what: str, place: str | None = None) -> None:
        """Record something that was mended or left out, by default where the parser is."""
        self.log.note(what, self.file or self.image, self.place() if place is None else place)

    def problem(self, cause: str, place: str = "") -> None:
        """Record a fault of the label file that stops the split."""
        self.log.problem(self.file or self.image, cause, place)


def is_set(flag: object) -> bool:
    """Tell whether a flag is on. Converters write "Unspecified" and "None" for one that is off."""
    return str(flag).strip().lower() in _SET_FLAGS


def number(value: Any, what: str = "a coordinate") -> float:
    """Convert a value to a finite float, or raise a `BadLabel` that calls it `what`."""
    if type(value) not in (str, int, float, Unquoted):
        raise BadLabel(f"{what} is missing" if value is None else f"{what} is not a number")
    try:
        result = float(value)
    except (ValueError, OverflowError):
        result = math.nan
    if not abs(result) < 1e9:
        raise BadLabel(f"{what} is {quoted(str(value))}, which is not a usable number")
    return result


def parse_size(width: object, height: object) -> tuple[float, float] | None:
    """Return an image's stated size, or None if it is unusable. It is only a cross-check, and tools leave it empty."""
    try:
        return number(width), number(height)
    except BadLabel:
        return None


def quoted(text: str) -> str:
    """Quote text for a message, and shorten it if it is long."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def clean_sample(path: str, annotation: Annotation, image: ImageInfo, class_ids: Mapping[str, int]) -> Sample:
    """Convert labels to pixels of the upright image, and mend or drop faulty objects, with a note for each.

    Objects are sorted by their coordinates, so that the order of a file's rows does not matter.

    Args:
        path: The image's path, relative to the dataset's root.
        annotation: The objects as their file states them.
        image: The image's real size, orientation and hash.
        class_ids: The class id of each name that the labels use. Any other name is already a problem.
    """
    must_turn = bool(annotation.names or annotation.regions) and _boxes_must_turn(annotation, image)

    def upright(points_xy: Sequence[float]) -> NDArray[np.float64]:
        points = np.array(points_xy, np.float64).reshape(-1, 2)
        if annotation.normalised:
            points *= image.width, image.height
        return _turn_upright(points, image) if must_turn else points

    boxes = upright(annotation.corners).reshape(-1, 4)
    if annotation.oriented:
        cleaned = _clean_rectangles(boxes, {at: upright(points) for at, points in annotation.outlines.items()}, image)
    else:
        cleaned = _clean_boxes(boxes, image, must_turn)
        if annotation.has_outlines:
            annotation.note(ENCLOSED, "" if annotation.unit == "line" else annotation.image.name)
    kept: dict[tuple[int, ...], tuple[bool, bool]] = {}  # The two flags, by each object's coordinates and class.
    for index, (coordinates, changes) in enumerate(cleaned):
        if coordinates:
            key = (*coordinates, class_ids.get(annotation.names[index], -1))
            flags = index in annotation.difficult, index in annotation.ignored
            if key in kept:
                changes, flags = [DUPLICATE], min(kept[key], flags)
            kept[key] = flags
        for change in changes:
            annotation.note(change, annotation.place(index))
    regions = []
    for kind, name, box in annotation.regions:
        if coordinates := next(_clean_boxes(upright(box).reshape(1, 4), image))[0]:
            class_id = None if name is None else class_ids.get(name, -1)
            regions.append(Region(kind, class_id, tuple(value / STEPS_PER_PIXEL for value in coordinates)))

    keys = sorted(kept)
    rows = np.array(keys, np.int64).reshape(-1, 13 if annotation.oriented else 5)
    pixels = (rows[:, :-1] / STEPS_PER_PIXEL).astype(np.float32)
    return Sample(
        path,
        image.width,
        image.height,
        np.ascontiguousarray(pixels[:, :4]),
        rows[:, -1].copy(),
        image.sha256,
        polygons=pixels[:, 4:].reshape(-1, 4, 2).copy() if annotation.oriented else None,
        difficult=flags_or_none([kept[key][0] for key in keys]),
        ignored=flags_or_none([kept[key][1] for key in keys]),
        regions=tuple(sorted(regions, key=lambda region: (region.box_xyxy, region.kind, region.class_id or 0))),
    )


def flags_or_none(flags: Sequence[bool] | NDArray[np.bool_]) -> NDArray[np.bool_] | None:
    """Return the flags as an array, or None if none is set."""
    return np.array(flags, bool) if any(flags) else None


def _clean_boxes(boxes_xyxy: NDArray[np.float64], image: ImageInfo, turned: bool = False) -> Iterator[Cleaned]:
    """Round each box, put its corners in order, and clip it to the image."""
    right, bottom = image.width * STEPS_PER_PIXEL, image.height * STEPS_PER_PIXEL
    for x1, y1, x2, y2 in np.rint(boxes_xyxy * STEPS_PER_PIXEL).astype(np.int64).tolist():
        changes = []
        if x1 > x2 or y1 > y2:
            x1, y1, x2, y2 = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
            changes += [] if turned else [SWAPPED]  # A turn swaps them too.
        if x1 < 0 or y1 < 0 or x2 > right or y2 > bottom:
            x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, right), min(y2, bottom)
            changes.append(CLIPPED)
        yield ((x1, y1, x2, y2), changes) if x1 < x2 and y1 < y2 else (None, [NO_AREA])


def _clean_rectangles(
    boxes_xyxy: NDArray[np.float64], outlines: Mapping[int, NDArray[np.float64]], image: ImageInfo
) -> Iterator[Cleaned]:
    """Fit a rotated rectangle to each object. It is not clipped at the border, which would change its angle."""
    rectangles = smallest_rectangles(
        [
            outlines[index] if index in outlines else np.reshape(box_corners(box), (4, 2))
            for index, box in enumerate(boxes_xyxy.tolist())
        ]
    )
    enclosing = np.concatenate([rectangles.min(axis=1), rectangles.max(axis=1)], axis=1) / STEPS_PER_PIXEL
    frame = 0, 0, image.width * STEPS_PER_PIXEL, image.height * STEPS_PER_PIXEL
    for index, (box, was_clipped) in enumerate(_clean_boxes(enclosing, image)):
        corners = rectangles[index].tolist()
        if box and polygon_area(clip_polygon(corners, frame) if was_clipped else corners):
            changes = ([OVERHANGING] if was_clipped else []) + ([] if index in outlines else [NO_ANGLE])
            yield (*box, *(value for corner in corners for value in corner)), changes
        else:
            yield None, [NO_AREA]


def _boxes_must_turn(annotation: Annotation, image: ImageInfo) -> bool:
    """Check the stated size, and tell from it whether the boxes were drawn before the EXIF rotation was applied."""
    stated = annotation.stated_size if annotation.stated_size and min(annotation.stated_size) > 0 else None
    size = image.width, image.height
    if image.orientation != 1:
        upright, stored = _is_close(stated, size), image.orientation >= 5 and _is_close(stated, size[::-1])
        # Ultralytics lays YOLO's fractions on the upright image.
        if not annotation.normalised and (image.orientation < 5 or upright == stored):
            annotation.log.problem(
                annotation.image,
                f"has EXIF orientation {image.orientation}, and its labels do not show whether they were drawn "
                "before or after turning it; save the image without the tag, and turned as it was seen when it was "
                "labelled (for upright: mogrify -auto-orient)",
            )
        annotation.log.note(TURNED, annotation.image)
        return stored
    if stated and stated != size:
        sizes = f"states {stated[0]:g} x {stated[1]:g} px, and {annotation.image.name} is {size[0]} x {size[1]}"
        if _is_close(stated, size):
            annotation.note(OTHER_SIZE, sizes)
        else:
            annotation.problem(f"{sizes}; if the image was resized or turned, its boxes must be too")
    return False


def _is_close(stated: tuple[float, float] | None, size: tuple[int, ...]) -> bool:
    return stated is not None and all(
        abs(a - b) <= max(_SIZE_TOLERANCE * b, _SIZE_TOLERANCE_PX) for a, b in zip(stated, size, strict=True)
    )


def _turn_upright(points: NDArray[np.float64], image: ImageInfo) -> NDArray[np.float64]:
    """Apply one of the orientations 5 to 8, which are a transposition followed by no flip, one or both."""
    y, x = points.T
    x = image.width - x if image.orientation in (6, 7) else x
    y = image.height - y if image.orientation in (7, 8) else y
    return np.stack([x, y], axis=1)
