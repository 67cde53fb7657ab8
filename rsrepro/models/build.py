"""Build a freshly initialised detector from a baseline and its edits.

The baseline's YAML becomes a list of layers (graph.py), the modules rewrite that list (edits.py), and the layers are
then made in their order. Each is run as soon as it is made, which tells the next one the width of its input.
"""

import ast
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from rsrepro.catalog.built_in import LOSS_SLOTS, Entry
from rsrepro.catalog.spec import ModelSpec, UserBlock, UserYaml
from rsrepro.catalog.yaml_config import read_config
from rsrepro.errors import UserError
from rsrepro.models._ultralytics import inherits, modules
from rsrepro.models.detector import Detector
from rsrepro.models.detr import DetrDetector
from rsrepro.models.edits import Editor, LayerInfo
from rsrepro.models.fork.detector import fork_detector
from rsrepro.models.freeze import freeze
from rsrepro.models.graph import IMAGES, Layer, LayerGraph, MapShape, Shape, YamlRow, gather, maps_in, read_layers
from rsrepro.models.isolation import PatchGuard, forked_generators, load_user_code, wrap_user_errors
from rsrepro.models.parser import Parser
from rsrepro.models.size import measure_size
from rsrepro.models.tracing import check_module, trace
from rsrepro.models.widths import match_widths
from rsrepro.models.yolo import STOCK_HEADS, yolo_detector
from rsrepro.records import digest
from rsrepro.studies.recipe import Recipe
from rsrepro.utils import listed

_NEWER_BLOCKS = {"A2C2f", "C2fCIB", "C3k2"}  # Ultralytics gives a network with one of these its lighter head.

# It is keyed by a model's identity, since two different YAMLs may have one name.
_baseline_info_cache: dict[str, dict[str, LayerInfo]] = {}


def build_detector(spec: ModelSpec, num_classes: int, recipe: Recipe) -> Detector:
    """Build a model, with weights drawn from torch's global generator.

    Args:
        spec: The model. Its pretrained weights are loaded afterwards, by `models.weights.load_pretrained`.
        num_classes: The dataset's number of classes.
        recipe: Gives the loss its gains, and the user's modules the image size that they are tried at.

    Returns:
        The detector, on the CPU and in training mode. It takes (batch, 3, height, width) images.

    Raises:
        UserError: A module has no place, clashes with another, fails, or patches a library.
    """
    differences = set(spec.revisions) ^ set(spec.current_revisions())
    if changed := sorted({name for name, _ in differences}):
        raise UserError(
            f"The definition of {listed(changed)} has changed since this run of {spec.name} was planned. "
            "Train it again, or use the version of rsrepro that planned it."
        )
    detector: Detector
    if spec.fork:
        with PatchGuard(spec) as guard:
            losses = _Builder(spec, num_classes, recipe, guard).make_losses()
            detector = fork_detector(spec, num_classes, recipe, losses)
    elif not spec.network.is_yaml:
        if spec.oriented:
            raise UserError(f"{spec.network.label} cannot detect rotated boxes. Make a split without --oriented.")
        detector = pkgutil.resolve_name(spec.network.source)(num_classes, recipe, **spec.network.options)
        detector.max_det = recipe.max_det
    else:
        # A control of format 1 or 2 stored no widths, and must get those that it had.
        widths = spec.observed.widths if spec.observed else control_widths(spec, num_classes, recipe, own_merges=False)
        detector = _build_from_yaml(spec, num_classes, recipe, widths)
    if spec.imported:
        vars(detector)["stretches_images"] = spec.imported.stretches_images
    elif recipe.freeze:
        freeze(detector, recipe.freeze, spec.name)
    return detector


def _build_from_yaml(spec: ModelSpec, num_classes: int, recipe: Recipe, widths: Mapping[str, int]) -> Detector:
    """Build a model in which the layers that `widths` names have those widths."""
    with PatchGuard(spec) as guard:
        builder = _Builder(spec, num_classes, recipe, guard)
        layers = read_layers(builder.parser.config, widths)
        if edits := [module for module in spec.modules if module.edit not in ("recipe", "width")]:
            layers = Editor(layers, _baseline_info(spec, num_classes, recipe), builder, spec.network.name).apply(edits)
        detector = builder.build_detector(layers)
    detector.imgsz = recipe.imgsz
    return detector


def _baseline_info(spec: ModelSpec, num_classes: int, recipe: Recipe) -> dict[str, LayerInfo]:
    """Build the plain baseline once, to learn each layer's width and stride."""
    name = spec.network.name
    plain = ModelSpec(name=name, custom=tuple(part for part in spec.custom if part.name == name))
    # A user's layer may depend on a file that it reads, so such a baseline is built every time.
    if (identity := digest(plain.identity())) not in _baseline_info_cache or plain.user_code():
        with forked_generators(), PatchGuard(plain) as guard:
            builder = _Builder(plain, num_classes, recipe, guard)
            layers = read_layers(builder.parser.config)[:-1]
            with builder.parser.activation():
                made, shapes = builder.build_layers(layers)
        _baseline_info_cache[identity] = {
            layer.key: LayerInfo.of(made[layer.key], shapes[layer.key], layer.row, builder.parser)
            for layer in layers
            if layer.row
        }
    return _baseline_info_cache[identity]


def control_widths(spec: ModelSpec, num_classes: int, recipe: Recipe, *, own_merges: bool = True) -> dict[str, int]:
    """Find the layers' widths that give a control the FLOPs of its full model. Any other model gets none."""
    if not (control := spec.control):
        return {}
    with forked_generators():
        full = build_detector(control.of.model_copy(update={"oriented": spec.oriented}), num_classes, recipe)
        info = _baseline_info(spec, num_classes, recipe)
        # Layers for which the YAML states one width are a stage, and are widened together.
        stages = {key: layer.stated_width for key, layer in info.items() if layer.stated_width}

        def by_layer(stage_widths: Mapping[int, int]) -> dict[str, int]:
            return {key: stage_widths[stage] for key, stage in stages.items()}

        def gflops(detector: Detector) -> float:
            return measure_size(detector, own_merges=own_merges).gflops

        matched = match_widths(
            {stage: info[key].output.channels for key, stage in stages.items()},
            lambda widths: gflops(_build_from_yaml(spec, num_classes, recipe, by_layer(widths))),
            target=gflops(full),
        )
    return by_layer(matched)


class _Builder:
    """The maker of one model's layers, head and losses. It loads the user's classes when it is made."""

    def __init__(self, spec: ModelSpec, num_classes: int, recipe: Recipe, guard: PatchGuard) -> None:
        self._spec, self._recipe, self._num_classes = spec, recipe, num_classes
        self._user_modules: dict[str, Callable[..., Any]] = {}  # By the module's name.
        config, yaml_classes, guesses = None, {}, False
        for part in spec.custom:
            if isinstance(part, UserBlock):
                with self._wrap_errors(part.entry(), "could not be loaded"):
                    self._user_modules[part.name] = load_user_code(part, guard)
            elif isinstance(part, UserYaml):
                config, guesses = part.config, part.guesses_arguments
                for code in part.classes:
                    with self._wrap_errors(None, f"could not load {code.attribute}"):
                        yaml_classes[code.attribute] = load_user_code(code, guard)
        guard.check()
        if not spec.fork:  # A fork has its own parser, and takes only the losses from here.
            config = config or read_config(spec.network.source, folder=None)
            self.parser = Parser(config, num_classes, yaml_classes, guesses=guesses)

    def make_losses(self) -> dict[str, Any]:
        """Make the modules that replace parts of the loss, by slot."""
        return {slot: self._make_loss(entry) for slot in LOSS_SLOTS if (entry := self._spec.module(slot))}

    def build_detector(self, layers: Sequence[Layer]) -> Detector:
        """Make all the layers, of which the last is the head, and join them with the losses into a detector."""
        *body_layers, head_layer = layers
        assert head_layer.row
        with self._wrap_errors(None, "could not be built"), self.parser.activation():
            made, shapes = self.build_layers(body_layers)
            levels = maps_in(gather(head_layer.sources, shapes))
            head = self._make_head(head_layer.row, levels)
            body = LayerGraph(layers, made, int(max(level.stride for level in levels)))
            join = DetrDetector if inherits(type(head), "RTDETRDecoder") else yolo_detector
            return join(body, head, self._recipe, **self.make_losses())

    def build_layers(self, layers: Sequence[Layer]) -> tuple[dict[str, nn.Module], dict[str, Shape]]:
        """Return the modules and the shapes of their outputs, both by key."""
        made: dict[str, nn.Module] = {}
        shapes: dict[str, Shape] = {IMAGES: MapShape(3, 1)}
        for layer in layers:
            made[layer.key], shapes[layer.key] = self.build_layer(layer, gather(layer.sources, shapes))
        return made, shapes

    def build_layer(self, layer: Layer, inputs: Sequence[Shape]) -> tuple[nn.Module, Shape]:
        """Make and run one layer, and return it with the shape of its output."""
        # The user's code need only work at the run's size. A built-in module may hold it too, as a neck holds blocks.
        may_run_user_code = layer.row.name in self.parser.user_classes if layer.row else bool(self._user_modules)
        imgsz = self._recipe.imgsz if may_run_user_code else None
        with self._wrap_errors(layer.entry, f"could not be made {layer.place}".strip()):
            if layer.make:
                module = layer.make(*inputs)
            else:
                assert layer.row
                module = self._make_row(layer.row, inputs[0], imgsz)
            check_module(module)
        with self._wrap_errors(layer.entry, f"failed {layer.place}".strip()):
            return module, trace(module, inputs, layer.required_output, imgsz)

    def construct(self, entry: Entry, arguments: Sequence[object], offered: Mapping[str, object]) -> Any:
        """Call a module's class with the arguments, the offered keywords that it names, and the module's options."""
        factory = self._factory(entry)
        parameters = inspect.signature(factory).parameters
        keywords = {key: value for key, value in offered.items() if key in parameters} | dict(entry.options)
        try:
            return factory(*arguments, **keywords)
        except TypeError as error:
            error.args = (f"{error}, when it was given {tuple(arguments)}",)
            raise

    def _make_row(self, row: YamlRow, inputs: Shape, imgsz: int | None) -> nn.Module:
        """Make the layer of a YAML's row."""
        module: Any = self.parser.make(row, inputs)
        # The parser gives every repeat the first one's input width, which an edit before them may have changed.
        if self.parser.is_stack(row, module) and (output := trace(module[0], [inputs], imgsz=imgsz)) != inputs:
            again: Any = self.parser.make(row, output)
            return nn.Sequential(module[0], *again[1:])
        return module

    def _make_head(self, row: YamlRow, levels: list[MapShape]) -> Any:
        """Make the YAML's head, or the module in the head slot, with its strides and initial biases."""
        entry, config = self._spec.module("head"), self.parser.config
        kind = self._head_class(row, entry)
        if inherits(kind, "RTDETRDecoder") and not entry:
            return self.parser.make(row, levels)

        # A module in the slot gets its options in place of the row's other arguments.
        arguments = [self._num_classes] if entry else [self._num_classes, *map(_literal, row.arguments[1:])]
        offered = {
            "reg_max": config.get("reg_max", 16),
            "end2end": bool(config.get("end2end")) or inherits(self.parser.class_of(row), "v10Detect"),
            "ch": [level.channels for level in levels],
        }
        parameters = _parameter_names(kind)
        keywords = {key: value for key, value in offered.items() if key in parameters[len(arguments) :]}
        if "ch" not in parameters:  # It has another name for the channels, which come last.
            arguments.append(offered["ch"])
        if entry:
            keywords |= entry.options
        classes = [self.parser.class_of(layer.row) for layer in read_layers(config) if layer.row]
        is_legacy = not any(inherits(each, *_NEWER_BLOCKS) for each in classes)
        failure = "could not be made" if entry else "could not make its head"
        with self._wrap_errors(entry, failure), _class_branch(kind, is_legacy):
            head = kind(*arguments, **keywords)
            check_module(head)
            head.stride = torch.tensor([level.stride for level in levels], dtype=torch.float32)
            if hasattr(head, "bias_init"):
                head.bias_init()
        return head

    def _head_class(self, row: YamlRow, entry: Entry | None) -> Any:
        """Choose the head's class, and refuse one that cannot detect the split's kind of boxes."""
        kind = self.parser.class_of(row)
        if row.name not in self.parser.user_classes and kind not in (*STOCK_HEADS, modules.RTDETRDecoder):
            raise UserError(f"it ends in {row.name}, and only a detection head can be trained")
        if entry:
            kind = self._factory(entry)
        elif self._spec.oriented and kind in (modules.Detect, modules.v10Detect):
            kind = modules.OBB26 if self.parser.config.get("reg_max") == 1 else modules.OBB
        if inherits(kind, "OBB") != self._spec.oriented:
            boxes = "rotated boxes, which need a subclass of OBB" if self._spec.oriented else "horizontal boxes"
            raise UserError(f"it ends in {getattr(kind, '__name__', row.name)}, and the split has {boxes}")
        return kind

    def _make_loss(self, entry: Entry) -> Any:
        """Make a loss from its class. A function of two tensors is the loss itself. The detector makes an assigner."""
        factory = self._factory(entry)
        with self._wrap_errors(entry, "could not be made"):
            if entry.edit != "assigner" and (inspect.isclass(factory) or not _takes_tensors(factory, entry.options)):
                return factory(**entry.options)
            return partial(factory, **entry.options) if entry.options else factory

    def _factory(self, entry: Entry) -> Callable[..., Any]:
        """Return the class or function that makes a module."""
        return self._user_modules.get(entry.name) or pkgutil.resolve_name(entry.source)

    def _wrap_errors(self, entry: Entry | None, failure: str) -> AbstractContextManager[None]:
        """Report an exception as a failure of the module `entry`, or else of the model."""
        if not self._spec.needs_trial:  # A fault in the papers' own models is ours, and keeps its traceback.
            return nullcontext()
        if not entry:
            subject = f"Model '{self._spec.name}'"
        elif entry.edit in ("replace", "insert_after"):
            subject = f"Module '{entry.name}'"
        else:
            subject = f"Module '{entry.name}' in the {entry.edit} slot"
        return wrap_user_errors(self._spec, f"{subject} {failure}")


@contextmanager
def _class_branch(kind: Any, is_legacy: bool) -> Iterator[None]:
    """Choose the class branch of the heads that are made meanwhile, by a flag on their class as the parser does."""
    # A fork's copy of Detect has a flag of its own, which its subclasses inherit.
    copies = [each for each in getattr(kind, "__mro__", ()) if "legacy" in vars(each)][-1:]
    heads = [head for head in (modules.Detect, modules.OBB, modules.OBB26, *copies) if "legacy" in vars(head)]
    before = {head: head.legacy for head in heads}
    try:
        for head in heads:
            head.legacy = is_legacy
        yield
    finally:
        for head, value in before.items():
            head.legacy = value


def _parameter_names(kind: Any) -> list[str]:
    """Name a class's parameters. One that takes **kwargs is taken to pass them on, and also has its parent's."""
    names: list[str] = []
    for each in getattr(kind, "__mro__", [kind]):
        parameters = inspect.signature(each).parameters.values()
        names += [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if not any(p.kind == p.VAR_KEYWORD for p in parameters):
            break
    return list(dict.fromkeys(names))


def _takes_tensors(function: Callable[..., Any], options: Mapping[str, object]) -> bool:
    """Tell whether a function is a loss, and not a maker of one. A loss needs two arguments beside its options."""
    parameters = inspect.signature(function).parameters
    return sum(each.default is each.empty and name not in options for name, each in parameters.items()) >= 2


def _literal(argument: object) -> object:
    """Read a YAML's text such as None or 1e-4 as Ultralytics' parser does."""
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(argument) if isinstance(argument, str) else argument
    return argument
