"""Non-maximum suppression with Ultralytics' validation settings and no time limit."""

import numpy as np
import torch
import torchvision
from numpy.typing import NDArray
from torch import Tensor

from rsrepro.conventions import MAX_DETECTIONS

MIN_CONFIDENCE = 0.001
NMS_IOU = 0.7
MAX_CANDIDATES = 30_000
CLASS_OFFSET_PX = 7680
FIRST_CANDIDATES = 450


def suppress(boxes_xyxy: Tensor, scores: Tensor) -> list[Tensor]:
    """Per image, rows of x1, y1, x2, y2, confidence and class, on the CPU. A box may be kept for several classes."""
    images = zip(boxes_xyxy.numpy(force=True), scores.numpy(force=True), strict=True)
    return [torch.from_numpy(_suppress_image(*image)) for image in images]


def _suppress_image(boxes_xyxy: NDArray, scores: NDArray) -> NDArray:
    classes, scores = scores.shape[1], scores.ravel()
    pairs = np.flatnonzero(scores > MIN_CONFIDENCE)
    available, count = min(len(pairs), MAX_CANDIDATES), FIRST_CANDIDATES
    # No box is suppressed by a less confident one, so the rest cannot matter once enough of the best survive.
    while True:
        count = min(count, available)
        best = pairs if count == len(pairs) else pairs[np.argpartition(scores[pairs], -count)[-count:]]
        box, class_ids = np.divmod(best[:, None], classes)
        rows = np.concatenate([boxes_xyxy.take(box[:, 0], 0), scores[best, None], class_ids], 1, dtype=np.float32)
        apart = rows[:, :4] + rows[:, 5:] * CLASS_OFFSET_PX
        kept = torchvision.ops.nms(torch.from_numpy(apart), torch.from_numpy(scores[best]), NMS_IOU).numpy()
        if len(kept) >= MAX_DETECTIONS or count == available:
            return rows.take(kept[:MAX_DETECTIONS], 0)
        count *= 3
