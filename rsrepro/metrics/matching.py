"""Match detections to objects, and decide which are true, which are false, and which are ignored."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.geometry import Overlap
from rsrepro.metrics.detections import Boxes, Detections, Labels

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
PAIRS_AT_ONCE = 50_000  # Bounds the memory on dense datasets, and keeps the arrays in the processor's cache.
FARTHEST_PX = 1e7  # The search for overlapping boxes clips coordinates to this.
COVERED_SHARE = 0.5  # VisDrone drops a box once ignored regions cover this much of it.


class Pairs(NamedTuple):
    """Pairs of a detection and an object, by their numbers."""

    detection: NDArray[np.int64]
    label: NDArray[np.int64]
    iou: NDArray[np.float64]

    @staticmethod
    def joined(*parts: "Pairs") -> "Pairs":
        return Pairs(*map(np.concatenate, zip(*parts, strict=True)))

    def where(self, keep: NDArray) -> "Pairs":
        return Pairs(*(column[keep] for column in self))

    def ranked(self, confidences: NDArray) -> "Pairs":
        """Put the most confident detection first, and its closest object first."""
        # Ties go as in COCO's evaluator: to the earlier detection and the later object.
        return self.where(np.lexsort((-self.label, -self.iou, self.detection, -confidences[self.detection])))

    def is_closest(self) -> NDArray[np.bool_]:
        """Mark each detection's first pair, once they are ranked."""
        return np.diff(self.detection, prepend=-1) != 0


class Outcomes(NamedTuple):
    """Flags of shape (IoU thresholds, detections). A detection with neither flag is a false positive."""

    hits: NDArray[np.bool_]
    ignored: NDArray[np.bool_] | None  # None if no detection can be.


class Ranking(NamedTuple):
    """One class's detections, most confident first."""

    detection: NDArray[np.int64]
    confidences: NDArray[np.float32]
    hits: NDArray[np.bool_]  # (IoU thresholds, detections)
    ignored: NDArray[np.bool_] | None
    objects: int

    def scored(self, threshold: int) -> NDArray[np.bool_] | slice:
        """Select the detections that are not ignored at the IoU threshold of this number."""
        return slice(None) if self.ignored is None else ~self.ignored[threshold]


@dataclass(frozen=True, eq=False)
class Matching:
    """Detections matched to the objects that they should find. `scoring.compare` makes one by a protocol's rule."""

    detections: Detections
    objects: Boxes
    pairs: Pairs  # Ranked. A label number beyond the objects stands for something that excuses its detection.
    overlap: Overlap
    second_choice: bool  # Whether a detection whose closest object is taken may match another.

    @cached_property
    def outcomes(self) -> Outcomes:
        return self._outcomes(*self._matched)

    @cached_property
    def found(self) -> Pairs:
        """Return the pairs of a true detection and its object, at the lowest IoU threshold."""
        pairs, counts, matched = self._matched
        return pairs.where(counts & matched[:, 0])

    @cached_property
    def rankings(self) -> dict[int, Ranking]:
        """Rank the detections of each class that has objects."""
        return self.rankings_for(self.outcomes, self.objects.class_ids)

    def outcomes_for(self, counted: NDArray[np.bool_]) -> Outcomes:
        """Match as COCO does when only the `counted` objects must be found. A detection of another is ignored."""
        return self._outcomes(*_match_counted(self.pairs, counted))

    def rankings_for(self, outcomes: Outcomes, class_ids: NDArray[np.int64]) -> dict[int, Ranking]:
        """Rank the detections of each class in `class_ids`, which has an entry for each object."""
        rankings = {}
        for class_id, objects in zip(*np.unique(class_ids, return_counts=True), strict=True):
            order = self._orders[class_id]
            hits = outcomes.hits.take(order, 1)
            ignored = None if outcomes.ignored is None else outcomes.ignored.take(order, 1)
            rankings[int(class_id)] = Ranking(order, self.detections.confidences[order], hits, ignored, int(objects))
        return rankings

    @cached_property
    def _orders(self) -> dict[int, NDArray[np.int64]]:
        own = {each: np.flatnonzero(self.detections.class_ids == each) for each in np.unique(self.objects.class_ids)}
        return {each: at[np.argsort(-self.detections.confidences[at], kind="stable")] for each, at in own.items()}

    @cached_property
    def _matched(self) -> tuple[Pairs, NDArray[np.bool_], NDArray[np.bool_]]:
        pairs = self.pairs if self.second_choice else self.pairs.where(self.pairs.is_closest())
        return _match_counted(pairs, np.ones(len(self.objects), bool))

    def _outcomes(self, pairs: Pairs, counts: NDArray[np.bool_], matched: NDArray[np.bool_]) -> Outcomes:
        def flags(chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
            table = np.zeros((matched.shape[1], len(self.detections)), bool)
            pair, threshold = (matched & chosen[:, None]).nonzero()
            table[threshold, pairs.detection[pair]] = True
            return table

        return Outcomes(flags(counts), None if counts.all() else flags(~counts))


def compare_plainly(detections: Detections, labels: Boxes, overlap: Overlap, *, second_choice: bool) -> Matching:
    """Match as Ultralytics does, which counts every object and knows no regions."""
    pairs = find_pairs(detections, labels, overlap=overlap).ranked(detections.confidences)
    return Matching(detections, labels, pairs, overlap, second_choice)


def compare_strictly(detections: Detections, labels: Labels) -> Matching:
    """Match as COCO does, and treat each flag and region as its own dataset's scorer does."""
    geometry, nothing = labels.geometry, labels.where(np.empty(0, np.int64))
    if covers := labels.regions.get("visdrone"):
        detections = detections.where(_covered_shares(detections, covers) < COVERED_SHARE)
        labels = labels.where(_covered_shares(labels, covers) < COVERED_SHARE)
    unflagged = np.zeros(len(labels), bool)
    difficult, ignored = (unflagged if flags is None else flags for flags in (labels.difficult, labels.ignored))
    objects, once = labels.where(~difficult & ~ignored), labels.where(~difficult & ignored)
    everything = _joined(objects, once, labels.where(difficult), labels.regions.get("cut", nothing))
    first_difficult = len(objects) + len(once)

    # As in Pascal VOC and DOTA, a difficult object excuses exactly those detections to which it is closest.
    pairs = find_pairs(detections, everything).ranked(detections.confidences)
    closest, is_difficult = pairs.is_closest(), pairs.label >= first_difficult
    excused = is_difficult[closest][closest.cumsum() - 1]
    in_crowds = find_pairs(detections, labels.regions.get("crowd", nothing), overlap=geometry.share_inside)
    # A crowd or a difficult object is never used up, so each of these pairs gets a label of its own.
    reusable = Pairs.joined(pairs.where(excused & closest), in_crowds)
    reusable = reusable._replace(label=first_difficult + np.arange(len(reusable.label)))
    pairs = pairs.where(~excused & ~is_difficult)
    if len(reusable.label):
        pairs = Pairs.joined(pairs, reusable).ranked(detections.confidences)
    return Matching(detections, objects, pairs, geometry.iou, second_choice=True)


def find_pairs(
    detections: Boxes, labels: Boxes, min_iou: float = 0.5, *, any_class: bool = False, overlap: Overlap | None = None
) -> Pairs:
    """Find every pair in one image, and of one class, that overlaps by `min_iou` or more, in the detections' order.

    `overlap` is the exact IoU by default. It is asked only about boxes whose enclosing boxes meet, which leaves out
    no pair with a ProbIoU of 0.28 or more.
    """
    if detections.geometry is not labels.geometry:
        raise ValueError("Horizontal and oriented boxes cannot be compared.")
    overlap = overlap or labels.geometry.iou
    parts = [Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    for detection, label in _neighbours(detections, labels, any_class) if len(detections) and len(labels) else ():
        iou = overlap(detections.boxes.take(detection, 0), labels.boxes.take(label, 0))
        parts.append(Pairs(detection, label, iou).where(iou >= min_iou))
    return Pairs.joined(*parts)


def match(pairs: Pairs, thresholds: NDArray = IOU_THRESHOLDS) -> NDArray[np.bool_]:
    """Match greedily: each ranked pair in turn takes its detection and its object, if both are still free.

    Returns:
        (pairs, thresholds) flags, which say where a pair is a match.
    """
    # One bit per threshold lets a single pass serve them all.
    bits = 1 << np.arange(len(thresholds))
    close_enough = (pairs.iou[:, None] >= thresholds) @ bits
    taken = [0] * (pairs.label.max(initial=0) + 1)
    matched, used = [], 0
    for first, label, wanted in zip(
        pairs.is_closest().tolist(), pairs.label.tolist(), close_enough.tolist(), strict=True
    ):
        if first:
            used = 0
        if granted := wanted & ~(used | taken[label]):
            used |= granted
            taken[label] |= granted
        matched.append(granted)
    return np.array(matched, np.int64)[:, None] & bits > 0


def match_once(
    detections: Detections,
    labels: Boxes,
    min_iou: float = 0.5,
    *,
    any_class: bool = False,
    overlap: Overlap | None = None,
) -> Pairs:
    """Return the one-to-one pairs at a single threshold."""
    pairs = find_pairs(detections, labels, min_iou, any_class=any_class, overlap=overlap).ranked(detections.confidences)
    return pairs.where(match(pairs, np.array([min_iou]))[:, 0])


def nms(detections: Detections, max_iou: float) -> Detections:
    """Drop each detection that overlaps a kept, more confident one of its image and class by more than `max_iou`."""
    ranked = detections.where(np.argsort(-detections.confidences, kind="stable"))
    pairs = find_pairs(ranked, ranked, max_iou)
    # The pairs come in the detections' order, so the stronger box is already known to be kept or dropped.
    pairs = pairs.where((pairs.label < pairs.detection) & (pairs.iou > max_iou))
    kept = [True] * len(ranked)
    for weaker, stronger in zip(pairs.detection.tolist(), pairs.label.tolist(), strict=True):
        if kept[stronger]:
            kept[weaker] = False
    return ranked.where(np.flatnonzero(kept))


def _neighbours(detections: Boxes, labels: Boxes, any_class: bool) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield, a batch at a time, the numbers of the pairs whose enclosing boxes meet."""
    # In NMS the labels are detections, and one that overflowed must not stretch the axis for all the others.
    found, wanted = detections.boxes_xyxy, np.nan_to_num(labels.boxes_xyxy).clip(-FARTHEST_PX, FARTHEST_PX)
    classes = max(detections.class_ids.max(), labels.class_ids.max()) + 1
    low, high = float(wanted[:, 0].min()), float(wanted[:, 2].max())

    def starts(boxes: Boxes) -> NDArray:
        """Lay the images, and their classes, side by side on one axis, so that a search keeps to its own."""
        groups = boxes.image_index if any_class else boxes.image_index * classes + boxes.class_ids
        return groups * (high - low + 1)

    by_left = np.argsort(starts(labels) + wanted[:, 0])
    lefts, rights = starts(labels)[by_left] + wanted[by_left, ::2].T
    own_starts = starts(detections)
    first = np.searchsorted(np.maximum.accumulate(rights), own_starts + found[:, 0].clip(low, high))
    end = np.searchsorted(lefts, own_starts + found[:, 2].clip(low, high), "right")
    near = np.flatnonzero(end > first)
    batches = (end[near] - first[near]).cumsum() // PAIRS_AT_ONCE
    for batch in np.split(near, np.flatnonzero(np.diff(batches)) + 1):
        counts = end[batch] - first[batch]
        detection = np.repeat(batch, counts)
        label = by_left[np.arange(len(detection)) + np.repeat(end[batch] - counts.cumsum(), counts)]
        (x1, y1, x2, y2), (left, top, right, bottom) = found.take(detection, 0).T, wanted.take(label, 0).T
        meeting = np.flatnonzero((y1 < bottom) & (top < y2) & (x1 < right) & (left < x2))
        yield detection[meeting], label[meeting]


def _match_counted(pairs: Pairs, counted: NDArray[np.bool_]) -> tuple[Pairs, NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the pairs, whether each one's object counts, and at which thresholds it is a match."""
    counts = np.append(counted, False)[pairs.label.clip(max=len(counted))]
    if not counts.all():
        order = np.lexsort((~counts, pairs.is_closest().cumsum()))  # A detection prefers an object that counts.
        pairs, counts = pairs.where(order), counts[order]
    return pairs, counts, match(pairs)


def _joined(*parts: Boxes) -> Boxes:
    columns = zip(*((part.image_index, part.class_ids, part.boxes) for part in parts), strict=True)
    return Boxes(*map(np.concatenate, columns))


def _covered_shares(boxes: Boxes, regions: Boxes) -> NDArray[np.float64]:
    """Return the share of each box that its image's regions cover together, on the pixel grid of VisDrone's toolkit."""

    def on_grid(xyxy: NDArray) -> NDArray[np.float64]:
        corner, size = (np.maximum(np.floor(part + 0.5), 1) for part in (xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]))
        return np.hstack([corner, corner + size], dtype=np.float64)

    # The toolkit counts pixels from 1 and paints both ends of a region, which adds a pixel at its left and top.
    own, covers = on_grid(boxes.boxes_xyxy), on_grid(regions.boxes_xyxy) - (1, 1, 0, 0)
    by_image = np.argsort(boxes.image_index, kind="stable")
    images = np.unique(regions.image_index)
    starts, ends = (np.searchsorted(boxes.image_index[by_image], images, side) for side in ("left", "right"))
    covered = np.zeros(len(boxes))
    for image, start, end in zip(images, starts, ends, strict=True):
        here, painted = by_image[start:end], covers[regions.image_index == image]
        # The regions' edges cut the image into cells, each of which is covered wholly or not at all.
        edges = [np.unique(painted[:, axis::2]) for axis in (0, 1)]
        columns, rows = (np.diff(edges[a].clip(painted[:, [a]], painted[:, [a + 2]])) > 0 for a in (0, 1))
        widths, heights = (np.diff(edges[a].clip(own[here, a, None], own[here, a + 2, None])) for a in (0, 1))
        covered[here] = (widths @ (columns.T @ rows) * heights).sum(1)
    return covered / (own[:, 2:] - own[:, :2]).prod(1)
