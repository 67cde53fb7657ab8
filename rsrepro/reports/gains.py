"""Estimate gains and effects from an experiment's runs. Rows are compared only where they were scored alike."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rsrepro.metrics.scores import ScoredSubset, ScoringProtocol
from rsrepro.reports.experiment import Experiment, once, reported_subset
from rsrepro.reports.imported import why_no_gain
from rsrepro.reports.statistics import Estimate, average_effects, contrast, paired_difference
from rsrepro.runs.folder import Analysis, Supplement
from rsrepro.splits.scenes import effective_scenes
from rsrepro.studies.request import RunSpec
from rsrepro.studies.study import AccuracyMetric, Table

JUDGED_METRICS: tuple[AccuracyMetric, ...] = ("map50", "map50_95")


@dataclass(frozen=True)
class Resampled:
    """A done run with its replicate scores."""

    spec: RunSpec
    analysis: Analysis
    supplement: Supplement

    @cached_property
    def replicates(self) -> dict[str, NDArray[np.float64]]:
        return {metric: np.array(getattr(self.analysis, metric)) for metric in JUDGED_METRICS}


@once
def gain_over(
    experiment: Experiment,
    model: str,
    baseline: str,
    dataset: str,
    metric: str,
    class_name: str | None = None,
    *,
    protocol: ScoringProtocol | None = None,
    subset: str | None = None,
) -> Estimate | None:
    """Estimate a gain, paired by seed. There is none between rows that were scored on different images.

    The gain in mAP that the tables show also gets the images' noise, if its runs have replicate scores.
    """
    if model == baseline or not are_comparable(experiment, (model, baseline), dataset):
        return None
    ours, theirs = (
        experiment.scores(each, dataset, metric, class_name=class_name, protocol=protocol, subset=subset)
        for each in (model, baseline)
    )
    gain = paired_difference(ours, theirs)
    if gain is None or metric not in JUDGED_METRICS or (class_name, protocol, subset) != (None, None, None):
        return gain
    return _with_sample_noise(experiment, gain, {model: 1, baseline: -1}, dataset, metric)


def effects(experiment: Experiment, table: Table, dataset: str, metric: str) -> dict[tuple[str, ...], Estimate]:
    """Estimate each effect and interaction of modules that a table's rows show. No two may have the same modules."""
    models = {frozenset(row.modules): row.model for row in table.rows}
    scores = {modules: experiment.scores(model, dataset, metric) for modules, model in models.items()}
    found = {}
    for term, effect in average_effects(list(experiment.study.modules), scores).items():
        weights = contrast(frozenset(term), list(models))
        assert weights is not None
        used = {model: float(weight) for model, weight in zip(models.values(), weights, strict=True) if weight}
        if are_comparable(experiment, used, dataset):
            found[term] = _with_sample_noise(experiment, effect, used, dataset, metric)
    return found


def gain_by_error_kind(experiment: Experiment, model: str, baseline: str, dataset: str) -> dict[str, Estimate]:
    """Estimate how much less mAP50 a model loses to each kind of error than the baseline, paired by seed."""
    if not are_comparable(experiment, (model, baseline), dataset):
        return {}
    ours, theirs = (lost_by_error_kind(experiment, each, dataset) for each in (model, baseline))
    gains = {kind: paired_difference(theirs[kind], ours[kind]) for kind in ours if kind in theirs}
    return {kind: gain for kind, gain in gains.items() if gain}


def lost_by_error_kind(experiment: Experiment, model: str, dataset: str) -> dict[str, dict[int, float]]:
    """Return the mAP50 that a model loses, by kind of error and seed."""
    lost: dict[str, dict[int, float]] = {}
    for seed, analysis in experiment.analyses(model, dataset).items():
        for kind, value in analysis.lost_map50.items():
            lost.setdefault(kind, {})[seed] = value
    return lost


def are_comparable(experiment: Experiment, models: Iterable[str], dataset: str) -> bool:
    """Say whether models may be paired by seed."""
    first, *others = models
    is_apart = any(why_no_gain(experiment, other, first) for other in others)
    return not is_apart and on_same_images(experiment, (first, *others), dataset)


def on_same_images(experiment: Experiment, models: Iterable[str], dataset: str) -> bool:
    """Say whether, seed by seed, these models were all scored on the same images."""
    specs = [run.spec for model in models for run in experiment.runs(model, dataset).done]
    return len({(spec.seed, spec.split_id, spec.recipe.fraction) for spec in specs}) == len({s.seed for s in specs})


@once
def supplements(experiment: Experiment, model: str, dataset: str) -> dict[int, Supplement]:
    """Return the supplements of a row's done runs, by seed."""
    where = experiment.protocol, reported_subset(experiment.splits[dataset])
    runs = experiment.runs(model, dataset).done
    return {run.spec.seed: experiment.supplements.of(run.folder, run.spec, *where) for run in runs}


def add_sample_noise(
    estimate: Estimate,
    weights: Sequence[float],
    runs_by_seed: Sequence[Sequence[Resampled]],
    metric: str,
    subset: ScoredSubset,
) -> Estimate:
    """Add the scored sample's variance to a weighted sum of models' scores.

    Each seed has a run for each of the `weights`. The estimate stays as it is where their draws cannot be paired.
    """
    # Folds have validation images of their own, but share the test images.
    folds = [runs[0].spec.split_id if subset == "val" else "" for runs in runs_by_seed]
    by_fold: dict[str, list[Resampled]] = {}
    for fold, runs in zip(folds, runs_by_seed, strict=True):
        by_fold.setdefault(fold, []).extend(runs)
    if not by_fold or any(len({run.analysis.draws for run in runs}) > 1 for runs in by_fold.values()):
        return estimate
    gains = (np.dot(weights, [run.replicates[metric] for run in runs]) for runs in runs_by_seed)
    return estimate.with_replicates(gains, min(map(_scenes, by_fold.values())), folds)


def _with_sample_noise(
    experiment: Experiment, estimate: Estimate, weights: Mapping[str, float], dataset: str, metric: str
) -> Estimate:
    """Add the sample's variance, from the seeds that all the models finished, if each of those runs has replicates."""
    seeds = sorted(experiment.shared_seeds(weights, dataset))
    rows = [_resampled(experiment, model, dataset) for model in weights]
    if not all(seed in row for row in rows for seed in seeds):
        return estimate
    runs, subset = [[row[seed] for row in rows] for seed in seeds], reported_subset(experiment.splits[dataset])
    return add_sample_noise(estimate, list(weights.values()), runs, metric, subset)


@once
def _resampled(experiment: Experiment, model: str, dataset: str) -> dict[int, Resampled]:
    specs = {run.spec.seed: run.spec for run in experiment.runs(model, dataset).done}
    analyses, further = experiment.analyses(model, dataset), supplements(experiment, model, dataset)
    return {seed: Resampled(specs[seed], analysis, further[seed]) for seed, analysis in analyses.items()}


def _scenes(runs: Sequence[Resampled]) -> int:
    """Count the scenes that the mAP of runs on one set of images rests on."""
    # Without labels, an older run knows only how many scenes hold each class.
    by_class = next(filter(None, (run.supplement.class_scenes for run in runs)), runs[0].analysis.class_scenes)
    # A class that no run ever finds scores zero in every draw, so its rarity adds no noise.
    found = {index for run in runs for index, curve in enumerate(run.analysis.precision) if curve and any(curve)}
    return effective_scenes(runs[0].analysis.scenes, (n for index, n in enumerate(by_class) if index in found))
