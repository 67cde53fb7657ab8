"""Put a fork's own model, loss, decoding and fusing behind the interface that the training engine uses."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert

from rsrepro.catalog.spec import ModelSpec
from rsrepro.errors import UserError
from rsrepro.models.detector import DenseDetector, LossTerms, NumberedLayer, SizeHW, Targets, lay_out_kernels
from rsrepro.models.fork.containment import contained
from rsrepro.models.fork.loading import ForkCopy, load_fork
from rsrepro.models.fork.model import ForkModel, build_model
from rsrepro.models.fork.stock import loss_only_detector, stock_outputs
from rsrepro.models.nms import MIN_CONFIDENCE
from rsrepro.studies.recipe import Recipe
from rsrepro.utils import GREY

_OUR_NAMES = {"cls": "class", "dfl": "DFL", "giou": "box", "l1": "L1"}


def fork_detector(spec: ModelSpec, num_classes: int, recipe: Recipe, losses: Mapping[str, Any]) -> "ForkDetector":
    """Load a new copy of a fork, and let it build its row. `losses` are the row's loss modules, by slot."""
    assert spec.fork
    fork = load_fork(spec.fork)
    built = build_model(fork, spec.fork, num_classes, recipe, spec.oriented)
    detector = ForkDetector(fork, built, recipe, None if spec.has_fork_loss else losses)
    detector.needs_contiguous = not (spec.fork_use and spec.fork_use.channels_last)
    return detector.train()


class ForkDetector(DenseDetector):
    """A fork's model. Its outputs are the images as the model gets them and, in evaluation, what the model returned.

    In training the model runs within `loss_terms`, as it does in the fork's trainer, since it may need the true boxes.
    """

    needs_contiguous = True  # Until the fork's code has been seen to work with channels-last tensors.

    def __init__(self, fork: ForkCopy, built: ForkModel, recipe: Recipe, losses: Mapping[str, Any] | None) -> None:
        super().__init__()
        self.fork, self.imgsz, self.max_det = fork, recipe.imgsz, recipe.max_det
        self.model, self.task, self._loss_names = built
        self.oriented = self.task == "obb"
        head, self._step = self.model.model[-1], max(32, int(self.model.stride.max()))
        has_one2one = getattr(head, "one2one_cv2", None) is not None
        if has_one2one and not getattr(head, "end2end", True):  # As a stock row, it detects with that branch.
            head.end2end = True
        self.end2end = has_one2one or self._selects_rows or self.task == "detr"  # It needs no NMS.
        if hasattr(head, "max_det"):
            head.max_det = recipe.max_det
        self._updates_loss = "criterion.update" in fork.source("engine/trainer.py")
        self.model.loss_updates = 0  # Kept there, it is saved with the fork's other state.
        with self._blamed("cannot make its loss"):
            self.stock = None if losses is None else loss_only_detector(head, self.task, recipe, losses)
        self._make_criterion()

    def forward(self, images: Tensor) -> list[Any]:
        size_hw = [side + -side % self._step for side in images.shape[2:]]
        if self.training:
            return [self._framed(images, size_hw)]
        # The head decodes its own boxes, which half precision would round by up to half a pixel.
        with self._blamed("fails"), torch.autocast("cuda", enabled=False):
            # RT-DETR's validator gives it only squares, and old releases misplace its anchors on any other image.
            framed = self._framed(images, [max(size_hw)] * 2 if self.task == "detr" else size_hw)
            try:
                return [framed, self.model(framed)]
            except (RuntimeError, AssertionError) as error:  # Some blocks fit only the size that they were built for.
                if max(images.shape[2:]) - self.imgsz not in (0, 32) or isinstance(error, torch.OutOfMemoryError):
                    raise
            framed = self._framed(images, [self.imgsz] * 2)
            return [framed, self.model(framed)]

    def loss_terms(self, outputs: Sequence[Any], targets: Targets, size_hw: SizeHW) -> LossTerms:
        images, *result = outputs
        targets = targets._replace(boxes=self._moved(targets.boxes, self._offset_xy(images, size_hw)))
        height, width = images.shape[2:]
        with self._blamed("fails in a training step" if self.training else "fails in its validation loss"):
            if self.stock is not None:

                def run(batch: object = None) -> Any:
                    return result[0] if result else self.model(images, **{"batch": batch} if batch else {})

                raw: Any = [images, run] if self.task == "detr" else stock_outputs(run(), self.model.model[-1])
                return self.stock.loss_terms(raw, targets, (height, width))
            boxes = targets.boxes if self.oriented else box_convert(targets.boxes, "xyxy", "cxcywh")
            batch = {
                "img": images,
                "batch_idx": targets.image_index.float(),
                "cls": targets.class_ids[:, None].float(),
                "bboxes": boxes / boxes.new_tensor([width, height, width, height, 1][: boxes.shape[1]]),
            }
            total, shown = self.model.loss(batch, *result) if result else self.model(batch)
            return self._named_terms(total.sum(), shown, len(images))

    def decode(self, outputs: Sequence[Any], size_hw: SizeHW) -> tuple[Tensor, Tensor]:
        images, result = outputs
        head = self.model.model[-1]
        with self._blamed("fails as it decodes"):
            if self._selects_rows and self.task != "detr" and hasattr(head, "_inference"):
                boxes, scores = self._read_anchors(head._inference(result[1]["one2one"]), "xyxy")
            else:
                boxes, scores = self._read(result, images)
        return self._moved(boxes, [-x for x in self._offset_xy(images, size_hw)]), scores

    def detect(self, outputs: Sequence[Any], size_hw: SizeHW) -> list[Tensor]:
        images, result = outputs
        if not self.end2end:
            return super().detect(outputs, size_hw)
        with self._blamed("fails as it decodes"):
            boxes, scores = self._read(result, images)
        boxes = self._moved(boxes, [-x for x in self._offset_xy(images, size_hw)])
        confidences, pairs = scores.flatten(1).topk(min(self.max_det, scores[0].numel()))
        boxes = boxes.take_along_dim(pairs[..., None] // scores.shape[2], 1)
        rows = torch.cat([boxes, confidences[..., None], pairs[..., None] % scores.shape[2]], 2)
        return [found[found[:, -2] > MIN_CONFIDENCE] for found in rows]

    def begin_epoch(self, epoch: int) -> None:
        if self.stock is not None:
            self.stock.begin_epoch(epoch)
        elif self._updates_loss and hasattr(self.model.criterion, "update"):
            for _ in range(self.model.loss_updates, epoch):
                self.model.criterion.update()
            self.model.loss_updates = epoch

    def numbered_layers(self) -> list[NumberedLayer]:
        """Number the layers as the fork's weights do. A backbone that the YAML counts as five layers is one here."""
        layers = []
        for number, layer in enumerate(self.model.model):
            sources = [layer.f] if isinstance(layer.f, int) else layer.f
            inputs = (str(source if source >= 0 else number + source) for source in sources)
            layers.append(NumberedLayer(str(number), tuple(each.replace("-1", "image") for each in inputs), layer))
        return layers

    def use_static_loss(self) -> str | None:
        return self.stock.use_static_loss() if self.stock is not None else "it has the loss of its fork"

    def fuse(self) -> None:
        """Let the fork merge its layers for deployment, in place."""
        for child in self.children():
            lay_out_kernels(child, torch.contiguous_format)  # Its `fuse` takes views of the kernels.
        with self._blamed("cannot be fused"), contained():
            self.model.fuse(verbose=False)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        device = next(self.parameters()).device
        super()._apply(fn, recurse)
        if device != (moved := next(self.parameters()).device) and moved.type != "meta":
            self._make_criterion()  # A fork's loss stays on the device on which it was made.
        return self

    def _make_criterion(self) -> None:
        """Make the fork's loss now, so that its running means are saved. As in the fork, it is not optimized."""
        if self.stock is None:
            with self._blamed("cannot make its loss"), contained():
                vars(self)["criterion"] = vars(self.model)["criterion"] = self.model.init_criterion()

    def _named_terms(self, total: Tensor, shown: Any, batch_size: int) -> LossTerms:
        """Return the terms that the fork shows, with the gradient of its total, which need not be their sum."""
        values = list(shown.values() if isinstance(shown, dict) else shown.flatten())
        names = list(shown) if isinstance(shown, dict) else list(self._loss_names)
        if len(set(names)) != len(values):
            names = [f"term {number}" for number in range(1, len(values) + 1)]
        values = [value.detach() * batch_size for value in values]
        values[0] = values[0] + (total - total.detach())
        names = [name.removesuffix("_loss") for name in names]
        ours = [_OUR_NAMES.get(name, name) for name in names]
        return dict(zip(ours if len(set(ours)) == len(ours) else names, values, strict=True))

    @property
    def _selects_rows(self) -> bool:
        """Whether the head itself chooses its best detections, as it does in newer releases where it needs no NMS."""
        head = self.model.model[-1]
        return hasattr(head, "postprocess") if self.task == "detr" else bool(getattr(head, "end2end", False))

    def _read(self, result: Any, images: Tensor) -> tuple[Tensor, Tensor]:
        """Turn what the model returns in evaluation into boxes and scores, as `decode` describes them."""
        found = result["one2one"] if isinstance(result, dict) else result
        found = found[0] if isinstance(found, tuple | list) else found
        if not (self._selects_rows or self.task == "detr"):
            return self._read_anchors(found, "cxcywh")
        if self._selects_rows:
            self._require(found, found.shape[2] == 6 + self.oriented)
            confidences, class_ids = found[..., 4:5], found[..., 5:6].long()
        else:  # The validator of such a release keeps each query's best class.
            self._require(found, found.shape[2] == 4 + self.model.nc)
            confidences, class_ids = found[..., 4:].max(2, keepdim=True)
        scores = confidences * (class_ids == torch.arange(self.model.nc, device=found.device))
        if self.task == "detr":
            return box_convert(found[..., :4], "cxcywh", "xyxy") * images.shape[2], scores
        return torch.cat([found[..., :4], found[..., 6:]], 2), scores

    def _read_anchors(self, found: Tensor, form: str) -> tuple[Tensor, Tensor]:
        self._require(found, found.shape[1] == 4 + self.model.nc + self.oriented)
        boxes, scores, angles = found.float().mT.tensor_split([4, 4 + self.model.nc], 2)
        return torch.cat([boxes, angles], 2) if self.oriented else box_convert(boxes, form, "xyxy"), scores

    def _require(self, found: Tensor, fits: bool) -> None:
        if not fits or found.ndim != 3:
            raise UserError(f"its head returns the shape {tuple(found.shape)}, which no head of Ultralytics' does")

    def _framed(self, images: Tensor, size_hw: Sequence[int]) -> Tensor:
        """Pad images evenly to a size, or cut their margins."""
        if tuple(size_hw) != images.shape[2:]:
            down, across = (size_hw[0] - images.shape[2]) // 2, (size_hw[1] - images.shape[3]) // 2
            images = F.pad(images, (across, across, down, down), value=GREY / 255)
        return images.contiguous() if self.needs_contiguous else images

    def _offset_xy(self, framed: Tensor, size_hw: SizeHW) -> list[int]:
        return [(framed.shape[3] - size_hw[1]) // 2, (framed.shape[2] - size_hw[0]) // 2]

    def _moved(self, boxes: Tensor, offset_xy: list[int]) -> Tensor:
        if not any(offset_xy):
            return boxes
        return boxes + boxes.new_tensor([*offset_xy, 0, 0, 0] if self.oriented else offset_xy * 2)

    def _blamed(self, failure: str) -> AbstractContextManager[None]:
        return self.fork.blamed(f"{self.model.yaml['yaml_file']} of the fork {self.fork.name} {failure}")
