"""Hold one image's labels as a file states them, and find the image that they describe."""

import math
import re
import sys
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from rsrepro.datasets.files import IMAGE_SUFFIXES, Tree, words
from rsrepro.datasets.geometry import box_corners, enclosing_box
from rsrepro.datasets.images import BadImage, inspect_image
from rsrepro.datasets.known import KnownDataset
from rsrepro.datasets.record import RegionKind
from rsrepro.datasets.validation import ValidationLog
from rsrepro.utils import OnProgress

DIFFICULT = "objects marked difficult, which are trained on and which strict scoring ignores"
NO_SHAPE = "points, lines, masks and other shapes that are no box or polygon, dropped"
NO_IMAGE = "labels without an image, left out"
UNLABELLED = "images of a subset that has no labels at all, left out"
UNLISTED = "images that the labels do not list, left out"
UNREAD_IMAGE = "labels whose image is not a JPEG, PNG, BMP, TIFF or WebP file, left out"

_SET_FLAGS = {"1", "1.0", "2", "2.0", "true", "yes"}  # DOTA's devkit writes 2 for a cut object.
_UNREAD_SUFFIXES = (".jp2", ".gif", ".heic", ".avif", ".jfif", ".ntf", ".nitf", ".img", ".npy", ".pgm", ".ppm", ".dng")

Folders = Mapping[Path, Sequence[str]]  # File names by folder.


class BadLabel(Exception):
    """A row or an object that cannot be understood. Readers record it as a problem and go on."""


@dataclass(frozen=True)
class ReadContext:
    """The inputs that every reader shares."""

    tree: Tree
    log: ValidationLog
    known: KnownDataset | None
    oriented: bool
    on_progress: OnProgress


@dataclass(slots=True)
class Annotation:
    """One image's objects as a label file states them, before they are cleaned."""

    file: Path | None  # None for an image that its format declares to be background.
    image: Path
    oriented: bool  # Outlines are wanted, and not only the boxes around them.
    stated_size: tuple[float, float] | None = None
    normalised: bool = False  # Coordinates are fractions of the image's size.
    part: str | None = None  # "train", "val" or "test", where the labels say so.
    entry: int = 0  # Which of its file's images this is.
    unit: str = "line"  # What `places` counts.
    names: list[str] = field(default_factory=list)
    # Packed, because a large dataset has millions: for each object, x1, y1, x2, y2 and where it is in the file.
    corners: array = field(default_factory=lambda: array("d"))
    places: array = field(default_factory=lambda: array("q"))
    has_outlines: bool = False
    outlines: dict[int, array] = field(default_factory=dict)  # x1, y1, x2, y2, x3, y3 ... by object index.
    difficult: set[int] = field(default_factory=set)
    ignored: set[int] = field(default_factory=set)
    regions: list[tuple[RegionKind, str | None, Sequence[float]]] = field(default_factory=list)  # With class and box.

    def add(self, place: int, name: str, box_xyxy: Sequence[float], angle: float = 0) -> None:
        """Add a box. `angle` rotates it about its centre, in radians and clockwise on screen."""
        if angle:
            self.add_outline(place, name, box_corners(box_xyxy, angle))
        else:
            self.names.append(sys.intern(name))
            self.corners.extend(box_xyxy)
            self.places.append(place)

    def add_outline(self, place: int, name: str, points_xy: Sequence[float]) -> None:
        """Add a polygon. Its points are kept only if rotated boxes are wanted."""
        if len(points_xy) < 6 or len(points_xy) % 2:
            raise BadLabel("a polygon needs an x and a y for each of three or more points")
        self.has_outlines = True
        if self.oriented:
            self.outlines[len(self.names)] = array("d", points_xy)
        self.add(place, name, enclosing_box(points_xy))

    def mark_difficult(self, flag: object, log: ValidationLog) -> None:
        """Mark the last object, if the flag is set."""
        if flag and self.file and is_set(flag):
            self.difficult.add(len(self.names) - 1)
            log.note(DIFFICULT, self.file, self.place(-1))

    def place(self, index: int) -> str:
        """Say where an object is in its file, as in "line 3"."""
        return f"{self.unit} {self.places[index]}"


@dataclass(frozen=True)
class LabelSet:
    """All the labels of a dataset, as a reader returns them."""

    annotations: list[Annotation]
    classes: tuple[str, ...] = ()  # In order, if the format declares them.
    left_out: dict[Path, str] = field(default_factory=dict)  # Why each other image has no annotation.


def is_set(flag: object) -> bool:
    """Tell whether a flag is on. Converters write "Unspecified" and "None" for one that is off."""
    return str(flag).strip().lower() in _SET_FLAGS


def number(value: Any, what: str = "a coordinate") -> float:
    """Convert a value to a finite float, or raise a `BadLabel` that calls it `what`."""
    if type(value) not in (str, int, float):
        raise BadLabel(f"{what} is missing" if value is None else f"{what} is not a number")
    try:
        result = float(value)
    except (ValueError, OverflowError):
        result = math.nan
    if not abs(result) < 1e9:
        raise BadLabel(f"{what} is {quoted(str(value))}, which is not a usable number")
    return result


def parse_size(width: object, height: object) -> tuple[float, float] | None:
    """Return an image's stated size, or None if it is unusable. It is only a cross-check, and tools leave it empty."""
    try:
        return number(width), number(height)
    except BadLabel:
        return None


def quoted(text: str) -> str:
    """Quote text for a message, and shorten it if it is long."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def stem_of(name: str) -> str:
    """Return a file name without its suffix, in one Unicode form."""
    return unicodedata.normalize("NFC", name.rpartition(".")[0] or name)  # macOS stores accents as separate marks.


def by_stem(folders: Folders) -> dict[str, list[tuple[Path, str]]]:
    """Return the folder and the name of every file, grouped by stem."""
    found = defaultdict(list)
    for folder, names in folders.items():
        for name in names:
            found[stem_of(name)].append((folder, name))
    return found


def closeness(labels: Path, images: Path, known: KnownDataset | None) -> tuple[int, ...]:
    """Rate how well a place that holds labels fits a folder of images. Larger is better."""
    shared = 0
    while labels.parts[shared : shared + 1] == images.parts[shared : shared + 1] != ():
        shared += 1
    label_words, image_words = (set(words("/".join(path.parts[shared:]))) for path in (labels, images))
    named_for_images = any("image" in word for word in image_words)  # Masks and previews share the images' names.
    # A converted copy inside a published dataset repeats its images, in other or deeper folders.
    is_own = bool(known and re.search(known.image_folders, images.as_posix(), re.IGNORECASE))
    return shared, is_own, named_for_images, len(label_words & image_words), -len(images.parts) if known else 0


def pair_by_name(labels: Folders, images: Folders, known: KnownDataset | None) -> Iterator[tuple[Path, Path]]:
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

    images_by_stem, labels_by_stem = by_stem(images), by_stem(labels)
    # On Windows, IMG_1.jpg and img_1.txt are a pair.
    in_any_case = {stem.casefold(): found for stem, found in images_by_stem.items() if stem not in labels_by_stem}
    for stem, files in labels_by_stem.items():
        if candidates := images_by_stem.get(stem) or in_any_case.get(stem.casefold()):
            for i, j in closest(tuple(folder for folder, _ in files), tuple(folder for folder, _ in candidates)):
                yield files[i][0] / files[i][1], candidates[j][0] / candidates[j][1]


def unread_stems(tree: Tree) -> set[str]:
    """Return the stems of images in formats that are not read."""
    return set(by_stem(tree.by_folder(_UNREAD_SUFFIXES)))


class ImageFinder:
    """An index of the images that a COCO or CVAT file may name. Stated folders are often another machine's."""

    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._by_stem = by_stem(context.tree.by_folder(IMAGE_SUFFIXES))
        self._unread = unread_stems(context.tree)
        self._fit = cache(self._rate)

    def annotations(self, file: Path, name: str, size: Sequence[object], entry: int, unit: str) -> list[Annotation]:
        """Start an annotation for every image that fits the name and the stated size best, which is normally one."""
        stated_size = parse_size(*size)
        images = self.find(file, name)
        if not images:
            reason = UNREAD_IMAGE if stem_of(_split(name)[1]) in self._unread else NO_IMAGE
            self._context.log.note(reason, file, quoted(name))
        if len(images) > 1:
            images = [image for image in images if _size_of(image) == stated_size] or images
        return [
            Annotation(file, image, self._context.oriented, stated_size, entry=entry, unit=unit) for image in images
        ]

    def find(self, file: Path, name: str) -> list[Path]:
        """Return the images that best fit a name which `file` states."""
        stated_folder, stated_name = _split(name)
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
        endings = [a == b for a, b in zip(reversed(stated_folder.split("/")), reversed(folder.parts), strict=False)]
        place = file.with_suffix("") / stated_folder.lstrip("/")
        return [*endings, False].index(False), closeness(place, folder, self._context.known)


def _split(name: str) -> tuple[str, str]:
    folder, _, name = name.replace("\\", "/").rpartition("/")
    return folder, name


def _size_of(image: Path) -> tuple[int, int] | None:
    with suppress(BadImage):
        facts = inspect_image(image)
        return facts.width, facts.height
    return None
