"""Copy a split from a workspace that may be anybody's, once all of it is checked."""

from pathlib import Path

from rsrepro.errors import UserError, within
from rsrepro.files import write_atomically
from rsrepro.splits.info import (
    INFO_FILE,
    SplitInfo,
    check_name,
    content_folder,
    current_info,
    read_info,
    split_info,
)
from rsrepro.splits.split import Split, join_folds, subset_counts
from rsrepro.splits.split import split_id as id_of
from rsrepro.splits.store import (
    DAMAGE_ERRORS,
    LOCATION_FILE,
    SAMPLES_FILE,
    conflicting_file,
    has_labels,
    list_files,
    load_location,
    load_split,
    save_location,
)
from rsrepro.workspace import Workspace


def copy_split(source: Workspace, target: Workspace, split_id: str, *, results_only: bool = False) -> None:
    """Add what the target lacks of a split and of any folds that it has. Only damaged files are replaced.

    Args:
        source: A workspace that may be anybody's. Nothing in it is taken on trust.
        target: Our workspace.
        split_id: The split to copy, under each of its names that the target does not use.
        results_only: Leave out the labels and the location.
    """
    info = _checked_info(source, split_id)
    records = [*(_checked_info(source, fold.id) for fold in info.folds), info]
    for claimed, stored in zip(info.folds, records, strict=False):
        _require_alike(claimed, stored, content_folder(source, split_id) / INFO_FILE)
    labelled = [] if results_only else [each.id for each in records if has_labels(source, each.id)]
    for each_id in labelled:
        if not _is_as_described(load_split(source, each_id)):
            file = content_folder(source, each_id) / SAMPLES_FILE
            raise UserError(f"{file} is damaged: it does not hold the labels of the split {each_id}.")
    names = _files_by_name(source, info)

    for record in records:
        try:
            split_info(target, record.id)
        except UserError:
            write_atomically(content_folder(target, record.id) / INFO_FILE, record.model_dump_json(indent=1))
    for each_id in labelled:
        try:
            load_split(target, each_id)
        except UserError:
            labels = (content_folder(source, each_id) / SAMPLES_FILE).read_bytes()
            write_atomically(content_folder(target, each_id) / SAMPLES_FILE, labels)
            save_location(target, each_id, load_location(source, each_id))
    for name, files in names.items():
        if not current_info(target, name) and not conflicting_file(target.splits / name, files):
            for path, content in files.items():
                write_atomically(target.splits / name / path, content)


def other_split_note(ours: list[SplitInfo], theirs: SplitInfo) -> str | None:
    """Say so if merged runs are of another split of images that we have split too.

    Args:
        ours: The target's named splits, as `list_splits` gave them before the merge.
        theirs: The split of the merged runs.
    """
    if any(theirs.id == each.id for info in ours for each in (info, *info.folds)):
        return None
    alike = sorted((info for info in ours if info.has_same_images(theirs)), key=lambda info: info.name != theirs.name)
    if not alike:
        return None
    return (
        f"Runs on the split {theirs.name} ({theirs.id}) can never share a table with those on this workspace's split "
        f"{alike[0].name} ({alike[0].id}), which divides the same images in another way. To use one split on two "
        "machines, make it once, and merge or copy that workspace to the other machine before you train there."
    )


def _plain(source: Workspace, file: Path) -> Path:
    if file.exists() and not (file.is_file() and file.resolve().is_relative_to(source.root)):
        raise UserError(f"{file} is not a plain file inside that workspace, so it is not copied.")
    return file


def _checked_info(source: Workspace, split_id: str) -> SplitInfo:
    folder = content_folder(source, split_id)
    for name in (INFO_FILE, SAMPLES_FILE, LOCATION_FILE):
        _plain(source, folder / name)
    info = split_info(source, split_id)
    _require_sound(info, folder / INFO_FILE)
    if info.id != split_id:
        raise UserError(f"{folder / INFO_FILE} is damaged: it describes another split.")
    return info


def _require_sound(info: SplitInfo, file: Path) -> None:
    """Check a record's name, and that its folds are in order and give its id."""
    with within(f"{file} is damaged"):
        check_name(info.name)
    numbered = [(fold.fold, fold.name, fold.folds) for fold in info.folds]
    in_order = len(numbered) > 1 and numbered == [(number, info.name, ()) for number in range(len(numbered))]
    if info.folds and not (in_order and info.fold_count == len(numbered) and join_folds(info.folds) == info):
        raise UserError(f"{file} is damaged: its folds are not those of the split {info.id}.")


def _require_alike(claimed: SplitInfo, stored: SplitInfo, file: Path) -> None:
    """Check that two records of one id, which may have different names, describe the same content."""

    def content(info: SplitInfo) -> list[object]:
        return [(fold.id, fold.sizes, fold.oriented, len(fold.classes)) for fold in info.each_fold]

    if content(claimed) != content(stored):
        raise UserError(f"{file} is damaged: it does not describe the split {stored.id}.")


def _files_by_name(source: Workspace, info: SplitInfo) -> dict[str, dict[str, bytes]]:
    """Return the files to write for each of a split's names."""
    names = {}
    for file in sorted(source.splits.glob(f"*/{INFO_FILE}")):
        if (named := read_info(_plain(source, file))).id == info.id:
            _require_sound(named, file)
            _require_alike(named, info, file)
            lists = {name: _plain(source, file.parent / name) for name in list_files(named)}
            files = {name: each.read_bytes() for name, each in lists.items() if each.exists()}
            names[named.name] = files | {INFO_FILE: named.model_dump_json(indent=1).encode()}
    return names


def _is_as_described(split: Split) -> bool:
    """Check labels against their record and its id, and check that every image lies under the split's root."""
    info, subsets = split.info, list(split.subsets.values())
    try:
        counts = subset_counts(subsets, len(info.classes))
        if info.is_format_1:
            del counts["most_objects"]
        paths = [Path(sample.path) for sample in split.samples]
        content_id = id_of(info.classes, subsets, info.tiling, info.pixels, info.independent, info.groups_id)
        # Format 1 made a tiled split's id from its source images, whose labels it did not keep.
        unverifiable = info.tiling and info.is_format_1
        return (
            all(getattr(info, field) == count for field, count in counts.items())
            and not any(path.anchor or ".." in path.parts or "\0" in str(path) for path in paths)
            and all((sample.polygons is not None) == info.oriented for sample in split.samples)
            and bool(unverifiable or content_id == info.id)
        )
    except DAMAGE_ERRORS:
        return False
