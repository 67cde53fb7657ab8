"""Make a split from start to end: read a dataset, group its images, divide them, and store the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, compress, count, takewhile
from pathlib import Path

import numpy as np

from rsrepro.datasets import tiles
from rsrepro.datasets.known import KNOWN
from rsrepro.datasets.parts import SubsetNumbers, listed_subsets, official_subsets
from rsrepro.datasets.read import read_dataset
from rsrepro.datasets.record import Dataset, Sample
from rsrepro.datasets.sources import download as download_archive
from rsrepro.datasets.sources import locate
from rsrepro.errors import UserError
from rsrepro.splits import review
from rsrepro.splits.balance import divide, divide_into_folds
from rsrepro.splits.features import ImageFile
from rsrepro.splits.groups import equal_keys, group_numbers, in_earlier_subset, same_bytes, same_source
from rsrepro.splits.info import Overlap, SplitInfo, check_name, current_info, default_name, lowest_terms
from rsrepro.splits.overlap import Match, same_pixels
from rsrepro.splits.split import (
    Split,
    alphabetical,
    count_objects,
    in_content_order,
    join_folds,
    split_id,
    subset_counts,
)
from rsrepro.splits.store import NOTES_FILE, SHEET_FILE, Location, follow_dataset, save_split
from rsrepro.utils import SPLIT_RATIO, SPLIT_SEED, OnProgress, listed, silent
from rsrepro.workspace import Workspace

_MAX_RATIO_TERM = 10_000
_MAX_FOLDS = 10


@dataclass(frozen=True)
class MadeSplit:
    """A new split, with all that `rsrepro split` prints about it."""

    info: SplitInfo
    split: Split  # Its samples. Where it has folds, these are the first fold's.
    dataset: Dataset
    balance: tuple[review.ClassBalance, ...]  # In a tiled split, this counts whole scenes.
    total: review.ClassBalance
    remarks: tuple[str, ...]
    warnings: tuple[str, ...]
    replaced: SplitInfo | None  # Another split that had this name. It and its runs are kept.


def make_split(
    workspace: Workspace,
    dataset: str,
    source: Path | None = None,
    *,
    ratio: Sequence[int] = SPLIT_RATIO,
    seed: int = SPLIT_SEED,
    folds: int = 1,
    official: bool = False,
    lists: Path | None = None,
    per_image: bool = False,
    oriented: bool = False,
    bands: Sequence[int] | None = None,
    name: str | None = None,
    download: bool = False,
    on_progress: OnProgress = silent,
) -> MadeSplit:
    """Read and check a dataset, divide it, and store the split in the workspace.

    Args:
        workspace: Where the split is stored.
        dataset: The name of a known dataset, or any name for the user's own.
        source: The dataset's folder, archive, YAML or JSON. None looks in the usual places.
        ratio: Training to validation, or training to validation to test.
        seed: Chooses among the balanced splits.
        folds: Divide all but any test subset into this many folds, each of which validates in turn.
        official: Keep the dataset's own lists.
        lists: A folder of lists to keep.
        per_image: Divide the images one by one, although some may show the same ground.
        oriented: Keep rotated boxes.
        bands: The red, green and blue bands of TIFFs, counting from 1.
        name: What the split is called, if not after the dataset.
        download: Fetch the dataset first.
        on_progress: Called as each stage advances.

    Returns:
        The split, with its balance and all that the user should know about it.
    """
    dataset = dataset.lower() if dataset.lower() in KNOWN else dataset
    name = default_name(dataset, official) if name is None else name
    check_name(name)
    _check_options(tuple(ratio), seed, folds, {"--official": official, "--lists": lists, "--per-image": per_image})
    if download and source:
        raise UserError("Give --source or --download, not both.")
    if download:
        source = download_archive(dataset, workspace.datasets, on_progress)
    found = locate(dataset, source and Path(source), workspace.datasets, on_progress)
    data = read_dataset(dataset, found, on_progress, oriented=oriented, bands=bands)
    tiled = dataset in KNOWN and KNOWN[dataset].tiled

    samples = in_content_order(data.samples, data.classes)
    given = None
    if official:
        given = official_subsets(samples, data)
    elif lists:
        given, folds = _follow_lists(samples, data, Path(lists).expanduser(), tiled)
    if given:
        samples = [sample for sample in samples if sample in given]
    grouped = not (lists or per_image or (official and folds == 1))

    # Byte-identical images, and the scenes of a known dataset that comes tiled, are never parted.
    inseparable = same_bytes(samples)
    if tiled:
        inseparable += equal_keys(tiles.scene_name(sample.path) for sample in samples)
    by_name_or_bytes = inseparable + same_source(samples)
    images = [ImageFile(sample, data.root, data.pixels, workspace.cache) for sample in samples]
    matches, by_pixels = same_pixels(images, on_progress)
    links = by_name_or_bytes + by_pixels
    groups = group_numbers(len(samples), links)

    kept_together = group_numbers(len(samples), inseparable) if per_image else groups
    objects = count_objects(samples, len(data.classes))[:, alphabetical(data.classes)]
    if given:
        numbers = np.array([given[sample] for sample in samples])
    elif folds > 1 and len(ratio) == 2:
        numbers, ratio = np.zeros(len(samples), np.int64), (folds - 1, 1)
    else:
        # A two-way split per image must stay the one that rsrepro 0.1 made, which had no thorough search.
        numbers = divide(objects, kept_together, ratio, seed, thorough=not (per_image and len(ratio) == 2))
    if folds > 1 and not lists:
        # The test subset is the one that the same command gives without folds.
        is_test = np.array([data.parts[sample.path] == "test" for sample in samples]) if official else numbers == 2
        numbers = divide_into_folds(objects, kept_together, is_test, folds, seed)
    aim = () if lists or (official and folds == 1) else (1,) * folds if folds > 1 else lowest_terms(ratio)
    division = review.Division(data, samples, numbers, kept_together, aim, folds)
    least_subsets = max(folds, 2) + (not given and len(ratio) == 3)
    _require_objects(division, least_subsets, has_groups=grouped and len(links) > len(inseparable))
    pairs = review.pairs_to_show(matches, by_name_or_bytes, numbers)

    pieces, location = [[sample] for sample in samples], Location(data.root, data.root, data.label_sha256)
    if tiled:
        pieces, location = _cut_into_tiles(workspace, division, on_progress)
    tiling = (tiles.TILE_PX, tiles.OVERLAP_PX) if tiled else None
    group_of = {piece: group for each, group in zip(pieces, groups.tolist(), strict=True) for piece in each}
    splits = []
    for fold, subset_numbers in enumerate(division.each_fold):
        sizes = np.bincount(subset_numbers).tolist()
        subsets = [list(chain(*compress(pieces, subset_numbers == number))) for number in range(len(sizes))]
        seen = np.bincount(subset_numbers[in_earlier_subset(subset_numbers, links)], minlength=3).tolist()
        info = SplitInfo(
            id=split_id(data.classes, subsets, tiling, data.pixels),
            name=name,
            dataset=dataset,
            kind="official" if official else "lists" if lists else "balanced",
            ratio=sizes if given else lowest_terms(ratio),
            seed=seed,
            partial=review.why_partial(data) is not None,
            synthetic=data.synthetic,
            classes=data.classes,
            tiling=tiling,
            oriented=data.oriented,
            pixels=data.pixels,
            grouped=grouped,
            overlap=Overlap(val_images=seen[1], test_images=seen[2], pairs=len(pairs)),
            pooled=not given and len(set(data.parts.values())) > 1,
            fold_count=folds,
            fold=fold if folds > 1 else None,
            **subset_counts(subsets, len(data.classes)),
        )
        splits.append(Split.of(info, location.root, subsets, group_of))
    made = _review(workspace, splits, division)
    # The name of a file that was left out may not be UTF-8.
    files = {NOTES_FILE: _notes_text(made, division, pairs).encode(errors="surrogateescape")}
    if pairs:
        files[SHEET_FILE] = review.draw_sheet(images, pairs, [division.names[number] for number in numbers])
    save_split(workspace, splits, location, files)
    follow_dataset(workspace, data)
    return made


def _follow_lists(samples: Sequence[Sample], data: Dataset, folder: Path, tiled: bool) -> tuple[SubsetNumbers, int]:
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


def _check_options(ratio: tuple[int, ...], seed: int, folds: int, ways: dict[str, object]) -> None:
    if len(ratio) not in (2, 3) or not all(0 < term <= _MAX_RATIO_TERM for term in ratio):
        raise UserError(f"The ratio takes two or three numbers from 1 to {_MAX_RATIO_TERM:,}, as in 7:3 or 8:1:1.")
    if not 0 <= seed < 2**32:
        raise UserError(f"The seed must be from 0 to {2**32 - 1}.")
    chosen = [option for option, value in ways.items() if value]
    if len(chosen) > 1:
        raise UserError(f"{listed(chosen)} are different ways to split. Give one of them.")
    if not 1 <= folds <= _MAX_FOLDS:
        raise UserError(f"--folds takes a number from 2 to {_MAX_FOLDS}.")
    if ways["--lists"] and folds > 1:
        raise UserError("--lists keeps lists as they stand, so it takes no --folds. It reads folders such as fold-0.")
    if chosen and chosen != ["--per-image"] and (ratio != SPLIT_RATIO or (seed != SPLIT_SEED and folds == 1)):
        raise UserError(f"{chosen[0]} keeps lists as they stand, so it takes no --ratio or --seed.")
    if folds > 1 and len(ratio) == 2 and ratio != SPLIT_RATIO and lowest_terms(ratio) != (folds - 1, 1):
        raise UserError(
            f"{folds} folds divide the images {folds - 1}:1. With --folds, --ratio only sets a test subset apart, "
            "as 8:1:1 does."
        )


def _require_objects(division: review.Division, least_subsets: int, has_groups: bool) -> None:
    if len(division.subsets) < least_subsets or not all(division.total.objects):
        raise UserError(
            f"{division.dataset.root} has too few different images with objects to put some in every subset."
            + (" Images of the same ground count as one; --per-image divides them all the same." if has_groups else "")
        )


def _cut_into_tiles(
    workspace: Workspace, division: review.Division, on_progress: OnProgress
) -> tuple[list[list[Sample]], Location]:
    """Return each scene's tiles, and where the tiles are."""
    dataset, scenes = division.dataset, division.samples
    folder = workspace.datasets / f"tiles-{tiles.TILE_PX}-{tiles.OVERLAP_PX}"
    written = tiles.write_tiles(scenes, dataset.root, folder, on_progress, dataset.pixels)
    sources = {**dataset.label_sha256, **{scene.path: scene.sha256 for scene in scenes}}
    return list(map(list, written)), Location(folder, dataset.root, sources)


def _review(workspace: Workspace, folds: Sequence[Split], division: review.Division) -> MadeSplit:
    info = join_folds([fold.info for fold in folds])
    earlier = current_info(workspace, info.name)
    return MadeSplit(
        info=info,
        split=folds[0],
        dataset=division.dataset,
        balance=division.balance,
        total=division.total,
        remarks=tuple(review.remarks(info, folds, division)),
        warnings=tuple(review.warnings(info, division)),
        replaced=earlier if earlier and earlier.id != info.id else None,
    )


def _notes_text(made: MadeSplit, division: review.Division, pairs: Sequence[Match]) -> str:
    def where(position: int) -> str:
        return f"{division.names[division.subset_numbers[position]]}: {division.samples[position].path}"

    notes = dict(made.dataset.notes)
    if pairs:
        notes["pairs of the same ground"] = [f"{where(pair.first)} | {where(pair.second)}" for pair in pairs]
    lines = [*made.warnings, *made.remarks]
    for what, places in notes.items():
        lines += ["", f"{what}: {len(places):,}", *(f"  {place}" for place in places)]
    return "".join(f"{line}\n" for line in lines)
