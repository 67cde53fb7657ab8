"""Give a detector the output that Ultralytics' exported models have, and check an export against `predict`.

| Head                 | Output                  | Along the middle axis, or in each row          |
|----------------------|-------------------------|------------------------------------------------|
| horizontal           | (1, 4 + classes, n)     | cx, cy, w, h, each class's probability         |
| oriented             | (1, 4 + classes + 1, n) | the same, and then the angle                   |
| end to end           | (1, max_det, 6)         | x1, y1, x2, y2, confidence, class              |
| oriented, end to end | (1, max_det, 7)         | cx, cy, w, h, confidence, class, angle         |
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.ops import box_convert

from rsrepro.datasets.geometry import geometry_of
from rsrepro.errors import UserError
from rsrepro.models.detector import DenseDetector, Detector
from rsrepro.models.nms import MIN_CONFIDENCE
from rsrepro.models.yolo import YoloDetector

BOX_TOLERANCE_PX = 0.5  # Rounding alone moves a barely trained network's boxes by up to 0.1 px.
SCORE_TOLERANCE = 1e-3


class Errors(NamedTuple):
    """The largest differences between an export and the trained detector."""

    box_px: float
    score: float


class InStockLayout(nn.Module):
    """A detector that takes one (1, 3, height, width) image, and gives Ultralytics' output for its kind of head."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        if not isinstance(detector, DenseDetector):
            raise UserError("A two-stage detector cannot be exported: its boxes are not a fixed set.")
        self.detector = detector

    def forward(self, images: Tensor) -> Tensor:
        detector, size_hw = self.detector, (images.shape[2], images.shape[3])
        outputs = detector(images)
        if is_end_to_end(detector):
            if isinstance(detector, YoloDetector) and detector.has_own_head:  # It may choose its rows itself.
                rows = detector.select(outputs, size_hw)
            else:
                boxes, scores = detector.decode(outputs, size_hw)
                confidences, pairs = scores.flatten(1).topk(min(detector.max_det, scores.shape[1:].numel()))
                anchors = pairs.div(scores.shape[2], rounding_mode="trunc")  # OpenCV cannot run `//` and `%`.
                class_ids = (pairs - anchors * scores.shape[2]).float()
                rows = torch.cat([boxes[:, anchors[0]], confidences[..., None], class_ids[..., None]], 2)
            return torch.cat([rows[..., :4], rows[..., -2:], rows[..., 4:5]], 2) if detector.oriented else rows
        boxes, scores = detector.decode(outputs, size_hw)
        if detector.oriented:
            return torch.cat([boxes[..., :4], scores, boxes[..., 4:]], 2).transpose(1, 2)
        return torch.cat([box_convert(boxes, "xyxy", "cxcywh"), scores], 2).transpose(1, 2)


def is_end_to_end(detector: Detector) -> bool:
    return bool(getattr(detector, "end2end", False))


@torch.no_grad()
def check_export(exported: Callable[[Tensor], NDArray], detector: Detector, image: Tensor, what: str) -> Errors:
    """Refuse an export unless it gives the detector's output, and so every box that `predict` finds.

    Args:
        exported: Runs the exported model on an image.
        detector: The detector as it was trained, so that fusing is checked too.
        image: (1, 3, height, width), and another one than an exporter has seen.
        what: Names the export in an error.
    """
    output, expected = exported(image.clone()), InStockLayout(detector).eval()(image).numpy()
    (predicted,) = detector.detect(detector(image), (image.shape[2], image.shape[3]))
    corners, scores = _candidates(output[0], detector)
    if is_end_to_end(detector):
        # Rounding reorders rows of nearly equal confidence, and decides which of them are the last to be kept.
        count = min(output.shape[1], expected.shape[1])
        ours, theirs = (each[0, :count, 4].clip(min=MIN_CONFIDENCE) for each in (output, expected))
        box_errors, score_errors = [0.0], [np.abs(ours - theirs).max()]
        predicted = predicted[predicted[:, -2] > 1.001 * float(output[0, -1, 4]) + 1e-6]
    else:
        expected_corners, expected_scores = _candidates(expected[0], detector)
        box_errors, score_errors = [np.abs(corners - expected_corners).max()], [np.abs(scores - expected_scores).max()]
    rows = predicted.numpy()
    for own, (confidence, class_id) in zip(geometry_of(rows[:, :-2]).corners(rows[:, :-2]), rows[:, -2:], strict=True):
        of_class = scores[:, 0] * (output[0, :, 5] == class_id) if is_end_to_end(detector) else scores[:, int(class_id)]
        box_gaps, score_gaps = np.abs(corners - own).max((1, 2)), np.abs(of_class - confidence)
        nearest = np.argmin(box_gaps / BOX_TOLERANCE_PX + score_gaps / SCORE_TOLERANCE)
        box_errors.append(box_gaps[nearest])
        score_errors.append(score_gaps[nearest])
    errors = Errors(float(np.max(box_errors)), float(np.max(score_errors)))
    if not (errors.box_px <= BOX_TOLERANCE_PX and errors.score <= SCORE_TOLERANCE):
        raise UserError(
            f"Nothing was written: {what} differs from the trained model by up to {errors.box_px:.3g} px in boxes "
            f"and {errors.score:.3g} in scores. A block that draws random numbers in evaluation mode does that."
        )
    return errors


def _candidates(output: NDArray, detector: Detector) -> tuple[NDArray, NDArray]:
    """Read one image's output as (n, 4, 2) corners, which turn an error in an angle into pixels, and (n, k) scores."""
    rows = output if is_end_to_end(detector) else output.T
    if detector.oriented:
        boxes, rows = np.column_stack([rows[:, :4], rows[:, -1]]), rows[:, :-1]
    else:
        centres, sides = rows[:, :2], rows[:, 2:4]
        boxes = rows[:, :4] if is_end_to_end(detector) else np.hstack([centres - sides / 2, centres + sides / 2])
    return geometry_of(boxes).corners(boxes), rows[:, 4:5] if is_end_to_end(detector) else rows[:, 4:]
