"""Find, copy and restore what a user's code keeps outside a state dict.

That is its plain attributes, the values on its classes, its modules' globals, its closures and its own generators.
A running mean or a step counter in any of these must follow the weights into the EMA and the checkpoints.
"""

import io
import operator
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rsrepro.catalog.user_code import is_users
from rsrepro.models.detector import is_known
from rsrepro.models.fork.containment import PREFIX
from rsrepro.models.fork.fingerprint import names_in

STATE_KEY = "python/state"
BUFFERS = "._buffers"

Containers = dict[str, Any]
"""The objects that hold values, by the path to each. A container is a dictionary, or holds them as attributes."""

State = dict[str, dict[str, Any]]
"""By container and name, copies of values as nested lists of numbers, text and tensors."""

_MODULE_FIELDS = set(vars(nn.Module()))
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, deque, dict)}


class _NotData(Exception):
    """A value that cannot be copied and saved, such as a function or an open file."""


class _NamedGlobals:
    """The globals that one function names. A fork's files import thousands more, which are too many to follow."""

    scope: dict[str, Any]
    names: list[str]

    def __init__(self, function: FunctionType) -> None:
        has_run = function.__name__ == "__init__"  # A constructor may name every block of the fork.
        vars(self).update(scope=function.__globals__, names=[] if has_run else sorted(names_in(function.__code__)))

    def __setattr__(self, name: str, value: object) -> None:
        self.scope[name] = value

    def __delattr__(self, name: str) -> None:
        del self.scope[name]


_named_globals = cache(_NamedGlobals)  # A network and its EMA share each, as they share the globals.


def _is_forks(value: type | FunctionType) -> bool:
    return str(value.__module__).startswith(PREFIX)


def foreign_modules(network: nn.Module) -> dict[str, nn.Module]:
    """Return the modules of classes that are not known, and all inside them, by name."""
    inside = {each for module in network.modules() if not is_known(module) for each in module.modules()}
    return {name: module for name, module in network.named_modules() if module in inside}


def state_containers(network: nn.Module) -> Containers:
    """Return every place where the user's code in a network can keep a value. A built-in model has none."""
    containers: Containers = {}
    seen: dict[int, object] = {id(module): module for module in network.modules()}

    def hold(path: str, container: Any) -> None:
        if id(container) not in seen or isinstance(container, type):
            containers[path] = seen[id(container)] = container
            for name, value in variables(container).items():
                visit(f"{path}.{name}", value)

    def visit(path: str, value: Any) -> None:
        if id(value) in seen or isinstance(value, Tensor | str | int | float | None):
            return
        seen[id(value)] = value
        if isinstance(value, type | FunctionType) and _is_forks(value):  # It keeps its path when the fork is edited.
            path = f"{value.__module__.partition('.')[2]}:{value.__qualname__}"
            path += "'" * sum(each.rstrip("'") == path for each in containers) if path in containers else ""
        if isinstance(value, type):
            if is_users(value.__module__):
                hold(path, value)
                visit(f"{path}.__bases__", value.__bases__)
        elif isinstance(value, FunctionType):
            if is_users(value.__globals__.get("__name__")):
                hold(path, vars(value))
                hold(f"{path}.__globals__", _named_globals(value) if _is_forks(value) else value.__globals__)
                for number, cell in enumerate(value.__closure__ or ()):
                    hold(f"{path}.__closure__.{number}", cell)
        elif isinstance(value, ModuleType):
            if is_users(value.__name__):
                hold(path, vars(value))
        elif isinstance(value, partial):
            visit(path, [value.func, *value.args, *value.keywords.values()])
        elif isinstance(value, MethodType | staticmethod | classmethod):
            visit(path, [value.__func__, getattr(value, "__self__", None)])
        elif isinstance(value, list | tuple | dict):
            for number, each in enumerate(value.values() if isinstance(value, dict) else value):
                visit(f"{path}.{number}", each)
        elif hasattr(value, "__dict__") and (is_users(type(value).__module__) or type(value) is SimpleNamespace):
            hold(path, vars(value))
            visit(f"{path}.__class__", type(value))
            if isinstance(value, nn.Module):
                hold(path + BUFFERS, value._buffers)
        if isinstance(value, nn.Module):  # It is outside the network, as the parts of a fork's loss are.
            visit(f"{path}._modules", value._modules)

    for name, module in foreign_modules(network).items():
        visit(f"{name}.__class__", type(module))
        hold(name, vars(module))
        if not is_known(module):
            hold(name + BUFFERS, module._buffers)
    for name, value in variables(vars(network)).items():  # A loss may be a plain function.
        visit(name, value)
    return containers


def variables(container: Any) -> dict[str, Any]:
    """Return a container's values by name."""
    if isinstance(container, CellType):
        return {} if container == CellType() else {"cell_contents": container.cell_contents}
    if isinstance(container, _NamedGlobals):
        return {name: container.scope[name] for name in container.names if name in container.scope}
    values = vars(container) if isinstance(container, type) else container
    hidden = _MODULE_FIELDS if "_modules" in values else ()
    return {
        name: value
        for name, value in values.items()
        if name not in hidden and (not name.startswith("__") or isinstance(value, FunctionType))
    }


def capture(containers: Containers) -> State:
    """Copy every value that is data: numbers, text, tensors, arrays, generators, and collections of these."""
    state: State = {path: {} for path in containers}
    for path, container in containers.items():
        for name, value in variables(container).items():
            with suppress(_NotData):
                state[path][name] = _encode(value)
    return state


def changes(before: State, after: State) -> list[tuple[str, str]]:
    """Return the path and name of each value that differs."""
    return [
        (path, name)
        for path, values in before.items()
        for name in (values | after[path] if path in after else ())
        if name not in values or name not in after[path] or not _same(values[name], after[path][name])
    ]


def restore(containers: Containers, state: State) -> None:
    """Put captured values back. One that has not changed is left alone, with whatever shares its memory."""
    for path, name in changes(state, capture(containers)):
        container = containers[path]
        assign, delete = (operator.setitem, operator.delitem) if isinstance(container, dict) else (setattr, delattr)
        if name in state[path]:
            assign(container, name, _decode(state[path][name], variables(container).get(name)))
        else:
            delete(container, name)


@contextmanager
def preserved(network: nn.Module) -> Iterator[None]:
    """Undo whatever the user's code in the network changes meanwhile, also on classes that copies of it share."""
    containers = state_containers(network)
    state = capture(containers)
    parameters = [p for module in foreign_modules(network).values() for p in module.parameters(recurse=False)]
    values = [parameter.detach().clone() for parameter in parameters]
    try:
        yield
    finally:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data.copy_(value)
        restore(containers, state)


def weights_of(network: nn.Module, as_built: State, prefix: str = "") -> dict[str, Tensor]:
    """Return the state dict and, for a network with a user's code, one more tensor that holds its other state.

    Text and flags that are still `as_built` are left out, since they may describe the machine, as a device's name does.
    """
    tensors = network.state_dict(prefix=prefix)
    if state := capture(state_containers(network)):
        changed = set(changes({path: as_built.get(path, {}) for path in state}, state))
        kept = {
            path: {name: value for name, value in values.items() if (path, name) in changed or _has_numbers(value)}
            for path, values in state.items()
        }
        torch.save(kept, content := io.BytesIO())
        tensors[prefix + STATE_KEY] = torch.frombuffer(bytearray(content.getbuffer()), dtype=torch.uint8)
    return tensors


def load_weights(network: nn.Module, tensors: Mapping[str, Tensor], as_built: State | None = None) -> None:
    """Load what `weights_of` gave. Parameters and buffers are filled in place, since a CUDA graph may read them.

    Args:
        network: The network to fill.
        tensors: What `weights_of` gave, without its prefix.
        as_built: The state when the network was built. It is needed only if it has been trained or loaded since.
    """
    state: State = {}
    if STATE_KEY in tensors:
        content = io.BytesIO(tensors[STATE_KEY].numpy(force=True).tobytes())
        state = torch.load(content, next(network.parameters()).device, weights_only=True)
    # A user's buffer may be absent from the state dict, or start as None or with another shape.
    buffers = {
        f"{path.removesuffix(BUFFERS)}.{name}": value
        for path in state
        if path.endswith(BUFFERS)
        for name, value in state[path].items()
    }
    others = {name: tensor for name, tensor in tensors.items() if name != STATE_KEY and name not in buffers}
    network.load_state_dict({name: x for name, x in network.state_dict().items() if name in buffers} | others)
    for name, buffer in network.named_buffers():
        if isinstance(saved := buffers.get(name), Tensor) and saved.shape == buffer.shape:
            buffer.copy_(saved)
    containers = state_containers(network)
    as_built = capture(containers) if as_built is None else as_built
    restore(containers, {path: as_built.get(path, {}) | values for path, values in state.items()})


def _encode(value: Any) -> Any:
    """Copy a value into the form that `State` describes, or raise `_NotData`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, value.dtype.str, list(value.shape), value.tolist()]
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [kind, *map(_encode, value.items() if isinstance(value, dict) else value)]
    if isinstance(value, random.Random):
        return ["generator", _encode(value.getstate())]
    if isinstance(value, np.random.Generator):
        return ["generator", _encode(value.bit_generator.state)]
    if isinstance(value, np.random.RandomState):
        return ["generator", _encode(value.get_state())]
    if isinstance(value, torch.Generator):
        return ["generator", _encode(value.get_state().numpy())]
    raise _NotData


def _decode(node: Any, current: Any = None) -> Any:
    """Undo `_encode`. A generator or a mutable collection is filled in place, and so keeps its class and settings."""
    if not isinstance(node, list):
        return node.clone() if isinstance(node, Tensor) else node
    kind, *parts = node
    if kind in ("array", "scalar"):
        array = np.array(parts[2], parts[0]).reshape(parts[1])
        return array if kind == "array" else array[()]
    values = list(map(_decode, parts))
    if kind == "generator":
        if isinstance(current, np.random.Generator):
            current.bit_generator.state = values[0]
        elif isinstance(current, random.Random):
            current.setstate(values[0])
        elif current is not None:
            current.set_state(torch.from_numpy(values[0]) if isinstance(current, torch.Generator) else values[0])
        return current
    if kind == "tuple" or not isinstance(current, _COLLECTIONS[kind]):
        return _COLLECTIONS[kind](values)
    filled: Any = current
    filled.clear()
    if kind in ("list", "deque"):
        filled.extend(values)
    else:
        filled.update(_COLLECTIONS[kind](values))
    return filled


def _has_numbers(node: Any) -> bool:
    """Tell whether an encoded value holds a number or a tensor, and not only text and flags."""
    return any(map(_has_numbers, node)) if isinstance(node, list) else type(node) in (int, float, Tensor)


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second.to(first.device))
    return first == second or (first != first and second != second)  # NaN stays NaN.
