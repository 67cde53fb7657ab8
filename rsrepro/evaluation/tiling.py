"""Lay tiles over a large image, and join the tiles' detections so that each object is reported once."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rsrepro.datasets.geometry import HORIZONTAL, geometry_of
from rsrepro.metrics.detections import Boxes
from rsrepro.metrics.matching import find_pairs

OVERLAP = 0.2  # The least share of a tile's side that its neighbour sees too.
EDGE = 0.01  # A box this close to a tile's inner edge, as a share of the side, counts as cut.
SAME_OBJECT_IOU = 0.5


def tile_windows(width: int, height: int, tile_px: int) -> NDArray[np.int64]:
    """Cover an image with evenly spaced, overlapping windows, as xyxy. One is enough if the image fits."""

    def starts(side: int) -> NDArray[np.int64]:
        spare = max(side - tile_px, 0)
        return np.linspace(0, spare, math.ceil(spare / (tile_px * (1 - OVERLAP))) + 1).round().astype(np.int64)

    corners = product(starts(height), starts(width))
    return np.array([(x, y, min(x + tile_px, width), min(y + tile_px, height)) for y, x in corners])


def join_tiles(windows: NDArray[np.int64], found: Sequence[NDArray]) -> NDArray:
    """Join each window's rows of box, confidence and class into the image's, most confident first.

    Plain NMS would keep the fragments that tile edges cut off, as they overlap the whole object too little. Instead,
    two tiles' boxes are one object if they agree on the part of the image that both tiles show. The tile with the most
    room around the object reports it, and the pieces of an object that no tile shows whole are united.
    """
    geometry = geometry_of(found[0][:, :-2])
    # The image's own border cuts nothing.
    at_border = windows == (0, 0, *windows[:, 2:].max(0))
    inner_edges = np.where(at_border, (-np.inf, -np.inf, np.inf, np.inf), windows)
    edge_px = EDGE * (windows[0, 2:] - windows[0, :2]).max()
    neighbours = [np.flatnonzero(HORIZONTAL.intersections(windows, window[None])) for window in windows]

    tiles, clearances = [], []
    for index, rows in enumerate(found):
        boxes = geometry.shifted(rows[:, :-2], windows[index, :2])
        clearance = _clearances(geometry.bounds(boxes), inner_edges[index][None])[:, 0]
        seen_whole = (_clearances(geometry.bounds(boxes), inner_edges[neighbours[index]]) >= edge_px).any(1)
        kept = (clearance >= edge_px) | ~seen_whole  # A fragment gives way to a neighbour that sees past the cut.
        tiles.append(np.column_stack([boxes, rows[:, -2:]])[kept])
        clearances.append(clearance[kept])

    offsets = np.cumsum([0, *map(len, tiles)])
    pairs = [
        _same_objects(tiles[first], tiles[second], windows[[first, second]]) + offsets[[first, second]]
        for first, others in enumerate(neighbours)
        for second in others[others > first]
    ]
    return _one_row_each(np.concatenate(tiles), np.concatenate(clearances), pairs, edge_px)


def _one_row_each(rows: NDArray, clearance: NDArray, pairs: list[NDArray], edge_px: float) -> NDArray:
    """Keep each object's row that is farthest from a tile's edge, or unite its rows if all of them are cut."""
    links = np.concatenate([np.empty((0, 2), int), *pairs]).T
    _, objects = connected_components(coo_array((np.ones(links.shape[1]), tuple(links)), (len(rows),) * 2), False)
    roomiest_first = np.argsort(-clearance, kind="stable")
    chosen = roomiest_first[np.unique(objects[roomiest_first], return_index=True)[1]]
    joined, geometry = rows[chosen], geometry_of(rows[:, :-2])
    for number in np.flatnonzero((clearance[chosen] < edge_px) & (np.bincount(objects) > 1)):
        pieces = rows[objects == number]
        joined[number, :-2] = geometry.enclosing(geometry.corners(pieces[:, :-2]).reshape(-1, 2))
        joined[number, -2] = pieces[:, -2].max()
    return joined[np.argsort(-joined[:, -2], kind="stable")]


def _same_objects(first: NDArray, second: NDArray, windows: NDArray) -> NDArray:
    """Return the pairs of row numbers that are each other's best match where the two windows overlap."""
    geometry = geometry_of(first[:, :-2])
    shared = np.concatenate([windows[:, :2].max(0), windows[:, 2:].min(0)])
    window = geometry.from_corners(HORIZONTAL.corners(shared[None]))

    def iou_in_window(left: NDArray, right: NDArray) -> NDArray:
        common = geometry.intersections(left, right)
        inside = sum(geometry.intersections(boxes, window.repeat(len(boxes), 0)) for boxes in (left, right))
        return common / np.maximum(inside - common, np.maximum(common, 1e-9))

    left, right = (Boxes(np.zeros(len(rows), int), rows[:, -1].astype(int), rows[:, :-2]) for rows in (first, second))
    pairs = find_pairs(left, right, SAME_OBJECT_IOU, overlap=iou_in_window)
    numbers = np.column_stack([pairs.detection, pairs.label])[np.argsort(-pairs.iou, kind="stable")]
    best_of_first, best_of_second = (np.unique(side, return_index=True)[1] for side in numbers.T)
    return numbers[np.intersect1d(best_of_first, best_of_second)]


def _clearances(boxes_xyxy: NDArray, edges: NDArray) -> NDArray:
    """Return each box's distance to the nearest edge of each window. It is negative where the box sticks out."""
    return ((boxes_xyxy[:, None] - edges) * (1, 1, -1, -1)).min(2)
