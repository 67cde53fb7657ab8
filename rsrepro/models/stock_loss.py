"""Call Ultralytics' own detection and OBB losses, with a user's box loss, class loss or assigner if there is one."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from rsrepro.models._ultralytics import cfg
from rsrepro.models._ultralytics import loss as stock
from rsrepro.models.detector import SizeHW, Targets
from rsrepro.models.yolo_loss import Criterion


def stock_loss(
    head: nn.Module,
    outputs: Sequence[Tensor],
    map_sizes: Sequence[SizeHW],
    targets: Targets,
    criterion: Criterion,
    assigner: Callable[..., Any] | None = None,
) -> Tensor:
    """Return the box, class and DFL terms, scaled by the batch size. An oriented box's term includes its angle's.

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
        loss.bce = criterion.class_errors
    if criterion.box_loss is not None:
        loss.bbox_loss = _OwnBoxLoss(loss.reg_max, criterion)

    predictions: dict[str, Any] = dict(zip(("boxes", "scores", "angle"), (x.float() for x in outputs), strict=False))
    predictions["feats"] = [predictions["boxes"].new_empty(0, 0, *size) for size in map_sizes]  # Only sizes are read.
    height, width = (side * int(loss.stride[0]) for side in map_sizes[0])
    boxes = targets.boxes if oriented else box_convert(targets.boxes, "xyxy", "cxcywh")
    shares = boxes / boxes.new_tensor([width, height, width, height, 1][: boxes.shape[1]])
    terms = loss.loss(predictions, {"batch_idx": targets.image_index, "cls": targets.class_ids, "bboxes": shares})[0]
    return torch.stack([terms[0] + terms[3], terms[1], terms[2]]) if oriented else terms


class _OwnBoxLoss(stock.BboxLoss):
    """Ultralytics' box and DFL terms, with a user's loss in the place of CIoU."""

    def __init__(self, bins: int, criterion: Criterion) -> None:
        super().__init__(bins)
        self._criterion = criterion

    def forward(self, *arguments: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        _, predicted, _, true, target_scores, total_weight, positive, _, strides = arguments
        box, dfl = super().forward(*arguments)
        if (positive := positive.bool()).any():
            matched = ((boxes * strides)[positive] for boxes in (predicted, true))
            errors = self._criterion.box_errors(*matched, positive[positive])  # type: ignore[call-arg]
            box = (errors * target_scores[positive].sum(1)).sum() / total_weight
        return box, dfl
