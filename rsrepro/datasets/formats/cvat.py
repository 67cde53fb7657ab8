"""Read the format "CVAT for images", in which one XML file describes many images."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rsrepro.datasets.annotation import NO_SHAPE, Annotation, number
from rsrepro.datasets.files import MAX_COCO_BYTES, BadLabel
from rsrepro.datasets.formats.pairing import ImageFinder, LabelSet, ReadContext
from rsrepro.datasets.formats.xml_labels import Element, parse_xml
from rsrepro.datasets.geometry import box_from_centre
from rsrepro.datasets.parts import part_named_in


def read_cvat(files: Sequence[Path], context: ReadContext) -> LabelSet:
    """Read the boxes, polygons, masks and ellipses of these files."""
    log, finder, annotations, classes = context.log, ImageFinder(context), [], []
    for file in files:
        with log.catching(file):
            root = parse_xml(log.read_bytes(file, MAX_COCO_BYTES), "annotations")
            if root.find("track") is not None:
                raise BadLabel('holds tracks; export it as "CVAT for images"')
            classes += [name.text.strip() for name in root.iterfind("meta/*/labels/label/name") if name.text]
            for entry, image in enumerate(root.iterfind("image")):
                size, part = (image.get("width"), image.get("height")), part_named_in(image.get("subset", ""))
                for annotation in finder.annotations(file, image.get("name", ""), size, entry, part):
                    annotation.unit = f"{annotation.image.name}, shape"
                    for position, shape in enumerate(image, 1):
                        with annotation.at(position):
                            _add_shape(shape, annotation)
                    annotations.append(annotation)
    used = {name for annotation in annotations for name in annotation.names}  # Others may name tags or points.
    return LabelSet(annotations, (*(name for name in classes if name in used), *sorted(used)), finder.unlisted())


def _add_shape(shape: Element, annotation: Annotation) -> None:
    def numbers(*keys: str) -> list[float]:
        return [number(shape.get(key), key) for key in keys]

    name, angle = shape.get("label", "").strip(), math.radians(number(shape.get("rotation", 0), "rotation"))
    match shape.tag:
        case "box":
            annotation.add(name, numbers("xtl", "ytl", "xbr", "ybr"), angle)
        case "polygon":
            annotation.add_outline(name, [number(value) for value in re.split("[,;]", shape.get("points", ""))])
        case "mask":
            left, top, width, height = numbers("left", "top", "width", "height")
            if annotation.oriented:
                points = _mask_points(shape.get("rle", ""), int(width), int(height)) + np.array([left, top])
                annotation.add_outline(name, points.ravel().tolist())
            else:
                annotation.add(name, (left, top, left + width, top + height))
        case "ellipse":
            cx, cy, rx, ry = numbers("cx", "cy", "rx", "ry")
            if not annotation.oriented:  # The box around the ellipse is tighter than that around its rectangle.
                cos, sin = math.cos(angle), math.sin(angle)
                rx, ry, angle = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos), 0
            annotation.add(name, box_from_centre(cx, cy, 2 * rx, 2 * ry), angle)
        case _:
            annotation.note(NO_SHAPE)


def _mask_points(rle: str, width: int, height: int) -> np.ndarray:
    """Return (n, 2) points whose hull is the mask's. Runs go row by row, and the first is of background."""
    runs = np.array([number(run, "a run of rle") for run in rle.split(",")], np.int64)
    if min(runs.min(), width - 1, height - 1) < 0 or runs.sum() != width * height or not runs[1::2].any():
        raise BadLabel(f"the rle does not describe a mask of {width} x {height} px")
    ends = runs.cumsum()
    (top, left), (bottom, right) = (np.divmod(at[1::2][runs[1::2] > 0], width) for at in (ends - runs, ends - 1))
    # A run that wraps also reaches the right edge on its first rows, and the left edge on its last.
    wraps = top < bottom
    first, last, edge = top[wraps], bottom[wraps], np.full(wraps.sum(), width - 1)
    x = np.concatenate([left, right, edge, edge, 0 * edge, 0 * edge])
    y = np.concatenate([top, bottom, first, last - 1, first + 1, last])
    return (np.column_stack([x, y])[:, None] + [(0, 0), (1, 0), (1, 1), (0, 1)]).reshape(-1, 2)
