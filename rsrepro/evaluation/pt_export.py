"""Turn a detector into a checkpoint that `YOLO()` loads without rsrepro: stock Ultralytics' or, for its rows, a fork's.

For a row of stock layers, Ultralytics builds the model from a YAML that is written here.
So it can also train on from the file, or convert it.
"""

import copy
import inspect
import io
import pickle
import sys
from collections.abc import Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert

from rsrepro.catalog.spec import ModelSpec, UserYaml
from rsrepro.catalog.yaml_config import read_config, stock_layers
from rsrepro.errors import UserError
from rsrepro.evaluation.layout import Errors, InStockLayout, check_export, is_end_to_end
from rsrepro.models._ultralytics import ULTRALYTICS_VERSION, modules, ops, tasks
from rsrepro.models.detector import Detector
from rsrepro.models.detr import DetrDetector
from rsrepro.models.fork.detector import ForkDetector
from rsrepro.models.graph import IMAGES, LayerGraph, YamlRow
from rsrepro.models.inference import stretches
from rsrepro.models.isolation import forked_generators
from rsrepro.models.size import measure_layers
from rsrepro.utils import GREY

_ADVICE = "Export it with --onnx, which Ultralytics' YOLO() loads too."
_NO_LIMIT = 2**16  # On a layer's channels.


def pt_file(
    detector: Detector, model: ModelSpec, classes: Sequence[str], run: str, image: Tensor
) -> tuple[bytes, Errors]:
    """Return the file's content, and how far it is from the detector on a (1, 3, imgsz, imgsz) image."""
    is_fork = isinstance(detector, ForkDetector)
    network = _fork_network(detector) if is_fork else _stock_network(detector, model, len(classes))
    pickling = _pickling_as_released(detector.fork.prefix) if isinstance(detector, ForkDetector) else pickle
    settings = {"task": "obb" if detector.oriented else "detect", "imgsz": image.shape[2]}
    network.names, network.task, network.args = dict(enumerate(classes)), settings["task"], settings
    checkpoint = {"model": network, "train_args": settings, "epoch": -1, "version": ULTRALYTICS_VERSION, "run": run}
    checkpoint["stretches_images"] = stretches(detector)
    torch.save(checkpoint, content := io.BytesIO(), pickle_module=pickling)
    loaded = torch.load(io.BytesIO(content.getvalue()), pickle_module=pickling, weights_only=False)["model"]
    if isinstance(detector, ForkDetector):
        twin = copy.deepcopy(detector)
        twin.model = loaded
        in_layout = InStockLayout(twin).eval()
        return content.getvalue(), check_export(lambda x: in_layout(x).numpy(), detector, image, "the fork's model")
    loaded = loaded.fuse(verbose=False).eval()

    def exported(images: Tensor) -> NDArray:
        margin = -images.shape[2] % int(loaded.stride.max())  # As our networks pad their input.
        output = loaded(F.pad(images, (0, margin, 0, margin), value=GREY / 255))[0]
        if isinstance(detector, DetrDetector):
            output[..., :4] = box_convert(output[..., :4], "cxcywh", "xyxy") * images.shape[2]
        return output.numpy()

    return content.getvalue(), check_export(exported, detector, image, "Ultralytics' model")


def _fork_network(detector: Any) -> Any:
    """Copy a fork's model without its loss, as the fork's trainer saves it."""
    network = copy.deepcopy(detector.model).eval()
    for name in ("criterion", "loss_updates"):
        vars(network).pop(name, None)
    for layer in network.model:
        if isinstance(kind := vars(layer).get("type"), str):
            layer.type = kind.removeprefix(f"{detector.fork.prefix}.")
    return network


def _pickling_as_released(prefix: str) -> Any:
    """Stand in for `pickle`, so that a file names a fork's classes as the fork does, and not by our private copy."""

    class Pickler(pickle._Pickler):
        def save_global(self, obj: Any, name: str | None = None) -> None:
            if not (module := getattr(obj, "__module__", None) or "").startswith(f"{prefix}."):
                return super().save_global(obj, name)  # type: ignore[misc]
            line = f"{module.removeprefix(f'{prefix}.')}\n{obj.__qualname__}\n"
            self.write(pickle.GLOBAL + line.encode())  # type: ignore[attr-defined]
            return self.memoize(obj)  # type: ignore[attr-defined]

        dispatch: ClassVar[dict[type, Any]] = {**pickle._Pickler.dispatch, FunctionType: save_global}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(own if (own := f"{prefix}.{module}") in sys.modules else module, name)

    return SimpleNamespace(__name__="pickle", Pickler=Pickler, Unpickler=Unpickler)


def _stock_network(detector: Detector, model: ModelSpec, num_classes: int) -> Any:
    """Have Ultralytics build the detector's network, and give that the trained weights."""
    if not isinstance(body := getattr(detector, "body", None), LayerGraph):
        raise UserError(f"{model.label} is not made of Ultralytics' layers, so it has no .pt file. {_ADVICE}")
    layers = [layer.module for layer in detector.numbered_layers()]
    for module in nn.ModuleList(layers).modules():
        if not type(module).__module__.startswith(("ultralytics.", "torch.", "torchvision.")):
            name = type(module).__name__
            raise UserError(f"{model.label} has the layer {name}, which stock Ultralytics cannot load. {_ADVICE}")
    kind = tasks.OBBModel if detector.oriented else tasks.DetectionModel
    kind = tasks.RTDETRDetectionModel if isinstance(detector, DetrDetector) else kind
    try:
        with forked_generators():
            network = kind(_config(detector, body, model, num_classes), verbose=False)
        network.model.load_state_dict(nn.Sequential(*layers).state_dict())
    except Exception as error:
        raise UserError(
            f"Ultralytics' parser cannot build the layers of {model.label} from a YAML. {_ADVICE}"
        ) from error
    head = network.model[-1]
    if is_end_to_end(detector) and isinstance(head, modules.Detect):
        # Its predictor would otherwise take the one-to-many branch, which the run was not scored with.
        head.end2end, head.max_det = True, detector.max_det
        head.fuse()
    return network.eval()


def _config(detector: Detector, body: LayerGraph, model: ModelSpec, num_classes: int) -> dict[str, Any]:
    """Write a model YAML's content for the edited layers. It states each layer's real width, and scales only depth."""
    own = next((part.config for part in model.custom if isinstance(part, UserYaml)), None)
    config = copy.deepcopy(own or read_config(model.network.source, folder=None))
    unscaled = config.pop("depth_multiple", 1.0), config.pop("width_multiple", 1.0), _NO_LIMIT
    depth, width, max_channels = config["scales"][config["scale"]] if config["scales"] else unscaled
    numbers = {IMAGES: -1} | {key: number for number, key in enumerate(body.keys)}
    stated = [*config["backbone"], *config["head"]]
    *layers, head = (layer.module for layer in detector.numbered_layers())
    rows = []
    for number, (layer, cost) in enumerate(zip(layers, measure_layers(detector), strict=False)):
        channels = cost.shapes[0][0]
        if not (row := body.rows[number]):
            replaced = body.keys[number].removesuffix("_new")
            repeats = stated[int(replaced)][1] if replaced.isdigit() else 1
            row = _row_of(layer, channels, repeats, body.options[number])
        first = row.arguments[0] if row.arguments else None
        is_width = (
            type(first) is int and first >= 8 and channels == ops.make_divisible(min(first, max_channels) * width, 8)
        )
        rows.append(row._replace(arguments=[channels, *row.arguments[1:]]) if row.width or is_width else row)
    rows.append(YamlRow(1, type(head).__name__, ["nc", 1] if detector.oriented else ["nc", *stated[-1][3][1:]]))

    lines = []
    for number, (row, (source, *_)) in enumerate(zip(rows, body.sources, strict=True)):
        sources = [numbers[key] for key in ([source] if isinstance(source, str) else source)]
        sources = [-1 if each == number - 1 and row is not rows[-1] else each for each in sources]
        lines.append([sources[0] if isinstance(source, str) else sources, row.repeats, row.name, list(row.arguments)])
    in_backbone = next(n for n, key in enumerate(body.keys) if key.partition("_")[0] == str(len(config["backbone"])))
    scale = config["scale"] or "n"
    return config | {
        "nc": num_classes,
        "scale": scale,
        "scales": {scale: [depth, 1.0, _NO_LIMIT]},
        "end2end": is_end_to_end(detector),
        "backbone": lines[:in_backbone],
        "head": lines[in_backbone:],
    }


def _row_of(layer: Any, channels: int, repeats: int, options: Mapping[str, object]) -> YamlRow:
    """Write the row of a stock block that a module put in. The parser gives it `c1` and `n` itself."""
    block = layer[0] if type(layer) is nn.Sequential else layer
    if (name := type(block).__name__) not in stock_layers():
        raise ValueError(f"A YAML cannot name {name}.")
    given = {"shortcut": any(getattr(inner, "add", False) is True for inner in block.modules()), **options}
    parameters = [each for each in inspect.signature(type(block)).parameters.values() if each.name != "n"][2:]
    while parameters and parameters[-1].name not in given:
        parameters.pop()
    return YamlRow(repeats, name, [channels, *(given.get(each.name, each.default) for each in parameters)], channels)
