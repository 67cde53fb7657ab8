"""Write the page's prose: its first box, and its sections on spread, readings, the audit and the data."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

from scipy.special import chdtrc

from rsrepro.datasets.known import KNOWN
from rsrepro.reports import comparisons, formatting
from rsrepro.reports.audit import Finding
from rsrepro.reports.comparisons import JUDGED_METRICS, Comparison
from rsrepro.reports.experiment import Experiment
from rsrepro.reports.render.table import Passage
from rsrepro.reports.statistics import Answer, Verdict, holm, mean_std
from rsrepro.reports.tables.results import training_command
from rsrepro.studies.study import ACCURACY_METRICS
from rsrepro.utils import counted, listed

_MOST_NAMES = 5  # More would crowd the box, so they are counted instead.
_ANSWERS = {
    Answer.HELPS: "It helps",
    Answer.PROMISING: "It is promising",
    Answer.HURTS: "It hurts",
    Answer.NO_WORTHWHILE_EFFECT: "It has no worthwhile effect",
    Answer.UNDECIDED: "Whether it helps is undecided",
}
_AGAINST_CONTROL = {
    Answer.HELPS: "It helps more than plain width does",
    Answer.PROMISING: "Against plain width it is promising",
    Answer.HURTS: "The plain wider network does better",
    Answer.NO_WORTHWHILE_EFFECT: "The plain wider network does as well",
    Answer.UNDECIDED: "Whether it beats plain width is undecided",
}
_AGREEMENT = {
    Verdict.REPRODUCED: "which agrees with ours",
    Verdict.INCONCLUSIVE: "which lies within the noise of ours",
}


def findings(experiment: Experiment, gains: Sequence[Comparison]) -> list[str]:
    """Say for each dataset what the full model gains, then how the other rows fare. Warnings come last."""
    study, sentences = experiment.study, []
    # These pairs of a model and its baseline get a sentence of their own, after the full model's.
    featured = [(study.proposed, study.control)]
    featured += [(model, study.baseline) for model in comparisons.other_readings(experiment)]
    for dataset in experiment.splits:
        measured = [each for each in gains if each.dataset == dataset and (each.gain or each.instability)]
        rows = [each for each in measured if each.baseline == study.baseline] or measured
        if not rows:
            continue
        main = next((each for each in rows if each.model == study.proposed), rows[0])
        shown = [each for each in measured if (each.model, each.baseline) == (main.model, main.baseline)]
        others = [each for each in measured if each.metric == main.metric and each not in shown]
        shown += [each for each in others if (each.model, each.baseline) in featured]
        sentences += [_finding(experiment, each) for each in shown]
        sentences += _other_rows(experiment, [each for each in others if each in rows and each not in shown])
    return [*sentences, *comparisons.equal_weights_warnings(experiment)]


def limits(experiment: Experiment, gains: Sequence[Comparison]) -> list[str]:
    """Say what the findings rest on, and how much of the study they cover."""
    trained = list(dict.fromkeys(model for (model, _), row in experiment.rows.items() if row.done))
    sentences = [_reconstructions(experiment, trained, gains), _coverage(experiment, gains)]
    sentences += [formatting.what_ran(experiment, model) for model in trained]
    for dataset, split in experiment.splits.items():
        label = experiment.dataset_label(dataset)
        if split.synthetic:
            sentences.append(f"The images of {label} are synthetic, so these figures say nothing about real imagery.")
        if leak := formatting.leak(split):
            sentences.append(f"The split of {label} is {'image by image' if split.per_image else 'as given'}. {leak}")
        sentences += formatting.binding_cap(experiment, dataset)
    if taken := comparisons.alternatives_taken(experiment, experiment.splits):
        sentences.append(f"These runs try an alternative to what the study assumes: {listed(taken)}.")
    if untrained := [name for name in comparisons.other_readings(experiment) if name not in trained]:
        sentences.append(f"Other readings of the paper that were not trained: {_names(experiment, untrained)}.")
    if experiment.study.control and experiment.study.control not in trained:
        sentences.append("The control was not trained, so a plain wider network might gain as much.")
    if unfinished := sum(run.result is None for run in experiment.all_runs):
        sentences.append(
            f"Of the {len(experiment.all_runs):,} runs that were asked for, {unfinished:,} have not finished."
        )
    return list(dict.fromkeys(filter(None, sentences)))


def passages(experiment: Experiment, audit_findings: Sequence[Finding]) -> tuple[Passage, ...]:
    """Write the sections on spread, readings, the audit and the data, leaving out the empty ones."""
    made = (_spread(experiment), _readings(experiment), _audit(audit_findings), _data(experiment))
    return tuple(passage for passage in made if passage.items)


def _finding(experiment: Experiment, each: Comparison) -> str:
    """Give one row's gain, its answer and its verdict, in a few sentences."""
    subject = f"On {experiment.dataset_label(each.dataset)}, {experiment.name(each.model)}"
    baseline, metric, gain = experiment.name(each.baseline), formatting.METRICS[each.metric], each.gain
    if each.instability:
        text = f"{subject} is unstable: {each.instability}, so it gets no verdict."
        if gain:
            text += f" In the rest it gained {formatting.points(gain.value)} points of {metric} over {baseline}."
        return text

    assert gain is not None
    spread = counted(gain.seeds, "seed")
    if interval := gain.new_images_interval or gain.interval:
        images = "new" if gain.new_images_interval else "these"
        spread += f"; 95% interval {formatting.interval(interval)} on {images} images"
    side = "below" if gain.value < 0 else "above"
    text = f"{subject} scored {abs(100 * gain.value):.2f} points of {metric} {side} {baseline} ({spread})."
    if each.answer:
        words = _AGAINST_CONTROL if each.baseline == experiment.study.control else _ANSWERS
        text += f" {words[each.answer]}"
        if each.answer is Answer.UNDECIDED:
            text += f": that needs {each.needs}"
        text += " ".join([".", *each.caveats, each.advice]).rstrip()
    if (published := each.published_gain) is not None:
        text += f" The published gain is {formatting.points(published, formatting.published_decimals(published))}"
        if each.verdict:
            text += f", {_AGREEMENT.get(each.verdict, 'which lies outside the noise of ours')}: {each.verdict}"
        elif each.answer:
            text += f", but it gets no verdict, since {each.why_no_verdict}"
        text += "."
    if each.why_no_answer:
        text += f" There is no verdict, since {each.why_no_answer}."
    return text


def _other_rows(experiment: Experiment, others: Sequence[Comparison]) -> list[str]:
    if not any(each.answer or each.instability for each in others):
        return []
    groups: dict[str, list[str]] = {word: [] for word in (*Answer, "unstable", "no verdict")}
    for each in others:
        groups[each.answer or ("unstable" if each.instability else "no verdict")].append(each.model)
    answers = [f"{word.capitalize()}: {_names(experiment, models)}." for word, models in groups.items() if models]
    first = others[0]
    place = f"{formatting.METRICS[first.metric]} on {experiment.dataset_label(first.dataset)}"
    return [f"The other rows against {experiment.name(first.baseline)}, by {place}. {' '.join(answers)}"]


def _names(experiment: Experiment, models: Sequence[str]) -> str:
    return "; ".join(map(experiment.name, models)) if len(models) <= _MOST_NAMES else counted(len(models), "row")


def _reconstructions(experiment: Experiment, trained: Sequence[str], gains: Sequence[Comparison]) -> str:
    parts = comparisons.reconstructed_parts(experiment, trained)
    if not (labels := [part.label for part in parts if part.fidelity != "authors' code"]):
        return ""
    if len(labels) > _MOST_NAMES + 1:
        labels[_MOST_NAMES:] = [f"{len(labels) - _MOST_NAMES} others"]
    predicate = "are our reconstructions" if len(labels) > 1 else "is our reconstruction"
    text = f"{listed(labels)} {predicate} from the published text, made without the authors' code."
    if any(each.is_claim for each in gains):
        text += " A shortfall may be ours, and cannot refute the paper."
    return text


def _coverage(experiment: Experiment, gains: Sequence[Comparison]) -> str:
    """Count the published gains that were measured, and their verdicts. It is empty where none was published."""
    published = {
        (row.model, table.baseline, dataset, metric)
        for table in experiment.study.tables
        for row in table.rows
        for dataset in table.datasets
        for metric in JUDGED_METRICS
        if row.model != table.baseline
        and all(table.published(each, dataset, metric) for each in (row, table.baseline_row))
    }
    if not published:
        return ""
    claims = [each for each in gains if each.is_claim and each.key in published]
    sentence = f"We tested {len(claims) or 'none'} of the {counted(len(published), 'published gain')} in mAP."
    reasons = {each.why_no_verdict for each in claims}
    if len(reasons) == 1 and claims[0].why_no_verdict:
        return f"{sentence} No verdicts: {claims[0].why_no_verdict}."
    counts = Counter(each.verdict or ("unstable" if each.instability else "without a verdict") for each in claims)
    parts = [f"{counts[word]} {word}" for word in (*Verdict, "unstable", "without a verdict") if counts[word]]
    return f"{sentence} Of those: {', '.join(parts)}." if parts else sentence


def _spread(experiment: Experiment) -> Passage:
    """Compare our deviations over seeds with the bound that the paper claims for its own."""
    title, study = "The spread between seeds", experiment.study
    if not (bound := study.published_std):
        return Passage(title, "")
    published = {row.model for table in study.tables for row in table.rows if row.published}
    items = []
    for dataset in experiment.splits:
        models = [model for model, name in experiment.rows if name == dataset and model in published]
        spreads = {}  # The deviation in points, and its degrees of freedom.
        for model, metric in product(models, ACCURACY_METRICS):
            score = mean_std(experiment.scores(model, dataset, metric).values())
            if score and score.std is not None:
                spreads[model, metric] = 100 * score.std, score.n - 1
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
        if untrained := [name for name in datasets if not experiment.runs(model, name).done]:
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


def _audit(audit_findings: Sequence[Finding]) -> Passage:
    lead = (
        "We checked the published figures against each other, and against the sizes of the models that we trained. "
        "A finding shows that figures cannot all hold as printed, and not why. The table numbers are the paper's."
    )
    return Passage("Audit of the published figures", lead, tuple(finding.text for finding in audit_findings))


def _data(experiment: Experiment) -> Passage:
    """Say how our copies and splits of the datasets differ from the paper's."""
    study, items = experiment.study, []
    published = {name for table in study.tables for row in table.rows for name in row.published}
    for dataset, split in experiment.splits.items():
        if dataset not in published:
            continue
        label, known = experiment.dataset_label(dataset), KNOWN.get(dataset)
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
