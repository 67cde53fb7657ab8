"""Detect objects in image files of any size, and write annotated images, a COCO file and DOTA's files."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median_low

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rsrepro.datasets.files import IMAGE_SUFFIXES, Tree
from rsrepro.datasets.geometry import HORIZONTAL, geometry_of
from rsrepro.datasets.images import BadImage, inspect_images, pixels_for_prediction, read_image
from rsrepro.datasets.record import Pixels
from rsrepro.errors import UserError
from rsrepro.evaluation.formats import Outputs, coco_annotations, task1_files, task1_names
from rsrepro.launch.gpus import working_gpu
from rsrepro.metrics.detections import Boxes, Detections
from rsrepro.metrics.matching import find_pairs, nms
from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.metrics.scoring import MERGE_IOU
from rsrepro.models.detector import Detector, place
from rsrepro.models.inference import detect_images
from rsrepro.models.nms import MIN_CONFIDENCE
from rsrepro.runs.find import run_classes
from rsrepro.runs.trust import require_consent
from rsrepro.splits.export import coco_document
from rsrepro.splits.info import split_info
from rsrepro.splits.store import load_split
from rsrepro.studies.request import RunSpec
from rsrepro.training.checkpoint import load_trained
from rsrepro.utils import OnProgress, silent
from rsrepro.workspace import Workspace

COCO_FILE = "predictions.json"
DOTA_FOLDER = "dota"
BOXES_ENDING = ".boxes.jpg"
JPEG_LIMIT_PX = 65_500

SMALLEST_TILE_PX = 64
TILES_AT_ONCE = 4
OVERLAP = 0.2  # The least share of a tile's side that its neighbour sees too.
EDGE = 0.01  # A box this close to a tile's inner edge, as a share of the side, counts as cut.
SAME_OBJECT_IOU = 0.5

# Okabe and Ito's colour-blind-safe colours, without the two darkest, as BGR.
COLOURS = ((0, 159, 230), (233, 180, 86), (115, 158, 0), (66, 228, 240), (0, 94, 213), (167, 121, 204))
FONT, FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.4
CELL_PX = 4  # Of the grid that notes where labels are.


@dataclass(frozen=True)
class Predictions:
    """What `rsrepro predict` wrote."""

    run: str  # Its id, model, split and seed.
    coco: Path
    pictures: tuple[Path, ...]  # The annotated images.
    objects: int
    tiled_images: int
    unreadable: tuple[str, ...]  # A message for each file that is in none of the outputs.
    dota: tuple[Path, ...]  # The Task 1 file of each class, if the boxes are oriented.


@dataclass(frozen=True)
class Predictor:
    """A trained detector, with the settings to read and tile new images as its training images were."""

    detector: Detector
    classes: tuple[str, ...]
    imgsz: int
    min_confidence: float
    tile_px: int
    whole_up_to_px: float  # An image with a longer side is tiled.
    pixels: Pixels | None  # How the training images were read.
    outputs: Outputs

    @classmethod
    def of_run(
        cls,
        workspace: Workspace,
        spec: RunSpec,
        protocol: ScoringProtocol,
        device: str | None,
        min_confidence: float,
        tile_px: int | None,
    ) -> "Predictor":
        """Load a run's predictor. `api.predict` describes the arguments.

        If `tile_px` is None, an image that is larger than every training image is cut into tiles of their median size.
        """
        if not MIN_CONFIDENCE <= min_confidence <= 1:
            raise UserError(f"The confidence must lie between {MIN_CONFIDENCE} and 1, not {min_confidence}.")
        if tile_px is None:
            sides = [max(sample.width, sample.height) for sample in load_split(workspace, spec.split_id).train]
            tile_px, whole_up_to_px = median_low(sides), float(max(sides))
        elif tile_px == 0 or tile_px >= SMALLEST_TILE_PX:
            whole_up_to_px = tile_px or math.inf
        else:
            raise UserError(f"A tile must be {SMALLEST_TILE_PX} px or more, or 0 for no tiling, not {tile_px}.")
        detector, gpu = load_run(workspace, spec, protocol), working_gpu(device)
        place(detector, torch.device(gpu.device if gpu else "cpu"))
        info, classes, imgsz = split_info(workspace, spec.split_id), run_classes(workspace, spec), spec.recipe.imgsz
        return cls(detector, classes, imgsz, min_confidence, tile_px, whole_up_to_px, info.pixels, Outputs(workspace))

    def detect(self, image_bgr: NDArray[np.uint8], on_progress: OnProgress = silent) -> tuple[NDArray, list[NDArray]]:
        """Return the image's tiles as (tiles, 4) xyxy, and each tile's rows of box, confidence and class."""
        height, width = image_bgr.shape[:2]
        longer = max(height, width)
        windows = tile_windows(width, height, self.tile_px if longer > self.whole_up_to_px else longer)
        found: list[NDArray] = []
        for start in range(0, len(windows), TILES_AT_ONCE):
            tiles = [image_bgr[y1:y2, x1:x2] for x1, y1, x2, y2 in windows[start : start + TILES_AT_ONCE]]
            found += map(_in_view, detect_images(self.detector, tiles, self.imgsz), tiles)
            if len(windows) > 1:
                on_progress("Tiles", len(found), len(windows))
        return windows, found


def load_run(workspace: Workspace, spec: RunSpec, protocol: ScoringProtocol) -> Detector:
    """Load a finished run's detector on the CPU, once the user has allowed any code that it holds."""
    require_consent(workspace, spec)
    return load_trained(workspace, spec, protocol)


def find_images(sources: Sequence[Path]) -> dict[str, Path]:
    """List files, and the images under folders, by their paths from the nearest folder that holds every source."""
    sources = [Path(os.path.normpath(source.expanduser().absolute())) for source in sources]
    paths: list[Path] = []
    for source in sources:
        if not source.exists():
            raise UserError(f"There is no file or folder {source}.")
        if not source.is_dir():
            paths.append(source)
        elif inside := [path for path in Tree(source).files(IMAGE_SUFFIXES) if not path.name.endswith(BOXES_ENDING)]:
            paths += inside
        else:
            raise UserError(f"{source} holds no images ({', '.join(IMAGE_SUFFIXES)}).")
    try:
        root = os.path.commonpath([source if source.is_dir() else source.parent for source in sources])
    except ValueError:
        raise UserError("Give at least one image or folder, and all of them on one drive.") from None
    return {path.relative_to(root).as_posix(): path for path in sorted(paths)}


def predict_files(
    predictor: Predictor, images: dict[str, Path], output: Path, run: str, on_progress: OnProgress = silent
) -> Predictions:
    """Detect objects in image files, and write the results. An unreadable file does not stop the others.

    Args:
        images: Paths by the name that each gets in the outputs, as `find_images` gives them.
        output: The folder to write into.
        run: The run in words, for the COCO file's description.

    Returns:
        The paths that were written, and the files that could not be read.
    """
    outputs, classes = predictor.outputs, predictor.classes
    annotated = {name: output / f"{name}{BOXES_ENDING}" for name in images}
    dota = [output / DOTA_FOLDER / name for name in task1_names(classes) if predictor.detector.oriented]
    outputs.check([output / COCO_FILE, *dota, *annotated.values()])
    # A decoder would fill the rest of a truncated file with grey, so every file is inspected first.
    bands = predictor.pixels.bands if predictor.pixels else None
    sound, unreadable = inspect_images(list(images.values()), bands, on_progress)
    pixels = pixels_for_prediction(sound.values(), predictor.pixels)
    images = {name: path for name, path in images.items() if path in sound}

    sizes_wh: dict[str, tuple[int, int]] = {}
    confident, everything, tiled_images = [], [], 0
    for done, (name, path) in enumerate(images.items()):
        on_progress("Images", done, len(images))
        try:
            image = read_image(path, pixels)
        except BadImage as error:
            unreadable.append(error)
            continue
        sizes_wh[name] = image.shape[1], image.shape[0]
        windows, found = predictor.detect(image, on_progress)
        tiled_images += len(windows) > 1
        confident.append(join_tiles(windows, [rows[rows[:, -2] >= predictor.min_confidence] for rows in found]))
        if dota:  # The server computes AP, which needs the low-confidence boxes too.
            everything.append(join_tiles(windows, found))
        annotate(image, confident[-1], classes)
        outputs.write(annotated[name], _jpeg(image))
    on_progress("Images", len(images), len(images))
    problems = tuple(map(str, unreadable))
    if not sizes_wh:
        raise UserError("\n".join(["No image could be read.", *problems]))

    detections = Detections.from_rows(confident)
    annotations = coco_annotations(detections, list(sizes_wh.values()))
    document = coco_document(f"Detections of run {run}", classes, sizes_wh, annotations)
    outputs.write(output / COCO_FILE, json.dumps(document).encode())
    if dota:
        merged = nms(Detections.from_rows(everything), MERGE_IOU)
        for path, content in zip(dota, task1_files(merged, list(sizes_wh), len(classes)), strict=True):
            outputs.write(path, content)
    written = tuple(annotated[name] for name in sizes_wh)
    return Predictions(run, output / COCO_FILE, written, len(detections), tiled_images, problems, tuple(dota))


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


def annotate(image_bgr: NDArray[np.uint8], rows: NDArray, classes: Sequence[str]) -> None:
    """Draw labelled boxes on the image in place, since a copy of a large image would double the memory.

    Rows come most confident first. A label that would cover another is left out, so that a crowd stays legible.
    """
    outlines = geometry_of(rows[:, :-2]).corners(rows[:, :-2]).round().astype(np.int32)
    colours = [COLOURS[int(class_id) % len(COLOURS)] for class_id in rows[:, -1]]
    for outline, colour in zip(np.ascontiguousarray(outlines), colours, strict=True):
        cv2.polylines(image_bgr, [outline], True, colour, 1 if max(image_bgr.shape) < 400 else 2, cv2.LINE_AA)

    labelled = np.zeros([side // CELL_PX + 1 for side in image_bgr.shape[:2]], bool)
    for outline, colour, (confidence, class_id) in zip(outlines, colours, rows[:, -2:], strict=True):
        x, y = outline[outline[:, 1].argmin()].tolist()  # The highest corner.
        name = classes[int(class_id)]
        # OpenCV 4's font has ASCII alone. The number is the COCO file's category id.
        text = f"{name if name.isascii() else f'class {int(class_id) + 1}'} {confidence:.2f}"
        (width, height), descent = cv2.getTextSize(text, FONT, FONT_SCALE, 1)
        left, top = max(min(x, image_bgr.shape[1] - width), 0), max(y - height - descent, 0)
        right, bottom = left + width, top + height + descent
        cells = labelled[top // CELL_PX : bottom // CELL_PX + 1, left // CELL_PX : right // CELL_PX + 1]
        if not cells.any():
            cells[:] = True
            cv2.rectangle(image_bgr, (left, top), (right, bottom), colour, cv2.FILLED)
            cv2.putText(image_bgr, text, (left, top + height), FONT, FONT_SCALE, (0, 0, 0), 1, cv2.LINE_AA)


def _in_view(rows: NDArray, image: NDArray) -> NDArray:
    """Drop the boxes that lie wholly in the padding."""
    bounds = geometry_of(rows[:, :-2]).bounds(rows[:, :-2]).clip(0, image.shape[1::-1] * 2)
    return rows[(bounds[:, 2:] > bounds[:, :2]).all(1)]


def _one_row_each(rows: NDArray, clearance: NDArray, pairs: list[NDArray], edge_px: float) -> NDArray:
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


def _jpeg(image: NDArray) -> bytes:
    step = -(-max(image.shape[:2]) // JPEG_LIMIT_PX)
    return cv2.imencode(".jpg", image[::step, ::step])[1].tobytes()
