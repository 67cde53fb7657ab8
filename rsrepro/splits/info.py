"""Describe, list and find a workspace's splits. This is quick, because it reads no labels."""

import math
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from rsrepro.datasets.record import Pixels
from rsrepro.errors import UserError
from rsrepro.records import Record
from rsrepro.utils import SPLIT_RATIO, SPLIT_SEED, listed
from rsrepro.workspace import Workspace

Subset = Literal["train", "val", "test"]
SUBSETS: tuple[Subset, ...] = ("train", "val", "test")
SUBSET_WORDS: dict[Subset, str] = {"train": "training", "val": "validation", "test": "test"}

INFO_FILE = "info.json"
GROUPS_FILE = "groups.csv"  # The user's own.
SCENES_FILE = "scenes.txt"  # Each image's scene, for a workspace that gets the lists without the labels.
GROUPING = 2  # Raise it when images are grouped by new evidence, so that `split` checks the splits that exist.
NEAR_RATIO = 0.05  # A subset may miss its size by this share of it, and the split is still said to have its ratio.


class Overlap(Record):
    """The numbers of images that overlap a training image. In a tiled split they are source images."""

    val_images: int = 0
    test_images: int = 0  # These also count when they overlap validation, since it chooses the checkpoint.
    pairs: int = 0  # Overlapping pairs that lie in different subsets, or all such pairs if none does.


class SplitInfo(Record):
    """The stored summary of a split. "Format 1" is the workspace format of rsrepro 0.1, which lacks some fields."""

    id: str  # A hash of the content: classes, image bytes, labels and subsets. Never of names or locations.
    name: str
    dataset: str  # The name of a known dataset, or the user's own.
    kind: Literal["balanced", "official", "lists"]
    ratio: tuple[int, int] | tuple[int, int, int]  # As asked for. With given lists, it is the counts of images.
    seed: int
    partial: bool  # Some of the published dataset is missing.
    synthetic: bool
    classes: tuple[str, ...]
    train_images: int
    val_images: int
    train_objects: tuple[int, ...]  # Per class.
    val_objects: tuple[int, ...]
    tiling: tuple[int, int] | None = None  # Tile size and overlap in pixels, both assumed. Counts are then of tiles.
    test_images: int = 0
    test_objects: tuple[int, ...] = ()  # Empty without a test subset.
    oriented: bool = False
    pixels: Pixels | None = None  # None reads images as format 1 did.
    most_objects: int | None = None  # In one validation or test image. Format 1 did not count them.
    grouped: bool = False  # Overlapping images were kept in one subset.
    overlap: Overlap | None = None  # Format 1 did not look for it.
    pooled: bool = False  # The dataset's own lists were pooled and divided anew.
    grouping: int = 1  # The version of the rules by which overlap was found.
    cut_clips: int = 0  # Videos that were too long for one subset, and were cut into stretches of time.
    # The user stated that each image, or each of their groups, is a sample of its own. No pixels were compared.
    independent: bool = False
    groups_id: str | None = None  # A hash of the user's own groups, if there were any.
    fold_count: int = 1  # In a split with folds, and in each of its folds.
    fold: int | None = None  # Which fold this is, counting from 0.
    # A split with folds has no samples of its own. Its counts are those of one fold: the first with the most overlap.
    folds: tuple["SplitInfo", ...] = ()

    @property
    def each_fold(self) -> tuple["SplitInfo", ...]:
        """Return the splits that runs train on: the folds, or else this split itself."""
        return self.folds or (self,)

    def for_seed(self, seed: int) -> "SplitInfo":
        """Return the split that a run with this seed trains on."""
        return self.each_fold[seed % len(self.each_fold)]

    @property
    def reached_ratio(self) -> tuple[int, ...]:
        """Return the ratio to state: the one that was aimed at, or the counts of images if those are not near it."""
        return self._aim() if self.is_balanced else tuple(self.sizes.values())

    @property
    def is_balanced(self) -> bool:
        """Tell whether the split aimed at a ratio and came near it. Counts of tiles need not be near the ratio."""
        near = (is_near(tuple(fold.sizes.values()), self._aim(), NEAR_RATIO) for fold in self.each_fold)
        return self.kind == "balanced" and bool(self.tiling or all(near))

    def _aim(self) -> tuple[int, ...]:
        folds, pool = self.fold_count, sum(self.ratio[:2])
        if folds == 1:
            return self.ratio
        return lowest_terms([pool * (folds - 1), pool, *(folds * term for term in self.ratio[2:])])

    def has_same_images(self, other: "SplitInfo") -> bool:
        """Tell whether two splits divide the same labelled images, by their totals, which every record has."""
        return self._totals() == other._totals()

    def _totals(self) -> tuple[int, list[int]]:
        objects = zip_longest(self.train_objects, self.val_objects, self.test_objects, fillvalue=0)
        return sum(self.sizes.values()), sorted(map(sum, objects))

    @property
    def sizes(self) -> dict[Subset, int]:
        """Count the images of each subset that has any."""
        sizes = zip(SUBSETS, (self.train_images, self.val_images, self.test_images), strict=True)
        return {name: size for name, size in sizes if size}

    @property
    def is_format_1(self) -> bool:
        return self.most_objects is None

    @property
    def per_image(self) -> bool:
        """Tell whether images were divided one by one, as the papers do and as format 1 did."""
        return self.kind == "balanced" and not self.grouped and not self.independent


def lowest_terms(ratio: Sequence[int]) -> tuple[int, ...]:
    return tuple(term // math.gcd(*ratio) for term in ratio)


def is_near(sizes: Sequence[int], ratio: Sequence[int], tolerance: float) -> bool:
    """Tell whether each subset is within one image of its share, or within `tolerance` times that share."""
    shares = (sum(sizes) * term / sum(ratio) for term in ratio)
    return all(abs(size - share) <= max(1, tolerance * share) for size, share in zip(sizes, shares, strict=False))


def check_name(name: str) -> None:
    """Raise a UserError if a split's name cannot also name a folder."""
    if not re.fullmatch(r"[^\W_]([\w .+-]{0,78}\w)?", name):
        raise UserError(
            f"{name!r} cannot name a split, because it names a folder too. Use up to 80 letters, digits, spaces "
            "and . _ + -, beginning and ending with a letter or digit."
        )


def content_folder(workspace: Workspace, split_id: str) -> Path:
    """Return the folder where a split stays for good, so that its runs find it after its name is reused."""
    if not re.fullmatch(r"[\w-]{1,64}", split_id, re.ASCII):
        raise UserError(f"{split_id!r} is not the id of a split.")
    return workspace.splits / "_by-id" / split_id


def list_splits(workspace: Workspace) -> list[SplitInfo]:
    """List the current split of each name."""
    return [read_info(file) for file in sorted(workspace.splits.glob(f"*/{INFO_FILE}"))]


def find_split(workspace: Workspace, name: str) -> SplitInfo:
    """Return the current split of a name. The name's case matters only where two names differ in nothing else."""
    splits = list_splits(workspace)
    found = [info for info in splits if info.name == name]
    found = found or [info for info in splits if info.name.lower() == name.lower()]
    if not found:
        others = f" It has: {', '.join(info.name for info in splits)}." if splits else ""
        raise UserError(f"{workspace.root} has no split named {name!r}.{others} Make one with: rsrepro split DATASET")
    return found[0]


def find_fold(workspace: Workspace, name: str) -> SplitInfo:
    """Return the split of a name, or one of its folds if the name is written NAME/fold-N."""
    name, slash, folder = name.partition("/")
    info = find_split(workspace, name)
    if not slash:
        return info
    folds = {fold_folder(fold): fold for fold in info.folds}
    if folder not in folds:
        others = f"Its folds are {listed(folds)}." if folds else "It has no folds."
        raise UserError(f"The split {info.name} has no {folder!r}. {others}")
    return folds[folder]


def fold_folder(info: SplitInfo) -> str:
    """Return the folder of a split's lists, relative to the folder of its name."""
    return "" if info.fold is None else f"fold-{info.fold}"


def current_info(workspace: Workspace, name: str) -> SplitInfo | None:
    """Return the split that a name stands for now, or None if there is none or its record is damaged."""
    with suppress(OSError, UserError):
        return read_info(workspace.splits / name / INFO_FILE)
    return None


def split_info(workspace: Workspace, split_id: str) -> SplitInfo:
    """Return the summary of the split with this id."""
    file = content_folder(workspace, split_id) / INFO_FILE
    if not file.exists():
        raise UserError(f"{workspace.root} has no split with the id {split_id}. Run `rsrepro split` to make it again.")
    return read_info(file)


def read_info(file: Path) -> SplitInfo:
    """Read a split's summary from its file, or raise a UserError if that is damaged."""
    try:
        return SplitInfo.model_validate_json(file.read_bytes())
    except ValidationError as error:
        raise UserError(f"{file} is damaged. Run the same `rsrepro split` again to restore it.") from error


def split_command(info: SplitInfo, workspace: str = "WORKSPACE") -> str:
    """Write the command that makes this split again, from the files that it left in a workspace."""
    folder = f"{workspace}/splits/{info.name}"
    options = {"official": ["--official"], "lists": ["--lists", folder], "balanced": []}[info.kind]
    if info.fold_count > 1 and info.kind != "lists":
        options += ["--folds", str(info.fold_count)]
    if info.kind == "balanced" and info.ratio != SPLIT_RATIO and (info.fold_count == 1 or info.test_images):
        options += ["--ratio", ":".join(map(str, info.ratio))]
    if info.seed != SPLIT_SEED:
        options += ["--seed", str(info.seed)]
    if info.per_image:
        options += ["--per-image"]
    if info.groups_id:
        options += ["--groups", f"{folder}/{GROUPS_FILE}"]
    if info.independent:
        options += ["--independent"]
    if info.oriented:
        options += ["--oriented"]
    if info.pixels and info.pixels.bands:
        options += ["--bands", ",".join(map(str, info.pixels.bands))]
    if info.name != default_name(info.dataset, info.kind == "official"):
        options += ["--name", info.name]
    return shlex.join(["rsrepro", "split", info.dataset, *options, "--source", "PATH"])


def default_name(dataset: str, official: bool) -> str:
    return f"{dataset}-official" if official else dataset
