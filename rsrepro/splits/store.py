"""Save, load and verify splits.

splits/NAME/          the current split of that name: info.json, the lists, notes.txt, boxes.jpg and overlap.jpg
splits/_by-id/ID/     every split: info.json, samples.npz (the labels), location.json (where the files were last seen)

A fold is a split like any other, with an id of its own. The split that has the folds keeps only an info.json there.
"""

import json
import stat
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.files import map_in_threads, require_encodable
from rsrepro.datasets.known import KNOWN
from rsrepro.datasets.record import Dataset, Region, Sample
from rsrepro.errors import UserError
from rsrepro.files import file_sha256, replacing, write_atomically
from rsrepro.splits.groups import group_numbers, same_bytes
from rsrepro.splits.info import (
    GROUPS_FILE,
    INFO_FILE,
    SCENES_FILE,
    SUBSETS,
    SplitInfo,
    content_folder,
    fold_folder,
    read_info,
    split_command,
    split_info,
)
from rsrepro.splits.names import same_source
from rsrepro.splits.split import Split, join_folds
from rsrepro.utils import OnProgress, indented, silent
from rsrepro.workspace import Workspace

NOTES_FILE = "notes.txt"
PAIRS_FILE = "overlap.jpg"
BOXES_FILE = "boxes.jpg"
SHEET_MARK = b"drawn by rsrepro"  # In a JPEG's comment.
SAMPLES_FILE = "samples.npz"
LOCATION_FILE = "location.json"
DAMAGE_ERRORS = (OSError, ValueError, LookupError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error)
_FLAGS = ("difficult", "ignored")
_CHANGES_SHOWN = 10


@dataclass(frozen=True)
class Location:
    """Where a split's files were last seen."""

    root: Path  # The samples' paths are relative to this.
    source: Path  # The user's dataset. It differs from the root when the samples are tiles.
    source_sha256: Mapping[str, str]  # The files, other than the samples, that the split was made from.


def load_split(workspace: Workspace, split_id: str) -> Split:
    """Load a split's labels, or raise a UserError if they are missing or damaged. `verify_content` checks images."""
    info = split_info(workspace, split_id)
    if info.folds:
        raise UserError(f"The split {info.name} has {info.fold_count} folds. Name one, as in {info.name}/fold-0.")
    root = load_location(workspace, split_id).root
    file = content_folder(workspace, split_id) / SAMPLES_FILE
    with _reading(file, info):
        samples, groups = _load_samples(file)
        if groups is None:
            groups = group_numbers(len(samples), same_bytes(samples) + same_source(samples))
        ends = list(accumulate(info.sizes.values(), initial=0))
        if ends[-1] != len(samples):
            raise ValueError("The number of images differs from the record's.")
        subsets = [samples[start:end] for start, end in pairwise(ends)]
        return Split.of(info, root, subsets, dict(zip(samples, map(int, groups), strict=True)))


def save_split(
    workspace: Workspace, folds: Sequence[Split], location: Location, files: Mapping[str, bytes] | None = None
) -> None:
    """Store a split and point its name at it. That comes last, so an interruption leaves the name as it was.

    Args:
        workspace: Where the split is stored.
        folds: Its folds, or the one `Split` of a split without folds.
        location: Where its files are.
        files: The notes and sheets, by file name.
    """
    info = join_folds([fold.info for fold in folds])
    named, files = workspace.splits / info.name, dict(files or {})
    for fold in folds:
        for file, samples in zip(list_files(fold.info), fold.subsets.values(), strict=False):
            files[file] = "".join(sorted(f"{sample.path}\n" for sample in samples)).encode()
    files[INFO_FILE] = info.model_dump_json(indent=1).encode()
    if theirs := conflicting_file(named, files):
        raise UserError(f"{theirs} was not written by rsrepro, and is left alone. Move it, or choose another --name.")

    for fold in folds:
        groups = fold.groups
        with suppress(UserError):
            # Runs are compared on bootstrap draws of scenes, so an id keeps the scene numbers that it was first given.
            groups = dict(zip(fold.samples, load_split(workspace, fold.info.id).groups.values(), strict=True))
        save_samples(content_folder(workspace, fold.info.id) / SAMPLES_FILE, replace(fold, groups=groups))
        save_location(workspace, fold.info.id, location)
    for record in (*info.folds, info):
        earlier = None
        with suppress(UserError):
            earlier = split_info(workspace, record.id)
        # A split with several names keeps the first in its record, unless a later one names a published dataset.
        if not earlier or earlier.name == info.name or (info.dataset in KNOWN and earlier.dataset not in KNOWN):
            write_atomically(content_folder(workspace, record.id) / INFO_FILE, record.model_dump_json(indent=1))
    for name in _our_files(named).difference(files):
        (named / name).unlink(missing_ok=True)
        with suppress(OSError):
            (named / name).parent.rmdir()  # The folder of a fold, once it is empty.
    for name, content in files.items():
        write_atomically(named / name, content)


def list_files(info: SplitInfo) -> list[str]:
    """Name a split's lists of images, relative to the folder of its name."""
    lists = [str(PurePosixPath(fold_folder(fold), f"{name}.txt")) for fold in info.each_fold for name in fold.sizes]
    return lists + [GROUPS_FILE] * bool(info.groups_id) + [SCENES_FILE] * (info.grouped and info.grouping > 1)


def follow_dataset(workspace: Workspace, dataset: Dataset) -> None:
    """Tell a moved dataset's earlier splits where it is now. Today's `split` may not be able to make them again."""
    files = {(sample.path, sample.sha256) for sample in dataset.samples}
    for file in workspace.splits.glob(f"_by-id/*/{LOCATION_FILE}"):
        split_id = file.parent.name
        with suppress(UserError):
            location = load_location(workspace, split_id)
            if location.root.is_dir():
                continue
            if files.issuperset((sample.path, sample.sha256) for sample in load_split(workspace, split_id).samples):
                save_location(workspace, split_id, replace(location, root=dataset.root, source=dataset.root))


def verify_content(workspace: Workspace, split: Split, on_progress: OnProgress = silent) -> None:
    """Raise a UserError if an image or a label file has changed since the split was made.

    Every file is hashed, since an edit can keep both the size and the time stamp.
    """
    location, command = load_location(workspace, split.info.id), split_command(split.info)
    if not split.root.is_dir():
        raise UserError(
            f"The images of the split {split.info.name} are no longer at {split.root}. "
            f"Say where the dataset is now, and finished runs are kept: {command}"
        )
    expected = [(split.root / sample.path, sample.sha256) for sample in split.samples]
    if location.source.is_dir():  # Tiles can be used without their source images, as on a cluster.
        expected += [(location.source / path, sha256) for path, sha256 in location.source_sha256.items()]
    require_encodable(path for path, _ in expected)
    changes = list(filter(None, map_in_threads(_file_change, expected, f"Checking {split.info.name}", on_progress)))
    if changes:
        raise UserError(
            f"Files have changed since the split {split.info.name} was made:{indented(changes, _CHANGES_SHOWN)}\n"
            f"Restore them, or split again; earlier results are kept apart if the content differs: {command}"
        )


def has_labels(workspace: Workspace, split_id: str) -> bool:
    """Tell whether a split can be loaded, which it cannot in a results-only workspace."""
    return all((content_folder(workspace, split_id) / file).exists() for file in (SAMPLES_FILE, LOCATION_FILE))


def load_location(workspace: Workspace, split_id: str) -> Location:
    """Return where a split's files were last seen, or raise a UserError if that is not stored."""
    info = split_info(workspace, split_id)
    if not has_labels(workspace, split_id):
        raise UserError(
            f"This workspace holds results for the split {info.name}, but not its labels or images. "
            f"Add them with: {split_command(info)}"
        )
    file = content_folder(workspace, split_id) / LOCATION_FILE
    with _reading(file, info):
        stored = json.loads(file.read_bytes())
        folders, hashes = (stored["root"], stored["source"]), dict(stored["source_sha256"])
        if any(".." in Path(folder).parts for folder in folders) or "\0" in "".join([*folders, *hashes]):
            raise ValueError("No split is saved with such a path.")
        return Location(workspace.root / folders[0], workspace.root / folders[1], hashes)


@contextmanager
def _reading(file: Path, info: SplitInfo) -> Iterator[None]:
    """Turn any failure to read a stored file into a UserError that says how to restore it."""
    try:
        yield
    except DAMAGE_ERRORS as error:
        raise UserError(f"{file} is damaged. Restore it with: {split_command(info)}") from error


def _our_files(named: Path) -> set[str]:
    """List the files that an earlier split wrote to a name's folder, as its record tells."""
    record, boxes = named / INFO_FILE, named / BOXES_FILE
    marked = {BOXES_FILE} if boxes.is_file() and SHEET_MARK in boxes.read_bytes()[:1_000] else set()
    if not record.is_file():
        return marked
    try:
        info = read_info(record)
    except UserError:
        cut_short = b'{\n "id": "'.startswith(record.read_bytes()[:10])  # It begins as our records do.
        lists = (file for name in SUBSETS for file in named.glob(f"**/{name}.txt"))
        names = {INFO_FILE, NOTES_FILE, PAIRS_FILE, *(file.relative_to(named).as_posix() for file in lists)}
        return marked | names if cut_short else marked
    sheet = [PAIRS_FILE] if info.overlap and info.overlap.pairs else []
    return {INFO_FILE, NOTES_FILE, *marked, *sheet, *list_files(info)}


def conflicting_file(named: Path, files: Mapping[str, bytes]) -> Path | None:
    """Find somebody else's file that writing would change. An interrupted command leaves equal ones."""
    ours = _our_files(named)
    others = (name for name in files if name not in ours and (named / name).exists())
    return next(
        (file for name in others if not (file := named / name).is_file() or file.read_bytes() != files[name]), None
    )


def save_location(workspace: Workspace, split_id: str, location: Location) -> None:
    def portable(path: Path) -> str:
        """Keep what lies inside the workspace relative, so that it moves with it."""
        return (path.relative_to(workspace.root) if path.is_relative_to(workspace.root) else path).as_posix()

    stored = {
        "root": portable(location.root),
        "source": portable(location.source),
        "source_sha256": location.source_sha256,
    }
    write_atomically(content_folder(workspace, split_id) / LOCATION_FILE, json.dumps(stored, indent=1))


def _file_change(expected: tuple[Path, str]) -> str | None:
    """Say how a file differs from its expected hash, or return None if it does not."""
    file, sha256 = expected
    try:
        if not stat.S_ISREG(file.stat().st_mode):  # A merged split may name a pipe, which would never end.
            return f"{file}: not a file"
        return None if file_sha256(file) == sha256 else f"{file}: edited"
    except OSError as error:
        return f"{file}: {error.strerror}"


def save_samples(file: Path, split: Split) -> None:
    """Write one row for each image: first any source images, and then the samples of each subset."""
    sources = dict.fromkeys(sample.source_image for sample in split.samples if sample.source_image)
    source_rows = {source: row for row, source in enumerate(sources)}
    images = [*sources, *split.samples]
    rows = [
        (image.path, image.width, image.height, image.sha256, len(image.class_ids), _details(image, source_rows))
        for image in images
    ]
    arrays: dict[str, Any] = {
        "images_json": np.frombuffer(json.dumps(rows).encode(), np.uint8),
        "boxes_xyxy": np.concatenate([image.boxes_xyxy for image in images]),
        "class_ids": np.concatenate([image.class_ids for image in images]),
        "groups": np.concatenate([split.scene_numbers(name) for name in split.subsets]),
    }
    if split.info.oriented:
        arrays["polygons"] = np.concatenate([image.polygons for image in images if image.polygons is not None])
    with replacing(file) as stream:
        np.savez(stream, **arrays)


def _load_samples(file: Path) -> tuple[list[Sample], NDArray[np.int64] | None]:
    """Read the samples, and their scene numbers within each subset, which a file of format 1 lacks."""
    with file.open("rb") as stream, np.load(stream, allow_pickle=False) as stored:
        rows = json.loads(stored["images_json"].tobytes())
        boxes, class_ids = stored["boxes_xyxy"], stored["class_ids"]
        polygons, groups = stored.get("polygons"), stored.get("groups")
    images: list[Sample] = []
    start = 0
    for path, width, height, sha256, count, *more in rows:
        objects = slice(start, start + count)
        details = dict(*more)  # Format 1 stored none.
        details |= {flag: np.isin(np.arange(count), details[flag]) for flag in _FLAGS if flag in details}
        details["regions"] = tuple(
            Region(kind, class_id, tuple(box), polygon and tuple(polygon))
            for kind, class_id, box, polygon in details.get("regions", ())
        )
        if "scene" in details:  # The stored key for the row of a tile's source image.
            details |= {"source_image": images[details.pop("scene")], "offset": tuple(details["offset"])}
        corners = None if polygons is None else polygons[objects]
        images.append(Sample(path, width, height, boxes[objects], class_ids[objects], sha256, corners, **details))
        start += count
    sources = {image.source_image for image in images if image.source_image}
    return images[len(sources) :], groups


def _details(sample: Sample, source_rows: dict[Sample, int]) -> dict[str, object]:
    """Return the optional fields that a sample has, in a form for JSON."""
    flags = {flag: getattr(sample, flag) for flag in _FLAGS}
    details: dict[str, object] = {flag: np.flatnonzero(on).tolist() for flag, on in flags.items() if on is not None}
    if sample.regions:
        details["regions"] = sample.regions
    if sample.source_image:
        details |= {"scene": source_rows[sample.source_image], "offset": sample.offset}
    return details
