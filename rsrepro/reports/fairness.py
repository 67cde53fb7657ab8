"""Find what makes a comparison of finished runs unfair. `runs/fairness.py` looks for the same before training."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from rsrepro.reports import formatting, imported
from rsrepro.reports.experiment import Experiment
from rsrepro.reports.gains import on_same_images, supplements
from rsrepro.utils import listed

MUCH_LESS = 0.75  # Of what the other row inherited.
_NEGLIGIBLE_SHARE = 0.02


def why_unfair(experiment: Experiment, model: str, baseline: str, dataset: str) -> str:
    """Say, as a clause, why a row's gain would show something other than its change. It is empty where it is fair."""
    if reason := imported.why_no_gain(experiment, model, baseline):
        return reason
    if seen := max(
        (x.seen_images or 0 for x in imported.imported_rows(experiment, (model, baseline)).values()), default=0
    ):
        return f"the imported runs were trained on {seen:,} of the scored images, or on images that overlap them"
    if not on_same_images(experiment, (model, baseline), dataset):
        return "the row and its baseline were scored on different images"
    if seen := max(_seen_images(experiment, each, dataset) for each in (model, baseline)):
        return f"the pretrained weights were trained on {seen:,} of the scored images, or on images that overlap them"
    if any(spec.control and spec.weights for spec in map(experiment.models.__getitem__, (model, baseline))):
        return "the control has other widths than the pretrained weights, so it cannot start from them as others do"
    for equal in experiment.equal_weights:
        # A row that equals the baseline is at fault itself. The other rows keep their answers.
        if equal.dataset == dataset and (model in equal.models or equal.models.count(baseline) > 1):
            return "different runs ended with equal weights"
    return inherited_less(experiment, baseline, model, dataset)


def inherited_less(experiment: Experiment, model: str, other: str, dataset: str) -> str:
    """Say, as a clause, that a model took much less from pretrained weights than another. Else it is empty."""
    rows = [experiment.runs(each, dataset) for each in (model, other)]
    if not all(row.done for row in rows):
        return ""
    ours, theirs = (fmean(result.transferred_share or 0 for result in row.results.values()) for row in rows)
    if ours >= MUCH_LESS * theirs - _NEGLIGIBLE_SHARE:
        return ""
    # A large new module lowers the share, and takes nothing away.
    if all(row.costs for row in rows):
        our_size, their_size = (row.costs[0].params_unfused for row in rows)
        if ours * our_size >= MUCH_LESS * theirs * their_size:
            return ""
    return (
        f"{experiment.name(model)} took {ours:.0%} of its parameters from the pretrained weights, and "
        f"{experiment.name(other)} {theirs:.0%}"
    )


def fairness_warnings(experiment: Experiment, models: Iterable[str] | None = None) -> list[str]:
    """Write a sentence for each thing that makes rows unfit to compare. `models` narrows them to one table's rows."""
    chosen = list(experiment.models if models is None else models)
    warnings = []
    for dataset in experiment.splits:
        label = experiment.dataset_label(dataset)
        trained = [model for model in chosen if experiment.runs(model, dataset).done]
        if seen := max((_seen_images(experiment, model, dataset) for model in trained), default=0):
            warnings.append(
                f"Warning: the pretrained weights were trained on {seen:,} of the scored images of {label}, or on "
                "images that overlap them. The scores are too high, and no row gets an answer."
            )
        if not on_same_images(experiment, trained, dataset):
            warnings.append(
                f"Warning: rows with different values of fraction were scored on different images of {label}, "
                "so they cannot be compared. Trained again, they would share them."
            )
        if poorer := [m for m in trained if any(inherited_less(experiment, m, other, dataset) for other in trained)]:
            warnings.append(
                f"Warning: {listed(map(experiment.name, poorer))} took much less from the pretrained weights than "
                f"other rows on {label}, which can explain a lower score."
            )
    return [*imported.caveats(experiment, chosen), *warnings, *_equal_weights_warnings(experiment, set(chosen))]


def _equal_weights_warnings(experiment: Experiment, chosen: set[str]) -> list[str]:
    """Name the rows and seeds that ended with equal weights, in a sentence for each set."""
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


def _seen_images(experiment: Experiment, model: str, dataset: str) -> int:
    """Count the scored images that a row's pretrained weights were trained on, in the fold that has most."""
    if not any(run.spec.model.weights for run in experiment.runs(model, dataset).done):
        return 0
    return max(each.seen_images or 0 for each in supplements(experiment, model, dataset).values())
