"""Compute Ultralytics' detection loss so that no shape depends on a tensor's values, and a GPU never waits.

Ultralytics pads every image to the densest one's object count and then picks positives with `nonzero`. Here the
batch's objects stay one flat list, and each has a fixed number of top-k anchors, of which unused ones weigh nothing.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from rsrepro.errors import UserError
from rsrepro.models._ultralytics import metrics
from rsrepro.models.detector import LossTerms, SizeHW, Targets
from rsrepro.studies.recipe import Recipe

OBJECTS_AT_ONCE = 512  # Bounds the objects-by-anchors tensors on crowded images.
EPSILON = 1e-9

BoxLoss = Callable[..., Tensor | Mapping[str, Tensor]]
"""A function from matched (n, 4) predicted and true boxes, as xyxy input pixels, to (n,) losses, or to several by name.

One that keeps statistics over its rows can name a third parameter, `valid`, and count only the rows that it marks.
"""

ClassLoss = Callable[[Tensor, Tensor], Tensor | Mapping[str, Tensor]]
"""A function from (batch, anchors, classes) logits and targets to a loss of their shape, or to several by name."""


class Criterion(NamedTuple):
    """The settings of one branch's loss. A part that is None is Ultralytics' own."""

    recipe: Recipe
    floor_px: int = 0  # Shorter sides are widened to this when a box's candidate anchors are chosen.
    one_to_one: bool = False
    box_loss: BoxLoss | None = None
    class_loss: ClassLoss | None = None

    @property
    def topk(self) -> int:
        return 7 if self.one_to_one else 10

    @property
    def takes_mask(self) -> bool:
        """Whether the box loss has the parameter `valid`."""
        function = getattr(self.box_loss, "forward", self.box_loss)
        return function is not None and "valid" in inspect.signature(function).parameters

    def box_errors(self, predicted_xyxy: Tensor, true_xyxy: Tensor, valid: Tensor) -> dict[str, Tensor]:
        """Call the user's box loss, and return the (n,) losses of each of its terms."""
        assert self.box_loss is not None
        mask = {"valid": valid} if self.takes_mask else {}
        terms = _by_name("box", self.box_loss(predicted_xyxy, true_xyxy, **mask))
        for name, errors in terms.items():
            if getattr(errors, "shape", None) not in (valid.shape, (*valid.shape, 1)):
                raise UserError(
                    f"A box loss must return one value for each of its {len(valid)} boxes, not {_shown(errors)}."
                )
            _require_gradient(name, errors, predicted_xyxy)
        return {name: errors.flatten() for name, errors in terms.items()}

    def class_errors(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Call the user's class loss, and return each of its terms in the logits' shape."""
        assert self.class_loss is not None
        terms, shape = _by_name("class", self.class_loss(logits, targets)), tuple(logits.shape)
        for name, errors in terms.items():
            if getattr(errors, "shape", None) != shape:
                raise UserError(f"A class loss must return its logits' shape, {shape}, not {_shown(errors)}.")
            _require_gradient(name, errors, logits)
        return terms


class Positives(NamedTuple):
    """One entry for each pair of an object and one of its top-k anchors."""

    row: Tensor  # Image × anchors + anchor.
    object_index: Tensor  # Index into the targets.
    weight: Tensor  # Several pairs with one anchor share its weight.
    valid: Tensor  # False where the anchor lies outside the object, which had fewer than k anchors.


def yolo_loss(
    box_logits: Tensor,
    class_logits: Tensor,
    anchors_xy: Tensor,
    strides: Tensor,
    size_hw: SizeHW,
    targets: Targets,
    criterion: Criterion,
) -> LossTerms:
    """Return the box, class and DFL terms, scaled by the batch size. With one bin, L1 takes the place of DFL.

    Args:
        box_logits: (batch, 4 × bins, anchors).
        class_logits: (batch, classes, anchors).
        anchors_xy: (anchors, 2), each in cells of its own level.
        strides: (anchors,).
        size_hw: The input's size.
        targets: The batch's objects, which may be padded.
        criterion: The gains, and any losses of the user's.
    """
    batch, _, anchor_count = class_logits.shape
    bins = box_logits.shape[1] // 4
    side_logits = box_logits.mT.reshape(batch, anchor_count, 4, bins)
    class_logits, anchors_xy, strides = class_logits.float(), anchors_xy.float(), strides.float()[:, None]
    with torch.no_grad():
        boxes_xyxy = _boxes(side_logits.float(), anchors_xy) * strides
        positives = _assign(boxes_xyxy, class_logits.sigmoid(), anchors_xy * strides, targets, criterion)

    row, object_index, weight, _ = positives
    anchor = row % anchor_count
    centres, strides = anchors_xy[anchor], strides[anchor]
    true_xyxy = targets.boxes[object_index] / strides
    side_logits = side_logits.flatten(0, 1).index_select(0, row).float()
    predicted_xyxy = _boxes(side_logits, centres)
    if criterion.box_loss is None or not len(row):
        errors = {"box": 1 - _ciou(predicted_xyxy, true_xyxy)}
    else:
        errors = _own_box_errors(predicted_xyxy * strides, targets.boxes[object_index], positives, criterion)
    box = {name: each @ weight for name, each in errors.items()}

    true_sides = torch.cat([centres - true_xyxy[:, :2], true_xyxy[:, 2:] - centres], 1)
    if bins == 1:
        gaps_px = (side_logits[..., 0] - true_sides).abs() * strides
        dfl = (gaps_px[:, 0::2] / size_hw[1] + gaps_px[:, 1::2] / size_hw[0]).sum(1) @ weight / 4
    else:
        two_nearest_bins = (1 - (true_sides.clamp(0, bins - 1.01)[..., None] - _bins(side_logits)).abs()).clamp(min=0)
        dfl = -(side_logits.log_softmax(2) * two_nearest_bins).sum((1, 2)) @ weight / 4

    cls = _class_terms(class_logits, targets.class_ids[object_index], positives, criterion)
    recipe = criterion.recipe
    terms = scaled(box, recipe.box) | scaled(cls, recipe.cls) | {sides_term_name(bins): dfl * recipe.dfl}
    return scaled(terms, batch / weight.sum().clamp(min=1))


def scaled(terms: LossTerms, factor: Tensor | float) -> LossTerms:
    return {name: term * factor for name, term in terms.items()}


def sides_term_name(bins: int) -> str:
    """Name the loss on the distances to a box's sides."""
    return "DFL" if bins > 1 else "L1"


def _class_terms(logits: Tensor, class_ids: Tensor, positives: Positives, criterion: Criterion) -> LossTerms:
    """Sum the class loss of (batch, classes, anchors) logits. `class_ids` holds each positive's class."""
    batch, classes, anchor_count = logits.shape
    if criterion.class_loss is None:
        # Binary cross-entropy is softplus(logit) − logit × target, and only positives have a target.
        own_logits = logits.mT.flatten(0, 1).index_select(0, positives.row).gather(1, class_ids[:, None])
        return {"class": F.softplus(logits).sum() - own_logits[:, 0] @ positives.weight}
    targets = logits.new_zeros(logits.numel()).index_add_(0, positives.row * classes + class_ids, positives.weight)
    errors = criterion.class_errors(logits.mT.contiguous(), targets.view(batch, anchor_count, classes))
    return {name: each.sum() for name, each in errors.items()}


def _own_box_errors(
    predicted_xyxy: Tensor, true_xyxy: Tensor, positives: Positives, criterion: Criterion
) -> dict[str, Tensor]:
    """Call a user's box loss with a real match in the place of every unused pair, so that it sees no padding."""
    valid = positives.valid
    real = valid.int().argmax()[None]
    stand_in = predicted_xyxy.detach()[real]
    predicted_xyxy = predicted_xyxy.where(valid[:, None], stand_in)
    true_xyxy = true_xyxy.where(valid[:, None], true_xyxy[real].where(valid.any(), stand_in + 1))
    # Several objects can select one anchor, and the mask that the loss gets counts that anchor once.
    rows, order = positives.row.where(valid, -1).sort()
    once = torch.zeros_like(valid).scatter_(0, order, rows != F.pad(rows[:-1], (1, 0), value=-1))
    return {name: each.where(valid, 0) for name, each in criterion.box_errors(predicted_xyxy, true_xyxy, once).items()}


def _by_name(kind: str, result: Tensor | Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Name what a user's loss returned: "box" for one tensor, and "box nwd" for a dictionary's "nwd"."""
    if isinstance(result, Mapping) and result:
        return {f"{kind} {name}": errors for name, errors in result.items()}
    return {kind: cast(Tensor, result)}


def _require_gradient(name: str, errors: Tensor, predictions: Tensor) -> None:
    """Refuse a loss that teaches nothing. The other terms would still train the network, and hide the fault."""
    if predictions.requires_grad and torch.is_grad_enabled() and not errors.requires_grad:
        raise UserError(
            f"The {name} loss has no gradient, so it would not train the network. Compute it from the predictions with "
            "torch's operations, and not under no_grad, after detach or in NumPy."
        )


def _shown(result: object) -> str:
    return f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"


def _bins(side_logits: Tensor) -> Tensor:
    return torch.arange(side_logits.shape[-1], device=side_logits.device, dtype=side_logits.dtype)


def _boxes(side_logits: Tensor, centres_xy: Tensor) -> Tensor:
    """Decode (..., 4, bins) logits of the distances to a box's sides into xyxy boxes, in cells."""
    sides = side_logits.softmax(-1) @ _bins(side_logits) if side_logits.shape[-1] > 1 else side_logits[..., 0]
    return torch.cat([centres_xy - sides[..., :2], centres_xy + sides[..., 2:]], -1)


def _ciou(first_xyxy: Tensor, second_xyxy: Tensor) -> Tensor:
    return metrics.bbox_iou(first_xyxy, second_xyxy, xywh=False, CIoU=True)[..., 0]


def _alignment(score: Tensor, overlap: Tensor) -> Tensor:
    return score.sqrt() * overlap.pow(6)


def _assign(
    boxes_xyxy: Tensor, scores: Tensor, centres_xy: Tensor, targets: Targets, criterion: Criterion
) -> Positives:
    """Do task-aligned assignment: each object selects the anchors inside it that are best aligned with it."""
    batch, anchor_count, _ = boxes_xyxy.shape
    count = len(targets.class_ids)
    objects = torch.arange(count, device=scores.device)
    if not count:
        return Positives(objects, objects, objects.float(), objects.bool())

    planes = boxes_xyxy.mT.contiguous()  # One coordinate after another, for contiguous arithmetic.
    best_packed = objects.new_zeros(batch, anchor_count)
    top_k = []
    for start in range(0, count, OBJECTS_AT_ONCE):
        image, class_id, true_xyxy, index = (t[start : start + OBJECTS_AT_ONCE] for t in (*targets, objects))
        inside = _inside(centres_xy, true_xyxy, criterion.floor_px)
        overlap = _ciou(true_xyxy[:, None], planes[image].mT)
        overlap = overlap.where(inside & (overlap > 0), 0)
        anchor = _alignment(scores[image, class_id], overlap).topk(criterion.topk).indices
        # Non-negative floats sort as their bits do, so the overlap goes in the high 32 bits and the object in the
        # low 32, and one maximum finds the best overlap and its earliest object.
        packed = overlap.view(torch.int32).long() << 32 | (count - 1 - index)[:, None]
        best_packed.scatter_reduce_(0, image[:, None].expand_as(packed), packed, "amax")
        top_k.append((image[:, None] * anchor_count + anchor, inside.gather(1, anchor), packed.gather(1, anchor)))
    row, valid, packed = (torch.cat(parts).flatten() for parts in zip(*top_k, strict=True))

    # An anchor that several objects select goes to the one that it overlaps most. Its pairs share its weight.
    selections = scores.new_zeros(batch * anchor_count).index_add_(0, row, valid.float())[row]
    packed = best_packed.flatten()[row].where(selections > 1, packed)
    object_index = count - 1 - (packed & 0xFFFFFFFF)
    overlap = (packed >> 32).int().view(torch.float32) * valid
    alignment = _alignment(scores[row // anchor_count, targets.class_ids[object_index], row % anchor_count], overlap)

    def best_of_object(values: Tensor) -> Tensor:
        return values.new_zeros(count).scatter_reduce_(0, object_index, values, "amax")[object_index]

    if criterion.one_to_one:
        # Each object keeps its best anchor only, and the earliest among equals.
        rank = (alignment.view(torch.int32).long() << 32 | batch * anchor_count - row) * valid
        valid = valid & (rank == best_of_object(rank))
        alignment, overlap = alignment * valid, overlap * valid
    weight = alignment * best_of_object(overlap) / (best_of_object(alignment) + EPSILON)
    return Positives(row, object_index, weight / selections.clamp(min=1), valid)


def _inside(points_xy: Tensor, boxes_xyxy: Tensor, floor_px: int) -> Tensor:
    """Return (boxes, points): which points lie in each box, once its sides are widened to the floor."""
    margin = (floor_px - (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2])).clamp(min=0) / 2
    low, high = (boxes_xyxy[:, :2] - margin)[..., None], (boxes_xyxy[:, 2:] + margin)[..., None]
    points = points_xy.T.contiguous()
    within = (points > low) & (points < high)
    return within[:, 0] & within[:, 1]
