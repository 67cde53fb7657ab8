"""Define the anchor-based detector of YOLOv5 and YOLOv7, which Ultralytics no longer ships."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou

from rsrepro.models._ultralytics import metrics
from rsrepro.models.detector import DenseDetector, LossTerms, SizeHW, Targets

ANCHORS_PER_CELL = 3
OBJECTNESS = 4  # Its place in a prediction, which is x, y, w, h, objectness, and then the classes.
MAX_SIDE_RATIO = 4.0  # An anchor suits a box if neither side differs by this factor.

# Anchors are fitted anew if they suit too few of the training boxes.
MIN_SUITED_SHARE = 0.98
MIN_SIDE_PX = 2.0
KMEANS_ROUNDS = 100

# SimOTA gives an object as many priors as its best IoUs add up to.
SIMOTA_BEST_IOUS = 10
SIMOTA_IOU_GAIN = 3.0

# These belong to the head. The recipe's gains are on the scale of YOLOv8's loss, which sums where this one averages.
BOX_GAIN = 0.05
CLASS_GAIN_PER_CLASS = 0.5 / 80
OBJECTNESS_WEIGHTS = {3: (4.0, 1.0, 0.4), 4: (4.0, 1.0, 0.25, 0.06)}  # By the number of levels.

AnchorSizes = Sequence[Sequence[tuple[float, float]]]


def suits(sizes_wh: Tensor, anchors_wh: Tensor) -> Tensor:
    """Return (boxes, anchors): whether the head can stretch or shrink the anchor to the box."""
    ratio = sizes_wh[:, None] / anchors_wh
    return torch.maximum(ratio, 1 / ratio).amax(-1) < MAX_SIDE_RATIO


def fit_anchors(sizes_wh: Tensor, count: int) -> Tensor:
    """Return k-means centres of the sizes, smallest first, with no random draw.

    Distance is between logarithms, because an anchor suits by ratio. The originals cluster the pixel sizes, which
    starves the small boxes, and then repair that with random mutations.
    """
    points = sizes_wh.cpu().double().clamp(min=MIN_SIDE_PX).log()
    quantiles = (torch.arange(count) + 0.5) / count
    centres = points[points.sum(1).argsort(stable=True)[(quantiles * len(points)).long()]]
    for _ in range(KMEANS_ROUNDS):
        nearest = torch.cdist(points, centres).argmin(1)
        members = nearest.bincount(minlength=count)[:, None]
        means = torch.zeros_like(centres).index_add_(0, nearest, points) / members
        previous, centres = centres, means.where(members > 0, centres)
        if centres.equal(previous):
            break
    return centres[centres.sum(1).argsort(stable=True)].exp().float()


class AnchorHead(nn.Module):
    """A head that gives logits (batch, priors, 5 + classes).

    A prior is one anchor at one cell. Priors are ordered by level, row, column and anchor.

    Args:
        channels: The width of each level's map.
        strides: Each level's stride.
        num_classes: The number of classes.
        anchors_wh: Each level's three anchors, in pixels. Without them, `fit` always chooses the anchors.
        implicit: Whether to add YOLOv7's learned shift and scale to each output layer.
    """

    anchors_wh: Tensor  # (levels, 3, 2), in pixels.

    def __init__(
        self,
        channels: Sequence[int],
        strides: Sequence[int],
        num_classes: int,
        anchors_wh: AnchorSizes | None = None,
        implicit: bool = False,
    ) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self.num_classes = num_classes
        self.always_fit = anchors_wh is None
        squares = [[(cells * stride,) * 2 for cells in (2, 4, 8)] for stride in strides]
        self.register_buffer("anchors_wh", torch.tensor(anchors_wh or squares, dtype=torch.float32))
        layers = [_output_layer(width, stride, num_classes) for width, stride in zip(channels, strides, strict=True)]
        self.layers = nn.ModuleList(map(Implicit, layers) if implicit else layers)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        levels = [layer(x).permute(0, 2, 3, 1) for layer, x in zip(self.layers, maps, strict=True)]
        return torch.cat([level.reshape(level.shape[0], -1, 5 + self.num_classes) for level in levels], 1)

    def fit(self, sizes_wh: Tensor) -> None:
        """Fit the anchors to these (n, 2) box sizes, unless the given anchors already suit nearly all of them."""
        if not len(sizes_wh):
            return
        anchors_wh = self.anchors_wh.view(-1, 2)
        suited_share = suits(sizes_wh.to(anchors_wh), anchors_wh).any(1).double().mean()
        if self.always_fit or suited_share < MIN_SUITED_SHARE:
            anchors_wh.copy_(fit_anchors(sizes_wh, len(anchors_wh)))

    def grids_hw(self, size_hw: SizeHW) -> list[SizeHW]:
        return [(size_hw[0] // stride, size_hw[1] // stride) for stride in self.strides]

    def priors(self, size_hw: SizeHW) -> Tensor:
        """Return each prior's column and row, its anchor's width and height in cells, and its stride."""
        levels = []
        for (height, width), stride, anchors_wh in zip(
            self.grids_hw(size_hw), self.strides, self.anchors_wh.float(), strict=True
        ):
            column = torch.arange(width, device=anchors_wh.device, dtype=torch.float32)[:, None]
            row = torch.arange(height, device=anchors_wh.device, dtype=torch.float32)[:, None, None]
            parts = torch.broadcast_tensors(column, row, *(anchors_wh / stride).unbind(1), row.new_full((), stride))
            levels.append(torch.stack(parts, -1).view(-1, 5))
        return torch.cat(levels)


def decode_boxes(logits: Tensor, priors: Tensor) -> Tensor:
    """Return centres and sizes, in cells of each prior's own level."""
    doubled = 2 * logits[..., :OBJECTNESS].sigmoid()
    return torch.cat([doubled[..., :2] - 0.5 + priors[:, :2], doubled[..., 2:].square() * priors[:, 2:4]], -1)


class Implicit(nn.Module):
    """A convolution between a learned shift and a learned scale."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self.shift = nn.Parameter(torch.normal(0.0, 0.02, (conv.in_channels, 1, 1)))
        self.scale = nn.Parameter(torch.normal(1.0, 0.02, (conv.out_channels, 1, 1)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x + self.shift.to(x.dtype))
        return x * self.scale.to(x.dtype)


def _output_layer(channels: int, stride: int, num_classes: int) -> nn.Conv2d:
    """Make a layer that starts by expecting eight objects in a 640 px image, of any class alike."""
    conv = nn.Conv2d(channels, ANCHORS_PER_CELL * (5 + num_classes), 1)
    assert conv.bias is not None
    bias = conv.bias.detach().view(ANCHORS_PER_CELL, -1)
    bias[:, OBJECTNESS] += math.log(8 / (640 / stride) ** 2)
    bias[:, OBJECTNESS + 1 :] += math.log(0.6 / (num_classes - 0.99))
    return conv


class Matches(NamedTuple):
    """Pairs of an object and a prior of its image, ordered by image. A prior may occur several times."""

    target: Tensor  # Index into the batch's objects.
    level: Tensor
    prior: Tensor  # Index into one image's priors.


def candidates(head: AnchorHead, targets: Targets, size_hw: SizeHW) -> Matches:
    """Match every anchor that suits an object, at its centre's cell and at the nearer neighbour along each axis."""
    boxes = box_convert(targets.boxes.float(), "xyxy", "cxcywh")
    anchor = torch.arange(ANCHORS_PER_CELL, device=boxes.device)
    indices, usable, first_index = [], [], 0
    for (height, width), stride, anchors_wh in zip(head.grids_hw(size_hw), head.strides, head.anchors_wh, strict=True):
        column, other_column, has_column = _cell_and_neighbour(boxes[:, 0] / stride, width)
        row, other_row, has_row = _cell_and_neighbour(boxes[:, 1] / stride, height)
        cells = torch.stack([row * width + column, row * width + other_column, other_row * width + column], 1)
        exists = torch.stack([torch.ones_like(has_row), has_column, has_row], 1)
        indices.append(first_index + cells[..., None] * ANCHORS_PER_CELL + anchor)
        usable.append(exists[..., None] & suits(boxes[:, 2:], anchors_wh)[:, None])
        first_index += height * width * ANCHORS_PER_CELL
    where = torch.stack(usable, 1).nonzero(as_tuple=True)
    return Matches(where[0], where[1], torch.stack(indices, 1)[where])


def _cell_and_neighbour(position: Tensor, cells: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each position's cell, the nearer neighbour, and whether that exists. A cell's very middle has none."""
    cell = position.long().clamp(0, cells - 1)
    neighbour = cell + (position - cell - 0.5).sign().long()
    return cell, neighbour, (neighbour != cell) & (neighbour >= 0) & (neighbour < cells)


@torch.no_grad()
def simota(pool: Matches, logits: Tensor, priors: Tensor, targets: Targets) -> Matches:
    """Filter the candidates by SimOTA, as YOLOv7 does: each object keeps those that predict it at the lowest cost."""
    image = targets.image_index[pool.target]
    predicted, priors = logits[image, pool.prior].float(), priors[pool.prior]
    boxes_xyxy = box_convert(decode_boxes(predicted, priors) * priors[:, 4:], "cxcywh", "xyxy")
    # Cross-entropy against a one-hot label is that against no label, less the labelled class's logit.
    scores = (predicted[:, OBJECTNESS + 1 :].sigmoid() * predicted[:, OBJECTNESS, None].sigmoid()).sqrt()
    score_logits = scores.logit(eps=1e-7)
    class_costs = F.softplus(score_logits).sum(1) - score_logits.T

    assigned = torch.full_like(pool.target, -1)
    images = torch.arange(len(logits) + 1, device=image.device, dtype=image.dtype)
    target_ends, pool_ends = (torch.searchsorted(x.contiguous(), images).tolist() for x in (targets.image_index, image))
    for index in range(len(logits)):
        objects, pooled = slice(*target_ends[index : index + 2]), slice(*pool_ends[index : index + 2])
        if pooled.start < pooled.stop:
            ious = box_iou(targets.boxes[objects].float(), boxes_xyxy[pooled])
            costs = class_costs[targets.class_ids[objects], pooled] - SIMOTA_IOU_GAIN * (ious + 1e-8).log()
            assigned[pooled] = _dynamic_k_matching(ious, costs, objects.start)
    (kept,) = (assigned >= 0).nonzero(as_tuple=True)
    return Matches(assigned[kept], pool.level[kept], pool.prior[kept])


def _dynamic_k_matching(ious: Tensor, costs: Tensor, first_target: int) -> Tensor:
    """Turn (objects, candidates) IoUs and costs into each candidate's object, or -1 for none."""
    max_k = min(SIMOTA_BEST_IOUS, ious.shape[1])
    dynamic_k = ious.topk(max_k).values.sum(1, keepdim=True).floor().clamp(min=1)
    # Stable, because a prior that two objects put in the pool ties with itself.
    ranked = costs.argsort(stable=True)[:, :max_k]
    selected = torch.zeros_like(costs, dtype=torch.uint8)
    selected.scatter_(1, ranked, (torch.arange(max_k, device=costs.device) < dynamic_k).byte())
    selections = selected.sum(0)
    assigned = first_target + torch.where(selections > 1, costs.argmin(0), selected.argmax(0))
    return assigned.where(selections > 0, -1)


class AnchorDetector(DenseDetector):
    """A detector with the anchor-based head. Its loss's third term is objectness."""

    def __init__(self, head: AnchorHead, imgsz: int) -> None:
        super().__init__()
        self.head = head
        self.objectness_gain = (imgsz / 640) ** 2

    @abstractmethod
    def features(self, images: Tensor) -> list[Tensor]:
        """Return the head's maps, finest first."""

    def positives(self, pool: Matches, logits: Tensor, priors: Tensor, targets: Targets) -> Matches:
        """Choose the positives among the candidates. YOLOv5 keeps them all."""
        return pool

    def box_error(self, ciou: Tensor, predicted_xywh: Tensor, wanted_xywh: Tensor) -> Tensor:
        """Return the loss of each positive. The boxes are in cells."""
        return 1 - ciou

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.head(self.features(images))]

    def fit_to_boxes(self, sizes_wh: Tensor) -> None:
        self.head.fit(sizes_wh)

    def decode(self, outputs: Sequence[Tensor], size_hw: SizeHW) -> tuple[Tensor, Tensor]:
        logits, priors = outputs[0].float(), self.head.priors(size_hw)
        boxes_xyxy = box_convert(decode_boxes(logits, priors) * priors[:, 4:], "cxcywh", "xyxy")
        probabilities = logits[..., OBJECTNESS:].sigmoid()
        return boxes_xyxy, probabilities[..., :1] * probabilities[..., 1:]

    def loss_terms(self, outputs: Sequence[Tensor], targets: Targets, size_hw: SizeHW) -> LossTerms:
        (logits,) = outputs
        batch, prior_count, _ = logits.shape
        priors = self.head.priors(size_hw)
        matches = self.positives(candidates(self.head, targets, size_hw), logits, priors, targets)
        rows = targets.image_index[matches.target] * prior_count + matches.prior
        # Unlike plain indexing, index_select adds up the gradients of a repeated row in a fixed order on a CPU.
        predicted, priors = logits.flatten(0, 1).index_select(0, rows).float(), priors[matches.prior]

        predicted_xywh = decode_boxes(predicted, priors)
        wanted_xywh = box_convert(targets.boxes[matches.target].float(), "xyxy", "cxcywh") / priors[:, 4:]
        ciou = metrics.bbox_iou(predicted_xywh, wanted_xywh, CIoU=True).squeeze(1)
        labels = F.one_hot(targets.class_ids[matches.target], self.head.num_classes).float()
        class_error = F.binary_cross_entropy_with_logits(predicted[:, OBJECTNESS + 1 :], labels, reduction="none")
        share_of_level = 1 / matches.level.bincount()[matches.level]
        # A prior with several objects aims at the best fit. The originals keep whichever is written last.
        quality = ciou.new_zeros(batch * prior_count).scatter_reduce(0, rows, ciou.detach(), "amax").view(batch, -1)

        terms = [
            BOX_GAIN * (share_of_level * self.box_error(ciou, predicted_xywh, wanted_xywh)).sum(),
            CLASS_GAIN_PER_CLASS * self.head.num_classes * (share_of_level * class_error.mean(1)).sum(),
            self.objectness_gain * self._objectness_error(logits[..., OBJECTNESS].float(), quality, size_hw),
        ]
        scale = batch * 3 / len(self.head.strides)
        return {name: term * scale for name, term in zip(("box", "class", "objectness"), terms, strict=True)}

    def _objectness_error(self, logits: Tensor, quality: Tensor, size_hw: SizeHW) -> Tensor:
        errors = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
        levels = errors.split([height * width * ANCHORS_PER_CELL for height, width in self.head.grids_hw(size_hw)], 1)
        weights = OBJECTNESS_WEIGHTS[len(levels)]
        return torch.stack([weight * level.mean() for weight, level in zip(weights, levels, strict=True)]).sum()
