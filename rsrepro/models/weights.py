"""Put stored weights into a detector: an Ultralytics checkpoint's, or those of one of our runs."""

import re
from collections.abc import Mapping
from functools import cache

import safetensors.torch
import torch
from torch import Tensor

from rsrepro.catalog.spec import ModelSpec, Weights
from rsrepro.errors import UserError
from rsrepro.models.detector import Detector
from rsrepro.models.pt_file import Tensors, read_ultralytics_checkpoint
from rsrepro.runs.old_formats import renamed
from rsrepro.workspace import Workspace

LEAST_SHARE = 0.05  # Of a model's parameters. The weights of an unrelated network fit less than this.
_HEAD_LEVEL = re.compile(r"^(\w*cv\d)\.(\d+)")  # A head's branch, and its level.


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
    # A layer that an edit made starts at random, unless the file comes from a run with the same edit.
    for key, target in targets.items():
        if not key.isdigit() and len(_fitting(target, sources.get(key, {}))) == len(target):
            pairs.append((target, sources[key]))
    return [*pairs, (target_head, _match_levels(target_head, source_head))] if pairs else []


def _fitting(target: Tensors, source: Tensors) -> list[str]:
    """Name the tensors that two layers both have, with one shape."""
    return [name for name, tensor in target.items() if name in source and source[name].shape == tensor.shape]


def _mostly_fits(target: Tensors, source: Tensors) -> bool:
    """Tell whether two layers are of one kind and width. If only the input is wider, most tensors still fit."""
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
