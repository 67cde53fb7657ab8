"""Compute the loss of a stock row, with any loss modules, on the outputs of a fork's network."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rsrepro.errors import UserError
from rsrepro.models.detector import Detector
from rsrepro.models.detr import DetrDetector
from rsrepro.models.yolo import yolo_detector
from rsrepro.studies.recipe import Recipe


class _Head(nn.Module):
    """A head with no layers, which only describes the fork's."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.end2end = getattr(head, "one2one_cv2", None) is not None
        vars(self).update({name: getattr(head, name) for name in ("nc", "reg_max", "stride") if hasattr(head, name)})

    def forward(self, outputs: Any, batch: dict[str, Any]) -> Any:
        """Run RT-DETR, whose decoder also sees the true boxes. `outputs[1]` runs the fork's model on a batch."""
        found = outputs[1](batch)
        if denoising := (found if self.training else found[1])[4]:  # Earlier releases add noise to every true box.
            denoising.setdefault("dn_gt_idx", torch.arange(len(batch["cls"])).split(batch["gt_groups"]))
        return found


class OBB(_Head):
    """The same for rotated boxes. Heads are told apart by this name."""


def loss_only_detector(head: Any, task: str, recipe: Recipe, losses: Mapping[str, Any]) -> Detector:
    """Make a stock detector without layers, whose `loss_terms` fit a fork's head."""
    outline: Any = (OBB if task == "obb" else _Head)(head)
    join = DetrDetector if task == "detr" else yolo_detector
    return join(nn.Identity(), outline, recipe, **losses)


def stock_outputs(result: Any, head: Any) -> list[Tensor]:
    """Turn what a YOLO head of any release returns, in either mode, into the outputs of a `YoloDetector`."""
    if isinstance(result, tuple) and isinstance(result[0], Tensor):  # In evaluation, the decoded boxes come first.
        return stock_outputs(result[1], head)
    if isinstance(result, tuple):  # An oriented head before 8.4.
        return [*stock_outputs(result[0], head), result[1]]
    if isinstance(result, dict) and "one2one" in result:
        return [*stock_outputs(result["one2many"], head), *stock_outputs(result["one2one"], head)]
    if isinstance(result, dict) and "boxes" in result:
        return [result[name] for name in ("boxes", "scores", "angle") if name in result]
    sizes = [4 * head.reg_max, head.nc]
    if isinstance(result, list) and all(isinstance(x, Tensor) and x.shape[1] == sum(sizes) for x in result):
        levels = result[: len(head.stride)]  # Any further ones are an auxiliary head's.
        return list(torch.cat([level.flatten(2) for level in levels], 2).split(sizes, 1))
    raise UserError(f"the outputs of its head {type(head).__name__} are of a kind that only its own loss can read")
