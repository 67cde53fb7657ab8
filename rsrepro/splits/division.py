"""Divide a dataset's images among subsets or folds, or refuse where its groups do not allow the ratio."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.record import Dataset, Sample
from rsrepro.errors import UserError
from rsrepro.splits.balance import divide, divide_into_folds
from rsrepro.splits.features import ImageFile
from rsrepro.splits.groups import group_numbers, same_bytes
from rsrepro.splits.info import SUBSETS, is_near, lowest_terms
from rsrepro.splits.overlap import Evidence, cut_clips
from rsrepro.splits.split import Subsets, alphabetical, count_objects
from rsrepro.utils import SPLIT_RATIO, SPLIT_SEED, OnProgress, counted, indented, listed

_MAX_RATIO_TERM = 10_000
_MAX_FOLDS = 10
_FAR_FROM_RATIO = 1 / 3  # A subset that misses its size by more than this share of it is refused.
_STRETCHES = 2, 5  # The fewest and most stretches of a video in the smallest subset. Each cut adds some overlap.
_STRETCH_FRAMES = 40


@dataclass(frozen=True)
class Options:
    """How the user asked to divide a dataset. `api.split` describes the fields."""

    ratio: tuple[int, ...] = SPLIT_RATIO
    seed: int = SPLIT_SEED
    folds: int = 1
    official: bool = False
    lists: Path | None = None
    per_image: bool = False
    groups: Path | None = None
    independent: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratio", tuple(self.ratio))
        ratio, folds = self.ratio, self.folds
        if len(ratio) not in (2, 3) or not all(0 < term <= _MAX_RATIO_TERM for term in ratio):
            raise UserError(f"The ratio takes two or three numbers from 1 to {_MAX_RATIO_TERM:,}, as in 7:3 or 8:1:1.")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"The seed must be from 0 to {2**32 - 1}.")
        if not 1 <= folds <= _MAX_FOLDS:
            raise UserError(f"--folds takes a number from 2 to {_MAX_FOLDS}.")
        ways = {"--official": self.official, "--lists": self.lists, "--per-image": self.per_image}
        if len(chosen := [option for option, value in ways.items() if value]) > 1:
            raise UserError(f"{listed(chosen)} are different ways to split. Give one of them.")
        if self.per_image and self.groups:
            raise UserError("--per-image would part the groups that --groups names. Give one of them.")
        if self.lists and folds > 1:
            raise UserError(
                "--lists keeps lists as they stand, so it takes no --folds. It reads folders such as fold-0."
            )
        if self.kind != "balanced" and (ratio != SPLIT_RATIO or (self.seed != SPLIT_SEED and folds == 1)):
            raise UserError(f"{chosen[0]} keeps lists as they stand, so it takes no --ratio or --seed.")
        if folds > 1 and len(ratio) == 2 and ratio != SPLIT_RATIO and lowest_terms(ratio) != (folds - 1, 1):
            raise UserError(
                f"{folds} folds divide the images {folds - 1}:1. With --folds, --ratio only sets a test subset apart, "
                "as 8:1:1 does."
            )

    @property
    def kind(self) -> Literal["balanced", "official", "lists"]:
        return "official" if self.official else "lists" if self.lists else "balanced"

    @property
    def stored_ratio(self) -> tuple[int, ...]:
        return (self.folds - 1, 1) if self.folds > 1 and len(self.ratio) == 2 else lowest_terms(self.ratio)

    @property
    def aim(self) -> tuple[int, ...]:
        """Return the ratio of the subsets, or of the folds and any test subset. Lists that are kept have none."""
        if self.folds == 1:
            return lowest_terms(self.ratio) if self.kind == "balanced" else ()
        return (*[sum(self.ratio[:2])] * self.folds, *(self.folds * term for term in self.ratio[2:]))

    @property
    def grouped(self) -> bool:
        """Tell whether the images that overlap stay together."""
        return bool(self.aim) and not (self.per_image or self.independent)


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
    evidence: Evidence
    scenes: NDArray[np.int64]  # For each sample, the number of its scene, which the bootstrap draws as one unit.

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

    @property
    def is_near_ratio(self) -> bool:
        """Tell whether every subset has objects, and has a size that is near its share."""
        if len(self.subsets) < max(len(self.aim), 2) or not all(self.total.objects):
            return False
        return not self.aim or is_near(self.total.images[: len(self.aim)], self.aim, _FAR_FROM_RATIO)


def balanced(start: Division, options: Options, images: Sequence[ImageFile], on_progress: OnProgress) -> Division:
    """Divide the groups of `start`. If that is far from the ratio, cut long videos, and then ignore the classes."""
    classes = start.dataset.classes
    objects = count_objects(start.samples, len(classes))[:, alphabetical(classes)]
    division = _divided(start, objects, options, on_progress)
    if not division.is_near_ratio and options.grouped:
        smallest = len(images) * min(options.aim) / sum(options.aim)
        length = smallest / np.clip(smallest // _STRETCH_FRAMES, *_STRETCHES)
        if (evidence := cut_clips(start.evidence, images, smallest, length, on_progress)).cut:
            start = replace(start, evidence=evidence, kept_together=evidence.groups, scenes=evidence.groups)
            division = _divided(start, objects, options, on_progress)
    if not division.is_near_ratio and len(classes) > 1:
        # Rare classes may have drawn groups to one side, since each is to lie in every subset.
        division = _divided(start, objects.sum(axis=1, keepdims=True), options, on_progress)
    return division


def require_near_ratio(division: Division, options: Options) -> None:
    """Raise a UserError that names the cause and the choices, unless the division is fit to train and score on."""
    if division.is_near_ratio:
        return
    samples, groups = division.samples, division.kept_together
    too_few = f"{division.dataset.root} has too few different images with objects to put some in every subset."
    if not division.aim or groups.max() == group_numbers(len(samples), same_bytes(samples)).max():
        raise UserError(too_few)
    largest = [sample.path for sample in compress(samples, groups == np.bincount(groups).argmax())]
    sizes = np.bincount(division.subset_numbers, minlength=len(division.aim)).tolist()
    choices = ["--lists FOLDER  keeps your own train.txt and val.txt"]
    if options.grouped:
        choices[:0] = [
            "--independent  if each image is a sample of its own, as parts on one fixture are",
            "--independent --groups FILE  if they belong together by day, batch or the like, which the file says",
        ]
    if groups.max() >= len(division.aim) - 1 and options.folds == 1 and all(sizes):
        choices.append(f"--ratio {':'.join(map(str, sizes))}  accepts these sizes")
    ratio = f"{options.folds} equal folds" if options.folds > 1 else f"the ratio {':'.join(map(str, options.ratio))}"
    cause = "They may not be parted"
    if options.grouped:
        cause = "They overlap, as the images of a fixed camera or the tiles of one large image do"
        cause += ", or --groups joins them" if options.groups else ""
    raise UserError(
        f"The {len(samples):,} images form {counted(int(groups.max()) + 1, 'group')}, too few or too unequal for "
        f"{ratio} with objects in every subset: the best division is {':'.join(map(str, sizes))}. The largest group "
        f"holds {counted(len(largest), 'image')}, such as {listed(sorted(largest)[:2])}. {cause}. Add images of other "
        f"scenes, or choose:{indented(choices, len(choices))}"
    )


def _divided(start: Division, objects: NDArray[np.int64], options: Options, on_progress: OnProgress) -> Division:
    groups, ratio, numbers = start.kept_together, options.ratio, np.zeros(len(objects), np.int64)
    if options.official:
        numbers[[start.dataset.parts[sample.path] == "test" for sample in start.samples]] = 2
    elif options.folds == 1 or len(ratio) == 3:
        # rsrepro 0.1 had no thorough search, and its two-way splits per image must keep their ids.
        thorough = not (options.per_image and len(ratio) == 2)
        numbers = divide(objects, groups, ratio, options.seed, on_progress, thorough=thorough)
    if options.folds > 1:
        # The test subset is the one that the same command gives without folds.
        numbers = divide_into_folds(objects, groups, numbers == 2, options.folds, options.seed, on_progress)
    return replace(start, subset_numbers=numbers)
