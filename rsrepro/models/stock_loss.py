"""Heads that YOLOv8's loss does not fit, trained with Ultralytics' own: YOLOv10's, YOLO26's and other bin counts."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor
from torchvision.ops import box_convert

from rsrepro.conventions import MAX_DETECTIONS
from rsrepro.models.detector import SizeHW, Targets
from rsrepro.models.nms import MIN_CONFIDENCE
from rsrepro.models.parts import loss as stock
from rsrepro.models.parts import modules
from rsrepro.models.yolo import YoloDetector, run_branch


class StockLossDetector(YoloDetector):
    graphable = False  # The stock loss reads object counts on the host.

    def loss(self, outputs: Sequence[Tensor], targets: Targets, size_hw: SizeHW) -> Tensor:
        criterion = stock.v8DetectionLoss(self._as_stock_model())
        return self._branch_loss(criterion, outputs, targets, size_hw, self.recipe.small_box_floor)

    def _as_stock_model(self) -> SimpleNamespace:
        """What a stock loss reads from a model. It binds to the device, so it is made anew for each call."""
        return SimpleNamespace(args=self.recipe, model=[self.head], parameters=self.parameters)

    def _branch_loss(
        self,
        criterion: stock.v8DetectionLoss,
        outputs: Sequence[Tensor],
        targets: Targets,
        size_hw: SizeHW,
        floor: bool,
    ) -> Tensor:
        if not floor:
            criterion.assigner.stride_val = 0
        box_logits, class_logits = (output.float() for output in outputs)
        sizes = self.map_sizes(size_hw)
        height, width = (side * self.strides[0] for side in sizes[0])
        boxes_xywh = box_convert(targets.boxes_xyxy, "xyxy", "cxcywh")
        predictions = {
            "boxes": box_logits,
            "scores": class_logits,
            "feats": [box_logits.new_empty(0, 0, *size) for size in sizes],  # Only their sizes are read.
        }
        batch = {
            "batch_idx": targets.image_index,
            "cls": targets.class_ids,
            "bboxes": boxes_xywh / boxes_xywh.new_tensor([width, height, width, height]),
        }
        return criterion.loss(predictions, batch)[0]


class EndToEndDetector(StockLossDetector):
    """A second branch learns to give one box for each object, so detection needs no NMS.

    The outputs are the one-to-many branch's pair, which fusing removes, then the one-to-one branch's.
    """

    epoch = 0

    def predict(self, maps: Sequence[Tensor]) -> list[Tensor]:
        one_to_many = [] if self.head.cv2 is None else super().predict(maps)
        if self.training:
            maps = [level.detach() for level in maps]
        return [*one_to_many, run_branch(self.head.one2one_cv2, maps), run_branch(self.head.one2one_cv3, maps)]

    def begin_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def loss(self, outputs: Sequence[Tensor], targets: Targets, size_hw: SizeHW) -> Tensor:
        criterion = stock.E2ELoss(self._as_stock_model())
        # The floor is part of YOLO26's design. YOLOv10 predates it, and follows the recipe like the others.
        floor = self.recipe.small_box_floor or not isinstance(self.head, modules.v10Detect)
        one_to_many = self._branch_loss(criterion.one2many, outputs[:2], targets, size_hw, floor)
        one_to_one = self._branch_loss(criterion.one2one, outputs[2:], targets, size_hw, floor)
        share = criterion.decay(self.epoch)
        return one_to_many * share + one_to_one * (1 - share)

    def detect(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> list[Tensor]:
        boxes_xyxy, scores = self.decode(outputs, size_hw)
        confidences, class_ids, anchors = self.head.get_topk_index(scores, MAX_DETECTIONS)
        batch = torch.cat([boxes_xyxy.take_along_dim(anchors[..., None], 1), confidences, class_ids], 2)
        return [rows[rows[:, 4] > MIN_CONFIDENCE] for rows in batch]
