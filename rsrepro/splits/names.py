"""Tell from file names which images are tiles or augmented copies of one image.

Dates and counters can look like the numbers of tiles. So a rule is applied only if most of the names that it would
join agree with it, and if the images' sizes and pixels do too.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.record import Sample
from rsrepro.splits.groups import Link, equal_keys

Grid = dict[tuple[int, int], int]  # The position of a source image's tile, by the two numbers that end its name.

_NUMBER = r"(0|[1-9]\d*)"
# Endings that only a tool for tiling or augmenting gives.
_ROBOFLOW = re.compile(r"([_-](jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-z]+$")
_DEVKIT = re.compile(r"(__[\d.]+)?__\d+___\d+$")
_WINDOW = re.compile(rf"_{_NUMBER}_{_NUMBER}_{_NUMBER}_{_NUMBER}$")  # SAHI's x, y, x, y, and iSAID's y, y, x, x.
_AUGMENTED = re.compile(
    r"[ ._-]+(aug|augment|augmented|[hv]?flip(ped)?(_?(h|v|lr|ud))?|mirror(ed)?|rot(ate|ated)?|copy)[ _-]?\d*$"
)
# Endings that may also just number a collection's images, as in roof_tile_12.
_NUMBERED_TILE = re.compile(
    r"[._-]+((tile|patch|chip|slice|crop)([_-]?\d+){1,2}|(x|y|r|c|row|col)_?\d+[_-]?(x|y|r|c|row|col)_?\d+)$"
)
_GRID = re.compile(r"(.+)[_-](\d+)[_-](\d+)")
_LONGEST_GRID = 5  # A grid has at most this many columns for each row. Beyond that, the last number is a counter.
_SEAMS_TRIED = 60
_SMALLEST_TILE_PX = 32
MAX_SOURCE_SHARE = 1 / 3  # A name that a larger share of the files have names the collection, not a source image.
_MAX_COPIES = 50  # So does a name that has more numbered copies than this.


def same_source(samples: Sequence[Sample], thumbnail: Callable[[int], NDArray] | None = None) -> list[Link]:
    """Link an image, its tiles and its augmented copies. `thumbnail` gives a small grey image for a position."""
    stems, sources = _stems(samples), source_names(samples)
    uncut = [_NUMBERED_TILE.sub("", name) for name in sources]
    grids = _grids(samples, sources)
    # An augmented tile may have been turned, and so tells nothing about its neighbours.
    plain = [{at: each for at, each in grid.items() if stems[each] == sources[each]} for grid in grids.values()]
    if not (thumbnail and _seams_disagree(plain, thumbnail)):
        found = map(_GRID.fullmatch, sources)
        uncut = [tile[1] if tile and tile[1] in grids else name for tile, name in zip(found, uncut, strict=True)]
    sizes = Counter(uncut)
    names = [
        name if name and sizes[name] <= MAX_SOURCE_SHARE * len(samples) else source
        for name, source in zip(uncut, sources, strict=True)
    ]
    # Equal names alone mean nothing: NWPU's negatives reuse those of its positives.
    return [link for link in equal_keys(names) if any(names[position] != stems[position] for position in link)]


def source_names(samples: Sequence[Sample]) -> list[str]:
    """Return each image's name without the endings that only tools for tiling and augmenting add."""
    stems = _stems(samples)
    endings = [_ROBOFLOW, _DEVKIT, _AUGMENTED]
    if _are_windows(samples, [_source_name(stem, endings) for stem in stems]):
        endings.append(_WINDOW)
    collections = _collection_names(stems, endings)
    return [_source_name(stem, endings, collections) for stem in stems]


def _stems(samples: Sequence[Sample]) -> list[str]:
    return [PurePosixPath(sample.path).stem.casefold() for sample in samples]


def _collection_names(stems: Sequence[str], endings: Sequence[re.Pattern]) -> set[str]:
    """Find the names whose numbers count a collection's images and not one image's copies, as in black_rot_12."""
    copies = defaultdict(set)
    for stem in stems:
        source = _source_name(stem, endings)
        copies[source].add(_source_name(stem, endings, {source}))
    most = min(_MAX_COPIES, MAX_SOURCE_SHARE * len(stems))
    return {source for source, names in copies.items() if len(names) > most and source not in names}


def _source_name(stem: str, endings: Sequence[re.Pattern], collections: Container[str] = ()) -> str:
    """Take off the endings, of which one may follow another. A collection's images keep their number."""
    for pattern in endings:
        ending = pattern.search(stem)
        if ending and ending.start() and (pattern is not _WINDOW or _window_sizes(ending)):
            rest = stem[: ending.start()]
            is_counted = pattern is _AUGMENTED and stem[-1].isdigit() and rest in collections
            return stem if is_counted else _source_name(rest, endings, collections)
    return stem


def _window_sizes(ending: re.Match) -> set[tuple[int, int]]:
    """Return the width and height of the tile that four numbers would describe, in each order that is in use."""
    a, b, c, d = map(int, ending.groups())
    return {size for size in ((c - a, d - b), (d - c, b - a)) if min(size) >= _SMALLEST_TILE_PX}


def _are_windows(samples: Sequence[Sample], names: Sequence[str]) -> bool:
    """Tell whether most windows in names have their image's size, or one size, as tiles that were resized do."""
    found = {
        name: (ending, sample) for name, sample in zip(names, samples, strict=True) if (ending := _WINDOW.search(name))
    }
    windows = [(sizes, sample) for ending, sample in found.values() if (sizes := _window_sizes(ending))]
    fitting = sum((sample.width, sample.height) in sizes for sizes, sample in windows)
    commonest = max(Counter(size for sizes, _ in windows for size in sizes).values(), default=0)
    return 2 * max(fitting, commonest) > len(windows)


def _grids(samples: Sequence[Sample], names: Sequence[str]) -> dict[str, Grid]:
    """Find the source images whose tiles are named by row and column, or by their offsets, as in a_0_1 and a_0_512."""
    found: dict[str, Grid] = defaultdict(dict)
    padded = set()
    for position, name in enumerate(names):
        if (tile := _GRID.fullmatch(name)) and not _NUMBERED_TILE.search(name):
            found[tile[1]][int(tile[2]), int(tile[3])] = position
            if len(tile[3]) > 3 and 0 < int(tile[3]) < _SMALLEST_TILE_PX and len(tile[3]) > len(tile[2]):
                padded.add(tile[1])  # As in a_0_00001, which only a counter writes.

    def is_regular(grid: Grid) -> bool:
        rows, columns = map(set, zip(*grid, strict=True))
        is_strip = len(columns) > _LONGEST_GRID * len(rows) and max(columns) < _SMALLEST_TILE_PX * len(columns)
        # Tiles have one size, but for those at the right, at the bottom and in that corner.
        return not is_strip and len({(samples[each].width, samples[each].height) for each in grid.values()}) <= 4

    regular = {name: grid for name, grid in found.items() if name not in padded and is_regular(grid)}
    if not any((0, 0) in grid and len(grid) > 1 for grid in regular.values()):
        return {}
    # A grid may lack its first tile. It then still shares its column numbers with other grids, as a counter does not.
    grids_with = Counter(column for grid in regular.values() for column in {column for _, column in grid})
    return {
        name: grid
        for name, grid in regular.items()
        if (0, 0) in grid or 2 * sum(grids_with[column] > 1 for _, column in grid) > len(grid)
    }


def _seams_disagree(grids: Sequence[Grid], thumbnail: Callable[[int], NDArray]) -> bool:
    """Tell whether most of the tiles that should lie side by side do not continue each other."""
    verdicts = []
    for first, second in islice(_side_by_side(grids), _SEAMS_TRIED):
        a, b = (thumbnail(position).astype(np.float32) for position in (first, second))
        # The names do not say which number is the row.
        seams = [_continues(ours, theirs) for ours, theirs in ((a, b), (a.T, b.T)) if len(ours) == len(theirs)]
        if None not in seams:
            verdicts.append(any(seams))
    return len(verdicts) > 3 and 2 * sum(verdicts) < len(verdicts)


def _side_by_side(grids: Sequence[Grid]) -> Iterator[tuple[int, int]]:
    steps = Counter(b - a for grid in grids for a, b in pairwise(sorted({column for _, column in grid})))
    for step, _ in steps.most_common(1):
        for grid in grids:
            pairs = (
                (each, grid[row, column + step]) for (row, column), each in grid.items() if (row, column + step) in grid
            )
            yield from islice(pairs, 4)


def _continues(left: NDArray, right: NDArray) -> bool | None:
    """Tell whether one image's last column is found in, or next to, another. Noise and blanks give None."""
    edge, part = left[:, -1:], right[:, : 1 + right.shape[1] * 3 // 4]
    inside, across, by_chance = (
        np.abs(edge - columns).mean(axis=0).min() for columns in (left[:, -2:][:, :1], part, part[::-1])
    )
    return bool(across < (inside + by_chance) / 2) if inside < by_chance / 2 else None
