"""Parse label files with one object a line: NWPU's, DOTA's, RSOD's and VisDrone's."""

import re
from collections.abc import Sequence

from rsrepro.datasets.annotation import Annotation, number, quoted
from rsrepro.datasets.files import BadLabel, label_text, rows_of
from rsrepro.datasets.known import NWPU, VISDRONE

IGNORED_REGION = "ignored regions, where strict scoring counts neither objects nor detections"
OTHERS = 'objects of VisDrone\'s category "others", dropped as its toolkit drops them'

_NWPU_ROW = re.compile(r"\(([^(),]*),([^(),]*)\)\s*,\s*\(([^(),]*),([^(),]*)\)\s*,([^(),]*)")
_DOTA_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
_VISDRONE_COLUMNS = "left,top,width,height,score,category,truncation,occlusion"


def parse_nwpu(content: bytes, annotation: Annotation) -> None:
    """Add rows of `(x1,y1),(x2,y2),class`, where classes count from 1."""
    text = label_text(content)
    if not text.strip() and "positive" in annotation.image.parent.name.lower():
        raise BadLabel("is empty, but every positive image has objects")
    for line, row in rows_of(text):
        with annotation.at(line):
            if not (match := _NWPU_ROW.fullmatch(row)):
                raise BadLabel(f"expected (x1,y1),(x2,y2),class and found {quoted(row)}")
            *corners, label = match.groups()
            annotation.add(class_name(label, NWPU.classes, first=1), [number(value) for value in corners])


def parse_dota(content: bytes, annotation: Annotation) -> None:
    """Add rows of `x1 y1 ... x4 y4 class difficult`, and skip the header."""
    for line, row in rows_of(label_text(content)):
        if _DOTA_HEADER.match(row):
            continue
        with annotation.at(line):
            fields = row.split()
            name = fields[8:]
            difficult = name.pop() if name and re.fullmatch(r"\d(\.0*)?", name[-1]) else None
            if not name:
                raise BadLabel(f"expected eight coordinates, a class and a difficulty, and found {quoted(row)}")
            annotation.add_outline(" ".join(name), [number(value) for value in fields[:8]])
            annotation.mark_difficult(difficult)


def parse_rsod(content: bytes, annotation: Annotation) -> None:
    """Add rows of `image class x1 y1 x2 y2`."""
    for line, row in rows_of(label_text(content)):
        with annotation.at(line):
            if len(fields := row.split()) < 6:
                raise BadLabel(f"expected image, class, x1, y1, x2, y2 and found {quoted(row)}")
            annotation.add(" ".join(fields[1:-4]), [number(value) for value in fields[-4:]])


def parse_visdrone(content: bytes, annotation: Annotation) -> None:
    """Add rows of `left,top,width,height,score,category,truncation,occlusion`."""
    for line, row in rows_of(label_text(content)):
        with annotation.at(line):
            if len(fields := row.rstrip(", \t").split(",")) != 8:
                raise BadLabel(f"expected {_VISDRONE_COLUMNS} and found {quoted(row)}")
            left, top, width, height, score = (number(value) for value in fields[:5])
            name = class_name(fields[5], ("ignored", *VISDRONE.classes, "others"), first=0)
            box = left, top, left + width, top + height
            if score not in (0, 1):
                raise BadLabel(f"the score is {score:g}; labels have 0 or 1, so this is a file of detections")
            if name == "others":
                annotation.note(OTHERS)
            elif name == "ignored" or not score:
                # The toolkit matches an object of score 0 as COCO does a crowd.
                annotation.regions.append(("visdrone", None, box) if name == "ignored" else ("crowd", name, box))
                annotation.note(IGNORED_REGION)
            else:
                annotation.add(name, box)


def class_name(label: str, classes: Sequence[str], first: int) -> str:
    """Look up a class by its number, where the numbers count from `first`."""
    index = number(label, "the class") - first
    if not (index.is_integer() and 0 <= index < len(classes)):
        raise BadLabel(f"unknown class {label.strip()}; the classes are {first} to {first + len(classes) - 1}")
    return classes[int(index)]
