"""Save and load named tensors with a checksum, and load a finished run's network."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsrepro.errors import UserError
from rsrepro.files import replacing
from rsrepro.metrics.scores import ScoringProtocol
from rsrepro.models.build import build_detector
from rsrepro.models.detector import Detector
from rsrepro.models.reads import replaying
from rsrepro.records import arrays_checksum, arrays_sha256
from rsrepro.runs.folder import DamagedTensors, RunFolder, read_tensors
from rsrepro.runs.old_formats import renamed
from rsrepro.splits.info import split_info
from rsrepro.studies.request import RunSpec
from rsrepro.training.epochs import set_epoch
from rsrepro.training.state import load_weights
from rsrepro.workspace import Workspace


def load_trained(workspace: Workspace, spec: RunSpec, protocol: ScoringProtocol) -> Detector:
    """Build a finished run's detector and load its weights.

    This executes any code of the user's that the run holds, so call `runs.trust.require_consent` first.

    Args:
        workspace: The workspace that holds the run.
        spec: The run.
        protocol: `paper` loads the best epoch's weights, and `strict` the last epoch's.

    Returns:
        The detector, in evaluation mode on the CPU.
    """
    folder = RunFolder.of(workspace, spec.id)
    if not (path := folder.weights(protocol)).exists():
        raise UserError(f"This workspace holds no weights for {spec.model.name}, seed {spec.seed}: {path} is missing.")
    result, epochs = folder.result(), spec.recipe.epochs
    trained_epochs = (result and protocol == "paper" and result.best_epoch) or epochs
    with replaying(workspace, spec.model):
        detector = build_detector(spec.model, len(split_info(workspace, spec.split_id).classes), spec.recipe)
        for epoch in range(trained_epochs if spec.model.observed else 0):
            set_epoch(detector, epoch, epochs)
    load_weights(detector, renamed(load_tensors(path)[0], detector))
    return detector.eval()


def save_tensors(path: Path, tensors: Mapping[str, Tensor], note: str = "{}", *, in_place: bool = False) -> None:
    """Write a safetensors file with a checksum and a JSON note, one tensor at a time.

    The library's own writer needs contiguous copies of all tensors at once, and hides the error of a full disk.
    With `in_place` no file is replaced, but a crash can leave this one damaged.
    """
    arrays = dict(sorted(_arrays(tensors).items(), key=lambda item: -item[1].itemsize))  # Keeps each aligned.
    header: dict[str, object] = {"__metadata__": {"note": note, "sha256": arrays_checksum(arrays, note)}}
    end = 0
    for name, array in arrays.items():
        kind = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
        end += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") if in_place else replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in arrays.values():
            file.write(np.ascontiguousarray(array).data)
        if in_place:
            file.flush()
            os.fsync(file.fileno())


def load_tensors(path: Path) -> tuple[dict[str, Tensor], str]:
    """Return a file's tensors, on the CPU, and its note. Raise `DamagedTensors` if the file is not intact."""
    arrays, note = read_tensors(path)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, note


def load_checkpoint(folder: RunFolder) -> tuple[dict[str, Tensor], str]:
    """Load a run's checkpoint. If it was cut short while it was overwritten, first restore it from its spare."""
    try:
        return load_tensors(folder.checkpoint)
    except DamagedTensors:
        if not folder.spare_checkpoint.exists():
            raise
    shutil.copyfile(folder.spare_checkpoint, folder.checkpoint)  # The spare is the next to be overwritten.
    return load_tensors(folder.checkpoint)


def tensors_sha256(tensors: Mapping[str, Tensor]) -> str:
    """Hash the tensors' bytes, in order of name and whatever their memory layout."""
    return arrays_sha256(_arrays(tensors))


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names begin with the prefix, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, NDArray]:
    """Return views of tensors that are on the CPU, and copies of the others."""
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
