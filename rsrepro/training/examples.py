"""Store the validation images that figures show, and heat maps over them, so that a report needs no torch."""

from functools import cached_property

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from rsrepro.datasets.images import read_image
from rsrepro.datasets.record import Sample
from rsrepro.errors import UserError
from rsrepro.files import file_sha256, write_atomically
from rsrepro.models.inference import prepare_images, resized_size
from rsrepro.models.yolo import YoloDetector
from rsrepro.runs.examples import ExampleFolder, Examples, choose_examples
from rsrepro.splits.info import split_command
from rsrepro.splits.split import Split, take_fraction
from rsrepro.splits.store import load_split
from rsrepro.studies.request import RunSpec
from rsrepro.workspace import Workspace

IMAGE_SIDE_PX = 1024  # The longest side that is stored of an example.
HEATMAP_SIDE_PX = 256
TIMED_IMAGES = 10


@torch.no_grad()
def heatmap(detector: YoloDetector, image_bgr: NDArray, imgsz: int) -> NDArray[np.float32]:
    """Return a coarse (height, width) map over the image, of the highest probability of any class at any level.

    This is a class activation map (Zhou et al., CVPR 2016): the last features, weighted by the classifier. A YOLO
    head's class branch ends in just that, a 1 x 1 convolution, so no gradient is needed and no layer is picked.
    """
    inputs, (params,) = prepare_images([image_bgr], imgsz, next(detector.parameters()).device)
    canvas_hw = inputs.shape[2], inputs.shape[3]
    _, scores = detector.decode(detector(inputs), canvas_hw)
    grids_hw = detector.map_sizes(canvas_hw)
    levels = scores[0].amax(1).cpu().split([rows * columns for rows, columns in grids_hw])

    upsampled = [
        functional.interpolate(level.view(1, 1, *grid_hw), scale_factor=stride, mode="bilinear")
        for level, grid_hw, stride in zip(levels, grids_hw, detector.strides, strict=True)
    ]
    size_hw, (height, width), top, left = params
    heat = torch.cat(upsampled).amax((0, 1))[top : top + height, left : left + width].numpy()
    stored_hw = resized_size(size_hw, min(imgsz, HEATMAP_SIDE_PX))
    return cv2.resize(heat, stored_hw[::-1], interpolation=cv2.INTER_AREA).astype(np.float32)


class ExampleImages:
    """The validation images for figures and for timing. Runs with the same split and fraction share them."""

    def __init__(self, workspace: Workspace, spec: RunSpec) -> None:
        self.folder = ExampleFolder.of(workspace, spec)
        self._workspace, self._spec = workspace, spec

    def store(self) -> None:
        for example, image in zip(self._examples.scenes, self.shown.values(), strict=True):
            size_hw = resized_size(image.shape[:2], min(IMAGE_SIDE_PX, max(image.shape[:2])))
            smaller = cv2.resize(image, size_hw[::-1], interpolation=cv2.INTER_AREA)
            write_atomically(self.folder.image(example), cv2.imencode(".jpg", smaller)[1].tobytes())
        self.folder.save(self._examples)

    @cached_property
    def _split(self) -> Split:
        return take_fraction(load_split(self._workspace, self._spec.split_id), self._spec.recipe.fraction)

    @cached_property
    def _examples(self) -> Examples:
        return self.folder.load() or choose_examples(self._split.val)

    @cached_property
    def shown(self) -> dict[int, NDArray]:
        return {example.val_index: self._read(self._split.val[example.val_index]) for example in self._examples.scenes}

    @cached_property
    def timed(self) -> list[NDArray]:
        val = self._split.val
        return [self._read(sample) for sample in val[:: max(1, len(val) // TIMED_IMAGES)][:TIMED_IMAGES]]

    def _read(self, sample: Sample) -> NDArray:
        path = self._split.root / sample.path
        if not path.is_file() or file_sha256(path) != sample.sha256:
            raise UserError(
                f"{path} has moved or changed since the split was made. "
                f"Restore it, or say where the dataset is now: {split_command(self._split.info)}"
            )
        return read_image(path, self._split.info.pixels)
