"""Read what the user already knows: lists of subsets or folds, and groups of images."""

import csv
import io
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path
from unicodedata import normalize

from rsrepro.datasets.files import ReadLog
from rsrepro.datasets.parts import SampleIndex, SubsetNumbers, listed_subsets
from rsrepro.datasets.record import Dataset, Sample
from rsrepro.errors import UserError
from rsrepro.utils import counted

_FORM = "Each line must hold an image and the name of its group, as in: 0001.jpg,flight-3"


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
