"""Make a split from start to end: read a dataset, group its images, divide them, and store the result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from rsrepro.datasets import tiles
from rsrepro.datasets.known import KNOWN
from rsrepro.datasets.parts import listed_subsets, official_subsets
from rsrepro.datasets.read import read_dataset
from rsrepro.datasets.record import Dataset
from rsrepro.datasets.sources import download as download_archive
from rsrepro.datasets.sources import locate
from rsrepro.errors import UserError
from rsrepro.splits import review
from rsrepro.splits.balance import divide
from rsrepro.splits.features import ImageFile
from rsrepro.splits.groups import equal_keys, group_numbers, in_earlier_subset, same_bytes, same_source
from rsrepro.splits.info import SUBSETS, Overlap, SplitInfo, check_name, current_info, default_name
from rsrepro.splits.overlap import Match, same_pixels
from rsrepro.splits.split import Split, Subsets, alphabetical, count_objects, in_content_order, split_id, subset_counts
from rsrepro.splits.store import Location, follow_dataset, save_split
from rsrepro.utils import SPLIT_RATIO, SPLIT_SEED, OnProgress, listed, silent
from rsrepro.workspace import Workspace

_MAX_RATIO_TERM = 10_000


@dataclass(frozen=True)
class MadeSplit:
    """A new split, with all that `rsrepro split` prints about it."""

    split: Split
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
    _check_options(tuple(ratio), seed, {"--official": official, "--lists": lists, "--per-image": per_image})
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
        given = listed_subsets(samples, data, Path(lists).expanduser(), tiled)
    if given:
        samples = [sample for sample in samples if sample in given]
    grouped = not (given or per_image)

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
    if given:
        numbers = np.array([given[sample] for sample in samples])
    else:
        objects = count_objects(samples, len(data.classes))[:, alphabetical(data.classes)]
        # A two-way split per image must stay the one that rsrepro 0.1 made, which had no thorough search.
        numbers = divide(objects, kept_together, ratio, seed, thorough=not (per_image and len(ratio) == 2))
    division = review.Division(data, samples, numbers, kept_together)
    _require_objects(division, 2 if given else len(ratio), has_groups=grouped and len(links) > len(inseparable))
    pairs = review.pairs_to_show(matches, by_name_or_bytes, numbers)
    _, val_seen, test_seen = np.bincount(numbers[in_earlier_subset(numbers, links)], minlength=3).tolist()

    subsets, location = division.subsets, Location(data.root, data.root, data.label_sha256)
    if tiled:
        subsets, location = _cut_into_tiles(workspace, division, on_progress)
    tiling = (tiles.TILE_PX, tiles.OVERLAP_PX) if tiled else None
    info = SplitInfo(
        id=split_id(data.classes, subsets, tiling, data.pixels),
        name=name,
        dataset=dataset,
        kind="official" if official else "lists" if lists else "balanced",
        ratio=division.total.images if given else [term // math.gcd(*ratio) for term in ratio],
        seed=seed,
        partial=review.why_partial(data) is not None,
        synthetic=data.synthetic,
        classes=data.classes,
        tiling=tiling,
        oriented=data.oriented,
        pixels=data.pixels,
        grouped=grouped,
        overlap=Overlap(val_images=val_seen, test_images=test_seen, pairs=len(pairs)),
        pooled=not given and len(set(data.parts.values())) > 1,
        **subset_counts(subsets, len(data.classes)),
    )
    group_of = dict(zip(samples, groups.tolist(), strict=True))
    group_of = {sample: group_of[sample.scene or sample] for sample in chain(*subsets)}
    made = _review(workspace, Split.of(info, location.root, subsets, group_of), division)
    sheet = review.draw_sheet(images, pairs, numbers) if pairs else None
    save_split(workspace, made.split, location, _notes_text(made, division, pairs), sheet)
    follow_dataset(workspace, data)
    return made


def _check_options(ratio: tuple[int, ...], seed: int, ways: dict[str, object]) -> None:
    if len(ratio) not in (2, 3) or not all(0 < term <= _MAX_RATIO_TERM for term in ratio):
        raise UserError(f"The ratio takes two or three numbers from 1 to {_MAX_RATIO_TERM:,}, as in 7:3 or 8:1:1.")
    if not 0 <= seed < 2**32:
        raise UserError(f"The seed must be from 0 to {2**32 - 1}.")
    chosen = [option for option, value in ways.items() if value]
    if len(chosen) > 1:
        raise UserError(f"{listed(chosen)} are different ways to split. Give one of them.")
    if chosen and chosen != ["--per-image"] and (ratio, seed) != (SPLIT_RATIO, SPLIT_SEED):
        raise UserError(f"{chosen[0]} keeps lists as they stand, so it takes no --ratio or --seed.")


def _require_objects(division: review.Division, least_subsets: int, has_groups: bool) -> None:
    if len(division.subsets) < least_subsets or not all(division.total.objects):
        raise UserError(
            f"{division.dataset.root} has too few different images with objects to put some in every subset."
            + (" Images of the same ground count as one; --per-image divides them all the same." if has_groups else "")
        )


def _cut_into_tiles(
    workspace: Workspace, division: review.Division, on_progress: OnProgress
) -> tuple[Subsets, Location]:
    """Return the subsets of tiles, and where the tiles are."""
    dataset, scenes = division.dataset, list(chain(*division.subsets))
    folder = workspace.datasets / f"tiles-{tiles.TILE_PX}-{tiles.OVERLAP_PX}"
    written = tiles.write_tiles(scenes, dataset.root, folder, on_progress, dataset.pixels)
    tiles_of = dict(zip(scenes, written, strict=True))
    subsets = [[tile for scene in subset for tile in tiles_of[scene]] for subset in division.subsets]
    sources = {**dataset.label_sha256, **{scene.path: scene.sha256 for scene in scenes}}
    return subsets, Location(folder, dataset.root, sources)


def _review(workspace: Workspace, split: Split, division: review.Division) -> MadeSplit:
    earlier = current_info(workspace, split.info.name)
    replaced = earlier if earlier and earlier.id != split.info.id else None
    return MadeSplit(
        split=split,
        dataset=division.dataset,
        balance=division.balance,
        total=division.total,
        remarks=tuple(review.remarks(split, division)),
        warnings=(*review.warnings(split.info, division), *review.upgrade_warnings(split, replaced)),
        replaced=replaced,
    )


def _notes_text(made: MadeSplit, division: review.Division, pairs: Sequence[Match]) -> str:
    def where(position: int) -> str:
        return f"{SUBSETS[division.subset_numbers[position]]}: {division.samples[position].path}"

    notes = dict(made.dataset.notes)
    if pairs:
        notes["pairs of the same ground"] = [f"{where(pair.first)} | {where(pair.second)}" for pair in pairs]
    lines = [*made.warnings, *made.remarks]
    for what, places in notes.items():
        lines += ["", f"{what}: {len(places):,}", *(f"  {place}" for place in places)]
    return "".join(f"{line}\n" for line in lines)
