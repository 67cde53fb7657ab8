"""Make each row of a model YAML with Ultralytics' own parser, also where the row names a user's class."""

import copy
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any

import torch
from torch import nn

from rsrepro.errors import UserError
from rsrepro.models._ultralytics import modules, ops, tasks
from rsrepro.models.graph import MapShape, Shape, YamlRow

# The parser chooses a layer's arguments by its name, so a user's class is parsed under one of these names.
_C1_C2_AND_REPEATS, _C1_AND_C2, _ONLY_C1, _NO_CHANNELS = "C2f", "GhostConv", "AIFI", "Unlisted"
_RULES = {("c1", "c2", "n"): _C1_C2_AND_REPEATS, ("c1", "c2"): _C1_AND_C2, ("c1",): _ONLY_C1, (): _NO_CHANNELS}
_WITHOUT_RULE = {"Conv2", "RepConv", "RepVGGDW"}  # The parser knows these names, but gives them no channels.


class Parser:
    """Ultralytics' parser for the rows of one YAML. It makes them one at a time, so each can follow any width."""

    def __init__(
        self, config: Mapping[str, Any], num_classes: int, user_classes: Mapping[str, Any], *, guesses: bool = False
    ) -> None:
        self._guesses = guesses  # See `UserYaml.guesses_arguments`.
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
        if row.name in self.user_classes and self._rule(row) in (_ONLY_C1, _NO_CHANNELS):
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
            name = self._rule(row)
            inherits_rule = name == _stock_parent(user_class)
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

    def _rule(self, row: YamlRow) -> str:
        """Name the Ultralytics layer whose arguments a user's class gets. The YAML's key `takes` may state that."""
        stated = self.config.get("takes") or {}
        if isinstance(stated, dict):
            if row.name not in stated:
                return _rule_of(self.user_classes[row.name], row, self._guesses)
            for words, rule in _RULES.items():
                if stated[row.name] == list(words):
                    return rule
        raise UserError(f"`takes` must give {row.name} one of [], [c1], [c1, c2] and [c1, c2, n]")

    def _own_convs(self) -> list[Any]:
        """Find a fork's copies of Conv. Each model loads the user's files anew, so no other model has them."""
        packages = {getattr(each, "__module__", "").partition(".")[0] for each in self.user_classes.values()}
        files = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in packages]
        found = (vars(file).get("Conv") for file in files)
        return [conv for conv in found if conv is not modules.Conv and "default_act" in getattr(conv, "__dict__", ())]


def _rule_of(user_class: Any, row: YamlRow, guesses: bool) -> str:
    """Name the Ultralytics layer whose arguments a user's class gets, or refuse a row that has two readings."""
    if parent := _stock_parent(user_class):
        return parent
    signature = inspect.signature(user_class)
    names = tuple(name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD)
    if names[:2] == ("c1", "c2"):
        return _RULES.get(names[:3], _C1_AND_C2)
    if not names:
        return _NO_CHANNELS
    given, default = list(row.arguments), signature.parameters[names[0]].default
    with_channels = _fits(signature, ["c1", *given]) and not isinstance(default, bool | float | str)
    if guesses:  # A stored run of format 1 or 2 must get the network that it was trained with.
        return _ONLY_C1 if with_channels and names[0] != "dimension" else _NO_CHANNELS
    # A number that may be a width is unclear: some forks scale it, some pass it on as it is, and some drop it.
    has_width = any(type(each) is int and each >= 16 and each % 8 == 0 for each in given)
    if not has_width and not (with_channels and _fits(signature, given)):
        return _ONLY_C1 if with_channels else _NO_CHANNELS
    calls = {"[]": given, "[c1]": ["channels", *given]}
    if has_width and type(given[0]) is int:
        calls["[c1, c2]"] = ["channels", f"{given[0]} scaled", *given[1:]]
    readings = [
        f"  takes: {{{row.name}: {takes}}}  # {row.name}({', '.join(map('{}={}'.format, names, call))})"
        for takes, call in calls.items()
        if _fits(signature, call)
    ]
    raise UserError(
        f"the row does not tell what {row.name}({', '.join(names)}) is to be given. If the class is in a fork, give "
        "--fork. Otherwise remove any width that the class does not take from the row, and say what comes before the "
        "row's arguments, in a line at the top of the model file:\n" + "\n".join(readings)
    )


def _fits(signature: inspect.Signature, arguments: list[object]) -> bool:
    with suppress(TypeError):
        signature.bind(*arguments)
        return True
    return False


def _stock_parent(user_class: Any) -> str | None:
    """Name the nearest class, among a user's class and its parents, for which Ultralytics' parser has a rule."""
    names = (parent.__name__ for parent in getattr(user_class, "__mro__", ()))
    return next(
        (name for name in names if inspect.isclass(getattr(tasks, name, None)) and name not in _WITHOUT_RULE), None
    )
