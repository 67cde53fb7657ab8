"""Cut large images into overlapping tiles. The papers do not say how they did, so the sizes are assumed."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

from rsrepro.datasets.annotation import flags_or_none
from rsrepro.datasets.files import map_in_threads
from rsrepro.datasets.geometry import (
    HORIZONTAL,
    clip_polygon,
    enclosing_box,
    polygon_area,
    smallest_rectangles,
)
from rsrepro.datasets.images import encode_png, pixel_budget, read_image
from rsrepro.datasets.record import STEPS_PER_PIXEL, Pixels, Region, Sample
from rsrepro.files import file_sha256, write_atomically
from rsrepro.records import digest
from rsrepro.utils import OnProgress

TILE_PX = 1024
OVERLAP_PX = 200
MIN_VISIBLE = 0.7  # The share of an object that a tile must hold, as in Ultralytics and DOTA's devkit.

Window = tuple[int, int, int, int]  # A tile's x1, y1, x2, y2 in its source image.


def source_stem(path: str) -> str:
    """Return the stem of a tile's source image, as DOTA's tools and we name tiles: P0001 for P0001__824___0.png."""
    return PurePosixPath(path).stem.partition("__")[0]


def write_tiles(
    sources: Sequence[Sample], root: Path, folder: Path, on_progress: OnProgress, pixels: Pixels
) -> list[list[Sample]]:
    """Cut the images under `root` into PNG tiles in `folder`. Tiles that are already there and intact are kept.

    Returns:
        Each source image's tiles, with paths relative to `folder`.
    """
    return map_in_threads(lambda source: _cut(source, root, folder, pixels), sources, "Cutting tiles", on_progress)


def windows(width: int, height: int) -> list[Window]:
    """Lay tiles over an image. The last row and column move back to end at the border, so that none is padded."""

    def starts(length: int) -> list[int]:
        last = max(length - TILE_PX, 0)
        return [*range(0, last, TILE_PX - OVERLAP_PX), last]

    return [(x, y, min(x + TILE_PX, width), min(y + TILE_PX, height)) for y in starts(height) for x in starts(width)]


def _cut(source: Sample, root: Path, folder: Path, pixels: Pixels) -> list[Sample]:
    stem = f"{source.sha256[:16]}/{PurePosixPath(source.path).stem}"
    if pixels != Pixels():  # Other bands, or another scale, give other tiles.
        stem = f"{digest(pixels.model_dump())}/{stem}"
    paths = {window: f"{stem}__{window[0]}___{window[1]}.png" for window in windows(source.width, source.height)}
    record = folder / f"{stem}.json"
    if not (hashes := _intact_hashes(record, folder, list(paths.values()))):
        with pixel_budget.holding(source.width * source.height):
            image = read_image(root / source.path, pixels)
            for (left, top, right, bottom), path in paths.items():
                png = encode_png(image[top:bottom, left:right])
                write_atomically(folder / path, png)
                hashes[path] = hashlib.sha256(png).hexdigest()
            del image
        write_atomically(record, json.dumps(hashes))
    return [_tile(source, window, path, hashes[path]) for window, path in paths.items()]


def _intact_hashes(record: Path, folder: Path, paths: list[str]) -> dict[str, str]:
    """Return the recorded hash of each tile, or no hashes if any tile is missing or has changed."""
    with suppress(OSError, ValueError):
        hashes = json.loads(record.read_bytes())
        if hashes == {path: file_sha256(folder / path) for path in paths}:
            return hashes
    return {}


def _tile(source: Sample, window: Window, path: str, sha256: str) -> Sample:
    """Keep the objects that lie mostly in the window.

    Ultralytics drops the other cut objects, and DOTA's devkit marks them as difficult. They become regions, which are
    never trained on and which only strict scoring heeds.
    """
    left, top, right, bottom = window
    origin = np.array([left, top], np.float32)
    boxes = source.boxes_xyxy.clip((left, top, left, top), (right, bottom, right, bottom)).astype(np.float32)
    is_cut = (boxes != source.boxes_xyxy).any(axis=1)
    kept, regions = np.flatnonzero(~is_cut).tolist(), []
    oriented = source.polygons is not None
    outlines = HORIZONTAL.corners(source.boxes_xyxy) if source.polygons is None else source.polygons
    for index in np.flatnonzero(is_cut & (boxes[:, :2] < boxes[:, 2:]).all(axis=1)).tolist():
        part = clip_polygon(outlines[index].tolist(), window)
        whole = clip_polygon(outlines[index].tolist(), (0, 0, source.width, source.height))
        if polygon_area(part) >= (MIN_VISIBLE - 1e-6) * polygon_area(whole):
            kept.append(index)
        elif polygon_area(part):
            regions.append(Region("cut", int(source.class_ids[index]), *_in_tile(part, window, oriented)))
    for kind, class_id, box, _ in source.regions:
        if polygon_area(part := clip_polygon(HORIZONTAL.corners(np.array([box]))[0].tolist(), window)):
            regions.append(Region(kind, class_id, *_in_tile(part, window, oriented=False)))

    # Objects that both overhang the tile can be cut to the same box.
    shapes = outlines.reshape(-1, 8) if oriented else boxes
    rows = np.array(sorted(kept), np.int64)
    _, first = np.unique(np.column_stack([shapes[rows], source.class_ids[rows]]), axis=0, return_index=True)
    rows = rows[np.sort(first)]
    return Sample(
        path,
        right - left,
        bottom - top,
        boxes[rows] - np.tile(origin, 2),
        source.class_ids[rows],
        sha256,
        polygons=None if source.polygons is None else source.polygons[rows] - origin,
        difficult=None if source.difficult is None else flags_or_none(source.difficult[rows]),
        ignored=None if source.ignored is None else flags_or_none(source.ignored[rows]),
        regions=tuple(regions),
        source_image=source,
        offset=(left, top),
    )


def _in_tile(
    part: Sequence[tuple[float, float]], window: Window, oriented: bool
) -> tuple[tuple[float, ...], tuple[float, ...] | None]:
    """Return the box around a clipped polygon, and any rotated rectangle, in the tile's own pixels."""
    points = np.array(part) - window[:2]
    polygon = tuple((smallest_rectangles([points]).ravel() / STEPS_PER_PIXEL).tolist()) if oriented else None
    return enclosing_box(points.round(2).ravel().tolist()), polygon
