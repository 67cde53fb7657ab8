"""Optimize one network, step for step as Ultralytics' trainer does."""

import torch
from torch import Tensor, nn

from rsrepro.models.detector import Detector, Targets, place
from rsrepro.records import Record
from rsrepro.training.checkpoint import under
from rsrepro.training.cuda_graphs import CudaStream, GraphedStep, PlainStep
from rsrepro.training.ema import Ema
from rsrepro.training.fast_path import TrainingPath, take_path
from rsrepro.training.losses import LossSums
from rsrepro.training.schedule import Schedule
from rsrepro.training.state import capture, load_weights, preserved, state_containers, weights_of

MAX_GRADIENT_NORM = 10.0
NORMS = tuple(layer for name, layer in vars(nn).items() if "Norm" in name)


class Counters(Record):
    """The part of a trainer's state that is not tensors."""

    steps: int
    last_update_step: int
    average_updates: int
    loss_scaler: dict[str, float | int]
    loss_names: tuple[str, ...] = ()  # Where they were not stored, the next step names the sums, in their order.


def parameter_groups(network: nn.Module) -> dict[str, list[nn.Parameter]]:
    """Group parameters by Ultralytics' rule: only "weights" decay, and only "biases" warm up from a higher rate."""
    groups: dict[str, list[nn.Parameter]] = {"weights": [], "norms": [], "biases": []}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            layer = network.get_submodule(name.rpartition(".")[0])
            groups["biases" if "bias" in name else "norms" if isinstance(layer, NORMS) else "weights"].append(parameter)
    return groups


class Trainer:
    """A detector with its optimizer, loss scaler and EMA.

    Its gradients and optimizer state exist from the start and change only in place, which CUDA graphs rely on.
    """

    def __init__(self, detector: Detector, schedule: Schedule, stream: CudaStream) -> None:
        self.detector = place(detector, stream.device).train()
        self.steps = 0
        self.path = TrainingPath()
        self._schedule, self._stream = schedule, stream
        self._last_update_step = -1
        self._parameters = {name: value for name, value in detector.named_parameters() if value.requires_grad}
        self.as_built = capture(state_containers(detector))
        self._ema = Ema(detector)
        self._optimizer = self._make_optimizer(fused=stream.device.type == "cuda")
        self._scaler = torch.amp.GradScaler(stream.device.type, enabled=schedule.recipe.amp)
        self._step_function = PlainStep(detector, self._scaler)
        self.losses = LossSums()

    @property
    def ema(self) -> Detector:
        return self._ema.ema

    def take_path(self, path: TrainingPath) -> None:
        """Leave the plain path for the one that `choose_path` found, before the first step."""
        self.path = path
        with preserved(self.detector):
            take_path(self.detector, path)
            take_path(self.ema, path._replace(kernels=False))
        if path.graphs:
            self._step_function = GraphedStep(self.detector, self._scaler, self._stream)

    def warm_up(self, images: Tensor, targets: Targets) -> None:
        """Let the libraries prepare for batches of this shape now, rather than at the first such step."""
        self._step_function.warm_up(images, targets)

    def step(self, images: Tensor, targets: Targets) -> None:
        """Add one batch's gradients, and update the weights and the EMA if the schedule says so.

        Args:
            images: (batch, 3, height, width) RGB values in [0, 1], on the trainer's device.
            targets: The batch's objects.
        """
        self.losses.add(self._step_function(images, targets), len(images))
        if self.steps - self._last_update_step >= self._schedule.batches_per_update(self.steps):
            self._update()
        self.steps += 1

    def is_finite(self) -> bool:
        """Tell whether every loss of this epoch was finite. This waits for the device, so do not call it each step."""
        return self.losses.is_finite()

    def end_epoch(self) -> list[float]:
        """Return the epoch's mean loss terms, in the order of `losses.names`, and reset them for the next epoch."""
        mean = (self.losses.values / self._schedule.steps_per_epoch).tolist()
        self.losses.values.zero_()
        if not self._schedule.recipe.carry_gradients:
            self._optimizer.zero_grad(set_to_none=False)
        return mean

    def tensors(self) -> dict[str, Tensor]:
        """Return every tensor that a checkpoint needs, by name."""
        networks = weights_of(self.detector, self.as_built, "raw/") | weights_of(self.ema, self.as_built, "averaged/")
        return networks | {"loss_sum": self.losses.values} | self._optimizer_tensors()

    def counters(self) -> Counters:
        return Counters(
            steps=self.steps,
            last_update_step=self._last_update_step,
            average_updates=self._ema.updates,
            loss_scaler=self._scaler.state_dict(),
            loss_names=tuple(self.losses.names),
        )

    def restore(self, tensors: dict[str, Tensor], counters: Counters) -> None:
        """Load what `tensors` and `counters` returned."""
        load_weights(self.detector, under("raw/", tensors))
        load_weights(self.ema, under("averaged/", tensors))
        for name, tensor in self._optimizer_tensors().items():
            tensor.copy_(tensors[name])
        self.losses.names, self.losses.values = list(counters.loss_names), tensors["loss_sum"].clone()
        self.steps, self._last_update_step = counters.steps, counters.last_update_step
        self._ema.updates = counters.average_updates
        self._scaler.load_state_dict(counters.loss_scaler)

    def _optimizer_tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            kept = self._optimizer.state[parameter] | {"grad": parameter.grad}
            tensors |= {f"{kind}/{name}": tensor for kind, tensor in kept.items()}
        return tensors

    def _make_optimizer(self, fused: bool) -> torch.optim.Optimizer:
        recipe = self._schedule.recipe
        decay = self._schedule.weight_decay
        groups = [
            {"name": name, "params": parameters, "weight_decay": decay if name == "weights" else 0.0}
            for name, parameters in parameter_groups(self.detector).items()
            if parameters
        ]
        optimizer: torch.optim.Optimizer
        if recipe.optimizer == "SGD":
            optimizer = torch.optim.SGD(
                groups, recipe.lr0, recipe.momentum, nesterov=True, fused=fused, foreach=not fused
            )
        else:
            kind = getattr(torch.optim, recipe.optimizer)
            optimizer = kind(groups, recipe.lr0, (recipe.momentum, 0.999), fused=fused, foreach=not fused)
        # Left to itself, fused SGD keeps uninitialised momentum when AMP skips the first update, as it usually does.
        moments = ["momentum_buffer"] if recipe.optimizer == "SGD" else ["exp_avg", "exp_avg_sq"]
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter)
            optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in moments}
            if recipe.optimizer != "SGD":
                optimizer.state[parameter]["step"] = parameter.new_zeros(())
        return optimizer

    def _update(self) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = self._schedule.learning_rate(self.steps, for_biases=group["name"] == "biases")
            if "momentum" in group:
                group["momentum"] = self._schedule.momentum(self.steps)
        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self._parameters.values(), MAX_GRADIENT_NORM)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        torch._foreach_zero_([parameter.grad for parameter in self._parameters.values()])  # type: ignore[misc]
        self._ema.update(self.detector, only_buffers=self.path.graphs)
        self._last_update_step = self.steps
