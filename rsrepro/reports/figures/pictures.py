"""Draw boxes and heat maps over images. Nothing here reads a run or knows of an experiment."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray
from PIL import Image

from rsrepro.reports.figures import style
from rsrepro.utils import counted

HEAT_FLOOR = 0.001
HEAT_OPACITY = 0.65
MAX_SIDE_BY_SIDE = 4
NAME_PT = 5

_TRUTH, _TRUTH_COLOUR = "Ground truth", "#8CF0B4"
_OUTCOMES = {"True detection": style.SKY, "Missed object": style.YELLOW, "False detection": style.VERMILION}


class NamedBoxes(NamedTuple):
    corners: NDArray  # (n, 4, 2), so that horizontal and oriented boxes are drawn alike.
    names: Sequence[str]  # Of their classes.


@dataclass(frozen=True)
class ExampleImage:
    """A scored image, with its objects."""

    kind: str  # Empty for one that the study names.
    file_name: str
    rgb: NDArray[np.uint8]
    size_wh: tuple[int, int]  # Of the original image, whose pixels all boxes are in.
    objects: NamedBoxes


class BoxOutcomes(NamedTuple):
    """One model's boxes in one image."""

    true: NamedBoxes
    missed: NamedBoxes
    false: NamedBoxes


def detections_plot(
    images: Sequence[ExampleImage], labels: Sequence[str], outcomes: Sequence[Sequence[BoxOutcomes]]
) -> Figure:
    """Draw the ground truth and each model's boxes over each image. `outcomes` is indexed [image][model]."""
    figure, grid, width_in = _image_grid(images, [_TRUTH, *labels], text_height_in=0.2)
    for image, (first, *row), row_outcomes in zip(images, grid, outcomes, strict=True):
        pixels = _at_print_size(image, len(row) + 1)
        _show(first, image, pixels)
        _outline(first, [(image.objects, _TRUTH_COLOUR)], width_in)
        first.set_xlabel(counted(len(image.objects.names), "object"), size=7, labelpad=2)
        for axes, outcome in zip(row, row_outcomes, strict=True):
            _show(axes, image, pixels)
            _outline(axes, list(zip(outcome, _OUTCOMES.values(), strict=True)), width_in)
            true, missed, false = (len(boxes.names) for boxes in outcome)
            axes.set_xlabel(f"{true} true, {missed} missed, {false} false", size=7, labelpad=2)
    keys = [Patch(facecolor=colour, edgecolor="black", linewidth=0.5) for colour in _OUTCOMES.values()]
    style.add_legend(figure, keys, list(_OUTCOMES))
    return figure


def heatmaps_plot(images: Sequence[ExampleImage], labels: Sequence[str], heat: Sequence[Sequence[NDArray]]) -> Figure:
    """Draw each model's heat map over each image. `heat` is indexed [image][model].

    All maps share one scale, since stretching each would hide a weak response.
    """
    figure, grid, width_in = _image_grid(images, [_TRUTH, *labels], text_height_in=0.05)
    scale = ScalarMappable(LogNorm(HEAT_FLOOR, 1, clip=True), "inferno")
    for image, (first, *row), maps in zip(images, grid, heat, strict=True):
        pixels = _at_print_size(image, len(row) + 1)
        _show(first, image, pixels)
        _outline(first, [(image.objects, _TRUTH_COLOUR)], width_in)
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
    images: Sequence[ExampleImage], titles: Sequence[str], text_height_in: float
) -> tuple[Figure, list[list[Axes]], float]:
    """Make a panel for each image and title, wrapping if a line has too many. Return a panel's width too."""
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
        row[0].set_ylabel(f"{image.kind}\n{file_name}".strip(), size=7)
        for axes, title in zip(row, titles, strict=True) if index == 0 or lines > 1 else ():
            axes.set_title(style.wrapped(title, int(15 * panel_width_in) + 1), pad=3)
        grid.append(row)
    return figure, grid, panel_width_in


def _columns(panels: int) -> int:
    return 3 if MAX_SIDE_BY_SIDE < panels <= 12 else min(panels, MAX_SIDE_BY_SIDE)


def _at_print_size(image: ExampleImage, panels: int) -> Image.Image:
    """Resize with Pillow, which is many times faster than Matplotlib resizing for each panel and format."""
    width = round(style.WIDTH_IN * style.DPI / _columns(panels))
    height = max(1, round(width * image.size_wh[1] / image.size_wh[0]))
    return Image.fromarray(image.rgb).resize((width, height), Image.Resampling.LANCZOS)


def _show(axes: Axes, image: ExampleImage, pixels: Image.Image) -> None:
    width, height = image.size_wh
    axes.imshow(np.asarray(pixels), extent=(0, width, height, 0), interpolation="none")
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def _outline(axes: Axes, groups: Sequence[tuple[NamedBoxes, str]], panel_width_in: float) -> None:
    """Draw groups of boxes, each in its colour. A class is named once in each, so that names hide few objects."""
    size_wh = np.array([axes.get_xlim()[1], axes.get_ylim()[0]])
    px_per_pt = size_wh[0] / (72 * panel_width_in)
    extents = [np.hstack([boxes.corners.min(axis=1), boxes.corners.max(axis=1)]) for boxes, _ in groups]
    tags = np.empty((0, 4))
    for ((corners, names), colour), own in zip(groups, extents, strict=True):
        for edge, thickness in [("black", 1.5), (colour, 1.0)]:  # The dark edge keeps a box visible on any ground.
            outlines = PolyCollection(corners.tolist(), facecolors="none", edgecolors=edge, linewidths=thickness)
            axes.add_collection(outlines, autolim=False)
        for name in dict.fromkeys(names):
            text = style.shortened(name, 20)
            tag_wh = px_per_pt * NAME_PT * np.array([0.56 * len(text) + 0.3, 1.4])
            places = _tag_places(own[np.array(names) == name], tag_wh, size_wh)
            place = places[np.argmin(10 * _covered(places, tags) + _covered(places, np.vstack(extents)))]
            tags = np.vstack([tags, place])
            look = {"facecolor": colour, "edgecolor": "none", "pad": 0.6}
            x, y = place[0], (place[1] + place[3]) / 2
            axes.text(x, y, text, va="center", size=NAME_PT, bbox=look, clip_on=True, in_layout=False)


def _tag_places(boxes_xyxy: NDArray, tag_wh: NDArray, size_wh: NDArray) -> NDArray:
    """List where a name can stand, as x1, y1, x2, y2: above or below each box, from either side, within the image."""
    left, top, right, bottom = boxes_xyxy.T
    starts = [np.stack([x, y], 1) for y in (top - tag_wh[1], bottom) for x in (left, right - tag_wh[0])]
    inside = np.vstack(starts).clip(0, np.maximum(size_wh - tag_wh, 0))
    return np.hstack([inside, inside + tag_wh])


def _covered(places: NDArray, boxes_xyxy: NDArray) -> NDArray:
    """Return how many boxes each place hides. A box that is partly hidden counts by that share."""
    low, high = np.maximum(places[:, None, :2], boxes_xyxy[:, :2]), np.minimum(places[:, None, 2:], boxes_xyxy[:, 2:])
    areas = (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).prod(axis=1).clip(min=1)
    return ((high - low).clip(min=0).prod(axis=2) / areas).sum(axis=1).round(3)
