"""Follow the lists that divide a dataset: its own, or the user's.

Lists and folder names put an image in a *part*: "train", "val", "trainval" or "test". Parts then form the subsets.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from rsrepro.datasets.files import IMAGE_SUFFIXES, ReadLog, Tree, rows_of, stem_of, words
from rsrepro.datasets.known import KNOWN
from rsrepro.datasets.record import Dataset, Sample
from rsrepro.datasets.tiles import scene_name
from rsrepro.errors import UserError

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
_EMPTY_VAL = "Fill it, or remove it if the test images are to serve for validation, which also chooses the best epoch."

SubsetNumbers = dict[Sample, int]  # For each listed sample: 0 for training, 1 for validation and 2 for test.


def part_named_in(text: str) -> str | None:
    """Return the last part that a path names, as in "JPEGImages-test" or "instances_val2017"."""
    return next((PARTS[word] for word in reversed(words(text)) if word in PARTS), None)


def merge_parts(first: str | None, second: str | None) -> str | None:
    """Return the part of an image that is listed twice."""
    parts = {first, second} - {None}
    if parts in ({"trainval", "train"}, {"trainval", "val"}):
        parts.remove("trainval")
    return CONFLICT if len(parts) > 1 else next(iter(parts), None)


def read_image_sets(tree: Tree, log: ReadLog, also_in: Collection[Path] = ()) -> dict[str, str | None]:
    """Return parts by image stem, from Pascal VOC's lists and from any such lists in the folders `also_in`."""
    parts: dict[str, str | None] = {}
    for folder, names in tree.by_folder([".txt"]).items():
        if folder.name.lower() in ("imagesets", "main") or folder in also_in:
            for name in names:
                if part := PARTS.get(stem_of(name).lower()):
                    log.named_parts.add(part)
                    for _, row in rows_of(log.read_list(folder / name)):
                        stem = _without_suffix(_names(row))[-1]
                        parts[stem] = merge_parts(parts.get(stem), part)
    return parts


def official_subsets(samples: Sequence[Sample], dataset: Dataset) -> SubsetNumbers:
    """Follow the dataset's own lists. Where its custom is to report on test, as DIOR's is, val trains too."""
    parts = set(dataset.parts.values())
    if CONFLICT in parts:
        twice = [path for path, part in dataset.parts.items() if part == CONFLICT]
        raise UserError(
            f"The dataset's own lists put {len(twice):,} of its images in two parts, such as {twice[0]}. "
            "Correct them, or leave out --official."
        )
    on_test = dataset.name in KNOWN and KNOWN[dataset.name].reports_on_test
    if "val" in dataset.named_parts - parts and "test" in parts and not on_test:
        raise UserError(f"{dataset.root} has a val part with no labelled image. {_EMPTY_VAL}")
    numbers = _from_parts(samples, dataset.parts, on_test)
    if not numbers:
        found = f"labelled images in {' and '.join(sorted(parts))} only" if parts else "no such lists or folders"
        raise UserError(
            f"--official needs the dataset's own train and {'test' if on_test else 'val'} parts, and {dataset.root} "
            f"has {found}. Leave it out for a balanced split."
        )
    return numbers


def listed_subsets(samples: Sequence[Sample], dataset: Dataset, folder: Path, tiled: bool) -> SubsetNumbers:
    """Follow the lists in a folder. Every line must name one labelled image, and no image may be in two lists."""
    if not folder.is_dir():
        raise UserError(f"--lists takes a folder that holds train.txt and val.txt, and {folder} is not a folder.")
    index, log = SampleIndex(samples, dataset.root, tiled), ReadLog(folder)
    parts: dict[str, str | None] = {}
    for file in sorted(folder.iterdir()):
        part = PARTS.get(file.name.lower().removesuffix(".txt"))
        if not part or not file.is_file():
            continue
        lines = log.read_list(file).splitlines()
        if part == "val" and not "".join(lines).strip() and not log.problems:
            raise UserError(f"{file} lists no image. {_EMPTY_VAL}")
        for line, text in enumerate(lines, 1):
            if not (entry := text.strip()):
                continue
            found, place = index.find(entry), f"line {line}"
            if not found:
                log.problem(file, f"{entry} is not among the labelled images under {dataset.root}", place)
            elif len(found) > 1:
                log.problem(file, f"{entry} fits both {found[0]} and {found[1]}; give its path", place)
            else:
                parts[found[0]] = merge_parts(parts.get(found[0]), part)
                if parts[found[0]] == CONFLICT:
                    log.problem(file, f"{entry} is in another list too", place)
    log.raise_problems()
    numbers = _from_parts(samples, parts, on_test=False)
    if not numbers:
        raise UserError(f"--lists needs train.txt and val.txt in {folder}, each with one image a line.")
    return numbers


def _from_parts(samples: Sequence[Sample], parts: Mapping[str, str | None], on_test: bool) -> SubsetNumbers:
    """Choose the parts that form each subset. The result is empty if training or validation would be."""
    present = set(parts.values())
    if on_test or "val" not in present:
        number_of = {"train": 0, "val": 0, "trainval": 0, "test": 1}
    else:
        number_of = {"train" if "train" in present else "trainval": 0, "val": 1, "test": 2}
    numbers = {sample: number_of[part] for sample in samples if (part := parts.get(sample.path)) in number_of}
    return numbers if {0, 1} <= set(numbers.values()) else {}


class SampleIndex:
    """An index of the samples that a line of a list can mean: by a path from any machine, a name or a stem."""

    def __init__(self, samples: Sequence[Sample], root: Path, tiled: bool) -> None:
        self.root = _names(root.as_posix())
        self.by_stem: dict[str, list[str]] = defaultdict(list)
        for sample in samples:
            self.by_stem[_without_suffix(_names(sample.path))[-1]].append(sample.path)
        # The lists of a tiled split name tiles, in a folder that is named for the bytes of their scene.
        scenes = samples if tiled else ()
        self.by_tile = {(scene.sha256[:16], scene_name(scene.path)): scene.path for scene in scenes}

    def find(self, entry: str) -> list[str]:
        """Return the paths of the samples that a line fits. One that it names exactly wins over the others."""
        names = _names(entry)
        if len(names) > 1 and (scene := self.by_tile.get((names[-2], scene_name(names[-1])))):
            return [scene]
        wanted = _without_suffix(names)
        found = [path for path in self.by_stem.get(wanted[-1], ()) if self._fits(wanted, path)]
        return [path for path in found if _names(path) == names] or found

    def _fits(self, wanted: list[str], path: str) -> bool:
        relative = _without_suffix(_names(path))
        return [*self.root, *relative][-len(wanted) :] == wanted or wanted[-len(relative) :] == relative


def _names(path: str) -> list[str]:
    """Split a path from any system into the names of its folders and its file."""
    return list(PurePosixPath(normalize("NFC", path).replace("\\", "/")).parts) or [path]


def _without_suffix(names: list[str]) -> list[str]:
    return [*names[:-1], names[-1].rpartition(".")[0]] if names[-1].lower().endswith(IMAGE_SUFFIXES) else names
