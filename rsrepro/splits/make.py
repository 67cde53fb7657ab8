"""Everything that `rsrepro split` does."""

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from rsrepro.conventions import SPLIT_RATIO, SPLIT_SEED
from rsrepro.datasets import tiles
from rsrepro.datasets.download import download as download_archive
from rsrepro.datasets.known import KNOWN
from rsrepro.datasets.locate import locate
from rsrepro.datasets.read import read_dataset
from rsrepro.datasets.record import Dataset
from rsrepro.errors import UserError
from rsrepro.progress import OnProgress, silent
from rsrepro.splits import review
from rsrepro.splits.identity import content_keys, split_id
from rsrepro.splits.index import check_name, default_name
from rsrepro.splits.info import SplitInfo
from rsrepro.splits.sides import Sides, balanced_sides, official_sides
from rsrepro.splits.split import Split, side_counts
from rsrepro.splits.store import Location, current_info, datasets_folder, save_split
from rsrepro.workspace import Workspace

_MAX_RATIO_TERM = 10_000


@dataclass(frozen=True)
class MadeSplit:
    split: Split
    dataset: Dataset
    balance: tuple[review.ClassBalance, ...]  # Of whole scenes, where the split is of tiles.
    total: review.ClassBalance
    remarks: tuple[str, ...]
    warnings: tuple[str, ...]
    replaced: SplitInfo | None  # Another split that had this name. It and its runs are kept.


def make_split(
    workspace: Workspace,
    dataset: str,
    source: Path | None = None,
    *,
    ratio: tuple[int, int] = SPLIT_RATIO,
    seed: int = SPLIT_SEED,
    official: bool = False,
    name: str | None = None,
    download: bool = False,
    on_progress: OnProgress = silent,
) -> MadeSplit:
    dataset = dataset.lower() if dataset.lower() in KNOWN else dataset
    name = default_name(dataset, official) if name is None else name
    _check_options(name, ratio, seed, official, bool(download and source))
    if download:
        source = download_archive(dataset, datasets_folder(workspace), on_progress)
    found = locate(dataset, source and Path(source), datasets_folder(workspace), on_progress)
    data = read_dataset(dataset, found, on_progress)
    tiling = (tiles.TILE_PX, tiles.OVERLAP_PX) if dataset in KNOWN and KNOWN[dataset].tiled else None

    keys = dict(zip(data.samples, content_keys(data.samples, data.classes), strict=True))
    samples = sorted(data.samples, key=lambda sample: (keys[sample], sample.path))
    share = None if official else Fraction(ratio[0], sum(ratio))
    if share is None:
        sides = official_sides(samples, data)
        ratio = len(sides[0]), len(sides[1])
    else:
        sides = balanced_sides(samples, data.classes, share, seed, by_scene=bool(tiling))
        ratio = share.numerator, share.denominator - share.numerator
    if not all(any(len(sample.class_ids) for sample in side) for side in sides):
        raise UserError(f"{data.root} has too few different images with objects to put some on both sides.")

    (train, val), location = _tiled(workspace, data, sides, on_progress) if tiling else (sides, _in_place(data))
    info = SplitInfo(
        id=split_id(data.classes, [keys[s] for s in sides[0]], [keys[s] for s in sides[1]], tiling or ()),
        name=name,
        dataset=dataset,
        kind="official" if official else "balanced",
        ratio=ratio,
        seed=seed,
        partial=review.why_partial(data) is not None,
        synthetic=data.synthetic,
        classes=data.classes,
        tiling=tiling,
        **side_counts(train, val, len(data.classes)),
    )
    balance, earlier = review.class_balance(sides, data.classes), current_info(workspace, name)
    made = MadeSplit(
        split=Split(info, location.root, tuple(train), tuple(val)),
        dataset=data,
        balance=balance,
        total=review.total_balance(sides),
        remarks=(*review.remarks(data, sides, balance, share), *review.crowded(val)),
        warnings=tuple(review.warnings(data, sides, balance, share)),
        replaced=earlier if earlier and earlier.id != info.id else None,
    )
    save_split(workspace, made.split, location, _notes_text(made))
    return made


def _check_options(name: str, ratio: tuple[int, int], seed: int, official: bool, two_sources: bool) -> None:
    check_name(name)
    if not all(0 < term <= _MAX_RATIO_TERM for term in ratio):
        raise UserError(f"Both terms of the ratio must be from 1 to {_MAX_RATIO_TERM:,}, as in 7:3.")
    if not 0 <= seed < 2**32:
        raise UserError(f"The seed must be from 0 to {2**32 - 1}.")
    if official and (tuple(ratio), seed) != (SPLIT_RATIO, SPLIT_SEED):
        raise UserError("--official keeps the dataset's own lists, so it takes no --ratio or --seed.")
    if two_sources:
        raise UserError("Give --source or --download, not both.")


def _in_place(dataset: Dataset) -> Location:
    return Location(dataset.root, dataset.root, dataset.label_sha256)


def _tiled(workspace: Workspace, dataset: Dataset, sides: Sides, on_progress: OnProgress) -> tuple[Sides, Location]:
    folder = datasets_folder(workspace) / f"tiles-{tiles.TILE_PX}-{tiles.OVERLAP_PX}"
    scenes = sides[0] + sides[1]
    cut = dict(zip(scenes, tiles.write_tiles(scenes, dataset.root, folder, on_progress), strict=True))
    train, val = ([tile for scene in side for tile in cut[scene]] for side in sides)
    sources = {**dataset.label_sha256, **{scene.path: scene.sha256 for scene in scenes}}
    return (train, val), Location(folder, dataset.root, sources)


def _notes_text(made: MadeSplit) -> str:
    lines = [*made.warnings, *made.remarks]
    for what, places in made.dataset.notes.items():
        lines += ["", f"{what}: {len(places):,}", *(f"  {place}" for place in places)]
    return "".join(f"{line}\n" for line in lines)
