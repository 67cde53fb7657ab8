import matplotlib.style
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from rsrepro.reports.figures import style
from rsrepro.reports.figures.pictures import BoxOutcomes, ExampleImage, NamedBoxes, detections_plot, heatmaps_plot
from rsrepro.reports.figures.plots import (
    Gain,
    confusion_plot,
    cost_plot,
    curves_plot,
    dataset_plot,
    errors_plot,
    forest_plot,
    precision_recall_plot,
    radar_plot,
)
from rsrepro.reports.statistics import MeanStd

pytestmark = pytest.mark.filterwarnings("error")  # Matplotlib warns when a layout collapses.

AWKWARD = r"_$\frac{a_%&#$"  # Hidden from a legend by its first character, and an error as a formula.
CLASSES = [AWKWARD, *(f"Expressway-Service-area{index}" for index in range(19))]
PAIR = [AWKWARD, "YOLOv8 + DyCoMF-Arch + MWA-Net + SDDE-Module + one more with a long name"]
MANY = [*PAIR, *(f"Model {index}" for index in range(8))]
BOXES = NamedBoxes(np.array([[[10.0, 5], [20, 15], [15, 20], [5, 10]]]), [AWKWARD])
IMAGES = [
    ExampleImage("Dense", "_$a$.jpg", np.zeros((8, 8, 3), np.uint8), size, BOXES)
    for size in [(90, 30), (64, 64), (30, 90)]
]
OUTCOMES = BoxOutcomes(BOXES, NamedBoxes(BOXES.corners[:0], []), BOXES)
SIZES = [np.array([8.0, 300.0])[: index % 3] for index in range(20)]
MEANS = [MeanStd(3.0**index, 0.5 if index else None, 2) for index in range(10)]

PLOTS = {
    "dataset": lambda: dataset_plot(CLASSES, {"a": range(0, 40_000, 2000), "b": range(20), "c": range(20)}, SIZES),
    "counts alone": lambda: dataset_plot([AWKWARD], {"a": [7], "b": [3]}, None),
    "confusion": lambda: confusion_plot(CLASSES, PAIR, [np.eye(21), np.zeros((21, 21))]),
    "small confusion": lambda: confusion_plot(CLASSES[:1], MANY[:3], [np.eye(2)] * 3),
    "radar": lambda: radar_plot(CLASSES, PAIR, np.full((2, 20), 100)),
    "radar panels": lambda: radar_plot(CLASSES, MANY[:5], np.zeros((5, 20))),
    "one epoch": lambda: curves_plot(PAIR, {"P": [np.zeros((1, 1))] * 2}, 1, losses=False),
    "forest": lambda: forest_plot(
        PAIR,
        {"a": [Gain(1, (0, 2), (-1, 3), 5, "no worthwhile effect; smaller in our reconstruction"), Gain(None, None)]},
        0.5,
    ),
    "errors": lambda: errors_plot(PAIR, {kind: [Gain(-1, (-2, 0)), Gain(None, None)] for kind in "abcdef"}),
    "precision": lambda: precision_recall_plot(PAIR, {name: [np.ones(101)] * 2 for name in CLASSES[:7]}),
    "cost": lambda: cost_plot(MANY, MEANS, {"size": [each.mean for each in MEANS], "FPS": [None, *[1] * 9]}),
    "detections": lambda: detections_plot(IMAGES, PAIR, [[OUTCOMES] * 2] * 3),
    "many detections": lambda: detections_plot(IMAGES[1:2], MANY, [[OUTCOMES] * 10]),
    "heat maps": lambda: heatmaps_plot(IMAGES, PAIR, [[np.zeros((4, 4), np.float16)] * 2] * 3),
}


@pytest.fixture(autouse=True)
def look():
    with matplotlib.style.context(["default", style.SETTINGS]):
        yield


@pytest.mark.parametrize("name", PLOTS)
def test_names_stay_text_and_nothing_is_clipped(name):
    figure = PLOTS[name]()
    FigureCanvasAgg(figure).draw()
    assert any(AWKWARD in text.get_text() for text in figure.findobj(Text))
    drawn, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
    assert min(drawn.x0, drawn.y0, width - drawn.x1, height - drawn.y1) > -0.01
    assert width <= style.WIDTH_IN and height <= style.MAX_HEIGHT_IN


def test_confusion_is_scaled_within_each_true_class():
    axes = confusion_plot(["ship"], ["model"], [np.array([[3, 9], [1, 0]])]).axes[0]
    assert {text.get_position(): text.get_text() for text in axes.texts} == {(0, 0): "75", (0, 1): "25", (1, 0): "100"}


def test_a_curve_is_the_mean_in_a_band_of_one_sample_deviation_over_the_validated_epochs():
    seeds = np.array([[np.nan, 1, np.nan, 4], [np.nan, 2, np.nan, 6], [np.nan, 3, np.nan, 8]])
    (axes,) = curves_plot(["model"], {"P": [seeds]}, 1, losses=False).axes
    assert axes.lines[0].get_xydata().tolist() == [[2, 2], [4, 6]]
    assert set(map(tuple, axes.collections[0].get_paths()[0].vertices)) == {(2, 1), (2, 3), (4, 4), (4, 8)}
