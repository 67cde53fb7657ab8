"""Tell a user's modules and losses which epoch begins, through their method `set_epoch(epoch, epochs)`."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from rsrepro.errors import UserError
from rsrepro.models.isolation import forked_generators
from rsrepro.training.state import BUFFERS, capture, changes, preserved, restore, state_containers, variables


def set_epoch(network: nn.Module, epoch: int, epochs: int) -> None:
    """Call each `set_epoch` in a network, with the epoch counted from 0. A method may also take only the epoch."""
    for owner, method in epoch_methods(network):
        before = _trained_parts(network)
        method(*(epoch, epochs)[: 1 if _takes_one(method) else 2])
        if _trained_parts(network) != before:
            raise UserError(
                f"{owner}.set_epoch changes layers, parameters or requires_grad in epoch {epoch}, which the optimizer "
                "would not follow. Make every layer in __init__, and let `forward` skip or detach it by the epoch."
            )


def begin_epoch(network: nn.Module, average: nn.Module, epoch: int, epochs: int) -> None:
    """Set the epoch of a network and of its EMA, which would otherwise lag behind a value that is set by the epoch."""
    if not epoch_methods(network):
        return
    # The two share their classes and globals, which must change only once.
    own = state_containers(network)
    shared = {path: container for path, container in state_containers(average).items() if own.get(path) is container}
    state = capture(shared)
    with forked_generators():
        set_epoch(average, epoch, epochs)
    restore(shared, state)
    average.eval()
    set_epoch(network, epoch, epochs)


def epoch_obstacle(network: nn.Module, epochs: int) -> str | None:
    """Go through all epochs on a copy, and return why a CUDA graph would miss what `set_epoch` changes, or None."""
    if not epoch_methods(network):
        return None
    found = []
    with preserved(network), forked_generators():
        trial = copy.deepcopy(network)
        containers = state_containers(trial)

        def snapshot() -> dict[tuple[str, str], object]:
            """Return the values themselves. A graph follows a tensor that changes in place, but not a new one."""
            modes = {(name, "training"): module.training for name, module in trial.named_modules()}
            values = {
                (path, name): x for path, container in containers.items() for name, x in variables(container).items()
            }
            return modes | values

        for epoch in range(epochs):
            state, before = capture(containers), snapshot()
            set_epoch(trial, epoch, epochs)
            found += [name for path, name in changes(state, capture(containers)) if not path.endswith(BUFFERS)]
            found += [key[1] for key, value in snapshot().items() if not _is_same(before.get(key), value)]
    return f"its set_epoch changes {found[0]}, and not just the values in a buffer" if found else None


def epoch_methods(network: nn.Module) -> list[tuple[str, Callable[..., object]]]:
    """Find the methods, each with its owner's name. A loss or an assigner need not be a torch module."""
    plain = [getattr(value, "func", value) for value in variables(vars(network)).values()]
    parts: list[Any] = [*network.modules(), *plain]
    owners = {id(each): each for each in parts if callable(getattr(each, "set_epoch", None))}
    return [(getattr(each, "__name__", type(each).__name__), each.set_epoch) for each in owners.values()]


def _takes_one(method: Callable[..., object]) -> bool:
    kinds = [parameter.kind for parameter in inspect.signature(method).parameters.values()]
    return len(kinds) == 1 and kinds[0] != inspect.Parameter.VAR_POSITIONAL


def _trained_parts(network: nn.Module) -> list[object]:
    return [*network.modules(), *((id(each), each.requires_grad) for each in network.parameters())]


def _is_same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) in (int, float, str) and first == second)
