"""Measure, move, fit and clip boxes and polygons. Points are x and y in pixels, with y downwards.

A horizontal box is x1, y1, x2, y2. An oriented box is its centre's x and y, its width, its height, and an angle in
radians that turns the width from the x axis towards the y axis, as in Ultralytics.

`Geometry` works on arrays of boxes, for training and scoring. The functions after it work on the shapes in label files.
Their results go into a split's id, so even their rounding must not change.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rsrepro.datasets.record import STEPS_PER_PIXEL, Sample

Overlap = Callable[[NDArray, NDArray], NDArray[np.float64]]
"""A measure of overlap between 0 and 1, such as `Geometry.iou`."""

_UNIT_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2
_ROUNDING_STEPS = 3  # How far from a true rectangle rounding can leave a corner.


class Geometry(ABC):
    """The operations on one kind of box. `HORIZONTAL` and `ORIENTED` are the only instances.

    Methods take arrays with a box in each row. Those that take two arrays compare them row by row.
    """

    columns: int

    @abstractmethod
    def corners(self, boxes: NDArray) -> NDArray:
        """Return each box's corners as (n, 4, 2), clockwise on screen."""

    @abstractmethod
    def from_corners(self, corners: NDArray) -> NDArray[np.float32]:
        """Return the boxes of (n, 4, 2) rectangles, whose corners are in order."""

    @abstractmethod
    def enclosing(self, points_xy: NDArray) -> NDArray:
        """Return the smallest box around any (n, 2) points."""

    @abstractmethod
    def bounds(self, boxes: NDArray) -> NDArray:
        """Return the enclosing horizontal boxes."""

    @abstractmethod
    def areas(self, boxes: NDArray) -> NDArray[np.float64]: ...

    @abstractmethod
    def intersections(self, first: NDArray, second: NDArray) -> NDArray[np.float64]:
        """Return the area that each pair shares."""

    @abstractmethod
    def shifted(self, boxes: NDArray, offset_xy: ArrayLike) -> NDArray[np.float32]:
        """Move the boxes by one offset, or by one for each."""

    @abstractmethod
    def scaled(self, boxes: NDArray, gain_xy: ArrayLike, *, inverse: bool = False) -> NDArray[np.float32]:
        """Return the boxes in an image that is stretched by `gain_xy`, or undo that."""

    @abstractmethod
    def clipped(self, boxes: NDArray, size_wh: ArrayLike) -> NDArray[np.float32]:
        """Clip horizontal boxes to the image. Oriented ones stay whole."""

    def iou(self, first: NDArray, second: NDArray) -> NDArray[np.float64]:
        shared = self.intersections(first, second)
        return shared / np.maximum(self.areas(first) + self.areas(second) - shared, 1e-30)

    def ultralytics_iou(self, first: NDArray, second: NDArray) -> NDArray[np.float64]:
        """Measure overlap as Ultralytics' validator does for this kind of box."""
        return self.iou(first, second)

    def share_inside(self, first: NDArray, second: NDArray) -> NDArray[np.float64]:
        """Return the share of each first box that lies inside the second."""
        return self.intersections(first, second) / np.maximum(self.areas(first), 1e-30)


class Horizontal(Geometry):
    columns = 4

    def corners(self, boxes: NDArray) -> NDArray:
        return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]

    def from_corners(self, corners: NDArray) -> NDArray[np.float32]:
        return np.concatenate([corners.min(1), corners.max(1)], 1, dtype=np.float32)

    def enclosing(self, points_xy: NDArray) -> NDArray:
        return np.concatenate([points_xy.min(0), points_xy.max(0)])

    def bounds(self, boxes: NDArray) -> NDArray:
        return boxes

    def areas(self, boxes: NDArray) -> NDArray[np.float64]:
        x1, y1, x2, y2 = _columns(boxes)
        return (x2 - x1) * (y2 - y1)

    def intersections(self, first: NDArray, second: NDArray) -> NDArray[np.float64]:
        first, second = _columns(first), _columns(second)
        width, height = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(min=0)
        return width * height

    def shifted(self, boxes: NDArray, offset_xy: ArrayLike) -> NDArray[np.float32]:
        return boxes + _twice(offset_xy)

    def scaled(self, boxes: NDArray, gain_xy: ArrayLike, *, inverse: bool = False) -> NDArray[np.float32]:
        return boxes / _twice(gain_xy) if inverse else boxes * _twice(gain_xy)

    def clipped(self, boxes: NDArray, size_wh: ArrayLike) -> NDArray[np.float32]:
        return np.minimum(np.maximum(boxes, 0), _twice(size_wh))


class Oriented(Geometry):
    columns = 5

    def corners(self, boxes: NDArray) -> NDArray:
        x, y, width, height, angle = _columns(boxes)[..., None]
        along, across = width * _UNIT_SQUARE[:, 0], height * _UNIT_SQUARE[:, 1]
        cos, sin = np.cos(angle), np.sin(angle)
        return np.stack([x + along * cos - across * sin, y + along * sin + across * cos], -1)

    def from_corners(self, corners: NDArray) -> NDArray[np.float32]:
        """Follow Ultralytics in calling the longer side the width, with its angle from −π/4 to 3π/4."""
        a, b, c, d = corners.astype(np.float64).transpose(1, 0, 2)
        sides = np.stack([b - a + c - d, c - b + d - a], 1) / 2
        lengths = np.hypot(sides[..., 0], sides[..., 1])
        dx, dy = sides[np.arange(len(sides)), lengths.argmax(1)].T
        angle = (np.arctan2(dy, dx) + np.pi / 4) % np.pi - np.pi / 4
        return np.column_stack([(a + b + c + d) / 4, lengths.max(1), lengths.min(1), angle]).astype(np.float32)

    def enclosing(self, points_xy: NDArray) -> NDArray:
        import cv2

        centre, size, degrees = cv2.minAreaRect(points_xy.astype(np.float32))
        return np.array([*centre, *size, np.radians(degrees)])

    def bounds(self, boxes: NDArray) -> NDArray:
        x, y, width, height, angle = boxes.T
        cos, sin, width, height = np.abs([np.cos(angle), np.sin(angle), width, height])
        dx, dy = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
        return np.column_stack([x - dx, y - dy, x + dx, y + dy])

    def areas(self, boxes: NDArray) -> NDArray[np.float64]:
        return np.abs(boxes[:, 2].astype(np.float64) * boxes[:, 3])

    def intersections(self, first: NDArray, second: NDArray) -> NDArray[np.float64]:
        """Return the exact shared area.

        In the second box's own frame, clamping a point's x and y moves it to the nearest point of that box. The first
        box's outline, so clamped, encloses the shared area, which is then ∮ x dy by Green's theorem. Unlike clipping
        polygons, this has no special case for edges that touch or coincide.
        """
        (x1, y1, width1, height1, angle1), (x2, y2, width2, height2, angle2) = _columns(first), _columns(second)
        cos, sin, dx, dy = np.cos(angle2), np.sin(angle2), x1 - x2, y1 - y2
        seen = np.column_stack([dx * cos + dy * sin, dy * cos - dx * sin, width1, height1, angle1 - angle2])
        x, y = self.corners(seen).T
        x_limit, y_limit = np.abs(width2) / 2, np.abs(height2) / 2
        # Each edge counts only while its y is within the limits.
        ends_y = np.clip([y, np.roll(y, -1, 0)], -y_limit, y_limit)
        ends_x = x + _share(ends_y - y, np.roll(y, -1, 0) - y) * (np.roll(x, -1, 0) - x)
        low, high = ends_x.min(0), ends_x.max(0)
        left, right = _share(-x_limit - low, high - low), _share(high - x_limit, high - low)
        mean_x = (right - left) * x_limit + (1 - left - right) * ends_x.clip(-x_limit, x_limit).mean(0)
        return np.abs((mean_x * (ends_y[1] - ends_y[0])).sum(0))

    def ultralytics_iou(self, first: NDArray, second: NDArray) -> NDArray[np.float64]:
        """Return ProbIoU (arXiv 2106.06072): 1 minus the Hellinger distance of Gaussians with the boxes' moments."""
        eps = 1e-7  # Placed as in Ultralytics.
        dx, dy = _columns(first)[:2] - _columns(second)[:2]
        xx, yy, xy = _covariances(first) + _covariances(second)
        determinant = xx * yy - xy**2
        distance = (xx * dy**2 + yy * dx**2 - 2 * xy * dx * dy) / (4 * (determinant + eps))
        distance += np.log(determinant.clip(min=0) / (self.areas(first) * self.areas(second) / 36 + eps) + eps) / 2
        return 1 - np.sqrt(1 - np.exp(-distance.clip(eps, 100)) + eps)

    def shifted(self, boxes: NDArray, offset_xy: ArrayLike) -> NDArray[np.float32]:
        return np.concatenate([boxes[:, :2] + np.asarray(offset_xy), boxes[:, 2:]], 1, dtype=np.float32)

    def scaled(self, boxes: NDArray, gain_xy: ArrayLike, *, inverse: bool = False) -> NDArray[np.float32]:
        """Stretch each side by its own direction's gain. The gains should be nearly equal, as after a resize."""
        gain_x, gain_y = np.asarray(gain_xy, np.float64) ** (-1 if inverse else 1)
        x, y, width, height, angle = _columns(boxes)
        cos, sin = np.cos(angle), np.sin(angle)
        sides = width * np.hypot(gain_x * cos, gain_y * sin), height * np.hypot(gain_x * sin, gain_y * cos)
        turned = np.arctan2(gain_y * sin, gain_x * cos)
        return np.column_stack([x * gain_x, y * gain_y, *sides, turned]).astype(np.float32)

    def clipped(self, boxes: NDArray, size_wh: ArrayLike) -> NDArray[np.float32]:
        """Leave the boxes whole, since a cut one is no rectangle. Labels are not cut either."""
        return boxes


HORIZONTAL, ORIENTED = Horizontal(), Oriented()


def geometry_of(boxes: NDArray) -> Geometry:
    """Tell the kind of box from the number of columns."""
    return {HORIZONTAL.columns: HORIZONTAL, ORIENTED.columns: ORIENTED}[boxes.shape[-1]]


def boxes_of(samples: Sequence[Sample]) -> NDArray[np.float32]:
    """Return all the samples' boxes in order: oriented if the samples have polygons, and horizontal otherwise."""
    if polygons := [sample.polygons for sample in samples if sample.polygons is not None]:
        return ORIENTED.from_corners(np.concatenate(polygons))
    return np.concatenate([sample.boxes_xyxy for sample in samples])


def enclosing_box(points_xy: Sequence[float]) -> tuple[float, float, float, float]:
    """Return x1, y1, x2, y2 of the box around a flat list of x and y values."""
    xs, ys = points_xy[0::2], points_xy[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def box_from_centre(x: float, y: float, width: float, height: float) -> tuple[float, float, float, float]:
    """Return x1, y1, x2, y2 of the box with this centre and size."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def box_corners(box_xyxy: Sequence[float], angle: float = 0) -> list[float]:
    """Return x1, y1 ... x4, y4 of a box turned about its centre by `angle`, in radians and clockwise on screen."""
    x1, y1, x2, y2 = box_xyxy
    cx, cy, cos, sin = (x1 + x2) / 2, (y1 + y2) / 2, math.cos(angle), math.sin(angle)
    offsets = [(x - cx, y - cy) for x, y in ((x1, y1), (x2, y1), (x2, y2), (x1, y2))]
    return [value for dx, dy in offsets for value in (cx + dx * cos - dy * sin, cy + dx * sin + dy * cos)]


def smallest_rectangles(outlines: Sequence[NDArray[np.float64]]) -> NDArray[np.int64]:
    """Fit the rectangle of least area around each (k, 2) outline, as Ultralytics does with `cv2.minAreaRect`.

    That function works in float32 and has changed between releases, and these corners go into a split's id.

    Returns:
        The (n, 4, 2) corners in steps of `STEPS_PER_PIXEL`, clockwise on screen from the leftmost.
    """
    import cv2  # Reports use this module, and need not wait for OpenCV.

    points = [np.rint(outline * STEPS_PER_PIXEL) for outline in outlines]
    corners = np.zeros((len(points), 4, 2))
    if quads := [index for index, outline in enumerate(points) if len(outline) == 4]:
        stated = np.array([sorted(points[index].tolist()) for index in quads])  # Sorted, so that ties fall alike.
        fitted = _fit(stated)
        # What is a rectangle already stays as it is, so that an exported copy gives the same split.
        distances = np.linalg.norm(fitted[:, :, None] - stated[:, None], axis=3)
        nearest = np.take_along_axis(stated, distances.argmin(axis=2)[..., None], axis=1)
        corners[quads] = np.where(
            (distances.min(axis=2) <= _ROUNDING_STEPS).all(axis=1)[:, None, None], nearest, fitted
        )
    for index, outline in enumerate(points):
        if len(outline) != 4:
            corners[index] = _fit(cv2.convexHull(outline.astype(np.float32)).reshape(1, -1, 2).astype(np.float64))[0]
    corners = np.rint(corners)
    first = np.lexsort((corners[..., 1], corners[..., 0]))[:, :1]
    return np.take_along_axis(corners, ((first + np.arange(4)) % 4)[..., None], axis=1).astype(np.int64)


def clip_polygon(polygon: Sequence[Sequence[float]], window_xyxy: Sequence[float]) -> list[tuple[float, float]]:
    """Return the corners of the part of a convex polygon that lies in a window, by Sutherland and Hodgman's method."""
    points = [(x, y) for x, y in polygon]
    for axis, inwards, limit in zip((0, 1, 0, 1), (1, 1, -1, -1), window_xyxy, strict=True):
        edges, points = zip(points, points[1:] + points[:1], strict=True), []
        for start, end in edges:
            start_depth, end_depth = (start[axis] - limit) * inwards, (end[axis] - limit) * inwards
            if start_depth >= 0:
                points.append(start)
            if start_depth * end_depth < 0:
                share = start_depth / (start_depth - end_depth)
                points.append((start[0] + share * (end[0] - start[0]), start[1] + share * (end[1] - start[1])))
    return points


def polygon_area(polygon: Sequence[Sequence[float]]) -> float:
    """Return the area inside corners that are in order, by the shoelace formula."""
    return abs(sum(polygon[i - 1][0] * y - x * polygon[i - 1][1] for i, (x, y) in enumerate(polygon))) / 2


def _columns(boxes: NDArray) -> NDArray[np.float64]:
    return np.ascontiguousarray(boxes.T, np.float64)


def _twice(xy: ArrayLike) -> NDArray[np.float32]:
    return np.concatenate([xy, xy], -1, dtype=np.float32)


def _share(part: NDArray, whole: NDArray) -> NDArray[np.float64]:
    """Divide, within 0 to 1. The share of nothing is 0."""
    return (part / np.where(whole == 0, np.inf, whole)).clip(0, 1)


def _covariances(boxes: NDArray) -> NDArray[np.float64]:
    """Return the xx, yy and xy moments of a uniform density over each oriented box."""
    _, _, width, height, angle = _columns(boxes)
    along, across, cos, sin = width**2 / 12, height**2 / 12, np.cos(angle), np.sin(angle)
    return np.array([along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin])


def _fit(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Fit rectangles around (n, k, 2) points: convex hulls in order, or four points in any order."""
    # The best rectangle has a side on an edge of the hull. Of four points, these pairs are all the pairs.
    edges = np.concatenate([np.roll(points, -step, axis=1) - points for step in (1, 2)], axis=1)
    edges[~edges.any(axis=2)] = (1, 0)
    along = edges / np.sqrt((edges**2).sum(axis=2, keepdims=True))
    axes = np.stack([along, along[..., ::-1] * (-1, 1)], axis=2)  # (n, edge, axis, xy)
    projected = (axes[:, :, :, None] * points[:, None, None]).sum(axis=4)  # (n, edge, axis, point)
    low, high = projected.min(axis=3), projected.max(axis=3)
    best = np.arange(len(points)), (high - low).prod(axis=2).argmin(axis=1)
    is_high = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], bool)
    return (np.where(is_high, high[best][:, None], low[best][:, None])[..., None] * axes[best][:, None]).sum(axis=2)
