"""Tell a label file's format from its content."""

import json
import mmap
import os
import re
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

from lxml import etree

from rsrepro.datasets.files import MAX_COCO_BYTES, Tree, decoded, rows_of

ORIENTED_VOC = "oriented VOC"
PER_IMAGE_SUFFIXES = (".xml", ".txt", ".json")

_TEXT_SIGNATURES = {
    "NWPU text": r"\A\s*\([-+\d.e\s]+,[-+\d.e\s]+\)\s*,\s*\(",
    "DOTA text": r"(?m)^(imagesource:|gsd:|[ \t]*([-+\d.e]+[ \t]+){8}([^\W\d]|\ufffd))",
    "RSOD text": r"\A\s*\S+\.(?i:jpg)[ \t]+[^\d\n]+([ \t]+[-\d.]+){4}",
    "VisDrone text": r"(?m)\A([-\d.]+ *, *){7}[-\d.]+[, ]*$",
    "YOLO": r"\A[\d.]+([ \t]+[-+\d.e]+){4}",
}
_LABELME_KEYS = {"shapes", "imagePath", "imageData"}
_COCO_KEYS = ((b'"images"', b'"file_name"'), (b'"annotations"', b'"category_id"'))  # Either pair marks such a file.
_FILES_SAMPLED = 9
_BYTES_SAMPLED = 2048


def find_label_folders(tree: Tree) -> dict[str, dict[Path, list[str]]]:
    """Return, for each format but COCO, its files by folder. A folder's first few files decide its format."""
    found: dict[str, dict[Path, list[str]]] = defaultdict(dict)
    for suffix in PER_IMAGE_SUFFIXES:
        for folder, names in tree.by_folder([suffix]).items():
            formats = (each for name in names if (each := format_of(folder / name)) not in ("", "COCO"))
            if votes := Counter(filter(None, islice(formats, _FILES_SAMPLED))):
                found[votes.most_common(1)[0][0]][folder] = names
    return dict(found)


def find_coco_files(tree: Tree) -> list[Path]:
    """Return the COCO files, with any unreadable JSON beside them, so that it is reported and not passed over."""
    formats = {file: format_of(file) for file in tree.files([".json"])}
    found = [file for file in formats if formats[file] == "COCO"]
    folders = {file.parent for file in found}
    return found + [file for file in formats if formats[file] == "" and file.parent in folders and file.is_file()]


def format_of(file: Path) -> str | None:
    """Return the format that a file begins like, "" if it is empty or unreadable, or None if it is no label file."""
    if not file.is_file() or not os.access(file, os.R_OK):
        return ""
    with file.open("rb") as stream:
        start = stream.read(_BYTES_SAMPLED)
    if not (rows := "\n".join(row for _, row in rows_of(decoded(start)))):
        return ""
    match file.suffix.lower():
        case ".xml":
            return _xml_format(start)
        case ".json":
            return _json_format(file, rows)
        case ".txt" if "\0" in rows:
            return ""
        case ".txt":
            return next((name for name, sign in _TEXT_SIGNATURES.items() if re.search(sign, rows)), None)
    return None


def _xml_format(start: bytes) -> str | None:
    try:
        root = etree.fromstring(start.lstrip(), etree.XMLParser(recover=True, resolve_entities=False))
    except etree.XMLSyntaxError:
        return None
    if root is None:
        return None
    if root.xpath("//robndbox | //rotated_bndbox"):
        return ORIENTED_VOC
    if root.xpath("/annotations[version or meta or image]"):
        return "CVAT"
    return "Pascal VOC" if root.xpath("/annotation") else "HRSC XML" if root.xpath("/HRSC_Image") else None


def _json_format(file: Path, start: str) -> str | None:
    """Search for the keys first, which is quick and also recognises a truncated file. Parse only if none shows."""
    if _LABELME_KEYS.intersection(re.findall(r'"(\w+)"\s*:', start)):
        return "labelme"
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if any(all(content.find(key) >= 0 for key in keys) for keys in _COCO_KEYS):
                return "COCO"
            document = json.loads(content[:]) if len(content) <= MAX_COCO_BYTES else None
    except (OSError, ValueError, RecursionError):
        return ""
    match document:
        case {"images": [{"file_name": _}, *_]} | {"annotations": [{"category_id": _}, *_]}:
            return "COCO"
    return "labelme" if isinstance(document, dict) and "shapes" in document else None
