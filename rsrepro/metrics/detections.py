"""Hold the labels and detections of a whole set of images as flat arrays."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, get_args

import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.geometry import HORIZONTAL, Geometry, boxes_of, geometry_of
from rsrepro.datasets.record import Region, RegionKind, Sample
from rsrepro.files import replacing

UNREADABLE_ARRAYS = (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)
"""What reading a missing or damaged NumPy archive raises."""


@dataclass(frozen=True, eq=False)
class Boxes:
    """The boxes of many images, with one entry in each array for each box."""

    image_index: NDArray[np.int64]  # The image's position in its subset.
    class_ids: NDArray[np.int64]
    boxes: NDArray[np.float32]  # In original pixels: (n, 4) if horizontal and (n, 5) if oriented.

    def __len__(self) -> int:
        return len(self.class_ids)

    @property
    def geometry(self) -> Geometry:
        return geometry_of(self.boxes)

    @property
    def areas(self) -> NDArray[np.float64]:
        return self.geometry.areas(self.boxes)

    @property
    def boxes_xyxy(self) -> NDArray[np.float32]:
        """Return the enclosing horizontal boxes."""
        return self.geometry.bounds(self.boxes)

    def where(self, keep: NDArray) -> Self:
        """Select boxes by a mask or by their numbers."""
        fields = vars(self).items()
        return type(self)(**{name: each[keep] if isinstance(each, np.ndarray) else each for name, each in fields})


@dataclass(frozen=True, eq=False)
class Labels(Boxes):
    """The true objects, with the flags and regions that only strict scoring uses."""

    difficult: NDArray[np.bool_] | None = None
    ignored: NDArray[np.bool_] | None = None
    regions: Mapping[RegionKind, Boxes] = field(default_factory=dict)  # Only the kinds that occur.

    @staticmethod
    def of(samples: Sequence[Sample]) -> "Labels":
        """Gather the samples' objects. A box's `image_index` is its sample's position."""
        counts = [len(sample.class_ids) for sample in samples]
        boxes = boxes_of(samples)
        regions = [(index, region) for index, sample in enumerate(samples) for region in sample.regions]
        by_kind = {kind: [each for each in regions if each[1].kind == kind] for kind in get_args(RegionKind)}
        return Labels(
            np.repeat(np.arange(len(samples)), counts),
            np.concatenate([sample.class_ids for sample in samples]),
            boxes,
            _flags([sample.difficult for sample in samples], counts),
            _flags([sample.ignored for sample in samples], counts),
            {kind: _region_boxes(found, geometry_of(boxes)) for kind, found in by_kind.items() if found},
        )


@dataclass(frozen=True, eq=False)
class Detections(Boxes):
    """A detector's boxes, each with its confidence."""

    confidences: NDArray[np.float32]

    @staticmethod
    def from_rows(per_image: Sequence[NDArray[np.float32]]) -> "Detections":
        """Gather each image's rows, which hold a box, its confidence and its class."""
        rows = np.concatenate(per_image)
        image_index = np.repeat(np.arange(len(per_image)), list(map(len, per_image)))
        return Detections(image_index, rows[:, -1].astype(np.int64), rows[:, :-2].copy(), rows[:, -2].copy())

    @staticmethod
    def from_arrays(arrays: Mapping[str, NDArray]) -> "Detections":
        """Build detections from a saved file's arrays. Format 1 called the boxes `boxes_xyxy`."""
        return Detections(**{name.removesuffix("_xyxy"): values for name, values in arrays.items()})

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            np.savez_compressed(file, **vars(self))

    @staticmethod
    def load(path: Path) -> "Detections":
        with path.open("rb") as file, np.load(file) as arrays:
            return Detections.from_arrays(arrays)


def _flags(per_image: Sequence[NDArray[np.bool_] | None], counts: Sequence[int]) -> NDArray[np.bool_] | None:
    if all(flags is None for flags in per_image):
        return None
    return np.concatenate(
        [np.zeros(count, bool) if flags is None else flags for flags, count in zip(per_image, counts, strict=True)]
    )


def _region_boxes(regions: Sequence[tuple[int, Region]], geometry: Geometry) -> Boxes:
    """Gather regions by their images' positions. One that holds for every class gets the class −1."""
    corners = [
        np.reshape(region.polygon, (1, 4, 2)) if region.polygon else HORIZONTAL.corners(np.array([region.box_xyxy]))
        for _, region in regions
    ]
    return Boxes(
        np.array([index for index, _ in regions]),
        np.array([-1 if region.class_id is None else region.class_id for _, region in regions]),
        geometry.from_corners(np.concatenate(corners)),
    )
