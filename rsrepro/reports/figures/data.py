"""Choose the data and write the caption of each figure that needs no image. `plots` does the drawing."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from rsrepro.errors import UserError
from rsrepro.metrics.detections import Labels
from rsrepro.metrics.scores import ERROR_KINDS
from rsrepro.metrics.scoring import CONFUSION_IOU, FIXED_CONFIDENCE
from rsrepro.reports import formatting
from rsrepro.reports.comparisons import Comparison, compare_rows
from rsrepro.reports.experiment import Experiment, RowRuns, reported_subset
from rsrepro.reports.figures import plots
from rsrepro.reports.gains import JUDGED_METRICS, gain_by_error_kind
from rsrepro.reports.render.table import PrintedFigure
from rsrepro.reports.statistics import mean_std
from rsrepro.reports.tables.costs import cost_values, speeds_of
from rsrepro.splits.store import load_split
from rsrepro.studies.study import Table
from rsrepro.utils import counted, listed

MAX_CLASS_PANELS = 24
_ERROR_TITLES = {kind: "Class and\nlocation" if kind == "both" else kind.capitalize() for kind in ERROR_KINDS}


@dataclass
class FigureUnavailable(Exception):
    """Raised where the workspace lacks a figure's inputs."""

    reason: str  # A sentence that says which.
    advice: str = ""  # How to get them.


@dataclass(frozen=True)
class FigureData:
    """The models that a figure compares on one dataset, with their runs."""

    experiment: Experiment
    dataset: str
    models: list[str]  # Each has a done run.
    gaps: list[str]  # Sentences on the models and seeds that are not shown.

    @classmethod
    def of(cls, experiment: Experiment, dataset: str, models: Iterable[str]) -> "FigureData":
        """Keep the models that have a done run, and name the others in `gaps`."""
        labels = {model: experiment.name(model) for model in models}
        rows = {model: experiment.runs(model, dataset) for model in labels}
        shown = [model for model, row in rows.items() if row.done]
        untrained = [labels[model] for model, row in rows.items() if not row.runs]
        gaps = [f"Not trained: {listed(untrained)}."] if untrained else []
        gaps += [_shortfall(labels[model], row) for model, row in rows.items() if len(row.done) < len(row.runs)]
        if not shown:
            raise FigureUnavailable(" ".join(["None of its models has a finished run.", *gaps]))
        if approximations := [labels[name] for name in shown if experiment.models[name].fidelity == "approximation"]:
            gaps.append(f"Only approximated, for want of a published structure: {listed(approximations)}.")
        return cls(experiment, dataset, shown, gaps)

    @property
    def labels(self) -> list[str]:
        return [self.experiment.name(model) for model in self.models]

    @property
    def rows(self) -> list[RowRuns]:
        return [self.experiment.runs(model, self.dataset) for model in self.models]

    @property
    def subset(self) -> str:
        """Name the subset that the scores are on."""
        return formatting.scored_subset(self.experiment.splits[self.dataset])

    def scores(self, metric: str, class_name: str | None = None) -> list[list[float]]:
        """Return each model's scores over its seeds, in percent."""
        by_seed = (self.experiment.scores(model, self.dataset, metric, class_name=class_name) for model in self.models)
        return [[100 * score for score in scores.values()] for scores in by_seed]

    @property
    def classes(self) -> tuple[str, ...]:
        return self.experiment.splits[self.dataset].classes

    @property
    def seed_count(self) -> str:
        """Count the seeds, as in "5 seeds", or "3 to 5 seeds" where the models differ."""
        fewest, most = min(len(row.done) for row in self.rows), max(len(row.done) for row in self.rows)
        return ("" if fewest == most else f"{fewest} to ") + counted(most, "seed")

    def caption(self, text: str, *, protocol: bool = True) -> str:
        """Complete a caption with the gaps and the caveats."""
        caveats = formatting.caveats(self.experiment, [self.dataset], protocol=protocol)
        return formatting.joined(text, *self.gaps, caveats)


def gains(data: FigureData, table: Table) -> PrintedFigure:
    """Describe the forest plot of a table's gains."""
    experiment, dataset = data.experiment, data.dataset
    by_metric = {
        metric: [each for each in compare_rows(experiment, table, dataset, metric) if not each.is_baseline]
        for metric in JUDGED_METRICS
    }
    comparisons = [each for column in by_metric.values() for each in column]
    baseline = experiment.name(table.baseline)
    if not any(each.gain for each in comparisons):
        raise _no_gains(data, baseline)
    labels = [experiment.name(each.model) for each in by_metric["map50"]]
    panels = {
        f"Gain in {formatting.METRICS[metric]} (points)": [
            plots.Gain.of(each.gain, each.published_gain, _remark(each)) for each in column
        ]
        for metric, column in by_metric.items()
    }
    text = (
        f"Each row's gain over {baseline}, paired by seed, over {data.seed_count}, with its 95% intervals. The shaded "
        "band holds gains too small to be worthwhile."
    )
    if any(each.published_gain is not None for each in comparisons):
        text += " Diamonds are the published gains."
    if any(each.gain and each.gain.interval is None for each in comparisons):
        text += " A gain from one seed, or with no spread, has no interval."
    reasons = {each.why_no_answer or each.why_no_verdict for each in comparisons} - {""}
    if len(reasons) == 1:
        text += f" No answer or verdict: {reasons.pop()}."
    elif reasons:
        text += " The tables say why some have no verdict."
    return PrintedFigure(data.caption(text), partial(plots.forest_plot, labels, panels, experiment.study.worthwhile))


def costs(data: FigureData) -> PrintedFigure:
    """Describe the plot of a table's mAP50 against size and speed."""
    scored = zip(data.labels, data.rows, data.scores("map50"), strict=True)
    measured = [(label, row, mean_std(scores)) for label, row, scores in scored if row.costs]
    if len(measured) < 2:
        raise FigureUnavailable("Fewer than two of its models have a measured size and speed.")
    labels, rows, accuracy = map(list, zip(*measured, strict=True))
    titles = {"params": "Parameters (M)", "gflops": "GFLOPs at 640 px", "fps": "FPS"}
    panels = {title: values for metric, title in titles.items() if any(values := cost_values(rows, metric))}
    text = f"mAP50 against size and speed: the mean over {data.seed_count}."
    if any(each and each.std for each in accuracy):
        text += " Bars are one standard deviation."
    if problem := speeds_of(rows).problem:
        text += f" Speeds are left out, since {problem}."
    if unmeasured := [label for label in data.labels if label not in labels]:
        text += f" Not measured: {listed(unmeasured)}."
    return PrintedFigure(data.caption(text), partial(plots.cost_plot, labels, accuracy, panels))


def objects(experiment: Experiment, dataset: str) -> PrintedFigure:
    """Describe the plot of a split's class counts and object sizes."""
    info = experiment.splits[dataset]
    counts = {"Training": info.train_objects, "Validation": info.val_objects}
    images = [f"{info.train_images:,} training", f"{info.val_images:,} validation"]
    if info.test_images:
        counts["Test"] = info.test_objects
        images.append(f"{info.test_images:,} test")
    sentences = [f"Objects of each class in {listed(images)} images."]
    try:
        split = load_split(experiment.workspace, info.each_fold[0].id)  # The workspace's own copy of the labels.
    except UserError:
        sizes_px = None
        sentences.append("Object sizes are left out, since this workspace holds no readable labels.")
    else:
        labels = Labels.of(split.train + split.val + split.test)
        sides_px = np.sqrt(labels.areas)
        sizes_px = [sides_px[labels.class_ids == class_id] for class_id in range(len(info.classes))]
        sentences.append(
            "Sizes are in the images' own pixels: the median, the quartiles, and the 5th and 95th percentiles. "
            "Dotted lines are COCO's limits of 32 and 96 px."
        )
    if experiment.recipe.fraction < 1:
        sentences.append(f"This is the whole split; the runs used a fraction of {experiment.recipe.fraction}.")
    caption = " ".join([*sentences, *formatting.split_caveats(info)])
    return PrintedFigure(caption, partial(plots.dataset_plot, info.classes, counts, sizes_px))


def confusion(data: FigureData) -> PrintedFigure:
    """Describe the confusion matrices, pooled over seeds."""
    protocol, subset = data.experiment.protocol, reported_subset(data.experiment.splits[data.dataset])
    counts = [
        np.sum([result.scores_on(subset)[protocol].confusion for result in row.results.values()], axis=0)
        for row in data.rows
    ]
    text = (
        f"{data.subset.capitalize()} objects by true and predicted class, at confidence {FIXED_CONFIDENCE} and IoU "
        f"{CONFUSION_IOU}, pooled over {data.seed_count}. Numbers are percentages of their column; those under 0.5 "
        "are not printed. The background row holds missed objects, and the background column false detections."
    )
    return PrintedFigure(data.caption(text), partial(plots.confusion_plot, data.classes, data.labels, counts))


def losses(data: FigureData) -> PrintedFigure:
    """Describe the loss curves."""
    results = [list(row.results.values()) for row in data.rows]
    terms = list(dict.fromkeys(term for seeds in results for each in seeds for term in each.loss_curves("train")))
    panels = {}
    for subset, side in [("train", "Training"), ("val", "Validation")]:
        curves = [[(each.loss_curves(subset), [None] * len(each.history)) for each in seeds] for seeds in results]
        for term in terms:
            rows = [[known.get(term, absent) for known, absent in seeds] for seeds in curves]
            panels[f"{side} {term} loss"] = [np.array(seeds, float) for seeds in rows]
    text = f"Loss terms by epoch: {_band(data)}."
    if any("loss_names" not in each.model_fields_set for seeds in results for each in seeds):
        text += " A head without distribution focal loss (DFL) shows its third term there."
    if data.experiment.splits[data.dataset].oriented and "angle" not in terms:
        text += " The box term includes the loss on the angle."
    columns = len(terms) if len(terms) <= 4 else 2
    return PrintedFigure(
        data.caption(text, protocol=False), partial(plots.curves_plot, data.labels, panels, columns, losses=True)
    )


def metrics(data: FigureData) -> PrintedFigure:
    """Describe the curves of validation accuracy by epoch."""
    names = formatting.METRICS | {"precision": "Precision", "recall": "Recall"}

    def by_seed_and_epoch(row: RowRuns, metric: str) -> NDArray:
        seeds = ([epoch.accuracy for epoch in result.history] for result in row.results.values())
        return np.array([[100 * getattr(each, metric) if each else np.nan for each in epochs] for epochs in seeds])

    panels = {f"{name} (%)": [by_seed_and_epoch(row, metric) for row in data.rows] for metric, name in names.items()}
    text = f"Validation accuracy by epoch, scored as under the paper protocol: {_band(data)}."
    return PrintedFigure(
        data.caption(text, protocol=False), partial(plots.curves_plot, data.labels, panels, 2, losses=False)
    )


def radar(data: FigureData) -> PrintedFigure:
    """Describe the radar plot of AP50 by class."""
    by_class = {name: data.scores("map50", name) for name in data.classes}
    means = {name: [np.mean(seeds) for seeds in rows] for name, rows in by_class.items() if all(rows)}
    if len(means) < 3:
        raise FigureUnavailable(f"A radar plot needs three classes, and the {data.subset} subset has {len(means)}.")
    text = f"AP50 of each class, from 0% at the centre to 100% at the rim: the mean over {data.seed_count}."
    if len(data.labels) > plots.MAX_OVERLAID:
        text += f" Each panel sets one model against {data.labels[-1]}."
    if unscored := [name for name in by_class if name not in means]:
        text += f" Without {data.subset} objects, and so without a spoke: {listed(unscored)}."
    return PrintedFigure(
        data.caption(text), partial(plots.radar_plot, list(means), data.labels, np.array([*means.values()]).T)
    )


def precision_recall(data: FigureData) -> PrintedFigure:
    """Describe the precision-recall curves."""
    _require_analyses(data)
    by_model = [list(data.experiment.analyses(model, data.dataset).values()) for model in data.models]
    scored = [index for index, curve in enumerate(by_model[0][0].precision) if curve is not None]
    curves = [np.mean([list(filter(None, each.precision)) for each in seeds], axis=0) for seeds in by_model]
    panels = {"All classes (mean)": [by_class.mean(axis=0) for by_class in curves]} if len(scored) > 1 else {}
    text = (
        f"Precision against recall on the {data.subset} subset, at an IoU of 0.5: the mean over {data.seed_count}. "
        "The area under a curve is its AP50."
    )
    if len(scored) <= MAX_CLASS_PANELS:
        panels |= {data.classes[index]: [each[place] for each in curves] for place, index in enumerate(scored)}
    else:
        text += " There are too many classes for a panel each."
    return PrintedFigure(data.caption(text), partial(plots.precision_recall_plot, data.labels, panels))


def errors(data: FigureData) -> PrintedFigure:
    """Describe the plot of each model's gain by kind of error."""
    experiment, baseline = data.experiment, data.experiment.study.baseline
    _require_analyses(data)
    gains = {
        experiment.name(model): by_kind
        for model in data.models
        if model != baseline and (by_kind := gain_by_error_kind(experiment, model, baseline, data.dataset))
    }
    if not gains:
        raise _no_gains(data, experiment.name(baseline))
    kinds = {
        title: [plots.Gain.of(by_kind.get(kind)) for by_kind in gains.values()] for kind, title in _ERROR_TITLES.items()
    }
    text = (
        f"How much less mAP50 each model loses to each kind of error than {experiment.name(baseline)} does, paired by "
        f"seed, with the 95% interval for seeds, over {data.seed_count}. A kind's loss is what mending it alone "
        "would gain, as TIDE defines it, so the kinds need not add up to the whole gain."
    )
    return PrintedFigure(data.caption(text), partial(plots.errors_plot, list(gains), kinds))


def _no_gains(data: FigureData, baseline_name: str) -> FigureUnavailable:
    return FigureUnavailable(" ".join([f"No seed has finished for both {baseline_name} and another row.", *data.gaps]))


def _require_analyses(data: FigureData) -> None:
    """Leave the figure out, rather than draw it from fewer seeds than its caption names."""
    for model, label in zip(data.models, data.labels, strict=True):
        if data.experiment.lacks_analyses(model, data.dataset):
            raise FigureUnavailable(f"This workspace lacks the detections of {label}, and what is computed from them.")


def _band(data: FigureData) -> str:
    if all(len(row.done) == 1 for row in data.rows):
        return "one seed, so there is no band"
    return f"the mean over {data.seed_count}, in a band of one sample standard deviation either side"


def _remark(each: Comparison) -> str:
    return "unstable" if each.instability else "; ".join(filter(None, [each.answer, each.verdict]))


def _shortfall(label: str, row: RowRuns) -> str:
    states = Counter(run.state for run in row.runs if run.state != "done")
    reasons = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
    return f"{label} has {len(row.done)} of {counted(len(row.runs), 'seed')} ({reasons})."
