"""Choose the validation images that figures show, and make their class activation maps (Zhou et al., CVPR 2016).

Such a map is the last features weighted by the classifier. A YOLO head's class branch ends in just that, a 1 x 1
convolution, so the maps are its class scores laid out on their grids: no gradient is needed, and no layer is picked.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from rsrepro.datasets.record import Sample
from rsrepro.metrics.detections import Labels
from rsrepro.metrics.geometry import boxes_of
from rsrepro.models.inference import LetterboxParams, canvas_size, letterbox, network_input, resize, resized_size
from rsrepro.models.yolo import YoloDetector
from rsrepro.runs.scenes import Scene, Scenes
from rsrepro.studies.study import SceneKind

SCENES_PER_KIND = 3
MAX_OBJECTS = 100  # More boxes cannot be told apart in print.
COCO_SMALL_PX = 32
HEATMAP_SIDE_PX = 256  # The most that is stored.


def choose_scenes(val: Sequence[Sample]) -> Scenes:
    """Choose the best images of each kind, each once. Ties go to the earlier one, in an order that content fixes."""
    rules = _rules(val)
    areas = {index: Labels.of([each]).areas for index, each in enumerate(val) if 0 < len(each.class_ids) <= MAX_OBJECTS}
    main_class = {index: int(np.bincount(val[index].class_ids).argmax()) for index in areas}
    scores = {kind: {index: float(score(areas[index])) for index in areas} for kind, (_, score) in rules.items()}
    chosen: dict[int, SceneKind] = {}
    # The kinds take turns, so that a small validation set still yields one of each.
    for _ in range(SCENES_PER_KIND):
        for kind, score_of in scores.items():
            shown = {main_class[index] for index in chosen if chosen[index] == kind}
            candidates = [index for index in areas if score_of[index] > 0 and index not in chosen]
            if candidates:
                chosen[max(candidates, key=lambda index: (main_class[index] not in shown, score_of[index]))] = kind
    return Scenes(
        rules={kind: words for kind, (words, _) in rules.items()},
        limits=f"among validation images with at most {MAX_OBJECTS} objects, varying the main class where possible",
        scenes=tuple(_scene(kind, index, val[index]) for index, kind in chosen.items()),
    )


@torch.no_grad()
def heatmap(detector: YoloDetector, image_bgr: NDArray, imgsz: int) -> NDArray[np.float32]:
    """Return a coarse (height, width) map over the image, of the highest probability of any class at any level."""
    size_hw = image_bgr.shape[:2]
    canvas_hw = canvas_size([size_hw], imgsz)
    params = LetterboxParams.centred(size_hw, imgsz, canvas_hw)
    pixels = letterbox([resize(image_bgr, imgsz)], [params], canvas_hw)

    _, scores = detector.decode(detector(network_input(pixels, next(detector.parameters()).device)), canvas_hw)
    grids_hw = detector.map_sizes(canvas_hw)
    levels = scores[0].amax(1).cpu().split([rows * columns for rows, columns in grids_hw])

    upsampled = [
        functional.interpolate(level.view(1, 1, *grid_hw), scale_factor=stride, mode="bilinear")
        for level, grid_hw, stride in zip(levels, grids_hw, detector.strides, strict=True)
    ]
    _, (height, width), top, left = params
    heat = torch.cat(upsampled).amax((0, 1))[top : top + height, left : left + width].numpy()
    stored_hw = resized_size(size_hw, min(imgsz, HEATMAP_SIDE_PX))
    return cv2.resize(heat, stored_hw[::-1], interpolation=cv2.INTER_AREA).astype(np.float32)


def _rules(val: Sequence[Sample]) -> dict[SceneKind, tuple[str, Callable[[NDArray], float]]]:
    """Return each kind's rule in words, and as a score of an image's object areas. Zero does not qualify."""
    every_area = Labels.of(val).areas
    # NWPU VHR-10, for one, has hardly an object that COCO would call small.
    small_px = max(COCO_SMALL_PX, int(np.quantile(every_area, 0.1) ** 0.5) if len(every_area) else 0)
    return {
        "dense": ("the most objects", len),
        "small": (f"the most objects under {small_px}² px", lambda areas: (areas < small_px**2).sum()),
        "multiscale": ("the greatest ratio of largest to smallest object", lambda areas: areas.max() / areas.min() - 1),
    }


def _scene(kind: SceneKind, val_index: int, sample: Sample) -> Scene:
    return Scene(
        kind=kind,
        val_index=val_index,
        path=sample.path,
        width=sample.width,
        height=sample.height,
        boxes_xyxy=sample.boxes_xyxy.tolist(),
        class_ids=sample.class_ids.tolist(),
        oriented_boxes=None if sample.polygons is None else boxes_of([sample]).tolist(),
    )
