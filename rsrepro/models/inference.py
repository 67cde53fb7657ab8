"""Letterbox images, run a detector on them, and time it."""

import math
import statistics
import time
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
TIMED_IMAGES = 10
LEAST_SECONDS = {"cpu": 0.1, "cuda": 0.5}
"""How long each network is warmed up, and then timed. An idle GPU needs a while to raise its clock."""

GPU_CYCLES_PER_SECOND = 3e9  # No GPU's clock is faster.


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


class Speed(NamedTuple):
    fps: float  # From a decoded image to its boxes on the host.
    network_ms: float  # The forward pass alone.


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
    images_bgr: Sequence[NDArray], imgsz: int, device: torch.device
) -> tuple[Tensor, list[LetterboxParams]]:
    """Resize and pad images. Return the network's (batch, 3, height, width) input, and where each image lies in it."""
    sizes_hw = [image.shape[:2] for image in images_bgr]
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
    inputs, params = prepare_images(images_bgr, imgsz, next(detector.parameters()).device)
    return list(map(restore, detector.detect(detector(inputs), (inputs.shape[2], inputs.shape[3])), params))


def deployed(detector: Detector, device: torch.device) -> Detector:
    """Return a copy with batch norm fused, on the device."""
    return place(fused(detector), device)


def precision(device: torch.device) -> str:
    """Name the arithmetic of a timed network. Since Ampere, cuDNN computes single-precision convolutions in TF32."""
    return "TF32" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) else "FP32"


def time_in_turns(networks: Sequence[tuple[Detector, int]], images_bgr: Sequence[NDArray]) -> list[Speed]:
    """Time several networks, which take turns on each image, so that a drift in the machine's speed meets all alike.

    Args:
        networks: Detectors on one device, each with the image size that it was trained at.
        images_bgr: Decoded images. Every network sees each equally often.

    Returns:
        Each network's speed, from its median times.
    """
    device = next(networks[0][0].parameters()).device

    def whole_passes(with_network: bool) -> list[list[tuple[float, float]]]:
        timings: list[list[tuple[float, float]]] = [[] for _ in networks]
        while sum(total for own in timings for total, _ in own) < LEAST_SECONDS[device.type] * len(networks):
            for image_bgr in images_bgr:
                for own, (detector, imgsz) in zip(timings, networks, strict=True):
                    total, inputs = _end_to_end_seconds(detector, image_bgr, imgsz)
                    own.append((total, _network_seconds(detector, inputs, total) if with_network else 0.0))
        return timings

    whole_passes(with_network=False)  # The warmup meets each input shape.
    medians = (map(statistics.median, zip(*own, strict=True)) for own in whole_passes(with_network=True))
    return [Speed(1 / total, 1000 * network) for total, network in medians]


def _end_to_end_seconds(detector: Detector, image_bgr: NDArray, imgsz: int) -> tuple[float, Tensor]:
    """Return the time, and the input that the network was given. Boxes on the host show that a GPU has finished."""
    seen: list[Tensor] = []
    with detector.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        start = time.perf_counter()
        detect_images(detector, [image_bgr], imgsz)
        return time.perf_counter() - start, seen[0]


@torch.no_grad()
def _network_seconds(detector: Detector, inputs: Tensor, end_to_end_seconds: float) -> float:
    if not inputs.is_cuda:
        start = time.perf_counter()
        detector(inputs)
        return time.perf_counter() - start
    with torch.cuda.device(inputs.device):
        started, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The GPU idles until the host has queued the whole pass, so that it never waits for the host between kernels.
        torch.cuda._sleep(int(end_to_end_seconds * GPU_CYCLES_PER_SECOND))
        started.record()
        detector(inputs)
        ended.record()
        ended.synchronize()
        return started.elapsed_time(ended) / 1000
