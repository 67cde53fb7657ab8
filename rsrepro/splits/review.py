"""What a user should know about a split: its balance, and how the dataset compares with the published one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from rsrepro.conventions import MAX_DETECTIONS
from rsrepro.datasets.known import KNOWN
from rsrepro.datasets.record import Dataset, Sample, count_objects
from rsrepro.splits.sides import Sides


@dataclass(frozen=True)
class ClassBalance:
    name: str
    train_objects: int
    val_objects: int
    train_images: int
    val_images: int

    def miss(self, share: Fraction) -> Fraction:
        """In objects. A half is the least that whole numbers can promise."""
        return abs(self.train_objects - share * (self.train_objects + self.val_objects))


def class_balance(sides: Sides, classes: Sequence[str]) -> tuple[ClassBalance, ...]:
    train, val = (count_objects(side, len(classes)) for side in sides)
    columns = (counts.sum(axis=0).tolist() for counts in (train, val, train > 0, val > 0))
    return tuple(ClassBalance(*row) for row in zip(classes, *columns, strict=True))


def total_balance(sides: Sides) -> ClassBalance:
    train_objects, val_objects = (sum(len(sample.class_ids) for sample in side) for side in sides)
    return ClassBalance("All", train_objects, val_objects, len(sides[0]), len(sides[1]))


def why_partial(dataset: Dataset) -> str | None:
    """Why this is not the published dataset of that name, if it is not."""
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


def remarks(dataset: Dataset, sides: Sides, balance: Sequence[ClassBalance], share: Fraction | None) -> Iterator[str]:
    """Facts that need no action. `share` is None for an official split."""
    if known := KNOWN.get(dataset.name):
        objects = sum(len(sample.class_ids) for sample in dataset.samples)
        totals = ("images", len(dataset.samples), known.papers_images), ("objects", objects, known.papers_objects)
        for what, ours, published in totals:
            if published and ours != published:
                yield f"The papers count {published:,} {what}; this copy has {ours:,} ({ours - published:+,})."
    if share is not None:
        if all(row.miss(share) <= Fraction(1, 2) for row in balance):
            yield f"Every class is within half an object of {_percent(share)} in training, the closest possible."
        if copies := sum(count for count in Counter(s.sha256 for s in dataset.samples).values() if count > 1):
            yield f"{copies:,} images have byte-identical copies, which stay on the same side."
    elif unlisted := len(dataset.samples) - sum(map(len, sides)):
        yield f"{unlisted:,} labelled images are in neither of the two official parts, and are left out."


def warnings(dataset: Dataset, sides: Sides, balance: Sequence[ClassBalance], share: Fraction | None) -> Iterator[str]:
    if reason := why_partial(dataset):
        yield f"This is a partial or altered dataset: {reason}. Its results are marked as partial and get no verdicts."
    if absent := [row.name for row in balance if not row.train_objects + row.val_objects]:
        yield f"No objects at all of: {', '.join(absent)}."
    for row in balance:
        if bool(row.train_objects) != bool(row.val_objects):
            why = "is too rare to lie on both sides" if share is not None else "is missing from one official part"
            effect = "it is left out of the scores" if row.train_objects else "it is scored but never trained on"
            yield f"The class {row.name} {why}, so {effect}."
    if share is None:
        if leaked := {sample.sha256 for sample in sides[0]} & {sample.sha256 for sample in sides[1]}:
            yield f"The official parts put byte-identical images on both sides: {len(leaked):,} of them."
    elif off := [row for row in balance if row.miss(share) > Fraction(1, 2)]:
        misses = ", ".join(f"{row.name} by {float(row.miss(share)):.1f}" for row in off)
        yield f"Found no split with every class within half an object of {_percent(share)}. The best misses {misses}."


def crowded(val: Sequence[Sample]) -> Iterator[str]:
    if count := sum(len(sample.class_ids) > MAX_DETECTIONS for sample in val):
        yield f"Validation images with more objects than the {MAX_DETECTIONS} detections scored for each: {count:,}."


def _percent(share: Fraction) -> str:
    return f"{float(share) * 100:.4g}%"
