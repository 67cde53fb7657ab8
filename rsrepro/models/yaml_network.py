"""A detector from an Ultralytics model YAML."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.catalog.yaml_config import read_config
from rsrepro.conventions import GREY
from rsrepro.errors import UserError
from rsrepro.models.parts import modules, tasks
from rsrepro.models.stock_loss import EndToEndDetector, StockLossDetector
from rsrepro.models.yolo import YoloDetector
from rsrepro.studies.recipe import Recipe


class LayerGraph(nn.Module):
    """Parsed layers, each of which names its inputs in `f`, run up to the head."""

    def __init__(self, layers: Sequence[nn.Module], head: modules.Detect) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.sources: list[int | list[int]] = [layer.f for layer in layers]  # type: ignore[misc]
        self.head_sources: list[int] = head.f
        self.max_stride = int(head.stride.max())

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        if height % self.max_stride or width % self.max_stride:
            images = F.pad(images, (0, -width % self.max_stride, 0, -height % self.max_stride), value=GREY / 255)
        maps = [self.layers[0](images)]
        for layer, source in zip(self.layers[1:], self.sources[1:], strict=True):
            maps.append(layer(maps[source] if isinstance(source, int) else [maps[index] for index in source]))
        return [maps[index] for index in self.head_sources]


def yaml_detector(num_classes: int, recipe: Recipe, config: dict[str, Any]) -> YoloDetector:
    *layers, head = tasks.DetectionModel(dict(config), nc=num_classes, verbose=False).model
    if type(head) not in (modules.Detect, modules.v10Detect):
        raise UserError(f"it ends in {type(head).__name__}, and only the Detect and v10Detect heads can be trained")
    body = LayerGraph(layers, head)
    if hasattr(head, "one2one_cv2"):
        head.end2end = True
        return EndToEndDetector(body, head, recipe)
    return (YoloDetector if head.reg_max == 16 else StockLossDetector)(body, head, recipe)


def stock_detector(num_classes: int, recipe: Recipe, config: str) -> YoloDetector:
    """`config` names a file that Ultralytics ships, such as yolo11n.yaml."""
    return yaml_detector(num_classes, recipe, read_config(config, folder=None))


def user_detector(num_classes: int, recipe: Recipe, config: dict[str, Any]) -> YoloDetector:
    for _, _, name, _ in (*config["backbone"], *config["head"]):
        if "." not in name and name != "Silence" and not hasattr(tasks, name):
            raise UserError(f"Ultralytics has no module '{name}'. A block of your own goes into a slot of yolov8n")
    default_act = modules.Conv.default_act
    try:
        detector = yaml_detector(num_classes, recipe, config)
    finally:
        modules.Conv.default_act = default_act  # A parse that fails leaves the file's activation in every later Conv.
    detector.graphable = False  # Its layers are not known to be free of draws and host reads.
    return detector
