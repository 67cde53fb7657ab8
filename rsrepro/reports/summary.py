"""Say what an experiment found, answer first: the page's first box, and the terminal's overview."""

from collections import Counter
from collections.abc import Sequence

from rsrepro.reports import comparisons, formatting
from rsrepro.reports.answers import tries_note
from rsrepro.reports.comparisons import Comparison, headline_gains
from rsrepro.reports.experiment import Experiment
from rsrepro.reports.fairness import fairness_warnings
from rsrepro.reports.gains import JUDGED_METRICS
from rsrepro.reports.render.table import Cell, Column, Headline, PrintedTable, Section
from rsrepro.reports.statistics import Answer, Verdict
from rsrepro.reports.tables import cells
from rsrepro.reports.tables.costs import cost_column, speed_caveats
from rsrepro.reports.tables.verdicts import TONES
from rsrepro.runs.tries import claims
from rsrepro.studies.study import AccuracyMetric
from rsrepro.utils import counted, listed

_MOST_NAMES = 5  # More would crowd the box, so they are counted instead.
_MOST_ROWS = 14  # The overview takes the rows of further tables while there is room.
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


def _lead_metric(experiment: Experiment) -> AccuracyMetric:
    """Return the metric that answers are given in first: mAP50, unless the study's columns put mAP50:95 before it."""
    return next((each for name in experiment.study.columns for each in JUDGED_METRICS if each == name), "map50")


def lead_gain(experiment: Experiment, dataset: str) -> Comparison | None:
    """Choose the gain that a dataset's answer is about: that of the study's claim, or else of its best row."""
    rows = _measured_rows(experiment, dataset)
    if not rows:
        return None
    claimed = claims(experiment.study, rows[0].table)
    candidates = [each for each in rows if each.model in claimed] or rows
    return max(candidates, key=lambda each: (each.answer is not None, not each.instability, _value(each)))


def headlines(experiment: Experiment) -> list[Headline]:
    """Give each dataset's answer."""
    return [_headline(experiment, each) for dataset in experiment.splits if (each := lead_gain(experiment, dataset))]


def findings(experiment: Experiment) -> list[str]:
    """Give each dataset's answer, then the other metric's, then how the other rows fare. Warnings come last."""
    study, sentences, gains = experiment.study, [], headline_gains(experiment)
    # These pairs of a model and its baseline get a sentence of their own.
    featured = [(study.proposed, study.control)]
    featured += [(model, study.baseline) for model in comparisons.other_readings(experiment)]
    for dataset in experiment.splits:
        if not (main := lead_gain(experiment, dataset)):
            continue
        measured = [each for each in gains if each.dataset == dataset and each is not main and _is_measured(each)]
        same = [each for each in measured if (each.model, each.baseline) == (main.model, main.baseline)]
        special = [each for each in measured if each.metric == main.metric and (each.model, each.baseline) in featured]
        sentences.append(formatting.joined(_headline(experiment, main).text, _remarks(main)))
        sentences += [_in_other_metric(each) for each in same if not each.instability]
        sentences += [formatting.joined(_finding(experiment, each), _remarks(each)) for each in special]
        rows = _measured_rows(experiment, dataset)
        sentences += _other_rows(experiment, main, [each for each in rows if each is not main and each not in special])
    return [*sentences, *fairness_warnings(experiment)]


def overview(experiment: Experiment) -> PrintedTable | None:
    """Tabulate each row's score, gain and answer. A narrow terminal first drops the columns after the name."""
    metric, gains = _lead_metric(experiment), headline_gains(experiment)
    metrics = [*(other for other in JUDGED_METRICS if other != metric), metric]
    sections, by_row = [], {(each.model, each.baseline, each.dataset): each for each in gains if each.metric == metric}
    has_intervals = any(each.gain and each.gain.interval for each in gains)
    for dataset in experiment.splits:
        tables = [table for table in experiment.tables if dataset in experiment.datasets(table)]
        if not tables:
            continue
        tables = [table for table in tables if table.rows[1:]] or tables  # A study may have only a sweep.
        baseline = tables[0].baseline
        models = dict.fromkeys([baseline, *(row.model for row in tables[0].rows)])
        for table in tables[1:]:
            more = models | dict.fromkeys(row.model for row in table.rows)
            if table.baseline == baseline and not table.supplementary and len(more) <= _MOST_ROWS:
                models = more
        lines = []
        for model in models:
            runs, each = experiment.runs(model, dataset), by_row.get((model, baseline, dataset))
            gain, name = each.gain if each else None, experiment.name(model)
            if name.startswith(f"{experiment.name(baseline)} + "):
                name = name.removeprefix(f"{experiment.name(baseline)} ")
            line = [Cell(name), cost_column([runs], "params")[0]]
            line += [cells.scores_cell(experiment.scores(model, dataset, one), decimals=1) for one in metrics]
            line.append(cells.gain_cell(gain))
            if has_intervals:
                line.append(cells.interval_cell(gain.widest_interval if gain else None))
            if each and (each.answer or each.instability):
                line.append(Cell(each.outcome, tone=TONES.get(each.answer or Answer.HURTS, "")))
            else:
                seeds = cells.seeds_cell(runs)
                line.append(Cell(counted(len(runs.done), "seed") if runs.done else seeds.text, tone="muted"))
            lines.append(tuple(line))
        sections.append(Section(tuple(lines), experiment.dataset_label(dataset) if len(experiment.splits) > 1 else ""))
    titles = ["Param (M)", *map(formatting.METRICS.__getitem__, metrics), "Gain", *["95% interval"] * has_intervals]
    columns = (cells.MODEL, *map(Column, titles), Column("Answer", align="left"))
    caveats = formatting.caveats(experiment, list(experiment.splits), protocol=False)
    speeds = (
        speed_caveats(experiment, table, experiment.study.columns or table.columns) for table in experiment.tables
    )
    caveats = formatting.joined(caveats, *fairness_warnings(experiment), *next(filter(None, speeds), ()))
    tries = tuple(tries_note(experiment, dataset) for dataset in experiment.splits)
    return PrintedTable("overview", "Overview", columns, tuple(sections), "", caveats, tries) if sections else None


def limits(experiment: Experiment) -> list[str]:
    """Say what the findings rest on, and how much of the study they cover."""
    trained = list(dict.fromkeys(model for (model, _), row in experiment.rows.items() if row.done))
    sentences = [tries_note(experiment, dataset) for dataset in experiment.splits]
    sentences += [_reconstructions(experiment, trained), _coverage(experiment)]
    for dataset, split in experiment.splits.items():
        label = experiment.dataset_label(dataset)
        if split.synthetic:
            sentences.append(f"The images of {label} are synthetic, so these figures say nothing about real imagery.")
        if leak := formatting.leak(split):
            sentences.append(leak.replace("The split", f"The split of {label}", 1))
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


def _is_measured(each: Comparison) -> bool:
    return bool(each.gain or each.instability)


def _value(each: Comparison) -> float:
    return each.gain.value if each.gain else float("-inf")


def _measured_rows(experiment: Experiment, dataset: str) -> list[Comparison]:
    """Return the gains in the leading metric on a dataset: those over the study's baseline, if there are any."""
    rows = [each for each in headline_gains(experiment) if each.dataset == dataset and _is_measured(each)]
    rows = [each for each in rows if each.metric == _lead_metric(experiment)] or rows
    return [each for each in rows if each.baseline == experiment.study.baseline] or rows


def _headline(experiment: Experiment, each: Comparison) -> Headline:
    claimed = claims(experiment.study, each.table)
    is_best = len(claimed) > 1 and each.model in claimed and not each.instability
    gain = f" {formatting.points(each.gain.value)} {formatting.METRICS[each.metric]}" if each.gain else ""
    short = ", ".join(filter(None, [experiment.name(each.model) + gain, each.outcome, each.verdict]))
    return Headline(_finding(experiment, each, len(claimed) if is_best else 0), _remarks(each), short)


def _finding(experiment: Experiment, each: Comparison, best_of: int = 0) -> str:
    """Give one row's gain, its answer and its verdict, in a few sentences."""
    subject = f"On {experiment.dataset_label(each.dataset)}, {experiment.name(each.model)}"
    if best_of:
        subject += f", the best of {best_of} rows,"
    baseline, metric, gain = experiment.name(each.baseline), formatting.METRICS[each.metric], each.gain
    if each.instability:
        text = f"{subject} is unstable: {each.instability}, so it gets no answer."
        if gain:
            text += f" In the rest it gained {formatting.points(gain.value)} points of {metric} over {baseline}."
        return text

    assert gain is not None
    spread = counted(gain.seeds, "seed")
    if interval := gain.widest_interval:
        noise = "seeds + images" if gain.new_images_interval else "seeds"
        spread += f"; 95% interval {formatting.interval(interval)} for {noise}"
    side = "below" if gain.value < 0 else "above"
    text = f"{subject} scored {abs(100 * gain.value):.2f} points of {metric} {side} {baseline} ({spread})."
    if each.answer:
        words = _AGAINST_CONTROL if each.baseline == experiment.study.control else _ANSWERS
        text += f" {words[each.answer]}"
        if each.answer is Answer.UNDECIDED:
            text += f": that needs {each.needs}"
        text += "."
    if (published := each.published_gain) is not None:
        text += f" The published gain is {formatting.points(published, formatting.published_decimals(published))}"
        if each.verdict:
            text += f", {_AGREEMENT.get(each.verdict, 'which lies outside the noise of ours')}: {each.verdict}"
        elif each.answer:
            text += f", but it gets no verdict, since {each.why_no_verdict}"
        text += "."
    if each.why_no_answer:
        text += f" There is no answer, since {each.why_no_answer}."
    return text


def _remarks(each: Comparison) -> str:
    return formatting.joined(*each.caveats, each.advice)


def _in_other_metric(each: Comparison) -> str:
    assert each.gain is not None
    text = f"In {formatting.METRICS[each.metric]} its gain is {formatting.points(each.gain.value)}"
    if interval := each.gain.widest_interval:
        text += f" {formatting.interval(interval)}"
    text += f": {each.answer}." if each.answer else "."
    if (gain := each.published_gain) is not None:
        text += f" The published gain is {formatting.points(gain, formatting.published_decimals(gain))}"
        text += f": {each.verdict}." if each.verdict else "."
    return text


def _other_rows(experiment: Experiment, main: Comparison, others: Sequence[Comparison]) -> list[str]:
    """Group the other rows by their answers, and name any that gains more than the `main` one."""
    sentences = []
    if any(each.answer or each.instability for each in others):
        groups: dict[str, list[str]] = {word: [] for word in (*Answer, "unstable", "no answer")}
        for each in sorted(others, key=_value, reverse=True):
            groups[each.outcome].append(each.model)
        sentences.append(f"The other rows, by {formatting.METRICS[main.metric]}.")
        sentences += [
            f"{word.capitalize()}: {_names(experiment, models)}." for word, models in groups.items() if models
        ]
    best = max((each for each in others if not each.instability), key=_value, default=main)
    if _value(best) > _value(main):
        sentences.append(
            f"The largest gain, {formatting.points(_value(best))}, is that of {experiment.name(best.model)}."
        )
    return [" ".join(sentences)] if sentences else []


def _names(experiment: Experiment, models: Sequence[str]) -> str:
    return "; ".join(map(experiment.name, models)) if len(models) <= _MOST_NAMES else counted(len(models), "row")


def _reconstructions(experiment: Experiment, trained: Sequence[str]) -> str:
    parts = comparisons.reconstructed_parts(experiment, trained) if experiment.study.is_published else []
    if not (labels := [part.label for part in parts if part.fidelity != "authors' code"]):
        return ""
    if len(labels) > _MOST_NAMES + 1:
        labels[_MOST_NAMES:] = [f"{len(labels) - _MOST_NAMES} others"]
    predicate = "are our reconstructions" if len(labels) > 1 else "is our reconstruction"
    text = f"{listed(labels)} {predicate} from the published text, made without the authors' code."
    if any(each.is_claim for each in headline_gains(experiment)):
        text += " A shortfall may be ours, and cannot refute the paper."
    return text


def _coverage(experiment: Experiment) -> str:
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
    tested = [each for each in headline_gains(experiment) if each.is_claim and each.key in published]
    sentence = f"We tested {len(tested) or 'none'} of the {counted(len(published), 'published gain')} in mAP."
    reasons = {each.why_no_verdict for each in tested}
    if len(reasons) == 1 and tested[0].why_no_verdict:
        return f"{sentence} No verdicts: {tested[0].why_no_verdict}."
    counts = Counter(each.verdict or ("unstable" if each.instability else "without a verdict") for each in tested)
    parts = [f"{counts[word]} {word}" for word in (*Verdict, "unstable", "without a verdict") if counts[word]]
    return f"{sentence} Of those: {', '.join(parts)}." if parts else sentence
