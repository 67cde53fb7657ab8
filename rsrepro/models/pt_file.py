"""Read the weights in an Ultralytics .pt file, without running anything that the file names.

Such a file is a zip archive with a pickle of the whole model. Here every name in that pickle, except those of tensors
and plain containers, becomes a `_Stub`, which only keeps its attributes. `torch.load` cannot do this job. With
`weights_only` it refuses what forks save: files written by dill, and dictionaries of other classes. Without it, it
checks no checksum, and runs the code in a TorchScript archive whatever `pickle_module` it is given.
"""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.serialization import StorageType

from rsrepro.errors import UserError

_WRAPPERS = r"(?:(?:model|module|_orig_mod|student_model)\.)*"  # Of YOLO, parallel, compiled and distilled models.

Tensors = dict[str, Tensor]


class PtFile(NamedTuple):
    """A file's content. A module is a stub, which has its class's name, and its attributes in `state`."""

    saved: Any
    model: Any  # Its EMA, if it has one.
    state: dict[str, Any]  # The model's state dict.


def read_pt_file(path: Path) -> PtFile:
    try:
        with zipfile.ZipFile(path) as archive:
            model = _model_in(saved := _unpickle(archive))
        return PtFile(saved, model, dict(_state_dict(model)))
    except OSError as error:
        raise UserError(f"The weights file {path} cannot be read: {error.strerror or error}.") from error
    except Exception as error:  # A broken pickle can raise nearly anything.
        raise UserError(f"The weights file {path} {_fault(path, error)}") from error


def read_ultralytics_checkpoint(path: Path) -> Tensors:
    """Read the state dict of a model, or of its EMA if it has one.

    Args:
        path: A checkpoint that an Ultralytics trainer wrote, stripped or not, or a saved model or state dict.

    Returns:
        Tensors named `model.N....` by layer number. Those of floating point are float32.

    Raises:
        UserError: The file is damaged, holds something else, or holds a fused or diverged model.
    """
    tensors = {}
    for name, value in read_pt_file(path).state.items():
        if isinstance(value, Tensor) and (match := re.fullmatch(rf"{_WRAPPERS}(\d+\..+)", name)):
            dtype = torch.float32 if value.is_floating_point() else value.dtype
            tensors[f"model.{match[1]}"] = value.to(dtype, copy=True, memory_format=torch.contiguous_format)
    _check(path, tensors)
    return tensors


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

    state: dict[str, Any] = {}  # noqa: RUF012  It is replaced, and never changed in place.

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
}


def _unpickle(archive: zipfile.ZipFile) -> object:
    """Read the pickle in a file of torch's, and make only tensors, plain containers and stubs."""
    folder = archive.namelist()[0].partition("/")[0]

    @cache  # Many tensors may be views of one storage.
    def storage(key: str, kind: str) -> Tensor:
        data, dtype = bytearray(archive.read(f"{folder}/data/{key}")), StorageType(kind).dtype
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            # Each stub has a class of its own, since a pickle may change the class.
            return _KNOWN.get(f"{module}.{name}") or type(name, (_Stub,), {})

        def persistent_load(self, reference: Any) -> Tensor:
            _, kind, key, _device, _length = reference
            return storage(key, kind.__name__)

    with archive.open(f"{folder}/data.pkl") as file:
        return Unpickler(file).load()
