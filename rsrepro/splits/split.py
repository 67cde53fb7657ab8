"""Hold a dataset's training, validation and test images, ordered and named by their content alone."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rsrepro.datasets.files import name_key
from rsrepro.datasets.record import STEPS_PER_PIXEL, Pixels, Sample
from rsrepro.records import digest
from rsrepro.splits.balance import choose_training
from rsrepro.splits.groups import group_numbers, same_bytes
from rsrepro.splits.info import SUBSETS, SplitInfo, Subset

Subsets = Sequence[Sequence[Sample]]  # The training, validation and any test samples.


@dataclass(frozen=True, eq=False)
class Split:
    """A split's samples. They are ordered by content, so that file names have no effect on training."""

    info: SplitInfo
    root: Path
    train: tuple[Sample, ...]
    val: tuple[Sample, ...]
    test: tuple[Sample, ...] = ()
    groups: Mapping[Sample, int] = field(default_factory=dict)  # In a subset, one number for each scene.

    @classmethod
    def of(cls, info: SplitInfo, root: Path, subsets: Subsets, groups: Mapping[Sample, int]) -> "Split":
        """Make a split from a list of two or three subsets."""
        train, val, *test = map(tuple, subsets)
        return cls(info, root, train, val, test[0] if test else (), groups)

    @property
    def subsets(self) -> dict[Subset, tuple[Sample, ...]]:
        """Return the subsets that have images, by name."""
        return {name: getattr(self, name) for name in SUBSETS if getattr(self, name)}

    @property
    def samples(self) -> tuple[Sample, ...]:
        return self.train + self.val + self.test

    def scene_numbers(self, subset: Subset) -> NDArray[np.int64]:
        """Number a subset's samples from 0 in order of appearance, with one number for those of one scene."""
        numbers: dict[object, int] = {}
        groups = (self.groups.get(sample, sample.sha256) for sample in getattr(self, subset))
        return np.array([numbers.setdefault(group, len(numbers)) for group in groups], np.int64)

    def coco_ids(self, subset: Subset) -> range:
        """Return the COCO image ids of a subset's samples, in order. A category's id is its class id plus 1.

        Test ids follow the validation ids, so that detections for one subset cannot be scored on the other.
        """
        first = 1 + (len(self.val) if subset == "test" else 0)
        return range(first, first + len(getattr(self, subset)))


def take_fraction(split: Split, fraction: float, train_fraction: float = 0) -> Split:
    """Take a class-balanced share of each subset. Every class stays, even if that takes a few more images.

    The result has an id of its own, so that nothing cached for the whole split is taken for it, and is never stored.
    A `train_fraction` other than 0 is the training subset's own share, and leaves the scored images as they are.
    """
    if train_fraction not in (0, fraction):
        scored, trained = take_fraction(split, fraction), take_fraction(split, train_fraction)
        changes = trained.info.model_dump(include={"train_images", "train_objects"})
        info = scored.info.model_copy(update=changes | {"id": digest([scored.info.id, trained.info.id])})
        return replace(scored, info=info, train=trained.train, groups={**trained.groups, **scored.groups})
    if fraction == 1:
        return split
    share, classes = Fraction(fraction).limit_denominator(100_000), split.info.classes
    subsets: list[list[Sample]] = []
    groups: dict[Sample, int] = {}
    for samples in split.subsets.values():
        objects = count_objects(samples, len(classes))[:, alphabetical(classes)]
        # The seed is fixed, because the choice must follow from the split's id, and its seed is no part of that.
        is_chosen = choose_training(objects, group_numbers(len(samples), same_bytes(samples)), share, seed=0)
        subsets.append([])
        for sample in compress(samples, is_chosen):
            # A source image cannot be scored from only some of its tiles.
            kept = replace(sample, source_image=None) if sample.source_image else sample
            subsets[-1].append(kept)
            if sample in split.groups:
                groups[kept] = split.groups[sample]
    changes = {"id": digest([split.info.id, fraction]), **subset_counts(subsets, len(classes))}
    changes["most_objects"] = split.info.most_objects  # The recipe's `max_det` was chosen from it.
    return Split.of(split.info.model_copy(update=changes), split.root, subsets, groups)


def join_folds(folds: Sequence[SplitInfo]) -> SplitInfo:
    """Return the record of the split that has these folds. A single one is a plain split, and stands for itself."""
    if len(folds) == 1:
        return folds[0]
    shown = max(folds, key=lambda fold: fold.overlap.val_images if fold.overlap else 0)
    most_objects = max(fold.most_objects or 0 for fold in folds)
    changes = {"id": digest([fold.id for fold in folds]), "most_objects": most_objects}
    return shown.model_copy(update=changes | {"fold": None, "folds": tuple(folds)})


def count_objects(samples: Sequence[Sample], num_classes: int) -> NDArray[np.int64]:
    """Count objects, with a row for each image and a column for each class."""
    counts = np.zeros((len(samples), num_classes), np.int64)
    for row, sample in zip(counts, samples, strict=True):
        row[:] = np.bincount(sample.class_ids, minlength=num_classes)
    return counts


def subset_counts(subsets: Subsets, num_classes: int) -> dict[str, Any]:
    """Return the fields of a `SplitInfo` that count images and objects."""
    scored = chain.from_iterable(subsets[1:])
    counts: dict[str, Any] = {"most_objects": max((len(sample.class_ids) for sample in scored), default=0)}
    for name, samples in zip(SUBSETS, subsets, strict=False):
        counts[f"{name}_images"] = len(samples)
        counts[f"{name}_objects"] = tuple(count_objects(samples, num_classes).sum(axis=0).tolist())
    return counts


def alphabetical(classes: Sequence[str]) -> NDArray[np.int64]:
    """Return the class ids in the order of their names, which is the same however a format numbers them."""
    return np.array(sorted(range(len(classes)), key=lambda index: name_key(classes[index])), np.int64)


def in_content_order(samples: Sequence[Sample], classes: Sequence[str]) -> list[Sample]:
    """Sort samples by a hash of their labels and bytes."""
    ranks = np.argsort(alphabetical(classes))
    return sorted(samples, key=lambda sample: (_key(sample, ranks), sample.path))


def split_id(
    classes: Sequence[str],
    subsets: Subsets,
    tiling: Sequence[int] | None,
    pixels: Pixels | None,
    independent: bool = False,
    groups_id: str | None = None,
) -> str:
    """Hash all that can change a run's weights or scores. A feature that a split lacks does not change its id.

    Each subset's samples must be in content order. The other arguments are as in `SplitInfo`. `independent` and
    `groups_id` count because they decide which images form one scene, and so every interval.
    """
    ranks = np.argsort(alphabetical(classes))
    train, val, *test = ([_key(sample, ranks) for sample in samples] for samples in subsets)
    content: list[object] = [[name_key(name) for name in classes], train, val, tiling or (), *test]
    content += [pixels.model_dump()] if pixels and pixels != Pixels() else []
    return digest([*content, [independent, groups_id]] if independent or groups_id else content)


def _has_details(sample: Sample) -> bool:
    """Tell whether a sample holds more than format 1 kept, which was horizontal boxes and their classes."""
    optional = sample.polygons, sample.difficult, sample.ignored, sample.source_image
    return bool(sample.regions) or any(field is not None for field in optional)


def _key(sample: Sample, ranks: NDArray[np.int64]) -> str:
    """Hash a sample, with each class as its rank in the alphabet.

    Boxes come first and details last, so that neither a format nor a flag changes the order of samples.
    """
    objects = list(zip(ranks[sample.class_ids].tolist(), _steps(sample.boxes_xyxy), strict=True))
    # A tile is identified by its source image, because its own bytes depend on the version of the PNG encoder.
    source = sample.source_image
    image = repr((_key(source, ranks), *map(int, sample.offset))) if source else sample.sha256
    key = _sha256((sample.width, sample.height, sorted(objects))) + image
    if not _has_details(sample):
        return key
    polygons = [[]] * len(objects) if sample.polygons is None else map(sorted, _steps(sample.polygons))
    flags = ([False] * len(objects) if each is None else each.tolist() for each in (sample.difficult, sample.ignored))
    regions = []
    for kind, class_id, box, polygon in sample.regions:
        rank = -1 if class_id is None else int(ranks[class_id])
        corners = np.reshape(polygon or (), (-1, 2))
        regions.append((kind, rank, _steps(box), sorted(_steps(corners))))
    return key + _sha256((sorted(zip(objects, polygons, *flags, strict=True)), sorted(regions)))


def _steps(coordinates: ArrayLike) -> list:
    return np.rint(np.asarray(coordinates, np.float64) * STEPS_PER_PIXEL).astype(np.int64).tolist()


def _sha256(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
