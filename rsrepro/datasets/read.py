"""Turn a folder into a `Dataset`: read the labels and classes, check every image, and report all problems."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from rsrepro.datasets.annotation import Annotation, clean_sample, quoted
from rsrepro.datasets.files import IMAGE_SUFFIXES, NOT_UTF8, ReadLog, Tree, name_key, require_encodable, stem_of
from rsrepro.datasets.formats.choose import find_and_read_labels, read_label_file
from rsrepro.datasets.formats.pairing import NO_IMAGE, LabelSet, ReadContext
from rsrepro.datasets.formats.yolo import YAML_SUFFIXES
from rsrepro.datasets.images import ImageInfo, inspect_images, read_image
from rsrepro.datasets.known import KNOWN, KnownDataset
from rsrepro.datasets.parts import merge_parts, part_named_in, read_image_sets
from rsrepro.datasets.record import FIRST_BANDS, MAX_CLASSES, Bands, Dataset, Pixels, Sample
from rsrepro.datasets.scale import white_level
from rsrepro.errors import UserError
from rsrepro.utils import OnProgress, silent

REPEATED = "repeats of an image under the same name in another folder, read once"
RESPELT = "class names in another spelling, merged"
DARK = "images that are nearly black on the dataset's one scale"

_IMAGES_VIEWED = 9
_LEAST_BRIGHTNESS, _LEAST_CONTRAST = 8, 4  # Of 255 levels.
_DARK_RATIO = 32  # An image is dark if the dataset's white level is this many times its own.


def read_dataset(
    name: str,
    source: Path,
    on_progress: OnProgress = silent,
    *,
    oriented: bool = False,
    bands: Sequence[int] | None = None,
) -> Dataset:
    """Read and check a dataset, or raise a UserError that lists everything wrong with it.

    Args:
        name: What to call it. A published dataset's name fixes its classes.
        source: A folder, a YOLO YAML or class list, a COCO JSON or a CVAT XML.
        on_progress: Told how far the reading has come.
        oriented: Keep rotated boxes, in place of the boxes around them.
        bands: Which of a TIFF's bands are red, green and blue, counted from 1. The default is the first three.

    Returns:
        The dataset, with a note of everything that was mended or left out.
    """
    source = Path(os.path.abspath(source))  # noqa: PTH100 (resolving would follow links out of the dataset)
    if bands is not None and (len(bands) != 3 or min(bands) < 1):
        raise UserError("--bands takes three band numbers, counted from 1, for red, green and blue, as in 3,2,1.")
    rgb = None if bands is None else (bands[0], bands[1], bands[2])
    known, tree = KNOWN.get(name), tree_around(source)
    log = ReadLog(tree.top)
    context = ReadContext(tree, log, known, oriented, on_progress)
    label_format, labels = find_and_read_labels(context) if source.is_dir() else read_label_file(source, context)
    classes, class_ids = _resolve_classes(labels, known, log)
    listed_parts = read_image_sets(tree, log) if label_format not in ("YOLO", "COCO") else {}

    images = dict.fromkeys(annotation.image for annotation in labels.annotations)
    unused = sorted(labels.left_out.keys() - images)
    # An image whose name is garbled may be the one that some labels failed to find.
    require_encodable([name, source, *images, *log.sha256, *(unused if NO_IMAGE in log.notes or not images else ())])
    for image in unused:
        log.note(labels.left_out[image], image)
    log.named_parts.update(part_named_in(log.name(folder)) for folder in {image.parent for image in unused})
    if not images:
        log.raise_problems()
        reasons = "".join(f"\n  {len(places):,} {what}, such as {places[0]}" for what, places in log.notes.items())
        raise UserError(f"Found {label_format} labels under {tree.top}, but no image with its labels.{reasons}")
    if oriented and not any(annotation.has_outlines for annotation in labels.annotations):
        log.raise_problems()
        raise UserError(f"The {label_format} labels under {tree.top} hold no rotated boxes. Leave out --oriented.")

    infos, bad_images = inspect_images(list(images), rgb, on_progress)
    for error in bad_images:
        log.problem(error.path, error.cause)
    root = _common_folder([*images, *(annotation.file for annotation in labels.annotations if annotation.file)])
    readable = [annotation for annotation in labels.annotations if annotation.image in infos]
    samples, parts = _make_samples(readable, infos, class_ids, listed_parts, root, log)
    log.raise_problems()
    _require_objects(samples, tree.top)
    pixels = _choose_pixels(infos, rgb, log)
    _require_visible_objects([each for each in samples if infos[root / each.path].brightness is not None], root, pixels)
    return Dataset(
        name=name,
        root=root,
        classes=classes,
        samples=samples,
        format=label_format,
        synthetic=any(image.synthetic for image in infos.values()),
        label_sha256={_relative(file, root): sha256 for file, sha256 in log.sha256.items()},
        parts=parts,
        named_parts=frozenset(filter(None, log.named_parts)),
        notes=dict(log.notes),
        oriented=oriented,
        pixels=pixels,
    )


def tree_around(source: Path) -> Tree:
    """List the folder that holds a source's labels and images."""
    tree = Tree(source if source.is_dir() else source.parent)
    if source.suffix.lower() not in YAML_SUFFIXES and not source.is_dir() and not tree.by_folder(IMAGE_SUFFIXES):
        return Tree(source.parent.parent)  # COCO keeps annotations/ beside the images' folders, and YOLO labels/.
    return tree


def _resolve_classes(
    labels: LabelSet, known: KnownDataset | None, log: ReadLog
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the class names, and the class id of each spelling that the labels use.

    The order is the published dataset's, or else the one that the format declares, or else alphabetical.
    """
    uses = Counter(name for annotation in labels.annotations for name in annotation.names)
    uses.update(name for annotation in labels.annotations for _, name, _ in annotation.regions if name is not None)
    commonest_first = sorted(uses, key=lambda name: (name_key(name), -uses[name], name))
    spellings: dict[str, str] = {}
    for name in known.classes if known else labels.classes or commonest_first:
        if _is_legible(name):
            spellings.setdefault(name_key(name), " ".join(name.split()))
    classes = tuple(spellings.values())
    if len(classes) > MAX_CLASSES:
        log.problems.append(f"The labels name {len(classes):,} classes, and the limit is {MAX_CLASSES:,}")

    ids = {key: index for index, key in enumerate(spellings)}
    if known:
        ids |= {name_key(alias): ids[name_key(name)] for alias, name in known.aliases.items()}
    class_ids = {name: ids[name_key(name)] for name in uses if name_key(name) in ids}

    unusual = {name for name in uses if name not in class_ids or name != classes[class_ids[name]]}
    for name, annotation, place in _first_uses(unusual, labels.annotations):
        shown = quoted(name) + (f" (used {uses[name]:,} times)" if uses[name] > 1 else "")
        if name in class_ids:
            annotation.note(RESPELT, f"{place}: {shown} as {classes[class_ids[name]]!r}")
        elif known and _is_legible(name):
            cause = f"unknown class {shown}; {known.title} has {', '.join(classes)}"
            annotation.problem(f"{cause}. To keep the class, give the dataset another name", place)
        else:
            annotation.problem(f"the class name {shown} is empty, holds control characters, or {NOT_UTF8}", place)
    return classes, class_ids


def _first_uses(names: set[str], annotations: Sequence[Annotation]) -> Iterator[tuple[str, Annotation, str]]:
    """Yield each of these class names with the annotation and the place where an object or a region first has it."""
    unseen = set(names)
    for annotation in annotations:
        for name in sorted(unseen.intersection(annotation.names), key=annotation.names.index):
            unseen.remove(name)
            yield name, annotation, annotation.place(annotation.names.index(name))
        for _, region_class, _ in annotation.regions:
            if region_class in unseen:
                unseen.remove(region_class)
                yield region_class, annotation, f"a region of {annotation.image.name}"


def _is_legible(name: str) -> bool:
    return bool(re.fullmatch("[^\0-\x1f\ud800-\udfff\ufffd]+", name_key(name)))


def _choose_pixels(infos: Mapping[Path, ImageInfo], bands: Bands | None, log: ReadLog) -> Pixels:
    """Choose one scale, and name the bands only where they change what is read, since they go into a split's id."""
    chosen = None if bands == FIRST_BANDS else bands
    if chosen and not any(image.tiff_bands for image in infos.values()):
        raise UserError(f"--bands chooses among a TIFF's bands, and {log.source} has no labelled TIFF.")
    white = white_level(image.brightness for image in infos.values())
    for path, image in infos.items():
        if white and image.brightness is not None:
            log.note(f"images of more than 8 bits, all scaled so that {white:g} is white", path)
            if (white_level([image.brightness]) or white) * _DARK_RATIO <= white:
                log.note(DARK, path)
        if bands is None and image.tiff_bands not in (0, 1, 3):
            taken = "the first three as red, green and blue" if image.tiff_bands > 3 else "the first as grey"
            log.note(f"TIFFs of {image.tiff_bands} bands, read with {taken} (--bands chooses others)", path)
    is_misread = any(image.misread_by_opencv for image in infos.values())
    return Pixels(bands=chosen or (FIRST_BANDS if is_misread else None), white=white)


def _make_samples(
    annotations: list[Annotation],
    infos: Mapping[Path, ImageInfo],
    class_ids: Mapping[str, int],
    listed_parts: Mapping[str, str | None],
    root: Path,
    log: ReadLog,
) -> tuple[tuple[Sample, ...], dict[str, str]]:
    """Make one sample of each image, however many times the files mention it, and find the part that it is in."""
    first_of_image: dict[tuple[str, str, bool], tuple[Annotation, Sample]] = {}
    first_of_label: dict[tuple[Path | None, int], Annotation] = {}
    parts: dict[str, str | None] = {}
    part_of_folder = cache(part_named_in)
    for annotation in annotations:
        image, stem, path = infos[annotation.image], stem_of(annotation.image.name), _relative(annotation.image, root)
        sample = clean_sample(path, annotation, image, class_ids)

        earlier = first_of_label.setdefault((annotation.file, annotation.entry), annotation)
        if annotation.file and infos[earlier.image].sha256 != image.sha256:
            both = f"{log.name(earlier.image)} and {log.name(annotation.image)}"
            annotation.problem(f"fits two different images, {both}; remove one")

        first, kept = first_of_image.setdefault((stem, image.sha256, not annotation.file), (annotation, sample))
        if not _same_objects(kept, sample):
            both = " and ".join(log.name(each.file or each.image.parent) for each in (first, annotation))
            log.problem(annotation.image, f"has different labels in {both}; remove one")
        elif first.image != annotation.image:
            log.note(REPEATED, annotation.image)
        part = listed_parts.get(stem) if listed_parts else annotation.part or part_of_folder(path.rpartition("/")[0])
        parts[kept.path] = merge_parts(parts.get(kept.path), part)
    return tuple(sample for _, sample in first_of_image.values()), {path: part for path, part in parts.items() if part}


def _same_objects(a: Sample, b: Sample) -> bool:
    fields = "boxes_xyxy", "class_ids", "polygons"
    return a is b or all(np.array_equal(getattr(a, field), getattr(b, field)) for field in fields)


def _require_objects(samples: tuple[Sample, ...], source: Path) -> None:
    if not any(len(sample.class_ids) for sample in samples):
        raise UserError(f"The labels under {source} hold no objects inside their images.")
    if not any(sample.boxes_xyxy.max(initial=0) > 1 for sample in samples):
        raise UserError(
            f"Every box under {source} lies in its image's first pixel. This format takes pixels, not fractions."
        )


def _require_visible_objects(deep: Sequence[Sample], root: Path, pixels: Pixels) -> None:
    """Look at a few images of more than 8 bits as training will, and refuse a scale on which their objects vanish."""

    def shows_objects(sample: Sample) -> bool:
        image = read_image(root / sample.path, pixels)
        margins = np.tile(sample.boxes_xyxy[:, 2:] - sample.boxes_xyxy[:, :2], 2) * [-0.1, -0.1, 0.1, 0.1]
        boxes = (sample.boxes_xyxy + margins + [-1, -1, 2, 2]).clip(0).astype(int)
        crops = [image[top:bottom, left:right] for left, top, right, bottom in boxes]
        seen = sum(crop.max() >= _LEAST_BRIGHTNESS and np.ptp(crop) >= _LEAST_CONTRAST for crop in crops)
        return bool(2 * seen >= len(crops))

    labelled = [sample for sample in deep if len(sample.class_ids)]
    viewed = labelled[:: len(labelled) // _IMAGES_VIEWED + 1]
    if 2 * len(blank := [sample for sample in viewed if not shows_objects(sample)]) > len(viewed):
        raise UserError(
            f"Most objects under {root} come out black or blank, as in {blank[0].path}, on the one scale from 0 to "
            f"{pixels.white:g} that holds the images' values. Usual causes are a value for no data that is not tagged "
            "(gdal_edit -a_nodata tags it), files in different units, and a narrow range far from 0. "
            "Correct that, or convert the images to 8 bits yourself."
        )


def _common_folder(files: Iterable[Path]) -> Path:
    return Path(os.path.commonpath(list({os.path.dirname(file) for file in files})))  # noqa: PTH120 (much faster)


def _relative(file: Path, root: Path) -> str:
    if file.parts[: len(root.parts)] == root.parts:
        return "/".join(file.parts[len(root.parts) :])
    return Path(os.path.relpath(file, root)).as_posix()  # A YAML or a list that lies above the images and labels.
