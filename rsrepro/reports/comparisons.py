"""Compare a table's rows with its baseline and with the published numbers, and give answers and verdicts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from rsrepro.catalog.built_in import Entry
from rsrepro.reports import formatting
from rsrepro.reports.experiment import Experiment, RowRuns
from rsrepro.reports.statistics import (
    FEWEST_SEEDS,
    Answer,
    Estimate,
    Interval,
    MeanStd,
    Verdict,
    does_it_agree,
    does_it_help,
    effective_scenes,
    holm,
    mean_std,
    paired_difference,
    seeds_to_decide,
)
from rsrepro.splits.info import SplitInfo
from rsrepro.studies.load import PAPERS
from rsrepro.studies.recipe import changed
from rsrepro.studies.study import AccuracyMetric, Published, Row, Study, Table
from rsrepro.utils import counted, listed

JUDGED_METRICS: tuple[AccuracyMetric, ...] = ("map50", "map50_95")


@dataclass(frozen=True)
class Comparison:
    """One row in one metric on one dataset. Accuracy and gains are fractions."""

    table: Table
    row: Row
    dataset: str
    metric: AccuracyMetric
    class_name: str | None
    ours: MeanStd | None  # None where every finished seed diverged.
    published: Published | None
    gain: Estimate | None  # None for the baseline, and where the row shares no finished seed with it.
    published_gain: float | None  # None for the baseline.
    p_holm: float | None = None  # On new images where the gain has that interval, and else on these.
    instability: str = ""  # Such as "3 of 5 seeds diverged". The row then has no answer and no verdict.
    answer: Answer | None = None  # Does it help?
    why_no_answer: str = ""  # As a clause, wherever a stable row's gain in mAP has no answer.
    prediction: Interval | None = None  # Where the published gain should lie.
    verdict: Verdict | None = None  # Does it agree?
    why_no_verdict: str = ""  # As a clause, wherever a stable row's published gain in mAP has no verdict.

    @property
    def model(self) -> str:
        return self.row.model

    @property
    def baseline(self) -> str:
        return self.table.baseline

    @property
    def is_baseline(self) -> bool:
        return self.model == self.baseline

    @property
    def is_judged(self) -> bool:
        """Say whether it gets an answer. Only a gain in mAP over all classes does."""
        return not self.is_baseline and self.metric in JUDGED_METRICS and self.class_name is None

    @property
    def is_claim(self) -> bool:
        """Say whether it gets a verdict too, because such a gain was published."""
        return self.is_judged and self.published_gain is not None

    @property
    def key(self) -> tuple[str, str, str, AccuracyMetric]:
        """Return what is compared, which several tables may have in common."""
        return self.model, self.baseline, self.dataset, self.metric


def headline_gains(experiment: Experiment) -> list[Comparison]:
    """Return each row's gain in mAP50 and mAP50:95, from the first table that has it."""
    gains: dict[object, Comparison] = {}
    for table in (judged for own in experiment.tables for judged in _as_judged(experiment.study, own)):
        for dataset, metric in product(experiment.datasets(table), JUDGED_METRICS):
            if metric in table.columns:
                for each in compare_rows(experiment, table, dataset, metric):
                    if not each.is_baseline:
                        gains.setdefault(each.key, each)
    return list(gains.values())


def compare_rows(
    experiment: Experiment, table: Table, dataset: str, metric: AccuracyMetric, *, by_class: bool = False
) -> list[Comparison]:
    """Compare each row of a table with its baseline, in one metric on one dataset.

    Args:
        by_class: Compare the rows in each class, instead of over all classes.

    Returns:
        A comparison for each row that has a finished run, in the table's order. They are one family for Holm's
        correction.
    """
    comparisons = []
    for class_name in class_names(experiment, table) if by_class else [None]:
        base = table.published(table.baseline_row, dataset, metric, class_name)
        for row in table.rows:
            ours = mean_std(experiment.scores(row.model, dataset, metric, class_name=class_name).values())
            if ours is None and (by_class or not experiment.runs(row.model, dataset).seeds("diverged")):
                continue
            published = table.published(row, dataset, metric, class_name)
            published_gain = None
            if published and base and row.model != table.baseline:
                published_gain = round(published.value - base.value, 10)  # Printed figures are exact decimals.
            gain = gain_over(experiment, row.model, table.baseline, dataset, metric, class_name)
            comparisons.append(
                Comparison(table, row, dataset, metric, class_name, ours, published, gain, published_gain)
            )
    gains = [each.gain for each in comparisons]
    corrected = holm([gain.new_images_p_value or gain.p_value if gain else None for gain in gains])
    return [_judged(experiment, replace(each, p_holm=p)) for each, p in zip(comparisons, corrected, strict=True)]


def what_would_decide(experiment: Experiment, gain: Estimate) -> str:
    """Say whether an undecided gain needs more seeds or more images."""
    seeds = seeds_to_decide(gain, experiment.study.worthwhile / 100)
    return f"more seeds, about {seeds} in all" if seeds else "more images"


def gain_over(
    experiment: Experiment, model: str, baseline: str, dataset: str, metric: str, class_name: str | None = None
) -> Estimate | None:
    """Estimate a gain, paired by seed. One in mAP has the sample's noise too, if its runs have replicate scores."""
    if model == baseline:
        return None
    gain = paired_difference(*(experiment.scores(m, dataset, metric, class_name=class_name) for m in (model, baseline)))
    if gain is None or metric not in JUDGED_METRICS or class_name is not None:
        return gain
    return with_sample_noise(experiment, gain, {model: 1, baseline: -1}, dataset, metric)


def with_sample_noise(
    experiment: Experiment, estimate: Estimate, weights: Mapping[str, float], dataset: str, metric: str
) -> Estimate:
    """Add the scored sample's variance to a weighted sum of models' scores, from the seeds that they all finished."""
    seeds = sorted(set.intersection(*(set(experiment.runs(model, dataset).seeds("done")) for model in weights)))
    analyses = [experiment.analyses(model, dataset) for model in weights]
    used = [by_seed[seed] for by_seed in analyses for seed in seeds if seed in by_seed]
    if len(used) < len(weights) * len(seeds) or len({each.draws for each in used}) != 1:
        return estimate
    replicates = np.array([getattr(each, metric) for each in used]).reshape(len(weights), len(seeds), -1)
    # A class that no run ever finds scores zero in every draw, so its rarity adds no noise.
    found = {index for each in used for index, curve in enumerate(each.precision) if curve and any(curve)}
    scenes = effective_scenes(used[0].scenes, (n for index, n in enumerate(used[0].class_scenes) if index in found))
    return estimate.with_replicates(np.tensordot(list(weights.values()), replicates, 1), scenes)


def gain_by_error_kind(experiment: Experiment, model: str, baseline: str, dataset: str) -> dict[str, Estimate]:
    """Estimate how much less mAP50 a model loses to each kind of error than the baseline, paired by seed."""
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


def class_names(experiment: Experiment, table: Table) -> list[str]:
    """Return a per-class table's classes in the paper's order, then any that only the split has."""
    in_splits = (name for dataset in experiment.datasets(table) for name in experiment.splits[dataset].classes)
    return list(dict.fromkeys([*table.classes, *in_splits]))


def is_alternative(experiment: Experiment, key: str) -> bool:
    """Say whether an overridden value is one that the study lists as another reading of an assumed choice."""
    study = experiment.study
    values = (getattr(changed(study.recipe, {key: text}), key) for text in study.provenance_of(key).alternatives)
    return experiment.overrides[key] in values


def alternatives_taken(experiment: Experiment, datasets: Iterable[str]) -> list[str]:
    """Name the assumed choices that this experiment reads in another way than the study does."""
    values = {key: value for key, value in experiment.overrides.items() if is_alternative(experiment, key)}
    splits = [experiment.splits[dataset] for dataset in datasets]
    return [
        *formatting.assignments(values),
        *(f"split {s.name}" for s in splits if _is_alternative_split(experiment, s)),
    ]


def other_readings(experiment: Experiment) -> list[str]:
    """List the models that are other readings of the paper's text."""
    return [model for others in experiment.study.readings.values() for model in others]


def reconstructed_parts(experiment: Experiment, models: Iterable[str]) -> list[Entry]:
    """Return the parts of these models that we wrote in place of their authors."""
    parts = {part.label: part for model in models for part in experiment.models[model].parts}
    return [part for part in parts.values() if part.fidelity not in ("stock", "own")]


def equal_weights_warnings(experiment: Experiment, models: Iterable[str] | None = None) -> list[str]:
    """Name the rows and seeds that ended with equal weights, in a sentence for each set. `models` narrows them."""
    chosen = set(experiment.models if models is None else models)
    seeds: dict[tuple[str, tuple[str, ...]], set[int]] = defaultdict(set)
    for equal in experiment.equal_weights:
        seeds[equal.dataset, tuple(dict.fromkeys(equal.models))].update(equal.seeds)
    return [
        f"Warning: {listed(map(experiment.name, rows))} ended with equal weights in "
        f"{formatting.named_seeds(found)} on {experiment.dataset_label(dataset)}, so "
        f"{'what tells these rows apart' if len(rows) > 1 else 'the seed'} changed nothing in training."
        for (dataset, rows), found in seeds.items()
        if chosen.intersection(rows)
    ]


def _as_judged(study: Study, table: Table) -> list[Table]:
    """Return a table as it is judged, which for most is the table itself.

    The table of the control and the readings is judged twice: against the baseline, where each reading stands for the
    published model, and against the control.
    """
    originals = {reading: model for model, others in study.readings.items() for reading in others}
    if not table.supplementary or not any(row.model in (study.control, *originals) for row in table.rows):
        return [table]
    source = next((own for own in study.tables if own.datasets == table.datasets and own.rows), table)
    published = {row.model: row.published for row in source.rows if row.model in (study.baseline, *study.readings)}
    rows = [r.model_copy(update={"published": published.get(originals.get(r.model, r.model), {})}) for r in table.rows]
    tables = [table.model_copy(update={"rows": rows, "baseline": study.baseline, "printed_as": source.printed_as})]
    if table.baseline != study.baseline:
        tables.append(table.model_copy(update={"rows": [row for row in table.rows if row.model != study.baseline]}))
    return tables


def _judged(experiment: Experiment, each: Comparison) -> Comparison:
    """Add the answer and the verdict to a comparison, or the reasons why it has none."""
    if not each.is_judged:
        return each
    model, baseline, dataset, _ = each.key
    study, gain = experiment.study, each.gain
    interval, prediction = gain and gain.new_images_interval, None
    if gain and each.is_claim:
        # The official lists are the only ones that another study can be known to have shared with us.
        same_images = experiment.splits[dataset].kind == "official" and "official" in study.split.alternatives
        prediction = gain.prediction_interval(study.published_runs, same_images=same_images)
    each = replace(each, prediction=prediction, instability=_instability(experiment.runs(model, dataset)))
    if each.instability:
        return each
    if reason := _why_no_answer(experiment, model, baseline, dataset, gain):
        each = replace(each, why_no_answer=reason)
    elif interval:
        each = replace(each, answer=does_it_help(interval, study.worthwhile / 100))
    if each.published_gain is None:
        return each
    reason = _why_not_comparable(experiment, dataset, (model, baseline)) or reason
    if reason or each.published_gain == 0 or not interval or not prediction:
        return replace(each, why_no_verdict=reason or "the published gain is zero")
    rebuilt = bool(reconstructed_parts(experiment, (model, baseline)))
    verdict = does_it_agree(each.published_gain, interval, prediction, study.worthwhile / 100, reconstruction=rebuilt)
    return replace(each, verdict=verdict)


def _instability(runs: RowRuns) -> str:
    """Count a row's diverged seeds, as a clause. It is empty where there is none."""
    diverged = len(runs.seeds("diverged"))
    total = diverged + len(runs.done)
    return f"{diverged} of {counted(total, 'seed')} diverged" if diverged else ""


def _why_no_answer(experiment: Experiment, model: str, baseline: str, dataset: str, gain: Estimate | None) -> str:
    """Say, as a clause, why we cannot tell whether a stable row helps. It is empty where we can."""
    if unstable := _instability(experiment.runs(baseline, dataset)):
        return f"{experiment.name(baseline)} is unstable ({unstable})"
    for equal in experiment.equal_weights:
        # A row that equals the baseline is at fault itself. The other rows keep their answers.
        if equal.dataset == dataset and (model in equal.models or equal.models.count(baseline) > 1):
            return "different runs ended with equal weights"
    if gain is None:
        return "no seed has finished for both this row and its baseline"
    if gain.seeds < FEWEST_SEEDS:
        return "fewer than five seeds have finished"
    if gain.interval is None:
        return "every seed gives the same difference"
    if gain.new_images_interval is not None:
        return ""
    analyses = [each for name in (model, baseline) for each in experiment.analyses(name, dataset).values()]
    if any(analysis.scenes < 2 for analysis in analyses):
        return "the scored images all show one scene"
    if len({analysis.draws for analysis in analyses}) > 1:
        return "its runs were resampled with different groups of scenes"
    return "some runs have neither replicate scores nor the detections to compute them from"


def _why_not_comparable(experiment: Experiment, dataset: str, models: Iterable[str]) -> str:
    """Say, as a clause, why gains between these models cannot test a published one. It is empty where they can."""
    split, ratio = experiment.splits[dataset], experiment.study.split.ratio
    if split.synthetic:
        return "the data are synthetic"
    if overridden := [key for key in experiment.overrides if not is_alternative(experiment, key)]:
        return f"the recipe was overridden ({', '.join(overridden)})"
    if split.partial:
        return f"the copy of {experiment.dataset_label(dataset)} is partial"
    if not _has_ratio(split, ratio) and not _is_alternative_split(experiment, split):
        return f"{split.name} is not the study's class-balanced {formatting.ratio(ratio)} split"
    if split.oriented and experiment.study.name in PAPERS:
        return "the paper's boxes are horizontal, and ours are oriented"
    return next(filter(None, (experiment.models[model].no_verdict for model in models)), "")


def _is_alternative_split(experiment: Experiment, split: SplitInfo) -> bool:
    return any(
        split.kind == "official" if text == "official" else _has_ratio(split, tuple(map(int, text.split(":"))))
        for text in experiment.study.split.alternatives
    )


def _has_ratio(split: SplitInfo, ratio: tuple[int, ...]) -> bool:
    """Say whether a split is class-balanced at a ratio, however that is written: 70:30 is 7:3."""
    ours, asked = [term * sum(ratio) for term in split.ratio], [term * sum(split.ratio) for term in ratio]
    return split.kind == "balanced" and ours == asked
