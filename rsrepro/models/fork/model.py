"""Have a fork read a model YAML and build its model, as its own trainer would."""

import ast
import re
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from rsrepro.catalog.spec import ForkYaml
from rsrepro.errors import UserError
from rsrepro.models.fork.containment import contained, scratch_folder
from rsrepro.models.fork.loading import ForkCopy
from rsrepro.studies.recipe import Recipe

# For each kind of head: the folder of its trainer, and the model's class in releases of Ultralytics.
_TASKS = {
    "detect": ("yolo/detect", "DetectionModel"),
    "obb": ("yolo/obb", "OBBModel"),
    "detr": ("rtdetr", "RTDETRDetectionModel"),
    "v10": ("yolov10", "YOLOv10DetectionModel"),
}
_OTHER_HEADS = re.compile("Segment|Pose|Classify|WorldDetect|YOLOE")


class ForkModel(NamedTuple):
    """A fork's model, with what its trainer knows about it."""

    model: Any
    task: str  # A key of _TASKS.
    loss_names: tuple[str, ...]  # Empty if the trainer does not list them.


def build_model(fork: ForkCopy, part: ForkYaml, num_classes: int, recipe: Recipe, oriented: bool) -> ForkModel:
    """Build the model that the fork's trainer would, with weights drawn from torch's global generator."""
    with fork.blamed(f"The fork {fork.name} itself cannot build {part.file_name}"), contained():
        config = _read(fork, part, oriented)
        task = _task(fork, head := config["head"][-1][2])
    if not task or (task == "obb") != oriented:
        boxes = "rotated" if oriented else "horizontal"
        raise UserError(f"{part.file_name} ends in {head}, which is no head for the split's {boxes} boxes.")
    folder, usual = _TASKS[task]
    trainer = list(ast.walk(_parsed(fork.source(f"models/{folder}/train.py"))))
    kind = _model_class(fork, config.get("model_class"), trainer, usual)
    with fork.blamed(f"The fork {fork.name} itself cannot build {part.file_name}"), contained():
        model = kind(config, nc=num_classes, verbose=False)
        defaults = fork.module("ultralytics.utils").DEFAULT_CFG
        model.args = type(defaults)(**vars(defaults) | recipe.model_dump())
        model.nc = num_classes
    return ForkModel(model, task, _loss_names(trainer))


def _read(fork: ForkCopy, part: ForkYaml, oriented: bool) -> dict[str, Any]:
    """Let the fork read the YAML, since its rules for a file's name choose the scale."""
    own_name = part.own_name or part.file_name
    with chdir(mkdtemp(dir=scratch_folder().name)):  # It would take "3n" in a folder's name for a scale too.
        (file := Path("given", Path(part.file_name).name)).parent.mkdir()
        for name in (file.name, own_name):
            file.with_name(Path(name).name).write_text(part.text, "utf-8")
        config = fork.tasks.yaml_model_load(file)
    config["yaml_file"] = file.name
    for letter in Counter(part.file_name) - Counter(own_name):
        if config.get("scale") != letter or not config.get("scales"):
            raise UserError(f"there is no such file, and the fork does not read the {letter} in its name as a scale")
    if oriented and (head := config["head"][-1])[2:] == ["Detect", ["nc"]]:  # As for any other row on such a split.
        head[2:] = "OBB", ["nc", 1]
    return config


def _task(fork: ForkCopy, head_name: str) -> str | None:
    """Say which of the fork's trainers a head is for. Return None for masks, keypoints and the like."""
    parents = getattr(getattr(fork.tasks, head_name, None), "__mro__", ())
    names = " ".join([head_name, *(parent.__name__ for parent in parents)])
    if _OTHER_HEADS.search(names):
        return None
    if "DETR" in names.upper():
        return "detr"
    if "OBB" in names.upper():
        return "obb"
    return "v10" if "v10" in names.lower() and hasattr(fork.tasks, _TASKS["v10"][1]) else "detect"


def _model_class(fork: ForkCopy, stated: str | None, trainer: list[ast.AST], usual: str) -> Any:
    """Find the class that the trainer's `get_model` makes. The trainer is only read, since it needs many packages."""
    methods = [node for node in trainer if isinstance(node, ast.FunctionDef) and node.name == "get_model"]
    calls = [node.func for method in methods for node in ast.walk(method) if isinstance(node, ast.Call)]
    names = {getattr(call, "id", None) or getattr(call, "attr", "") for call in calls}
    made = sorted(name for name in names if name.endswith("Model") or hasattr(getattr(fork.tasks, name, 0), "loss"))
    if not stated and len(made) > 1:
        raise UserError(
            f"The trainer of the fork {fork.name} chooses between {' and '.join(made)}. "
            f"Say which one in the model file, as in `model_class: {made[0]}`."
        )
    name = stated or (made[0] if made else usual)
    if not hasattr(kind := getattr(fork.tasks, name, None), "init_criterion"):
        raise UserError(
            f"The fork {fork.name} has no class {name} with a loss in ultralytics/nn/tasks.py. "
            "Ultralytics has kept its models so since June 2023."
        )
    return kind


def _loss_names(trainer: list[ast.AST]) -> tuple[str, ...]:
    for node in trainer:
        match node:
            case ast.Assign(targets=[ast.Attribute(attr="loss_names")], value=names):
                with suppress(ValueError):
                    return tuple(ast.literal_eval(names))
    return ()


def _parsed(source: str) -> ast.Module:
    with suppress(SyntaxError):
        return ast.parse(source)
    return ast.Module([], [])
