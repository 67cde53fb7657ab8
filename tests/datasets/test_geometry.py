import math
from itertools import product

import cv2
import numpy as np
import pytest
import shapely
import torch

from rsrepro.datasets.geometry import ORIENTED, box_corners, clip_polygon, polygon_area, smallest_rectangles
from rsrepro.models._ultralytics import metrics as stock_metrics
from tests.metrics.simulated import rotated


def shapely_iou(first, second):
    """On a fine grid, without which shapely can lose the intersection of edges that nearly coincide."""
    first, second = (shapely.polygons(ORIENTED.corners(boxes)) for boxes in (first, second))
    shared = shapely.area(shapely.intersection(first, second, grid_size=1e-10))
    return shared / (shapely.area(first) + shapely.area(second) - shared)


def test_polygon_iou_equals_shapely():
    first, second = rotated(0, 2000), rotated(1, 2000)
    expected = shapely_iou(first, second)
    assert (expected == 0).sum() > 100 and (expected > 0.2).sum() > 50
    assert ORIENTED.iou(first, second) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("angle", [0, np.pi / 2, np.pi / 4, 1e-9, 0.3])
def test_polygon_iou_of_boxes_that_touch_coincide_or_nest(angle):
    cos, sin = np.cos(angle), np.sin(angle)
    cases = product([0, 5, 10, 20], [0, 5, 10], [10, 20], [0, 10, 20], [0, np.pi / 2, np.pi, 1e-12])
    others = np.array([(9e3 + x * cos - y * sin, x * sin + y * cos, w, h, angle + a) for x, y, w, h, a in cases])
    box = np.tile([9e3, 0, 20, 10, angle], (len(others), 1))
    for first, second in ((box, others), (others, box)):
        assert ORIENTED.iou(first, second) == pytest.approx(shapely_iou(first, second), abs=1e-8)


def test_probiou_and_the_angle_convention_equal_ultralytics():
    from ultralytics.utils import ops

    first, second = rotated(0, 500), rotated(1, 500)
    expected = stock_metrics.probiou(torch.tensor(first), torch.tensor(second))[:, 0]
    assert ORIENTED.ultralytics_iou(first, second) == pytest.approx(expected.numpy(), abs=1e-9)
    corners = ops.xywhr2xyxyxyxy(first)
    assert ORIENTED.from_corners(corners) == pytest.approx(ops.xyxyxyxy2xywhr(corners), abs=2e-3)
    assert ORIENTED.corners(first) == pytest.approx(corners[:, [2, 1, 0, 3]])


def test_scaling_moves_an_oriented_box_with_its_corners():
    boxes, gain = rotated(0, 100), (0.5, 0.501)
    scaled = ORIENTED.scaled(boxes, gain)
    assert ORIENTED.corners(scaled) == pytest.approx(ORIENTED.corners(boxes) * gain, abs=0.2)
    assert ORIENTED.iou(ORIENTED.scaled(scaled, gain, inverse=True), boxes) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("points", [3, 4, 12])
def test_rectangles_are_as_small_as_opencvs_and_stay_when_fitted_again(points):
    outlines = np.random.default_rng(points).uniform(0, 300, (200, points, 2))
    fitted = smallest_rectangles(list(outlines)) / 100
    for outline, corners in zip(outlines, fitted, strict=True):
        rectangle = shapely.Polygon(corners)
        assert rectangle.buffer(0.03).contains(shapely.MultiPoint(outline))
        assert rectangle.area == pytest.approx(math.prod(cv2.minAreaRect(outline.astype(np.float32))[1]), abs=12)
        assert rectangle.exterior.is_ccw  # With y downwards, that is clockwise.
    assert np.array_equal(smallest_rectangles([np.roll(corners, 1, axis=0) for corners in fitted]) / 100, fitted)


def test_clipped_areas_equal_shapelys():
    for x, y, width, height, angle in np.random.default_rng(0).integers(1, 30, (300, 5)).tolist():
        corners = np.reshape(box_corners((x, y, x + width, y + height), angle % 4), (4, 2)).tolist()
        expected = shapely.Polygon(corners).intersection(shapely.box(10, 10, 30, 25)).area
        assert polygon_area(clip_polygon(corners, (10, 10, 30, 25))) == pytest.approx(expected, abs=1e-9)
