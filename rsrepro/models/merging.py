"""Have a user's blocks merge their branches for deployment, and check that their outputs stay the same.

There is no one name for the method that merges, so each that looks like one is tried on a copy of the block.
"""

import copy
import inspect
import logging
import re
from collections.abc import Sized
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from rsrepro.models._ultralytics import inherits
from rsrepro.models.detector import Detector, is_known
from rsrepro.models.isolation import forked_generators

AnyDetector = TypeVar("AnyDetector", bound=Detector)
_Call = tuple[tuple[Any, ...], dict[str, Any]]  # A block's positional and keyword arguments.

# In the order in which they are tried. The last ones often do only a part of the work.
_METHOD_NAMES = (
    r"((switch|convert)_?(to_?)?|to_)?deploy(_mode)?",
    r"(structural_)?re_?param\w*",
    r"fuse",
    r"(fuse|merge)(_\w+)?",
)
TOLERANCE = 1e-3  # Of an output's norm.


def merge_own_blocks(detector: AnyDetector) -> AnyDetector:
    """Return a detector in evaluation mode with its blocks merged. Those that cannot be are named in `unmerged`."""
    if not any(map(_merging_methods, detector.modules())):
        return detector
    with forked_generators():
        torch.default_generator.manual_seed(0)
        device = next(detector.parameters()).device
        whole: _Call = (torch.rand(1, 3, detector.imgsz, detector.imgsz).to(device),), {}
        faults: dict[str, str] = {}
        merged = _merge("", copy.deepcopy(detector), _calls(copy.deepcopy(detector), whole), faults)
        try:
            _compare(merged, detector, whole)  # A parent may use a block's weights without calling the block.
        except Exception as error:
            names = [type(block).__name__ for block in detector.modules() if _merging_methods(block)]
            merged, faults = detector, dict.fromkeys(names, f"with its blocks merged, the network {_fault(error)}")
    for name, fault in faults.items():
        _warn_once(f"{name} is counted, timed and exported with its branches unmerged: {fault}.")
    merged.unmerged = tuple(faults)
    return merged


def _merging_methods(block: nn.Module) -> list[str]:
    """Name the methods of a user's block that may merge it. A head's `fuse` drops outputs, and is called elsewhere."""
    if is_known(block) and not isinstance(block, Detector):
        return []
    names = (name for pattern in _METHOD_NAMES for name in dir(type(block)) if re.fullmatch(pattern, name))
    return [
        name
        for name in dict.fromkeys(names)
        if _needs_only_self(inspect.getattr_static(type(block), name))
        and not (name == "fuse" and inherits(type(block), "Detect"))
    ]


def _needs_only_self(method: object) -> bool:
    if not inspect.isfunction(method):
        return False
    others = list(inspect.signature(method).parameters.values())[1:]
    return all(
        each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in others
    )


def _calls(detector: Detector, whole: _Call) -> dict[str, _Call]:
    """Run a detector, and return arguments for each block that may merge, by its name.

    The arguments are noise in the real inputs' shapes, since an untrained network's maps are too small to show a fault.
    """
    calls = {"": whole}

    def noise(given: Tensor) -> Tensor:
        return torch.randn(given.shape).to(given) if given.is_floating_point() else given.clone()

    with ExitStack() as hooks:
        for name, block in detector.named_modules():
            if name and _merging_methods(block):

                def note(_: nn.Module, *call: Any, name: str = name) -> None:
                    calls[name] = tree_map_only(Tensor, noise, call)

                hooks.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        detector.run_network(*whole[0])
    return calls


def _merge(path: str, block: Any, calls: dict[str, _Call], faults: dict[str, str], is_done: bool = False) -> Any:
    """Return a block merged, with all that is inside it. Its own method comes first, as it may need its children.

    `is_done` says that its parent's method has merged it already. A failure to merge it again is then not reported.
    """
    problems, before = [], {name: _layout(child) for name, child in block.named_children()}
    for method in _merging_methods(block):
        try:
            trial = _merged_by(method, copy.deepcopy(block))
            if path in calls:
                _compare(trial, block, calls[path])
        except Exception as error:
            problems.append(f"after its {method}(), it {_fault(error)}")
            continue
        if _layout(trial) != _layout(block):
            block, problems = _without_unused(trial, calls[path]) if path and path in calls else trial, []
            break
    if problems and not is_done:
        faults.setdefault(type(block).__name__, problems[0])
    merged: dict[nn.Module, nn.Module] = {}  # A child that has several names stays one child.
    for name, child in block._modules.items():
        if child is not None and any(map(_merging_methods, child.modules())):
            if child not in merged:
                has_changed = is_done or _layout(child) != before.get(name)
                merged[child] = _merge(f"{path}.{name}".lstrip("."), child, calls, faults, has_changed)
            block._modules[name] = merged[child]
    return block


def _merged_by(method: str, block: Any) -> Any:
    """Call a method that changes its block, or that returns the layer to use in its place, as RepViT's does."""
    before, result = _layout(block), getattr(block, method)()
    if isinstance(result, nn.Module) and result is not block and not isinstance(block, Detector):
        return result.eval()
    # Ultralytics' blocks leave it to the caller to change their `forward`.
    if hasattr(block, "forward_fuse") and _layout(block) != before:
        block.forward = block.forward_fuse
    return block.eval()


def _without_unused(block: nn.Module, call: _Call) -> nn.Module:
    """Drop the branches that a merged block has kept but no longer calls, so that their parameters are not counted."""
    for name in [] if isinstance(block, Sized) else list(block._modules):  # A container skips a missing layer.
        trial = copy.deepcopy(block)
        delattr(trial, name)
        with suppress(Exception):  # The block fails without that branch, so the branch stays.
            if all(map(torch.equal, _outputs(trial, call), _outputs(block, call))):
                block = trial
    return block


def _layout(block: nn.Module) -> object:
    """Describe what merging changes: a block's layers, its tensors' shapes, or a flag such as `deploy`."""
    flags = [[value for value in vars(each).values() if type(value) is bool] for each in block.modules()]
    return [type(each) for each in block.modules()], [each.shape for each in block.state_dict().values()], flags


def _outputs(block: nn.Module, call: _Call) -> list[Tensor]:
    """Run a copy of a block on a copy of its arguments, since it may change either."""
    block, (arguments, keywords) = copy.deepcopy(block), tree_map_only(Tensor, Tensor.clone, call)
    torch.default_generator.manual_seed(0)
    result = block(*arguments, **keywords)
    return [each.float().nan_to_num(0, 0, 0) for each in tree_leaves(result) if isinstance(each, Tensor)]


class _OutputChanged(Exception):
    """A merged block computes something else."""


def _compare(merged: nn.Module, original: nn.Module, call: _Call) -> None:
    ours, expected = _outputs(merged, call), _outputs(original, call)
    if [each.shape for each in ours] != [each.shape for each in expected]:
        raise _OutputChanged("gives outputs of other shapes")
    for output, wanted in zip(ours, expected, strict=True):
        if (share := float((output - wanted).norm() / wanted.norm().clamp(min=1e-12))) > TOLERANCE:
            raise _OutputChanged(f"gives an output that differs by {share:.1%}")


def _fault(error: Exception) -> str:
    line = str(error).partition("\n")[0]
    return line if isinstance(error, _OutputChanged) else f"fails with {type(error).__name__}: {line}"


@cache
def _warn_once(line: str) -> None:
    logging.getLogger(__name__).warning(line)
