"""Parse XML files that hold one image's labels: Pascal VOC's with its rotated variants, and HRSC2016's."""

import math
import re
from collections.abc import Iterable, Iterator

from lxml import etree
from lxml.etree import _Element as Element

from rsrepro.datasets.annotation import NO_SHAPE, Annotation, number, parse_size
from rsrepro.datasets.files import BadLabel, label_text
from rsrepro.datasets.geometry import box_corners, box_from_centre

RSDD = "files of RSDD-SAR, read by its convention that the long side lies along the angle"
NO_NAME = 'objects named "*", dropped'

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_DIOR_CORNERS = [f"{axis}_{at}" for at in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"]
_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)


def parse_voc(content: bytes, annotation: Annotation) -> None:
    """Add the objects of a Pascal VOC file, or of a variant with rotated boxes. docs/datasets.md lists them."""
    root = parse_xml(content, "annotation")
    annotation.stated_size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
    is_rsdd = root.find("polarization") is not None and root.find("object/robndbox/cx") is not None
    if is_rsdd:
        annotation.note(RSDD, place="")
    for element in _objects(root, "object"):
        with annotation.at(element.sourceline):
            _add_voc_object(element, annotation, is_rsdd)


def parse_hrsc(content: bytes, annotation: Annotation) -> None:
    """Add the ships of an HRSC2016 file, which states a horizontal and a rotated box for each."""
    root = parse_xml(content, "HRSC_Image")
    annotation.stated_size = parse_size(root.findtext("Img_SizeWidth"), root.findtext("Img_SizeHeight"))
    for element in _objects(root, "HRSC_Object"):
        with annotation.at(element.sourceline):
            if annotation.oriented:
                tags = [f"mbox_{tag}" for tag in ("cx", "cy", "w", "h", "ang")]
                annotation.add_outline("ship", _centred_corners(*_numbers(element, tags)))
            else:
                annotation.add("ship", _numbers(element, [f"box_{tag}" for tag in _CORNERS]))
            annotation.mark_difficult(element.findtext("difficult"))
    annotation.annotated = bool(annotation.names) or root.findtext("Annotated", "").strip() != "0"


def parse_xml(content: bytes, root_tag: str) -> Element:
    """Return a label file's root, or raise a `BadLabel`."""
    try:
        try:
            root = etree.fromstring(content, _PARSER)
        except etree.XMLSyntaxError:  # Tools write paths in an undeclared local encoding, or a blank first line.
            root = etree.fromstring(re.sub(r"<\?xml[^>]*>", "", label_text(content), count=1), _PARSER)
    except etree.XMLSyntaxError as error:
        raise BadLabel(f"is not well-formed XML ({error.msg.partition(', line')[0]})", error.lineno) from error
    if (definitions := root.getroottree().docinfo.internalDTD) is not None and definitions.entities():
        raise BadLabel("declares XML entities, which labels may not")
    if root.tag != root_tag:
        raise BadLabel(f"begins with <{root.tag}>, where the labels beside it have <{root_tag}>")
    return root


def _objects(root: Element, tag: str) -> Iterator[Element]:
    """Find the objects in any case and namespace, so that none is passed over."""
    return root.iter(*(f"{{*}}{spelling}" for spelling in {tag, tag.lower(), tag.title(), tag.upper()}))


def _add_voc_object(element: Element, annotation: Annotation, is_rsdd: bool) -> None:
    name, boxes = element.findtext("name", "").strip(), list(element.iterchildren("bndbox"))
    rotated = list(element.iterchildren("robndbox", "rotated_bndbox"))
    if not rotated and (annotation.oriented or not boxes):
        rotated = element.findall("polygon[x1]")
    # DroneVehicle has a few points, and an object named "*".
    if not boxes + rotated and element.find("point") is not None:
        return annotation.note(NO_SHAPE)
    if name == "*":
        return annotation.note(NO_NAME)
    if len(boxes) > 1 or len(rotated) > 1 or not boxes + rotated:
        raise BadLabel(f"an object needs one <bndbox>, <robndbox> or <polygon>, and this has {len(boxes + rotated)}")
    if rotated and (annotation.oriented or not boxes):
        annotation.add_outline(name, _rotated_corners(rotated[0], is_rsdd))
    else:
        attributes = element.find("attributes")  # CVAT states the unrotated box, and its rotation here.
        degrees = None if attributes is None else attributes.findtext("attribute[name='rotation']/value")
        annotation.add(name, _numbers(boxes[0], _CORNERS), math.radians(number(degrees or 0, "rotation")))
    return annotation.mark_difficult(element.findtext("difficult"))


def _rotated_corners(box: Element, is_rsdd: bool) -> list[float]:
    """Read numbered corners, DIOR's named ones, or else a centre, a size and an angle."""
    tags = [str(child.tag) for child in box]
    if box.tag != "robndbox":
        count = sum(bool(re.fullmatch(r"x\d+", tag)) for tag in tags) if box.tag == "polygon" else 4
        return _numbers(box, [f"{axis}{index + 1}" for index in range(count) for axis in "xy"])
    if "cx" not in tags:
        return _numbers(box, _DIOR_CORNERS)
    cx, cy, width, height, angle = _numbers(box, ("cx", "cy", "w", "h", "angle"))
    if is_rsdd:
        width, height = max(width, height), min(width, height)
    elif tags == ["cx", "cy", "h", "w", "angle"] and height > width:
        raise BadLabel(
            "has <h> before <w>, as in RSDD-SAR, whose convention lays <h> along the angle. If this is such a file, "
            "restore its <polarization>. If <w> lies along the angle, as in roLabelImg, put it first"
        )
    return _centred_corners(cx, cy, width, height, angle)


def _centred_corners(cx: float, cy: float, width: float, height: float, angle: float) -> list[float]:
    """Turn a box as roLabelImg and HRSC2016 do: by radians, clockwise on screen."""
    if abs(angle) > 2 * math.pi + 0.01:
        raise BadLabel(f"the angle is {angle:g}, and this format takes radians, not degrees")
    return box_corners(box_from_centre(cx, cy, width, height), angle)


def _numbers(element: Element, tags: Iterable[str]) -> list[float]:
    texts = {child.tag: child.text or "" for child in reversed(element)}  # Much faster than a search for each.
    return [number(texts.get(tag), tag) for tag in tags]
