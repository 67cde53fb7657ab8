"""Make each row of a model YAML with Ultralytics' own parser, also where the row names a user's class."""

import copy
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import nn

from rsrepro.errors import UserError
from rsrepro.models._ultralytics import modules, ops, tasks
from rsrepro.models.graph import MapShape, Shape, YamlRow

# The parser chooses a layer's arguments by its name, so a user's class is parsed under one of these names.
_C1_C2_AND_REPEATS, _C1_AND_C2, _ONLY_C1, _NO_CHANNELS = "C2f", "GhostConv", "AIFI", "Unlisted"
_CHANNELS_NAME = re.compile(r"^(c\d?|n?c_?in|in_?c|inp\w*|nc|width)$|ch|dim|plane|feat|filter", re.IGNORECASE)
_WITHOUT_RULE = {"Conv2", "RepConv", "RepVGGDW"}  # The parser knows these names, but gives them no channels.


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
        user_class = self.user_classes.get(row.name)
        if user_class and _argument_rule(user_class, row) in (_ONLY_C1, _NO_CHANNELS):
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
            name, inherits_rule = _argument_rule(user_class, row), bool(_stock_parent(user_class))
            if name in (_C1_C2_AND_REPEATS, _C1_AND_C2) and not arguments:  # With no width given, it keeps its input's.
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


def _argument_rule(user_class: Any, row: YamlRow) -> str:
    """Name the Ultralytics layer whose arguments a user's class gets."""
    if parent := _stock_parent(user_class):
        return parent
    parameters = inspect.signature(user_class).parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names = [parameter.name for parameter in positional]
    if names[:3] == ["c1", "c2", "n"]:
        return _C1_C2_AND_REPEATS
    if names[:2] == ["c1", "c2"]:
        return _C1_AND_C2
    if not names or names[0] == "dimension":  # Forks model their joins and space-to-depth layers on Concat.
        return _NO_CHANNELS
    # SimAM(e_lambda=1e-4) takes no channels, nor does SpatialAttention(kernel_size=7) if its row gives the kernel.
    default = positional[0].default
    has_room = len(row.arguments) < len(positional) or any(each.kind == each.VAR_POSITIONAL for each in parameters)
    if not isinstance(default, float) and (has_room or default is inspect.Parameter.empty):
        if _is_an_option(positional[0]):
            raise UserError(
                f"its {names[0]} would be given the input's channels. Write all of its arguments in the row, "
                "or put a parameter for the channels first"
            )
        return _ONLY_C1
    # Many forks write the width in every row, and drop it in their parser.
    if row.arguments and type(first := row.arguments[0]) is int and first >= 16 and first % 8 == 0:
        raise UserError(f"its {names[0]} would be {first}, which looks like a width. Remove that from the row")
    return _NO_CHANNELS


def _is_an_option(parameter: inspect.Parameter) -> bool:
    """Tell by its default and its name that a parameter is no number of channels, as `no_spatial=False` is not."""
    default = parameter.default
    if type(default) is int:
        return default < 16 and not _CHANNELS_NAME.search(parameter.name)
    return isinstance(default, bool | str)


def _stock_parent(user_class: Any) -> str | None:
    """Name the nearest class, among a user's class and its parents, for which Ultralytics' parser has a rule."""
    names = (parent.__name__ for parent in getattr(user_class, "__mro__", ()))
    return next(
        (name for name in names if inspect.isclass(getattr(tasks, name, None)) and name not in _WITHOUT_RULE), None
    )
