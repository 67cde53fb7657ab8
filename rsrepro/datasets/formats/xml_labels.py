"""Parse label files in XML: Pascal VOC's with its rotated variants, HRSC2016's and CVAT's."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

from rsrepro.datasets.annotation import NO_SHAPE, Annotation, number, parse_size
from rsrepro.datasets.files import MAX_COCO_BYTES, BadLabel
from rsrepro.datasets.formats.pairing import ImageFinder, LabelSet, ReadContext
from rsrepro.datasets.geometry import box_corners, box_from_centre
from rsrepro.datasets.parts import part_named_in

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_DIOR_CORNERS = [f"{axis}_{at}" for at in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"]
_SSDD_CORNERS = [f"{axis}{index}" for index in range(1, 5) for axis in "xy"]


def parse_voc(text: str, annotation: Annotation) -> None:
    """Add the objects of a Pascal VOC file, or of its variants for DIOR-R, SSDD and roLabelImg."""
    root = _parse(text, "annotation")
    annotation.stated_size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
    for line, element in _numbered(root, "object", text):
        with annotation.at(line):
            name, boxes = element.findtext("name", "").strip(), element.findall("bndbox")
            rotated = element.findall("robndbox") + element.findall("rotated_bndbox")
            if len(boxes) > 1 or len(rotated) > 1 or not boxes + rotated:
                raise BadLabel(f"an object needs one <bndbox> or <robndbox>, and this has {len(boxes + rotated)}")
            if rotated and (annotation.oriented or not boxes):
                annotation.add_outline(name, _rotated_corners(rotated[0]))
            else:
                attributes = element.find("attributes")  # CVAT states the unrotated box, and its rotation here.
                degrees = None if attributes is None else attributes.findtext("attribute[name='rotation']/value")
                annotation.add(name, _numbers(boxes[0], _CORNERS), math.radians(number(degrees or 0, "rotation")))
            annotation.mark_difficult(element.findtext("difficult"))


def parse_hrsc(text: str, annotation: Annotation) -> None:
    """Add the ships of an HRSC2016 file, which states a horizontal and a rotated box for each."""
    root = _parse(text, "HRSC_Image")
    annotation.stated_size = parse_size(root.findtext("Img_SizeWidth"), root.findtext("Img_SizeHeight"))
    for line, element in _numbered(root, "HRSC_Object", text):
        with annotation.at(line):
            if annotation.oriented:
                tags = [f"mbox_{tag}" for tag in ("cx", "cy", "w", "h", "ang")]
                annotation.add_outline("ship", _centred_corners(*_numbers(element, tags)))
            else:
                annotation.add("ship", _numbers(element, [f"box_{tag}" for tag in _CORNERS]))
            annotation.mark_difficult(element.findtext("difficult"))
    annotation.annotated = bool(annotation.names) or root.findtext("Annotated", "").strip() != "0"


def read_cvat(files: Sequence[Path], context: ReadContext) -> LabelSet:
    """Read the format "CVAT for images", in which one file describes many images."""
    log, finder, annotations, classes = context.log, ImageFinder(context), [], []
    for file in files:
        with log.catching(file):
            root = _parse(log.read_text(file, MAX_COCO_BYTES), "annotations")
            if root.find("track") is not None:
                raise BadLabel('holds tracks; export it as "CVAT for images"')
            classes += [name.text.strip() for name in root.iterfind("meta/*/labels/label/name") if name.text]
            for entry, image in enumerate(root.iterfind("image")):
                size, part = (image.get("width"), image.get("height")), part_named_in(image.get("subset", ""))
                for annotation in finder.annotations(file, image.get("name", ""), size, entry, part):
                    _add_cvat_shapes(image, annotation)
                    annotations.append(annotation)
    used = {name for annotation in annotations for name in annotation.names}  # Others may name tags or points.
    return LabelSet(annotations, (*(name for name in classes if name in used), *sorted(used)), finder.unlisted())


def _add_cvat_shapes(image: Element, annotation: Annotation) -> None:
    annotation.unit = f"{annotation.image.name}, shape"
    for position, shape in enumerate(image, 1):
        with annotation.at(position):
            name = shape.get("label", "").strip()
            if shape.tag == "box":
                box = [number(shape.get(key), key) for key in ("xtl", "ytl", "xbr", "ybr")]
                annotation.add(name, box, math.radians(number(shape.get("rotation", 0), "rotation")))
            elif shape.tag == "polygon":
                annotation.add_outline(name, [number(value) for value in re.split("[,;]", shape.get("points", ""))])
            else:
                annotation.note(NO_SHAPE)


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
    return box_corners(box_from_centre(cx, cy, width, height), angle)


def _numbers(element: Element, tags: Iterable[str]) -> list[float]:
    return [number(element.findtext(tag), tag) for tag in tags]


def _parse(text: str, root_tag: str) -> Element:
    if "<!ENTITY" in text:
        raise BadLabel("declares XML entities, which labels may not")
    content = text.lstrip()  # A blank line before the declaration is against the standard, and harmless.
    try:
        root = ElementTree.fromstring(content)
    except ElementTree.ParseError as error:
        line = error.position[0] + text.count("\n", 0, len(text) - len(content))
        raise BadLabel(f"is not well-formed XML ({expat.ErrorString(error.code)})", line) from error
    if root.tag != root_tag:
        raise BadLabel(f"begins with <{root.tag}>, where the labels beside it have <{root_tag}>")
    return root


def _numbered(root: Element, tag: str, text: str) -> Iterator[tuple[int, Element]]:
    """Give each element of this tag the line on which it opens, which ElementTree does not keep."""
    lines, line, position = [], 1, 0
    for match in re.finditer(rf"(?s)<(?:!--.*?-->|!\[CDATA\[.*?\]\]>|\?.*?\?>|((?i:{tag}))[\s/>])", text):
        if match[1]:  # The other matches are comments and the like, in which a tag means nothing.
            line += text.count("\n", position, match.start())
            position = match.start()
            lines.append(line)
    elements = list(root.iter(tag))
    if len(elements) != len(lines):
        raise BadLabel(f"has an <{tag}> in another spelling or namespace")
    return zip(lines, elements, strict=True)
