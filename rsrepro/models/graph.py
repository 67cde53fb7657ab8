"""Hold a model YAML as a list of layers, make each with Ultralytics' parser, and trace the shape of its output."""

import copy
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsrepro.catalog.built_in import Entry
from rsrepro.errors import UserError
from rsrepro.models._ultralytics import modules, ops, tasks
from rsrepro.models.detector import lay_out_kernels
from rsrepro.utils import GREY

IMAGES = "images"  # The key of the network's input.
_WITHOUT_RULE = {"Conv2", "RepConv", "RepVGGDW"}  # The parser knows these names, but gives them no channels.

Sources = tuple[str | list[str], ...]
"""A layer's positional inputs. Each is the key of an earlier layer, or a list of such keys."""

Shape = Any
"""What a layer takes or returns: a MapShape, or a list of shapes."""

_BatchShape = tuple[int, int, int]  # The number of images, and their height and width.


class MapShape(NamedTuple):
    """The shape of a feature map, for any size of image."""

    channels: int  # In a shape that a layer must return, 0 allows any number.
    stride: float  # 8 for P3.


class YamlRow(NamedTuple):
    """A line of a model YAML, without the layers that it reads."""

    repeats: int
    name: str
    arguments: Sequence[Any]
    width: int = 0  # If given, this is the layer's width in place of the scaled first argument.


@dataclass(frozen=True)
class Layer:
    """One step of a network. It is made from its `row`, or else by `make` from the shapes of its inputs.

    A baseline's layer has its number as its key, so that no edit renames the weights of another layer. `5_new`
    replaces layer 5, and `5_after` is inserted after it.
    """

    key: str
    sources: Sources
    row: YamlRow | None = None
    make: Callable[..., nn.Module] | None = None
    entry: Entry | None = None  # The module that put it here.
    required_output: Shape = None

    @property
    def place(self) -> str:
        """Say where it is in the user's terms, such as "at layer 5 (Conv)". Empty if it has no number."""
        number, _, suffix = self.key.partition("_")
        if not number.isdigit():
            return ""
        place = f"after layer {number}" if suffix == "after" else f"at layer {number}"
        return f"{place} ({self.row.name})" if self.row else place


class LayerGraph(nn.Module):
    """The network up to its head. It takes (batch, 3, height, width) images, and returns the head's input maps."""

    def __init__(self, layers: Sequence[Layer], made: Mapping[str, nn.Module], max_stride: int) -> None:
        super().__init__()
        self.layers = nn.ModuleDict({layer.key: made[layer.key] for layer in layers[:-1]})
        self.sources = [layer.sources for layer in layers]
        self.max_stride = max_stride

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        if height % self.max_stride or width % self.max_stride:
            images = F.pad(images, (0, -width % self.max_stride, 0, -height % self.max_stride), value=GREY / 255)
        maps = {IMAGES: images}
        for (key, layer), sources in zip(self.layers.items(), self.sources, strict=False):
            maps[key] = layer(*gather(sources, maps))
        return gather(self.sources[-1], maps)[0]


def gather(sources: Sources, values: Mapping[str, Any]) -> list[Any]:
    """Look up a layer's positional inputs by their keys."""
    return [values[source] if isinstance(source, str) else [values[key] for key in source] for source in sources]


def keys_of(sources: Sources) -> list[str]:
    """List the keys of all the layers that a layer reads."""
    return [key for source in sources for key in ([source] if isinstance(source, str) else source)]


def maps_in(shape: Shape) -> list[MapShape]:
    """Flatten a shape into a list of its maps."""
    return [shape] if isinstance(shape, MapShape) else [leaf for each in shape for leaf in maps_in(each)]


def read_layers(config: Mapping[str, Any], widths: Mapping[str, int] | None = None) -> list[Layer]:
    """Return a YAML's layers, of which the last is its head. `widths` replace those that it states, by layer key."""
    layers = []
    for number, (source, repeats, name, arguments) in enumerate([*config["backbone"], *config["head"]]):
        keys = [_key(index, number) for index in source] if isinstance(source, list) else _key(source, number)
        width = widths.get(str(number), 0) if widths else 0
        row = YamlRow(repeats, "nn.Identity" if name == "Silence" else name, arguments, width)
        layers.append(Layer(str(number), (keys,), row))
    return layers


def _key(source: int, reader: int) -> str:
    """Return the key of the layer that a row reads. A negative source counts back from that row."""
    number = reader + source if source < 0 else source
    return str(number) if number >= 0 else IMAGES


class Parser:
    """Ultralytics' parser for the rows of one YAML. It makes them one at a time, so each can follow any width."""

    def __init__(self, config: Mapping[str, Any], num_classes: int, user_classes: Mapping[str, Any]) -> None:
        self.config, self.num_classes, self.user_classes = config, num_classes, user_classes
        unscaled: Any = config.get("depth_multiple", 1.0), config.get("width_multiple", 1.0), float("inf")
        scaling = config["scales"][config["scale"]] if config["scales"] else unscaled
        self._depth, self._width, self._max_channels = scaling

    def class_of(self, row: YamlRow) -> Any:
        """Return the user's or Ultralytics' class that a row names. Return None for one of torch's."""
        return self.user_classes.get(row.name) or getattr(tasks, row.name, None)

    def depth_of(self, row: YamlRow) -> int:
        """Return a row's number of repeats at the model's scale."""
        return max(round(row.repeats * self._depth), 1) if row.repeats > 1 else 1

    def is_stack(self, row: YamlRow, module: nn.Module) -> bool:
        """Say whether a row was made as a stack of copies, as it is if its class takes no number of repeats."""
        return type(module) is nn.Sequential and len(module) == self.depth_of(row) > 1

    def stated_width(self, row: YamlRow, output: Shape) -> int:
        """Return a row's first argument if that sets the width of its output, and otherwise 0."""
        first = row.arguments[0] if row.arguments else None
        if type(first) is not int or not isinstance(output, MapShape):
            return 0
        if row.name in self.user_classes and _argument_rule(self.user_classes[row.name], row)[0] in (
            "AIFI",
            "Unlisted",
        ):
            return 0
        scaled = ops.make_divisible(min(first, self._max_channels) * self._width, 8)
        return first if first >= 8 and scaled == output.channels else 0

    def make(self, row: YamlRow, inputs: Shape) -> nn.Module:
        """Make a row's layer for inputs of this shape."""
        # An input that is itself a list of maps has no width.
        channels: Any = [getattr(x, "channels", 0) for x in inputs] if isinstance(inputs, list) else inputs.channels
        name, arguments, width = row.name, copy.deepcopy(list(row.arguments)), row.width
        parse_model, inherits_rule = tasks.parse_model, True
        if user_class := self.user_classes.get(name):
            name, inherits_rule = _argument_rule(user_class, row)
            if name in ("C2f", "GhostConv") and not arguments:  # With no width given, it keeps its input's.
                arguments, width = [channels], channels
            # The parser finds classes in its globals. This is its own code with other globals, so nothing is patched.
            parse_model = FunctionType(parse_model.__code__, parse_model.__globals__ | {name: user_class})
        scaling = [self._depth, self._width, self._max_channels]
        if width:
            arguments[0], scaling = width, [self._depth, 1.0, float("inf")]

        # The row is parsed as a tiny model, after an Index row for each input. Such a row only declares a width.
        if isinstance(channels, list) and inherits_rule and name != "Index":
            source: Any = list(range(len(channels)))
        else:  # A single Index row, whose "width" may be a list, hands the class all its inputs' channels.
            source, channels = 0, [channels]
        scale = self.config["scale"] or "only"
        config = {
            "nc": self.num_classes,
            "scale": scale,
            "scales": {scale: scaling},
            "backbone": [[-1, 1, "Index", [each]] for each in channels],
            "head": [[source, row.repeats, name, arguments]],
        }
        layers, _ = parse_model(config, 3, False)
        return layers[-1]

    @contextmanager
    def activation(self) -> Iterator[None]:
        """Give the layers that are made meanwhile the YAML's activation, in a copy that no other model holds."""
        default = modules.Conv.default_act
        one_conv = {"activation": self.config.get("activation"), "backbone": [[-1, 1, "Conv", [8]]], "head": []}
        try:
            with torch.random.fork_rng(devices=[]):
                (conv,), _ = tasks.parse_model(one_conv, 3, False)
            modules.Conv.default_act = ours = copy.deepcopy(conv.act)
            for own_conv in self._own_convs() if one_conv["activation"] else ():
                own_conv.default_act = ours
            yield
        except BaseException:
            modules.Conv.default_act = default
            raise
        if modules.Conv.default_act is ours:  # Anything else is a user's patch, which is left for PatchGuard to find.
            modules.Conv.default_act = default

    def _own_convs(self) -> list[Any]:
        """Find a fork's copies of Conv. Each model loads the user's files anew, so no other model has them."""
        packages = {getattr(each, "__module__", "").partition(".")[0] for each in self.user_classes.values()}
        files = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in packages]
        found = (vars(file).get("Conv") for file in files)
        return [conv for conv in found if conv is not modules.Conv and "default_act" in getattr(conv, "__dict__", ())]


def _argument_rule(user_class: Any, row: YamlRow) -> tuple[str, bool]:
    """Name the Ultralytics layer whose arguments a user's class gets, and say whether it is a subclass of that layer.

    The parser gives C2f (c1, c2, n, ...), GhostConv (c1, c2, ...), AIFI (c1, ...), and a name that it does not know
    only the row's arguments.
    """
    for parent in getattr(user_class, "__mro__", ()):
        if inspect.isclass(getattr(tasks, parent.__name__, None)) and parent.__name__ not in _WITHOUT_RULE:
            return parent.__name__, True
    parameters = inspect.signature(user_class).parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names = [parameter.name for parameter in positional]
    if names[:3] == ["c1", "c2", "n"]:
        return "C2f", False
    if names[:2] == ["c1", "c2"]:
        return "GhostConv", False
    if not names or names[0] == "dimension":  # Forks model their joins and space-to-depth layers on Concat.
        return "Unlisted", False
    # SimAM(e_lambda=1e-4) takes no channels, nor does SpatialAttention(kernel_size=7) if its row gives the kernel.
    default = positional[0].default
    has_room = len(row.arguments) < len(positional) or any(each.kind == each.VAR_POSITIONAL for each in parameters)
    if not isinstance(default, float) and (has_room or default is inspect.Parameter.empty):
        return "AIFI", False
    # Many forks write the width in every row, and drop it in their parser.
    if row.arguments and type(first := row.arguments[0]) is int and first >= 16 and first % 8 == 0:
        raise UserError(f"its {names[0]} would be {first}, which looks like a width. Remove that from the row")
    return "Unlisted", False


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
        pass  # A fault that has another cause comes again below.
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
