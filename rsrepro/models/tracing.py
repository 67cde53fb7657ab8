"""Run a new layer once, to learn the shape of its output and to find a user's mistakes before training."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rsrepro.errors import UserError
from rsrepro.models.detector import lay_out_kernels
from rsrepro.models.graph import MapShape, Shape, maps_in

_BatchShape = tuple[int, int, int]  # The number of images, and their height and width.


def trace(module: nn.Module, inputs: Sequence[Shape], required: Shape = None, imgsz: int | None = None) -> Shape:
    """Run a module on zeros in evaluation mode, and return the shape of its output.

    Args:
        module: The module, which is left in training mode.
        inputs: The shape of each positional argument.
        required: The shape that it must return, if that is known.
        imgsz: For a user's code, the run's image size. The module then gets a square batch, as in training, and one
            rectangular image, as in validation. Without it, the module gets one small image.
    """
    module.eval()
    if imgsz is None:
        output = _run(module, inputs, (1, 128, 128), required)
    else:
        step = int(max(32, *(each.stride for each in maps_in([inputs, required or []]))))
        side = math.ceil(imgsz / step) * step
        output = _run_in_a_layout_that_works(module, inputs, (2, side, side), required)
        if step == 32 and any(each.stride > 32 for each in maps_in(output)):  # Such a network's images are padded.
            step, side = 64, math.ceil(imgsz / 64) * 64
        output = _run(module, inputs, (1, max(side - step, step), side + step), output if required else None)
    module.train()
    return output


def check_module(module: object) -> None:
    """Refuse a module that would run without an error, but could not be trained."""
    if not isinstance(module, nn.Module):
        raise UserError(f"it is a {type(module).__name__}, not a torch.nn.Module")
    for name, parameter in module.named_parameters():
        if not nn.parameter.is_lazy(parameter) and not parameter.numel():
            shape = tuple(parameter.shape)
            raise UserError(f"its {name} has the shape {shape}, and so no weights. Check its arguments")
    # Layers in a plain container run without complaint on a CPU, but are neither trained nor saved.
    registered = {id(parameter) for parameter in module.parameters()}
    for owner in module.modules():
        for name, value in vars(owner).items():
            if name != "_modules" and any(id(each) not in registered for each in _parameters_in(value)):
                raise UserError(
                    f"{type(owner).__name__}.{name} keeps layers in a plain {type(value).__name__}, where they would "
                    "never be trained. Use nn.ModuleList, nn.ModuleDict or nn.ParameterList"
                )


def _parameters_in(value: object) -> Iterator[nn.Parameter]:
    if isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from item.parameters() if isinstance(item, nn.Module) else _parameters_in(item)


def _run_in_a_layout_that_works(
    module: nn.Module, inputs: Sequence[Shape], batch: _BatchShape, required: Shape
) -> Shape:
    """Run a user's module channels-last, as training does. If that fails, as a `view` may, make it contiguous."""
    lay_out_kernels(module, torch.channels_last)
    try:
        return _run(module, inputs, batch, required)
    except RuntimeError:
        pass  # If the layout was not the cause, the run below raises the error again.
    finally:
        lay_out_kernels(module, torch.contiguous_format)
    vars(module)["needs_contiguous"] = True
    module.register_forward_pre_hook(_contiguous)
    return _run(module, inputs, batch, required)


def _contiguous(module: nn.Module, inputs: Any) -> Any:
    """Make a module's inputs contiguous, as a hook before its `forward`."""
    if isinstance(inputs, Tensor):
        return inputs.contiguous()
    return type(inputs)(_contiguous(module, each) for each in inputs)


def _run(module: nn.Module, inputs: Sequence[Shape], batch: _BatchShape, required: Shape) -> Shape:
    """Run a module once, check its output, and return that output's shape."""
    tensors = [_zeros(each, batch) for each in inputs]
    given = f"on input {', '.join(map(_shown, tensors))}"
    try:
        with torch.no_grad():
            output = module(*tensors)
    except Exception as error:
        error.args = (f"{given}, {error}",)
        raise
    if not _fits(output, required, batch):
        needed = "a map or a list of maps"
        if required:
            needed = ", ".join(str(_size(each, batch)).replace(" 0,", " any,") for each in maps_in(required))
        raise UserError(f"{given}, it returned {_shown(output)}, and not {needed}")
    return _shape_of(output, batch)


def _size(shape: MapShape, batch: _BatchShape) -> tuple[int, int, int, int]:
    count, height, width = batch
    return count, shape.channels, round(height / shape.stride), round(width / shape.stride)


def _zeros(shape: Shape, batch: _BatchShape) -> Any:
    if not isinstance(shape, MapShape):
        return [_zeros(each, batch) for each in shape]
    # Training uses this layout.
    return torch.empty(_size(shape, batch), memory_format=torch.channels_last).zero_()


def _shape_of(output: Any, batch: _BatchShape) -> Shape:
    if isinstance(output, Tensor):
        return MapShape(output.shape[1], batch[1] / output.shape[2])
    return [_shape_of(each, batch) for each in output]


def _fits(output: Any, required: Shape, batch: _BatchShape) -> bool:
    """Say whether an output has the required shape or, where none is required, is a map or a list of maps."""
    if isinstance(output, list | tuple) and not isinstance(required, MapShape):
        shapes = required or [None] * len(output)
        return len(output) == len(shapes) and all(_fits(x, each, batch) for x, each in zip(output, shapes, strict=True))
    if not isinstance(output, Tensor) or output.ndim != 4 or isinstance(required, list):
        return False
    if required is None:
        return True
    return output.shape == _size(MapShape(required.channels or output.shape[1], required.stride), batch)


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return str(tuple(value.shape)) if isinstance(value, Tensor) else type(value).__name__
