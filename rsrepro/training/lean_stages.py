"""Ultralytics' augmentation stages with the same draws and boxes, but a fraction of the memory traffic.

Memory bandwidth, not arithmetic, is what limits many loaders that work side by side.
"""

from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rsrepro.conventions import GREY
from rsrepro.models.parts import augment

Labels = dict[str, Any]


@cache
def _canvas(side: int) -> NDArray[np.uint8]:
    return np.empty((side, side, 3), np.uint8)


class Mosaic(augment.Mosaic):
    """Only lays the pictures out. `Affine` must come next, and paints the third or so of the canvas that it reads."""

    def apply_image(self, labels: Labels, params: dict[str, Any]) -> Labels:
        labels["tiles"] = [
            (tile["labels_patch"]["img"], np.array([tile["padh"], tile["padw"]])) for tile in params["layout"]
        ]
        labels["img"] = _canvas(2 * self.imgsz)
        return labels


class Affine(augment.RandomPerspective):
    def apply_image(self, labels: Labels, params: dict[str, Any]) -> Labels:
        if tiles := labels.pop("tiles", None):
            canvas, (width, height) = labels["img"], params["size"]
            corners_xy = np.linalg.solve(params["M"], [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
            # Two more pixels each way cover interpolation and rounding.
            low = (corners_xy[1::-1].min(1).astype(int) - 2).clip(0, len(canvas))
            high = (corners_xy[1::-1].max(1).astype(int) + 3).clip(0, len(canvas))
            canvas[_window(low, high)] = GREY
            for picture, origin in tiles:
                start, end = np.maximum(low, origin), np.minimum(high, origin + picture.shape[:2])
                if (start < end).all():
                    canvas[_window(start, end)] = picture[_window(start - origin, end - origin)]
        return super().apply_image(labels, params)


def _window(start_yx: NDArray, end_yx: NDArray) -> tuple[slice, ...]:
    return tuple(map(slice, start_yx, end_yx))


class MixUp(augment.MixUp):
    """Blends in bytes rather than in double precision, which can change a value by one level."""

    def apply_image(self, labels: Labels, params: dict[str, Any]) -> Labels:
        own, other, share = labels["img"], labels["mix_labels"][0]["img"], params["r"]
        cv2.addWeighted(own, share, other, 1 - share, -0.499, dst=own)  # The offset rounds down, as Ultralytics does.
        return labels


class Flip(augment.RandomFlip):
    """In place, where Ultralytics makes a reversed view that is slow to copy."""

    def apply_image(self, labels: Labels, params: dict[str, Any]) -> Labels:
        if params["flip"]:
            cv2.flip(labels["img"], int(self.direction == "horizontal"), dst=labels["img"])
        return labels
