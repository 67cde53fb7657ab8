"""Detect objects in image files of any size, and write annotated images, a COCO file and DOTA's files."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

import numpy as np
import torch
from numpy.typing import NDArray

from rsrepro.datasets.files import IMAGE_SUFFIXES, Tree
from rsrepro.datasets.geometry import geometry_of
from rsrepro.datasets.images import BadImage, inspect_images, pixels_for_prediction, read_image
from rsrepro.datasets.record import Pixels
from rsrepro.errors import UserError
from rsrepro.evaluation.drawing import annotate, encode_jpeg
from rsrepro.evaluation.formats import Outputs, coco_annotations, task1_files, task1_names
from rsrepro.evaluation.tiling import join_tiles, tile_windows
from rsrepro.launch.gpus import working_gpu
from rsrepro.metrics.detections import Detections
from rsrepro.metrics.matching import nms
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
SMALLEST_TILE_PX = 64
TILES_AT_ONCE = 4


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
        outputs.write(annotated[name], encode_jpeg(image))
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


def _in_view(rows: NDArray, image: NDArray) -> NDArray:
    """Drop the boxes that lie wholly in the padding."""
    bounds = geometry_of(rows[:, :-2]).bounds(rows[:, :-2]).clip(0, image.shape[1::-1] * 2)
    return rows[(bounds[:, 2:] > bounds[:, :2]).all(1)]
