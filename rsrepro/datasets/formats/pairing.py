"""Pair label files with the images that they describe, and say why any file is left out."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from rsrepro.datasets.annotation import Annotation, parse_size, quoted
from rsrepro.datasets.files import IMAGE_SUFFIXES, ReadLog, Tree, stem_of, words
from rsrepro.datasets.formats.recognise import PER_IMAGE_SUFFIXES, format_of
from rsrepro.datasets.images import BadImage, inspect_image
from rsrepro.datasets.known import DOTA, KnownDataset
from rsrepro.utils import OnProgress

NO_IMAGE = "labels without an image, left out"
UNLABELLED = "images of a subset that has no labels at all, left out"
UNLISTED = "images that the labels do not list, left out"
UNREAD_IMAGE = "labels whose image is not a JPEG, PNG, BMP, TIFF or WebP file, left out"
NO_LABELS = "images without a label file, left out (a background image needs a file with no objects)"
OTHER_LABELS = "images whose label file is not of the set that was read, left out"
SAME_NAME = "images named like a labelled image elsewhere, such as copies and masks, left out"
NOT_ANNOTATED = "images whose label file says that they were never annotated, left out"
SPARE = "label files with no image of their own, named like one that was read, left out"

_UNREAD_SUFFIXES = (".jp2", ".gif", ".heic", ".avif", ".jfif", ".ntf", ".nitf", ".img", ".npy", ".pgm", ".ppm", ".dng")

Folders = Mapping[Path, Sequence[str]]  # File names by folder.
Parser = Callable[[bytes, Annotation], None]  # Adds the objects in one file to its annotation.


@dataclass(frozen=True)
class ReadContext:
    """The inputs that every reader shares."""

    tree: Tree
    log: ReadLog
    known: KnownDataset | None
    oriented: bool
    on_progress: OnProgress

    def annotation(self, file: Path | None, image: Path, part: str | None = None) -> Annotation:
        """Start an annotation without objects. With no label file, the image is background."""
        return Annotation(file, image, self.log, self.oriented, part=part, counts_difficult=self.known is DOTA)


@dataclass(frozen=True)
class LabelSet:
    """All the labels of a dataset, as a reader returns them."""

    annotations: list[Annotation]
    classes: tuple[str, ...] = ()  # In order, if the format declares them.
    left_out: dict[Path, str] = field(default_factory=dict)  # Why each other image has no annotation.


def read_per_image(parse: Parser, folders: Folders, images: Folders, context: ReadContext) -> LabelSet:
    """Pair label files with images by name, parse them, and give a reason for every file that is left out.

    Args:
        parse: Adds the objects in one file to its annotation.
        folders: The label files.
        images: The images that they may describe.
        context: The inputs that every reader shares.
    """
    pairs = list(_pair_by_name(folders, images, context.known))
    annotations = [context.annotation(file, image) for file, image in pairs]
    parse_files(parse, annotations, context)
    left_out = {annotation.image: NOT_ANNOTATED for annotation in annotations if not annotation.annotated}
    left_out |= _explain_unpaired(pairs, folders, context)
    return LabelSet([annotation for annotation in annotations if annotation.annotated], left_out=left_out)


def parse_files(parse: Parser, annotations: Sequence[Annotation], context: ReadContext) -> None:
    """Fill each annotation from its label file, if it has one."""
    for done, annotation in enumerate(annotations, 1):
        if annotation.file:
            with context.log.catching(annotation.file):
                parse(context.log.read_bytes(annotation.file), annotation)
        if done % 500 == 0 or done == len(annotations):
            context.on_progress("Reading labels", done, len(annotations))


def closeness(labels: Path, images: Path, known: KnownDataset | None) -> tuple[int, ...]:
    """Rate how well a place that holds labels fits a folder of images. Larger is better.

    The rating's first item, which counts most, is how many folders the two paths share from the top.
    """
    shared = 0
    while labels.parts[shared : shared + 1] == images.parts[shared : shared + 1] != ():
        shared += 1
    label_words, image_words = (set(words("/".join(path.parts[shared:]))) for path in (labels, images))
    named_for_images = any("image" in word for word in image_words)  # Masks and previews share the images' names.
    # A converted copy inside a published dataset repeats its images, in other or deeper folders.
    is_own = bool(known and re.search(known.image_folders, images.as_posix(), re.IGNORECASE))
    return shared, is_own, named_for_images, len(label_words & image_words), -len(images.parts) if known else 0


def unread_stems(tree: Tree) -> set[str]:
    """Return the stems of images in formats that are not read."""
    return set(_by_stem(tree.by_folder(_UNREAD_SUFFIXES)))


class ImageFinder:
    """An index of the images that a COCO or CVAT file may name. Stated folders are often another machine's."""

    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._by_stem = _by_stem(context.tree.by_folder(IMAGE_SUFFIXES))
        self._unread = unread_stems(context.tree)
        self._fit = cache(self._rate)

    def annotations(
        self, file: Path, name: str, size: Sequence[object], entry: int, part: str | None
    ) -> list[Annotation]:
        """Start an annotation for every image that fits the name and the stated size best, which is normally one."""
        stated_size = parse_size(*size)
        images = self.find(file, name)
        if not images:
            reason = UNREAD_IMAGE if stem_of(_folder_and_name(name)[1]) in self._unread else NO_IMAGE
            self._context.log.note(reason, file, quoted(name))
        if len(images) > 1:
            images = [image for image in images if _size_of(image) == stated_size] or images
        annotations = [self._context.annotation(file, image, part) for image in images]
        return [replace(annotation, stated_size=stated_size, entry=entry) for annotation in annotations]

    def find(self, file: Path, name: str) -> list[Path]:
        """Return the images that best fit a name which `file` states."""
        stated_folder, stated_name = _folder_and_name(name)
        scores = {
            folder / found: (self._fit(file, stated_folder, folder), found == stated_name)
            for folder, found in self._by_stem.get(stem_of(stated_name), [])
        }
        best = max(scores.values(), default=None)
        return [image for image in scores if scores[image] == best]

    def unlisted(self) -> dict[Path, str]:
        """Return a `LabelSet.left_out` that marks every image as unlisted. Annotated images are taken out later."""
        return dict.fromkeys(self._context.tree.files(IMAGE_SUFFIXES), UNLISTED)

    def _rate(self, file: Path, stated_folder: str, folder: Path) -> tuple:
        """Rate a folder first by how many of its last names are the stated ones, and then by its closeness."""
        endings = [a == b for a, b in zip(reversed(stated_folder.split("/")), reversed(folder.parts), strict=False)]
        place = file.with_suffix("") / stated_folder.lstrip("/")
        return [*endings, False].index(False), closeness(place, folder, self._context.known)


def _by_stem(folders: Folders) -> dict[str, list[tuple[Path, str]]]:
    """Return the folder and the name of every file, grouped by stem."""
    found = defaultdict(list)
    for folder, names in folders.items():
        for name in names:
            found[stem_of(name)].append((folder, name))
    return found


def _pair_by_name(labels: Folders, images: Folders, known: KnownDataset | None) -> Iterator[tuple[Path, Path]]:
    """Pair label files and images of the same stem, where neither has a closer partner. Ties give several pairs."""

    @cache
    def closest(label_folders: tuple[Path, ...], image_folders: tuple[Path, ...]) -> list[tuple[int, int]]:
        scores = [[closeness(label, image, known) for image in image_folders] for label in label_folders]
        for_label, for_image = list(map(max, scores)), list(map(max, zip(*scores, strict=True)))
        return [
            (i, j)
            for i, row in enumerate(scores)
            for j, score in enumerate(row)
            if score == for_label[i] == for_image[j]
        ]

    images_by_stem, labels_by_stem = _by_stem(images), _by_stem(labels)
    # On Windows, IMG_1.jpg and img_1.txt are a pair.
    in_any_case = {stem.casefold(): found for stem, found in images_by_stem.items() if stem not in labels_by_stem}
    for stem, files in labels_by_stem.items():
        if candidates := images_by_stem.get(stem) or in_any_case.get(stem.casefold()):
            for i, j in closest(tuple(folder for folder, _ in files), tuple(folder for folder, _ in candidates)):
                yield files[i][0] / files[i][1], candidates[j][0] / candidates[j][1]


def _explain_unpaired(pairs: list[tuple[Path, Path]], labels: Folders, context: ReadContext) -> dict[Path, str]:
    """Note why each label file without an image is left out, and return the reason for each image without labels."""
    tree, reasons = context.tree, {}
    files = _all_but(labels, {file for file, _ in pairs})
    images = _all_but(tree.by_folder(IMAGE_SUFFIXES), {image for _, image in pairs})
    if files or images:
        paired_stems = {stem_of(file.name) for file, _ in pairs}
        unread, label_stems = unread_stems(tree), _by_stem(tree.by_folder(PER_IMAGE_SUFFIXES))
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


def _folder_and_name(name: str) -> tuple[str, str]:
    folder, _, name = name.replace("\\", "/").rpartition("/")
    return folder, name


def _size_of(image: Path) -> tuple[int, int] | None:
    with suppress(BadImage):
        info = inspect_image(image)
        return info.width, info.height
    return None
