"""Make a detector from a checkpoint that Ultralytics' trainer wrote, without running anything that the file names.

The network is built anew from the YAML that the file holds, and then compared with the file's layers one by one.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from rsrepro.catalog.fork import pack
from rsrepro.catalog.spec import ForkYaml, ModelSpec, UserYaml
from rsrepro.catalog.yaml_config import read_config, stock_layers
from rsrepro.errors import UserError
from rsrepro.models.build import build_detector
from rsrepro.models.detector import Detector
from rsrepro.models.isolation import forked_generators
from rsrepro.models.pt_file import read_pt_file
from rsrepro.records import digest
from rsrepro.studies.recipe import Recipe

_HEADS = ("Detect", "v10Detect", "OBB", "OBB26", "RTDETRDecoder")
# Parsers run a YAML's activation as Python, and some run its names and arguments too.
_ACTIVATION = re.compile(r"(torch\.)?nn\.\w+\((\s*(\w+\s*=\s*)?([-\d.e]+|True|False)\s*,?)*\)")
_PLAIN_TEXT = re.compile(r"[\w.+-]*")
_SETTINGS = ("stride", "padding", "dilation", "groups", "kernel_size", "eps", "negative_slope", "scale_factor", "mode")
_FORK_ADVICE = "If it comes from a fork, name that with --fork."


class Checkpoint:
    """A best.pt or last.pt. Its EMA is taken, if it has one.

    Attributes:
        notes: What the trainer saved beside the model, such as `version`, `epoch` and `train_args`.
        classes: Their names, in the order of the network's outputs.
        recipe: Only its image size, batch size and cap on detections are the checkpoint's.
    """

    def __init__(self, path: Path) -> None:
        saved, model, state = read_pt_file(path)
        fields = getattr(model, "state", {})
        config, names = fields.get("yaml"), fields.get("names")
        if not (isinstance(config, dict) and isinstance(names, dict | list) and "model" in fields.get("_modules", ())):
            raise UserError(f"{path} holds no Ultralytics model. Use the best.pt or last.pt that training wrote.")
        self.path, self.notes = path, saved if isinstance(saved, dict) else {}
        self.classes = tuple(map(str, names if isinstance(names, list) else map(names.get, range(len(names)))))
        self.recipe = _recipe(self.notes.get("train_args"))
        self._layers = fields["_modules"]["model"]
        self._tensors = {name.removeprefix("model."): x for name, x in state.items() if name.startswith("model.")}
        self._file_name = re.split(r"[/\\]", str(config.get("yaml_file") or "model.yaml"))[-1]
        self._config = self._checked(config)
        head = self._config["head"][-1][2]
        self.stretches_images = bool(self.notes.get("stretches_images", "DETR" in head.upper()))  # Our exports set it.
        if re.search("Segment|Pose|Classify|World|YOLOE|Depth", head):
            raise UserError(f"{path} ends in {head}, and only plain and oriented detectors can be scored.")
        self.oriented = "OBB" in head.upper()

    @property
    def structure(self) -> str:
        """Hash its layers' classes, settings and shapes, and how they are joined."""
        sources = [row[0] for row in [*self._config["backbone"], *self._config["head"]]]
        shapes = {name: list(getattr(tensor, "shape", ())) for name, tensor in self._tensors.items()}
        return digest([sources, shapes, list(_described(self._layers))])

    def build(self, fork: Path | None = None) -> tuple[UserYaml | ForkYaml, Detector]:
        """Return its network and, in evaluation mode, its detector.

        Args:
            fork: The `ultralytics` folder of a fork. It is used if the checkpoint names the fork's version, or if
                stock Ultralytics cannot build the network.
        """
        is_forks = fork and f"{self.notes.get('version')}" in re.findall(r"\d+\.\d+\.\d+", _version_line(fork))
        faults = []
        for package in [fork] if is_forks else dict.fromkeys([None, fork]):
            try:
                part = self._fork_network(package) if package else self._stock_network()
                spec = ModelSpec(name=part.name, custom=(part,), oriented=self.oriented)
                with forked_generators():
                    detector = build_detector(spec, len(self.classes), self.recipe)
                self.load_into(detector)
                vars(detector)["stretches_images"] = self.stretches_images
                return part, detector.eval()
            except UserError as fault:
                faults.append(fault)
        raise faults[-1] if fork else UserError(f"{faults[0]} {_FORK_ADVICE}")

    def load_into(self, detector: Detector) -> None:
        """Give a detector these weights, or refuse if its layers are others."""
        layers = nn.Sequential(*(layer.module for layer in detector.numbered_layers()))
        head: Any = layers[-1]
        is_stock = type(head).__module__.startswith("ultralytics.")
        if is_stock and getattr(head, "end2end", False) and f"{len(layers) - 1}.cv2.0.2.weight" not in self._tensors:
            head.fuse()  # As `export --pt` leaves it.
        ours = {name: each.shape for name, each in layers.state_dict().items()}
        theirs = {name: getattr(each, "shape", None) for name, each in self._tensors.items()}
        unequal = (name for name in ours | theirs if ours.get(name) != theirs.get(name))
        if difference := _first_difference(layers, self._layers, "") or next(unequal, None):
            raise UserError(
                f"The model in {self.path} is not what its YAML builds: it differs at model.{difference}. "
                "It may be fused, or made by other code."
            )
        layers.load_state_dict(self._tensors)
        if not all(each.isfinite().all() for each in layers.parameters()):
            raise UserError(f"The weights in {self.path} have NaN or infinite values.")

    def _checked(self, config: dict[Any, Any]) -> dict[str, Any]:
        """Check a checkpoint's YAML as a user's file is checked, and refuse all that a parser could be made to run."""
        config = {key: value for key, value in config.items() if key not in ("yaml_file", "ch", "channels")}
        with tempfile.TemporaryDirectory() as folder:
            try:
                (file := Path(folder, "checkpoint.yaml")).write_text(json.dumps(config), encoding="utf-8")
                config = read_config(file.name, file.parent)
            except (TypeError, ValueError, RecursionError, UserError) as error:
                cause = str(error).replace(str(file), "it")
                raise UserError(f"The model YAML in {self.path} cannot be used: {cause}") from error
        for text in _texts(config):
            if not (_PLAIN_TEXT.fullmatch(text) or _ACTIVATION.fullmatch(text)) or "__" in text:
                raise UserError(f"The model YAML in {self.path} holds {text!r}, which is no plain name or activation.")
        return config

    def _stock_network(self) -> UserYaml:
        *names, head = (row[2] for row in [*self._config["backbone"], *self._config["head"]])
        own = [name for name in names if name not in stock_layers() and not re.fullmatch(r"nn\.[A-Z]\w*", name)]
        if own := own or [head] * (head not in _HEADS):
            raise UserError(f"{self.path} has the layer {own[0]}, which stock Ultralytics lacks.")
        config = json.loads(json.dumps(self._config))
        for row, layer in zip([*config["backbone"], *config["head"]], _children(self._layers).values(), strict=False):
            # Some releases gave SPPF no first activation, which today takes a longer row.
            activation = _children(_children(layer).get("cv1")).get("act")
            if row[2] == "SPPF" and len(row[3]) <= 2 and type(activation).__name__ == "Identity":
                row[3] = [row[3][0], row[3][1] if len(row[3]) == 2 else 5, 3]
        part = UserYaml(name="checkpoint.yaml", label=Path(self._file_name).stem, config=config)
        return part.model_copy(update={"label": same.label}) if (same := part.built_in()) else part

    def _fork_network(self, package: Path) -> ForkYaml:
        packed = _packed(package)
        # It lists only its own scale, which the fork then takes for a file that names none.
        config = {key: value for key, value in self._config.items() if key != "scale" and value is not None}
        return ForkYaml(
            name="checkpoint.yaml",
            label=Path(self._file_name).stem,
            fork_name=package.parent.name if package.name == "ultralytics" else package.name,
            archive=hashlib.sha256(packed).hexdigest(),
            file_name="checkpoint.yaml",
            text=yaml.safe_dump(config, sort_keys=False),
            packed=packed,
            package=package,
        )


_packed = cache(pack)


def _version_line(package: Path) -> str:
    lines = (package / "__init__.py").read_text("utf-8", "replace").splitlines()
    return next((line for line in lines if line.startswith("__version__")), "")


def _texts(content: object) -> Iterator[str]:
    if isinstance(content, dict | list):
        for item in content.values() if isinstance(content, dict) else content:
            yield from _texts(item)
    elif isinstance(content, str):
        yield content


def _recipe(arguments: object) -> Recipe:
    """Take what validation depends on from the trainer's settings. A batch size of -1 was chosen by the trainer."""
    given = dict(arguments) if isinstance(arguments, dict) else {}
    if isinstance(sides := given.get("imgsz"), list | tuple):
        given["imgsz"] = max(sides)
    values = {key: value for key in ("imgsz", "batch", "max_det") if type(value := given.get(key)) is int and value > 0}
    imgsz = max(values.get("imgsz", 640), 64)
    return Recipe.model_validate(values | {"imgsz": imgsz + -imgsz % 32, "amp": False})


def _children(stub: Any) -> dict[str, Any]:
    children = getattr(stub, "state", {}).get("_modules", {})
    return {name: child for name, child in children.items() if child is not None}


def _settings(stub: Any) -> dict[str, object]:
    """Return what weights do not show: the settings of one of torch's layers, or whether a block is residual."""
    state = getattr(stub, "state", {})
    keys = ["add"] if _children(stub) else _SETTINGS
    return {key: state[key] for key in keys if isinstance(state.get(key), int | float | str | tuple)}


def _described(stub: Any) -> Iterator[str]:
    yield f"{type(stub).__name__} {_settings(stub)}"
    for child in _children(stub).values():
        yield from _described(child)


def _first_difference(ours: nn.Module | None, theirs: Any, path: str) -> str:
    """Name the first layer that has another class or setting than its stub."""
    kind = type(theirs).__name__
    is_alike = kind == type(ours).__name__ and all(getattr(ours, key, x) == x for key, x in _settings(theirs).items())
    if ours is None or not is_alike:
        return f"{path.rstrip('.')} ({kind})"
    inside = (_first_difference(ours._modules.get(name), x, f"{path}{name}.") for name, x in _children(theirs).items())
    return next(filter(None, inside), "")
