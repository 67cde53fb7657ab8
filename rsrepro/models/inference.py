"""Letterbox images, and run a detector on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsrepro.datasets.geometry import geometry_of
from rsrepro.models.detector import Detector, SizeHW, place
from rsrepro.models.fuse import fused
from rsrepro.utils import GREY

STRIDE = 32


class LetterboxParams(NamedTuple):
    """Where a resized image lies on the canvas, which is the network's padded input."""

    original_hw: SizeHW
    resized_hw: SizeHW
    top: int
    left: int

    @classmethod
    def centred(cls, original_hw: SizeHW, imgsz: int, canvas_hw: SizeHW) -> "LetterboxParams":
        height, width = resized_size(original_hw, imgsz)
        return cls(original_hw, (height, width), (canvas_hw[0] - height) // 2, (canvas_hw[1] - width) // 2)

    def to_canvas(self, boxes: NDArray) -> NDArray[np.float32]:
        """Map boxes from the image's original pixels to the canvas."""
        geometry = geometry_of(boxes)
        return geometry.shifted(geometry.scaled(boxes, self._gain_xy()), (self.left, self.top))

    def to_original(self, boxes: NDArray) -> NDArray[np.float32]:
        """Undo `to_canvas`, and clip horizontal boxes to the image."""
        geometry = geometry_of(boxes)
        boxes = geometry.scaled(geometry.shifted(boxes, (-self.left, -self.top)), self._gain_xy(), inverse=True)
        return geometry.clipped(boxes, self.original_hw[::-1])

    def _gain_xy(self) -> tuple[float, float]:
        (height, width), (new_height, new_width) = self.original_hw, self.resized_hw
        return new_width / width, new_height / height


def resized_size(size_hw: SizeHW, imgsz: int) -> SizeHW:
    """Return the size with the longer side at `imgsz`, rounded as Ultralytics rounds it."""
    height, width = (min(math.ceil(side * (imgsz / max(size_hw))), imgsz) for side in size_hw)
    return height, width


def resize(image: NDArray[np.uint8], imgsz: int) -> NDArray:
    """Resize an image so that its longer side is `imgsz`."""
    return cv2.resize(image, resized_size(image.shape[:2], imgsz)[::-1], interpolation=cv2.INTER_LINEAR)


def canvas_size(sizes_hw: Sequence[SizeHW], imgsz: int, margin_px: int = 0) -> SizeHW:
    """Return the smallest legal input that holds each image once resized."""
    shares = np.array(sizes_hw) / np.max(sizes_hw, 1, keepdims=True)
    height, width = (STRIDE * np.ceil((shares.max(0) * imgsz + margin_px) / STRIDE)).clip(min=2 * STRIDE)
    return int(height), int(width)


def letterbox(resized_bgr: Sequence[NDArray], params: Sequence[LetterboxParams], canvas_hw: SizeHW) -> Tensor:
    """Pad resized images onto one canvas each, as (batch, height, width, 3) RGB bytes."""
    pixels = np.full((len(params), *canvas_hw, 3), GREY, np.uint8)
    for canvas, image, (_, (height, width), top, left) in zip(pixels, resized_bgr, params, strict=True):
        canvas[top : top + height, left : left + width] = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
    return torch.from_numpy(pixels)


def network_input(pixels: Tensor, device: torch.device) -> Tensor:
    """Send the bytes to the device, and make them a channels-last batch in [0, 1] there."""
    return pixels.to(device, non_blocking=True).permute(0, 3, 1, 2) / 255


def prepare_images(
    images_bgr: Sequence[NDArray], imgsz: int, device: torch.device, stretch: bool = False
) -> tuple[Tensor, list[LetterboxParams]]:
    """Resize and pad images. Return the network's (batch, 3, height, width) input, and where each image lies in it."""
    sizes_hw, square = [image.shape[:2] for image in images_bgr], (imgsz, imgsz)
    if stretch:
        params = [LetterboxParams(size_hw, square, 0, 0) for size_hw in sizes_hw]
        return network_input(letterbox([cv2.resize(x, square) for x in images_bgr], params, square), device), params
    canvas_hw = canvas_size(sizes_hw, imgsz)
    params = [LetterboxParams.centred(size_hw, imgsz, canvas_hw) for size_hw in sizes_hw]
    pixels = letterbox([resize(image, imgsz) for image in images_bgr], params, canvas_hw)
    return network_input(pixels, device), params


def restore(rows: Tensor, params: LetterboxParams) -> NDArray[np.float32]:
    """Map one image's rows of box, confidence and class from the canvas to its original pixels."""
    found = rows.float().numpy(force=True)
    return np.column_stack([params.to_original(found[:, :-2]), found[:, -2:]])


@torch.no_grad()
def detect_images(detector: Detector, images_bgr: Sequence[NDArray], imgsz: int) -> list[NDArray[np.float32]]:
    """Detect objects in a batch of images.

    Args:
        detector: A network in evaluation mode, on the device to use.
        images_bgr: (height, width, 3) bytes each, of any sizes.
        imgsz: The size to which each image's longer side is scaled.

    Returns:
        For each image, (n, 6) rows of x1, y1, x2, y2, confidence and class, or (n, 7) rows for oriented boxes. They are
        in the image's own pixels, with the most confident first.
    """
    inputs, params = prepare_images(images_bgr, imgsz, next(detector.parameters()).device, stretches(detector))
    return list(map(restore, detector.detect(detector(inputs), (inputs.shape[2], inputs.shape[3])), params))


def stretches(detector: Detector) -> bool:
    """Tell whether it takes images stretched to a square, as an RT-DETR from Ultralytics' own trainer does."""
    return getattr(detector, "stretches_images", False)


def deployed(detector: Detector, device: torch.device) -> Detector:
    """Return a copy with batch norm fused, on the device."""
    return place(fused(detector), device)
