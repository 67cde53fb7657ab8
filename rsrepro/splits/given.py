"""Follow what is given: a dataset's own lists, and the user's lists of subsets or folds and groups of images."""

import csv
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from unicodedata import normalize

from rsrepro.datasets.files import ReadLog
from rsrepro.datasets.known import KNOWN
from rsrepro.datasets.parts import CONFLICT, PARTS, merge_parts, path_names, without_suffix
from rsrepro.datasets.record import Dataset, Sample
from rsrepro.datasets.tiles import source_stem
from rsrepro.errors import UserError
from rsrepro.utils import counted

_FORM = "Each line must hold an image and the name of its group, as in: 0001.jpg,flight-3"
_EMPTY_VAL = "Fill it, or remove it if the test images are to serve for validation, which also chooses the best epoch."

SubsetNumbers = dict[Sample, int]  # For each listed sample: 0 for training, 1 for validation and 2 for test.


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
        self.root = path_names(root.as_posix())
        self.by_stem: dict[str, list[str]] = defaultdict(list)
        for sample in samples:
            self.by_stem[without_suffix(path_names(sample.path))[-1]].append(sample.path)
        # The lists of a tiled split name tiles, in a folder that is named for the bytes of their source image.
        sources = samples if tiled else ()
        self.by_tile = {(source.sha256[:16], source_stem(source.path)): source.path for source in sources}

    def find(self, entry: str) -> list[str]:
        """Return the paths of the samples that a line fits. One that it names exactly wins over the others."""
        names = path_names(entry)
        if len(names) > 1 and (path := self.by_tile.get((names[-2], source_stem(names[-1])))):
            return [path]
        wanted = without_suffix(names)
        found = [path for path in self.by_stem.get(wanted[-1], ()) if self._fits(wanted, path)]
        return [path for path in found if path_names(path) == names] or found

    def _fits(self, wanted: list[str], path: str) -> bool:
        relative = without_suffix(path_names(path))
        return [*self.root, *relative][-len(wanted) :] == wanted or wanted[-len(relative) :] == relative


def read_lists(samples: Sequence[Sample], data: Dataset, folder: Path, tiled: bool) -> tuple[SubsetNumbers, int]:
    """Return the numbers that a `Division` takes for a folder's lists, and how many folds the folder holds."""
    folders = list(takewhile(Path.is_dir, (folder / f"fold-{fold}" for fold in count())))
    if len(folders) < 2:
        return listed_subsets(samples, data, folder, tiled), 1
    folds = [listed_subsets(samples, data, each, tiled) for each in folders]
    numbers = {sample: len(folds) for sample, subset in folds[0].items() if subset == 2}
    numbers |= {sample: fold for fold, each in enumerate(folds) for sample, subset in each.items() if subset == 1}
    for fold, each in enumerate(folds):
        if each != {sample: 2 if number == len(folds) else int(number == fold) for sample, number in numbers.items()}:
            raise UserError(
                f"The lists in {folders[fold]} do not fit those of the other folds. Each image must validate in one "
                "fold and train in all the others, or be a test image in all."
            )
    return numbers, len(folds)


def read_groups(data: Dataset, file: Path) -> dict[str, str]:
    """Return the name of each listed image's group, by the image's path, from a table of two columns."""
    index, log = SampleIndex(data.samples, data.root, tiled=False), ReadLog(file.parent)
    lines = log.read_list(file).splitlines()
    log.raise_problems()

    def rows(delimiter: str) -> list[tuple[int, list[str], list[str]]]:
        """Return each line's number, its cells, and the images that its first cell fits."""
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        found = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        return [(line, cells, index.find(cells[0])) for line, cells in found if cells and cells[0]]

    try:
        table = max(map(rows, ",;\t "), key=lambda table: sum(bool(paths) for _, _, paths in table))
    except csv.Error as error:
        raise UserError(f"{file} is not a table ({error}). {_FORM}") from error
    groups: dict[str, str] = {}
    unknown = []
    for line, (image, *more), paths in table:
        names = [normalize("NFKC", name).casefold() for name in more if name]
        if not paths:
            unknown += [(line, image)] if groups else []  # What comes before the first image is a header.
        elif len(paths) > 1:
            log.problem(file, f"{image} fits both {paths[0]} and {paths[1]}; give its path", f"line {line}")
        elif len(names) != 1:
            log.problem(file, f"has {counted(len(names) + 1, 'value')}. {_FORM}", f"line {line}")
        elif groups.setdefault(paths[0], names[0]) != names[0]:
            log.problem(file, f"{image} is in another group too", f"line {line}")
    # A file may list more images than are labelled, or only some. With both at once, names are probably misspelt.
    for line, image in unknown if len(groups) < len(data.samples) else ():
        log.problem(file, f"{image} is not among the labelled images under {data.root}", f"line {line}")
    log.raise_problems()
    if not groups:
        raise UserError(f"{file} names none of the labelled images under {data.root}. {_FORM}")
    return groups


def numbered_groups(groups: dict[str, str]) -> bytes:
    """Write groups for `read_groups`, with numbers in place of their names, which may be those of patients."""
    numbers: dict[str, int] = {}
    rows = ((path, numbers.setdefault(groups[path], len(numbers) + 1)) for path in sorted(groups))
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
