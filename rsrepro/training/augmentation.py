"""Apply Ultralytics' augmentations as a pure function of the seed, the epoch and the sample.

The transforms here make the same random draws and boxes as theirs, but copy far fewer pixels. Memory bandwidth, not
arithmetic, is what limits many loaders that work side by side.
"""

import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsrepro.models._ultralytics import augment, instance, ops
from rsrepro.studies.recipe import Recipe
from rsrepro.training.images import ImageCache
from rsrepro.utils import GREY

LabelDict = dict[str, Any]


class Augmenter:
    """The training transforms. It is also the dataset from which Ultralytics' mosaic and mixup draw further images."""

    cache = "ram"  # Makes mosaic draw from all samples, not from those that this process happened to load last.

    def __init__(self, images: ImageCache, recipe: Recipe, *, mix: bool) -> None:
        self._images = images
        self.use_obb = images.samples[0].polygons is not None
        mosaic, mixup = (recipe.mosaic, recipe.mixup) if mix else (0.0, 0.0)
        ranges = recipe.degrees, recipe.translate, recipe.scale, recipe.shear
        affine = Affine(*ranges, size=(recipe.imgsz, recipe.imgsz), preserve_obb=self.use_obb)
        placed = augment.Compose([Mosaic(self, recipe.imgsz, p=mosaic), affine])
        self._transform = augment.Compose(
            [
                placed,
                MixUp(self, pre_transform=placed, p=mixup),
                augment.RandomHSV(recipe.hsv_h, recipe.hsv_s, recipe.hsv_v),
                Flip(recipe.flipud, "vertical"),
                Flip(recipe.fliplr, "horizontal"),
            ]
        )

    def __call__(self, seed: int, epoch: int, index: int) -> tuple[NDArray[np.uint8], NDArray, NDArray]:
        """Return an (imgsz, imgsz, 3) BGR image, its (n,) class ids, and its (n, 4 or 5) boxes as in `Targets`."""
        random.seed(f"{seed} {epoch} {index}")
        np.random.seed([seed, epoch, index])
        labels = self._transform(self.get_image_and_label(index))
        objects = labels["instances"]
        objects.convert_bbox("xyxy")
        return labels["img"], labels["cls"], ops.xyxyxyxy2xywhr(objects.segments) if self.use_obb else objects.bboxes

    def __len__(self) -> int:
        return len(self._images.samples)

    def get_image_and_label(self, index: int) -> LabelDict:
        """Return one sample in the form that Ultralytics' transforms take."""
        sample, shape = self._images.samples[index], self._images.shapes[index]
        size_wh = np.array((sample.width, sample.height), np.float32)
        if sample.polygons is None:
            corners, boxes_xyxy = np.zeros((0, 4, 2), np.float32), sample.boxes_xyxy / np.tile(size_wh, 2)
        else:
            # Ultralytics spreads 100 points along the sides, which change nothing while the transforms are affine.
            corners = sample.polygons / size_wh
            boxes_xyxy = np.concatenate([corners.min(1), corners.max(1)], 1)
        return {
            "im_file": sample.path,
            "img": LazyImage(shape, partial(self._images.__getitem__, index)),
            "ori_shape": (sample.height, sample.width),
            "resized_shape": shape[:2],
            "cls": sample.class_ids,
            "instances": instance.Instances(boxes_xyxy, corners, bbox_format="xyxy"),
        }


class LazyImage(NamedTuple):
    """An image that is decoded only if some of it shows. A mosaic's tile often lies outside the final crop."""

    shape: tuple[int, ...]
    load: Callable[[], NDArray[np.uint8]]


class Mosaic(augment.Mosaic):
    """A mosaic that only lays the images out. `Affine` must come next, and paints the part that it reads."""

    def apply_image(self, labels: LabelDict, params: dict[str, Any]) -> LabelDict:
        labels["tiles"] = [
            (tile["labels_patch"]["img"], np.array([tile["padh"], tile["padw"]])) for tile in params["layout"]
        ]
        labels["img"] = _canvas(2 * self.imgsz)
        return labels


class Affine(augment.RandomPerspective):
    """Ultralytics' random affine transform, which first paints the third or so of a mosaic that it reads."""

    def apply_image(self, labels: LabelDict, params: dict[str, Any]) -> LabelDict:
        if tiles := labels.pop("tiles", None):
            canvas, (width, height) = labels["img"], params["size"]
            corners_xy = np.linalg.solve(params["M"], [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
            # Two more pixels each way cover interpolation and rounding.
            low = (corners_xy[1::-1].min(1).astype(int) - 2).clip(0, len(canvas))
            high = (corners_xy[1::-1].max(1).astype(int) + 3).clip(0, len(canvas))
            canvas[_window(low, high)] = GREY
            for image, origin in tiles:
                start, end = np.maximum(low, origin), np.minimum(high, origin + image.shape[:2])
                if (start < end).all():
                    canvas[_window(start, end)] = image.load()[_window(start - origin, end - origin)]
        else:
            labels["img"] = labels["img"].load()
        return super().apply_image(labels, params)


class MixUp(augment.MixUp):
    """A mixup that blends in bytes rather than in double precision, which can change a value by one level."""

    def apply_image(self, labels: LabelDict, params: dict[str, Any]) -> LabelDict:
        own, other, share = labels["img"], labels["mix_labels"][0]["img"], params["r"]
        cv2.addWeighted(own, share, other, 1 - share, -0.499, dst=own)  # The offset rounds down, as Ultralytics does.
        return labels


class Flip(augment.RandomFlip):
    """A flip in place, where Ultralytics makes a reversed view that is slow to copy."""

    def apply_image(self, labels: LabelDict, params: dict[str, Any]) -> LabelDict:
        if params["flip"]:
            cv2.flip(labels["img"], int(self.direction == "horizontal"), dst=labels["img"])
        return labels


@cache
def _canvas(side: int) -> NDArray[np.uint8]:
    return np.empty((side, side, 3), np.uint8)


def _window(start_yx: NDArray, end_yx: NDArray) -> tuple[slice, ...]:
    return tuple(map(slice, start_yx, end_yx))
