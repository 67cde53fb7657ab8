"""Run non-maximum suppression (NMS) with Ultralytics' validation settings and no time limit."""

import numpy as np
import torch
import torchvision
from numpy.typing import NDArray
from torch import Tensor

from rsrepro.models._ultralytics import metrics
from rsrepro.utils import MAX_DETECTIONS

MIN_CONFIDENCE = 0.001
NMS_IOU = 0.7
MAX_CANDIDATES = 30_000
CLASS_OFFSET_PX = 7680
# Where two boxes' ProbIoU passes 0.7, the square of their distance along any axis is under 0.38 times the sum of their
# variances along it, and neither variance is 3.6 times the other.
NEAR, MOST_VARIANCE_RATIO = 0.38, 3.6


def nms(boxes: Tensor, scores: Tensor, max_det: int = MAX_DETECTIONS) -> list[Tensor]:
    """Run NMS on the inputs' device. A box may be kept for several classes.

    Args:
        boxes: (batch, n, 4) as x1, y1, x2, y2, or (batch, n, 5) as cx, cy, w, h and angle.
        scores: (batch, n, classes) probabilities.
        max_det: The most detections to keep for one image.

    Returns:
        Each image's rows of box, confidence and class, most confident first.
    """
    boxes, scores = boxes.detach(), scores.detach()
    if boxes.shape[2] == 5:
        return _nms_rotated(boxes, scores, max_det, 3 * max_det)
    if boxes.is_cpu:
        arrays = zip(boxes.numpy(), scores.numpy(), strict=True)
        return [torch.from_numpy(_nms_numpy(*image, max_det)) for image in arrays]
    return [nms_image(*image, max_det) for image in zip(boxes, scores, strict=True)]


def nms_image(boxes_xyxy: Tensor, scores: Tensor, max_det: int) -> Tensor:
    """Run NMS for one image's horizontal boxes, on any device."""
    box, class_ids = (scores > MIN_CONFIDENCE).nonzero(as_tuple=True)
    rows = torch.column_stack([boxes_xyxy[box], scores[box, class_ids], class_ids])
    rows = rows[rows[:, 4].argsort(descending=True, stable=True)[:MAX_CANDIDATES]]
    return rows[torchvision.ops.nms(rows[:, :4] + rows[:, 5:] * CLASS_OFFSET_PX, rows[:, 4], NMS_IOU)[:max_det]]


def _nms_rotated(boxes: Tensor, scores: Tensor, max_det: int, count: int) -> list[Tensor]:
    """Run rotated NMS on each image's `count` best candidates, and again with more where too few survive."""
    batch, anchors, classes = scores.shape
    flat = scores.flatten(1)
    available = (flat > MIN_CONFIDENCE).sum(1).clamp(max=MAX_CANDIDATES).tolist()
    confidences, pairs = flat.topk(min(count, max(available)))
    image, rank = (confidences > MIN_CONFIDENCE).nonzero(as_tuple=True)
    pairs = pairs[image, rank]
    chosen = boxes.flatten(0, 1).index_select(0, image * anchors + pairs // classes)
    rows = torch.column_stack([chosen, confidences[image, rank], pairs % classes])
    chosen[:, :2] += rows[:, 6:] * CLASS_OFFSET_PX
    kept = _unsuppressed(chosen, image)
    found = [each[:max_det] for each in rows[kept].split(image[kept].bincount(minlength=batch).tolist())]
    for index in range(batch):
        if len(found[index]) < max_det and available[index] > count:
            (found[index],) = _nms_rotated(boxes[index, None], scores[index, None], max_det, 3 * count)
    return found


def _unsuppressed(boxes_xywhr: Tensor, image: Tensor) -> Tensor:
    """Mark the boxes that no earlier one of their image overlaps by ProbIoU, which is Ultralytics' rule."""
    x, y, width, height, angle = boxes_xywhr.nan_to_num().T.contiguous()
    along, across, cos_squared = width.square() / 12, height.square() / 12, angle.cos().square()
    x_variance, y_variance = across.lerp(along, cos_squared), along.lerp(across, cos_squared)
    kept = torch.ones_like(image, dtype=torch.bool)

    def compare(earlier: Tensor, later: Tensor) -> None:
        overlaps = metrics.probiou(_at(boxes_xywhr, earlier), _at(boxes_xywhr, later))[:, 0]
        kept[later[(overlaps > NMS_IOU) & (_at(image, earlier) == _at(image, later))]] = False

    # Most boxes fall to the one before them in the same cell of a grid, which leaves few for the full search.
    left, size = torch.arange(len(x), device=x.device), (width * height).abs().clamp(min=1).log2().div(2).round()
    for share in (0.5, 1.5):
        cell = share * size.exp2()
        keys = ((image * 64 + size.long()) * 2**20 + (y / cell).long()) * 2**20 + (x / cell).long()
        left = _at(left, _at(keys, left).argsort(stable=True))
        compare(left[:-1].minimum(left[1:]), left[:-1].maximum(left[1:]))
        left = kept.nonzero()[:, 0]

    # For each box that is left, find the boxes within reach along x, and then keep those that are near along y.
    positions = image.double() * 2.0**32 + x.double().clamp(-(2.0**30), 2.0**30)  # The images lie side by side.
    in_order, order = positions.sort()
    reach = (NEAR * (1 + MOST_VARIANCE_RATIO) * _at(x_variance, left)).sqrt().nan_to_num().clamp(max=2.0**30)
    first, end = (torch.searchsorted(in_order, _at(positions, left) + side * reach) for side in (-1, 1))
    own = torch.repeat_interleave(end - first)
    places = torch.arange(len(own), device=own.device) + _at(end - (end - first).cumsum(0), own)
    earlier, later = _at(order, places), _at(left, own)
    near = (_at(y, earlier) - _at(y, later)).square() < NEAR * (_at(y_variance, earlier) + _at(y_variance, later))
    near = (near & (earlier < later)).nonzero()[:, 0]
    compare(_at(earlier, near), _at(later, near))
    return kept


def _at(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[index]`, several times faster on a CPU."""
    return values.index_select(0, index)


def _nms_numpy(boxes_xyxy: NDArray, scores: NDArray, max_det: int) -> NDArray:
    """Compute what `nms_image` does, several times faster on a CPU."""
    classes, scores = scores.shape[1], scores.ravel()
    pairs = np.flatnonzero(scores > MIN_CONFIDENCE)
    available, count = min(len(pairs), MAX_CANDIDATES), max_det * 3 // 2
    # No box is suppressed by a less confident one, so the rest cannot matter once enough of the best survive.
    while True:
        count = min(count, available)
        best = pairs if count == len(pairs) else pairs[np.argpartition(scores[pairs], -count)[-count:]]
        box, class_ids = np.divmod(best[:, None], classes)
        rows = np.concatenate([boxes_xyxy.take(box[:, 0], 0), scores[best, None], class_ids], 1, dtype=np.float32)
        apart = rows[:, :4] + rows[:, 5:] * CLASS_OFFSET_PX
        kept = torchvision.ops.nms(torch.from_numpy(apart), torch.from_numpy(scores[best]), NMS_IOU).numpy()
        if len(kept) >= max_det or count == available:
            return rows.take(kept[:max_det], 0)
        count *= 3
