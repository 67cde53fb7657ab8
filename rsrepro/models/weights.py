"""Put stored weights into a detector: an Ultralytics checkpoint's, or those of one of our runs."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rsrepro.catalog.spec import ModelSpec, Weights
from rsrepro.errors import UserError
from rsrepro.models.detector import Detector
from rsrepro.models.graph import LayerGraph
from rsrepro.workspace import Workspace

LEAST_SHARE = 0.05  # Of a model's parameters. The first few layers, which many networks share, hold less.
_WRAPPERS = r"(?:(?:model|module|_orig_mod|student_model)\.)*"  # Of YOLO, parallel, compiled and distilled models.
_HEAD_LEVEL = re.compile(r"^(\w*cv\d)\.(\d+)")  # A head's branch, and its level.

Tensors = dict[str, Tensor]

# Format 1 had a YOLOv8n of its own. These are its parts, with their numbers in yolov8.yaml.
_FORMAT_1_LAYERS = {
    "stem": 0,
    **{f"stages.{stage}.{place}": 1 + 2 * stage + place for stage in range(4) for place in (0, 1)},
    **{"stages.3.2": 9, "top_down.p4": 12, "top_down.p3": 15},
    **{"bottom_up.down3": 16, "bottom_up.p4": 18, "bottom_up.down4": 19, "bottom_up.p5": 21},
}
_FORMAT_1_NAME = re.compile(r"(^|(?<=/))body\.(stem|stages\.\d\.\d|pre_head\.\d|(top_down|bottom_up)(\.\w+)?)(?=\.|$)")


@torch.no_grad()
def load_pretrained(workspace: Workspace, model: ModelSpec, detector: Detector) -> float | None:
    """Copy a model's pretrained weights into each layer that its edits left in place.

    Args:
        workspace: Holds the copy of the weights file.
        model: The model, which names that file.
        detector: The freshly built model, which is changed in place.

    Returns:
        The share of the detector's parameters that were copied, or None for a model without pretrained weights.
    """
    if not model.weights:
        return None
    sources = _by_layer(_read_pretrained(workspace, model.weights, detector))
    pairs = _pair_layers(_by_layer(detector.state_dict(keep_vars=True)), sources)
    copied = set()
    for target, source in pairs:
        for name in _fitting(target, source):
            target[name].copy_(source[name])
            copied.add(id(target[name]))
    parameters = list(detector.parameters())
    count, total = sum(each.numel() for each in parameters if id(each) in copied), sum(map(Tensor.numel, parameters))
    if count < LEAST_SHARE * total and not model.control:
        fit = f"only {count:,} of the {total:,} parameters" if count else "no layer"
        raise UserError(
            f"The weights in {model.weights.file_name} fit {fit} of {model.name}, so they are those of another "
            "network. Give the weights of that network, at that scale, or none."
        )
    return count / total


def renamed(tensors: Mapping[str, Tensor], detector: Detector) -> Tensors:
    """Give a format-1 file's tensors the names that they have in `detector`. A prefix such as raw/ is kept."""
    body = getattr(detector, "body", None)
    if not isinstance(body, LayerGraph):
        return {re.sub(r"(^|(?<=/))box_error\.", "box_loss.", name): tensor for name, tensor in tensors.items()}

    def new_name(match: re.Match[str]) -> str:
        part = match[2]
        if part.startswith("pre_head"):
            part = f"pre_head_{8 * 2 ** int(part[-1])}"  # By its stride.
        elif match[3] not in body.layers and part in _FORMAT_1_LAYERS:
            number = _FORMAT_1_LAYERS[part]
            part = f"{number}_new" if f"{number}_new" in body.layers else str(number)
        return f"body.layers.{part}"

    return {_FORMAT_1_NAME.sub(new_name, name): tensor for name, tensor in tensors.items()}


def read_ultralytics_checkpoint(path: Path) -> Tensors:
    """Read a model's state dict without running anything that the file names, taking its EMA if it has one.

    Such a file is a zip archive with a pickle of the whole model. `torch.load` would either import and call what the
    pickle names or, with `weights_only`, refuse the classes of forks and of older releases. Here every name but those
    of tensors and plain containers becomes a `_Stub`, which only keeps its attributes.

    Args:
        path: A checkpoint that an Ultralytics trainer wrote, stripped or not, or a saved model or state dict.

    Returns:
        Tensors named `model.N....` by layer number. Those of floating point are float32.

    Raises:
        UserError: The file is damaged, holds something else, or holds a fused or diverged model.
    """
    try:
        state = dict(_state_dict(_model_in(_unpickle(path))))
    except OSError as error:
        raise UserError(f"The weights file {path} cannot be read: {error.strerror or error}.") from error
    except Exception as error:  # A broken pickle can raise nearly anything.
        raise UserError(f"The weights file {path} {_fault(path, error)}") from error

    tensors = {}
    for name, value in state.items():
        if isinstance(value, Tensor) and (match := re.fullmatch(rf"{_WRAPPERS}(\d+\..+)", name)):
            dtype = torch.float32 if value.is_floating_point() else value.dtype
            tensors[f"model.{match[1]}"] = value.to(dtype, copy=True, memory_format=torch.contiguous_format)
    _check(path, tensors)
    return tensors


def _read_pretrained(workspace: Workspace, weights: Weights, detector: Detector) -> Tensors:
    path = workspace.weights / weights.sha256
    try:
        if weights.file_name.endswith(".safetensors"):
            tensors = renamed(safetensors.torch.load_file(path), detector)
        else:
            tensors = read_ultralytics_checkpoint(path)
    except (UserError, OSError, safetensors.SafetensorError) as error:
        message = str(error) if isinstance(error, UserError) else f"Cannot read {path}: {error}"
        raise UserError(message.replace(str(path), weights.file_name)) from error  # The user knows it by that name.
    if not _by_layer(tensors):
        raise UserError(f"{weights.file_name} holds neither an Ultralytics model nor the weights of one of our runs.")
    return tensors


def _by_layer(tensors: Mapping[str, Tensor]) -> dict[str, Tensors]:
    """Group tensors by their layer's key, in the layers' order. Within a layer they keep the rest of their name."""
    layers: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(?:(?:model\.)+|body\.layers\.|(?=head\.))(\w+)\.(.+)", name):
            layers.setdefault(match[1], {})[match[2]] = tensor
    return dict(sorted(layers.items(), key=lambda item: int(item[0]) if item[0].isdigit() else -1))


def _pair_layers(targets: dict[str, Tensors], sources: dict[str, Tensors]) -> list[tuple[Tensors, Tensors]]:
    """Pair the detector's layers with those of the file that they start from."""
    if not targets:
        return []
    # In Ultralytics and its forks, the head is the last layer.
    target_head, source_head = (each.pop("head" if "head" in each else [*each][-1]) for each in (targets, sources))
    target_stem, source_stem = targets.get("0", {}), sources.get("0", {})
    if target_stem.keys() == source_stem.keys() and not _mostly_fits(target_stem, source_stem):
        # The file may be of another scale, where unrelated layers have equal shapes: layer 1 at s is layer 3 at n.
        keys = [key for key in targets if key.isdigit() and _mostly_fits(targets[key], sources.get(key, {}))]
        pairs = [(targets[key], sources[key]) for key in keys]
    else:
        pairs = _align(targets, sources)
    # A layer that an edit made starts from scratch, unless the file is of a run with that edit.
    for key, target in targets.items():
        if not key.isdigit() and len(_fitting(target, sources.get(key, {}))) == len(target):
            pairs.append((target, sources[key]))
    return [*pairs, (target_head, _match_levels(target_head, source_head))] if pairs else []


def _fitting(target: Tensors, source: Tensors) -> list[str]:
    """Name the tensors that two layers both have, with one shape."""
    return [name for name, tensor in target.items() if name in source and source[name].shape == tensor.shape]


def _mostly_fits(target: Tensors, source: Tensors) -> bool:
    """Tell a layer whose input has grown, which keeps most of its tensors, from one of another kind or width."""
    return target.keys() == source.keys() and 2 * len(_fitting(target, source)) >= len(target)


def _fitting_weights(target: Tensors, source: Tensors) -> int:
    return sum(target[name].numel() for name in _fitting(target, source))


def _align(targets: dict[str, Tensors], sources: dict[str, Tensors]) -> list[tuple[Tensors, Tensors]]:
    """Pair the numbered layers in their order, although a layer that is inserted in a YAML shifts the later numbers.

    The pairing in which the most weights fit wins, and among those the one in which the most layers keep their number.
    """
    ours, theirs = ([key for key in layers if key.isdigit()] for layers in (targets, sources))

    @cache
    def best(i: int, j: int) -> tuple[int, int, tuple[tuple[str, str], ...]]:
        """Pair `ours[i:]` with `theirs[j:]`. Return the fitting weights, the equal numbers, and the pairs."""
        if i == len(ours) or j == len(theirs):
            return 0, 0, ()
        options = [best(i + 1, j), best(i, j + 1)]
        target, source = targets[ours[i]], sources[theirs[j]]
        if _mostly_fits(target, source):
            weights, equal, pairs = best(i + 1, j + 1)
            weights, equal = weights + _fitting_weights(target, source), equal + (ours[i] == theirs[j])
            options.insert(0, (weights, equal, ((ours[i], theirs[j]), *pairs)))
        return max(options, key=lambda option: option[:2])

    return [(targets[our_key], sources[their_key]) for our_key, their_key in best(0, 0)[2]]


def _match_levels(target: Tensors, source: Tensors) -> Tensors:
    """Number a source head's levels as the target's. A level may have been added first (P2) or last (P6)."""
    ours, theirs = ({match[2] for name in head if (match := _HEAD_LEVEL.match(name))} for head in (target, source))

    def shifted(by: int) -> Tensors:
        return {
            _HEAD_LEVEL.sub(lambda match: f"{match[1]}.{int(match[2]) + by}", name): x for name, x in source.items()
        }

    return max(map(shifted, (0, len(ours) - len(theirs), 1)), key=lambda head: _fitting_weights(target, head))


def _check(path: Path, tensors: Tensors) -> None:
    """Refuse tensors that training cannot start from."""
    convolutions = [name.removesuffix("conv.weight") for name in tensors if name.endswith(".conv.weight")]
    if not convolutions:
        raise UserError(
            f"The weights file {path} holds no Ultralytics model: it has no tensor named like model.0.conv.weight. "
            "Use the best.pt or last.pt that training wrote."
        )
    if not any(f"{prefix}bn.weight" in tensors for prefix in convolutions):
        raise UserError(
            f"The weights file {path} holds a fused model, whose batch norms are merged into its convolutions, so "
            "training cannot start from it. Use the best.pt or last.pt that training wrote."
        )
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(f"The weights file {path} has NaN or infinite values in {name}. Use another checkpoint.")


def _fault(path: Path, error: Exception) -> str:
    """Say why a file could not be unpickled, as the rest of a sentence."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`."
    if start.startswith(b"PK"):
        return f"is damaged or incomplete, or is not a checkpoint ({error}). Copy or download it again."
    return "is not a checkpoint as PyTorch 1.6 and later write them. Use the best.pt or last.pt that training wrote."


def _unpickle(path: Path) -> object:
    # Unlike torch's own reader, zipfile checks each member's checksum.
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{folder}/data.pkl") as file:
            return _Unpickler(file, archive, folder).load()


def _model_in(saved: object) -> object:
    """Find the model in what a trainer saved, and prefer its EMA."""
    if isinstance(saved, dict):
        for key in ("ema", "model", "state_dict", "model_state_dict"):
            if saved.get(key):
                return _model_in(saved[key])
    return saved


def _state_dict(model: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield the items of a saved state dict, or those that `state_dict()` would give for a saved module."""
    if isinstance(model, dict):
        yield from ((str(name), value) for name, value in model.items())
    elif isinstance(model, _Stub):
        unsaved = model.state.get("_non_persistent_buffers_set")
        for name, value in {**model.state.get("_parameters", {}), **model.state.get("_buffers", {})}.items():
            if value is None or (isinstance(unsaved, set) and name in unsaved):
                continue
            if not isinstance(value, Tensor):
                raise ValueError(f"{prefix}{name} is not a plain tensor")
            yield prefix + name, value
        for name, module in model.state.get("_modules", {}).items():
            yield from _state_dict(module, f"{prefix}{name}.")


class _Stub:
    """A stand-in for any class or function, and for what it makes. It accepts all that a pickle may do to those."""

    state: dict[str, Any] = {}  # noqa: RUF012  Only ever replaced.

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __call__(self, *arguments: object) -> "_Stub":
        return _Stub()

    def __setstate__(self, state: object) -> None:
        self.state = state if isinstance(state, dict) else {}

    __setitem__ = append = extend = add = __init__


def _tensor(storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: object) -> Tensor:
    return storage.as_strided(size, stride, offset)


_KNOWN = {
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "__builtin__.set": set,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _class, arguments, _state: rebuild(*arguments),
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.ShortStorage": torch.int16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
}


class _Unpickler(pickle.Unpickler):
    """A reader of torch's pickles that makes only tensors, plain containers and stubs."""

    def __init__(self, file: Any, archive: zipfile.ZipFile, folder: str) -> None:
        super().__init__(file)
        self.archive, self.folder = archive, folder

    def find_class(self, module: str, name: str) -> Any:
        return _KNOWN.get(f"{module}.{name}") or type("Stub", (_Stub,), {})  # A new class, which the pickle may change.

    def persistent_load(self, reference: Any) -> Tensor:
        """Read a storage as a flat tensor."""
        _, dtype, key, _device, _length = reference
        data = bytearray(self.archive.read(f"{self.folder}/data/{key}"))
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
