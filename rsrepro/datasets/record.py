"""Define the records that every reader produces: a `Dataset` of `Sample` images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import PositiveFloat, PositiveInt

from rsrepro.records import Record

if TYPE_CHECKING:  # Listing splits needs this module, and should not wait for NumPy.
    import numpy as np
    from numpy.typing import NDArray

MAX_CLASSES = 2_000
FIRST_BANDS = (1, 2, 3)
STEPS_PER_PIXEL = 100  # Boxes are rounded to this, so that a copy in YOLO's fractions gives the very same boxes.

RegionKind = Literal["crowd", "visdrone", "cut"]
Bands = tuple[PositiveInt, PositiveInt, PositiveInt]  # A TIFF's red, green and blue, counted from 1.


class Pixels(Record):
    """A dataset's bands and scale. The defaults describe ordinary 8-bit images, and do not change a split's id."""

    bands: Bands | None = None  # None takes the first three.
    white: PositiveFloat | None = None  # The value that becomes 256, in images of more than 8 bits.


class Region(NamedTuple):
    """A part of an image that is no object to train on, and where strict scoring excuses a detection.

    "crowd" is COCO's `iscrowd`, "visdrone" is one of VisDrone's ignored regions, and "cut" is what a tile holds of an
    object that lies mostly outside it.
    """

    kind: RegionKind
    class_id: int | None  # None for every class.
    box_xyxy: tuple[float, ...]
    polygon: tuple[float, ...] | None = None  # x1, y1 ... x4, y4 of a rotated rectangle, in an oriented dataset.


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its objects. Boxes are in pixels, inside the image, and have an area."""

    path: str  # Relative to the dataset's root, with "/".
    width: int
    height: int
    boxes_xyxy: NDArray[np.float32]  # (n, 4)
    class_ids: NDArray[np.int64]  # (n,)
    sha256: str  # The hash of the image file.
    # In an oriented dataset, the (n, 4, 2) corners of rectangles, clockwise on screen. They may leave the image.
    polygons: NDArray[np.float32] | None = None
    # A flag for each object, or None where no object has it. Only strict scoring heeds them.
    difficult: NDArray[np.bool_] | None = None
    ignored: NDArray[np.bool_] | None = None  # COCO's `ignore`.
    regions: tuple[Region, ...] = ()
    source_image: Sample | None = None  # The uncut image that this tile was cut from.
    offset: tuple[int, int] = (0, 0)  # Where a tile's top left corner lies in its source image, as x and y.


@dataclass(frozen=True, eq=False)
class Dataset:
    """A checked dataset, before it is divided into subsets."""

    name: str
    root: Path
    classes: tuple[str, ...]
    samples: tuple[Sample, ...]
    format: str = ""
    synthetic: bool = False
    label_sha256: Mapping[str, str] = field(default_factory=dict)  # By path, relative to the root.
    parts: Mapping[str, str] = field(default_factory=dict)  # Each path's part in the dataset's own lists.
    named_parts: frozenset[str] = frozenset()  # Those that have a list or a folder, even with no labelled image.
    notes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # The places of each kind of change.
    oriented: bool = False  # Every sample then has polygons.
    pixels: Pixels = field(default_factory=Pixels)
