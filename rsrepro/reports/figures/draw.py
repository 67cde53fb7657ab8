"""Choose an experiment's figures, and save them as PDF and PNG."""

import hashlib
import io
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import matplotlib.figure
import matplotlib.style

from rsrepro.reports.experiment import Experiment, file_stem
from rsrepro.reports.figures import data, examples
from rsrepro.reports.figures.data import FigureData, FigureUnavailable
from rsrepro.reports.figures.screen import screen_figures
from rsrepro.reports.figures.style import DPI, SETTINGS, Fonts, fonts_for
from rsrepro.reports.folder import ReportFolder
from rsrepro.reports.render.table import PrintedFigure, reference
from rsrepro.reports.summary import lead_gain
from rsrepro.studies.study import Figure, figures_on
from rsrepro.utils import OnProgress, listed, silent

_SUBJECTS = {
    "dataset": "class counts and object sizes",
    "confusion": "confusion matrices",
    "losses": "loss curves",
    "metrics": "accuracy curves",
    "detections": "detections",
    "heatmaps": "heat maps",
    "radar": "AP50 by class",
    "pr": "precision-recall curves",
    "errors": "the gain by kind of error",
}
_NO_FONT = (
    " Some names are drawn as boxes, since no installed font has their characters (for Chinese, install Noto Sans CJK)."
)


def draw_figures(experiment: Experiment, folder: ReportFolder, on_progress: OnProgress = silent) -> list[PrintedFigure]:
    """Write an experiment's figures into the report's folder, and return them with the paths of their files."""
    classes = [name for split in experiment.splits.values() for name in split.classes]
    fonts = fonts_for("".join([*classes, *(experiment.name(model) for model, _ in experiment.rows)]))
    figures = list_figures(experiment)
    for index, figure in enumerate(figures):
        on_progress("Drawing figures", index, len(figures))
        if figure.plot:
            pdf, png = save_plot(figure.plot, fonts, folder, experiment.folder / "figures" / figure.name)
            caption = figure.caption + _NO_FONT if fonts.lacking else figure.caption
            figures[index] = replace(figure, caption=caption, pdf=pdf, png=png)
    on_progress("Drawing figures", len(figures), len(figures))
    return figures


def list_figures(experiment: Experiment) -> list[PrintedFigure]:
    """List the tables' figures of gains and costs, then the study's own. Each is ready to draw, or says why not."""
    figures: dict[str, PrintedFigure] = {}
    makers = [screen_figures] if experiment.purpose == "screen" else [_table_figures, _study_figures]
    for figure in (figure for make in makers for figure in make(experiment)):
        name = file_stem(figure.name.replace(".", "-"))  # LaTeX takes a dot for the start of the suffix.
        while name in figures:
            name += "-more"
        figures[name] = replace(figure, name=name)
    return list(figures.values())


def _table_figures(experiment: Experiment) -> Iterator[PrintedFigure]:
    leading = [lead_gain(experiment, dataset) for dataset in experiment.splits]
    for table in experiment.tables:
        if table.kind in ("ablation", "comparison", "across_datasets") and len(table.rows) > 1:
            models = [row.model for row in table.rows]
            for dataset in experiment.datasets(table):
                label = experiment.dataset_label(dataset)
                # A table that was copied to another dataset already has that dataset in its number.
                name = f"{table.number.removesuffix(f'-{dataset}')}-{dataset}"
                where = f"in {reference(table.number)} on {label}"
                if table.name:
                    name, where = experiment.table_name(table), f"in the {table.title[0].lower()}{table.title[1:]}"
                    where = where.replace("the the ", "the ", 1)
                forest = _of_models(experiment, dataset, models, partial(data.gains, table=table))
                leads = any(each and (each.table.number, each.dataset) == (table.number, dataset) for each in leading)
                yield replace(forest, name=f"gains-{name}", title=f"Gains {where}", leads=leads)
                if table.kind != "across_datasets":
                    costs = _of_models(experiment, dataset, models, data.costs)
                    yield replace(costs, name=f"cost-{name}", title=f"Accuracy against cost {where}")


def _study_figures(experiment: Experiment) -> Iterator[PrintedFigure]:
    study = experiment.study
    placed = []
    for key, split in experiment.splits.items():
        # Figures show the row that the answer is about. Heat maps cannot: they were stored before it was known.
        lead = lead_gain(experiment, key)
        led = study.model_copy(update={"proposed": lead.model}) if lead and not study.is_numbered else study
        placed += [(each, key) for each in figures_on(led, split.dataset) if each.kind != "heatmaps"]
        placed += [(each, key) for each in figures_on(study, split.dataset) if each.kind == "heatmaps"]
    datasets = {split.dataset for split in experiment.splits.values()}
    # One of the paper's figures that no split here can give is still listed, with the reason.
    if study.datasets.keys() & datasets:
        elsewhere = (each for each in study.figures if datasets.isdisjoint(each.datasets))
        placed += [(each, each.datasets[0]) for each in elsewhere if each.datasets]
    for figure, dataset in sorted(placed, key=lambda place: place[0].number or 0):
        name: str = figure.kind
        title = f"{_SUBJECTS[figure.kind]} on {experiment.dataset_label(dataset)}"
        if len(figure.scenes) == 1:
            name += f"-{figure.scenes[0]}"
            title += f", {examples.KIND_NAMES[figure.scenes[0]]} examples"
        if figure.images:
            name, title = f"{name}-named", f"{title}, in chosen images"
        if figure.number is not None:
            name, title = f"figure-{figure.number}", f"Figure {figure.number}: {title}"
        described = _of_study(experiment, figure, dataset)
        split_name = experiment.splits[dataset].name if dataset in experiment.splits else dataset
        yield replace(
            described, is_requested=bool(figure.images), name=f"{name}-{split_name}", title=title[0].upper() + title[1:]
        )


def _of_study(experiment: Experiment, figure: Figure, dataset: str) -> PrintedFigure:
    if dataset not in experiment.splits:
        labels = listed(map(experiment.dataset_label, figure.datasets))
        return PrintedFigure(omitted=f"There are no runs on {labels}.")
    if figure.kind == "dataset":
        return data.objects(experiment, dataset)
    describe: dict[str, Callable[[FigureData], PrintedFigure]] = {
        "confusion": data.confusion,
        "losses": data.losses,
        "metrics": data.metrics,
        "radar": data.radar,
        "pr": data.precision_recall,
        "errors": data.errors,
        "detections": partial(examples.detections, kinds=figure.scenes, images=figure.images),
        "heatmaps": partial(examples.heatmaps, kinds=figure.scenes),
    }
    return _of_models(experiment, dataset, figure.models, describe[figure.kind])


def _of_models(
    experiment: Experiment, dataset: str, models: Iterable[str], describe: Callable[[FigureData], PrintedFigure]
) -> PrintedFigure:
    try:
        return describe(FigureData.of(experiment, dataset, models))
    except FigureUnavailable as unavailable:
        return PrintedFigure(omitted=unavailable.reason, advice=unavailable.advice)


def save_plot(
    plot: Callable[[], matplotlib.figure.Figure], fonts: Fonts, folder: ReportFolder, stem: Path
) -> list[Path]:
    """Write the PDF and the PNG, and return where they went. `stem` is their path in the folder, without a suffix.

    Drawing is slow, so each file holds a hash of what it shows, and is drawn again only if that has changed.
    """
    stamp, names = _stamp(plot, fonts), [stem.with_suffix(".pdf"), stem.with_suffix(".png")]
    contents = [folder.read(name) for name in names]
    if not all(stamp.encode() in content for content in contents):
        contents = _drawn(plot, fonts, stamp)
    return list(folder.write(dict(zip(names, contents, strict=True))).values())


def _drawn(plot: Callable[[], matplotlib.figure.Figure], fonts: Fonts, stamp: str) -> list[bytes]:
    # Publishers prefer TrueType embedding, but it cannot hold the PostScript outlines of many system fonts.
    settings = {"font.family": list(fonts.families), "pdf.fonttype": 42 if len(fonts.families) == 1 else 3}
    with matplotlib.style.context(["default", SETTINGS, settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The caption says so.
        figure = plot()
        raster, vector = io.BytesIO(), io.BytesIO()
        figure.savefig(raster, format="png", dpi=DPI, metadata={"Comment": stamp}, pil_kwargs={"compress_level": 3})
        figure.set_layout_engine(None)  # Laying out again would take as long as drawing.
        figure.savefig(vector, format="pdf", dpi=DPI, metadata={"CreationDate": None, "Keywords": stamp})
    return [vector.getvalue(), raster.getvalue()]


def _stamp(plot: Callable[[], matplotlib.figure.Figure], fonts: Fonts) -> str:
    """Hash all that a plot depends on: its arguments, the fonts and the code that draws."""
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(pickle.dumps((plot, fonts.families, code, matplotlib.__version__))).hexdigest()
