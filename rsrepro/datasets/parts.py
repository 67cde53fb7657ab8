"""Find out how a dataset's own lists and folder names divide it.

Lists and folder names put an image in a *part*: "train", "val", "trainval" or "test". Parts then form the subsets.
"""

from collections.abc import Collection
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from rsrepro.datasets.files import IMAGE_SUFFIXES, ReadLog, Tree, rows_of, stem_of, words
from rsrepro.datasets.record import Dataset, Sample

PARTS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
CONFLICT = "conflict"  # The part of an image that is listed in two parts.


def part_named_in(text: str) -> str | None:
    """Return the last part that a path names, as in "JPEGImages-test" or "instances_val2017"."""
    return next((PARTS[word] for word in reversed(words(text)) if word in PARTS), None)


def merge_parts(first: str | None, second: str | None) -> str | None:
    """Return the part of an image that is listed twice."""
    parts = {first, second} - {None}
    if parts in ({"trainval", "train"}, {"trainval", "val"}):
        parts.remove("trainval")
    return CONFLICT if len(parts) > 1 else next(iter(parts), None)


def training_samples(dataset: Dataset) -> list[Sample]:
    """Return what Ultralytics trains on. Some data.yaml files give one folder for both training and validation."""
    return [sample for sample in dataset.samples if dataset.parts.get(sample.path) in ("train", "trainval", CONFLICT)]


def read_image_sets(tree: Tree, log: ReadLog, also_in: Collection[Path] = ()) -> dict[str, str | None]:
    """Return parts by image stem, from Pascal VOC's lists and from any such lists in the folders `also_in`."""
    parts: dict[str, str | None] = {}
    for folder, names in tree.by_folder([".txt"]).items():
        if folder.name.lower() in ("imagesets", "main") or folder in also_in:
            for name in names:
                if part := PARTS.get(stem_of(name).lower()):
                    log.named_parts.add(part)
                    for _, row in rows_of(log.read_list(folder / name)):
                        stem = without_suffix(path_names(row))[-1]
                        parts[stem] = merge_parts(parts.get(stem), part)
    return parts


def path_names(path: str) -> list[str]:
    """Split a path from any system into the names of its folders and its file."""
    return list(PurePosixPath(normalize("NFC", path).replace("\\", "/")).parts) or [path]


def without_suffix(names: list[str]) -> list[str]:
    """Take any image suffix off the last of a path's names."""
    return [*names[:-1], names[-1].rpartition(".")[0]] if names[-1].lower().endswith(IMAGE_SUFFIXES) else names
