"""Choose the examples and the runs for the figures of detections and heat maps. `pictures` does the drawing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from rsrepro.datasets.images import read_image
from rsrepro.errors import UserError
from rsrepro.files import file_sha256
from rsrepro.metrics.detections import UNREADABLE_ARRAYS, Detections, Labels
from rsrepro.metrics.matching import match_once
from rsrepro.metrics.scores import ScoredSubset
from rsrepro.metrics.scoring import FIXED_CONFIDENCE
from rsrepro.reports.figures.data import FigureData, FigureUnavailable
from rsrepro.reports.figures.pictures import (
    MAX_SIDE_BY_SIDE,
    BoxOutcomes,
    ExampleImage,
    NamedBoxes,
    detections_plot,
    heatmaps_plot,
)
from rsrepro.reports.render.table import PrintedFigure
from rsrepro.runs.examples import Example, ExampleFolder, Examples, example_of, load_heatmaps
from rsrepro.runs.folder import RunFolder
from rsrepro.splits.split import take_fraction
from rsrepro.splits.store import load_split
from rsrepro.studies.request import RunSpec
from rsrepro.studies.study import ExampleKind
from rsrepro.utils import listed

TRUE_IOU = 0.5
KIND_NAMES: dict[ExampleKind, str] = {"dense": "dense", "small": "small-object", "multiscale": "multi-scale"}
_LONGEST_SIDE_PX = 1024
_REMEDY = "Repeating the training command stores them, where the weights and the dataset are."

Stored = TypeVar("Stored")


class _Shown(NamedTuple):
    """An image in a figure."""

    example: Example
    image: ExampleImage
    spec: RunSpec  # Of some run that was scored on it. Runs on another fold or fraction were not.
    subset: ScoredSubset = "val"


def detections(data: FigureData, kinds: Sequence[ExampleKind], images: Sequence[str]) -> PrintedFigure:
    """Describe the figure of each model's detections in the named images, or else in the chosen examples."""
    if images:
        shown, rule = list(_named(data, images)), "The images were chosen by the authors."
    else:
        stored, shown = _chosen(data, kinds)
        rule = _rule(stored, shown, kinds)

    def load(folder: RunFolder, subset: ScoredSubset) -> Detections | None:
        try:
            found = Detections.load(folder.detections(data.experiment.protocol, subset))
        except UNREADABLE_ARRAYS:
            return None
        return found.where(found.confidences >= FIXED_CONFIDENCE)

    seeds, outcomes = [], []
    for each in shown:
        reason = "This workspace holds no readable detections for {}."
        own_seeds, found = _of_first_seeds(data, each.spec, partial(load, subset=each.subset), reason)
        seeds += own_seeds
        outcomes.append([_outcomes(each.example, by_model, data.classes) for by_model in found])
    text = (
        f"Detections with a confidence of at least {FIXED_CONFIDENCE}, from {_which_runs(seeds)}. A true detection "
        f"has its object's class and an IoU of at least {TRUE_IOU}. {rule}"
    )
    plot = partial(detections_plot, [each.image for each in shown], data.labels, outcomes)
    return PrintedFigure(data.caption(text), plot)


def heatmaps(data: FigureData, kinds: Sequence[ExampleKind]) -> PrintedFigure:
    """Describe the figure of each model's heat maps over the chosen examples."""
    stored, shown = _chosen(data, kinds)
    load = partial(load_heatmaps, protocol=data.experiment.protocol, examples=stored)
    reason = "No heat maps are stored for {}. They need an anchor-free YOLO head."
    seeds, maps = _of_first_seeds(data, shown[0].spec, load, reason, _REMEDY)
    heat = [[by_example[each.example.val_index] for by_example in maps] for each in shown]
    text = (
        f"Class activation maps from {_which_runs(seeds)}: the head's highest class probability at each place, "
        f"over all pyramid levels. All maps share one logarithmic scale. {_rule(stored, shown, kinds)}"
    )
    return PrintedFigure(data.caption(text), partial(heatmaps_plot, [each.image for each in shown], data.labels, heat))


def _chosen(data: FigureData, kinds: Sequence[ExampleKind]) -> tuple[Examples, list[_Shown]]:
    """Take all the examples of a single kind. With several kinds or many panels, take the first of each kind."""
    spec = data.rows[0].done[0].spec
    folder = ExampleFolder.of(data.experiment.workspace, spec)
    if (stored := folder.load()) is None:
        raise FigureUnavailable("This workspace holds no example images.", _REMEDY)
    limit = None if len(kinds) == 1 and len(data.rows) < MAX_SIDE_BY_SIDE else 1
    by_kind = ([each for each in stored.scenes if each.kind == kind] for kind in kinds)
    examples = [example for own in by_kind for example in own[:limit]]
    if not examples:
        raise FigureUnavailable(_none_qualifies(stored, kinds))
    shown = []
    for example in examples:
        try:
            with Image.open(folder.image(example)) as file:
                shown.append(_Shown(example, _example_image(example, file, data.classes), spec))
        except OSError as error:
            reason = f"The example image {folder.image(example).name} is damaged."
            raise FigureUnavailable(reason, "Delete it, and repeat the training command.") from error
    return stored, shown


def _named(data: FigureData, names: Iterable[str]) -> Iterator[_Shown]:
    """Read the images that a study names, from the dataset itself. Each was scored in some fold of the first model."""
    specs = {run.spec.split_id: run.spec for run in reversed(data.rows[0].done)}
    try:
        whole = ((spec, load_split(data.experiment.workspace, spec.split_id)) for spec in reversed(specs.values()))
        splits = [(spec, take_fraction(split, spec.recipe.fraction)) for spec, split in whole]
    except UserError:
        raise FigureUnavailable("This workspace holds no labels, so the named images cannot be found.") from None
    subsets: tuple[ScoredSubset, ...] = ("val", "test")
    for name in names:
        found = {}
        for spec, split in reversed(splits):
            for subset in subsets:
                for index, sample in enumerate(split.subsets.get(subset, ())):
                    if _is_called(sample.path, name):
                        found[sample.path] = spec, split, subset, index, sample
        if len(found) > 1:
            raise FigureUnavailable(f"{name} could be {' or '.join(list(found)[:3])}. Name its folder too.")
        if not found:
            some = listed(PurePosixPath(sample.path).name for sample in splits[0][1].val[:3])
            raise FigureUnavailable(f"{name} is none of the validation or test images, which include {some}.")
        ((spec, split, subset, index, sample),) = found.values()
        path = split.root / sample.path
        if not path.is_file() or file_sha256(path) != sample.sha256:
            raise FigureUnavailable(f"{sample.path} has moved or changed since the split was made.")
        picture = Image.fromarray(read_image(path, split.info.pixels)[..., ::-1])
        picture.thumbnail((_LONGEST_SIDE_PX, _LONGEST_SIDE_PX))
        example = example_of(sample, index)
        yield _Shown(example, _example_image(example, picture, data.classes), spec, subset)


def _is_called(path: str, name: str) -> bool:
    """Say whether a name is the end of an image's path, with or without its suffix."""
    ending = "/" + name.replace("\\", "/")
    return any(f"/{each}".endswith(ending) for each in (path, path.rpartition(".")[0]))


def _example_image(example: Example, picture: Image.Image, classes: Sequence[str]) -> ExampleImage:
    return ExampleImage(
        KIND_NAMES[example.kind].capitalize() if example.kind else "",
        example.path.rpartition("/")[2],
        np.asarray(picture.convert("RGB")),
        (example.width, example.height),
        _named_boxes(example.labels(), slice(None), classes),
    )


def _named_boxes(boxes: Labels | Detections, chosen: slice | np.ndarray, classes: Sequence[str]) -> NamedBoxes:
    return NamedBoxes(
        boxes.geometry.corners(boxes.boxes[chosen]), [classes[index] for index in boxes.class_ids[chosen]]
    )


def _of_first_seeds(
    data: FigureData, like: RunSpec, load: Callable[[RunFolder], Stored | None], reason: str, advice: str = ""
) -> tuple[list[int], list[Stored]]:
    """Load from each model's lowest seed that was scored on the images of `like`. A best seed would flatter it.

    If a model has no seed with what `load` reads, the figure is left out for `reason`, where {} stands for its name.
    """
    seeds, found = [], []
    for label, row in zip(data.labels, data.rows, strict=True):
        for run in row.done:
            is_alike = (run.spec.split_id, run.spec.recipe.fraction) == (like.split_id, like.recipe.fraction)
            if is_alike and (content := load(run.folder)) is not None:
                seeds.append(run.spec.seed)
                found.append(content)
                break
        else:
            raise FigureUnavailable(reason.format(label), advice)
    return seeds, found


def _outcomes(example: Example, detections: Detections, classes: Sequence[str]) -> BoxOutcomes:
    found, objects = detections.where(detections.image_index == example.val_index), example.labels()
    pairs = match_once(found, objects, TRUE_IOU)
    return BoxOutcomes(
        true=_named_boxes(found, pairs.detection, classes),
        missed=_named_boxes(objects, np.delete(np.arange(len(objects)), pairs.label), classes),
        false=_named_boxes(found, np.delete(np.arange(len(found)), pairs.detection), classes),
    )


def _which_runs(seeds: Sequence[int]) -> str:
    return f"each model's first seed ({listed(map(str, sorted(set(seeds))))})"


def _rule(stored: Examples, shown: Sequence[_Shown], kinds: Sequence[ExampleKind]) -> str:
    present = [kind for kind in kinds if any(each.example.kind == kind for each in shown)]
    rules = "; ".join(f"{KIND_NAMES[kind]} means {stored.rules[kind]}" for kind in present)
    text = f"Examples are chosen by their labels alone: {rules}, {stored.limits}."
    absent = [kind for kind in kinds if kind not in present]
    return f"{text} {_none_qualifies(stored, absent)}" if absent else text


def _none_qualifies(stored: Examples, kinds: Sequence[ExampleKind]) -> str:
    rules = " or ".join(f"{KIND_NAMES[kind]} ({stored.rules[kind]})" for kind in kinds)
    return f"No validation image qualifies as {rules}."
