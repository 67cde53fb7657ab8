"""Write the sections that a published study gets: on spread, other readings, the audit and the data."""

from itertools import product

from scipy.special import chdtrc

from rsrepro.datasets.known import KNOWN
from rsrepro.reports import formatting
from rsrepro.reports.audit import audit_findings
from rsrepro.reports.commands import obstacle, training_command
from rsrepro.reports.experiment import Experiment
from rsrepro.reports.render.table import Passage
from rsrepro.reports.statistics import holm, mean_std
from rsrepro.studies.study import ACCURACY_METRICS
from rsrepro.utils import counted, listed


def passages(experiment: Experiment) -> tuple[Passage, ...]:
    """Write the sections on spread, readings, the audit and the data, leaving out the empty ones."""
    made = (_spread(experiment), _readings(experiment), _audit(experiment), _data(experiment))
    return tuple(passage for passage in made if passage.items)


def _spread(experiment: Experiment) -> Passage:
    """Compare our deviations over seeds with the bound that the paper claims for its own."""
    title, study = "The spread between seeds", experiment.study
    if not (bound := study.published_std):
        return Passage(title, "")
    published = {row.model for table in study.tables for row in table.rows if row.published}
    items = []
    for dataset, split in experiment.splits.items():
        models = [model for model, name in experiment.rows if name == dataset and model in published]
        spreads = {}  # The deviation in points, and its degrees of freedom.
        for model, metric in product(models, ACCURACY_METRICS):
            scores = experiment.scores(model, dataset, metric)
            # The paper's runs share one split, so the differences between folds are left out.
            by_fold = [mean_std(scores[s] for s in scores if split.for_seed(s) is fold) for fold in split.each_fold]
            parts = [(each.std**2, each.n - 1) for each in by_fold if each and each.std is not None]
            if freedom := sum(own for _, own in parts):
                spreads[model, metric] = 100 * (sum(var * own for var, own in parts) / freedom) ** 0.5, freedom
        if not spreads:
            continue
        stds = sorted(std for std, _ in spreads.values())
        p_values = holm([chdtrc(freedom, freedom * (std / bound) ** 2) for std, freedom in spreads.values()])
        model, metric = max(spreads, key=spreads.__getitem__)
        items.append(
            f"On {experiment.dataset_label(dataset)}, {sum(std > bound for std in stds)} of our {len(stds)} "
            f"deviations in P, R and mAP exceed that, {sum(p is not None and p < 0.05 for p in p_values)} of "
            f"them by more than chance explains (χ² tests at 5%, with Holm's correction). They run from {stds[0]:.2f} "
            f"to {stds[-1]:.2f}; the largest is that of {experiment.name(model)} in {formatting.METRICS[metric]}."
        )
    lead = (
        f"The paper says that every standard deviation over its {counted(study.published_runs, 'run')} is under "
        f"{bound:g} points."
    )
    if any(split.folds for split in experiment.splits.values()):
        lead += " On folds, ours are those between the seeds of one fold."
    if experiment.overrides:
        lead += " Our recipe is not the paper's, so this is no test of that."
    return Passage(title, lead, tuple(items))


def _readings(experiment: Experiment) -> Passage:
    """Name each other reading of the text and each alternative to an assumed choice, and whether it was tried."""
    study, items, commands = experiment.study, [], []
    roles = {}
    for original, readings in study.readings.items():
        for model in readings:
            modules = " + ".join(part.label for part in experiment.models[model].modules)
            roles[model] = f"({modules}) is another reading of {experiment.name(original)}"
    if study.readings and study.control:
        roles[study.control] = "tests whether width alone gains as much"
    datasets = [dataset for dataset in experiment.splits if dataset in study.datasets]
    for model, role in roles.items():
        trained = [experiment.dataset_label(name) for name in datasets if experiment.runs(model, name).done]
        state = f"trained on {listed(trained)}" if trained else "not trained"
        items.append(f"{experiment.name(model)} {role}. It was {state}.")
        untrained = [name for name in datasets if not experiment.runs(model, name).done]
        if untrained and not obstacle(experiment, untrained):
            commands.append(training_command(experiment, ["reproduce"], untrained, [model]))
    for key, choice in (study.provenance | {"the split": study.split}).items():
        if choice.alternatives:
            assumed = formatting.ratio(study.split.ratio) if choice is study.split else getattr(study.recipe, key)
            items.append(
                f"We assume {assumed} for {key}. {choice.reason} Runs with {' or '.join(choice.alternatives)} get "
                "verdicts too, and are reported apart."
            )
    lead = "The paper's text leaves choices open, and a verdict holds only for the reading that was trained."
    return Passage("Other readings of the paper", lead, tuple(items), commands=tuple(commands))


def _audit(experiment: Experiment) -> Passage:
    lead = (
        "We checked the published figures against each other, and against the sizes of the models that we trained. "
        "A finding shows that figures cannot all hold as printed, and not why. The table numbers are the paper's."
    )
    return Passage("Audit of the published figures", lead, tuple(each.text for each in audit_findings(experiment)))


def _data(experiment: Experiment) -> Passage:
    """Say how our copies and splits of the datasets differ from the paper's."""
    study, items = experiment.study, []
    published = {name for table in study.tables for row in table.rows for name in row.published}
    for dataset, split in experiment.splits.items():
        if dataset not in published:
            continue
        label, known = experiment.dataset_label(dataset), KNOWN.get(split.dataset)
        if known and not split.tiling:  # Tiles overlap, so their counts are not the dataset's.
            counts = {
                "images": (split.train_images + split.val_images + split.test_images, known.papers_images),
                "objects": (sum(split.train_objects + split.val_objects + split.test_objects), known.papers_objects),
            }
            items += [
                f"Our {label} has {ours:,} {what}, and the published count is {theirs:,}."
                for what, (ours, theirs) in counts.items()
                if theirs not in (None, ours)
            ]
        items.append(f"Our split of {label}: {formatting.split_rule(split)}. {formatting.leak(split)}".strip())
        if split.grouped:
            items[-1] += " A split made image by image can leak, and then gives higher scores than ours."
    rule = f"The study's split is class-balanced {formatting.ratio(study.split.ratio)} ({study.split.origin})."
    return Passage("Differences in the data", f"{rule} {study.split.reason}".strip(), tuple(items), place="setup")
