"""Call Ultralytics' own detection and OBB losses, with a user's box loss, class loss or assigner if there is one."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torchvision.ops import box_convert

from rsrepro.models._ultralytics import cfg
from rsrepro.models._ultralytics import loss as stock
from rsrepro.models.detector import LossTerms, SizeHW, Targets
from rsrepro.models.yolo_loss import Criterion, scaled, sides_term_name


def stock_loss(
    head: nn.Module,
    outputs: Sequence[Tensor],
    map_sizes: Sequence[SizeHW],
    targets: Targets,
    criterion: Criterion,
    assigner: Callable[..., Any] | None = None,
) -> LossTerms:
    """Return the box, class, DFL and, if oriented, angle terms, scaled by the batch size.

    Args:
        outputs: One branch's box logits, class logits and, if oriented, angles, each (batch, channels, anchors).
        map_sizes: The height and width of each of the head's levels, finest first.
    """
    oriented, recipe = len(outputs) == 3, criterion.recipe
    gains = SimpleNamespace(box=recipe.box, cls=recipe.cls, dfl=recipe.dfl, angle=cfg.DEFAULT_CFG_DICT["angle"])
    # A stock loss binds to the device of the model's parameters, so it is made anew for each call.
    model: Any = SimpleNamespace(args=gains, model=[head], parameters=lambda: iter(outputs))
    kind = stock.v8OBBLoss if oriented else stock.v8DetectionLoss
    loss: Any = kind(model, criterion.topk, 1 if criterion.one_to_one else None)
    loss.assigner.stride_val = criterion.floor_px
    if assigner is not None:
        loss.assigner = assigner
    if criterion.class_loss is not None:
        loss.bce = _OwnClassLoss(criterion)
    if criterion.box_loss is not None:
        loss.bbox_loss = _OwnBoxLoss(loss.reg_max, criterion)

    predictions: dict[str, Any] = dict(zip(("boxes", "scores", "angle"), (x.float() for x in outputs), strict=False))
    predictions["feats"] = [predictions["boxes"].new_empty(0, 0, *size) for size in map_sizes]  # Only sizes are read.
    height, width = (side * int(loss.stride[0]) for side in map_sizes[0])
    boxes = targets.boxes if oriented else box_convert(targets.boxes, "xyxy", "cxcywh")
    shares = boxes / boxes.new_tensor([width, height, width, height, 1][: boxes.shape[1]])
    batch = {"batch_idx": targets.image_index, "cls": targets.class_ids, "bboxes": shares}
    box, cls, *others = loss.loss(predictions, batch)[0]
    terms: LossTerms = {}
    for part, gain, stock_term in [(loss.bbox_loss, recipe.box, {"box": box}), (loss.bce, recipe.cls, {"class": cls})]:
        terms |= scaled(scaled(getattr(part, "terms", {}), gain), len(outputs[0])) or stock_term
    return terms | dict(zip((sides_term_name(loss.reg_max), "angle"), others, strict=False))


class _OwnClassLoss:
    """A user's loss in place of binary cross-entropy. It returns zero to Ultralytics, and keeps its named `terms`."""

    def __init__(self, criterion: Criterion) -> None:
        self._criterion = criterion
        self.terms: LossTerms = {}

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        errors = self._criterion.class_errors(logits, targets)
        self.terms = {name: each.sum() / targets.sum().clamp(min=1) for name, each in errors.items()}
        return logits.new_zeros(())


class _OwnBoxLoss(stock.BboxLoss):
    """Ultralytics' box and DFL terms. It also keeps the terms of a user's loss, which take the place of CIoU."""

    def __init__(self, bins: int, criterion: Criterion) -> None:
        super().__init__(bins)
        self._criterion = criterion
        self.terms: LossTerms = {}

    def forward(self, *arguments: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        _, predicted, _, true, target_scores, total_weight, positive, _, strides = arguments
        box, dfl = super().forward(*arguments)
        if (positive := positive.bool()).any():
            matched = ((boxes * strides)[positive] for boxes in (predicted, true))
            errors = self._criterion.box_errors(*matched, positive[positive])  # type: ignore[call-arg]
            weights = target_scores[positive].sum(1)
            self.terms = {name: (each * weights).sum() / total_weight for name, each in errors.items()}
        return box, dfl
