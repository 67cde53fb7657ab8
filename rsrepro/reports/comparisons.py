"""Compare a table's rows with its baseline and with the published numbers, and give answers and verdicts."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product

from rsrepro.catalog.built_in import Entry
from rsrepro.reports import formatting
from rsrepro.reports.answers import Judgement, judge
from rsrepro.reports.experiment import Experiment, once
from rsrepro.reports.gains import JUDGED_METRICS, gain_over
from rsrepro.reports.statistics import Estimate, Interval, MeanStd, Verdict, does_it_agree, holm, mean_std
from rsrepro.runs.tries import is_control_table
from rsrepro.splits.info import SplitInfo
from rsrepro.studies.load import PAPERS
from rsrepro.studies.recipe import changed
from rsrepro.studies.study import AccuracyMetric, Published, Row, Study, Table


@dataclass(frozen=True)
class Comparison(Judgement):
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
    def outcome(self) -> str:
        """Return its answer, or the words that stand in place of one."""
        return self.answer or ("unstable" if self.instability else "no answer")

    @property
    def key(self) -> tuple[str, str, str, AccuracyMetric]:
        """Return what is compared, which several tables may have in common."""
        return self.model, self.baseline, self.dataset, self.metric


@once
def headline_gains(experiment: Experiment) -> tuple[Comparison, ...]:
    """Return each row's gain in mAP50 and mAP50:95, from the first table that has it."""
    gains: dict[object, Comparison] = {}
    for table in (judged for own in experiment.tables for judged in _as_judged(experiment.study, own)):
        for dataset, metric in product(experiment.datasets(table), JUDGED_METRICS):
            if metric in table.columns:
                for each in compare_rows(experiment, table, dataset, metric):
                    if not each.is_baseline:
                        gains.setdefault(each.key, each)
    return tuple(gains.values())


def compare_rows(
    experiment: Experiment, table: Table, dataset: str, metric: AccuracyMetric, *, by_class: bool = False
) -> list[Comparison]:
    """Compare each row of a table with its baseline, in one metric on one dataset.

    Args:
        by_class: Compare the rows in each class, instead of over all classes.

    Returns:
        A comparison for each row that has a finished run, in the table's order.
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
    if metric in JUDGED_METRICS and not by_class:
        return [_judged(experiment, each) for each in comparisons]
    corrected = holm([each.gain.p_value if each.gain else None for each in comparisons])
    return [replace(each, p_holm=p) for each, p in zip(comparisons, corrected, strict=True)]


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


def _as_judged(study: Study, table: Table) -> list[Table]:
    """Return a table as it is judged, which for most is the table itself.

    The table of the control and the readings is judged twice: against the baseline, where each reading stands for the
    published model, and against the control.
    """
    originals = {reading: model for model, others in study.readings.items() for reading in others}
    if not is_control_table(study, table):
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
    study, each = experiment.study, replace(each, **vars(judge(experiment, *each.key)))
    if each.gain and each.is_claim:
        # Only with the official lists do we know that the other study scored the same images.
        same_images = experiment.splits[dataset].kind == "official" and "official" in study.split.alternatives
        each = replace(each, prediction=each.gain.prediction_interval(study.published_runs, same_images=same_images))
    interval, prediction = each.interval_at_look, each.prediction
    if each.published_gain is None or each.instability:
        return each
    reason = _why_not_comparable(experiment, dataset, (model, baseline)) or each.why_no_answer
    if reason or each.published_gain == 0 or not interval or not prediction:
        return replace(each, why_no_verdict=reason or "the published gain is zero")
    rebuilt = bool(reconstructed_parts(experiment, (model, baseline)))
    verdict = does_it_agree(each.published_gain, interval, prediction, study.worthwhile / 100, reconstruction=rebuilt)
    return replace(each, verdict=verdict)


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
    reached = split.reached_ratio
    ours, asked = [term * sum(ratio) for term in reached], [term * sum(reached) for term in ratio]
    return split.kind == "balanced" and ours == asked
