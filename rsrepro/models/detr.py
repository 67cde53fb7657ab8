"""Train and run a network that ends in Ultralytics' RT-DETR decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from rsrepro.errors import UserError
from rsrepro.models._ultralytics import detr_loss_class, modules, torch_utils
from rsrepro.models.detector import DenseDetector, LossTerms, NumberedLayer, SizeHW, Targets
from rsrepro.models.graph import LayerGraph
from rsrepro.models.nms import MIN_CONFIDENCE
from rsrepro.models.yolo_loss import BoxLoss, Criterion
from rsrepro.studies.recipe import Recipe

_TERMS = {"box": "loss_giou", "class": "loss_class", "L1": "loss_bbox"}  # With the start of Ultralytics' names.


class DetrDetector(DenseDetector):
    """The outputs are the body's maps. The decoder runs later, since in training it also sees the true boxes.

    A `box_loss` takes the place of GIoU in the loss of every decoder layer. The matcher's cost and the L1 term stay.
    """

    end2end = True  # It needs no NMS.

    def __init__(
        self,
        body: nn.Module,
        head: modules.RTDETRDecoder,
        recipe: Recipe,
        box_loss: BoxLoss | None = None,
        **other_slots: object,
    ) -> None:
        if other_slots:
            raise UserError(f"RT-DETR has a class loss and a matcher of its own, and no {next(iter(other_slots))} slot")
        super().__init__()
        self.body, self.head, self.recipe, self.max_det = body, head, recipe, recipe.max_det
        self.box_loss = box_loss
        torch_utils.initialize_weights(self)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.body(images)

    def run_network(self, images: Tensor) -> object:
        return self.head(list(self(images)))

    def numbered_layers(self) -> list[NumberedLayer]:
        return self.body.numbered(self.head) if isinstance(self.body, LayerGraph) else []

    def loss_terms(self, outputs: Sequence[Tensor], targets: Targets, size_hw: SizeHW) -> LossTerms:
        """Return the box, class and L1 terms, each summed over all layers. As in Ultralytics, they are not scaled."""
        boxes = box_convert(targets.boxes, "xyxy", "cxcywh")
        scale = boxes.new_tensor(size_hw[::-1] * 2)
        batch = {
            "cls": targets.class_ids,
            "bboxes": boxes / scale,
            "batch_idx": targets.image_index,
            "gt_groups": targets.image_index.bincount(minlength=len(outputs[0])).tolist(),
        }
        found = self.head(list(outputs), batch)
        boxes, scores, encoder_boxes, encoder_scores, denoising = found if self.training else found[1]
        extra = {}
        if denoising:
            (noisy_boxes, boxes), (noisy_scores, scores) = (
                t.split(denoising["dn_num_split"], 2) for t in (boxes, scores)
            )
            extra = {"dn_bboxes": noisy_boxes, "dn_scores": noisy_scores, "dn_meta": denoising}
        predictions = torch.cat([encoder_boxes[None], boxes]), torch.cat([encoder_scores[None], scores])
        criterion = detr_loss_class()(self.head.nc)
        parts = criterion(predictions, batch, **extra)
        terms = {
            term: torch.stack([parts[name] for name in parts if name.startswith(start)]).sum()
            for term, start in _TERMS.items()
        }
        if self.box_loss is None or not len(targets.boxes):
            return terms
        del terms["box"]
        return self._own_box_terms(criterion.matches, scale, criterion.loss_gain["giou"]) | terms

    def decode(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> tuple[Tensor, Tensor]:
        boxes, logits = (layers[-1].float() for layers in self.head(list(outputs))[1][:2])
        return box_convert(boxes, "cxcywh", "xyxy") * boxes.new_tensor(size_hw[::-1] * 2), logits.sigmoid()

    def detect(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> list[Tensor]:
        rows = self.head(list(outputs))[0].float()[:, : self.max_det]
        boxes_xyxy = box_convert(rows[..., :4], "cxcywh", "xyxy") * rows.new_tensor(size_hw[::-1] * 2)
        return [found[found[:, 4] > MIN_CONFIDENCE] for found in torch.cat([boxes_xyxy, rows[..., 4:]], 2)]

    def _own_box_terms(self, matches: Sequence[tuple[Tensor, Tensor]], scale: Tensor, gain: float) -> LossTerms:
        """Sum the user's box loss over the layers. It is called once, so that its running means move once a step."""
        predicted, true = (
            box_convert(torch.cat(boxes).float(), "cxcywh", "xyxy") * scale for boxes in zip(*matches, strict=True)
        )
        weights = torch.cat([true.new_full((len(boxes),), gain / len(boxes)) for boxes, _ in matches])
        with torch.autocast(true.device.type, enabled=False):
            errors = Criterion(self.recipe, box_loss=self.box_loss).box_errors(predicted, true, weights > 0)
            return {name: each @ weights for name, each in errors.items()}
