"""Parse label files in JSON: COCO's, which describe many images each, and labelme's, which describe one."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from rsrepro.datasets.annotation import NO_SHAPE, Annotation, is_set, number, parse_size, quoted
from rsrepro.datasets.files import MAX_COCO_BYTES, NOT_UTF8, BadLabel, decoded
from rsrepro.datasets.formats.pairing import UNLABELLED, ImageFinder, LabelSet, ReadContext
from rsrepro.datasets.geometry import box_from_centre, enclosing_box
from rsrepro.datasets.parts import part_named_in

CROWD = "crowd regions, which are not trained on and where strict scoring excuses detections"
IGNORED = "objects marked ignore, which are trained on and which strict scoring ignores"
NO_CLASS = "shapes labelled __ignore__ or _background_, dropped"

_LABELME_BOXES = ("rectangle", "mask", "circle")  # A mask's points are the corners of its box.
_LABELME_OUTLINES = ("polygon", "rotation", "oriented_rectangle")

JsonObject = dict[str, Any]
Value = TypeVar("Value")


def read_coco(files: Sequence[Path], context: ReadContext) -> LabelSet:
    """Read COCO files, and merge their categories by name."""
    log, finder = context.log, ImageFinder(context)
    left_out = finder.unlisted()
    annotations: list[Annotation] = []
    classes: list[str] = []
    for file in files:
        with log.catching(file):
            document = _parse(log.read_bytes(file, MAX_COCO_BYTES), '"images", "annotations" and "categories"')
            objects = _entries(document, "annotations")
            log.named_parts.add(part_named_in(file.stem))
            # Captions, and lists of unlabelled test images, whose images must not pass for empty ones.
            if all("caption" in entry for entry in objects):
                for entry in _entries(document, "images"):
                    left_out |= dict.fromkeys(finder.find(file, str(entry.get("file_name"))), UNLABELLED)
                continue
            categories, images = _categories(document, objects), _images(document, file, finder)
            classes += categories.values()
            annotations += [annotation for copies in images.values() for annotation in copies]
            for position, entry in enumerate(objects, 1):
                with log.catching(file, f"annotation {position}"):
                    copies, name = _look_up(images, entry, "image"), _look_up(categories, entry, "category")
                    for annotation in copies:
                        annotation.unit, annotation.position = "annotation", position
                        _add_coco_object(entry, name, annotation)
    return LabelSet(annotations, tuple(classes), left_out)


def parse_labelme(content: bytes, annotation: Annotation) -> None:
    """Add the shapes of a file that labelme or X-AnyLabeling wrote."""
    document = _parse(decoded(content), '"shapes"')  # Its "imagePath", which we do not use, may be in a local encoding.
    if "shapes" not in document:
        raise BadLabel('needs a list of "shapes", as labelme writes it')
    annotation.unit = "shape"
    annotation.stated_size = parse_size(document.get("imageWidth"), document.get("imageHeight"))
    objects: dict[object, list[tuple[int, JsonObject]]] = defaultdict(list)
    for position, shape in enumerate(_entries(document, "shapes"), 1):
        # Polygons with one label and one group are the pieces of one object.
        is_piece = _kind(shape) == "polygon" and shape.get("group_id") not in (None, "null", "")
        objects[repr((shape.get("label"), shape["group_id"])) if is_piece else position].append((position, shape))
    for pieces in objects.values():
        with annotation.at(pieces[0][0]):
            _add_labelme_object([shape for _, shape in pieces], annotation)


def _parse(content: str | bytes, keys: str) -> JsonObject:
    try:
        document = json.loads(content)
    except UnicodeDecodeError as error:
        raise BadLabel(NOT_UTF8) from error
    except json.JSONDecodeError as error:
        raise BadLabel(f"is not valid JSON ({error.msg})", error.lineno) from error
    except (ValueError, RecursionError) as error:
        raise BadLabel(f"is not valid JSON ({error})") from error
    if not isinstance(document, dict):
        raise BadLabel(f"must be a JSON object with {keys}")
    return document


def _entries(document: JsonObject, key: str) -> list[JsonObject]:
    entries = document.get(key, [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadLabel(f'"{key}" must be a list of objects')
    return entries


def _id(entry: JsonObject, key: str) -> str:
    """Return an id as text, because converters write the same one as 7, 7.0 and "7"."""
    value = entry.get(key)
    if not isinstance(value, str | int | float):
        raise BadLabel(f'an entry has no "{key}"')
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _look_up(by_id: Mapping[str, Value], entry: JsonObject, kind: str) -> Value:
    """Return the image or the category that an annotation refers to."""
    if (key := _id(entry, f"{kind}_id")) not in by_id:
        raise BadLabel(f"no {kind} has the id {quoted(key)}")
    return by_id[key]


def _by_id(document: JsonObject, key: str) -> dict[str, JsonObject]:
    entries: dict[str, JsonObject] = {}
    for entry in _entries(document, key):
        if entries.setdefault(_id(entry, "id"), entry) != entry:
            raise BadLabel(f'two of its "{key}" have the id {quoted(_id(entry, "id"))}')
    return entries


def _categories(document: JsonObject, objects: list[JsonObject]) -> dict[str, str]:
    """Return names by id, in the ids' order. Ids may start anywhere and have gaps, and differ between files."""
    entries = _by_id(document, "categories")
    if not entries or not all(isinstance(entry.get("name"), str | int) for entry in entries.values()):
        raise BadLabel('needs "categories", each with an "id" and a "name"')
    used = set()
    for entry in objects:
        with suppress(BadLabel):
            used.add(_id(entry, "category_id"))
    # Exporters list a heading or the background as if it were a class.
    headings = {"background", "__background__", "_background_"} | {
        entry["supercategory"]
        for entry in entries.values()
        if isinstance(entry.get("supercategory"), str) and entry["supercategory"] != entry["name"]
    }
    return {
        key: str(entries[key]["name"])
        for key in sorted(entries, key=lambda key: (len(key), key))
        if key in used or entries[key]["name"] not in headings
    }


def _images(document: JsonObject, file: Path, finder: ImageFinder) -> dict[str, list[Annotation]]:
    """Start, for each id, an annotation of every image that fits it."""
    part = part_named_in(file.stem)
    images: dict[str, list[Annotation]] = {}
    for key, entry in _by_id(document, "images").items():
        if not isinstance(entry.get("file_name"), str):
            raise BadLabel(f'the image with id {quoted(key)} has no "file_name"')
        size = entry.get("width"), entry.get("height")
        images[key] = finder.annotations(file, entry["file_name"], size, len(images), part)
    return images


def _add_coco_object(entry: JsonObject, name: str, annotation: Annotation) -> None:
    if not isinstance(entry.get("bbox"), list) or len(entry["bbox"]) != 4:
        raise BadLabel('"bbox" must be [x, y, width, height]')
    x, y, width, height = map(number, entry["bbox"])
    box = x, y, x + width, y + height
    if is_set(entry.get("iscrowd")):
        annotation.regions.append(("crowd", name, box))
        annotation.note(CROWD)
        return
    attributes = entry.get("attributes")  # CVAT states the unrotated box, and its rotation here.
    degrees = number(attributes.get("rotation") or 0, "rotation") if isinstance(attributes, dict) else 0
    if annotation.oriented and not degrees and (points := _polygon_points(entry.get("segmentation"))):
        annotation.add_outline(name, points)
    else:
        annotation.add(name, box, math.radians(degrees))
    if is_set(entry.get("ignore")):
        annotation.ignored.add(len(annotation.names) - 1)
        annotation.note(IGNORED)


def _polygon_points(segmentation: object) -> list[float]:
    """Join the points of an object's polygons. A run-length mask gives none."""
    if not isinstance(segmentation, list):
        return []
    return [number(value) for part in segmentation for value in (part if isinstance(part, list) else [part])]


def _add_labelme_object(pieces: list[JsonObject], annotation: Annotation) -> None:
    label, kind = pieces[0].get("label"), _kind(pieces[0])
    if label in ("__ignore__", "_background_"):
        annotation.note(NO_CLASS)
    elif kind not in _LABELME_BOXES + _LABELME_OUTLINES:
        annotation.note(NO_SHAPE)
    elif not isinstance(label, str | int):
        raise BadLabel('a shape needs a "label"')
    else:
        name, points_xy = str(label).strip(), [value for piece in pieces for value in _points(piece)]
        if kind in _LABELME_OUTLINES:
            annotation.add_outline(name, points_xy)
        elif kind == "circle":
            diameter = 2 * math.dist(points_xy[:2], points_xy[2:4])
            annotation.add(name, box_from_centre(points_xy[0], points_xy[1], diameter, diameter))
        else:
            annotation.add(name, enclosing_box(points_xy))  # It may have been dragged from any corner.
        annotation.mark_difficult(pieces[0].get("difficult"))


def _kind(shape: JsonObject) -> str:
    return str(shape.get("shape_type") or "polygon").strip().lower()  # The first releases knew no other.


def _points(shape: JsonObject) -> list[float]:
    points = shape.get("points")
    if not isinstance(points, list) or len(points) < 2 or any(not isinstance(p, list) or len(p) != 2 for p in points):
        raise BadLabel('"points" must list two or more pairs of x and y')
    return [number(value) for point in points for value in point]
