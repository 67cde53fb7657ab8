"""Tell the user about a split: its balance, its overlap, and how the dataset compares with the published one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import compress
from pathlib import PurePosixPath

import cv2
import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.known import KNOWN
from rsrepro.datasets.record import Dataset, Sample
from rsrepro.splits.features import SPAN, ImageFile
from rsrepro.splits.groups import Link
from rsrepro.splits.info import SUBSET_WORDS, SUBSETS, SplitInfo
from rsrepro.splits.overlap import Match, Transform
from rsrepro.splits.split import Split, Subsets, count_objects
from rsrepro.utils import MAX_DETECTIONS, counted, listed

_SHEET_PAIRS, _SHEET_COLUMNS = 60, 4
_CELL_PX, _CAPTION_PX, _GAP_PX = 240, 18, 16
_OUTLINE_BGR = (0, 255, 255)


@dataclass(frozen=True)
class ClassBalance:
    """How one class's objects, and the images that hold them, are divided among the subsets."""

    name: str
    objects: tuple[int, ...]  # In training, in validation and in any test subset.
    images: tuple[int, ...]


@dataclass(frozen=True)
class Division:
    """A dataset's whole images, divided among the subsets. Any tiles are cut from them afterwards."""

    dataset: Dataset
    samples: Sequence[Sample]  # In content order, without those that given lists leave out.
    # For each sample: 0 for training, 1 for validation and 2 for test. With folds, its fold, or `folds` for test.
    subset_numbers: NDArray[np.int64]
    kept_together: NDArray[np.int64]  # For each sample, its group's number. A balanced split never parts a group.
    aim: Sequence[int]  # The ratio in which the subsets, or the folds, were balanced. Given lists have none.
    folds: int

    @property
    def names(self) -> Sequence[str]:
        return SUBSETS if self.folds == 1 else [*(f"fold {fold}" for fold in range(self.folds)), "test"]

    @property
    def each_fold(self) -> list[NDArray[np.int64]]:
        """Number the samples for each fold, with 0 for training, 1 for validation and 2 for test."""
        numbers = self.subset_numbers
        if self.folds == 1:
            return [numbers]
        return [np.where(numbers == self.folds, 2, numbers == fold) for fold in range(self.folds)]

    @cached_property
    def subsets(self) -> Subsets:
        numbers = range(self.subset_numbers.max() + 1)
        return [list(compress(self.samples, self.subset_numbers == number)) for number in numbers]

    @cached_property
    def balance(self) -> tuple[ClassBalance, ...]:
        classes = self.dataset.classes
        counts = [count_objects(samples, len(classes)) for samples in self.subsets]
        objects = np.column_stack([each.sum(axis=0) for each in counts]).tolist()
        images = np.column_stack([(each > 0).sum(axis=0) for each in counts]).tolist()
        return tuple(ClassBalance(name, tuple(objects[i]), tuple(images[i])) for i, name in enumerate(classes))

    @property
    def total(self) -> ClassBalance:
        """Count the objects and images of each subset, for all classes together."""
        objects = np.sum([row.objects for row in self.balance], axis=0).tolist()
        return ClassBalance("All", tuple(objects), tuple(map(len, self.subsets)))


def why_partial(dataset: Dataset) -> str | None:
    """Say why this is not the published dataset of that name, if it is not."""
    if not (known := KNOWN.get(dataset.name)):
        return None
    objects = count_objects(dataset.samples, len(dataset.classes)).sum(axis=0)
    absent = [name for name, count in zip(dataset.classes, objects, strict=True) if not count]
    images, complete = len(dataset.samples), known.labelled_images
    if images not in complete:
        expected = f"{complete[0]:,}" + (f" to {complete[-1]:,}" if len(complete) > 1 else "")
        return f"it has {images:,} labelled images, and {known.title} has {expected}"
    if absent:
        return f"it has no {', '.join(absent)}, which {known.title} has"
    if objects.sum() < known.least_objects:
        return f"it has {objects.sum():,} objects, and {known.title} has at least {known.least_objects:,}"
    return None


def remarks(info: SplitInfo, folds: Sequence[Split], division: Division) -> Iterator[str]:
    """State the facts that need no action."""
    dataset = division.dataset
    parts = set(dataset.parts.values())
    if known := KNOWN.get(dataset.name):
        objects = sum(len(sample.class_ids) for sample in dataset.samples)
        totals = ("images", len(dataset.samples), known.papers_images), ("objects", objects, known.papers_objects)
        for what, ours, published in totals:
            if published and ours != published:
                yield f"The papers count {published:,} {what}; this copy has {ours:,} ({ours - published:+,})."
    if info.pooled:
        lists = ", ".join(part for part in ("train", "trainval", "val", "test") if part in parts)
        yield (
            f"The dataset's own lists ({lists}) are pooled and divided anew, so scores cannot be compared with those "
            "on its own lists. --official keeps them."
        )
    sizes = [size for size in np.bincount(division.kept_together).tolist() if size > 1]
    if info.grouped and sizes:
        yield (
            f"{sum(sizes):,} images show the same ground as another, or come from the same image. They form "
            f"{counted(len(sizes), 'group')} of up to {max(sizes):,}, and each group stays in one subset."
        )
    elif info.overlap and not info.overlap.val_images + info.overlap.test_images:
        yield "No image was found to show the same ground as one in another subset."
    if division.aim and not any(_misses(row.objects, division.aim) for row in division.balance):
        yield f"Every class is within {_limit(division)}, the closest possible."
    if unlisted := len(dataset.samples) - len(division.samples):
        yield f"Labelled images that are in none of the lists, and are left out: {unlisted:,}."
    if info.kind == "official" and "test" in parts and not info.test_images:
        yield "The test list serves as validation, as is the custom, so the paper protocol chooses checkpoints on it."
    scored = {sample for fold in folds for sample in fold.val + fold.test}
    if count := sum(len(sample.class_ids) > MAX_DETECTIONS for sample in scored):
        yield f"Scored images with more objects than the {MAX_DETECTIONS} detections that the papers allow: {count:,}."


def warnings(info: SplitInfo, division: Division) -> Iterator[str]:
    """State what may make a score misleading."""
    balance, sizes = division.balance, division.total.images
    if reason := why_partial(division.dataset):
        yield f"This is a partial or altered dataset: {reason}. Its results are marked as partial and get no verdicts."
    if absent := [row.name for row in balance if not any(row.objects)]:
        yield f"No objects at all of: {', '.join(absent)}."
    words = list(SUBSET_WORDS.values()) if division.folds == 1 else division.names
    for class_id, row in enumerate(balance):
        lacking = [word for word, count in zip(words, row.objects, strict=False) if not count]
        if lacking and any(row.objects):
            is_trained = row.objects[0] if division.folds == 1 else np.count_nonzero(row.objects[: division.folds]) > 1
            effect = f"left out of the {listed(lacking)} scores" if is_trained else "scored but never trained on"
            yield f"The class {row.name} {_why_lacking(class_id, info, division)}, so it is {effect}."
    if division.aim:
        if off := [f"{row.name} by {miss:.1f}" for row in balance if (miss := _misses(row.objects, division.aim))]:
            yield f"Found no split with every class within {_limit(division)}. The best misses {', '.join(off)}."
        if (miss := _misses(sizes, division.aim)) >= 1:
            largest = np.bincount(division.kept_together).max()
            cause = f"; up to {largest:,} stay together" if largest > 1 else ""
            yield f"The subsets miss the ratio by {counted(round(miss), 'image')}{cause}."
    if info.overlap:
        in_val = sum(fold.overlap.val_images for fold in info.each_fold if fold.overlap)
        sizes = sizes if division.folds == 1 else (0, sum(sizes[: division.folds]), *sizes[division.folds :])
        counts = (
            ("validation", in_val, "training"),
            ("test", info.overlap.test_images, "training or validation"),
        )
        for (word, count, others), size in zip(counts, sizes[1:], strict=False):
            if count:
                yield (
                    f"{count:,} of {size:,} {word} images show the same ground as a {others} image, or come "
                    "from the same image, so scores on them are too high. The default split keeps such images together."
                )


def pairs_to_show(matches: Sequence[Match], links: Sequence[Link], subset_numbers: NDArray[np.int64]) -> list[Match]:
    """Return the matched or linked pairs that lie in different subsets, or all the pairs if none does."""
    pairs = {(match.first, match.second): match for match in matches}
    for link in links:
        earliest, *others = sorted(link, key=subset_numbers.__getitem__)
        for other in others:
            pairs.setdefault((min(earliest, other), max(earliest, other)), Match(earliest, other))
    parted = [pair for pair in pairs.values() if subset_numbers[pair.first] != subset_numbers[pair.second]]
    return parted or list(pairs.values())


def draw_sheet(images: Sequence[ImageFile], pairs: Sequence[Match], subsets: Sequence[str]) -> bytes:
    """Draw evenly spaced pairs side by side as a JPEG, with the outline of each image on the other."""
    count = min(len(pairs), _SHEET_PAIRS)
    rows, columns = math.ceil(count / _SHEET_COLUMNS), min(count, _SHEET_COLUMNS)
    height, width = _CELL_PX + _CAPTION_PX + _GAP_PX, 2 * _CELL_PX + _GAP_PX
    sheet = np.full((rows * height, columns * width, 3), 255, np.uint8)
    for place in range(count):
        first, second, transform = pairs[place * len(pairs) // count]
        cells = _fit_to_cell(images[first]), _fit_to_cell(images[second])
        if transform is not None:
            _outline(cells[0], cells[1], transform)
            _outline(cells[1], cells[0], np.linalg.pinv(transform))
        top, left = place // columns * height + _CAPTION_PX, place % columns * width
        for cell, position, x in zip(cells, (first, second), (left, left + _CELL_PX + 2), strict=True):
            sheet[top : top + cell.shape[0], x : x + cell.shape[1]] = cell
            # OpenCV's font is sure to have only ASCII. notes.txt has the whole paths.
            name = PurePosixPath(images[position].sample.path).name.encode("ascii", "replace").decode()
            caption = f"{subsets[position]}: {name[:24]}"
            cv2.putText(sheet, caption, (x, top - 5), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (0, 0, 0), 1, cv2.LINE_AA)
    return cv2.imencode(".jpg", sheet)[1].tobytes()


def _why_lacking(class_id: int, info: SplitInfo, division: Division) -> str:
    """Say why a class that has objects is not in every subset."""
    if not division.aim:
        return "is missing from a list"
    groups = division.kept_together[[class_id in sample.class_ids for sample in division.samples]]
    images, distinct = counted(len(groups), "scene" if info.tiling else "image"), len(set(groups))
    if distinct >= len(division.subsets):
        return "could not be put in every subset together with the other classes"
    if distinct == len(groups):
        return f"lies in only {images}"
    return f"lies in {images} that form only {counted(distinct, 'group')} of the same ground"


def _misses(counts: Sequence[int], ratio: Sequence[int]) -> float:
    """Return the largest distance of a count from its share, or 0 if whole numbers can promise no better."""
    counts = counts[: len(ratio)]  # A test subset beside folds was balanced before them.
    miss = max(abs(count - Fraction(term, sum(ratio)) * sum(counts)) for count, term in zip(counts, ratio, strict=True))
    return float(miss) if miss > Fraction(len(ratio) - 1, len(ratio)) else 0


def _limit(division: Division) -> str:
    ratio = division.aim
    if division.folds > 1:
        return "one object of its share in each fold"
    if len(ratio) == 2:
        return f"half an object of {100 * ratio[0] / sum(ratio):.4g}% in training"
    return "two thirds of an object of its share in each subset"


def _fit_to_cell(image: ImageFile) -> NDArray:
    small = image.read(_CELL_PX**2)
    size = np.ceil(np.array(small.shape[1::-1]) * (_CELL_PX - 1) / max(small.shape[:2])).astype(int)
    return cv2.resize(small, size.tolist(), interpolation=cv2.INTER_AREA)


def _outline(source: NDArray, target: NDArray, transform: Transform) -> None:
    corners = np.array([[[0, 0], [1, 0], [1, 1], [0, 1]]]) * source.shape[1::-1] * SPAN / _CELL_PX
    moved = cv2.perspectiveTransform(corners, transform) * _CELL_PX / SPAN
    cv2.polylines(target, [moved.clip(-(10**4), 10**4).astype(np.int32)], True, _OUTLINE_BGR, 1, cv2.LINE_AA)
