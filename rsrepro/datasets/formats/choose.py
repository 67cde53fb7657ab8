"""Choose one set of labels in a dataset's folder, and read it."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from rsrepro.datasets.annotation import Annotation
from rsrepro.datasets.files import IMAGE_SUFFIXES, stem_of
from rsrepro.datasets.formats import pairing, text_labels, xml_labels, yolo
from rsrepro.datasets.formats.cvat import read_cvat
from rsrepro.datasets.formats.json_labels import parse_labelme, read_coco
from rsrepro.datasets.formats.pairing import Folders, LabelSet, ReadContext
from rsrepro.datasets.formats.recognise import ORIENTED_VOC, find_coco_files, find_label_folders, format_of
from rsrepro.datasets.known import DOTA, NWPU, VISDRONE, KnownDataset
from rsrepro.errors import UserError

PASSED_OVER = "folders with another release or copy of the labels, passed over"

_PARSERS: dict[str, pairing.Parser] = {
    "Pascal VOC": xml_labels.parse_voc,
    "HRSC XML": xml_labels.parse_hrsc,
    "NWPU text": text_labels.parse_nwpu,
    "DOTA text": text_labels.parse_dota,
    "RSOD text": text_labels.parse_rsod,
    "VisDrone text": text_labels.parse_visdrone,
    "labelme": parse_labelme,
}
# These formats number their classes, so they fix them under any dataset's name.
_FIXED_CLASSES = {known.format: known.classes for known in (NWPU, VISDRONE)}
# Labelling tools' own files and raw releases are read only where nobody has converted them.
_RAW_FORMATS = ("labelme", "CVAT", "VisDrone text")


def is_label_file(source: Path) -> bool:
    """Tell whether `--source` names a file that describes a whole dataset."""
    return source.suffix.lower() in (*yolo.YAML_SUFFIXES, ".json", ".xml") or yolo.is_class_list(source.name)


def read_label_file(file: Path, context: ReadContext) -> tuple[str, LabelSet]:
    """Read the labels that a file of the user's choice describes. Return the format's name and the labels."""
    suffix = file.suffix.lower()
    if suffix in yolo.YAML_SUFFIXES:
        return "YOLO", yolo.read_yaml(file, context)
    if format_of(file) not in (None, "", "COCO", "CVAT", "YOLO"):
        raise UserError(f"{file} holds the labels of one image. Give --source the dataset's folder.")
    if suffix == ".xml":
        return "CVAT", read_cvat([file], context)
    if suffix == ".json":
        return "COCO", _with_nwpu_negatives(read_coco([file], context), context)
    return "YOLO", yolo.read_class_lists([file], context)


def find_and_read_labels(context: ReadContext) -> tuple[str, LabelSet]:
    """Choose one set of labels in the dataset's folder, and read it. Return the format's name and the labels."""
    tree = context.tree
    folders = find_label_folders(tree)
    yolo_folders = folders.pop("YOLO", None)
    # A box around a rotated box is looser than one drawn upright. So VOC with only rotated boxes is a second choice.
    second = _RAW_FORMATS if "Pascal VOC" in folders else (*_RAW_FORMATS, "Pascal VOC")
    if voc := _one_kind_of_voc(folders.pop("Pascal VOC", {}), folders.pop(ORIENTED_VOC, {}), context.oriented):
        folders["Pascal VOC"] = voc
        folders.pop("RSOD text", None)  # RSOD ships the same boxes both ways.
    if context.known and context.known.format in folders:
        return context.known.format, _read_folders(context.known.format, folders[context.known.format], context)

    coco_files, yaml_files = find_coco_files(tree), yolo.find_yaml_files(tree)
    found = [(name, next(iter(places))) for name, places in folders.items()]
    found += [("COCO", file) for file in coco_files[:1]] + [("YOLO", file) for file in yaml_files]
    if not context.oriented:
        found = [(name, place) for name, place in found if name not in second] or found
    if len(found) > 1:
        choices = "".join(f"\n  {name}: {place}" for name, place in found)
        raise UserError(
            f"{tree.top} holds several sets of labels:{choices}\n"
            "Give --source the YAML or JSON file to use, or a folder that holds one set and its images."
        )
    if not found and yolo_folders:
        return "YOLO", yolo.read_class_lists(yolo.find_class_lists(tree), context)
    if not found:
        raise UserError(
            f"Found no labels under {tree.top}. Looked for Pascal VOC XML, COCO JSON, YOLO text, labelme's JSON, "
            "CVAT's XML, and the formats of NWPU VHR-10, DOTA, HRSC2016, RSOD and VisDrone. "
            "If the labels lie elsewhere, give --source the folder that holds both them and the images."
        )
    name = found[0][0]
    if name == "YOLO":
        return name, yolo.read_yaml(yaml_files[0], context)
    if name == "COCO":
        return name, _with_nwpu_negatives(read_coco(coco_files, context), context)
    return name, _read_folders(name, folders[name], context)


def _read_folders(label_format: str, folders: Folders, context: ReadContext) -> LabelSet:
    if label_format == "CVAT":
        files = (folder / name for folder, names in folders.items() for name in names)
        return read_cvat([file for file in files if format_of(file) == "CVAT"], context)
    wanted = _one_release(label_format, folders, context.known)
    for folder in sorted(folders.keys() - wanted.keys()):
        context.log.note(PASSED_OVER, folder)
    images = context.tree.by_folder(IMAGE_SUFFIXES)
    if label_format == NWPU.format:
        context = replace(context, known=NWPU)
    for folder in _nwpu_negatives(context):
        del images[folder]  # They reuse the positives' names.
    parse = _PARSERS[label_format]
    if label_format == DOTA.format:
        parse = partial(_parse_dota_release, top=context.tree.top)
    labels = pairing.read_per_image(parse, wanted, images, context)
    labels = replace(labels, classes=_FIXED_CLASSES.get(label_format, ()))
    return _with_nwpu_negatives(labels, context, always=label_format == NWPU.format)


def _parse_dota_release(content: bytes, annotation: Annotation, top: Path) -> None:
    """Follow the devkit of the release that a folder names. v1.5's counts difficult objects, and v1.0's does not."""
    assert annotation.file
    if releases := re.findall(r"(?i)v(1[._]?[05])(?!\d)", str(annotation.file.parent.relative_to(top.parent))):
        annotation.counts_difficult = releases[-1].endswith("5")
    text_labels.parse_dota(content, annotation)


def _preferring(folders: Folders, is_wanted: Callable[[Path], object]) -> Folders:
    """Return the wanted folders, or all the folders if none is wanted."""
    return {folder: names for folder, names in folders.items() if is_wanted(folder)} or folders


def _one_kind_of_voc(horizontal: Folders, rotated: Folders, oriented: bool) -> dict[Path, list[str]]:
    """Leave out the folders that label the same images with the other kind of box, as DIOR's and SSDD's do."""
    wanted, other = (rotated, horizontal) if oriented else (horizontal, rotated)
    stems = {stem_of(name) for names in wanted.values() for name in names} if other else set()
    rest = {folder: names for folder, names in other.items() if not any(stem_of(name) in stems for name in names)}
    return {folder: list(names) for folder, names in {**wanted, **rest}.items()}


def _one_release(label_format: str, folders: Folders, known: KnownDataset | None) -> Folders:
    """Choose among folders of one format that label the same images."""
    top, found = os.path.commonpath(list(folders)), folders
    if label_format == "DOTA text":
        # Uncut images come before somebody's tiles, v1.5 before v1.0, and polygons before the boxes around them.
        folders = _preferring(
            folders, lambda folder: not all(re.search(r"__\d+___\d+", name) for name in found[folder])
        )
        folders = _preferring(folders, lambda folder: re.search(r"(?i)1[._]5|v15", str(folder.relative_to(top))))
        return _preferring(folders, lambda folder: not re.search("(?i)hbb|task2", str(folder.relative_to(top))))
    if not known or not known.label_folders:
        return folders
    # A converted copy has other folder names than the release, or else lies deeper.
    folders = _preferring(folders, lambda folder: re.search(known.label_folders, folder.as_posix(), re.IGNORECASE))
    depth = min(len(folder.parts) for folder in folders)
    highest = {name for folder, names in folders.items() if len(folder.parts) == depth for name in names}
    return _preferring(folders, lambda folder: len(folder.parts) == depth or not highest.issuperset(found[folder]))


def _nwpu_negatives(context: ReadContext) -> Folders:
    images = context.tree.by_folder(IMAGE_SUFFIXES) if context.known is NWPU else {}
    return {f: names for f, names in images.items() if "negative" in str(f.relative_to(context.tree.top)).lower()}


def _with_nwpu_negatives(labels: LabelSet, context: ReadContext, always: bool = False) -> LabelSet:
    """Add NWPU's images without objects, which have no label files, unless a converted copy has its own."""
    if not always and not all(annotation.names for annotation in labels.annotations):
        return labels
    folders = _preferring(_nwpu_negatives(context), lambda folder: "negative image set" in folder.name.lower())
    negatives = [context.annotation(None, folder / name) for folder, names in folders.items() for name in names]
    return replace(labels, annotations=negatives + labels.annotations)
