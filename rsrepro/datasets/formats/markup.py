"""Parse label files in XML: Pascal VOC's with its rotated variants, HRSC2016's and CVAT's."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

from rsrepro.datasets.formats.annotation import (
    NO_SHAPE,
    Annotation,
    BadLabel,
    ImageFinder,
    LabelSet,
    ReadContext,
    number,
    parse_size,
)
from rsrepro.datasets.geometry import box_corners
from rsrepro.datasets.parts import part_named_in
from rsrepro.datasets.validation import MAX_COCO_BYTES, ValidationLog

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_DIOR_CORNERS = [f"{axis}_{at}" for at in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"]
_SSDD_CORNERS = [f"{axis}{index}" for index in range(1, 5) for axis in "xy"]


class NotAnnotated(Exception):
    """The file says that nobody labelled its image, which is therefore not known to be empty."""


def parse_voc(text: str, annotation: Annotation, log: ValidationLog) -> None:
    """Add the objects of a Pascal VOC file, or of its variants for DIOR-R, SSDD and roLabelImg."""

    def parse_object(line: int, element: Element) -> None:
        name, boxes = element.findtext("name", "").strip(), element.findall("bndbox")
        rotated = element.findall("robndbox") + element.findall("rotated_bndbox")
        if len(boxes) > 1 or len(rotated) > 1 or not boxes + rotated:
            raise BadLabel(f"an object needs one <bndbox> or <robndbox>, and this has {len(boxes + rotated)}")
        if rotated and (annotation.oriented or not boxes):
            annotation.add_outline(line, name, _rotated_corners(rotated[0]))
        else:
            attributes = element.find("attributes")  # CVAT states the unrotated box, and its rotation here.
            degrees = None if attributes is None else attributes.findtext("attribute[name='rotation']/value")
            angle = math.radians(number(degrees, "rotation")) if degrees else 0
            annotation.add(line, name, _numbers(boxes[0], _CORNERS), angle)
        annotation.mark_difficult(element.findtext("difficult"), log)

    root = _each_object(text, "annotation", "object", annotation, log, parse_object)
    if root is not None and (size := root.find("size")) is not None:
        annotation.stated_size = parse_size(size.findtext("width"), size.findtext("height"))


def parse_hrsc(text: str, annotation: Annotation, log: ValidationLog) -> None:
    """Add the ships of an HRSC2016 file, which states a horizontal and a rotated box for each."""

    def parse_object(line: int, element: Element) -> None:
        if annotation.oriented:
            tags = [f"mbox_{tag}" for tag in ("cx", "cy", "w", "h", "ang")]
            annotation.add_outline(line, "ship", _centred_corners(*_numbers(element, tags)))
        else:
            annotation.add(line, "ship", _numbers(element, [f"box_{tag}" for tag in _CORNERS]))
        annotation.mark_difficult(element.findtext("difficult"), log)

    root = _each_object(text, "HRSC_Image", "HRSC_Object", annotation, log, parse_object)
    if root is not None:
        if not annotation.names and root.findtext("Annotated", "").strip() == "0":
            raise NotAnnotated
        annotation.stated_size = parse_size(root.findtext("Img_SizeWidth"), root.findtext("Img_SizeHeight"))


def read_cvat(files: Sequence[Path], context: ReadContext) -> LabelSet:
    """Read the format "CVAT for images", in which one file describes many images."""
    log, finder, annotations, classes = context.log, ImageFinder(context), [], []
    for file in files:
        text = log.read_text(file, MAX_COCO_BYTES)
        if text is None or (root := _parse(text, "annotations", file, log)) is None:
            continue
        if root.find("track") is not None:
            log.problem(file, 'holds tracks; export it as "CVAT for images"')
        classes += [name.text.strip() for name in root.iterfind("meta/*/labels/label/name") if name.text]
        for entry, image in enumerate(root.iterfind("image")):
            size = image.get("width"), image.get("height")
            for annotation in finder.annotations(file, image.get("name", ""), size, entry, "shape"):
                annotation.part = part_named_in(image.get("subset", ""))
                annotations.append(annotation)
                for place, shape in enumerate(image, 1):
                    where = f"{annotation.image.name}, shape {place}"
                    try:
                        if not _add_cvat_shape(shape, place, annotation):
                            log.note(NO_SHAPE, file, where)
                    except BadLabel as error:
                        log.problem(file, str(error), where)
    used = {name for annotation in annotations for name in annotation.names}  # Others may name tags or points.
    return LabelSet(annotations, (*(name for name in classes if name in used), *sorted(used)), finder.unlisted())


def _add_cvat_shape(shape: Element, place: int, annotation: Annotation) -> bool:
    """Add a box or a polygon. Return False for any other shape."""
    name = shape.get("label", "").strip()
    if shape.tag == "box":
        box = [number(shape.get(key), key) for key in ("xtl", "ytl", "xbr", "ybr")]
        annotation.add(place, name, box, math.radians(number(shape.get("rotation", 0), "rotation")))
    elif shape.tag == "polygon":
        annotation.add_outline(place, name, [number(value) for value in re.split("[,;]", shape.get("points", ""))])
    return shape.tag in ("box", "polygon")


def _rotated_corners(box: Element) -> list[float]:
    """Read DIOR's or SSDD's corners, or else roLabelImg's centre, size and angle."""
    if box.tag == "rotated_bndbox":
        return _numbers(box, _SSDD_CORNERS)
    if box.find("cx") is None:
        return _numbers(box, _DIOR_CORNERS)
    return _centred_corners(*_numbers(box, ("cx", "cy", "w", "h", "angle")))


def _centred_corners(cx: float, cy: float, width: float, height: float, angle: float) -> list[float]:
    """Turn a box as roLabelImg and HRSC2016 do: by radians, clockwise on screen."""
    if abs(angle) > 2 * math.pi + 0.01:
        raise BadLabel(f"the angle is {angle:g}, and this format takes radians, not degrees")
    return box_corners((cx - width / 2, cy - height / 2, cx + width / 2, cy + height / 2), angle)


def _numbers(element: Element, tags: Iterable[str]) -> list[float]:
    return [number(element.findtext(tag), tag) for tag in tags]


def _parse(text: str, root_tag: str, file: Path, log: ValidationLog) -> Element | None:
    if "<!ENTITY" in text:
        log.problem(file, "declares XML entities, which labels may not")
        return None
    content = text.lstrip()  # A blank line before the declaration is against the standard, and harmless.
    blank_lines = text.count("\n", 0, len(text) - len(content))
    try:
        root = ElementTree.fromstring(content)
    except ElementTree.ParseError as error:
        cause = f"is not well-formed XML ({expat.ErrorString(error.code)})"
        log.problem(file, cause, f"line {error.position[0] + blank_lines}")
        return None
    if root.tag != root_tag:
        log.problem(file, f"begins with <{root.tag}>, where the labels beside it have <{root_tag}>")
        return None
    return root


def _each_object(
    text: str,
    root_tag: str,
    object_tag: str,
    annotation: Annotation,
    log: ValidationLog,
    parse_object: Callable[[int, Element], None],
) -> Element | None:
    """Parse every object and return the root, or None if the whole file is at fault."""
    assert annotation.file
    if (root := _parse(text, root_tag, annotation.file, log)) is None:
        return None
    lines = _lines_of(object_tag, text)
    for element in root.iter(object_tag):
        line = next(lines)
        try:
            parse_object(line, element)
        except BadLabel as error:
            log.problem(annotation.file, str(error), f"line {line}")
    if next(lines, None) is not None:
        log.problem(annotation.file, f"has an <{object_tag}> in another spelling or namespace")
    return root


def _lines_of(tag: str, text: str) -> Iterator[int]:
    """Yield the line on which each such element opens, which ElementTree does not keep."""
    line, position = 1, 0
    for match in re.finditer(rf"(?s)<(?:!--.*?-->|!\[CDATA\[.*?\]\]>|\?.*?\?>|((?i:{tag}))[\s/>])", text):
        if match[1]:
            line += text.count("\n", position, match.start())
            position = match.start()
            yield line
