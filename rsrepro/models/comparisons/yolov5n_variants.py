"""Define stand-ins for two remote-sensing networks that change YOLOv5, built on the comparison's own YOLOv5n.

YOLO-TLA is arXiv 2402.14309, and YOLO-DRS is Biomimetics 8(6) 458. Only summaries of them could be read, so every
position, width and kernel here is our choice.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from rsrepro.catalog.spec import ModelSpec, UserYaml
from rsrepro.catalog.yaml_config import read_config
from rsrepro.models._ultralytics import torch_utils
from rsrepro.models.blocks.attention import Gam, MultiScaleAttention
from rsrepro.models.build import build_detector
from rsrepro.models.detector import Detector
from rsrepro.studies.recipe import Recipe

# Layers of yolov5n.yaml, with their widths.
BACKBONE_BLOCKS = {2: 32, 4: 64, 6: 128, 8: 256}
UPSAMPLERS = {11: 128, 15: 64}

STRIDE_4_LEVEL = [  # Layers 18 to 24. As everywhere in that file, widths are four times the n scale's.
    [-1, 1, "Conv", [128, 1, 1]],
    [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
    [[-1, 2], 1, "Concat", [1]],
    [-1, 3, "C3", [128, False]],
    [-1, 1, "Conv", [128, 3, 2]],
    [[-1, 18], 1, "Concat", [1]],
    [-1, 3, "C3", [256, False]],
]


def yolo_tla(num_classes: int, recipe: Recipe) -> Detector:
    """Add a stride-4 level, cross convolutions in the backbone's blocks, and global attention after each."""
    config = read_config("yolov5n.yaml", folder=None)
    for index in BACKBONE_BLOCKS:
        config["backbone"][index][2] = "C3x"
    top_down, bottom_up = config["head"][:8], config["head"][8:-1]
    config["head"] = [*top_down, *STRIDE_4_LEVEL, *bottom_up, [[21, 24, 27, 30], 1, "Detect", ["nc"]]]
    return _with_attention(_from_yaml(num_classes, recipe, config), Gam)


def yolo_drs(num_classes: int, recipe: Recipe) -> Detector:
    """Upsample by transposed convolutions. Multi-scale attention stands in for LEC, whose layers are unknown."""
    detector: Any = _from_yaml(num_classes, recipe, read_config("yolov5n.yaml", folder=None))
    for index, width in UPSAMPLERS.items():
        detector.body.layers[str(index)] = nn.ConvTranspose2d(width, width, 2, 2)
    return _with_attention(detector, MultiScaleAttention)


def _from_yaml(num_classes: int, recipe: Recipe, config: dict[str, Any]) -> Detector:
    network = UserYaml(name="yolov5n.yaml", label="YOLOv5n", config=config)
    return build_detector(ModelSpec(name=network.name, custom=(network,)), num_classes, recipe)


def _with_attention(detector: Any, attention: Callable[[int], nn.Module]) -> Detector:
    for index, width in BACKBONE_BLOCKS.items():
        detector.body.layers[str(index)] = nn.Sequential(detector.body.layers[str(index)], attention(width))
    torch_utils.initialize_weights(detector)
    return detector
