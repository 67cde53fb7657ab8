"""Write detections in COCO's and DOTA's formats, without ever replacing a user's file."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsrepro.datasets.geometry import ORIENTED
from rsrepro.errors import UserError
from rsrepro.files import WrittenFiles, file_sha256, is_plain_file, write_atomically
from rsrepro.metrics.detections import Detections
from rsrepro.workspace import Workspace


class Outputs:
    """A writer that replaces only its own files, which it knows by checksum. An edited file counts as the user's."""

    def __init__(self, workspace: Workspace) -> None:
        self._folder = workspace.cache / "written"
        self._written = WrittenFiles(self._folder / "list.txt")

    def check(self, paths: Iterable[Path]) -> None:
        """Refuse, before any work is done, if one of these places holds something that is not ours."""
        if taken := [path for path in paths if os.path.lexists(path) and not self._is_ours(path)]:
            others = f" ({len(taken) - 1:,} more are in the way too)" if len(taken) > 1 else ""
            raise UserError(
                f"{taken[0]} exists, and rsrepro did not write it or it has changed since{others}. "
                "Move it away, or name another place for the output."
            )

    def write(self, path: Path, content: bytes) -> None:
        self.check([path])
        with suppress(OSError):  # A workspace that can only be read still predicts.
            self._written.add({path: content})
        write_atomically(path, content)

    def _is_ours(self, path: Path) -> bool:
        # Earlier releases kept each file's checksum in a record of its own.
        record = self._folder / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
        was_ours = record.is_file() and is_plain_file(path) and record.read_bytes() == file_sha256(path).encode()
        return was_ours or path in self._written


def coco_annotations(detections: Detections, sizes_wh: Sequence[tuple[int, int]]) -> list[dict[str, Any]]:
    """Return COCO annotations with a score. An oriented box is the `segmentation`, and `bbox` then encloses it."""
    limits = np.tile(np.array(sizes_wh)[detections.image_index], 2)
    corner, far_corner = np.split(detections.boxes_xyxy.astype(float).clip(0, limits), 2, 1)
    columns: dict[str, NDArray] = {
        "id": np.arange(len(detections)) + 1,
        "image_id": detections.image_index + 1,
        "category_id": detections.class_ids + 1,
        "bbox": np.hstack([corner, far_corner - corner]).round(2),
        "area": detections.areas.round(2),
        "iscrowd": np.zeros(len(detections), int),
        "score": detections.confidences.astype(float).round(5),
    }
    if detections.geometry is ORIENTED:
        columns["segmentation"] = ORIENTED.corners(detections.boxes).reshape(-1, 1, 8).round(2)
    return [dict(zip(columns, row, strict=True)) for row in zip(*(c.tolist() for c in columns.values()), strict=True)]


def task1_names(classes: Sequence[str]) -> list[str]:
    """Name each class's file for DOTA's Task 1. A class whose name cannot be a file's goes by its category id."""
    names = [name.replace(" ", "-") for name in classes]
    uses = Counter(name.lower() for name in names)
    usable = [uses[name.lower()] == 1 and re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII) for name in names]
    return [f"Task1_{name if usable[index] else f'class+{index + 1}'}.txt" for index, name in enumerate(names)]


def task1_files(detections: Detections, images: Sequence[str], num_classes: int) -> list[bytes]:
    """Return each class's lines of image, confidence and four corners, as DOTA's evaluation server takes them."""
    stems = [PurePosixPath(image).stem for image in images]
    names = [re.sub(r"\s", "_", name) for name in (stems if len(set(stems)) == len(stems) else images)]
    files = []
    for class_id in range(num_classes):
        own = detections.where(detections.class_ids == class_id)
        rows = zip(own.image_index, own.confidences, own.geometry.corners(own.boxes).reshape(-1, 8), strict=True)
        lines = (f"{names[image]} {score:.6f} {' '.join(f'{v:.2f}' for v in xy)}\n" for image, score, xy in rows)
        files.append("".join(lines).encode(errors="surrogateescape"))  # File names need not be UTF-8.
    return files
