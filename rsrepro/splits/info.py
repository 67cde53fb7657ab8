"""Describe, list and find a workspace's splits. This is quick, because it reads no labels."""

import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from rsrepro.datasets.record import Pixels
from rsrepro.errors import UserError
from rsrepro.records import Record
from rsrepro.utils import SPLIT_RATIO, SPLIT_SEED
from rsrepro.workspace import Workspace

Subset = Literal["train", "val", "test"]
SUBSETS: tuple[Subset, ...] = ("train", "val", "test")
SUBSET_WORDS: dict[Subset, str] = {"train": "training", "val": "validation", "test": "test"}

INFO_FILE = "info.json"


class Overlap(Record):
    """The numbers of images that show ground which training shows too. In a tiled split they are whole scenes."""

    val_images: int = 0
    test_images: int = 0  # These also count when validation shows their ground, since it chooses the checkpoint.
    pairs: int = 0  # Pairs of the same ground that lie in different subsets, or all such pairs if none does.


class SplitInfo(Record):
    """The stored summary of a split. "Format 1" is the workspace format of rsrepro 0.1, which lacks some fields."""

    id: str  # A hash of the content: classes, image bytes, labels and subsets. Never of names or locations.
    name: str
    dataset: str  # The name of a known dataset, or the user's own.
    kind: Literal["balanced", "official", "lists"]
    ratio: tuple[int, int] | tuple[int, int, int]  # Counts of images, unless the split is balanced.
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
    grouped: bool = False  # Images of the same ground were kept in one subset.
    overlap: Overlap | None = None  # Format 1 did not look for it.
    pooled: bool = False  # The dataset's own lists were pooled and divided anew.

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
        return self.kind == "balanced" and not self.grouped


def check_name(name: str) -> None:
    """Raise a UserError if a split's name cannot also name a folder."""
    if not re.fullmatch(r"[^\W_]([\w .+-]{0,78}\w)?", name):
        raise UserError(
            f"{name!r} cannot name a split, because it names a folder too. Use up to 80 letters, digits, spaces "
            "and . _ + -, beginning and ending with a letter or digit."
        )


def content_folder(workspace: Workspace, split_id: str) -> Path:
    """Return the folder where a split stays for good, so that a name can move on without orphaning earlier runs."""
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


def split_command(info: SplitInfo) -> str:
    """Write the command that makes this split again."""
    options = {"official": ["--official"], "lists": ["--lists", "FOLDER"], "balanced": []}[info.kind]
    if info.kind == "balanced" and info.ratio != SPLIT_RATIO:
        options += ["--ratio", ":".join(map(str, info.ratio))]
    if info.kind == "balanced" and info.seed != SPLIT_SEED:
        options += ["--seed", str(info.seed)]
    if info.per_image:
        options += ["--per-image"]
    if info.oriented:
        options += ["--oriented"]
    if info.pixels and info.pixels.bands:
        options += ["--bands", ",".join(map(str, info.pixels.bands))]
    if info.name != default_name(info.dataset, info.kind == "official"):
        options += ["--name", info.name]
    return shlex.join(["rsrepro", "split", info.dataset, *options, "--source", "PATH"])


def default_name(dataset: str, official: bool) -> str:
    return f"{dataset}-official" if official else dataset
