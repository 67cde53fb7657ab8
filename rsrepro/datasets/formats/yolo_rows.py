"""Parse YOLO's label files, whose rows are boxes, polygons or poses."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.annotation import Annotation, number, quoted
from rsrepro.datasets.files import BadLabel, ReadLog, label_text, rows_of
from rsrepro.datasets.formats.text_labels import class_name
from rsrepro.datasets.geometry import box_from_centre

KEYPOINTS = "files with keypoints, of which only the boxes are read"

_NEEDS_KPT_SHAPE = 'has keypoints, so the dataset needs a YAML with "kpt_shape" (give [0, 0] if they are polygons)'
_POLYGONS_SAMPLED = 500
_OVERHANG = 0.5  # Further outside the image than this, the values are not fractions at all.
_MARGIN = 0.1  # Keypoints may lie this share of their box's size outside it.


class YoloRows:
    """The parser of one dataset's label files.

    Args:
        classes_of: Gives the class names for a folder of label files.
        keypoint_values: How many numbers follow a box, as `kpt_shape` states it. Without that key it is None.
    """

    def __init__(self, classes_of: Callable[[Path], Sequence[str]], keypoint_values: int | None) -> None:
        self._classes_of, self._keypoint_values = classes_of, keypoint_values
        self._polygons: list[tuple[Path, list[float]]] = []  # The first ones that might be poses, with their files.

    def parse(self, content: bytes, annotation: Annotation) -> None:
        """Add rows of `class cx cy width height` with any keypoints, or rows of polygons."""
        assert annotation.file
        classes, annotation.normalised = self._classes_of(annotation.file.parent), True
        for line, row in rows_of(label_text(content)):
            with annotation.at(line):
                values, name = self._coordinates(row), class_name(row.split()[0], classes, first=0)
                if len(values) == 4:
                    annotation.add(name, box_from_centre(*values))
                else:
                    annotation.add_outline(name, values)
                    if self._keypoint_values is None and len(self._polygons) < _POLYGONS_SAMPLED:
                        self._polygons.append((annotation.file, values))
        if self._keypoint_values and annotation.names:
            annotation.note(KEYPOINTS, place="")

    def refuse_poses(self, log: ReadLog) -> None:
        """Record a problem if the rows that were read as polygons are poses. One row alone cannot show that."""
        if _are_poses([values for _, values in self._polygons]):
            log.problem(self._polygons[0][0], _NEEDS_KPT_SHAPE)

    def _coordinates(self, row: str) -> list[float]:
        fields, keypoint_values = row.split()[1:], self._keypoint_values
        if keypoint_values and len(fields) not in (4, 4 + keypoint_values):
            raise BadLabel(f'"kpt_shape" asks for a class, a box and {keypoint_values} more values: {quoted(row)}')
        values = [number(value) for value in (fields[:4] if keypoint_values else fields)]
        visibilities = set(values[6::3])  # In a pose, each keypoint's third value is 0, 1 or 2.
        if keypoint_values is None and len(values) % 3 == 1 and 2 in visibilities and visibilities <= {0, 1, 2}:
            raise BadLabel(_NEEDS_KPT_SHAPE)
        if len(values) < 4 or len(values) % 2:
            raise BadLabel(f"expected class, x, y, width, height (or a polygon) and found {quoted(row)}")
        if any(abs(value) > 1 + _OVERHANG for value in values):
            raise BadLabel(f"YOLO coordinates are fractions of the image, and these are not: {quoted(row)}")
        return values


def _are_poses(rows: Sequence[Sequence[float]]) -> bool:
    """Tell whether rows of six or more values are boxes with keypoints.

    All poses have the same length, and nearly all begin with a box that is inside the image and holds their points.
    Some polygons pass that test too. But a pose that is read as a polygon often has edges that cross, or a second
    corner, really its box's size, that lies far from the others.
    """
    if len(set(map(len, rows))) != 1:
        return False
    values = np.array(rows)
    centres, sizes = values[:, None, :2], values[:, None, 2:4]

    def in_box(points: NDArray) -> NDArray[np.bool_]:
        return (abs(points - centres) <= sizes * (0.5 + _MARGIN)).all(axis=2)

    in_image = (abs(centres - 0.5) + sizes / 2 <= 0.52).all(axis=(1, 2))
    for step in (2, 3):  # A keypoint may have a visibility.
        if (values.shape[1] - 4) % step == 0:
            points = values[:, 4:].reshape(len(rows), -1, step)[..., :2]
            held = in_box(points) | (points <= 0).all(axis=2)  # A hidden one is at 0 or -1.
            if np.mean(in_image & (held.mean(axis=1) >= 0.75)) >= 0.9:
                odd = ~in_box(sizes)[:, 0] | [_crosses_itself(row.reshape(-1, 2)) for row in values]
                return bool(odd.mean() >= 0.25)
    return False


def _crosses_itself(corners: NDArray) -> bool:
    points = corners[:200] @ np.array([1, 1j])  # The first edges are enough, and the work is quadratic.
    edges = np.roll(points, -1) - points
    # For each edge, the side of it on which each corner lies.
    sides = np.sign(((points - points[:, None]) * edges[:, None].conj()).imag.round(12))
    parts_ends = sides * np.roll(sides, -1, axis=1) < 0
    return bool((parts_ends & parts_ends.T).any())
