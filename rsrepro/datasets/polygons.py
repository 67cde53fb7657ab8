"""Rotate, fit, clip and measure the shapes in labels. Points are x and y in pixels, with y downwards."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.record import STEPS_PER_PIXEL

_ROUNDING_STEPS = 3  # How far from a true rectangle rounding can leave a corner.


def enclosing_box(points_xy: Sequence[float]) -> tuple[float, float, float, float]:
    """Return x1, y1, x2, y2 of the box around a flat list of x and y values."""
    xs, ys = points_xy[0::2], points_xy[1::2]
    return min(xs), min(ys), max(xs), max(ys)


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
    return abs(sum(polygon[i - 1][0] * y - x * polygon[i - 1][1] for i, (x, y) in enumerate(polygon))) / 2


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
