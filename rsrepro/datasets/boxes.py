"""Clean one image's labels: convert them to pixels of the upright image, mend faulty objects, and sort them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.formats.annotation import Annotation
from rsrepro.datasets.geometry import STEPS_PER_PIXEL, box_corners, clip_polygon, polygon_area, smallest_rectangles
from rsrepro.datasets.images import ImageInfo
from rsrepro.datasets.record import Region, Sample
from rsrepro.datasets.validation import ValidationLog

SWAPPED = "boxes with swapped corners, put right"
CLIPPED = "boxes past the border, clipped"
OVERHANGING = "rotated boxes past the border, kept whole"
NO_ANGLE = "horizontal boxes among rotated ones, given the angle 0"
ENCLOSED = "files with rotated boxes or polygons, read as the boxes around them (--oriented keeps the angles)"
NO_AREA = "boxes with no area in the image, dropped"
DUPLICATE = "duplicate boxes, dropped"
OTHER_SIZE = "stated sizes a little off, real size used"
TURNED = "images turned upright by their EXIF tag, with their boxes"

_SIZE_TOLERANCE = 0.05  # Beyond this the image was probably resized after it was labelled.
_SIZE_TOLERANCE_PX = 4

# One cleaned object: its coordinates, and notes on what was changed. The coordinates are x1, y1, x2, y2 and then any
# corners, in steps of 1 / STEPS_PER_PIXEL px. They are None if the object has no area.
Cleaned = tuple[tuple[int, ...] | None, list[str]]


def clean_sample(
    path: str, annotation: Annotation, image: ImageInfo, class_ids: Mapping[str, int], log: ValidationLog
) -> Sample:
    """Make a `Sample` from one image's labels.

    Objects are sorted by position, so that the order of a file's rows does not matter.

    Args:
        path: The image's path, relative to the dataset's root.
        annotation: The objects as their file states them.
        image: The image's real size, orientation and hash.
        class_ids: The class id of each name that the labels use.
        log: Receives a note for each object that is mended or dropped.
    """
    kept: dict[tuple[int, ...], tuple[bool, bool]] = {}  # The two flags, by each object's coordinates and class.
    regions = []
    if annotation.file and (annotation.names or annotation.regions):
        turn = _is_in_stored_frame(annotation, image, log)

        def upright(points_xy: Sequence[float]) -> NDArray[np.float64]:
            points = np.array(points_xy, np.float64).reshape(-1, 2)
            if annotation.normalised:
                points *= image.width, image.height
            return _turn_upright(points, image) if turn else points

        boxes = upright(annotation.corners).reshape(-1, 4)
        if annotation.oriented:
            outlines = [
                upright(annotation.outlines[index]) if index in annotation.outlines else None
                for index in range(len(boxes))
            ]
            cleaned = _clean_rectangles(boxes, outlines, image)
        else:
            cleaned = _clean_boxes(boxes, image, turn)
            if annotation.has_outlines:
                log.note(ENCLOSED, annotation.file, annotation.image.name if annotation.unit != "line" else "")
        for index, (numbers, changes) in enumerate(cleaned):
            if numbers:
                key = (*numbers, class_ids.get(annotation.names[index], -1))  # An unknown name is already a problem.
                flags = index in annotation.difficult, index in annotation.ignored
                if key in kept:
                    changes, flags = [DUPLICATE], min(kept[key], flags)
                kept[key] = flags
            for change in changes:
                log.note(change, annotation.file, annotation.place(index))
        for kind, name, box in annotation.regions:
            if numbers := next(_clean_boxes(upright(box).reshape(1, 4), image, turn))[0]:
                class_id = None if name is None else class_ids.get(name, -1)
                regions.append(Region(kind, class_id, tuple(value / STEPS_PER_PIXEL for value in numbers)))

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
        difficult=flags_or_none([kept[key][0] for key in keys]) if annotation.difficult else None,
        ignored=flags_or_none([kept[key][1] for key in keys]) if annotation.ignored else None,
        regions=tuple(sorted(regions, key=lambda region: (region.box_xyxy, region.kind, region.class_id or 0))),
    )


def flags_or_none(flags: Sequence[bool] | NDArray[np.bool_]) -> NDArray[np.bool_] | None:
    """Return the flags as an array, or None if none is set."""
    return np.array(flags, bool) if any(flags) else None


def _clean_boxes(boxes_xyxy: NDArray[np.float64], image: ImageInfo, turned: bool = False) -> Iterator[Cleaned]:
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
    boxes_xyxy: NDArray[np.float64], outlines: Sequence[NDArray[np.float64] | None], image: ImageInfo
) -> Iterator[Cleaned]:
    """Fit a rotated rectangle to each object. It is not clipped at the border, which would change its angle."""
    rectangles = smallest_rectangles(
        [
            np.reshape(box_corners(box), (4, 2)) if outline is None else outline
            for box, outline in zip(boxes_xyxy.tolist(), outlines, strict=True)
        ]
    )
    enclosing = np.concatenate([rectangles.min(axis=1), rectangles.max(axis=1)], axis=1) / STEPS_PER_PIXEL
    frame = 0, 0, image.width * STEPS_PER_PIXEL, image.height * STEPS_PER_PIXEL
    for corners, outline, (box, changes) in zip(
        rectangles.tolist(), outlines, _clean_boxes(enclosing, image), strict=True
    ):
        if box and polygon_area(clip_polygon(corners, frame) if changes else corners):
            changes = [OVERHANGING] * bool(changes) + [NO_ANGLE] * (outline is None)
            yield (*box, *(value for corner in corners for value in corner)), changes
        else:
            yield None, [NO_AREA]


def _is_in_stored_frame(annotation: Annotation, image: ImageInfo, log: ValidationLog) -> bool:
    """Check the stated size, and tell from it whether the boxes were drawn before the EXIF rotation was applied."""
    assert annotation.file
    stated = annotation.stated_size if annotation.stated_size and min(annotation.stated_size) > 0 else None
    size = image.width, image.height
    if image.orientation != 1:
        upright, stored = _is_close(stated, size), image.orientation >= 5 and _is_close(stated, size[::-1])
        if image.orientation < 5 or upright == stored:
            log.problem(
                annotation.image,
                f"has EXIF orientation {image.orientation}, and its labels do not show whether they were drawn "
                "before or after turning it; remove the tag, or save the image as it was seen when it was labelled",
            )
        log.note(TURNED, annotation.image)
        return stored
    if stated and stated != size:
        sizes = f"states {stated[0]:g} x {stated[1]:g} px, and {annotation.image.name} is {size[0]} x {size[1]}"
        if _is_close(stated, size):
            log.note(OTHER_SIZE, annotation.file, sizes)
        else:
            log.problem(annotation.file, f"{sizes}; if the image was resized or turned, its boxes must be too")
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
