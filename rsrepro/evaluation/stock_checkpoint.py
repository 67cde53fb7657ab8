"""Make a detector from a checkpoint that Ultralytics' trainer wrote, without running anything that the file names.

The network is built anew from the YAML that the file holds, and then compared with the file's layers one by one.
"""

import json
import re
import tempfile
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from rsrepro.catalog.spec import ModelSpec, UserYaml
from rsrepro.catalog.yaml_config import read_config, stock_layers
from rsrepro.errors import UserError
from rsrepro.models import pt_file
from rsrepro.models._ultralytics import modules
from rsrepro.models.build import build_detector
from rsrepro.models.detector import Detector
from rsrepro.models.isolation import forked_generators
from rsrepro.studies.recipe import Recipe

_ADVICE = "Score the predictions.json that its own `val(save_json=True)` writes."
_HEADS = {"Detect": False, "v10Detect": False, "OBB": True, "OBB26": True}  # With whether its boxes are oriented.
_ACTIVATION = re.compile(r"(torch\.)?nn\.\w+\((\s*(\w+\s*=\s*)?([-\d.e]+|True|False)\s*,?)*\)")  # The parser runs it.
_SETTINGS = ("stride", "padding", "dilation", "groups", "kernel_size", "eps", "negative_slope", "scale_factor", "mode")


class StockCheckpoint(NamedTuple):
    detector: Detector  # In evaluation mode.
    classes: tuple[str, ...]
    recipe: Recipe  # Only its image size, batch size and cap on detections are the checkpoint's.


def load_stock_checkpoint(path: Path) -> StockCheckpoint:
    """Load a best.pt or last.pt of stock layers, taking its EMA if it has one."""
    saved = _read(path)
    model: Any = pt_file._model_in(saved)
    state = getattr(model, "state", {})
    config, names = state.get("yaml"), state.get("names")
    if not isinstance(config, dict) or not isinstance(names, dict | list) or "model" not in state["_modules"]:
        raise UserError(f"{path} holds no Ultralytics model. Use the best.pt or last.pt that training wrote.")
    classes = tuple(map(str, names if isinstance(names, list) else (names[key] for key in sorted(names, key=int))))
    part, recipe = _network(path, config), _recipe(saved.get("train_args") if isinstance(saved, dict) else None)
    spec = ModelSpec(name=part.name, custom=(part,), oriented=_HEADS[part.config["head"][-1][2]])
    with forked_generators():
        detector = build_detector(spec, len(classes), recipe)
    layers, theirs = nn.Sequential(*(layer.module for layer in detector.numbered_layers())), state["_modules"]["model"]
    tensors = dict(pt_file._state_dict(theirs))
    head: Any = layers[-1]
    if head.end2end and not any(name.startswith(f"{len(layers) - 1}.cv2.") for name in tensors):
        head.fuse()  # As `export --pt` leaves it.
    ours = {name: each.shape for name, each in layers.state_dict().items()}
    unequal = (name for name in ours | tensors if ours.get(name) != getattr(tensors.get(name), "shape", None))
    if difference := _first_difference(layers, theirs, "") or next(unequal, None):
        raise UserError(
            f"The model in {path} is not what today's Ultralytics builds from its YAML: it differs at "
            f"model.{difference}. It may be fused, or come from a fork. {_ADVICE}"
        )
    layers.load_state_dict(tensors)
    if not all(each.isfinite().all() for each in layers.state_dict().values()):
        raise UserError(f"The weights in {path} have NaN or infinite values. Use another checkpoint.")
    return StockCheckpoint(detector.eval(), classes, recipe)


class _NamingUnpickler(pt_file._Unpickler):
    """A reader whose stubs have the names of the classes that they stand for."""

    def find_class(self, module: str, name: str) -> Any:
        return pt_file._KNOWN.get(f"{module}.{name}") or type(name, (pt_file._Stub,), {})


def _read(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{folder}/data.pkl") as file:
                return _NamingUnpickler(file, archive, folder).load()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from error
    except Exception as error:  # A broken pickle can raise nearly anything.
        raise UserError(f"{path} {pt_file._fault(path, error)}") from error


def _network(path: Path, config: dict[Any, Any]) -> UserYaml:
    """Check a checkpoint's YAML as a user's file is checked, and refuse all that the parser could be made to run."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "checkpoint.yaml").write_text(json.dumps(config), encoding="utf-8")
            config = read_config("checkpoint.yaml", Path(folder))
        except (TypeError, ValueError, RecursionError, UserError) as error:
            cause = str(error).replace(str(Path(folder, "checkpoint.yaml")), "it")
            raise UserError(f"The model YAML in {path} cannot be used: {cause}") from error
    *names, head = (row[2] for row in [*config["backbone"], *config["head"]])
    if head not in _HEADS:  # RT-DETR's own trainer stretches images, where we would pad them.
        raise UserError(f"{path} ends in {head}, and only Ultralytics' YOLO detectors can be scored here. {_ADVICE}")
    if own := [name for name in names if name not in stock_layers() and not re.fullmatch(r"nn\.[A-Z]\w*", name)]:
        raise UserError(f"{path} has the layer {own[0]}, which stock Ultralytics lacks. {_ADVICE}")
    if (activation := config.get("activation")) and not _ACTIVATION.fullmatch(str(activation)):
        raise UserError(f"{path} has the activation {activation!r}, which is not a plain one of torch's. {_ADVICE}")
    return UserYaml(name="checkpoint.yaml", label=path.name, config=config)


def _recipe(arguments: object) -> Recipe:
    """Take what validation depends on from the trainer's settings. A batch size of -1 was chosen by the trainer."""
    given = dict(arguments) if isinstance(arguments, dict) else {}
    if isinstance(sides := given.get("imgsz"), list | tuple):
        given["imgsz"] = max(sides)
    values = {key: value for key in ("imgsz", "batch", "max_det") if type(value := given.get(key)) is int and value > 0}
    imgsz = max(values.get("imgsz", 640), 64)
    return Recipe.model_validate(values | {"imgsz": imgsz + -imgsz % 32, "amp": False})


def _first_difference(ours: nn.Module, theirs: Any, path: str) -> str:
    """Name the first layer that has another class or setting than its stub. Weights alone would not show that."""
    state, kind = getattr(theirs, "state", {}), type(theirs).__name__
    settings = ["add"] if type(ours).__module__.startswith("ultralytics.") else _SETTINGS
    if kind != type(ours).__name__ or any(
        state[key] != getattr(ours, key, state[key]) for key in settings if key in state
    ):
        return f"{path.rstrip('.')} ({kind})"
    children = {name: child for name, child in state.get("_modules", {}).items() if child is not None}
    if isinstance(ours, modules.SPPF):  # Releases differ in this one activation, for the same YAML.
        activation = type(children["cv1"].state["_modules"]["act"]).__name__
        ours.cv1.act = {"SiLU": nn.SiLU(), "Identity": nn.Identity()}.get(activation, ours.cv1.act)
    for name, child in children.items():
        if (own := ours._modules.get(name)) is None:
            return f"{path}{name} ({type(child).__name__})"
        if difference := _first_difference(own, child, f"{path}{name}."):
            return difference
    return ""
