"""Plan the runs that depend on earlier ones: a screen, round by round, and a confirmation on fresh seeds."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from rsrepro.errors import UserError
from rsrepro.runs.folder import RunFolder
from rsrepro.runs.requests import stored_runs
from rsrepro.runs.tries import claims, list_tries, tries_of
from rsrepro.studies.load import load_study
from rsrepro.studies.plan import MOST_SEEDS, plan
from rsrepro.studies.request import Request, is_baseline
from rsrepro.studies.screening import SCREEN_SEEDS, Scores, seeds_earned
from rsrepro.workspace import Workspace

SCREEN_METRIC = "map50"
# Both are far above the seeds that `--seeds` counts through.
FIRST_SCREEN_SEED = 5000
FIRST_FRESH_SEED = 10_000


def plan_screen(workspace: Workspace, name_or_path: str, **choices: Any) -> Request:
    """Ask for a screen of a study's candidates. `choices` are `datasets` and `settings`, as for `plan`."""
    study = load_study(name_or_path, workspace, candidates=())
    seeds = range(FIRST_SCREEN_SEED, FIRST_SCREEN_SEED + SCREEN_SEEDS)
    return plan(workspace, name_or_path, study=study, seeds=seeds, **choices).replace(purpose="screen")


def plan_confirmation(
    workspace: Workspace, name_or_path: str, models: Sequence[str], tables: Sequence[int | str], **choices: Any
) -> Request:
    """Ask for `models`, or else the claims of a study's `tables`, beside its baseline on fresh seeds."""
    if not isinstance(choices.get("seeds"), int | None):
        raise UserError("--confirm chooses seeds that the split has not seen. Say how many with --seeds, not --seed.")
    if not models:
        study = load_study(name_or_path, workspace)
        ablations = [table for table in map(study.table, study.ablations) if len(table.rows) > 1]
        chosen = [*map(study.table, tables)] or ablations[:1]
        if other := next((table.baseline for table in chosen if not is_baseline(study, table.baseline)), None):
            raise UserError(
                f"That table's gains are over {other}, and --confirm tests against the study's baseline. Name rows "
                "with --model to test them against that, or use a study whose baseline is the table's."
            )
        models = [model for table in chosen for model in claims(study, table)]
        models = models or [study.baseline]  # Loading it then says what is wrong.
    study = load_study(name_or_path, workspace, candidates=models)
    request = plan(workspace, name_or_path, study=study, **choices).replace(purpose="confirm")
    return with_fresh_seeds(workspace, stored_runs(workspace).bind(request))


def next_round(workspace: Workspace, request: Request, *, retries: bool = False) -> Request:
    """Give each candidate of a screen the seeds that it has earned so far. Any other request stays as it is.

    With `retries`, a failed run counts as not yet trained. Otherwise its candidate leaves the screen.
    """
    if request.purpose != "screen":
        return request
    counts = {}
    for dataset in request.splits:
        scores = {model: _scores(workspace, request, model, dataset, retries) for model in request.models(dataset)}
        del scores[request.study.baseline]
        earned = {model: len(seeds) for model, seeds in seeds_earned(scores, request.seeds).items()}
        counts[dataset] = earned | {request.study.baseline: max(earned.values())}
    return request.replace(seed_counts=counts, runs=request.runs)


def with_fresh_seeds(workspace: Workspace, request: Request) -> Request:
    """Give a confirmation seeds that its splits have never seen. Any other request stays as it is.

    Asking again for the same rows gives the same seeds. The launcher calls this again after it has run the
    user's models, since what their code reads may make them other rows.
    """
    if request.purpose != "confirm":
        return request
    splits = {split.id for split in request.splits.values()}
    earlier = [each for each in list_tries(workspace) if each.split_id in splits]
    rows = {(each.split_id, each.recipe, each.model, each.baseline) for each in tries_of(workspace, request)}
    confirmed: dict[int, set[tuple[str, ...]]] = {}
    for each in earlier:
        if each.purpose == "confirm":
            confirmed.setdefault(each.seeds[0], set()).add((each.split_id, each.recipe, each.model, each.baseline))
    # Each confirmation has a block of seeds to itself, so that more can be added to it.
    taken = {seed - seed % MOST_SEEDS for each in earlier for seed in each.seeds}
    free = next(seed for seed in count(FIRST_FRESH_SEED, MOST_SEEDS) if seed not in taken)
    first = next((seed for seed, its_rows in confirmed.items() if rows <= its_rows), free)
    observed = {(dataset, model): row.observed for dataset, own in request.runs.items() for model, row in own.items()}
    return stored_runs(workspace).bind(request.replace(seeds=tuple(range(first, first + len(request.seeds)))), observed)


def _scores(workspace: Workspace, request: Request, model: str, dataset: str, retries: bool) -> Scores:
    """Read a row's validation scores. A screen never looks at a test subset."""
    scores: dict[int, float | None] = {}
    for seed in request.seeds:
        folder = RunFolder.of(workspace, request.run_spec(model, dataset, seed).id)
        if result := folder.result():
            scores[seed] = getattr(result.scores.get(request.study.protocol), SCREEN_METRIC, None)
        elif not retries and folder.state() == "failed":
            scores[seed] = None
    return scores
