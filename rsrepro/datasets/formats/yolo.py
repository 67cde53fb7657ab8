"""Read a YOLO dataset, which has a text file for each image, and a YAML or a list that names the classes."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from rsrepro.datasets.annotation import number, quoted
from rsrepro.datasets.files import IMAGE_SUFFIXES, BadLabel, ReadLog, Tree, decoded, label_text, rows_of, stem_of
from rsrepro.datasets.formats import pairing
from rsrepro.datasets.formats.pairing import LabelSet, ReadContext
from rsrepro.datasets.formats.recognise import find_label_folders, format_of
from rsrepro.datasets.formats.yolo_rows import YoloRows
from rsrepro.datasets.parts import PARTS, merge_parts, part_named_in, read_image_sets
from rsrepro.datasets.record import MAX_CLASSES
from rsrepro.errors import UserError
from rsrepro.yaml_reader import MAX_BYTES, BadYaml, parse_yaml

YAML_SUFFIXES = (".yaml", ".yml")

BACKGROUND = "images with no label file, kept as background, which is what YOLO means by that"
NOT_IN_YAML = "images that the YAML does not list, left out"
MISPLACED = "images whose label file is neither beside them nor in the labels/ that mirrors images/, left out"
MISSING = "listed images and folders that do not exist, left out"
MOVED = "paths that do not exist as written, found beside the YAML"

_NOTHING = ("", "~", "null", "None")


def find_yaml_files(tree: Tree) -> list[Path]:
    """Return the YAML files that describe a dataset."""
    found = []
    for file in tree.files(YAML_SUFFIXES):
        if file.is_file() and os.access(file, os.R_OK):
            with file.open("rb") as stream:
                content = stream.read(MAX_BYTES + 1)
            try:
                keys = set(_parse(content))
            except BadLabel:  # A broken data.yaml is to be reported, and not passed over.
                keys = set(re.findall(r"\b(names|nc|train)[\"']?\s*:", decoded(content)))
            if "names" in keys or keys >= {"nc", "train"}:  # A model's YAML has "nc" alone.
                found.append(file)
    return found


def is_class_list(name: str) -> bool:
    """Tell whether a file has a name that tools give to their lists of classes, such as classes.txt."""
    return bool(re.fullmatch(r"(?i)(classes|labels)\.txt|.+\.(names|labels)", name))


def find_class_lists(tree: Tree) -> list[Path]:
    """Return the files that list classes, or raise a UserError if there is none."""
    found = [file for file in tree.files([".txt", ".names", ".labels"]) if is_class_list(file.name)]
    if not found:
        raise UserError(
            f"{tree.top} holds YOLO labels, and nothing that names their classes. "
            "Add a classes.txt with one name a line, or give --source the data.yaml."
        )
    return found


def read_class_lists(files: Sequence[Path], context: ReadContext) -> LabelSet:
    """Read a dataset that has no YAML, as LabelImg, Label Studio and Darknet write it."""
    lists = {file: _class_list(file, context.log) for file in files}
    context.log.raise_problems()
    return _read_unlisted(lists, None, context)


def read_yaml(file: Path, context: ReadContext) -> LabelSet:
    """Read the subsets that a data.yaml lists, or its whole folder if it lists none."""
    with context.log.catching(file):
        config = _parse(context.log.read_bytes(file, MAX_BYTES))
        classes, keypoint_values = _classes(config, file, context.log), _keypoint_values(config)
        if subsets := _subsets(config):
            return _read_listed(_listed_images(subsets, config, file, context.log), classes, keypoint_values, context)
        return _read_unlisted({file: classes}, keypoint_values, context)
    return LabelSet([])


def _read_listed(
    listed: Mapping[str, list[Path]], classes: tuple[str, ...], keypoint_values: int | None, context: ReadContext
) -> LabelSet:
    """Read the labels of each subset's images. A subset without any label file is left out."""
    log = context.log
    label_of = _label_finder()
    labels = {image: label_of(image) for images in listed.values() for image in images}
    left_out = dict.fromkeys(context.tree.files(IMAGE_SUFFIXES), NOT_IN_YAML)
    parts: dict[Path, str | None] = {}
    for key in sorted(listed, key=lambda key: part_named_in(key) == "test"):
        part = part_named_in(key)
        if not any(labels[image] for image in listed[key]):
            used = set(labels.values())
            spare = {stem_of(label.name) for label in context.tree.files([".txt"]) if label not in used}
            left_out |= {
                image: MISPLACED if stem_of(image.name) in spare else pairing.UNLABELLED for image in listed[key]
            }
            continue
        for image in listed[key]:
            if part != "test" or image not in parts:  # Many files give the val folder again as test.
                parts[image] = merge_parts(parts.get(image), part)

    annotations = [context.annotation(labels[image], image, part) for image, part in parts.items()]
    for image in parts:
        if not labels[image]:
            log.note(BACKGROUND, image)
    rows = YoloRows(lambda _: classes, keypoint_values)
    pairing.parse_files(rows.parse, annotations, context)
    rows.refuse_poses(log)

    # A label file needs no note if its image exists and is not listed, since that image gets one.
    accounted = {*labels.values(), *map(label_of, left_out)}
    unread = pairing.unread_stems(context.tree)
    for folder in sorted({label.parent for label in labels.values() if label}):
        for label in sorted(folder.glob("[!.]*.txt")):
            if label not in accounted and not is_class_list(label.name) and format_of(label) is not None:
                log.note(pairing.UNREAD_IMAGE if stem_of(label.name) in unread else pairing.NO_IMAGE, label)
    return LabelSet(annotations, classes, left_out)


def _read_unlisted(
    lists: Mapping[Path, tuple[str, ...]], keypoint_values: int | None, context: ReadContext
) -> LabelSet:
    """Pair labels and images by name. Each folder of labels takes the closest of the class `lists`."""
    tree, log = context.tree, context.log

    @cache
    def classes_of(folder: Path) -> tuple[str, ...]:
        ranks = {file: (pairing.closeness(folder, file.parent, None)[0], -len(file.parts)) for file in lists}
        first, *others = (file for file in lists if ranks[file] == max(ranks.values()))
        for other in others:
            if lists[other] != lists[first]:
                log.problem(first, f"names other classes than {log.name(other)}; give --source the one to use")
        return lists[first]

    folders = find_label_folders(tree).get("YOLO", {})
    for folder, names in tree.by_folder([".txt"]).items():
        names = [name for name in names if not is_class_list(name)]
        # A folder of background images has only empty label files, which show no format.
        if folder in folders or (names and all(format_of(folder / name) == "" for name in names)):
            folders[folder] = names
    rows = YoloRows(classes_of, keypoint_values)
    labels = pairing.read_per_image(rows.parse, folders, tree.by_folder(IMAGE_SUFFIXES), context)
    rows.refuse_poses(log)

    labelled_folders = {annotation.image.parent for annotation in labels.annotations}
    for image, reason in labels.left_out.items():
        if image.parent in labelled_folders:
            labels.annotations.append(context.annotation(None, image))
            log.note(BACKGROUND, image)
        elif reason == pairing.NO_LABELS:
            labels.left_out[image] = pairing.UNLABELLED
    listed = read_image_sets(tree, log, also_in={file.parent for file in lists})
    for annotation in labels.annotations:
        in_folder = part_named_in(str(annotation.image.parent.relative_to(tree.top)))
        annotation.part = in_folder or listed.get(stem_of(annotation.image.name))
    classes = tuple(name for folder in folders for name in classes_of(folder))
    return LabelSet(labels.annotations, classes, labels.left_out)


def _class_list(file: Path, log: ReadLog) -> tuple[str, ...]:
    with log.catching(file):
        lines = label_text(log.read_bytes(file, MAX_BYTES), errors="strict").splitlines()
        if names := tuple(name for line in lines if (name := line.strip(" \t\x1a"))):
            return names
        raise BadLabel("must name the classes, one a line")
    return ()


def _parse(content: bytes) -> dict[str, Any]:
    try:
        config = parse_yaml(content, unique_keys=False)
    except BadYaml as error:
        raise BadLabel(str(error), error.line) from error
    if not isinstance(config, dict):
        raise BadLabel('must be a mapping with "names" and "train"')
    return {key: value for key, value in config.items() if value not in _NOTHING}


def _classes(config: dict[str, Any], file: Path, log: ReadLog) -> tuple[str, ...]:
    names, count = config.get("names"), number(config["nc"], '"nc"') if "nc" in config else None
    if names is None and count in range(MAX_CLASSES + 1):
        names = [f"class_{index}" for index in range(int(count or 0))]  # As Ultralytics names them.
    elif isinstance(names, str) and (listed := _first_existing(_guesses(file.parent, names))):
        names = list(_class_list(listed, log))
    elif isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise BadLabel(f'the keys of "names" must be 0 to {len(names) - 1}')
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise BadLabel('"names" must list the classes')
    if count not in (None, len(names)):
        raise BadLabel(f'"nc" disagrees with the {len(names)} classes in "names"')
    return tuple(map(str, names))


def _keypoint_values(config: dict[str, Any]) -> int | None:
    if (shape := config.get("kpt_shape")) is None:
        return None
    if not isinstance(shape, list) or len(shape) != 2:
        raise BadLabel('"kpt_shape" must be two numbers, as in [17, 3]')
    return int(number(shape[0], '"kpt_shape"') * number(shape[1], '"kpt_shape"'))


def _subsets(config: dict[str, Any]) -> dict[str, list[str]]:
    """Return each subset's folders and lists. CVAT uses its users' own subset names, as in `Fold1: Fold1.txt`."""
    subsets = {}
    for key, value in config.items():
        if key.lower() in PARTS or (value == f"{key}.txt" and key != "names"):
            entries = value if isinstance(value, list) else [value]
            if not all(isinstance(entry, str) for entry in entries):
                raise BadLabel(f'"{key}" must name folders or lists of images')
            subsets[key] = [entry.replace("\\", "/") for entry in entries if entry not in _NOTHING]
    return subsets


def _listed_images(
    subsets: Mapping[str, Sequence[str]], config: dict[str, Any], file: Path, log: ReadLog
) -> dict[str, list[Path]]:
    """Take a path as it is written if it exists. Others come from another machine, and are looked for nearby."""
    if not isinstance(base := config.get("path", ""), str):
        raise BadLabel('"path" must name one folder')
    root, base = file.parent, base.replace("\\", "/")
    relative = [entry for entries in subsets.values() for entry in entries if not os.path.isabs(entry)]  # noqa: PTH117
    if _first_existing(root / os.path.expanduser(base) / entry for entry in relative):  # noqa: PTH111 (never raises)
        root, base = root / os.path.expanduser(base), ""  # noqa: PTH111

    log.named_parts.update(map(part_named_in, subsets))
    listed: dict[str, list[Path]] = defaultdict(list)
    for key, entry in ((key, entry) for key, entries in subsets.items() for entry in entries):
        # Roboflow writes ../train/images for a folder beside the file.
        beside = [root / entry[3:]] if entry.startswith("../") and "path" not in config else []
        place = _first_existing([*beside, root / base / entry])
        if not place and (place := _first_existing(_guesses(root, str(PurePosixPath(base, entry))))):
            log.note(MOVED, file, f"{key}: {log.name(place)}")
        if place and place.is_dir():
            listed[key] += Tree(place).files(IMAGE_SUFFIXES)
        elif place and place.name.lower().endswith(IMAGE_SUFFIXES):
            listed[key].append(place)
        elif place:
            listed[key] += _read_list(place, root, log)
        elif part_named_in(key) == "test" or entry == "../valid/images":  # Exporters name these even if empty.
            log.note(MISSING, file, f"{key}: {entry}")
        else:
            log.problem(file, f'"{key}" names {quoted(entry)}, which does not exist')
    return listed


def _read_list(file: Path, root: Path, log: ReadLog) -> Iterator[Path]:
    for line, row in rows_of(log.read_list(file)):
        row = row.replace("\\", "/")
        as_written = file.parent / row, root / row
        if image := _first_existing(as_written) or _first_existing([*_guesses(file.parent, row), *_guesses(root, row)]):
            yield image
        else:
            log.note(MISSING, file, f"line {line}")


def _guesses(folder: Path, stated: str) -> Iterator[Path]:
    """Yield ever shorter endings of a path, under `folder`."""
    steps = [step for step in PurePosixPath(stated).parts if step != ".." and not step.endswith(("/", ":"))]
    return (folder.joinpath(*steps[start:]) for start in range(max(len(steps) - 32, 0), len(steps)))


def _first_existing(paths: Iterable[Path]) -> Path | None:
    found = next((path for path in paths if os.path.exists(path)), None)  # noqa: PTH110 (never raises)
    return found and Path(os.path.normpath(found))


def _label_finder() -> Callable[[Path], Path | None]:
    """Make a function that finds an image's labels: in the `labels` that mirrors `images`, or else beside it."""

    @cache
    def labels_for(folder: Path) -> dict[str, Path]:
        steps = folder.parts
        mirrors = [
            Path(*steps[:index], labels, *steps[index + 1 :])
            for index in reversed(range(len(steps)))
            for labels in ("labels", "Labels")
            if steps[index].lower() in ("images", "jpegimages")
        ]
        files = [file for place in [*mirrors[:2], folder] for file in sorted(place.glob("*.[tT][xX][tT]"))]
        return {stem_of(file.name): file for file in reversed(files) if not is_class_list(file.name)}

    @cache
    def in_any_case(folder: Path) -> dict[str, Path]:
        """Pair as Windows does, or a labelled image would pass for background."""
        taken = {stem_of(file.name) for file in folder.iterdir() if file.name.lower().endswith(IMAGE_SUFFIXES)}
        return {stem.casefold(): file for stem, file in labels_for(folder).items() if stem not in taken}

    def label_of(image: Path) -> Path | None:
        stem = stem_of(image.name)
        return labels_for(image.parent).get(stem) or in_any_case(image.parent).get(stem.casefold())

    return label_of
