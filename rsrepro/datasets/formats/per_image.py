"""Recognise and read the formats that have a label file for each image, and parse labelme's JSON."""

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rsrepro.datasets.files import IMAGE_SUFFIXES, Tree
from rsrepro.datasets.formats import markup, rows
from rsrepro.datasets.formats.annotation import (
    NO_IMAGE,
    NO_SHAPE,
    UNREAD_IMAGE,
    Annotation,
    BadLabel,
    Folders,
    LabelSet,
    ReadContext,
    by_stem,
    number,
    pair_by_name,
    parse_size,
    stem_of,
    unread_stems,
)
from rsrepro.datasets.geometry import enclosing_box
from rsrepro.datasets.validation import NOT_UTF8, ValidationLog

NO_LABELS = "images without a label file, left out (a background image needs a file with no objects)"
OTHER_LABELS = "images whose label file is not of the set that was read, left out"
SAME_NAME = "images named like a labelled image elsewhere, such as copies and masks, left out"
NOT_ANNOTATED = "images whose label file says that they were never annotated, left out"
SPARE = "label files with no image of their own, named like one that was read, left out"
NO_CLASS = "shapes labelled __ignore__ or _background_, dropped"

ORIENTED_VOC = "oriented VOC"

# For each suffix, the pattern by which the start of a file shows its format.
_SIGNATURES = {
    ".xml": {
        ORIENTED_VOC: r"<(robndbox|rotated_bndbox)",
        "Pascal VOC": r"<annotation[\s/>]",
        "HRSC XML": r"<HRSC_Image[\s>]",
        "CVAT": r"<annotations>\s*<(version|meta|image)",
    },
    ".txt": {
        "NWPU text": r"\A\s*\([-+\d.e\s]+,[-+\d.e\s]+\)\s*,\s*\(",
        "DOTA text": r"(?m)^(imagesource:|gsd:|[ \t]*([-+\d.e]+[ \t]+){8}[^\W\d])",
        "RSOD text": r"\A\s*\S+\.(?i:jpg)[ \t]+[^\d\n]+([ \t]+[-\d.]+){4}",
        "VisDrone text": r"(?m)\A([-\d.]+ *, *){7}[-\d.]+[, ]*$",
        "YOLO": r"\A[\d.]+([ \t]+[-+\d.e]+){4}",
    },
    ".json": {"labelme": r'"(shapes|imagePath|imageData)"\s*:'},
}
_FILES_SAMPLED = 9
_BYTES_SAMPLED = 2048

_LABELME_BOXES = ("rectangle", "mask", "circle")  # A mask's points are the corners of its box.
_LABELME_OUTLINES = ("polygon", "rotation", "oriented_rectangle")

Parser = Callable[[str, Annotation, ValidationLog], None]


def find_label_folders(tree: Tree) -> dict[str, dict[Path, list[str]]]:
    """Return, for each format that is present, its files by folder."""
    found: dict[str, dict[Path, list[str]]] = defaultdict(dict)
    for suffix in _SIGNATURES:
        for folder, names in tree.by_folder([suffix]).items():
            if label_format := _commonest_format(folder, names):
                found[label_format][folder] = names
    return dict(found)


def format_of(file: Path) -> str | None:
    """Return the format that a file begins like, "" if it is empty or unreadable, or None if it is no label file."""
    if not file.is_file() or not os.access(file, os.R_OK):
        return ""
    with file.open("rb") as stream:
        # Without zero bytes UTF-16 is recognised too, and can be refused by name when it is read.
        start = stream.read(_BYTES_SAMPLED).replace(b"\0", b"").decode("ascii", errors="ignore")
    if not (start := "\n".join(row for _, row in rows.rows_of(start))):
        return ""
    return next(
        (name for name, sign in _SIGNATURES.get(file.suffix.lower(), {}).items() if re.search(sign, start)), None
    )


def read_per_image(parse: Parser, folders: Folders, images: Folders, context: ReadContext) -> LabelSet:
    """Pair label files with images by name, parse them, and give a reason for every file that is left out.

    Args:
        parse: Adds the objects in one file's text to its annotation.
        folders: The label files.
        images: The images that they may describe.
        context: The inputs that every reader shares.
    """
    log, annotations, left_out = context.log, [], {}
    pairs = list(pair_by_name(folders, images, context.known))
    for done, (file, image) in enumerate(pairs, 1):
        if (text := log.read_text(file)) is not None:
            annotation = Annotation(file, image, context.oriented)
            try:
                parse(text, annotation, log)
                annotations.append(annotation)
            except markup.NotAnnotated:
                left_out[image] = NOT_ANNOTATED
        if done % 500 == 0 or done == len(pairs):
            context.on_progress("Reading labels", done, len(pairs))
    return LabelSet(annotations, left_out=left_out | _explain_unpaired(pairs, folders, context))


def _explain_unpaired(pairs: list[tuple[Path, Path]], labels: Folders, context: ReadContext) -> dict[Path, str]:
    """Note why each label file without an image is left out, and return the reason for each image without labels."""
    tree, reasons = context.tree, {}
    files = _all_but(labels, {file for file, _ in pairs})
    images = _all_but(tree.by_folder(IMAGE_SUFFIXES), {image for _, image in pairs})
    if files or images:
        paired_stems = {stem_of(file.name) for file, _ in pairs}
        unread, label_stems = unread_stems(tree), by_stem(tree.by_folder(_SIGNATURES))
        for file in files:
            if format_of(file) is not None:  # A readme is no label.
                stem = stem_of(file.name)
                context.log.note(SPARE if stem in paired_stems else UNREAD_IMAGE if stem in unread else NO_IMAGE, file)
        for image in images:
            stem = stem_of(image.name)
            reasons[image] = SAME_NAME if stem in paired_stems else OTHER_LABELS if stem in label_stems else NO_LABELS
    return reasons


def _all_but(folders: Folders, paired: set[Path]) -> list[Path]:
    if len(paired) == sum(map(len, folders.values())):  # This is usual, and making paths is slow.
        return []
    return [file for folder, names in folders.items() for name in names if (file := folder / name) not in paired]


def _commonest_format(folder: Path, names: list[str]) -> str | None:
    votes: list[str | None] = []
    for name in names:
        if (vote := format_of(folder / name)) != "":
            votes.append(vote)
        if len(votes) == _FILES_SAMPLED:
            break
    tally = Counter(vote for vote in votes if vote)
    return tally.most_common(1)[0][0] if tally else None


def parse_labelme(text: str, annotation: Annotation, log: ValidationLog) -> None:
    """Add the shapes of a file that labelme or X-AnyLabeling wrote."""
    assert annotation.file
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        log.problem(annotation.file, NOT_UTF8 if "\ufffd" in text else f"is not valid JSON ({error})")
        return
    shapes = document.get("shapes") if isinstance(document, dict) else None
    if not isinstance(shapes, list) or not all(isinstance(shape, dict) for shape in shapes):
        log.problem(annotation.file, 'needs a list of "shapes", as labelme writes it')
        return
    annotation.unit = "shape"
    annotation.stated_size = parse_size(document.get("imageWidth"), document.get("imageHeight"))

    objects: dict[object, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
    for place, shape in enumerate(shapes, 1):
        if shape.get("label") in ("__ignore__", "_background_"):
            log.note(NO_CLASS, annotation.file, f"shape {place}")
        elif _kind(shape) not in _LABELME_BOXES + _LABELME_OUTLINES:
            log.note(NO_SHAPE, annotation.file, f"shape {place}")
        else:  # Polygons with one label and one group are the pieces of one object.
            is_piece = _kind(shape) == "polygon" and shape.get("group_id") not in (None, "null", "")
            objects[repr((shape.get("label"), shape["group_id"])) if is_piece else place].append((place, shape))
    for pieces in objects.values():
        place, shape = pieces[0]
        try:
            _add_shape(shape, [value for _, piece in pieces for value in _points(piece)], place, annotation)
            annotation.mark_difficult(shape.get("difficult"), log)
        except BadLabel as error:
            log.problem(annotation.file, str(error), f"shape {place}")


def _kind(shape: dict[str, Any]) -> str:
    return shape.get("shape_type") or "polygon"  # The first releases knew no other.


def _points(shape: dict[str, Any]) -> list[float]:
    points = shape.get("points")
    if not isinstance(points, list) or len(points) < 2 or any(not isinstance(p, list) or len(p) != 2 for p in points):
        raise BadLabel('"points" must list two or more pairs of x and y')
    return [number(value) for point in points for value in point]


def _add_shape(shape: dict[str, Any], points_xy: list[float], place: int, annotation: Annotation) -> None:
    if not isinstance(shape.get("label"), str | int):
        raise BadLabel('a shape needs a "label"')
    name = str(shape["label"]).strip()
    if _kind(shape) in _LABELME_OUTLINES:
        annotation.add_outline(place, name, points_xy)
    elif _kind(shape) == "circle":
        (x, y), radius = points_xy[:2], math.dist(points_xy[:2], points_xy[2:4])
        annotation.add(place, name, (x - radius, y - radius, x + radius, y + radius))
    else:
        annotation.add(place, name, enclosing_box(points_xy))  # It may have been dragged from any corner.


PARSERS: dict[str, Parser] = {
    "Pascal VOC": markup.parse_voc,
    "HRSC XML": markup.parse_hrsc,
    "NWPU text": rows.parse_nwpu,
    "DOTA text": rows.parse_dota,
    "RSOD text": rows.parse_rsod,
    "VisDrone text": rows.parse_visdrone,
    "labelme": parse_labelme,
}
