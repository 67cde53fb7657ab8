"""Answer "does it help?" for all rows of an experiment at once, since each answer allows for the others."""

from dataclasses import dataclass, replace

from rsrepro.reports.corrections import Change, Family
from rsrepro.reports.experiment import Experiment, RowRuns, once
from rsrepro.reports.fairness import inherited_less, why_unfair
from rsrepro.reports.gains import gain_over
from rsrepro.reports.power import Noise, outlook
from rsrepro.reports.statistics import FEWEST_SEEDS, LEVEL, Answer, Estimate, Interval, does_it_help
from rsrepro.runs.tries import change_id, recipe_id, tried_rows
from rsrepro.splits.scenes import FEW_SCENES
from rsrepro.utils import counted


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """What can be said of one row's gain in one kind of mAP."""

    p_holm: float | None = None  # For seeds and images together. It is for the seeds alone if that is all we know.
    instability: str = ""  # Such as "3 of 5 seeds diverged". The row then has no answer and no verdict.
    answer: Answer | None = None
    why_no_answer: str = ""  # As a clause, wherever a stable row's gain in mAP has no answer.
    caveats: tuple[str, ...] = ()  # Sentences that belong with the answer.
    needs: str = ""  # For an undecided row: "more seeds", "folds" or "more images".
    advice: str = ""  # For an undecided row: sentences on what the design can find.
    interval_at_look: Interval | None = None  # The interval on new images, widened for earlier looks at the seeds.


@once
def judge(experiment: Experiment, model: str, baseline: str, dataset: str, metric: str) -> Judgement:
    """Judge a row's gain in mAP50 or mAP50:95."""
    judgement = _answer(experiment, model, baseline, dataset, metric)
    if not judgement.answer:
        return judgement
    family, change = _family(experiment, dataset), _change(experiment, model, baseline, dataset)
    caveats = list(judgement.caveats)
    if chosen := family.how_chosen(change):
        caveats.append(f"This is a confirmation on new seeds. {chosen}" if family.purpose == "confirm" else chosen)
    if experiment.protocol == "paper":
        strict = _answer(_under_strict(experiment), model, baseline, dataset, metric).answer
        if strict not in (None, judgement.answer):
            caveats.append(f"Under the strict protocol, which does not pick the best epoch, the answer is: {strict}.")
    judgement = replace(judgement, caveats=tuple(caveats))
    gain = gain_over(experiment, model, baseline, dataset, metric)
    if judgement.answer is not Answer.UNDECIDED or gain is None:
        return judgement
    looks = _look_share(experiment, model, baseline, dataset), family.next_look_share(change)
    found = outlook(Noise.of([gain]), experiment.splits[dataset], gain.seeds, family.tests(change), *looks)
    advice = f"The smallest gain that this design would probably find is {found.points} points. {found.advice}"
    if gain.scenes < FEW_SCENES:
        advice = f"Only about {gain.scenes} scenes carry the score. {advice}"
    return replace(judgement, needs=found.best, advice=advice)


def tries_note(experiment: Experiment, dataset: str) -> str:
    """Say how many changes were tried, and how many of them the answers allow for. It is empty without a gain."""
    family, label = _family(experiment, dataset), experiment.dataset_label(dataset)
    if not family.shown:
        return ""
    tried = family.tried_on_dataset
    in_all = f"In all, {counted(tried, 'change')} {'was' if tried == 1 else 'were'} tried on {label}."
    if family.purpose == "screen" or family.changes == tried == 1:
        return in_all
    if family.purpose == "confirm":
        return f"{in_all} Answers are corrected for {counted(family.claims, 'confirmation')}."
    family_size = counted(family.claims, "claim") if family.claims else counted(family.changes, "change")
    others = f", and those of other rows for all {family.changes:,}" if 0 < family.claims < family.changes else ""
    return f"{in_all} Answers are corrected for the {family_size} with this recipe and these seeds{others}."


@once
def _answer(experiment: Experiment, model: str, baseline: str, dataset: str, metric: str) -> Judgement:
    """Give the answer under the experiment's own protocol. `judge` adds the advice and further caveats."""
    family, change = _family(experiment, dataset), _change(experiment, model, baseline, dataset)
    gain = gain_over(experiment, model, baseline, dataset, metric)
    p_holm = _corrected_p_values(experiment, dataset, metric).get(change)
    if (model, baseline) not in _tried_pairs(experiment, dataset):  # A gain over the control is no try of its own.
        p_value = _p_value(experiment, model, baseline, dataset, metric)
        p_holm = p_value and min(1.0, p_value * family.tests(change))
    judgement = Judgement(p_holm=p_holm, instability=_instability(experiment.runs(model, dataset)))
    if judgement.instability:
        return judgement
    if reason := _why_no_answer(experiment, model, baseline, dataset, gain):
        return replace(judgement, why_no_answer=reason)
    assert gain and gain.new_images_interval and p_holm is not None
    tests, look = family.tests(change), _look_share(experiment, model, baseline, dataset)
    # With nothing to correct for, the interval alone decides. The p-value is interpolated, and may differ by a hair.
    corrected_p = p_holm if tests > 1 or look < 1 else 0.0
    answer, caveats = does_it_help(gain.new_images_interval, experiment.study.worthwhile / 100, corrected_p), []
    if answer is not Answer.HELPS and (reason := inherited_less(experiment, model, baseline, dataset)):
        caveats.append(f"{reason}, which can explain a lower score.")
    if answer is Answer.PROMISING:
        costs = [f"the {tests:,} changes that were tried"] * (tests > 1)
        costs += ["reading it at another number of seeds than was first asked for"] * (look < 1)
        caveats.append(f"It passes only without the correction for {', and for '.join(costs)}.")
    margin = float(gain.margin(LEVEL, look))
    interval = gain.value - margin, gain.value + margin
    return replace(judgement, answer=answer, caveats=tuple(caveats), interval_at_look=interval)


@once
def _under_strict(experiment: Experiment) -> Experiment:
    return replace(experiment, protocol="strict")


@once
def _family(experiment: Experiment, dataset: str) -> Family:
    shown: dict[Change, bool] = {}
    for (model, baseline), is_claim in _tried_pairs(experiment, dataset).items():
        change = _change(experiment, model, baseline, dataset)
        shown[change] = shown.get(change, False) or is_claim
    seeds = {seed for (_, name), row in experiment.rows.items() if name == dataset for seed in row.finished_seeds}
    split, recipe = experiment.splits[dataset], recipe_id(experiment.recipe)
    return Family(experiment.tries, split, recipe, frozenset(seeds), shown, experiment.purpose)


@once
def _tried_pairs(experiment: Experiment, dataset: str) -> dict[tuple[str, str], bool]:
    """Say of each scored row and its baseline, as `runs.tries` pairs them, whether it is a claim."""
    pairs = tried_rows(experiment.study, experiment.tables, dataset).items()
    return {pair: is_claim for pair, is_claim in pairs if all(experiment.runs(each, dataset).done for each in pair)}


@once
def _change(experiment: Experiment, model: str, baseline: str, dataset: str) -> Change:
    """Identify a row and its baseline by content. A gain over the control counts as that over the study's baseline."""
    if baseline == experiment.study.control:
        baseline = experiment.study.baseline
    rows = (experiment.runs(each, dataset).runs for each in (model, baseline))
    ours, theirs = (change_id(runs[0].spec, experiment.recipe) if runs else "" for runs in rows)
    return ours, theirs


@once
def _corrected_p_values(experiment: Experiment, dataset: str, metric: str) -> dict[Change, float | None]:
    pairs = _tried_pairs(experiment, dataset)
    p_values = {_change(experiment, *pair, dataset): _p_value(experiment, *pair, dataset, metric) for pair in pairs}
    return _family(experiment, dataset).corrected(p_values)


def _p_value(experiment: Experiment, model: str, baseline: str, dataset: str, metric: str) -> float | None:
    if (gain := gain_over(experiment, model, baseline, dataset, metric)) is None:
        return None
    # With too few seeds no answer is given, so there is no look to correct for.
    look = _look_share(experiment, model, baseline, dataset) if gain.seeds >= FEWEST_SEEDS else 1.0
    return gain.p_value_at_look(look) or gain.p_value


def _look_share(experiment: Experiment, model: str, baseline: str, dataset: str) -> float:
    seeds = experiment.shared_seeds((model, baseline), dataset)
    return _family(experiment, dataset).look_share(_change(experiment, model, baseline, dataset), seeds)


def _instability(runs: RowRuns) -> str:
    """Count a row's diverged seeds, as a clause. It is empty where there is none."""
    diverged = len(runs.seeds("diverged"))
    total = diverged + len(runs.done)
    return f"{diverged} of {counted(total, 'seed')} diverged" if diverged else ""


def _why_no_answer(experiment: Experiment, model: str, baseline: str, dataset: str, gain: Estimate | None) -> str:
    """Say, as a clause, why we cannot tell whether a stable row helps. It is empty where we can."""
    if experiment.purpose == "screen":
        return "a screen only ranks its candidates"
    if unstable := _instability(experiment.runs(baseline, dataset)):
        return f"{experiment.name(baseline)} is unstable ({unstable})"
    if unfair := why_unfair(experiment, model, baseline, dataset):
        return unfair
    if gain is None:
        return "no seed has finished for both this row and its baseline"
    if gain.seeds < FEWEST_SEEDS:
        return "fewer than five seeds have finished"
    if gain.interval is None:
        return "every seed gives the same difference"
    if gain.new_images_interval is not None:
        return ""
    if any(experiment.lacks_analyses(name, dataset) for name in (model, baseline)):
        return "some runs have neither replicate scores nor the detections to compute them from"
    if any(each.scenes < 2 for each in experiment.analyses(model, dataset).values()):
        return "the scored images all show one scene"
    return "its runs were resampled with different scenes"
