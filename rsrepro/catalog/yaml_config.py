"""Find and read model YAML files without importing Ultralytics."""

import ast
import json
import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rsrepro.errors import UserError, within
from rsrepro.yaml_reader import read_yaml, typed, written_out

_SCALED_NAME = re.compile(r"(yolov?\d+)([nslmx])")
_SECTIONS = ("backbone", "head")
_NOT_VARIABLES = {*_SECTIONS, "kpt_shape", "nc", "scale", "scales"}  # Ultralytics' parser fills these in.
_READ_BY_THE_PARSER = re.compile(r"None|[-+]?\d+[eE][-+]?\d+")


def read_config(reference: str, folder: Path | None) -> dict[str, Any]:
    """Read a YAML relative to `folder`. A bare name that is not there, or any with no folder, is Ultralytics' own.

    As in Ultralytics, `yolo11s.yaml` may stand for `yolo11.yaml` at scale s, and the default is the first scale.
    As in many forks, a layer may name a top-level key, such as `head_channel`, in place of its value.
    """
    path = _find(reference, folder)
    config = _load(path)
    for number, layer in enumerate([*config["backbone"], *config["head"]]):
        _check_layer(layer, number, f"{path}, layer {number}")

    named = _SCALED_NAME.search(Path(reference).name)
    scales = config.get("scales") or {}
    if not isinstance(scales, dict):
        raise UserError(f"{path}: scales must map each letter to [depth, width, max_channels].")
    config["scale"] = named[2] if named else str(config.get("scale") or next(iter(scales), ""))
    if scales and config["scale"] not in scales:
        raise UserError(f"{path} has no scale '{config['scale']}'. It has {', '.join(scales)}.")
    # Neither the class count, which comes from the dataset, nor the other scales shape the network.
    return config | {"nc": 1, "scales": {config["scale"]: scales[config["scale"]]} if scales else None}


def local_file(reference: str, folder: Path) -> Path | None:
    """Find the user's own file for a name, which may have a scale that the file's name lacks."""
    path = folder / Path(reference).expanduser()
    return next((path.with_name(name) for name in _spellings(path.name) if path.with_name(name).is_file()), None)


def is_shipped(name: str, config: dict[str, Any]) -> bool:
    """Say whether a file's content is that of the file which Ultralytics ships under its name."""
    with suppress(UserError):
        return read_config(name, folder=None) == config
    return False


def is_shipped_name(name: str) -> bool:
    with suppress(UserError):
        return bool(_find(name, folder=None))
    return False


def read_layers_file(path: Path) -> dict[str, Any]:
    """Read a file's text values, and refuse one that is too large or is no model file."""
    content = read_yaml(path, unique_keys=False)
    for section in _SECTIONS:
        layers = content.get(section) if isinstance(content, dict) else None
        if not isinstance(layers, list) or not layers:
            raise UserError(f"{path} is not an Ultralytics model file: it has no list of layers under '{section}'.")
    return content


def scale_is_assumed(reference: str, folder: Path | None) -> bool:
    """Say whether a file offers several scales, and neither its name nor its content chooses one."""
    config = _load(_find(reference, folder))
    is_chosen = config.get("scale") or _SCALED_NAME.search(Path(reference).name)
    return len(config.get("scales") or {}) > 1 and not is_chosen


@cache
def stock_layers() -> frozenset[str]:
    """Return the names of the layers that Ultralytics' parser knows."""
    imports = ast.parse((_ultralytics() / "nn" / "tasks.py").read_bytes()).body
    layers = (node for node in imports if isinstance(node, ast.ImportFrom) and node.module == "ultralytics.nn.modules")
    return frozenset({"Silence", *(alias.name for node in layers for alias in node.names)})


def _load(path: Path) -> dict[str, Any]:
    """Read a model file, with its variables filled in and its values typed."""
    content = read_layers_file(path)
    variables = {key: value for key, value in content.items() if key not in _NOT_VARIABLES}
    with within(f"{path}, with its variables filled in"):
        sections = written_out({section: _filled_in(content[section], variables) for section in _SECTIONS})
    config = typed(content) | {section: list(map(_typed_layer, layers)) for section, layers in sections.items()}
    try:
        return json.loads(json.dumps(config, allow_nan=False))
    except ValueError:
        raise UserError(f"Cannot read {path}: it holds inf or nan. Write a large number, or text in quotes.") from None


def _typed_layer(layer: Any) -> Any:
    """Type a layer's values. Its class keeps its name, even if that is `No`."""
    match layer:
        case [sources, repeats, name, list(arguments)]:
            # Ultralytics' parser converts None and 1e-3 itself. Stored runs have them as text, and so do their ids.
            values = [str(each) if _READ_BY_THE_PARSER.fullmatch(str(each)) else typed(each) for each in arguments]
            return [typed(sources), typed(repeats), name, values]
    return typed(layer)


def _filled_in(content: Any, variables: dict[str, Any]) -> Any:
    """Put each variable's value in place of its name."""
    if isinstance(content, list):
        return [_filled_in(item, variables) for item in content]
    return variables.get(content, content) if isinstance(content, str) else content


def _ultralytics() -> Path:
    package = find_spec("ultralytics")  # Found without importing it, which would import torch.
    assert package and package.origin
    return Path(package.origin).parent


def _spellings(name: str) -> tuple[str, str]:
    """Return a file's name as it is, and without its scale."""
    return name, _SCALED_NAME.sub(r"\1", name)


def _find(reference: str, folder: Path | None) -> Path:
    if folder and (path := local_file(reference, folder)):
        return path
    families = sorted(_ultralytics().glob("cfg/models/*")) if reference == Path(reference).name else []
    for path in (family / name for name in _spellings(reference) for family in families):
        if path.is_file():
            return path
    raise UserError(
        f"There is no model file {(folder or Path()) / reference}, nor does Ultralytics ship '{reference}'."
    )


def _check_layer(layer: object, number: int, place: str) -> None:
    match layer:
        case [_, _, "TorchVision", list(arguments)] if arguments[2:3] not in ([None], ["None"]):
            raise UserError(
                f"{place}: {layer} would download pretrained weights, and nothing is downloaded here. "
                "Give None as its third argument."
            )
        case [int() | list() as sources, int(), str(), list()]:
            for source in sources if isinstance(sources, list) else [sources]:
                if not isinstance(source, int) or not -max(number, 1) <= source < number:
                    raise UserError(f"{place}: it reads layer {source}, which is not one of the layers before it.")
            return
    raise UserError(f"{place}: {layer} is not a layer of the form [from, repeats, module, [arguments]].")
