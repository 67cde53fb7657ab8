"""Draw detections and heat maps over single validation images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray
from PIL import Image

from rsrepro.metrics.detections import UNREADABLE_ARRAYS, Detections
from rsrepro.metrics.matching import match_once
from rsrepro.metrics.scoring import FIXED_CONFIDENCE
from rsrepro.reports.figures import style
from rsrepro.reports.figures.data import FigureData, FigureUnavailable
from rsrepro.reports.render.table import PrintedFigure
from rsrepro.runs.folder import RunFolder
from rsrepro.runs.scenes import Scene, SceneFolder, Scenes, load_heatmaps
from rsrepro.studies.study import SceneKind
from rsrepro.utils import listed

HEAT_FLOOR = 0.001
HEAT_OPACITY = 0.65
MAX_SIDE_BY_SIDE = 4
TRUE_IOU = 0.5
_OUTCOMES = {"True detection": style.SKY, "Missed object": style.YELLOW, "False detection": style.VERMILION}
KIND_NAMES: dict[SceneKind, str] = {"dense": "dense", "small": "small-object", "multiscale": "multi-scale"}
_REMEDY = "Repeating the training command stores them, where the weights and the dataset are."

Stored = TypeVar("Stored")


@dataclass(frozen=True)
class SceneImage:
    """A stored validation image, with its objects."""

    kind: str
    file_name: str
    rgb: NDArray[np.uint8]
    size_wh: tuple[int, int]  # Of the original image, whose pixels all boxes are in.
    corners: NDArray  # Of its objects, (n, 4, 2), so that horizontal and oriented boxes are drawn alike.


@dataclass(frozen=True)
class SceneOutcomes:
    """One model's true, missed and false boxes in one image, each as (n, 4, 2) corners."""

    true: NDArray
    missed: NDArray
    false: NDArray


def detections(data: FigureData, kinds: Sequence[SceneKind]) -> PrintedFigure:
    """Describe the figure of each model's detections in the chosen scenes."""
    protocol = data.experiment.protocol
    stored, scenes, images = _chosen(data, kinds, panels=len(data.rows))

    def load(folder: RunFolder) -> Detections | None:
        try:
            found = Detections.load(folder.detections(protocol))
        except UNREADABLE_ARRAYS:
            return None
        return found.where(found.confidences >= FIXED_CONFIDENCE)

    seeds, found = _of_first_seeds(data, load, "This workspace holds no readable detections for {}.")
    outcomes = [[_outcomes(scene, by_model) for by_model in found] for scene in scenes]
    text = (
        f"Detections with a confidence of at least {FIXED_CONFIDENCE}, from {_which_runs(data, seeds)}. A true "
        f"detection has its object's class and an exact IoU of at least {TRUE_IOU}; no object or region is ignored "
        f"here. {_rule(stored, scenes, kinds)}"
    )
    return PrintedFigure(data.caption(text), partial(detections_plot, images, data.labels, outcomes))


def heatmaps(data: FigureData, kinds: Sequence[SceneKind]) -> PrintedFigure:
    """Describe the figure of each model's heat maps over the chosen scenes."""
    stored, scenes, images = _chosen(data, kinds, panels=len(data.rows) + 1)
    load = partial(load_heatmaps, protocol=data.experiment.protocol, scenes=stored)
    reason = "No heat maps are stored for {}. They need an anchor-free YOLO head."
    seeds, maps = _of_first_seeds(data, load, reason, _REMEDY)
    heat = [[by_scene[scene.val_index] for by_scene in maps] for scene in scenes]
    text = (
        f"Class activation maps from {_which_runs(data, seeds)}: the head's highest class probability at each place, "
        f"over all pyramid levels. All maps share one logarithmic scale. {_rule(stored, scenes, kinds)}"
    )
    return PrintedFigure(data.caption(text), partial(heatmaps_plot, images, data.labels, heat))


def detections_plot(
    images: Sequence[SceneImage], labels: Sequence[str], outcomes: Sequence[Sequence[SceneOutcomes]]
) -> Figure:
    """Draw each model's boxes over each image. `outcomes` is indexed [image][model]."""
    figure, grid = _image_grid(images, labels, text_height_in=0.2)
    for image, row, row_outcomes in zip(images, grid, outcomes, strict=True):
        pixels = _at_print_size(image, len(row))
        for axes, outcome in zip(row, row_outcomes, strict=True):
            _show(axes, image, pixels)
            true, missed, false = boxes = outcome.true, outcome.missed, outcome.false
            for corners, colour in zip(boxes, _OUTCOMES.values(), strict=True):
                _outline(axes, corners, colour)
            axes.set_xlabel(f"{len(true)} true, {len(missed)} missed, {len(false)} false", size=7, labelpad=2)
    keys = [Patch(facecolor=colour, edgecolor="black", linewidth=0.5) for colour in _OUTCOMES.values()]
    style.add_legend(figure, keys, list(_OUTCOMES))
    return figure


def heatmaps_plot(images: Sequence[SceneImage], labels: Sequence[str], heat: Sequence[Sequence[NDArray]]) -> Figure:
    """Draw each model's heat map over each image. `heat` is indexed [image][model].

    All maps share one scale, since stretching each would hide a weak response.
    """
    figure, grid = _image_grid(images, ["Labelled objects", *labels], text_height_in=0.05)
    scale = ScalarMappable(LogNorm(HEAT_FLOOR, 1, clip=True), "inferno")
    for image, (first, *row), maps in zip(images, grid, heat, strict=True):
        pixels = _at_print_size(image, len(row) + 1)
        _show(first, image, pixels)
        _outline(first, image.corners, "white")
        grey = pixels.convert("L").convert("RGB")
        for axes, values in zip(row, maps, strict=True):
            upsampled = Image.fromarray(values.astype(np.float32)).resize(grey.size, Image.Resampling.BILINEAR)
            colours = scale.to_rgba(np.asarray(upsampled).clip(min=HEAT_FLOOR), bytes=True)[..., :3]
            _show(axes, image, Image.blend(grey, Image.fromarray(colours), HEAT_OPACITY))
    panels = [axes for row in grid for axes in row]
    bar = figure.colorbar(scale, ax=panels, location="bottom", shrink=0.5, aspect=40, pad=0.015, format="{x:g}")
    bar.set_label("Highest class probability")
    bar.minorticks_off()
    return figure


def _image_grid(
    images: Sequence[SceneImage], titles: Sequence[str], text_height_in: float
) -> tuple[Figure, list[list[Axes]]]:
    """Make a panel for each image and title, wrapping where there are too many for one line."""
    columns = _columns(len(titles))
    lines = ceil(len(titles) / columns)
    aspects = [image.size_wh[1] / image.size_wh[0] for image in images for _ in range(lines)]
    text_in = 0.65 + len(aspects) * text_height_in + (len(aspects) - 1) * 0.2 * (lines > 1)
    panel_width_in = min((style.WIDTH_IN - 0.35) / columns - 0.08, (style.MAX_HEIGHT_IN - text_in) / sum(aspects))
    figure = style.canvas(text_in + panel_width_in * sum(aspects), max(4.5, 0.35 + columns * (panel_width_in + 0.08)))
    places = figure.add_gridspec(len(aspects), columns, height_ratios=aspects, wspace=0, hspace=0)
    grid = []
    for index, image in enumerate(images):
        row = [figure.add_subplot(places[index * lines * columns + place]) for place in range(len(titles))]
        file_name = style.shortened(image.file_name, max(12, int(15 * panel_width_in * aspects[index * lines])))
        row[0].set_ylabel(f"{image.kind}\n{file_name}", size=7)
        for axes, title in zip(row, titles, strict=True) if index == 0 or lines > 1 else ():
            axes.set_title(style.wrapped(title, int(15 * panel_width_in) + 1), pad=3)
        grid.append(row)
    return figure, grid


def _columns(panels: int) -> int:
    return 3 if MAX_SIDE_BY_SIDE < panels <= 12 else min(panels, MAX_SIDE_BY_SIDE)


def _at_print_size(image: SceneImage, panels: int) -> Image.Image:
    """Resize with Pillow, which is many times faster than Matplotlib resizing for each panel and format."""
    width = round(style.WIDTH_IN * style.DPI / _columns(panels))
    height = max(1, round(width * image.size_wh[1] / image.size_wh[0]))
    return Image.fromarray(image.rgb).resize((width, height), Image.Resampling.LANCZOS)


def _show(axes: Axes, image: SceneImage, pixels: Image.Image) -> None:
    width, height = image.size_wh
    axes.imshow(np.asarray(pixels), extent=(0, width, height, 0), interpolation="none")
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def _outline(axes: Axes, corners: NDArray, colour: str) -> None:
    # The dark edge keeps a box visible on any ground.
    for edge, width in [("black", 1.5), (colour, 1.0)]:
        axes.add_collection(
            PolyCollection(corners.tolist(), facecolors="none", edgecolors=edge, linewidths=width), autolim=False
        )


def _chosen(data: FigureData, kinds: Sequence[SceneKind], panels: int) -> tuple[Scenes, list[Scene], list[SceneImage]]:
    """Take all the scenes of a single kind, or the first of each where there are several kinds or many panels."""
    folder = SceneFolder.of(data.experiment.workspace, data.rows[0].done[0].spec)
    stored = folder.load()
    if stored is None:
        raise FigureUnavailable("This workspace holds no pictures of scenes.", _REMEDY)
    limit = None if len(kinds) == 1 and panels <= MAX_SIDE_BY_SIDE else 1
    scenes = [scene for kind in kinds for scene in [each for each in stored.scenes if each.kind == kind][:limit]]
    if not scenes:
        raise FigureUnavailable(_none_qualifies(stored, kinds))
    return stored, scenes, [_read_image(folder, scene) for scene in scenes]


def _read_image(folder: SceneFolder, scene: Scene) -> SceneImage:
    try:
        with Image.open(folder.image(scene)) as file:
            rgb = np.asarray(file.convert("RGB"))
    except OSError as error:
        raise FigureUnavailable(
            f"The picture {folder.image(scene)} is damaged.", "Delete it, and repeat the training command."
        ) from error
    objects = scene.labels()
    return SceneImage(
        KIND_NAMES[scene.kind].capitalize(),
        scene.path.rpartition("/")[2],
        rgb,
        (scene.width, scene.height),
        objects.geometry.corners(objects.boxes),
    )


def _of_first_seeds(
    data: FigureData, load: Callable[[RunFolder], Stored | None], reason: str, advice: str = ""
) -> tuple[list[int], list[Stored]]:
    """Load from each model's lowest seed that has what `load` reads. A model's best seed would flatter it.

    If a model has no such seed, the figure is left out for `reason`, in which {} stands for the model's name.
    """
    seeds, found = [], []
    for label, row in zip(data.labels, data.rows, strict=True):
        for run in row.done:
            if (content := load(run.folder)) is not None:
                seeds.append(run.spec.seed)
                found.append(content)
                break
        else:
            raise FigureUnavailable(reason.format(label), advice)
    return seeds, found


def _outcomes(scene: Scene, detections: Detections) -> SceneOutcomes:
    found, objects = detections.where(detections.image_index == scene.val_index), scene.labels()
    pairs, corners = match_once(found, objects, TRUE_IOU), objects.geometry.corners
    return SceneOutcomes(
        true=corners(found.boxes[pairs.detection]),
        missed=corners(np.delete(objects.boxes, pairs.label, axis=0)),
        false=corners(np.delete(found.boxes, pairs.detection, axis=0)),
    )


def _which_runs(data: FigureData, seeds: Sequence[int]) -> str:
    if len(set(seeds)) == 1:
        return f"one run of each model, its first seed ({seeds[0]})"
    runs = (f"{seed} for {label}" for label, seed in zip(data.labels, seeds, strict=True))
    return f"one run of each model (seed {listed(runs)})"


def _rule(stored: Scenes, scenes: Sequence[Scene], kinds: Sequence[SceneKind]) -> str:
    shown = list(dict.fromkeys(scene.kind for scene in scenes))
    rules = "; ".join(f"{KIND_NAMES[kind]} means {stored.rules[kind]}" for kind in shown)
    text = f"Scenes are chosen by their labels alone: {rules}, {stored.limits}."
    absent = [kind for kind in kinds if kind not in shown]
    return f"{text} {_none_qualifies(stored, absent)}" if absent else text


def _none_qualifies(stored: Scenes, kinds: Sequence[SceneKind]) -> str:
    rules = " or ".join(f"{KIND_NAMES[kind]} ({stored.rules[kind]})" for kind in kinds)
    return f"No validation image qualifies as {rules}."
