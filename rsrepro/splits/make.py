"""Make a split from start to end: read a dataset, group its images, divide them, and store the result."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from rsrepro.datasets import tiles
from rsrepro.datasets.known import KNOWN
from rsrepro.datasets.read import read_dataset
from rsrepro.datasets.record import Dataset, Sample
from rsrepro.datasets.sources import download as download_archive
from rsrepro.datasets.sources import locate
from rsrepro.errors import UserError
from rsrepro.records import digest
from rsrepro.splits import review, sheets
from rsrepro.splits.division import ClassBalance, Division, Options, balanced, require_near_ratio
from rsrepro.splits.features import ImageFile
from rsrepro.splits.given import numbered_groups, official_subsets, read_groups, read_lists
from rsrepro.splits.groups import equal_keys, group_numbers, in_earlier_subset, same_bytes
from rsrepro.splits.info import (
    GROUPING,
    GROUPS_FILE,
    SCENES_FILE,
    Overlap,
    SplitInfo,
    check_name,
    current_info,
    default_name,
)
from rsrepro.splits.matching import Match
from rsrepro.splits.names import same_source
from rsrepro.splits.overlap import Evidence, find_overlap
from rsrepro.splits.scenes import few_scenes_warnings
from rsrepro.splits.split import Split, in_content_order, join_folds, split_id, subset_counts
from rsrepro.splits.store import (
    BOXES_FILE,
    NOTES_FILE,
    PAIRS_FILE,
    Location,
    follow_dataset,
    list_files,
    load_split,
    save_split,
)
from rsrepro.utils import OnProgress, silent
from rsrepro.workspace import Workspace

_BORDERLINE_SHARE = 0.02  # Another processor may find this many more images that overlap another subset.


@dataclass(frozen=True)
class MadeSplit:
    """A new split, with all that `rsrepro split` prints about it."""

    info: SplitInfo
    split: Split  # Its samples. Where it has folds, these are the first fold's.
    dataset: Dataset
    balance: tuple[ClassBalance, ...]  # In a tiled split, this counts source images.
    total: ClassBalance
    remarks: tuple[str, ...]
    warnings: tuple[str, ...]
    replaced: SplitInfo | None  # Another split that had this name. It and its runs are kept.


def make_split(
    workspace: Workspace,
    dataset: str,
    source: Path | None = None,
    *,
    oriented: bool = False,
    bands: Sequence[int] | None = None,
    name: str | None = None,
    download: bool = False,
    on_progress: OnProgress = silent,
    **how: Any,
) -> MadeSplit:
    """Read and check a dataset, divide it, and store the split in the workspace.

    The arguments are those of `api.split`, and `how` takes the fields of `Options`. If the name stands for a split of
    these images with these options already, that split is kept: another processor might find other groups.
    """
    options = Options(**how)
    dataset = dataset.lower() if dataset.lower() in KNOWN else dataset
    name = default_name(dataset, options.official) if name is None else name
    check_name(name)
    if download and source:
        raise UserError("Give --source or --download, not both.")
    if download:
        source = download_archive(dataset, workspace.datasets, on_progress)
    found = locate(dataset, source and Path(source), workspace.datasets, on_progress)
    data = read_dataset(dataset, found, on_progress, oriented=oriented, bands=bands)
    made = _Maker(workspace, name, data, options, on_progress).make()
    follow_dataset(workspace, data)
    return made


class _Maker:
    """One split in the making."""

    def __init__(
        self, workspace: Workspace, name: str, data: Dataset, options: Options, on_progress: OnProgress
    ) -> None:
        self.workspace, self.name, self.data = workspace, name, data
        self.options, self.on_progress = options, on_progress
        self.tiled = data.name in KNOWN and KNOWN[data.name].tiled
        self.earlier = current_info(workspace, name)

        samples, self.given, self.folds = in_content_order(data.samples, data.classes), None, options.folds
        if options.official:
            self.given = official_subsets(samples, data)
        elif options.lists:
            self.given, self.folds = read_lists(samples, data, Path(options.lists).expanduser(), self.tiled)
        self.samples = samples = [sample for sample in samples if not self.given or sample in self.given]
        self.images = [ImageFile(sample, data.root, data.pixels, workspace.cache) for sample in samples]

        self.own_groups = read_groups(data, Path(options.groups).expanduser()) if options.groups else {}
        own = equal_keys(self.own_groups.get(sample.path, sample) for sample in samples)
        self.groups_id = digest(own) if options.groups else None
        # These are never parted: the user's groups, identical files, and the tiles of one source image.
        self.inseparable = own + same_bytes(samples)
        if self.tiled:
            self.inseparable += equal_keys(tiles.source_stem(sample.path) for sample in samples)

    def make(self) -> MadeSplit:
        if kept := self._existing():
            return self._save(*kept, is_kept=True)
        division = self._start(self._evidence)
        if self.options.aim:
            division = balanced(division, self.options, self.images, self.on_progress)
        require_near_ratio(division, self.options)
        return self._save(division, self._splits(division), is_kept=False)

    @cached_property
    def _evidence(self) -> Evidence:
        if self.options.independent:
            return Evidence(self.samples, self.inseparable + same_source(self.samples))
        found = find_overlap(self.images, self.on_progress, only_groups=self.options.grouped and not self.given)
        return replace(found, links=[*found.links, *self.inseparable])

    def _start(self, evidence: Evidence) -> Division:
        """Return the division that any given lists describe. Without lists, it has every image in training."""
        options, inseparable = self.options, group_numbers(len(self.samples), self.inseparable)
        numbers = np.array([self.given[sample] if self.given else 0 for sample in self.samples])
        scenes = inseparable if options.independent else evidence.groups
        together = inseparable if options.per_image else scenes
        return Division(self.data, self.samples, numbers, together, options.aim, self.folds, evidence, scenes)

    def _existing(self) -> tuple[Division, list[Split]] | None:
        """Return the split that the name stands for, if this command made it from the same images and labels."""
        earlier, options = self.earlier, self.options
        if not earlier or not earlier.grouped or not options.grouped:
            return None  # The other kinds come out the same on every machine.
        rule = self.data.name, options.kind, options.seed, options.folds
        has_same_ratio = self.given or earlier.ratio == options.stored_ratio
        if (earlier.dataset, earlier.kind, earlier.seed, earlier.fold_count) != rule or not has_same_ratio:
            return None
        try:
            listed, folds = read_lists(self.samples, self.data, self.workspace.splits / self.name, self.tiled)
        except UserError:
            return None
        if folds != options.folds or len(listed) < len(self.samples):
            return None
        stored = self._stored_groups(earlier) or self._evidence
        division = replace(self._start(stored), subset_numbers=np.array([listed[sample] for sample in self.samples]))
        splits = self._splits(division)
        if [split.info.id for split in splits] != [fold.id for fold in earlier.each_fold]:
            return None
        if earlier.grouping != GROUPING and not self._agrees_with_todays_groups(division):
            return None
        return division, [replace(split, info=info) for split, info in zip(splits, earlier.each_fold, strict=True)]

    def _stored_groups(self, earlier: SplitInfo) -> Evidence | None:
        """Return a stored split's groups, from its labels or else from its lists."""
        with suppress(UserError):
            split = load_split(self.workspace, earlier.each_fold[0].id)
            groups = {
                (sample.source_image or sample).sha256: (name, split.groups[sample])
                for name, samples in split.subsets.items()
                for sample in samples
            }
            return Evidence(self.samples, equal_keys(groups.get(sample.sha256, sample) for sample in self.samples))
        with suppress(UserError):
            scenes = read_groups(self.data, self.workspace.splits / self.name / SCENES_FILE)
            return Evidence(self.samples, equal_keys(scenes.get(sample.path, sample) for sample in self.samples))
        return None

    def _agrees_with_todays_groups(self, division: Division) -> bool:
        """Tell whether a split of an earlier release has the groups that we find today, except for a few pairs."""
        leaked = in_earlier_subset(division.subset_numbers, self._evidence.overlapping)
        then, now = (np.bincount(groups).max() for groups in (division.scenes, self._evidence.groups))
        return division.is_near_ratio and leaked.mean() <= _BORDERLINE_SHARE and then <= 2 * now

    @cached_property
    def _pieces(self) -> tuple[list[list[Sample]], Location]:
        """Return each image's tiles, or else the image itself, and where these files are."""
        data = self.data
        if not self.tiled:
            return [[sample] for sample in self.samples], Location(data.root, data.root, data.label_sha256)
        folder = self.workspace.datasets / f"tiles-{tiles.TILE_PX}-{tiles.OVERLAP_PX}"
        written = tiles.write_tiles(self.samples, data.root, folder, self.on_progress, data.pixels)
        sources = {**data.label_sha256, **{sample.path: sample.sha256 for sample in self.samples}}
        return written, Location(folder, data.root, sources)

    def _splits(self, division: Division) -> list[Split]:
        """Return the split of each fold, or the one split."""
        data, options, (pieces, location) = self.data, self.options, self._pieces
        tiling = (tiles.TILE_PX, tiles.OVERLAP_PX) if self.tiled else None
        scene_of = {
            piece: scene for each, scene in zip(pieces, division.scenes.tolist(), strict=True) for piece in each
        }
        links, pairs, splits = division.evidence.overlapping, _pairs(division), []
        for fold, numbers in enumerate(division.each_fold):
            sizes = np.bincount(numbers).tolist()
            subsets = [list(chain(*compress(pieces, numbers == number))) for number in range(len(sizes))]
            seen = np.bincount(numbers[in_earlier_subset(numbers, links)], minlength=3).tolist()
            info = SplitInfo(
                id=split_id(data.classes, subsets, tiling, data.pixels, options.independent, self.groups_id),
                name=self.name,
                dataset=data.name,
                kind=options.kind,
                ratio=sizes if self.given else options.stored_ratio,
                seed=options.seed,
                partial=review.why_partial(data) is not None,
                synthetic=data.synthetic,
                classes=data.classes,
                tiling=tiling,
                oriented=data.oriented,
                pixels=data.pixels,
                grouped=options.grouped,
                overlap=Overlap(val_images=seen[1], test_images=seen[2], pairs=len(pairs)),
                pooled=not self.given and len(set(data.parts.values())) > 1,
                grouping=GROUPING,
                independent=options.independent,
                groups_id=self.groups_id,
                cut_clips=len(division.evidence.cut),
                fold_count=self.folds,
                fold=fold if self.folds > 1 else None,
                **subset_counts(subsets, len(data.classes)),
            )
            splits.append(Split.of(info, location.root, subsets, scene_of))
        return splits

    def _save(self, division: Division, folds: list[Split], is_kept: bool) -> MadeSplit:
        info, data, named = join_folds([fold.info for fold in folds]), self.data, self.workspace.splits / self.name
        remarks = list(review.remarks(info, folds, division))
        if self.own_groups and (alone := sum(sample.path not in self.own_groups for sample in self.samples)):
            remarks.append(f"Images that --groups does not list, and that are in none of its groups: {alone:,}.")
        if is_kept:
            remarks.append("The workspace has this split already, and keeps it. To divide anew, give another --name.")
        made = MadeSplit(
            info=info,
            split=folds[0],
            dataset=data,
            balance=division.balance,
            total=division.total,
            remarks=tuple(remarks),
            warnings=(*review.warnings(info, division), *few_scenes_warnings(folds)),
            replaced=self.earlier if self.earlier and self.earlier.id != info.id else None,
        )
        trained = [ImageFile(sample, folds[0].root, data.pixels, self.workspace.cache) for sample in folds[0].samples]
        files = {BOXES_FILE: sheets.draw_boxes(trained, data.classes)}
        if SCENES_FILE in list_files(info):
            scenes = zip(self.samples, division.scenes, strict=True)
            files[SCENES_FILE] = numbered_groups({sample.path: str(scene) for sample, scene in scenes})
        if self.own_groups:
            files[GROUPS_FILE] = numbered_groups(self.own_groups)
        # The stored groups do not say which pairs formed them, so a split that is kept also keeps those files.
        files |= {
            name: (named / name).read_bytes()
            for name in (NOTES_FILE, PAIRS_FILE)
            if is_kept and (named / name).is_file()
        }
        pairs, subsets = _pairs(division), [division.names[number] for number in division.subset_numbers]
        if info.overlap and info.overlap.pairs and pairs and PAIRS_FILE not in files:
            files[PAIRS_FILE] = sheets.draw_pairs(self.images, pairs, subsets)
        places = [f"{subset}: {sample.path}" for subset, sample in zip(subsets, self.samples, strict=True)]
        if NOTES_FILE not in files:
            files[NOTES_FILE] = _notes(made, [f"{places[first]} | {places[second]}" for first, second, _ in pairs])
        save_split(self.workspace, folds, self._pieces[1], files)
        return made


def _pairs(division: Division) -> list[Match]:
    evidence = division.evidence
    return sheets.pairs_to_show(evidence.matches, replace(evidence, matches=()).overlapping, division.subset_numbers)


def _notes(made: MadeSplit, pairs: Sequence[str]) -> bytes:
    lines = [*made.warnings, *made.remarks]
    for what, places in {**made.dataset.notes, **({"pairs of overlapping images": pairs} if pairs else {})}.items():
        lines += ["", f"{what}: {len(places):,}", *(f"  {place}" for place in places)]
    # The name of a file that was left out may not be UTF-8.
    return "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
