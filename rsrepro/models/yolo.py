"""Train and run a network that ends in one of Ultralytics' detection heads, or in a user's head made like them."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from rsrepro.errors import UserError
from rsrepro.models._ultralytics import inherits, modules, tal, torch_utils
from rsrepro.models.detector import DenseDetector, LossTerms, NumberedLayer, SizeHW, Targets
from rsrepro.models.graph import LayerGraph
from rsrepro.models.nms import MIN_CONFIDENCE
from rsrepro.models.stock_loss import stock_loss
from rsrepro.models.yolo_loss import BoxLoss, ClassLoss, Criterion, yolo_loss
from rsrepro.studies.recipe import Recipe

STOCK_HEADS = (modules.Detect, modules.v10Detect, modules.OBB, modules.OBB26)
ONE_TO_MANY_SHARES = 0.8, 0.1  # Of an end-to-end head's loss, in the first and the last epoch.
_HEAD_METHODS = (
    *("forward", "forward_head", "one2many", "one2one"),
    *("_inference", "_get_decode_boxes", "decode_bboxes", "postprocess"),
)


class DetectV8(modules.Detect):
    """YOLOv8's head. It has its own `legacy` flag, since parsing any YAML overwrites that of Detect."""

    legacy = True

    def __init__(self, channels: Sequence[int], strides: Sequence[int], num_classes: int) -> None:
        super().__init__(num_classes, ch=tuple(channels))
        self.stride = torch.tensor(strides, dtype=torch.float32)
        self.bias_init()


def yolo_detector(
    body: nn.Module,
    head: Any,
    recipe: Recipe,
    *,
    box_loss: BoxLoss | None = None,
    class_loss: ClassLoss | None = None,
    assigner: Callable[..., Any] | None = None,
) -> "YoloDetector":
    """Join a body and a head, or raise a UserError for parts that do not go together.

    Args:
        body: Takes images to one map for each level of the head, finest first.
        head: Detect, v10Detect, OBB, OBB26 or a user's head made like them, with its strides and biases set.
        recipe: Gives the loss its gains, and the detector its cap on detections.
        box_loss: Replaces CIoU.
        class_loss: Replaces binary cross-entropy.
        assigner: A class made like TaskAlignedAssigner, or a `functools.partial` of one.
    """
    name = type(head).__name__
    oriented = inherits(type(head), "OBB")
    if type(head).__module__.startswith("ultralytics.") and type(head) not in STOCK_HEADS:
        raise UserError(f"it ends in {name}, and only the Detect, v10Detect, OBB and OBB26 heads can be trained")
    if missing := [field for field in ("nc", "reg_max", "stride") if not hasattr(head, field)]:
        raise UserError(f"its head {name} has no attribute {missing[0]}. Make it a subclass of Ultralytics' Detect")
    if oriented and box_loss is not None:
        raise UserError("a box loss compares horizontal boxes, so it cannot be used on an oriented split")
    assigner_bases = getattr(getattr(assigner, "func", assigner), "__mro__", ())
    if tal.TaskAlignedAssigner in assigner_bases and (tal.RotatedTaskAlignedAssigner in assigner_bases) != oriented:
        raise UserError(
            "for oriented boxes, make the assigner a subclass of RotatedTaskAlignedAssigner"
            if oriented
            else "for horizontal boxes, make the assigner a subclass of TaskAlignedAssigner, and not of the rotated one"
        )
    return YoloDetector(body, head, recipe, box_loss, class_loss, assigner)


class YoloDetector(DenseDetector):
    """A body and a head, in which every norm gets Ultralytics' settings.

    A branch's outputs are box logits (batch, 4 × bins, anchors), class logits (batch, classes, anchors) and, if
    oriented, angles (batch, 1, anchors). An end-to-end head has a one-to-many branch, which fusing removes, and then a
    one-to-one branch, which needs no NMS. In evaluation mode, a user's head adds what it decoded itself.
    """

    branch_shares: Tensor

    def __init__(
        self,
        body: nn.Module,
        head: Any,
        recipe: Recipe,
        box_loss: BoxLoss | None = None,
        class_loss: ClassLoss | None = None,
        assigner: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        self.body, self.head, self.recipe = body, head, recipe
        self.box_loss, self.class_loss = box_loss, class_loss
        self.strides = tuple(int(stride) for stride in head.stride)
        self.max_det = head.max_det = recipe.max_det
        self.oriented = inherits(type(head), "OBB")
        self.end2end = getattr(head, "one2one_cv2", None) is not None or bool(getattr(head, "end2end", False))
        self._branch_outputs = ("boxes", "scores", "angle") if self.oriented else ("boxes", "scores")
        self.has_own_head = not any(_works_as(head, stock) for stock in STOCK_HEADS)
        if self.has_own_head:
            head.dynamic = True  # Its cached anchors would stay behind when it moves to another device.
        if self.end2end:
            head.end2end = True
            self.register_buffer("branch_shares", torch.empty(2), persistent=False)
            self.begin_epoch(0)
        self.assigner = assigner and self._make_assigner(assigner, one_to_one=False)
        self.one2one_assigner = self._make_assigner(assigner, one_to_one=True) if assigner and self.end2end else None
        # Any other head or part starts with Ultralytics' own loss. `use_static_loss` switches it to ours.
        is_usual = head.reg_max == 16 and not (self.end2end or self.oriented or assigner) and class_loss is None
        self._static_loss = is_usual and (box_loss is None or self._criterion(one_to_one=False).takes_mask)
        torch_utils.initialize_weights(self)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.body(images)
        if self.has_own_head:
            return self._run_own_head(list(maps))
        # A stock head's `forward` would transpose every map, and decode in evaluation mode.
        outputs = [] if self.head.cv2 is None else self._run_branch(self.head.one2many, maps)
        if self.end2end:
            outputs += self._run_branch(self.head.one2one, [x.detach() for x in maps] if self.training else maps)
        return outputs

    def numbered_layers(self) -> list[NumberedLayer]:
        return self.body.numbered(self.head) if isinstance(self.body, LayerGraph) else []

    def begin_epoch(self, epoch: int) -> None:
        if self.end2end:
            first, last = ONE_TO_MANY_SHARES
            share = max(1 - epoch / max(self.recipe.epochs - 1, 1), 0) * (first - last) + last
            self.branch_shares.copy_(torch.tensor([share, 1 - share]))

    def use_static_loss(self) -> str | None:
        if self.oriented or self.assigner is not None:
            return f"{'the OBB loss' if self.oriented else 'its assigner'} has shapes that depend on the objects"
        if not self._box_loss_ignores_padding():
            return "its box loss of one box depends on the other boxes or on earlier steps"
        self._static_loss = True
        return None

    def loss_terms(self, outputs: Sequence[Tensor], targets: Targets, size_hw: SizeHW) -> LossTerms:
        with torch.autocast(outputs[0].device.type, enabled=False):
            branches, _ = self._split(outputs)
            terms = self._branch_loss(branches[0], targets, size_hw, one_to_one=False)
            if not self.end2end:
                return terms
            one_to_one = self._branch_loss(branches[1], targets, size_hw, one_to_one=True)
            first, second = self.branch_shares
            return {name: terms.get(name, 0) * first + one_to_one.get(name, 0) * second for name in terms | one_to_one}

    def decode(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> tuple[Tensor, Tensor]:
        branches, decoded = self._split(outputs)
        if decoded is not None and not self.end2end:
            boxes, scores, angles = decoded.mT.tensor_split([4, 4 + self.head.nc], 2)
            return torch.cat([boxes, angles], 2) if self.oriented else box_convert(boxes, "cxcywh", "xyxy"), scores
        distances, class_logits, *angle = (output.transpose(1, 2).float() for output in branches[-1])
        anchors_xy, strides = self.anchors(size_hw, distances.device)
        if (bins := self.head.reg_max) > 1:
            shares = distances.unflatten(2, (4, bins)).softmax(3)
            distances = (shares * torch.arange(bins, device=shares.device)).sum(3)
        if self.oriented:
            boxes = torch.cat([tal.dist2rbox(distances, angle[0], anchors_xy) * strides[:, None], angle[0]], 2)
        else:
            boxes = torch.cat([anchors_xy - distances[..., :2], anchors_xy + distances[..., 2:]], 2) * strides[:, None]
        return boxes, class_logits.sigmoid()

    def detect(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> list[Tensor]:
        if not self.end2end:
            return super().detect(outputs, size_hw)
        return [rows[rows[:, -2] > 0] for rows in self.select(outputs, size_hw)]

    def select(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> Tensor:
        """Return an end-to-end head's detections as one tensor, in which rows of zeros are padding."""
        if (rows := self._split(outputs)[1]) is None:
            boxes, scores = self.decode(outputs, size_hw)
            confidences, class_ids, anchors = self.head.get_topk_index(scores, self.max_det)
            rows = torch.cat([boxes.take_along_dim(anchors[..., None], 1), confidences, class_ids], 2)
        else:  # Ultralytics puts an angle last.
            rows = torch.cat([rows[..., :4], rows[..., 6:], rows[..., 4:6]], 2)
        return rows.where(rows[..., -2:-1] > MIN_CONFIDENCE, 0)

    def map_sizes(self, size_hw: SizeHW) -> list[SizeHW]:
        """Return each level's size. A network with a stride above 32 pads its input to a multiple of that stride."""
        height, width = (side + -side % max(self.strides) for side in size_hw)
        return [(height // stride, width // stride) for stride in self.strides]

    def anchors(self, size_hw: SizeHW, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return every cell's centre, in cells of its own level, and its stride."""
        centres, strides = [], []
        for (height, width), stride in zip(self.map_sizes(size_hw), self.strides, strict=True):
            steps = torch.arange(0.5, max(height, width), dtype=torch.float32, device=device)
            centres.append(torch.stack(torch.meshgrid(steps[:width], steps[:height], indexing="xy"), 2).flatten(0, 1))
            strides.append(steps.new_full((height * width,), stride))
        return torch.cat(centres), torch.cat(strides)

    def _run_branch(self, parts: dict[str, nn.ModuleList], maps: Sequence[Tensor]) -> list[Tensor]:
        """Run a stock head's box, class and angle layers, and join the levels of each."""
        outputs = []
        for part in parts.values():
            # Channels stay last in memory, so joining the levels transposes nothing.
            levels = [layers(level).permute(0, 2, 3, 1).flatten(1, 2) for layers, level in zip(part, maps, strict=True)]
            outputs.append(torch.cat(levels, 1).transpose(1, 2))
        if self.oriented and not isinstance(self.head, modules.OBB26):
            outputs[2] = (outputs[2].float().sigmoid() - 0.25) * math.pi
        return outputs

    def _run_own_head(self, maps: list[Tensor]) -> list[Tensor]:
        if self.head.training:
            return self._raw_outputs(self.head(maps))
        # It decodes its own boxes, which half precision would round by up to half a pixel.
        with torch.autocast(maps[0].device.type if not maps[0].is_meta else "cpu", enabled=False):
            result = self.head([level.float() for level in maps])
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UserError("in evaluation mode a head must return its decoded and its raw outputs, as Detect does")
        return [*self._raw_outputs(result[1]), result[0]]

    def _raw_outputs(self, result: Any) -> list[Tensor]:
        """Read what a head returns, in the form of today's Ultralytics or of releases before 8.4."""
        if self.end2end != (isinstance(result, dict) and "one2one" in result):
            raise UserError("a head must return 'one2many' and 'one2one' outputs if, and only if, it is end to end")
        outputs: list[Tensor] = []
        names = self._branch_outputs
        # Fusing leaves the one-to-many branch empty.
        branches = filter(None, (result["one2many"], result["one2one"])) if self.end2end else [result]
        for branch in branches:
            if isinstance(branch, list) and not self.oriented:
                joined = torch.cat([level.flatten(2) for level in branch], 2)
                outputs += joined.split([4 * self.head.reg_max, self.head.nc], 1)
            elif isinstance(branch, dict) and set(names) <= set(branch):
                outputs += [branch[name] for name in names]
            else:
                raise UserError(f"a head must return a dictionary with {', '.join(names)}, as Ultralytics' heads do")
        return outputs

    def _split(self, outputs: Sequence[Tensor]) -> tuple[list[Sequence[Tensor]], Tensor | None]:
        """Return each branch's outputs, and what a user's head decoded."""
        size = len(self._branch_outputs)
        branches = [outputs[start : start + size] for start in range(0, len(outputs) - 1, size)]
        return branches, outputs[-1] if len(outputs) % size else None

    def _criterion(self, *, one_to_one: bool) -> Criterion:
        # The floor is part of YOLO26's design. YOLOv10 predates it, and follows the recipe like the others.
        is_yolo26 = self.end2end and (self.head.reg_max == 1 or type(self.head) is modules.Detect)
        second_stride = self.strides[1] if len(self.strides) > 1 else self.strides[0]
        floor_px = second_stride if self.recipe.small_box_floor or is_yolo26 else 0
        return Criterion(self.recipe, floor_px, one_to_one, self.box_loss, self.class_loss)

    def _branch_loss(
        self, outputs: Sequence[Tensor], targets: Targets, size_hw: SizeHW, *, one_to_one: bool
    ) -> LossTerms:
        criterion, sizes = self._criterion(one_to_one=one_to_one), self.map_sizes(size_hw)
        if not self._static_loss:
            assigner = self.one2one_assigner if one_to_one else self.assigner
            return stock_loss(self.head, outputs, sizes, targets, criterion, assigner)
        anchors_xy, strides = self.anchors(size_hw, outputs[0].device)
        padded_hw = sizes[0][0] * self.strides[0], sizes[0][1] * self.strides[0]
        return yolo_loss(outputs[0], outputs[1], anchors_xy, strides, padded_hw, targets, criterion)

    def _make_assigner(self, kind: Callable[..., Any], *, one_to_one: bool) -> Any:
        """Make a user's assigner, with each of Ultralytics' arguments that it takes and that the user left unset."""
        criterion = self._criterion(one_to_one=one_to_one)
        parameters = inspect.signature(kind).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        usual = {"topk": criterion.topk, "num_classes": self.head.nc, "alpha": 0.5, "beta": 6.0}
        options = {
            name: value
            for name, value in (usual | {"stride": list(self.strides)}).items()
            if (takes_any or name in parameters) and name not in getattr(kind, "keywords", {})
        }
        if one_to_one:  # Before `topk2` existed, Ultralytics asked for one candidate.
            options["topk2" if takes_any or "topk2" in parameters else "topk"] = 1
        assigner = kind(**options)
        if hasattr(assigner, "stride_val") and not criterion.floor_px:
            assigner.stride_val = 0
        return assigner

    @torch.no_grad()
    def _box_loss_ignores_padding(self) -> bool:
        """Try whether a box's loss stays the same, and no buffer moves, when the boxes beside it change."""
        criterion = self._criterion(one_to_one=False)
        if self.box_loss is None or criterion.takes_mask:
            return True
        device = next(self.parameters()).device
        corners = torch.rand(2, 16, 4, generator=torch.Generator().manual_seed(0)).to(device) * 40
        predicted, true = torch.cat([corners[..., :2], corners[..., :2] + 20 + corners[..., 2:]], 2)
        buffers = list(self.box_loss.buffers()) if isinstance(self.box_loss, nn.Module) else []
        before = [buffer.clone() for buffer in buffers]
        valid = torch.ones(16, dtype=torch.bool, device=device)
        among_all = torch.stack(list(criterion.box_errors(predicted, true, valid).values()))[:, :3]
        alone = torch.stack(list(criterion.box_errors(predicted[:3], true[:3], valid[:3]).values()))
        return torch.allclose(among_all, alone, rtol=1e-5, atol=1e-7) and all(map(torch.equal, buffers, before))


def _works_as(head: nn.Module, stock: type) -> bool:
    """Tell whether a head runs by the stock class's methods, whatever layers it has."""
    return isinstance(head, stock) and all(getattr(type(head), name) is getattr(stock, name) for name in _HEAD_METHODS)
