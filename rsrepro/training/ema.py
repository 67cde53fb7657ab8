"""Keep the exponential moving average (EMA) of a network's weights, which is what gets validated and saved."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rsrepro.models._ultralytics import torch_utils
from rsrepro.models.detector import is_known
from rsrepro.training.state import BUFFERS, Containers, State, capture, restore, state_containers, variables


class Ema(torch_utils.ModelEMA):
    """Ultralytics' EMA, which also follows tensors that a user's code rebinds or keeps in plain attributes.

    The user's other values, such as counters, are copied and not averaged.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self._averages: list[Tensor] = []
        self._sources: list[tuple[dict, str]] = []  # Looked up at each update, since a tensor may have been rebound.
        for name, module in network.named_modules(remove_duplicate=False):
            for source, key in _plainly_averaged(module):
                self._averages.append(getattr(self.ema.get_submodule(name), key))
                self._sources.append((source, key))
        self._containers = self._unshared_containers(network)
        for container in self._containers[0].values():  # Two names for one tensor may get a tensor each in training.
            container.update({name: tensor.clone() for name, tensor in _tensors(container).items()})

    @torch.no_grad()
    def update(self, model: nn.Module, *, only_buffers: bool = False) -> None:
        """Move the EMA towards the network. Set `only_buffers` if the user's code changes nothing but its buffers."""
        self.updates += 1
        share = 1 - self.decay(self.updates)
        torch._foreach_lerp_(self._averages, [source[key] for source, key in self._sources], share)
        if self._containers[0] and not only_buffers:
            self._containers = self._unshared_containers(model)
        ours, theirs = self._containers
        averaged: State = {path: {} for path in ours if path.endswith(BUFFERS) or not only_buffers}
        for path in averaged:
            for name, latest in _tensors(theirs[path]).items():
                averaged[path][name] = ours[path][name] = _follow(ours[path].get(name), latest, share)
        if not only_buffers:
            restore(ours, {path: values | averaged[path] for path, values in capture(theirs).items()})

    def _unshared_containers(self, network: nn.Module) -> tuple[Containers, Containers]:
        """Return the EMA's containers and the network's, without the classes and globals that the two share."""
        ours, theirs = state_containers(self.ema), state_containers(network)
        paths = [path for path in ours if path in theirs and ours[path] is not theirs[path]]
        return {path: ours[path] for path in paths}, {path: theirs[path] for path in paths}


def _plainly_averaged(module: nn.Module) -> Iterator[tuple[dict, str]]:
    """Yield the dictionary and key of each floating-point parameter, and of each stored buffer of a known layer."""
    for source in (module._parameters, module._buffers) if is_known(module) else (module._parameters,):
        for key, tensor in source.items():
            if tensor is not None and tensor.is_floating_point() and key not in module._non_persistent_buffers_set:
                yield source, key


def _tensors(container: Any) -> dict[str, Tensor]:
    return {name: value for name, value in variables(container).items() if type(value) is Tensor}


def _follow(average: object, latest: Tensor, share: float) -> Tensor:
    """Return the average after one update. It changes in place where possible, since a CUDA graph may read it."""
    if type(average) is not Tensor or (average.shape, average.dtype) != (latest.shape, latest.dtype):
        return latest.detach().clone()
    latest = latest.to(average.device)
    if not latest.is_floating_point():
        return average.copy_(latest)
    blend = average.lerp(latest, share)
    return average.copy_(blend.where(blend.isfinite(), latest))  # A mask may hold infinities.
