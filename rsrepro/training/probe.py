"""Find out, by running a network, whether its work can be replayed as a CUDA graph.

A graph repeats the same kernels on the same memory. So it silently freezes whatever Python decided, drew or counted
while the graph was captured.
"""

import pickle
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rsrepro.catalog.user_code import is_users
from rsrepro.training.state import BUFFERS, capture, changes, state_containers

_HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


def graph_obstacle(network: nn.Module, work: Callable[[], object]) -> str | None:
    """Run `work`, which uses the network, and return a clause that says why it cannot be a graph, or None."""
    for module in network.modules():
        if getattr(module, "graphable", True) is False:
            return f"{type(module).__name__} sets graphable = False"
    device, containers = next(network.parameters()).device, state_containers(network)
    state, tensors, generators = capture(containers), _tensors(network), _generator_states(device)
    found: list[str] = []
    with _Functions(device, found), _Operations(device, found), _noting_new_generators(found):
        work()
    if found:
        return found[0]
    for name, value in _generator_states(device).items():
        if value != generators[name]:
            return f"it draws from {name} generator"
    for name, tensor in _tensors(network).items():
        if name not in tensors or tensor.data_ptr() != tensors[name].data_ptr():
            return f"it rebinds the tensor {name}"
    for path, name in changes(state, capture(containers)):
        if isinstance(container := containers[path], type):
            return f"it changes {container.__name__}.{name}, which is kept on the class"
        # Training may change a buffer in place. Evaluation is rolled back, which a graph would not see.
        if not (path.endswith(BUFFERS) and network.training):
            return f"it changes {name}, which is not a buffer" if network.training else f"it changes {name}"
    if device.type == "cuda":
        with _raising_on_waits():  # Some operations wait for the GPU inside their kernels' launchers.
            work()
    return None


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return views, which keep the memory in use, so that a new tensor cannot get an old one's address."""
    return {name: tensor.detach() for name, tensor in chain(network.named_parameters(), network.named_buffers())}


def _generator_states(device: torch.device) -> dict[str, object]:
    torchs = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return {
        "Python's": random.getstate(),
        "NumPy's": pickle.dumps(np.random.get_state()),
        "torch's": [state.tolist() for state in torchs],
    }


@contextmanager
def _noting_new_generators(found: list[str]) -> Iterator[None]:
    """Note a generator that the user's code makes and drops, as in `np.random.default_rng().random()`.

    It leaves no state to compare. NumPy's gets its seed from Python's module `random`, so one watch finds both.
    """

    def watch(frame: FrameType, event: str, _: object) -> None:
        is_draw = event == "call" and frame.f_globals is vars(random)
        if is_draw and frame.f_back and is_users(frame.f_back.f_globals.get("__name__")):
            found.append(_located("it draws from Python's or NumPy's generator"))

    if sys.getprofile():  # A profiler that is running could not be put back.
        yield
        return
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextmanager
def _raising_on_waits() -> Iterator[None]:
    """Make torch raise an error wherever the host waits for the GPU."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It calls itself a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _located(what: str) -> str:
    """Add the user's file and line to a finding, if their code is running."""
    for frame, line in traceback.walk_stack(None):
        if is_users(frame.f_globals.get("__name__")):
            return f"{what} ({Path(frame.f_code.co_filename).name}, line {line})"
        if frame.f_code is graph_obstacle.__code__:
            break
    return what


class _Functions(TorchFunctionMode):
    """A mode that notes the reads of a tensor's values that never reach the dispatcher."""

    def __init__(self, device: torch.device, found: list[str]) -> None:
        super().__init__()
        self._device, self._found = device, found

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS and args[0].device == self._device:
            self._found.append(_located("it reads a tensor's values in Python"))
        return func(*args, **(kwargs or {}))


class _Operations(TorchDispatchMode):
    """A mode that notes the first operation which a graph cannot replay."""

    def __init__(self, device: torch.device, found: list[str]) -> None:
        super().__init__()
        self._device, self._found = device, found

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._found and (what := self._obstacle(func, args, kwargs or {}, result)):
            self._found.append(_located(what))
        return result

    def _obstacle(self, func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> str | None:
        name, tags = func.overloadpacket.__name__, func.tags
        devices = {value.device for value in (*args, result) if isinstance(value, Tensor)}
        if self._device not in devices:
            return None
        if torch.Tag.data_dependent_output in tags:
            return "it reads a tensor's values in Python"
        if name in _INDEXING:
            by_values = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        else:
            by_values = torch.Tag.dynamic_output_shape in tags and kwargs.get("output_size") is None
        if by_values:
            return "it makes a tensor whose shape depends on values"
        # Assigning a number to a slice also makes a tensor of it, but always on the host.
        is_literal = name == "lift_fresh" and (result.ndim > 0 or self._device.type == "cuda")
        if is_literal or (name in ("_to_copy", "copy_") and len(devices) > 1):
            return "it copies values between Python and the device"
        return None
