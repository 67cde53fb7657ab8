"""Run a fork's row once before training, to learn what it uses of the fork and how it differs from a stock row."""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from rsrepro.catalog.fork import definitions_digest
from rsrepro.catalog.spec import ForkUse, ForkYaml, ModelSpec, UserYaml
from rsrepro.catalog.yaml_config import stock_layers
from rsrepro.errors import UserError
from rsrepro.models._ultralytics import tasks
from rsrepro.models.build import build_detector
from rsrepro.models.detector import Detector, Targets, place
from rsrepro.models.fork.detector import ForkDetector
from rsrepro.models.fork.fingerprint import Fingerprint
from rsrepro.models.fork.loading import packed_source
from rsrepro.models.fork.stock import loss_only_detector, stock_outputs
from rsrepro.models.fuse import fused
from rsrepro.models.isolation import PatchGuard, forked_generators
from rsrepro.studies.recipe import Recipe
from rsrepro.utils import listed

CLASSES = 20
SIDE = 128  # Small, and a multiple of every usual stride.
TOLERANCE = 1e-3
_CPU = torch.device("cpu")


def observe_fork(spec: ModelSpec, recipe: Recipe) -> ForkUse:
    """Build a fork's row, take a step, detect and fuse. The global generators are left as they were."""
    with forked_generators():
        torch.manual_seed(0)
        # The recipe is in a run's id already, and a fingerprint should not depend on it.
        detector = build_detector(spec, CLASSES, Recipe(imgsz=recipe.imgsz))
        assert isinstance(detector, ForkDetector) and spec.fork
        fingerprint = Fingerprint(detector.fork, detector.model)
        with PatchGuard(spec):
            with fingerprint.watching():
                try:
                    images, targets = _batch(SIDE, spec.oriented)
                    step = _step(detector, images, targets)
                except UserError:  # Some blocks fit only the size that they were built for.
                    images, targets = _batch(recipe.imgsz, spec.oriented)
                    step = _step(detector, images, targets)
                _validate(detector, images, targets)
            digest = fingerprint.digest(fused(detector).model)
            fusing = _fusing_fault(detector, images)
            differences = list(_differences(_with_small_boxes(detector), spec, recipe, images, targets))
            channels_last = _works_channels_last(detector, images, targets, step)
    definitions = {file: tuple(sorted(names)) for file, names in sorted(fingerprint.definitions.items())}
    return ForkUse(
        archive=spec.fork.archive,
        digest=digest,
        definitions=definitions,
        definitions_digest=definitions_digest(packed_source(spec.fork), definitions),
        channels_last=channels_last,
        lines=(_origin(detector, spec.fork), *differences, *fusing, *_missed_calls(detector)),
    )


def _origin(detector: ForkDetector, part: ForkYaml) -> str:
    config, loss = detector.model.yaml, getattr(detector.model, "criterion", None)
    scale = f" at scale {config['scale'] or next(iter(config['scales']))}" if config.get("scales") else ""
    theirs = [f"network ({type(detector.model).__name__}{scale})", "decoding", "fusing"]
    theirs[1:1] = [f"loss ({type(loss).__name__})"] if loss else []
    ours = [*(["loss"] if not loss else []), "data", "augmentation", "optimizer", "EMA", "NMS", "scoring"]
    return f"The fork {part.fork_name} gives the {listed(theirs)}. The {listed(ours)} are those of every other row."


@torch.no_grad()
def _with_small_boxes(detector: ForkDetector) -> ForkDetector:
    """Return a copy of a detector that predicts boxes about two cells wide.

    An untrained head predicts boxes 15 cells wide. They hardly overlap small objects, which then add no loss.
    """
    trial = copy.deepcopy(detector)
    head = trial.model.model[-1]
    bins = getattr(head, "reg_max", 1)
    if bins <= 1:
        return trial
    for layer in head.modules():
        if isinstance(layer, torch.nn.Conv2d) and layer.bias is not None and layer.out_channels == 4 * bins:
            # Each bin is half as likely as the one before, so a side lies about one cell from the centre.
            layer.bias.copy_(-0.7 * torch.arange(bins).repeat(4))
    return trial


def _differences(
    detector: ForkDetector, spec: ModelSpec, recipe: Recipe, images: Tensor, targets: Targets
) -> Iterator[str]:
    """Say where the fork's loss or stock layers differ from Ultralytics'. Its author may have forgotten an edit."""
    head, size_hw = detector.model.model[-1], (images.shape[2], images.shape[3])
    has_own_loss, as_stock = detector.stock is None, copy.deepcopy(detector)

    def step_with_stock_loss(floor: bool) -> Tensor:
        as_stock.stock = loss_only_detector(head, detector.task, Recipe(small_box_floor=floor), {})
        return _step(as_stock, images, targets)

    try:
        stock_step = step_with_stock_loss(recipe.small_box_floor)
        if detector.task != "detr":
            outputs = _validate(as_stock, images, targets)
            expected = as_stock.stock.decode(stock_outputs(outputs[1], head), size_hw)  # type: ignore[union-attr,operator]
            if not all(map(_agree, as_stock.decode(outputs, size_hw), expected)):
                raise UserError(f"The head of {spec.name} decodes boxes in its own way, so only its own loss fits it.")
    except (UserError, RuntimeError):
        if not has_own_loss:
            raise
        yield "Its head and its loss differ from Ultralytics' stock ones."
        return
    if has_own_loss and not _each_agrees(step := _step(detector, images, targets), stock_step):
        if _each_agrees(step, step_with_stock_loss(not recipe.small_box_floor)):
            value = str(not recipe.small_box_floor).lower()
            yield f"Its release assigns small boxes as stock rows do only with --set small_box_floor={value}."
        else:
            yield "Its loss differs from that of a stock row. Add +stock-loss to compare the networks alone."
    if stock := _stock_network(detector, spec, recipe):
        ours, theirs = (list(each.state_dict().values()) for each in (stock, detector.model))
        if [x.shape for x in ours] != [x.shape for x in theirs]:
            yield "It names only stock layers, but the fork's network differs from the stock one in its parameters."
            return
        stock.load_state_dict(dict(zip(stock.state_dict(), theirs, strict=True)))
        if not _agree(_step(stock, images, targets), stock_step):
            yield "It names only stock layers, but with equal weights its outputs differ from the stock network's."


def _missed_calls(detector: ForkDetector) -> Iterator[str]:
    """Find methods of the model that only the fork's trainer calls, as it may to lower a temperature."""
    called = set(re.findall(r"\.(\w+)\(", detector.fork.source("engine/trainer.py")))
    usual = {*dir(tasks.DetectionModel), *dir(dict), *dir(list), "set_epoch", "step"}
    own = {name for kind in {type(each) for each in detector.model.modules()} for name in dir(kind)}
    if missed := sorted(called & own - usual):
        yield f"The fork's trainer calls its {listed(missed)}, and ours does not. A method set_epoch could."


def _stock_network(detector: ForkDetector, spec: ModelSpec, recipe: Recipe) -> Detector | None:
    """Build the same YAML without the fork, if that is possible."""
    config = detector.model.yaml
    if all("." in name or name in stock_layers() for _, _, name, _ in [*config["backbone"], *config["head"]]):
        scales = config.get("scales") or None
        config = config | {"scales": scales, "scale": config["scale"] or next(iter(scales or ()), "")}
        part = UserYaml(name="stock.yaml", label="", config=config)
        with suppress(UserError):
            stock = ModelSpec(name=part.name, custom=(part,), oriented=spec.oriented)
            return build_detector(stock, CLASSES, Recipe(small_box_floor=recipe.small_box_floor))
    return None


@torch.no_grad()
def _fusing_fault(detector: ForkDetector, images: Tensor) -> list[str]:
    """Check that the fork's `fuse` keeps the scores. The norms are fitted first, or every map would be near zero."""
    trial, size_hw = copy.deepcopy(detector).eval(), (images.shape[2], images.shape[3])
    for norm in trial.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.train().momentum = 1.0
    trial(images)
    scores = []
    for each in (trial.eval(), fused(trial)):
        torch.manual_seed(0)
        scores.append(each.decode(each(images), size_hw)[1].flatten().sort().values)
    if _agree(scores[0], scores[1], tolerance=0.01):
        return []
    return ["The fork's `fuse` changes its outputs. Scores are those of the network before fusing."]


def _works_channels_last(detector: ForkDetector, images: Tensor, targets: Targets, step: Tensor) -> bool:
    """Try the faster memory layout, in which a `view` may fail."""
    trial = copy.deepcopy(detector)
    trial.needs_contiguous = False
    images = images.contiguous(memory_format=torch.channels_last)
    with suppress(UserError, RuntimeError):
        _validate(place(trial, _CPU), images, targets)
        return _agree(_step(trial, images, targets), step)
    return False


def _batch(side: int, oriented: bool) -> tuple[Tensor, Targets]:
    """Make two images of noise, with objects from a few pixels to most of the image."""
    generator = torch.Generator().manual_seed(0)
    centres = side * (0.35 + 0.3 * torch.rand(12, 2, generator=generator))
    sizes = torch.logspace(-1.5, -0.3, 12)[:, None] * side * (0.7 + 0.6 * torch.rand(12, 2, generator=generator))
    parts = (
        [centres, sizes, torch.rand(12, 1, generator=generator)]
        if oriented
        else [centres - sizes / 2, centres + sizes / 2]
    )
    order = torch.arange(12).view(6, 2).T.flatten()
    targets = Targets(torch.arange(12) // 6, order, torch.cat(parts, 1)[order])
    return torch.rand(2, 3, side, side, generator=generator), targets


def _step(detector: Detector, images: Tensor, targets: Targets) -> Tensor:
    """Return the size of each parameter's gradient. The step is taken on a copy, with the same random draws."""
    torch.manual_seed(0)
    trial = copy.deepcopy(detector).train()
    trial.loss(trial(images), targets, (images.shape[2], images.shape[3])).sum().backward()
    return torch.stack([torch.zeros(()) if x.grad is None else x.grad.norm() for x in trial.parameters()])


@torch.no_grad()
def _validate(detector: Detector, images: Tensor, targets: Targets) -> Any:
    trial, size_hw = copy.deepcopy(detector).eval(), (images.shape[2], images.shape[3])
    outputs = trial(images)
    trial.loss(outputs, targets, size_hw)
    trial.detect(outputs, size_hw)
    return outputs


def _agree(first: Tensor, second: Tensor, tolerance: float = TOLERANCE) -> bool:
    return first.shape == second.shape and bool((first - second).norm() <= tolerance * second.norm())


def _each_agrees(first: Tensor, second: Tensor) -> bool:
    """Compare two steps parameter by parameter, since the class loss would hide a change to a few boxes."""
    return torch.allclose(first, second, rtol=TOLERANCE, atol=1e-6 * float(second.norm()))
