"""Tell the user about a split: its balance, its overlap, and how the dataset compares with the published one."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from rsrepro.datasets.known import KNOWN
from rsrepro.datasets.record import Dataset
from rsrepro.splits.division import Division
from rsrepro.splits.info import SUBSET_WORDS, SplitInfo
from rsrepro.splits.split import Split, count_objects
from rsrepro.utils import MAX_DETECTIONS, counted, listed

_CLASSES_NAMED = 12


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
        source = "image, video or group of yours" if info.groups_id else "image or video"
        yield (
            f"{sum(sizes):,} images overlap another, or come from the same {source}. They form "
            f"{counted(len(sizes), 'group')} of up to {max(sizes):,}, and each group stays in one subset."
        )
    elif info.independent:
        unit = "of your groups" if info.groups_id else "image"
        yield f"Each {unit} is taken as a sample of its own, as you stated. No pixels were compared."
    elif info.overlap and not info.overlap.val_images + info.overlap.test_images:
        yield "No image was found to overlap one in another subset."
    if info.cut_clips:
        yield f"Videos that are too long for one subset, and were cut into stretches of time: {info.cut_clips:,}."
    if (aim := _balanced_ratio(division)) and not any(_misses(row.objects, aim) for row in division.balance):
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
    if reason := why_partial(division.dataset):
        yield f"This is a partial or altered dataset: {reason}. Its results are marked as partial and get no verdicts."
    yield from _missing_classes(info, division)
    yield from _imbalance(division)
    yield from _leaks(info, division)


def _missing_classes(info: SplitInfo, division: Division) -> Iterator[str]:
    if absent := [row.name for row in division.balance if not any(row.objects)]:
        yield f"No objects at all of: {_some(absent)}."
    words = list(SUBSET_WORDS.values()) if division.folds == 1 else division.names
    missing = [
        (class_id, row) for class_id, row in enumerate(division.balance) if any(row.objects) and 0 in row.objects
    ]
    for class_id, row in missing[:_CLASSES_NAMED]:
        lacking = [word for word, count in zip(words, row.objects, strict=False) if not count]
        is_trained = row.objects[0] if division.folds == 1 else np.count_nonzero(row.objects[: division.folds]) > 1
        effect = f"left out of the {listed(lacking)} scores" if is_trained else "scored but never trained on"
        yield f"The class {row.name} {_why_lacking(class_id, info, division)}, so it is {effect}."
    if unnamed := missing[_CLASSES_NAMED:]:
        yield f"More classes that are missing from a subset: {_some([row.name for _, row in unnamed])}."


def _imbalance(division: Division) -> Iterator[str]:
    if not (aim := _balanced_ratio(division)):
        return
    misses = sorted(((_misses(row.objects, aim), row.name) for row in division.balance), key=lambda each: -each[0])
    if off := [f"{name} by {miss:.1f}" for miss, name in misses if miss]:
        yield f"Found no split with every class within {_limit(division)}. The best misses {_some(off)}."
    if (miss := _misses(division.total.images, aim)) >= 1:
        largest = np.bincount(division.kept_together).max()
        cause = f"; up to {largest:,} stay together" if largest > 1 else ""
        yield f"The subsets miss the ratio by {counted(round(miss), 'image')}{cause}."


def _leaks(info: SplitInfo, division: Division) -> Iterator[str]:
    if not info.overlap:
        return
    sizes, folds = division.total.images, division.folds
    scored_sizes = sizes[1:] if folds == 1 else (sum(sizes[:folds]), *sizes[folds:])  # Every fold validates once.
    in_val = sum(fold.overlap.val_images for fold in info.each_fold if fold.overlap)
    counts = ("validation", in_val, "training"), ("test", info.overlap.test_images, "training or validation")
    advice = "The default split keeps such images together."
    advice = "To score without them, add another video." if info.cut_clips else advice
    for (word, count, others), size in zip(counts, scored_sizes, strict=False):
        if count:
            yield (
                f"{count:,} of {size:,} {word} images overlap a {others} image, or come from the same image or "
                f"video, so scores on them are too high. {advice}"
            )


def _why_lacking(class_id: int, info: SplitInfo, division: Division) -> str:
    """Say why a class that has objects is not in every subset."""
    if not division.aim:
        return "is missing from a list"
    groups = division.kept_together[[class_id in sample.class_ids for sample in division.samples]]
    images, distinct = counted(len(groups), "source image" if info.tiling else "image"), len(set(groups))
    if distinct >= len(division.subsets):
        return "could not be put in every subset together with the other classes"
    if distinct == len(groups):
        return f"lies in only {images}"
    return f"lies in {images} that form only {counted(distinct, 'group')} of overlapping images"


def _some(names: Sequence[str]) -> str:
    more = [f"{len(names) - _CLASSES_NAMED:,} more"] if len(names) > _CLASSES_NAMED else []
    return listed([*names[:_CLASSES_NAMED], *more])


def _balanced_ratio(division: Division) -> Sequence[int]:
    """Return the ratio in which classes were balanced. With folds, a test subset was set apart before that."""
    return division.aim[: division.folds] if division.folds > 1 else division.aim


def _misses(counts: Sequence[int], ratio: Sequence[int]) -> float:
    """Return the largest distance of a count from its share, or 0 if rounding alone can explain it."""
    counts = counts[: len(ratio)]
    miss = max(abs(count - Fraction(term, sum(ratio)) * sum(counts)) for count, term in zip(counts, ratio, strict=True))
    return float(miss) if miss > Fraction(len(ratio) - 1, len(ratio)) else 0


def _limit(division: Division) -> str:
    ratio = division.aim
    if division.folds > 1:
        return "one object of its share in each fold"
    if len(ratio) == 2:
        return f"half an object of {100 * ratio[0] / sum(ratio):.4g}% in training"
    return "two thirds of an object of its share in each subset"
